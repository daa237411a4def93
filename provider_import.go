package main

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file imports credentials from the pks-cli store, which pks only reads.

// A legacyItem is a pks-cli entry that pks can import.
type legacyItem struct {
	entryName   string
	name, hint  string // the provider name in pks, and the command that registers it manually
	isStored    func(*store) bool
	importValue func(s *store, value string) error
}

// findLegacyDir returns the path of ~/.pks-cli, or an error if that directory does not exist.
func findLegacyDir() (string, error) {
	home, err := os.UserHomeDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(home, ".pks-cli")
	if _, err := os.Stat(dir); err != nil {
		return "", fmt.Errorf("%s: %w", dir, unwrapCause(err))
	}
	return dir, nil
}

// A legacySecret is the value of an entry, or the error that prevented reading it.
type legacySecret struct {
	value string
	err   error
}

func readLegacySecrets() (map[string]legacySecret, error) {
	dir, err := findLegacyDir()
	if err != nil {
		return nil, err
	}
	var secretsFile struct {
		Secrets map[string]struct{ Blob string }
	}
	if err := readJSONFile(filepath.Join(dir, "secrets.json"), &secretsFile); err != nil {
		return nil, err
	}
	secrets := map[string]legacySecret{}
	for name, entry := range secretsFile.Secrets {
		value, err := decryptLegacyBlob(filepath.Join(dir, ".secrets-kek"), entry.Blob)
		secrets[name] = legacySecret{value, err}
	}
	return secrets, nil
}

// readJSONFile decodes the file at path into destination. If the file does not exist, destination is unchanged.
func readJSONFile[T any](path string, destination *T) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := cmp.Or(err, checkUTF8(path, data)); err != nil {
		return err
	}
	// The decoder's error is discarded, because it would quote the file's content.
	if decodeLeniently([]byte(trimInput(string(data))), destination) != nil {
		return fmt.Errorf("%s is not JSON", path)
	}
	return nil
}

func decryptLegacyBlob(keyPath, encoded string) (string, error) {
	aead, err := loadStoreCipher(keyPath)
	if err != nil {
		return "", err
	}
	// .NET stores the tag between the nonce and the ciphertext; Go expects it after the ciphertext.
	const nonceEnd, tagEnd = 12, 28
	if blob, err := base64.StdEncoding.DecodeString(encoded); err == nil && len(blob) >= tagEnd {
		reordered := slices.Concat(blob[:nonceEnd], blob[tagEnd:], blob[nonceEnd:tagEnd])
		if plaintext, err := aead.Open(nil, nil, reordered, nil); err == nil {
			return string(plaintext), nil
		}
	}
	return "", errors.New("cannot decrypt the entry with " + keyPath)
}

// selectLegacyItems returns the importable items in entryNames: providers in catalog order, then app registrations.
func selectLegacyItems(entryNames []string) (items []legacyItem) {
	items = []legacyItem{
		{
			entryName: "foundry.auth.credentials", name: kindFoundry.name, hint: foundryHint,
			isStored: func(s *store) bool { return s.Foundry != nil }, importValue: (*store).importSignIn,
		},
		newLegacyKeyItem("providers.anthropic.api_key", kindAnthropic.name),
		newLegacyKeyItem("providers.openai.api_key", kindOpenAI.name),
		newLegacyKeyItem("google:api_key", kindGemini.name),
		newLegacyKeyItem("moonshot.auth.credentials", kindMoonshot.name),
		newLegacyKeyItem("typesafe.api_key", kindTypeSafe.name),
		newLegacyKeyItem("openrouter.auth.credentials", "openrouter"),
		newLegacyKeyItem("nvidia.auth.credentials", "nvidia"),
	}
	for _, entryName := range slices.Sorted(slices.Values(entryNames)) {
		rest, isApp := strings.CutPrefix(entryName, "entra.app.")
		alias, hasSuffix := strings.CutSuffix(rest, ".credentials")
		if isApp && hasSuffix && normalizeEntraAlias(alias) != "" {
			items = append(items, newLegacyAppItem(entryName, normalizeEntraAlias(alias)))
		}
	}
	return slices.DeleteFunc(items, func(item legacyItem) bool { return !slices.Contains(entryNames, item.entryName) })
}

