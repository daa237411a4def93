package main

import (
	"slices"
	"testing"
)

// This file tests the parsing of manifests.

func FuzzManifest(f *testing.F) {
	for _, seed := range []string{
		`log {"manifestVersion":"v1",` +
			`"capabilities":[{"id":"a","providers":[{"kind":"k","env":{"A":"b"},"models":null}]}]} more`,
		"\ufeff{\r\n", `{"manifestVersion":1}`, `{"manifestVersion":"v1","capabilities":{}}`,
		`{"manifestVersion":"v1","capabilities":[null,{"providers":[{"env":{"":""}}]}]}`, "", "{{",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		m, err := parseManifest(text)
		if err != nil {
			return
		}
		assertEqual(t, "version", m.ManifestVersion, manifestVersion)
		embeddedManifest, err := parseManifest(slices.Concat([]byte("starting\r\n"), text, []byte("} {bye")))
		requireNoError(t, err)
		assertEqual(t, "manifest with surrounding text", embeddedManifest, m)
	})
}

func TestMisspelledManifestFieldsGetSuggestions(t *testing.T) {
	knownFields := []string{"kind", "description", "models", "env", "capabilities", "modality", "default"}
	for name, expected := range map[string]string{
		"capabilites": "capabilities", "capability": "capabilities", "environment": "env",
		"envVars": "env", "evn": "env",
		"model": "models", "desc": "description", "modalities": "modality", "default_model": "default",
		"ENV": "", "homepage": "", "$schema": "", "x-vendor": "", "": "",
	} {
		t.Run(name, func(t *testing.T) {
			assertEqual(t, "suggestion", suggestFieldName(name, knownFields, knownFields), expected)
		})
	}
	assertEqual(t, "suggestion when the correct field is present",
		suggestFieldName("descriptionLong", knownFields, nil), "")
}
