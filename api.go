package main

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// This file defines the API table, which is the only entry point to each API's implementation, and API errors.

// An api is an HTTP API for text generation. It converts to and from the API-neutral types conversation and
// modelResponse, and does not depend on any other API.
type api struct {
	name     string
	client   *clientAdapter // client is nil for an upstream-only API.
	upstream upstreamAdapter
}

// A clientAdapter contains the functions and settings that serve clients in an API.
type clientAdapter struct {
	readRequest      func(*conversation, jsonValue)
	writeResponse    func(*jsonWriter, *modelResponse)
	writeEvent       eventWriter
	encodeError      func(*apiError) []byte
	formatOverflow   func(usedTokens, maxTokens int64) string // usedTokens and maxTokens are 0 if unknown.
	removeState      func(*stateEditor, jsonValue)
	carrier          stateCarrier
	historyField     string
	countPrefix      string // countPrefix precedes the number in a token count response.
	repeatsText      bool   // If true, the final stream event repeats the complete response.
	streamsJSONArray bool   // A stream is a JSON array unless the client requests SSE.

	// expandReferences, copyInput and storeResponse are nil unless the API's requests can reference earlier
	// responses.
	expandReferences func(s *responseStore, request jsonValue) (expanded []byte)
	copyInput        func(request jsonValue) []byte
	storeResponse    func(s *responseStore, input []byte, r *modelResponse)
}

// An upstreamAdapter contains the functions and settings for requests to providers in an API.
type upstreamAdapter struct {
	buildPath      func(op operation, model string) string
	prepareRequest func(header http.Header, stream bool) (query string) // prepareRequest may be nil.
	writeRequest   func(*jsonWriter, *conversation, *translation)
	openEvents     func(*responseBuffer) (events eventReader, isStream bool)
	newDecoder     func() responseDecoder
	// setContextLength is nil unless the API has a context length parameter.
	setContextLength     func(request []byte, tokens int64) [][]byte
	countField           string // countField is the name of the token count field.
	allowsDuplicateIDs   bool   // Provider-issued call IDs may be duplicates.
	acceptsOnlyIssuedIDs bool   // The API rejects call IDs from other issuers.
	requiresOutputLimit  bool
	endsWithDone         bool // [DONE] completes a stream even without a stop reason.
	mayEmitRawTags       bool // Servers may return thinking and tool calls as tags in the text.
	acceptsLenientChat   bool // Chat requests are parsed as leniently as by the provider's chat endpoint.
}

