//go:build linux

package integration

// This file tests the identification of local servers, and the adaptation of requests to what they support.

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestOllamaIsIdentifiedByItsListing(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	o.handlePath("/v1/models", newJSONHandler(200, `{"data":[{"id":"m:latest","owned_by":"library"}]}`))
	s.runPks("providers", "remove", "ollama").assertSuccess()
	s.setCompatibleProvider(o.URL)
	for _, path := range []string{chatRoute, "/chat/completions"} {
		s.runSubtest(path[1:], func(t *testing.T, s *testEnvironment) {
			assertResponse(t, s.launchGateway().post(path, buildPromptBody(9000)), 200, formatPromptTokens(9000))
		})
	}
}

func TestTwoRunsShareOneOllamaContextWindow(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	shortRun, longRun := s.launchGateway("--model", "ollama/m"), s.launchGateway("--model", "ollama/m")
	for range 3 {
		assertResponse(t, shortRun.post(chatRoute, buildPromptBody(10)), 200)
		assertResponse(t, longRun.post(chatRoute, buildPromptBody(20000)), 200, formatPromptTokens(20000))
	}
	o.assertLoadHistory(t, 4096, 8192, 16384, 32768)
}

func TestOllamaServingContextAndCachedTokensAreUsed(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	o.handlePath("/api/show", newJSONHandler(200,
		`{"capabilities":["tools"],"serving_context_length":131072,"model_info":{"a.context_length":262144}}`))
	o.handlePath("/api/chat", newJSONHandler(200,
		`{"message":{"content":"Hi."},"done":true,"prompt_eval_count":9,"prompt_eval_cached_count":7}`))
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.get("/pks/v1/models/m"), 200, `"context":131072`, `"tools":true`)
	assertResponse(t, run.post(chatRoute, buildPromptBody(9)), 200, formatPromptTokens(9), `"cached_tokens":7`)
	assertEqual(t, "model load requests", len(o.getRequests("/api/generate")), 0)
}

func TestOllamaEmbeddingsAndCompletionsAreNotTruncated(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	newHandler := func(response string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			request := decodeJSON[struct {
				Input, Prompt string
				Truncate      *bool
				Options       struct {
					ContextLength int `json:"num_ctx"`
				}
			}](t, string(body))
			tokenCount, limit := len(request.Input+request.Prompt), max(request.Options.ContextLength, 4096)
			if tokenCount > limit && request.Truncate != nil && !*request.Truncate {
				newJSONHandler(400, `{"error":"the input length exceeds the context length"}`)(w, r)
				return
			}
			fmt.Fprintf(w, response, min(tokenCount, limit))
		}
	}
	o.handlePath("/api/embed", newHandler(`{"embeddings":[[0.5,1]],"prompt_eval_count":%d}`))
	o.handlePath("/api/generate", newHandler(`{"response":"Hi.","done":true,"prompt_eval_count":%d,"eval_count":2}`))
	run, text := s.launchGateway("--max-tokens", "200000"), strings.Repeat("x", 9000)
	for _, test := range []struct{ name, path, fields, expected string }{
		{name: "floats", path: "/embeddings", fields: `"input":"TEXT"`, expected: `"embedding":[0.5,1]`},
		{name: "base64", path: "/embeddings", fields: `"input":"TEXT","encoding_format":"base64"`,
			expected: `"embedding":"AAAAPwAAgD8="`},
		{name: "completion", path: "/completions", fields: `"prompt":"TEXT","max_tokens":5`,
			expected: `"text":"Hi.","finish_reason":"stop"`},
		{name: "stream", path: "/completions", fields: `"prompt":"TEXT","stream":true`, expected: "}\n\ndata: [DONE]"},
	} {
		run.runSubtest(test.name, func(t *testing.T, run *session) {
			for _, prefix := range []string{"/pks/v1", "/pks/providers/ollama"} {
				body := `{"model":"m",` + strings.Replace(test.fields, "TEXT", text, 1) + "}"
				assertResponse(t, run.post(prefix+test.path, body), 200, test.expected, formatPromptTokens(9000))
			}
		})
	}
	assertContains(t, o.lastRequest().body, `"num_predict":`, `"shift":false`)
	oversizedBody := `{"model":"m","input":"` + strings.Repeat(text, 8) + `"}`
	assertResponse(t, run.post("/pks/v1/embeddings", oversizedBody), 400, "context_length_exceeded")
}

func TestUnsupportedSchemaIsRepairedOnEveryRoute(t *testing.T) {
	const schema = `{"type":"object","properties":{"url":{"type":"string","pattern":"^https://"}}}`
	const chatBody = `{"model":"m","messages":[{"role":"user","content":"Hi"}],` +
		`"tools":[{"type":"function","function":{"name":"f","parameters":` + schema + `}}]}`
	const messagesBody = `{"model":"m","messages":[{"role":"user","content":"Hi"}],` +
		`"tools":[{"name":"f","input_schema":` + schema + `}]}`
	for _, test := range []struct {
		owner, path, body    string
		expectedRequestCount int
	}{
		{owner: "llamacpp", path: chatRoute, body: chatBody, expectedRequestCount: 2},
		{owner: "llamacpp", path: "/chat/completions", body: chatBody, expectedRequestCount: 2},
		{owner: "llamacpp", path: messagesRoute, body: messagesBody, expectedRequestCount: 2},
		{owner: "unknown", path: chatRoute, body: chatBody, expectedRequestCount: 3},
		{owner: "unknown", path: messagesRoute, body: messagesBody, expectedRequestCount: 3},
	} {
		t.Run(test.owner+test.path, func(t *testing.T) {
			s := newTestEnvironment(t)
			server := s.startCompatibleProvider("m")
			server.handlePath("/v1/models", newJSONHandler(200, `{"data":[{"id":"m","owned_by":"`+test.owner+`"}]}`))
			server.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), `"pattern"`) {
					newJSONHandler(400, `{"error":{"message":"JSON schema conversion failed"}}`)(w, r)
				} else {
					newJSONHandler(200, chatResponseBody)(w, r)
				}
			})
			run := s.launchGateway()
			for range 2 {
				assertResponse(t, run.post(test.path, test.body), 200)
			}
			assertContains(t, server.lastRequest().body, `(pattern: \"^https://\")`)
			assertEqual(t, "requests", len(server.getRequests("/v1/chat/completions")), test.expectedRequestCount)
		})
	}
}

func TestPDFInToolResultIsReplacedByPlaceholder(t *testing.T) {
	const document = `{"type":"document","source":{"type":"base64","media_type":"application/pdf","data":"AAAA"}}`
	const body = `{"messages":[{"role":"user","content":"Read."},
		{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"read","input":{}}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"a",
		"content":[` + document + `]},` + document + `]}]}`
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.post(messagesRoute, body), 200)
	assertEqual(t, "placeholder count", strings.Count(o.lastChatBody(), "A PDF was here"), 2)
	assertResponse(t, run.post(messagesRoute, `{"messages":[{"role":"user","content":[`+document+`]}]}`), 400, "PDF")

	server := s.startCompatibleProvider("m")
	server.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "file_data") {
			newJSONHandler(400, `{"error":{"message":"unsupported content[].type"}}`)(w, r)
		} else {
			newJSONHandler(200, chatResponseBody)(w, r)
		}
	})
	assertResponse(t, s.launchGateway("--model", "openai-compatible/m").post(messagesRoute, body), 200)
	assertContains(t, server.lastRequest().body, "A PDF was here")
}
