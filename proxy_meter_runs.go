package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// This file writes the records of a run: one line when it starts and one when it ends, in an append-only JSON Lines
// file that all runs with the same store share. The run's usage is in the ledger.

const (
	runsFileName = "runs.jsonl"
	runsVersion  = 1

	currentRunPath = "/pks/run"
)

// A runStart is the first record of a run. readRunIndex requires that ID and Started are the first members.
type runStart struct {
	ID        string `json:"id"`
	Started   string `json:"started"`
	Directory string `json:"directory"`
	Project   string `json:"project"`
	Command   string `json:"command"`
}

// A runEnd is the last record of a run. A killed run has no runEnd.
type runEnd struct {
	ID       string `json:"id"`
	Ended    string `json:"ended"`
	ExitCode int    `json:"exit_code"`
	runEvents
}

type runEvents struct {
	Failures         []string `json:"failures"`
	DeniedHosts      []string `json:"denied_hosts"`
	QuarantinedFiles []string `json:"quarantined_files"`
}

// A sandboxReporter lists the operations that the sandbox of a run has blocked.
type sandboxReporter interface {
	listDeniedHosts() []string
	listQuarantinedFiles() []string
}

// A runRecorder writes the records of one run.
type runRecorder struct {
	ledger    *ledgerFile // ledger is nil if the run is not recorded.
	id        string
	startTime time.Time
	// command and sandbox must be set before the first request is served.
	command string
	sandbox sandboxReporter // sandbox is nil without a sandbox.

	startOnce sync.Once
	writer    atomic.Pointer[lineWriter] // writer is nil until the start is recorded.

	mu       sync.Mutex
	failures map[string]string // failures maps each provider name to its last failure.
}

// processRun is the run of this process, or nil. The run's last record contains the exit code of the process.
var processRun atomic.Pointer[runRecorder]

func newRunRecorder(ledger *ledgerFile, command string) *runRecorder {
	r := &runRecorder{ledger: ledger, command: command, startTime: time.Now(), failures: map[string]string{}}
	if ledger != nil {
		r.id = ledger.runID
	} else {
		r.id = newRunID()
	}
	processRun.Store(r)
	return r
}

func formatRecordTime(timestamp time.Time) string { return string(appendLogTime(nil, timestamp)) }

func (r *runRecorder) describeStart() runStart {
	directory, _ := os.Getwd()
	if resolved, err := filepath.EvalSymlinks(directory); err == nil && directory != "" {
		directory = resolved
	}
	return runStart{r.id, formatRecordTime(r.startTime), directory, findProjectDirectory(directory), r.command}
}

// findProjectDirectory returns the root of the git work tree that contains directory, or directory itself.
func findProjectDirectory(directory string) string {
	for root := directory; ; root = filepath.Dir(root) {
		// In a linked work tree or a submodule, .git is a file.
		if info, err := os.Stat(filepath.Join(root, ".git")); err == nil && !info.IsDir() {
			return root
		}
		if _, err := os.Lstat(filepath.Join(root, ".git", "HEAD")); err == nil {
			return root
		}
		if root == filepath.Dir(root) {
			return directory
		}
	}
}

// recordStart appends the run's first record in the background. It is idempotent.
func (r *runRecorder) recordStart() {
	if r.ledger == nil {
		return
	}
	r.startOnce.Do(func() {
		writer := newLineWriter(filepath.Join(r.ledger.directory, runsFileName))
		writer.open = func() (*os.File, error) { return r.ledger.openVersionedFile(writer.path, runsVersion) }
		enqueueRunRecord(writer, r.describeStart())
		r.writer.Store(writer)
	})
}

// recordEnd appends the run's last record if its start was recorded, and flushes both records.
func (r *runRecorder) recordEnd(exitCode int) {
	if writer := r.writer.Load(); writer != nil {
		enqueueRunRecord(writer, runEnd{r.id, formatRecordTime(time.Now()), exitCode, r.listEvents(true)})
		writer.close()
	}
}

func enqueueRunRecord[T runStart | runEnd](writer *lineWriter, record T) {
	encoded := append(marshalRedacted(record), '\n')
	writer.enqueueLine(func(line []byte) []byte { return append(line, encoded...) }, false)
}

// recordFailure stores the last failure of the named provider. It omits message for a status with which providers
// reject a request's content, because such a message may quote the prompt.
func (r *runRecorder) recordFailure(providerName, subject string, status int, message string) {
	failure := fmt.Sprintf("%s with HTTP %d", subject, status)
	if status != http.StatusBadRequest && status != http.StatusUnprocessableEntity {
		failure += ": " + message
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures[providerName] = failure
}

// listEvents includes quarantined files only if hasEnded is true, because they are determined when the run ends.
func (r *runRecorder) listEvents(hasEnded bool) (events runEvents) {
	r.mu.Lock()
	defer r.mu.Unlock()
	events.Failures = slices.Sorted(maps.Values(r.failures))
	if r.sandbox != nil {
		events.DeniedHosts = r.sandbox.listDeniedHosts()
		if hasEnded {
			events.QuarantinedFiles = r.sandbox.listQuarantinedFiles()
		}
	}
	return events
}

// describeCurrentRun returns the details of the current run, including its accumulated usage.
func (m *meter) describeCurrentRun() runDetails {
	entry := runEntry{runStart: m.run.describeStart(), Status: runningStatus}
	m.mu.Lock()
	defer m.mu.Unlock()
	return newRunDetails(entry, m.billedTotals, m.run.listEvents(false))
}

// encodeCurrentRun returns the response to GET /pks/run. A nested run that uses only its parent's credentials is
// reported as the parent run.
func (m *meter) encodeCurrentRun(c *catalog) ([]byte, *apiError) {
	parent := c.providers.findParentRun().router
	if parent == nil || c.providers.findFirst(isRecordedInLedger) != nil {
		return marshalRedacted(m.describeCurrentRun()), nil
	}
	run, err := fetchCurrentRun(getenv("PKS_URL"), getenv("PKS_TOKEN"))
	if err != nil {
		return nil, newBadGatewayError(parent, err.Error())
	}
	return marshalRedacted(run), nil
}

// fetchCurrentRun returns the current run of the pks process that serves rootURL.
func fetchCurrentRun(rootURL, token string) (run runDetails, err error) {
	addSecret(token)
	baseURL, err := parseBaseURL(rootURL)
	if err != nil {
		return run, err
	}
	ctx, cancel := withTimeout(context.Background(), parentRequestTimeout)
	defer cancel()
	header := http.Header{"Authorization": {"Bearer " + token}}
	body, err := fetchURL(ctx, http.MethodGet, baseURL.JoinPath(currentRunPath), header, "")
	if err == nil && (json.Unmarshal(body, &run) != nil || run.ID == "") {
		err = errors.New("the response is not a valid run record")
	}
	return run, err
}
