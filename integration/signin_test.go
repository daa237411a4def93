//go:build linux

package integration

// This file tests the Azure sign-in methods.

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func TestBrowserSignInStoresRefreshTokenAndSelection(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	signInProcess := s.spawn("foundry", "init", "--tenant", "ada@"+entraTenant)
	authorizeURL := s.waitForBrowserURL()
	assertEqual(t, "path", authorizeURL.Path, "/"+entraTenant+"/oauth2/v2.0/authorize")

	callbackURL := authorizeURL.Query().Get("redirect_uri")
	assertResponse(t, s.followRedirects(callbackURL+"/favicon.ico"), 400)
	assertResponse(t, s.followRedirects(callbackURL+"/?code=stray&state=other"), 400)
	assertResponse(t, s.followRedirects(authorizeURL.String()), 200, "close this tab")
	signInProcess.wait().assertSuccess(authorizeURL.String(), "signed in to studio", "default model notes")

	record := s.readStore().Foundry
	assertEqual(t, "choices", record.Choices, foundryChoices{
		SubscriptionID: "sub-1", SubscriptionName: "Research", ResourceID: studioResourceID, ResourceName: "studio",
		Endpoint: az.URL,
		Enabled:  []string{"vectors", "notes", "judge"}, Default: "notes",
	})
	assertEqual(t, "refresh token", record.SignIn.RefreshToken, az.entra.getLatestSecret("refresh"))
}

func TestDeviceCodePollingRetriesOnPendingOutageAndSlowDown(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.entra.updateSettings(func(e *entraSettings) {
		e.pollErrors = []string{"authorization_pending", "temporarily_unavailable", "slow_down"}
	})
	// Like Entra, this handler issues no token to a client that ignores slow_down.
	var pollCount atomic.Int32
	var slowDownTime atomic.Pointer[time.Time]
	az.entra.handlePath(entraTokenPath, func(w http.ResponseWriter, r *http.Request) {
		if now := time.Now(); pollCount.Add(1) == 3 {
			slowDownTime.Store(&now)
		} else if startTime := slowDownTime.Load(); startTime != nil && now.Sub(*startTime) < 5*time.Second {
			entraError{400, "polled_too_soon", 70016}.ServeHTTP(w, r)
			return
		}
		az.entra.handleRequest(w, r)
	})
	terminal := s.startTerminal("exec pks foundry init --device-code --yes")
	terminal.expectOutput("https://login.example/device", entraUserCode, "Waiting for the sign-in").wait().
		assertSuccess("signed in to studio")
}

func TestDeviceCodeFailuresStoreNothing(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	runSignIn := func() commandResult { return s.runPks("foundry", "init", "--device-code") }
	for _, code := range []string{"authorization_declined", "expired_token"} {
		az.entra.updateSettings(func(e *entraSettings) { e.pollErrors = []string{code} })
		assertNotContains(t, runSignIn().assertFailure(exitFailure, code, "nothing was changed").stderr, "Trace ID")
	}
	az.entra.updateSettings(func(e *entraSettings) {
		e.codeLifetime, e.pollErrors = 1, slices.Repeat([]string{"authorization_pending"}, 100)
	})
	runSignIn().assertFailure(exitFailure, "the device code expired")
	s.assertNoStore()
}

func TestDeviceCodePollingPausesAfterOutage(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.entra.updateSettings(func(e *entraSettings) { e.codeLifetime = 3 })
	az.entra.handlePath(entraTokenPath, entraUnavailable.ServeHTTP)
	s.runPks("foundry", "init", "--device-code").assertFailure(exitFailure, "unreachable or overloaded")
	assertEqual(t, "polls within the retry delay after a 503", len(az.entra.getRequests(entraTokenPath)), 1)
	s.assertNoStore()
}

func TestDeviceCodeRequestFailuresStoreNothing(t *testing.T) {
	s := newTestEnvironment(t)
	s.startFakeAzure().entra.handlePath("/organizations/oauth2/v2.0/devicecode", okHandler)
	s.runPks("foundry", "init", "--device-code").assertFailure(exitFailure, "contains no device code")
	s.runPks("foundry", "init", "--device-code", "--tenant", "nobody.example").assertFailure(exitFailure, "AADSTS90002")
	s.assertNoStore()
}

