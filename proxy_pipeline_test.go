package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests routing, retries and fallback in process, with a scripted transport in place of the providers.

// A scriptedResponse is the response of a scriptedTransport to one upstream request.
type scriptedResponse struct {
	status int
	header http.Header
	body   string
	err    error
	delay  time.Duration
}

const (
	chatSuccessBody = `{"choices":[{"message":{"content":"Hi"},"finish_reason":"stop"}]}`
	chatSuccessSSE  = `data: {"choices":[{"delta":{"content":"Hi"},"finish_reason":"stop"}]}` + "\n\ndata: [DONE]\n\n"
	messagesRoute   = "/pks/anthropic/v1/messages"
)

// A scriptedTransport returns its responses in order, and then chatSuccessBody.
type scriptedTransport struct {
	responses []scriptedResponse
	requests  []string // Each element has the form "HOST/PATH MODEL".
}

func (s *scriptedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	body, _ := io.ReadAll(cmp.Or(r.Body, io.ReadCloser(http.NoBody)))
	fields, _ := inspectRequest(body)
	s.requests = append(s.requests,
		strings.TrimSpace(r.URL.Host+r.URL.RequestURI()+" "+fields.modelSpan.decodeString(body)))
	next := scriptedResponse{body: chatSuccessBody}
	if len(s.responses) > 0 {
		next, s.responses = s.responses[0], s.responses[1:]
	}
	select {
	case <-time.After(next.delay):
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	if next.err != nil {
		return nil, next.err
	}
	response := newJSONResponse([]byte(next.body))
	response.StatusCode = cmp.Or(next.status, http.StatusOK)
	maps.Copy(response.Header, next.header)
	return response, nil
}

// A pipelineFixture is a gateway whose providers are served by a scriptedTransport.
type pipelineFixture struct {
	*testing.T
	*scriptedTransport
	gateway *gateway
}

// newPipelineFixture registers one (chat; models a and shared), two (chat; b and shared), both (chat and Responses;
// c), claude (Anthropic; haiku) and resource (Foundry; whisper). ruleValues are values of --model with pinned models.
func newPipelineFixture(t *testing.T, ruleValues []string, responses ...scriptedResponse) *pipelineFixture {
	newProvider := func(name string, k *providerKind, path string, apiNames []string, models ...string) *provider {
		record := providerRecord{Key: "key", BaseURL: "https://" + name + path, APIs: apiNames, Models: models}
		return newNamedProvider(name, k, record)
	}
	c := newCatalog(registry{
		newProvider("one", kindCompatible, "/v1", []string{"chat"}, "a", "shared"),
		newProvider("two", kindCompatible, "/v1", []string{"chat"}, "b", "shared"),
		newProvider("both", kindCompatible, "/v1", []string{"chat", "responses"}, "c"),
		newProvider("claude", kindAnthropic, "", nil, "haiku"),
		newProvider("resource", kindFoundry, "", nil, "whisper"),
	})
	rules, err := parseModelRules(ruleValues)
	requireNoError(t, err)
	for _, rule := range rules {
		for _, candidate := range rule.candidates {
			candidate.target = c.lookupModel(t.Context(), candidate.name, nil).target
		}
	}
	transport := &scriptedTransport{responses: responses}
	config := gatewayConfig{catalog: c, rules: rules, transport: transport, allowUnlisted: true, servesSDKRoutes: true}
	return &pipelineFixture{t, transport, newGateway(config)}
}

// post sends body to the proxy of the provider one, and returns the status that the client would receive.
func (f *pipelineFixture) post(ctx context.Context, path, body string) int {
	r := httptest.NewRequestWithContext(ctx, http.MethodPost, path, strings.NewReader(body))
	response, err := f.gateway.newPipeline("one").RoundTrip(r)
	if failure, isFailure := errors.AsType[*apiError](err); isFailure {
		return failure.status
	}
	defer response.Body.Close()
	io.Copy(io.Discard, response.Body)
	return response.StatusCode
}

func formatPromptBody(model string, isStreaming bool) string {
	const format = `{"model":%q,"stream":%v,"max_tokens":9,"messages":[{"role":"user","content":"Hi"}]}`
	return fmt.Sprintf(format, model, isStreaming)
}

func TestRequestIsRoutedByPathAndModel(t *testing.T) {
	for _, c := range []struct {
		name, path, model string
		rules             []string
		expectedRequest   string
		expectedStatus    int // An expectedStatus of 0 defaults to 200.
	}{
		{name: "listed model", path: chatRoute, model: "b", expectedRequest: "two/v1/chat/completions b"},
		{name: "other letter case", path: chatRoute, model: "B", expectedRequest: "two/v1/chat/completions b"},
		{
			name: "first provider has precedence", path: chatRoute, model: "shared",
			expectedRequest: "one/v1/chat/completions shared",
		},
		{name: "pinned model", path: chatRoute, model: "two/shared", expectedRequest: "two/v1/chat/completions shared"},
		{name: "pinned unlisted model", path: chatRoute, model: "two/x", expectedRequest: "two/v1/chat/completions x"},
		{name: "unknown model", path: chatRoute, model: "x", expectedStatus: 404},
		{name: "empty model", path: chatRoute, expectedStatus: 404},
		{name: "translated", path: messagesRoute, model: "b", expectedRequest: "two/v1/chat/completions b"},
		{name: "same API", path: messagesRoute, model: "haiku", expectedRequest: "claude/v1/messages haiku"},
		{name: "embeddings", path: "/pks/v1/embeddings", model: "b", expectedRequest: "two/v1/embeddings b"},
		{name: "unlisted voice", path: "/pks/v1/audio/speech", model: "x", expectedRequest: "one/v1/audio/speech x"},
		{
			name: "provider path", path: "/chat/completions?q=1", model: "b",
			expectedRequest: "one/v1/chat/completions?q=1 b",
		},
		{name: "named provider", path: "/pks/providers/two/any", model: "a", expectedRequest: "two/v1/any a"},
		{name: "unknown provider", path: "/pks/providers/none/any", expectedStatus: 404},
		{name: "dot segment", path: "/a/../b", expectedStatus: 400},
		{name: "local token count", path: messagesRoute + "/count_tokens", model: "a"},
		{
			name: "dated Azure path", path: "/pks/v1/deployments/d/images/generations?api-version=2024-10-21",
			expectedRequest: "resource/openai/deployments/d/images/generations?api-version=2024-10-21",
		},
		{
			name: "default rule", path: chatRoute, model: "a", rules: []string{"two/b"},
			expectedRequest: "two/v1/chat/completions b",
		},
		{
			name: "pattern before default rule", path: chatRoute, model: "claude-haiku",
			rules:           []string{"two/b", "*haiku=one/a"},
			expectedRequest: "one/v1/chat/completions a",
		},
		{
			name: "rule does not apply to embeddings", path: "/pks/v1/embeddings", model: "a", rules: []string{"two/b"},
			expectedRequest: "one/v1/embeddings a",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := newPipelineFixture(t, c.rules)
			assertEqual(t, "status", f.post(t.Context(), c.path, formatPromptBody(c.model, false)),
				cmp.Or(c.expectedStatus, 200))
			assertEqual(t, "upstream requests", strings.Join(f.requests, ", "), c.expectedRequest)
		})
	}
}

