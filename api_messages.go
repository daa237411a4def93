package main

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// This file reads client requests and writes provider requests in Anthropic's Messages API.

// These constants are the API's reasoning state kinds, which equal its block types.
const (
	messagesThinking = "thinking"
	messagesRedacted = "redacted_thinking"
)

var messagesToolChoices = []string{choiceUnspecified: "", choiceAuto: "auto", choiceNone: "none", choiceRequired: "any"}

func readMessagesRequest(c *conversation, request jsonValue) {
	c.rejectIfSet(request, "state stored by Anthropic", "container")
	if request.get("thread").get("previous_message_id").isSet() {
		c.rejectUntranslatable("thread", "state stored by Anthropic")
	}
	c.stream = request.get("stream").isTrue()
	c.setOutputLimit(request.get("max_tokens"))
	c.setStopSequences(request.get("stop_sequences"))
	c.sampling.temperature = c.requireNumber(request.get("temperature"))
	c.sampling.topP, c.sampling.topK = c.requireNumber(request.get("top_p")), c.requireNumber(request.get("top_k"))
	outputConfig, thinking := request.get("output_config"), request.get("thinking")
	if schema := outputConfig.get("format").orElse(request.get("output_format")).get("schema"); schema.exists() {
		c.format = responseFormat{isJSON: true, schema: schema, isStrict: true}
	}
	switch mode := thinking.get("type"); {
	case mode.equalsString("disabled"), mode.equalsString("between_tools"): // Other APIs have no between_tools mode.
		c.setThinkingBudget(0)
	case mode.exists():
		c.setThinkingBudget(cmp.Or(thinking.get("budget_tokens").int(), -1))
		c.reasoning.isVisible = !thinking.get("display").equalsString("omitted")
		fallthrough
	default:
		c.setEffort(outputConfig.get("effort"))
	}

	references := &messagesToolReferences{order: map[string]int{}}
	for block := range request.get("system").elements() {
		// Claude Code's billing line changes with each request, so it would invalidate the prompt cache.
		if text := block.get("text").
			orElse(block).text(); bytes.HasPrefix(text, []byte("x-anthropic-billing-header:")) {
			_, rest, _ := bytes.Cut(text, []byte(`\n`))
			c.addMessage("system", c.appendText(nil, rest))
		} else {
			c.addMessage("system", references.readBlock(c, nil, block))
		}
	}
	var scratch []turnPart
	messages := c.requireArray(request.get("messages"))
	var lastUserMessage jsonValue // lastUserMessage is looked up only if a message can expire.
	for message := range messages.elements() {
		role := message.get("role").string()
		c.addMessage(role, nil)
		canExpire := role == "system" && message.get("clear_at").equalsString("next_user_message")
		if canExpire && !lastUserMessage.exists() {
			lastUserMessage = findLastUserMessage(messages).orElse(message)
		}
		isExpired := canExpire && message.nodeIndex < lastUserMessage.nodeIndex
		for block := range message.get("content").elements() {
			if isExpired && (block.isString() || block.get("type").equalsString("text")) { // Only text blocks expire.
				continue
			}
			switch string(block.get("type").text()) {
			case messagesThinking, messagesRedacted:
				c.restoreState(block.get("signature").orElse(block.get("data")).text())
			case "tool_use":
				name := block.get("name").string()
				references.recordTool(name)
				c.addCall(block.get("id").string(), toolName{name: name}, c.parseCallArguments(block.get("input")))
			case "tool_result":
				var parts []turnPart
				for nestedBlock := range block.get("content").elements() {
					parts = references.readBlock(c, parts, nestedBlock)
				}
				isError := block.get("is_error").isTrue() || block.get("status").equalsString("failed")
				c.addResult(c.findPendingCall(block.get("tool_use_id").string()), parts, isError)
			default:
				scratch = references.readBlock(c, scratch[:0], block)
				c.addMessage(role, scratch)
			}
		}
	}
	readMessagesTools(c, request, references)
}

