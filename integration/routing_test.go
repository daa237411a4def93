//go:build linux

package integration

// This file tests routing by model name, fallbacks and nested runs.

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const chatRoute = "/pks/v1/chat/completions"

func (s *session) postChat(model string) httpResponse {
	return s.post(chatRoute, fmt.Sprintf(`{"model":%s}`, encodeJSON(model)))
}

func TestModelNamesAreRoutedToOwningProvider(t *testing.T) {
	s := newTestEnvironment(t)
	anthropic, gemini := s.startAnthropicProvider("shared", "Mixed"), s.startGeminiProvider("flash")
	local := s.startCompatibleProvider("shared", "mixed", "Twin", "twin", "openai/gpt", "google/gemma",
		"anthropic/only-here")
	run := s.launchProxiedTool("gemini")
	for _, c := range []struct {
		requestedModel               string
		owner                        *fakeServer
		basePath, upstreamModel, key string
	}{
		{requestedModel: "shared", owner: anthropic, basePath: "/v1", upstreamModel: "shared", key: anthropicKey},
		{requestedModel: "mixed", owner: anthropic, basePath: "/v1", upstreamModel: "Mixed", key: anthropicKey},
		{
			requestedModel: " GEMINI/Flash ", owner: gemini, basePath: "/v1beta/openai", upstreamModel: "flash",
			key: geminiKey,
		},
		{
			requestedModel: "openai-compatible/shared", owner: local, basePath: "/v1", upstreamModel: "shared",
			key: compatibleKey,
		},
		{requestedModel: "twin", owner: local, basePath: "/v1", upstreamModel: "twin", key: compatibleKey},
		{requestedModel: "TWIN", owner: local, basePath: "/v1", upstreamModel: "Twin", key: compatibleKey},
		{requestedModel: "openai/gpt", owner: local, basePath: "/v1", upstreamModel: "openai/gpt", key: compatibleKey},
		{
			requestedModel: "google/gemma", owner: local, basePath: "/v1", upstreamModel: "google/gemma",
			key: compatibleKey,
		},
		{
			requestedModel: "openai-compatible/anthropic/only-here", owner: local, basePath: "/v1",
			upstreamModel: "anthropic/only-here", key: compatibleKey,
		},
	} {
		run.runSubtest(c.requestedModel, func(t *testing.T, run *session) {
			for _, route := range []string{"/chat/completions", "/responses", "/embeddings?q=1"} {
				if route == "/responses" && c.owner != local {
					continue // pks would translate this request instead of forwarding it.
				}
				assertResponse(t, run.post("/pks/v1"+route, fmt.Sprintf(`{"model":%q}`, c.requestedModel)), 200)
				recorded := c.owner.lastRequest()
				assertEqual(t, "target", recorded.RequestURI, c.basePath+route)
				assertEqual(t, "body", recorded.body, fmt.Sprintf(`{"model":%q}`, c.upstreamModel))
				bearerKey := strings.TrimPrefix(recorded.Header.Get("Authorization"), "Bearer ")
				assertEqual(t, "key", recorded.Header.Get("X-Api-Key")+bearerKey, c.key)
			}
		})
	}
	assertResponse(t, run.get("/pks/v1/files/1"), 200)
	assertEqual(t, "other path under /pks/v1", gemini.lastRequest().RequestURI, "/v1beta/openai/files/1")
}

func TestRoutingRewritesOnlyModelField(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("a<b")
	run := s.launchProxiedTool(compatibleKind)
	for _, padding := range []int{0, smallBodyBytes, maxPooledBodyBytes + 1} {
		run.runSubtest(fmt.Sprint(padding, " bytes of padding"), func(t *testing.T, run *session) {
			body := ` {"z":{"model":"keep"},"t":"\"model\":\\","pad":"` + strings.Repeat("æ", padding/2) +
				"\",\n\"mod\\u0065l\" : %s ,\"n\":1.0e+400}\r\n"
			for _, wrapReader := range []func(io.Reader) io.Reader{
				func(r io.Reader) io.Reader { return r },
				func(r io.Reader) io.Reader { return io.MultiReader(r) },
			} {
				assertResponse(t, sendRequest(t, run.newRequest("POST", chatRoute,
					wrapReader(strings.NewReader(fmt.Sprintf(body, `"openai-compatible\/A<B"`))))), 200)
				recorded, expected := upstream.lastRequest(), fmt.Sprintf(body, `"a<b"`)
				if recorded.body != expected || recorded.ContentLength != int64(len(expected)) {
					t.Errorf("with %d bytes of padding, the provider received Content-Length %d and the body %.200q",
						padding,
						recorded.ContentLength, recorded.body)
				}
			}
		})
	}
}

