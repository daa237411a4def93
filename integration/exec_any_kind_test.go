//go:build linux

package integration

// This file tests the manifest kind "any", and the model suggestion for a provider that lists exactly one model.

import (
	"net/http"
	"strings"
	"testing"
)

// writeModelTool writes a companion tool for kind that prints its provider and model.
func (s *testEnvironment) writeModelTool(kind string) string {
	env := map[string]string{"MODEL": "{provider:name}/{model:fast}"}
	return s.writeTool(`printf %s "$MODEL"`, newRequiredCapability(newProviderOption(kind, env, "fast")))
}

func TestAnyKindListsEveryProviderWithTextAPI(t *testing.T) {
	s := newTestEnvironment(t)
	tool := s.writeModelTool(" Any ")
	s.env["TYPESAFE_API_KEY"] = "typesafe-key"
	result := s.runPks("exec", tool).assertFailure(exitFailure, "no registered provider matches", "pks foundry init")
	assertNotContains(t, result.stderr, "typesafe", "unknown provider kind")
	s.runPks("exec", "--provider", "typesafe", tool).assertFailure(exitFailure, "does not support typesafe")

	s.startGeminiProvider("gemini-2.5-flash", "gemini-2.5-pro")
	s.addFakeProvider("corp", []string{"big"})
	assertEqual(t, "unattended model", s.runPks("exec", tool).assertSuccess().stdout, "gemini/gemini-2.5-flash")
	assertEqual(t, "model with --provider",
		s.runPks("exec", "--provider", "corp", tool).assertSuccess().stdout, "corp/big")
	s.startTerminal("pks exec ./tool").expectOutput("1) gemini", "2) corp", "Choice").sendKeys("2\n").
		expectOutput("fast [big]").sendKeys("\n").expectOutput("corp/big").wait().assertSuccess()
	assertEqual(t, "saved model", s.runPks("exec", tool).assertSuccess("saved answers").stdout, "corp/big")

	s.env["OPENAI_API_KEY"] = "openai-key"
	assertEqual(t, "model of the substitute for openai-compatible",
		s.runPks("exec", "--provider", "openai-compatible", "--model", "m", tool).assertSuccess().stdout, "openai/m")
}

func TestOnlyListedModelReplacesBuiltInSuggestion(t *testing.T) {
	for _, c := range []struct{ name, modelIDs, expectedModel, expectedNote string }{
		{name: "one model", modelIDs: "tiny", expectedModel: "tiny"},
		{name: "one text model", modelIDs: "whisper-1 tiny text-embedding-3", expectedModel: "tiny"},
		{name: "no text model", modelIDs: "text-embedding-3", expectedModel: "gpt-4o-mini"},
		{name: "two models", modelIDs: "tiny big", expectedModel: "gpt-4o-mini", expectedNote: "does not list"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.startCompatibleProvider(strings.Fields(c.modelIDs)...)
			result := s.runPks("exec", s.writeModelTool("openai-compatible")).assertSuccess(c.expectedNote)
			assertEqual(t, "model", result.stdout, "openai-compatible/"+c.expectedModel)
		})
	}
}

func TestBuiltInSuggestionRemainsWithoutListing(t *testing.T) {
	s := newTestEnvironment(t)
	anthropic, compatible := s.startAnthropicProvider("house"), s.startCompatibleProvider("tiny")
	s.runPks("exec", s.writeModelTool("anthropic")).assertSuccess("fast=claude-sonnet-4-6")
	s.runPks("exec", "--dry-run", s.writeModelTool("any")).assertSuccess("fast=claude-sonnet-4-6")
	s.runPks("exec", "--dry-run", s.writeModelTool("openai-compatible")).assertSuccess("fast=gpt-4o-mini")
	assertEqual(t, "request count", len(anthropic.getRequests(""))+len(compatible.getRequests("")), 0)

	compatible.handlePath("/v1/models", newJSONHandler(http.StatusInternalServerError, "{}"))
	s.runPks("exec", s.writeModelTool("openai-compatible")).assertSuccess("fast=gpt-4o-mini")
}