func findLastUserMessage(messages jsonValue) (lastMessage jsonValue) {
	for message := range messages.elements() {
		if message.get("role").equalsString("user") {
			lastMessage = message
		}
	}
	return lastMessage
}

// A messagesToolReferences records the tools that the message history references or defines.
type messagesToolReferences struct {
	order      map[string]int // order maps a tool name to its 1-based reference order.
	addedTools []jsonValue
}

func (r *messagesToolReferences) recordTool(name string) {
	if r.order[name] == 0 && len(r.order) < maxParts {
		r.order[name] = len(r.order) + 1
	}
}

func (r *messagesToolReferences) readBlock(c *conversation, parts []turnPart, block jsonValue) []turnPart {
	switch blockType := block.get("type").text(); string(blockType) {
	case "text":
		return c.appendText(parts, c.requireText(block.get("text")))
	case "":
		if !block.isString() {
			c.reject("content", "must be a string, or an array of blocks that each have a type")
		}
		return c.appendText(parts, block.text())
	case "tool_reference", "tool_addition":
		definition := block.get("tool").get("definition")
		name := block.get("tool_name").orElse(definition.orElse(block.get("tool")).get("name"))
		r.recordTool(name.string())
		if definition.exists() && c.reservePart() {
			r.addedTools = append(r.addedTools, definition)
		}
		return c.appendText(parts, slices.Concat(jsonText("This tool can now be called: "), name.text()))
	case "tool_removal":
		name := block.get("tool").get("name")
		return c.appendText(parts, slices.Concat(jsonText("This tool must no longer be called: "), name.text()))
	case "search_result":
		parts = c.appendText(c.appendText(parts, block.get("title").text()), block.get("source").text())
		for nestedBlock := range block.get("content").elements() {
			parts = r.readBlock(c, parts, nestedBlock)
		}
	case "image", "document":
		source := block.get("source")
		file := attachment{param: blockType.string(), mediaType: source.get("media_type").string()}
		file.name = block.get("title").text()
		parts = c.appendText(parts, block.get("context").text())
		switch string(source.get("type").text()) {
		case "text":
			return c.appendText(c.appendText(parts, file.name), source.get("data").text())
		case "content":
			parts = c.appendText(parts, file.name)
			for nestedBlock := range source.get("content").elements() {
				parts = r.readBlock(c, parts, nestedBlock)
			}
		case "url":
			if file.param == "document" {
				file.mediaType = pdfMediaType
			}
			return c.appendFileURL(parts, file, source.get("url").text())
		case "file":
			c.rejectUntranslatable("file_id", "stored files")
		default:
			file.data = source.get("data").text()
			return c.appendFile(parts, file)
		}
	case "fallback", "mcp_tool_listing":
	default:
		if !bytes.HasSuffix(blockType, []byte("_tool_use")) && !bytes.HasSuffix(blockType, []byte("_tool_result")) {
			c.rejectUntranslatable(blockType.string(), "this content block type")
		}
		return c.appendHostedToolOutput(parts, block)
	}
	return parts
}

