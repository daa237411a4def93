package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// This file implements the platform-independent parts of child processes: executable lookup, output capture, signals
// and environments.

// A processSpec describes the process that startProcess starts. Each OS defines a process type with the same methods.
type processSpec struct {
	path            string
	args            []string // args includes argv[0].
	shellCommand    string   // If set, the system shell runs shellCommand instead of path and args.
	env             []string
	dir             string // dir is the working directory; "" selects the working directory of pks.
	stdio           [3]*os.File
	newProcessGroup bool // If set, the process receives no terminal signals.
	adoptsOrphans   bool // If set, the process tree includes orphaned processes.
	detached        bool // If set, the process continues to run after pks exits.
}

// An exitStatus describes how a process terminated. When an exitStatus is returned as an error, pks exits with the
// same code.
type exitStatus struct {
	code   int
	signal syscall.Signal // signal is 0 for a normal exit.
}

func (s exitStatus) Error() string {
	if s.signal != 0 {
		return "the process was terminated by a signal: " + s.signal.String()
	}
	return fmt.Sprintf("the process exited with code %d", s.code)
}

const notFoundHint = "check the name, or specify a path"

// findExecutable resolves name to a path. It searches for an unqualified name in searchPath, which has the format of
// PATH, and then in the working directory if searchWorkingDir is set.
func findExecutable(name, searchPath string, searchWorkingDir bool) (string, error) {
	name = expandHome(name)
	isUnqualified, candidate := filepath.Base(name) == name, name
	if isUnqualified {
		// On Windows, LookPath would search the working directory first for an unqualified name.
		for _, dir := range filepath.SplitList(searchPath) {
			path, err := exec.LookPath(expandHome(dir) + string(filepath.Separator) + name)
			if dir != "" && err == nil {
				return path, nil
			}
		}
		if !searchWorkingDir {
			return "", errors.New("not found on PATH")
		}
		candidate = "." + string(filepath.Separator) + name
	}
	path, err := exec.LookPath(candidate)
	if err == nil {
		return path, nil
	}
	if isUnqualified && (errors.Is(err, os.ErrNotExist) || errors.Is(err, exec.ErrNotFound)) {
		return "", errors.New("not found on PATH or in the current directory")
	}
	return "", translateStartError(errors.Unwrap(err))
}

// translateStartError replaces the OS errors for a file that cannot be executed with messages that state the likely
// cause.
func translateStartError(err error) error {
	switch {
	case errors.Is(err, os.ErrNotExist):
		return errors.New("not found (the file, or the interpreter in its #! line)")
	case errors.Is(err, os.ErrPermission):
		return errors.New("permission denied; is it executable (chmod +x)?")
	case errors.Is(err, syscall.ENOEXEC):
		return errors.New("exec format error: not an executable for this platform or a script with a #! line")
	}
	return unwrapCause(err)
}

const (
	maxStderrBytes = 16 << 10
	// pipeGracePeriod is the time limit for reading output after the process exits, if a descendant has not closed
	// the pipe.
	pipeGracePeriod = 200 * time.Millisecond
)

// A capturedProcess is a process with an empty stdin and captured stdout and stderr.
type capturedProcess struct {
	process        *process
	stdout, stderr *outputCollector
}

// startCapture starts a helper program, which runs outside any sandbox.
func startCapture(spec processSpec, maxOutputBytes int) (capturedProcess, error) {
	return startCaptureWithStarter(startProcess, isolateHelper(spec), maxOutputBytes)
}

// A processStarter is startProcess or its sandboxed equivalent.
type processStarter = func(processSpec) (*process, error)

func startCaptureWithStarter(
	start processStarter, spec processSpec, maxOutputBytes int,
) (c capturedProcess, err error) {
	c.stdout = &outputCollector{maxBytes: maxOutputBytes, overflowed: make(chan struct{})}
	c.stderr = &outputCollector{maxBytes: maxStderrBytes}
	c.process, err = startWithCollectors(start, spec, c.stdout, c.stderr)
	return c, err
}

// wait returns stdout and the tail of stderr. It kills the process tree on a non-zero exit code, on output overflow,
// after timeout, or when it receives from signals.
func (c capturedProcess) wait(timeout time.Duration, signals <-chan syscall.Signal) (stdout, stderr []byte, err error) {
	defer c.process.release()
	overflowErr := fmt.Errorf("the process output exceeds %s", formatByteSize(c.stdout.maxBytes))
	select {
	case status := <-c.process.exited:
		if status.code != 0 {
			err = status
		}
	case <-c.stdout.overflowed:
		err = overflowErr
	case <-time.After(timeout):
		err = fmt.Errorf("the process timed out after %.0f seconds", timeout.Seconds())
	case receivedSignal := <-signals:
		err = interruption{receivedSignal}
	}
	if err != nil {
		c.process.killTree()
	}
	deadline := time.Now().Add(pipeGracePeriod)
	stdout, stderr = c.stdout.waitForOutput(deadline), c.stderr.waitForOutput(deadline)
	// If closing the pipe terminated the process, select may have received the exit first.
	if len(stdout) > c.stdout.maxBytes {
		err = overflowErr
	}
	return stdout, stderr, err
}

