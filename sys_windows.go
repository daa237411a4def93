package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
	"unicode"
	"unicode/utf16"
	"unsafe"

	"golang.org/x/sys/windows"
)

// This file implements process, file and console operations for Windows.

// A process runs in a job object, which contains all its descendants and kills them if pks exits.
type process struct {
	job     windows.Handle
	exited  chan exitStatus
	stopped chan struct{} // stopped never receives a value, because Windows has no job control.
}

const terminalPath = "CONIN$"

// userSignals is empty, because Windows has no user-defined signals.
var userSignals []syscall.Signal

// protectProcessMemory is a no-op, because Windows lets a process read the memory of other processes of the same
// user.
func protectProcessMemory() {}

func isJournal(*os.File) bool { return false }

// isForeground always returns true, because a console has no background jobs and sends Ctrl+C to every attached
// process.
func isForeground() bool { return true }

// exitWithSignal returns the exit code of a console program that Ctrl+C terminated.
func exitWithSignal(syscall.Signal) int { return int(windows.STATUS_CONTROL_C_EXIT) }

func lockFile(file *os.File) error {
	return windows.LockFileEx(windows.Handle(file.Fd()), windows.LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0,
		new(windows.Overlapped))
}

func tryLockFile(file *os.File) bool {
	const flags = windows.LOCKFILE_EXCLUSIVE_LOCK | windows.LOCKFILE_FAIL_IMMEDIATELY
	return windows.LockFileEx(windows.Handle(file.Fd()), flags, 0, 1, 0, new(windows.Overlapped)) == nil
}

// lockFileByte locks the byte at offset without blocking. The lock is released when file is closed or the process
// exits.
func lockFileByte(file *os.File, offset int64) error {
	const flags = windows.LOCKFILE_EXCLUSIVE_LOCK | windows.LOCKFILE_FAIL_IMMEDIATELY
	return windows.LockFileEx(windows.Handle(file.Fd()), flags, 0, 1, 0, newOverlapped(offset))
}

// isFileByteLocked reports whether another process has locked the byte at offset. It tests with a shared lock, so
// that concurrent tests do not conflict.
func isFileByteLocked(file *os.File, offset int64) bool {
	handle := windows.Handle(file.Fd())
	err := windows.LockFileEx(handle, windows.LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, newOverlapped(offset))
	if err == nil {
		windows.UnlockFileEx(handle, 0, 1, 0, newOverlapped(offset))
	}
	return errors.Is(err, windows.ERROR_LOCK_VIOLATION)
}

func newOverlapped(offset int64) *windows.Overlapped {
	return &windows.Overlapped{Offset: uint32(offset), OffsetHigh: uint32(offset >> 32)}
}

func renameDurably(oldPath, newPath string) error {
	return retryWhileInUse(func() error {
		const flags = windows.MOVEFILE_REPLACE_EXISTING | windows.MOVEFILE_WRITE_THROUGH
		return windows.MoveFileEx(windows.StringToUTF16Ptr(oldPath), windows.StringToUTF16Ptr(newPath), flags)
	})
}

func readFileWithRetry(path string) (data []byte, err error) {
	err = retryWhileInUse(func() error {
		data, err = os.ReadFile(path)
		return err
	})
	return data, err
}

