package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"slices"
)

// This file converts Amazon's binary event stream to server-sent events, so that translation, metering and fallback
// only need to parse SSE.

const (
	eventStreamMediaType = "application/vnd.amazon.eventstream"

	framePreludeBytes  = 12 // The prelude contains the total length, the header length and their checksum.
	frameChecksumBytes = 4
	maxFrameBytes      = maxResponseBytes
)

// An eventFrame is an event-stream frame whose checksums have been verified. Its slices reference the buffer from which
// it was parsed.
type eventFrame struct {
	messageType  []byte // messageType is "event", "exception" or "error".
	name         []byte // name is the event type, the exception type or the error code.
	errorMessage []byte
	payload      []byte
}

// A frameError describes a frame that cannot be decoded.
type frameError string

func (e frameError) Error() string { return string(e) }

// parseFrameLength verifies prelude and returns the total length of its frame.
func parseFrameLength(prelude []byte) (int, error) {
	length, headerLength := int64(binary.BigEndian.Uint32(prelude)), int64(binary.BigEndian.Uint32(prelude[4:]))
	switch {
	case !hasValidChecksum(prelude[:framePreludeBytes]):
		return 0, frameError("the checksum of a frame's prelude does not match")
	case length > maxFrameBytes:
		return 0, frameError(fmt.Sprintf("a frame of %d bytes exceeds the limit of %s", length,
			formatByteSize(maxFrameBytes)))
	case length < framePreludeBytes+headerLength+frameChecksumBytes:
		return 0, frameError("a frame is shorter than its headers")
	}
	return int(length), nil
}

// hasValidChecksum reports whether data ends with the CRC-32 of its other bytes.
func hasValidChecksum(data []byte) bool {
	end := len(data) - frameChecksumBytes
	return crc32.ChecksumIEEE(data[:end]) == binary.BigEndian.Uint32(data[end:])
}

// headerValueSizes maps each header type to the size of its value. -1 means that a two-byte length precedes the value.
var headerValueSizes = [...]int{0, 0, 1, 2, 4, 8, -1, -1, 8, 16}

// parseFrame parses data, a complete frame whose prelude parseFrameLength has accepted.
func parseFrame(data []byte) (frame eventFrame, err error) {
	const errInvalidHeader = frameError("a frame has an invalid header")
	if !hasValidChecksum(data) {
		return frame, frameError("the checksum of a frame does not match")
	}
	payloadOffset := framePreludeBytes + int(binary.BigEndian.Uint32(data[4:]))
	frame.payload = data[payloadOffset : len(data)-frameChecksumBytes]
	for headers := data[framePreludeBytes:payloadOffset]; len(headers) > 0; {
		typeOffset := 1 + int(headers[0])
		if typeOffset >= len(headers) || int(headers[typeOffset]) >= len(headerValueSizes) {
			return frame, errInvalidHeader
		}
		name, size, rest := headers[1:typeOffset], headerValueSizes[headers[typeOffset]], headers[typeOffset+1:]
		if size < 0 && len(rest) >= 2 {
			size, rest = int(binary.BigEndian.Uint16(rest)), rest[2:]
		}
		if size < 0 || size > len(rest) {
			return frame, errInvalidHeader
		}
		switch string(name) {
		case ":message-type":
			frame.messageType = rest[:size]
		case ":event-type", ":exception-type", ":error-code":
			frame.name = rest[:size]
		case ":error-message":
			frame.errorMessage = rest[:size]
		}
		headers = rest[size:]
	}
	return frame, nil
}

// An eventStreamReader reads frames and returns server-sent events, each with its name in the member "type". It ends
// with a Messages error event after an exception or a corrupt frame, or if the model's stop event is missing.
type eventStreamReader struct {
	source       *bufio.Reader
	frame, chunk []byte // frame and chunk are scratch buffers.
	output       bytes.Buffer
	hasStopped   bool  // hasStopped is set once the stop event is read.
	err          error // err is returned after output is drained.
}

func newEventStreamReader(source io.Reader) *eventStreamReader {
	const bufferBytes = 8 << 10
	r := &eventStreamReader{source: bufio.NewReaderSize(source, bufferBytes)}
	r.output.Grow(bufferBytes)
	return r
}

// Read returns as soon as at least one event is available.
func (r *eventStreamReader) Read(buffer []byte) (int, error) {
	for r.err == nil && (r.output.Len() == 0 || r.output.Len() < len(buffer) && r.hasBufferedFrame()) {
		r.err = r.convertFrame()
		if frameErr, isFrameError := errors.AsType[frameError](r.err); isFrameError {
			const hint = "; retry the request, and check any proxy between pks and the provider"
			r.err = r.writeError(newUpstreamResponseError("is corrupt: " + string(frameErr) + hint))
		}
	}
	if r.output.Len() == 0 {
		return 0, r.err
	}
	return r.output.Read(buffer)
}