func TestUnroutableRequestIsNotForwarded(t *testing.T) {
	s := newTestEnvironment(t)
	local, anthropic := s.startCompatibleProvider("m", "anthropic/elsewhere"), s.startAnthropicProvider()
	s.startGeminiProvider().Close()
	s.env["TYPESAFE_API_KEY"] = "typesafe-key"
	s.env["TYPESAFE_BASE_URL"] = s.startFakeServer(newJSONHandler(200, `{"models":[{"name":"jev"}]}`)).URL
	run := s.launchProxiedTool(compatibleKind)
	for model, expected := range map[string]string{
		"nope": "could not be listed: gemini", "moonshot/kimi": "pks moonshot init",
		"anthropic/elsewhere": "not listed by anthropic",
		"gemini/flash":        "could not be listed: gemini", "jev": "/v1/systemone", " ": "specifies no model",
	} {
		run.runSubtest("model "+model, func(t *testing.T, run *session) {
			assertResponse(t, run.postChat(model), 404, `"param":"model","code":"model_not_found"`, expected)
		})
	}
	for body, status := range map[string]int{
		`{}`: 404, `{"model":7}`: 404, `{"Model":"m"}`: 404, `{"model":"m","model":null}`: 404,
		``: 400, `["m"]`: 400, `{"model":"m"`: 400, `{"model":"m"}{}`: 400, `{"model":"m",}`: 400,
	} {
		run.runSubtest("body "+body, func(t *testing.T, run *session) {
			assertResponse(t, run.post(chatRoute, body), status)
		})
	}
	assertResponse(t, run.get(chatRoute), 405)
	assertEqual(t, "listing requests", len(local.getRequests(""))+len(anthropic.getRequests("")), 2)
	assertResponse(t, s.launchProxiedTool("typesafe").get("/pks/v1/files"), 404)
}

func TestOversizedBodyIsRejected(t *testing.T) {
	s := newTestEnvironment(t)
	s.spawnBinary = getUninstrumentedBinary()
	upstream := s.startCompatibleProvider("m")
	s.addFakeProvider("corp", []string{"big"})
	run := s.launchGateway()
	for _, path := range []string{chatRoute, "/pks/v1/audio/speech"} {
		run.runSubtest("declared length at "+path, func(t *testing.T, run *session) {
			conn := run.sendRawRequest("POST "+path, fmt.Sprint("Content-Length: ", maxRoutedBodyBytes+1),
				"Content-Type: application/json", "Expect: 100-continue")
			assertResponse(t, conn.readFullResponse(), 413)
		})
	}
	megabyte := strings.Repeat(" ", 1<<20)
	run.runSubtest("chunked", func(t *testing.T, run *session) {
		var chunks []io.Reader
		for range maxRoutedBodyBytes / len(megabyte) {
			chunks = append(chunks, strings.NewReader(megabyte))
		}
		body := io.MultiReader(append(chunks, strings.NewReader(" "))...)
		assertResponse(t, sendRequest(t, run.newRequest("POST", chatRoute, body)), 413)
	})
	run.runSubtest("after decompression", func(t *testing.T, run *session) {
		request := run.newRequest("POST", chatRoute, strings.NewReader(strings.Repeat(compressGzip(megabyte), 65)))
		request.Header.Set("Content-Encoding", "gzip")
		assertResponse(t, sendRequest(t, request), 413)
	})
	assertEqual(t, "forwarded requests", upstream.getPostRequests(), nil)
}

func TestFailureOfAllListingsReturns502(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(503, "loading"))
	s.startGeminiProvider().Close()
	run := s.launchProxiedTool(compatibleKind)
	for _, actual := range []httpResponse{run.get("/pks/v1/models"), run.postChat("m"), run.postChat("gemini/flash")} {
		assertResponse(t, actual, 502, "catalog unavailable: gemini: ", "; openai-compatible: ", "loading")
	}
}

