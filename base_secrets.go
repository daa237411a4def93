package main

import (
	"cmp"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"
)

// This file registers credentials and redacts them from text.

// secrets contains the credentials that are registered in this process, sorted by descending length.
var secrets struct {
	sync.RWMutex
	values []knownSecret
	tokens []string // tokens are the secrets that are rotated, oldest first.
}

type knownSecret struct {
	text       string
	onlyQuoted bool // If onlyQuoted is set, text may be a common word, and is redacted only in external text.
}

const (
	redactionPlaceholder = "[hidden]"

	// Local servers accept dummy keys such as "ollama", which also occur in model names and messages. Shorter keys
	// are therefore redacted in fewer contexts.
	minUniqueSecretLength = 16 // A secret of this length is redacted everywhere.
	minSecretLength       = 8  // A secret of this length is redacted as a whole word.
	minQuotedSecretLength = 4  // A secret of this length is redacted in quoted errors, where providers echo keys.
)

// maxRedactedTokens bounds the memory usage of a long-running server. The limit exceeds the number of tokens issued
// in a day, which is the maximum lifetime of an access token.
const maxRedactedTokens = 1000

// addSecret registers value for redaction in all later output, including its URL-encoded and JSON-escaped forms.
func addSecret(value string) { registerSecret(value, false) }

// addToken is addSecret for a credential that is rotated. Only the last maxRedactedTokens tokens remain registered.
func addToken(value string) {
	addSecret(value)
	secrets.Lock()
	defer secrets.Unlock()
	otherTokens := slices.DeleteFunc(secrets.tokens, func(token string) bool { return token == value })
	secrets.tokens = append(otherTokens, value)
	if len(secrets.tokens) > maxRedactedTokens {
		if index, isKnown := findSecret(secrets.tokens[0]); isKnown {
			secrets.values = slices.Delete(secrets.values, index, index+1)
		}
		secrets.tokens = slices.Delete(secrets.tokens, 0, 1)
	}
}

// addPossibleSecret registers a header value, which may be a credential or a common word such as "anthropic".
func addPossibleSecret(value string) { registerSecret(value, len(value) < minUniqueSecretLength) }

func registerSecret(value string, onlyQuoted bool) {
	if len(value) < minQuotedSecretLength {
		return
	}
	quoted := strconv.Quote(value)
	secrets.Lock()
	defer secrets.Unlock()
	for _, variant := range []string{value, strings.ReplaceAll(value, " ", "+"), quoted[1 : len(quoted)-1]} {
		if index, isKnown := findSecret(variant); !isKnown {
			secrets.values = slices.Insert(secrets.values, index, knownSecret{variant, onlyQuoted})
		} else if !onlyQuoted {
			secrets.values[index].onlyQuoted = false
		}
	}
}

func findSecret(text string) (index int, isKnown bool) {
	return slices.BinarySearchFunc(secrets.values, text, func(known knownSecret, text string) int {
		return cmp.Or(len(text)-len(known.text), strings.Compare(known.text, text))
	})
}

func redactSecrets(text string) string { return replaceSecrets(text, false, 0) }

// redactExternalText redacts secrets in text from an external source, which may be raw JSON.
func redactExternalText(text string) string {
	return replaceSecrets(removeRedundantEscapes(text), true, 0)
}

// redactCredentials redacts only secrets of at least minUniqueSecretLength bytes, which cannot match by coincidence.
// It returns text unchanged if there are none.
func redactCredentials(text string) (redacted string, isChanged bool) {
	return redactEscapedSecrets(text, minUniqueSecretLength)
}

// redactPreservingEscapes is like redactExternalText, but returns text unchanged if it contains no secret.
func redactPreservingEscapes(text string) string {
	text, _ = redactEscapedSecrets(text, 0)
	return text
}

func redactEscapedSecrets(text string, minLength int) (redacted string, isChanged bool) {
	unescaped := removeRedundantEscapes(text)
	redacted = replaceSecrets(unescaped, true, minLength)
	if redacted == unescaped {
		return text, false
	}
	return redacted, true
}

