package main

import (
	"fmt"
	"time"
)

// This file builds the gateway of exec, run, serve and ask from the command line options.

// gatewayOptions contains the options that select a run's providers and set its spending limits.
type gatewayOptions struct {
	providerNames []string
	echo          bool
	modelRules    []string
	routesSDKs    bool
	fallbackAfter time.Duration // 0 selects the default timeout.
	contextLength int64         // contextLength overrides the context length of --model, unless it is 0.
	metering      meterOptions
	traceDir      string
	recordDir     string
	replayDir     string

	// The command sets these fields, which have no command line option.
	token          string // "" generates a new token.
	skipsRecording bool   // If set, no meter or trace is opened, because the command will not start.

	// --record saves these fields. Only pks exec has a tool.
	commandName, toolName string
	toolAnswers           toolAnswers
}

const (
	providerVariable = "PKS_PROVIDER"
	modelVariable    = "PKS_MODEL"
)

func (o gatewayOptions) parseRules() (modelRules, error) {
	source, values := "--model", o.modelRules
	if value := getenv(modelVariable); values == nil && value != "" {
		if err := checkUTF8(modelVariable, []byte(value)); err != nil {
			return nil, err
		}
		source, values = modelVariable, []string{value}
		if o.echo {
			values = []string{echoModel}
		}
	}
	rules, err := parseModelRules(values)
	if err != nil {
		return nil, newUsageError(fmt.Sprintf("invalid value for %s: %v", source, err), "pks help run")
	}
	return rules, nil
}

// listOverriddenVariables returns the variables that the options override. The child must not inherit them, or a
// nested pks would use their values.
func (o gatewayOptions) listOverriddenVariables() (names []string) {
	if o.providerNames != nil || o.modelRules != nil || o.echo {
		names = append(names, providerVariable)
	}
	if o.modelRules != nil || o.echo {
		names = append(names, modelVariable)
	}
	if o.metering.budget == disabledBudget {
		names = append(names, budgetVariable)
	}
	return names
}

// buildGateway returns a gateway for the providers and rules of s. The gateway has not bound any proxy port yet.
func (s *providerSet) buildGateway(options gatewayOptions, policy gatewayPolicy) (g *gateway, err error) {
	usesRouters := policy.impliesRouting || options.routesSDKs || options.echo || len(s.rules) > 0 ||
		s.replayedRun != nil && s.replayedRun.Run.IsRoutingEnabled
	config := gatewayConfig{
		gatewayPolicy: policy, catalog: s.catalog, rules: s.rules, pinnedModels: s.pinnedModels,
		token: options.token, fallbackTimeout: options.fallbackAfter, hasFixedProviders: s.hasFixedProviders,
		recorder:       s.recorder,
		sdksUseRouters: usesRouters || s.getProviders().findParentRun().IsRoutingEnabled,
	}
	if s.echo != nil {
		config.servers = []*listener{s.echo}
	}
	if !options.skipsRecording {
		options.metering.allowsExhaustedBudget, options.metering.command =
			policy.allowsExhaustedBudget, options.commandName
		options.metering.storedBudget, options.metering.isReplay = s.storedBudget, s.replayedRun != nil
		if config.meter, err = openMeter(options.metering, s.catalog, s.rules); err != nil {
			return nil, err
		}
		if config.tracer, err = openTrace(options.traceDir); err != nil {
			return nil, err
		}
		if options.recordDir != "" {
			if config.recorder, err = startRecording(options, config); err != nil {
				return nil, err
			}
		}
	}
	return newGateway(config), nil
}
