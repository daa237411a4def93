//go:build linux

package integration

// This file tests prices and limits from the built-in table, and the costs that providers report.

import (
	"fmt"
	"testing"
)

func TestReportedUsageAndCostAreMeteredOnEveryRoute(t *testing.T) {
	t.Parallel()
	const (
		nonStreamingFormat = `{"choices":[{"message":{"role":"assistant","content":"a"},"finish_reason":"stop"}],%s}`
		streamingFormat    = `data: {"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}` + "\n\n" +
			`data: {"choices":[],%s}` + "\n\ndata: [DONE]\n\n"
		usagePrefix = `"usage":{"prompt_tokens":1000,"completion_tokens":100`
	)
	for name, c := range map[string]struct{ reportedUsage, expected string }{
		"built-in price": {reportedUsage: usagePrefix + `}`, expected: "1000/100 $0.0035"},
		"priority": {
			reportedUsage: `"service_tier":"priority",` + usagePrefix + `}`, expected: "1000/100 $0.00595",
		},
		"BYOK cost": {
			reportedUsage: usagePrefix + `,"cost":0.01,"is_byok":true,"cost_details":{"upstream_inference_cost":4.7}}`,
			expected:      "1000/100 $4.71",
		},
		"cost in USD ticks": {
			reportedUsage: usagePrefix + `,"cost_in_usd_ticks":25000000}`, expected: "1000/100 $0.0025",
		},
		"token details excluded from the totals": {
			reportedUsage: usagePrefix +
				`,"prompt_tokens_details":{"cached_tokens":2000},"completion_tokens_details":{"reasoning_tokens":900}}`,
			expected: "3000/1000 $0.015",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			provider := s.startCompatibleProvider("gpt-4o")
			run := s.launchGateway("--log", "log")
			for format, isStreaming := range map[string]bool{nonStreamingFormat: false, streamingFormat: true} {
				provider.handlePath("/v1/chat/completions", newJSONHandler(200, fmt.Sprintf(format, c.reportedUsage)))
				request := fmt.Sprintf(
					`{"model":"gpt-4o","max_tokens":9,"stream":%t,"messages":[{"role":"user","content":"a"}]}`,
					isStreaming)
				assertResponse(t, run.post("/pks/v1/chat/completions", request), 200)
				assertResponse(t, run.post("/pks/anthropic/v1/messages", request), 200)
			}
			run.stop()
			assertEqual(t, "log line count", len(s.readLogSummaries()), 4)
			for _, line := range s.readLogSummaries() {
				assertContains(t, line+"\n", " "+c.expected+"\n")
			}
		})
	}
}

func TestCatalogShowsLimitsAndPrices(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("gpt-4o", "custom", "unknown-id")
	const builtInEntry = `"limit":{"context":128000,"output":16384},"price":{"input":2.5,"output":10}`
	const customEntry = `"model":{"name":"custom"},"price":{"input":0.15,"output":0.6}}`
	s.writeFile("store/prices.json", `{"custom":{"input_cost_per_token":1.5e-7,"output_cost_per_token":6e-7}}`)
	assertContains(t, s.runPks("models", "--json").assertSuccess().stdout, builtInEntry, customEntry,
		`"model":{"name":"unknown-id"}}`)

	run := s.launchGateway()
	assertResponse(t, run.get("/pks/v1/models"), 200, builtInEntry, customEntry)
	assertResponse(t, run.get("/pks/v1/models/gpt-4o"), 200, builtInEntry)
	assertResponse(t, run.get("/pks/anthropic/v1/models"), 200, `"max_input_tokens":128000`)

	s.startTerminal("stty cols 120; pks models").expectOutput("Context", "$/M in, out", "128k", "2.5, 10").wait()
	assertNotContains(t, s.startTerminal("stty cols 60; pks models").expectOutput("unknown-id").wait().stderr,
		"Context", "$/M")
	assertNotContains(t, s.runPks("models").assertSuccess().stdout, "Context", "$/M")

	s.writeFile("store/prices.json", `{`)
	assertContains(t, s.runPks("models", "--json").assertSuccess("cannot use the prices").stdout, builtInEntry)
}

func TestBuiltInPriceTableDoesNotApplyToLocalServer(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("vllm", []string{"gpt-4o"})
	assertContains(t, s.runPks("models", "--json").assertSuccess().stdout,
		`"model":{"name":"gpt-4o"},"price":{"input":0,"output":0}}`)
}
