package main

import (
	"bytes"
	"cmp"
	"maps"
	"net/http"
	"slices"
)

// OpenAI's Responses API: requests first, then responses.

// The forms of this API's state.
const (
	responsesEncrypted = "encrypted_content"
	responsesPlain     = "reasoning_text"
	responsesPhase     = "phase" // of the text before it
)

const responsesStored = `what OpenAI stores (clients send the whole history when told "store":false)`

const responsesIDPrefix = "resp_" + envelopeMark // marks the id as pks's own

func readResponsesRequest(c *conversation, request jsonValue) {
	c.rejectIfSet(request, responsesStored, "conversation", "background", "prompt")
	if previous := request.get("previous_response_id"); previous.isSet() {
		rejectUnknownID(c, "previous_response_id", previous)
	}
	c.readOpenAISettings(request, request.get("text").get("format"))
	c.setLimit(request.get("max_output_tokens"))
	reasoning := request.get("reasoning")
	c.reasoning.isOn = reasoning.get("summary").isSet() && !reasoning.get("summary").is("none")
	c.setEffort(reasoning.get("effort"))
	c.reasoning.isShown = c.reasoning.isOn
	c.add("system", c.readOpenAIContent(nil, request.get("instructions")))

	var scratch []turnPart
	for item := range request.get("input").each() {
		id, name := item.get("call_id").string(), toolName{item.get("namespace").string(), item.get("name").string()}
		switch itemType := item.get("type").text(); string(itemType) {
		case "", "message", "item_reference":
			if item.isString() {
				c.add("user", c.appendText(nil, item.text()))
			} else if isItemReference(item) {
				rejectUnknownID(c, "item_reference", item.get("id"))
			} else {
				scratch = c.readOpenAIContent(scratch[:0], item.get("content"))
				c.add(item.get("role").string(), scratch)
			}
		case "agent_message":
			c.add("user", c.readOpenAIContent(nil, item.get("content")))
		case "configuration_update":
			c.setEffort(item.get("reasoning").get("effort"))
		case "reasoning":
			c.restore(item.get("encrypted_content").text())
		case "function_call":
			c.addCall(id, name, c.callArguments(item.get("arguments")))
		case "custom_tool_call":
			c.addCall(id, name, freeformArguments(item.get("input")))
		case "function_call_output", "custom_tool_call_output":
			c.addResult(c.awaited(id), readResponsesOutput(c, item.get("output")), false)
		case "tool_search_call":
			if id != "" {
				c.addCall(id, toolName{name: searchToolName}, c.callArguments(item.get("arguments")))
			}
		case "tool_search_output", "additional_tools":
			known := len(c.tools)
			for tool := range item.get("tools").each() {
				c.readOpenAITool(tool, "", nil)
			}
			if id != "" {
				found := jsonText("Tools that can now be called:")
				for _, tool := range c.tools[known:] {
					found = append(append(found, ' '), tool.toolName.alias(false)...)
				}
				c.addResult(c.awaited(id), c.appendText(nil, found), false)
			}
		case "compaction", "compaction_summary":
			c.cannotCarry(itemType.string(), responsesStored)
		default:
			if bytes.HasSuffix(itemType, []byte("_call_output")) {
				c.addResult(nil, c.appendTrace(nil, item), false)
			} else if bytes.HasSuffix(itemType, []byte("_call")) {
				c.add("assistant", c.appendTrace(nil, item))
			} else if string(itemType) != "mcp_list_tools" {
				c.cannotCarry(itemType.string(), "such an item of input")
			}
		}
	}
}

func readResponsesOutput(c *conversation, output jsonValue) []turnPart {
	if !output.exists() || output.isString() ||
		output.isArray() && (!output.isSet() || output.head().get("type").isString()) {
		return c.readOpenAIContent(nil, output)
	}
	return c.appendText(nil, escapeText(output.tidy()))
}

// removeResponsesState also takes out the item ids that pks made up, which OpenAI would look for in its store.
func removeResponsesState(e *stateEditor, request jsonValue) {
	e.removeFrom(request.get("input"), func(item jsonValue) bool {
		if item.get("type").is("reasoning") &&
			(e.isForeign(item.get("encrypted_content")) || holdsEnvelope(item.get("id").text())) {
			return true
		}
		if id := item.get("id"); holdsEnvelope(id.text()) && item.get("type").exists() &&
			!item.get("type").is("item_reference") {
			e.removeFrom(item, func(member jsonValue) bool { return member == id })
		}
		e.replaceCallID(item.get("call_id"))
		return false
	})
}

