//go:build linux

package main

// This file contains the soak test of pks serve.

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// TestServeSoak runs pks serve inside the test process, so that its memory and goroutines can be measured.
func TestServeSoak(t *testing.T) {
	const warmupRequests = 600
	const memoryTolerance = 512 << 10
	requestCount := getSoakRequestCount(2 * warmupRequests)
	provider := httptest.NewUnstartedServer(http.HandlerFunc(serveScenarioProvider))
	provider.Config.ErrorLog = discardLogger
	provider.Start()
	defer provider.Close()
	home, traceDir := t.TempDir(), t.TempDir()
	t.Setenv("PKS_HOME", home)
	// Unique model names have no price, so under a budget they require a free local provider. Only the fallback model
	// has a price.
	const prices = `{"vllm/m":{"input_cost_per_token":1e-9,"output_cost_per_token":1e-9}}`
	requireNoError(t, os.WriteFile(filepath.Join(home, "prices.json"), []byte(prices), 0o600))
	t.Setenv("PKS_URL", "")
	parseInvocation := func(line string) *invocation {
		call, err := parseCommandLine(strings.Fields(line))
		requireNoError(t, err)
		return call
	}
	// With a single provider, pks would not record which provider created a response.
	for _, name := range []string{"vllm", "other"} {
		addInvocation := parseInvocation("providers add " + name + " --no-key --api chat,responses " +
			"--base-url " + provider.URL)
		requireNoError(t, addInvocation.command.run(addInvocation))
	}
	serveInvocation := parseInvocation("serve --provider other,vllm --model fallback*=vllm/down,vllm/m " +
		"--log /dev/null --usage --max-tokens 1000000M --budget 1000/month --trace " + traceDir)
	options := readServeOptions(serveInvocation)
	providers, err := resolveProviders(options.gateway, false)
	requireNoError(t, err)
	g, server, err := prepareServer(options, providers, newEnvironment())
	requireNoError(t, err)
	g.start()
	defer stopListeners(g.listeners)
	serverSession := &testSession{T: t, url: server.url, token: g.token}

	sendRequests := func(firstIndex, lastIndex int) {
		// The requests are sent in batches, which limits the disk usage of the trace.
		for ; firstIndex <= lastIndex && !t.Failed(); firstIndex += warmupRequests {
			batchEnd := min(firstIndex+warmupRequests-1, lastIndex)
			sendInParallel(t, firstIndex, batchEnd, func(n int) error {
				return sendScenarioRequest(serverSession, uint64(n))
			})
			waitUntil(t, "no response is active", func() bool { return server.activeResponses.Load() == 0 })
			if fileCount := clearTraceDir(t, g.tracer); fileCount < (batchEnd-firstIndex)/2 {
				t.Errorf("the trace of requests %d to %d has %d files, expected at least %d",
					firstIndex, batchEnd, fileCount, (batchEnd-firstIndex)/2)
			}
		}
	}
	maxGoroutines := runtime.NumGoroutine() + 2 // The listener and ledger goroutines start later.
	maxDescriptors := countOpenDescriptors()
	measureIdleHeap := func() int64 {
		waitUntil(t, "goroutine and descriptor counts have returned to the baseline", func() bool {
			testClient.CloseIdleConnections()
			getUpstreamTransport().CloseIdleConnections()
			isIdle := server.activeResponses.Load() == 0 && len(server.limiter.slots) <= 1
			return isIdle && runtime.NumGoroutine() <= maxGoroutines && countOpenDescriptors() <= maxDescriptors
		})
		var memStats runtime.MemStats
		runtime.GC()
		runtime.GC() // A sync.Pool is emptied only after two GC cycles.
		runtime.ReadMemStats(&memStats)
		return int64(memStats.HeapAlloc)
	}
	sendRequests(1, warmupRequests)
	heapBefore := measureIdleHeap()
	sendRequests(warmupRequests+1, requestCount)
	heapWithCaches := measureIdleHeap()
	clearBoundedCache(t, &g.router.responseOwners.providerNames)
	clearBoundedCache(t, &g.dispatcher.learnedQuirks)
	heapAfter := measureIdleHeap()
	t.Logf("heap: %d KiB after %d requests; %d KiB after %d, and %d KiB without response ids and quirks",
		heapBefore>>10, warmupRequests, heapWithCaches>>10, requestCount, heapAfter>>10)
	if heapAfter > heapBefore+memoryTolerance {
		t.Errorf("the heap grew by %d bytes, expected at most %d", heapAfter-heapBefore, memoryTolerance)
	}
	ledger, err := readLedger(time.Time{}, groupByModel)
	requireNoError(t, err)
	assertEqual(t, "reserved cost", ledger.reservedCost, 0)
	assertEqual(t, "a fallback is counted", g.dispatcher.warnings.fallbackCount.Load() > 0, true)
	assertEqual(t, "fallback cost is recorded", ledger.totals[totalKey].cost.sum > 0, true)
}

