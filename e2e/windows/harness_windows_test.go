package windows

// This file provides helpers that run pks.exe in a temporary directory and monitor its processes.

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// testTimeout is the timeout of every blocking operation. It expires only in a failing test.
const testTimeout = 90 * time.Second

// programsVariable is the variable that specifies a directory with prebuilt pks.exe and arguments.exe, for systems
// without a compiler.
const programsVariable = "PKS_TEST_PROGRAMS"

// testBinaryPath is the path of the test binary, which also serves as the companion tool.
var testBinaryPath, _ = os.Executable()

func TestMain(m *testing.M) {
	if os.Getenv(stepsVariable) != "" {
		runTool()
		return
	}
	if os.Getenv(programsVariable) == "" {
		directory, err := os.MkdirTemp("", "pks-test")
		panicOnError(err)
		defer removeTree(directory)
		os.Setenv(programsVariable, directory)
		runCompiler("go", "build", "-C", `..\..`, "-o", getProgramPath("pks.exe"), ".")
		if _, err := exec.LookPath("gcc"); err == nil {
			runCompiler("gcc", "-municode", "-o", getProgramPath("arguments.exe"), `testdata\arguments.c`)
		}
	}
	m.Run()
}

func getProgramPath(name string) string { return filepath.Join(os.Getenv(programsVariable), name) }

func runCompiler(compiler string, args ...string) {
	cmd := exec.Command(compiler, args...)
	cmd.Stderr = os.Stderr
	panicOnError(cmd.Run())
}

// panicOnError panics if err is not nil. Code that runs outside a test calls it instead of t.Fatal.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

// removeTree replaces os.RemoveAll and t.TempDir, which require a system call that Wine 8 does not implement.
func removeTree(path string) {
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		removeTree(filepath.Join(path, entry.Name()))
	}
	os.Remove(path)
}

// A testEnvironment is the isolated directory and environment variables with which one test runs pks.
type testEnvironment struct {
	*testing.T
	dir string
	env []string // A later entry overrides an earlier entry with the same name.
}

func newTestEnvironment(t *testing.T) *testEnvironment {
	dir, err := os.MkdirTemp("", "pks-test")
	panicOnError(err)
	t.Cleanup(func() { removeTree(dir) })
	s := &testEnvironment{T: t, dir: dir}
	for _, name := range []string{"SystemRoot", "ComSpec", "PATH", "PATHEXT"} {
		s.setenv(name + "=" + os.Getenv(name))
	}
	s.setenv("USERPROFILE="+s.dir, "APPDATA="+s.resolvePath("AppData"), stepsVariable+"=report",
		discoveryStepsVariable+"=manifest")
	return s
}

func (s *testEnvironment) setenv(entries ...string)       { s.env = append(s.env, entries...) }
func (s *testEnvironment) resolvePath(name string) string { return filepath.Join(s.dir, name) }

func (s *testEnvironment) requireNoError(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *testEnvironment) writeFile(name, text string) string {
	s.Helper()
	s.requireNoError(os.MkdirAll(filepath.Dir(s.resolvePath(name)), 0o755))
	s.requireNoError(os.WriteFile(s.resolvePath(name), []byte(text), 0o755))
	return s.resolvePath(name)
}

// writeScript writes a batch file with the CRLF line endings that cmd.exe requires.
func (s *testEnvironment) writeScript(name, text string) string {
	return s.writeFile(name, strings.ReplaceAll(text+"\n", "\n", "\r\n"))
}

func (s *testEnvironment) readFile(path string) string {
	s.Helper()
	text, err := os.ReadFile(path)
	s.requireNoError(err)
	return string(text)
}

func (s *testEnvironment) waitUntil(description string, condition func() bool) {
	s.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatalf("timed out waiting until %s", description)
		}
	}
}

// A pksProcess is one invocation of pks with its captured output.
type pksProcess struct {
	*testEnvironment
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
}

func (s *testEnvironment) newPksProcess(args ...string) *pksProcess {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	s.Cleanup(cancel)
	r := &pksProcess{testEnvironment: s, cmd: exec.CommandContext(ctx, getProgramPath("pks.exe"), args...)}
	r.cmd.Dir, r.cmd.Env, r.cmd.Stdout, r.cmd.Stderr, r.cmd.WaitDelay =
		s.dir, slices.Clone(s.env), &r.stdout, &r.stderr, testTimeout
	return r
}

func (r *pksProcess) setStdin(stdin string) *pksProcess {
	r.cmd.Stdin = strings.NewReader(stdin)
	return r
}

func (r *pksProcess) start() *pksProcess {
	r.Helper()
	r.requireNoError(r.cmd.Start())
	r.Cleanup(func() {
		r.cmd.Process.Kill()
		r.cmd.Wait()
	})
	return r
}

func (s *testEnvironment) startPks(args ...string) *pksProcess {
	return s.newPksProcess(args...).start()
}

// assertExit waits for pks, asserts that it exited with exitCode and that stderr contains each of substrings, and
// returns stdout.
func (r *pksProcess) assertExit(exitCode int, substrings ...string) string {
	r.Helper()
	r.cmd.Wait()
	if actual := r.cmd.ProcessState.ExitCode(); actual != exitCode {
		r.Fatalf("exit code %d, expected %d; stdout %q; stderr:\n%s", actual, exitCode, &r.stdout, &r.stderr)
	}
	r.assertContains(r.stderr.String(), substrings...)
	return r.stdout.String()
}

func (s *testEnvironment) assertContains(actual string, substrings ...string) {
	s.Helper()
	for _, text := range substrings {
		if !strings.Contains(actual, text) {
			s.Errorf("expected substring %q in:\n%s", text, actual)
		}
	}
}

func (s *testEnvironment) assertNotContains(actual string, substrings ...string) {
	s.Helper()
	for _, text := range substrings {
		if strings.Contains(actual, text) {
			s.Errorf("unexpected substring %q in:\n%s", text, actual)
		}
	}
}

// A watchedProcess refers to a process by handle, so that PID reuse cannot affect the test.
type watchedProcess struct {
	*testEnvironment
	name   string
	handle syscall.Handle
}

// watchProcess waits until a process writes its PID to the file NAME.pid, and opens a handle to that process.
func (s *testEnvironment) watchProcess(name string) watchedProcess {
	s.Helper()
	var pid int
	s.waitUntil("the "+name+" process starts", func() bool {
		text, _ := os.ReadFile(s.resolvePath(name + ".pid"))
		pid, _ = strconv.Atoi(string(text))
		return pid != 0
	})
	handle, err := syscall.OpenProcess(syscall.SYNCHRONIZE|syscall.PROCESS_TERMINATE, false, uint32(pid))
	s.requireNoError(err)
	w := watchedProcess{s, name, handle}
	s.Cleanup(func() {
		syscall.TerminateProcess(handle, 1)
		w.waitForExit(testTimeout)
		syscall.CloseHandle(handle)
	})
	return w
}

func (w watchedProcess) waitForExit(timeout time.Duration) bool {
	event, _ := syscall.WaitForSingleObject(w.handle, uint32(timeout.Milliseconds()))
	return event == syscall.WAIT_OBJECT_0
}

func (w watchedProcess) assertTerminated() {
	w.Helper()
	if !w.waitForExit(testTimeout) {
		w.Errorf("the %s process is still running", w.name)
	}
}

// assertRunning asserts that the process is still running after 500 ms, so that a pending termination can complete.
func (w watchedProcess) assertRunning() {
	w.Helper()
	if w.waitForExit(500 * time.Millisecond) {
		w.Errorf("the %s process was terminated unexpectedly", w.name)
	}
}
