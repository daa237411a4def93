package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
)

// This file tests the conversion of schemas to the subset that a server supports.

var schemaSubsetTests = []struct {
	name               string
	subset             *schemaSubset
	property, expected string // An empty expected means that the property is supported.
}{
	{name: "Ollama plain", subset: ollamaToolSubset, property: `{"title":"T","type":"string","enum":["a"]}`},
	{name: "Ollama $ref", subset: ollamaToolSubset, property: `{"$ref":"#/$defs/name","description":"Outer."}`,
		expected: `{"type":"string","description":"Outer. Inner. (minLength: 1)"}`},
	{name: "Ollama oneOf and const", subset: ollamaToolSubset, property: `{"oneOf":[{"const":"a"},{"const":null}]}`,
		expected: `{"anyOf":[{"enum":["a"]},{"enum":[null]}]}`},
	{name: "Ollama allOf", subset: ollamaToolSubset,
		property: `{"allOf":[{"$ref":"#/$defs/point"},{"properties":{"y":true},"required":["x","y"]}]}`,
		expected: `{"type":"object","properties":{"y":{},"x":{"type":"number"}},"required":["x","y"]}`},
	{name: "Ollama map", subset: ollamaToolSubset, property: `{"additionalProperties":{"$ref":"#/$defs/name"}}`,
		expected: `{"description":"(additionalProperties: ` +
			`{\"type\":\"string\",\"minLength\":1,\"description\":\"Inner.\"})"}`},
	{name: "Ollama cycle", subset: ollamaToolSubset, property: `{"$ref":"#/$defs/list"}`,
		expected: `{"type":"array","items":{"description":"($ref: \"#/$defs/list\")"}}},"$defs":{"name"`},
	{name: "Ollama boolean required", subset: ollamaToolSubset, property: `{"required":true}`,
		expected: `{"description":"(required: true)"}`},
	{name: "grammar supported", subset: grammarSubset,
		property: `{"pattern":"^(?:a|[b-d$]){1,9}\\.$","maxLength":1999,"additionalProperties":false}`},
	{name: "grammar $ref", subset: grammarSubset, property: `{"$ref":"#/$defs/list"}`},
	{name: "grammar unanchored", subset: grammarSubset, property: `{"description":"URL.","pattern":"^https://"}`,
		expected: `{"description":"URL. (pattern: \"^https://\")"}`},
	{name: "grammar class escape", subset: grammarSubset, property: `{"items":{"pattern":"^\\d$"}}`,
		expected: `{"items":{"description":"(pattern: \"^\\\\d$\")"}}`},
	{name: "grammar repetition", subset: grammarSubset, property: `{"pattern":"^a{1,2000}$","maxLength":2000}`,
		expected: `{"description":"(pattern: \"^a{1,2000}$\") (maxLength: 2000)"}`},
	{name: "grammar booleans", subset: grammarSubset, property: `{"anyOf":[true,false]}`,
		expected: `{"anyOf":[{},{"description":"No value is allowed here."}]}`},
	{name: "grammar type and root $ref", subset: grammarSubset, property: `{"type":"any","$ref":"#"}`,
		expected: `{"description":"(type: \"any\") ($ref: \"#\")"}`},
	{name: "OpenAI supported", subset: openAISubset,
		property: `{"pattern":"(?<!a)\\\\p\\d","default":{"pattern":"\\p{L}"}}`},
	{name: "OpenAI Unicode property", subset: openAISubset, property: `{"propertyNames":{"pattern":"\\p{L}"}}`,
		expected: `{"propertyNames":{"description":"(pattern: \"\\\\p{L}\")"}}`},
}

func buildSchemaWithDefinitions(property string) string {
	return `{"type":"object","properties":{"p":` + property + `},"$defs":{` +
		`"name":{"type":"string","description":"Inner.","minLength":1},` +
		`"point":{"type":"object","properties":{"x":{"type":"number"}},"required":["x"]},` +
		`"list":{"type":"array","items":{"$ref":"#/$defs/list"}}}}`
}

