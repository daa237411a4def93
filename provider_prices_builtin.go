package main

import (
	"cmp"
	_ "embed"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// This file implements the built-in table of prices and token limits. Lookups use a binary search on the embedded CSV
// data, so a run parses only the required rows.

// A priceTable is the CSV file that e2e/prices generates. The file contains comments, the last of which is the month,
// then the column names, then sorted rows. A row contains a key, the context length, the output limit, tool support
// (1, 0 or empty) and the rates.
type priceTable struct {
	month       string
	columnRates []*rate // indexed by column; nil for an unknown rate name
	rows        string
}

//go:embed provider_prices_builtin.csv
var builtInPricesCSV string

var loadBuiltInTable = sync.OnceValue(func() *priceTable { return parsePriceTable(builtInPricesCSV) })

func parsePriceTable(text string) *priceTable {
	table := &priceTable{}
	line, rest, _ := strings.Cut(text, "\n")
	for strings.HasPrefix(line, "# ") {
		table.month = line[len("# "):]
		line, rest, _ = strings.Cut(rest, "\n")
	}
	for _, name := range strings.Split(line, ",")[4:] {
		table.columnRates = append(table.columnRates, nil)
		if r, isRate := parseRateKey([]byte(name)); isRate {
			table.columnRates[len(table.columnRates)-1] = &r
		}
	}
	table.rows = rest
	return table
}

// findRow returns the cells that follow key in its row, or "" if the table has no such row.
func (t *priceTable) findRow(key string) string {
	for rows := t.rows; rows != ""; {
		lineStart := strings.LastIndexByte(rows[:len(rows)/2], '\n') + 1
		line, laterRows, _ := strings.Cut(rows[lineStart:], "\n")
		switch name, values, _ := strings.Cut(line, ","); {
		case name == key:
			return values
		case name < key:
			rows = laterRows
		default:
			rows = rows[:lineStart]
		}
	}
	return ""
}

func parseRowLimit(row string) (limit tokenLimit, rest string) {
	for _, field := range []*int64{&limit.Context, &limit.Output} {
		var cell string
		cell, row, _ = strings.Cut(row, ",")
		if cell != "" {
			*field, _ = strconv.ParseInt(cell, 10, 64)
		}
	}
	return limit, row
}

func (t *priceTable) parseRowPrice(row string) (rates price) {
	_, cells := parseRowLimit(row)
	_, cells, _ = strings.Cut(cells, ",")
	for column := 0; cells != ""; column++ {
		var cell string
		cell, cells, _ = strings.Cut(cells, ",")
		if columnRate := t.columnRates[column]; columnRate != nil && cell != "" {
			r := *columnRate
			r.perToken, _ = strconv.ParseFloat(cell, 64)
			rates = append(rates, r)
		}
	}
	return rates
}

// buildBuiltInKeys returns the table keys for t. For a deployment, it uses the base model's name and version, because
// the deployment name is arbitrary and versions differ in price. A local server has no keys, because it configures
// the context length itself.
func buildBuiltInKeys(t target) []string {
	if t.provider.isLocal || t.provider.isEcho {
		return nil
	}
	name := t.baseModelName()
	keys := buildPriceKeys(t.provider, name, name)
	if t.entry != nil && t.provider.kind.hasDeployments && t.entry.PKS.Model.Version != "" {
		versionedName := name + "-" + t.entry.PKS.Model.Version
		return append(buildPriceKeys(t.provider, versionedName, versionedName), keys...)
	}
	return keys
}

// findBuiltInPrice returns the built-in price of t, or nil if the table has none.
func findBuiltInPrice(t target) price {
	for _, key := range buildBuiltInKeys(t) {
		table := loadBuiltInTable()
		if rates := table.parseRowPrice(table.findRow(normalizeName(key))); rates != nil {
			return rates
		}
	}
	return nil
}

// findBuiltInToolSupport reports whether t supports tool calls. isKnown is false if the table has no such value for
// t.
func findBuiltInToolSupport(t target) (callsTools, isKnown bool) {
	for _, key := range buildBuiltInKeys(t) {
		_, cells := parseRowLimit(loadBuiltInTable().findRow(normalizeName(key)))
		if cell, _, _ := strings.Cut(cells, ","); cell != "" {
			return cell == "1", true
		}
	}
	return false, false
}

// applyBuiltInDefaults returns l with its zero fields set from the built-in table.
func (l tokenLimit) applyBuiltInDefaults(t target) tokenLimit {
	if l.Context > 0 && l.Output > 0 {
		return l
	}
	builtIn := findBuiltInLimit(t)
	// The built-in output limit does not apply to a server whose context length is no larger than that limit.
	if l.Output == 0 && (l.Context == 0 || builtIn.Output < l.Context) {
		l.Output = builtIn.Output
	}
	l.Context = cmp.Or(l.Context, builtIn.Context)
	return l
}

type cachedTokenLimit struct {
	target target
	limit  tokenLimit
}

// tokenLimitCache caches the latest lookup, because a run usually requests the same model repeatedly.
var tokenLimitCache atomic.Pointer[cachedTokenLimit]

func findBuiltInLimit(t target) (limit tokenLimit) {
	if cached := tokenLimitCache.Load(); cached != nil && cached.target == t {
		return cached.limit
	}
	for _, key := range buildBuiltInKeys(t) {
		if limit, _ = parseRowLimit(loadBuiltInTable().findRow(normalizeName(key))); limit != (tokenLimit{}) {
			break
		}
	}
	tokenLimitCache.Store(&cachedTokenLimit{t, limit})
	return limit
}
