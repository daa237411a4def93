package windows

// This file tests Ctrl+C handling and prompts on a Windows console.

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"unsafe"
)

// ctrlCExitCode is the exit code of a console program that Ctrl+C terminates.
const ctrlCExitCode = 0xC000013A

var kernel32 = syscall.NewLazyDLL("kernel32.dll")

// A console provides access to the input and screen buffers of the test process.
type console struct {
	*testEnvironment
	inputFile, outputFile *os.File
}

// runInNewConsole reruns the test in a process with a new hidden console, because Ctrl+C is sent to every process on
// a console.
func runInNewConsole(t *testing.T, test func(console)) {
	const markerVariable, createNoWindow = "PKS_TEST_NEW_CONSOLE", 0x08000000
	if os.Getenv(markerVariable) == "" {
		cmd := exec.Command(testBinaryPath, "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env, cmd.SysProcAttr =
			append(os.Environ(), markerVariable+"=1"), &syscall.SysProcAttr{CreationFlags: createNoWindow}
		if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	c := console{testEnvironment: newTestEnvironment(t)}
	c.inputFile, c.outputFile = c.openDevice("CONIN$"), c.openDevice("CONOUT$")
	signal.Notify(interrupts, os.Interrupt)
	// The test runner may have disabled Ctrl+C handling, and child processes inherit that setting.
	c.requireCallSuccess(kernel32.NewProc("SetConsoleCtrlHandler").Call(0, 0))
	test(c)
}

func (c console) openDevice(device string) *os.File {
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	c.requireNoError(err)
	return file
}

func (c console) requireCallSuccess(result, _ uintptr, err error) {
	c.Helper()
	if result == 0 {
		c.Fatal(err)
	}
}

// sendCtrlC returns after the event is delivered, so that consecutive events are not coalesced.
func (c console) sendCtrlC() {
	c.requireCallSuccess(kernel32.NewProc("GenerateConsoleCtrlEvent").Call(syscall.CTRL_C_EVENT, 0))
	<-interrupts
}

func (c console) sendKeys(keys string) {
	type keyEvent struct { // keyEvent has the memory layout of INPUT_RECORD.
		eventType                                        uint16
		isDown                                           int32
		repeatCount, virtualKeyCode, scanCode, character uint16
		modifiers                                        uint32
	}
	for _, r := range keys {
		event := keyEvent{eventType: 1, isDown: 1, repeatCount: 1, character: uint16(r)}
		if r == '\r' || r == '\b' {
			event.virtualKeyCode = uint16(r)
		}
		var writtenCount uint32
		c.requireCallSuccess(kernel32.NewProc("WriteConsoleInputW").
			Call(c.inputFile.Fd(), uintptr(unsafe.Pointer(&event)), 1, uintptr(unsafe.Pointer(&writtenCount))))
	}
}

func (c console) readScreen() string {
	var cells [4000]uint16
	var readCount uint32
	c.requireCallSuccess(kernel32.NewProc("ReadConsoleOutputCharacterW").Call(c.outputFile.Fd(),
		uintptr(unsafe.Pointer(&cells)), uintptr(len(cells)), 0, uintptr(unsafe.Pointer(&readCount))))
	return syscall.UTF16ToString(cells[:readCount])
}

func (c console) expectOutput(text string) {
	c.Helper()
	c.waitUntil("the console output contains "+text, func() bool { return strings.Contains(c.readScreen(), text) })
}

func (c console) getInputMode() (mode uint32) {
	c.requireNoError(syscall.GetConsoleMode(syscall.Handle(c.inputFile.Fd()), &mode))
	return mode
}

// startInteractivePks starts pks with stderr attached to the console, and with text on stdin that prompts must not
// consume.
func (c console) startInteractivePks(args ...string) *pksProcess {
	r := c.newPksProcess(args...).setStdin("for the child")
	r.cmd.Stderr = c.outputFile
	return r.start()
}

// interruptTree starts pks with a child that executes steps. It sends Ctrl+C after the child and an orphan process
// that ignores Ctrl+C have started.
func (c console) interruptTree(command, steps string) (pks *pksProcess, child, grandchild watchedProcess) {
	c.setenv(stepsVariable + "=spawn-orphan " + steps)
	pks = c.startPks(command, "--echo", testBinaryPath)
	child, grandchild = c.watchProcess("child"), c.watchProcess("grandchild")
	c.sendCtrlC()
	return pks, child, grandchild
}

func TestCtrlCKillsProcessTreeThatIgnoresIt(t *testing.T) {
	runInNewConsole(t, func(c console) {
		pks, child, grandchild := c.interruptTree("exec", "trap write-pid:child sleep")
		pks.assertExit(ctrlCExitCode)
		child.assertTerminated()
		grandchild.assertTerminated()
	})
}

func TestCtrlCAllowsGracePeriodForCleanup(t *testing.T) {
	runInNewConsole(t, func(c console) {
		pks, _, grandchild := c.interruptTree("exec", "trap write-pid:child await-interrupt chat:TOOL_TOKEN exit:9")
		c.assertContains(pks.assertExit(9), "good morning")
		grandchild.assertTerminated()
	})
}

func TestRunDelegatesCtrlCHandlingToCommand(t *testing.T) {
	runInNewConsole(t, func(c console) {
		pks, _, grandchild := c.interruptTree("run",
			"trap write-pid:child await-interrupt write-pid:survivor await-interrupt exit:9")
		c.watchProcess("survivor").assertRunning()
		c.sendCtrlC()
		pks.assertExit(9)
		grandchild.assertRunning()
	})
}

func TestRunKillsDescendantsWhenCtrlCTerminatesChild(t *testing.T) {
	runInNewConsole(t, func(c console) {
		// The child sets the exit code explicitly, because the default Ctrl+C handler of Wine exits with 0.
		pks, _, grandchild := c.interruptTree("run",
			fmt.Sprint("trap write-pid:child await-interrupt exit:", ctrlCExitCode))
		pks.assertExit(ctrlCExitCode)
		grandchild.assertTerminated()
	})
}

func TestCtrlCTerminatesDiscovery(t *testing.T) {
	runInNewConsole(t, func(c console) {
		c.setenv(discoveryStepsVariable + "=write-pid:child sleep")
		pks, child := c.startPks("exec", "--echo", testBinaryPath), c.watchProcess("child")
		c.sendCtrlC()
		pks.assertExit(ctrlCExitCode)
		child.assertTerminated()
	})
}

func TestPromptReadsConsoleInsteadOfStdin(t *testing.T) {
	runInNewConsole(t, func(c console) {
		c.setenv("OPENAI_BASE_URL="+c.startProvider(), stepsVariable+"=report copy-input")
		pks := c.startInteractivePks("exec", testBinaryPath)
		c.expectOutput("[gpt-4o-mini]:")
		c.sendKeys("modèle\r")
		c.assertContains(pks.assertExit(0), "TOOL_MODEL=modèle\n", "for the child")
	})
}

func TestKeyPromptDoesNotEchoKey(t *testing.T) {
	runInNewConsole(t, func(c console) {
		initialMode := c.getInputMode()
		pks := c.startInteractivePks("moonshot", "init", "--base-url", c.startProvider())
		c.expectOutput("(hidden):")
		c.sendKeys(providerKey + "x\b\r")
		pks.assertExit(0)
		c.assertContains(c.readScreen(), "moonshot is stored")
		c.assertNotContains(c.readScreen(), providerKey)
		if finalMode := c.getInputMode(); finalMode != initialMode {
			t.Errorf("the console mode changed from %#x to %#x", initialMode, finalMode)
		}
	})
}
