//go:build linux

package integration

// This file tests that the sandbox protects a project's settings and repositories without breaking git commands.

import (
	"os"
	"strings"
	"testing"
)

// A sandboxScenario runs shell scripts in ~/project. The scripts can synchronize with "notify EVENT" and "await EVENT".
type sandboxScenario struct {
	name    string
	options string

	setUpScript          string // setUpScript runs on the host before the sandbox starts.
	sandboxScript        string
	concurrentHostScript string // concurrentHostScript runs on the host while the sandbox runs.
	verifyScript         string // verifyScript runs on the host afterwards, and can call "sandboxed SCRIPT".

	expectedOutput   string // expectedOutput is the stdout of sandboxScript, followed by that of verifyScript.
	expectedWarnings []string
}

const scenarioFunctions = `notify() { touch "$TMPDIR/$1"; }
await() { n=0; until test -e "$TMPDIR/$1"; do test $((n+=1)) -lt 1000 || exit 9; sleep 0.02; done; }
retry() { n=0; until eval "$1" 2>/dev/null; do test $((n+=1)) -lt 500 || exit 9; sleep 0.02; done; }
sandboxed() { pks run -q --sandbox sh -c "$FUNCTIONS$1"; }
`

// runScenarios runs each scenario as an unprivileged user, after commonSetUpScript.
func runScenarios(t *testing.T, commonSetUpScript string, scenarios []sandboxScenario) {
	t.Parallel()
	for _, scenario := range scenarios {
		t.Run(scenario.name, func(t *testing.T) {
			u := newTestUser(t, getUnprivilegedUID()).setUpProject()
			u.env["TMPDIR"], u.env["FUNCTIONS"] = u.resolvePath("tmp"), scenarioFunctions
			u.env["SCRIPT"], u.env["UPSTREAM_URL"] = scenarioFunctions+"set -e\n"+scenario.sandboxScript, u.upstream.URL
			const prefix = scenarioFunctions + "cd project\n"
			u.runShell("set -e; mkdir tmp\n" + prefix + commonSetUpScript + "\n" + scenario.setUpScript).assertSuccess()
			run := u.runShell(prefix + "(:\n" + scenario.concurrentHostScript + "\n) >&2 &\npks run -q --sandbox " +
				scenario.options + ` sh -c "$SCRIPT"; status=$?; wait; exit $status`)
			run.assertSuccess(scenario.expectedWarnings...)
			if scenario.expectedWarnings == nil {
				assertNotContains(t, run.stderr, "pks: warning")
			}
			verification := u.runShell(prefix + scenario.verifyScript)
			assertEqual(t, "output; stderr: "+verification.stderr, run.stdout+verification.stdout,
				scenario.expectedOutput)
		})
	}
}

// In this repository, main and topic have changed different lines of .claude/settings.json, and topic adds .mcp.json.
const divergedBranches = `mkdir .claude; seq 9 >.claude/settings.json; git add -A; git commit -qm base
git branch -M main; git switch -qc topic; sed -i s/1/topic/ .claude/settings.json; echo {} >.mcp.json
git add -A; git commit -qm topic; git switch -q main; sed -i s/9/main/ .claude/settings.json; git commit -qam main`

