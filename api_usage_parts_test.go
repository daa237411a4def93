package main

import (
	"cmp"
	"strings"
	"testing"
)

// This file tests the cost of responses whose parts have separate rates.

func TestResponseCostUsesTheRatesOfEachPart(t *testing.T) {
	const (
		baseCounts = `"input_tokens":1000,"output_tokens":100`
		advisor    = `{"input_tokens":5000,"output_tokens":200,"type":"advisor_message","model":"media"}`
		imageUsage = `"tool_usage":{"image_gen":{"input_tokens":30,"input_tokens_details":{"image_tokens":20},` +
			`"output_tokens":600,"total_tokens":630}},"usage":{` + baseCounts + `}`
	)
	findPrice := func(model string) price {
		if model == "media" || model == defaultImageModel {
			return mustParsePrice(t, mediaPriceEntry)
		}
		return nil
	}
	for _, c := range []struct {
		name, response string
		entry          string // entry defaults to tieredPriceEntry.
		expectedCost   string
		isIncomplete   bool
	}{
		{name: "advisor", expectedCost: "0.01",
			response: `{"usage":{` + baseCounts + `,"iterations":[{` + baseCounts + `},` + advisor + `]}}`},
		{name: "advisor without a price", expectedCost: "0.003", isIncomplete: true,
			response: `{"usage":{"iterations":[{"model":"unknown",` + baseCounts + `}]}}`},
		{name: "threshold per iteration", expectedCost: "0.011",
			response: `{"usage":{"iterations":[{"input_tokens":2000},{` + baseCounts + `}]}}`},
		{name: "searches and iterations", expectedCost: "0.013",
			response: `{"usage":{"server_tool_use":{"web_search_requests":1},"iterations":[{` + baseCounts + `}]}}`},
		{name: "more iterations than the limit", entry: flatPriceEntry, expectedCost: "0.9",
			response: `{"usage":{"iterations":[` + strings.Repeat(`{`+baseCounts+`},`, 300) + `{}]}}`},
		{name: "US inference", expectedCost: "0.0033",
			response: `{"usage":{"inference_geo":"us","iterations":[{` + baseCounts + `}]}}`},
		{name: "ultrafast", expectedCost: "0.018",
			response: `{"service_tier":"ultrafast","usage":{` + baseCounts + `}}`},
		{name: "ultrafast without a rate", entry: flatPriceEntry, expectedCost: "0.003", isIncomplete: true,
			response: `{"service_tier":"ultrafast","usage":{` + baseCounts + `}}`},
		{name: "unknown tier", expectedCost: "0.003", isIncomplete: true,
			response: `{"service_tier":"turbo","usage":{` + baseCounts + `}}`},
		{name: "12-hour cache write", expectedCost: "0.00435",
			response: `{"response":{"usage":{` + baseCounts + `,"input_tokens_details":{"cache_write_tokens":700,` +
				`"cache_write_tokens_details":{"ttl_12h_tokens":400,"ttl_30m_tokens":300}}}}}`},
		{name: "OpenAI's audio", entry: mediaPriceEntry, expectedCost: "0.0121",
			response: `{"usage":{"prompt_tokens":1000,"prompt_tokens_details":{"audio_tokens":300},` +
				`"completion_tokens":100,"completion_tokens_details":{"audio_tokens":50}}}`},
		{name: "Gemini's modalities", entry: mediaPriceEntry, expectedCost: "0.0105",
			response: `{"usageMetadata":{"promptTokenCount":1000,"candidatesTokenCount":100,"promptTokensDetails":[` +
				`{"modality":"AUDIO","tokenCount":200},{"modality":"TEXT","tokenCount":800}],` +
				`"candidatesTokensDetails":[{"tokenCount":90,"modality":"IMAGE"},{"tokenCount":10}]}}`},
		{name: "image output without a rate", expectedCost: "0.003", isIncomplete: true,
			response: `{"usage":{` + baseCounts + `,"output_tokens_details":{"image_tokens":90}}}`},
		{name: "image tool", response: `{` + imageUsage + `}`, expectedCost: "0.06305"},
		{name: "image tool without a price", expectedCost: "0.00906", isIncomplete: true,
			response: `{"tools":[{"type":"image_generation","model":"unknown"}],` + imageUsage + `}`},
		{name: "unused image tool", expectedCost: "0.003",
			response: `{"tools":[{"model":"unknown"}],"usage":{` + baseCounts + `}}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			var scanner usageScanner
			scanner.Write([]byte(c.response))
			var accumulator usageAccumulator
			parsed, err := parseJSON([]byte(c.response))
			requireNoError(t, err)
			accumulator.readResponse(parsed)
			requestedPrice := mustParsePrice(t, cmp.Or(c.entry, tieredPriceEntry))
			reports := map[string]usageReport{
				"scanned": scanner.buildReport(), "parsed": accumulator.completeReport(usageReport{}),
			}
			for source, report := range reports {
				cost, isComplete := report.computeCost(report.counts, requestedPrice, findPrice)
				assertEqual(t, source+" cost", cost.String(), c.expectedCost)
				assertEqual(t, source+" cost is complete", isComplete, !c.isIncomplete)
			}
		})
	}
}
