//go:build linux

package integration

// This file tests pks run and its presets for coding agents.

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// listSDKVariableNames returns the sorted names of the vendor SDK variables in the child's environment.
func (c childReport) listSDKVariableNames() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.env)), func(name string) bool {
		vendor, _, _ := strings.Cut(name, "_")
		return !slices.Contains([]string{"OPENAI", "ANTHROPIC", "GOOGLE", "GEMINI", "AZURE"}, vendor) ||
			name == "AZURE_POD_IDENTITY_AUTHORITY_HOST"
	})
}

func TestRunConfiguresEachSDKForItsProvider(t *testing.T) {
	s := newTestEnvironment(t)
	local, claude, gemini := s.startCompatibleProvider(), s.startAnthropicProvider(), s.startGeminiProvider()
	run := s.launch("run", s.writeReporter("program"))
	for _, sdk := range []struct {
		urlVariable, keyVariable, header, path string
		upstream                               *fakeServer
		expectedPath, expectedKey              string
	}{
		{
			urlVariable: "OPENAI_BASE_URL", keyVariable: "OPENAI_API_KEY", header: "Authorization", path: "/files",
			upstream: local, expectedPath: "/v1/files", expectedKey: compatibleKey,
		},
		{
			urlVariable: "OPENAI_API_BASE", keyVariable: "OPENAI_API_KEY", header: "Authorization", path: "/batches",
			upstream: local, expectedPath: "/v1/batches", expectedKey: compatibleKey,
		},
		{
			urlVariable: "ANTHROPIC_BASE_URL", keyVariable: "ANTHROPIC_API_KEY", header: "X-Api-Key",
			path: "/v1/messages", upstream: claude, expectedPath: "/v1/messages", expectedKey: anthropicKey,
		},
		{
			urlVariable: "ANTHROPIC_API_BASE", keyVariable: "ANTHROPIC_API_KEY", header: "X-Api-Key", path: "/v1/files",
			upstream: claude, expectedPath: "/v1/files", expectedKey: anthropicKey,
		},
		{
			urlVariable: "GOOGLE_GEMINI_BASE_URL", keyVariable: "GEMINI_API_KEY", header: "X-Goog-Api-Key",
			path: "/v1beta/files", upstream: gemini, expectedPath: "/v1beta/files", expectedKey: geminiKey,
		},
		{
			urlVariable: "GEMINI_API_BASE", keyVariable: "GEMINI_API_KEY", header: "X-Goog-Api-Key", path: "/batches",
			upstream: gemini, expectedPath: "/v1beta/batches", expectedKey: geminiKey,
		},
	} {
		run.runSubtest(sdk.urlVariable, func(t *testing.T, run *session) {
			scheme := map[string]string{"Authorization": "Bearer "}[sdk.header]
			request, err := http.NewRequest(http.MethodPost, run.env[sdk.urlVariable]+sdk.path, nil)
			requireNoError(t, err)
			request.Header.Set(sdk.header, scheme+run.env[sdk.keyVariable])
			assertResponse(t, sendRequest(t, request), http.StatusOK)
			assertEqual(t, sdk.urlVariable+": path", sdk.upstream.lastRequest().URL.Path, sdk.expectedPath)
			assertEqual(t, sdk.urlVariable+": key", sdk.upstream.lastRequest().Header.Get(sdk.header),
				scheme+sdk.expectedKey)
		})
	}
	assertNotContains(t, fmt.Sprint(run.env), compatibleKey, anthropicKey, geminiKey)
}

func TestRunSetsNoVariableForAnUnregisteredVendor(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.env["GOOGLE_API_KEY"] = "overrides-the-token"
	child := s.runPks("run", s.writeReporter("program")).parseChildReport()
	assertEqual(t, "variables", child.listSDKVariableNames(),
		[]string{"OPENAI_API_BASE", "OPENAI_API_KEY", "OPENAI_BASE_URL"})
}

