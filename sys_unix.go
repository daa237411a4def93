//go:build linux || darwin

package main

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// This file implements process, file and terminal operations for Linux and macOS.

// A process is a child that pks started, together with its descendants.
type process struct {
	pid     int
	exited  chan exitStatus
	stopped chan struct{}

	hasProcessGroup bool
	adoptsOrphans   bool
	preexisting     map[int]bool  // preexisting contains the earlier children of pks, such as a shell's >(tee).
	descendants     map[int]int64 // descendants maps each PID to its start time, to detect PID reuse.
}

const terminalPath = "/dev/tty"

// isForeground reports whether pks is in the foreground process group of its controlling terminal.
func isForeground() bool {
	terminal, err := unix.Open(terminalPath, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(terminal)
	foregroundGroup, err := unix.IoctlGetInt(terminal, unix.TIOCGPGRP)
	return err == nil && foregroundGroup == unix.Getpgrp()
}

var userSignals = []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2}

// exitWithSignal returns the exit code that a shell reports for signal s. For SIGINT it first terminates pks with the
// signal, because only termination by SIGINT stops a shell loop.
func exitWithSignal(s syscall.Signal) int {
	// PID 1 in a container ignores unhandled signals.
	if s == syscall.SIGINT && os.Getpid() != 1 && !signal.Ignored(s) {
		signal.Reset(s)
		syscall.Kill(os.Getpid(), s)
		time.Sleep(time.Second)
	}
	return 128 + int(s)
}

func lockFile(file *os.File) error {
	return unix.Flock(int(file.Fd()), unix.LOCK_EX)
}

func tryLockFile(file *os.File) bool {
	return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
}

// lockFileByte locks the byte at offset without blocking. The lock is released when the process exits or closes any
// descriptor for the file. Child processes do not inherit the lock.
func lockFileByte(file *os.File, offset int64) error {
	return unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1})
}

// isFileByteLocked reports whether another process has locked the byte at offset.
func isFileByteLocked(file *os.File, offset int64) bool {
	lock := unix.Flock_t{Type: unix.F_RDLCK, Start: offset, Len: 1}
	return unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}

func renameDurably(oldPath, newPath string) error {
	if err := os.Rename(oldPath, newPath); err != nil {
		return err
	}
	// Some file systems cannot sync a directory. The rename has succeeded regardless, so errors are ignored.
	if dir, err := os.Open(filepath.Dir(newPath)); err == nil {
		dir.Sync()
		dir.Close()
	}
	return nil
}

func readFileWithRetry(path string) ([]byte, error) { return os.ReadFile(path) }

func openInBrowser(targetURL string, env []string) error {
	// WSL uses the Windows browser. These commands pass the URL unchanged, whereas cmd.exe would truncate it at &.
	if getenv("WSL_DISTRO_NAME") != "" || getenv("WSL_INTEROP") != "" {
		const handler = "rundll32.exe url.dll,FileProtocolHandler"
		for _, opener := range []string{handler, "wslview", "/mnt/c/Windows/System32/" + handler} {
			if startBrowser(opener, targetURL, env) == nil {
				return nil
			}
		}
	}
	return startBrowser(openURLCommand, targetURL, env)
}

// installShimExecutables creates a symbolic link to the pks executable in dir for each of names.
func installShimExecutables(dir string, names []string) error {
	executablePath, err := os.Executable()
	for _, name := range names {
		if err == nil {
			err = os.Symlink(executablePath, filepath.Join(dir, name))
		}
	}
	return err
}

// execProcess replaces pks with the program in spec. It returns only if the program cannot be started.
func execProcess(spec processSpec) error {
	return translateStartError(syscall.Exec(spec.path, spec.args, spec.env))
}

// A processInfo is one row of the system's process table.
type processInfo struct {
	pid, parentPID      int
	startTime           int64
	isZombie, isStopped bool
}

// processRegistry contains every process that pks started and has not yet reaped. A single loop waits for all of these
// processes, because the loop must also reap adopted orphans. os/exec also calls wait for the processes that it starts,
// so pks must not start a process with os/exec.
var processRegistry struct {
	sync.Mutex
	byPID     map[int]*process
	isReaping bool
	// releasedPIDs are the daemons that a key command started, such as a password manager's agent.
	releasedPIDs map[int]bool
}

func startProcess(spec processSpec) (*process, error) {
	p, err := forkProcess(spec, &syscall.SysProcAttr{}, nil)
	return p, translateStartError(err)
}

// forkProcess starts spec and returns the untranslated OS error. The child inherits extraFile, if not nil, with its
// current descriptor number, so that it does not replace a descriptor of the user.
func forkProcess(spec processSpec, sysAttributes *syscall.SysProcAttr, extraFile *os.File) (*process, error) {
	p := &process{
		exited: make(chan exitStatus, 1), stopped: make(chan struct{}, 1),
		hasProcessGroup: spec.newProcessGroup, adoptsOrphans: spec.adoptsOrphans,
	}
	if spec.shellCommand != "" {
		spec.path, spec.args = "/bin/sh", []string{"sh", "-c", spec.shellCommand}
	}
	if spec.adoptsOrphans {
		becomeSubreaper()
	}
	p.preexisting = listChildPIDs()
	sysAttributes.Setpgid = spec.newProcessGroup
	attributes := &syscall.ProcAttr{Dir: spec.dir, Env: spec.env, Sys: sysAttributes}
	for _, file := range spec.stdio {
		attributes.Files = append(attributes.Files, file.Fd())
	}
	if !spec.detached {
		setParentDeathSignal(sysAttributes)
	}

	processRegistry.Lock()
	defer processRegistry.Unlock()
	if extraFile != nil {
		unix.FcntlInt(extraFile.Fd(), unix.F_SETFD, 0)
		defer syscall.CloseOnExec(int(extraFile.Fd()))
	}
	pid, err := syscall.ForkExec(spec.path, spec.args, attributes)
	if err != nil {
		return nil, err
	}
	p.pid = pid
	if processRegistry.byPID == nil {
		processRegistry.byPID, processRegistry.releasedPIDs = map[int]*process{}, map[int]bool{}
	}
	processRegistry.byPID[p.pid] = p
	if !processRegistry.isReaping {
		processRegistry.isReaping = true
		go reapChildren()
	}
	return p, nil
}

