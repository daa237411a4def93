package main

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
)

// This file forwards a request under --record, and decides whether its response is saved.

// forwardRequest sends r through the pipeline, and saves a successful response when the client has received it.
func (t recordingTransport) forwardRequest(
	r *http.Request, digest string, identity requestIdentity,
) (*http.Response, error) {
	if r.Header["Accept-Encoding"] != nil {
		r.Header.Set("Accept-Encoding", "identity")
	}
	delete(r.Header, "Expect")
	response, err := t.next.RoundTrip(r)
	if failure, isAPIError := errors.AsType[*apiError](err); isAPIError && !isUnservedRoute(failure) {
		t.recordUnsavedResponse(digest, &identity, fmt.Sprintf("HTTP %d", failure.status))
	}
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 != 2 {
		t.recordUnsavedResponse(digest, &identity, fmt.Sprintf("HTTP %d", response.StatusCode))
		return response, nil
	}
	rewriteUploadURL(r, response.Header)
	header := response.Header.Clone()
	isModelResponse := r.Method == http.MethodPost && findEndpoint(r.URL.EscapedPath()).kind.usesTokens()
	response.Body = &capturedBody{ReadCloser: response.Body, onClose: func(body []byte, readErr error) {
		body, err := decodeCapturedBody(header, body)
		if err == nil && !isCompleteResponse(body, readErr, isModelResponse) {
			t.recordUnsavedResponse(digest, &identity, "the response was truncated or contained an error")
			return
		}
		recorded := newRecordedResponse(response.StatusCode, header, body, "http://"+r.Host)
		if containsSplitCredential(recorded.Body) {
			err = errors.New("the stream contains a credential, which must be removed from the prompt")
		}
		if err == nil {
			err = t.directory.addExchange(digest, recordedExchange{recordingVersion, identity, recorded})
		}
		if err != nil {
			t.recordFailure("", fmt.Sprintf("cannot save the response to %s in %s: %v", identity.formatRequestLine(),
				t.directory.path, unwrapCause(err)))
			return
		}
		t.savedCount.Add(1)
	}}
	return response, nil
}

// rewriteUploadURL replaces the URL of a resumable Gemini upload with the proxy URL of r. Otherwise the client would
// send the file directly to the provider, which is unavailable under --replay.
func rewriteUploadURL(r *http.Request, header http.Header) {
	const name = "X-Goog-Upload-Url"
	if _, query, hasQuery := strings.Cut(header.Get(name), "?"); hasQuery {
		header.Set(name, "http://"+r.Host+r.URL.EscapedPath()+"?"+query)
	}
}

// decodeCapturedBody returns body without its Content-Encoding, because credentials can be redacted only from text.
func decodeCapturedBody(header http.Header, body []byte) ([]byte, error) {
	switch encoding := getContentEncoding(header); {
	case encoding == "gzip" && len(body) <= maxRoutedBodyBytes:
		body = decompressWithLimit(body, maxRoutedBodyBytes+1)
	case encoding != "gzip" && encoding != "":
		return nil, fmt.Errorf("the Content-Encoding %q is not supported", formatExcerpt(encoding))
	}
	if len(body) > maxRoutedBodyBytes {
		return nil, errors.New("the response body exceeds " + formatByteSize(maxRoutedBodyBytes))
	}
	return body, nil
}

// deltaKeySuffixes identify the JSON strings that a client concatenates across the events of a stream.
var deltaKeySuffixes = []string{"content", "text", "delta", "arguments", "json", "thinking", "reasoning"}

// appendDeltas appends the escaped content of each delta string in event, which may be any fragment of JSON, to text.
func appendDeltas(text, event []byte) []byte {
	for {
		key, afterColon, hasKey := bytes.Cut(event, []byte(`":`))
		if !hasKey {
			return text
		}
		event = bytes.TrimPrefix(afterColon, []byte(" "))
		isKeySuffix := func(suffix string) bool { return bytes.HasSuffix(key, []byte(suffix)) }
		if peekByte(event, 0) != '"' || !slices.ContainsFunc(deltaKeySuffixes, isKeySuffix) {
			continue
		}
		if end := skipString(event, 0); end > 0 {
			text, event = append(text, event[1:end-1]...), event[end:]
		}
	}
}

// containsSplitCredential reports whether the deltas in events concatenate to a credential. A model emits a key as
// many tokens, so redacting each event does not remove the key.
func containsSplitCredential(events []string) bool {
	var text []byte
	for _, event := range events {
		text = appendDeltas(text, []byte(event))
	}
	_, isRedacted := redactCredentials(string(text))
	return isRedacted
}

// streamTerminators occur in the final event of a stream, after which a client may disconnect without reading to EOF.
var streamTerminators = []string{
	"data: [DONE]", `"message_stop"`, `"response.completed"`, `"response.incomplete"`, `"finishReason"`,
}

// isCompleteResponse reports whether body is neither truncated nor an error returned with a success status.
func isCompleteResponse(body []byte, readErr error, isModelResponse bool) bool {
	if !isModelResponse {
		return readErr == io.EOF
	}
	var scanner usageScanner
	scanner.Write(body)
	report, trimmed := scanner.buildReport(), bytes.TrimSpace(trimBOM(body))
	switch {
	case report.hasError:
		return false
	case bytes.HasPrefix(trimmed, []byte("{")) || bytes.HasPrefix(trimmed, []byte("[")):
		return jsontext.Value(trimmed).IsValid(lenientJSON)
	}
	finalLine := trimmed[bytes.LastIndexByte(trimmed, '\n')+1:]
	isTerminated := bytes.HasSuffix(body, []byte("\n")) && containsAny(string(finalLine), streamTerminators...)
	return isTerminated || readErr == io.EOF && report.isFinished
}

// A capturedBody buffers the bytes that are read from it, up to one chunk beyond maxRoutedBodyBytes.
type capturedBody struct {
	io.ReadCloser
	onClose  func(body []byte, readErr error)
	captured []byte
	readErr  error
}

func (b *capturedBody) Read(buffer []byte) (n int, err error) {
	n, b.readErr = b.ReadCloser.Read(buffer)
	if len(b.captured) <= maxRoutedBodyBytes {
		b.captured = append(b.captured, buffer[:n]...)
	}
	return n, b.readErr
}

func (b *capturedBody) Close() error {
	defer b.onClose(b.captured, b.readErr)
	return b.ReadCloser.Close()
}
