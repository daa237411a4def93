package main

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// This file contains the code shared by the Chat Completions and Responses APIs. Chat Completions nests some fields
// that are top-level in the Responses API, so the parsers check both locations.

func encodeOpenAIError(e *apiError) []byte {
	errorType := e.lookupErrorType(map[int]string{
		400: "invalid_request_error", 429: "rate_limit_error", 500: "api_error",
	})
	w := new(jsonWriter).write(`{"error":{"message":`).writeRedacted(e.message).key("type").string(errorType)
	for _, member := range [][2]string{{"param", e.param}, {"code", e.code}} {
		if member[1] == "" {
			w.key(member[0]).write("null")
		} else {
			w.key(member[0]).writeRedacted(member[1])
		}
	}
	return w.write("}}").bytes
}

func formatOpenAIOverflow(usedTokens, maxTokens int64) string {
	if maxTokens == 0 {
		return "Your input exceeds the context window of this model"
	}
	return fmt.Sprintf("This model's maximum context length is %d tokens, "+
		"and your input of %d tokens exceeds the context window", maxTokens, usedTokens)
}

// unwrapTypedObject returns the object member named by v's type field, or else v's function member, or else v.
func unwrapTypedObject(v jsonValue) jsonValue {
	if member := v.get(v.get("type").string()); member.isObject() {
		return member
	}
	return v.get("function").orElse(v)
}

func (c *conversation) readOpenAISettings(request, format jsonValue) {
	c.stream = request.get("stream").isTrue()
	c.sampling.temperature, c.sampling.topP =
		c.requireNumber(request.get("temperature")), c.requireNumber(request.get("top_p"))
	c.disablesParallelCalls, c.cacheKey =
		request.get("parallel_tool_calls").isFalse(), request.get("prompt_cache_key").string()
	for tool := range c.requireArray(request.get("tools")).elements() {
		if !c.isLenient || unwrapTypedObject(tool).get("name").isSet() {
			c.readOpenAITool(tool, "", nil)
		}
	}
	c.readOpenAIFormat(format)
	if !c.isLenient {
		c.readOpenAIToolChoice(request.get("tool_choice"))
	}
}

func (c *conversation) readOpenAIFormat(format jsonValue) {
	formatType := format.get("type")
	c.format = responseFormat{isJSON: formatType.equalsString("json_object") || formatType.equalsString("json_schema")}
	if c.format.isJSON {
		format = unwrapTypedObject(format)
		c.format.schema, c.format.name = format.get("schema"), format.get("name").string()
		c.format.isStrict = format.get("strict").isTrue()
	}
}

func (c *conversation) readOpenAIToolChoice(choice jsonValue) {
	details := unwrapTypedObject(choice)
	mode := choice
	switch choiceType := choice.get("type"); {
	case choiceType.equalsString("allowed_tools"):
		mode = details.get("mode")
		for tool := range details.get("tools").elements() {
			c.allowedTools = append(c.allowedTools, toolName{name: unwrapTypedObject(tool).get("name").string()})
		}
	case choiceType.equalsString("function") || choiceType.equalsString("custom"):
		c.choice, c.allowedTools =
			choiceRequired, []toolName{{details.get("namespace").string(), details.get("name").string()}}
		return
	case choiceType.exists():
		mode = choiceType
	}
	if index := slices.Index(openAIToolChoices, mode.string()); index >= 0 {
		c.choice = toolChoice(index)
	} else {
		c.rejectUntranslatable("tool_choice", "forcing "+formatExcerpt(mode.string()))
	}
}

var openAIToolChoices = []string{
	choiceUnspecified: "", choiceAuto: "auto", choiceNone: "none", choiceRequired: "required",
}

const (
	freeformSchema = `{"type":"object","properties":{"input":{"type":"string",` +
		`"description":"The tool's whole input, as plain text."}},"required":["input"]}`
	searchToolName = "tool_search"
)