func TestFailedAttemptIsRetriedOrFallsBack(t *testing.T) {
	const first, second = "one/v1/chat/completions a", "two/v1/chat/completions b"
	const chat, responses = "both/v1/chat/completions c", "both/v1/responses c"
	routeNotFound := scriptedResponse{status: 404, body: "404 page not found"}
	for _, c := range []struct {
		name, path, models string
		responses          []scriptedResponse
		expectedRequests   []string
		expectedStatus     int
	}{
		{name: "success", models: "one/a,two/b", expectedRequests: []string{first}, expectedStatus: 200},
		{
			name: "client error", models: "one/a,two/b",
			responses:        []scriptedResponse{{status: 400, body: `{"error":"bad messages"}`}},
			expectedRequests: []string{first}, expectedStatus: 400,
		},
		{
			name: "outage", models: "one/a,two/b", responses: []scriptedResponse{{status: 503}},
			expectedRequests: []string{first, second}, expectedStatus: 200,
		},
		{
			name: "outage without a fallback", models: "one/a", responses: []scriptedResponse{{status: 503}},
			expectedRequests: []string{first}, expectedStatus: 503,
		},
		{
			name: "connection failure", models: "one/a,two/b",
			responses:        []scriptedResponse{{err: io.ErrUnexpectedEOF}},
			expectedRequests: []string{first, second}, expectedStatus: 200,
		},
		{
			name: "no credit", models: "one/a,two/b",
			responses: []scriptedResponse{
				{status: 400, body: `{"error":{"message":"Your credit balance is too low"}}`},
			},
			expectedRequests: []string{first, second}, expectedStatus: 200,
		},
		{
			name: "error under status 200", models: "one/a,two/b",
			responses:        []scriptedResponse{{body: `{"error":{"message":"busy"}}`}},
			expectedRequests: []string{first, second}, expectedStatus: 200,
		},
		{
			name: "last error is returned", models: "one/a,two/b",
			responses:        []scriptedResponse{{status: 500}, {status: 429}},
			expectedRequests: []string{first, second}, expectedStatus: 429,
		},
		{
			name: "unknown route switches the API", models: "both/c", path: "/pks/v1/responses",
			responses: []scriptedResponse{routeNotFound}, expectedRequests: []string{responses, chat},
			expectedStatus: 200,
		},
		{
			name: "both routes unknown", models: "both/c", responses: []scriptedResponse{routeNotFound, {status: 405}},
			expectedRequests: []string{chat, responses}, expectedStatus: 404,
		},
		{
			name: "neither API implemented", models: "both/c,two/b",
			responses:        []scriptedResponse{{status: 501, body: "no"}, {status: 501, body: "no"}},
			expectedRequests: []string{chat, responses, second}, expectedStatus: 200,
		},
		{
			name: "fallback discards the earlier model's API rejection", models: "both/c,two/b",
			responses: []scriptedResponse{
				{status: 501, body: "no"}, {body: `{"error":{"message":"busy"}}`}, {status: 429},
			},
			expectedRequests: []string{chat, responses, second}, expectedStatus: 429,
		},
		{
			name: "rejected parameter of a translation", models: "one/a", path: messagesRoute,
			responses: []scriptedResponse{
				{
					status: 400,
					body:   `{"error":"Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}`,
				},
			},
			expectedRequests: []string{first, first}, expectedStatus: 200,
		},
		{
			name: "token count route not found", models: "claude/haiku", path: messagesRoute + "/count_tokens",
			responses:        []scriptedResponse{routeNotFound},
			expectedRequests: []string{"claude/v1/messages/count_tokens haiku"}, expectedStatus: 200,
		},
		{
			name: "invalid token count request", models: "claude/haiku", path: messagesRoute + "/count_tokens",
			responses:        []scriptedResponse{{status: 400}},
			expectedRequests: []string{"claude/v1/messages/count_tokens haiku"}, expectedStatus: 400,
		},
		{
			name: "audio deployment on the dated path", models: "one/a", path: "/pks/v1/audio/speech",
			responses: []scriptedResponse{{status: 404, body: `{"error":{"code":"DeploymentNotFound"}}`}},
			expectedRequests: []string{
				"resource/openai/v1/audio/speech whisper",
				"resource/openai/deployments/whisper/audio/speech?api-version=" + datedAudioAPIVersion + " whisper",
			},
			expectedStatus: 200,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := newPipelineFixture(t, []string{c.models}, c.responses...)
			const body = `{"model":"whisper","max_tokens":9,"input":"Hi","messages":[{"role":"user","content":"Hi"}]}`
			assertEqual(t, "status", f.post(t.Context(), cmp.Or(c.path, chatRoute), body), c.expectedStatus)
			assertEqual(t, "upstream requests", f.requests, c.expectedRequests)
		})
	}
}

