package main

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// This file implements Google's generateContent API. The request code precedes the response code.

var geminiToolChoices = []string{choiceUnspecified: "", choiceAuto: "AUTO", choiceNone: "NONE", choiceRequired: "ANY"}

func readGeminiRequest(c *conversation, request jsonValue) {
	request = request.getAnyCase("generateContentRequest").orElse(request)
	c.rejectIfSet(request, "content stored by Google", "cachedContent")
	readGeminiConfig(c, request.getAnyCase("generationConfig"))
	for group := range request.get("tools").elements() {
		for member := range group.members() {
			if member.exists() && !matchesAnyCase(member.name(), "functionDeclarations") {
				c.addHostedTool(string(member.name()))
			}
		}
		for v := range group.getAnyCase("functionDeclarations").elements() {
			tool := toolSpec{description: c.requireText(v.get("description"))}
			tool.name, tool.schema =
				v.get("name").string(), v.getAnyCase("parametersJsonSchema").orElse(v.get("parameters"))
			c.addTool(tool)
		}
	}
	callingConfig := request.getAnyCase("toolConfig").getAnyCase("functionCallingConfig")
	c.choice = toolChoice(max(0, slices.Index(geminiToolChoices, strings.ToUpper(callingConfig.get("mode").string()))))
	for name := range callingConfig.getAnyCase("allowedFunctionNames").elements() {
		c.allowedTools = append(c.allowedTools, toolName{name: name.string()})
	}

	system := request.getAnyCase("systemInstruction")
	for part := range system.get("parts").orElse(system).elements() {
		c.addMessage("system", readGeminiPart(c, nil, part))
	}
	// Clients store the chunks of a streamed text as separate parts, or even as separate contents entries.
	var textChunks [][]byte
	var scratch []turnPart
	flushTextChunks := func() {
		if len(textChunks) == 0 {
			return
		}
		if len(textChunks) > 1 {
			textChunks[0] = bytes.Join(textChunks, nil)
		}
		scratch, textChunks = c.appendText(scratch[:0], textChunks[0]), textChunks[:0]
		c.addMessage("assistant", scratch)
	}
	for content := range request.get("contents").elements() {
		role := normalizeName(content.get("role").string())
		switch role {
		case "model":
			role = "assistant"
		case "", "function", "tool":
			role = "user"
		}
		if !content.isObject() {
			c.reject("contents", "must be an array of objects")
		}
		if role != "assistant" {
			flushTextChunks()
			c.addMessage(role, nil)
		}
		for part := range content.get("parts").elements() {
			call, result := part.getAnyCase("functionCall"), part.getAnyCase("functionResponse")
			switch text := part.get("text"); {
			case part.get("thought").isTrue() && !call.exists():
			case call.exists():
				flushTextChunks()
				c.restoreState(part.getAnyCase("thoughtSignature").text())
				name := call.get("name").string()
				c.registerPendingCall("name "+name,
					c.addCall(call.get("id").string(), toolName{name: name}, c.parseCallArguments(call.get("args"))))
			case result.exists():
				flushTextChunks()
				readGeminiResult(c, result)
			case role == "assistant" && text.isString():
				textChunks = append(textChunks, text.text())
			default:
				flushTextChunks()
				scratch = readGeminiPart(c, scratch[:0], part)
				c.addMessage(role, scratch)
			}
		}
	}
	flushTextChunks()
}

