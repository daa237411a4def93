package main

import (
	"io"
	"net/http"
)

// This file defines the conversion of a request that is not an operation, and of its response.

// A bodyConverter converts the bodies of one request and its response. Conversion occurs between the meter and the
// provider, so the meter receives only the client's format.
type bodyConverter interface {
	convertRequest(body []byte) []byte
	convertResponse(destination io.Writer, source io.Reader, status int) error
	getContentType(status int) string
}

// A convertedBody is the output of a bodyConverter.
type convertedBody struct {
	*io.PipeReader
	source io.Closer
}

func (b convertedBody) Close() error {
	b.PipeReader.Close()
	return b.source.Close()
}

// streamResponseBody replaces the body of response with source, whose length is unknown. Closing the new body closes
// the original one.
func streamResponseBody(response *http.Response, source io.Reader) {
	response.Body = struct {
		io.Reader
		io.Closer
	}{source, response.Body}
	response.ContentLength = -1
	response.Header.Del("Content-Length")
}

// applyConverter replaces the body of response with one that converter writes as it is read.
func applyConverter(converter bodyConverter, response *http.Response) {
	reader, writer := io.Pipe()
	source, status := response.Body, response.StatusCode
	go func() { writer.CloseWithError(converter.convertResponse(writer, source, status)) }()
	response.Body, response.ContentLength = convertedBody{reader, source}, -1
	response.Header.Del("Content-Length")
	response.Header.Set("Content-Type", converter.getContentType(status))
}
