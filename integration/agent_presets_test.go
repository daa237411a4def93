//go:build linux

package integration

// This file tests the presets of vendor-neutral agents, and the shims that apply presets to agents started by a
// script.

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

var agentNames = []string{"claude", "codex", "gemini", "opencode", "pi", "copilot", "qwen", "goose"}

// setUpAgents registers a provider with two text models. It restricts PATH to system directories, pks and one
// reporterScript agent for each of names.
func setUpAgents(t *testing.T, names ...string) (*testEnvironment, *fakeServer) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(200, `{"data":[
		{"id":"text-embedding-3"},{"id":"{file:x}"},
		{"id":"big","context_length":200000,"top_provider":{"max_completion_tokens":64000}},{"id":"small"}]}`))
	s.env["PATH"] = s.resolvePath("bin") + ":" + filepath.Dir(getPksBinary()) + ":/usr/bin:/bin"
	s.env["XDG_CACHE_HOME"] = s.resolvePath("cache dir")
	for _, name := range names {
		s.writeAgent(name, reporterScript)
	}
	return s, upstream
}

func (s *testEnvironment) writeAgent(name, body string) string {
	return s.writeScript("bin/"+name, "# pi-coding-agent, @github/copilot, @aaif/goose or @charmland/crush\n"+body)
}

func (s *testEnvironment) assertNoRunDirectory() {
	s.Helper()
	remaining, _ := filepath.Glob(s.resolvePath("cache dir/pks/pks-run-*"))
	assertEqual(s.T, "run directory count", len(remaining), 0)
}

// formatNormalized formats the arguments and environment of the child, with run-specific values removed or replaced
// by placeholders.
func (c childReport) formatNormalized() string {
	var lines []string
	for name, value := range c.env {
		if !slices.Contains([]string{"PKS_PRESET", "PWD", "SHLVL", "_"}, name) {
			lines = append(lines, name+"="+value)
		}
	}
	slices.Sort(lines)
	normalizer := strings.NewReplacer(c.env["PKS_URL"], "URL", c.env["PKS_TOKEN"], "TOKEN", c.env["PKS_RUN_FOLDER"],
		"RUN_DIRECTORY")
	return normalizer.Replace(strings.Join(c.args, " ") + "\n" + strings.Join(lines, "\n") + "\n")
}

func TestVendorNeutralAgentsReceiveModelAndTokenLimits(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	s.env["OPENCODE_CONFIG_CONTENT"] = `{"theme": "custom", /* comment */ "model": "openai/gpt"}`
	s.env["COPILOT_PROVIDER_API_KEY_COMMAND"] = "print-real-key"
	const modelsJSON = `{"big":{"limit":{"context":200000,"output":64000}`
	for agent, expected := range map[string][]string{
		"opencode": {
			`"enabled_providers":["pks"]`, `"model":"pks/big"`, `"baseURL":"URL/pks/v1"`, `"theme":"custom"`,
			modelsJSON,
		},
		"pi": {"-e RUN_DIRECTORY/pi.js --model pks/big custom\n", `"url":"URL/pks/v1"`, modelsJSON},
		"copilot": {
			"COPILOT_MODEL=big\n", "COPILOT_PROVIDER_API_KEY=TOKEN\nCOPILOT_PROVIDER_BASE_URL=URL/pks/v1\n",
			"MAX_OUTPUT_TOKENS=64000\n", "MAX_PROMPT_TOKENS=136000\n",
		},
		"qwen": {"OPENAI_MODEL=big\n", "MAX_OUTPUT_TOKENS=64000\n", "SYSTEM_SETTINGS_PATH=RUN_DIRECTORY/qwen.json\n"},
		"goose": {
			"GOOSE_MODEL=big\n", "GOOSE_PROVIDER=openai\n", "GOOSE_CONTEXT_LIMIT=200000\n", "GOOSE_MAX_TOKENS=64000\n",
		},
	} {
		s.runSubtest(agent, func(t *testing.T, s *testEnvironment) {
			assertContains(t,
				s.runPks("run", "--model", "big", agent, "custom").parseChildReport().formatNormalized(), expected...)
			assertNotContains(t, s.runPks("run", "--model", "big", "--max-tokens", "1M",
				agent).parseChildReport().formatNormalized(), "=64000", ":64000")
		})
	}
}

