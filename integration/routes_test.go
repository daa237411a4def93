//go:build linux

package integration

// This file tests the behaviour that is common to all routes to a provider, over HTTP and HTTPS.

import (
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// A routeCase is one route from a client's prompt to a provider.
type routeCase struct {
	name        string
	path        string // path is relative to the root URL of pks run; it is "" for pks ask.
	isBound     bool   // If isBound is set, path is relative to the endpoint of pks exec instead.
	isNested    bool
	canFallBack bool // canFallBack is true if the rules of --model apply.
}

var routeCases = []routeCase{
	{name: "bound", path: "/chat/completions", isBound: true},
	{name: "providers", path: "/pks/providers/corp/chat/completions"},
	{name: "routed", path: chatRoute, canFallBack: true},
	{name: "translated", path: messagesRoute, canFallBack: true},
	{name: "nested", path: chatRoute, isNested: true, canFallBack: true},
	{name: "nested providers", path: "/pks/providers/corp/chat/completions", isNested: true},
	{name: "ask", canFallBack: true},
	{name: "nested ask", isNested: true, canFallBack: true},
}

// A routeFixture has the provider "corp", with the models "a" and "b", which is reachable through one route.
type routeFixture struct {
	routeCase
	environment *testEnvironment
	proxyRun    *session // proxyRun is nil for pks ask.
	options     []string // options are passed to pks ask.
}

// forEachRoute runs check in a subtest for each scheme and each route that satisfies the predicate isIncluded.
func forEachRoute(t *testing.T, isIncluded func(routeCase) bool, check func(s *testEnvironment, start routeStarter)) {
	t.Parallel()
	runRouteSubtests(t, isIncluded, check)
}

// runRouteSubtests is forEachRoute for a test that must not run in parallel with other tests.
func runRouteSubtests(t *testing.T, isIncluded func(routeCase) bool, check func(*testEnvironment, routeStarter)) {
	for _, route := range routeCases {
		for _, scheme := range []string{"http", "https"} {
			if isIncluded(route) {
				t.Run(route.name+" over "+scheme, func(t *testing.T) {
					s := newTestEnvironment(t)
					check(s, func(handler http.HandlerFunc, options ...string) *routeFixture {
						return s.startRoute(route, scheme, handler, options)
					})
				})
			}
		}
	}
}

// A routeStarter serves the provider with handler, and starts pks with options.
type routeStarter func(handler http.HandlerFunc, options ...string) *routeFixture

func acceptAnyRoute(routeCase) bool            { return true }
func acceptFallbackRoute(route routeCase) bool { return route.canFallBack }
func acceptListenerRoute(route routeCase) bool { return route.path != "" }

func (s *testEnvironment) startRoute(
	route routeCase, scheme string, handler http.HandlerFunc, options []string,
) *routeFixture {
	server := s.newUnstartedServer(handler)
	if scheme == "https" {
		server.TLS = &tls.Config{NextProtos: []string{"http/1.1"}}
		s.startTLSServer(server)
	} else {
		server.Start()
	}
	s.writeProviderRecord("corp", keyRecord{BaseURL: server.URL + "/v1", Models: []string{"a", "b"}})
	f := &routeFixture{routeCase: route, environment: s, options: options}
	if route.isNested {
		f.environment, f.options = s.newNestedEnvironment(s.launchGateway(options...)), []string{"--model", "corp/a"}
	}
	switch {
	case route.isBound:
		f.proxyRun = s.launchProxiedTool(compatibleKind, "--provider", "corp")
	case route.path != "":
		f.proxyRun = f.environment.launchGateway(f.options...)
	}
	return f
}

// sendPrompt sends prompt in a streaming request, and returns whether the request succeeded, with the output or the
// error message.
func (f *routeFixture) sendPrompt(prompt string) (isSuccess bool, output string) {
	if f.proxyRun == nil {
		askResult := f.environment.runPksWithInput(prompt, slices.Concat([]string{"ask"}, f.options)...)
		return askResult.exitCode == 0, askResult.stdout + askResult.stderr
	}
	const format = `{"model":"a","stream":true,"max_tokens":9,"messages":[{"role":"user","content":%q}]}`
	response := f.proxyRun.post(f.path, fmt.Sprintf(format, prompt))
	return response.status == http.StatusOK, response.body
}

func (f *routeFixture) assertPromptSucceeds(prompt, expected string) {
	f.environment.Helper()
	if isSuccess, output := f.sendPrompt(prompt); !isSuccess || !strings.Contains(output, expected) {
		f.environment.Errorf("expected a successful response with %q, received:\n%s", expected, output)
	}
}

// pks waits 100 ms for a server to close its connection. This test and TestRequestsSucceedAtEachCloseDelay are not
// parallel, because other tests could delay the goroutine of the fake server for longer.
func TestServerThatClosesAfterEachStreamFailsNoRequest(t *testing.T) {
	const events = `data: {"choices":[{"delta":{"content":"Yes."},"finish_reason":"stop"}]}` + "\n\ndata: [DONE]\n\n"
	runRouteSubtests(t, acceptAnyRoute, func(s *testEnvironment, start routeStarter) {
		var requestCount atomic.Int64
		f := start(func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			requestCount.Add(1)
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n",
				len(events), events)
			time.Sleep(10 * time.Millisecond) // The connection is still open when the next request starts.
		}, "--model", "corp/a")
		prompts := []string{"Hi", "Hi", strings.Repeat("large ", 20_000), "Hi"}
		for _, prompt := range prompts {
			f.assertPromptSucceeds(prompt, "Yes.")
		}
		assertEqual(s.T, "requests", requestCount.Load(), int64(len(prompts)))
	})
}

