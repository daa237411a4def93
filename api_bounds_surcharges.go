package main

import (
	"bytes"
	"fmt"
	"strings"
)

// This file reads the features of a request that cost more than the standard text rates, and looks up their rates.

// A surcharges value records the requested features that may cost more than the standard text rates.
type surcharges struct {
	cacheWrite, hourCacheWrite, twelveHourCacheWrite bool

	serviceTier     serviceTier
	serviceTierName string // serviceTierName is the name in the request.
	isFastMode      bool   // isFastMode is set for Anthropic's fast mode.
	usInference     bool

	mediaInput, imageOutput, audioOutput bool
	imageTool                            bool   // imageTool is OpenAI's hosted image_generation tool.
	advisorModel                         string // advisorModel is the model of Anthropic's advisor tool.
}

// readMember records the surcharge that a member of a request body, or of its generation config, requests.
func (s *surcharges) readMember(key, value []byte) {
	switch string(key) {
	case "generationConfig", "generation_config":
		for key, valueSpan := range iterateMembers(value) {
			if !bytes.HasPrefix(key, []byte("generation")) {
				s.readMember(key, valueSpan.slice(value))
			}
		}
	case "speed":
		s.isFastMode = string(value) == `"fast"`
	case "service_tier", "serviceTier":
		name, _ := parseJSON(value)
		s.serviceTier, s.serviceTierName = parseServiceTier([]byte(name.string())), name.string()
	case "inference_geo":
		s.usInference = bytes.EqualFold(value, []byte(`"us"`))
	case "modalities", "responseModalities", "response_modalities":
		modalities := strings.ToLower(string(value))
		s.imageOutput, s.audioOutput = strings.Contains(modalities, "image"), strings.Contains(modalities, "audio")
	case "tools":
		if bytes.Contains(value, []byte(`"image_generation"`)) || bytes.Contains(value, []byte(`"advisor_`)) {
			s.readHostedTools(value)
		}
	}
}

func (s *surcharges) readHostedTools(toolsJSON []byte) {
	tools, _ := parseJSON(toolsJSON)
	for tool := range tools.elements() {
		switch toolType := tool.get("type").string(); {
		case toolType == "image_generation":
			s.imageTool = true
		case strings.HasPrefix(toolType, "advisor_"):
			s.advisorModel = tool.get("model").string()
		}
	}
}

// readContent records the surcharges that may be requested at any depth of body. Only the Messages API writes to the
// cache on request; OpenAI writes to it implicitly.
func (s *surcharges) readContent(body []byte, isMessagesAPI bool) {
	contains := func(text string) bool { return bytes.Contains(body, []byte(text)) }
	s.cacheWrite = !isMessagesAPI || contains("cache_control")
	s.hourCacheWrite = s.cacheWrite && contains(`"1h"`)
	s.twelveHourCacheWrite = s.cacheWrite && contains(`"12h"`)
	s.mediaInput = s.mediaInput || contains(`"input_audio"`) || contains(`"fileUri"`) || contains(`"file_uri"`)
}

// findUnpricedFeature describes a requested feature that p has no rate for, and returns the keys that the price file
// must define. feature is "" if there is none. The flex tier requires no rate, because it costs less than the standard
// tier.
func (p price) findUnpricedFeature(s surcharges) (feature, priceKeys string) {
	switch {
	case p.isFree():
	case s.serviceTier == unknownTier:
		return fmt.Sprintf("the service tier %q", formatExcerpt(s.serviceTierName)), ""
	case s.serviceTier != standardTier && s.serviceTier != flexTier && !p.hasTier(s.serviceTier):
		return fmt.Sprintf("the service tier %q", s.serviceTierName),
			fmt.Sprintf("input_cost_per_token%s and output_cost_per_token%[1]s", serviceTierSuffixes[s.serviceTier])
	case s.isFastMode && !p.hasTier(fastTier):
		return "fast mode", `"provider_specific_entry": {"fast": FACTOR}`
	case s.imageOutput && !p.hasRate(imageOutputRate):
		return "image output", "output_cost_per_image_token"
	case s.audioOutput && !p.hasRate(audioOutputRate):
		return "audio output", "output_cost_per_audio_token"
	}
	return "", ""
}

// findMaxRates returns the highest input and output rates, in dollars per token, that may apply to a request with at
// most inputTokens.
func (p price) findMaxRates(inputTokens int64, requested surcharges) (maxInputRate, maxOutputRate float64) {
	appliesToInput := [searchRate]bool{
		inputRate: true, cacheReadRate: true, cacheWriteRate: requested.cacheWrite,
		hourCacheWriteRate: requested.hourCacheWrite, twelveHourCacheWriteRate: requested.twelveHourCacheWrite,
		imageInputRate: requested.mediaInput, audioInputRate: requested.mediaInput,
	}
	// An image model generates images even if the request specifies no modality.
	appliesToOutput := [searchRate]bool{
		outputRate: true, reasoningRate: true, imageOutputRate: true, audioOutputRate: requested.audioOutput,
	}
	tiers := []serviceTier{standardTier, requested.serviceTier}
	if requested.isFastMode {
		tiers = append(tiers, fastTier)
	}
	updateMaxRates := func(inputTokens int64) {
		for _, tier := range tiers {
			for category, perToken := range p.computeRates(inputTokens, tier) {
				if appliesToInput[category] {
					maxInputRate = max(maxInputRate, perToken)
				} else if appliesToOutput[category] {
					maxOutputRate = max(maxOutputRate, perToken)
				}
			}
		}
	}
	updateMaxRates(inputTokens)
	for _, r := range p {
		if r.inputThreshold > 0 && r.inputThreshold < inputTokens { // A shorter input may have a higher rate.
			updateMaxRates(r.inputThreshold)
		}
	}
	factor := p.getRegionFactor(requested.usInference)
	return maxInputRate * factor, maxOutputRate * factor
}
