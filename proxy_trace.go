package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// This file implements --trace, which writes one file per attempt with the client and upstream exchanges. The tracer
// wraps the handler and the transport, so that their code is independent of tracing.

const (
	maxTracedBodyBytes   = 16 << 20
	maxTraceBacklogBytes = 96 << 20
	// traceBatchDelay is the write delay that allows the trace of a short request to be written in one system call.
	traceBatchDelay = 10 * time.Millisecond
)

// A tracer writes trace files asynchronously, so that disk I/O never blocks a request.
type tracer struct {
	directory, runID string
	root             *os.Root // root prevents following symlinks that a sandboxed command creates to escape directory.
	requestCount     atomic.Int64

	backgroundWriter
	firstErr error // firstErr is guarded by backgroundWriter.mu.
}

// openTrace creates directory and returns its tracer. It returns nil if directory is "". A new directory is excluded
// from Git, because traces contain prompts.
func openTrace(directory string) (*tracer, error) {
	if directory == "" {
		return nil, nil
	}
	var root *os.Root
	_, statErr := os.Lstat(directory)
	err := os.MkdirAll(directory, 0o700)
	if err == nil {
		root, err = os.OpenRoot(directory)
	}
	if err == nil && statErr != nil {
		err = root.WriteFile(".gitignore", []byte("*\n"), 0o600)
	}
	if err != nil {
		message := fmt.Sprintf("cannot use the trace directory %s: %v", directory, unwrapCause(err))
		return nil, newCommandError(message, "set --trace to a writable directory")
	}
	runID := strings.ToLower(rand.Text()[:4])
	return &tracer{directory: directory, runID: runID, root: root, maxBacklogBytes: maxTraceBacklogBytes}, nil
}

// A traceFile is the output for one attempt. Its fields are guarded by tracer.mu.
type traceFile struct {
	queue       writeQueue
	lastSection *traceSection // lastSection is the section whose heading was written last.
	endsMidLine bool
}

func (t *tracer) newFile(name string) *traceFile {
	return &traceFile{queue: writeQueue{write: func(data []byte) { t.recordError(t.appendToFile(name, data)) }}}
}

func (t *tracer) enqueueText(file *traceFile, section *traceSection, timestamp time.Time, text string) {
	isQueued := t.enqueue(&file.queue, traceBatchDelay, func(buffer []byte) []byte {
		if file.lastSection != section {
			if file.endsMidLine {
				buffer = append(buffer, '\n')
			}
			buffer = append(timestamp.AppendFormat(buffer, "=== 15:04:05.000 "), section.name+"\n"...)
		}
		file.lastSection, file.endsMidLine = section, !strings.HasSuffix(text, "\n")
		return append(buffer, text...)
	})
	if !isQueued {
		t.recordError(errors.New("the queue of pending disk writes exceeded its size limit"))
	}
}

func (t *tracer) appendToFile(name string, data []byte) error {
	file, err := t.root.OpenFile(name, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return cmp.Or(err, file.Close())
}

func (t *tracer) recordError(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.firstErr = cmp.Or(t.firstErr, err)
}

func (t *tracer) close() {
	if t == nil {
		return
	}
	runWithExitTimeout(func() {
		t.flush()
		t.mu.Lock()
		err := t.firstErr
		t.mu.Unlock()
		if err != nil {
			warnf("the trace in %s is incomplete: %v", t.directory, unwrapCause(err))
		}
	})
}

// A tracedRequest traces one client request, with one file per attempt.
type tracedRequest struct {
	tracer    *tracer
	name      string
	header    http.Header // header is the client's request header.
	query     string
	startTime time.Time

	mu            sync.Mutex
	clientChunks  []string // clientChunks contains the client's request, which is written to each file.
	clientSection *traceSection
	attemptCount  int
	file          *traceFile // file belongs to the latest attempt.
}

type traceContextKey struct{}

// beginRequest starts tracing r, and returns a copy of r whose body is recorded as it is read.
func (t *tracer) beginRequest(r *http.Request) (*tracedRequest, *http.Request) {
	trace := &tracedRequest{tracer: t, header: r.Header.Clone(), query: r.URL.RawQuery, startTime: time.Now()}
	trace.name = fmt.Sprintf("%s-%s-%04d", trace.startTime.Format("20060102-150405"), t.runID, t.requestCount.Add(1))
	trace.clientSection = &traceSection{name: "client request"}
	trace.clientSection.emit = func(text string) {
		trace.mu.Lock()
		defer trace.mu.Unlock()
		trace.clientChunks = append(trace.clientChunks, text)
		if trace.file != nil {
			t.enqueueText(trace.file, trace.clientSection, time.Now(), text)
		}
	}
	trace.clientSection.writeHeader(r.Method+" "+r.RequestURI, r.Header, nil)
	r = r.WithContext(context.WithValue(r.Context(), traceContextKey{}, trace))
	r.Body = trace.clientSection.teeRequestBody(r.Body)
	return trace, r
}

// startSection returns a new section. It starts a new file if isNewAttempt is true or no file exists yet.
func (trace *tracedRequest) startSection(name string, isNewAttempt bool) *traceSection {
	trace.mu.Lock()
	defer trace.mu.Unlock()
	if isNewAttempt || trace.file == nil {
		trace.attemptCount++
		trace.file = trace.tracer.newFile(trace.name + "-" + strconv.Itoa(trace.attemptCount) + ".txt")
		for _, text := range trace.clientChunks {
			trace.tracer.enqueueText(trace.file, trace.clientSection, trace.startTime, text)
		}
	}
	section, file := &traceSection{name: name}, trace.file
	section.emit = func(text string) { trace.tracer.enqueueText(file, section, time.Now(), text) }
	return section
}

// wrapHandler traces the requests to next, except unauthenticated requests and successful requests to local routes.
func (t *tracer) wrapHandler(next http.Handler, token string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !hasToken(r, token) {
			next.ServeHTTP(w, r)
			return
		}
		trace, r := t.beginRequest(r)
		traced, endErr := &tracedWriter{ResponseWriter: w, request: trace}, errors.New("the response was truncated")
		defer func() {
			trace.clientSection.close(errBodyNotFullyRead)
			traced.section.close(cmp.Or(endErr, context.Cause(r.Context()), io.EOF))
		}()
		next.ServeHTTP(traced, r)
		endErr = nil
	})
}