func TestRequestWaitsOnlyForListingsThatAffectRouting(t *testing.T) {
	s := newTestEnvironment(t)
	listingTimedOut, failListing := make(chan bool, 1), make(chan bool)
	s.startAnthropicProvider("early")
	s.startGeminiProvider().handlePath("/v1beta/models", func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-r.Context().Done():
			listingTimedOut <- true
		case <-failListing:
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	s.startCompatibleProvider("late")
	run := s.launchProxiedTool(compatibleKind)
	assertResponse(t, run.postChat("early"), 200)
	assertResponse(t, run.postChat("openai-compatible/late"), 200)
	assertResponse(t, run.postChat("anthropic/none"), 404)
	assertEqual(t, "listing timeouts that the requests waited for", len(listingTimedOut), 0)
	close(failListing)
	assertResponse(t, run.postChat("late"), 200)
}

func TestKeyCommandIsNotRunForUnrelatedRequest(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("moonshot", "init", "--key-command", "echo >> runs; echo stored-key", "--base-url",
		s.startFakeServer(newModelListHandler("kimi")).URL).assertSuccess()
	s.startAnthropicProvider("claude")
	run := s.launchProxiedTool("anthropic")
	assertResponse(t, run.postChat("claude"), 200)
	run.stop().assertSuccess()
	assertEqual(t, "key command runs, including the one by init", s.readFile("runs"), "\n")
	assertResponse(t, s.launchProxiedTool("anthropic").postChat("kimi"), 200)
	assertEqual(t, "runs", s.readFile("runs"), "\n\n")
}

func TestKindPrefixRoutesToSelectedNamedProvider(t *testing.T) {
	s := newTestEnvironment(t)
	first, selected := s.addFakeProvider("first", []string{"big"}), s.addFakeProvider("selected", []string{"big"})
	assertResponse(t,
		s.launchProxiedTool(compatibleKind, "--provider", "selected").postChat("openai-compatible/big"), 200)
	assertResponse(t, s.launchGateway().postChat("openai-compatible/big"), 404)
	assertEqual(t, "requests", []int{len(first.getPostRequests()), len(selected.getPostRequests())}, []int{0, 1})
}

func TestEachCatalogRouteResolvesToItsModel(t *testing.T) {
	s := newTestEnvironment(t)
	envProvider := s.startCompatibleProvider("m")
	corp := s.addFakeProvider("corp", []string{"big", "Both"})
	local := s.addFakeProvider("local", []string{"both", "corp/odd", "local/x"})
	run := s.launchGateway()
	var routes []string
	for _, m := range decodeJSON[struct{ Data []model }](t, run.get("/pks/v1/models").body).Data {
		routes = append(routes, m.PKS.Route)
		assertResponse(t, run.postChat(m.PKS.Route), 200)
		recorded := map[string]*fakeServer{
			compatibleKind: envProvider, "corp": corp, "local": local,
		}[m.OwnedBy].lastRequest()
		assertEqual(t, m.PKS.Route, recorded.body, fmt.Sprintf(`{"model":%q}`, m.PKS.Model.Name))
		assertResponse(t, run.get("/pks/v1/models/"+url.PathEscape(m.PKS.Route)), 200, string(encodeJSON(m.PKS.Route)))
	}
	assertEqual(t, "routes", routes, []string{"m", "big", "Both", "local/both", "local/corp/odd", "local/local/x"})
	assertResponse(t, run.postChat("Local/X"), 200)
	assertEqual(t, "an id that starts with its provider's name", local.lastRequest().body, `{"model":"local/x"}`)
	assertResponse(t, run.get("/pks/v1/models/corp/big"), 200, `"route":"big"`)
	assertResponse(t, run.get("/pks/v1/models/none"), 404, "model_not_found")
	assertResponse(t, run.get("/pks/anthropic/v1/models?limit=1000"), 200, `{"type":"model","id":"local/both"`,
		`"has_more":false,"first_id":"m"`)
	assertResponse(t, run.get("/pks/gemini/v1beta/models"), 200, `{"name":"models/local/both"`)
	assertResponse(t, run.get("/pks/gemini/v1beta/models/local/both"), 200, `{"name":"models/local/both"`)

	assertResponse(t, run.get("/pks/providers/LOCAL/files?a=1"), 200)
	assertEqual(t, "provider-specific path", local.lastRequest().RequestURI+" "+
		local.lastRequest().Header.Get("Authorization"), "/v1/files?a=1 Bearer key-of-local-0123456789")
	assertResponse(t, run.get("/pks/providers/none/files"), 404, "no provider")
	assertContains(t, s.runPks("models", "--provider", "local,corp").assertSuccess().stdout, "local/both ")
	assertNotContains(t, s.runPks("models", "--provider", "corp", "--provider", "local").assertSuccess().stdout, "big")
	s.runPks("run", "--provider", " , ", "true").assertFailure(exitUsage, "requires a value")
}

func TestModelLookupWaitsOnlyForRelevantListings(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	s.addFakeProvider("slow", nil).handlePath("/v1/models", blockUntilDisconnect)
	startTime := time.Now()
	assertResponse(t, s.launchGateway().get("/pks/v1/models/m"), 200, `"route":"m"`)
	assertEqual(t, "the lookup waited for the listing timeout", time.Since(startTime) >= listingTimeout, false)
}

func TestInvalidBaseURLIsReportedOnEveryRoute(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	s.env["ANTHROPIC_BASE_URL"], s.env["ANTHROPIC_API_KEY"] = "no URL", anthropicKey
	run := s.launchGateway("--route", "--usage")
	for _, path := range []string{
		chatRoute,
		"/pks/v1/responses",
		"/pks/v1/audio/speech",
		"/pks/anthropic/v1/files",
		"/pks/providers/anthropic/v1/files",
	} {
		run.runSubtest(path, func(t *testing.T, run *session) {
			assertResponse(t, run.post(path, `{"model":"anthropic/claude"}`), 502, "ANTHROPIC_BASE_URL")
		})
	}
}

func TestPromptIsNeverSentToUnintendedProvider(t *testing.T) {
	s := newTestEnvironment(t)
	publicProvider := s.startCompatibleProvider("public", "tiny:latest", "lab/big")
	corp := s.addFakeProvider("corp", []string{"corp-large"})
	healthyRun := s.launchGateway()
	for _, name := range []string{"unlisted", "corp/unlisted"} {
		assertResponse(t, healthyRun.postChat(name), 200)
	}

	corp.handlePath("/v1/models", newJSONHandler(503, "down"))
	run := s.launchGateway()
	assertResponse(t, run.postChat("corp-large"), 503, "catalog_unavailable", "corp/corp-large", "down")
	assertResponse(t, run.post("/pks/v1/audio/speech", `{"model":"corp-voice"}`), 503, "catalog_unavailable")
	for _, name := range []string{"corp/corp-large", "public", "TINY", "lab/big:nitro"} {
		assertResponse(t, run.postChat(name), 200)
	}
	s.env["PKS_PROVIDER"] = " Corp "
	assertResponse(t, s.launchGateway().postChat("exclusive"), 200)

	const chatPrefix = "/v1/chat/completions "
	assertEqual(t, "requests to the public provider", publicProvider.getPostRequests(), []string{
		chatPrefix + `{"model":"unlisted"}`, chatPrefix + `{"model":"public"}`, chatPrefix + `{"model":"TINY"}`,
		chatPrefix + `{"model":"lab/big:nitro"}`,
	})
	assertEqual(t, "corp", corp.getPostRequests(), []string{
		chatPrefix + `{"model":"unlisted"}`, chatPrefix + `{"model":"corp-large"}`,
		chatPrefix + `{"model":"exclusive"}`,
	})
}

func compressGzip(text string) string {
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	io.WriteString(writer, text)
	writer.Close()
	return compressed.String()
}

func TestFollowUpRequestsUseOriginalProvider(t *testing.T) {
	s := newTestEnvironment(t)
	mainProvider := s.startCompatibleProvider("m", "shared")
	corp := s.registerFakeProvider("corp", []string{"big", "shared"}, "--api", "responses")
	corp.handlePath("/v1/responses", func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.RawQuery {
		case "stream":
			w.Header().Set("Content-Type", "text/event-stream")
			for _, chunk := range []string{
				"event: response.created\ndata: {\"type\":\"response.created\",\"response\":{\"i",
				`d":"streamed"}}` + "\n\n",
			} {
				io.WriteString(w, chunk)
				w.(http.Flusher).Flush()
			}
		case "gzip":
			w.Header().Set("Content-Encoding", "gzip")
			io.WriteString(w, compressGzip(`{"id":"compressed"}`))
		default:
			io.WriteString(w, `{"output":[{"id":"item"}],"id":"complete"}`)
		}
	})
	run := s.launchGateway()
	for query, id := range map[string]string{"": "complete", "stream": "streamed", "gzip": "compressed"} {
		run.runSubtest(id, func(t *testing.T, run *session) {
			assertResponse(t, run.post("/pks/v1/responses?"+query, `{"model":"big"}`), 200)
			assertResponse(t, run.get("/pks/v1/responses/"+id+"/input_items"), 200)
			assertEqual(t, "follow-up", corp.lastRequest().RequestURI, "/v1/responses/"+id+"/input_items")
		})
	}
	for _, c := range []struct {
		path, body, sentBody string
		provider             *fakeServer
	}{
		{path: "/responses/item/cancel", provider: mainProvider},
		{path: "/responses/compact", body: `{"model":"big"}`, sentBody: `{"model":"big"}`, provider: corp},
		{path: "/audio/speech", body: `{"model":"corp/shared"}`, sentBody: `{"model":"shared"}`, provider: corp},
		{path: "/audio/speech", body: `{"model":"Shared"}`, sentBody: `{"model":"Shared"}`, provider: mainProvider},
		{path: "/batches", body: `{"input_file_id":"f"}`, sentBody: `{"input_file_id":"f"}`, provider: mainProvider},
		{path: "/batches", body: `no JSON`, sentBody: `no JSON`, provider: mainProvider},
	} {
		run.runSubtest(c.path+" "+c.body, func(t *testing.T, run *session) {
			assertResponse(t, run.post("/pks/v1"+c.path, c.body), 200)
			assertEqual(t, c.path, c.provider.lastRequest().RequestURI+" "+c.provider.lastRequest().body,
				"/v1"+c.path+" "+c.sentBody)
		})
	}
	plainTextRequest := run.newRequest("POST", "/pks/v1/audio/speech", strings.NewReader(`{"model":"big"}`))
	plainTextRequest.Header.Set("Content-Type", "text/plain;charset=UTF-8")
	assertResponse(t, sendRequest(t, plainTextRequest), 200)
	assertEqual(t, "JSON body with the default Content-Type of fetch", corp.lastRequest().body, `{"model":"big"}`)
}

