package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
)

// This file implements pks exec, which selects a provider and models for each capability in a tool's manifest and
// sets the tool's environment variables.

type execOptions struct {
	gateway                          gatewayOptions
	child                            childOptions
	manifestFile                     string
	identityPort                     int
	providers                        []string // Each value has the form [CAPABILITY=]NAME.
	requiredCapabilities, roleModels []string
	nonInteractive, deleteAnswers    bool
}

func execTool(options execOptions) error {
	child := newChildSpec(options.child, true)
	if options.deleteAnswers {
		return deleteAnswers(child)
	}
	options.gateway.toolName = formatToolName(child.command[0])
	providers, err := loadProviders(options.gateway, nil)
	if err != nil {
		return err
	}
	for _, providerArg := range options.providers {
		// App registrations are not in the provider registry.
		if _, name := parseProviderArg(providerArg); name != entraKind {
			if _, err := providers.findProvider(name); err != nil {
				return err
			}
		}
	}
	child.sandbox, child.killOnInterrupt = newLaunchSandbox(options.child.sandbox), true
	child.signingVariables = providers.getProviders().listSigningVariables()
	m, err := loadManifest(options.manifestFile, child)
	if err != nil {
		child.sandbox.finish()
		return err
	}
	for _, warning := range m.typoWarnings {
		warnf("%s", warning)
	}
	selector, err := newProviderSelector(m, options, providers, child)
	if err != nil {
		return err
	}
	bindings, err := selector.selectBindings(m, options)
	if err != nil {
		return err
	}
	// As with --provider, the parent run must not override these providers.
	for _, name := range selector.restoredProviders {
		if _, err := providers.findProvider(name); err != nil {
			return err
		}
	}
	if providers.pinnedModels, err = resolvePinnedModels(bindings, providers, child.dryRun); err != nil {
		return err
	}
	if err := checkRecordable(bindings, options.gateway); err != nil {
		return err
	}
	if selector.hasPrompted && child.willStart() && !options.gateway.echo && providers.replayedRun == nil {
		saveAnswers(child, selector.newAnswers)
	}

	// hasFixedProviders affects only a nested pks. The other providers remain in this run's catalog.
	if selector.defaultProvider != "" && selector.defaultProvider != entraKind {
		providers.hasFixedProviders = true
	}
	options.gateway.skipsRecording, options.gateway.toolAnswers = !child.willStart(), selector.mergeAnswers()
	options.gateway.metering.boundModels = listBoundModels(bindings, providers)
	if child.gateway, err = providers.buildGateway(options.gateway, execPolicy); err != nil {
		return err
	}
	renderer := templateRenderer{child: child, apps: selector.apps, identityPort: options.identityPort}
	if err := renderer.setVariables(bindings); err != nil {
		return err
	}
	if err := checkCapsAreEnforceable(renderer, options.gateway.metering); err != nil {
		return err
	}
	// A tool without a proxy may require its inherited API keys.
	if len(child.gateway.listeners) > 0 || child.sandbox != nil {
		child.env.remove(providers.getProviders().listSigningVariables()...) // The bindings may have added a provider.
		removeSecrets(child.env)
	}
	return runChild(child)
}

func loadManifest(file string, child childSpec) (*manifest, error) {
	if file != "" {
		return readManifestFile(file)
	}
	return discoverManifest(child)
}

// newProviderSelector loads the inputs of provider selection: app registrations, saved answers and the terminal.
func newProviderSelector(
	m *manifest, options execOptions, providers *providerSet, child childSpec,
) (*providerSelector, error) {
	apps, err := readEntraApps(m, options.gateway.echo)
	if err != nil {
		return nil, err
	}
	listModels := func(p *provider) *listing { return providers.fetchListing(p, child.dryRun) }
	s := &providerSelector{
		providers: providers.getProviders(), envProviders: listExportedProviders(), apps: apps, listModels: listModels,
		executable: child.command[0],
		printNote:  func(line string) { infof("%s", line) }, printWarning: func(line string) { warnf("%s", line) },
	}
	if run := providers.replayedRun; run != nil {
		s.savedAnswers = run.getAnswers(options.gateway.toolName)
	} else if !options.gateway.echo { // --echo disables the providers that saved answers refer to.
		if s.savedAnswers, err = loadAnswers(child); err != nil {
			return nil, err
		}
	}
	if terminal := openPrompter(options.nonInteractive); terminal != nil {
		s.prompts = &terminalPrompts{terminal: terminal, catalog: providers.catalog, listModels: listModels}
	}
	return s, nil
}

