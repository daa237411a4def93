package main

import "slices"

// This file defines the serializable description of a run, which presets, shims and nested runs read.

// A runDescription describes a run without its token or any credential. It is the response of GET /pks/providers,
// which other releases read, and the main content of the shims' configuration file.
type runDescription struct {
	Providers        []providerDescription `json:"providers"`
	ProvidersLocked  bool                  `json:"closed"`          // A nested pks may not add local providers.
	IsRoutingEnabled bool                  `json:"routes"`          // The run routes by model name, as with --route.
	Rules            []ruleDescription     `json:"rules,omitempty"` // The run's rules precede the parent's rules.
	HasBudget        bool                  `json:"budget,omitempty"`

	// The remaining fields are set only for presets and shims, by describeLaunch.
	URLs      map[string]string `json:"urls,omitempty"` // URLs contains the run's non-secret variables.
	Directory string            `json:"directory,omitempty"`
	KeepEnv   []string          `json:"keep_env,omitempty"`
	// AnthropicFoundry is the Foundry provider that serves the Anthropic SDK, or nil.
	AnthropicFoundry *providerDescription `json:"anthropic_foundry,omitempty"`
	// Models lists the text models. The list is fetched on each agent launch if requiresModelList is true.
	Models []modelDescription `json:"models,omitempty"`

	IsEcho            bool `json:"echo,omitempty"`
	IsDryRun          bool `json:"dry_run,omitempty"`
	HasCap            bool `json:"cap,omitempty"`
	HasFixedProviders bool `json:"fixed_providers,omitempty"` // --provider or --echo specifies all providers.
	HasParentRules    bool `json:"parent_rules,omitempty"`

	// UnidentifiedAgent is the name of the launched agent, if the command is not the agent's program on PATH.
	UnidentifiedAgent string `json:"unidentified_agent,omitempty"`
}

// A providerDescription describes a provider without its URL or credential.
type providerDescription struct {
	Name        string   `json:"name"`
	Kind        string   `json:"kind"`
	APIs        []string `json:"apis,omitempty"`
	Default     string   `json:"default,omitempty"`
	Decision    string   `json:"decision,omitempty"`
	PricePrefix string   `json:"price_prefix,omitempty"`
	IsFree      bool     `json:"local,omitempty"`
	IsEcho      bool     `json:"echo,omitempty"`
}

// A ruleDescription describes a --model rule.
type ruleDescription struct {
	Pattern   string   `json:"pattern"` // Pattern is "*" for the default rule.
	IsDefault bool     `json:"default,omitempty"`
	Providers []string `json:"providers"`       // The providers are in fallback order.
	Model     string   `json:"model,omitempty"` // Model is the model ID at the first provider.
	// Primary describes the first candidate. Presets ignore a rule whose Primary is nil.
	Primary *primaryModel `json:"primary,omitempty"`
}

// A primaryModel describes the first candidate of a rule.
type primaryModel struct {
	// For a deployment, Name is the underlying model, which may match a model name built into an agent.
	Name string `json:"name"`
	modelFeatures
	// PrefersNativeAPI is set if the provider's preferred API is Anthropic's or Google's.
	PrefersNativeAPI bool `json:"prefers_native_api,omitempty"`
}

// A modelDescription describes a text model of the run's catalog.
type modelDescription struct {
	Provider  string `json:"provider"`
	ID        string `json:"id"`
	Route     string `json:"route"`
	BaseModel string `json:"base_model,omitempty"` // BaseModel is the underlying model of a deployment.
	IsDefault bool   `json:"default,omitempty"`
	modelFeatures
}

func (p *provider) buildDescription() providerDescription {
	return providerDescription{
		Name: p.name, Kind: p.kind.name, APIs: listAPINames(p.apis), Default: p.defaultModel,
		Decision: p.foundry.Decision, PricePrefix: p.pricePrefix, IsFree: p.isFree, IsEcho: p.isEcho,
	}
}

func (run runDescription) hasProvider(name string) bool {
	return slices.ContainsFunc(run.Providers, func(p providerDescription) bool { return p.Name == name })
}

func (run runDescription) hasKind(k *providerKind) bool {
	return slices.ContainsFunc(run.Providers, func(p providerDescription) bool { return p.Kind == k.name })
}
