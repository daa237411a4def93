package main

import (
	"context"
	"path/filepath"
	"slices"
)

// This file applies a preset to the agent of a run, and describes the run to the presets.

// applyPreset applies the matching preset if child is a known agent, and installs a shim for each agent on PATH. name
// is the value of --preset. cleanup removes the run directory.
func applyPreset(child *childSpec, name string, providers *providerSet) (cleanup func(), err error) {
	parentRun := removeParentShims(child)
	p, argsStart := findPreset(child.command, name)
	if p != nil && name == "" && argsStart == 1 && !p.isAgent(child.path, true) {
		p = nil
	}
	programs := findAgentsOnPath(name)
	if p == nil && len(programs) == 0 || !child.dryRun && child.lookupErr != nil {
		return func() {}, nil
	}
	shims := shimConfig{Run: describeLaunch(*child, providers, parentRun), Programs: programs, PresetName: name}
	if path, _ := filepath.Abs(child.path); p != nil && path != programs[p.name] {
		shims.Run.UnidentifiedAgent = p.name
	}
	if cleanup, err = shims.install(child.env, p); err != nil || p == nil {
		return cleanup, err
	}
	if err := p.applyToChild(child, argsStart, shims, providers); err != nil {
		cleanup()
		return nil, err
	}
	return cleanup, nil
}

func (p *preset) applyToChild(child *childSpec, argsStart int, shims shimConfig, providers *providerSet) error {
	run := shims.Run
	var args agentArgs
	if argsStart > 0 {
		args = child.command[argsStart:]
	} else if shims.Programs[p.name] != "" && p.arguments != nil {
		return nil // Only the shim receives the agent's arguments, so the shim applies the preset.
	}
	if p.requiresModelList(run, args) {
		stopSpinner := showProgressLabel("Listing models")
		if merged, _ := providers.catalog.mergeListings(context.Background()); merged != nil {
			run.Models = run.filterTextModels(merged.models, providers.catalog.getPrices())
		}
		stopSpinner()
	}
	plan, err := p.buildPlan(run, args)
	if err != nil {
		return err
	}
	if argsStart > 0 {
		child.command = slices.Concat(child.command[:argsStart], plan.args, plan.userArgs)
	} else if len(plan.args) > 0 {
		return newBypassError(p.name, child.command[0]+" would receive the preset's options instead of the agent",
			"put "+p.name+" on PATH, or launch a script that ends in "+p.name+` "$@"`)
	}
	if !child.dryRun {
		if err := plan.writeOverlay(run.Directory, child.sandbox != nil); err != nil {
			return err
		}
		plan.record(child.env, "")
	}
	plan.apply(child.env, child.gateway.token)
	return nil
}

func (plan presetPlan) apply(env *environment, token string) {
	for _, name := range plan.removedVariables {
		delete(env.added, normalizeVariableName(name))
		env.remove(name)
	}
	for name, value := range plan.variables {
		env.set(name, value)
	}
	if plan.requiresNoProxy {
		env.addNoProxyHost(loopbackHost)
	}
	if plan.tokenVariable != "" {
		env.setVariable(variable{plan.tokenVariable, token, true})
	}
}

// describeLaunch returns the description of child's run, including the fields that only presets and shims read.
// parent is the description from the parent's run directory, or nil.
func describeLaunch(child childSpec, s *providerSet, parent *runDescription) runDescription {
	run := child.gateway.describeRun(s.getProviders())
	run.URLs, run.KeepEnv, run.IsDryRun = map[string]string{}, child.keepEnv, child.dryRun
	run.IsEcho, run.HasFixedProviders = s.echo != nil, s.hasFixedProviders || parent != nil && parent.HasFixedProviders
	run.HasCap = child.gateway.meter.hasCap() || parent != nil && parent.HasCap
	run.HasParentRules = len(run.Rules) > len(s.rules)
	for name, v := range child.env.added {
		if !v.isSecret {
			run.URLs[name] = v.value
		}
	}
	for i, rule := range s.rules {
		primary := rule.describePrimaryModel()
		if c := rule.candidates[0]; c.provider != nil { // A dry run does not resolve the model.
			primary.setReasoning(c.target)
			if c.contextLength == 0 {
				primary.limitToPriceThreshold(c.target, s.catalog.getPrices())
			}
		}
		run.Rules[i].Primary = primary
	}
	if parent != nil && len(s.rules) == 0 { // Unlike GET /pks/providers, the run directory lists the primary models.
		run.Rules = parent.Rules
	}
	if p := s.findAnthropicProvider(); p != nil && p.kind == kindFoundry {
		run.AnthropicFoundry = new(p.buildDescription())
	}
	return run
}
