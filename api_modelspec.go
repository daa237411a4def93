package main

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// This file contains all model-specific metadata. No other file inspects a model's name.

// A modelSpec contains the metadata of one model at one provider. getBuiltInSpec returns its default values.
type modelSpec struct {
	name                                 string // name is the base model's name in lower case, without a path.
	traits                               modelTrait
	efforts                              string // efforts lists the supported effort levels, or is "" if unknown.
	contextLimit, outputLimit            int64  // contextLimit and outputLimit are 0 if unknown.
	minThinkingBudget, maxThinkingBudget int64
	quirks                               quirks
}

func (s modelSpec) hasTrait(trait modelTrait) bool { return s.traits&trait != 0 }

// rejectsPDFs reports whether the model is known not to accept PDF attachments.
func (s modelSpec) rejectsPDFs() bool {
	isTextOnly := s.hasTrait(textOnly) && !s.hasTrait(convertsPDFs)
	return isTextOnly || s.quirks.noPDFs || s.hasTrait(servedByOllama|servedByLlamaCpp)
}

// acceptsSampling reports whether the model accepts sampling parameters, such as temperature, at the level effort.
func (s modelSpec) acceptsSampling(effort string) bool {
	return !s.hasTrait(fixedSampling) && (!s.hasTrait(openAIReasoningModel) || effort == "none")
}

type modelTrait uint32

const (
	// The model rejects or ignores sampling parameters such as temperature.
	fixedSampling modelTrait = 1 << iota
	// The model rejects stop and max_tokens; sampling requires effort none.
	openAIReasoningModel
	noThinking               // The model rejects thinking parameters.
	usesEffortLevels         // The model accepts an effort level instead of a token budget.
	usesThinkingToggle       // The model accepts thinking.type in the chat API.
	requiresReasoningContent // The model rejects an assistant message without reasoning_content.
	noForcedToolChoice
	noResponseSchema
	noJSONWithTools
	noTypeWithAnyOf
	filesInToolResults // filesInToolResults applies to Gemini.
	signsToolCalls
	shortCallIDs // Tool call IDs must be nine alphanumeric characters.
	noUserAfterTool
	supportsMessagesAPI  // supportsMessagesAPI applies to providers whose API depends on the model.
	textOnly             // The model does not accept images.
	supportsCacheControl // The server applies cache_control to Claude in the chat API.
	servedByOpenAI       // The server is OpenAI or Azure, not a compatible server.
	servedByOllama
	servedByLlamaCpp // servedByLlamaCpp includes the servers that embed llama.cpp.
	convertsPDFs     // The server extracts the text of a PDF for a text-only model.
	billsOneSearch   // A response is billed for one web search, regardless of its number of queries.

	claudeTraits  = usesEffortLevels | fixedSampling // claudeTraits applies to version 4.7 and later.
	kimiTraits    = requiresReasoningContent | noTypeWithAnyOf
	gemini2Traits = noJSONWithTools | billsOneSearch // gemini2Traits applies before version 3.
	mistralTraits = shortCallIDs | noUserAfterTool
)

// A quirks value contains the model restrictions that a run has inferred from upstream errors. Its methods modify
// only a copy.
type quirks struct {
	// The following fields describe the request parameters that must be removed or lowered.
	unsupportedParameters []string // Only optional parameters are listed.
	unsupportedEfforts    []string
	maxOutputTokens       int64 // maxOutputTokens is 0 if no limit has been inferred.
	limitReservesContext  bool  // The full output limit counts against the context length, even if unused.
	noForcedToolChoice    bool
	nonStreaming          *quirks // nonStreaming is set once a non-streaming request is rejected, and is immutable.

	unsupportedAPI           *api
	acceptsStreamOptions     bool
	requiresReasoningContent bool
	textOnly                 bool
	noPDFs                   bool
	schemaDialect            *schemaDialect // schemaDialect is set once the server has rejected a schema.
	rejectedStateHashes      []uint64       // rejectedStateHashes identifies rejected thinking signatures.
	rejectsState             bool           // rejectsState applies to the current conversation only.
}

