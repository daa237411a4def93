package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// This file implements the model catalog, which caches the listing of each provider.

// A catalog is an immutable snapshot of the providers. Each provider's listing is fetched and cached separately.
type catalog struct {
	providers registry
	caches    []*listingCache               // one per provider
	merged    atomic.Pointer[mergedCatalog] // the latest result of mergeListings
	getPrices func() *priceList             // returns the prices to include in catalog documents
}

const (
	listingTimeout  = 10 * time.Second
	listingCacheTTL = 2 * time.Minute
	listingErrorTTL = 15 * time.Second
)

// A listingCache caches the model listing of one provider.
type listingCache struct {
	provider    *provider
	fetchModels func(*provider) ([]model, error)
	initialized chan struct{} // closed when the first fetch succeeds or fails

	mu            sync.Mutex
	latest        *listing
	nextRefreshAt time.Time
	isRefreshing  bool
}

// A listing is the immutable result of fetching one provider's models.
type listing struct {
	provider       *provider
	models         []model
	byID           map[string]*model
	byNormalizedID map[string]*model // the first model with each normalized ID
	err            error
}

func newCatalog(providers registry) *catalog {
	c := &catalog{providers: providers, getPrices: sync.OnceValue(loadStoredPrices)}
	for _, p := range providers {
		c.caches = append(c.caches, newListingCache(p))
	}
	return c
}

// setPrices overrides the prices from the store directory. It must be called before the catalog is shared.
func (c *catalog) setPrices(prices *priceList) { c.getPrices = func() *priceList { return prices } }

// addProvider returns a new snapshot that also contains p and shares the listing caches of c.
func (c *catalog) addProvider(p *provider) *catalog {
	return &catalog{
		providers: append(slices.Clip(c.providers), p),
		caches:    append(slices.Clip(c.caches), newListingCache(p)),
		getPrices: c.getPrices,
	}
}

// reloadProviders returns a snapshot of providers, or c if nothing changed. An unchanged provider retains its
// listing, tokens and key. Removed and replaced providers are closed.
func (c *catalog) reloadProviders(providers registry) *catalog {
	snapshot := &catalog{getPrices: c.getPrices}
	for _, p := range providers {
		cache := c.findCache(p.name)
		if cache == nil || !cache.provider.isEquivalent(p) {
			sameSignInProvider := c.providers.findFirst(func(previous *provider) bool {
				return previous.signInID == p.signInID
			})
			if p.signInID != "" && sameSignInProvider != nil {
				p.setTokenSource(sameSignInProvider.tokenSource)
			}
			cache = newListingCache(p)
		}
		snapshot.providers, snapshot.caches = append(snapshot.providers, cache.provider), append(snapshot.caches, cache)
	}
	if slices.Equal(snapshot.providers, c.providers) {
		return c
	}
	for _, previous := range c.providers {
		if !slices.Contains(snapshot.providers, previous) {
			previous.close()
		}
	}
	return snapshot
}

func newListingCache(p *provider) *listingCache {
	return &listingCache{provider: p, fetchModels: listProviderModels, initialized: make(chan struct{})}
}

// findCache returns the listing cache of the named provider, or nil if that provider is not registered.
func (c *catalog) findCache(name string) *listingCache {
	for _, cache := range c.caches {
		if strings.EqualFold(cache.provider.name, name) {
			return cache
		}
	}
	return nil
}

// collectListings returns the successful listings in catalog order, and one error message per failed listing.
func (c *catalog) collectListings(ctx context.Context) (listings []*listing, failures []string) {
	for _, cache := range c.caches {
		cache.refreshIfDue()
	}
	for _, cache := range c.caches {
		if cachedListing := cache.getListing(ctx); cachedListing.err != nil {
			failures = append(failures, cache.formatFailure(cachedListing))
		} else {
			listings = append(listings, cachedListing)
		}
	}
	return listings, failures
}

// waitForAnyListing returns true as soon as one listing succeeds, or false after all have failed.
func (c *catalog) waitForAnyListing(ctx context.Context) bool {
	successResults := make(chan bool, len(c.caches))
	for _, cache := range c.caches {
		go func() { successResults <- cache.getListing(ctx).err == nil }()
	}
	for range c.caches {
		if <-successResults {
			return true
		}
	}
	return false
}

// listPendingProviders returns the names of the providers whose first fetch is still in progress.
func (c *catalog) listPendingProviders() (names []string) {
	for _, cache := range c.caches {
		if !isClosed(cache.initialized) {
			names = append(names, cache.provider.name)
		}
	}
	return names
}

func (cache *listingCache) refreshIfDue() {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if !cache.isRefreshing && !readWallClock().Before(cache.nextRefreshAt) {
		cache.isRefreshing = true
		go cache.refresh()
	}
}

