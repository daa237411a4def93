//go:build linux

package integration

// This file duplicates the exit codes, limits, hints and file formats of pks, so that the tests detect any change to
// the public interface.

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"os"
	"slices"
	"time"
)

const (
	exitFailure    = 1
	exitUsage      = 2
	exitNotStarted = 127

	redactedMarker = "[hidden]"

	storeVersion   = 4
	storeKeyBytes  = 32
	storeDirectory = "store"
	storeJSONPath  = storeDirectory + "/store.json"
	storeKeyPath   = storeDirectory + "/store.key"

	maxListingEntries     = 50_000
	maxPageBytes          = 32 << 20
	maxHeaderBytes        = 32 << 10
	smallBodyBytes        = 64 << 10
	maxPooledBodyBytes    = 4 << 20
	maxRoutedBodyBytes    = 64 << 20
	maxBufferedFrameBytes = 16 << 20
	maxResendCount        = 5
	listingTimeout        = 10 * time.Second

	foundryHint   = "pks foundry init"
	anthropicHint = "pks providers init --only anthropic, or set ANTHROPIC_API_KEY"
	openAIHint    = "pks providers init --only openai, or set OPENAI_API_KEY"
	geminiHint    = "pks google init, or set GEMINI_API_KEY"
	moonshotHint  = "pks moonshot init"
)

var (
	allProviderHints = []string{
		foundryHint, anthropicHint, openAIHint, geminiHint, moonshotHint, "pks typesafe init", "set OPENAI_BASE_URL",
	}

	// apiKeyKinds lists every provider kind except Foundry.
	apiKeyKinds = []string{"anthropic", "openai", "gemini", "moonshot", "typesafe", compatibleKind}

	secretVariables = []string{
		"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_FOUNDRY_API_KEY",
		"GEMINI_API_KEY", "GOOGLE_API_KEY", "MOONSHOT_API_KEY", "TYPESAFE_API_KEY",
		"AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_API_KEY", "AZURE_CLIENT_SECRET",
	}
)

type manifest struct {
	ManifestVersion string       `json:"manifestVersion"`
	Capabilities    []capability `json:"capabilities"`
}

type capability struct {
	ID          string           `json:"id"`
	Description string           `json:"description"`
	Required    bool             `json:"required"`
	Providers   []providerOption `json:"providers"`
}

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
}

// A model is one entry of the model catalog.
type model struct {
	ID           string        `json:"id"`
	Object       string        `json:"object"`
	Created      int64         `json:"created,omitempty"`
	OwnedBy      string        `json:"owned_by"`
	Name         string        `json:"name"`
	Description  string        `json:"description,omitempty"`
	Architecture architecture  `json:"architecture"`
	PKS          modelMetadata `json:"pks"`
}

type architecture struct {
	Modality string   `json:"modality"`
	Input    []string `json:"input_modalities"`
	Output   []string `json:"output_modalities"`
}

type modelMetadata struct {
	Provider     string          `json:"provider"`
	Kind         string          `json:"kind"`
	Route        string          `json:"route"`
	Enabled      bool            `json:"enabled"`
	Default      bool            `json:"default"`
	Roles        []string        `json:"roles"`
	Status       string          `json:"status"`
	Model        baseModel       `json:"model"`
	Capabilities map[string]bool `json:"capabilities,omitempty"`
	Limit        tokenLimit      `json:"limit,omitzero"`
}

type baseModel struct {
	Name    string `json:"name"`
	Version string `json:"version,omitempty"`
}

type tokenLimit struct {
	Context int64 `json:"context,omitempty"`
	Output  int64 `json:"output,omitempty"`
}

type storeFile struct {
	Version int    `json:"version"`
	Sealed  []byte `json:"sealed"`
}

type store struct {
	Keys      map[string]keyRecord    `json:"keys"`
	Foundry   *foundryRecord          `json:"foundry,omitempty"`
	Defaults  map[string]string       `json:"default_models,omitempty"`
	EntraApps map[string]entraApp     `json:"entra_apps,omitempty"`
	Budget    string                  `json:"budget,omitempty"`
	Secrets   map[string]secretRecord `json:"secrets,omitempty"`
}

type secretRecord struct {
	Variables []string `json:"variables"`
	Hosts     []string `json:"hosts"`
	Value     string   `json:"value,omitempty"`
	Command   string   `json:"key_command,omitempty"`
}

type keyRecord struct {
	Kind      string      `json:"kind,omitempty"`
	Position  int         `json:"position,omitempty"`
	Key       string      `json:"key,omitempty"`
	Command   string      `json:"key_command,omitempty"`
	BaseURL   string      `json:"base_url,omitempty"`
	Bearer    bool        `json:"bearer,omitempty"`
	KeyHeader string      `json:"key_header,omitempty"`
	Headers   http.Header `json:"headers,omitempty"`
	APIs      []string    `json:"apis,omitempty"`
	Models    []string    `json:"models,omitempty"`
	Region    string      `json:"region,omitempty"`
	Profile   string      `json:"profile,omitempty"`
	Project   string      `json:"project,omitempty"`
	Location  string      `json:"location,omitempty"`
}