var (
	apiChat = &api{
		name: "chat",
		client: &clientAdapter{
			readRequest: readChatRequest, writeResponse: writeChatResponse, writeEvent: writeChatEvent,
			encodeError: encodeOpenAIError, formatOverflow: formatOpenAIOverflow, removeState: removeChatState,
			carrier: carrierCallID, historyField: "messages", countPrefix: `{"input_tokens":`,
		},
		upstream: upstreamAdapter{
			buildPath: buildChatPath, writeRequest: writeChatRequest, openEvents: openSSE, newDecoder: newChatDecoder,
			countField: "input_tokens", allowsDuplicateIDs: true, endsWithDone: true, mayEmitRawTags: true,
		},
	}
	apiResponses = &api{
		name: "responses",
		client: &clientAdapter{
			readRequest: readResponsesRequest, writeResponse: writeResponsesBody, writeEvent: writeResponsesEvent,
			encodeError: encodeOpenAIError, formatOverflow: formatOpenAIOverflow, removeState: removeResponsesState,
			carrier: carrierThinkingBlock, historyField: "input", repeatsText: true,
			countPrefix:      `{"object":"response.input_tokens","input_tokens":`,
			expandReferences: expandResponsesReferences, copyInput: copyResponsesInput,
			storeResponse: storeResponseItems,
		},
		upstream: upstreamAdapter{
			buildPath: buildResponsesPath, writeRequest: writeResponsesRequest,
			openEvents: openSSE, newDecoder: newResponsesDecoder, countField: "input_tokens",
		},
	}
	apiMessages = &api{
		name: "messages",
		client: &clientAdapter{
			readRequest: readMessagesRequest, writeResponse: writeMessagesResponse, writeEvent: writeMessagesEvent,
			encodeError: encodeMessagesError, formatOverflow: formatMessagesOverflow, removeState: removeMessagesState,
			carrier: carrierThinkingBlock, historyField: "messages", countPrefix: `{"input_tokens":`,
		},
		upstream: upstreamAdapter{
			buildPath: buildMessagesPath, prepareRequest: prepareMessagesRequest, writeRequest: writeMessagesRequest,
			openEvents: openSSE, newDecoder: newMessagesDecoder, countField: "input_tokens", requiresOutputLimit: true,
		},
	}
	apiGemini = &api{
		name: "gemini",
		client: &clientAdapter{
			readRequest: readGeminiRequest, writeResponse: writeGeminiResponse, writeEvent: writeGeminiEvent,
			encodeError: encodeGeminiError, formatOverflow: formatGeminiOverflow, removeState: removeGeminiState,
			carrier: carrierCallSignature, historyField: "contents", countPrefix: `{"totalTokens":`,
			streamsJSONArray: true,
		},
		upstream: upstreamAdapter{
			buildPath: buildGeminiPath, prepareRequest: prepareGeminiRequest, writeRequest: writeGeminiRequest,
			openEvents: openSSE, newDecoder: newGeminiDecoder,
			countField: "totalTokens", allowsDuplicateIDs: true, acceptsOnlyIssuedIDs: true,
		},
	}
	apiOllama = &api{
		name: "ollama",
		upstream: upstreamAdapter{
			buildPath: buildOllamaPath, writeRequest: writeOllamaRequest, setContextLength: setOllamaContextLength,
			openEvents: openOllamaLines, newDecoder: newOllamaDecoder,
			allowsDuplicateIDs: true, mayEmitRawTags: true, acceptsLenientChat: true,
		},
	}
	apiConverse = &api{
		name: "converse",
		upstream: upstreamAdapter{
			buildPath: buildConversePath, writeRequest: writeConverseRequest,
			openEvents: openSSE, newDecoder: newConverseDecoder, mayEmitRawTags: true,
		},
	}

	// apis lists the APIs that clients can use, which are the valid values of --api.
	apis = []*api{apiChat, apiResponses, apiMessages, apiGemini}
)

const anthropicVersionHeader, anthropicVersion = "Anthropic-Version", "2023-06-01"

// findAPI returns the client API with the specified name, or nil if name is unknown.
func findAPI(name string) *api {
	for _, a := range apis {
		if a.name == normalizeName(name) {
			return a
		}
	}
	return nil
}

func (a *api) encodeError(e *apiError) []byte { return a.client.encodeError(e) }

func (a *api) encodeCount(tokens int64) []byte {
	return new(jsonWriter).write(a.client.countPrefix).int(tokens).write("}").bytes
}

// An operation is a translatable request type: text generation or token counting.
type operation struct {
	api         *api // api is nil for any other request type.
	countTokens bool
	stream      bool // stream comes from Gemini's path; other APIs set it in the body.
}

// buildPath returns the escaped request path for model, relative to the API's versioned base URL.
func (op operation) buildPath(model string) string { return op.api.upstream.buildPath(op, model) }

// cutGeminiMethod splits an unescaped resource such as "NAME:generateContent" into a model and an operation. NAME may
// contain slashes and colons.
func cutGeminiMethod(resource string) (model string, op operation, found bool) {
	for _, op := range []operation{{}, {stream: true}, {countTokens: true}} {
		op.api = apiGemini
		if model, found := strings.CutSuffix(resource, getGeminiMethod(op)); found {
			return model, op, true
		}
	}
	return "", operation{}, false
}

const (
	overflowCode     = "context_length_exceeded"
	statusOverloaded = 529 // statusOverloaded is specific to Anthropic.
)

// An apiError is an API-neutral error. It is encoded in the error format of the client's API, so that SDKs display
// its message.
type apiError struct {
	status               int
	message, param, code string
	header               http.Header // header contains optional response headers, such as Allow or Retry-After.
	class                string      // class is the provider's error code, type and status name, in lower case.
	isUpstream           bool        // isUpstream is set if the error is, or describes, a provider response.
}

func (e *apiError) Error() string { return e.message }

// lookupErrorType returns the entry of typesByStatus for e.status. If there is no such entry, it returns the entry for
// 400 or 500.
func (e *apiError) lookupErrorType(typesByStatus map[int]string) string {
	if e.status >= http.StatusInternalServerError {
		return cmp.Or(typesByStatus[e.status], typesByStatus[http.StatusInternalServerError])
	}
	return cmp.Or(typesByStatus[e.status], typesByStatus[http.StatusBadRequest])
}