func (cache *listingCache) refresh() {
	models, err := cache.fetchModels(cache.provider)
	fetchedListing, ttl := &listing{err: err}, listingErrorTTL
	if err == nil {
		fetchedListing, ttl = newListing(models, cache.provider.defaultModel), listingCacheTTL
	}
	fetchedListing.provider = cache.provider
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if cache.latest == nil {
		close(cache.initialized)
	}
	if err == nil || cache.latest == nil || cache.latest.err != nil {
		cache.latest = fetchedListing
	}
	cache.nextRefreshAt, cache.isRefreshing = readWallClock().Add(ttl), false
}

// getListing returns the cached listing. It blocks only until the first fetch completes.
func (cache *listingCache) getListing(ctx context.Context) *listing {
	cache.refreshIfDue()
	if !isClosed(cache.initialized) {
		select {
		case <-cache.initialized:
		case <-ctx.Done():
			return &listing{err: ctx.Err()}
		}
	}
	cache.mu.Lock()
	defer cache.mu.Unlock()
	return cache.latest
}

// findCachedModel returns model id from the cached listing without blocking, or nil if it is not cached.
func (cache *listingCache) findCachedModel(id string) *model {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if cache.latest == nil {
		return nil
	}
	return cache.latest.findModelOrVariant(id)
}

func (cache *listingCache) formatFailure(failedListing *listing) string {
	return cache.provider.name + ": " + formatErrorWithHints(failedListing.err)
}

func listProviderModels(p *provider) ([]model, error) {
	if p.err != nil {
		return nil, p.err
	}
	models, err := p.backend.listModels(context.Background())
	return models, p.addListingHints(err)
}

// newListing indexes models. It drops entries without an ID and duplicates from repeated pages.
func newListing(models []model, defaultModel string) *listing {
	l := &listing{models: make([]model, 0, len(models)), byID: map[string]*model{}, byNormalizedID: map[string]*model{}}
	for _, m := range models {
		if m.ID == "" || l.byID[m.ID] != nil {
			continue
		}
		l.models = append(l.models, m)
		l.byID[m.ID] = &l.models[len(l.models)-1]
		if l.byNormalizedID[normalizeName(m.ID)] == nil {
			l.byNormalizedID[normalizeName(m.ID)] = l.byID[m.ID]
		}
	}
	if m := l.findModelOrVariant(defaultModel); m != nil && defaultModel != "" {
		m.PKS.Default = true
	}
	return l
}

const (
	roleText     = "text"
	roleDecision = "decision"
)

func listRoleNames() []string { return []string{roleText, roleDecision} }

// A model is one entry of the catalog. Its JSON encoding is part of the stable interface.
type model struct {
	ID           string        `json:"id"`
	Object       string        `json:"object"`
	Created      int64         `json:"created,omitempty"`
	OwnedBy      string        `json:"owned_by"`
	Name         string        `json:"name"`
	Description  string        `json:"description,omitempty"`
	Architecture architecture  `json:"architecture"`
	PKS          modelMetadata `json:"pks"`

	price      price // the price from the listing; nil if the listing has none
	isTextOnly bool  // the listing explicitly reports no image input support
}

type architecture struct {
	Modality string   `json:"modality"`
	Input    []string `json:"input_modalities"`
	Output   []string `json:"output_modalities"`
}

type modelMetadata struct {
	Provider     string          `json:"provider"`
	Kind         string          `json:"kind"`
	Route        string          `json:"route"` // the model's shortest name; set in a merged catalog
	Enabled      bool            `json:"enabled"`
	Default      bool            `json:"default"`
	Roles        []string        `json:"roles"`
	Status       string          `json:"status"`
	Model        baseModel       `json:"model"`
	Capabilities map[string]bool `json:"capabilities,omitempty"`
	Tools        *bool           `json:"tools,omitempty"` // whether tool calls are supported; nil if unknown
	Limit        tokenLimit      `json:"limit,omitzero"`
	Price        displayPrice    `json:"price,omitzero"` // set in a merged catalog
}

type baseModel struct {
	Name    string `json:"name"`
	Version string `json:"version,omitempty"`
}

type tokenLimit struct {
	Context int64 `json:"context,omitempty"`
	Output  int64 `json:"output,omitempty"`
}

// statusAvailable is the status of a model whose listing specifies none.
const statusAvailable = "available"

// newModel returns an entry with default values, which a listing may override. If modality is "", it is guessed from
// id.
func newModel(p *provider, id, name, modality string) model {
	return model{
		ID: id, Object: "model", OwnedBy: p.name, Name: cmp.Or(name, id),
		Architecture: parseArchitecture(cmp.Or(modality, guessModality(id))),
		PKS: modelMetadata{
			Provider: p.name, Kind: p.kind.name, Enabled: true,
			Roles: []string{}, Status: statusAvailable, Model: baseModel{Name: id},
		},
	}
}

func parseArchitecture(modality string) architecture {
	input, output, _ := strings.Cut(modality, "->")
	return architecture{modality, strings.Split(input, "+"), strings.Split(output, "+")}
}
