package main

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// This file parses and selects a budget, and computes its periods.

const budgetVariable = "PKS_BUDGET"

// A budget is the maximum that all runs together may spend in each day, week or month of the local calendar.
type budget struct {
	limit  dollars
	period string
}

// disabledBudget is the value of --budget none. Unlike the zero value, it overrides the defaults.
var disabledBudget = budget{period: "none"}

func parseBudget(text string) (budget, error) {
	if normalizeName(text) == disabledBudget.period {
		return disabledBudget, nil
	}
	amount, period, _ := strings.Cut(normalizeName(text), "/")
	amount, period = strings.TrimSpace(strings.TrimPrefix(amount, "$")), strings.TrimSpace(period)
	limit, err := strconv.ParseFloat(amount, 64)
	isValidPeriod := period == "day" || period == "week" || period == "month"
	if err != nil || limit <= 0 || strings.ContainsAny(amount, "inx") || !isValidPeriod {
		return budget{}, fmt.Errorf("%q is not DOLLARS/day, /week or /month, such as 5/day", formatExcerpt(text))
	}
	return budget{max(toDollars(limit), 1), period}, nil
}

func (b budget) isSet() bool    { return b.limit > 0 }
func (b budget) String() string { return fmt.Sprintf("$%v a %s", b.limit, b.period) }

// A budgetSource describes where a budget was specified.
type budgetSource string

const storedBudgetSource budgetSource = "stored by pks budget set"

// applyDefaults returns b if --budget was specified, else the budget of PKS_BUDGET, else storedBudget.
func (b budget) applyDefaults(storedBudget string) (_ budget, source budgetSource, err error) {
	text, hint := getenv(budgetVariable), "correct or unset "+budgetVariable
	switch {
	case b != budget{}:
		return b, "from --budget", nil
	case text != "":
		source = "from " + budgetVariable
	case storedBudget != "":
		text, source, hint = storedBudget, storedBudgetSource, "pks budget clear"
	default:
		return b, "", nil
	}
	if b, err = parseBudget(text); err != nil {
		err = newUsageError(fmt.Sprintf("invalid value for the budget %s: %v", source, err), hint)
	}
	return b, source, err
}

// loadDefaultBudget returns the budget of a run without --budget. It ignores a store that cannot be read.
func loadDefaultBudget() (budget, error) {
	stored, _ := readStore()
	b, _, err := budget{}.applyDefaults(cmp.Or(stored, &store{}).Budget)
	return b, err
}

// isExhausted reports whether b.limit minus spent is too small for any request.
func (b budget) isExhausted(spent dollars) bool {
	return b.limit-spent <= min(oneDollar/1000, b.limit/100)
}

// A period is the half-open time interval [start, end).
type period struct{ start, end time.Time }

func (p period) contains(timestamp time.Time) bool {
	return !timestamp.Before(p.start) && timestamp.Before(p.end)
}

func (b budget) getPeriod(now time.Time) period {
	year, month, day := now.Date()
	months, days := 0, 1
	switch b.period {
	case "week":
		day, days = day-(int(now.Weekday())+6)%7, 7
	case "month":
		day, months, days = 1, 1, 0
	}
	zone := now.Location()
	return period{getStartOfDay(year, month, day, zone), getStartOfDay(year, month+time.Month(months), day+days, zone)}
}

// getStartOfDay returns the first instant of the date in zone. The result is later than 00:00 if daylight saving time
// begins at midnight.
func getStartOfDay(year int, month time.Month, day int, zone *time.Location) time.Time {
	start, noon := time.Date(year, month, day, 0, 0, 0, 0, zone), time.Date(year, month, day, 12, 0, 0, 0, zone)
	if start.Day() != noon.Day() {
		_, start = start.ZoneBounds()
	}
	return start
}
