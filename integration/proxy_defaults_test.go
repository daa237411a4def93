//go:build linux

package integration

// This file tests the default behaviour of the proxy when a provider leaks a key, fails or closes the connection.

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

const corpKey = "key-of-corp-0123456789"

func TestKeyInUpstreamErrorIsRedacted(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.addFakeProvider("corp", []string{"m"})
	run, padding := s.launchGateway(), strings.Repeat("z", 2<<20)
	s.spawnBinary = getUninstrumentedBinary()
	largeBodyRun := s.launchGateway()
	for name, c := range map[string]struct{ prefix, key, suffix, encoding string }{
		"uncompressed": {prefix: "Key ", key: corpKey, suffix: " is suspended"},
		"escaped": {
			prefix: "Key ", key: strings.ReplaceAll(corpKey, "-", `\u002d`), suffix: ` is \"suspended\"`,
		},
		"gzip":                  {prefix: "Key ", key: corpKey, suffix: " is suspended", encoding: "gzip"},
		"key at the size limit": {prefix: strings.Repeat("a", 1<<20-30), key: corpKey, suffix: padding},
		"long gzip":             {prefix: "Key ", key: corpKey, suffix: padding, encoding: "gzip"},
	} {
		run := run
		if c.suffix == padding {
			run = largeBodyRun
		}
		run.runSubtest(name, func(t *testing.T, run *session) {
			body := `{"error":{"message":"` + c.prefix + c.key + c.suffix + `"}}`
			if c.encoding != "" {
				body = compressGzip(body)
			}
			upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
				if c.encoding != "" {
					w.Header().Set("Content-Encoding", c.encoding)
				}
				w.Header().Set("X-Rejected", "Bearer "+corpKey)
				newJSONHandler(403, body)(w, r)
			})
			for _, path := range []string{chatRoute, "/chat/completions", "/pks/providers/corp/chat/completions"} {
				actual := run.post(path, `{"model":"m"}`)
				assertEqual(t, name+": key is redacted",
					actual.body == `{"error":{"message":"`+c.prefix+"[hidden]"+c.suffix+`"}}`, true)
				assertEqual(t, name+": header", actual.header.Get("X-Rejected")+actual.header.Get("Content-Encoding"),
					"Bearer [hidden]")
			}
			assertNotContains(t, run.post("/pks/anthropic/v1/messages",
				`{"model":"m","messages":[{"role":"user","content":"Hi"}]}`).body, corpKey)
		})
	}

	upstream.handlePath("/v1/chat/completions",
		newJSONHandler(200, `data: {"error":{"message":"bad key `+corpKey+`"}}`+"\n\n"))
	assertNotContains(t, run.postChat("m").body, corpKey)
}

func TestErrorWithoutKeyIsUnchangedAndAcceptEncodingIsRestricted(t *testing.T) {
	s := newTestEnvironment(t)
	compressed := compressGzip(`{"error":"a \/ b \u0041"}`)
	upstream := s.addFakeProvider("corp", []string{"m"}).
		handlePath("/v1/files", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			newJSONHandler(400, compressed)(w, r)
		})
	run := s.launchGateway()
	for acceptEncoding, expected := range map[string]string{"br, zstd, gzip": "gzip", "br": "identity"} {
		request := run.newRequest("GET", "/files", nil)
		request.Header.Set("Accept-Encoding", acceptEncoding)
		assertEqual(t, "body", sendRequest(t, request).body, compressed)
		assertEqual(t, acceptEncoding, upstream.lastRequest().Header.Get("Accept-Encoding"), expected)
	}
}

