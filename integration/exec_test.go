//go:build linux

package integration

// This file tests discovery, provider selection and placeholders in pks exec.

import (
	"cmp"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

const compatibleKind = "openai-compatible"

func TestDiscoveryErrorsReportCause(t *testing.T) {
	s := newTestEnvironment(t)
	for _, c := range []struct {
		name           string
		body, expected string
	}{
		{
			name: "exit code", body: `printf 'one\n\033[2Jdisk failure\n' >&2; exit 3`,
			expected: "exited with code 3\n  one\n  \\x1b[2Jdisk failure\n",
		},
		{name: "large stderr", body: "yes warning | head -c 5000000 >&2; exit 1", expected: "warning"},
		{name: "signal", body: "kill -KILL $$", expected: "terminated by a signal"},
		{name: "no output", body: "true", expected: "no output"},
		{name: "no JSON", body: "echo plain", expected: `no JSON object in "plain"`},
		{name: "invalid JSON", body: `printf 'hi\n{\n "a": oops}'`, expected: "line 3, column 7"},
		{name: "unknown version", body: `echo '{"manifestVersion":"v2"}'`, expected: `manifestVersion is "v2"`},
		{name: "unbounded output", body: "yes '{'", expected: "exceeds 1 MiB"},
		{
			name:     "invalid variable name",
			body:     `echo '{"manifestVersion":"v1","capabilities":[{"providers":[{"env":{"A=B":""}}]}]}'`,
			expected: "variable name",
		},
	} {
		s.runSubtest(c.name, func(t *testing.T, s *testEnvironment) {
			s.runPks("exec", s.writeScript("tool", c.body)).
				assertFailure(exitFailure, "discovery failed for "+s.resolvePath("tool")+": ", c.expected)
		})
	}
}

func TestDiscoveryReportsToolThatCannotStart(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("exec", "missing").assertFailure(exitFailure, "discovery failed for missing: not found")
	s.runPks("exec", s.writeFile("text", "no program")).assertFailure(exitFailure, "#! line")
}

func TestDiscoveryTimeoutKillsProcessTree(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("exec", s.writeScript("tool", "(setsid sleep 300 & echo $! > pid); sleep 300")).
		assertFailure(exitFailure, "timed out after 10 seconds")
	assertEqual(t, "the orphan process is running", isProcessRunning(s.readFile("pid")), false)
}

func TestInterruptedDiscoveryKillsTool(t *testing.T) {
	s := newTestEnvironment(t)
	process := s.spawn("exec", s.writeScript("tool", "trap '' INT; sleep 300 & echo $! > pid; wait"))
	waitUntil(t, "the tool starts", func() bool { return s.readFile("pid") != "" })
	process.sendSignal(syscall.SIGINT)
	assertEqual(t, "exit code", process.wait().exitCode, -int(syscall.SIGINT))
	assertEqual(t, "the tool's child process is running", isProcessRunning(s.readFile("pid")), false)
}

func TestDiscoveryEndsOnToolExitAndReceivesNoSecretsOrStdin(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.env["COPY"] = compatibleKey
	tool := s.writeScript("tool", `[ -z "$PKS_DISCOVERY" ] && exec cat
(env; echo "args=$#"; cat) > recorded; sleep 20 &
printf '\357\273\277log\r\n{"manifestVersion":"v1","capabilities":null,"new":1} bye'`)
	assertEqual(t, "stdout", s.runPksWithInput("piped", "exec", "--keep-env", "OPENAI_API_KEY", tool,
		"arg").assertSuccess().stdout, "piped")
	assertContains(t, s.readFile("recorded"), "PKS_DISCOVERY=1", "args=0\n")
	assertNotContains(t, s.readFile("recorded"), compatibleKey, "piped")
}

func TestExecutableIsResolvedOnPathThenInWorkingDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeTool("echo here")
	assertEqual(t, "stdout", s.runPks("exec", "tool").assertSuccess().stdout, "here\n")
	s.runPks("run", "--echo", "tool").assertFailure(exitNotStarted, "not found on PATH")
	s.runPks("run", "--echo", "--dry-run", "tool").assertSuccess("not found on PATH")
	s.writeScript("bin/tool", `[ -n "$PKS_DISCOVERY" ] && exec cat tool.json; echo on path`)
	s.env["PATH"] += ":" + s.resolvePath("bin")
	assertEqual(t, "stdout", s.runPks("exec", "tool").assertSuccess().stdout, "on path\n")
}

