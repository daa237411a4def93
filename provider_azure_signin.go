package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"
)

// This file defines the six Azure sign-in methods, and dispatches their token requests.

// A signIn is the stored configuration with which pks obtains Entra tokens.
type signIn struct {
	ID           string    `json:"id"` // distinguishes this sign-in from its replacement
	Method       string    `json:"method"`
	Authority    string    `json:"authority"`
	ARM          string    `json:"arm,omitempty"`    // "" selects the cloud's default ARM URL
	Tenant       string    `json:"tenant,omitempty"` // "" if az or a managed identity determines the tenant
	ClientID     string    `json:"client_id,omitempty"`
	ClientSecret string    `json:"client_secret,omitempty"`
	RefreshToken string    `json:"refresh_token,omitempty"`
	SignedInAt   time.Time `json:"signed_in_at,omitzero"`
	RefreshedAt  time.Time `json:"refreshed_at,omitzero"`

	DefaultTenant string `json:"default_tenant,omitempty"` // the initial tenant of az or the managed identity
	TokenFile     string `json:"token_file,omitempty"`     // the workload identity token file, if its variable is unset
	MetadataHost  string `json:"metadata_host,omitempty"`  // a non-default metadata host, if its variable is unset
}

// These constants are the stored values of signIn.Method.
const (
	methodBrowser          = "browser"
	methodDeviceCode       = "device-code"
	methodServicePrincipal = "service-principal"
	methodAzureCLI         = "azure-cli"
	methodManagedIdentity  = "managed-identity"
	methodWorkloadIdentity = "workload-identity"
)

// offlineAccessScope must be requested for Entra to issue a refresh token.
const offlineAccessScope = " offline_access"

func (s signIn) isInteractive() bool {
	return s.Method == methodBrowser || s.Method == methodDeviceCode
}

// isExternallyManaged reports whether the sign-in is managed outside pks, which stores no secret for it.
func (s signIn) isExternallyManaged() bool {
	return !s.isInteractive() && s.Method != methodServicePrincipal
}

// isUserAccount reports whether the sign-in belongs to a user, who may be a guest in other tenants.
func (s signIn) isUserAccount() bool { return s.isInteractive() || s.Method == methodAzureCLI }

func (s signIn) hasNoSpecificTenant() bool {
	return slices.Contains([]string{"", defaultTenant, "common"}, normalizeName(s.Tenant))
}

// formatInitCommand returns the command line that signs in to tenant again with the current method.
func (s signIn) formatInitCommand(tenant string) string {
	commandLine := foundryHint + " --force"
	if tenant != "" {
		commandLine += " --tenant " + tenant
	}
	if s.Method != methodBrowser {
		commandLine += " --" + s.Method
	}
	if s.Method == methodManagedIdentity && s.ClientID != "" {
		commandLine += " --client-id " + joinShellArguments(s.ClientID)
	}
	return commandLine
}

// fetchToken requests a token for scope without user interaction.
func (s *signIn) fetchToken(scope string) (accessToken, error) {
	switch s.Method {
	case methodAzureCLI:
		return s.fetchAzureCLIToken(scope)
	case methodManagedIdentity:
		return s.fetchManagedIdentityToken(scope)
	case methodWorkloadIdentity:
		return s.fetchWorkloadIdentityToken(scope)
	case methodServicePrincipal:
		token, _, err := s.requestToken(url.Values{
			"grant_type": {"client_credentials"}, "client_secret": {s.ClientSecret}, "scope": {scope},
		})
		return token, err
	}
	token, newRefreshToken, err := s.requestToken(url.Values{
		"grant_type": {"refresh_token"}, "refresh_token": {s.RefreshToken}, "scope": {scope + offlineAccessScope},
	})
	if newRefreshToken != "" && newRefreshToken != s.RefreshToken {
		s.RefreshToken, s.RefreshedAt = newRefreshToken, token.fetchedAt.UTC()
	}
	return token, err
}

