package main

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests the translation of streaming and non-streaming responses.

const fixtureResponse = `Two stations. STATE|I will look. 🌨|weather{"town":"Tromsø",` +
	`"station":9007199254740993}weather{}|tool_calls|{100 60 0 30 10}`

func TestResponseIsEquivalentForAllAPIPairs(t *testing.T) {
	forEachAPIPair(func(client, upstream *api) {
		for _, fixture := range []string{"response.json", "stream.txt"} {
			upstreamBody := byteOrderMark + strings.ReplaceAll(readAPIFixture(t, upstream, fixture), "\n", "\r\n")
			for _, stream := range []bool{false, true} {
				name := fmt.Sprintf("%s from %s %s stream=%t", client.name, upstream.name, fixture, stream)
				t.Run(name, func(t *testing.T) {
					testTranslation := newTestTranslation(t, client, upstream, stream, getThinkingParameter(client))
					actual, _ := translateTestResponse(testTranslation,
						iotest.OneByteReader(strings.NewReader(upstreamBody)))
					assertEqual(t, "with thinking", summarizeResponse(t, client, actual), fixtureResponse)

					testTranslation = newTestTranslation(t, client, upstream, stream)
					actual, _ = translateTestResponse(testTranslation, strings.NewReader(upstreamBody))
					expected := strings.TrimPrefix(fixtureResponse, "Two stations. STATE")
					assertEqual(t, "without thinking", summarizeResponse(t, client, actual), expected)
				})
			}
		}
	})
}

func TestTruncatedStreamIsCompleteOrFails(t *testing.T) {
	content, _, _ := strings.Cut(fixtureResponse, "|{") // The usage event may follow the finish event.
	for i, upstream := range apis {
		t.Run(upstream.name, func(t *testing.T) {
			client, upstreamBody := apis[(i+1)%len(apis)], readAPIFixture(t, upstream, "stream.txt")
			for length := range len(upstreamBody) {
				var source io.Reader = strings.NewReader(upstreamBody[:length])
				if length%2 == 0 {
					source = io.MultiReader(source, iotest.ErrReader(io.ErrUnexpectedEOF))
				}
				testTranslation := newTestTranslation(t, client, upstream, true, getThinkingParameter(client))
				actual, apiErr := translateTestResponse(testTranslation, source)
				summary := summarizeResponse(t, client, actual)
				if apiErr == nil && !strings.HasPrefix(summary, content) ||
					apiErr != nil && actual != "" && summary != "failed: "+apiErr.message {
					t.Fatalf("%s truncated at byte %d: error %v, client response %s", upstream.name, length, apiErr,
						summary)
				}
			}
		})
	}
}

