package main

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"path/filepath"
	"runtime"
	"time"
)

// This file obtains Google access tokens from Application Default Credentials, or from gcloud.

const (
	googleCredentialsVariable = "GOOGLE_APPLICATION_CREDENTIALS"
	googleSignInHint          = "sign in with gcloud auth application-default login"
	googleKeyHint             = "set " + googleCredentialsVariable + " to a new key file of the service account"
	googleTokenTimeout        = 15 * time.Second
)

var gcloudCLI = cloudCLI{pathVariables: []string{googleCredentialsVariable, "CLOUDSDK_CONFIG"}}

// googleCredentials is the content of an Application Default Credentials file, or the zero value if no file exists.
type googleCredentials struct {
	Type         string `json:"type"`
	TokenURI     string `json:"token_uri"`
	Project      string `json:"project_id"`
	QuotaProject string `json:"quota_project_id"`

	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret"`
	RefreshToken string `json:"refresh_token"`

	ClientEmail  string `json:"client_email"`
	PrivateKeyID string `json:"private_key_id"`
	PrivateKey   string `json:"private_key"`
}

func (c googleCredentials) isServiceAccount() bool { return c.Type == "service_account" }

func readGoogleCredentials() (c googleCredentials, err error) {
	const maxFileBytes = 1 << 20
	configDir := expandHome("~/.config/gcloud")
	if runtime.GOOS == "windows" {
		configDir = filepath.Join(getenv("APPDATA"), "gcloud")
	}
	defaultPath := filepath.Join(cmp.Or(getenv("CLOUDSDK_CONFIG"), configDir), "application_default_credentials.json")
	path := expandHome(cmp.Or(getenv(googleCredentialsVariable), defaultPath))
	hint := "correct or unset " + googleCredentialsVariable
	if getenv(googleCredentialsVariable) == "" {
		hint = googleSignInHint
	} else if hasJSONPrefix([]byte(path)) { // The errors below would print the private key.
		return c, newCommandError(googleCredentialsVariable+" contains JSON instead of the path of a file", hint)
	}
	content, err := readFileLimited(path, maxFileBytes)
	switch {
	case errors.Is(err, fs.ErrNotExist) && hint == googleSignInHint:
		return c, nil
	case err != nil:
		return c, newCommandError(fmt.Sprintf("cannot read %s: %v", path, unwrapCause(err)), hint)
	case json.Unmarshal(trimBOM(content), &c) != nil || c.Type == "":
		return c, newCommandError(path+" is not a valid Google credentials JSON file", hint)
	}
	addSecret(c.ClientSecret)
	addSecret(c.RefreshToken)
	addSecret(c.PrivateKey)
	return c, nil
}

func (c googleCredentials) fetchToken() (accessToken, error) {
	c.TokenURI = cmp.Or(c.TokenURI, "https://oauth2.googleapis.com/token")
	switch {
	case c.Type == "authorized_user":
		return c.requestToken(googleSignInHint, url.Values{
			"grant_type": {"refresh_token"}, "refresh_token": {c.RefreshToken},
			"client_id": {c.ClientID}, "client_secret": {c.ClientSecret},
		})
	case c.isServiceAccount():
		assertion, err := c.signAssertion(readWallClock())
		if err != nil {
			return accessToken{}, newCommandError("invalid private_key: "+err.Error(), googleKeyHint)
		}
		addToken(assertion)
		return c.requestToken(googleKeyHint, url.Values{
			"grant_type": {"urn:ietf:params:oauth:grant-type:jwt-bearer"}, "assertion": {assertion},
		})
	}
	return fetchGcloudToken()
}