func TestAgentsUseMessagesAPIForModelsWithoutNativeChatAPI(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	s.startAnthropicProvider("opus")
	s.startGeminiProvider("flash")
	for agent, expected := range map[string]string{
		"opencode": `"npm":"@ai-sdk/anthropic","options":{"apiKey":"{env:PKS_TOKEN}","baseURL":"URL/pks/anthropic/v1"`,
		"pi":       `"url":"URL/pks/anthropic","api":"anthropic-messages"`,
		"copilot":  "COPILOT_PROVIDER_BASE_URL=URL/pks/anthropic\n",
		"qwen":     "ANTHROPIC_API_KEY=TOKEN\n",
		"goose":    "ANTHROPIC_HOST=URL/pks/anthropic\n",
	} {
		for _, model := range []string{"opus", "flash"} {
			s.runSubtest(agent+" on "+model, func(t *testing.T, s *testEnvironment) {
				assertContains(t, s.runPks("run", "--model", model, "env", "-u", "ANTHROPIC_API_KEY",
					agent).parseChildReport().formatNormalized(), expected)
			})
		}
	}
}

func TestRunDirectoryFilesContainSettingsButNoToken(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	s.env["QWEN_CODE_SYSTEM_SETTINGS_PATH"] = s.writeFile("etc/settings.json",
		`{"security":{"folderTrust":{"enabled":true}}}`)
	run := s.launch("run", "--model", "big", "--context", "48000", "qwen")
	assertEqual(t, "HTTPS_PROXY of the agent", run.env["HTTPS_PROXY"], s.env["HTTPS_PROXY"])
	assertEqual(t, "system defaults path", run.env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"],
		s.resolvePath("etc/system-defaults.json"))
	files, _ := filepath.Glob(run.env["PKS_RUN_FOLDER"] + "/*.*")
	var contents string
	for _, file := range files {
		contents += readTextFile(t, file)
	}
	assertContains(t, contents, `"selectedType":"openai"`, `"contextWindowSize":48000`,
		`"folderTrust":{"enabled":true}`)
	assertNotContains(t, contents+strings.Join(run.args, " "), run.env["PKS_TOKEN"], compatibleKey)
}

func TestAgentUsesConfiguredModelWithoutModelRule(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	s.startGeminiProvider("flash")
	s.writeFile("pi/settings.json", `{"defaultProvider":"google","defaultModel":"flash"}`)
	s.writeFile("state/opencode/model.json", `{"recent":[{"providerID":"pks","modelID":"small"}]}`)
	s.writeFile("copilot/settings.json", `{"model":"big"}`)
	for commandLine, expected := range map[string]string{
		"PI_CODING_AGENT_DIR=pi pi":               "--model pks/flash\n",
		"pi --provider google --model flash:high": "pi.js --provider pks --model pks/flash:high\n",
		"opencode run -c -m gemini/flash hi":      "run -c -m pks/flash hi\n",
		"XDG_STATE_HOME=state opencode":           `"model":"pks/small"`,
		"COPILOT_HOME=copilot copilot":            "MAX_PROMPT_TOKENS=136000\n",
		"qwen -m small":                           "OPENAI_MODEL=small\n",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertContains(t, s.runPks("run", "sh", "-c", commandLine).parseChildReport().formatNormalized(), expected)
		})
	}
	for _, agent := range []string{"opencode", "pi"} {
		s.runSubtest(agent+" lists the text models", func(t *testing.T, s *testEnvironment) {
			agentConfig := s.runPks("run", agent).parseChildReport().formatNormalized()
			assertContains(t, agentConfig, `"big":{"limit":{"context":200000`, `"small":{`, `"flash":{`)
			assertNotContains(t, agentConfig, "embedding", "file:x")
		})
	}
	s.runPks("run", "copilot").
		assertFailure(exitFailure, "copilot has no model selected", "pks run --model MODEL -- copilot")
	s.runPks("run", "--provider", "gemini", "qwen", "-m", "coder").
		assertFailure(exitFailure, `"coder", which no provider`)
	s.assertNoRunDirectory()
}

func TestShimAppliesSamePresetAsDirectLaunch(t *testing.T) {
	s, _ := setUpAgents(t, agentNames...)
	for _, agent := range agentNames {
		s.runSubtest(agent, func(t *testing.T, s *testEnvironment) {
			directReport := s.runPks("run", "--model", "big", agent, "a b", "").parseChildReport().formatNormalized()
			for _, commandLine := range []string{
				agent,
				"pks run --model big " + agent,
				"pks run " + agent, // The nested run inherits the model rules of the parent run.
				"CLAUDE_CODE_USE_BEDROCK=1 " + agent,
			} {
				child := s.runPks("run", "--model", "big", "sh", "-c", commandLine+` "$@"`, "sh", "a b",
					"").parseChildReport()
				if agent != "claude" {
					delete(child.env, "CLAUDE_CODE_USE_BEDROCK")
				}
				assertEqual(t, commandLine, child.formatNormalized(), directReport)
			}
		})
	}
	s.assertNoRunDirectory()
}

