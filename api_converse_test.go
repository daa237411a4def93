package main

import (
	"io"
	"strings"
	"testing"
)

// This file tests the translation to and from Converse.

const converseToolHistory = `"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":[` +
	`{"type":"text","text":"Reading."},{"type":"tool_use","id":"c1","name":"read","input":{}}]},{"role":"user",` +
	`"content":[{"type":"tool_result","tool_use_id":"c1","is_error":true},{"type":"text","text":"Go on."}]}]`

func TestRequestIsTranslatedToConverse(t *testing.T) {
	const tools = `"tools":[{"name":"read","description":" "}],`
	const greeting = `"messages":[{"role":"user","content":"Hi"}]`
	const pdf = `{"type":"document","title":"a.pdf",` +
		`"source":{"type":"base64","media_type":"application/pdf","data":"AA"}}`
	for _, c := range []struct {
		name, members      string
		rejection          string // rejection is the provider's error message for the first attempt.
		expected, excludes []string
	}{
		{
			name: "sampling", members: `"max_tokens":9,"temperature":1.5,"stop_sequences":["\n","x"],` + greeting,
			expected: []string{`{"inferenceConfig":{"maxTokens":9,"temperature":1,"stopSequences":["x"]}`},
		},
		{
			name: "forced tool", members: tools + `"tool_choice":{"type":"tool","name":"read"},` + greeting,
			expected: []string{`"toolChoice":{"tool":{"name":"read"}}`}, excludes: []string{"description"},
		},
		{
			name: "no tool", members: tools + `"tool_choice":{"type":"none"},` + greeting,
			excludes: []string{"toolConfig"},
		},
		{
			name: "history without tools", members: converseToolHistory,
			expected: []string{
				`{"toolSpec":{"name":"read"`, "Do not call",
				`"status":"error","content":[{"text":"(no text)"}]}},{"text"`,
			},
		},
		{
			name: "documents", members: `"messages":[{"role":"user","content":[` + pdf + "," + pdf + `]}]`,
			expected: []string{`"name":"document 1"`, `"name":"document 2"`, `{"text":"Continue."}`},
		},
		{
			name: "schema",
			members: `"output_config":{"format":{"schema":{"type":"object",` +
				`"properties":{"a":{"type":"string"}}}}},` + greeting,
			expected: []string{`"jsonSchema":{"name":"response","schema":"{\"`},
		},
		{
			name: "rejected status", members: converseToolHistory,
			rejection: "This model doesn't support the status field. Remove status and try again.",
			expected:  []string{`"Error: (no text)"`}, excludes: []string{"status"},
		},
		{
			name: "rejected mixed turn", members: converseToolHistory,
			rejection: "Conversation blocks and tool result blocks cannot be provided in the same turn.",
			expected: []string{
				`{"text":"Reading."}]},{"role":"user","content":[{"text":"Continue."}]},` +
					`{"role":"assistant","content":[{"toolUse"`,
				`{"role":"assistant","content":[{"text":"Continue."}]},{"role":"user","content":[{"text":"Go on."}]}`,
			},
		},
		{
			name: "rejected limit", members: `"max_tokens":32000,` + greeting,
			rejection: "The maximum tokens you requested exceeds the model limit of 10000. Try again.",
			expected:  []string{`"maxTokens":10000`},
		},
		{
			name: "rejected tool choice", members: tools + `"tool_choice":{"type":"any"},` + greeting,
			rejection: "This model doesn't support the toolConfig.toolChoice.any field.",
			expected:  []string{"You must answer by calling"}, excludes: []string{"toolChoice"},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			target := newTestUpstreamModel(apiConverse, "")
			translated := mustTranslate(t, apiMessages, "{"+c.members+"}", target)
			if c.rejection != "" {
				target.spec.quirks, _ = translated.diagnoseError([]byte(`{"message":"` + c.rejection + `"}`))
				translated = mustTranslate(t, apiMessages, "{"+c.members+"}", target)
			}
			assertContains(t, string(translated.body), c.expected...)
			assertNotContains(t, string(translated.body), c.excludes...)
		})
	}
}