func TestRunOptionsEndAtTheCommand(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	args := []string{"--dry-run", "--", "-h", "", "--provider=gemini"}
	for _, commandPrefix := range [][]string{{"run", "-q"}, {"run", "--"}} {
		assertEqual(t, "args", s.runPks(slices.Concat(commandPrefix, []string{s.writeReporter("program")}, args)...).
			parseChildReport().args, args)
	}
}

func TestRunProviderOptionRestrictsAllRequests(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider("llama")
	claude := s.startAnthropicProvider("opus")
	gemini := s.startGeminiProvider("flash")
	run := s.launch("run", "--provider", "Anthropic", s.writeReporter("program"))
	assertEqual(t, "GEMINI_API_KEY", run.env["GEMINI_API_KEY"], "")

	catalog := run.get("/models")
	assertResponse(t, catalog, http.StatusOK, `"opus"`)
	assertNotContains(t, catalog.body, "llama", "flash")
	for _, model := range []string{"llama", "openai-compatible/llama", "gemini/flash", "unlisted"} {
		assertResponse(t, run.post("/chat/completions", `{"model":"`+model+`"}`), http.StatusNotFound,
			"model_not_found")
	}
	assertResponse(t, run.post("/chat/completions", `{"model":"opus"}`), http.StatusOK)
	assertEqual(t, "chat requests", len(claude.getRequests("/v1/chat/completions")), 1)
	assertEqual(t, "requests to the other providers", len(local.getRequests(""))+len(gemini.getRequests("")), 0)

	s.runPks("run", "--provider", "moonshot", "true").assertFailure(exitFailure, "not registered", moonshotHint)
}

func TestRunSendsOtherPathsToItsMainProvider(t *testing.T) {
	s := newTestEnvironment(t)
	assertServedBy := func(upstream *fakeServer, basePath string) {
		t.Helper()
		assertResponse(t, s.launch("run", s.writeReporter("program")).get("/files?limit=1"), http.StatusOK)
		assertEqual(t, "requests", len(upstream.getRequests(basePath+"/files")), 1)
		assertEqual(t, "query", upstream.lastRequest().URL.RawQuery, "limit=1")
	}
	// Each provider takes precedence over the providers that were added before it.
	assertServedBy(s.startGeminiProvider(), "/v1beta/openai")
	assertServedBy(s.startAnthropicProvider(), "/v1")
	openAI := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler("gpt"))
	s.runPksWithInput("openai-key", "providers", "init", "--only", "openai", "--stdin", "--base-url",
		openAI.URL+"/v1").assertSuccess()
	assertServedBy(openAI, "/v1")
	assertServedBy(s.startCompatibleProvider(), "/v1")
}

func TestRunSendsUnlistedNamesToTheCompatibleServer(t *testing.T) {
	s := newTestEnvironment(t)
	local, claude := s.startCompatibleProvider("llama:latest"), s.startAnthropicProvider("opus")
	run := s.launch("run", s.writeReporter("program"))
	for _, route := range []string{"/chat/completions", "/responses", "/embeddings"} {
		for requestedModel, upstreamModel := range map[string]string{
			"Llama":                 "Llama",
			"openai/gpt":            "openai/gpt",
			"openai-compatible/new": "new",
		} {
			assertResponse(t, run.post(route, `{"model": "`+requestedModel+`"}`), http.StatusOK)
			assertEqual(t, "request", local.lastRequest().URL.Path+" "+local.lastRequest().body,
				"/v1"+route+` {"model": "`+upstreamModel+`"}`)
		}
	}
	for requestedModel, upstreamModel := range map[string]string{"opus": "opus", "anthropic/new": "new"} {
		assertResponse(t, run.post("/chat/completions", `{"model":"`+requestedModel+`"}`), http.StatusOK)
		assertEqual(t, "request to Anthropic", claude.lastRequest().body, `{"model":"`+upstreamModel+`"}`)
	}
}

