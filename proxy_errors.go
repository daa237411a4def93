package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
)

// This file defines the errors that the proxy returns to clients.

// errorSourceHeader marks an error that pks generated, so that a nested pks ask does not retry the request.
const errorSourceHeader = "X-Pks-Error-Source"

func writeError(w http.ResponseWriter, clientAPI *api, err *apiError) {
	maps.Copy(w.Header(), err.header)
	if !err.isUpstream {
		w.Header().Set(errorSourceHeader, "pks")
	}
	writeJSON(w, err.status, clientAPI.encodeError(err))
}

func newBodyReadError(err error) *apiError {
	return newBadRequestError("cannot read the request body: " + formatExcerpt(err.Error()))
}

func newBadGatewayError(p *provider, reason string) *apiError {
	return &apiError{status: http.StatusBadGateway, code: "upstream_error", message: p.name + ": " + reason}
}

func newUnknownURLError(message string) *apiError {
	return &apiError{status: http.StatusNotFound, code: "unknown_url", message: message}
}

func newModelNotFoundError(message string) *apiError {
	return &apiError{status: http.StatusNotFound, message: message, param: "model", code: "model_not_found"}
}

func newCatalogUnavailableError(failures []string) *apiError {
	message := "catalog unavailable: " + strings.Join(failures, "; ")
	return &apiError{status: http.StatusBadGateway, code: "catalog_unavailable", message: message}
}

// errClientDisconnected uses nginx's status 499 for a client that disconnected before the response.
var errClientDisconnected = &apiError{
	status: 499, code: "client_closed", message: "the request was cancelled before a response was sent",
}

var errNoProviders = &apiError{
	status: http.StatusNotFound, code: "model_not_found",
	message: "the store no longer contains a provider (pks providers add NAME)",
}

func newUnknownProviderError(name string) *apiError {
	return newUnknownURLError(fmt.Sprintf("no provider %q is available in this run", formatExcerpt(name)))
}

// newUnreachableError describes err, which prevented a complete response from p.
func newUnreachableError(ctx context.Context, p *provider, err error) *apiError {
	if context.Cause(ctx) == context.Canceled {
		return errClientDisconnected
	}
	failure := errors.New("the request to " + p.baseURL.Host + " failed: " + formatExcerpt(unwrapCause(err).Error()))
	return newBadGatewayError(p, formatErrorWithHints(addErrorHint(failure, p.findTransportHint(err))))
}
