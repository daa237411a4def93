package main

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strings"
)

// This file restricts the requests to a cloud provider to operations, because the provider's credential also authorizes
// requests to the account's other services.

// restrictCloudPlan returns the routing result p and err unchanged, unless p would forward a client's path to a cloud
// provider.
func (rt *router) restrictCloudPlan(ctx context.Context, req *request, p plan, err *apiError) (plan, *apiError) {
	switch {
	case err != nil && err.status == http.StatusNotFound && req.isCloudEmbedding():
		return p, errCloudEmbeddings
	case err != nil || p.localResponse != nil || req.op.api != nil || p.candidates[0].provider.kind.cloud == nil:
		return p, err
	}
	destination, e := p.candidates[0].provider, p.endpoint
	switch {
	case e.kind == inputOnlyCall:
		return p, errCloudEmbeddings
	case req.method == http.MethodGet && hasPathSuffix(p.destination.path, "/models"):
		return planListingResponse(ctx, req, destination.name)
	case !e.isTranslatable() || req.method != http.MethodPost:
		return p, newUnknownURLError("pks forwards only text generation and token counting to " + destination.name +
			", in the chat, Responses, Messages or Gemini API, and not " + formatExcerpt(req.method+" "+req.path))
	case !req.canBufferBody():
		return p, newUnsupportedEncodingError(req)
	}
	req.op, req.api = e.op, e.op.api
	if req.body == nil {
		if err := rt.readModel(ctx, req); err != nil {
			return p, err
		}
	}
	req.model = cmp.Or(e.parseModel(p.destination.path), req.model)
	id := strings.TrimPrefix(req.model, destination.name+"/")
	entry := req.catalog.findCache(destination.name).getListing(ctx).findModel(id)
	return newTargetPlan(target{destination, id, entry}), nil
}

var errCloudEmbeddings = newBadRequestError(
	"pks does not translate embeddings for a cloud provider; use an embedding model of another provider")

// isCloudEmbedding reports whether req is an embeddings request that only a cloud provider could serve.
func (req *request) isCloudEmbedding() bool {
	if findEndpoint(req.path).kind != inputOnlyCall {
		return false
	}
	path, _ := url.PathUnescape(req.path)
	_, name, _ := strings.Cut(path, "/models/")
	if pinned, _ := req.catalog.parsePinnedName(cmp.Or(name, req.model)); pinned != nil {
		return pinned.provider.kind.cloud != nil
	}
	return req.catalog.providers.findFirst(func(p *provider) bool { return p.kind.cloud == nil }) == nil
}
