package main

import (
	"maps"
	"slices"
	"strings"
)

// This file implements pks run, which configures an unmodified program to use pks through the environment variables
// that its SDKs read.

type runOptions struct {
	gateway  gatewayOptions
	child    childOptions
	preset   string
	noPreset bool

	usesAgentLogin bool
}

func runProgram(options runOptions) error {
	if options.usesAgentLogin {
		return runWithAgentLogin(options)
	}
	providers, err := resolveProviders(options.gateway, options.child.dryRun)
	if err != nil {
		return handleProviderError(options, err)
	}
	child := newChildSpec(options.child, false)
	child.sandbox = newLaunchSandbox(options.child.sandbox)
	options.gateway.skipsRecording = !child.willStart()
	if child.gateway, err = providers.buildGateway(options.gateway, runPolicy); err != nil {
		return err
	}

	if err := setSDKVariables(child.env, child.gateway, providers, child.keepEnv); err != nil {
		return err
	}
	if !options.noPreset {
		cleanup, err := applyPreset(&child, options.preset, providers)
		if err != nil {
			return err
		}
		defer cleanup()
	}
	child.env.remove(options.gateway.listOverriddenVariables()...)
	child.env.remove(providers.getProviders().listSigningVariables()...)
	removeSecrets(child.env)
	reportUnusedSubscription(options)
	return runChild(child)
}

// An sdkConfig lists the environment variables that configure one vendor's SDK to use a proxy.
type sdkConfig struct {
	findProvider    func(*providerSet) *provider // findProvider returns nil if no provider can serve the SDK.
	path            string                       // path is appended to the proxy URL to form the SDK's base URL.
	router          string                       // router is used instead of the provider when routing is enabled.
	urlPaths        map[string]string            // urlPaths maps each URL variable to its path under the base URL.
	keyVariables    []string
	bypassVariables []string // bypassVariables would override the URL or send the token through another proxy.

	isOptional bool // If set, the SDK is skipped when --keep-env names any of its variables.
}

const foundryAnthropicPath = "/anthropic"

func listSDKs() []sdkConfig {
	findFoundry := func(s *providerSet) *provider { return s.getProviders().findByKind(kindFoundry) }
	return []sdkConfig{
		{
			findProvider: func(s *providerSet) *provider { return s.getProviders().findDefaultProvider() },
			path:         gatewayAPIPrefix, router: gatewayAPIPrefix,
			urlPaths:        map[string]string{"OPENAI_BASE_URL": "", "OPENAI_API_BASE": ""},
			keyVariables:    []string{"OPENAI_API_KEY"},
			bypassVariables: []string{"OPENAI_PROXY"}, // LangChain reads this variable and ignores NO_PROXY.
		},
		{
			findProvider: (*providerSet).findAnthropicProvider, router: anthropicRouterPath,
			urlPaths:     map[string]string{"ANTHROPIC_BASE_URL": "", "ANTHROPIC_API_BASE": ""},
			keyVariables: []string{"ANTHROPIC_API_KEY"},
			bypassVariables: []string{
				"ANTHROPIC_API_URL", "ANTHROPIC_PROXY", // LangChain reads these variables.
				// Claude Code and the Agent SDK read these variables.
				"CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY",
				"CLAUDE_CODE_USE_MANTLE",
				"CLAUDE_CODE_USE_ANTHROPIC_AWS", "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD", "ANTHROPIC_UNIX_SOCKET",
			},
		},
		{
			findProvider: func(s *providerSet) *provider { return s.getProviders().findByKind(kindGemini) },
			router:       geminiRouterPath,
			urlPaths:     map[string]string{"GOOGLE_GEMINI_BASE_URL": "", "GEMINI_API_BASE": "/v1beta"},
			keyVariables: []string{"GEMINI_API_KEY"},
			bypassVariables: []string{
				"GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_GCA",
				"GEMINI_NEXT_GEN_API_BASE_URL",
			},
		},
		{
			findProvider: findFoundry,
			urlPaths:     map[string]string{"AZURE_OPENAI_ENDPOINT": "", "AZURE_API_BASE": ""},
			keyVariables: []string{"AZURE_OPENAI_API_KEY", "AZURE_API_KEY"},
			bypassVariables: []string{
				"AZURE_RESOURCE_NAME",                                      // The AI SDK reads this variable.
				"AZURE_OPENAI_BASE_PATH", "AZURE_OPENAI_API_INSTANCE_NAME", // LangChain reads these variables.
				"AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_RESOURCE_NAME", // pi reads these variables.
			},
		},
		{
			findProvider: findFoundry, path: foundryAnthropicPath, isOptional: true,
			urlPaths:        map[string]string{"ANTHROPIC_FOUNDRY_BASE_URL": ""},
			keyVariables:    []string{"ANTHROPIC_FOUNDRY_API_KEY"},
			bypassVariables: []string{"ANTHROPIC_FOUNDRY_RESOURCE"},
		},
	}
}

