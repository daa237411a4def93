package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// This file implements the ledger that all runs with the same store share: an append-only JSON Lines file.

const (
	ledgerFileName = "ledger.jsonl"
	ledgerVersion  = 1

	// observedBatchDelay is longer than lineBatchDelay, because an observed run writes no reservations.
	observedBatchDelay = 40 * time.Millisecond
)

// A ledgerFile appends one run's entries to the ledger.
type ledgerFile struct {
	directory        string
	runID            string // runID is also the prefix of this run's reservation ids.
	entryCount       atomic.Int64
	lastEntryNanos   atomic.Int64
	cacheMutex       sync.Mutex
	reservationCount atomic.Int64
	lock             runLock
	writer           *lineWriter // writer writes the entries that can be appended asynchronously.
}

func newLedgerFile() (*ledgerFile, error) {
	directory, err := findStoreDir()
	if err != nil {
		return nil, err
	}
	f := &ledgerFile{directory: directory, runID: newRunID()}
	f.writer = newLineWriter(f.path())
	f.writer.open = f.openFile
	return f, nil
}

func (f *ledgerFile) path() string { return filepath.Join(f.directory, ledgerFileName) }

func (f *ledgerFile) openFile() (*os.File, error) {
	return f.openVersionedFile(f.path(), ledgerVersion)
}

// openVersionedFile opens the ledger or the run records for appending. It also acquires the run lock, so that the lock
// precedes every reservation and the run's record.
func (f *ledgerFile) openVersionedFile(path string, version int) (*os.File, error) {
	if err := os.MkdirAll(f.directory, 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	isEmpty, err := checkFileVersion(file, version)
	if isEmpty {
		_, err = fmt.Fprintf(file, `{"version":%d}`+"\n", version)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	f.lock.acquire(filepath.Join(f.directory, ledgerLockFileName), f.runID)
	return file, nil
}

// readVersionedFile calls read with the named file of the store directory, unless that file does not exist.
func readVersionedFile(name string, version int, read func(file *os.File) error) error {
	directory, err := findStoreDir()
	if err != nil {
		return err
	}
	path := filepath.Join(directory, name)
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		defer file.Close()
		_, err = checkFileVersion(file, version)
	}
	if err == nil {
		err = read(file)
	}
	if err != nil {
		return newCommandError(fmt.Sprintf("cannot read %s: %v", path, unwrapCause(err)),
			"check its permissions, or upgrade pks")
	}
	return nil
}

func checkFileVersion(file *os.File, supportedVersion int) (isEmpty bool, err error) {
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return false, errors.New("not a regular file")
	}
	var header struct {
		Version int `json:"version"`
	}
	err = json.UnmarshalDecode(jsontext.NewDecoder(io.NewSectionReader(file, 0, 4<<10), lenientJSON), &header)
	if header.Version > supportedVersion {
		return false, fmt.Errorf("format version %d is newer than this pks supports (%d)",
			header.Version, supportedVersion)
	}
	return err == io.EOF, nil
}

// newReservationEntry assigns r.id and returns the entry that records the worst case of r.
func (f *ledgerFile) newReservationEntry(r *reservation) *ledgerEntry {
	r.id = f.runID + strconv.FormatInt(f.reservationCount.Add(1), 36)
	e := &ledgerEntry{logLine: *r.line, id: r.id, runID: f.runID, isReserved: true}
	e.setWorstCase(r)
	return e
}

func (f *ledgerFile) newFinalEntry(r *reservation, isCancelled bool) *ledgerEntry {
	return &ledgerEntry{logLine: *r.line, id: r.id, runID: f.runID, isCancelled: isCancelled}
}

// recordReservation appends r for a run without a budget, so that it counts as spent if the run is killed.
func (f *ledgerFile) recordReservation(r *reservation) { f.enqueueEntry(f.newReservationEntry(r)) }

func (f *ledgerFile) recordSettlement(r *reservation) { f.enqueueEntry(f.newFinalEntry(r, false)) }

// enqueueEntry writes e immediately, or batches the write if entries arrive at a high rate.
func (f *ledgerFile) enqueueEntry(e *ledgerEntry) {
	now := time.Now().UnixNano()
	f.writer.enqueueLine(e.appendJSON, time.Duration(now-f.lastEntryNanos.Swap(now)) < f.writer.batchDelay)
	f.countEntry()
}

// countEntry periodically updates the cache in the background, so that readers parse few uncached entries during a
// long run.
func (f *ledgerFile) countEntry() {
	const entriesPerCacheUpdate = 4096
	if f.entryCount.Add(1)%entriesPerCacheUpdate == 0 {
		go f.updateCache()
	}
}

// reportWriteErrors prints a warning when the first asynchronous write fails.
func (f *ledgerFile) reportWriteErrors() {
	var warnOnce sync.Once
	f.writer.onError = func(err error) {
		warnOnce.Do(func() {
			warnf("cannot write the ledger %s, so pks usage and budgets exclude this run's requests: %v",
				f.path(), unwrapCause(err))
		})
	}
}

// close flushes the writer and updates the cache.
func (f *ledgerFile) close() {
	if f != nil && f.entryCount.Load() > 0 {
		f.writer.close()
		runWithExitTimeout(f.updateCache)
	}
}
