package main

import (
	"bytes"
	"strings"
)

// This file extracts usage from the streamed bytes of a response that is relayed without translation.

// A usageScanner extracts the token counts and the model name from a relayed response, which is written to it in
// chunks of any size. It uses constant memory. It tracks the JSON structure, so a "usage" key inside a tool call is
// not counted.
type usageScanner struct {
	isModelKnown bool // If isModelKnown is true, the model name in the response is not read.

	partialReport             usageReport // partialReport excludes the values in accumulator.
	accumulator               usageAccumulator
	hasStarted, isEventStream bool

	// These fields support the output estimate. Stream events are sampled at a decreasing rate, and each sample is
	// extrapolated to the events that are skipped after it.
	// hasStringDeltas is true for the Responses API, whose other events repeat the text.
	hasStringDeltas             bool
	eventBytes, eventTextBytes  int
	textRatio                   float64
	sampleCount, skippableBytes int

	// The following fields contain the SSE parser state.
	column       int // column is the offset in the line, up to the end of "data:".
	skipsLine    bool
	isUnprefixed bool // isUnprefixed marks JSON without a "data:" prefix, as after a keep-alive comment.
	inEvent      bool // inEvent is true after the first line of the current event is read.

	// The following fields contain the JSON parser state. Only objects increment depth; arrays do not.
	depth             int
	key               usageFieldKind    // key is the most recent key.
	locations         [6]usageLocation  // locations contains the location of each open object, indexed by depth.
	keys              [6]usageFieldKind // keys contains the most recent key of each open object.
	inQueries         bool              // inQueries is true in an array of search queries, each of which is counted.
	inString, escaped bool
	isValue           bool // isValue is true if the current string or number follows a colon.
	text              [256]byte
	textLength        int // textLength may exceed len(text).
}

const (
	// countMarker is a substring of every token count key, and errorMarker is a substring of every error event.
	countMarker, errorMarker = "ken", "rror"

	maxSkipBytes  = 8 << 10
	maxUsageCount = 1 << 40
)

func (s *usageScanner) Write(chunk []byte) (int, error) {
	rest := chunk
	if !s.hasStarted { // The first byte determines the format, because Content-Type is unreliable.
		for len(rest) > 0 && (isJSONSpace(rest[0]) || strings.IndexByte(byteOrderMark, rest[0]) >= 0) {
			rest = rest[1:]
		}
		s.hasStarted, s.isEventStream = len(rest) > 0, !hasJSONPrefix(rest)
	}
	if s.isEventStream {
		s.scanEvents(rest)
	} else {
		s.scanJSON(rest)
	}
	return len(chunk), nil
}

func (s *usageScanner) buildReport() usageReport {
	report := s.partialReport
	// All the text of a non-streaming response may be in the string that is still unterminated.
	if s.inString && s.isValue && s.key == textField && !s.hasStringDeltas && s.textLength > 0 {
		report.textBytes += s.textLength
		report.hasUncountedText = true
	}
	return s.accumulator.completeReport(report)
}

func (s *usageScanner) scanEvents(chunk []byte) {
	// Clients disconnect after [DONE], and the chunk with the finish reason may have been skipped.
	isDone := bytes.HasSuffix(bytes.TrimSpace(chunk), []byte(" [DONE]"))
	s.partialReport.isFinished = s.partialReport.isFinished || isDone
	for rest := chunk; len(rest) > 0; {
		if !s.inEvent && s.column == 0 && (s.isModelKnown || s.partialReport.model != "") {
			skippedBytes := measureSkippableEvents(rest[:min(len(rest), s.skippableBytes)])
			s.skippableBytes -= skippedBytes
			s.partialReport.textBytes += int(float64(skippedBytes)*s.textRatio + 0.5)
			rest = rest[skippedBytes:]
			if len(rest) == 0 {
				break
			}
			s.inEvent = true
		}
		var line []byte
		var hasNewline bool
		line, rest, hasNewline = bytes.Cut(rest, []byte("\n"))
		s.eventBytes += len(line)
		s.scanLine(line)
		if hasNewline {
			s.endLine()
		}
	}
}

// measureSkippableEvents returns the length of the complete events that precede the first event that may contain counts
// or an error. The scanner uses this length to skip most of a stream without parsing it.
func measureSkippableEvents(events []byte) int {
	events, _, _ = bytes.Cut(events, []byte(countMarker))
	events, _, _ = bytes.Cut(events, []byte(errorMarker))
	for {
		end := bytes.LastIndexByte(events, '\n')
		if end < 0 {
			return 0
		}
		events = events[:end]
		if bytes.HasSuffix(events, []byte("\n")) || bytes.HasSuffix(events, []byte("\n\r")) {
			return end + 1
		}
	}
}

func (s *usageScanner) scanLine(fragment []byte) {
	const prefix = "data:"
	for ; len(fragment) > 0 && !s.skipsLine && s.column < len(prefix); fragment = fragment[1:] {
		if s.column == 0 && (fragment[0] == '{' || s.isUnprefixed && fragment[0] != '\r') {
			s.isUnprefixed, s.column = true, len(prefix)
			break
		}
		if fragment[0] != '\r' {
			s.skipsLine = fragment[0] != prefix[s.column]
			s.column++
		}
	}
	if !s.skipsLine {
		s.scanJSON(fragment)
	}
}