func readGeminiConfig(c *conversation, config jsonValue) {
	if config.getAnyCase("candidateCount").float() > 1 {
		c.rejectUntranslatable("candidateCount", "multiple candidates")
	}
	for modality := range config.getAnyCase("responseModalities").elements() {
		if normalizeName(modality.string()) != "text" {
			c.rejectUntranslatable("responseModalities", "non-text output")
		}
	}
	c.rejectIfSet(config, "non-text output", "speechConfig", "imageConfig")
	readNumber := func(name string) jsonValue { return c.requireNumber(config.getAnyCase(name)) }
	c.sampling = sampling{
		temperature: readNumber("temperature"), topP: readNumber("topP"), topK: readNumber("topK"),
		seed:            readNumber("seed"),
		presencePenalty: readNumber("presencePenalty"), frequencyPenalty: readNumber("frequencyPenalty"),
	}
	c.setOutputLimit(config.getAnyCase("maxOutputTokens"))
	c.setStopSequences(config.getAnyCase("stopSequences"))
	var textFormat jsonValue
	for format := range config.getAnyCase("responseFormat").elements() {
		c.rejectIfSet(format, "non-text output", "audio", "image", "video")
		textFormat = textFormat.orElse(format.get("text"))
	}
	schema := config.getAnyCase("responseJsonSchema").orElse(config.getAnyCase("responseSchema")).
		orElse(textFormat.get("schema"))
	switch mediaType := normalizeName(config.getAnyCase("responseMimeType").
		orElse(textFormat.getAnyCase("mimeType")).string()); {
	case mediaType == "text/x.enum":
		c.addInstruction("Answer with exactly one of these values, without quotes: " +
			string(schema.get("enum").compact()))
	case strings.HasSuffix(mediaType, "json") || schema.exists():
		c.format = responseFormat{isJSON: true, schema: schema}
	}
	thinking := config.getAnyCase("thinkingConfig")
	c.reasoning.isEnabled = thinking.getAnyCase("includeThoughts").isTrue()
	c.reasoning.isVisible = c.reasoning.isEnabled
	if budget := thinking.getAnyCase("thinkingBudget"); budget.isNumber() {
		c.setThinkingBudget(budget.int())
	}
	c.setEffort(thinking.getAnyCase("thinkingLevel"))
}

func readGeminiPart(c *conversation, parts []turnPart, part jsonValue) []turnPart {
	inlineData, fileData := part.getAnyCase("inlineData"), part.getAnyCase("fileData")
	details := inlineData.orElse(fileData)
	file := attachment{param: "inlineData", mediaType: details.getAnyCase("mimeType").string()}
	file.name = details.getAnyCase("displayName").text()
	switch {
	case inlineData.exists():
		file.data = inlineData.get("data").text()
		return c.appendFile(parts, file)
	case fileData.exists():
		fileURI := fileData.getAnyCase("fileUri")
		if rawURL := fileURI.string(); !strings.HasPrefix(rawURL, "http") ||
			containsAny(rawURL, "//generativelanguage.googleapis.com/", "/v1beta/files/", "youtube.com/", "youtu.be/") {
			c.rejectUntranslatable("fileData.fileUri", "file URIs that only Google can access")
		}
		file.param = "fileData.fileUri"
		return c.appendFileURL(parts, file, fileURI.text())
	case part.isString():
		return c.appendText(parts, part.text())
	case !part.isObject():
		c.reject("parts", "must be an array of objects")
	}
	code, output := part.getAnyCase("executableCode").get("code"), part.getAnyCase("codeExecutionResult").get("output")
	return c.appendText(parts, c.requireText(part.get("text").orElse(code).orElse(output)))
}

// readGeminiResult matches the result v to its call by ID, or else by name and order, because Gemini CLI generates a
// result ID even if the call has no ID.
func readGeminiResult(c *conversation, v jsonValue) {
	var call *toolCall
	if id := v.get("id").string(); id != "" {
		call = c.findPendingCall(id)
	}
	if call == nil {
		call = c.findPendingCall("name " + v.get("name").string())
	}
	response := v.get("response")
	text, soleMember := response.text(), response.singleMember()
	if soleMember.isString() && (soleMember == response.get("output") || soleMember == response.get("error")) {
		text = soleMember.text()
	} else if response.isSet() && !response.isString() {
		text = escapeText(response.compactIfSmall())
	}
	parts := c.appendText(nil, text)
	for part := range v.get("parts").elements() {
		parts = readGeminiPart(c, parts, part)
	}
	c.addResult(call, parts, response.get("error").isSet() && !response.get("output").exists())
}

func removeGeminiState(e *stateEditor, request jsonValue) {
	for content := range request.getAnyCase("generateContentRequest").orElse(request).get("contents").elements() {
		for part := range content.get("parts").elements() {
			e.replaceCallID(part.getAnyCase("functionCall").orElse(part.getAnyCase("functionResponse")).get("id"))
			if signature := part.getAnyCase("thoughtSignature"); e.isForeign(signature) {
				original := decodeEnvelope(signature.text(), e.issuer).findCallSignature()
				e.replace(signature, `"`+cmp.Or(string(original), signaturePlaceholder)+`"`)
			}
		}
	}
}

func getGeminiMethod(op operation) string {
	switch {
	case op.countTokens:
		return ":countTokens"
	case op.stream:
		return ":streamGenerateContent"
	}
	return ":generateContent"
}

// buildGeminiPath returns the request path for model. It escapes the slashes in model only if they would allow path
// traversal.
func buildGeminiPath(op operation, model string) string {
	escaped := url.PathEscape(model)
	if !containsAny(model, "..", "./") {
		escaped = strings.ReplaceAll(escaped, "%2F", "/")
	}
	return "/models/" + escaped + getGeminiMethod(op)
}