// retryWhileInUse retries operation after a sharing violation. Windows does not allow replacing a file that is being
// read, or reading a file that is being renamed.
func retryWhileInUse(operation func() error) (err error) {
	for range 500 {
		err = operation()
		if !errors.Is(err, windows.ERROR_ACCESS_DENIED) && !errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return err
}

func openInBrowser(targetURL string, _ []string) error {
	return windows.ShellExecute(0, nil, windows.StringToUTF16Ptr(targetURL), nil, nil, windows.SW_SHOWNORMAL)
}

func setRetransmissionTimeout(socket uintptr, timeout time.Duration) {
	windows.SetsockoptInt(windows.Handle(socket), windows.IPPROTO_TCP, windows.TCP_MAXRT, int(timeout.Seconds()))
}

// isPeerDisconnected always returns false. net/http detects a disconnect after it has read the complete request.
func isPeerDisconnected(*net.TCPConn) bool { return false }

var ntResumeProcess = windows.NewLazySystemDLL("ntdll.dll").NewProc("NtResumeProcess")

func startProcess(spec processSpec) (*process, error) {
	if isBatchFile(spec.path) {
		// Abs also converts slashes, which cmd.exe parses as options, to backslashes.
		path, err := filepath.Abs(spec.path)
		if err != nil {
			return nil, err
		}
		if spec.shellCommand, err = buildBatchCommandLine(path, spec.args[1:]); err != nil {
			return nil, err
		}
	}
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	p := &process{job: job, exited: make(chan exitStatus, 1)}
	p.setKillOnClose(!spec.detached)

	// The process starts suspended, so that it cannot create children before it is assigned to the job.
	attributes := &syscall.SysProcAttr{CreationFlags: windows.CREATE_SUSPENDED}
	if spec.shellCommand != "" {
		systemDir, _ := windows.GetSystemDirectory()
		spec.path, attributes.CmdLine = filepath.Join(systemDir, "cmd.exe"), buildCmdLine(spec.shellCommand)
	}
	if spec.newProcessGroup {
		attributes.CreationFlags |= windows.CREATE_NEW_PROCESS_GROUP
	}
	procAttributes := &os.ProcAttr{Dir: spec.dir, Env: spec.env, Files: spec.stdio[:], Sys: attributes}
	osProcess, err := os.StartProcess(spec.path, spec.args, procAttributes)
	if err == nil {
		if err = p.assignToJobAndResume(osProcess); err != nil {
			osProcess.Kill()
		}
	}
	if err != nil {
		windows.CloseHandle(job)
		return nil, translateCreationError(err)
	}
	go func() {
		state, _ := osProcess.Wait()
		status := exitStatus{code: state.ExitCode()}
		if windows.NTStatus(status.code) == windows.STATUS_CONTROL_C_EXIT {
			status.signal = syscall.SIGINT
		}
		p.exited <- status
	}()
	return p, nil
}

// installShimExecutables creates a pks executable in dir for each of names. The executables are hard links to one
// copy, because creating a symbolic link requires a privilege, and a hard link to a running program cannot be
// removed.
func installShimExecutables(dir string, names []string) error {
	executablePath, err := os.Executable()
	if err != nil {
		return err
	}
	executableData, err := os.ReadFile(executablePath)
	firstPath := filepath.Join(dir, names[0]+".exe")
	for _, name := range names {
		path := filepath.Join(dir, name+".exe")
		if err == nil && (path == firstPath || os.Link(firstPath, path) != nil) {
			err = os.WriteFile(path, executableData, 0o700)
		}
	}
	return err
}

// execProcess runs spec and returns its exit status, because Windows cannot replace a process image.
func execProcess(spec processSpec) error {
	subscribeSignals() // pks ignores Ctrl+C, because the console also sends it to the child.
	p, err := startProcess(spec)
	if err != nil {
		return err
	}
	defer p.release()
	return <-p.exited
}

// translateCreationError replaces the error messages that contain an unexpanded "%1" or refer to Windows versions.
func translateCreationError(err error) error {
	if errors.Is(err, windows.ERROR_BAD_EXE_FORMAT) || errors.Is(err, windows.ERROR_EXE_MACHINE_TYPE_MISMATCH) {
		return errors.New("not an executable for this platform; " +
			"for a script, specify its interpreter, or wrap it in a .cmd file")
	}
	return unwrapCause(err)
}

func (p *process) assignToJobAndResume(osProcess *os.Process) (err error) {
	handleErr := osProcess.WithHandle(func(handle uintptr) {
		if err = windows.AssignProcessToJobObject(p.job, windows.Handle(handle)); err != nil {
			return
		}
		if status, _, _ := ntResumeProcess.Call(handle); status != 0 {
			err = windows.NTStatus(status)
		}
	})
	return cmp.Or(handleErr, err)
}

func (p *process) setKillOnClose(enabled bool) {
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	// A tool may request to break away from the job, as it could without pks.
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_BREAKAWAY_OK
	if enabled {
		limits.BasicLimitInformation.LimitFlags |= windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	}
	windows.SetInformationJobObject(p.job, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
}

// These methods are no-ops, because the console delivers events directly to the child, and the job object tracks the
// process tree.
func (p *process) sendSignal(syscall.Signal) {}
func (p *process) propagateStop()            {}
func (p *process) snapshotTree()             {}

func (p *process) killTree() {
	windows.TerminateJobObject(p.job, uint32(windows.STATUS_CONTROL_C_EXIT))
}

// mayHaveDescendants reports whether descendants may have outlived p.
func (p *process) mayHaveDescendants() bool { return true }

// release lets the descendants of p continue to run.
func (p *process) release() {
	p.setKillOnClose(false)
	windows.CloseHandle(p.job)
}

const maxCmdLineLength = 8191

// isBatchFile reports whether path is a batch file. Like Windows, it ignores trailing dots and spaces in the file
// name.
func isBatchFile(path string) bool {
	extension := strings.ToLower(filepath.Ext(strings.TrimRight(path, ". ")))
	return extension == ".cmd" || extension == ".bat"
}

// buildCmdLine returns a cmd.exe command line that runs line without AutoRun commands or !name! expansion, regardless
// of registry settings.
func buildCmdLine(line string) string { return `cmd.exe /d /v:off /s /c "` + line + `"` }

// buildBatchCommandLine quotes a call of a .cmd or .bat shim for two successive parsers: cmd.exe, and the program to
// which the shim passes %*.
func buildBatchCommandLine(path string, args []string) (string, error) {
	var builder batchLineBuilder
	builder.WriteString(`"` + path + `"`)
	for _, arg := range args {
		builder.appendArgument(arg)
	}
	line, reason := builder.String(), ""
	switch {
	case strings.ContainsFunc(line, func(r rune) bool { return r < ' ' && r != '\t' }):
		reason = "cannot pass a line break or other control character"
	case strings.Count(line, "%") > 1:
		reason = "would expand the text between two % signs as a variable"
	case len(utf16.Encode([]rune(buildCmdLine(line)))) > maxCmdLineLength:
		reason = fmt.Sprintf("does not accept a command line longer than %d characters", maxCmdLineLength)
	default:
		return line, nil
	}
	return "", fmt.Errorf("cmd.exe %s; launch the program that the .cmd or .bat file wraps instead", reason)
}

// A batchLineBuilder tracks the quoting state of both parsers, because they interpret \" differently: the program
// reads a literal quote, but cmd.exe toggles quoting. Operators are special only to cmd.exe and spaces only to the
// program, so inserting a quote before such a character always quotes it for the relevant parser.
type batchLineBuilder struct {
	strings.Builder
	cmdInQuotes, programInQuotes bool
	trailingBackslashes          int // trailingBackslashes counts the backslashes at the end of the line.
}

func (b *batchLineBuilder) appendArgument(arg string) {
	const operators = "&|<>^()"
	b.WriteByte(' ')
	b.trailingBackslashes = 0
	if arg == "" || strings.ContainsAny(arg, operators+",;=") || strings.ContainsFunc(arg, unicode.IsSpace) {
		b.toggleQuotes()
	}
	for _, r := range arg {
		switch {
		case r == '"':
			b.WriteString(strings.Repeat(`\`, b.trailingBackslashes+1))
			b.cmdInQuotes = !b.cmdInQuotes
		case strings.ContainsRune(operators, r) && !b.cmdInQuotes, (r == ' ' || r == '\t') && !b.programInQuotes:
			b.toggleQuotes()
		}
		b.WriteRune(r)
		b.trailingBackslashes++
		if r != '\\' {
			b.trailingBackslashes = 0
		}
	}
	if b.programInQuotes {
		b.toggleQuotes()
	}
}

func (b *batchLineBuilder) toggleQuotes() {
	b.WriteString(strings.Repeat(`\`, b.trailingBackslashes) + `"`)
	b.trailingBackslashes = 0
	b.cmdInQuotes, b.programInQuotes = !b.cmdInQuotes, !b.programInQuotes
}
