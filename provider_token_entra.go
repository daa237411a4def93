package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// This file sends token requests to Microsoft Entra ID, and classifies its errors.

const (
	defaultAuthority = "https://login.microsoftonline.com"
	defaultTenant    = "organizations"
	// publicClientID is the Azure CLI's client ID, which exists in every tenant and requires no secret.
	publicClientID = "04b07795-8ddb-461a-bbee-02f9e1bf7b46"

	entraRequestTimeout = 15 * time.Second
	// tokenRetryDelay is the minimum delay that Entra requires after an HTTP 5xx or a timeout.
	tokenRetryDelay = 5 * time.Second
)

var (
	errNotSignedIn    = newCommandError("there is no Foundry sign-in", foundryHint)
	errSignInExpired  = newCommandError("the Foundry sign-in has expired", foundryHint)
	errSignInReplaced = newCommandError("the Foundry sign-in was replaced by a sign-in for another resource",
		"restart the tool")
)

// A transientTokenError is a temporary failure that does not indicate an invalid sign-in.
type transientTokenError struct {
	error
	retryDelay time.Duration // the delay before the next request
}

func (e transientTokenError) Unwrap() error { return e.error }

func (e transientTokenError) Error() string {
	if e.retryDelay <= tokenRetryDelay {
		return e.error.Error()
	}
	return fmt.Sprintf("%v; retry after %v", e.error, e.retryDelay.Round(time.Second))
}

func newEntraUnavailableError(reason error, retryDelay time.Duration) error {
	err := newCommandError("Entra is unreachable or overloaded, so try again later: "+reason.Error(),
		getErrorHints(reason)...)
	return transientTokenError{err, retryDelay}
}

// computeTokenRetryDelay returns the required delay before the next request to a token service after err.
func computeTokenRetryDelay(err error) time.Duration {
	if failure, isTransportError := errors.AsType[*transportError](err); isTransportError && failure.timedOut {
		return tokenRetryDelay
	}
	statusErr, isStatusError := errors.AsType[*statusError](err)
	switch {
	case !isStatusError:
		return 0
	case statusErr.status >= http.StatusInternalServerError || statusErr.status == http.StatusRequestTimeout:
		return max(statusErr.getRetryDelay(), tokenRetryDelay)
	case statusErr.status == http.StatusTooManyRequests:
		return cmp.Or(statusErr.getRetryDelay(), tokenRetryDelay)
	}
	return statusErr.getRetryDelay()
}

// An entraError is an OAuth error response from Entra.
type entraError struct {
	Code        string `json:"error"`
	Description string `json:"error_description"`
	ErrorCodes  []int  `json:"error_codes"`
	Claims      string `json:"claims"` // the claims that a new sign-in must request
}

// parseEntraError returns the Entra error in statusErr, or nil if the body has a different format.
func parseEntraError(statusErr *statusError) *entraError {
	rejection := &entraError{}
	if decodeLeniently(statusErr.body, rejection) != nil || rejection.Code == "" {
		return nil
	}
	return rejection
}

// Error returns the code and the first line of the description, without the trace lines.
func (e *entraError) Error() string {
	description, _, _ := strings.Cut(e.Description, "\n")
	return formatExcerpt(strings.TrimSuffix(e.Code+": "+description, ": "))
}

// These variables group Entra's AADSTS error codes by remedy.
var (
	// The sign-in is invalid for every resource: it was revoked or inactive for too long, or the password, account or
	// app secret is no longer valid.
	signInExpiredCodes = []int{50055, 50057, 50132, 50133, 50173, 70000, 70008, 700082, 7000215, 7000222}
	// MFA is missing, expired, not configured, or required by an external provider.
	mfaRequiredCodes = []int{50072, 50074, 50076, 50078, 50079, 50158, 53004}
	// The device must be registered, compliant or domain-joined.
	deviceRequiredCodes = []int{50005, 50097, 50129, 50155, 53000, 53001}
	// Conditional Access or the security defaults block the app, the location or the sign-in method.
	accessBlockedCodes = []int{50131, 53002, 53003, 530035}
)

func (e *entraError) hasErrorCode(codes ...int) bool {
	return slices.ContainsFunc(codes, func(code int) bool {
		return slices.Contains(e.ErrorCodes, code) || strings.HasPrefix(e.Description, fmt.Sprintf("AADSTS%d:", code))
	})
}

func (e *entraError) requiresNewSignIn() bool {
	codes := []string{"invalid_grant", "interaction_required", "consent_required", "login_required"}
	return slices.Contains(codes, e.Code) || e.Claims != "" || e.hasErrorCode(signInExpiredCodes...) ||
		e.hasErrorCode(mfaRequiredCodes...)
}

