package windows

// This file tests agent presets on Windows.

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPresetIsAppliedToAgentStartedByScript(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeShim(`npm bin\codex.cmd`, testBinaryPath)
	s.writeFile(`npm bin\Claude.exe`, s.readFile(testBinaryPath))
	s.writeFile(`temp\keep`, "")
	s.setenv("PATH="+s.resolvePath("npm bin"), "TMP="+s.resolvePath("temp"),
		stepsVariable+"=arguments report copy-input exit:7")
	runScript := func(commandLine string) string {
		script := s.writeScript("nightly.cmd", "@"+commandLine+"\n@exit /b %errorlevel%")
		return s.newPksProcess("run", "--echo", "--model", "echo", script).setStdin("typed").start().assertExit(7)
	}

	output := runScript(`codex exec "a & b"`)
	s.assertContains(output, "-c\x00model_provider=\"pks\"\x00", "\x00exec\x00a & b\x00", "typed")
	if presetCount := strings.Count(output, "\x00model_provider="); presetCount != 1 {
		s.Errorf("the preset was applied to codex %d times, expected once", presetCount)
	}
	s.assertContains(runScript("CLAUDE"), "ANTHROPIC_AUTH_TOKEN=", "ANTHROPIC_MODEL=echo")
	if os.RemoveAll(filepath.Dir(s.writeFile(`probe\file`, ""))) != nil {
		t.Log("skipping the cleanup check, because os.RemoveAll fails under Wine 8")
	} else if remaining, _ := filepath.Glob(s.resolvePath(`temp\pks-*`)); remaining != nil {
		s.Errorf("temporary files remain after the run: %q", remaining)
	}
}