// readMessagesTools reads tools and tool_choice. It includes a deferred tool when the history references it, or
// unconditionally if the model has no tool search.
func readMessagesTools(c *conversation, request jsonValue, references *messagesToolReferences) {
	var deferredTools []toolSpec
	for _, v := range append(slices.Collect(c.requireArray(request.get("tools")).elements()),
		references.addedTools...) {
		tool := toolSpec{description: c.requireText(v.get("description")), schema: v.get("input_schema")}
		tool.name, tool.isStrict = v.get("name").string(), v.get("strict").isTrue()
		if toolType := v.get("type"); toolType.exists() && !toolType.equalsString("custom") {
			c.addHostedTool(toolType.string())
		} else if !v.get("defer_loading").isTrue() {
			c.addTool(tool)
		} else if c.reservePart() {
			deferredTools = append(deferredTools, tool)
		}
	}
	if request.get("mcp_servers").isSet() {
		c.addHostedTool("mcp_servers")
	}
	choice := request.get("tool_choice")
	c.disablesParallelCalls = choice.get("disable_parallel_tool_use").isTrue()
	if mode := choice.get("type").orElse(choice).string(); mode == "tool" {
		c.choice, c.allowedTools = choiceRequired, []toolName{{name: choice.get("name").string()}}
		references.recordTool(c.allowedTools[0].name)
	} else if index := slices.Index(messagesToolChoices, mode); index >= 0 {
		c.choice = toolChoice(index)
	} else {
		c.reject("tool_choice", fmt.Sprintf("has the type %q; expected auto, any, none or tool", formatExcerpt(mode)))
	}
	isSearch := func(name string) bool { return strings.HasPrefix(name, "tool_search") }
	if len(c.tools) > 0 && !slices.ContainsFunc(c.hostedTools, isSearch) {
		deferredTools = slices.DeleteFunc(deferredTools, func(tool toolSpec) bool {
			return references.order[tool.name] == 0
		})
		slices.SortStableFunc(deferredTools, func(a, b toolSpec) int {
			return references.order[a.name] - references.order[b.name]
		})
	}
	for _, tool := range deferredTools {
		c.addTool(tool)
	}
}

func removeMessagesState(e *stateEditor, request jsonValue) {
	e.removeChildren(request.get("messages"), func(message jsonValue) bool {
		retainedCount, removedCount := 0, 0
		isTranslated := message.get("role").equalsString("assistant") && containsEnvelope(message.raw())
		e.removeChildren(message.get("content"), func(block jsonValue) bool {
			blockType := block.get("type")
			isState := (blockType.equalsString(messagesThinking) || blockType.equalsString(messagesRedacted)) &&
				e.isForeign(block.get("signature").orElse(block.get("data")))
			// Non-Anthropic models often emit a newline after thinking, and Anthropic rejects blank text.
			if isState || isTranslated && blockType.equalsString("text") && block.get("text").text().isBlank() {
				removedCount++
				return true
			}
			e.replaceCallID(block.get("tool_use_id").orElse(block.get("id")))
			retainedCount++
			return false
		})
		return removedCount > 0 && retainedCount == 0
	})
}

func buildMessagesPath(op operation, _ string) string {
	if op.countTokens {
		return "/messages/count_tokens"
	}
	return "/messages"
}

func prepareMessagesRequest(header http.Header, _ bool) (query string) {
	header[anthropicVersionHeader] = []string{anthropicVersion}
	return ""
}

func writeMessagesRequest(w *jsonWriter, c *conversation, t *translation) {
	c.encloseInUserTurns()
	hasFormat := isSimpleObjectSchema(c.format.schema) && canCloseSchema(c.format.schema) &&
		!t.target.spec.hasTrait(noResponseSchema) &&
		t.registerParam("output_config format", "output format", "output_format")
	if c.format.isJSON && !hasFormat {
		c.addJSONInstruction()
	}
	w.write(`{"model":`).string(t.target.model)
	writeMessagesTools(w, c, t)
	isThinkingEnabled, effort := false, ""
	if !t.request.countTokens {
		isThinkingEnabled, effort = writeMessagesParams(w, c, t)
	}
	if hasFormat || effort != "" {
		w.key("output_config").write("{").writeOptionalText("effort", jsonText(effort))
		if hasFormat {
			w.key("format").write(`{"type":"json_schema","schema":`)
			style := schemaStyle{isClosed: true, subset: t.getFormatSchemaStyle().subset}
			w.writeObjectSchema(c.format.schema, style).write("}")
		}
		w.write("}")
	}
	if len(c.system) > 0 {
		writeCacheControl(w.key("system").write(`[{"type":"text","text":`).writeJoinedText("", c.system).write("}"), t).
			write("]")
	}
	w.key("messages").write("[")
	for i, turn := range c.turns {
		if turn.isAssistant {
			w.item(`{"role":"assistant","content":[`)
		} else {
			w.item(`{"role":"user","content":[`)
			for _, call := range turn.calls {
				writeMessagesResult(w, c, call)
			}
		}
		for _, part := range moveTextBeforeCalls(turn.parts) {
			if part.state == nil {
				writeMessagesBlock(w, c, part)
			} else if part.state.isMessagesState() && (isThinkingEnabled || t.target.spec.hasTrait(usesEffortLevels)) {
				writeMessagesReasoning(w, part.state, t)
			}
		}
		// The breakpoint on the last user turn writes the cache. The breakpoint on the previous user turn reads the
		// entry that the previous request wrote.
		if !turn.isAssistant && i >= len(c.turns)-3 {
			writeCacheControl(w, t)
		}
		w.write("]}")
	}
	w.write("]}")
}

