package main

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// This file implements OpenAI's Chat Completions API, which most other servers also support. The request code precedes
// the response code.

func readChatRequest(c *conversation, request jsonValue) {
	c.readOpenAISettings(request, request.get("response_format"))
	c.streamsUsage = request.get("stream_options").get("include_usage").isTrue()
	c.setOutputLimit(request.get("max_completion_tokens").orElse(request.get("max_tokens")))
	c.setEffort(request.get("reasoning_effort").orElse(request.get("reasoning").get("effort")))
	c.sampling.seed = c.requireNumber(request.get("seed"))
	c.sampling.presencePenalty = c.requireNumber(request.get("presence_penalty"))
	c.sampling.frequencyPenalty = c.requireNumber(request.get("frequency_penalty"))
	if c.isLenient {
		readLenientChatRequest(c, request)
		return
	}
	if request.get("n").float() > 1 {
		c.rejectUntranslatable("n", "multiple candidates")
	}
	for modality := range request.get("modalities").elements() {
		if !modality.equalsString("text") {
			c.rejectUntranslatable("modalities", "non-text output")
		}
	}
	c.rejectIfSet(request, "audio", "audio")
	c.rejectIfSet(request, "legacy function calling", "functions", "function_call")
	if request.get("web_search_options").exists() {
		c.addHostedTool("web_search_options")
	}
	c.setStopSequences(request.get("stop"))
	c.reasoning.isVisible, c.sampling.topK = c.reasoning.isEnabled, c.requireNumber(request.get("top_k"))

	var scratch []turnPart
	for message := range c.requireArray(request.get("messages")).elements() {
		role := message.get("role").string()
		if role == "tool" || role == "function" {
			call := c.findPendingCall(message.get("tool_call_id").string())
			c.addResult(call, c.readOpenAIContent(nil, message.get("content")), false)
			continue
		}
		if message.get("audio").isSet() {
			c.rejectUntranslatable("audio", "audio")
		} else if message.get("function_call").isSet() {
			c.rejectUntranslatable("function_call", "legacy function calling")
		}
		scratch = c.appendText(c.readOpenAIContent(scratch[:0], message.get("content")), message.get("refusal").text())
		c.addMessage(role, scratch)
		for call := range c.requireArray(message.get("tool_calls")).elements() {
			readChatCall(c, call)
		}
	}
}

func readChatCall(c *conversation, call jsonValue) *toolCall {
	details := unwrapTypedObject(call)
	arguments := c.parseCallArguments(details.get("arguments"))
	if call.get("type").equalsString("custom") {
		arguments = wrapFreeformInput(details.get("input"))
	}
	return c.addCall(call.get("id").string(), toolName{name: details.get("name").string()}, arguments)
}

// readLenientChatRequest parses request by the rules of Ollama's OpenAI-compatible endpoint. It translates the fields
// that the endpoint supports, and does not reject the fields that the endpoint ignores, such as n, tool_choice,
// functions and modalities.
func readLenientChatRequest(c *conversation, request jsonValue) {
	c.reasoning.isVisible = true
	c.includesLogprobs, c.topLogprobs = request.get("logprobs").isTrue(), request.get("top_logprobs").int()
	for stop := range request.get("stop").elements() {
		if len(stop.text()) > 0 && c.reservePart() {
			c.stopSequences = append(c.stopSequences, stop.string())
		}
	}
	for message := range c.requireArray(request.get("messages")).elements() {
		readLenientMessage(c, message)
	}
}

func readLenientMessage(c *conversation, message jsonValue) {
	const nameKeyPrefix, orderKey = "\x00name ", "\x00next" // Ollama clients often omit tool_call_id.
	parts := readLenientContent(c, message.get("content"))
	switch role := normalizeName(message.get("role").string()); {
	case role == "tool" || role == "function":
		id := message.get("tool_call_id").string()
		call := c.findPendingCall(id)
		if id == "" {
			call = cmp.Or(c.findPendingCall(nameKeyPrefix+message.get("name").string()), c.findPendingCall(orderKey))
		}
		c.addResult(call, parts, false)
	case role == "assistant":
		if thinking := message.get("reasoning").orElse(message.get("reasoning_content")).text(); len(thinking) > 0 &&
			c.reservePart() {
			assistantTurn := c.ensureTurn(true)
			assistantTurn.parts = append(assistantTurn.parts,
				turnPart{state: &reasoningState{kind: stateKindReasoningText, text: thinking}})
			c.textBytes += len(thinking)
		}
		c.addMessage(role, parts)
	case role == "user" || role == "":
		c.addMessage("user", parts)
	case (role == "system" || role == "developer") && len(c.turns) == 0:
		c.addMessage(role, parts)
	default: // This is a system message after the first turn, or its role is defined by the model's template.
		if role == "developer" {
			role = "system"
		}
		for i := range parts {
			parts[i].role = role
		}
		c.addMessage("user", parts)
	}
	for rawCall := range c.requireArray(message.get("tool_calls")).elements() {
		call := readChatCall(c, rawCall)
		c.registerPendingCall(nameKeyPrefix+call.name, call)
		c.registerPendingCall(orderKey, call)
	}
}

