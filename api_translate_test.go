package main

import (
	"bytes"
	"cmp"
	"strings"
	"testing"
)

// This file tests request translation, and the adjustments that follow a rejected request.

func TestRequestIsEquivalentForAllAPIPairs(t *testing.T) {
	const expected = `limit 2000, temperature 0.5, choice 1
tool weather Today's weather. {"type":"object",` +
		`"properties":{"town":{"type":"string"},"station":{"type":"integer"}},"required":["town"]}
Use metric units.
user: Is it like this in "Tromsø"?<image/png iVBORw0+/g==><application/pdf JVBERi0=>
assistant: I will look.<weather{"town":"Tromsø","station":9007199254740993}><weather{}>
user: [snow
-3][no town]And tomorrow?`
	forEachAPIPair(func(client, upstream *api) {
		t.Run(client.name+" to "+upstream.name, func(t *testing.T) {
			request := byteOrderMark + readAPIFixture(t, client, "request.json")
			body := translateBody(t, client, request, newTestUpstreamModel(upstream, ""))
			assertEqual(t, "summary", summarizeRequest(t, upstream, body), expected)
			assertNotContains(t, body, "native-state", "someone", "billing", "Two stations")
		})
	})
}

// A requestCase is a client request and the substrings that its translation must and must not contain.
type requestCase struct {
	name, modelName    string
	client, upstream   *api
	body               string // body is a complete request, or members to add to a minimal request.
	contains, excludes []string
}

func runRequestCases(t *testing.T, tests []requestCase) {
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			target := newTestUpstreamModel(test.upstream, test.modelName)
			actual := translateBody(t, test.client, completeRequest(test.client, test.body), target)
			assertContains(t, actual, test.contains...)
			assertNotContains(t, actual, test.excludes...)
		})
	}
}

// completeRequest returns body if it is a JSON object, and otherwise a minimal request with the members in body.
func completeRequest(client *api, body string) string {
	if strings.HasPrefix(body, "{") {
		return body
	}
	return buildMinimalRequest(client, body)
}

// translateBody returns the upstream request body for a client's request body.
func translateBody(t *testing.T, client *api, body string, target upstreamModel) string {
	t.Helper()
	return string(mustTranslate(t, client, body, target).body)
}

