//go:build linux

package integration

// This file tests the pks providers subcommands: add, init, select, status, remove and import.

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestProvidersStatusShowsEachCredentialSource(t *testing.T) {
	s := newTestEnvironment(t)
	az, vendor := s.signInToFoundry(), s.startKeyAuthVendor()
	s.storeProviderKey("anthropic", vendor.URL+"/v2?key=in-the-query", validKey).assertSuccess()
	s.runPks("typesafe", "init", "--key-command", "echo "+validKey, "--base-url", vendor.URL).assertSuccess()
	s.addProvider("groq", "--base-url", vendor.URL, "--header", "X-Team: blue", "--header",
		"X-Upstream: anthropic").assertSuccess()
	s.env["GROQ_API_KEY"] = "the-project's-key"
	s.env["ANTHROPIC_API_KEY"], s.env["MOONSHOT_API_KEY"], s.env["OPENAI_API_KEY"] =
		anthropicKey, validKey, compatibleKey
	s.env["GEMINI_API_KEY"], s.env["GOOGLE_GEMINI_BASE_URL"] = geminiKey, "localhost:1"

	var actual []string
	for _, entry := range decodeJSON[struct{ Providers []json.RawMessage }](t,
		s.runPks("providers", "status", "--json").assertSuccess().stdout).Providers {
		actual = append(actual, string(entry))
	}
	assertEqual(t, "providers", actual, []string{
		fmt.Sprintf(
			`{"name":"foundry","kind":"foundry","registered":true,"source":"sign-in","base_url":%q,`+
				`"default_model":"notes"}`, az.URL),
		fmt.Sprintf(
			`{"name":"anthropic","kind":"anthropic","registered":true,"source":"store",`+
				`"ignored_variable":"ANTHROPIC_API_KEY","base_url":"%s/v2"}`, vendor.URL),
		`{"name":"openai","kind":"openai","registered":true,"source":"environment","variable":"OPENAI_API_KEY",` +
			`"base_url":"https://api.openai.com/v1"}`,
		`{"name":"gemini","kind":"gemini","registered":true,"source":"environment","variable":"GEMINI_API_KEY",` +
			`"error":"GOOGLE_GEMINI_BASE_URL: expected a URL that starts with http:// or https://"}`,
		`{"name":"moonshot","kind":"moonshot","registered":false,"hint":"pks moonshot init"}`,
		fmt.Sprintf(`{"name":"typesafe","kind":"typesafe","registered":true,"source":"key-command","base_url":%q}`,
			vendor.URL),
		`{"name":"openai-compatible","kind":"openai-compatible","registered":false,"hint":"set OPENAI_BASE_URL"}`,
		`{"name":"bedrock","kind":"bedrock","registered":false,"hint":"pks providers add bedrock"}`,
		`{"name":"vertex","kind":"vertex","registered":false,"hint":"pks providers add vertex"}`,
		fmt.Sprintf(
			`{"name":"groq","kind":"openai-compatible","registered":true,"source":"store",`+
				`"ignored_variable":"GROQ_API_KEY","base_url":%q,"headers":["X-Team","X-Upstream"]}`, vendor.URL),
	})
	table := strings.Join(strings.Fields(s.runPks("providers", "status").assertSuccess().stdout), " ")
	assertContains(t, table, "foundry sign-in "+az.URL, "openai OPENAI_API_KEY https://",
		"typesafe key-command", "groq openai-compatible store "+vendor.URL+" (headers: X-Team, X-Upstream)",
		"Not registered: moonshot, openai-compatible, bedrock, vertex (pks providers add NAME)",
		"ANTHROPIC_API_KEY is ignored", "GROQ_API_KEY is ignored")
	assertNotContains(t, table, "blue")
}

func TestProvidersRemoveDoesNotCreateStore(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "remove", "gemini").assertSuccess("nothing is stored")
	assertContains(t, s.runPks("providers", "status").assertSuccess().stdout, "pks foundry init")
	if _, err := os.Stat(s.resolvePath("store")); err == nil {
		t.Error("the store directory was created although nothing was stored")
	}
}

func TestProvidersRemoveDeletesOnlyOneProvider(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	for _, kind := range []string{"gemini", "moonshot", compatibleKind} {
		s.storeProviderKey(kind, vendor.URL, validKey).assertSuccess()
	}
	s.startCompatibleProvider()
	s.runPks("providers", "remove", "Google").assertSuccess("gemini is removed")
	s.runPks("providers", "remove", compatibleKind).assertSuccess("still registered by OPENAI_BASE_URL")
	assertEqual(t, "keys", s.readStore().Keys, map[string]keyRecord{"moonshot": {Key: validKey, BaseURL: vendor.URL}})
}

func TestSelectStoresTheDefaultOfAnyProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	s.startAnthropicProvider()
	s.addProvider("corp", "--base-url", s.startKeyAuthVendor().URL, "--models", "Big,small").assertSuccess()
	s.runPks("providers", "select", "Corp", "--default", "big").assertSuccess("is Big")
	s.runPks("providers", "select", "anthropic", "--default", "claude-x").assertSuccess()
	s.runPks("providers", "select", "foundry", "--default", "judge").assertSuccess()
	s.runPks("providers", "select", "crop", "--default", "big").assertFailure(exitFailure, "most similar name is corp")
	s.runPks("providers", "select", "groq", "--default", "big").assertFailure(exitFailure, "pks providers add groq")
	s.runPks("providers", "select", "corp").assertFailure(exitUsage, "--default MODEL")
	stored := s.readStore()
	assertEqual(t, "defaults", stored.Defaults, map[string]string{"corp": "Big", "anthropic": "claude-x"})
	assertEqual(t, "Foundry's default", stored.Foundry.Choices.Default, "judge")
	assertEqual(t, "stored keys", len(stored.Keys), 1)

	// The --default option accepts a model name as printed in the table, and a model name without Ollama's tag.
	s.registerFakeProvider("local", []string{"Tiny", "tiny", "small:latest"})
	for modelName, expectedDefault := range map[string]string{"local/tiny": "tiny ★", "small": "small:latest ★"} {
		s.runSubtest(modelName, func(t *testing.T, s *testEnvironment) {
			s.runPks("providers", "select", "local", "--default", modelName).assertSuccess()
			table := s.runPks("models", "--provider", "local").assertSuccess().stdout
			assertContains(t, table, expectedDefault)
			assertEqual(t, "default model markers", strings.Count(table, "★"), 1)
		})
	}

	s.runPks("providers", "remove", "local").assertSuccess()
	s.runPks("providers", "select", "anthropic", "--default", "none").assertSuccess()
	s.runPks("providers", "remove", "corp").assertSuccess()
	assertEqual(t, "remaining defaults", len(s.readStore().Defaults), 0)
	s.runPks("providers", "remove", "corp").assertFailure(exitUsage, `unknown provider "corp"`)
}

func TestStoreIsNotFoundWithoutHomeDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	delete(s.env, "HOME")
	delete(s.env, "PKS_HOME")
	for _, commandLine := range []string{
		"models",
		"models --provider gemini",
		"run true",
		"providers add groq",
		"providers remove groq",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertNotContains(t, s.runPks(strings.Fields(commandLine)...).
				assertFailure(exitFailure, "cannot find the store", "PKS_HOME").stderr, "registered")
		})
	}
	s.runPks("providers", "status").assertSuccess("cannot find the store")
	s.startCompatibleProvider("m")
	assertEqual(t, "stderr", s.runPks("models").assertSuccess().stderr, "")
}

// addProvider runs pks providers add with validKey on stdin.
func (s *testEnvironment) addProvider(name string, options ...string) commandResult {
	return s.runPksWithInput(validKey, append([]string{"providers", "add", name, "--stdin"}, options...)...)
}

// Most tests use addFakeProvider instead of pks providers add, so both must produce the same store.
func TestAddStoresSameRecordAsTestHelper(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("first", nil)
	baseURL := s.addFakeProvider("corp", []string{"m"}).URL + "/v1"
	expected := s.readStore()
	s.runPks("providers", "remove", "corp").assertSuccess()
	s.runPksWithInput(buildProviderKey("corp"), "providers", "add", "corp", "--stdin", "--base-url", baseURL).
		assertSuccess()
	assertEqual(t, "store", s.readStore(), expected)
}

func TestNamedProvidersPreserveInsertionOrder(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	for _, name := range []string{"zeta", "alpha", "Google", "mid"} {
		s.addProvider(name, "--base-url", vendor.URL).assertSuccess("is stored")
	}
	s.addProvider("zeta", "--base-url", vendor.URL+"/other").assertFailure(exitFailure, "a different URL", "--force")
	s.addProvider("zeta", "--base-url", vendor.URL, "--kind", "Anthropic", "--api", "Chat, messages", "-f").
		assertSuccess("is stored")
	s.runPks("providers", "remove", "alpha").assertSuccess()
	s.addProvider("alpha", "--base-url", vendor.URL).assertSuccess()
	assertEqual(t, "order", s.readStore().listCustomProviderNames(), []string{"zeta", "mid", "alpha"})
	assertEqual(t, "zeta", s.readStore().Keys["zeta"], keyRecord{
		Kind: "anthropic", Position: 1, Key: validKey, BaseURL: vendor.URL, APIs: []string{"chat", "messages"},
	})
	assertEqual(t, "gemini", s.readStore().Keys["gemini"], keyRecord{Key: validKey, BaseURL: vendor.URL})
}

func TestStoredHeadersAreSentUpstreamAndRedactedInOutput(t *testing.T) {
	s := newTestEnvironment(t)
	gateway := s.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
		newJSONHandler(500, `{"error":{"message":"no team `+r.Header.Get("X-Team")+`"}}`)(w, r)
	})
	addResult := s.addProvider(compatibleKind, "--base-url", gateway.URL, "--header", "x-team:  blue: team ",
		"--key-header", "x-gate-key").assertSuccess("no team [hidden]")
	assertNotContains(t,
		addResult.stderr+s.runPks("models").assertFailure(exitFailure, "no team [hidden]").stderr, "blue")

	run := s.launchProxiedTool(compatibleKind)
	request := run.newRequest(http.MethodGet, "/files", nil)
	request.Header.Set("X-Team", "the child's")
	sendRequest(t, request)
	assertEqual(t, "request count", len(gateway.getRequests("")), 3)
	for _, recorded := range gateway.getRequests("") {
		assertEqual(t, recorded.URL.Path,
			[][]string{recorded.Header["X-Team"], recorded.Header["X-Gate-Key"], recorded.Header["Authorization"]},
			[][]string{{"blue: team"}, {validKey}, nil})
	}
}

