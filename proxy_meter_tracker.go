package main

import (
	"compress/gzip"
	"io"
	"net/http"
	"time"
)

// This file observes a response as it is relayed, for its token counts and for the times at which text arrives.

// trackUsage wraps the body of an untranslated response, so that it is scanned for token counts as it is read.
func (c *meteredCall) trackUsage(response *http.Response) {
	if c == nil || response.StatusCode/100 != 2 {
		return
	}
	// Some servers send the wrong Content-Type, so that header is trusted only for calls that use no tokens.
	kind, encoding := c.line.kind, getContentEncoding(response.Header)
	hasNoCounts := !kind.usesTokens() && !mayBeJSON(response.Header) ||
		kind == freeCall && (isStoredResponsePath(c.path) || !c.meter.isMetered())
	if hasNoCounts || encoding != "" && encoding != "gzip" {
		return
	}
	t := &c.tracker
	t.call, t.source, response.Body = c, response.Body, t
	t.scanner.isModelKnown = c.line.model != "" || c.uploadedModel.Load() != nil
	t.needsResponseID = c.turn != nil && (c.endpoint.op.api == apiResponses || c.endpoint.suffix == "/interactions")
	if encoding == "gzip" {
		compressed, compressedWriter := io.Pipe()
		t.compressedWriter, t.decompressionDone = compressedWriter, make(chan struct{})
		go t.decompressBody(compressed)
	}
}

// isStoredResponsePath reports whether a GET of path returns a stored object that repeats the token counts of the
// original request.
func isStoredResponsePath(path string) bool {
	return containsAny(path, "/responses/", "/interactions/", "/completions/", "/batches/", "/runs/")
}

// trackTranslatedText records the progress of a translated response's text. Call it after each read from translator.
func (c *meteredCall) trackTranslatedText(translator *responseTranslator) {
	if c != nil {
		c.textClock.recordProgress(translator.buildUsageReport().textBytes, time.Now())
	}
}

// A usageTracker wraps a response body and scans it for token counts as it is read.
type usageTracker struct {
	call              *meteredCall
	source            io.ReadCloser
	scanner           usageScanner
	lastChunkTime     time.Time
	compressedWriter  *io.PipeWriter
	decompressionDone chan struct{}

	needsResponseID bool
	prefix          []byte // prefix buffers the response until its id is found.
	responseID      string
}

func (t *usageTracker) Read(buffer []byte) (int, error) {
	n, err := t.source.Read(buffer)
	if t.compressedWriter != nil {
		t.compressedWriter.Write(buffer[:n])
	} else if n > 0 {
		t.Write(buffer[:n])
	}
	return n, err
}

// Write scans a chunk of the decoded response.
func (t *usageTracker) Write(chunk []byte) (int, error) {
	// The scanner extrapolates text to the events that it skips, so it must not skip the keep-alive events of a pause.
	const minPause = 20 * time.Millisecond
	now := time.Now()
	if now.Sub(t.lastChunkTime) > minPause {
		t.scanner.skippableBytes = 0
	}
	t.lastChunkTime = now
	t.scanner.Write(chunk)
	t.call.textClock.recordProgress(t.scanner.partialReport.textBytes, now)
	if t.needsResponseID || t.responseID != "" {
		t.trackStoredResponse(chunk)
	}
	return len(chunk), nil
}

// trackStoredResponse stores the counts before the client receives them, because the client may continue the response
// before the attempt is settled.
func (t *usageTracker) trackStoredResponse(chunk []byte) {
	if t.needsResponseID {
		t.prefix = append(t.prefix, chunk...)
		var isConclusive bool
		t.responseID, isConclusive = parseResponseID(t.prefix)
		if isConclusive || len(t.prefix) > maxResponsePrefixBytes {
			t.needsResponseID, t.prefix = false, nil
		}
	}
	if t.scanner.accumulator.hasCounts {
		t.call.meter.countedInputs.addStoredResponse(t.call.turn, t.responseID, t.scanner.buildReport().counts)
	}
}

func (t *usageTracker) Close() error { return t.source.Close() }

// decompressBody runs in a separate goroutine because compress/gzip can decompress only from an io.Reader.
func (t *usageTracker) decompressBody(compressed *io.PipeReader) {
	defer close(t.decompressionDone)
	defer compressed.Close()
	if decompressed, err := gzip.NewReader(compressed); err == nil {
		buffer := copyBuffers.Get()
		defer copyBuffers.Put(buffer)
		io.CopyBuffer(t, decompressed, buffer)
	}
}

func (t *usageTracker) finish() usageReport {
	if t.compressedWriter != nil {
		t.compressedWriter.Close()
		<-t.decompressionDone
	}
	return t.scanner.buildReport()
}
