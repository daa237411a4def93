//go:build linux

package integration

// This file implements fakes of Azure and Microsoft Entra ID that validate requests according to the documentation of
// the real services.

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/websocket"
)

const (
	foundryResourceKey = "resource-key-0123456789"
	speechPath         = "/speechtotext/transcriptions:transcribe"
	decisionPath       = "/providers/microsoft/v1/systemone"
	realtimePath       = "/mai/v1/realtime"
	metadataPath       = "/metadata/identity/oauth2/token"
	appServicePath     = "/msi/token/"
	appServiceSecret   = "identity-header-0123456789"
	studioResourceID   = "/subscriptions/sub-1/resourceGroups/ai/providers/Microsoft.CognitiveServices/accounts/studio"
)

// A fakeAzure simulates one tenant. The embedded fakeServer is the Foundry resource "studio", whose deployments are
// "vectors", "notes" (the first chat model) and "judge".
type fakeAzure struct {
	*fakeServer
	entra    *fakeEntra
	arm      *fakeServer
	metadata *fakeServer // metadata serves the VM metadata endpoint, and the App Service endpoint at appServicePath.

	stateMutex sync.Mutex
	armLists   map[string][]string // armLists maps a request path to its JSON list entries.
}

// signInToFoundry starts a fakeAzure and registers Foundry with a device code sign-in.
func (s *testEnvironment) signInToFoundry() *fakeAzure {
	s.Helper()
	az := s.startFakeAzure()
	s.runPks("foundry", "init", "--device-code").assertSuccess()
	return az
}

// startFakeAzure starts a fake tenant and configures pks foundry init to use it. It sets BROWSER to a script that
// writes its URL argument to the file "browser-url".
func (s *testEnvironment) startFakeAzure() *fakeAzure {
	az := &fakeAzure{entra: newFakeEntra(s), armLists: map[string][]string{}}
	az.fakeServer, az.arm = s.startFakeServer(az.requireToken(serveFoundryResource)), s.startFakeServer(az.serveARM)
	az.metadata = s.startFakeServer(az.serveIdentity)
	s.env["AZURE_AUTHORITY_HOST"], s.env["PKS_ARM_URL"] = az.entra.URL+"/", az.arm.URL
	s.env["AZURE_POD_IDENTITY_AUTHORITY_HOST"] = az.metadata.URL
	s.env["BROWSER"] = s.writeScript("browser",
		`printf %s "$1" > "$HOME/browser-url.new" && mv "$HOME/browser-url.new" "$HOME/browser-url"`)

	az.addSubscription("sub-0", "Closed", "Disabled")
	az.addSubscription("sub-1", "Research", "Enabled")
	az.addResource("sub-1", "vision", "ComputerVision", "https://vision.example")
	az.addResource("sub-1", "studio", "AIServices", az.URL, "vectors=text-embedding-3-small", "notes=gpt-5.2",
		"judge=decision-1")
	return az
}

func (az *fakeAzure) addARMEntries(path string, entries ...string) {
	az.stateMutex.Lock()
	defer az.stateMutex.Unlock()
	az.armLists[path] = append(az.armLists[path], entries...)
}

func buildAccountsPath(subscription string) string {
	return "/subscriptions/" + subscription + "/providers/Microsoft.CognitiveServices/accounts"
}

func (az *fakeAzure) addSubscription(id, name, state string) {
	az.addARMEntries("/subscriptions",
		fmt.Sprintf(`{"subscriptionId":%q,"displayName":%s,"state":%q}`, id, encodeJSON(name), state))
	az.addARMEntries(buildAccountsPath(id))
}

