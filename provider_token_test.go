package main

// This file tests the cache of Entra access tokens. The tests with an Entra server use a fake clock.

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func TestAccessTokenIsCachedForAtMostFiveMinutes(t *testing.T) {
	for _, c := range []struct {
		name          string
		age, lifetime time.Duration
		isFresh       bool
	}{
		{name: "recent token", age: time.Minute, lifetime: time.Hour, isFresh: true},
		{name: "maximum cache age", age: 5 * time.Minute, lifetime: time.Hour},
		{name: "new short-lived token", lifetime: 3 * time.Minute, isFresh: true},
		{name: "within the expiry margin", age: 150 * time.Second, lifetime: 3 * time.Minute},
		{name: "system clock moved backward", age: -time.Hour, lifetime: time.Hour},
	} {
		t.Run(c.name, func(t *testing.T) {
			fetchedAt := readWallClock().Add(-c.age)
			token := accessToken{"t", fetchedAt, fetchedAt.Add(c.lifetime)}
			assertEqual(t, "isFresh", token.isFresh(), c.isFresh)
		})
	}
}

func newServicePrincipalSource() *tokenSource {
	const authority = "http://entra.test"
	return newTokenSource(signIn{Method: methodServicePrincipal, Authority: authority, Tenant: defaultTenant}, false)
}

// newStaleTokenSource returns a source whose tokens are due for renewal and expire after remainingLifetime.
func newStaleTokenSource(t *testing.T, remainingLifetime time.Duration) *tokenSource {
	tokens, now := newServicePrincipalSource(), readWallClock()
	for _, scope := range []string{tokens.cloud.modelScope(), tokens.cloud.armScope()} {
		token := accessToken{"cached", now.Add(-10 * time.Minute), now.Add(remainingLifetime)}
		tokens.cacheByScope[scope] = &tokenCacheEntry{token: token}
	}
	t.Cleanup(waitForRenewals)
	return tokens
}

// waitForRenewals advances the fake clock until all background renewals have timed out.
func waitForRenewals() { time.Sleep(time.Hour) }

func serveEntraOutage(w http.ResponseWriter, _ *http.Request) {
	const body = `{"error":"temporarily_unavailable","error_description":"AADSTS90033: Busy","error_codes":[90033]}`
	w.Header().Set("Retry-After", "60")
	writeJSON(w, http.StatusServiceUnavailable, []byte(body))
}

func TestValidTokenIsReturnedWhenRenewalFails(t *testing.T) {
	const rejection = `{"error":"invalid_grant","error_description":"AADSTS700082: Inactive","error_codes":[700082]}`
	for _, c := range []struct {
		name          string
		handler       http.HandlerFunc
		expectedDelay time.Duration
	}{
		{name: "outage", handler: serveEntraOutage},
		{name: "rejection", handler: newJSONHandler(http.StatusBadRequest, rejection)},
		{name: "timeout", handler: blockUntilDisconnect, expectedDelay: renewalTimeout},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				entra := startInMemoryUpstream(t, c.handler)
				tokens, startTime := newStaleTokenSource(t, time.Hour), time.Now()
				for range 5 {
					token, err := tokens.getCredential(t.Context(), "")
					requireNoError(t, err)
					assertEqual(t, "token", token, "cached")
				}
				assertEqual(t, "total delay", time.Since(startTime), c.expectedDelay)
				assertEqual(t, "requests to Entra", entra.requestCount.Load(), 1)
			})
		})
	}
}

func TestExpiredTokenIsDiscardedWhenRenewalFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startInMemoryUpstream(t, serveEntraOutage)
		tokens := newStaleTokenSource(t, -time.Second)
		token, err := tokens.getCredential(t.Context(), "")
		assertEqual(t, "cache entry", tokens.cacheByScope[tokens.cloud.modelScope()], nil)
		assertEqual(t, "token", token, "")
		assertContains(t, err.Error(), "retry after 1m0s")
	})
}

func TestStalledRenewalBlocksOnlyRejectedToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		entra := startInMemoryUpstream(t, blockUntilDisconnect)
		tokens := newStaleTokenSource(t, time.Hour)
		tokenTask := startTask(func() (string, error) { return tokens.getCredential(t.Context(), "") })
		synctest.Wait()
		assertEqual(t, "requests to Entra", entra.requestCount.Load(), 1)
		tokens.observeStatus(http.StatusUnauthorized, "", "cached")

		_, header, err := prepareARMRequest(t.Context(), tokens, "/subscriptions", subscriptionsAPIVersion)
		requireNoError(t, err)
		assertEqual(t, "token for ARM", header.Get("Authorization"), "Bearer cached")
		synctest.Wait()
		assertEqual(t, "the rejected token was returned", tokenTask.isDone(), false)
	})
}

func TestListingTimesOutWhenEntraIsUnresponsive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startInMemoryUpstream(t, blockUntilDisconnect)
		t.Cleanup(waitForRenewals)
		p := newFoundryProvider(foundrySelection{Endpoint: "http://resource.test"}, newServicePrincipalSource())
		startTime := time.Now()
		_, err := p.backend.(*foundryBackend).fetchDeployments(t.Context())
		assertEqual(t, "delay", time.Since(startTime), listingTimeout)
		assertContains(t, err.Error(), "Entra is unreachable", "after 10 seconds")
	})
}

func TestRejectedReplacementTokenIsCachedOnlyDuringGracePeriod(t *testing.T) {
	for _, c := range []struct {
		name          string
		age           time.Duration
		expectedToken string
	}{
		{name: "during the grace period", age: time.Second, expectedToken: "second"},
		{name: "after the grace period", age: time.Minute},
	} {
		t.Run(c.name, func(t *testing.T) {
			tokens := newTokenSource(signIn{}, false)
			token := accessToken{value: "second", fetchedAt: readWallClock().Add(-c.age)}
			entry := &tokenCacheEntry{token: token, isReplacement: true}
			tokens.cacheByScope[tokens.cloud.modelScope()] = entry
			tokens.observeStatus(http.StatusUnauthorized, "/new", "second")
			assertEqual(t, "cached token", entry.token.value, c.expectedToken)
		})
	}
}