// legacyRecordSuffix identifies an entry whose value is a JSON record instead of a raw key.
const legacyRecordSuffix = ".auth.credentials"

func newLegacyKeyItem(entryName, name string) legacyItem {
	isStored := func(s *store) bool {
		_, exists := s.Keys[name]
		return exists
	}
	return legacyItem{entryName, name, "pks providers add " + name, isStored, func(s *store, value string) error {
		if strings.HasSuffix(entryName, legacyRecordSuffix) {
			var record struct{ APIKey string }
			json.Unmarshal([]byte(value), &record)
			value = record.APIKey
		}
		key := cleanValue(value)
		if key == "" || validateKey(key) != nil {
			return errors.New("the pks-cli entry contains no valid key")
		}
		s.putProvider(name, cmp.Or(findKind(name), kindCompatible), providerRecord{Key: key})
		return nil
	}}
}

func newLegacyAppItem(entryName, alias string) legacyItem {
	isStored := func(s *store) bool { return s.EntraApps[alias].Secret != "" }
	name, hint := "entra app "+alias, formatEntraAppHint(alias)
	return legacyItem{entryName, name, hint, isStored, func(s *store, value string) error {
		var legacy struct{ TenantID, AppID, ClientSecret string }
		if json.Unmarshal([]byte(value), &legacy) != nil || legacy.ClientSecret == "" {
			return errors.New("the pks-cli entry contains no client secret")
		}
		s.putEntraApp(alias, entraApp{Tenant: legacy.TenantID, ClientID: legacy.AppID, Secret: legacy.ClientSecret})
		return nil
	}}
}

func (s *store) importSignIn(value string) error {
	var legacy struct {
		TenantID, RefreshToken, AuthMode, ManagedIdentityClientID, APIKey     string
		SelectedSubscriptionID, SelectedSubscriptionName                      string
		SelectedResourceEndpoint, SelectedResourceName, SelectedResourceGroup string
		DefaultModel, VoiceClassifierModel                                    string
		EnabledModels                                                         []string
	}
	err := json.Unmarshal([]byte(value), &legacy)
	switch {
	case err != nil:
		return errors.New("the pks-cli entry is not valid JSON")
	case legacy.RefreshToken == "" && legacy.AuthMode != methodManagedIdentity,
		legacy.TenantID != "" && validateTenant(legacy.TenantID) != nil:
		return errors.New("the pks-cli entry contains no sign-in")
	case validateAzureURL(legacy.SelectedResourceEndpoint) != nil:
		return errors.New("the pks-cli entry has no resource selected")
	}
	s.Foundry = &foundryRecord{
		SignIn: signIn{
			ID: rand.Text(), Method: methodBrowser, Authority: defaultAuthority,
			Tenant: cmp.Or(legacy.TenantID, defaultTenant), ClientID: publicClientID, RefreshToken: legacy.RefreshToken,
		},
		Selection: foundrySelection{
			SubscriptionID: legacy.SelectedSubscriptionID, SubscriptionName: legacy.SelectedSubscriptionName,
			ResourceName: legacy.SelectedResourceName, ResourceKey: legacy.APIKey,
			Endpoint: strings.TrimRight(legacy.SelectedResourceEndpoint, "/"),
			Enabled:  legacy.EnabledModels, Default: legacy.DefaultModel, Decision: legacy.VoiceClassifierModel,
		},
	}
	if legacy.AuthMode == methodManagedIdentity {
		s.Foundry.SignIn = signIn{
			ID: rand.Text(), Method: methodManagedIdentity, Authority: defaultAuthority,
			DefaultTenant: legacy.TenantID, ClientID: legacy.ManagedIdentityClientID,
		}
	}
	if legacy.SelectedSubscriptionID != "" && legacy.SelectedResourceGroup != "" && legacy.SelectedResourceName != "" {
		s.Foundry.Selection.ResourceID = "/subscriptions/" + legacy.SelectedSubscriptionID +
			"/resourceGroups/" + legacy.SelectedResourceGroup + armAccountsPath + "/" + legacy.SelectedResourceName
	}
	return nil
}
