//go:build linux

package integration

// This file tests the hints that pks foundry prints when Azure rejects a request, and that following each hint
// resolves the error.

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

// extractInitCommand returns the pks foundry init command from the first hint in failure.stderr that contains one.
func (s *testEnvironment) extractInitCommand(failure commandResult) string {
	s.Helper()
	for line := range strings.Lines(failure.stderr) {
		if i := strings.Index(line, foundryHint); i >= 0 && strings.Contains(line, "hint: ") {
			return strings.TrimSpace(line[i:])
		}
	}
	s.Fatalf("no hint in stderr contains pks foundry init:\n%s", failure.stderr)
	return ""
}

// requireSignInForARM rejects ARM token requests with errorResponse until the user signs in again. If
// requiresARMScope is true, that sign-in must request the ARM scope.
func (e *fakeEntra) requireSignInForARM(errorResponse entraError, requiresARMScope bool) {
	var isSatisfied atomic.Bool
	e.handlePath("/organizations/oauth2/v2.0/devicecode", func(w http.ResponseWriter, r *http.Request) {
		isSatisfied.Store(!requiresARMScope || strings.HasPrefix(r.PostFormValue("scope"), armAudience))
		e.handleRequest(w, r)
	})
	e.handlePath(entraTokenPath, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.PostFormValue("scope"), armAudience) && !isSatisfied.Load() {
			errorResponse.ServeHTTP(w, r)
			return
		}
		e.handleRequest(w, r)
	})
}

func TestARMPolicyHintResolvesErrorAndPreservesSelection(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	s.runPks("foundry", "select", "--enable", "notes,judge", "--decision", "judge", "--fetch-key").assertSuccess()
	original := s.readStore().Foundry.Choices
	const unknownErrorCode = 539999
	for errorCode, requiresARMScope := range map[int]bool{
		70043:            false,
		53003:            false,
		50076:            true,
		50158:            true,
		53000:            true,
		53001:            true,
		unknownErrorCode: true,
	} {
		s.runSubtest(fmt.Sprint("AADSTS", errorCode), func(t *testing.T, s *testEnvironment) {
			az.entra.requireSignInForARM(entraError{400, "interaction_required", errorCode}, requiresARMScope)
			s.runPks("foundry", "token").assertSuccess()
			s.runPks("foundry", "select", "--fetch-key").assertFailure(exitFailure, "hint: pks foundry init\n")
			failure := s.runPks("foundry", "select", "--resource", "studio").
				assertFailure(exitFailure, fmt.Sprint(errorCode), "Azure Resource Manager")
			assertNotContains(t, s.runShell(s.extractInitCommand(failure)).assertSuccess("renewing").stderr, "warning")
			s.runPks("foundry", "select", "--resource", "studio").assertSuccess()
			assertEqual(t, "choices", s.readStore().Foundry.Choices, original)
		})
	}
}

func TestARMPolicyHintResolvesErrorForEndpointSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.runPks("foundry", "init", "--device-code", "--endpoint", az.URL).assertSuccess()
	az.entra.requireSignInForARM(entraError{400, "invalid_grant", 70043}, true)
	s.runPks("foundry", "init").assertSuccess("already signed in")
	s.runShell(s.extractInitCommand(s.runPks("foundry", "select", "--resource", "studio").assertFailure(exitFailure))).
		assertSuccess("signed in to studio")
	s.runPks("foundry", "select", "--resource", "studio").assertSuccess()
}

