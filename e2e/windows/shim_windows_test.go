package windows

// This file tests that batch file shims receive their arguments unchanged.

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// shimText is a batch file that locates its target program and forwards %*, like the shims of npm.
const shimText = `@echo off
goto start
:find_directory
set "directory=%~dp0"
exit /b
:start
setlocal
call :find_directory
"%directory%\target.exe" %*
`

// blockShimText forwards %* inside a parenthesized block, like the shims of pnpm and older npm versions.
const blockShimText = `@echo off
if exist "%~dp0\target.exe" (
  "%~dp0\target.exe" %*
) else (
  echo no target
)
`

// writeShim writes a shim and copies target into the same directory.
func (s *testEnvironment) writeShim(name, target string) string {
	s.setenv(stepsVariable + "=arguments")
	s.writeFile(filepath.Join(filepath.Dir(name), "target.exe"), s.readFile(target))
	return s.writeScript(name, shimText)
}

// runForEachTarget runs test with a Go program and a C program, because each runtime has a separate command-line
// parser.
func runForEachTarget(t *testing.T, test func(s *testEnvironment, target string)) {
	t.Run("Go", func(t *testing.T) { test(newTestEnvironment(t), testBinaryPath) })
	t.Run("C", func(t *testing.T) {
		if _, err := os.Stat(getProgramPath("arguments.exe")); err != nil {
			t.Skip("gcc is not installed")
		}
		test(newTestEnvironment(t), getProgramPath("arguments.exe"))
	})
}

func (s *testEnvironment) getReceivedArgs(command string, args ...string) []string {
	s.Helper()
	r := s.startPks(slices.Concat([]string{"run", "-q", "--echo", command}, args)...)
	r.cmd.Wait()
	fields := strings.Split(r.stdout.String(), "\x00")
	if r.stderr.Len() > 0 || fields[len(fields)-1] != "" {
		s.Errorf("for %q, cmd.exe produced unexpected output: stdout %q, stderr %q", args, &r.stdout, &r.stderr)
	}
	return fields[:len(fields)-1]
}

func (s *testEnvironment) assertArgsUnchanged(command string, args ...string) {
	s.Helper()
	if actual := s.getReceivedArgs(command, args...); !slices.Equal(actual, args) {
		s.Errorf("arguments passed through %s:\n  actual %q\nexpected %q", filepath.Base(command), actual, args)
	}
}