func TestInvalidProviderIsNotStored(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	for commandLine, expected := range map[string]string{
		"Corp":                                "lower-case",
		"llama.cpp":                           "pks providers add llamacpp",
		"LM Studio":                           "pks providers add lmstudio",
		"a/b":                                 "lower-case",
		strings.Repeat("private", 10):         "at most 63",
		"entra":                               "reserved",
		"openai|--kind|anthropic":             "reserved",
		"foundry":                             "uses a sign-in",
		"corp|--header|X-A: priv\xe6te":       "not UTF-8",
		"corp|--models|bl\xe5":                "not UTF-8",
		"corp|--kind|ollama":                  "known kinds",
		"corp|--api|gemini":                   "does not support",
		"corp|--kind|anthropic|--api|respond": "messages, chat",
		"corp|--models|,":                     "requires a value",
		"corp|--base-url|http://localhost:114344": "port",
		"corp|--no-key":                           "cannot be used together",
		"corp|--header|X-A: private\nX-B: b":      "line break",
		"corp|--header|private":                   "Name: value",
		"corp|--header|private key: a":            "single token",
		"corp|--header|host: private":             "pks reserves the header Host",
		"corp|--header|Authorization:private":     "pks reserves",
		"corp|--header|A: private|--key-header|a": "pks reserves the header A",
		"corp|--key-header|Content-Length":        "pks reserves",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			args := strings.Split(commandLine, "|")
			assertNotContains(t, s.addProvider(args[0], append(args[1:], "--base-url", vendor.URL)...).
				assertFailure(exitUsage, expected).stderr, "private")
		})
	}
	s.assertNoStore()
	assertEqual(t, "requests", len(vendor.getRequests("")), 0)
}

func TestProviderWithoutURLOrKeyIsNotStored(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	s.addProvider("openroute").assertFailure(exitUsage, "requires --base-url", "pks providers add openrouter")
	s.addProvider("deepseek", "--kind", "anthropic").assertFailure(exitUsage, "requires --base-url")
	s.runPks("providers", "add", "groq", "--no-key").assertFailure(exitUsage, "requires a key")
	s.runPks("providers", "add", "corp", "--base-url", vendor.URL, "--stdin").
		assertFailure(exitFailure, "no key was provided", "--no-key")
	s.runPks("providers", "add", "corp", "--base-url", vendor.URL, "--from-env").
		assertFailure(exitFailure, "OPENAI_API_KEY is not set")
	s.assertNoStore()
	assertEqual(t, "requests", len(vendor.getRequests("")), 0)
}

func TestWellKnownProviderHasDefaultURLAndKeyVariable(t *testing.T) {
	s := newTestEnvironment(t)
	const exportedKey = "exported-key-0123456789"
	s.env["OPENROUTER_API_KEY"], s.env["GROQ_API_KEY"], s.env["COPY"] = "'"+validKey+"'", exportedKey, validKey
	s.env["APP_URL"] = "https://app.example.com"
	s.runPks("providers", "add", "OpenRouter", "--from-env", "--header", "HTTP-Referer: "+s.env["APP_URL"]).
		assertSuccess("warning", "https://openrouter.ai/api/v1/models")
	assertEqual(t, "record", s.readStore().Keys["openrouter"], keyRecord{
		Kind: compatibleKind, Position: 1, Key: validKey, Headers: http.Header{"Http-Referer": {s.env["APP_URL"]}},
	})

	s.startCompatibleProvider()
	s.env["OPENROUTER_API_KEY"] = "short"
	env := s.runPks("run", s.writeReporter("reporter")).parseChildReport().env
	assertEqual(t, "variables", []string{env["OPENROUTER_API_KEY"], env["COPY"], env["GROQ_API_KEY"], env["APP_URL"]},
		[]string{"", "", "", s.env["APP_URL"]})
}

func TestAddWarnsWhenBaseURLOmitsV1(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "add", "ollama", "--base-url", s.startFakeServer(http.NotFound).URL).
		assertSuccess("warning", "/v1 at the end")
}

func TestUnreachableLocalServerPrintsHint(t *testing.T) {
	s := newTestEnvironment(t)
	failingServer := s.startFakeServer(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	const hint = "start the server, or change its URL with pks providers add ollama --base-url URL --force"
	s.runPks("providers", "add", "ollama", "--base-url", failingServer.URL+"/v1").assertSuccess(hint)
	s.runPks("models").assertFailure(exitFailure, hint)
}

func TestAddPromptsOnlyForRequiredValues(t *testing.T) {
	s := newTestEnvironment(t)
	s.startTerminal("exec pks providers add ollama --base-url " + s.startFakeServer(newModelListHandler("llama")).URL).
		wait().assertSuccess("ollama is stored")
	terminal := s.startTerminal("exec pks providers add groq --base-url "+s.startKeyAuthVendor().URL).
		expectOutput("console.groq.com/keys", "(hidden): ")
	terminal.sendKeys("\u200b" + validKey + "\r").wait().assertSuccess("groq is stored")
	assertEqual(t, "key", s.readStore().Keys["groq"].Key, validKey)
}

func TestLaunchWithFiftyProvidersRunsNoKeyCommand(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	s.addProvider("first", "--base-url", vendor.URL).assertSuccess()
	stored := s.readStore()
	for i := range 49 {
		stored.Keys[fmt.Sprint("vault-", i)] = keyRecord{
			Kind: compatibleKind, Position: i + 2, Command: "echo >> runs; echo " + validKey, BaseURL: vendor.URL,
		}
	}
	s.writeStore(storeDirectory, stored)
	run := s.launch("run", s.writeReporter("reporter"))
	assertResponse(t, run.post("/chat/completions", `{"model":"one"}`), 200)
	run.stop().assertSuccess()
	assertEqual(t, "runs of a key command", s.readFile("runs"), "")
}

const validKey = "good-key-0123456789"

func extractAPIKey(r *http.Request) string {
	return cmp.Or(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), r.Header.Get("X-Api-Key"),
		r.Header.Get("X-Goog-Api-Key"))
}

