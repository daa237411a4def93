package main

import (
	"bytes"
	"encoding/json/jsontext"
	"testing"
)

// This file tests the encoding of the sandbox's records and messages.

func TestSandboxMessagePreservesInvalidUTF8(t *testing.T) {
	const path = "/a\xff\"\n\\é"
	expected := projectBaseline{
		ProjectRoot: path, CheckedPaths: []string{path, ""},
		Files: map[string]fileState{path: {Exists: true, Mode: 0o755, Content: []byte(path)}, "/a\xfe": {}},
	}
	var buffer bytes.Buffer
	requireNoError(t, writeSandboxMessage(&buffer, expected))
	var actual projectBaseline
	requireNoError(t, readSandboxMessage(jsontext.NewDecoder(&buffer), &actual))
	assertEqual(t, "decoded record", actual, expected)
}
