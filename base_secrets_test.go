package main

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"
)

// This file tests secret redaction and the escaping of control characters.

func FuzzSanitizedTextHasNoControlCharacters(f *testing.F) {
	for _, seed := range []string{"\x1b]0;title\a", "a\r\nb\x7f", "\u009b2J\x9b", "\u202egnp.exe\u2028", "模型 ★"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, sanitized := range []string{sanitizeText(text), string(marshalRedacted(text))} {
			if strings.ContainsFunc(sanitized, isControl) || !utf8.ValidString(sanitized) {
				t.Errorf("sanitizing %q returned %q, expected valid UTF-8 without control characters", text, sanitized)
			}
		}
		assertEqual(t, "JSON value", decodeJSON[string](t, string(marshalRedacted(text))), string([]rune(text)))
	})
}

func TestOldTokensAreEvictedAndKeysAreRetained(t *testing.T) {
	formatToken := func(n int) string { return fmt.Sprintf("bounded-token-%08d", n) }
	addSecret("a-key-that-is-never-replaced")
	for n := range maxRedactedTokens + 2 {
		addToken(formatToken(n))
		addToken(formatToken(0)) // Token 0 is still in use, so it must not be evicted.
	}
	assertEqual(t, "text", redactSecrets("a-key-that-is-never-replaced "+formatToken(0)+" "+formatToken(1)+" "+
		formatToken(maxRedactedTokens)), "[hidden] [hidden] "+formatToken(1)+" [hidden]")
}

func TestKeyIsRedactedInMixedPercentEncoding(t *testing.T) {
	const key = "+k/e%y=é 25-0123456789/"
	addSecret(key)
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		var encoded strings.Builder
		for _, b := range []byte(key) {
			if encoding := random.IntN(4); encoding == 3 {
				encoded.WriteByte(b)
			} else {
				fmt.Fprintf(&encoded, []string{"%%%02X", "%%%02x", "%%25%02X"}[encoding], b)
			}
		}
		assertEqual(t, encoded.String(), redactSecrets("100% "+encoded.String()+"&"+encoded.String()),
			"100% [hidden]&[hidden]")
	}
}

func TestSecretIsRedactedInNestedJSONEscapes(t *testing.T) {
	addSecret("deep/key+of-sixteen")
	for _, encoded := range []string{
		`deep\/key\u002Bof-sixteen`,
		`deep\\/key\\u002bof-sixteen`,
		`deep\\\/key+of-sixteen`,
	} {
		t.Run(encoded, func(t *testing.T) {
			assertEqual(t, "text", redactPreservingEscapes(`\u0022 \n \u00e6 `+encoded+` \u00`),
				`\" \n \u00e6 [hidden] \u00`)
		})
	}
	assertEqual(t, "with no secret", redactPreservingEscapes(`a\/b \u003c`), `a\/b \u003c`)
}