func startWithCollectors(start processStarter, spec processSpec, collectors ...*outputCollector) (*process, error) {
	devNull, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer devNull.Close()
	spec.stdio[0] = devNull
	for i, c := range collectors {
		reader, writer, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		defer writer.Close()
		spec.stdio[i+1], c.done = writer, make(chan struct{})
		go c.readPipe(reader)
	}
	return start(spec)
}

// An outputCollector reads a pipe. When the output exceeds maxBytes, the collector closes overflowed and stops
// reading. If overflowed is nil, the collector retains only the last maxBytes bytes.
type outputCollector struct {
	maxBytes   int
	overflowed chan struct{}
	done       chan struct{}

	mu   sync.Mutex
	data []byte
}

func (c *outputCollector) readPipe(pipe io.ReadCloser) {
	defer close(c.done)
	defer pipe.Close()
	buffer := make([]byte, 4096)
	for {
		n, err := pipe.Read(buffer)
		c.mu.Lock()
		c.data = append(c.data, buffer[:n]...)
		excessBytes := len(c.data) - c.maxBytes
		if excessBytes > 0 && c.overflowed == nil {
			c.data = c.data[excessBytes:]
		}
		c.mu.Unlock()
		if excessBytes > 0 && c.overflowed != nil {
			close(c.overflowed)
			return
		}
		if err != nil {
			return
		}
	}
}

func (c *outputCollector) waitForOutput(deadline time.Time) []byte {
	select {
	case <-c.done:
	case <-time.After(time.Until(deadline)):
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.data
}

// An interruption is an error that makes pks terminate with the signal after cleanup. An exit code is insufficient,
// because a shell loop stops only if a signal killed the command.
type interruption struct{ signal syscall.Signal }

func (i interruption) Error() string { return i.signal.String() }

var (
	incomingSignals  = make(chan os.Signal, 8)
	signalSubscriber atomic.Pointer[chan syscall.Signal]
)

// subscribeSignals delivers termination signals on the returned channel until unsubscribe is called.
func subscribeSignals() (signals <-chan syscall.Signal, unsubscribe func()) {
	subscription := make(chan syscall.Signal, 8)
	signalSubscriber.Store(&subscription)
	watchSignals()
	return subscription, func() {
		signalSubscriber.Store(nil)
		// A signal that arrived after the subscriber stopped receiving must not be lost.
		if len(subscription) > 0 {
			os.Exit(exitWithSignal(<-subscription))
		}
	}
}

// watchSignals installs the signal handlers once and never removes them, because each change adds startup latency.
var watchSignals = sync.OnceFunc(func() {
	for _, s := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		// Handling an ignored signal would disable nohup for the child.
		if !signal.Ignored(s) {
			signal.Notify(incomingSignals, s)
		}
	}
	// Writing a warning to a closed stderr must not terminate pks and its child.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go func() {
		for s := range incomingSignals {
			subscriber := signalSubscriber.Load()
			if subscriber == nil {
				os.Exit(exitWithSignal(s.(syscall.Signal)))
			}
			select {
			case *subscriber <- s.(syscall.Signal):
			default:
			}
		}
	}()
})

// watchUserSignals adds userSignals, which pks only forwards to a child process, to the delivered signals. The
// subscriber must never unsubscribe.
func watchUserSignals() {
	for _, s := range userSignals {
		signal.Notify(incomingSignals, s)
	}
}

// startBrowser opens targetURL with command, which is a program with optional arguments. An argument %s is replaced
// by targetURL.
func startBrowser(command, targetURL string, env []string) error {
	if command == "" {
		return os.ErrNotExist
	}
	command = expandHome(command)
	args := []string{command}
	path, err := findHelper(command, os.Getenv("PATH"))
	if err != nil {
		args = strings.Fields(command)
		if path, err = findHelper(args[0], os.Getenv("PATH")); err != nil {
			return err
		}
	}
	if i := slices.Index(args, "%s"); i >= 0 {
		args[i] = targetURL
	} else {
		args = append(args, targetURL)
	}
	devNull, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer devNull.Close()
	_, err = startProcess(isolateHelper(processSpec{
		path: path, args: args, env: env,
		stdio: [3]*os.File{devNull, devNull, devNull}, newProcessGroup: true, detached: true,
	}))
	return err
}

// discoveryVariable is set when pks runs a tool to read its manifest. Child processes never inherit it.
const discoveryVariable = "PKS_DISCOVERY"

type variable struct {
	name, value string
	isSecret    bool
}

// An environment contains the variables of a child process: inherited, minus removed, plus added. The map keys come
// from normalizeVariableName.
type environment struct {
	inherited []variable
	removed   map[string]bool
	added     map[string]variable
}

func normalizeVariableName(name string) string {
	if runtime.GOOS == "windows" {
		return strings.ToUpper(name)
	}
	return name
}

