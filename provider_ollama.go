package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math/bits"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// This file implements the Ollama backend, which fetches model metadata and selects the context length that a run
// requests.

// An ollamaBackend is an OpenAI-compatible backend that also calls Ollama's native API if its server is Ollama.
type ollamaBackend struct {
	apiKeyBackend
	serverTraits atomic.Uint32 // the modelTrait values that the name, URL or listing implies
	isIdentified atomic.Bool   // the listing was fetched, or cannot affect serverTraits

	mu               sync.Mutex                         // serializes insertions into models
	models           boundedCache[string, *ollamaModel] // model metadata, keyed by normalizeOllamaName
	contextOverrides boundedCache[string, int64]        // --context values, keyed by normalizeOllamaName
}

const (
	providerOllama = "ollama"

	defaultOllamaContextLength = 4096   // used if the server does not report its default
	maxOllamaContextLength     = 65_536 // the limit without --context; unused context also consumes memory
)

// ollamaBackend returns the provider's Ollama backend, or nil if the provider is not Ollama or is accessed through a
// parent pks.
func (p *provider) ollamaBackend() *ollamaBackend {
	if b, isCompatible := p.backend.(*ollamaBackend); isCompatible && b.isOllama() {
		return b
	}
	return nil
}

func (b *ollamaBackend) describesModels() bool { return b.isOllama() }

func (b *ollamaBackend) findCachedDetails(id string) *modelDetails {
	if m := b.models.get(normalizeOllamaName(id)); m != nil {
		return &m.modelDetails
	}
	return nil
}

func (*ollamaBackend) formatPullCommand(id string) string {
	return "ollama pull " + joinShellArguments(id)
}

func (b *ollamaBackend) locateOperation(op operation, id string) upstreamLocation {
	if op.api != apiOllama {
		return b.apiKeyBackend.locateOperation(op, id)
	}
	result := b.locateRootPath(op.buildPath(id))
	result.model = id
	return result
}

func (b *ollamaBackend) locateRootPath(path string) upstreamLocation {
	rootURL := b.provider.baseURL.Clone()
	rootURL.Path, rootURL.RawPath = strings.TrimSuffix(rootURL.Path, "/v1"), strings.TrimSuffix(rootURL.RawPath, "/v1")
	return upstreamLocation{baseURL: rootURL, path: path}
}

// callNativeAPI sends a request for model id to path. If id is "", it sends a GET request about the server.
func (b *ollamaBackend) callNativeAPI(ctx context.Context, path, id string) ([]byte, error) {
	credential, err := b.getCredential(ctx, path)
	if err != nil {
		return nil, err
	}
	method, header, body := http.MethodGet, http.Header{}, ""
	if id != "" {
		method, body = http.MethodPost, string(appendJSONString([]byte(`{"model":`), id))+"}"
		header.Set("Content-Type", "application/json")
	}
	b.signRequest(header, path, credential)
	return fetchURL(ctx, method, b.locateRootPath(path).buildURL(""), header, body)
}

// normalizeOllamaName returns the same key for all equivalent forms of a model ID.
func normalizeOllamaName(id string) string { return strings.TrimSuffix(normalizeName(id), ":latest") }

// hasCloudTag reports whether id has the tag of a model that a local Ollama server forwards to Ollama's paid cloud
// service.
func hasCloudTag(id string) bool {
	_, tag, _ := strings.Cut(normalizeName(id), ":")
	return tag == "cloud" || strings.HasSuffix(tag, "-cloud") || strings.HasSuffix(tag, ":cloud")
}

// setContextLength records the --context value of model id, which applies if p is, or is later identified as, Ollama.
func (p *provider) setContextLength(id string, tokens int64) {
	if b, isCompatible := p.backend.(*ollamaBackend); isCompatible {
		b.contextOverrides.put(normalizeOllamaName(id), tokens)
	}
}

