package main

import (
	"strings"
	"testing"
)

// This file tests UTF-8 validation and error message extraction.

func TestCheckUTF8RejectsOtherEncodings(t *testing.T) {
	for _, test := range []struct {
		name, text string
		isValid    bool
	}{
		{name: "empty", text: "", isValid: true},
		{name: "CRLF", text: "key\r\n", isValid: true},
		{name: "UTF-8 with a BOM", text: byteOrderMark + "blåbær", isValid: true},
		{name: "UTF-16 with a BOM", text: "\xff\xfek\x00", isValid: false},
		{name: "UTF-16 without a BOM", text: "k\x00e\x00y\x00", isValid: false},
		{name: "Latin-1", text: "bl\xe5b\xe6r", isValid: false},
	} {
		t.Run(test.name, func(t *testing.T) {
			err := checkUTF8("the key", []byte(test.text))
			if (err == nil) != test.isValid || err != nil && !strings.HasPrefix(err.Error(), "the key is not UTF-8") {
				t.Errorf("unexpected result for %q: %v", test.text, err)
			}
		})
	}
}

func TestListingsAndTranslationReportSameErrorMessage(t *testing.T) {
	for _, test := range []struct{ name, body, expected string }{
		{name: "capitalized key", body: `{"Message":"No."}`, expected: `No.`},
		{name: "FastAPI", body: `{"detail":"No."}`, expected: `No.`},
		{name: "structured detail", body: `{"detail": [{"loc": "a"}]}`, expected: `[{"loc":"a"}]`},
		{name: "OpenRouter", body: `{"error":{"message":"Failed","metadata":{"raw":"No."}}}`, expected: `Failed: No.`},
		{name: "top-level message", body: `{"error":{"code":"a"},"message":"No."}`, expected: `No.`},
		{name: "error without a message", body: `{"error":{"code":"a"}}`, expected: `{"code":"a"}`},
		{name: "error flag", body: `{"error":true,"reason":"No."}`, expected: `{"error":true,"reason":"No."}`},
		{name: "JSON string", body: `"No."`, expected: `No.`},
		{name: "not JSON", body: `<b>No.</b>`, expected: `<b>No.</b>`},
	} {
		t.Run(test.name, func(t *testing.T) {
			assertEqual(t, "extractErrorMessage", extractErrorMessage([]byte(test.body)), test.expected)
			assertEqual(t, "parseErrorBody", parseErrorBody([]byte(test.body)).message, test.expected)
		})
	}
}
