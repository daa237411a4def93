//go:build unix

package e2e

// This file tests the Azure and vendor SDKs with a Foundry sign-in.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
)

const (
	cognitiveScope = "https://cognitiveservices.azure.com/.default"
	tokenLifetime  = 3 * time.Hour
)

func buildFakeToken(scope string) string { return "entra-token-for-" + scope }

// checkIdentityVariables returns an error unless endpoint is a loopback URL and header is not empty. Otherwise the
// SDK would connect to the cloud metadata address.
func checkIdentityVariables(endpoint, header string) error {
	endpointURL, err := url.Parse(endpoint)
	if err != nil || !net.ParseIP(endpointURL.Hostname()).IsLoopback() || header == "" {
		return errors.New("IDENTITY_ENDPOINT must be a loopback URL and IDENTITY_HEADER must be set")
	}
	return nil
}

// printManagedIdentityToken prints a token for the scope in os.Args as JSON.
func printManagedIdentityToken(ctx context.Context) error {
	if err := checkIdentityVariables(os.Getenv("IDENTITY_ENDPOINT"), os.Getenv("IDENTITY_HEADER")); err != nil {
		return err
	}
	credential, err := azidentity.NewManagedIdentityCredential(nil)
	if err != nil {
		return err
	}
	token, err := credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: os.Args[1:]})
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(token)
}

// signInToFoundry signs in as a service principal, using a fake Entra ID and a fake Foundry resource.
func (s *testEnvironment) signInToFoundry(streams map[string][]string) {
	entraURL := s.startServer(func(w http.ResponseWriter, r *http.Request) {
		assertEqual(s.T, "token request",
			[]string{
				r.URL.Path, r.PostFormValue("grant_type"), r.PostFormValue("client_id"),
				r.PostFormValue("client_secret"),
			},
			[]string{"/tenant/oauth2/v2.0/token", "client_credentials", "client", providerKey})
		fmt.Fprintf(w, `{"access_token":%q,"token_type":"Bearer","expires_in":%.0f}`,
			buildFakeToken(r.PostFormValue("scope")), tokenLifetime.Seconds())
	})
	resourceURL := s.startProvider("Authorization", "Bearer "+buildFakeToken(cognitiveScope), streams)
	originalEnv := s.env
	s.setenv("AZURE_AUTHORITY_HOST="+entraURL, "AZURE_TENANT_ID=tenant", "AZURE_CLIENT_ID=client",
		"AZURE_CLIENT_SECRET="+providerKey)
	s.runPks("foundry", "init", "--service-principal", "--endpoint", resourceURL)
	s.env = originalEnv
}

func TestManagedIdentityCredentialGetsTokenFromIdentityEndpoint(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry(nil)
	manifestPath := filepath.Join(s.dir, "manifest.json")
	const manifest = `{"manifestVersion":"v1","capabilities":[{"id":"azure","required":true,"providers":[
		{"kind":"foundry","env":{"IDENTITY_ENDPOINT":"{imds:endpoint}","IDENTITY_HEADER":"{imds:header}"}}]}]}`
	requireNoError(t, os.WriteFile(manifestPath, []byte(manifest), 0o600))

	for _, scope := range []string{cognitiveScope, "https://ai.azure.com/.default"} {
		minExpiry := time.Now().Truncate(time.Second).Add(tokenLifetime)
		var token azcore.AccessToken
		requireNoError(t, json.Unmarshal(
			[]byte(s.runPks("exec", "--manifest", manifestPath, s.prepareChild("identity"), scope)), &token))
		assertEqual(t, "token", token.Token, buildFakeToken(scope))
		if maxExpiry := time.Now().Add(tokenLifetime); token.ExpiresOn.Before(minExpiry) ||
			token.ExpiresOn.After(maxExpiry) {
			t.Errorf("the token expires at %v, expected the Entra expiry between %v and %v", token.ExpiresOn,
				minExpiry, maxExpiry)
		}
	}
}

func TestIdentityChildRequiresLoopbackEndpointAndHeader(t *testing.T) {
	for _, c := range []struct {
		name             string
		endpoint, header string
		isAccepted       bool
	}{
		{name: "loopback", endpoint: "http://127.0.0.1:1/path/", header: "secret", isAccepted: true},
		{name: "no header", endpoint: "http://127.0.0.1:1/path/", isAccepted: false},
		{name: "no endpoint", header: "secret", isAccepted: false},
		{name: "host name", endpoint: "http://identity.invalid/", header: "secret", isAccepted: false},
		{name: "remote address", endpoint: "http://192.0.2.1/", header: "secret", isAccepted: false},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "is accepted", checkIdentityVariables(c.endpoint, c.header) == nil, c.isAccepted)
		})
	}
}

func TestFoundryServesBothSDKs(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry(map[string][]string{
		"/openai/v1/chat/completions": chatEvents, "/anthropic/v1/messages": messageEvents,
	})
	s.assertStreamingCall("openai", "foundry")
	s.assertStreamingCall("anthropic", "foundry")
}

func TestFoundryRunSetsAzureVariables(t *testing.T) {
	const azurePath = "/openai/deployments/" + testModel + "/chat/completions"
	s := newTestEnvironment(t)
	s.signInToFoundry(map[string][]string{azurePath: chatEvents})
	env := s.launch("--provider", "foundry")
	endpoint, token := env["AZURE_OPENAI_ENDPOINT"], env["AZURE_OPENAI_API_KEY"]
	for name, expected := range map[string]string{
		"AZURE_API_BASE": endpoint, "AZURE_API_KEY": token,
		"ANTHROPIC_BASE_URL": endpoint + "/anthropic", "ANTHROPIC_API_BASE": endpoint + "/anthropic",
		"ANTHROPIC_API_KEY": token,
		"OPENAI_BASE_URL":   endpoint + "/pks/v1", "OPENAI_API_KEY": token,
	} {
		assertEqual(t, name, env[name], expected)
	}

	request, err := http.NewRequestWithContext(s.ctx, http.MethodPost, endpoint+azurePath, strings.NewReader("{}"))
	requireNoError(t, err)
	request.Header.Set("Api-Key", token)
	response, err := http.DefaultClient.Do(request)
	requireNoError(t, err)
	response.Body.Close()
	assertEqual(t, "status", response.StatusCode, http.StatusOK)
}

func TestFoundryPrecedesAnthropicOnlyForOpenAIClients(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry(nil)
	assertEqual(t, "ANTHROPIC_BASE_URL without --provider", s.launch()["ANTHROPIC_BASE_URL"], "")

	url := s.startProvider("X-Api-Key", providerKey, map[string][]string{"/v1/messages": messageEvents})
	s.setenv("ANTHROPIC_BASE_URL="+url, "ANTHROPIC_API_KEY="+providerKey)
	assertEqual(t, "stdout", s.runPks("run", s.prepareChild("anthropic")), streamedOutput)
	env := s.launch()
	assertEqual(t, "OPENAI_BASE_URL", env["OPENAI_BASE_URL"], env["AZURE_OPENAI_ENDPOINT"]+"/pks/v1")
}