func TestUnsatisfiablePolicyIsReportedAndModelsRemainUsable(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.entra.updateSettings(func(e *entraSettings) {
		e.rejections[armAudience] = entraError{400, "invalid_grant", 53003}
	})
	s.runPks("foundry", "init").assertSuccess("warning", "Conditional Access", "managed device")
	failure := s.runPks("foundry", "init", "--force", "--device-code").assertFailure(exitFailure, "Conditional Access")
	_, hint, _ := strings.Cut(failure.stderr, "the resource's URL: ")
	s.runShell(strings.Replace(hint, "URL", az.URL, 1)).assertSuccess("signed in to " + az.URL)

	az.entra.updateSettings(func(e *entraSettings) { e.rejections[projectAudience] = entraMFARequired })
	s.runPks("foundry", "token", "--scope", projectAudience).assertFailure(exitFailure,
		"az login --scope "+projectAudience, "init --force --tenant organizations --azure-cli")
}

func TestResourceWithoutSubdomainIsRejectedWithHint(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	for _, message := range []string{
		"Please provide an authentication key.",
		"Please provide a custom subdomain for token authentication, otherwise API key is required.",
	} {
		az.handlePath("/openai/deployments",
			newJSONHandler(400, `{"error":{"code":"BadRequest","message":"`+message+`"}}`))
		s.runPks("foundry", "init", "--device-code").
			assertFailure(exitFailure, "no custom subdomain",
				"--name studio --resource-group ai --subscription sub-1 --custom-domain",
				"--kind foundry --base-url "+az.URL)
	}
	// pks identifies a regional endpoint by its host name and sends no request to it. The fake proxy would record such
	// a request.
	proxy := s.startFakeServer(okHandler)
	s.env["HTTPS_PROXY"] = proxy.URL
	failure := s.runPks("foundry", "init", "--device-code", "--endpoint", "https://westus.api.cognitive.example").
		assertFailure(exitFailure, "no custom subdomain")
	assertEqual(t, "requests", len(proxy.getRequests("")), 0)
	s.assertNoStore()
	az.handlePath("/openai/deployments", serveFoundryResource)
	s.runShell(s.extractInitCommand(failure)).assertSuccess("signed in to studio")
}

func TestInitDetectsRoleLimitedToOpenAI(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	const countTokensPath, transcriptionsPath = "/anthropic/v1/messages/count_tokens", "/speechtotext/transcriptions"
	az.handlePath("/openai/deployments",
		newJSONHandler(200, `{"data":[{"id":"writer","model":"claude-sonnet-4-5","status":"succeeded"}]}`))
	az.handlePath(countTokensPath, newAzureErrorHandler(401, "PermissionDenied")).
		handlePath(transcriptionsPath, newAzureErrorHandler(401, "PermissionDenied"))
	limitedRoleResult := s.runPks("foundry", "init", "--device-code").
		assertSuccess("warning: Claude and Speech on studio cannot be accessed", `"Cognitive Services User"`)
	assertNotContains(t, limitedRoleResult.stderr, "OpenAI User")
	az.handlePath(countTokensPath, az.requireToken(okHandler))
	s.runPks("foundry", "init").assertSuccess("warning: Speech on studio")
	az.handlePath(transcriptionsPath, az.requireToken(okHandler))
	assertNotContains(t, s.runPks("foundry", "init").assertSuccess().stderr, "warning")
}

func TestNetworkAndAudienceErrorsOmitRoleHint(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	for hint, errorHandler := range map[string]http.HandlerFunc{
		"private network": newJSONHandler(403,
			`{"error":{"code":"403","message":"Public access is disabled. Please configure private endpoint."}}`),
		"firewall": newJSONHandler(403,
			`{"error":{"code":"403","message":"Access denied due to Virtual Network/Firewall rules."}}`),
		"AZURE_AUTHORITY_HOST": newJSONHandler(401,
			`{"statusCode":401,"message":"Unauthorized. Access token is missing, invalid, audience is incorrect `+
				`(https://cognitiveservices.azure.us), or have expired."}`),
	} {
		s.runSubtest(hint, func(t *testing.T, s *testEnvironment) {
			az.handlePath("/openai/deployments", errorHandler)
			assertNotContains(t, s.runPks("foundry", "init").assertSuccess("warning", hint).stderr, "role")
		})
	}
}

