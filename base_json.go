package main

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"iter"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// This file implements zero-copy JSON parsing. A jsonDocument indexes an entire document, and scanObject visits only
// the top-level members of a body. Both use the same lexer and the same key semantics: keys are compared after
// unescaping, and the last duplicate applies.

// A jsonDocument is an index of validated JSON. Its values are offsets into source, so no data is copied.
type jsonDocument struct {
	source           []byte
	nodes            []jsonNode // nodes are in source order; nodes[0] represents an absent value.
	hasLoneSurrogate bool
	hasEscapedKey    bool
	escapeCount      int
	err              error
}

const (
	maxJSONDepth  = 512
	maxJSONValues = 1_000_000 // maxJSONValues is more values than fit in any model's context window.
)

type jsonNode struct {
	key, start, end int32 // These are offsets in source; key is the offset of the member name.
	next            int32 // next is the index of the first later node that is not a descendant.
}

// A jsonValue references a node of a jsonDocument, or is absent. An accessor returns the zero value if the JSON type
// does not match.
type jsonValue struct {
	document  *jsonDocument
	nodeIndex int32
}

func parseJSON(source []byte) (jsonValue, error) { return new(jsonDocument).parse(source) }

// parse indexes source and returns its root value. It invalidates all values that d returned earlier.
func (d *jsonDocument) parse(source []byte) (jsonValue, error) {
	if d.nodes == nil {
		d.nodes = make([]jsonNode, 0, min(8+len(source)/12, 2048))
	}
	*d = jsonDocument{source: source, nodes: append(d.nodes[:0], jsonNode{})}
	if end := skipSpace(d.source, d.scanValue(skipSpace(d.source, 0), 0, 0)); end < len(source) {
		d.recordSyntaxError(end)
	}
	if d.err != nil {
		return jsonValue{}, d.err
	}
	return jsonValue{d, 1}, nil
}

type jsonSyntaxError int

func (offset jsonSyntaxError) Error() string {
	return fmt.Sprintf("is not valid JSON (at byte %d)", int(offset))
}

// recordSyntaxError records a syntax error at offset and returns len(d.source), which terminates all scanning loops.
func (d *jsonDocument) recordSyntaxError(offset int) int {
	if d.err == nil {
		d.err = jsonSyntaxError(offset)
	}
	return len(d.source)
}

func (d *jsonDocument) scanValue(start, keyOffset, depth int) (end int) {
	index := len(d.nodes)
	if index > maxJSONValues {
		d.err = fmt.Errorf("contains more than %d JSON values", maxJSONValues)
		return len(d.source)
	}
	if index == cap(d.nodes) { // The capacity is extrapolated from the nodes per byte so far.
		estimatedNodes := int64(index) * int64(len(d.source)-start) / int64(start+1) * 9 / 8
		d.nodes = slices.Grow(d.nodes, int(min(estimatedNodes, int64(maxJSONValues-index)))+1)
	}
	d.nodes = append(d.nodes, jsonNode{key: int32(keyOffset), start: int32(start)})
	switch c := peekByte(d.source, start); c {
	case '"':
		end = d.scanString(start)
	case '{', '[':
		end = d.scanContainer(start, getClosingBracket(c), depth)
	default:
		end = skipLiteral(d.source, start)
		if end < 0 {
			return d.recordSyntaxError(start)
		}
	}
	d.nodes[index].end, d.nodes[index].next = int32(end), int32(len(d.nodes))
	return end
}

func (d *jsonDocument) scanContainer(offset int, closingBracket byte, depth int) int {
	if depth == maxJSONDepth {
		d.err = fmt.Errorf("is nested more than %d levels deep", maxJSONDepth)
		return len(d.source)
	}
	offset = skipSpace(d.source, offset+1)
	if peekByte(d.source, offset) == closingBracket {
		return offset + 1
	}
	for {
		keyOffset := 0
		if closingBracket == '}' {
			if peekByte(d.source, offset) != '"' {
				return d.recordSyntaxError(offset)
			}
			keyOffset = offset + 1
			previousEscapeCount := d.escapeCount
			offset = skipSpace(d.source, d.scanString(offset))
			if d.escapeCount != previousEscapeCount {
				d.hasEscapedKey = true
			}
			if peekByte(d.source, offset) != ':' {
				return d.recordSyntaxError(offset)
			}
			offset = skipSpace(d.source, offset+1)
		}
		offset = skipSpace(d.source, d.scanValue(offset, keyOffset, depth+1))
		switch peekByte(d.source, offset) {
		case ',':
			offset = skipSpace(d.source, offset+1)
		case closingBracket:
			return offset + 1
		default:
			return d.recordSyntaxError(offset)
		}
	}
}

