package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
)

// This file parses prices from LiteLLM's file format and from model listings.

// parsePrices scans data directly, because decoding LiteLLM's published file with encoding/json is several times
// slower.
func parsePrices(data []byte) (map[string]price, error) {
	if !scanObject(data, func([]byte, span) bool { return true }) {
		if syntaxErr, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(struct{}))); ok {
			return nil, fmt.Errorf("line %d: %v", 1+bytes.Count(data[:syntaxErr.Offset], []byte("\n")), syntaxErr)
		}
		return nil, errors.New("the file is not a single JSON object")
	}
	prices := map[string]price{}
	for key, valueSpan := range iterateMembers(data) {
		if string(key) == "sample_spec" { // The sample_spec entry only documents the file format.
			continue
		}
		rates, err := parseRates(data[valueSpan.start:valueSpan.end], 0)
		if err != nil {
			line := 1 + bytes.Count(data[:valueSpan.start], []byte("\n"))
			return nil, fmt.Errorf("line %d, %q: %v", line, formatExcerpt(string(key)), err)
		}
		if rates.canPrice(inputOnlyCall) { // Other entries are priced per second or per image.
			prices[normalizeName(string(key))] = rates
		}
	}
	return prices, nil
}

// parseRates parses a price entry, or one of its tiers, which applies above thresholdTokens input tokens.
func parseRates(entry []byte, thresholdTokens int64) (rates price, err error) {
	if entry[0] != '{' {
		return nil, fmt.Errorf("%s is not an object of prices", truncateText(formatExcerpt(string(entry)), 40))
	}
	for key, valueSpan := range iterateMembers(entry) {
		value := entry[valueSpan.start:valueSpan.end]
		if string(key) == "tiered_pricing" {
			tiers, err := parseTiers(value)
			if err != nil {
				return nil, err
			}
			rates = append(rates, tiers...)
		}
		for _, nestedKey := range nestedRateKeys[string(key)] {
			object, _ := parseJSON(value)
			path := []byte(string(key) + "." + nestedKey)
			if rates, err = appendRate(rates, path, object.get(nestedKey).raw(), thresholdTokens); err != nil {
				return nil, err
			}
		}
		if rates, err = appendRate(rates, key, value, thresholdTokens); err != nil {
			return nil, err
		}
	}
	return rates, nil
}

// appendRate appends the rate that key and value define. It ignores a key that is not a rate.
func appendRate(rates price, key, value []byte, thresholdTokens int64) (price, error) {
	r, isRate := parseRateKey(key)
	if !isRate || len(value) == 0 || string(value) == "null" {
		return rates, nil
	}
	perToken, ok := parsePerTokenPrice(value)
	if !ok {
		valueExcerpt := truncateText(formatExcerpt(string(value)), 40)
		return nil, fmt.Errorf("%s is %s, but a price must be a non-negative number", key, valueExcerpt)
	}
	r.perToken, r.inputThreshold = perToken, max(r.inputThreshold, thresholdTokens)
	return append(rates, r), nil
}

func parseTiers(tiersJSON []byte) (rates price, err error) {
	var tiers []json.RawMessage
	if json.Unmarshal(tiersJSON, &tiers) != nil {
		return nil, errors.New("tiered_pricing is not an array")
	}
	for _, tier := range tiers {
		var bounds struct{ Range [2]float64 }
		json.Unmarshal(tier, &bounds) // A search tool's tiers have neither a range nor rates.
		tierRates, err := parseRates(tier, int64(bounds.Range[0]))
		if err != nil {
			return nil, err
		}
		rates = append(rates, tierRates...)
	}
	return rates, nil
}

// nestedRateKeys maps each nested object of a price entry to the keys of the rates in that object.
var nestedRateKeys = map[string][]string{
	"provider_specific_entry": {"fast", "us"}, "search_context_cost_per_query": {"search_context_size_medium"},
}

// parseRateKey parses keys such as input_cost_per_token and input_cost_per_token_above_200k_tokens_priority.
func parseRateKey(key []byte) (r rate, isRate bool) {
	for tier, suffix := range serviceTierSuffixes {
		if baseKey, hasSuffix := bytes.CutSuffix(key, []byte(suffix)); hasSuffix && suffix != "" {
			key, r.serviceTier = baseKey, serviceTier(tier)
		}
	}
	if tierKey, isTier := bytes.CutSuffix(key, []byte("k_tokens")); isTier {
		if rateName, threshold, found := bytes.CutLast(tierKey, []byte("_above_")); found {
			if thousands, err := strconv.ParseUint(string(threshold), 10, 32); err == nil {
				key, r.inputThreshold = rateName, int64(thousands)*1000
			}
		}
	}
	switch string(key) {
	case "input_cost_per_token":
		r.category = inputRate
	case "cache_read_input_token_cost", "input_cost_per_token_cache_hit":
		r.category = cacheReadRate
	case "cache_creation_input_token_cost":
		r.category = cacheWriteRate
	case "cache_creation_input_token_cost_above_1hr":
		r.category = hourCacheWriteRate
	case "cache_creation_input_token_cost_above_12hr":
		r.category = twelveHourCacheWriteRate
	case "input_cost_per_image_token":
		r.category = imageInputRate
	case "input_cost_per_audio_token":
		r.category = audioInputRate
	case "output_cost_per_image_token":
		r.category = imageOutputRate
	case "output_cost_per_audio_token":
		r.category = audioOutputRate
	case "provider_specific_entry.us":
		r.category = usFactor
	case "output_cost_per_token":
		r.category = outputRate
	case "output_cost_per_reasoning_token":
		r.category = reasoningRate
	case "search_context_cost_per_query.search_context_size_medium": // Medium is the default size.
		r.category = searchRate
	case "provider_specific_entry.fast":
		r.category, r.serviceTier = rateFactor, fastTier
	default:
		return r, false
	}
	return r, true
}

// parsePerTokenPrice parses a JSON number. It also accepts a quoted number, which listings use.
func parsePerTokenPrice(value []byte) (float64, bool) {
	perToken, err := json.Number(bytes.Trim(value, `" `)).Float64()
	return perToken, err == nil && perToken >= 0 && perToken < maxUsageCount
}

// A listedPrice is the "pricing" of an entry in a listing such as OpenRouter's.
type listedPrice struct {
	Prompt, Completion json.RawMessage
	CacheRead          json.RawMessage `json:"input_cache_read"`
	CacheWrite         json.RawMessage `json:"input_cache_write"`
}

// toPrice converts l to a price. It omits a rate of -1, which indicates a router whose price depends on the selected
// model.
func (l listedPrice) toPrice() (rates price) {
	valuesByCategory := [...]json.RawMessage{
		inputRate: l.Prompt, outputRate: l.Completion, cacheReadRate: l.CacheRead, cacheWriteRate: l.CacheWrite,
	}
	for category, value := range valuesByCategory {
		if len(value) == 0 {
			continue
		}
		if perToken, ok := parsePerTokenPrice(value); ok {
			rates = append(rates, rate{category: rateCategory(category), perToken: perToken})
		}
	}
	return rates
}
