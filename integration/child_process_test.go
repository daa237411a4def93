//go:build linux

package integration

// This file tests the exit status, signal handling and terminal of the child process.

import (
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

const exitBySIGINT = -int(syscall.SIGINT)

// startOrphanScript starts a process that shares no parent, process group or session with the tool, and writes its PID
// to the file "orphan". The script blocks until the process is outside the terminal's foreground process group, in
// which Ctrl+C would send it SIGINT.
const startOrphanScript = `echo $(setsid -f sh -c 'echo $$; exec sleep 300 >&2' </dev/null 2>/dev/null) > orphan; `

func (s *testEnvironment) assertOrphanRunning(expected bool) {
	s.Helper()
	pid, err := strconv.Atoi(strings.TrimSpace(s.readFile("orphan")))
	requireNoError(s.T, err)
	isRunning := func() bool { return isProcessRunning(strconv.Itoa(pid)) }
	defer func() {
		if isRunning() {
			syscall.Kill(pid, syscall.SIGKILL)
		}
	}()
	if expected {
		assertEqual(s.T, "the orphan process is running", isRunning(), true)
	} else { // A killed process exits only when it is next scheduled.
		waitUntil(s.T, "the orphan process exits", func() bool { return !isRunning() })
	}
}

func TestChildExitStatusIsPropagated(t *testing.T) {
	s := newTestEnvironment(t)
	for body, expected := range map[string]int{
		"exit 0":        0,
		"exit 42":       42,
		"exit 130":      130,
		"kill -TERM $$": 143,
		"kill -KILL $$": 137,
		"kill -INT $$":  exitBySIGINT,
	} {
		s.runSubtest(body, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, body, s.runPks("exec", s.writeTool(body)).exitCode, expected)
		})
	}
}

func TestToolRemovedAfterDiscoveryIsNotStarted(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("exec", s.writeScript("once", `rm "$0"; echo '{"manifestVersion":"v1"}'`)).
		assertFailure(exitNotStarted, "cannot start")
}

func TestNormalExitDoesNotKillDescendants(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("exec", s.writeTool(startOrphanScript+"exit 3")).assertFailure(3)
	s.assertOrphanRunning(true)
}

func TestSignalsAreForwardedAndProcessTreeIsKilled(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		trap     string
		signal   syscall.Signal
		expected int
	}{
		"interrupt":               {trap: "", signal: syscall.SIGINT, expected: exitBySIGINT},
		"interrupt, handled":      {trap: "trap 'exit 5' INT;", signal: syscall.SIGINT, expected: 5},
		"interrupt, ignored":      {trap: "trap '' INT;", signal: syscall.SIGINT, expected: exitBySIGINT},
		"terminate":               {trap: "", signal: syscall.SIGTERM, expected: 143},
		"terminate, slow handler": {trap: "trap 'sleep 2.5; exit 6' TERM;", signal: syscall.SIGTERM, expected: 6},
		"SIGHUP, handled":         {trap: "trap 'exit 7' HUP;", signal: syscall.SIGHUP, expected: 7},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			process := s.spawn("exec", s.writeTool(c.trap+startOrphanScript+"echo up; sleep 300 & wait"))
			process.readLine()
			process.sendSignal(c.signal)
			assertEqual(t, "exit code", process.wait().exitCode, c.expected)
			s.assertOrphanRunning(false)
		})
	}
}

func TestProxyServesRequestsDuringGracePeriod(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	run := s.launch("exec", s.writeTool("exec 3<&0; trap 'touch signaled; cat <&3; exit 4' INT; ("+
		strings.TrimSuffix(reporterScript, "; exec cat >/dev/null")+"); sleep 300 & wait",
		newRequiredCapability(newProviderOption(compatibleKind, gatewayVariables))))
	run.sendSignal(syscall.SIGINT)
	waitUntil(t, "the child receives the signal", func() bool { return s.runShell("test -e signaled").exitCode == 0 })
	assertResponse(t, run.get("/save"), 200)
	assertEqual(t, "exit code", run.stop().exitCode, 4)
}

func TestCtrlCIsDeliveredOnceThenChildIsKilled(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("trap 'echo int >> count; echo caught' INT;" + startOrphanScript +
		"echo up; while :; do sleep 300 & wait; done")
	s.startTerminal("exec pks exec ./tool").expectOutput("up").sendKeys("\x03").wait().assertFailure(exitBySIGINT)
	assertEqual(t, "received signals", s.readFile("count"), "int\n")
	s.assertOrphanRunning(false)
}