func TestTranslatedResponseIsRetrievedFromOriginalProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	corp := s.addFakeProvider("corp", []string{"big"}).handlePath("/v1/chat/completions",
		newJSONHandler(200, `{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}]}`))
	run := s.launchGateway()
	for _, isStreaming := range []bool{false, true} {
		createResponse := run.post("/pks/v1/responses",
			fmt.Sprintf(`{"model":"big","input":"hi","stream":%t}`, isStreaming))
		id := regexp.MustCompile(`resp_\w+`).FindString(createResponse.body)
		run.get("/pks/v1/responses/" + id)
		assertEqual(t, "follow-up", corp.lastRequest().RequestURI, "/v1/responses/"+id)
	}
}

func TestEncodedBodiesAreDecompressedForwardedOrRejected(t *testing.T) {
	s := newTestEnvironment(t)
	mainProvider, corp := s.startCompatibleProvider("m"), s.addFakeProvider("corp", []string{"big"})
	postEncoded := func(run *session, encoding, body string) httpResponse {
		request := run.newRequest("POST", chatRoute, strings.NewReader(body))
		request.Header.Set("Content-Encoding", encoding)
		return sendRequest(t, request)
	}
	run := s.launchGateway()
	assertResponse(t, postEncoded(run, "GZIP", compressGzip(`{"model":"corp/big"}`)), 200)
	assertEqual(t, "decompressed body", corp.lastRequest().body+corp.lastRequest().Header.Get("Content-Encoding"),
		`{"model":"big"}`)
	assertResponse(t, postEncoded(run, "gzip", compressGzip(`{"model":"m"}`)[:20]), 400)
	assertResponse(t, postEncoded(run, "zstd", "compressed"), 415, "zstd")
	assertEqual(t, "requests to the main provider", mainProvider.getPostRequests(), nil)

	assertResponse(t, postEncoded(s.launchGateway("--provider", "corp"), "zstd", "compressed"), 200)
	assertEqual(t, "unmodified body and encoding",
		corp.lastRequest().body+" "+corp.lastRequest().Header.Get("Content-Encoding"), "compressed zstd")
}

