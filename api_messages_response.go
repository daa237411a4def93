package main

import (
	"bytes"
	"cmp"
	"fmt"
)

// This file reads provider responses and writes client responses in Anthropic's Messages API.

var messagesStopReasons = []string{
	stopEnd: "end_turn", stopCalls: "tool_use", stopLength: "max_tokens", stopFilter: "refusal",
}

// A messagesDecoder buffers a tool call until a later block or the stop reason confirms that the call was not
// truncated.
type messagesDecoder struct {
	state        reasoningState // state belongs to the open thinking block, if any.
	calls        []*bufferedCall
	pendingCalls map[int64]*bufferedCall // pendingCalls is keyed by block index; blocks may be interleaved.
}

func newMessagesDecoder() responseDecoder {
	return &messagesDecoder{pendingCalls: map[int64]*bufferedCall{}}
}

func (d *messagesDecoder) readResponse(b *responseBuilder, v jsonValue) {
	for block := range v.get("content").elements() {
		d.openBlock(b, block)
	}
	if v.get("content").isArray() {
		b.response.stop = stopEnd
	}
	d.readStopReason(b, v)
	if b.response.isTruncated() { // A non-streaming response contains only the parsable part of a truncated call.
		d.calls = nil
	}
}

func (d *messagesDecoder) readEvent(b *responseBuilder, v jsonValue) (isTerminal bool) {
	switch delta := v.get("delta"); string(v.get("type").text()) {
	case "content_block_delta":
		switch string(delta.get("type").text()) {
		case "text_delta":
			b.addTextDelta(delta.get("text"))
		case "thinking_delta":
			d.addThinking(b, delta.get("thinking").text())
		case "signature_delta":
			d.state.blob = b.appendChunk(d.state.blob, delta.get("signature").text())
		case "input_json_delta":
			if len(d.calls) > 0 {
				call := cmp.Or(d.pendingCalls[v.get("index").int()], d.calls[len(d.calls)-1])
				b.appendArguments(call, delta.get("partial_json").text())
			}
		}
	case "content_block_start":
		if call := d.openBlock(b, v.get("content_block")); call != nil {
			d.pendingCalls[v.get("index").int()] = call
		}
	case "content_block_stop":
		delete(d.pendingCalls, v.get("index").int())
		d.flushState(b)
	case "message_delta":
		d.readStopReason(b, delta)
	case "message_stop":
		return true
	}
	return false
}

func (d *messagesDecoder) addThinking(b *responseBuilder, text jsonText) {
	d.state.text = b.appendChunk(d.state.text, text)
	b.addThinking(text)
}

// openBlock starts a content block. It returns the buffered call for a tool_use block, and nil for other types.
func (d *messagesDecoder) openBlock(b *responseBuilder, block jsonValue) (call *bufferedCall) {
	b.start()
	d.flushState(b)
	if len(d.pendingCalls) == 0 {
		d.flush(b)
	}
	switch blockType := block.get("type").string(); blockType {
	case "text":
		b.addText(block.get("text").text())
	case messagesThinking, messagesRedacted:
		d.state = reasoningState{
			kind: blockType, blob: bytes.Clone(block.get("signature").orElse(block.get("data")).text()),
		}
		d.addThinking(b, block.get("thinking").text())
	case "tool_use":
		call = b.bufferCall(block.get("id"), block.get("name"))
		if input := block.get("input"); input.isSet() {
			call.initialArguments = b.appendChunk(nil, input.raw())
		}
		d.calls = append(d.calls, call)
	}
	return call
}

func (d *messagesDecoder) flushState(b *responseBuilder) {
	if d.state.kind != "" {
		b.addState(d.state)
	}
	d.state = reasoningState{}
}

func (d *messagesDecoder) flush(b *responseBuilder) {
	d.flushState(b)
	for _, call := range d.calls {
		b.flushCall(call)
	}
	d.calls = nil
}

func (d *messagesDecoder) readStopReason(b *responseBuilder, message jsonValue) {
	if reason := message.get("stop_reason"); reason.isSet() {
		b.setStopReason(reason.string(), "")
	}
}

func encodeMessagesError(e *apiError) []byte {
	errorType := e.lookupErrorType(map[int]string{
		400: "invalid_request_error", 401: "authentication_error", 402: "billing_error", 403: "permission_error",
		404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 500: "api_error",
		503: "overloaded_error", statusOverloaded: "overloaded_error",
	})
	w := new(jsonWriter).write(`{"type":"error","error":{"type":`).string(errorType).key("message").
		writeRedacted(e.message)
	if e.code != "" {
		w.key("code").writeRedacted(e.code)
	}
	return w.write("}}").bytes
}

