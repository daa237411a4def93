package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// This file tests the ledger's encoding, its cache and its recovery from torn writes.

func formatLedgerLine(timestamp time.Time, fields string) string {
	return ledgerEntryPrefix + timestamp.UTC().Format(logTimeFormat) + `","provider":"p","model":"m",` + fields + "}\n"
}

// createTestLedger writes text to a temporary ledger file and opens it with a daily budget.
func createTestLedger(t *testing.T, text string) *budgetLedger {
	directory := t.TempDir()
	t.Setenv("PKS_HOME", directory)
	requireNoError(t, os.WriteFile(filepath.Join(directory, ledgerFileName), []byte(text), 0o600))
	return openTestLedger(t)
}

func openTestLedger(t *testing.T) *budgetLedger {
	l, err := openBudgetLedger(budget{100 * oneDollar, "day"})
	requireNoError(t, err)
	t.Cleanup(func() {
		l.file.Close()
		l.lock.file.Close()
	})
	return l
}

func formatBalance(t *testing.T, l *budgetLedger) string {
	spent, pending, err := l.getBalance()
	requireNoError(t, err)
	return fmt.Sprint(spent.cost, " spent, ", pending.cost, " pending")
}

func TestTornWritePreservesOtherLedgerEntries(t *testing.T) {
	now := time.Now()
	tornLine := formatLedgerLine(now.Add(-90*24*time.Hour), `"cost":64`)
	for truncatedLength := range len(tornLine) - 1 {
		fragment, zeroBytes := tornLine[:truncatedLength], strings.Repeat("\x00", 3000*truncatedLength)
		l := createTestLedger(t, formatLedgerLine(now, `"cost":1`)+fragment+formatLedgerLine(now, `"cost":2`)+
			zeroBytes+formatLedgerLine(now, `"cost":4`)+fragment)
		r := newTestReservation(1000, 0)
		r.amount, r.line.startTime = r.computeWorstCase(0), now
		isReserved, err := l.reserve(r, spend{cost: 8 * oneDollar})
		requireNoError(t, err)
		assertEqual(t, fmt.Sprint("line truncated at byte ", truncatedLength),
			fmt.Sprint(isReserved, " ", formatBalance(t, l)), "true 7 spent, 1 pending")
		report, err := readLedger(now.Add(-time.Hour), groupByModel)
		requireNoError(t, err)
		assertEqual(t, "reported cost", dollars(report.totals[totalKey].cost.sum).String(), "8")
	}
}

func TestLedgerCacheIsReusedUnlessItIsInvalid(t *testing.T) {
	const lineCount = 40_000
	now := time.Now()
	// The first reservation is settled in a later segment, and the second reservation is never settled.
	text := formatLedgerLine(now, `"id":"dead1","cost":50,"reserved":true`) +
		formatLedgerLine(now, `"id":"dead2","cost":2,"reserved":true`) +
		strings.Repeat(formatLedgerLine(now, `"cost":0.001`), lineCount/2) +
		formatLedgerLine(now, `"id":"dead1","cost":1`) +
		strings.Repeat(formatLedgerLine(now, `"cost":0.001`), lineCount/2)
	l := createTestLedger(t, text)
	assertTotal := func(description, expected string) {
		t.Helper()
		assertEqual(t, "balance "+description, formatBalance(t, openTestLedger(t)), expected+" spent, 0 pending")
		report, err := readLedger(now.Add(-time.Hour), groupByModel)
		requireNoError(t, err)
		assertEqual(t, "report "+description, dollars(report.totals[totalKey].cost.sum).String(), expected)
		assertEqual(t, "requests "+description, report.totals[totalKey].requests, lineCount+2)
	}
	assertTotal("without a cache", "43")

	// An edit that preserves the segment boundaries verifies that the cache is read instead of the entries.
	requireNoError(t, os.WriteFile(l.path(), []byte(strings.Replace(text, "0.001", "1.001", 1)), 0o600))
	assertTotal("from the cache", "43")
	requireNoError(t, os.Truncate(getSegmentPath(l.file, 0), 40))
	assertTotal("with a truncated cache file", "44")
	version1Cache := fmt.Appendf(nil, "1 %d %d\n{}", findSegmentBoundary(l.file, 1).checksum, now.Unix())
	requireNoError(t, os.WriteFile(getSegmentPath(l.file, 0), version1Cache, 0o600))
	assertTotal("with a cache file of format version 1", "44")
	requireNoError(t, os.WriteFile(l.path(), []byte(strings.ReplaceAll(text, "0.001", "0.002")), 0o600))
	assertTotal("of a replaced ledger", "83")
}

