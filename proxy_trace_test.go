package main

import (
	"io"
	"strings"
	"testing"
)

// This file benchmarks the redaction of traced bodies.

func BenchmarkTracePrompt(b *testing.B) {
	newSecret()
	addSecret("sk-abcdefghijklmnopqrstuvwxyz")
	line := `Use 50% of the \u003cfiles\u003e in the directory.\n` + strings.Repeat("sample body text ", 20)
	prompt := []byte(strings.Repeat(line, 128))
	b.SetBytes(int64(len(prompt)))
	for b.Loop() {
		section := traceSection{emit: func(string) {}}
		section.writeBody(prompt)
		section.close(io.EOF)
	}
}
