//go:build linux

package integration

// This file tests the renewal of access tokens, and the identity endpoint that provides them to a child process.

import (
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestProxyCatalogAndIdentityEndpointShareOneRefresh(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	initialCount := len(az.entra.getRequests(""))
	requestReceived, release := az.entra.blockNextTokenRequest()
	run := s.launch("exec",
		s.writeTool(reporterScript, newRequiredCapability(newProviderOption("foundry", gatewayVariables)), capability{
			ID: "identity", Required: true,
			Providers: []providerOption{newProviderOption("foundry", identityVariables)},
		}))
	s.waitForEvent(requestReceived) // pks starts the token refresh before any request requires the token.

	var waitGroup sync.WaitGroup
	for range 8 {
		waitGroup.Go(func() { assertEqual(t, "proxy status", run.post(decisionPath, "{}").status, 200) })
		waitGroup.Go(func() { assertEqual(t, "catalog status", run.get("/pks/v1/models").status, 200) })
		waitGroup.Go(func() { assertEqual(t, "identity endpoint status", run.requestIdentityToken("").status, 200) })
	}
	release()
	waitGroup.Wait()
	assertResponse(t, run.post(decisionPath, "{}"), 200)
	assertEqual(t, "refreshes", len(az.entra.getRequests(""))-initialCount, 1)
}

func TestAccessTokenIsReplacedBeforeItExpires(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.entra.updateSettings(func(e *entraSettings) { e.tokenLifetime = 1 })
	run := s.launchProxiedTool("foundry")
	captureAuthorization := func() string {
		assertResponse(t, run.post(decisionPath, "{}"), 200)
		return az.lastRequest().Header.Get("Authorization")
	}
	firstAuthorization := captureAuthorization()
	waitUntil(t, "the token is replaced", func() bool { return captureAuthorization() != firstAuthorization })
}

func TestRejectedTokenIsReplacedWithoutRetryingRequest(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	run := s.launchProxiedTool("foundry")
	assertResponse(t, run.post(decisionPath, "{}"), 200)
	az.entra.expireTokens()
	assertResponse(t, run.post(decisionPath, "{}"), 401, "PermissionDenied")
	assertResponse(t, run.post(decisionPath, "{}"), 200)
	assertEqual(t, "requests", len(az.getRequests(decisionPath)), 3)
}

func TestExpiredSignInIsReportedAtLaunchAndRenewableDuringRun(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.entra.expireSignIns()
	originalStore := s.readFile(storeJSONPath)
	run := s.launchProxiedTool("foundry", "--quiet")
	waitUntil(t, "pks prints the sign-in warning", func() bool {
		return strings.Contains(run.stderr.String(), "pks foundry init")
	})
	assertResponse(t, run.post(decisionPath, "{}"), 502, "foundry", "has expired", "pks foundry init")
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)

	s.runPks("foundry", "init").assertSuccess("renewing")
	assertResponse(t, run.post(decisionPath, "{}"), 200)

	s.runPks("providers", "remove", "foundry").assertSuccess()
	az.entra.expireTokens()
	assertResponse(t, run.post(decisionPath, "{}"), 401)
	assertResponse(t, run.post(decisionPath, "{}"), 502, "no Foundry sign-in")
}

func TestEachRotatedRefreshTokenIsStored(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	for range 2 {
		previousToken := az.entra.getLatestSecret("refresh")
		s.runPks("foundry", "token").assertSuccess()
		assertEqual(t, "redeemed refresh token", az.entra.lastForm().Get("refresh_token"), previousToken)
		assertEqual(t, "stored refresh token", s.readStore().Foundry.SignIn.RefreshToken,
			az.entra.getLatestSecret("refresh"))
	}
}

func TestTokenRotationPreservesConcurrentStoreChanges(t *testing.T) {
	t.Parallel()
	for commandLine, isSameSignIn := range map[string]bool{
		"pks providers remove foundry":           false,
		"pks foundry init --force --device-code": false,
		"pks foundry select --decision judge":    true,
	} {
		t.Run(commandLine, func(t *testing.T) {
			s := newTestEnvironment(t)
			az := s.signInToFoundry()
			requestReceived, release := az.entra.blockNextTokenRequest()
			refreshProcess := s.spawn("foundry", "token")
			s.waitForEvent(requestReceived)
			s.runShell(commandLine).assertSuccess()
			expected := s.readStore().Foundry
			release()
			refreshProcess.wait().assertSuccess()

			actual := s.readStore().Foundry
			if isSameSignIn {
				expected.SignIn.RefreshToken, expected.SignIn.RefreshedAt =
					az.entra.getLatestSecret("refresh"), actual.SignIn.RefreshedAt
			}
			assertEqual(t, "record", actual, expected)
		})
	}
}

func TestUnsavedRefreshTokenWarnsAndIsRetainedInMemory(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	originalStore := s.readFile(storeJSONPath)
	s.writeFile(storeJSONPath+".new/blocking-file", "")
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	assertResponse(t, run.requestIdentityToken(""), 200)
	unsavedToken := az.entra.getLatestSecret("refresh")
	assertResponse(t, run.requestIdentityToken("resource="+armAudience), 200)
	assertEqual(t, "redeemed refresh token", az.entra.lastForm().Get("refresh_token"), unsavedToken)
	run.stop().assertSuccess("warning", "not saved")
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
}

