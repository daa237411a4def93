//go:build linux

package integration

// This file tests the usage summary, the request log and spending caps.

import (
	"bufio"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// readLogSummaries returns a one-line summary of each entry in the file "log".
func (s *testEnvironment) readLogSummaries() (summaries []string) {
	s.Helper()
	for text := range strings.Lines(s.readFile("log")) {
		line := decodeJSON[struct {
			Time, Provider, Method, Path, Model string
			Error, Asked                        string
			Estimated                           bool
			Forwarded                           *bool
			Cost                                json.Number
			Status, MS                          int
			InputTokens                         *int `json:"input_tokens"`
			OutputTokens                        *int `json:"output_tokens"`
		}](s.T, text)
		_, err := time.Parse(time.RFC3339, line.Time)
		requireNoError(s.T, err)
		summary := fmt.Sprintf("%s %s %s %d %s %s/%s", line.Provider, line.Method, line.Path, line.Status, line.Model,
			encodeJSON(line.InputTokens), encodeJSON(line.OutputTokens))
		appendIf := func(condition bool, text string) {
			if condition {
				summary += " " + text
			}
		}
		appendIf(line.Cost != "", "$"+line.Cost.String())
		appendIf(line.Estimated, "estimated")
		appendIf(line.Asked != "", "for "+line.Asked)
		appendIf(line.Error != "", line.Error)
		appendIf(line.Forwarded != nil && !*line.Forwarded, "refused")
		summaries = append(summaries, summary)
	}
	return summaries
}

func TestLogAndUsageSummaryRecordEachRequest(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m").handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Accept-Encoding") != "gzip" {
			io.WriteString(w, `{"model":"m-2026","choices":[]}`)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Encoding", "gzip")
		compressed := gzip.NewWriter(w)
		io.WriteString(compressed, `{"usage":{"prompt_tokens":70,"completion_tokens":0}}`)
		compressed.Close()
	})
	s.startAnthropicProvider().handlePath("/v1/messages",
		newJSONHandler(200, `{"usage":{"input_tokens":3,"cache_read_input_tokens":50,"output_tokens":4}}`))
	s.startGeminiProvider().handlePath("/v1beta/models/flash:generateContent", newJSONHandler(429, `{"error":{}}`))
	s.writeFile("log", `{"time":"2026-01-01T00:00:00Z","provider":"earlier"}`+"\n")
	s.writeFile("prices",
		`{"claude":{"input_cost_per_token":0.002,"cache_read_input_token_cost":0.000022,`+
			`"output_cost_per_token":0.003}}`)
	run := s.launch("run", "-q", "--log", "log", "--usage", "--prices", "prices", s.writeReporter("tool"))

	compressed := run.newRequest("POST", "/chat/completions?private=1",
		strings.NewReader(`{"model":"M","messages":["private"]}`))
	compressed.Header.Set("Accept-Encoding", "br, GZIP;q=0.5, zstd")
	assertEqual(t, "encoding", sendRequest(t, compressed).header.Get("Content-Encoding"), "gzip")
	assertResponse(t, run.post("/chat/completions", `{"model":"m"}`), 200)
	assertResponse(t, run.get("/models"), 200)
	assertResponse(t, run.post("/chat/completions", `{}`), 404)
	run.url = run.env["ANTHROPIC_BASE_URL"]
	assertResponse(t, run.post("/v1/messages", `{"messages":[{"model":"decoy"}],"model":"claude"}`), 200)
	assertResponse(t, run.get("/v1/"+run.token), 200)
	run.url = run.env["GOOGLE_GEMINI_BASE_URL"]
	assertResponse(t, run.post("/v1beta/models/flash:generateContent", `{}`), 429)

	assertEqual(t, "usage", run.stop().assertSuccess().stderr, `pks: usage
  Provider           Model   Requests  Input tokens      Output tokens   Cached  Errors          Cost
  -                  -       0         -                 -               -       1 (1 rejected)  -
  anthropic          -       1         -                 -               -       0               -
  anthropic          claude  1         53                4               50      0               $0.0191
  gemini             flash   1         -                 -               -       1               -
  openai-compatible  m       2         70 (+1 unknown)   0 (+1 unknown)  -       0               unknown
  Total                      5         123 (+1 unknown)  4 (+1 unknown)  50      2 (1 rejected)  $0.0191 (+2 unknown)
`)
	assertEqual(t, "log", s.readLogSummaries(), []string{
		"earlier   0  null/null",
		"openai-compatible POST /pks/v1/chat/completions 200 m 70/0 for M",
		"openai-compatible POST /pks/v1/chat/completions 200 m null/null",
		" POST /pks/v1/chat/completions 404  null/null model_not_found refused",
		"anthropic POST /v1/messages 200 claude 53/4 $0.0191",
		"anthropic GET /v1/[hidden] 200  null/null",
		"gemini POST /v1beta/models/flash:generateContent 429 flash null/null rate_limited",
	})
	assertNotContains(t, s.readFile("log"), "private", "null")
}

