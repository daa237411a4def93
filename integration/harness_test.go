//go:build linux

package integration

// These tests run the pks binary in a temporary home directory, against servers that they start on loopback.

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"reflect"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// testTimeout is the timeout of every wait. It expires only in a failing test.
const testTimeout = 90 * time.Second

var buildDirectory string

// getPksBinary builds pks once and returns the path of the binary. The build enables the race detector if the test
// binary enables it. If PKS_TEST_BINARY is set, getPksBinary returns a copy of that binary instead.
var getPksBinary = sync.OnceValue(func() string {
	// go test reuses a cached result unless a file that the test process opened has changed, so this loop opens every
	// source file.
	for _, pattern := range []string{"../*.go", "../go.*", "../examples/*"} {
		sourcePaths, _ := filepath.Glob(pattern)
		for _, sourcePath := range sourcePaths {
			if file, err := os.Open(sourcePath); err == nil {
				file.Close()
			}
		}
	}
	path := filepath.Join(buildDirectory, "pks")
	if overridePath := os.Getenv("PKS_TEST_BINARY"); overridePath != "" {
		// Scripts look up "pks" on PATH, so the binary is copied to that file name.
		if output, err := exec.Command("cp", overridePath, path).CombinedOutput(); err != nil {
			panic(fmt.Sprintf("PKS_TEST_BINARY: %v\n%s", err, output))
		}
		return path
	}
	return buildPks(path, isRaceDetectorEnabled())
})

func isRaceDetectorEnabled() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// getUninstrumentedBinary returns the path of a build without the race detector. Tests assign the path to spawnBinary
// to measure memory or to send many megabytes, which the detector slows down by an order of magnitude.
var getUninstrumentedBinary = sync.OnceValue(func() string {
	if !isRaceDetectorEnabled() || os.Getenv("PKS_TEST_BINARY") != "" {
		return getPksBinary()
	}
	return buildPks(filepath.Join(buildDirectory, "uninstrumented", "pks"), false)
})

// buildPks copies a build of pks to path. It uses go run, which unlike go build caches the linked executable. The e2e
// module and the README use the same flags, because a build with different flags recompiles the package.
func buildPks(path string, withRaceDetector bool) string {
	args := []string{"run", "-C", "..", "-exec=install -D"}
	if withRaceDetector {
		args = append(args, "-race", "-ldflags=-linkmode=external -extldflags=integration/testdata/huge_pages.c")
	}
	cmd := exec.Command("go", append(args, ".", path)...)
	if output, err := cmd.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("go run: %v\n%s", err, output))
	}
	return path
}

func TestMain(m *testing.M) {
	// Most tests wait for a process or a timer, so the default parallelism of one test per core is too low.
	os.Args = slices.Insert(os.Args, 1, "-test.parallel=8")
	// Under nohup or in a shell's background job, pks would inherit these signals as ignored. A handled signal is
	// reset to its default action in a child.
	for _, ignorable := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(ignorable) {
			signal.Notify(make(chan os.Signal, 1), ignorable)
		}
	}
	var err error
	if buildDirectory, err = os.MkdirTemp("", "pks-test"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(buildDirectory)
	os.Chmod(buildDirectory, 0o755) // Some tests run pks as another user.
	m.Run()
}

// A testEnvironment is the isolated home directory and environment variables with which one test runs pks.
type testEnvironment struct {
	*testing.T
	dir         string
	env         map[string]string
	spawnBinary string // If spawnBinary is set, spawn starts it instead of the default build.
}

// newTestEnvironment creates a testEnvironment and marks t as parallel. A test that calls newTestEnvironment only in
// subtests must also call t.Parallel, or its subtests block all other tests.
func newTestEnvironment(t *testing.T) *testEnvironment {
	t.Parallel()
	s := &testEnvironment{T: t, dir: t.TempDir()}
	raceLogPrefix := filepath.Join(buildDirectory, "race-"+rand.Text())
	rejectingServerURL := s.startFakeServer(newJSONHandler(http.StatusForbidden, "")).URL
	s.env = map[string]string{
		"PATH": filepath.Dir(getPksBinary()) + ":" + os.Getenv("PATH"), "HOME": s.dir,
		"PKS_HOME": s.resolvePath(storeDirectory),
		"LANG":     "C.UTF-8", "TERM": "dumb", "GORACE": "atexit_sleep_ms=0 log_path=" + raceLogPrefix,
		// A loopback server rejects every request for a vendor or a metadata service.
		"HTTPS_PROXY": rejectingServerURL, "AZURE_POD_IDENTITY_AUTHORITY_HOST": rejectingServerURL,
	}
	t.Cleanup(func() {
		reports, _ := filepath.Glob(raceLogPrefix + "*")
		for _, report := range reports {
			text, _ := os.ReadFile(report)
			t.Errorf("pks has a data race:\n%s", text)
		}
	})
	return s
}

