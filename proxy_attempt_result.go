package main

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"time"
)

// This file defines the immutable result of an attempt, which feeds the failure log and the meter.

// An attemptResult describes how an attempt ended.
type attemptResult struct {
	destination upstreamLocation // destination.baseURL is nil if no request was sent.
	status      int              // status is the upstream status, or 0 if there was no response.
	header      http.Header      // header is the upstream header, or nil if there was no response.
	errorBody   []byte
	err         *apiError   // err is the error that the client received instead of a response.
	inBandError *apiError   // inBandError is an error embedded in a response that had already started.
	usage       usageReport // usage is set only for a translated response.

	readErr                     error // readErr is io.EOF after the complete body, or nil if reading stopped early.
	clientDisconnected          bool  // clientDisconnected is true if that occurred before the body ended.
	timedOut                    bool  // timedOut is true if the first-event timeout cancelled the attempt.
	firstByteTime, lastByteTime time.Time
}

func (r *attemptResult) findRequestID() string {
	for _, name := range []string{"X-Request-Id", "Request-Id", "Apim-Request-Id", "X-Generation-Id"} {
		if values := r.header[name]; values != nil {
			return truncateText(formatExcerpt(values[0]), 128)
		}
	}
	return ""
}

// minReportedIdleTime is the upstream idle time after which a client disconnect is reported as a provider failure.
const minReportedIdleTime = 5 * time.Second

// formatFailure returns the error message, or "" if the attempt succeeded or the client cancelled it.
func (r *attemptResult) formatFailure() string {
	hasDisconnected := r.err == errClientDisconnected || r.err == nil && r.clientDisconnected
	switch {
	case r.status >= http.StatusBadRequest && r.errorBody != nil:
		return cmp.Or(parseErrorBody(r.errorBody).message, "the response contains no error message")
	case hasDisconnected && r.inBandError == nil:
		if idleTime := time.Since(r.lastByteTime); !r.lastByteTime.IsZero() && idleTime >= minReportedIdleTime {
			return fmt.Sprintf("the provider had been idle for %.0f seconds when the client disconnected",
				idleTime.Seconds())
		}
	case r.err != nil || r.inBandError != nil:
		return cmp.Or(r.err, r.inBandError).message
	case r.readErr != nil && r.readErr != io.EOF:
		return "the response was interrupted: " + r.readErr.Error()
	}
	return ""
}
