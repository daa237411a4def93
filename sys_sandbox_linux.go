package main

import (
	"encoding/json/jsontext"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file starts and supervises the sandbox init on Linux. Go cannot run code between fork and exec, so pks
// re-executes itself in new namespaces. That process reads its configuration from a socket, starts the command, and
// reports its state changes on the same socket.

// start is the equivalent of startProcess inside the sandbox. A *commandError means that sandbox setup failed. If
// s.noNetwork is set, start also returns a listener in the sandbox's namespace for each of ports.
func (s *sandbox) start(spec processSpec, plan sandboxPlan, ports []int) (*process, map[int]net.Listener, error) {
	child, socket, err := startSandboxInit(spec, s.noNetwork)
	if err != nil {
		return nil, nil, newNamespaceError(fmt.Errorf("creating namespaces: %w", err))
	}
	config := initConfig{
		Path: spec.path, Args: spec.args, Env: spec.env, Plan: plan,
		UID: os.Geteuid(), GID: os.Getegid(), NoNetwork: s.noNetwork,
	}
	if s.noNetwork {
		config.Ports = slices.Compact(slices.Sorted(slices.Values(slices.Concat(ports, s.allowedPorts))))
	}
	wasForeground := isForeground()
	writeSandboxMessage(socket, config) // A write fails only if the init has exited, which the next read reports.
	listeners, err := receiveListeners(socket)
	events := jsontext.NewDecoder(socket)
	if err == nil {
		s.fallbackDirs, err = waitForCommandStart(events)
	}
	if err != nil {
		socket.Close()
		child.killTree()
		return nil, nil, err
	}
	go func() {
		defer socket.Close()
		relayInitEvents(child, events, socket, wasForeground)
	}()
	gatewayListeners := map[int]net.Listener{}
	for _, listener := range listeners {
		if port := listener.Addr().(*net.TCPAddr).Port; slices.Contains(ports, port) {
			gatewayListeners[port] = listener
			continue
		}
		s.relayListeners = append(s.relayListeners, listener)
		s.uploads.Go(func() { s.relayPort(listener) })
	}
	return child, gatewayListeners, nil
}

// checkSandbox returns the error with which a sandbox would fail to start on this system, or nil. It writes no files.
func checkSandbox() error {
	devNull, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer devNull.Close()
	child, _, err := new(sandbox).start(processSpec{
		path: "/proc/self/exe", args: []string{"pks", "version"}, stdio: [3]*os.File{devNull, devNull, devNull},
	}, sandboxPlan{WorkingDir: "/"}, nil)
	if err == nil {
		<-child.exited
	}
	return err
}

func startSandboxInit(spec processSpec, noNetwork bool) (*process, *net.UnixConn, error) {
	attributes := &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		AmbientCaps: []uintptr{
			unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP,
			unix.CAP_NET_BIND_SERVICE,
			unix.CAP_DAC_OVERRIDE, // overlayfs requires this capability for its work directory, which has mode 0.
		},
	}
	if noNetwork {
		attributes.Cloneflags |= unix.CLONE_NEWNET
	}
	// Only root can write the ID maps from the parent process, because pks is not dumpable. For other users, the init
	// writes the ID maps.
	if os.Geteuid() == 0 {
		attributes.UidMappings, attributes.GidMappings = buildIdentityIDMap("uid_map"), buildIdentityIDMap("gid_map")
		attributes.GidMappingsEnableSetgroups = readTrimmedFile("/proc/self/setgroups") == "allow"
	}
	socketPair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	parentEnd, childEnd := os.NewFile(uintptr(socketPair[0]), ""), os.NewFile(uintptr(socketPair[1]), "")
	defer parentEnd.Close()
	defer childEnd.Close()
	socket, err := net.FileConn(parentEnd)
	if err != nil {
		return nil, nil, err
	}
	spec.path, spec.args = "/proc/self/exe", []string{initProcessName}
	spec.env = []string{fmt.Sprint(initSocketVariable, "=", socketPair[1])}
	child, err := forkProcess(spec, attributes, childEnd)
	return child, socket.(*net.UnixConn), err
}

// buildIdentityIDMap maps each ID in the user namespace of pks to itself. file is "uid_map" or "gid_map".
func buildIdentityIDMap(file string) (ranges []syscall.SysProcIDMap) {
	for line := range strings.Lines(readTrimmedFile("/proc/self/" + file)) {
		var firstID, hostID, count int
		fmt.Sscan(line, &firstID, &hostID, &count)
		ranges = append(ranges, syscall.SysProcIDMap{ContainerID: firstID, HostID: firstID, Size: count})
	}
	return ranges
}

