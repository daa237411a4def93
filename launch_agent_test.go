package main

import (
	"strings"
	"testing"
)

// This file tests the identification of agents and the parsing of their settings.

func TestIdentifyProgramSkipsPackageRunners(t *testing.T) {
	for _, c := range []struct {
		commandLine, program string
		argsStart            int
	}{
		{commandLine: "bin/Claude.EXE -p hi", program: "claude", argsStart: 1},
		{commandLine: "npx.cmd @openai/codex exec", program: "@openai/codex", argsStart: 2},
		{commandLine: "npx --yes @google/gemini-cli@0.72.0 -p hi", program: "@google/gemini-cli", argsStart: 3},
		{commandLine: "npx -p @openai/codex -- codex exec", program: "codex", argsStart: 5},
		{commandLine: "npx --registry http://mirror @openai/codex", program: "@openai/codex", argsStart: 4},
		{
			commandLine: "bunx --bun @anthropic-ai/claude-code@latest",
			program:     "@anthropic-ai/claude-code", argsStart: 3,
		},
		{commandLine: "pnpm --silent dlx --package=x @openai/codex hi", program: "@openai/codex", argsStart: 5},
		{commandLine: "npx prettier @openai/codex", program: "prettier", argsStart: 2},
		{commandLine: "pnpm add @openai/codex", program: "pnpm", argsStart: 1},
		{commandLine: "npx -w app --node-options --inspect @openai/codex", program: "@openai/codex", argsStart: 6},
		{commandLine: "pnpm -w --reporter silent dlx @openai/codex", program: "@openai/codex", argsStart: 6},
		{commandLine: "pnpm -w dlx @openai/codex", program: "@openai/codex", argsStart: 4},
		{commandLine: "pnpm dlx --shell-mode codex", program: "pnpm", argsStart: 1},
		{commandLine: "npx -c codex", program: "npx", argsStart: 1},
		{commandLine: "npx -p", program: "npx", argsStart: 1},
		{commandLine: "node codex", program: "node", argsStart: 1},
	} {
		t.Run(c.commandLine, func(t *testing.T) {
			program, argsStart := identifyProgram(strings.Fields(c.commandLine))
			assertEqual(t, "program", program, c.program)
			assertEqual(t, "argsStart", argsStart, c.argsStart)
		})
	}
}

func TestCodexModelIsReadFromTopLevelTOMLKey(t *testing.T) {
	for _, c := range []struct{ name, config, expected string }{
		{name: "CRLF and a comment", config: "model_provider = \"x\"\r\n  model=\"gpt\"  # mine\r\n", expected: "gpt"},
		{name: "key in a comment and in a table", config: "# model = \"old\"\n[agents]\nmodel = \"other\""},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "model", findTopLevelTOMLValue(c.config, "model"), c.expected)
		})
	}
}

func TestSettingsAreFoundByDottedKey(t *testing.T) {
	file := settingsFile{content: normalizeJSONC(`{ // a comment
		"model": {"name": "http://a/*b*/"}, /* "tools": 1, */ "ui": 7, "recent": [{"id": "a,]"},],}`)}
	for _, c := range []struct{ name, key, expected string }{
		{name: "string with comment delimiters", key: "model.name", expected: "http://a/*b*/"},
		{name: "object", key: "model"},
		{name: "member of a number", key: "ui.theme"},
		{name: "key in a comment", key: "tools"},
		{name: "array element", key: "recent.0.id", expected: "a,]"},
		{name: "index out of range", key: "recent.1.id"},
	} {
		t.Run(c.name, func(t *testing.T) { assertEqual(t, c.key, file.getString(c.key), c.expected) })
	}
}
