package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// This file defines the table of built-in vendor settings.

// A providerDefaults contains the defaults with which a kind or a well-known provider name is registered.
type providerDefaults struct {
	name, title  string
	baseURL      string
	keyVariable  string
	keyPageURL   string
	keyCheckPath string        // a path that requires the key, if the vendor's listing is public
	startCommand string        // the command that starts a self-hosted server
	pricePrefix  string        // the key prefix in LiteLLM's price list
	isLocal      bool          // the server is self-hosted and requires no key
	apis         []*api        // the APIs supported by default; a translated request uses the first
	traits       modelTrait    // server traits, which apply to every model
	cloud        cloud         // nil unless the vendor is a cloud provider whose CLI supplies the credentials
	kind         *providerKind // the kind of a well-known name; nil means openai-compatible

	// These fields configure registration.
	alias                   string   // an alternative name on the command line
	registrationHint        string   // the instruction for registering the provider
	bearerVariable          string   // a second key variable, whose value is always sent as Bearer
	urlVariables            []string // the first variable that is set takes precedence
	hostVariable            string   // a variable in the syntax of OLLAMA_HOST, which replaces baseURL
	conflictingURLVariables []string // if any is set, keyVariable applies to its URL instead
	sdkKeyVariables         []string // other key variables that the vendor's SDKs read
	sdkURLVariables         []string // other URL variables that the vendor's SDKs read
	otherSecretVariables    []string // other credential variables, for which a run sets no replacement
}

// A providerKind defines one type of provider: its backend, paths and authentication.
type providerKind struct {
	providerDefaults
	hasSignIn         bool // the sign-in authenticates each provider of this kind that has no key
	requiresStoredKey bool // the key variable is read only by --from-env
	isGeneric         bool // the kind represents any server, so a URL alone registers it

	cloudOptions []string // the options of pks providers add that apply only to this kind

	// These fields configure requests.
	newBackend      func(*provider, signer) backend
	optionalAPIs    []*api          // APIs that only some providers or deployments support
	openAIPath      string          // the OpenAI base path, relative to the base URL
	apiPaths        map[*api]string // the versioned base paths of non-OpenAI APIs
	datedAPIPath    string          // the prefix of Azure's paths with a dated api-version
	noOpenAIBase    bool
	keyHeader       string // the header that contains the key; "" selects Authorization: Bearer
	bearerPath      string // paths with this prefix use Bearer regardless of keyHeader
	cursorParameter string // the pagination query parameter; "" selects "after"
	hasDeployments  bool   // model IDs are deployment names instead of model names

	// These fields specify which manifest placeholders are supported.
	supportsEndpointPlaceholder bool // the {endpoint} placeholder is available
	supportsProxyPlaceholders   bool // the {proxy:*} placeholders are available
}

const foundryHint = "pks foundry init"

var openAIURLVariables = []string{"OPENAI_BASE_URL", "OPENAI_API_BASE"}

