package main

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
)

// This file defines the API-neutral types that every translation uses: a conversation and the model's response.

// A conversation is an API-neutral request. Its methods maintain the invariants that every API requires: roles
// alternate, no text is blank, and each tool call has one result. Its slices reference the client's request body.
type conversation struct {
	system []turnPart
	turns  []turn

	tools                 []*toolSpec
	hostedTools           []string // hostedTools can be run only by the vendor of the client's API.
	choice                toolChoice
	allowedTools          []toolName // allowedTools, if not empty, lists the only callable tools.
	disablesParallelCalls bool
	format                responseFormat
	maxOutput             int64 // maxOutput is 0 if unspecified.
	stopSequences         []string
	sampling              sampling
	reasoning             reasoningConfig
	cacheKey              string
	stream                bool
	streamsUsage          bool
	input                 []byte // input is a copy of the request's input, which is stored with the response.

	// isLenient is set for a chat request to Ollama, which is parsed by the rules of Ollama's OpenAI-compatible
	// endpoint. See readLenientChatRequest.
	isLenient        bool
	includesLogprobs bool
	topLogprobs      int64

	stateOwner   // Reasoning state is decoded only for stateOwner.
	pendingCalls map[string][]*toolCall
	partCount    int
	textBytes    int // textBytes is used to estimate the token count.
	fileBytes    int
	fileCount    int
	err          *apiError // err is the first validation error.

	scratch          jsonDocument
	hasLoneSurrogate bool
}

const (
	maxParts = 100_000 // maxParts limits the total of turns, text parts, files, tool calls, results and tools.

	placeholderText   = "Continue."
	missingResultText = "The call was interrupted, and gave no result."
	omittedImageText  = "[An image was here. It is left out, since this model takes no images.]"
	omittedPDFText    = "[A PDF was here. It is left out, since this model takes no PDFs. Extract its text instead.]"
)

type turn struct {
	isAssistant bool
	parts       []turnPart
	calls       []*toolCall // calls are the tool calls that an assistant turn makes or a user turn answers.
}

// A turnPart is one content item of a turn. Exactly one of text, file, call and state is set.
type turnPart struct {
	text  jsonText
	file  *attachment
	call  *toolCall
	state *reasoningState
	role  string // role overrides the role "user" in a lenient request.
}

type sampling struct{ temperature, topP, topK, seed, presencePenalty, frequencyPenalty jsonValue }

type reasoningConfig struct {
	isEnabled bool
	isVisible bool
	effort    string // effort is one of effortLevels, or "" for the model's default.
	budget    int64  // budget is 0 unless specified in tokens.
}

type responseFormat struct {
	isJSON   bool
	schema   jsonValue // schema may be absent.
	name     string
	isStrict bool
}

func (c *conversation) reject(param, problem string) {
	if c.err == nil {
		c.err = &apiError{status: http.StatusBadRequest, param: param, message: param + " " + problem}
	}
}

// rejectUntranslatable rejects the request because param uses a feature that the provider's API cannot represent.
func (c *conversation) rejectUntranslatable(param, feature string) {
	if c.err == nil {
		c.reject(formatExcerpt(param), "cannot be translated: the provider's API has no equivalent of "+
			feature+". Remove it from the request, or choose a model that supports the client's API")
		c.err.code = "cannot_be_translated"
	}
}

func (c *conversation) rejectIfSet(request jsonValue, feature string, params ...string) {
	for _, param := range params {
		if request.getAnyCase(strings.ReplaceAll(param, "_", "")).isSet() {
			c.rejectUntranslatable(param, feature)
		}
	}
}

// requireArray returns v if it is an array or absent. Otherwise it rejects the request and returns an absent value.
func (c *conversation) requireArray(v jsonValue) jsonValue {
	if v.exists() && !v.isArray() {
		c.reject(v.rawKey().string(), "must be an array")
		return jsonValue{}
	}
	return v
}

func (c *conversation) requireNumber(v jsonValue) jsonValue {
	if v.exists() && !v.isNumber() {
		c.reject(v.rawKey().string(), "must be a number")
	}
	return v
}

