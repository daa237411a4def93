package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// This file tests the parsing of run records.

func TestSelectRunsReturnsNewestRuns(t *testing.T) {
	index := runIndex{}
	for i := range 100 {
		id := fmt.Sprintf("%02d", i)
		index[id] = &indexedRun{id: id, started: fmt.Appendf(nil, "2027-%02d", i/4)}
	}
	var ids []string
	for _, run := range index.selectRuns(runQuery{maxCount: 6}) {
		ids = append(ids, run.id)
	}
	assertEqual(t, "ids", ids, []string{"96", "97", "98", "99", "92", "93"})
}

func TestTornWritePreservesOtherRunRecords(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("PKS_HOME", directory)
	formatStart := func(id, time string) string {
		return string(marshalJSON(runStart{id, "2027-01-02T" + time + ":00.000Z", `/{"id":"x"}`, "/", "sh"})) + "\n"
	}
	formatEnd := func(id string) string { return string(marshalJSON(runEnd{ID: id, Ended: "now"})) + "\n" }
	for _, tornRecord := range []string{formatStart("c", "03:00"), formatEnd("b")} {
		for length := range len(tornRecord) - 1 {
			fragment := tornRecord[:length]
			text := formatStart("a", "01:00") + fragment + formatStart("b", "02:00") + fragment +
				formatEnd("a") + fragment
			requireNoError(t, os.WriteFile(filepath.Join(directory, runsFileName), []byte(text), 0o600))
			runs, err := readRuns(runQuery{})
			requireNoError(t, err)
			var summaries []string
			for _, run := range runs {
				summaries = append(summaries, run.ID+" "+run.Status)
			}
			assertEqual(t, "runs after the fragment "+fragment, summaries, []string{"b killed", "a ended"})
		}
	}
}
