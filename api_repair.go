package main

import (
	"bytes"
	"slices"
	"strings"
)

// This file repairs model text that contains thinking tags or tool calls that the server did not parse. This stage runs
// between a decoder and the response blocks, and is independent of the API.

// A textRepair buffers text only from the position where a tag may begin. Its zero value forwards all text unchanged.
type textRepair struct {
	phase            repairPhase
	detectsCalls     bool
	buffered         []byte // buffered contains unescaped text.
	whitespaceLength int    // whitespaceLength is the length of the known whitespace prefix of buffered.
	fences           fenceTracker
	scanner          callScanner  // scanner scans buffered in the phase inResponseText.
	translation      *translation // translation provides the schemas of the callable tools.
}

// A repairOutput receives the content that a textRepair has classified.
type repairOutput interface {
	emitText(jsonText)
	emitThinking(jsonText)
	emitCall(id, alias string, rawArguments []byte)
}

type repairPhase uint8

const (
	inResponseText repairPhase = iota
	beforeThink                // Only whitespace has been received so far.
	atThinkStart
	inThink
	afterThink
)

const (
	thinkOpenTag, thinkCloseTag = "<think>", "</think>"
	whitespaceChars             = " \t\r\n"

	// maxBufferedTextBytes is large enough for a tool call that writes a large file. If the buffer exceeds this
	// limit, the rest of the response is forwarded unchanged.
	maxBufferedTextBytes = 1 << 20
)

// newTextRepair returns a textRepair that ignores the tags that occur in the last user turn, because the response may
// quote them.
func newTextRepair(c *conversation, t *translation) textRepair {
	repair := textRepair{translation: t}
	if !c.lastTurnContainsTag(thinkOpenTag) {
		repair.phase = beforeThink
	}
	repair.detectsCalls = len(t.schemas) > 0 &&
		!c.lastTurnContainsTag(callOpenTag) && !c.lastTurnContainsTag(functionOpenTag)
	return repair
}

// findLastUserTurn returns the index of the last turn, or of the preceding turn if the last one is an assistant
// prefill.
func (c *conversation) findLastUserTurn() int {
	lastIndex := len(c.turns) - 1
	if lastIndex > 0 && c.turns[lastIndex].isAssistant {
		return lastIndex - 1
	}
	return lastIndex
}

func (c *conversation) lastTurnContainsTag(tag string) bool {
	name := []byte(strings.Trim(tag, "<=>")) // The punctuation may be JSON-escaped.
	partContainsTag := func(part turnPart) bool {
		return bytes.Contains(part.text, name) && bytes.Contains(part.text.unescape(), []byte(tag))
	}
	resultContainsTag := func(call *toolCall) bool { return slices.ContainsFunc(call.result, partContainsTag) }
	return slices.ContainsFunc(c.turns[c.findLastUserTurn():], func(t turn) bool {
		return slices.ContainsFunc(t.parts, partContainsTag) || slices.ContainsFunc(t.calls, resultContainsTag)
	})
}

// canSkipRepair reports whether text can be forwarded without decoding, as is the case for almost every chunk. A
// backslash requires decoding, because it may begin an escaped newline or \u003c.
func (r *textRepair) canSkipRepair(text jsonText) bool {
	if r.phase != inResponseText {
		return false
	}
	return !r.detectsCalls || len(r.buffered) == 0 && r.fences.isMidLine() &&
		bytes.IndexByte(text, '<') < 0 && bytes.IndexByte(text, '\\') < 0
}

// consumePlainText advances the state past decoded and returns true if no tag can begin in it, so that the caller can
// forward the original bytes without copying.
func (r *textRepair) consumePlainText(decoded []byte) bool {
	isResponseText := r.phase == inResponseText || r.phase == beforeThink && skipSpace(decoded, 0) < len(decoded)
	if !isResponseText || bytes.IndexByte(decoded, '<') >= 0 {
		return false
	}
	r.phase = inResponseText
	r.fences.consumeText(decoded)
	return true
}

// addText appends text to the buffer and forwards the part that can already be classified to output.
func (r *textRepair) addText(output repairOutput, text jsonText) {
	decoded := text.unescape()
	if len(r.buffered) == 0 && r.consumePlainText(decoded) {
		output.emitText(text)
		return
	}
	r.buffered = append(r.buffered, decoded...)
	for r.phase != inResponseText && r.repairThinking(output) {
	}
	if r.phase == inResponseText {
		r.flushTextBeforeCalls(output)
	}
}

// repairThinking processes the buffered text of a thinking phase, and reports whether the phase advanced.
func (r *textRepair) repairThinking(output repairOutput) bool {
	if r.phase == inThink {
		thinking, rest, isClosed := bytes.Cut(r.buffered, []byte(thinkCloseTag))
		if index := bytes.LastIndexByte(thinking, '<'); isClosed {
			r.phase = afterThink
		} else if index >= 0 && isPartialTag(thinking[index:], thinkCloseTag) {
			thinking, rest = thinking[:index], thinking[index:]
		}
		output.emitThinking(escapeText(thinking))
		r.buffered = append(r.buffered[:0], rest...)
		return isClosed
	}

	rest := bytes.TrimLeft(r.buffered[r.whitespaceLength:], whitespaceChars)
	r.whitespaceLength = len(r.buffered) - len(rest)
	switch {
	case r.whitespaceLength > maxBufferedTextBytes:
		*r = textRepair{buffered: r.buffered}
	case len(rest) == 0, r.phase == beforeThink && isPartialTag(rest, thinkOpenTag):
		return false
	case r.phase == atThinkStart:
		r.phase, r.buffered = inThink, rest
	case r.phase == afterThink:
		// The first line's indentation is preserved.
		if index := bytes.LastIndexByte(r.buffered[:r.whitespaceLength], '\n'); index >= 0 {
			rest = r.buffered[index+1:]
		}
		r.phase, r.buffered = inResponseText, rest
	case bytes.HasPrefix(rest, []byte(thinkOpenTag)):
		r.phase, r.buffered = atThinkStart, rest[len(thinkOpenTag):]
	default:
		r.phase = inResponseText
	}
	r.whitespaceLength = 0
	return true
}

