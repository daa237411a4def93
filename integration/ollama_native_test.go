//go:build linux

package integration

// This file tests the requests that a client sends to Ollama's native /api paths.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
)

// launchNativeOllama returns a run whose provider has Ollama's root URL, under which the native paths are reachable.
func launchNativeOllama(s *testEnvironment) (*fakeOllama, *session) {
	o := s.startOllama(nil)
	s.runPks("providers", "add", "ollama", "--force", "--base-url", o.URL).assertSuccess()
	return o, s.launchGateway()
}

// serveOllamaPrompt counts one token for each byte of the input, and truncates the input unless truncate is false.
func serveOllamaPrompt(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Input, Prompt string
		Truncate      *bool
		Options       struct {
			ContextLength int `json:"num_ctx"`
		}
	}
	json.NewDecoder(r.Body).Decode(&request)
	tokenCount, contextLength := len(request.Input+request.Prompt), cmp.Or(request.Options.ContextLength, 4096)
	if tokenCount > contextLength && request.Truncate != nil && !*request.Truncate {
		newJSONHandler(400, `{"error":"the input length exceeds the context length"}`)(w, r)
		return
	}
	fmt.Fprintf(w, `{"path":%q,"prompt_eval_count":%d,"done":true}`, r.URL.Path, min(tokenCount, contextLength))
}

func TestOllamaNativePathsReceiveCompleteInputOrFail(t *testing.T) {
	for path, members := range map[string]string{
		"/api/chat":       `"messages":[{"role":"user","content":"TEXT"}],"options":{"seed":1}`,
		"/api/generate":   `"prompt":"TEXT","options":null`,
		"/api/embed":      `"input":"TEXT","options":{}`,
		"/api/embeddings": `"prompt":"TEXT"`,
	} {
		t.Run(path, func(t *testing.T) {
			o, run := launchNativeOllama(newTestEnvironment(t))
			if path != "/api/chat" {
				o.handlePath(path, serveOllamaPrompt)
			}
			buildBody := func(tokenCount int) string {
				return `{"model":"m",` + strings.Replace(members, "TEXT", strings.Repeat("x", tokenCount), 1) + "}"
			}
			assertResponse(t, run.post(path, buildBody(13_000)), 200, `"prompt_eval_count":13000,`)
			assertResponse(t, run.post(path, buildBody(70_000)), 400, `{"error":"the input length exceeds`)
		})
	}
}

func TestOllamaNativeRequestRetainsSpecifiedSettings(t *testing.T) {
	o, run := launchNativeOllama(newTestEnvironment(t))
	const messages = `{"model":"m","messages":[{"role":"user","content":"Hi"}]`
	for _, test := range []struct{ name, body, addedMembers string }{
		{name: "truncation", body: messages + `,"truncate":true`},
		{name: "unload", body: `{"model":"m","messages":[],"keep_alive":0`},
		{name: "unknown model", body: `{"model":"other","messages":[{"content":"Hi"}]`},
		{
			name: "context length", body: messages + `,"shift":true,"options":{"num_ctx":512}`,
			addedMembers: `,"truncate":false`,
		},
	} {
		run.runSubtest(test.name, func(t *testing.T, run *session) {
			assertResponse(t, run.post("/api/chat", test.body+"}"), 200)
			assertEqual(t, "upstream body", o.lastChatBody(), test.body+test.addedMembers+"}")
			assertEqual(t, "model loads by pks", len(o.getRequests("/api/generate")), 0)
		})
	}
}