// runSubtest runs test as a sequential subtest that shares the directory and the variables of s.
func (s *testEnvironment) runSubtest(name string, test func(t *testing.T, s *testEnvironment)) {
	s.Run(name, func(t *testing.T) {
		shared := *s
		shared.T = t
		test(t, &shared)
	})
}

func (s *testEnvironment) resolvePath(name string) string { return filepath.Join(s.dir, name) }

func (s *testEnvironment) writeFile(name, text string) string {
	s.Helper()
	requireNoError(s.T, os.MkdirAll(filepath.Dir(s.resolvePath(name)), 0o755))
	// Executing a file fails with ETXTBSY if another test forks while the file is open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	requireNoError(s.T, os.WriteFile(s.resolvePath(name), []byte(text), 0o755))
	return s.resolvePath(name)
}

// readFile returns the contents of the named file, or "" if it does not exist.
func (s *testEnvironment) readFile(name string) string {
	text, _ := os.ReadFile(s.resolvePath(name))
	return string(text)
}

func (s *testEnvironment) writeScript(name, body string) string {
	return s.writeFile(name, "#!/bin/sh\n"+body+"\n")
}

// reporterScript prints its arguments and environment as one base64 line, then blocks until stdin is closed.
const reporterScript = `{ printf '%s\0' "$#" "$@"; cat /proc/$$/environ; } | base64 -w0; echo; exec cat >/dev/null`

// writeReporter writes a program that runs reporterScript and does not support discovery.
func (s *testEnvironment) writeReporter(name string) string {
	return s.writeScript(name, reporterScript)
}

// writeTool writes a companion tool that prints its manifest during discovery and otherwise runs body.
func (s *testEnvironment) writeTool(body string, capabilities ...capability) string {
	s.writeFile("tool.json", string(encodeJSON(manifest{"v1", capabilities})))
	return s.writeScript("tool", `[ -n "$PKS_DISCOVERY" ] && exec cat "$0.json"`+"\n"+body)
}

// writeBoundTool writes a companion tool that runs reporterScript and has one required capability for kind.
func (s *testEnvironment) writeBoundTool(kind string, env map[string]string, roles ...string) string {
	return s.writeTool(reporterScript, newRequiredCapability(newProviderOption(kind, env, roles...)))
}

func newRequiredCapability(providers ...providerOption) capability {
	return capability{ID: "chat", Required: true, Providers: providers}
}

func newProviderOption(kind string, env map[string]string, roles ...string) providerOption {
	o := providerOption{Kind: kind, Env: env}
	for _, role := range roles {
		o.Models = append(o.Models, modelRole{Role: role})
	}
	return o
}

var gatewayVariables = map[string]string{"URL": "{gateway:endpoint}", "TOKEN": "{gateway:token}"}

// newCommand returns a command that runs program in the test environment, in a new session without a terminal.
func (s *testEnvironment) newCommand(program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	s.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.SysProcAttr, cmd.WaitDelay = s.dir, &syscall.SysProcAttr{Setsid: true}, time.Second
	for _, name := range slices.Sorted(maps.Keys(s.env)) {
		cmd.Env = append(cmd.Env, name+"="+s.env[name])
	}
	return cmd
}

type commandResult struct {
	*testing.T
	exitCode       int // exitCode is the negated signal number if a signal terminated the process.
	stdout, stderr string
}

func getExitCode(cmd *exec.Cmd) int {
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return -int(status.Signal())
	}
	return cmd.ProcessState.ExitCode()
}

func (s *testEnvironment) runCommand(cmd *exec.Cmd, stdin string) commandResult {
	s.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	requireNoError(s.T, cmd.Start())
	cmd.Wait()
	assertNoPanic(s.T, stderr.String())
	return commandResult{s.T, getExitCode(cmd), stdout.String(), stderr.String()}
}

