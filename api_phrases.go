package main

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
)

// This file classifies providers' stop reasons and error messages by the phrases that they contain.

// stopReasonPatterns maps substrings of any API's stop reasons to a stopReason. The first match applies.
var stopReasonPatterns = []struct {
	stop       stopReason // stop is stopUnknown for an error.
	substrings []string
}{
	{stopUnknown, []string{
		"error", "fail", "abort", "cancel", "interrupt", "time", "malformed", "invalid", "unexpected", "missing",
		"insufficient", "overload", "exception", "rate_limit", "quota", "too_many",
	}},
	{stopFilter, []string{
		"filter", "refus", "safety", "sensitive", "guardrail", "moderat", "block", "blacklist", "prohibit", "policy",
		"censor", "toxic", "recitation", "language", "spii", "armor",
	}},
	{stopLength, []string{
		"length", "max", "limit", "context", "window", "truncat", "incomplete", "repetition", "continuation", "pause",
	}},
}

// normalStopKeywords are the words in a stop reason that indicate normal completion. A keyword matches only a complete
// word.
var normalStopKeywords = []string{
	"stop", "stopped", "end", "ended", "endturn", "endoftext", "eos", "eot", "eog", "eom", "tool", "tools",
	"call", "calls",
	"complete", "completed", "done", "finish", "finished", "normal", "success",
}

// parseStopReason classifies reason. It returns stopUnknown if reason indicates an error or is not recognized.
func parseStopReason(reason string) (stop stopReason, isKnown bool) {
	reason = strings.ToLower(reason)
	for _, row := range stopReasonPatterns {
		if containsAny(reason, row.substrings...) {
			return row.stop, true
		}
	}
	for word := range strings.FieldsFuncSeq(reason, isWordSeparator) {
		if slices.Contains(normalStopKeywords, word) {
			return stopEnd, true
		}
	}
	return stopUnknown, false
}

func isWordSeparator(r rune) bool { return r < 'a' || r > 'z' }

func (e *apiError) formatLowercase() string { return strings.ToLower(e.code + " " + e.message) }

// A quotaRule is a bit set of the checks that use a phrase of quotaPhrases.
type quotaRule uint8

const (
	noCreditSubstring      quotaRule = 1 << iota // An error that contains the phrase may report exhausted credit.
	rateLimitSubstring                           // An error that contains the phrase reports a rate limit.
	exhaustedInMessage                           // isQuotaExhausted matches the phrase as complete words.
	exhaustedInClass                             // isQuotaExhausted matches the phrase in apiError.class.
	tooManyRequestsInClass                       // The phrase in apiError.class implies HTTP status 429.
)

// quotaPhrases identifies exhausted credit and rate limiting, which providers report with many HTTP statuses.
var quotaPhrases = []struct {
	rules   quotaRule
	phrases []string
}{
	{noCreditSubstring | exhaustedInMessage, []string{
		"credit balance", "insufficient credit", "insufficient balance", "insufficient funds", "insufficient quota",
		"out of credits", "no credit", "more credits", "available credits", "any credits", "balance is",
		"exceeded your current quota", "quota exceeded", "quota_exceeded", "spending limit", "spend limit",
		"usage limit", "payment required",
	}},
	{noCreditSubstring | exhaustedInMessage | exhaustedInClass, []string{"insufficient_balance", "arrearage"}},
	{noCreditSubstring | exhaustedInMessage | tooManyRequestsInClass, []string{"insufficient_quota"}},
	{noCreditSubstring | exhaustedInClass, []string{"billing"}},

	{rateLimitSubstring | exhaustedInMessage, []string{
		"rate limit", "rate-limit", "too many requests", "tokens per min", "tokens per day",
	}},
	{rateLimitSubstring | exhaustedInMessage | tooManyRequestsInClass, []string{"resource_exhausted"}},
	{rateLimitSubstring | tooManyRequestsInClass, []string{"rate_limit"}},
	{rateLimitSubstring | exhaustedInClass, []string{"ratelimit", "throttl"}},

	{exhaustedInMessage, []string{
		"insufficient credits", "insufficient_credits", "out of credit", "no credits", "more credit",
		"available credit", "any credit", "billing hard limit", "billing details", "billing account", "billing is not",
		"spending limits", "spend limits", "usage limits", "rate limits", "rate-limits", "rate limited", "rate-limited",
		"rate_limit_exceeded", "rate_limit_error", "throttled", "throttling", "tokens per minute",
	}},
	{exhaustedInMessage | exhaustedInClass, []string{"insufficient_funds", "insufficient_credit"}},
	{exhaustedInClass, []string{"quota", "payment_required"}},
}