func TestTokenForAnotherResourceIsNotSentUpstream(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.handlePath("/x", newJSONHandler(401, "{}"))
	run := s.launchProxiedTool("foundry")
	assertResponse(t, run.get("/x"), 401)
	s.runPks("foundry", "init", "--force", "--yes", "--device-code", "--endpoint",
		s.startFakeServer(newModelListHandler()).URL).assertSuccess()
	assertResponse(t, run.get("/x"), 502, "another resource")
	assertEqual(t, "requests", len(az.getRequests("/x")), 1)
}

func TestMissingRoleAndRevokedTokenEachCauseOneRenewal(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	az.handlePath("/denied", newAzureErrorHandler(401, "PermissionDenied"))
	initialCount := len(az.entra.getRequests(""))
	run := s.launchProxiedTool("foundry")
	for range 10 {
		assertResponse(t, run.get("/denied"), 401)
		assertResponse(t, run.post(decisionPath, "{}"), 200)
	}
	assertEqual(t, "token requests", len(az.entra.getRequests(""))-initialCount, 2)

	az.entra.expireTokens()
	assertResponse(t, run.post(decisionPath, "{}"), 401)
	assertResponse(t, run.post(decisionPath, "{}"), 200)
}

func TestProjectPathsUseProjectScope(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	const agentsPath = "/api/projects/example/agents"
	az.handlePath(agentsPath, okHandler)
	run := s.launchProxiedTool("foundry")
	for path, expected := range map[string]string{agentsPath: projectAudience, decisionPath: cognitiveAudience} {
		assertResponse(t, run.post(path, "{}"), 200)
		assertEqual(t, path, az.getAudience(az.lastRequest().Request), expected)
	}
}

func newRetryAfterHandler(seconds string, next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Retry-After", seconds)
		next.ServeHTTP(w, r)
	}
}

func TestEntraIsNotContactedUntilRetryAfterElapses(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	var mu sync.Mutex
	var requestTimes []time.Time
	az.entra.handlePath(entraTokenPath, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if requestTimes = append(requestTimes, time.Now()); len(requestTimes) > 1 {
			az.entra.handleRequest(w, r)
			return
		}
		newRetryAfterHandler("1", entraError{429, "temporarily_unavailable", 90055})(w, r)
	})
	az.handlePath("/api/projects/example", okHandler)
	run := s.launchProxiedTool("foundry")
	waitUntil(t, "pks retries the token request for any scope", func() bool {
		return run.get("/api/projects/example").status == 200 || run.post(decisionPath, "{}").status == 200
	})
	mu.Lock()
	defer mu.Unlock()
	if delay := requestTimes[1].Sub(requestTimes[0]); delay < time.Second {
		t.Errorf("the second token request was sent after %v, expected at least 1s", delay)
	}
}

var identityVariables = map[string]string{"IDENTITY_ENDPOINT": "{imds:endpoint}", "IDENTITY_HEADER": "{imds:header}"}

// requestIdentityToken requests a token from the identity endpoint as the Azure SDKs do.
func (s *session) requestIdentityToken(query string) httpResponse {
	return s.sendIdentityRequest(http.MethodGet, s.env["IDENTITY_ENDPOINT"]+"?api-version=2019-08-01&"+query,
		s.env["IDENTITY_HEADER"])
}

func (s *session) sendIdentityRequest(method, endpointURL string, headers ...string) httpResponse {
	request, err := http.NewRequestWithContext(s.Context(), method, endpointURL, nil)
	if err != nil {
		panic(err)
	}
	request.Header["X-IDENTITY-HEADER"] = headers
	return sendRequest(s.T, request)
}

func assertIdentityError(t *testing.T, actual httpResponse, status int, texts ...string) {
	t.Helper()
	assertResponse(t, actual, status)
	message := decodeJSON[struct{ Message string }](t, actual.body).Message
	assertEqual(t, "message is not empty", message != "", true)
	assertContains(t, message, texts...)
}

