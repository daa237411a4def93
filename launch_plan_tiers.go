package main

import (
	"cmp"
	"slices"
	"strings"
)

// This file assigns a model to each tier of an agent, such as Claude Code's opus, sonnet and haiku.

// resolveAlias returns the tier's model if name is the tier's alias, and otherwise returns name unchanged.
func (t tier) resolveAlias(name string) string {
	if normalizeName(name) != t.alias {
		return name
	}
	return cmp.Or(getenv(t.variable), t.builtIn)
}

func (p *preset) assignTierModels(plan *presetPlan, run runDescription, m agentModel) error {
	if len(p.tiers) > 0 && run.AnthropicFoundry != nil && run.findRule("") == nil {
		return p.assignTierDeployments(plan, run, m)
	}
	// With a pattern rule, the tiers retain their model names so that the pattern can match those names.
	if len(run.Rules) > 0 && run.Rules[0].IsDefault {
		sharedModel := agentModel{}.applyRules(run).upstreamName
		for _, t := range p.tiers {
			plan.setDefault(t.variable, sharedModel)
		}
	}
	return nil
}

// assignTierDeployments assigns a deployment to each tier, because Foundry accepts only deployment names.
func (p *preset) assignTierDeployments(plan *presetPlan, run runDescription, m agentModel) error {
	var deployments []modelDescription // deployments contains only the Claude deployments.
	isListed, mainDeployment := false, run.AnthropicFoundry.Default
	for _, d := range run.Models {
		isListed = isListed || d.Provider == run.AnthropicFoundry.Name
		if d.Provider == run.AnthropicFoundry.Name && strings.Contains(normalizeName(d.BaseModel), p.name) {
			deployments = append(deployments, d)
		}
	}
	hasDefault := slices.ContainsFunc(deployments, func(d modelDescription) bool { return d.IsDefault })
	usesBuiltInModel := m.getRequestedName() == m.builtIn && !run.matchesPatternRule(m.builtIn)
	switch {
	case len(deployments) > 0 && !hasDefault:
		mainDeployment = deployments[0].ID
	case len(deployments) == 0 && isListed && usesBuiltInModel && !run.HasParentRules:
		return newCommandError("Foundry lists no enabled Claude deployment",
			"pks run --model foundry/DEPLOYMENT -- "+p.name+" runs the agent on another deployment")
	}
	if m.explicit == "" && m.configured == "" && !run.matchesPatternRule(m.builtIn) {
		plan.setDefault(p.modelVariable, mainDeployment)
	}
	for _, t := range p.tiers {
		if !run.matchesPatternRule(t.builtIn) {
			plan.setDefault(t.variable, cmp.Or(t.findDeployment(deployments), mainDeployment))
		}
	}
	return nil
}

// findDeployment returns the default deployment if it belongs to the tier, otherwise the tier's first deployment, or
// "".
func (t tier) findDeployment(deployments []modelDescription) (id string) {
	for _, d := range deployments {
		if strings.Contains(normalizeName(d.BaseModel), t.alias) && (id == "" || d.IsDefault) {
			id = d.ID
		}
	}
	return id
}
