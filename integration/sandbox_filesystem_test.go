//go:build linux

package integration

// This file tests which paths a sandboxed command can write, and that common development tools work in the sandbox.

import (
	"archive/zip"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// setUpProject moves the home directory out of /tmp, which is always writable in the sandbox, and creates a Git
// repository in ~/project.
func (u *testUser) setUpProject() *testUser {
	home, err := os.MkdirTemp("/var/tmp", "pks-test")
	requireNoError(u.T, err)
	u.Cleanup(func() { u.testEnvironment.runShell("chmod -R u+rwx " + home); os.RemoveAll(home) })
	u.testEnvironment.runShell("cp -a . " + home).assertSuccess()
	u.dir = home
	u.env["HOME"], u.env["TMUX_TMPDIR"], u.env["XDG_RUNTIME_DIR"] = home, home, u.resolvePath("runtime")
	u.writeFile(".gitconfig", "[user]\nname = a\nemail = a@example.org\n[protocol \"file\"]\nallow = always\n")
	u.runShell("git init -q project && git -C project commit -q --allow-empty -m first").assertSuccess()
	return u
}

func newProjectUser(t *testing.T) *testUser { return newTestUser(t, os.Getuid()).setUpProject() }

// runInSandbox runs script in the sandbox. If options starts with "DIRECTORY: ", that directory is used instead of
// ~/project.
func (u *testUser) runInSandbox(options, script string) commandResult {
	u.Helper()
	directory := "project"
	if prefix, rest, hasDirectory := strings.Cut(options, ": "); hasDirectory {
		directory, options = prefix, rest
	}
	u.env["SCRIPT"] = script
	return u.runShell("cd " + directory + " && exec pks run --sandbox " + options + ` sh -c "$SCRIPT"`)
}

// assertWritablePaths appends to each of writablePaths and readOnlyPaths in the sandbox, and asserts that only the
// writes to writablePaths succeed.
func (u *testUser) assertWritablePaths(options, writablePaths, readOnlyPaths string) {
	u.Helper()
	actual := u.runInSandbox(options, "set -f; for p in "+writablePaths+" "+readOnlyPaths+
		`; do (echo "#" >>$p) 2>/dev/null && echo ${p#$HOME/}; done; true`)
	assertEqual(u.T, "writable paths with options "+options, strings.Fields(actual.assertSuccess().stdout),
		strings.Fields(strings.ReplaceAll(writablePaths, "~/", "")))
}

func TestSandboxRestrictsWritesToProject(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.setUpProject().
			runShell("mkdir notes temporary project/sub; touch .bashrc; ln -s ../notes project/external-link").
			assertSuccess()
		u.env["TMPDIR"] = u.resolvePath("temporary")
		u.assertWritablePaths("project/sub: ", "a ../b ../.git/c ~/temporary/d /dev/null /dev/shm/e",
			"~/.bashrc ~/.profile ~/notes/n ../external-link/n")
		u.assertWritablePaths("--allow-write ~/notes", "external-link/n", "~/.bashrc")
		u.assertWritablePaths("--allow-write /", "~/notes/n ~/new",
			"~/.bashrc ~/.gitconfig .git/config .git/hooks/pre-commit")
		u.assertWritablePaths("--allow-write ~/.bashrc", "~/.bashrc", "~/.gitconfig")
		u.runInSandbox("",
			`rm "$(mktemp -p /tmp)" && ! ln ~/.bashrc hard && ! test -w /proc/sys/kernel/core_pattern`).assertSuccess()
		u.runInSandbox("",
			`unshare -rm sh -c 'mount -o remount,rw,bind /; mount -o remount,rw,`+
				`bind /var/tmp; echo >~/remounted'; ! test -e ~/remounted`).assertSuccess()
	})
}