func TestProviderResponseQuirksAreHandled(t *testing.T) {
	buildCallsEvent := func(list string) string { return `{"choices":[{"delta":{"tool_calls":[` + list + `]}}]}` }
	buildTextEvent := func(chunk string) string { return `{"choices":[{"delta":{"content":"` + chunk + `"}}]}` }
	buildFinishEvent := func(reason string) string {
		return `{"choices":[{"delta":{},"finish_reason":"` + reason + `"}]}`
	}
	buildArgumentsEvent := func(index int, arguments string) string {
		return fmt.Sprintf(`{"type":"content_block_delta","index":%d,"delta":{"type":"input_json_delta",`+
			`"partial_json":"%s"}}`, index, arguments)
	}
	const itemAddedEvent = `{"type":"response.output_item.added","item":{"type":"function_call","call_id":"a",` +
		`"name":"f"}}`
	const completedEvent = `{"type":"response.completed","response":{"status":"completed","output":[]}}`
	const blockStartEvent = `{"type":"content_block_start","content_block":{"type":"tool_use","id":"a","name":"f",` +
		`"input":{}}}`
	for _, test := range []struct {
		name                   string
		upstream               *api
		upstreamBody, expected string
	}{
		{
			name: "every index 0", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"index":0,"id":"a","function":{"name":"f",`+
				`"arguments":"{}"}}`),
				buildCallsEvent(`{"index":0,"id":"b","function":{"name":"f","arguments":"{}"}}`), "[DONE]"),
			expected: "||f{}f{}|tool_calls",
		},
		{
			name: "no ids", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"function":{"name":"f","arguments":"{\"a\":1}"}},`+
				`{"function":{"name":"f","arguments":"{\"a\":2}"}},{"function":{"name":"g","arguments":{"b": 3}}}`),
				buildFinishEvent("stop")),
			expected: `||f{"a":1}f{"a":2}g{"b":3}|tool_calls`,
		},
		{
			name: "id and name in each chunk", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"id":"a","function":{"name":"f","arguments":"{\"a\""}}`),
				buildCallsEvent(`{"id":"a","function":{"name":"f","arguments":":1}"}}`), buildFinishEvent("stop")),
			expected: `||f{"a":1}|`,
		},
		{
			name: "chunks matched by id only", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"id":"a","function":{"name":"f"}},`+
				`{"id":"b","function":{"name":"g"}}`),
				buildCallsEvent(`{"id":"a","function":{"arguments":"{\"a\":1}"}}`), buildFinishEvent("stop")),
			expected: `||f{"a":1}g{}|`,
		},
		{
			name: "empty object before the arguments", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"id":"a","function":{"name":"f","arguments":"{}"}}`),
				buildCallsEvent(`{"function":{"arguments":"{\n\"a\":1}"}}`), buildFinishEvent("stop")),
			expected: `||f{"a":1}|`,
		},
		{
			name: "duplicated arguments", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"id":"a","function":{"name":"f",`+
				`"arguments":"{\"a\":1}{\"a\":1}"}}`), buildFinishEvent("stop")),
			expected: `||f{"a":1}|`,
		},
		{
			name: "truncated arguments", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent("So"),
				buildCallsEvent(`{"id":"a","function":{"name":"f","arguments":"{\"a\":"}},`+
					`{"id":"b","function":{"name":"g"}}`), buildFinishEvent("length")),
			expected: "|So||length",
		},
		{
			name: "malformed arguments", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildCallsEvent(`{"id":"a","function":{"name":"f","arguments":"{a"}}`),
				buildFinishEvent("tool_calls")),
			expected: `failed: upstream response contains a call to tool "f"`,
		},
		{
			name: "no blank lines", upstream: apiChat,
			upstreamBody: "data: " + buildTextEvent("a") + "\ndata: " + buildFinishEvent("content_filter"),
			expected:     "|a||content_filter",
		},
		{
			name: "non-streaming with a delta", upstream: apiChat,
			upstreamBody: `{"choices":[{"message":{"content":"a"},"delta":{"content":""}}]}`,
			expected:     "|a||stop",
		},
		{
			name: "no usage", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent("12345678"), buildFinishEvent("stop")),
			expected:     "|12345678||stop|{4 0 0 2 0}",
		},
		{
			name: "a long line", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent(strings.Repeat("a", 1<<17)+`b`+"\xff"), "[DONE]"),
			expected:     "ab\ufffd||stop",
		},
		{
			name: "split and lone surrogates", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent(`a\ud83d`), buildTextEvent(`\ude00 \ude00 \\ud83d`),
				buildTextEvent(`\ud83d`), buildTextEvent("b"), buildFinishEvent("stop")),
			expected: "|a😀 \ufffd \\ud83d\ufffdb||stop",
		},
		{
			name: "an error in the stream", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent("a"), `{"error":"No memory."}`, "[DONE]"),
			expected:     "failed: No memory.",
		},
		{
			name: "an error as a reason", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent("a"), buildFinishEvent("error"), "[DONE]"),
			expected:     "failed: upstream response ended with stop reason error",
		},
		{
			name: "invalid JSON in the stream", upstream: apiChat,
			upstreamBody: formatSSEEvents(buildTextEvent("a"), "{oops", "[DONE]"),
			expected:     "failed: upstream response is not valid JSON",
		},
		{
			name: "a call before its input", upstream: apiMessages,
			upstreamBody: formatSSEEvents(blockStartEvent, `{"type":"content_block_stop"}`,
				`{"type":"message_delta","delta":{"stop_reason":"max_tokens"}}`),
			expected: "|||length",
		},
		{
			name: "interleaved blocks", upstream: apiMessages,
			upstreamBody: formatSSEEvents(blockStartEvent, strings.Replace(blockStartEvent, "{", `{"index":1,`, 1),
				buildArgumentsEvent(0, `{\"a\":`), buildArgumentsEvent(1, `{\"b\":2}`), buildArgumentsEvent(0, "1}"),
				`{"type":"message_stop"}`),
			expected: `||f{"a":1}f{"b":2}|tool_calls`,
		},
		{
			name: "a call without a done event", upstream: apiResponses,
			upstreamBody: formatSSEEvents(itemAddedEvent,
				`{"type":"response.function_call_arguments.delta","delta":"{\"a\":1}"}`, completedEvent),
			expected: `||f{"a":1}|tool_calls`,
		},
		{
			name: "arguments only in done event", upstream: apiResponses,
			upstreamBody: formatSSEEvents(itemAddedEvent,
				`{"type":"response.function_call_arguments.done","arguments":"{\"a\":1}"}`,
				strings.Replace(itemAddedEvent, "added", "done", 1), completedEvent),
			expected: `||f{"a":1}|tool_calls`,
		},
		{
			name: "arguments as an object", upstream: apiResponses,
			upstreamBody: `{"output":[{"type":"function_call","name":"f","arguments":{"a":1}}]}`,
			expected:     `||f{"a":1}|tool_calls`,
		},
		{
			name: "only response.completed", upstream: apiResponses,
			upstreamBody: formatSSEEvents(`{"type":"response.completed","response":{"status":"completed",` +
				`"output":[{"type":"message","content":[{"text":"a"}]}]}}`),
			expected: "|a||stop",
		},
		{
			name: "an incomplete call", upstream: apiResponses,
			upstreamBody: `{"status":"incomplete","output":[{"type":"function_call","status":"incomplete",` +
				`"name":"f","arguments":""}]}`,
			expected: "|||length",
		},
		{
			name: "a blocked prompt", upstream: apiGemini,
			upstreamBody: `{"promptFeedback":{"blockReason":"SAFETY"}}`,
			expected:     "|||content_filter",
		},
		{
			name: "a JSON array", upstream: apiGemini,
			upstreamBody: `[{"candidates":[{"content":{"parts":[{"text":"a"}]}}]},` +
				`{"candidates":[{"finishReason":"MAX_TOKENS"}]}]`,
			expected: "|a||length",
		},
		{
			name: "a malformed call", upstream: apiGemini,
			upstreamBody: formatSSEEvents(`{"candidates":[{"content":{"parts":[{"text":"a"}]},` +
				`"finishReason":"MALFORMED_FUNCTION_CALL"}]}`),
			expected: "MALFORMED_FUNCTION_CALL",
		},
		{
			name: "an error without SSE framing", upstream: apiGemini,
			upstreamBody: formatSSEEvents(`{"candidates":[{"content":{"parts":[{"text":"a"}]}}]}`) +
				"{\n  \"error\": {\n \"message\": \"Busy.\"\n}\n}\n",
			expected: "failed: Busy.",
		},
	} {
		for _, client := range apis {
			if client != test.upstream {
				t.Run(test.name+" for "+client.name, func(t *testing.T) {
					testTranslation := newTestTranslation(t, client, test.upstream, true)
					actual, _ := translateTestResponse(testTranslation, strings.NewReader(test.upstreamBody))
					assertContains(t, summarizeResponse(t, client, actual), test.expected)
				})
			}
		}
	}
}