// performSignIn runs an interactive sign-in. For a non-interactive method, it verifies that a token can be obtained.
func (s *tokenSource) performSignIn() error {
	pendingSignIn := s.currentSignIn()
	if pendingSignIn.isInteractive() {
		return s.signInInteractively(s.cloud.modelScope(), "")
	}
	err := s.ensureToken(s.cloud.modelScope())
	switch {
	case err == nil:
		return nil
	case getErrorHints(err) != nil || pendingSignIn.isExternallyManaged():
		return newSignInError(err, getErrorHints(err)...)
	default:
		return newSignInError(err, "check AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET")
	}
}

func newSignInError(err error, hints ...string) error {
	return newCommandError("the sign-in failed, and nothing was changed: "+err.Error(), hints...)
}

// ensureToken obtains a token for scope. If the sign-in is not stored yet and a policy for scope requires a new
// sign-in, the user is prompted to sign in again.
func (s *tokenSource) ensureToken(scope string) error {
	acquireToken := func() error {
		defer showProgressLabel("Acquiring a token")()
		_, err := s.getToken(context.Background(), scope)
		return err
	}
	err := acquireToken()
	rejection, isRejection := errors.AsType[*entraError](err)
	if !isRejection || s.isStored {
		return err
	}
	pendingSignIn := s.currentSignIn()
	if pendingSignIn.isInteractive() && rejection.requiresScopedSignIn() {
		printStderr(strings.TrimSuffix(scope, defaultScopeSuffix) + " requires " +
			rejection.describeRequirement() + ", so sign in again.")
		if err := s.signInInteractively(scope, rejection.Claims); err != nil {
			return err
		}
		err = acquireToken()
	}
	if hints := pendingSignIn.listPolicyHints(err); hints != nil {
		return newCommandError(err.Error(), hints...)
	}
	return err
}

func (s *tokenSource) signInInteractively(scope, claims string) error {
	params := url.Values{"scope": {scope + offlineAccessScope}}
	if claims != "" {
		params.Set("claims", claims)
	}
	pendingSignIn := s.currentSignIn()
	runFlow, hint := pendingSignIn.runBrowserFlow, "retry the sign-in, or use "+foundryHint+" --device-code"
	if pendingSignIn.Method == methodDeviceCode {
		runFlow = pendingSignIn.runDeviceCodeFlow
		hint = "run " + foundryHint + " again; if the tenant blocks the device code flow, use the browser sign-in"
	}
	refreshToken, err := runFlow(params)
	if err == nil && refreshToken == "" {
		err = errors.New("the token response contains no refresh token")
	}
	if hints := pendingSignIn.listPolicyHints(err); hints != nil {
		return newSignInError(err, hints...)
	}
	if err != nil {
		return newSignInError(err, hint)
	}
	s.updateSignIn(func(s *signIn) { s.RefreshToken = refreshToken })
	return nil
}

// parseTenant returns the tenant ID or domain in tenantOrEmail. The domain of an email address identifies its tenant.
func parseTenant(tenantOrEmail string) string {
	_, domain, _ := strings.Cut(tenantOrEmail, "@")
	return cmp.Or(domain, tenantOrEmail)
}

const tenantCharacters = "abcdefghijklmnopqrstuvwxyz0123456789.-"

func validateTenant(tenantOrEmail string) error {
	tenant := strings.ToLower(parseTenant(tenantOrEmail))
	if strings.Trim(tenant, tenantCharacters) != "" || strings.Trim(tenant, ".") == "" {
		return fmt.Errorf("%q is not a tenant id or domain, which may contain only letters, digits, . and -",
			tenantOrEmail)
	}
	return nil
}

// validateAzureURL accepts only https and loopback URLs, so that an Entra token never crosses a network in plaintext.
func validateAzureURL(rawURL string) error {
	parsedURL, err := parseBaseURL(rawURL)
	if err == nil && parsedURL.Scheme != "https" && !isLoopback(parsedURL.Hostname()) {
		return errors.New("the URL must use https unless its host is a loopback address")
	}
	return err
}