func TestBudgetDiagnosisDoesNotWriteLedgerCache(t *testing.T) {
	directory, line := t.TempDir(), formatLedgerLine(time.Now(), `"cost":0.001`)
	t.Setenv("PKS_HOME", directory)
	content := []byte(strings.Repeat(line, 20_000))
	requireNoError(t, os.WriteFile(filepath.Join(directory, ledgerFileName), content, 0o600))
	assertContains(t, diagnoseBudget(budget{100 * oneDollar, "day"}).Message, "$80")
	entries, err := os.ReadDir(directory)
	requireNoError(t, err)
	assertEqual(t, "file count", len(entries), 1)
}

func TestLedgerSummaryRoundTripsAndRejectsCorruption(t *testing.T) {
	row := ledgerRow{ledgerRowKey: ledgerRowKey{-1, "run", "provider", "mod\xffel"}}
	for i, counter := range row.usage.listCounters() {
		*counter = 1 << (3 * i)
	}
	expected := ledgerSummary{
		rows:         []ledgerRow{row, {}},
		reservations: map[string]ledgerRow{"id1": {row.ledgerRowKey, row.usage, true}},
		settledIDs:   []string{"id2", "id3"},
	}
	encoded := expected.encode()
	actual, _ := decodeLedgerSummary(encoded)
	assertEqual(t, "summary", actual, expected)
	for i := range encoded {
		_, isPrefixValid := decodeLedgerSummary(encoded[:i])
		encoded[i] ^= 1
		_, isModifiedValid := decodeLedgerSummary(encoded)
		encoded[i] ^= 1
		assertEqual(t, fmt.Sprint("valid if corrupt at byte ", i), isPrefixValid || isModifiedValid, false)
	}
}

func TestLedgerEntryEncoding(t *testing.T) {
	line := logLine{
		startTime: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC), provider: "p", model: "<é\n\xff\">",
		counts: tokenCounts{input: tokenCount{5, true}, output: tokenCount{0, true}, isEstimate: true},
		cost:   optionalDollars{1, true}, kind: generatingCall,
	}
	const usageFields = `"provider":"p","model":"<é\\n�\">","input_tokens":5,"output_tokens":0,` +
		`"cost":0.000000000001,"estimated":true`
	for _, c := range []struct {
		name           string
		entry          ledgerEntry
		expectedFields string
	}{
		{name: "settlement", entry: ledgerEntry{logLine: line}, expectedFields: usageFields},
		{
			name: "reservation", entry: ledgerEntry{logLine: line, id: "A1", isReserved: true},
			expectedFields: `"id":"A1",` + usageFields + `,"reserved":true`,
		},
		{
			name: "cancellation", entry: ledgerEntry{logLine: line, id: "A1", isCancelled: true},
			expectedFields: `"id":"A1","withdrawn":true`,
		},
		{
			name: "uncountable failure",
			entry: ledgerEntry{
				startTime: line.startTime, provider: "p", errorCode: "timeout", kind: uncountableCall,
			},
			expectedFields: `"provider":"p","error":"timeout","uncounted":true`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			expected := `previous{"time":"2027-01-02T03:04:05.000Z",` + c.expectedFields + "}\n"
			assertEqual(t, "line", string(c.entry.appendJSON([]byte("previous"))), expected)
		})
	}
}

func TestNewerLedgerVersionIsRejected(t *testing.T) {
	l := createTestLedger(t, "")
	requireNoError(t, os.WriteFile(l.path(), []byte(`{"version":2}`+"\n"), 0o600))
	_, err := openBudgetLedger(l.budget)
	assertContains(t, fmt.Sprint(err), "format version 2 is newer")
}

func BenchmarkReadLedger(b *testing.B) {
	directory, now := b.TempDir(), time.Now()
	b.Setenv("PKS_HOME", directory)
	var text []byte
	for i := range 10_000 {
		e := ledgerEntry{logLine: *newTestLogLine(fmt.Sprint("model-", i%7), 300, 0.0808)}
		e.id = fmt.Sprint("AAAAAAAA", i)
		e.startTime, e.counts.output = now, tokenCount{20, true}
		for _, e.isReserved = range []bool{true, false} {
			text = e.appendJSON(text)
		}
	}
	requireNoError(b, os.WriteFile(filepath.Join(directory, ledgerFileName), text, 0o600))
	b.ReportAllocs()
	for b.Loop() {
		readLedger(now.Add(-time.Hour), groupByModel)
	}
}

func TestLogTimeMatchesItsLayout(t *testing.T) {
	for _, nanoseconds := range []int{0, 999_999, 7_000_000, 45_000_000, 999_999_999} {
		timestamp := time.Date(2027, 1, 1, 0, 30, 5, nanoseconds, time.FixedZone("", 3600))
		assertEqual(t, "log time", string(appendLogTime(nil, timestamp)), timestamp.UTC().Format(logTimeFormat))
	}
}
