package main

import (
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// This file redacts the values of secrets in the headers and error bodies that their hosts return.

// redactText redacts the Basic credentials of the request and the registered secrets. It ignores short secrets, which
// may be common words, unless a short secret was injected into the request.
func (e *secretExchange) redactText(text string) string {
	for _, encoded := range e.basicCredentials {
		if unescaped := removeRedundantEscapes(text); strings.Contains(unescaped, encoded) {
			text = strings.ReplaceAll(unescaped, encoded, redactionPlaceholder)
		}
		text = redactPercentEncoded(text, encoded)
	}
	minLength := minUniqueSecretLength
	for _, value := range e.values {
		minLength = min(minLength, len(value))
	}
	text, _ = redactEscapedSecrets(text, minLength)
	return text
}

func (e *secretExchange) redactHeader(header http.Header) {
	for _, values := range header {
		for i, value := range values {
			values[i] = e.redactText(value)
		}
	}
}

// redactResponse redacts the header of response, and the body of an error or a redirect.
func (e *secretExchange) redactResponse(response *http.Response) {
	e.redactHeader(response.Header)
	hasBody := response.ContentLength != 0 && response.Request.Method != http.MethodHead &&
		response.StatusCode != http.StatusNotModified
	if response.StatusCode < http.StatusMultipleChoices || !hasBody {
		return
	}
	body, err := newDecodingReader(response.Header, response.Body)
	if encoding := getContentEncoding(response.Header); err != nil || encoding != "" && encoding != "gzip" {
		body = strings.NewReader("pks: the response body was dropped, because it cannot be decoded for redaction\n")
	}
	maxLength := 0
	for _, text := range slices.AppendSeq(slices.Clone(e.basicCredentials), maps.Values(e.values)) {
		maxLength = max(maxLength, len(text))
	}
	const minOverlap, maxEscapeLength = 4 << 10, len(`\\u0000`)
	overlap := max(minOverlap, maxEscapeLength*maxLength)
	streamResponseBody(response, &redactingBody{source: body, redact: e.redactText, overlap: overlap})
	response.Header.Del("Content-Encoding")
}

// A redactingBody redacts a body of any length in constant memory.
type redactingBody struct {
	source  io.Reader
	redact  func(string) string
	overlap int // overlap is the number of trailing bytes that remain buffered, as a possible prefix of a secret.

	pending string
	err     error
}

func (b *redactingBody) Read(buffer []byte) (int, error) {
	for b.err == nil && len(b.pending) <= b.overlap {
		var n int
		n, b.err = b.source.Read(buffer)
		b.pending = b.redact(b.pending + string(buffer[:n]))
	}
	available := b.pending
	if b.err != io.EOF { // A truncated body may also end in a prefix of a secret.
		available = available[:max(0, len(available)-b.overlap)]
	}
	if available == "" {
		return 0, b.err
	}
	n := copy(buffer, available)
	b.pending = b.pending[n:]
	return n, nil
}

// A redactingWriter redacts the headers of informational responses, which a RoundTripper does not return.
type redactingWriter struct {
	http.ResponseWriter
	exchange *secretExchange
}

func (w redactingWriter) WriteHeader(status int) {
	if status < http.StatusOK {
		w.exchange.redactHeader(w.Header())
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w redactingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
