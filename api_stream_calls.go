package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"strings"
)

// This file buffers, validates and emits the tool calls of a response.

// A bufferedCall is a tool call whose chunks are still being received.
type bufferedCall struct {
	id, name             string
	initialArguments     []byte // initialArguments are received with the name, and apply if no chunks follow.
	arguments, signature jsonText
}

const bufferedCallSize = 256 // bufferedCallSize is the per-call overhead that counts toward maxResponseBytes.

func (b *responseBuilder) bufferCall(id, name jsonValue) *bufferedCall {
	b.reserveBytes(bufferedCallSize + len(id.text()) + len(name.text()))
	return &bufferedCall{id: id.string(), name: name.string()}
}

func (b *responseBuilder) appendArguments(call *bufferedCall, chunk jsonText) {
	call.arguments = b.appendChunk(call.arguments, chunk)
	b.usage.argumentChunkBytes += len(chunk)
	b.usage.report.hasUncountedText = true
}

func (b *responseBuilder) flushCall(call *bufferedCall) {
	if call.signature != nil {
		b.addState(reasoningState{kind: stateKindCallSignature, blob: call.signature})
	}
	if len(call.arguments) > 0 {
		call.initialArguments = call.arguments.unescape()
	}
	b.addCall(call.id, call.name, call.initialArguments)
}

// addCall adds a finished tool call with the arguments that the model generated. Incomplete arguments are never
// auto-completed. They cause the response to fail, unless its stop reason indicates truncation.
func (b *responseBuilder) addCall(id, alias string, rawArguments []byte) {
	b.usage.callBytes += len(rawArguments)
	b.flushRepair()
	b.emitCall(id, alias, rawArguments)
}

func (b *responseBuilder) emitCall(id, alias string, rawArguments []byte) {
	if b.stops.hasMatched || b.isDone {
		return
	}
	tool, isKnown := b.translation.tools[alias]
	if !isKnown {
		tool.name = alias
	}
	arguments := repairArguments(rawArguments)
	isTruncated := b.response.isTruncated()
	if tool.style == styleFreeform && arguments == nil && !isTruncated &&
		!bytes.HasPrefix(bytes.TrimSpace(rawArguments), []byte("{")) {
		arguments = new(jsonWriter).write(`{"input":`).writeQuoted(rawArguments).write("}").bytes
	}
	if alias == "" || arguments == nil || isTruncated && len(rawArguments) == 0 {
		if b.invalidCallMessage == "" {
			b.invalidCallMessage = fmt.Sprintf(
				"contains a call to tool %q with an invalid name or invalid arguments: %s",
				formatExcerpt(tool.name), formatPrefixExcerpt(rawArguments))
		}
		return
	}
	parsed, _ := parseJSON(arguments)
	decoded := b.translation.decodeStringifiedArguments(alias, parsed)
	if isJSONObject(decoded) { // The decoded object may exceed maxJSONDepth.
		arguments = decoded
		parsed, _ = parseJSON(arguments)
	}
	if bytes.ContainsAny(arguments, "\r\n") {
		arguments = parsed.compact()
	}
	block := responseBlock{kind: callBlock, tool: tool, arguments: bytes.Clone(arguments)}
	if tool.style == styleFreeform {
		block.text = extractFreeformInput(parsed)
	}
	b.flushText()
	state := envelope{issuer: b.translation.issuer}
	switch carrier := b.client.carrier; {
	case carrier == carrierCallID:
		state = b.drainStates()
	case carrier == carrierCallSignature && (len(b.pendingStates) > 0 || b.response.callCount == 0):
		block.state = b.drainStates().encode(base64.StdEncoding)
	case len(b.pendingStates) > 0:
		b.emitStates()
	}
	block.callID = b.buildClientCallID(id, state)
	b.response.callCount++
	b.openBlock(block)
	b.closeBlock()
}

// buildClientCallID returns a unique call ID for the client. An id that is long enough to be unique is returned
// unchanged. Any other id is encoded in an envelope, so that it can be restored for its issuer.
func (b *responseBuilder) buildClientCallID(id string, state envelope) string {
	const minRandomIDLength = 20
	isLikelyUnique := len(id) >= minRandomIDLength && len(id) <= maxCallIDLength && isSafeIdentifier(id) &&
		!b.translation.callIDs[id] && !strings.Contains(id, envelopePrefix)
	switch {
	case len(state.states) > 0:
	case id == "":
		return "call_" + rand.Text()
	case isLikelyUnique && !b.translation.target.api.upstream.acceptsOnlyIssuedIDs:
		b.translation.callIDs[id] = true
		return id
	}
	state.callID = id
	return state.encodeCallID(b.translation.modelTag)
}