func (d *jsonDocument) scanString(offset int) int {
	for offset++; ; {
		offset = findSpecialByte(d.source, offset)
		if c := peekByte(d.source, offset); c == '"' {
			return offset + 1
		} else if c != '\\' {
			return d.recordSyntaxError(offset)
		}
		d.escapeCount++
		switch peekByte(d.source, offset+1) {
		case 'n', '"', '\\', 't', 'r', '/', 'b', 'f':
			offset += 2
		default:
			_, length, isLoneSurrogate := readUnicodeEscape(d.source[offset:])
			if length == 0 {
				return d.recordSyntaxError(offset)
			}
			offset, d.hasLoneSurrogate = offset+length, d.hasLoneSurrogate || isLoneSurrogate
		}
	}
}

// firstByte returns the first byte of v, which identifies its type, or 0 if v is absent or null.
func (v jsonValue) firstByte() byte {
	if v.nodeIndex == 0 {
		return 0
	}
	if c := v.document.source[v.document.nodes[v.nodeIndex].start]; c != 'n' {
		return c
	}
	return 0
}

func (v jsonValue) exists() bool   { return v.firstByte() != 0 }
func (v jsonValue) isString() bool { return v.firstByte() == '"' }
func (v jsonValue) isObject() bool { return v.firstByte() == '{' }
func (v jsonValue) isArray() bool  { return v.firstByte() == '[' }
func (v jsonValue) isTrue() bool   { return v.firstByte() == 't' }
func (v jsonValue) isFalse() bool  { return v.firstByte() == 'f' }
func (v jsonValue) isNumber() bool { return v.firstByte() == '-' || isDigit(v.firstByte()) }

// isSet reports whether v is non-empty. It returns false for the values that clients send for an unset field: null,
// false, "", [] and {}.
func (v jsonValue) isSet() bool {
	return v.isTrue() || v.isNumber() || len(v.text()) > 0 || v.firstChild().nodeIndex != 0
}

func (v jsonValue) orElse(other jsonValue) jsonValue {
	if v.exists() {
		return v
	}
	return other
}

func (v jsonValue) raw() []byte {
	if v.nodeIndex == 0 {
		return nil
	}
	node := v.document.nodes[v.nodeIndex]
	return v.document.source[node.start:node.end:node.end]
}

// compact returns v.raw() without insignificant whitespace. It allocates only if there is whitespace to remove.
func (v jsonValue) compact() []byte {
	raw := v.raw()
	var compacted []byte
	copiedOffset := 0
	for offset := 0; offset < len(raw); offset++ {
		if raw[offset] == '"' {
			offset = skipString(raw, offset) - 1
		} else if isJSONSpace(raw[offset]) {
			compacted = append(slices.Grow(compacted, len(raw)-copiedOffset), raw[copiedOffset:offset]...)
			copiedOffset = offset + 1
		}
	}
	if copiedOffset == 0 {
		return raw
	}
	return append(compacted, raw[copiedOffset:]...)
}

func (v jsonValue) text() jsonText {
	if !v.isString() {
		return nil
	}
	raw := v.raw()
	return raw[1 : len(raw)-1 : len(raw)-1]
}

func (v jsonValue) string() string                    { return v.text().string() }
func (v jsonValue) equalsString(expected string) bool { return string(v.text()) == expected }

func (v jsonValue) float() float64 {
	if !v.isNumber() {
		return 0
	}
	number, _ := strconv.ParseFloat(string(v.raw()), 64)
	return number
}

// int returns v as an integer, clamped to ±2⁴⁰ so that sums of counts cannot overflow.
func (v jsonValue) int() int64 { return int64(max(-1<<40, min(v.float(), 1<<40))) }

