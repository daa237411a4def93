//go:build linux

package integration

// This file tests reservation-based caps, budgets shared between runs, the ledger and pks usage.

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// A billingProvider is a fake provider that always generates max_tokens tokens and charges the rates in meteredPrices.
// billedUnits counts units of $0.00001.
type billingProvider struct {
	*fakeServer
	billedUnits atomic.Int64
	shouldBlock atomic.Bool // If shouldBlock is set, the provider never responds.
}

func (s *testEnvironment) addBillingProvider() *billingProvider {
	b := &billingProvider{fakeServer: s.addFakeProvider("corp", []string{"m"})}
	s.writeFile("store/prices.json", meteredPrices)
	b.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		params := struct {
			Limit int64 `json:"max_tokens"`
			N     int64
		}{64_000, 1}
		json.NewDecoder(r.Body).Decode(&params)
		inputTokens, outputTokens := r.ContentLength/4, params.Limit*params.N
		b.billedUnits.Add(inputTokens + 10*outputTokens)
		if b.shouldBlock.Load() {
			blockUntilDisconnect(w, r)
			return
		}
		time.Sleep(5 * time.Millisecond)
		fmt.Fprintf(w,
			`{"choices":[{"message":{"content":"On."},"finish_reason":"stop"}],`+
				`"usage":{"prompt_tokens":%d,"completion_tokens":%d}}`, inputTokens, outputTokens)
	})
	return b
}

func (b *billingProvider) assertCostInRange(t *testing.T, minCost, maxCost float64) {
	t.Helper()
	if cost := float64(b.billedUnits.Load()) / 1e5; cost < minCost || cost > maxCost {
		t.Errorf("the billed cost is $%v, expected $%v to $%v", cost, minCost, maxCost)
	}
}

func buildChatBody(maxTokens int) string {
	return fmt.Sprintf(`{"model":"m","max_tokens":%d,"messages":[{"role":"user","content":"Hi"}]}`, maxTokens)
}

type usageRow struct {
	Provider, Model     string
	Requests, Uncounted int
	Input               *int `json:"input_tokens"`
	Output              *int `json:"output_tokens"`
	Cost                *float64
}

func (s *testEnvironment) getUsageRows(options ...string) []usageRow {
	s.Helper()
	return decodeJSON[struct{ Data []usageRow }](s.T,
		s.runPks(append([]string{"usage", "--json"}, options...)...).assertSuccess().stdout).Data
}

func TestConcurrentRequestsDoNotExceedCostCap(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	run := s.launchGateway("--route", "--max-cost", "0.3")
	var waitGroup sync.WaitGroup
	for i := range 36 {
		path := []string{chatRoute, "/chat/completions", "/pks/anthropic/v1/messages"}[i%3]
		body := []string{
			buildChatBody(100), buildChatBody(700), `{"model":"m","n":2,"messages":[{"role":"user","content":"Hi"}]}`,
		}[i/3%3]
		waitGroup.Go(func() { run.post(path, body) })
	}
	waitGroup.Wait()
	corp.assertCostInRange(t, 0.29, 0.3)
	assertResponse(t, run.post(chatRoute, buildChatBody(1)), 402, "run_limit_reached", "limit of $0.3")
	assertResponse(t, run.post("/pks/anthropic/v1/messages/count_tokens", buildChatBody(1)), 200)
	run.stop().assertSuccess("the next request may cost", "--max-cost")
}

func TestMaxTokensIsReducedOnlyWhenCapWouldBeExceeded(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	run := s.launchGateway("--max-cost", "0.1")
	assertResponse(t, run.post(chatRoute, buildChatBody(400)), 200)
	assertResponse(t, run.post(chatRoute, buildChatBody(5000)), 200)
	assertEqual(t, "requests", corp.getPostRequests(),
		[]string{"/v1/chat/completions " + buildChatBody(400), "/v1/chat/completions " + buildChatBody(595)})
}

