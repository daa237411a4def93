//go:build linux

package integration

// This file tests requests and responses whose content does not match their path or Content-Type.

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestCompactionRejectsNonObjectBody(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.registerFakeProvider("corp", []string{"m"}, "--api", "responses")
	run := s.launchGateway("--model", "corp/m")
	for _, body := range []string{"[]", `"text"`, `{"input":`, `{"a":1} {"b":2}`, "[{}]"} {
		run.runSubtest(body, func(t *testing.T, run *session) {
			assertResponse(t, run.post("/pks/v1/responses/compact", body), 400, "one JSON object")
		})
	}
	assertResponse(t, run.post("/pks/v1/responses/compact", "{ }"), 200)
	assertEqual(t, "requests", upstream.getPostRequests(), []string{`/v1/responses/compact { "model":"m"}`})
}

func TestCompactionStripsEmbeddedReasoningState(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.registerFakeProvider("corp", []string{"m"}, "--api", "responses")
	const body = `{"model":"m",` +
		`"input":[{"type":"reasoning","encrypted_content":"pks1WrapAAAA"},{"role":"user","content":"Hi"}]}`
	for _, options := range [][]string{nil, {"--model", "corp/m"}} {
		s.runSubtest(fmt.Sprint("options ", options), func(t *testing.T, s *testEnvironment) {
			assertResponse(t, s.launchGateway(options...).post("/pks/v1/responses/compact", body), 200)
			assertEqual(t, "body", upstream.lastRequest().body,
				`{"model":"m","input":[{"role":"user","content":"Hi"}]}`)
		})
	}
}

var contentTypes = []string{"text/event-stream", "application/json", "text/plain", "application/octet-stream"}

// newContentTypeHandler returns a handler that responds with body and uses the request's query string as the
// Content-Type.
func newContentTypeHandler(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", r.URL.RawQuery)
		io.WriteString(w, body)
	}
}

func TestResponseIsMeteredRegardlessOfContentType(t *testing.T) {
	const usage = `"usage":{"prompt_tokens":7,"completion_tokens":5000}`
	const event = `data: {"choices":[{"delta":{"content":"Hi"},"finish_reason":"stop"}]}` + "\n\n"
	const nonStreamingBody = `{"choices":[{"message":{"content":"Hi"},"finish_reason":"stop"}],` + usage + "}"
	s := newTestEnvironment(t)
	upstream := s.addFakeProvider("corp", []string{"m"})
	run := s.launchGateway("--log", "log")
	for _, contentType := range contentTypes {
		run.runSubtest(contentType, func(t *testing.T, run *session) {
			upstream.handlePath("/v1/chat/completions", newContentTypeHandler(nonStreamingBody))
			assertEqual(t, "body", run.post(chatRoute+"?"+contentType, `{"model":"m"}`).body, nonStreamingBody)
			upstream.handlePath("/v1/chat/completions",
				newContentTypeHandler(event+`data: {"choices":[],`+usage+"}\n\ndata: [DONE]\n\n"))
			assertEqual(t, "stream", run.post(chatRoute+"?"+contentType, `{"model":"m","stream":true}`).body,
				event+"data: [DONE]\n\n")
		})
	}
	run.stop()
	assertEqual(t, "log lines with token counts", strings.Count(strings.Join(s.readLogSummaries(), "\n"), " m 7/5000"),
		2*len(contentTypes))
}

func TestStreamIsNotBufferedForFallbackRegardlessOfContentType(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("first", []string{"a"}).
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			newContentTypeHandler(`data: {"choices":[{"delta":{"content":"Hi"}}]}`+"\n\n")(w, r)
			w.(http.Flusher).Flush()
			blockUntilDisconnect(w, r)
		})
	s.addFakeProvider("second", []string{"b"})
	run := s.launchGateway("--model", "a,b")
	for _, contentType := range contentTypes {
		for _, isStreamRequested := range []bool{true, false} {
			run.runSubtest(fmt.Sprint(contentType, " stream=", isStreamRequested), func(t *testing.T, run *session) {
				response, err := testTransport.RoundTrip(run.newRequest("POST", chatRoute+"?"+contentType,
					strings.NewReader(fmt.Sprintf(`{"stream":%v}`, isStreamRequested))))
				requireNoError(t, err)
				line, _ := bufio.NewReader(response.Body).ReadString('\n')
				response.Body.Close()
				assertContains(t, line, `"Hi"`)
			})
		}
	}
}

func TestInternalRoutesAllowOnlyGET(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"m"})
	run := s.launchGateway()
	for _, path := range []string{
		"/pks/catalog/corp",
		"/pks/providers",
		"/pks/v1/models",
		"/pks/anthropic/v1/models",
		"/pks/gemini/v1beta/models",
	} {
		run.runSubtest(path[1:], func(t *testing.T, run *session) {
			actual := sendRequest(t, run.newRequest("DELETE", path, nil))
			assertEqual(t, "status and Allow", fmt.Sprint(actual.status, " ", actual.header.Get("Allow")), "405 GET")
		})
	}
}
