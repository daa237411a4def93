package main

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"
)

// This file translates requests, and determines from provider errors which parameters to omit on retry.

// A translation contains a translated request and the state required to translate its response.
type translation struct {
	body         []byte
	stream       bool
	omittedTools []string // omittedTools lists the hosted tools that were dropped.

	request     clientRequest // request.body is nil.
	target      upstreamModel
	knownQuirks quirks // knownQuirks are all of the model's quirks; target has the applicable subset.
	stateOwner
	tools              map[string]toolIdentity // The key is the tool alias.
	schemas            map[toolName][]byte     // schemas maps each callable tool to its schema.
	initialRepair      textRepair              // initialRepair is the initial repair state of each response.
	callIDs            map[string]bool         // callIDs contains the call IDs in the history.
	stopSequences      []string
	localStops         []string        // localStops are applied by pks and not sent upstream.
	params             []optionalParam // params are the optional parameters written to body.
	stateErrorPhrases  []string        // stateErrorPhrases identify a rejection of the reasoning state in body.
	sentOutputLimit    int64
	inputTokenEstimate int64
	input              []byte // input is stored with the response, and is usually nil.

	showsThinking, streamsUsage                  bool
	forcesCall, hasHistoryImages, hasHistoryPDFs bool // The flags describe the translated request.
}

type clientRequest struct {
	operation
	body      []byte         // body is read-only, and unused after translateRequest returns.
	model     string         // model is the model name that the client requested.
	usesSSE   bool           // If usesSSE is false, a Gemini stream is a JSON array.
	store     *responseStore // If store is nil, responses are not stored.
	isLenient bool           // isLenient is set by translateRequest.
}

// An upstreamModel is the model to which a request is sent.
type upstreamModel struct {
	api    *api
	issuer string // issuer is the provider name; only this provider's envelopes are decoded.
	model  string // model is the provider's model ID.
	spec   modelSpec
}

func readConversation(request clientRequest, owner stateOwner) (*conversation, *apiError) {
	client := request.api.client
	if request.isLenient && !utf8.Valid(request.body) {
		request.body = bytes.ToValidUTF8(request.body, []byte("\ufffd"))
	}
	document, err := parseJSON(trimBOM(request.body))
	if client.expandReferences != nil {
		if expanded := client.expandReferences(request.store, document); expanded != nil {
			document, err = parseJSON(expanded)
		}
	}
	switch {
	case err != nil:
		return nil, newBadRequestError("the request body " + err.Error())
	case !document.isObject():
		return nil, newBadRequestError("the request body is not a JSON object")
	case !utf8.Valid(request.body):
		return nil, newBadRequestError("the request body is not valid UTF-8")
	}
	c := &conversation{
		stateOwner: owner, stream: request.stream, isLenient: request.isLenient,
		hasLoneSurrogate: document.document.hasLoneSurrogate,
	}
	client.readRequest(c, document)
	if historyField := client.historyField; !document.get(historyField).isSet() && !request.countTokens {
		c.reject(historyField, "must contain at least one message")
	}
	c.finalize()
	if c.err == nil && client.copyInput != nil && request.store != nil && !request.countTokens {
		c.input = client.copyInput(document)
	}
	return c, c.err
}

