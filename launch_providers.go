package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file resolves the providers and models of a run for exec, run, serve and ask.

// A providerSet contains the providers to which a run's requests can be routed.
type providerSet struct {
	catalog *catalog
	rules   modelRules
	echo    *listener // echo is nil unless --echo is set.
	// pinnedModels are the model names of a tool that select a provider other than the bound provider.
	pinnedModels []string

	ephemeralProviders registry // ephemeralProviders are unregistered well-known providers, added for this run only.
	hasFixedProviders  bool     // If set, --provider or --echo specifies the complete provider list.

	storedBudget string

	replayedRun *recordedRun // replayedRun and recorder are nil unless --replay is set.
	recorder    *recorder
}

// loadProviders loads the local providers and those of a parent run, or only the providers of --echo or --replay. An
// unreachable parent run is not an error at this point, because a tool that binds no proxy can use the store.
func loadProviders(options gatewayOptions, rules modelRules) (*providerSet, error) {
	watchSignals()             // PID 1 in a container has no default signal handlers.
	stored, err := readStore() // Always load the store, so that copies of stored keys are recognized.
	var localProviders registry
	if err == nil {
		localProviders = stored.buildRegistry()
	}
	if options.replayDir != "" {
		return loadReplayedProviders(options, rules)
	}
	if options.echo {
		p, server, err := startEchoProvider()
		if err != nil {
			return nil, err
		}
		infof("--echo: no model is called; the response repeats the last user message")
		return &providerSet{catalog: newCatalog(registry{p}), echo: server, hasFixedProviders: true}, nil
	}
	if err != nil {
		return nil, err
	}
	parent := discoverParentRun()
	if parent.err != nil && len(localProviders) == 0 {
		return nil, parent.err
	}
	return &providerSet{catalog: newCatalog(parent.mergeProviders(localProviders)), storedBudget: stored.Budget}, nil
}

// resolveProviders restricts the providers to --provider and resolves the models of --model, so that an invalid name
// fails before the session starts. PKS_PROVIDER and PKS_MODEL supply the defaults for those options. If dryRun is
// set, no model listing is fetched.
func resolveProviders(options gatewayOptions, dryRun bool) (*providerSet, error) {
	rules, err := options.parseRules()
	if err != nil {
		return nil, err
	}
	s, err := loadProviders(options, rules)
	if err != nil || s.replayedRun != nil {
		return s, err
	}
	return s, s.applyOptions(options, rules, dryRun)
}

// applyOptions applies --provider, rules and --context to the loaded providers.
func (s *providerSet) applyOptions(options gatewayOptions, rules modelRules, dryRun bool) error {
	if err := s.getProviders().findParentRun().err; err != nil {
		return err
	}
	names := options.providerNames
	if names == nil && !options.echo {
		if err := checkUTF8(providerVariable, []byte(getenv(providerVariable))); err != nil {
			return err
		}
		names = splitList(getenv(providerVariable))
	}
	if err := s.restrictProviders(names); err != nil {
		return err
	}
	s.rules = rules
	if err := s.resolveRules(dryRun); err != nil {
		return err
	}
	if len(s.getProviders()) == 0 {
		return noProviderError{s.getProviders().newFirstRunError()}
	}
	if options.contextLength > 0 && len(rules) == 0 {
		return newUsageError("--context sets the context length of --model, which is not specified",
			"add --model MODEL")
	}
	rules.setContextLength(options.contextLength)
	return s.checkParentRules()
}

func (s *providerSet) getProviders() registry { return s.catalog.providers }

// isFixed reports whether the provider list is fixed by this run or by the --provider option of a parent run.
func (s *providerSet) isFixed() bool {
	return s.hasFixedProviders || s.getProviders().findParentRun().ProvidersLocked
}

// selectProviders returns the providers that the run's options select after the registered providers have changed to
// localProviders.
func (s *providerSet) selectProviders(localProviders registry) registry {
	providers := s.getProviders().findParentRun().mergeProviders(localProviders)
	for _, p := range s.ephemeralProviders {
		if providers.findByName(p.name) == nil {
			providers = append(providers, p)
		}
	}
	return slices.DeleteFunc(providers, func(p *provider) bool {
		return s.hasFixedProviders && s.getProviders().findByName(p.name) == nil
	})
}

// findProvider returns the named provider, or an error if the parent run's --model would redirect its requests.
func (s *providerSet) findProvider(name string) (*provider, error) {
	p, err := s.lookupProvider(name)
	if err != nil {
		return nil, err
	}
	return p, s.getProviders().findParentRun().validateProviderNames([]string{p.name})
}

