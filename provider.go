package main

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/netip"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// This file defines a provider, builds the upstream URLs of its requests and adds credentials to them.

// A provider is a registered service that serves AI models.
type provider struct {
	name           string
	kind           *providerKind
	baseURL        *url.URL
	backend        backend
	record         providerRecord // the source configuration; empty for the Foundry sign-in or a parent pks
	sourceVariable string         // the environment variable that registered the provider; "" for a stored provider
	err            error          // a configuration error; reported only to runs that require the provider

	key         credentialSource // supplies the value of {apikey}
	keyVariable string           // the key's environment variable, for a well-known provider
	keyCommand  *keyCommand      // nil unless a command supplies the key
	tokenSource *tokenSource     // nil unless the provider uses a sign-in
	signInID    string           // the ID of the stored sign-in; constant across refresh token rotations

	parent        *parentRun // nil if this process connects to the provider directly
	localProvider *provider  // with a parent, the same-named provider in the local store or environment; may be nil

	apis           []*api   // nil selects the APIs of the provider's kind
	declaredModels []string // the configured model IDs; if set, the listing is not fetched
	defaultModel   string
	foundry        foundrySelection
	traits         modelTrait // server traits, which apply to every model

	pricePrefix string // the key prefix in LiteLLM's price list
	isLocal     bool   // true for a well-known self-hosted server
	isFree      bool   // true for a self-hosted server at a private address
	isEcho      bool
}

// A backend implements the behavior of one type of provider: an API key vendor, Foundry or the parent pks. Paths are
// URL-escaped and relative to the base URL of an upstreamLocation.
type backend interface {
	// supportedAPIs returns the APIs that the provider supports for model id. A translated request uses the first.
	// entry is nil if the model is not listed.
	supportedAPIs(id string, entry *model) []*api
	locateOperation(op operation, id string) upstreamLocation
	// getCredential returns the credential for path, or "" if the endpoint requires no key.
	getCredential(ctx context.Context, path string) (string, error)
	// signRequest adds credential and the stored custom headers to header.
	signRequest(header http.Header, path, credential string)
	// observeStatus receives the HTTP status of each response, so that a rejected credential can be replaced.
	observeStatus(status int, path, credential string)
	// listModels fetches the model listing and applies a timeout. Its only caller, listProviderModels, ensures that
	// the provider has a base URL.
	listModels(ctx context.Context) ([]model, error)
}

func newKindProvider(k *providerKind, record providerRecord) *provider {
	return newNamedProvider(k.name, k, record)
}

func newNamedProvider(name string, k *providerKind, record providerRecord) *provider {
	p := &provider{
		name: name, kind: k, record: record, key: staticKey(record.Key), traits: k.traits, pricePrefix: k.pricePrefix,
		apis: resolveAPINames(record.APIs), declaredModels: record.Models,
	}
	if record.Command != "" {
		p.keyCommand = &keyCommand{providerName: name, commandLine: record.Command}
		p.key = p.keyCommand
	}
	vendorURL := k.baseURL
	if knownVendor := findWellKnownVendor(name); knownVendor != nil && knownVendor.matchesKind(k) {
		p.applyVendorDefaults(knownVendor)
		vendorURL = knownVendor.baseURL
		if !record.hasKey() && record.Headers == nil { // A stored secret is never sent to a URL from the environment.
			vendorURL = cmp.Or(knownVendor.readHostURL(), vendorURL)
		}
	}
	p.baseURL, p.err = k.normalizeBaseURL(cmp.Or(record.BaseURL, vendorURL))
	p.isFree = p.isLocal && p.err == nil && isPrivateHost(p.baseURL.Hostname())
	if p.err == nil {
		p.traits |= findHostTraits(p.baseURL.Hostname())
	}

	s := signer{source: p.key, keyHeader: record.KeyHeader, headers: record.Headers}
	if record.KeyHeader == "" && !record.Bearer {
		s.keyHeader, s.bearerPath = k.keyHeader, k.bearerPath
	}
	p.backend = k.newBackend(p, s)
	return p
}

