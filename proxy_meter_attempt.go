package main

import (
	"cmp"
	"context"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync/atomic"
	"time"
)

// This file meters one attempt until it is sent: it checks the caps and reserves the worst case.

// A meteredCall is the metering state of one attempt. The methods that an attempt calls accept a nil receiver.
type meteredCall struct {
	meter       *meter
	req         *request
	target      target
	endpoint    *endpoint
	path        string // path is relative to the provider's base URL, and unused for an operation.
	price       price  // price is nil if the price is unknown.
	line        logLine
	reservation reservation
	isAdmitted  bool
	// listing is set if an observed call cannot be priced before the provider's listing arrives.
	listing     *task[*listing]
	inputTokens int64         // inputTokens is the estimate that is used if the provider reports no count.
	bounds      requestBounds // bounds and turn are set only under a cap.
	turn        *conversationTurn

	// The transport's goroutine sets these fields for an unbuffered request body.
	uploadedModel atomic.Pointer[string]
	uploadedBytes atomic.Int64
	outputLimit   atomic.Int64 // outputLimit is the client's output limit, or 0. It is set only without a cap.

	wasWritten atomic.Bool // wasWritten is true after the request was sent. It is set only if the call uses tokens.
	trace      httptrace.ClientTrace
	textClock  textClock
	tracker    usageTracker
}

func (req *request) classifyCall(p plan) callKind {
	switch {
	case req.isWebSocket:
		return uncountableCall
	case req.op.api == nil:
		return p.endpoint.classifyRequest(req.method, p.destination.path)
	}
	return p.endpoint.kind
}

func (m *meter) newCall(req *request, p plan, spec attemptSpec) *meteredCall {
	if m == nil {
		return nil
	}
	c := &meteredCall{
		meter: m, req: req, target: spec.target, endpoint: p.endpoint, path: p.destination.path,
		line: newLogLine(req, spec.target, p.destination.path),
	}
	c.line.kind = req.classifyCall(p)
	c.reservation.line, c.reservation.isRetry = &c.line, spec.isRetry
	c.reservation.isRecordedInLedger = isRecordedInLedger(spec.target.provider)
	if spec.api != req.op.api {
		c.line.api, c.line.upstreamAPI = req.op.api, spec.api
	}
	if m.isMetered() && !c.isRoutedByParent() {
		c.price = m.findPrice(req.catalog, spec.target)
	}
	return c
}

func (c *meteredCall) isRoutedByParent() bool {
	return c.req.op.api != nil && c.target.isRoutedByParent()
}

// checkCaps returns an error if a cap rejects the call. It reserves nothing. Caps fail closed.
func (c *meteredCall) checkCaps() *apiError {
	if c == nil || !c.meter.hasCap() {
		return nil
	}
	m, t, kind := c.meter, c.target, c.line.kind
	isCapped, option := m.maxSpend != spend{}, m.getCostCapOption(t.provider)
	if !isCapped && option != "" && kind == uncountableCall {
		isCapped = c.endpoint.mayBillText(c.path, slices.Equal(c.price, newZeroPrice()))
	}
	switch {
	case isCapped && c.req.isWebSocket:
		return m.newUnmeterableError("a WebSocket")
	case isCapped && kind == uncountableCall:
		return m.newUnmeterableError(c.req.method + " " + formatExcerpt(c.req.path))
	case (isCapped || option != "") && kind.usesTokens() && c.req.fields.background:
		return m.newUnmeterableError("a background request") // The provider continues it after a disconnect.
	case option != "" && kind == uncountableCall && !c.price.isFree() && c.req.method != http.MethodDelete:
		if err := m.checkBudget(); err != nil {
			return err
		}
	}
	err := m.checkCaps(&c.reservation, kind)
	switch {
	case err != nil || !kind.usesTokens() || option == "" || c.price.canPrice(kind):
		return err
	case c.isRoutedByParent():
		return newCapError("price_unknown",
			"the price is unknown because the parent pks selects the model; pass --max-cost to the parent pks")
	case t.id == "":
		return newCapError("price_unknown", option+" requires a price, but the request specifies no model")
	}
	return newCapError("price_unknown", formatMissingPrice(option, t)+"; "+m.formatMissingPriceHint(t))
}

// defaultOutputLimit is the token count reserved when the request sets no output limit and the model's limit is
// unknown.
const defaultOutputLimit = 128_000

// An admission is the result of a successful reservation.
type admission struct {
	outputLimit int64 // outputLimit is the lowered limit, or 0 if the request's limit satisfies the caps.
	limitField  limitField
	hasWaited   bool
}

// reserve reserves the worst case of outbound under every cap, and may wait for other requests to end.
func (c *meteredCall) reserve(ctx context.Context, outbound *upstreamRequest) (admitted admission, err *apiError) {
	if c == nil {
		return admitted, nil
	}
	req, r := c.req, &c.reservation
	switch {
	case req.body == nil && req.contentLength != 0 && mayBeJSON(req.header):
		c.scanUpload()
	case req.body != nil && c.line.kind.usesTokens():
		c.inputTokens = estimateInputTokens(req.body.data)
		if body := req.body.data; !c.meter.hasSpendingCap() {
			c.outputLimit.Store(searchOutputLimit(body, c.endpoint.limitField))
		} else {
			if outbound.translation != nil || containsEnvelope(body) { // Stored responses may have expanded the body.
				body = slices.Concat(outbound.bodyParts...)
			}
			admitted.limitField = c.estimateWorstCase(body, outbound.endpoint)
			if err := c.checkSurcharges(); err != nil {
				return admitted, err
			}
		}
	}
	admitted.hasWaited, err = c.meter.admitRequest(ctx, r)
	c.isAdmitted = err == nil
	if r.isLowered {
		admitted.outputLimit = r.outputTokens
	}
	if c.isAdmitted && r.isRecordedInLedger {
		c.meter.run.recordStart()
		if !c.meter.isMetered() && c.line.kind.usesTokens() && c.meter.ledgerFile != nil {
			c.listing = c.meter.listings.prefetchListing(req.catalog, c.target)
		}
	}
	return admitted, err
}