// The expected result is that of events with unique IDs, which never match a textEventTemplate.
func TestTextEventTemplateDoesNotChangeResponse(t *testing.T) {
	textValues := []string{
		`""`, `"a"`, `"\n\"<think>"`, `"\ud83d"`, `"\ude00"`, "\"\xff\"", ` "b" `, `null`, `7`, `[{"text":"c"}]`,
		`"d","reasoning":"e"`, `"f","text":"g","content":"h"`, `"\x"`, `"`, ``,
	}
	for upstream, formats := range map[*api][2]string{
		apiChat: {`{%s"choices":[{"delta":{"content":%s}}]}`, "[DONE]"},
		apiMessages: {
			`{%s"type":"content_block_delta","delta":{"type":"text_delta","text":%s}}`, `{"type":"message_stop"}`,
		},
	} {
		summarize := func(hasUniqueMembers bool, values ...string) string {
			var events []string
			for i, value := range values {
				if !hasUniqueMembers {
					i = 0
				}
				events = append(events, fmt.Sprintf(formats[0], fmt.Sprintf(`"id":%d,`, i), value))
			}
			summary := summarizeResponse(t, upstream, formatSSEEvents(append(events, formats[1])...))
			summary, _, _ = strings.Cut(summary, `{"id"`) // An error message quotes the event.
			return summary
		}
		for _, first := range textValues {
			for _, second := range textValues {
				values := []string{`"start"`, first, second, `"end"`}
				expected := summarize(true, values...)
				assertEqual(t, fmt.Sprint(upstream.name, values), summarize(false, values...), expected)
			}
		}
	}
}

