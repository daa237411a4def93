package main

import (
	"maps"
	"regexp"
	"strings"
)

// This file contains the manually maintained surcharges and corrections that are absent from the sources.

// preferredReferenceIDs lists the models for which genai-prices takes precedence. LiteLLM confirms the genai-prices
// rates of the first model, and pi-ai's Vertex AI catalog confirms those of the second model.
var preferredReferenceIDs = []string{"gemini-2.5-pro", "gemini-3.5-flash"}

// surchargeRules apply in order to each priced row whose key matches the pattern.
var surchargeRules = []struct {
	keyPattern *regexp.Regexp
	apply      func(priceRow)
}{
	// https://platform.claude.com/docs/en/about-claude/pricing. Fast mode is inferred from the model family.
	{regexp.MustCompile(`claude`), setCacheWriteFactor(hourCacheWriteColumn, 2)},
	{regexp.MustCompile(`^claude-\w+-[4-9]`), setColumn(searchColumn, 0.01)},
	{regexp.MustCompile(`^claude-\w+-(4-[6-9]|[5-9])\b`), setColumn("provider_specific_entry.us", 1.1)},
	{regexp.MustCompile(`^claude-(opus-(4-8|5)|fable-5-2)`), setColumn(fastColumn, 2)},

	// The flex and priority factors are copied from the source code of pi-ai. The web search rate is the genai-prices
	// rate for GPT-6.
	{regexp.MustCompile(`^gpt-(5\.[5-9]|[6-9])`), setTierFactor("_flex", 0.5)},
	{regexp.MustCompile(`^gpt-(5\.[6-9]|[6-9])`), setTierFactor("_priority", 2)},
	{regexp.MustCompile(`^gpt-5\.5$`), setTierFactor("_priority", 2.5)},
	{regexp.MustCompile(`^gpt-(5\.[5-9]|[6-9])`), setColumn(searchColumn, 0.01)},
	// These factors are derived from third-party sources. Vercel's changelog specifies the Ultrafast price of this
	// model only.
	{regexp.MustCompile(`^gpt-6-astra$`), setTierFactor("_ultrafast", 6)},
	{regexp.MustCompile(`^(azure/)?gpt-`), setCacheWriteFactor(cacheWriteColumn+"_above_12hr", 2.5)},
}

func applySurcharges(key string, row priceRow) {
	for _, rule := range surchargeRules {
		if row[inputColumn] > 0 && rule.keyPattern.MatchString(key) {
			rule.apply(row)
		}
	}
}

func setColumn(column string, value float64) func(priceRow) {
	return func(row priceRow) { row[column] = value }
}

// setTierFactor replaces the rates of a service tier. pks derives the tier's other rates from input and output.
func setTierFactor(suffix string, factor float64) func(priceRow) {
	return func(row priceRow) {
		maps.DeleteFunc(row, func(column string, _ float64) bool { return strings.HasSuffix(column, suffix) })
		row[inputColumn+suffix], row[outputColumn+suffix] = factor*row[inputColumn], factor*row[outputColumn]
	}
}

// setCacheWriteFactor sets column to factor times the input rate, at each threshold that has a cache write rate.
func setCacheWriteFactor(column string, factor float64) func(priceRow) {
	return func(row priceRow) {
		for name, rate := range maps.Clone(row) {
			threshold, isInput := strings.CutPrefix(name, inputColumn)
			if isInput && row[cacheWriteColumn+threshold] > 0 {
				row[column+threshold] = factor * rate
			}
		}
	}
}

// findOpenAIInputLimit returns the input token limit of a GPT-5 or later model, or 0 for another model. pi-ai
// specifies either the sum of the input and output limits or, for some models with a long context window, only the
// price threshold.
func findOpenAIInputLimit(id string, row priceRow) float64 {
	const shortWindow, longWindow, priceThreshold, outputLimit = 400_000, 1_050_000, 272_000, 128_000
	switch window := row[contextColumn]; {
	case !strings.Contains(id, "gpt-") || row[outputLimitColumn] != outputLimit:
	case window == shortWindow || window == longWindow:
		return window - outputLimit
	case window == priceThreshold && row[inputColumn+"_above_272k_tokens"] > 0:
		return longWindow - outputLimit
	}
	return 0
}