func TestRoutersPreferProviderThatSupportsClientAPI(t *testing.T) {
	s := newTestEnvironment(t)
	anthropic, gemini := s.startAnthropicProvider("shared"), s.startGeminiProvider("shared", "lab/a:7b")
	run := s.launchGateway("--route")
	assertResponse(t,
		run.post("/pks/gemini/v1beta/models/Shared:streamGenerateContent?alt=sse", `{"contents":[]}`), 200)
	assertResponse(t,
		run.post("/pks/gemini/v1beta/models/gemini%2Flab/a:7b:countTokens", `{"model":"models/gemini/lab/a:7b"}`), 200)
	assertResponse(t, run.post("/pks/gemini/upload/v1beta/files", `x`), 200)
	assertEqual(t, "gemini", gemini.getPostRequests(), []string{
		`/v1beta/models/shared:streamGenerateContent?alt=sse {"contents":[]}`,
		`/v1beta/models/lab/a:7b:countTokens {"model":"models/lab/a:7b"}`, `/upload/v1beta/files x`,
	})
	for _, path := range []string{
		"/pks/anthropic/v1/messages?beta=true",
		"/pks/anthropic/messages/count_tokens",
		"/pks/anthropic/v1/messages/batches",
		"/pks/providers/anthropic/messages",
	} {
		assertResponse(t, run.post(path, `{"model":"shared"}`), 200)
	}
	const body = ` {"model":"shared"}`
	assertEqual(t, "anthropic", anthropic.getPostRequests(), []string{
		"/v1/messages?beta=true" + body, "/v1/messages/count_tokens" + body, "/v1/messages/batches" + body,
		"/v1/messages" + body,
	})
	assertResponse(t, s.launchGateway("--route", "--provider", "gemini").get("/pks/anthropic/v1/files"), 404,
		"no anthropic provider")
}