var specialCharacterArgs = [][]string{
	{},
	{"plain", "two words", "tab\there", " padded "},
	{"", "between", "", ""},
	{"a&b", "a|b", "a>b", "a<b", "(a)", ")", "&&", "||"},
	{"a^b", "^", "^^", "^&"},
	{"!PATH!", "hello!"},
	{",a", ";", "=", "a=b"},
	{`C:\directory\`, `C:\my directory\`, `\\`, `a&\`},
	{`say "hi"`, `"quoted"`, `""`, `\"`, `\\"`, `"\`},
	{`"`, "&echo injected", "two words", ""},
	{`"&echo injected&"`, `a" | b "c`},
	{`{"text": "a & b", "path": "C:\\x\\"}`},
	{"naïve", "日本語", "😀", "\u00a0"},
	{"*", "?", "/?", "@a", ":a"},
}

func TestProgramReceivesArgumentsUnchanged(t *testing.T) {
	runForEachTarget(t, func(s *testEnvironment, target string) {
		s.setenv(stepsVariable + "=arguments")
		s.assertArgsUnchanged(target, append(slices.Concat(specialCharacterArgs...), "%PATH%", "two\r\nlines")...)
	})
}

func TestShimReceivesArgumentsUnchanged(t *testing.T) {
	runForEachTarget(t, func(s *testEnvironment, target string) {
		shim, blockShim := s.writeShim("tool.cmd", target), s.writeScript("block.cmd", blockShimText)
		for _, args := range specialCharacterArgs {
			s.assertArgsUnchanged(shim, args...)
			s.assertArgsUnchanged(blockShim, args...)
		}
	})
}

// Quoting state persists across characters and arguments, so this test covers every combination of up to four
// characters.
func TestShimReceivesAllCharacterCombinationsUnchanged(t *testing.T) {
	combinations := []string{""}
	for i := 0; len(combinations[i]) < 4; i++ {
		for _, r := range `a "\&^` {
			combinations = append(combinations, combinations[i]+string(r))
		}
	}
	runForEachTarget(t, func(s *testEnvironment, target string) {
		shim := s.writeShim("tool.cmd", target)
		for args := range slices.Chunk(combinations, 100) {
			s.assertArgsUnchanged(shim, args...)
		}
	})
}

func TestShimPathMayContainSpecialCharacters(t *testing.T) {
	s := newTestEnvironment(t)
	for _, name := range []string{
		`Program Files (x86)\my tool.cmd`,
		`R&D\a&b.CMD`,
		`it's, a=b;\tool.bat`,
		`up^\tool.cmd`,
		`hey!\tool.cmd`,
		`naïve\tool.cmd`,
	} {
		s.assertArgsUnchanged(s.writeShim(name, testBinaryPath), "two words", `"a&b"`)
	}
}

func TestShimReceivesSinglePercentSign(t *testing.T) {
	s := newTestEnvironment(t)
	// Unlike Microsoft's cmd.exe, Wine's cmd.exe expands the text of %* a second time.
	if output, _ := exec.Command("cmd.exe", "/d", "/c", s.writeScript("probe.cmd", "@echo %*"),
		"100%").Output(); string(output) != "100%\r\n" {
		t.Skipf("without pks, this cmd.exe expands 100%% to %q", output)
	}
	shim := s.writeShim("tool.cmd", testBinaryPath)
	for _, arg := range []string{"100%", "%1", "%*", "a%20b"} {
		s.assertArgsUnchanged(shim, arg)
	}
	s.assertArgsUnchanged(s.writeShim(`100%\tool.cmd`, testBinaryPath), "plain")
}

func TestShimIsDetectedWithTrailingDotOrSpace(t *testing.T) {
	s := newTestEnvironment(t)
	shim := s.writeShim("tool.cmd", testBinaryPath)
	for _, suffix := range []string{".", " "} {
		s.assertArgsUnchanged(shim+suffix, "a&b")
	}
}

func TestShimRejectsArgumentsThatCmdWouldModify(t *testing.T) {
	s := newTestEnvironment(t)
	shim := s.writeShim("tool.cmd", testBinaryPath)
	for _, testCase := range []struct {
		reason  string
		command []string
	}{
		{"two % signs", []string{shim, "%PATH%"}},
		{"two % signs", []string{shim, "5%", "6%"}},
		{"two % signs", []string{s.writeShim(`%OS%\tool.cmd`, testBinaryPath)}},
		{"line break", []string{shim, "one\necho two"}},
		{"line break", []string{shim, "one\rtwo"}},
		{"control character", []string{shim, "one\x1atwo"}},
		{"8191 characters", []string{shim, strings.Repeat("a", 8191)}},
	} {
		if output := s.startPks(append([]string{"run", "--echo"}, testCase.command...)...).
			assertExit(127, testCase.reason); output != "" {
			t.Errorf("expected %q to be rejected, but it printed %q", testCase.command, output)
		}
	}
}

func TestShimSupportsDiscoveryAndPropagatesExitCode(t *testing.T) {
	s := newTestEnvironment(t)
	shim := s.writeShim(`my tools\notes.cmd`, testBinaryPath)
	s.setenv(stepsVariable + "=arguments chat:TOOL_TOKEN exit:7")
	s.assertContains(s.startPks("exec", "--echo", shim, "a b", "--", "--c").assertExit(7), "a b\x00--c\x00",
		"good morning")
}

func TestCodexPresetIsPassedThroughShim(t *testing.T) {
	runForEachTarget(t, func(s *testEnvironment, target string) {
		s.setenv("PATH=" + filepath.Dir(s.writeShim(`npm global\codex.cmd`, target)))
		const prompt = `say "this & that"`
		actual := s.getReceivedArgs("codex", "exec", "-m", "echo", prompt)
		var port int
		for _, arg := range actual {
			fmt.Sscanf(arg, `model_providers.pks.base_url="http://127.0.0.1:%d`, &port)
		}
		expected := []string{
			"-c", `model_provider="pks"`,
			"-c", `model_providers.pks.name="pks"`,
			"-c", fmt.Sprintf(`model_providers.pks.base_url="http://127.0.0.1:%d/pks/v1"`, port),
			"-c", `model_providers.pks.env_key="OPENAI_API_KEY"`,
			"-c", `model_providers.pks.wire_api="responses"`,
			"-c", `model_providers.pks.supports_websockets=false`,
			"-c", `model_providers.pks.stream_idle_timeout_ms=3600000`,
			"exec", "-m", "echo", prompt,
		}
		if !slices.Equal(actual, expected) {
			s.Errorf("arguments:\n  actual %q\nexpected %q", actual, expected)
		}
	})
}