func TestCommandsWithoutProvidersPrintThreeHints(t *testing.T) {
	s := newTestEnvironment(t)
	for _, commandLine := range []string{"run echo ran", "ask hello", "ask --model big hello", "serve"} {
		result := s.runPks(strings.Fields(commandLine)...).
			assertFailure(exitFailure, "pks providers add", "pks foundry init", "--echo")
		assertEqual(t, "hint count of "+commandLine, strings.Count(result.stderr, "hint:"), 3)
	}
}

func TestRunWarnsWhenNoSDKCanUseItsProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["TYPESAFE_API_KEY"] = "typesafe-key"
	child := s.runPks("run", s.writeReporter("program")).assertSuccess("no SDK variable is set").parseChildReport()
	assertEqual(t, "TYPESAFE_API_KEY", child.env["TYPESAFE_API_KEY"], "")
}

func TestRunDryRunShowsThePlanAndStartsNothing(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider()
	s.env["COPY"] = compatibleKey
	plan := s.runPks("run", "--dry-run", s.writeScript("codex", "touch ran"), "a b").assertSuccess().stdout
	assertContains(t, plan, `codex -c 'model_provider="pks"' -c `, " 'a b'\n", "\nOPENAI_API_KEY = (set, hidden)\n",
		"\nOPENAI_BASE_URL = http://127.0.0.1:", "\nremoved: COPY\n")
	assertNotContains(t, plan, compatibleKey)
	assertEqual(t, "requests", len(local.getRequests("")), 0)
	assertEqual(t, "exit code of test -e ran", s.runShell("test -e ran").exitCode, 1)
}

func TestRunKeepEnvPreservesOnlyUnmanagedVariables(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.env["AZURE_CLIENT_SECRET"], s.env["MOONSHOT_API_KEY"] = "retained", "removed"
	program := s.writeReporter("program")
	child := s.runPks("run", "--keep-env", "AZURE_CLIENT_SECRET", program).parseChildReport()
	assertEqual(t, "secrets", []string{child.env["AZURE_CLIENT_SECRET"], child.env["MOONSHOT_API_KEY"]},
		[]string{"retained", ""})
	s.runPks("run", "--keep-env", "OPENAI_API_KEY", program).assertFailure(exitUsage, "pks sets that variable")
}

func TestRunRouteOptionSetsRouterURLsForEverySDK(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	env := s.runPks("run", "--route", s.writeReporter("program")).parseChildReport().env
	for name, path := range map[string]string{
		"OPENAI_BASE_URL": "/pks/v1", "ANTHROPIC_BASE_URL": "/pks/anthropic", "ANTHROPIC_API_BASE": "/pks/anthropic",
		"GOOGLE_GEMINI_BASE_URL": "/pks/gemini", "GEMINI_API_BASE": "/pks/gemini/v1beta",
	} {
		assertEqual(t, name, env[name], env["PKS_URL"]+path)
	}
	assertEqual(t, "keys", []string{env["ANTHROPIC_API_KEY"], env["GEMINI_API_KEY"], env["OPENAI_API_KEY"]},
		slices.Repeat([]string{env["PKS_TOKEN"]}, 3))
}

func TestRunWithFoundryConfiguresAzureSDKs(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	program := s.writeReporter("program")
	s.env["ANTHROPIC_FOUNDRY_RESOURCE"], s.env["ANTHROPIC_FOUNDRY_API_KEY"], s.env["AZURE_RESOURCE_NAME"] =
		"studio", "user-key", "studio"
	env := s.runPks("run", program).
		assertSuccess("ANTHROPIC_FOUNDRY_RESOURCE", "AZURE_RESOURCE_NAME").parseChildReport().env
	assertEqual(t, "API type", env["OPENAI_API_TYPE"], "openai")
	assertEqual(t, "base URL", env["ANTHROPIC_FOUNDRY_BASE_URL"], env["AZURE_OPENAI_ENDPOINT"]+"/anthropic")
	assertEqual(t, "key", env["ANTHROPIC_FOUNDRY_API_KEY"], env["PKS_TOKEN"])
	assertEqual(t, "removed variables", env["ANTHROPIC_FOUNDRY_RESOURCE"]+env["ANTHROPIC_BASE_URL"], "")

	s.env["OPENAI_API_TYPE"] = "azure"
	env = s.runPks("run", "--keep-env", "ANTHROPIC_FOUNDRY_API_KEY", program).parseChildReport().env
	assertEqual(t, "user-supplied API type", env["OPENAI_API_TYPE"], "azure")
	assertEqual(t, "base URL with --keep-env", env["ANTHROPIC_FOUNDRY_BASE_URL"], "")
	assertEqual(t, "user-supplied key", env["ANTHROPIC_FOUNDRY_API_KEY"], "user-key")
	assertEqual(t, "user-supplied resource", env["ANTHROPIC_FOUNDRY_RESOURCE"], "studio")
}