func TestSecondCtrlCSkipsGracePeriod(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("trap 'trap \"\" INT; echo caught; sleep 1.8; exit 9' INT; echo up; sleep 300 & wait")
	terminal := s.startTerminal("exec pks exec ./tool").expectOutput("up").sendKeys("\x03").expectOutput("caught")
	// The child may report the first SIGINT before pks is scheduled, and two pending signals are merged into one.
	waitUntil(t, "pks has handled the first SIGINT", func() bool { return isProcessIdle(terminal.cmd.Process.Pid) })
	terminal.sendKeys("\x03").wait().assertFailure(exitBySIGINT)
}

func TestCtrlCStopsParentShellLoop(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("echo up; exec sleep 300")
	terminal := s.startTerminal(`exec bash -c 'for i in 1 2; do pks exec ./tool; echo again; done'`).expectOutput("up").
		sendKeys("\x03")
	assertNotContains(t, terminal.wait().assertFailure(exitBySIGINT).stderr, "again")
}

func TestProcessTreeKillExcludesInheritedChildren(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("kill -INT $$")
	s.runShell("sleep 300 >/dev/null 2>&1 & echo $! > orphan; exec pks exec ./tool").assertFailure(exitBySIGINT)
	s.assertOrphanRunning(true)
}

func TestSuspendedChildResumesInForeground(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ body, keys string }{
		"Ctrl+Z in the terminal":    {body: "", keys: "\x1a"},
		"SIGTSTP to the child only": {body: "kill -TSTP $$;"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.env["PS1"] = "ready> "
			s.writeTool(`echo "up$((1+1))";` + c.body + `read line; echo "received $line"; exit 8`)
			terminal := s.startTerminal("exec bash --norc -i").expectOutput("ready> ").sendKeys("pks exec ./tool\n").
				expectOutput("up2").sendKeys(c.keys)
			terminal.expectOutput("Stopped", "ready> ").sendKeys("fg\n").expectOutput("pks exec ./tool").
				sendKeys("hello\n").expectOutput("received hello")
			terminal.expectOutput("ready> ").sendKeys("echo status=$?\n").expectOutput("status=8")
		})
	}
}

func TestChildIgnoresSIGHUPUnderNohup(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("kill -HUP $PPID $$; echo alive")
	assertEqual(t, "stdout", s.runShell("nohup pks exec ./tool").assertSuccess().stdout, "alive\n")
}

func TestExtraDescriptorsAreInherited(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("input", "from three")
	s.writeTool("cat <&3")
	assertEqual(t, "stdout", s.runShell("pks exec ./tool 3<input").assertSuccess().stdout, "from three")
}

func TestChildTerminatesWhenPksIsKilled(t *testing.T) {
	s := newTestEnvironment(t)
	process := s.spawn("exec", s.writeTool("echo $$; exec sleep 300"))
	childPID := process.readLine()
	process.sendSignal(syscall.SIGKILL)
	waitUntil(t, "the child process exits", func() bool { return !isProcessRunning(childPID) })
}

func TestRunDelegatesCtrlCHandlingToCommand(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript("repl", "trap 'echo caught' INT;"+startOrphanScript+
		`echo up; until read line; do :; done; sleep 2.5; echo "received $line"`)
	terminal := s.startTerminal("exec pks run --echo ./repl").expectOutput("up").sendKeys("\x03").
		expectOutput("caught").sendKeys("\x03").expectOutput("caught")
	terminal.sendKeys("more\n").wait().assertSuccess("received more")
	s.assertOrphanRunning(true)
}

func TestRunKillsProcessTreeWhenCtrlCTerminatesCommand(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript("plain", startOrphanScript+"echo up; exec sleep 300")
	s.startTerminal("exec pks run --echo ./plain").expectOutput("up").sendKeys("\x03").wait().
		assertFailure(exitBySIGINT)
	s.assertOrphanRunning(false)
}

func TestSignalToPksAndProcessGroupIsCountedOnce(t *testing.T) {
	s := newTestEnvironment(t)
	// The child starts a new session, so that it receives only the signals that pks forwards.
	s.writeScript("inner", "trap 'trap \"\" INT; sleep 0.3; exit 5' INT; echo up; sleep 300 & wait")
	process := s.spawn("exec", s.writeTool("exec setsid ./inner"))
	process.readLine()
	process.sendSignal(syscall.SIGINT)
	requireNoError(t, syscall.Kill(-process.cmd.Process.Pid, syscall.SIGINT))
	assertEqual(t, "exit code", process.wait().exitCode, 5)
}

