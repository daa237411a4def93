package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// This file defines the identity of a recorded request, and finds where two requests differ.

// A requestIdentity contains the fields by which --record and --replay distinguish requests. At most one body field
// is set.
type requestIdentity struct {
	Method     string   `json:"method"`
	Route      string   `json:"route"`
	ModelRules []string `json:"model_rules,omitempty"`

	JSON   jsontext.Value `json:"json,omitempty"` // JSON is in canonical form, without volatileFields.
	Form   []formField    `json:"form,omitempty"`
	Text   string         `json:"text,omitempty"`
	SHA256 string         `json:"sha256,omitempty"` // SHA256 is the digest of a binary body.
}

// A formField is one part of a multipart body. A file, or any binary value, is represented by its digest.
type formField struct {
	Name     string `json:"name"`
	Filename string `json:"filename,omitempty"`
	Text     string `json:"text,omitempty"`
	SHA256   string `json:"sha256,omitempty"`
}

// volatileFields are top-level request fields that identify a user or a session and do not affect the response.
var volatileFields = []string{
	"metadata", "client_metadata", "user", "user_id", "safety_identifier", "prompt_cache_key", "session_id",
}

// newRequestIdentity returns the identity of a request whose body is already decoded. Known credentials in the body
// are redacted, so the identity is independent of the run token.
func newRequestIdentity(method, route string, modelRules []string, contentType string, body []byte) requestIdentity {
	if path, query, hasQuery := strings.Cut(route, "?"); hasQuery {
		route = path + "?" + strings.Join(slices.Sorted(strings.SplitSeq(query, "&")), "&")
	}
	identity := requestIdentity{Method: method, Route: redactRecordedText(route), ModelRules: modelRules}
	if identity.Form = parseFormFields(contentType, body); identity.Form != nil {
		return identity
	}
	if identity.JSON = canonicalizeRequestJSON(body); identity.JSON == nil {
		identity.Text, identity.SHA256 = describeContent(body, false)
	}
	return identity
}

func redactRecordedText(text string) string {
	redacted, _ := redactCredentials(text)
	return redacted
}

// describeContent returns the redacted text of content, or its digest if content is a file or is not valid UTF-8.
func describeContent(content []byte, isFile bool) (text, digest string) {
	if isFile || !utf8.Valid(content) {
		return "", fmt.Sprintf("%x", sha256.Sum256(content))
	}
	return redactRecordedText(string(content)), ""
}

// canonicalizeRequestJSON returns the canonical form of body, or nil unless body is a JSON object.
func canonicalizeRequestJSON(body []byte) jsontext.Value {
	body = trimBOM(body)
	if redacted, isChanged := redactCredentials(string(body)); isChanged {
		body = []byte(redacted)
	}
	request, err := parseJSON(body)
	if err != nil || !request.isObject() {
		return nil
	}
	omittedMembers := map[jsonValue]bool{}
	for field := range request.members() {
		// Google's billing labels are an object, whereas a classifier's labels are an array that affects the response.
		name := string(field.name())
		omittedMembers[field] = slices.Contains(volatileFields, name) || name == "labels" && field.isObject()
	}
	// Codex generates a random id for each item. The id is significant only in a reference to a stored item.
	for item := range request.get("input").elements() {
		if item.get("role").exists() || item.get("output").exists() {
			for field := range item.members() {
				omittedMembers[field] = string(field.name()) == "id"
			}
		}
	}
	w := canonicalWriter{output: make([]byte, 0, len(body)), omittedMembers: omittedMembers}
	if w.writeValue(request); w.err != nil {
		return nil
	}
	return w.output
}

// parseFormFields returns the fields of body in the order of their names, or nil unless it is a valid multipart body.
func parseFormFields(contentType string, body []byte) (fields []formField) {
	if !strings.HasPrefix(normalizeName(contentType), "multipart/") {
		return nil
	}
	_, parameters, _ := mime.ParseMediaType(contentType)
	for reader := multipart.NewReader(bytes.NewReader(body), parameters["boundary"]); ; {
		part, err := reader.NextRawPart()
		if err == io.EOF {
			slices.SortStableFunc(fields, func(a, b formField) int { return strings.Compare(a.Name, b.Name) })
			return fields
		}
		var content []byte
		if err == nil {
			content, err = io.ReadAll(part)
		}
		if err != nil {
			return nil
		}
		field := formField{Name: part.FormName(), Filename: part.FileName()}
		field.Text, field.SHA256 = describeContent(content, field.Filename != "")
		if !slices.Contains(volatileFields, field.Name) {
			fields = append(fields, field)
		}
	}
}

