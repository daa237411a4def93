package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests the inspection and editing of untranslated requests and responses.

func FuzzInspectRequest(f *testing.F) {
	for _, seed := range []string{
		`{"model":"m"}`,
		` { "a" : [ 1 , -0.5E-3 , true , null , { } , [ ] ] , "mod\u0065l" : "x\/\ud83d" } `,
		"\ufeff{}",
		`{"model":"a","model":"b"}`,
		`{"model":"a","model":{"model":"b"}}`,
		`{"a":"\\","model":"m","b":"\"model\":\"x\""}`,
		`{"model":"m"`,
		`{"model":"m`,
		`{"a":01}`,
		`{"a":1.}`,
		`{"a":[}]`,
		`{"a":[1,]}`,
		`{"a"}`,
		`{,}`,
		`{} x`,
		"{}\x00",
		`[]`,
		`{"a":tru}`,
		"{\"model\":\"\xff\"}",
		`{"a":` + strings.Repeat(`[{"b":`, 100) + `0` + strings.Repeat(`}]`, 100) + `,"model":"deep"}`,
	} {
		f.Add([]byte(seed))
	}
	stringPattern := regexp.MustCompile(`(?s)"(?:[^"\\]|\\.)*"`)
	f.Fuzz(func(t *testing.T, body []byte) {
		if len(body) > 4000 {
			t.Skip("above 4000 bytes, inspectRequest and encoding/json have different limits")
		}
		inspected, isObject := inspectRequest(body)
		modelSpan := inspected.modelSpan
		text := bytes.TrimPrefix(body, []byte(byteOrderMark))
		var fields map[string]json.RawMessage
		// The scanner does not validate string contents, so they are removed before the comparison.
		isValidObject := json.Unmarshal(stringPattern.ReplaceAll(text, []byte(`""`)), &fields) == nil && fields != nil
		assertEqual(t, "is an object", isObject, isValidObject)
		fields = nil
		if isObject && json.Unmarshal(text, &fields) == nil {
			var expected string
			json.Unmarshal(fields["model"], &expected)
			assertEqual(t, "model", modelSpan.decodeString(body), expected)
			if expected != "" {
				assertEqual(t, "span", body[modelSpan.start:modelSpan.end], []byte(fields["model"]))
			}
		}
	})
}

func TestInspectRequestHasNoDepthLimit(t *testing.T) {
	body := []byte(`{"a":` + strings.Repeat("[", 1e6) + strings.Repeat("]", 1e6) + `,"model":"m"}`)
	fields, _ := inspectRequest(body)
	assertEqual(t, "model", fields.modelSpan.decodeString(body), "m")
}

func BenchmarkFindModelIn1MB(b *testing.B) {
	message := `{"role":"user","content":"` +
		strings.Repeat(`A line of a long conversation, which now and then has a \"quote\" in it.\n`, 27) + `"},`
	body := []byte(`{"messages":[` + strings.Repeat(message, 1e6/len(message)) + `{}],"model":"m"}`)
	for b.Loop() {
		if fields, _ := inspectRequest(body); fields.modelSpan.decodeString(body) != "m" {
			b.Fatal("model field not found")
		}
	}
}

func TestResponseIDIsKnownOnlyWhenComplete(t *testing.T) {
	for _, test := range []struct {
		name, prefix, expected string
	}{
		{name: "non-streaming response", prefix: `{"a":{"id":"inner"},"n":12, "id" : "r\/1"`, expected: "r/1"},
		{name: "stream event", prefix: "event: x\ndata: " + `{"type":"x","response":{"id":"r"`, expected: "r"},
		{name: "no ID", prefix: `{"a":["id"]}`},
	} {
		t.Run(test.name, func(t *testing.T) {
			for length := range len(test.prefix) {
				_, isKnown := parseResponseID([]byte(test.prefix[:length]))
				assertEqual(t, test.prefix[:length], isKnown, false)
			}
			id, isKnown := parseResponseID([]byte(test.prefix))
			assertEqual(t, "ID", id, test.expected)
			assertEqual(t, "is known", isKnown, true)
		})
	}
}