// addResource adds a resource to subscription. Each element of deployments has the form NAME=MODEL.
func (az *fakeAzure) addResource(subscription, name, kind, endpoint string, deployments ...string) {
	id := "/subscriptions/" + subscription + "/resourceGroups/ai/providers/Microsoft.CognitiveServices/accounts/" + name
	az.addARMEntries(buildAccountsPath(subscription), fmt.Sprintf(
		`{"id":%q,"name":%q,"kind":%q,"location":"swedencentral",`+
			`"properties":{"endpoint":"https://%[2]s.cognitive.example/","endpoints":{"AI Foundry API":"%[4]s/"}}}`,
		id, name, kind, endpoint))
	az.addARMEntries(id + "/deployments")
	for _, d := range deployments {
		name, modelName, _ := strings.Cut(d, "=")
		az.addARMEntries(id+"/deployments",
			fmt.Sprintf(
				`{"name":%q,"properties":{"provisioningState":"Succeeded",`+
					`"model":{"format":"OpenAI","name":%q,"version":"1"}}}`, name, modelName))
	}
}

// newAzureErrorHandler returns an error handler that echoes the Authorization header, so that every rejection also
// tests redaction.
func newAzureErrorHandler(status int, code string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		writeJSON(w, status,
			fmt.Appendf(nil, `{"error":{"code":%q,"message":"%[1]s for %s"}}`, code, r.Header.Get("Authorization")))
	}
}

func (az *fakeAzure) getAudience(r *http.Request) string {
	token, isBearer := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !isBearer {
		return ""
	}
	return az.entra.getAudience(token)
}

// serveARM serves Azure Resource Manager lists with an empty first page and one entry on each later page.
func (az *fakeAzure) serveARM(w http.ResponseWriter, r *http.Request) {
	az.stateMutex.Lock()
	entries, isList := az.armLists[r.URL.Path]
	az.stateMutex.Unlock()
	version := "2023-05-01"
	if r.URL.Path == "/subscriptions" || r.URL.Path == "/tenants" {
		version = "2022-12-01"
	}
	switch page, _ := strconv.Atoi(r.URL.Query().Get("$skiptoken")); {
	case az.getAudience(r) != armAudience:
		newAzureErrorHandler(401, "InvalidAuthenticationTokenAudience")(w, r)
	case r.URL.Query().Get("api-version") != version:
		newAzureErrorHandler(400, "InvalidApiVersionParameter")(w, r)
	case r.Method == http.MethodPost && r.Header.Get("Content-Length") == "":
		w.WriteHeader(http.StatusLengthRequired)
	case r.Method == http.MethodPost && r.URL.Path == studioResourceID+"/listKeys":
		newJSONHandler(200, `{"key1":"`+foundryResourceKey+`","key2":"secondary"}`)(w, r)
	case r.Method != http.MethodGet || !isList:
		newAzureErrorHandler(404, "ResourceNotFound")(w, r)
	default:
		nextLink := "null"
		if page < len(entries) {
			nextLink = fmt.Sprintf(`"http://%s%s?api-version=%s&%%24skiptoken=%d"`, r.Host, r.URL.Path, version, page+1)
		}
		newJSONHandler(200,
			`{"value":[`+strings.Join(entries[max(page-1, 0):page], "")+`],"nextLink":`+nextLink+`}`)(w, r)
	}
}

func (az *fakeAzure) serveIdentity(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	route := r.Method + " " + r.URL.Path + "?" + query.Get("api-version")
	isVM := route == "GET "+metadataPath+"?2018-02-01" && r.Header.Get("Metadata") == "true"
	isAppService := route == "GET "+appServicePath+"?2019-08-01" &&
		r.Header.Get("X-Identity-Header") == appServiceSecret
	switch {
	case !isVM && !isAppService:
		newJSONHandler(400, `{"statusCode":400,"message":"Not accepted: `+r.Header.Get("X-Identity-Header")+`"}`)(w, r)
	case query.Has("client_id") && query.Get("client_id") != entraAppID:
		newJSONHandler(400, `{"error":"invalid_request","error_description":"Identity not found"}`)(w, r)
	default:
		writeJSON(w, 200, fmt.Appendf(nil,
			`{"access_token":%q,"expires_in":"86399","expires_on":"%d","token_type":"Bearer"}`,
			az.entra.issueAccessToken(query.Get("resource")), distantExpiryUnix))
	}
}

