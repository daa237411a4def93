package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// This file encodes and decodes Go values with encoding/json, and extracts the message of a JSON error response.

// marshalJSON is json.Marshal without HTML escaping, so that text such as "->" is not escaped. It cannot fail for the
// types that pks passes.
func marshalJSON[T any](value T) []byte {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.Encode(value)
	return bytes.TrimSuffix(encoded.Bytes(), []byte("\n"))
}

// marshalRedacted is marshalJSON for output. Like sanitizeText, it redacts secrets and escapes control characters.
func marshalRedacted[T any](value T) []byte {
	return []byte(escapeControls(redactSecrets(string(marshalJSON(value))), func(r rune) string {
		return fmt.Sprintf(`\u%04x`, r)
	}))
}

// appendJSONString appends text to buffer as a JSON string. It has a fast path for ASCII that requires no escaping,
// such as names and paths.
func appendJSONString(buffer []byte, text string) []byte {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }) {
		return append(buffer, marshalJSON(text)...)
	}
	return append(append(append(buffer, '"'), text...), '"')
}

// decodeLeniently decodes body into target and skips fields of an unexpected type, so that one malformed entry does
// not invalidate an entire listing.
func decodeLeniently[T any](body []byte, target *T) error {
	err := json.Unmarshal(body, target)
	if _, isMismatch := errors.AsType[*json.UnmarshalTypeError](err); err == nil || isMismatch {
		return nil
	}
	return fmt.Errorf("the response is not JSON: %s", truncateText(formatExcerpt(string(body)), 80))
}

// parseErrorMessage returns the unredacted message in v, an error in any vendor's format. If v has no message string,
// the result is the JSON text of its most specific part.
func parseErrorMessage(v jsonValue) string {
	if v.isArray() { // Gemini wraps its error in an array.
		v = v.firstChild()
	}
	errorValue := v.getAnyCase("error")
	value := errorValue.getAnyCase("message").orElse(v.getAnyCase("message")).orElse(errorValue).orElse(v.get("detail"))
	message := value.string()
	switch {
	case value.isObject() || value.isArray():
		message = string(value.compact())
	case !value.isString(): // The value is missing, or is only a flag or a status code.
		message = cmp.Or(v.string(), string(v.compact()))
	}
	// OpenRouter's top-level message is generic.
	if rawMessage := errorValue.orElse(v).get("metadata").get("raw"); rawMessage.isString() {
		message += ": " + rawMessage.string()
	}
	return message
}

// extractErrorMessage returns an excerpt of the error message in body, or an excerpt of body if body contains no
// message.
func extractErrorMessage(body []byte) string {
	v, _ := parseJSON(trimBOM(body))
	return formatExcerpt(cmp.Or(parseErrorMessage(v), string(body)))
}