type tracedWriter struct {
	http.ResponseWriter
	request *tracedRequest
	section *traceSection // section is nil while the response is not being recorded.
}

func (w *tracedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
func (w *tracedWriter) Flush()                      { w.ResponseWriter.(http.Flusher).Flush() }

func (w *tracedWriter) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.section = w.request.startResponseSection(status, w.Header())
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *tracedWriter) Write(chunk []byte) (int, error) {
	w.section.writeBody(chunk)
	return w.ResponseWriter.Write(chunk)
}

func (trace *tracedRequest) startResponseSection(status int, header http.Header) *traceSection {
	if status < http.StatusBadRequest && trace.attemptCount == 0 {
		return nil
	}
	section := trace.startSection("client response", false)
	section.writeHeader(fmt.Sprint(status, " ", http.StatusText(status)), header, nil)
	return section
}

// recordInProcessResponse records the response or error for pks ask, which does not use the HTTP handler.
func (trace *tracedRequest) recordInProcessResponse(response *http.Response, err *apiError) {
	if err == nil {
		response.Body = trace.startResponseSection(response.StatusCode, response.Header).teeBody(response.Body)
		return
	}
	section := trace.startResponseSection(err.status, err.header)
	section.writeBody(apiChat.encodeError(err))
	section.close(io.EOF)
}

type tracedTransport struct{ next http.RoundTripper }

func (t tracedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	trace := r.Context().Value(traceContextKey{}).(*tracedRequest)
	requestSection := trace.startSection("upstream request", true)
	requestSection.writeHeader(r.Method+" "+trace.redactURL(r.URL), r.Header, trace.header)
	if r.Body != nil {
		r = r.WithContext(r.Context())
		r.Body = requestSection.teeRequestBody(r.Body)
	}
	response, err := t.next.RoundTrip(r)
	responseSection := trace.startSection("upstream response", false)
	if err != nil {
		responseSection.close(cmp.Or(context.Cause(r.Context()), err))
		return nil, err
	}
	responseSection.writeHeader(response.Status, response.Header, nil)
	if response.StatusCode == http.StatusSwitchingProtocols {
		responseSection.emit("[WebSocket frames are not traced]\n")
	} else {
		response.Body = &tracedBody{ReadCloser: response.Body, section: responseSection, mayEndUnread: true}
	}
	return response, nil
}

// nonSecretParameters are the query parameters that pks generates. Any other parameter that the client did not send
// comes from the base URL, and may be an API key.
var nonSecretParameters = []string{"alt", "api-version", "model", "deployment"}

func (trace *tracedRequest) redactURL(requestURL *url.URL) string {
	baseURL, query, hasQuery := strings.Cut(requestURL.Scheme+"://"+requestURL.Host+requestURL.RequestURI(), "?")
	if !hasQuery {
		return baseURL
	}
	parameters := strings.Split(query, "&")
	for i, parameter := range parameters {
		name, _, _ := strings.Cut(parameter, "=")
		if !slices.Contains(nonSecretParameters, name) && !strings.Contains("&"+trace.query+"&", "&"+parameter+"&") {
			parameters[i] = parameter[:strings.IndexByte(parameter, '=')+1] + redactionPlaceholder
		}
	}
	return baseURL + "?" + strings.Join(parameters, "&")
}

// A traceSection records one HTTP message. It emits only complete lines, so that no credential is split before
// redaction.
type traceSection struct {
	name string
	emit func(text string)

	mu            sync.Mutex
	encoding      string
	pendingChunks []string // pendingChunks contains the incomplete last line, or an entire compressed body.
	size          int
	isClosed      bool
}