func TestManifestOptionLoadsAndValidatesFile(t *testing.T) {
	s := newTestEnvironment(t)
	s.startGeminiProvider()
	tool := s.writeReporter("plain")
	text := "\ufeff{\r\n\"manifestVersion\": \"v1\",\r\n\"capabilities\": " +
		"[{\"required\": true, \"providers\": [{\"kind\": \" Gemini \", \"env\": {\"A-b\": \"{APIKEY}\"}}]}]}\r\n"
	assertEqual(t, "A-b",
		s.runPks("exec", "--manifest", s.writeFile("m.json", text), tool).parseChildReport().env["A-b"], geminiKey)
	s.runPks("exec", "--manifest", s.writeFile("m.json", strings.Replace(text, "true", `"yes"`, 1)), tool).
		assertFailure(exitFailure, "m.json", "line 3, column 35", "true or false")
	s.runPks("exec", "--manifest", s.writeFile("m.json", text[:len(text)-4]), tool).
		assertFailure(exitFailure, "line 3", "unexpected end of JSON input")
	s.runPks("exec", "--manifest", "/dev/zero", tool).assertFailure(exitFailure, "exceeds 1 MiB")
	s.runPks("exec", "--manifest", "none.json", tool).assertFailure(exitFailure, "none.json", "no such file")
	s.runPks("exec", "--manifest", s.writeFile("m.json", text), "./missing").assertFailure(exitNotStarted, "./missing")
}

// setUpTwoProviders registers gemini and openai-compatible. The returned capability lists the unregistered kind
// foundry, an unknown kind, and then both providers.
func setUpTwoProviders(s *testEnvironment) capability {
	s.startCompatibleProvider()
	s.startGeminiProvider()
	env := map[string]string{"MODELS": "{model:FAST} {model:default}"}
	return newRequiredCapability(newProviderOption("foundry", env), newProviderOption("unknown", env),
		newProviderOption("gemini", env, "fast", "default"), newProviderOption(compatibleKind, env, "fast", "default"))
}

func TestUnattendedRunSelectsProviderAndModels(t *testing.T) {
	s := newTestEnvironment(t)
	tool := s.writeTool(reporterScript, setUpTwoProviders(s))
	for options, expected := range map[string]string{
		"":                             "gemini-2.5-flash gemini-2.5-pro",
		"--provider openai-compatible": "gpt-4o-mini gpt-4o",
		"--model Fast=tiny":            "tiny gemini-2.5-pro",
		"--model fast=a=b --model all": "a=b all",
	} {
		s.runSubtest(cmp.Or(options, "no options"), func(t *testing.T, s *testEnvironment) {
			assertEqual(t, "MODELS",
				s.runPks(append(strings.Fields("exec "+options), tool)...).parseChildReport().env["MODELS"], expected)
		})
	}
	s.runPks("exec", tool).assertSuccess("chat: using gemini, fast=gemini-2.5-flash, default=gemini-2.5-pro")
	assertEqual(t, "stderr with --quiet", s.runPks("exec", "--quiet", tool).assertSuccess().stderr, "")
}

func TestSelectionThatToolDoesNotSupportIsRejected(t *testing.T) {
	s := newTestEnvironment(t)
	tool := s.writeTool(reporterScript, setUpTwoProviders(s))
	s.runPks("exec", "--model", "slow=x", tool).assertFailure(exitUsage, `no role "slow"`, "default, fast")
	s.runPks("exec", "--with", "transcriber", tool).assertFailure(exitUsage, `no capability "transcriber"`)
	s.runPks("exec", "--provider", "foundry", tool).assertFailure(exitFailure, foundryHint)
	s.runPks("exec", "--provider", "unknown", tool).assertFailure(exitFailure, "known kinds")
	s.startAnthropicProvider()
	s.runPks("exec", "--provider", "anthropic", tool).assertFailure(exitFailure, "does not support anthropic")
}