func TestRejectedUsageOptionIsDropped(t *testing.T) {
	a := &attempt{
		api: apiChat, target: target{provider: &provider{kind: kindCompatible}},
		req:      &request{op: operation{api: apiChat}},
		outbound: &upstreamRequest{addedUsageOption: true},
		reply: &upstreamResponse{
			response: &http.Response{StatusCode: 400}, errorBody: []byte("unknown field stream_options"),
		},
	}
	action, adjusted := chooseRetry(a)
	assertEqual(t, "action", action, actionRetryAdjusted)
	assertEqual(t, "stream_options is dropped", adjusted.quirks.isUnsupported(usageParameter), true)
}

func TestIdleStreamFallsBackAfterTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newPipelineFixture(t, []string{"one/a,two/b"},
			scriptedResponse{delay: time.Hour}, scriptedResponse{body: chatSuccessSSE})
		startTime := time.Now()
		assertEqual(t, "status", f.post(t.Context(), chatRoute, formatPromptBody("any", true)), 200)
		assertEqual(t, "elapsed time", time.Since(startTime), 2*time.Minute)
		assertEqual(t, "upstream requests", len(f.requests), 2)
	})
}

func TestFailedModelIsSkippedUntilItsCooldownEnds(t *testing.T) {
	for _, c := range []struct {
		name             string
		header           http.Header
		expectedCooldown time.Duration
	}{
		{name: "default", expectedCooldown: 30 * time.Second},
		{name: "seconds", header: http.Header{"Retry-After": {"7"}}, expectedCooldown: 7 * time.Second},
		{
			name: "milliseconds", header: http.Header{"Retry-After-Ms": {"200"}},
			expectedCooldown: 200 * time.Millisecond,
		},
		{name: "maximum", header: http.Header{"Retry-After": {"9999"}}, expectedCooldown: 5 * time.Minute},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newPipelineFixture(t, []string{"one/a,two/b"}, scriptedResponse{status: 429, header: c.header})
				for _, delay := range []time.Duration{0, c.expectedCooldown - time.Millisecond, time.Millisecond} {
					time.Sleep(delay)
					f.post(t.Context(), chatRoute, formatPromptBody("any", false))
				}
				const first, second = "one/v1/chat/completions a", "two/v1/chat/completions b"
				assertEqual(t, "upstream requests", f.requests, []string{first, second, second, first})
			})
		})
	}
}

func TestTokenCountAfterDisconnectReturnsAnError(t *testing.T) {
	f := newPipelineFixture(t, []string{"one/a"})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	status := f.post(ctx, messagesRoute+"/count_tokens", formatPromptBody("any", false))
	assertEqual(t, "status", status, errClientDisconnected.status)
}

func TestProbeRetriesOnceWithMaxCompletionTokens(t *testing.T) {
	rejection := scriptedResponse{status: 400, body: `{"error":"Use 'max_completion_tokens' instead."}`}
	for isSuccessExpected, secondResponse := range map[bool]scriptedResponse{
		true: {body: chatSuccessSSE}, false: rejection,
	} {
		f := newPipelineFixture(t, []string{"one/a"}, rejection, secondResponse)
		_, err := f.gateway.probeToolCall(t.Context())
		assertEqual(t, "the probe succeeds", err == nil, isSuccessExpected)
		assertEqual(t, "upstream request count", len(f.requests), 2)
	}
}
