package main

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// This file tests the cloud providers' host names and request body edits.

func TestCloudHosts(t *testing.T) {
	const endpointURL = "http://127.0.0.1:1"
	for _, c := range []struct {
		name, variable, value string
		kind                  *providerKind
		record                providerRecord
		expected              string
	}{
		{name: "region", kind: kindBedrock, record: providerRecord{Region: "eu-west-1"},
			expected: "https://bedrock-runtime.eu-west-1.amazonaws.com"},
		{name: "China", kind: kindBedrock, record: providerRecord{Region: "cn-north-1"}, expected: ".amazonaws.com.cn"},
		{name: "FIPS", variable: "AWS_USE_FIPS_ENDPOINT", value: "True", kind: kindBedrock,
			record: providerRecord{Region: "us-east-1"}, expected: "https://bedrock-runtime-fips.us-east-1."},
		{name: "endpoint variable", variable: "AWS_ENDPOINT_URL", value: endpointURL, kind: kindBedrock,
			record: providerRecord{Region: "us-east-1"}, expected: endpointURL},
		{name: "stored key", variable: "AWS_ENDPOINT_URL", value: endpointURL, kind: kindBedrock,
			record: providerRecord{Region: "us-east-1", Key: "k"}, expected: "amazonaws.com"},
		{name: "invalid region", kind: kindBedrock, record: providerRecord{Region: "a.example/"},
			expected: "is not a valid region"},
		{name: "global", kind: kindVertex, record: providerRecord{Project: "p", Location: "global"},
			expected: "https://aiplatform.googleapis.com"},
		{name: "multi-region", kind: kindVertex, record: providerRecord{Project: "a.example:p", Location: "eu"},
			expected: "https://aiplatform.eu.rep.googleapis.com"},
		{name: "location", kind: kindVertex, record: providerRecord{Project: "p", Location: "us-east5"},
			expected: "https://us-east5-aiplatform.googleapis.com"},
		{name: "invalid project", kind: kindVertex, record: providerRecord{Project: "p/..", Location: "eu"},
			expected: "is not a valid project"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			if p := newKindProvider(c.kind, c.record); p.err != nil {
				assertContains(t, p.err.Error(), c.expected)
			} else {
				assertContains(t, p.baseURL.String(), c.expected)
			}
		})
	}
}

// retryClaudeRequest edits body until reject returns "" for it, and returns the last body and the attempt count.
func retryClaudeRequest(t *testing.T, body, betas string, reject func(*upstreamRequest) string) (string, int) {
	var retryAdjustments adjustments
	for attemptCount := 1; ; attemptCount++ {
		r := &upstreamRequest{
			target: target{provider: &provider{}}, header: http.Header{}, bodyParts: [][]byte{[]byte(body)},
			betas: splitList(betas), adjustments: retryAdjustments,
		}
		requireNoError(t, editClaudeRequest(r, "v", true, "model"))
		assertValidJSON(t, r.bodyParts[0])
		suggestion := suggestClaudeRetry(r, reject(r))
		if !suggestion.shouldRetry {
			return string(r.bodyParts[0]), attemptCount
		}
		retryAdjustments = suggestion.adjustments
	}
}

func TestClaudeRetryRemovesRejectedField(t *testing.T) {
	const errorSuffix = ": Extra inputs are not permitted"
	for _, c := range []struct{ name, members, message, expected string }{
		{name: "top level", members: `"a": 1, "b": 2`, message: "b" + errorSuffix, expected: `"a": 1`},
		{name: "schema error", members: `"a":1,"b":2`, message: "#: extraneous key [a] is not permitted",
			expected: `"b":2`},
		{name: "every tool", members: `"tools":[{"name":"a","strict":true},{"strict":true,"name":"b"}]`,
			message: "tools.0.custom.strict" + errorSuffix, expected: `"tools":[{"name":"a"},{"name":"b"}]`},
		{name: "union variants", members: `"system":[{"type":"text","text":"a","c":{"type":"ephemeral","scope":"x"}}]`,
			message:  "system.0.text.c.ephemeral.scope" + errorSuffix,
			expected: `"system":[{"type":"text","text":"a","c":{"type":"ephemeral"}}]`},
		{name: "absent field", members: `"a":1`, message: "x.y" + errorSuffix, expected: `"a":1`},
	} {
		t.Run(c.name, func(t *testing.T) {
			body, attemptCount := retryClaudeRequest(t, `{"model":"m",`+c.members+"}", "",
				func(*upstreamRequest) string { return c.message })
			assertEqual(t, "body", body, "{"+c.expected+`,"anthropic_version":"v"}`)
			assertEqual(t, "attempt count", attemptCount, 2)
		})
	}
}

func TestClaudeRetryFindsInvalidBeta(t *testing.T) {
	for _, c := range []struct {
		name, betas, message, expected string
		attemptCount                   int
	}{
		{name: "named", betas: "bad,bad2x,ba",
			message:  "Unexpected value(s) `bad`, `bad2x` for the anthropic-beta header",
			expected: `["ba"]`, attemptCount: 2},
		{name: "uncommon", betas: "bad1,effort-1,bad2", expected: `["effort-1"]`, attemptCount: 2},
		{name: "one of three", betas: "a,bad,c", expected: `["a","c"]`, attemptCount: 3},
		{name: "common", betas: "effort-1,x,context-1m-bad", expected: `["effort-1"]`, attemptCount: 4},
		{name: "two of three", betas: "bad1,b,bad2", expected: `"v"}`, attemptCount: 5},
	} {
		t.Run(c.name, func(t *testing.T) {
			body, attemptCount := retryClaudeRequest(t, `{"a":1}`, c.betas, func(r *upstreamRequest) string {
				if !slices.ContainsFunc(r.betas, func(beta string) bool { return strings.Contains(beta, "bad") }) {
					return ""
				}
				return cmp.Or(c.message, "invalid beta flag")
			})
			assertContains(t, body, c.expected)
			assertEqual(t, "attempt count", attemptCount, c.attemptCount)
		})
	}
}