func (q quirks) copyAdjustments(other quirks) quirks {
	q.unsupportedParameters, q.unsupportedEfforts, q.maxOutputTokens =
		other.unsupportedParameters, other.unsupportedEfforts, other.maxOutputTokens
	q.limitReservesContext, q.noForcedToolChoice = other.limitReservesContext, other.noForcedToolChoice
	return q
}

func (q quirks) isUnsupported(parameter string) bool {
	return slices.Contains(q.unsupportedParameters, parameter)
}

func (q quirks) hasRejectedState() bool { return q.rejectedStateHashes != nil }

func (q quirks) addUnsupported(parameter string) quirks {
	q.unsupportedParameters = append(slices.Clip(q.unsupportedParameters), parameter)
	return q
}

// dropConversationState returns a copy of q without the fields that apply to one conversation only.
func (q quirks) dropConversationState() quirks {
	q.rejectsState = false
	return q
}

// A modelFamily describes the models whose name contains name and whose version is at least minVersion.
type modelFamily struct {
	name                                 string
	variant                              string // variant, if set, must also occur in the model name.
	minVersion                           int    // Version 4.6 is encoded as 406.
	mustBePrefix                         bool   // The name also occurs in unrelated models, such as marco-o1.
	traits                               modelTrait
	efforts                              string // efforts lists the supported levels; "" means low, medium and high.
	outputLimit                          int64  // outputLimit is the default if the model listing has no limit.
	minThinkingBudget, maxThinkingBudget int64
}

const (
	claudeEfforts = "low medium high xhigh max"
	gptEfforts    = "low medium high xhigh max"                            // gptEfforts applies from version 5.6.
	geminiTraits  = usesEffortLevels | filesInToolResults | signsToolCalls // geminiTraits applies from version 3.
)

