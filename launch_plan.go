package main

import (
	"cmp"
	"fmt"
	"slices"
)

// This file builds the launch plan of an agent from its preset, both for a direct launch and for a shim. It rejects
// any configuration that would let the agent bypass pks.

// A presetPlan lists the environment and argument changes for one launch of an agent.
type presetPlan struct {
	variables        map[string]string
	tokenVariable    string           // tokenVariable receives the run token; it may be "".
	removedVariables []string         // removedVariables are removed whether they are inherited or set by the run.
	args             []string         // args are inserted before userArgs.
	userArgs         agentArgs        // userArgs are the user's arguments, with the model's provider replaced by pks.
	overlay          *settingsOverlay // overlay is nil unless each launch has a separate settings file.
	overlayContent   string
	requiresNoProxy  bool // If set, NO_PROXY lists the loopback address even if no proxy variable is set.
}

// setDefault sets the variable name to value unless the user has already exported it.
func (plan *presetPlan) setDefault(name, value string) {
	if name != "" && value != "" && getenv(name) == "" {
		plan.variables[name] = value
	}
}

// buildPlan computes the launch plan from the environment and the agent's settings files. It has no side effects.
func (p *preset) buildPlan(run runDescription, args agentArgs) (presetPlan, error) {
	plan := presetPlan{variables: map[string]string{}, userArgs: args}
	if p.isNonModelCommand(args) {
		return plan, nil
	}
	p = p.selectAPI(run)
	if run.URLs[p.urlVariable] == "" {
		return plan, newBypassError(p.name, "this run has no provider for its API", p.buildModelHints(run)...)
	}
	if err := p.checkBypasses(run, args); err != nil {
		return plan, err
	}
	files := p.readSettings(args)
	m := p.detectModel(args, files)
	if err := p.checkCloudSettings(run, m, files); err != nil {
		return plan, err
	}
	m, err := p.resolveModel(run, m)
	if err != nil {
		return plan, err
	}
	if contextLength := m.Limit.Context; contextLength > 0 && contextLength < minAgentContextLength {
		const format = "a context window of %d tokens is too small for %s, which requires at least %d"
		return plan, newCommandError(fmt.Sprintf(format, contextLength, p.name, minAgentContextLength),
			"choose another --model; if the server supports a larger context, set it with --context 64k")
	}
	if p.usesProviderPrefix && m.explicit != "" {
		plan.userArgs = args.replaceOption(agentProviderName+"/"+m.name+m.suffix, p.modelOptions...)
	}
	plan.userArgs = plan.userArgs.replaceOption(agentProviderName, p.providerOption)
	plan.setDefault(p.modelVariable, m.upstreamName)
	p.applyTemplates(&plan, run, p.buildTemplateValues(run, m))
	if err := p.assignTierModels(&plan, run, m); err != nil || p.adjustPlan == nil {
		return plan, err
	}
	err = p.adjustPlan(&plan, run, args, files)
	return plan, err
}

// selectAPI returns the preset configured with the preferred API for the run's default model.
func (p *preset) selectAPI(run runDescription) *preset {
	rule := run.findRule("")
	if p.messagesAPI == nil || rule == nil || !rule.Primary.PrefersNativeAPI {
		return p
	}
	messagesPreset := *p
	messagesPreset.api, messagesPreset.urlVariable = p.messagesAPI.api, "ANTHROPIC_BASE_URL"
	messagesPreset.tokenVariable = cmp.Or(p.messagesAPI.tokenVariable, p.tokenVariable)
	return &messagesPreset
}

// isNonModelCommand reports whether args invoke a command that sends no model request. Such a command requires no
// preset and is never rejected.
func (p *preset) isNonModelCommand(args agentArgs) bool {
	isHelpOrVersion := len(args) == 1 && slices.Contains([]string{"--version", "-v", "-V", "--help", "-h"}, args[0])
	return isHelpOrVersion || len(args) > 0 && slices.Contains(p.nonModelCommands, args[0])
}

func newBypassError(agent, cause string, hints ...string) error {
	return newCommandError(agent+" would bypass pks, because "+cause,
		append(hints, "pks run --no-preset launches the agent without the preset")...)
}

func (p *preset) checkBypasses(run runDescription, args agentArgs) error {
	for _, s := range listSDKs() {
		for _, name := range s.bypassVariables {
			isUsedByAgent := slices.ContainsFunc(p.bypassVariables, func(pattern string) bool {
				return matchesPattern(pattern, name)
			})
			if isUsedByAgent && isInKeepEnv(run.KeepEnv, name) && isTruthy(getenv(name)) {
				return newBypassError(p.name, "--keep-env retains "+name, "remove the option from the command line")
			}
		}
	}
	for _, option := range p.bypassOptions {
		if _, found := args.lookupOption(option); found || len(args) > 0 && args[0] == option {
			return newBypassError(p.name, "its arguments contain "+option, "remove "+option+" from the arguments")
		}
	}
	return nil
}

// buildModelHints returns hints that explain how to configure a model for the agent.
func (p *preset) buildModelHints(run runDescription) []string {
	hint := "pks run --model MODEL -- " + p.name + " runs the agent on any model that pks models lists"
	switch {
	case run.IsEcho:
		command := "pks run --echo --model " + echoModel + " -- " + p.name
		return []string{command + " runs the agent on the echo provider"}
	case p.vendor == kindAnthropic && run.AnthropicFoundry == nil && run.hasKind(kindFoundry):
		return []string{"pks run --provider foundry -- " + p.name + " uses Foundry's Claude deployments", hint}
	case run.HasFixedProviders:
		return []string{hint, "--provider excludes the other providers"}
	case p.vendor == nil:
		return []string{hint}
	}
	return []string{hint, p.vendor.registrationHint}
}
