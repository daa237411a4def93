package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// This file prevents prompt truncation at Ollama by using its native API with a context length that fits the input.

func (b *ollamaBackend) requiresRequestBody(http.Header) bool { return b.isOllama() }

func (b *ollamaBackend) hasNativeEndpoint(e *endpoint) bool {
	return b.isOllama() && (e.isTranslatable() || ollamaPromptPaths[e.suffix] != "" ||
		slices.ContainsFunc(ollamaInputPaths, func(path string) bool { return findEndpoint(path) == e }))
}

func (b *ollamaBackend) findNativeAPI(ctx context.Context, t target) (*api, modelSpec, error) {
	if !b.isOllama() {
		return nil, modelSpec{}, nil
	}
	m, err := b.describeModel(ctx, t.id, t.entry)
	if m == nil {
		return nil, modelSpec{}, err
	}
	return apiOllama, modelSpec{traits: m.traits, efforts: m.efforts}, nil
}

// adaptRequest sets the context length that the input requires.
func (b *ollamaBackend) adaptRequest(ctx context.Context, r *upstreamRequest) error {
	hasPath := func(path string) bool { return hasPathSuffix(r.destination.path, path) }
	switch {
	case !b.isOllama():
	case r.translation != nil:
		return b.adaptTranslatedRequest(ctx, r)
	case slices.ContainsFunc(ollamaInputPaths, hasPath):
		return b.adaptNativeRequest(ctx, r)
	case ollamaPromptPaths[r.endpoint.suffix] != "":
		return b.adaptPromptRequest(ctx, r, ollamaPromptPaths[r.endpoint.suffix])
	}
	return nil
}

func (b *ollamaBackend) adaptTranslatedRequest(ctx context.Context, r *upstreamRequest) error {
	m := b.models.get(normalizeOllamaName(r.target.id))
	if m == nil || r.translation.target.api != apiOllama {
		return nil
	}
	input := requestBounds{textTokens: r.translation.inputTokenEstimate * bytesPerToken / minBytesPerToken}
	contextLength, err := m.selectContextLength(ctx, r, m.estimateContextLength(input, r.translation.sentOutputLimit))
	if contextLength > 0 {
		r.bodyParts = apiOllama.upstream.setContextLength(r.bodyParts[0], contextLength)
	}
	r.onUsage = func(counts tokenCounts) { m.calibrateEstimates(input, counts.input.value) }
	return err
}

// adaptPromptRequest redirects an embeddings or completions request to nativePath, unless the server does not
// describe its model.
func (b *ollamaBackend) adaptPromptRequest(ctx context.Context, r *upstreamRequest, nativePath string) error {
	converter := newOllamaPromptConverter(nativePath, slices.Concat(r.bodyParts...))
	if converter == nil {
		return nil
	}
	m, err := b.describeModel(ctx, converter.model, r.target.entry)
	if m == nil {
		return err
	}
	requiredTokens := int64(converter.inputBytes / minBytesPerToken)
	if nativePath != ollamaEmbedPath {
		requiredTokens = m.estimateContextLength(requestBounds{textTokens: requiredTokens}, converter.outputLimit)
	}
	converter.contextLength, err = m.selectContextLength(ctx, r, requiredTokens)
	r.converter, r.destination = converter, b.locateRootPath(nativePath)
	r.header.Set("Accept-Encoding", "identity")
	return err
}

// ollamaInputPaths are the paths of Ollama's native API that send input to a model.
var ollamaInputPaths = []string{"/api/chat", ollamaGeneratePath, ollamaEmbedPath, "/api/embeddings"}