// modelFamilies lists known restrictions, to avoid a rejected first request. The restrictions of an unlisted model
// are inferred from its errors. The first match applies. A name that ends in "-" must be followed by a version.
var modelFamilies = []modelFamily{
	{
		name: "claude-fable", minVersion: 501, traits: claudeTraits | noForcedToolChoice, efforts: claudeEfforts,
		outputLimit: 128_000,
	},
	{
		name: "claude-opus", minVersion: 505, traits: claudeTraits | noForcedToolChoice, efforts: claudeEfforts,
		outputLimit: 128_000,
	},
	{
		name: "claude-sonnet", minVersion: 505, traits: claudeTraits | noForcedToolChoice, efforts: claudeEfforts,
		outputLimit: 128_000,
	},
	{name: "claude", minVersion: 407, traits: claudeTraits, efforts: claudeEfforts, outputLimit: 128_000},
	{name: "claude", minVersion: 406, traits: usesEffortLevels, efforts: "low medium high max", outputLimit: 64_000},
	{name: "claude", minVersion: 405, outputLimit: 64_000},
	{name: "claude-opus", minVersion: 400, traits: noResponseSchema, outputLimit: 32_000},
	{name: "claude", minVersion: 307, traits: noResponseSchema, outputLimit: 64_000},
	{name: "claude", minVersion: 305, traits: noResponseSchema | noThinking, outputLimit: 8192},
	{name: "claude", traits: noResponseSchema | noThinking, outputLimit: 4096},

	{name: "gpt-oss"},
	{name: "gpt-35", traits: noThinking},
	{name: "gpt-", variant: "-astra", minVersion: 600, traits: openAIReasoningModel, efforts: gptEfforts},
	{name: "gpt-", variant: "-sol", minVersion: 601, traits: openAIReasoningModel, efforts: gptEfforts},
	{name: "gpt-", variant: "-cyber", minVersion: 506, traits: openAIReasoningModel, efforts: gptEfforts},
	{name: "gpt-", minVersion: 506, traits: openAIReasoningModel, efforts: "none " + gptEfforts},
	{name: "gpt-", variant: "-pro", minVersion: 502, traits: openAIReasoningModel, efforts: "medium high xhigh"},
	{name: "gpt-", minVersion: 502, traits: openAIReasoningModel, efforts: "none low medium high xhigh"},
	{name: "gpt-", minVersion: 501, traits: openAIReasoningModel, efforts: "none low medium high"},
	{name: "gpt-5-codex", traits: openAIReasoningModel},
	{name: "gpt-", minVersion: 500, traits: openAIReasoningModel, efforts: "minimal low medium high"},
	{name: "gpt-", minVersion: 401, traits: noThinking, outputLimit: 32_768},
	{name: "gpt-4o", traits: noThinking, outputLimit: 16_384},
	{name: "chatgpt-4o", traits: noThinking, outputLimit: 16_384},
	{name: "gpt-", minVersion: 300, traits: noThinking},
	{name: "codex-mini", traits: openAIReasoningModel},
	{name: "o1", mustBePrefix: true, traits: openAIReasoningModel},
	{name: "o3", mustBePrefix: true, traits: openAIReasoningModel},
	{name: "o4", mustBePrefix: true, traits: openAIReasoningModel},

	{name: "gemini", variant: "-neon", traits: geminiTraits, efforts: "low medium high xhigh", outputLimit: 65_536},
	{name: "gemini", variant: "-hydrogen", traits: geminiTraits, efforts: "low medium high xhigh", outputLimit: 65_536},
	{name: "gemini", variant: "-flash", minVersion: 300, traits: geminiTraits, outputLimit: 65_536},
	{name: "gemini", minVersion: 301, traits: geminiTraits, outputLimit: 65_536},
	{name: "gemini", minVersion: 300, traits: geminiTraits, efforts: "low high", outputLimit: 65_536},
	{
		name: "gemini-2.5-pro", traits: gemini2Traits, outputLimit: 65_536, minThinkingBudget: 128,
		maxThinkingBudget: 32_768,
	},
	{
		name: "gemini", minVersion: 205, traits: gemini2Traits, efforts: "none low medium high", outputLimit: 65_536,
		maxThinkingBudget: 24_576,
	},
	{name: "gemini", traits: gemini2Traits | noThinking, outputLimit: 8192},

	{name: "deepseek", traits: usesThinkingToggle | requiresReasoningContent | noForcedToolChoice | noResponseSchema},
	{name: "kimi", minVersion: 205, traits: fixedSampling | usesThinkingToggle | noForcedToolChoice | kimiTraits},
	{name: "kimi", traits: kimiTraits},
	{name: "moonshot", traits: noTypeWithAnyOf},
	{name: "mistral", traits: mistralTraits},
	{name: "mixtral", traits: mistralTraits},
	{name: "ministral", traits: mistralTraits},
	{name: "magistral", traits: mistralTraits},
	{name: "pixtral", traits: mistralTraits},
	{name: "devstral", traits: mistralTraits},
	{name: "codestral", traits: mistralTraits},
	{name: "mathstral", traits: mistralTraits},
	{name: "voxtral", traits: mistralTraits},
	{name: "leanstral", traits: mistralTraits},
}

var (
	// openWeightFamilies are the name prefixes of models that may be distilled from another model, in which case the
	// name also contains the source model's name.
	openWeightFamilies = []string{"qwen", "llama", "meta-llama", "gemma", "phi-", "glm-"}
	// gatewayPrefixes are the prefixes that gateways add to a model name.
	gatewayPrefixes = []string{
		"", "openai-", "openai.", "openai:", "openai_", "azure-", "azure.", "azure:", "azure_", "ft:",
	}
)

// getBuiltInSpec returns the built-in metadata of baseModel. serverTraits are the traits that apply to all models of
// the server.
func getBuiltInSpec(baseModel string, serverTraits modelTrait) modelSpec {
	name := normalizeName(baseModel[strings.LastIndexByte(baseModel, '/')+1:])
	spec := modelSpec{name: name, traits: serverTraits}
	if strings.Contains(name, "claude") { // Deployment names are arbitrary, so any position matches.
		spec.traits |= supportsMessagesAPI
	}
	// OpenRouter and similar gateways use this prefix.
	if strings.Contains(normalizeName(baseModel), "anthropic/claude") {
		spec.traits |= supportsCacheControl
	}
	if slices.ContainsFunc(openWeightFamilies, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
		return spec
	}
	for i := range modelFamilies {
		if f := &modelFamilies[i]; f.matchesModel(name) {
			spec.traits |= f.traits
			spec.efforts, spec.outputLimit = cmp.Or(f.efforts, "low medium high"), f.outputLimit
			spec.minThinkingBudget, spec.maxThinkingBudget = f.minThinkingBudget, f.maxThinkingBudget
			break
		}
	}
	return spec
}

