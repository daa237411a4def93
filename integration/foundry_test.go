//go:build linux

package integration

// This file tests pks foundry init, select, status and models.

import (
	"bytes"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/net/websocket"
)

func (s *testEnvironment) assertFoundryModels(enabledModels, defaultModel, decisionModel string) {
	s.Helper()
	c := s.readStore().Foundry.Choices
	assertEqual(s.T, "enabled, default and decision models",
		[]string{strings.Join(c.Enabled, ","), c.Default, c.Decision},
		[]string{enabledModels, defaultModel, decisionModel})
}

func TestAmbiguousUnattendedSignInListsCandidates(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.addSubscription("sub-2", "Sales\x1b[2J", "Warned")
	az.addResource("sub-1", "speech", "AIServices", az.URL)
	az.addResource("sub-1", "plain", "AIServices", "http://plain.example")
	runSignIn := func(options string) commandResult { return s.runShell("pks foundry init --device-code " + options) }

	assertNotContains(t, runSignIn("").
		assertFailure(exitFailure, "Research (sub-1)", `Sales\x1b[2J (sub-2)`, "--subscription").stderr, "Closed")
	assertNotContains(t, runSignIn("--subscription research").
		assertFailure(exitFailure, "studio", "speech", "--resource").stderr, "vision")
	runSignIn("--subscription sub-2").assertFailure(exitFailure, "no Foundry resource")
	runSignIn("--subscription sub-1 --resource missing").assertFailure(exitFailure, `"missing"`, "studio")
	runSignIn("--subscription sub-1 --resource plain").assertFailure(exitFailure, "https")
	s.assertNoStore()

	runSignIn("--subscription SUB-1 --resource Speech").assertSuccess("Speech does not require a")
	s.assertFoundryModels("", "", "")
}

func TestSignInPromptsOnTerminal(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.addSubscription("sub-2", "Sales", "Enabled")
	az.addResource("sub-1", "speech", "AIServices", az.URL)
	terminal := s.startTerminal("exec pks foundry init --device-code")
	terminal.expectOutput("1) Research", "2) Sales", "Choice [1]").sendKeys("7\n").
		expectOutput("from 1 to 2", "Choice [1]").sendKeys("\n")
	terminal.expectOutput("1) studio", "2) speech", "Choice [1]").sendKeys("Studio\n")
	terminal.expectOutput("1) vectors", "text->embedding", "[all]").sendKeys("2, judge\n")
	terminal.expectOutput("Default model", "Choice [1]").sendKeys("\n").expectOutput("Decision model", "Choice [3]").
		sendKeys("2\n").wait().assertSuccess("signed in")
	s.assertFoundryModels("notes,judge", "notes", "judge")

	// pks foundry select uses the stored values as defaults, so pressing Enter changes nothing.
	terminal = s.startTerminal("exec pks foundry select")
	for _, prompt := range []string{"Choice [1]", "Choice [1]", "[2,3]", "Choice [1]", "Choice [2]"} {
		terminal.expectOutput(prompt).sendKeys("\n")
	}
	terminal.wait().assertSuccess("using studio")
	s.assertFoundryModels("notes,judge", "notes", "judge")
}

func TestEndpointSignInDoesNotCallARM(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	for _, path := range []string{
		"/api/projects/example",
		"/openai/deployments/notes/chat/completions?api-version=2025-01-01-preview",
	} {
		s.runPks("foundry", "init", "-f", "--device-code", "--endpoint", az.URL+path).assertSuccess()
		assertEqual(t, "endpoint", s.readStore().Foundry.Choices.Endpoint, az.URL)
	}
	s.assertFoundryModels("vectors,notes,judge", "notes", "")
	s.runPks("foundry", "select", "--fetch-key").assertFailure(exitFailure, "identified only by its endpoint")

	az.handlePath("/openai/deployments", newAzureErrorHandler(404, "NotFound"))
	s.runPks("foundry", "init", "-f", "--device-code", "--endpoint", az.URL).
		assertSuccess("warning", "cannot be listed")
	s.runPks("foundry", "select", "--default", "unlisted").assertSuccess("not validated")
	s.assertFoundryModels("", "unlisted", "")
	assertEqual(t, "ARM requests", len(az.arm.getRequests("")), 0)
}

