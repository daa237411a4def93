package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// This file implements --record and --replay as an http.RoundTripper that wraps routing, authentication and metering.

// maxListedFailures is the maximum number of failed requests that are printed when a run ends.
const maxListedFailures = 5

// maxComparedMisses is the number of unrecorded requests that are compared with every recording. Without this limit,
// a change that affects all prompts would require quadratic time.
const maxComparedMisses = 100

// A recorder serves the requests of one run from a recordingDirectory.
type recorder struct {
	directory  *recordingDirectory
	isReplay   bool
	modelRules []string // modelRules are part of each request's identity.
	onClose    func()   // onClose saves the description of a recorded run; it is nil under --replay.

	loadIdentities func() []namedIdentity // loadIdentities reads every recording; only explainMiss calls it.
	savedCount     atomic.Int64
	missCount      atomic.Int64

	mu           sync.Mutex
	sequences    map[string]*responseSequence // The key is the request's digest.
	failureCount int
	failures     []string          // failures contains up to maxListedFailures distinct messages.
	unsaved      map[string]string // unsaved describes each request whose response was not saved, by digest.
}

// A responseSequence tracks the responses to equal requests.
type responseSequence struct {
	mu           sync.Mutex
	requestCount int
	last         *recordedResponse // last is the response that --replay repeats after the end of the sequence.
}

type namedIdentity struct {
	fileName string
	identity jsonValue
}

func newRecorder(directory *recordingDirectory, isReplay bool, modelRules []string) *recorder {
	rec := &recorder{
		directory: directory, isReplay: isReplay, modelRules: modelRules, sequences: map[string]*responseSequence{},
		unsaved: map[string]string{},
	}
	rec.loadIdentities = sync.OnceValue(func() (identities []namedIdentity) {
		for _, name := range directory.listFiles(".") {
			if exchange, err := directory.readFile[recordedExchange](name); err == nil {
				exchange.Request.JSON.Compact(lenientJSON)
				identity, _ := parseJSON(exchange.Request.encode())
				identities = append(identities, namedIdentity{name, identity})
			}
		}
		return identities
	})
	return rec
}

// A recordingTransport serves requests from its recorder, and forwards unrecorded requests to next.
type recordingTransport struct {
	*recorder
	next *pipeline
}

func (t recordingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	req := t.next.newRequest(r)
	defer req.release()
	if r.Method == http.MethodGet {
		// Codex falls back from a WebSocket to HTTP only if it receives the router's status 426.
		if _, err := t.next.router.routeRequest(r.Context(), req); req.isCatalog || isUnservedRoute(err) {
			return t.next.RoundTrip(r)
		}
	}
	identity, body, err := t.readIdentity(r, req)
	var recorded *recordedResponse
	digest := computeDigest(identity.encode())
	if err == nil {
		recorded, err = t.findResponse(digest)
	}
	switch {
	case err != nil:
		return nil, &pipelineError{t.next.recordRejection(req, plan{}, err), req.api}
	case recorded != nil:
		req.model = parseRequestModel(req.path, identity.JSON)
		t.next.dispatcher.meter.recordReplay(req, recorded.Status)
		return recorded.buildResponse("http://" + r.Host), nil
	}
	forwarded := *r
	forwarded.Body, forwarded.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	if t.isReplay {
		return nil, &pipelineError{t.next.recordRejection(req, plan{}, t.rejectMiss(&forwarded, &identity)), req.api}
	}
	return t.forwardRequest(&forwarded, digest, identity)
}

// isUnservedRoute reports whether err, which may be nil, is the router's error for a route that no provider serves.
// Agents probe such routes, and a replay repeats the error without a recording.
func isUnservedRoute(err *apiError) bool {
	return err != nil && !err.isUpstream && (err.code == "unknown_url" || err.code == "upgrade_required")
}

// rejectMiss returns the error for a request that has no recorded response under --replay.
func (t recordingTransport) rejectMiss(r *http.Request, identity *requestIdentity) *apiError {
	req := t.next.newRequest(r)
	defer req.release()
	if _, err := t.next.router.routeRequest(r.Context(), req); isUnservedRoute(err) {
		return err
	}
	return t.recordFailure("not_recorded", t.explainMiss(identity))
}