var (
	kindFoundry = &providerKind{
		name: "foundry", title: "Azure AI Foundry", pricePrefix: "azure", apis: chatFirstAPIs, traits: servedByOpenAI,
		registrationHint: foundryHint, hasSignIn: true,
		otherSecretVariables: []string{
			"AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD", "ANTHROPIC_FOUNDRY_AUTH_TOKEN",
		},
		sdkKeyVariables: []string{
			"AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY",
		},
		sdkURLVariables: []string{"AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE", "ANTHROPIC_FOUNDRY_BASE_URL"},
		newBackend:      newFoundryBackend, optionalAPIs: messagesOnlyAPIs, hasDeployments: true,
		openAIPath: "/openai/v1", apiPaths: map[*api]string{apiMessages: "/anthropic/v1"}, datedAPIPath: "/openai",
		keyHeader: "Api-Key", bearerPath: "/anthropic",
		supportsEndpointPlaceholder: true, supportsProxyPlaceholders: true,
	}
	kindAnthropic = &providerKind{
		name: "anthropic", title: "Anthropic", baseURL: "https://api.anthropic.com", pricePrefix: "anthropic",
		keyVariable: "ANTHROPIC_API_KEY", keyPageURL: "https://console.anthropic.com/settings/keys",
		registrationHint: "pks providers init --only anthropic, or set ANTHROPIC_API_KEY",
		bearerVariable:   "ANTHROPIC_AUTH_TOKEN",
		urlVariables:     []string{"ANTHROPIC_BASE_URL"}, sdkURLVariables: []string{"ANTHROPIC_API_BASE"},
		otherSecretVariables: []string{"CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"},
		newBackend:           newAPIKeyBackendFactory(listAnthropicModels), apis: []*api{apiMessages, apiChat},
		cursorParameter: "after_id",
		openAIPath:      "/v1", apiPaths: map[*api]string{apiMessages: "/v1"},
		keyHeader: "X-Api-Key", bearerPath: "/v1/chat/completions",
	}
	kindOpenAI = &providerKind{
		name: "openai", title: "OpenAI", baseURL: "https://api.openai.com/v1", pricePrefix: "openai",
		keyVariable: "OPENAI_API_KEY", keyPageURL: "https://platform.openai.com/api-keys",
		registrationHint:        "pks providers init --only openai, or set OPENAI_API_KEY",
		conflictingURLVariables: openAIURLVariables,
		otherSecretVariables:    []string{"OPENAI_ADMIN_KEY", "CODEX_API_KEY", "OPENAI_CUSTOM_HEADERS"},
		newBackend:              newAPIKeyBackendFactory(listOpenAIModels), apis: responsesFirstAPIs,
		traits: servedByOpenAI, supportsEndpointPlaceholder: true,
	}
	kindGemini = &providerKind{
		name: "gemini", title: "Google Gemini", baseURL: "https://generativelanguage.googleapis.com",
		keyVariable: "GEMINI_API_KEY", keyPageURL: "https://aistudio.google.com/apikey", pricePrefix: "gemini",
		registrationHint: "pks google init, or set GEMINI_API_KEY", alias: "google",
		sdkKeyVariables: []string{"GOOGLE_API_KEY"},
		urlVariables:    []string{"GOOGLE_GEMINI_BASE_URL"}, sdkURLVariables: []string{"GEMINI_API_BASE"},
		otherSecretVariables: []string{"GOOGLE_GENERATIVE_AI_API_KEY"},
		newBackend:           newAPIKeyBackendFactory(listGeminiModels), apis: []*api{apiGemini, apiChat},
		openAIPath: "/v1beta/openai", apiPaths: map[*api]string{apiGemini: "/v1beta"},
		keyHeader: "X-Goog-Api-Key", bearerPath: "/v1beta/openai",
	}
	kindMoonshot = &providerKind{
		name: "moonshot", title: "Moonshot", baseURL: "https://api.moonshot.ai/v1", pricePrefix: "moonshot",
		keyVariable: "MOONSHOT_API_KEY", keyPageURL: "https://platform.moonshot.ai/console/api-keys",
		registrationHint: "pks moonshot init", requiresStoredKey: true,
		newBackend: newAPIKeyBackendFactory(listOpenAIModels), apis: chatOnlyAPIs,
	}
	kindTypeSafe = &providerKind{
		name: "typesafe", title: "TypeSafe", baseURL: "https://api.typesafe.ai", pricePrefix: "typesafe",
		keyVariable: "TYPESAFE_API_KEY", keyPageURL: "https://console.typesafe.ai/keys",
		registrationHint: "pks typesafe init", urlVariables: []string{"TYPESAFE_BASE_URL"},
		newBackend: newAPIKeyBackendFactory(listTypeSafeModels), noOpenAIBase: true,
	}
	kindCompatible = &providerKind{
		name: "openai-compatible", title: "Any OpenAI-compatible server", keyVariable: "OPENAI_API_KEY",
		registrationHint: "set OPENAI_BASE_URL", urlVariables: openAIURLVariables, isGeneric: true,
		newBackend: newCompatibleBackend, apis: chatOnlyAPIs, optionalAPIs: []*api{apiResponses, apiMessages},
		supportsEndpointPlaceholder: true, supportsProxyPlaceholders: true,
	}
	kindBedrock = &providerKind{
		name: "bedrock", title: "Amazon Bedrock", pricePrefix: "bedrock", keyVariable: bedrockKeyVariable,
		registrationHint: "pks providers add bedrock", cloud: bedrockCloud{},
		cloudOptions: []string{"--region", "--profile"},
		newBackend:   newCloudBackend, apis: messagesOnlyAPIs, openAIPath: "/v1",
	}
	kindVertex = &providerKind{
		name: "vertex", title: "Google Vertex AI", pricePrefix: "vertex_ai",
		registrationHint: "pks providers add vertex", cloud: vertexCloud{},
		cloudOptions: []string{"--project", "--location"},
		newBackend:   newCloudBackend, apis: []*api{apiGemini, apiMessages, apiChat}, openAIPath: "/v1",
	}

	// The variables of vendorAzure also apply to Foundry resources with custom names.
	vendorAzure = &providerDefaults{
		name: "azure", title: "Azure AI Foundry", kind: kindFoundry, pricePrefix: "azure",
		keyVariable: "AZURE_OPENAI_API_KEY", urlVariables: []string{"AZURE_OPENAI_ENDPOINT"},
	}
)

