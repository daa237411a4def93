package main

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// This file validates a JSON document against the structural keywords of a JSON Schema.

// maxValidationSteps limits the number of comparisons in one validation.
const maxValidationSteps = 5_000_000

// validateJSONSchema returns an error that contains the path of the first violation of schema in document. It checks
// type, required, properties, additionalProperties, items, prefixItems, enum, const, the combinators and local $ref. It
// ignores other keywords, and therefore cannot require that only one branch of oneOf matches.
func validateJSONSchema(schema, document []byte) error {
	root, err := parseJSON(trimBOM(schema))
	if err != nil {
		return fmt.Errorf("the schema %w", err)
	}
	if !isSchema(root) {
		return errors.New("the schema is not a JSON object")
	}
	instance, err := parseJSON(trimBOM(document))
	if err != nil {
		return fmt.Errorf("the document %w", err)
	}
	validator := schemaValidator{root: root, remainingSteps: maxValidationSteps}
	validator.memberIndexes = map[jsonValue]map[string]jsonValue{}
	violation := validator.validate(root, instance)
	switch {
	case validator.remainingSteps < 0:
		return fmt.Errorf("validation exceeds the limit of %d steps or %d nested references; simplify the schema",
			maxValidationSteps, maxSchemaRefDepth)
	case violation.instance.nodeIndex == 0:
		return nil
	}
	return errors.New(formatJSONPath(instance, violation.instance) + " " + violation.formatProblem())
}

type schemaValidator struct {
	schemaWalker
	depth int
}

// A schemaViolation is a value that violates one keyword. The zero value means that there is no violation. It is
// formatted only if it is reported, because anyOf discards most violations.
type schemaViolation struct {
	instance jsonValue
	problem  string    // problem is a format string with one verb if operand is set.
	operand  jsonValue // operand is part of the schema.
}

func (v schemaViolation) isSet() bool { return v.problem != "" }

func (v schemaViolation) formatProblem() string {
	if v.operand.nodeIndex == 0 {
		return v.problem
	}
	return fmt.Sprintf(v.problem, formatExcerpt(string(v.operand.compact())))
}

func (s *schemaValidator) validate(schema, instance jsonValue) (violation schemaViolation) {
	const maxDepth = 16 * maxSchemaRefDepth // maxDepth bounds the recursion through references and branches.
	if s.depth == maxDepth {
		s.remainingSteps = -1
	}
	if !s.consumeSteps(1) || schema.isFalse() {
		return schemaViolation{instance: instance, problem: "is not allowed by the schema"}
	}
	s.depth++
	defer func() { s.depth-- }()
	for member := range schema.members() {
		if s.consumeSteps(1); !violation.isSet() {
			violation = s.validateKeyword(schema, member, instance)
		}
	}
	switch {
	case violation.isSet():
		return violation
	case instance.isObject():
		return s.validateMembers(schema, instance)
	case instance.isArray():
		return s.validateElements(schema, instance)
	}
	return violation
}

// validateKeyword checks member, a keyword of schema, unless it applies to the children of instance.
func (s *schemaValidator) validateKeyword(schema, member, instance jsonValue) (violation schemaViolation) {
	containsMatch := func(matches func(element jsonValue) bool) bool {
		for element := range member.elements() {
			if !s.consumeSteps(1) || matches(element) {
				return true
			}
		}
		return false
	}
	switch string(member.name()) {
	case "type":
		isAllowedNull := !instance.exists() && schema.get("nullable").isTrue()
		hasType := func(name jsonValue) bool { return hasJSONType(instance, name.string()) }
		if member.isSet() && !isAllowedNull && !containsMatch(hasType) {
			return schemaViolation{instance, "must have the type %s", member}
		}
	case "const":
		if !s.isEqual(member, instance) {
			return schemaViolation{instance, "must equal %s", member}
		}
	case "enum":
		if member.isArray() && !containsMatch(func(value jsonValue) bool { return s.isEqual(value, instance) }) {
			return schemaViolation{instance, "must be one of %s", member}
		}
	case "required":
		containsMatch(func(name jsonValue) bool {
			if instance.isObject() && name.isString() && s.findChild(instance, name.string()).nodeIndex == 0 {
				violation = schemaViolation{instance, "is missing the required property %s", name}
			}
			return violation.isSet()
		})
	case "allOf":
		containsMatch(func(branch jsonValue) bool {
			violation = s.validate(branch, instance)
			return violation.isSet()
		})
	case "anyOf", "oneOf":
		// If exactly one branch has a violation nested inside instance, that violation is more specific than the
		// failure of all branches.
		nestedCount := 0
		isMatched := containsMatch(func(branch jsonValue) bool {
			branchViolation := s.validate(branch, instance)
			if branchViolation.isSet() && branchViolation.instance != instance {
				violation, nestedCount = branchViolation, nestedCount+1
			}
			return !branchViolation.isSet()
		})
		if isMatched || !member.exists() {
			return schemaViolation{}
		} else if nestedCount != 1 {
			return schemaViolation{instance, "must match one of the schemas %s", member}
		}
	case "$ref":
		validateTarget := func(target jsonValue) { violation = s.validate(target, instance) }
		if hasLocalRef(schema) && !s.followRef(schema, instance, validateTarget) {
			return schemaViolation{instance, "cannot be validated, because the $ref %s is cyclic or undefined", member}
		}
	}
	return violation
}

