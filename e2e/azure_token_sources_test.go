//go:build unix

package e2e

// This file tests that pks sends the same token requests as the Azure SDK for each credential source. The tests set
// environment variables for the SDK, which runs in this process, so they are not parallel.

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
)

type tokenRequest struct {
	method, path, metadata, secret string
	parameters                     url.Values
}

// A tokenService is a fake of Entra ID and of the VM and App Service managed identity endpoints.
type tokenService struct {
	mu          sync.Mutex
	lastRequest tokenRequest
}

func (f *tokenService) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if tenant, isDiscovery := strings.CutSuffix(r.URL.Path, "/v2.0/.well-known/openid-configuration"); isDiscovery {
		fmt.Fprintf(w,
			`{"issuer":"%[1]s/v2.0","authorization_endpoint":"%[1]s/oauth2/v2.0/authorize",`+
				`"token_endpoint":"%[1]s/oauth2/v2.0/token"}`, "https://"+r.URL.Host+tenant)
		return
	}
	r.ParseForm()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastRequest = tokenRequest{
		r.Method, r.URL.Path, r.Header.Get("Metadata"), r.Header.Get("X-Identity-Header"), maps.Clone(r.Form),
	}
	fmt.Fprint(w, `{"access_token":"token","expires_in":3600,"token_type":"Bearer"}`)
}

// Do implements the SDK transport in memory and opens no connection, so the SDK cannot reach any address.
func (f *tokenService) Do(r *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	f.ServeHTTP(recorder, r)
	response := recorder.Result()
	response.Request = r
	return response, nil
}

func (f *tokenService) popLastRequest() (lastRequest tokenRequest) {
	f.mu.Lock()
	defer f.mu.Unlock()
	lastRequest, f.lastRequest = f.lastRequest, tokenRequest{}
	return lastRequest
}

func TestTokenRequestsMatchAzureSDK(t *testing.T) {
	service, dir := &tokenService{}, t.TempDir()
	server := httptest.NewServer(service)
	defer server.Close()
	resource := httptest.NewServer(http.NotFoundHandler())
	defer resource.Close()
	requireNoError(t, os.WriteFile(filepath.Join(dir, "assertion"), []byte("header.claims.signature"), 0o600))
	requireNoError(t, os.WriteFile(filepath.Join(dir, "az"),
		[]byte("#!/bin/sh\n"+`echo "$*" >> "${0%/*}/calls"; echo '{"accessToken":"token","expires_on":4102444800}'`),
		0o700))

	clientOptions := azcore.ClientOptions{Transport: service}
	newManagedIdentityFactory := func(id azidentity.ManagedIDKind) func() (azcore.TokenCredential, error) {
		return func() (azcore.TokenCredential, error) {
			return azidentity.NewManagedIdentityCredential(&azidentity.ManagedIdentityCredentialOptions{
				ClientOptions: clientOptions, ID: id,
			})
		}
	}
	newCLIFactory := func(tenant string) func() (azcore.TokenCredential, error) {
		return func() (azcore.TokenCredential, error) {
			return azidentity.NewAzureCLICredential(&azidentity.AzureCLICredentialOptions{TenantID: tenant})
		}
	}
	for _, c := range []struct {
		options, variables string
		credential         func() (azcore.TokenCredential, error)
	}{
		{options: "--managed-identity", credential: newManagedIdentityFactory(nil)},
		{
			options:    "--managed-identity --client-id on-a-vm",
			credential: newManagedIdentityFactory(azidentity.ClientID("on-a-vm")),
		},
		{
			options:    "--managed-identity --client-id in-an-app",
			variables:  "IDENTITY_ENDPOINT=" + server.URL + "/msi/token IDENTITY_HEADER=secret",
			credential: newManagedIdentityFactory(azidentity.ClientID("in-an-app")),
		},
		{
			options: "--workload-identity",
			variables: "AZURE_TENANT_ID=tenant AZURE_CLIENT_ID=client AZURE_FEDERATED_TOKEN_FILE=" +
				filepath.Join(dir, "assertion"), credential: func() (azcore.TokenCredential, error) {
				return azidentity.NewWorkloadIdentityCredential(&azidentity.WorkloadIdentityCredentialOptions{
					ClientOptions: clientOptions, DisableInstanceDiscovery: true,
				})
			},
		},
		{options: "--azure-cli", credential: newCLIFactory("")},
		{options: "--azure-cli --tenant tenant", credential: newCLIFactory("tenant")},
	} {
		t.Run(c.options, func(t *testing.T) {
			variables := append([]string{
				"PATH=" + dir, "IDENTITY_ENDPOINT=", "IDENTITY_HEADER=", "MSI_ENDPOINT=",
				"AZURE_POD_IDENTITY_AUTHORITY_HOST=" + server.URL,
			}, strings.Fields(c.variables)...)
			s := &testEnvironment{T: t, ctx: t.Context(), dir: t.TempDir()}
			s.setenv(append(variables, "PKS_HOME="+s.dir, "AZURE_AUTHORITY_HOST="+server.URL,
				"HTTPS_PROXY="+resource.URL, raceOptions)...)
			// collectRequests returns the last token request and the az invocations since its previous call.
			collectRequests := func() (tokenRequest, string) {
				cliCalls, _ := os.ReadFile(filepath.Join(dir, "calls"))
				os.Remove(filepath.Join(dir, "calls"))
				return service.popLastRequest(), string(cliCalls)
			}
			s.runPks(append([]string{"foundry", "init", "--endpoint", resource.URL}, strings.Fields(c.options)...)...)
			request, cliCalls := collectRequests()

			for _, entry := range variables {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			credential, err := c.credential()
			requireNoError(t, err)
			_, err = credential.GetToken(t.Context(), policy.TokenRequestOptions{Scopes: []string{cognitiveScope}})
			requireNoError(t, err)
			expectedRequest, expectedCLICalls := collectRequests()
			if expectedRequest.method == "" && expectedCLICalls == "" {
				t.Fatal("the SDK sent no token request and did not run az")
			}
			// MSAL adds these user-related parameters to every grant. The parameters do not apply to an application
			// sign-in.
			if scope := expectedRequest.parameters.Get("scope"); scope != "" {
				expectedRequest.parameters.Set("scope", strings.TrimSuffix(scope, " openid offline_access profile"))
				expectedRequest.parameters.Del("client_info")
			}
			assertEqual(t, "request", request, expectedRequest)
			assertEqual(t, "az invocations", cliCalls, expectedCLICalls)
		})
	}
}
