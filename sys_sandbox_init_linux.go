package main

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file implements the sandbox init, the first process of the sandbox's PID namespace. The init creates the
// mounts, starts the command without privileges, forwards signals to the command, and reaps orphans. When the init
// exits, the kernel kills every other process in the namespace.

const (
	initProcessName = "pks-sandbox-init" // initProcessName is the only argument of the sandbox init.
	// initSocketVariable is the init's only environment variable, so that a manifest cannot affect the init.
	initSocketVariable = "SOCKET"
)

// initConfig is the configuration that pks sends to the sandbox init.
type initConfig struct {
	Path      string
	Args, Env []string
	Plan      sandboxPlan
	UID, GID  int
	NoNetwork bool
	Ports     []int
}

// An initResult is the init's first message. If the command has started, a syscall.WaitStatus follows for each of its
// state changes.
type initResult struct {
	Message      string // Message is set if the setup failed.
	Hints        []string
	ExecErrno    syscall.Errno // ExecErrno is set if the sandbox was set up but exec failed.
	FallbackDirs []string      // The kernel rejected the overlay mounts of these directories.
}

// runSandboxInit returns immediately unless this process is the sandbox init, in which case it never returns.
func runSandboxInit() {
	if len(os.Args) != 1 || os.Args[0] != initProcessName {
		return
	}
	runtime.LockOSThread() // Locking prevents startCommand from running on the current thread.
	if descriptor, err := strconv.Atoi(os.Getenv(initSocketVariable)); err == nil {
		unix.CloseOnExec(descriptor)
		superviseCommand(os.NewFile(uintptr(descriptor), ""))
	}
	os.Exit(exitFailure)
}

// superviseCommand runs the command, and returns when pks closes socket or terminates.
func superviseCommand(socket *os.File) {
	signals, _ := subscribeSignals()
	watchUserSignals()
	var config initConfig
	var mounts *mountTable
	pid := 0
	err := readSandboxMessage(jsontext.NewDecoder(socket), &config)
	if err == nil {
		mounts, err = config.setUpNamespaces(socket)
	}
	if err == nil {
		pid, err = config.startCommand()
	}
	socket.WriteString("\n") // The newline terminates the list of listeners.
	if err != nil {
		writeSandboxMessage(socket, describeInitFailure(err))
		return
	}
	// The command remains in the process group of pks and receives terminal signals directly. The init starts a new
	// session, so that it forwards only the signals that it receives from pks.
	unix.Setsid()
	writeSandboxMessage(socket, initResult{FallbackDirs: mounts.fallbackDirs})
	go mounts.restoreDetachedMounts()
	go reapProcesses(pid, socket)
	go func() {
		for received := range signals {
			unix.Kill(pid, received)
		}
	}()
	io.Copy(io.Discard, socket)
}

// reapProcesses reaps the processes of the namespace and reports the state changes of commandPID, until that process
// exits.
func reapProcesses(commandPID int, socket *os.File) {
	for {
		var status syscall.WaitStatus
		if pid, _ := syscall.Wait4(-1, &status, syscall.WUNTRACED, nil); pid != commandPID {
			continue
		}
		writeSandboxMessage(socket, status)
		if !status.Stopped() {
			return
		}
	}
}

// An execError means that the sandbox was set up, but the command could not be executed.
type execError struct{ syscall.Errno }

func describeInitFailure(err error) initResult {
	if failure, isExecError := errors.AsType[execError](err); isExecError {
		return initResult{ExecErrno: failure.Errno}
	}
	failure, hasHints := errors.AsType[*commandError](err)
	if !hasHints {
		failure = newNamespaceError(err)
	}
	return initResult{Message: failure.message, Hints: failure.hints}
}

func (config *initConfig) setUpNamespaces(socket *os.File) (*mountTable, error) {
	if err := writeIDMaps(config.UID, config.GID); err != nil {
		return nil, fmt.Errorf("mapping the user: %w", err)
	}
	protectProcessMemory() // The init retains the mount capability, so the command must not be able to trace the init.
	if err := closeDirectoryDescriptors(); err != nil {
		return nil, err
	}
	mounts, err := applyMounts(config.Plan)
	if err != nil {
		return nil, err
	}
	if config.NoNetwork {
		if err := setUpLoopback(config.Ports, socket); err != nil {
			return nil, fmt.Errorf("enabling the loopback interface: %w", err)
		}
	}
	return mounts, nil
}

// startCommand forks the command from a thread that has dropped its privileges. Capabilities and seccomp filters are
// per thread, so the other threads of the init are unaffected.
func (config *initConfig) startCommand() (pid int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // The thread terminates with this goroutine.
		if err = restrictThread(); err != nil {
			return
		}
		attributes := &syscall.ProcAttr{Env: config.Env, Files: []uintptr{0, 1, 2}}
		pid, err = syscall.ForkExec(config.Path, config.Args, attributes)
		if errno, isErrno := err.(syscall.Errno); isErrno {
			err = execError{errno}
		}
	}()
	<-done
	return pid, err
}

func writeIDMaps(uid, gid int) error {
	if uid == 0 {
		return nil // The parent process has written the ID maps for root.
	}
	return errors.Join(
		os.WriteFile("/proc/self/setgroups", []byte("deny"), 0),
		os.WriteFile("/proc/self/uid_map", fmt.Appendf(nil, "%d %[1]d 1", uid), 0),
		os.WriteFile("/proc/self/gid_map", fmt.Appendf(nil, "%d %[1]d 1", gid), 0),
	)
}

// closeDirectoryDescriptors marks all directory descriptors close-on-exec, because a path relative to an inherited
// descriptor would bypass the sandbox's mounts.
func closeDirectoryDescriptors() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		descriptor, _ := strconv.Atoi(entry.Name())
		var stat unix.Stat_t
		if unix.Fstat(descriptor, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			unix.CloseOnExec(descriptor)
		}
	}
	return err
}
