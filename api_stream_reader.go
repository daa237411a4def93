package main

import (
	"bytes"
	"io"
)

// This file reads the events of a provider's response and passes each one to the decoder of the provider's API.

// A responseDecoder parses responses in a provider's API. It passes their content to the builder's addText,
// addThinking, addState and addCall methods.
type responseDecoder interface {
	readResponse(*responseBuilder, jsonValue)
	readEvent(*responseBuilder, jsonValue) (isTerminal bool) // A terminal event is the last event of a response.
	flush(*responseBuilder)                                  // flush passes buffered content to the builder.
}

// A responseReader reads one streaming or non-streaming response of a provider into its responseBuilder.
type responseReader struct {
	responseBuilder
	source  responseBuffer
	events  eventReader
	decoder responseDecoder
}

// init prepares r to read body, the response to t. If t is a streaming request, writeEvent encodes each event to
// r.output.
func (r *responseReader) init(t *translation, body io.Reader, writeEvent eventWriter) {
	r.responseBuilder.init(t, writeEvent)
	r.source.reader, r.decoder = body, t.target.api.upstream.newDecoder()
}

// newChatReader returns a responseReader for body, the response to a chat request without tools that originated in pks.
// It passes the events to writeEvent. If detectsThinkTag is true, a leading <think> element is read as thinking.
func newChatReader(body io.Reader, detectsThinkTag bool, writeEvent eventWriter) *responseReader {
	t := &translation{
		request: clientRequest{api: apiChat}, target: upstreamModel{api: apiChat}, stream: true,
		callIDs: map[string]bool{},
	}
	if detectsThinkTag {
		t.initialRepair.phase = beforeThink
	}
	r := new(responseReader)
	r.init(t, body, writeEvent)
	return r
}

// readFirstBatch detects the format of the response. It decodes the first events of a stream, or an entire
// non-streaming response.
func (r *responseReader) readFirstBatch() (isStream bool) {
	r.events, isStream = r.translation.target.api.upstream.openEvents(&r.source)
	if !isStream || r.translation.request.countTokens {
		r.readNonStreamingResponse()
		return false
	}
	r.readEvents()
	return true
}

// readNextBatch reads from the provider once, and decodes the events that are then complete.
func (r *responseReader) readNextBatch() {
	r.source.fill()
	r.readEvents()
}

func (r *responseReader) readNonStreamingResponse() {
	v, err := r.source.readJSON()
	if err != nil { // The provider still bills the request, and usageScanner tolerates truncated or invalid JSON.
		var scanner usageScanner
		scanner.Write(r.source.buffer)
		r.usage.report, r.usage.values = scanner.buildReport(), scanner.accumulator
		r.fail(newUpstreamResponseError(err.Error()))
		return
	}
	r.usage.values.readResponse(v)
	request, upstreamAPI := &r.translation.request, r.translation.target.api
	switch tokenCount := v.get(upstreamAPI.upstream.countField); {
	case v.isArray() && !request.countTokens: // The body is a stream in Google's JSON array format.
		for event := range v.elements() {
			r.readEvent(upstreamEvent{value: event})
		}
		r.handleEndOfInput()
	case isErrorValue(v):
		r.handleProviderError(v)
	case request.countTokens && tokenCount.isNumber():
		r.output.bytes, r.isDone = request.api.encodeCount(tokenCount.int()), true
	default:
		r.hasLoneSurrogate = r.source.document.hasLoneSurrogate
		r.decoder.readResponse(&r.responseBuilder, v)
		if r.response.stop == stopUnknown || request.countTokens {
			problem := "is not valid for the " + upstreamAPI.name + " API: " + formatPrefixExcerpt(v.raw())
			r.fail(newUpstreamResponseError(problem))
		}
		r.endResponse()
	}
}

// readEvents decodes all complete events in the buffer.
func (r *responseReader) readEvents() {
	for !r.isDone {
		switch event, err := r.events.next(); {
		case err != nil:
			r.fail(newUpstreamResponseError(err.Error()))
		case event.isDone && r.hasStarted && r.translation.target.api.upstream.endsWithDone:
			r.endResponse()
		case event.isDone || event.value.nodeIndex == 0 && r.source.readErr != nil:
			r.handleEndOfInput()
		case event.value.nodeIndex == 0:
			return
		case event.isText:
			r.hasLoneSurrogate = r.source.document.hasLoneSurrogate
			r.addText(event.value.text())
		default:
			r.textDelta = jsonValue{}
			r.readEvent(event)
			r.source.textTemplate.update(r.textDelta)
		}
	}
}

func (r *responseReader) readEvent(event upstreamEvent) {
	if bytes.Contains(event.value.raw(), []byte(countMarker)) && r.usage.values.readResponse(event.value) {
		r.usage.report.hasUncountedText = false
	}
	r.hasLoneSurrogate = r.source.document.hasLoneSurrogate
	if event.isError || isErrorValue(event.value) {
		r.handleProviderError(event.value)
	} else if !r.isDone && r.decoder.readEvent(&r.responseBuilder, event.value) {
		r.endResponse()
	}
}

// handleEndOfInput ends a stream that has no terminal event. The response fails unless the provider sent a stop
// reason.
func (r *responseReader) handleEndOfInput() {
	if r.response.stop == stopUnknown {
		r.fail(newUpstreamResponseError(r.source.describeReadError().Error()))
	}
	r.endResponse()
}

// endResponse passes the decoder's buffered content to the builder and ends the response.
func (r *responseReader) endResponse() {
	if !r.isDone {
		r.decoder.flush(&r.responseBuilder)
		r.end()
	}
}

func formatPrefixExcerpt(text []byte) string {
	return formatExcerpt(string(text[:min(len(text), 4096)]))
}

func isErrorValue(v jsonValue) bool {
	return v.get("error").isSet() || v.get("object").equalsString("error")
}