func translateRequest(request clientRequest, target upstreamModel) (*translation, *apiError) {
	owner := stateOwner{hashIssuer(target.issuer), computeShortHash(target.model, 4), target.spec.quirks.rejectsState}
	request.isLenient = request.api == apiChat && target.api.upstream.acceptsLenientChat
	c, err := readConversation(request, owner)
	if err != nil {
		return nil, err
	}
	if request.countTokens {
		c.hostedTools, c.stream = nil, false
	}
	request.body = nil
	if target.spec.hasTrait(textOnly) || target.spec.quirks.textOnly {
		c.replaceHistoryFiles(false, omittedImageText)
	}
	if target.spec.rejectsPDFs() {
		c.replaceHistoryFiles(true, omittedPDFText)
	}
	knownQuirks := target.spec.quirks
	if !c.stream && knownQuirks.nonStreaming != nil {
		target.spec.quirks = knownQuirks.copyAdjustments(*knownQuirks.nonStreaming)
	}
	t := &translation{
		request: request, target: target, stateOwner: owner, stream: c.stream, omittedTools: c.hostedTools,
		stopSequences: c.stopSequences, input: c.input,
		inputTokenEstimate: c.estimateTokens(), showsThinking: c.reasoning.isVisible, streamsUsage: c.streamsUsage,
		knownQuirks: knownQuirks, hasHistoryImages: c.hasHistoryFiles(false), hasHistoryPDFs: c.hasHistoryFiles(true),
	}
	t.tools = c.resolveTools()
	if c.err != nil {
		return nil, c.err
	}
	t.schemas = c.copySchemas()
	if target.api.upstream.mayEmitRawTags {
		t.initialRepair = newTextRepair(c, t)
	}
	t.callIDs = c.assignCallIDs(target.api.upstream.allowsDuplicateIDs, target.spec.hasTrait(shortCallIDs))
	if c.forcesCall() && (target.spec.hasTrait(noForcedToolChoice) || target.spec.quirks.noForcedToolChoice) {
		c.addInstruction("You must answer by calling " + cmp.Or(c.findForcedAlias(), "one of the tools") + ".")
		c.choice = choiceAuto
	}
	t.forcesCall = c.forcesCall()

	const overheadPerPart, overheadPerCall = 48, 256
	contentBytes := c.textBytes + c.fileBytes + len(c.format.schema.raw())
	overheadBytes := c.partCount*overheadPerPart + (len(t.callIDs)+len(c.tools)+c.fileCount+2)*overheadPerCall
	w := jsonWriter{make([]byte, 0, contentBytes+overheadBytes)}
	target.api.upstream.writeRequest(&w, c, t)
	if c.err != nil {
		return nil, c.err
	}
	if c.hasLoneSurrogate {
		repairSurrogates(w.bytes)
	}
	t.body = w.bytes
	return t, nil
}

func (t *translation) upstreamOperation() operation {
	return operation{api: t.target.api, countTokens: t.request.countTokens, stream: t.stream}
}

// prepareRequest adds the headers that the provider's API requires to header, and returns the query string.
func (t *translation) prepareRequest(header http.Header) (query string) {
	if prepare := t.target.api.upstream.prepareRequest; prepare != nil {
		return prepare(header, t.stream)
	}
	return ""
}

// estimateTokens estimates the input tokens in body. It is the fallback for a provider without a token count endpoint.
func estimateTokens(client *api, body []byte) (int64, *apiError) {
	request := clientRequest{api: client, countTokens: true, body: body}
	c, err := readConversation(request, stateOwner{})
	if err != nil {
		return 0, err
	}
	return c.estimateTokens(), nil
}

// smallOutputLimit is the largest output limit that is sent even if it may overflow the context window.
const smallOutputLimit = 4096

// clampOutputLimit returns requestedLimit capped at the model's output limit, or 0 if no limit should be sent.
func (t *translation) clampOutputLimit(requestedLimit int64) int64 {
	spec := &t.target.spec
	t.sentOutputLimit = min(requestedLimit, cmp.Or(spec.outputLimit, requestedLimit),
		cmp.Or(spec.quirks.maxOutputTokens, requestedLimit))
	if t.sentOutputLimit > smallOutputLimit && spec.quirks.limitReservesContext {
		t.sentOutputLimit = 0
	}
	return t.sentOutputLimit
}

// writeNumber writes the optional parameter name if v exists, clamped to the range from minValue to maxValue.
func (t *translation) writeNumber(w *jsonWriter, name string, v jsonValue, minValue, maxValue int64) {
	switch {
	case !v.exists() || !t.registerParam(name):
	case v.float() < float64(minValue):
		w.key(name).int(minValue)
	case v.float() > float64(maxValue):
		w.key(name).int(maxValue)
	default:
		w.key(name).raw(v.raw())
	}
}