func newBadRequestError(message string) *apiError {
	return &apiError{status: http.StatusBadRequest, message: message}
}

func newUpstreamResponseError(problem string) *apiError {
	return &apiError{status: http.StatusBadGateway, code: "upstream_error", message: "upstream response " + problem}
}

// parseError parses the error formats of all four APIs and of compatible servers. The HTTP status of the result is
// derived from the code or type in v, and defaults to 502.
func parseError(v jsonValue) *apiError {
	const maxMessageLength = 4000
	if v.isArray() {
		v = v.firstChild()
	}
	errorObject := v.get("error")
	if !errorObject.isObject() {
		errorObject = v
	}
	message := redactExternalText(parseErrorMessage(v))
	e := &apiError{
		status:  http.StatusBadGateway,
		message: strings.ToValidUTF8(message[:min(len(message), maxMessageLength)], ""),
		param:   formatExcerpt(errorObject.get("param").string()),
		code:    formatExcerpt(errorObject.get("code").string()),
	}
	for detail := range errorObject.get("details").elements() { // Google sends the retry delay in the body.
		if delay, err := time.ParseDuration(detail.get("retryDelay").string()); err == nil && delay >= 0 {
			e.header = http.Header{"Retry-After": {strconv.Itoa(int(math.Ceil(delay.Seconds())))}}
		}
	}
	e.class = strings.ToLower(e.code + " " + errorObject.get("type").string() + " " +
		errorObject.get("status").string())
	numericCode, _ := strconv.Atoi(strings.Trim(string(errorObject.get("code").raw()), `"`))
	switch {
	case numericCode >= 400 && numericCode < 600:
		e.status = numericCode
	case containsQuotaPhrase(e.class, tooManyRequestsInClass):
		e.status = http.StatusTooManyRequests
	case containsAny(e.class, "overloaded", "unavailable"):
		e.status = http.StatusServiceUnavailable
	case containsAny(e.class, "authentication", "unauthenticated", "invalid_api_key"):
		e.status = http.StatusUnauthorized
	case containsAny(e.class, "permission"):
		e.status = http.StatusForbidden
	case containsAny(e.class, "invalid_request", "invalid_argument", "invalid_prompt"):
		e.status = http.StatusBadRequest
	}
	return e
}

func parseErrorBody(body []byte) *apiError {
	v, err := parseJSON(trimBOM(body))
	if err != nil {
		return &apiError{message: formatExcerpt(string(body))}
	}
	return parseError(v)
}

func containsAny(text string, phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}

func (t *translation) translateError(status int, body []byte) *apiError {
	e := parseErrorBody(body)
	if status == http.StatusRequestEntityTooLarge && e.isRateLimit() { // Clients treat 413 as an oversized body.
		status = http.StatusTooManyRequests
	}
	e.status = status
	e.message = cmp.Or(e.message, fmt.Sprintf("the provider returned HTTP status %d without an error message", status))
	return t.request.api.normalizeOverflowError(e)
}

// normalizeOverflowError rewrites a context overflow error to the message that triggers compaction in a client
// of a. It returns other errors unchanged.
func (a *api) normalizeOverflowError(e *apiError) *apiError {
	if !e.isContextOverflow() {
		return e
	}
	e.status, e.code = http.StatusBadRequest, overflowCode
	var usedTokens, maxTokens int64
	switch counts := extractTokenCounts(e.message); {
	case len(counts) >= 3 && strings.Contains(e.message, " + "):
		usedTokens, maxTokens = counts[0]+counts[1], counts[2]
	case len(counts) >= 2:
		usedTokens, maxTokens = max(counts[0], counts[1]), min(counts[0], counts[1])
	}
	e.message = a.client.formatOverflow(usedTokens, maxTokens) + " (provider error: " + e.message + ")"
	return e
}

// extractTokenCounts returns the numbers in message that are plausible token counts.
func extractTokenCounts(message string) (counts []int64) {
	for field := range strings.FieldsSeq(strings.ReplaceAll(message, "=", " ")) {
		field = strings.ReplaceAll(strings.Trim(field, "()[].,:;'\"`"), ",", "")
		number, err := strconv.ParseInt(field, 10, 32)
		if err == nil && number >= 256 && http.StatusText(int(number)) == "" {
			counts = append(counts, number)
		}
	}
	return counts
}
