package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file closes a run's meter and prints its summary.

// close closes the ledger and the request log, and prints the run's summary.
func (m *meter) close() {
	if m == nil {
		return
	}
	m.listings.close()
	m.ledgerFile.close()
	var lines []string
	if m.requestLog != nil {
		if droppedCount := m.requestLog.close(); droppedCount > 0 {
			lines = append(lines,
				fmt.Sprintf("pks: log lines dropped because they could not be written: %d", droppedCount))
		}
	}
	lines = append(lines, m.formatSummary()...)
	if len(lines) > 0 {
		runWithExitTimeout(func() { printStderr(lines...) })
	}
	if m.hasSpendingCap() || m.maxRequests >= 0 { // A budget that only the parent enforces is in its summary.
		runWithExitTimeout(func() { infof("%s", m.formatBalance()) })
	}
}

// omitFromSummary removes the rejection with the specified code from the summary, because that rejection has already
// been printed.
func (m *meter) omitFromSummary(code string) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.rejections, code)
	}
}

func (m *meter) formatSummary() (lines []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.printsUsage {
		lines = m.totals.formatTable("pks: usage")
		if month := m.prices.getList().builtInTableDate(); month != "" {
			lines = append(lines, "  with the built-in prices of "+month)
		}
	}
	if m.truncatedCount > 0 {
		lines = append(lines, fmt.Sprint("pks: responses truncated because pks reduced the output limit "+
			"to enforce the spending cap: ", m.truncatedCount))
	}
	limitMessage := ""
	for _, code := range slices.Sorted(maps.Keys(m.rejections)) {
		if code == runLimitReachedCode {
			limitMessage = m.rejections[code]
		} else {
			lines = append(lines, "pks: a request was rejected: "+m.rejections[code])
		}
	}
	// The last response may have reached a cap without any later request being rejected.
	for _, c := range m.caps {
		if runLedger, isRunLedger := c.ledger.(*memoryLedger); isRunLedger && c.isReached(runLedger.spent) {
			limitMessage = c.newLimitError(runLedger.spent, spend{}).message
		}
	}
	if limitMessage != "" {
		lines = append(lines, "pks: "+limitMessage)
	}
	return lines
}

// formatBalance returns the run's cost and the remainder of each cap.
func (m *meter) formatBalance() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var remainders []string
	for _, c := range m.caps {
		spent, _, err := c.ledger.getBalance()
		remaining := c.limit.subtract(spent)
		remainingCost := max(remaining.cost, 0).formatRounded()
		switch {
		case err != nil:
		case c.budget != nil:
			remainders = append(remainders, fmt.Sprintf("%s of %s", remainingCost, c.budget))
		case c.limit.cost > 0:
			remainders = append(remainders, fmt.Sprintf("%s of $%v", remainingCost, c.limit.cost))
		}
		if c.limit.tokens > 0 {
			remainders = append(remainders, fmt.Sprintf("%d of %d tokens", max(remaining.tokens, 0), c.limit.tokens))
		}
	}
	if m.maxRequests >= 0 {
		remainders = append(remainders, fmt.Sprintf("%d of %d requests", m.maxRequests-m.forwardedCount, m.maxRequests))
	}
	balance := "cost of this run: " + m.billedTotals.getTotal().formatCost()
	if remainders != nil {
		balance += "; remaining: " + strings.Join(remainders, ", ")
	}
	return balance
}