func TestHistoriesAreRepaired(t *testing.T) {
	const (
		userMessage       = `{"role":"user","content":"Hi"}`
		call              = `{"role":"assistant","content":[{"type":"tool_use","id":"Bash:0","name":"f","input":{}}]}`
		image             = `{"type":"image","source":{"type":"base64","media_type":"image/png","data":"AAAA"}}`
		screenshotRequest = `{"messages":[` + userMessage + `,` + call +
			`,{"role":"user","content":[{"type":"tool_result","tool_use_id":"Bash:0","content":[` + image +
			`]},{"type":"text","text":"See?"}]}]}`
		duplicateIDRequest = `{"messages":[` + userMessage +
			`,{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f","arguments":"{\"cut"}}]},` +
			`{"role":"tool","tool_call_id":"a","content":"1"},` +
			`{"role":"assistant","content":"","tool_calls":[{"id":"a","function":{"name":"f"}}]},` +
			`{"role":"tool","tool_call_id":"a","content":" "}]}`
	)
	runRequestCases(t, []requestCase{
		{
			name: "a call without a result", client: apiMessages, upstream: apiChat,
			body:     `{"messages":[` + userMessage + `,` + call + `]}`,
			contains: []string{`"content":"Error: ` + missingResultText},
			excludes: []string{"Bash:0"},
		},
		{
			name: "a result without a call", client: apiChat, upstream: apiMessages,
			body:     `{"messages":[{"role":"tool","tool_call_id":"x","content":"42"}]}`,
			contains: []string{`"text":"42"`},
			excludes: []string{"tool_result"},
		},
		{
			name: "base64 without padding", client: apiMessages, upstream: apiOllama,
			body:     strings.Replace(screenshotRequest, "AAAA", "AAA", 1),
			contains: []string{`["AAA="]`},
		},
		{
			name: "base64 in lines", client: apiMessages, upstream: apiOllama,
			body:     strings.Replace(screenshotRequest, "AAAA", `AAAA\r\nAA==\n`, 1),
			contains: []string{`AA==\n"]`},
		},
		{
			name: "a system message after the first turn", client: apiMessages, upstream: apiChat,
			body:     `{"system":"A","messages":[` + userMessage + `,{"role":"system","content":"B"}]}`,
			contains: []string{`[{"role":"system","content":"A"},{"role":"user","content":"Hi\n\nB"}]`},
		},
		{
			name: "text after a billing line", client: apiMessages, upstream: apiChat,
			body:     `"system":"x-anthropic-billing-header: 1;\nA"`,
			contains: []string{`{"role":"system","content":"A"}`},
		},
		{
			name: "leading developer messages", client: apiResponses, upstream: apiChat,
			body: `{"input":[{"role":"developer","content":"A"},{"role":"developer","content":"B"},` +
				userMessage + `]}`,
			contains: []string{`{"role":"system","content":"A\n\nB"}`},
		},
		{
			name: "text between a call and its result", client: apiResponses, upstream: apiMessages,
			body: `{"input":[` + userMessage +
				`,{"type":"function_call","call_id":"a","name":"f","arguments":""},` +
				`{"role":"assistant","content":"So."},{"type":"function_call_output","call_id":"a","output":"1"}]}`,
			contains: []string{`[{"type":"text","text":"So."},{"type":"tool_use","id":"a","name":"f","input":{}}]},` +
				`{"role":"user","content":[{"type":"tool_result"`},
		},
		{
			name: "a leading and trailing assistant turn", client: apiChat, upstream: apiGemini,
			body: `{"messages":[{"role":"assistant","content":"A"}]}`,
			contains: []string{`[{"role":"user","parts":[{"text":"Continue."}]},` +
				`{"role":"model","parts":[{"text":"A"}]},{"role":"user","parts":[{"text":"Continue."}]}]`},
		},
		{
			name: "blank turns", client: apiChat, upstream: apiMessages,
			body:     `{"messages":[{"role":"user","content":" \n\u00a0"},{"role":"assistant","content":null}]}`,
			contains: []string{`"text":"Continue."`},
			excludes: []string{"assistant"},
		},
		{
			name: "repeated ids and truncated arguments", client: apiChat, upstream: apiMessages,
			body: duplicateIDRequest,
			contains: []string{`"id":"a","name":"f","input":{"input":"{\"cut"}`, `"tool_use_id":"a","content":"1"`,
				`"tool_use_id":"call_`},
			excludes: []string{`"content":" "`},
		},
		{
			name: "an image in a result, to chat", client: apiMessages, upstream: apiChat,
			body: screenshotRequest,
			contains: []string{`next user message.)"},{"role":"user","content":[{"type":"text",` +
				`"text":"Attached to the result of f:"},{"type":"image_url"`, `"text":"See?"`},
		},
		{
			name: "an image in a result, to Responses", client: apiMessages, upstream: apiResponses,
			body: screenshotRequest,
			contains: []string{`"output":[{"type":"input_image","detail":"auto",` +
				`"image_url":"data:image/png;base64,AAAA"}]`},
		},
		{
			name: "an image in a result, to Gemini 3", client: apiMessages, upstream: apiGemini,
			modelName: "gemini-3-pro",
			body:      screenshotRequest,
			contains:  []string{`"response":{"output":""},"parts":[{"inlineData"`, signaturePlaceholder},
		},
		{
			name: "an image in a result, to Gemini 2", client: apiMessages, upstream: apiGemini,
			modelName: "gemini-2.5-pro",
			body:      screenshotRequest,
			contains:  []string{`"response":{"output":""}}},{"inlineData"`},
		},
		{
			name: "Mistral's ids and order", client: apiMessages, upstream: apiChat, modelName: "devstral-2",
			body: screenshotRequest,
			contains: []string{`"tool_call_id":"` + computeShortHash("1 0", 9) + `"`,
				`{"role":"assistant","content":"I have`},
		},
		{
			name: "reasoning that DeepSeek requires", client: apiMessages, upstream: apiChat,
			modelName: "deepseek-v4",
			body:      screenshotRequest,
			contains:  []string{`"reasoning_content":" "`},
		},
		{
			name: "a lone surrogate", client: apiMessages, upstream: apiChat,
			body:     `{"messages":[{"role":"user","content":"\ud83d \\ud83d \ud83d\ude00"}]}`,
			contains: []string{`"\ufffd \\ud83d \ud83d\ude00"`},
		},
		{
			name: "a text file", client: apiGemini, upstream: apiChat,
			body:     `{"contents":{"parts":{"inlineData":{"mimeType":"text/plain","data":"YSJi"}}}}`,
			contains: []string{`"content":"a\"b"`},
		},
		{
			name: "a result that is an object", client: apiGemini, upstream: apiChat,
			body: `{"contents":[{"role":"model","parts":[{"functionCall":{"name":"f"}}]},` +
				`{"parts":[{"functionResponse":{"name":"f","response":{"z": 1, "a": [2]}}}]}]}`,
			contains: []string{`"content":"{\"z\":1,\"a\":[2]}"`},
		},
		{
			name: "a hosted tool's result", client: apiMessages, upstream: apiChat,
			body: `{"messages":[{"role":"assistant","content":[{"type":"server_tool_use","input":{}},` +
				`{"type":"code_execution_tool_result","content":{"stdout":"42"}}]}]}`,
			contains: []string{`{"role":"assistant","content":"42"}`},
		},
		{
			name: "a subagent's task", client: apiResponses, upstream: apiChat,
			body: `{"input":[{"type":"agent_message","content":[{"type":"input_text","text":"Task:"},` +
				`{"type":"encrypted_content","encrypted_content":"Count."}]}]}`,
			contains: []string{`{"role":"user","content":"Task:\n\nCount."}`},
		},
		{
			name: "an image URL", client: apiChat, upstream: apiGemini,
			body: `{"messages":[{"role":"user","content":[{"type":"image_url",` +
				`"image_url":{"url":"https://a.test/b.PNG?c"}}]}]}`,
			contains: []string{`{"fileData":{"mimeType":"image/png","fileUri":"https://a.test/b.PNG?c"}}`},
		},
	})
}

