//go:build linux

package integration

// This file tests the proxy's token authentication, forwarding and request body handling.

import (
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func TestTargetIsAppendedByteForByte(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	for _, target := range []string{
		"/",
		"/x%2Fy?b=2&a=1;c&%zz&&",
		"/a|b%2f{c}",
		"//a//b/",
		"/a?",
		"/%C3%A6/æ",
		"/...",
		"/pks/v10/x",
		"/a?key=custom&x=/../",
	} {
		run.runSubtest(target, func(t *testing.T, run *session) {
			assertResponse(t, run.sendRawRequest("GET "+target).readFullResponse(), 200)
			assertEqual(t, "target", upstream.lastRequest().RequestURI, "/v1"+target)
		})
	}
}

func TestTargetQueryIsAppendedToBaseURLQuery(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	s.env["OPENAI_BASE_URL"] = upstream.URL + "/deep/?api-version=1"
	assertResponse(t, s.launchProxiedTool(compatibleKind).get("/x?y=2"), 200)
	assertEqual(t, "target under a base URL with a query", upstream.lastRequest().RequestURI,
		"/deep/x?api-version=1&y=2")
}

func TestTargetsThatCouldEscapeBaseURLAreRejected(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	for _, requestLine := range []string{
		"GET /../x", "GET /a/./b", "GET /a/%2e%2E", "GET /a%2F..%2Fb", `GET /a/..\b`, "GET /..;x/y", "GET /..#x",
		"GET /pks/v1/../x",
		"GET " + upstream.URL + "/x", "OPTIONS *", "CONNECT " + upstream.Listener.Addr().String(), "TRACE /",
	} {
		run.runSubtest(requestLine, func(t *testing.T, run *session) {
			assertResponse(t, run.sendRawRequest(requestLine).readFullResponse(), 400, `"type":"invalid_request_error"`)
		})
	}
	assertEqual(t, "requests upstream", len(upstream.getRequests("")), 0)
}

func TestTokenIsAcceptedInEveryLocationAndReplacedByProviderKey(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	for _, location := range []struct{ query, header string }{
		{query: "", header: "authorization: bearer  TOKEN"},
		{query: "", header: "Api-Key: TOKEN"},
		{query: "", header: "x-api-key: TOKEN"},
		{query: "", header: "X-Goog-Api-Key: TOKEN"},
		{query: "", header: "Ocp-Apim-Subscription-Key: TOKEN"},
		{query: "", header: "Sec-WebSocket-Protocol: openai-insecure-api-key.TOKEN"},
		{query: "&key=TOKEN", header: "Authorization: Bearer stale"},
		{query: "&api-key=TOKEN&access_token=TOKEN", header: "X-Api-Key: stale"},
	} {
		run.runSubtest(location.header+location.query, func(t *testing.T, run *session) {
			for token, status := range map[string]int{run.token: 200, run.token[1:]: 401, compatibleKey: 401, "": 401} {
				initialCount := len(upstream.getRequests(""))
				conn := dialRawConnection(t, run.url)
				conn.writeRequestHeader(strings.ReplaceAll("GET /a?z=1"+location.query+"&b=2", "TOKEN", token),
					strings.ReplaceAll(location.header, "TOKEN", token), "X-Custom: retained")
				assertResponse(t, conn.readFullResponse(), status)
				if status == 401 {
					assertEqual(t, "requests upstream", len(upstream.getRequests("")), initialCount)
					continue
				}
				assertEqual(t, "target", upstream.lastRequest().RequestURI, "/v1/a?z=1&b=2")
				assertEqual(t, "headers", upstream.lastRequest().Header,
					http.Header{"Authorization": {"Bearer " + compatibleKey}, "X-Custom": {"retained"}})
			}
		})
	}
}

func TestEachProviderKindUsesItsAuthenticationHeader(t *testing.T) {
	s := newTestEnvironment(t)
	anthropic, gemini, local := s.startAnthropicProvider(), s.startGeminiProvider(), s.startCompatibleProvider()
	assertHeaders := func(kind string, upstream *fakeServer, path string, expected http.Header) {
		t.Helper()
		assertResponse(t, s.launchProxiedTool(kind).
			sendRawRequest("GET "+path, "Connection: Authorization, X-Api-Key").readFullResponse(), 200)
		assertEqual(t, kind+" "+path, upstream.lastRequest().Header, expected)
	}
	buildBearerHeader := func(key string) http.Header { return http.Header{"Authorization": {"Bearer " + key}} }
	assertHeaders("anthropic", anthropic, "/v1/messages", http.Header{"X-Api-Key": {anthropicKey}})
	assertHeaders("anthropic", anthropic, "/v1/chat/completions", buildBearerHeader(anthropicKey))
	assertHeaders("gemini", gemini, "/v1beta/openaix", http.Header{"X-Goog-Api-Key": {geminiKey}})
	assertHeaders("gemini", gemini, "/v1beta/openai/embeddings", buildBearerHeader(geminiKey))
	s.env["ANTHROPIC_API_KEY"], s.env["ANTHROPIC_AUTH_TOKEN"], s.env["OPENAI_API_KEY"] = " ", "auth-token", ""
	assertHeaders("anthropic", anthropic, "/v1/messages", buildBearerHeader("auth-token"))
	assertHeaders(compatibleKind, local, "/models", http.Header{})
}

func TestResponsesAreRelayedUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/moved", func(w http.ResponseWriter, _ *http.Request) {
		maps.Copy(w.Header(), http.Header{
			"Location": {"/elsewhere"}, "Set-Cookie": {"a=1", "b=2"}, "Content-Encoding": {"gzip"},
			"Content-Type": nil, "Date": nil,
		})
		w.WriteHeader(http.StatusTemporaryRedirect)
		io.WriteString(w, "<html>")
	})
	assertEqual(t, "response", s.launchProxiedTool(compatibleKind).get("/moved"), httpResponse{307, http.Header{
		"Location": {"/elsewhere"}, "Set-Cookie": {"a=1", "b=2"}, "Content-Encoding": {"gzip"}, "Content-Length": {"6"},
	}, "<html>"})
}

