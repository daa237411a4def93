//go:build linux

package integration

// This file tests translation between APIs.

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
)

const (
	messagesRoute = "/pks/anthropic/v1/messages"

	messagesRequestBody = `{"model":"m","max_tokens":99,"temperature":0.5,` +
		`"messages":[{"role":"user","content":"Hello"}]}`
	chatRequestBody  = `{"model":"m","messages":[{"role":"user","content":"Hello"}]}`
	chatResponseBody = `{"id":"c","choices":[{"message":{"role":"assistant","content":"Hi."},` +
		`"finish_reason":"stop"}],"usage":{"prompt_tokens":3,"completion_tokens":2}}`
	responsesResponseBody = `{"id":"r","object":"response","status":"completed",` +
		`"output":[{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Hi."}]}]}`
)

func TestEchoProviderSupportsEveryAPI(t *testing.T) {
	s := newTestEnvironment(t)
	run := s.launchGateway("--echo", "--model", "echo", "--usage")
	const geminiBody = `{"contents":[{"role":"user","parts":[{"text":"Hello"}]}]}`
	for _, c := range []struct{ path, body, expected string }{
		{path: chatRoute, body: chatRequestBody, expected: `"content":"Hello"`},
		{
			path: "/pks/v1/responses", body: `{"model":"any","input":"Hello","stream":true}`,
			expected: "event: response.completed",
		},
		{path: messagesRoute, body: messagesRequestBody, expected: `"stop_reason":"end_turn"`},
		{path: "/pks/gemini/v1beta/models/any:generateContent", body: geminiBody, expected: `"finishReason":"STOP"`},
		{path: "/pks/gemini/v1beta/models/any:streamGenerateContent?alt=sse", body: geminiBody, expected: "data: {"},
	} {
		run.runSubtest(c.path[1:], func(t *testing.T, run *session) {
			assertResponse(t, run.post(c.path, c.body), 200, "Hello", c.expected)
		})
	}
	assertEqual(t, "usage", strings.Fields(strings.Split(run.stop().assertSuccess().stderr, compatibleKind)[1])[:3],
		[]string{"echo", "5", "5"})
}

func TestTranslatedRequestOmitsClientAPIHeadersAndQuery(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			io.WriteString(w, compressGzip(chatResponseBody))
		})
	run := s.launchGateway("--route")
	request := run.newRequest("POST", messagesRoute+"?beta=true", strings.NewReader(messagesRequestBody))
	request.Header.Set("Anthropic-Beta", "x")
	request.Header.Set("Accept-Encoding", "br")
	assertResponse(t, sendRequest(t, request), 200, `"text":"Hi."`)
	recorded := upstream.lastRequest()
	assertEqual(t, "target and headers", recorded.RequestURI+recorded.Header.Get("Anthropic-Beta")+
		recorded.Header.Get("Accept-Encoding"), "/v1/chat/completions")

	upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Retry-After", "7")
		newJSONHandler(429, `{"error":{"message":"Slow down, `+compatibleKey+`."}}`)(w, r)
	})
	rateLimited := run.post(messagesRoute, messagesRequestBody)
	assertResponse(t, rateLimited, 429, `"rate_limit_error"`, "Slow down, [hidden].")
	assertEqual(t, "Retry-After", rateLimited.header.Get("Retry-After"), "7")
	run.token = "wrong"
	assertResponse(t, run.post(messagesRoute, messagesRequestBody), 401, `"authentication_error"`)
}

func TestAlternateAPIIsCachedOnlyAfterSuccess(t *testing.T) {
	s := newTestEnvironment(t)
	notFoundHandler := newJSONHandler(404, `{"error":{"message":"Unknown request URL"}}`)
	upstream := s.startCompatibleProvider("m", "n").handlePath("/v1/chat/completions", notFoundHandler).
		handlePath("/v1/responses", newJSONHandler(500, "other"))
	run := s.launchGateway("--route")
	assertResponse(t, run.post(chatRoute, chatRequestBody), 404, "Unknown request URL")

	upstream.handlePath("/v1/responses", newJSONHandler(200, responsesResponseBody))
	for _, c := range []struct{ path, body string }{
		{path: chatRoute, body: chatRequestBody},
		{path: messagesRoute, body: messagesRequestBody},
		{path: chatRoute, body: strings.Replace(chatRequestBody, `"m"`, `"n"`, 1)},
	} {
		assertResponse(t, run.post(c.path, c.body), 200, "Hi.")
	}
	assertEqual(t, "attempts per API", []int{
		len(upstream.getRequests("/v1/chat/completions")), len(upstream.getRequests("/v1/responses")),
	}, []int{2, 4})
}

func TestTranslatedParameterIsDroppedAfterRejection(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "temperature") {
				newJSONHandler(400,
					`{"error":{"message":"Unsupported parameter: 'temperature'","param":"temperature",`+
						`"code":"unsupported_parameter"}}`)(w, r)
			} else {
				newJSONHandler(200, chatResponseBody)(w, r)
			}
		})
	run := s.launchGateway("--route")
	for range 2 {
		assertResponse(t, run.post(messagesRoute, messagesRequestBody), 200, "Hi.")
	}
	assertEqual(t, "attempts", len(upstream.getPostRequests()), 3)
	assertResponse(t, run.post(chatRoute, `{"model":"m","temperature":0.5}`), 400, "Unsupported")
	assertEqual(t, "attempts with a client-supplied parameter", len(upstream.getPostRequests()), 4)
}