func (s *providerSet) lookupProvider(name string) (*provider, error) {
	p, err := s.getProviders().resolveArgument(name)
	if err == nil {
		return p, nil
	}
	name = canonicalizeProviderName(name)
	if s.echo != nil {
		message := fmt.Sprintf("--echo disables every provider except %s, including %s", kindCompatible.name,
			formatExcerpt(name))
		return nil, newCommandError(message, "remove --echo or --provider")
	}
	if openAI := s.getProviders().findByName(kindOpenAI.name); openAI != nil && name == kindCompatible.name {
		return openAI, nil
	}
	parent := s.getProviders().findParentRun()
	if parent.ProvidersLocked {
		return nil, newCommandError(fmt.Sprintf("this run has no provider %q", formatExcerpt(name)), lockedByParentHint)
	}
	return nil, cmp.Or(parent.err, err)
}

// restrictProviders limits the set to names, which may include unregistered well-known providers. If names is empty,
// the set is unchanged.
func (s *providerSet) restrictProviders(names []string) error {
	if len(names) == 0 {
		return nil
	}
	selected, err := s.getProviders().filterByNames(names, func(name string) (*provider, error) {
		if p := s.createEphemeralProvider(canonicalizeProviderName(name)); p != nil {
			return p, nil
		}
		return s.lookupProvider(name)
	})
	commandErr, isCommandError := errors.AsType[*commandError](err)
	if isCommandError && slices.Equal(names, splitList(getenv(providerVariable))) {
		commandErr.hints = append(commandErr.hints, "the name is set by PKS_PROVIDER, which --provider overrides")
	}
	if err != nil {
		return err
	}
	s.catalog, s.hasFixedProviders = newCatalog(selected), true
	return nil
}

// createEphemeralProvider creates the named well-known provider for this run only. It returns nil if the run already
// has the provider or cannot add it.
func (s *providerSet) createEphemeralProvider(name string) *provider {
	if s.isFixed() || s.replayedRun != nil || s.getProviders().findByName(name) != nil {
		return nil
	}
	p := loadWellKnownProvider(name)
	if p != nil {
		s.ephemeralProviders = append(s.ephemeralProviders, p)
	}
	return p
}

// addWellKnownProvider adds the well-known provider named by the prefix of model, for this run only.
func (s *providerSet) addWellKnownProvider(model string) (isAdded bool) {
	p := s.createEphemeralProvider(parseProviderPrefix(model))
	if p != nil {
		s.catalog = s.catalog.addProvider(p)
	}
	return p != nil
}

func (s *providerSet) resolveRules(dryRun bool) error {
	if len(s.rules) == 0 {
		return nil
	}
	defer showProgressLabel("Listing models")()
	for _, rule := range s.rules {
		for _, c := range rule.candidates {
			if dryRun {
				s.addWellKnownProvider(c.name)
			} else if err := s.resolveCandidate(c); err != nil {
				return err
			}
		}
	}
	if len(s.getProviders()) == 0 { // Only a dry run can have no provider here.
		return s.newUnknownModelError(s.rules[0].candidates[0].name, nil)
	}
	return nil
}

func (s *providerSet) resolveCandidate(c *candidate) error {
	if c.provider != nil { // The candidate is shared by several rules and is already resolved.
		return nil
	}
	ctx := context.Background()
	lookup := s.catalog.lookupModel(ctx, c.name, nil)
	if lookup.provider == nil && s.addWellKnownProvider(c.name) {
		lookup = s.catalog.lookupModel(ctx, c.name, nil)
	}
	c.target = lookup.target
	prefix := parseProviderPrefix(c.name)
	mayPinOtherProvider := formatRegistrationHint(prefix) != "" ||
		prefix != "" && s.getProviders().findParentRun().ProvidersLocked
	if c.provider == nil && len(s.getProviders()) == 1 && lookup.failures != nil && !mayPinOtherProvider {
		c.provider = s.getProviders()[0]
	}
	switch {
	case c.provider == nil || c.id == "":
		return s.newUnknownModelError(c.name, lookup.failures)
	case c.provider.kind.noOpenAIBase:
		return newCommandError(formatChatUnsupported(c.target), "pks models")
	case c.entry != nil:
	case lookup.failures != nil && c.provider.kind.cloud != nil && slices.Contains(s.ephemeralProviders, c.provider):
		if err := c.provider.checkCredential(ctx); err != nil {
			return err
		}
		warnf("the model %q was not validated, because pks could not list %s", c.id, lookup.failures[0])
	case lookup.failures == nil && c.provider.findModelServer() != nil:
		warnf("%s does not list the model %q; %s fetches it", c.provider.name, c.id,
			c.provider.findModelServer().formatPullCommand(c.id))
	case lookup.failures == nil:
		warnf("%s does not list the model %q, but pks still routes its requests to that provider",
			c.provider.name, c.id)
	default:
		warnf("the model %q was not validated, because pks could not list %s", c.id, lookup.failures[0])
	}
	return nil
}

