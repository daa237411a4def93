package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// This file manages the lifecycle of the child process of pks exec and pks run, from start to exit.

// A childSpec describes a command that is ready to run behind a gateway.
type childSpec struct {
	command    []string
	path       string
	lookupErr  error // lookupErr is the cause of an empty path. A dry run reports it as a warning.
	dryRun     bool
	envOptions []string

	env     *environment
	keepEnv []string
	sandbox *launchSandbox // sandbox is nil if sandboxing is disabled.
	gateway *gateway       // gateway has bound its ports but is not serving yet.
	secrets []*runSecret

	signingVariables []string // signingVariables contain a cloud provider's request signing credentials.

	killOnInterrupt bool // If set, Ctrl+C kills the child's process tree; otherwise the child handles it.
}

// childOptions contains the command line options of exec and run that apply to the child process.
type childOptions struct {
	command []string
	dryRun  bool
	keepEnv []string
	sandbox sandboxOptions

	secretNames []string
	secrets     []*runSecret // secrets are loaded from secretNames after parsing.

	envOptions []string // envOptions lists the options read from PKS_OPTIONS.
}

func newChildSpec(options childOptions, searchWorkingDir bool) childSpec {
	spec := childSpec{command: options.command, dryRun: options.dryRun, env: newEnvironment(), keepEnv: options.keepEnv}
	spec.envOptions, spec.secrets = options.envOptions, options.secrets
	spec.path, spec.lookupErr = findExecutable(options.command[0], os.Getenv("PATH"), searchWorkingDir)
	return spec
}

// willStart reports whether the child will be started. If not, no request can arrive, so no log should be opened.
func (spec childSpec) willStart() bool { return !spec.dryRun && spec.lookupErr == nil }

// isInKeepEnv reports whether name is listed in keepEnv, the values of --keep-env.
func isInKeepEnv(keepEnv []string, name string) bool {
	return slices.ContainsFunc(keepEnv, func(retainedName string) bool {
		return normalizeVariableName(retainedName) == normalizeVariableName(name)
	})
}

// runChild runs the command until it exits, or prints it if --dry-run is set.
func runChild(spec childSpec) (err error) {
	g, env := spec.gateway, spec.env
	if err := g.getProviders().findParentRun().err; err != nil && g.hasProxies() {
		return err
	}
	spec.sandbox.removeCredentials(env, spec.keepEnv)
	if len(g.listeners) > 0 {
		env.exemptFromProxy(loopbackHost)
		removeBypassVariables(env, spec.keepEnv)
	}
	cleanupSecrets, err := installSecrets(spec)
	if err != nil {
		return err
	}
	defer cleanupSecrets()
	if err := env.retainInheritedVariables(spec.keepEnv); err != nil {
		return err
	}
	reportUnregisteredKeys(env, g.getProviders())
	if spec.dryRun {
		return spec.printDryRun()
	}
	if spec.lookupErr != nil {
		return newStartError(spec.command[0], spec.lookupErr, notFoundHint)
	}
	if g.meter.isMetered() && !g.hasProxies() {
		warnf("this run uses no proxy, so its requests are not logged, counted or capped")
	}
	spec.prepareRunRecord()

	signals, _ := subscribeSignals() // Never unsubscribe, so that a signal cannot interrupt the cleanup.
	watchUserSignals()
	child, sandboxListeners, err := spec.sandbox.start(processSpec{
		path: spec.path, args: spec.command, env: env.formatEntries(),
		stdio: [3]*os.File{os.Stdin, os.Stdout, os.Stderr}, adoptsOrphans: true,
	}, g.listeners)
	if isSandboxFailure(err) {
		return err
	}
	if err != nil {
		return newStartError(spec.command[0], err, "--dry-run shows the command and its variables")
	}
	g.listeners = append(g.listeners, sandboxListeners...)
	spec.recordSandboxedRun()
	// The ports are already bound, so the gateway can start serving after the child has started.
	g.start()
	s := &supervisor{child: child, signals: signals, killOnInterrupt: spec.killOnInterrupt}
	defer func() {
		recordingErr := g.recorder.checkFailures()
		if recordingErr == nil || !g.recorder.isReplay || s.interrupted { // recordingErr lists a replay's failures.
			g.printFailures(hasFailed(err) || g.failures.isLikelyQuitReason(s.interrupted))
		}
		if recordingErr != nil && !s.interrupted {
			err = recordingErr
		}
	}()
	defer g.close()
	defer spec.sandbox.finish()
	return s.wait()
}

func hasFailed(exitErr error) bool {
	status, isExit := errors.AsType[exitStatus](exitErr)
	return !isExit || status.code != 0
}