// listQuotaPhrases returns the phrases that have any of rules.
func listQuotaPhrases(rules quotaRule) (phrases []string) {
	for _, row := range quotaPhrases {
		if row.rules&rules != 0 {
			phrases = append(phrases, row.phrases...)
		}
	}
	return phrases
}

func containsQuotaPhrase(text string, rules quotaRule) bool {
	return containsAny(text, listQuotaPhrases(rules)...)
}

func (e *apiError) isRateLimit() bool {
	return e.status == http.StatusTooManyRequests || containsQuotaPhrase(e.formatLowercase(), rateLimitSubstring)
}

var (
	// exhaustionPattern does not match an identifier that only contains a phrase, such as check_quota_exceeded_flag.
	exhaustionPattern = newLazyRegexp(
		`(?:^|[^\w-])(` + strings.Join(listQuotaPhrases(exhaustedInMessage), "|") + `)(?:$|[^\w-])`)
	// quotationMarkers precede the part of a request that a validation error quotes.
	quotationMarkers = []string{
		"'", `"`, "`", "invalid", "unknown", "unsupported", "unexpected", "unrecognized", "schema", "tool", "function",
		"parameter", "property", "field", "value", "message", "input", "model",
	}
)

// isQuotaExhausted reports whether errorBody reports that the account has no credit or is rate-limited.
// A phrase that the provider may have quoted from requestBody is ignored.
func isQuotaExhausted(errorBody, requestBody []byte) bool {
	e := parseErrorBody(errorBody)
	if e.status == http.StatusTooManyRequests || containsQuotaPhrase(e.class, exhaustedInClass|tooManyRequestsInClass) {
		return true
	}
	message := strings.ToLower(e.message)
	for _, match := range exhaustionPattern().FindAllStringSubmatchIndex(message, 8) {
		prefix, phrase := message[:match[2]], message[match[2]:match[3]]
		if !containsAny(prefix, quotationMarkers...) || !bytes.Contains(bytes.ToLower(requestBody), []byte(phrase)) {
			return true
		}
	}
	return false
}

// An error is a context overflow if it contains one of overflowPhrases, or one of inputSizePhrases together with one
// of limitExceededPhrases.
var (
	overflowPhrases = []string{
		overflowCode, "context_window_exceeded", "contextwindowexceeded", "exceed_context_size", "tokens_limit_reached",
		"prompt is too long", "prompt too long", "input is too long", "input too long", "prompt exceeds max",
		"maximum context length", "maximum prompt length", "maximum model length", "configured context size",
		"exceeds the maximum number of tokens", "exceeded model token limit", "reduce the length of the messages",
		"range of input length", "`inputs` tokens + ", "`inputs` must have less than",
		"tokens in the prompt cannot exceed",
		"tokens, which exceeds the max limit", "total message token length exceed",
	}
	inputSizePhrases = []string{
		"context length", "context window", "context size", "context limit", "input length", "prompt length",
		"input token", "prompt token",
	}
	limitExceededPhrases = []string{
		"exceed", "overflow", "too long", "too large", "too many", "longer than", "greater than", "larger than",
		"only supports up to",
	}
)

func (e *apiError) isContextOverflow() bool {
	text := e.formatLowercase()
	exceedsInputSize := containsAny(text, inputSizePhrases...) && containsAny(text, limitExceededPhrases...) &&
		!containsQuotaPhrase(text, noCreditSubstring)
	return !e.isRateLimit() && (exceedsInputSize || containsAny(text, overflowPhrases...))
}

// isLoadFailure reports whether e is an Ollama error for a model that could not be loaded into memory or was unloaded.
func (e *apiError) isLoadFailure() bool {
	return containsAny(e.formatLowercase(), "memory", "alloc", "runner", "llama-server", "to load",
		"loading model", "resource")
}

// isOutputLimitReached reports whether e indicates that the output limit was valid and the response reached it.
func (e *apiError) isOutputLimitReached() bool {
	text := e.formatLowercase()
	containsLimitTerm := containsAny(text, "max_tokens", "max_completion_tokens", "max_output_tokens", "output limit",
		"output token limit")
	return containsLimitTerm &&
		containsAny(text, "was reached", "limit reached", "ran out", "exhausted", "could not finish") &&
		!e.isContextOverflow() && !e.isRateLimit() && !containsQuotaPhrase(text, noCreditSubstring)
}