func reapChildren() {
	for hasChildren := true; hasChildren; {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED, nil)
		processRegistry.Lock()
		if p := processRegistry.byPID[pid]; p != nil {
			p.handleWaitStatus(status)
		}
		hasChildren = err != syscall.ECHILD || len(processRegistry.byPID) > 0
		processRegistry.isReaping = hasChildren
		processRegistry.Unlock()
	}
}

func (p *process) handleWaitStatus(status syscall.WaitStatus) {
	switch {
	case status.Exited():
		delete(processRegistry.byPID, p.pid)
		p.exited <- exitStatus{code: status.ExitStatus()}
	case status.Signaled():
		delete(processRegistry.byPID, p.pid)
		p.exited <- exitStatus{code: 128 + int(status.Signal()), signal: status.Signal()}
	case len(p.stopped) == 0:
		p.stopped <- struct{}{}
	}
}

func (p *process) isRunning() bool {
	processRegistry.Lock()
	defer processRegistry.Unlock()
	return processRegistry.byPID[p.pid] == p
}

func (p *process) sendSignal(s syscall.Signal) {
	if p.isRunning() {
		syscall.Kill(p.pid, s)
	}
}

// propagateStop stops pks if the child stopped only itself, as programs that read Ctrl+Z in raw mode do. Otherwise
// the shell would never regain control of the terminal.
func (p *process) propagateStop() {
	// A Ctrl+Z from the terminal also stops pks during this delay, and fg resumes both processes.
	time.Sleep(50 * time.Millisecond)
	for _, info := range listProcesses() {
		if info.pid == p.pid && info.isStopped && isForeground() {
			syscall.Kill(0, syscall.SIGTSTP)
		}
	}
}

func listChildPIDs() map[int]bool {
	if !mayHaveOrphans() {
		return nil
	}
	children := map[int]bool{}
	for _, info := range listProcesses() {
		if info.parentPID == os.Getpid() {
			children[info.pid] = true
		}
	}
	return children
}

// snapshotTree records the current descendants of p while their parent PIDs are still valid, and returns the PIDs of
// the live descendants.
func (p *process) snapshotTree() (livePIDs []int) {
	selfPID, isRunning := os.Getpid(), p.isRunning()
	var members []processInfo
	children := map[int][]processInfo{}
	for _, info := range listProcesses() {
		startTime, wasRecorded := p.descendants[info.pid]
		isOrphan := p.adoptsOrphans && info.parentPID == selfPID && !p.preexisting[info.pid] && !isReleased(info.pid)
		if isRunning && info.pid == p.pid || isOrphan || wasRecorded && startTime == info.startTime {
			members = append(members, info)
		} else {
			children[info.parentPID] = append(children[info.parentPID], info)
		}
	}
	p.descendants = map[int]int64{}
	for i := 0; i < len(members); i++ {
		members = append(members, children[members[i].pid]...)
		p.descendants[members[i].pid] = members[i].startTime
		if !members[i].isZombie {
			livePIDs = append(livePIDs, members[i].pid)
		}
	}
	return livePIDs
}

// killTree kills p and its descendants in a loop, because a process may fork between the process listing and the
// kill. The loop times out after one second, because pks may not have permission to kill a process.
func (p *process) killTree() {
	for deadline := time.Now().Add(time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		livePIDs := p.snapshotTree()
		p.sendSignal(syscall.SIGKILL)
		if p.hasProcessGroup {
			// On systems without subreapers, orphans are reachable only through their process group.
			syscall.Kill(-p.pid, syscall.SIGKILL)
		}
		for pid := range p.descendants {
			syscall.Kill(pid, syscall.SIGKILL)
		}
		if len(livePIDs) == 0 {
			return
		}
	}
}

// mayHaveDescendants reports whether descendants may have outlived p.
func (p *process) mayHaveDescendants() bool { return mayHaveOrphans() }

// release lets the descendants of p continue to run.
func (p *process) release() {
	if p.adoptsOrphans {
		return
	}
	children := listChildPIDs()
	processRegistry.Lock()
	defer processRegistry.Unlock()
	for pid := range children {
		processRegistry.releasedPIDs[pid] = processRegistry.releasedPIDs[pid] || !p.preexisting[pid]
	}
}

func isReleased(pid int) bool {
	processRegistry.Lock()
	defer processRegistry.Unlock()
	return processRegistry.releasedPIDs[pid]
}

// isJournal reports whether systemd has connected stream to its journal.
func isJournal(stream *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(stream.Fd()), &stat) == nil &&
		os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}