func TestToolsAndSchemasAreRepaired(t *testing.T) {
	buildTools := func(schema string) string { return `"tools":[{"name":"f","input_schema":` + schema + `}]` }
	const strictSchema = `{"type":"object","properties":{"a":{"type":"string","maxLength":3}},"required":["a"],` +
		`"additionalProperties":false}`
	const format = `"response_format":{"type":"json_schema","json_schema":{"name":"n","strict":true,"schema":` +
		strictSchema + `}}`
	runRequestCases(t, []requestCase{
		{
			name: "Google's dialect", client: apiGemini, upstream: apiChat,
			body: `"tools":[{"function_declarations":[{"name":"f","parameters":{"type":"OBJECT",` +
				`"propertyOrdering":["type"],"properties":{` +
				`"type":{"type":"INTEGER","enum":["1"],"format":"enum","nullable":true},` +
				`"nullable":{"type":"ARRAY","min_items":"2"}}}}]}]`,
			contains: []string{`{"type":"object","properties":{"type":{"type":["integer","null"],"enum":[1,null]},` +
				`"nullable":{"type":"array","minItems":2,"items":{}}}}`},
		},
		{
			name: "no schema", client: apiMessages, upstream: apiResponses,
			body: `"tools":[{"name":"f"},{"name":"f"}]`,
			contains: []string{`[{"type":"function","name":"f","parameters":{"type":"object","properties":{}},` +
				`"strict":false}]`},
		},
		{
			name: "alternatives at the root", client: apiMessages, upstream: apiChat,
			body: buildTools(`{"anyOf":[{"$ref":"#/$defs/A"}],"allOf":[{"properties":{"b":{}},` +
				`"required":["b"]}],"$defs":{"A":{"properties":{"a":{}}}}}`),
			contains: []string{`{"type":"object","properties":{"a":{},"b":{}},"required":["b"],"$defs"`,
				`"description":"Must match anyOf: `},
			excludes: []string{`"anyOf":`},
		},
		{
			name: "references for Gemini", client: apiMessages, upstream: apiGemini,
			body: buildTools(`{"$schema":"x","type":"object","properties":{"$schema":{"$ref":"#/$defs/A",` +
				`"title":"t"}}}`),
			contains: []string{`"parametersJsonSchema":{"type":"object",` +
				`"properties":{"$schema":{"$ref":"#/$defs/A"}}}`},
		},
		{
			name: "type with anyOf", client: apiMessages, upstream: apiChat, modelName: "kimi-k2",
			body:     buildTools(`{"type":"object","properties":{"a":{"type":"string","anyOf":[{}]}}}`),
			contains: []string{`"a":{"anyOf":[{}]}`},
		},
		{
			name: "a strict response schema", client: apiChat, upstream: apiResponses,
			body: format,
			contains: []string{`"text":{"format":{"type":"json_schema","name":"n","schema":` + strictSchema +
				`,"strict":true}}`},
		},
		{
			name: "Claude's response schema", client: apiChat, upstream: apiMessages,
			body: format,
			contains: []string{`"format":{"type":"json_schema","schema":{`,
				`"a":{"type":"string","description":"(maxLength: 3)"}`},
		},
		{
			name: "a recursive response schema", client: apiGemini, upstream: apiMessages,
			body:     `"generationConfig":{"responseJsonSchema":{"type":"object","properties":{"a":{"$ref":"#"}}}}`,
			contains: []string{"must match this JSON Schema"},
			excludes: []string{"output_config"},
		},
		{
			name: "a non-strict schema", client: apiMessages, upstream: apiChat,
			body:     `"output_config":{"format":{"schema":{"type":"object","properties":{"a":{}}}}}`,
			contains: []string{`"strict":false`},
		},
		{
			name: "DeepSeek's response schema", client: apiMessages, upstream: apiChat, modelName: "deepseek-chat",
			body:     `"output_config":{"format":{"schema":` + strictSchema + `}}`,
			contains: []string{`{"type":"json_object"}`, "must match"},
		},
		{
			name: "an array response schema", client: apiGemini, upstream: apiChat,
			body:     `"generationConfig":{"responseSchema":{"type":"ARRAY"}}`,
			contains: []string{`\"type\":\"array\"`},
			excludes: []string{"response_format"},
		},
		{
			name: "plain JSON mode", client: apiChat, upstream: apiResponses,
			body:     `"response_format":{"type":"json_object"}`,
			contains: []string{`"input":[{"type":"message","role":"system","content":"Answer with one JSON`},
		},
		{
			name: "tool_choice without tools", client: apiResponses, upstream: apiChat,
			body:     `"tool_choice":"auto","parallel_tool_calls":false,"tools":[]`,
			excludes: []string{"tool"},
		},
		{
			name: "serial calls", client: apiChat, upstream: apiMessages,
			body:     `"parallel_tool_calls":false,"tools":[{"type":"function","function":{"name":"f"}}]`,
			contains: []string{`{"type":"auto","disable_parallel_tool_use":true}`},
		},
		{
			name: "a forced invalid tool name", client: apiMessages, upstream: apiGemini,
			body:     `"tool_choice":{"type":"tool","name":"1.x"},"tools":[{"name":"1.x"}]`,
			contains: []string{`"mode":"ANY","allowedFunctionNames":["_1_x_`},
			excludes: []string{"1.x"},
		},
		{
			name: "forced tool choice unsupported", client: apiChat, upstream: apiMessages,
			modelName: "claude-opus-5-5",
			body:      `"tool_choice":"required","tools":[{"type":"function","function":{"name":"f"}}]`,
			contains:  []string{`"tool_choice":{"type":"auto"}`, "must answer by calling"},
		},
		{
			name: "some tools allowed", client: apiGemini, upstream: apiChat,
			body: `"toolConfig":{"functionCallingConfig":{"mode":"ANY","allowedFunctionNames":["a","b"]}},` +
				`"tools":{"functionDeclarations":[{"name":"a"},{"name":"b"},{"name":"c"}]}`,
			contains: []string{`"tool_choice":"required"`, `"name":"b"`},
			excludes: []string{`"name":"c"`},
		},
		{
			name: "Codex's tools", client: apiResponses, upstream: apiChat,
			body: `{"input":[{"type":"additional_tools","tools":[{"type":"namespace","name":"ns",` +
				`"description":"Group.","tools":[` +
				`{"type":"custom","name":"exec","format":{"type":"grammar","syntax":"lark",` +
				`"definition":"start: X"}}]},{"type":"tool_search","execution":"client"}]},` +
				`{"type":"custom_tool_call","call_id":"a","namespace":"ns","name":"exec","input":"x\"y"},` +
				`{"type":"custom_tool_call_output","call_id":"a","output":"1"},` +
				`{"type":"tool_search_call","call_id":"b","arguments":{"query":"q"}},` +
				`{"type":"tool_search_output","call_id":"b","tools":[{"type":"function","name":"found"}]}]}`,
			contains: []string{`"name":"ns__exec","description":"Group.`, `lark grammar:\nstart: X`,
				`"name":"ns__exec","arguments":"{\"input\":\"x\\\"y\"}"`, `{"name":"found"`,
				"can now be called: found"},
		},
		{
			name: "a tool that a message adds", client: apiMessages, upstream: apiChat,
			body: `{"messages":[{"role":"system","content":[{"type":"tool_addition",` +
				`"tool":{"definition":{"name":"late"}}}]}]}`,
			contains: []string{`{"name":"late"`},
		},
		{
			name: "Google's newer format", client: apiGemini, upstream: apiChat,
			body:     `"generationConfig":{"responseFormat":{"text":{"mimeType":"APPLICATION_JSON"}}}`,
			contains: []string{"json_object"},
		},
		{
			name: "deferred tools", client: apiMessages, upstream: apiChat,
			body: `{"tools":[{"name":"find"},{"name":"a","defer_loading":true},` +
				`{"name":"b","defer_loading":true}],` +
				`"messages":[{"role":"user","content":[{"type":"tool_reference","tool_name":"b"}]}]}`,
			contains: []string{`"name":"b"`, "called: b"},
			excludes: []string{`"name":"a"`},
		},
	})
}