// readLenientContent extends readOpenAIContent to accept audio, and image data URLs without a media type.
func readLenientContent(c *conversation, content jsonValue) (parts []turnPart) {
	for part := range content.elements() {
		imageURL := part.get("image_url").get("url").orElse(part.get("image_url")).text()
		switch audio := part.get("input_audio").get("data").text(); {
		case len(audio) > 0 && c.reservePart():
			c.fileCount, c.fileBytes = c.fileCount+1, c.fileBytes+len(audio)
			parts = append(parts,
				turnPart{file: &attachment{param: "input_audio", mediaType: "audio/wav", data: audio}})
		case bytes.HasPrefix(imageURL, []byte("data:;")):
			parts = c.appendFileURL(parts, attachment{param: "image_url", mediaType: "image/jpeg"}, imageURL)
		default:
			parts = c.readOpenAIContent(parts, part)
		}
	}
	return parts
}

func removeChatState(e *stateEditor, request jsonValue) {
	for message := range request.get("messages").elements() {
		e.replaceCallID(message.get("tool_call_id"))
		for call := range message.get("tool_calls").elements() {
			if clientSignature := call.get("extra_content").get("google").
				get("thought_signature"); e.isForeign(clientSignature) {
				e.replace(clientSignature, `"`+signaturePlaceholder+`"`)
			}
			id := call.get("id")
			signature := decodeEnvelope(id.text(), e.issuer).findCallSignature()
			if signature == nil && e.requiresSignatures && containsEnvelope(id.text()) {
				signature = jsonText(signaturePlaceholder)
			}
			if signature == nil || call.get("extra_content").nodeIndex != 0 {
				e.replaceCallID(id)
				continue
			}
			var w jsonWriter
			writeChatSignature(w.string(hashCallID(id.string())), signature)
			e.replace(id, string(w.bytes))
		}
	}
}

func writeChatSignature(w *jsonWriter, signature jsonText) {
	w.key("extra_content").write(`{"google":{"thought_signature":`).text(signature).write("}}")
}

func buildChatPath(operation, string) string { return "/chat/completions" }

func writeChatRequest(w *jsonWriter, c *conversation, t *translation) {
	format := t.resolveOpenAIFormat(c)
	w.write(`{"model":`).string(t.target.model)
	if len(c.tools) > 0 {
		w.key("tools").write("[")
		for _, tool := range c.tools {
			if t.writeOpenAIFunction(w.item(`{"type":"function","function":{`), tool) {
				w.key("strict").write("true")
			}
			w.write("}}")
		}
		t.writeOpenAIToolChoice(w.write("]"), c, `{"type":"function","function":{"name":`, "}}")
	}
	if format != "" {
		w.key("response_format").write(`{"type":`).string(format)
		if format == "json_schema" {
			t.writeOpenAISchema(w.key(format).write("{"), c.format)
			w.write("}")
		}
		w.write("}")
	}
	writeChatParams(w, c, t)

	w.key("messages").write("[")
	if len(c.system) > 0 {
		w.item(`{"role":"system","content":`).writeJoinedText("", c.system).write("}")
	}
	for _, turn := range c.turns {
		if turn.isAssistant {
			writeChatAssistant(w, turn, t)
		} else {
			writeChatUser(w, c, turn, t)
		}
	}
	w.write("]}")
}