func TestSummaryCountsResponsesThatEndedAtLoweredLimit(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	const message = "truncated because pks reduced the output limit"
	run := s.launchGateway("--max-cost", "10")
	assertResponse(t, run.post(chatRoute, buildChatBody(400)), 200)
	assertNotContains(t, run.stop().stderr, message)

	run = s.launchGateway("--max-cost", "10")
	for _, maxTokens := range []int{64_000, 400, 64_000} {
		assertResponse(t, run.post(chatRoute, buildChatBody(maxTokens)), 200)
	}
	corp.handlePath("/v1/chat/completions",
		newJSONHandler(200, `{"usage":{"prompt_tokens":10,"completion_tokens":10}}`))
	assertResponse(t, run.post(chatRoute, buildChatBody(64_000)), 200)
	run.stop().assertSuccess(message + " to enforce the spending cap: 2\n")
}

func TestCancelledRequestRetainsReservation(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	corp.shouldBlock.Store(true)
	run := s.launchGateway("--max-cost", "0.25", "--log", "log")
	for i := range 3 {
		conn := run.sendRawRequest("POST "+chatRoute, fmt.Sprint("Content-Length: ", len(buildChatBody(1000))))
		io.WriteString(conn.Conn, buildChatBody(1000))
		waitUntil(t, "the provider receives the request", func() bool { return len(corp.getPostRequests()) > i })
		conn.Close()
	}
	assertResponse(t, run.post(chatRoute, buildChatBody(1000)), 402)
	corp.assertCostInRange(t, 0.24, 0.25)
	run.stop()
	assertContains(t, s.readLogSummaries()[0], "499 m 25/1000 $0.10025 estimated client_closed")
}

func TestConnectionErrorIsEstimatedOnlyIfRequestWasSent(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "Begin") {
			w.Header().Set("Content-Type", "text/event-stream")
			w.(http.Flusher).Flush()
		}
		panic(http.ErrAbortHandler)
	})
	run := s.launchGateway("--route", "--max-cost", "1", "--log", "log")
	streamingBody := strings.Replace(buildChatBody(1000), "{", `{"stream":true,`, 1)
	assertResponse(t, run.post(chatRoute, buildChatBody(1000)), 502)
	assertResponse(t, run.post(chatRoute, streamingBody), 502)
	assertResponse(t, run.post("/pks/anthropic/v1/messages", strings.Replace(streamingBody, "Hi", "Begin", 1)), 502)
	corp.Close()
	assertResponse(t, run.post(chatRoute, buildChatBody(1000)), 502, "refused")
	run.stop()
	lines := s.readLogSummaries()
	assertEqual(t, "log line count", len(lines), 4)
	for _, line := range lines[:3] {
		assertContains(t, line, "/0 $0.000", "estimated")
	}
	assertNotContains(t, lines[3], "$", "estimated")
}

