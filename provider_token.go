package main

import (
	"errors"
	"fmt"
	"time"
)

// This file renews the Entra access tokens of all sign-in methods.

// A tokenSource supplies Entra access tokens to the proxy, the identity endpoint and the catalog. It caches them in
// memory only.
type tokenSource struct {
	cloud         azureCloud
	endpoint      string // the endpoint of the resource that receives the tokens; "" if there is none
	isStored      bool   // false during pks foundry init, which writes the store only on completion
	hasSlowIssuer bool   // the tokens are issued by az or a metadata service

	tokenCache

	// refreshMu serializes refreshes, so that each refresh redeems the most recently issued refresh token.
	refreshMu          channelMutex
	signIn             signIn
	storedRefreshToken string // the refresh token in the store when signIn was last synchronized
	usesARM            bool   // the stored resource was selected through ARM, so pks foundry init also signs in for ARM
	backoffErr         error  // the error that every refresh returns until backoffUntil
	backoffUntil       time.Time
}

// A channelMutex is a mutex implemented as a channel of capacity 1. Unlike blocking on a sync.Mutex, blocking on a
// channel allows the fake clock of testing/synctest to advance.
type channelMutex chan struct{}

func (m channelMutex) Lock()   { m <- struct{}{} }
func (m channelMutex) Unlock() { <-m }

func newTokenSource(s signIn, isStored bool) *tokenSource {
	source := &tokenSource{
		cloud: s.resolveCloud(), isStored: isStored, cacheByScope: map[string]*tokenCacheEntry{}, signIn: s,
		storedRefreshToken: s.RefreshToken,
		refreshMu:          make(channelMutex, 1),
		hasSlowIssuer:      s.Method == methodAzureCLI || s.Method == methodManagedIdentity,
	}
	source.fetchToken, source.selectScope = source.refreshWithRetries, source.cloud.selectScope
	return source
}

// The following methods fetch new tokens and synchronize the sign-in with the store.

func (s *tokenSource) currentSignIn() signIn {
	s.refreshMu.Lock()
	defer s.refreshMu.Unlock()
	return s.signIn
}

// updateSignIn applies update to a sign-in that is not stored yet and clears the token cache.
func (s *tokenSource) updateSignIn(update func(*signIn)) {
	s.refreshMu.Lock()
	update(&s.signIn)
	s.refreshMu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.cacheByScope)
}

func (s *tokenSource) switchTenant(tenant string) {
	s.updateSignIn(func(s *signIn) { s.Tenant = tenant })
}

// refreshWithRetries fetches a token for scope. During a run, the tool performs any retries. During pks foundry init,
// a failed request is retried if the retry delay is short.
func (s *tokenSource) refreshWithRetries(scope string) (accessToken, error) {
	const maxAttempts, timeout = 3, tokenRetryDelay + time.Second
	s.refreshMu.Lock()
	defer s.refreshMu.Unlock()
	for attemptCount, startTime := 1, readWallClock(); ; attemptCount++ {
		token, err := s.refreshOnce(scope)
		retryDelay := time.Until(s.backoffUntil)
		if err == nil || s.isStored || retryDelay <= 0 || attemptCount == maxAttempts ||
			s.backoffUntil.Sub(startTime) > timeout {
			return token, err
		}
		time.Sleep(retryDelay)
	}
}

func (s *tokenSource) refreshOnce(scope string) (accessToken, error) {
	if s.isStored {
		if err := s.reloadSignIn(); err != nil {
			return accessToken{}, err
		}
	}
	if remaining := time.Until(s.backoffUntil); remaining > 0 {
		return accessToken{}, transientTokenError{s.backoffErr, remaining}
	}
	previousRefreshToken := s.signIn.RefreshToken
	token, err := s.signIn.fetchToken(scope)
	if transientErr, isTransient := errors.AsType[transientTokenError](err); isTransient {
		s.backoffErr, s.backoffUntil = transientErr.error, readWallClock().Add(transientErr.retryDelay)
	}
	if err != nil {
		return accessToken{}, s.wrapRefreshError(err, scope)
	}
	if s.isStored && s.signIn.RefreshToken != previousRefreshToken {
		s.saveRotatedToken()
	}
	return token, nil
}

