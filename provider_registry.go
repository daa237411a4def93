package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file builds the registry of providers from the store and the environment.

// A registry is the list of registered providers, in catalog order.
type registry []*provider

func loadRegistry() (registry, error) {
	stored, err := readStore()
	if err != nil {
		return nil, err
	}
	return stored.buildRegistry(), nil
}

// buildRegistry returns the stored providers and the providers that environment variables register.
func (s *store) buildRegistry() (providers registry) {
	for _, k := range kinds {
		if p := loadKindProvider(k, s); p != nil {
			providers = append(providers, p)
		}
	}
	for _, name := range s.listCustomNames() {
		providers = append(providers, newNamedProvider(name, findKind(s.Keys[name].Kind), s.Keys[name]))
	}
	for _, p := range providers {
		p.defaultModel = cmp.Or(p.defaultModel, s.Defaults[p.name])
	}
	providers.shareSignIn(s.Foundry)
	return providers
}

// shareSignIn assigns one shared token cache to all resources that have no key. record is nil if there is no sign-in.
func (r registry) shareSignIn(record *foundryRecord) {
	var tokens *tokenSource
	for _, p := range r {
		if record != nil && p.requiresSignIn() {
			tokens = cmp.Or(tokens, p.tokenSource, newTokenSource(record.SignIn, true))
			p.setTokenSource(tokens)
			p.signInID = record.SignIn.ID
		}
	}
}

// loadKindProvider returns the provider of kind k, or nil if neither the store nor the environment registers it. The
// key and the URL always come from the same source.
func loadKindProvider(k *providerKind, stored *store) *provider {
	if k.hasSignIn {
		if stored.Foundry == nil {
			return nil
		}
		return stored.Foundry.newProvider()
	}
	record, isStored := stored.Keys[k.name]
	if record.Kind != "" { // The record was stored under a custom name that later became a kind name.
		return nil
	}
	credential := k.readEnvironment()
	isInEnvironment := credential.canRegister(k) && !k.requiresStoredKey
	switch {
	case isStored && !(k.isGeneric && isInEnvironment):
		return newKindProvider(k, record)
	case isInEnvironment:
		return credential.newProvider(k.name, k)
	}
	return nil
}

// findByName returns the provider with the specified name, or nil if it is not registered.
func (r registry) findByName(name string) *provider {
	return r.findFirst(func(p *provider) bool { return strings.EqualFold(p.name, name) })
}

// findByKind returns the first provider of kind k, or nil.
func (r registry) findByKind(k *providerKind) *provider {
	return r.findFirst(func(p *provider) bool { return p.kind == k })
}

func (r registry) findFirst(matches func(*provider) bool) *provider {
	if i := slices.IndexFunc(r, matches); i >= 0 {
		return r[i]
	}
	return nil
}

// findDefaultProvider returns the provider for OpenAI requests that specify no model, or nil if there is none.
func (r registry) findDefaultProvider() *provider {
	return cmp.Or(r.findByName(kindCompatible.name), r.findByName(kindOpenAI.name), r.findByName(kindFoundry.name),
		r.findFirst(func(p *provider) bool { return !p.kind.noOpenAIBase }))
}

// filterByNames returns the providers in names, in catalog order. findProvider may also return an unregistered
// provider.
func (r registry) filterByNames(names []string, findProvider func(name string) (*provider, error)) (registry, error) {
	var selected registry
	for _, name := range names {
		p, err := findProvider(name)
		if err != nil {
			return nil, err
		}
		if selected.findByName(p.name) == nil {
			selected = append(selected, p)
		}
	}
	allProviders := slices.Concat(r, selected)
	slices.SortFunc(selected, func(a, b *provider) int {
		return slices.Index(allProviders, a) - slices.Index(allProviders, b)
	})
	return selected, nil
}

// sort restores catalog order, in which providers that are named after their kind come first.
func (r registry) sort() {
	getRank := func(p *provider) int {
		if p.name != p.kind.name {
			return len(kinds)
		}
		return slices.Index(kinds, p.kind)
	}
	slices.SortStableFunc(r, func(a, b *provider) int { return getRank(a) - getRank(b) })
}

// resolveArgument returns the provider that a command-line argument specifies.
func (r registry) resolveArgument(name string) (*provider, error) {
	name = canonicalizeProviderName(name)
	if p := r.findByName(name); p != nil {
		return p, nil
	}
	if hint := formatRegistrationHint(name); hint != "" {
		hints := append([]string{hint}, r.listImportHints()...)
		return nil, newNotRegisteredError(fmt.Sprintf("provider %s is not registered", name), hints)
	}
	_, err := findStoreDir()
	return nil, cmp.Or(err, r.newUnknownProviderError(name, exitFailure))
}

func (r registry) newUnknownProviderError(name string, exitCode int) error {
	var names, hints []string
	for _, p := range r {
		names = append(names, p.name)
	}
	if match, hasMatch := findClosestMatch(name, slices.Concat(names, listBuiltInNames())); hasMatch {
		hints = append(hints, "the most similar name is "+match)
	}
	if len(names) > 0 {
		hints = append(hints, "registered: "+strings.Join(names, ", "))
	}
	hints = append(hints, formatKnownKinds())
	return &commandError{
		exitCode: exitCode, message: fmt.Sprintf("unknown provider %q", formatExcerpt(name)), hints: hints,
	}
}

// listProviderNames returns the provider names for shell completion.
func listProviderNames() []string {
	names := listKindNames()
	if stored, err := readStore(); err == nil {
		names = append(names, stored.listCustomNames()...)
	}
	return removeDuplicates(append(names, listWellKnownNames()...))
}

