package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// This file implements the Azure AI Foundry backend.

// A foundryBackend is the backend of one Foundry resource. Its signer uses either an API key or the tokens of a
// sign-in, which other resources may share.
type foundryBackend struct {
	signer
	azureAdapter
	provider *provider
}

func newFoundryBackend(p *provider, s signer) backend {
	if p.requiresSignIn() && p.tokenSource == nil {
		s.source = missingSignIn{}
	}
	return &foundryBackend{signer: s, provider: p}
}

// newFoundryProvider returns the provider for the resource that was selected during sign-in.
func newFoundryProvider(selection foundrySelection, tokens *tokenSource) *provider {
	p := newKindProvider(kindFoundry, providerRecord{})
	p.key, p.defaultModel, p.foundry = staticKey(selection.ResourceKey), selection.Default, selection
	p.baseURL, p.err = parseBaseURL(selection.Endpoint)
	p.setTokenSource(tokens)
	return p
}

func (p *provider) requiresSignIn() bool { return p.kind.hasSignIn && !p.record.hasKey() }

// hasFoundrySelection reports whether p is the resource that pks foundry select configures.
func (p *provider) hasFoundrySelection() bool { return p.foundry.Endpoint != "" }

// setTokenSource makes p authenticate with tokens. It must be called before the provider's first request.
func (p *provider) setTokenSource(tokens *tokenSource) {
	p.tokenSource = tokens
	p.backend = p.kind.newBackend(p, signer{source: tokens, headers: p.record.Headers})
}

// A missingSignIn is the credential source of a resource whose sign-in was removed. Only the requests to that
// resource fail; the run continues.
type missingSignIn struct{}

func (missingSignIn) getCredential(context.Context, string) (string, error) {
	return "", errNotSignedIn
}
func (missingSignIn) observeStatus(int, string, string) {}

// signRequest also sends an API key as Ocp-Apim-Subscription-Key to non-model services such as Speech, which require
// that legacy header.
func (b *foundryBackend) signRequest(header http.Header, path, credential string) {
	b.signer.signRequest(header, path, credential)
	k := b.provider.kind
	if b.keyHeader == k.keyHeader && !hasPathPrefix(path, k.datedAPIPath) && !hasPathPrefix(path, k.bearerPath) {
		header["Ocp-Apim-Subscription-Key"] = []string{credential}
	}
}

func (b *foundryBackend) supportedAPIs(id string, entry *model) []*api {
	return selectDeploymentAPIs(target{b.provider, id, entry})
}

func selectDeploymentAPIs(t target) []*api {
	switch {
	case t.provider.apis != nil:
	case getBuiltInSpec(t.baseModelName(), 0).hasTrait(supportsMessagesAPI):
		return messagesOnlyAPIs
	case t.entry != nil && t.entry.PKS.Capabilities["responses"]:
		return responsesFirstAPIs
	}
	return t.provider.defaultAPIs()
}

func (b *foundryBackend) locateOperation(op operation, id string) upstreamLocation {
	return b.provider.locateOperation(op, id)
}

func (b *foundryBackend) listModels(ctx context.Context) (models []model, err error) {
	p := b.provider
	var deployments []deployment
	for _, name := range p.declaredModels {
		deployments = append(deployments, deployment{name: name, baseModel: baseModel{Name: name}})
	}
	if p.declaredModels == nil {
		deployments, err = b.fetchDeployments(ctx)
	}
	for _, d := range deployments {
		models = append(models, newFoundryModel(p, d))
	}
	return models, err
}

// fetchDeployments first requests the resource's deployment listing, which requires no ARM role. Some resources
// reject that legacy route, so ARM is the fallback.
func (b *foundryBackend) fetchDeployments(ctx context.Context) ([]deployment, error) {
	p := b.provider
	// A key command, az and a metadata service have separate, longer timeouts, so they run before the listing timeout
	// starts. An Entra request counts toward the listing timeout.
	if p.tokenSource == nil || p.tokenSource.hasSlowIssuer {
		if _, err := b.getCredential(ctx, ""); err != nil {
			return nil, err
		}
	}
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	if _, err := b.getCredential(ctx, ""); err != nil {
		if ctx.Err() != nil {
			err = newEntraUnavailableError(context.Cause(ctx), 0)
		}
		return nil, err
	}
	// Half of the timeout is reserved for the ARM fallback. If the base model request times out, the deployments are
	// still returned.
	deadline, _ := ctx.Deadline()
	halfTimeoutCtx, cancel := withTimeout(ctx, time.Until(deadline)/2)
	defer cancel()
	baseModelsTask := startTask(func() ([]azureBaseModel, error) { return fetchAzureBaseModels(halfTimeoutCtx, p) })

	hasFallback, firstAttemptCtx := p.foundry.ResourceID != "", ctx
	if hasFallback {
		firstAttemptCtx = halfTimeoutCtx
	}
	deployments, err := fetchResourceDeployments(firstAttemptCtx, p)
	if err != nil && !hasFallback {
		return nil, err
	}
	if err != nil {
		var armErr error
		deployments, armErr = fetchARMDeployments(ctx, p.tokenSource, p.foundry.ResourceID)
		if armErr != nil {
			return nil, fmt.Errorf("%w; the ARM fallback also failed: %w", err, armErr)
		}
	}
	<-baseModelsTask.done
	return mergeCapabilities(deployments, baseModelsTask.value), nil
}

