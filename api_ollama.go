package main

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
)

// This file implements Ollama's native chat API, for upstream requests only. Unlike Ollama's OpenAI-compatible
// endpoint, it has a parameter that disables prompt truncation.

func buildOllamaPath(operation, string) string { return "/api/chat" }

// writeOllamaRequest writes the options object last, so that setOllamaContextLength can append to it.
func writeOllamaRequest(w *jsonWriter, c *conversation, t *translation) {
	w.write(`{"model":`).string(t.target.model).key("stream").bool(c.stream).write(`,"truncate":false,"shift":false`)
	hasTools := len(c.tools) > 0 && c.choice != choiceNone
	if hasTools {
		w.key("tools").write("[")
		for _, tool := range c.tools {
			writeOllamaTool(w, tool, schemaStyle{subset: ollamaToolSubset, schemaCount: len(c.tools)})
		}
		w.write("]")
	}
	switch {
	case !c.format.isJSON:
	case hasTools: // The grammar that format enforces would prevent tool calls.
		c.addInstruction("Call tools whenever you need them. The following applies only to your final answer.")
		c.addJSONInstruction()
	case c.format.schema.isObject():
		w.key("format").writeSchema(c.format.schema, schemaStyle{subset: grammarSubset})
	default:
		w.key("format").string("json")
	}
	if c.includesLogprobs {
		w.write(`,"logprobs":true,"top_logprobs":`).int(c.topLogprobs)
	}
	writeOllamaThinking(w, c.reasoning, t)

	w.key("messages").write("[")
	if len(c.system) > 0 {
		w.item(`{"role":"system","content":`).writeJoinedText("", c.system).write("}")
	}
	for _, turn := range c.turns {
		if turn.isAssistant {
			writeOllamaAssistant(w, turn)
		} else {
			writeOllamaUser(w, c, turn, t)
		}
	}
	writeOllamaOptions(w.write(`],"options":{`), c, t)
	w.write("}}")
}

// writeOllamaTool writes the definition of tool. It appends the root schema's description, which Ollama discards, to
// the tool's description.
func writeOllamaTool(w *jsonWriter, tool *toolSpec, style schemaStyle) {
	w.item(`{"type":"function","function":{"name":`).string(tool.alias).key("parameters")
	converter, description := newSchemaConverter(w, tool.schema, style), tool.description
	if tool.style == styleFreeform {
		w.write(freeformSchema)
	} else {
		converter.convertRoot(true)
	}
	if len(converter.lastDescription) > 0 {
		description = slices.Concat(description, jsonText(paragraphBreak), bytes.TrimSpace(converter.lastDescription))
	}
	w.writeOptionalText("description", bytes.TrimPrefix(description, []byte(paragraphBreak))).write("}}")
}

// setOllamaContextLength returns request with num_ctx set to contextLength. It returns separate slices to avoid
// copying a large request.
func setOllamaContextLength(request []byte, contextLength int64) [][]byte {
	prefix, comma := request[:len(request)-len("}}")], ","
	if prefix[len(prefix)-1] == '{' {
		comma = ""
	}
	return [][]byte{prefix, fmt.Appendf(nil, `%s"num_ctx":%d}}`, comma, contextLength)}
}

// writeOllamaThinking writes the think parameter only if the client enabled or disabled thinking. Ollama replaces a
// level that the model does not list with the model's default. Older servers list no levels, and some of them accept
// a level only for gpt-oss.
func writeOllamaThinking(w *jsonWriter, config reasoningConfig, t *translation) {
	if t.target.spec.hasTrait(noThinking) || !config.isEnabled && config.effort != "none" ||
		!t.registerParam("thinking") {
		return
	}
	listedLevels, canDisable := strings.CutPrefix(cmp.Or(t.target.spec.efforts, "none low medium high"), "none")
	level := ""
	if listedLevels != "" && (config.isEnabled || !canDisable) {
		level = modelSpec{efforts: listedLevels}.findNearestEffort(config.effort)
	}
	if config.effort == "max" && t.request.isLenient && t.target.spec.efforts == "" {
		level = config.effort
	}
	if level != "" && t.registerParam("think value") {
		w.key("think").string(level)
	} else {
		w.key("think").bool(config.isEnabled)
	}
}

func writeOllamaOptions(w *jsonWriter, c *conversation, t *translation) {
	const maxValue = math.MaxInt32
	if limit := t.clampOutputLimit(c.maxOutput); limit > 0 {
		w.key("num_predict").int(limit)
	}
	t.writeNumber(w, "temperature", c.sampling.temperature, 0, maxValue)
	t.writeNumber(w, "top_p", c.sampling.topP, 0, 1)
	t.writeTopK(w, "top_k", c.sampling.topK)
	t.writeNumber(w, "seed", c.sampling.seed, -math.MaxInt64, math.MaxInt64)
	// A penalty of 0 is also sent, because a Modelfile may set a different default.
	t.writeNumber(w, "presence_penalty", c.sampling.presencePenalty, -maxValue, maxValue)
	t.writeNumber(w, "frequency_penalty", c.sampling.frequencyPenalty, -maxValue, maxValue)
	t.writeStopSequences(w, "stop", c.stopSequences, len(c.stopSequences))
}

