package main

import (
	"cmp"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// This file defines the configuration that each coding agent requires in addition to the SDK variables.

func newClaudePreset() preset {
	dir := getClaudeDir()
	var cloudSettings []cloudSetting
	for cloud := range strings.FieldsSeq("BEDROCK VERTEX FOUNDRY MANTLE ANTHROPIC_AWS ANTHROPIC_GOOGLE_CLOUD") {
		keys := []string{"env.CLAUDE_CODE_USE_" + cloud}
		cloudSettings = append(cloudSettings, cloudSetting{keys: keys, selectsCloud: isTruthy})
	}
	return preset{
		title: "Claude Code", mechanism: "variables",
		// Claude Code prompts for approval of each new ANTHROPIC_API_KEY, so use ANTHROPIC_AUTH_TOKEN.
		vendor: kindAnthropic, urlVariable: "ANTHROPIC_BASE_URL", tokenVariable: "ANTHROPIC_AUTH_TOKEN",
		bypassVariables: []string{"CLAUDE_CODE_USE_*", "ANTHROPIC_UNIX_SOCKET"},
		bypassOptions:   []string{"--cloud", "--environment", "--bg", "--background"},

		modelOptions: []string{"--model"}, modelVariable: "ANTHROPIC_MODEL", modelSettings: []string{"model"},
		settingsOption: "--settings", cloudSettings: cloudSettings,
		settingsFiles: []string{
			getClaudeManagedSettingsPath(),
			".claude/settings.local.json", ".claude/settings.json", filepath.Join(dir, "settings.json"),
		},
		tiers: []tier{
			{"opus", "ANTHROPIC_DEFAULT_OPUS_MODEL", "claude-opus-5-6"},
			{"sonnet", "ANTHROPIC_DEFAULT_SONNET_MODEL", "claude-sonnet-5-6"},
			{"haiku", "ANTHROPIC_DEFAULT_HAIKU_MODEL", "claude-haiku-5-5"},
			{"fable", "ANTHROPIC_DEFAULT_FABLE_MODEL", "claude-fable-5"},
		},

		removedVariables: []string{"ANTHROPIC_API_KEY"},
		// Without this variable, an env block in any Claude Code settings file overrides the run's variables.
		variables: map[string]string{"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"},
		defaultVariables: map[string]string{
			"CLAUDE_CODE_MAX_CONTEXT_TOKENS":  "{context}", // This variable applies only to unknown models.
			"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "{compactionLimit}",
			"CLAUDE_CODE_MAX_OUTPUT_TOKENS":   "{output}",

			"API_TIMEOUT_MS":                      "{timeoutMillis}",
			"API_FORCE_IDLE_TIMEOUT":              "0", // This value disables the idle timeout of the HTTP client.
			"CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": "{timeoutMillis}",
			"CLAUDE_STREAM_IDLE_TIMEOUT_MS":       "{timeoutMillis}",
			"CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS":  "{timeoutMillis}",
			"CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": "{timeoutMillis}",
		},
		minContextLength: 100_000, defaultOutputLimit: 32_000,
	}
}

func getClaudeManagedSettingsPath() string {
	dirs := map[string]string{
		"darwin": "/Library/Application Support/ClaudeCode", "windows": `C:\Program Files\ClaudeCode`,
	}
	return filepath.Join(cmp.Or(dirs[runtime.GOOS], "/etc/claude-code"), "managed-settings.json")
}

func newCodexPreset() preset {
	dir := getCodexDir()
	return preset{
		title: "Codex", mechanism: "-c options",
		vendor: kindOpenAI, urlVariable: "OPENAI_BASE_URL", tokenVariable: "OPENAI_API_KEY",
		bypassOptions: []string{
			"--oss", "--cloud", "--remote", "cloud", "model_provider", "model_providers.pks.base_url",
		},

		modelOptions: []string{"-m", "--model", "model"}, modelSettings: []string{"model"},
		builtInModel:   "gpt-6.3-astra",
		settingsFiles:  append([]string{".codex/config.toml"}, joinPaths(dir, "{profile}.config.toml config.toml")...),
		profileOptions: []string{"-p", "--profile"},
		// The user chooses the name of a custom provider, so the name does not identify a cloud provider.
		cloudSettings: []cloudSetting{{keys: []string{"model_provider"}, selectsCloud: func(name string) bool {
			return name != "openai" && name != agentProviderName
		}}},

		// Codex's built-in provider ignores OPENAI_BASE_URL. env_key names the token variable, so the token does not
		// appear in the arguments. Codex deprecates -c in favor of profiles, but a profile must be a file in
		// CODEX_HOME, and Codex silently uses its default provider if it does not load that file.
		arguments: [][]string{
			{"-c", `model_provider="pks"`},
			{"-c", `model_providers.pks.name="pks"`},
			{"-c", `model_providers.pks.base_url="{url}"`},
			{"-c", `model_providers.pks.env_key="OPENAI_API_KEY"`},
			{"-c", `model_providers.pks.wire_api="responses"`},
			{"-c", "model_providers.pks.supports_websockets=false"},
			{"-c", "model_providers.pks.stream_idle_timeout_ms={timeoutMillis}"},
			{"-c", "model={model:quoted}"},
			{"-c", "model_context_window={context}"},
		},
	}
}

func newGeminiPreset() preset {
	dir := getGeminiDir()
	systemSettingsPath := getEnvPath("GEMINI_CLI_SYSTEM_SETTINGS_PATH",
		getSystemSettingsPath("gemini-cli", "GeminiCli"))
	return preset{
		title: "Gemini CLI", mechanism: "variables, and a script for Node",
		vendor: kindGemini, urlVariable: "GOOGLE_GEMINI_BASE_URL", tokenVariable: "GEMINI_API_KEY",
		bypassVariables: []string{"GOOGLE_GENAI_USE_*"},

		modelOptions: []string{"-m", "--model"}, modelVariable: "GEMINI_MODEL", modelSettings: []string{"model.name"},
		builtInModel: "gemini-3.1-pro-preview",
		settingsFiles: []string{
			systemSettingsPath, ".gemini/settings.json", filepath.Join(dir, "settings.json"),
			getEnvPath("GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
				filepath.Join(filepath.Dir(systemSettingsPath), "system-defaults.json")),
		},
		cloudSettings: []cloudSetting{geminiCloudSetting},

		defaultVariables: map[string]string{"GEMINI_API_HEADERS_TIMEOUT_MS": "{timeoutMillis}"},
		files:            map[string]string{geminiScriptName: geminiScript},
		adjustPlan:       adjustGeminiPlan,
	}
}

func newOpencodePreset() preset {
	configDir, stateDir := getOpencodeConfigDir(), getOpencodeStateDir()
	return preset{
		title: "opencode", mechanism: "settings in a variable",
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "PKS_TOKEN",
		api: "@ai-sdk/openai-compatible", messagesAPI: &messagesAPIConfig{api: "@ai-sdk/anthropic", urlSuffix: "/v1"},
		bypassOptions:    []string{"attach", "--attach"},
		nonModelCommands: []string{"auth", "providers", "mcp", "upgrade", "uninstall", "stats", "export", "completion"},

		modelOptions: []string{"-m", "--model"}, usesProviderPrefix: true,
		modelSettings: []string{"model", "recent.0.providerID/recent.0.modelID"},
		settingsFiles: slices.Concat(joinPaths(".opencode", opencodeConfigFiles), joinPaths(".", opencodeConfigFiles),
			[]string{getenv("OPENCODE_CONFIG")},
			joinPaths(configDir, opencodeConfigFiles+" config.json"), joinPaths(stateDir, "model.json")),

		overlay: &settingsOverlay{variable: "OPENCODE_CONFIG_CONTENT", settings: map[string]string{
			"enabled_providers":                  `["pks"]`,
			"model":                              "{name:quoted}",
			"small_model":                        "{name:quoted}",
			"provider.pks.npm":                   `"{api}"`,
			"provider.pks.options.baseURL":       `"{url}"`,
			"provider.pks.options.apiKey":        `"{env:PKS_TOKEN}"`,
			"provider.pks.options.headerTimeout": "{timeoutMillis}",
			"provider.pks.options.chunkTimeout":  "{timeoutMillis}",
			"provider.pks.models":                "{models}",
		}},
		encodeModels:       encodeOpencodeModels,
		defaultOutputLimit: 32_000,
	}
}

func newPiPreset() preset {
	dir := getPiDir()
	return preset{
		title: "pi", mechanism: "an extension",
		markers: []string{"pi-coding-agent"}, minBinaryBytes: 40 << 20,
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "PKS_TOKEN",
		api: "openai-completions", messagesAPI: &messagesAPIConfig{api: "anthropic-messages"},
		bypassOptions:    []string{"--api-key"},
		nonModelCommands: []string{"install", "remove", "uninstall", "update", "list", "config", "mcp", "auth"},

		modelOptions: []string{"--model"}, providerOption: "--provider", usesProviderPrefix: true,
		modelSuffixes: []string{":off", ":minimal", ":low", ":medium", ":high", ":xhigh", ":max"},
		modelSettings: []string{"defaultProvider/defaultModel"},
		settingsFiles: []string{".pi/settings.json", filepath.Join(dir, "settings.json")},

		arguments: [][]string{{"-e", "{runDirectory}pi.js"}, {"--model", "{name:unlessExplicit}"}},
		variables: map[string]string{
			"PKS_PI_PROVIDER": `{"url":"{url}","api":"{api}","timeout":{timeoutMillis},"models":{models}}`,
		},
		encodeModels:       encodePiModels,
		files:              map[string]string{"pi.js": piExtension},
		defaultOutputLimit: 16_384,
	}
}

// piExtension registers pks as a provider in pi, and disables the other providers, which pi would call directly.
const piExtension = `import { SettingsManager } from "@earendil-works/pi-coding-agent";
export default function (pi) {
  const { url, api, timeout, models } = JSON.parse(process.env.PKS_PI_PROVIDER);
  // pi has no option or variable for these defaults. Some servers reject an effort, so none is sent by default.
  SettingsManager.prototype.getHttpIdleTimeoutMs = function () {
    return Number(this.settings.httpIdleTimeoutMs ?? timeout) || 0;
  };
  SettingsManager.prototype.getDefaultThinkingLevel = function () {
    return this.settings.defaultThinkingLevel ?? (api === "anthropic-messages" ? undefined : "off");
  };
  pi.registerProvider("pks", {
    baseUrl: url, apiKey: process.env.PKS_TOKEN, api,
    models: Object.entries(models).map(([id, { limit, input, reasoning, adaptive }]) => ({
      id, name: id, input, reasoning, thinkingLevelMap: { xhigh: "xhigh", max: "max" },
      contextWindow: limit.context || 128000, maxTokens: limit.output || 16384,
      cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
      compat: { supportsStore: false, supportsDeveloperRole: false, forceAdaptiveThinking: adaptive },
    })),
  });
  pi.on("session_start", (_, { modelRegistry }) => {
    for (const name of new Set(modelRegistry.getAll().map((model) => model.provider))) {
      if (name !== "pks") pi.registerProvider(name, { baseUrl: url });
    }
    modelRegistry.hasConfiguredAuth = (model) => model.provider === "pks";
  });
}
`

func newCopilotPreset() preset {
	dir := getCopilotDir()
	return preset{
		title: "Copilot CLI", mechanism: "variables",
		markers: []string{"@github/copilot", "@github+copilot"}, minBinaryBytes: 90 << 20,
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "COPILOT_PROVIDER_API_KEY",
		api: "openai", messagesAPI: &messagesAPIConfig{api: "anthropic"},
		bypassOptions:    []string{"--connect", "--cloud", "app"},
		nonModelCommands: []string{"help", "version", "login", "update", "config", "mcp", "plugin", "completion"},

		modelOptions: []string{"--model"}, modelVariable: "COPILOT_MODEL", modelSettings: []string{"model"},
		settingsFiles: joinPaths(dir, "settings.json config.json"),

		// These variables configure another provider, and would override the token or the model.
		removedVariables: []string{
			"COPILOT_PROVIDER_BEARER_TOKEN", "COPILOT_PROVIDER_API_KEY_COMMAND", "COPILOT_PROVIDER_HEADERS",
			"COPILOT_PROVIDER_WIRE_MODEL", "COPILOT_PROVIDER_TRANSPORT",
		},
		variables: map[string]string{
			"COPILOT_PROVIDER_BASE_URL": "{url}",
			"COPILOT_PROVIDER_TYPE":     "{api}",
			"COPILOT_MODEL":             "{name}",
			// The user's providers file would override these variables.
			"COPILOT_PROVIDERS_CONFIG": "{runDirectory}copilot.json",
		},
		defaultVariables: map[string]string{
			"COPILOT_PROVIDER_MAX_PROMPT_TOKENS": "{input}",
			"COPILOT_PROVIDER_MAX_OUTPUT_TOKENS": "{output}",
			"COPILOT_NATIVE_HTTP_TIMEOUT_MS":     "{timeoutMillis}",
		},
		files:              map[string]string{"copilot.json": "{}"},
		defaultOutputLimit: 16_384,
	}
}

func newQwenPreset() preset {
	dir := getQwenDir()
	systemSettingsPath := getEnvPath("QWEN_CODE_SYSTEM_SETTINGS_PATH", getSystemSettingsPath("qwen-code", "QwenCode"))
	systemDefaults := filepath.Join(filepath.Dir(systemSettingsPath), "system-defaults.json")
	return preset{
		title: "Qwen Code", mechanism: "a settings file",
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "OPENAI_API_KEY",
		api: "openai", messagesAPI: &messagesAPIConfig{api: "anthropic", tokenVariable: "ANTHROPIC_API_KEY"},
		bypassOptions:    []string{"--auth-type", "--openai-base-url", "--openai-api-key", "--bare"},
		nonModelCommands: []string{"auth", "mcp", "extensions", "hooks"},

		modelOptions: []string{"-m", "--model"}, modelVariable: "OPENAI_MODEL", modelSettings: []string{"model.name"},
		settingsFiles: []string{systemSettingsPath, ".qwen/settings.json", filepath.Join(dir, "settings.json")},
		cloudSettings: []cloudSetting{geminiCloudSetting},

		variables: map[string]string{"OPENAI_MODEL": "{name}"},
		defaultVariables: map[string]string{
			"QWEN_CODE_MAX_OUTPUT_TOKENS": "{output}",
			"QWEN_CODE_API_TIMEOUT_MS":    "{timeoutMillis}",
			"QWEN_STREAM_IDLE_TIMEOUT_MS": "{timeoutMillis}",
			"QWEN_STREAM_MAX_LIFETIME_MS": "0", // Any other value aborts a slow stream after 15 minutes.
			// By default, Qwen Code reads the system defaults file from the overlay's directory.
			"QWEN_CODE_SYSTEM_DEFAULTS_PATH": systemDefaults,
		},
		overlay: &settingsOverlay{
			variable: "QWEN_CODE_SYSTEM_SETTINGS_PATH", file: "qwen.json", replacedPath: systemSettingsPath,
			settings: map[string]string{
				"$version":                   "4", // Without this key, Qwen Code rewrites the file.
				"security.auth.selectedType": `"{api}"`,
				"model.name":                 `"$OPENAI_MODEL"`,
				"model.generationConfig.contextWindowSize": "{context}",
				// An entry in modelProviders would override the base URL.
				"modelProviders": `{"openai":[],"anthropic":[],"gemini":[],"vertex-ai":[]}`,
				"proxy":          "{proxy}",
			},
		},
		defaultOutputLimit: 8_000,
		getProxySetting:    getQwenProxySetting,
		adjustPlan:         adjustQwenPlan,
	}
}
