package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// This file writes provider requests and reads provider responses in Amazon's Converse API, which pks uses only
// upstream.

// These constants are the API's reasoning state kinds, which equal its member names.
const (
	converseReasoning = "reasoningText"
	converseRedacted  = "redactedContent"
)

// buildConversePath returns the path relative to the model's resource.
func buildConversePath(op operation, _ string) string {
	if op.stream {
		return "/converse-stream"
	}
	return "/converse"
}

func writeConverseRequest(w *jsonWriter, c *conversation, t *translation) {
	c.encloseInUserTurns()
	family := t.target.spec.findConverseFamily()
	writeConverseParams(w.write("{"), c, t, family)
	writeConverseFormat(w, c, t)
	writeConverseTools(w, c, t)
	usesCache := family.supportsCachePoints && t.registerParam("cachePoint", "cache point", "prompt caching")
	if len(c.system) > 0 {
		w.key("system").write(`[{"text":`).writeJoinedText("", c.system).write("}")
		if usesCache {
			w.item(converseCachePoint)
		}
		w.write("]")
	}
	var cachedTurnIndexes []int
	if usesCache {
		cachedTurnIndexes = findCacheableTurns(c.turns)
	}
	w.key("messages").write("[")
	messages := converseWriter{jsonWriter: w, conversation: c, translation: t}
	for i, turn := range c.turns {
		messages.writeTurn(turn, slices.Contains(cachedTurnIndexes, i))
	}
	w.write("]}")
}

const converseCachePoint = `{"cachePoint":{"type":"default"}}`