func TestGitChangesProtectedFilesInSandbox(t *testing.T) {
	const showState = "git status --porcelain; grep -h '[a-z]' .claude/settings.json; ls .mcp.json"
	runScenarios(t, divergedBranches, []sandboxScenario{
		{
			name: "switch", sandboxScript: "git switch -q topic", verifyScript: showState,
			expectedOutput: "topic\n.mcp.json\n",
		},
		{
			name: "switch that deletes a file", setUpScript: "git switch -q topic", sandboxScript: "git switch -q main",
			verifyScript: showState, expectedOutput: "main\n",
		},
		{
			name: "merge", sandboxScript: "git merge --no-edit topic >&2",
			verifyScript: showState, expectedOutput: "topic\nmain\n.mcp.json\n",
		},
		{
			name:          "rebase of two commits",
			setUpScript:   "git switch -q topic; sed -i s/4/more/ .claude/settings.json; git commit -qam more",
			sandboxScript: "git rebase -q main", verifyScript: showState,
			expectedOutput: "topic\nmore\nmain\n.mcp.json\n",
		},
		{
			name: "stash applied to another branch", setUpScript: "sed -i s/5/draft/ .claude/settings.json",
			sandboxScript: "git stash -q; git switch -q topic; git stash pop >&2",
			verifyScript:  showState, expectedOutput: " M .claude/settings.json\ntopic\ndraft\n.mcp.json\n",
		},
		{
			name: "stash of an added file", setUpScript: "echo draft >.envrc; git add .envrc",
			sandboxScript: "git stash -q",
			verifyScript:  "git status --porcelain; git stash pop -q; cat .envrc", expectedOutput: "draft\n",
		},
		{
			name: "CRLF checkout", setUpScript: "git config core.autocrlf true", sandboxScript: "git switch -q topic",
			verifyScript: showState, expectedOutput: "topic\r\n.mcp.json\n",
		},
		{
			name: "index version 4", setUpScript: "git update-index --index-version 4",
			sandboxScript: "git switch -q topic",
			verifyScript:  showState, expectedOutput: "topic\n.mcp.json\n",
		},
		{
			name: "index with many entries", sandboxScript: "git switch -q topic",
			setUpScript:  "for i in $(seq 20); do touch .a$i .claude-$i z$i; done; git add -A",
			verifyScript: "head -1 .claude/settings.json", expectedOutput: "topic\n",
		},
		{
			name: "split index", setUpScript: "git update-index --split-index", sandboxScript: "git switch -q topic",
			verifyScript: showState, expectedOutput: "topic\n.mcp.json\n",
		},
		{
			name: "work tree", sandboxScript: "git worktree add -q .claude/worktrees/task topic",
			verifyScript: "cd .claude/worktrees/task; " + showState, expectedOutput: "topic\n.mcp.json\n",
		},
		{
			name: "committed link",
			setUpScript: `git switch -qc linked; mkdir skills; echo a >skills/a; ln -s ../skills .claude/skills
				git add -A; git commit -qm link; git switch -q main`,
			sandboxScript: "git switch -q linked", verifyScript: "git status --porcelain; cat .claude/skills/a",
			expectedOutput: "a\n",
		},
		{
			name: "tracked hooks",
			setUpScript: `mkdir .husky; echo old >.husky/a; touch .husky/b; git add -A; git commit -qm hooks
				git switch -qc new; echo new >.husky/a; git rm -q .husky/b; git commit -qam new; git switch -q main
				git config core.hooksPath .husky/_`,
			sandboxScript:        "git switch -q new; git status --porcelain; notify switched; await read",
			concurrentHostScript: "await switched; cp .husky/a ~/observed; notify read",
			verifyScript:         "git status --porcelain; cat ~/observed .husky/a", expectedOutput: "old\nnew\n",
		},
		{
			name: "remote branch", setUpScript: "git clone -q --bare . ~/tmp/remote; git branch -qD topic\n" +
				"git remote add origin ~/tmp/remote; git fetch -q",
			sandboxScript: "git switch -q topic; git commit -q --allow-empty -m pushed; git push -q",
			verifyScript:  "git -C ~/tmp/remote log -1 --format=%s topic", expectedOutput: "pushed\n",
		},
	})
}

