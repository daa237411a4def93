package main

import (
	"bytes"
	"slices"
	"strings"
)

// This file converts JSON Schema to the dialect that a provider supports.

var (
	schemaCountKeywords = []string{"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
	schemaBoundKeywords = []string{
		"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems",
	}
)

// normalizeSchemaKeyword converts a snake_case key to the corresponding camelCase keyword. It returns other keys
// unchanged.
func normalizeSchemaKeyword(key []byte) string {
	if bytes.IndexByte(key, '_') > 0 {
		otherKeywords := []string{"propertyOrdering", "additionalProperties"}
		for _, keyword := range slices.Concat(schemaCountKeywords, schemaCombinators, otherKeywords) {
			if matchesAnyCase(key, keyword) {
				return keyword
			}
		}
	}
	return string(key)
}

func hasSchemaType(schema jsonValue, name string) bool {
	for declaredType := range schema.get("type").elements() {
		if bytes.EqualFold(declaredType.text(), []byte(name)) {
			return true
		}
	}
	return false
}

// A schemaConverter converts one schema to a schemaStyle.
type schemaConverter struct {
	schemaWalker
	w                   *jsonWriter
	style               schemaStyle
	isInDescription     bool // Every keyword is retained, because the output is text for the model.
	requiresDefinitions bool // A description contains a reference.
	// lastDescription is the description of the most recently completed object. The root is completed last.
	lastDescription jsonText
}

func newSchemaConverter(w *jsonWriter, root jsonValue, style schemaStyle) schemaConverter {
	stepLimit := min(maxInlinedBytesPerSchema, maxInlinedBytesPerRequest/max(style.schemaCount, 1))
	return schemaConverter{root: root, remainingSteps: stepLimit, w: w, style: style}
}

func (w *jsonWriter) writeSchema(root jsonValue, style schemaStyle) *jsonWriter {
	c := newSchemaConverter(w, root, style)
	c.convertRoot(false)
	return w
}

// writeObjectSchema writes root as a schema of type object without top-level combinators, as required for tool
// parameters.
func (w *jsonWriter) writeObjectSchema(root jsonValue, style schemaStyle) *jsonWriter {
	c := newSchemaConverter(w, root, style)
	c.convertRoot(true)
	return w
}

func (c *schemaConverter) convertRoot(mustBeObject bool) {
	write := func(root jsonValue) {
		if mustBeObject {
			c.writeAsObject(root)
		} else {
			c.writeInlinedSchema(root)
		}
	}
	if !c.style.subset.inlinesRefs() {
		write(c.root)
		return
	}
	start := len(c.w.bytes)
	if c.inlineSchema(c.root, write); c.remainingSteps < 0 { // The step limit is exceeded, so no $ref is inlined.
		c.w.bytes = c.w.bytes[:start]
		write(c.root)
	}
	if definitions := c.root.get("$defs").orElse(c.root.get("definitions")); c.requiresDefinitions &&
		definitions.exists() {
		c.w.reopen().key("$defs").raw(definitions.compact()).write("}")
	}
}

func (c *schemaConverter) writeSubschema(schema jsonValue) {
	if c.style.subset.inlinesRefs() && (schema.get("$ref").exists() || schema.get("allOf").exists()) {
		c.inlineSchema(schema, c.writeInlinedSchema)
	} else {
		c.writeInlinedSchema(schema)
	}
}

func (c *schemaConverter) writeInlinedSchema(schema jsonValue) {
	switch w := c.w; {
	case schema.isArray():
		w.write("[")
		for subschema := range schema.elements() {
			w.item("")
			c.writeSubschema(subschema)
		}
		w.write("]")
	case schema.isObject():
		w.write("{")
		description := c.writeMembers(schema, schema.get("description").text(), nil)
		if hasSchemaType(schema, "array") && !schema.get("items").exists() {
			w.key("items").write("{}")
		}
		w.write("}")
		c.lastDescription = description
	case c.style.subset == nil || !c.style.subset.noBooleanSchemas || !isBooleanSchema(schema):
		w.raw(schema.raw())
	case schema.isTrue():
		w.write("{}")
	default:
		w.write(`{"description":"No value is allowed here."}`)
	}
}

// isBooleanSchema reports whether schema is true or false, unless it is the value of additionalProperties, where
// every server accepts a boolean.
func isBooleanSchema(schema jsonValue) bool {
	if !schema.isTrue() && !schema.isFalse() {
		return false
	}
	return schema.document.nodes[schema.nodeIndex].key == 0 || string(schema.name()) != "additionalProperties"
}

// writeMembers writes the members of schema, and returns description extended by the constraints that the style omits.
// handledKeywords lists the keywords that writeAsObject has already written, and is nil for other callers.
func (c *schemaConverter) writeMembers(schema jsonValue, description jsonText, handledKeywords []string) jsonText {
	w, style := c.w, &c.style
	omitsRefSiblings := style.noRefSiblings && handledKeywords == nil && schema.get("$ref").isString()
	isNullable := schema.get("nullable").isTrue()
	isClosed := style.isClosed && (handledKeywords != nil || hasSchemaType(schema, "object"))
	omitsType := style.omitsTypeWithAnyOf && schema.get("anyOf").exists()
	isNumeric := hasSchemaType(schema, "integer") || hasSchemaType(schema, "number")
	inlinesRefs, originalLength := style.subset.inlinesRefs(), len(description)
	descriptionEnd := 0 // descriptionEnd is the closing quote's offset, once the description is written.
	for v := range schema.members() {
		keyword := normalizeSchemaKeyword(v.name())
		isCount := slices.Contains(schemaCountKeywords, keyword)
		switch {
		case slices.Contains(handledKeywords, keyword), omitsRefSiblings && !strings.HasPrefix(keyword, "$"):
		case keyword == "nullable", keyword == "propertyOrdering", keyword == "format" && v.equalsString("enum"):
		case !v.exists() && keyword != "default" && keyword != "const":
		case keyword == "$schema" && style.noRefSiblings, keyword == "additionalProperties" && isClosed:
		case keyword == "description":
			if !style.isClosed && descriptionEnd == 0 && v.isString() {
				descriptionEnd = len(w.key(keyword).text(description[:originalLength]).bytes) - 1
			}
		case inlinesRefs && (keyword == "$defs" || keyword == "definitions"):
		case inlinesRefs && keyword == "const" && !schema.get("enum").exists():
			w.key("enum").write("[").raw(v.compact()).write("]")
		case (style.isClosed || inlinesRefs) && keyword == "oneOf" && !schema.get("anyOf").exists():
			c.writeMember("anyOf", v)
		case keyword == "type" && (omitsType || v.equalsString("TYPE_UNSPECIFIED")):
		case style.isClosed && (isCount || slices.Contains(schemaBoundKeywords, keyword)),
			style.subset != nil && !c.isInDescription && c.isUnsupported(schema, keyword, v):
			description = c.appendConstraint(description, keyword, v)
		case keyword == "type":
			w.key(keyword).writeSchemaType(v, isNullable)
		case isCount:
			w.key(keyword).writeUnquotedNumber(v)
		case keyword == "enum" && v.isArray() && (isNumeric || isNullable):
			w.key(keyword).writeSchemaEnum(v, isNumeric && !schema.get("type").isArray(), isNullable)
		default:
			c.writeMember(keyword, v)
			if keyword == "anyOf" && isNullable && v.isArray() {
				w.reopen().item(`{"type":"null"}]`)
			}
		}
		c.requiresDefinitions = c.requiresDefinitions || keyword == "$ref"
	}
	if descriptionEnd == 0 {
		w.writeOptionalText("description", bytes.TrimSpace(description))
	} else if len(description) > originalLength {
		w.bytes = slices.Insert(w.bytes, descriptionEnd, description[originalLength:]...)
	}
	if isClosed {
		w.key("additionalProperties").write("false")
	}
	return description
}

// appendConstraint appends to description the keyword with the value v, in which references are inlined if the style
// requires it.
func (c *schemaConverter) appendConstraint(description jsonText, keyword string, v jsonValue) jsonText {
	value := v.compact()
	if c.style.subset.inlinesRefs() && (v.isObject() || v.isArray()) {
		start := len(c.w.bytes)
		c.isInDescription = true
		c.writeValue(keyword, v)
		c.isInDescription = false
		value, c.w.bytes = c.w.bytes[start:], c.w.bytes[:start]
	}
	description = append(appendEscaped(append(description, " ("...), []byte(keyword)), ": "...)
	return append(appendEscaped(description, value), ')')
}

func (c *schemaConverter) writeMember(keyword string, v jsonValue) {
	c.w.item("").string(keyword).write(":")
	c.writeValue(keyword, v)
}

// writeValue writes v, the value of keyword. It converts subschemas, and copies other values unchanged.
func (c *schemaConverter) writeValue(keyword string, v jsonValue) {
	switch w := c.w; {
	case v.isObject() && slices.Contains(schemaMapKeywords, keyword):
		w.write("{")
		for namedSchema := range v.members() {
			w.item("").text(namedSchema.rawKey()).write(":")
			c.writeSubschema(namedSchema)
		}
		w.write("}")
	case slices.Contains(schemaListKeywords, keyword):
		c.writeSubschema(v)
	default:
		w.raw(v.compact())
	}
}

func (w *jsonWriter) writeSchemaType(v jsonValue, isNullable bool) {
	if isNullable && v.isString() {
		w.write("[").raw(bytes.ToLower(v.raw())).write(`,"null"]`)
	} else {
		w.raw(bytes.ToLower(v.compact()))
	}
}

func (w *jsonWriter) writeSchemaEnum(values jsonValue, isNumeric, requiresNull bool) {
	w.write("[")
	for v := range values.elements() {
		requiresNull = requiresNull && v.exists()
		if isNumeric {
			w.item("").writeUnquotedNumber(v)
		} else {
			w.item("").raw(v.compact())
		}
	}
	if requiresNull {
		w.item("null")
	}
	w.write("]")
}

// writeUnquotedNumber writes a numeric string such as "5" as a number, and other values unchanged.
func (w *jsonWriter) writeUnquotedNumber(v jsonValue) {
	if text := v.text(); skipNumber(text, 0) == len(text) {
		w.raw(text)
	} else {
		w.raw(v.compact())
	}
}

func isSimpleObjectSchema(schema jsonValue) bool {
	return hasSchemaType(schema, "object") &&
		!slices.ContainsFunc(schemaCombinators, func(keyword string) bool {
			return schema.getAnyCase(keyword).exists()
		})
}

// writeAsObject merges the properties of the anyOf, oneOf and allOf branches into root, and appends the branches to
// the description for the model to read.
func (c *schemaConverter) writeAsObject(root jsonValue) {
	w := c.w
	if root.get("type").isString() && root.get("properties").isObject() && isSimpleObjectSchema(root) {
		c.writeInlinedSchema(root)
		return
	}
	const maxBranches, maxCombinatorBytes = 64, 64 << 10
	branches, mandatoryBranches := []jsonValue{root}, []jsonValue{root}
	if refTarget := resolveSchemaRef(c.root, root); refTarget != root {
		branches, mandatoryBranches = append(branches, refTarget), append(mandatoryBranches, refTarget)
	}
	description := slices.Clone(root.get("description").text())
	for _, keyword := range schemaCombinators {
		subschemas := root.getAnyCase(keyword)
		if subschemas.exists() && len(subschemas.raw()) <= maxCombinatorBytes {
			description = appendEscaped(append(description, " Must match "+keyword+": "...), subschemas.compact())
			c.requiresDefinitions = true
		}
		for branch := range subschemas.elements() {
			if len(branches) < maxBranches {
				branches = append(branches, resolveSchemaRef(c.root, branch))
				if keyword == "allOf" {
					mandatoryBranches = append(mandatoryBranches, branches[len(branches)-1])
				}
			}
		}
	}
	w.write(`{"type":"object","properties":{`)
	branchByProperty := map[string]int{} // Branch numbers start at 1. Within a branch, the last duplicate applies.
	for i, branch := range branches {
		for property := range branch.get("properties").members() {
			if name := string(property.name()); branchByProperty[name] == 0 || branchByProperty[name] == i+1 {
				branchByProperty[name] = i + 1
				w.item("").text(property.rawKey()).write(":")
				c.writeSubschema(property)
			}
		}
	}
	var required []string
	for _, branch := range mandatoryBranches {
		for name := range branch.get("required").elements() {
			if branchByProperty[name.string()] > 0 {
				required = append(required, name.string())
				delete(branchByProperty, name.string())
			}
		}
	}
	w.write("}")
	if required != nil {
		w.key("required").writeStrings(required)
	}
	handledKeywords := append([]string{"type", "properties", "required", "description", "$ref"}, schemaCombinators...)
	c.lastDescription = c.writeMembers(root, description, handledKeywords)
	w.write("}")
}

// isStrictSchema reports whether schema is valid in OpenAI's strict mode: every object sets additionalProperties to
// false and requires all of its properties.
func isStrictSchema(schema jsonValue) bool {
	optionalCount := 0
	for range schema.get("required").elements() {
		optionalCount--
	}
	for property := range schema.get("properties").members() {
		optionalCount++
		if !isStrictSchema(property) {
			return false
		}
	}
	for definition := range schema.get("$defs").orElse(schema.get("definitions")).members() {
		if !isStrictSchema(definition) {
			return false
		}
	}
	for subschema := range schema.get("items").orElse(schema.get("anyOf")).elements() {
		if !isStrictSchema(subschema) {
			return false
		}
	}
	return optionalCount == 0 && !schema.get("oneOf").exists() && !schema.get("allOf").exists() &&
		(!hasSchemaType(schema, "object") || schema.get("additionalProperties").isFalse())
}

// canCloseSchema returns false if root is recursive or contains an object that allows arbitrary properties.
func canCloseSchema(root jsonValue) bool {
	const maxDepth = 32
	remainingSteps := 4096 // References can expand a small schema exponentially.
	var visit func(schema jsonValue, depth int) bool
	visit = func(schema jsonValue, depth int) bool {
		additionalProperties := schema.get("additionalProperties")
		allowsExtraProperties := !additionalProperties.isFalse() &&
			(additionalProperties.exists() || hasSchemaType(schema, "object") && !schema.get("properties").exists())
		remainingSteps--
		if remainingSteps < 0 || depth > maxDepth || allowsExtraProperties {
			return false
		}
		isClosable := true
		for v := range schema.members() {
			remainingSteps--
			switch keyword := string(v.name()); {
			case !isClosable:
			case keyword == "$ref":
				refTarget := resolveSchemaRef(root, schema)
				isClosable = refTarget != schema && visit(refTarget, depth+1)
			case keyword == "properties":
				for subschema := range v.members() {
					isClosable = isClosable && visit(subschema, depth+1)
				}
			case keyword == "items" || slices.Contains(schemaCombinators, keyword):
				for subschema := range v.elements() {
					isClosable = isClosable && visit(subschema, depth+1)
				}
			}
		}
		return isClosable
	}
	return visit(root, 0)
}

func (w *jsonWriter) writeToolSchema(tool *toolSpec, style schemaStyle) *jsonWriter {
	if tool.style == styleFreeform {
		return w.write(freeformSchema)
	}
	return w.writeObjectSchema(tool.schema, style)
}