// describeModel returns the metadata of model id, or nil if the server provides none. It returns an error only if the
// server does not respond. The metadata is cached until the listing indicates that the model was recreated.
func (b *ollamaBackend) describeModel(ctx context.Context, id string, entry *model) (*ollamaModel, error) {
	var createdAt int64
	if entry != nil {
		createdAt = entry.Created
	}
	name := normalizeOllamaName(id)
	if m := b.models.get(name); name == "" || m != nil && (createdAt <= m.createdAt || m.createdAt == 0) {
		return m, nil
	}
	if _, err := b.getCredential(ctx, ""); err != nil { // A key command has a separate timeout.
		return nil, nil
	}
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	body, err := b.callNativeAPI(ctx, "/api/show", id)
	if _, isUnreachable := errors.AsType[*transportError](err); isUnreachable {
		return nil, err
	}
	m := parseOllamaModel(body, id)
	if m == nil {
		return nil, nil
	}
	m.backend, m.createdAt = b, createdAt
	b.mu.Lock()
	defer b.mu.Unlock()
	// A concurrently cached entry takes precedence, because all requests for a model must share one context window.
	if cached := b.models.get(name); cached != nil && cached.createdAt >= createdAt {
		return cached, nil
	}
	b.models.put(name, m)
	return m, nil
}

// fetchLoadedContextLengths returns the context length of each model in memory, keyed by normalizeOllamaName.
func (b *ollamaBackend) fetchLoadedContextLengths(ctx context.Context) map[string]int64 {
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	var response struct {
		Models []struct {
			Name          string
			ContextLength int64 `json:"context_length"`
		}
	}
	body, _ := b.callNativeAPI(ctx, "/api/ps", "")
	decodeLeniently(body, &response)
	contextLengths := map[string]int64{}
	for _, m := range response.Models {
		contextLengths[normalizeOllamaName(m.Name)] = m.ContextLength
	}
	return contextLengths
}

// addModelDetails returns entries with the metadata that requires one request per model. It is used only for
// displayed entries. Cached listings omit this metadata, because routing blocks until a listing is fetched.
func (p *provider) addModelDetails(entries ...model) []model {
	const maxConcurrency = 8
	b := p.ollamaBackend()
	if b == nil || p.err != nil {
		return entries
	}
	entries = slices.Clone(entries)
	ctx, cancel := withTimeout(context.Background(), listingTimeout)
	defer cancel()
	getLoadedLengths := sync.OnceValue(func() map[string]int64 { return b.fetchLoadedContextLengths(ctx) })
	var group sync.WaitGroup
	semaphore := make(chan struct{}, maxConcurrency)
	for i := range entries {
		semaphore <- struct{}{}
		group.Go(func() {
			defer func() { <-semaphore }()
			entry := &entries[i]
			if m, _ := b.describeModel(ctx, entry.ID, entry); m != nil {
				entry.PKS.Limit.Context = m.computeContextLimit(getLoadedLengths()[normalizeOllamaName(m.id)])
				entry.PKS.Capabilities = map[string]bool{"tools": m.supportsTools}
				if m.supportsImages {
					entry.Architecture = parseArchitecture("text+image->text")
				}
			}
		})
	}
	group.Wait()
	return entries
}

// An ollamaModel contains a model's metadata from /api/show and its context window state.
type ollamaModel struct {
	modelDetails
	backend        *ollamaBackend
	id             string
	createdAt      int64  // the creation time in the listing; 0 if the model is not listed
	trainedContext int64  // the model's maximum context length; 0 only for a cloud model
	efforts        string // the thinking levels that the server lists, as in modelSpec
	supportsTools  bool
	isEmbedding    bool
	supportsImages bool

	selectionLock chan struct{} // locked during context selection, which may include loading the model

	mu              sync.Mutex
	serverContext   int64 // the server's default context length; 0 until it is known
	selectedContext int64 // the context length that the run requests; 0 before the first request
	verifiedContext int64 // the largest context length that the server is known to have loaded
	calibration     tokenCalibration
}