// kinds lists the provider kinds in catalog order.
var kinds = []*providerKind{
	kindFoundry, kindAnthropic, kindOpenAI, kindGemini, kindMoonshot, kindTypeSafe, kindCompatible, kindBedrock,
	kindVertex,
}

// wellKnownVendors lists the well-known names. If a service implements Responses or
// Messages only partially, that API is omitted, because agents require the complete API. Responses support is
// complete only if it includes the namespace and custom tools that Codex sends.
var wellKnownVendors = []*providerDefaults{
	vendorAzure,
	{
		name: "openrouter", title: "OpenRouter", baseURL: "https://openrouter.ai/api/v1", pricePrefix: "openrouter",
		keyVariable: "OPENROUTER_API_KEY", keyPageURL: "https://openrouter.ai/settings/keys",
		apis: []*api{apiChat, apiMessages}, traits: supportsCacheControl | convertsPDFs, keyCheckPath: "/key",
	},
	{
		name: "groq", title: "Groq", baseURL: "https://api.groq.com/openai/v1", pricePrefix: "groq",
		keyVariable: "GROQ_API_KEY", keyPageURL: "https://console.groq.com/keys", apis: chatOnlyAPIs,
	},
	{
		name: "together", title: "Together AI", baseURL: "https://api.together.ai/v1", pricePrefix: "together_ai",
		keyVariable: "TOGETHER_API_KEY", keyPageURL: "https://api.together.ai/settings/api-keys", apis: chatOnlyAPIs,
	},
	{
		name: "deepseek", title: "DeepSeek", baseURL: "https://api.deepseek.com", pricePrefix: "deepseek",
		keyVariable: "DEEPSEEK_API_KEY", keyPageURL: "https://platform.deepseek.com/api_keys", apis: chatOnlyAPIs,
	},
	{
		name: "mistral", title: "Mistral", baseURL: "https://api.mistral.ai/v1", pricePrefix: "mistral",
		keyVariable: "MISTRAL_API_KEY", keyPageURL: "https://console.mistral.ai/api-keys",
		apis: chatOnlyAPIs, traits: mistralTraits,
	},
	{
		name: "xai", title: "xAI", baseURL: "https://api.x.ai/v1", pricePrefix: "xai",
		keyVariable: "XAI_API_KEY", keyPageURL: "https://console.x.ai", apis: chatOnlyAPIs,
	},
	{
		name: "cerebras", title: "Cerebras", baseURL: "https://api.cerebras.ai/v1", pricePrefix: "cerebras",
		keyVariable: "CEREBRAS_API_KEY", keyPageURL: "https://cloud.cerebras.ai", apis: chatOnlyAPIs,
	},
	{
		name: "fireworks", title: "Fireworks AI", baseURL: "https://api.fireworks.ai/inference/v1",
		keyVariable: "FIREWORKS_API_KEY", keyPageURL: "https://app.fireworks.ai/settings/users/api-keys",
		pricePrefix: "fireworks_ai", apis: chatOnlyAPIs,
	},
	{
		name: "nvidia", title: "NVIDIA", baseURL: "https://integrate.api.nvidia.com/v1", pricePrefix: "nvidia_nim",
		keyVariable: "NVIDIA_API_KEY", keyPageURL: "https://build.nvidia.com/settings/api-keys", apis: chatOnlyAPIs,
	},
	{
		name: providerOllama, title: "Ollama", baseURL: "http://localhost:11434/v1", isLocal: true,
		apis: chatOnlyAPIs, startCommand: "ollama serve", hostVariable: "OLLAMA_HOST", traits: servedByOllama,
	},
	{
		name: "lmstudio", title: "LM Studio", baseURL: "http://localhost:1234/v1", isLocal: true,
		keyVariable: "LM_API_TOKEN", apis: chatOnlyAPIs, startCommand: "lms server start", traits: servedByLlamaCpp,
	},
	{
		name: "llamacpp", title: "llama.cpp", baseURL: "http://localhost:8080/v1", isLocal: true,
		keyVariable: "LLAMA_API_KEY", apis: chatOnlyAPIs, startCommand: "llama-server -m MODEL.gguf",
		traits: servedByLlamaCpp,
	},
	{
		name: "vllm", title: "vLLM", baseURL: "http://localhost:8000/v1", isLocal: true,
		keyVariable: "VLLM_API_KEY", apis: chatOnlyAPIs, startCommand: "vllm serve MODEL",
	},
}

