package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// This file implements the backend of vendors that use an API key, their model listings, and the key command.

// An apiKeyBackend implements the provider kinds that differ only in their defaults and their listing format.
type apiKeyBackend struct {
	signer
	provider *provider
	lister   modelLister
}

// A modelLister fetches and parses one vendor's model listing.
type modelLister func(context.Context, *provider) ([]model, error)

// newAPIKeyBackendFactory returns the newBackend function of a kind that lists its models with l.
func newAPIKeyBackendFactory(l modelLister) func(*provider, signer) backend {
	return func(p *provider, s signer) backend { return &apiKeyBackend{s, p, l} }
}

func (b *apiKeyBackend) supportedAPIs(string, *model) []*api { return b.provider.defaultAPIs() }

func (b *apiKeyBackend) locateOperation(op operation, id string) upstreamLocation {
	return b.provider.locateOperation(op, id)
}

func (b *apiKeyBackend) listModels(ctx context.Context) (models []model, err error) {
	p := b.provider
	if p.declaredModels != nil {
		return p.listDeclaredModels(), nil
	}
	// The key is fetched before the listing timeout starts, because a key command may block on user input and has a
	// separate timeout.
	if _, err := p.getAPIKey(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	return b.lister(ctx, p)
}

func (p *provider) listDeclaredModels() (models []model) {
	for _, id := range p.declaredModels {
		models = append(models, newModel(p, id, "", ""))
	}
	return models
}

// fetchProviderList calls fetchEntries with the provider's credential for path, which is relative to the base URL.
func fetchProviderList[Entry any](
	ctx context.Context, p *provider, path, query string, header http.Header,
) ([]Entry, error) {
	if p.err != nil {
		return nil, p.err
	}
	credential, err := p.backend.getCredential(ctx, path)
	if err != nil {
		return nil, err
	}
	p.backend.signRequest(header, path, credential)
	entries, err := fetchEntries[Entry](ctx, fetchURL, p.locatePath(path).buildURL(query), header,
		cmp.Or(p.kind.cursorParameter, "after"))
	if statusErr, ok := errors.AsType[*statusError](err); ok {
		p.backend.observeStatus(statusErr.status, path, credential)
	}
	return entries, err
}

func listOpenAIModels(ctx context.Context, p *provider) (models []model, err error) {
	type entry struct {
		ID, Name, Description string
		Created               float64
		Owner                 string `json:"owned_by"`
		Architecture          architecture
		Pricing               listedPrice // OpenRouter
		ContextLength         float64     `json:"context_length"`     // OpenRouter, Moonshot
		MaxModelLength        float64     `json:"max_model_len"`      // vLLM
		ContextWindow         float64     `json:"context_window"`     // Groq
		MaxContext            float64     `json:"max_context_length"` // Mistral
		Meta                  struct {
			Context        float64 `json:"n_ctx"` // llama.cpp: the context length per request
			TrainedContext float64 `json:"n_ctx_train"`
		}
		Capabilities struct { // Mistral
			Vision          json.RawMessage
			FunctionCalling json.RawMessage `json:"function_calling"`
		}
		Parameters     []string        `json:"supported_parameters"` // OpenRouter
		SupportsImages json.RawMessage `json:"supports_image_in"`    // Moonshot
		TopProvider    struct {
			MaxOutput float64 `json:"max_completion_tokens"` // OpenRouter
		} `json:"top_provider"`
	}
	query := ""
	if p.baseURL.Hostname() == "openrouter.ai" {
		query = "output_modalities=all" // By default, OpenRouter lists only text models.
	}
	entries, err := fetchProviderList[entry](ctx, p, "/models", query, http.Header{})
	for _, e := range entries {
		listedArchitecture := e.Architecture
		hasModalityLists := len(listedArchitecture.Input) > 0 && len(listedArchitecture.Output) > 0
		switch {
		case strings.Contains(listedArchitecture.Modality, "->"):
		case hasModalityLists:
			listedArchitecture.Modality = strings.Join(listedArchitecture.Input, "+") + "->" +
				strings.Join(listedArchitecture.Output, "+")
		default:
			listedArchitecture.Modality = ""
		}
		m := newModel(p, e.ID, e.Name, listedArchitecture.Modality)
		if hasModalityLists {
			m.Architecture = listedArchitecture
		}
		m.Created, m.Description, m.price = int64(e.Created), e.Description, e.Pricing.toPrice()
		p.recordModelOwner(e.Owner)
		m.isTextOnly = listedArchitecture.Modality != "" && !slices.Contains(m.Architecture.Input, "image") ||
			string(e.Capabilities.Vision) == "false" || string(e.SupportsImages) == "false"
		if e.Parameters != nil {
			m.PKS.Tools = new(slices.Contains(e.Parameters, "tools"))
		} else if callsTools, err := strconv.ParseBool(string(e.Capabilities.FunctionCalling)); err == nil {
			m.PKS.Tools = &callsTools
		}
		contextLength := cmp.Or(e.ContextLength, e.MaxModelLength, e.ContextWindow, e.MaxContext,
			e.Meta.Context, e.Meta.TrainedContext)
		m.PKS.Limit = tokenLimit{int64(contextLength), int64(e.TopProvider.MaxOutput)}
		models = append(models, m)
	}
	return models, err
}

func listAnthropicModels(ctx context.Context, p *provider) (models []model, err error) {
	type entry struct {
		ID, Lifecycle string
		DisplayName   string `json:"display_name"`
		CreatedAt     string `json:"created_at"`
		MaxInput      int64  `json:"max_input_tokens"`
		MaxOutput     int64  `json:"max_tokens"`
		Capabilities  map[string]struct{ Supported *bool }
	}
	header := http.Header{anthropicVersionHeader: {anthropicVersion}}
	entries, err := fetchProviderList[entry](ctx, p, "/v1/models", "limit=1000", header)
	for _, e := range entries {
		m := newModel(p, e.ID, e.DisplayName, "text+image->text")
		if created, err := time.Parse(time.RFC3339, e.CreatedAt); err == nil {
			m.Created = created.Unix()
		}
		if e.Lifecycle != "" && e.Lifecycle != "active" {
			m.PKS.Status = e.Lifecycle // A deprecated model is listed, but unavailable to new users.
		}
		m.PKS.Limit, m.PKS.Capabilities = tokenLimit{e.MaxInput, e.MaxOutput}, map[string]bool{}
		for name, capability := range e.Capabilities {
			if capability.Supported != nil {
				m.PKS.Capabilities[name] = *capability.Supported
			}
		}
		supportsImages, isSpecified := m.PKS.Capabilities["image_input"]
		m.isTextOnly = isSpecified && !supportsImages
		models = append(models, m)
	}
	return models, err
}

func listGeminiModels(ctx context.Context, p *provider) (models []model, err error) {
	type entry struct {
		Name, Version, DisplayName, Description string
		InputTokenLimit, OutputTokenLimit       int64
		Methods                                 []string `json:"supportedGenerationMethods"`
	}
	entries, err := fetchProviderList[entry](ctx, p, "/v1beta/models", "pageSize=1000", http.Header{})
	for _, e := range entries {
		id := strings.TrimPrefix(e.Name, "models/")
		m := newModel(p, id, e.DisplayName, inferGeminiModality(normalizeName(id), e.Methods))
		m.Description, m.PKS.Model.Version = e.Description, e.Version
		m.PKS.Limit, m.PKS.Capabilities = tokenLimit{e.InputTokenLimit, e.OutputTokenLimit}, map[string]bool{}
		for _, method := range e.Methods {
			m.PKS.Capabilities[method] = true
		}
		models = append(models, m)
	}
	return models, err
}

// inferGeminiModality returns the modality that methods imply, or "" if it must be guessed from the model name.
func inferGeminiModality(id string, methods []string) string {
	hasMethod := func(method string) bool { return slices.Contains(methods, method) }
	switch {
	case hasMethod("embedContent") || hasMethod("embedText"):
		return "text->embedding"
	case hasMethod("predict") || hasMethod("predictLongRunning") || !hasMethod("generateContent"):
		return ""
	case strings.Contains(id, "tts"):
		return "text->audio"
	case strings.Contains(id, "image"):
		return "text+image->image+text"
	}
	return "text+image->text"
}

func listTypeSafeModels(ctx context.Context, p *provider) (models []model, err error) {
	entries, err := fetchProviderList[json.RawMessage](ctx, p, "/v1/models", "", http.Header{})
	for _, raw := range entries {
		var e struct {
			ID, Name, Description string
			ReleaseDate           string `json:"release_date"`
		}
		if json.Unmarshal(raw, &e.Name) != nil { // An entry may be a JSON string that contains only the name.
			decodeLeniently(raw, &e)
		}
		m := newModel(p, cmp.Or(e.Name, e.ID), "", "text->choice")
		m.Description, m.PKS.Model.Version = e.Description, e.ReleaseDate
		m.PKS.Capabilities = map[string]bool{"systemone": true, "chat_completion": false}
		models = append(models, m)
	}
	return models, err
}

const (
	keyCommandTimeout  = 60 * time.Second
	keyCommandCooldown = 30 * time.Second // the minimum interval between runs triggered by HTTP 401
	maxKeyBytes        = 64 << 10
)

// A keyCommand fetches a key from a password manager on first use and again after the key is rejected.
type keyCommand struct {
	providerName, commandLine string

	mu           sync.Mutex
	latestRun    *task[string]
	cancelSignal chan syscall.Signal // a signal sent here terminates the command
	rejectedRun  *task[string]       // the last run whose key was rejected with HTTP 401
	cooldownEnd  time.Time
}

func (c *keyCommand) observeStatus(status int, _, key string) {
	if status != http.StatusUnauthorized {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// A delayed HTTP 401 response for a previous key does not invalidate the current key.
	if c.hasKey() && c.latestRun.value == key {
		c.rejectedRun = c.latestRun
	}
}

func (c *keyCommand) getCredential(ctx context.Context, _ string) (string, error) {
	c.mu.Lock()
	if c.shouldRun() {
		if c.rejectedRun != nil {
			c.cooldownEnd = readWallClock().Add(keyCommandCooldown)
		}
		c.cancelSignal = make(chan syscall.Signal, 1)
		c.latestRun = startTask(c.run)
	}
	latestRun := c.latestRun
	c.mu.Unlock()
	return latestRun.wait(ctx)
}

// shouldRun reports whether the key command must be run. A failure is not cached, because the vault may have been
// unlocked after the failure.
func (c *keyCommand) shouldRun() bool {
	if c.latestRun == nil {
		return true
	}
	hasFailed := c.latestRun.isDone() && (c.latestRun.err != nil || c.latestRun == c.rejectedRun)
	return hasFailed && !readWallClock().Before(c.cooldownEnd)
}

func (c *keyCommand) hasKey() bool {
	return c.latestRun != nil && c.latestRun.isDone() && c.latestRun.err == nil
}

// hasCachedKey reports whether the key is available without running the command, which may prompt the user.
func (c *keyCommand) hasCachedKey() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.hasKey() && !c.shouldRun()
}

func (c *keyCommand) terminate() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.latestRun != nil && !c.latestRun.isDone() {
		c.cancelSignal <- syscall.SIGTERM
		<-c.latestRun.done
	}
}

// run executes the command in pks's process group, so that it can prompt for a passphrase on the terminal. The
// command's output is never displayed.
func (c *keyCommand) run() (string, error) {
	var output []byte
	command, err := startCapture(processSpec{shellCommand: c.commandLine, env: os.Environ()}, maxKeyBytes)
	if err == nil {
		output, _, err = command.wait(keyCommandTimeout, c.cancelSignal)
	}
	// Password managers such as pass print metadata on the lines after the key.
	key, _, _ := strings.Cut(trimInput(string(output)), "\n")
	key = cleanValue(key)
	addSecret(key)
	if err == nil && key == "" {
		err = errors.New("the output contains no key")
	}
	if err == nil {
		err = validateKey(key)
	}
	if err != nil {
		return "", newCommandError(fmt.Sprintf("the key command for %s failed: %v", c.providerName, err),
			"run the key command in a shell to display its error, or replace the command: "+
				"pks providers add "+c.providerName+" --force --key-command COMMAND")
	}
	return key, nil
}