func TestFoundryDeploymentIsPricedAsItsModel(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry().handlePath("/openai/deployments/notes/chat/completions",
		newJSONHandler(200, `{"usage":{"prompt_tokens":1,"completion_tokens":2}}`))
	s.writeFile("prices", `{"azure/gpt-5.2":{"input_cost_per_token":0.1,"output_cost_per_token":0.2}}`)
	run := s.launch("run", "--log", "log", "--prices", "prices", s.writeReporter("tool"))
	assertResponse(t, run.post("/deployments/notes/chat/completions", `{"model":"other"}`), 200)
	run.stop().assertSuccess()
	assertEqual(t, "log", s.readLogSummaries(),
		[]string{"foundry POST /pks/v1/deployments/notes/chat/completions 200 notes 1/2 $0.5"})
}

func TestAcceptEncodingIsLimitedToSupportedEncodings(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	metered := s.launchProxiedTool(compatibleKind, "--usage")
	unmetered := s.launchProxiedTool(compatibleKind, "--max-requests", "9")
	for acceptEncoding, expected := range map[string]string{
		"br":           "identity",
		"gzip;q=0, *":  "identity",
		"*":            "gzip",
		"deflate,gzip": "gzip",
	} {
		t.Run(acceptEncoding, func(t *testing.T) {
			assertResponse(t,
				metered.sendRawRequest("GET /", "Accept-Encoding: "+acceptEncoding).readFullResponse(), 200)
			assertEqual(t, acceptEncoding, upstream.lastRequest().Header.Get("Accept-Encoding"), expected)
			assertResponse(t,
				unmetered.sendRawRequest("GET /", "Accept-Encoding: "+acceptEncoding).readFullResponse(), 200)
			assertEqual(t, "Accept-Encoding without --usage", upstream.lastRequest().Header.Get("Accept-Encoding"),
				expected)
		})
	}
	assertResponse(t, metered.get("/"), 200)
	assertEqual(t, "Accept-Encoding when the client omits it", upstream.lastRequest().Header["Accept-Encoding"], nil)
}

func TestRequestsWithoutResponseAreLogged(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider().handlePath("/v1/slow", blockUntilDisconnect).
		handlePath("/v1/drop", abortConnection)
	run := s.launchProxiedTool(compatibleKind, "--log", "log")
	assertResponse(t, run.post("/drop", ""), 502)
	run.sendRawRequest("GET /slow")
	waitUntil(t, "the provider receives the request", func() bool { return len(upstream.getRequests("/v1/slow")) == 1 })
	run.stop().assertSuccess()
	assertEqual(t, "log", s.readLogSummaries(), []string{
		"openai-compatible POST /drop 502  null/null upstream_error",
		"openai-compatible GET /slow 499  null/null client_closed",
	})
}

func TestLogFileErrorsAreReported(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.runPks("run", "--log", "missing/log", "echo", "ran").assertFailure(exitFailure, "missing/log")
	run := s.launchProxiedTool(compatibleKind, "--log", "/dev/full")
	for range 3 {
		assertResponse(t, run.get("/"), 200)
	}
	assertEqual(t, "warnings", strings.Count(run.stop().assertSuccess("no space left").stderr, "warning"), 1)
}

func TestUsageOptionWarnsWhenToolUsesNoProxy(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	s.runPks("exec", "--usage", s.writeBoundTool(compatibleKind, map[string]string{"K": "{apikey}"})).
		assertSuccess("uses no proxy")
}