// name returns the unescaped key of an object member.
func (v jsonValue) name() []byte {
	if v.document.hasEscapedKey {
		return v.rawKey().unescape()
	}
	return v.rawKey()
}

// rawKey returns the key of an object member without unescaping it.
func (v jsonValue) rawKey() jsonText {
	node := v.document.nodes[v.nodeIndex]
	keyBytes := v.document.source[node.key:node.start]
	return keyBytes[:bytes.LastIndexByte(keyBytes, '"')]
}

func (v jsonValue) get(name string) (found jsonValue) {
	if !v.isObject() {
		return found
	}
	if v.document.hasEscapedKey {
		return v.findMember(func(key []byte) bool { return string(key) == name })
	}
	nodes, source := v.document.nodes, v.document.source
	for index, endIndex := v.nodeIndex+1, nodes[v.nodeIndex].next; index < endIndex; index = nodes[index].next {
		key := source[nodes[index].key:nodes[index].start]
		if len(key) > len(name) && key[len(name)] == '"' && string(key[:len(name)]) == name {
			found = jsonValue{v.document, index}
		}
	}
	return found
}

// getAnyCase returns the member whose key is name in camelCase or in snake_case.
func (v jsonValue) getAnyCase(name string) jsonValue {
	return v.findMember(func(key []byte) bool { return matchesAnyCase(key, name) })
}

func (v jsonValue) findMember(matches func(key []byte) bool) (found jsonValue) {
	for member := range v.members() {
		if matches(member.name()) {
			found = member
		}
	}
	return found
}

func matchesAnyCase(key []byte, name string) bool {
	offset := 0
	for _, c := range key {
		if c == '_' {
			continue
		}
		if offset == len(name) || c|0x20 != name[offset]|0x20 {
			return false
		}
		offset++
	}
	return offset == len(name)
}

// firstChild returns the first element or member of v.
func (v jsonValue) firstChild() jsonValue {
	if v.nodeIndex == 0 || v.document.nodes[v.nodeIndex].next == v.nodeIndex+1 {
		return jsonValue{}
	}
	return jsonValue{v.document, v.nodeIndex + 1}
}

// singleMember returns the member of an object that has exactly one member, or else an absent value.
func (v jsonValue) singleMember() jsonValue {
	if child := v.firstChild(); child.nodeIndex != 0 && v.isObject() &&
		v.document.nodes[child.nodeIndex].next == v.document.nodes[v.nodeIndex].next {
		return child
	}
	return jsonValue{}
}

func (v jsonValue) members() iter.Seq[jsonValue] {
	return func(yield func(jsonValue) bool) {
		if v.isObject() {
			nodes := v.document.nodes
			for index := v.nodeIndex + 1; index < nodes[v.nodeIndex].next &&
				yield(jsonValue{v.document, index}); index = nodes[index].next {
			}
		}
	}
}

// elements yields the elements of an array. Any other non-null value is treated as a single-element array.
func (v jsonValue) elements() iter.Seq[jsonValue] {
	return func(yield func(jsonValue) bool) {
		if !v.exists() {
			return
		}
		nodes, index := v.document.nodes, v.nodeIndex
		if v.isArray() {
			index++
		}
		for ; index < nodes[v.nodeIndex].next && yield(jsonValue{v.document, index}); index = nodes[index].next {
		}
	}
}

// children yields the members of an object or the elements of an array, and nothing for any other value.
func (v jsonValue) children() iter.Seq[jsonValue] {
	if v.isArray() {
		return v.elements()
	}
	return v.members()
}

// A jsonText is the escaped content of a valid JSON string, without its quotes. Translation copies text between APIs
// in this form.
type jsonText []byte

func (t jsonText) string() string { return string(t.unescape()) }

// unescape returns the decoded bytes of t. It allocates a copy only if t contains escapes.
func (t jsonText) unescape() []byte {
	offset := bytes.IndexByte(t, '\\')
	if offset < 0 {
		return t
	}
	decoded := make([]byte, 0, len(t))
	for ; offset < len(t); offset = findSpecialByte(t, 0) {
		decoded = append(decoded, t[:offset]...)
		if t[offset+1] == 'u' {
			r, length, _ := readUnicodeEscape(t[offset:])
			decoded, t = utf8.AppendRune(decoded, r), t[offset+length:]
		} else {
			decoded, t = append(decoded, "\"\\/\n\r\t\b\f"[strings.IndexByte(`"\/nrtbf`, t[offset+1])]), t[offset+2:]
		}
	}
	return append(decoded, t...)
}

