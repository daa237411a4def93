package main

import (
	"encoding/binary"
	"hash/crc32"
)

// This file encodes a ledgerSummary as varints and length-prefixed strings, followed by a checksum. JSON decoding
// would dominate the launch time of a run with a budget, because a summary has at least one row per run.

func (s *ledgerSummary) encode() (encoded []byte) {
	appendInt := func(value int64) { encoded = binary.AppendVarint(encoded, value) }
	appendStrings := func(values ...string) {
		for _, value := range values {
			appendInt(int64(len(value)))
			encoded = append(encoded, value...)
		}
	}
	appendRow := func(row ledgerRow) {
		appendInt(row.quarterHour)
		appendStrings(row.runID, row.provider, row.model)
		for _, counter := range row.usage.listCounters() {
			appendInt(*counter)
		}
	}
	appendInt(int64(len(s.rows)))
	for _, row := range s.rows {
		appendRow(row)
	}
	appendInt(int64(len(s.reservations)))
	for id, row := range s.reservations {
		appendStrings(id)
		appendRow(row)
	}
	appendInt(int64(len(s.settledIDs)))
	appendStrings(s.settledIDs...)
	return binary.BigEndian.AppendUint32(encoded, crc32.ChecksumIEEE(encoded))
}

// decodeLedgerSummary returns false if the checksum of encoded is invalid.
func decodeLedgerSummary(encoded []byte) (s ledgerSummary, isValid bool) {
	length := len(encoded) - crc32.Size
	if length <= 0 || crc32.ChecksumIEEE(encoded[:length]) != binary.BigEndian.Uint32(encoded[length:]) {
		return s, false
	}
	d := summaryDecoder{encoded[:length]}
	s.rows = make([]ledgerRow, d.readLength())
	for i := range s.rows {
		s.rows[i] = d.readRow(false)
	}
	s.reservations = map[string]ledgerRow{}
	for range d.readLength() {
		id := d.readString()
		s.reservations[id] = d.readRow(true)
	}
	for range d.readLength() {
		s.settledIDs = append(s.settledIDs, d.readString())
	}
	return s, true
}

type summaryDecoder struct{ unread []byte }

func (d *summaryDecoder) readInt() int64 {
	value, size := binary.Varint(d.unread)
	d.unread = d.unread[max(size, 0):]
	return value
}

// readLength reads a byte or element count, and limits it to the number of unread bytes.
func (d *summaryDecoder) readLength() int64 {
	length := d.readInt()
	return max(min(length, int64(len(d.unread))), 0)
}

func (d *summaryDecoder) readString() string {
	length := d.readLength()
	value := string(d.unread[:length])
	d.unread = d.unread[length:]
	return value
}

func (d *summaryDecoder) readRow(isReservation bool) (row ledgerRow) {
	row.ledgerRowKey = ledgerRowKey{d.readInt(), d.readString(), d.readString(), d.readString()}
	for _, counter := range row.usage.listCounters() {
		*counter = d.readInt()
	}
	row.isReservation = isReservation
	return row
}
