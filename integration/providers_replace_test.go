//go:build linux

package integration

// This file tests changes to a stored provider: key rotation, a new base URL and concurrent commands.

import (
	"net/http"
	"testing"
)

const newKey = "the-new-key-0123456789"

func (s *testEnvironment) updateCorpProvider(stdin string, options ...string) commandResult {
	return s.runPksWithInput(stdin, append([]string{"providers", "add", "corp"}, options...)...)
}

func TestForcePreservesUnspecifiedSettings(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", nil, "--kind", "anthropic", "--header", "X-Team: blue", "--key-header", "X-Gate",
		"--api",
		"chat", "--models", "big,small")
	s.runPks("providers", "select", "corp", "--default", "small").assertSuccess()
	expected := s.readStore()
	corp := expected.Keys["corp"]
	assertStored := func(description string) {
		t.Helper()
		expected.Keys["corp"] = corp
		assertEqual(t, description, s.readStore(), expected)
	}

	s.updateCorpProvider(newKey, "--force").assertFailure(exitFailure, "--stdin")
	s.updateCorpProvider("", "--force", "--stdin").assertFailure(exitFailure, "no key")
	s.startTerminal("exec pks providers add corp --force").expectOutput("Enter retains").
		sendKeys("\r").wait().assertSuccess()
	assertStored("store without a new key")

	s.updateCorpProvider(newKey, "--force", "--stdin").assertSuccess()
	corp.Key = newKey
	assertStored("store after a new key")

	s.updateCorpProvider("", "--force", "--header", "X-Site: north", "--base-url", corp.BaseURL+"/").assertSuccess()
	corp.Headers.Set("X-Site", "north")
	assertStored("store after another header")

	s.env["ANTHROPIC_API_KEY"] = validKey
	s.updateCorpProvider("", "--force", "--from-env").assertSuccess()
	corp.Key = validKey
	assertStored("store after a key from the environment")

	s.updateCorpProvider("", "--force", "--key-command", "echo "+validKey).assertSuccess()
	corp.Key, corp.Command = "", "echo "+validKey
	assertStored("store after a key command")
}

func TestNewBaseURLDiscardsStoredKeyAndHeaders(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"big"}, "--header", "X-Team: blue", "--api", "responses")
	newServer := s.startFakeServer(newModelListHandler("big"))
	s.updateCorpProvider("", "--force", "--base-url", newServer.URL).
		assertSuccess("its stored key and headers are discarded")
	assertEqual(t, "sent credentials",
		extractAPIKey(newServer.lastRequest().Request)+newServer.lastRequest().Header.Get("X-Team"), "")
	assertEqual(t, "record", s.readStore().Keys["corp"],
		keyRecord{Kind: compatibleKind, Position: 1, BaseURL: newServer.URL, APIs: []string{"responses"}})

	// Changing --kind also changes the base URL to that vendor's default.
	s.updateCorpProvider(newKey, "--force", "--stdin").assertSuccess()
	s.updateCorpProvider("", "--force", "--kind", "anthropic").assertFailure(exitFailure, "are discarded", "--stdin")
}

func TestChangedSettingIsRejectedWithoutForce(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.registerFakeProvider("corp", nil, "--header", "X-Team: blue", "--models", "big")
	originalStore := s.readFile(storeJSONPath)
	s.updateCorpProvider("").assertSuccess("was not changed")
	s.updateCorpProvider("key-of-corp-0123456789\n", "--stdin", "--base-url", corp.URL+"/v1/", "--header",
		"x-team: blue", "--models", "big").assertSuccess("was not changed")
	for setting, options := range map[string][]string{
		"key": {"--stdin"}, "key,": {"--no-key"}, "key, so": {"--key-command", "true"}, "URL": {"--base-url", corp.URL},
		"kind":   {"--kind", "openai"},
		"header": {"--header", "X-Team: red"}, "key header": {"--key-header", "X-Key"},
		"list of APIs": {"--api", "responses"}, "list of models": {"--models", "small"},
	} {
		s.runSubtest(options[0], func(t *testing.T, s *testEnvironment) {
			s.updateCorpProvider(newKey, options...).assertFailure(exitFailure, "a different "+setting, "--force")
		})
	}
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
}

func TestSelectWarnsAboutUnlistedModel(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"big-model", "tiny"})
	assertNotContains(t,
		s.runPks("providers", "select", "corp", "--default", "Tiny").assertSuccess("is tiny").stderr, "warning")
	s.runPks("providers", "select", "corp", "--default", "big-modle").
		assertSuccess("warning", "similar names: big-model")
	assertEqual(t, "default", s.readStore().Defaults["corp"], "big-modle")
}

func TestConcurrentUpdateDoesNotRestoreRemovedProvider(t *testing.T) {
	s := newTestEnvironment(t)
	for _, args := range [][]string{
		{"select", "corp", "--default", "big"},
		{"add", "corp", "--force", "--key-command", "echo " + newKey},
	} {
		s.runSubtest(args[0], func(t *testing.T, s *testEnvironment) {
			corp, listingRequested, removed := s.registerFakeProvider("corp", nil), make(chan struct{}),
				make(chan struct{})
			corp.handlePath("/v1/models", func(w http.ResponseWriter, r *http.Request) {
				close(listingRequested)
				<-removed
				newModelListHandler("big")(w, r)
			})
			concurrentCommand := s.spawn(append([]string{"providers"}, args...)...)
			s.waitForEvent(listingRequested)
			s.runPks("providers", "remove", "corp").assertSuccess()
			close(removed)
			concurrentCommand.wait().assertFailure(exitFailure, "removed by another process")
			assertEqual(t, "store", s.readStore(), &store{Keys: map[string]keyRecord{}})
		})
	}
}
