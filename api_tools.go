package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// This file manages a conversation's tools, calls and results, and generates tool names and call IDs that are valid
// in every API.

// A toolSpec is a tool definition from the client's request.
type toolSpec struct {
	toolIdentity
	alias       string // alias is the name sent to the provider.
	description jsonText
	schema      jsonValue
	isStrict    bool
}

type toolChoice uint8

const (
	choiceUnspecified toolChoice = iota
	choiceAuto
	choiceNone
	choiceRequired // If allowedTools has one entry, that tool is forced.
)

// A toolStyle is the format in which the client expects calls to a tool. Every tool is sent to the provider as a
// function.
type toolStyle uint8

const (
	styleFunction toolStyle = iota
	styleFreeform           // The tool accepts plain text, which is sent as the argument "input".
	styleSearch             // The tool searches for additional tools.
)

const maxToolNameLength, maxTools = 1024, 10_000

// A toolName is the name of a tool in the client's request.
type toolName struct{ namespace, name string }

type toolIdentity struct {
	toolName
	style toolStyle
}

type toolCall struct {
	toolName
	id         string // id is the client's ID until assignCallIDs replaces it for the provider.
	issuedID   string // issuedID is the provider's original ID, if this model generated the call.
	alias      string
	arguments  []byte // arguments is a JSON object.
	turnNumber int

	hasResult, isError bool
	result             []turnPart
}

func (c *conversation) addTool(tool toolSpec) {
	if tool.name == "" || len(tool.name) > maxToolNameLength {
		c.reject("tools", fmt.Sprintf("must each have a name of at most %d bytes", maxToolNameLength))
	}
	if tool.schema.exists() && !tool.schema.isObject() {
		c.reject("tools", "must each have a schema that is a JSON object")
	}
	if len(c.tools) == maxTools {
		c.reject("tools", fmt.Sprintf("must contain at most %d entries", maxTools))
	}
	if c.reservePart() {
		c.tools = append(c.tools, &tool)
		c.textBytes += len(tool.name) + len(tool.description) + len(tool.schema.raw())
	}
}

func (c *conversation) addHostedTool(name string) {
	const maxHostedNames = 16
	if name == "" {
		c.reject("tools", "must each have a type")
	}
	if len(c.hostedTools) < maxHostedNames && !slices.Contains(c.hostedTools, formatExcerpt(name)) {
		c.hostedTools = append(c.hostedTools, formatExcerpt(name))
	}
}

// appendHostedToolOutput appends the output of a hosted tool from an earlier turn to parts as text.
func (c *conversation) appendHostedToolOutput(parts []turnPart, output jsonValue) []turnPart {
	for _, name := range []string{"text", "stdout", "stderr", "logs", "content", "output", "outputs"} {
		for child := range output.get(name).elements() {
			parts = c.appendHostedToolOutput(c.appendText(parts, child.text()), child)
		}
	}
	return parts
}

// parseCallArguments returns v as a JSON object. It accepts an object or a string that contains one, and wraps any
// other value as {"input": v}.
func (c *conversation) parseCallArguments(v jsonValue) []byte {
	if v.isObject() {
		return v.compactIfSmall()
	}
	if !v.exists() || v.equalsString("null") || v.isString() && v.text().isBlank() {
		return []byte("{}")
	}
	unescaped := v.text().unescape()
	if parsed, _ := c.scratch.parse(unescaped); parsed.isObject() {
		c.hasLoneSurrogate = c.hasLoneSurrogate || c.scratch.hasLoneSurrogate
		return unescaped
	}
	return slices.Concat([]byte(`{"input":`), v.compact(), []byte("}"))
}

func isJSONObject(encoded []byte) bool {
	v, _ := parseJSON(encoded)
	return v.isObject()
}

// addCall appends a tool call to the assistant turn. It returns the call, so that the caller can register it under a
// second key.
func (c *conversation) addCall(id string, name toolName, arguments []byte) *toolCall {
	call := &toolCall{toolName: name, id: id, arguments: arguments}
	if name.name == "" {
		c.reject("name", "is missing from a tool call")
	}
	if !c.reservePart() {
		return call
	}
	if strings.Contains(id, envelopePrefix) {
		call.issuedID = c.restoreState(escapeText([]byte(id)))
	}
	assistantTurn := c.ensureTurn(true)
	assistantTurn.parts, assistantTurn.calls =
		append(assistantTurn.parts, turnPart{call: call}), append(assistantTurn.calls, call)
	call.turnNumber = len(c.turns)
	c.textBytes += len(name.name) + estimateEscapedSize(arguments)
	c.registerPendingCall(id, call)
	return call
}