// parseOllamaModel parses an /api/show response. It returns nil if body does not describe a model.
func parseOllamaModel(body []byte, id string) *ollamaModel {
	var response struct {
		Parameters     string
		Capabilities   []string
		RemoteHost     string                     `json:"remote_host"`
		Info           map[string]json.RawMessage `json:"model_info"`
		ServingContext int64                      `json:"serving_context_length"`
		Thinking       struct{ Values []json.RawMessage }
	}
	decodeLeniently(body, &response)
	hasCapability := func(capability string) bool { return slices.Contains(response.Capabilities, capability) }
	m := &ollamaModel{
		id: id, traits: servedByOllama | noForcedToolChoice, efforts: parseThinkingLevels(response.Thinking.Values),
		supportsImages: hasCapability("vision"), supportsTools: hasCapability("tools"),
		isEmbedding: hasCapability("embedding") && !hasCapability("completion"),
		isCloud:     response.RemoteHost != "" || hasCloudTag(id), selectionLock: make(chan struct{}, 1),
	}
	for key, value := range response.Info {
		// A model's image and audio components may have smaller context lengths.
		if tokens, _ := strconv.ParseInt(string(value), 10, 64); strings.HasSuffix(key, ".context_length") {
			m.trainedContext = max(m.trainedContext, tokens)
		}
	}
	if m.trainedContext == 0 && !(m.isCloud && hasCapability("completion")) {
		return nil
	}
	if hasCapability("completion") && !hasCapability("thinking") {
		m.traits |= noThinking
	}
	if hasCapability("completion") && !hasCapability("vision") && !hasCapability("audio") {
		m.traits |= textOnly
	}
	for line := range strings.Lines(response.Parameters) {
		if fields := strings.Fields(line); len(fields) == 2 && fields[0] == "num_ctx" {
			tokens, _ := strconv.ParseFloat(fields[1], 64) // Large values use exponent notation.
			m.serverContext = min(max(int64(tokens), 0), m.trainedContext)
		}
	}
	if response.ServingContext > 0 {
		m.serverContext = min(response.ServingContext, m.trainedContext)
	}
	return m
}

// parseThinkingLevels returns the effort levels among values in ascending order, with false as the level none.
func parseThinkingLevels(values []json.RawMessage) string {
	isUnlisted := func(level string) bool {
		return !slices.ContainsFunc(values, func(value json.RawMessage) bool {
			return string(value) == `"`+level+`"` || level == "none" && string(value) == "false"
		})
	}
	return strings.Join(slices.DeleteFunc(slices.Clone(effortLevels), isUnlisted), " ")
}

// computeContextLimit returns the maximum context length that may be selected. If the server's default is unknown,
// loadedLength is treated as that default.
func (m *ollamaModel) computeContextLimit(loadedLength int64) int64 {
	switch override := m.backend.contextOverrides.get(normalizeOllamaName(m.id)); {
	case m.isCloud:
		return cmp.Or(override, m.trainedContext)
	case override > 0:
		return min(override, m.trainedContext)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.serverContext > 0 {
		loadedLength = 0
	}
	return min(max(maxOllamaContextLength, m.serverContext, m.selectedContext, loadedLength), m.trainedContext)
}

// estimateContextLength returns the context length required for the input plus the response. It caps
// outputLimit, because agents set output limits that far exceed their typical output.
func (m *ollamaModel) estimateContextLength(input requestBounds, outputLimit int64) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.calibration.estimateTokens(input) + m.estimateOutputTokens(outputLimit)
}

func (m *ollamaModel) estimateOutputTokens(outputLimit int64) int64 {
	const defaultTokens, maxTokens = 2048, 8192
	if m.traits&noThinking == 0 {
		return min(cmp.Or(outputLimit, 2*defaultTokens), maxTokens)
	}
	return min(cmp.Or(outputLimit, defaultTokens), maxTokens)
}

// calibrateEstimates corrects later estimates with reportedTokens, the server's count for input.
func (m *ollamaModel) calibrateEstimates(input requestBounds, reportedTokens int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calibration = m.calibration.calibrate(input, reportedTokens)
}

// An ollamaContextWindow is the context window that is selected for a request.
type ollamaContextWindow struct {
	tokens          int64
	isServerDefault bool // the length is the server's default, so the request does not set it
	canGrow         bool
}

// selectContextWindow returns the context window for a request of requiredTokens. If another client has loaded a
// larger window since the run's previous request, that window is returned, so that the two clients do not alternately
// reload the model. An error is returned only if the server does not respond.
func (m *ollamaModel) selectContextWindow(ctx context.Context, requiredTokens int64) (ollamaContextWindow, error) {
	if m.isCloud {
		return ollamaContextWindow{isServerDefault: true}, nil
	}
	if w := m.currentContextWindow(); w.tokens > 0 && w.tokens < m.trainedContext {
		loadedLength := m.backend.fetchLoadedContextLengths(ctx)[normalizeOllamaName(m.id)]
		if limit := m.computeContextLimit(0); loadedLength > w.tokens && loadedLength >= min(requiredTokens, limit) {
			return ollamaContextWindow{tokens: loadedLength, canGrow: loadedLength < limit}, nil
		}
	}
	return m.growContextWindow(ctx, requiredTokens)
}