func TestNodeAzureClientIsRoutedToVersionedFoundryPaths(t *testing.T) {
	s := newTestEnvironment(t)
	az, mainProvider := s.signInToFoundry(), s.startCompatibleProvider("m")
	run := s.launchGateway()
	for _, path := range []string{"/deployments/chat/chat/completions", "/responses", "/files"} {
		run.post("/pks/v1"+path+"?api-version=2025-04-01-preview", `{"model":"foundry/chat"}`)
		assertEqual(t, "requests to /openai"+path, len(az.getRequests("/openai"+path)), 1)
	}
	assertEqual(t, "requests to the main provider", mainProvider.getPostRequests(), nil)
}

func TestModelRulesApplyToEveryModelName(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider("Big", "small", "embedder")
	s.env["PKS_MODEL"] = "ignored"
	run := s.launchGateway("--model", "big", "--model", "*HAIKU*=openai-compatible/small", "--model", "claude-*=big")
	for body, expected := range map[string]string{
		`{"model":"claude-Haiku-9"}`: `{"model":"small"}`, `{"model":"gpt"}`: `{"model":"Big"}`,
		`{ }`: `{ "model":"Big"}`, `{"model":null}`: `{"model":null,"model":"Big"}`,
	} {
		run.runSubtest(body, func(t *testing.T, run *session) {
			assertResponse(t, run.post(chatRoute, body), 200)
			assertEqual(t, body, local.lastRequest().body, expected)
		})
	}
	assertResponse(t, run.post("/pks/v1/embeddings", `{"model":"embedder"}`), 200)
	assertEqual(t, "embeddings", local.lastRequest().body, `{"model":"embedder"}`)
}

func TestModelsAreResolvedBeforeTheLaunch(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider("acme-coder", "other")
	launchRun := func(options ...string) commandResult {
		return s.runPks(append(append([]string{"run"}, options...), "--", "echo", "launched")...)
	}
	assertContains(t, launchRun("--dry-run", "--model", "a*=nope,none").assertSuccess().stdout, "a* -> nope, then none")
	assertEqual(t, "requests of a dry run", len(local.getRequests("")), 0)
	launchRun("--model", "other,acme-codr").assertFailure(1, `"acme-codr"`, "similar names: acme-coder, other")
	launchRun("--model", "openai-compatible/new").assertSuccess("warning", `"new"`)
	launchRun("--model", "groq/llama").assertFailure(1, "pks providers add groq")
	launchRun("--model", "=other").assertFailure(2, "PATTERN=MODEL")

	// The groq listing request fails at the fake HTTPS_PROXY of the test environment.
	s.env["GROQ_API_KEY"] = "groq-key-0123456789"
	launchRun("--provider", compatibleKind, "--model", "groq/llama").assertFailure(1, "limited by --provider")
	assertEqual(t, "key of an unregistered provider",
		s.launchGateway("--model", "groq/llama").env["GROQ_API_KEY"], "")
	assertResponse(t, s.launchGateway("--provider", "groq").postChat("llama"), 502, `"groq: `)
	s.assertNoStore()

	s.env["TYPESAFE_BASE_URL"], s.env["TYPESAFE_API_KEY"] = s.startFakeServer(newJSONHandler(503, "down")).URL, "key"
	launchRun("--provider", "typesafe", "--model", "jev").assertFailure(1, "does not support chat")
}

