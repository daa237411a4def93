package main

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the meter's caps, sums and log lines.

func newTestLogLine(model string, inputTokens int64, cost float64) *logLine {
	counts := tokenCounts{input: tokenCount{inputTokens, true}}
	return &logLine{
		provider: "p", model: model, kind: inputOnlyCall, counts: counts, cost: optionalDollars{toDollars(cost), true},
	}
}

func newCappedMeter(t testing.TB, options meterOptions, providers ...*provider) *meter {
	options.maxRequests, options.skipsHistory = -1, !options.budget.isSet()
	m, err := openMeter(options, newCatalog(providers), nil)
	requireNoError(t, err)
	t.Cleanup(m.ledgerFile.close)
	return m
}

// newTestReservation returns a reservation whose tokens cost $0.001 each.
func newTestReservation(inputTokens, outputTokens int64) *reservation {
	return &reservation{
		line: newTestLogLine("m", 0, 0), isRecordedInLedger: true, inputTokens: inputTokens, outputTokens: outputTokens,
		choiceCount: 1, minOutputTokens: 1, inputRate: 0.001, outputRate: 0.001,
	}
}

func (m *meter) settleWithTokens(r *reservation, tokens int64) {
	r.line.counts.input.value, r.line.cost.value = tokens, dollars(tokens)*oneDollar/1000
	m.settle(r)
}

func TestCapAdmitsQueuesOrReducesRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newCappedMeter(t, meterOptions{maxSpend: spend{tokens: 100}})
		outcomes := make(chan string, 9)
		startRequest := func(ctx context.Context, r *reservation) *reservation {
			go func() {
				_, err := m.admitRequest(ctx, r)
				outcomes <- cmp.Or(cmp.Or(err, &apiError{}).code, fmt.Sprint("output ", r.outputTokens))
			}()
			synctest.Wait()
			return r
		}
		assertOutcomes := func(description string, expected ...string) {
			t.Helper()
			synctest.Wait()
			var actual []string
			for len(outcomes) > 0 {
				actual = append(actual, <-outcomes)
			}
			assertEqual(t, description, actual, expected)
		}

		firstRequest := startRequest(t.Context(), newTestReservation(10, 60))
		assertOutcomes("a request within the cap", "output 60")
		secondRequest := startRequest(t.Context(), newTestReservation(10, 60))
		cancellableCtx, cancel := context.WithCancel(t.Context())
		startRequest(cancellableCtx, newTestReservation(10, 60))
		assertOutcomes("requests queued behind the first reservation")
		cancel()
		assertOutcomes("a client disconnect", "client_closed")
		m.settleWithTokens(firstRequest, 20)
		assertOutcomes("the first request settled below its reservation", "output 60")

		largeRequest := startRequest(t.Context(), newTestReservation(10, 1000))
		startRequest(t.Context(), newTestReservation(81, 1))
		assertOutcomes("an input that exceeds the remaining cap", "run_limit_reached")
		startRequest(t.Context(), newTestReservation(10, 1000))
		m.settleWithTokens(secondRequest, 20)
		assertOutcomes("the earliest waiter receives the remainder", "output 50")
		time.Sleep(time.Minute)
		assertOutcomes("the wait timeout", "cap_reserved")
		assertEqual(t, "pending amount", m.caps[0].ledger.(*memoryLedger).pending, largeRequest.amount)

		m.settleWithTokens(largeRequest, 60)
		startRequest(t.Context(), &reservation{line: &logLine{}})
		assertOutcomes("a free call", "output 0")
		assertEqual(t, "summary", m.formatSummary(),
			[]string{
				"pks: this run has reached its limit of 100 tokens, having used 100; launch pks again with a higher " +
					"--max-tokens",
			})
	})
}

func TestRequestDoesNotWaitForUnrelatedReservations(t *testing.T) {
	t.Setenv("PKS_HOME", t.TempDir())
	options := meterOptions{budget: budget{5 * oneDollar, "month"}}
	otherMeter := newCappedMeter(t, options, &provider{})
	options.maxSpend.cost = oneDollar
	m := newCappedMeter(t, options, &provider{})
	freeRequest := newTestReservation(10, 1000)
	freeRequest.inputRate, freeRequest.outputRate = 0, 0
	otherMeter.tryAdmitRequest(newTestReservation(10, 1000))
	m.tryAdmitRequest(freeRequest)

	largeRequest := newTestReservation(10, 100_000)
	mustWait, err := m.tryAdmitRequest(largeRequest)
	assertEqual(t, "admission with a free request and another run's request in flight",
		fmt.Sprint(mustWait, err, largeRequest.outputTokens), "false <nil> 990")
	for _, m := range []*meter{m, otherMeter} {
		m.caps[len(m.caps)-1].ledger.(*budgetLedger).file.Close()
	}
}

// When a client exits, all its requests are cancelled. Settling one request may admit a queued request, which is then
// never sent.
func TestUnsentRequestHasNoCost(t *testing.T) {
	m := newCappedMeter(t, meterOptions{maxSpend: spend{cost: oneDollar}})
	c := &meteredCall{
		meter: m, req: &request{}, line: *newTestLogLine("m", 0, 0), reservation: *newTestReservation(10, 5000),
		isAdmitted: true,
	}
	c.reservation.line, c.line.cost = &c.line, optionalDollars{}
	m.tryAdmitRequest(&c.reservation)
	c.settle(attemptResult{err: errClientDisconnected})
	assertEqual(t, "ledger", *m.caps[0].ledger.(*memoryLedger), memoryLedger{})
}