// readUnicodeEscape decodes a \uXXXX escape or a surrogate pair at the start of text. length is 0 if there is none.
func readUnicodeEscape(text []byte) (r rune, length int, isLoneSurrogate bool) {
	parseCodeUnit := func(text []byte) rune {
		var codeBytes [2]byte
		if len(text) < 6 || text[0] != '\\' || text[1] != 'u' {
			return -1
		}
		if _, err := hex.Decode(codeBytes[:], text[2:6]); err != nil {
			return -1
		}
		return rune(codeBytes[0])<<8 | rune(codeBytes[1])
	}
	r = parseCodeUnit(text)
	switch {
	case r < 0:
		return 0, 0, false
	case !utf16.IsSurrogate(r):
		return r, 6, false
	}
	r = utf16.DecodeRune(r, parseCodeUnit(text[6:]))
	if r == utf8.RuneError {
		return r, 6, true
	}
	return r, 12, false
}

// A span is the byte range of a JSON value in a body.
type span struct{ start, end int }

func (s span) slice(body []byte) []byte { return body[s.start:s.end] }

// decodeString decodes the JSON string at s in body. It returns "" if the value is not a string, has an invalid
// escape, or is longer than 4 KiB.
func (s span) decodeString(body []byte) string {
	text := unquoteJSON(s.slice(body))
	if !utf8.Valid(text) {
		return string(bytes.Runes(text))
	}
	return string(text)
}

func unquoteJSON(quoted []byte) []byte {
	const maxNameBytes = 4 << 10
	if len(quoted) < 2 || len(quoted) > maxNameBytes || quoted[0] != '"' {
		return nil
	}
	if bytes.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1]
	}
	v, _ := parseJSON(quoted)
	return v.text().unescape()
}

// scanObject calls visit for each member of body, and reports whether body is structurally a single JSON object.
// String contents, which are most of a large body, are not validated; the provider validates them.
func scanObject(body []byte, visit func(key []byte, value span) bool) (isObject bool) {
	offset := skipSpace(body, len(body)-len(trimBOM(body)))
	if peekByte(body, offset) != '{' {
		return false
	}
	if firstOffset := skipSpace(body, offset+1); peekByte(body, firstOffset) == '}' {
		offset = firstOffset
	}
	for peekByte(body, offset) != '}' {
		key, start := scanKey(body, offset+1)
		end := skipValue(body, start)
		if end < 0 || !visit(unquoteJSON(key.slice(body)), span{start, end}) {
			return false
		}
		offset = skipSpace(body, end)
		if c := peekByte(body, offset); c != ',' && c != '}' {
			return false
		}
	}
	return skipSpace(body, offset+1) == len(body)
}

// iterateMembers yields the key and the value span of each member of object, up to the first syntax error.
func iterateMembers(object []byte) iter.Seq2[[]byte, span] {
	return func(yield func([]byte, span) bool) { scanObject(object, yield) }
}

// The following functions are the lexer. Each skip function returns the end offset of its token, or -1 if the token
// is invalid. An offset of -1 is propagated.

// peekByte returns source[offset], or 0 if offset is out of range.
func peekByte(source []byte, offset int) byte {
	if uint(offset) < uint(len(source)) {
		return source[offset]
	}
	return 0
}

func isJSONSpace(c byte) bool { return c <= ' ' && (c == ' ' || c == '\n' || c == '\r' || c == '\t') }

// getClosingBracket returns the bracket that matches openingBracket. The ASCII code of a closing bracket is that of
// its opening bracket plus 2.
func getClosingBracket(openingBracket byte) byte { return openingBracket + 2 }

func skipSpace(source []byte, offset int) int {
	for uint(offset) < uint(len(source)) && isJSONSpace(source[offset]) {
		offset++
	}
	return offset
}