func TestErrorBeforeFirstEventWritesNoOutput(t *testing.T) {
	for _, test := range []struct {
		name         string
		upstream     *api
		upstreamBody string
		status       int
	}{
		{name: "empty body", upstream: apiChat, upstreamBody: "", status: 502},
		{name: "HTML", upstream: apiChat, upstreamBody: "<html>\n<b>Sign in</b>\n", status: 502},
		{name: "unknown JSON", upstream: apiChat, upstreamBody: `{"hello":1}`, status: 502},
		{name: "no events", upstream: apiChat, upstreamBody: formatSSEEvents("[DONE]"), status: 502},
		{name: "rate limit", upstream: apiChat, upstreamBody: `{"error":{"code":429,"message":"Later."}}`, status: 429},
		{
			name: "overflow after an empty delta", upstream: apiChat,
			upstreamBody: formatSSEEvents(`{"choices":[{"delta":{"role":"assistant","content":""}}]}`,
				`{"error":{"message":"maximum context length"}}`),
			status: 400,
		},
		{
			name: "overloaded", upstream: apiMessages,
			upstreamBody: formatSSEEvents(`{"type":"message_start"}`,
				`{"type":"error","error":{"type":"overloaded_error"}}`),
			status: 503,
		},
		{
			name: "authentication", upstream: apiMessages,
			upstreamBody: formatSSEEvents(`{"type":"error","error":{"type":"authentication_error"}}`),
			status:       401,
		},
		{
			name: "failed response", upstream: apiResponses,
			upstreamBody: formatSSEEvents(`{"type":"response.created"}`,
				`{"type":"response.failed","response":{"status":"failed","error":{"code":"context_length_exceeded"}}}`),
			status: 400,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			testTranslation := newTestTranslation(t, apiGemini, test.upstream, true)
			actual, apiErr := translateTestResponse(testTranslation, strings.NewReader(test.upstreamBody))
			if apiErr == nil {
				t.Fatalf("expected an error, received %s", actual)
			}
			assertEqual(t, "status", apiErr.status, test.status)
			assertEqual(t, "output", actual, "")
		})
	}
}

// A repeatingReader returns chunk repeatedly and never returns io.EOF.
type repeatingReader struct {
	chunk  string
	offset int
}

func (r *repeatingReader) Read(buffer []byte) (int, error) {
	count := copy(buffer, r.chunk[r.offset:])
	r.offset = (r.offset + count) % len(r.chunk)
	return count, nil
}

