package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// This file reads values from an agent's settings files.

// A settingsFile is an agent's configuration file, in TOML, YAML or JSON. The JSON may contain comments, which several
// agents allow.
type settingsFile struct {
	path    string // path is absolute.
	content string // content is "" if the file cannot be read.
}

// readSettingsFile reads path only if it is a regular file of at most 1 MiB, because a project's file is untrusted
// and may be a link to a device.
func readSettingsFile(path string) (file settingsFile) {
	file.path, _ = filepath.Abs(path)
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > 1<<20 {
		return file
	}
	data, _ := os.ReadFile(path)
	file.content = trimInput(string(data))
	if extension := filepath.Ext(path); extension != ".toml" && extension != ".yaml" {
		file.content = normalizeJSONC(file.content)
	}
	return file
}

// An agentSetting is a value from an agent's configuration. source describes its origin, such as a file path.
type agentSetting struct{ source, key, value string }

// findSetting returns the first of keys that is set, in the first of files that sets one of keys. The value is "" if no
// file sets any of keys.
func findSetting(files []settingsFile, keys []string) agentSetting {
	for _, file := range files {
		for _, key := range keys {
			if value := file.joinStrings(key); value != "" {
				return agentSetting{file.path, key, value}
			}
		}
	}
	return agentSetting{}
}

// normalizeJSONC removes comments and trailing commas from text.
func normalizeJSONC(text string) string {
	if text == "" || json.Valid([]byte(text)) {
		return text
	}
	const stringPattern = `("(?:[^"\\]|\\.)*")`
	text = regexp.MustCompile(stringPattern+`|//.*|(?s:/\*.*?\*/)`).ReplaceAllString(text, "$1")
	return regexp.MustCompile(stringPattern+`|,(\s*[]}])`).ReplaceAllString(text, "$1$2")
}

// joinStrings looks up each slash-separated key in keys and joins the values with slashes. It returns "" if any key
// is missing.
func (f settingsFile) joinStrings(keys string) string {
	var values []string
	for key := range strings.SplitSeq(keys, "/") {
		values = append(values, f.getString(key))
	}
	if slices.Contains(values, "") {
		return ""
	}
	return strings.Join(values, "/")
}

// getString returns the text of the scalar value at key, or "" if key has no scalar value. In key, {NAME} is replaced
// with the value at the key NAME.
func (f settingsFile) getString(key string) (text string) {
	key, _ = expandPlaceholders(key, func(name string) (string, error) { return f.getString(name), nil })
	switch filepath.Ext(f.path) {
	case ".toml":
		return findTopLevelTOMLValue(f.content, key)
	case ".yaml":
		return findYAMLValue(f.content, key)
	}
	value := f.getRawValue(key)
	if json.Unmarshal(value, &text) != nil && !bytes.ContainsAny(value, "{[") {
		return string(value)
	}
	return text
}

// getRawValue returns the JSON value at a dotted key, such as "model.name" or "recent.0", or nil if the key is
// missing.
func (f settingsFile) getRawValue(key string) json.RawMessage {
	value := json.RawMessage(f.content)
	for name := range strings.SplitSeq(key, ".") {
		var members map[string]json.RawMessage
		var items []json.RawMessage
		if i, err := strconv.Atoi(name); err == nil && json.Unmarshal(value, &items) == nil && i < len(items) {
			value = items[i]
			continue
		}
		json.Unmarshal(value, &members)
		value = members[name]
	}
	return value
}

// findTopLevelTOMLValue returns the value of targetKey if it appears before the first table header in content, or "".
func findTopLevelTOMLValue(content, targetKey string) string {
	for line := range strings.Lines(content) {
		line, _, _ = strings.Cut(strings.TrimSpace(line), "#")
		key, value, _ := strings.Cut(line, "=")
		if strings.HasPrefix(key, "[") {
			break
		}
		if cleanValue(key) == targetKey {
			return cleanValue(value)
		}
	}
	return ""
}

// findYAMLValue returns the single-line scalar at the dotted targetKey in the block mappings of content, or "".
func findYAMLValue(content, targetKey string) string {
	var keys []string
	var indents []int
	for line := range strings.Lines(content) {
		line, _, _ = strings.Cut(line, " #")
		key, value, isEntry := strings.Cut(line, ":")
		if !isEntry || strings.HasPrefix(key, "#") {
			continue
		}
		indent := len(key) - len(strings.TrimLeft(key, " "))
		depth, _ := slices.BinarySearch(indents, indent)
		keys, indents = append(keys[:depth], cleanValue(key)), append(indents[:depth], indent)
		if strings.Join(keys, ".") == targetKey {
			return cleanValue(value)
		}
	}
	return ""
}
