package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
)

// This file obtains tokens from the Azure CLI.

const (
	azureCLITimeout = time.Minute // A cold start of az's Python interpreter alone can take 15 seconds.
)

// fetchAzureCLIToken always uses the tenant of the first token, even if the account of az has changed. It passes
// --tenant only after such a change, because az rejects that option for some login types.
func (s *signIn) fetchAzureCLIToken(scope string) (accessToken, error) {
	token, tenant, err := runAzureCLI(scope, s.Tenant)
	if err != nil || s.Tenant != "" || tenant == "" || validateTenant(tenant) != nil {
		return token, err
	}
	s.DefaultTenant = cmp.Or(s.DefaultTenant, tenant)
	if tenant != s.DefaultTenant {
		token, _, err = runAzureCLI(scope, s.DefaultTenant)
	}
	return token, err
}

func runAzureCLI(scope, tenant string) (token accessToken, tokenTenant string, err error) {
	// A tool may supply scope, which az and cmd.exe must not parse as an option or a command.
	if strings.HasPrefix(scope, "-") || strings.Trim(strings.ToLower(scope), tenantCharacters+"_/:") != "" {
		const format = "the Azure CLI accepts only letters, digits and .-_/: in a scope, not %q"
		return token, "", fmt.Errorf(format, formatExcerpt(scope))
	}
	args, loginCommand := []string{"az", "account", "get-access-token", "-o", "json", "--scope", scope}, "az login"
	// Azure's SDKs also pass a /.default scope as --resource.
	if resource, isDefaultScope := strings.CutSuffix(scope, defaultScopeSuffix); isDefaultScope {
		args = append(args[:len(args)-2], "--resource", resource)
	}
	if tenant != "" {
		args, loginCommand = append(args, "--tenant", tenant), loginCommand+" --tenant "+tenant
	}

	requestedAt, installHint := readWallClock(), "install it from https://aka.ms/azcli, then run "+loginCommand
	command, err := startVendorCLI(args, buildKeylessEnvironment())
	if err != nil {
		return token, "", newCommandError("cannot run the Azure CLI (az): "+err.Error(), installHint)
	}
	stdout, stderr, err := command.wait(azureCLITimeout, nil)
	// The output is parsed even after a failure, so that a token in it is redacted from az's error message.
	token, tokenTenant, parseErr := parseAzureCLIToken(stdout, requestedAt)
	const errorPrefix = "the Azure CLI (az) returned no token: "
	debugHint := "run this command to display the error: " + joinShellArguments(args...)
	stderrMessage := extractCLIError(string(stderr))
	status, hasExited := errors.AsType[exitStatus](err)
	switch {
	case err == nil && parseErr == nil:
		return token, tokenTenant, nil
	case err == nil:
		err = newCommandError(errorPrefix+parseErr.Error(), debugHint)
	case !hasExited:
		err = transientTokenError{newCommandError(errorPrefix+err.Error(), debugHint), tokenRetryDelay}
	case status.code == exitNotStarted: // az is a script, and its Python interpreter may be missing.
		err = newCommandError(errorPrefix+cmp.Or(stderrMessage, err.Error()), installHint)
	case strings.Contains(stderrMessage, "AADSTS"): // Entra's requirement may apply only to this resource.
		err = newCommandError(errorPrefix+stderrMessage, loginCommand+" --scope "+scope)
	default:
		err = newCommandError(errorPrefix+cmp.Or(stderrMessage, err.Error()), loginCommand)
	}
	return accessToken{}, "", err
}

// parseAzureCLIToken parses the output of az. Its errors never quote output, which may contain a token.
func parseAzureCLIToken(output []byte, requestedAt time.Time) (token accessToken, tenant string, err error) {
	var response struct {
		AccessToken, Tenant string
		ExpiresOn           json.Number `json:"expires_on"`
	}
	json.Unmarshal([]byte(trimInput(string(output))), &response)
	expirySeconds, expiryErr := response.ExpiresOn.Int64()
	token, err = newAccessToken(response.AccessToken, requestedAt, time.Unix(expirySeconds, 0))
	if err == nil && expiryErr != nil {
		return token, "", errors.New("the response has no expires_on field; upgrade az to 2.54 or later")
	}
	return token, response.Tenant, err
}