func (c *conversation) requireText(v jsonValue) jsonText {
	if v.exists() && !v.isString() {
		c.reject(v.rawKey().string(), "must be a string")
	}
	return v.text()
}

func (c *conversation) setOutputLimit(v jsonValue) { c.maxOutput = max(0, c.requireNumber(v).int()) }

func (c *conversation) setEffort(v jsonValue) {
	if effort := normalizeName(v.string()); slices.Contains(effortLevels, effort) {
		c.reasoning.effort, c.reasoning.isEnabled = effort, effort != "none"
	}
}

func (c *conversation) setThinkingBudget(tokens int64) {
	c.reasoning.isEnabled, c.reasoning.budget = tokens != 0, max(tokens, 0)
	switch {
	case tokens < 0: // The model chooses the budget.
	case tokens == 0:
		c.reasoning.effort = "none"
	case tokens < 4096:
		c.reasoning.effort = "low"
	case tokens < 16_384:
		c.reasoning.effort = "medium"
	default:
		c.reasoning.effort = "high"
	}
}

// resolveBudget returns the thinking budget in tokens, derived from effort if budget is 0. It returns -1 for the
// model's default.
func (r reasoningConfig) resolveBudget() int64 {
	switch {
	case r.budget > 0:
		return r.budget
	case r.effort == "":
		return -1
	}
	return effortBudgets[slices.Index(effortLevels, r.effort)]
}

func (c *conversation) setStopSequences(v jsonValue) {
	const maxStops, maxStopLength = 64, 1024
	for stop := range v.elements() {
		if len(c.stopSequences) == maxStops || len(stop.text()) > maxStopLength || !stop.isString() {
			problem := fmt.Sprintf("must be at most %d strings of at most %d bytes", maxStops, maxStopLength)
			c.reject(v.rawKey().string(), problem)
		} else if stop.isSet() {
			c.stopSequences = append(c.stopSequences, stop.string())
		}
	}
}

// reservePart increments partCount and reports whether a part may be added. It returns false if partCount exceeds
// maxParts or the request is already rejected.
func (c *conversation) reservePart() bool {
	c.partCount++
	if c.partCount > maxParts && c.err == nil {
		c.err = newBadRequestError(fmt.Sprintf("the request has more than %d turns, parts and tools, "+
			"which is the limit for API translation; shorten the conversation", maxParts))
	}
	return c.err == nil
}

// ensureTurn returns the last turn. It first appends a new turn if the last turn's role does not match isAssistant.
func (c *conversation) ensureTurn(isAssistant bool) *turn {
	if !isAssistant {
		c.endAssistantTurn()
	}
	lastIndex := len(c.turns) - 1
	if lastIndex < 0 || c.turns[lastIndex].isAssistant != isAssistant {
		if !c.reservePart() {
			return new(turn)
		}
		nextTurn := turn{isAssistant: isAssistant}
		if lastIndex >= 0 && !isAssistant {
			nextTurn.calls = c.turns[lastIndex].calls
		}
		if len(c.turns) == cap(c.turns) {
			c.turns = slices.Grow(c.turns, len(c.turns)+4)
		}
		c.turns = append(c.turns, nextTurn)
	}
	return &c.turns[len(c.turns)-1]
}

// endAssistantTurn removes trailing reasoning states, which providers reject, and removes the turn if it becomes
// empty.
func (c *conversation) endAssistantTurn() {
	if len(c.turns) == 0 || !c.turns[len(c.turns)-1].isAssistant {
		return
	}
	lastTurn := &c.turns[len(c.turns)-1]
	for len(lastTurn.parts) > 0 && lastTurn.parts[len(lastTurn.parts)-1].state != nil {
		lastTurn.parts = lastTurn.parts[:len(lastTurn.parts)-1]
	}
	if len(lastTurn.parts) == 0 {
		c.turns = c.turns[:len(c.turns)-1]
	}
}

// appendText appends text to parts unless it is empty. The result is the content for addMessage or addResult.
func (c *conversation) appendText(parts []turnPart, text jsonText) []turnPart {
	if len(text) == 0 || !c.reservePart() {
		return parts
	}
	c.textBytes += len(text)
	return append(parts, turnPart{text: text})
}