// nonSecretHeaders are the headers that pks generates. Any other header that pks adds or changes comes from the
// provider's stored configuration, and is redacted.
var nonSecretHeaders = []string{
	"Content-Type", "Accept-Encoding", "User-Agent", "Connection", "Upgrade", anthropicVersionHeader, betaHeader,
}

// writeHeader emits firstLine and the redacted header. clientHeader is nil except for an upstream request.
func (s *traceSection) writeHeader(firstLine string, header, clientHeader http.Header) {
	s.encoding = getContentEncoding(header)
	text := append(append(make([]byte, 0, 512), firstLine...), '\n')
	for _, name := range slices.Sorted(maps.Keys(header)) {
		isStored := clientHeader != nil && !slices.Contains(nonSecretHeaders, name) &&
			!slices.Equal(header[name], clientHeader[name])
		isSecret := strings.HasSuffix(name, "Authorization") || strings.HasSuffix(name, "Cookie") ||
			slices.Contains(keyHeaders, name)
		for _, value := range header[name] {
			if isStored || isSecret {
				value = redactionPlaceholder
			}
			text = append(append(append(append(text, name...), ": "...), value...), '\n')
		}
	}
	s.emit(redactPreservingEscapes(string(append(text, '\n'))))
}

func (s *traceSection) writeBody(chunk []byte) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	remainingBytes := maxTracedBodyBytes - s.size
	s.size += len(chunk)
	if s.isClosed || remainingBytes <= 0 {
		return
	}
	chunk = chunk[:min(len(chunk), remainingBytes)]
	if end := bytes.LastIndexByte(chunk, '\n'); end >= 0 && s.encoding == "" {
		s.emit(redactPreservingEscapes(strings.Join(append(s.pendingChunks, string(chunk[:end+1])), "")))
		s.pendingChunks, chunk = nil, chunk[end+1:]
	}
	if len(chunk) > 0 {
		s.pendingChunks = append(s.pendingChunks, string(chunk))
	}
}

// close emits the buffered text. endErr is io.EOF if the message is complete.
func (s *traceSection) close(endErr error) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed {
		return
	}
	pendingText, isTruncated, annotation := strings.Join(s.pendingChunks, ""), s.size > maxTracedBodyBytes, ""
	s.isClosed, s.pendingChunks = true, nil
	switch {
	case s.encoding == "gzip":
		pendingText = string(decompressWithLimit([]byte(pendingText), maxTracedBodyBytes+1))
		isTruncated = isTruncated || len(pendingText) > maxTracedBodyBytes
	case s.encoding != "":
		pendingText, annotation = "", fmt.Sprintf("[%d bytes in the encoding %q]\n", s.size, s.encoding)
	}
	text := redactPreservingEscapes(pendingText)
	if isTruncated || endErr != io.EOF { // The last word may be a partial credential.
		text = strings.TrimRightFunc(text, func(r rune) bool { return !strings.ContainsRune(" \n\"{}[],", r) })
	}
	if isTruncated {
		annotation += fmt.Sprintf("[truncated: a trace records at most %s of a body]\n",
			formatByteSize(maxTracedBodyBytes))
	}
	if errors.Is(endErr, context.Canceled) {
		annotation += "[ended early: the client disconnected]\n"
	} else if endErr != io.EOF {
		annotation += "[ended early: " + sanitizeText(endErr.Error()) + "]\n"
	}
	if annotation != "" && text != "" && !strings.HasSuffix(text, "\n") {
		text += "\n"
	}
	if text+annotation != "" {
		s.emit(text + annotation)
	}
}

func (s *traceSection) teeBody(body io.ReadCloser) io.ReadCloser {
	return &tracedBody{ReadCloser: body, section: s}
}

// teeRequestBody records an in-memory body immediately, and returns a reader type that net/http sends together with
// the header. It records any other body as it is read.
func (s *traceSection) teeRequestBody(body io.ReadCloser) io.ReadCloser {
	inMemory, isInMemory := body.(io.WriterTo)
	if !isInMemory {
		return s.teeBody(body)
	}
	var content bytes.Buffer
	inMemory.WriteTo(&content)
	s.writeBody(content.Bytes())
	s.close(io.EOF)
	if content.Len() == 0 {
		return http.NoBody
	}
	return io.NopCloser(&content)
}

var errBodyNotFullyRead = errors.New("pks stopped reading before the end of the body")

type tracedBody struct {
	io.ReadCloser
	section      *traceSection
	mayEndUnread bool // mayEndUnread is set if pks may close the body after its final event, before EOF.
	endsWithLine bool
}

func (b *tracedBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer)
	b.section.writeBody(buffer[:n])
	b.endsWithLine = n > 0 && buffer[n-1] == '\n'
	if err != nil {
		b.section.close(err)
	}
	return n, err
}

func (b *tracedBody) Close() error {
	if b.mayEndUnread && b.endsWithLine {
		b.section.close(io.EOF)
	}
	b.section.close(errBodyNotFullyRead)
	return b.ReadCloser.Close()
}
