package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
)

// This file implements pks foundry init, which selects the sign-in method.

func runFoundryInitCommand(call *invocation) error {
	if err := checkInitOptions(call); err != nil {
		return err
	}
	stored, err := readStore()
	if err != nil {
		return err
	}
	var previous foundryRecord
	isRenewal := stored.Foundry != nil && !call.force
	if isRenewal {
		previous = *stored.Foundry
		if settingName := findResourceMismatch(call.foundry, previous); settingName != "" {
			return newForceRequiredError(settingName, previous)
		}
		if isValid, err := checkSignIn(call, previous); isValid || err != nil {
			return err
		}
	}

	s, err := planSignIn(call.foundry, previous.SignIn)
	if err != nil {
		return err
	}
	setup := &foundrySetup{
		call: call, prompter: call.openPrompter(), tokens: newTokenSource(s, false), selection: previous.Selection,
	}
	steps := []func() error{setup.tokens.performSignIn, setup.chooseResource, setup.checkAccess, setup.chooseModels}
	if isRenewal {
		steps = []func() error{setup.tokens.performSignIn, setup.renewARMToken, setup.checkAccess}
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	s = setup.tokens.currentSignIn()
	s.SignedInAt = readWallClock().UTC()
	err = updateStore(func(latest *store) error {
		if isRenewal && latest.Foundry != nil {
			setup.selection = latest.Foundry.Selection // Another process may have changed the selection during sign-in.
		}
		latest.Foundry = &foundryRecord{s, setup.selection}
		return nil
	})
	if err == nil {
		setup.printSummary("signed in to")
	}
	return err
}

func checkInitOptions(call *invocation) error {
	if id := call.foundry.identityID; id != "" && !call.hasOption("--managed-identity") {
		return newUsageError("--client-id requires --managed-identity; for other apps, set AZURE_CLIENT_ID",
			foundryHint+" --managed-identity --client-id "+joinShellArguments(id))
	}
	return cmp.Or(
		call.checkMutuallyExclusive("--device-code", "--service-principal", "--azure-cli", "--managed-identity",
			"--workload-identity"),
		call.checkMutuallyExclusive("--endpoint", "--subscription"),
		call.checkMutuallyExclusive("--endpoint", "--resource"),
	)
}

// findResourceMismatch returns the name of the first setting in options that differs from stored, or "".
func findResourceMismatch(options foundryOptions, stored foundryRecord) string {
	s, c := stored.SignIn, stored.Selection
	endpoint, _ := parseResourceEndpoint(options.endpoint) // The option parser has validated the endpoint.
	storedEndpoint, _ := parseResourceEndpoint(c.Endpoint)
	storedSubscription := subscription{SubscriptionID: c.SubscriptionID, DisplayName: c.SubscriptionName}
	switch {
	case isDifferentTenant(parseTenant(options.tenant), s):
		return "tenant"
	case options.subscription != "" && !storedSubscription.matchesName(options.subscription):
		return "subscription"
	case options.resource != "" && !strings.EqualFold(options.resource, c.ResourceName):
		return "resource"
	case options.endpoint != "" && !strings.EqualFold(endpoint, storedEndpoint):
		return "endpoint"
	}
	return ""
}

// isDifferentTenant reports whether tenant differs from the tenant of stored. It returns false for a managed
// identity, whose tenant is fixed.
func isDifferentTenant(tenant string, stored signIn) bool {
	return !(signIn{Tenant: tenant}).hasNoSpecificTenant() && stored.Method != methodManagedIdentity &&
		!strings.EqualFold(tenant, cmp.Or(stored.Tenant, stored.DefaultTenant))
}

// findIdentityMismatch returns the name of the first setting that a new sign-in would change in stored, or "".
func findIdentityMismatch(options foundryOptions, stored signIn) string {
	plannedSignIn, err := planSignIn(options, stored)
	switch {
	case plannedSignIn.Method != stored.Method:
		return "sign-in method"
	case !strings.EqualFold(strings.TrimRight(plannedSignIn.Authority, "/"), strings.TrimRight(stored.Authority, "/")):
		return "authority host"
	case err != nil || options.method == "": // The AZURE_* variables may be set for another program.
		return ""
	case isDifferentTenant(plannedSignIn.Tenant, stored):
		return "tenant"
	case !strings.EqualFold(plannedSignIn.ClientID, stored.ClientID):
		return "client id"
	case plannedSignIn.ClientSecret != stored.ClientSecret:
		return "client secret"
	case plannedSignIn.TokenFile != stored.TokenFile:
		return "token file"
	}
	return ""
}

func newForceRequiredError(settingName string, stored foundryRecord) error {
	hints := []string{"add --force to replace the sign-in and its settings"}
	if settingName == "resource" || settingName == "endpoint" {
		hints = append(hints, "or register both resources: pks providers add NAME --kind foundry --base-url ENDPOINT")
	}
	const format = "the stored sign-in (%s) for %s has a different %s, so nothing was changed"
	name := cmp.Or(stored.Selection.ResourceName, stored.Selection.Endpoint)
	return newCommandError(fmt.Sprintf(format, stored.SignIn.Method, name, settingName), hints...)
}

// checkSignIn reports whether the stored sign-in is valid. It returns an error if the check is inconclusive, or if a
// new sign-in would not resolve the failure. Without --force, only an invalid sign-in can be replaced by another
// identity, such as the same app with a new secret.
func checkSignIn(call *invocation, record foundryRecord) (isValid bool, err error) {
	tokens := newTokenSource(record.SignIn, true)
	mismatch := findIdentityMismatch(call.foundry, record.SignIn)
	err = tokens.ensureToken(tokens.cloud.modelScope())
	if err == nil && record.requiresARMSignIn() {
		if challenge, isChallenge := errors.AsType[armPolicyError](
			tokens.ensureToken(tokens.cloud.armScope())); isChallenge {
			infof("%v; renewing the sign-in, with the same resource and models", challenge)
			return false, nil
		}
	}
	switch {
	case errors.Is(err, errSignInExpired):
		infof("the Foundry sign-in has expired; renewing the sign-in, with the same resource and models")
		return false, nil
	case err != nil && record.SignIn.isExternallyManaged() && mismatch != "":
		infof("the %s sign-in cannot acquire a token; replacing the sign-in, with the same resource and models",
			record.SignIn.Method)
		return false, nil
	case mismatch != "":
		return false, newForceRequiredError(mismatch, record)
	case err != nil:
		return false, err
	}
	setup := &foundrySetup{call: call, tokens: tokens, selection: record.Selection}
	if err := setup.checkAccess(); err != nil {
		return false, err
	}
	setup.printSummary("already signed in to")
	infof("pks foundry select changes these settings, and %s --force signs in again", foundryHint)
	return true, nil
}

func (r foundryRecord) requiresARMSignIn() bool {
	return r.SignIn.isInteractive() && r.Selection.ResourceID != ""
}

// renewARMToken acquires an ARM token if the sign-in requires one. A failure is only a warning, because model
// requests do not require ARM.
func (f *foundrySetup) renewARMToken() error {
	if !(foundryRecord{f.tokens.currentSignIn(), f.selection}).requiresARMSignIn() {
		return nil
	}
	if err := f.tokens.ensureToken(f.tokens.cloud.armScope()); err != nil {
		warnf("cannot acquire a token for Azure Resource Manager, so pks foundry select cannot list resources: %s",
			formatErrorWithHints(err))
	}
	return nil
}

// readAzureHostVariable returns the URL in the environment variable name. As in the Azure SDKs, the scheme is
// optional and defaults to https.
func readAzureHostVariable(name string) string {
	value := getenv(name)
	if value != "" && !strings.Contains(value, "://") {
		return "https://" + value
	}
	return value
}

// planSignIn resolves the sign-in method, hosts and tenant. Unspecified settings default to those of previous, which
// may be empty.
func planSignIn(options foundryOptions, previous signIn) (signIn, error) {
	s := signIn{
		ID:        rand.Text(),
		Method:    cmp.Or(options.method, previous.Method, methodBrowser),
		Authority: cmp.Or(readAzureHostVariable("AZURE_AUTHORITY_HOST"), previous.Authority, defaultAuthority),
		ARM:       cmp.Or(readAzureHostVariable("PKS_ARM_URL"), previous.ARM),
	}
	for _, name := range []string{"AZURE_AUTHORITY_HOST", "PKS_ARM_URL"} {
		if value := readAzureHostVariable(name); value != "" {
			if err := validateAzureURL(value); err != nil {
				return s, newCommandError(fmt.Sprintf("%s: %v", name, err), "correct or unset "+name)
			}
		}
	}

	var err error
	switch s.Method {
	case methodManagedIdentity:
		s.MetadataHost = cmp.Or(getenv(metadataHostVariable), previous.MetadataHost)
		s.ClientID = options.identityID
		if options.method == "" {
			s.ClientID = previous.ClientID
		}
		return s, nil
	case methodServicePrincipal:
		s.ClientSecret, err = s.readAppCredentials(options.tenant, "a service principal", "AZURE_CLIENT_SECRET")
	case methodWorkloadIdentity:
		s.TokenFile, err = s.readAppCredentials(options.tenant, "a workload identity", tokenFileVariable)
		if err == nil {
			s.TokenFile, err = filepath.Abs(expandHome(s.TokenFile))
		}
	case methodAzureCLI:
		s.Tenant = cmp.Or(options.tenant, previous.Tenant)
		if s.hasNoSpecificTenant() {
			s.Tenant = ""
			return s, nil
		}
	default:
		s.ClientID = publicClientID
		s.Tenant = cmp.Or(options.tenant, previous.Tenant, previous.DefaultTenant,
			getenv("AZURE_TENANT_ID"), defaultTenant)
	}
	if err != nil {
		return s, err
	}
	if err := validateTenant(s.Tenant); err != nil {
		return s, newCommandError("AZURE_TENANT_ID: "+err.Error(), "correct AZURE_TENANT_ID, or specify --tenant")
	}
	s.Tenant = parseTenant(s.Tenant)
	return s, nil
}

// readAppCredentials sets the tenant and client ID of s from the environment, and returns the value of
// credentialVariable. A non-empty tenant overrides AZURE_TENANT_ID.
func (s *signIn) readAppCredentials(tenant, appDescription, credentialVariable string) (credential string, err error) {
	s.Tenant = cmp.Or(tenant, getenv("AZURE_TENANT_ID"))
	s.ClientID = getenv("AZURE_CLIENT_ID")
	credential = getenv(credentialVariable)
	requiredVariables := []variable{
		{name: "AZURE_TENANT_ID", value: s.Tenant},
		{name: "AZURE_CLIENT_ID", value: s.ClientID},
		{name: credentialVariable, value: credential},
	}
	for _, required := range requiredVariables {
		if required.value == "" {
			return "", newCommandError(required.name+" is not set",
				appDescription+" requires AZURE_TENANT_ID, AZURE_CLIENT_ID and "+credentialVariable)
		}
	}
	return credential, nil
}
