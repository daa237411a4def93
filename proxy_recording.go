package main

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"
)

// This file defines the files of --record and --replay. Each file is indented JSON, so its line endings are
// insignificant.

const (
	recordingVersion = 1
	// maxRecordingBytes allows for a request and a response of maxRoutedBodyBytes each, with their encoding.
	maxRecordingBytes = 8 * maxRoutedBodyBytes
	// recordedRunsDir is the subdirectory for the descriptions of runs and for temporary files.
	recordedRunsDir = "runs"
)

// A recordedExchange is the file DIGEST-N.json, which contains the Nth response to the request with that digest.
type recordedExchange struct {
	Version  int              `json:"version"`
	Request  requestIdentity  `json:"request"`
	Response recordedResponse `json:"response"`
}

type recordedResponse struct {
	Status int               `json:"status"`
	Header map[string]string `json:"header,omitempty"`
	Body   []string          `json:"body,omitzero"`    // Body has one element per line, or per event of a stream.
	Base64 []byte            `json:"base64,omitempty"` // Base64 replaces Body unless the body is UTF-8.
}

// recordedHeaderPrefixes select the response headers that clients require. The other headers change with every
// response.
var recordedHeaderPrefixes = []string{
	"Content-Type", "Content-Disposition", "Location", "Operation-Location", "Azure-Asyncoperation", "X-Goog-Upload-",
}

// proxyURLPlaceholder replaces the proxy's URL in recorded headers, because its port changes with every run.
const proxyURLPlaceholder = "{proxy}"

// issuedKeyPattern matches the short-lived keys that OpenAI's and Google's realtime APIs issue in a response.
var issuedKeyPattern = newLazyRegexp(`"(ek_|auth_tokens/)[\w-]{16,}`)

func newRecordedResponse(status int, header http.Header, body []byte, proxyURL string) recordedResponse {
	recorded := recordedResponse{Status: status, Header: map[string]string{}}
	for name := range header {
		if slices.ContainsFunc(recordedHeaderPrefixes, func(prefix string) bool {
			return strings.HasPrefix(name, prefix)
		}) {
			recorded.Header[name] = strings.Replace(redactRecordedText(header.Get(name)), proxyURL,
				proxyURLPlaceholder, 1)
		}
	}
	text := redactRecordedText(string(body))
	if containsAny(text, "ek_", "auth_tokens/") { // A substring search is much faster than the pattern.
		text = issuedKeyPattern().ReplaceAllString(text, `"${1}`+redactionPlaceholder)
	}
	if !utf8.ValidString(text) {
		recorded.Base64 = []byte(text)
		return recorded
	}
	recorded.Body = []string{}
	for line := range strings.Lines(text) {
		if last := len(recorded.Body) - 1; last >= 0 && (line == "\n" || line == "\r\n") {
			recorded.Body[last] += line
		} else {
			recorded.Body = append(recorded.Body, line)
		}
	}
	return recorded
}

func (recorded *recordedResponse) buildResponse(proxyURL string) *http.Response {
	body := cmp.Or(string(recorded.Base64), strings.Join(recorded.Body, ""))
	response := newResponse("", int64(len(body)), io.NopCloser(strings.NewReader(body)))
	response.StatusCode = recorded.Status
	delete(response.Header, "Content-Type")
	for name, value := range recorded.Header {
		response.Header.Set(name, strings.Replace(value, proxyURLPlaceholder, proxyURL, 1))
	}
	return response
}

// A recordingDirectory is the directory of --record or --replay.
type recordingDirectory struct {
	path string
	root *os.Root // A sandboxed command may create symbolic links in the directory.

	lastNumbers boundedCache[string, int] // lastNumbers maps a digest to the number of its last saved exchange.
}

func openRecordingDirectory(path string, isReplay bool) (*recordingDirectory, error) {
	var err error
	hint := "create it with --record " + joinShellArguments(path)
	if !isReplay {
		err, hint = os.MkdirAll(path, 0o777), "set --record to a writable directory"
	}
	d := &recordingDirectory{path: path}
	if err == nil {
		d.root, err = os.OpenRoot(path)
	}
	if err == nil && !isReplay {
		err = d.root.MkdirAll(recordedRunsDir, 0o777)
		d.removeAbandonedFiles()
	}
	if err != nil {
		return nil, newCommandError(fmt.Sprintf("cannot open the recording %s: %v", path, unwrapCause(err)), hint)
	}
	return d, nil
}

