package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
)

// This file resolves a model name to a provider.

// A target identifies a model at a provider.
type target struct {
	provider *provider
	id       string // the model ID that is sent upstream
	entry    *model // nil if id is not in the provider's listing
}

func (t target) String() string { return t.provider.name + "/" + t.id }

func (t target) supportedAPIs() []*api { return t.provider.backend.supportedAPIs(t.id, t.entry) }

// baseModelName returns the base model of a listed deployment or of a cloud provider's model ID, and otherwise t.id.
func (t target) baseModelName() string {
	switch k := t.provider.kind; {
	case t.entry != nil && (k.hasDeployments || k.cloud != nil):
		return cmp.Or(t.entry.PKS.Model.Name, t.id)
	case k.cloud != nil:
		name, _, _ := strings.Cut(t.id, "@") // The suffix after @ is the model version.
		return name
	}
	return t.id
}

// buildModelSpec merges the listing entry of t and learnedQuirks into the built-in model spec.
func buildModelSpec(t target, learnedQuirks quirks) modelSpec {
	spec := getBuiltInSpec(t.baseModelName(), t.provider.getServerTraits())
	limit := tokenLimit{spec.contextLimit, spec.outputLimit}
	if t.entry != nil {
		listedLimit := t.entry.PKS.Limit
		limit = tokenLimit{cmp.Or(listedLimit.Context, limit.Context), cmp.Or(listedLimit.Output, limit.Output)}
		if t.entry.isTextOnly {
			spec.traits |= textOnly
		}
	}
	limit = limit.applyBuiltInDefaults(t)
	spec.contextLimit, spec.outputLimit = limit.Context, limit.Output
	spec.quirks = learnedQuirks
	return spec
}

// A lookupResult is the result of searching the listings for a model name.
type lookupResult struct {
	target                   // if the model is not listed, entry is nil, and so is provider unless isPinned
	isPinned        bool     // the name has a provider prefix
	failedProviders registry // the candidate providers whose listing failed
	failures        []string // one error message per failed provider
}

func (result lookupResult) hasOtherFailedProvider(p *provider) bool {
	return result.failedProviders.findFirst(func(other *provider) bool { return other != p }) != nil
}

// lookupModel resolves name to a target and waits only for the listings that can affect the result. If clientAPI is
// Anthropic's or Gemini's API, a provider that supports it takes precedence.
func (c *catalog) lookupModel(ctx context.Context, name string, clientAPI *api) (result lookupResult) {
	candidates := c.caches
	result.id = strings.TrimSpace(name)
	if pinnedCache, id := c.parsePinnedName(result.id); pinnedCache != nil {
		candidates = []*listingCache{pinnedCache}
		result.provider, result.id, result.isPinned = pinnedCache.provider, id, true
	}

	// The listings are fetched concurrently, but each is awaited only if no earlier provider lists the name. A fetch
	// that would trigger a password manager prompt is deferred until its listing is required.
	for _, cache := range candidates[min(1, len(candidates)):] {
		if command := cache.provider.keyCommand; command == nil || command.hasCachedKey() {
			cache.refreshIfDue()
		}
	}
	if clientAPI == apiMessages || clientAPI == apiGemini {
		for _, cache := range candidates {
			if !cache.provider.canSupportAPI(clientAPI) {
				continue
			}
			m := cache.getListing(ctx).findModel(result.id)
			if m != nil && slices.Contains(cache.provider.backend.supportedAPIs(m.ID, m), clientAPI) {
				result.target = target{cache.provider, m.ID, m}
				return result
			}
		}
	}
	for _, cache := range candidates {
		cachedListing := cache.getListing(ctx)
		if m := cachedListing.findModel(result.id); m != nil {
			result.target = target{cache.provider, m.ID, m}
			return result
		}
		if cachedListing.err != nil {
			result.failedProviders = append(result.failedProviders, cache.provider)
			result.failures = append(result.failures, cache.formatFailure(cachedListing))
		}
	}
	for _, cache := range candidates {
		if m := cache.getListing(ctx).findModelVariant(result.id); m != nil {
			result.target = target{cache.provider, result.id, m}
			return result
		}
	}
	// Some IDs, such as openrouter/auto, start with their provider's name.
	if result.isPinned {
		if m := candidates[0].getListing(ctx).findModel(name); m != nil {
			result.id, result.entry = m.ID, m
		}
	}
	return result
}

// computeRoute returns the shortest name that resolves to m. earlierListings are the listings that precede m's
// provider.
func (c *catalog) computeRoute(m *model, earlierListings []*listing) string {
	pinnedCache, _ := c.parsePinnedName(m.ID)
	if pinnedCache != nil ||
		slices.ContainsFunc(earlierListings, func(l *listing) bool { return l.findModel(m.ID) != nil }) {
		return m.OwnedBy + "/" + m.ID
	}
	return m.ID
}

// parsePinnedName splits name into a provider's listing cache and a model ID. pinnedCache is nil unless name starts
// with a registered provider's name.
func (c *catalog) parsePinnedName(name string) (pinnedCache *listingCache, id string) {
	prefix, id, hasPrefix := strings.Cut(name, "/")
	if !hasPrefix {
		return nil, ""
	}
	return c.findCache(strings.TrimSpace(prefix)), strings.TrimSpace(id)
}

// parseProviderPrefix returns the normalized text before the first slash, or "" if name has no slash.
func parseProviderPrefix(name string) string {
	if prefix, _, hasPrefix := strings.Cut(name, "/"); hasPrefix {
		return normalizeName(prefix)
	}
	return ""
}

// findModel returns the model with the specified id, or nil. It falls back to a case-insensitive match.
func (l *listing) findModel(id string) *model {
	if m := l.byID[id]; m != nil {
		return m
	}
	return l.byNormalizedID[normalizeName(id)]
}

// findModelVariant matches IDs that are valid but never listed: Ollama IDs without a tag and OpenRouter IDs with a
// variant suffix.
func (l *listing) findModelVariant(id string) *model {
	name, variant, hasVariant := strings.CutLast(id, ":")
	if !hasVariant {
		return l.findModel(id + ":latest")
	}
	if strings.Contains(name, "/") && variant != "" {
		return l.findModel(name)
	}
	return nil
}

func (l *listing) findModelOrVariant(id string) *model {
	return cmp.Or(l.findModel(id), l.findModelVariant(id))
}

// findSimilarRoutes returns the routes of up to five models with the smallest edit distance from name.
func (m *mergedCatalog) findSimilarRoutes(name string) (routes []string) {
	const maxResults, maxNameLength = 5, 128
	name = normalizeName(name[:min(len(name), maxNameLength)])
	distances := map[string]int{}
	for _, entry := range m.models {
		id := normalizeName(entry.ID[:min(len(entry.ID), maxNameLength)])
		distance := min(computeEditDistance(name, id), computeEditDistance(name, entry.OwnedBy+"/"+id))
		if strings.Contains(id, name) {
			distance = min(distance, 2)
		}
		distances[entry.PKS.Route] = distance
		routes = append(routes, entry.PKS.Route)
	}
	slices.SortStableFunc(routes, func(a, b string) int { return distances[a] - distances[b] })
	return routes[:min(maxResults, len(routes))]
}
