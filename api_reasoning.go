package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"hash/maphash"
	"slices"
	"strings"
	"unicode/utf8"
)

// This file encodes reasoning state into responses, and restores or removes it when the client returns it in a later
// request.

// A reasoningState is data that a provider requires in later requests of a tool loop. Only the API that defines its
// kind interprets the other fields.
type reasoningState struct {
	kind           string
	id, text, blob jsonText
	partOffset     int // partOffset counts the text parts and tool calls between the state and its envelope.
}

// stateKindCallSignature is the kind of Google's signature for the next tool call. The chat and Gemini APIs both use
// this kind, which is the only mandatory state. signaturePlaceholder is the signature that Google accepts for a call
// that it did not generate.
const (
	stateKindCallSignature = "call"
	signaturePlaceholder   = "skip_thought_signature_validator"
)

// stateKindReasoningText is the kind of plaintext thinking, which Ollama returns in both of its APIs.
const stateKindReasoningText = "reasoning"

// envelopePrefix starts every envelope and identifies the format version. It is the base64 encoding of exactly six
// bytes, so SDKs that decode and re-encode a signature preserve it.
const envelopePrefix = "pks1Wrap"

// An envelope encodes a provider's reasoning state in a response field that the client sends back, so that pks remains
// stateless. An envelope in a request is untrusted input.
type envelope struct {
	issuer string // issuer is the result of hashIssuer.
	origin string // origin, in a call ID, is the model tag plus a random suffix for uniqueness.
	callID string
	states []reasoningState
}

// A stateOwner identifies a provider and its model by short hashes.
type stateOwner struct {
	issuer, modelTag string
	rejectsState     bool
}

func hashIssuer(issuer string) string { return computeShortHash(issuer, 8) }

func (e envelope) encode(encoding *base64.Encoding) jsonText {
	var w jsonWriter
	w.write("[").string(e.issuer).write(",").string(e.origin).write(",").string(e.callID)
	for _, state := range e.states {
		w.item("[").string(state.kind).write(",").text(state.id).write(",").text(state.text)
		w.write(",").text(state.blob).write(",").int(int64(state.partOffset)).write("]")
	}
	return encoding.AppendEncode([]byte(envelopePrefix), w.write("]").bytes)
}

func (e envelope) encodeCallID(modelTag string) string {
	e.origin = modelTag + rand.Text()[:8]
	return "call_" + string(e.encode(base64.RawURLEncoding))
}

// containsEnvelope reports whether carrier contains envelopePrefix. It first searches for the prefix's least frequent
// characters, which is several times faster on prose and code.
func containsEnvelope(carrier []byte) bool {
	return bytes.Contains(carrier, []byte(envelopePrefix[4:])) && bytes.Contains(carrier, []byte(envelopePrefix))
}

// decodeEnvelope decodes the envelope in carrier. It returns an empty envelope if the data is malformed or its issuer
// differs from issuer.
func decodeEnvelope(carrier jsonText, issuer string) (e envelope) {
	const maxStates = 1000
	_, encoded, _ := bytes.Cut(carrier.unescape(), []byte(envelopePrefix)) // Some JSON libraries escape +, / and =.
	content, err := decodeBase64(encoded)
	if err != nil || !bytes.HasPrefix(content, []byte(`["`+issuer+`"`)) || !utf8.Valid(content) {
		return e
	}
	entries, _ := parseJSON(content)
	position := 0
	for entry := range entries.elements() {
		position++
		if position == 2 {
			e.origin = entry.string()
		} else if position == 3 {
			e.callID = entry.string()
		} else if entry.isArray() && len(e.states) < maxStates {
			var fields [5]jsonValue
			fieldCount := 0
			for value := range entry.elements() {
				fields[min(fieldCount, len(fields)-1)] = value
				fieldCount++
			}
			e.states = append(e.states, reasoningState{
				kind: fields[0].string(), id: fields[1].text(), text: fields[2].text(), blob: fields[3].text(),
				partOffset: int(fields[4].int()),
			})
		}
	}
	return e
}

func (e envelope) findCallSignature() jsonText {
	for _, state := range e.states {
		if state.kind == stateKindCallSignature {
			return state.blob
		}
	}
	return nil
}

