package main

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"
)

// This file implements the cache of expiring credentials that Entra, AWS and Google share.

// A tokenCache is a credentialSource that caches tokens in memory and renews them before they expire.
type tokenCache struct {
	fetchToken  func(scope string) (accessToken, error)
	selectScope func(path string) string

	mu           sync.Mutex
	cacheByScope map[string]*tokenCacheEntry
}

// newUnscopedTokenCache returns a cache of one token, which is valid for every path.
func newUnscopedTokenCache(fetchToken func() (accessToken, error)) *tokenCache {
	return &tokenCache{
		fetchToken:  func(string) (accessToken, error) { return fetchToken() },
		selectScope: func(string) string { return "" }, cacheByScope: map[string]*tokenCacheEntry{},
	}
}

const (
	// maxTokenCacheAge limits the delay until a run detects that its sign-in was removed or replaced.
	maxTokenCacheAge  = 5 * time.Minute
	tokenExpiryMargin = time.Minute
	// renewalTimeout is the maximum time that a renewal blocks requests while the cached token is still valid.
	renewalTimeout = time.Second
	// replacementGracePeriod is the time for which a token that replaced a rejected token remains cached despite
	// rejections.
	replacementGracePeriod = 30 * time.Second
	maxAcceptedPaths       = 64
)

type accessToken struct {
	value                string
	fetchedAt, expiresAt time.Time
}

func newAccessToken(value string, fetchedAt, expiresAt time.Time) (accessToken, error) {
	addToken(value)
	// The value is validated because pks foundry token prints it verbatim.
	if value == "" || validateKey(value) != nil {
		return accessToken{}, errors.New("the response contains no valid access token")
	}
	return accessToken{value, fetchedAt, expiresAt}, nil
}

func (t accessToken) isValid() bool { return readWallClock().Before(t.expiresAt) }

func (t accessToken) isFresh() bool {
	now, margin := readWallClock(), min(tokenExpiryMargin, t.expiresAt.Sub(t.fetchedAt)/2)
	return !now.Before(t.fetchedAt) && now.Before(t.fetchedAt.Add(maxTokenCacheAge)) &&
		now.Before(t.expiresAt.Add(-margin))
}

// A tokenCacheEntry contains the cached token of one scope.
type tokenCacheEntry struct {
	token            accessToken
	renewal          *task[accessToken] // nil unless a renewal is in progress
	renewalStartedAt time.Time          // the start time of the latest renewal
	failedAt         time.Time

	// If a replacement token is also rejected, the cause is a missing role, which a renewal cannot fix. The exception
	// is a rejection at one of acceptedPaths, where the token succeeded before.
	wasRejected, isReplacement bool
	acceptedPaths              []string
}

// getToken returns a token for scope. Concurrent callers share one renewal. If the renewal is slow or fails, getToken
// returns the cached token while it is valid.
func (c *tokenCache) getToken(ctx context.Context, scope string) (accessToken, error) {
	c.mu.Lock()
	entry := c.cacheByScope[scope]
	if entry == nil {
		entry = &tokenCacheEntry{}
		c.cacheByScope[scope] = entry
	}
	cached := entry.token
	if cached.isFresh() || cached.isValid() && time.Since(entry.failedAt) < tokenRetryDelay {
		c.mu.Unlock()
		return cached, nil
	}
	if entry.renewal == nil {
		entry.renewalStartedAt = time.Now()
		entry.renewal = startTask(func() (accessToken, error) { return c.renewToken(scope, entry) })
	}
	renewal, timeout := entry.renewal, renewalTimeout-time.Since(entry.renewalStartedAt)
	c.mu.Unlock()

	if cached.isValid() {
		select {
		case <-renewal.done:
		case <-time.After(timeout):
			c.mu.Lock()
			cached = entry.token // A 401 may have invalidated the token during the wait.
			c.mu.Unlock()
			if cached.isValid() {
				return cached, nil
			}
		}
	}
	return renewal.wait(ctx)
}

func (c *tokenCache) renewToken(scope string, entry *tokenCacheEntry) (accessToken, error) {
	token, err := c.fetchToken(scope)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		*entry = tokenCacheEntry{token: token, isReplacement: entry.wasRejected}
	case errors.Is(err, errNotSignedIn) || errors.Is(err, errSignInReplaced):
		*entry = tokenCacheEntry{}
	case entry.token.isValid():
		entry.renewal, entry.failedAt = nil, time.Now()
		return entry.token, nil
	case entry.wasRejected:
		entry.renewal = nil
	default: // The entry is deleted, because a tool may request any number of scopes from the identity endpoint.
		delete(c.cacheByScope, scope)
	}
	return token, err
}

func (c *tokenCache) getCredential(ctx context.Context, path string) (string, error) {
	token, err := c.getToken(ctx, c.selectScope(path))
	return token.value, err
}

func (c *tokenCache) observeStatus(status int, path, credential string) {
	switch {
	case status == http.StatusUnauthorized:
		c.recordRejection(path, credential)
	case status < http.StatusBadRequest:
		c.recordAcceptance(path, credential)
	}
}

// recordRejection discards credential after an HTTP 401, unless a newer token has already replaced it.
func (c *tokenCache) recordRejection(path, credential string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.findCacheEntry(path, credential)
	if entry == nil {
		return
	}
	isInGracePeriod := entry.isReplacement && time.Since(entry.token.fetchedAt) <= replacementGracePeriod
	if !isInGracePeriod || slices.Contains(entry.acceptedPaths, path) {
		entry.token, entry.wasRejected = accessToken{}, true
	}
}

func (c *tokenCache) recordAcceptance(path, credential string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.findCacheEntry(path, credential)
	if entry == nil || !entry.isReplacement {
		return
	}
	if len(entry.acceptedPaths) < maxAcceptedPaths && !slices.Contains(entry.acceptedPaths, path) {
		entry.acceptedPaths = append(entry.acceptedPaths, path)
	}
}

// findCacheEntry returns the cache entry for path, or nil if credential is no longer its current token.
func (c *tokenCache) findCacheEntry(path, credential string) *tokenCacheEntry {
	if entry := c.cacheByScope[c.selectScope(path)]; entry != nil && entry.token.value == credential {
		return entry
	}
	return nil
}
