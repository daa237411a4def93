//go:build linux

package integration

// This file tests that no command prints a secret.

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// TestProviderCommandsRedactSecrets tests the commands that store credentials.
func TestLaunchAndListingCommandsRedactSecrets(t *testing.T) {
	t.Parallel()
	const secret, secretSubstring = "sk+/CANARYSECRET0123456789=", "CANARYSECRET"
	encodedVariants := strings.Join([]string{
		secret, url.QueryEscape(secret), strings.Replace(secret, "+", "%2b", 1),
		strings.NewReplacer("+", `\u002B`, "/", `\/`).Replace(secret),
	}, " ")
	for name, handler := range map[string]http.HandlerFunc{
		"in a message":             newJSONHandler(401, `{"error":{"message":"`+encodedVariants+`"}}`),
		"in other JSON":            newJSONHandler(500, `{"detail":"`+encodedVariants+`"}`),
		"at the truncation offset": newJSONHandler(200, strings.Repeat("x", 55)+secret+strings.Repeat("y", 195)+secret),
		"in a listing": newJSONHandler(200,
			fmt.Sprintf(`{"model":%q,"data":[{"id":%[1]q,"description":%[1]q}]}`, secret)),
		"in a malformed status line": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			io.WriteString(conn, secret+"\r\n\r\n")
			conn.Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.env["OPENAI_BASE_URL"], s.env["OPENAI_API_KEY"] = s.startFakeServer(handler).URL, secret
			tool := s.writeBoundTool(compatibleKind,
				map[string]string{"URL": "{proxy:endpoint}", "TOKEN": "{proxy:token}", "COPY": secret})
			var allOutput strings.Builder
			for _, args := range [][]string{
				{"models"}, {"models", "--json"}, {"providers", "status"}, {"providers", "status", "--json"},
				{"models", secret}, {secret},
				{"exec", "--dry-run", tool, secret}, {"exec", tool, "--api-key", secret},
				{"run", "--dry-run", "codex", secret},
				{"run", "--keep-env", "A=" + secret, "true"}, {"run", secret},
				{"exec", s.writeScript("print-secret", "echo "+secret+"; echo "+secret+" >&2")},
			} {
				output := s.runPks(args...)
				allOutput.WriteString(output.stdout + output.stderr)
			}

			run := s.launch("exec", "--log", "log", "--usage", tool)
			// pks relays this response from the provider unchanged, so the test does not check it.
			run.post("/"+run.token+"?key="+run.token, `{}`)
			for _, gatewayResponse := range []httpResponse{
				run.get("/pks/v1/models"),
				run.postChat(run.token),
				run.sendRawRequest("GET /realtime", upgradeHeaders...).readFullResponse(),
			} {
				allOutput.WriteString(gatewayResponse.body)
			}
			allOutput.WriteString(run.stop().assertSuccess().stderr + s.readFile("log"))
			assertContains(t, allOutput.String(), "[hidden]")
			assertNotContains(t, allOutput.String(), secretSubstring[:5], run.token[:16])
		})
	}
}

func TestRedactingDummyKeyDoesNotCorruptCatalog(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(200,
		`{"data":[{"id":"lmstudio-community/ollama","created":1712345678,"description":"key lmstudio."}]}`))
	for _, key := range []string{"ollama", "12345678", "lmstudio"} {
		s.runSubtest(key, func(t *testing.T, s *testEnvironment) {
			s.env["OPENAI_API_KEY"] = key
			catalogJSON := s.runPks("models", "--json").assertSuccess().stdout
			assertEqual(t, "models", parseCatalogNames(t, catalogJSON),
				[]string{"openai-compatible/lmstudio-community/ollama"})
			assertEqual(t, "the description is redacted", strings.Contains(catalogJSON, "key [hidden]."),
				key == "lmstudio")
		})
	}
}

func TestMistypedInitDoesNotPrintKey(t *testing.T) {
	s := newTestEnvironment(t)
	for _, commandLine := range []string{
		"google init",
		"google init --stdn",
		"google int",
		"googel init",
		"google init --key",
		"google init --stdin=x",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertNotContains(t, s.runPks(append(strings.Fields(commandLine), "sk-typed-here")...).
				assertFailure(exitUsage, "google init").stderr, "sk-typed-here")
		})
	}
}

func TestDryRunRedactsEndpointWithQuery(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["OPENAI_BASE_URL"] = "http://127.0.0.1:1/v1?key=in-the-query"
	assertNotContains(t, s.runPks("exec", "--dry-run", s.writeBoundTool(compatibleKind,
		map[string]string{"A": "{endpoint}", "B": "{endpoint:openai}"})).assertSuccess().stdout, "in-the-query")
}