// isPartialTag reports whether text is a proper prefix of tag.
func isPartialTag(text []byte, tag string) bool {
	return len(text) < len(tag) && string(text) == tag[:len(text)]
}

// flushTextBeforeCalls forwards the buffered text, except for a suffix that may still be tool calls at the end of the
// response.
func (r *textRepair) flushTextBeforeCalls(output repairOutput) {
	flushLength := 0
	for r.detectsCalls && flushLength < len(r.buffered) {
		rest := r.buffered[flushLength:]
		if r.scanner.offset == 0 {
			flushLength += r.fences.skipToTag(rest)
			rest = r.buffered[flushLength:]
		}
		if r.scanner.scan(rest[:min(len(rest), maxBufferedTextBytes)], r.translation) {
			r.detectsCalls = len(rest) <= maxBufferedTextBytes
			break
		}
		rejectedLength := max(r.scanner.offset, 1)
		r.fences.consumeText(rest[:rejectedLength])
		flushLength, r.scanner = flushLength+rejectedLength, callScanner{}
	}
	if !r.detectsCalls {
		flushLength = len(r.buffered)
	}
	if flushLength > 0 {
		output.emitText(escapeText(r.buffered[:flushLength]))
		r.buffered = append(r.buffered[:0], r.buffered[flushLength:]...)
	}
}

// disableThinkTagDetection stops scanning for a <think> tag. It is called if the response has native thinking
// content.
func (r *textRepair) disableThinkTagDetection(output repairOutput) {
	if r.phase == beforeThink {
		r.phase = inResponseText
		r.flushTextBeforeCalls(output)
	}
}

// flush forwards the buffer as text or thinking, according to the phase, and disables further repair.
func (r *textRepair) flush(output repairOutput) {
	phase, buffered := r.phase, r.buffered
	*r = textRepair{}
	switch phase {
	case inThink:
		output.emitThinking(escapeText(buffered))
	case inResponseText, beforeThink:
		output.emitText(escapeText(buffered))
	}
}

// end emits the buffered tool calls if they are complete, and flushes the buffer otherwise. It is called at the end of
// the response, when no text can follow the calls.
func (r *textRepair) end(output repairOutput) {
	if r.detectsCalls && r.scanner.isComplete(r.buffered) {
		for _, call := range r.scanner.calls {
			output.emitCall("", call.name, call.arguments)
		}
		r.buffered = nil
	}
	r.flush(output)
}

// A fenceTracker tracks Markdown code fences in a text, one byte at a time.
type fenceTracker struct {
	openFence, lineFence fence // lineFence contains the markers at the start of the current line.
	lineState            fenceLineState
}

type fence struct {
	marker byte
	length int
}

type fenceLineState uint8

const (
	inLinePrefix fenceLineState = iota // The prefix is indentation and list or blockquote markers.
	inFenceMarkers
	afterFenceMarkers // The line opens or closes a fence, unless a later byte invalidates it.
	midLine
)

func (f *fenceTracker) isMidLine() bool { return f.lineState == midLine }

// skipToTag returns the index of the first < in text that is outside a fence, or len(text) if there is none.
func (f *fenceTracker) skipToTag(text []byte) int {
	for index, c := range text {
		if c == '<' && f.openFence.length == 0 && !f.isFenceLine() {
			return index
		}
		f.consumeByte(c)
	}
	return len(text)
}

func (f *fenceTracker) consumeText(text []byte) {
	for ; len(text) > 0; text = text[1:] {
		if f.isMidLine() { // The state cannot change before the next newline.
			end := bytes.IndexByte(text, '\n')
			if end < 0 {
				return
			}
			text = text[end:]
		}
		f.consumeByte(text[0])
	}
}

func (f *fenceTracker) isFenceLine() bool {
	return f.lineState != midLine && f.lineFence.length >= max(3, f.openFence.length) &&
		(f.openFence.length == 0 || f.openFence.marker == f.lineFence.marker)
}

func (f *fenceTracker) consumeByte(c byte) {
	switch {
	case c == '\n':
		if f.isFenceLine() && f.openFence.length == 0 {
			f.openFence = f.lineFence
		} else if f.isFenceLine() {
			f.openFence = fence{}
		}
		f.lineFence, f.lineState = fence{}, inLinePrefix
	case f.lineState == midLine:
	case f.lineState == inLinePrefix && (c == '`' || c == '~'),
		f.lineState == inFenceMarkers && c == f.lineFence.marker:
		f.lineFence, f.lineState = fence{c, f.lineFence.length + 1}, inFenceMarkers
	case f.lineState == inLinePrefix && strings.IndexByte(" \t>-*+.)0123456789", c) >= 0:
	// Only an opening fence has an info string.
	case f.isFenceLine() && (isJSONSpace(c) || f.openFence.length == 0 && c != '`'):
		f.lineState = afterFenceMarkers
	default:
		f.lineState = midLine
	}
}