func prepareGeminiRequest(_ http.Header, stream bool) (query string) {
	if stream {
		return "alt=sse"
	}
	return ""
}

func writeGeminiRequest(w *jsonWriter, c *conversation, t *translation) {
	c.encloseInUserTurns()
	hasFormat := c.format.isJSON && !(len(c.tools) > 0 && t.target.spec.hasTrait(noJSONWithTools)) &&
		t.registerParam("responseMimeType", "response mime type", "responseJsonSchema", "json mode")
	if c.format.isJSON && !hasFormat {
		c.addJSONInstruction()
	}
	w.write("{")
	if t.request.countTokens {
		w.key("generateContentRequest").write(`{"model":`).
			string("models/" + strings.TrimPrefix(t.target.model, "models/"))
		defer w.write("}")
	} else {
		writeGeminiConfig(w, c, t, hasFormat)
	}
	writeGeminiTools(w, c)
	if len(c.system) > 0 {
		w.key("systemInstruction").write(`{"parts":[{"text":`).writeJoinedText("", c.system).write("}]}")
	}
	w.key("contents").write("[")
	for _, turn := range c.turns {
		if turn.isAssistant {
			w.item(`{"role":"model","parts":[`)
		} else {
			writeGeminiResults(w.item(`{"role":"user","parts":[`), turn.calls, t)
		}
		writeGeminiParts(w, turn, t)
		w.write("]}")
	}
	w.write("]}")
}

func writeGeminiParts(w *jsonWriter, turn turn, t *translation) {
	var leadingSignature jsonText
	for _, part := range turn.parts {
		if state := part.state; state != nil {
			t.addStateErrorPhrases("signature", "thought_signature")
			if leadingSignature == nil && state.kind == geminiTextSignature {
				leadingSignature = state.blob
			}
		}
	}
	turn.visitSignedParts(true, func(part turnPart, signature jsonText) {
		if leadingSignature != nil && (signature == nil || string(signature) == signaturePlaceholder) {
			signature = leadingSignature
		}
		leadingSignature = nil
		if part.call == nil {
			writeGeminiPart(w, part)
		} else {
			writeGeminiCallName(w.item(`{"functionCall":{`), part.call).key("args").raw(part.call.arguments).write("}}")
		}
		w.reopen().writeOptionalText("thoughtSignature", signature).write("}")
	})
}

func writeGeminiCallName(w *jsonWriter, call *toolCall) *jsonWriter {
	if call.issuedID != "" {
		w.key("id").string(call.issuedID)
	}
	return w.key("name").string(call.alias)
}

func writeGeminiPart(w *jsonWriter, part turnPart) {
	switch f := part.file; {
	case f == nil:
		w.item(`{"text":`).text(part.text).write("}")
	case f.url != nil:
		w.item(`{"fileData":{"mimeType":`).string(f.mediaType).key("fileUri").text(f.url).write("}}")
	default:
		w.item(`{"inlineData":{"mimeType":`).string(f.mediaType).key("data").text(f.data).write("}}")
	}
}

func writeGeminiResults(w *jsonWriter, calls []*toolCall, t *translation) {
	var siblingParts []turnPart
	for _, call := range calls {
		fieldName := "output"
		if call.isError {
			fieldName = "error"
		}
		writeGeminiCallName(w.item(`{"functionResponse":{`), call).key("response").write("{")
		w.key(fieldName).writeJoinedText("", call.result).write("}")
		for _, part := range call.result {
			switch {
			case part.file == nil:
			case part.file.url != nil || !t.target.spec.hasTrait(filesInToolResults):
				siblingParts = append(siblingParts, part)
			case bytes.HasSuffix(w.bytes, []byte("]")):
				writeGeminiPart(w.reopen(), part)
				w.write("]")
			default:
				writeGeminiPart(w.key("parts").write("["), part)
				w.write("]")
			}
		}
		w.write("}}")
	}
	for _, part := range siblingParts {
		writeGeminiPart(w, part)
	}
}