func TestRequestFallsBackOnlyOnProviderError(t *testing.T) {
	newAbortingHandler := func(contentType, sentBody string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", contentType)
			io.WriteString(w, sentBody)
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}
	}
	cases := map[string]struct {
		firstHandler       http.HandlerFunc
		status             int
		firstModelRequests int // firstModelRequests counts the requests, out of two, for the first model.
	}{
		"408":     {firstHandler: newJSONHandler(408, "{}"), status: 200, firstModelRequests: 1},
		"429":     {firstHandler: newJSONHandler(429, "{}"), status: 200, firstModelRequests: 1},
		"529":     {firstHandler: newJSONHandler(529, "{}"), status: 200, firstModelRequests: 1},
		"400":     {firstHandler: newJSONHandler(400, "{}"), status: 400, firstModelRequests: 2},
		"401":     {firstHandler: newJSONHandler(401, "{}"), status: 401, firstModelRequests: 2},
		"dropped": {firstHandler: abortConnection, status: 200, firstModelRequests: 1},
		"truncated": {
			firstHandler: newAbortingHandler("application/json", `{"half`), status: 200, firstModelRequests: 1,
		},
		"empty-stream": {firstHandler: newAbortingHandler("text/event-stream", ""), status: 200, firstModelRequests: 1},
		"zero-retry-after": {firstHandler: func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(503)
		}, status: 200, firstModelRequests: 2},
	}
	s := newTestEnvironment(t)
	var requestCounts sync.Map
	upstream := s.startCompatibleProvider(append(slices.Collect(maps.Keys(cases)), "secondary")...)
	upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		var request struct{ Model string }
		json.NewDecoder(r.Body).Decode(&request)
		count, _ := requestCounts.LoadOrStore(request.Model, new(atomic.Int64))
		count.(*atomic.Int64).Add(1)
		if c, isCase := cases[request.Model]; isCase {
			c.firstHandler(w, r)
		} else {
			okHandler(w, r)
		}
	})
	options := []string{"--model", "last=429,529"}
	for name := range cases {
		options = append(options, "--model", name+"="+name+",secondary")
	}
	run := s.launchGateway(options...)
	for name, c := range cases {
		run.runSubtest(name, func(t *testing.T, run *session) {
			for _, padding := range []int{2 * smallBodyBytes, 0} {
				assertResponse(t, run.post(chatRoute,
					fmt.Sprintf(`{"model":%q,"pad":%q}`, name, strings.Repeat("x", padding))), c.status)
			}
			count, _ := requestCounts.Load(name)
			assertEqual(t, name, count.(*atomic.Int64).Load(), int64(c.firstModelRequests))
		})
	}
	for range 2 {
		assertResponse(t, run.postChat("last"), 529)
	}
	count, _ := requestCounts.Load("429")
	assertEqual(t, "requests to a model that failed in another rule", count.(*atomic.Int64).Load(), 1)
	run.stop().assertSuccess("fell back to a later model: 16")
}

func TestRequestRejectedByCapIsNotCountedAsFallback(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("first", "second").handlePath("/v1/chat/completions", newJSONHandler(503, "{}"))
	run := s.launchGateway("--model", "first,second", "--max-requests", "2")
	assertResponse(t, run.postChat("any"), 503)
	assertResponse(t, run.postChat("any"), 402)
	run.stop().assertSuccess("fell back to a later model: 1")
}

// newNestedEnvironment returns a test environment that has no providers and whose PKS_URL and PKS_TOKEN refer to
// parentRun.
func (s *testEnvironment) newNestedEnvironment(parentRun *session) *testEnvironment {
	nestedEnv := &testEnvironment{T: s.T, dir: s.TempDir(), env: maps.Clone(s.env)}
	maps.DeleteFunc(nestedEnv.env, func(name, _ string) bool {
		return strings.Contains(name, "_API_") || strings.HasSuffix(name, "_BASE_URL")
	})
	nestedEnv.env["PKS_HOME"] = nestedEnv.resolvePath("store")
	nestedEnv.env["PKS_URL"], nestedEnv.env["PKS_TOKEN"] = parentRun.url, parentRun.token
	return nestedEnv
}

