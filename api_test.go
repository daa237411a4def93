package main

import (
	"fmt"
	"strings"
	"testing"
)

// This file tests error encoding, error classification and endpoint paths.

func TestErrorsAreEncodedInClientAPIFormat(t *testing.T) {
	addSecret("wire-secret-0123456789")
	for _, c := range []struct {
		name          string
		body, message string
	}{
		{
			name: "secret in the message", body: `{"error":{"message":"Bad key wire-secret-0123456789.","code":429}}`,
			message: "Bad key [hidden].",
		},
		{name: "array", body: `[{"error":{"message":"In a list."}}]`, message: "In a list."},
		{name: "string", body: `{"error":"A string."}`, message: "A string."},
		{name: "detail", body: `{"detail":"A detail."}`, message: "A detail."},
		{
			name: "raw metadata", body: `{"error":{"message":"Upstream","metadata":{"raw":"why"}}}`,
			message: "Upstream: why",
		},
		{name: "plain text", body: "Plain\ntext", message: "Plain text"},
	} {
		for client, errorFormat := range map[*api]string{
			apiChat:     `{"error":{"message":%q,"type":"rate_limit_error","param":null,"code":null}}`,
			apiMessages: `{"type":"error","error":{"type":"rate_limit_error","message":%q}}`,
			apiGemini:   `{"error":{"code":429,"message":%q,"status":"RESOURCE_EXHAUSTED"}}`,
		} {
			t.Run(c.name+" to "+client.name, func(t *testing.T) {
				e := newTestTranslation(t, client, apiResponses, false).translateError(429, []byte(c.body))
				assertEqual(t, "body", string(client.encodeError(e)), fmt.Sprintf(errorFormat, c.message))
			})
		}
	}
}

func TestErrorCodeIsEncodedInEveryAPI(t *testing.T) {
	for _, client := range apis {
		t.Run(client.name, func(t *testing.T) {
			assertContains(t, string(client.encodeError(&apiError{status: 402, code: "run_limit_reached"})),
				"run_limit_reached")
		})
	}
}

func TestContextOverflowMessagesAreNormalized(t *testing.T) {
	for _, c := range []struct {
		name              string
		message, expected string
	}{
		{
			name:     "requested tokens",
			message:  "This model's maximum context length is 8,192 tokens. However, you requested 9000 tokens.",
			expected: "prompt is too long: 9000 tokens > 8192 maximum",
		},
		{
			name:     "input token count",
			message:  "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
			expected: "prompt is too long: 9000 tokens > 8192 maximum",
		},
		{
			name:     "sum of input and output",
			message:  "input length and `max_tokens` exceed context limit: 5000 + 4000 > 8192",
			expected: "prompt is too long: 9000 tokens > 8192 maximum",
		},
		{
			name:     "no counts",
			message:  "The number of tokens to keep from the initial prompt is greater than the context length",
			expected: "prompt is too long (",
		},
		{
			name: "limit only", message: "Invalid request: Your request exceeded model token limit: 8192",
			expected: "prompt is too long (",
		},
		{
			name:     "available context size",
			message:  "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
			expected: "prompt is too long: 9000 tokens > 8192 maximum",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			e := newTestTranslation(t, apiMessages, apiChat, false).
				translateError(500, marshalJSON(map[string]string{"error": c.message}))
			assertContains(t, formatTestError(e), "400 "+c.expected, c.message, overflowCode)
		})
	}
}

func TestUnsupportedAPIErrorsAreDistinguishedFromOtherErrors(t *testing.T) {
	for _, c := range []struct {
		name          string
		status        int
		body          string
		isUnsupported bool
	}{
		{name: "unknown path", status: 404, body: "404 page not found", isUnsupported: true},
		{name: "method not allowed", status: 405, isUnsupported: true},
		{
			name: "model of another API", status: 404,
			body: `{"error":{"message":"This model is only supported in v1/responses and not in ` +
				`v1/chat/completions."}}`, isUnsupported: true,
		},
		{
			name: "unsupported operation", status: 400,
			body: `{"error":{"code":"OperationNotSupported","message":"The chatCompletion operation does not work ` +
				`with the specified model."}}`, isUnsupported: true,
		},
		{
			name: "tools require another API", status: 400,
			body: `{"error":{"message":"Function tools with reasoning_effort are not supported for it in ` +
				`/v1/chat/completions. Please use /v1/responses instead."}}`, isUnsupported: true,
		},
		{
			name: "unknown model", status: 404,
			body: `{"error":{"code":"model_not_found","message":"The model x does not exist."}}`, isUnsupported: false,
		},
		{
			name: "unknown deployment", status: 404, body: `{"error":{"code":"DeploymentNotFound"}}`,
			isUnsupported: false,
		},
		{
			name: "unsupported parameter", status: 400,
			body: `{"error":{"message":"Unsupported parameter: 'messages'. In the Responses API, this parameter has ` +
				`moved to 'input'."}}`, isUnsupported: false,
		},
		{name: "server error", status: 500, isUnsupported: false},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "isUnsupportedAPIError", isUnsupportedAPIError(c.status, []byte(c.body)), c.isUnsupported)
		})
	}
}

func TestOperationsMapToEndpointPaths(t *testing.T) {
	for op, expected := range map[operation]string{
		{api: apiChat, stream: true}:           "/chat/completions",
		{api: apiResponses, countTokens: true}: "/responses/input_tokens",
		{api: apiMessages, countTokens: true}:  "/messages/count_tokens",
		{api: apiGemini}:                       "/models/a/b:c:generateContent",
		{api: apiGemini, stream: true}:         "/models/a/b:c:streamGenerateContent",
		{api: apiGemini, countTokens: true}:    "/models/a/b:c:countTokens",
	} {
		t.Run(expected[1:], func(t *testing.T) {
			assertEqual(t, "path", op.buildPath("a/b:c"), expected)
			model, parsedOperation, found := cutGeminiMethod(strings.TrimPrefix(expected, "/models/"))
			assertEqual(t, "round trip", found && model == "a/b:c" && parsedOperation == op, op.api == apiGemini)
		})
	}
}

func TestModelNameIsEscapedInEndpointPath(t *testing.T) {
	assertEqual(t, "path", operation{api: apiGemini}.buildPath("../x?"), "/models/..%2Fx%3F:generateContent")
}