func checkVariableName(name string) error {
	if name == "" || strings.ContainsAny(name, "=\x00") {
		prefix, _, _ := strings.Cut(name, "=") // The text after "=" may be an API key.
		return fmt.Errorf("the variable name %q is empty, or contains = or NUL", formatExcerpt(prefix))
	}
	return nil
}

func newEnvironment() *environment {
	e := &environment{removed: map[string]bool{discoveryVariable: true}, added: map[string]variable{}}
	for _, entry := range os.Environ() {
		// Windows has entries such as "=C:=C:\work", which formatEntries reproduces unchanged.
		name, value, _ := strings.Cut(entry, "=")
		e.inherited = append(e.inherited, variable{name: name, value: value})
	}
	return e
}

func (e *environment) setVariable(v variable) { e.added[normalizeVariableName(v.name)] = v }
func (e *environment) set(name, value string) { e.setVariable(variable{name: name, value: value}) }

func (e *environment) isSet(name string) bool {
	_, isSet := e.added[normalizeVariableName(name)]
	return isSet
}

// isRemoved reports whether the variable name was removed and not set again.
func (e *environment) isRemoved(name string) bool {
	return e.removed[normalizeVariableName(name)] && !e.isSet(name)
}

func (e *environment) remove(names ...string) {
	for _, name := range names {
		if name != "" {
			e.removed[normalizeVariableName(name)] = true
		}
	}
}

func (e *environment) retainInheritedVariables(names []string) error {
	for _, name := range names {
		if e.isSet(name) || normalizeVariableName(name) == discoveryVariable {
			return newUsageError(fmt.Sprintf("--keep-env %s: pks sets that variable in this run", name),
				"omit the option; --dry-run shows the variables that pks sets")
		}
		delete(e.removed, normalizeVariableName(name))
	}
	return nil
}

// exemptFromProxy adds host to NO_PROXY if a proxy variable is set, so that the child does not send its token to a
// corporate proxy.
func (e *environment) exemptFromProxy(host string) {
	if slices.ContainsFunc(e.listVariables(), func(v variable) bool {
		return indexFold([]string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"}, v.name) >= 0 && trimInput(v.value) != ""
	}) {
		e.addNoProxyHost(host)
	}
}

// addNoProxyHost sets NO_PROXY and no_proxy to the union of their hosts and host.
func (e *environment) addNoProxyHost(host string) {
	var exemptHosts []string
	for _, v := range e.listVariables() {
		if strings.EqualFold(v.name, "NO_PROXY") {
			exemptHosts = append(exemptHosts, splitList(v.value)...)
		}
	}
	// curl and Python treat "*" as a wildcard only if it is the entire value.
	if slices.Contains(exemptHosts, "*") {
		exemptHosts = []string{"*"}
	} else {
		exemptHosts = removeDuplicates(append(exemptHosts, host))
	}
	e.set("no_proxy", strings.Join(exemptHosts, ","))
	e.set("NO_PROXY", strings.Join(exemptHosts, ","))
}

func (e *environment) listAddedVariables() []variable {
	byName := func(a, b variable) int { return strings.Compare(a.name, b.name) }
	return slices.SortedFunc(maps.Values(e.added), byName)
}

func (e *environment) listVariables() (variables []variable) {
	for _, v := range e.inherited {
		if !e.removed[normalizeVariableName(v.name)] && !e.isSet(v.name) {
			variables = append(variables, v)
		}
	}
	return append(variables, e.listAddedVariables()...)
}

func (e *environment) formatEntries() (entries []string) {
	for _, v := range e.listVariables() {
		entries = append(entries, v.name+"="+v.value)
	}
	return entries
}

// describeChanges returns the --dry-run lines for the added variables, followed by the removed variables.
func (e *environment) describeChanges() (lines []string) {
	for _, v := range e.listAddedVariables() {
		lines = append(lines, v.name+" = "+v.formatDisplayValue())
	}
	var removed []string
	for _, v := range e.inherited {
		if e.isRemoved(v.name) {
			removed = append(removed, v.name)
		}
	}
	if len(removed) > 0 {
		slices.Sort(removed)
		lines = append(lines, "removed: "+strings.Join(removed, ", "))
	}
	return lines
}

func (v variable) formatDisplayValue() string {
	hasSecretName := slices.ContainsFunc([]string{"KEY", "TOKEN", "SECRET", "PASSWORD"}, func(suffix string) bool {
		return strings.HasSuffix(strings.ToUpper(v.name), suffix)
	})
	switch {
	case !v.isSecret && !hasSecretName:
		return v.value
	case v.value == "":
		return "(not set)"
	}
	return "(set, hidden)"
}

// expandHome expands a leading ~ in path. pks applies it to every path from an environment variable or an option,
// because shells often do not expand ~ in those values.
func expandHome(path string) string {
	rest, hasTilde := strings.CutPrefix(path, "~")
	if !hasTilde || rest != "" && !os.IsPathSeparator(rest[0]) {
		return path
	}
	home, err := os.UserHomeDir()
	// No file can be created under os.DevNull. With an unexpanded path, pks could write an API key to a directory
	// named ~.
	if err != nil {
		home = filepath.Join(os.DevNull, "("+err.Error()+")")
	}
	return home + rest
}