func writeGeminiTools(w *jsonWriter, c *conversation) {
	if len(c.tools) == 0 {
		return
	}
	w.key("tools").write(`[{"functionDeclarations":[`)
	for _, tool := range c.tools {
		w.item(`{"name":`).string(tool.alias).writeOptionalText("description", tool.description)
		w.key("parametersJsonSchema").writeToolSchema(tool, schemaStyle{noRefSiblings: true}).write("}")
	}
	w.write("]}]")
	if c.choice != choiceUnspecified {
		w.key("toolConfig").write(`{"functionCallingConfig":{"mode":`).string(geminiToolChoices[c.choice])
		if c.findForcedAlias() != "" {
			w.key("allowedFunctionNames").writeStrings([]string{c.findForcedAlias()})
		}
		w.write("}}")
	}
}

func writeGeminiConfig(w *jsonWriter, c *conversation, t *translation, hasFormat bool) {
	const maxStops = 5
	w.key("generationConfig").write("{")
	if limit := t.clampOutputLimit(c.maxOutput); limit > 0 && t.registerParam("maxOutputTokens") {
		w.key("maxOutputTokens").int(limit)
	}
	t.writeNumber(w, "temperature", c.sampling.temperature, 0, 2)
	t.writeNumber(w, "topP", c.sampling.topP, 0, 1)
	t.writeTopK(w, "topK", c.sampling.topK)
	t.writeSeedAndPenalties(w, c.sampling, "presencePenalty", "frequencyPenalty", 1<<31-1)
	t.writeStopSequences(w, "stopSequences", c.stopSequences, maxStops)
	if hasFormat {
		w.key("responseMimeType").write(`"application/json"`)
		if c.format.schema.exists() {
			w.key("responseJsonSchema").writeSchema(c.format.schema, schemaStyle{noRefSiblings: true})
		}
	}
	if config := c.reasoning; (config.isVisible || config.effort != "") &&
		!t.target.spec.hasTrait(noThinking) && t.registerParam("thinkingConfig", "thinking") {
		w.key("thinkingConfig").write("{")
		if config.isVisible {
			w.key("includeThoughts").write("true")
		}
		if config.effort != "" && t.target.spec.hasTrait(usesEffortLevels) &&
			t.registerParam("thinkingLevel", "thinking level") {
			w.key("thinkingLevel").string(strings.ToUpper(t.target.spec.findNearestEffort(config.effort)))
		} else if config.effort != "" && t.registerParam("thinkingBudget", "thinking budget", "budget") {
			budget := max(config.resolveBudget(), t.target.spec.minThinkingBudget)
			w.key("thinkingBudget").int(min(budget, cmp.Or(t.target.spec.maxThinkingBudget, 24_576)))
		}
		w.write("}")
	}
	w.write("}")
}

// geminiTextSignature is the kind of an optional reasoning state: Gemini 2.5 signs the first part of a turn,
// regardless of its type.
const geminiTextSignature = "text"

var geminiFinishReasons = []string{stopEnd: "STOP", stopCalls: "STOP", stopLength: "MAX_TOKENS", stopFilter: "SAFETY"}

// A geminiDecoder is stateless, because each event has the format of a non-streaming response and tool calls are
// never split across events.
type geminiDecoder struct{}

func newGeminiDecoder() responseDecoder { return geminiDecoder{} }

func (geminiDecoder) flush(*responseBuilder) {}

func (d geminiDecoder) readResponse(b *responseBuilder, v jsonValue) {
	if v.get("candidates").isSet() {
		b.response.stop = stopEnd
	}
	d.readEvent(b, v)
}

func (geminiDecoder) readEvent(b *responseBuilder, v jsonValue) (isTerminal bool) {
	candidate := v.get("candidates").firstChild()
	for part := range candidate.get("content").get("parts").elements() {
		call := part.get("functionCall")
		state := reasoningState{kind: geminiTextSignature, blob: bytes.Clone(part.get("thoughtSignature").text())}
		if call.exists() {
			state.kind = stateKindCallSignature
		}
		if len(state.blob) > 0 {
			b.addState(state)
		}
		switch {
		case call.exists():
			arguments := cmp.Or(string(call.get("args").raw()), "{}")
			b.addCall(call.get("id").string(), call.get("name").string(), []byte(arguments))
		case part.get("thought").isTrue():
			b.addThinking(part.get("text").text())
		case part.get("inlineData").exists():
			b.fail(newUpstreamResponseError("contains an image or audio (inlineData), which cannot be translated"))
		default:
			b.addText(part.get("text").text())
		}
	}
	switch reason := candidate.get("finishReason").text(); string(reason) {
	case "", "FINISH_REASON_UNSPECIFIED":
		if v.get("promptFeedback").get("blockReason").isSet() {
			b.response.stop = stopFilter
		}
	default:
		b.setStopReason(reason.string(), candidate.get("finishMessage").string())
	}
	return false
}