func TestSandboxQuarantinesOtherChanges(t *testing.T) {
	const listQuarantined = "; find . -name '*.from-sandbox*' | LC_ALL=C sort"
	runScenarios(t, divergedBranches, []sandboxScenario{
		{
			name: "committed edit", sandboxScript: "echo edit >.claude/settings.json; git commit -qam edit",
			verifyScript: "tail -qn1 .claude/settings.json*", expectedOutput: "main\nedit\n",
			expectedWarnings: []string{"to accept it: mv /"},
		},
		{
			name: "merge with an additional edit",
			sandboxScript: "git merge --no-edit topic >&2; echo edit >>.claude/settings.json; git commit -qa " +
				"--amend -m merge",
			verifyScript:     "head -1 .claude/settings.json" + listQuarantined,
			expectedOutput:   "1\n./.claude/settings.json.from-sandbox\n",
			expectedWarnings: []string{"settings.json"},
		},
		{
			name: "deletion", sandboxScript: "rm -r .claude", verifyScript: "git status --porcelain",
			expectedWarnings: []string{"it was restored"},
		},
		{
			name: "deletion of an added file", setUpScript: "echo draft >.envrc; git add .envrc",
			sandboxScript: "echo other >.envrc; git add .envrc; git stash -q",
			verifyScript:  "cat .envrc", expectedOutput: "draft\n", expectedWarnings: []string{"it was restored"},
		},
		{
			name: "file replaced by a directory", setUpScript: "echo old >.envrc; git add .envrc",
			verifyScript: `sandboxed 'rm .envrc; mkdir .envrc; echo new >.envrc/a' 2>&1 | grep -c warning
				cat .envrc .envrc.from-sandbox/a`,
			expectedOutput: "1\nold\nnew\n",
		},
		{
			name: "symlink whose target equals committed content", sandboxScript: "echo code >{}; ln -s {} .mcp.json",
			verifyScript: "ls .mcp*; cat .mcp*", expectedOutput: ".mcp.json.from-sandbox\n{}",
			expectedWarnings: []string{"ln -sfn"},
		},
		{
			name:          "subdirectory",
			sandboxScript: "mkdir -p a/b node_modules/c; echo x | tee a/b/.envrc node_modules/c/.envrc; chmod 111 a",
			verifyScript:  ":" + listQuarantined, expectedOutput: "x\n./a/b/.envrc.from-sandbox\n",
			expectedWarnings: []string{".envrc"},
		},
		{
			name: "repository without commits", setUpScript: "rm -rf .git .claude; git init -q",
			sandboxScript: "echo x >.envrc; git add -A; git commit -qm first",
			verifyScript:  ":" + listQuarantined, expectedOutput: "./.envrc.from-sandbox\n",
			expectedWarnings: []string{".envrc"},
		},
		{
			name:          "tracked hook",
			setUpScript:   "mkdir hooks; echo old >hooks/a; git add -A; git config core.hooksPath hooks",
			sandboxScript: "echo new >hooks/a", verifyScript: "cat hooks/*", expectedOutput: "old\nnew\n",
			expectedWarnings: []string{"hooks/a"},
		},
		{
			name:           "large file and directory among tracked hooks",
			setUpScript:    "mkdir hooks; echo old >hooks/a; git add -A; git config core.hooksPath hooks",
			sandboxScript:  "head -c 9000000 /dev/zero >hooks/large; rm hooks/a; mkdir hooks/a; echo new >hooks/a/b",
			verifyScript:   "wc -c <hooks/large.from-sandbox; cat hooks/a hooks/a.from-sandbox/b",
			expectedOutput: "9000000\nold\nnew\n", expectedWarnings: []string{"hooks/large"},
		},
		{
			name:          "one of many sibling directories",
			setUpScript:   "for i in $(seq 30); do mkdir -p a/$i; done; sleep 0.2; sandboxed true",
			sandboxScript: "echo x >a/17/.envrc", verifyScript: ":" + listQuarantined,
			expectedOutput: "./a/17/.envrc.from-sandbox\n", expectedWarnings: []string{".envrc"},
		},
		{
			name: "hook in a new work tree", setUpScript: "git config core.hooksPath hooks",
			sandboxScript: "git worktree add -q task; mkdir task/hooks; touch task/hooks/a",
			verifyScript:  "ls task/hooks", expectedOutput: "a.from-sandbox\n", expectedWarnings: []string{"hooks/a"},
		},
		{
			name: "user's edit of a read-only file", setUpScript: "echo old >.envrc",
			sandboxScript:        "notify started; await edited",
			concurrentHostScript: "await started; echo new >.envrc.new; mv .envrc.new .envrc; notify edited",
			verifyScript:         "cat .envrc*", expectedOutput: "new\n",
		},
		{
			name:                 "overlapping sandboxes",
			sandboxScript:        "echo x >.envrc; notify written; await ended",
			concurrentHostScript: "await written; sandboxed true; ls .envrc* >~/observed; notify ended",
			verifyScript:         "cat ~/observed; ls .envrc*", expectedOutput: ".envrc\n.envrc.from-sandbox\n",
			expectedWarnings: []string{".envrc"},
		},
		{
			name: "killed run",
			verifyScript: `pks run -q --sandbox sh -c "$FUNCTIONS echo x >.envrc; notify written; sleep 300" &
				await written
				kill -KILL $!; wait; ls .envrc*; pks run -q true; ls .envrc*`,
			expectedOutput: ".envrc\n.envrc.from-sandbox\n",
		},
	})
}