// distantExpiryUnix is the Unix time of the start of the year 2100.
const distantExpiryUnix = 4102444800

// requireToken wraps handler and rejects requests without a valid Cognitive Services token.
func (az *fakeAzure) requireToken(handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if az.getAudience(r) != cognitiveAudience {
			newAzureErrorHandler(401, "PermissionDenied")(w, r)
			return
		}
		handler(w, r)
	}
}

func serveFoundryResource(w http.ResponseWriter, r *http.Request) {
	switch route := r.Method + " " + r.URL.Path + "?" + r.URL.Query().Get("api-version"); route {
	case "GET /openai/deployments?2023-03-15-preview":
		newJSONHandler(200,
			`{"object":"list","data":[{"id":"vectors","model":"text-embedding-3-small","status":"succeeded"},
			{"id":"notes","model":"gpt-5.2","status":"succeeded","created_at":1767225600},
			{"id":"judge","model":"decision-1","status":"creating"}]}`)(w, r)
	case "GET /openai/models?2024-10-21":
		newJSONHandler(200, `{"data":[{"id":"gpt-5.2-2025-12-11","capabilities":{"chat_completion":true}}]}`)(w, r)
	case "POST /openai/v1/chat/completions?":
		newJSONHandler(200, `{"choices":[{"message":{"role":"assistant","content":"Edited."}}]}`)(w, r)
	case "POST " + speechPath + "?2024-11-15":
		audio, _, err := r.FormFile("audio")
		if err != nil || r.FormValue("definition") == "" {
			newAzureErrorHandler(400, "InvalidRequest")(w, r)
			return
		}
		size, _ := io.Copy(io.Discard, audio)
		newJSONHandler(200, fmt.Sprintf(`{"combinedPhrases":[{"text":"um, %d bytes"}]}`, size))(w, r)
	case "POST " + decisionPath + "?":
		if r.ContentLength < 0 {
			newAzureErrorHandler(400, "no_content_length_header")(w, r)
			return
		}
		okHandler(w, r)
	case "GET " + realtimePath + "?":
		websocket.Server{Handler: func(socket *websocket.Conn) { io.Copy(socket, socket) }}.ServeHTTP(w, r)
	default:
		newAzureErrorHandler(404, "NotFound")(w, r)
	}
}

// waitForBrowserURL waits until pks opens the browser and returns the URL that it opened.
func (s *testEnvironment) waitForBrowserURL() *url.URL {
	s.Helper()
	waitUntil(s.T, "pks opens the browser", func() bool { return s.readFile("browser-url") != "" })
	browserURL, err := url.Parse(s.readFile("browser-url"))
	requireNoError(s.T, err)
	s.writeFile("browser-url", "")
	return browserURL
}

// followRedirects sends a GET request to rawURL and follows 302 redirects, as a browser does.
func (s *testEnvironment) followRedirects(rawURL string) httpResponse {
	s.Helper()
	request, err := http.NewRequestWithContext(s.Context(), http.MethodGet, rawURL, nil)
	requireNoError(s.T, err)
	actual := sendRequest(s.T, request)
	if actual.status == http.StatusFound {
		return s.followRedirects(actual.header.Get("Location"))
	}
	return actual
}

func (s *testEnvironment) setServicePrincipal() {
	s.env["AZURE_TENANT_ID"], s.env["AZURE_CLIENT_ID"], s.env["AZURE_CLIENT_SECRET"] =
		entraTenant, entraAppID, entraAppSecret
}

const (
	azureCLIClientID  = "04b07795-8ddb-461a-bbee-02f9e1bf7b46"
	entraTenant       = "contoso.example"
	entraGuestTenant  = "fabrikam.example"
	entraAssertion    = "header.pod-claims.signature"
	entraAppID        = "11111111-2222-3333-4444-555555555555"
	entraAppSecret    = "app~secret+with/odd&marks=0123"
	entraUserCode     = "ABCD1234"
	entraTokenPath    = "/organizations/oauth2/v2.0/token"
	cognitiveAudience = "https://cognitiveservices.azure.com"
	armAudience       = "https://management.azure.com"
	projectAudience   = "https://ai.azure.com"
)

