//go:build linux

package integration

// This file runs the commands and programs in the documentation verbatim.

import (
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// configureGoToolchain configures the environment to run the go command on this source tree with the existing build
// and module caches.
func (s *testEnvironment) configureGoToolchain() {
	settings, err := exec.Command("go", "env", "-json", "GOCACHE", "GOMODCACHE", "GOFLAGS").Output()
	requireNoError(s.T, err)
	maps.Copy(s.env, decodeJSON[map[string]string](s.T, string(settings)))
	// Go telemetry would write to the home directory after the test has removed it.
	s.writeFile(".config/go/telemetry/mode", "off")
	delete(s.env, "HTTPS_PROXY")
	s.env["GOPROXY"] = "off"
	s.env["CHECKOUT"], err = filepath.Abs("..")
	requireNoError(s.T, err)
}

// TestDocumentedTranscriptsMatchOutput runs every console block. The blocks of one page share a store.
func TestDocumentedTranscriptsMatchOutput(t *testing.T) {
	t.Parallel()
	paths, err := fs.Glob(os.DirFS(".."), "docs/*.md")
	requireNoError(t, err)
	for _, path := range append(paths, "README.md") {
		transcripts := strings.Join(extractCodeBlocks(readTextFile(t, "../"+path), "console"), "")
		if transcripts == "" {
			continue
		}
		t.Run(path, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.configureGoToolchain()
			for _, step := range strings.Split("\n"+transcripts, "\n$ ")[1:] {
				commandLine, expected, _ := strings.Cut(step, "\n")
				actual := s.runShell(`cd "$CHECKOUT" && exec 2>&1 && ` + commandLine).assertSuccess().stdout
				assertEqual(t, commandLine, strings.TrimSpace(actual), strings.TrimSpace(expected))
			}
		})
	}
}

func extractCodeBlocks(page, language string) (blocks []string) {
	for _, block := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, block[1])
	}
	return blocks
}

func TestDocumentedPythonExampleRuns(t *testing.T) {
	s := newTestEnvironment(t)
	program := s.writeFile("ask.py", extractCodeBlocks(readTextFile(t, "../docs/scripts.md"), "python")[0])
	assertContains(t, s.runPks("run", "--echo", "python3", program, "echo").assertSuccess().stdout, "Hello")
}

func TestReadmeInstallCommandSucceeds(t *testing.T) {
	s := newTestEnvironment(t)
	s.configureGoToolchain()
	// The test creates a new Git repository, because a source archive is not a repository and a checkout may have
	// uncommitted changes. -trimpath and the fixed commit date make the build cache key independent of the test run.
	s.env["GOFLAGS"] += " -trimpath"
	s.env["GIT_AUTHOR_DATE"], s.env["GIT_COMMITTER_DATE"] = "2027-01-01T00:00:00Z", "2027-01-01T00:00:00Z"
	s.runShell(`mkdir origin && cd origin && cp "$CHECKOUT"/*.go "$CHECKOUT"/*.csv "$CHECKOUT"/go.* . &&
		{ test ! -d "$CHECKOUT/vendor" || cp -r "$CHECKOUT/vendor" .; } &&
		git init -q && git add . &&
		git -c user.name=test -c user.email=test@example.com commit -qm sources`).assertSuccess()
	installCommand := regexp.MustCompile("`(git clone .*?)`").FindStringSubmatch(readTextFile(t, "../README.md"))[1]
	// A build with an empty cache may exceed testTimeout.
	cmd := exec.CommandContext(t.Context(), "sh", "-c",
		strings.Replace(installCommand, "URL", "file://"+s.resolvePath("origin"), 1))
	cmd.Dir, cmd.Env = s.dir, s.newCommand("sh").Env
	s.runCommand(cmd, "").assertSuccess()
	assertContains(t, s.runShell("go/bin/pks version").assertSuccess().stdout, "pks ")
}

func TestDocumentedToolExampleRuns(t *testing.T) {
	s := newTestEnvironment(t)
	script := extractCodeBlocks(readTextFile(t, "../docs/tools.md"), "sh")[1]
	assertContains(t, s.runShell(script).assertSuccess().stdout, `"id":"echo"`, `"content":"Hello"`)
}
