package main

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

// This file tests the classification of stop reasons and error messages.

func TestStopReasonsAreClassified(t *testing.T) {
	for expected, reasons := range map[string]string{
		"|a||stop":           "stop end_turn STOP eos_token tool_calls function_call stop_sequence COMPLETE",
		"|a||length":         "length model_length MAX_TOKENS model_context_window_exceeded token_limit",
		"|a||content_filter": "content_filter sensitive refusal guardrail_intervened SAFETY",
		"failed": "error network_error abort server_timeout UNEXPECTED_TOOL_CALL " +
			"insufficient_system_resource OTHER",
	} {
		for reason := range strings.FieldsSeq(reasons) {
			for a, response := range map[*api]string{
				apiChat:     `{"choices":[{"message":{"content":"a"},"finish_reason":"?"}]}`,
				apiMessages: `{"content":[{"type":"text","text":"a"}],"stop_reason":"?"}`,
				apiGemini:   `{"candidates":[{"content":{"parts":[{"text":"a"}]},"finishReason":"?"}]}`,
			} {
				t.Run(reason+" in "+a.name, func(t *testing.T) {
					assertContains(t, summarizeResponse(t, a, strings.Replace(response, "?", reason, 1)), expected)
				})
			}
		}
	}
}

func TestNativeFinishReasonOverridesGatewayFinishReason(t *testing.T) {
	const nativeReasonResponse = `{"choices":[{"message":{"content":"a"},"finish_reason":"stop",` +
		`"native_finish_reason":"RECITATION"}]}`
	assertContains(t, summarizeResponse(t, apiChat, nativeReasonResponse), "content_filter")
}

func TestContextOverflowIsDistinguishedFromOtherErrors(t *testing.T) {
	for _, c := range []struct {
		message  string
		expected bool
	}{
		{message: "The input (9000 tokens) is longer than the model's context length (8192 tokens).", expected: true},
		{message: "prompt too long; exceeded max context length by 808 tokens", expected: true},
		{message: "Range of input length should be [1, 8192]", expected: true},
		{message: "invalid params, context window exceeds limit", expected: true},
		{message: "the input token count is 9000 but model only supports up to 8192", expected: true},
		{message: "prompt token count of 9000 exceeds the limit of 8192", expected: true},
		{message: "This would exceed your rate limit of 8000 input tokens per minute", expected: false},
		{message: "Prompt tokens limit exceeded: 9000 > 8192. Add more credits", expected: false},
		{message: "context deadline exceeded", expected: false},
		{message: "max_tokens is too large: 9000", expected: false},
	} {
		t.Run(c.message, func(t *testing.T) {
			assertEqual(t, "isContextOverflow", (&apiError{message: c.message}).isContextOverflow(), c.expected)
		})
	}
}

func TestRateLimitErrorsAreReportedAs429(t *testing.T) {
	translated := newTestTranslation(t, apiMessages, apiChat, false)
	assertEqual(t, "status for a rate limit", translated.translateError(413,
		[]byte(`{"error":{"message":"Request too large","code":"rate_limit_exceeded"}}`)).status, 429)
	assertEqual(t, "status for an oversized request",
		translated.translateError(413, []byte(`{"error":{"message":"Request too large"}}`)).status, 413)
}

func TestRetryDelayIsConvertedToRetryAfterHeader(t *testing.T) {
	translated := newTestTranslation(t, apiMessages, apiChat, false)
	e := translated.translateError(429, []byte(`[{"error":{"details":[{"reason":"x"},{"retryDelay":"6.2s"}]}}]`))
	assertEqual(t, "Retry-After", e.header.Get("Retry-After"), "7")
}

func TestOutputLimitReachedByReasoningProducesEmptyResponse(t *testing.T) {
	const limitReachedError = `{"error":{"message":"Could not finish the message because max_tokens or model output ` +
		`limit was reached."}}`
	for _, client := range apis[1:] {
		for _, stream := range []bool{false, true} {
			t.Run(fmt.Sprint(client.name, " stream=", stream), func(t *testing.T) {
				translated := newTestTranslation(t, client, apiChat, stream)
				actual, _ := io.ReadAll(translated.synthesizeEmptyResponse(400, []byte(limitReachedError)))
				assertContains(t, summarizeResponse(t, client, string(actual)), "|||length")
				assertEqual(t, "another error", translated.synthesizeEmptyResponse(400,
					[]byte(`{"error":"max_tokens is too large"}`)) == nil, true)
			})
		}
	}
}

func TestQuotaDetectionIgnoresQuotedRequestText(t *testing.T) {
	const noCredit = `{"type":"invalid_request_error","message":"Your credit balance is too low."}`
	for _, c := range []struct {
		name, errorObject, requestBody string
		expected                       bool
	}{
		{name: "phrase", errorObject: noCredit, expected: true},
		{
			name: "phrase that the prompt also contains", errorObject: noCredit, requestBody: "credit balance",
			expected: true,
		},
		{name: "code", errorObject: `{"code":"billing_hard_limit_reached","message":"No."}`, expected: true},
		{name: "status name", errorObject: `{"status":"RESOURCE_EXHAUSTED","message":"No."}`, expected: true},
		{name: "wrapped error", errorObject: `{"message":"Provider error: \"Rate limit reached\""}`, expected: true},
		{name: "word inside a tool name", errorObject: `{"message":"Invalid schema for 'get_billing_address'."}`},
		{name: "code inside a tool name", errorObject: `{"message":"Duplicate check_quota_exceeded_flag"}`},
		{
			name: "tool name that equals a code", errorObject: `{"message":"Invalid schema for 'insufficient_quota'."}`,
			requestBody: `{"name":"insufficient_quota"}`,
		},
		{
			name: "quoted description", errorObject: `{"message":"Invalid description: Get the Credit Balance"}`,
			requestBody: `{"description":"Get the Credit Balance"}`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "isExhausted",
				isQuotaExhausted([]byte(`{"error":`+c.errorObject+`}`), []byte(c.requestBody)), c.expected)
		})
	}
}