// estimateWorstCase sets the worst case in c.reservation, and returns the request field that contains the output
// limit.
func (c *meteredCall) estimateWorstCase(body []byte, upstreamEndpoint *endpoint) limitField {
	t, r := c.target, &c.reservation
	if t.entry == nil {
		t.entry = c.req.catalog.findCache(t.provider.name).findCachedModel(t.id)
	}
	spec := buildModelSpec(t, quirks{})
	outputLimitField := upstreamEndpoint.getLimitField(spec)
	c.bounds = computeRequestBounds(body, outputLimitField)
	key := newModelKey(t.provider, t.id)
	c.turn = newConversationTurn(key, body, c.bounds)
	countedTokens, uncounted := c.meter.countedInputs.splitInput(c.turn)
	r.inputTokens = max(countedTokens+c.meter.tokenCalibrations.get(key).estimateTokens(uncounted), 1)
	if countedTokens > 0 {
		c.inputTokens = countedTokens + uncounted.textTokens*minBytesPerToken/bytesPerToken +
			uncounted.fileTokens*tokensPerFile/maxTokensPerPage
	}
	r.inputRate, r.outputRate = c.findMaxRates(r.inputTokens)
	if c.line.kind == generatingCall {
		r.outputTokens = cmp.Or(c.bounds.outputLimit, spec.outputLimit, defaultOutputLimit)
		r.minOutputTokens, r.choiceCount, r.thinkingTokens = r.outputTokens, c.bounds.choiceCount, c.turn.thinkingTokens
	}
	if outputLimitField.minLimit > 0 {
		r.minOutputTokens = min(outputLimitField.minLimit, r.outputTokens)
	}
	return outputLimitField
}

// scanUpload extracts the model, the output limit and the size of an unbuffered request body as it is read.
func (c *meteredCall) scanUpload() {
	// An observed run reads the model of a longer request from the response.
	const maxObservedScanBytes = 64 << 10
	var scanner usageScanner
	c.req.upload.onRead = func(chunk []byte) {
		offset := c.uploadedBytes.Add(int64(len(chunk))) - int64(len(chunk))
		c.outputLimit.Store(max(c.outputLimit.Load(), searchOutputLimit(chunk, c.endpoint.limitField)))
		if offset > maxObservedScanBytes && !c.meter.isMetered() {
			return
		}
		// The model is usually the first JSON member, so the scan starts with a short prefix and stops when the model
		// is found.
		for partLength := 64; len(chunk) > 0 && c.uploadedModel.Load() == nil; partLength = len(chunk) {
			part := chunk[:min(len(chunk), partLength)]
			chunk = chunk[len(part):]
			if scanner.Write(part); scanner.partialReport.model != "" {
				c.uploadedModel.Store(&scanner.partialReport.model)
			}
		}
	}
}

// roundTrip sends r and records in c.wasWritten whether it may have reached the provider.
func (c *meteredCall) roundTrip(transport retryTransport, r *http.Request) (*http.Response, error) {
	if c == nil {
		return transport.RoundTrip(r)
	}
	c.textClock.lastTextTime = time.Now()
	if !c.line.kind.usesTokens() {
		return transport.RoundTrip(r)
	}
	c.trace = httptrace.ClientTrace{
		GetConn: func(string) { c.wasWritten.Store(false) }, // Only unprocessed requests are resent.
		// WroteHeaders is also required, because WroteRequest may be called after RoundTrip has returned an error.
		WroteHeaders: func() { c.wasWritten.Store(true) },
		WroteRequest: func(info httptrace.WroteRequestInfo) { c.wasWritten.Store(info.Err == nil) },
	}
	*r = *r.WithContext(withWriteTrace(r.Context(), &c.trace))
	response, err := transport.RoundTrip(r)
	if err != nil && wasNeverProcessed(err) {
		c.wasWritten.Store(false)
	}
	return response, err
}

// withWriteTrace is httptrace.WithClientTrace without the reflection with which that function merges two traces. The
// only earlier trace is that of ReverseProxy, which has one hook.
func withWriteTrace(ctx context.Context, trace *httptrace.ClientTrace) context.Context {
	earlier := httptrace.ContextClientTrace(ctx)
	if earlier == nil {
		return httptrace.WithClientTrace(ctx, trace)
	}
	trace.Got1xxResponse = earlier.Got1xxResponse
	return &traceContext{ctx, trace}
}

// A traceContext replaces the ClientTrace of its parent.
type traceContext struct {
	context.Context
	trace *httptrace.ClientTrace
}

func (c *traceContext) Value(key any) any {
	value := c.Context.Value(key)
	if _, isTrace := value.(*httptrace.ClientTrace); isTrace {
		return c.trace
	}
	return value
}
