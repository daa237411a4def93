package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"maps"
	"net/http"
)

// This file converts a provider's response into the client's response, translated or passed through.

// buildClientResponse returns the response or error of the final attempt a.
func (d *dispatcher) buildClientResponse(ctx context.Context, a *attempt) (*http.Response, *apiError) {
	r := a.reply
	if r.err != nil {
		d.closeAttempt(ctx, a, true)
		err := *r.err
		if r.response != nil {
			err.isUpstream, err.header = true, copyPassthroughHeaders(http.Header{}, r.response.Header)
			maps.Copy(err.header, r.err.header)
		}
		return nil, &err
	}
	body := &clientBody{ctx: ctx, dispatcher: d, attempt: a, source: r.response.Body}
	response := r.response // The response is not copied, because the transport sets its trailers later.
	switch {
	case r.translator != nil:
		body.source = r.translator
		response = newResponse(r.translator.contentType, r.translator.contentLength(), nil)
		copyPassthroughHeaders(response.Header, r.response.Header)
	case a.outbound.addedUsageOption && r.isSuccess() && getContentEncoding(response.Header) == "":
		body.source, response.ContentLength = &usageChunkFilter{source: body.source}, -1
		delete(response.Header, "Content-Length")
	}
	// With a single direct provider, later requests for a stored response are always routed to that provider.
	provider, op := a.target.provider, a.req.op
	hasOtherProviders := len(a.req.catalog.providers) > 1 || provider.parent != nil
	if op.api == apiResponses && !op.countTokens && hasOtherProviders && r.isSuccess() {
		body.source = &responseIDRecorder{
			source: body.source, header: response.Header, owners: d.responseOwners, providerName: provider.name,
		}
	}
	d.rewriteJobURLs(a.req, provider, response)
	response.Body = body
	return response, nil
}

// passthroughHeaders are the retry and request id headers, which clients of every API read.
var passthroughHeaders = []string{
	"Retry-After", "Retry-After-Ms", "X-Ms-Retry-After-Ms", "X-Should-Retry", "X-Request-Id", "Request-Id",
}

func copyPassthroughHeaders(destination, source http.Header) http.Header {
	for _, name := range passthroughHeaders {
		if values := source[name]; values != nil {
			destination[name] = values
		}
	}
	return destination
}

// A clientBody is the body of the response that the client receives.
type clientBody struct {
	ctx          context.Context
	dispatcher   *dispatcher
	attempt      *attempt
	source       io.Reader
	scannedBytes int
}

func (b *clientBody) Read(buffer []byte) (int, error) {
	n, err := b.source.Read(buffer)
	req, r := b.attempt.req, b.attempt.reply
	if r.translator != nil {
		b.attempt.call.trackTranslatedText(r.translator)
	}
	isOperation := req.op.api != nil
	if r.translator == nil && (isOperation || b.scannedBytes < maxScannedErrorBytes && !req.isWebSocket) {
		b.scannedBytes += n
		r.scanChunkForError(buffer[:n], isOperation)
	}
	return n, err
}

// Write supports WebSocket responses, whose body is the upstream connection.
func (b *clientBody) Write(chunk []byte) (int, error) { return b.source.(io.Writer).Write(chunk) }

func (b *clientBody) Close() error {
	b.dispatcher.closeAttempt(b.ctx, b.attempt, true)
	return nil
}

// peekBody reads the body until isSufficient returns true or the body ends, and restores the bytes for later reads.
func peekBody(response *http.Response, isSufficient func(prefix []byte) bool) (prefix []byte, err error) {
	buffer := copyBuffers.Get()
	defer copyBuffers.Put(buffer)
	for err == nil && !isSufficient(prefix) {
		var n int
		n, err = response.Body.Read(buffer)
		prefix = append(prefix, buffer[:n]...)
	}
	response.Body = &peekedBody{ReadCloser: response.Body, prefix: prefix, err: err}
	if err == io.EOF {
		return prefix, nil
	}
	return prefix, err
}

type peekedBody struct {
	io.ReadCloser
	prefix []byte
	err    error
}

func (b *peekedBody) Read(buffer []byte) (int, error) {
	if len(b.prefix) > 0 {
		n := copy(buffer, b.prefix)
		b.prefix = b.prefix[n:]
		return n, nil
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.ReadCloser.Read(buffer)
}

// newDecodingReader returns a reader that decompresses body if header specifies gzip, and otherwise body itself.
func newDecodingReader(header http.Header, body io.Reader) (io.Reader, error) {
	if getContentEncoding(header) != "gzip" {
		return body, nil
	}
	return gzip.NewReader(body)
}

// decompressPrefix decompresses prefix, which may be an incomplete gzip stream.
func decompressPrefix(prefix []byte, header http.Header) []byte {
	if getContentEncoding(header) != "gzip" {
		return prefix
	}
	return decompressWithLimit(prefix, maxResponsePrefixBytes)
}

func decompressWithLimit(compressed []byte, limit int64) []byte {
	gzipReader, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return nil
	}
	decompressed, _ := io.ReadAll(io.LimitReader(gzipReader, limit))
	return decompressed
}

// rewriteJobURLs replaces the polling URLs of a long-running job with URLs of pks, because the client has no
// credential for the provider's URL.
func (d *dispatcher) rewriteJobURLs(req *request, p *provider, response *http.Response) {
	for _, name := range []string{"Operation-Location", "Azure-Asyncoperation", "Location"} {
		values := response.Header[name]
		isJobURL := name != "Location" || response.StatusCode == http.StatusCreated ||
			response.StatusCode == http.StatusAccepted
		if values == nil || !isJobURL {
			continue
		}
		jobURL, err := p.baseURL.Parse(values[0])
		endpoint := d.findProxyURL(req, p)
		if err != nil || endpoint == "" || formatOrigin(jobURL) != formatOrigin(p.baseURL) {
			continue
		}
		if base := p.baseURL.EscapedPath(); base == "" || hasPathPrefix(jobURL.EscapedPath(), base) {
			values[0] = endpoint + jobURL.RequestURI()[len(base):]
		}
	}
}