// addMessage adds a message with the specified role and parts. A system message after the first turn retains its
// position and becomes user content: many models reject a system message at that position, and moving it would change
// the prefix that providers cache.
func (c *conversation) addMessage(role string, parts []turnPart) {
	switch role {
	case "user":
		c.ensureTurn(false)
	case "assistant", "system", "developer":
	default:
		c.reject("role", fmt.Sprintf("%q is not supported; use user, assistant or system", formatExcerpt(role)))
	}
	for _, part := range parts {
		switch {
		case part.file == nil && part.text.isBlank():
		case part.file == nil && role != "assistant" && len(c.turns) == 0:
			c.system = append(c.system, part)
		default:
			targetTurn := c.ensureTurn(role == "assistant" && part.file == nil)
			targetTurn.parts = append(targetTurn.parts, part)
		}
	}
}

// finalize adds placeholders for empty turns and missing tool results after all messages have been added.
func (c *conversation) finalize() {
	c.endAssistantTurn()
	if len(c.turns) == 0 || c.turns[len(c.turns)-1].isAssistant && len(c.turns[len(c.turns)-1].calls) > 0 {
		c.ensureTurn(false)
	}
	for i := range c.turns {
		t := &c.turns[i]
		if len(t.parts)+len(t.calls) == 0 {
			t.parts = []turnPart{{text: jsonText(placeholderText)}}
		}
		for _, call := range t.calls {
			if !call.hasResult {
				call.hasResult, call.isError, call.result = true, true, []turnPart{{text: jsonText(missingResultText)}}
			}
		}
	}
}

// encloseInUserTurns adds placeholder turns for APIs that require the first and last turns to be user turns.
func (c *conversation) encloseInUserTurns() {
	placeholder := turn{parts: []turnPart{{text: jsonText(placeholderText)}}}
	if c.turns[0].isAssistant {
		c.turns = slices.Insert(c.turns, 0, placeholder)
	}
	if c.turns[len(c.turns)-1].isAssistant {
		c.turns = append(c.turns, placeholder)
	}
}

// moveTextBeforeCalls moves the text in parts before the tool calls. Codex may replay text after a call, and providers
// reject content between tool calls and their results.
func moveTextBeforeCalls(parts []turnPart) []turnPart {
	if firstCallIndex := slices.IndexFunc(parts, func(part turnPart) bool {
		return part.call != nil
	}); firstCallIndex >= 0 {
		slices.SortStableFunc(parts[firstCallIndex:], func(a, b turnPart) int {
			return min(len(b.text), 1) - min(len(a.text), 1)
		})
	}
	return parts
}

// addInstruction appends instruction to the system prompt, as a substitute for a parameter that the provider does not
// support.
func (c *conversation) addInstruction(instruction string) {
	c.system = append(c.system, turnPart{text: escapeText([]byte(instruction))})
}

// addJSONInstruction requests JSON output in the system prompt, for a provider that has no response format parameter.
func (c *conversation) addJSONInstruction() {
	c.addInstruction("Answer with one JSON value and nothing else: no other words, and no code fence.")
	if c.format.schema.exists() {
		c.addInstruction("It must match this JSON Schema:")
		c.addInstruction(string(new(jsonWriter).writeSchema(c.format.schema, schemaStyle{}).bytes))
	}
}

func (c *conversation) estimateTokens() int64 {
	const tokensPerTurn = 4
	return int64(c.textBytes/bytesPerToken + c.fileCount*tokensPerFile + len(c.turns)*tokensPerTurn)
}

// writeJoinedText writes prefix and the text parts, separated by blank lines, as one JSON string.
func (w *jsonWriter) writeJoinedText(prefix string, parts []turnPart) *jsonWriter {
	w.write(`"`).write(prefix)
	separator := ""
	for _, part := range parts {
		if part.text != nil {
			w.write(separator).raw(part.text)
			separator = paragraphBreak
		}
	}
	return w.write(`"`)
}

func hasText(parts []turnPart) bool {
	return slices.ContainsFunc(parts, func(part turnPart) bool { return part.text != nil })
}

func hasFile(parts []turnPart) bool {
	return slices.ContainsFunc(parts, func(part turnPart) bool { return part.file != nil })
}

