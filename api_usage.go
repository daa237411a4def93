package main

import (
	"strconv"
	"strings"
)

// This file normalizes the vendors' usage fields into vendor-independent token counts.

// tokenCounts contains token counts that have the same meaning for every provider.
type tokenCounts struct {
	input, output      tokenCount // input and output are the totals.
	cached, cacheWrite tokenCount // cached and cacheWrite are included in input.
	// hourCacheWrite is the part of cacheWrite with a one-hour TTL, which costs more.
	hourCacheWrite           tokenCount
	twelveHourCacheWrite     tokenCount // twelveHourCacheWrite is the part of cacheWrite with a 12-hour TTL.
	imageInput, audioInput   tokenCount // imageInput and audioInput are included in input.
	imageOutput, audioOutput tokenCount // imageOutput and audioOutput are included in output.
	reasoning                tokenCount // reasoning is included in output.
	// maxIterationInput selects the rate threshold if input is a sum of several iterations.
	maxIterationInput int64
	searchCount       int64 // searchCount counts the web searches of a hosted tool.
	serviceTier       serviceTier
	isUSInference     bool
	isEstimate        bool
}

type tokenCount struct {
	value   int64
	isKnown bool
}

func (c tokenCount) add(other tokenCount) tokenCount {
	return tokenCount{c.value + other.value, c.isKnown || other.isKnown}
}

// mergeMax returns the larger of c and other. It merges two fields that represent the same count, because a gateway may
// populate only one of them.
func (c tokenCount) mergeMax(other tokenCount) tokenCount {
	return tokenCount{max(c.value, other.value), c.isKnown || other.isKnown}
}

// A usageReport contains the cumulative usage that a response has reported.
type usageReport struct {
	counts               tokenCounts     // counts are the counts that the provider reported.
	cost                 optionalDollars // cost is the cost that the provider reported.
	iterations           []usagePart     // iterations are included in counts.
	imageTool            *usagePart      // imageTool is excluded from counts, and nil unless the response reports it.
	model                string
	textBytes            int  // textBytes is the length of the generated text, used for estimates.
	hasUncountedText     bool // hasUncountedText is true if text was received with or after the last output count.
	hasError, isFinished bool
}

// estimateMissingCounts returns the reported counts, with an estimate for each count that is missing because the
// response omitted it or was interrupted.
func (u usageReport) estimateMissingCounts(kind callKind, estimatedInput int64, wasInterrupted bool) tokenCounts {
	c := u.counts
	// Some streams report zero counts first and send the actual counts in the last event.
	if !c.input.isKnown || wasInterrupted && c.input.value == 0 {
		c.input, c.isEstimate = tokenCount{estimatedInput, true}, true
	}
	isUnfinished := wasInterrupted && !u.isFinished && (u.hasUncountedText || c.output.value == 0)
	if kind == generatingCall && (!c.output.isKnown || isUnfinished) {
		c.output, c.isEstimate = c.output.mergeMax(tokenCount{convertBytesToTokens(u.textBytes), true}), true
	}
	return c
}

// bytesPerToken and tokensPerFile are heuristics for estimates. An inline image or file has a flat estimate, because
// its size is a poor predictor of its token count.
const bytesPerToken, tokensPerFile = 4, 1600

func convertBytesToTokens(textBytes int) int64 {
	return int64(textBytes+bytesPerToken-1) / bytesPerToken
}

// A usageFieldKind classifies a JSON key by its meaning for usage accounting.
type usageFieldKind uint8