func TestOptionalCapabilitiesAreSkippedUnlessRequested(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.startGeminiProvider()
	tool := s.writeTool(reporterScript,
		capability{
			ID:        "extra",
			Providers: []providerOption{newProviderOption(compatibleKind, map[string]string{"EXTRA": "on"})},
		},
		capability{
			ID:        "transcriber",
			Providers: []providerOption{newProviderOption("foundry", nil), newProviderOption("moonshot", nil)},
		})
	assertEqual(t, "EXTRA", s.runPks("exec", tool).assertSuccess("extra: skipped").parseChildReport().env["EXTRA"], "")
	assertEqual(t, "EXTRA",
		s.runPks("exec", "--with", "extra", "--provider", compatibleKind, tool).
			assertSuccess("transcriber: skipped").parseChildReport().env["EXTRA"], "on")
	s.runPks("exec", "--with", "transcriber", tool).
		assertFailure(exitFailure, "no registered provider matches this capability", foundryHint, "pks moonshot init")
	s.runPks("exec", "--provider", "gemini", tool).
		assertFailure(exitFailure, "no capability of this tool supports gemini")
}

func TestRoleWithoutDefaultRequiresModelOption(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["TYPESAFE_API_KEY"] = "typesafe-key"
	s.runPks("exec", s.writeBoundTool("typesafe", nil, "judge")).assertFailure(exitFailure, "--model judge=ID")
}

func TestPromptsUseTerminalAndRepeatOnInvalidInput(t *testing.T) {
	s := newTestEnvironment(t)
	chatCapability := setUpTwoProviders(s)
	chatCapability.Providers[3].Models[0].Hint = "small \x1b[31mis fine"
	s.writeTool(`echo "received $MODELS $(cat)"`,
		capability{ID: "transcriber", Providers: []providerOption{newProviderOption("foundry", nil)}}, chatCapability)
	terminal := s.startTerminal("echo piped | pks exec ./tool")
	terminal.expectOutput("transcriber? [y/N]: ").sendKeys("maybe\n").expectOutput("not y or n", "[y/N]: ").
		sendKeys(" Y \n").
		expectOutput("continuing without this capability")
	terminal.expectOutput("1) gemini", "2) openai-compatible", "Choice [1]: ").sendKeys("3\n").
		expectOutput("from 1 to 2", "Choice [1]: ").sendKeys("2\n")
	terminal.expectOutput(`small \x1b[31mis fine`, "fast [gpt-4o-mini]: ").sendKeys("\n").
		expectOutput("default [gpt-4o]: ").sendKeys(" custom \n")
	terminal.expectOutput("received gpt-4o-mini custom piped").wait().assertSuccess()

	s.runPks("exec", "--forget", "./tool").assertSuccess()
	s.startTerminal("exec pks exec ./tool").expectOutput("[y/N]: ").sendKeys("\x04").wait().
		assertFailure(exitFailure, "unexpected end of input")
	s.startTerminal("exec pks exec ./tool").expectOutput("[y/N]: ").sendKeys("\x03").wait().
		assertFailure(-int(syscall.SIGINT))
	for _, commandLine := range []string{
		"pks exec --yes ./tool </dev/null",
		"pks exec ./tool 2>log </dev/null",
		"set -m; pks exec ./tool </dev/null & wait",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			s.startTerminal(commandLine).wait().assertSuccess("received gemini-2.5-flash gemini-2.5-pro")
		})
	}
}