func encodeGeminiError(e *apiError) []byte {
	errorStatus := e.lookupErrorType(map[int]string{
		400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 402: "FAILED_PRECONDITION", 403: "PERMISSION_DENIED",
		404: "NOT_FOUND", 408: "DEADLINE_EXCEEDED", 429: "RESOURCE_EXHAUSTED", 500: "INTERNAL", 502: "UNAVAILABLE",
		503: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED", statusOverloaded: "UNAVAILABLE",
	})
	w := new(jsonWriter).write(`{"error":{"code":`).int(int64(e.status))
	w.key("message").writeRedacted(e.message).key("status").string(errorStatus)
	if e.code != "" {
		w.key("details").write(`[{"@type":"type.googleapis.com/google.rpc.ErrorInfo","reason":`).
			writeRedacted(e.code).write("}]")
	}
	return w.write("}}").bytes
}

func formatGeminiOverflow(usedTokens, maxTokens int64) string {
	if maxTokens == 0 {
		return "The input token count exceeds the maximum number of tokens allowed"
	}
	return fmt.Sprintf("The input token count (%d) exceeds the maximum number of tokens allowed (%d)",
		usedTokens, maxTokens)
}

// writeGeminiObject writes a non-streaming response or one stream event. If blocks is empty, it writes one empty text
// part.
func writeGeminiObject(w *jsonWriter, r *modelResponse, isLast bool, blocks ...responseBlock) {
	w.write(`{"candidates":[{"content":{"role":"model","parts":[`)
	if len(blocks) == 0 {
		w.write(`{"text":""}`)
	}
	for _, block := range blocks {
		switch block.kind {
		case callBlock:
			w.item(`{"functionCall":{"id":`).string(block.callID).key("name").string(block.tool.name)
			w.key("args").raw(block.arguments).write("}")
			w.writeOptionalText("thoughtSignature", block.state).write("}")
		case thinkingBlock:
			w.item(`{"text":`).text(block.text).write(`,"thought":true}`)
		default:
			w.item(`{"text":`).text(block.text).write("}")
		}
	}
	w.write(`]},"index":0`)
	if isLast {
		usage := r.usage
		w.key("finishReason").string(geminiFinishReasons[r.stop])
		w.write(`}],"usageMetadata":{"promptTokenCount":`).int(usage.input.value)
		w.key("candidatesTokenCount").int(max(0, usage.output.value-usage.reasoning.value))
		w.key("totalTokenCount").int(usage.input.value + usage.output.value)
		if usage.cached.value > 0 {
			w.key("cachedContentTokenCount").int(usage.cached.value)
		}
		if usage.reasoning.value > 0 {
			w.key("thoughtsTokenCount").int(usage.reasoning.value)
		}
		w.write("}")
	} else {
		w.write("}]")
	}
	w.write(`,"modelVersion":`).raw(r.quotedModel).write(`,"responseId":"`).write(r.id).write(`"}`)
}

func writeGeminiResponse(w *jsonWriter, r *modelResponse) { writeGeminiObject(w, r, true, r.blocks...) }

func writeGeminiEvent(w *jsonWriter, r *modelResponse, event responseEvent) {
	prefix, suffix, finalSuffix := "data: ", "\n\n", "\n\n"
	if r.isJSONArray {
		prefix, suffix, finalSuffix = "", ",\n", "]"
	}
	switch _, block := r.lastBlock(); {
	case event.kind == eventResponseStart && r.isJSONArray:
		w.write("[")
	case event.kind == eventBlockDelta:
		writeGeminiObject(w.write(prefix), r, false, responseBlock{kind: block.kind, text: event.text})
		w.write(suffix)
	case event.kind == eventBlockStart && block.kind == callBlock:
		writeGeminiObject(w.write(prefix), r, false, *block)
		w.write(suffix)
	case event.kind == eventKeepalive: // Gemini CLI exits with an error if it receives an SSE comment.
		writeGeminiObject(w.write(prefix), r, false)
		w.write(suffix)
	case event.kind == eventResponseEnd:
		writeGeminiObject(w.write(prefix), r, true)
		w.write(finalSuffix)
	case event.kind == eventError:
		w.write(prefix).raw(encodeGeminiError(r.failure)).write(finalSuffix)
	case event.kind == eventErrorTrailer && !r.isJSONArray: // Google's JavaScript SDK detects only unframed errors.
		w.raw(encodeGeminiError(r.failure))
	}
}