const claudeCodeParameters = `"max_tokens":128000,"temperature":0.2,"stop_sequences":["X"],` +
	`"thinking":{"type":"adaptive"},"output_config":{"effort":"max"}`

func TestParametersAreAdaptedToModel(t *testing.T) {
	const geminiCLIParameters = `"generationConfig":{"temperature":1.5,"topP":0.9,"topK":40}`
	const toolLoopRequest = `{"reasoning_effort":"high","messages":[{"role":"user","content":"Hi"},` +
		`{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f"}}]}]}`
	runRequestCases(t, []requestCase{
		{
			name: "a local model", client: apiMessages, upstream: apiChat, modelName: "qwen3",
			body:     claudeCodeParameters,
			contains: []string{`"max_tokens":128000`, `"reasoning_effort":"high"`, `"temperature":0.2`, `"stop":["X"]`},
			excludes: []string{"prompt_cache_key"},
		},
		{
			name: "a reasoning GPT", client: apiMessages, upstream: apiChat, modelName: "openai/gpt-5.5",
			body:     claudeCodeParameters,
			contains: []string{`"max_completion_tokens":128000`, `"xhigh"`},
			excludes: []string{"temperature", "stop"},
		},
		{
			name: "a non-reasoning GPT", client: apiMessages, upstream: apiResponses, modelName: "gpt-4o",
			body:     claudeCodeParameters,
			contains: []string{`"max_output_tokens":16384`, `"store":false`, `"temperature":0.2`},
			excludes: []string{"reasoning"},
		},
		{
			name: "a one-token probe", client: apiMessages, upstream: apiResponses, modelName: "o3",
			body:     `"max_tokens":1`,
			contains: []string{`"max_output_tokens":16`, `"include":["reasoning.encrypted_content"]`},
		},
		{
			name: "Gemini 3", client: apiMessages, upstream: apiGemini, modelName: "gemini-3.5-flash",
			body:     claudeCodeParameters,
			contains: []string{`"maxOutputTokens":65536`, `{"includeThoughts":true,"thinkingLevel":"HIGH"}`},
		},
		{
			name: "Gemini 2.5", client: apiChat, upstream: apiGemini, modelName: "gemini-2.5-pro",
			body:     `"reasoning_effort":"none","presence_penalty":0`,
			contains: []string{`{"thinkingBudget":128}`},
			excludes: []string{"Penalty"},
		},
		{
			name: "Claude's sampling", client: apiGemini, upstream: apiMessages, modelName: "claude-sonnet-4-6",
			body:     geminiCLIParameters,
			contains: []string{`"max_tokens":32000`, `"temperature":1,"top_k":40`},
			excludes: []string{"top_p"},
		},
		{
			name: "Claude without sampling", client: apiGemini, upstream: apiMessages,
			modelName: "us.anthropic.claude-opus-4-7",
			body:      geminiCLIParameters,
			excludes:  []string{"temperature", "top_"},
		},
		{
			name: "Claude with a budget", client: apiChat, upstream: apiMessages,
			modelName: "claude-sonnet-4-20250514",
			body:      `"reasoning_effort":"high","max_tokens":4000,"temperature":0`,
			contains:  []string{`"budget_tokens":3000`},
			excludes:  []string{"temperature"},
		},
		{
			name: "limit below minimum budget", client: apiChat, upstream: apiMessages, modelName: "claude-haiku-4-5",
			body:     `"reasoning_effort":"high","max_tokens":1000`,
			excludes: []string{"thinking"},
		},
		{
			name: "tool loop without budget", client: apiChat, upstream: apiMessages, modelName: "claude-haiku-4-5",
			body:     toolLoopRequest,
			excludes: []string{"thinking"},
		},
		{
			name: "adaptive Claude", client: apiChat, upstream: apiMessages, modelName: "claude-opus-4.6",
			body:     toolLoopRequest,
			contains: []string{`{"type":"adaptive","display":"summarized"}`, `"output_config":{"effort":"high"}`},
		},
		{
			name: "an old Claude", client: apiChat, upstream: apiMessages, modelName: "claude-3-5-haiku-20241022",
			body:     `"reasoning_effort":"low"`,
			contains: []string{`"max_tokens":8192`},
			excludes: []string{"thinking"},
		},
		{
			name: "DeepSeek's thinking toggle", client: apiMessages, upstream: apiChat, modelName: "deepseek-v4-pro",
			body:     `"thinking":{"type":"disabled"}`,
			contains: []string{`"thinking":{"type":"disabled"}`},
			excludes: []string{"effort"},
		},
		{
			name: "Kimi's temperature", client: apiGemini, upstream: apiChat, modelName: "kimi-k2.5",
			body:     geminiCLIParameters,
			excludes: []string{"temperature", "top_"},
		},
	})
}