func writeChatParams(w *jsonWriter, c *conversation, t *translation) {
	if c.stream {
		w.key("stream").write("true")
		if t.registerParam("stream_options", "include_usage") {
			w.key("stream_options").write(`{"include_usage":true}`)
		}
	}
	// A server that adds the output limit to the prompt length rejects a sum above the context length. If the limit
	// is omitted, the server stops at the end of the context window.
	limit := t.clampOutputLimit(c.maxOutput)
	fitsContext := t.target.spec.contextLimit == 0 || t.inputTokenEstimate*3/2+limit < t.target.spec.contextLimit
	if limit > 0 && (fitsContext || limit <= smallOutputLimit) {
		paramNames := []string{"max_tokens", "max_completion_tokens"}
		if t.target.spec.hasTrait(servedByOpenAI | openAIReasoningModel) {
			slices.Reverse(paramNames)
		}
		if index := slices.IndexFunc(paramNames, func(name string) bool { return t.registerParam(name) }); index >= 0 {
			w.key(paramNames[index]).int(limit)
		}
	}
	effort := ""
	if !t.target.spec.hasTrait(usesThinkingToggle) || c.reasoning.isEnabled {
		effort = t.registerEffort(t.target.spec.findNearestEffort(c.reasoning.effort),
			"reasoning_effort", "reasoning", "thinking", "think")
	} else if c.reasoning.effort == "none" && t.registerParam("thinking") {
		w.key("thinking").write(`{"type":"disabled"}`)
	}
	if effort != "" {
		w.key("reasoning_effort").string(effort)
	}
	if t.writeOpenAISampling(w, c, effort) {
		t.writeSeedAndPenalties(w, c.sampling, "presence_penalty", "frequency_penalty", 1<<63-1)
	}
	maxStops := 4
	if t.target.spec.hasTrait(openAIReasoningModel) {
		maxStops = 0
	}
	t.writeStopSequences(w, "stop", c.stopSequences, maxStops)
	t.writeCacheParams(w, c)
}

// writeChatUser writes a user turn. It moves the attachments of all tool results to a user message after the last
// result, because a tool message can contain only text.
func writeChatUser(w *jsonWriter, c *conversation, turn turn, t *translation) {
	var movedParts []turnPart
	for _, call := range turn.calls {
		result := call.result
		if hasFile(result) {
			movedParts = append(movedParts, turnPart{text: jsonText("Attached to the result of " + call.alias + ":")})
			for _, part := range result {
				if part.file != nil {
					movedParts = append(movedParts, part)
				}
			}
			result = append(result, turnPart{text: jsonText("(The attachment follows in the next user message.)")})
		}
		w.item(`{"role":"tool","tool_call_id":`).string(call.id)
		w.key("content").writeJoinedText(getResultPrefix(call), result).write("}")
	}
	if len(turn.calls) > 0 && len(movedParts)+len(turn.parts) > 0 && t.target.spec.hasTrait(noUserAfterTool) {
		w.item(`{"role":"assistant","content":"I have the results."}`)
	}
	if movedParts == nil && !hasFile(turn.parts) {
		if len(turn.parts) > 0 {
			w.item(`{"role":"user","content":`).writeJoinedText("", turn.parts).write("}")
		}
		return
	}
	w.item(`{"role":"user","content":[`)
	for _, part := range append(movedParts, turn.parts...) {
		switch f := part.file; {
		case f == nil:
			w.item(`{"type":"text","text":`).text(part.text).write("}")
		case !f.isPDF():
			w.item(`{"type":"image_url","image_url":{"url":`).writeFileURL(f).write("}}")
		case f.url != nil:
			c.rejectUntranslatable(f.param, "PDFs specified by URL")
		default:
			w.item(`{"type":"file","file":{`).writeFileName(f).key("file_data").writeFileURL(f).write("}}")
		}
	}
	w.write("]}")
}

func writeChatAssistant(w *jsonWriter, turn turn, t *translation) {
	w.item(`{"role":"assistant","content":`)
	if hasText(turn.parts) {
		w.writeJoinedText("", turn.parts)
	} else {
		w.write("null")
	}
	writeChatReasoning(w, turn, t)
	if len(turn.calls) > 0 {
		w.key("tool_calls").write("[")
		requiresSignature := t.target.spec.hasTrait(signsToolCalls) && t.registerParam("extra_content")
		turn.visitSignedParts(requiresSignature, func(part turnPart, signature jsonText) {
			if call := part.call; call != nil {
				w.item(`{"id":`).string(call.id).write(`,"type":"function","function":{"name":`).string(call.alias)
				w.key("arguments").writeQuoted(call.arguments).write("}")
				if signature != nil {
					writeChatSignature(w, signature)
				}
				w.write("}")
			}
		})
		w.write("]")
	}
	w.write("}")
}