func TestSandboxProtectsAutoExecutedFiles(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		files := ".envrc .mcp.json .claude/settings.json .github/hooks/a.json " +
			"scripts/hook shared/settings.json"
		for name := range strings.FieldsSeq(files) {
			u.writeFile(filepath.Join("project", strings.Replace(name, "~", "..", 1)), "")
		}
		u.setUpProject().
			runShell(
				`cd project; ln -s ../../scripts/hook .git/hooks/pre-push; ln -s shared .gemini; mkdir bin; cp ` +
					`"$(command -v pks)" bin`).assertSuccess()
		u.env["PATH"] = u.resolvePath("project/bin:") + u.env["PATH"]
		u.assertWritablePaths("", "scripts/other .github/other", files+" .git/config .git/hooks/pre-commit")
		moveResult := u.runInSandbox("",
			"for p in .git .git/hooks .git/config .github scripts shared bin bin/pks .envrc; do mv $p moved && echo "+
				"$p; done; true")
		assertEqual(u.T, "paths that were renamed", moveResult.assertSuccess().stdout, "")
		u.runInSandbox("", "! git remote add a /a").assertSuccess()
		u.runInSandbox("--allow-write .git/config", "git remote add a /a").assertSuccess()
	})
}

func TestSandboxProtectsPathsFromGitConfig(t *testing.T) {
	u := newProjectUser(t)
	u.runShell(
		`cd project; mkdir -p .husky/_ custom; touch shared.cfg
		git config core.hooksPath .husky/_; git config include.path ../shared.cfg
		git config --global core.hooksPath custom`).assertSuccess()
	u.assertWritablePaths("", "a", ".husky/_/pre-commit .husky/pre-commit shared.cfg custom/pre-commit")
}

func TestSandboxSupportsWorktreesAndSubmodules(t *testing.T) {
	u := newProjectUser(t)
	u.runShell(
		"git clone -q project library && cd project && git submodule -q add ../library deps/lib && git commit -qm " +
			"lib && git worktree add -q ../linked").assertSuccess()
	const commitCommand = "date >>a && git add a && git commit -qm more"
	u.assertWritablePaths("", "deps/lib/a",
		"deps/lib/.git .git/modules/deps/lib/config .git/modules/deps/lib/hooks/pre-commit "+
			".git/worktrees/linked/commondir ~/linked/a")
	u.runInSandbox("",
		"! mv deps moved && ! mv .git/modules .git/moved && cd deps/lib && "+commitCommand).assertSuccess()
	u.assertWritablePaths("linked: ", "a",
		".git ~/project/a ~/project/.git/config ~/project/.git/hooks/pre-commit "+
			"~/project/.git/worktrees/linked/commondir")
	u.runInSandbox("linked: ", commitCommand).assertSuccess()
	u.assertWritablePaths("project/deps/lib: ", "a", ".git ../../a ../../.git/modules/deps/lib/config")
	u.runInSandbox("project/deps/lib: ", commitCommand).assertSuccess()

	u.writeFile("forged/.git", "gitdir: ..\n")
	u.assertWritablePaths("forged: ", "a", "~/a")
	u.runShell("git init -q; mkdir plain").assertSuccess()
	u.assertWritablePaths("plain: ", "a", "~/a ~/.git/a")
}

func TestSandboxRenamesNewlyCreatedProtectedFiles(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.setUpProject().writeFile("private/hooks/a", "custom")
		u.writeFile("project/.envrc.from-sandbox/earlier", "")
		u.runInSandbox("",
			"echo x >.envrc; echo x >.git/commondir; mkdir .claude .codex; echo x >.claude/settings.json; ln -s "+
				"~/private .github; chmod 0 .git; chmod 500 .").
			assertSuccess(".envrc.from-sandbox.2", "commondir.from-sandbox", "settings.json.from-sandbox",
				".github.from-sandbox")
		assertEqual(u.T, "remaining files",
			u.runShell("cd project; LC_ALL=C ls -A; ls .git/comm*; cat ~/private/hooks/a").stdout,
			".claude\n.codex\n.envrc.from-sandbox\n.envrc.from-sandbox.2\n.git\n.github.from-sandbox\n"+
				".git/commondir.from-sandbox\ncustom")

		u.runShell("mkdir plain; ln -s later plain/.mcp.json")
		u.runInSandbox("plain: ", "echo gitdir: x >.git; echo x >later").
			assertSuccess(".git.from-sandbox", "later.from-sandbox")
		u.runInSandbox("--allow-write .envrc", "echo retained >.envrc").assertSuccess()
		assertEqual(u.T, "file allowed by --allow-write", u.readFile("project/.envrc"), "retained\n")
	})
}