func TestServicePrincipalSignInStoresValidCredentials(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	for _, name := range []string{"AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"} {
		s.setServicePrincipal()
		s.env[name] = " "
		s.runPks("foundry", "init", "--service-principal").assertFailure(exitFailure, name+" is not set")
	}
	s.env["AZURE_CLIENT_SECRET"] = "not-the-secret"
	s.runPks("foundry", "init", "--service-principal").assertFailure(exitFailure, "AADSTS7000215")
	s.assertNoStore()

	s.setServicePrincipal()
	s.runPks("foundry", "init", "--service-principal").assertSuccess("signed in to studio")
	originalStore := s.readFile(storeJSONPath)
	// Only pks foundry init reads these variables.
	for _, name := range []string{
		"AZURE_TENANT_ID",
		"AZURE_CLIENT_ID",
		"AZURE_CLIENT_SECRET",
		"AZURE_AUTHORITY_HOST",
		"PKS_ARM_URL",
	} {
		s.env[name] = "changed"
	}
	assertEqual(t, "audience", az.entra.getAudience(s.runPks("foundry", "token").assertSuccess().stdout),
		cognitiveAudience)
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
	s.runPks("foundry", "select", "--fetch-key").assertSuccess()
}

func TestSignInValidatesInputBeforeAnyRequest(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	for line, expected := range map[string]string{
		"--tenant ../other":                           "not a tenant",
		"--tenant ..":                                 "not a tenant",
		"--device-code --service-principal":           "cannot be used together",
		"--endpoint https://a.example --resource one": "cannot be used together",
		"--azure-cli --workload-identity":             "cannot be used together",
		"--client-id one":                             "--managed-identity --client-id one",
		"--endpoint http://a.example":                 "https",
	} {
		s.runSubtest(line, func(t *testing.T, s *testEnvironment) {
			s.runShell("pks foundry init "+line).assertFailure(exitUsage, expected)
		})
	}
	for _, name := range []string{"AZURE_AUTHORITY_HOST", "PKS_ARM_URL"} {
		s.runShell(name+"=http://a.example pks foundry init").assertFailure(exitFailure, name, "https")
	}
	assertEqual(t, "requests", len(az.entra.getRequests("")), 0)
}

func TestAbortedSignInDoesNotModifyStore(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	originalStore := s.readFile(storeJSONPath)

	interruptedProcess := s.spawn("foundry", "init", "--force")
	s.waitForBrowserURL()
	interruptedProcess.sendSignal(syscall.SIGINT)
	interruptedProcess.wait().assertFailure(exitBySIGINT)

	declinedProcess := s.spawn("foundry", "init", "--force")
	query := s.waitForBrowserURL().Query()
	s.followRedirects(query.Get("redirect_uri") + "/?" +
		url.Values{"state": query["state"], "error": {"access_denied"}, "error_description": {"no\x1b[2J"}}.Encode())
	declinedProcess.wait().assertFailure(exitFailure, `access_denied: no\x1b[2J`)

	const forceInitCommand = "exec pks foundry init --force --device-code"
	s.startTerminal(forceInitCommand).expectOutput("Choices").sendKeys("\n").expectOutput("Choice [").
		sendKeys("\x03").wait().assertFailure(exitBySIGINT)
	s.startTerminal(forceInitCommand).expectOutput("Choices").sendKeys("\x04").wait().
		assertFailure(exitFailure, "unexpected end of input")
	az.arm.handlePath("/subscriptions", newAzureErrorHandler(403, "AuthorizationFailed"))
	s.runShell(forceInitCommand).assertFailure(exitFailure, "AuthorizationFailed", "--endpoint")
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
}

func TestInitReportsValidSignInAndRenewsExpiredSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	s.runPks("foundry", "select", "--enable", "notes,judge", "--decision", "judge", "--fetch-key").assertSuccess()
	originalRecord := s.readStore().Foundry
	s.runPks("foundry", "init").assertSuccess("already signed in to studio")
	assertEqual(t, "sign-in", s.readStore().Foundry.SignIn.ID, originalRecord.SignIn.ID)

	az.entra.expireSignIns()
	s.runPks("foundry", "token").assertFailure(exitFailure, "has expired", "hint: pks foundry init\n")
	s.runPks("foundry", "select", "--default", "judge").assertFailure(exitFailure, "has expired")
	delete(s.env, "AZURE_AUTHORITY_HOST")
	s.runPks("foundry", "init").assertSuccess("renewing", entraUserCode)
	assertEqual(t, "choices", s.readStore().Foundry.Choices, originalRecord.Choices)
	s.runPks("foundry", "token").assertSuccess()
}