// reportUnregisteredKeys lists the removed credential variables that no registered provider replaces, because the
// command may require those variables.
func reportUnregisteredKeys(env *environment, runProviders registry) {
	getRegistered := sync.OnceValue(func() registry { // runProviders may omit some registered providers.
		providers, _ := loadRegistry()
		return providers
	})
	var names, hints []string
	for _, v := range env.inherited {
		value := cleanValue(v.value)
		if !env.isRemoved(v.name) || value == "" || value == getenv("PKS_TOKEN") {
			continue
		}
		vendor := findVariableProvider(v.name)
		replacesKey := func(p *provider) bool {
			return p.name == vendor || p.sourceVariable == normalizeVariableName(v.name)
		}
		if vendor != "" && runProviders.findFirst(replacesKey) == nil && getRegistered().findFirst(replacesKey) == nil {
			names, hints = append(names, v.name), append(hints, "pks providers add "+vendor)
		}
	}
	if names != nil {
		infof("removed the keys of unregistered providers: %s (%s; or retain a variable with --keep-env NAME)",
			strings.Join(names, ", "), strings.Join(removeDuplicates(hints), "; "))
	}
}

func (spec childSpec) printDryRun() error {
	if spec.lookupErr != nil {
		warnf("%s could not be started: %v", spec.command[0], spec.lookupErr)
	}
	spec.sandbox.printPlan()
	lines := slices.Concat([]string{joinShellArguments(spec.command...)}, spec.env.describeChanges(),
		spec.gateway.rules.describeRules())
	if spec.envOptions != nil {
		lines = append(lines, "from PKS_OPTIONS: "+joinShellArguments(spec.envOptions...))
	}
	return printLines(lines...)
}

func newStartError(name string, err error, hint string) error {
	message := fmt.Sprintf("cannot start %s: %v", name, err)
	return &commandError{exitCode: exitNotStarted, message: message, hints: []string{hint}}
}

const (
	interruptGracePeriod = 2 * time.Second
	// maxSignalDelay is the maximum expected delay between sending a signal and its delivery to pks.
	maxSignalDelay = 20 * time.Millisecond
)

// A supervisor handles signals for the child process until it exits. The child is in pks's process group, so it
// receives terminal signals directly.
type supervisor struct {
	child           *process
	signals         <-chan syscall.Signal
	killOnInterrupt bool

	interrupted, terminated, killed bool
	graceTimer                      <-chan time.Time
}

// wait blocks until the child exits, and returns an error that contains the exit status for pks.
func (s *supervisor) wait() error {
	defer s.child.release()
	for {
		select {
		case received := <-s.signals:
			s.handleSignal(received)
		case <-s.graceTimer:
			s.killChild()
		case <-s.child.stopped:
			s.child.propagateStop()
		case status := <-s.child.exited:
			s.awaitLateSignal()
			return s.handleExit(status)
		}
	}
}

// awaitLateSignal waits up to maxSignalDelay for a signal if descendants of the child are still running, because the
// child may have received the signal before pks did.
func (s *supervisor) awaitLateSignal() {
	if s.interrupted || s.terminated || !s.child.mayHaveDescendants() {
		return
	}
	select {
	case received := <-s.signals:
		s.handleSignal(received)
	case <-time.After(maxSignalDelay):
	}
}

func (s *supervisor) handleSignal(received syscall.Signal) {
	if received == syscall.SIGINT && s.interrupted && s.killOnInterrupt {
		s.killChild()
		return
	}
	if slices.Contains(userSignals, received) {
		s.forwardSignal(received)
		return
	}
	s.child.snapshotTree()
	isKeyboardSignal := received == syscall.SIGINT || received == syscall.SIGQUIT
	if !isKeyboardSignal || !isForeground() {
		s.forwardSignal(received)
	}
	s.terminated = s.terminated || !isKeyboardSignal
	if received == syscall.SIGINT {
		s.interrupted = true
		if s.killOnInterrupt {
			s.graceTimer = time.After(interruptGracePeriod)
		}
	}
}

// forwardSignal sends the signal in the parameter first to the child once, and ignores duplicates within
// maxSignalDelay, because timeout(1) signals both pks and its process group.
func (s *supervisor) forwardSignal(first syscall.Signal) {
	var otherSignals []syscall.Signal
	for debounceTimer := time.After(maxSignalDelay); debounceTimer != nil; {
		select {
		case next := <-s.signals:
			if next != first {
				otherSignals = append(otherSignals, next)
			}
		case <-debounceTimer:
			debounceTimer = nil
		}
	}
	s.child.sendSignal(first)
	for _, next := range otherSignals {
		s.handleSignal(next)
	}
}

func (s *supervisor) killChild() {
	s.killed = true
	s.child.killTree()
}

func (s *supervisor) handleExit(status exitStatus) error {
	killedByInterrupt := status.signal == syscall.SIGINT || s.killed && status.signal == syscall.SIGKILL
	// By convention, a program that handles SIGINT and cleans up exits with code 130.
	exitedAfterInterrupt := s.interrupted && (s.killOnInterrupt || status.code == 128+int(syscall.SIGINT))
	if killedByInterrupt || exitedAfterInterrupt || s.terminated {
		s.child.killTree()
	}
	if killedByInterrupt {
		return interruption{syscall.SIGINT}
	}
	return status
}