func readTrimmedFile(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

// receiveListeners reads the listeners that precede the init's events. Each is a control message attached to one
// byte, and a byte without a control message ends the list.
func receiveListeners(socket *net.UnixConn) (listeners []*net.TCPListener, err error) {
	control := make([]byte, unix.CmsgSpace(4))
	for {
		_, controlLength, _, _, _ := socket.ReadMsgUnix(make([]byte, 1), control)
		messages, _ := unix.ParseSocketControlMessage(control[:max(controlLength, 0)])
		if len(messages) == 0 {
			return listeners, nil
		}
		descriptors, _ := unix.ParseUnixRights(&messages[0])
		file := os.NewFile(uintptr(descriptors[0]), "")
		listener, err := net.FileListener(file)
		file.Close()
		if err != nil {
			return nil, newSandboxSetupError(err)
		}
		listeners = append(listeners, listener.(*net.TCPListener))
	}
}

func waitForCommandStart(events *jsontext.Decoder) (fallbackDirs []string, err error) {
	var result initResult
	switch err := readSandboxMessage(events, &result); {
	case err != nil:
		return nil, newSandboxSetupError(fmt.Errorf("the sandbox init process exited: %w", err),
			"retry the command")
	case result.ExecErrno != 0:
		return nil, translateStartError(result.ExecErrno)
	case result.Message != "":
		return nil, newCommandError(result.Message, result.Hints...)
	}
	return result.FallbackDirs, nil
}

// relayInitEvents reports the stops and the exit status of the command as those of initProcess, because the first
// process of a PID namespace can neither stop nor terminate itself with a signal.
func relayInitEvents(initProcess *process, events *jsontext.Decoder, socket *net.UnixConn, wasForeground bool) {
	for {
		var status syscall.WaitStatus
		if readSandboxMessage(events, &status) != nil {
			return // The init was killed; the reaper reports its exit status.
		}
		if status.Stopped() {
			propagateCommandStop(initProcess.pid)
			continue
		}
		// relayedProcess intercepts the init's exit status, which the kernel reports after every process in the
		// namespace has exited.
		relayedProcess := &process{
			pid: initProcess.pid, exited: make(chan exitStatus, 1), stopped: make(chan struct{}, 1),
		}
		processRegistry.Lock()
		isRunning := processRegistry.byPID[initProcess.pid] == initProcess
		if isRunning {
			processRegistry.byPID[initProcess.pid] = relayedProcess
		}
		processRegistry.Unlock()
		if !isRunning {
			return
		}
		socket.CloseWrite()
		<-relayedProcess.exited
		if wasForeground {
			reclaimTerminal()
		}
		processRegistry.Lock()
		initProcess.handleWaitStatus(status)
		processRegistry.Unlock()
		return
	}
}

func propagateCommandStop(initPID int) {
	for _, info := range listProcesses() {
		if info.parentPID == initPID && info.isStopped {
			(&process{pid: info.pid}).propagateStop()
			return
		}
	}
}

// reclaimTerminal makes the process group of pks the foreground group if the current foreground group no longer
// exists. A shell in the sandbox cannot restore the group of pks, which has no ID in the sandbox's PID namespace.
func reclaimTerminal() {
	terminal, err := unix.Open(terminalPath, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(terminal)
	if group, err := unix.IoctlGetInt(terminal, unix.TIOCGPGRP); err != nil || unix.Kill(-group, 0) != unix.ESRCH {
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var blocked, previous unix.Sigset_t
	blocked.Val[0] = 1 << (unix.SIGTTOU - 1) // Unless SIGTTOU is blocked, the ioctl stops a background process.
	unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, &previous)
	unix.IoctlSetPointerInt(terminal, unix.TIOCSPGRP, unix.Getpgrp())
	unix.PthreadSigmask(unix.SIG_SETMASK, &previous, nil)
}

// newNamespaceError wraps err, from a setup step that the kernel denied, with hints. Ubuntu's AppArmor policy allows
// creating the namespaces, but denies the later steps.
func newNamespaceError(err error) *commandError {
	if readTrimmedFile("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" && os.Geteuid() != 0 {
		path, _ := os.Executable()
		profile := fmt.Sprintf("abi <abi/4.0>, profile pks %q flags=(unconfined) { userns, }", path)
		quoted := "'" + strings.ReplaceAll(profile, "'", `'\''`) + "'"
		return newSandboxSetupError(err,
			"AppArmor restricts user namespaces on this system; install a profile that allows them for pks:",
			"echo "+quoted+" | sudo tee /etc/apparmor.d/pks && sudo apparmor_parser -r /etc/apparmor.d/pks")
	}
	return newSandboxSetupError(err,
		"the sandbox requires user namespaces: sudo sysctl user.max_user_namespaces=10000 "+
			"(on Debian also kernel.unprivileged_userns_clone=1)",
		"in a container: docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined "+
			"--security-opt systempaths=unconfined, or run pks serve outside the container")
}