func TestIdentityEndpointAuthorizesOnlyChildProcess(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	bypassVariables := []string{
		"IDENTITY_SERVER_THUMBPRINT", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_CERTIFICATE_PATH",
		"AZURE_TOKEN_CREDENTIALS",
	}
	for _, name := range bypassVariables {
		s.env[name] = "dev"
	}
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	for _, name := range bypassVariables {
		assertEqual(t, name, run.env[name], "")
	}
	endpointURL, secret := run.env["IDENTITY_ENDPOINT"], run.env["IDENTITY_HEADER"]
	submatches := regexp.MustCompile(`^(http://127\.0\.0\.1:\d+/)\w{26,}/$`).FindStringSubmatch(endpointURL)
	if submatches == nil {
		t.Fatalf("IDENTITY_ENDPOINT %q does not match the expected format", endpointURL)
	}
	rootURL := submatches[1]

	assertResponse(t, run.sendIdentityRequest("GET", endpointURL, secret), 200, "access_token")
	assertResponse(t, run.sendIdentityRequest("GET", rootURL+"msi/token", secret), 200, "access_token")
	assertResponse(t, run.sendIdentityRequest("GET", endpointURL), 200, "access_token")
	assertIdentityError(t, run.sendIdentityRequest("GET", rootURL), 403)
	assertIdentityError(t, run.sendIdentityRequest("GET", endpointURL+"below"), 403)
	for _, wrongSecret := range []string{"", secret[1:], secret + "0"} {
		assertIdentityError(t, run.sendIdentityRequest("GET", endpointURL, wrongSecret), 403)
		assertIdentityError(t, run.sendIdentityRequest("GET", rootURL, wrongSecret), 403)
	}
	assertIdentityError(t, run.sendIdentityRequest("POST", endpointURL, secret), 405)

	s.env["AZURE_TOKEN_CREDENTIALS"] = "ManagedIdentityCredential"
	otherRun := s.launch("exec", s.resolvePath("tool"))
	assertEqual(t, "credential chain that uses the identity endpoint", otherRun.env["AZURE_TOKEN_CREDENTIALS"],
		"ManagedIdentityCredential")
	assertIdentityError(t, otherRun.sendIdentityRequest("GET", otherRun.env["IDENTITY_ENDPOINT"], secret), 403)
}

func TestIdentityEndpointUsesAppServiceResponseFormat(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	const lifetime = 4321
	az.entra.updateSettings(func(e *entraSettings) { e.tokenLifetime = lifetime })
	startTime := time.Now().Unix()
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	for resource, audience := range map[string]string{
		"": cognitiveAudience, armAudience: armAudience, armAudience + "/": armAudience,
		projectAudience + "/.default": projectAudience, projectAudience + "/.default/": projectAudience,
	} {
		run.runSubtest("resource="+resource, func(t *testing.T, run *session) {
			actual := run.requestIdentityToken("resource=" + url.QueryEscape(resource))
			assertResponse(t, actual, 200)
			assertEqual(t, "Cache-Control", actual.header.Get("Cache-Control"), "no-store")
			fields := decodeJSON[map[string]string](t, actual.body)
			assertEqual(t, "audience", az.entra.getAudience(fields["access_token"]), audience)
			if expires, _ := strconv.ParseInt(fields["expires_on"], 10, 64); expires < startTime+lifetime ||
				expires > time.Now().Unix()+lifetime {
				t.Errorf("expires_on is %q, expected a lifetime of %d seconds from a time after %d",
					fields["expires_on"], lifetime, startTime)
			}
			if resource == "" {
				resource = cognitiveAudience
			}
			assertEqual(t, "fields", fields, map[string]string{
				"access_token": fields["access_token"], "expires_on": fields["expires_on"], "resource": resource,
				"token_type": "Bearer",
			})
		})
	}
}

// The Azure SDKs fail immediately on HTTP 400 and retry on HTTP 503.
func TestIdentityErrorStatusIndicatesWhetherToRetry(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	assertIdentityError(t, s.launch("exec", s.writeBoundTool(compatibleKind, identityVariables)).
		requestIdentityToken(""), 400, "pks foundry init")

	az := s.signInToFoundry()
	run := s.launch("exec", s.writeBoundTool("foundry", identityVariables))
	assertResponse(t, run.requestIdentityToken(""), 200)
	assertIdentityError(t, run.requestIdentityToken("resource=https://unknown.example"), 400, "invalid_scope")
	assertIdentityError(t, run.requestIdentityToken("resource=one+two"), 400, "single")
	az.entra.updateSettings(func(e *entraSettings) { e.rejections[armAudience] = entraTokenExpiredError })
	assertIdentityError(t, run.requestIdentityToken("resource="+armAudience), 400, "has expired", "pks foundry init")
	az.entra.updateSettings(func(e *entraSettings) { e.rejections[armAudience] = entraThrottled })
	throttled := run.requestIdentityToken("resource=" + armAudience)
	assertIdentityError(t, throttled, 503, "AADSTS50196")
	assertEqual(t, "Retry-After", throttled.header.Get("Retry-After"), "5")
}

func TestIdentityEndpointListensOnSpecifiedPort(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	tool := s.writeBoundTool("foundry", identityVariables)
	// The test retries because another test may bind the port after portListener closes and before pks binds it.
	waitUntil(t, "pks binds the port", func() bool {
		portListener, err := net.Listen("tcp4", "127.0.0.1:0")
		requireNoError(t, err)
		_, port, _ := net.SplitHostPort(portListener.Addr().String())
		s.runPks("exec", tool, "--port", port).assertFailure(exitFailure, "cannot use port "+port)
		portListener.Close()
		result := s.runPks("exec", tool, "--port", port)
		if strings.Contains(result.stderr, "cannot use port") {
			return false
		}
		assertContains(t, result.parseChildReport().env["IDENTITY_ENDPOINT"], "http://127.0.0.1:"+port+"/")
		return true
	})
}