func responsesPath(op operation, _ string) string {
	if op.countTokens {
		return "/responses/input_tokens"
	}
	return "/responses"
}

func writeResponsesRequest(w *jsonWriter, c *conversation, t *translation) {
	format := t.settleOpenAIFormat(c)
	w.put(`{"model":`).string(t.to.model)
	if len(c.tools) > 0 {
		w.key("tools").put("[")
		for _, tool := range c.tools {
			isStrict := t.writeOpenAIFunction(w.item(`{"type":"function"`), tool)
			w.key("strict").bool(isStrict).put("}") // Unsaid, it would be true.
		}
		t.writeOpenAIChoice(w.put("]"), c, `{"type":"function","name":`, "}")
	}
	if format != "" {
		w.key("text").put(`{"format":{"type":`).string(format)
		if format == "json_schema" {
			t.writeOpenAISchema(w, c.format)
		}
		w.put("}}")
	}
	if !t.in.countTokens {
		writeResponsesParams(w, c, t)
	}
	// Plain JSON mode looks for its word only in the input.
	if len(c.system) > 0 && format != "json_object" {
		w.key("instructions").joined("", c.system)
	}
	w.key("input").put("[")
	if format == "json_object" {
		w.item(`{"type":"message","role":"system","content":`).joined("", c.system).put("}")
	}
	for _, turn := range c.turns {
		if turn.isAssistant {
			writeResponsesAssistant(w, turn, t)
			continue
		}
		for _, call := range turn.calls {
			w.item(`{"type":"function_call_output","call_id":`).string(call.id).key("output")
			if hasFile(call.result) {
				writeResponsesContent(w, resultPrefix(call), call.result)
			} else {
				w.joined(resultPrefix(call), call.result)
			}
			w.put("}")
		}
		if len(turn.parts) > 0 {
			writeResponsesContent(w.item(`{"type":"message","role":"user","content":`), "", turn.parts)
			w.put("}")
		}
	}
	w.put("]}")
}

func writeResponsesParams(w *jsonWriter, c *conversation, t *translation) {
	const leastLimit = 16
	if c.stream {
		w.key("stream").put("true")
	}
	if t.tryParam("store") {
		w.key("store").put("false")
	}
	if !t.to.spec.has(neverThinks) && t.tryParam("include", "encrypted content is not supported") {
		w.key("include").put(`["reasoning.encrypted_content"]`)
	}
	if limit := t.outputCap(c.maxOutput); limit > 0 && t.tryParam("max_output_tokens") {
		w.key("max_output_tokens").int(max(limit, leastLimit))
	}
	wantsSummary := c.reasoning.isShown && !t.to.spec.has(neverThinks) &&
		t.tryParam("reasoning summary", "reasoning summaries")
	effort := t.openAIEffort(c.reasoning, "reasoning effort")
	if (wantsSummary || effort != "") && t.tryParam("reasoning", "thinking") {
		w.key("reasoning").put("{").optionalText("effort", jsonText(effort))
		if wantsSummary {
			w.key("summary").put(`"auto"`)
		}
		w.put("}")
	}
	t.writeOpenAISampling(w, c, effort)
	t.writeCaching(w, c)
	t.ownStops = c.stops
}

func writeResponsesContent(w *jsonWriter, prefix string, parts []turnPart) {
	w.put("[")
	if prefix != "" {
		parts = slices.Insert(parts, 0, turnPart{text: jsonText(prefix)})
	}
	for _, part := range parts {
		switch f := part.file; {
		case f == nil:
			w.item(`{"type":"input_text","text":`).text(part.text)
		case !f.isPDF():
			w.item(`{"type":"input_image","detail":"auto","image_url":`).link(f)
		case f.url != nil:
			w.item(`{"type":"input_file","file_url":`).link(f)
		default:
			w.item(`{"type":"input_file"`).fileName(f).key("file_data").link(f)
		}
		w.put("}")
	}
	w.put("]")
}

func writeResponsesAssistant(w *jsonWriter, turn turn, t *translation) {
	for i, part := range turn.parts {
		switch state := part.state; {
		case part.call != nil:
			w.item(`{"type":"function_call","call_id":`).string(part.call.id)
			w.key("name").string(part.call.alias).key("arguments").quoted(part.call.arguments).put("}")
		case state == nil:
			w.item(`{"type":"message","role":"assistant","content":[{"type":"output_text","text":`).text(part.text)
			w.put(`,"annotations":[]}]`)
			if next := turn.parts[min(i+1, len(turn.parts)-1)].state; next != nil &&
				next.form == responsesPhase && t.tryParam(responsesPhase) {
				w.optionalText("phase", next.blob)
			}
			w.put("}")
		case state.form == responsesEncrypted || state.form == responsesPlain:
			t.returnsState("encrypted content for", "the encrypted content", "invalid_encrypted_content",
				"of type reasoning")
			writeResponsesReasoning(w, state)
		}
	}
}

