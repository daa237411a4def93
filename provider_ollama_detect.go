package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// This file parses OLLAMA_HOST, and detects the server type of an OpenAI-compatible provider.

const defaultOllamaPort = "11434"

// newCompatibleBackend returns an ollamaBackend unless the provider declares its APIs, because the listing may later
// identify the server as Ollama. Until then, the backend behaves like an apiKeyBackend.
func newCompatibleBackend(p *provider, s signer) backend {
	b := &ollamaBackend{apiKeyBackend: apiKeyBackend{s, p, listOpenAIModels}}
	if p.baseURL != nil && p.baseURL.Port() == defaultOllamaPort {
		p.traits |= servedByOllama
	}
	if len(p.record.APIs) > 0 {
		return &b.apiKeyBackend
	}
	b.serverTraits.Store(uint32(p.traits))
	b.isIdentified.Store(p.traits&servedByOllama != 0 || p.declaredModels != nil || findWellKnownVendor(p.name) != nil)
	return b
}

func (b *ollamaBackend) isOllama() bool { return modelTrait(b.serverTraits.Load())&servedByOllama != 0 }

// recordModelOwner identifies the server of p from owner, the owned_by field of a model in its listing.
func (p *provider) recordModelOwner(owner string) {
	if b, isCompatible := p.backend.(*ollamaBackend); isCompatible {
		b.serverTraits.Or(uint32(serverTraitsByOwner[owner]))
	}
}

// listModels fetches the listing and records that server identification is complete.
func (b *ollamaBackend) listModels(ctx context.Context) ([]model, error) {
	models, err := b.apiKeyBackend.listModels(ctx)
	if _, isUnreachable := errors.AsType[*transportError](err); !isUnreachable {
		b.isIdentified.Store(true)
	}
	return models, err
}

// identifyServer waits for the listing of p if the server type can be determined only from that listing.
func (c *catalog) identifyServer(ctx context.Context, p *provider) {
	if b, isCompatible := p.backend.(*ollamaBackend); isCompatible && !b.isIdentified.Load() {
		c.findCache(p.name).getListing(ctx)
	}
}

// getServerTraits returns the traits of p, including those inferred from its listing.
func (p *provider) getServerTraits() modelTrait {
	if b, isCompatible := p.backend.(*ollamaBackend); isCompatible {
		return p.traits | modelTrait(b.serverTraits.Load())
	}
	return p.traits
}

// readHostURL returns the base URL that the vendor's host variable specifies, or "" if it is unset.
func (v *providerDefaults) readHostURL() string { return parseOllamaHost(getenv(v.hostVariable)) }

// parseOllamaHost converts a value of OLLAMA_HOST, in which the scheme, host, port and path are each optional, to an
// OpenAI base URL. Like Ollama, it replaces an invalid port with the default. It returns "" for an empty value.
func parseOllamaHost(value string) string {
	value = strings.TrimSpace(strings.Trim(strings.TrimSpace(value), `"'`))
	if value == "" {
		return ""
	}
	scheme, address, hasScheme := strings.Cut(value, "://")
	defaultPort := "" // An explicit scheme implies that scheme's default port.
	if !hasScheme && value == "ollama.com" {
		scheme, address = "https", value
	} else if !hasScheme {
		scheme, address, defaultPort = "http", value, defaultOllamaPort
	}
	address, path, _ := strings.Cut(address, "/")
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		port = defaultPort
	}
	// OLLAMA_HOST is also the server's listen address, and Windows cannot connect to a wildcard address.
	if ip, _ := netip.ParseAddr(host); ip == netip.IPv6Unspecified() {
		host = "::1"
	} else if ip.IsUnspecified() {
		host = ""
	}
	address = strings.TrimSuffix(net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), ":")
	return strings.TrimSuffix(strings.TrimRight(scheme+"://"+address+"/"+path, "/"), "/v1") + "/v1"
}