// registerPendingCall registers call under key for findPendingCall. Some models reuse IDs, so the calls of the latest
// turn replace those of earlier turns.
func (c *conversation) registerPendingCall(key string, call *toolCall) {
	if c.pendingCalls == nil {
		c.pendingCalls = map[string][]*toolCall{}
	}
	queue := c.pendingCalls[key]
	if len(queue) > 0 && queue[0].turnNumber != call.turnNumber {
		queue = nil
	}
	c.pendingCalls[key] = append(queue, call)
}

// findPendingCall returns the first call registered under key that has no result, or nil.
func (c *conversation) findPendingCall(key string) *toolCall {
	queue := c.pendingCalls[key]
	for len(queue) > 0 && queue[0].hasResult {
		queue = queue[1:]
		c.pendingCalls[key] = queue
	}
	if len(queue) == 0 {
		return nil
	}
	return queue[0]
}

// addResult sets the result of call. If call is nil, it adds parts as a user message.
func (c *conversation) addResult(call *toolCall, parts []turnPart, isError bool) {
	if call == nil {
		c.addMessage("user", append(c.appendText(nil, jsonText("The result of an earlier tool call:")), parts...))
		return
	}
	c.ensureTurn(false)
	call.hasResult, call.result, call.isError = true, parts, isError
}

const errorPrefix = "Error: " // errorPrefix marks a failed tool result in an API that has no error flag.

func getResultPrefix(call *toolCall) string {
	if call.isError && (len(call.result) == 0 || !bytes.HasPrefix(call.result[0].text, []byte("Error"))) {
		return errorPrefix
	}
	return ""
}

// resolveTools removes duplicate tools, assigns aliases and applies the tool choice. It returns the client's tools
// indexed by alias.
func (c *conversation) resolveTools() map[string]toolIdentity {
	identities, aliases := make(map[string]toolIdentity, len(c.tools)), make(map[toolName]string, len(c.tools))
	assignAlias := func(tool toolIdentity) string {
		alias, isKnown := aliases[tool.toolName]
		if !isKnown {
			alias = tool.buildAlias(false)
			if _, isInUse := identities[alias]; isInUse {
				alias = tool.buildAlias(true)
			}
			aliases[tool.toolName], identities[alias] = alias, tool
		}
		return alias
	}
	allowed := make(map[string]bool, len(c.allowedTools))
	for _, name := range c.allowedTools {
		allowed[name.name] = true
	}
	// Forcing a single tool does not filter the tool list, which preserves the provider's prompt cache.
	forcesSingleTool := c.choice == choiceRequired && len(c.allowedTools) == 1
	c.tools = slices.DeleteFunc(c.tools, func(tool *toolSpec) bool {
		_, isDuplicate := aliases[tool.toolName]
		tool.alias = assignAlias(tool.toolIdentity)
		return isDuplicate || len(allowed) > 0 && !forcesSingleTool && !allowed[tool.name]
	})
	for _, t := range c.turns {
		for _, call := range t.calls {
			call.alias = assignAlias(toolIdentity{toolName: call.toolName})
		}
	}
	for _, tool := range c.tools { // Models sometimes call a tool by its original name from the prompt.
		if _, isInUse := identities[tool.name]; !isInUse {
			identities[tool.name] = tool.toolIdentity
		}
	}
	switch {
	case forcesSingleTool && c.findForcedAlias() == "":
		name := formatExcerpt(c.allowedTools[0].name)
		c.reject("tool_choice", fmt.Sprintf("forces %q, which is not a translatable tool in this request", name))
	case len(c.tools) == 0 && len(c.hostedTools) > 0 && c.choice != choiceNone:
		c.rejectUntranslatable("tools", "the hosted tool "+strings.Join(c.hostedTools, ", "))
	}
	return identities
}

func (c *conversation) forcesCall() bool { return c.choice == choiceRequired && len(c.tools) > 0 }