func TestDryRunReportsUnregisteredProviderOfModel(t *testing.T) {
	failure := newTestEnvironment(t).runPks("run", "--dry-run", "--model", "groq/small", "true").
		assertFailure(exitFailure, "pks providers add groq")
	assertNotContains(t, failure.stderr, foundryHint)
}

func TestClaudePresetUsesAuthTokenAndOverridesSettings(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider()
	for _, name := range []string{"claude", "bin/Claude.EXE", "claude.cmd"} {
		s.runSubtest(name, func(t *testing.T, s *testEnvironment) {
			run := s.runPks("run", s.writeReporter(name), "-p", "hi")
			child := run.parseChildReport()
			assertEqual(t, "args", child.args, []string{"-p", "hi"})
			assertEqual(t, "variables", child.listSDKVariableNames(), []string{
				"ANTHROPIC_API_BASE", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY",
				"OPENAI_BASE_URL",
			})
			assertEqual(t, "token", child.env["ANTHROPIC_AUTH_TOKEN"], child.env["OPENAI_API_KEY"])
			assertEqual(t, "managed by host", child.env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"], "1")
			assertNotContains(t, run.stderr, "warning")
		})
	}
}

func TestCodexPresetDefinesAProviderBeforeTheArguments(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	child := s.runPks("run", s.writeReporter("codex"), "exec", "hi").parseChildReport()
	assertEqual(t, "args", child.args, []string{
		"-c", `model_provider="pks"`,
		"-c", `model_providers.pks.name="pks"`,
		"-c", `model_providers.pks.base_url="` + child.env["OPENAI_BASE_URL"] + `"`,
		"-c", `model_providers.pks.env_key="OPENAI_API_KEY"`,
		"-c", `model_providers.pks.wire_api="responses"`,
		"-c", "model_providers.pks.supports_websockets=false",
		"-c", "model_providers.pks.stream_idle_timeout_ms=3600000",
		"exec", "hi",
	})
}

func TestPresetsRemoveVariablesThatBypassPks(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider()
	s.startGeminiProvider()
	for agent, names := range map[string]string{
		"claude": `CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX CLAUDE_CODE_USE_FOUNDRY CLAUDE_CODE_USE_MANTLE
			CLAUDE_CODE_USE_ANTHROPIC_AWS CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD ANTHROPIC_UNIX_SOCKET`,
		"gemini": "GOOGLE_GENAI_USE_VERTEXAI GOOGLE_GENAI_USE_ENTERPRISE GOOGLE_GENAI_USE_GCA",
	} {
		s.runSubtest(agent, func(t *testing.T, s *testEnvironment) {
			program := s.writeReporter(agent)
			retainedName := strings.Fields(names)[0]
			for name := range strings.FieldsSeq(names) {
				s.env[name] = "true"
			}
			s.runPks("run", "--keep-env", retainedName, program).
				assertFailure(exitFailure, agent+" would bypass pks", retainedName, "--no-preset")
			run := s.runPks("run", program)
			for name := range strings.FieldsSeq(names) {
				assertEqual(t, name, run.parseChildReport().env[name], "")
				assertEqual(t, "occurrences of "+name, strings.Count(run.stderr, name), 1)
			}
		})
	}
}

func TestPresetsRejectArgumentsThatBypassPks(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider()
	s.startCompatibleProvider("m")
	for _, agent := range agentNames {
		s.writeReporter(agent)
	}
	for commandLine, rejectedArgument := range map[string]string{
		"./codex exec --oss hi":                          "--oss",
		"./codex --remote=ws://private":                  "--remote",
		"./codex exec --cloud":                           "--cloud",
		"./codex exec -c model_provider=private":         "model_provider",
		"./codex --config 'model_provider = private'":    "model_provider",
		"./codex --config=model_provider=private":        "model_provider",
		"./codex -cmodel_provider=private":               "model_provider",
		"./codex -c=model_provider=private":              "model_provider",
		"./codex -c model_providers.pks.base_url=secret": "model_providers.pks.base_url",
		"./claude --cloud task":                          "--cloud",
		"./claude --bg task":                             "--bg",
		"./codex cloud exec hi":                          "cloud",
		"./opencode run --attach http://x hi":            "--attach",
		"./pi --api-key k":                               "--api-key",
		"./copilot --connect":                            "--connect",
		"./qwen --auth-type qwen-oauth":                  "--auth-type",
		"./codex exec -c model=m --profile work":         "",
		"./codex exec model_provider":                    "",
		"./codex exec -- --oss":                          "",
		"./claude -c --remote-control":                   "",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			if run := s.runShell("pks run -q " + commandLine); rejectedArgument == "" {
				run.assertSuccess()
			} else {
				run.assertFailure(exitFailure, "would bypass pks, because its arguments contain "+rejectedArgument+"\n",
					"--no-preset")
			}
		})
	}
}

func TestPresetsFailWhenAgentHasNoProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["TYPESAFE_API_KEY"] = "typesafe-key"
	for agent, hint := range map[string]string{"claude": anthropicHint, "codex": openAIHint, "gemini": geminiHint} {
		s.runPks("run", "-q", s.writeReporter(agent)).
			assertFailure(exitFailure, agent+" would bypass pks", hint, "pks run --model MODEL -- "+agent)
	}
	s.startGeminiProvider()
	s.runPks("run", "-q", "./codex").assertFailure(exitFailure, "pks run --model MODEL -- codex")
	s.runPks("run", "-q", "--route", "./claude").assertFailure(exitFailure, "pks run --model MODEL -- claude")
	assertEqual(t, "stderr with the agent's model option",
		s.runPks("run", "-q", "./codex", "-m", "flash").assertSuccess().stderr, "")
}

func TestGeminiPresetOverridesSignInOrReportsConflictingFile(t *testing.T) {
	t.Parallel()
	const (
		apiKeySettings = "\ufeff// comment\n" +
			`{"url":"http://x", /* another */ "security":{"auth":{"selectedType":"gemini-api-key"}}}`
		oauthSettings = `{"security":{"auth":{"selectedType":"oauth-personal"}}}`

		systemPath, defaultsPath = "system/settings.json", "system/system-defaults.json"
		userPath, projectPath    = "home/.gemini/settings.json", ".gemini/settings.json"
	)
	for name, c := range map[string]struct {
		files           map[string]string
		conflictingFile string
		isOverridden    bool
	}{
		"no settings":        {isOverridden: true},
		"malformed settings": {files: map[string]string{userPath: "{"}, isOverridden: true},
		"API key": {
			files: map[string]string{userPath: apiKeySettings, defaultsPath: oauthSettings},
		},
		"saved login": {files: map[string]string{userPath: oauthSettings}, isOverridden: true},
		"project's login": {
			files:           map[string]string{userPath: apiKeySettings, projectPath: oauthSettings},
			conflictingFile: projectPath,
		},
		"untrusted project": {
			files: map[string]string{userPath: oauthSettings, projectPath: apiKeySettings}, isOverridden: true,
		},
		"system's login": {
			files: map[string]string{userPath: apiKeySettings, systemPath: oauthSettings}, conflictingFile: systemPath,
		},
		"system's API key": {
			files: map[string]string{
				userPath: oauthSettings, projectPath: oauthSettings, systemPath: apiKeySettings,
			},
		},
		"login as the default": {files: map[string]string{defaultsPath: oauthSettings}, isOverridden: true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.startGeminiProvider()
			s.env["HOME"], s.env["GEMINI_CLI_SYSTEM_SETTINGS_PATH"] = s.resolvePath("home"), s.resolvePath(systemPath)
			for file, text := range c.files {
				s.writeFile(file, text)
			}
			run := s.runPks("run", "-q", s.writeReporter("gemini"))
			if c.conflictingFile == "" {
				env := run.parseChildReport().env
				assertEqual(t, "stderr", run.stderr, "")
				assertEqual(t, "override", env["GEMINI_CLI_AUTH_OVERRIDE"] == "gemini-api-key", c.isOverridden)
				assertEqual(t, "script", strings.Contains(env["NODE_OPTIONS"], env["PKS_RUN_FOLDER"]), c.isOverridden)
			} else {
				run.assertFailure(exitFailure, "would bypass", "security.auth.selectedType", `"gemini-api-key"`,
					s.resolvePath(c.conflictingFile))
			}
			for _, file := range []string{systemPath, defaultsPath, userPath, projectPath} {
				assertEqual(t, file, s.readFile(file), c.files[file])
			}
		})
	}
}