func clearTraceDir(t *testing.T, trace *tracer) (fileCount int) {
	waitUntil(t, "the trace is written", func() bool {
		trace.mu.Lock()
		defer trace.mu.Unlock()
		requireNoError(t, trace.firstErr)
		return trace.drained == nil
	})
	entries, err := os.ReadDir(trace.directory)
	requireNoError(t, err)
	for _, entry := range entries {
		requireNoError(t, trace.root.Remove(entry.Name()))
	}
	return len(entries)
}

// clearBoundedCache checks the entry count of r and clears r, so that any remaining heap growth indicates a leak.
func clearBoundedCache[Key comparable, Value any](t *testing.T, r *boundedCache[Key, Value]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if count := len(r.current) + len(r.previous); count < 10 || count > 2*cacheGenerationSize {
		t.Errorf("%T has %d entries, expected 10 to %d", r, count, 2*cacheGenerationSize)
	}
	r.current, r.previous = nil, nil
}

// sendScenarioRequest sends a request with a random scenario and a unique model name, in one of the four APIs, and
// checks the response.
func sendScenarioRequest(serverSession *testSession, seed uint64) error {
	random := rand.New(rand.NewPCG(seed, 1))
	scenario := []string{
		"rate-limited", "server-error", "drop", "truncate", "stall", "unauthenticated", "responses-only",
		"success", "success", "success", "success", "success",
	}[random.IntN(12)]
	model := fmt.Sprint([]string{"vllm/m", "vllm/m", "vllm/m", "fallback"}[random.IntN(4)], seed)
	isStreaming := random.IntN(2) == 0
	if scenario == "responses-only" {
		model = fmt.Sprint("vllm/m", seed) // A quirk learned for the fallback model would affect all requests.
	}
	prompt := fmt.Sprintf("scenario:%s:%d:%s", scenario, seed, strings.Repeat("word ", random.IntN(500)))
	bodyPrefix := fmt.Sprintf(`{"model":%q,"stream":%v,`, model, isStreaming)
	messages := fmt.Sprintf(`"max_tokens":9,"messages":[{"role":"user","content":%q}]}`, prompt)
	geminiMethod := map[bool]string{false: ":generateContent", true: ":streamGenerateContent?alt=sse"}[isStreaming]
	geminiBody := fmt.Sprintf(`{"contents":[{"role":"user","parts":[{"text":%q}]}]}`, prompt)
	pathAndBody := [][2]string{
		{"/pks/v1/chat/completions", bodyPrefix + messages},
		{"/pks/v1/responses", bodyPrefix + fmt.Sprintf(`"input":%q}`, prompt)},
		{"/pks/anthropic/v1/messages", bodyPrefix + messages},
		{"/pks/gemini/v1beta/models/" + model + geminiMethod, geminiBody},
	}[random.IntN(4)]

	ctx, disconnect := context.WithTimeout(context.Background(), testTimeout)
	defer disconnect()
	request := serverSession.newRequest(http.MethodPost, pathAndBody[0], strings.NewReader(pathAndBody[1]))
	request = request.WithContext(ctx)
	if scenario == "unauthenticated" {
		request.Header.Del("Authorization")
	}
	if scenario == "stall" {
		stalledClientCancels.Store(fmt.Sprint(seed), disconnect)
		defer stalledClientCancels.Delete(fmt.Sprint(seed))
	}
	var status int
	var body []byte
	response, err := testClient.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		status = response.StatusCode
		body, err = io.ReadAll(response.Body)
	}
	isComplete := err == nil && status == 200 && strings.Contains(string(body), "second half")
	expected, hasStatus := map[string]int{
		"rate-limited": 429, "server-error": 500, "drop": 502, "unauthenticated": 401,
	}[scenario]
	expectsCompletion := scenario == "success" || scenario == "responses-only"
	if hasStatus && status != expected || isComplete != expectsCompletion || ctx.Err() == context.DeadlineExceeded {
		return fmt.Errorf("%s, scenario %s: status %d, error %v: %.300s", pathAndBody[0], scenario, status, err, body)
	}
	return nil
}