func TestRequestsSucceedAtEachCloseDelay(t *testing.T) {
	t.Run("0 to 3 ms", func(t *testing.T) {
		s := newTestEnvironment(t)
		var requestCount atomic.Int64
		s.addFakeProvider("corp", []string{"m"}).
			handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
				closeDelay := time.Duration(requestCount.Add(1)%4) * time.Millisecond
				conn, _, _ := http.NewResponseController(w).Hijack()
				io.WriteString(conn,
					"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\ne\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")
				time.Sleep(closeDelay)
				conn.Close()
			})
		run := s.launchGateway()
		for range 60 {
			assertResponse(t, run.postChat("m"), 200, "[DONE]")
		}
		assertEqual(t, "requests", requestCount.Load(), 60)
	})
}

func TestDroppedConnectionIsNotRetried(t *testing.T) {
	forEachRoute(t, acceptAnyRoute, func(s *testEnvironment, start routeStarter) {
		var requestCount atomic.Int64
		f := start(func(_ http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			requestCount.Add(1)
			panic(http.ErrAbortHandler)
		}, "--model", "corp/a")
		isSuccess, _ := f.sendPrompt("Hi")
		assertEqual(s.T, "success", isSuccess, false)
		assertEqual(s.T, "requests", requestCount.Load(), 1)
	})
}

func TestLargeUploadReceivesAnEarlyError(t *testing.T) {
	forEachRoute(t, acceptListenerRoute, func(s *testEnvironment, start routeStarter) {
		f := start(abortConnection)
		body := `{"model":"a","messages":[{"role":"user","content":"` + strings.Repeat("x", 5<<20) + `"}]}`
		conn := f.proxyRun.sendRawRequest("POST "+f.path, fmt.Sprint("Content-Length: ", len(body)))
		_, err := io.WriteString(conn.Conn, body)
		requireNoError(s.T, err)
		assertResponse(s.T, conn.readFullResponse(), http.StatusBadGateway)
	})
}

// newFirstModelFailureHandler returns a handler that responds to the model "a" with an error, and streams "Second." for
// any other model.
func newFirstModelFailureHandler(
	failureCount *atomic.Int64, status int, header http.Header, message string,
) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); !strings.Contains(string(body), `"model":"a"`) {
			newChatStreamHandler("stop", "Second.")(w, r)
			return
		}
		failureCount.Add(1)
		maps.Copy(w.Header(), header)
		newJSONHandler(status, `{"error":{"message":"`+message+`"}}`)(w, r)
	}
}

