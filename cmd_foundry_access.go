package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// This file checks whether a sign-in is authorized to access the selected resource, and suggests a remedy if access
// is denied. The check sends requests to the resource, because no other API reports the effective permissions.

// checkAccess returns an error if the sign-in can never call the resource. It records recoverable problems in
// f.accessErr, because a role assignment takes minutes to propagate and a speech-only role does not permit listing.
func (f *foundrySetup) checkAccess() error {
	// A regional host, such as westus.api.cognitive.microsoft.com, is shared by all resources in the region.
	resource := f.newResourceProvider()
	if resource.err != nil || strings.Contains(normalizeName(resource.baseURL.Hostname()), ".api.cognitive.") {
		return f.newNoSubdomainError()
	}
	scope := f.tokens.cloud.modelScope()
	if err := f.tokens.ensureToken(scope); err != nil {
		return newCommandError(fmt.Sprintf("cannot acquire a token for %s: %v", scope, err), getErrorHints(err)...)
	}
	defer showProgressLabel("Checking resource access")()
	deployments, err := f.listResourceDeployments()
	response, hasResponse := errors.AsType[*statusError](err)
	// The deployments route is a legacy endpoint and may not exist.
	if hasResponse && response.status == http.StatusNotFound {
		ctx, cancel := withTimeout(context.Background(), listingTimeout)
		defer cancel()
		_, err = fetchAzureBaseModels(ctx, resource)
		response, hasResponse = errors.AsType[*statusError](err)
		if err == nil {
			deployments, _ = f.listDeployments() // If listing fails, only Speech access is checked.
		}
	}
	_, isNetworkErr := errors.AsType[*transportError](err)
	switch {
	case err == nil:
		if deniedServiceNames := findDeniedServices(resource, deployments); deniedServiceNames != nil {
			f.recordAccessProblem(strings.Join(deniedServiceNames, " and "),
				"the sign-in's role on the resource has insufficient permissions", roleHint)
		}
	case isNetworkErr:
		f.recordAccessProblem("models", "the resource does not respond: "+err.Error(),
			append(getErrorHints(err), "check the resource URL, and whether the resource allows this network")...)
	case hasResponse:
		return f.diagnoseRejection(response)
	}
	return nil
}

func (f *foundrySetup) recordAccessProblem(services, reason string, hints ...string) {
	resourceName := cmp.Or(f.selection.ResourceName, f.selection.Endpoint)
	f.accessErr = newCommandError(fmt.Sprintf("%s on %s cannot be accessed yet, because %s", services, resourceName,
		reason), hints...)
}

func (f *foundrySetup) diagnoseRejection(response *statusError) error {
	bodyContains := response.bodyContains
	switch {
	case bodyContains("custom subdomain") || bodyContains("provide an authentication key"):
		return f.newNoSubdomainError()
	case bodyContains("does not match resource"):
		s := f.tokens.currentSignIn()
		hint := s.formatInitCommand("TENANT") + " --endpoint " + f.selection.Endpoint
		if s.Method == methodManagedIdentity {
			hint = "a managed identity is valid only in its home tenant; choose a resource in that tenant, or use " +
				"another sign-in method"
		}
		const message = "the resource belongs to a different tenant than the sign-in, so nothing was changed: "
		return newCommandError(message+response.Error(), hint)
	case bodyContains("audience is incorrect"):
		f.recordAccessProblem("models",
			"the resource rejects tokens from the "+f.tokens.cloud.name+" cloud: "+response.Error(),
			"set AZURE_AUTHORITY_HOST to the authority host of the resource's cloud, and run "+f.formatSignInCommand())
	case bodyContains("public access is disabled") || bodyContains("virtual network") ||
		bodyContains("private endpoint"):
		f.recordAccessProblem("models", "the resource's firewall blocks this network: "+response.Error(),
			"connect through its private network, or ask the resource owner to allow this IP address in the firewall")
	case response.status == http.StatusUnauthorized:
		f.recordAccessProblem("models",
			"the sign-in has no data-plane role on the resource: "+response.Error(), roleHint)
	case response.status == http.StatusForbidden:
		f.recordAccessProblem("models",
			"the resource's firewall blocks this network, or the sign-in has no data-plane role: "+response.Error(),
			"check the resource's firewall, or "+roleHint)
	}
	return nil
}

func (f *foundrySetup) newNoSubdomainError() error {
	c := f.selection
	resourceArgs := []string{"--name", "RESOURCE", "--resource-group", "GROUP"}
	// A resource ID has the form /subscriptions/ID/resourceGroups/GROUP/...
	if parts := strings.Split(c.ResourceID, "/"); len(parts) > 4 {
		resourceArgs = []string{
			"--name", c.ResourceName, "--resource-group", parts[4], "--subscription", c.SubscriptionID,
		}
	}
	const format = "%s has no custom subdomain, so it does not accept Entra tokens; nothing was changed"
	return newCommandError(fmt.Sprintf(format, cmp.Or(c.ResourceName, c.Endpoint)),
		"ask the resource owner to add a custom subdomain: az cognitiveservices account update "+
			joinShellArguments(resourceArgs...)+" --custom-domain NAME",
		"then select the resource at its new endpoint: "+f.formatSignInCommand(),
		"or use the resource key: pks providers add NAME --kind foundry --base-url "+
			cmp.Or(c.Endpoint, "ENDPOINT")+" --stdin")
}
