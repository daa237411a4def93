package main

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strings"
)

// This file inspects and minimally edits the requests and responses that pks relays without translation.

// A requestFields contains the request fields that routing and metering require, for any API.
type requestFields struct {
	toolsSpan, formatSpan           span // toolsSpan and formatSpan may contain schemas.
	modelSpan                       span // modelSpan includes the quotes, and is empty if model is not a string.
	stream, background              bool
	hasStreamOptions, includesUsage bool
}

// inspectRequest extracts the requestFields in a single pass over the top-level members of body.
func inspectRequest(body []byte) (fields requestFields, isObject bool) {
	isObject = scanObject(body, func(key []byte, valueSpan span) bool {
		switch value := valueSpan.slice(body); string(key) {
		case "model":
			fields.modelSpan = span{}
			if value[0] == '"' {
				fields.modelSpan = valueSpan
			}
		case "stream":
			fields.stream = string(value) == "true"
		case "tools", "functions":
			fields.toolsSpan = valueSpan
		case "response_format", "text", "output_config", "output_format":
			fields.formatSpan = valueSpan
		case "background":
			fields.background = string(value) == "true"
		case "stream_options":
			fields.hasStreamOptions = true
			fields.includesUsage = string(findMemberValue(value, "include_usage")) == "true"
		}
		return true
	})
	if !isObject {
		return requestFields{}, false
	}
	return fields, true
}

// findMemberValue returns the value of the last member of object whose key is in names, or nil if there is none.
func findMemberValue(object []byte, names ...string) (value []byte) {
	for key, valueSpan := range iterateMembers(object) {
		if slices.Contains(names, string(key)) {
			value = valueSpan.slice(object)
		}
	}
	return value
}

// parseResponseID reads the response ID from prefix, the first bytes of a non-streaming response or of a stream's
// first event. isKnown is false if more bytes are required.
func parseResponseID(prefix []byte) (id string, isKnown bool) {
	offset := bytes.IndexByte(prefix, '{')
	for peekByte(prefix, offset) == '{' || peekByte(prefix, offset) == ',' {
		key, valueStart := scanKey(prefix, offset+1)
		name := key.decodeString(prefix)
		if name == "response" && peekByte(prefix, valueStart) == '{' {
			offset = valueStart
			continue
		}
		end := skipValue(prefix, valueStart)
		if name == "id" && end >= 0 {
			return span{valueStart, end}.decodeString(prefix), true
		}
		offset = skipSpace(prefix, end)
	}
	return "", peekByte(prefix, offset) == '}'
}

// A callKind classifies a request by the cost that it can incur.
type callKind uint8

const (
	uncountableCall callKind = iota // The request may be billed, but its response reports no usage.
	freeCall
	inputOnlyCall
	generatingCall
)

func (k callKind) usesTokens() bool { return k == inputOnlyCall || k == generatingCall }

func hasPathSuffix(path, suffix string) bool {
	path = strings.TrimSuffix(path, "/")
	return strings.EqualFold(path[max(len(path)-len(suffix), 0):], suffix)
}

// estimateInputTokens estimates the input token count of a JSON request body in any API. An attachment counts as at
// most tokensPerFile tokens.
func estimateInputTokens(body []byte) int64 {
	const maxBytesPerFile = bytesPerToken * tokensPerFile
	countedBytes := len(body)
	if mayContainBase64(body, maxBytesPerFile) {
		for file := range findAttachments(body) {
			countedBytes -= max(len(file.encoded)-maxBytesPerFile, 0)
		}
	}
	return convertBytesToTokens(countedBytes)
}

// mayContainBase64 returns false only if body has no base64 string of at least minLength bytes. Such a string spans at
// least one chunk of minLength/2 bytes, so a chunk that contains a space or a quote is excluded after a short search.
func mayContainBase64(body []byte, minLength int) bool {
	for chunkLength := minLength / 2; len(body) >= chunkLength; body = body[chunkLength:] {
		if chunk := body[:chunkLength]; bytes.IndexByte(chunk, ' ') < 0 && bytes.IndexByte(chunk, '"') < 0 {
			return true
		}
	}
	return false
}