func TestNestedRunAccessesProvidersThroughParent(t *testing.T) {
	s := newTestEnvironment(t)
	anthropic, corp := s.startAnthropicProvider("claude"), s.addFakeProvider("corp", []string{"big", "claude"})
	s.startGeminiProvider().handlePath("/v1beta/models", newJSONHandler(503, "gemini is down"))
	parentRun := s.launchGateway("--max-requests", "4")
	nestedEnv := s.newNestedEnvironment(parentRun)
	assertEqual(t, "catalog", nestedEnv.runPks("models", "--json").assertSuccess("gemini is down").stdout,
		s.runPks("models", "--json").assertSuccess().stdout)

	nestedProvider := nestedEnv.registerFakeProvider("nested", []string{"custom"})
	run := nestedEnv.launchGateway()
	assertResponse(t, run.postChat("corp/claude"), 200)
	assertResponse(t, run.post("/pks/anthropic/v1/messages", `{"model":"Claude"}`), 200)
	assertResponse(t, run.post("/pks/providers/anthropic/v1/files", `x`), 200)
	assertResponse(t, nestedEnv.launchProxiedTool(compatibleKind, "--provider", "corp").post("/embeddings", `y`), 200)
	assertResponse(t, run.postChat("big"), 402, "run_limit_reached")
	// The nested provider would bypass the parent's request cap.
	nestedEnv.runPks("run", "--provider", "nested", "--", "true").assertFailure(1, "nested")
	uncappedEnv := s.newNestedEnvironment(s.launchGateway())
	uncappedEnv.env["PKS_HOME"] = nestedEnv.env["PKS_HOME"]
	assertResponse(t, uncappedEnv.launchGateway().postChat("nested/custom"), 200)
	assertEqual(t, "corp", corp.getPostRequests(),
		[]string{`/v1/chat/completions {"model":"claude"}`, `/v1/embeddings y`})
	assertEqual(t, "anthropic", anthropic.getPostRequests(), []string{`/v1/messages {"model":"claude"}`, `/v1/files x`})
	assertEqual(t, "upstream key", anthropic.lastRequest().Header.Get("X-Api-Key"), anthropicKey)
	assertEqual(t, "requests to the nested run's provider", len(nestedProvider.getPostRequests()), 1)
}

func TestParentOptionsConstrainNestedRun(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"big", "small"})
	nestedEnv := s.newNestedEnvironment(s.launchGateway("--provider", "corp", "--model", "claude-*=small",
		"--model", "big"))
	nestedEnv.registerFakeProvider("nested", []string{"custom"})
	nestedEnv.runPks("run", "--provider", "nested", "--", "true").assertFailure(1, "nested")

	// This run has a nesting depth of two, and inherits only the variables that its parent sets.
	run := nestedEnv.newNestedEnvironment(nestedEnv.launchGateway()).launchGateway()
	assertEqual(t, "Anthropic base URL", run.env["ANTHROPIC_BASE_URL"], run.url+"/pks/anthropic")
	for _, name := range []string{"claude-9", "custom"} {
		assertResponse(t, run.postChat(name), 200)
	}
	assertEqual(t, "corp", corp.getPostRequests(),
		[]string{`/v1/chat/completions {"model":"small"}`, `/v1/chat/completions {"model":"big"}`})
}

func TestNestedFollowUpRequestsUseOriginalProvider(t *testing.T) {
	s := newTestEnvironment(t)
	mainProvider := s.startCompatibleProvider("m", "shared")
	corp := s.registerFakeProvider("corp", []string{"big", "shared"}, "--api", "responses,messages").
		handlePath("/v1/responses", newJSONHandler(200, `{"id":"created"}`))
	run := s.newNestedEnvironment(s.launchGateway("--model", "gpt*=big")).launchGateway()
	for _, path := range []string{"/responses", "/responses/created/cancel", "/responses/compact"} {
		assertResponse(t, run.post("/pks/v1"+path, `{"model":"gpt"}`), 200)
	}
	assertResponse(t, run.post("/pks/anthropic/v1/messages", `{"model":"shared"}`), 200)
	assertEqual(t, "corp", corp.getPostRequests(), []string{
		`/v1/responses {"model":"big"}`, `/v1/responses/created/cancel {"model":"gpt"}`,
		`/v1/responses/compact {"model":"big"}`, `/v1/messages {"model":"shared"}`,
	})
	assertEqual(t, "main", mainProvider.getPostRequests(), nil)
}

func TestNestedRunIgnoresVariablesOverriddenByParent(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["PKS_PROVIDER"], s.env["PKS_MODEL"] = "work", "work/big"
	s.runPks("run", "true").assertFailure(exitFailure, `"work"`, "PKS_PROVIDER")
	s.runPks("run", "--echo", "--", getPksBinary(), "run", "true").assertSuccess()
}