// vendors lists the defaults of the kinds, followed by those of the well-known names.
var vendors = append(listKindVendors(), wellKnownVendors...)

func listKindVendors() (kindVendors []*providerDefaults) {
	for _, k := range kinds {
		kindVendors = append(kindVendors, &k.providerDefaults)
	}
	return kindVendors
}

// findKind returns the kind with the specified name, or nil. It ignores aliases, because "google/gemma-3" is an
// OpenRouter model ID and must not be pinned to Gemini.
func findKind(name string) *providerKind {
	name = normalizeName(name)
	for _, k := range kinds {
		if k.name == name {
			return k
		}
	}
	return nil
}

// findWellKnownVendor returns the well-known vendor with the specified name, or nil.
func findWellKnownVendor(name string) *providerDefaults { return findVendor(wellKnownVendors, name) }

// findHostTraits returns the traits of the well-known service at host, regardless of the provider's name.
func findHostTraits(host string) modelTrait {
	origin := "https://" + normalizeName(host)
	for _, v := range wellKnownVendors {
		if hasPathPrefix(v.baseURL, origin) {
			return v.traits
		}
	}
	return 0
}

func findVendor(vendorList []*providerDefaults, name string) *providerDefaults {
	name = normalizeName(name)
	for _, v := range vendorList {
		if v.name == name {
			return v
		}
	}
	return nil
}

func listKindNames() []string      { return listVendorNames(listKindVendors()) }
func listWellKnownNames() []string { return listVendorNames(wellKnownVendors) }
func listBuiltInNames() []string   { return listVendorNames(vendors) }

func listVendorNames(vendorList []*providerDefaults) (names []string) {
	for _, v := range vendorList {
		names = append(names, v.name)
	}
	return names
}

// canonicalizeProviderName normalizes a provider name from the command line and resolves aliases.
func canonicalizeProviderName(name string) string {
	name = normalizeName(name)
	for _, k := range kinds {
		if k.alias != "" && k.alias == name {
			return k.name
		}
	}
	return name
}

// parseKindArgument returns the kind that a command-line argument specifies, or a usage error.
func parseKindArgument(name string) (*providerKind, error) {
	if k := findKind(canonicalizeProviderName(name)); k != nil {
		return k, nil
	}
	hints := []string{formatKnownKinds()}
	if hint := formatRegistrationHint(name); hint != "" {
		hints = append(hints, hint)
	}
	return nil, newUsageError(fmt.Sprintf("unknown provider kind %q", name), hints...)
}

func formatKnownKinds() string { return "known kinds: " + strings.Join(listKindNames(), ", ") }

// formatRegistrationHint returns the instruction for registering name, or "" if name is neither a kind nor well
// known.
func formatRegistrationHint(name string) string {
	if v := findVendor(vendors, name); v != nil {
		return cmp.Or(v.registrationHint, "pks providers add "+v.name)
	}
	return ""
}

// defaultKind returns the kind with which a well-known name is registered unless --kind overrides it.
func (v *providerDefaults) defaultKind() *providerKind { return cmp.Or(v.kind, kindCompatible) }

// matchesKind reports whether the well-known entry v applies to a provider of the same name and of kind k. An
// OpenAI-compatible service may also support another vendor's API, but the Azure entry applies only to Foundry
// resources.
func (v *providerDefaults) matchesKind(k *providerKind) bool { return v.kind == nil || v.kind == k }

func (v *providerDefaults) requiresKey() bool { return v.baseURL != "" && !v.isLocal }

// listAllowedAPINames returns the values of --api that are valid for this kind.
func (k *providerKind) listAllowedAPINames() []string {
	return listAPINames(slices.Concat(k.apis, k.optionalAPIs))
}

func (k *providerKind) supportsGemini() bool { return slices.Contains(k.apis, apiGemini) }

// suggestModel returns the suggested model for a manifest role, or "" if the kind has none.
func (k *providerKind) suggestModel(role string) string { return getSuggestedModel(k.name, role) }