func (c *conversation) readOpenAITool(v jsonValue, namespace string, namespaceDescription jsonText) {
	details := unwrapTypedObject(v)
	tool := toolSpec{description: c.requireText(details.get("description")), schema: details.get("parameters"),
		isStrict: details.get("strict").isTrue(),
		toolName: toolName{namespace, details.get("name").string()}}
	if len(namespaceDescription) > 0 {
		tool.description = slices.Concat(namespaceDescription, jsonText(paragraphBreak), tool.description)
	}
	switch toolType := v.get("type").string(); {
	case toolType == "namespace" && namespace == "" && len(tool.name) <= maxToolNameLength:
		for nestedTool := range v.get("tools").elements() {
			c.readOpenAITool(nestedTool, tool.name, tool.description)
			tool.description = nil // Only the first tool includes the namespace description.
		}
		return
	case toolType == "custom":
		tool.style = styleFreeform
		if grammar := unwrapTypedObject(details.get("format")); grammar.get("definition").isSet() {
			tool.description = slices.Concat(tool.description,
				jsonText(paragraphBreak+`The argument \"input\" must follow this `),
				grammar.get("syntax").text(), jsonText(` grammar:\n`), grammar.get("definition").text())
		}
	case toolType == searchToolName && v.get("execution").equalsString("client"):
		tool.style, tool.name = styleSearch, searchToolName
	case toolType != "function" && (toolType != "" || tool.name == "") && !c.isLenient:
		c.addHostedTool(toolType)
		return
	}
	c.addTool(tool)
}

func wrapFreeformInput(input jsonValue) []byte {
	return slices.Concat([]byte(`{"input":"`), input.text(), []byte(`"}`))
}

// readOpenAIContent appends content, which is a string or an array of content parts, to parts.
func (c *conversation) readOpenAIContent(parts []turnPart, content jsonValue) []turnPart {
	for part := range content.elements() {
		switch partType := part.get("type").text(); string(partType) {
		case "text", "input_text", "output_text":
			parts = c.appendText(parts, c.requireText(part.get("text")))
		case "refusal":
			parts = c.appendText(parts, part.get("refusal").text())
		case "image_url", "input_image":
			c.rejectIfSet(part, "stored files", "file_id")
			fileURL := part.get("image_url")
			parts = c.appendFileURL(parts, attachment{param: "image_url"}, fileURL.get("url").orElse(fileURL).text())
		case "file", "input_file":
			details := unwrapTypedObject(part)
			c.rejectIfSet(details, "stored files", "file_id")
			file := attachment{param: "file_data", mediaType: pdfMediaType, name: details.get("filename").text()}
			if fileURL := details.get("file_url"); fileURL.isSet() {
				file.param = "file_url"
				parts = c.appendFileURL(parts, file, fileURL.text())
			} else if data := details.get("file_data").text(); bytes.HasPrefix(data, []byte("data:")) {
				parts = c.appendFileURL(parts, file, data)
			} else {
				file.data = data
				parts = c.appendFile(parts, file)
			}
		case "":
			if !part.isString() {
				c.reject("content", "must be a string, or an array of parts that each have a type")
			}
			parts = c.appendText(parts, part.text())
		case "encrypted_content": // Codex sends subagent tasks in this type, which only OpenAI encrypts.
			if bytes.HasPrefix(part.get("encrypted_content").text(), []byte("gAAAA")) {
				c.rejectUntranslatable("encrypted_content", "text that OpenAI has encrypted")
			}
			parts = c.appendText(parts, part.get("encrypted_content").text())
		case "thinking", "redacted_thinking", "reasoning": // Some libraries retain other vendors' thinking blocks.
		default:
			c.rejectUntranslatable(partType.string(), "this content type")
		}
	}
	return parts
}

// writeOpenAIFunction writes the name, description and parameters of tool, and reports whether strict mode can be
// enabled.
func (t *translation) writeOpenAIFunction(w *jsonWriter, tool *toolSpec) (isStrict bool) {
	w.key("name").string(tool.alias).writeOptionalText("description", tool.description)
	w.key("parameters").writeToolSchema(tool, t.getToolSchemaStyle())
	return tool.isStrict && isSimpleObjectSchema(tool.schema) && isStrictSchema(tool.schema) &&
		t.registerParam("strict")
}