func writeResponsesReasoning(w *jsonWriter, state *reasoningState) {
	w.item(`{"type":"reasoning"`).optionalText("id", state.id).key("summary").put("[")
	if state.form == responsesPlain {
		w.put(`],"content":[{"type":"reasoning_text","text":`).text(state.text).put("}]}")
		return
	}
	if len(state.text) > 0 {
		w.put(`{"type":"summary_text","text":`).text(state.text).put("}")
	}
	w.put("]").key("encrypted_content").text(state.blob).put("}")
}

// A responsesDecoder passes deltas on, and takes the rest from finished items.
// Some servers send only those, or only the whole response.
type responsesDecoder struct {
	sawText, sawThinking bool // since the last finished item of that type
	sawItem              bool
	refuses              bool // its status says nothing of that
	called               map[string]bool
	unfinished           map[int64]*bufferedCall // by output index
}

func newResponsesDecoder() responseDecoder {
	return &responsesDecoder{called: map[string]bool{}, unfinished: map[int64]*bufferedCall{}}
}

// flush hands over the calls that no finished item repeated.
func (d *responsesDecoder) flush(r *responseTranslator) {
	if d.refuses {
		r.response.stop = stopFilter
	}
	for _, index := range slices.Sorted(maps.Keys(d.unfinished)) {
		if call := d.unfinished[index]; call.name != "" && !d.called[call.id] {
			r.release(call)
		}
	}
}

func (d *responsesDecoder) readWhole(r *responseTranslator, v jsonValue) {
	switch status := v.get("status"); {
	case isErrorValue(v):
		r.failWith(v)
	case status.is("failed") || status.is("cancelled"):
		r.fail(brokenResponse("has the status " + status.string()))
	case status.is("incomplete"):
		reason := v.get("incomplete_details").get("reason").string()
		if _, isKnown := readStopReason(reason); isKnown {
			r.stopFor(reason, "")
		}
		r.response.stop = max(r.response.stop, stopLength)
	case status.is("completed") || !status.exists() && v.get("output").isArray():
		r.response.stop = max(r.response.stop, stopEnd)
	}
	index := int64(0)
	for item := range v.get("output").each() {
		if id := item.get("call_id"); !d.sawItem || id.isSet() && !d.called[id.string()] {
			d.readItem(r, item, index)
		}
		index++
	}
}

func (d *responsesDecoder) readEvent(r *responseTranslator, v jsonValue) {
	switch delta := v.get("delta").text(); string(bytes.TrimPrefix(v.get("type").text(), []byte("response."))) {
	case "refusal.delta":
		d.refuses = true
		fallthrough
	case "output_text.delta":
		d.sawText = true
		r.text(delta)
	case "reasoning_summary_text.delta", "reasoning_text.delta":
		d.sawThinking = true
		r.thinking(delta)
	case "reasoning_summary_part.added":
		if d.sawThinking {
			r.thinking(jsonText(paragraphBreak))
		}
	case "function_call_arguments.delta":
		r.growArguments(d.callAt(r, v), delta)
	case "function_call_arguments.done":
		if call := d.callAt(r, v); len(call.arguments) == 0 {
			r.growArguments(call, v.get("arguments").text())
		}
	case "output_item.added":
		r.start()
		if v.get("item").get("type").is("function_call") {
			d.callAt(r, v)
		}
	case "output_item.done":
		d.sawItem = true
		d.readItem(r, v.get("item"), v.get("output_index").int())
	case "incomplete":
		r.response.stop = stopLength
		fallthrough
	case "completed", "done":
		d.readWhole(r, v.get("response"))
		r.end()
	case "failed":
		d.readWhole(r, v.get("response"))
		r.fail(brokenResponse("failed"))
	case "error":
		r.failWith(v)
	}
}

// callAt returns the unfinished call that an event is about.
func (d *responsesDecoder) callAt(r *responseTranslator, event jsonValue) *bufferedCall {
	index, item := event.get("output_index").int(), event.get("item")
	if d.unfinished[index] == nil {
		d.unfinished[index] = r.bufferCall(item.get("call_id"), item.get("name"))
	}
	return d.unfinished[index]
}