func TestARMPaginationRejectsOtherOrigins(t *testing.T) {
	s := newTestEnvironment(t)
	az, otherOrigin := s.startFakeAzure(), s.startFakeServer(okHandler)
	az.arm.handlePath("/subscriptions",
		newJSONHandler(200, `{"value":[],"nextLink":"`+otherOrigin.URL+`/subscriptions"}`))
	s.runPks("foundry", "init", "--device-code").assertFailure(exitFailure, "another origin")
	assertEqual(t, "requests to the other origin", len(otherOrigin.getRequests("")), 0)
}

func TestSelectChangesOnlySpecifiedSettings(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("foundry", "select").assertFailure(exitFailure, "hint: pks foundry init\n")
	s.signInToFoundry()
	for _, step := range []struct{ options, enabledModels, defaultModel, decisionModel string }{
		{
			options: "--decision JUDGE", enabledModels: "vectors,notes,judge", defaultModel: "notes",
			decisionModel: "judge",
		},
		{options: "--enable vectors,notes", enabledModels: "vectors,notes", defaultModel: "notes"},
		{options: "--default judge", enabledModels: "vectors,notes,judge", defaultModel: "judge"},
		{options: "--enable notes", enabledModels: "notes", defaultModel: "notes"},
		{options: "--default none", enabledModels: "notes"},
		{options: "--decision judge", enabledModels: "notes,judge", decisionModel: "judge"},
		{options: "--resource studio", enabledModels: "notes,judge", decisionModel: "judge"},
		{options: "--decision none --default notes", enabledModels: "notes,judge", defaultModel: "notes"},
	} {
		s.runSubtest(step.options, func(t *testing.T, s *testEnvironment) {
			s.runShell("pks foundry select " + step.options).assertSuccess()
			s.assertFoundryModels(step.enabledModels, step.defaultModel, step.decisionModel)
		})
	}
	s.runPks("foundry", "select", "--default", "nots").assertFailure(exitFailure, `"nots"`, "vectors, notes, judge")
	s.runPks("foundry", "select", "--enable", "notes", "--decision", "judge").assertFailure(exitFailure, "--enable")
	s.assertFoundryModels("notes,judge", "notes", "")
}

func TestResourceKeyIsClearedWhenResourceChanges(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	tool := s.writeBoundTool("foundry", map[string]string{
		"KEY": "{apikey}", "BASE": "{endpoint:openai}", "MODEL": "{model:fast}", "JUDGE": "{model:decision}",
	}, "fast", "decision")
	assertEqual(t, "key", s.runPks("exec", tool).assertSuccess("--fetch-key").parseChildReport().env["KEY"], "")
	s.runPks("foundry", "select", "--fetch-key", "--decision", "judge").assertSuccess()
	env := s.runPks("exec", tool).parseChildReport().env
	assertEqual(t, "variables", []string{env["KEY"], env["BASE"], env["MODEL"], env["JUDGE"]},
		[]string{foundryResourceKey, az.URL + "/openai/v1", "notes", "judge"})

	az.addResource("sub-1", "lab", "AIServices", az.URL+"/lab", "draft=gpt-5.2")
	s.runPks("foundry", "select", "--resource", "lab", "--fetch-key").assertFailure(exitFailure, "nothing was changed")
	assertEqual(t, "resource", s.readStore().Foundry.Choices.ResourceName, "studio")
	s.runPks("foundry", "select", "--resource", "lab").assertSuccess("using lab")
	s.assertFoundryModels("draft", "draft", "")
	assertEqual(t, "key", s.readStore().Foundry.Choices.ResourceKey, "")
}

func TestSelectDoesNotRestoreRemovedSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	requestReceived, release := az.entra.blockNextTokenRequest()
	selectProcess := s.spawn("foundry", "select", "--decision", "judge")
	s.waitForEvent(requestReceived)
	s.runPks("providers", "remove", "foundry").assertSuccess()
	release()
	selectProcess.wait().assertFailure(exitFailure, "removed by another process")
	assertEqual(t, "sign-in", s.readStore().Foundry, nil)
}

