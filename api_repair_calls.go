package main

import (
	"bytes"
	"slices"
	"strings"
)

// This file repairs tool calls: it parses calls that a model generated as text, and coerces arguments to the types in
// their schema.

// A callScanner parses tool calls in either of two formats, optionally surrounded by whitespace and <tool_call> tags:
//
//	<tool_call>{"name":NAME,"arguments":{...}}</tool_call>
//	<function=NAME><parameter=KEY>VALUE</parameter></function>
//
// It resumes at offset, so text that arrives in chunks is scanned only once.
type callScanner struct {
	state              scanState
	offset, tokenStart int // tokenStart is the offset of the current name, value or object.
	calls              []textToolCall

	currentCall textToolCall
	schema      jsonValue
	key         string
	depth       int // depth is the nesting depth of braces.
	isInString  bool
}

type textToolCall struct {
	name      string
	arguments []byte
}

type scanState uint8

const (
	beforeCalls scanState = iota
	inWrapper
	inObject
	afterObject
	inFunctionName
	inFunction
	inKey
	inValue
	afterCall
)

const (
	callOpenTag, callCloseTag           = "<tool_call>", "</tool_call>"
	functionOpenTag, functionCloseTag   = "<function=", "</function>"
	parameterOpenTag, parameterCloseTag = "<parameter=", "</parameter>"
)

// callGrammar lists, for each scanState, the tokens that may follow after optional whitespace.
var callGrammar = [...][]struct {
	token     string
	nextState scanState
}{
	beforeCalls: {{callOpenTag, inWrapper}, {functionOpenTag, inFunctionName}},
	inWrapper:   {{"{", inObject}, {functionOpenTag, inFunctionName}},
	afterObject: {{callCloseTag, afterCall}},
	inFunction:  {{parameterOpenTag, inKey}, {functionCloseTag, afterCall}},
	afterCall:   {{callOpenTag, inWrapper}, {functionOpenTag, inFunctionName}, {callCloseTag, afterCall}},
}

func (s *callScanner) isComplete(text []byte) bool {
	return s.state == afterCall && s.offset == len(text)
}

// scan continues scanning text, which must extend the text of the previous invocation. It reports whether text can
// still match a sequence of calls to declared tools. If it returns false, no other call begins before s.offset.
func (s *callScanner) scan(text []byte, t *translation) (canMatch bool) {
	for canMatch = true; canMatch && s.offset < len(text); {
		previousOffset := s.offset
		switch s.state {
		case inObject:
			canMatch = s.scanObject(text, t)
		case inFunctionName, inKey:
			canMatch = s.scanName(text, t)
		case inValue:
			canMatch = s.scanValue(text)
		default:
			canMatch = s.scanToken(text)
		}
		if s.offset == previousOffset {
			break
		}
	}
	return canMatch
}

func (s *callScanner) scanToken(text []byte) (canMatch bool) {
	s.offset = skipSpace(text, s.offset)
	for _, rule := range callGrammar[s.state] {
		if !bytes.HasPrefix(text[s.offset:], []byte(rule.token)) {
			canMatch = canMatch || isPartialTag(text[s.offset:], rule.token)
			continue
		}
		if rule.token == functionCloseTag {
			s.currentCall.arguments = append(s.currentCall.arguments, '}')
		}
		if rule.nextState == afterCall && s.state != afterCall {
			s.calls = append(s.calls, s.currentCall)
		}
		s.state, s.offset, s.depth = rule.nextState, s.offset+len(rule.token), 1
		s.tokenStart = s.offset
		return true
	}
	return canMatch
}

func (s *callScanner) scanName(text []byte, t *translation) (canMatch bool) {
	length := bytes.IndexAny(text[s.offset:], "<>\n")
	if length < 0 {
		s.offset = len(text)
		return true
	}
	s.offset += length
	if text[s.offset] != '>' {
		return false
	}
	name := string(bytes.Trim(text[s.tokenStart:s.offset], ` "'`))
	s.offset++
	s.tokenStart = s.offset
	if s.state == inKey {
		s.state, s.key = inValue, name
		return true
	}
	s.state, s.currentCall = inFunction, textToolCall{name, []byte("{")}
	s.schema, canMatch = t.findCallableSchema(name)
	return canMatch
}