func TestPlaceholdersAreExpanded(t *testing.T) {
	s := newTestEnvironment(t)
	baseURL := s.startCompatibleProvider().URL + "/v1"
	gemini := s.startGeminiProvider().URL
	anthropic := s.startAnthropicProvider().URL
	s.env["OPENAI_BASE_URL"], s.env["EMPTY"], s.env["TYPESAFE_API_KEY"] =
		" "+baseURL+"/ \r\n", "inherited", "typesafe-key"
	template := "{endpoint}|{Endpoint:OpenAI}|{apikey}"
	tool := s.writeTool(reporterScript,
		newRequiredCapability(newProviderOption(compatibleKind, map[string]string{
			"A": template, "LATER": "first", "TEXT": `{"a":{}} {a b} {{model:x}}`, "EMPTY": "{nope}{model:y}",
		}, "x")),
		newRequiredCapability(newProviderOption("gemini", map[string]string{
			"B": template + "|{proxy:endpoint}{proxy:token}", "LATER": "second", "PKS_DISCOVERY": "1",
		})),
		newRequiredCapability(newProviderOption("anthropic", map[string]string{"C": template})),
		newRequiredCapability(newProviderOption("typesafe", map[string]string{"D": template})))
	env := s.runPks("exec", "--model", "x={apikey}", tool).
		assertSuccess("warning: EMPTY: the unknown placeholder {nope}").parseChildReport().env
	for name, expected := range map[string]string{
		"A": baseURL + "|" + baseURL + "|" + compatibleKey, "B": "|" + gemini + "/v1beta/openai|" + geminiKey + "|",
		"C": "|" + anthropic + "/v1|" + anthropicKey, "D": "||typesafe-key",
		"LATER": "second", "TEXT": `{"a":{}} {a b} {{apikey}}`, "EMPTY": "", "GEMINI_API_KEY": geminiKey,
	} {
		t.Run(name, func(t *testing.T) {
			actual, isSet := env[name]
			assertEqual(t, "value", actual, expected)
			assertEqual(t, "is set", isSet, true)
		})
	}
	assertEqual(t, "PKS_DISCOVERY", env["PKS_DISCOVERY"], "")
}

func TestOpenAIProviderMatchesCompatibleKind(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["OPENAI_API_KEY"] = "openai-key"
	output := s.runPks("exec", "--dry-run", s.writeBoundTool(compatibleKind,
		map[string]string{"A": "{endpoint}", "B": "{proxy:endpoint}"})).assertSuccess().stdout
	assertContains(t, output, "A = https://api.openai.com/v1\n", "B = http://127.0.0.1:")
}

func TestInvalidBaseURLErrorNamesVariable(t *testing.T) {
	s := newTestEnvironment(t)
	for _, invalidURL := range []string{"localhost:11434", "ftp://host", "http://user:hunter2@host/v1"} {
		s.runSubtest(invalidURL, func(t *testing.T, s *testEnvironment) {
			s.env["OPENAI_API_BASE"] = invalidURL
			assertNotContains(t, s.runPks("exec", s.writeBoundTool(compatibleKind, nil)).
				assertFailure(exitFailure, "OPENAI_API_BASE").stderr, "hunter2")
		})
	}
	s.startGeminiProvider()
	s.runPks("exec", s.writeBoundTool("gemini", nil)).assertSuccess()
}

func TestProxiedChildInheritsNoKey(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	for _, name := range secretVariables {
		s.env[name] = "secret-of-" + name
	}
	s.env["MOONSHOT_API_KEY"], s.env["SHORT_COPY"], s.env["LONG_COPY"] = "short", "short", " secret-of-GOOGLE_API_KEY\n"
	s.env["no_proxy"], s.env["NO_PROXY"] = "a.example, b.example", "b.example"
	tool := s.writeBoundTool(compatibleKind, gatewayVariables)
	env := s.runPks("exec", "--keep-env", "GEMINI_API_KEY", tool).parseChildReport().env
	for _, name := range append(slices.Clone(secretVariables), "LONG_COPY") {
		_, isSet := env[name]
		assertEqual(t, name+" is inherited", isSet, name == "GEMINI_API_KEY")
	}
	assertEqual(t, "SHORT_COPY", env["SHORT_COPY"], "short")
	assertEqual(t, "NO_PROXY", env["NO_PROXY"]+" "+env["no_proxy"],
		"b.example,a.example,127.0.0.1 b.example,a.example,127.0.0.1")
	s.runPks("exec", "--keep-env", "TOKEN", tool).assertFailure(exitUsage, "pks sets that variable")
}

