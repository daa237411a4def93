package main

import (
	"errors"
	"net/http"
	"testing"
	"time"
)

// This file tests header parsing and retry delays.

func TestRetryAfterIsSecondsOrADate(t *testing.T) {
	const absent = -1
	formatDate := func(offset time.Duration) string { return time.Now().Add(offset).UTC().Format(http.TimeFormat) }
	for text, expected := range map[string]time.Duration{
		"0": 0, "7": 7 * time.Second, "1.5": 1500 * time.Millisecond, "61": time.Minute,
		"99999999999999999999": time.Minute,
		formatDate(time.Hour):  time.Minute, formatDate(-time.Hour): 0,
		"": absent, "-3": absent, "NaN": absent, "soon": absent,
	} {
		t.Run(text, func(t *testing.T) {
			actual, isPresent := parseRetryAfterHeader(http.Header{"Retry-After": {text}}, time.Minute)
			if !isPresent {
				actual = absent
			}
			assertEqual(t, "delay", actual, expected)
		})
	}
}

func TestContentTypeMatchingIsCaseInsensitive(t *testing.T) {
	for contentType, expected := range map[string]bool{
		"": true, "application/json": true, "Application/JSON; charset=UTF-8": true, "Text/Event-Stream": true,
		"audio/mpeg": false, "application/octet-stream": false, "application/Octet-Stream": false,
	} {
		t.Run(contentType, func(t *testing.T) {
			assertEqual(t, "mayBeJSON", mayBeJSON(http.Header{"Content-Type": {contentType}}), expected)
		})
	}
}

func newRetryAfterError(status int, retryAfter string) error {
	return &statusError{status: status, header: http.Header{"Retry-After": {retryAfter}}}
}

func TestRetriesFollowAzurePolicy(t *testing.T) {
	const noRetry, ms = 0, time.Millisecond
	for _, c := range []struct {
		name               string
		err                error
		attemptCount       int
		minDelay, maxDelay time.Duration
	}{
		{
			name: "first backoff", err: newRetryAfterError(503, ""), attemptCount: 1, minDelay: 640 * ms,
			maxDelay: 1040 * ms,
		},
		{
			name: "invalid Retry-After", err: newRetryAfterError(408, "soon"), attemptCount: 3, minDelay: 4480 * ms,
			maxDelay: 7280 * ms,
		},
		{
			name: "attempts exhausted", err: newRetryAfterError(503, ""), attemptCount: 4, minDelay: noRetry,
			maxDelay: noRetry,
		},
		{
			name: "Retry-After at the limit", err: newRetryAfterError(429, "60"), attemptCount: 1,
			minDelay: time.Minute, maxDelay: time.Minute,
		},
		{
			name: "Retry-After above the limit", err: newRetryAfterError(429, "61"), attemptCount: 1, minDelay: noRetry,
			maxDelay: noRetry,
		},
		{
			name: "date above the limit",
			err:  newRetryAfterError(429, time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)), attemptCount: 1,
			minDelay: noRetry, maxDelay: noRetry,
		},
		{
			name: "millisecond header",
			err: &statusError{
				status: 429, header: http.Header{"X-Ms-Retry-After-Ms": {"20"}, "Retry-After": {"1"}},
			},
			attemptCount: 1, minDelay: 20 * ms, maxDelay: 20 * ms,
		},
		{name: "forbidden", err: newRetryAfterError(403, "1"), attemptCount: 1, minDelay: noRetry, maxDelay: noRetry},
		{
			name: "not implemented", err: newRetryAfterError(501, ""), attemptCount: 1, minDelay: noRetry,
			maxDelay: noRetry,
		},
		{
			name: "connection reset", err: &transportError{errors.New("reset"), false}, attemptCount: 2,
			minDelay: 1920 * ms, maxDelay: 3120 * ms,
		},
		{
			name: "timeout", err: &transportError{errors.New("timed out"), true}, attemptCount: 1, minDelay: noRetry,
			maxDelay: noRetry,
		},
		{name: "success", attemptCount: 1, minDelay: noRetry, maxDelay: noRetry},
	} {
		t.Run(c.name, func(t *testing.T) {
			delay, shouldRetry := computeRetryDelay(c.err, c.attemptCount)
			if shouldRetry != (c.maxDelay != noRetry) || shouldRetry && (delay < c.minDelay || delay > c.maxDelay) {
				t.Errorf("shouldRetry is %v and delay is %v, expected a delay from %v to %v", shouldRetry, delay,
					c.minDelay, c.maxDelay)
			}
		})
	}
}

func TestBackoffFollowsEntraThrottlingRules(t *testing.T) {
	for _, c := range []struct {
		name    string
		err     error
		seconds time.Duration
	}{
		{name: "429 with a long delay", err: newRetryAfterError(429, "60"), seconds: 60},
		{name: "429 with a short delay", err: newRetryAfterError(429, "1"), seconds: 1},
		{name: "429 without a delay", err: newRetryAfterError(429, ""), seconds: 5},
		{name: "429 with a negative delay", err: newRetryAfterError(429, "-3"), seconds: 5},
		{name: "500", err: newRetryAfterError(500, ""), seconds: 5},
		{name: "503 with a short delay", err: newRetryAfterError(503, "1"), seconds: 5},
		{name: "503 with a long delay", err: newRetryAfterError(503, "90"), seconds: 90},
		{name: "400", err: newRetryAfterError(400, ""), seconds: 0},
		{name: "400 with a delay", err: newRetryAfterError(400, "7"), seconds: 7},
		{name: "timeout", err: &transportError{errors.New("timed out"), true}, seconds: 5},
		{name: "connection refused", err: &transportError{errors.New("refused"), false}, seconds: 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "delay", computeTokenRetryDelay(c.err), c.seconds*time.Second)
		})
	}
}
