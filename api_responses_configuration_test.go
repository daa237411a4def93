package main

import (
	"strings"
	"testing"
)

// This file tests the configuration_update items of the Responses API.

func TestConfigurationUpdateIsApplied(t *testing.T) {
	const removeFirst = `"tools":{"remove":[{"type":"function","name":"first"}]}`
	for _, test := range []struct {
		name                string
		updates             []string
		expected, forbidden string
	}{
		{name: "remove", updates: []string{removeFirst}, expected: `"ns__second"`, forbidden: `"first"`},
		{name: "remove a namespace", updates: []string{`"tools":{"remove":[{"type":"namespace","name":"ns"}]}`},
			expected: `"first"`, forbidden: "second"},
		{name: "add again by reference",
			updates:  []string{removeFirst, `"tools":{"add":[{"reference":{"type":"function","name":"first"}}]}`},
			expected: `"first"`},
		{name: "redefine",
			updates:  []string{`"tools":{"add":[{"definition":{"name":"first","description":"New"}}]}`},
			expected: `"New"`, forbidden: `"Old"`},
		{name: "replace", updates: []string{`"tools":{"replace":[{"definition":{"type":"function","name":"third"}}]}`},
			expected: `"third"`, forbidden: `"first"`},
		{name: "format", updates: []string{`"text":{"format":{"type":"json_schema","schema":{"type":"object"}}}`},
			expected: `"json_schema"`},
		{name: "format reset", updates: []string{`"text":{"format":{"type":"text"}}`}, forbidden: "response_format"},
	} {
		t.Run(test.name, func(t *testing.T) {
			const itemPrefix = `,{"type":"configuration_update",`
			body := `{"text":{"format":{"type":"json_object"}},"tools":[` +
				`{"type":"function","name":"first","description":"Old"},` +
				`{"type":"namespace","name":"ns","tools":[{"type":"function","name":"second"}]}],` +
				`"input":[{"role":"user","content":"Hi"}` +
				itemPrefix + strings.Join(test.updates, "}"+itemPrefix) + "}]}"
			translated := string(mustTranslate(t, apiResponses, body, newTestUpstreamModel(apiChat, "")).body)
			assertContains(t, translated, test.expected)
			if test.forbidden != "" {
				assertNotContains(t, translated, test.forbidden)
			}
		})
	}
}

func TestConfigurationUpdateRejectsUndefinedReference(t *testing.T) {
	const body = `{"input":[{"type":"configuration_update",
		"tools":{"add":[{"reference":{"type":"custom","name":"f"}}]}}]}`
	_, err := translateRequest(clientRequest{api: apiResponses, body: []byte(body)}, newTestUpstreamModel(apiChat, ""))
	assertContains(t, formatTestError(err), "400", `"f", which is not defined`)
}
