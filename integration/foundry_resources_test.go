//go:build linux

package integration

// This file tests Foundry resources that are added as named providers.

import (
	"net/http"
	"testing"
)

const foundryChatPath = "/openai/v1/chat/completions"

func TestSecondResourceSharesTheSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	east := s.startFakeServer(az.requireToken(serveFoundryResource))
	s.runPks("providers", "add", "east", "--kind", "foundry", "--base-url", east.URL+"/openai/v1/").
		assertSuccess("default model is notes")
	assertContains(t, s.runPks("models").assertSuccess().stdout, "notes ★", "east/notes ★")

	tokensBefore := len(az.entra.getSecrets("access"))
	run := s.launch("run", s.writeReporter("reporter"))
	assertResponse(t, run.post("/chat/completions", `{"model":"notes"}`), 200)
	assertResponse(t, run.post("/chat/completions", `{"model":"east/notes"}`), 200)
	assertEqual(t, "calls",
		[]int{len(az.getRequests(foundryChatPath)), len(east.getRequests(foundryChatPath))}, []int{1, 1})
	assertEqual(t, "tokens fetched", len(az.entra.getSecrets("access"))-tokensBefore, 1)

	assertResponse(t, s.launchProxiedTool("foundry", "--provider", "east").post(foundryChatPath, `{}`), 200)
	assertEqual(t, "requests of the bound tool", len(east.getRequests(foundryChatPath)), 2)

	s.runPks("providers", "select", "east", "--default", "judge").assertSuccess()
	assertEqual(t, "defaults", []string{s.readStore().Foundry.Choices.Default, s.readStore().Defaults["east"]},
		[]string{"notes", "judge"})
	assertContains(t, s.runPks("models", "--role", "text").assertSuccess().stdout, "east/judge ★")

	s.runPks("providers", "remove", "foundry").assertSuccess("east has no key")
	s.runPks("models").assertFailure(exitFailure, "east: there is no Foundry sign-in", foundryHint)
	assertContains(t, s.runPks("providers", "status").assertSuccess().stdout, "there is no Foundry sign-in")
	s.runPks("run", "true").assertSuccess()
}

func TestAddReportsResourceInaccessibleToSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	addResource := func(url string) commandResult {
		return s.runPks("providers", "add", "east", "--kind", "foundry", "--base-url", url)
	}
	otherTenant := s.startFakeServer(newJSONHandler(400,
		`{"error":{"message":"Tenant provided in token does not match resource token"}}`))
	addResource(otherTenant.URL).assertFailure(exitFailure, "no Foundry sign-in", foundryHint, "--stdin")
	s.signInToFoundry()
	s.runPks("providers", "add", "azure").assertFailure(exitUsage, "--base-url")
	addResource("http://plain.example").assertFailure(exitUsage, "https")
	addResource(otherTenant.URL).assertFailure(exitFailure, "a different tenant")
	addResource(s.startFakeServer(newAzureErrorHandler(401, "PermissionDenied")).URL).assertSuccess("warning", "role")
}

func (s *testEnvironment) startKeyAuthResource() *fakeServer {
	return s.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Api-Key") != validKey && extractAPIKey(r) != validKey {
			newAzureErrorHandler(401, "401")(w, r)
			return
		}
		serveFoundryResource(w, r)
	})
}

func TestResourceKeyIsSentInEachServiceHeader(t *testing.T) {
	s := newTestEnvironment(t)
	resource := s.startKeyAuthResource()
	s.runPksWithInput("wrong-key", "providers", "add", "azure", "--base-url", resource.URL, "--stdin").
		assertFailure(exitFailure, "rejected the key")
	s.addProvider("azure", "--base-url", resource.URL).assertSuccess()
	run := s.launchProxiedTool("foundry")
	for path, expected := range map[string][]string{
		foundryChatPath: {validKey, "", ""}, "/anthropic/v1/messages": {"", "", "Bearer " + validKey},
		speechPath: {validKey, validKey, ""},
	} {
		run.runSubtest(path, func(t *testing.T, run *session) {
			run.post(path, `{}`)
			sentHeader := resource.lastRequest().Header
			assertEqual(t, path, []string{
				sentHeader.Get("Api-Key"), sentHeader.Get("Ocp-Apim-Subscription-Key"), sentHeader.Get("Authorization"),
			}, expected)
		})
	}
}

func TestAzureEnvironmentVariablesWorkWithoutStore(t *testing.T) {
	s := newTestEnvironment(t)
	resource := s.startKeyAuthResource()
	s.env["AZURE_OPENAI_API_KEY"] = validKey
	s.runPks("run", "--model", "azure/notes", "true").assertFailure(exitFailure, "pks providers add azure")
	s.env["AZURE_OPENAI_ENDPOINT"] = resource.URL + "/"
	run := s.launch("run", "--model", "azure/notes", s.writeReporter("reporter"))
	assertResponse(t, run.post("/chat/completions", `{"model":"any"}`), 200, "Edited")
	assertEqual(t, "the child's key", run.env["AZURE_OPENAI_API_KEY"], run.token)
	s.assertNoStore()

	s.runPks("providers", "add", "azure", "--from-env").assertSuccess()
	assertEqual(t, "record", s.readStore().Keys["azure"],
		keyRecord{Kind: "foundry", Position: 1, Key: validKey, BaseURL: resource.URL})
}

func TestProviderOfAnotherKindMayBeNamedAzure(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("azure", []string{"big"}, "--kind", compatibleKind)
	s.runPksWithInput(newKey, "providers", "add", "azure", "--force", "--stdin").assertSuccess()
	assertEqual(t, "kind", s.readStore().Keys["azure"].Kind, compatibleKind)
	assertContains(t, s.runPks("models").assertSuccess().stdout, "big")
}