func TestListedModelLimitsAreApplied(t *testing.T) {
	body := buildMinimalRequest(apiMessages, claudeCodeParameters)
	target := newTestUpstreamModel(apiChat, "deployment")
	target.spec = getBuiltInSpec("gpt-4.1", servedByOpenAI)
	target.spec.outputLimit = 9000
	actual := translateBody(t, apiMessages, body, target)
	assertContains(t, actual, `"max_completion_tokens":9000`, "prompt_cache_key")
	assertNotContains(t, actual, "effort")
	target.spec.contextLimit = 8192
	assertNotContains(t, translateBody(t, apiMessages, body, target), "_tokens")
}

func TestErrorsIdentifyUntranslatableFields(t *testing.T) {
	buildRequest := func(part string) string { return `{"messages":[{"role":"user","content":[` + part + `]}]}` }
	for _, test := range []struct {
		client         *api
		body, expected string
	}{
		{client: apiChat, body: `"n":2`, expected: "n cannot"},
		{client: apiChat, body: `"modalities":["text","audio"]`, expected: "modalities"},
		{client: apiChat, body: `"web_search_options":{}`, expected: "web_search_options"},
		{client: apiChat, body: `"temperature":"hot"`, expected: "temperature must be a number"},
		{client: apiChat, body: buildRequest(`{"type":"input_audio"}`), expected: "input_audio"},
		{client: apiChat, body: buildRequest(`{"type":"file","file":{"file_id":"f"}}`), expected: "file_id"},
		{
			client:   apiChat,
			body:     buildRequest(`{"type":"image_url","image_url":{"url":"data:image/tiff;base64,AA"}}`),
			expected: "image/tiff",
		},
		{
			client:   apiChat,
			body:     `{"messages":[{"role":"assistant","function_call":{"name":"f"}}]}`,
			expected: "function_call",
		},
		{client: apiChat, body: buildRequest(`5`), expected: "content must be"},
		{client: apiChat, body: `{"messages":[{"role":"robot","content":"x"}]}`, expected: `role "robot"`},
		{client: apiChat, body: `{"messages":"Hi"}`, expected: "messages must be an array"},
		{client: apiChat, body: `{"messages":[]}`, expected: "at least one message"},
		{client: apiResponses, body: `"conversation":{"id":"c"}`, expected: "conversation"},
		{client: apiResponses, body: `"background":true`, expected: "background"},
		{
			client: apiResponses,
			body: `"tool_choice":{"type":"web_search"},"tools":[{"type":"web_search"},` +
				`{"type":"function","name":"f"}]`,
			expected: "tool_choice",
		},
		{client: apiResponses, body: `{"input":[{"id":"msg_1"}]}`, expected: "item_reference"},
		{client: apiResponses, body: `{"input":[{"type":"compaction"}]}`, expected: "compaction"},
		{
			client:   apiMessages,
			body:     `"tools":[{"type":"web_search_20250305","name":"web_search"}]`,
			expected: "web_search_20250305",
		},
		{
			client: apiMessages,
			body: `"tool_choice":{"type":"tool","name":"web_search"},"tools":[{"name":"f"},` +
				`{"type":"web_search_20250305","name":"web_search"}]`,
			expected: "tool_choice",
		},
		{
			client:   apiMessages,
			body:     buildRequest(`{"type":"image","source":{"type":"file","file_id":"f"}}`),
			expected: "file_id",
		},
		{client: apiGemini, body: `"cached_content":"c"`, expected: "cachedContent"},
		{client: apiGemini, body: `"tools":[{"googleSearch":{}}]`, expected: "googleSearch"},
		{client: apiGemini, body: `"generationConfig":{"candidateCount":2}`, expected: "candidateCount"},
		{
			client:   apiGemini,
			body:     `{"contents":[{"parts":[{"inlineData":{"mimeType":"audio/wav","data":"AA"}}]}]}`,
			expected: "audio/wav",
		},
		{
			client:   apiGemini,
			body:     `{"contents":[{"parts":[{"fileData":{"fileUri":"gs://b/o"}}]}]}`,
			expected: "fileUri",
		},
		{client: apiChat, body: `{"messages":[}`, expected: "not valid JSON (at byte 13)"},
		{client: apiChat, body: "{\"messages\":\"\xff\"}", expected: "UTF-8"},
		{client: apiChat, body: `"x":` + strings.Repeat("[", 1e5), expected: "512 levels"},
		{client: apiChat, body: `"x":[` + strings.Repeat("0,", maxJSONValues) + "0]", expected: "1000000 JSON values"},
		{client: apiChat, body: buildRequest(strings.Repeat(`"a",`, maxParts) + `"a"`), expected: "100000 turns"},
	} {
		t.Run(test.client.name+" "+test.expected, func(t *testing.T) {
			request := clientRequest{api: test.client, body: []byte(completeRequest(test.client, test.body))}
			target := map[bool]*api{true: apiChat, false: apiMessages}[test.client == apiMessages]
			_, apiErr := translateRequest(request, newTestUpstreamModel(target, ""))
			assertContains(t, formatTestError(apiErr), "400 ", test.expected)
		})
	}
}

