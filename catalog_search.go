package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// This file filters and sorts catalog entries, and formats the values by which they are sorted.

// A modelQuery selects and orders catalog entries. The zero value selects all entries in catalog order.
type modelQuery struct {
	words            []string // each word must occur in the route or the name, in any letter case
	requiresTools    bool
	minContextLength int64
	sortOrder        string // a key of sortKeys, or "" for catalog order
}

// sortKeys maps each value of --sort to a function that returns a model's key in ascending order. An unknown value
// has the greatest key.
var sortKeys = map[string]func(*model) float64{
	"price": func(m *model) float64 {
		if inputPrice, err := m.PKS.Price.Input.Float64(); err == nil {
			return inputPrice
		}
		return math.Inf(1)
	},
	"context": func(m *model) float64 { return -float64(m.PKS.Limit.Context) },
}

func listSortOrders() []string { return slices.Sorted(maps.Keys(sortKeys)) }

func parseSortOrder(value string) (string, error) {
	if sortKeys[normalizeName(value)] == nil {
		return "", fmt.Errorf("%q is not %s", value, strings.Join(listSortOrders(), " or "))
	}
	return normalizeName(value), nil
}

func (q modelQuery) isEmpty() bool {
	return len(q.words) == 0 && !q.requiresTools && q.minContextLength == 0 && q.sortOrder == ""
}

// search filters and sorts models in place, and returns the entries that match q. Entries with equal sort keys retain
// their order.
func (q modelQuery) search(models []model) []model {
	words := strings.Fields(strings.ToLower(strings.Join(q.words, " ")))
	models = slices.DeleteFunc(models, func(m model) bool {
		return q.requiresTools && !m.isKnownToCallTools() || m.PKS.Limit.Context < q.minContextLength ||
			!m.containsWords(words)
	})
	if getKey := sortKeys[q.sortOrder]; getKey != nil {
		sortModels(models, getKey)
	}
	return models
}

// sortModels performs a stable sort of models. A model struct is large and its price is a string, so sortModels
// computes each key once, sorts the indexes, and then applies that permutation in place.
func sortModels(models []model, getKey func(*model) float64) {
	type sortEntry struct {
		key         float64
		sourceIndex int
	}
	entries := make([]sortEntry, len(models))
	for i := range models {
		entries[i] = sortEntry{getKey(&models[i]), i}
	}
	slices.SortFunc(entries, func(a, b sortEntry) int {
		return cmp.Or(cmp.Compare(a.key, b.key), a.sourceIndex-b.sourceIndex)
	})
	for cycleStart := range entries {
		index, first := cycleStart, models[cycleStart]
		for entries[index].sourceIndex != cycleStart {
			sourceIndex := entries[index].sourceIndex
			models[index], entries[index].sourceIndex = models[sourceIndex], index
			index = sourceIndex
		}
		models[index], entries[index].sourceIndex = first, index
	}
}

func (m *model) isKnownToCallTools() bool { return m.PKS.Tools != nil && *m.PKS.Tools }

func (m *model) containsWords(lowerCaseWords []string) bool {
	return !slices.ContainsFunc(lowerCaseWords, func(word string) bool {
		return !strings.Contains(strings.ToLower(m.PKS.Route), word) && !strings.Contains(strings.ToLower(m.Name), word)
	})
}

// isTextModel reports whether m is enabled, accepts text and generates text.
func (m *model) isTextModel() bool {
	return m.PKS.Enabled && slices.Contains(m.Architecture.Input, "text") &&
		slices.Contains(m.Architecture.Output, "text")
}

// findToolSupport returns whether the listed model t supports tool calls according to its listing or the built-in
// table, or nil if neither specifies tool support.
func findToolSupport(t target) *bool {
	if t.entry.PKS.Tools != nil {
		return t.entry.PKS.Tools
	}
	if callsTools, isKnown := t.entry.PKS.Capabilities["tools"]; isKnown { // addModelDetails sets this key.
		return &callsTools
	}
	if callsTools, isKnown := findBuiltInToolSupport(t); isKnown {
		return &callsTools
	}
	return nil
}

// buildDisplayEntries returns the entries of l with their routes, limits and prices. earlierListings are the listings
// that precede l in the catalog.
func (c *catalog) buildDisplayEntries(l *listing, earlierListings []*listing) []model {
	entries := make([]model, 0, len(l.models))
	for _, m := range l.provider.addModelDetails(l.models...) {
		entries = append(entries, c.buildDisplayEntry(target{l.provider, m.ID, &m}, earlierListings))
	}
	return entries
}

const (
	contextLengthHeading = "Context"
	priceHeading         = "$/M in, out"
)

func formatContextLengthCell(m *model) string {
	switch tokens := m.PKS.Limit.Context; {
	case tokens <= 0:
		return ""
	case tokens < 10_000:
		return strconv.FormatInt(tokens, 10)
	case tokens < 1_000_000:
		return strconv.FormatInt(tokens/1000, 10) + "k"
	default:
		return strconv.FormatFloat(float64(tokens/100_000)/10, 'f', -1, 64) + "M"
	}
}

func formatPriceCell(m *model) string {
	if m.PKS.Price == (displayPrice{}) {
		return ""
	}
	return m.PKS.Price.Input.String() + ", " + m.PKS.Price.Output.String()
}
