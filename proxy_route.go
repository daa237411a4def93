package main

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
)

// This file routes a request: it maps the path and model to a plan. It does not use ServeMux, which would redirect or
// clean paths that must be forwarded unchanged.

// A router maps the requests of one run to plans.
type router struct {
	*gatewayConfig
	currentCatalog atomic.Pointer[catalog]
	bodyBudget     bodyBudget
	responseOwners responseOwners
}

// A plan is the result of routing: either candidates to attempt in order, or a response that pks generated locally.
type plan struct {
	candidates    []*candidate
	localResponse *http.Response
	endpoint      *endpoint // endpoint describes the operation or destination.
	prefersChat   bool      // If prefersChat is set, a generic provider without declared APIs receives chat.
	usesFirstAPI  bool      // If usesFirstAPI is set, requests use the first API that the provider supports.

	// The following fields apply to a request that is not an operation.
	destination         upstreamLocation
	routedOpenAIPath    string // routedOpenAIPath is the path of destination relative to the provider's OpenAI base.
	historyAPI          *api   // historyAPI is set if the request contains a conversation.
	usesDatedAPIVersion bool   // usesDatedAPIVersion is true for Azure's paths with a dated api-version.
}

// listUsableAPIs returns the APIs in which an operation may be sent to t. A translated request uses the first.
func (p plan) listUsableAPIs(t target) []*api {
	if p.prefersChat && t.provider.kind.isGeneric && t.provider.apis == nil {
		return chatOnlyAPIs
	}
	if p.usesFirstAPI {
		return t.supportedAPIs()[:1]
	}
	return t.supportedAPIs()
}

// A prefixRoute routes the paths under its prefix.
type prefixRoute struct {
	prefix string
	api    *api
	route  func(rt *router, ctx context.Context, req *request, path string) (plan, *apiError)
}

func findPrefixRoute(path string) prefixRoute {
	for _, r := range []prefixRoute{
		{gatewayAPIPrefix, apiChat, (*router).routeOpenAI},
		{anthropicRouterPath, apiMessages, (*router).routeAnthropic},
		{geminiRouterPath, apiGemini, (*router).routeGemini},
	} {
		if len(path) > len(r.prefix) && hasPathPrefix(path, r.prefix) {
			return r
		}
	}
	return prefixRoute{"", apiChat, (*router).routeProviderPath}
}

// routeRequest returns the plan for req. On error it also returns the partial plan, for the request log.
func (rt *router) routeRequest(ctx context.Context, req *request) (plan, *apiError) {
	if req.defaultProvider == nil {
		return plan{}, errNoProviders
	}
	prefixed := findPrefixRoute(req.path)
	p, err := prefixed.route(rt, ctx, req, req.path[len(prefixed.prefix):])
	p, err = rt.restrictCloudPlan(ctx, req, p, err)
	switch {
	case err != nil || p.localResponse != nil:
	case req.op.api != nil:
		p.endpoint, p.prefersChat, p.usesFirstAPI = findOperationEndpoint(req.op), rt.prefersChat(), rt.usesFirstAPI
	case rt.meter != nil:
		err = rt.identifyMeteredModel(ctx, req, p)
	}
	return p, err
}

// prefersChat reports whether --model is set. Local servers implement the Responses API only partially, and agents
// require the complete API.
func (rt *router) prefersChat() bool { return len(rt.rules) > 0 }

func (rt *router) routeOpenAI(ctx context.Context, req *request, path string) (p plan, err *apiError) {
	switch path {
	case "/models":
		return rt.planCatalogResponse(ctx, req)
	case "/chat/completions":
		return rt.routeOperation(ctx, req, operation{api: apiChat})
	case "/embeddings":
		return rt.routeEmbeddings(ctx, req, path)
	}
	if name, isModel := strings.CutPrefix(path, "/models/"); isModel && req.method == http.MethodGet {
		return rt.planModelResponse(ctx, req, name)
	}

	// Node's Azure client treats OPENAI_BASE_URL as the /openai path of its endpoint.
	usesDatedAPIVersion := rt.servesSDKRoutes &&
		(strings.HasPrefix(path, "/deployments/") || strings.HasPrefix(req.getQueryParameter("api-version"), "20"))
	azureProvider := req.catalog.providers.findFirst(func(p *provider) bool { return p.kind.datedAPIPath != "" })
	switch owner := rt.responseOwners.findOwner(req.catalog, path); {
	case path == "/responses" && req.isWebSocket:
		const message = "pks does not route the Responses API over WebSocket; use HTTP POST"
		err = &apiError{status: http.StatusUpgradeRequired, code: "upgrade_required", message: message}
	case path == "/realtime" && req.isWebSocket && req.getQueryParameter("model") != "":
		p, err = rt.routeRealtime(ctx, req, path)
	case path == "/responses", path == "/responses/input_tokens":
		p, err = rt.routeOperation(ctx, req, operation{api: apiResponses, countTokens: path != "/responses"})
	case owner != nil:
		p, err = newOpenAIPathPlan(target{provider: owner}, path)
	case usesDatedAPIVersion && azureProvider != nil:
		p, err = newOpenAIPathPlan(target{provider: azureProvider}, path)
	case req.method == http.MethodPost && req.canContainModel(path):
		p, err = rt.routeByOptionalModel(ctx, req, path)
	default:
		p, err = newOpenAIPathPlan(target{provider: req.defaultProvider}, path)
	}
	p.usesDatedAPIVersion = usesDatedAPIVersion
	return p, err
}