func (s *providerSet) newUnknownModelError(name string, failures []string) error {
	message := fmt.Sprintf("no provider of this run lists the model %q", formatExcerpt(name))
	commandErr := &commandError{exitCode: exitFailure, message: message}
	for _, failure := range failures {
		commandErr.details = append(commandErr.details, "could not list "+failure)
	}
	prefix := parseProviderPrefix(name)
	switch hint := formatRegistrationHint(prefix); {
	case s.getProviders().findByName(prefix) != nil:
	case s.getProviders().findParentRun().ProvidersLocked:
		commandErr.hints = []string{lockedByParentHint}
	case hint != "" && s.hasFixedProviders:
		commandErr.hints = []string{"this run is limited by --provider, PKS_PROVIDER or --echo, and has no " + prefix}
	case hint != "":
		commandErr.hints = []string{hint}
	case len(s.getProviders()) == 0:
		return s.getProviders().newFirstRunError()
	}
	if merged, _ := s.catalog.mergeListings(context.Background()); merged != nil && len(merged.models) > 0 {
		commandErr.hints = append(commandErr.hints,
			"similar names: "+strings.Join(merged.findSimilarRoutes(name), ", "))
	}
	commandErr.hints = append(commandErr.hints,
		"pks models lists all models; use PROVIDER/ID for an unlisted model")
	return commandErr
}

// checkParentRules returns an error if the parent run's --model would override this run's provider selection.
func (s *providerSet) checkParentRules() error {
	parent := s.getProviders().findParentRun()
	if len(parent.Rules) == 0 {
		return nil
	}
	for _, rule := range s.rules {
		if err := s.checkRule(rule); err != nil {
			return err
		}
	}
	// With a default rule, the parent receives no other model name.
	if !s.hasFixedProviders || s.rules.findCandidates("") != nil {
		return nil
	}
	var names []string
	for _, p := range s.getProviders() {
		names = append(names, p.name)
	}
	return parent.validateProviderNames(names)
}

// checkRule verifies that the parent run would attempt the primary provider of rule first, and would fall back only to
// providers in rule.
func (s *providerSet) checkRule(rule modelRule) error {
	var allowed []string
	for _, c := range rule.candidates {
		if t, _ := s.getTarget(c); t.provider != nil {
			allowed = append(allowed, t.provider.name)
		}
	}
	for i, c := range rule.candidates {
		t, isPinned := s.getTarget(c)
		if t.provider == nil {
			continue
		}
		parentRule := findMatchingRule(s.getProviders().findParentRun().Rules, t.String())
		if parentRule == nil {
			continue
		}
		destinations, name := parentRule.Providers, t.provider.name
		switch {
		case isSubset(destinations, allowed) && slices.Contains(destinations, name) &&
			(i > 0 || destinations[0] == name):
			if i == 0 && parentRule.Model != "" && !strings.EqualFold(parentRule.Model, t.id) {
				warnf("the parent run's --model routes the requests for %s to %s/%s", formatExcerpt(c.name), name,
					formatExcerpt(parentRule.Model))
			}
		case isPinned || s.hasFixedProviders:
			return newParentConflictError("--model "+formatExcerpt(c.name), destinations)
		default:
			warnf("the parent run's --model routes the requests for %s to %s", formatExcerpt(c.name),
				strings.Join(destinations, ", "))
		}
	}
	return nil
}

// checkPinnedModel applies checkRule to the model of a manifest role. A model that is not pinned to a provider is not
// checked.
func (s *providerSet) checkPinnedModel(model string) error {
	if pinned, _ := s.catalog.parsePinnedName(model); pinned == nil {
		return nil
	}
	return s.checkRule(modelRule{candidates: []*candidate{{name: model}}})
}

// getTarget returns the target of c. It resolves a pinned model without fetching a listing, as a dry run requires.
func (s *providerSet) getTarget(c *candidate) (t target, isPinned bool) {
	pinned, id := s.catalog.parsePinnedName(c.name)
	if c.provider == nil && pinned != nil {
		return target{provider: pinned.provider, id: id}, true
	}
	return c.target, pinned != nil
}