func TestUploadFramingIsPreserved(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	for _, size := range []int{0, 1, 3 << 20} {
		body := strings.Repeat("x", size)
		assertResponse(t, run.post("/upload", body), 200)
		recorded := upstream.lastRequest()
		assertEqual(t, "length and chunking", fmt.Sprint(recorded.Header["Content-Length"], recorded.TransferEncoding,
			recorded.body == body), fmt.Sprintf("[%d] [] true", size))
	}
	assertResponse(t,
		sendRequest(t, run.newRequest("POST", "/upload", io.MultiReader(strings.NewReader("chunks")))), 200)
	assertEqual(t, "chunked upload", fmt.Sprint(upstream.lastRequest().TransferEncoding, upstream.lastRequest().body),
		"[chunked]chunks")
}

func TestExpectContinueReceivesInterimResponse(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	conn := run.sendRawRequest("POST /upload", "Content-Length: 4", "Expect: 100-continue")
	assertEqual(t, "interim status", conn.readResponse().StatusCode, 100)
	io.WriteString(conn.Conn, "body")
	for actual := conn.readFullResponse(); actual.status != 200; actual = conn.readFullResponse() {
		assertEqual(t, "interim status", actual.status, 100)
	}
}

// The client and the provider each send a chunk only after they receive the peer's chunk, so any buffering causes a
// deadlock.
func TestRequestAndResponseStreamInFullDuplex(t *testing.T) {
	s := newTestEnvironment(t)
	s.setCompatibleProvider(s.startServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.NewResponseController(w).EnableFullDuplex()
		if r.URL.Query().Has("length") {
			w.Header().Set("Content-Length", "3")
		}
		w.(http.Flusher).Flush()
		for chunk := make([]byte, 1); ; w.(http.Flusher).Flush() {
			if _, err := io.ReadFull(r.Body, chunk); err != nil {
				return
			}
			w.Write(chunk)
		}
	})).URL)
	for _, options := range [][]string{nil, {"--usage"}} {
		run := s.launchProxiedTool(compatibleKind, options...)
		for _, path := range []string{"/duplex", "/duplex?length"} {
			conn := run.sendRawRequest("POST "+path, "Transfer-Encoding: chunked")
			body := conn.readResponse().Body
			for _, chunk := range []string{"a", "b", "c"} {
				io.WriteString(conn.Conn, "1\r\n"+chunk+"\r\n")
				actual := make([]byte, 1)
				_, err := io.ReadFull(body, actual)
				requireNoError(t, err)
				assertEqual(t, "chunk", string(actual), chunk)
			}
		}
	}
}

