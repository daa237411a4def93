package main

import (
	"errors"
	"fmt"
	"os"
	"time"
)

// This file implements the budget that runs share through the ledger.
//
// The append order is the only synchronization: a run appends its reservation, reads the ledger up to that entry, and
// cancels the reservation if the total then exceeds the budget. No run blocks on another run's lock. The open
// reservations of an active run are pending, and those of a killed run count as spent.

// A budgetLedger is the file-backed ledger of a run that has a budget. meter.mu guards it.
type budgetLedger struct {
	*ledgerFile
	budget        budget
	file          *os.File
	sums          *ledgerSums
	lastCheckTime time.Time       // lastCheckTime is when file was last verified to match the ledger path.
	endedRuns     map[string]bool // endedRuns contains the ids of the runs that have released their lock.
	lineBuffer    []byte
}

func openBudgetLedger(b budget) (*budgetLedger, error) {
	f, err := newLedgerFile()
	if err != nil {
		return nil, err
	}
	l := &budgetLedger{ledgerFile: f, budget: b, endedRuns: map[string]bool{}}
	if err := l.ensureOpen(); err != nil {
		return nil, err
	}
	_, err = l.file.WriteString("\n") // Only a write detects a full disk.
	return l, l.wrapError(err)
}

// checkLedgerIsWritable returns the error of openBudgetLedger for a read-only ledger. It does not create or modify a
// file.
func checkLedgerIsWritable() error {
	f, err := newLedgerFile()
	if err != nil {
		return err
	}
	file, err := os.OpenFile(f.path(), os.O_RDWR, 0)
	if err == nil {
		return file.Close()
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return f.wrapError(err)
}

func (f *ledgerFile) wrapError(err error) error {
	if err == nil {
		return nil
	}
	return newCommandError(
		fmt.Sprintf("a budget requires the ledger %s, which cannot be used: %v", f.path(), unwrapCause(err)),
		"check the directory's permissions and free space, or set PKS_HOME")
}

// ensureOpen reopens the ledger if it was moved, removed or truncated, so that all runs use the same file.
func (l *budgetLedger) ensureOpen() error {
	if time.Since(l.lastCheckTime) < time.Second {
		return nil
	}
	if l.file == nil || !isSameFile(l.file, l.path()) || l.isTruncated() {
		file, err := l.openFile()
		if err != nil {
			return l.wrapError(err)
		}
		l.file.Close()
		l.file, l.sums = file, &ledgerSums{buffer: make([]byte, 64<<10)}
		clear(l.endedRuns)
	}
	l.lastCheckTime = time.Now()
	return nil
}

func (l *budgetLedger) isTruncated() bool {
	info, err := l.file.Stat()
	return err == nil && info.Size() < l.sums.offset
}

// readNewEntries updates l.sums with the appended entries, for the period that contains now.
func (l *budgetLedger) readNewEntries(now time.Time, onReservation func(id string)) error {
	if !l.sums.period.contains(now) {
		if err := l.sums.loadPeriod(l.file, l.budget.getPeriod(now)); err != nil {
			return err
		}
	}
	return l.sums.readNewEntries(l.file, onReservation)
}

// detectEndedRuns adds the runs that have open reservations but no lock to l.endedRuns, and reports whether l.endedRuns
// changed.
func (l *budgetLedger) detectEndedRuns() (hasAdded bool) {
	activeRuns := map[string]bool{l.runID: true}
	for id := range l.sums.openReservations {
		switch runID := getRunID(id); {
		case activeRuns[runID] || l.endedRuns[runID]:
		case l.lock.isRunActive(runID):
			activeRuns[runID] = true
		default:
			l.endedRuns[runID], hasAdded = true, true
		}
	}
	return hasAdded
}

func (l *budgetLedger) getBalance() (spent, pending spend, err error) {
	if err := l.ensureOpen(); err != nil {
		return spent, pending, err
	}
	now := time.Now()
	err = l.readNewEntries(now, nil)
	if err == nil && l.detectEndedRuns() { // A run may have settled and exited between the read and the lock test.
		err = l.readNewEntries(now, nil)
	}
	if err != nil {
		return spent, pending, l.wrapError(err)
	}
	spent.cost = l.sums.total
	for id, r := range l.sums.openReservations {
		switch {
		case !l.sums.period.contains(r.time):
		case l.endedRuns[getRunID(id)]:
			spent.cost = spent.cost.add(r.cost)
		default:
			pending.cost = pending.cost.add(r.cost)
		}
	}
	return spent, pending, nil
}

func (l *budgetLedger) reserve(r *reservation, limit spend) (isReserved bool, err error) {
	err = l.append(l.newReservationEntry(r))
	wasFound := false
	if err == nil {
		err = l.readNewEntries(r.line.startTime, func(id string) {
			if id == r.id {
				wasFound, isReserved = true, r.amount.cost == 0 || l.sums.sumSpentAndReserved() <= limit.cost
			}
		})
	}
	if err == nil && !wasFound { // Another program has truncated the file.
		l.lastCheckTime = time.Time{}
	}
	if !isReserved || err != nil {
		l.settle(r, true)
	}
	return isReserved && err == nil, l.wrapError(err)
}

// settle appends the final entry for r. If the write fails, the entire reservation counts as spent instead of
// pending.
func (l *budgetLedger) settle(r *reservation, isCancelled bool) {
	err := l.append(l.newFinalEntry(r, isCancelled))
	if openEntry, isOpen := l.sums.openReservations[r.id]; isOpen && err != nil {
		delete(l.sums.openReservations, r.id)
		l.sums.addCost(openEntry.time, openEntry.cost)
	}
}

func (l *budgetLedger) append(e *ledgerEntry) error {
	l.lineBuffer = e.appendJSON(l.lineBuffer[:0])
	_, err := l.file.Write(l.lineBuffer)
	l.countEntry()
	return err
}
