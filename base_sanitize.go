package main

import (
	"os"
	"runtime"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// This file sanitizes external text before it is written to a terminal, a log or a shell.

// sanitizeText redacts the secrets in text and escapes its terminal control characters.
func sanitizeText(text string) string {
	return escapeControls(redactSecrets(text), escapeRune)
}

// sanitizeModelText escapes the control characters in model output, but preserves newlines and tabs.
func sanitizeModelText(text string) string {
	return escapeControls(strings.ReplaceAll(text, "\r", ""), func(r rune) string {
		if r == '\n' || r == '\t' {
			return string(r)
		}
		return escapeRune(r)
	})
}

func escapeRune(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") }

func escapeControls(text string, escape func(rune) string) string {
	if !strings.ContainsFunc(text, isControl) && utf8.ValidString(text) {
		return text
	}
	var escaped strings.Builder
	for _, r := range text {
		if isControl(r) {
			escaped.WriteString(escape(r))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

func isControl(r rune) bool {
	return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// formatExcerpt converts external text to one short line for a message. It redacts before truncating, because a
// truncated secret would no longer match.
func formatExcerpt(text string) string {
	return truncateText(strings.Join(strings.Fields(redactExternalText(text)), " "), 300)
}

// joinShellArguments quotes and joins args, so that the result can be pasted into a shell.
func joinShellArguments(args ...string) string {
	requiresQuotes := func(r rune) bool {
		isSeparator := r == os.PathSeparator
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !isSeparator && !strings.ContainsRune("-_./:=@,+", r)
	}
	quoted := make([]string, len(args))
	for i, arg := range args {
		arg = redactSecrets(arg)
		switch {
		case arg != "" && !strings.ContainsFunc(arg, requiresQuotes):
			quoted[i] = arg
		case runtime.GOOS == "windows":
			quoted[i] = `"` + strings.ReplaceAll(arg, `"`, `""`) + `"`
		case strings.ContainsFunc(arg, isControl):
			// sanitizeText adds the escapes.
			quoted[i] = "$'" + strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace(arg) + "'"
		default:
			quoted[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
