package main

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// This file finds the run token in a client's request, and removes it before the request is forwarded.

func authorizeRequest(r *http.Request, token string) *apiError {
	if !hasToken(r, token) {
		return &apiError{
			status: http.StatusUnauthorized, code: "invalid_api_key",
			header:  http.Header{"Www-Authenticate": {"Bearer"}},
			message: "missing or invalid pks run token; send it as Authorization: Bearer TOKEN",
		}
	}
	markAuthenticated(r)
	return nil
}

// keyHeaders are the headers in which vendors' SDKs send their API key, which under pks is the run token.
var keyHeaders = []string{"Api-Key", "X-Api-Key", "X-Goog-Api-Key", "Ocp-Apim-Subscription-Key"}

// A browser's WebSocket API cannot set headers, so browsers send the key in a query parameter or a subprotocol.
var (
	keyParameters   = []string{"key", "api-key", "ocp-apim-subscription-key"}
	keySubprotocols = []string{"openai-insecure-api-key.", "authorization.bearer."}
)

const subprotocolHeader = "Sec-Websocket-Protocol"

func hasToken(r *http.Request, token string) bool {
	isToken := func(credential string) bool { return isSameSecret(strings.TrimSpace(credential), token) }
	isBearer := func(value string) bool {
		scheme, credential, _ := strings.Cut(value, " ")
		return strings.EqualFold(scheme, "Bearer") && isToken(credential)
	}
	if slices.ContainsFunc(r.Header["Authorization"], isBearer) {
		return true
	}
	for _, name := range keyHeaders {
		if slices.ContainsFunc(r.Header[name], isToken) {
			return true
		}
	}
	for _, protocol := range getHeaderList(r.Header, subprotocolHeader) {
		for _, prefix := range keySubprotocols {
			if credential, isKey := strings.CutPrefix(protocol, prefix); isKey && isToken(credential) {
				return true
			}
		}
	}
	for name, values := range r.URL.Query() {
		name = normalizeName(name)
		if name == "authorization" && slices.ContainsFunc(values, isBearer) ||
			slices.Contains(keyParameters, name) && slices.ContainsFunc(values, isToken) {
			return true
		}
	}
	return false
}

// removeCredentials deletes Authorization, all keyHeaders and any other header value that contains token.
func removeCredentials(header http.Header, token string) {
	containsToken := func(value string) bool { return strings.Contains(value, token) }
	if slices.ContainsFunc(header[subprotocolHeader], containsToken) {
		if otherProtocols := slices.DeleteFunc(getHeaderList(header, subprotocolHeader),
			containsToken); len(otherProtocols) > 0 {
			header.Set(subprotocolHeader, strings.Join(otherProtocols, ", "))
		}
	}
	for name, values := range header {
		if name == "Authorization" || slices.Contains(keyHeaders, name) || slices.ContainsFunc(values, containsToken) {
			delete(header, name)
		}
	}
}

// removeTokenFromQuery deletes the parameters that contain token, and preserves the encoding and order of the others.
func removeTokenFromQuery(query, token string) string {
	if query == "" {
		return ""
	}
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(parameter string) bool {
		decoded, _ := url.QueryUnescape(parameter)
		return strings.Contains(parameter, token) || strings.Contains(decoded, token)
	}), "&")
}