func (s *usageScanner) endLine() {
	s.eventBytes++
	s.inEvent = s.column > 0
	s.column, s.skipsLine = 0, false
	if s.inEvent {
		return
	}
	// A blank line ends the event, even if its JSON is malformed.
	s.depth, s.inString, s.escaped, s.isValue, s.isUnprefixed, s.inQueries = 0, false, false, false, false, false
	if s.eventTextBytes > 0 {
		s.textRatio = float64(s.eventTextBytes) / float64(s.eventBytes)
	}
	s.eventBytes, s.eventTextBytes = 0, 0
	s.skippableBytes = 32 * s.sampleCount * s.sampleCount
	if s.skippableBytes < maxSkipBytes {
		s.sampleCount++
	}
}

func (s *usageScanner) scanJSON(chunk []byte) {
	for i := 0; i < len(chunk); i++ {
		if s.inString {
			i += s.scanString(chunk[i:])
			continue
		}
		switch c := chunk[i]; c {
		case '"':
			s.inString, s.textLength = s.depth > 0, 0
		case ':':
			s.key = classifyUsageKey(s.bufferedText())
			if s.depth < len(s.keys) {
				s.keys[s.depth] = s.key
			}
			s.isValue, s.textLength = true, 0
		case '{':
			s.beginObject()
		case '[':
			if s.isValue {
				s.accumulator.beginArray(s.currentLocation(), s.key)
			}
			s.inQueries, s.isValue = s.isValue && s.key == queriesField, false
		case ']':
			s.inQueries = false
		case '}', ',':
			if s.isValue && s.key.isLiteral() {
				s.endLiteral()
			}
			s.isValue = false
			if c == '}' && s.depth > 0 {
				s.depth--
			}
		case ' ', '\t', '\r', '\n':
		default:
			if s.isValue {
				s.appendText(chunk[i : i+1])
			}
		}
	}
}

// scanString returns the index of the closing quote in chunk, or len(chunk) if there is none.
func (s *usageScanner) scanString(chunk []byte) int {
	for offset := 0; ; {
		quoteIndex := bytes.IndexByte(chunk[offset:], '"')
		end := offset + quoteIndex
		if quoteIndex < 0 {
			end = len(chunk)
		}
		backslashCount := 0
		for end-backslashCount > offset && chunk[end-backslashCount-1] == '\\' {
			backslashCount++
		}
		// A pending escape from the previous chunk applies if these backslashes directly follow it.
		s.escaped = (backslashCount%2 == 1) != (s.escaped && backslashCount == end-offset)
		if quoteIndex < 0 || !s.escaped {
			s.appendText(chunk[:end])
			if quoteIndex >= 0 {
				s.endString()
			}
			return end
		}
		offset, s.escaped = end+1, false
	}
}

func (s *usageScanner) appendText(text []byte) {
	copy(s.text[len(s.bufferedText()):], text)
	s.textLength += len(text)
}

func (s *usageScanner) bufferedText() []byte { return s.text[:min(s.textLength, len(s.text))] }

func (s *usageScanner) currentLocation() usageLocation {
	if s.depth >= len(s.locations) {
		return otherLocation
	}
	return s.locations[s.depth]
}

func (s *usageScanner) beginObject() {
	parentLocation := s.currentLocation()
	isError := s.isValue && s.key == errorField && parentLocation == atTopLevel
	s.partialReport.hasError = s.partialReport.hasError || isError
	s.depth++
	s.isValue = false
	if s.depth >= len(s.locations) {
		return
	}
	childLocation := parentLocation.getChildLocation(s.keys[s.depth-1])
	if s.depth == 1 || s.depth == 2 && s.keys[1].isEnvelope() {
		childLocation = atTopLevel
	}
	s.locations[s.depth], s.keys[s.depth] = childLocation, otherField
	s.accumulator.beginObject(childLocation)
}

func (s *usageScanner) endString() {
	isValue := s.isValue || s.inQueries
	s.inString, s.isValue = false, false
	if !isValue || s.textLength == 0 {
		return
	}
	switch s.key {
	case modelField:
		if s.textLength >= len(s.text) {
			return
		}
		s.accumulator.recordString(s.currentLocation(), s.key, s.bufferedText())
		if !s.isModelKnown && s.partialReport.model == "" && s.currentLocation() == atTopLevel {
			model, _ := parseJSON([]byte(`"` + string(s.bufferedText()) + `"`))
			s.partialReport.model = strings.ToValidUTF8(model.string(), "\ufffd")
		}
	case serviceTierField, speedField, regionField, modalityField, typeField, queriesField:
		s.accumulator.recordString(s.currentLocation(), s.key, s.bufferedText())
	case errorField:
		s.partialReport.hasError = s.partialReport.hasError || s.depth == 1
	case finishField:
		s.partialReport.isFinished = true
	case deltaField, textField:
		s.hasStringDeltas = s.hasStringDeltas || s.key == deltaField
		if s.key == deltaField || !s.hasStringDeltas {
			s.partialReport.textBytes += s.textLength
			s.eventTextBytes += s.textLength
			s.partialReport.hasUncountedText = true
		}
	}
}

func (s *usageScanner) endLiteral() {
	if s.accumulator.recordLiteral(s.currentLocation(), s.key, s.bufferedText(), s.keys[1] == messageStartField) {
		s.partialReport.hasUncountedText = s.eventTextBytes > 0
	}
}