// removeAbandonedFiles removes the temporary files of killed runs. It skips recent files, which may belong to a
// concurrent run.
func (d *recordingDirectory) removeAbandonedFiles() {
	names, _ := fs.Glob(d.root.FS(), recordedRunsDir+"/.pks-*.tmp")
	for _, name := range names {
		if info, err := d.root.Lstat(name); err == nil && time.Since(info.ModTime()) > time.Minute {
			d.root.Remove(name)
		}
	}
}

// listFiles returns the sorted names of the JSON files in the subdirectory dir, relative to d.
func (d *recordingDirectory) listFiles(dir string) []string {
	names, _ := fs.Glob(d.root.FS(), path.Join(dir, "*.json"))
	return names
}

// readFile decodes the named file. It returns fs.ErrNotExist for a missing file; any other error includes the file
// name.
func (d *recordingDirectory) readFile[Content interface{ isValid() bool }](name string) (content Content, err error) {
	file, err := d.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return content, fs.ErrNotExist
	}
	var data []byte
	if err == nil {
		defer file.Close()
		data, err = readAllLimited(file, maxRecordingBytes)
	}
	prefix := "the recording " + filepath.Join(d.path, name)
	if err != nil {
		return content, newCommandError(fmt.Sprintf("%s cannot be read: %v", prefix, unwrapCause(err)))
	}
	data = trimBOM(data)
	version, _ := strconv.Atoi(string(findMemberValue(data, "version")))
	const hint = "restore the file, or delete it and run again with --record"
	switch err := json.Unmarshal(data, &content, jsontext.AllowDuplicateNames(true)); {
	case version > recordingVersion:
		const format = "%s has format %d, which is newer than this pks supports (%d)"
		return content, newCommandError(fmt.Sprintf(format, prefix, version, recordingVersion), "upgrade pks")
	case err != nil && bytes.Contains(append([]byte("\n"), data...), []byte("\n<<<<<<<")):
		return content, newCommandError(prefix+" has a merge conflict", hint)
	case err != nil:
		return content, newCommandError(prefix+" is corrupt: "+describeDecodingError(data, err), hint)
	case version < 1 || !content.isValid():
		return content, newCommandError(prefix+" is corrupt: a required field is missing or invalid", hint)
	}
	return content, nil
}

// describeDecodingError describes the json.Unmarshal error err, with its line number in data.
func describeDecodingError(data []byte, err error) string {
	problem, offset := "is not valid JSON in UTF-8", int64(0)
	if syntaxErr, isSyntaxErr := errors.AsType[*jsontext.SyntacticError](err); isSyntaxErr {
		offset = syntaxErr.ByteOffset
	} else if typeErr, isTypeErr := errors.AsType[*json.SemanticError](err); isTypeErr {
		problem, offset = "has a value of the wrong type", typeErr.ByteOffset
	}
	return fmt.Sprintf("line %d %s", bytes.Count(data[:min(offset, int64(len(data)))], []byte("\n"))+1, problem)
}

func (e recordedExchange) isValid() bool {
	return e.Request.Method != "" && e.Response.Status/100 == 2 &&
		(e.Response.Body == nil) != (e.Response.Base64 == nil)
}

// writeFile writes content to a temporary file and passes that file's name to publish, so that a partially written
// file is never published.
func (d *recordingDirectory) writeFile[Content interface{ isValid() bool }](
	content Content, publish func(temporaryName string) error,
) error {
	data, err := json.Marshal(content, lenientJSON, json.Deterministic(true), json.OmitZeroStructFields(true),
		jsontext.WithIndent("  "))
	if err != nil {
		return err
	}
	temporaryName := recordedRunsDir + "/.pks-" + rand.Text() + ".tmp"
	defer d.root.Remove(temporaryName)
	if err := d.root.WriteFile(temporaryName, append(data, '\n'), 0o666); err != nil {
		return err
	}
	return publish(temporaryName)
}

func formatExchangeName(digest string, number int) string {
	return digest + "-" + strconv.Itoa(number) + ".json"
}

// addExchange saves exchange under the first unused number. Linking never replaces a file, so
// parallel runs can share the directory.
func (d *recordingDirectory) addExchange(digest string, exchange recordedExchange) error {
	return d.writeFile(exchange, func(temporaryName string) error {
		for number := d.lastNumbers.get(digest) + 1; ; number++ {
			err := d.root.Link(temporaryName, formatExchangeName(digest, number))
			if err == nil {
				d.lastNumbers.put(digest, number)
			}
			if !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
	})
}
