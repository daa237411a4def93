package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file restricts the thread that starts a sandboxed command: its capabilities, signals and system calls.

func restrictThread() error {
	if err := dropPrivileges(); err != nil {
		return fmt.Errorf("dropping privileges: %w", err)
	}
	denials := []syscallDenial{
		// The user's shell would execute input that is injected into the terminal.
		{name: "ioctl", argument: 1, value: unix.TIOCSTI},
		{name: "ioctl", argument: 1, value: unix.TIOCLINUX},
		// A vsock can connect to the host of a virtual machine, regardless of the network namespace.
		{name: "socket", argument: 0, value: unix.AF_VSOCK},
	}
	// io_uring_setup and socketcall allow creating sockets with arguments that seccomp cannot read.
	if _, err := os.Stat(wslSocketDir); err == nil {
		const socketcallSocket = 1
		denials = append(denials, syscallDenial{name: "io_uring_setup", argument: anyArguments},
			syscallDenial{name: "socketcall", argument: 0, value: socketcallSocket})
	}
	if !scopeSignals() {
		denials = append(denials, syscallDenial{name: "kill", argument: 0, value: 0, allowsSuspend: true})
	}
	if err := installSeccompFilter(buildSeccompFilter(denials)); err != nil {
		return newSandboxSetupError(fmt.Errorf("filtering system calls: %w", err),
			"the sandbox requires a kernel with seccomp filters")
	}
	return nil
}

// rootCapabilities lets root access all files and processes as usual, but not change mounts.
const rootCapabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID |
	1<<unix.CAP_KILL | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETFCAP | 1<<unix.CAP_NET_BIND_SERVICE

func dropPrivileges() error {
	var retained uint32
	if os.Geteuid() == 0 {
		retained = rootCapabilities
	}
	for capability := uintptr(0); ; capability++ {
		if retained>>capability&1 == 1 {
			continue
		}
		err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		if err == unix.EINVAL {
			break // capability exceeds the highest number that the kernel supports.
		}
		if err != nil {
			return err
		}
	}
	// An empty inheritable set also clears the ambient set.
	capabilitySets := [2]unix.CapUserData{{Effective: retained, Permitted: retained}}
	return errors.Join(
		unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilitySets[0]),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
	)
}

// scopeSignals restricts signals to the sandbox, and reports whether the kernel supports signal scoping (Linux 6.12).
// A PID namespace is insufficient, because kill(0, ...) signals the entire process group, which includes pks.
func scopeSignals() bool {
	attributes := unix.LandlockRulesetAttr{Scoped: unix.LANDLOCK_SCOPE_SIGNAL}
	ruleset, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET,
		uintptr(unsafe.Pointer(&attributes)), unsafe.Sizeof(attributes), 0)
	if errno != 0 {
		return false
	}
	defer unix.Close(int(ruleset))
	_, _, errno = unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0)
	return errno == 0
}

// A syscallDenial makes a system call fail with EPERM if the low 32 bits of one argument equal value.
type syscallDenial struct {
	name          string
	argument      int // argument is the index of the compared argument, or anyArguments.
	value         uint32
	allowsSuspend bool // If set, calls whose second argument is SIGTSTP are allowed.
}

const anyArguments = -1

// A syscallABI contains the system call numbers of one architecture that the kernel can execute.
type syscallABI struct {
	auditArch uint32
	numbers   map[string]uint32
}

func listSyscallABIs() []syscallABI {
	if runtime.GOARCH == "arm64" || runtime.GOARCH == "arm" {
		return []syscallABI{
			{
				unix.AUDIT_ARCH_AARCH64,
				map[string]uint32{"ioctl": 29, "socket": 198, "kill": 129, "io_uring_setup": 425},
			},
			{unix.AUDIT_ARCH_ARM, map[string]uint32{"ioctl": 54, "socket": 281, "kill": 37, "io_uring_setup": 425}},
		}
	}
	const x32 = 1 << 30
	return []syscallABI{
		{unix.AUDIT_ARCH_X86_64, map[string]uint32{"ioctl": 16, "socket": 41, "kill": 62, "io_uring_setup": 425}},
		{unix.AUDIT_ARCH_X86_64, map[string]uint32{
			"ioctl": x32 | 514, "socket": x32 | 41, "kill": x32 | 62, "io_uring_setup": x32 | 425,
		}},
		{unix.AUDIT_ARCH_I386, map[string]uint32{
			"ioctl": 54, "socket": 359, "kill": 37, "io_uring_setup": 425, "socketcall": 102,
		}},
	}
}

// buildSeccompFilter returns a BPF program with one block for each denial and ABI. It denies every system call of an
// architecture that listSyscallABIs does not list.
func buildSeccompFilter(denials []syscallDenial) (filter []unix.SockFilter) {
	const (
		load, jumpIfEqual                         = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ
		numberOffset, archOffset, argumentsOffset = 0, 4, 16 // These are offsets in seccomp_data.
		allow, deny                               = unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	)
	type condition struct{ offset, value uint32 }
	addBlock := func(action uint32, conditions ...condition) {
		for i, c := range conditions {
			remainingCount := uint8(2*(len(conditions)-i) - 1)
			filter = append(filter, unix.SockFilter{Code: load, K: c.offset},
				unix.SockFilter{Code: jumpIfEqual, K: c.value, Jf: remainingCount})
		}
		filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: action})
	}
	abis := listSyscallABIs()
	for _, abi := range abis {
		for _, denial := range denials {
			number, exists := abi.numbers[denial.name]
			if !exists {
				continue
			}
			conditions := []condition{{numberOffset, number}, {archOffset, abi.auditArch}}
			if denial.allowsSuspend {
				addBlock(allow, append(conditions, condition{argumentsOffset + 8, uint32(unix.SIGTSTP)})...)
			}
			if denial.argument != anyArguments {
				conditions = append(conditions, condition{argumentsOffset + 8*uint32(denial.argument), denial.value})
			}
			addBlock(deny, conditions...)
		}
	}
	for _, abi := range abis {
		addBlock(allow, condition{archOffset, abi.auditArch})
	}
	addBlock(deny)
	return filter
}

func installSeccompFilter(filter []unix.SockFilter) error {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Without SPEC_ALLOW, older kernels enable speculation mitigations that slow down every filtered process.
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW,
		uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}
