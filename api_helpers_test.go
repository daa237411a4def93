package main

// This file contains the helpers that the API translation tests share.

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"unicode/utf8"
)

// readAPIFixture returns the content of the fixture file with the specified name for API a. The fixtures of all APIs
// encode the same request and response, each with its API-specific details.
func readAPIFixture(t testing.TB, a *api, name string) string {
	t.Helper()
	content, err := os.ReadFile("testdata/wire/" + a.name + "." + name)
	requireNoError(t, err)
	return string(content)
}

func forEachAPIPair(visit func(client, upstream *api)) {
	for _, client := range apis {
		for _, upstream := range apis {
			if client != upstream {
				visit(client, upstream)
			}
		}
	}
}

func newTestUpstreamModel(a *api, modelName string) upstreamModel {
	return upstreamModel{api: a, issuer: "up", model: cmp.Or(modelName, "plain"), spec: getBuiltInSpec(modelName, 0)}
}

func mustTranslate(t testing.TB, client *api, body string, target upstreamModel) *translation {
	t.Helper()
	request := clientRequest{api: client, body: []byte(body), model: "requested"}
	requestTranslation, apiErr := translateRequest(request, target)
	if apiErr != nil {
		t.Fatalf("%s to %s: %s", client.name, target.api.name, apiErr.message)
	}
	assertValidJSON(t, requestTranslation.body)
	return requestTranslation
}

func assertValidJSON(t testing.TB, encoded []byte) {
	t.Helper()
	if !json.Valid(encoded) || !utf8.Valid(encoded) {
		t.Fatalf("invalid JSON: %.2000s", encoded)
	}
}

// buildMinimalRequest returns a request body with one user turn and extraMembers.
func buildMinimalRequest(client *api, extraMembers ...string) string {
	history := map[*api]string{
		apiResponses: `"input":"Hi"`, apiGemini: `"contents":[{"parts":[{"text":"Hi"}]}]`,
	}[client]
	history = cmp.Or(history, `"messages":[{"role":"user","content":"Hi"}]`)
	return "{" + strings.Join(append(extraMembers, history), ",") + "}"
}

func getThinkingParameter(client *api) string {
	return map[*api]string{
		apiChat: `"reasoning_effort":"low"`, apiResponses: `"reasoning":{"summary":"auto"}`,
		apiMessages: `"thinking":{"type":"adaptive"}`,
		apiGemini:   `"generationConfig":{"thinkingConfig":{"includeThoughts":true}}`,
	}[client]
}

func newTestTranslation(t testing.TB, client, upstream *api, stream bool, extraMembers ...string) *translation {
	t.Helper()
	if stream {
		extraMembers = append(extraMembers, `"stream":true,"stream_options":{"include_usage":true}`)
	}
	body := []byte(buildMinimalRequest(client, extraMembers...))
	request := clientRequest{api: client, stream: stream, body: body, model: "requested", usesSSE: true}
	requestTranslation, apiErr := translateRequest(request, newTestUpstreamModel(upstream, ""))
	if apiErr != nil {
		t.Fatal(apiErr.message)
	}
	return requestTranslation
}

// translateTestResponse returns the body that the client receives, which is empty if an error precedes the first
// event.
func translateTestResponse(requestTranslation *translation, source io.Reader) (string, *apiError) {
	r, apiErr := requestTranslation.beginResponse(source, "")
	if apiErr != nil {
		return "", apiErr
	}
	output, _ := io.ReadAll(r)
	return string(output), r.failure()
}

func formatTestError(e *apiError) string {
	if e == nil {
		return "no error"
	}
	return fmt.Sprint(e.status, " ", e.message, " ", e.param, " ", e.code)
}

func formatCountValues(c tokenCounts) string {
	return fmt.Sprintf("{%d %d %d %d %d}", c.input.value, c.cached.value, c.cacheWrite.value, c.output.value,
		c.reasoning.value)
}

func formatSSEEvents(data ...string) string {
	return "data: " + strings.Join(data, "\n\ndata: ") + "\n\n"
}