func convertTestSchema(t *testing.T, schema string, style schemaStyle) string {
	t.Helper()
	root, err := parseJSON([]byte(schema))
	requireNoError(t, err)
	converted := new(jsonWriter).writeObjectSchema(root, style).bytes
	assertValidJSON(t, converted)
	return string(converted)
}

func TestSchemaIsConvertedToServerSubset(t *testing.T) {
	for _, test := range schemaSubsetTests {
		t.Run(test.name, func(t *testing.T) {
			schema := buildSchemaWithDefinitions(test.property)
			expected := test.expected
			if expected == "" {
				expected = test.property
			}
			assertContains(t, convertTestSchema(t, schema, schemaStyle{subset: test.subset}), `"p":`+expected)
			root, _ := parseJSON([]byte(`{"properties":{"p":` + test.property + `},"$defs":{"list":{}}}`))
			assertEqual(t, "exceeds the subset", exceedsSubset(root, test.subset), test.expected != "")
		})
	}
}

func TestExponentialSchemaRetainsDefinitions(t *testing.T) {
	for name, levelFormat := range map[string]string{
		"properties": `{"properties":{"a":%s,"b":%s}}`, "allOf": `{"allOf":[%s,%s]}`,
		"described keywords": `{"not":%s,"additionalProperties":%s}`,
	} {
		t.Run(name, func(t *testing.T) {
			schema := buildExponentialSchema(60, levelFormat, `{"enum":["leaf"]}`)
			converted := convertTestSchema(t, schema, schemaStyle{subset: ollamaToolSubset})
			assertContains(t, converted, `"leaf"`)
			assertEqual(t, "the size is bounded", len(converted) < 2*len(schema), true)
		})
	}
}

func TestUntranslatedRequestChangesOnlyUnsupportedSchemas(t *testing.T) {
	const unsupported, repaired = `{ "pattern": "\\p{L}" }`, `{"description":"(pattern: \"\\\\p{L}\")"}`
	for name, member := range map[string]string{
		"chat tool": `"tools": [{"function":{"parameters":{ "type": "object" }}}, ` +
			`{"function":{"parameters":S}}]`,
		"chat format":      `"response_format": {"json_schema":{"schema":S}}`,
		"namespace":        `"tools": [{"type":"namespace","tools":[{"parameters":S}]}]`,
		"Responses format": `"text": {"format":{"schema":S}}`,
		"Messages tool":    `"tools": [{"input_schema":S}]`,
	} {
		t.Run(name, func(t *testing.T) {
			for _, server := range []modelTrait{servedByOpenAI, servedByLlamaCpp, servedByOllama} {
				repair := func(schema string) string {
					body := []byte("{ " + strings.Replace(member, "S", schema, 1) + " }")
					fields, _ := inspectRequest(body)
					return string(modelSpec{traits: server}.repairSchemas(body, fields))
				}
				assertEqual(t, "repaired body", repair(unsupported),
					"{ "+strings.Replace(member, "S", repaired, 1)+" }")
				assertEqual(t, "repair of a supported schema", repair(repaired), "")
			}
		})
	}
}

func FuzzSchemaConversion(f *testing.F) {
	for _, test := range schemaSubsetTests {
		f.Add([]byte(buildSchemaWithDefinitions(test.property)))
	}
	f.Add([]byte(treeSchema))
	f.Fuzz(func(t *testing.T, schema []byte) {
		root, _ := parseJSON(schema)
		if !root.isObject() || !bytes.Equal(bytes.ToValidUTF8(schema, nil), schema) {
			return
		}
		for _, subset := range []*schemaSubset{nil, ollamaToolSubset, grammarSubset, openAISubset} {
			for _, style := range []schemaStyle{{subset: subset}, {subset: subset, isClosed: true}} {
				converted := new(jsonWriter).write("[").writeSchema(root, style).write(",").
					writeObjectSchema(root, style).write("]").bytes
				if !json.Valid(converted) || len(converted) > 64*(len(schema)+maxInlinedBytesPerSchema) {
					t.Fatalf("invalid or oversized output: %.2000s", converted)
				}
			}
			if subset != nil {
				exceedsSubset(root, subset)
			}
		}
	})
}