// enableStreamUsage sets stream_options.include_usage in a streaming chat request and returns the new body parts, or
// nil if no change is required. fields must describe parts, except for a replaced model name or expanded response
// references.
func enableStreamUsage(parts [][]byte, fields requestFields) [][]byte {
	if !fields.stream || fields.includesUsage {
		return nil
	}
	if lastIndex := len(parts) - 1; !fields.hasStreamOptions {
		end := bytes.LastIndexByte(parts[lastIndex], '}')
		if end < 0 {
			return nil
		}
		newMember := []byte(`,"stream_options":{"include_usage":true}`)
		return append(parts[:lastIndex:lastIndex], parts[lastIndex][:end], newMember, parts[lastIndex][end:])
	}
	body := slices.Concat(parts...)
	var optionsSpan span
	for key, value := range iterateMembers(body) {
		if string(key) == "stream_options" {
			optionsSpan = value
		}
	}
	options := map[string]json.RawMessage{}
	if value := optionsSpan.slice(body); string(value) != "null" && json.Unmarshal(value, &options) != nil {
		return nil
	}
	options["include_usage"] = json.RawMessage("true")
	return [][]byte{body[:optionsSpan.start], marshalJSON(options), body[optionsSpan.end:]}
}

// maxUsageChunkBytes is the maximum number of bytes of an incomplete line that are buffered.
const maxUsageChunkBytes = 8 << 10

// A usageChunkFilter removes from a chat stream the usage chunk that enableStreamUsage requested. It buffers only an
// incomplete line, which a client could not parse anyway.
type usageChunkFilter struct {
	source                     io.Reader
	partialLine, pendingOutput []byte
	err                        error // err is returned after pendingOutput is drained.
	inLongLine                 bool
	dropsBlankLine             bool // The last line was dropped, so its event's blank line is dropped too.
}

func (f *usageChunkFilter) Read(buffer []byte) (int, error) {
	for len(f.pendingOutput) == 0 && f.err == nil && len(buffer) > 0 {
		var n int
		n, f.err = f.source.Read(buffer)
		if len(f.partialLine) > 0 {
			f.pendingOutput = f.filterLines(append(f.partialLine, buffer[:n]...))
		} else if filtered := f.filterLines(buffer[:n]); len(filtered) > 0 {
			return len(filtered), f.err
		}
	}
	n := copy(buffer, f.pendingOutput)
	f.pendingOutput = f.pendingOutput[n:]
	if len(f.pendingOutput) > 0 {
		return n, nil
	}
	return n, f.err
}

// filterLines removes usage lines from chunk in place, and returns a prefix of chunk.
func (f *usageChunkFilter) filterLines(chunk []byte) []byte {
	f.partialLine = nil
	if !f.dropsBlankLine && !f.inLongLine && bytes.HasSuffix(chunk, []byte("\n")) &&
		!bytes.Contains(chunk, []byte(countMarker)) {
		return chunk
	}
	filtered := chunk[:0]
	for line := range bytes.Lines(chunk) {
		isComplete := line[len(line)-1] == '\n'
		if !isComplete && !f.inLongLine && len(line) <= maxUsageChunkBytes && f.err == nil {
			f.partialLine = bytes.Clone(line)
			break
		}
		isUsageLine := !f.inLongLine && len(line) <= maxUsageChunkBytes && isUsageChunk(line)
		if !isUsageLine && !(f.dropsBlankLine && len(bytes.TrimSpace(line)) == 0) {
			filtered = append(filtered, line...)
		}
		f.dropsBlankLine, f.inLongLine = isUsageLine, !isComplete
	}
	return filtered
}

// isUsageChunk reports whether line contains only usage. It returns false for a chunk with other content, such as a
// final delta that also includes the token counts.
func isUsageChunk(line []byte) bool {
	data, isData := bytes.CutPrefix(line, []byte("data:"))
	if !isData || !bytes.Contains(data, []byte(`_tokens"`)) {
		return false
	}
	chunk, _ := parseJSON(data)
	for choice := range chunk.get("choices").elements() {
		for member := range choice.get("delta").members() {
			if member.exists() {
				return false
			}
		}
		if choice.get("finish_reason").isSet() {
			return false
		}
	}
	return chunk.get("usage").exists() && !chunk.get("error").exists()
}
