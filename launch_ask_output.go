package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"strings"
	"syscall"
)

// This file prints the response of pks ask, and validates it against --schema.

// An askOutputWriter streams the response text to stdout. If request has a schema, it buffers the text and prints
// it after validation.
type askOutputWriter struct {
	request         askRequest
	isTerminal      bool
	buffered        []byte
	requiresNewline bool
}

func (w *askOutputWriter) writeChunk(text []byte) error {
	if w.request.schema != nil {
		w.buffered = append(w.buffered, text...)
		return nil
	}
	return w.print(string(text))
}

func (w *askOutputWriter) print(text string) error {
	text, _ = redactCredentials(text)
	if w.isTerminal {
		text = sanitizeModelText(text)
	}
	if text != "" {
		w.requiresNewline = !strings.HasSuffix(text, "\n")
	}
	_, err := os.Stdout.WriteString(text)
	switch {
	case errors.Is(err, syscall.EPIPE): // The reader, such as head(1), closed the pipe.
		return exitStatus{code: 128 + int(syscall.SIGPIPE)}
	case err != nil:
		return newCommandError("cannot write the response: " + unwrapCause(err).Error())
	}
	return nil
}

// finish flushes the output and returns the command's error. err is the error of the request.
func (w *askOutputWriter) finish(err error) error {
	if err == nil && w.request.schema != nil {
		err = w.printJSON()
	}
	if w.requiresNewline {
		err = cmp.Or(err, w.print("\n"))
	}
	return err
}

// printJSON prints the buffered response if it satisfies the schema.
func (w *askOutputWriter) printJSON() error {
	const hint = "retry, or choose another --model"
	document := unwrapCodeFence(w.buffered)
	if !json.Valid(document) {
		return newCommandError("the response is not valid JSON: "+formatExcerpt(string(w.buffered)), hint)
	}
	if err := w.request.validateResponse(document); err != nil {
		return newCommandError("the response does not satisfy --schema: "+err.Error(), hint)
	}
	return w.print(string(bytes.TrimSpace(document)))
}

// unwrapCodeFence returns the content of the Markdown code fence in text, ignoring any surrounding text. It returns
// text if text is valid JSON or has no fence.
func unwrapCodeFence(text []byte) []byte {
	_, rest, _ := bytes.Cut(text, []byte("```"))
	content, _, isClosed := bytes.CutLast(rest, []byte("```"))
	if !isClosed || json.Valid(text) {
		return text
	}
	content = bytes.Trim(content, "`")
	return content[len(regexp.MustCompile(`(?i)^ *json[5c]?`).Find(content)):]
}
