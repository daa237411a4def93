package main

import (
	"strings"
	"testing"
	"time"
)

// This file tests the built-in table of prices and token limits.

func TestBuiltInTableLookupFindsEveryRow(t *testing.T) {
	table := loadBuiltInTable()
	_, err := time.Parse("January 2006", table.month)
	requireNoError(t, err)
	tableBytes := len(builtInPricesCSV)
	assertEqual(t, "the table size is within bounds", tableBytes > 20_000 && tableBytes <= 200_000, true)
	for column, columnRate := range table.columnRates {
		if columnRate == nil {
			t.Errorf("rate column %d has an unknown name", column)
		}
	}
	for line := range strings.Lines(table.rows) {
		key, values, _ := strings.Cut(strings.TrimSpace(line), ",")
		assertEqual(t, key, table.findRow(normalizeName(key)), values)
		assertEqual(t, "a longer key than "+key, table.findRow(key+" "), "")
		if rates := table.parseRowPrice(values); rates != nil && rates.getStandardRate(inputRate, 0, 0) <= 0 {
			t.Errorf("%s has no positive input rate", key)
		}
	}
}

func TestCurrentModelsHavePricesLimitsAndToolSupport(t *testing.T) {
	for _, c := range []struct{ pricePrefix, ids string }{
		{pricePrefix: "anthropic", ids: "claude-opus-5-6 claude-opus-5-5 claude-sonnet-5 claude-haiku-5-5"},
		{pricePrefix: "openai", ids: "gpt-6.3-astra gpt-6.2-astra gpt-6.1-terra gpt-5.5"},
		{pricePrefix: "gemini", ids: "gemini-4-argon gemini-3.1-pro-preview gemini-3.5-flash-lite"},
		{pricePrefix: "xai", ids: "grok-4.7"},
		{pricePrefix: "deepseek", ids: "deepseek-v4-pro deepseek-flash"},
		{pricePrefix: "moonshot", ids: "kimi-k3 kimi-k3.1-pro"},
		{pricePrefix: "bedrock", ids: "us.anthropic.claude-opus-5-5"},
		{pricePrefix: "vertex_ai", ids: "gemini-4-argon"},
	} {
		for id := range strings.FieldsSeq(c.ids) {
			t.Run(c.pricePrefix+"/"+id, func(t *testing.T) {
				p := &provider{name: "test", kind: kindCompatible, pricePrefix: c.pricePrefix}
				modelTarget := target{provider: p, id: id}
				assertEqual(t, "has a price", findBuiltInPrice(modelTarget).canPrice(generatingCall), true)
				assertEqual(t, "has a context length", findBuiltInLimit(modelTarget).Context > 0, true)
				callsTools, isKnown := findBuiltInToolSupport(modelTarget)
				assertEqual(t, "is known to call tools", callsTools && isKnown, true)
			})
		}
	}
	deploymentPrice := findBuiltInPrice(newDeploymentTarget("mine", "claude-opus-5-6", "1"))
	assertEqual(t, "a deployment has a price", deploymentPrice.canPrice(generatingCall), true)
	_, isKnown := findBuiltInToolSupport(newDeploymentTarget("mine", "text-embedding-3-small", ""))
	assertEqual(t, "tool support of an embedding model is known", isKnown, false)
	threshold := new(priceList).findPriceThreshold(newDeploymentTarget("mine", "gpt-6.3-astra", ""))
	assertEqual(t, "price threshold", threshold, 272_000)
}

func newDeploymentTarget(id, baseName, version string) target {
	entry := &model{ID: id, PKS: modelMetadata{Model: baseModel{baseName, version}}}
	return target{&provider{name: "foundry", kind: kindFoundry, pricePrefix: "azure"}, id, entry}
}

