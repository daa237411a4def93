package main

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// This file implements the request log of --log: the record of an attempt and its JSON encoding.

// A logLine is the record of one attempt, or of a request that pks rejected.
type logLine struct {
	startTime                     time.Time
	provider, method, path, model string
	status                        int

	kind             callKind
	counts           tokenCounts
	cost             optionalDollars
	requestedModel   string // requestedModel is "" unless it differs from model.
	api, upstreamAPI *api   // Both APIs are nil unless the request was translated.
	errorCode        string
	isRejected       bool
	isReplayed       bool

	upstreamURL, requestID string
	firstByteTime          time.Time // firstByteTime is zero if the provider sent no response.
	errorMessage           string
	lastByteTime           time.Time // lastByteTime is the request's send time if no byte was received.
}

func newLogLine(req *request, t target, upstreamPath string) logLine {
	line := logLine{startTime: req.startTime, method: req.method, path: req.path, model: t.id}
	if t.provider != nil {
		line.provider = t.provider.name
		if t.id == "" {
			line.model = t.provider.parsePathModel(upstreamPath)
		}
	}
	if req.model != line.model {
		line.requestedModel = req.model
	}
	return line
}

// getErrorCode derives the code from status, because providers' error codes are inconsistent and untrusted.
func getErrorCode(status int) string {
	switch status {
	case http.StatusUnauthorized:
		return "unauthorized"
	case http.StatusPaymentRequired:
		return "payment_required"
	case http.StatusForbidden:
		return "forbidden"
	case http.StatusNotFound:
		return "not_found"
	case http.StatusRequestTimeout, http.StatusGatewayTimeout:
		return "timeout"
	case http.StatusRequestEntityTooLarge:
		return "request_too_large"
	case http.StatusTooManyRequests:
		return "rate_limited"
	case http.StatusServiceUnavailable, 529: // 529 is specific to Anthropic.
		return "overloaded"
	}
	switch status / 100 {
	case 4:
		return "bad_request"
	case 5:
		return "upstream_error"
	}
	return ""
}

func (l *logLine) spend() spend {
	return spend{l.counts.input.value + l.counts.output.value, l.cost.value}
}

// setWorstCase records the reserved amount of r, for a request whose actual token counts may never be known.
func (l *logLine) setWorstCase(r *reservation) {
	l.counts = tokenCounts{
		input:      tokenCount{r.inputTokens, true},
		output:     tokenCount{r.amount.tokens - r.inputTokens, true},
		isEstimate: true,
	}
	l.cost = optionalDollars{r.amount.cost, r.inputRate+r.outputRate > 0}
}

const logTimeFormat = "2006-01-02T15:04:05.000Z"

// appendLogTime appends timestamp in logTimeFormat. It uses time.RFC3339, for which package time has a fast path.
func appendLogTime(buffer []byte, timestamp time.Time) []byte {
	buffer, millis := timestamp.UTC().AppendFormat(buffer, time.RFC3339), timestamp.Nanosecond()/1e6
	return append(buffer[:len(buffer)-1], '.', byte('0'+millis/100), byte('0'+millis/10%10), byte('0'+millis%10), 'Z')
}

// appendJSON encodes the line manually, because encoding/json/v2 adds about 5% to the CPU time of a request. The
// field names are part of the stable interface.
func (l *logLine) appendJSON(line []byte) []byte {
	w := jsonLineBuilder(appendLogTime(append(line, `{"time":"`...), l.startTime))
	w = appendJSONString(append(w, `","provider":`...), sanitizeText(l.provider))
	w.appendString(`,"method":`, l.method)
	w.appendString(`,"path":`, l.path)
	w.appendInt(`,"status":`, int64(l.status))
	w.appendInt(`,"ms":`, time.Since(l.startTime).Milliseconds())
	w.appendString(`,"model":`, l.model)
	w.appendUsage(l)
	w.appendString(`,"asked":`, l.requestedModel)
	if l.api != nil {
		w.appendString(`,"api":`, l.api.name)
		w.appendString(`,"upstream_api":`, l.upstreamAPI.name)
	}
	w.appendString(`,"upstream_url":`, l.upstreamURL)
	if !l.firstByteTime.IsZero() {
		w.appendInt(`,"first_byte_ms":`, l.firstByteTime.Sub(l.startTime).Milliseconds())
	}
	w.appendString(`,"request_id":`, l.requestID)
	w.appendString(`,"error":`, l.errorCode)
	w.appendString(`,"message":`, l.errorMessage)
	if l.errorCode != "" && !l.lastByteTime.IsZero() {
		w.appendInt(`,"idle_ms":`, time.Since(l.lastByteTime).Milliseconds())
	}
	w.appendFlag(`,"forwarded":false`, l.isRejected)
	w.appendFlag(`,"replayed":true`, l.isReplayed)
	return append(w, "}\n"...)
}

// A jsonLineBuilder builds one line of JSON. Its methods omit unknown values.
type jsonLineBuilder []byte

func (w *jsonLineBuilder) appendString(name, value string) {
	if value != "" {
		*w = appendJSONString(append(*w, name...), sanitizeText(value))
	}
}

func (w *jsonLineBuilder) appendInt(name string, value int64) {
	*w = strconv.AppendInt(append(*w, name...), value, 10)
}

func (w *jsonLineBuilder) appendTokenCount(name string, count tokenCount) {
	if count.isKnown {
		w.appendInt(name, count.value)
	}
}

func (w *jsonLineBuilder) appendFlag(member string, isSet bool) {
	if isSet {
		*w = append(*w, member...)
	}
}

func (w *jsonLineBuilder) appendUsage(l *logLine) {
	w.appendTokenCount(`,"input_tokens":`, l.counts.input)
	w.appendTokenCount(`,"output_tokens":`, l.counts.output)
	w.appendTokenCount(`,"cached_tokens":`, l.counts.cached)
	w.appendTokenCount(`,"cache_write_tokens":`, l.counts.cacheWrite)
	w.appendTokenCount(`,"reasoning_tokens":`, l.counts.reasoning)
	if l.cost.isKnown {
		*w = append(append(*w, `,"cost":`...), l.cost.value.String()...)
	}
	w.appendFlag(`,"estimated":true`, l.counts.isEstimate)
}

func openRequestLog(path string) (*lineWriter, error) {
	l := newLineWriter(path)
	var warnOnce sync.Once
	l.onError = func(err error) {
		warnOnce.Do(func() { warnf("the log is incomplete, but requests are still served: %v", err) })
	}
	info, err := os.Stat(path)
	if err == nil {
		// Reopening a redirected stream would create a second file offset, and the two writers would overwrite each
		// other.
		for _, stream := range []*os.File{os.Stderr, os.Stdout} {
			if streamInfo, err := stream.Stat(); err == nil && os.SameFile(info, streamInfo) {
				l.file = stream
				return l, nil
			}
		}
	}
	const appendFlags = os.O_WRONLY | os.O_APPEND | os.O_CREATE
	l.open = func() (*os.File, error) { return os.OpenFile(path, appendFlags, 0o600) }
	l.file, err = os.OpenFile(path, appendFlags|syscall.O_NONBLOCK, 0o600)
	isFIFOWithoutReader := errors.Is(err, syscall.ENXIO) && info != nil && info.Mode()&os.ModeNamedPipe != 0
	if err != nil && !isFIFOWithoutReader {
		return nil, newCommandError(fmt.Sprintf("cannot open the log %s: %v", path, unwrapCause(err)),
			"set --log to a file in a writable directory")
	}
	return l, nil
}