func TestParallelRunsShareALog(t *testing.T) {
	s := newTestEnvironment(t)
	s.spawnBinary = getUninstrumentedBinary()
	s.startCompatibleProvider()
	var waitGroup sync.WaitGroup
	for _, run := range []*session{
		s.launchProxiedTool(compatibleKind, "--log", "log"),
		s.launchProxiedTool(compatibleKind, "--log", "log"),
		s.launchProxiedTool(compatibleKind, "--log", "log"),
	} {
		waitGroup.Go(func() {
			for range 50 {
				run.get("/" + strings.Repeat("x", 9000))
			}
			run.stop()
		})
	}
	waitGroup.Wait()
	assertEqual(t, "log line count", len(s.readLogSummaries()), 150)
}

func TestRequestCapAppliesToConcurrentRequestsAcrossProxies(t *testing.T) {
	s := newTestEnvironment(t)
	local, anthropic := s.startCompatibleProvider("m"), s.startAnthropicProvider()
	run := s.launch("run", "--max-requests", "5", s.writeReporter("tool"))
	anthropicRun := *run
	anthropicRun.url = run.env["ANTHROPIC_BASE_URL"]
	var rejectedCount atomic.Int64
	var waitGroup sync.WaitGroup
	for i := range 40 {
		waitGroup.Go(func() {
			if actual := []*session{run, &anthropicRun}[i%2].post("/embeddings",
				`{"model":"m"}`); actual.status == 402 && strings.Contains(actual.body, `"code":"run_limit_reached"`) {
				rejectedCount.Add(1)
			}
		})
	}
	waitGroup.Wait()
	assertEqual(t, "rejected requests", rejectedCount.Load(), 35)
	assertEqual(t, "forwarded requests",
		len(local.getRequests("/v1/embeddings"))+len(anthropic.getRequests("/embeddings")), 5)
	assertResponse(t, run.get("/models"), 200)
	assertResponse(t, anthropicRun.sendRawRequest("GET /realtime", upgradeHeaders...).readFullResponse(), 402)
}

func TestRequestCapCountsOnlyForwardedRequests(t *testing.T) {
	s := newTestEnvironment(t)
	releaseListing := make(chan bool)
	upstream := s.startCompatibleProvider().handlePath("/v1/models", func(w http.ResponseWriter, r *http.Request) {
		<-releaseListing
		newModelListHandler("m")(w, r)
	})
	run := s.launch("run", "--max-requests", "1", s.writeReporter("tool"))
	abandonedConn := run.sendRawRequest("POST "+chatRoute, "Content-Length: 13")
	io.WriteString(abandonedConn.Conn, `{"model":"m"}`)
	waitUntil(t, "the model listing is in progress", func() bool { return len(upstream.getRequests("")) == 1 })
	abandonedConn.Conn.(*net.TCPConn).CloseWrite()
	abandonedConn.readRemaining()
	close(releaseListing)
	assertResponse(t, run.post("/chat/completions", `{"model":"m"}`), 200)
	assertResponse(t, run.post("/chat/completions", `{"model":"m"}`), 402, "limit of 1 request;")
}

func TestBlockedLogOrStderrDoesNotBlockRun(t *testing.T) {
	t.Parallel()
	for _, hasReader := range []bool{false, true} {
		t.Run(fmt.Sprint("reader ", hasReader), func(t *testing.T) {
			s := newTestEnvironment(t)
			s.startCompatibleProvider()
			requireNoError(t, syscall.Mkfifo(s.resolvePath("log"), 0o600))
			if hasReader {
				reader, err := os.OpenFile(s.resolvePath("log"), os.O_RDONLY|syscall.O_NONBLOCK, 0)
				requireNoError(t, err)
				defer reader.Close()
			}
			run := s.launchProxiedTool(compatibleKind, "--log", "log")
			for range 20 {
				// Each log line contains the path twice.
				assertResponse(t, run.get("/"+strings.Repeat("x", 10_000)), 200)
			}
			run.stop().assertSuccess("could not be written: " + map[bool]string{false: "20", true: "17"}[hasReader])
		})
	}
	t.Run("stderr", func(t *testing.T) {
		s := newTestEnvironment(t)
		reader, writer, err := os.Pipe()
		requireNoError(t, err)
		defer reader.Close()
		defer writer.Close()
		cmd := s.newCommand(getPksBinary(), "run", "-q", "--echo", "--usage", "--", "sh", "-c",
			"head -c 65536 /dev/zero >&2; exit 7")
		cmd.Stderr = writer
		cmd.Run()
		assertEqual(t, "exit code", getExitCode(cmd), 7)
	})
}

