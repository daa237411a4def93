package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

// This file provides text utilities for names, user input, typo suggestions and terminal widths.

// normalizeName returns the canonical form of name for case-insensitive comparison.
func normalizeName(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

func isDigit(c byte) bool  { return '0' <= c && c <= '9' }
func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }

// newLazyRegexp returns a function that compiles pattern on its first call, to reduce startup time.
func newLazyRegexp(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

func formatLabel(name, description string) string {
	description = formatExcerpt(description)
	if description != "" {
		return name + " (" + description + ")"
	}
	return name
}

func splitList(text string) (items []string) {
	for item := range strings.SplitSeq(text, ",") {
		item = strings.TrimSpace(item)
		if item != "" {
			items = append(items, item)
		}
	}
	return items
}

func indexFold(names []string, name string) int {
	return slices.IndexFunc(names, func(candidate string) bool { return strings.EqualFold(candidate, name) })
}

func removeDuplicates(items []string) []string {
	visited := map[string]bool{}
	return slices.DeleteFunc(items, func(item string) bool {
		isDuplicate := visited[item]
		visited[item] = true
		return isDuplicate
	})
}

func isSubset(items, superset []string) bool {
	return !slices.ContainsFunc(items, func(item string) bool { return !slices.Contains(superset, item) })
}

func indentLines(lines []string) []string {
	indented := make([]string, len(lines))
	for i, line := range lines {
		indented[i] = "  " + line
	}
	return indented
}

func formatByteSize(byteCount int) string {
	if byteCount >= 1<<20 {
		return fmt.Sprintf("%d MiB", byteCount>>20)
	}
	return fmt.Sprintf("%d KiB", byteCount>>10)
}

func hasPathPrefix(path, parent string) bool {
	rest, found := strings.CutPrefix(path, parent)
	return found && (rest == "" || rest[0] == '/')
}

const byteOrderMark = "\ufeff"

func trimBOM(text []byte) []byte { return bytes.TrimPrefix(text, []byte(byteOrderMark)) }

// checkUTF8 validates user-supplied text; sourceName identifies its source in the error. It also rejects NUL bytes,
// because UTF-16 without a byte order mark can be valid UTF-8.
func checkUTF8(sourceName string, text []byte) error {
	if utf8.Valid(text) && bytes.IndexByte(text, 0) < 0 {
		return nil
	}
	return fmt.Errorf("%s is not UTF-8 text; save it as UTF-8 (in PowerShell, with Set-Content -Encoding utf8)",
		sourceName)
}

// trimInput removes the byte order mark and the whitespace that editors and shells add around a value.
func trimInput(text string) string { return strings.TrimSpace(strings.TrimPrefix(text, byteOrderMark)) }

// cleanValue trims a key or URL. It removes the invisible characters that text copied from a web page may contain, and
// the enclosing quotes that docker --env-file preserves.
func cleanValue(text string) string {
	isPadding := func(r rune) bool { return unicode.IsSpace(r) || r > unicode.MaxASCII && unicode.Is(unicode.Cf, r) }
	text = strings.TrimFunc(text, isPadding)
	for _, quotePair := range [][2]string{{`"`, `"`}, {"'", "'"}, {"“", "”"}, {"‘", "’"}} {
		rest, hasOpeningQuote := strings.CutPrefix(text, quotePair[0])
		if inner, hasClosingQuote := strings.CutSuffix(rest, quotePair[1]); hasOpeningQuote && hasClosingQuote {
			return strings.TrimFunc(inner, isPadding)
		}
	}
	return text
}

func getenv(name string) string { return cleanValue(os.Getenv(name)) }

// findSetVariable returns the first environment variable in names that has a non-empty value, or "".
func findSetVariable(names []string) string {
	for _, name := range names {
		if getenv(name) != "" {
			return name
		}
	}
	return ""
}

// readAllLimited reads all of r, and returns an error if r has more than maxBytes bytes.
func readAllLimited(r io.Reader, maxBytes int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(maxBytes)+1))
	if len(data) > maxBytes {
		return nil, fmt.Errorf("the content size exceeds %s", formatByteSize(maxBytes))
	}
	return data, err
}

func readFileLimited(path string, maxBytes int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readAllLimited(file, maxBytes)
}

// findClosestMatch returns the candidate with the smallest edit distance from input, and whether the distance is
// small enough for a typo.
func findClosestMatch(input string, candidates []string) (match string, isClose bool) {
	if len(candidates) == 0 {
		return "", false
	}
	input = strings.ToLower(input[:min(len(input), 64)])
	countTypos := func(candidate string) int {
		for i := 1; i < len(input) && len(input) == len(candidate); i++ {
			if input[:i-1]+input[i:i+1]+input[i-1:i]+input[i+1:] == candidate && input != candidate {
				return 1 // Two adjacent characters are transposed.
			}
		}
		return computeEditDistance(input, candidate)
	}
	match = slices.MinFunc(candidates, func(a, b string) int { return countTypos(a) - countTypos(b) })
	return match, countTypos(match) <= min(2, max(len(input)/3, 1), len(input)-1)
}

func computeEditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

func truncateText(text string, width int) string {
	if _, rest := splitAtWidth(text, width); rest == "" {
		return text
	}
	head, _ := splitAtWidth(text, width-1)
	return head + "…"
}

func splitAtWidth(text string, width int) (head, rest string) {
	for i, r := range text {
		width -= measureRuneWidth(r)
		if width < 0 {
			return text[:i], text[i:]
		}
	}
	return text, ""
}

func measureDisplayWidth(text string) (width int) {
	for _, r := range text {
		width += measureRuneWidth(r)
	}
	return width
}

func measureRuneWidth(r rune) int {
	switch {
	case r < 0x300:
		return 1
	case unicode.In(r, unicode.Mn, unicode.Me, unicode.Cf):
		return 0
	case unicode.Is(doubleWidthRanges, r):
		return 2
	}
	return 1
}

// doubleWidthRanges contains the East Asian scripts and emoji. The standard library has no such table.
var doubleWidthRanges = &unicode.RangeTable{
	R16: []unicode.Range16{
		{Lo: 0x1100, Hi: 0x115f, Stride: 1},
		{Lo: 0x26a1, Hi: 0x26a1, Stride: 1},
		{Lo: 0x2705, Hi: 0x2728, Stride: 0x23},
		{Lo: 0x274c, Hi: 0x274c, Stride: 1},
		{Lo: 0x2b50, Hi: 0x2b55, Stride: 5},
		{Lo: 0x2e80, Hi: 0xa4cf, Stride: 1},
		{Lo: 0xac00, Hi: 0xd7a3, Stride: 1},
		{Lo: 0xf900, Hi: 0xfaff, Stride: 1},
		{Lo: 0xfe30, Hi: 0xfe6f, Stride: 1},
		{Lo: 0xff01, Hi: 0xff60, Stride: 1},
		{Lo: 0xffe0, Hi: 0xffe6, Stride: 1},
	},
	R32: []unicode.Range32{
		{Lo: 0x1f300, Hi: 0x1faff, Stride: 1},
		{Lo: 0x20000, Hi: 0x3fffd, Stride: 1},
	},
}
