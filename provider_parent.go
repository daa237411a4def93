package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// This file implements access to a parent pks's providers from a nested pks. Requests pass through the parent, so
// that the parent's log, caps and rules apply.

// A parentRun is the run of the pks at PKS_URL.
type parentRun struct {
	runDescription

	// router receives the requests that are routed by the parent's rules. This provider is unregistered and has the
	// name of the parent's first provider.
	router *provider
	err    error // the error from querying the parent, if any
}

// These constants are the gateway's internal routes, which a parent serves.
const (
	gatewayAPIPrefix    = "/pks/v1"
	anthropicRouterPath = "/pks/anthropic"
	geminiRouterPath    = "/pks/gemini"
	providersPath       = "/pks/providers"
	parentCatalogPrefix = "/pks/catalog/" // returns one provider's listing or its error
)

const parentRequestTimeout = 3 * time.Second

// routerKind represents the internal routes as a provider kind that cannot be registered.
var routerKind = &providerKind{
	name: "pks", apis: apis, openAIPath: gatewayAPIPrefix,
	apiPaths: map[*api]string{apiMessages: anthropicRouterPath + "/v1", apiGemini: geminiRouterPath + "/v1beta"},
}

var noParent = &parentRun{}

// findParentRun returns the parent run of the providers in r, or noParent for a standalone pks.
func (r registry) findParentRun() *parentRun {
	for _, p := range r {
		if p.parent != nil {
			return p.parent
		}
	}
	return noParent
}

// resolveDirectProvider returns the provider with its upstream URL and credential, which a parent never exposes.
func (p *provider) resolveDirectProvider() (*provider, error) {
	switch {
	case p.parent == nil:
		return p, nil
	case p.localProvider == nil:
		return nil, newCommandError(
			p.name+" is accessed through a parent pks, which does not expose the provider's URL or credential",
			"configure the tool with {gateway:endpoint} and {gateway:token}, or register "+p.name+" locally")
	}
	return p.localProvider, p.localProvider.err
}

// loadReachableProviders merges the result of loadRegistry with the parent's providers, for commands that send
// requests to providers.
func loadReachableProviders() (registry, error) {
	localProviders, err := loadRegistry()
	if err != nil {
		return nil, err
	}
	parent := discoverParentRun()
	return parent.mergeProviders(localProviders), parent.err
}

const (
	bypassParentHint   = "unset PKS_URL PKS_TOKEN, to bypass the parent run and its caps"
	lockedByParentHint = "the run at PKS_URL does not allow additional providers; " +
		"run this command outside that run, or " + bypassParentHint
)

// discoverParentRun queries the pks at PKS_URL. It returns noParent unless both PKS_URL and PKS_TOKEN are set.
func discoverParentRun() *parentRun {
	parentURL, token := getenv("PKS_URL"), getenv("PKS_TOKEN")
	if parentURL == "" || token == "" {
		return noParent
	}
	addSecret(token)
	parent, err := fetchParentRun(parentURL, token)
	if err != nil {
		message := "the pks at PKS_URL cannot be used: " + err.Error()
		return &parentRun{err: newCommandError(message, "restart the parent pks", bypassParentHint)}
	}
	return parent
}

// mergeProviders returns the parent's providers plus localProviders, unless the parent forbids additions. If the
// parent does not respond, the local providers are usable only through resolveDirectProvider.
func (run *parentRun) mergeProviders(localProviders registry) (providers registry) {
	if run == noParent {
		return localProviders
	}
	for _, descriptor := range run.Providers {
		if k := findKind(descriptor.Kind); k != nil {
			providers = append(providers, run.newProvider(descriptor, k, localProviders.findByName(descriptor.Name)))
		}
	}
	for _, p := range localProviders {
		if run.err != nil {
			unreachableProvider := *p
			unreachableProvider.parent, unreachableProvider.localProvider = run, p
			p = &unreachableProvider
		}
		if !run.ProvidersLocked && providers.findByName(p.name) == nil {
			providers = append(providers, p)
		}
	}
	providers.sort()
	return providers
}

// validateProviderNames returns an error if the parent's rules conflict with sending requests for any model name only
// to the providers in names.
func (run *parentRun) validateProviderNames(names []string) error {
	var ruleProviders []string
	hasCatchAllRule := false
	for _, rule := range run.Rules {
		if !hasCatchAllRule {
			ruleProviders = removeDuplicates(append(ruleProviders, rule.Providers...))
			hasCatchAllRule = rule.Pattern == "*"
		}
	}
	if isSubset(ruleProviders, names) && (!hasCatchAllRule || isSubset(names, ruleProviders)) {
		return nil
	}
	return newParentConflictError("--provider "+strings.Join(names, ","), ruleProviders)
}