func TestThrottlingAndOutagesAreNotReportedAsExpiry(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	originalStore := s.readFile(storeJSONPath)
	redirectTarget := s.startFakeServer(okHandler)
	for name, errorHandler := range map[string]http.Handler{
		"throttling":                     entraThrottled,
		"outage":                         entraUnavailable,
		"invalid_grant with status 429":  entraError{429, "invalid_grant", 70000},
		"HTML error":                     newJSONHandler(502, "<html>Bad gateway</html>"),
		"captive portal":                 newJSONHandler(200, "<html>Log in to the Wi-Fi</html>"),
		"no token":                       okHandler,
		"control character in the token": newJSONHandler(200, `{"access_token":"a\u001b[2Jb"}`),
		"redirect":                       http.RedirectHandler(redirectTarget.URL, http.StatusTemporaryRedirect),
		"dropped connection":             http.HandlerFunc(abortConnection),
	} {
		s.runSubtest(name, func(t *testing.T, s *testEnvironment) {
			az.entra.handlePath(entraTokenPath, errorHandler.ServeHTTP)
			for _, command := range []string{"token", "init"} {
				assertNotContains(t, s.runPks("foundry", command).assertFailure(exitFailure, "try again").stderr,
					"expired", "foundry init")
			}
		})
	}
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
	assertEqual(t, "redirects followed", len(redirectTarget.getRequests("")), 0)
}

func TestRejectionForOneResourceIsNotReportedAsExpiry(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	az.entra.updateSettings(func(e *entraSettings) { e.rejections[armAudience] = entraMFARequired })
	assertNotContains(t, s.runPks("foundry", "init", "--device-code").
		assertFailure(exitFailure, "AADSTS50076", "--endpoint").stderr, "expired")
	s.runPks("foundry", "init", "--device-code", "--endpoint", az.URL).assertSuccess()
	for _, line := range []string{"token --scope " + armAudience, "select --resource studio"} {
		assertNotContains(t, s.runShell("pks foundry "+line).
			assertFailure(exitFailure, "AADSTS50076", "Azure Resource Manager").stderr, "expired")
	}
	az.entra.updateSettings(func(e *entraSettings) {
		e.rejections[armAudience] = entraError{400, "interaction_required", 50078}
	})
	assertNotContains(t, s.runPks("foundry", "select", "--resource", "studio").assertFailure(exitFailure,
		"hint: pks foundry init --force --tenant organizations --device-code\n").stderr, "expired")
	az.entra.updateSettings(func(e *entraSettings) { e.rejections[cognitiveAudience] = entraMFARequired })
	s.runPks("foundry", "token").assertFailure(exitFailure, "has expired")
}

func TestTokenCommandPrintsOnlyAccessToken(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("foundry", "token").assertFailure(exitFailure, "hint: pks foundry init\n")
	az := s.signInToFoundry()
	for scope, expected := range map[string]string{
		"":                                     cognitiveAudience,
		"--scope " + armAudience + "/.default": armAudience,
		"-s " + projectAudience + "/":          projectAudience,
	} {
		s.runSubtest(expected, func(t *testing.T, s *testEnvironment) {
			tokenResult := s.runShell("pks foundry token " + scope).assertSuccess()
			assertEqual(t, "stdout", tokenResult.stdout+tokenResult.stderr, az.entra.getLatestSecret("access")+"\n")
			assertEqual(t, "audience", az.entra.getAudience(tokenResult.stdout), expected)
		})
	}
	s.runPks("foundry", "token", "--scope", "https://unknown.example").assertFailure(exitFailure, "invalid_scope")
	assertNotContains(t, string(encodeJSON(s.readStore())), az.entra.getSecrets("access")...)
}