// reloadSignIn loads the sign-in that another pks process stored, but retains a newer in-memory refresh token that
// could not be written to the store.
func (s *tokenSource) reloadSignIn() error {
	stored, err := readStore()
	if err != nil {
		return err
	}
	if stored.Foundry == nil {
		return errNotSignedIn
	}
	if stored.Foundry.SignIn.ID != s.signIn.ID && s.endpoint != "" && s.endpoint != stored.Foundry.Selection.Endpoint {
		return errSignInReplaced
	}
	s.usesARM = stored.Foundry.Selection.ResourceID != ""
	storedSignIn := stored.Foundry.SignIn
	if storedSignIn.ID != s.signIn.ID || storedSignIn.RefreshToken != s.storedRefreshToken {
		s.signIn, s.storedRefreshToken = storedSignIn, storedSignIn.RefreshToken
	}
	return nil
}

func (s *tokenSource) saveRotatedToken() {
	err := updateStore(func(stored *store) error {
		if stored.Foundry == nil || stored.Foundry.SignIn.ID != s.signIn.ID {
			return errUnchanged
		}
		stored.Foundry.SignIn = s.signIn
		return nil
	})
	if err != nil {
		warnf("the renewed Foundry sign-in was not saved, so the previously stored sign-in remains in use: %s",
			formatErrorWithHints(err))
		return
	}
	s.storedRefreshToken = s.signIn.RefreshToken
}

// wrapRefreshError adds context and hints to err. It reports an expired sign-in only if model tokens are also
// affected, because any other rejection may apply only to scope.
func (s *tokenSource) wrapRefreshError(err error, scope string) error {
	if _, isTransient := errors.AsType[transientTokenError](err); isTransient || !s.isStored {
		return err
	}
	rejection, isRejection := errors.AsType[*entraError](err)
	rejectionMessage := fmt.Sprintf("Entra rejected the token request for %s: %v", scope, err)
	signInCommand, policyHints := s.signIn.formatInitCommand(s.signIn.Tenant), s.signIn.listPolicyHints(err)
	switch {
	case s.signIn.isExternallyManaged():
		return newCommandError(err.Error(),
			append(getErrorHints(err), "or use another sign-in method: "+foundryHint+" --force")...)
	case !isRejection:
		return err
	case !rejection.requiresNewSignIn() && policyHints == nil:
		return newCommandError(rejectionMessage, "check the scope, or sign in again: "+signInCommand)
	case scope == s.cloud.modelScope() || rejection.isSignInExpired():
		return fmt.Errorf("%w: %w", errSignInExpired, err)
	case !s.signIn.isInteractive():
		return newCommandError(rejectionMessage, policyHints...)
	case scope != s.cloud.armScope():
		// pks foundry init signs in only for the model and ARM scopes.
		azureCLICommand := signIn{Method: methodAzureCLI}.formatInitCommand(s.signIn.Tenant)
		return newCommandError(rejectionMessage,
			"sign in for this scope with az login --scope "+joinShellArguments(scope)+", and then run "+azureCLICommand)
	case s.usesARM:
		signInCommand = foundryHint
	}
	message := fmt.Sprintf("Azure Resource Manager requires %s: %v", rejection.describeRequirement(), err)
	return armPolicyError{newCommandError(message, append([]string{signInCommand}, policyHints...)...)}
}

// An armPolicyError reports an ARM policy that the stored sign-in does not satisfy. The sign-in may still be valid
// for models.
type armPolicyError struct{ error }

func (e armPolicyError) Unwrap() error { return e.error }
