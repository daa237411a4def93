package main

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"encoding/json/v2"
	"io"
	"net/http"
	"time"
)

// This file converts OpenAI's embeddings and legacy completions to Ollama's native API, in which truncation can be
// disabled.

// ollamaPromptPaths maps the suffix of an OpenAI endpoint to its native equivalent.
var ollamaPromptPaths = map[string]string{"/embeddings": ollamaEmbedPath, "/completions": ollamaGeneratePath}

const (
	ollamaEmbedPath    = "/api/embed"
	ollamaGeneratePath = "/api/generate"
)

// An ollamaPromptConverter converts one embeddings or completions request and its response.
type ollamaPromptConverter struct {
	nativePath    string
	model         string
	inputBytes    int   // inputBytes is the longest input's size; each input has a separate context.
	outputLimit   int64 // outputLimit is 0 if unspecified.
	contextLength int64 // contextLength is 0 for the server's default.

	usesBase64, stream, streamsUsage bool
}

// newOllamaPromptConverter returns nil if body is not a JSON object.
func newOllamaPromptConverter(nativePath string, body []byte) *ollamaPromptConverter {
	request, _ := parseJSON(trimBOM(body))
	if !request.isObject() {
		return nil
	}
	c := &ollamaPromptConverter{
		nativePath: nativePath, model: request.get("model").string(),
		outputLimit:  max(request.get("max_tokens").int(), 0),
		usesBase64:   normalizeName(request.get("encoding_format").string()) == "base64",
		stream:       request.get("stream").isTrue() && nativePath != ollamaEmbedPath,
		streamsUsage: request.get("stream_options").get("include_usage").isTrue(),
	}
	c.inputBytes = measureLongestInput(request.get("input").orElse(request.get("prompt"))) +
		len(request.get("suffix").raw())
	return c
}

// measureLongestInput returns the size in bytes of the longest element of inputs, which may be a single value.
func measureLongestInput(inputs jsonValue) (maxBytes int) {
	for input := range inputs.elements() {
		maxBytes = max(maxBytes, len(input.raw()))
	}
	return maxBytes
}

// convertRequest copies the fields that Ollama's OpenAI-compatible endpoints support. The server validates the values.
func (c *ollamaPromptConverter) convertRequest(body []byte) []byte {
	request, _ := parseJSON(trimBOM(body))
	w := new(jsonWriter).write(`{"model":`).string(c.model).write(`,"truncate":false`)
	copyMembers := func(names ...string) {
		for _, name := range names {
			if v := request.get(name); v.exists() {
				w.key(name).raw(v.raw())
			}
		}
	}
	if c.nativePath == ollamaEmbedPath {
		copyMembers("input", "dimensions")
		w.key("options").write("{")
	} else {
		copyMembers("prompt", "suffix")
		if count := request.get("logprobs").int(); count > 0 {
			w.write(`,"logprobs":true,"top_logprobs":`).int(count)
		}
		w.key("stream").bool(c.stream).write(`,"shift":false,"options":{`)
		copyMembers("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")
		if limit := request.get("max_tokens"); limit.exists() {
			w.key("num_predict").raw(limit.raw())
		}
		if stop := request.get("stop"); stop.isString() {
			w.key("stop").write("[").raw(stop.raw()).write("]")
		} else {
			copyMembers("stop")
		}
	}
	if c.contextLength > 0 {
		w.key("num_ctx").int(c.contextLength)
	}
	return w.write("}}").bytes
}

// convertResponse writes the native response source, which has the specified HTTP status, to destination.
func (c *ollamaPromptConverter) convertResponse(destination io.Writer, source io.Reader, status int) error {
	const maxResponseBytes = 256 << 20
	source = io.LimitReader(source, maxResponseBytes)
	switch {
	case status/100 != 2:
		body, _ := io.ReadAll(io.LimitReader(source, maxErrorBodyBytes))
		_, err := destination.Write(apiChat.encodeError(parseOllamaError(body, status)))
		return err
	case c.nativePath == ollamaEmbedPath:
		return c.convertEmbeddings(destination, source)
	}
	return c.convertCompletion(destination, source)
}

