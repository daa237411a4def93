package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"slices"
	"strings"
	"time"
)

// This file converts decoded content to the blocks and events of a response. Text passes through textRepair and then
// through stopSequenceMatcher before it is appended to a block.

// A responseBuilder assembles one response from the content that a responseDecoder passes to it.
type responseBuilder struct {
	translation *translation
	client      *clientAdapter
	writeEvent  eventWriter
	response    modelResponse
	output      jsonWriter // output receives the encoded events of a stream.

	repair textRepair
	stops  stopSequenceMatcher // After stops matches a sequence, the remaining input is read only for usage.
	usage  observedUsage

	textDelta jsonValue // textDelta is the argument of addTextDelta in the current event, if any.

	hasStarted, hasEmittedText, isDone bool
	hasLoneSurrogate                   bool // hasLoneSurrogate is true if the current event has an unpaired surrogate.
	pendingSurrogate                   jsonText
	openBlockKind                      blockKind
	pendingStates                      []reasoningState // pendingStates are not yet encoded in an envelope.
	invalidCallMessage                 string
	textBlockCount, bufferedBytes      int
}

// An eventWriter encodes one event of a streaming response.
type eventWriter func(*jsonWriter, *modelResponse, responseEvent)

// An observedUsage contains the provider's token counts, and the sizes from which missing counts are estimated.
type observedUsage struct {
	report                        usageReport // report excludes values and the tool call sizes.
	values                        usageAccumulator
	argumentChunkBytes, callBytes int // These are the sizes of the argument chunks and of the complete calls.
}

func (b *responseBuilder) init(t *translation, writeEvent eventWriter) {
	b.translation, b.client, b.writeEvent = t, t.request.api.client, writeEvent
	b.repair, b.stops.sequences = t.initialRepair, t.localStops
	b.response = modelResponse{
		id: rand.Text(), quotedModel: appendJSONString(nil, t.request.model), created: time.Now().Unix(),
		streamsUsage: t.streamsUsage, isJSONArray: b.client.streamsJSONArray && !t.request.usesSSE,
		isStored: t.input != nil, isLenient: t.request.isLenient,
	}
}

func (b *responseBuilder) failure() *apiError { return b.response.failure }

// buildUsageReport returns the provider's token counts, never the estimate that the client may receive instead.
func (b *responseBuilder) buildUsageReport() usageReport {
	report := b.usage.report
	report.textBytes += max(b.usage.argumentChunkBytes, b.usage.callBytes)
	report.isFinished = report.isFinished || b.response.stop != stopUnknown
	return b.usage.values.completeReport(report)
}

func (b *responseBuilder) emitEvent(kind responseEventKind, text jsonText) {
	if b.translation.stream {
		b.writeEvent(&b.output, &b.response, responseEvent{kind, text})
	}
}

// start records the first content event. Later failures are reported as stream events instead of HTTP errors.
func (b *responseBuilder) start() {
	if !b.hasStarted && b.response.failure == nil {
		b.hasStarted = true
		b.response.usage = b.usage.values.getClientCounts(b.buildUsageReport())
		b.emitEvent(eventResponseStart, nil)
	}
}

func (b *responseBuilder) fail(e *apiError) {
	if !b.isDone {
		b.isDone, b.response.failure = true, b.translation.request.api.normalizeOverflowError(e)
	}
}

// handleProviderError fails the response with the provider's error v.
func (b *responseBuilder) handleProviderError(v jsonValue) {
	b.usage.report.hasError = true
	b.fail(parseError(v))
}

// setStopReason records the provider's stop reason. The response fails if reason is unknown or indicates an error,
// because neither case confirms that the response is complete.
func (b *responseBuilder) setStopReason(reason, detail string) {
	stop, _ := parseStopReason(reason)
	if stop == stopUnknown {
		problem := strings.TrimSpace("ended with stop reason " + reason + " " + detail)
		b.fail(newUpstreamResponseError(formatExcerpt(problem)))
	}
	b.response.stop = max(b.response.stop, stop)
}

