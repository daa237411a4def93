package main

import (
	"slices"
	"testing"
)

// This file tests base URL normalization and the credential variables of the vendors.

func TestNormalizeBaseURLRemovesRouteSuffix(t *testing.T) {
	for k, cases := range map[*providerKind]map[string]string{
		kindCompatible: {
			"/v1/": "/v1", "/v1/chat/completions/": "/v1", "/Chat/Completions": "", "/api/v1/responses": "/api/v1",
			"/v1/messages": "/v1", "/v1/models": "/v1",
			"/v1beta/openai/chat/completions": "/v1beta/openai", "/v1/a%2Fb/chat/completions?v=1": "/v1/a%2Fb?v=1",
			"/openai/responses?api-version=2":                "/openai/v1",
			"/openai/deployments/d/embeddings?api-version=2": "/openai/deployments/d?api-version=2",
			"/models": "/models", "/models/chat/completions": "/models", "/v1/team/embeddings": "/v1/team/embeddings",
		},
		kindAnthropic: {
			"/v1/messages": "", "/anthropic/v1/messages/count_tokens": "/anthropic", "/v1": "",
			"/v1/team/anthropic": "/v1/team/anthropic",
		},
		kindGemini: {
			"/g/v1beta/models/m:generateContent?key=k": "/g", "/v1beta/openai/": "", "/v1beta": "",
			"/g?team=1": "/g?team=1",
		},
		kindTypeSafe: {"/v1/systemone": ""},
	} {
		for inputPath, expected := range cases {
			baseURL, err := k.normalizeBaseURL("\u200b\"https://a.example" + inputPath + "\"\r\n")
			requireNoError(t, err)
			assertEqual(t, k.name+" "+inputPath, baseURL.String(), "https://a.example"+expected)
			assertEqual(t, "normalization is idempotent",
				k.isSameBaseURL(baseURL.String(), "https://a.example"+inputPath), true)
		}
	}
}

func TestCredentialVariablesMapToProviders(t *testing.T) {
	for name, expected := range map[string]string{
		"OPENAI_API_KEY": "openai", "CODEX_API_KEY": "openai", "ANTHROPIC_AUTH_TOKEN": "anthropic",
		"GOOGLE_GENERATIVE_AI_API_KEY": "gemini", "GROQ_API_KEY": "groq", "AZURE_CLIENT_SECRET": "foundry",
		"GITHUB_TOKEN": "", "OPENAI_BASE_URL": "", "": "",
	} {
		assertEqual(t, name, findVariableProvider(name), expected)
		assertEqual(t, name+" is a credential", slices.Contains(listAllCredentialVariables(), name), expected != "")
	}
}