func TestInitWithDifferentSettingsRequiresForce(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.addResource("sub-1", "lab", "AIServices", az.URL+"/lab")
	const initCommand = "pks foundry init --device-code --tenant " + entraTenant +
		" --subscription sub-1 --resource studio"
	s.runShell(initCommand).assertSuccess()
	original := s.readStore().Foundry
	for _, line := range []string{
		initCommand,
		"pks foundry init -t Ada@Contoso.example --subscription research --resource STUDIO",
		"pks foundry init --endpoint " + az.URL + "/openai/v1/",
	} {
		s.runShell(line).assertSuccess("already signed in")
	}
	s.setServicePrincipal()
	for line, setting := range map[string]string{
		"pks foundry init --tenant " + entraGuestTenant:            "tenant",
		"pks foundry init --subscription sub-2":                    "subscription",
		"pks foundry init --resource lab":                          "resource",
		"pks foundry init --endpoint " + az.URL + "/lab":           "endpoint",
		"pks foundry init --service-principal":                     "sign-in method",
		"AZURE_AUTHORITY_HOST=" + az.arm.URL + " pks foundry init": "authority host",
	} {
		s.runSubtest(setting, func(t *testing.T, s *testEnvironment) {
			s.runShell(line).assertFailure(exitFailure, "a different "+setting, "--force")
		})
	}
	az.entra.expireSignIns()
	s.runPks("foundry", "init", "--resource", "lab").assertFailure(exitFailure, "--force")
	assertEqual(t, "sign-in", s.readStore().Foundry.SignIn.ID, original.SignIn.ID)
	s.runShell(initCommand).assertSuccess("renewing")
	assertEqual(t, "choices", s.readStore().Foundry.Choices, original.Choices)

	const servicePrincipalCommand = "pks foundry init --service-principal --resource lab"
	s.runShell(servicePrincipalCommand + " --force").assertSuccess("signed in to lab")
	s.runShell(servicePrincipalCommand).assertSuccess("already signed in")
	s.runShell("AZURE_CLIENT_SECRET=the-rotated-secret "+servicePrincipalCommand).
		assertFailure(exitFailure, "a different client secret", "--force")
}

func TestAuthorityHostMayOmitScheme(t *testing.T) {
	s := newTestEnvironment(t)
	az, resource := s.startFakeAzure(), s.startFakeServer(newModelListHandler("notes"))
	// A managed identity sign-in sends no request to the authority host.
	s.env["AZURE_AUTHORITY_HOST"] = "login.microsoftonline.us"
	s.runPks("foundry", "init", "--managed-identity", "--endpoint", resource.URL).assertSuccess()
	assertEqual(t, "audience", az.getAudience(resource.lastRequest().Request), "https://cognitiveservices.azure.us")
	s.env["AZURE_AUTHORITY_HOST"] = "https://login.microsoftonline.us/"
	s.runPks("foundry", "init").assertSuccess("already signed in")
}

func TestTildeInSignInPathsExpandsToHomeDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.startFakeAzure()
	s.setServicePrincipal()
	s.writeFile("pod-token", entraAssertion)
	s.env["AZURE_FEDERATED_TOKEN_FILE"], s.env["BROWSER"] = "~/pod-token", "~/browser"
	s.runPks("foundry", "init", "--workload-identity").assertSuccess()
	delete(s.env, "AZURE_FEDERATED_TOKEN_FILE")
	s.runPks("foundry", "token").assertSuccess()
	s.spawn("foundry", "init", "--force")
	s.waitForBrowserURL()
}

func TestSlowAzureCLIProvidesToken(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.installFakeAzureCLI(az)
	s.writeScript("bin/az", `sleep 11; echo '{"accessToken":"`+az.entra.issueAccessToken(cognitiveAudience)+
		`","expires_on":4102444800}'`)
	s.runPks("foundry", "init", "--azure-cli", "--endpoint", az.URL).assertSuccess("default model notes")
}