// startKeyAuthVendor starts a fake provider that supports the authentication header of every kind. The provider accepts
// only validKey, and includes a rejected key in its error message.
func (s *testEnvironment) startKeyAuthVendor() *fakeServer {
	return s.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
		if key := extractAPIKey(r); key != validKey {
			newJSONHandler(401, `{"error":{"message":"Incorrect key: `+key+`"}}`)(w, r)
			return
		}
		newModelListHandler("one")(w, r)
	})
}

func (s *testEnvironment) storeProviderKey(kind, url, key string) commandResult {
	return s.runPksWithInput(key, "providers", "init", "--only", kind, "--stdin", "--base-url", url)
}

func TestKeyIsValidatedAndUsedForEachKind(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ command, kind, listingPath, header, prefix string }{
		{command: "providers init --only Anthropic", kind: "anthropic", listingPath: "/v1/models", header: "X-Api-Key"},
		{
			command: "providers init --only openai", kind: "openai", listingPath: "/models", header: "Authorization",
			prefix: "Bearer ",
		},
		{
			command: "providers init --only google", kind: "gemini", listingPath: "/v1beta/models",
			header: "X-Goog-Api-Key",
		},
		{command: "google init", kind: "gemini", listingPath: "/v1beta/models", header: "X-Goog-Api-Key"},
		{
			command: "moonshot init", kind: "moonshot", listingPath: "/models", header: "Authorization",
			prefix: "Bearer ",
		},
		{
			command: "typesafe init", kind: "typesafe", listingPath: "/v1/models", header: "Authorization",
			prefix: "Bearer ",
		},
		{
			command: "providers init --only openai-compatible", kind: compatibleKind, listingPath: "/models",
			header: "Authorization", prefix: "Bearer ",
		},
	} {
		t.Run(c.command, func(t *testing.T) {
			s := newTestEnvironment(t)
			vendor := s.startKeyAuthVendor()
			args := strings.Fields(c.command + " --stdin --base-url " + vendor.URL + "/")
			s.runPksWithInput("wrong-key", args...).assertFailure(exitFailure, "rejected the key")
			s.assertNoStore()
			s.runPksWithInput("\ufeff "+validKey+"\r\n", args...).assertSuccess(c.kind + " is stored")
			assertEqual(t, "listing", vendor.lastRequest().URL.Path, c.listingPath)

			assertResponse(t, s.launchProxiedTool(c.kind).get("/anything"), 200)
			assertEqual(t, c.header, vendor.lastRequest().Header.Get(c.header), c.prefix+validKey)
		})
	}
}

func TestOnlyAuthenticationFailurePreventsStoringKey(t *testing.T) {
	s := newTestEnvironment(t)
	vendor, redirectTarget := s.startFakeServer(okHandler), s.startFakeServer(okHandler)
	initWithListing := func(s *testEnvironment, listing http.HandlerFunc) commandResult {
		vendor.handlePath("/v1beta/models", listing)
		return s.runPksWithInput(validKey, "google", "init", "-f", "--stdin", "--base-url", vendor.URL)
	}
	initWithListing(s, newJSONHandler(401, "")).assertFailure(exitFailure, "rejected")
	initWithListing(s, newJSONHandler(400, `{"error":{"code":400,"details":[{"reason":"API_KEY_INVALID"}]}}`)).
		assertFailure(exitFailure, "rejected")
	s.assertNoStore()
	for name, listing := range map[string]http.HandlerFunc{
		"forbidden":     newJSONHandler(403, ""),
		"missing scope": newJSONHandler(401, `{"error":{"message":"Missing scopes: api.model.read"}}`),
		"rate limit":    newJSONHandler(429, ""),
		"unavailable":   newJSONHandler(503, ""),
		"HTML":          newJSONHandler(200, "<html>"),
		"redirect":      http.RedirectHandler(redirectTarget.URL, http.StatusFound).ServeHTTP,
	} {
		s.runSubtest(name, func(t *testing.T, s *testEnvironment) {
			initWithListing(s, listing).assertSuccess("warning", "is stored")
		})
	}
	assertEqual(t, "redirects followed", len(redirectTarget.getRequests("")), 0)
	s.runPksWithInput(validKey, "moonshot", "init", "--stdin").assertSuccess("warning", "api.moonshot.ai")
	assertEqual(t, "record", s.readStore().Keys["moonshot"], keyRecord{Key: validKey})
}

