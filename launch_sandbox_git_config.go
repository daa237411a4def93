package main

import (
	"iter"
	"strings"
)

// This file reads and writes the syntax of git's configuration files.

// A gitSetting is one variable of a git configuration file.
type gitSetting struct {
	key        string // key is SECTION.NAME in lower case.
	subsection string
	value      string
}

// parseGitConfig yields each setting in text.
func parseGitConfig(text []byte) iter.Seq[gitSetting] {
	return func(yield func(gitSetting) bool) {
		section, subsection := "", ""
		for line := range strings.Lines(strings.NewReplacer("\\\r\n", "", "\\\n", "").Replace(string(trimBOM(text)))) {
			line = strings.TrimSpace(line)
			if header, isHeader := strings.CutPrefix(line, "["); isHeader {
				endIndex := strings.IndexAny(header+"]", " \t.]")
				closingIndex := strings.Index(header+"]", "]")
				if quoteIndex := strings.Index(header, `"]`); quoteIndex >= 0 && endIndex < closingIndex {
					closingIndex = quoteIndex + 1
				}
				section = header[:endIndex]
				subsection = parseGitConfigValue(strings.TrimPrefix(header[endIndex:closingIndex], "."))
				line = strings.TrimSpace(header[min(closingIndex+1, len(header)):])
			}
			if line == "" || !isLetter(line[0]) {
				continue
			}
			name, value, hasValue := strings.Cut(line, "=")
			if !hasValue {
				name, value = parseGitConfigValue(name), "true"
			}
			if !yield(gitSetting{
				normalizeName(section) + "." + normalizeName(name), subsection, parseGitConfigValue(value),
			}) {
				return
			}
		}
	}
}

// parseGitConfigValue removes quotes, escapes and a trailing comment from text.
func parseGitConfigValue(text string) string {
	var value []byte
	isQuoted := false
	for i := 0; i < len(text) && (isQuoted || text[i] != '#' && text[i] != ';'); i++ {
		switch {
		case text[i] == '"':
			isQuoted = !isQuoted
		case text[i] == '\\' && i+1 < len(text):
			i++
			fallthrough
		default:
			value = append(value, text[i])
		}
	}
	return strings.TrimSpace(string(value))
}

// formatGitConfig returns a configuration file that contains settings.
func formatGitConfig(settings []gitSetting) []byte {
	var text, previousHeader string
	for _, setting := range settings {
		header, name, _ := strings.Cut(setting.key, ".")
		if setting.subsection != "" {
			header += " " + quoteGitValue(setting.subsection)
		}
		if header != previousHeader {
			text, previousHeader = text+"["+header+"]\n", header
		}
		text += "\t" + name + " = " + quoteGitValue(setting.value) + "\n"
	}
	return []byte(text)
}

func quoteGitValue(value string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(value) + `"`
}