// reserveBytes adds size to bufferedBytes and fails the response if the total exceeds maxResponseBytes. It reports
// whether translation can continue.
func (b *responseBuilder) reserveBytes(size int) bool {
	b.bufferedBytes += size
	if b.bufferedBytes > maxResponseBytes {
		b.fail(newUpstreamResponseError("requires buffering more than 16 MiB of tool calls, thinking or text, " +
			"which is the limit for API translation"))
	}
	return !b.isDone
}

// appendChunk appends chunk to buffered, a value that is emitted only when it is complete.
func (b *responseBuilder) appendChunk(buffered, chunk []byte) []byte {
	b.start()
	if !b.reserveBytes(len(chunk)) {
		return buffered
	}
	if len(buffered)+len(chunk) > cap(buffered) {
		buffered = slices.Grow(buffered, len(buffered)+len(chunk))
	}
	return append(buffered, chunk...)
}

// addLogprob appends token, a logprobs entry in the Chat Completions format, to the response.
func (b *responseBuilder) addLogprob(token jsonValue) {
	if b.translation.stream || b.reserveBytes(len(token.raw())) {
		b.response.logprobs = append(append(b.response.logprobs, ','), token.compact()...)
	}
}

func (b *responseBuilder) openBlock(block responseBlock) {
	const blockSize = 256
	b.start()
	b.closeBlock()
	b.reserveBytes(blockSize)
	b.response.blocks, b.openBlockKind = append(b.response.blocks, block), block.kind
	b.emitEvent(eventBlockStart, nil)
}

// closeBlock ends the open block. It adds an envelope even to a thinking block without state, so that pks can identify
// the block in a later request.
func (b *responseBuilder) closeBlock() {
	if _, block := b.response.lastBlock(); b.openBlockKind == thinkingBlock &&
		b.client.carrier == carrierThinkingBlock && block.state == nil {
		block.state = b.drainStates().encode(base64.StdEncoding)
	}
	if b.openBlockKind != noBlock {
		b.emitEvent(eventBlockStop, nil)
	}
	b.openBlockKind = noBlock
}

func (b *responseBuilder) appendToBlock(kind blockKind, text jsonText) {
	if len(text) == 0 {
		return
	}
	if b.openBlockKind != kind {
		b.openBlock(responseBlock{kind: kind})
		if kind == textBlock {
			b.textBlockCount++
		}
	}
	if _, block := b.response.lastBlock(); !b.translation.stream || b.client.repeatsText {
		block.text = b.appendChunk(block.text, text)
	}
	b.emitEvent(eventBlockDelta, text)
}