func TestFoundryStatusSendsNoRequests(t *testing.T) {
	s := newTestEnvironment(t)
	assertContains(t, s.runPks("foundry", "status").assertSuccess("pks foundry init").stdout, "Not signed in")
	az := s.signInToFoundry()
	countRequests := func() int {
		return len(az.getRequests("")) + len(az.arm.getRequests("")) + len(az.entra.getRequests(""))
	}
	initialRequestCount := countRequests()
	assertContains(t, s.runPks("foundry", "status").assertSuccess().stdout, "device-code", "Research", "studio", az.URL,
		"vectors, notes, judge")
	s.runPks("providers", "status").assertSuccess()
	s.runPks("exec", "--dry-run", s.writeBoundTool("foundry", gatewayVariables)).assertSuccess()
	assertEqual(t, "requests", countRequests(), initialRequestCount)
}

func TestFoundryCatalogListsDeploymentsAndFallsBackToARM(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	s.runPks("foundry", "select", "--enable", "notes,judge", "--decision", "judge").assertSuccess()
	listModels := func(options ...string) []model {
		return decodeJSON[struct{ Data []model }](t,
			s.runPks(append([]string{"foundry", "models", "--json"}, options...)...).assertSuccess().stdout).Data
	}
	armRequestCount := len(az.arm.getRequests(""))
	notesModel := model{
		ID: "notes", Object: "model", Created: 1767225600, OwnedBy: "foundry", Name: "gpt-5.2",
		Architecture: architecture{"text->text", []string{"text"}, []string{"text"}},
		PKS: modelMetadata{
			Provider: "foundry", Kind: "foundry", Route: "notes", Enabled: true, Default: true, Roles: []string{"text"},
			Status: "succeeded",
			Model:  baseModel{Name: "gpt-5.2"}, Capabilities: map[string]bool{"chat_completion": true},
			Limit: tokenLimit{Context: 272_000, Output: 128_000},
		},
	}
	models := listModels()
	assertEqual(t, "notes", models[1], notesModel)
	assertEqual(t, "vectors is enabled", models[0].PKS.Enabled, false)
	assertEqual(t, "vectors", models[0].Architecture.Modality, "text->embedding")
	assertEqual(t, "judge", models[2].PKS.Status, "creating")
	assertEqual(t, "decision models", listModels("--role", "decision"), models[2:])
	assertEqual(t, "ARM requests", len(az.arm.getRequests("")), armRequestCount)

	az.handlePath("/openai/deployments", newAzureErrorHandler(404, "NotFound")).
		handlePath("/openai/models", newAzureErrorHandler(500, "Broken"))
	notesModel.Created, notesModel.PKS.Model.Version, notesModel.PKS.Capabilities = 0, "1", nil
	assertEqual(t, "notes from ARM", listModels("--role", "text"), []model{notesModel})
	az.arm.handlePath(studioResourceID+"/deployments", newAzureErrorHandler(403, "AuthorizationFailed"))
	s.runPks("foundry", "models").assertFailure(exitFailure, "NotFound", "AuthorizationFailed")
}

func TestDecisionRoutePreservesContentLength(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	run := s.launchProxiedTool("foundry")
	requestBody := `{"input":"` + strings.Repeat("x", 1<<20) + `"}`
	assertResponse(t, run.post(decisionPath, requestBody), 200)
	assertEqual(t, "Content-Length", az.lastRequest().ContentLength, int64(len(requestBody)))
	assertEqual(t, "body is complete", az.lastRequest().body == requestBody, true)

	chunkedRequest := run.newRequest(http.MethodPost, decisionPath, io.MultiReader(strings.NewReader("{}")))
	assertResponse(t, sendRequest(t, chunkedRequest), 400, "no_content_length_header")
}

func TestRealtimeSocketRemainsOpenAfterTokenExpiry(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	run := s.launchProxiedTool("foundry")
	config, err := websocket.NewConfig("ws"+strings.TrimPrefix(run.url, "http")+realtimePath, run.url)
	requireNoError(t, err)
	config.Header.Set("Authorization", "Bearer "+run.token)
	socket, err := config.DialContext(t.Context())
	requireNoError(t, err)
	defer socket.Close()

	az.entra.expireTokens()
	assertResponse(t, run.post(decisionPath, "{}"), 401)
	assertResponse(t, run.post(decisionPath, "{}"), 200)
	var echoed string
	requireNoError(t, websocket.Message.Send(socket, "still here"))
	requireNoError(t, websocket.Message.Receive(socket, &echoed))
	assertEqual(t, "echo", echoed, "still here")
}

