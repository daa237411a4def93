package main

import (
	"bytes"
	"io"
	"net/http"
	"strings"
)

// This file redacts credentials that a provider echoes in an error response.

// maxScannedErrorBytes is the number of bytes of an error body that are scanned for credentials before the body is
// sent to the client.
const maxScannedErrorBytes = 1 << 20

func redactHeader(header http.Header) {
	for _, values := range header {
		for i, value := range values {
			values[i], _ = redactCredentials(value)
		}
	}
}

// redactErrorBody redacts credentials in an error response and preserves all other bytes. It returns a prefix of the
// redacted text.
func redactErrorBody(response *http.Response) []byte {
	const scanLimit = maxScannedErrorBytes + maxKeyBytes // A credential may start just before the limit.
	prefix, _ := peekBody(response, func(prefix []byte) bool { return len(prefix) >= scanLimit })
	isCompressed := getContentEncoding(response.Header) == "gzip"
	text := string(prefix)
	if isCompressed {
		text = string(decompressWithLimit(prefix, scanLimit))
	}
	redacted, isChanged := redactCredentials(text)
	if isChanged {
		body, _ := newDecodingReader(response.Header, response.Body)
		if isCompressed {
			delete(response.Header, "Content-Encoding")
		}
		io.CopyN(io.Discard, body, int64(len(text)))
		response.Body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(strings.NewReader(redacted), body), response.Body}
		response.ContentLength = -1
		delete(response.Header, "Content-Length")
	}
	return []byte(redacted[:min(len(redacted), maxErrorBodyBytes)])
}

// scanChunkForError detects an error in a chunk of a relayed response, which may have a 2xx status. It overwrites any
// credential in place, because Content-Length may already have been sent.
func (r *upstreamResponse) scanChunkForError(chunk []byte, isOperation bool) {
	const marker = `rror"`
	if !bytes.Contains(chunk, []byte(marker)) {
		return
	}
	if len(r.credential) >= minUniqueSecretLength {
		copy(chunk, bytes.ReplaceAll(chunk, []byte(r.credential), bytes.Repeat([]byte("*"), len(r.credential))))
	}
	for line := range bytes.Lines(chunk) {
		if r.inBandError == nil && isOperation && bytes.Contains(line, []byte(marker)) {
			r.inBandError, _ = detectInitialError(line, true)
		}
	}
}