func (rt *router) routeAnthropic(ctx context.Context, req *request, path string) (plan, *apiError) {
	path = addMessagesVersion(path)
	switch path {
	case "/v1/models":
		return rt.planCatalogResponse(ctx, req)
	case "/v1/messages":
		return rt.routeOperation(ctx, req, operation{api: apiMessages})
	case "/v1/messages/count_tokens":
		return rt.routeOperation(ctx, req, operation{api: apiMessages, countTokens: true})
	}
	if name, isModel := strings.CutPrefix(path, "/v1/models/"); isModel && req.method == http.MethodGet {
		return rt.planModelResponse(ctx, req, name)
	}
	return newProviderKindPlan(req, kindAnthropic, path)
}

func (rt *router) routeGemini(ctx context.Context, req *request, path string) (plan, *apiError) {
	version, resource, _ := strings.Cut(path[1:], "/")
	pathSuffix, isModel := strings.CutPrefix(resource, "models/")
	if !slices.Contains([]string{"v1beta", "v1", "v1alpha"}, version) || !isModel && resource != "models" {
		return newProviderKindPlan(req, kindGemini, path)
	}
	if !isModel {
		return rt.planCatalogResponse(ctx, req)
	}
	unescaped, _ := url.PathUnescape(pathSuffix)
	if name, op, found := cutGeminiMethod(unescaped); found {
		req.model = name
		return rt.routeOperation(ctx, req, op)
	}
	if req.method == http.MethodGet && !strings.Contains(pathSuffix, "/operations") {
		return rt.planModelResponse(ctx, req, pathSuffix)
	}
	return newProviderKindPlan(req, kindGemini, path)
}

// routeRealtime routes by the query parameter model, and rewrites only that parameter.
func (rt *router) routeRealtime(ctx context.Context, req *request, path string) (plan, *apiError) {
	req.model = req.getQueryParameter("model")
	t, err := rt.resolveModelPreferringDefault(ctx, req)
	if err != nil {
		return plan{}, err
	}
	parameters := strings.Split(req.query, "&")
	for i, parameter := range parameters {
		if strings.HasPrefix(parameter, "model=") && t.id != req.model {
			parameters[i] = "model=" + url.QueryEscape(t.id)
		}
	}
	req.query = strings.Join(parameters, "&")
	return newOpenAIPathPlan(t, path)
}

func newTargetPlan(t target) plan { return plan{candidates: []*candidate{{target: t}}} }

func newLocationPlan(t target, destination upstreamLocation) plan {
	p := newTargetPlan(t)
	p.destination, p.endpoint = destination, findEndpoint(destination.path)
	return p
}

func newOpenAIPathPlan(t target, path string) (plan, *apiError) {
	destination, exists := t.provider.locateOpenAIPath(path)
	if !exists {
		return plan{},
			newUnknownURLError(t.provider.name + " does not support the OpenAI routes under " + gatewayAPIPrefix)
	}
	p := newLocationPlan(t, destination)
	p.routedOpenAIPath = path
	return p, nil
}

func newProviderKindPlan(req *request, k *providerKind, path string) (plan, *apiError) {
	firstProvider := req.catalog.providers.findByKind(k)
	if firstProvider == nil {
		return plan{},
			newUnknownURLError(fmt.Sprintf("pks does not route %s, and this run has no %s provider for that path",
				formatExcerpt(path), k.name))
	}
	return newLocationPlan(target{provider: firstProvider}, firstProvider.locatePath(path)), nil
}

func (rt *router) routeOperation(ctx context.Context, req *request, op operation) (plan, *apiError) {
	if err := req.requireMethod(http.MethodPost); err != nil {
		return plan{}, err
	}
	if !req.canBufferBody() {
		providers := req.catalog.providers
		if len(providers) > 1 || len(rt.rules) > 0 || providers[0].hasNativeEndpoint(findOperationEndpoint(op)) {
			return plan{}, newUnsupportedEncodingError(req)
		}
		return newLocationPlan(target{provider: providers[0]}, providers[0].locateOperation(op, req.model)), nil
	}
	req.op = op
	if err := rt.readModel(ctx, req); err != nil {
		return plan{}, err
	}
	if candidates := rt.findRuleCandidates(req); candidates != nil {
		return plan{candidates: candidates}, nil
	}
	t, err := rt.resolveModel(ctx, req)
	return newTargetPlan(t), err
}