// matchesModel reports whether model contains f.name as a complete token and has at least version f.minVersion.
func (f *modelFamily) matchesModel(model string) bool {
	if !strings.Contains(model, f.name) || !strings.Contains(model, f.variant) {
		return false
	}
	index := strings.LastIndex(model, f.name) // The vendor name may be a prefix, as in mistralai_mistral.
	if index > 0 && strings.IndexByte("-.:_", model[index-1]) < 0 {
		return false
	}
	rest := model[index+len(f.name):]
	nextByte := peekByte([]byte(rest), 0)
	switch {
	case strings.HasSuffix(f.name, "-"):
		if !isDigit(nextByte) && !strings.HasSuffix(model, "-latest") {
			return false
		}
	case isLetter(nextByte), f.mustBePrefix && (isDigit(nextByte) || !slices.Contains(gatewayPrefixes, model[:index])):
		return false
	}
	return parseModelVersion(model[index:]) >= f.minVersion
}

// parseModelVersion returns the version in name, with both 4-6 and 4.6 encoded as 406. A name without digits, such as
// a "latest" alias, is treated as the newest version. A parameter count or a date is not a version.
func parseModelVersion(name string) int {
	index := strings.IndexAny(name, "0123456789")
	if index < 0 {
		return 9900
	}
	major, rest, isVersion := cutVersionPart(name[index:])
	if !isVersion {
		return 0
	}
	if rest != "" && (rest[0] == '.' || rest[0] == '-') {
		minor, _, isVersion := cutVersionPart(rest[1:])
		if isVersion {
			return major*100 + minor
		}
		if rest[0] == '.' && minor > 0 { // The number is a parameter count, such as 6.7b.
			return 0
		}
	}
	return major * 100
}

func cutVersionPart(text string) (number int, rest string, isVersion bool) {
	rest = strings.TrimLeft(text, "0123456789")
	digits := text[:len(text)-len(rest)]
	if digits == "" || len(digits) > 2 {
		return 0, rest, false
	}
	number, _ = strconv.Atoi(digits)
	isSize := rest != "" && strings.IndexByte("bkm", rest[0]) >= 0 && (len(rest) == 1 || !isLetter(rest[1]))
	return number, rest, !isSize
}

var (
	effortLevels  = []string{"none", "minimal", "low", "medium", "high", "xhigh", "max"}
	effortBudgets = []int64{0, 512, 1024, 8192, 24_576, 32_768, 49_152}
)

// findNearestEffort returns the supported effort level that is closest to requested. A tie resolves to the higher
// level. It skips the levels that the provider has rejected, and returns "" if no level remains.
func (s modelSpec) findNearestEffort(requested string) string {
	if requested == "" || s.hasTrait(noThinking) {
		return ""
	}
	nearestLevel, minDistance := "", len(effortLevels)
	for level := range strings.FieldsSeq(cmp.Or(s.efforts, "none low medium high")) {
		distance := slices.Index(effortLevels, level) - slices.Index(effortLevels, requested)
		distance = max(distance, -distance)
		if distance <= minDistance && !slices.Contains(s.quirks.unsupportedEfforts, level) {
			nearestLevel, minDistance = level, distance
		}
	}
	return nearestLevel
}

// A converseFamily describes the parameters that differ between models in Bedrock's Converse API. Each format is a
// member of additionalModelRequestFields with one verb for the value, or "" if the model has no such parameter.
type converseFamily struct {
	name                string // name is a substring of the model ID.
	effortFormat        string
	efforts             string // efforts, if set, overrides modelSpec.efforts.
	isReasoningOptIn    bool   // The model reasons only if the request contains an effort.
	restrictsHighEffort bool   // Effort high cannot be combined with an output limit or sampling parameters.
	topKFormat          string
	maxTopK             int64
	supportsCachePoints bool
}

const novaTopKFormat = `"inferenceConfig":{"topK":%d}`

