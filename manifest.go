package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
)

// This file loads a companion tool's manifest, from a file or by running the tool, and parses it.

// A manifest declares the capabilities that a companion tool requires. Its format is documented in docs/reference.md.
type manifest struct {
	ManifestVersion string       `json:"manifestVersion"`
	Capabilities    []capability `json:"capabilities"`

	// pks does not use these fields, so they may have any JSON type.
	Name        json.RawMessage `json:"name"`
	Version     json.RawMessage `json:"version"`
	Description json.RawMessage `json:"description"`

	typoWarnings []string // typoWarnings has one entry for each probably misspelled field name.
}

type capability struct {
	ID          string           `json:"id"`
	Description string           `json:"description"`
	Required    bool             `json:"required"`
	Providers   []providerOption `json:"providers"`
}

// A providerOption describes one provider kind that can serve a capability.
type providerOption struct {
	Kind        string            `json:"kind"`
	Description string            `json:"description"`
	Models      []modelRole       `json:"models"`
	Env         map[string]string `json:"env"`
}

type modelRole struct {
	Role        string `json:"role"`
	Description string `json:"description"`
	Hint        string `json:"hint"`
	Default     string `json:"default"`
	Modality    string `json:"modality"`
}

func (r modelRole) isTextRole() bool {
	modality := normalizeModality(r.Modality)
	return modality == "" || modality == "text->text"
}

// normalizeModality returns a canonical form of modality, so that "Text + Image -> text" equals "image+text->text".
func normalizeModality(modality string) string {
	sides := strings.Split(strings.Join(strings.Fields(normalizeName(modality)), ""), "->")
	for i, side := range sides {
		sides[i] = strings.Join(slices.Sorted(strings.SplitSeq(side, "+")), "+")
	}
	return strings.Join(sides, "->")
}

// listRoles returns the option's model roles without duplicates.
func (o providerOption) listRoles() (roles []modelRole) {
	visited := map[string]bool{}
	for _, role := range o.Models {
		if !visited[normalizeName(role.Role)] {
			roles = append(roles, role)
		}
		visited[normalizeName(role.Role)] = true
	}
	return roles
}

func (o providerOption) hasMatchingTemplate(matches func(template string) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(o.Env)), matches)
}

// usesPlaceholder reports whether any template contains placeholder, which is a lower-case placeholder or a prefix of
// one.
func (o providerOption) usesPlaceholder(placeholder string) bool {
	return o.hasMatchingTemplate(func(template string) bool {
		return strings.Contains(normalizeName(template), placeholder)
	})
}

// entraKind is a manifest kind, not a provider kind. It supplies a stored app registration to a tool.
const entraKind = "entra"

// anyKind is a manifest kind that matches every provider that has a text API.
const anyKind = "any"

func (o providerOption) isAny() bool { return normalizeName(o.Kind) == anyKind }

// listKinds returns the provider kinds that the option accepts. The result is empty for entraKind and for an unknown
// kind.
func (o providerOption) listKinds() []*providerKind {
	return slices.DeleteFunc(slices.Clone(kinds), func(k *providerKind) bool {
		return k != findKind(o.Kind) && !(o.isAny() && len(k.apis) > 0)
	})
}

func (o providerOption) isEntra() bool { return normalizeName(o.Kind) == entraKind }
func (c capability) supportsEntra() bool {
	return slices.ContainsFunc(c.Providers, providerOption.isEntra)
}

func (m *manifest) usesEntra() bool {
	for _, c := range m.Capabilities {
		for _, o := range c.Providers {
			if o.isEntra() || o.usesPlaceholder("{"+entraKind+":") {
				return true
			}
		}
	}
	return false
}

const (
	manifestVersion  = "v1"
	maxManifestBytes = 1 << 20
)

func readManifestFile(path string) (*manifest, error) {
	var m *manifest
	text, err := readFileLimited(path, maxManifestBytes)
	if err == nil {
		m, err = parseManifest(text)
	}
	if err != nil {
		message := fmt.Sprintf("cannot use the manifest %s: %v", path, unwrapCause(err))
		return nil, newCommandError(message, "correct the file; its format is in docs/reference.md")
	}
	return m, nil
}