func TestHostedToolIsOmittedIfFunctionToolsRemain(t *testing.T) {
	body := buildMinimalRequest(apiResponses, `"tools":[{"type":"web_search"},{"type":"function","name":"f"}]`)
	translated := mustTranslate(t, apiResponses, body, newTestUpstreamModel(apiChat, ""))
	assertEqual(t, "omitted tools", translated.omittedTools, []string{"web_search"})
}

func TestTokenCountRequestsAreTranslated(t *testing.T) {
	body := []byte(readAPIFixture(t, apiMessages, "request.json"))
	for _, test := range []struct {
		upstream           *api
		contains, excludes []string
	}{
		{upstream: apiResponses, contains: []string{`"input":[`}, excludes: []string{"max_output_tokens", "store"}},
		{
			upstream: apiGemini,
			contains: []string{`{"generateContentRequest":{"model":"models/plain","tools"`},
			excludes: []string{"generationConfig"},
		},
	} {
		t.Run(test.upstream.name, func(t *testing.T) {
			request := clientRequest{api: apiMessages, countTokens: true, body: body}
			translated, _ := translateRequest(request, newTestUpstreamModel(test.upstream, ""))
			assertValidJSON(t, translated.body)
			assertContains(t, string(translated.body), test.contains...)
			assertNotContains(t, string(translated.body), test.excludes...)
			actual, _ := translateTestResponse(translated, bytes.NewReader(test.upstream.encodeCount(77)))
			assertEqual(t, "response", actual, `{"input_tokens":77}`)
		})
	}
}

func TestTokenEstimateUsesFixedCountPerImage(t *testing.T) {
	body := `{"generateContentRequest":{"contents":[{"parts":[{"text":"` + strings.Repeat("word", 1000) +
		`"},{"inlineData":{"mimeType":"image/png","data":"` + strings.Repeat("A", 1e6) + `"}}]}]}}`
	tokens, _ := estimateTokens(apiGemini, []byte(body))
	assertEqual(t, "estimated tokens", tokens, 1000+1600+4)
}