func TestClientDisconnectCancelsUpstreamRequest(t *testing.T) {
	s := newTestEnvironment(t)
	requestReceived, cancelled := make(chan bool), make(chan bool)
	s.startCompatibleProvider("m").handlePath("/v1/chat/completions", func(_ http.ResponseWriter, r *http.Request) {
		requestReceived <- true
		<-r.Context().Done()
		cancelled <- true
	})
	run := s.launchProxiedTool(compatibleKind)
	for _, path := range []string{"/chat/completions", "/pks/v1/chat/completions"} {
		ctx, cancel := context.WithCancel(t.Context())
		go testTransport.RoundTrip(run.newRequest("POST", path, strings.NewReader(`{"model":"m"}`)).WithContext(ctx))
		<-requestReceived
		cancel()
		<-cancelled
	}
}

func TestTruncatedResponseCausesUnexpectedEOF(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m").handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("length") {
			w.Header().Set("Content-Length", "100")
		}
		io.WriteString(w, r.URL.Query().Get("sent"))
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	run := s.launchProxiedTool(compatibleKind, "--log", "log")
	for _, path := range []string{
		"/chat/completions?sent=partial",
		"/chat/completions?length&sent=partial",
		chatRoute + "?sent=partial",
		"/chat/completions?length&sent=",
		chatRoute + "?sent=",
	} {
		run.runSubtest(path, func(t *testing.T, run *session) {
			_, sentBody, _ := strings.Cut(path, "=")
			response, err := testTransport.RoundTrip(run.newRequest("POST", path, strings.NewReader(`{"model":"m"}`)))
			requireNoError(t, err)
			body, err := io.ReadAll(response.Body)
			assertEqual(t, path, fmt.Sprint(string(body), ", ", err), sentBody+", unexpected EOF")
		})
	}
	assertEqual(t, "stderr", run.stop().assertSuccess().stderr, "pks: chat: using openai-compatible\n")
}

func TestRejectedUploadsReceiveResponseAndDoNotAffectLaterRequests(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().Close()
	run := s.launchProxiedTool(compatibleKind)
	conn := dialRawConnection(t, run.url)
	for _, token := range []string{"wrong", run.token, "wrong", run.token} {
		conn.writeRequestHeader("POST /x", "Authorization: Bearer "+token, "Content-Length: 5")
		io.WriteString(conn.Conn, "hello")
		if token == run.token {
			assertResponse(t, conn.readFullResponse(), 502, `"message":"openai-compatible: `, "connection refused",
				`"param":null`)
		} else {
			assertResponse(t, conn.readFullResponse(), 401)
		}
	}

	assertResponse(t,
		run.sendRawRequest("POST /x", "Content-Length: 5", "Expect: 100-continue").readFullResponse(), 502)
	assertResponse(t, run.sendRawRequest("POST /x", "Content-Length: 5").readFullResponse(), 502)
	// Like Python's HTTP client, this client reads the response only after it has sent the entire body. The body is
	// allocated before the connection opens, because pks closes the connection if the upload is idle.
	body := make([]byte, 20_000_000)
	conn = run.sendRawRequest("POST /x", fmt.Sprint("Content-Length: ", len(body)))
	_, err := conn.Write(body)
	requireNoError(t, err)
	assertResponse(t, conn.readFullResponse(), 502)
}

