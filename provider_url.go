package main

import (
	"net/url"
	"slices"
	"strings"
)

// This file normalizes user-supplied base URLs.

// hasVersionInBaseURL reports whether the base URL is the OpenAI base URL. For other kinds, the request path includes
// the API version.
func (k *providerKind) hasVersionInBaseURL() bool { return k.openAIPath == "" && !k.noOpenAIBase }

// normalizeBaseURL parses rawURL like parseBaseURL and removes a trailing API route of this kind.
func (k *providerKind) normalizeBaseURL(rawURL string) (*url.URL, error) {
	if k.hasDeployments {
		endpoint, err := parseResourceEndpoint(rawURL)
		if err != nil {
			return nil, err
		}
		return parseBaseURL(endpoint)
	}
	baseURL, err := parseBaseURL(rawURL)
	if err != nil {
		return nil, err
	}
	path := baseURL.EscapedPath()
	baseURL.RawPath = strings.TrimRight(k.trimRouteSuffix(path), "/")
	// The Azure portal displays this URL form, but its /openai base has no chat route. The resource's /openai/v1 base
	// serves both APIs and requires no query string.
	if resource, isPortalURL := strings.CutSuffix(path, "/openai/responses"); isPortalURL && k.hasVersionInBaseURL() {
		baseURL.RawPath, baseURL.RawQuery = resource+kindFoundry.openAIPath, ""
	}
	baseURL.Path, _ = url.PathUnescape(baseURL.RawPath)
	if k.supportsGemini() && baseURL.RawPath != path {
		baseURL.RawQuery = "" // Google's examples end in ?key= and ?alt=sse.
	}
	return baseURL, nil
}

var knownRouteSuffixes = []string{
	"", "chat/completions", "completions", "responses", "embeddings", "models",
	"messages", "messages/count_tokens", "systemone",
}

func (k *providerKind) trimRouteSuffix(path string) string {
	segments := strings.Split(path, "/")
	versionIndex := len(segments) - 1
	for versionIndex >= 0 && !slices.Contains([]string{"v1", "v1beta"}, normalizeName(segments[versionIndex])) {
		versionIndex--
	}
	route := normalizeName(strings.Join(segments[versionIndex+1:], "/"))
	// A segment such as "models" is a route only directly after the version. Elsewhere it may be part of the base
	// URL.
	isGeminiRoute := k.supportsGemini() && (hasPathPrefix(route, "models") || hasPathPrefix(route, "openai"))
	isRoute := versionIndex >= 0 && (slices.Contains(knownRouteSuffixes, route) || isGeminiRoute)
	switch {
	case isRoute && k.hasVersionInBaseURL():
		return strings.Join(segments[:versionIndex+1], "/")
	case isRoute:
		return strings.Join(segments[:versionIndex], "/")
	case strings.HasSuffix(normalizeName(path), "/chat/completions"):
		return strings.Join(segments[:len(segments)-2], "/")
	case strings.Contains(path, "/openai/deployments/"):
		return strings.Join(segments[:slices.Index(segments, "deployments")+2], "/")
	}
	return path
}

func (k *providerKind) isSameBaseURL(a, b string) bool {
	firstURL, firstErr := k.normalizeBaseURL(a)
	secondURL, secondErr := k.normalizeBaseURL(b)
	return firstErr == nil && secondErr == nil && firstURL.String() == secondURL.String()
}
