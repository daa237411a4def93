//go:build unix

package e2e

// These tests run the pks binary in a temporary home directory, against servers that they start on loopback. The
// child of pks is this test binary, which runs one of childRoles.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// testTimeout is the timeout of every blocking operation. It expires only in a failing test.
const testTimeout = 90 * time.Second

const roleVariable = "PKS_E2E_ROLE"

// raceOptions disables the race detector's one-second delay at exit, and terminates pks at the first data race.
const raceOptions = "GORACE=atexit_sleep_ms=0 halt_on_error=1"

// childRoles maps each value of roleVariable to a function that writes its result to stdout.
var childRoles = map[string]func(context.Context) error{
	"openai":    streamFromOpenAI,
	"anthropic": streamFromAnthropic,
	"identity":  printManagedIdentityToken,
	"report":    printEnvironmentAndWait,
}

var buildDirectory string

// getPksBinary builds pks once and returns the path of the binary. The build enables the race detector if the test
// binary enables it.
var getPksBinary = sync.OnceValue(func() string {
	path := filepath.Join(buildDirectory, "pks")
	info, _ := debug.ReadBuildInfo()
	// Unlike go build, go run caches the linked executable. The flags equal those of buildPks in integration/, so
	// that both modules share one cache entry.
	args := []string{"run", "-C", "..", "-exec=cp"}
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race", "-ldflags=-linkmode=external -extldflags=integration/testdata/huge_pages.c")
	}
	cmd := exec.Command("go", append(args, ".", path)...)
	if output, err := cmd.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("go run: %v\n%s", err, output))
	}
	return path
})

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		if err := childRoles[role](context.Background()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	var err error
	if buildDirectory, err = os.MkdirTemp("", "pks-e2e"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(buildDirectory)
	m.Run()
}

// printEnvironmentAndWait prints the environment as JSON, then blocks until stdin is closed.
func printEnvironmentAndWait(context.Context) error {
	env := map[string]string{}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	err := json.NewEncoder(os.Stdout).Encode(env)
	os.Stdin.Read(make([]byte, 1))
	return err
}

// A testEnvironment is the isolated home directory and environment variables with which one test runs pks.
type testEnvironment struct {
	*testing.T
	ctx context.Context // ctx remains valid during test cleanup, so that pks can exit without being killed.
	dir string
	env []string
}

// newTestEnvironment creates a testEnvironment and marks t as parallel.
func newTestEnvironment(t *testing.T) *testEnvironment {
	t.Parallel()
	getPksBinary() // The build precedes the context, so that its duration does not count towards testTimeout.
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	t.Cleanup(cancel)
	s := &testEnvironment{T: t, ctx: ctx, dir: t.TempDir()}
	rejectingServerURL := s.startServer(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("unexpected request to an external host: %s %s", r.Method, r.Host)
		w.WriteHeader(http.StatusForbidden)
	})
	s.env = []string{
		"HOME=" + s.dir, "PKS_HOME=" + filepath.Join(s.dir, "store"), "HTTPS_PROXY=" + rejectingServerURL,
		"HTTP_PROXY=" + rejectingServerURL,
		"AZURE_POD_IDENTITY_AUTHORITY_HOST=" + rejectingServerURL,
		raceOptions,
	}
	return s
}

func (s *testEnvironment) setenv(entries ...string) { s.env = append(s.env, entries...) }

// startServer starts an HTTP server for handler and returns its URL.
func (s *testEnvironment) startServer(handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	s.Cleanup(server.Close)
	return server.URL
}

func (s *testEnvironment) newCommand(args ...string) (cmd *exec.Cmd, stderr *bytes.Buffer) {
	cmd, stderr = exec.CommandContext(s.ctx, getPksBinary(), args...), &bytes.Buffer{}
	cmd.Dir, cmd.Env, cmd.Stderr, cmd.WaitDelay = s.dir, slices.Clone(s.env), stderr, testTimeout
	s.Cleanup(func() {
		if cmd.ProcessState != nil && strings.Contains(stderr.String(), "request handler panic") {
			s.Errorf("pks reported a panic:\n%s", stderr)
		}
	})
	return cmd, stderr
}

// runPks runs pks with args, asserts that the exit code is 0 and returns stdout.
func (s *testEnvironment) runPks(args ...string) string {
	s.Helper()
	cmd, stderr := s.newCommand(args...)
	stdout, err := cmd.Output()
	if err != nil {
		s.Fatalf("pks %s: %v\n%s", strings.Join(args, " "), err, stderr)
	}
	return string(stdout)
}

// prepareChild sets roleVariable to role and returns the path of the test binary for pks to launch.
func (s *testEnvironment) prepareChild(role string) string {
	s.setenv(roleVariable + "=" + role)
	executablePath, err := os.Executable()
	requireNoError(s.T, err)
	return executablePath
}

// launch starts pks run for the duration of the test and returns the environment of its child.
func (s *testEnvironment) launch(options ...string) (env map[string]string) {
	s.Helper()
	cmd, stderr := s.newCommand(slices.Concat([]string{"run"}, options, []string{s.prepareChild("report")})...)
	stdin, err := cmd.StdinPipe()
	requireNoError(s.T, err)
	stdout, err := cmd.StdoutPipe()
	requireNoError(s.T, err)
	requireNoError(s.T, cmd.Start())
	s.Cleanup(func() {
		stdin.Close()
		if err := cmd.Wait(); err != nil {
			s.Errorf("pks run: %v\n%s", err, stderr)
		}
	})
	requireNoError(s.T, json.NewDecoder(stdout).Decode(&env))
	return env
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s:\n  actual %#v\nexpected %#v", description, actual, expected)
	}
}
