package main

import (
	"strings"
	"testing"
)

// This file tests the built-in model metadata and the quirks that are inferred from errors.

func TestModelFamiliesMatchOnlyTheirModelNames(t *testing.T) {
	for traits, names := range map[modelTrait]string{
		0: `marco-o1 AIDC-AI/Marco-o1:7b skywork-o1-open o10 o3de-helper gpt-neox-20b EleutherAI/gpt-j-6b
			gpt-j:latest gpt-neo-2.7B gpt-sw3-6.7b gpt-2
			cerebras-gpt-13b cerebras-gpt-6.7b gpt-oss-120b qwen3-14b-gpt-5.2-distill kimiko-7b geminized-12b`,
		openAIReasoningModel: "o1 o3-mini openai/o4-mini azure-o3 ft:o4-mini:acme gpt-5 GPT-5.5 prod-gpt-5-mini " +
			"gpt-5-2025-08-07 gpt-latest codex-mini-latest",
		noThinking: "gpt-4o gpt-4.1-mini gpt-4-32k gpt-3.5-turbo gpt-35-turbo chatgpt-4o-latest",
		mistralTraits: `mistral-large-latest mistralai/Mixtral-8x7B open-mistral-nemo mistralai_Mistral-Small
			magistral-medium ministral-8b pixtral-12b devstral-2 codestral:22b voxtral-small mathstral-7b`,
		requiresReasoningContent |
			noTypeWithAnyOf: "kimi-k2 kimi-k2-0905 moonshot.kimi-k2-thinking kimi-dev-72b",
		supportsMessagesAPI | usesEffortLevels | fixedSampling: "claude-opus-4-7 us.anthropic.claude-opus-4-7-v1:0",
	} {
		for name := range strings.FieldsSeq(names) {
			t.Run(name, func(t *testing.T) {
				assertEqual(t, "traits", getBuiltInSpec(name, 0).traits, traits)
			})
		}
	}
}

func TestServerTraitsApplyToAllModels(t *testing.T) {
	const toolLoopRequest = `{"messages":[{"role":"assistant",` +
		`"content":[{"type":"tool_use","id":"toolu_1","name":"f"}]}],"temperature":0,"max_tokens":9}`
	translateWithTraits := func(t *testing.T, serverTraits modelTrait) string {
		target := newTestUpstreamModel(apiChat, "marco-o1")
		target.spec = getBuiltInSpec(target.model, serverTraits)
		return string(mustTranslate(t, apiMessages, toolLoopRequest, target).body)
	}
	t.Run("generic server", func(t *testing.T) {
		assertContains(t, translateWithTraits(t, 0), `"temperature":0`, `"max_tokens":9`, "toolu_1")
	})
	t.Run("Mistral server", func(t *testing.T) {
		body := translateWithTraits(t, mistralTraits)
		assertContains(t, body, `"temperature":0`)
		assertNotContains(t, body, "toolu_1")
	})
}

func TestQuirksHaveValueSemantics(t *testing.T) {
	original := quirks{unsupportedParameters: make([]string, 0, 4)}
	a, b := original.addUnsupported("a"), original.addUnsupported("b")
	assertEqual(t, "unsupported parameters of each copy",
		[]bool{original.isUnsupported("a"), a.isUnsupported("a"), a.isUnsupported("b"), b.isUnsupported("b")},
		[]bool{false, true, false, true})
}

func TestNearestEffortIsSupportedByModel(t *testing.T) {
	for _, test := range []struct{ model, requested, rejected, expected string }{
		{model: "gemini-3-pro-preview", requested: "medium", expected: "high"},
		{model: "gemini-3.5-flash", requested: "medium", expected: "medium"},
		{model: "gemini-4-argon", requested: "max", expected: "high"},
		{model: "gemini-4-neon", requested: "max", expected: "xhigh"},
		{model: "gpt-5.5", requested: "max", expected: "xhigh"},
		{model: "gpt-5.6-sol", requested: "max", expected: "max"},
		{model: "gpt-6-sol", requested: "none", expected: "none"},
		{model: "gpt-6.1-sol", requested: "none", expected: "low"},
		{model: "gpt-6-astra", requested: "none", expected: "low"},
		{model: "gpt-7", requested: "none", rejected: "none", expected: "low"},
	} {
		t.Run(test.model+" "+test.requested, func(t *testing.T) {
			spec := getBuiltInSpec(test.model, 0)
			spec.quirks.unsupportedEfforts = []string{test.rejected}
			assertEqual(t, "effort", spec.findNearestEffort(test.requested), test.expected)
		})
	}
}
