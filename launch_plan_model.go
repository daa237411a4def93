package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// This file selects the model name that is passed to an agent. The agent then requests that name, so the name must
// match the same rule as the agent's original model.

// An agentModel describes an agent's main model.
type agentModel struct {
	explicit   string // explicit is read from an option or an environment variable of the agent.
	configured string // configured is read from the agent's settings files.
	builtIn    string // builtIn is the agent's default model.
	suffix     string // suffix is the element of modelSuffixes that was removed from explicit.

	upstreamName string // upstreamName is "" if the agent must retain its current model name.
	name         string // name is the model that an agent without a vendor should request.
	modelFeatures
}

func (m agentModel) getRequestedName() string { return cmp.Or(m.explicit, m.configured, m.builtIn) }

func (p *preset) readSettings(args agentArgs) (files []settingsFile) {
	if value, found := args.lookupOption(p.settingsOption); found && strings.HasPrefix(value, "{") {
		files = append(files, settingsFile{path: "the value of " + p.settingsOption, content: value})
	} else if found {
		files = append(files, readSettingsFile(value))
	}
	profile, hasProfile := args.lookupOption(p.profileOptions...)
	for _, path := range p.settingsFiles {
		if suffix, isProfile := strings.CutPrefix(filepath.Base(path), "{profile}"); isProfile {
			if !hasProfile {
				continue
			}
			path = filepath.Join(filepath.Dir(path), profile+suffix)
		}
		files = append(files, readSettingsFile(path))
	}
	return files
}

func (p *preset) detectModel(args agentArgs, files []settingsFile) agentModel {
	option, _ := args.lookupOption(p.modelOptions...)
	if provider, _ := args.lookupOption(p.providerOption); provider != "" && option != "" {
		option = provider + "/" + strings.TrimPrefix(option, provider+"/")
	}
	m := agentModel{explicit: cmp.Or(option, getenv(p.modelVariable)), builtIn: p.builtInModel}
	for _, suffix := range p.modelSuffixes {
		if name, found := strings.CutSuffix(m.explicit, suffix); found {
			m.explicit, m.suffix = name, suffix
		}
	}
	m.configured = findSetting(files, p.modelSettings).value
	if p.usesProviderPrefix {
		m.explicit = strings.TrimPrefix(m.explicit, agentProviderName+"/")
		m.configured = strings.TrimPrefix(m.configured, agentProviderName+"/")
	}
	if len(p.tiers) > 0 {
		m.configured = cmp.Or(m.configured, getenv(p.tiers[0].variable))
		m.builtIn = p.tiers[0].builtIn
	}
	for _, t := range p.tiers {
		m.explicit, m.configured = t.resolveAlias(m.explicit), t.resolveAlias(m.configured)
	}
	return m
}

// applyRules returns m with the limits and name of the model to which --model routes the agent's requests.
func (m agentModel) applyRules(run runDescription) agentModel {
	rule := run.findRule(m.getRequestedName())
	if rule == nil {
		return m
	}
	m.modelFeatures = rule.Primary.modelFeatures
	matchesSameRule := rule.IsDefault && !run.matchesPatternRule(rule.Primary.Name)
	if m.explicit == "" && matchesSameRule && !strings.ContainsFunc(rule.Primary.Name, isControl) {
		m.upstreamName = rule.Primary.Name
	}
	return m
}

// resolveModel determines the model that will serve the agent's requests, and returns an error if no provider serves
// the model.
func (p *preset) resolveModel(run runDescription, m agentModel) (agentModel, error) {
	m = m.applyRules(run)
	requested := m.getRequestedName()
	hasRule := run.findRule(requested) != nil
	switch {
	case p.vendor != nil && (hasRule || run.HasParentRules || requested != m.builtIn || run.servesVendor(p.vendor)):
		return m, nil
	case p.vendor != nil:
		return m, newCommandError(p.name+" requests its vendor's models, and this run has no "+p.vendor.name+
			" provider", p.buildModelHints(run)...)
	case hasRule || run.IsDryRun:
		m.name = cmp.Or(m.upstreamName, requested, "default")
		return m, nil
	}
	listed := p.findListedModel(run, requested)
	switch {
	case listed != nil:
		m = agentModel{explicit: m.explicit, suffix: m.suffix, name: listed.Route, modelFeatures: listed.modelFeatures}
		if requested != "" && !p.usesProviderPrefix {
			m.name = requested
		}
		if rule := run.findRule(m.name); rule != nil {
			m.modelFeatures = rule.Primary.modelFeatures
		}
	case requested == "":
		return m, newCommandError(p.name+" has no model selected, and this run has no default model",
			append(p.buildModelHints(run), "pks providers select NAME --default MODEL sets a default model")...)
	case run.canRouteUnlisted(requested):
		m.name = requested
	default:
		return m, newCommandError(fmt.Sprintf("%s requests the model %q, which no provider of this run lists", p.name,
			formatExcerpt(requested)),
			p.buildModelHints(run)...)
	}
	return m, nil
}