// The fake servers include each rejected credential in their error messages, and pks prints those messages.
func TestProviderCommandsRedactSecrets(t *testing.T) {
	s := newTestEnvironment(t)
	const typedKey, vaultKey, exportedKey, legacyKey, wrongSecret = "typed+key/0123", "vault+key/0123",
		"exported+key/0123", "legacy+key/0123", "wrong+secret/0123"
	secrets := []string{
		typedKey, vaultKey, exportedKey, legacyKey, wrongSecret, validKey, entraAppSecret, foundryResourceKey,
	}
	var allOutput strings.Builder
	// runAndRecord asserts that the command prints text, which confirms that it reached the intended code path.
	runAndRecord := func(commandLine, text string) {
		t.Helper()
		result := s.runShell(commandLine)
		assertContains(t, result.stdout+result.stderr, text)
		allOutput.WriteString(result.stdout + result.stderr)
	}
	const redactedText = "[hidden]"

	vendor := s.startKeyAuthVendor()
	failingVendor := s.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
		key := extractAPIKey(r)
		http.Error(w, key+" "+url.QueryEscape(key)+" "+strings.ReplaceAll(key, "/", `\/`),
			http.StatusInternalServerError)
	})
	s.writeFile("vault", vaultKey)
	for _, baseURL := range []string{vendor.URL, failingVendor.URL} {
		runAndRecord("echo "+typedKey+" | pks google init --stdin --base-url "+baseURL, redactedText)
		runAndRecord("pks moonshot init --key-command 'cat vault' --base-url "+baseURL, redactedText)
		runAndRecord("TYPESAFE_API_KEY="+exportedKey+" TYPESAFE_BASE_URL="+baseURL+" pks typesafe init --from-env",
			redactedText)
		allOutput.WriteString(s.startTerminal("exec pks providers init --only openai --base-url " + baseURL).
			expectOutput("(hidden): ").sendKeys(typedKey + "\r").expectOutput(redactedText).wait().stderr)
	}
	runAndRecord("pks moonshot init -f --key-command 'cat vault; cat vault >&2; exit 1'", "failed")
	runAndRecord("pks google init "+typedKey, "argument")
	runAndRecord("pks google init --key="+typedKey, "--key")
	runAndRecord("pks models", redactedText)
	s.writeLegacyStore(map[string]string{
		"providers.anthropic.api_key": legacyKey, "foundry.auth.credentials": `{"RefreshToken":"` + legacyKey,
		"other": legacyKey,
	})
	runAndRecord("pks providers import", "imported: anthropic")
	s.writeFile(".pks-cli/secrets.json", `{"google:api_key":"`+legacyKey)
	runAndRecord("pks providers import", "not JSON")

	az := s.startFakeAzure()
	s.setServicePrincipal()
	runAndRecord("AZURE_CLIENT_SECRET="+wrongSecret+" pks foundry init --service-principal", redactedText)
	runAndRecord("pks foundry init --service-principal", "signed in")
	delete(s.env, "AZURE_CLIENT_SECRET")
	delete(s.env, "AZURE_TENANT_ID")
	az.entra.handlePath("/"+entraTenant+"/oauth2/v2.0/token", entraUnavailable.ServeHTTP)
	runAndRecord("pks foundry token", redactedText)

	az.entra.handlePath(entraTokenPath, entraTokenExpiredError.ServeHTTP)
	runAndRecord("pks foundry init -f --device-code", redactedText)
	browserSignIn := s.spawn("foundry", "init", "-f")
	allOutput.WriteString(s.followRedirects(s.waitForBrowserURL().String()).body +
		browserSignIn.wait().assertFailure(exitFailure, redactedText).stderr)
	secrets = append(secrets, az.entra.lastForm().Get("code_verifier"))
	az.entra.handlePath(entraTokenPath, az.entra.handleRequest)
	runAndRecord("pks foundry init -f --device-code", "signed in")
	runAndRecord("pks foundry select --fetch-key", "using")
	runAndRecord("pks foundry status", "stored")
	runAndRecord("pks providers status; pks providers status --json", "key-command")
	tool := s.writeBoundTool("foundry", map[string]string{
		"A": "{apikey}", "IDENTITY_ENDPOINT": "{imds:endpoint}", "IDENTITY_HEADER": "{imds:header}",
		"URL": "{proxy:endpoint}", "TOKEN": "{proxy:token}",
	})
	runAndRecord("pks exec --dry-run "+tool, "A = (set, hidden)")

	forbidden := newAzureErrorHandler(403, "Forbidden")
	az.handlePath("/openai/deployments", forbidden).handlePath(realtimePath, forbidden)
	az.arm.handlePath("/subscriptions", forbidden).handlePath(studioResourceID+"/deployments", forbidden).
		handlePath(studioResourceID+"/listKeys", forbidden)
	for _, commandLine := range []string{
		"init -f --device-code",
		"models",
		"select --subscription sub-1",
		"select --default notes",
		"select --fetch-key",
	} {
		runAndRecord("pks foundry "+commandLine, redactedText)
	}
	run := s.launch("exec", "--log", "requests.log", tool)
	secrets = append(secrets, run.token, run.env["IDENTITY_HEADER"])
	upgradeRequest := run.newRequest(http.MethodGet, realtimePath, nil)
	upgradeRequest.Header.Set("Connection", "Upgrade")
	upgradeRequest.Header.Set("Upgrade", "websocket")
	responses := []httpResponse{sendRequest(t, upgradeRequest), run.get("/pks/v1/models")}
	az.entra.expireSignIns()
	az.entra.expireTokens()
	assertResponse(t, run.post(decisionPath, "{}"), 401) // pks relays this response from the provider unchanged.
	for _, actual := range append(responses, run.post(decisionPath, "{}"), run.requestIdentityToken("")) {
		assertContains(t, actual.body, redactedText)
		allOutput.WriteString(actual.body)
	}
	allOutput.WriteString(run.stop().stderr + s.readFile("requests.log"))
	runAndRecord("pks foundry token", redactedText)
	runAndRecord("pks providers remove foundry", "removed")

	for _, secret := range slices.Concat(secrets, az.entra.getSecrets("")) {
		assertNotContains(t, allOutput.String()+s.readFile(storeJSONPath), secret, url.QueryEscape(secret),
			strings.ReplaceAll(secret, "/", `\/`))
	}
}