func TestLogOnStderrSharesItsOffset(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	shell := s.newCommand("sh", "-c", "pks run -q --log /dev/stderr --usage "+s.writeReporter("tool")+" 2>both")
	input, err := shell.StdinPipe()
	requireNoError(t, err)
	output, err := shell.StdoutPipe()
	requireNoError(t, err)
	requireNoError(t, shell.Start())
	process := &backgroundProcess{
		T: t, cmd: shell, stdin: input, stdout: bufio.NewReader(output), stderr: &syncBuffer{},
	}
	child := parseReport(t, process.readLine())
	run := &session{process, child, child.env["OPENAI_BASE_URL"], child.env["OPENAI_API_KEY"]}
	assertResponse(t, run.get("/files"), 200)
	run.stop().assertSuccess()
	line, table, _ := strings.Cut(s.readFile("both"), "\n")
	assertEqual(t, "path", decodeJSON[struct{ Path string }](t, line).Path, "/pks/v1/files")
	assertContains(t, table, "pks: usage\n", "Total")
}

func TestEachAttemptOfTranslatedFallbackIsLogged(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider("first").handlePath("/v1/messages", newJSONHandler(529, `{"error":{"message":"busy"}}`))
	s.startCompatibleProvider("second").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			io.WriteString(w, formatChatEvent("twelve bytes"))
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		})
	run := s.launch("run", "--model", "first,second", "--log", "log", s.writeReporter("tool"))
	assertResponse(t, run.post("/responses", `{"model":"any","input":"Hi","stream":true}`), 200, "response.failed")
	assertResponse(t, run.post("/responses", `{"model":"any","input":"Hi","conversation":"c"}`), 400)
	run.stop().assertSuccess()
	assertEqual(t, "log", s.readLogSummaries(), []string{
		"anthropic POST /pks/v1/responses 529 first null/null for any overloaded",
		"openai-compatible POST /pks/v1/responses 200 second 11/3 estimated for any answer_cut",
		"openai-compatible POST /pks/v1/responses 400 second null/null for any cannot_be_translated refused",
	})
	assertContains(t, s.readFile("log"), `"api":"responses","upstream_api":"messages"`,
		`"api":"responses","upstream_api":"chat"`)
}

func formatChatEvent(text string) string {
	return `data: {"id":"chatcmpl-0123456789","object":"chat.completion.chunk","created":1700000000,"model":"m",` +
		`"choices":[{"index":0,"delta":{"content":"` + text + `"},"finish_reason":null}]}` + "\n\n"
}

const meteredPrices = `{"m":{"input_cost_per_token":0.00001,"output_cost_per_token":0.0001}}`

