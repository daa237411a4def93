package main

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"
)

// This file defines the contents of the store.

// A store contains the data that docs/reference.md describes. A change to these structs that an older pks would drop
// or misinterpret requires a new storeVersion and a step in migrate.
type store struct {
	Keys      map[string]providerRecord `json:"keys"` // keyed by provider name
	Foundry   *foundryRecord            `json:"foundry,omitempty"`
	Defaults  map[string]string         `json:"default_models,omitempty"` // keyed by provider name, except Foundry
	EntraApps map[string]entraApp       `json:"entra_apps,omitempty"`     // keyed by alias
	Budget    string                    `json:"budget,omitempty"`         // in the form DOLLARS/PERIOD
	Secrets   map[string]secretRecord   `json:"secrets,omitempty"`        // keyed by secret name
}

type providerRecord struct {
	Kind     string `json:"kind,omitempty"`     // "" for a provider that is named after its kind
	Position int    `json:"position,omitempty"` // the 1-based order among custom-named providers

	Key     string `json:"key,omitempty"`
	Command string `json:"key_command,omitempty"`
	BaseURL string `json:"base_url,omitempty"` // "" selects the vendor's default
	Bearer  bool   `json:"bearer,omitempty"`

	KeyHeader string      `json:"key_header,omitempty"`
	Headers   http.Header `json:"headers,omitempty"`
	APIs      []string    `json:"apis,omitempty"`
	Models    []string    `json:"models,omitempty"`

	Region   string `json:"region,omitempty"` // Region and Profile are for Bedrock.
	Profile  string `json:"profile,omitempty"`
	Project  string `json:"project,omitempty"` // Project and Location are for Vertex AI.
	Location string `json:"location,omitempty"`
}

func (r providerRecord) hasKey() bool { return r.Key != "" || r.Command != "" }

// putProvider stores record under name. A new provider is last in catalog order, and a replaced provider retains its
// position.
func (s *store) putProvider(name string, k *providerKind, record providerRecord) {
	if name != k.name {
		maxPosition := 0
		for _, other := range s.Keys {
			maxPosition = max(maxPosition, other.Position)
		}
		record.Kind, record.Position = k.name, cmp.Or(s.Keys[name].Position, maxPosition+1)
	}
	s.Keys[name] = record
}

// removeProvider deletes the data that is stored for name and reports whether there was any.
func (s *store) removeProvider(name string) bool {
	_, hasKey := s.Keys[name]
	hasDefault, hasSignIn := s.Defaults[name] != "", name == kindFoundry.name && s.Foundry != nil
	delete(s.Keys, name)
	delete(s.Defaults, name)
	if hasSignIn {
		s.Foundry = nil
	}
	return hasKey || hasDefault || hasSignIn
}

// listCustomNames returns the names of the custom-named providers, in insertion order.
func (s *store) listCustomNames() (names []string) {
	for name, record := range s.Keys {
		if findKind(record.Kind) != nil {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b string) int { return s.Keys[a].Position - s.Keys[b].Position })
	return names
}

// registerSecrets registers the stored secrets for redaction in all output.
func (s *store) registerSecrets() {
	for _, record := range s.Keys {
		record.registerSecrets()
	}
	for _, app := range s.EntraApps {
		addSecret(app.Secret)
	}
	for _, record := range s.Secrets {
		addSecret(record.Value)
	}
	if s.Foundry != nil {
		s.Foundry.registerSecrets()
	}
}

func (r providerRecord) registerSecrets() {
	addSecret(r.Key)
	// Some gateways accept a key in the query string.
	_, query, _ := strings.Cut(r.BaseURL, "?")
	parameters, _ := url.ParseQuery(query)
	for name := range parameters {
		if name != "api-version" {
			addPossibleSecret(parameters.Get(name))
		}
	}
	for name, values := range r.Headers {
		// These headers are not secret: OpenRouter publishes them, and a variable that contains the app's URL or name
		// must be passed to the child process.
		if name == "Http-Referer" || name == "X-Title" {
			continue
		}
		for _, value := range values {
			addPossibleSecret(value)
			addPossibleSecret(strings.TrimPrefix(value, "Bearer "))
		}
	}
}

// An entraApp is an app registration that pks passes to a tool unchanged. pks requests no tokens with it.
type entraApp struct {
	Tenant   string `json:"tenant"`
	ClientID string `json:"client_id"`
	Secret   string `json:"secret"`
}

// normalizeEntraAlias returns the key under which a registration is stored. For example, "My App" becomes my-app.
func normalizeEntraAlias(name string) string {
	isSeparator := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	return strings.Join(strings.FieldsFunc(strings.ToLower(name), isSeparator), "-")
}

func (s *store) putEntraApp(alias string, app entraApp) {
	if s.EntraApps == nil {
		s.EntraApps = map[string]entraApp{}
	}
	s.EntraApps[normalizeEntraAlias(alias)] = app
}

func formatEntraAppHint(alias string) string {
	return "pks entra app init --alias " + alias + " --tenant TENANT --client-id ID"
}
