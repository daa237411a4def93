package main

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
)

// This file runs one attempt at a request: build, reserve and send. The fourth step, chooseRetry, evaluates the
// response.

// An attemptSpec describes the target and the options of one attempt.
type attemptSpec struct {
	candidateIndex int // candidateIndex is an index into plan.candidates.
	target         target
	api            *api // api is the API in which an operation is sent upstream.
	adjustments
	isRetry        bool // isRetry is true if the provider rejected an earlier attempt.
	hasSwitchedAPI bool // hasSwitchedAPI is true if the alternate OpenAI API was already attempted.
	canFallBack    bool // canFallBack is true if the plan has a candidate after candidateIndex.

	usesNativeAPI bool // usesNativeAPI is true if a nativeAPIBackend selected api and nativeSpec.
	nativeSpec    modelSpec
}

// An attempt contains the results of the steps of one upstream attempt.
type attempt struct {
	attemptSpec
	req        *request
	call       *meteredCall     // call is nil if the dispatcher has no meter.
	outbound   *upstreamRequest // outbound is nil if the attempt failed before the request was built.
	reply      *upstreamResponse
	suggestion retrySuggestion // suggestion is the backend's retry decision for reply.
	isSettled  bool
}

// runAttempt sends req once. The caller must end the attempt with closeAttempt.
func (d *dispatcher) runAttempt(ctx context.Context, req *request, p plan, spec attemptSpec) *attempt {
	a := &attempt{attemptSpec: spec, req: req}
	if a.isTokenCountUnsupported() {
		a.reply = &upstreamResponse{}
		return a
	}
	credential, err := d.prepareAttempt(ctx, a, p)
	if err != nil {
		a.reply = &upstreamResponse{err: err}
		return a
	}
	a.reply = d.sendRequest(ctx, a, credential)
	if adapter, isAdapter := a.target.provider.backend.(requestAdapter); isAdapter && a.reply.response != nil {
		a.suggestion = adapter.suggestRetry(a.outbound, a.reply.summarize(a.outbound))
		d.warnings.setBackendWarning(a.suggestion.warning)
	}
	return a
}

// prepareAttempt builds a.outbound, reserves its worst-case usage, and returns the credential for the request.
func (d *dispatcher) prepareAttempt(ctx context.Context, a *attempt, p plan) (credential string, err *apiError) {
	a.attemptSpec, err = d.selectNativeAPI(ctx, a.req, a.attemptSpec)
	a.call = d.meter.newCall(a.req, p, a.attemptSpec)
	if provider := a.target.provider; provider.err != nil {
		return "", newBadGatewayError(provider, formatErrorWithHints(provider.err))
	}
	// The caps are checked first, so that a run that has reached a cap does not load a model or contact a password
	// manager or Entra.
	if err := cmp.Or(err, a.call.checkCaps()); err != nil {
		return "", err
	}
	if a.outbound, err = d.buildUpstreamRequest(ctx, a.req, p, a.attemptSpec); err != nil {
		return "", err
	}
	if credential, err = fetchCredential(ctx, a.req, a.outbound); err != nil {
		return "", err
	}
	admitted, err := a.call.reserve(ctx, a.outbound)
	if err != nil {
		return "", err
	}
	if admitted.outputLimit > 0 {
		limitedBody := applyOutputLimit(slices.Concat(a.outbound.bodyParts...), admitted.limitField,
			admitted.outputLimit)
		if limitedBody == nil {
			return "", newBadRequestError(
				"the request body is not valid JSON, so pks cannot reduce its output limit to enforce the cap")
		}
		a.outbound.bodyParts = [][]byte{limitedBody}
	}
	if converter := a.outbound.converter; converter != nil {
		a.outbound.bodyParts = [][]byte{converter.convertRequest(slices.Concat(a.outbound.bodyParts...))}
	}
	if admitted.hasWaited { // The token may have expired during the wait.
		return fetchCredential(ctx, a.req, a.outbound)
	}
	return credential, nil
}