func TestMalformedUploadReturns400(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	conn := s.launchProxiedTool(compatibleKind).sendRawRequest("POST /x", "Transfer-Encoding: chunked")
	io.WriteString(conn.Conn, "zz\r\n")
	assertResponse(t, conn.readFullResponse(), 400, "request body")
}

func TestNonWebSocketUpgradesAreNotForwarded(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	assertResponse(t, s.launchProxiedTool(compatibleKind).sendRawRequest("GET /x",
		"Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA").readFullResponse(), 200)
	assertEqual(t, "headers", upstream.lastRequest().Header, http.Header{"Authorization": {"Bearer " + compatibleKey}})
}

func TestUnauthenticatedConnectionsDoNotBlockRequests(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	authenticatedConn := run.sendRawRequest("GET /x")
	assertResponse(t, authenticatedConn.readFullResponse(), 200)

	idleConn := dialRawConnection(t, run.url)
	idleConn.writeRequestHeader("GET /x")
	assertResponse(t, idleConn.readFullResponse(), 401)
	for range 1024 {
		io.WriteString(dialRawConnection(t, run.url).Conn, "GET / HTTP/1.1\r\nX-Slow: ")
	}
	assertResponse(t, run.get("/x"), 200)

	largeHeaderConn := dialRawConnection(t, run.url)
	largeHeaderConn.writeRequestHeader("GET /x", "X-Huge: "+strings.Repeat("x", 2*maxHeaderBytes))
	assertEqual(t, "status for an oversized header", largeHeaderConn.readResponse().StatusCode, 431)
	largeBodyConn := dialRawConnection(t, run.url)
	largeBodyConn.writeRequestHeader("POST /pks/v1/chat/completions", "Content-Length: 1000000000000")
	assertResponse(t, largeBodyConn.readFullResponse(), 401)
	_, err := io.Copy(io.Discard, largeBodyConn.reader)
	requireNoError(t, err)
	authenticatedConn.writeRequestHeader("GET /x", "Api-Key: "+run.token)
	assertResponse(t, authenticatedConn.readFullResponse(), 200)
}

func TestEchoProviderReturnsLastUserMessage(t *testing.T) {
	s := newTestEnvironment(t)
	realProvider := s.startGeminiProvider("hidden")
	run := s.launch("exec", "--echo",
		s.writeBoundTool(compatibleKind, map[string]string{
			"URL": "{proxy:endpoint}", "TOKEN": "{proxy:token}", "M": "{model:fast}", "DIRECT": "{endpoint}",
		}, "fast"))
	assertEqual(t, "suggestion", run.env["M"], "echo")
	assertEqual(t, "catalog", parseCatalogNames(t, run.get("/pks/v1/models").body), []string{"openai-compatible/echo"})
	messages := `"messages":[{"role":"user","content":"old"},` +
		`{"role":"user","content":[{"type":"text","text":"hej <du>"}]},{"role":"assistant","content":null}]`
	assertResponse(t, run.post("/chat/completions", `{`+messages+`}`), 200, `"content":"hej <du>"`)
	assertResponse(t, run.post("/pks/v1/chat/completions", `{"model":"echo","stream":true,`+messages+`}`), 200,
		`"content":"hej "`, `"content":"<du>"`, "data: [DONE]\n\n")
	assertResponse(t, run.post("/chat/completions", `{`), 400)
	assertResponse(t, run.get("/other"), 404)
	directConn := dialRawConnection(t, run.env["DIRECT"])
	directConn.writeRequestHeader("GET /v1/models")
	assertResponse(t, directConn.readFullResponse(), 401)
	run.stop().assertSuccess("no model is called")
	assertEqual(t, "requests to the real provider", len(realProvider.getRequests("")), 0)
}