// readIdentity reads the entire request body, and returns the request's identity and the decompressed body.
func (t recordingTransport) readIdentity(r *http.Request, req *request) (requestIdentity, []byte, *apiError) {
	if req.isWebSocket {
		return requestIdentity{}, nil, newBadRequestError("a WebSocket cannot be recorded or replayed; " +
			"run this client without --record and --replay")
	}
	if !req.canBufferBody() {
		return requestIdentity{}, nil, newUnsupportedEncodingError(req)
	}
	if err := req.bufferBody(r.Context(), &t.next.router.bodyBudget); err != nil {
		if err.status == http.StatusRequestEntityTooLarge {
			err.message = "the request body exceeds the recording limit of " + formatByteSize(maxRoutedBodyBytes)
		}
		return requestIdentity{}, nil, err
	}
	body := bytes.Clone(req.body.data)
	req.release() // The pipeline buffers a forwarded body again, within the same budget.
	route := req.path
	if !strings.HasPrefix(route, "/pks/") && req.defaultProvider != nil {
		route = providersPath + "/" + req.defaultProvider.name + route
	}
	if req.query != "" {
		route += "?" + req.query
	}
	return newRequestIdentity(r.Method, route, t.modelRules, r.Header.Get("Content-Type"), body), body, nil
}

func parseRequestModel(path string, body []byte) string {
	fields, _ := inspectRequest(body)
	return cmp.Or(fields.modelSpan.decodeString(body), findEndpoint(path).parseModel(path))
}

// findResponse returns the next recorded response to the request with digest, or nil if there is none.
func (rec *recorder) findResponse(digest string) (*recordedResponse, *apiError) {
	rec.mu.Lock()
	sequence := cmp.Or(rec.sequences[digest], new(responseSequence))
	rec.sequences[digest] = sequence
	rec.mu.Unlock()

	sequence.mu.Lock()
	defer sequence.mu.Unlock()
	if sequence.last != nil {
		return sequence.last, nil
	}
	readResponse := func(number int) (*recordedResponse, error) {
		exchange, err := rec.directory.readFile[recordedExchange](formatExchangeName(digest, number))
		return &exchange.Response, err
	}
	recorded, err := readResponse(sequence.requestCount + 1)
	switch {
	case err == nil:
		sequence.requestCount++
		return recorded, nil
	case err != fs.ErrNotExist:
	case !rec.isReplay:
		sequence.requestCount++
		return nil, nil
	case sequence.requestCount == 0:
		return nil, nil
	default:
		if recorded, err = readResponse(sequence.requestCount); err == nil {
			sequence.last = recorded
			return recorded, nil
		}
	}
	return nil, rec.recordFailure("invalid_recording", formatErrorWithHints(err))
}

// explainMiss returns a message with the first field in which identity differs from the most similar recording.
func (rec *recorder) explainMiss(identity *requestIdentity) string {
	message := identity.formatRequestLine() + " is not recorded in " + rec.directory.path
	const hint = "; record it with --record"
	if rec.missCount.Add(1) > maxComparedMisses {
		return message + hint
	}
	actual, _ := parseJSON(identity.encode())
	nearest, nearestName := requestDifference{count: math.MaxInt}, ""
	for _, candidate := range rec.loadIdentities() {
		difference := compareIdentities(candidate.identity, actual)
		if difference.count > 0 && difference.isCloserMatch(nearest) {
			nearest, nearestName = difference, candidate.fileName
		}
	}
	if nearestName != "" {
		message += fmt.Sprintf("; compared with %s, %s", formatExcerpt(nearestName), nearest)
	}
	return message + hint
}

// recordFailure returns an error with status 400, which SDKs do not retry, and causes the run to exit with an error.
func (rec *recorder) recordFailure(code, message string) *apiError {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.failureCount++
	if len(rec.failures) < maxListedFailures && !slices.Contains(rec.failures, message) {
		rec.failures = append(rec.failures, message)
	}
	return &apiError{status: http.StatusBadRequest, code: code, message: message}
}

// recordUnsavedResponse records why the response to a forwarded request was not saved.
func (rec *recorder) recordUnsavedResponse(digest string, identity *requestIdentity, reason string) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.unsaved[digest] = identity.formatRequestLine() + ": " + reason
}

// close saves the run's description, and prints a warning for each request that has no recorded response. rec may be
// nil.
func (rec *recorder) close() {
	if rec == nil || rec.isReplay {
		return
	}
	rec.onClose()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	var lines []string
	for digest, line := range rec.unsaved {
		if _, err := rec.directory.root.Stat(formatExchangeName(digest, 1)); err != nil { // A retry may have succeeded.
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	lines = slices.Compact(lines)
	for _, line := range lines[:min(len(lines), maxListedFailures)] {
		runWithExitTimeout(func() { warnf("a request was not recorded, so --replay will reject it: %s", line) })
	}
}

// checkFailures returns an error if a request could not be replayed or saved. rec may be nil.
func (rec *recorder) checkFailures() error {
	if rec == nil {
		return nil
	}
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.failureCount == 0 {
		return nil
	}
	message := fmt.Sprintf("requests that could not be replayed or recorded: %d", rec.failureCount)
	return &commandError{exitCode: exitFailure, message: message, details: rec.failures}
}