var errDryRun = errors.New("a dry run does not contact providers")

func (s *providerSet) fetchListing(p *provider, dryRun bool) *listing {
	if dryRun && p.declaredModels == nil {
		return &listing{err: errDryRun}
	}
	defer showProgressLabel("Listing " + p.name)()
	return s.catalog.findCache(p.name).getListing(context.Background())
}

// resolvePinnedModels ensures that requests for a pinned model, such as ollama/qwen, are not routed to the
// capability's bound provider. It returns the model names that the proxy must redirect.
func resolvePinnedModels(bindings []binding, providers *providerSet, dryRun bool) (pinnedModels []string, err error) {
	for i := range bindings {
		b := &bindings[i]
		for _, role := range slices.Sorted(maps.Keys(b.models)) {
			isPinned, err := b.resolvePinnedModel(role, providers, dryRun)
			if err == nil && isPinned {
				err = providers.checkPinnedModel(b.models[role])
			}
			if err != nil {
				return nil, err
			}
			if isPinned {
				pinnedModels = append(pinnedModels, b.models[role])
			}
		}
	}
	return pinnedModels, nil
}

func (b *binding) resolvePinnedModel(role string, providers *providerSet, dryRun bool) (isPinned bool, err error) {
	name := b.models[role]
	prefix := parseProviderPrefix(name)
	pinnedProvider := providers.getProviders().findByName(prefix)
	hasProviderPrefix := pinnedProvider != nil || loadWellKnownProvider(prefix) != nil
	if !hasProviderPrefix || b.provider == nil || b.provider.isEcho || pinnedProvider == b.provider {
		return false, nil
	}
	doublePrefixPattern := regexp.MustCompile(`(?i)\{provider:name\}/(\{model:` + regexp.QuoteMeta(role) + `\})`)
	bypassesProxy := b.bypassesProxy()
	if pinnedProvider != nil && !bypassesProxy && !b.option.hasMatchingTemplate(doublePrefixPattern.MatchString) {
		return true, nil // The proxy fetches the listing later, so the launch does not wait for it.
	}

	modelListing := providers.fetchListing(b.provider, dryRun)
	if modelListing.findModelOrVariant(name) != nil { // Gateways list model names that include a vendor prefix.
		return pinnedProvider != nil, nil
	}
	messagePrefix := fmt.Sprintf("%s: the model %q is pinned to %s", b.capability, formatExcerpt(name), prefix)
	switch {
	case bypassesProxy && modelListing.err == errDryRun:
		warnf("%s, and this tool calls %s without the proxy: "+
			"without --dry-run, the launch fails unless %[2]s lists that name",
			messagePrefix, b.provider.name)
	case bypassesProxy:
		const errorFormat = "%s, but this tool calls %s without the proxy, so pks cannot redirect its requests"
		return false, newCommandError(fmt.Sprintf(errorFormat, messagePrefix, b.provider.name),
			"choose "+prefix+" itself, with --provider "+joinShellArguments(b.capability+"="+prefix)+
				" and the model's unqualified id",
			"or change the manifest to bind {gateway:endpoint} and {gateway:token}")
	case pinnedProvider == nil && !providers.addWellKnownProvider(name):
		return false, newCommandError(messagePrefix+", which the parent pks does not provide",
			"add the provider to the parent pks, or choose a model of "+b.provider.name)
	}
	// Remove the "{provider:name}/" prefix, which would route the model back to the capability's provider.
	b.option.Env = maps.Clone(b.option.Env)
	for variable, template := range b.option.Env {
		b.option.Env[variable] = doublePrefixPattern.ReplaceAllString(template, "$1")
	}
	return true, nil
}

// bypassesProxy reports whether the tool receives the provider's real URL or key and no proxy endpoint.
func (b *binding) bypassesProxy() bool {
	hasProxy := b.option.usesPlaceholder("{gateway:endpoint}") ||
		b.kind.supportsProxyPlaceholders && b.option.usesPlaceholder("{proxy:endpoint}")
	return !hasProxy &&
		slices.ContainsFunc([]string{"{endpoint}", "{endpoint:openai}", "{apikey}"}, b.option.usesPlaceholder)
}