func (r registry) newNoProvidersError() error {
	const addHint = "pks providers add NAME, such as ollama or openrouter; pks help providers add lists the names"
	const echoHint = "without an account, try pks ask --echo hello"
	hints := slices.Concat([]string{addHint}, r.listRegistrationHints(kinds...), []string{echoHint})
	return newNotRegisteredError("no provider is registered", hints)
}

// newNotRegisteredError returns an error with message and hints. If the store directory cannot be determined, it
// reports that error instead of message.
func newNotRegisteredError(message string, hints []string) error {
	_, err := findStoreDir()
	if dirErr, ok := errors.AsType[*commandError](err); ok {
		message, hints = dirErr.message, append(dirErr.hints, hints...)
	}
	return newCommandError(message, hints...)
}

// listRegistrationHints returns the registration instruction for each of requestedKinds.
func (r registry) listRegistrationHints(requestedKinds ...*providerKind) (hints []string) {
	for _, k := range requestedKinds {
		hints = append(hints, k.registrationHint)
	}
	return append(hints, r.listImportHints()...)
}

func (r registry) listImportHints() []string {
	if len(r) > 0 {
		return nil
	}
	if _, err := findLegacyDir(); err != nil {
		return nil
	}
	return []string{"pks providers import, to copy the credentials of pks-cli"}
}

// findRootProvider returns the provider that is served at PKS_URL, or nil if r is empty.
func (r registry) findRootProvider() *provider {
	return cmp.Or(r.findDefaultProvider(), r.findFirst(func(*provider) bool { return true }))
}

// loadWellKnownProvider builds an unregistered well-known provider from the environment. It returns nil if name is
// unknown or the required variables are unset.
func loadWellKnownProvider(name string) *provider {
	if k := findKind(name); k != nil && k.cloud != nil {
		return loadCloudProvider(k)
	}
	knownVendor := findWellKnownVendor(name)
	if knownVendor == nil {
		return nil
	}
	credential := knownVendor.readEnvironment()
	if credential.Key == "" && !knownVendor.isLocal || credential.BaseURL == "" && knownVendor.baseURL == "" {
		return nil
	}
	return credential.newProvider(knownVendor.name, knownVendor.defaultKind())
}

// listExportedProviders returns the names of the hosted well-known providers that a run can use because their
// variables are set.
func listExportedProviders() []string {
	return slices.DeleteFunc(listWellKnownNames(), func(name string) bool {
		return findWellKnownVendor(name).isLocal || loadWellKnownProvider(name) == nil
	})
}

// An environmentCredential is a key and a URL from the environment, with the names of their variables.
type environmentCredential struct {
	providerRecord
	keyVariable, urlVariable string
	parentVariable           string // the variable that refers to a parent pks; if set, the other fields are empty
}

func (v *providerDefaults) readEnvironment() environmentCredential {
	credential := environmentCredential{urlVariable: findSetVariable(v.urlVariables)}
	credential.BaseURL = getenv(credential.urlVariable)
	keyVariables := []string{v.keyVariable, v.bearerVariable}
	// The parent has one listener per provider, so only its token identifies every URL of the parent.
	for _, name := range keyVariables {
		if key := getenv(name); key != "" && key == getenv("PKS_TOKEN") {
			return environmentCredential{parentVariable: name}
		}
	}
	if isParentURL(credential.BaseURL) {
		return environmentCredential{parentVariable: credential.urlVariable}
	}
	// If a gateway URL and a bearer token are set, the API key is a personal key that must not be sent to the
	// gateway.
	if credential.urlVariable != "" {
		keyVariables = []string{v.bearerVariable, v.keyVariable}
	}
	credential.keyVariable = findSetVariable(keyVariables)
	credential.Key = getenv(credential.keyVariable)
	credential.Bearer = credential.Key != "" && credential.keyVariable == v.bearerVariable
	return credential
}

func isParentURL(rawURL string) bool {
	parentURL, err := parseBaseURL(getenv("PKS_URL"))
	if err != nil {
		return false
	}
	parsedURL, err := parseBaseURL(rawURL)
	return err == nil && parsedURL.Scheme == parentURL.Scheme && strings.EqualFold(parsedURL.Host, parentURL.Host)
}

func (credential environmentCredential) canRegister(k *providerKind) bool {
	if k.isGeneric {
		return credential.urlVariable != ""
	}
	return k.cloud == nil && credential.keyVariable != "" && findSetVariable(k.conflictingURLVariables) == ""
}

func (credential environmentCredential) newProvider(name string, k *providerKind) *provider {
	providerRecord{BaseURL: credential.BaseURL}.registerSecrets()
	p := newNamedProvider(name, k, credential.providerRecord)
	p.sourceVariable, p.err = cmp.Or(credential.keyVariable, credential.urlVariable), credential.validate(k)
	return p
}

func (credential environmentCredential) validate(k *providerKind) error {
	if credential.urlVariable != "" {
		if _, err := k.normalizeBaseURL(credential.BaseURL); err != nil {
			return newCommandError(fmt.Sprintf("%s: %v", credential.urlVariable, err),
				"correct or unset "+credential.urlVariable)
		}
	}
	if err := validateKey(credential.Key); err != nil {
		return newCommandError(fmt.Sprintf("%s: %v", credential.keyVariable, err),
			"correct or unset "+credential.keyVariable)
	}
	return nil
}