type fakeEntra struct {
	*fakeServer

	stateMutex sync.Mutex
	entraSettings
	// codes maps each authorization code or device code to the request that created it.
	codes         map[string]url.Values
	audiences     map[string]string // audiences maps each valid access token to its audience.
	refreshTokens map[string]bool   // refreshTokens is the set of valid refresh tokens.
	issuedSecrets []string          // issuedSecrets lists every issued secret, oldest first.
}

type entraSettings struct {
	tokenLifetime, codeLifetime int      // Both lifetimes are in seconds.
	pollErrors                  []string // Device code polls return these error codes before they succeed.
	// rejections maps an audience to the error that its token requests return.
	rejections map[string]entraError
}

type entraError struct {
	status     int
	code       string
	aadstsCode int
}

var (
	entraTokenExpiredError = entraError{400, "invalid_grant", 700082}
	entraThrottled         = entraError{400, "invalid_grant", 50196}
	entraMFARequired       = entraError{400, "invalid_grant", 50076}
	entraUnavailable       = entraError{503, "temporarily_unavailable", 90033}
)

// ServeHTTP writes the error and echoes the secrets in the request form, so that every rejection also tests
// redaction.
func (f entraError) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r.ParseForm()
	var fields []string
	for _, name := range []string{
		"refresh_token",
		"client_secret",
		"client_assertion",
		"code",
		"code_verifier",
		"device_code",
	} {
		if value := r.PostForm.Get(name); value != "" {
			fields = append(fields, value, url.QueryEscape(value))
		}
	}
	description := fmt.Sprintf("AADSTS%d: Not accepted: %s\r\nTrace ID: 1\r\nCorrelation ID: 2", f.aadstsCode,
		strings.Join(fields, " "))
	writeJSON(w, f.status, fmt.Appendf(nil, `{"error":%q,"error_description":%s,"error_codes":[%d],"trace_id":"1"}`,
		f.code, encodeJSON(description), f.aadstsCode))
}

func newFakeEntra(s *testEnvironment) *fakeEntra {
	e := &fakeEntra{
		tokenLifetime: 3599, codeLifetime: 900, rejections: map[string]entraError{},
		codes: map[string]url.Values{}, audiences: map[string]string{}, refreshTokens: map[string]bool{},
	}
	e.fakeServer = s.startFakeServer(e.handleRequest)
	return e
}

func (e *fakeEntra) updateSettings(update func(*entraSettings)) {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	update(&e.entraSettings)
}

// expireSignIns invalidates all issued refresh tokens.
func (e *fakeEntra) expireSignIns() {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	clear(e.refreshTokens)
}

// expireTokens invalidates all issued access tokens. The fake ignores token lifetimes, because CPU load may delay a
// test.
func (e *fakeEntra) expireTokens() {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	clear(e.audiences)
}

// getAudience returns the audience of token, or "" if it is not a valid access token.
func (e *fakeEntra) getAudience(token string) string {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	return e.audiences[strings.TrimSuffix(token, "\n")]
}

// issueAccessToken creates an access token for audience without an HTTP request, for fake credential sources such as
// managed identity.
func (e *fakeEntra) issueAccessToken(audience string) string {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	token := e.generateSecret("access")
	e.audiences[token] = audience
	return token
}

// getSecrets returns the issued secrets of secretType, such as "refresh", or all secrets if secretType is "".
func (e *fakeEntra) getSecrets(secretType string) []string {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	return slices.DeleteFunc(slices.Clone(e.issuedSecrets), func(secret string) bool {
		return !strings.HasPrefix(secret, secretType)
	})
}

