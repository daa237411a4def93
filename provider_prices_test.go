package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// This file tests price files, price lookup and cost computation.

const samplePrices = `{
  "sample_spec": {"input_cost_per_token": "what a token costs", "max_tokens": "prose"},
  "plain": {"input_cost_per_token": 2e-06, "output_cost_per_token": "0.00001",
    "cache_read_input_token_cost": null, "input_cost_per_token_batches": 1},
  "cached": {
    "input_cost_per_token": 3e-06, "input_cost_per_token_above_200k_tokens": 6e-06,
    "input_cost_per_token_above_200k_tokens_priority": 1,
    "output_cost_per_token": 1.5e-05, "output_cost_per_token_above_200k_tokens": 2.25e-05,
    "cache_read_input_token_cost": 3e-07, "cache_read_input_token_cost_above_200k_tokens": 6e-07,
    "cache_creation_input_token_cost": 3.75e-06, "cache_creation_input_token_cost_above_1hr": 6e-06
  },
  "thinker": {"input_cost_per_token": 0, "output_cost_per_token": 1e-06, "output_cost_per_reasoning_token": 4e-06},
  "ranged": {"tiered_pricing": [
    {"range": [0, 1000.0], "input_cost_per_token": 1e-06, "output_cost_per_token": 2e-06},
    {"range": [1000.0, 9000.0], "input_cost_per_token": 5e-06, "output_cost_per_token": 1e-05}
  ]},
  "embedder": {"input_cost_per_token": 1e-07},
  "painter": {"output_cost_per_image": 0.04}
}`

func TestCostIsComputedFromTokenCounts(t *testing.T) {
	prices, err := parsePrices([]byte(samplePrices))
	requireNoError(t, err)
	for _, c := range []struct {
		name, model                                                  string
		input, cached, cacheWrite, hourCacheWrite, output, reasoning int64
		expected                                                     string
	}{
		{
			name: "fallback rates", model: "plain", input: 1000, cached: 500, cacheWrite: 100, output: 100,
			reasoning: 50, expected: "0.003",
		},
		{
			name: "cache", model: "cached", input: 102_010, cached: 100_000, cacheWrite: 2000, output: 400,
			expected: "0.04353",
		},
		{
			name: "one-hour cache", model: "cached", input: 2000, cacheWrite: 2000, hourCacheWrite: 1000,
			expected: "0.00975",
		},
		{name: "at the threshold", model: "cached", input: 200_000, output: 1000, expected: "0.615"},
		{
			name: "above the threshold", model: "cached", input: 200_001, cached: 200_000, output: 1000,
			expected: "0.142506",
		},
		{
			name: "subcounts exceed the total", model: "cached", input: 10, cached: 999, cacheWrite: 999,
			expected: "0.000003",
		},
		{name: "reasoning", model: "thinker", input: 5, output: 30, reasoning: 20, expected: "0.00009"},
		{name: "first range", model: "ranged", input: 1000, output: 10, expected: "0.00102"},
		{name: "second range", model: "ranged", input: 1001, output: 10, expected: "0.005105"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var counts tokenCounts
			counts.input.value, counts.cached.value = c.input, c.cached
			counts.cacheWrite.value, counts.hourCacheWrite.value = c.cacheWrite, c.hourCacheWrite
			counts.output.value, counts.reasoning.value = c.output, c.reasoning
			assertEqual(t, "cost", prices[c.model].computeCost(counts).String(), c.expected)
		})
	}
	assertEqual(t, "embedder prices input", prices["embedder"].canPrice(inputOnlyCall), true)
	assertEqual(t, "embedder prices output", prices["embedder"].canPrice(generatingCall), false)
	assertEqual(t, "painter has a price", prices["painter"] != nil, false)
}

