package main

import (
	"encoding/base64"
	"encoding/json"
	"strings"
)

// This file encodes the request of pks ask, and adapts the request when a provider rejects a parameter.

// An askRequest is the request that pks ask or pks doctor sends.
type askRequest struct {
	model, systemPrompt string
	parts               []promptPart
	schema              json.RawMessage // schema is nil for unstructured text output.
	tools               string          // tools is a JSON array of tool definitions, or "".
	temperature         json.Number     // "" selects the provider's default.
	maxOutputTokens     int64           // 0 selects the provider's default.
	usesCompletionLimit bool            // If set, max_completion_tokens is sent instead of max_tokens.
}

// A promptPart is either text or a file with its media type.
type promptPart struct {
	name, mediaType string
	content         []byte
}

// encodeBody returns a streaming chat request, which every provider supports natively or through translation.
func (prompt askRequest) encodeBody() []byte {
	size := len(prompt.systemPrompt) + len(prompt.schema) + 1<<10
	for _, part := range prompt.parts {
		size += len(part.content) * 4 / 3 // The extra capacity is for base64 or JSON escapes.
	}
	w := jsonWriter{make([]byte, 0, size)}
	w.write("{").key("model").string(prompt.model).key("stream").bool(true).key("messages").write("[")
	if prompt.systemPrompt != "" {
		w.item("{").key("role").string("system").key("content").string(prompt.systemPrompt).write("}")
	}
	w.item("{").key("role").string("user").key("content")
	if len(prompt.parts) == 1 && prompt.parts[0].mediaType == "" { // Some servers reject array content.
		w.writeQuoted(prompt.parts[0].content)
	} else {
		w.write("[")
		for _, part := range prompt.parts {
			part.writeJSON(&w)
		}
		w.write("]")
	}
	w.write("}]")
	if prompt.schema != nil {
		w.key("response_format").write(`{"type":"json_schema","json_schema":{"name":"answer","schema":`)
		w.raw(prompt.schema).write("}}")
	}
	if prompt.tools != "" {
		w.key("tools").write(prompt.tools)
	}
	if prompt.temperature != "" {
		w.key("temperature").write(prompt.temperature.String())
	}
	if prompt.usesCompletionLimit {
		w.key("max_completion_tokens").int(prompt.maxOutputTokens)
	} else if prompt.maxOutputTokens > 0 {
		w.key("max_tokens").int(prompt.maxOutputTokens)
	}
	return w.write("}").bytes
}

func (p promptPart) writeJSON(w *jsonWriter) {
	switch {
	case p.mediaType == "":
		w.item(`{"type":"text","text":`).writeQuoted(p.content).write("}")
		return
	case strings.HasPrefix(p.mediaType, "image/"):
		w.item(`{"type":"image_url","image_url":{"url":`)
	default:
		w.item(`{"type":"file","file":{"filename":`).string(p.name).write(`,"file_data":`)
	}
	w.write(`"data:` + p.mediaType + ";base64,")
	w.bytes = base64.StdEncoding.AppendEncode(w.bytes, p.content)
	w.write(`"}}`)
}

// adaptToRejection returns an equivalent request without the parameter that may have caused failure. isAdapted is
// false if there is no such parameter. The dispatcher applies such adjustments only to translated requests.
func (prompt askRequest) adaptToRejection(failure *apiError) (adapted askRequest, isAdapted bool) {
	message := strings.ToLower(failure.message)
	isInvalidRequest := isValidationStatus(failure.status) && !failure.isContextOverflow()
	sentMaxTokens := prompt.maxOutputTokens > 0 && !prompt.usesCompletionLimit
	switch {
	case !failure.isUpstream:
		return prompt, false
	case sentMaxTokens && strings.Contains(message, "max_completion_tokens"):
		prompt.usesCompletionLimit = true
	// Providers have no common message for an unsupported schema.
	case prompt.schema != nil && (isInvalidRequest || containsAny(message, "schema", "response_format", "grammar")):
		const instruction = "Respond with only one JSON value, which must match this JSON Schema:\n"
		prompt.systemPrompt = strings.TrimSpace(prompt.systemPrompt + "\n\n" + instruction + string(prompt.schema))
		prompt.schema = nil
	default:
		return prompt, false
	}
	return prompt, true
}
