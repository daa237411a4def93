package main

import "bytes"

// This file emulates stop sequences for a provider API that does not support them.

// A stopSequenceMatcher finds the first stop sequence in text that is received in unescaped chunks.
type stopSequenceMatcher struct {
	sequences       []string
	partialMatch    []byte // partialMatch is the buffered suffix of the text that may be the start of a sequence.
	hasMatched      bool
	matchedSequence string
}

// filterChunk returns the text before the first match. If there is no match, it buffers only a suffix that may be the
// prefix of a stop sequence.
func (m *stopSequenceMatcher) filterChunk(chunk []byte) []byte {
	text := append(m.drainPartialMatch(), chunk...)
	endOffset := len(text)
	for _, sequence := range m.sequences {
		if offset := bytes.Index(text, []byte(sequence)); offset >= 0 && offset < endOffset {
			endOffset, m.matchedSequence, m.hasMatched = offset, sequence, true
		}
	}
	if m.hasMatched {
		return text[:endOffset]
	}
	for _, sequence := range m.sequences {
		for offset := max(0, len(text)-len(sequence)+1); offset < endOffset; offset++ {
			if string(text[offset:]) == sequence[:len(text)-offset] {
				endOffset = offset
			}
		}
	}
	m.partialMatch = bytes.Clone(text[endOffset:])
	return text[:endOffset]
}

// drainPartialMatch returns and clears the buffered text.
func (m *stopSequenceMatcher) drainPartialMatch() []byte {
	text := m.partialMatch
	m.partialMatch = nil
	return text
}
