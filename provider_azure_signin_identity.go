package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// This file obtains tokens for the identity that Azure assigns to a machine or a pod.

const (
	defaultMetadataHost  = "http://169.254.169.254"
	metadataHostVariable = "AZURE_POD_IDENTITY_AUTHORITY_HOST"
	tokenFileVariable    = "AZURE_FEDERATED_TOKEN_FILE"

	identityRequestTimeout = 10 * time.Second
	// maxMetadataUpdateDuration is Azure's documented limit for an update of the metadata service, during which the
	// service returns HTTP 410.
	maxMetadataUpdateDuration = 70 * time.Second
	// identityDialTimeout is short because, outside Azure, a connection to the metadata address is neither accepted
	// nor rejected.
	identityDialTimeout = 2 * time.Second
	maxAssertionBytes   = 64 << 10
)

// An identityRequest is a token request to a managed identity endpoint.
type identityRequest struct {
	serviceName string
	url         *url.URL
	header      http.Header
}

// newIdentityRequest builds the token request for resource. It reads the environment on every call, because App
// Service changes IDENTITY_ENDPOINT and IDENTITY_HEADER.
func (s signIn) newIdentityRequest(resource string) (r identityRequest, err error) {
	variable, endpointURL, apiVersion := "IDENTITY_ENDPOINT", getenv("IDENTITY_ENDPOINT"), "2019-08-01"
	r.serviceName, r.header = variable, http.Header{"X-Identity-Header": {getenv("IDENTITY_HEADER")}}
	if endpointURL == "" || getenv("IDENTITY_HEADER") == "" {
		host := cmp.Or(getenv(metadataHostVariable), s.MetadataHost, defaultMetadataHost)
		variable, apiVersion = metadataHostVariable, "2018-02-01"
		endpointURL = strings.TrimRight(host, "/") + "/metadata/identity/oauth2/token"
		r.serviceName, r.header = "the VM's metadata service", http.Header{"Metadata": {"true"}}
	}
	r.url, err = url.Parse(endpointURL)
	if err != nil || r.url.Host == "" || !strings.HasPrefix(r.url.Scheme, "http") {
		return r, newCommandError(variable+": the value is not a URL that starts with http:// or https://",
			"correct or unset "+variable)
	}
	query := r.url.Query()
	query.Set("api-version", apiVersion)
	query.Set("resource", resource)
	if s.ClientID != "" {
		query.Set("client_id", s.ClientID)
	}
	r.url.RawQuery = query.Encode()
	return r, nil
}

func (s signIn) fetchManagedIdentityToken(scope string) (accessToken, error) {
	resource, isDefaultScope := strings.CutSuffix(scope, defaultScopeSuffix)
	if !isDefaultScope {
		return accessToken{}, newCommandError(
			"a managed identity supports only resource-wide scopes, not "+formatExcerpt(scope),
			"specify a scope that ends in "+defaultScopeSuffix)
	}
	r, err := s.newIdentityRequest(resource)
	if err != nil {
		return accessToken{}, err
	}
	// This transport uses no HTTP proxy, because a proxy could read the token or return the token of the proxy's
	// host.
	dialer := net.Dialer{Timeout: identityDialTimeout}
	directTransport := &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}
	requestedAt := readWallClock()
	body, err := r.send(directTransport)
	if err != nil {
		return accessToken{}, r.wrapError(err)
	}
	var response struct {
		AccessToken string      `json:"access_token"`
		ExpiresOn   json.Number `json:"expires_on"`
		ExpiresIn   json.Number `json:"expires_in"`
	}
	json.Unmarshal(body, &response)
	// The service caches tokens, so expires_in may be relative to an earlier request.
	expiresAt := requestedAt.Add(parseJSONSeconds(response.ExpiresIn, time.Hour))
	if epoch, err := response.ExpiresOn.Int64(); err == nil {
		expiresAt = time.Unix(epoch, 0)
	}
	token, err := newAccessToken(response.AccessToken, requestedAt, expiresAt)
	if err != nil {
		return token, r.wrapError(err)
	}
	return token, nil
}