func writeOllamaUser(w *jsonWriter, c *conversation, turn turn, t *translation) {
	for _, call := range turn.calls {
		w.item(`{"role":"tool","tool_call_id":`).string(call.id).key("tool_name").string(call.alias)
		w.key("content").writeJoinedText(getResultPrefix(call), call.result)
		writeOllamaImages(w, c, call.result, t)
		w.write("}")
	}
	for rest := turn.parts; len(rest) > 0; {
		endIndex := slices.IndexFunc(rest, func(part turnPart) bool { return part.role != rest[0].role })
		if endIndex < 0 {
			endIndex = len(rest)
		}
		w.item(`{"role":`).string(cmp.Or(rest[0].role, "user")).key("content").writeJoinedText("", rest[:endIndex])
		writeOllamaImages(w, c, rest[:endIndex], t)
		w.write("}")
		rest = rest[endIndex:]
	}
}

func writeOllamaImages(w *jsonWriter, c *conversation, parts []turnPart, t *translation) {
	if !hasFile(parts) {
		return
	}
	w.key("images").write("[")
	for _, part := range parts {
		switch f := part.file; {
		case f == nil:
		case f.isPDF():
			c.rejectUntranslatable(f.param, "PDF attachments")
		case f.url != nil:
			c.rejectUntranslatable(f.param, "images specified by URL")
		case t.target.spec.hasTrait(textOnly) && !c.isLenient: // Ollama would silently ignore the image.
			c.reject(f.param, "cannot be sent, because this model does not support image input; choose a vision model")
		default:
			w.item("").text(f.data)
			data := f.data.unescape()
			encodedLength := len(data) - bytes.Count(data, []byte("\n")) - bytes.Count(data, []byte("\r"))
			if paddingLength := -encodedLength & 3; paddingLength > 0 { // Ollama requires base64 padding.
				w.reopen().write("==="[:paddingLength] + `"`)
			}
		}
	}
	w.write("]")
}

func writeOllamaAssistant(w *jsonWriter, turn turn) {
	var thinking jsonText
	for _, part := range turn.parts {
		if part.state != nil && part.state.kind == stateKindReasoningText {
			thinking = append(thinking, part.state.text...)
		}
	}
	w.item(`{"role":"assistant","content":`).writeJoinedText("", turn.parts).writeOptionalText("thinking", thinking)
	if len(turn.calls) > 0 {
		w.key("tool_calls").write("[")
		for _, call := range turn.calls {
			w.item(`{"id":`).string(call.id).write(`,"function":{"name":`).string(call.alias)
			w.key("arguments").raw(call.arguments).write("}}")
		}
		w.write("]")
	}
	w.write("}")
}

// openOllamaLines returns a reader of newline-delimited JSON. It treats a non-streaming response as a stream of one
// event.
func openOllamaLines(source *responseBuffer) (events eventReader, isStream bool) {
	return &sseReader{source: source}, true
}

// An ollamaDecoder accumulates the thinking text, which later requests of a tool loop must send back to the provider.
// Tool calls are never split across events.
type ollamaDecoder struct{ thinking jsonText }

func newOllamaDecoder() responseDecoder { return new(ollamaDecoder) }

func (d *ollamaDecoder) readResponse(b *responseBuilder, v jsonValue) { d.readEvent(b, v) }

func (d *ollamaDecoder) readEvent(b *responseBuilder, v jsonValue) (isTerminal bool) {
	for token := range v.get("logprobs").elements() {
		b.addLogprob(token)
	}
	message := v.get("message")
	if text := message.get("thinking").text(); len(text) > 0 {
		d.thinking = b.appendChunk(d.thinking, text)
		b.addThinking(text)
	}
	if text := message.get("content").text(); len(text) > 0 {
		d.flush(b)
		b.addText(text)
	}
	for call := range message.get("tool_calls").elements() {
		d.flush(b)
		function := call.get("function")
		b.addCall(call.get("id").string(), function.get("name").string(), function.get("arguments").raw())
	}
	if !v.get("done").isTrue() {
		return false
	}
	b.usage.values.recordLiteral(inUsage, promptField, v.get("prompt_eval_count").raw(), false)
	b.usage.values.recordLiteral(inUsage, cachedField, v.get("prompt_eval_cached_count").raw(), false)
	b.usage.values.recordLiteral(inUsage, completionField, v.get("eval_count").raw(), false)
	b.setStopReason(cmp.Or(v.get("done_reason").string(), "stop"), "")
	return true
}

func (d *ollamaDecoder) flush(b *responseBuilder) {
	if d.thinking != nil {
		b.addState(reasoningState{kind: stateKindReasoningText, text: d.thinking})
		d.thinking = nil
	}
}
