package main

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// This file collects warnings about rerouted or modified requests. The warnings are printed when the run ends,
// because printing earlier would corrupt an agent's terminal UI.

type runWarnings struct {
	fallbackCount atomic.Int64

	mu             sync.Mutex
	omittedTools   []string // omittedTools lists the hosted tools that a translation omitted.
	backendWarning string   // backendWarning is the latest warning from a requestAdapter.
}

func (w *runWarnings) addOmittedTools(tools []string) {
	const maxTools = 16 // The list is bounded because the client controls the names.
	if len(tools) == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, tool := range tools {
		tool = truncateText(formatExcerpt(tool), 64)
		if len(w.omittedTools) < maxTools && !slices.Contains(w.omittedTools, tool) {
			w.omittedTools = append(w.omittedTools, tool)
		}
	}
}

// setBackendWarning stores message as the backend warning, unless message is empty.
func (w *runWarnings) setBackendWarning(message string) {
	if message != "" {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.backendWarning = message
	}
}

func (w *runWarnings) listWarnings() (lines []string) {
	if count := w.fallbackCount.Load(); count > 0 {
		lines = append(lines, fmt.Sprint("requests that fell back to a later model: ", count))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.omittedTools) > 0 {
		lines = append(lines,
			"hosted tools that cannot be translated were omitted: "+strings.Join(w.omittedTools, ", "))
	}
	if w.backendWarning != "" {
		lines = append(lines, w.backendWarning)
	}
	return lines
}