func TestNoPresetTreatsAnAgentAsAnyProgram(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider()
	s.startGeminiProvider()
	listVariableNames := func(c childReport) []string { return slices.Sorted(maps.Keys(c.env)) }
	baseline := s.runPks("run", "--no-preset", s.writeReporter("claude-helper")).parseChildReport()
	for _, agent := range agentNames {
		s.runSubtest(agent, func(t *testing.T, s *testEnvironment) {
			run := s.runPks("run", "-q", "--no-preset", s.writeReporter(agent), "--oss")
			assertEqual(t, agent+": args", run.parseChildReport().args, []string{"--oss"})
			assertEqual(t, agent+": variables", listVariableNames(run.parseChildReport()), listVariableNames(baseline))
			assertEqual(t, agent+": stderr", run.stderr, "")
		})
	}
}

func TestPresetIsSelectedByPackageRunnerOrOption(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	args := s.runPks("run", s.writeReporter("npx"), "-y", "@openai/codex@latest", "exec").parseChildReport().args
	assertEqual(t, "args of npx", slices.Concat(args[:4], args[len(args)-1:]),
		[]string{"-y", "@openai/codex@latest", "-c", `model_provider="pks"`, "exec"})
	assertEqual(t, "first arg of a wrapper",
		s.runPks("run", "--preset", "Codex", s.writeReporter("claude"), "exec").parseChildReport().args[0], "-c")
}

func TestExplicitPresetPassesOptionsThroughWrappers(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeReporter("wrapper")
	for _, commandPrefix := range []string{
		"sh wrapper",
		"sh -e ./wrapper",
		"env A=b timeout 60 ./wrapper",
		"nice sh wrapper",
	} {
		s.runSubtest(commandPrefix, func(t *testing.T, s *testEnvironment) {
			args := s.runShell("pks run --preset codex " + commandPrefix + " exec").parseChildReport().args
			assertEqual(t, commandPrefix, []string{args[0], args[len(args)-1]}, []string{"-c", "exec"})
		})
	}
	s.env["PATH"] = s.resolvePath("bin") + ":/usr/bin:/bin"
	s.runPks("run", "--preset", "codex", "sh", "-c", "echo ran").
		assertFailure(exitFailure, "codex would bypass pks", `codex "$@"`)
	s.writeReporter("bin/codex")
	assertEqual(t, "first argument through the shim",
		s.runPks("run", "--preset", "codex", "sh", "-c", "codex exec").parseChildReport().args[0], "-c")
}