// parseManifest parses the JSON object that starts at the first "{" in text, and ignores the surrounding text.
func parseManifest(text []byte) (*manifest, error) {
	text = trimBOM(text)
	startIndex := bytes.IndexByte(text, '{')
	switch {
	case len(bytes.TrimSpace(text)) == 0:
		return nil, errors.New("the manifest is empty (no output)")
	case startIndex < 0:
		noObjectErr := fmt.Errorf("there is no JSON object in %q", truncateText(formatExcerpt(string(text)), 60))
		return nil, cmp.Or(checkUTF8("the manifest", text), noObjectErr)
	}
	var m manifest
	object := text[startIndex:]
	decoder := json.NewDecoder(bytes.NewReader(object))
	err := decoder.Decode(&m)
	if err == nil {
		object = object[:decoder.InputOffset()]
		m.typoWarnings = removeDuplicates(findFieldTypos(object, reflect.TypeFor[manifest]()))
	}
	if err := checkUTF8("the manifest", object); err != nil {
		return nil, err
	}
	// Check the version before err, because fields may have different types in another version.
	if m.ManifestVersion != manifestVersion && (err == nil || m.ManifestVersion != "") {
		actualVersion := formatExcerpt(m.ManifestVersion)
		message := fmt.Sprintf("manifestVersion is %q, but this version of pks supports only %q",
			actualVersion, manifestVersion)
		if m.ManifestVersion == "" && len(m.typoWarnings) > 0 {
			message += "; " + formatExcerpt(strings.Join(m.typoWarnings, "; "))
		}
		return nil, errors.New(message)
	}
	if err != nil {
		return nil, locateJSONError(err, text, startIndex)
	}
	return &m, m.validateVariables()
}

// findFieldTypos returns a warning for each field of object that looks like a misspelled field of structType. It
// recurses into arrays of objects.
func findFieldTypos(object []byte, structType reflect.Type) (warnings []string) {
	var fields map[string]json.RawMessage
	json.Unmarshal(object, &fields)
	presentFields := slices.Sorted(maps.Keys(fields))
	var knownFields []string
	for field := range structType.Fields() {
		if !field.IsExported() {
			continue
		}
		name := field.Tag.Get("json")
		knownFields = append(knownFields, name)
		isObjectList := field.Type.Kind() == reflect.Slice && field.Type.Elem().Kind() == reflect.Struct
		if fieldIndex := indexFold(presentFields, name); fieldIndex >= 0 && isObjectList {
			var items []json.RawMessage
			json.Unmarshal(fields[presentFields[fieldIndex]], &items)
			for _, item := range items {
				warnings = append(warnings, findFieldTypos(item, field.Type.Elem())...)
			}
		}
	}
	absentFields := slices.DeleteFunc(slices.Clone(knownFields), func(name string) bool {
		return indexFold(presentFields, name) >= 0
	})
	for _, name := range presentFields {
		if suggestion := suggestFieldName(name, knownFields, absentFields); suggestion != "" {
			const warningFormat = "the manifest's field %q is ignored; did you mean %q?"
			warnings = append(warnings, fmt.Sprintf(warningFormat, formatExcerpt(name), suggestion))
		}
	}
	return warnings
}

// suggestFieldName returns the known field that name misspells, or the absent field that shares a prefix with name (as
// with environment, desc or capability). It returns "" if no field matches.
func suggestFieldName(name string, knownFields, absentFields []string) string {
	if indexFold(knownFields, name) >= 0 {
		return ""
	}
	if match, isClose := findClosestMatch(name, knownFields); isClose {
		return match
	}
	const minPrefixLength, maxPrefixLength = 3, 7
	for _, field := range absentFields {
		prefixLength := min(len(name), len(field), maxPrefixLength)
		if prefixLength >= minPrefixLength && strings.EqualFold(name[:prefixLength], field[:prefixLength]) {
			return field
		}
	}
	return ""
}

func locateJSONError(err error, text []byte, startIndex int) error {
	errorOffset, message := len(bytes.TrimRight(text, " \t\r\n")), "unexpected end of JSON input"
	if syntaxErr, ok := errors.AsType[*json.SyntaxError](err); ok {
		errorOffset, message = startIndex+int(syntaxErr.Offset)-1, syntaxErr.Error()
	}
	if typeErr, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		expectedType := map[reflect.Kind]string{
			reflect.String: "a string", reflect.Bool: "true or false", reflect.Slice: "a list",
			reflect.Map: "an object", reflect.Struct: "an object",
		}[typeErr.Type.Kind()]
		errorOffset = startIndex + int(typeErr.Offset) - 1
		message = fmt.Sprintf("%s must be %s, not a JSON %s", typeErr.Field, expectedType, typeErr.Value)
	}
	precedingText := text[:errorOffset]
	line := 1 + bytes.Count(precedingText, []byte("\n"))
	column := 1 + utf8.RuneCount(precedingText[bytes.LastIndexByte(precedingText, '\n')+1:])
	return fmt.Errorf("invalid JSON at line %d, column %d: %s", line, column, message)
}