// signAssertion returns the JWT with which a service account requests a token.
func (c googleCredentials) signAssertion(now time.Time) (string, error) {
	const clockTolerance = 10 * time.Second // Google rejects an assertion that was issued in the future.
	key, err := parseRSAPrivateKey(c.PrivateKey)
	if err != nil {
		return "", err
	}
	issuedAt, encode := now.Add(-clockTolerance), base64.RawURLEncoding.EncodeToString
	header := new(jsonWriter).write(`{"alg":"RS256","typ":"JWT"`).key("kid").string(c.PrivateKeyID).write("}")
	claims := new(jsonWriter).write(`{"scope":"https://www.googleapis.com/auth/cloud-platform"`)
	claims.key("iss").string(c.ClientEmail).key("aud").string(c.TokenURI)
	claims.key("iat").int(issuedAt.Unix()).key("exp").int(issuedAt.Add(time.Hour).Unix()).write("}")
	content := encode(header.bytes) + "." + encode(claims.bytes)
	digest := sha256.Sum256([]byte(content))
	signature, err := rsa.SignPKCS1v15(nil, key, crypto.SHA256, digest[:])
	return content + "." + encode(signature), err
}

func parseRSAPrivateKey(text string) (*rsa.PrivateKey, error) {
	if block, _ := pem.Decode([]byte(text)); block != nil {
		parsedKey, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, isRSA := parsedKey.(*rsa.PrivateKey); isRSA {
			return key, nil
		}
		if key, err := x509.ParsePKCS1PrivateKey(block.Bytes); err == nil {
			return key, nil
		}
	}
	return nil, errors.New("expected an RSA key in PEM format")
}

// requestToken sends grant to the token endpoint. renewalHint is the error hint if the endpoint rejects grant.
func (c googleCredentials) requestToken(renewalHint string, grant url.Values) (accessToken, error) {
	tokenURL, err := parseBaseURL(c.TokenURI)
	if err != nil {
		return accessToken{}, newCommandError("invalid token_uri: "+err.Error(), renewalHint)
	}
	ctx, cancel := withTimeout(context.Background(), googleTokenTimeout)
	defer cancel()
	requestedAt, header := readWallClock(), http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}
	body, err := fetchURL(ctx, http.MethodPost, tokenURL, header, grant.Encode())
	if response, isResponse := errors.AsType[*statusError](err); isResponse && computeTokenRetryDelay(err) == 0 {
		body = response.body
	} else if err != nil {
		message := fmt.Sprintf("%s issued no token: %v", tokenURL.Host, err)
		return accessToken{}, newCommandError(message, "try again later")
	}
	var response struct {
		AccessToken string      `json:"access_token"`
		ExpiresIn   json.Number `json:"expires_in"`
		Error       string      `json:"error"`
		Description string      `json:"error_description"`
	}
	json.Unmarshal(body, &response) // A decoding error could quote a token, so it is discarded.
	expiresAt := requestedAt.Add(parseJSONSeconds(response.ExpiresIn, time.Hour))
	token, err := newAccessToken(response.AccessToken, requestedAt, expiresAt)
	if err == nil {
		return token, nil
	}
	if containsAny(response.Description, "iat and exp", "reasonable timeframe") {
		renewalHint = "the system clock differs from Google's clock; synchronize the clock"
	}
	reason := cmp.Or(formatExcerpt(response.Error+" "+response.Description), err.Error())
	return token, newCommandError("Google rejected the credentials: "+reason, renewalHint)
}

// fetchGcloudToken supports the other credential types, such as federation and impersonation.
func fetchGcloudToken() (accessToken, error) {
	requestedAt := readWallClock()
	output, err := gcloudCLI.run("gcloud", "auth", "application-default", "print-access-token")
	if errors.Is(err, errCLIMissing) {
		return accessToken{}, newCommandError(
			"no Google credentials for a user or a service account were found, and "+err.Error(),
			"install gcloud from https://cloud.google.com/sdk, and "+googleSignInHint,
			"or set "+googleCredentialsVariable+" to a service account's key file")
	}
	if err != nil {
		return accessToken{}, newCommandError(err.Error(), googleSignInHint)
	}
	token, err := newAccessToken(output, requestedAt, requestedAt.Add(undatedTokenLifetime))
	if err != nil {
		return token, newCommandError("gcloud printed no valid access token", googleSignInHint)
	}
	return token, nil
}