// applyVendorDefaults copies the settings that the provider's record does not specify from knownVendor.
func (p *provider) applyVendorDefaults(knownVendor *providerDefaults) {
	p.keyVariable, p.pricePrefix, p.isLocal = knownVendor.keyVariable, knownVendor.pricePrefix, knownVendor.isLocal
	p.traits |= knownVendor.traits
	if p.apis == nil && p.kind.isGeneric {
		p.apis = knownVendor.apis
	}
}

// isEquivalent reports whether p and other have the same configuration.
func (p *provider) isEquivalent(other *provider) bool {
	return reflect.DeepEqual(p.record, other.record) && reflect.DeepEqual(p.foundry, other.foundry) &&
		reflect.DeepEqual(p.buildDescription(), other.buildDescription()) &&
		p.signInID == other.signInID && (p.parent == nil) == (other.parent == nil)
}

// isPrivateHost reports whether host is a loopback or private network host. It performs no DNS lookup.
func isPrivateHost(host string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		return address.IsLoopback() || address.IsPrivate()
	}
	// Some resolvers parse a single integer as an IPv4 address, which may be public.
	if _, err := strconv.ParseUint(host, 0, 32); err == nil {
		return false
	}
	name := strings.TrimSuffix(normalizeName(host), ".")
	return !strings.Contains(name, ".") || strings.HasSuffix(name, ".local") || strings.HasSuffix(name, ".internal")
}

// getAPIKey returns the value of the {apikey} placeholder. It may run the key command.
func (p *provider) getAPIKey(ctx context.Context) (string, error) {
	return p.key.getCredential(ctx, "")
}

// signInTokens returns the provider's token source, or nil if the provider has no sign-in.
func (p *provider) signInTokens() *tokenSource { return p.tokenSource }

// close terminates a key command that is still running, so that no passphrase prompt remains after the run exits.
func (p *provider) close() {
	if p.keyCommand != nil {
		p.keyCommand.terminate()
	}
}

// The following declarations determine the APIs that a provider supports.

var (
	chatOnlyAPIs       = []*api{apiChat}
	messagesOnlyAPIs   = []*api{apiMessages}
	chatFirstAPIs      = []*api{apiChat, apiResponses}
	responsesFirstAPIs = []*api{apiResponses, apiChat}
)

func listAllAPINames() []string { return listAPINames(apis) }

func listAPINames(apiList []*api) (names []string) {
	for _, a := range apiList {
		names = append(names, a.name)
	}
	return names
}

// resolveAPINames returns the APIs with the specified names. It skips unknown names, which a later release may have
// stored.
func resolveAPINames(names []string) (apiList []*api) {
	for _, name := range names {
		if a := findAPI(name); a != nil {
			apiList = append(apiList, a)
		}
	}
	return apiList
}

// defaultAPIs returns the APIs that the provider's models support by default. A translated request uses the first.
func (p *provider) defaultAPIs() []*api {
	switch {
	case p.apis != nil:
		return p.apis
	case p.kind.isGeneric && p.name == p.kind.name: // OpenAI's SDKs send both chat and Responses requests to this URL.
		return chatFirstAPIs
	}
	return p.kind.apis
}

// canSupportAPI reports whether the provider's listing could contain a model that supports a.
func (p *provider) canSupportAPI(a *api) bool {
	return slices.Contains(p.defaultAPIs(), a) || p.kind.hasDeployments && slices.Contains(p.kind.optionalAPIs, a)
}

// An upstreamLocation is the destination of one upstream request.
type upstreamLocation struct {
	baseURL *url.URL
	path    string // URL-escaped and relative to baseURL
	model   string // the model name to send upstream
}

// buildURL appends l.path and query to the base URL without re-encoding them.
func (l upstreamLocation) buildURL(query string) *url.URL {
	requestURL := *l.baseURL
	escapedPath := l.baseURL.EscapedPath() + l.path
	requestURL.Path, _ = url.PathUnescape(escapedPath)
	requestURL.RawPath = escapedPath
	// net/url would re-encode a path that contains a byte such as "|". Opaque is sent unchanged, but a leading "//"
	// in Opaque is parsed as a host.
	if requestURL.EscapedPath() != escapedPath && !strings.HasPrefix(escapedPath, "//") {
		requestURL.Opaque = escapedPath
	}
	if requestURL.RawQuery != "" && query != "" {
		requestURL.RawQuery += "&"
	}
	requestURL.RawQuery += query
	return &requestURL
}

