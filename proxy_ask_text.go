package main

import (
	"bytes"
	"io"
)

// This file extracts the text of the response to pks ask.

// readText passes the text blocks of a chat response to emitText as they arrive. It uses the same responseReader as
// API translation, so that all provider quirks are handled and all repairs apply.
func (prompt askRequest) readText(response io.Reader, emitText func(text []byte) error) (stopReason, error) {
	// If the prompt contains a think tag, a tag in the response may be a quotation.
	promptHasThinkTag := bytes.Contains(prompt.parts[0].content, []byte(thinkOpenTag))
	r := newChatReader(response, !promptHasThinkTag, writeTextDelta)
	if isStream := r.readFirstBatch(); !isStream && r.failure() != nil {
		return stopUnknown, r.failure()
	}
	for ; ; r.readNextBatch() {
		if r.failure() != nil {
			r.flushRepair()
		}
		if text := r.output.bytes; len(text) > 0 {
			r.output.bytes = text[:0]
			if err := emitText(text); err != nil {
				return stopUnknown, err
			}
		}
		switch {
		case r.failure() != nil:
			return stopUnknown, r.failure()
		case r.isDone:
			return r.response.stop, nil
		}
	}
}

// writeTextDelta is an eventWriter that writes only the unescaped content of text blocks.
func writeTextDelta(w *jsonWriter, r *modelResponse, event responseEvent) {
	if _, block := r.lastBlock(); event.kind == eventBlockDelta && block.kind == textBlock {
		w.raw(event.text.unescape())
	}
}
