package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"unicode/utf8"
)

// This file reads a provider's response incrementally, either as one JSON document or as a stream of events.

// A responseBuffer contains the bytes of a provider's response that have been read but not yet consumed.
type responseBuffer struct {
	reader            io.Reader
	buffer            []byte
	start             int   // start is the offset of the first unconsumed byte.
	scannedBytes      int   // scannedBytes counts the bytes after start that contain no newline.
	pendingEventBytes int   // pendingEventBytes counts consumed bytes retained for an incomplete event.
	readErr           error // readErr is io.EOF or the error that ended reading.
	document          jsonDocument
	textTemplate      textEventTemplate
}

// maxResponseBytes limits the size of one event, of a non-streaming response, and of the data buffered from a stream:
// tool calls, thinking, and text that the final event repeats.
const maxResponseBytes = 16 << 20

var errResponseTooLarge = errors.New("has a body or event larger than 16 MiB, which is the limit for API translation")

// fill calls b.reader.Read once, after compacting or growing the buffer if necessary.
func (b *responseBuffer) fill() {
	const minCapacity, preferredCapacity = 2 << 10, 32 << 10
	wasFull := len(b.buffer) == cap(b.buffer)
	if b.start > 0 {
		b.buffer, b.start = b.buffer[:copy(b.buffer, b.buffer[b.start:])], 0
	}
	switch capacity := cap(b.buffer); {
	case len(b.buffer)+b.pendingEventBytes > maxResponseBytes:
		b.readErr = errResponseTooLarge
		return
	case wasFull && (capacity < preferredCapacity || len(b.buffer) > capacity/2) && capacity <= maxResponseBytes:
		b.buffer = slices.Grow(b.buffer, min(max(minCapacity, 4*capacity), maxResponseBytes+1)-len(b.buffer))
	}
	bytesRead, err := b.reader.Read(b.buffer[len(b.buffer):cap(b.buffer)])
	b.buffer, b.readErr = b.buffer[:len(b.buffer)+bytesRead], err
}

// isJSONBody reports whether the response is JSON instead of SSE. It inspects the first bytes, because some servers
// send an incorrect Content-Type.
func (b *responseBuffer) isPlainJSON() bool {
	for ; ; b.fill() {
		rest := b.buffer[b.start:]
		if b.readErr == nil && bytes.HasPrefix([]byte(byteOrderMark), rest) {
			continue
		}
		rest = bytes.TrimLeft(trimBOM(rest), " \t\r\n")
		b.start = len(b.buffer) - len(rest)
		if b.readErr != nil || len(rest) > 0 {
			return hasJSONPrefix(rest)
		}
	}
}

func hasJSONPrefix(prefix []byte) bool {
	return len(prefix) > 0 && (prefix[0] == '{' || prefix[0] == '[')
}

func (b *responseBuffer) readJSON() (jsonValue, error) {
	for b.readErr == nil {
		b.fill()
	}
	if b.readErr != io.EOF {
		return jsonValue{}, b.describeReadError()
	}
	return b.parse(b.buffer[b.start:])
}

// describeReadError returns an error that explains why the response is incomplete.
func (b *responseBuffer) describeReadError() error {
	switch b.readErr {
	case errResponseTooLarge:
		return b.readErr
	case io.EOF, nil:
		return errors.New("ended before it was complete")
	}
	return errors.New("was interrupted: " + formatExcerpt(b.readErr.Error()))
}

func (b *responseBuffer) parse(data []byte) (jsonValue, error) {
	if !utf8.Valid(data) {
		data = bytes.ToValidUTF8(data, []byte("\ufffd"))
	}
	return b.document.parse(data)
}

// nextLine consumes and returns the next complete line in the buffer, without surrounding whitespace.
func (b *responseBuffer) nextLine() (line []byte, exists bool) {
	rest := b.buffer[b.start:]
	end := bytes.IndexByte(rest[b.scannedBytes:], '\n')
	switch {
	case end >= 0:
		line = rest[:b.scannedBytes+end+1]
	case b.readErr == io.EOF && len(rest) > 0:
		line = rest
	default:
		b.scannedBytes = len(rest)
		return nil, false
	}
	b.start, b.scannedBytes = b.start+len(line), 0
	return bytes.TrimSpace(line), true
}