func (identity *requestIdentity) encode() []byte {
	// identity.JSON is compact, and is the last member if it is set. Appending it avoids parsing it again.
	withoutJSON := *identity
	withoutJSON.JSON = nil
	encoded, _ := json.Marshal(&withoutJSON, lenientJSON)
	if len(identity.JSON) <= len("{}") { // omitempty omits an empty object.
		return encoded
	}
	return slices.Concat(encoded[:len(encoded)-1], []byte(`,"json":`), identity.JSON, []byte("}"))
}

func (identity *requestIdentity) formatRequestLine() string {
	return identity.Method + " " + formatExcerpt(identity.Route)
}

// computeDigest returns the truncated hexadecimal SHA-256 digest of data, which is used as a file name prefix.
func computeDigest(data []byte) string {
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:10])
}

// A requestDifference compares the encoded identities of a recorded request and a new one.
type requestDifference struct {
	count            int    // count is the number of values that differ.
	path             string // path is the JSON path of the first value that differs.
	recorded, actual jsonValue
}

// compareIdentities weights the method and the route higher than any body difference, because a request to another
// route is never a closer match.
func compareIdentities(recorded, actual jsonValue) (d requestDifference) {
	const routeWeight = 1 << 20
	for _, name := range []string{"method", "route"} {
		d.compareValues(name, recorded.get(name), actual.get(name))
	}
	d.count *= routeWeight
	d.compareValues("--model", recorded.get("model_rules"), actual.get("model_rules"))
	d.compareValues("", recorded.get("json"), actual.get("json"))
	for _, name := range []string{"form", "text", "sha256"} {
		d.compareValues(name, recorded.get(name), actual.get(name))
	}
	return d
}

func (d *requestDifference) compareValues(path string, recorded, actual jsonValue) {
	switch {
	case bytes.Equal(recorded.raw(), actual.raw()):
	case recorded.isObject() && actual.isObject():
		unmatched := map[string]jsonValue{}
		for member := range recorded.members() {
			unmatched[string(member.name())] = member
		}
		for member := range actual.members() {
			name := string(member.name())
			d.compareValues(path+"."+name, unmatched[name], member)
			delete(unmatched, name)
		}
		for _, name := range slices.Sorted(maps.Keys(unmatched)) {
			d.compareValues(path+"."+name, unmatched[name], jsonValue{})
		}
	case recorded.isArray() && actual.isArray():
		recordedElements, actualElements := slices.Collect(recorded.elements()), slices.Collect(actual.elements())
		length := max(len(recordedElements), len(actualElements))
		recordedElements = append(recordedElements, make([]jsonValue, length-len(recordedElements))...)
		actualElements = append(actualElements, make([]jsonValue, length-len(actualElements))...)
		for i := range length {
			d.compareValues(path+"["+strconv.Itoa(i)+"]", recordedElements[i], actualElements[i])
		}
	default:
		if d.count++; d.path == "" {
			d.path, d.recorded, d.actual = cmp.Or(strings.TrimPrefix(path, "."), "the body"), recorded, actual
		}
	}
}

// isCloserMatch reports whether d is a closer match than other. If the counts are equal, the longer common prefix is
// closer, so that an edited prompt matches its earlier version.
func (d requestDifference) isCloserMatch(other requestDifference) bool {
	return d.count < other.count || d.count == other.count && d.findMismatchOffset() > other.findMismatchOffset()
}

// findMismatchOffset returns the offset of the first byte at which the two values differ.
func (d requestDifference) findMismatchOffset() (offset int) {
	recorded, actual := d.recorded.raw(), d.actual.raw()
	for offset < min(len(recorded), len(actual)) && recorded[offset] == actual[offset] {
		offset++
	}
	return offset
}

// String returns excerpts of both values around their first difference.
func (d requestDifference) String() string {
	const contextBytes, maxBytes = 30, 80
	start := max(d.findMismatchOffset()-contextBytes, 0)
	formatValue := func(v jsonValue) string {
		if !v.exists() {
			return "absent"
		}
		text := truncateText(formatExcerpt(strings.ToValidUTF8(string(v.raw()[start:]), "")), maxBytes)
		if start > 0 {
			return "..." + text
		}
		return text
	}
	const format = "%s was %s, and is now %s"
	return fmt.Sprintf(format, formatExcerpt(d.path), formatValue(d.recorded), formatValue(d.actual))
}