func writeCacheControl(w *jsonWriter, t *translation) *jsonWriter {
	if !t.request.countTokens && t.registerParam("cache_control") {
		w.reopen().write(`,"cache_control":{"type":"ephemeral"}}`)
	}
	return w
}

func writeMessagesTools(w *jsonWriter, c *conversation, t *translation) {
	if len(c.tools) == 0 {
		return
	}
	w.key("tools").write("[")
	for _, tool := range c.tools {
		isStrict := tool.isStrict && canCloseSchema(tool.schema) && !t.target.spec.hasTrait(noResponseSchema) &&
			t.registerParam("strict", "grammar")
		w.item(`{"name":`).string(tool.alias).writeOptionalText("description", tool.description)
		style := t.getToolSchemaStyle()
		style.isClosed = isStrict
		w.key("input_schema").writeToolSchema(tool, style)
		if isStrict {
			w.key("strict").write("true")
		}
		w.write("}")
	}
	if len(c.system) == 0 {
		writeCacheControl(w, t)
	}
	w.write("]")
	if c.choice == choiceUnspecified && !c.disablesParallelCalls {
		return
	}
	w.key("tool_choice").write(`{"type":`)
	if c.findForcedAlias() != "" {
		w.write(`"tool","name":`).string(c.findForcedAlias())
	} else {
		w.string(messagesToolChoices[max(c.choice, choiceAuto)])
	}
	if c.disablesParallelCalls && c.choice != choiceNone {
		w.key("disable_parallel_tool_use").write("true")
	}
	w.write("}")
}

func (s *reasoningState) isMessagesState() bool {
	return s != nil && (s.kind == messagesThinking || s.kind == messagesRedacted)
}

func writeMessagesReasoning(w *jsonWriter, state *reasoningState, t *translation) {
	t.addStateErrorPhrases("signature", "redacted_thinking block", "cannot be modified", "bound to a different")
	if state.kind == messagesThinking {
		w.item(`{"type":"thinking","thinking":`).text(state.text).key("signature").text(state.blob).write("}")
	} else {
		w.item(`{"type":"redacted_thinking","data":`).text(state.blob).write("}")
	}
}

func writeMessagesResult(w *jsonWriter, c *conversation, call *toolCall) {
	w.item(`{"type":"tool_result","tool_use_id":`).string(call.id)
	if call.isError {
		w.key("is_error").write("true")
	}
	parts := slices.DeleteFunc(call.result, func(part turnPart) bool { return part.file == nil && part.text.isBlank() })
	switch {
	case hasFile(parts):
		w.key("content").write("[")
		for _, part := range parts {
			writeMessagesBlock(w, c, part)
		}
		w.write("]")
	case len(parts) > 0:
		w.key("content").writeJoinedText("", parts)
	case call.isError: // An error result requires non-empty content.
		w.key("content").write(`"Error"`)
	}
	w.write("}")
}

