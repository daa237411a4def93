package main

import (
	"bytes"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// This file implements the Linux versions of the system calls that differ from macOS.

const openURLCommand = "xdg-open"

// protectProcessMemory denies other processes of the same user access to /proc/PID/environ and /proc/PID/mem.
func protectProcessMemory() {
	unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// becomeSubreaper makes pks the parent of every orphaned descendant, so that killTree finds all of them.
func becomeSubreaper() {
	unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}

// mayHaveOrphans reports whether pks has any child process. The check requires one system call, whereas listProcesses
// runs for milliseconds.
func mayHaveOrphans() bool {
	return unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != unix.ECHILD
}

// setParentDeathSignal makes the kernel kill the child when the thread that started it exits. Go terminates a thread
// only when a goroutine that is locked to it exits, and pks locks no thread before it starts a process.
func setParentDeathSignal(attributes *syscall.SysProcAttr) {
	attributes.Pdeathsig = syscall.SIGKILL
}

func listProcesses() (processes []processInfo) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		// The process name, which ends at the last ")", may contain any character.
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		const stateField, parentField, startTimeField = 0, 1, 19
		if len(fields) <= startTimeField {
			continue
		}
		info := processInfo{pid: pid, isZombie: fields[stateField] == "Z", isStopped: fields[stateField] == "T"}
		info.parentPID, _ = strconv.Atoi(fields[parentField])
		info.startTime, _ = strconv.ParseInt(fields[startTimeField], 10, 64)
		processes = append(processes, info)
	}
	return processes
}

func setRetransmissionTimeout(socket uintptr, timeout time.Duration) {
	unix.SetsockoptInt(int(socket), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(timeout.Milliseconds()))
}

// isPeerDisconnected polls socket, because net/http detects a disconnect only with a delay after reading the complete
// request.
func isPeerDisconnected(socket *net.TCPConn) bool {
	rawConn, err := socket.SyscallConn()
	if err != nil {
		return true
	}
	readyCount := 0
	err = rawConn.Control(func(descriptor uintptr) {
		readyCount, _ = unix.Poll([]unix.PollFd{{Fd: int32(descriptor), Events: unix.POLLRDHUP}}, 0)
	})
	return err != nil || readyCount > 0
}