// writeChatReasoning writes the reasoning state of turn to the field in which the provider returned it.
func writeChatReasoning(w *jsonWriter, turn turn, t *translation) {
	var fieldName string
	var reasoning jsonText
	var details []*reasoningState
	for _, part := range turn.parts {
		switch state := part.state; {
		case state == nil:
		case state.kind == chatReasoningFields[0] || state.kind == chatReasoningFields[1]:
			fieldName, reasoning = state.kind, append(reasoning, state.text...)
		case state.kind == stateKindCallSignature:
			t.addStateErrorPhrases("signature", "thought_signature")
		case strings.HasPrefix(state.kind, chatDetailKindPrefix):
			details = append(details, state)
		}
	}
	if fieldName == "" &&
		(t.target.spec.hasTrait(requiresReasoningContent) || t.target.spec.quirks.requiresReasoningContent) {
		fieldName, reasoning = chatReasoningFields[0], jsonText(" ")
	}
	if fieldName != "" && t.registerParam(fieldName) {
		w.key(fieldName).text(reasoning)
	}
	if len(details) == 0 || !t.registerParam("reasoning_details") {
		return
	}
	t.addStateErrorPhrases("signature", "encrypted")
	w.key("reasoning_details").write("[")
	for _, detail := range details {
		var detailType, format string
		var index int64
		fmt.Sscan(detail.kind[len(chatDetailKindPrefix):], &detailType, &index, &format)
		w.item(`{"type":`).string(detailType).key("index").int(index)
		w.writeOptionalText("format", escapeText([]byte(format))).writeOptionalText("id", detail.id)
		switch detailType {
		case "reasoning.encrypted":
			w.key("data").text(detail.blob)
		case "reasoning.summary":
			w.key("summary").text(detail.text)
		default:
			w.key("text").text(detail.text).writeOptionalText("signature", detail.blob)
		}
		w.write("}")
	}
	w.write("]")
}

const chatDetailKindPrefix = "detail " // chatDetailKindPrefix precedes an OpenRouter detail's type, index and format.

var (
	chatReasoningFields = [2]string{"reasoning_content", stateKindReasoningText}
	chatFinishReasons   = []string{
		stopEnd: "stop", stopCalls: "tool_calls", stopLength: "length", stopFilter: "content_filter",
	}
)

// A chatDecoder buffers tool calls until the response ends, because their chunks may be interleaved.
type chatDecoder struct {
	reasoning    reasoningState
	details      []reasoningState
	calls        []*bufferedCall
	callsByIndex map[int64]*bufferedCall
	hasRefusal   bool // finish_reason does not indicate a refusal.
}

func newChatDecoder() responseDecoder { return new(chatDecoder) }

func (d *chatDecoder) readResponse(b *responseBuilder, v jsonValue) {
	choice := v.get("choices").firstChild()
	if choice.get("message").isObject() {
		b.response.stop = stopEnd
	}
	d.readDelta(b, choice.get("message"), true)
	d.readFinishReason(b, choice)
}

func (d *chatDecoder) readEvent(b *responseBuilder, v jsonValue) (isTerminal bool) {
	choice := v.get("choices").firstChild()
	delta := choice.get("delta")
	// This fast path handles a delta that contains only a content string.
	if soleMember := delta.singleMember(); len(soleMember.text()) > 0 && string(soleMember.rawKey()) == "content" {
		d.endReasoning(b)
		b.addTextDelta(soleMember)
	} else if delta.exists() {
		d.readDelta(b, delta, false)
	} else if !b.hasStarted { // The stream consists of one event that contains the complete response.
		d.readDelta(b, choice.get("message"), true)
	}
	d.readFinishReason(b, choice)
	return false
}

func (d *chatDecoder) readDelta(b *responseBuilder, delta jsonValue, isComplete bool) {
	for _, name := range chatReasoningFields {
		if text := delta.get(name).text(); len(text) > 0 {
			d.reasoning.kind, d.reasoning.text = name, b.appendChunk(d.reasoning.text, text)
			b.addThinking(text)
			break
		}
	}
	for detail := range delta.get("reasoning_details").elements() {
		d.readDetail(b, detail)
	}
	for part := range delta.get("content").elements() {
		for thinkingPart := range part.get("thinking").elements() { // Mistral nests thinking parts in an array.
			b.addThinking(thinkingPart.get("text").orElse(thinkingPart).text())
		}
		d.addText(b, part.get("text").orElse(part).text())
	}
	if refusal := delta.get("refusal").text(); len(refusal) > 0 {
		d.hasRefusal = true
		d.addText(b, refusal)
	}
	for call := range delta.get("tool_calls").elements() {
		d.readCall(b, call, isComplete)
	}
}

