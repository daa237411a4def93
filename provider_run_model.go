package main

import "slices"

// This file determines the limits and capabilities of a model that presets pass to agents.

// A modelFeatures value contains the limits and capabilities of a model.
type modelFeatures struct {
	Limit          tokenLimit `json:"limit"`
	SupportsImages bool       `json:"supports_images,omitempty"`
	// IsReasoningUnsupported is false if reasoning support is unknown.
	IsReasoningUnsupported bool `json:"lacks_reasoning,omitempty"`
	// If UsesAdaptiveThinking is set, a Messages request must specify an effort level instead of a thinking budget.
	UsesAdaptiveThinking bool `json:"uses_adaptive_thinking,omitempty"`
}

// minAgentContextLength is slightly larger than an agent's system prompt, in tokens.
const minAgentContextLength = 16_000

// setReasoning sets the reasoning fields for t. The server's cached details override the built-in spec.
func (f *modelFeatures) setReasoning(t target) {
	spec := getBuiltInSpec(t.baseModelName(), 0)
	if details := t.findCachedDetails(); details != nil {
		spec.traits = details.traits
	}
	f.IsReasoningUnsupported, f.UsesAdaptiveThinking = spec.hasTrait(noThinking), spec.hasTrait(usesEffortLevels)
}

// limitToPriceThreshold lowers the context length to the first price threshold of t, so that an agent compacts its
// conversation before the long-context rates apply.
func (f *modelFeatures) limitToPriceThreshold(t target, prices *priceList) {
	threshold := prices.findPriceThreshold(t)
	if threshold >= minAgentContextLength && (f.Limit.Context == 0 || f.Limit.Context > threshold) {
		f.Limit.Context = threshold
	}
}

// describeFeatures returns the features of entry, a model of the run's catalog. It requires only the description of
// the model's provider, because a shim has no provider registry.
func (run runDescription) describeFeatures(entry model, prices *priceList) modelFeatures {
	features := modelFeatures{
		Limit: entry.PKS.Limit, SupportsImages: slices.Contains(entry.Architecture.Input, "image"),
	}
	p := &provider{name: entry.PKS.Provider, kind: findKind(entry.PKS.Kind)}
	for _, description := range run.Providers {
		if description.Name == p.name {
			p.pricePrefix, p.isFree = description.PricePrefix, description.IsFree
		}
	}
	t := target{p, entry.ID, &entry}
	features.setReasoning(t)
	features.limitToPriceThreshold(t, prices)
	return features
}
