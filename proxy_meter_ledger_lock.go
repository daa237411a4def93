package main

import (
	"crypto/rand"
	"os"
	"strconv"
	"strings"
	"sync"
)

// This file detects which runs that share the ledger are still active, with one byte-range lock for each run.

const (
	// ledgerLockFileName is an empty file. Each run locks the byte at the offset that its id encodes, and the
	// operating system releases that lock when the process exits, so no cleanup is required.
	ledgerLockFileName = "ledger.lock"
	runIDLength        = 8
)

// A runLock marks a run as active, even while it is suspended, and tests the locks of other runs.
type runLock struct {
	mu   sync.Mutex
	file *os.File // file must be this process's only descriptor for the lock file; see lockFileByte.
}

// acquire locks the byte for runID in the file at path, unless it is already locked. It ignores errors: without the
// lock, other runs count this run's reservations as spent, so the budget is still enforced.
func (l *runLock) acquire(path, runID string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file != nil && isSameFile(l.file, path) {
		return
	}
	if file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600); err == nil {
		l.file.Close()
		l.file = file
		lockFileByte(file, getLockOffset(runID))
	}
}

// isRunActive reports whether another process holds the lock for runID.
func (l *runLock) isRunActive(runID string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file != nil && isFileByteLocked(l.file, getLockOffset(runID))
}

func newRunID() string { return strings.ToLower(rand.Text()[:runIDLength]) }

func getRunID(reservationID string) string {
	return reservationID[:min(len(reservationID), runIDLength)]
}

// getLockOffset parses runID as a base-36 number, so that different ids have different offsets.
func getLockOffset(runID string) int64 {
	offset, _ := strconv.ParseInt(runID, 36, 64)
	return offset
}
