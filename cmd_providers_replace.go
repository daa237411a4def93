package main

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// This file implements pks providers add for a provider that is already stored. With --force it merges the records,
// and otherwise it reports their differences.

// findStoredProvider returns the provider that is stored under name, or nil.
func findStoredProvider(s *store, name string) *provider {
	record, isStored := s.Keys[name]
	k := findKind(cmp.Or(record.Kind, name))
	if !isStored || k == nil {
		return nil
	}
	return newNamedProvider(name, k, record)
}

// getStoredURL returns the stored base URL of existing. It returns "" if existing uses the vendor's default, or has a
// different kind, which would interpret the URL differently.
func (r registration) getStoredURL(existing *provider) string {
	if existing == nil || existing.kind != r.kind {
		return ""
	}
	return existing.record.BaseURL
}

// changesURL reports whether the registration has a different base URL than existing.
func (r registration) changesURL(existing *provider) bool {
	if existing == nil {
		return false
	}
	if r.kind.cloud != nil && existing.kind == r.kind && r.record.BaseURL == "" { // The host depends on the location.
		return false
	}
	baseURL := cmp.Or(r.record.BaseURL, r.getStoredURL(existing), r.vendor.baseURL)
	return existing.err != nil || !r.kind.isSameBaseURL(baseURL, existing.baseURL.String())
}

// mergeRecord returns the stored record of existing, overridden by the specified settings. The stored key and headers
// are retained only if the URL is unchanged.
func (r registration) mergeRecord(call *invocation, existing *provider) providerRecord {
	record := r.record
	if existing == nil {
		return record
	}
	previous := existing.record
	record.BaseURL = cmp.Or(record.BaseURL, r.getStoredURL(existing))
	if record.Models == nil {
		record.Models = previous.Models
	}
	if record.APIs == nil && existing.kind == r.kind {
		record.APIs = previous.APIs
	}
	if !r.changesURL(existing) {
		if !record.hasKey() && !call.add.noKey {
			record.Key, record.Command = previous.Key, previous.Command
		}
		if !call.add.fromEnv { // With --from-env, the variable determines how the key is sent.
			record.Bearer = previous.Bearer && record.hasKey()
		}
		if previous.Headers != nil {
			record.Headers = previous.Headers.Clone()
			maps.Copy(record.Headers, r.record.Headers)
		}
	}
	if record.hasKey() {
		record.KeyHeader = cmp.Or(record.KeyHeader, previous.KeyHeader)
	}
	return record
}

// checkUnchanged returns an error if a specified setting differs from existing. Otherwise a key rotation script would
// succeed while the previous key remains in use.
func (r registration) checkUnchanged(call *invocation, existing *provider) error {
	previous, merged := existing.record, r.mergeRecord(call, existing)
	var changedSettings []string
	for _, setting := range []struct {
		name   string
		isSame bool
	}{
		{"kind", existing.kind == r.kind},
		{"URL", !r.changesURL(existing)},
		{
			"key", r.changesURL(existing) ||
				merged.Key == previous.Key && merged.Command == previous.Command && merged.Bearer == previous.Bearer,
		},
		{"region", r.record.Region == previous.Region},
		{"profile", r.record.Profile == previous.Profile},
		{"project", r.record.Project == previous.Project},
		{"location", r.record.Location == previous.Location},
		{"key header", r.record.KeyHeader == "" || r.record.KeyHeader == previous.KeyHeader},
		{"header", hasHeaders(previous.Headers, r.record.Headers)},
		{"list of APIs", r.record.APIs == nil || slices.Equal(r.record.APIs, previous.APIs)},
		{"list of models", slices.Equal(merged.Models, previous.Models)},
	} {
		if !setting.isSame {
			changedSettings = append(changedSettings, setting.name)
		}
	}
	if changedSettings != nil {
		message := fmt.Sprintf("%s is stored with a different %s, so nothing was changed", r.name,
			strings.Join(changedSettings, " and "))
		return newCommandError(message, "add --force to replace the specified settings and retain the others")
	}
	infof("%s is already stored, and was not changed; --force changes it", r.name)
	return nil
}

func hasHeaders(stored, specified http.Header) bool {
	for name, values := range specified {
		if !slices.Equal(stored[name], values) {
			return false
		}
	}
	return true
}