// An eventReader splits a stream into events. An API's openEvents function returns its eventReader.
type eventReader interface {
	next() (upstreamEvent, error) // next uses only buffered data and never blocks.
}

// An upstreamEvent contains a JSON value or marks the end of the stream. The zero value means that more input is
// required.
type upstreamEvent struct {
	value           jsonValue
	isDone, isError bool
	isText          bool // The event matched the textEventTemplate, and value is only its text.
}

// An sseReader reads server-sent events.
type sseReader struct {
	source  *responseBuffer
	data    []byte // data accumulates the lines of a multi-line event.
	isError bool   // isError is set if the event name is "error".
}

func openSSE(source *responseBuffer) (events eventReader, isStream bool) {
	return &sseReader{source: source}, !source.isPlainJSON()
}

// next returns an event as soon as its JSON is complete, because some servers omit the terminating blank line.
func (s *sseReader) next() (upstreamEvent, error) {
	for {
		line, exists := s.source.nextLine()
		if !exists && (s.source.readErr != io.EOF || len(s.data) == 0) {
			return upstreamEvent{}, nil
		}
		data, isData := bytes.CutPrefix(line, []byte("data:"))
		if !isData {
			name, value, _ := bytes.Cut(line, []byte(":"))
			switch string(name) {
			case "event":
				s.isError = string(bytes.TrimSpace(value)) == "error"
				continue
			case "error":
				data, s.isError = value, true
			case "", "id", "retry":
				if len(line) > 0 || len(s.data) == 0 {
					continue
				}
				return s.endEvent()
			default: // Google ends a failed stream with JSON that has no "data:" prefix.
				if len(s.data) == 0 && line[0] != '{' && line[0] != '<' {
					continue
				}
			}
		}
		data = bytes.TrimSpace(data)
		if string(data) == "[DONE]" {
			return upstreamEvent{isDone: true}, nil
		}
		if len(s.data) == 0 {
			if len(data) == 0 {
				continue
			}
			if quotedText, found := s.source.textTemplate.cutText(data); found && !s.isError {
				if v, _ := s.source.parse(quotedText); v.isString() {
					return upstreamEvent{value: v, isText: true}, nil
				}
			}
			if v, _ := s.source.parse(data); v.exists() {
				return upstreamEvent{value: v, isError: s.isError}, nil
			}
		}
		s.data = append(append(s.data, data...), '\n')
		s.source.pendingEventBytes = len(s.data)
	}
}

func (s *sseReader) endEvent() (upstreamEvent, error) {
	data := s.data
	s.data, s.source.pendingEventBytes = nil, 0
	v, err := s.source.parse(data)
	if err != nil && s.source.readErr != nil && s.source.start == len(s.source.buffer) && len(data) > 0 &&
		data[0] == '{' {
		err = s.source.describeReadError()
	} else if err != nil {
		err = errors.New(err.Error() + ": " + formatPrefixExcerpt(data))
	}
	return upstreamEvent{value: v, isError: s.isError}, err
}

// detectInitialError returns the error that prefix contains as the response body or as the first stream event, in any
// API. isComplete indicates that prefix is the entire response. isKnown is false if more input is required.
func detectInitialError(prefix []byte, isComplete bool) (failure *apiError, isKnown bool) {
	source := responseBuffer{buffer: prefix, readErr: io.ErrUnexpectedEOF}
	if isComplete {
		source.readErr = io.EOF
	}
	events, isStream := openSSE(&source)
	if !isStream {
		return detectInitialJSONError(prefix[source.start:])
	}
	for {
		event, err := events.next()
		v := event.value
		switch {
		case v.get("type").equalsString("ping") || v.get("type").equalsString("keepalive"):
		case event.isError || isErrorValue(v) || v.get("type").equalsString("error"):
			return parseError(v), true
		case v.get("type").equalsString("response.failed"):
			return parseError(v.get("response")), true
		default:
			return nil, err != nil || event.isDone || v.exists()
		}
	}
}

// detectInitialJSONError implements detectInitialError for a JSON body. It treats an array as a stream in Google's
// JSON array format.
func detectInitialJSONError(prefix []byte) (failure *apiError, isKnown bool) {
	var firstValue json.RawMessage
	if json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(prefix, []byte("[")))).Decode(&firstValue) != nil {
		return nil, false
	}
	if v, _ := parseJSON(firstValue); isErrorValue(v) {
		return parseError(v), true
	}
	return nil, true
}
