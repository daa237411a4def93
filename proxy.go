package main

import (
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"
)

// This file implements the HTTP handler, which authorizes each request and relays its response to the client.

// A proxy is the HTTP handler that serves the base URL of one provider to clients.
type proxy struct {
	transport http.RoundTripper // transport routes and dispatches a request. Its errors are *pipelineError.
	token     string
	stripCORS bool
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	client := newClientWriter(w, r)
	if err := authorizeRequest(r, p.token); err != nil {
		client.rejectRequest(&pipelineError{err, findPrefixRoute(r.URL.EscapedPath()).api})
	} else if err := p.relayRequest(client, r); err != nil {
		failure, isPipelineError := errors.AsType[*pipelineError](err)
		if !isPipelineError { // ReverseProxy rejects a CONNECT request before it calls the transport.
			failure = &pipelineError{newBadRequestError(err.Error()), apiChat}
		}
		client.rejectRequest(failure)
	}
	client.discardUpload()
}

func (p *proxy) relayRequest(client *clientWriter, original *http.Request) error {
	r := *original
	r.Body = &client.upload // Closing the original body would block while the client is uploading.
	if query := removeTokenFromQuery(r.URL.RawQuery, p.token); query != r.URL.RawQuery {
		path, _, _ := strings.Cut(r.RequestURI, "?")
		r.RequestURI = strings.TrimSuffix(path+"?"+query, "?")
	}
	if isWebSocket(&r) {
		return p.relayWebSocket(client, &r)
	}
	return p.relayHTTP(client, &r)
}

// headerFlushDelay allows a response header to share a packet with a body that follows immediately.
const headerFlushDelay = 5 * time.Millisecond

func (p *proxy) relayHTTP(client *clientWriter, r *http.Request) (err error) {
	// A non-WebSocket upgrade, such as h2c, would open a tunnel that pks cannot inspect.
	delete(r.Header, "Upgrade")
	reverseProxy := httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { removeCredentials(r.Out.Header, p.token) },
		Transport:     p.transport,
		ErrorHandler:  func(_ http.ResponseWriter, _ *http.Request, cause error) { err = cause },
		FlushInterval: headerFlushDelay,
		BufferPool:    &copyBuffers,
		ErrorLog:      discardLogger,
	}
	if p.stripCORS {
		reverseProxy.ModifyResponse = removeCORSHeaders
	}
	// A truncated response causes a panic with http.ErrAbortHandler. The panic must reach the server, which then
	// aborts the connection so that the client detects the truncation. The header must be flushed first.
	wasAborted := true
	defer func() {
		if wasAborted {
			client.flush()
		}
	}()
	reverseProxy.ServeHTTP(client, r)
	wasAborted = false
	return err
}

func removeCORSHeaders(response *http.Response) error {
	maps.DeleteFunc(response.Header, func(name string, _ []string) bool {
		return strings.HasPrefix(name, "Access-Control-")
	})
	return nil
}

const (
	// discardTimeout limits how long the remainder of a rejected upload is drained. Draining is necessary because
	// many clients read the response only after sending the entire body. Draining also stops when the client is idle.
	discardTimeout = 5 * time.Second
	// A rejected upload of at most maxSmallUploadBytes is drained before the response, which keeps the connection
	// reusable.
	maxSmallUploadBytes = 256 << 10
)

// A clientWriter flushes each response chunk immediately and handles an upload that is still in progress.
type clientWriter struct {
	http.ResponseWriter
	upload         upload
	isSmallUpload  bool  // isSmallUpload is true if the request body can be drained before an error response.
	remainingBytes int64 // remainingBytes is the unwritten part of Content-Length, or negative without that header.
}

func newClientWriter(w http.ResponseWriter, r *http.Request) *clientWriter {
	client := &clientWriter{
		ResponseWriter: w, upload: upload{body: r.Body},
		isSmallUpload: r.ContentLength > 0 && r.ContentLength <= maxSmallUploadBytes && r.Header["Expect"] == nil,
	}
	if r.ContentLength == 0 {
		client.upload.reachedEOF.Store(true)
	} else { // A provider may respond while the client is still sending the request body.
		http.NewResponseController(w).EnableFullDuplex()
	}
	return client
}

func (w *clientWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *clientWriter) WriteHeader(status int) {
	if status >= http.StatusOK {
		header := w.Header()
		// A nil value prevents net/http from adding a default header.
		for _, name := range []string{"Content-Type", "Date"} {
			if header[name] == nil {
				header[name] = nil
			}
		}
		// net/http cannot safely reuse a full-duplex connection whose request body may never be read to EOF.
		if !w.upload.reachedEOF.Load() {
			header.Set("Connection", "close")
		}
		w.remainingBytes = -1
		if length := header["Content-Length"]; len(length) > 0 {
			w.remainingBytes, _ = strconv.ParseInt(length[0], 10, 64)
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

// Write flushes every chunk except the last one of a response with a Content-Length. The server flushes that chunk
// when the handler returns, after the log line is recorded.
func (w *clientWriter) Write(chunk []byte) (int, error) {
	n, err := w.ResponseWriter.Write(chunk)
	w.remainingBytes -= int64(n)
	if w.remainingBytes != 0 {
		w.flush()
	}
	return n, err
}

func (w *clientWriter) flush() { w.ResponseWriter.(http.Flusher).Flush() }

func (w *clientWriter) rejectRequest(err *pipelineError) {
	w.upload.Close()
	if w.isSmallUpload && !w.upload.reachedEOF.Load() {
		w.drainUpload(uploadIdleTimeout)
	}
	writeError(w, err.clientAPI, err.apiError)
}

func (w *clientWriter) discardUpload() {
	w.upload.Close()
	if !w.upload.reachedEOF.Load() {
		w.flush()
		w.drainUpload(discardTimeout)
	}
}

// drainUpload discards the remaining request body. After a timeout the read deadline remains set, so that
// the server does not wait for the remainder either.
func (w *clientWriter) drainUpload(timeout time.Duration) {
	controller, buffer := http.NewResponseController(w.ResponseWriter), copyBuffers.Get()
	defer copyBuffers.Put(buffer)
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); {
		controller.SetReadDeadline(time.Now().Add(uploadIdleTimeout))
		_, err := w.upload.body.Read(buffer)
		if err == io.EOF {
			w.upload.reachedEOF.Store(true)
			controller.SetReadDeadline(time.Time{})
		}
		if err != nil {
			return
		}
	}
}