func TestPresetIsAppliedOncePerAgentProcess(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeReporter("later/codex")
	s.env["PATH"] += ":" + s.resolvePath("later")
	s.writeScript("wrapper", `exec codex "$@"`)
	for description, body := range map[string]string{
		"agent that starts a child agent": `[ -n "$INNER" ] || { INNER=1 codex exec; exit; }` + "\n" +
			reporterScript,
		"agent that forwards its arguments": `[ -n "$INNER" ] || { INNER=1 codex "$@"; exit; }` + "\n" +
			reporterScript,
		"wrapper that looks up the agent on PATH": `exec codex "$@"`,
	} {
		s.writeAgent("codex", body)
		for _, commandLine := range []string{"codex", "--preset codex ./wrapper", "./wrapper"} {
			s.runSubtest(description+" as "+commandLine, func(t *testing.T, s *testEnvironment) {
				args := strings.Join(s.runShell("pks run --model big "+commandLine+" exec").parseChildReport().args,
					" ")
				assertEqual(t, "model_provider count", strings.Count(args, "model_provider="), 1)
			})
		}
	}
}

func TestNestedRunReplacesParentPresetAndShims(t *testing.T) {
	s, _ := setUpAgents(t, "codex")
	s.writeAgent("claude", `[ -n "$INNER" ] || INNER=1 exec pks run --model small sh -c claude`+"\n"+reporterScript)
	child := s.runPks("run", "--model", "big", "claude").parseChildReport()
	assertEqual(t, "model variables", child.formatModelVariables(),
		"FABLE=small HAIKU=small OPUS=small SONNET=small ANTHROPIC=small")
	assertEqual(t, "PATH", child.env["PATH"], child.env["PKS_RUN_FOLDER"]+"/bin:"+s.env["PATH"])
	assertEqual(t, "arguments with --no-preset",
		s.runPks("run", "pks", "run", "--no-preset", "codex", "--oss").parseChildReport().args, []string{"--oss"})
}

func TestShimExecsAgentInSameProcess(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeAgent("codex", `cat; echo " $$"; exit 7`)
	run := s.runPksWithInput("typed", "run", "sh", "-c", `echo $$; exec codex`)
	pid, _, _ := strings.Cut(run.stdout, "\n")
	assertEqual(t, "stdout and exit code", fmt.Sprint(run.stdout, run.exitCode), pid+"\ntyped "+pid+"\n7")
	s.assertNoRunDirectory()
}

func TestShimmedAgentReceivesSIGTERM(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeAgent("codex", `trap 'exit 9' TERM; echo ready; while :; do sleep 0.02; done`)
	process := s.spawn("run", "sh", "-c", "exec codex")
	process.readLine()
	process.sendSignal(syscall.SIGTERM)
	assertEqual(t, "exit code after SIGTERM", process.wait().exitCode, 9)
	s.assertNoRunDirectory()
}

func TestShimRejectsSameInputAsDirectLaunch(t *testing.T) {
	s, _ := setUpAgents(t, "codex", "claude")
	s.runPks("run", "sh", "-c", "codex --oss").assertFailure(exitFailure, "codex would bypass pks", "--no-preset")
	s.runPks("run", "sh", "-c", "claude").assertFailure(exitFailure, "claude would bypass pks", anthropicHint)
	s.runPks("run", "env", "-u", "PKS_TOKEN", "codex").assertFailure(exitFailure, "PKS_TOKEN")
	assertEqual(t, "arguments with --version", s.runPks("run", "sh", "-c", "claude --version").parseChildReport().args,
		[]string{"--version"})
}

func TestShimFailsOutsideRun(t *testing.T) {
	s, _ := setUpAgents(t, "codex", "claude")
	requireNoError(t, os.Symlink(getPksBinary(), s.resolvePath("codex")))
	s.runShell("./codex exec hi").assertFailure(exitFailure, "whose run has ended")
}

func TestPresetIsNotAppliedToUnrelatedProgramWithAgentName(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeReporter("bin/pi")
	s.writeFile("bin/copilot", readTextFile(t, "/bin/echo"))
	child := s.runPks("run", "--model", "big", "sh", "-c", "pi 100").parseChildReport()
	assertEqual(t, "args and PATH", append(child.args, child.env["PATH"]), []string{"100", s.env["PATH"]})
	assertEqual(t, "stdout of a direct launch", s.runPks("run", "copilot", "--connect").assertSuccess().stdout,
		"--connect\n")
	assertEqual(t, "first argument with --preset",
		s.runPks("run", "--model", "big", "--preset", "pi", "sh", "-c", "pi").parseChildReport().args[0], "-e")
	s.assertNoRunDirectory()
}