func TestReplacingStoredKeyRequiresForceAndValidKey(t *testing.T) {
	s := newTestEnvironment(t)
	lenientVendor, strictVendor := s.startFakeServer(newModelListHandler()), s.startKeyAuthVendor()
	s.storeProviderKey("moonshot", lenientVendor.URL, "older-key").assertSuccess()
	s.storeProviderKey("moonshot", strictVendor.URL, validKey).assertFailure(exitFailure, "--force")
	forceArgs := []string{"moonshot", "init", "--force", "--stdin", "--base-url", strictVendor.URL}
	s.runPksWithInput("wrong-key", forceArgs...).assertFailure(exitFailure, "rejected")
	assertEqual(t, "record", s.readStore().Keys["moonshot"], keyRecord{Key: "older-key", BaseURL: lenientVendor.URL})
	s.runPksWithInput(validKey, forceArgs...).assertSuccess()
	assertEqual(t, "record", s.readStore().Keys["moonshot"], keyRecord{Key: validKey, BaseURL: strictVendor.URL})
}

func TestInitUsageErrorStoresNothing(t *testing.T) {
	s := newTestEnvironment(t)
	for commandLine, expected := range map[string]string{
		"google init " + validKey:                              "not accepted as an argument",
		"google init --stdin --from-env":                       "cannot be used together",
		"google init --base-url ftp://a.example":               "http",
		"providers init":                                       "--only",
		"providers init --only gemni":                          "known kinds",
		"providers init --only openai,gemini --stdin":          "one provider at a time",
		"providers init --only foundry --stdin":                "pks foundry init",
		"providers init --only openai-compatible --stdin":      "--base-url",
		"providers remove nothing":                             "known kinds",
		"google init --base-url https://ada:word@one.example/": "user name",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertNotContains(t, s.runPks(strings.Fields(commandLine)...).assertFailure(exitUsage, expected).stderr,
				validKey, "ada:word")
		})
	}
	s.assertNoStore()
}

func TestMissingOrMalformedKeyIsNotStored(t *testing.T) {
	s := newTestEnvironment(t)
	for stdin, expected := range map[string]string{
		" \n":                      "no key",
		"one\ntwo":                 "line break",
		"\xff\xfek\x00":            "not UTF-8",
		"k\x00e\x00":               "not UTF-8",
		"n\xf8gle":                 "not UTF-8",
		strings.Repeat("k", 1<<17): "stdin",
	} {
		s.runSubtest(fmt.Sprintf("%.20q", stdin), func(t *testing.T, s *testEnvironment) {
			s.runPksWithInput(stdin, "google", "init", "--stdin").assertFailure(exitFailure, expected)
		})
	}
	s.runPksWithInput(validKey, "google", "init").assertFailure(exitFailure, "--stdin")
	s.runPks("google", "init", "--from-env").assertFailure(exitFailure, "GEMINI_API_KEY is not set")
	s.runPks("providers", "init", "--from-env").assertFailure(exitFailure, "no provider's environment variable")
	s.assertNoStore()
}

func TestKeylessEndpointIsStoredUnlessItRequiresKey(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "init", "--only", compatibleKind, "--base-url", s.startKeyAuthVendor().URL).
		assertFailure(exitFailure, "requires a key", "--stdin")
	local := s.startFakeServer(newModelListHandler("llama"))
	s.runPks("providers", "init", "--only", compatibleKind, "--base-url", local.URL).assertSuccess()
	s.env["OPENAI_API_KEY"] = "openai-only-key"
	assertResponse(t, s.launchProxiedTool(compatibleKind).get("/models"), 200)
	assertEqual(t, "key", extractAPIKey(local.lastRequest().Request), "")
}

func TestFromEnvStoresEachKeyWithItsURL(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	s.env["ANTHROPIC_AUTH_TOKEN"], s.env["ANTHROPIC_BASE_URL"] = validKey, vendor.URL+"/anthropic"
	s.env["GEMINI_API_KEY"], s.env["GOOGLE_GEMINI_BASE_URL"] = "wrong-key", vendor.URL
	s.env["OPENAI_API_KEY"], s.env["OPENAI_API_BASE"] = validKey, vendor.URL+"/v1"
	s.runPks("providers", "init", "--only", "openai", "--from-env").
		assertFailure(exitFailure, "belongs to the URL in OPENAI_API_BASE")
	s.runPks("google", "init", "--from-env", "--base-url", vendor.URL+"/other").
		assertFailure(exitFailure, "belongs to the URL in GOOGLE_GEMINI_BASE_URL")
	assertEqual(t, "requests", len(vendor.getRequests("")), 0)

	s.runPks("providers", "init", "--from-env").assertFailure(exitFailure, "rejected the key")
	assertNotContains(t,
		s.runPks("providers", "add", "anthropic", "--from-env").assertSuccess("was not changed").stderr, "warning")
	s.env["ANTHROPIC_AUTH_TOKEN"] = "a-rotated-token"
	s.runPks("providers", "add", "anthropic", "--from-env").assertFailure(exitFailure, "a different key", "--force")
	s.env["PKS_TOKEN"] = s.env["ANTHROPIC_AUTH_TOKEN"]
	s.runPks("providers", "add", "anthropic", "--from-env", "-f").
		assertFailure(exitFailure, "ANTHROPIC_AUTH_TOKEN points to the parent pks")
	assertEqual(t, "keys", s.readStore().Keys, map[string]keyRecord{
		"anthropic":    {Key: validKey, BaseURL: vendor.URL + "/anthropic", Bearer: true},
		compatibleKind: {Key: validKey, BaseURL: vendor.URL + "/v1"},
	})
}

