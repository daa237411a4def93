package main

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// This file summarizes the ledger in fixed-size segments and caches each complete segment's summary in a file, so
// that a reader parses at most one segment's entries. Summaries are deterministic, so any process may write any
// summary.

const (
	// ledgerCacheName is a directory that can be deleted without data loss.
	ledgerCacheName    = "ledger.cache"
	segmentBytes       = 1 << 20
	quarterHourSeconds = 15 * 60
)

// A ledgerRowKey groups entries. Its time resolution is 15 minutes, because a day starts on a 15-minute boundary in
// every time zone.
type ledgerRowKey struct {
	quarterHour int64
	runID       string
	provider    string
	model       string
}

// A ledgerRow is the sum of the entries that have one key.
type ledgerRow struct {
	ledgerRowKey
	usage         usageRow
	isReservation bool
}

func (r *ledgerRow) getStartTime() time.Time { return time.Unix(r.quarterHour*quarterHourSeconds, 0) }

// A ledgerSummary summarizes a range of the ledger.
type ledgerSummary struct {
	rows         []ledgerRow
	reservations map[string]ledgerRow // reservations are still open at the range's end.
	settledIDs   []string             // settledIDs refer to earlier ranges' reservations.
}

// applySummary passes the rows of next to visitRow, and updates the open reservations of the preceding ranges.
func applySummary(next *ledgerSummary, reservations map[string]ledgerRow, visitRow func(*ledgerRow)) {
	for i := range next.rows {
		visitRow(&next.rows[i])
	}
	for _, id := range next.settledIDs {
		delete(reservations, id)
	}
	maps.Copy(reservations, next.reservations)
}

// summarizeRange summarizes the complete lines between the offsets start and end, and returns the timestamp of the
// latest entry.
func summarizeRange(file *os.File, start, end int64) (summary ledgerSummary, latestTime int64, err error) {
	summary.reservations = map[string]ledgerRow{}
	usageByKey := map[ledgerRowKey]*usageRow{}
	_, err = readLines(io.NewSectionReader(file, 0, end), start, make([]byte, 64<<10), func(line []byte) {
		e, ok := parseLedgerEntry(line, true)
		if !ok {
			return
		}
		latestTime = max(latestTime, e.startTime.Unix())
		key := ledgerRowKey{e.startTime.Unix() / quarterHourSeconds, e.runID, e.provider, e.model}
		if e.isReserved {
			var usage usageRow
			usage.add(&e.logLine)
			summary.reservations[e.id] = ledgerRow{key, usage, true}
			return
		}
		if _, isOpen := summary.reservations[e.id]; isOpen {
			delete(summary.reservations, e.id)
		} else if e.id != "" {
			summary.settledIDs = append(summary.settledIDs, e.id)
		}
		if e.isCancelled {
			return
		}
		usage := usageByKey[key]
		if usage == nil {
			usage = &usageRow{}
			usageByKey[key] = usage
		}
		usage.add(&e.logLine)
	})
	for key, usage := range usageByKey {
		summary.rows = append(summary.rows, ledgerRow{key, *usage, false})
	}
	return summary, latestTime, err
}

// A segmentBoundary is the start of the line that contains a multiple of segmentBytes.
type segmentBoundary struct {
	offset   int64
	checksum uint32 // checksum covers the preceding bytes, to detect a ledger that was replaced or edited.
}

func findSegmentBoundary(file *os.File, index int64) segmentBoundary {
	var precedingBytes [4 << 10]byte // precedingBytes is larger than any entry.
	start := index*segmentBytes - int64(len(precedingBytes))
	if start < 0 {
		return segmentBoundary{}
	}
	n, _ := file.ReadAt(precedingBytes[:], start)
	lineStart := start + int64(bytes.LastIndexByte(precedingBytes[:n], '\n')+1)
	return segmentBoundary{lineStart, crc32.ChecksumIEEE(precedingBytes[:n])}
}