// findForcedAlias returns the alias of the tool that tool_choice forces, or "" if it does not force a single tool.
func (c *conversation) findForcedAlias() string {
	if c.choice == choiceRequired && len(c.allowedTools) == 1 {
		for _, tool := range c.tools {
			if forcedTool := c.allowedTools[0]; tool.name == forcedTool.name &&
				(forcedTool.namespace == "" || forcedTool.namespace == tool.namespace) {
				return tool.alias
			}
		}
	}
	return ""
}

// buildAlias returns a tool name that is valid in all four APIs. It preserves the prefix and suffix of a long name,
// because the suffix is the most specific part.
func (n toolName) buildAlias(mustHash bool) string {
	const maxLength, prefixLength, suffixLength = 64, 24, 30
	name := n.name
	if n.namespace != "" && n.namespace != "functions" { // "functions" is OpenAI's default namespace.
		name = strings.TrimSuffix(n.namespace, "__") + "__" + name
	}
	hasValidStart := name != "" && name[0] > '9'
	if !mustHash && hasValidStart && len(name) <= maxLength && isSafeIdentifier(name) {
		return name
	}
	name = strings.Map(func(r rune) rune {
		if isSafeIdentifier(string(r)) {
			return r
		}
		return '_'
	}, name)
	if !hasValidStart {
		name = "_" + name
	}
	hash := "_" + computeShortHash(n.namespace+"\x00"+n.name, 8)
	if len(name)+len(hash) <= maxLength {
		return name + hash
	}
	return name[:prefixLength] + hash + "_" + name[len(name)-suffixLength:]
}

func isSafeIdentifier(name string) bool {
	for _, c := range []byte(name) {
		if !isLetter(c) && !isDigit(c) && c != '_' && c != '-' {
			return false
		}
	}
	return name != ""
}

func computeShortHash(text string, length int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:length]
}

const maxCallIDLength = 40 // maxCallIDLength is the lowest call ID length limit among the APIs.

func hashCallID(id string) string { return "call_" + computeShortHash(id, 24) }

// assignCallIDs assigns each call an ID that the provider accepts. It returns the set of IDs used in the history.
func (c *conversation) assignCallIDs(allowsDuplicateIDs, requiresShortIDs bool) (usedIDs map[string]bool) {
	usedIDs = make(map[string]bool, len(c.pendingCalls))
	for i, t := range c.turns {
		for j, call := range t.calls {
			if !t.isAssistant {
				break
			}
			id := call.id
			if call.issuedID != "" {
				id = call.issuedID
			}
			switch {
			case call.issuedID != "" && (allowsDuplicateIDs || !usedIDs[id]):
			case requiresShortIDs:
				id = computeShortHash(strconv.Itoa(i)+" "+strconv.Itoa(j), 9)
			case usedIDs[id] || id == "":
				id = hashCallID(strconv.Itoa(i) + " " + strconv.Itoa(j) + " " + id)
			case len(id) > maxCallIDLength || !isSafeIdentifier(id):
				usedIDs[id], id = true, hashCallID(id)
			}
			call.id, usedIDs[id] = id, true
		}
	}
	return usedIDs
}

// extractFreeformInput returns the single string value in arguments. Any other value is returned as JSON text instead
// of being discarded.
func extractFreeformInput(arguments jsonValue) jsonText {
	input := arguments.get("input").orElse(arguments.singleMember())
	if input.isString() || !arguments.isSet() {
		return bytes.Clone(input.text())
	}
	return escapeText(arguments.get("input").orElse(arguments).compact())
}

// repairArguments returns the JSON object in rawArguments, or nil if it cannot be recovered. Some servers add an
// empty object before or after the arguments, duplicate them, or double-encode them.
func repairArguments(rawArguments []byte) []byte {
	rawArguments = bytes.TrimSpace(rawArguments)
	v, _ := parseJSON(rawArguments)
	midpoint := len(rawArguments) / 2
	switch {
	case v.isObject():
		return rawArguments
	case len(rawArguments) == 0 || string(rawArguments) == "null":
		return []byte("{}")
	}
	emptyObject := []byte("{}")
	candidates := [][]byte{
		v.text().unescape(), bytes.TrimPrefix(rawArguments, emptyObject), bytes.TrimSuffix(rawArguments, emptyObject),
	}
	for _, candidate := range candidates {
		if isJSONObject(candidate) {
			return candidate
		}
	}
	if bytes.Equal(rawArguments[:midpoint], rawArguments[midpoint:]) && isJSONObject(rawArguments[midpoint:]) {
		return rawArguments[midpoint:]
	}
	return nil
}
