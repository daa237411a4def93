package main

import (
	"cmp"
	"fmt"
	"testing"
)

// This file tests the detection of surcharges in a request, and the rates that they select.

func TestRequestSurchargesSelectMaxRates(t *testing.T) {
	for _, c := range []struct {
		name, body              string
		path                    string // path defaults to /messages.
		entry                   string // entry defaults to tieredPriceEntry.
		inputTokens             int64
		expectedRates           string // expectedRates are the input and output rates per million tokens.
		expectedUnpricedFeature string
	}{
		{name: "at the threshold", body: `{}`, inputTokens: 1000, expectedRates: "2 10"},
		{name: "above the threshold", body: `{}`, inputTokens: 1001, expectedRates: "4 20"},
		{name: "decreasing price", body: `{}`, entry: decreasingPriceEntry, inputTokens: 5000, expectedRates: "5 3"},
		{name: "no price", body: `{}`, entry: `{"mode": "chat"}`, expectedRates: "0 0"},
		{name: "cache write", body: `{"cache_control":{}}`, expectedRates: "2.5 10"},
		{name: "one-hour cache write", body: `{"system":[{"cache_control":{"ttl":"1h"}}]}`, expectedRates: "4 10"},
		{name: "implicit cache write", path: "/responses", body: `{}`, expectedRates: "2.5 10"},
		{
			name: "12-hour cache write", path: "/responses", body: `{"prompt_cache_options":{"ttl":"12h"}}`,
			expectedRates: "5 10",
		},
		{name: "priority", body: `{"service_tier":"priority"}`, expectedRates: "3 20"},
		{name: "Gemini's priority", body: `{"serviceTier":"SERVICE_TIER_PRIORITY"}`, expectedRates: "3 20"},
		{name: "ultrafast", body: `{"service_tier":"ultrafast"}`, expectedRates: "12 60"},
		{name: "null tier", body: `{"service_tier":null}`, expectedRates: "2 10"},
		{name: "fast mode", body: `{"speed":"fast","cache_control":{}}`, expectedRates: "15 60"},
		{name: "US inference", body: `{"inference_geo":"us"}`, expectedRates: "2.2 11"},
		{name: "image model", body: `{}`, entry: mediaPriceEntry, expectedRates: "1 100"},
		{
			name: "audio", body: `{"modalities":["text","audio"],"messages":[{"type":"input_audio"}]}`,
			entry: mediaPriceEntry, expectedRates: "3 200",
		},
		{name: "flex without a rate", body: `{"service_tier":"flex"}`, entry: flatPriceEntry, expectedRates: "2 10"},
		{
			name: "free model", body: `{"service_tier":"ultrafast"}`, expectedRates: "0 0",
			entry: `{"input_cost_per_token": 0, "output_cost_per_token": 0}`,
		},
		{
			name: "unknown tier", body: `{"service_tier":"turbo"}`, expectedRates: "2 10",
			expectedUnpricedFeature: `the service tier "turbo"`,
		},
		{
			name: "ultrafast without a rate", body: `{"service_tier":"ultrafast"}`, entry: flatPriceEntry,
			expectedRates: "2 10", expectedUnpricedFeature: `the service tier "ultrafast"`,
		},
		{
			name: "fast mode without a rate", body: `{"speed":"fast"}`, entry: flatPriceEntry,
			expectedRates: "2 10", expectedUnpricedFeature: "fast mode",
		},
		{
			name: "image output without a rate", body: `{"generationConfig":{"responseModalities":["IMAGE"]}}`,
			expectedRates: "2 10", expectedUnpricedFeature: "image output",
		},
		{
			name: "audio output without a rate", body: `{"modalities":["audio"]}`,
			expectedRates: "2 10", expectedUnpricedFeature: "audio output",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			field := findEndpoint(cmp.Or(c.path, "/messages")).getLimitField(modelSpec{})
			requested := computeRequestBounds([]byte(c.body), field).surcharges
			rates := mustParsePrice(t, cmp.Or(c.entry, tieredPriceEntry))
			maxInputRate, maxOutputRate := rates.findMaxRates(c.inputTokens, requested)
			assertEqual(t, "rates", fmt.Sprintf("%.6g %.6g", maxInputRate*1e6, maxOutputRate*1e6), c.expectedRates)
			feature, _ := rates.findUnpricedFeature(requested)
			assertEqual(t, "unpriced feature", feature, c.expectedUnpricedFeature)
		})
	}
}

func TestHostedToolsAreRecognizedByType(t *testing.T) {
	for _, c := range []struct {
		name, tool string
		expected   surcharges
	}{
		{name: "image generation", tool: `{"type":"image_generation"}`, expected: surcharges{imageTool: true}},
		{name: "advisor", tool: `{"type":"advisor_20260301","model":"m"}`, expected: surcharges{advisorModel: "m"}},
		{name: "function with that name", tool: `{"type":"function","name":"image_generation"}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			bounds := computeRequestBounds([]byte(`{"tools":[`+c.tool+`]}`), maxTokensField)
			assertEqual(t, "surcharges", bounds.surcharges, c.expected)
		})
	}
}