func TestClientTextInAnErrorCausesNoFallback(t *testing.T) {
	forEachRoute(t, acceptFallbackRoute, func(s *testEnvironment, start routeStarter) {
		var failureCount atomic.Int64
		const message = "Invalid value 'insufficient_quota' for get_billing_address."
		f := start(newFirstModelFailureHandler(&failureCount, http.StatusBadRequest, nil, message), "--model",
			"corp/a,corp/b")
		for range 2 {
			_, output := f.sendPrompt("insufficient_quota")
			assertContains(s.T, output, message)
		}
	})
}

func TestCooldownHonorsRetryAfterMilliseconds(t *testing.T) {
	forEachRoute(t, acceptFallbackRoute, func(s *testEnvironment, start routeStarter) {
		var failureCount atomic.Int64
		header := http.Header{"Retry-After-Ms": {"1"}, "Retry-After": {"60"}}
		f := start(newFirstModelFailureHandler(&failureCount, http.StatusTooManyRequests, header, "Busy."), "--model",
			"corp/a,corp/b")
		f.assertPromptSucceeds("Hi", "Second.")
		time.Sleep(5 * time.Millisecond)
		f.assertPromptSucceeds("Hi", "Second.")
		assertEqual(s.T, "requests for the first model", failureCount.Load(), 2)
	})
}

func TestAskIgnoresPatternsThatMatchItsModel(t *testing.T) {
	s := newTestEnvironment(t)
	small := s.addFakeProvider("small", []string{"tiny"})
	s.addFakeProvider("corp", []string{"claude-haiku"}).
		handlePath("/v1/chat/completions", newChatStreamHandler("stop", "Yes."))
	result := s.runPks("ask", "--model", "*haiku*=small/tiny", "--model", "corp/claude-haiku", "Hi").assertSuccess()
	assertEqual(t, "stdout", result.stdout, "Yes.\n")
	assertEqual(t, "requests to the pattern's provider", small.getPostRequests(), nil)
}

func TestAskRunsAFailingKeyCommandOnce(t *testing.T) {
	s := newTestEnvironment(t)
	keyCommand := s.writeScript("key",
		`[ -e "$HOME/locked" ] || exec echo key-0123456789abcdef; echo run >> "$HOME/runs"; exit 1`)
	s.runPks("providers", "add", "corp", "--base-url", s.startFakeServer(okHandler).URL+"/v1", "--models", "m",
		"--key-command", keyCommand).assertSuccess()
	s.writeFile("locked", "")
	s.runPks("ask", "--model", "corp/m", "Hi").assertFailure(exitFailure, "no credential")
	assertEqual(t, "runs of the key command", s.readFile("runs"), "run\n")
}

func TestTraceShowsWebSocketRedirects(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/realtime", newRedirectHandler(http.StatusFound, "/moved")).
		handlePath("/moved", echoWebSocketHandler)
	proxyRun := s.launchProxiedTool(compatibleKind, "--trace", "trace")
	proxyRun.openWebSocket("/realtime").assertEcho("hello")
	proxyRun.stop()
	assertContains(t, strings.Join(s.readTraces(), ""), "302 Found", "/moved\n", "101 Switching Protocols")
}

func TestServeDoesNotRepeatTheVersionPrefix(t *testing.T) {
	s := newTestEnvironment(t)
	corp, other := s.addFakeProvider("corp", []string{"a"}), s.addFakeProvider("other", []string{"b"})
	server := s.startServe()
	assertResponse(t, server.get("/v1/models"), http.StatusOK, `"a"`, `"b"`)
	assertResponse(t, server.post("/v1/chat/completions", `{"model":"b"}`), http.StatusOK)
	assertResponse(t, server.post("/pks/providers/corp/v1/chat/completions", `{"model":"b"}`), http.StatusOK)
	expected := []string{`/v1/chat/completions {"model":"b"}`}
	assertEqual(t, "requests to other", other.getPostRequests(), expected)
	assertEqual(t, "requests to corp", corp.getPostRequests(), expected)
}