// selectNativeAPI returns spec with the provider's native API, if the backend has such an API for the model.
func (d *dispatcher) selectNativeAPI(ctx context.Context, req *request, spec attemptSpec) (attemptSpec, *apiError) {
	provider := spec.target.provider
	backend, hasNativeAPI := provider.backend.(nativeAPIBackend)
	if !hasNativeAPI || provider.err != nil || spec.api == nil || spec.isRetry {
		return spec, nil
	}
	ctx, cancel := d.withFallbackTimeout(ctx, req, spec)
	defer cancel()
	nativeAPI, nativeSpec, err := backend.findNativeAPI(ctx, spec.target)
	if err != nil {
		return spec, newUnreachableError(ctx, provider, err)
	}
	if nativeAPI != nil {
		spec.api, spec.usesNativeAPI, spec.nativeSpec = nativeAPI, true, nativeSpec
	}
	return spec, nil
}

// withFallbackTimeout applies the first-event timeout to the preparatory requests of a stream that has a fallback
// candidate.
func (d *dispatcher) withFallbackTimeout(
	ctx context.Context, req *request, spec attemptSpec,
) (context.Context, context.CancelFunc) {
	if spec.canFallBack && req.isStreaming() {
		return withTimeout(ctx, d.fallbackTimeout)
	}
	return ctx, func() {}
}

func fetchCredential(ctx context.Context, req *request, outbound *upstreamRequest) (string, *apiError) {
	provider := outbound.target.provider
	credential, err := provider.backend.getCredential(ctx, outbound.destination.path)
	switch {
	case req.hasClientDisconnected(ctx):
		return "", errClientDisconnected
	case err != nil:
		return "", newBadGatewayError(provider, "no credential: "+formatErrorWithHints(err))
	}
	return credential, nil
}

// isTokenCountUnsupported reports whether the request is a token count and the upstream API has no endpoint for it.
func (a *attempt) isTokenCountUnsupported() bool {
	return a.req.op.countTokens && (a.api == apiChat || a.api == apiConverse)
}

// closeAttempt releases a, which may be nil. isFinal is false if a retry at the same provider follows.
func (d *dispatcher) closeAttempt(ctx context.Context, a *attempt, isFinal bool) {
	if a == nil {
		return
	}
	if a.reply.response != nil {
		a.reply.body.Close()
	}
	result := a.buildResult(ctx)
	if isFinal {
		d.failures.recordAttempt(a.target.provider, &result)
	}
	a.settle(result)
	if a.reply.cancel != nil {
		a.reply.cancel(nil)
	}
}

// settle reports result to the meter and the backend, at most once.
func (a *attempt) settle(result attemptResult) {
	if a.isSettled {
		return
	}
	a.isSettled = true
	a.call.settle(result)
	if a.reply.translator != nil && a.outbound.onUsage != nil {
		a.outbound.onUsage(result.usage.counts)
	}
}

// buildResult returns the attempt's result, based on the part of the response that has been read. ctx is the client's
// context.
func (a *attempt) buildResult(ctx context.Context) attemptResult {
	r := a.reply
	result := attemptResult{
		err: r.err, inBandError: r.inBandError, errorBody: r.errorBody,
		readErr: r.body.readErr, firstByteTime: r.firstByteTime, lastByteTime: r.body.lastByteTime,
		timedOut: r.err != nil && r.err.status == http.StatusGatewayTimeout && r.errorBody == nil,
	}
	if a.outbound != nil {
		result.destination = a.outbound.destination
	}
	isTranslationDone := r.translator != nil && r.translator.isDone
	if isTranslationDone && r.err == nil { // Closing the body discards any data after the final event.
		result.readErr = cmp.Or(result.readErr, io.EOF)
	}
	if r.response != nil {
		result.status, result.header = r.response.StatusCode, r.response.Header
		wasFullyRead := result.readErr != nil || isTranslationDone
		result.clientDisconnected = result.readErr != io.EOF && !a.req.isWebSocket &&
			(!wasFullyRead || ctx.Err() != nil)
	}
	if r.translator != nil {
		result.usage = r.translator.buildUsageReport()
		if ctx.Err() == nil {
			result.inBandError = r.translator.failure()
		}
	}
	return result
}
