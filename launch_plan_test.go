package main

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// This file tests the launch plans that the presets build.

// isolateAgentConfig clears the agents' environment variables, changes to a temporary directory, and writes files
// there as the only settings files.
func isolateAgentConfig(t *testing.T, files map[string]string) {
	for _, v := range newEnvironment().inherited {
		for prefix := range strings.FieldsSeq("ANTHROPIC_ CLAUDE_ CODEX_ GEMINI_ GOOGLE_ SANDBOX_ OPENAI_ NODE_ API_") {
			if strings.HasPrefix(v.name, prefix) {
				t.Setenv(v.name, "")
			}
		}
	}
	t.Chdir(t.TempDir())
	t.Setenv("CLAUDE_CONFIG_DIR", "user")
	t.Setenv("CODEX_HOME", "user")
	t.Setenv("GEMINI_CLI_HOME", "user")
	t.Setenv("GEMINI_CLI_SYSTEM_SETTINGS_PATH", "system/settings.json")
	for path, content := range files {
		requireNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		requireNoError(t, os.WriteFile(path, []byte(content), 0o600))
	}
}

func TestPresetsBuildExpectedLaunchPlans(t *testing.T) {
	urls := map[string]string{
		"ANTHROPIC_BASE_URL": "http://a", "OPENAI_BASE_URL": "http://o", "GOOGLE_GEMINI_BASE_URL": "http://g",
	}
	directRun := runDescription{
		URLs: urls, Providers: []providerDescription{{Kind: "anthropic"}, {Kind: "openai"}, {Kind: "gemini"}},
	}
	newRunWithRules := func(rules ...ruleDescription) runDescription { return runDescription{URLs: urls, Rules: rules} }
	newRule := func(pattern, modelName string, limit tokenLimit) ruleDescription {
		primary := &primaryModel{Name: modelName, Limit: limit}
		return ruleDescription{Pattern: cmp.Or(pattern, "*"), IsDefault: pattern == "", Primary: primary}
	}
	qwenRule := newRule("", "qwen", tokenLimit{})
	newFoundryRun := func(deployments ...modelDescription) runDescription {
		foundry := providerDescription{Name: "f", Kind: "foundry"}
		return runDescription{
			URLs: urls, Providers: []providerDescription{foundry}, AnthropicFoundry: &foundry, Models: deployments,
		}
	}
	newDeployment := func(id, baseModel string) modelDescription {
		return modelDescription{Provider: "f", ID: id, BaseModel: baseModel}
	}
	const claudeVariables = "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1 API_TIMEOUT_MS=3600000 API_FORCE_IDLE_TIMEOUT=0 " +
		"CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS=3600000 CLAUDE_STREAM_IDLE_TIMEOUT_MS=3600000 " +
		"CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS=3600000 CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS=3600000 "
	formatTierVariables := func(opus, sonnet, otherTiers string) string {
		return " ANTHROPIC_DEFAULT_OPUS_MODEL=" + opus + " ANTHROPIC_DEFAULT_SONNET_MODEL=" + sonnet +
			" ANTHROPIC_DEFAULT_HAIKU_MODEL=" + otherTiers + " ANTHROPIC_DEFAULT_FABLE_MODEL=" + otherTiers
	}
	const codexProviderArgs = `-c model_provider="pks" -c model_providers.pks.name="pks" ` +
		`-c model_providers.pks.base_url="http://o" -c model_providers.pks.env_key="OPENAI_API_KEY" ` +
		`-c model_providers.pks.wire_api="responses" -c model_providers.pks.supports_websockets=false ` +
		`-c model_providers.pks.stream_idle_timeout_ms=3600000`
	const apiKeySettings = `{"security":{"auth":{"selectedType":"gemini-api-key"}}}`

	for _, c := range []struct {
		name, command string
		run           runDescription
		env, files    map[string]string

		variables, tokenVariable, removedVariables, args string
		expectedError                                    string // expectedError is a substring of the error message.
	}{
		{
			name: "no provider", command: "codex", run: runDescription{IsEcho: true},
			expectedError: "codex would bypass pks, because this run has no provider for its API (pks run --echo",
		},
		{
			name: "a bypass option", command: "claude --bg", run: directRun,
			expectedError: "its arguments contain --bg",
		},
		{name: "--version requires no provider", command: "claude --version"},
		{
			name: "output limit is not raised under a cap", command: "claude --model m",
			run: runDescription{
				URLs: urls, HasCap: true, Rules: []ruleDescription{newRule("m", "", tokenLimit{Output: 64_000})},
			},
			variables: claudeVariables, tokenVariable: "ANTHROPIC_AUTH_TOKEN", removedVariables: "ANTHROPIC_API_KEY",
		},
		{
			name: "one model for every tier", command: "claude",
			run: newRunWithRules(newRule("", "qwen", tokenLimit{Context: 40_000})),
			env: map[string]string{"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "5"},
			variables: claudeVariables + "ANTHROPIC_MODEL=qwen CLAUDE_CODE_AUTO_COMPACT_WINDOW=100000 " +
				"CLAUDE_CODE_MAX_OUTPUT_TOKENS=10000" + formatTierVariables("qwen", "qwen", "qwen"),
			tokenVariable: "ANTHROPIC_AUTH_TOKEN", removedVariables: "ANTHROPIC_API_KEY",
		},
		{
			name: "alias matched by a pattern retains its name", command: "claude",
			run: newRunWithRules(newRule("*haiku*", "small", tokenLimit{Output: 900}), qwenRule),
			files: map[string]string{
				".claude/settings.json": `{"model":"Haiku"}`, "user/settings.json": `{"model":"opus"}`,
			},
			variables:     claudeVariables + "CLAUDE_CODE_MAX_OUTPUT_TOKENS=900",
			tokenVariable: "ANTHROPIC_AUTH_TOKEN", removedVariables: "ANTHROPIC_API_KEY",
		},
		{
			name: "Foundry's tiers", command: "claude",
			run: newFoundryRun(
				newDeployment("o1", "claude-opus-4"), newDeployment("o2", "claude-opus-5"),
				newDeployment("s1", "claude-sonnet-4")),
			variables:     claudeVariables + "ANTHROPIC_MODEL=o1" + formatTierVariables("o1", "s1", "o1"),
			tokenVariable: "ANTHROPIC_AUTH_TOKEN", removedVariables: "ANTHROPIC_API_KEY",
		},
		{
			name: "Foundry without Claude", command: "claude", run: newFoundryRun(newDeployment("g", "gpt-5")),
			expectedError: "Foundry lists no enabled Claude deployment",
		},
		{
			name: "provider arguments", command: "codex exec", run: directRun,
			args: codexProviderArgs, tokenVariable: "OPENAI_API_KEY",
		},
		{
			name: "parent rule without a primary model is ignored", command: "codex",
			run: runDescription{
				URLs: urls, HasParentRules: true, Rules: []ruleDescription{{Pattern: "*", IsDefault: true, Model: "m"}},
			},
			args: codexProviderArgs, tokenVariable: "OPENAI_API_KEY",
		},
		{
			name: "a name with a quote", command: "codex",
			run:           newRunWithRules(newRule("", `a"b`, tokenLimit{Context: 16_000})),
			args:          codexProviderArgs + ` -c model="a\"b" -c model_context_window=16000`,
			tokenVariable: "OPENAI_API_KEY",
		},
		{
			name: "explicit model is preserved", command: "codex -c model=mine", run: newRunWithRules(qwenRule),
			args: codexProviderArgs, tokenVariable: "OPENAI_API_KEY",
		},
		{
			name: "a profile", command: "codex -p work",
			run: newRunWithRules(newRule("work-*", "qwen", tokenLimit{Context: 64_000})),
			files: map[string]string{
				"user/work.config.toml": `model = "work-1"`, "user/config.toml": `model = "other"`,
			},
			args: codexProviderArgs + " -c model_context_window=64000", tokenVariable: "OPENAI_API_KEY",
		},
		{
			name: "no provider serves the vendor's models", command: "codex",
			run:           runDescription{URLs: urls, HasFixedProviders: true},
			expectedError: "codex requests its vendor's models",
		},
		{
			name: "API key authentication", command: "gemini", run: newRunWithRules(qwenRule),
			files:     map[string]string{"user/.gemini/settings.json": apiKeySettings},
			variables: "GEMINI_MODEL=qwen GEMINI_API_HEADERS_TIMEOUT_MS=3600000", tokenVariable: "GEMINI_API_KEY",
		},
		{
			name: "container sandbox enabled in system defaults", command: "gemini", run: directRun,
			files: map[string]string{
				".gemini/settings.json":       apiKeySettings,
				"system/system-defaults.json": `{"tools":{"sandbox":"docker"}}`,
			},
			expectedError: "from its sandbox container",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			isolateAgentConfig(t, c.files)
			for name, value := range c.env {
				t.Setenv(name, value)
			}
			command := strings.Fields(c.command)
			p, argsStart := findPreset(command, "")
			// The runDescription must be preserved by a JSON round trip.
			plan, err := p.buildPlan(decodeJSON[runDescription](t, string(marshalJSON(c.run))), command[argsStart:])
			if c.expectedError != "" && err != nil {
				assertContains(t, formatErrorWithHints(err), c.expectedError)
				return
			}
			requireNoError(t, err)
			assertEqual(t, "error", "", c.expectedError)

			var variables []string
			for name, value := range plan.variables {
				variables = append(variables, name+"="+value)
			}
			sortStrings := func(values []string) []string { return slices.Sorted(slices.Values(values)) }
			assertEqual(t, "variables", sortStrings(variables), sortStrings(strings.Fields(c.variables)))
			assertEqual(t, "token variable", plan.tokenVariable, c.tokenVariable)
			assertEqual(t, "removed variables", strings.Join(plan.removedVariables, " "), c.removedVariables)
			assertEqual(t, "arguments", strings.Join(plan.args, " "), c.args)
		})
	}
}

func TestRunDescriptionContainsNoToken(t *testing.T) {
	providers := &providerSet{catalog: newCatalog(registry{newKindProvider(kindAnthropic, providerRecord{Key: "k"})})}
	g, err := providers.buildGateway(gatewayOptions{skipsRecording: true}, runPolicy)
	requireNoError(t, err)
	child := childSpec{env: newEnvironment(), gateway: g}
	requireNoError(t, setSDKVariables(child.env, child.gateway, providers, nil))
	defer stopListeners(child.gateway.listeners)
	runJSON := string(marshalJSON(describeLaunch(child, providers, nil)))
	assertContains(t, runJSON, `"ANTHROPIC_BASE_URL":"`+child.gateway.listeners[0].url)
	if strings.Contains(runJSON, child.gateway.token) {
		t.Error("the serialized runDescription contains the run token")
	}
}