func TestBuiltInPriceHasLowestPrecedence(t *testing.T) {
	openAI := newKindProvider(kindOpenAI, providerRecord{})
	ollama := newNamedProvider("ollama", kindCompatible, providerRecord{})
	remoteVLLM := newNamedProvider("vllm", kindCompatible, providerRecord{BaseURL: "https://gpu.example.com/v1"})
	gemini := newKindProvider(kindGemini, providerRecord{})
	openRouter := newNamedProvider("openrouter", kindCompatible, providerRecord{})
	ollama.ollamaBackend().models.put("renamed", &ollamaModel{isCloud: true})
	for _, c := range []struct {
		name               string
		target             target
		expectedPerMillion float64 // expectedPerMillion is -1 if the price is unknown.
		isBuiltIn          bool
	}{
		{name: "letter case", target: target{openAI, "GPT-4o", nil}, expectedPerMillion: 2.5, isBuiltIn: true},
		{name: "listed", target: target{openAI, "gpt-4o", &model{}}, expectedPerMillion: 2.5, isBuiltIn: true},
		{
			name: "listed price", target: target{openAI, "gpt-4o", &model{price: price{{perToken: 7e-6}}}},
			expectedPerMillion: 7,
		},
		{name: "price file", target: target{openAI, "gpt-4o-mini", nil}, expectedPerMillion: 9},
		{
			name: "embedding model", target: target{openAI, "text-embedding-3-small", nil},
			expectedPerMillion: 0.02, isBuiltIn: true,
		},
		{
			name: "resource name", target: target{gemini, "models/gemini-2.5-pro", nil},
			expectedPerMillion: 1.25, isBuiltIn: true,
		},
		{name: "router", target: target{openRouter, "openrouter/auto", nil}, expectedPerMillion: -1},
		{
			name: "deployment", target: newDeploymentTarget("mine", "gpt-4o", "unknown"),
			expectedPerMillion: 2.5, isBuiltIn: true,
		},
		{
			name: "deployment version", target: newDeploymentTarget("mine", "gpt-4o", "2024-05-13"),
			expectedPerMillion: 5, isBuiltIn: true,
		},
		{name: "deployment name", target: newDeploymentTarget("gpt-4o", "unheard-of", ""), expectedPerMillion: -1},
		{name: "remote vLLM", target: target{remoteVLLM, "gpt-4o", nil}, expectedPerMillion: -1},
		{name: "Ollama", target: target{ollama, "gpt-4o", nil}},
		{name: "cloud in the name", target: target{ollama, "word-cloud", nil}},
		{name: "cloud tag", target: target{ollama, "big:Cloud", nil}, expectedPerMillion: -1},
		{name: "cloud tag suffix", target: target{ollama, "gpt-oss:120b-cloud", &model{}}, expectedPerMillion: -1},
		{name: "renamed cloud model", target: target{ollama, "renamed:latest", nil}, expectedPerMillion: -1},
	} {
		t.Run(c.name, func(t *testing.T) {
			list := &priceList{files: []map[string]price{{"gpt-4o-mini": {{perToken: 9e-6}}}}}
			rates := list.findPrice(c.target.provider, c.target.id, c.target.entry)
			perMillion := rates.getStandardRate(inputRate, 0, -1e-6) * 1e6
			assertEqual(t, "input price", toDollars(perMillion), toDollars(c.expectedPerMillion))
			assertEqual(t, "reports the table date", list.builtInTableDate() != "", c.isBuiltIn)
		})
	}
}

func TestBuiltInLimitsApplyOnlyToUnsetFields(t *testing.T) {
	openAI := target{newKindProvider(kindOpenAI, providerRecord{}), "gpt-4o", nil}
	for _, c := range []struct {
		name             string
		target           target
		listed, expected tokenLimit
	}{
		{name: "no limits", target: openAI, expected: tokenLimit{128_000, 16_384}},
		{name: "context", target: openAI, listed: tokenLimit{64_000, 0}, expected: tokenLimit{64_000, 16_384}},
		{name: "output", target: openAI, listed: tokenLimit{0, 9}, expected: tokenLimit{128_000, 9}},
		{name: "small context", target: openAI, listed: tokenLimit{8192, 0}, expected: tokenLimit{8192, 0}},
		{name: "both", target: openAI, listed: tokenLimit{7, 5}, expected: tokenLimit{7, 5}},
		{name: "deployment", target: newDeploymentTarget("mine", "gpt-4o", ""), expected: tokenLimit{128_000, 16_384}},
		{name: "local", target: target{newNamedProvider("ollama", kindCompatible, providerRecord{}), "gpt-4o", nil}},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "limit", c.listed.applyBuiltInDefaults(c.target), c.expected)
		})
	}
}

func BenchmarkBuiltInTable(b *testing.B) {
	claude := target{newKindProvider(kindAnthropic, providerRecord{}), "claude-sonnet-4-5", nil}
	for name, benchmark := range map[string]func(){
		"open":  func() { parsePriceTable(builtInPricesCSV) },
		"price": func() { findBuiltInPrice(claude) },
		"limit": func() { tokenLimit{}.applyBuiltInDefaults(claude) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				benchmark()
			}
		})
	}
}

func TestModelSpecAndCatalogEntryUseBuiltInLimits(t *testing.T) {
	unlisted := target{newKindProvider(kindOpenAI, providerRecord{}), "gpt-4-turbo", nil}
	for _, modelTarget := range []target{unlisted, newDeploymentTarget("mine", "gpt-4-turbo", "")} {
		spec := buildModelSpec(modelTarget, quirks{})
		assertEqual(t, modelTarget.String(), tokenLimit{spec.contextLimit, spec.outputLimit}, tokenLimit{128_000, 4096})
		assertEqual(t, modelTarget.String(), modelTarget.buildEntry().PKS.Limit, tokenLimit{128_000, 4096})
	}
}
