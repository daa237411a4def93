package main

import (
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// This file adds a launch to the run history: it writes the run's record, and sets the environment variables that pks
// runs reads to identify the current run.

const (
	// currentRunVariable describes a run that does not set PKS_URL. Its value is a currentRunReference as JSON.
	currentRunVariable = "PKS_RUN"
	// hiddenStoreVariable is the store directory that a sandbox hides.
	hiddenStoreVariable = "PKS_HIDDEN_STORE"
)

// A currentRunReference contains a proxy of the run, or the run's record if it has no proxy and thus no usage.
type currentRunReference struct {
	URL   string   `json:"url,omitzero"`
	Token string   `json:"token,omitzero"`
	Start runStart `json:"start,omitzero"`
}

// prepareRunRecord derives the run's name from its command, and sets the environment variables that pks runs reads.
func (spec childSpec) prepareRunRecord() {
	g := spec.gateway
	if g.meter == nil {
		return
	}
	g.meter.run.command = filepath.Base(spec.command[0])
	if spec.sandbox != nil {
		g.meter.run.sandbox = spec.sandbox
		if directory, err := findStoreDir(); err == nil {
			spec.env.set(hiddenStoreVariable, directory)
		}
	}
	switch {
	case spec.env.isSet("PKS_URL"):
		spec.env.remove(currentRunVariable)
	case g.hasProxies():
		reference := currentRunReference{URL: slices.Min(slices.Collect(maps.Values(g.endpoints))), Token: g.token}
		spec.env.setVariable(variable{currentRunVariable, string(marshalJSON(reference)), true})
	case spec.sandbox != nil:
		spec.env.set(currentRunVariable, string(marshalJSON(currentRunReference{Start: g.meter.run.describeStart()})))
	}
}

// recordSandboxedRun records a sandboxed run even if it forwards no request.
func (spec childSpec) recordSandboxedRun() {
	if m := spec.gateway.meter; m != nil && spec.sandbox != nil {
		m.run.recordStart()
	}
}

// recordRunEnd completes the record of this process's run, if a run has started. err is the command's error.
func recordRunEnd(err error) {
	if run := processRun.Load(); run != nil {
		run.recordEnd(getExitCode(err))
	}
}

func getExitCode(err error) int {
	if status, isExit := errors.AsType[exitStatus](err); isExit || err == nil {
		return status.code
	}
	if interrupt, isInterrupt := errors.AsType[interruption](err); isInterrupt {
		return 128 + int(interrupt.signal)
	}
	if failure, isFailure := errors.AsType[*commandError](err); isFailure {
		return failure.exitCode
	}
	return exitFailure
}

// findCurrentRun returns the run that this process belongs to.
func findCurrentRun() (runDetails, error) {
	reference := currentRunReference{URL: getenv("PKS_URL"), Token: getenv("PKS_TOKEN")}
	if text := os.Getenv(currentRunVariable); text != "" {
		reference = currentRunReference{}
		json.Unmarshal([]byte(text), &reference)
	}
	switch {
	case reference.Start.ID != "":
		return newRunDetails(runEntry{runStart: reference.Start, Status: runningStatus}, nil, runEvents{}), nil
	case reference.URL == "" || reference.Token == "":
		return runDetails{}, newCommandError("there is no current run, because this command was not started by pks",
			"pks runs show last")
	}
	run, err := fetchCurrentRun(reference.URL, reference.Token)
	if err != nil {
		return run, newCommandError("cannot query the current run: "+err.Error(),
			"if the run has ended: pks runs show last")
	}
	return run, nil
}

// checkHistoryIsVisible returns an error in a sandbox that hides the store.
func checkHistoryIsVisible() error {
	if directory, err := findStoreDir(); err != nil || directory != os.Getenv(hiddenStoreVariable) {
		return nil
	}
	return newCommandError("the run history and the stored budget are not accessible in a sandbox",
		"run this command outside the sandbox, or use pks runs show current")
}