func TestDictateExampleTranscribesAndEditsText(t *testing.T) {
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("the example requires python3")
	}
	s := newTestEnvironment(t)
	examplePath, err := filepath.Abs("../examples/dictate")
	requireNoError(t, err)
	audio := string(bytes.Repeat([]byte{0, 0xff, '\r', '\n'}, 500_000))
	s.writeFile("memo.wav", audio)
	s.runPks("exec", examplePath, "memo.wav").assertFailure(exitFailure, "hint: pks foundry init\n")

	az := s.signInToFoundry()
	assertEqual(t, "text", s.runPks("exec", examplePath, "memo.wav").assertSuccess().stdout, "um, 2000000 bytes\n")
	upload := az.lastRequest()
	assertEqual(t, "the audio upload is complete", strings.Contains(upload.body, audio), true)
	assertEqual(t, "Content-Length", upload.ContentLength, int64(len(upload.body)))
	assertEqual(t, "edited text", s.runPks("exec", "--with", "text", "--model", "tidy=notes", examplePath,
		"memo.wav").assertSuccess().stdout, "Edited.\n")
	assertContains(t, az.lastRequest().body, `"notes"`, "um, 2000000 bytes")

	s.runPks("exec", examplePath, "missing.wav").assertFailure(exitFailure, "dictate: ", "missing.wav")
	az.entra.expireSignIns()
	s.runPks("exec", examplePath, "memo.wav").assertFailure(exitFailure, "dictate: HTTP 502", "pks foundry init")
}

func TestInitReportsResourceAccessErrors(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.handlePath("/openai/deployments",
		newJSONHandler(400,
			`{"error":{"code":"Tenant provided in token does not match resource token",`+
				`"message":"Token tenant a does not match resource tenant."}}`))
	s.runPks("foundry", "init", "--device-code", "--endpoint", az.URL).
		assertFailure(exitFailure, "a different tenant", "--tenant")
	assertEqual(t, "requests to the metadata service", len(az.metadata.getRequests("")), 0)
	s.runPks("foundry", "init", "--managed-identity", "--endpoint", az.URL).
		assertFailure(exitFailure, "only in its home tenant")
	s.assertNoStore()

	az.handlePath("/openai/deployments", newAzureErrorHandler(401, "PermissionDenied"))
	s.runPks("foundry", "init", "--device-code").
		assertSuccess("warning: models on studio cannot be accessed yet", "Azure AI User")
	az.handlePath("/openai/deployments", newAzureErrorHandler(404, "NotFound")).
		handlePath("/openai/models", newAzureErrorHandler(403, "AccessDenied"))
	s.runPks("foundry", "init").assertSuccess("already signed in", "firewall")
	az.handlePath("/openai/models", newModelListHandler())
	assertNotContains(t, s.runPks("foundry", "init").assertSuccess("already signed in").stderr, "warning")
	assertEqual(t, "requests to the metadata service", len(az.metadata.getRequests("")), 1)
}

func TestInitReauthenticatesWhenARMRequiresMFA(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	const claims = `{"access_token":{"capolids":{"essential":true,"values":["policy-1"]}}}`
	var hasMFA atomic.Bool
	az.entra.handlePath(entraTokenPath, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.PostFormValue("scope"), armAudience) && !hasMFA.Load() {
			newJSONHandler(400,
				`{"error":"interaction_required","error_codes":[50076],"claims":`+string(encodeJSON(claims))+`}`)(w, r)
			return
		}
		az.entra.handleRequest(w, r)
	})
	initProcess := s.spawn("foundry", "init")
	s.followRedirects(s.waitForBrowserURL().String())
	browserURL := s.waitForBrowserURL()
	assertEqual(t, "second sign-in", []string{browserURL.Query().Get("scope"), browserURL.Query().Get("claims")},
		[]string{armAudience + "/.default offline_access", claims})
	hasMFA.Store(true)
	s.followRedirects(browserURL.String())
	initProcess.wait().assertSuccess("multi-factor", "signed in to studio")
}