// isSignInExpired reports whether the sign-in is invalid for all resources. It returns false for an unknown error
// code, because each new policy type adds codes.
func (e *entraError) isSignInExpired() bool {
	hasNumericCode := len(e.ErrorCodes) > 0 || strings.HasPrefix(e.Description, "AADSTS")
	return e.hasErrorCode(signInExpiredCodes...) || e.Code == "invalid_grant" && !hasNumericCode && e.Claims == ""
}

// requiresScopedSignIn reports whether signing in for the requested resource can resolve the error.
func (e *entraError) requiresScopedSignIn() bool {
	return e.Claims != "" || e.requiresNewSignIn() && !e.isSignInExpired() && !e.hasErrorCode(accessBlockedCodes...)
}

func (e *entraError) describeRequirement() string {
	switch {
	case e.hasErrorCode(mfaRequiredCodes...):
		return "multi-factor authentication (MFA)"
	case e.hasErrorCode(deviceRequiredCodes...):
		return "a device that your organization manages"
	}
	return "a new sign-in"
}

// listPolicyHints returns hints if err is a policy violation that a repeated sign-in is unlikely to resolve, and nil
// otherwise.
func (s signIn) listPolicyHints(err error) (hints []string) {
	rejection, isRejection := errors.AsType[*entraError](err)
	if !isRejection ||
		!rejection.hasErrorCode(deviceRequiredCodes...) && !rejection.hasErrorCode(accessBlockedCodes...) {
		return nil
	}
	if s.isInteractive() { // The device code flow provides no device identity, and many tenants block it.
		browserCommand := signIn{Method: methodBrowser}.formatInitCommand(s.Tenant)
		hints = append(hints,
			"the policy may require a browser on a managed device; on that device, run "+browserCommand)
	}
	return append(hints,
		"ask an administrator to find the Conditional Access policy in Entra's sign-in log and exempt your account")
}

func (s signIn) buildOAuthURL(name string) *url.URL {
	authority, _ := url.Parse(s.Authority) // The authority was validated before it was stored.
	return authority.JoinPath(s.Tenant, "oauth2/v2.0", name)
}

func postEntraForm[Response any](s signIn, endpoint string, form url.Values) (response Response, err error) {
	ctx, cancel := withTimeout(context.Background(), entraRequestTimeout)
	defer cancel()
	form.Set("client_id", s.ClientID)
	header := http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}
	body, err := fetchURL(ctx, http.MethodPost, s.buildOAuthURL(endpoint), header, form.Encode())
	if err != nil {
		return response, classifyEntraError(err)
	}
	// The error does not quote the body, which may contain tokens.
	if json.Unmarshal(body, &response) != nil {
		return response, newEntraUnavailableError(errors.New("the response is not valid JSON"), 0)
	}
	return response, nil
}

func classifyEntraError(err error) error {
	const throttledCode = 50196 // Entra reports this code as invalid_grant, although the sign-in is valid.
	retryDelay := computeTokenRetryDelay(err)
	statusErr, isStatusError := errors.AsType[*statusError](err)
	if !isStatusError {
		return newEntraUnavailableError(err, retryDelay)
	}
	rejection := parseEntraError(statusErr)
	switch {
	case rejection == nil:
		return newEntraUnavailableError(err, retryDelay)
	case rejection.hasErrorCode(throttledCode):
		return newEntraUnavailableError(rejection, cmp.Or(retryDelay, tokenRetryDelay))
	case retryDelay > 0 || rejection.Code == "temporarily_unavailable":
		return newEntraUnavailableError(rejection, retryDelay)
	default:
		return rejection
	}
}

// requestToken sends grant to the token endpoint. refreshToken is "" if the response contains none.
func (s signIn) requestToken(grant url.Values) (token accessToken, refreshToken string, err error) {
	requestedAt := readWallClock()
	response, err := postEntraForm[struct {
		AccessToken  string      `json:"access_token"`
		RefreshToken string      `json:"refresh_token"`
		ExpiresIn    json.Number `json:"expires_in"`
	}](s, "token", grant)
	addToken(response.RefreshToken)
	if err != nil {
		return token, "", err
	}
	expiresAt := requestedAt.Add(parseJSONSeconds(response.ExpiresIn, time.Hour))
	token, err = newAccessToken(response.AccessToken, requestedAt, expiresAt)
	if err != nil {
		return token, "", newEntraUnavailableError(err, 0)
	}
	return token, response.RefreshToken, nil
}

func parseJSONSeconds(number json.Number, defaultDuration time.Duration) time.Duration {
	seconds, err := number.Float64()
	if err != nil {
		return defaultDuration
	}
	return time.Duration(seconds * float64(time.Second))
}
