package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"
)

// This file sends one prompt through the router and the dispatcher in process, without a listener.

// sendPrompt streams the response text to emitText, and returns nil only if the response is complete. sendPrompt
// retries after transient provider errors, as an SDK would, unless it has already emitted text.
func (g *gateway) sendPrompt(ctx context.Context, prompt askRequest, emitText func(text []byte) error) error {
	const maxRetries, maxRetryDelay = 2, time.Minute
	body := prompt.encodeBody()
	for retryCount := 0; ; retryCount++ {
		hasOutput := false
		err := g.sendChatRequest(ctx, body, func(response io.Reader) error {
			return prompt.readResponse(response, func(text []byte) error {
				hasOutput = true
				return emitText(text)
			})
		})
		if err == nil && !hasOutput {
			return newCommandError("the response contains no text", "--trace DIR records the raw response")
		}
		failure, isAPIError := errors.AsType[*apiError](err)
		if !isAPIError {
			return err
		}
		if adapted, isAdapted := prompt.adaptToRejection(failure); isAdapted && !hasOutput {
			return g.sendPrompt(ctx, adapted, emitText)
		}
		delay, hasRetryAfter := parseRetryAfterHeader(failure.header, 2*maxRetryDelay)
		if !hasRetryAfter {
			delay = time.Second / 2 << retryCount
		}
		isTransient := failure.isUpstream && isTransientStatus(failure.status)
		if retryCount == maxRetries || hasOutput || delay > maxRetryDelay || !isTransient {
			return g.describeFailure(failure)
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// describeFailure returns an error whose message is the final failure and whose details are earlier provider
// failures.
func (g *gateway) describeFailure(err *apiError) error {
	g.meter.omitFromSummary(err.code)
	message := cmp.Or(g.failures.getLatestProviderFailure(), err.message)
	otherFailures := slices.DeleteFunc(g.failures.listFailures(), func(line string) bool {
		return line == message || strings.HasPrefix(line, localRejectionPrefix)
	})
	return &commandError{exitCode: exitFailure, message: message, details: otherFailures}
}

// sendChatRequest sends body, a chat request, once, and passes the decompressed body of a successful response to
// readResponse. It returns an *apiError if pks or the provider rejects the request.
func (g *gateway) sendChatRequest(ctx context.Context, body []byte, readResponse func(io.Reader) error) error {
	const path = gatewayAPIPrefix + "/chat/completions"
	r, _ := http.NewRequestWithContext(ctx, http.MethodPost, path, bytes.NewReader(body))
	r.RequestURI = path
	r.Header = http.Header{"Content-Type": {"application/json"}, "User-Agent": {"pks/" + getVersion()}}
	var traced *tracedRequest
	if g.tracer != nil {
		traced, r = g.tracer.beginRequest(r)
	}
	response, err := g.newPipeline("").RoundTrip(r)
	if traced != nil {
		failure, _ := errors.AsType[*apiError](err)
		traced.recordInProcessResponse(response, failure)
	}
	if err != nil {
		return err
	}
	defer response.Body.Close()
	decoded, err := newDecodingReader(response.Header, response.Body)
	if err != nil {
		return newCommandError("cannot decompress the response: " + err.Error())
	}
	if response.StatusCode/100 != 2 {
		text, _ := io.ReadAll(io.LimitReader(decoded, maxErrorBodyBytes))
		message := fmt.Sprintf("the provider returned HTTP %d: %s", response.StatusCode, parseErrorBody(text).message)
		isUpstream := response.Header[errorSourceHeader] == nil
		return &apiError{status: response.StatusCode, message: message, header: response.Header, isUpstream: isUpstream}
	}
	err = readResponse(decoded)
	if streamErr, isStreamErr := errors.AsType[*apiError](err); isStreamErr {
		streamErr.isUpstream = true
	}
	return err
}

// validateResponse returns an error that names the path of the first violation of the request's schema in document.
func (prompt askRequest) validateResponse(document []byte) error {
	return validateJSONSchema(prompt.schema, document)
}

// readResponse passes the response text to emitText, and returns an error unless the response is complete.
func (prompt askRequest) readResponse(response io.Reader, emitText func(text []byte) error) error {
	finishReason, err := prompt.readText(response, emitText)
	switch {
	case err != nil:
		return err
	case finishReason == stopLength:
		return newCommandError("the response is incomplete: it reached the output limit or the context window limit")
	case finishReason == stopCalls:
		return newCommandError("the response is incomplete: the model called a tool, but the request defines none")
	case finishReason == stopFilter:
		return newCommandError("the model returned a refusal, or a content filter blocked the response")
	}
	return nil
}
