package main

import (
	"bytes"
	"context"
	"mime"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// This file defines a client's request together with its routing state.

// A request is a client's HTTP request together with its routing state.
type request struct {
	host          string // host is the client's Host header.
	method, path  string // The path retains the client's escaping.
	query         string // query excludes the run token.
	hasEmptyQuery bool   // hasEmptyQuery is true if the request target ends in "?".
	header        http.Header
	contentLength int64 // contentLength is negative if the length is unknown.
	upload        *upload
	isWebSocket   bool
	startTime     time.Time
	connection    *connection // connection is nil for an in-process request.

	catalog         *catalog  // catalog is the snapshot that was current when the request arrived.
	defaultProvider *provider // defaultProvider is the provider whose proxy received the request.
	api             *api      // api is the format of the responses that pks generates.

	// Routing sets the remaining fields.
	isCatalog   bool          // isCatalog marks a locally served route, which is never logged.
	op          operation     // op.api is nil unless the request can be translated.
	body        *bufferedBody // body is nil if the upload is streamed unbuffered.
	fields      requestFields // fields are parsed from body.
	model       string
	isMultipart bool // isMultipart is true if the model is a form field instead of a JSON string.
}

func (req *request) release() {
	if req.body != nil {
		req.body.Release()
	}
}

func (req *request) isStreaming() bool { return req.op.stream || req.fields.stream }

func (req *request) getQueryParameter(name string) string {
	if req.query == "" {
		return ""
	}
	values, _ := url.ParseQuery(req.query)
	return values.Get(name)
}

// hasClientDisconnected reports whether the client is disconnected. It makes a system call only if the request is
// older than minWaitTime.
func (req *request) hasClientDisconnected(ctx context.Context) bool {
	const minWaitTime = 20 * time.Millisecond
	return ctx.Err() != nil ||
		req.connection != nil && time.Since(req.startTime) > minWaitTime && isPeerDisconnected(req.connection.TCPConn)
}

// requireMethod returns a 405 error unless the request uses method. It applies to the routes that pks defines.
func (req *request) requireMethod(method string) *apiError {
	if req.method == method {
		return nil
	}
	return &apiError{
		status: http.StatusMethodNotAllowed, code: "method_not_allowed", message: "this route accepts only " + method,
		header: http.Header{"Allow": {method}},
	}
}

// findModelInForm sets req.model from the last "model" field of a multipart body, as servers do.
func (req *request) findModelInForm() {
	const maxNameLength = 4 << 10
	_, parameters, _ := mime.ParseMediaType(req.header.Get("Content-Type"))
	if parameters["boundary"] == "" {
		return
	}
	body, delimiter := req.body.data, []byte("\r\n--"+parameters["boundary"])
	partStart := 0
	for part := range bytes.SplitSeq(body, delimiter) {
		partEnd := partStart + len(part)
		partStart = partEnd + len(delimiter)
		partHeader, value, _ := bytes.Cut(part[:min(len(part), 2*maxNameLength)], []byte("\r\n\r\n"))
		if len(part) < 2*maxNameLength && len(value) > 0 && isModelField(string(partHeader)) {
			req.model, req.fields.modelSpan, req.isMultipart = string(value), span{partEnd - len(value), partEnd}, true
		}
	}
}

func isModelField(partHeader string) bool {
	for line := range strings.Lines(partHeader) {
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, "Content-Disposition") {
			_, parameters, _ := mime.ParseMediaType(value)
			return parameters["name"] == "model"
		}
	}
	return false
}
