package main

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"net/url"
	"strconv"
)

// This file implements the routes that pks serves locally. Their requests are not counted, logged or capped.

func planLocalResponse(req *request, buildBody func() ([]byte, *apiError)) (plan, *apiError) {
	req.isCatalog = true
	if err := req.requireMethod(http.MethodGet); err != nil {
		return plan{}, err
	}
	body, err := buildBody()
	if err != nil {
		return plan{}, err
	}
	return plan{localResponse: newJSONResponse(body)}, nil
}

func newJSONResponse(body []byte) *http.Response {
	return newResponse("application/json", int64(len(body)), io.NopCloser(bytes.NewReader(body)))
}

// newResponse returns a response with status 200. A negative length indicates a stream.
func newResponse(contentType string, length int64, body io.ReadCloser) *http.Response {
	header := http.Header{"Content-Type": {contentType}}
	if length < 0 {
		header["Cache-Control"] = []string{"no-cache"}
	} else {
		header["Content-Length"] = []string{strconv.FormatInt(length, 10)}
	}
	return &http.Response{StatusCode: http.StatusOK, Header: header, ContentLength: length, Body: body}
}

func (rt *router) planCatalogResponse(ctx context.Context, req *request) (plan, *apiError) {
	return planLocalResponse(req, func() ([]byte, *apiError) {
		merged, failures := req.catalog.mergeListings(ctx)
		if merged == nil {
			return nil, newCatalogUnavailableError(failures)
		}
		if rt.servesSDKRoutes {
			return merged.encodeRoutedDocument(req.api), nil
		}
		return merged.encodeDocument(req.api), nil
	})
}

func (rt *router) planModelResponse(ctx context.Context, req *request, escapedName string) (plan, *apiError) {
	return planLocalResponse(req, func() ([]byte, *apiError) {
		name, _ := url.PathUnescape(escapedName)
		lookupResult := req.catalog.lookupModel(ctx, name, req.api)
		if lookupResult.entry == nil {
			_, err := rt.selectTarget(ctx, req.catalog, name, lookupResult)
			return nil, cmp.Or(err, newUnlistedModelError(lookupResult))
		}
		entry := lookupResult.provider.addModelDetails(req.catalog.resolveEntry(ctx, lookupResult.target))[0]
		if rt.servesSDKRoutes {
			entry = entry.useRouteAsID()
		}
		return entry.encodeEntry(req.api), nil
	})
}

// planRunInfoResponse returns the description of this run that a nested pks requests.
func (rt *router) planRunInfoResponse(req *request) (plan, *apiError) {
	return planLocalResponse(req, func() ([]byte, *apiError) {
		return marshalJSON(rt.describeRun(req.catalog.providers)), nil
	})
}

// planListingResponse returns the models of the provider with the specified name, or the listing error, to a nested
// pks.
func planListingResponse(ctx context.Context, req *request, name string) (plan, *apiError) {
	return planLocalResponse(req, func() ([]byte, *apiError) {
		cache := req.catalog.findCache(name)
		if cache == nil {
			return nil, newUnknownProviderError(name)
		}
		modelList := cache.getListing(ctx)
		if modelList.err != nil {
			return nil, &apiError{
				status: http.StatusBadGateway, code: "catalog_unavailable",
				message: formatErrorWithHints(modelList.err),
			}
		}
		return encodePricedCatalog(cache.provider.addModelDetails(modelList.models...)), nil
	})
}