// removeRedundantEscapes decodes JSON escapes of printable characters such as + and /, so that an escaped key is
// still redacted. It accepts multiple backslashes, which occur in JSON that is nested in a JSON string.
func removeRedundantEscapes(text string) string {
	if !strings.Contains(text, `\/`) && !strings.Contains(text, `\u00`) {
		return text
	}
	var unescaped strings.Builder
	unescaped.Grow(len(text))
	for {
		index := strings.IndexByte(text, '\\')
		if index < 0 {
			unescaped.WriteString(text)
			return unescaped.String()
		}
		rest := strings.TrimLeft(text[index:], `\`)
		var code [1]byte
		if len(rest) >= len("u0000") && strings.HasPrefix(rest, "u00") {
			hex.Decode(code[:], []byte(rest[3:5]))
		}
		isPrintableASCII := code[0] >= ' ' && code[0] < utf8.RuneSelf
		if code[0] == '"' || code[0] == '\\' || !isPrintableASCII && !strings.HasPrefix(rest, "/") {
			index = len(text) - len(rest) // The backslashes of these escapes are preserved.
		}
		unescaped.WriteString(text[:index])
		text = rest
		if isPrintableASCII {
			unescaped.WriteByte(code[0])
			text = rest[len("u0000"):]
		}
	}
}

func replaceSecrets(text string, isQuoted bool, minLength int) string {
	secrets.RLock()
	defer secrets.RUnlock()
	hasEscapes := strings.Contains(text, "%")
	// A long-running server registers thousands of tokens that are longer than most values of text, so the binary
	// search skips those tokens.
	startIndex := sort.Search(len(secrets.values), func(i int) bool { return len(secrets.values[i].text) <= len(text) })
	for _, known := range secrets.values[startIndex:] {
		if len(known.text) < minLength {
			break
		}
		if hasEscapes {
			text = redactPercentEncoded(text, known.text)
		}
		switch {
		case !strings.Contains(text, known.text[:min(len(known.text), 31)]): // Longer substrings are slower to find.
		case !strings.Contains(text, known.text):
		case isQuoted || len(known.text) >= minUniqueSecretLength:
			text = strings.ReplaceAll(text, known.text, redactionPlaceholder)
		case len(known.text) >= minSecretLength && !known.onlyQuoted:
			text = redactWholeWord(text, known.text)
		}
	}
	return text
}

// redactPercentEncoded redacts secret in text in any mix of literal and percent-encoded bytes, because the set of
// escaped bytes depends on the encoder.
func redactPercentEncoded(text, secret string) string {
	var redacted strings.Builder
	copiedOffset := 0
	for searchOffset := 0; ; { // A match can start only within len(secret) bytes before a %.
		relativeIndex := strings.IndexByte(text[searchOffset:], '%')
		if relativeIndex < 0 {
			break
		}
		percentIndex := searchOffset + relativeIndex
		for index := max(searchOffset, percentIndex-len(secret)+1); index <= percentIndex; index++ {
			if index < percentIndex && text[index] != secret[0] {
				continue
			}
			if length := matchEncodedSecret(text[index:], secret); length > len(secret) {
				redacted.WriteString(text[copiedOffset:index] + redactionPlaceholder)
				copiedOffset = index + length
				break
			}
		}
		searchOffset = max(copiedOffset, percentIndex+1)
	}
	if copiedOffset == 0 {
		return text
	}
	return redacted.String() + text[copiedOffset:]
}

// matchEncodedSecret returns the length of the prefix of text that decodes to secret, or 0 if there is none.
func matchEncodedSecret(text, secret string) int {
	rest := text
	for _, expected := range []byte(secret) {
		if remainder, isEscaped := cutPercentEscape(rest, expected); isEscaped {
			rest = remainder
		} else if rest != "" && rest[0] == expected {
			rest = rest[1:]
		} else {
			return 0
		}
	}
	return len(text) - len(rest)
}

// cutPercentEscape removes a leading percent escape from text if it encodes the byte expected. It accepts %2B, %2b
// and the double-encoded %252B of a nested URL.
func cutPercentEscape(text string, expected byte) (rest string, found bool) {
	const digits = "0123456789abcdef"
	rest, found = strings.CutPrefix(text, "%")
	if found && (expected != '%' || strings.HasPrefix(rest, "2525")) {
		rest = strings.TrimPrefix(rest, "25")
	}
	if !found || len(rest) < 2 ||
		!strings.EqualFold(rest[:2], string([]byte{digits[expected>>4], digits[expected&15]})) {
		return text, false
	}
	return rest[2:], true
}

// redactWholeWord redacts secret only where it is a whole word, so that a dummy key such as "lmstudio" is not
// redacted inside a model name.
func redactWholeWord(text, secret string) string {
	wordPattern := regexp.MustCompile(`[\w-]*` + regexp.QuoteMeta(secret) + `[\w-]*`)
	return wordPattern.ReplaceAllStringFunc(text, func(word string) string {
		if word == secret {
			return redactionPlaceholder
		}
		return word
	})
}

// isKnownSecret reports whether value is a registered credential that is too long to match by coincidence.
func isKnownSecret(value string) bool {
	secrets.RLock()
	defer secrets.RUnlock()
	_, isKnown := findSecret(value)
	return isKnown && len(value) >= minUniqueSecretLength
}

// newSecret returns 256 random bits as hex.
func newSecret() string {
	var randomBytes [32]byte
	rand.Read(randomBytes[:])
	secret := hex.EncodeToString(randomBytes[:])
	addSecret(secret)
	return secret
}

func isSameSecret(actual, expected string) bool {
	return subtle.ConstantTimeCompare([]byte(actual), []byte(expected)) == 1
}
