package main

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"
)

// This file defines the table of provider endpoints, which classifies a path for routing and metering.

// An endpoint describes the provider paths that end in suffix.
type endpoint struct {
	suffix        string    // suffix is matched in any letter case.
	op            operation // op.api is nil unless the endpoint accepts translated requests.
	kind          callKind  // kind is the billing class of a POST request.
	isBilledText  bool      // The endpoint bills text that pks cannot meter, so a budget rejects it.
	modelLocation modelLocation
	limitField    limitField // limitField.minLimit is 0 if pks cannot set an output limit.
}

// A modelLocation identifies the part of a request that contains the model name.
type modelLocation uint8

const (
	modelUnrouted   modelLocation = iota // pks never reroutes the request by its model.
	modelInBody                          // Azure's deployment path or a WebSocket query may specify the model instead.
	modelInResource                      // The path has the form .../models/NAME:METHOD.
)

var (
	maxTokensField   = limitField{name: "max_tokens", minLimit: 1}
	geminiLimitField = limitField{
		parent: "generationConfig", name: "maxOutputTokens", alias: "max_output_tokens", minLimit: 1,
	}
	readOnlyLimitField  = limitField{name: "max_tokens", alias: "max_output_tokens"}
	unknownEndpoint     = &endpoint{}
	billedTextPathParts = []string{
		"/batches", "/batch/", ":batchgeneratecontent", ":asyncbatch", "/fine_tuning", "/tunedmodels", "/runs",
		"/cachedcontents", ";", "#",
	}
)

// endpoints is searched in order, so "/chat/completions" must precede its suffix "/completions".
var endpoints = []*endpoint{
	{
		suffix: "/chat/completions", op: operation{api: apiChat}, kind: generatingCall, modelLocation: modelInBody,
		limitField: limitField{name: "max_tokens", alias: "max_completion_tokens", minLimit: 1},
	},
	{
		suffix: "/responses", op: operation{api: apiResponses}, kind: generatingCall, modelLocation: modelInBody,
		limitField: limitField{name: "max_output_tokens", minLimit: 16},
	},
	{
		suffix: "/messages", op: operation{api: apiMessages}, kind: generatingCall, modelLocation: modelInBody,
		limitField: maxTokensField,
	},
	{
		suffix: ":generateContent", op: operation{api: apiGemini}, kind: generatingCall,
		modelLocation: modelInResource, limitField: geminiLimitField,
	},
	{
		suffix: ":streamGenerateContent", op: operation{api: apiGemini, stream: true}, kind: generatingCall,
		modelLocation: modelInResource, limitField: geminiLimitField,
	},
	{
		suffix: "/api/chat", op: operation{api: apiOllama}, isBilledText: true,
		limitField: limitField{parent: "options", name: "num_predict", minLimit: 1},
	},
	{
		suffix: "/converse", op: operation{api: apiConverse}, isBilledText: true,
		limitField: limitField{parent: "inferenceConfig", name: "maxTokens", minLimit: 1},
	},

	{
		suffix: "/responses/input_tokens", op: operation{api: apiResponses, countTokens: true}, kind: freeCall,
		modelLocation: modelInBody,
	},
	{
		suffix: "/messages/count_tokens", op: operation{api: apiMessages, countTokens: true}, kind: freeCall,
		modelLocation: modelInBody,
	},
	{
		suffix: ":countTokens", op: operation{api: apiGemini, countTokens: true}, kind: freeCall,
		modelLocation: modelInResource,
	},
	{suffix: "/input_tokens", kind: freeCall},
	{suffix: "/count_tokens", kind: freeCall},

	{suffix: "/completions", kind: generatingCall, modelLocation: modelInBody, limitField: maxTokensField},
	{suffix: "/responses/compact", kind: generatingCall, modelLocation: modelInBody},
	{
		suffix: "/interactions", kind: generatingCall,
		limitField: limitField{
			parent: "generation_config", name: "max_output_tokens", alias: "maxOutputTokens", minLimit: 1,
		},
	},
	{suffix: "/systemone", kind: generatingCall},
	{suffix: "/embeddings", kind: inputOnlyCall, modelLocation: modelInBody},
	{suffix: ":embedContent", kind: inputOnlyCall},
	{suffix: ":batchEmbedContents", kind: inputOnlyCall},

	{suffix: "/audio/transcriptions", modelLocation: modelInBody},
	{suffix: "/audio/translations", modelLocation: modelInBody},
	{suffix: "/audio/speech", modelLocation: modelInBody},
	{suffix: "/realtime", modelLocation: modelInBody},
	{suffix: "/images/generations", modelLocation: modelInBody},
	{suffix: "/images/edits", modelLocation: modelInBody},

	{suffix: "/chat", isBilledText: true},
	{suffix: "/generate", isBilledText: true},
	{suffix: "/complete", isBilledText: true},
	{suffix: "/embed", isBilledText: true},
	{suffix: ":generateText", isBilledText: true},
	{suffix: ":generateAnswer", isBilledText: true},
	{suffix: "rawPredict", isBilledText: true},
}

