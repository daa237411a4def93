package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
)

// This file defines the rules of --model, which override the model that a request specifies.

// modelRules override the model that a request specifies. The first matching rule applies.
type modelRules []modelRule

type modelRule struct {
	pattern    string // pattern is normalized; "" marks the default rule.
	candidates []*candidate
}

// A candidate is one of the models that a plan may attempt.
type candidate struct {
	name string // name is the value of --model, or "" if the candidate is not from a rule.
	target
	contextLength     int64        // contextLength is the value of --context; 0 selects the model's default.
	cooldownEndMillis atomic.Int64 // The candidate is skipped until this Unix time.
}

// resolveTarget returns the candidate's target in currentCatalog, so that a rule reflects changes to its provider in
// the store.
func (c *candidate) resolveTarget(currentCatalog *catalog) target {
	if c.name == "" {
		return c.target
	}
	switch cache := currentCatalog.findCache(c.provider.name); {
	case cache == nil:
		removedProvider := *c.provider
		removedProvider.err = newCommandError("the provider is no longer registered",
			"pks providers add "+removedProvider.name)
		return target{provider: &removedProvider, id: c.id}
	case cache.provider != c.provider:
		return target{cache.provider, c.id, cmp.Or(cache.findCachedModel(c.id), c.entry)}
	}
	return c.target
}

// parseModelRules parses values of the form [PATTERN=]MODEL[,MODEL...]. The last value without a pattern becomes the
// default rule, which is ordered last.
func parseModelRules(values []string) (rules modelRules, err error) {
	var defaultRules modelRules
	candidatesByName := map[string]*candidate{} // Rules share candidates, so a model's cooldown applies to all of them.
	for _, value := range values {
		pattern, modelList, hasPattern := strings.Cut(value, "=")
		if !hasPattern {
			pattern, modelList = "", value
		}
		rule := modelRule{pattern: normalizeName(pattern)}
		for _, name := range removeDuplicates(splitList(modelList)) {
			candidatesByName[name] = cmp.Or(candidatesByName[name], &candidate{name: name})
			rule.candidates = append(rule.candidates, candidatesByName[name])
		}
		switch {
		case rule.candidates == nil || hasPattern && rule.pattern == "":
			return nil, fmt.Errorf("%q is neither MODEL nor PATTERN=MODEL", formatExcerpt(value))
		case hasPattern:
			rules = append(rules, rule)
		default:
			defaultRules = modelRules{rule}
		}
	}
	return append(rules, defaultRules...), nil
}

func (r modelRules) setContextLength(tokens int64) {
	for _, rule := range r {
		for _, c := range rule.candidates {
			c.contextLength = tokens
			c.applyContextLength(c.provider)
		}
	}
}

// applyContextLength sets the model's maximum context length in the backend of p, so that the limit applies to
// every route.
func (c *candidate) applyContextLength(p *provider) {
	if p != nil {
		p.setContextLength(c.id, c.contextLength)
	}
}

// findMatchingRule returns the first of rules that matches modelName, or nil. The default rule, whose pattern is "",
// matches every name, and is the only rule that matches an empty modelName.
func findMatchingRule[Rule interface{ getPattern() string }](rules []Rule, modelName string) *Rule {
	for i, rule := range rules {
		pattern := rule.getPattern()
		if pattern == "" || modelName != "" && matchesPattern(pattern, normalizeName(modelName)) {
			return &rules[i]
		}
	}
	return nil
}

func (r modelRule) getPattern() string { return r.pattern }

func (r ruleDescription) getPattern() string {
	if r.IsDefault {
		return ""
	}
	return r.Pattern
}

// findCandidates returns nil if no rule matches requestedModel.
func (r modelRules) findCandidates(requestedModel string) []*candidate {
	if rule := findMatchingRule(r, requestedModel); rule != nil {
		return rule.candidates
	}
	return nil
}

