package main

import (
	"path/filepath"
	"runtime"
	"slices"
)

// This file defines the preset of Goose.

func newGoosePreset() preset {
	return preset{
		title: "Goose", mechanism: "variables",
		markers: []string{"@aaif/goose", "block-goose"}, minBinaryBytes: 80 << 20,
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "OPENAI_API_KEY",
		api: "openai", messagesAPI: &messagesAPIConfig{api: "anthropic", tokenVariable: "ANTHROPIC_API_KEY"},
		nonModelCommands: []string{
			"configure", "info", "mcp", "recipe", "skills", "plugin", "update", "completion", "help",
		},

		modelOptions: []string{"--model"}, modelVariable: "GOOSE_MODEL",
		modelSettings: []string{"providers.{active_provider}.model", "GOOSE_MODEL"},
		settingsFiles: []string{filepath.Join(getGooseConfigDir(), "config.yaml")},
		cloudSettings: []cloudSetting{{
			keys: []string{"active_provider", "GOOSE_PROVIDER"}, variable: "GOOSE_PROVIDER",
			selectsCloud: isCloudProviderName,
		}},

		removedVariables: []string{"OPENAI_HOST", "OPENAI_BASE_PATH"}, // These variables override OPENAI_BASE_URL.
		variables: map[string]string{
			"GOOSE_PROVIDER": "{api}", "GOOSE_SUBAGENT_PROVIDER": "{api}", "GOOSE_MODEL": "{name}",
			"ANTHROPIC_HOST": "{url}",
		},
		defaultVariables: map[string]string{
			"GOOSE_CONTEXT_LIMIT":  "{context}",
			"GOOSE_MAX_TOKENS":     "{output}",
			"GOOSE_STREAM_TIMEOUT": "{timeoutSeconds}",
			"OPENAI_TIMEOUT":       "{timeoutSeconds}",
			"ANTHROPIC_TIMEOUT":    "{timeoutSeconds}",
		},
		defaultOutputLimit: 4096,
		adjustPlan:         adjustGoosePlan,
	}
}

// adjustGoosePlan adds --provider to a session, because the provider of a resumed session or of a recipe takes
// precedence over GOOSE_PROVIDER.
func adjustGoosePlan(plan *presetPlan, _ runDescription, args agentArgs, _ []settingsFile) error {
	api := plan.variables["GOOSE_PROVIDER"]
	provider, hasProvider := args.lookupOption("--provider")
	if hasProvider && provider != api {
		return newBypassError("goose", "its arguments contain --provider", "remove --provider from the arguments")
	}
	if !hasProvider && len(args) > 0 && slices.Contains([]string{"run", "session", "s"}, args[0]) {
		plan.userArgs = slices.Insert(plan.userArgs, 1, "--provider", api)
	}
	return nil
}

func getGooseConfigDir() string {
	if runtime.GOOS == "windows" && getenv("GOOSE_PATH_ROOT") == "" {
		return filepath.Join(getenv("APPDATA"), "Block", "goose", "config")
	}
	return getGooseDir("config", "XDG_CONFIG_HOME", "~/.config")
}

// getGooseDir returns the directory name in GOOSE_PATH_ROOT if that is set, and otherwise Goose's directory in the
// XDG base directory that variable or defaultPath specifies.
func getGooseDir(name, variable, defaultPath string) string {
	if root := getEnvPath("GOOSE_PATH_ROOT", ""); root != "" {
		return filepath.Join(root, name)
	}
	return filepath.Join(getEnvPath(variable, defaultPath), "goose")
}