// findEndpoint returns the row for escapedPath, or unknownEndpoint.
func findEndpoint(escapedPath string) *endpoint {
	path, _ := url.PathUnescape(escapedPath)
	for _, e := range endpoints {
		if hasPathSuffix(path, e.suffix) {
			return e
		}
	}
	return unknownEndpoint
}

// findOperationEndpoint returns the row for op, or unknownEndpoint if its API has no such operation.
func findOperationEndpoint(op operation) *endpoint {
	op.stream = op.stream && op.api == apiGemini && !op.countTokens
	for _, e := range endpoints {
		if e.op == op {
			return e
		}
	}
	return unknownEndpoint
}

// isTranslatable reports whether pks can translate a client's request to this endpoint.
func (e *endpoint) isTranslatable() bool { return e.op.api != nil && e.op.api.client != nil }

// isChat reports whether e generates chat completions.
func (e *endpoint) isChat() bool { return e.op.api == apiChat }

// classifyRequest returns the billing class of an HTTP request to escapedPath, which must belong to e.
func (e *endpoint) classifyRequest(method, escapedPath string) callKind {
	if method == http.MethodGet || method == http.MethodHead {
		return freeCall
	}
	// Servers differ in how they decode a path, and some truncate it at ";" or "#". The suffix of such a path therefore
	// does not identify the endpoint.
	if method != http.MethodPost || strings.ContainsAny(escapedPath, ";#") || !hasPathSuffix(escapedPath, e.suffix) {
		return uncountableCall
	}
	return e.kind
}

// mayBillText reports whether an uncountable request to escapedPath may be billed for text, as opposed to speech or
// images. isFreeModel specifies that the request's model has no cost.
func (e *endpoint) mayBillText(escapedPath string, isFreeModel bool) bool {
	path, _ := url.PathUnescape(strings.ToLower(escapedPath))
	return containsAny(path, billedTextPathParts...) || e.kind != uncountableCall || e.isBilledText && !isFreeModel
}

// parseModel returns the model or deployment name in escapedPath, or "".
func (e *endpoint) parseModel(escapedPath string) string {
	path, _ := url.PathUnescape(strings.TrimSuffix(escapedPath, "/"))
	separator := "/deployments/"
	if e.modelLocation == modelInResource {
		separator = "/models/"
	}
	_, model, _ := strings.Cut(path[:max(len(path)-len(e.suffix), 0)], separator)
	return model
}

// getLimitField returns the field that contains the output limit for a model with spec. The result's minLimit is 0 if
// pks can read the limit but not set it.
func (e *endpoint) getLimitField(spec modelSpec) limitField {
	field := cmp.Or(e.limitField, readOnlyLimitField)
	if e.isChat() && spec.hasTrait(servedByOpenAI|openAIReasoningModel) {
		field.name, field.alias = field.alias, field.name
	}
	return field
}