func (rt *router) routeEmbeddings(ctx context.Context, req *request, path string) (plan, *apiError) {
	if err := req.requireMethod(http.MethodPost); err != nil {
		return plan{}, err
	}
	if !req.canBufferBody() {
		return routeUnsupportedEncoding(req, path)
	}
	if err := rt.readModel(ctx, req); err != nil {
		return plan{}, err
	}
	t, err := rt.resolveModel(ctx, req)
	if err != nil {
		return plan{}, err
	}
	return newOpenAIPathPlan(t, path)
}

func (req *request) canContainModel(path string) bool {
	mediaType, _, _ := strings.Cut(normalizeName(req.header.Get("Content-Type")), ";")
	// File uploads specify no model, and may be far larger than maxRoutedBodyBytes.
	isModelMultipart := strings.HasPrefix(mediaType, "multipart/") && !containsAny(path, "/files", "/uploads")
	hasRoutableType := isModelMultipart || strings.Contains(mediaType, "json")
	if req.contentLength > maxRoutedBodyBytes { // The request is rejected if it might belong to another provider.
		return hasRoutableType && len(req.catalog.providers) > 1
	}
	// fetch and curl -d send JSON with these media types by default.
	return req.contentLength != 0 && (hasRoutableType ||
		slices.Contains([]string{"", "text/plain", "application/x-www-form-urlencoded"}, mediaType))
}

// routeByOptionalModel routes to req.defaultProvider unless the body specifies a model of another provider.
func (rt *router) routeByOptionalModel(ctx context.Context, req *request, path string) (plan, *apiError) {
	if !req.canBufferBody() {
		return routeUnsupportedEncoding(req, path)
	}
	if path == "/responses/compact" {
		return rt.routeCompaction(ctx, req, path)
	}
	if err := rt.readModel(ctx, req); req.body == nil { // The provider validates a body that is not a JSON object.
		return plan{}, err
	}
	req.findModelInForm()
	t, err := rt.resolveModelPreferringDefault(ctx, req)
	if err != nil {
		return plan{}, err
	}
	return newOpenAIPathPlan(t, path)
}

// routeCompaction routes a compaction request. The rules of --model apply, because the request contains the entire
// conversation.
func (rt *router) routeCompaction(ctx context.Context, req *request, path string) (plan, *apiError) {
	err := rt.readModel(ctx, req)
	if err != nil {
		return plan{}, err
	}
	var t target
	if candidates := rt.findRuleCandidates(req); candidates != nil {
		t = candidates[0].resolveTarget(req.catalog)
		if !t.isRoutedByParent() &&
			!slices.Contains(plan{prefersChat: rt.prefersChat()}.listUsableAPIs(t), apiResponses) {
			err = newBadRequestError(fmt.Sprintf(
				"%s cannot be translated for %s; request a conversation summary from /responses instead", path, t))
		}
	} else {
		t, err = rt.resolveModelPreferringDefault(ctx, req)
	}
	if err != nil {
		return plan{}, err
	}
	p, err := newOpenAIPathPlan(t, path)
	p.historyAPI = apiResponses
	return p, err
}

// routeUnsupportedEncoding routes a request whose body pks cannot decompress, which is possible only with a single
// provider.
func routeUnsupportedEncoding(req *request, path string) (plan, *apiError) {
	if len(req.catalog.providers) > 1 {
		return plan{}, newUnsupportedEncodingError(req)
	}
	return newOpenAIPathPlan(target{provider: req.catalog.providers[0]}, path)
}

func newUnsupportedEncodingError(req *request) *apiError {
	return &apiError{
		status: http.StatusUnsupportedMediaType, code: "unsupported_encoding",
		header: http.Header{"Accept-Encoding": {"gzip"}},
		message: fmt.Sprintf("pks cannot route a body in the encoding %q; send it uncompressed or gzip-encoded",
			formatExcerpt(getContentEncoding(req.header))),
	}
}

// readModel buffers the request body, and sets req.model from the body unless the path specified a model.
func (rt *router) readModel(ctx context.Context, req *request) *apiError {
	if err := req.bufferBody(ctx, &rt.bodyBudget); err != nil {
		return err
	}
	fields, isObject := inspectRequest(req.body.data)
	if !isObject {
		return newBadRequestError(`the request body must be one JSON object, with a "model"`)
	}
	req.fields = fields
	if req.model == "" && req.op.api != apiGemini {
		req.model = fields.modelSpan.decodeString(req.body.data)
	}
	return nil
}
