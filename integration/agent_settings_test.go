//go:build linux

package integration

// This file tests how presets treat cloud settings, price thresholds, reasoning and timeouts, and the presets of Crush
// and Goose.

import (
	"slices"
	"testing"
)

func TestCloudSettingsRequireModelOrProviderOption(t *testing.T) {
	const vertexSettings = `{"security":{"auth":{"selectedType":"vertex-ai"}}}`
	for _, test := range []struct {
		agent, path, content, expected string
		args                           []string
	}{
		{
			agent: "claude", path: ".claude/settings.local.json", content: `{"env":{"CLAUDE_CODE_USE_VERTEX":true}}`,
			expected: "CLAUDE_CODE_USE_VERTEX",
		},
		{
			agent: "claude", path: "work.json", content: `{"env":{"CLAUDE_CODE_USE_BEDROCK":"1"}}`,
			args: []string{"--settings", "work.json"}, expected: "CLAUDE_CODE_USE_BEDROCK",
		},
		{agent: "codex", path: "user/config.toml", content: `model_provider = "work"`, expected: "model_provider"},
		{agent: "gemini", path: "user/.gemini/settings.json", content: vertexSettings, expected: "vertex-ai"},
		{agent: "qwen", path: ".qwen/settings.json", content: vertexSettings, expected: "vertex-ai"},
		{agent: "opencode", path: "opencode.json", content: `{"model":"azure/big"}`, expected: "azure/big"},
		{
			agent: "goose", path: "user/config/config.yaml", content: "active_provider: aws_bedrock\r\n",
			expected: "aws_bedrock",
		},
	} {
		t.Run(test.path, func(t *testing.T) {
			s, _ := setUpAgents(t, test.agent)
			s.startAnthropicProvider("opus")
			s.startGeminiProvider("flash")
			for _, name := range []string{"CODEX_HOME", "GEMINI_CLI_HOME", "GOOSE_PATH_ROOT"} {
				s.env[name] = s.resolvePath("user")
			}
			path, command := s.writeFile(test.path, test.content), append([]string{test.agent}, test.args...)
			for _, prefix := range [][]string{{"run"}, {"run", "env"}} { // env starts the shim.
				s.runPks(slices.Concat(prefix, command)...).
					assertFailure(exitFailure, test.expected, path, "--model", "--provider")
			}
			s.runPks(append([]string{"run", "--model", "big"}, command...)...).assertSuccess()
		})
	}
}

func TestCloudSettingIsOverriddenByProviderOptionOrProjectSettings(t *testing.T) {
	s, _ := setUpAgents(t, "claude")
	s.startAnthropicProvider("opus")
	s.writeFile(".claude/settings.json", `{"env":{"CLAUDE_CODE_USE_BEDROCK":"1"}}`)
	s.runPks("run", "--provider", "anthropic", "claude").assertSuccess()
	s.runPks("run", "--provider", "anthropic", "pks", "run", "claude").assertSuccess()
	s.runPks("run", "--max-requests", "5", "claude").assertFailure(exitFailure, "CLAUDE_CODE_USE_BEDROCK")
	s.runPks("run", "--model", "*haiku*=big", "claude").assertFailure(exitFailure, "CLAUDE_CODE_USE_BEDROCK")
	s.writeFile(".claude/settings.local.json", `{"env":{"CLAUDE_CODE_USE_BEDROCK":"0"}}`)
	s.runPks("run", "claude").assertSuccess()
}

func TestAgentsReceiveContextBelowPriceThresholdAndReasoningSupport(t *testing.T) {
	s, upstream := setUpAgents(t, agentNames...)
	upstream.handlePath("/v1/models", newModelListHandler("gpt-6.3-astra", "gpt-4o", "claude-opus-5-6"))
	const (
		astraEntry = `"gpt-6.3-astra":{"limit":{"context":272000,`
		gpt4oEntry = `"gpt-4o":{"limit":{"context":128000,"output":16384},`
	)
	for commandLine, expected := range map[string][]string{
		"pks run --model gpt-6.3-astra codex":                {"model_context_window=272000"},
		"pks run --model gpt-6.3-astra --context 900k codex": {"model_context_window=921600"},
		"pks run --model gpt-6.3-astra opencode":             {astraEntry, `"reasoning":true`},
		"pks run --model gpt-4o pi":                          {`"reasoning":false`},
		"pks run --model claude-opus-5-6 pi":                 {`"reasoning":true,"adaptive":true`},
		"pks run pi":                                         {astraEntry, gpt4oEntry, `"reasoning":false`},
		"pks run env pi":                                     {astraEntry, gpt4oEntry, `"reasoning":false`},
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertContains(t, s.runShell(commandLine).parseChildReport().formatNormalized(), expected...)
		})
	}
}