func TestCallsAreClassifiedByMethodAndPath(t *testing.T) {
	for _, test := range []struct {
		expected callKind
		calls    []string
	}{
		{
			expected: generatingCall,
			calls: []string{"POST /chat/completions", "POST /v1/Messages/", "POST /openai/v1/responses",
				"POST /v1beta/models/g:streamGenerateContent"},
		},
		{expected: inputOnlyCall, calls: []string{"POST /embeddings", "POST /v1beta/models/e:batchEmbedContents"}},
		{
			expected: freeCall,
			calls: []string{"GET /batches", "HEAD /", "POST /v1/messages/count_tokens",
				"POST /responses/input_tokens", "POST /v1beta/models/g:countTokens"},
		},
		{
			expected: uncountableCall,
			calls: []string{"POST /v1/messages/batches", "POST /audio/speech", "POST /images/generations",
				"POST /v1beta/models/g:batchGenerateContent", "PUT /responses", "POST /batches;/responses", "POST /"},
		},
	} {
		for _, call := range test.calls {
			t.Run(call, func(t *testing.T) {
				method, path, _ := strings.Cut(call, " ")
				assertEqual(t, "kind", findEndpoint(path).classifyRequest(method, path), test.expected)
			})
		}
	}
}

func TestInputEstimateUsesFixedCountPerAttachment(t *testing.T) {
	longText := strings.Repeat("word", 100_000)
	for _, test := range []struct {
		name, body string
		expected   int64
	}{
		{name: "text", body: `{"content":"` + longText + `"}`, expected: 100_004},
		{name: "data URL", body: `{"url":"data:image/png;base64,` + longText + `"}`, expected: tokensPerFile + 8},
		{
			name:     "data with a media type",
			body:     `{"source":{"data": "` + longText + `","media_type":"image/heic"}}`,
			expected: tokensPerFile + 13,
		},
		{
			name:     "data with a signature",
			body:     `{"source":{"data": "/9j/` + longText + `"}}`,
			expected: tokensPerFile + 6,
		},
		{
			name:     "data URL in a data field",
			body:     `{"data":"data:audio/mpeg;base64,` + longText + `"}`,
			expected: tokensPerFile + 9,
		},
		{
			name:     "data that the model reads as text",
			body:     `{"data":"data:text/csv;base64,` + longText + `"}`,
			expected: 100_008,
		},
		{name: "small image", body: `{"url":"data:image/png;base64,AAAA"}`, expected: 9},
	} {
		t.Run(test.name, func(t *testing.T) {
			assertEqual(t, "tokens", estimateInputTokens([]byte(test.body)), test.expected)
		})
	}
}

func TestBase64SearchMatchesAnyOffsetAndExcludesProse(t *testing.T) {
	const minLength = 64
	for offset := range 2 * minLength {
		body := strings.Repeat(" ", offset) + `"` + strings.Repeat("A", minLength) + `"`
		assertEqual(t, fmt.Sprint("base64 at offset ", offset), mayContainBase64([]byte(body), minLength), true)
	}
	assertEqual(t, "prose", mayContainBase64([]byte(strings.Repeat("some text ", 100)), minLength), false)
}

func rewriteWithStreamUsage(body []byte) string {
	fields, _ := inspectRequest(body)
	return string(bytes.Join(enableStreamUsage([][]byte{body}, fields), nil))
}

func TestEnableStreamUsageSetsIncludeUsage(t *testing.T) {
	for _, test := range []struct {
		name, body string
		expected   string // expected is empty if body is not rewritten.
	}{
		{
			name:     "no options",
			body:     `{"n":1e400, "stream" : true }` + "\n",
			expected: `{"n":1e400, "stream" : true ,"stream_options":{"include_usage":true}}` + "\n",
		},
		{
			name:     "null options",
			body:     `{"stream_options":null,"str\u0065am":true}`,
			expected: `{"stream_options":{"include_usage":true},"str\u0065am":true}`,
		},
		{
			name:     "usage disabled",
			body:     `{"stream":true,"stream_options":{"include_usage":false,"x":[]}}`,
			expected: `{"stream":true,"stream_options":{"include_usage":true,"x":[]}}`,
		},
		{name: "usage already enabled", body: `{"stream":true,"stream_options":{"include_usage": true}}`},
		{name: "invalid options", body: `{"stream":true,"stream_options":7}`},
		{name: "nested stream field", body: `{"tools":[{"stream":true}],"a":"\"stream\":true"}`},
		{name: "no stream", body: `{"stream":false}`},
	} {
		t.Run(test.name, func(t *testing.T) {
			assertEqual(t, "body", rewriteWithStreamUsage([]byte(test.body)), test.expected)
		})
	}
}