func TestFallbackOnFailuresWithoutRetryableStatus(t *testing.T) {
	t.Parallel()
	const chunk = `data: {"choices":[{"delta":{"content":"first"}}]}` + "\n\n"
	const errorEvent = `data: {"error":{"message":"Overloaded"}}` + "\n\n"
	newStallingHandler := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, text)
			w.(http.Flusher).Flush()
			blockUntilDisconnect(w, r)
		}
	}
	const noCreditBody = `{"error":{"message":"Your credit balance is too low"}}`
	const rateLimitBody = `{"error":{"message":"Request too large on tokens per minute","code":"rate_limit_exceeded"}}`
	for _, c := range []struct {
		name, expected string
		firstHandler   http.HandlerFunc
		timesOut       bool
	}{
		{name: "402", firstHandler: newJSONHandler(402, "{}"), expected: "second"},
		{name: "no credit", firstHandler: newJSONHandler(400, noCreditBody), expected: "second"},
		{name: "rate limit with status 413", firstHandler: newJSONHandler(413, rateLimitBody), expected: "second"},
		{
			name: "error with status 200", firstHandler: newJSONHandler(200, `{"error":{"message":"No capacity"}}`),
			expected: "second",
		},
		{
			name: "error in the first event", firstHandler: newStallingHandler(": waiting\n\n" + errorEvent),
			expected: "second",
		},
		{name: "no response header", firstHandler: blockUntilDisconnect, timesOut: true, expected: "second"},
		{
			name: "only SSE comments", firstHandler: newStallingHandler(": waiting\n\n"), timesOut: true,
			expected: "second",
		},
		{name: "error after the first event", firstHandler: newJSONHandler(200, chunk+errorEvent), expected: "first"},
		{
			name: "client error", firstHandler: newJSONHandler(400, `{"error":{"message":"first: messages is empty"}}`),
			expected: "first",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			fallbackAfter := "600" // This timeout never expires, so any fallback is immediate.
			if c.timesOut {
				fallbackAfter = "0.3"
			}
			s.addFakeProvider("one", []string{"a"}).handlePath("/v1/chat/completions", c.firstHandler)
			s.addFakeProvider("two", []string{"b"}).
				handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
					if c.timesOut {
						time.Sleep(400 * time.Millisecond) // --fallback-after does not apply to the last model.
					}
					newJSONHandler(200,
						`data: {"choices":[{"delta":{"content":"second"},"finish_reason":"stop"}]}`+"\n\n")(w, r)
				})
			for _, path := range []string{chatRoute, "/pks/anthropic/v1/messages"} {
				run := s.launchGateway("--model", "a,b", "--fallback-after", fallbackAfter)
				assertContains(t,
					run.post(path, `{"stream":true,"messages":[{"role":"user","content":"Hi"}]}`).body, c.expected)
			}
		})
	}
}

func TestKeepAliveConnectionIsReused(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.registerFakeProvider("corp", []string{"m"}, "--models", "m").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
		})
	run, clientAddresses := s.launchGateway(), map[string]bool{}
	for range 10 {
		assertResponse(t, run.postChat("m"), 200)
		clientAddresses[upstream.lastRequest().RemoteAddr] = true
	}
	assertEqual(t, "connections", len(clientAddresses), 1)
}

func TestAllProxyIsFallbackForSchemeSpecificVariable(t *testing.T) {
	s := newTestEnvironment(t)
	httpProxy := s.startFakeServer(newModelListHandler("exact"))
	allProxy := s.startFakeServer(newModelListHandler("fallback"))
	s.setCompatibleProvider("http://provider.invalid")
	s.env["all_proxy"] = allProxy.URL
	assertContains(t, s.runPks("models").assertSuccess().stdout, "fallback")
	s.env["HTTP_PROXY"] = httpProxy.URL
	assertContains(t, s.runPks("models").assertSuccess().stdout, "exact")
}

func TestCABundleVariablesAreTrusted(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.setCompatibleProvider(s.startTLSServer(s.newUnstartedServer(newModelListHandler("private"))).URL)
			certificatePath := s.env["SSL_CERT_FILE"]
			delete(s.env, "SSL_CERT_FILE")
			s.runPks("models").assertFailure(1, "certificate")
			s.env[name] = certificatePath
			assertContains(t, s.runPks("models").assertSuccess().stdout, "private")
		})
	}
}

func buildMultipartForm(model string) string {
	formatField := func(disposition, value string) string {
		return "--b\r\ncontent-disposition: form-data; " + disposition + "\r\n\r\n" + value + "\r\n"
	}
	audio := formatField(`name="file"; filename="model"`, strings.Repeat("name=\"model\"\r\n\r\nother\x00", 9999))
	return audio + formatField("name=model", model) + formatField(`name="language"`, "da") + "--b--\r\n"
}

func (s *session) postForm(path, body string) httpResponse {
	request := s.newRequest("POST", path, strings.NewReader(body))
	request.Header.Set("Content-Type", `multipart/form-data; boundary="b"`)
	return sendRequest(s.T, request)
}

func TestMultipartFormIsRoutedByModel(t *testing.T) {
	s := newTestEnvironment(t)
	defaultProvider := s.startCompatibleProvider("chat")
	audioProvider := s.addFakeProvider("speech", []string{"whisper"})
	run := s.launchGateway()
	for requestedModel, upstreamModel := range map[string]string{"speech/Whisper": "whisper", "whisper": "whisper"} {
		assertResponse(t, run.postForm("/pks/v1/audio/transcriptions", buildMultipartForm(requestedModel)), 200)
		assertEqual(t, requestedModel, audioProvider.lastRequest().body == buildMultipartForm(upstreamModel), true)
	}
	assertEqual(t, "requests to the default provider", len(defaultProvider.getPostRequests()), 0)
	assertResponse(t, run.postForm("/pks/v1/images/edits", buildMultipartForm("unlisted")), 200)
	assertEqual(t, "form with an unlisted model is unchanged",
		defaultProvider.lastRequest().body == buildMultipartForm("unlisted"), true)
}

