package main

import (
	"io"
	"net/http"
	"slices"
	"time"
)

// This file exposes a translated response as an io.Reader. A responseReader decodes the provider's events into a
// responseBuilder, which encodes them in the client's API.

// A responseTranslator is an io.Reader that returns one streaming or non-streaming response in the client's API.
type responseTranslator struct {
	responseReader
	contentType    string
	unread         []byte // unread is the unread suffix of output.
	trailer        []byte // trailer is returned by a separate Read after an error event.
	lastOutputTime time.Time
}

func (t *translation) newTranslator(body io.Reader) *responseTranslator {
	r := &responseTranslator{contentType: "application/json"}
	r.init(t, body, t.request.api.client.writeEvent)
	return r
}

// beginResponse reads body up to the first content event, or to the end if the client did not request a stream. If it
// returns an error, fallback to another provider is still possible, and the translator is valid only for
// buildUsageReport.
func (t *translation) beginResponse(body io.Reader, contentType string) (*responseTranslator, *apiError) {
	r := t.newTranslator(body)
	isUpstreamStream := r.readFirstBatch()
	for !r.isDone && !(t.stream && r.hasStarted) {
		r.readNextBatch()
	}

	if err := r.failure(); err != nil && (!isUpstreamStream || !t.stream || !r.hasStarted) {
		if err.code == "upstream_error" && !r.hasStarted && contentType != "" {
			err.message += " (Content-Type: " + formatExcerpt(contentType) + ")"
		}
		return r, err
	}
	r.prepareInitialOutput()
	return r, nil
}

// synthesizeEmptyResponse returns an empty, truncated response if errorBody reports that reasoning consumed the
// entire output limit. It returns nil for any other error.
func (t *translation) synthesizeEmptyResponse(status int, errorBody []byte) *responseTranslator {
	if status != http.StatusBadRequest || t.request.countTokens || !parseErrorBody(errorBody).isOutputLimitReached() {
		return nil
	}
	r := t.newTranslator(nil)
	r.response.stop = stopLength
	r.endResponse()
	r.prepareInitialOutput()
	return r
}

// prepareInitialOutput makes the non-streaming response, or the first stream events, available to Read.
func (r *responseTranslator) prepareInitialOutput() {
	switch {
	case r.translation.request.countTokens:
	case !r.translation.stream:
		r.output.bytes = make([]byte, 0, r.bufferedBytes+512)
		r.client.writeResponse(&r.output, &r.response)
	case !r.response.isJSONArray:
		r.contentType = "text/event-stream"
	}
	r.endBatch()
}

// Read reads from the provider only until translated output is available. A failure is returned as error events
// followed by io.EOF.
func (r *responseTranslator) Read(p []byte) (int, error) {
	for len(r.unread) == 0 && !r.isDone {
		r.source.fill()
		// The translated output is approximately the size of the source buffer.
		r.output.bytes = slices.Grow(r.output.bytes[:0], len(r.source.buffer))
		r.readEvents()
		r.endBatch()
	}
	if len(r.unread) == 0 {
		r.unread, r.trailer = r.trailer, nil
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	if r.isDone && len(r.unread)+len(r.trailer) == 0 {
		return n, io.EOF
	}
	return n, nil
}

// streamKeepaliveInterval is the time without output after which the client receives a keepalive event, while pks
// buffers provider data such as tool call arguments.
const streamKeepaliveInterval = time.Second

// endBatch makes the output translated from one upstream read available to Read, and adds an error or keepalive event
// if necessary.
func (r *responseTranslator) endBatch() {
	switch {
	case r.failure() != nil:
		r.flushRepair()
		r.emitEvent(eventError, nil)
		trailerOffset := len(r.output.bytes)
		r.emitEvent(eventErrorTrailer, nil)
		r.output.bytes, r.trailer = r.output.bytes[:trailerOffset], r.output.bytes[trailerOffset:]
	case r.isDone:
	case len(r.output.bytes) > 0:
		r.lastOutputTime = time.Now()
	case time.Since(r.lastOutputTime) >= streamKeepaliveInterval:
		r.emitEvent(eventKeepalive, nil)
		r.lastOutputTime = time.Now()
	}
	r.unread = r.output.bytes
}

// contentLength returns the size of the translated body in bytes, or -1 for a stream.
func (r *responseTranslator) contentLength() int64 {
	if r.translation.stream {
		return -1
	}
	return int64(len(r.output.bytes))
}