// formatModelVariables returns the child's model and token limit variables as one string, sorted by name.
func (c childReport) formatModelVariables() string {
	var assignments []string
	for _, name := range slices.Sorted(maps.Keys(c.env)) {
		if strings.HasSuffix(name, "_MODEL") || strings.HasSuffix(name, "_TOKENS") ||
			strings.HasSuffix(name, "_WINDOW") {
			nameParts := strings.Split(name, "_")
			assignments = append(assignments, nameParts[len(nameParts)-2]+"="+c.env[name])
		}
	}
	return strings.Join(assignments, " ")
}

// setUpAgentsWithModelLimits installs three fake agents and a provider whose models have different context lengths.
func (s *testEnvironment) setUpAgentsWithModelLimits() {
	s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(200, `{"data":[
		{"id":"big","context_length":200000,"top_provider":{"max_completion_tokens":64000}},
		{"id":"small","context_length":16000},{"id":"custom-haiku"},{"id":"tiny","context_length":4096}]}`))
	for _, agent := range []string{"claude", "codex", "gemini"} {
		s.writeReporter(agent)
	}
}

func TestAgentModelVariablesMatchModelRules(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpAgentsWithModelLimits()
	s.writeFile("sonnet/settings.json", `{"model": "Sonnet"}`)
	const largeModelLimits = "COMPACT=200000 CONTEXT=200000 OUTPUT=64000"
	for _, c := range []struct{ commandLine, expected string }{
		{
			commandLine: "pks run --model openai-compatible/BIG,small ./claude",
			expected:    "FABLE=big HAIKU=big OPUS=big SONNET=big ANTHROPIC=big " + largeModelLimits,
		},
		{
			commandLine: "pks run --model '*haiku*=big' --model small ./claude",
			expected:    "ANTHROPIC=small COMPACT=100000 CONTEXT=16000 OUTPUT=4000",
		},
		{commandLine: "pks run --model '*haiku*=big' --model custom-haiku ./claude", expected: ""},
		{commandLine: "pks run --model 'claude-opus*=big' --model small ./claude", expected: largeModelLimits},
		{
			commandLine: "pks run --model 'claude-haiku*=big' --model small ./claude --model haiku",
			expected:    largeModelLimits,
		},
		{
			commandLine: "CLAUDE_CONFIG_DIR=sonnet pks run --model '*sonnet*=big' --model small ./claude",
			expected:    largeModelLimits,
		},
		{
			commandLine: "ANTHROPIC_MODEL=custom CLAUDE_CODE_MAX_OUTPUT_TOKENS=9 pks run --model custom=big ./claude",
			expected:    "ANTHROPIC=custom COMPACT=200000 CONTEXT=200000 OUTPUT=9",
		},
		{commandLine: "pks run --model big ./gemini", expected: "GEMINI=big"},
		{commandLine: "pks run --model '*pro*=small' --model big ./gemini", expected: ""},
		{commandLine: "pks run --model big --model x=small ./gemini --model=x", expected: ""},
	} {
		s.runSubtest(c.commandLine, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, c.commandLine,
				s.runShell(c.commandLine).parseChildReport().formatModelVariables(), c.expected)
		})
	}
}

func TestAgentRejectsInsufficientContextLength(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpAgentsWithModelLimits()
	s.runPks("run", "--model", "tiny", "./codex").assertFailure(exitFailure, "4096 tokens is too small for codex")
	s.runPks("run", "--model", "big", "--context", "8000", "./claude").
		assertFailure(exitFailure, "8000 tokens is too small", "--context")
	assertEqual(t, "stderr with a sufficient context length",
		s.runPks("run", "--model", "small", "./claude").stderr, "")
}