// matchesPattern reports whether name matches pattern, in which * matches any text, including slashes.
func matchesPattern(pattern, name string) bool {
	prefix, pattern, hasStar := strings.Cut(pattern, "*")
	name, matches := strings.CutPrefix(name, prefix)
	if !matches || !hasStar {
		return matches && name == ""
	}
	for {
		part, remainingPattern, hasStar := strings.Cut(pattern, "*")
		if !hasStar {
			return strings.HasSuffix(name, part)
		}
		_, remainingName, hasPart := strings.Cut(name, part)
		if !hasPart {
			return false
		}
		pattern, name = remainingPattern, remainingName
	}
}

// describePrimaryModel describes the rule's first candidate. In a dry run, only the candidate's name and the value of
// --context are available.
func (r modelRule) describePrimaryModel() *primaryModel {
	c := r.candidates[0]
	if c.provider == nil {
		return &primaryModel{Name: c.name, Limit: tokenLimit{Context: c.contextLength}}
	}
	entry := c.buildEntry()
	entry.PKS.Limit.Context = cmp.Or(c.contextLength, entry.PKS.Limit.Context)
	if c.entry != nil {
		entry = c.provider.addModelDetails(entry)[0]
	}
	return &primaryModel{
		Name: cmp.Or(entry.PKS.Model.Name, entry.ID), Limit: entry.PKS.Limit,
		SupportsImages:   slices.Contains(entry.Architecture.Input, "image"),
		PrefersNativeAPI: slices.Contains([]*api{apiMessages, apiGemini}, c.supportedAPIs()[0]),
	}
}

func (r modelRules) describeRules() (lines []string) {
	for _, rule := range r {
		var names []string
		for _, c := range rule.candidates {
			names = append(names, c.name)
		}
		lines = append(lines, "model: "+cmp.Or(rule.pattern, "*")+" -> "+strings.Join(names, ", then "))
	}
	return lines
}

func matchesParentRule(parent *parentRun, name string) bool {
	return findMatchingRule(parent.Rules, name) != nil
}

// isRoutedByParent reports whether the parent's --model rules route a text generation request for t to a model that
// is unknown to this pks process.
func (t target) isRoutedByParent() bool {
	parent := t.provider.parent
	return parent != nil && (t.provider == parent.router || matchesParentRule(parent, t.String()))
}

// describeRun returns the run's providers and model rules, without sending a request to any provider.
func (g *gatewayConfig) describeRun(providers registry) runDescription {
	parent := providers.findParentRun()
	run := runDescription{
		ProvidersLocked: g.hasFixedProviders || parent.ProvidersLocked || len(g.rules) > 0 || g.meter.hasCap() ||
			g.recorder != nil,
		IsRoutingEnabled: g.sdksUseRouters,
		HasBudget:        parent.HasBudget || g.meter != nil && g.meter.budget.isSet(),
	}
	for _, p := range providers {
		run.Providers = append(run.Providers, p.buildDescription())
	}
	for _, rule := range g.rules {
		run.Rules = append(run.Rules, rule.describeDestinations())
	}
	run.Rules = append(run.Rules, parent.Rules...)
	return run
}

// describeDestinations describes the rule with the providers that receive its requests after a parent's rules apply.
func (r modelRule) describeDestinations() ruleDescription {
	description := ruleDescription{Pattern: cmp.Or(r.pattern, "*"), IsDefault: r.pattern == ""}
	for _, c := range r.candidates {
		if c.provider == nil { // A dry run does not resolve the candidates.
			continue
		}
		providerNames, id := []string{c.provider.name}, c.id
		if parent := c.provider.parent; parent != nil {
			if parentRule := findMatchingRule(parent.Rules, c.target.String()); parentRule != nil {
				providerNames, id = parentRule.Providers, parentRule.Model
			}
		}
		description.Providers = append(description.Providers, providerNames...)
		description.Model = cmp.Or(description.Model, id)
	}
	return description
}