func (d *responsesDecoder) readItem(r *responseTranslator, item jsonValue, index int64) {
	switch string(item.get("type").text()) {
	case "message":
		for part := range item.get("content").each() {
			d.refuses = d.refuses || part.get("type").is("refusal")
			if !d.sawText {
				r.text(part.get("text").or(part.get("refusal")).text())
			}
		}
		r.endText()
		d.sawText = false
		if item.get("phase").isSet() {
			r.addState(reasoningState{form: responsesPhase, blob: bytes.Clone(item.get("phase").text())})
		}
	case "reasoning":
		state := reasoningState{form: responsesEncrypted, id: bytes.Clone(item.get("id").text())}
		state.blob = bytes.Clone(item.get("encrypted_content").text())
		parts := item.get("summary")
		if len(state.blob) == 0 && item.get("content").isSet() {
			state.form, parts = responsesPlain, item.get("content")
		}
		for part := range parts.each() {
			if len(state.text) > 0 {
				state.text = append(state.text, paragraphBreak...)
			}
			state.text = r.gather(state.text, part.get("text").text())
		}
		if !d.sawThinking {
			r.thinking(state.text)
		}
		d.sawThinking = false
		if len(state.blob) > 0 || state.form == responsesPlain {
			r.addState(state)
		}
	case "function_call":
		call := r.bufferCall(item.get("call_id"), item.get("name"))
		arguments := item.get("arguments")
		call.arguments = arguments.text()
		if arguments.isObject() {
			call.opening = arguments.raw()
		} else if len(call.arguments) == 0 && d.unfinished[index] != nil {
			call.arguments = d.unfinished[index].arguments
		}
		delete(d.unfinished, index)
		d.called[call.id] = true
		if item.get("status").is("incomplete") {
			r.brokenCall = "has a tool call that is incomplete"
		} else {
			r.release(call)
		}
	}
}

// responsesItem has the names that differ among the types of items.
type responsesItem struct{ itemType, idPrefix, field, events, partEvents, partType, indexName string }

func responsesItemOf(block *responseBlock) *responsesItem {
	switch {
	case block.kind == textBlock:
		return &responsesItems[0]
	case block.kind == thinkingBlock:
		return &responsesItems[1]
	}
	return &responsesItems[2+block.tool.style]
}

var responsesItems = [...]responsesItem{
	{"message", "msg_", "text", "output_text", "content_part", "output_text", "content_index"},
	{"reasoning", "rs_", "text", "reasoning_summary_text", "reasoning_summary_part", "summary_text", "summary_index"},
	2 + styleFunction: {itemType: "function_call", idPrefix: "fc_", field: "arguments", events: "function_call_arguments"},
	2 + styleFreeform: {itemType: "custom_tool_call", idPrefix: "ctc_", field: "input", events: "custom_tool_call_input"},
	2 + styleSearch:   {itemType: "tool_search_call", idPrefix: "tsc_"},
}

// writeResponsesID marks the id as pks's own.
func writeResponsesID(w *jsonWriter, r *modelResponse, index int64) *jsonWriter {
	return w.put(`"`).put(responsesItemOf(&r.blocks[index]).idPrefix).put(envelopeMark).put(r.id[:16]).int(index).put(`"`)
}

func writeResponsesPart(w *jsonWriter, block *responseBlock, text jsonText) {
	w.put(`{"type":"`).put(responsesItemOf(block).partType).put(`","text":`).text(text)
	if block.kind == textBlock {
		w.put(`,"annotations":[],"logprobs":[]`)
	}
	w.put("}")
}

// writeResponsesValue writes what an item's deltas add up to.
func writeResponsesValue(w *jsonWriter, block *responseBlock) {
	if block.kind == callBlock && block.tool.style == styleFunction {
		w.quoted(block.arguments)
	} else {
		w.text(block.text)
	}
}

func writeResponsesItem(w *jsonWriter, r *modelResponse, index int64, isDone bool) {
	block := &r.blocks[index]
	names, status := responsesItemOf(block), "in_progress"
	if isDone {
		status = "completed"
		if block.isCut {
			status = "incomplete"
		}
	}
	writeResponsesID(w.put(`{"id":`), r, index).key("type").string(names.itemType)
	switch {
	case block.kind == thinkingBlock:
		w.key("summary").put("[")
		if isDone && !block.isOpaque {
			writeResponsesPart(w, block, block.text)
		}
		w.put("]")
		if isDone {
			w.optionalText("encrypted_content", block.state)
		}
	case block.kind == textBlock:
		w.key("status").string(status).put(`,"role":"assistant","content":[`)
		if isDone {
			writeResponsesPart(w, block, block.text)
		}
		w.put("]")
	case block.tool.style == styleSearch:
		w.key("status").string(status).key("call_id").string(block.callID)
		w.put(`,"execution":"client","arguments":`).raw(block.arguments)
	default:
		w.key("status").string(status).key("call_id").string(block.callID).key("name").string(block.tool.name)
		if block.tool.namespace != "" {
			w.key("namespace").string(block.tool.namespace)
		}
		w.key(names.field)
		if isDone {
			writeResponsesValue(w, block)
		} else {
			w.put(`""`)
		}
	}
	w.put("}")
}