func TestMeterRequestsUsageInChatStreams(t *testing.T) {
	s := newTestEnvironment(t)
	const textEvent, usageEvent, doneEvent = `data: {"choices":[{"delta":{"content":"twelve bytes"}}]}` + "\n\n",
		`data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":6}}` + "\n\n", "data: [DONE]\n\n"
	upstream := s.startCompatibleProvider("m", "strict")
	upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		body := upstream.lastRequest().body
		requestsUsage := strings.Contains(body, `"include_usage":true`)
		w.Header().Set("Content-Type", "text/event-stream")
		switch {
		case strings.Contains(body, "bad") || requestsUsage && strings.Contains(body, "strict"):
			newJSONHandler(400, `{"error":"no"}`)(w, r)
		case strings.Contains(body, "long"):
			newJSONHandler(400, `{"error":"Context too long"}`)(w, r)
		case requestsUsage:
			io.WriteString(w, textEvent+usageEvent+doneEvent)
		default:
			io.WriteString(w, textEvent+doneEvent)
		}
	})
	run := s.launch("run", "--log", "log", "--usage", s.writeReporter("tool"))
	directRun := *run
	directRun.url = strings.TrimSuffix(run.url, "/pks/v1")
	for _, c := range []struct {
		session        *session
		body, expected string
	}{
		{session: run, body: `{"model":"m","stream":true,"long":1}`, expected: `{"error":"Context too long"}`},
		{session: run, body: `{"model":"m","stream":true,"bad":1}`, expected: `{"error":"no"}`},
		{session: run, body: `{"model":"M","stream":true}`, expected: textEvent + doneEvent},
		{session: run, body: `{"model":"m","stream":true,"bad":1}`, expected: `{"error":"no"}`},
		{
			session: run, body: `{"model":"m","stream":true,"stream_options":{"include_usage":true}}`,
			expected: textEvent + usageEvent + doneEvent,
		},
		{session: &directRun, body: `{"model":"m","stream":true}`, expected: textEvent + doneEvent},
		{session: &directRun, body: `{"model":"strict","stream":true}`, expected: textEvent + doneEvent},
		{session: run, body: `{"model":"strict","stream":true}`, expected: textEvent + doneEvent},
	} {
		assertEqual(t, c.body, c.session.post("/chat/completions", c.body).body, c.expected)
	}
	assertEqual(t, "unmodified request body", upstream.lastRequest().body, `{"model":"strict","stream":true}`)
	run.stop().assertSuccess(" ~16 ", " ~6 ", "~ estimated: the actual token counts are unknown for 2 of the requests")
	const routedPrefix, directPrefix = "openai-compatible POST /pks/v1/chat/completions ",
		"openai-compatible POST /chat/completions "
	assertEqual(t, "log", s.readLogSummaries(), []string{
		routedPrefix + "400 m null/null bad_request",
		routedPrefix + "400 m null/null bad_request", routedPrefix + "400 m null/null bad_request",
		routedPrefix + "200 m 5/6 for M",
		routedPrefix + "400 m null/null bad_request",
		routedPrefix + "200 m 5/6",
		directPrefix + "200 m 5/6",
		directPrefix + "400 strict null/null bad_request", directPrefix + "200 strict 8/3 estimated",
		routedPrefix + "200 strict 8/3 estimated",
	})
}

func TestRequestWaitsForPendingStreamReservation(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			io.WriteString(w,
				`data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":995}}`+"\n\ndata: [DONE]\n\n")
			w.(http.Flusher).Flush()
			blockUntilDisconnect(w, r)
		})
	run := s.launch("run", "--max-tokens", "1k", "--log", "log", s.writeReporter("tool"))
	const body = `{"model":"m","stream":true}`
	firstResponse, err := testTransport.RoundTrip(run.newRequest("POST", "/chat/completions", strings.NewReader(body)))
	requireNoError(t, err)
	_, err = io.ReadFull(firstResponse.Body, make([]byte, len("data: [DONE]\n\n")))
	requireNoError(t, err)
	time.AfterFunc(50*time.Millisecond, func() { firstResponse.Body.Close() })
	assertResponse(t, run.post("/chat/completions", body), 402, "run_limit_reached")
	assertEqual(t, "forwarded requests", len(upstream.getRequests("/v1/chat/completions")), 1)
	run.stop().assertSuccess("--max-tokens")
	assertEqual(t, "log", slices.Sorted(slices.Values(s.readLogSummaries())), []string{
		"openai-compatible POST /pks/v1/chat/completions 200 m 5/995",
		"openai-compatible POST /pks/v1/chat/completions 402 m null/null run_limit_reached refused",
	})
}

func TestTokenCapEstimatesUnreportedUsage(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/embeddings", newJSONHandler(200, `{"data":[]}`)).
		handlePath("/v1/completions", newJSONHandler(200,
			`{"choices":[{"text":"twelve bytes"}],"usage":{"prompt_tokens":0,"completion_tokens":0}}`))
	run := s.launchProxiedTool(compatibleKind, "--max-tokens", "12", "--log", "log")
	for _, path := range []string{"/embeddings", "/completions", "/completions"} {
		run.post(path, `{"model":"m"}`)
	}
	run.stop().assertSuccess("having used 11, and the next request may use 6")
	assertEqual(t, "log", s.readLogSummaries(), []string{
		"openai-compatible POST /embeddings 200 m 4/null estimated",
		"openai-compatible POST /completions 200 m 4/3 estimated",
		"openai-compatible POST /completions 402 m null/null run_limit_reached refused",
	})
}