// writeSeedAndPenalties writes the seed and penalties, which chat and Gemini support. It omits a penalty of 0, because
// that value has no effect and some models reject it.
func (t *translation) writeSeedAndPenalties(
	w *jsonWriter, s sampling, presenceName, frequencyName string, maxSeed int64,
) {
	t.writeNumber(w, "seed", s.seed, -maxSeed, maxSeed)
	if s.presencePenalty.float() != 0 {
		t.writeNumber(w, presenceName, s.presencePenalty, -2, 2)
	}
	if s.frequencyPenalty.float() != 0 {
		t.writeNumber(w, frequencyName, s.frequencyPenalty, -2, 2)
	}
}

// writeStopSequences writes at most maxStops of stops, and appends the remainder to localStops for pks to apply.
func (t *translation) writeStopSequences(w *jsonWriter, name string, stops []string, maxStops int) {
	maxStops = min(maxStops, len(stops))
	if maxStops > 0 && t.registerParam(name) {
		w.key(name).writeStrings(stops[:maxStops])
		stops = stops[maxStops:]
	}
	t.localStops = slices.Concat(t.localStops, stops)
}

// retainBlankStopsLocally appends the whitespace-only stops, which some APIs reject, to localStops, and returns the
// remaining stops.
func (t *translation) retainBlankStopsLocally(stops []string) (otherStops []string) {
	for _, stop := range stops {
		if strings.TrimSpace(stop) == "" {
			t.localStops = append(t.localStops, stop)
		} else {
			otherStops = append(otherStops, stop)
		}
	}
	return otherStops
}

func (t *translation) writeTopK(w *jsonWriter, name string, v jsonValue) {
	if v.int() > 0 && t.registerParam(name) {
		w.key(name).int(v.int())
	}
}

// An optionalParam is a request parameter that pks can omit, with the phrases that may identify it in an error
// message.
type optionalParam struct {
	name         string
	errorPhrases []string
	effort       string // effort is the value of an effort parameter; a model may reject only some values.
}

// registerParam records the optional parameter name for diagnoseError and returns true. It returns false if the model
// is known not to support the parameter.
func (t *translation) registerParam(name string, errorPhrases ...string) bool {
	if t.target.spec.quirks.isUnsupported(name) {
		return false
	}
	isSame := func(param optionalParam) bool {
		return param.name == name && slices.Equal(param.errorPhrases, errorPhrases)
	}
	if !slices.ContainsFunc(t.params, isSame) {
		t.params = append(t.params, optionalParam{name: name, errorPhrases: slices.Clone(errorPhrases)})
	}
	return true
}

// registerEffort is registerParam for the effort parameter name. It returns effort, or "" if the parameter must be
// omitted.
func (t *translation) registerEffort(effort, name string, errorPhrases ...string) string {
	if effort == "" || !t.registerParam(name, errorPhrases...) {
		return ""
	}
	t.params[len(t.params)-1].effort = effort
	return effort
}

// addStateErrorPhrases records phrases that identify a provider's rejection of the reasoning state in the request.
func (t *translation) addStateErrorPhrases(phrases ...string) {
	for _, phrase := range phrases {
		if !slices.Contains(t.stateErrorPhrases, phrase) {
			t.stateErrorPhrases = append(t.stateErrorPhrases, phrase)
		}
	}
}

// diagnoseError returns the model's quirks, updated from errorBody. If isNew is true, a retry may succeed.
func (t *translation) diagnoseError(errorBody []byte) (q quirks, isNew bool) {
	q, isNew = t.inferQuirks(parseErrorBody(errorBody))
	if !t.stream { // Some providers accept a parameter only in streaming requests.
		nonStreamingQuirks := quirks{}.copyAdjustments(q)
		q = q.copyAdjustments(t.knownQuirks)
		q.nonStreaming = &nonStreamingQuirks
	}
	return q, isNew
}