func TestBrowserCommandAcceptsArgumentsAndInheritsNoKey(t *testing.T) {
	s := newTestEnvironment(t)
	s.startFakeAzure()
	s.env["OPENAI_API_KEY"] = compatibleKey
	s.env["BROWSER"] = s.writeScript("wrapper", `echo "$1 $3 $OPENAI_API_KEY" > args; exec ./browser "$2"`) +
		" --new %s --last"
	s.spawn("foundry", "init")
	s.waitForBrowserURL()
	assertEqual(t, "arguments", strings.Fields(s.readFile("args")), []string{"--new", "--last"})
}

func TestSignInOpensWindowsBrowserUnderWSL(t *testing.T) {
	s := newTestEnvironment(t)
	s.startFakeAzure()
	s.writeScript("bin/xdg-open", "exit 3")
	s.writeScript("bin/rundll32.exe", `[ "$1" = url.dll,FileProtocolHandler ] && exec "$HOME/browser" "$2"`)
	delete(s.env, "BROWSER")
	s.env["PATH"], s.env["WSL_DISTRO_NAME"] = s.resolvePath("bin")+":"+s.env["PATH"], "Debian"
	signInProcess := s.spawn("foundry", "init")
	s.followRedirects(s.waitForBrowserURL().String())
	signInProcess.wait().assertSuccess("signed in to studio")
}

func TestSignInWithoutTerminalOrBrowserUsesShortTimeout(t *testing.T) {
	s := newTestEnvironment(t)
	s.startFakeAzure()
	delete(s.env, "BROWSER")
	s.env["PATH"] = s.resolvePath("nowhere")
	signInProcess := s.spawn("foundry", "init")
	waitUntil(t, "pks prints the timeout warning", func() bool {
		return strings.Contains(signInProcess.stderr.String(), "times out after 20 seconds")
	})
	s.followRedirects(strings.Split(signInProcess.stderr.String(), "\n")[1])
	signInProcess.wait().assertSuccess("--service-principal", "signed in to studio")
}

// installFakeAzureCLI writes an az script that reads its default tenant from the file "tenant" and logs its
// invocations to the file "calls". The script is first on PATH, so the real az never runs.
func (s *testEnvironment) installFakeAzureCLI(az *fakeAzure) {
	s.writeFile("tenant", entraTenant)
	s.writeScript("bin/az", fmt.Sprintf(`echo "$PWD $*" >> "$HOME/calls"; read tenant < "$HOME/tenant"
[ "$tenant" ] || { echo "ERROR: Please run 'az login' to setup account." >&2; exit 1; }
case $6 in %s) token='%s';; %s) token='%s';; esac
echo '{"accessToken":"'$token'","expires_on":%d,"tenant":"'${8:-$tenant}'","tokenType":"Bearer"}'`,
		cognitiveAudience, az.entra.issueAccessToken(cognitiveAudience), armAudience,
		az.entra.issueAccessToken(armAudience), distantExpiryUnix))
	s.env["PATH"] = s.resolvePath("bin") + ":" + s.env["PATH"]
}

func TestAzureCLISignInProvidesTokens(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.runShell("PATH=/nowhere exec "+getPksBinary()+" foundry init --azure-cli").
		assertFailure(exitFailure, "Azure CLI", "not found", "install")
	s.installFakeAzureCLI(az)
	s.writeFile("tenant", "")
	s.runPks("foundry", "init", "--azure-cli").assertFailure(exitFailure, "to setup account", "hint: az login\n")
	s.assertNoStore()

	s.writeFile("tenant", entraTenant)
	s.writeFile("calls", "")
	s.runPks("foundry", "init", "--azure-cli").assertSuccess("signed in to studio")
	const callPrefix = "/ account get-access-token -o json --resource "
	assertEqual(t, "calls", s.readFile("calls"), callPrefix+cognitiveAudience+"\n"+callPrefix+armAudience+"\n")
	s.assertSignInIsUsable(az, "azure-cli")

	s.writeFile("tenant", entraGuestTenant)
	s.runPks("foundry", "token").assertSuccess()
	assertEqual(t, "az receives the original tenant",
		strings.HasSuffix(s.readFile("calls"), " --tenant "+entraTenant+"\n"), true)
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	for _, resource := range []string{"--debug", "a%26calc"} {
		assertIdentityError(t, run.requestIdentityToken("resource="+resource), 400, "only letters")
	}

	s.writeFile("tenant", "")
	s.runPks("foundry", "init").assertFailure(exitFailure, "hint: az login\n", "--force")
	s.runPks("foundry", "init", "--device-code").assertSuccess("replacing the sign-in")
	s.assertFoundryModels("vectors,notes,judge", "notes", "judge")
}