const pdfMediaType = "application/pdf"

var commonImageTypes = []string{"image/jpeg", "image/png", "image/gif", "image/webp"}

// An attachment is an image or a PDF. Either data, in base64, or url is set.
type attachment struct {
	mediaType string // mediaType is inferred if url is set.
	data, url jsonText
	name      jsonText
	param     string // param is the request parameter's name, for error messages.
}

func (f *attachment) isPDF() bool { return f.mediaType == pdfMediaType }

// iterateHistoryFiles yields either the PDFs or the images that the client cannot remove: those in tool results and in
// turns before the last user turn. It also yields a PDF in the same turn as a tool result, because Claude Code sends a
// tool's PDF output there.
func (c *conversation) iterateHistoryFiles(isPDF bool) iter.Seq[*turnPart] {
	return func(yield func(*turnPart) bool) {
		visit := func(parts []turnPart) bool {
			for i, part := range parts {
				if part.file != nil && part.file.isPDF() == isPDF && !yield(&parts[i]) {
					return false
				}
			}
			return true
		}
		for i, t := range c.turns {
			for _, call := range t.calls {
				if !t.isAssistant && !visit(call.result) {
					return
				}
			}
			if (i < c.findLastUserTurn() || isPDF && len(t.calls) > 0) && !visit(t.parts) {
				return
			}
		}
	}
}

func (c *conversation) hasHistoryFiles(isPDF bool) bool {
	if c.fileCount > 0 {
		for range c.iterateHistoryFiles(isPDF) {
			return true
		}
	}
	return false
}

// replaceHistoryFiles replaces either the PDFs or the images in the history with placeholder, so that a model that does
// not accept them can continue the conversation.
func (c *conversation) replaceHistoryFiles(isPDF bool, placeholder string) {
	for part := range c.iterateHistoryFiles(isPDF) {
		c.fileCount, c.fileBytes = c.fileCount-1, c.fileBytes-len(part.file.data)
		*part = turnPart{text: jsonText(placeholder)}
	}
}

func (c *conversation) appendFile(parts []turnPart, f attachment) []turnPart {
	f.mediaType, _, _ = strings.Cut(f.mediaType, ";")
	f.mediaType = strings.Replace(normalizeName(f.mediaType), "image/jpg", "image/jpeg", 1)
	switch {
	case len(f.data)+len(f.url) == 0:
		c.reject(f.param, "is empty; specify base64 data or a URL")
	case f.url == nil && (strings.HasPrefix(f.mediaType, "text/") || f.mediaType == "application/json"):
		decoded, err := decodeBase64(f.data.unescape())
		if err != nil {
			c.reject(f.param, "is not valid base64")
		}
		return c.appendText(parts, escapeText(bytes.ToValidUTF8(decoded, []byte("?"))))
	case !f.isPDF() && !strings.HasPrefix(f.mediaType, "image/"):
		c.rejectUntranslatable(f.param, "files with media type "+formatExcerpt(cmp.Or(f.mediaType, "(unspecified)")))
	case c.reservePart():
		if isURLBase64(f.data) { // Google's Python SDK sends URL-safe base64.
			f.data = convertToStandardBase64(f.data)
		}
		c.fileCount, c.fileBytes = c.fileCount+1, c.fileBytes+len(f.data)+len(f.url)+len(f.name)
		return append(parts, turnPart{file: &f})
	}
	return parts
}

// appendFileURL appends the file at rawURL, which is a data URL or an HTTP URL. f.mediaType is the default if rawURL
// specifies no media type.
func (c *conversation) appendFileURL(parts []turnPart, f attachment, rawURL jsonText) []turnPart {
	if header, data, _ := bytes.Cut(rawURL, []byte(",")); bytes.HasPrefix(header, []byte("data:")) {
		mediaType, isBase64 := strings.CutSuffix(jsonText(header[len("data:"):]).string(), ";base64")
		if !isBase64 {
			c.reject(f.param, "must be a base64 data URL")
		}
		f.mediaType, f.data = cmp.Or(mediaType, f.mediaType), data
		return c.appendFile(parts, f)
	}
	parsedURL, err := url.Parse(rawURL.string())
	if err != nil || parsedURL.Scheme != "http" && parsedURL.Scheme != "https" {
		c.reject(f.param, "must be a data URL or an HTTP(S) URL")
		return parts
	}
	switch extension := normalizeName(path.Ext(parsedURL.Path)); {
	case f.mediaType != "":
	case extension == ".png" || extension == ".gif" || extension == ".webp":
		f.mediaType = "image/" + extension[1:]
	case extension == ".pdf":
		f.mediaType = pdfMediaType
	default:
		f.mediaType = "image/jpeg"
	}
	f.url = rawURL
	return c.appendFile(parts, f)
}