func (s *callScanner) scanValue(text []byte) (canMatch bool) {
	for ; s.offset < len(text); s.offset++ {
		switch rest := text[s.offset:]; {
		case rest[0] != '<':
		case bytes.HasPrefix(rest, []byte(parameterOpenTag)): // The end of the current value is ambiguous.
			return false
		case isPartialTag(rest, parameterOpenTag), isPartialTag(rest, parameterCloseTag):
			return true
		case bytes.HasPrefix(rest, []byte(parameterCloseTag)):
			w := jsonWriter{s.currentCall.arguments}
			writeTypedValue(w.item("").string(s.key).write(":"), trimEnclosingNewlines(text[s.tokenStart:s.offset]),
				findPropertyTypes(s.schema, s.key))
			s.currentCall.arguments, s.state, s.offset = w.bytes, inFunction, s.offset+len(parameterCloseTag)
			return true
		}
	}
	return true
}

// trimEnclosingNewlines removes the newlines that separate value from its enclosing tags.
func trimEnclosingNewlines(value []byte) []byte {
	lineBreak := []byte("\n")
	if bytes.HasPrefix(value, []byte("\r\n")) {
		lineBreak = []byte("\r\n")
	}
	return bytes.TrimSuffix(bytes.TrimPrefix(value, lineBreak), lineBreak)
}

func (s *callScanner) scanObject(text []byte, t *translation) (canMatch bool) {
	for ; s.offset < len(text) && s.depth > 0; s.offset++ {
		switch c := text[s.offset]; {
		case c == '\\' && s.isInString:
			if s.offset+1 == len(text) {
				return true
			}
			s.offset++
		case c == '"':
			s.isInString = !s.isInString
		case s.isInString && c == '\n', !s.isInString && c == '<':
			return false
		case s.isInString:
		case c == '{':
			s.depth++
		case c == '}':
			s.depth--
		}
	}
	if s.depth > 0 {
		return true
	}
	object, _ := parseJSON(text[s.tokenStart-len("{") : s.offset])
	name, argumentsValue := object.get("name").string(), object.get("arguments").orElse(object.get("parameters"))
	arguments := repairArguments(argumentsValue.raw())
	schema, isCallable := t.findCallableSchema(name)
	// Arguments at the top level of object would be dropped.
	hasTopLevelArguments := argumentsValue.nodeIndex == 0 && object.get("arguments").nodeIndex == 0 &&
		!object.singleMember().exists()
	if !isCallable || arguments == nil || hasTopLevelArguments {
		return false
	}
	parsed, _ := parseJSON(bytes.Clone(arguments))
	repairSurrogates(parsed.raw())
	s.state, s.currentCall = afterObject, textToolCall{name, coerceArgumentTypes(parsed, schema, anyType)}
	return true
}

// copySchemas returns copies of the schemas of the tools that the model may call, because the schemas must outlive
// the request body.
func (c *conversation) copySchemas() map[toolName][]byte {
	if c.choice == choiceNone || len(c.tools) == 0 {
		return nil
	}
	schemas, forcedToolAlias := make(map[toolName][]byte, len(c.tools)), c.findForcedAlias()
	for _, tool := range c.tools {
		switch {
		case forcedToolAlias != "" && tool.alias != forcedToolAlias:
		case tool.style == styleFreeform:
			schemas[tool.toolName] = []byte(freeformSchema)
		default:
			schemas[tool.toolName] = bytes.Clone(tool.schema.raw())
		}
	}
	return schemas
}

func (t *translation) findCallableSchema(alias string) (schema jsonValue, isCallable bool) {
	encoded, isCallable := t.schemas[t.tools[alias].toolName]
	schema, _ = parseJSON(encoded)
	return schema, isCallable
}

// decodeStringifiedArguments decodes the arrays and objects in arguments that the model encoded as JSON strings. It
// returns nil if there are none.
func (t *translation) decodeStringifiedArguments(alias string, arguments jsonValue) []byte {
	for member := range arguments.members() {
		if text := member.text(); bytes.ContainsAny(text, "[{") && hasJSONPrefix(bytes.TrimSpace(text.unescape())) {
			schema, _ := t.findCallableSchema(alias)
			return coerceArgumentTypes(arguments, schema, arrayType|objectType)
		}
	}
	return nil
}

// coerceArgumentTypes decodes each string argument for which schema disallows a string, if it contains a JSON value
// whose type is in targetTypes and is allowed by schema.
func coerceArgumentTypes(arguments, schema jsonValue, targetTypes jsonTypes) []byte {
	var w jsonWriter
	source, copiedOffset := arguments.document.source, int32(0)
	for member := range arguments.members() {
		allowedTypes := findPropertyTypes(schema, string(member.name()))
		if !member.isString() || allowedTypes&stringType != 0 {
			continue
		}
		if decoded, _ := parseJSON(member.text().unescape()); getJSONType(decoded)&allowedTypes&targetTypes != 0 {
			node := arguments.document.nodes[member.nodeIndex]
			w.raw(source[copiedOffset:node.start]).raw(decoded.compact())
			copiedOffset = node.end
		}
	}
	repairSurrogates(w.bytes)
	return w.raw(source[copiedOffset:]).bytes
}

