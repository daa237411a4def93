package main

import (
	"cmp"
	"io"
	"net/http"
	"strings"
	"time"
)

// This file determines the token counts and the cost of an attempt that has ended.

// settle records result. It is called at the end of every attempt, including one that was never admitted.
func (c *meteredCall) settle(result attemptResult) {
	if c == nil {
		return
	}
	if !c.isAdmitted {
		c.meter.recordRejection(c.line, result.err)
		return
	}
	usage, line := &result.usage, &c.line
	if c.tracker.source != nil {
		*usage = c.tracker.finish()
	}
	if line.model == "" {
		line.model = usage.model
		if uploadedModel := c.uploadedModel.Load(); uploadedModel != nil {
			line.model = *uploadedModel
		}
	}
	line.status, line.counts = result.status, usage.counts
	if result.err != nil {
		line.status = result.err.status
	}
	c.populateLogLine(&result, usage)
	c.recordInputCounts(usage.counts)

	if c.retainsReservation(&result, usage) {
		line.setWorstCase(&c.reservation)
		c.meter.settle(&c.reservation)
		return
	}
	c.estimateMissingCounts(&result, usage)
	if c.listing != nil && !c.listing.isDone() {
		c.meter.listings.scheduleSettlement(c.listing, c.settleCost, *usage)
	} else {
		c.settleCost(*usage)
	}
}

// settleCost prices c.line and passes it to the meter.
func (c *meteredCall) settleCost(usage usageReport) {
	line := &c.line
	line.cost = usage.cost
	if !usage.cost.isKnown && line.kind.usesTokens() && line.counts.input.isKnown && !c.isRoutedByParent() {
		if c.price == nil || c.target.id == "" {
			c.target.id = line.model
			c.price = c.meter.findPrice(c.req.catalog, c.target)
		}
		if c.price.canPrice(line.kind) {
			line.cost = c.computeCost(usage, line.counts)
		}
	}
	c.meter.settle(&c.reservation)
}

func (c *meteredCall) hasReservation() bool {
	return len(c.meter.getApplicableCaps(&c.reservation)) > 0
}

// retainsReservation reports whether the provider may bill the worst case of a non-streaming request: the provider
// may complete a request that the client cancelled, and has completed a request whose response was truncated.
func (c *meteredCall) retainsReservation(result *attemptResult, usage *usageReport) bool {
	if !c.hasReservation() || usage.counts.input.value > 0 || usage.hasError || c.req.isStreaming() ||
		strings.HasPrefix(result.header.Get("Content-Type"), "text/event-stream") {
		return false
	}
	if result.status == 0 {
		return c.wasWritten.Load() && c.line.errorCode == errClientDisconnected.code
	}
	return result.status/100 == 2 && result.readErr != io.EOF && (result.readErr != nil || result.clientDisconnected)
}

// estimateMissingCounts adds to c.line estimates of the token counts that the provider omitted or had not yet
// reported.
func (c *meteredCall) estimateMissingCounts(result *attemptResult, usage *usageReport) {
	line, r := &c.line, &c.reservation
	mayBeBilled := result.status/100 == 2 || result.status == 0 && c.wasWritten.Load()
	failedBeforeOutput := usage.hasError && usage.textBytes == 0
	if !line.kind.usesTokens() || !mayBeBilled || failedBeforeOutput {
		return
	}
	wasTruncated, isCapped := result.readErr != io.EOF, c.meter.hasSpendingCap()
	if !isCapped && !wasTruncated && usage.textBytes == 0 && line.kind == generatingCall {
		return // The response contains no evidence that the model generated output.
	}
	if isCapped && usage.counts.input.value+usage.counts.output.value == 0 { // Some gateways always report 0.
		usage.counts = tokenCounts{}
	}
	inputTokens, maxOutputTokens := max(c.inputTokens, convertBytesToTokens(int(c.uploadedBytes.Load()))), int64(0)
	if c.hasReservation() {
		inputTokens, maxOutputTokens = min(inputTokens, r.inputTokens), r.outputTokens*r.choiceCount
	} else {
		maxOutputTokens = cmp.Or(c.outputLimit.Load(), defaultOutputLimit)
	}
	// A stream also counts as interrupted if it ends in an error event.
	if !usage.isFinished && (wasTruncated || line.errorCode != "") {
		line.counts = estimateInterruptedCounts(interruptedRequest{
			usage: *usage, kind: line.kind, inputTokens: inputTokens, maxOutputTokens: maxOutputTokens,
			lastShares:      c.meter.lastInputCounts.get(newModelKey(c.target.provider, line.model)),
			timeWithoutText: c.textClock.measureTimeWithoutText(time.Now()),
		})
		return
	}
	line.counts = usage.estimateMissingCounts(line.kind, inputTokens, wasTruncated)
	if !usage.counts.output.isKnown {
		line.counts.output.value = min(line.counts.output.value, maxOutputTokens)
	}
}

// recordInputCounts stores the provider's counts, from which the input of later requests is estimated.
func (c *meteredCall) recordInputCounts(counts tokenCounts) {
	if counts.input.value == 0 || !c.line.kind.usesTokens() {
		return
	}
	m, key := c.meter, newModelKey(c.target.provider, c.line.model)
	m.lastInputCounts.put(key, newInputShares(counts))
	if c.turn == nil {
		return
	}
	if counts.input.value > c.reservation.inputTokens && c.turn.storedID == "" {
		m.tokenCalibrations.put(key, m.tokenCalibrations.get(key).calibrate(c.bounds, counts.input.value))
	}
	m.countedInputs.addTurn(c.turn, counts.input.value)
}

// populateLogLine sets the error and timing fields of c.line. A failure has the same code with and without
// translation.
func (c *meteredCall) populateLogLine(result *attemptResult, usage *usageReport) {
	line := &c.line
	// Some streams start with zero counts.
	isComplete := result.readErr == io.EOF || usage.isFinished || usage.counts.output.value > 0
	switch {
	case result.status >= http.StatusBadRequest:
		line.errorCode = getErrorCode(result.status)
	case result.err != nil:
		line.errorCode = cmp.Or(result.err.code, getErrorCode(result.err.status))
	case result.status/100 != 2:
	case usage.hasError && line.kind != freeCall:
		line.errorCode = "upstream_error"
	case !isComplete && result.clientDisconnected:
		line.errorCode = errClientDisconnected.code
	case !isComplete && result.readErr != nil:
		line.errorCode = "answer_cut"
	case result.inBandError != nil:
		line.errorCode = cmp.Or(result.inBandError.code, getErrorCode(result.inBandError.status))
	}
	line.firstByteTime, line.lastByteTime = result.firstByteTime, result.lastByteTime
	if line.errorCode != "" {
		line.errorMessage = summarizeError(result.formatFailure())
	}
	if line.errorMessage != "" {
		c.meter.run.recordFailure(line.provider, line.provider+" failed", line.status, line.errorMessage)
	}
	if c.meter.requestLog != nil {
		line.upstreamURL, line.requestID = result.destination.formatURL(), result.findRequestID()
	}
}