const (
	otherField usageFieldKind = iota

	// The following keys are numbers nested in a usageField.
	promptField       // promptField is the total input.
	inputField        // inputField is the total input; Anthropic excludes cache reads and writes.
	cacheReadField    // cacheReadField is Anthropic's cache read count.
	cacheCreateField  // cacheCreateField is Anthropic's cache write count.
	geminiPromptField // Gemini excludes toolResultsField from this count.
	toolResultsField
	completionField // completionField is normally the total output.
	outputField     // Gemini excludes thoughtsField from this count.
	thoughtsField
	totalField
	cachedField // cachedField through searchesField are subcounts, and may be nested in a detailsField.
	cacheWriteField
	hourCacheField
	twelveHourCacheField
	imageField // imageField and audioField count input, unless they are nested in an outputDetailsField.
	audioField
	imageOutputField
	audioOutputField
	reasoningField
	searchesField       // searchesField may also be nested in a detailsField.
	costField           // costField is the provider's total cost, or only its fee for a BYOK request.
	costTicksField      // costTicksField is xAI's total cost.
	vendorCostField     // vendorCostField is the upstream vendor's cost for a BYOK request.
	modalityTokensField // modalityTokensField is the count for the modalityField of the same object.

	byokField // byokField is a boolean that marks a bring-your-own-key (BYOK) request.
	serviceTierField
	speedField
	regionField
	modalityField
	toolsField
	toolUsageField
	imageToolField
	iterationsField // Anthropic reports one usage object per model iteration.
	outputsField    // The Responses API lists each search as an output item.
	actionField
	typeField
	candidatesField // Gemini lists its search queries in the candidates.
	groundingField
	queriesField

	envelopeField     // envelopeField may contain usage, model and error, like the top-level object.
	messageStartField // messageStartField is Anthropic's first event envelope; its output count is provisional.
	usageField
	detailsField
	outputDetailsField
	modelField
	errorField
	finishField
	textField // textField is generated text.
	deltaField
)

func classifyUsageKey(key []byte) usageFieldKind {
	switch string(key) {
	case "prompt_tokens":
		return promptField
	case "input_tokens", "total_input_tokens", "inputTokens":
		return inputField
	case "cache_read_input_tokens", "cacheReadInputTokens":
		return cacheReadField
	case "cache_creation_input_tokens", "cacheWriteInputTokens":
		return cacheCreateField
	case "promptTokenCount":
		return geminiPromptField
	case "toolUsePromptTokenCount", "total_tool_use_tokens":
		return toolResultsField
	case "completion_tokens":
		return completionField
	case "output_tokens", "candidatesTokenCount", "total_output_tokens", "outputTokens":
		return outputField
	case "thoughtsTokenCount", "total_thought_tokens":
		return thoughtsField
	case "total_tokens":
		return totalField
	case "cached_tokens", "prompt_cache_hit_tokens", "cachedContentTokenCount", "total_cached_tokens":
		return cachedField
	case "cache_write_tokens":
		return cacheWriteField
	case "ephemeral_1h_input_tokens":
		return hourCacheField
	case "ttl_12h_tokens":
		return twelveHourCacheField
	case "image_tokens":
		return imageField
	case "audio_tokens":
		return audioField
	case "tokenCount", "tokens":
		return modalityTokensField
	case "modality":
		return modalityField
	case "inference_geo":
		return regionField
	case "tools":
		return toolsField
	case "tool_usage":
		return toolUsageField
	case "image_gen":
		return imageToolField
	case "reasoning_tokens", "thinking_tokens":
		return reasoningField
	case "web_search_requests", "web_search_calls":
		return searchesField
	case "cost", "total_cost": // Perplexity nests total_cost in cost.
		return costField
	case "cost_in_usd_ticks":
		return costTicksField
	case "upstream_inference_cost":
		return vendorCostField
	case "is_byok":
		return byokField
	case "service_tier", "serviceTier", "trafficType":
		return serviceTierField
	case "speed":
		return speedField
	case "iterations":
		return iterationsField
	case "output":
		return outputsField
	case "action":
		return actionField
	case "type":
		return typeField
	case "candidates":
		return candidatesField
	case "groundingMetadata":
		return groundingField
	case "webSearchQueries":
		return queriesField
	case "response", "interaction", "choices", "x_groq": // Moonshot's last chunk nests usage in a choice.
		return envelopeField
	case "message":
		return messageStartField
	case "usage", "usageMetadata":
		return usageField
	case "prompt_tokens_details", "input_tokens_details", "promptTokensDetails", "input_tokens_by_modality",
		"cache_creation", "cache_write_tokens_details", "cost_details", "server_tool_use", "server_tool_use_details",
		"server_side_tool_usage_details":
		return detailsField
	case "completion_tokens_details", "output_tokens_details", "candidatesTokensDetails", "output_tokens_by_modality":
		return outputDetailsField
	case "model", "modelVersion":
		return modelField
	case "error":
		return errorField
	case "finish_reason", "finishReason", "stop_reason":
		return finishField
	case "content", "text", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content", "refusal":
		return textField
	case "delta":
		return deltaField
	}
	return otherField
}

