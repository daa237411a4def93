package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file reads the run records, and joins them with the ledger for pks runs.

const runningStatus, endedStatus, killedStatus = "running", "ended", "killed"

// A runEntry is a row of pks runs.
type runEntry struct {
	runStart
	usageMetrics
	Ended    string `json:"ended,omitzero"`
	ExitCode *int   `json:"exit_code,omitzero"`
	Status   string `json:"status"`
}

// A runDetails is the output document of pks runs show.
type runDetails struct {
	runEntry
	Usage []usageDocumentRow `json:"usage"`
	runEvents
}

func newRunDetails(entry runEntry, totals usageTotals, events runEvents) runDetails {
	entry.usageMetrics = totals.getTotal().buildMetrics()
	for _, list := range []*[]string{&events.Failures, &events.DeniedHosts, &events.QuarantinedFiles} {
		*list = append([]string{}, *list...) // A nil slice would be encoded as null.
	}
	return runDetails{entry, totals.buildDocumentRows(groupByModel), events}
}

// An indexedRun contains the undecoded records of a run.
type indexedRun struct {
	id                 string
	started            []byte // started has a fixed width, so its byte order is chronological.
	startLine, endLine []byte
	project            string // project caches the result of findProject.
}

// A runIndex contains the recorded runs by id.
type runIndex map[string]*indexedRun

const runRecordPrefix = `{"id":"`

// readRunIndex parses only the id and the start time of each record, because most commands print few runs.
func readRunIndex() (runIndex, error) {
	index := runIndex{}
	return index, readVersionedFile(runsFileName, runsVersion, func(file *os.File) error {
		var content bytes.Buffer
		if info, err := file.Stat(); err == nil {
			content.Grow(int(info.Size()) + bytes.MinRead)
		}
		_, err := content.ReadFrom(file)
		for line := range bytes.Lines(content.Bytes()) {
			// After a torn write, one line contains several records. runRecordPrefix cannot occur in a JSON string.
			for len(line) > 0 {
				length := bytes.Index(line[1:], []byte(runRecordPrefix)) + 1
				length = cmp.Or(length, len(line))
				index.addRecord(line[:length])
				line = line[length:]
			}
		}
		return err
	})
}

func (index runIndex) addRecord(record []byte) {
	rest, isRecord := bytes.CutPrefix(record, []byte(runRecordPrefix))
	id, rest, _ := bytes.Cut(rest, []byte(`"`))
	if !isRecord || !bytes.HasSuffix(bytes.TrimSpace(rest), []byte("}")) {
		return
	}
	if started, isStart := bytes.CutPrefix(rest, []byte(`,"started":"`)); isStart && len(started) > len(logTimeFormat) {
		run := &indexedRun{id: string(id), started: started[:len(logTimeFormat)], startLine: record}
		index[run.id] = run
	} else if run := index[string(id)]; run != nil {
		run.endLine = record
	}
}

// findProject returns the project directory of runID, or "" if the run has no record.
func (index runIndex) findProject(runID string) string {
	run := index[runID]
	if run == nil {
		return ""
	}
	if run.project == "" {
		project := findMemberValue(run.startLine, "project")
		run.project = span{0, len(project)}.decodeString(project)
	}
	return run.project
}

// A runQuery selects runs.
type runQuery struct {
	since    time.Time
	idPrefix string
	maxCount int // A maxCount of 0 is unlimited.
}

func (index runIndex) selectRuns(query runQuery) (runs []*indexedRun) {
	since := []byte(formatRecordTime(query.since))
	sortAndTruncate := func() {
		slices.SortFunc(runs, func(a, b *indexedRun) int {
			return cmp.Or(bytes.Compare(b.started, a.started), cmp.Compare(a.id, b.id))
		})
		runs = runs[:min(len(runs), cmp.Or(query.maxCount, len(runs)))]
	}
	for id, run := range index {
		if !strings.HasPrefix(id, query.idPrefix) || bytes.Compare(run.started, since) < 0 {
			continue
		}
		if runs = append(runs, run); len(runs) == 2*query.maxCount { // Pruning avoids sorting the entire history.
			sortAndTruncate()
			since = runs[len(runs)-1].started
		}
	}
	sortAndTruncate()
	return runs
}

// readRuns returns the runs that query selects, newest first.
func readRuns(query runQuery) ([]runDetails, error) {
	index, err := readRunIndex()
	selected := index.selectRuns(query)
	if err != nil || len(selected) == 0 {
		return nil, err
	}
	activeIDs := findActiveRuns(selected)
	// A run may have ended between the read and the lock test.
	if slices.ContainsFunc(selected, func(run *indexedRun) bool { return run.endLine == nil && !activeIDs[run.id] }) {
		if index, err = readRunIndex(); err != nil {
			return nil, err
		}
	}
	totalsByRun, err := sumUsageByRun(selected)
	runs := make([]runDetails, 0, len(selected))
	for _, run := range selected {
		entry, end := runEntry{Status: killedStatus}, runEnd{}
		if json.Unmarshal(run.startLine, &entry.runStart) != nil {
			continue
		}
		if json.Unmarshal(cmp.Or(index[run.id], run).endLine, &end) == nil {
			entry.Status, entry.Ended, entry.ExitCode = endedStatus, end.Ended, &end.ExitCode
		} else if activeIDs[run.id] {
			entry.Status = runningStatus
		}
		runs = append(runs, newRunDetails(entry, totalsByRun[run.id], end.runEvents))
	}
	return runs, err
}

// findActiveRuns returns the ids of the runs whose process still holds its run lock.
func findActiveRuns(runs []*indexedRun) map[string]bool {
	directory, _ := findStoreDir()
	file, err := os.Open(filepath.Join(directory, ledgerLockFileName))
	if err != nil {
		return nil
	}
	defer file.Close()
	activeIDs := map[string]bool{}
	for _, run := range runs {
		activeIDs[run.id] = run.endLine == nil && isFileByteLocked(file, getLockOffset(run.id))
	}
	return activeIDs
}

// sumUsageByRun returns the usage totals of runs, keyed by run id. runs must be sorted newest first.
func sumUsageByRun(runs []*indexedRun) (map[string]usageTotals, error) {
	totalsByRun := map[string]usageTotals{}
	for _, run := range runs {
		totalsByRun[run.id] = usageTotals{}
	}
	const maxClockAdjustment = time.Hour
	earliestStart, _ := time.Parse(logTimeFormat, string(runs[len(runs)-1].started))
	err := readLedgerRows(earliestStart.Add(-maxClockAdjustment), func(row *ledgerRow) {
		if totals := totalsByRun[row.runID]; totals != nil {
			totals.addRow(usageKey{row.provider, row.model}, &row.usage)
		}
	})
	return totalsByRun, err
}
