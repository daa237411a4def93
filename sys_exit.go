package main

import "time"

// This file limits how long output at the end of a run can delay the exit of pks.

// exitTimeout is the maximum time by which a blocked reader of the log or of stderr may delay the exit of pks.
const exitTimeout = 500 * time.Millisecond

// runWithExitTimeout calls write and waits at most exitTimeout. Callers use it for output at the end of a run, when
// signals no longer terminate pks.
func runWithExitTimeout(write func()) {
	done := make(chan struct{})
	go func() {
		write()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(exitTimeout):
	}
}