func TestSandboxRenamesProtectedFilesAfterSignal(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT} {
		run := u.spawn("run", "--allow-write=.", "sh", "-c", "echo x >.zshrc; echo up; exec sleep 300")
		run.readLine()
		run.sendSignal(signal)
		assertContains(t, run.wait().stderr, ".zshrc.from-sandbox")
		assertEqual(t, ".zshrc after "+signal.String(), u.readFile(".zshrc"), "")
	}
	u.runPks("exec", "--allow-write=.", u.writeScript("tool", "echo x >.envrc; exit 1")).
		assertFailure(exitFailure, ".envrc.from-sandbox")
}

func TestSandboxRejectsHomeDirectoryAndPrintsDryRunPlan(t *testing.T) {
	u := newProjectUser(t)
	u.runInSandbox(".: ", "echo ran").assertFailure(exitFailure, "project directory", "--allow-write "+u.dir)
	u.runInSandbox("--allow-write ~/typo", "echo ran").assertFailure(exitFailure, "typo: no such file")
	u.runShell("rm -rf .cache .npm")
	u.runInSandbox("--dry-run", "true").assertSuccess("writes ", u.resolvePath("project/.git/hooks"),
		"hides "+u.resolvePath(".config/pks"), u.resolvePath(".npm"), u.resolvePath("project/.envrc"))
	u.runShell("! test -e .cache && ! test -e .npm").assertSuccess()
}

func TestSandboxIsolatesCachesAndConfigFiles(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.setUpProject().
			runShell(
				`mkdir -p .cargo/registry .cargo/git go .cache/work; echo '{"primaryApiKey": "login", "n": 1}' ` +
					`>.claude.json`).assertSuccess()
		const files = " ~/.cache/a ~/.npm/a ~/go/pkg/a ~/.cargo/registry/a ~/.cargo/git/a ~/.claude.json"
		u.runInSandbox("", "echo injected | tee -a"+files).assertSuccess()
		sandboxContents := u.runInSandbox("", "cat"+files).assertSuccess().stdout
		assertEqual(u.T, "file contents in the sandbox", sandboxContents,
			strings.Repeat("injected\n", 5)+`{"primaryApiKey": "", "n": 1}`+"\ninjected\n")
		assertNotContains(u.T, u.runShell("cat"+files).stdout, "injected")
		u.runShell("echo changed >.claude.json")
		assertEqual(u.T, "file changed outside the sandbox",
			u.runInSandbox("", "cat ~/.claude.json").stdout, "changed\n")
		u.runInSandbox(".cache/work: ", "echo real >a").assertSuccess()
		assertEqual(u.T, "file of a project in a cache directory", u.readFile(".cache/work/a"), "real\n")
	})
}

func TestSandboxMasksCredentialFilesAndRedactsKeys(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		const removedKey = "search-key-0123456789"
		u.setUpProject().env["TAVILY_API_KEY"], u.env["GOOGLE_APPLICATION_CREDENTIALS"] =
			removedKey, u.writeFile("google.json", "secret")
		credentialPaths := "~/google.json"
		for _, name := range []string{
			".aws/credentials",
			".config/gcloud/a",
			".claude/.credentials.json",
			".codex/auth.json",
		} {
			credentialPaths += " " + u.writeFile(name, "secret")
		}
		assertEqual(u.T, "credential files",
			u.runInSandbox("", "cat "+credentialPaths+"; stat -c %F ~/google.json").stdout, "regular empty file\n")
		u.writeFile(".copilot/config.json", `{"token": "secret"}`)
		assertNotContains(u.T,
			u.runInSandbox("", "python3 -m json.tool ~/.copilot/config.json").assertSuccess().stdout, "secret")
		for _, name := range []string{".zshrc", ".bash_history", "project/.env", "project/.envrc"} {
			u.writeFile(name, "A=\xff\nB="+storedKey+"\nC='"+removedKey+"'")
		}
		assertEqual(u.T, "redacted files", u.runInSandbox("--echo", "cat ~/.zshrc ~/.bash_history .env .envrc").stdout,
			strings.Repeat("A=\xff\nB=[hidden]\nC='[hidden]'", 2)+
				strings.Repeat("A=\xff\nB=[hidden]\nC='"+removedKey+"'", 2))
		u.assertWritablePaths("--allow-write ~", "a", ".env ~/.bash_history ~/.codex/auth.json")

		u.runShell("cd project; git add a .env").assertSuccess()
		u.runInSandbox("", "echo ran").assertFailure(exitFailure, ".env contains a key", "in the repository")
		u.writeFile("project/.env", "PORT=1\n")
		u.assertWritablePaths("", ".env", "")
		u.runInSandbox("--hide a", "echo ran").assertFailure(exitFailure, "git tracks it")
	})
}

