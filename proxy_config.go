package main

import (
	"net/http"
	"time"
)

// This file defines the settings from which a command builds its gateway.

// A gatewayConfig contains the gateway settings that a command specifies.
type gatewayConfig struct {
	gatewayPolicy

	catalog  *catalog    // catalog includes the providers.
	rules    modelRules  // rules must already be resolved.
	meter    *meter      // meter is nil if the command will not start.
	tracer   *tracer     // tracer is nil without --trace.
	recorder *recorder   // recorder is nil without --record and --replay.
	token    string      // If token is "", newGateway generates a token.
	servers  []*listener // servers are additional listeners with the same lifetime as the proxies.

	transport       http.RoundTripper // transport sends the upstream requests; nil selects the shared connection pool.
	fallbackTimeout time.Duration     // fallbackTimeout limits the wait for a stream's first event; 0 is the default.
	// pinnedModels are a tool's model names, which may specify a provider other than the bound provider.
	pinnedModels []string

	hasFixedProviders bool // --provider or --echo specifies all providers.
	sdksUseRouters    bool // The child's SDK variables point to the routers.
}

// A gatewayPolicy contains the gateway settings that depend only on the command.
type gatewayPolicy struct {
	allowUnlisted             bool // Forward unlisted model names; if false, only names in the catalog are valid.
	servesSDKRoutes           bool // Serve /pks/providers/NAME and correct the request paths of unmodified SDKs.
	stripCORS                 bool // Prevent web pages from reading responses, because the URL is predictable.
	acceptsV1Prefix           bool // Serve a base URL that ends in /v1, as editors expect, as /pks/v1.
	impliesRouting            bool // Set sdksUseRouters even without --route or --model.
	printsFailuresImmediately bool // Print each failure when it occurs, rather than when the run ends.
	allowsExhaustedBudget     bool // Start even if the budget is exhausted, because it may reset during the run.
	usesFirstAPI              bool // Translate to the provider's first API even if it supports the client's API.
}

// These variables are the gateway policies of pks exec, run, serve and ask.
var (
	execPolicy  = gatewayPolicy{}
	runPolicy   = gatewayPolicy{allowUnlisted: true, servesSDKRoutes: true}
	servePolicy = gatewayPolicy{
		allowUnlisted: true, servesSDKRoutes: true, stripCORS: true, acceptsV1Prefix: true, impliesRouting: true,
		printsFailuresImmediately: true, allowsExhaustedBudget: true,
	}
	askPolicy = gatewayPolicy{allowUnlisted: true, usesFirstAPI: true}
)
