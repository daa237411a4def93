package main

import (
	"cmp"
	"encoding/json"
	"fmt"
)

// This file builds the model list of an agent that registers pks as a provider.

// listModels returns the agent's model, followed by the run's other models, with the limits to pass to the agent.
func (p *preset) listModels(run runDescription, m agentModel) []modelDescription {
	// These constants limit the encoded list to less than Linux's maximum of 128 KiB for one environment variable.
	const maxListBytes, maxEntryOverhead = 120 << 10, 150
	models, totalBytes := []modelDescription{{Route: m.name, modelFeatures: m.modelFeatures}}, 0
	for _, other := range run.Models {
		if rule := run.findRule(other.Route); rule != nil {
			other.modelFeatures = rule.Primary.modelFeatures
		}
		if totalBytes += len(other.Route) + maxEntryOverhead; totalBytes < maxListBytes && other.Route != m.name {
			models = append(models, other)
		}
	}
	for i := range models {
		models[i].Limit = p.computeAdvertisedLimit(run, models[i].Limit)
	}
	return models
}

// encodeModelMap encodes models as a JSON object keyed by model name. formatEntry returns the JSON of one value.
func encodeModelMap(models []modelDescription, formatEntry func(modelDescription) []byte) []byte {
	entries := map[string]json.RawMessage{}
	for _, m := range models {
		entries[m.Route] = formatEntry(m)
	}
	return marshalJSON(entries)
}

func formatInputModalities(m modelDescription) string {
	if m.SupportsImages {
		return `["text","image"]`
	}
	return `["text"]`
}

func encodeOpencodeModels(models []modelDescription) []byte {
	const format = `{"limit":{"context":%d,"output":%d},"modalities":{"input":%s,"output":["text"]},"reasoning":%t}`
	return encodeModelMap(models, func(m modelDescription) []byte {
		return fmt.Appendf(nil, format, m.Limit.Context, m.Limit.Output, formatInputModalities(m),
			!m.IsReasoningUnsupported)
	})
}

// encodePiModels encodes models for piExtension.
func encodePiModels(models []modelDescription) []byte {
	const format = `{"limit":{"context":%d,"output":%d},"input":%s,"reasoning":%t,"adaptive":%t}`
	return encodeModelMap(models, func(m modelDescription) []byte {
		return fmt.Appendf(nil, format,
			m.Limit.Context, m.Limit.Output, formatInputModalities(m), !m.IsReasoningUnsupported,
			m.UsesAdaptiveThinking)
	})
}

// encodeCrushModels encodes models as a JSON array. Crush has no default limits.
func encodeCrushModels(models []modelDescription) []byte {
	const format = `{"id":%s,"name":%[1]s,"context_window":%d,"default_max_tokens":%d,` +
		`"supports_attachments":%t,"can_reason":%t}`
	var entries []json.RawMessage
	for _, m := range models {
		entries = append(entries, fmt.Appendf(nil, format, marshalJSON(m.Route), cmp.Or(m.Limit.Context, 128_000),
			cmp.Or(m.Limit.Output, crushOutputLimit), m.SupportsImages, !m.IsReasoningUnsupported))
	}
	return marshalJSON(entries)
}