// stalledClientCancels maps each seed to the function that disconnects its client, so that the provider can disconnect
// the client mid-response.
var stalledClientCancels sync.Map

var scenarioResponseCount atomic.Int64

// serveScenarioProvider is a fake provider for the chat and responses APIs. It simulates the scenario named in the
// prompt.
func serveScenarioProvider(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/models" {
		newModelListHandler("m", "down")(w, r)
		return
	}
	body, _ := io.ReadAll(r.Body)
	_, rest, _ := strings.Cut(string(body), "scenario:")
	scenario, rest, _ := strings.Cut(rest, ":")
	isChat := r.URL.Path == "/chat/completions"
	status := map[string]int{"rate-limited": 429, "server-error": 500}[scenario]
	switch {
	case strings.Contains(string(body), `"model":"down"`):
		status = 503
	case scenario == "responses-only" && isChat:
		newJSONHandler(404, `{"error":{"message":"This model is only supported in v1/responses"}}`)(w, r)
		return
	case scenario == "drop":
		panic(http.ErrAbortHandler)
	}
	if status != 0 {
		newJSONHandler(status, `{"error":{"message":"unavailable"}}`)(w, r)
		return
	}
	chunks := buildScenarioResponse(isChat, strings.Contains(string(body), `"stream":true`))
	w.Header().Set("Content-Type", "application/json")
	if strings.HasPrefix(chunks[0], "data:") {
		w.Header().Set("Content-Type", "text/event-stream")
	}
	io.WriteString(w, chunks[0])
	w.(http.Flusher).Flush()
	switch scenario {
	case "truncate":
		panic(http.ErrAbortHandler)
	case "stall":
		seed, _, _ := strings.Cut(rest, ":")
		if disconnect, isWaiting := stalledClientCancels.Load(seed); isWaiting {
			disconnect.(context.CancelFunc)()
		}
		blockUntilDisconnect(w, r)
	default:
		io.WriteString(w, chunks[1])
	}
}

func buildScenarioResponse(isChat, isStreaming bool) [2]string {
	id := fmt.Sprintf(`"id":"resp_%d"`, scenarioResponseCount.Add(1))
	const chatUsage = `"usage":{"prompt_tokens":5,"completion_tokens":4}`
	const output = `"status":"completed","output":[{"type":"message","id":"msg_1","role":"assistant",` +
		`"content":[{"type":"output_text","text":"first, second half"}]}],"usage":{"input_tokens":5,"output_tokens":4}}`
	formatEvent := func(data string) string { return "data: " + data + "\n\n" }
	formatDelta := func(text string) string {
		return formatEvent(`{"type":"response.output_text.delta","item_id":"msg_1","output_index":0,` +
			`"content_index":0,"delta":"` + text + `"}`)
	}
	switch {
	case isChat && isStreaming:
		return [2]string{formatEvent(`{` + id + `,"choices":[{"delta":{"content":"first, "}}]}`),
			formatEvent(`{`+id+`,"choices":[{"delta":{"content":"second half"},"finish_reason":"stop"}],`+
				chatUsage+`}`) + formatEvent("[DONE]")}
	case isChat:
		return [2]string{`{` + id + `,`, `"choices":[{"message":{"role":"assistant","content":"first, second half"},` +
			`"finish_reason":"stop"}],` + chatUsage + `}`}
	case isStreaming:
		return [2]string{formatEvent(`{"type":"response.created","response":{`+id+`}}`) + formatDelta("first, "),
			formatDelta("second half") +
				formatEvent(`{"type":"response.completed","response":{`+id+`,`+output+`}`)}
	}
	return [2]string{`{` + id + `,`, output}
}
