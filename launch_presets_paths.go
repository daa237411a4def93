package main

import (
	"cmp"
	"path/filepath"
	"strings"
)

// This file locates the agents' directories.

func getClaudeDir() string  { return getEnvPath("CLAUDE_CONFIG_DIR", "~/.claude") }
func getCodexDir() string   { return getEnvPath("CODEX_HOME", "~/.codex") }
func getGeminiDir() string  { return filepath.Join(getEnvPath("GEMINI_CLI_HOME", "~"), ".gemini") }
func getPiDir() string      { return getEnvPath("PI_CODING_AGENT_DIR", "~/.pi/agent") }
func getCopilotDir() string { return getEnvPath("COPILOT_HOME", "~/.copilot") }
func getQwenDir() string    { return getEnvPath("QWEN_HOME", "~/.qwen") }

func getOpencodeConfigDir() string { return filepath.Join(getUserConfigDir(), "opencode") }
func getOpencodeStateDir() string  { return filepath.Join(getUserStateDir(), "opencode") }

const opencodeConfigFiles = "opencode.jsonc opencode.json"

// getEnvPath returns the path in the environment variable, or defaultPath if it is unset, with a leading ~ expanded.
func getEnvPath(variable, defaultPath string) string {
	return expandHome(cmp.Or(getenv(variable), defaultPath))
}

// joinPaths joins dir with each of the space-separated names.
func joinPaths(dir, names string) (paths []string) {
	for name := range strings.FieldsSeq(names) {
		paths = append(paths, filepath.Join(dir, name))
	}
	return paths
}