func TestUnboundedResponsesFailAtSizeLimit(t *testing.T) {
	filler := strings.Repeat("a", 1<<16)
	for _, test := range []struct {
		name   string
		source io.Reader
	}{
		{name: "one line", source: io.MultiReader(strings.NewReader("data: "), &repeatingReader{chunk: filler})},
		{
			name: "tool call arguments",
			source: &repeatingReader{chunk: formatSSEEvents(`{"choices":[{"delta":{"tool_calls":[{"function":` +
				`{"arguments":"` + filler + `"}}]}}]}`)},
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			_, apiErr := translateTestResponse(newTestTranslation(t, apiMessages, apiChat, true), test.source)
			assertContains(t, formatTestError(apiErr), "16 MiB")
		})
	}
}

// A chunkListReader returns one element for each call to Read.
type chunkListReader []string

func (r *chunkListReader) Read(buffer []byte) (int, error) {
	if len(*r) == 0 {
		return 0, io.EOF
	}
	count := copy(buffer, (*r)[0])
	*r = (*r)[1:]
	return count, nil
}

func TestEachReadConsumesOneUpstreamChunk(t *testing.T) {
	text := formatSSEEvents(`{"choices":[{"delta":{"content":"a"}}]}`)
	source := &chunkListReader{text + text, text + text + text[:9], text[9:], text}
	r, _ := newTestTranslation(t, apiGemini, apiChat, true).beginResponse(source, "")
	buffer := make([]byte, 4096)
	var counts []int
	for range 3 {
		n, err := r.Read(buffer)
		requireNoError(t, err)
		counts = append(counts, strings.Count(string(buffer[:n]), `"a"`))
	}
	assertEqual(t, "texts in each read, and unread chunks", append(counts, len(*source)), []int{2, 2, 1, 1})
}

func TestFinalBytesAreReturnedWithEOF(t *testing.T) {
	text := formatSSEEvents(`{"choices":[{"delta":{"content":"a"}}]}`)
	for _, test := range []struct {
		name                      string
		client                    *api
		lastEvent, expectedPrefix string
	}{
		{name: "success", client: apiMessages, lastEvent: "[DONE]", expectedPrefix: "event: content_block_stop"},
		{name: "error event", client: apiMessages, lastEvent: `{"error":"Busy."}`, expectedPrefix: "event: error"},
		{
			name: "unframed error after the SSE error", client: apiGemini,
			lastEvent:      `{"error":"Busy."}`,
			expectedPrefix: `{"error":`,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			source := &chunkListReader{text, formatSSEEvents(test.lastEvent)}
			r, _ := newTestTranslation(t, test.client, apiChat, true).beginResponse(source, "")
			buffer := make([]byte, 4096)
			n, err := r.Read(buffer)
			for err == nil {
				n, err = r.Read(buffer)
			}
			assertEqual(t, "final read error", err, io.EOF)
			assertEqual(t, "final read prefix", string(buffer[:min(n, len(test.expectedPrefix))]), test.expectedPrefix)
		})
	}
}

func TestKeepAlivesDoNotChangeResponse(t *testing.T) {
	for _, test := range []struct {
		client   *api
		expected string
	}{
		{client: apiChat, expected: `"delta":{}`},
		{client: apiResponses, expected: "event: keepalive"},
		{client: apiMessages, expected: "event: ping"},
		{client: apiGemini, expected: `{"text":""}`},
	} {
		t.Run(test.client.name, func(t *testing.T) {
			upstreamBody := readAPIFixture(t, apiMessages, "stream.txt")
			testTranslation := newTestTranslation(t, test.client, apiMessages, true, getThinkingParameter(test.client))
			r, _ := testTranslation.beginResponse(iotest.OneByteReader(strings.NewReader(upstreamBody)), "")
			previousLength := len(r.output.bytes)
			r.emitEvent(eventKeepalive, nil)
			keepalive := string(r.output.bytes[previousLength:])
			assertContains(t, keepalive, test.expected)
			assertNotContains(t, keepalive, "in_progress")
			r.unread = r.output.bytes
			output, _ := io.ReadAll(r)
			assertEqual(t, "summary", summarizeResponse(t, test.client, string(output)), fixtureResponse)
		})
	}
}