// The provider bills every completed stream, and every non-streaming attempt that is completed or that the client
// cancels. The first model simulates each failure mode that triggers a fallback.
func TestAbortsAndFallbacksDoNotExceedCostCap(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := newTestEnvironment(t)
			corp := s.addBillingProvider()
			fallbackProvider := s.addFakeProvider("secondary", []string{"m"})
			newHandler := func(isFallback bool) http.HandlerFunc {
				return func(w http.ResponseWriter, r *http.Request) {
					var params struct {
						Limit  int64 `json:"max_tokens"`
						User   string
						Stream bool
					}
					json.NewDecoder(r.Body).Decode(&params)
					scenario, inputTokens := params.User, r.ContentLength/4
					if scenario == "rejected" && !isFallback {
						w.Header().Set("Retry-After", "0")
						w.WriteHeader(http.StatusServiceUnavailable)
						return
					}
					// The test client adds the cost of a stream when it receives the stream. Under CPU load any
					// stream may exceed the fallback timeout, and pks only estimates the cost of an interrupted
					// stream.
					units := inputTokens + 10*params.Limit
					if !params.Stream && scenario != "dropped" {
						corp.billedUnits.Add(units)
					}
					completeBody := fmt.Sprintf(
						`{"choices":[{"finish_reason":"length"}],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}`,
						inputTokens, params.Limit)
					switch {
					case scenario == "cancelled" && params.Stream:
						w.Header().Set("Content-Type", "text/event-stream")
						io.WriteString(w,
							`data: {"choices":[],"usage":{"prompt_tokens":0,"completion_tokens":0}}`+"\n\n")
						w.(http.Flusher).Flush()
						blockUntilDisconnect(w, r)
					case scenario == "cancelled", scenario == "unresponsive" && params.Stream && !isFallback:
						blockUntilDisconnect(w, r)
					case scenario == "dropped":
						panic(http.ErrAbortHandler)
					case params.Stream:
						w.Header().Set("Content-Type", "text/event-stream")
						w.Header().Set("X-Billed-Units", fmt.Sprint(units))
						io.WriteString(w, "data: "+completeBody+"\n\ndata: [DONE]\n\n")
					case scenario == "truncated":
						w.Header().Set("Content-Length", fmt.Sprint(len(completeBody)))
						io.WriteString(w, completeBody[:13])
					default:
						io.WriteString(w, completeBody)
					}
				}
			}
			corp.handlePath("/v1/chat/completions", newHandler(false))
			fallbackProvider.handlePath("/v1/chat/completions", newHandler(true))
			limitOptions := [][]string{{"--max-cost", "0.5"}, {"--budget", "0.5/month"}}[seed%2]
			run := s.launchGateway(append(limitOptions, "--model", "corp/m,secondary/m", "--fallback-after", "0.05")...)
			var clients sync.WaitGroup
			for client := range uint64(5) {
				clients.Go(func() {
					random := rand.New(rand.NewPCG(seed, client))
					for status := 0; status != http.StatusPaymentRequired; {
						scenario := []string{
							"complete", "rejected", "cancelled", "unresponsive", "truncated", "dropped",
						}[random.IntN(6)]
						body := fmt.Sprintf(
							`{"model":"m","user":%q,"stream":%t,"max_tokens":%d,`+
								`"messages":[{"role":"user","content":%q}]}`,
							scenario, random.IntN(2) == 0, 1+random.IntN(300), strings.Repeat("Hi ", random.IntN(200)))
						timeout := map[bool]time.Duration{
							true: 60 * time.Millisecond, false: time.Minute,
						}[scenario == "cancelled"]
						ctx, cancel := context.WithTimeout(t.Context(), timeout)
						request := run.newRequest(http.MethodPost, chatRoute, strings.NewReader(body))
						if response, err := http.DefaultClient.Do(request.WithContext(ctx)); err == nil {
							io.Copy(io.Discard, response.Body)
							status = response.StatusCode
							units, _ := strconv.ParseInt(response.Header.Get("X-Billed-Units"), 10, 64)
							corp.billedUnits.Add(units)
						}
						cancel()
					}
				})
			}
			clients.Wait()
			corp.assertCostInRange(t, 0.25, 0.5)
		})
	}
}

func TestCatalogReportsPricesUsedByMeter(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"m"})
	s.writeFile("prices", meteredPrices)
	assertResponse(t, s.launchGateway("--prices", "prices").get("/pks/v1/models"), 200,
		`"price":{"input":10,"output":100}`)
}

func TestConcurrentRunsShareBudget(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	s.env["PKS_BUDGET"] = " $0.5 / Month"
	var runs []*session
	for range 20 {
		runs = append(runs, s.launchGateway())
	}
	var waitGroup sync.WaitGroup
	for i, run := range runs {
		waitGroup.Go(func() {
			for run.post(chatRoute, buildChatBody(20+7*i)).status == 200 {
			}
		})
	}
	waitGroup.Wait()
	corp.assertCostInRange(t, 0.499, 0.5)
	assertResponse(t, runs[0].post(chatRoute, buildChatBody(1)), 402, "budget_reached", "$0.5 a month", "resets on")
	row := s.getUsageRows()[0]
	assertEqual(t, "usage row", fmt.Sprintf("%s %s %d %.5f", row.Provider, row.Model, row.Requests, *row.Cost),
		fmt.Sprintf("corp m %d %.5f", len(corp.getPostRequests()), float64(corp.billedUnits.Load())/1e5))
	assertContains(t, s.runPks("usage").assertSuccess().stdout, "corp", "█", "remains of $0.5 a month")

	s.runPks("run", "--", "true").assertFailure(exitFailure, "exhausted", "resets")
	s.runPks("run", "--budget", "1/month", "--", "true").assertSuccess()
	assertContains(t, s.spawn("serve").readLine(), "=")
}