// joinSurrogates buffers a high surrogate at the end of text until the next chunk supplies the low surrogate. It
// replaces unpaired surrogates.
func (b *responseBuilder) joinSurrogates(text jsonText) jsonText {
	if b.pendingSurrogate == nil && !b.hasLoneSurrogate {
		return text
	}
	text, b.pendingSurrogate = append(b.pendingSurrogate, text...), nil
	escapeOffset := len(text) - len(`\ud83d`)
	if escapeOffset >= 0 && (escapeOffset-len(bytes.TrimRight(text[:escapeOffset], `\`)))%2 == 0 {
		if _, _, isSurrogate := readUnicodeEscape(text[escapeOffset:]); isSurrogate && text[escapeOffset+3]|0x20 < 'c' {
			text, b.pendingSurrogate = text[:escapeOffset], bytes.Clone(text[escapeOffset:])
		}
	}
	repairSurrogates(text)
	return text
}

// acceptText adds text to the observed usage, and reports whether it should be sent to the client.
func (b *responseBuilder) acceptText(text jsonText) bool {
	if len(text) == 0 {
		return false
	}
	b.usage.report.textBytes += len(text)
	b.usage.report.hasUncountedText = true
	return !b.isDone && !b.stops.hasMatched
}

func (b *responseBuilder) addText(text jsonText) {
	if !b.acceptText(text) {
		return
	}
	b.start()
	text = b.joinSurrogates(text)
	if b.repair.canSkipRepair(text) {
		b.emitText(text)
	} else {
		b.repair.addText(b, text)
	}
}

// addTextDelta is addText for an event that has no other content. Subsequent events that differ only in text bypass the
// decoder.
func (b *responseBuilder) addTextDelta(text jsonValue) {
	b.textDelta = text
	b.addText(text.text())
}

func (b *responseBuilder) emitText(text jsonText) {
	if len(text) == 0 || b.stops.hasMatched {
		return
	}
	b.hasEmittedText = true
	if len(b.stops.sequences) > 0 {
		text = escapeText(b.stops.filterChunk(text.unescape()))
	}
	b.appendToBlock(textBlock, text)
}

// flushRepair emits the text that b.repair has buffered, and disables further repair.
func (b *responseBuilder) flushRepair() { b.repair.flush(b) }

// flushText emits the text that b.stops has buffered.
func (b *responseBuilder) flushText() {
	if buffered := b.stops.drainPartialMatch(); len(buffered) > 0 {
		b.appendToBlock(textBlock, escapeText(buffered))
	}
}

// endText closes the open text block, so that subsequent text starts a new block.
func (b *responseBuilder) endText() {
	b.flushText()
	if b.openBlockKind == textBlock && !b.isDone {
		b.closeBlock()
	}
}

func (b *responseBuilder) addThinking(text jsonText) {
	if !b.acceptText(text) {
		return
	}
	b.start()
	b.repair.disableThinkTagDetection(b)
	if b.translation.showsThinking {
		b.emitThinking(b.joinSurrogates(text))
	}
}

func (b *responseBuilder) emitThinking(text jsonText) {
	if b.translation.showsThinking {
		b.flushText()
		b.appendToBlock(thinkingBlock, text)
	}
}

// addState queues state, which must not reference the event buffer. Unless thinking is visible to the client, the state
// is emitted with the next tool call, because the state is required only in a tool loop.
func (b *responseBuilder) addState(state reasoningState) {
	carrier := b.client.carrier
	if b.stops.hasMatched || carrier == carrierCallID && state.kind != stateKindCallSignature ||
		!b.reserveBytes(len(state.id)+len(state.blob)+64) {
		return
	}
	state.partOffset = b.textBlockCount // drainStates converts partOffset to a relative offset.
	b.pendingStates = append(b.pendingStates, state)
	precedesText := b.translation.showsThinking && !b.hasEmittedText
	if carrier == carrierThinkingBlock && (b.openBlockKind == thinkingBlock || precedesText) {
		b.emitStates()
	}
}

func (b *responseBuilder) emitStates() {
	if b.openBlockKind != thinkingBlock {
		state := b.drainStates().encode(base64.StdEncoding)
		b.openBlock(responseBlock{kind: thinkingBlock, isOpaque: true, state: state})
	}
	b.closeBlock()
}

// drainStates moves pendingStates into an envelope. It sets each partOffset to the number of text blocks emitted
// since the state was added.
func (b *responseBuilder) drainStates() envelope {
	for i := range b.pendingStates {
		b.pendingStates[i].partOffset = b.textBlockCount - b.pendingStates[i].partOffset
	}
	e := envelope{issuer: b.translation.issuer, states: b.pendingStates}
	b.pendingStates = nil
	return e
}

// end flushes buffered content, determines the stop reason and usage, and emits the final event.
func (b *responseBuilder) end() {
	b.repair.end(b)
	response := &b.response
	if b.stops.hasMatched {
		response.stop, response.stopSequence = stopEnd, b.stops.matchedSequence
	}
	if !response.isTruncated() {
		response.stop = stopEnd
		if response.callCount > 0 {
			response.stop = stopCalls
		}
		if b.invalidCallMessage != "" {
			b.fail(newUpstreamResponseError(b.invalidCallMessage))
		}
	}
	if b.isDone {
		return
	}
	b.start()
	report := b.buildUsageReport()
	response.usage = b.usage.values.getClientCounts(report)
	if response.usage.input.value+response.usage.output.value == 0 {
		// Agents use these counts to trigger compaction, so missing counts are estimated.
		response.usage.input.value = b.translation.inputTokenEstimate
		response.usage.output.value = convertBytesToTokens(report.textBytes)
	}
	b.flushText()
	if b.openBlockKind != noBlock {
		response.blocks[len(response.blocks)-1].isTruncated = response.isTruncated()
	}
	b.closeBlock()
	if response.isStored {
		b.client.storeResponse(b.translation.request.store, b.translation.input, response)
	}
	b.emitEvent(eventResponseEnd, nil)
	b.isDone = true
}