func (s *testEnvironment) runPks(args ...string) commandResult { return s.runPksWithInput("", args...) }

func (s *testEnvironment) runPksWithInput(stdin string, args ...string) commandResult {
	s.Helper()
	return s.runCommand(s.newCommand(getPksBinary(), args...), stdin)
}

func (s *testEnvironment) runShell(commandLine string) commandResult {
	return s.runCommand(s.newCommand("sh", "-c", commandLine), "")
}

// assertSuccess asserts that the exit code is 0 and that stderr contains each of substrings.
func (r commandResult) assertSuccess(substrings ...string) commandResult {
	r.Helper()
	if r.exitCode != 0 {
		r.Fatalf("exit code %d, expected 0; stderr:\n%s", r.exitCode, r.stderr)
	}
	assertContains(r.T, r.stderr, substrings...)
	return r
}

// assertFailure asserts that the process exited with exitCode, that stdout is empty and that stderr contains each of
// substrings.
func (r commandResult) assertFailure(exitCode int, substrings ...string) commandResult {
	r.Helper()
	if r.exitCode != exitCode || r.stdout != "" {
		r.Fatalf("exit code %d, expected %d; stdout %q; stderr:\n%s", r.exitCode, exitCode, r.stdout, r.stderr)
	}
	assertContains(r.T, r.stderr, substrings...)
	return r
}

// A childReport contains the arguments and environment that reporterScript printed.
type childReport struct {
	args []string
	env  map[string]string
}

func (r commandResult) parseChildReport() childReport {
	r.Helper()
	return parseReport(r.T, r.assertSuccess().stdout)
}

func parseReport(t *testing.T, line string) childReport {
	t.Helper()
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(line))
	requireNoError(t, err)
	fields := strings.Split(strings.TrimSuffix(string(decoded), "\x00"), "\x00")
	argCount, err := strconv.Atoi(fields[0])
	requireNoError(t, err)
	child := childReport{args: fields[1 : 1+argCount], env: map[string]string{}}
	for _, entry := range fields[1+argCount:] {
		name, value, _ := strings.Cut(entry, "=")
		child.env[name] = value
	}
	return child
}

func assertContains(t testing.TB, actual string, substrings ...string) {
	t.Helper()
	for _, text := range substrings {
		if !strings.Contains(actual, text) {
			t.Errorf("expected substring %q in:\n%.3000s", text, actual)
		}
	}
}

func assertNotContains(t testing.TB, actual string, substrings ...string) {
	t.Helper()
	for _, text := range substrings {
		if strings.Contains(actual, text) {
			t.Errorf("unexpected substring %q in:\n%.3000s", text, actual)
		}
	}
}

func encodeJSON[T any](value T) []byte {
	encoded, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return encoded
}

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(chunk []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(chunk)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}

func isProcessRunning(pid string) bool {
	stat, err := os.ReadFile("/proc/" + strings.TrimSpace(pid) + "/stat")
	return err == nil && !bytes.Contains(stat, []byte(") Z "))
}

// isProcessIdle reports whether the process has no pending signal and no runnable thread.
func isProcessIdle(pid int) bool {
	statusPaths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	return !slices.ContainsFunc(statusPaths, func(path string) bool {
		status, _ := os.ReadFile(path)
		return bytes.Contains(status, []byte("State:\tR")) ||
			!bytes.Contains(status, []byte("ShdPnd:\t0000000000000000"))
	})
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T any](t testing.TB, description string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s:\n  actual %#v\nexpected %#v", description, actual, expected)
	}
}

func decodeJSON[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("cannot decode JSON: %v; input: %.500q", err, text)
	}
	return value
}

func readTextFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	requireNoError(t, err)
	return string(text)
}

func (s *testEnvironment) waitForEvent(event <-chan struct{}) {
	s.Helper()
	select {
	case <-event:
	case <-time.After(testTimeout):
		s.Fatal("timed out waiting for the event channel")
	}
}

// assertNoPanic fails the test if stderr contains the report of a panic in a request handler.
func assertNoPanic(t *testing.T, stderr string) {
	t.Helper()
	if _, report, found := strings.Cut(stderr, "request handler panic"); found {
		t.Errorf("pks reported a request handler panic%s", report)
	}
}