func TestChildCannotReadPksEnvironment(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	cmd := s.newCommand(getPksBinary(), "run", "sh", "-c", "cat /proc/$$/environ >/dev/null && cat /proc/$PPID/environ")
	if cmd.Dir = "/"; os.Getuid() == 0 {
		// Root can read the environment of any process, so the command runs as an unprivileged user.
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: 65534, Gid: 65534}
	}
	s.runCommand(cmd, "").assertFailure(1, "Permission denied")
}

func TestDryRunPrintsPlanWithoutSideEffects(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	delete(s.env, "HTTPS_PROXY")
	tool := s.writeTool("touch ran", newRequiredCapability(newProviderOption(compatibleKind, map[string]string{
		"Z": "x{apikey}", "B": "{proxy:token}", "db_password": "plain", "EMPTY_KEY": "", "A": "line\nbreak",
	})))
	output := s.runPks("exec", "--log", "log", tool, "it's", "a\n'b", "--dry-run").assertSuccess().stdout
	assertEqual(t, "stdout", output, tool+` 'it'\''s' $'a\n\'b'
A = line\nbreak
B = (set, hidden)
EMPTY_KEY = (not set)
Z = (set, hidden)
db_password = (set, hidden)
removed: OPENAI_API_KEY
`)
	createdFiles, _ := filepath.Glob(s.resolvePath("[rls]*"))
	assertEqual(t, "created files", createdFiles, nil)
	assertEqual(t, "requests", len(upstream.getRequests("")), 0)
}

func TestListenersCloseWhenChildExits(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.startGeminiProvider()
	run := s.launch("exec", s.writeTool(reporterScript,
		newRequiredCapability(newProviderOption(compatibleKind, gatewayVariables)),
		newRequiredCapability(newProviderOption(compatibleKind,
			map[string]string{"SAME": "{proxy:endpoint} {proxy:token}"})),
		newRequiredCapability(newProviderOption("gemini",
			map[string]string{"OTHER": "{gateway:endpoint} {gateway:token}"}))))
	assertEqual(t, "second binding of the same kind", run.env["SAME"], run.url+" "+run.token)
	otherURL, otherToken, _ := strings.Cut(run.env["OTHER"], " ")
	if otherURL == run.url || otherToken != run.token || len(run.token) != 64 {
		t.Errorf("expected one listener per kind and one 256-bit token; actual environment: %v", run.env)
	}
	conn, err := net.Dial("tcp", strings.TrimPrefix(run.url, "http://"))
	requireNoError(t, err)
	defer conn.Close()
	run.stop().assertSuccess()
	if _, err := conn.Read(make([]byte, 1)); err == nil {
		t.Error("a connection is still open after pks exited")
	}
}

func TestExecWorksWhenNestedInRun(t *testing.T) {
	s := newTestEnvironment(t)
	examplePath, err := filepath.Abs("../examples/chat")
	requireNoError(t, err)
	s.env["PKS_DISCOVERY"] = "1"
	output := s.runPks("run", "--echo", "pks", "exec", "--model", "echo", examplePath, "twice",
		"through").assertSuccess().stdout
	assertEqual(t, "stdout", output, "twice through\n")
}

func TestChatExampleSelectsModelFromCatalog(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("local", "text-embedding")
	gemini := s.startGeminiProvider("flash").handlePath("/v1beta/openai/chat/completions",
		newJSONHandler(200, "data: {\"choices\":[{\"delta\":{\"content\":\"hej\"}}]}\n\ndata: [DONE]\n\n"))
	examplePath, err := filepath.Abs("../examples/chat")
	requireNoError(t, err)
	result := s.runPksWithInput("9\n1\n", "exec", examplePath, "--", "--pick", "hi").
		assertSuccess("1) gemini/flash", "2) openai-compatible/local")
	assertEqual(t, "stdout", result.stdout, "hej\n")
	assertNotContains(t, result.stderr, "embedding")
	assertContains(t, gemini.lastRequest().body, `"model": "flash"`)
}

