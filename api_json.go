package main

import (
	"bytes"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"
)

// This file writes and edits JSON. Strings remain escaped when they are translated from one API to another.

// A jsonWriter appends JSON to a byte slice. Only item and key insert commas. The methods that append are marked
// noinline, because inlining them at hundreds of call sites would increase the binary size.
type jsonWriter struct{ bytes []byte }

//go:noinline
func (w *jsonWriter) write(syntax string) *jsonWriter {
	w.bytes = append(w.bytes, syntax...)
	return w
}

//go:noinline
func (w *jsonWriter) raw(encoded []byte) *jsonWriter {
	w.bytes = append(w.bytes, encoded...)
	return w
}

// item starts an array element or object member. It writes a comma if one is required, followed by syntax.
//
//go:noinline
func (w *jsonWriter) item(syntax string) *jsonWriter {
	if lastByte := w.bytes[len(w.bytes)-1]; lastByte != '[' && lastByte != '{' {
		w.bytes = append(w.bytes, ',')
	}
	return w.write(syntax)
}

//go:noinline
func (w *jsonWriter) key(name string) *jsonWriter { return w.item(`"`).write(name).write(`":`) }

//go:noinline
func (w *jsonWriter) text(t jsonText) *jsonWriter { return w.write(`"`).raw(t).write(`"`) }

//go:noinline
func (w *jsonWriter) string(unescaped string) *jsonWriter {
	w.bytes = appendJSONString(w.bytes, unescaped)
	return w
}

// writeQuoted writes encoded, which is usually a JSON document, as an escaped JSON string.
//
//go:noinline
func (w *jsonWriter) writeQuoted(encoded []byte) *jsonWriter {
	w.bytes = appendEscaped(append(w.bytes, '"'), encoded)
	return w.write(`"`)
}

//go:noinline
func (w *jsonWriter) int(number int64) *jsonWriter {
	w.bytes = strconv.AppendInt(w.bytes, number, 10)
	return w
}

func (w *jsonWriter) bool(value bool) *jsonWriter { return w.write(strconv.FormatBool(value)) }

func (w *jsonWriter) writeRedacted(unescaped string) *jsonWriter {
	return w.raw(marshalRedacted(unescaped))
}

func (w *jsonWriter) writeStrings(values []string) *jsonWriter {
	w.write("[")
	for _, unescaped := range values {
		w.item("").string(unescaped)
	}
	return w.write("]")
}

// writeOptionalText writes the member name with the value t, unless t is empty.
func (w *jsonWriter) writeOptionalText(name string, t jsonText) *jsonWriter {
	if len(t) > 0 {
		w.key(name).text(t)
	}
	return w
}

// reopen removes the last byte, a closing bracket or quote, so that the value can be extended.
func (w *jsonWriter) reopen() *jsonWriter {
	w.bytes = w.bytes[:len(w.bytes)-1]
	return w
}

const paragraphBreak = `\n\n`

func escapeText(unescaped []byte) jsonText {
	return appendEscaped(make([]byte, 0, estimateEscapedSize(unescaped)), unescaped)
}

// estimateEscapedSize returns the length of unescaped after JSON escaping. It ignores control characters other than
// newline.
func estimateEscapedSize(unescaped []byte) int {
	quoteCount, backslashCount := bytes.Count(unescaped, []byte(`"`)), bytes.Count(unescaped, []byte(`\`))
	return len(unescaped) + quoteCount + backslashCount + bytes.Count(unescaped, []byte("\n"))
}

func appendEscaped(dst, unescaped []byte) []byte {
	for {
		offset := findSpecialByte(unescaped, 0)
		dst = append(dst, unescaped[:offset]...)
		if offset == len(unescaped) {
			return dst
		}
		if escapeIndex := strings.IndexByte("\"\\\n\r\t", unescaped[offset]); escapeIndex >= 0 {
			dst = append(dst, '\\', `"\nrt`[escapeIndex])
		} else {
			dst = hex.AppendEncode(append(dst, `\u00`...), unescaped[offset:offset+1])
		}
		unescaped = unescaped[offset+1:]
	}
}

func (t jsonText) isBlank() bool {
	for {
		t = bytes.TrimSpace(t)
		if len(t) == 0 || t[0] != '\\' {
			return len(t) == 0
		}
		if strings.IndexByte("nrtf", t[1]) < 0 {
			r, length, _ := readUnicodeEscape(t)
			if length == 0 || strings.TrimSpace(string(r)) != "" {
				return false
			}
			t = t[length-2:]
		}
		t = t[2:]
	}
}

// repairSurrogates replaces lone surrogate escapes in encoded with U+FFFD, in place. Truncating a JavaScript string can
// produce a lone surrogate, which providers reject.
func repairSurrogates(encoded []byte) {
	for offset := bytes.IndexByte(encoded, '\\'); offset >= 0; offset = bytes.IndexByte(encoded, '\\') {
		_, length, isLone := readUnicodeEscape(encoded[offset:])
		if isLone {
			copy(encoded[offset:], `\ufffd`)
		}
		encoded = encoded[offset+max(length, 2):]
	}
}

// compactIfSmall returns v.compact(), or v.raw() if v is larger than 1 MiB, to avoid a large copy.
func (v jsonValue) compactIfSmall() []byte {
	if len(v.raw()) > 1<<20 {
		return v.raw()
	}
	return v.compact()
}

// A bodyEditor replaces byte ranges in a JSON body and preserves all other bytes.
type bodyEditor struct{ edits []bodyEdit }

type bodyEdit struct {
	start, end  int32
	replacement string
}

func (e *bodyEditor) replace(v jsonValue, replacement string) {
	node := v.document.nodes[v.nodeIndex]
	e.edits = append(e.edits, bodyEdit{node.start, node.end, replacement})
}

// removeChildren removes the elements or members of container for which shouldRemove returns true, including their
// commas.
func (e *bodyEditor) removeChildren(container jsonValue, shouldRemove func(jsonValue) bool) {
	previousEnd, hasRetainedChild := int32(0), false
	for child := range container.children() {
		node := child.document.nodes[child.nodeIndex]
		start := node.start
		if node.key > 0 {
			start = node.key - 1
		}
		isRemoved := shouldRemove(child)
		if previousEnd > 0 && (isRemoved || !hasRetainedChild) {
			e.edits = append(e.edits, bodyEdit{start: previousEnd, end: start})
		}
		if isRemoved {
			e.edits = append(e.edits, bodyEdit{start: start, end: node.end})
		}
		previousEnd, hasRetainedChild = node.end, hasRetainedChild || !isRemoved
	}
}

// addMember appends member to the end of object, because the last duplicate key takes precedence.
func (e *bodyEditor) addMember(object jsonValue, member string) {
	if object.isSet() {
		member = "," + member
	}
	end := object.document.nodes[object.nodeIndex].end - 1
	e.edits = append(e.edits, bodyEdit{end, end, member})
}

// apply returns a copy of source, the parsed document, with all edits applied.
func (e *bodyEditor) apply(source []byte) []byte {
	slices.SortFunc(e.edits, func(a, b bodyEdit) int { return int(a.start - b.start) })
	edited, copiedOffset := make([]byte, 0, len(source)), int32(0)
	for _, edit := range e.edits {
		if edit.start >= copiedOffset { // Otherwise the edit is inside a removed range.
			edited = append(append(edited, source[copiedOffset:edit.start]...), edit.replacement...)
			copiedOffset = edit.end
		}
	}
	return append(edited, source[copiedOffset:]...)
}