func formatMessagesOverflow(usedTokens, maxTokens int64) string {
	if maxTokens == 0 {
		return "prompt is too long"
	}
	return fmt.Sprintf("prompt is too long: %d tokens > %d maximum", usedTokens, maxTokens)
}

func writeMessagesPrefix(w *jsonWriter, r *modelResponse) *jsonWriter {
	w.write(`{"id":"msg_`).write(r.id).write(`","type":"message","role":"assistant","model":`).raw(r.quotedModel)
	return w.write(`,"content":[`)
}

func writeMessagesStopReason(w *jsonWriter, r *modelResponse) *jsonWriter {
	if r.stopSequence != "" && r.stop == stopEnd {
		return w.item(`"stop_reason":"stop_sequence","stop_sequence":`).string(r.stopSequence)
	}
	return w.key("stop_reason").string(messagesStopReasons[r.stop]).write(`,"stop_sequence":null`)
}

func writeMessagesUsage(w *jsonWriter, usage tokenCounts) *jsonWriter {
	w.write(`,"usage":{"input_tokens":`).int(max(0, usage.input.value-usage.cached.value-usage.cacheWrite.value))
	w.key("cache_creation_input_tokens").int(usage.cacheWrite.value)
	w.key("cache_read_input_tokens").int(usage.cached.value).key("output_tokens").int(usage.output.value)
	if usage.reasoning.value > 0 {
		w.key("output_tokens_details").write(`{"thinking_tokens":`).int(usage.reasoning.value).write("}")
	}
	return w.write("}")
}

// writeMessagesContent writes a complete block, or the initial block of a content_block_start event.
func writeMessagesContent(w *jsonWriter, block responseBlock) *jsonWriter {
	switch {
	case block.kind == textBlock:
		w.write(`{"type":"text","text":`).text(block.text)
	case block.kind == callBlock:
		w.write(`{"type":"tool_use","id":`).string(block.callID).key("name").string(block.tool.name)
		w.key("input").raw(block.arguments)
	case block.isOpaque:
		w.write(`{"type":"redacted_thinking","data":`).text(block.state)
	default:
		w.write(`{"type":"thinking","thinking":`).text(block.text).key("signature").text(block.state)
	}
	return w.write("}")
}

func writeMessagesResponse(w *jsonWriter, r *modelResponse) {
	writeMessagesPrefix(w, r)
	for _, block := range r.blocks {
		writeMessagesContent(w.item(""), block)
	}
	writeMessagesUsage(writeMessagesStopReason(w.write("]"), r), r.usage).write("}")
}

func writeMessagesEvent(w *jsonWriter, r *modelResponse, event responseEvent) {
	const eventSuffix = "}\n\n"
	index, block := r.lastBlock()
	beginEvent := func(name string) *jsonWriter {
		return w.write("event: ").write(name).write("\ndata: {\"type\":\"").write(name).write(`"`)
	}
	beginDelta := func(members string) *jsonWriter {
		const prefix = "event: content_block_delta\ndata: " + `{"type":"content_block_delta","index":`
		return w.write(prefix).int(index).write(`,"delta":{`).write(members)
	}
	switch event.kind {
	case eventResponseStart:
		writeMessagesPrefix(beginEvent("message_start").key("message"), r).
			write(`],"stop_reason":null,"stop_sequence":null`)
		writeMessagesUsage(w, r.usage).write("}" + eventSuffix)
	case eventBlockStart:
		initialBlock := *block
		initialBlock.arguments = []byte("{}")
		writeMessagesContent(beginEvent("content_block_start").key("index").int(index).key("content_block"),
			initialBlock).write(eventSuffix)
		if block.kind == callBlock {
			beginDelta(`"type":"input_json_delta","partial_json":`).writeQuoted(block.arguments).
				write("}" + eventSuffix)
		}
	case eventBlockDelta:
		if block.kind == textBlock {
			beginDelta(`"type":"text_delta","text":`).text(event.text).write("}" + eventSuffix)
		} else {
			beginDelta(`"type":"thinking_delta","thinking":`).text(event.text).write("}" + eventSuffix)
		}
	case eventBlockStop:
		if block.kind == thinkingBlock && !block.isOpaque {
			beginDelta(`"type":"signature_delta","signature":`).text(block.state).write("}" + eventSuffix)
		}
		beginEvent("content_block_stop").key("index").int(index).write(eventSuffix)
	case eventKeepalive:
		beginEvent("ping").write(eventSuffix)
	case eventResponseEnd:
		writeMessagesUsage(writeMessagesStopReason(beginEvent("message_delta").key("delta").write("{"), r).write("}"),
			r.usage).write(eventSuffix)
		beginEvent("message_stop").write(eventSuffix)
	case eventError:
		w.write("event: error\ndata: ").raw(encodeMessagesError(r.failure)).write("\n\n")
	}
}