func getSegmentPath(file *os.File, index int64) string {
	return filepath.Join(filepath.Dir(file.Name()), ledgerCacheName, strconv.FormatInt(index, 10))
}

// loadSegment returns the summary of the complete segment at index, and caches it unless isReadOnly is set.
// The summary may be empty if all entries of the segment precede since.
func loadSegment(file *os.File, index int64, since time.Time, isReadOnly bool) (summary ledgerSummary, err error) {
	path, end := getSegmentPath(file, index), findSegmentBoundary(file, index+1)
	// The first line of the cache file contains the format version, the checksum and the timestamp of the latest
	// entry.
	headerPrefix := fmt.Appendf(nil, "2 %d ", end.checksum)
	cached, _ := os.ReadFile(path)
	if rest, isCurrent := bytes.CutPrefix(cached, headerPrefix); isCurrent {
		latestText, encoded, _ := bytes.Cut(rest, []byte("\n"))
		latestTime, err := strconv.ParseInt(string(latestText), 10, 64)
		if err == nil && latestTime < since.Unix() {
			return summary, nil
		}
		if summary, isValid := decodeLedgerSummary(encoded); err == nil && isValid {
			return summary, nil
		}
	}
	summary, latestTime, err := summarizeRange(file, findSegmentBoundary(file, index).offset, end.offset)
	if err == nil && !isReadOnly {
		os.Mkdir(filepath.Dir(path), 0o700)
		replaceCacheFile(path, fmt.Appendf(headerPrefix, "%d\n%s", latestTime, summary.encode()))
	}
	return summary, err
}

// readSegments passes the rows of the complete segments to visitRow, and may omit rows before since. It returns the
// open reservations and the offset of the first line after those segments.
func readSegments(
	file *os.File, since time.Time, isReadOnly bool, visitRow func(*ledgerRow),
) (reservations map[string]ledgerRow, offset int64, err error) {
	info, err := file.Stat()
	if err != nil {
		return nil, 0, err
	}
	reservations = map[string]ledgerRow{}
	segmentCount := info.Size() / segmentBytes
	for index := range segmentCount {
		segment, err := loadSegment(file, index, since, isReadOnly)
		if err != nil {
			return nil, 0, err
		}
		applySummary(&segment, reservations, visitRow)
	}
	return reservations, findSegmentBoundary(file, segmentCount).offset, nil
}

// readLedgerRows passes the rows that start at or after since to visitRow, including a row for each unsettled
// reservation.
func readLedgerRows(since time.Time, visitRow func(*ledgerRow)) error {
	visitRecentRow := func(row *ledgerRow) {
		if !row.getStartTime().Before(since) {
			visitRow(row)
		}
	}
	return readVersionedFile(ledgerFileName, ledgerVersion, func(file *os.File) error {
		reservations, offset, err := readSegments(file, since, false, visitRecentRow)
		if err != nil {
			return err
		}
		tail, _, err := summarizeRange(file, offset, math.MaxInt64)
		applySummary(&tail, reservations, visitRecentRow)
		for _, row := range reservations {
			visitRecentRow(&row)
		}
		return err
	})
}

// updateCache caches the summaries of the most recent complete segments, unless they are already cached.
func (f *ledgerFile) updateCache() {
	const maxSegmentsPerUpdate = 4 // Readers summarize the remaining segments.
	f.cacheMutex.Lock()
	defer f.cacheMutex.Unlock()
	info, err := os.Stat(f.path())
	if err != nil || info.Size() < segmentBytes {
		return
	}
	segmentCount := info.Size() / segmentBytes
	readVersionedFile(ledgerFileName, ledgerVersion, func(file *os.File) error {
		for index := max(segmentCount-maxSegmentsPerUpdate, 0); index < segmentCount; index++ {
			if _, err := os.Stat(getSegmentPath(file, index)); err != nil {
				loadSegment(file, index, time.Time{}, false)
			}
		}
		return nil
	})
}
