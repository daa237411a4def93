package windows

// This file tests discovery, executable lookup, exit codes and process termination on Windows.

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

const providerKey = "sk-the-real-key-0123456789"

// startProvider starts a fake provider that accepts only providerKey, and returns its URL.
func (s *testEnvironment) startProvider() string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if cmp.Or(r.Header.Get("X-Api-Key"), r.Header.Get("X-Goog-Api-Key"),
			strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) != providerKey {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		fmt.Fprint(w, `{"data": [{"id": "from-the-provider"}]}`)
	}))
	s.Cleanup(server.Close)
	return server.URL
}

func TestEchoRequiresRunToken(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(stepsVariable + "=chat:TOOL_TOKEN chat:TOOL_MODEL")
	s.assertContains(s.startPks("exec", "--echo", testBinaryPath).assertExit(0, "echo"), "200 OK", "good morning",
		"401 Unauthorized")
}

func TestProxyAuthorizesAndSecretsAreRemovedCaseInsensitively(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv("openai_base_url="+s.startProvider(), "OpenAI_Api_Key="+providerKey, "Copy="+providerKey,
		"gemini_api_key=short", "tool_model=stale")
	s.setenv(stepsVariable + "=report chat:TOOL_TOKEN")
	output := s.startPks("exec", testBinaryPath).assertExit(0)
	s.assertContains(output, `"id": "from-the-provider"`, "TOOL_MODEL=from-the-provider")
	s.assertNotContains(output, providerKey, "=short", "=stale", "PKS_DISCOVERY")

	s.assertContains(s.startPks("exec", "--keep-env", "GEMINI_API_KEY", testBinaryPath).assertExit(0),
		"gemini_api_key=short")

	s.setenv(stepsVariable + "=report")
	output = strings.ToUpper(s.startPks("run", testBinaryPath).assertExit(0))
	s.assertNotContains(output, strings.ToUpper(providerKey))
	for _, name := range []string{"OPENAI_API_KEY=", "OPENAI_BASE_URL="} {
		if count := strings.Count(output, name); count != 1 {
			t.Errorf("%s is set %d times, expected once", name, count)
		}
	}
}

func TestChildReadsStdin(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(stepsVariable+"=copy-input", discoveryStepsVariable+"=copy-input manifest")
	const input = "{one\r\ntwo\x1a\n"
	if actual := s.newPksProcess("exec", "--echo", testBinaryPath).setStdin(input).start().
		assertExit(0); actual != input {
		t.Errorf("stdout is %q, expected %q", actual, input)
	}
}

func TestChildExitCodeIsPropagated(t *testing.T) {
	s := newTestEnvironment(t)
	for _, exitCode := range []int{0, 7, 3010, 0xC0000005} {
		s.setenv(fmt.Sprint(stepsVariable, "=exit:", exitCode))
		s.startPks("exec", "--echo", testBinaryPath).assertExit(exitCode)
	}
}

func TestStartFailureExitsWith127(t *testing.T) {
	s := newTestEnvironment(t)
	s.startPks("run", "--echo", "no-such-program").assertExit(127, "not found on PATH")
	s.startPks("run", "--echo", s.writeFile("text.exe", "no program")).
		assertExit(127, "not an executable for this platform")
	s.startPks("run", "--echo", s.writeFile("script.py", "#!/usr/bin/env python\n")).
		assertExit(127, "specify its interpreter")
}

func TestExecutableIsResolvedWithoutExtension(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript(`bin\on-path.cmd`, "@echo on the path")
	s.writeScript("local.bat", "@echo in the working directory")
	s.setenv("PATH=" + s.resolvePath("bin"))
	s.assertContains(s.startPks("run", "--echo", "on-path").assertExit(0), "on the path")
	s.assertContains(s.startPks("exec", "--manifest", s.writeFile("empty.json", `{"manifestVersion":"v1"}`), "local").
		assertExit(0), "in the working directory")
	s.startPks("run", "--echo", "local").assertExit(127, "not found on PATH")
}

func TestPathPrecedesWorkingDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript(`bin\tool.cmd`, "@echo on the path")
	s.writeScript("tool.cmd", "@echo in the working directory")
	s.setenv("PATH=" + s.resolvePath("bin"))
	s.assertContains(s.startPks("run", "--echo", "tool").assertExit(0), "on the path")
}

func TestDiscoveryErrorIncludesToolStderr(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(discoveryStepsVariable + "=print-error:broken exit:3")
	s.startPks("exec", "--echo", testBinaryPath).assertExit(1, "discovery failed", "code 3", "  broken\n")
}

func TestDiscoveryInheritsNoSecrets(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv("Anthropic_Api_Key=" + providerKey)
	s.startPks("exec", "--echo", s.writeScript("tool.cmd", "@echo key=[%ANTHROPIC_API_KEY%] 1>&2")).
		assertExit(1, "key=[]")
}

func TestDiscoveryTimeoutKillsProcessTree(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(discoveryStepsVariable + "=spawn-orphan write-pid:child sleep")
	pks := s.startPks("exec", "--echo", testBinaryPath)
	child, grandchild := s.watchProcess("child"), s.watchProcess("grandchild")
	pks.assertExit(1, "discovery failed", "timed out")
	child.assertTerminated()
	grandchild.assertTerminated()
}

func TestDiscoveryEndsWhileDescendantHasStdoutOpen(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(discoveryStepsVariable + "=spawn-on-stdout manifest")
	s.assertContains(s.startPks("exec", "--echo", testBinaryPath).assertExit(0), "TOOL_MODEL=echo")
	s.watchProcess("grandchild").assertRunning()
}

func TestProcessTreeTerminatesWhenPksIsKilled(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(stepsVariable + "=spawn-orphan write-pid:child sleep")
	pks := s.startPks("exec", "--echo", testBinaryPath)
	child, grandchild := s.watchProcess("child"), s.watchProcess("grandchild")
	s.requireNoError(pks.cmd.Process.Kill())
	child.assertTerminated()
	grandchild.assertTerminated()
}

func TestNormalExitDoesNotKillDescendants(t *testing.T) {
	s := newTestEnvironment(t)
	s.setenv(stepsVariable + "=spawn exit:5")
	s.startPks("exec", "--echo", testBinaryPath).assertExit(5)
	s.watchProcess("grandchild").assertRunning()
}
