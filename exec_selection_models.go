package main

import (
	"fmt"
	"slices"
	"strings"
)

// This file suggests a model for a role of a manifest.

// suggestModel returns the default model for a role that has no saved answer.
func (s *providerSelector) suggestModel(b binding, role modelRole) string {
	p, name, roleDefault := b.provider, normalizeName(role.Role), strings.TrimSpace(role.Default)
	switch {
	case p == nil:
		return roleDefault
	case p.isEcho:
		return echoModel
	case name == roleDecision && p.foundry.Decision != "":
		return p.foundry.Decision
	case role.isTextRole() && p.defaultModel != "":
		return p.defaultModel
	case roleDefault != "":
		return roleDefault
	case !role.isTextRole():
		return s.findFirstModel(p, role.Modality)
	}
	if b.kind != kindCompatible && !b.option.isAny() {
		return p.kind.suggestModel(name)
	}
	return s.suggestListedModel(p, p.kind.suggestModel(name))
}

// suggestListedModel returns the text model of p if p lists exactly one, and otherwise builtInSuggestion. A listing
// error is not reported here, because the tool's first request reports it.
func (s *providerSelector) suggestListedModel(p *provider, builtInSuggestion string) string {
	modelListing := s.listModels(p)
	textModels := slices.DeleteFunc(slices.Clone(modelListing.models), func(m model) bool { return !m.isTextModel() })
	if len(textModels) == 1 {
		return textModels[0].ID
	}
	isUnlisted := modelListing.findModelOrVariant(builtInSuggestion) == nil
	hint := "pks providers select " + p.name + " --default MODEL"
	switch {
	case s.prompts != nil || builtInSuggestion == "" || !isUnlisted:
	case len(textModels) > 0:
		s.printNote(fmt.Sprintf("%s is a built-in default, which %s does not list (%s)",
			builtInSuggestion, p.name, hint))
	case p.isLocal:
		s.printNote(fmt.Sprintf("%s is a built-in default, which %s is unlikely to serve (%s)",
			builtInSuggestion, p.name, hint))
	}
	return builtInSuggestion
}

func (s *providerSelector) findFirstModel(p *provider, modality string) string {
	modelListing, requestedModality := s.listModels(p), normalizeModality(modality)
	for _, m := range modelListing.models {
		if m.PKS.Enabled && normalizeModality(m.Architecture.Modality) == requestedModality {
			return m.ID
		}
	}
	switch {
	case modelListing.err == errDryRun:
		return "(the first " + formatExcerpt(requestedModality) + " model)"
	case modelListing.err != nil:
		s.printWarning(fmt.Sprintf("could not list %s: %s", p.name, formatErrorWithHints(modelListing.err)))
	default:
		s.printWarning(fmt.Sprintf("%s lists no enabled model of the modality %s", p.name, formatExcerpt(modality)))
	}
	return ""
}