func TestNestedRunUsesPricesListedByParent(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(200,
		`{"data":[{"id":"m"},{"id":"listed","pricing":{"prompt":"0.001","completion":"0.002"}}]}`)).
		handlePath("/v1/chat/completions", newJSONHandler(200,
			`{"usage":{"prompt_tokens":10,"prompt_tokens_details":{"cached_tokens":5},"completion_tokens":2}}`))
	nestedEnv := s.newNestedEnvironment(s.launchGateway("--model", "m=listed"))
	nestedEnv.writeFile("prices", meteredPrices)
	run := nestedEnv.launchGateway("--max-cost", "5", "--prices", "prices", "--log", "log")
	assertResponse(t, run.postChat("listed"), 200)
	assertResponse(t, run.postChat("m"), 402, "price_unknown", "pass --max-cost to the parent pks")
	run.stop().assertSuccess()
	assertEqual(t, "log", nestedEnv.readLogSummaries()[0],
		"openai-compatible POST /pks/v1/chat/completions 200 listed 10/2 $0.014")
}

func TestCapsFailClosed(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(200,
		`{"data":[{"id":"m"},{"id":"new"},{"id":"listed","pricing":{"prompt":"0.001","completion":"0.002"}}]}`))
	upstream.handlePath("/v1/completions", newJSONHandler(200, `{"usage":{"prompt_tokens":1,"completion_tokens":2}}`))
	upstream.handlePath("/v1/responses/r", newJSONHandler(200, `{"usage":{"input_tokens":1,"output_tokens":2}}`))
	upstream.handlePath("/v1/responses", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		io.WriteString(w, `data: {"delta":"twelve bytes"}`+"\n\n")
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	s.writeFile("store/prices.json", "\ufeff"+meteredPrices)
	run := s.launchProxiedTool(compatibleKind, "--max-cost", "5", "--log", "log")
	assertResponse(t, run.post("/batches", `{}`), 402, "cannot_be_metered", "POST /batches")
	assertResponse(t, run.sendRawRequest("GET /realtime", upgradeHeaders...).readFullResponse(), 402,
		"cannot_be_metered")
	assertResponse(t, run.post("/responses", `{"model":"m","background":true,"stream":true}`), 402, "cannot_be_metered")
	assertResponse(t, run.post("/completions", `{"model":"m","model":"new"}`), 402, "price_unknown",
		"store/prices.json", "input_cost_per_token")
	assertResponse(t, run.post("/completions", `{"model":"listed"}`), 200)
	assertResponse(t, run.get("/responses/r"), 200)
	interruptedConn := run.sendRawRequest("POST /responses", "Content-Length: 13")
	io.WriteString(interruptedConn.Conn, `{"model":"m"}`)
	interruptedConn.readRemaining()
	run.stop().assertSuccess("a request was rejected: pks cannot meter", `{"openai-compatible/new": {`)
	assertEqual(t, "log", s.readLogSummaries(), []string{
		"openai-compatible POST /batches 402  null/null cannot_be_metered refused",
		"openai-compatible GET /realtime 402  null/null cannot_be_metered refused",
		"openai-compatible POST /responses 402 m null/null cannot_be_metered refused",
		"openai-compatible POST /completions 402 new null/null price_unknown refused",
		"openai-compatible POST /completions 200 listed 1/2 $0.005",
		"openai-compatible GET /responses/r 200  null/null",
		"openai-compatible POST /responses 200 m 4/3 $0.00034 estimated answer_cut",
	})
}

func TestPriceErrorsPreventLaunchOnlyIfPricesAreRequired(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m", "new")
	s.writeFile("store/prices.json", "\ufeff"+meteredPrices)
	s.runPks("run", "--max-cost", "5", "--model", "m,new", "echo").
		assertFailure(exitFailure, `"new"`, "input_cost_per_token")
	s.runPks("run", "--usage", "--prices", "missing", "echo").assertFailure(exitFailure, "missing", "no such file")
	s.writeFile("store/prices.json", "{")
	s.runPks("run", "--usage", "echo").assertFailure(exitFailure, "prices.json", "line 1")
	s.runPks("run", "--max-tokens", "1k", "echo").assertSuccess()
}
