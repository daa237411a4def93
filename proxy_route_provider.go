package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
)

// This file routes the paths under a provider's base URL. A request is forwarded without buffering, unless its model is
// required for routing, adaptation or metering.

// routeProviderPath routes a path that is relative to a provider's base URL.
func (rt *router) routeProviderPath(ctx context.Context, req *request, path string) (plan, *apiError) {
	destination := req.defaultProvider
	if path == currentRunPath && rt.meter != nil {
		return planLocalResponse(req, func() ([]byte, *apiError) { return rt.meter.encodeCurrentRun(req.catalog) })
	}
	if !rt.servesSDKRoutes {
		return rt.routeRelativePath(ctx, req, destination, path)
	}
	if path == providersPath {
		return rt.planRunInfoResponse(req)
	}
	if name, isListing := strings.CutPrefix(path, parentCatalogPrefix); isListing {
		return planListingResponse(ctx, req, name)
	}
	if pathSuffix, isNamed := strings.CutPrefix(path, providersPath+"/"); isNamed {
		name, _, _ := strings.Cut(pathSuffix, "/")
		destination, path = req.catalog.providers.findByName(name), pathSuffix[len(name):]
		if destination == nil {
			return plan{}, newUnknownProviderError(name)
		}
		if rt.acceptsV1Prefix && destination.repeatsVersion(path) { // The model does not affect routing here.
			path = path[len("/v1"):]
		}
	}
	return rt.routeRelativePath(ctx, req, destination, destination.fixMessagesPath(path))
}

// routeRelativePath routes path to destination, or to the provider to which the request's model is pinned.
func (rt *router) routeRelativePath(
	ctx context.Context, req *request, destination *provider, path string,
) (plan, *apiError) {
	p := newLocationPlan(target{provider: destination}, destination.locatePath(path))
	isPost := req.method == http.MethodPost
	if isPost && p.endpoint.kind.usesTokens() {
		req.catalog.identifyServer(ctx, destination)
	}
	hasNativeAPI := destination.hasNativeEndpoint(p.endpoint) && destination.err == nil
	mayReroute := len(rt.pinnedModels) > 0 && p.endpoint.modelLocation != modelUnrouted
	mayTranslate := p.endpoint.isTranslatable() && (mayReroute || hasNativeAPI)
	adapter, isAdapter := destination.backend.(requestAdapter)
	mayAdapt := p.endpoint.isTranslatable() && isAdapter && adapter.requiresRequestBody(req.header)
	// Schemas are repaired only in bodies up to maxRepairedBodyBytes, to limit memory usage. A larger body is forwarded
	// unchanged.
	const maxRepairedBodyBytes = 8 << 20
	mayRepair := destination.restrictsSchemas(p.endpoint) && getContentEncoding(req.header) == "" &&
		req.contentLength > 0 && req.contentLength <= maxRepairedBodyBytes
	canBuffer := req.canBufferBody() && req.contentLength <= maxRoutedBodyBytes

	switch {
	case isPost && (mayTranslate || hasNativeAPI) && !req.canBufferBody():
		return p, newUnsupportedEncodingError(req)
	case isPost && (mayTranslate || hasNativeAPI || canBuffer && (mayReroute || mayAdapt || mayRepair)):
		if err := rt.readModel(ctx, req); req.body == nil {
			return p, err
		}
		req.findModelInForm()
	case mayReroute && req.isWebSocket && !p.endpoint.isTranslatable():
		req.model = cmp.Or(req.getQueryParameter("model"), req.getQueryParameter("deployment"))
	case !mayReroute || p.endpoint.isTranslatable():
		return p, nil
	}
	req.model = cmp.Or(p.endpoint.parseModel(path), req.model)

	switch {
	case mayReroute && rt.isPinnedToOtherProvider(ctx, req):
		return rt.routePinnedModel(ctx, req, p)
	case mayTranslate && hasNativeAPI:
		return routeToNativeAPI(ctx, req, p), nil
	}
	return p, nil
}

// routePinnedModel replaces passthroughPlan for a role's model that is pinned to another provider.
func (rt *router) routePinnedModel(ctx context.Context, req *request, passthroughPlan plan) (plan, *apiError) {
	e := passthroughPlan.endpoint
	if e.op.api != apiGemini { // Another provider may reject parameters such as Azure's api-version.
		req.query = ""
	}
	if e.isTranslatable() {
		req.op, req.api = e.op, e.op.api
		t, err := rt.resolveModel(ctx, req)
		return newTargetPlan(t), err
	}
	if !req.isWebSocket && req.fields.modelSpan.end == 0 {
		const format = "%q is pinned to another provider, so it must be specified in the model field of " +
			"the request body"
		return passthroughPlan, newBadRequestError(fmt.Sprintf(format, formatExcerpt(req.model)))
	}
	t, err := rt.resolveModel(ctx, req)
	if err != nil {
		return passthroughPlan, err
	}
	if req.isWebSocket {
		req.query = "model=" + url.QueryEscape(t.id)
	}
	return newOpenAIPathPlan(t, e.suffix)
}

// routeToNativeAPI converts req to an operation, so that req is translated to the provider's native API. It returns
// passthroughPlan if the model has no native API.
func routeToNativeAPI(ctx context.Context, req *request, passthroughPlan plan) plan {
	destination := passthroughPlan.candidates[0].provider
	t := target{destination, req.model, req.catalog.findCache(destination.name).findCachedModel(req.model)}
	if nativeAPI, _, err := destination.backend.(nativeAPIBackend).findNativeAPI(ctx, t); nativeAPI == nil &&
		err == nil {
		return passthroughPlan
	}
	req.op = passthroughPlan.endpoint.op
	req.api = req.op.api
	return newTargetPlan(t)
}

// identifyMeteredModel sets the model of the target of p, for a request that passes through without being routed by
// its model.
func (rt *router) identifyMeteredModel(ctx context.Context, req *request, p plan) *apiError {
	m, t := rt.meter, &p.candidates[0].target
	if !req.classifyCall(p).usesTokens() {
		return nil
	}
	if t.id == "" {
		req.model = cmp.Or(t.provider.parsePathModel(p.destination.path), req.model)
	}
	encoding := getContentEncoding(req.header)
	canRequestUsage := m.isMetered() && p.endpoint.isChat() && encoding == "" &&
		req.contentLength > 0 && req.contentLength <= maxRoutedBodyBytes
	if req.body == nil && (m.hasSpendingCap() || canRequestUsage) {
		if !req.canBufferBody() {
			return m.newUnmeterableError(fmt.Sprintf("a body in the encoding %q", formatExcerpt(encoding)))
		}
		switch err := rt.readModel(ctx, req); {
		case req.body != nil:
		case err.status == http.StatusRequestEntityTooLarge:
			return m.newUnmeterableError("a body larger than " + formatByteSize(maxRoutedBodyBytes))
		default:
			return err
		}
	}
	t.id = cmp.Or(t.id, req.model)
	if m.requiresListing(*t) {
		req.catalog.findCache(t.provider.name).getListing(ctx)
	}
	return nil
}
