package main

import (
	"bytes"
	"context"
	"net/http"
	"slices"
	"strings"
)

// This file defines the request that pks sends to a provider, and the hooks with which a backend adapts it.

// An upstreamRequest is the request that one attempt sends to a provider.
type upstreamRequest struct {
	target      target
	endpoint    *endpoint // endpoint.op is the upstream operation, if any.
	destination upstreamLocation
	query       string
	header      http.Header
	bodyParts   [][]byte // bodyParts are nil unless the body is buffered.
	isStreaming bool
	adjustments

	translation         *translation // translation is nil if the provider supports the client's API.
	addedUsageOption    bool         // pks added the parameter that requests token counts.
	routedOpenAIPath    string       // This is the client's path under /pks/v1, except for an operation.
	usesDatedAPIVersion bool         // The client expects Azure's paths with a dated api-version.

	// adaptRequest may set the following fields.

	// onResponse returns a retry decision that depends on the modifications that adaptRequest made.
	onResponse func(responseSummary) retrySuggestion
	onUsage    func(tokenCounts) // onUsage receives the counts of a translated response.
	converter  bodyConverter     // converter is nil unless destination and endpoint differ in format.
	betas      []string          // betas are sent in either the header or the body.

	isCredentialRejected bool // adaptResponse sets isCredentialRejected.
}

// adjustments are the request modifications that are inferred from the provider's earlier responses.
type adjustments struct {
	quirks             quirks // quirks include the quirks inferred from this request's errors.
	usesDeploymentPath bool   // Only the per-deployment path of Azure's older API serves the model.
	minContextLength   int64  // Smaller context lengths were insufficient.

	hasRenewedCredential bool
	suspectedBetas       []string // One of suspectedBetas is invalid. This attempt omits the first element.
}

// A responseSummary contains the parts of a provider's response that a backend may inspect.
type responseSummary struct {
	status    int
	errorBody []byte    // errorBody is a prefix of the body of an error response.
	err       *apiError // err is the translated error, whose message the backend may extend.

	// These fields are set only for a complete translated response that is not streamed.
	reachedLengthLimit bool
	counts             tokenCounts
}

// A requestAdapter is a backend that modifies requests, or retries them with modifications, as its service requires.
type requestAdapter interface {
	// requiresRequestBody reports whether a text request with header must be buffered on a provider-specific path, so
	// that the request can be adapted or retried.
	requiresRequestBody(header http.Header) bool
	// adaptRequest modifies r before it is metered and signed. An *apiError rejects the request, and any other
	// error means that the service is unreachable.
	adaptRequest(ctx context.Context, r *upstreamRequest) error
	// suggestRetry is called once for each response to r.
	suggestRetry(r *upstreamRequest, response responseSummary) retrySuggestion
}

// A wireAdapter is a backend for a service with custom request signing, stream framing or error format.
type wireAdapter interface {
	// signFinalRequest adds the headers that depend on the final method, URL or body of r.
	signFinalRequest(r *http.Request, bodyParts [][]byte, credential string)
	// adaptResponse converts response to the API format of r, before any other code reads the response.
	adaptResponse(r *upstreamRequest, response *http.Response, credential string)
}

// A retrySuggestion is a backend's retry decision for one response.
type retrySuggestion struct {
	shouldRetry bool
	adjustments adjustments // adjustments apply to the retry.
	warning     string      // warning is printed when the run ends.
}

// A nativeAPIBackend is a backend whose service may have a native API that is preferable to the client's API for a
// model.
type nativeAPIBackend interface {
	// hasNativeEndpoint reports whether a request to e may be sent with the native API, and must therefore be
	// buffered.
	hasNativeEndpoint(e *endpoint) bool
	// findNativeAPI returns the native API and the server's metadata for the model. The API is nil if t has none.
	findNativeAPI(ctx context.Context, t target) (*api, modelSpec, error)
}

// A modelServerBackend is a backend whose server may download models, and describe each in a separate request.
type modelServerBackend interface {
	// describesModels reports whether the server is known to have those features.
	describesModels() bool
	// findCachedDetails returns the details of model id without sending a request. It returns nil if none are cached.
	findCachedDetails(id string) *modelDetails
	// formatPullCommand returns the command line that downloads model id.
	formatPullCommand(id string) string
}

// modelDetails are the properties of a model that its server reports, but omits from the listing.
type modelDetails struct {
	traits  modelTrait
	isCloud bool // The server forwards requests to a paid cloud service, whose context length is not configurable.
}

// findModelServer returns the backend of p, or nil unless its server describes models.
func (p *provider) findModelServer() modelServerBackend {
	if server, isServer := p.backend.(modelServerBackend); isServer && server.describesModels() {
		return server
	}
	return nil
}

// findCachedDetails returns the details that the server has reported for t, or nil.
func (t target) findCachedDetails() *modelDetails {
	if server := t.provider.findModelServer(); server != nil {
		return server.findCachedDetails(t.id)
	}
	return nil
}

func (p *provider) hasNativeEndpoint(e *endpoint) bool {
	backend, hasNativeAPI := p.backend.(nativeAPIBackend)
	return hasNativeAPI && backend.hasNativeEndpoint(e)
}

// restrictsSchemas reports whether the server is known to reject or ignore parts of the schemas sent to e.
func (p *provider) restrictsSchemas(e *endpoint) bool {
	spec := modelSpec{traits: p.getServerTraits()}
	if e.op.api == apiMessages {
		spec.traits |= supportsMessagesAPI
	}
	return e.isTranslatable() && p.parent == nil && spec.findSchemaDialect() != unrestrictedDialect
}

// betaHeader is the header that lists the beta features of a Messages request. Each feature is treated as an optional
// parameter that can be dropped.
const betaHeader = "Anthropic-Beta"

// removeRejectedBetas removes the beta features that the model has rejected before.
func (r *upstreamRequest) removeRejectedBetas() {
	setHeaderList(r.header, betaHeader, slices.DeleteFunc(getHeaderList(r.header, betaHeader), r.quirks.isUnsupported))
}

// suggestDroppingBetas suggests a retry without the beta features that a validation error names.
func (r *upstreamRequest) suggestDroppingBetas(response responseSummary) retrySuggestion {
	suggestion := retrySuggestion{adjustments: r.adjustments}
	if r.translation != nil || !isValidationStatus(response.status) {
		return suggestion
	}
	for _, beta := range getHeaderList(r.header, betaHeader) {
		if bytes.Contains(response.errorBody, []byte(beta)) {
			suggestion.adjustments.quirks = suggestion.adjustments.quirks.addUnsupported(beta)
			suggestion.shouldRetry = true
		}
	}
	return suggestion
}

func isValidationStatus(status int) bool {
	return status == http.StatusBadRequest || status == http.StatusUnprocessableEntity
}

func getHeaderList(header http.Header, name string) []string {
	return splitList(strings.Join(header[name], ","))
}

func setHeaderList(header http.Header, name string, items []string) {
	delete(header, name)
	if len(items) > 0 {
		header.Set(name, strings.Join(items, ","))
	}
}