// writeFileURL writes f.url if it is set, and otherwise f.data as a data URL.
func (w *jsonWriter) writeFileURL(f *attachment) *jsonWriter {
	if f.url != nil {
		return w.text(f.url)
	}
	return w.string("data:" + f.mediaType).reopen().write(";base64,").raw(f.data).write(`"`)
}

func isURLBase64(encoded []byte) bool {
	return bytes.IndexByte(encoded, '-') >= 0 || bytes.IndexByte(encoded, '_') >= 0
}

func convertToStandardBase64(encoded []byte) []byte {
	standard := bytes.Clone(encoded)
	for i, c := range standard {
		if c == '-' {
			standard[i] = '+'
		} else if c == '_' {
			standard[i] = '/'
		}
	}
	return standard
}

// decodeBase64 decodes standard or URL-safe base64, with or without padding.
func decodeBase64(encoded []byte) ([]byte, error) {
	encoding := base64.RawStdEncoding
	if isURLBase64(encoded) {
		encoding = base64.RawURLEncoding
	}
	return encoding.AppendDecode(nil, bytes.TrimRight(encoded, "=\r\n"))
}

// A modelResponse is an API-neutral response, which may still be incomplete.
type modelResponse struct {
	id           string
	quotedModel  []byte
	created      int64
	blocks       []responseBlock
	callCount    int
	stop         stopReason
	stopSequence string // stopSequence is the sequence that ended the response, if known.
	usage        tokenCounts
	failure      *apiError
	logprobs     []byte // logprobs buffers the unsent entries, each preceded by a comma.

	isStored                  bool
	streamsUsage, isJSONArray bool
	isLenient                 bool  // isLenient is copied from the request.
	sequenceNumber            int64 // sequenceNumber is used by APIs that number their events.
}

type blockKind uint8

const (
	noBlock blockKind = iota
	textBlock
	thinkingBlock
	callBlock
)

type responseBlock struct {
	kind        blockKind
	text        jsonText // text is the text or free-form input; streams retain text only if repeatsText is set.
	state       jsonText // state is an encoded envelope.
	isOpaque    bool     // The thinking block has state but no text.
	isTruncated bool     // The output limit or a content filter truncated the block.

	tool      toolIdentity
	callID    string
	arguments []byte // arguments is a single-line JSON object.
}

type stopReason uint8

const (
	stopUnknown stopReason = iota
	stopEnd
	stopCalls
	stopLength
	stopFilter
)

type responseEventKind uint8

const (
	eventResponseStart responseEventKind = iota
	eventBlockStart                      // eventBlockStart refers to the last block; a tool call is already complete.
	eventBlockDelta
	eventBlockStop
	eventKeepalive
	eventResponseEnd
	eventError
	eventErrorTrailer // eventErrorTrailer is sent in a separate write.
)

type responseEvent struct {
	kind responseEventKind
	text jsonText
}

func (r *modelResponse) isTruncated() bool { return r.stop == stopLength || r.stop == stopFilter }

func (r *modelResponse) lastBlock() (index int64, block *responseBlock) {
	if len(r.blocks) == 0 {
		return 0, nil
	}
	return int64(len(r.blocks) - 1), &r.blocks[len(r.blocks)-1]
}

// A stateCarrier identifies the response field that transports an envelope, which the client returns in later
// requests.
type stateCarrier uint8

const (
	carrierThinkingBlock stateCarrier = iota
	carrierCallSignature
	carrierCallID // carrierCallID is used only for state that the provider requires.
)