// unsupportedPhrases, and the phrases in the next two functions, are matched against lowercase text without
// underscores or punctuation.
var unsupportedPhrases = []string{
	"unsupported", "t support", "unknown", "unrecognized", "unexpected", "not permitted", "not allowed", "deprecated",
	" only ", "cannot", "must be", "should be", "not enabled", "unavailable", "not available", "invalid value",
	"invalid reasoning", "invalid think", "expected thinking", "too many", "extraforbidden",
}

// isForcedChoiceRejection reports whether normalizedText rejects a forced tool choice. It returns false if the provider
// accepted the tool choice and the model did not comply.
func isForcedChoiceRejection(normalizedText string) bool {
	containsToolChoiceTerm := containsAny(normalizedText, " toolchoice ", " tool choice ", " forced tool",
		" forced function", " forcing ",
		" any mode ")
	isRejection := containsAny(normalizedText, unsupportedPhrases...) ||
		containsAny(normalizedText, "compatible", " may not ", " invalid toolchoice ", " no endpoints ")
	return containsToolChoiceTerm && isRejection && !containsAny(normalizedText, " did not call ", " toolusefailed ")
}

// isImageRejection reports whether the error rejects image input in general. It returns false if the error is specific
// to one image or its encoding.
func isImageRejection(message, normalizedText string) bool {
	if containsAny(strings.ToLower(message), "content must be a string", "allowed values: ['text']",
		"at most 0 image") {
		return true
	}
	containsImageTerm := containsAny(normalizedText, " image", " inputimage ", " vision ", " multimodal ",
		" multi modal ")
	isRejection := containsAny(normalizedText, "t support", "unsupported", "only support", "supports only",
		"not enabled", "t accept",
		"not allowed", " unknown variant ", " not a ", " no endpoints ", " missing data ", " text only ", " only text ")
	isImageSpecific := containsAny(normalizedText, " format", " size ", " large", " dimension", " pixel", " mime",
		" media type ",
		" mediatype ", " png ", " jpeg ", " gif ", " webp ", " base ", " decod", " download", " valid ", " more than ",
		" multiple ", " per ", " role ")
	return containsImageTerm && isRejection && !isImageSpecific
}

// isPDFRejection reports whether the error indicates that the model accepts no PDF, as opposed to one specific file.
func isPDFRejection(message, normalizedText string) bool {
	containsFileTerm := containsAny(normalizedText, " file", " inputfile ", " pdf", " document", " content ",
		" multimodal ")
	isRejection := containsAny(normalizedText, "t support", "unsupported", "only support", "supports only", "t accept",
		"not allowed", " unknown ", " invalid value ", " invalid type ", " must be ", " should be ", " no endpoints ")
	isFileSpecific := containsAny(normalizedText, " size ", " large", " pages ", " corrupt", " password", " decod")
	return containsFileTerm && isRejection && !isFileSpecific || strings.Contains(message, "allowed values: ['text'")
}

// isSignatureRejection reports whether e indicates that the provider cannot verify the signed thinking in the
// request.
func isSignatureRejection(e *apiError) bool {
	text := e.formatLowercase()
	return containsAny(text, "signature", "encrypted content", "encrypted_content", "redacted_thinking") &&
		containsAny(text, "invalid", "not valid", "corrupt", "verif", "decrypt", "mismatch")
}

// isUnsupportedAPIError reports whether the error indicates that the chat or Responses endpoint does not exist or
// does not support the model.
func isUnsupportedAPIError(status int, errorBody []byte) bool {
	message := parseErrorBody(errorBody).formatLowercase()
	containsAPITerm := containsAny(message, "v1/responses", "responses api", "chat/completions", "chat completions",
		"chatcompletion", "chat model")
	rejectsAPI := containsAPITerm &&
		containsAny(message, "not support", "only support", "unsupported", "not a chat model",
			"does not work", "only available", "not enabled")
	switch status {
	case http.StatusMethodNotAllowed, http.StatusNotImplemented:
		return true
	case http.StatusNotFound:
		return rejectsAPI ||
			!containsAny(message, "model", "deployment", "no endpoints", "item with id", "previous response")
	case http.StatusBadRequest:
		rejectsRoute := containsAny(message, "operationnotsupported", "api_not_supported", "unsupported_api_for_model",
			"requested operation is unsupported", "unknown request url", "unknown url", "invalid url (",
			"unknown endpoint", "unknown route")
		return rejectsRoute || rejectsAPI && !containsAny(message, "unsupported parameter", "unsupported value")
	}
	return false
}