func writeMessagesBlock(w *jsonWriter, c *conversation, part turnPart) {
	f := part.file
	switch {
	case part.call != nil:
		w.item(`{"type":"tool_use","id":`).string(part.call.id).key("name").string(part.call.alias)
		w.key("input").raw(part.call.arguments).write("}")
		return
	case f == nil:
		w.item(`{"type":"text","text":`).text(part.text).write("}")
		return
	case f.isPDF():
		w.item(`{"type":"document"`).writeOptionalText("title", f.name)
	case slices.Contains(commonImageTypes, f.mediaType):
		w.item(`{"type":"image"`)
	default:
		c.rejectUntranslatable(f.param, "images with media type "+formatExcerpt(f.mediaType))
	}
	if f.url != nil {
		w.write(`,"source":{"type":"url","url":`).text(f.url).write("}}")
	} else {
		w.write(`,"source":{"type":"base64","media_type":`).string(f.mediaType).key("data").text(f.data).write("}}")
	}
}

// writeMessagesParams writes the output limit, thinking and sampling parameters, which are interdependent. It returns
// effort for the caller to write in output_config.
func writeMessagesParams(w *jsonWriter, c *conversation, t *translation) (isThinkingEnabled bool, effort string) {
	const minBudget, defaultBudget, defaultLimit, conservativeLimit = 1024, 8192, 32_000, 8192
	if c.stream {
		w.key("stream").write("true")
	}
	budget := c.reasoning.resolveBudget()
	if budget < 0 {
		budget = defaultBudget
	}
	limit := cmp.Or(c.maxOutput, max(defaultLimit, budget+conservativeLimit))
	if c.maxOutput == 0 && t.target.spec.outputLimit == 0 {
		limit = conservativeLimit
	}
	limit = t.clampOutputLimit(limit)
	w.key("max_tokens").int(limit)
	if budget >= limit || c.reasoning.budget == 0 && budget > limit*3/4 {
		budget = limit * 3 / 4
	}

	switch usesEffortLevel := t.target.spec.hasTrait(usesEffortLevels) ||
		t.target.spec.quirks.isUnsupported("budget_tokens"); {
	case !c.reasoning.isEnabled || c.forcesCall() || t.target.spec.hasTrait(noThinking) || !t.registerParam("thinking"):
	case usesEffortLevel && t.registerParam("adaptive", "thinking type adaptive"):
		w.key("thinking").write(`{"type":"adaptive"`)
		if c.reasoning.isVisible && t.registerParam("display", "thinking adaptive display", "thinking display") {
			w.key("display").write(`"summarized"`)
		}
		w.write("}")
		isThinkingEnabled = true
	case limit > minBudget && canEnableThinking(c.turns) && t.registerParam("budget_tokens", "thinking type enabled"):
		w.key("thinking").write(`{"type":"enabled","budget_tokens":`).int(max(budget, minBudget)).write("}")
		isThinkingEnabled = true
	}
	if t.target.spec.hasTrait(usesEffortLevels) && c.reasoning.effort != "" && t.registerParam("effort") {
		effort = t.target.spec.findNearestEffort(c.reasoning.effort)
	}
	if s := c.sampling; !isThinkingEnabled && !t.target.spec.hasTrait(fixedSampling) {
		t.writeNumber(w, "temperature", s.temperature, 0, 1)
		if !s.temperature.exists() {
			t.writeNumber(w, "top_p", s.topP, 0, 1)
		}
		t.writeTopK(w, "top_k", s.topK)
	}
	stops := t.retainBlankStopsLocally(c.stopSequences)
	t.writeStopSequences(w, "stop_sequences", stops, len(stops))
	return isThinkingEnabled, effort
}

// canEnableThinking returns false if turns ends in a tool loop that started without thinking, because Anthropic then
// rejects budget_tokens.
func canEnableThinking(turns []turn) bool {
	loopStartIndex := len(turns)
	for loopStartIndex >= 2 && len(turns[loopStartIndex-1].calls) > 0 {
		loopStartIndex -= 2
	}
	return loopStartIndex == len(turns) || turns[loopStartIndex].parts[0].state.isMessagesState()
}
