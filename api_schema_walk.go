package main

import (
	"iter"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// This file implements the bounded traversal of a JSON Schema, which is shared by conversion, repair and validation.

var (
	schemaCombinators = []string{"anyOf", "oneOf", "allOf"}
	// The value of each of schemaMapKeywords is an object whose members are subschemas.
	schemaMapKeywords = []string{"properties", "$defs", "definitions", "patternProperties"}
	// The value of each of schemaListKeywords is a subschema or an array of subschemas.
	schemaListKeywords = append([]string{
		"items", "prefixItems", "additionalProperties", "not", "propertyNames", "contains", "if", "then", "else",
	}, schemaCombinators...)
)

// maxSchemaRefDepth limits the nesting depth of the references that a traversal follows.
const maxSchemaRefDepth = 1024

// A schemaWalker follows the references of one schema. It detects cycles, and limits the work of the traversal,
// because references can expand a small schema exponentially.
type schemaWalker struct {
	root           jsonValue
	remainingSteps int
	activeRefs     []activeRef
	// memberIndexes contains the members by name of each large object that findChild has searched. A nil map disables
	// indexing.
	memberIndexes map[jsonValue]map[string]jsonValue
}

// An activeRef is a reference that is being followed.
type activeRef struct {
	target   jsonValue
	instance jsonValue // instance is the value that is being validated against target, and is otherwise absent.
}

// consumeSteps deducts stepCount from w.remainingSteps, and reports whether the traversal may continue.
func (w *schemaWalker) consumeSteps(stepCount int) bool {
	w.remainingSteps -= stepCount
	return w.remainingSteps >= 0
}

// followRef calls visit with the target of the $ref in schema. It returns false without calling visit if the
// reference is unresolvable or cyclic, or if a limit is exceeded.
func (w *schemaWalker) followRef(schema, instance jsonValue, visit func(target jsonValue)) bool {
	if w.remainingSteps < 0 {
		return false
	}
	ref := activeRef{w.resolveRef(schema), instance}
	if len(w.activeRefs) == maxSchemaRefDepth {
		w.remainingSteps = -1
	}
	if !w.consumeSteps(1+len(w.activeRefs)/16) || !isSchema(ref.target) || slices.Contains(w.activeRefs, ref) {
		return false
	}
	w.activeRefs = append(w.activeRefs, ref)
	visit(ref.target)
	w.activeRefs = w.activeRefs[:len(w.activeRefs)-1]
	return true
}

var pointerUnescaper = strings.NewReplacer("~1", "/", "~0", "~")

// resolveRef returns the target of the $ref in schema, which is a JSON pointer or an anchor in w.root. The result is
// absent if there is no such target.
func (w *schemaWalker) resolveRef(schema jsonValue) (target jsonValue) {
	fragment, isLocal := strings.CutPrefix(schema.get("$ref").string(), "#")
	if !isLocal || !w.consumeSteps(len(fragment)/16) {
		return target
	}
	if unescaped, err := url.PathUnescape(fragment); err == nil {
		fragment = unescaped
	}
	if fragment == "" {
		return w.root
	}
	pointer, isPointer := strings.CutPrefix(fragment, "/")
	if !isPointer {
		return w.findSubschema(w.root, func(v jsonValue) bool { return v.get("$anchor").equalsString(fragment) })
	}
	target = w.root
	for token := range strings.SplitSeq(pointer, "/") {
		target = w.findChild(target, pointerUnescaper.Replace(token))
	}
	return target
}

// findChild returns the member of an object or the element of an array that key identifies.
func (w *schemaWalker) findChild(container jsonValue, key string) (found jsonValue) {
	const minIndexedMemberCount = 32
	if members := w.memberIndexes[container]; members != nil {
		w.consumeSteps(1)
		return members[key]
	}
	index := 0
	for member := range container.members() {
		if index++; string(member.name()) == key {
			found = member
		}
	}
	if index >= minIndexedMemberCount && w.memberIndexes != nil {
		members := make(map[string]jsonValue, index)
		for member := range container.members() {
			members[string(member.name())] = member
		}
		w.memberIndexes[container] = members
	}
	if expectedIndex, err := strconv.Atoi(key); container.isArray() && err == nil {
		for element := range container.elements() {
			if index++; index-1 == expectedIndex {
				found = element
			}
		}
	}
	w.consumeSteps(1 + index/8)
	return found
}

// findSubschema returns the first of schema and its nested subschemas that matches. It does not follow references.
func (w *schemaWalker) findSubschema(schema jsonValue, matches func(jsonValue) bool) (found jsonValue) {
	if !w.consumeSteps(1) {
		return found
	}
	if matches(schema) {
		return schema
	}
	for member := range schema.members() {
		for subschema := range iterateSubschemas(member) {
			if found = w.findSubschema(subschema, matches); found.exists() {
				return found
			}
		}
	}
	return found
}

// iterateSubschemas yields the subschemas in member, which is one keyword of a schema.
func iterateSubschemas(member jsonValue) iter.Seq[jsonValue] {
	return func(yield func(jsonValue) bool) {
		if member.isString() {
			return
		}
		if keyword := string(member.name()); slices.Contains(schemaMapKeywords, keyword) {
			member.members()(yield)
		} else if slices.Contains(schemaListKeywords, keyword) {
			member.elements()(yield)
		}
	}
}

func isSchema(v jsonValue) bool { return v.isObject() || v.isTrue() || v.isFalse() }

// resolveSchemaRef returns the target in root of the local $ref in schema, or schema if it has none. It follows only
// one reference.
func resolveSchemaRef(root, schema jsonValue) jsonValue {
	const maxSteps = 4096
	if !hasLocalRef(schema) {
		return schema
	}
	walker := schemaWalker{root: root, remainingSteps: maxSteps}
	return walker.resolveRef(schema)
}

func hasLocalRef(schema jsonValue) bool { return peekByte(schema.get("$ref").text(), 0) == '#' }