// findCacheableTurns returns the indexes of the last two user turns that end in text, because Nova rejects a cache
// point after a tool result or a file. The last cache point writes the cache, and the preceding cache point reads the
// entry that an earlier request wrote.
func findCacheableTurns(turns []turn) (indexes []int) {
	for i, turn := range slices.Backward(turns) {
		if !turn.isAssistant && len(turn.parts) > 0 && turn.parts[len(turn.parts)-1].text != nil && len(indexes) < 2 {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// writeConverseParams writes the output limit, reasoning and sampling parameters, which are interdependent.
func writeConverseParams(w *jsonWriter, c *conversation, t *translation, family converseFamily) {
	const maxStops = 4
	limit := t.clampOutputLimit(c.maxOutput)
	effort := resolveConverseEffort(c.reasoning, t, family)
	allowsSampling := t.target.spec.acceptsSampling(effort) && !(family.restrictsHighEffort && effort == "high")
	w.key("inferenceConfig").write("{")
	if limit > 0 {
		w.key("maxTokens").int(limit)
	}
	if allowsSampling {
		t.writeNumber(w, "temperature", c.sampling.temperature, 0, 1)
		t.writeNumber(w, "topP", c.sampling.topP, 0, 1)
	}
	t.writeStopSequences(w, "stopSequences", t.retainBlankStopsLocally(c.stopSequences), maxStops)
	w.write("}")

	var modelFields []string
	if effort != "" {
		modelFields = append(modelFields, fmt.Sprintf(family.effortFormat, effort))
	}
	if topK := min(c.sampling.topK.int(), family.maxTopK); topK > 0 && allowsSampling && t.registerParam("topK", "k") {
		modelFields = append(modelFields, fmt.Sprintf(family.topKFormat, topK))
	}
	if modelFields != nil {
		w.key("additionalModelRequestFields").write("{" + strings.Join(modelFields, ",") + "}")
	}
}

// resolveConverseEffort returns the effort level for family.effortFormat, or "" if the parameter must be omitted. It
// must be called after clampOutputLimit, because the client's output limit takes precedence over effort high.
func resolveConverseEffort(config reasoningConfig, t *translation, family converseFamily) string {
	if family.effortFormat == "" || family.isReasoningOptIn && !config.isEnabled {
		return ""
	}
	spec, requested := t.target.spec, config.effort
	spec.efforts = cmp.Or(family.efforts, spec.efforts)
	if family.restrictsHighEffort && t.sentOutputLimit > 0 {
		spec.efforts = strings.TrimSuffix(spec.efforts, " high")
	}
	if family.isReasoningOptIn {
		requested = cmp.Or(requested, "medium")
	}
	return t.registerEffort(spec.findNearestEffort(requested), "reasoning_effort", "reasoning_config", "reasoning")
}

func writeConverseFormat(w *jsonWriter, c *conversation, t *translation) {
	switch {
	case !c.format.isJSON:
	case isSimpleObjectSchema(c.format.schema) && canCloseSchema(c.format.schema) &&
		!t.target.spec.hasTrait(noResponseSchema) &&
		t.registerParam("outputConfig", "textFormat", "output_config", "structured output"):
		schema := new(jsonWriter).writeObjectSchema(c.format.schema, schemaStyle{isClosed: true}).bytes
		w.key("outputConfig").write(`{"textFormat":{"type":"json_schema","structure":{"jsonSchema":{"name":`)
		w.string(cmp.Or(c.format.name, "response")).key("schema").writeQuoted(schema).write("}}}}")
	default:
		c.addJSONInstruction()
	}
}

// writeConverseTools writes toolConfig. The API has no tool choice "none", and requires toolConfig if the history
// contains a call, so in that case an instruction forbids further calls.
func writeConverseTools(w *jsonWriter, c *conversation, t *translation) {
	var calledAliases []string
	for _, turn := range c.turns {
		for _, call := range turn.calls {
			calledAliases = append(calledAliases, call.alias)
		}
	}
	forbidsCalls := len(c.tools) == 0 || c.choice == choiceNone
	if forbidsCalls && calledAliases == nil {
		return
	}
	if c.stream {
		t.registerParam(converseToolStreaming)
	}
	w.key("toolConfig").write(`{"tools":[`)
	for _, tool := range c.tools {
		w.item(`{"toolSpec":{"name":`).string(tool.alias)
		if !tool.description.isBlank() {
			w.key("description").text(tool.description)
		}
		w.key("inputSchema").write(`{"json":`).writeToolSchema(tool, schemaStyle{}).write("}}}")
	}
	if len(c.tools) == 0 {
		for _, alias := range removeDuplicates(calledAliases) {
			w.item(`{"toolSpec":{"name":`).string(alias).write(`,"inputSchema":{"json":{"type":"object"}}}}`)
		}
	}
	w.write("]")
	switch {
	case forbidsCalls:
		c.addInstruction("Do not call any tool. Answer in text.")
	case c.findForcedAlias() != "":
		w.key("toolChoice").write(`{"tool":{"name":`).string(c.findForcedAlias()).write("}}")
	case c.forcesCall():
		w.key("toolChoice").write(`{"any":{}}`)
	}
	w.write("}")
}

// A converseWriter writes the elements of a Converse request's messages array.
type converseWriter struct {
	*jsonWriter
	conversation  *conversation
	translation   *translation
	documentCount int64
}

func (w *converseWriter) writeTurn(turn turn, hasCachePoint bool) {
	role, otherRole, parts := "user", "assistant", moveTextBeforeCalls(turn.parts)
	w.item(`{"role":`)
	if turn.isAssistant {
		role, otherRole = otherRole, role
	}
	w.string(role).write(`,"content":[`)
	// Llama and Mistral reject a turn that mixes tool blocks with other content, so a placeholder turn is inserted
	// between them.
	separateToolBlocks := func() {
		t := w.translation
		if t.target.spec.hasTrait(noUserAfterTool) || !t.registerParam("in the same turn") {
			w.write(`]},{"role":`).string(otherRole).write(`,"content":[{"text":"` + placeholderText + `"}]}`)
			w.item(`{"role":`).string(role).write(`,"content":[`)
		}
	}
	if !turn.isAssistant && len(turn.calls) > 0 {
		if parts = append(w.writeResults(turn.calls), parts...); len(parts) > 0 {
			separateToolBlocks()
		}
	}
	for i, part := range parts {
		if part.call != nil && i > 0 && parts[i-1].text != nil {
			separateToolBlocks()
		}
		w.writePart(part)
	}
	if hasFile(parts) && !hasText(parts) && w.documentCount > 0 { // A document requires a text block.
		w.item(`{"text":"` + placeholderText + `"}`)
	}
	if hasCachePoint {
		w.item(converseCachePoint)
	}
	w.write("]}")
}

// writeResults writes the text of each result. It returns the files in the results, because few models accept a file
// inside a toolResult block.
func (w *converseWriter) writeResults(calls []*toolCall) (files []turnPart) {
	for _, call := range calls {
		w.item(`{"toolResult":{"toolUseId":`).string(call.id)
		prefix := ""
		if call.isError && w.translation.registerParam("toolResult status", "status field") {
			w.key("status").write(`"error"`)
		} else if call.isError {
			prefix = errorPrefix
		}
		if !slices.ContainsFunc(call.result, func(part turnPart) bool { return !part.text.isBlank() }) {
			prefix += "(no text)" // The API rejects blank text.
		}
		w.key("content").write(`[{"text":`).writeJoinedText(prefix, call.result).write("}]}}")
		for _, part := range call.result {
			if part.file != nil {
				files = append(files, part)
			}
		}
	}
	return files
}

func (w *converseWriter) writePart(part turnPart) {
	switch f := part.file; {
	case part.state != nil:
		w.writeReasoning(part.state)
	case part.call != nil:
		w.item(`{"toolUse":{"toolUseId":`).string(part.call.id).key("name").string(part.call.alias)
		w.key("input").raw(part.call.arguments).write("}}")
	case f == nil:
		w.item(`{"text":`).text(part.text).write("}")
	case f.url != nil:
		w.conversation.rejectUntranslatable(f.param, "files that are specified by URL")
	case f.isPDF(): // A document name must be unique, and must not contain a dot.
		w.documentCount++
		w.item(`{"document":{"format":"pdf","name":"document `).int(w.documentCount)
		w.write(`","source":{"bytes":`).text(f.data).write("}}}")
	case slices.Contains(commonImageTypes, f.mediaType):
		w.item(`{"image":{"format":`).string(strings.TrimPrefix(f.mediaType, "image/"))
		w.write(`,"source":{"bytes":`).text(f.data).write("}}}")
	default:
		w.conversation.rejectUntranslatable(f.param, "images with media type "+formatExcerpt(f.mediaType))
	}
}

func (w *converseWriter) writeReasoning(state *reasoningState) {
	switch state.kind {
	case converseReasoning:
		w.item(`{"reasoningContent":{"reasoningText":{"text":`).text(state.text)
		w.writeOptionalText("signature", state.blob).write("}}}")
	case converseRedacted:
		w.item(`{"reasoningContent":{"redactedContent":`).text(state.blob).write("}}")
	}
	w.translation.addStateErrorPhrases("signature", "reasoning content")
}

// A converseDecoder decodes the events that an eventStreamReader returns. It buffers tool calls until the stop reason
// indicates whether they are complete.
type converseDecoder struct {
	state        reasoningState // state belongs to the open reasoning block, if any.
	calls        []*bufferedCall
	callsByIndex map[int64]*bufferedCall
	hasUsage     bool
}

func newConverseDecoder() responseDecoder {
	return &converseDecoder{callsByIndex: map[int64]*bufferedCall{}}
}

func (d *converseDecoder) readResponse(b *responseBuilder, v jsonValue) {
	for block := range v.get("output").get("message").get("content").elements() {
		d.readContent(b, block)
		d.flushState(b)
		if toolUse := block.get("toolUse"); toolUse.exists() {
			d.openCall(b, toolUse).initialArguments = b.appendChunk(nil, toolUse.get("input").raw())
		}
	}
	if reason := v.get("stopReason"); reason.isSet() {
		b.setStopReason(reason.string(), "")
	}
	if b.response.isTruncated() { // A non-streaming response contains only the parsable part of a truncated call.
		d.calls = nil
	}
}

func (d *converseDecoder) readEvent(b *responseBuilder, v jsonValue) (isTerminal bool) {
	switch string(v.firstChild().text()) {
	case "contentBlockDelta":
		delta := v.get("delta")
		if toolUse := delta.get("toolUse"); !toolUse.exists() {
			d.readContent(b, delta)
		} else if call := d.callsByIndex[v.get("contentBlockIndex").int()]; call != nil {
			b.appendArguments(call, toolUse.get("input").text())
		}
	case "contentBlockStart":
		if toolUse := v.get("start").get("toolUse"); toolUse.exists() {
			d.callsByIndex[v.get("contentBlockIndex").int()] = d.openCall(b, toolUse)
		}
	case "contentBlockStop":
		d.flushState(b)
	case "messageStop":
		b.setStopReason(v.get("stopReason").string(), "")
	case "metadata":
		d.hasUsage = true
	}
	return d.hasUsage && b.response.stop != stopUnknown
}

// readContent reads the text or reasoning in a complete block or in a delta.
func (d *converseDecoder) readContent(b *responseBuilder, content jsonValue) {
	if text := content.get("text"); text.exists() {
		d.flushState(b)
		b.addText(text.text())
	} else if reasoning := content.get("reasoningContent"); reasoning.get(converseRedacted).exists() {
		d.state.kind = converseRedacted
		d.state.blob = b.appendChunk(d.state.blob, reasoning.get(converseRedacted).text())
	} else if reasoning.exists() {
		reasoning = reasoning.get(converseReasoning).orElse(reasoning)
		d.state.kind = converseReasoning
		d.state.text = b.appendChunk(d.state.text, reasoning.get("text").text())
		d.state.blob = b.appendChunk(d.state.blob, reasoning.get("signature").text())
		b.addThinking(reasoning.get("text").text())
	}
}

func (d *converseDecoder) openCall(b *responseBuilder, toolUse jsonValue) *bufferedCall {
	b.start()
	call := b.bufferCall(toolUse.get("toolUseId"), toolUse.get("name"))
	d.calls = append(d.calls, call)
	return call
}

func (d *converseDecoder) flushState(b *responseBuilder) {
	if len(d.state.text)+len(d.state.blob) > 0 {
		b.addState(d.state)
		d.state = reasoningState{}
	}
}

func (d *converseDecoder) flush(b *responseBuilder) {
	d.flushState(b)
	for _, call := range d.calls {
		b.flushCall(call)
	}
	d.calls = nil
}