// findListedModel returns the listed model that matches requested, or an initial model if requested is "". It returns
// nil if no model matches.
func (p *preset) findListedModel(run runDescription, requested string) *modelDescription {
	_, id, _ := strings.Cut(requested, "/")
	predicates := []func(modelDescription) bool{
		func(m modelDescription) bool {
			return indexFold([]string{m.Route, m.Provider + "/" + m.ID}, requested) >= 0
		},
		// The agent may use a different provider name, such as "google".
		func(m modelDescription) bool { return p.usesProviderPrefix && strings.EqualFold(m.ID, id) },
	}
	if requested == "" {
		predicates = []func(modelDescription) bool{
			func(m modelDescription) bool { return m.IsDefault },
			// An agent that receives the full model list lets the user switch models later.
			func(modelDescription) bool { return p.usesProviderPrefix || len(run.Models) == 1 || run.HasParentRules },
		}
	}
	for _, predicate := range predicates {
		if i := slices.IndexFunc(run.Models, predicate); i >= 0 {
			return &run.Models[i]
		}
	}
	return nil
}

// canRouteUnlisted reports whether the routers may resolve the model name to a provider although no provider lists
// that model.
func (run runDescription) canRouteUnlisted(name string) bool {
	return len(run.Models) == 0 || run.HasParentRules ||
		run.hasProvider(kindCompatible.name) || run.hasProvider(parseProviderPrefix(name))
}

// requiresModelList reports whether the plan depends on the run's model listing. The listing is fetched only in that
// case.
func (p *preset) requiresModelList(run runDescription, args agentArgs) bool {
	usesListing := p.vendor == nil || len(p.tiers) > 0 && run.AnthropicFoundry != nil
	return usesListing && run.findRule("") == nil && !run.IsDryRun && !p.isNonModelCommand(args)
}

// filterTextModels returns the enabled chat models. It omits names that an agent would parse as a placeholder.
func (run runDescription) filterTextModels(catalogModels []model, prices *priceList) (models []modelDescription) {
	for _, m := range catalogModels {
		metadata := m.PKS
		hasUnsafeName := strings.ContainsFunc(metadata.Route, func(r rune) bool { return r == '{' || isControl(r) })
		if isEnabledTextModel(m) && !hasUnsafeName {
			models = append(models, modelDescription{
				Provider: metadata.Provider, ID: m.ID, Route: metadata.Route, BaseModel: metadata.Model.Name,
				IsDefault: metadata.Default, modelFeatures: run.describeFeatures(m, prices),
			})
		}
	}
	return models
}

// isEnabledTextModel reports whether m is a text model whose provider accepts chat requests.
func isEnabledTextModel(m model) bool {
	k := findKind(m.PKS.Kind)
	return m.isTextModel() && k != nil && !k.noOpenAIBase
}

// findRule returns the first rule that matches name. It returns nil if no rule matches, or if the rule belongs to a
// parent run whose primary model is unknown.
func (run runDescription) findRule(name string) *ruleDescription {
	if rule := findMatchingRule(run.Rules, name); rule != nil && rule.Primary != nil {
		return rule
	}
	return nil
}

func (run runDescription) matchesPatternRule(name string) bool {
	rule := run.findRule(name)
	return rule != nil && !rule.IsDefault
}

// servesVendor reports whether the run's providers are likely to serve the models of vendor.
func (run runDescription) servesVendor(vendor *providerKind) bool {
	servesOpenAI := !run.IsEcho && (run.hasProvider(kindCompatible.name) || run.hasKind(kindFoundry))
	servesAnthropic := run.AnthropicFoundry != nil
	return run.hasKind(vendor) || vendor == kindOpenAI && servesOpenAI || vendor == kindAnthropic && servesAnthropic
}