func responsesStatus(r *modelResponse) string {
	if r.isCut() {
		return "incomplete"
	}
	return "completed"
}

func writeResponsesWhole(w *jsonWriter, r *modelResponse) {
	writeResponsesObject(w, r, responsesStatus(r))
}

func writeResponsesObject(w *jsonWriter, r *modelResponse, status string) {
	w.put(`{"id":"` + responsesIDPrefix).put(r.id).put(`","object":"response","created_at":`).int(r.created)
	w.key("status").string(status).key("model").raw(r.quotedModel)
	w.key("error")
	if status == "failed" {
		code := cmp.Or(r.failure.code, "server_error")
		if r.failure.status == http.StatusTooManyRequests && r.failure.code == "" {
			code = "rate_limit_exceeded"
		}
		w.put(`{"code":`).redacted(code).key("message").redacted(r.failure.message).put("}")
	} else {
		w.put("null")
	}
	w.key("incomplete_details")
	switch {
	case status != "incomplete":
		w.put("null")
	case r.stop == stopFilter:
		w.put(`{"reason":"content_filter"}`)
	default:
		w.put(`{"reason":"max_output_tokens"}`)
	}
	w.key("store").bool(r.isStored).put(`,"parallel_tool_calls":true,"tool_choice":"auto","tools":[],"output":[`)
	if status == "in_progress" || status == "failed" {
		w.put(`],"usage":null}`)
		return
	}
	for index := range r.blocks {
		writeResponsesItem(w.item(""), r, int64(index), true)
	}
	w.put("]").openAIUsage(r.used, "input_tokens", "output_tokens").put("}")
}

func writeResponsesEvent(w *jsonWriter, r *modelResponse, event responseEvent) {
	const end = "}\n\n"
	index, block := r.lastBlock()
	begin := func(name, step string) *jsonWriter {
		w.put("event: response.").put(name).put(step).put("\ndata: {\"type\":\"response.")
		w.put(name).put(step).put(`","sequence_number":`).int(r.sequence)
		r.sequence++
		return w
	}
	whole := func(name, status string) {
		writeResponsesObject(begin(name, "").key("response"), r, status)
		w.put(end)
	}
	item := func(step string) {
		begin("output_item", step).key("output_index").int(index).key("item")
		writeResponsesItem(w, r, index, step == ".done")
		w.put(end)
	}
	inItem := func(name, step string) *jsonWriter {
		writeResponsesID(begin(name, step).put(`,"item_id":`), r, index).put(`,"output_index":`).int(index)
		if block.kind != callBlock {
			w.key(responsesItemOf(block).indexName).put("0")
		}
		if name == "output_text" {
			w.put(`,"logprobs":[]`)
		}
		return w
	}
	switch event.kind {
	case responseBegins:
		whole("created", "in_progress")
		whole("in_progress", "in_progress")
	case responseIdles: // Codex hears no comments, and another in_progress would empty the JavaScript SDK's snapshot.
		w.put("event: keepalive\ndata: {\"type\":\"keepalive\",\"sequence_number\":").int(r.sequence).put(end)
		r.sequence++
	case blockOpens:
		item(".added")
		if names := responsesItemOf(block); block.kind != callBlock && !block.isOpaque {
			writeResponsesPart(inItem(names.partEvents, ".added").key("part"), block, nil)
			w.put(end)
		} else if block.kind == callBlock && names.events != "" {
			writeResponsesValue(inItem(names.events, ".delta").key("delta"), block)
			w.put(end)
		}
	case blockGrows:
		inItem(responsesItemOf(block).events, ".delta").put(`,"delta":`).text(event.text).put(end)
	case blockCloses:
		if names := responsesItemOf(block); names.events != "" && !block.isOpaque {
			writeResponsesValue(inItem(names.events, ".done").key(names.field), block)
			if block.kind == callBlock {
				w.key("name").string(block.tool.name)
			} else {
				w.put(end)
				writeResponsesPart(inItem(names.partEvents, ".done").key("part"), block, block.text)
			}
			w.put(end)
		}
		item(".done")
	case responseEnds:
		whole(responsesStatus(r), responsesStatus(r))
	case responseFails:
		whole("failed", "failed")
	}
}