func (d *chatDecoder) readFinishReason(b *responseBuilder, choice jsonValue) {
	reason := choice.get("finish_reason")
	if len(reason.text()) == 0 || reason.equalsString("null") { // Alibaba sends "null" instead of null.
		return
	}
	if isErrorValue(choice) {
		b.handleProviderError(choice)
	}
	b.setStopReason(reason.string(), "")
	nativeReason := choice.get("native_finish_reason").string() // OpenRouter maps unknown reasons to "stop".
	if _, isKnown := parseStopReason(nativeReason); isKnown && !b.response.isTruncated() {
		b.setStopReason(nativeReason, "")
	}
	matchedStop := choice.get("stop_reason") // vLLM reports the matched stop sequence.
	if matchedStop.isString() && slices.Contains(b.translation.stopSequences, matchedStop.string()) {
		b.response.stopSequence = matchedStop.string()
	}
}

func (d *chatDecoder) addText(b *responseBuilder, text jsonText) {
	if len(text) > 0 {
		d.endReasoning(b)
		b.addText(text)
	}
}

func (d *chatDecoder) endReasoning(b *responseBuilder) {
	if d.reasoning.kind != "" {
		b.addState(d.reasoning)
		d.reasoning = reasoningState{}
	}
}

// readDetail merges the streamed chunks of one reasoning_details entry.
func (d *chatDecoder) readDetail(b *responseBuilder, v jsonValue) {
	kind := fmt.Sprint(chatDetailKindPrefix, v.get("type").string(), " ", v.get("index").int(), " ",
		v.get("format").string())
	if lastIndex := len(d.details) - 1; lastIndex < 0 || d.details[lastIndex].kind != kind ||
		len(d.details[lastIndex].blob) > 0 {
		b.reserveBytes(len(kind) + 128)
		d.details = append(d.details, reasoningState{kind: kind, id: b.appendChunk(nil, v.get("id").text())})
	}
	detail := &d.details[len(d.details)-1]
	detail.text = b.appendChunk(detail.text, v.get("text").orElse(v.get("summary")).text())
	detail.blob = b.appendChunk(detail.blob, v.get("signature").orElse(v.get("data")).text())
}

func (d *chatDecoder) readCall(b *responseBuilder, v jsonValue, isComplete bool) {
	function := v.get("function")
	id, name, arguments := v.get("id").text(), function.get("name").text(), function.get("arguments").text()
	if function.get("arguments").isObject() {
		arguments = escapeText(function.get("arguments").compact())
	}
	index := v.get("index").int()
	call := d.callsByIndex[index]
	// Some servers send index 0, or no index, for every call. Other servers repeat the ID and name in each chunk.
	if call != nil && len(name) > 0 {
		hasOtherID := len(id) > 0 && call.id != "" && id.string() != call.id
		startsNewObject := bytes.HasSuffix(call.arguments, []byte("}")) &&
			bytes.HasPrefix(arguments, []byte(`{\"`)) && len(call.arguments) > 2
		if hasOtherID || call.name != "" && name.string() != call.name && len(call.arguments) > 0 ||
			len(id) == 0 && startsNewObject {
			call = nil
		}
	}
	if len(name) == 0 && len(id) > 0 && (call == nil || call.id != id.string()) {
		recentCalls := d.calls[max(0, len(d.calls)-64):]
		if index := slices.IndexFunc(recentCalls, func(candidate *bufferedCall) bool {
			return candidate.id == id.string()
		}); index >= 0 {
			call = recentCalls[index]
		}
	}
	if call == nil || isComplete {
		if len(id)+len(name)+len(arguments) == 0 || !b.reserveBytes(bufferedCallSize) {
			return
		}
		call = new(bufferedCall)
		if d.callsByIndex == nil {
			d.callsByIndex = map[int64]*bufferedCall{}
		}
		d.calls, d.callsByIndex[index] = append(d.calls, call), call
	}
	if call.id == "" && b.reserveBytes(len(id)) {
		call.id = id.string()
	}
	if len(name) > 0 && name.string() != call.name && len(call.name) < maxToolNameLength && b.reserveBytes(len(name)) {
		call.name += name.string()
	}
	b.appendArguments(call, arguments)
	if signature := v.get("extra_content").get("google").get("thought_signature"); signature.isSet() {
		call.signature = b.appendChunk(nil, signature.text())
	}
}

func (d *chatDecoder) flush(b *responseBuilder) {
	if d.hasRefusal {
		b.response.stop = stopFilter
	}
	d.endReasoning(b)
	for _, detail := range d.details {
		b.addState(detail)
	}
	for _, call := range d.calls {
		b.flushCall(call)
	}
}

