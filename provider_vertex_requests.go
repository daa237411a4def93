package main

import (
	"context"
	"slices"
	"strings"
)

// This file adapts request bodies to the differences between Vertex AI and each publisher's native API.

// callIDParameter is the optional parameter name that represents the IDs of Gemini's function calls.
const callIDParameter = "functionCall id"

func (b *vertexBackend) adaptRequest(_ context.Context, r *upstreamRequest) error {
	const claudeVersion = "vertex-2023-10-16"
	usesSSE := slices.Contains(strings.Split(r.query, "&"), "alt=sse")
	op, err := b.prepareRequest(r)
	switch {
	case err != nil:
		return err
	case op.api == apiMessages && !op.countTokens:
		return editClaudeRequest(r, claudeVersion, false, "model")
	case op.api == apiMessages:
		err = editClaudeRequest(r, claudeVersion, false)
	case op.api == apiGemini && op.countTokens:
		err = editRequestBody(r, unwrapCountRequest)
	case op.api == apiGemini && op.stream && usesSSE:
		r.query = "alt=sse"
	}
	if err != nil {
		return err
	}
	return editRequestBody(r, func(e *bodyEditor, request jsonValue) error {
		if op.api == apiGemini {
			// A translated request contains only IDs that Vertex AI issued. An untranslated request may contain
			// client-generated IDs.
			editGeminiContents(e, request, r.translation == nil || r.quirks.isUnsupported(callIDParameter))
		} else if model := request.get("model"); model.exists() {
			e.replace(model, string(appendJSONString(nil, r.destination.model)))
		}
		if op.api == apiMessages {
			return nil
		}
		return checkAccountReferences(request)
	})
}

func (b *vertexBackend) suggestRetry(r *upstreamRequest, response responseSummary) retrySuggestion {
	suggestion := b.cloudBackend.suggestRetry(r, response)
	if response.err != nil && strings.Contains(response.err.message, `Unknown name "id"`) &&
		!r.quirks.isUnsupported(callIDParameter) {
		suggestion.shouldRetry, suggestion.adjustments.quirks = true, r.quirks.addUnsupported(callIDParameter)
	}
	return suggestion
}

// unwrapCountRequest moves the countable members of generateContentRequest to the top level.
func unwrapCountRequest(e *bodyEditor, request jsonValue) error {
	innerRequest := request.getAnyCase("generateContentRequest")
	if !innerRequest.exists() {
		return nil
	}
	w := new(jsonWriter).write("{")
	for _, name := range []string{"contents", "systemInstruction", "tools", "generationConfig"} {
		if member := innerRequest.getAnyCase(name); member.exists() {
			w.key(name).raw(member.raw())
		}
	}
	e.replace(request, string(w.write("}").bytes))
	return nil
}

// editGeminiContents removes the model, which the path specifies, and adds the roles that Vertex AI requires.
func editGeminiContents(e *bodyEditor, request jsonValue, removesCallIDs bool) {
	removeFields(e, request, [][]string{{"model"}})
	for content := range request.get("contents").elements() {
		if content.isObject() && !content.get("role").isSet() {
			if role := content.get("role"); role.raw() != nil {
				e.replace(role, `"user"`)
			} else {
				e.addMember(content, `"role":"user"`)
			}
		}
		for part := range content.get("parts").elements() {
			if removesCallIDs {
				function := part.getAnyCase("functionCall").orElse(part.getAnyCase("functionResponse"))
				removeFields(e, function, [][]string{{"id"}})
			}
		}
	}
}

// checkAccountReferences rejects a request that would make the model read the account's storage or search indexes
// with the provider's credential.
func checkAccountReferences(v jsonValue) error {
	for child := range v.children() {
		hasName := func(names ...string) bool {
			return v.isObject() &&
				slices.ContainsFunc(names, func(name string) bool { return matchesAnyCase(child.name(), name) })
		}
		isStorageURL := hasName("fileUri", "url", "imageUrl", "data", "fileData") &&
			strings.HasPrefix(normalizeName(child.string()), "gs:")
		switch {
		case isStorageURL || hasName("retrieval") && child.isSet():
			return newBadRequestError("pks does not forward " + formatExcerpt(string(child.name())) +
				", which would grant the tool access to data in the cloud account; send the content inline instead")
		case hasName("args", "response", "functionDeclarations", "function", "generationConfig",
			"responseFormat", "labels"):
			// The keys in these values are user-defined.
		default:
			if err := checkAccountReferences(child); err != nil {
				return err
			}
		}
	}
	return nil
}
