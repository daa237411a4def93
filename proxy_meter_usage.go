package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// This file sums requests by provider and model, and formats the table of --usage and pks usage.

const (
	// These limits bound memory, because the client controls model names and pks serve runs for weeks.
	maxUsageRows       = 200
	maxModelNameLength = 120
	otherModelsLabel   = "(others)"
)

// usageTotals contains the rows of the --usage table.
type usageTotals map[usageKey]*usageRow

// A usageKey identifies a row. If the rows are not grouped by model, provider contains the group name and model is
// "".
type usageKey struct{ provider, model string }

type usageRow struct {
	requests, errors, rejections, estimates, unmetered int64
	inputTokens, outputTokens, cachedTokens, cost      usageSum
}

// A usageSum is a sum of tokens or dollars, with the numbers of requests whose values were known and unknown.
type usageSum struct{ sum, knownCount, unknownCount int64 }

func (s *usageSum) add(count tokenCount, isExpected bool) {
	if count.isKnown {
		s.sum, s.knownCount = min(s.sum+count.value, int64(maxDollars)), s.knownCount+1
	} else if isExpected {
		s.unknownCount++
	}
}

func (s usageSum) formatCell(formattedSum string) string {
	switch {
	case s.knownCount == 0 && s.unknownCount == 0:
		return "-"
	case s.knownCount == 0:
		return "unknown"
	case s.unknownCount > 0:
		return fmt.Sprintf("%s (+%d unknown)", formattedSum, s.unknownCount)
	}
	return formattedSum
}

// totalKey identifies the total row. No provider can have this name.
var totalKey = usageKey{provider: "Total"}

func truncateModelName(model string) string {
	if len(model) > maxModelNameLength {
		// Redaction precedes truncation, because a truncated secret would not match.
		return truncateText(sanitizeText(model), maxModelNameLength)
	}
	return model
}

func (t usageTotals) add(line *logLine) {
	t.getRow(totalKey).add(line)
	t.getRow(usageKey{line.provider, truncateModelName(line.model)}).add(line)
}

func (t usageTotals) addRow(key usageKey, row *usageRow) {
	t.getRow(totalKey).merge(row)
	t.getRow(key).merge(row)
}

// getRow returns the row for key, and creates it if necessary. Beyond maxUsageRows, the models of a provider share
// one row.
func (t usageTotals) getRow(key usageKey) *usageRow {
	row := t[key]
	if row == nil && len(t) > maxUsageRows && key.model != "" {
		key.model = otherModelsLabel
		row = t[key]
	}
	if row == nil {
		row = &usageRow{}
		t[usageKey{key.provider, strings.Clone(key.model)}] = row
	}
	return row
}

func (t usageTotals) getTotal() *usageRow { return cmp.Or(t[totalKey], &usageRow{}) }

// usageCounterCount is the number of counters in a usageRow.
const usageCounterCount = 17

// listCounters returns the counters in the order in which the ledger's cache stores them.
func (r *usageRow) listCounters() [usageCounterCount]*int64 {
	return [...]*int64{
		&r.requests, &r.errors, &r.rejections, &r.estimates, &r.unmetered,
		&r.inputTokens.sum, &r.inputTokens.knownCount, &r.inputTokens.unknownCount,
		&r.outputTokens.sum, &r.outputTokens.knownCount, &r.outputTokens.unknownCount,
		&r.cachedTokens.sum, &r.cachedTokens.knownCount, &r.cachedTokens.unknownCount,
		&r.cost.sum, &r.cost.knownCount, &r.cost.unknownCount,
	}
}

func (r *usageRow) merge(other *usageRow) {
	otherCounters := other.listCounters()
	for i, counter := range r.listCounters() {
		*counter = min(*counter+*otherCounters[i], int64(maxDollars))
	}
}

func (r *usageRow) add(line *logLine) {
	if line.isRejected {
		r.rejections++
		return
	}
	r.requests++
	if line.errorCode != "" {
		r.errors++
	}
	if line.counts.isEstimate {
		r.estimates++
	}
	if line.kind == uncountableCall && line.errorCode == "" && !line.cost.isKnown {
		r.unmetered++
	}
	isBillable := line.kind != freeCall && line.errorCode == ""
	r.inputTokens.add(line.counts.input, isBillable)
	r.outputTokens.add(line.counts.output, isBillable && line.kind != inputOnlyCall)
	r.cachedTokens.add(line.counts.cached, false)
	r.cost.add(tokenCount{int64(line.cost.value), line.cost.isKnown}, isBillable || line.counts.input.isKnown)
}