func (s *schemaValidator) validateMembers(schema, object jsonValue) (violation schemaViolation) {
	properties, additionalProperties := schema.get("properties"), schema.get("additionalProperties")
	if schema.get("patternProperties").isSet() { // Patterns are not evaluated, so any property may match one.
		additionalProperties = jsonValue{}
	}
	for member := range object.members() {
		subschema := s.findChild(properties, string(member.name())).orElse(additionalProperties)
		if violation = s.validate(subschema, member); violation.isSet() {
			break
		}
	}
	return violation
}

func (s *schemaValidator) validateElements(schema, array jsonValue) (violation schemaViolation) {
	prefixItems, items := schema.get("prefixItems"), schema.get("items")
	if items.isArray() { // Drafts before 2020-12 use an items array for tuples.
		prefixItems, items = items, schema.get("additionalItems")
	}
	prefixSchemas := slices.Collect(prefixItems.elements())
	s.consumeSteps(len(prefixSchemas))
	for element := range array.elements() {
		subschema := items
		if len(prefixSchemas) > 0 {
			subschema, prefixSchemas = prefixSchemas[0], prefixSchemas[1:]
		}
		if violation = s.validate(subschema, element); violation.isSet() {
			break
		}
	}
	return violation
}

// isEqual compares two values regardless of member order, escaping and number notation.
func (s *schemaValidator) isEqual(a, b jsonValue) bool {
	isIntegerLiteral := func(v jsonValue) bool { return !bytes.ContainsAny(v.raw(), ".eE") && v.float() != 0 }
	switch {
	case !s.consumeSteps(1+(len(a.raw())+len(b.raw()))/256) || a.nodeIndex == 0 || b.nodeIndex == 0:
		return false
	case a.isNumber() && b.isNumber() && !(isIntegerLiteral(a) && isIntegerLiteral(b)):
		return a.float() == b.float()
	case a.isString() && b.isString():
		return bytes.Equal(a.text().unescape(), b.text().unescape())
	case a.isArray() && b.isArray():
		aElements, bElements := slices.Collect(a.elements()), slices.Collect(b.elements())
		return s.consumeSteps(len(aElements)+len(bElements)) && slices.EqualFunc(aElements, bElements, s.isEqual)
	case a.isObject() && b.isObject():
		for member := range b.members() {
			if s.findChild(a, string(member.name())).nodeIndex == 0 || s.remainingSteps < 0 {
				return false
			}
		}
		for member := range a.members() {
			if !s.isEqual(member, s.findChild(b, string(member.name()))) {
				return false
			}
		}
		return true
	}
	return bytes.Equal(a.raw(), b.raw())
}

// hasJSONType reports whether v has the JSON Schema type typeName, which may be in any letter case.
func hasJSONType(v jsonValue, typeName string) bool {
	typeName = strings.ToLower(typeName)
	return typesByName[typeName] == getJSONType(v) && (typeName != "integer" || v.float() == math.Trunc(v.float()))
}

// formatJSONPath returns the path from root to its descendant target, such as $.users[0]["first name"].
func formatJSONPath(root, target jsonValue) string {
	path := "$"
	for root != target {
		children := slices.Collect(root.children())
		index := slices.IndexFunc(children, func(child jsonValue) bool {
			return target.nodeIndex < child.document.nodes[child.nodeIndex].next
		})
		if root.isArray() {
			path += "[" + strconv.Itoa(index) + "]"
		} else if name := formatExcerpt(string(children[index].name())); isSafeIdentifier(name) {
			path += "." + name
		} else {
			path += "[" + strconv.Quote(name) + "]"
		}
		root = children[index]
	}
	return path
}