func TestKilledRunIsCountedAndDoesNotBlockOtherRuns(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	corp.shouldBlock.Store(true)
	first := s.launchGateway("--budget", "0.15/month")
	io.WriteString(first.sendRawRequest("POST "+chatRoute,
		fmt.Sprint("Content-Length: ", len(buildChatBody(1000)))).Conn, buildChatBody(1000))
	waitUntil(t, "the provider receives the request", func() bool { return corp.billedUnits.Load() > 0 })
	first.sendSignal(syscall.SIGKILL)
	first.wait()
	corp.shouldBlock.Store(false)
	assertResponse(t, s.launchGateway("--budget", "0.15/month").post(chatRoute, buildChatBody(1000)), 200)
	corp.assertCostInRange(t, 0.149, 0.15)
	assertEqual(t, "requests", s.getUsageRows()[0].Requests, 2)
	assertContains(t, s.runPks("usage").stdout, "$0.100", "whose pks process was killed")
}

func TestRunWaitsForReservationOfActiveRun(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"m"})
	s.writeFile("store/prices.json", meteredPrices)
	corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		if len(corp.getPostRequests()) == 1 {
			time.Sleep(200 * time.Millisecond) // The second run sends its request during this delay.
		}
		io.WriteString(w, `{"usage":{"prompt_tokens":1,"completion_tokens":1}}`)
	})
	s.env["PKS_BUDGET"] = "0.15/month"
	first, second := s.launchGateway(), s.launchGateway()
	go first.post(chatRoute, buildChatBody(1000))
	waitUntil(t, "the provider receives the first request", func() bool { return len(corp.getPostRequests()) == 1 })
	assertResponse(t, second.post(chatRoute, buildChatBody(1000)), 200)
	assertEqual(t, "body of the second request", corp.lastRequest().body, buildChatBody(1000))
}

func TestNestedRunIsCountedOnceWithoutLedgerAccess(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	nested := s.newNestedEnvironment(s.launchGateway("--budget", "0.1/month"))
	nested.env["PKS_BUDGET"] = "0.1/month"
	run := nested.launchGateway("--usage")
	assertResponse(t, run.post(chatRoute, buildChatBody(5000)), 200)
	run.stop()
	corp.assertCostInRange(t, 0.099, 0.1)
	assertEqual(t, "requests", s.getUsageRows()[0].Requests, 1)
	_, err := os.Stat(nested.env["PKS_HOME"])
	assertEqual(t, "PKS_HOME of the nested run does not exist", os.IsNotExist(err), true)

	nested.runPks("run", "--budget", "1/day", "--", "true").assertSuccess("its budget applies")
	s.newNestedEnvironment(s.launchGateway()).runPks("run", "--budget", "1/day", "--", "true").
		assertFailure(exitFailure, "parent pks")
}

func TestUnwritableLedgerFailsOnlyRunsWithBudget(t *testing.T) {
	t.Parallel()
	for name, makeUnwritable := range map[string]func(path string) error{
		"symlink to /dev/full": func(path string) error { return os.Symlink("/dev/full", path) },
		"directory":            func(path string) error { return os.Mkdir(path, 0o700) },
		"newer format version": func(path string) error {
			return os.WriteFile(path, []byte(`{"version":2}`+"\n"), 0o600)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.addBillingProvider()
			requireNoError(t, makeUnwritable(s.resolvePath("store/ledger.jsonl")))
			s.runPks("run", "--budget", "5/day", "--", "true").assertFailure(exitFailure, "ledger.jsonl")
			run := s.launchGateway("--max-cost", "5")
			assertResponse(t, run.post(chatRoute, buildChatBody(10)), 200)
			run.stop().assertSuccess("cannot write the ledger")
			observedRun := s.launchGateway()
			assertResponse(t, observedRun.post(chatRoute, buildChatBody(10)), 200)
			assertEqual(t, "stderr of an observed run", observedRun.stop().assertSuccess().stderr, "")
		})
	}
}