// writeTypedValue writes an unquoted parameter value as JSON. It writes a string if allowedTypes includes strings, or
// if value does not parse as any allowed type.
func writeTypedValue(w *jsonWriter, value []byte, allowedTypes jsonTypes) {
	literal := bytes.TrimSpace(value)
	// Chat templates use Python literals.
	if index := slices.Index([]string{"True", "False", "None"}, string(literal)); index >= 0 {
		literal = []byte([]string{"true", "false", "null"}[index])
	}
	v, _ := parseJSON(literal)
	isNull := allowedTypes != anyType && string(value) == "null"
	if getJSONType(v)&allowedTypes == 0 || allowedTypes&stringType != 0 && !isNull {
		w.writeQuoted(value)
		return
	}
	start := len(w.bytes)
	repairSurrogates(w.raw(v.compact()).bytes[start:])
}

// jsonTypes is a bit set of JSON value types.
type jsonTypes uint8

const (
	stringType jsonTypes = 1 << iota
	numberType
	booleanType
	nullType
	arrayType
	objectType
	anyType jsonTypes = 1<<iota - 1
)

var typesByName = map[string]jsonTypes{
	"string": stringType, "number": numberType, "integer": numberType, "boolean": booleanType, "null": nullType,
	"array": arrayType, "object": objectType,
}

// getJSONType returns the type of v, or 0 if v is absent.
func getJSONType(v jsonValue) jsonTypes {
	switch {
	case v.nodeIndex == 0:
		return 0
	case v.isString():
		return stringType
	case v.isNumber():
		return numberType
	case v.isArray():
		return arrayType
	case v.isObject():
		return objectType
	case v.exists():
		return booleanType
	}
	return nullType
}

// findPropertyTypes returns the types that the tool schema root allows for the argument with the specified name.
func findPropertyTypes(root jsonValue, name string) jsonTypes {
	const maxSteps = 4096
	collector := typeCollector{root: root, remainingSteps: maxSteps}
	return collector.collectTypes(root, func(object jsonValue) jsonTypes {
		property := object.get("properties").get(name)
		if !property.exists() && !object.get("patternProperties").exists() {
			property = object.getAnyCase("additionalProperties")
		}
		if !property.isObject() {
			return 0
		}
		propertyCollector := typeCollector{root: root, remainingSteps: maxSteps, isInProperty: true}
		return propertyCollector.collectTypes(property, getDeclaredTypes)
	}).defaultToAny()
}

func (types jsonTypes) defaultToAny() jsonTypes {
	if types == 0 {
		return anyType
	}
	return types
}

// getDeclaredTypes returns the types that schema declares through type, enum or const, or 0 if it declares none.
func getDeclaredTypes(schema jsonValue) (types jsonTypes) {
	for name := range schema.get("type").elements() {
		types |= typesByName[strings.ToLower(name.string())].defaultToAny()
	}
	if types != 0 && schema.get("nullable").isTrue() {
		return types | nullType
	}
	if types != 0 {
		return types
	}
	for value := range schema.get("enum").elements() {
		types |= getJSONType(value)
	}
	return types | getJSONType(schema.get("const"))
}

// A typeCollector finds the types that a schema allows through its references and combinators.
type typeCollector struct {
	schemaWalker
	isInProperty bool
}

// collectTypes returns the union of the types that getDirectTypes finds in schema and its subschemas, or 0 if none
// declares a type.
func (w *typeCollector) collectTypes(schema jsonValue, getDirectTypes func(jsonValue) jsonTypes) jsonTypes {
	const stepsPerSchema = 16
	if !w.consumeSteps(stepsPerSchema) {
		return anyType
	}
	types := getDirectTypes(schema)
	if types != 0 {
		return types
	}
	if hasLocalRef(schema) {
		types = w.collectTypes(w.resolveRef(schema), getDirectTypes)
	}
	for _, keyword := range schemaCombinators {
		for branch := range schema.getAnyCase(keyword).elements() {
			branchTypes := w.collectTypes(branch, getDirectTypes)
			if keyword != "allOf" && w.isInProperty { // An alternative without a type allows any type.
				branchTypes = branchTypes.defaultToAny()
			}
			types |= branchTypes
		}
	}
	return types
}