// writeOpenAIToolChoice writes tool_choice and parallel_tool_calls. prefix and suffix are the JSON syntax around the
// name of a forced tool.
func (t *translation) writeOpenAIToolChoice(w *jsonWriter, c *conversation, prefix, suffix string) {
	if alias := c.findForcedAlias(); alias != "" {
		w.key("tool_choice").write(prefix).string(alias).write(suffix)
	} else if c.choice != choiceUnspecified {
		w.key("tool_choice").string(openAIToolChoices[c.choice])
	}
	if c.disablesParallelCalls && t.registerParam("parallel_tool_calls") {
		w.key("parallel_tool_calls").write("false")
	}
}

// resolveOpenAIFormat returns the response format type to request, or "" for none. It adds the constraints that the
// type cannot express to the system prompt.
func (t *translation) resolveOpenAIFormat(c *conversation) string {
	hasObjectRoot := isSimpleObjectSchema(c.format.schema)
	switch {
	case !c.format.isJSON:
		return ""
	case hasObjectRoot && !t.target.spec.hasTrait(noResponseSchema) &&
		t.registerParam("json_schema", "response_format", "text format"):
		return "json_schema"
	}
	// OpenAI's json_object mode requires the word "JSON" in the prompt.
	containsJSONKeyword := func(part turnPart) bool { return bytes.Contains(part.text, []byte("JSON")) }
	if c.format.schema.exists() || !slices.ContainsFunc(c.system, containsJSONKeyword) {
		c.addJSONInstruction()
	}
	if (hasObjectRoot || !c.format.schema.exists()) &&
		t.registerParam("json_object", "response_format", "text format") {
		return "json_object"
	}
	return ""
}

func (t *translation) writeOpenAISchema(w *jsonWriter, format responseFormat) {
	w.key("name").string(toolName{name: cmp.Or(format.name, "answer")}.buildAlias(false))
	w.key("schema").writeObjectSchema(format.schema, t.getFormatSchemaStyle())
	w.key("strict").bool(format.isStrict && isStrictSchema(format.schema))
}

func (t *translation) writeOpenAISampling(w *jsonWriter, c *conversation, effort string) (isSupported bool) {
	if !t.target.spec.acceptsSampling(effort) {
		return false
	}
	t.writeNumber(w, "temperature", c.sampling.temperature, 0, 2)
	t.writeNumber(w, "top_p", c.sampling.topP, 0, 1)
	return true
}

// writeCacheParams enables prompt caching for Claude models behind a gateway. For OpenAI it writes prompt_cache_key,
// by default a hash of the prompt prefix, so that all requests of a conversation use the same cache.
func (t *translation) writeCacheParams(w *jsonWriter, c *conversation) {
	const hashedPrefixLength, maxKeyLength = 1024, 64
	if t.target.spec.hasTrait(supportsCacheControl) && t.target.spec.hasTrait(supportsMessagesAPI) &&
		t.registerParam("cache_control") {
		w.key("cache_control").write(`{"type":"ephemeral"}`)
	}
	if !t.target.spec.hasTrait(servedByOpenAI) || !t.registerParam("prompt_cache_key") {
		return
	}
	key := c.cacheKey
	if key == "" || len(key) > maxKeyLength {
		for _, parts := range [][]turnPart{c.system, c.turns[0].parts} {
			if len(parts) > 0 {
				key += string(parts[0].text[:min(len(parts[0].text), hashedPrefixLength)])
			}
		}
		key = computeShortHash(key, 32)
	}
	w.key("prompt_cache_key").string(key)
}

func (w *jsonWriter) writeFileName(f *attachment) *jsonWriter {
	name := cmp.Or(f.name.string(), "document")
	if !strings.HasSuffix(normalizeName(name), ".pdf") {
		name += ".pdf"
	}
	return w.key("filename").string(name)
}

func (w *jsonWriter) writeOpenAIUsage(usage tokenCounts, inputField, outputField string) *jsonWriter {
	w.key("usage").write("{").key(inputField).int(usage.input.value).key(outputField).int(usage.output.value)
	w.key("total_tokens").int(usage.input.value + usage.output.value)
	w.key(inputField + "_details").write(`{"cached_tokens":`).int(usage.cached.value)
	if usage.cacheWrite.value > 0 {
		w.key("cache_write_tokens").int(usage.cacheWrite.value)
	}
	return w.write("}").key(outputField + "_details").write(`{"reasoning_tokens":`).
		int(usage.reasoning.value).write("}}")
}
