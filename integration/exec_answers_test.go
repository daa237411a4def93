//go:build linux

package integration

// This file tests pks exec with saved answers, options for unattended runs, pinned models and manifest diagnostics.

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

const answersFile = "store/answers.json"

func newNotesCapabilities() []capability {
	return []capability{
		{
			ID: "speech", Required: true, Providers: []providerOption{
				newProviderOption(compatibleKind, map[string]string{"A": "{provider:name} {model:stt}"}, "stt"),
			},
		},
		{
			ID: "text", Providers: []providerOption{
				newProviderOption(compatibleKind, map[string]string{"B": "{provider:name} {model:summary}"}, "summary"),
			},
		},
	}
}

// setUpNotesTool registers the providers corp and local, and writes ./tool, whose manifest accepts both providers.
func (s *testEnvironment) setUpNotesTool() {
	s.addFakeProvider("corp", []string{"big"})
	s.addFakeProvider("local", []string{"tiny"})
	s.writeTool(`echo "received $A, $B."`, newNotesCapabilities()...)
}

func (s *testEnvironment) answerNotesPrompts(options string) commandResult {
	s.Helper()
	terminal := s.startTerminal("pks exec " + options + " ./tool").expectOutput("Choice [1]: ").sendKeys("1\n").
		expectOutput("stt [").sendKeys("transcriber\n")
	terminal.expectOutput("[y/N]: ").sendKeys("y\n").expectOutput("Choice [1]: ").sendKeys("2\n").
		expectOutput("summary [").sendKeys("tiny\n")
	return terminal.wait().assertSuccess()
}

func (s *testEnvironment) assertNotesOutput(options, expected string) {
	s.Helper()
	assertEqual(s.T, options, s.runShell("pks exec "+options+" ./tool").assertSuccess().stdout,
		"received "+expected+".\n")
}

func TestSavedAnswersRequireOneConfirmation(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.answerNotesPrompts("")
	info, err := os.Stat(s.resolvePath(answersFile))
	requireNoError(t, err)
	assertEqual(t, "file mode", info.Mode().Perm(), 0o600)
	assertContains(t, s.readFile(answersFile), `"version": 1`, s.resolvePath("tool"))

	output := s.startTerminal("cd store && pks exec ../tool").expectOutput("[Y/n]: ").
		sendKeys("\n").wait().assertSuccess().stderr
	assertEqual(t, "terminal output", output,
		"Saved answers:\n  speech: corp, stt=transcriber\n  text: local, summary=tiny\nUse these? [Y/n]: \n"+
			"received corp transcriber, local tiny.\n")
	assertContains(t, readTextFile(t, "../docs/tools.md"), "Saved answers:\n  speech: ", "\nUse these? [Y/n]:")

	terminal := s.startTerminal("pks exec ./tool").expectOutput("Use these? [Y/n]: ").sendKeys("n\n").
		expectOutput("Choice [1]: ").sendKeys("\n").expectOutput("[transcriber]: ").sendKeys("caf\xe9\n")
	terminal.expectOutput("not UTF-8", "[transcriber]: ").sendKeys("\n").expectOutput("text? [Y/n]: ").sendKeys("\n").
		expectOutput("Choice [2]: ").sendKeys("\n")
	terminal.expectOutput("[tiny]: ").sendKeys("other\n").wait().assertSuccess()
	s.assertNotesOutput("", "corp transcriber, local other")

	extendedCapabilities := append(newNotesCapabilities(),
		capability{ID: "vision", Providers: []providerOption{newProviderOption(compatibleKind, gatewayVariables)}})
	extendedCapabilities[0].Providers[0].Models = append(extendedCapabilities[0].Providers[0].Models,
		modelRole{Role: "second"})
	s.writeTool(`echo "received $A, $B."`, extendedCapabilities...)
	terminal = s.startTerminal("pks exec ./tool").expectOutput("Use these?").sendKeys("\n").expectOutput("second [").
		sendKeys("two\n").expectOutput("vision? [y/N]").sendKeys("\n")
	terminal.wait().assertSuccess("received corp transcriber, local other.")
	s.startTerminal("pks exec ./tool").expectOutput("stt=transcriber, second=two", "vision: skipped", "Use these?").
		sendKeys("\n").wait().assertSuccess()
}