// adaptNativeRequest disables truncation and sets the context length in a client's request to one of
// ollamaInputPaths. It never overrides a value that the client specified.
func (b *ollamaBackend) adaptNativeRequest(ctx context.Context, r *upstreamRequest) error {
	body := trimBOM(slices.Concat(r.bodyParts...))
	request, _ := parseJSON(body)
	input := request.get("messages").orElse(request.get("input")).orElse(request.get("prompt"))
	// A request without input only loads or unloads the model, and "truncate":true disables this adaptation.
	if !input.isSet() || request.get("truncate").isTrue() {
		return nil
	}
	m, err := b.describeModel(ctx, request.get("model").string(), r.target.entry)
	if m == nil {
		return err
	}
	var editor bodyEditor
	options, members := request.get("options"), []string{}
	requiredTokens := int64(measureLongestInput(input) / minBytesPerToken)
	if !strings.HasPrefix(r.endpoint.suffix, "/embed") {
		bounds := requestBounds{textTokens: estimateInputTokens(body) * bytesPerToken / minBytesPerToken}
		requiredTokens = m.estimateContextLength(bounds, max(options.get("num_predict").int(), 0))
		if !request.get("shift").exists() {
			members = append(members, `"shift":false`)
		}
	}
	if !request.get("truncate").exists() {
		members = append(members, `"truncate":false`)
	}
	var contextLength int64
	if !options.get("num_ctx").exists() {
		contextLength, err = m.selectContextLength(ctx, r, requiredTokens)
	}
	switch member := fmt.Sprint(`"num_ctx":`, contextLength); {
	case contextLength == 0:
	case options.isObject():
		editor.addMember(options, member)
	case !options.exists():
		members = append(members, `"options":{`+member+"}")
	}
	if len(members) > 0 {
		editor.addMember(request, strings.Join(members, ","))
	}
	r.bodyParts = [][]byte{editor.apply(body)}
	return err
}

// selectContextLength returns the num_ctx value for r, which requires requiredTokens, or 0 for the server's default.
// It also sets r.onResponse, so that r is retried if the context length is insufficient.
func (m *ollamaModel) selectContextLength(
	ctx context.Context, r *upstreamRequest, requiredTokens int64,
) (int64, error) {
	window, err := m.selectContextWindow(ctx, max(r.minContextLength, requiredTokens, 1))
	r.onResponse = func(response responseSummary) retrySuggestion { return m.evaluateResponse(r, window, response) }
	if window.isServerDefault {
		return 0, err
	}
	return window.tokens, err
}

func (*ollamaBackend) suggestRetry(r *upstreamRequest, response responseSummary) retrySuggestion {
	if r.onResponse == nil {
		return retrySuggestion{adjustments: r.adjustments}
	}
	return r.onResponse(response)
}

// evaluateResponse records whether the server loaded the model with window, and suggests a larger context length if
// the input overflowed or left too few tokens for the response.
func (m *ollamaModel) evaluateResponse(
	r *upstreamRequest, window ollamaContextWindow, response responseSummary,
) retrySuggestion {
	suggestion, err := retrySuggestion{adjustments: r.adjustments}, response.err
	if r.translation == nil && response.errorBody != nil {
		err = parseOllamaError(response.errorBody, response.status)
	}
	isTooSmall := false
	switch {
	case window.tokens == 0:
	case err == nil:
		m.recordLoadSuccess(window)
		const toleranceTokens = 8 // The number of unused context tokens varies by runner.
		input, output := response.counts.input.value, response.counts.output.value
		isTooSmall = response.reachedLengthLimit && input+output+toleranceTokens >= window.tokens &&
			output < m.estimateOutputTokens(r.translation.sentOutputLimit)
	case err.code == overflowCode:
		m.recordLoadSuccess(window)
		isTooSmall = true
		err.message += fmt.Sprintf("; the context window is %d tokens", window.tokens)
		if window.tokens < m.trainedContext {
			err.message += "; increase it with the pks option --context"
		}
	case !window.isServerDefault && err.status >= http.StatusInternalServerError && err.isLoadFailure():
		m.recordLoadFailure(window)
		suggestion.warning = fmt.Sprintf("%s could not be loaded with a context window of %d tokens (%s); "+
			"set --context to a smaller value, so that agents compact their history earlier",
			formatExcerpt(r.target.provider.name+"/"+cmp.Or(r.target.id, m.id)), window.tokens,
			formatExcerpt(err.message))
	}
	suggestion.shouldRetry = isTooSmall && window.canGrow && window.tokens >= r.minContextLength
	suggestion.adjustments.minContextLength = window.tokens + 1
	return suggestion
}

// parseOllamaError parses an error response, and assigns overflowCode to a context overflow.
func parseOllamaError(body []byte, status int) *apiError {
	e := parseErrorBody(body)
	if e.status = status; e.isContextOverflow() {
		e.code = overflowCode
	}
	return e
}