func (e *fakeEntra) getLatestSecret(secretType string) string {
	secrets := e.getSecrets(secretType)
	return secrets[len(secrets)-1]
}

// lastForm returns the form values of the most recent request.
func (e *fakeEntra) lastForm() url.Values {
	form, _ := url.ParseQuery(e.lastRequest().body)
	return form
}

// blockNextTokenRequest blocks the next token request until release is called. The requestReceived channel is closed
// when that request is received.
func (e *fakeEntra) blockNextTokenRequest() (requestReceived <-chan struct{}, release func()) {
	receivedChannel, released := make(chan struct{}), make(chan struct{})
	e.handlePath(entraTokenPath, func(w http.ResponseWriter, r *http.Request) {
		e.handlePath(entraTokenPath, e.handleRequest)
		close(receivedChannel)
		select {
		case <-released:
			e.handleRequest(w, r)
		case <-r.Context().Done():
		}
	})
	return receivedChannel, func() { close(released) }
}

func (e *fakeEntra) generateSecret(secretType string) string {
	secret := secretType + "." + rand.Text() + "+/="
	e.issuedSecrets = append(e.issuedSecrets, secret)
	return secret
}

var entraRoutePattern = regexp.MustCompile(`^/(organizations|common|` + regexp.QuoteMeta(entraTenant) + `|` +
	regexp.QuoteMeta(entraGuestTenant) + `)/oauth2/v2\.0/(authorize|devicecode|token)$`)

func (e *fakeEntra) handleRequest(w http.ResponseWriter, r *http.Request) {
	e.stateMutex.Lock()
	defer e.stateMutex.Unlock()
	var failure entraError
	switch route := entraRoutePattern.FindStringSubmatch(r.URL.Path); {
	case route == nil:
		failure = entraError{400, "invalid_request", 90002}
	case route[2] == "authorize":
		failure = e.authorize(w, r)
	case r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/x-www-form-urlencoded" ||
		r.URL.RawQuery != "" || r.ParseForm() != nil:
		failure = entraError{400, "invalid_request", 900144}
	case route[2] == "devicecode":
		failure = e.startDeviceCode(w, r.PostForm)
	default:
		failure = e.redeemGrant(w, route[1], r.PostForm)
	}
	if failure.status != 0 {
		failure.ServeHTTP(w, r)
	}
}

// parseEntraScope parses the default scope of one known resource, with optional offline_access. For any other scope,
// audience is "".
func parseEntraScope(scope string) (audience string, hasOfflineAccess bool) {
	scope, hasOfflineAccess = strings.CutSuffix(scope, " offline_access")
	audience, isDefault := strings.CutSuffix(scope, "/.default")
	if !isDefault || !slices.Contains([]string{cognitiveAudience, armAudience, projectAudience}, audience) {
		return "", false
	}
	return audience, hasOfflineAccess
}

func checkPublicClientRequest(request url.Values) entraError {
	if request.Get("client_id") != azureCLIClientID {
		return entraError{400, "unauthorized_client", 700016}
	}
	if request.Has("client_secret") {
		return entraError{401, "invalid_client", 700025}
	}
	return entraError{}
}

func (e *fakeEntra) authorize(w http.ResponseWriter, r *http.Request) entraError {
	query := r.URL.Query()
	switch audience, _ := parseEntraScope(query.Get("scope")); {
	case query.Get("client_id") != azureCLIClientID:
		return checkPublicClientRequest(query)
	case !regexp.MustCompile(`^http://localhost:\d+$`).MatchString(query.Get("redirect_uri")):
		return entraError{400, "invalid_request", 50011}
	case query.Get("response_type") != "code" || query.Get("code_challenge_method") != "S256" ||
		len(query.Get("code_challenge")) != 43:
		return entraError{400, "invalid_request", 501491}
	case audience == "":
		return entraError{400, "invalid_scope", 70011}
	}
	code := e.generateSecret("code")
	e.codes[code] = query
	http.Redirect(w, r, query.Get("redirect_uri")+"/?"+
		url.Values{"code": {code}, "state": {query.Get("state")}}.Encode(), http.StatusFound)
	return entraError{}
}

