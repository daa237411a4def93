package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// This file implements the Azure Resource Manager (ARM) requests for each Azure cloud.

const (
	armAccountsPath         = "/providers/Microsoft.CognitiveServices/accounts"
	accountsAPIVersion      = "2023-05-01"
	subscriptionsAPIVersion = "2022-12-01"
)

// prepareARMRequest returns the URL of path and the Authorization header for requests to it.
func prepareARMRequest(
	ctx context.Context, tokens *tokenSource, path, apiVersion string,
) (*url.URL, http.Header, error) {
	requestURL, err := parseBaseURL(tokens.cloud.armURL())
	if err != nil {
		return nil, nil, err
	}
	token, err := tokens.getToken(ctx, tokens.cloud.armScope())
	requestURL.Path, requestURL.RawQuery = requestURL.Path+path, "api-version="+apiVersion
	return requestURL, http.Header{"Authorization": {"Bearer " + token.value}}, err
}

func fetchARMList[Entry any](ctx context.Context, tokens *tokenSource, path, apiVersion string) ([]Entry, error) {
	requestURL, header, err := prepareARMRequest(ctx, tokens, path, apiVersion)
	if err != nil {
		return nil, err
	}
	return fetchEntries[Entry](ctx, fetchWithRetries, requestURL, header, "after")
}

type subscription struct{ SubscriptionID, DisplayName, State, TenantID string }

func (s subscription) matchesName(name string) bool {
	return strings.EqualFold(s.SubscriptionID, name) || strings.EqualFold(s.DisplayName, name)
}

type tenant struct{ TenantID, DisplayName string }

func fetchTenants(tokens *tokenSource) ([]tenant, error) {
	tenants, err := fetchARMList[tenant](context.Background(), tokens, "/tenants", subscriptionsAPIVersion)
	return slices.DeleteFunc(tenants, func(t tenant) bool { return validateTenant(t.TenantID) != nil }), err
}

func fetchSubscriptions(tokens *tokenSource) ([]subscription, error) {
	subscriptions, err := fetchARMList[subscription](context.Background(), tokens, "/subscriptions",
		subscriptionsAPIVersion)
	return slices.DeleteFunc(subscriptions, func(s subscription) bool {
		return s.State == "Disabled" || s.State == "Deleted"
	}), err
}

type azureAccount struct {
	ID, Name, Kind, Location string
	Properties               struct {
		Endpoint, CustomSubDomainName string
		Endpoints                     map[string]string
	}
}

func (a azureAccount) isFoundry() bool {
	return strings.Contains(normalizeName(a.Kind), "aiservices") ||
		strings.Contains(a.Properties.Endpoint, ".services.ai.azure.")
}

// selectEndpoint prefers the Foundry host to properties.endpoint, because only that host serves the Anthropic route.
// It derives the host only from a custom subdomain, because the resource's name may be the subdomain of a different
// resource.
func (a azureAccount) selectEndpoint(c azureCloud) string {
	switch p := a.Properties; {
	case a.isFoundry() && p.Endpoints["AI Foundry API"] != "":
		return p.Endpoints["AI Foundry API"]
	case a.isFoundry() && p.CustomSubDomainName != "":
		return "https://" + p.CustomSubDomainName + c.foundryDomain()
	}
	return a.Properties.Endpoint
}

// fetchAzureAccounts returns the subscription's Foundry resources and legacy Azure OpenAI resources.
func fetchAzureAccounts(tokens *tokenSource, subscriptionID string) ([]azureAccount, error) {
	path := "/subscriptions/" + subscriptionID + armAccountsPath
	accounts, err := fetchARMList[azureAccount](context.Background(), tokens, path, accountsAPIVersion)
	return slices.DeleteFunc(accounts, func(a azureAccount) bool {
		return !a.isFoundry() && normalizeName(a.Kind) != "openai"
	}), err
}

func fetchResourceKey(tokens *tokenSource, resourceID string) (string, error) {
	ctx := context.Background()
	requestURL, header, err := prepareARMRequest(ctx, tokens, resourceID+"/listKeys", accountsAPIVersion)
	if err != nil {
		return "", err
	}
	body, err := fetchWithRetries(ctx, http.MethodPost, requestURL, header, "")
	if err != nil {
		return "", err
	}
	var keys struct{ Key1 string }
	if json.Unmarshal(body, &keys) != nil || keys.Key1 == "" {
		return "", errors.New("the listKeys response contains no key")
	}
	addSecret(keys.Key1)
	return keys.Key1, nil
}

