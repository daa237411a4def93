package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

// This file joins routing and dispatch into one http.RoundTripper.

// A pipeline routes and dispatches the requests for one provider's proxy. It reads the target from RequestURI and
// takes ownership of the header. The caller must remove the run token from both.
type pipeline struct {
	router       *router
	dispatcher   *dispatcher
	providerName string // An empty providerName selects the run's root provider.
}

// A pipelineError is an apiError together with the API in whose format the client expects it.
type pipelineError struct {
	*apiError
	clientAPI *api
}

func (e *pipelineError) Unwrap() error { return e.apiError }

// RoundTrip routes and dispatches r. An untranslated error response from a provider is returned as a response, and
// every other failure is returned as a *pipelineError.
func (p *pipeline) RoundTrip(r *http.Request) (*http.Response, error) {
	req := p.newRequest(r)
	defer req.release()
	response, err := p.serveRequest(r, req)
	if err != nil {
		return nil, &pipelineError{err, req.api}
	}
	return response, nil
}

func (p *pipeline) serveRequest(r *http.Request, req *request) (*http.Response, *apiError) {
	ctx := r.Context()
	if err := checkRequestTarget(r); err != nil {
		return nil, p.recordRejection(req, plan{}, err)
	}
	routePlan, err := p.router.routeRequest(ctx, req)
	switch {
	case err != nil:
		return nil, p.recordRejection(req, routePlan, err)
	case routePlan.localResponse != nil:
		return routePlan.localResponse, nil
	case req.isWebSocket: // Cancelling the context after the handshake does not close the connection.
		timeoutErr := fmt.Errorf("no WebSocket handshake within %v", webSocketHandshakeTimeout)
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, webSocketHandshakeTimeout, timeoutErr)
		defer cancel()
	}
	return p.dispatcher.dispatch(ctx, req, routePlan)
}

func (p *pipeline) newRequest(r *http.Request) *request {
	req := &request{
		host: r.Host, method: r.Method, header: r.Header, contentLength: r.ContentLength, isWebSocket: isWebSocket(r),
		startTime: time.Now(), connection: getConnection(r), catalog: p.router.currentCatalog.Load(),
	}
	var hasQuery bool
	req.path, req.query, hasQuery = strings.Cut(r.RequestURI, "?")
	req.hasEmptyQuery = hasQuery && req.query == ""
	if req.upload, _ = r.Body.(*upload); req.upload == nil {
		req.upload = &upload{body: cmp.Or[io.Reader](r.Body, http.NoBody)}
	}
	providers := req.catalog.providers
	if req.defaultProvider = providers.findByName(p.providerName); req.defaultProvider == nil {
		req.defaultProvider = providers.findRootProvider()
	}
	if p.router.acceptsV1Prefix && req.defaultProvider != nil && req.defaultProvider.repeatsVersion(req.path) {
		req.path = "/pks" + req.path
	}
	req.api = findPrefixRoute(req.path).api
	return req
}

// recordRejection logs a request that pks rejects before any attempt, and returns err.
func (p *pipeline) recordRejection(req *request, partialPlan plan, err *apiError) *apiError {
	p.dispatcher.failures.recordRejection(err)
	if m := p.dispatcher.meter; m != nil && !req.isCatalog {
		t := target{id: req.model}
		if len(partialPlan.candidates) > 0 && partialPlan.candidates[0].provider != nil {
			t = partialPlan.candidates[0].target
		}
		m.recordRejection(newLogLine(req, t, partialPlan.destination.path), err)
	}
	return err
}

// checkRequestTarget rejects requests that could send the credential outside the base URL or echo it to the client.
func checkRequestTarget(r *http.Request) *apiError {
	if r.Method == http.MethodTrace {
		return newBadRequestError("pks does not forward " + r.Method)
	}
	if !strings.HasPrefix(r.RequestURI, "/") {
		return newBadRequestError(
			"the request target must start with /: use the endpoint as a base URL, not as an HTTP proxy")
	}
	// Some servers treat a backslash as a slash, and terminate a path segment at ";" or "#".
	for segment := range strings.FieldsFuncSeq(r.URL.Path, func(c rune) bool { return c == '/' || c == '\\' }) {
		if end := strings.IndexAny(segment, ";#"); end >= 0 {
			segment = segment[:end]
		}
		if segment == "." || segment == ".." {
			return newBadRequestError("the path must not contain a . or .. segment")
		}
	}
	return nil
}