func TestPriceFileErrorsIdentifyInvalidValue(t *testing.T) {
	for _, c := range []struct{ name, text, expected string }{
		{name: "empty file", expected: "line 1: unexpected end"},
		{name: "trailing comma", text: "{\n\"a\": {},\n}", expected: "line 3: invalid character"},
		{name: "array", text: `[]`, expected: "not a single JSON object"},
		{name: "no model", text: `{"input_cost_per_token":1}`, expected: `"input_cost_per_token": 1 is not an object`},
		{
			name: "negative price", text: "{\n" + `"m":{"output_cost_per_token":-1e-6}}`,
			expected: `line 2, "m": output_cost_per_token is -1e-6`,
		},
		{name: "NaN", text: `{"m":{"input_cost_per_token":"NaN"}}`, expected: `input_cost_per_token is "NaN"`},
		{name: "invalid tier", text: `{"m":{"tiered_pricing":[7]}}`, expected: "7 is not an object"},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := parsePrices([]byte(c.text))
			assertContains(t, fmt.Sprint(err), c.expected)
		})
	}
}

func TestPriceLookupFollowsPrecedenceOrder(t *testing.T) {
	newInputPrice := func(perToken float64) price { return price{{category: inputRate, perToken: perToken}} }
	list := priceList{files: []map[string]price{
		{
			"m": newInputPrice(1), "together_ai/m": newInputPrice(2), "mine/m": newInputPrice(3),
			"azure_ai/big": newInputPrice(4), "big": newInputPrice(5), "ollama/paid": newInputPrice(6),
		},
		{"m": newInputPrice(7), "stored": newInputPrice(8)},
	}}
	newProvider := func(name, prefix string) *provider {
		return &provider{name: name, kind: kindCompatible, pricePrefix: prefix}
	}
	foundry := &provider{name: "foundry", kind: kindFoundry, pricePrefix: "azure"}
	local := &provider{name: "ollama", kind: kindCompatible, isLocal: true, isFree: true}
	listedModel := &model{price: listedPrice{Prompt: []byte(`"9"`)}.toPrice()}
	for _, c := range []struct {
		name     string
		provider *provider
		id       string
		entry    *model
		expected float64
	}{
		{name: "bare key", provider: newProvider("other", ""), id: "M", entry: listedModel, expected: 1},
		{name: "price prefix", provider: newProvider("together", "together_ai"), id: "m", expected: 2},
		{name: "provider name", provider: newProvider("mine", "together_ai"), id: "m", expected: 3},
		{
			name: "base model", provider: foundry, id: "m",
			entry: &model{PKS: modelMetadata{Model: baseModel{Name: "big"}}}, expected: 4,
		},
		{name: "deployment name", provider: foundry, id: "m", expected: 1},
		{name: "local price", provider: local, id: "paid", expected: 6},
		{name: "local default", provider: local, id: "m"},
		{name: "second file", provider: newProvider("other", ""), id: "stored", entry: listedModel, expected: 8},
		{name: "listing", provider: newProvider("other", ""), id: "new", entry: listedModel, expected: 9},
		{
			name: "router", provider: newProvider("other", ""), id: "auto",
			entry: &model{price: listedPrice{Prompt: []byte(`"-1"`)}.toPrice()}, expected: -1,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			rates := list.findPrice(c.provider, c.id, c.entry)
			assertEqual(t, "input rate", rates.getStandardRate(inputRate, 0, -1), c.expected)
		})
	}
}

// BenchmarkParsePrices parses input with approximately the size and structure of LiteLLM's published file.
func BenchmarkParsePrices(b *testing.B) {
	text := []byte("{")
	for i := range 2600 {
		text = fmt.Appendf(text,
			`"vendor/model-%d": {"input_cost_per_token": 2e-06, "output_cost_per_token": 1e-05%s},`,
			i, strings.Repeat(",\n        \"supports_something\": true", 12))
	}
	text[len(text)-1] = '}'
	for b.Loop() {
		_, err := parsePrices(text)
		requireNoError(b, err)
	}
}

func TestDanglingPriceFileSymlinkReturnsError(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PKS_HOME", dir)
	if err := os.Symlink("moved.json", filepath.Join(dir, pricesFileName)); err != nil {
		t.Skip(err) // Windows allows only privileged users to create symbolic links.
	}
	_, err := loadPrices("")
	assertContains(t, fmt.Sprint(err), "cannot use the prices", pricesFileName)
}