// A usageAccumulator collects a response's usage values by vendor field. The translator populates it from parsed JSON
// and the usageScanner from streamed bytes, so both produce the same counts.
type usageAccumulator struct {
	byField   countsByField
	hasCounts bool

	iterations []usagePart
	imageTool  *usagePart
	modality   modalityCount

	cost, vendorCost      optionalDollars
	isBYOK                bool
	serviceTier           serviceTier
	isFast, isUSInference bool
	searchItemCount       int64 // searchItemCount counts the searches that appear in the response content.
}

type countsByField [costField]tokenCount

// A usageLocation identifies the object of a response that contains a value.
type usageLocation uint8

const (
	otherLocation usageLocation = iota
	atTopLevel                  // The value is in the response object or in its envelope.
	inUsage
	inDetails // The value is in a details object of the usage.
	inOutputDetails
	inCost // The value is in the cost object of the usage.
	inIteration
	inIterationDetails
	inOutput
	inAction
	inCandidate
	inGrounding
	inTool
	inToolUsage
	inImageToolUsage // The value is in the usage of the image generation tool, or in its input details.
)

// getChildLocation returns the location of the members of the object, or array of objects, that is stored under key
// at location l.
func (l usageLocation) getChildLocation(key usageFieldKind) usageLocation {
	switch {
	case l == atTopLevel && key == usageField:
		return inUsage
	case l == atTopLevel && key == outputsField:
		return inOutput
	case l == atTopLevel && key == candidatesField:
		return inCandidate
	case l == atTopLevel && key == toolsField:
		return inTool
	case l == atTopLevel && key == toolUsageField:
		return inToolUsage
	case l == inToolUsage && key == imageToolField, l == inImageToolUsage && key == detailsField:
		return inImageToolUsage
	case (l == inUsage || l == inDetails) && key == detailsField:
		return inDetails
	case l == inUsage && key == outputDetailsField:
		return inOutputDetails
	case l == inUsage && key == costField:
		return inCost
	case l == inUsage && key == iterationsField:
		return inIteration
	case l == inIteration && (key == detailsField || key == outputDetailsField):
		return inIterationDetails
	case l == inOutput && key == actionField:
		return inAction
	case l == inCandidate && key == groundingField:
		return inGrounding
	}
	return otherLocation
}

// isLiteral reports whether the value of f is a number or a boolean.
func (f usageFieldKind) isLiteral() bool  { return f != otherField && f <= byokField }
func (f usageFieldKind) isSubcount() bool { return f >= cachedField && f < costField }

// recordLiteral records a raw JSON literal, and reports whether it updated the output count.
func (u *usageAccumulator) recordLiteral(
	location usageLocation, key usageFieldKind, literal []byte, isMessageStart bool,
) (isOutput bool) {
	if location == inUsage && key == byokField {
		u.isBYOK = string(literal) == "true"
	}
	if location == otherLocation || !key.isLiteral() || !isDigit(peekByte(literal, 0)) {
		return false
	}
	value, err := strconv.ParseFloat(string(literal), 64)
	if key == costTicksField {
		key, value = costField, value/1e10
	}
	isOutput = key == outputField || key == completionField
	isInDetails := location == inDetails || location == inOutputDetails
	key = location.resolveField(key)
	switch {
	case err != nil || value >= maxUsageCount || isOutput && isMessageStart:
	case key == costField && (location == inUsage || location == inCost):
		u.cost = optionalDollars{toDollars(value), true}
	case key == vendorCostField && location == inDetails:
		u.vendorCost = optionalDollars{toDollars(value), true}
	case key == modalityTokensField && isInDetails:
		u.modality.tokens = int64(value)
		u.recordModalityCount(location)
	case key >= costField:
	case location == inImageToolUsage:
		if value > 0 {
			u.getImageTool().byField[key] = tokenCount{int64(value), true}
		}
	case location == inIteration || location == inIterationDetails && key.isSubcount():
		u.getCurrentIteration().addTokens(key, int64(value))
	case location != inUsage && (!isInDetails || !key.isSubcount()):
	case value > 0 || !u.byField[key].isKnown:
		// Streams repeat their counts as cumulative totals, and send 0 for a count that an event does not report.
		u.byField[key], u.hasCounts = tokenCount{int64(value), true}, true
		return isOutput
	}
	return false
}