// converseFamilies lists only documented or observed parameters, because Bedrock rejects an unknown parameter. The
// first match applies. DeepSeek V3.1 is omitted, because it does not call tools while reasoning is enabled.
var converseFamilies = []converseFamily{
	{
		name: "amazon.nova-2", effortFormat: `"reasoningConfig":{"type":"enabled","maxReasoningEffort":%q}`,
		efforts: "low medium high", isReasoningOptIn: true, restrictsHighEffort: true,
		topKFormat: novaTopKFormat, maxTopK: 128, supportsCachePoints: true,
	},
	{name: "amazon.nova", topKFormat: novaTopKFormat, maxTopK: 128, supportsCachePoints: true},
	{name: "openai.gpt-oss", effortFormat: `"reasoning_effort":%q`},
	{name: "openai.gpt-", effortFormat: `"reasoning":{"effort":%q}`},
	{name: "deepseek.v3.2", effortFormat: `"reasoning_effort":%q`, efforts: "high", isReasoningOptIn: true},
	{name: "kimi-k2.5", effortFormat: `"reasoning_config":%q`, efforts: "high", isReasoningOptIn: true},
	{name: "zai.glm-", effortFormat: `"reasoning_config":%q`, efforts: "low medium high", isReasoningOptIn: true},
	{name: "mistral.mistral-7b", topKFormat: `"top_k":%d`, maxTopK: 200},
	{name: "mistral.mixtral", topKFormat: `"top_k":%d`, maxTopK: 200},
	{name: "cohere.command-r", topKFormat: `"k":%d`, maxTopK: 500},
}

// findConverseFamily returns the model's row of converseFamilies, or the zero value if the model is not listed.
func (s modelSpec) findConverseFamily() converseFamily {
	for _, family := range converseFamilies {
		if strings.Contains(s.name, family.name) {
			return family
		}
	}
	return converseFamily{}
}

// serverTraitsByOwner identifies a server from the owned_by field in its model listing.
var serverTraitsByOwner = map[string]modelTrait{"library": servedByOllama, "llamacpp": servedByLlamaCpp}

const textToText = "text->text"

// modalityRules are evaluated in order, and the first match applies.
var modalityRules = []struct {
	keywords []string
	modality string
}{
	{[]string{"transcribe", "whisper", "diarize"}, "audio->text"},
	{[]string{"tts", "speech"}, "text->audio"},
	{[]string{"realtime"}, "audio+text->audio+text"},
	{[]string{"embedding", "embed-"}, "text->embedding"},
	{[]string{"image", "dall-e", "flux", "stable-diffusion"}, "text+image->image"},
	{[]string{"sora", "video", "veo"}, "text+image->video"},
	{[]string{"decision"}, "text->choice"},
	{[]string{"rerank", "moderation"}, "text->score"},
}

// guessModality infers a modality from names, for model listings that contain no other metadata.
func guessModality(names ...string) string {
	text := strings.ToLower(strings.Join(names, " "))
	for _, rule := range modalityRules {
		if containsAny(text, rule.keywords...) {
			return rule.modality
		}
	}
	return textToText
}

// suggestedModels lists, by provider kind, the models that are suggested for a tool's roles if the provider has no
// default.
var suggestedModels = []struct{ kind, fast, main string }{
	{"foundry", "claude-sonnet-4-6", "claude-opus-4-7"},
	{"anthropic", "claude-sonnet-4-6", "claude-opus-4-7"},
	{"openai", "gpt-4o-mini", "gpt-4o"},
	{"openai-compatible", "gpt-4o-mini", "gpt-4o"},
	{"gemini", "gemini-2.5-flash", "gemini-2.5-pro"},
}

// getSuggestedModel returns the suggested model for kind and role, or "" if kind has no suggestions.
func getSuggestedModel(kind, role string) string {
	for _, row := range suggestedModels {
		switch {
		case row.kind != kind:
		case role == "fast":
			return row.fast
		default:
			return row.main
		}
	}
	return ""
}

// converseToolStreaming is the optional parameter that represents streaming a request with tools. If a model rejects
// the parameter, the request is sent without streaming, and the complete response is translated to a stream.
const converseToolStreaming = "tool use in streaming mode"