func (r *eventStreamReader) hasBufferedFrame() bool {
	buffered, _ := r.source.Peek(r.source.Buffered())
	return len(buffered) >= framePreludeBytes && int64(binary.BigEndian.Uint32(buffered)) <= int64(len(buffered))
}

func (r *eventStreamReader) readFrame() (eventFrame, error) {
	const errTruncated = frameError("the stream ended before it was complete")
	prelude, err := r.source.Peek(framePreludeBytes)
	if err == io.EOF && (len(prelude) > 0 || !r.hasStopped) {
		err = errTruncated
	}
	if err != nil {
		return eventFrame{}, err
	}
	length, err := parseFrameLength(prelude)
	if err != nil {
		return eventFrame{}, err
	}
	if length <= r.source.Buffered() { // The buffered bytes remain valid until the next read.
		data, _ := r.source.Peek(length)
		r.source.Discard(length)
		return parseFrame(data)
	}
	r.frame = slices.Grow(r.frame[:0], length)[:length]
	if _, err := io.ReadFull(r.source, r.frame); err == io.ErrUnexpectedEOF {
		return eventFrame{}, errTruncated
	} else if err != nil {
		return eventFrame{}, err
	}
	return parseFrame(r.frame)
}

func (r *eventStreamReader) convertFrame() error {
	frame, err := r.readFrame()
	switch {
	case err != nil:
		return err
	case string(frame.messageType) != "event":
		return r.writeError(frame.parseException())
	case string(frame.name) == "chunk":
		return r.writeChunk(frame.payload)
	}
	// An event whose payload is not a JSON object is skipped.
	if members, isObject := bytes.CutPrefix(bytes.TrimSpace(frame.payload), []byte("{")); isObject {
		r.hasStopped = r.hasStopped || string(frame.name) == "messageStop"
		event := appendEscaped(append(r.output.AvailableBuffer(), `data: {"type":"`...), frame.name)
		event = append(event, '"')
		if peekByte(members, skipSpace(members, 0)) != '}' {
			event = append(event, ',')
		}
		r.output.Write(appendEventData(event, members))
	}
	return nil
}

// writeChunk writes the Messages event that payload contains in base64.
func (r *eventStreamReader) writeChunk(payload []byte) (err error) {
	encoded, _ := parseJSON(findMemberValue(payload, "bytes"))
	r.chunk, err = base64.StdEncoding.AppendDecode(r.chunk[:0], encoded.text().unescape())
	name := unquoteJSON(findMemberValue(r.chunk, "type"))
	if err != nil || len(name) == 0 || bytes.ContainsAny(name, "\r\n") {
		return frameError("a chunk contains no Messages event")
	}
	r.hasStopped = r.hasStopped || string(name) == "message_stop"
	event := append(append(r.output.AvailableBuffer(), "event: "...), name...)
	r.output.Write(appendEventData(append(event, "\ndata: "...), r.chunk))
	if string(name) == "error" {
		return io.EOF
	}
	return nil
}

// appendEventData appends data and ends the event. It replaces each line break with a space, which is equivalent in
// JSON.
func appendEventData(event, data []byte) []byte {
	if bytes.IndexByte(data, '\n') >= 0 || bytes.IndexByte(data, '\r') >= 0 {
		data = bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\n"), []byte(" ")), []byte("\r"), []byte(" "))
	}
	return append(append(event, data...), "\n\n"...)
}

// writeError writes the final event and returns io.EOF.
func (r *eventStreamReader) writeError(e *apiError) error {
	fmt.Fprintf(&r.output, "event: error\ndata: %s\n\n", apiMessages.encodeError(e))
	return io.EOF
}

var exceptionStatuses = map[string]int{
	"throttlingexception":         http.StatusTooManyRequests,
	"validationexception":         http.StatusBadRequest,
	"serviceunavailableexception": http.StatusServiceUnavailable,
}

func (f eventFrame) parseException() *apiError {
	payload, _ := parseJSON(f.payload)
	name := formatExcerpt(string(f.name))
	message := payload.getAnyCase("message").orElse(payload.get("originalMessage")).string()
	return &apiError{
		status: cmp.Or(exceptionStatuses[normalizeName(name)], http.StatusBadGateway), code: name,
		message: formatExcerpt(cmp.Or(message, string(f.errorMessage), "the stream ended with the error "+name)),
	}
}
