package main

import (
	"strings"
	"testing"
)

// This file tests the output formatting of pks ask.

func TestUnwrapCodeFence(t *testing.T) {
	for _, test := range []struct{ name, text, expected string }{
		{name: "no fence", text: `{"a":1}`, expected: `{"a":1}`},
		{name: "language tag and CRLF", text: "```JSON\r\n[1]\r\n```\r\n", expected: "[1]"},
		{name: "single line", text: "```true```", expected: "true"},
		{name: "surrounding prose", text: "Result:\n```json\n[1]\n```\nDone.", expected: "[1]"},
		{name: "fence in a fenced string", text: "````json\n\"```\"\n````", expected: "\"```\""},
		{name: "fence in an unfenced string", text: "\"```1```\"", expected: "\"```1```\""},
		{name: "unclosed fence", text: "```json\n[1]", expected: "```json\n[1]"},
	} {
		t.Run(test.name, func(t *testing.T) {
			assertEqual(t, "content", strings.TrimSpace(string(unwrapCodeFence([]byte(test.text)))), test.expected)
		})
	}
}