// restoreState inserts the states of the envelope in carrier at their original positions, and returns the envelope's
// call ID. It ignores state outside an envelope, which was issued on an untranslated route and is invalid in another
// API.
func (c *conversation) restoreState(carrier jsonText) (callID string) {
	const maxDistance = 64 // maxDistance prevents quadratic run time on a forged envelope.
	if c.issuer == "" || !containsEnvelope(carrier) {
		return ""
	}
	e := decodeEnvelope(carrier, c.issuer)
	for i, state := range e.states {
		if c.rejectsState || !c.reservePart() {
			break
		}
		assistantTurn := c.ensureTurn(true)
		insertIndex := len(assistantTurn.parts)
		for remainingParts := state.partOffset; remainingParts > 0 && insertIndex > 0 &&
			len(assistantTurn.parts)-insertIndex < maxDistance; {
			insertIndex--
			if assistantTurn.parts[insertIndex].state == nil {
				remainingParts--
			} else if insertIndex == 0 { // The client merged text parts, so state follows the earlier states.
				for insertIndex < min(len(assistantTurn.parts), maxDistance) &&
					assistantTurn.parts[insertIndex].state != nil {
					insertIndex++
				}
				break
			}
		}
		assistantTurn.parts = slices.Insert(assistantTurn.parts, insertIndex, turnPart{state: &e.states[i]})
		c.fileBytes += len(state.id) + len(state.text) + len(state.blob)
	}
	if !strings.HasPrefix(e.origin, c.modelTag) { // Another model of the provider may reject the original call ID.
		return ""
	}
	return e.callID
}

// visitSignedParts calls visit for each text and tool call in t. If requiresSignature is true and the first call has no
// signature, visit receives signaturePlaceholder.
func (t turn) visitSignedParts(requiresSignature bool, visit func(part turnPart, signature jsonText)) {
	var signature jsonText
	for _, part := range t.parts {
		switch {
		case part.state != nil:
			if part.state.kind == stateKindCallSignature && len(part.state.blob) > 0 {
				signature = part.state.blob
			}
		case part.call == nil:
			visit(part, nil)
		default:
			if signature == nil && requiresSignature {
				signature = jsonText(signaturePlaceholder)
			}
			visit(part, signature)
			signature, requiresSignature = nil, false
		}
	}
}

// A stateEditor removes from a request the reasoning state that the provider cannot use.
type stateEditor struct {
	bodyEditor
	issuer             string
	requiresSignatures bool                      // The model rejects unsigned tool calls.
	isRejected         func(state jsonText) bool // isRejected matches state that the provider rejected as foreign.
}

// isForeign reports whether state is an envelope or was rejected by the provider.
func (e *stateEditor) isForeign(state jsonValue) bool {
	return containsEnvelope(state.text()) || len(state.text()) > 0 && e.isRejected(state.text())
}

// replaceCallID replaces an ID that contains an envelope with its hash, so that a call and its result still have the
// same ID.
func (e *stateEditor) replaceCallID(id jsonValue) {
	if containsEnvelope(id.text()) {
		e.replace(id, `"`+hashCallID(id.string())+`"`)
	}
}

func hashState(state jsonText) uint64 { return maphash.Bytes(stateSeed, state.unescape()) }

var stateSeed = maphash.MakeSeed()

// diagnoseRelayedError handles a signature error for an untranslated request, whose thinking may have been signed by
// another provider of the same API. It marks all state in body as foreign. State that this provider signs later is
// not affected.
func (m upstreamModel) diagnoseRelayedError(body, errorBody []byte) (q quirks, isNew bool) {
	const maxHashes = 4096
	q = m.spec.quirks
	if !isSignatureRejection(parseErrorBody(errorBody)) {
		return q, false
	}
	var newHashes []uint64
	request, _ := parseJSON(trimBOM(body))
	m.api.client.removeState(&stateEditor{isRejected: func(state jsonText) bool {
		if hash := hashState(state); len(newHashes) < maxHashes && !slices.Contains(q.rejectedStateHashes, hash) {
			newHashes = append(newHashes, hash)
		}
		return false
	}}, request)
	if len(newHashes) == 0 || q.rejectsState {
		return q, false
	}
	allHashes := slices.Concat(q.rejectedStateHashes, newHashes)
	q.rejectedStateHashes, q.rejectsState = allHashes[max(len(allHashes)-maxHashes, 0):], true
	return q, true
}

// removeForeignState returns a copy of the untranslated request body without foreign state, or nil if no change is
// required.
func (m upstreamModel) removeForeignState(body []byte) []byte {
	rejectedHashes := m.spec.quirks.rejectedStateHashes
	if !containsEnvelope(body) && rejectedHashes == nil {
		return nil
	}
	source := trimBOM(body)
	request, _ := parseJSON(source) // Malformed JSON is forwarded, so that the provider reports the error.
	editor := stateEditor{issuer: hashIssuer(m.issuer), requiresSignatures: m.spec.hasTrait(signsToolCalls)}
	editor.isRejected = func(state jsonText) bool { return slices.Contains(rejectedHashes, hashState(state)) }
	m.api.client.removeState(&editor, request)
	if len(editor.edits) == 0 {
		return nil
	}
	return editor.apply(source)
}
