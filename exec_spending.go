package main

import (
	"cmp"
	"strings"
)

// This file checks the bindings of a tool against the run's caps and budget.

// listBoundModels returns the models of bindings. A target has no id if its binding selects no model.
func listBoundModels(bindings []binding, providers *providerSet) []target {
	models := []target{}
	for _, b := range bindings {
		if b.provider == nil {
			continue
		}
		if len(b.models) == 0 {
			models = append(models, target{provider: b.provider})
		}
		for _, name := range b.models {
			t := target{provider: b.provider, id: name}
			if pinned := providers.getProviders().findByName(parseProviderPrefix(name)); pinned != nil {
				t.provider = pinned
				_, t.id, _ = strings.Cut(name, "/")
			}
			models = append(models, t)
		}
	}
	return models
}

// checkCapsAreEnforceable returns an error if the tool receives a real key under a per-run cap, because its requests
// can then bypass the meter. Under a budget alone, or for the tokens of the identity endpoint, it prints a warning.
func checkCapsAreEnforceable(r templateRenderer, options meterOptions) error {
	var option string
	switch {
	case options.maxSpend.cost > 0:
		option = "--max-cost"
	case options.maxSpend.tokens > 0:
		option = "--max-tokens"
	case options.maxRequests >= 0:
		option = "--max-requests"
	}
	if option != "" && r.exposesRealKey {
		return newCommandError(option+" cannot be enforced, because the tool receives a real key",
			"change the tool's manifest to bind only {gateway:endpoint} and {gateway:token}, or remove "+option)
	}
	if g := r.child.gateway; g.meter.hasCap() && (r.exposesRealKey || g.identity.url != "") {
		warnf("the tool receives a real credential, so %s cannot count or limit its use", cmp.Or(option, "the budget"))
	}
	return nil
}
