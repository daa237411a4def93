package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// This file implements pks usage, which reports the spending of all runs from the ledger.

func runUsageCommand(call *invocation) error {
	if err := checkHistoryIsVisible(); err != nil {
		return err
	}
	now := time.Now()
	since := cmp.Or(call.since, budget{period: "month"}.getPeriod(now).start)
	report, err := readLedger(since, cmp.Or(call.grouping, groupByModel))
	if err != nil {
		return err
	}
	if call.json {
		return printJSON(report.encodeJSON())
	}
	lines := report.formatLines()
	b, err := loadDefaultBudget()
	if err == nil && b.isSet() {
		var remainder string
		remainder, err = b.describeRemainder(now)
		lines = append(lines, "", remainder)
	}
	if err != nil {
		return err
	}
	return printLines(lines...)
}

func listSinceKeywords() []string { return []string{"today", "yesterday", "week", "month"} }

func parseSince(value string) (time.Time, error) {
	now := time.Now()
	switch period := normalizeName(value); period {
	case "today", "week", "month":
		return budget{period: period}.getPeriod(now).start, nil
	case "yesterday":
		return getStartOfDay(now.Year(), now.Month(), now.Day()-1, time.Local), nil
	}
	date, err := time.Parse("2006-1-2", trimInput(value))
	if err != nil {
		return date, fmt.Errorf("%q is not today, yesterday, week, month or a date such as 2026-12-01", value)
	}
	return getStartOfDay(date.Year(), date.Month(), date.Day(), time.Local), nil
}

func listGroupingNames() []string {
	return []string{string(groupByModel), string(groupByProject), string(groupByRun), string(groupByDay)}
}

func parseGrouping(value string) (usageGrouping, error) {
	if !slices.Contains(listGroupingNames(), normalizeName(value)) {
		return "", fmt.Errorf("%q is not one of %s", value, strings.Join(listGroupingNames(), ", "))
	}
	return usageGrouping(normalizeName(value)), nil
}