// listSortedKeys returns all keys except totalKey, sorted by provider and model.
func (t usageTotals) listSortedKeys() []usageKey {
	keys := slices.SortedFunc(maps.Keys(t), func(a, b usageKey) int {
		return cmp.Or(cmp.Compare(a.provider, b.provider), cmp.Compare(a.model, b.model))
	})
	return slices.DeleteFunc(keys, func(key usageKey) bool { return key == totalKey })
}

// formatTable returns the table of --usage.
func (t usageTotals) formatTable(heading string) []string {
	return t.formatGroupedTable(heading, groupByModel)
}

func (t usageTotals) formatGroupedTable(heading string, grouping usageGrouping) []string {
	total := t[totalKey]
	if total == nil {
		return []string{heading + ": no request was forwarded"}
	}
	rows := [][]string{{"Provider", "Model", "Requests", "Input tokens", "Output tokens", "Cached", "Errors", "Cost"}}
	for _, key := range t.listSortedKeys() {
		rows = append(rows, t[key].formatCells(cmp.Or(key.provider, "-"), cmp.Or(key.model, "-")))
	}
	rows = append(rows, total.formatCells(totalKey.provider, ""))

	if grouping != groupByModel { // The Model column is empty for other groupings.
		rows[0][0] = strings.ToUpper(string(grouping[:1])) + string(grouping[1:])
		for i := range rows {
			rows[i] = slices.Delete(rows[i], 1, 2)
		}
	}
	if total.requests == 0 {
		heading += ": no request was forwarded"
	}
	lines := formatTable(rows, 0)
	if total.estimates > 0 {
		const estimatedFormat = "~ estimated: the actual token counts are unknown for %d of the requests"
		lines = append(lines, fmt.Sprintf(estimatedFormat, total.estimates))
	}
	if total.unmetered > 0 {
		const unmeteredFormat = "uncounted: %d of the requests (speech, images, WebSockets and similar), " +
			"whose cost is unknown"
		lines = append(lines, fmt.Sprintf(unmeteredFormat, total.unmetered))
	}
	return append([]string{heading}, indentLines(lines)...)
}

func (r *usageRow) formatCells(provider, model string) []string {
	formatInt := func(n int64) string { return strconv.FormatInt(n, 10) }
	estimatePrefix, errorCell := "", formatInt(r.errors+r.rejections)
	if r.estimates > 0 {
		estimatePrefix = "~"
	}
	if r.rejections > 0 {
		errorCell += fmt.Sprintf(" (%d rejected)", r.rejections)
	}
	return []string{
		provider, model, formatInt(r.requests),
		r.inputTokens.formatCell(estimatePrefix + formatInt(r.inputTokens.sum)),
		r.outputTokens.formatCell(estimatePrefix + formatInt(r.outputTokens.sum)),
		r.cachedTokens.formatCell(formatInt(r.cachedTokens.sum)),
		errorCell,
		r.cost.formatCell(estimatePrefix + dollars(r.cost.sum).formatRounded()),
	}
}

// formatCost formats the cost as in the usage table, except that a row without requests is formatted as $0.
func (r *usageRow) formatCost() string {
	cost := dollars(r.cost.sum).formatRounded()
	if r.cost.knownCount+r.cost.unknownCount == 0 {
		return cost
	}
	if r.estimates > 0 {
		cost = "~" + cost
	}
	return r.cost.formatCell(cost)
}

// formatRounded uses enough decimal places that a small cost is not displayed as zero.
func (d dollars) formatRounded() string {
	decimalPlaces := 4
	for unit := oneDollar / 1e3; 0 < d && d < unit && decimalPlaces < 12; unit /= 10 {
		decimalPlaces++
	}
	return "$" + strconv.FormatFloat(float64(d)/float64(oneDollar), 'f', decimalPlaces, 64)
}