func fetchARMDeployments(
	ctx context.Context, tokens *tokenSource, resourceID string,
) (deployments []deployment, err error) {
	type entry struct {
		Name       string
		Properties struct {
			ProvisioningState string
			Model             baseModel
			Capabilities      map[string]string
		}
	}
	entries, err := fetchARMList[entry](ctx, tokens, resourceID+"/deployments", accountsAPIVersion)
	for _, e := range entries {
		// The status is lowercased to match the resource's deployment listing.
		status := normalizeName(e.Properties.ProvisioningState)
		d := deployment{name: e.Name, baseModel: e.Properties.Model, status: status, capabilities: map[string]bool{}}
		for _, c := range capabilityModalities {
			if value, isPresent := e.Properties.Capabilities[c.armName]; isPresent {
				d.capabilities[c.name] = normalizeName(value) == "true"
			}
		}
		deployments = append(deployments, d)
	}
	return deployments, err
}

// An azureCloud is Azure's public cloud or a national cloud. A token is valid only in the cloud that issued it.
type azureCloud struct {
	name           string
	authorities    []string
	defaultARMURL  string
	domain         string // the domain of the cloud's AI services and their token scopes
	armURLOverride string // the value of PKS_ARM_URL
}

var (
	publicCloud    = azureCloud{name: "public", defaultARMURL: "https://management.azure.com", domain: "azure.com"}
	nationalClouds = []azureCloud{
		{
			name: "US Government", authorities: []string{"login.microsoftonline.us"},
			defaultARMURL: "https://management.usgovcloudapi.net", domain: "azure.us",
		},
		{
			name: "China", authorities: []string{"login.chinacloudapi.cn", "login.partner.microsoftonline.cn"},
			defaultARMURL: "https://management.chinacloudapi.cn", domain: "azure.cn",
		},
	}
)

func (s signIn) resolveCloud() azureCloud {
	c := publicCloud
	if authority, err := url.Parse(s.Authority); err == nil {
		for _, nationalCloud := range nationalClouds {
			if slices.Contains(nationalCloud.authorities, normalizeName(authority.Hostname())) {
				c = nationalCloud
			}
		}
	}
	c.armURLOverride = s.ARM
	return c
}

func (c azureCloud) armURL() string        { return cmp.Or(c.armURLOverride, c.defaultARMURL) }
func (c azureCloud) modelResource() string { return "https://cognitiveservices." + c.domain }
func (c azureCloud) modelScope() string    { return c.modelResource() + defaultScopeSuffix }
func (c azureCloud) foundryDomain() string { return ".services.ai." + c.domain }

// selectScope returns the token scope for path, which is relative to the resource's endpoint.
func (c azureCloud) selectScope(path string) string {
	const projectsPrefix = "/api/projects/"
	if len(path) >= len(projectsPrefix) && strings.EqualFold(path[:len(projectsPrefix)], projectsPrefix) {
		return "https://ai." + c.domain + defaultScopeSuffix
	}
	return c.modelScope()
}

// armScope returns the token scope for ARM. An override URL that is a relay uses the cloud's default scope. Any other
// ARM host, such as Azure Stack's, has a separate scope.
func (c azureCloud) armScope() string {
	if overrideURL, err := url.Parse(c.armURLOverride); err == nil &&
		strings.HasPrefix(overrideURL.Hostname(), "management.") {
		return "https://" + overrideURL.Hostname() + defaultScopeSuffix
	}
	return c.defaultARMURL + defaultScopeSuffix
}

const defaultScopeSuffix = "/.default"

// buildDefaultScope returns the /.default scope of resource. It returns a complete scope unchanged, because
// "//.default" identifies a resource whose ID ends in a slash.
func buildDefaultScope(resource string) string {
	return strings.TrimSuffix(strings.TrimRight(resource, "/"), defaultScopeSuffix) + defaultScopeSuffix
}