func TestInitFindsSubscriptionTenant(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	for _, id := range []string{entraTenant, "closed.example", entraGuestTenant} {
		az.addARMEntries("/tenants", `{"tenantId":"`+id+`"}`)
	}
	var homeTenantSubscriptions atomic.Value
	homeTenantSubscriptions.Store("")
	az.arm.handlePath("/subscriptions", func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.Header.Get("Authorization"), entraGuestTenant) {
			az.serveARM(w, r)
			return
		}
		newJSONHandler(200, `{"value":[`+homeTenantSubscriptions.Load().(string)+`]}`)(w, r)
	})
	s.runPks("foundry", "init", "--device-code", "--tenant", entraTenant).assertFailure(exitFailure,
		"Research is in the tenant", "hint: pks foundry init --force --tenant "+entraGuestTenant+" --device-code")
	s.assertNoStore()
	s.runPks("foundry", "init", "--device-code").assertSuccess("closed.example was skipped", "signed in to studio")
	assertContains(t, s.runPks("foundry", "token").assertSuccess().stdout, entraGuestTenant)

	// This subscription is delegated by a tenant in which the user has no account.
	homeTenantSubscriptions.Store(`{"subscriptionId":"sub-2","displayName":"Sales","tenantId":"closed.example"}`)
	az.addResource("sub-2", "lab", "AIServices", az.URL)
	s.runPks("foundry", "init", "--device-code", "--force").assertSuccess("signed in to lab")
	assertEqual(t, "tenant", s.readStore().Foundry.SignIn.Tenant, "organizations")
	s.startTerminal("exec pks foundry init --device-code --force").
		expectOutput("1) Sales", "2) Research", "Choice [1]").sendKeys("\x04").wait().assertFailure(exitFailure)
}

func TestInitRetriesThrottledRequests(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	throttleOnce := func(next http.HandlerFunc) http.HandlerFunc {
		var wasThrottled atomic.Bool
		return func(w http.ResponseWriter, r *http.Request) {
			if r.PostFormValue("device_code") == "" && !wasThrottled.Swap(true) {
				newRetryAfterHandler("1", newAzureErrorHandler(429, "TooManyRequests"))(w, r)
				return
			}
			next(w, r)
		}
	}
	az.entra.handlePath(entraTokenPath, throttleOnce(az.entra.handleRequest))
	az.arm.handlePath("/subscriptions", throttleOnce(az.serveARM))
	s.runPks("foundry", "init", "--device-code").assertSuccess("signed in to studio")
}

func TestDefaultModelIsProvisionedChatDeployment(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	var deployments []string
	az.addResource("sub-1", "lab", "AIServices", az.URL)
	for _, d := range []struct{ name, model, state string }{
		{name: "off", model: "gpt-4.1", state: "Disabled"},
		{name: "broken", model: "gpt-4.1", state: "Failed"},
		{name: "soon", model: "gpt-4.1", state: "Creating"},
		{name: "art", model: "Painter-1", state: "Succeeded"},
		{name: "speech-cleanup", model: "gpt-4.1", state: "Succeeded"},
	} {
		az.addARMEntries(strings.Replace(studioResourceID, "studio", "lab", 1)+"/deployments",
			`{"name":"`+d.name+`","properties":{"model":{"name":"`+d.model+`"},"provisioningState":"`+d.state+`"}}`)
		deployments = append(deployments,
			`{"id":"`+d.name+`","model":"`+d.model+`","status":"`+strings.ToLower(d.state)+`"}`)
	}
	az.handlePath("/openai/deployments", newJSONHandler(200, `{"data":[`+strings.Join(deployments, ",")+`]}`))
	az.handlePath("/openai/models",
		newJSONHandler(200,
			`{"data":[{"id":"Painter-1","capabilities":{"chat_completion":false}},`+
				`{"id":"gpt-4.1","capabilities":{"chat_completion":true}}]}`))
	for _, option := range []string{"--endpoint " + az.URL, "--resource lab"} {
		s.runShell("pks foundry init --force --device-code " + option).assertSuccess("default model speech-cleanup")
	}
	s.runPks("foundry", "select", "--enable", "off,art").assertSuccess()
	s.assertFoundryModels("off,art", "", "")
}