func TestOptionsOverrideSavedAnswersAndAreNotSaved(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.answerNotesPrompts("")
	s.runPks("exec", "./tool").assertSuccess("saved answers", "--forget ./tool", "text: using local, summary=tiny")
	s.assertNotesOutput("--model summary=other", "corp transcriber, local other")
	s.assertNotesOutput("--provider text=corp", "corp transcriber, corp big")
	s.assertNotesOutput("--provider local", "local tiny, local tiny")
	s.startTerminal("pks exec --with text --provider local --model m ./tool").wait().
		assertSuccess("received local m, local m.")

	s.startTerminal("pks exec --provider local ./tool").expectOutput("Use these?").sendKeys("\n").
		expectOutput("stt [tiny]").sendKeys("near\n").wait().assertSuccess()
	s.assertNotesOutput("--provider local", "local near, local tiny")
	s.assertNotesOutput("", "corp transcriber, local tiny")

	s.runPks("run", "--model", "corp/big", "pks", "exec", "./tool").assertFailure(exitFailure, "local")

	s.runPks("exec", "--forget", "--dry-run", "./tool").assertSuccess()
	assertEqual(t, "stdout", s.runPks("exec", "--forget", "tool").assertSuccess("deleted").stdout, "")
	s.runPks("exec", "--forget", "tool").assertSuccess("no answers")
	s.startTerminal("pks exec --with text --model m ./tool").expectOutput("Choice").sendKeys("2\n").
		expectOutput("Choice").sendKeys("2\n").wait().assertSuccess()
	s.assertNotesOutput("", "local tiny, ")

	requireNoError(t, os.Remove(s.resolvePath("tool")))
	s.runPks("exec", "--forget", "./tool").assertSuccess("deleted")
}

func TestRemovedSavedProviderIsNotSubstituted(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.answerNotesPrompts("")
	s.runPks("providers", "remove", "local").assertSuccess()
	s.runPks("exec", "./tool").assertFailure(exitFailure, "text: the saved provider local is no longer registered",
		"--provider text=NAME", "pks exec --forget ./tool")
	s.assertNotesOutput("--provider text=corp", "corp transcriber, corp big")
	terminal := s.startTerminal("pks exec ./tool").expectOutput("local is unavailable", "Use these?").sendKeys("\n").
		expectOutput("1) corp", "Choice").sendKeys("\n")
	terminal.expectOutput("summary [big]").sendKeys("big\n").wait().assertSuccess()
	s.assertNotesOutput("", "corp transcriber, corp big")
}

func TestRemovedProviderOfSavedPinIsNotSubstituted(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.startTerminal("pks exec --provider corp ./tool").expectOutput("stt [").sendKeys("local/tiny\n").
		expectOutput("[y/N]").sendKeys("\n").wait().assertSuccess()
	s.runPks("exec", "./tool").assertSuccess("saved answers", "stt=local/tiny")
	s.runPks("providers", "remove", "local").assertSuccess()
	s.runPks("exec", "./tool").
		assertFailure(exitFailure, "the saved provider local is no longer registered", "--model stt=ID")
	terminal := s.startTerminal("pks exec --provider corp ./tool").expectOutput("Use these?").sendKeys("\n").
		expectOutput("no longer registered", "stt [big]")
	terminal.sendKeys("big\n").wait().assertSuccess()
	s.assertNotesOutput("", "corp big, ")
}

func TestUnattendedDryAndEchoRunsSaveNoAnswers(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.assertNotesOutput("", "corp big, ")
	s.answerNotesPrompts("--dry-run")
	s.startTerminal("pks exec --echo ./tool").expectOutput("stt [echo]").sendKeys("\n").expectOutput("[y/N]").
		sendKeys("\n").wait().assertSuccess()
	assertEqual(t, "answers.json", s.readFile(answersFile), "")

	// PKS_HOME is a path under a regular file, so that it is unwritable even for root.
	s.startCompatibleProvider()
	s.env["PKS_HOME"] = s.resolvePath("tool/store")
	s.startTerminal("pks exec ./tool").expectOutput("stt [").sendKeys("transcriber\n").expectOutput("[y/N]").
		sendKeys("\n").wait().assertSuccess("this run only", "received openai-compatible transcriber")
}