func TestGeminiStreamsJSONArrayUnlessSSEIsRequested(t *testing.T) {
	upstreamBody := readAPIFixture(t, apiChat, "stream.txt")
	for name, body := range map[string]string{"complete": upstreamBody,
		"truncated": upstreamBody[:len(upstreamBody)/2]} {
		t.Run(name, func(t *testing.T) {
			testTranslation := newTestTranslation(t, apiGemini, apiChat, true)
			testTranslation.request.usesSSE = false
			actual, _ := translateTestResponse(testTranslation, strings.NewReader(body))
			assertValidJSON(t, []byte(actual))
			assertContains(t, actual, `[{"candidates"`, "I will look")
		})
	}
}

func TestStopSequencesAreEmulatedWhenUnsupported(t *testing.T) {
	for _, test := range []struct {
		name     string
		chunks   []string
		expected string
	}{
		{
			name:     "split sequence",
			chunks:   []string{"a<", "/e", "nd>b", "c"},
			expected: `"text":"a"}],"stop_reason":"stop_sequence","stop_sequence":"</end>"`,
		},
		{
			name:     "incomplete sequence",
			chunks:   []string{"a<", "b</e"},
			expected: `"text":"a<b</e"}],"stop_reason":"end_turn"`,
		},
		{name: "split surrogate pair", chunks: []string{`a\ud83d`, `\ude00`}, expected: `"text":"a😀"`},
	} {
		t.Run(test.name, func(t *testing.T) {
			var events []string
			for _, chunk := range test.chunks {
				events = append(events, `{"type":"response.output_text.delta","delta":"`+chunk+`"}`)
			}
			upstreamBody := formatSSEEvents(append(events,
				`{"type":"response.completed","response":{"status":"completed"}}`)...)
			testTranslation := newTestTranslation(t, apiMessages, apiResponses, false, `"stop_sequences":["</end>"]`)
			actual, _ := translateTestResponse(testTranslation, strings.NewReader(upstreamBody))
			assertContains(t, actual, test.expected)
		})
	}
}

func TestToolAliasesAreMappedToClientTools(t *testing.T) {
	const tools = `"tools":[{"type":"namespace","name":"ns","tools":[{"type":"custom","name":"exec"}]},` +
		`{"type":"function","name":"ns__exec"},{"type":"tool_search","execution":"client"}]`
	upstreamBody := `{"choices":[{"message":{"tool_calls":[{"function":{"name":"ns__exec",` +
		`"arguments":"{\"input\":\"a\\nb\"}"}},{"function":{"name":"ns__exec","arguments":"plain"}},` +
		`{"function":{"name":"ns__exec","arguments":"{\"command\":[1]}"}},{"function":{"name":"` +
		toolName{name: "ns__exec"}.buildAlias(true) +
		`"}},{"function":{"name":"tool_search","arguments":"{\"query\":\"q\"}"}}]}}]}`
	for _, stream := range []bool{false, true} {
		t.Run(fmt.Sprint("stream=", stream), func(t *testing.T) {
			testTranslation := newTestTranslation(t, apiResponses, apiChat, stream, tools)
			actual, _ := translateTestResponse(testTranslation, strings.NewReader(upstreamBody))
			assertContains(t, actual, `"name":"exec","namespace":"ns","input":"a\nb"`, `"input":"plain"`,
				`"input":"{\"command\":[1]}"`, `"name":"ns__exec","arguments":"{}"`,
				`"execution":"client","arguments":{"query":"q"}`)
		})
	}
}

func TestResponsesAPIReplacesLoneSurrogatesAndMarksTruncationIncomplete(t *testing.T) {
	for _, stream := range []bool{false, true} {
		t.Run(fmt.Sprint("stream=", stream), func(t *testing.T) {
			testTranslation := newTestTranslation(t, apiResponses, apiChat, stream)
			actual, _ := translateTestResponse(testTranslation,
				strings.NewReader(`{"choices":[{"message":{"content":"a\ude00"},"finish_reason":"length"}]}`))
			assertContains(t, actual, `"type":"message","status":"incomplete"`, `"a\ufffd"`)
			assertNotContains(t, actual, "completed", "ude00")
		})
	}
}
