//go:build linux

package integration

// This file tests the surcharges on a model's standard text rates, with and without a cost cap.

import (
	"cmp"
	"fmt"
	"testing"
)

const surchargePrices = `{
  "small": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "provider_specific_entry": {"us": 1.1}},
  "large": {"input_cost_per_token": 1e-5, "output_cost_per_token": 1e-4,
    "input_cost_per_token_ultrafast": 6e-5, "output_cost_per_token_ultrafast": 6e-4}
}`

func formatSurchargeRequest(model, extraField string) string {
	return fmt.Sprintf(`{"model":%q,"max_tokens":100,%s,"messages":[{"role":"user","content":"a"}]}`, model, extraField)
}

func TestSurchargesAreLogged(t *testing.T) {
	const counts = `"prompt_tokens":1000,"completion_tokens":100`
	for _, c := range []struct{ name, model, reportedUsage, expected string }{
		{name: "US inference", reportedUsage: `"usage":{"inference_geo":"us",` + counts + `}`, expected: "100 $0.0022"},
		{
			name: "ultrafast", model: "large", reportedUsage: `"service_tier":"ultrafast","usage":{` + counts + `}`,
			expected: "1000/100 $0.12",
		},
		{
			name: "ultrafast without a rate", reportedUsage: `"service_tier":"ultrafast","usage":{` + counts + `}`,
			expected: "1000/100",
		},
		{
			name:          "iteration on another model",
			reportedUsage: `"usage":{` + counts + `,"iterations":[{` + counts + `},{"model":"large",` + counts + `}]}`,
			expected:      "2000/200 $0.022",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			provider := s.startCompatibleProvider("small", "large")
			s.writeFile("store/prices.json", surchargePrices)
			provider.handlePath("/v1/chat/completions", newJSONHandler(200,
				`{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}],`+c.reportedUsage+`}`))
			run := s.launchGateway("--log", "log")
			request := formatSurchargeRequest(cmp.Or(c.model, "small"), `"stream":false`)
			assertResponse(t, run.post("/pks/v1/chat/completions", request), 200)
			assertResponse(t, run.post("/pks/anthropic/v1/messages", request), 200)
			run.stop()
			assertEqual(t, "log line count", len(s.readLogSummaries()), 2)
			for _, line := range s.readLogSummaries() {
				assertContains(t, line+"\n", c.expected+"\n")
			}
		})
	}
}

func TestGeminiSearchesAreBilledPerPromptBeforeVersion3(t *testing.T) {
	s := newTestEnvironment(t)
	const rates = `{"input_cost_per_token":0,"output_cost_per_token":1e-3,` +
		`"search_context_cost_per_query":{"search_context_size_medium":0.01}}`
	provider := s.startCompatibleProvider("gemini-2.5-flash", "gemini-3-flash")
	s.writeFile("store/prices.json", `{"gemini-2.5-flash":`+rates+`,"gemini-3-flash":`+rates+`}`)
	provider.handlePath("/v1/chat/completions", newJSONHandler(200,
		`{"candidates":[{"groundingMetadata":{"webSearchQueries":["a","b","c"]}}],`+
			`"usageMetadata":{"promptTokenCount":5,"candidatesTokenCount":1}}`))
	run := s.launchGateway("--log", "log")
	assertResponse(t, run.postChat("gemini-2.5-flash"), 200)
	assertResponse(t, run.postChat("gemini-3-flash"), 200)
	run.stop()
	summaries := s.readLogSummaries()
	assertContains(t, summaries[0]+"\n", "5/1 $0.011\n")
	assertContains(t, summaries[1]+"\n", "5/1 $0.031\n")
}

func TestCostCapRejectsUnpricedFeatures(t *testing.T) {
	s := newTestEnvironment(t)
	provider := s.startCompatibleProvider("small", "large")
	s.writeFile("store/prices.json", surchargePrices)
	provider.handlePath("/v1/chat/completions", newJSONHandler(200, `{"choices":[],"usage":{"prompt_tokens":1}}`))
	run := s.launchGateway("--max-cost", "1")
	for _, c := range []struct{ name, model, extraField, expectedError string }{
		{name: "priced tier", model: "large", extraField: `"service_tier":"ultrafast"`},
		{name: "priced advisor", extraField: `"tools":[{"type":"advisor_20260301","model":"large"}]`},
		{
			name: "unpriced tier", extraField: `"service_tier":"ultrafast"`,
			expectedError: "input_cost_per_token_ultrafast",
		},
		{name: "unknown tier", extraField: `"service_tier":"turbo"`, expectedError: "turbo"},
		{name: "audio output", extraField: `"modalities":["audio"]`, expectedError: "output_cost_per_audio_token"},
		{
			name: "image tool", extraField: `"tools":[{"type":"image_generation"}]`,
			expectedError: "image_generation tool",
		},
		{
			name: "unpriced advisor", extraField: `"tools":[{"type":"advisor_20260301","model":"huge"}]`,
			expectedError: "huge",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			response := run.post("/pks/v1/chat/completions",
				formatSurchargeRequest(cmp.Or(c.model, "small"), c.extraField))
			if c.expectedError == "" {
				assertResponse(t, response, 200)
			} else {
				assertResponse(t, response, 402, c.expectedError)
			}
		})
	}
}
