package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file records the last failure of each provider, because agents do not display
// provider error messages.

// summarizeError returns text redacted, joined into one line and truncated to 300 runes.
func summarizeError(text string) string {
	const maxRunes = 300
	runes := []rune(strings.Join(strings.Fields(redactExternalText(text)), " "))
	return string(runes[:min(len(runes), maxRunes)])
}

// A failureLog stores the last failure of each provider, or prints failures as they occur if printsImmediately is
// set.
type failureLog struct {
	printsImmediately bool

	mu              sync.Mutex
	lastByProvider  map[string]string // The key "" is for requests that pks rejected.
	latestFailure   string            // latestFailure is "" if a later request ended without a recorded failure.
	lastPrintTime   time.Time
	suppressedCount int
}

func (f *failureLog) recordAttempt(p *provider, result *attemptResult) {
	message := result.formatFailure()
	if message == "" {
		f.clearLatestFailure()
		return
	}
	message = summarizeError(strings.TrimPrefix(message, p.name+": "))
	if hint := p.findStatusHint(&statusError{status: result.status, body: result.errorBody}); hint != "" {
		message += " (" + hint + ")"
	}
	switch {
	case result.lastByteTime.IsZero() && result.err.status != http.StatusBadGateway: // The request was never sent.
		f.recordRejection(result.err)
	case result.status == 0:
		f.recordFailure(p.name, fmt.Sprintf("%s: no response from %s: %s", p.name,
			cmp.Or(result.destination.formatURL(), "the provider"), message))
	default:
		f.recordFailure(p.name,
			fmt.Sprintf("%s: HTTP %d from %s: %s", p.name, result.status, result.destination.formatURL(), message))
	}
}

const localRejectionPrefix = "pks rejected a request with"

// recordRejection records a request that pks rejected. It skips cap rejections that the meter reports at exit.
func (f *failureLog) recordRejection(err *apiError) {
	if err == errClientDisconnected || err.status == http.StatusPaymentRequired && !f.printsImmediately {
		f.clearLatestFailure()
		return
	}
	f.recordFailure("", fmt.Sprintf("%s HTTP %d: %s", localRejectionPrefix, err.status, summarizeError(err.message)))
}

func (f *failureLog) clearLatestFailure() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.latestFailure = ""
}

func (f *failureLog) recordFailure(provider, line string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case !f.printsImmediately:
		if f.lastByProvider == nil {
			f.lastByProvider = map[string]string{}
		}
		f.lastByProvider[provider], f.latestFailure = line, line
	case time.Since(f.lastPrintTime) < time.Second:
		f.suppressedCount++
	default:
		if f.suppressedCount > 0 {
			line += fmt.Sprintf(" (%d earlier failures were suppressed)", f.suppressedCount)
		}
		// The maximum timestamp suppresses further lines while the write to stderr is blocked.
		f.lastPrintTime, f.suppressedCount = time.Now().Add(math.MaxInt64), 0
		go func() {
			printStderr("pks: " + line)
			f.mu.Lock()
			defer f.mu.Unlock()
			f.lastPrintTime = time.Now()
		}()
	}
}

// getLatestProviderFailure returns "" unless the run's last request failed at a provider.
func (f *failureLog) getLatestProviderFailure() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.latestFailure == f.lastByProvider[""] {
		return ""
	}
	return f.latestFailure
}

// isLikelyQuitReason reports whether the user may have quit because of a provider failure. An agent exits with code 0
// in that case.
func (f *failureLog) isLikelyQuitReason(wasInterrupted bool) bool {
	_, isTerminal := getTerminalWidth(os.Stderr)
	return f.getLatestProviderFailure() != "" && (wasInterrupted || isTerminal)
}

func (f *failureLog) listFailures() (lines []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, provider := range slices.Sorted(maps.Keys(f.lastByProvider)) {
		lines = append(lines, f.lastByProvider[provider])
	}
	return lines
}
