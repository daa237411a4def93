package main

import (
	"slices"
	"strings"
	"testing"
)

// This file tests the command-line parser.

func FuzzCommandLine(f *testing.F) {
	for _, seed := range []string{
		"exec --model a=b tool x --port 1 --dry-run -- -h", "exec tool --log", "exec tool -x --provider",
		"run -q cmd --echo", "run --", "help foundry init",
		"foundry", "foundry -h", "providers remove a b", "exec --=x -", " ", "--version", "models --provider=",
		"foundry init -t a@b.c", "exec -- --",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		argv := strings.Split(line, " ")
		call, err := parseCommandLine(slices.Clone(argv))
		if err != nil {
			usageErr := err.(*commandError)
			if usageErr.exitCode != exitUsage || len(usageErr.hints) == 0 {
				t.Errorf("%q: exit %d with hints %q", line, usageErr.exitCode, usageErr.hints)
			}
			return
		}
		separatorIndex := slices.Index(argv, "--")
		if separatorIndex >= 0 && call.command.layout != optionsAnywhere {
			passthroughArgs := argv[separatorIndex+1:]
			assertEqual(t, "arguments after --", call.args[len(call.args)-len(passthroughArgs):], passthroughArgs)
		}
	})
}

func TestMistypedCommandHintSuggestsSimilarCommandWithoutLaunching(t *testing.T) {
	for line, expected := range map[string]string{
		"model --json":              "pks models --json",
		"Models":                    "pks models",
		"status":                    "pks providers status",
		"provider ad ollama":        "pks providers add ollama",
		"add corp --key sk-1":       "pks providers add",
		"foundry inti":              "pks foundry init",
		"entra ap lst":              "pks entra app list",
		"entra app":                 "pks help entra app",
		"gemini init":               "pks providers add gemini",
		"Ollama":                    "pks providers add ollama",
		"frobnicate":                "pks help",
		"claude --resume":           "pks help run",
		"providers list":            "pks help providers",
		"exce reboot":               "pks help exec",
		"rnu -- reboot":             "pks help run",
		"providers add corp sk-key": "pks providers add NAME",
	} {
		t.Run(line, func(t *testing.T) {
			_, err := parseCommandLine(strings.Fields(line))
			assertEqual(t, "hint", append(getErrorHints(err), "no hint")[0], expected)
		})
	}
}
