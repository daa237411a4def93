package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"time"
)

// This file builds the report of pks usage from the ledger: totals, daily costs and the remaining budget.

// A usageGrouping is a value of --by.
type usageGrouping string

const (
	groupByModel   usageGrouping = "model"
	groupByProject usageGrouping = "project"
	groupByRun     usageGrouping = "run"
	groupByDay     usageGrouping = "day"
)

// A ledgerReport summarizes the ledger entries since a start time, for pks usage.
type ledgerReport struct {
	since      time.Time
	grouping   usageGrouping
	totals     usageTotals
	dailyCosts map[time.Time]dollars // dailyCosts is keyed by the start time of the day.

	reservedCost dollars // reservedCost is the part of the total cost that unsettled reservations contribute.
}

// readLedger summarizes the entries at or after since, which must be the start of a day. It counts an
// unsettled reservation as spent.
func readLedger(since time.Time, grouping usageGrouping) (ledgerReport, error) {
	report := ledgerReport{since: since, grouping: grouping, totals: usageTotals{}}
	report.dailyCosts = map[time.Time]dollars{}
	var runs runIndex
	var err error
	if grouping == groupByProject {
		if runs, err = readRunIndex(); err != nil {
			return report, err
		}
	}
	var day period
	err = readLedgerRows(since, func(row *ledgerRow) {
		if startTime := row.getStartTime(); !day.contains(startTime) {
			day = budget{period: "day"}.getPeriod(startTime.In(since.Location()))
		}
		key := usageKey{row.provider, row.model}
		switch grouping {
		case groupByProject:
			key = usageKey{provider: runs.findProject(row.runID)}
		case groupByRun:
			key = usageKey{provider: row.runID}
		case groupByDay:
			key = usageKey{provider: day.start.Format(time.DateOnly)}
		}
		report.totals.addRow(key, &row.usage)
		report.dailyCosts[day.start] = report.dailyCosts[day.start].add(dollars(row.usage.cost.sum))
		if row.isReservation {
			report.reservedCost = report.reservedCost.add(dollars(row.usage.cost.sum))
		}
	})
	return report, err
}

// usageMetrics contains the totals of a row as JSON, with null for a value that no request reported.
type usageMetrics struct {
	Requests   int64        `json:"requests"`
	Input      *int64       `json:"input_tokens"`
	Output     *int64       `json:"output_tokens"`
	Cost       *json.Number `json:"cost"`
	Uncounted  int64        `json:"uncounted,omitzero"`
	IsEstimate bool         `json:"estimated,omitzero"`
}

func (r *usageRow) buildMetrics() usageMetrics {
	metrics := usageMetrics{Requests: r.requests, Uncounted: r.unmetered, IsEstimate: r.estimates > 0}
	isKnown := func(s usageSum) bool { return s.knownCount > 0 || s.unknownCount == 0 }
	if isKnown(r.inputTokens) {
		metrics.Input = new(r.inputTokens.sum)
	}
	if isKnown(r.outputTokens) {
		metrics.Output = new(r.outputTokens.sum)
	}
	if isKnown(r.cost) {
		metrics.Cost = new(json.Number(dollars(r.cost.sum).String()))
	}
	return metrics
}

func (m usageMetrics) formatCost() string {
	if m.Cost == nil {
		return "unknown"
	}
	amount, _ := m.Cost.Float64()
	if m.IsEstimate {
		return "~" + toDollars(amount).formatRounded()
	}
	return toDollars(amount).formatRounded()
}

// A usageDocumentRow is a row of pks usage --json. A row contains only the keys of its grouping.
type usageDocumentRow struct {
	Provider *string `json:"provider,omitzero"`
	Model    *string `json:"model,omitzero"`
	Project  *string `json:"project,omitzero"`
	Run      *string `json:"run,omitzero"`
	Day      *string `json:"day,omitzero"`
	usageMetrics
}

func (t usageTotals) buildDocumentRows(grouping usageGrouping) []usageDocumentRow {
	rows := []usageDocumentRow{}
	for _, key := range t.listSortedKeys() {
		row := usageDocumentRow{usageMetrics: t[key].buildMetrics()}
		switch grouping {
		case groupByProject:
			row.Project = &key.provider
		case groupByRun:
			row.Run = &key.provider
		case groupByDay:
			row.Day = &key.provider
		default:
			row.Provider, row.Model = &key.provider, &key.model
		}
		rows = append(rows, row)
	}
	return rows
}

func (report ledgerReport) encodeJSON() []byte {
	return marshalRedacted(struct {
		Since string             `json:"since"`
		Data  []usageDocumentRow `json:"data"`
	}{report.since.Format(time.RFC3339), report.totals.buildDocumentRows(report.grouping)})
}

func (report ledgerReport) formatLines() []string {
	lines := report.totals.formatGroupedTable("Since "+report.since.Format("Monday 2 January 2006"), report.grouping)
	if report.reservedCost > 0 {
		const reservedSuffix = " of the cost is reserved for requests that are in progress, " +
			"or whose pks process was killed"
		lines = append(lines, "  "+report.reservedCost.formatRounded()+reservedSuffix)
	}
	return append(lines, formatDailyBars(report.dailyCosts)...)
}

// formatDailyBars returns a bar chart with one line for each day that has a request.
func formatDailyBars(dailyCosts map[time.Time]dollars) []string {
	const maxBarWidth = 40
	if len(dailyCosts) == 0 {
		return nil
	}
	maxCost := max(slices.Max(slices.Collect(maps.Values(dailyCosts))), 1)
	lines := []string{""}
	for _, day := range slices.SortedFunc(maps.Keys(dailyCosts), time.Time.Compare) {
		bar := strings.Repeat("█", int(math.Ceil(maxBarWidth*float64(dailyCosts[day])/float64(maxCost))))
		line := fmt.Sprintf("  %s  %10s  %s", day.Format("Mon 2006-01-02"), dailyCosts[day].formatRounded(), bar)
		lines = append(lines, strings.TrimRight(line, " "))
	}
	return lines
}

// readSums returns the ledger's sums for the period of b that contains now. It writes no file.
func (b budget) readSums(now time.Time) (*ledgerSums, error) {
	sums := &ledgerSums{period: b.getPeriod(now), buffer: make([]byte, 64<<10), isReadOnly: true}
	err := readVersionedFile(ledgerFileName, ledgerVersion, func(file *os.File) error {
		if err := sums.loadPeriod(file, sums.period); err != nil {
			return err
		}
		return sums.readNewEntries(file, nil)
	})
	return sums, err
}

// describeRemainder returns a sentence with the remainder of b in the period that contains now.
func (b budget) describeRemainder(now time.Time) (string, error) {
	sums, err := b.readSums(now)
	return b.formatRemainder(sums) + ".", err
}

func (b budget) formatRemainder(sums *ledgerSums) string {
	remaining, resetDate := max(b.limit-sums.sumSpentAndReserved(), 0), sums.period.end.Format("Monday 2 January")
	return fmt.Sprintf("%s remains of %s; the budget resets on %s", remaining.formatRounded(), b, resetDate)
}