func newParentConflictError(option string, ruleProviders []string) error {
	const format = "%s conflicts with the run at PKS_URL, whose --model rule routes its requests to %s"
	return newCommandError(fmt.Sprintf(format, option, formatExcerpt(strings.Join(ruleProviders, ", "))),
		"omit the option or its variable to use the parent run's rules", "or "+bypassParentHint)
}

func fetchParentRun(parentURL, token string) (*parentRun, error) {
	rootURL, err := parseBaseURL(parentURL)
	if err != nil {
		return nil, err
	}
	ctx, cancel := withTimeout(context.Background(), parentRequestTimeout)
	defer cancel()
	header := http.Header{"Authorization": {"Bearer " + token}}
	body, err := fetchURL(ctx, http.MethodGet, rootURL.JoinPath(providersPath), header, "")
	if err != nil {
		return nil, err
	}
	run := &parentRun{}
	if json.Unmarshal(body, &run.runDescription) != nil || len(run.Providers) == 0 {
		return nil, errors.New("the response is not from a pks server")
	}
	run.initRouter(rootURL, token)
	return run, nil
}

func (run *parentRun) initRouter(rootURL *url.URL, token string) {
	run.router = &provider{
		name: run.Providers[0].Name, kind: routerKind, baseURL: rootURL, key: staticKey(token), parent: run,
	}
	run.router.backend = newParentBackend(run.router)
}

func (run *parentRun) newProvider(descriptor providerDescription, k *providerKind, localProvider *provider) *provider {
	knownVendor := findWellKnownVendor(descriptor.Name)
	p := &provider{
		name: descriptor.Name, kind: k, key: run.router.key, parent: run, localProvider: localProvider,
		baseURL: run.router.locatePath(providersPath + "/" + url.PathEscape(descriptor.Name)).buildURL(""),
		apis:    resolveAPINames(descriptor.APIs), defaultModel: descriptor.Default,
		foundry: foundrySelection{Decision: descriptor.Decision}, pricePrefix: descriptor.PricePrefix,
		isLocal: knownVendor != nil && knownVendor.isLocal, isFree: descriptor.IsFree, isEcho: descriptor.IsEcho,
	}
	p.backend = newParentBackend(p)
	return p
}

// A parentBackend authenticates with the parent's token. The parent's routers perform any API translation.
type parentBackend struct {
	signer
	provider *provider
}

func newParentBackend(p *provider) backend {
	b := &parentBackend{signer{source: p.key}, p}
	if p.kind.datedAPIPath == "" {
		return b
	}
	return struct {
		*parentBackend
		azureAdapter
	}{parentBackend: b}
}

// supportedAPIs returns the APIs of the parent's upstream provider, although locateOperation accepts any API.
func (b *parentBackend) supportedAPIs(id string, entry *model) []*api {
	if b.provider.kind.hasDeployments {
		return selectDeploymentAPIs(target{b.provider, id, entry})
	}
	if b.provider.kind.cloud != nil {
		return selectCloudAPIs(target{b.provider, id, entry})
	}
	return b.provider.defaultAPIs()
}

func (b *parentBackend) locateOperation(op operation, id string) upstreamLocation {
	p, router := b.provider, b.provider.parent.router
	// Without a model ID to pin, as for an unparsable body, the request must use the provider-specific path.
	if p == router || id == "" {
		return p.locateOperation(op, id)
	}
	return router.locateOperation(op, p.name+"/"+id)
}

// listModels uses a long timeout, because the parent may be waiting for a key command.
func (b *parentBackend) listModels(ctx context.Context) (models []model, err error) {
	ctx, cancel := withTimeout(ctx, keyCommandTimeout+2*listingTimeout)
	defer cancel()
	path := parentCatalogPrefix + url.PathEscape(b.provider.name)
	entries, err := fetchProviderList[pricedModel](ctx, b.provider.parent.router, path, "", http.Header{})
	for _, entry := range entries {
		entry.price = entry.Pricing.toPrice()
		models = append(models, entry.model)
	}
	return models, err
}

// A pricedModel is a catalog entry that a parent returns to a nested pks. It includes the rates from the provider's
// listing.
type pricedModel struct {
	model
	Pricing listedPrice `json:"pricing,omitzero"`
}

func encodePricedCatalog(models []model) []byte {
	return encodeModelList(`{"data":[`, models, func(m model) []byte {
		encodeRate := func(category rateCategory) json.RawMessage {
			return marshalJSON(m.price.getStandardRate(category, 0, -1))
		}
		entry := pricedModel{model: m}
		if m.price != nil {
			entry.Pricing = listedPrice{
				encodeRate(inputRate), encodeRate(outputRate), encodeRate(cacheReadRate), encodeRate(cacheWriteRate),
			}
		}
		return marshalRedacted(entry)
	}, `]}`)
}
