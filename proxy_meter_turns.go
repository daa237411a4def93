package main

import (
	"cmp"
	"hash/maphash"
	"slices"
	"sync"
)

// This file finds the part of a request's input that the provider has already counted, as an earlier turn of the same
// conversation or as a stored response.

// A conversationTurn is the fingerprint of a request body. It contains no text of the prompt.
type conversationTurn struct {
	model          modelKey
	chunks         []bodyChunk // chunks are sorted by hash.
	chunkBytes     int64
	fileBytes      int64 // fileBytes is the total size of the inline files.
	bounds         requestBounds
	thinkingTokens int64

	storedID       string // storedID identifies the stored response or conversation to continue, or is "".
	conversationID string
	inputTokens    int64 // inputTokens is the provider's token count; addTurn sets it.
}

// A bodyChunk identifies up to maxChunkBytes of a top-level value, or of an element of a top-level array. Chunks are
// aligned to those values, so that an added message changes no other chunk.
type bodyChunk struct {
	hash      uint64
	byteCount int64
}

const (
	maxChunkBytes = 2 << 10
	maxTurnCount  = 32
)

func newConversationTurn(model modelKey, body []byte, bounds requestBounds) *conversationTurn {
	t := &conversationTurn{model: model, bounds: bounds}
	t.fileBytes = max(int64(len(body))-bounds.textTokens*minBytesPerToken, 0)
	for key, valueSpan := range iterateMembers(body) {
		value := valueSpan.slice(body)
		t.readMember(key, value)
		if value[0] != '[' {
			t.addChunks(value)
			continue
		}
		for start := skipSpace(value, 1); start < len(value)-1; {
			end := skipValue(value, start)
			if end <= start {
				break
			}
			t.addChunks(value[start:end])
			start = skipSpace(value, skipSpace(value, end)+1)
		}
	}
	slices.SortFunc(t.chunks, func(a, b bodyChunk) int { return cmp.Compare(a.hash, b.hash) })
	return t
}

// readMember reads the thinking budget and the references to stored input from a top-level member.
func (t *conversationTurn) readMember(key, value []byte) {
	readID := func(text []byte) string { return span{0, len(text)}.decodeString(text) }
	switch string(key) {
	case "thinking", "reasoning":
		t.thinkingTokens = parseClampedCount(maxUsageCount, findMemberValue(value, "budget_tokens", "max_tokens"))
	case "generationConfig", "generation_config":
		config := findMemberValue(value, "thinkingConfig", "thinking_config")
		t.thinkingTokens = parseClampedCount(maxUsageCount,
			findMemberValue(config, "thinkingBudget", "thinking_budget"))
	case "previous_response_id", "previous_interaction_id":
		t.storedID = cmp.Or(readID(value), t.storedID)
	case "conversation":
		if value[0] == '{' {
			value = findMemberValue(value, "id")
		}
		t.conversationID = readID(value)
		t.storedID = cmp.Or(t.storedID, t.conversationID)
	}
}

func (t *conversationTurn) addChunks(value []byte) {
	for chunk := range slices.Chunk(value, maxChunkBytes) {
		t.chunks = append(t.chunks, bodyChunk{maphash.Bytes(modelKeySeed, chunk), int64(len(chunk))})
	}
	t.chunkBytes += int64(len(value))
}

// measureSharedBytes returns the size of the chunks that t shares with previousTurn, or 0 unless t continues
// previousTurn.
func (t *conversationTurn) measureSharedBytes(previousTurn *conversationTurn) (sharedBytes int64) {
	if t.model != previousTurn.model {
		return 0
	}
	for a, b := t.chunks, previousTurn.chunks; len(a) > 0 && len(b) > 0; {
		switch {
		case a[0].hash < b[0].hash:
			a = a[1:]
		case a[0].hash > b[0].hash:
			b = b[1:]
		default:
			sharedBytes += a[0].byteCount
			a, b = a[1:], b[1:]
		}
	}
	// Agents make small edits to the conversation history, such as moving a cache marker.
	const minSharedPercent = 90
	if sharedBytes*100 < previousTurn.chunkBytes*minSharedPercent {
		return 0
	}
	return sharedBytes
}

// countedInputs contains the input counts that providers have reported in this run.
type countedInputs struct {
	mu           sync.Mutex
	turns        []*conversationTurn // The most recent turn is last.
	storedTokens boundedCache[modelKey, int64]
}

func (t *conversationTurn) buildStoredKey(id string) modelKey {
	return modelKey{t.model.provider, maphash.String(modelKeySeed, id)}
}

// splitInput returns the tokens of t that the provider has counted, and the bounds of the remaining input.
func (c *countedInputs) splitInput(t *conversationTurn) (countedTokens int64, uncounted requestBounds) {
	if t.storedID != "" {
		return c.storedTokens.get(t.buildStoredKey(t.storedID)), t.bounds
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	index, sharedBytes := c.findEarlierTurn(t)
	if sharedBytes == 0 {
		return 0, t.bounds
	}
	const framingTokens = 8 // The overhead of the prompt template depends on the request's parameters.
	earlier := c.turns[index]
	newTextBytes := max(t.chunkBytes-sharedBytes-max(t.fileBytes-earlier.fileBytes, 0), 0)
	return earlier.inputTokens, requestBounds{
		textTokens: (newTextBytes+minBytesPerToken-1)/minBytesPerToken + framingTokens,
		fileTokens: max(t.bounds.fileTokens-earlier.bounds.fileTokens, 0),
	}
}

func (c *countedInputs) findEarlierTurn(t *conversationTurn) (index int, maxSharedBytes int64) {
	for i, earlier := range c.turns {
		if sharedBytes := t.measureSharedBytes(earlier); sharedBytes >= maxSharedBytes {
			index, maxSharedBytes = i, sharedBytes
		}
	}
	return index, maxSharedBytes
}

// addTurn stores inputTokens as the provider's token count for t, and replaces the turn that t continues.
func (c *countedInputs) addTurn(t *conversationTurn, inputTokens int64) {
	if t.storedID != "" { // The count includes input that is not in the body.
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if index, sharedBytes := c.findEarlierTurn(t); sharedBytes > 0 {
		c.turns = slices.Delete(c.turns, index, index+1)
	} else if len(c.turns) == maxTurnCount {
		c.turns = slices.Delete(c.turns, 0, 1)
	}
	t.inputTokens = inputTokens
	c.turns = append(c.turns, t)
}

// addStoredResponse stores the total token count of t and its response, which is the input token count of a request
// that refers to responseID.
func (c *countedInputs) addStoredResponse(t *conversationTurn, responseID string, counts tokenCounts) {
	for _, id := range []string{responseID, t.conversationID} {
		if id != "" {
			c.storedTokens.put(t.buildStoredKey(id), counts.input.value+counts.output.value)
		}
	}
}
