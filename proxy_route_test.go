package main

import (
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"
)

// This file tests the pattern matching of --model rules.

func FuzzPatternMatchingAgreesWithRegexp(f *testing.F) {
	for _, seed := range [][2]string{
		{"*", ""},
		{"a", "a"},
		{"a", "ab"},
		{"a*a", "a"},
		{"*haiku*", "lab/haiku-9"},
		{"a**b*c", "abbc"},
		{"*ab", "abab"},
	} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, pattern, name string) {
		if !utf8.ValidString(pattern) || !utf8.ValidString(name) {
			t.Skip("regexp requires valid UTF-8")
		}
		expected := regexp.MustCompile(`(?s)^` + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, `.*`) + `$`).
			MatchString(name)
		assertEqual(t, pattern+" on "+name, matchesPattern(pattern, name), expected)
	})
}