func TestInvalidAnswersFileIsReportedAndPreserved(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	for text, expected := range map[string]string{
		`{"tools":[],"version":2}`: "upgrade pks", `{"version":1,"tools":{`: "are invalid", "": "are invalid",
		"null":                          "are invalid",
		`{"version":1,"tools":{"a":3}}`: "are invalid", `{"version":1,"tools":{"caf` + "\xe9" + `":{}}}`: "not UTF-8",
	} {
		s.runSubtest(text, func(t *testing.T, s *testEnvironment) {
			s.writeFile(answersFile, text)
			s.runPks("exec", "./tool").assertFailure(exitFailure, s.resolvePath(answersFile), expected)
			s.runPks("exec", "--forget", "./tool").assertFailure(exitFailure, expected)
			assertEqual(t, "answers.json", s.readFile(answersFile), text)
		})
	}

	requireNoError(t, os.Remove(s.resolvePath(answersFile)))
	terminal := s.startTerminal("pks exec --provider corp ./tool").expectOutput("stt [").sendKeys("\n").
		expectOutput("[y/N]")
	s.writeFile(answersFile, `{"version":2}`)
	terminal.sendKeys("\n").wait().assertSuccess("newer")
	assertEqual(t, "answers.json created during the prompts", s.readFile(answersFile), `{"version":2}`)
}

func TestConcurrentRunsSaveAllAnswers(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeTool("",
		newRequiredCapability(newProviderOption(compatibleKind, map[string]string{"M": "{model:main}"}, "main")))
	var terminals []*pseudoTerminal
	for i := range 6 {
		tool := s.writeScript(fmt.Sprint("tool", i), `echo "$M"`)
		terminals = append(terminals, s.startTerminal("pks exec --manifest tool.json "+tool).expectOutput("]: "))
	}
	for i, terminal := range terminals {
		terminal.sendKeys(fmt.Sprintln(i))
	}
	for i, terminal := range terminals {
		terminal.wait().assertSuccess()
		assertEqual(t, "model",
			s.runPks("exec", "--manifest", "tool.json", fmt.Sprint("tool", i)).assertSuccess().stdout, fmt.Sprintln(i))
	}
}

func TestOptionsSelectProvidersAndModelsWithoutPrompts(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.assertNotesOutput("--provider ' Text = LOCAL' --provider corp --model m", "corp m, local m")
	s.assertNotesOutput("--provider speech=local --model m", "local m, ")
	s.runPks("exec", "--provider", "vision=local", "./tool").
		assertFailure(exitUsage, `no capability "vision"`, "speech, text")
	s.runPks("exec", "--provider", "text=", "./tool").assertFailure(exitUsage, "CAPABILITY=NAME")
	s.runPks("exec", "--provider", "text=locl", "./tool").assertFailure(exitFailure, "the most similar name is local")
	s.startGeminiProvider()
	s.runPks("exec", "./tool", "--provider", "text=gemini").
		assertFailure(exitFailure, `"text" is required, and does not support gemini`)
	s.runPks("exec", "--model", "caf\xe9", "./tool").assertFailure(exitUsage, "--model is not UTF-8")
	s.runPks("exec", "--manifest=~/tool.json", "~/tool").assertSuccess()
}

func TestPinnedModelIsRoutedToItsProvider(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.registerFakeProvider("corp", []string{"big", "local/listed"})
	local := s.addFakeProvider("local", []string{"tiny"})
	tool := s.writeBoundTool(compatibleKind, gatewayVariables, "summary", "other")
	run := s.launch("exec", "--provider", "corp", "--model", "summary=local/tiny", "--model",
		"other=local/listed", tool)
	// pks providers add sent the only request.
	assertEqual(t, "model list requests after launch", len(corp.getRequests("/v1/models")), 1)
	for _, name := range []string{"local/tiny", "local/listed", "local/no-role", "big"} {
		assertResponse(t, run.post("/chat/completions", `{"model":"`+name+`"}`), 200)
	}
	const chatPrefix = "/v1/chat/completions "
	assertEqual(t, "local", local.getPostRequests(), []string{chatPrefix + `{"model":"tiny"}`})
	assertEqual(t, "corp", corp.getPostRequests(), []string{
		chatPrefix + `{"model":"local/listed"}`, chatPrefix + `{"model":"local/no-role"}`,
		chatPrefix + `{"model":"big"}`,
	})

	// A run that must parse the request body to route it rejects this unknown Content-Encoding.
	for model, status := range map[string]int{"local/tiny": 415, "big": 200, "corp/big": 200, "meta/llama": 200} {
		s.runSubtest("unknown encoding with "+model, func(t *testing.T, s *testEnvironment) {
			run := s.launch("exec", "--model", model, tool)
			request := run.newRequest("POST", "/chat/completions", strings.NewReader("compressed"))
			request.Header.Set("Content-Encoding", "unsupported")
			assertResponse(t, sendRequest(t, request), status)
		})
	}

	tool = s.writeBoundTool(compatibleKind, map[string]string{"M": "{Provider:Name}/{model:summary}"}, "summary")
	for model, expected := range map[string]string{
		"local/tiny":   "local/tiny",
		"local/listed": "corp/local/listed",
		"big":          "corp/big",
	} {
		s.runSubtest("placeholders with "+model, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, model, s.runPks("exec", "--model", model, tool).parseChildReport().env["M"], expected)
		})
	}
}