func (c *ollamaPromptConverter) getContentType(status int) string {
	if c.stream && status == http.StatusOK {
		return "text/event-stream"
	}
	return "application/json"
}

func (c *ollamaPromptConverter) convertEmbeddings(destination io.Writer, source io.Reader) error {
	var response struct {
		Embeddings [][]float32 `json:"embeddings"`
		TokenCount int64       `json:"prompt_eval_count"`
	}
	if err := json.UnmarshalRead(source, &response, lenientJSON); err != nil {
		return err
	}
	w := new(jsonWriter).write(`{"object":"list","data":[`)
	for index, embedding := range response.Embeddings {
		w.item(`{"object":"embedding","index":`).int(int64(index)).key("embedding")
		if c.usesBase64 {
			encoded, _ := binary.Append(nil, binary.LittleEndian, embedding)
			w.string(base64.StdEncoding.EncodeToString(encoded))
		} else {
			encoded, _ := json.Marshal(embedding)
			w.raw(encoded)
		}
		w.write("}")
	}
	w.write(`],"model":`).string(c.model).write(`,"usage":{"prompt_tokens":`).int(response.TokenCount)
	_, err := destination.Write(w.key("total_tokens").int(response.TokenCount).write("}}").bytes)
	return err
}

// convertCompletion treats a non-streaming response as a stream of one event.
func (c *ollamaPromptConverter) convertCompletion(destination io.Writer, source io.Reader) error {
	prefix := new(jsonWriter).write(`{"id":"cmpl-`).write(rand.Text()).write(`","object":"text_completion"`).
		key("created").int(time.Now().Unix()).key("model").string(c.model).key("choices").bytes
	for lines := bufio.NewReader(source); ; {
		line, readErr := lines.ReadBytes('\n')
		event, err := parseJSON(line)
		if err != nil {
			if readErr == io.EOF {
				readErr = io.ErrUnexpectedEOF
			}
			return cmp.Or(readErr, err)
		}
		var w jsonWriter
		c.writeCompletionEvent(&w, prefix, event)
		if _, err := destination.Write(w.bytes); err != nil || event.get("done").isTrue() || isErrorValue(event) {
			return err
		}
	}
}

func (c *ollamaPromptConverter) writeCompletionEvent(w *jsonWriter, prefix []byte, event jsonValue) {
	eventStart, eventEnd, isDone := "", "", event.get("done").isTrue()
	if c.stream {
		eventStart, eventEnd = "data: ", "\n\n"
	}
	if isErrorValue(event) {
		w.write(eventStart).raw(apiChat.encodeError(parseError(event))).write(eventEnd)
		return
	}
	w.write(eventStart).raw(prefix).write(`[{"index":0,"text":`).text(event.get("response").text())
	if logprobs := event.get("logprobs"); logprobs.isArray() {
		w.write(`,"logprobs":{"content":`).raw(logprobs.raw()).write("}")
	}
	if isDone {
		w.key("finish_reason").string(cmp.Or(event.get("done_reason").string(), "stop")).write("}]")
	} else {
		w.write(`,"finish_reason":null}]`)
	}
	if isDone { // The meter requires token counts, so the last event always includes them.
		if c.stream && c.streamsUsage {
			w.write("}" + eventEnd + eventStart).raw(prefix).write("[]")
		}
		input, output := event.get("prompt_eval_count").int(), event.get("eval_count").int()
		w.write(`,"usage":{"prompt_tokens":`).int(input).key("completion_tokens").int(output)
		w.key("total_tokens").int(input + output).write(`,"prompt_tokens_details":{"cached_tokens":`)
		w.int(event.get("prompt_eval_cached_count").int()).write("}}")
	}
	if w.write("}" + eventEnd); isDone && c.stream {
		w.write("data: [DONE]\n\n")
	}
}