func TestKeyIsSentOnlyToItsAssociatedURL(t *testing.T) {
	s := newTestEnvironment(t)
	storedVendor := s.startKeyAuthVendor()
	s.storeProviderKey("anthropic", storedVendor.URL, validKey).assertSuccess()
	s.storeProviderKey(compatibleKind, storedVendor.URL, validKey).assertSuccess()
	s.runPksWithInput(validKey, "google", "init", "--stdin").assertSuccess()
	anthropic, gemini, local := s.startAnthropicProvider(), s.startGeminiProvider(), s.startCompatibleProvider()

	assertResponse(t, s.launchProxiedTool("anthropic").get("/v1/models"), 200, "one")
	assertResponse(t, s.launchProxiedTool("gemini").get("/v1beta/models"), 502, "generativelanguage.googleapis.com")
	assertEqual(t, "requests to the environment's URLs", len(anthropic.getRequests(""))+len(gemini.getRequests("")), 0)
	env := s.runPks("exec", s.writeBoundTool("anthropic", map[string]string{"KEY": "{apikey}"})).parseChildReport().env
	assertEqual(t, "key and URL", []string{env["KEY"], env["ANTHROPIC_BASE_URL"]}, []string{validKey, ""})

	// For openai-compatible, the environment overrides the store, and pks sends only OPENAI_API_KEY, if it is set.
	for _, key := range []string{compatibleKey, ""} {
		s.env["OPENAI_API_KEY"] = key
		assertResponse(t, s.launchProxiedTool(compatibleKind).get("/models"), 200)
		assertEqual(t, "key", extractAPIKey(local.lastRequest().Request), key)
	}
}

func TestKeyCommandRunsLazilyAndOnce(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	s.writeFile("vault", validKey+"\nlogin: ada\n")
	const command = "echo run >> runs; cat >> stdin; cat vault; cat vault >&2; test ! -e locked"
	s.runPksWithInput("typed", "moonshot", "init", "--key-command", command, "--base-url", vendor.URL).assertSuccess()
	assertEqual(t, "record", s.readStore().Keys["moonshot"], keyRecord{Command: command, BaseURL: vendor.URL})
	assertRunCount := func(expected int) {
		t.Helper()
		assertEqual(t, "runs", strings.Count(s.readFile("runs"), "\n"), expected)
		s.writeFile("runs", "")
	}
	assertRunCount(1)

	directTool := s.writeBoundTool("moonshot", map[string]string{"VALUE": "{apikey}", "AGAIN": "{apikey}"})
	assertContains(t, s.runPks("exec", "--dry-run", directTool).assertSuccess().stdout, "VALUE = (set, hidden)")
	s.runPks("providers", "status").assertSuccess()
	assertRunCount(0)
	assertEqual(t, "key", s.runPksWithInput("typed", "exec", directTool).parseChildReport().env["VALUE"], validKey)
	assertRunCount(1)
	s.launchProxiedTool("moonshot").stop().assertSuccess()
	assertRunCount(0)

	s.writeFile("locked", "")
	run := s.launchProxiedTool("moonshot")
	errorResponse := run.get("/models")
	assertResponse(t, errorResponse, 502, "key command", "code 1")
	s.runShell("rm locked").assertSuccess()
	var waitGroup sync.WaitGroup
	for range 8 {
		waitGroup.Go(func() { assertEqual(t, "status", run.get("/models").status, 200) })
	}
	waitGroup.Wait()
	assertRunCount(2)
	assertEqual(t, "the command's stdin", s.readFile("stdin"), "")
	assertNotContains(t, errorResponse.body+run.stop().stderr, validKey, "login: ada")
}

func TestKeyCommandRunsAgainAfterA401ButNotInALoop(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor().handlePath("/never", newJSONHandler(401, "{}"))
	s.writeFile("vault", "expired-token")
	s.runPks("providers", "add", "moonshot", "--key-command", "echo >> runs; cat vault", "--base-url", vendor.URL,
		"--models", "one").assertSuccess()
	s.writeFile("runs", "")
	run := s.launchProxiedTool("moonshot")
	assertResponse(t, run.get("/models"), 401)
	s.writeFile("vault", `"`+validKey+`"`)
	for range 3 {
		assertResponse(t, run.get("/models"), 200)
		assertResponse(t, run.get("/never"), 401)
	}
	assertEqual(t, "runs", s.readFile("runs"), "\n\n")
}

func TestFailingKeyCommandIsNotStored(t *testing.T) {
	s := newTestEnvironment(t)
	for command, expected := range map[string]string{
		"true":              "no key",
		"exit 3":            "code 3",
		"yes":               "exceeds 64 KiB",
		`printf 'a\033b'`:   "control character",
		`printf 'n\370gle'`: "not UTF-8",
	} {
		s.runSubtest(command, func(t *testing.T, s *testEnvironment) {
			s.runPks("moonshot", "init", "--key-command", command).assertFailure(exitFailure, "key command", expected)
		})
	}
	s.runPks("moonshot", "init", "--key-command", "cat n\xf8gle").assertFailure(exitUsage, "not UTF-8")
	s.assertNoStore()
}