// locatePath returns the location of path, which is relative to the provider's base URL.
func (p *provider) locatePath(path string) upstreamLocation {
	return upstreamLocation{baseURL: p.baseURL, path: path}
}

// locateOpenAIPath returns the location of path relative to the provider's OpenAI base URL. exists is false if the
// provider's kind has no such URL.
func (p *provider) locateOpenAIPath(path string) (l upstreamLocation, exists bool) {
	return p.locatePath(p.kind.openAIPath + path), !p.kind.noOpenAIBase
}

// locateOperation returns the location of op for model id on the provider's server.
func (p *provider) locateOperation(op operation, id string) upstreamLocation {
	versionedPath := cmp.Or(p.kind.apiPaths[op.api], p.kind.openAIPath)
	return upstreamLocation{baseURL: p.baseURL, path: versionedPath + op.buildPath(id), model: id}
}

// fixMessagesPath inserts the missing /v1 into the path of a client that expects Anthropic's base URL to include it.
func (p *provider) fixMessagesPath(path string) string {
	versionedPath, supportsMessages := p.kind.apiPaths[apiMessages]
	rest, hasPrefix := strings.CutPrefix(path, strings.TrimSuffix(versionedPath, "/v1"))
	if supportsMessages && hasPrefix && hasPathPrefix(rest, "/messages") {
		return versionedPath + rest
	}
	return path
}

// repeatsVersion reports whether path would reach the provider as /v1/v1/... The base URL of a parent's provider
// is unknown, so it is assumed to include the version if the provider's kind adds none.
func (p *provider) repeatsVersion(path string) bool {
	if !strings.HasPrefix(path, "/v1/") || p.baseURL == nil {
		return false
	}
	return strings.HasSuffix(p.baseURL.Path, "/v1") || p.parent != nil && p.kind.hasVersionInBaseURL()
}

// addMessagesVersion inserts the missing /v1 into a Messages path that is relative to ANTHROPIC_BASE_URL.
func addMessagesVersion(path string) string {
	if hasPathPrefix(path, "/messages") {
		return "/v1" + path
	}
	return path
}

// parsePathModel returns the model name in a Gemini or Azure OpenAI path, or "" if path contains none.
func (p *provider) parsePathModel(path string) (name string) {
	if _, rest, found := strings.Cut(path, "/models/"); found && p.kind.supportsGemini() {
		name, _, _ = strings.Cut(rest, ":")
	} else if _, rest, found := strings.Cut(path, "/deployments/"); found {
		name, _, _ = strings.Cut(rest, "/")
	}
	name, _ = url.PathUnescape(name)
	return name
}

// A signer implements the credential methods of the backend interface.
type signer struct {
	source     credentialSource
	keyHeader  string      // the header that contains the raw key; "" selects Authorization: Bearer
	bearerPath string      // paths with this prefix use Bearer regardless of keyHeader
	headers    http.Header // added to every request
}

// A credentialSource supplies credentials from a static key, a key command or a sign-in.
type credentialSource interface {
	getCredential(ctx context.Context, path string) (string, error)
	observeStatus(status int, path, credential string)
}

func (s *signer) getCredential(ctx context.Context, path string) (string, error) {
	return s.source.getCredential(ctx, path)
}

func (s *signer) signRequest(header http.Header, path, credential string) {
	for name, values := range s.headers {
		header[name] = slices.Clip(values)
	}
	switch {
	case credential == "":
	case s.keyHeader == "" || s.bearerPath != "" && hasPathPrefix(path, s.bearerPath):
		header["Authorization"] = []string{"Bearer " + credential}
	default:
		header[s.keyHeader] = []string{credential}
	}
}

func (s *signer) observeStatus(status int, path, credential string) {
	s.source.observeStatus(status, path, credential)
}

type staticKey string

func (k staticKey) getCredential(context.Context, string) (string, error) { return string(k), nil }
func (staticKey) observeStatus(int, string, string)                       {}

// validateKey returns an error if key is not a valid HTTP header value.
func validateKey(key string) error {
	if err := checkUTF8("the key", []byte(key)); err != nil {
		return err
	}
	if strings.ContainsFunc(key, isControl) {
		return errors.New("the key contains a line break or another control character")
	}
	return nil
}
