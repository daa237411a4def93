package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"golang.org/x/term"
)

// This file builds the request of pks ask from its arguments, stdin and files.

// readAskRequest concatenates the prompt arguments, stdin and the text files, in that order, and attaches the other
// files. Each file is labelled with its path from the command line.
func readAskRequest(options askOptions) (request askRequest, err error) {
	request.maxOutputTokens, request.temperature = options.maxOutputTokens, options.temperature
	request.systemPrompt = string(replaceInvalidUTF8("--system", []byte(options.system)))
	if request.schema, err = readSchema(options.schemaFile); err != nil {
		return request, err
	}
	text := replaceInvalidUTF8("the prompt", []byte(strings.Join(options.promptArgs, " ")))
	remainingBytes := maxRoutedBodyBytes
	var attachments []promptPart
	addInput := func(name, label string, reader io.Reader) error {
		part, err := readPromptPart(name, reader, remainingBytes)
		remainingBytes = max(remainingBytes-len(part.content), 0)
		switch {
		case part.mediaType != "" && label != "":
			attachments = append(attachments, promptPart{content: []byte(label)}, part)
		case part.mediaType != "":
			attachments = append(attachments, part)
		case label == "" && len(bytes.TrimSpace(part.content)) == 0:
		case len(text) > 0:
			text = append(append(text, "\n\n"+label...), part.content...)
		default:
			text = slices.Insert(part.content, 0, []byte(label)...)
		}
		return err
	}
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		stdin := newIdleReportingStdin()
		err := addInput("stdin", "", stdin)
		stdin.timer.Stop()
		if err != nil {
			return request, err
		}
	}
	for _, path := range options.files {
		file, err := os.Open(path)
		if err != nil {
			return request, newCommandError(fmt.Sprintf("cannot read %s: %v", path, unwrapCause(err)),
				"--file must name a text file, an image or a PDF")
		}
		defer file.Close()
		name := strings.ToValidUTF8(path, string(utf8.RuneError))
		if err := addInput(name, name+":\n", file); err != nil {
			return request, err
		}
	}
	if len(bytes.TrimSpace(text)) > 0 {
		request.parts = []promptPart{{content: text}}
	}
	request.parts = append(request.parts, attachments...)
	if len(request.parts) == 0 {
		return request, newUsageError("no prompt specified: pass it as arguments, on stdin or with --file",
			"pks ask Why is the sky blue")
	}
	return request, nil
}

const stdinIdleTimeout = 2 * time.Second

// An idleReportingStdin reads stdin, and prints one message if no input arrives for stdinIdleTimeout. The caller must
// stop timer after the last read.
type idleReportingStdin struct{ timer *time.Timer }

func newIdleReportingStdin() idleReportingStdin {
	return idleReportingStdin{time.AfterFunc(stdinIdleTimeout, sync.OnceFunc(func() {
		infof("waiting for input on stdin; to send no input, redirect stdin from %s", os.DevNull)
	}))}
}

func (r idleReportingStdin) Read(buffer []byte) (int, error) {
	r.timer.Reset(stdinIdleTimeout)
	return os.Stdin.Read(buffer)
}

func readPromptPart(name string, reader io.Reader, remainingBytes int) (promptPart, error) {
	content, err := readAllLimited(reader, remainingBytes)
	if err != nil {
		return promptPart{}, newCommandError(fmt.Sprintf("cannot send %s: %v", name, unwrapCause(err)),
			"stdin and the files are limited to "+formatByteSize(maxRoutedBodyBytes)+" in total")
	}
	mediaType := http.DetectContentType(content)
	if slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}, mediaType) {
		return promptPart{filepath.Base(name), mediaType, content}, nil
	}
	// UTF-16 text without ASCII characters may contain no NUL.
	if bytes.IndexByte(content, 0) >= 0 || strings.Contains(mediaType, "utf-16") {
		return promptPart{}, newCommandError(checkUTF8(name, content).Error(),
			"pks ask accepts text, PNG, JPEG, GIF, WebP and PDF")
	}
	return promptPart{content: replaceInvalidUTF8(name, trimBOM(content))}, nil
}

// replaceInvalidUTF8 replaces each invalid byte sequence in text with U+FFFD, and prints a warning if text is modified.
func replaceInvalidUTF8(sourceName string, text []byte) []byte {
	if utf8.Valid(text) {
		return text
	}
	warnf("%s contains invalid UTF-8, which is sent as U+FFFD", sourceName)
	return bytes.ToValidUTF8(text, []byte(string(utf8.RuneError)))
}

// readSchema reads the JSON schema at path. It returns nil if path is empty.
func readSchema(path string) (json.RawMessage, error) {
	if path == "" {
		return nil, nil
	}
	text, err := readFileLimited(path, maxRoutedBodyBytes)
	if err == nil {
		err = checkUTF8("the file", text)
	}
	var schema jsonValue
	if err == nil {
		schema, err = parseJSON(trimBOM(text))
	}
	if err == nil && !schema.isObject() {
		err = errors.New("the top-level value is not a JSON object")
	}
	if err != nil {
		return nil, newCommandError(fmt.Sprintf("cannot use the schema in %s: %v", path, unwrapCause(err)),
			`a schema is JSON such as {"type": "object", "properties": {"name": {"type": "string"}}}`)
	}
	return schema.raw(), nil
}