// Each request spends a random fraction of its reservation, or is cancelled and spends the entire reservation. Under a
// budget, each client is a separate run.
func TestConcurrentRequestsNeverExceedCap(t *testing.T) {
	for seed := range uint64(12) {
		t.Setenv("PKS_HOME", t.TempDir())
		const tokenLimit = 5000
		sharedMeter := newCappedMeter(t, meterOptions{maxSpend: spend{cost: tokenLimit * oneDollar / 1000}})
		var mu sync.Mutex
		var billedTokens int64
		var clients sync.WaitGroup
		for client := range uint64(6) {
			m := sharedMeter
			if seed%4 == 0 {
				m = newCappedMeter(t, meterOptions{
					budget: budget{tokenLimit * oneDollar / 1000, "month"}, allowsExhaustedBudget: true,
				}, &provider{})
				defer m.caps[0].ledger.(*budgetLedger).file.Close()
			}
			clients.Go(func() {
				random := rand.New(rand.NewPCG(seed, client))
				for {
					r := newTestReservation(1+random.Int64N(50),
						1+random.Int64N([]int64{10, 300, 100_000}[random.IntN(3)]))
					r.choiceCount += random.Int64N(2)
					if _, err := m.admitRequest(t.Context(), r); err != nil {
						return
					}
					spentTokens := r.inputTokens + r.outputTokens*r.choiceCount
					if random.IntN(40) > 0 {
						spentTokens = random.Int64N(min(spentTokens, 200) + 1)
					}
					mu.Lock()
					billedTokens += spentTokens
					mu.Unlock()
					m.settleWithTokens(r, spentTokens)
				}
			})
		}
		clients.Wait()
		if billedTokens > tokenLimit || billedTokens < tokenLimit-55 {
			t.Errorf("seed %d: billed %d tokens, expected at most 55 below the cap of %d", seed,
				billedTokens, tokenLimit)
		}
	}
}

func TestInputEstimateIncreasesAfterHigherReportedCount(t *testing.T) {
	longInput, shortInput := requestBounds{textTokens: 1000, fileTokens: 5000}, requestBounds{textTokens: 10}
	var calibration tokenCalibration
	assertEqual(t, "uncalibrated estimate", calibration.estimateTokens(longInput), 6000)
	assertEqual(t, "text with a high token ratio",
		calibration.calibrate(longInput, 7000).estimateTokens(requestBounds{textTokens: 500}), 1000)
	assertEqual(t, "a stored conversation", calibration.calibrate(longInput, 900_000).estimateTokens(longInput), 8000)
	assertEqual(t, "a server-added prompt", calibration.calibrate(shortInput, 410).estimateTokens(longInput), 6400)
}

func TestDollarSumsHaveNoRoundingError(t *testing.T) {
	var sum dollars
	for range 1_000_000 {
		sum = sum.add(toDollars(0.1 + 0.0000002))
	}
	assertEqual(t, "sum", sum.String(), "100000.2")
	assertEqual(t, "saturated sum", toDollars(1e300).add(toDollars(1e300)), maxDollars)
	assertEqual(t, "formatted amounts",
		[]string{dollars(0).formatRounded(), toDollars(12.5).formatRounded(), toDollars(0.0000123).formatRounded()},
		[]string{"$0.0000", "$12.5000", "$0.000012"})
}

func TestUsageRowCountIsBounded(t *testing.T) {
	totals := usageTotals{}
	for i := range 1000 {
		totals.add(newTestLogLine(fmt.Sprint(i, strings.Repeat("x", 200)), 1, 0.01))
	}
	table := totals.formatTable("usage")
	assertEqual(t, "line count", len(table), maxUsageRows+4)
	assertEqual(t, "overflow row", strings.Fields(table[2]),
		[]string{"p", otherModelsLabel, "800", "800", "-", "-", "0", "$8.0000"})
	assertEqual(t, "total", strings.Fields(table[len(table)-1]),
		[]string{"Total", "1000", "1000", "-", "-", "0", "$10.0000"})
}

func TestLogLineHasItsFieldsInOrder(t *testing.T) {
	newKnownCount := func(n int64) tokenCount { return tokenCount{n, true} }
	line := logLine{
		provider: "p", method: "POST", path: "/x", model: "m", status: 200, requestedModel: "a", api: apiChat,
		upstreamAPI: apiGemini, errorCode: "e", isRejected: true,
		counts: tokenCounts{
			input: newKnownCount(5), output: newKnownCount(4), cached: newKnownCount(3), cacheWrite: newKnownCount(2),
			reasoning: newKnownCount(0), isEstimate: true,
		}, cost: optionalDollars{isKnown: true},
	}
	synctest.Test(t, func(t *testing.T) {
		line.startTime = time.Now()
		assertEqual(t, "line", string(line.appendJSON(nil)),
			`{"time":"2000-01-01T00:00:00.000Z","provider":"p","method":"POST","path":"/x","status":200,"ms":0,`+
				`"model":"m",`+
				`"input_tokens":5,"output_tokens":4,"cached_tokens":3,"cache_write_tokens":2,"reasoning_tokens":0,`+
				`"cost":0,"estimated":true,"asked":"a","api":"chat","upstream_api":"gemini","error":"e",`+
				`"forwarded":false}`+"\n")
	})
}

func BenchmarkMeterRequest(b *testing.B) {
	for name, options := range map[string]meterOptions{
		"cap":    {logPath: os.DevNull, printsUsage: true, maxSpend: spend{cost: maxDollars}},
		"budget": {budget: budget{maxDollars, "day"}},
	} {
		b.Run(name, func(b *testing.B) {
			b.Setenv("PKS_HOME", b.TempDir())
			m := newCappedMeter(b, options, &provider{})
			b.ReportAllocs()
			for b.Loop() {
				r := newTestReservation(10, 10)
				m.admitRequest(b.Context(), r)
				m.settleWithTokens(r, 1)
			}
		})
	}
}