type entraApp struct {
	Tenant   string `json:"tenant"`
	ClientID string `json:"client_id"`
	Secret   string `json:"secret"`
}

type foundryRecord struct {
	SignIn  signIn         `json:"sign_in"`
	Choices foundryChoices `json:"choices"`
}

type signIn struct {
	ID            string    `json:"id"`
	Method        string    `json:"method"`
	Authority     string    `json:"authority"`
	ARM           string    `json:"arm,omitempty"`
	Tenant        string    `json:"tenant,omitempty"`
	ClientID      string    `json:"client_id,omitempty"`
	ClientSecret  string    `json:"client_secret,omitempty"`
	RefreshToken  string    `json:"refresh_token,omitempty"`
	SignedInAt    time.Time `json:"signed_in_at,omitzero"`
	RefreshedAt   time.Time `json:"refreshed_at,omitzero"`
	DefaultTenant string    `json:"default_tenant,omitempty"`
	TokenFile     string    `json:"token_file,omitempty"`
	MetadataHost  string    `json:"metadata_host,omitempty"`
}

type foundryChoices struct {
	SubscriptionID   string   `json:"subscription_id,omitempty"`
	SubscriptionName string   `json:"subscription_name,omitempty"`
	ResourceID       string   `json:"resource_id,omitempty"`
	ResourceName     string   `json:"resource_name,omitempty"`
	Endpoint         string   `json:"endpoint"`
	ResourceKey      string   `json:"resource_key,omitempty"`
	Enabled          []string `json:"enabled,omitempty"`
	Default          string   `json:"default,omitempty"`
	Decision         string   `json:"decision,omitempty"`
}

// listCustomProviderNames returns the names of the providers with custom names, in insertion order.
func (s *store) listCustomProviderNames() (names []string) {
	for name, record := range s.Keys {
		if record.Kind != "" {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b string) int { return s.Keys[a].Position - s.Keys[b].Position })
	return names
}

// newStoreCipher returns an AES-256-GCM cipher that uses the key in the file store.key of directory.
func (s *testEnvironment) newStoreCipher(directory string) cipher.AEAD {
	s.Helper()
	key := s.readFile(directory + "/store.key")
	assertEqual(s.T, "length of store.key", len(key), storeKeyBytes)
	block, err := aes.NewCipher([]byte(key))
	requireNoError(s.T, err)
	gcm, err := cipher.NewGCM(block)
	requireNoError(s.T, err)
	return gcm
}

// readStore decrypts and decodes the store. It fails the test if the store is invalid.
func (s *testEnvironment) readStore() *store {
	s.Helper()
	gcm, file := s.newStoreCipher(storeDirectory), decodeJSON[storeFile](s.T, s.readFile(storeJSONPath))
	if file.Version < 1 || file.Version > storeVersion || len(file.Sealed) < gcm.NonceSize() {
		s.Fatalf("invalid store file: %.500q", s.readFile(storeJSONPath))
	}
	plaintext, err := gcm.Open(nil, file.Sealed[:gcm.NonceSize()], file.Sealed[gcm.NonceSize():], nil)
	requireNoError(s.T, err)
	contents, decoder := &store{}, json.NewDecoder(bytes.NewReader(plaintext))
	decoder.DisallowUnknownFields() // Otherwise comparisons would ignore fields that these structs do not declare.
	requireNoError(s.T, decoder.Decode(contents))
	return contents
}

// writeStore atomically replaces the store in directory with contents, and creates store.key if it does not exist.
func (s *testEnvironment) writeStore(directory string, contents *store) {
	s.Helper()
	path := s.resolvePath(directory)
	requireNoError(s.T, os.MkdirAll(path, 0o700))
	if s.readFile(directory+"/store.key") == "" {
		key := make([]byte, storeKeyBytes)
		rand.Read(key)
		requireNoError(s.T, os.WriteFile(path+"/store.key", key, 0o600))
	}
	gcm := s.newStoreCipher(directory)
	nonce := make([]byte, gcm.NonceSize())
	rand.Read(nonce)
	encoded := encodeJSON(storeFile{storeVersion, gcm.Seal(nonce, nonce, encodeJSON(contents), nil)})
	requireNoError(s.T, os.WriteFile(path+"/store.json.new", encoded, 0o600))
	requireNoError(s.T, os.Rename(path+"/store.json.new", path+"/store.json"))
}

// writeProviderRecord stores record as the openai-compatible provider name, after the existing providers. The result
// equals that of pks providers add, without the startup time of a race-instrumented process.
func (s *testEnvironment) writeProviderRecord(name string, record keyRecord) {
	s.Helper()
	contents := &store{Keys: map[string]keyRecord{}}
	if s.readFile(storeJSONPath) != "" {
		contents = s.readStore()
	}
	record.Kind, record.Position = compatibleKind, 1
	for _, existing := range contents.Keys {
		record.Position = max(record.Position, existing.Position+1)
	}
	contents.Keys[name] = record
	s.writeStore(storeDirectory, contents)
}
