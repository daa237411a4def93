package main

import (
	"net/http"
	"net/url"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the token requests of the Azure CLI and managed identities.

func TestAzureCLITokenRequiresExpiresOnTimestamp(t *testing.T) {
	for output, expected := range map[string]time.Time{
		`{"accessToken":"t","expiresOn":"2001-01-01 00:00:00.000000","expires_on":4102444800}`: time.Unix(
			farFutureExpiry, 0),
		`{"accessToken":"t","expiresOn":"2026-12-26 13:50:47.250000"}`: {},
		`{"accessToken":"t"}`: {}, `{"expires_on":4102444800}`: {}, "Welcome to Azure CLI!": {},
	} {
		token, _, err := parseAzureCLIToken([]byte(output), readWallClock())
		assertEqual(t, output, []bool{err != nil, err != nil || token.expiresAt.Equal(expected)},
			[]bool{expected.IsZero(), true})
	}
}

// This test builds the URL without sending a request.
func TestIdentityRequestDefaultsToMetadataServiceURL(t *testing.T) {
	t.Setenv("IDENTITY_ENDPOINT", "http://127.0.0.1:1/counts-only-with-its-header")
	t.Setenv("IDENTITY_HEADER", "")
	t.Setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", "")
	request, err := signIn{}.newIdentityRequest("R")
	requireNoError(t, err)
	assertEqual(t, "request URL", request.url.String(),
		"http://169.254.169.254/metadata/identity/oauth2/token?api-version=2018-02-01&resource=R")
}

// A fakeMetadataTransport returns HTTP 410 until updateEndTime and counts the requests.
type fakeMetadataTransport struct {
	updateEndTime time.Time
	retryAfter    string
	requestCount  int
}

func (s *fakeMetadataTransport) RoundTrip(*http.Request) (*http.Response, error) {
	s.requestCount++
	response := &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Retry-After": {s.retryAfter}}, Body: http.NoBody,
	}
	if time.Now().Before(s.updateEndTime) {
		response.StatusCode = http.StatusGone
	}
	return response, nil
}

func TestIdentityRequestRetriesGoneStatusForSeventySeconds(t *testing.T) {
	for _, c := range []struct {
		updateDuration, retryAfter string
		expectSuccess              bool
		expectedRequests           int
		expectedElapsed            string
	}{
		{"0s", "", true, 1, "0s"},
		{"2s", "", true, 3, "3s"},
		{"70s", "", true, 17, "1m12s"},
		{"1h", "", false, 17, "1m12s"},
		{"40s", "30", true, 3, "1m0s"},
		{"1h", "600", false, 1, "0s"},
	} {
		synctest.Test(t, func(t *testing.T) {
			updateDuration, err := time.ParseDuration(c.updateDuration)
			requireNoError(t, err)
			startTime := time.Now()
			transport := &fakeMetadataTransport{updateEndTime: startTime.Add(updateDuration), retryAfter: c.retryAfter}
			_, err = identityRequest{url: &url.URL{Scheme: "http", Host: "127.0.0.1"}}.send(transport)
			assertEqual(t, c.updateDuration+": success", err == nil, c.expectSuccess)
			assertEqual(t, c.updateDuration+": request count", transport.requestCount, c.expectedRequests)
			assertEqual(t, c.updateDuration+": elapsed time", time.Since(startTime).String(), c.expectedElapsed)
		})
	}
}

// farFutureExpiry is the Unix time of 1 January 2100.
const farFutureExpiry = 4102444800
