package main

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"slices"
	"unicode/utf8"
)

// This file writes parsed JSON in the canonical form of RFC 8785, except that integers are preserved, because a seed
// may exceed the precision of a float. jsontext scans each string twice and is slower than a copy, so it receives
// only the values that may change.

// A canonicalWriter appends canonical JSON to output.
type canonicalWriter struct {
	output         []byte
	omittedMembers map[jsonValue]bool
	err            error
}

func (w *canonicalWriter) writeValue(v jsonValue) {
	start := len(w.output)
	switch {
	case v.isObject():
		w.writeObject(v)
	case v.isArray():
		w.output = append(w.output, '[')
		for element := range v.elements() {
			w.writeSeparator(start)
			w.writeValue(element)
		}
		w.output = append(w.output, ']')
	default:
		text := v.raw()
		w.output = append(w.output, text...)
		if v.isNumber() || hasOptionalEscape(text) || !utf8.Valid(text) {
			w.canonicalizeSuffix(start)
		}
	}
}

func (w *canonicalWriter) writeObject(object jsonValue) {
	members := slices.Collect(object.members())
	members = slices.DeleteFunc(members, func(v jsonValue) bool { return w.omittedMembers[v] })
	slices.SortFunc(members, func(a, b jsonValue) int { return bytes.Compare(a.rawKey(), b.rawKey()) })
	start, isCanonical := len(w.output), true
	w.output = append(w.output, '{')
	for i, member := range members {
		// The byte order is canonical only for distinct, unescaped ASCII keys.
		key := member.rawKey()
		isDuplicate := i > 0 && bytes.Equal(key, members[i-1].rawKey())
		if isDuplicate || slices.ContainsFunc(key, func(c byte) bool { return c == '\\' || c >= utf8.RuneSelf }) {
			isCanonical = false
		}
		w.writeSeparator(start)
		w.output = append(append(append(w.output, '"'), key...), `":`...)
		w.writeValue(member)
	}
	if w.output = append(w.output, '}'); !isCanonical {
		w.canonicalizeSuffix(start)
	}
}

// writeSeparator writes a comma, unless the container at the offset start is still empty.
func (w *canonicalWriter) writeSeparator(start int) {
	if len(w.output) > start+1 {
		w.output = append(w.output, ',')
	}
}

// canonicalizeSuffix canonicalizes the value that occupies w.output from the offset start.
func (w *canonicalWriter) canonicalizeSuffix(start int) {
	value := jsontext.Value(w.output[start:])
	w.err = cmp.Or(w.err, value.Canonicalize(jsontext.CanonicalizeRawInts(false), lenientJSON))
	w.output = append(w.output[:start], value...)
}

// hasOptionalEscape reports whether the JSON string text contains an escape that may have a shorter equivalent.
func hasOptionalEscape(text []byte) bool {
	for {
		index := bytes.IndexByte(text, '\\')
		if index < 0 {
			return false
		}
		if text[index+1] == 'u' || text[index+1] == '/' {
			return true
		}
		text = text[index+2:]
	}
}
