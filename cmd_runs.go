package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// This file implements pks runs and pks runs show.

const defaultRunCount = 20

func runRunsCommand(call *invocation) error {
	if err := checkHistoryIsVisible(); err != nil {
		return err
	}
	query := runQuery{since: call.since}
	if call.since.IsZero() {
		query.maxCount = defaultRunCount
	}
	runs, err := readRuns(query)
	switch {
	case err != nil:
		return err
	case call.json:
		entries := []runEntry{}
		for _, run := range runs {
			entries = append(entries, run.runEntry)
		}
		return printJSON(marshalRedacted(map[string][]runEntry{"data": entries}))
	case len(runs) == 0:
		return printLines("No runs are recorded for this period.")
	}
	rows := [][]string{{"ID", "Started", "Duration", "Command", "Requests", "Cost", "Status", "Directory"}}
	for _, run := range runs {
		rows = append(rows, []string{
			run.ID, run.formatStartTime(), run.formatDuration(), run.Command, fmt.Sprint(run.Requests),
			run.formatCost(), run.formatStatus(), run.Directory,
		})
	}
	return printLines(formatTable(rows, 0)...)
}

func runRunsShowCommand(call *invocation) error {
	run, err := findRun(normalizeName(call.args[0]))
	if err != nil {
		return err
	}
	if call.json {
		return printJSON(marshalRedacted(run))
	}
	lines := formatTable([][]string{
		{"Run", run.ID}, {"Command", run.Command}, {"Directory", run.Directory}, {"Project", run.Project},
		{"Started", run.formatStartTime()}, {"Duration", run.formatDuration()}, {"Status", run.formatStatus()},
		{"Cost", run.formatCost()},
	}, 0)
	for _, section := range []struct {
		heading string
		lines   []string
	}{
		{"Usage", formatUsageRows(run.Usage)}, {"Failures", run.Failures}, {"Denied hosts", run.DeniedHosts},
		{"Quarantined files", run.QuarantinedFiles},
	} {
		if len(section.lines) > 0 {
			lines = slices.Concat(lines, []string{"", section.heading}, indentLines(section.lines))
		}
	}
	return printLines(lines...)
}

// findRun returns the run that name selects: "current", "last" or a unique prefix of an id.
func findRun(name string) (runDetails, error) {
	if name == "current" {
		return findCurrentRun()
	}
	if err := checkHistoryIsVisible(); err != nil {
		return runDetails{}, err
	}
	const maxListedMatches = 5
	query := runQuery{idPrefix: name, maxCount: maxListedMatches}
	switch name {
	case "":
		return runDetails{}, newUsageError("the run ID is empty", "pks runs")
	case "last":
		query = runQuery{maxCount: 1}
	}
	runs, err := readRuns(query)
	switch {
	case err != nil:
		return runDetails{}, err
	case len(runs) == 0:
		return runDetails{}, newCommandError(fmt.Sprintf("no recorded run matches %q", formatExcerpt(name)), "pks runs")
	case len(runs) == 1:
		return runs[0], nil
	}
	var ids []string
	for _, run := range runs {
		ids = append(ids, run.ID)
	}
	message := fmt.Sprintf("%q is the prefix of several runs, such as %s", name, strings.Join(ids, ", "))
	return runDetails{}, newCommandError(message, "specify more characters of the ID")
}

func formatUsageRows(usage []usageDocumentRow) []string {
	if len(usage) == 0 {
		return nil
	}
	formatCell := func(text *string) string { return cmp.Or(*cmp.Or(text, new("")), "-") }
	formatCount := func(count *int64) string {
		if count == nil {
			return "unknown"
		}
		return fmt.Sprint(*count)
	}
	rows := [][]string{{"Provider", "Model", "Requests", "Input tokens", "Output tokens", "Cost"}}
	for _, row := range usage {
		rows = append(rows, []string{
			formatCell(row.Provider), formatCell(row.Model), fmt.Sprint(row.Requests),
			formatCount(row.Input), formatCount(row.Output), row.formatCost(),
		})
	}
	return formatTable(rows, 0)
}

func (run runEntry) formatStartTime() string {
	startTime, _ := time.Parse(time.RFC3339, run.Started)
	return startTime.Local().Format("2006-01-02 15:04")
}

func (run runEntry) formatDuration() string {
	startTime, _ := time.Parse(time.RFC3339, run.Started)
	endTime, _ := time.Parse(time.RFC3339, run.Ended)
	switch run.Status {
	case killedStatus:
		return "-"
	case runningStatus:
		endTime = time.Now()
	}
	return max(endTime.Sub(startTime), 0).Round(time.Second).String()
}

func (run runEntry) formatStatus() string {
	if run.ExitCode != nil {
		return fmt.Sprint("exit ", *run.ExitCode)
	}
	return run.Status
}