func (t *translation) inferQuirks(e *apiError) (q quirks, isNew bool) {
	const minOutputLimit = 1000
	if q, isNew = t.target.spec.quirks.inferSchemaDialect(e); isNew {
		return q, true
	}
	errorText := normalizeErrorText(e.param + " " + t.removeModelName(e.message) + " " + e.code)
	counts := extractTokenCounts(e.message)
	isNamedInError := func(name string) bool { return findParamIndex(errorText, name) >= 0 }
	reportsOutputLimit := t.sentOutputLimit > smallOutputLimit && slices.Contains(counts, t.sentOutputLimit)
	lowerLimits := slices.DeleteFunc(counts, func(count int64) bool {
		return count < minOutputLimit || count >= t.sentOutputLimit
	})
	switch {
	case e.isContextOverflow():
		if reportsOutputLimit && !t.target.api.upstream.requiresOutputLimit {
			q.limitReservesContext, isNew = true, true
		}
	case t.hasHistoryImages && isImageRejection(e.message, errorText):
		q.textOnly, isNew = true, true
	case t.hasHistoryPDFs && isPDFRejection(e.message, errorText):
		q.noPDFs, isNew = true, true
	case t.forcesCall && isForcedChoiceRejection(errorText):
		q.noForcedToolChoice, isNew = true, true
	case len(lowerLimits) > 0 &&
		containsAny(errorText, " maxtokens ", " maxcompletiontokens ", " maxoutputtokens ", " maximum tokens "):
		q.maxOutputTokens, isNew = slices.Max(lowerLimits), true
		if strings.Contains(errorText, " exclusive ") {
			q.maxOutputTokens--
		}
	case strings.Contains(errorText, " reasoningcontent ") && containsAny(errorText, " missing ", " passed back "):
		q.requiresReasoningContent, isNew = true, !q.requiresReasoningContent
	case !q.rejectsState && slices.ContainsFunc(t.stateErrorPhrases, isNamedInError):
		q.rejectsState, isNew = true, true
	case containsAny(errorText, unsupportedPhrases...):
		switch param := t.findRejectedParam(errorText); {
		case param == nil:
		case param.effort != "" && strings.Contains(errorText, normalizeErrorText(param.effort)):
			q.unsupportedEfforts, isNew = append(slices.Clip(q.unsupportedEfforts), param.effort), true
		default:
			q, isNew = q.addUnsupported(param.name), true
		}
	}
	return q, isNew
}

// normalizeErrorText converts text to lowercase, space-delimited words. Both max_tokens and maxTokens become
// "maxtokens", and text.format becomes "text format".
func normalizeErrorText(text string) string {
	text = strings.ReplaceAll(strings.ToLower(text), "_", "")
	return " " + strings.Join(strings.FieldsFunc(text, isWordSeparator), " ") + " "
}

// removeModelName removes the model name from message, so that a name such as grok-4-reasoning does not match a
// parameter.
func (t *translation) removeModelName(message string) string {
	name := t.target.model[strings.LastIndexByte(t.target.model, '/')+1:]
	if isSingleWord := !strings.ContainsAny(name, "-.:"); isSingleWord { // name could be a substring of any word.
		return message
	}
	return strings.ReplaceAll(strings.ToLower(message), strings.ToLower(name), " ")
}

// findParamIndex returns the index of name in errorText. It returns -1 if name is absent, or if the error only suggests
// name as an alternative.
func findParamIndex(errorText, name string) int {
	index := -1
	for _, variant := range []string{name, strings.ReplaceAll(name, " ", ""), strings.ReplaceAll(name, "_", " ")} {
		if index < 0 {
			index = strings.Index(errorText, normalizeErrorText(variant))
		}
	}
	if index >= 0 && strings.HasSuffix(errorText[:index], " use") && !strings.HasSuffix(errorText[:index], "not use") {
		return -1
	}
	return index
}

// findRejectedParam returns the parameter that occurs first in errorText, preferring the longest match, or nil if
// none occurs.
func (t *translation) findRejectedParam(errorText string) (rejected *optionalParam) {
	bestIndex, bestLength := len(errorText), 0
	for i, param := range t.params {
		for _, phrase := range append([]string{param.name}, param.errorPhrases...) {
			if index := findParamIndex(errorText, phrase); index >= 0 &&
				(index < bestIndex || index == bestIndex && len(phrase) > bestLength) {
				rejected, bestIndex, bestLength = &t.params[i], index, len(phrase)
			}
		}
	}
	return rejected
}