func FuzzEnableStreamUsage(f *testing.F) {
	f.Add([]byte(`{"stream":true,"a":[{"b":"}\""}],"stream_options":{"x":1}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		if rewritten := rewriteWithStreamUsage(body); rewritten != "" && json.Valid(body) {
			fields, _ := inspectRequest([]byte(rewritten))
			assertEqual(t, rewritten, json.Valid([]byte(rewritten)) && fields.includesUsage, true)
		}
	})
}

func TestFilterRemovesOnlyUsageChunk(t *testing.T) {
	const usage = `"usage":{"prompt_tokens":5}`
	precedingEvents := formatChatEvent("a token") + ": ping\n\n" + formatChatEvent(strings.Repeat("x",
		2*maxUsageChunkBytes)) + `data: {"choices":[],"usage":null,"filter_tokens":1}` + "\n\n"
	for _, test := range []struct {
		name, chunk string
		isRemoved   bool
	}{
		{name: "empty choices", chunk: `data: {"choices":[],` + usage + "}\n\n", isRemoved: true},
		{name: "CRLF and no choices", chunk: `data:{` + usage + "}\r\n\r\n", isRemoved: true},
		{
			name:      "null content",
			chunk:     `data: {"choices":[{"delta":{"content":null}}],` + usage + "}\n\n",
			isRemoved: true,
		},
		{
			name:      "finish reason",
			chunk:     `data: {"choices":[{"delta":{},"finish_reason":"stop"}],` + usage + "}\n\n",
			isRemoved: false,
		},
		{name: "text", chunk: `data: {"choices":[{"delta":{"content":"!"}}],` + usage + "}\n\n", isRemoved: false},
		{
			name:      "error",
			chunk:     `data: {"choices":[],"error":{"message":"out of credit"},` + usage + "}\n\n",
			isRemoved: false,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			stream, expected := precedingEvents+test.chunk+"data: [DONE]", precedingEvents+"data: [DONE]"
			if !test.isRemoved {
				expected = stream
			}
			for _, chunkSize := range []int{3, 61, 4096, 1 << 20} {
				var readers []io.Reader
				for segment := range slices.Chunk([]byte(stream), chunkSize) {
					readers = append(readers, bytes.NewReader(segment))
				}
				actual, err := io.ReadAll(&usageChunkFilter{source: io.MultiReader(readers...)})
				requireNoError(t, err)
				assertEqual(t, fmt.Sprint("chunks of size ", chunkSize), string(actual), expected)
			}
		})
	}
}

func TestFilterForwardsEventImmediatelyAndPropagatesReadError(t *testing.T) {
	event, buffer := formatChatEvent("a token"), make([]byte, 4096)
	source := io.MultiReader(strings.NewReader(event+"data: {"), iotest.ErrReader(io.ErrUnexpectedEOF))
	filter := usageChunkFilter{source: source}
	n, err := filter.Read(buffer)
	requireNoError(t, err)
	assertEqual(t, "first read", string(buffer[:n]), event)
	rest, err := io.ReadAll(&filter)
	assertEqual(t, "rest", string(rest), "data: {")
	assertEqual(t, "error", err, io.ErrUnexpectedEOF)
}

func BenchmarkLargeRequest(b *testing.B) {
	turn := `{"role":"user","content":"` + strings.Repeat(`if (a) { print(\"data\"); }\n`, 70) + `"},`
	body := []byte(`{"messages":[` + strings.Repeat(turn, 500) + `{}],"stream":true}`)
	for name, read := range map[string]func(){
		"estimate": func() { estimateInputTokens(body) },
		"inspect":  func() { inspectRequest(body) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(body)))
			for b.Loop() {
				read()
			}
		})
	}
}
