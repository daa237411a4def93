package main

import (
	"net/http"
	"time"
)

// This file implements the last step of an attempt: choosing whether to accept its response, retry or fall back.

// A nextAction is the dispatcher's action after an attempt.
type nextAction int

const (
	actionAccept nextAction = iota
	actionRetryAdjusted
	actionSwitchAPI
	actionEstimateTokens
	actionFallBack
)

// chooseRetry classifies the response of the attempt a without sending a request. For actionRetryAdjusted it also
// returns the adjustments for the retry.
func chooseRetry(a *attempt) (nextAction, adjustments) {
	status, errorBody := a.reply.statusCode(), a.reply.errorBody
	isDirect := a.req.op.api != nil && a.target.provider.parent == nil
	isTranslated := a.api != a.req.op.api
	switch {
	case a.suggestion.shouldRetry:
		return actionRetryAdjusted, a.suggestion.adjustments
	case isDirect && a.req.op.countTokens:
		isClientError := isValidationStatus(status) && !isTranslated
		if a.isTokenCountUnsupported() || isRetryableRejection(status) && !isClientError {
			return actionEstimateTokens, a.adjustments
		}
	case errorBody == nil:
	case getAlternateOpenAIAPI(a.api) != nil && isRetryableRejection(status) &&
		isUnsupportedAPIError(status, errorBody):
		if isDirect && !a.hasSwitchedAPI {
			return actionSwitchAPI, a.adjustments
		}
	// OpenRouter rejects images and a forced tool choice with 404, and local servers reject images with 500.
	case isValidationStatus(status),
		isTranslated && (status == http.StatusNotFound || status == http.StatusInternalServerError):
		if suspectedQuirks, isNew := diagnoseRejection(a); isNew {
			adjusted := a.adjustments
			adjusted.quirks = suspectedQuirks
			return actionRetryAdjusted, adjusted
		}
	}
	if a.canFallBack && isProviderFailure(a) {
		return actionFallBack, a.adjustments
	}
	return actionAccept, a.adjustments
}

// getAlternateOpenAIAPI maps apiChat to apiResponses and vice versa. It returns nil for any other API.
func getAlternateOpenAIAPI(a *api) *api {
	switch a {
	case apiChat:
		return apiResponses
	case apiResponses:
		return apiChat
	}
	return nil
}

// isRetryableRejection reports whether providers use status to reject an unsupported API or parameter.
func isRetryableRejection(status int) bool {
	switch status {
	case http.StatusBadRequest, http.StatusNotFound, http.StatusMethodNotAllowed,
		http.StatusUnprocessableEntity, http.StatusNotImplemented:
		return true
	}
	return false
}

func isTransientStatus(status int) bool {
	return status == http.StatusRequestTimeout || status == http.StatusTooManyRequests ||
		status >= http.StatusInternalServerError
}

// isProviderFailure reports whether the attempt a failed with a provider error that a fallback might avoid.
// Rejections by pks are excluded.
func isProviderFailure(a *attempt) bool {
	r := a.reply
	status := r.statusCode()
	switch {
	case r.response == nil:
		return status == http.StatusBadGateway || status == http.StatusGatewayTimeout
	case r.response.StatusCode/100 == 2:
		return r.err != nil || r.inBandError != nil
	}
	return isTransientStatus(status) || status == http.StatusPaymentRequired ||
		status == http.StatusFailedDependency && a.target.provider.kind.cloud != nil || // Bedrock's model error.
		a.req.body.retain() && isQuotaExhausted(r.errorBody, a.req.body.data)
}

// diagnoseRejection infers which of the parameters that pks added may have caused the provider's rejection.
func diagnoseRejection(a *attempt) (suspectedQuirks quirks, isNew bool) {
	errorBody := a.reply.errorBody
	if a.outbound.translation != nil {
		return a.outbound.translation.diagnoseError(errorBody)
	}
	if a.api != nil && a.target.provider.parent == nil && a.req.body.retain() {
		if suspectedQuirks, isNew := a.buildUpstreamModel(a.api).
			diagnoseRelayedError(a.req.body.data, errorBody); isNew {
			return suspectedQuirks, true
		}
	}
	if a.req.body != nil && a.outbound.endpoint.isTranslatable() && a.req.body.retain() {
		if suspectedQuirks, isNew := a.buildServerSpec().diagnoseSchemaError(a.req.body.data, errorBody); isNew {
			return suspectedQuirks, true
		}
	}
	// Error messages for usageParameter vary by provider. Until the model has accepted usageParameter once, any error
	// that mentions no other parameter is attributed to usageParameter.
	message := normalizeName(string(errorBody))
	mentionsOtherParameter := containsAny(message,
		"context", "tokens", "messages", "role", "tool", "temperature", "response_format", "filter",
		"policy", "api key")
	mentionsUsageOption := containsAny(message, usageParameter, "include_usage")
	isUsageOptionSuspected := mentionsUsageOption || !mentionsOtherParameter && !a.quirks.acceptsStreamOptions
	if a.outbound.addedUsageOption && isUsageOptionSuspected {
		return a.quirks.addUnsupported(usageParameter), true
	}
	return a.quirks, false
}

// computeCooldown returns the duration for which a model is skipped after the failed response r.
func computeCooldown(r *upstreamResponse) time.Duration {
	const defaultCooldown, maxCooldown = 30 * time.Second, 5 * time.Minute
	if r.response != nil {
		if delay, isSpecified := parseRetryAfterHeader(r.response.Header, maxCooldown); isSpecified {
			return delay
		}
	}
	if r.err != nil { // Google sends the delay in the body.
		if delay, isSpecified := parseRetryAfterHeader(r.err.header, maxCooldown); isSpecified {
			return delay
		}
	}
	return defaultCooldown
}