// getCurrentIteration returns the last element of the iteration list, which beginObject appended.
func (u *usageAccumulator) getCurrentIteration() *usagePart {
	return &u.iterations[len(u.iterations)-1]
}

func (u *usageAccumulator) getImageTool() *usagePart {
	if u.imageTool == nil {
		u.imageTool = &usagePart{}
	}
	return u.imageTool
}

// recordString records a raw JSON string value. The last service tier in a stream applies, because earlier events may
// report the requested tier.
func (u *usageAccumulator) recordString(location usageLocation, key usageFieldKind, text []byte) {
	switch {
	case key == serviceTierField && (location == atTopLevel || location == inUsage):
		u.serviceTier = parseServiceTier(text)
	case key == speedField && location == inUsage:
		u.isFast = string(text) == "fast"
	case key == regionField && location == inUsage:
		u.isUSInference = string(text) == "us"
	case key == modalityField && (location == inDetails || location == inOutputDetails):
		u.modality.field = parseModality(text)
		u.recordModalityCount(location)
	case key == modelField && location == inIteration:
		u.getCurrentIteration().model = string(jsonText(text).unescape())
	case key == modelField && location == inTool: // No other tool of the Responses API has a model.
		u.getImageTool().model = string(jsonText(text).unescape())
	case key == typeField && location == inOutput && string(text) == "web_search_call":
		u.searchItemCount++
	case key == typeField && location == inAction && (string(text) == "open_page" || string(text) == "find_in_page"):
		u.searchItemCount-- // These actions are not billed.
	case key == queriesField && location == inGrounding && len(text) > 0:
		u.searchItemCount++
	}
}

func parseServiceTier(name []byte) serviceTier {
	switch strings.TrimPrefix(strings.ToLower(string(name)), "service_tier_") {
	case "", "auto", "default", "standard", "standard_only", "unspecified", "traffic_type_unspecified", "on_demand",
		"batch", "scale", "provisioned_throughput": // These three tiers cost at most the standard rates.
		return standardTier
	case "flex", "on_demand_flex":
		return flexTier
	case "priority", "fast", "on_demand_priority":
		return priorityTier
	case "ultrafast":
		return ultrafastTier
	}
	return unknownTier
}

// beginArray resets the totals of an array that an earlier event contained, because each event repeats the cumulative
// array.
func (u *usageAccumulator) beginArray(location usageLocation, key usageFieldKind) {
	switch {
	case location == inUsage && key == iterationsField:
		u.iterations = nil
	case location == atTopLevel && key == outputsField, location == inGrounding && key == queriesField:
		u.searchItemCount = 0
	}
}

func (u *usageAccumulator) beginObject(location usageLocation) {
	u.modality = modalityCount{}
	if location == inIteration && len(u.iterations) < maxIterationCount {
		u.iterations = append(u.iterations, usagePart{})
	}
}

// readResponse records the usage in a complete response or a stream event, and reports whether it contained an output
// count.
func (u *usageAccumulator) readResponse(response jsonValue) (hasOutput bool) {
	for member := range response.members() {
		if key := classifyUsageKey(member.name()); key.isEnvelope() {
			hasOutput = u.readObjects(member, atTopLevel, key == messageStartField) || hasOutput
		} else {
			hasOutput = u.readMember(member, atTopLevel, false) || hasOutput
		}
	}
	return hasOutput
}

func (f usageFieldKind) isEnvelope() bool { return f == envelopeField || f == messageStartField }

// readObjects records the usage in objects, which is one object or an array of objects. isStart is
// true within a messageStartField.
func (u *usageAccumulator) readObjects(objects jsonValue, location usageLocation, isStart bool) (hasOutput bool) {
	for object := range objects.elements() {
		u.beginObject(location)
		for member := range object.members() {
			hasOutput = u.readMember(member, location, isStart) || hasOutput
		}
	}
	return hasOutput
}