// send performs the request and retries it while the service returns HTTP 410 during an update.
func (r identityRequest) send(transport http.RoundTripper) ([]byte, error) {
	updateDeadline := time.Now().Add(maxMetadataUpdateDuration)
	for backoff := time.Second; ; backoff = min(2*backoff, tokenRetryDelay) {
		isLastAttempt := !time.Now().Before(updateDeadline)
		ctx, cancel := withTimeout(context.Background(), identityRequestTimeout)
		body, err := fetchWithTransport(ctx, transport, http.MethodGet, r.url, r.header, "")
		cancel()
		statusErr, isStatusError := errors.AsType[*statusError](err)
		if !isStatusError || statusErr.status != http.StatusGone || isLastAttempt {
			return body, err
		}
		if statusErr.getRetryDelay() > max(time.Until(updateDeadline), tokenRetryDelay) {
			return nil, err
		}
		time.Sleep(max(backoff, statusErr.getRetryDelay()))
	}
}

func (r identityRequest) wrapError(err error) error {
	// The header value is registered as a secret only here, because registered secrets are removed from the child's
	// environment and the child may require this value.
	addSecret(r.header.Get("X-Identity-Header"))
	message := fmt.Sprintf("the managed identity returned no token: %s (%s): ", r.serviceName, r.url.Host)
	statusErr, isStatusError := errors.AsType[*statusError](err)
	const notOnAzureHint = "a managed identity exists only on Azure; elsewhere, use " + foundryHint + " --azure-cli"
	// Docker Desktop returns HTTP 403 for unreachable addresses.
	if !isStatusError || statusErr.status == http.StatusForbidden && statusErr.bodyContains("unreachable") {
		return transientTokenError{newCommandError(message+err.Error(), notOnAzureHint), computeTokenRetryDelay(err)}
	}
	if rejection := parseEntraError(statusErr); rejection != nil && rejection.Description != "" {
		message += fmt.Sprintf("HTTP %d: %v", statusErr.status, rejection)
	} else {
		message += err.Error()
	}
	retryDelay := computeTokenRetryDelay(err)
	switch {
	// Azure's metadata service returns these statuses during an update. The services of other cloud providers at the
	// same address always return these statuses.
	case statusErr.status == http.StatusNotFound || statusErr.status == http.StatusGone:
		err := newCommandError(message, "try again later", notOnAzureHint)
		return transientTokenError{err, max(retryDelay, time.Second)}
	case retryDelay > 0:
		return transientTokenError{newCommandError(message, "try again later"), retryDelay}
	}
	return newCommandError(message,
		"assign an identity to this machine or app, and specify a user-assigned identity with --client-id")
}

func (s signIn) fetchWorkloadIdentityToken(scope string) (accessToken, error) {
	assertion, err := s.readAssertion()
	if err != nil {
		return accessToken{}, err
	}
	token, _, err := s.requestToken(url.Values{
		"grant_type": {"client_credentials"}, "scope": {scope}, "client_assertion": {assertion},
		"client_assertion_type": {"urn:ietf:params:oauth:client-assertion-type:jwt-bearer"},
	})
	if rejection, isRejection := errors.AsType[*entraError](err); isRejection {
		return token, newCommandError(fmt.Sprintf("Entra rejected the workload identity's token request for %s: %v",
			scope, rejection),
			"check that the app "+s.ClientID+" has a federated credential for this service account")
	}
	return token, err
}

// readAssertion reads the pod's token file on every call, because Kubernetes rotates the token.
func (s signIn) readAssertion() (string, error) {
	path := cmp.Or(expandHome(getenv(tokenFileVariable)), s.TokenFile)
	content, err := readFileLimited(path, maxAssertionBytes)
	assertion := trimInput(string(content))
	if err == nil && assertion == "" {
		err = errors.New("the file is empty")
	}
	err = cmp.Or(err, checkUTF8("the file", content))
	if err != nil {
		return "", newCommandError(fmt.Sprintf("the workload identity's token file %s cannot be used: %v",
			path, unwrapCause(err)),
			"check "+tokenFileVariable+"; Kubernetes sets it in pods with the label azure.workload.identity/use")
	}
	addToken(assertion)
	return assertion, nil
}
