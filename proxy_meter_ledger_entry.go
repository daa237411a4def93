package main

import (
	"bytes"
	"io"
	"strconv"
)

// This file encodes and parses the lines of the ledger.

// A ledgerEntry is one ledger line: a reservation, a completed request, or the cancellation of a reservation.
type ledgerEntry struct {
	logLine
	id                      string // id is "" for a request that had no reservation.
	runID                   string // runID is "" in the entries of releases that recorded no runs.
	isReserved, isCancelled bool
}

// ledgerEntryPrefix occurs only at the start of an entry, so a reader can find an entry that follows a torn write.
const ledgerEntryPrefix = `{"time":"`

// appendJSON appends e as one line.
func (e *ledgerEntry) appendJSON(line []byte) []byte {
	w := jsonLineBuilder(appendLogTime(append(line, ledgerEntryPrefix...), e.startTime))
	w = append(w, '"')
	if e.id != "" {
		w = append(append(append(w, `,"id":"`...), e.id...), '"')
	}
	w.appendFlag(`,"withdrawn":true`, e.isCancelled)
	if !e.isCancelled {
		if e.runID != "" {
			w = append(append(append(w, `,"run":"`...), e.runID...), '"')
		}
		w.appendString(`,"provider":`, e.provider)
		w.appendString(`,"model":`, truncateModelName(e.model))
		w.appendUsage(&e.logLine)
		w.appendString(`,"error":`, e.errorCode)
		w.appendFlag(`,"reserved":true`, e.isReserved)
		w.appendFlag(`,"uncounted":true`, e.kind == uncountableCall)
	}
	return append(w, "}\n"...)
}

// parseLedgerEntry returns false if line is a torn write or not an entry. It parses the run, provider, model, token
// counts and error only if includeDetails is true. Decoding into a struct would take more than twice as long.
func parseLedgerEntry(line []byte, includeDetails bool) (e ledgerEntry, ok bool) {
	e.kind = generatingCall
	ok = scanObject(line, func(key []byte, valueSpan span) bool {
		value := valueSpan.slice(line)
		switch string(key) {
		case "time":
			e.startTime.UnmarshalJSON(value)
		case "id":
			e.id = valueSpan.decodeString(line)
		case "cost":
			amount, _ := strconv.ParseFloat(string(value), 64)
			e.cost = optionalDollars{toDollars(max(amount, 0)), true}
		case "reserved":
			e.isReserved = true
		case "withdrawn":
			e.isCancelled = true
		default:
			if includeDetails {
				e.setField(key, line, valueSpan)
			}
		}
		return true
	})
	if ok {
		return e, !e.startTime.IsZero()
	}
	if start := bytes.LastIndex(line, []byte(ledgerEntryPrefix)); start > 0 {
		return parseLedgerEntry(line[start:], includeDetails)
	}
	return e, false
}

func (e *ledgerEntry) setField(key, line []byte, valueSpan span) {
	parseCount := func() tokenCount {
		value, err := strconv.ParseInt(string(valueSpan.slice(line)), 10, 64)
		return tokenCount{value, err == nil}
	}
	switch string(key) {
	case "run":
		e.runID = valueSpan.decodeString(line)
	case "provider":
		e.provider = valueSpan.decodeString(line)
	case "model":
		e.model = valueSpan.decodeString(line)
	case "input_tokens":
		e.counts.input = parseCount()
	case "output_tokens":
		e.counts.output = parseCount()
	case "cached_tokens":
		e.counts.cached = parseCount()
	case "estimated":
		e.counts.isEstimate = true
	case "error":
		e.errorCode = valueSpan.decodeString(line)
	case "uncounted":
		e.kind = uncountableCall
	}
}

// readLines calls handleLine for each complete line from offset, and returns the offset after the last one.
func readLines(file io.ReaderAt, offset int64, buffer []byte, handleLine func(line []byte)) (int64, error) {
	for {
		n, err := file.ReadAt(buffer, offset)
		completeLines := buffer[:bytes.LastIndexByte(buffer[:n], '\n')+1]
		for line := range bytes.Lines(completeLines) {
			handleLine(line)
		}
		offset += int64(len(completeLines))
		switch {
		case err == io.EOF:
			return offset, nil
		case err != nil:
			return offset, err
		case len(completeLines) == 0: // No entry fills the buffer, but one may start near its end.
			offset += int64(n / 2)
		}
	}
}