func TestEveryProviderOfKindIsSelectable(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.startFakeServer(newModelListHandler("big"))
	local := s.startFakeServer(newModelListHandler("tiny", "text-embedding"))
	s.runPksWithInput("corp-key", "providers", "add", "corp", "--base-url", corp.URL, "--stdin").assertSuccess()
	s.runPks("providers", "add", "local", "--base-url", local.URL, "--no-key").assertSuccess()
	s.runPks("providers", "select", "local", "--default", "tiny").assertSuccess()
	s.env["OPENAI_API_KEY"] = "openai-key"
	s.writeTool(`echo "received $VALUES"`,
		newRequiredCapability(newProviderOption(compatibleKind,
			map[string]string{"VALUES": "{endpoint} {model:fast} {apikey}", "AGAIN": "{apikey}"}, "fast")))

	defaultResult := s.runPks("exec", "./tool").assertSuccess()
	assertEqual(t, "stdout of an unattended run", defaultResult.stdout, "received "+corp.URL+" big corp-key\n")
	assertEqual(t, "stderr", defaultResult.stderr,
		"pks: chat: using corp, fast=big\n"+
			"pks: the tool receives the real key of corp, because its manifest binds {apikey}\n")
	namedResult := s.runPks("exec", "--provider", "LOCAL", "./tool").assertSuccess()
	assertEqual(t, "stdout with --provider", namedResult.stdout, "received "+local.URL+" tiny \n")
	assertNotContains(t, namedResult.stderr, "real key")

	terminal := s.startTerminal("pks exec ./tool").
		expectOutput("1) corp", "2) local", "3) openai-compatible", "Choice [1]: ").sendKeys("local\n")
	terminal.expectOutput("Type ?", "[tiny]: ").sendKeys("?\n").
		expectOutput("tiny", "text->text", "text-embedding", "[tiny]: ").sendKeys("other\n")
	terminal.expectOutput("received " + local.URL + " other").wait().assertSuccess()

	s.runPks("exec", "--provider", "corp", s.writeBoundTool("gemini", nil)).
		assertFailure(exitFailure, "does not support corp (kind openai-compatible)")
}

func TestNestedToolReceivesProviderKeyAndEndpointFromStore(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.startFakeServer(newModelListHandler("big"))
	s.runPksWithInput("corp-key", "providers", "add", "corp", "--base-url", corp.URL, "--stdin").assertSuccess()
	tool := s.writeBoundTool(compatibleKind, map[string]string{"REAL": "{endpoint} {endpoint:openai} {apikey}"})
	assertEqual(t, "REAL", s.runPks("run", "pks", "exec", tool).parseChildReport().env["REAL"],
		corp.URL+" "+corp.URL+" corp-key")
	s.runPks("run", "env", "PKS_HOME=none", "pks", "exec", tool).
		assertFailure(exitFailure, "accessed through a parent pks")
}

func TestChatExampleUsesSelectedProvider(t *testing.T) {
	s := newTestEnvironment(t)
	examplePath, err := filepath.Abs("../examples/chat")
	requireNoError(t, err)
	environmentProvider, corp := s.startCompatibleProvider("big"), s.addFakeProvider("corp", []string{"big"})
	corp.handlePath("/v1/chat/completions", newJSONHandler(200, "data: [DONE]\n\n"))
	s.runPks("exec", "--provider", "corp", "--model", "big", examplePath, "Hello").assertSuccess()
	assertEqual(t, "requests",
		[]int{len(corp.getPostRequests()), len(environmentProvider.getPostRequests())}, []int{1, 0})
}

func TestUnattendedRunWarnsAboutUnverifiedLocalModel(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "add", "ollama", "--models", "tiny,large").assertSuccess()
	tool := s.writeBoundTool("openai-compatible", nil, "fast")
	s.runPks("exec", "--dry-run", tool).assertSuccess("fast=gpt-4o-mini", "pks providers select ollama --default MODEL")
	s.runPks("providers", "select", "ollama", "--default", "tiny").assertSuccess()
	assertNotContains(t, s.runPks("exec", "--dry-run", tool).assertSuccess("fast=tiny").stderr, "built-in default")
}

func TestErrorMentionsEchoWhenItExcludesRequiredProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.startGeminiProvider()
	s.runPks("exec", "--echo", s.writeBoundTool("gemini", nil)).
		assertFailure(exitFailure, "no registered provider matches", "remove --echo")
}

