package main

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
)

// This file implements the two interactive sign-in flows: browser and device code.

const (
	browserSignInTimeout = 5 * time.Minute
	// headlessSignInTimeout applies without a browser or a terminal, when only a program that reads stderr can open
	// the URL.
	headlessSignInTimeout = 20 * time.Second
)

func (s signIn) runBrowserFlow(params url.Values) (refreshToken string, err error) {
	callback := &browserCallback{state: rand.Text(), responses: make(chan url.Values, 1)}
	server, err := listenLoopback(0, callback)
	if err != nil {
		return "", err
	}
	go server.serve()
	defer stopListeners([]*listener{server})

	var randomBytes [32]byte
	rand.Read(randomBytes[:])
	verifier := base64.RawURLEncoding.EncodeToString(randomBytes[:])
	addSecret(verifier)
	challenge := sha256.Sum256([]byte(verifier))
	// For this client ID, Entra accepts a redirect URI with any port, but only with the host localhost and no path.
	redirectURI := strings.Replace(server.url, loopbackHost, "localhost", 1)
	authorizeURL := s.buildOAuthURL("authorize")
	authorizeURL.RawQuery = params.Encode() + "&" + url.Values{
		"client_id": {s.ClientID}, "response_type": {"code"}, "redirect_uri": {redirectURI},
		"state": {callback.state}, "prompt": {"select_account"},
		"code_challenge": {base64.RawURLEncoding.EncodeToString(challenge[:])}, "code_challenge_method": {"S256"},
	}.Encode()

	printStderr("Complete the sign-in in your browser. If no browser opens, use this URL or --device-code:",
		authorizeURL.String())
	env, timeout := buildKeylessEnvironment(), browserSignInTimeout
	isBrowserOpen := startBrowser(getenv("BROWSER"), authorizeURL.String(), env) == nil ||
		openInBrowser(authorizeURL.String(), env) == nil
	if _, isTerminal := getTerminalWidth(os.Stderr); !isBrowserOpen && !isTerminal && !isForeground() {
		timeout = headlessSignInTimeout
		warnf("no browser or terminal is available, so the sign-in times out after %.0f seconds; in a script, use "+
			"--service-principal, --azure-cli, --managed-identity or --workload-identity", timeout.Seconds())
	}
	defer showProgressLabel("Waiting for the browser")()
	select {
	case <-time.After(timeout):
		return "", fmt.Errorf("the browser sign-in timed out after %.0f seconds", timeout.Seconds())
	case response := <-callback.responses:
		if response.Get("code") == "" {
			code := cmp.Or(response.Get("error"), "no code")
			return "", &entraError{Code: code, Description: response.Get("error_description")}
		}
		addSecret(response.Get("code"))
		_, refreshToken, err = s.requestToken(url.Values{
			"grant_type": {"authorization_code"}, "code": {response.Get("code")},
			"redirect_uri": {redirectURI}, "code_verifier": {verifier}, "scope": params["scope"],
		})
		return refreshToken, err
	}
}

// A browserCallback receives Entra's redirect. It rejects a request without the expected state, such as a favicon
// request.
type browserCallback struct {
	state     string
	responses chan url.Values
}

func (c *browserCallback) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	closeAfterResponse(w)
	response := r.URL.Query()
	if !isSameSecret(response.Get("state"), c.state) {
		http.Error(w, "The state parameter does not match the pending pks sign-in.", http.StatusBadRequest)
		return
	}
	const responseBody = "You can close this tab; pks continues in the terminal.\n"
	w.Header().Set("Content-Length", fmt.Sprint(len(responseBody)))
	io.WriteString(w, responseBody)
	w.(http.Flusher).Flush()
	select {
	case c.responses <- response:
	default:
	}
}

func (s signIn) runDeviceCodeFlow(params url.Values) (refreshToken string, err error) {
	code, err := postEntraForm[struct {
		DeviceCode      string      `json:"device_code"`
		UserCode        string      `json:"user_code"`
		VerificationURI string      `json:"verification_uri"`
		ExpiresIn       json.Number `json:"expires_in"`
		Interval        json.Number `json:"interval"`
	}](s, "devicecode", params)
	if err != nil {
		return "", err
	}
	addSecret(code.DeviceCode)
	if code.DeviceCode == "" || code.UserCode == "" {
		return "", newEntraUnavailableError(errors.New("the response contains no device code"), 0)
	}
	printStderr(fmt.Sprintf("To sign in, open %s and enter the code %s", code.VerificationURI, code.UserCode))
	defer showProgressLabel("Waiting for the sign-in")()

	interval := max(parseJSONSeconds(code.Interval, 5*time.Second), 100*time.Millisecond)
	expiresAt := readWallClock().Add(parseJSONSeconds(code.ExpiresIn, 15*time.Minute))
	for {
		transientErr, isTransient := errors.AsType[transientTokenError](err)
		time.Sleep(min(max(interval, transientErr.retryDelay), time.Until(expiresAt)))
		if !readWallClock().Before(expiresAt) {
			if isTransient {
				return "", err
			}
			return "", errors.New("the device code expired before it was entered")
		}
		_, refreshToken, err = s.requestToken(url.Values{
			"grant_type": {"urn:ietf:params:oauth:grant-type:device_code"}, "device_code": {code.DeviceCode},
		})
		rejection, isRejection := errors.AsType[*entraError](err)
		switch {
		case err == nil:
			return refreshToken, nil
		case !isRejection: // Polling continues after a transient error, because the user may be entering the code.
		case rejection.Code == "slow_down":
			interval += 5 * time.Second
		case rejection.Code != "authorization_pending":
			return "", err
		}
	}
}
