package main

import (
	"cmp"
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the token estimates for interrupted requests.

func TestEstimateInterruptedCounts(t *testing.T) {
	newCounts := func(input, cached, output int64) tokenCounts {
		return tokenCounts{
			input: tokenCount{input, true}, cached: tokenCount{cached, true}, output: tokenCount{output, output > 0},
		}
	}
	for _, c := range []struct {
		name     string
		request  interruptedRequest
		expected string // expected has the form "input cached output isEstimate".
	}{
		{name: "no response", expected: "1000 0 0 true"},
		{
			name:     "cached share of the last response",
			request:  interruptedRequest{lastShares: newInputShares(newCounts(200, 150, 1))},
			expected: "1000 750 0 true",
		},
		{
			name: "input counted by the provider",
			request: interruptedRequest{
				usage: usageReport{counts: newCounts(70, 60, 0)}, lastShares: inputShares{cached: 0.1},
			},
			expected: "70 60 0 true",
		},
		{
			name:     "text and hidden reasoning",
			request:  interruptedRequest{usage: usageReport{textBytes: 40}, timeWithoutText: 3 * time.Second},
			expected: "1000 0 310 true",
		},
		{name: "maximum time", request: interruptedRequest{timeWithoutText: time.Hour}, expected: "1000 0 30000 true"},
		{
			name: "output limit", request: interruptedRequest{timeWithoutText: time.Minute, maxOutputTokens: 512},
			expected: "1000 0 512 true",
		},
		{
			name: "cumulative output count above the estimate",
			request: interruptedRequest{
				usage: usageReport{counts: newCounts(70, 0, 900), hasUncountedText: true}, timeWithoutText: time.Second,
			},
			expected: "70 0 900 true",
		},
		{
			name:     "final counts",
			request:  interruptedRequest{usage: usageReport{counts: newCounts(70, 0, 9)}, timeWithoutText: time.Minute},
			expected: "70 0 9 false",
		},
		{
			name: "embedding", request: interruptedRequest{kind: inputOnlyCall, timeWithoutText: time.Minute},
			expected: "1000 0 0 true",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := c.request
			r.kind, r.inputTokens = cmp.Or(r.kind, generatingCall), 1000
			r.maxOutputTokens = cmp.Or(r.maxOutputTokens, defaultOutputLimit)
			counts := estimateInterruptedCounts(r)
			actual := fmt.Sprint(counts.input.value, counts.cached.value, counts.output.value, counts.isEstimate)
			assertEqual(t, "counts", actual, c.expected)
		})
	}
}

func TestKeepAliveEventsCountAsTimeWithoutText(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &meteredCall{}
		c.tracker.call, c.tracker.scanner.isModelKnown, c.textClock.lastTextTime = c, true, time.Now()
		writeEvents := func(count int, event string) {
			for range count {
				time.Sleep(100 * time.Millisecond)
				c.tracker.Write([]byte("data: " + event + "\n\n"))
			}
		}
		writeEvents(19, `{"type":"ping"}`)
		writeEvents(50, `{"delta":{"text":"Some text"}}`)
		writeEvents(30, `{"type":"ping"}`)
		assertEqual(t, "time without text", c.textClock.measureTimeWithoutText(time.Now()), 5*time.Second)
	})
}

func TestSearchOutputLimit(t *testing.T) {
	for _, c := range []struct {
		name, path, chunk string
		expected          int64
	}{
		{name: "name", path: "/messages", chunk: `"x_y":1, "max_tokens" : 300,`, expected: 300},
		{name: "alias", path: "/chat/completions", chunk: `{"max_completion_tokens":7}`, expected: 7},
		{name: "nested", path: "m:generateContent", chunk: `{"generationConfig":{"maxOutputTokens":9}}`, expected: 9},
		{name: "within a string", path: "/messages", chunk: `{"text":"{\"max_tokens\":5}"}`},
		{name: "schema property", path: "/messages", chunk: `{"max_tokens":{"type":"integer"}}`},
		{name: "truncated at both ends", path: "/messages", chunk: `x_tokens":5,"max_tok`},
		{name: "endpoint without a limit", path: "/embeddings", chunk: `{"max_tokens":5}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "limit", searchOutputLimit([]byte(c.chunk), findEndpoint(c.path).limitField), c.expected)
		})
	}
}
