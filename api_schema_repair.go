package main

import (
	"bytes"
	"math"
	"slices"
)

// This file repairs the schemas in an untranslated request that the server would reject or ignore.

// repairSchemas returns a copy of body in which only the unsupported schemas are rewritten, or nil if there are none.
// fields must describe body. Tools that are defined in the history are examined only after a rejection, so that the
// history is not parsed for every request.
func (s modelSpec) repairSchemas(body []byte, fields requestFields) []byte {
	dialect := s.findSchemaDialect()
	if dialect == unrestrictedDialect {
		return nil
	}
	requiresRepair := func(valueSpan span, subset *schemaSubset) bool {
		value := valueSpan.slice(body)
		containsMarker := func(marker string) bool { return bytes.Contains(value, []byte(marker)) }
		if len(value) == 0 || subset.markers != nil && !slices.ContainsFunc(subset.markers, containsMarker) {
			return false
		}
		container, _ := parseJSON(value)
		return findUnsupportedSchemas(nil, container, subset) != nil
	}
	if s.quirks.schemaDialect == nil &&
		!requiresRepair(fields.toolsSpan, dialect.tool) && !requiresRepair(fields.formatSpan, dialect.format) {
		return nil
	}
	source := trimBOM(body)
	request, _ := parseJSON(source) // Malformed JSON is forwarded, so that the provider reports the error.
	var editor bodyEditor
	for member := range request.members() {
		style := schemaStyle{subset: dialect.format}
		switch string(member.name()) {
		case "tools", "functions", "input":
			style.subset = dialect.tool
		case "response_format", "text", "output_config", "output_format":
		default:
			continue
		}
		schemas := findUnsupportedSchemas(nil, member, style.subset)
		style.schemaCount = len(schemas)
		for _, schema := range schemas {
			editor.replace(schema, string(new(jsonWriter).writeSchema(schema, style).bytes))
		}
	}
	if len(editor.edits) == 0 {
		return nil
	}
	return editor.apply(source)
}

// diagnoseSchemaError returns the model's quirks with the dialect inferred from errorBody. isNew is true if that
// dialect changes body, the untranslated request that was rejected.
func (s modelSpec) diagnoseSchemaError(body, errorBody []byte) (q quirks, isNew bool) {
	s.quirks, isNew = s.quirks.inferSchemaDialect(parseErrorBody(errorBody))
	return s.quirks, isNew && s.repairSchemas(body, requestFields{}) != nil
}

// findUnsupportedSchemas appends to found the schemas in container that use a feature outside subset. container
// contains tools or a response format in any API.
func findUnsupportedSchemas(found []jsonValue, container jsonValue, subset *schemaSubset) []jsonValue {
	for element := range container.elements() {
		for member := range element.members() {
			switch string(member.name()) {
			case "parameters", "input_schema", "schema":
				if member.isObject() && exceedsSubset(member, subset) {
					found = append(found, member)
				}
			case "function", "tools", "add", "replace", "definition", "json_schema", "format":
				found = findUnsupportedSchemas(found, member, subset)
			}
		}
	}
	return found
}

func exceedsSubset(root jsonValue, subset *schemaSubset) bool {
	c := newSchemaConverter(nil, root, schemaStyle{subset: subset})
	// search does not follow references, so it requires no step limit. The limits of c apply to the references that c
	// resolves.
	search := schemaWalker{root: root, remainingSteps: math.MaxInt}
	return search.findSubschema(root, func(schema jsonValue) bool {
		for member := range schema.members() {
			if member.exists() && c.isUnsupported(schema, string(member.name()), member) {
				return true
			}
		}
		return subset.noBooleanSchemas && isBooleanSchema(schema)
	}).exists()
}