func TestConverseParametersAreAdaptedToModel(t *testing.T) {
	const (
		nova1, nova2 = "us.amazon.nova-pro-v1:0", "global.amazon.nova-2-lite-v1:0"
		modelFields  = `"additionalModelRequestFields":`
		highEffort   = `"output_config":{"effort":"high"},"temperature":0.5,"top_k":7`
		disabled     = `"thinking":{"type":"disabled"}`
	)
	for _, c := range []struct {
		name, model, members string
		rejection            string // rejection is the provider's error message for the first attempt.
		expected, excludes   []string
	}{
		{
			name: "unlisted model", model: "meta.llama3-3-70b-instruct-v1:0", members: `"system":"S",` + highEffort,
			expected: []string{"temperature"}, excludes: []string{modelFields, "cachePoint"},
		},
		{
			name: "Nova without reasoning", model: nova1, members: `"output_config":{"effort":"high"},"top_k":999`,
			expected: []string{modelFields + `{"inferenceConfig":{"topK":128}}`},
		},
		{
			name: "thinking budget", model: nova2,
			members: `"thinking":{"type":"enabled","budget_tokens":1024},"top_k":7`,
			expected: []string{
				modelFields + `{"reasoningConfig":{"type":"enabled","maxReasoningEffort":"low"},` +
					`"inferenceConfig":{"topK":7}}`,
			},
		},
		{
			name: "thinking without an effort", model: nova2, members: `"thinking":{"type":"adaptive"}`,
			expected: []string{`"maxReasoningEffort":"medium"`},
		},
		{name: "opt-in reasoning disabled", model: nova2, members: disabled, excludes: []string{modelFields}},
		{
			name: "high effort with sampling", model: nova2, members: highEffort,
			expected: []string{`"maxReasoningEffort":"high"`}, excludes: []string{"temperature", "topK"},
		},
		{
			name: "high effort with an output limit", model: nova2, members: `"max_tokens":9,` + highEffort,
			expected: []string{`"maxTokens":9,"temperature":0.5`, `"maxReasoningEffort":"medium"`},
		},
		{
			name: "high effort under a spending cap", model: nova2, members: highEffort,
			rejection: "`maxTokens` must be unset when reasoningConfig type is 'enabled' " +
				"and maxReasoningEffort is 'high'",
			expected: []string{`"maxReasoningEffort":"medium"`},
		},
		{
			name: "GPT OSS", model: "openai.gpt-oss-120b-1:0", members: disabled,
			expected: []string{modelFields + `{"reasoning_effort":"low"}`},
		},
		{
			name: "GPT", model: "us.openai.gpt-5.6-sol", members: highEffort,
			expected: []string{modelFields + `{"reasoning":{"effort":"high"}}`}, excludes: []string{"temperature"},
		},
		{
			name: "Kimi", model: "moonshotai.kimi-k2.5", members: `"thinking":{"type":"adaptive"}`,
			expected: []string{modelFields + `{"reasoning_config":"high"}`},
		},
		{
			name: "rejected effort", model: "openai.gpt-oss-20b-1:0", members: highEffort,
			rejection: "Unknown parameter: 'reasoning_effort'.", excludes: []string{modelFields},
		},
		{
			name: "rejected top_k", model: "mistral.mixtral-8x7b-instruct-v0:1", members: highEffort,
			rejection: "#: extraneous key [top_k] is not permitted", excludes: []string{modelFields},
		},
		{
			name: "rejected cache point", model: nova2, members: `"system":"S"`,
			rejection: "#/messages/0/content/0: extraneous key [cachePoint] is not permitted",
			excludes:  []string{"cachePoint"},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			body, target := buildMinimalRequest(apiMessages, c.members), newTestUpstreamModel(apiConverse, c.model)
			if c.rejection != "" {
				assertContains(t, translateBody(t, apiMessages, body, target), c.excludes...)
				target = applyRejection(t, target, body, c.rejection)
			}
			actual := translateBody(t, apiMessages, body, target)
			assertContains(t, actual, c.expected...)
			assertNotContains(t, actual, c.excludes...)
		})
	}
}

func TestConverseCachePointsFollowOnlyText(t *testing.T) {
	const body = `{"system":"S","tools":[{"name":"f"}],"messages":[
		{"role":"user","content":"1"},{"role":"assistant","content":"A"},
		{"role":"user","content":"2"},{"role":"assistant","content":"B"},
		{"role":"user","content":"3"},{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f"}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"4"}]},
		{"role":"assistant","content":"C"},
		{"role":"user","content":[{"type":"image","source":{"media_type":"image/png","data":"AA"}}]}]}`
	actual := translateBody(t, apiMessages, body, newTestUpstreamModel(apiConverse, "amazon.nova-lite-v1:0"))
	for _, text := range []string{"S", "2", "3"} {
		assertContains(t, actual, `[{"text":"`+text+`"},{"cachePoint":{"type":"default"}}]`)
	}
	assertEqual(t, "cache point count", strings.Count(actual, "cachePoint"), 3)
}