func TestAzureCLIErrorsReportTheirCause(t *testing.T) {
	s := newTestEnvironment(t)
	s.installFakeAzureCLI(s.startFakeAzure())
	const token = "az-token-0123456789"
	for script, expected := range map[string]string{
		`yes WARNING: old | head -n 99 >&2; echo ERROR: AADSTS50076 >&2; exit 1`: "hint: az login --scope " +
			cognitiveAudience,
		`echo '{"accessToken":"` + token + `"}'; echo ` + token + ` >&2; exit 1`: "no token: " + redactedMarker,
		`exec /nowhere/python`: "hint: install it",
		`echo Welcome`:         "hint: run this command to display the error: az account",
	} {
		s.runSubtest(expected, func(t *testing.T, s *testEnvironment) {
			s.writeScript("bin/az", script)
			s.runPks("foundry", "init", "--azure-cli").assertFailure(exitFailure, "Azure CLI", expected)
		})
	}
	s.assertNoStore()
}

// assertSignInIsUsable tests each feature that uses the sign-in, and asserts that no feature writes a token to the
// store.
func (s *testEnvironment) assertSignInIsUsable(az *fakeAzure, method string) {
	s.Helper()
	assertContains(s.T, s.runPks("foundry", "status").assertSuccess().stdout, method, "studio")
	assertEqual(s.T, "audience", az.entra.getAudience(s.runPks("foundry", "token").assertSuccess().stdout),
		cognitiveAudience)
	s.runPks("foundry", "select", "--decision", "judge", "--fetch-key").assertSuccess()
	run := s.launch("exec",
		s.writeTool(reporterScript, newRequiredCapability(newProviderOption("foundry", gatewayVariables)), capability{
			ID: "identity", Required: true,
			Providers: []providerOption{newProviderOption("foundry", identityVariables)},
		}))
	assertResponse(s.T, run.post(decisionPath, "{}"), 200)
	assertResponse(s.T, run.get("/pks/v1/models"), 200, `"notes"`)
	identity := decodeJSON[map[string]string](s.T, run.requestIdentityToken("resource="+armAudience).body)
	assertEqual(s.T, "audience", az.entra.getAudience(identity["access_token"]), armAudience)
	assertNotContains(s.T, string(encodeJSON(s.readStore())),
		append(az.entra.getSecrets(""), entraAssertion, appServiceSecret)...)
}

func TestVMIdentitySignInUsesMetadataService(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.runPks("foundry", "init", "--managed-identity", "--client-id", "other").
		assertFailure(exitFailure, "metadata service", "Identity not found", "--client-id")
	s.assertNoStore()

	var isUpdated atomic.Bool
	az.metadata.handlePath(metadataPath, func(w http.ResponseWriter, r *http.Request) {
		if !isUpdated.Swap(true) {
			w.WriteHeader(http.StatusGone)
			return
		}
		az.serveIdentity(w, r)
	})
	s.runPks("foundry", "init", "--managed-identity", "--client-id", entraAppID).assertSuccess("signed in to studio")
	s.assertSignInIsUsable(az, "managed-identity")
	assertEqual(t, "identity", az.metadata.lastRequest().URL.Query().Get("client_id"), entraAppID)
	assertEqual(t, "requests to Entra", len(az.entra.getRequests("")), 0)

	az.metadata.handlePath(metadataPath, okHandler)
	s.runPks("foundry", "token").assertFailure(exitFailure, "metadata service", "contains no valid access token")
	az.metadata.handlePath(metadataPath, http.NotFound)
	s.runPks("foundry", "token").assertFailure(exitFailure, "404", "only on Azure")
	az.metadata.handlePath(metadataPath, abortConnection)
	s.runPks("foundry", "token").assertFailure(exitFailure, "metadata service", "only on Azure")
}

