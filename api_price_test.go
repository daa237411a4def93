package main

import "testing"

// This file tests cost computation for service tiers and price thresholds.

// tieredPriceEntry charges $2 per million input tokens and $10 per million output tokens, twice as much above 1,000
// input tokens, and $0.01 per search.
const tieredPriceEntry = `{
  "input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5, "cache_read_input_token_cost": 2e-7,
  "cache_creation_input_token_cost": 2.5e-6, "cache_creation_input_token_cost_above_1hr": 4e-6,
  "cache_creation_input_token_cost_above_12hr": 5e-6,
  "input_cost_per_token_above_1k_tokens": 4e-6, "output_cost_per_token_above_1k_tokens": 2e-5,
  "input_cost_per_token_flex": 1e-6, "output_cost_per_token_flex": 5e-6,
  "input_cost_per_token_priority": 3e-6, "output_cost_per_token_priority": 2e-5,
  "cache_read_input_token_cost_priority": 5e-7, "input_cost_per_token_above_1k_tokens_priority": 7e-6,
  "input_cost_per_token_ultrafast": 1.2e-5, "output_cost_per_token_ultrafast": 6e-5,
  "provider_specific_entry": {"us": 1.1, "fast": 6},
  "search_context_cost_per_query": {"search_context_size_low": 0.005, "search_context_size_medium": 0.01}
}`

const (
	flatPriceEntry  = `{"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5}`
	mediaPriceEntry = `{
	  "input_cost_per_token": 1e-6, "input_cost_per_image_token": 2e-6, "input_cost_per_audio_token": 3e-6,
	  "output_cost_per_token": 1e-5, "output_cost_per_image_token": 1e-4, "output_cost_per_audio_token": 2e-4
	}`
	decreasingPriceEntry = `{
	  "input_cost_per_token": 5e-6, "input_cost_per_token_above_1k_tokens": 1e-6,
	  "output_cost_per_token": 1e-6, "output_cost_per_reasoning_token": 3e-6
	}`
)

func mustParsePrice(t *testing.T, entry string) price {
	rates, err := parseRates([]byte(entry), 0)
	requireNoError(t, err)
	return rates
}

func TestCostIncludesServiceTiersAndSearches(t *testing.T) {
	tieredPrice, flatPrice := mustParsePrice(t, tieredPriceEntry), mustParsePrice(t, flatPriceEntry)
	for _, c := range []struct {
		name                   string
		input, cached          int64
		counts                 tokenCounts
		expected, expectedFlat string
	}{
		{name: "standard", input: 1000, expected: "0.003", expectedFlat: "0.003"},
		{name: "searches", input: 1000, counts: tokenCounts{searchCount: 2}, expected: "0.023", expectedFlat: "0.003"},
		{
			name: "fast mode", input: 1000, counts: tokenCounts{serviceTier: fastTier, searchCount: 1},
			expected: "0.028", expectedFlat: "0.003",
		},
		{
			name: "US inference", input: 1000, counts: tokenCounts{isUSInference: true, searchCount: 1},
			expected: "0.0133", expectedFlat: "0.003",
		},
		{
			name: "flex with a cache", input: 1000, cached: 1000, counts: tokenCounts{serviceTier: flexTier},
			expected: "0.0006", expectedFlat: "0.003",
		},
		{
			name: "flex above the threshold", input: 2000, counts: tokenCounts{serviceTier: flexTier},
			expected: "0.005", expectedFlat: "0.005",
		},
		{
			name: "priority with a cache", input: 1000, cached: 500, counts: tokenCounts{serviceTier: priorityTier},
			expected: "0.00375", expectedFlat: "0.003",
		},
		{
			name: "priority above the threshold", input: 2000, counts: tokenCounts{serviceTier: priorityTier},
			expected: "0.018", expectedFlat: "0.005",
		},
		{
			name: "iterations below the threshold", input: 2000, counts: tokenCounts{maxIterationInput: 1000},
			expected: "0.005", expectedFlat: "0.005",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			c.counts.input.value, c.counts.cached.value, c.counts.output.value = c.input, c.cached, 100
			assertEqual(t, "tiered cost", tieredPrice.computeCost(c.counts).String(), c.expected)
			assertEqual(t, "flat cost", flatPrice.computeCost(c.counts).String(), c.expectedFlat)
		})
	}
}

func TestFirstThresholdIsTheLowestPriceIncrease(t *testing.T) {
	for _, c := range []struct {
		name, entry string
		expected    int64
	}{
		{name: "one threshold", entry: tieredPriceEntry, expected: 1000},
		{name: "two thresholds", expected: 32_000, entry: `{"input_cost_per_token": 1,
			"input_cost_per_token_above_128k_tokens": 3, "input_cost_per_token_above_32k_tokens": 2}`},
		{name: "flat price", entry: flatPriceEntry},
		{name: "price decrease", entry: decreasingPriceEntry},
		{name: "no price", entry: `{}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "threshold", mustParsePrice(t, c.entry).findFirstThreshold(), c.expected)
		})
	}
}
