package main

import "bytes"

// This file avoids parsing the parts of a stream event that are identical to the previous event.

// A textEventTemplate contains the JSON before and after the text of the previous event. Many servers send consecutive
// text deltas that differ only in that string. The zero value matches no event.
type textEventTemplate struct{ prefix, suffix []byte }

// update copies the JSON that surrounds text in its document. If text is absent, it clears the template.
func (t *textEventTemplate) update(text jsonValue) {
	t.prefix, t.suffix = t.prefix[:0], t.suffix[:0]
	if text.exists() {
		source, node := text.document.source, text.document.nodes[text.nodeIndex]
		t.prefix, t.suffix = append(t.prefix, source[:node.start]...), append(t.suffix, source[node.end:]...)
	}
}

// cutText returns event without t.prefix and t.suffix. The caller must verify that the result is a JSON string.
func (t *textEventTemplate) cutText(event []byte) (quotedText []byte, found bool) {
	rest, hasSuffix := bytes.CutSuffix(event, t.suffix)
	if !hasSuffix || len(t.prefix) == 0 {
		return nil, false
	}
	return bytes.CutPrefix(rest, t.prefix)
}