func TestKeyPromptDoesNotEchoInput(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	for _, options := range []string{"", " --force --stdin"} {
		s.runSubtest("init"+options, func(t *testing.T, s *testEnvironment) {
			terminal := s.startTerminal("exec pks moonshot init --base-url "+vendor.URL+options).
				expectOutput("platform.moonshot.ai", "(hidden): ")
			output := terminal.sendKeys("typo\x15" + validKey + "æ\x7f\r").wait().assertSuccess("is stored").stderr
			assertNotContains(t, output, "typo", validKey[:6])
			assertEqual(t, "key", s.readStore().Keys["moonshot"].Key, validKey)
		})
	}
}

func TestAbortingKeyPromptRestoresTerminalModes(t *testing.T) {
	s := newTestEnvironment(t)
	for expected, abortPrompt := range map[int]func(*pseudoTerminal){
		exitBySIGINT:               func(terminal *pseudoTerminal) { terminal.sendKeys("partial\x03") },
		exitFailure:                func(terminal *pseudoTerminal) { terminal.sendKeys("\x04") },
		128 + int(syscall.SIGTERM): func(terminal *pseudoTerminal) { terminal.cmd.Process.Signal(syscall.SIGTERM) },
	} {
		s.runSubtest(fmt.Sprint("exit code ", expected), func(t *testing.T, s *testEnvironment) {
			terminal := s.startTerminal("exec pks providers init --only gemini,moonshot").expectOutput("(hidden): ")
			abortPrompt(terminal)
			assertNotContains(t, terminal.wait().assertFailure(expected).stderr, "partial", "moonshot.ai")
			settings, err := unix.IoctlGetTermios(int(terminal.master.Fd()), unix.TCGETS)
			requireNoError(t, err)
			const cookedModeFlags = unix.ECHO | unix.ICANON | unix.ISIG
			assertEqual(t, "terminal modes", settings.Lflag&cookedModeFlags, cookedModeFlags)
		})
	}
	s.assertNoStore()
}

func TestProvidersMenuStoresSelectedProviders(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startFakeServer(newModelListHandler("llama"))
	terminal := s.startTerminal("exec pks providers init").expectOutput("1) foundry", "7) openai-compatible", "Choices")
	terminal.sendKeys("\n").expectOutput("from 1 to 9", "Choices").sendKeys("7 gemini\n")
	terminal.expectOutput("aistudio.google.com", "(hidden): ").sendKeys(validKey + "\r")
	terminal.expectOutput("Base URL").sendKeys("localhost\n").expectOutput("http://", "Base URL").
		sendKeys(local.URL + "\n")
	terminal.expectOutput("Enter for none").sendKeys("\r").wait().assertSuccess()
	assertEqual(t, "keys", s.readStore().Keys,
		map[string]keyRecord{"gemini": {Key: validKey}, compatibleKind: {BaseURL: local.URL}})
}

// writeLegacyStore encrypts entries in the pks-cli layout: nonce, tag, then ciphertext.
func (s *testEnvironment) writeLegacyStore(entries map[string]string) {
	key := bytes.Repeat([]byte{7}, 32)
	block, err := aes.NewCipher(key)
	requireNoError(s.T, err)
	aead, err := cipher.NewGCM(block)
	requireNoError(s.T, err)
	blobs := map[string]map[string][]byte{}
	for name, text := range entries {
		nonce := []byte(rand.Text()[:aead.NonceSize()])
		ciphertext := aead.Seal(nil, nonce, []byte(text), nil)
		blobs[name] = map[string][]byte{"blob": slices.Concat(nonce, ciphertext[len(text):], ciphertext[:len(text)])}
	}
	s.writeFile(".pks-cli/.secrets-kek", string(key))
	s.writeFile(".pks-cli/secrets.json", "\ufeff"+`{"version":1,"secrets":`+string(encodeJSON(blobs))+"}")
}

func TestImportCopiesKeysAndTheSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeLegacyStore(map[string]string{
		"google:api_key":              geminiKey,
		"providers.anthropic.api_key": anthropicKey + "\n",
		"moonshot.auth.credentials":   `{"ApiKey":"moonshot-key","CreatedAt":"2026-01-01T00:00:00Z"}`,
		"entra.app.web.credentials": `{"Alias":"web","TenantId":"tenant-1","AppId":"app-1",` +
			`"ClientSecret":"web-secret","SecretExpiresOn":null}`,
		"entra.app.bare.credentials":  `{"TenantId":"tenant-1","AppId":"app-2","ClientSecret":null}`,
		"nvidia.auth.credentials":     `{"ApiKey":"nvidia-key"}`,
		"openrouter.auth.credentials": `{"ApiKey":"openrouter-key"}`,
		"jira:api_token":              "unused",
		"typesafe.api_key":            "typesafe-key",
		"foundry.auth.credentials": `{"TenantId":"common","RefreshToken":"old-refresh-token",
			"AuthMode":"","ApiKey":null,
			"SelectedSubscriptionId":"sub-1","SelectedSubscriptionName":"Research",
			"SelectedResourceGroup":"ai","SelectedResourceName":"studio",
			"SelectedResourceEndpoint":"https://studio.example/","DefaultModel":"notes",
			"EnabledModels":["notes","judge"],"VoiceClassifierModel":"judge"}`,
	})
	s.writeFile(".pks-cli/settings.json",
		`{"providers.openai.api_key":"ignored","google:api_key":"outdated"}`)
	const snapshotCommand = "ls -lA --full-time .pks-cli; cat .pks-cli/*"
	originalSnapshot := s.runShell(snapshotCommand).assertSuccess().stdout
	s.runPks("models").assertFailure(exitFailure, "pks providers import")
	s.runPks("providers", "status").assertSuccess("pks providers import")

	s.runPks("providers", "import").
		assertSuccess("imported: foundry, anthropic, gemini, moonshot, typesafe, openrouter, nvidia, entra app web\n",
			"entra app bare is not imported", "skipped unsupported entries: jira:api_token\n")
	assertEqual(t, "apps", s.readStore().EntraApps,
		map[string]entraApp{"web": {Tenant: "tenant-1", ClientID: "app-1", Secret: "web-secret"}})
	assertEqual(t, "keys", s.readStore().Keys, map[string]keyRecord{
		"anthropic": {Key: anthropicKey}, "gemini": {Key: geminiKey}, "moonshot": {Key: "moonshot-key"},
		"typesafe":   {Key: "typesafe-key"},
		"openrouter": {Kind: compatibleKind, Position: 1, Key: "openrouter-key"},
		"nvidia":     {Kind: compatibleKind, Position: 2, Key: "nvidia-key"},
	})
	record := s.readStore().Foundry
	assertEqual(t, "Foundry", record, &foundryRecord{
		signIn{
			ID: record.SignIn.ID, Method: "browser", Authority: "https://login.microsoftonline.com",
			Tenant: "common", ClientID: azureCLIClientID, RefreshToken: "old-refresh-token",
		},
		foundryChoices{
			SubscriptionID: "sub-1", SubscriptionName: "Research", ResourceID: studioResourceID, ResourceName: "studio",
			Endpoint: "https://studio.example",
			Enabled:  []string{"notes", "judge"}, Default: "notes", Decision: "judge",
		},
	})
	assertEqual(t, "pks-cli directory", s.runShell(snapshotCommand).stdout, originalSnapshot)
	assertNotContains(t, s.runPks("providers", "status").assertSuccess().stderr, "import")
}

func TestImportOverwritesOnlyWithForce(t *testing.T) {
	s := newTestEnvironment(t)
	s.storeProviderKey("gemini", s.startKeyAuthVendor().URL, validKey).assertSuccess()
	s.writeLegacyStore(map[string]string{"google:api_key": geminiKey})
	s.runPks("providers", "import").assertSuccess("unchanged", "imported: nothing")
	assertEqual(t, "key", s.readStore().Keys["gemini"].Key, validKey)
	s.runPks("providers", "import", "--force").assertSuccess("imported: gemini")
	assertEqual(t, "record without the previous base URL", s.readStore().Keys["gemini"], keyRecord{Key: geminiKey})
}

func TestImportReportsUnusableEntries(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "import").assertFailure(exitFailure, s.resolvePath(".pks-cli"))
	for entry, expected := range map[string]string{
		`{"AuthMode":"managed-identity"}`:                  "no resource",
		`{"RefreshToken":"token"}`:                         "no resource",
		`{"SelectedResourceEndpoint":"https://a.example"}`: "no sign-in",
		`{"RefreshToken":`:                                 "is not valid JSON",
	} {
		s.runSubtest(entry, func(t *testing.T, s *testEnvironment) {
			s.writeLegacyStore(map[string]string{"foundry.auth.credentials": entry})
			s.runPks("providers", "import").assertSuccess("foundry is not imported", expected, "pks foundry init")
		})
	}
	s.writeFile(".pks-cli/.secrets-kek", string(make([]byte, 32)))
	s.runPks("providers", "import").assertSuccess("cannot decrypt", ".secrets-kek")
	s.writeFile(".pks-cli/secrets.json", "{truncated")
	s.runPks("providers", "import").assertFailure(exitFailure, "secrets.json is not JSON")
	s.assertNoStore()
}

func TestImportWithoutHomeIgnoresWorkingDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeLegacyStore(map[string]string{"google:api_key": geminiKey})
	delete(s.env, "HOME")
	s.runPks("providers", "import").assertFailure(exitFailure, "HOME")
	s.assertNoStore()
}

func TestImportedManagedIdentityProvidesTokens(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.writeLegacyStore(map[string]string{
		"foundry.auth.credentials": `{"AuthMode":"managed-identity","ManagedIdentityClientId":"` + entraAppID +
			`","TenantId":"tenant-1","RefreshToken":null,"SelectedResourceEndpoint":"` + az.URL + `"}`,
	})
	s.runPks("providers", "import").assertSuccess("imported: foundry")
	assertContains(t, s.runPks("foundry", "status").assertSuccess().stdout, "managed-identity", "tenant-1", entraAppID)
	assertContains(t, s.runPks("foundry", "models").assertSuccess().stdout, "notes")
	assertEqual(t, "identity", az.metadata.lastRequest().URL.Query().Get("client_id"), entraAppID)
}