// A deployment is a named, callable instance of a model on a Foundry resource.
type deployment struct {
	name         string
	baseModel    baseModel
	status       string
	createdAt    int64
	capabilities map[string]bool // the known capabilities of the base model
}

// capabilityModalities maps capabilities to modalities, in priority order. The resource API and ARM use different
// names for each capability.
var capabilityModalities = []struct{ name, armName, modality string }{
	{"embeddings", "embeddings", "text->embedding"},
	{"audio_transcriptions", "audioTranscriptions", "audio->text"},
	{"audio_speech", "audioSpeech", "text->audio"},
	{"realtime", "realtime", "audio+text->audio+text"},
	{"image_generations", "imageGenerations", "text+image->image"},
	{"chat_completion", "chatCompletion", textToText},
	{"responses", "responses", textToText},
}

// inferModality derives the modality from the model's capabilities, then from the base model's name, and last from
// the user-defined deployment name.
func (d deployment) inferModality() string {
	for _, c := range capabilityModalities {
		if d.capabilities[c.name] {
			return c.modality
		}
	}
	// All built-in model families support chat, although some only through the Messages or Responses API.
	isKnownFamily := getBuiltInSpec(d.baseModel.Name, 0).efforts != ""
	if modelModality := guessModality(d.baseModel.Name); modelModality != textToText || isKnownFamily {
		return modelModality
	}
	nameModality := guessModality(d.name)
	if _, hasChatFlag := d.capabilities["chat_completion"]; hasChatFlag && nameModality == textToText {
		return "text->unknown"
	}
	return nameModality
}

func (d deployment) canBeDefault() bool {
	return d.inferModality() == textToText && isProvisioned(d.status)
}

func (m model) canBeDefault() bool {
	return m.Architecture.Modality == textToText && isProvisioned(m.PKS.Status)
}

// isProvisioned reports whether status indicates a usable deployment. An empty status counts as usable.
func isProvisioned(status string) bool {
	return slices.Contains([]string{"succeeded", "", statusAvailable}, normalizeName(status))
}

func fetchResourceDeployments(ctx context.Context, p *provider) (deployments []deployment, err error) {
	type entry struct {
		ID, Model, Status string
		CreatedAt         int64 `json:"created_at"`
	}
	entries, err := fetchProviderList[entry](ctx, p, "/openai/deployments", "api-version=2023-03-15-preview",
		http.Header{})
	for _, e := range entries {
		deployments = append(deployments, deployment{
			name: e.ID, baseModel: baseModel{Name: e.Model}, status: e.Status, createdAt: e.CreatedAt,
		})
	}
	return deployments, err
}

type azureBaseModel struct {
	ID           string
	Capabilities map[string]bool
}

func fetchAzureBaseModels(ctx context.Context, p *provider) ([]azureBaseModel, error) {
	return fetchProviderList[azureBaseModel](ctx, p, "/openai/models", "api-version=2024-10-21", http.Header{})
}

// mergeCapabilities returns a copy of deployments with the capabilities from baseModels added. Capabilities that ARM
// reported take precedence.
func mergeCapabilities(deployments []deployment, baseModels []azureBaseModel) []deployment {
	deployments = slices.Clone(deployments)
	for i, d := range deployments {
		if capabilities := maps.Clone(findModelCapabilities(d.baseModel.Name, baseModels)); capabilities != nil {
			maps.Copy(capabilities, d.capabilities)
			deployments[i].capabilities = capabilities
		}
	}
	return deployments
}

// findModelCapabilities returns the capabilities of modelName, or nil. It also matches an ID with a date suffix:
// gpt-4o matches gpt-4o-2024-08-06, but not gpt-4o-transcribe.
func findModelCapabilities(modelName string, baseModels []azureBaseModel) map[string]bool {
	i := slices.IndexFunc(baseModels, func(m azureBaseModel) bool { return strings.EqualFold(m.ID, modelName) })
	if i < 0 {
		i = slices.IndexFunc(baseModels, func(m azureBaseModel) bool {
			date, hasPrefix := strings.CutPrefix(normalizeName(m.ID), normalizeName(modelName)+"-")
			return hasPrefix && strings.Trim(date, "0123456789-") == ""
		})
	}
	if i < 0 {
		return nil
	}
	return baseModels[i].Capabilities
}