func (m *manifest) validateVariables() error {
	for _, c := range m.Capabilities {
		for _, o := range c.Providers {
			for name, value := range o.Env {
				if err := checkVariableName(name); err != nil {
					return err
				}
				if strings.ContainsRune(value, 0) {
					return fmt.Errorf("the value of %s contains a NUL character", formatExcerpt(name))
				}
			}
		}
	}
	return nil
}

const discoveryTimeout = 10 * time.Second

// discoverManifest runs the tool with PKS_DISCOVERY=1 and parses the manifest that it prints.
func discoverManifest(child childSpec) (*manifest, error) {
	executable, childSandbox := child.command[0], child.sandbox
	if child.lookupErr != nil {
		return nil, newDiscoveryError(executable, child.lookupErr, nil, notFoundHint)
	}
	env := newEnvironment()
	env.remove(child.signingVariables...)
	removeSecrets(env)
	childSandbox.removeCredentials(env, child.keepEnv)
	env.set(discoveryVariable, "1")

	// Subscribe to signals first; otherwise a signal that terminates pks just after the start would leave the tool
	// running.
	signals, unsubscribe := subscribeSignals()
	defer unsubscribe()
	defer childSandbox.endProcess()
	startTool := func(spec processSpec) (*process, error) {
		tool, _, err := childSandbox.start(spec, nil)
		return tool, err
	}
	spec := processSpec{
		path: child.path, args: []string{executable}, env: env.formatEntries(), newProcessGroup: true,
		adoptsOrphans: true,
	}
	tool, err := startCaptureWithStarter(startTool, spec, maxManifestBytes)
	if isSandboxFailure(err) {
		return nil, err
	}
	if err != nil {
		return nil, newDiscoveryError(executable, err, nil, "check that the tool runs without pks")
	}
	stdout, stderr, err := tool.wait(discoveryTimeout, signals)
	if _, interrupted := errors.AsType[interruption](err); interrupted {
		return nil, err
	}
	var m *manifest
	if err == nil {
		m, err = parseManifest(stdout)
	}
	if err != nil {
		runHint := "for any other program: pks run -- " + joinShellArguments(child.command...)
		return nil, newDiscoveryError(executable, err, stderr, buildCompanionHint(child.command), runHint)
	}
	return m, nil
}

// buildCompanionHint returns the hint for a failed discovery. It detects an interpreter followed by a script, as in
// "python3 tool.py".
func buildCompanionHint(command []string) string {
	if interpreter := command[0]; len(command) > 1 && filepath.Base(interpreter) == interpreter {
		script := command[1]
		if filepath.Base(script) == script {
			script = "./" + script
		}
		if isRegularFile(script) {
			line := strings.TrimSuffix(joinShellArguments(slices.Concat([]string{script, "--"}, command[2:])...), " --")
			return fmt.Sprintf("discovery runs %s without arguments; if %s is the tool, start it with the line "+
				"#!/usr/bin/env %[1]s, then: chmod +x %[2]s && pks exec %s", interpreter,
				joinShellArguments(script), line)
		}
	}
	return "a companion tool prints its manifest and exits 0 when " + discoveryVariable + "=1"
}

func newDiscoveryError(executable string, err error, stderr []byte, hints ...string) error {
	message := fmt.Sprintf("discovery failed for %s: %v", executable, err)
	return &commandError{exitCode: exitFailure, message: message, details: getLastLines(stderr), hints: hints}
}

func getLastLines(output []byte) []string {
	const maxBytes, maxLines = 1500, 10
	text := strings.TrimSpace(strings.NewReplacer("\r\n", "\n", "\t", "  ").Replace(redactExternalText(string(output))))
	if text == "" {
		return nil
	}
	lines := strings.Split(text[max(0, len(text)-maxBytes):], "\n")
	return lines[max(0, len(lines)-maxLines):]
}