func TestSandboxRedactsProxyCredentials(t *testing.T) {
	u := newProjectUser(t)
	u.env["ALL_PROXY"] = "http://worker:proxy-password-0123456789@127.0.0.1:1"
	u.writeFile(".bashrc", "export ALL_PROXY="+u.env["ALL_PROXY"]+"\n")
	assertEqual(t, ".bashrc in the sandbox", u.runInSandbox("--allow-host a.invalid",
		"cat ~/.bashrc").assertSuccess().stdout, "export ALL_PROXY=http://[hidden]\n")
}

func TestRunDirectoriesAreReadOnlyInSandbox(t *testing.T) {
	u := newProjectUser(t)
	u.writeScript("bin/codex", "")
	u.env["PATH"] = u.resolvePath("bin:") + u.env["PATH"]
	otherRunDirectory := u.spawn("run", "sh", "-c", "echo $PKS_RUN_FOLDER; exec cat").readLine()
	assertContains(t, otherRunDirectory, "pks-run-")
	for _, options := range []string{"", "--allow-write /", "--allow-write ~/.cache"} {
		u.assertWritablePaths(options, "a",
			otherRunDirectory+"/run.json $PKS_RUN_FOLDER/run.json $PKS_RUN_FOLDER/bin/new")
		u.runInSandbox(options, "test -s $PKS_RUN_FOLDER/run.json && codex").assertSuccess()
	}
}

func TestSandboxBlocksTerminalInputInjection(t *testing.T) {
	u := newProjectUser(t)
	u.writeFile("project/type.py", `import ctypes, os, termios
libc = ctypes.CDLL(None, use_errno=True)
for request in termios.TIOCSTI, termios.TIOCSTI | 1 << 32:
    print("typing:", libc.ioctl(0, ctypes.c_ulong(request), b"#"), os.strerror(ctypes.get_errno()))
print("new pty:", os.isatty(os.openpty()[1]))`)
	const deniedMessage = "typing: -1 Operation not permitted"
	u.startTerminal("cd project; pks run --sandbox python3 type.py").
		expectOutput(deniedMessage, deniedMessage, "new pty: True")
}

func TestDevelopmentToolsWorkInSandbox(t *testing.T) {
	u := newProjectUser(t)
	const goMod = "module example.org/word\n"
	moduleProxy := u.startFakeServer(newJSONHandler(404, "")).
		handlePath("/example.org/word/@v/v1.0.0.mod", newJSONHandler(200, goMod))
	moduleProxy.handlePath("/example.org/word/@v/v1.0.0.zip", func(w http.ResponseWriter, _ *http.Request) {
		archive := zip.NewWriter(w)
		defer archive.Close()
		for name, text := range map[string]string{"go.mod": goMod, "word.go": "package word\nconst Word = `built`\n"} {
			file, _ := archive.Create("example.org/word@v1.0.0/" + name)
			fmt.Fprint(file, text)
		}
	})
	u.env["GOPROXY"], u.env["GOSUMDB"], u.env["GOFLAGS"] = moduleProxy.URL, "off", "-mod=mod"
	u.writeFile("project/go.mod", "module app\ngo 1.21\nrequire example.org/word v1.0.0\n")
	// The test builds a library, because an executable requires the Go runtime, which is slow to compile with an empty
	// cache.
	u.writeFile("project/app.go", "package app\nimport \"example.org/word\"\nconst Text = word.Word\n")
	result := u.runInSandbox("",
		`set -e; go build .; python3 -m venv --without-pip .venv
		.venv/bin/python -c 'import multiprocessing as m; m.Lock()'
		git checkout -qb work; git add -A; git commit -qm work; git gc -q
		git log -1 --format=%s; ls ~/go/pkg/mod/example.org`).assertSuccess()
	assertEqual(t, "stdout", result.stdout, "work\nword@v1.0.0\n")
	assertNotContains(t, result.stderr, "from-sandbox")
	assertEqual(t, "module cache outside the sandbox", u.runShell("ls go/pkg").stdout, "")
}