// findAnthropicProvider returns the provider for the Anthropic SDK, or nil. Foundry is used only if it was selected
// explicitly, because most resources have no Claude deployment.
func (s *providerSet) findAnthropicProvider() *provider {
	p := s.getProviders().findByKind(kindAnthropic)
	if p == nil && s.isFixed() {
		return s.getProviders().findByKind(kindFoundry)
	}
	return p
}

func (s sdkConfig) listURLVariables() []string { return slices.Collect(maps.Keys(s.urlPaths)) }

// bindBaseURL binds the proxy for the SDK and returns its base URL, or "" if the run cannot serve the SDK.
func (s sdkConfig) bindBaseURL(g *gateway, providers *providerSet, rootURL string) (string, error) {
	p, path := s.findProvider(providers), s.path
	switch {
	case s.router != "" &&
		(g.sdksUseRouters || p == nil && providers.getProviders().findRootProvider().kind.cloud != nil):
		return rootURL + s.router, nil
	case p == nil:
		return "", nil
	case p.kind == kindFoundry && s.router == anthropicRouterPath:
		path = foundryAnthropicPath
	}
	if g.sharedURL != "" && p.err == nil { // The provider at the root URL changes when the store changes.
		return rootURL + providersPath + "/" + p.name + path, nil
	}
	endpoint, err := g.bindEndpoint(p)
	return endpoint + path, err
}

// setSDKVariables sets the SDK variables in env and binds the proxies that they refer to, starting with the main
// provider's proxy.
func setSDKVariables(env *environment, g *gateway, providers *providerSet, keepEnv []string) error {
	rootURL, err := g.bindEndpoint(providers.getProviders().findRootProvider())
	if err != nil {
		return err
	}
	env.set("PKS_URL", rootURL)
	env.setVariable(variable{"PKS_TOKEN", g.token, true})

	isAnyVariableSet, isRetainedVariable := false, func(name string) bool { return isInKeepEnv(keepEnv, name) }
	for _, s := range listSDKs() {
		variableNames := slices.Concat(s.listURLVariables(), s.keyVariables, s.bypassVariables)
		if s.isOptional && slices.ContainsFunc(variableNames, isRetainedVariable) {
			continue
		}
		baseURL, err := s.bindBaseURL(g, providers, rootURL)
		if err != nil {
			return err
		}
		if baseURL == "" {
			continue
		}
		for name, path := range s.urlPaths {
			env.set(name, baseURL+path)
		}
		for _, name := range s.keyVariables {
			env.setVariable(variable{name, g.token, true})
		}
		isAnyVariableSet = true
	}
	if !isAnyVariableSet {
		warnf("no SDK variable is set, because pks defines no SDK variables for %s", providers.getProviders()[0].name)
	}
	// Python's module-level openai.chat fails if both OpenAI and Azure are configured without OPENAI_API_TYPE. That
	// client must also not use an Azure endpoint other than the run's endpoint.
	const apiTypeVariable = "OPENAI_API_TYPE"
	requiresAPIType := getenv(apiTypeVariable) == ""
	if !env.isSet("AZURE_OPENAI_ENDPOINT") {
		requiresAPIType = findSetVariable([]string{apiTypeVariable, "AZURE_OPENAI_ENDPOINT"}) != ""
	}
	if requiresAPIType && env.isSet("OPENAI_BASE_URL") && !isRetainedVariable(apiTypeVariable) {
		env.set(apiTypeVariable, "openai")
	}
	return nil
}

// removeBypassVariables removes the bypass variables of each SDK whose URL variable is set in env, which includes the
// SDKs that a tool's manifest configures.
func removeBypassVariables(env *environment, keepEnv []string) {
	var removed []string
	for _, s := range listSDKs() {
		if !slices.ContainsFunc(s.listURLVariables(), env.isSet) {
			continue
		}
		for _, name := range s.bypassVariables {
			if isTruthy(getenv(name)) && !isInKeepEnv(keepEnv, name) && !env.isSet(name) && !env.isRemoved(name) {
				removed = append(removed, name)
			}
		}
		env.remove(s.bypassVariables...)
	}
	if removed != nil {
		infof("removed variables that would make an SDK bypass pks: %s; use --keep-env VARIABLE to retain a variable",
			strings.Join(removed, ", "))
	}
}

func isTruthy(value string) bool {
	return !slices.Contains([]string{"", "0", "false"}, normalizeName(value))
}