func writeChatPrefix(w *jsonWriter, r *modelResponse, object string) *jsonWriter {
	w.write(`{"id":"chatcmpl-`).write(r.id).write(`","object":"`).write(object).write(`","created":`).int(r.created)
	return w.write(`,"model":`).raw(r.quotedModel).write(`,"choices":[`)
}

func writeChatCall(w *jsonWriter, block *responseBlock) {
	w.key("id").string(block.callID)
	if block.tool.style == styleFreeform {
		w.write(`,"type":"custom","custom":{"name":`).string(block.tool.name).key("input").text(block.text).write("}}")
	} else {
		w.write(`,"type":"function","function":{"name":`).string(block.tool.name)
		w.key("arguments").writeQuoted(block.arguments).write("}}")
	}
}

// writeChatThinking writes text as reasoning_content. For a lenient request it also writes the reasoning field, which
// Ollama clients read.
func writeChatThinking(w *jsonWriter, r *modelResponse, text jsonText) *jsonWriter {
	if r.isLenient {
		w.writeOptionalText("reasoning", text)
	}
	return w.writeOptionalText("reasoning_content", text)
}

func writeChatLogprobs(w *jsonWriter, r *modelResponse) *jsonWriter {
	if len(r.logprobs) > 0 {
		w.write(`,"logprobs":{"content":[`).raw(r.logprobs[1:]).write("]}")
		r.logprobs = r.logprobs[:0]
	}
	return w
}

func writeChatResponse(w *jsonWriter, r *modelResponse) {
	var texts [callBlock + 1]jsonText
	for _, block := range r.blocks {
		texts[block.kind] = append(texts[block.kind], block.text...)
	}
	writeChatPrefix(w, r, "chat.completion").write(`{"index":0,"message":{"role":"assistant","content":`)
	if texts[textBlock] == nil && r.callCount > 0 {
		w.write("null")
	} else {
		w.text(texts[textBlock])
	}
	writeChatThinking(w.write(`,"refusal":null`), r, texts[thinkingBlock])
	if r.callCount > 0 {
		w.key("tool_calls").write("[")
		for i := range r.blocks {
			if r.blocks[i].kind == callBlock {
				writeChatCall(w.item("{"), &r.blocks[i])
			}
		}
		w.write("]")
	}
	w.write("}")
	if r.logprobs == nil {
		w.write(`,"logprobs":null`)
	}
	writeChatLogprobs(w, r).key("finish_reason").string(chatFinishReasons[r.stop]).write("}]")
	w.writeOpenAIUsage(r.usage, "prompt_tokens", "completion_tokens").write("}")
}

func writeChatEvent(w *jsonWriter, r *modelResponse, event responseEvent) {
	endChunk := func(w *jsonWriter) { writeChatLogprobs(w.write("}"), r).write(`,"finish_reason":null}]}` + "\n\n") }
	writePrefix := func() *jsonWriter { return writeChatPrefix(w.write("data: "), r, "chat.completion.chunk") }
	beginDelta := func() *jsonWriter { return writePrefix().write(`{"index":0,"delta":{`) }
	switch _, block := r.lastBlock(); {
	case event.kind == eventResponseStart:
		beginDelta().write(`"role":"assistant","content":""},"finish_reason":null}]}` + "\n\n")
	case event.kind == eventBlockDelta && block.kind == textBlock:
		endChunk(beginDelta().write(`"content":`).text(event.text))
	case event.kind == eventBlockDelta:
		endChunk(writeChatThinking(beginDelta(), r, event.text))
	case event.kind == eventBlockStart && block.kind == callBlock:
		writeChatCall(beginDelta().write(`"tool_calls":[{"index":`).int(int64(r.callCount-1)), block)
		endChunk(w.write("]"))
	case event.kind == eventKeepalive:
		endChunk(beginDelta())
	case event.kind == eventResponseEnd:
		writeChatLogprobs(beginDelta().write("}"), r).key("finish_reason").string(chatFinishReasons[r.stop]).
			write("}]}\n\n")
		if r.streamsUsage {
			writePrefix().write("]").writeOpenAIUsage(r.usage, "prompt_tokens", "completion_tokens").write("}\n\n")
		}
		w.write("data: [DONE]\n\n")
	case event.kind == eventError:
		w.write("data: ").raw(encodeOpenAIError(r.failure)).write("\n\n")
	}
}