func TestRejectedParametersAreRepaired(t *testing.T) {
	const defaultParameters = `"stream":true,"max_tokens":32000,"temperature":0.5,"stop_sequences":["X"],` +
		`"thinking":{"type":"adaptive"},"output_config":{"effort":"low"}`
	response, _ := translateTestResponse(newTestTranslation(t, apiResponses, apiMessages, false),
		strings.NewReader(readAPIFixture(t, apiMessages, "response.json")))
	toolLoopRequest := buildFollowUpRequest(t, apiResponses, response, `"reasoning":{"effort":"low"}`)
	for _, test := range []struct {
		client, upstream   *api
		isRetried          bool
		body, message      string
		contains, excludes []string // contains and excludes apply to the retry's request body.
	}{
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message: "Error 400 - Unsupported parameter: 'max_tokens' is not supported with this model. Use " +
				"'max_completion_tokens' instead.",
			contains: []string{`"max_completion_tokens":32000`},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message:  "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
			contains: []string{`"max_tokens":8192`},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message: "maximum context length is 16384 tokens. However, you requested 32010 tokens (10 in the " +
				"messages, 32000 in the completion)",
			excludes: []string{"max_"},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message:  "invalid temperature: only 1 is allowed for this model",
			contains: []string{`"stop"`},
			excludes: []string{"temperature"},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message:  `"llama3" does not support thinking`,
			excludes: []string{"reasoning_effort"},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message:  "Unsupported value: reasoning_effort does not support 'low'",
			contains: []string{`"reasoning_effort":"medium"`},
		},
		{
			client: apiMessages, upstream: apiChat, isRetried: true,
			message:  "stream_options: Extra inputs are not permitted",
			contains: []string{`"stream":true`},
			excludes: []string{"stream_options"},
		},
		{
			client: apiMessages, upstream: apiResponses, isRetried: true,
			message:  "Your organization must be verified to generate reasoning summaries.",
			contains: []string{`"reasoning":{"effort":"low"}`},
		},
		{
			client: apiMessages, upstream: apiGemini, isRetried: true,
			message:  `Unknown name "thinking_budget" at 'generation_config.thinking_config'`,
			contains: []string{`{"includeThoughts":true}`},
		},
		{
			client: apiResponses, upstream: apiMessages, isRetried: true,
			body:     toolLoopRequest,
			message:  "messages.1.content.0: Invalid `signature` in `thinking` block",
			excludes: []string{"BLOB", "budget_tokens"},
		},
		{
			client: apiResponses, upstream: apiMessages, isRetried: true,
			body:     toolLoopRequest,
			message:  `"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive"`,
			contains: []string{`"adaptive"`, "BLOB"},
		},
		{
			client: apiResponses, upstream: apiChat, isRetried: true,
			body:     toolLoopRequest,
			message:  "thinking is enabled but reasoning_content is missing in assistant tool call message",
			contains: []string{`"reasoning_content":" "`},
		},
		{
			client: apiMessages, upstream: apiResponses, isRetried: true,
			message:  "Model grok-code-fast-1 does not support parameter reasoningEffort.",
			contains: []string{"summary"},
			excludes: []string{"effort"},
		},
		{client: apiMessages, upstream: apiChat, message: "Unsupported parameter: 'top_p'. Use 'temperature' instead."},
		{client: apiMessages, upstream: apiChat, message: "This model does not support tools"},
		{client: apiMessages, upstream: apiChat, message: "The temperature in Oslo was flagged by moderation"},
		{
			client: apiMessages, upstream: apiChat,
			message: "maximum context length is 16384 tokens, and your messages have 20000",
		},
	} {
		t.Run(test.message, func(t *testing.T) {
			body := completeRequest(test.client, cmp.Or(test.body, defaultParameters))
			target := newTestUpstreamModel(test.upstream, "")
			errorBody := marshalJSON(map[string]string{"error": test.message})
			inferredQuirks, isNew := mustTranslate(t, test.client, body, target).diagnoseError(errorBody)
			assertEqual(t, "is retried", isNew, test.isRetried)
			target.spec.quirks = inferredQuirks
			retryBody := translateBody(t, test.client, body, target)
			assertContains(t, retryBody, test.contains...)
			assertNotContains(t, retryBody, test.excludes...)
			assertEqual(t, "rejectsState after the conversation", inferredQuirks.dropConversationState().rejectsState,
				false)
		})
	}
}

// applyRejection returns target with the quirks that are inferred when it rejects the Messages request body with
// message.
func applyRejection(t *testing.T, target upstreamModel, body, message string) upstreamModel {
	t.Helper()
	errorBody := marshalJSON(map[string]string{"error": message})
	target.spec.quirks, _ = mustTranslate(t, apiMessages, body, target).diagnoseError(errorBody)
	return target
}

func TestForcedToolChoiceIsEmulatedAfterRejection(t *testing.T) {
	body := buildMinimalRequest(apiMessages, `"tools":[{"name":"f"}],"tool_choice":{"type":"tool","name":"f"}`)
	for _, test := range []struct {
		message     string
		isRejection bool
	}{
		{message: "tool_choice 'specified' is incompatible with thinking enabled", isRejection: true},
		{message: `tool_choice: type "tool" and "any" are not supported for this model`, isRejection: true},
		{message: "Thinking may not be enabled when tool_choice forces tool use.", isRejection: true},
		{message: "No endpoints found that support the provided 'tool_choice' value.", isRejection: true},
		{message: "Forced function calling (ANY mode) is unsupported here", isRejection: true},
		{message: "Tool choice is required, but model did not call a tool", isRejection: false},
	} {
		for _, upstream := range []*api{apiChat, apiResponses, apiGemini} {
			t.Run(upstream.name+" "+test.message, func(t *testing.T) {
				target := applyRejection(t, newTestUpstreamModel(upstream, ""), body, test.message)
				retryBody := translateBody(t, apiMessages, body, target)
				assertEqual(t, "is adapted", strings.Contains(retryBody, "You must answer by calling f."),
					test.isRejection)
			})
		}
	}
	for _, name := range []string{"claude-sonnet-5-5", "kimi-k2.6"} {
		t.Run(name, func(t *testing.T) {
			assertContains(t, translateBody(t, apiMessages, body, newTestUpstreamModel(apiChat, name)),
				`"tool_choice":"auto"`)
		})
	}
}

func TestNonStreamingRejectionDoesNotAffectStreams(t *testing.T) {
	nonStreamingRequest := buildMinimalRequest(apiMessages, `"max_tokens":32000`)
	streamingRequest := buildMinimalRequest(apiMessages, `"max_tokens":32000,"stream":true`)
	target := applyRejection(t, newTestUpstreamModel(apiChat, ""), nonStreamingRequest,
		"Requests with max_tokens > 4096 must have stream=true")
	assertContains(t, translateBody(t, apiMessages, streamingRequest, target), `"max_tokens":32000`)
	target = applyRejection(t, target, streamingRequest, "max_tokens must be at most 16384")
	assertContains(t, translateBody(t, apiMessages, streamingRequest, target), `"max_tokens":16384`)
	assertContains(t, translateBody(t, apiMessages, nonStreamingRequest, target), `"max_tokens":4096`)
}

