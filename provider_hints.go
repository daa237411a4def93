package main

import (
	"cmp"
	"errors"
	"net/http"
	"strings"
)

// This file builds the hints for a failed request to a provider, which every command and the proxy report, and the
// error for a run without providers.

const roleHint = `ask the resource owner to assign the role "Cognitive Services User" or "Azure AI User" ` +
	`(Foundry User), which grant access to OpenAI models, Claude and Speech; Owner, Contributor and Reader do not`

// addListingHints returns err, the error of a listing request to p, with the applicable hints.
func (p *provider) addListingHints(err error) error {
	response, isResponse := errors.AsType[*statusError](err)
	transportErr, isTransportErr := errors.AsType[*transportError](err)
	switch {
	case err == nil || p.parent != nil: // The message of a parent pks already includes hints.
		return err
	case isTransportErr:
		return addErrorHint(err, p.findTransportHint(transportErr))
	case getErrorHints(err) != nil:
		return err
	case isResponse:
		return addErrorHint(err, cmp.Or(p.findStatusHint(response), p.findListingStatusHint(response)))
	}
	return addErrorHint(err, p.findMissingVersionHint()) // The response body is not a model listing.
}

// findTransportHint returns the remedy for err, the error of a request to p that received no response, or "".
func (p *provider) findTransportHint(err error) string {
	hint, mayBeWrongURL := findNetworkHint(err)
	if p.isLocal && (hint == "" || isTimeout(err)) {
		hint, mayBeWrongURL = startServerHint, true
	}
	if !mayBeWrongURL || p.parent != nil {
		return hint
	}
	if hint != startServerHint {
		return hint + "; change the URL with " + p.formatURLCommand("URL")
	}
	remedy := hint + ", or change its URL with " + p.formatURLCommand("URL")
	if p.isLocal {
		remedy += "; to start it: " + p.getVendor().startCommand
	}
	return remedy
}

// findStatusHint returns the remedy for an error response of p that indicates a configuration error, or "".
func (p *provider) findStatusHint(response *statusError) string {
	switch {
	case response.status == http.StatusProxyAuthRequired:
		return proxyAuthHint
	case p.parent != nil, p.kind.cloud != nil: // These backends include a hint in the message.
	case response.isInvalidKey():
		return p.formatCredentialHint()
	case response.status == http.StatusNotFound && !response.isUnknownModel():
		return p.findMissingVersionHint()
	case response.status == http.StatusBadRequest && response.bodyContains("http request") &&
		response.bodyContains("https"):
		return "the server requires TLS, so its URL must start with https://; change it with " +
			p.formatURLCommand("URL")
	}
	return ""
}

// findListingStatusHint returns the listing-specific remedy for an error response, or "".
func (p *provider) findListingStatusHint(response *statusError) string {
	switch {
	case response.status/100 == 3:
		return "pks does not follow redirects; set the final URL with " + p.formatURLCommand("URL")
	case response.status == http.StatusTooManyRequests || response.status >= http.StatusInternalServerError:
		return "try again later, and check the provider's status and your quota"
	case p.signInID != "" && response.status == http.StatusForbidden:
		return "check the resource's firewall, or " + roleHint
	case p.sourceVariable != "" || p.hasFoundrySelection():
		return "check the base URL, and that the credential is allowed to list models"
	}
	return "check the base URL; if the server or the key does not permit model listing, declare the models with " +
		"pks providers add " + p.name + " --force --models A,B"
}

var versionSuffixPattern = newLazyRegexp(`(?i)/v\d[^/]*(/openai)?$`)

// findMissingVersionHint returns "" unless the user specified a base URL that is probably missing /v1.
func (p *provider) findMissingVersionHint() string {
	if !p.kind.hasVersionInBaseURL() || p.record.BaseURL == "" || versionSuffixPattern().MatchString(p.baseURL.Path) {
		return ""
	}
	correctedURL := p.locatePath("/v1").formatURL()
	return "most OpenAI-compatible servers require /v1 at the end of the base URL: " +
		p.formatURLCommand(joinShellArguments(correctedURL))
}

// formatURLCommand returns the command that sets the base URL of p to baseURL.
func (p *provider) formatURLCommand(baseURL string) string {
	if variable := findSetVariable(p.getVendor().urlVariables); variable != "" && p.sourceVariable != "" {
		return "export " + variable + "=" + baseURL
	}
	if p.hasFoundrySelection() {
		return foundryHint + " --force --endpoint " + baseURL
	}
	return "pks providers add " + p.name + " --base-url " + baseURL + " --force"
}

// formatCredentialHint returns the instruction for replacing the credential that the provider rejected.
func (p *provider) formatCredentialHint() string {
	v := p.getVendor()
	switch {
	case p.signInID != "":
		return roleHint
	case p.keyCommand != nil:
		return v.appendKeyPage("update the key that the key command prints, or replace the command: " +
			"pks providers add " + p.name + " --force --key-command COMMAND")
	case p.sourceVariable != "" && !p.record.hasKey():
		return v.appendKeyPage("set " + v.keyVariable + " to the key")
	case p.sourceVariable != "":
		return v.appendKeyPage("set " + p.sourceVariable + " to a valid key")
	}
	return v.appendKeyPage("store a valid key: pks providers add " + p.name + " --force --stdin")
}

// getVendor returns the well-known vendor of p, or else the vendor of its kind.
func (p *provider) getVendor() *providerDefaults {
	if knownVendor := findWellKnownVendor(p.name); knownVendor != nil && knownVendor.matchesKind(p.kind) {
		return knownVendor
	}
	return &p.kind.providerDefaults
}

func (v *providerDefaults) appendKeyPage(hint string) string {
	if v.keyPageURL == "" {
		return hint
	}
	return hint + "; " + v.title + " issues keys at " + v.keyPageURL
}

// isInvalidKey reports whether the response rejects the key as invalid. A valid key without permission to list models
// results in HTTP 403 or a missing-scope message instead.
func (e *statusError) isInvalidKey() bool {
	switch e.status {
	case http.StatusUnauthorized:
		return !e.bodyContains("scope") && !e.bodyContains("insufficient permission")
	case http.StatusBadRequest: // Gemini and xAI report an invalid key with HTTP 400.
		return e.bodyContains("api_key_invalid") || e.bodyContains("api key") && !e.bodyContains("workspace")
	}
	return false
}

func isKeyRejection(err error) bool {
	response, isResponse := errors.AsType[*statusError](err)
	return isResponse && response.isInvalidKey()
}

// isUnknownModel reports whether an HTTP 404 response refers to a model. A response that quotes /models refers to the
// request path instead.
func (e *statusError) isUnknownModel() bool {
	return e.bodyContains("model") && !e.bodyContains("/models")
}

// formatURL returns the URL without the query string, which contains the API key for some gateways.
func (l upstreamLocation) formatURL() string {
	if l.baseURL == nil {
		return ""
	}
	return l.baseURL.Scheme + "://" + l.baseURL.Host + l.baseURL.EscapedPath() + l.path
}

// newFirstRunError is like newNoProvidersError, but includes only the three hints for the initial setup.
func (r registry) newFirstRunError() error {
	addHints := append([]string{"pks providers add NAME, such as ollama, openrouter or anthropic"},
		r.listImportHints()...)
	return newNotRegisteredError("no provider is registered", []string{
		strings.Join(addHints, "; or "),
		foundryHint + ", to sign in to Azure AI Foundry",
		"without an account, add --echo, as in pks ask --echo hello",
	})
}
