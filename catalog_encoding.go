package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// This file encodes the catalog in the response format of each API.

// A mergedCatalog combines several listings and sets the route of each model.
type mergedCatalog struct {
	listings []*listing
	models   []model

	getDocument, getRoutedDocument func() []byte // return JSON in OpenAI's format, encoded once
}

// mergeListings returns the merged catalog, or nil if every listing failed, and one error message per failed listing.
func (c *catalog) mergeListings(ctx context.Context) (merged *mergedCatalog, failures []string) {
	listings, failures := c.collectListings(ctx)
	if len(listings) == 0 {
		return nil, failures
	}
	if latest := c.merged.Load(); latest != nil && slices.Equal(latest.listings, listings) {
		return latest, failures
	}
	merged = &mergedCatalog{listings: listings}
	merged.getDocument = sync.OnceValue(func() []byte { return encodeOpenAICatalog(merged.models) })
	merged.getRoutedDocument = sync.OnceValue(func() []byte {
		return encodeModelList(openAIListPrefix, merged.models, func(m model) []byte {
			return marshalRedacted(m.useRouteAsID())
		}, `]}`)
	})
	for i, l := range listings {
		merged.models = append(merged.models, c.buildDisplayEntries(l, listings[:i])...)
	}
	c.merged.Store(merged)
	return merged, failures
}

// resolveEntry returns the display entry of the listed model t. It waits only for the listings that precede t's
// provider.
func (c *catalog) resolveEntry(ctx context.Context, t target) model {
	var earlierListings []*listing
	for _, cache := range c.caches[:slices.Index(c.caches, c.findCache(t.provider.name))] {
		earlierListings = append(earlierListings, cache.getListing(ctx))
	}
	return c.buildDisplayEntry(t, earlierListings)
}

// buildDisplayEntry returns the entry of t with its route, limits and price. Cached listings omit these values, so
// that routing requires neither the price files nor the built-in table.
func (c *catalog) buildDisplayEntry(t target, earlierListings []*listing) model {
	entry := *t.entry
	entry.PKS.Route, entry.PKS.Tools = c.computeRoute(t.entry, earlierListings), findToolSupport(t)
	entry.PKS.Limit, entry.PKS.Price = entry.PKS.Limit.applyBuiltInDefaults(t), c.getPrices().findDisplayPrice(t)
	return entry
}

// buildEntry returns the entry of t with the upstream model ID and a provider-qualified route, which is valid
// regardless of other listings.
func (t target) buildEntry() model {
	entry := newModel(t.provider, t.id, "", "")
	if t.entry != nil {
		entry = *t.entry
	}
	entry.ID, entry.PKS.Route = t.id, t.String()
	entry.PKS.Limit = entry.PKS.Limit.applyBuiltInDefaults(t)
	return entry
}

// useRouteAsID returns m with its route as its ID, for clients that request models by the listed ID. An ID that
// starts with its provider's name, such as openrouter/auto, already resolves correctly and is unchanged.
func (m model) useRouteAsID() model {
	if parseProviderPrefix(m.ID) != m.OwnedBy {
		m.ID = m.PKS.Route
	}
	return m
}

const openAIListPrefix = `{"object":"list","data":[`

func encodeOpenAICatalog(models []model) []byte {
	return encodeModelList(openAIListPrefix, models, func(m model) []byte { return marshalRedacted(m) }, `]}`)
}

// encodeModelList encodes each entry separately, so that redaction rescans only the entries that contain a secret.
func encodeModelList(prefix string, models []model, encode func(model) []byte, suffix string) []byte {
	encoded := []byte(prefix)
	for i, m := range models {
		if i > 0 {
			encoded = append(encoded, ',')
		}
		encoded = append(encoded, encode(m)...)
	}
	return append(encoded, suffix...)
}

// encodeDocument returns all entries as a single page in the format of clientAPI.
func (m *mergedCatalog) encodeDocument(clientAPI *api) []byte {
	encode := func(entry model) []byte { return entry.encodeEntry(clientAPI) }
	switch clientAPI {
	case apiMessages:
		firstID, lastID := []byte("null"), []byte("null")
		if len(m.models) > 0 {
			firstID = marshalRedacted(m.models[0].PKS.Route)
			lastID = marshalRedacted(m.models[len(m.models)-1].PKS.Route)
		}
		suffix := fmt.Sprintf(`],"has_more":false,"first_id":%s,"last_id":%s}`, firstID, lastID)
		return encodeModelList(`{"data":[`, m.models, encode, suffix)
	case apiGemini:
		return encodeModelList(`{"models":[`, m.models, encode, `]}`)
	}
	return m.getDocument()
}

// encodeRoutedDocument is like encodeDocument, but uses each route as the model ID. The Anthropic and Gemini formats
// always use the route as the model ID.
func (m *mergedCatalog) encodeRoutedDocument(clientAPI *api) []byte {
	if clientAPI == apiMessages || clientAPI == apiGemini {
		return m.encodeDocument(clientAPI)
	}
	return m.getRoutedDocument()
}

// encodeEntry encodes m in the format of clientAPI. Formats without a route field use the route as the model ID.
func (m model) encodeEntry(clientAPI *api) []byte {
	switch clientAPI {
	case apiMessages:
		createdAt := time.Unix(m.Created, 0).UTC().Format(time.RFC3339)
		return marshalRedacted(struct {
			Type        string `json:"type"`
			ID          string `json:"id"`
			DisplayName string `json:"display_name"`
			CreatedAt   string `json:"created_at"`
			MaxInput    int64  `json:"max_input_tokens,omitempty"`
			MaxOutput   int64  `json:"max_tokens,omitempty"`
		}{"model", m.PKS.Route, m.Name, createdAt, m.PKS.Limit.Context, m.PKS.Limit.Output})
	case apiGemini:
		methods := []string{}
		if slices.Contains(m.Architecture.Output, "text") {
			methods = []string{"generateContent", "countTokens"}
		}
		return marshalRedacted(struct {
			Name        string   `json:"name"`
			DisplayName string   `json:"displayName"`
			Description string   `json:"description,omitempty"`
			InputLimit  int64    `json:"inputTokenLimit,omitempty"`
			OutputLimit int64    `json:"outputTokenLimit,omitempty"`
			Methods     []string `json:"supportedGenerationMethods"`
		}{"models/" + m.PKS.Route, m.Name, m.Description, m.PKS.Limit.Context, m.PKS.Limit.Output, methods})
	}
	return marshalRedacted(m)
}