// growContextWindow returns the run's context window after growing it toward requiredTokens.
func (m *ollamaModel) growContextWindow(ctx context.Context, requiredTokens int64) (ollamaContextWindow, error) {
	if w := m.currentContextWindow(); w.tokens > 0 && (w.tokens >= requiredTokens || !w.canGrow) {
		return w, nil
	}
	select {
	case m.selectionLock <- struct{}{}:
		defer func() { <-m.selectionLock }()
	case <-ctx.Done():
		return ollamaContextWindow{}, context.Cause(ctx)
	}
	if m.currentContextWindow().tokens == 0 {
		m.reuseLoadedContext(ctx, requiredTokens)
	}
	if w := m.currentContextWindow(); w.tokens >= requiredTokens {
		return w, nil
	}
	if err := m.detectServerContext(ctx); err != nil {
		return ollamaContextWindow{}, err
	}
	limit := m.computeContextLimit(0)
	m.mu.Lock()
	m.selectedContext = max(m.selectedContext, cmp.Or(m.serverContext, min(defaultOllamaContextLength, limit)))
	if m.selectedContext < requiredTokens {
		m.selectedContext = max(m.selectedContext, min(1<<bits.Len64(uint64(requiredTokens-1)), limit))
	}
	m.mu.Unlock()
	return m.currentContextWindow(), nil
}

func (m *ollamaModel) currentContextWindow() ollamaContextWindow {
	limit := m.computeContextLimit(0)
	m.mu.Lock()
	defer m.mu.Unlock()
	isServerDefault := m.selectedContext == m.serverContext ||
		m.serverContext == 0 && m.selectedContext <= defaultOllamaContextLength
	return ollamaContextWindow{
		tokens: m.selectedContext, isServerDefault: isServerDefault,
		canGrow: m.selectedContext < limit || m.serverContext == 0 && m.selectedContext < m.trainedContext,
	}
}

// reuseLoadedContext selects the larger context length that an earlier run loaded, which preserves the server's
// prompt cache.
func (m *ollamaModel) reuseLoadedContext(ctx context.Context, requiredTokens int64) {
	loadedLength := m.backend.fetchLoadedContextLengths(ctx)[normalizeOllamaName(m.id)]
	isUsable := loadedLength > defaultOllamaContextLength && loadedLength >= requiredTokens &&
		loadedLength <= m.computeContextLimit(loadedLength)
	m.mu.Lock()
	defer m.mu.Unlock()
	if isUsable && loadedLength >= m.serverContext {
		m.selectedContext, m.verifiedContext = loadedLength, loadedLength
	}
}

// detectServerContext loads the model with the server's default settings to determine the default context length,
// which no endpoint reports. If loading fails, the next request receives the server's error.
func (m *ollamaModel) detectServerContext(ctx context.Context) error {
	m.mu.Lock()
	isKnown := m.serverContext > 0
	m.mu.Unlock()
	if isKnown || m.isEmbedding { // An embedding model rejects /api/generate.
		return nil
	}
	_, err := m.backend.callNativeAPI(ctx, ollamaGeneratePath, m.id)
	if _, isUnreachable := errors.AsType[*transportError](err); isUnreachable {
		return err
	}
	loadedLength := m.backend.fetchLoadedContextLengths(ctx)[normalizeOllamaName(m.id)]
	m.mu.Lock()
	defer m.mu.Unlock()
	if ctx.Err() == nil && err == nil {
		m.serverContext = min(cmp.Or(loadedLength, defaultOllamaContextLength), m.trainedContext)
	}
	return context.Cause(ctx)
}

// recordLoadSuccess records that the server responded successfully with context window w.
func (m *ollamaModel) recordLoadSuccess(w ollamaContextWindow) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.verifiedContext = max(m.verifiedContext, w.tokens)
}

// recordLoadFailure reverts to a verified context length after w failed to load, so that shorter requests still
// succeed.
func (m *ollamaModel) recordLoadFailure(w ollamaContextWindow) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.verifiedContext >= w.tokens {
		m.verifiedContext = 0
	}
	m.selectedContext = min(m.selectedContext, m.verifiedContext)
}