func TestModelNameInErrorIsNotTreatedAsParameter(t *testing.T) {
	body := buildMinimalRequest(apiMessages, `"temperature":1,"output_config":{"effort":"low"}`)
	target := applyRejection(t, newTestUpstreamModel(apiChat, "x/grok-9-reasoning"), body,
		"Model grok-9-reasoning does not support temperature.")
	actual := translateBody(t, apiMessages, body, target)
	assertContains(t, actual, "reasoning_effort")
	assertNotContains(t, actual, "temperature")
}

func TestCacheControlIsAddedForClaudeAtGateways(t *testing.T) {
	for _, upstream := range []*api{apiChat, apiResponses} {
		for _, test := range []struct {
			model              string
			serverTraits       modelTrait
			contains, excludes []string
		}{
			{
				model:        "claude-opus-4-7",
				serverTraits: supportsCacheControl,
				contains:     []string{`"cache_control":{"type":"ephemeral"}`},
			},
			{model: "anthropic/claude-opus-4.7", contains: []string{`"cache_control":{"type":"ephemeral"}`}},
			{model: "openai/gpt-5", serverTraits: supportsCacheControl, excludes: []string{"cache_control"}},
			{model: "claude-opus-4-7", excludes: []string{"cache_control"}},
		} {
			t.Run(upstream.name+" "+test.model, func(t *testing.T) {
				target := upstreamModel{api: upstream, model: test.model,
					spec: getBuiltInSpec(test.model, test.serverTraits)}
				actual := translateBody(t, apiGemini, buildMinimalRequest(apiGemini), target)
				assertContains(t, actual, test.contains...)
				assertNotContains(t, actual, test.excludes...)
			})
		}
	}
}

func TestTextOnlyModelReceivesPlaceholdersForEarlierImages(t *testing.T) {
	buildImageBlock := func(data string) string {
		return `{"type":"image","source":{"media_type":"image/png","data":"` + data + `"}}`
	}
	body := `{"messages":[{"role":"user","content":[` + buildImageBlock("EARLY") +
		`]},{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f"}]},` +
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":[` + buildImageBlock("RESULT") +
		`]},` + buildImageBlock("LAST") + `]}]}`
	textOnlyModel := newTestUpstreamModel(apiChat, "")
	textOnlyModel.spec.traits |= textOnly
	actual := translateBody(t, apiMessages, body, textOnlyModel)
	assertContains(t, actual, omittedImageText, "LAST")
	assertNotContains(t, actual, "EARLY", "RESULT")
	for _, test := range []struct {
		message     string
		isRejection bool
	}{
		{message: "No endpoints found that support image input", isRejection: true},
		{message: "Invalid content type. image_url is only supported by certain models.", isRejection: true},
		{message: "messages[1]: unknown variant `image_url`, expected `text`", isRejection: true},
		{message: "m is not a multimodal model", isRejection: true},
		{message: "messages[0].content must be a string", isRejection: true},
		{message: "image input is not supported - hint: you may need to provide the mmproj", isRejection: true},
		{message: "You uploaded an unsupported image. Use one of these formats: png, gif", isRejection: false},
		{message: "Image URLs are not supported; send base64", isRejection: false},
		{message: "At most 1 image(s) may be provided in one request.", isRejection: false},
	} {
		t.Run(test.message, func(t *testing.T) {
			target := applyRejection(t, newTestUpstreamModel(apiChat, ""), body, test.message)
			retryBody := translateBody(t, apiMessages, body, target)
			assertEqual(t, "is adapted", strings.Contains(retryBody, omittedImageText), test.isRejection)
		})
	}
}

func TestTranslationAndRoutingParseKeysIdentically(t *testing.T) {
	runRequestCases(t, []requestCase{
		{
			name: "the last duplicate applies", client: apiMessages, upstream: apiChat,
			body:     `"max_tokens":1,"max_tokens":900`,
			contains: []string{`"max_tokens":900`},
		},
		{
			name: "an escaped key", client: apiMessages, upstream: apiChat,
			body:     `"str\u0065am":true`,
			contains: []string{`"stream":true`},
		},
		{
			name: "snake_case and camelCase", client: apiGemini, upstream: apiChat,
			body:     `"generationConfig":{"maxOutputTokens":1,"max_\u006futput_tokens":900}`,
			contains: []string{`"max_tokens":900`},
		},
		{
			name: "Gemini's tools", client: apiGemini, upstream: apiChat,
			body:     `"tools":[{"functionDeclarations":[{"name":"a"}],"f\u0075nctionDeclarations":[{"name":"b"}]}]`,
			contains: []string{`"name":"b"`},
			excludes: []string{`"name":"a"`},
		},
		{
			name: "in a schema", client: apiMessages, upstream: apiChat,
			body: `"tools":[{"name":"f","input_schema":{"properties":{"\u00e6":{"t\u0079pe":"STRING","x\"":1}},` +
				`"required":["æ"]}}]`,
			contains: []string{`{"type":"string","x\"":1}`, `"required":["æ"]`},
		},
	})
}