func TestPinnedModelIsRoutedFromFoundryPaths(t *testing.T) {
	s := newTestEnvironment(t)
	az, local := s.signInToFoundry(), s.addFakeProvider("local", []string{"tiny"})
	run := s.launch("exec", "--model", "local/tiny", s.writeBoundTool("foundry", gatewayVariables, "summary"))
	for path, body := range map[string]string{
		"/openai/v1/chat/completions":                                              `{"model":"local/tiny"}`,
		"/openai/deployments/local/tiny/chat/completions?api-version=2024-10-21":   `{"model":"local/tiny"}`,
		"/openai/deployments/local%2Ftiny/chat/completions?api-version=2024-10-21": `{"messages":[]}`,
	} {
		run.runSubtest(path[1:], func(t *testing.T, run *session) {
			assertResponse(t, run.post(path, body), 200)
			assertEqual(t, "request URI", local.lastRequest().RequestURI, "/v1/chat/completions")
			assertContains(t, local.lastRequest().body, `"model":"tiny"`)
		})
	}
	assertEqual(t, "requests", []int{len(local.getPostRequests()), len(az.getPostRequests())}, []int{3, 0})
	assertResponse(t, run.post("/openai/v1/chat/completions", `{"model":"notes"}`), 200, "Edited.")
}

// This test sends no request, because another process may listen on the default port of the local server.
func TestPinResolvesToUnregisteredLocalServer(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"ollama/listed"})
	tool := s.writeBoundTool(compatibleKind, map[string]string{"M": "{provider:name}/{model:summary}"}, "summary")
	for name, expected := range map[string]string{"ollama/qwen": "ollama/qwen", "ollama/listed": "corp/ollama/listed"} {
		s.runSubtest(name, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, name,
				s.runPks("exec", "--provider", "corp", "--model", name, tool).parseChildReport().env["M"], expected)
		})
	}
	s.runPks("run", "--provider", "corp", "pks", "exec", "--model", "ollama/qwen", tool).
		assertFailure(exitFailure, "ollama")
}

func TestPinResolvesToProviderFromEnvironment(t *testing.T) {
	s := newTestEnvironment(t)
	corp, resource := s.addFakeProvider("corp", []string{"azure/listed"}), s.startFakeServer(okHandler)
	resource.handlePath("/openai/deployments", newModelListHandler("notes"))
	s.env["AZURE_OPENAI_ENDPOINT"], s.env["AZURE_OPENAI_API_KEY"] = resource.URL, "exported-key-0123456789"
	tool := s.writeBoundTool(compatibleKind, gatewayVariables, "summary")
	for _, name := range []string{"azure/notes", "azure/listed"} {
		assertResponse(t,
			s.launch("exec", "--model", name, tool).post("/chat/completions", `{"model":"`+name+`"}`), 200)
	}
	assertEqual(t, "azure", resource.getPostRequests(), []string{`/openai/v1/chat/completions {"model":"notes"}`})
	assertEqual(t, "corp", corp.getPostRequests(), []string{`/v1/chat/completions {"model":"azure/listed"}`})

	// The saved pin persists when AZURE_OPENAI_API_KEY is unset, as it is under cron.
	s.writeTool("true", newRequiredCapability(newProviderOption(compatibleKind, gatewayVariables, "summary")))
	s.startTerminal("pks exec ./tool").expectOutput("Model for summary").
		sendKeys("azure/notes\n").wait().assertSuccess()
	s.runPks("exec", "./tool").assertSuccess("summary=azure/notes")
	delete(s.env, "AZURE_OPENAI_API_KEY")
	s.runPks("exec", "./tool").assertFailure(exitFailure, "the saved provider azure")
}

func TestPinnedModelRequiresProxy(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"local/listed"})
	s.addFakeProvider("local", []string{"tiny"})
	tool := s.writeBoundTool(compatibleKind, map[string]string{"URL": "{endpoint}"}, "summary")
	s.runPks("exec", "--model", "local/tiny", tool).
		assertFailure(exitFailure, "cannot redirect", "--provider chat=local")
	s.runPks("exec", "--model", "ollama/qwen", tool).assertFailure(exitFailure, "cannot redirect")
	s.runPks("exec", "--model", "local/tiny", "--dry-run", tool).
		assertSuccess("without --dry-run, the launch fails unless corp lists")
	s.runPks("exec", "--model", "local/listed", tool).assertSuccess()
}