func newFoundryModel(p *provider, d deployment) model {
	selection := p.foundry
	m := newModel(p, d.name, d.baseModel.Name, d.inferModality())
	m.Created, m.PKS.Capabilities, m.PKS.Status = d.createdAt, d.capabilities, cmp.Or(d.status, m.PKS.Status)
	m.PKS.Model = baseModel{m.Name, d.baseModel.Version}
	m.PKS.Enabled = selection.isEnabled(d.name)
	m.PKS.Default = strings.EqualFold(d.name, p.defaultModel)
	if m.PKS.Default {
		m.PKS.Roles = append(m.PKS.Roles, roleText)
	}
	if strings.EqualFold(d.name, selection.Decision) {
		m.PKS.Roles = append(m.PKS.Roles, roleDecision)
	}
	return m
}

// findDeniedServices returns the services that the provider's role may not call. For example, "Cognitive Services
// OpenAI User" may list every deployment but call only OpenAI models. The probe requests are not billed.
func findDeniedServices(p *provider, deployments []deployment) (deniedServices []string) {
	ctx, cancel := withTimeout(context.Background(), listingTimeout)
	defer cancel()
	token, err := p.backend.getCredential(ctx, "")
	if err != nil || strings.Contains(p.baseURL.Hostname(), ".openai.azure.") { // Such hosts serve only OpenAI models.
		return nil
	}
	isDenied := func(method, path, query, body string) bool {
		header := http.Header{"Content-Type": {"application/json"}, anthropicVersionHeader: {anthropicVersion}}
		p.backend.signRequest(header, path, token)
		_, err := fetchURL(ctx, method, p.locatePath(path).buildURL(query), header, body)
		statusErr, isStatusError := errors.AsType[*statusError](err)
		return isStatusError &&
			(statusErr.status == http.StatusUnauthorized || statusErr.status == http.StatusForbidden) &&
			(statusErr.bodyContains("permissiondenied") || statusErr.bodyContains("principal"))
	}
	isClaude := func(d deployment) bool { return getBuiltInSpec(d.baseModel.Name, 0).hasTrait(supportsMessagesAPI) }
	if i := slices.IndexFunc(deployments, isClaude); i >= 0 {
		body := fmt.Sprintf(`{"model":%s,"messages":[{"role":"user","content":"."}]}`, marshalJSON(deployments[i].name))
		if isDenied(http.MethodPost, "/anthropic/v1/messages/count_tokens", "", body) {
			deniedServices = append(deniedServices, "Claude")
		}
	}
	if isDenied(http.MethodGet, "/speechtotext/transcriptions", "api-version=2024-11-15&top=1", "") {
		deniedServices = append(deniedServices, "Speech")
	}
	return deniedServices
}

// A foundryRecord is the Foundry section of the store.
type foundryRecord struct {
	SignIn    signIn           `json:"sign_in"`
	Selection foundrySelection `json:"choices"`
}

// A foundrySelection identifies the resource and the models that are selected for a sign-in.
type foundrySelection struct {
	SubscriptionID   string   `json:"subscription_id,omitempty"`
	SubscriptionName string   `json:"subscription_name,omitempty"`
	ResourceID       string   `json:"resource_id,omitempty"` // the ARM path; "" if --endpoint was used
	ResourceName     string   `json:"resource_name,omitempty"`
	Endpoint         string   `json:"endpoint"`
	ResourceKey      string   `json:"resource_key,omitempty"`
	Enabled          []string `json:"enabled,omitempty"` // an empty list enables all deployments
	Default          string   `json:"default,omitempty"`
	Decision         string   `json:"decision,omitempty"`
}

func (c foundrySelection) isEnabled(name string) bool {
	return len(c.Enabled) == 0 || indexFold(c.Enabled, name) >= 0
}

// parseResourceEndpoint removes the route and the query from any URL that the Azure portal shows for a resource, a
// project or a deployment. It preserves a path prefix before the route, such as a gateway's.
func parseResourceEndpoint(rawURL string) (string, error) {
	if err := validateAzureURL(rawURL); err != nil {
		return "", err
	}
	parsedURL, _ := url.Parse(cleanValue(rawURL))
	path := parsedURL.EscapedPath() + "/"
	for _, route := range []string{
		"/api/projects/", "/openai/", "/anthropic/", "/models/", "/providers/", "/speechtotext/", "/mai/",
		"/v1/chat/", "/chat/completions/", "/v1/messages/",
	} {
		if i := strings.Index(strings.ToLower(path), route); i >= 0 {
			path = path[:i+1]
		}
	}
	return parsedURL.Scheme + "://" + strings.ToLower(parsedURL.Host) + strings.TrimRight(path, "/"), nil
}

func (r *foundryRecord) newProvider() *provider {
	tokens := newTokenSource(r.SignIn, true)
	tokens.endpoint = r.Selection.Endpoint
	return newFoundryProvider(r.Selection, tokens)
}

func (r *foundryRecord) registerSecrets() {
	addSecret(r.SignIn.ClientSecret)
	addSecret(r.Selection.ResourceKey)
	addToken(r.SignIn.RefreshToken)
}