func TestPresetsRaiseResponseTimeouts(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	for agent, expected := range map[string]string{
		"opencode": `"headerTimeout":3600000`,
		"pi":       `"timeout":3600000`,
		"copilot":  "COPILOT_NATIVE_HTTP_TIMEOUT_MS=3600000\n",
		"qwen":     "QWEN_STREAM_IDLE_TIMEOUT_MS=3600000\n",
		"goose":    "OPENAI_TIMEOUT=3600\n",
	} {
		s.runSubtest(agent, func(t *testing.T, s *testEnvironment) {
			assertContains(t, s.runPks("run", "--model", "big", agent).parseChildReport().formatNormalized(), expected)
		})
	}
}

func TestPresetIsNotAppliedToPiSubcommands(t *testing.T) {
	s, _ := setUpAgents(t, "pi")
	for _, args := range [][]string{{"mcp", "list"}, {"auth", "check"}} {
		assertEqual(t, "arguments", s.runPks("run", "pi", args[0], args[1]).parseChildReport().args, args)
	}
}

func TestEchoRoutesEverySDK(t *testing.T) {
	s, _ := setUpAgents(t, "claude")
	assertContains(t, s.runPks("run", "--echo", s.writeReporter("tool")).parseChildReport().formatNormalized(),
		"ANTHROPIC_BASE_URL=URL/pks/anthropic\n", "GOOGLE_GEMINI_BASE_URL=URL/pks/gemini\n")
}

func TestCrushReceivesSettingsWithoutCredentials(t *testing.T) {
	s, _ := setUpAgents(t)
	agentPath := s.writeAgent("crush", `cat "$CRUSH_GLOBAL_DATA/crush.json"`)
	s.env["XDG_DATA_HOME"], s.env["XDG_CONFIG_HOME"] = s.resolvePath("data"), s.resolvePath("config")
	s.writeFile("config/crush/crush.json", `{"providers":{"custom":{}}}`)
	s.writeFile("data/crush/crush.json", `{"providers":{"openai":{"api_key":"stored-key"}},"options":{"debug":true},
		"models":{"large":{"provider":"openai","model":"small"}}}`)
	for _, command := range [][]string{{agentPath}, {"env", "crush"}} {
		settings := s.runPks(append([]string{"run"}, command...)...).assertSuccess().stdout
		assertContains(t, settings, `"large":{"provider":"pks","model":"small"}`, `"api_key":"$PKS_TOKEN"`,
			`"id":"big","name":"big","context_window":200000`, `"custom":{"disable":true}`, `"debug":true`)
		assertNotContains(t, settings, "stored-key")
	}
	s.writeFile("project/.crush.json", `{"models":{"small":{"provider":"custom"}}}`)
	s.runPks("run", "crush", "-c", "project/src").assertFailure(exitFailure, "crush would bypass pks", ".crush.json")
	s.assertNoRunDirectory()
}

func TestGooseUsesConfiguredModelThroughPks(t *testing.T) {
	s, _ := setUpAgents(t, "goose")
	s.env["GOOSE_PATH_ROOT"], s.env["OPENAI_HOST"] = s.resolvePath("goose"), "gateway.example"
	s.writeFile("goose/config/config.yaml", "providers:\n  groq:\n    model: small\n# note: none\n  ollama:\n"+
		"    enabled: true\n    model: 'big' # The larger model.\nactive_provider: ollama\n")
	report := s.runPks("run", "goose", "session", "--resume").parseChildReport().formatNormalized()
	assertContains(t, report, "session --provider openai --resume\n", "GOOSE_MODEL=big\n")
	assertNotContains(t, report, "OPENAI_HOST")
	s.runPks("run", "goose", "run", "--provider", "groq").assertFailure(exitFailure, "goose would bypass pks")
}