// summarizeResponse parses response as an upstream response of API a, and returns its thinking, text, calls, stop
// reason and counts.
func summarizeResponse(t testing.TB, a *api, response string) string {
	t.Helper()
	requestTranslation := &translation{
		request: clientRequest{operation: operation{api: apiGemini}}, target: newTestUpstreamModel(a, ""),
		showsThinking: true, callIDs: map[string]bool{},
	}
	translator, apiErr := requestTranslation.beginResponse(strings.NewReader(response), "")
	if apiErr != nil {
		return "failed: " + apiErr.message
	}
	var texts [callBlock + 1]string
	for _, block := range translator.response.blocks {
		texts[block.kind] += block.text.string()
		if block.kind == callBlock {
			compact, _ := parseJSON(block.arguments)
			texts[callBlock] += block.tool.name + string(compact.compact())
		}
	}
	return fmt.Sprintf("%s|%s|%s|%s|%s", texts[thinkingBlock], texts[textBlock], texts[callBlock],
		chatFinishReasons[translator.response.stop], formatCountValues(translator.response.usage))
}

// summarizeRequest returns an API-independent summary of the request body.
func summarizeRequest(t testing.TB, a *api, body string) string {
	t.Helper()
	c, apiErr := readConversation(clientRequest{api: a, body: []byte(body)}, stateOwner{})
	if apiErr != nil {
		t.Fatalf("%s in %s", apiErr.message, body)
	}
	var summary strings.Builder
	describeParts := func(parts []turnPart) {
		for _, part := range parts {
			switch {
			case part.call != nil:
				fmt.Fprintf(&summary, "<%s%s>", part.call.name, part.call.arguments)
			case part.file != nil:
				fmt.Fprintf(&summary, "<%s %s%s>", part.file.mediaType, part.file.data.string(), part.file.url.string())
			default:
				summary.WriteString(strings.ReplaceAll(part.text.string(), "\n\n", ""))
			}
		}
	}
	fmt.Fprintf(&summary, "limit %d, temperature %s, choice %d\n", c.maxOutput, c.sampling.temperature.raw(), c.choice)
	for _, tool := range c.tools {
		fmt.Fprintf(&summary, "tool %s %s %s\n", tool.name, tool.description,
			new(jsonWriter).writeSchema(tool.schema, schemaStyle{}).bytes)
	}
	describeParts(c.system)
	for _, turn := range c.turns {
		summary.WriteString(map[bool]string{true: "\nassistant: ", false: "\nuser: "}[turn.isAssistant])
		for _, call := range turn.calls {
			if !turn.isAssistant {
				summary.WriteString("[")
				describeParts(call.result)
				summary.WriteString("]")
			}
		}
		describeParts(turn.parts)
	}
	return summary.String()
}

// buildFollowUpRequest returns the request that a client sends after a complete response with tool calls. It contains
// response and one result for each call.
func buildFollowUpRequest(t testing.TB, client *api, response string, extraMembers ...string) string {
	t.Helper()
	v, err := parseJSON([]byte(response))
	requireNoError(t, err)
	var results []string
	addResults := func(list jsonValue, getCallID func(jsonValue) jsonValue, format string) {
		for entry := range list.elements() {
			if getCallID(entry).exists() {
				results = append(results, fmt.Sprintf(format, getCallID(entry).raw()))
			}
		}
	}
	var history string
	switch client {
	case apiChat:
		message := v.get("choices").firstChild().get("message")
		addResults(message.get("tool_calls"), func(v jsonValue) jsonValue { return v.get("id") },
			`{"role":"tool","tool_call_id":%s,"content":"done"}`)
		history = fmt.Sprintf(`"messages":[{"role":"user","content":"Hi"},%s,%s]`, message.raw(),
			strings.Join(results, ","))
	case apiResponses:
		addResults(v.get("output"), func(v jsonValue) jsonValue { return v.get("call_id") },
			`{"type":"function_call_output","call_id":%s,"output":"done"}`)
		history = fmt.Sprintf(`"input":[{"role":"user","content":"Hi"},%s,%s]`, bytes.Trim(v.get("output").raw(), "[]"),
			strings.Join(results, ","))
	case apiMessages:
		addResults(v.get("content"), func(v jsonValue) jsonValue { return v.get("id") },
			`{"type":"tool_result","tool_use_id":%s,"content":"done"}`)
		history = fmt.Sprintf(
			`"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":%s},`+
				`{"role":"user","content":[%s]}]`, v.get("content").raw(), strings.Join(results, ","))
	case apiGemini:
		content := v.get("candidates").firstChild().get("content")
		addResults(content.get("parts"), func(v jsonValue) jsonValue { return v.get("functionCall").get("id") },
			`{"functionResponse":{"id":%s,"name":"weather","response":{"output":"done"}}}`)
		history = fmt.Sprintf(`"contents":[{"parts":[{"text":"Hi"}]},%s,{"parts":[%s]}]`, content.raw(),
			strings.Join(results, ","))
	}
	return "{" + strings.Join(append(extraMembers, history), ",") + "}"
}