func TestSandboxProtectsRepositories(t *testing.T) {
	runScenarios(t, "", []sandboxScenario{
		{
			name: "nested repository", setUpScript: "git init -q a/b/c/d",
			sandboxScript:  "cd a/b/c/d; git config a.b c || touch .git/hooks/a || echo read-only",
			expectedOutput: "read-only\n",
		},
		{
			name:                 "configuration replaced on the host",
			concurrentHostScript: "await started; git config a.b c; notify replaced",
			sandboxScript:        "notify started; await replaced; retry '! test -w .git/config'; git config a.b",
			expectedOutput:       "c\n",
		},
		{
			name: "clone", sandboxScript: "git clone -q . copy",
			verifyScript: "git -C copy rev-parse --abbrev-ref @{upstream} | cut -d/ -f1", expectedOutput: "origin\n",
		},
		{
			name: "new repository with programs",
			sandboxScript: `git init -q new; cd new; git remote add origin /srv/a; git config alias.a '!a'
				git config user.name 'A "B"'
				git config core.fsmonitor ./a; git config remote.origin.uploadpack a; touch .git/hooks/pre-commit`,
			verifyScript: "cd new; git config --local --list | grep -v '^core.[rblf][eaoi]'; ls .git/hooks | " +
				"grep -v sample",
			expectedOutput: "remote.origin.url=/srv/a\nremote.origin.fetch=+refs/heads/*:refs/remotes/origin/*\n" +
				"user.name=A \"B\"\npre-commit.from-sandbox\n",
			expectedWarnings: []string{"new/.git/config"},
		},
		{
			name:          "new repository below the scanned depth",
			sandboxScript: `git clone -q . a/b/c/d/e/f; git -C a/b/c/d/e/f config core.pager a; git add a 2>/dev/null`,
			verifyScript:  "git -C a/b/c/d/e/f config core.pager", expectedWarnings: []string{"f/.git/config"},
		},
		{
			name:          "existing repository below the scanned depth",
			setUpScript:   `git clone -q . a/b/c/d/e/f; git -C a/b/c/d/e/f config core.pager a; git add a 2>/dev/null`,
			sandboxScript: "touch file; git add file", verifyScript: "git -C a/b/c/d/e/f config core.pager",
			expectedOutput: "a\n",
		},
		{
			name:          "git directory outside the project",
			sandboxScript: "git init -q --separate-git-dir ~/tmp/elsewhere new",
			verifyScript:  "ls -A new", expectedOutput: ".git.from-sandbox\n", expectedWarnings: []string{"new/.git"},
		},
		{
			name: "redirection to another configuration", expectedWarnings: []string{"commondir"},
			sandboxScript: "echo /tmp >.git/commondir; retry '! test -e .git/commondir'",
		},
		{
			name: "signing with a hidden key",
			setUpScript: "mkdir ~/.ssh; touch ~/.ssh/id_a; printf '[commit]\ngpgsign\n[gpg]\nformat=ssh\n" +
				"[user]\nsigningkey=~/.ssh/id_a.pub\n' >>.git/config",
			expectedWarnings: []string{"ssh-add", "--allow-read "},
			verifyScript:     "pks run --allow-read ~/.ssh/id_a true 2>&1",
		},
	})
}

func TestSandboxPromptsForChangesOnTerminal(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ name, keys, expectedFiles string }{
		{name: "accepted", keys: "y\n", expectedFiles: ".envrc"},
		{name: "default", keys: "\n", expectedFiles: ".envrc.from-sandbox"},
		{name: "interrupted", keys: "\x03", expectedFiles: ".envrc.from-sandbox"},
	} {
		t.Run(test.name, func(t *testing.T) {
			u := newTestUser(t, os.Getuid()).setUpProject()
			// An interactive shell becomes the foreground process group, and cannot restore the previous group.
			u.startTerminal(
				`cd project; exec pks run --sandbox bash --norc -ic 'echo export A=1 >.envrc; /bin/true; exit'`).
				expectOutput("+ export A=1", "Accept this change?").sendKeys(test.keys).wait()
			assertEqual(t, "files", strings.TrimSpace(u.runShell("cd project; ls .envrc*").stdout), test.expectedFiles)
		})
	}
}
