package main

import (
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// This file implements the macOS versions of the system calls that differ from Linux.

const openURLCommand = "open"

// These functions are no-ops, because macOS has no equivalent of PR_SET_DUMPABLE, subreapers or parent death signals.
func protectProcessMemory()                     {}
func becomeSubreaper()                          {}
func mayHaveOrphans() bool                      { return false }
func setParentDeathSignal(*syscall.SysProcAttr) {}

func listProcesses() (processes []processInfo) {
	const stopped, zombie = 4, 5 // These values are SSTOP and SZOMB in sys/proc.h.
	table, _ := unix.SysctlKinfoProcSlice("kern.proc.all")
	for _, row := range table {
		processes = append(processes, processInfo{
			pid:       int(row.Proc.P_pid),
			parentPID: int(row.Eproc.Ppid),
			startTime: row.Proc.P_starttime.Nano(),
			isZombie:  row.Proc.P_stat == zombie,
			isStopped: row.Proc.P_stat == stopped,
		})
	}
	return processes
}

func setRetransmissionTimeout(socket uintptr, timeout time.Duration) {
	unix.SetsockoptInt(int(socket), unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(timeout.Seconds()))
}

// isPeerDisconnected always returns false. net/http detects a disconnect after it has read the complete request.
func isPeerDisconnected(*net.TCPConn) bool { return false }
