package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"unicode"
)

// This file implements the identity endpoint for {imds:endpoint} and {imds:header}.

// An identityEndpoint implements App Service's managed identity protocol, so that Azure's SDKs obtain tokens from the
// Foundry sign-in without code changes.
type identityEndpoint struct {
	url, headerSecret string
	secretPath        string       // secretPath is a random URL path that authenticates requests without headerSecret.
	tokens            *tokenSource // tokens is nil without a sign-in.
}

// listIdentityBypassVariables returns the variables that would make Azure's SDKs bypass the identity endpoint by
// selecting another protocol, a higher-priority credential, or a credential chain without managed identity.
func listIdentityBypassVariables() []string {
	names := []string{
		"IDENTITY_SERVER_THUMBPRINT", tokenFileVariable, "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_USERNAME",
		"AZURE_PASSWORD",
	}
	if credentialChain := normalizeName(getenv("AZURE_TOKEN_CREDENTIALS")); credentialChain != "prod" &&
		credentialChain != "managedidentitycredential" {
		names = append(names, "AZURE_TOKEN_CREDENTIALS")
	}
	return names
}

// bind listens on port and generates the endpoint's secrets. tokens is nil if the user is not signed in.
func (e *identityEndpoint) bind(port int, tokens *tokenSource) (*listener, error) {
	server, err := listenLoopback(port, e)
	if err != nil {
		return nil, err
	}
	e.tokens = tokens
	e.headerSecret, e.secretPath = newSecret(), "/"+rand.Text()
	e.url = server.url + e.secretPath + "/"
	return server, nil
}

// ServeHTTP never responds with 404, because the SDKs retry that status for up to 20 seconds.
func (e *identityEndpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	if !e.isAuthorized(r) {
		closeAfterResponse(w)
		writeIdentityError(w, http.StatusForbidden, "the X-IDENTITY-HEADER header is missing or invalid")
		return
	}
	markAuthenticated(r)
	if r.Method != http.MethodGet {
		w.Header().Set("Allow", http.MethodGet)
		writeIdentityError(w, http.StatusMethodNotAllowed, "the identity endpoint accepts only GET")
		return
	}
	if e.tokens == nil {
		writeIdentityError(w, http.StatusBadRequest, formatErrorWithHints(errNotSignedIn))
		return
	}
	resource := cmp.Or(strings.TrimSpace(r.URL.Query().Get("resource")), e.tokens.cloud.modelResource())
	if strings.ContainsFunc(resource, unicode.IsSpace) {
		writeIdentityError(w, http.StatusBadRequest, "resource must be a single URI")
		return
	}
	token, err := e.tokens.getToken(r.Context(), buildDefaultScope(resource))
	if outage, isTransient := errors.AsType[transientTokenError](err); isTransient {
		if outage.retryDelay > 0 {
			w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(outage.retryDelay.Seconds()))))
		}
		writeIdentityError(w, http.StatusServiceUnavailable, formatErrorWithHints(err))
		return
	}
	if err != nil {
		writeIdentityError(w, http.StatusBadRequest, formatErrorWithHints(err))
		return
	}
	// The body is not redacted, because this is the only response that is intended to contain a credential.
	body := marshalJSON(map[string]string{
		"access_token": token.value,
		"expires_on":   strconv.FormatInt(token.expiresAt.Unix(), 10),
		"resource":     resource,
		"token_type":   "Bearer",
	})
	writeJSON(w, http.StatusOK, body)
}

func (e *identityEndpoint) isAuthorized(r *http.Request) bool {
	if headerValues := r.Header.Values("X-Identity-Header"); len(headerValues) > 0 {
		return isSameSecret(headerValues[0], e.headerSecret)
	}
	return isSameSecret(strings.TrimSuffix(r.URL.Path, "/"), e.secretPath)
}

func writeIdentityError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, marshalRedacted(struct {
		StatusCode int    `json:"statusCode"`
		Message    string `json:"message"`
	}{status, message}))
}
