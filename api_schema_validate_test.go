package main

import (
	"fmt"
	"strings"
	"testing"
)

// This file tests JSON Schema validation.

// buildExponentialSchema returns a schema whose references expand to 2^levelCount copies of leaf. levelFormat has
// two verbs for the references to the next level.
func buildExponentialSchema(levelCount int, levelFormat, leaf string) string {
	definitions := ""
	for level := range levelCount {
		ref := fmt.Sprintf(`{"$ref":"#/$defs/d%d"}`, level+1)
		definitions += fmt.Sprintf(`"d%d":`+levelFormat+",", level, ref, ref)
	}
	return fmt.Sprintf(`{"type":"object","properties":{"a":{"$ref":"#/$defs/d0"}},"$defs":{%s"d%d":%s}}`,
		definitions, levelCount, leaf)
}

const treeSchema = `{"type":"object","properties":{"value":{"type":"integer"},` +
	`"children":{"type":"array","items":{"$ref":"#"}}},"required":["value"],"additionalProperties":false}`

var schemaValidationTests = []struct{ name, schema, document, expectedError string }{
	{name: "recursive schema", schema: treeSchema, document: `{"value":1.0,"children":[{"value":2e1}]}`},
	{name: "nested type", schema: treeSchema, document: `{"value":1,"children":[{"value":2},{"value":2.5}]}`,
		expectedError: `$.children[1].value must have the type "integer"`},
	{name: "required", schema: treeSchema, document: `{}`, expectedError: `$ is missing the required property "value"`},
	{name: "required null", schema: `{"required":["a"]}`, document: `{"a":null}`},
	{name: "additional property", schema: treeSchema, document: `{"value":1,"a b":null}`,
		expectedError: `$["a b"] is not allowed by the schema`},
	{name: "additional property schema", schema: `{"additionalProperties":{"type":["string","null"]}}`,
		document: `{"a":null,"b":"","c":0}`, expectedError: `$.c must have the type ["string","null"]`},
	{name: "enum by value", schema: `{"items":{"enum":[null,1,"é",{"a":[1],"b":2}]}}`,
		document: `[null,1.0,"\u00e9",{"b":2,"a":[1]}]`},
	{name: "enum", schema: `{"enum":[0,{"a":1}]}`, document: `{"a":1,"b":1}`, expectedError: "$ must be one of"},
	{name: "const null", schema: `{"const":null}`, document: `false`, expectedError: "$ must equal null"},
	{name: "large integer", schema: `{"const":9007199254740993}`, document: `9007199254740992`,
		expectedError: "$ must equal"},
	{name: "anyOf", schema: `{"anyOf":[{"type":"string"},{"type":"null"}]}`, document: `1`,
		expectedError: "$ must match one of the schemas"},
	{name: "optional object", schema: `{"anyOf":[{"properties":{"a":false},"type":"object"},{"type":"null"}]}`,
		document: `{"a":1}`, expectedError: "$.a is not allowed"},
	{name: "allOf", schema: `{"allOf":[true,{"type":"string"}]}`, document: `1`, expectedError: "$ must have the type"},
	{name: "tuple", schema: `{"prefixItems":[{"type":"string"}],"items":{"type":"number"}}`, document: `["a",1,"b"]`,
		expectedError: "$[2] must have the type"},
	{
		name:     "escaped pointer",
		schema:   `{"$ref":"#/$defs/a~1b%20c/anyOf/1","$defs":{"a/b c":{"anyOf":[{},{"const":1}]}}}`,
		document: `2`, expectedError: "$ must equal 1",
	},
	{name: "anchor", schema: `{"$ref":"#n","$defs":{"a":{"$anchor":"n","const":1}}}`, document: `2`,
		expectedError: "$ must equal 1"},
	{name: "sibling of $ref", schema: `{"$ref":"#/$defs/a","const":1,"$defs":{"a":{}}}`, document: `2`,
		expectedError: "$ must equal 1"},
	{name: "cyclic $ref", schema: `{"$ref":"#"}`, document: `1`, expectedError: "$ cannot be validated"},
	{name: "undefined $ref", schema: `{"$ref":"#/a"}`, document: `1`, expectedError: "$ cannot be validated"},
	{name: "exponential schema", schema: buildExponentialSchema(60, `{"anyOf":[%s,%s]}`, "false"), document: `{"a":1}`,
		expectedError: "validation exceeds the limit"},
	{name: "invalid document", schema: `{}`, document: `{`, expectedError: "the document is not valid JSON"},
	{name: "invalid schema", schema: `[]`, document: `1`, expectedError: "the schema is not a JSON object"},
}

func TestValidateJSONSchemaReportsFirstViolation(t *testing.T) {
	for _, test := range schemaValidationTests {
		t.Run(test.name, func(t *testing.T) {
			err := validateJSONSchema([]byte(test.schema), []byte(test.document))
			if test.expectedError == "" {
				requireNoError(t, err)
			} else if err == nil || !strings.HasPrefix(err.Error(), test.expectedError) {
				t.Errorf("error = %v, expected the prefix %q", err, test.expectedError)
			}
		})
	}
}

func FuzzValidateJSONSchema(f *testing.F) {
	for _, test := range schemaValidationTests {
		if len(test.schema) < 1024 {
			f.Add(test.schema, test.document)
		}
	}
	f.Fuzz(func(t *testing.T, schema, document string) {
		err := validateJSONSchema([]byte(schema), []byte(document))
		if _, parseErr := parseJSON([]byte(schema)); parseErr != nil || strings.Contains(schema, `\`) {
			return
		}
		// The only branch of anyOf accepts the same documents, unless the changed root affects its references.
		wrappedErr := validateJSONSchema([]byte(`{"anyOf":[`+schema+`]}`), []byte(document))
		if schema[0] == '{' && !strings.Contains(schema, "$ref") && (err == nil) != (wrappedErr == nil) {
			t.Errorf("error = %v, but inside anyOf it is %v", err, wrappedErr)
		}
	})
}

func TestObjectWithManyPropertiesIsValidated(t *testing.T) {
	var names, properties, members []string
	for i := range 10_000 {
		name := fmt.Sprintf(`"p%d"`, i)
		names, properties = append(names, name), append(properties, name+`:{"type":"integer"}`)
		members = append(members, name+":1")
	}
	schema := fmt.Appendf(nil, `{"required":[%s],"properties":{%s}}`,
		strings.Join(names, ","), strings.Join(properties, ","))
	document := "{" + strings.Join(members, ",") + "}"
	requireNoError(t, validateJSONSchema(schema, []byte(document)))
	err := validateJSONSchema(schema, []byte(strings.Replace(document, `"p9000":1`, `"p9000":"1"`, 1)))
	assertContains(t, fmt.Sprint(err), "$.p9000 must have the type")
	err = validateJSONSchema(schema, []byte(strings.Replace(document, `"p9000":1,`, "", 1)))
	assertContains(t, fmt.Sprint(err), `missing the required property "p9000"`)
}