func TestCodexModelArgumentsMatchModelRules(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpAgentsWithModelLimits()
	s.writeFile("mini/config.toml", "model = 'gpt-mini' # cheap\r\n")
	for _, c := range []struct{ commandLine, expected string }{
		{commandLine: "pks run --model big ./codex", expected: `-c model="big" -c model_context_window=200000`},
		{
			commandLine: "pks run --model big --model '*mini=small' ./codex -m gpt-mini",
			expected:    "-c model_context_window=16000 -m gpt-mini",
		},
		{
			commandLine: "CODEX_HOME=mini pks run --model big --model '*mini=small' ./codex",
			expected:    "-c model_context_window=16000",
		},
	} {
		s.runSubtest(c.commandLine, func(t *testing.T, s *testEnvironment) {
			_, addedArgs, _ := strings.Cut(strings.Join(s.runShell(c.commandLine).parseChildReport().args, " "),
				"stream_idle_timeout_ms=3600000 ")
			assertEqual(t, c.commandLine, addedArgs, c.expected)
		})
	}
}

func TestClaudeOnFoundryReceivesDeploymentNames(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	claude := s.writeReporter("claude")
	s.runPks("run", claude).
		assertFailure(exitFailure, "claude would bypass pks", "pks run --provider foundry -- claude")
	s.runPks("run", "--provider", "foundry", claude).
		assertFailure(exitFailure, "no enabled Claude deployment", "--model foundry/DEPLOYMENT")

	az.handlePath("/openai/deployments",
		newJSONHandler(200, `{"data":[{"id":"notes","model":"gpt-5.2"},{"id":"coder","model":"claude-sonnet-4-6"},
		{"id":"quick","model":"claude-haiku-4-5"},{"id":"team","model":"claude-sonnet-5"}]}`))
	s.runPks("foundry", "init", "-f", "--device-code", "--endpoint", az.URL).assertSuccess()
	getModelVariables := func(args ...string) string {
		return s.runPks(slices.Concat([]string{"run", "--provider", "foundry"}, args)...).parseChildReport().
			formatModelVariables()
	}
	assertEqual(t, "variables with a default that is not a Claude model", getModelVariables(claude),
		"FABLE=coder HAIKU=quick OPUS=coder SONNET=coder ANTHROPIC=coder")
	s.runPks("foundry", "select", "--default", "team").assertSuccess()
	assertEqual(t, "variables with a default", getModelVariables(claude),
		"FABLE=team HAIKU=quick OPUS=team SONNET=team ANTHROPIC=team")
	assertEqual(t, "variables with a pattern and the agent's model option",
		getModelVariables("--model", "*haiku*=notes", claude, "--model", "coder"), "FABLE=team OPUS=team SONNET=team")
	assertContains(t, getModelVariables("pks", "run", claude), "ANTHROPIC=team")
	s.env["PATH"] = s.dir + ":" + s.env["PATH"]
	assertEqual(t, "model variables through a shim", getModelVariables("sh", "-c", "claude"), getModelVariables(claude))
	assertContains(t, getModelVariables("--model", "quick", claude), "ANTHROPIC=claude-haiku-4-5")
}

func TestGeminiPresetRejectsContainerSandbox(t *testing.T) {
	s := newTestEnvironment(t)
	s.startGeminiProvider()
	s.writeReporter("gemini")
	s.writeFile(".gemini/settings.json", `{"security": {"auth": {"selectedType": "gemini-api-key"}}}`)
	s.writeFile("on/.gemini/settings.json", `{"tools": {"sandbox": "podman"}}`)
	s.writeFile("long/.gemini/settings.json", `{"tools": {"sandbox": {"enabled": true}}}`)
	for commandLine, isRejected := range map[string]bool{
		"pks run ./gemini -s -p hi":                               true,
		"GEMINI_CLI_HOME=on pks run ./gemini":                     true,
		"GEMINI_CLI_HOME=long pks run ./gemini":                   true,
		"GEMINI_CLI_HOME=on pks run ./gemini --no-sandbox":        false,
		"GEMINI_SANDBOX=false pks run ./gemini --sandbox":         false,
		"SANDBOX_FLAGS=--network=host pks run ./gemini --sandbox": false,
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			if run := s.runShell(commandLine); isRejected {
				run.assertFailure(exitFailure, "GEMINI_SANDBOX=false")
			} else {
				run.assertSuccess()
			}
		})
	}
}
