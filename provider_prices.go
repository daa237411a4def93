package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
)

// This file looks up model prices in the user's price files, then in the provider's listing, then in the built-in
// table.

// A priceList contains the price files of a run, in the format of LiteLLM's model_prices_and_context_window.json.
type priceList struct {
	files []map[string]price // indexed by normalized key; the first file that contains a model takes precedence
	path  string             // the file to which the user should add a missing price

	usedBuiltIn atomic.Bool
}

const (
	pricesFileName    = "prices.json"
	maxPriceFileBytes = 32 << 20

	priceEntryExample = `{"input_cost_per_token": 0.000002, "output_cost_per_token": 0.00001}`
)

// loadPrices reads the price file at explicitPath, unless that is "", and prices.json in the store directory, if it
// exists.
func loadPrices(explicitPath string) (*priceList, error) {
	list := &priceList{path: pricesFileName}
	if explicitPath != "" {
		if err := list.loadFile(explicitPath); err != nil {
			return nil, newPriceFileError(explicitPath, err)
		}
	}
	if dir, err := findStoreDir(); err == nil {
		list.path = filepath.Join(dir, pricesFileName)
		if _, err := os.Lstat(list.path); err == nil { // A dangling symbolic link is an error.
			if err := list.loadFile(list.path); err != nil {
				return nil, newPriceFileError(list.path, err)
			}
		}
	}
	if explicitPath != "" {
		list.path = explicitPath
	}
	return list, nil
}

// loadStoredPrices returns the prices for the catalog. An invalid price file is ignored, so that the catalog remains
// available; a metered run reports the error.
func loadStoredPrices() *priceList {
	if list, err := loadPrices(""); err == nil {
		return list
	}
	return &priceList{}
}

func newPriceFileError(path string, err error) error {
	return newCommandError(fmt.Sprintf("cannot use the prices in %s: %v", path, unwrapCause(err)),
		`a price file is JSON in UTF-8, in dollars per token: {"MODEL": `+priceEntryExample+"}")
}

func (l *priceList) loadFile(path string) error {
	data, err := readFileLimited(path, maxPriceFileBytes)
	if err != nil {
		return err
	}
	prices, err := parsePrices(trimBOM(data))
	l.files = append(l.files, prices)
	return err
}

// findPrice returns the price of model id, or nil if it has none. entry is nil if the model is not listed.
func (l *priceList) findPrice(p *provider, id string, entry *model) price {
	t := target{p, id, entry}
	if rates := l.findExplicitPrice(t); rates != nil {
		return rates
	}
	rates := findBuiltInPrice(t)
	if rates != nil {
		l.usedBuiltIn.Store(true)
	}
	return rates
}

// findExplicitPrice searches every price source except the built-in table.
func (l *priceList) findExplicitPrice(t target) price {
	if len(l.files) > 0 {
		keys := buildPriceKeys(t.provider, t.id, t.baseModelName())
		for _, file := range l.files {
			for _, key := range keys {
				if rates := file[normalizeName(key)]; rates != nil {
					return rates
				}
			}
		}
	}
	switch {
	case t.provider.isEcho || t.provider.isFree && !t.isCloudModel():
		return newZeroPrice()
	case t.entry != nil && t.entry.price.canPrice(inputOnlyCall):
		return t.entry.price
	}
	return nil
}

// A displayPrice is the price in a catalog entry, in dollars per million tokens.
type displayPrice struct {
	Input  json.Number `json:"input"`
	Output json.Number `json:"output"`
}

// peekPrice is like findPrice, but does not set usedBuiltIn.
func (l *priceList) peekPrice(t target) price {
	if rates := l.findExplicitPrice(t); rates != nil {
		return rates
	}
	return findBuiltInPrice(t)
}

// findDisplayPrice returns the price to display for t, or the zero value if t has none.
func (l *priceList) findDisplayPrice(t target) displayPrice {
	rates := l.peekPrice(t)
	if rates == nil {
		return displayPrice{}
	}
	formatPerMillion := func(category rateCategory) json.Number {
		return json.Number(toDollars(rates.getStandardRate(category, 0, 0) * 1e6).String())
	}
	return displayPrice{formatPerMillion(inputRate), formatPerMillion(outputRate)}
}

// findPriceThreshold returns the input token count above which t first becomes more expensive, or 0 if there is none.
func (l *priceList) findPriceThreshold(t target) int64 { return l.peekPrice(t).findFirstThreshold() }

// isCloudModel reports whether a local server forwards requests for t to a paid cloud service. The details identify
// such a model under any name, and the proxy fetches them before it meters a text request.
func (t target) isCloudModel() bool {
	if details := t.findCachedDetails(); details != nil {
		return details.isCloud
	}
	return hasCloudTag(t.id)
}

// builtInTableDate returns the month of the built-in table, or "" if this run used no built-in price.
func (l *priceList) builtInTableDate() string {
	if l == nil || !l.usedBuiltIn.Load() {
		return ""
	}
	return loadBuiltInTable().month
}

// buildPriceKeys returns the keys under which a model's price may be stored, in priority order.
func buildPriceKeys(p *provider, id, baseName string) []string {
	prefixes := []string{p.name + "/"}
	switch {
	case p.isLocal: // An unprefixed key is the price of the same model at its vendor.
	case p.kind.hasDeployments: // LiteLLM lists non-OpenAI models under the "_ai/" prefix.
		prefixes = append(prefixes, p.pricePrefix+"/", p.pricePrefix+"_ai/", "")
	case p.pricePrefix != "":
		prefixes = append(prefixes, p.pricePrefix+"/", "")
	default:
		prefixes = append(prefixes, "")
	}
	// A deployment name is user-defined and may equal the name of a different model.
	name := strings.TrimPrefix(baseName, "models/")
	keys := []string{p.name + "/" + id}
	for _, prefix := range prefixes {
		keys = append(keys, prefix+name)
	}
	return slices.Compact(append(keys, prefixes[len(prefixes)-1]+id))
}

// formatMissingPriceHint returns a hint that explains how to add a price for model id.
func (l *priceList) formatMissingPriceHint(p *provider, id string) string {
	key := marshalJSON(p.name + "/" + id)
	return fmt.Sprintf("add its price in dollars per token to %s: {%s: %s}", l.path, key, priceEntryExample)
}