func (e *fakeEntra) startDeviceCode(w http.ResponseWriter, form url.Values) entraError {
	if failure := checkPublicClientRequest(form); failure.status != 0 {
		return failure
	}
	code := e.generateSecret("device")
	e.codes[code] = form
	writeJSON(w, http.StatusOK,
		fmt.Appendf(nil,
			`{"device_code":%q,"user_code":%q,"verification_uri":"https://login.example/device","expires_in":%d,`+
				`"interval":0}`,
			code, entraUserCode, e.codeLifetime))
	return entraError{}
}

func (e *fakeEntra) redeemGrant(w http.ResponseWriter, tenant string, form url.Values) entraError {
	scope, failure := e.checkGrant(tenant, form)
	if failure.status != 0 {
		return failure
	}
	audience, hasOfflineAccess := parseEntraScope(scope)
	if audience == "" || hasOfflineAccess && form.Get("grant_type") == "client_credentials" {
		return entraError{400, "invalid_scope", 70011}
	}
	if failure, isRejected := e.rejections[audience]; isRejected {
		return failure
	}
	accessToken, refreshTokenField := e.generateSecret("access."+tenant), ""
	e.audiences[accessToken] = audience
	if hasOfflineAccess {
		refreshToken := e.generateSecret("refresh")
		e.refreshTokens[refreshToken], refreshTokenField = true, fmt.Sprintf(`,"refresh_token":%q`, refreshToken)
	}
	writeJSON(w, http.StatusOK, fmt.Appendf(nil, `{"token_type":"Bearer","expires_in":%d,"access_token":%q%s}`,
		e.tokenLifetime, accessToken, refreshTokenField))
	return entraError{}
}

func (e *fakeEntra) checkGrant(tenant string, form url.Values) (scope string, failure entraError) {
	failure = checkPublicClientRequest(form)
	switch form.Get("grant_type") {
	case "client_credentials":
		if failure = (entraError{}); tenant != entraTenant || form.Get("client_id") != entraAppID {
			failure = entraError{400, "unauthorized_client", 700016}
		} else if form.Get("client_assertion_type") == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer" {
			if !strings.HasPrefix(form.Get("client_assertion"), entraAssertion) || form.Has("client_secret") {
				failure = entraError{401, "invalid_client", 700213}
			}
		} else if form.Get("client_secret") != entraAppSecret {
			failure = entraError{401, "invalid_client", 7000215}
		}
	case "refresh_token":
		if !e.refreshTokens[form.Get("refresh_token")] {
			failure = entraTokenExpiredError
		}
	case "authorization_code":
		originalRequest, digest := e.codes[form.Get("code")], sha256.Sum256([]byte(form.Get("code_verifier")))
		delete(e.codes, form.Get("code"))
		if originalRequest == nil || originalRequest.Get("redirect_uri") != form.Get("redirect_uri") ||
			len(form.Get("code_verifier")) < 43 ||
			originalRequest.Get("code_challenge") != base64.RawURLEncoding.EncodeToString(digest[:]) {
			failure = entraError{400, "invalid_grant", 501481}
		}
		return originalRequest.Get("scope"), failure
	case "urn:ietf:params:oauth:grant-type:device_code":
		originalRequest := e.codes[form.Get("device_code")]
		if originalRequest == nil {
			failure = entraError{400, "bad_verification_code", 70018}
		} else if len(e.pollErrors) > 0 {
			failure, e.pollErrors = entraError{400, e.pollErrors[0], 70016}, e.pollErrors[1:]
		} else {
			delete(e.codes, form.Get("device_code"))
		}
		return originalRequest.Get("scope"), failure
	default:
		failure = entraError{400, "unsupported_grant_type", 70003}
	}
	return form.Get("scope"), failure
}