func TestDryRunPromptDoesNotListModels(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider("m")
	s.writeBoundTool(compatibleKind, gatewayVariables, "fast")
	s.startTerminal("exec pks exec --dry-run ./tool").expectOutput("]: ").sendKeys("?\r").
		expectOutput("does not contact providers", "]: ").sendKeys("\r").expectOutput("URL = ")
	assertEqual(t, "requests", len(local.getRequests("")), 0)
}

const appSecret = "app~secret-0123456789"

func (s *testEnvironment) storeEntraApp(alias, secret string, options ...string) commandResult {
	id := "id-of-" + strings.Join(strings.Fields(strings.ToLower(strings.Trim(alias, " !"))), "-")
	return s.runPksWithInput(secret,
		append([]string{
			"entra", "app", "init", "--alias", alias, "--tenant", " 'the-tenant' ", "--client-id", id, "--stdin",
		}, options...)...)
}

func TestEntraAppsAreStoredListedAndRemoved(t *testing.T) {
	s := newTestEnvironment(t)
	s.storeEntraApp("mail", " \r\n").assertFailure(exitFailure, "nothing was stored")
	s.storeEntraApp("--", appSecret).assertFailure(exitUsage, "--alias")
	s.runPks("entra", "app", "init", "--alias", "mail").assertFailure(exitUsage, "requires --tenant")
	s.storeEntraApp(" Blå  Mail! ", appSecret).assertSuccess("blå-mail is stored")
	s.storeEntraApp("blå-mail", "another").assertFailure(exitFailure, "nothing was changed", "--force")
	s.startTerminal("pks entra app init --alias typed --tenant t --client-id c").expectOutput("(hidden): ").
		sendKeys("typed-secret\r").expectOutput("typed is stored")

	assertEqual(t, "list", s.runPks("entra", "app", "list").assertSuccess().stdout,
		"Alias     Tenant      Client id\nblå-mail  the-tenant  id-of-blå-mail\ntyped     t           c\n")
	s.runPks("entra", "app", "forget", "BLÅ MAIL").assertSuccess("removed")
	s.runPks("entra", "app", "forget", "--alias", "blå-mail").assertSuccess("nothing is stored")
	assertEqual(t, "JSON", s.runPks("entra", "app", "list", "--json").assertSuccess().stdout,
		`{"apps":[{"alias":"typed","tenant":"t","client_id":"c"}]}`+"\n")
}

func TestEntraPlaceholdersAreExpanded(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	tool := s.writeTool(reporterScript,
		capability{
			ID: "My App", Required: true, Providers: []providerOption{newProviderOption("Entra", map[string]string{
				"IDS": "{entra:TenantId} {ENTRA:tenant} {entra:clientid} {entra:appid:Other_One}",
				"S":   "x{entra:secret}", "NONE": "{apikey}{endpoint}{gateway:token}{entra:colour}",
			})},
		},
		newRequiredCapability(newProviderOption(compatibleKind,
			map[string]string{"OTHER": "{entra:clientSecret:other-one}", "MISSING": "{entra:tenant}"})))
	s.runPks("exec", tool).assertFailure(exitFailure, "no registered provider matches this capability",
		"pks entra app init --alias my-app")
	s.storeEntraApp("my-app", "old").assertSuccess()
	s.storeEntraApp("my-app", "\ufeff"+appSecret+"\r\n", "-f").assertSuccess()
	s.storeEntraApp("other one", "other-secret").assertSuccess()

	env := s.runPks("exec", tool).
		assertSuccess("My App: using entra", "MISSING: ", "--alias chat", "{entra:colour}").parseChildReport().env
	assertEqual(t, "variables", []string{env["IDS"], env["S"], env["OTHER"], env["NONE"], env["MISSING"]},
		[]string{"the-tenant the-tenant id-of-my-app id-of-other-one", "x" + appSecret, "other-secret", "", ""})
	assertContains(t, s.runPks("exec", "--dry-run", tool).assertSuccess().stdout, "IDS = the-tenant",
		"\nS = (set, hidden)", "OTHER = (set, hidden)")
	s.runPks("exec", "--provider", "entra", tool).
		assertFailure(exitFailure, `"chat" is required, and does not support entra`)
}