func (u *usageAccumulator) readMember(member jsonValue, location usageLocation, isStart bool) (hasOutput bool) {
	key := classifyUsageKey(member.name())
	if member.isArray() {
		u.beginArray(location, key)
	}
	switch {
	case member.isString():
		u.recordString(location, key, member.text())
	case !member.isArray() && !member.isObject():
		return u.recordLiteral(location, key, member.raw(), isStart)
	case location.getChildLocation(key) != otherLocation:
		return u.readObjects(member, location.getChildLocation(key), isStart)
	case key == queriesField:
		for query := range member.elements() {
			u.recordString(location, key, query.text())
		}
	}
	return false
}

// completeReport returns report with the accumulated counts and cost added.
func (u *usageAccumulator) completeReport(report usageReport) usageReport {
	if u.hasCounts { // Most stream events precede the first count.
		report.counts = u.byField.normalizeCounts(&report)
	}
	report.counts.searchCount = max(u.byField[searchesField].value, u.searchItemCount)
	report.counts.serviceTier, report.counts.isUSInference = u.serviceTier, u.isUSInference
	report.iterations, report.imageTool = u.iterations, u.imageTool
	if u.isFast {
		report.counts.serviceTier = fastTier
	}
	if len(u.iterations) > 0 {
		report.counts.mergeIterationTotals(sumIterations(u.iterations))
	}
	report.cost = u.cost
	if u.isBYOK { // For a BYOK request, cost is only the gateway's fee and excludes vendorCost.
		report.cost = optionalDollars{}
		if u.vendorCost.isKnown {
			report.cost = optionalDollars{u.cost.value.add(u.vendorCost.value), true}
		}
	}
	return report
}

// getClientCounts returns the counts without additional server-side iterations, because clients interpret the counts
// as their context size.
func (u *usageAccumulator) getClientCounts(report usageReport) tokenCounts {
	return u.byField.normalizeCounts(&report)
}

func (f *countsByField) normalizeCounts(report *usageReport) tokenCounts {
	input := f[inputField].add(f[cacheReadField]).add(f[cacheCreateField])
	c := tokenCounts{
		input:          input.mergeMax(f[promptField]).mergeMax(f[geminiPromptField]).add(f[toolResultsField]),
		output:         f[outputField].add(f[thoughtsField]).mergeMax(f[completionField]),
		cached:         f[cachedField].mergeMax(f[cacheReadField]),
		cacheWrite:     f[cacheWriteField].mergeMax(f[cacheCreateField]),
		hourCacheWrite: f[hourCacheField],
		reasoning:      f[reasoningField].mergeMax(f[thoughtsField]),

		twelveHourCacheWrite: f[twelveHourCacheField],
		imageInput:           f[imageField],
		audioInput:           f[audioField],
		imageOutput:          f[imageOutputField],
		audioOutput:          f[audioOutputField],
	}
	excludedInput := c.input.getExcludedSubcount(c.cached) + c.input.getExcludedSubcount(c.cacheWrite)
	switch {
	case c.input.isKnown && c.output.isKnown: // xAI and Gemini's chat endpoint count thinking only in total_tokens.
		unattributed := f[totalField].value - c.input.value - c.output.value
		if unattributed > 0 && unattributed != excludedInput {
			c.output.value += unattributed
		}
	case f[geminiPromptField].isKnown: // Gemini omits a count that is zero.
		c.output.isKnown = report.textBytes == 0 || report.isFinished
	case !c.input.isKnown && !c.output.isKnown && report.textBytes == 0:
		c.input = f[totalField] // Voyage and Jina embeddings report only a total.
	}
	c.input.value += excludedInput
	c.output.value += c.output.getExcludedSubcount(c.reasoning)
	return c
}

// getExcludedSubcount returns the value of subcount if it exceeds the total c, which means that the provider excluded
// it from c. Otherwise it returns 0.
func (c tokenCount) getExcludedSubcount(subcount tokenCount) int64 {
	if c.isKnown && subcount.value > c.value {
		return subcount.value
	}
	return 0
}