func TestFullDiskFailsOnlyRunsWithBudget(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.writeFile("store/ledger.jsonl", `{"version":1}`+"\n")
	s.runShell("ulimit -f 0; pks ask --model m --budget 5/day Hi").
		assertFailure(exitFailure, "ledger.jsonl", "free space")
	result := s.runShell("ulimit -f 0; pks ask --model m --max-cost 9 Hi")
	assertEqual(t, "stdout", result.assertSuccess("cannot write the ledger").stdout, "On.\n")
}

func TestBudgetAllowsUnmeteredAudioRequests(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	corp.handlePath("/v1/realtime", newWebSocketHandler(func(*rawConnection) {}))
	corp.handlePath("/v1/audio/transcriptions",
		newJSONHandler(200, `{"text":"Hi","usage":{"input_tokens":14,"output_tokens":4}}`))
	run := s.launchGateway("--budget", "5/week")
	assertResponse(t, run.postForm("/pks/v1/audio/transcriptions", buildMultipartForm("m")), 200)
	run.openWebSocket("/realtime").Close()
	for _, path := range []string{
		"/batches",
		"/threads/1/runs",
		"/fine_tuning/jobs",
		"/chat/completions;x",
		"/chat/%63ompletions",
		"/v2/chat",
		"/complete",
	} {
		assertResponse(t, run.post(path, `{"model":"m"}`), 402, "cannot_be_metered")
	}
	assertResponse(t, run.sendRawRequest("GET /responses", upgradeHeaders...).readFullResponse(), 402)
	assertResponse(t, run.post("/responses", `{"model":"m","background":true}`), 402, "cannot_be_metered")
	assertResponse(t, run.post("/chat/completions", `{"model":"other"}`), 402, "--budget requires a price")
	run.stop()
	assertContains(t, s.runPks("usage").assertSuccess().stdout, "uncounted: 2 of the requests")
}

func TestLedgerRecordsAllRunsOnRealProviders(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("ask", "--echo", "--usage", "--budget", "1/day", "Hi").assertSuccess()
	for _, options := range [][]string{nil, {"--max-requests", "5"}, {"--log", "log"}} {
		run := s.launchGateway(options...)
		assertResponse(t, run.post(chatRoute, buildChatBody(10)), 200)
		run.stop()
	}
	assertEqual(t, "usage rows", string(encodeJSON(s.getUsageRows("--since", "Today"))),
		`[{"Provider":"corp","Model":"m","Requests":3,"Uncounted":0,"input_tokens":54,"output_tokens":30,`+
			`"Cost":0.00354}]`)
	assertNotContains(t, s.readFile("store/ledger.jsonl"), "Hi")
	s.runPks("usage", "--since", "1/2/2026").assertFailure(exitUsage, "2026-12-01")
}

func TestVersion1LedgerIsReadable(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("store/ledger.jsonl", readTextFile(t, "testdata/ledger-v1.jsonl"))
	s.env["TZ"] = "UTC"
	assertEqual(t, "usage JSON", s.runPks("usage", "--json", "--since", "2026-12-30").assertSuccess().stdout,
		`{"since":"2026-12-30T00:00:00Z","data":[`+
			`{"provider":"corp","model":"big","requests":3,"input_tokens":1300,"output_tokens":4020,"cost":0.0428,`+
			`"estimated":true},`+
			`{"provider":"foundry","model":"","requests":1,"input_tokens":null,"output_tokens":null,"cost":null,`+
			`"uncounted":1}]}`+"\n")
}
