package main

import (
	"bytes"
	"cmp"
	"context"
	"hash/maphash"
	"net/http"
	"slices"
	"time"
)

// This file executes a plan: it sends the request, retries and falls back. It never writes to the client, so any
// attempt may be followed by another.

// A dispatcher sends the routed requests of one run, and caches the model quirks detected in their responses.
type dispatcher struct {
	transport       http.RoundTripper
	meter           *meter // meter is nil if the run serves no requests.
	fallbackTimeout time.Duration
	responseOwners  *responseOwners
	// findProxyURL returns the URL through which the client of req reaches the base URL of p, or "".
	findProxyURL func(req *request, p *provider) string

	storedResponses responseStore // storedResponses contains the responses that pks translated.
	learnedQuirks   boundedCache[modelKey, quirks]
	failures        *failureLog
	warnings        runWarnings
}

// dispatch executes p and returns the response for the client. Closing the response body ends the attempt.
func (d *dispatcher) dispatch(ctx context.Context, req *request, p plan) (*http.Response, *apiError) {
	var preSwitchAttempt *attempt // The client receives its result unless the alternate API succeeds.
	for spec := d.buildFirstAttemptSpec(req, p, 0); ; {
		a := d.runAttempt(ctx, req, p, spec)
		action, adjusted := chooseRetry(a)
		if preSwitchAttempt != nil && action != actionRetryAdjusted && !a.reply.isSuccess() {
			d.closeAttempt(ctx, a, false)
			a, preSwitchAttempt = preSwitchAttempt, nil
			a.hasSwitchedAPI = true
			action, adjusted = chooseRetry(a)
		}
		if action != actionAccept && (req.hasClientDisconnected(ctx) || !req.body.retain()) {
			action = actionAccept
			if a.isTokenCountUnsupported() { // The attempt sent nothing, so there is no response to accept.
				a.reply.err = errClientDisconnected
			}
		}

		spec = a.attemptSpec
		spec.isRetry, spec.adjustments = true, adjusted
		switch action {
		case actionAccept:
			d.recordFinalAttempt(a, preSwitchAttempt)
			d.closeAttempt(ctx, preSwitchAttempt, false)
			return d.buildClientResponse(ctx, a)
		case actionRetryAdjusted:
			d.closeAttempt(ctx, a, false)
		case actionSwitchAPI:
			a.settle(a.buildResult(ctx)) // The next attempt must not wait for this attempt's reservation.
			preSwitchAttempt = a
			spec.api, spec.quirks, spec.hasSwitchedAPI = getAlternateOpenAIAPI(a.api), d.getQuirks(a.target), true
		case actionEstimateTokens:
			d.closeAttempt(ctx, a, false)
			d.countFallback(a)
			return d.buildTokenEstimateResponse(req)
		case actionFallBack:
			d.closeAttempt(ctx, preSwitchAttempt, false)
			preSwitchAttempt = nil
			d.closeAttempt(ctx, a, true)
			cooldownEnd := readWallClock().Add(computeCooldown(a.reply))
			p.candidates[a.candidateIndex].cooldownEndMillis.Store(cooldownEnd.UnixMilli())
			spec = d.buildFirstAttemptSpec(req, p, a.candidateIndex+1)
		}
	}
}

// buildFirstAttemptSpec selects the first candidate at or after index that is not in cooldown. It never skips the
// last candidate.
func (d *dispatcher) buildFirstAttemptSpec(req *request, p plan, index int) attemptSpec {
	lastIndex := len(p.candidates) - 1
	for index < lastIndex && readWallClock().UnixMilli() < p.candidates[index].cooldownEndMillis.Load() {
		index++
	}
	spec := attemptSpec{
		candidateIndex: index, target: p.candidates[index].resolveTarget(req.catalog), api: req.op.api,
		canFallBack: index < lastIndex,
	}
	if req.body != nil {
		spec.quirks = d.getQuirks(spec.target)
	}
	if spec.api == nil || spec.target.provider.parent != nil { // A parent pks performs any translation.
		return spec
	}
	if supported := p.listUsableAPIs(spec.target); !slices.Contains(supported, spec.api) {
		spec.api = supported[0]
	}
	if spec.api == spec.quirks.unsupportedAPI {
		spec.api = getAlternateOpenAIAPI(spec.api)
	}
	return spec
}

func (d *dispatcher) countFallback(finalAttempt *attempt) {
	r := finalAttempt.reply
	isCapRejection := r.response == nil && r.statusCode() == http.StatusPaymentRequired
	if finalAttempt.candidateIndex > 0 && !isCapRejection {
		d.warnings.fallbackCount.Add(1)
	}
}

// recordFinalAttempt counts a fallback and caches the quirks that the final attempt confirmed. A suspected quirk is
// confirmed only when a retry without the parameter succeeds.
func (d *dispatcher) recordFinalAttempt(a, preSwitchAttempt *attempt) {
	d.countFallback(a)
	if a.reply.response == nil || !a.reply.isSuccess() {
		return
	}
	t, addedUsageOption := a.target, a.outbound.addedUsageOption
	if a.isRetry || addedUsageOption && !a.quirks.acceptsStreamOptions {
		learnedQuirks := a.quirks.dropConversationState()
		learnedQuirks.acceptsStreamOptions = learnedQuirks.acceptsStreamOptions || addedUsageOption
		d.learnedQuirks.put(newModelKey(t.provider, t.id), learnedQuirks)
	}
	if preSwitchAttempt != nil {
		key := newModelKey(t.provider, "")
		if bytes.Contains(bytes.ToLower(preSwitchAttempt.reply.errorBody), []byte("model")) {
			key = newModelKey(t.provider, t.id)
		}
		learnedQuirks := d.learnedQuirks.get(key)
		learnedQuirks.unsupportedAPI = preSwitchAttempt.api
		d.learnedQuirks.put(key, learnedQuirks)
	}
}

func (d *dispatcher) buildTokenEstimateResponse(req *request) (*http.Response, *apiError) {
	tokens, err := estimateTokens(req.op.api, d.storedResponses.expandReferences(req.op.api, req.body.data))
	if err != nil {
		return nil, err
	}
	return newJSONResponse(req.op.api.encodeCount(tokens)), nil
}

// A modelKey identifies one model at a provider, or all of its models if the id is empty. The id is hashed because
// the client controls its length.
type modelKey struct {
	provider string
	idHash   uint64
}

var modelKeySeed = maphash.MakeSeed()

func newModelKey(p *provider, id string) modelKey {
	return modelKey{p.name, maphash.String(modelKeySeed, id)}
}

// getQuirks returns the quirks detected from the errors of t in this run, so that each error occurs only once.
func (d *dispatcher) getQuirks(t target) quirks {
	knownQuirks := d.learnedQuirks.get(newModelKey(t.provider, t.id))
	providerQuirks := d.learnedQuirks.get(newModelKey(t.provider, ""))
	knownQuirks.unsupportedAPI = cmp.Or(knownQuirks.unsupportedAPI, providerQuirks.unsupportedAPI)
	return knownQuirks
}
