package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// This file implements the checks of pks doctor that predict the result of a run: prices, the budget, agents and a
// model.

// checkPrices validates the price file. Under a budget, it also finds the text models that would be rejected because
// they have no price.
func (d *doctor) checkPrices(ctx context.Context) diagnostic {
	activeBudget, err := loadDefaultBudget()
	if err != nil {
		return newFailureDiagnostic(checkError, err)
	}
	prices, err := loadPrices("")
	switch {
	case err != nil && activeBudget.isSet():
		return newFailureDiagnostic(checkError, err)
	case err != nil:
		return newFailureDiagnostic(checkWarning, err)
	case !activeBudget.isSet() && d.catalog.providers.findParentRun().HasBudget:
		return newSuccessDiagnostic("the parent pks has a budget, and applies the prices that it loaded")
	case !activeBudget.isSet():
		return newSuccessDiagnostic("no budget is set, so no model requires a price")
	}
	var unpricedTargets []target
	listings, _ := d.catalog.collectListings(ctx)
	for _, l := range listings {
		for i := range l.models {
			t := target{l.provider, l.models[i].ID, &l.models[i]}
			if isRecordedInLedger(t.provider) && t.entry.isTextModel() && !prices.canPriceText(t) {
				unpricedTargets = append(unpricedTargets, t)
			}
		}
	}
	if len(unpricedTargets) == 0 {
		return newSuccessDiagnostic("the budget is " + activeBudget.String() +
			", and every listed text model has a price")
	}
	defaultIndex := slices.IndexFunc(unpricedTargets, func(t target) bool { return t.entry.PKS.Default })
	example := unpricedTargets[max(defaultIndex, 0)]
	return newWarningDiagnostic(
		fmt.Sprintf("the budget of %s rejects %s without a price, such as %s", activeBudget,
			formatModelCount(len(unpricedTargets)), formatExcerpt(example.String())),
		prices.formatMissingPriceHint(example.provider, example.id))
}

// diagnoseBudget returns a warning if b is exhausted, and an error if the ledger cannot be used.
func diagnoseBudget(b budget) diagnostic {
	sums, err := b.readSums(time.Now())
	if err == nil {
		err = checkLedgerIsWritable()
	}
	switch {
	case err != nil:
		return newFailureDiagnostic(checkError, err)
	case b.isExhausted(sums.sumSpentAndReserved()):
		return newWarningDiagnostic(
			fmt.Sprintf("the budget of %s is exhausted, so paid requests are rejected until %s", b,
				sums.period.end.Format("Monday 2 January")),
			"pks usage shows the costs; --budget overrides the budget for one run")
	}
	return newSuccessDiagnostic(b.formatRemainder(sums))
}

// listAgentChecks returns a check for each agent on PATH, which builds the plan that pks run would apply to it.
func (d *doctor) listAgentChecks() (checks []check) {
	child := childSpec{command: []string{""}, dryRun: true, env: newEnvironment()}
	parent := removeParentShims(&child)
	describeRun := sync.OnceValues(func() (runDescription, error) { return d.describeDryRun(child, parent) })
	programs := findAgentsOnPath("")
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		checks = append(checks, check{"agent:" + name, func(ctx context.Context) diagnostic {
			run, err := describeRun()
			if err == nil {
				err = d.checkPreset(ctx, findPresetByName(name), run)
			}
			if err != nil {
				return newFailureDiagnostic(checkWarning, err)
			}
			return newSuccessDiagnostic("pks run can launch " + programs[name])
		}})
	}
	return checks
}

// describeDryRun returns the description of a run of child, which is not started.
func (d *doctor) describeDryRun(child childSpec, parent *runDescription) (run runDescription, err error) {
	providers, err := d.resolveRun()
	if err != nil {
		return run, err
	}
	if child.gateway, err = providers.buildGateway(gatewayOptions{skipsRecording: true}, runPolicy); err != nil {
		return run, err
	}
	defer func() { stopListeners(child.gateway.listeners) }()
	if err := setSDKVariables(child.env, child.gateway, providers, nil); err != nil {
		return run, err
	}
	return describeLaunch(child, providers, parent), nil
}

func (d *doctor) checkPreset(ctx context.Context, p *preset, run runDescription) error {
	if providers, _ := d.resolveRun(); p.requiresModelList(run, nil) {
		if merged, _ := providers.catalog.mergeListings(ctx); merged != nil {
			run.Models = run.filterTextModels(merged.models, providers.catalog.getPrices())
		}
	}
	_, err := p.buildPlan(run, nil)
	return err
}

// modelCheckTimeout includes the time that a local server requires to load a model.
const modelCheckTimeout = 3 * time.Minute

// checkModel sends one request to the model of --model. The request is metered like that of any run.
func (d *doctor) checkModel(ctx context.Context) diagnostic {
	providers, err := d.resolveRun()
	if err != nil {
		return newFailureDiagnostic(checkError, err)
	}
	g, err := providers.buildGateway(d.options, askPolicy)
	if err != nil {
		return newFailureDiagnostic(checkError, err)
	}
	defer g.close()
	rule := providers.rules[0]
	t := rule.candidates[0].target
	result, err := g.probeToolCall(ctx)
	if err != nil {
		failure := newFailureDiagnostic(checkError, err)
		if failure.Hint == "" {
			failure.Hint = "pks ask --trace DIR --model " + joinShellArguments(t.String()) + " hello records a request"
		}
		return failure
	}
	contextWindow := "the context window is unknown"
	if tokens := rule.describePrimaryModel().Limit.Context; tokens > 0 {
		contextWindow = fmt.Sprintf("the context window is %d tokens", tokens)
	}
	details := fmt.Sprintf("%s, and the time to first token was %d ms", contextWindow,
		result.firstTokenDelay.Milliseconds())
	if !result.hasToolCall {
		return newWarningDiagnostic(t.String()+" responded without the requested tool call; "+details,
			"coding agents require tool calls; choose a model from pks models --tools, "+
				"or enable tool calls in the server (llama-server --jinja, vllm serve --enable-auto-tool-choice)")
	}
	return newSuccessDiagnostic(t.String() + " called the tool; " + details)
}