func TestPresetIsSkippedUnlessAgentSessionStarts(t *testing.T) {
	s, upstream := setUpAgents(t)
	s.writeAgent("pi", reporterScript)
	assertEqual(t, "arguments of an agent subcommand",
		s.runPks("run", "sh", "-c", "pi install x").parseChildReport().args, []string{"install", "x"})
	listingCount := len(upstream.getRequests(""))
	assertContains(t, s.runPks("run", s.writeReporter("program")).parseChildReport().env["PATH"], "pks-run-")
	assertEqual(t, "model list requests when no agent starts", len(upstream.getRequests("")), listingCount)
	assertEqual(t, "PATH with --no-preset", s.runPks("run", "--no-preset", "./program").parseChildReport().env["PATH"],
		s.env["PATH"])
	assertContains(t, s.runPks("run", "--dry-run", "--model", "big", "pi").assertSuccess().stdout, "pi.js", "\nPATH = ")
	s.assertNoRunDirectory()
}

func TestRunRemovesDirectoryOfKilledRun(t *testing.T) {
	s, _ := setUpAgents(t, "claude")
	s.env["XDG_CACHE_HOME"] = "~/cache"
	activeDirectory := s.spawn("run", "sh", "-c", "echo $PKS_RUN_FOLDER; exec cat").readLine()
	s.runPks("run", "sh", "-c", "kill -KILL $PPID")
	directoryPattern := filepath.Join(s.env["HOME"], "cache/pks/pks-run-*")
	remaining, _ := filepath.Glob(directoryPattern)
	assertEqual(t, "run directory count after SIGKILL", len(remaining), 2)

	s.runPks("run", "true").assertSuccess()
	remaining, _ = filepath.Glob(directoryPattern)
	assertEqual(t, "run directories after the next run", remaining, []string{activeDirectory})
}

func TestPresetsAndShimsWorkInSandbox(t *testing.T) {
	s, _ := setUpAgents(t)
	if strings.Contains(s.runPks("run", "--sandbox", "--allow-write", ".", "true").stderr, "namespaces") {
		t.Skip("the sandbox requires user namespaces, which are unavailable")
	}
	s.writeAgent("pi", `cat "$2"; echo "$@" "$PKS_PI_PROVIDER"`)
	for _, commandLine := range []string{"pi", "sh -c pi", "pks run sh -c pi"} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertContains(t, s.runShell("pks run --sandbox --allow-write . --no-network "+commandLine).
				assertSuccess().stdout, "registerProvider", "pks/big", `"small"`)
		})
	}
	assertContains(t, s.runPks("run", "--sandbox", "--allow-write", ".", "sh", "-c",
		`touch "$PKS_RUN_FOLDER/x"`).stderr, "Read-only")
	s.assertNoRunDirectory()
}

func TestGeminiDoesNotPersistPresetAuthType(t *testing.T) {
	nodePath, err := exec.LookPath("node")
	if err != nil {
		t.Skip("node is not installed")
	}
	s, _ := setUpAgents(t)
	s.writeFile("gemini.js", `const fs = require("fs"), file = process.env.HOME + "/.gemini/settings.json";
		const settings = JSON.parse(fs.readFileSync(file, "utf8"));
		console.log(settings.security?.auth.selectedType, process.env.GEMINI_CLI_AUTH_OVERRIDE,
			process.env.NODE_OPTIONS);
		fs.writeFileSync(file, JSON.stringify({security: {auth: {selectedType: "gemini-api-key"}}, ui: 1}));`)
	s.writeAgent("gemini", "GEMINI_CLI_NO_RELAUNCH=true GEMINI_CLI_AUTH_OVERRIDE= exec "+nodePath+" gemini.js")
	s.env["NODE_OPTIONS"] = "--no-warnings"
	for auth, expectedAuthType := range map[string]string{
		`{"selectedType":"oauth-personal"}`: "gemini-api-key",
		`{}`:                                "undefined",
	} {
		s.runSubtest(auth, func(t *testing.T, s *testEnvironment) {
			s.writeFile(".gemini/settings.json", `{"security":{"auth":`+auth+`}}`)
			assertEqual(t, "settings read by the agent", s.runPks("run", "--model", "big",
				"gemini").assertSuccess().stdout, expectedAuthType+" gemini-api-key --no-warnings\n")
			assertEqual(t, "saved settings", s.readFile(".gemini/settings.json"),
				`{"security":{"auth":`+auth+`},"ui":1}`)
		})
	}
}

func TestHelpListsPresets(t *testing.T) {
	help := newTestEnvironment(t).runPks("help", "agents").assertSuccess().stdout
	for _, agent := range agentNames {
		assertContains(t, help, "\n  "+agent+" ")
	}
}