func TestAudioRequestIsRetriedAtDeploymentPath(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.handlePath("/openai/v1/audio/transcriptions", newAzureErrorHandler(404, "DeploymentNotFound"))
	az.handlePath("/openai/deployments/notes/audio/transcriptions",
		az.requireToken(newJSONHandler(200, `{"text":"received"}`)))
	run := s.launchGateway()
	assertResponse(t, run.postForm("/pks/v1/audio/transcriptions", buildMultipartForm("foundry/notes")), 200,
		"received")
	assertContains(t, az.lastRequest().RequestURI, "?api-version=20")
	az.handlePath("/openai/deployments/notes/audio/transcriptions", newAzureErrorHandler(404, "DeploymentNotFound"))
	assertResponse(t, run.postForm("/pks/v1/audio/transcriptions", buildMultipartForm("notes")), 404)
	assertEqual(t, "attempt count", len(az.getPostRequests()), 4)
}

func TestBetaRejectedByFoundryIsOmittedFromLaterRequests(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.handlePath("/anthropic/v1/messages", func(w http.ResponseWriter, r *http.Request) {
		if betas := r.Header.Get("Anthropic-Beta"); strings.Contains(betas, "advisor") {
			newJSONHandler(400,
				"{\"error\":{\"message\":\"Unexpected value(s) `advisor-2026` for the `anthropic-beta` header.\"}}")(w,
				r)
		} else {
			io.WriteString(w, betas)
		}
	})
	run := s.launchGateway("--provider", "foundry")
	for range 2 {
		request := run.newRequest("POST", "/anthropic/v1/messages?beta=true", strings.NewReader(`{"model":"claude"}`))
		request.Header.Set("Anthropic-Beta", "effort-2025, advisor-2026,fine-2025")
		assertEqual(t, "betas", sendRequest(t, request).body, "effort-2025,fine-2025")
	}
	assertEqual(t, "attempt count", len(az.getPostRequests()), 3)
}

func TestAsyncOperationURLsAreRewrittenToGateway(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	corp := s.addFakeProvider("corp", []string{"big"})
	run := s.launchGateway()
	for _, c := range []struct {
		status                        int
		name, upstreamValue, expected string
	}{
		{
			status: 202, name: "Operation-Location", upstreamValue: corp.URL + "/v1/jobs/a%2Fb?v=1",
			expected: run.url + "/pks/providers/corp/jobs/a%2Fb?v=1",
		},
		{
			status: 200, name: "Azure-AsyncOperation", upstreamValue: corp.URL + "/v1/jobs/1",
			expected: run.url + "/pks/providers/corp/jobs/1",
		},
		{status: 201, name: "Location", upstreamValue: "/v1/jobs/1", expected: run.url + "/pks/providers/corp/jobs/1"},
		{status: 302, name: "Location", upstreamValue: corp.URL + "/v1/jobs/1", expected: corp.URL + "/v1/jobs/1"},
		{status: 202, name: "Location", upstreamValue: corp.URL + "/v10/jobs", expected: corp.URL + "/v10/jobs"},
		{
			status: 202, name: "Operation-Location", upstreamValue: "https://elsewhere.example/v1/jobs",
			expected: "https://elsewhere.example/v1/jobs",
		},
	} {
		run.runSubtest(fmt.Sprint(c.status, " ", c.name), func(t *testing.T, run *session) {
			corp.handlePath("/v1/jobs", func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set(c.name, c.upstreamValue)
				w.WriteHeader(c.status)
			})
			assertEqual(t, fmt.Sprint(c.status, c.name),
				run.post("/pks/providers/corp/jobs", "{}").header.Get(c.name), c.expected)
		})
	}
}

func TestRealtimeIsRoutedByModelAndResponsesUpgradeIsRejected(t *testing.T) {
	s := newTestEnvironment(t)
	defaultProvider := s.startCompatibleProvider("chat")
	realtimeProvider := s.addFakeProvider("voices", []string{"Voice"})
	realtimeProvider.handlePath("/v1/realtime", newWebSocketHandler(func(*rawConnection) {}))
	run := s.launchGateway()
	for _, name := range []string{"voice", "voices%2FVoice"} {
		run.openWebSocket("/pks/v1/realtime?a=%7e&model=" + name + "&z=1")
		assertEqual(t, name, realtimeProvider.lastRequest().RequestURI, "/v1/realtime?a=%7e&model=Voice&z=1")
	}
	assertResponse(t, run.sendRawRequest("GET /pks/v1/responses", upgradeHeaders...).readFullResponse(), 426)
	assertEqual(t, "upgrade requests to the default provider",
		len(defaultProvider.getRequests("/v1/realtime"))+len(defaultProvider.getRequests("/v1/responses")), 0)
}