func TestSignalAtEndOfDiscoveryIsHandled(t *testing.T) {
	s := newTestEnvironment(t)
	tool := s.writeScript("tool", `[ -z "$PKS_DISCOVERY" ] && exec sleep 300
echo '{"manifestVersion":"v1"}'; (sleep 0.05; kill -TERM $PPID; sleep 1) &`)
	assertEqual(t, "exit code", s.runPks("exec", tool).exitCode, 143)
}

func TestSIGTERMBeforeLaunchExitsWith143(t *testing.T) {
	t.Parallel()
	for name, prefix := range map[string]string{"child process": "", "as PID 1": "unshare -rpf "} {
		t.Run(name, func(t *testing.T) {
			u := newTestUser(t, os.Getuid())
			// pks runs the key command during model resolution.
			u.writeFile("key", "first-key-0123456789")
			u.writeScript("get-key", `cat key 2>/dev/null || { kill -TERM "$1"; sleep 5; }`)
			u.runPks("providers", "add", "slow", "--base-url", u.upstream.URL+"/v1", "--key-command",
				"./get-key $PPID").assertSuccess()
			requireNoError(t, os.Remove(u.resolvePath("key")))
			for _, commandLine := range []string{"run --model slow/m echo launched", "serve --model slow/m"} {
				run := u.runShell("exec " + prefix + "pks " + commandLine)
				run.assertFailure(143)
			}
		})
	}
}

func TestOtherSignalsAreForwardedOnceWithoutEndingRun(t *testing.T) {
	t.Parallel()
	const body = `for s in USR1 USR2 QUIT; do trap "echo $s" $s; done; trap 'exit 3' ALRM; ` + startOrphanScript +
		`echo $$; while :; do sleep 0.05; done`
	for _, command := range []string{"exec", "run"} {
		t.Run(command, func(t *testing.T) {
			s := newTestEnvironment(t)
			process := s.spawn(command, "--echo", s.writeTool(body))
			pid, err := strconv.Atoi(process.readLine())
			requireNoError(t, err)
			for range 2 {
				for name, signal := range map[string]syscall.Signal{
					"USR1": syscall.SIGUSR1,
					"USR2": syscall.SIGUSR2,
					"QUIT": syscall.SIGQUIT,
				} {
					process.sendSignal(signal)
					assertEqual(t, "received signal", process.readLine(), name)
				}
			}
			requireNoError(t, syscall.Kill(pid, syscall.SIGALRM))
			assertEqual(t, "exit code", process.wait().exitCode, 3)
			s.assertOrphanRunning(true)
		})
	}
}

func TestClosedStderrDoesNotTerminateRun(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	reader, writer, err := os.Pipe()
	requireNoError(t, err)
	defer writer.Close()
	reader.Close()
	cmd := s.newCommand(getPksBinary(), "run", "--usage", "sh", "-c", "exit 7")
	cmd.Stderr = writer
	cmd.Run()
	assertEqual(t, "exit code", getExitCode(cmd), 7)
}

func TestRunKillsKeyCommandButNotItsDaemon(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("vault", "echo stored-key")
	s.runPks("moonshot", "init", "--key-command", ". ./vault", "--base-url",
		s.startFakeServer(newModelListHandler("m")).URL).assertSuccess()

	s.writeFile("vault", startOrphanScript+"echo stored-key")
	run := s.launchProxiedTool("moonshot")
	assertResponse(t, run.get("/models"), 200)
	run.sendSignal(syscall.SIGTERM)
	run.wait()
	s.assertOrphanRunning(true)

	s.writeFile("orphan", "")
	s.writeFile("vault", "sleep 300 & echo $! > orphan; wait")
	run = s.launchProxiedTool("moonshot")
	run.sendRawRequest("GET /models")
	waitUntil(t, "the key command starts", func() bool { return s.readFile("orphan") != "" })
	run.stop().assertSuccess()
	s.assertOrphanRunning(false)
}

func TestInterpreterDiscoveryFailureSuggestsAlternatives(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("tool.sh", "")
	s.runPks("exec", "sh", "tool.sh", "a b").assertFailure(exitFailure, "discovery failed for sh", "#!/usr/bin/env sh",
		"chmod +x ./tool.sh && pks exec ./tool.sh -- 'a b'", "pks run -- sh tool.sh 'a b'")
}