func TestAppServiceSignInUsesIdentityEndpoint(t *testing.T) {
	s := newTestEnvironment(t)
	az, proxy := s.startFakeAzure(), s.startFakeServer(okHandler)
	// Go bypasses HTTP_PROXY for 127.0.0.1 and localhost, but not for the upper-case LOCALHOST.
	s.env["HTTP_PROXY"] = proxy.URL
	s.env["IDENTITY_ENDPOINT"], s.env["IDENTITY_HEADER"] =
		strings.Replace(az.metadata.URL, "127.0.0.1", "LOCALHOST", 1)+appServicePath, "an-outdated-header"
	assertNotContains(t, s.runPks("foundry", "init", "--managed-identity").
		assertFailure(exitFailure, "IDENTITY_ENDPOINT", "Not accepted").stderr, "outdated")
	s.env["IDENTITY_HEADER"] = appServiceSecret
	s.runPks("foundry", "init", "--managed-identity").assertSuccess()
	s.assertSignInIsUsable(az, "managed-identity")
	assertEqual(t, "requests to the proxy and to the VM's service",
		len(proxy.getRequests(""))+len(az.metadata.getRequests(metadataPath)), 0)

	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	assertResponse(t, run.requestIdentityToken(""), 200, fmt.Sprintf(`"expires_on":"%d"`, distantExpiryUnix))
}

func TestNestedPksSignsInThroughItsParent(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	tool := s.writeTool(`export PKS_HOME=inner; pks foundry init --managed-identity && pks foundry token`,
		newRequiredCapability(newProviderOption("foundry", identityVariables)))
	assertEqual(t, "audience", az.entra.getAudience(s.runPks("exec", tool).assertSuccess("signed in to studio").stdout),
		cognitiveAudience)
	assertEqual(t, "requests to the metadata service", len(az.metadata.getRequests("")), 0)
}

func TestNationalCloudUsesCloudSpecificScopes(t *testing.T) {
	s := newTestEnvironment(t)
	az, resource := s.startFakeAzure(), s.startFakeServer(newModelListHandler("notes"))
	// A managed identity sign-in sends no request to the authority host.
	s.env["AZURE_AUTHORITY_HOST"] = "https://login.microsoftonline.us/"
	s.runPks("foundry", "init", "--managed-identity", "--endpoint", resource.URL).assertSuccess()
	delete(s.env, "AZURE_AUTHORITY_HOST")
	assertResponse(t, s.launchProxiedTool("foundry").get("/x"), 200)
	assertEqual(t, "audience", az.getAudience(resource.lastRequest().Request), "https://cognitiveservices.azure.us")
}

func TestWorkloadIdentitySignInUsesFederatedTokenFile(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.startFakeAzure()
	s.env["AZURE_TENANT_ID"], s.env["AZURE_CLIENT_ID"] = entraTenant, entraAppID
	runSignIn := func() commandResult { return s.runPks("foundry", "init", "--workload-identity") }
	runSignIn().assertFailure(exitFailure, "AZURE_FEDERATED_TOKEN_FILE is not set")
	s.env["AZURE_FEDERATED_TOKEN_FILE"] = "pod-token"
	s.writeFile("pod-token", "\n")
	runSignIn().assertFailure(exitFailure, "pod-token", "empty")
	s.writeFile("pod-token", "another-pods-token")
	assertNotContains(t, runSignIn().assertFailure(exitFailure, "AADSTS700213", "federated credential").stderr,
		"another-pods-token")
	s.assertNoStore()

	s.writeFile("pod-token", entraAssertion+"\r\n")
	runSignIn().assertSuccess("signed in to studio")
	delete(s.env, "AZURE_FEDERATED_TOKEN_FILE")
	s.assertSignInIsUsable(az, "workload-identity")
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	assertResponse(t, run.requestIdentityToken(""), 200)
	s.writeFile("pod-token", entraAssertion+"-next")
	assertResponse(t, run.requestIdentityToken("resource="+armAudience), 200)
	assertEqual(t, "assertion", az.entra.lastForm().Get("client_assertion"), entraAssertion+"-next")
	requireNoError(t, os.Remove(s.resolvePath("pod-token")))
	assertIdentityError(t, run.requestIdentityToken("resource="+projectAudience), 400, s.resolvePath("pod-token"),
		"pks foundry init")
}
