package main

import (
	"bytes"
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// This file adapts requests to Azure's dated paths, beta features and speech hosts.

// azureAdapter is the requestAdapter of a Foundry resource, even if a parent pks process manages the credential.
type azureAdapter struct{}

const datedAudioAPIVersion = "2025-04-01-preview"

func (azureAdapter) requiresRequestBody(header http.Header) bool { return header[betaHeader] != nil }

func (azureAdapter) adaptRequest(_ context.Context, r *upstreamRequest) error {
	k := r.target.provider.kind
	if pathSuffix, isOpenAI := strings.CutPrefix(r.destination.path, k.openAIPath); isOpenAI && r.usesDatedAPIVersion {
		r.destination.path = k.datedAPIPath + pathSuffix
	}
	if r.usesDeploymentPath {
		r.destination.path = k.datedAPIPath + "/deployments/" + url.PathEscape(r.target.id) + r.routedOpenAIPath
		r.query = "api-version=" + datedAudioAPIVersion
	}
	r.removeRejectedBetas()
	return nil
}

func (azureAdapter) suggestRetry(r *upstreamRequest, response responseSummary) retrySuggestion {
	// The legacy per-deployment path may serve an audio deployment that is unavailable at the unversioned path.
	isUnversionedAudio := strings.HasPrefix(r.routedOpenAIPath, "/audio/") && r.target.id != "" && !r.usesDeploymentPath
	if isUnversionedAudio && bytes.Contains(response.errorBody, []byte("DeploymentNotFound")) {
		suggestion := retrySuggestion{shouldRetry: true, adjustments: r.adjustments}
		suggestion.adjustments.usesDeploymentPath = true
		return suggestion
	}
	return r.suggestDroppingBetas(response)
}

// speechServices are the service labels in the Speech SDK's host names, such as stt in
// westus.stt.speech.microsoft.com.
var speechServices = []string{"stt", "tts", "voice", "s2s", "cts", "convai"}

// isProviderSpeechHost reports whether targetURL has a regional host to which the Foundry resource p redirects speech
// WebSockets.
func isProviderSpeechHost(p *provider, targetURL *url.URL) bool {
	host := strings.ToLower(targetURL.Hostname())
	_, isFoundry := p.backend.(*foundryBackend)
	isDNSName := !strings.Contains(host, ":") // An IPv6 zone identifier can have any suffix.
	return isFoundry && isDNSName && targetURL.Scheme == "https" &&
		slices.ContainsFunc(speechServices, func(service string) bool {
			return strings.HasSuffix(host, "."+service+".speech."+getSpeechDomain(p))
		})
}

// getSpeechDomain returns the speech domain for the cloud of p. The endpoint takes precedence over the sign-in,
// because a resource that uses an API key has no sign-in.
func getSpeechDomain(p *provider) string {
	host, domain := strings.ToLower(p.baseURL.Hostname()), publicCloud.domain
	if tokens := p.signInTokens(); tokens != nil {
		domain = tokens.cloud.domain
	}
	for _, c := range append([]azureCloud{publicCloud}, nationalClouds...) {
		if strings.HasSuffix(host, "."+c.domain) {
			domain = c.domain
		}
	}
	if domain == publicCloud.domain {
		return "microsoft.com"
	}
	return domain
}
