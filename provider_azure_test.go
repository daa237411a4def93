package main

import "testing"

// This file tests Azure's clouds, endpoints and deployment modalities.

func TestAuthorityDeterminesAzureCloud(t *testing.T) {
	const publicARM, governmentARM = "https://management.azure.com", "https://management.usgovcloudapi.net"
	const chinaARM, stackARM = "https://management.chinacloudapi.cn", "https://management.stack.example"
	resource := decodeJSON[azureAccount](t, `{"kind":"AIServices","properties":{"customSubDomainName":"a"}}`)
	for _, c := range []struct{ authority, storedARM, expectedARM, expectedARMScope, expectedDomain string }{
		{"https://login.microsoftonline.com", "", publicARM, publicARM, "azure.com"},
		{"https://Login.MicrosoftOnline.us/", "", governmentARM, governmentARM, "azure.us"},
		{"https://login.chinacloudapi.cn", "", chinaARM, chinaARM, "azure.cn"},
		{"https://login.microsoftonline.us", "http://127.0.0.1:1", "http://127.0.0.1:1", governmentARM, "azure.us"},
		{"https://login.microsoftonline.us.example", stackARM, stackARM, stackARM, "azure.com"},
		// These rows are in store format 1, without and with PKS_ARM_URL.
		{"https://login.microsoftonline.us", publicARM, governmentARM, governmentARM, "azure.us"},
		{"https://login.chinacloudapi.cn/", chinaARM + "/", chinaARM + "/", chinaARM, "azure.cn"},
	} {
		stored := &store{Foundry: &foundryRecord{SignIn: signIn{Authority: c.authority, ARM: c.storedARM}}}
		stored.migrate()
		actual, description := stored.Foundry.SignIn.resolveCloud(), c.authority+" with "+c.storedARM
		assertEqual(t, description, actual.armURL(), c.expectedARM)
		assertEqual(t, description, actual.armScope(), c.expectedARMScope+"/.default")
		assertEqual(t, description, actual.selectScope("/openai/v1/responses"),
			"https://cognitiveservices."+c.expectedDomain+"/.default")
		assertEqual(t, description, actual.selectScope("/api/projects/p"), "https://ai."+c.expectedDomain+"/.default")
		assertEqual(t, description, resource.selectEndpoint(actual), "https://a.services.ai."+c.expectedDomain)
	}
}

func TestDefaultScopePreservesOnlyExplicitDoubleSlash(t *testing.T) {
	for resource, expected := range map[string]string{
		"https://a.example": "https://a.example/.default", "https://a.example/": "https://a.example/.default",
		"https://a.example/.default/": "https://a.example/.default",
		"https://a.example//.default": "https://a.example//.default",
	} {
		assertEqual(t, resource, buildDefaultScope(resource), expected)
	}
}

func TestPortalURLsNormalizeToResourceEndpoint(t *testing.T) {
	for _, baseURL := range []string{"https://openai.services.ai.azure.com", "https://gateway.example:8443/team"} {
		for _, route := range []string{
			"", "/", "?api-version=1", "/openai", "/OpenAI/v1/", "/openai/v1/responses",
			"/openai/responses?api-version=2025-04-01-preview",
			"/openai/deployments/models/chat/completions?api-version=2025-01-01-preview", "/anthropic",
			"/anthropic/v1/messages",
			"/models", "/models/chat/completions?api-version=2024-05-01-preview", "/api/projects/mine",
			"/api/projects/mine/openai/v1/responses",
			"/providers/microsoft/v1/systemone", "/speechtotext/transcriptions:transcribe", "/v1/chat/completions",
		} {
			actual, err := parseResourceEndpoint(` "` + baseURL + route + `"`)
			requireNoError(t, err)
			assertEqual(t, baseURL+route, actual, baseURL)
		}
	}
}

func TestAccountEndpointIsNotDerivedFromResourceName(t *testing.T) {
	for accountJSON, expected := range map[string]string{
		`{"kind":"AIServices","properties":{"customSubDomainName":"b",` +
			`"endpoints":{"AI Foundry API":"https://c.example/"}}}`: "https://c.example/",
		`{"kind":"AIServices","properties":{"customSubDomainName":"b",` +
			`"endpoint":"https://b.cognitiveservices.azure.com/"}}`: "https://b.services.ai.azure.com",
		`{"name":"a","kind":"AIServices",` +
			`"properties":{"endpoint":"https://region.example/"}}`: "https://region.example/",
		`{"name":"a","kind":"AIServices"}`: "",
		`{"kind":"OpenAI","properties":{"customSubDomainName":"a",` +
			`"endpoint":"https://a.openai.azure.com/"}}`: "https://a.openai.azure.com/",
	} {
		assertEqual(t, accountJSON, decodeJSON[azureAccount](t, accountJSON).selectEndpoint(publicCloud), expected)
	}
}

func TestModalityPrefersCapabilitiesToNames(t *testing.T) {
	chatSupported := map[string]bool{"chat_completion": true}
	chatUnsupported := map[string]bool{"chat_completion": false}
	baseModels := []azureBaseModel{
		{"gpt-4o-transcribe", chatUnsupported}, {"gpt-4o-2024-08-06", chatSupported}, {"painter-1", chatUnsupported},
		{"gpt-5-codex", chatUnsupported},
		{"claude-opus-4-7", chatUnsupported}, {"phi-4-image", chatSupported},
		{"cohere-v3", map[string]bool{"embeddings": true}},
	}
	for _, c := range []struct{ name, model, expected string }{
		{"speech-cleanup", "gpt-4o", textToText}, {"speech-cleanup", "gpt-4.1", textToText},
		{"a", "phi-4-image", textToText},
		{"a", "gpt-5-codex", textToText}, {"a", "claude-opus-4-7", textToText}, {"a", "unlisted", textToText},
		{"chat", "gpt-4o-transcribe", "audio->text"}, {"chat", "cohere-v3", "text->embedding"},
		{"art", "painter-1", "text->unknown"}, {"images", "painter-1", "text+image->image"},
	} {
		d := mergeCapabilities([]deployment{{name: c.name, baseModel: baseModel{Name: c.model}}}, baseModels)[0]
		assertEqual(t, c.name+" of "+c.model, d.inferModality(), c.expected)
	}
	assertEqual(t, "a disabled deployment can be the default",
		deployment{status: "disabled", capabilities: chatSupported}.canBeDefault(), false)
}