const converseUsage = `"usage":{"inputTokens":10,"outputTokens":5,"cacheReadInputTokens":20,"cacheWriteInputTokens":30}`

var converseToolFrames = encodeEventFrame("messageStart", `{"role":"assistant"}`) +
	encodeEventFrame("contentBlockDelta", `{"contentBlockIndex":0,"delta":{"reasoningContent":{"text":"Hm."}}}`) +
	encodeEventFrame("contentBlockDelta", `{"contentBlockIndex":0,"delta":{"reasoningContent":{"signature":"S"}}}`) +
	encodeEventFrame("contentBlockStop", `{"contentBlockIndex":0}`) +
	encodeEventFrame("contentBlockDelta", `{"contentBlockIndex":1,"delta":{"text":"Hi"}}`) +
	encodeEventFrame("contentBlockStart", `{"contentBlockIndex":2,"start":{"toolUse":{"toolUseId":"c","name":"f"}}}`) +
	encodeEventFrame("contentBlockDelta", `{"contentBlockIndex":2,"delta":{"toolUse":{"input":"{\"a\":"}}}`) +
	encodeEventFrame("contentBlockDelta", `{"contentBlockIndex":2,"delta":{"toolUse":{"input":"1}"}}}`)

const converseToolResponse = `{"output":{"message":{"content":[{"reasoningContent":{"reasoningText":{"text":"Hm.",` +
	`"signature":"S"}}},{"reasoningContent":{"redactedContent":"AAAA"}},{"text":"Hi"},` +
	`{"toolUse":{"toolUseId":"c","name":"f","input":{"a":1}}}]}},"stopReason":"tool_use",` + converseUsage + `}`

func TestConverseResponseIsDecoded(t *testing.T) {
	const summary = `Hm.|Hi|f{"a":1}|tool_calls|{60 20 30 5 0}`
	usageFrame := encodeEventFrame("metadata", "{"+converseUsage+"}")
	for _, c := range []struct{ name, frames, body, expected string }{
		{name: "complete", body: converseToolResponse, expected: summary},
		{name: "stream", frames: converseToolFrames + messageStopFrame + usageFrame, expected: summary},
		{name: "usage before stop", frames: converseToolFrames + usageFrame + messageStopFrame, expected: summary},
		{name: "no stop", frames: converseToolFrames + usageFrame, expected: "failed: "},
		{name: "partial usage", frames: converseToolFrames + messageStopFrame + usageFrame[:40], expected: "failed: "},
		{name: "malformed call", body: `{"stopReason":"malformed_tool_use"}`, expected: "failed: "},
		{name: "guardrail", body: `{"stopReason":"guardrail_intervened"}`, expected: "content_filter"},
		{name: "unknown operation", body: `{"Output":{"__type":"UnknownOperationException"}}`, expected: "failed: "},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.frames != "" {
				c.body = convertFrames(t, strings.NewReader(c.frames))
			}
			assertContains(t, summarizeResponse(t, apiConverse, c.body), c.expected)
		})
	}
}

func TestConverseReasoningRoundTrips(t *testing.T) {
	first := newTestTranslation(t, apiMessages, apiConverse, false, getThinkingParameter(apiMessages))
	response, _ := translateTestResponse(first, strings.NewReader(converseToolResponse))
	second := mustTranslate(t, apiMessages, `{"messages":[{"role":"user","content":"Hi"},`+response+`]}`, first.target)
	assertContains(t, string(second.body), `[{"reasoningContent":{"reasoningText":{"text":"Hm.","signature":"S"}}},`+
		`{"reasoningContent":{"redactedContent":"AAAA"}},{"text":"Hi"},{"toolUse":{"toolUseId":"c"`)
}

// BenchmarkConverseStreamOf500Events measures the same stream as BenchmarkTranslateStreamOf500Events, in Converse
// frames.
func BenchmarkConverseStreamOf500Events(b *testing.B) {
	const delta = `{"contentBlockIndex":0,"delta":{"text":" word"},"p":"abcdefghijklmnopqrstuvwxyzABCDEF"}`
	frames := strings.Repeat(encodeEventFrame("contentBlockDelta", delta), 500) + messageStopFrame
	translated := newTestTranslation(b, apiMessages, apiConverse, true, `"tools":[{"name":"f"}]`)
	for b.Loop() {
		translator, _ := translated.beginResponse(newEventStreamReader(strings.NewReader(frames)), "")
		io.Copy(io.Discard, translator)
	}
}