// writeToolWithProviderJSON writes ./tool with one required capability, whose provider list contains providerJSON.
func (s *testEnvironment) writeToolWithProviderJSON(providerJSON string) {
	s.writeTool(`echo "$M"`)
	s.writeFile("tool.json",
		`{"manifestVersion":"v1","capabilities":[{"id":"chat","required":true,"providers":[`+providerJSON+`]}]}`)
}

func TestRoleDefaultAndModalitySelectModel(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"big", "gpt-realtime", "whisper-1", "whisper-2"})
	assertModels := func(expected string, listingCount int, options ...string) {
		t.Helper()
		initialRequestCount := len(corp.getRequests(""))
		assertContains(t, s.runPks(append(append([]string{"exec"}, options...), "./tool")...).assertSuccess().stdout,
			expected+"\n")
		assertEqual(t, "model list requests for "+expected, len(corp.getRequests(""))-initialRequestCount, listingCount)
	}
	s.writeToolWithProviderJSON(`{"kind":"openai-compatible","env":{"M":"{model:a} {model:b} {model:c}"},"models":[
		{"role":"a","modality":"Audio -> Text"},{"role":"b","modality":"text->text","default":"custom"},
		{"role":"c","modality":"text->audio","default":"voice"}]}`)
	assertModels("whisper-1 custom voice", 1)
	assertModels("(the first audio->text model) custom voice", 0, "--dry-run")
	s.runPks("providers", "select", "corp", "--default", "big").assertSuccess()
	assertModels("whisper-1 big voice", 1)
	assertModels("given big voice", 0, "--model", "a=given")
	s.startTerminal("pks exec ./tool").expectOutput("[whisper-1]").sendKeys("\n").expectOutput("[big]").
		sendKeys("saved\n").expectOutput("[voice]").sendKeys("\n").wait().assertSuccess()
	assertModels("whisper-1 saved voice", 0)

	s.writeToolWithProviderJSON(
		`{"kind":"openai-compatible","env":{"M":"{model:d}"},"models":[{"role":"d","modality":"text->embedding"}]}`)
	s.runPks("exec", "./tool").
		assertFailure(exitFailure, "no enabled model of the modality text->embedding", "--model d=ID")
}

func TestMisspelledManifestFieldsProduceWarnings(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeToolWithProviderJSON(
		`{"kind":"openai-compatible","environment":{},"homepage":"","models":[{"role":"a","defualt":"x"}]}`)
	result := s.runPks("exec", "-q", "./tool").
		assertSuccess(`"environment" is ignored; did you mean "env"`, `did you mean "default"`, "sets no variable")
	assertNotContains(t, result.stderr, "homepage")
}

func TestUnknownManifestKindIsReported(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeToolWithProviderJSON(`{"kind":"gemini"},{"kind":"open-ai"}`)
	s.runPks("exec", "./tool").
		assertFailure(exitFailure, geminiHint, `unknown provider kind "open-ai"`, "known kinds: ")
	s.runPks("exec", "--provider", compatibleKind, "./tool").
		assertFailure(exitFailure, `unknown provider kind "open-ai"`)
}

func TestMisspelledManifestVersionFieldProducesSuggestion(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeTool("true")
	s.writeFile("tool.json", `{"manifest_version":"v1"}`)
	s.runPks("exec", "./tool").assertFailure(exitFailure, `did you mean "manifestVersion"`)
}

func TestOnlyManifestJSONMustBeUTF8(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.writeTool("true")
	for _, text := range []string{
		"\xff\xfe{\x00}\x00",
		"{\x00}\x00",
		`{"manifestVersion":"v1","name":"caf` + "\xe9\"}",
	} {
		s.runSubtest(fmt.Sprintf("%q", text), func(t *testing.T, s *testEnvironment) {
			s.writeFile("tool.json", text)
			s.runPks("exec", "./tool").assertFailure(exitFailure, "the manifest is not UTF-8", "save it as UTF-8")
		})
	}
	s.writeFile("tool.json", "caf\xe9 starts\n"+`{"manifestVersion":"v1","capabilites":[]}`+"\xe9")
	s.runPks("exec", "./tool").assertSuccess(`did you mean "capabilities"`)
}