// scanKey scans an object member up to the start of its value. valueStart is -1 after a syntax error.
func scanKey(source []byte, offset int) (key span, valueStart int) {
	key.start = skipSpace(source, offset)
	if peekByte(source, key.start) != '"' {
		return span{}, -1
	}
	key.end = skipString(source, key.start)
	colonOffset := skipSpace(source, key.end)
	if peekByte(source, colonOffset) != ':' {
		return span{}, -1
	}
	return key, skipSpace(source, colonOffset+1)
}

// skipValue returns the end offset of the value at offset and validates its structure. It is iterative, so it has no
// depth limit.
func skipValue(source []byte, offset int) int {
	bracketStack := make([]byte, 0, 64)
	for offset >= 0 {
		hasOpened := false
		switch c := peekByte(source, offset); c {
		case '"':
			offset = skipString(source, offset)
		case '{', '[':
			bracketStack = append(bracketStack, getClosingBracket(c))
			offset, hasOpened = offset+1, true
		default:
			offset = skipLiteral(source, offset)
		}
		for len(bracketStack) > 0 {
			offset = skipSpace(source, offset)
			if peekByte(source, offset) != bracketStack[len(bracketStack)-1] {
				break
			}
			bracketStack = bracketStack[:len(bracketStack)-1]
			offset, hasOpened = offset+1, false
		}
		switch {
		case len(bracketStack) == 0:
			return offset
		case hasOpened:
		case peekByte(source, offset) == ',':
			offset = skipSpace(source, offset+1)
		default:
			return -1
		}
		if bracketStack[len(bracketStack)-1] == '}' {
			_, offset = scanKey(source, offset)
		}
	}
	return -1
}

// skipString returns the end offset of the string at offset. It uses a byte search and does not validate the content.
func skipString(source []byte, offset int) int {
	for offset++; ; offset++ {
		quoteIndex := bytes.IndexByte(source[offset:], '"')
		if quoteIndex < 0 {
			return -1
		}
		offset += quoteIndex
		backslashCount := 0
		for source[offset-1-backslashCount] == '\\' {
			backslashCount++
		}
		if backslashCount%2 == 0 {
			return offset + 1
		}
	}
}

// skipLiteral returns the end offset of the true, false, null or number at offset.
func skipLiteral(source []byte, offset int) int {
	var keyword string
	switch peekByte(source, offset) {
	case 't':
		keyword = "true"
	case 'f':
		keyword = "false"
	case 'n':
		keyword = "null"
	default:
		return skipNumber(source, offset)
	}
	if end := offset + len(keyword); end <= len(source) && string(source[offset:end]) == keyword {
		return end
	}
	return -1
}

func skipNumber(source []byte, offset int) int {
	if peekByte(source, offset) == '-' {
		offset++
	}
	if peekByte(source, offset) == '0' {
		offset++
	} else {
		offset = skipDigits(source, offset)
	}
	if peekByte(source, offset) == '.' {
		offset = skipDigits(source, offset+1)
	}
	if peekByte(source, offset)|0x20 == 'e' {
		if sign := peekByte(source, offset+1); sign == '+' || sign == '-' {
			offset++
		}
		offset = skipDigits(source, offset+1)
	}
	return offset
}

func skipDigits(source []byte, offset int) int {
	if !isDigit(peekByte(source, offset)) {
		return -1
	}
	for isDigit(peekByte(source, offset)) {
		offset++
	}
	return offset
}

// findSpecialByte returns the offset of the next quote, backslash or control character in text. It tests eight bytes
// at a time.
func findSpecialByte(text []byte, offset int) int {
	const lowBits, highBits = 0x0101010101010101, 0x8080808080808080
	for ; offset+8 <= len(text); offset += 8 {
		word := binary.LittleEndian.Uint64(text[offset:])
		found := ((word ^ lowBits*'"' - lowBits) | (word ^ lowBits*'\\' - lowBits) | (word - lowBits*' ')) &^ word &
			highBits
		if found != 0 {
			return offset + bits.TrailingZeros64(found)/8
		}
	}
	for offset < len(text) && text[offset] != '"' && text[offset] != '\\' && text[offset] >= ' ' {
		offset++
	}
	return offset
}