func TestConcurrentLargeBodiesAreForwardedCompletely(t *testing.T) {
	s := newTestEnvironment(t)
	s.setCompatibleProvider(s.startServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			newModelListHandler("m")(w, r)
			return
		}
		checksum := crc32.NewIEEE()
		io.Copy(checksum, r.Body)
		fmt.Fprint(w, checksum.Sum32())
	})).URL)
	run := s.launchProxiedTool(compatibleKind)
	var waitGroup sync.WaitGroup
	for i := range 24 {
		waitGroup.Go(func() {
			body := `{"model":"m","pad":"` + strings.Repeat(string(rune('a'+i)), 100_000*(i+1)) + `"}`
			var reader io.Reader = strings.NewReader(body)
			if i%2 == 0 {
				reader = io.MultiReader(reader)
			}
			assertEqual(t, "checksum", sendRequest(t, run.newRequest("POST", chatRoute, reader)).body,
				fmt.Sprint(crc32.ChecksumIEEE([]byte(body))))
		})
	}
	waitGroup.Wait()
}

func TestMemoryBudgetDoesNotLimitUpstreamConcurrency(t *testing.T) {
	s := newTestEnvironment(t)
	const requestCount = 20
	var requestReceived sync.WaitGroup
	requestReceived.Add(requestCount)
	s.setCompatibleProvider(s.startServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			io.Copy(io.Discard, r.Body)
			requestReceived.Done()
			requestReceived.Wait() // The handler responds only after all requests have requestReceived.
		}
		newModelListHandler("m")(w, r)
	})).URL)
	run, body := s.launchProxiedTool(compatibleKind), `{"model":"M","pad":"`+strings.Repeat("x", 5<<20)+`"}`
	var waitGroup sync.WaitGroup
	for i := range requestCount {
		waitGroup.Go(func() {
			var reader io.Reader = strings.NewReader(body)
			if i%2 == 0 {
				reader = io.MultiReader(reader)
			}
			assertEqual(t, "status", sendRequest(t, run.newRequest("POST", chatRoute, reader)).status, 200)
		})
	}
	waitGroup.Wait()
}

func TestQueuedRequestIsDroppedAfterClientDisconnect(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.registerFakeProvider("corp", []string{"m"}, "--models", "m")
	s.runPks("providers", "add", "slow", "--base-url", upstream.URL, "--models", "m", "--key-command",
		"test ! -e fifo || { touch started; cat fifo; }; echo key").assertSuccess()
	requireNoError(t, syscall.Mkfifo(s.resolvePath("fifo"), 0o600))
	run := s.launchGateway("--max-requests", "1")
	sendAndDisconnect := func(path string, size int) {
		conn := run.sendRawRequest("POST "+path, fmt.Sprint("Content-Length: ", size))
		fmt.Fprintf(conn.Conn, "%*s", size, `{"model":"corp/m"}`)
		conn.Close()
	}
	// Two uploads that send only their headers exhaust the memory budget. The 100 Continue response confirms each
	// reservation.
	var pendingUploads []*rawConnection
	for range 2 {
		pendingUploads = append(pendingUploads, run.sendRawRequest("POST "+chatRoute,
			fmt.Sprint("Content-Length: ", maxRoutedBodyBytes), "Expect: 100-continue"))
		assertEqual(t, "status", pendingUploads[len(pendingUploads)-1].readResponse().StatusCode, 100)
	}
	sendAndDisconnect(chatRoute, smallBodyBytes+1)
	sendAndDisconnect("/pks/providers/slow/unread", 100)
	waitUntil(t, "the key command runs", func() bool {
		_, err := os.Stat(s.resolvePath("started"))
		return err == nil
	})
	time.Sleep(100 * time.Millisecond) // pks checks for a disconnected client only for a queued request.
	requireNoError(t, os.WriteFile(s.resolvePath("fifo"), nil, 0))
	for _, pendingUpload := range pendingUploads {
		pendingUpload.Close()
	}
	time.Sleep(100 * time.Millisecond)
	assertResponse(t, run.postChat("corp/m"), 200)
	assertEqual(t, "requests", upstream.getPostRequests(), []string{`/v1/chat/completions {"model":"m"}`})
}
