package main

import (
	"os"
	"time"
)

// This file sums the costs of one budget period as the ledger grows.

// ledgerSums contains the cost totals of the ledger up to offset.
type ledgerSums struct {
	offset           int64
	period           period
	total            dollars                    // total is the settled cost in period.
	openReservations map[string]openReservation // The key is the reservation id.
	buffer           []byte
	isReadOnly       bool // If isReadOnly is set, segment summaries are not cached.
}

type openReservation struct {
	time time.Time
	cost dollars
}

// loadPeriod resets s to the sums for p of the ledger's complete segments.
func (s *ledgerSums) loadPeriod(file *os.File, p period) error {
	sums := ledgerSums{period: p}
	reservations, offset, err := readSegments(file, p.start, s.isReadOnly, func(row *ledgerRow) {
		sums.addCost(row.getStartTime(), dollars(row.usage.cost.sum))
	})
	if err != nil {
		return err
	}
	s.offset, s.period, s.total, s.openReservations = offset, p, sums.total, map[string]openReservation{}
	for id, row := range reservations {
		s.openReservations[id] = openReservation{row.getStartTime(), dollars(row.usage.cost.sum)}
	}
	return nil
}

// readNewEntries adds the entries appended since s.offset. It calls onReservation, if not nil, after each
// reservation.
func (s *ledgerSums) readNewEntries(file *os.File, onReservation func(id string)) (err error) {
	s.offset, err = readLines(file, s.offset, s.buffer, func(line []byte) {
		e, ok := parseLedgerEntry(line, false)
		switch {
		case !ok:
		case e.isReserved:
			s.openReservations[e.id] = openReservation{e.startTime, e.cost.value}
			if onReservation != nil {
				onReservation(e.id)
			}
		default:
			delete(s.openReservations, e.id)
			s.addCost(e.startTime, e.cost.value)
		}
	})
	return err
}

func (s *ledgerSums) addCost(timestamp time.Time, cost dollars) {
	if s.period.contains(timestamp) {
		s.total = s.total.add(cost)
	}
}

// sumSpentAndReserved returns the total cost that is spent or reserved in s.period.
func (s *ledgerSums) sumSpentAndReserved() dollars {
	total := s.total
	for _, r := range s.openReservations {
		if s.period.contains(r.time) {
			total = total.add(r.cost)
		}
	}
	return total
}
