package main

import (
	"bytes"
	"slices"
)

// This file inlines $ref and allOf, for a server that would otherwise omit them from the model's prompt.

// If inlining would exceed maxInlinedBytesPerSchema or maxInlinedBytesPerRequest, the references are written to the
// descriptions, and their definitions are retained.
const maxInlinedBytesPerSchema, maxInlinedBytesPerRequest = 128 << 10, 4 << 20

// inlineSchema calls write with a schema that is equivalent to schema, and has no top-level $ref or allOf that can be
// inlined. References remain active during write, so that a recursive schema is expanded only once.
func (c *schemaConverter) inlineSchema(schema jsonValue, write func(inlined jsonValue)) {
	mergeAndWrite := func(keyword string, base jsonValue) {
		if !c.consumeSteps(len(schema.raw()) + len(base.raw())) {
			write(schema)
		} else if merged, err := parseJSON(mergeSchemas(schema, keyword, base)); err != nil {
			write(schema)
		} else {
			c.inlineSchema(merged, write)
		}
	}
	switch allOf := schema.get("allOf"); {
	case c.followRef(schema, jsonValue{}, func(target jsonValue) { mergeAndWrite("$ref", target) }):
	case allOf.isArray() && allOf.isSet() && !schema.get("$ref").exists():
		mergeAndWrite("allOf", allOf.firstChild())
	default:
		write(schema)
	}
}

// mergeSchemas returns schema combined with base, which is the target of its $ref or the first branch of its allOf.
// baseKeyword is "$ref" or "allOf" accordingly.
func mergeSchemas(schema jsonValue, baseKeyword string, base jsonValue) []byte {
	w := new(jsonWriter).write("{")
	joinedKeywords := []string{"description", "properties", "required", "allOf"}
	for _, source := range []jsonValue{base, schema} {
		var overriding jsonValue
		if source == base {
			overriding = schema
		}
		for member := range source.members() {
			keyword := string(member.name())
			isOverridden := slices.Contains([]string{"type", "enum", "items"}, keyword) &&
				overriding.get(keyword).exists()
			isInlined := source != base && keyword == baseKeyword
			if !isOverridden && !isInlined && !slices.Contains(joinedKeywords, keyword) {
				w.item("").text(member.rawKey()).write(":").raw(member.raw())
			}
		}
	}
	description, baseDescription := schema.get("description").text(), base.get("description").text()
	w.writeOptionalText("description", bytes.TrimSpace(slices.Concat(description, jsonText(" "), baseDescription)))
	for _, keyword := range joinedKeywords[1:] {
		writeJoinedChildren(w, keyword, base, base.get(keyword), schema.get(keyword))
	}
	return w.write("}").bytes
}

// writeJoinedChildren writes the member keyword with the distinct children of containers, other than excluded. It
// writes nothing if there are none.
func writeJoinedChildren(w *jsonWriter, keyword string, excluded jsonValue, containers ...jsonValue) {
	brackets, isWritten := "[]", map[string]bool{}
	if keyword == "properties" {
		brackets = "{}"
	}
	for _, container := range containers {
		children := container.elements()
		if keyword == "properties" {
			children = container.members()
		}
		for child := range children {
			identity := child.raw()
			if keyword == "properties" {
				identity = child.name()
			}
			if child == excluded || container.firstByte() != brackets[0] || isWritten[string(identity)] {
				continue
			}
			if len(isWritten) == 0 {
				w.key(keyword).write(brackets[:1])
			}
			if w.item(""); keyword == "properties" {
				w.text(child.rawKey()).write(":")
			}
			w.raw(child.raw())
			isWritten[string(identity)] = true
		}
	}
	if len(isWritten) > 0 {
		w.write(brackets[1:])
	}
}