func TestRejectedRequestDoesNotAlterLaterRequests(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startGeminiProvider("m")
	upstream.handlePath("/v1beta/models/m:generateContent", func(w http.ResponseWriter, r *http.Request) {
		switch body, _ := io.ReadAll(r.Body); {
		case strings.Contains(string(body), "Oslo"):
			newJSONHandler(400, `{"error":{"message":"The temperature in Oslo cannot be told."}}`)(w, r)
		case strings.Contains(string(body), "Sign with "):
			signature := regexp.MustCompile(`Sign with (\w+)`).FindSubmatch(body)[1]
			newJSONHandler(200,
				fmt.Sprintf(
					`{"candidates":[{"content":{"parts":[{"functionCall":{"name":"f","args":{}},`+
						`"thoughtSignature":%q}]},"finishReason":"STOP"}]}`, signature))(w, r)
		case strings.Contains(string(body), "STALE"):
			newJSONHandler(400, `{"error":{"message":"Corrupted thought signature."}}`)(w, r)
		default:
			newJSONHandler(200, `{"candidates":[{"content":{"parts":[{"text":"Hi."}]}}]}`)(w, r)
		}
	})
	run := s.launchGateway("--route")
	buildToolLoopBody := func(signature string) string {
		toolCallResponse := run.post(messagesRoute,
			strings.Replace(messagesRequestBody, "Hello", "Sign with "+signature, 1))
		assertResponse(t, toolCallResponse, 200, `"tool_use"`)
		// The content contains the embedded signature.
		content := decodeJSON[struct{ Content json.RawMessage }](t, toolCallResponse.body).Content
		return `{"model":"m","temperature":0.5,"messages":[{"role":"assistant","content":` + string(content) + `}]}`
	}
	staleBody, freshBody := buildToolLoopBody("STALE"), buildToolLoopBody("FRESH")
	assertResponse(t, run.post(messagesRoute, strings.Replace(messagesRequestBody, "Hello", "Oslo", 1)), 400, "Oslo")
	assertResponse(t, run.post(messagesRoute, staleBody), 200, "Hi.")
	assertContains(t, strings.Join(upstream.getPostRequests(), "\n"), `"thoughtSignature":"STALE"`)
	assertResponse(t, run.post(messagesRoute, freshBody), 200, "Hi.")
	assertContains(t, string(upstream.lastRequest().body), "FRESH", "temperature")
}

func TestTokensAreCountedByTheProviderOrEstimated(t *testing.T) {
	s := newTestEnvironment(t)
	local, gemini := s.startCompatibleProvider("m"), s.startGeminiProvider("counts", "cannot")
	gemini.handlePath("/v1beta/models/counts:countTokens", newJSONHandler(200, `{"totalTokens":4242}`)).
		handlePath("/v1beta/models/cannot:countTokens", newJSONHandler(404, "{}"))
	run := s.launchGateway("--route")
	countTokens := func(model string) int {
		actual := run.post(messagesRoute+"/count_tokens",
			`{"model":"`+model+`","messages":[{"role":"user","content":"`+strings.Repeat("four", 1000)+`"}]}`)
		assertResponse(t, actual, 200)
		return decodeJSON[map[string]int](t, actual.body)["input_tokens"]
	}
	assertEqual(t, "token counts divided by 100",
		[]int{countTokens("counts") / 100, countTokens("cannot") / 100, countTokens("m") / 100}, []int{42, 10, 10})
	assertEqual(t, "requests to the chat provider", local.getPostRequests(), nil)
}

func TestProviderErrorsAreReclassifiedInTranslation(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m")
	run := s.launchGateway("--route")
	translateError := func(status int, body string) httpResponse {
		upstream.handlePath("/v1/chat/completions", newJSONHandler(status, body))
		return run.post(messagesRoute, messagesRequestBody)
	}
	assertResponse(t, translateError(400, `{"error":{"message":"The output limit was reached."}}`), 200, `"content":[]`,
		`"max_tokens"`)
	assertResponse(t, translateError(413, `{"error":{"message":"Too large.","code":"rate_limit_exceeded"}}`), 429,
		"rate_limit_error")
	assertEqual(t, "Retry-After",
		translateError(429, `{"error":{"details":[{"retryDelay":"9s"}]}}`).header.Get("Retry-After"), "9")
}

func TestStoredConversationContinuesWithTextOnlyModel(t *testing.T) {
	const imageInput = `[{"role":"user","content":[{"type":"input_image","image_url":"data:image/png;base64,AAAA"}]}]`
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m")
	for _, status := range []int{400, 404, 500} {
		s.runSubtest(fmt.Sprint("status ", status), func(t *testing.T, s *testEnvironment) {
			upstream.handlePath("/v1/chat/completions", newJSONHandler(200, chatResponseBody))
			run := s.launchGateway("--route", "--model", "m")
			firstResponse := run.post("/pks/v1/responses", `{"model":"m","input":`+imageInput+`}`)
			upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "image_url") {
					newJSONHandler(status, `{"error":{"message":"No endpoints found that support image input"}}`)(w, r)
				} else {
					newJSONHandler(200, chatResponseBody)(w, r)
				}
			})
			id := decodeJSON[struct{ ID string }](t, firstResponse.body).ID
			assertResponse(t, run.post("/pks/v1/responses",
				`{"model":"m","input":"And?","previous_response_id":"`+id+`"}`), 200, "Hi.")
			assertContains(t, string(upstream.lastRequest().body), "takes no images", "Hi.", "And?")
			assertResponse(t, run.post("/pks/v1/responses", `{"model":"m","input":`+imageInput+`}`), status,
				"image input")
			run.stop()
		})
	}
}
