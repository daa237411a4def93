package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"
	"time"
)

// This file obtains Bedrock's credentials from the environment or from the AWS CLI.

const (
	bedrockKeyVariable = "AWS_BEARER_TOKEN_BEDROCK"
	awsInstallHint     = "install version 2 of the AWS CLI from https://aws.amazon.com/cli"
)

var (
	awsKeyVariables = []string{"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
	// awsRoleVariables are the variables from which the AWS CLI obtains the keys of a role.
	awsRoleVariables = []string{
		"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI",
		"AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
	}
	awsCLI = cloudCLI{
		secretVariables: awsKeyVariables, // A profile may assume a role with these keys.
		pathVariables:   []string{"AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"},
	}
)

// awsKeys has the JSON format of aws configure export-credentials.
type awsKeys struct {
	AccessKeyID, SecretAccessKey, SessionToken string
	Expiration                                 time.Time
}

// formatCredential serializes the keys, because a credential is a single string.
func (k awsKeys) formatCredential() string {
	return k.AccessKeyID + " " + k.SecretAccessKey + " " + k.SessionToken
}

func parseAWSCredential(credential string) (k awsKeys) {
	k.AccessKeyID, credential, _ = strings.Cut(credential, " ")
	k.SecretAccessKey, k.SessionToken, _ = strings.Cut(credential, " ")
	return k
}

// An awsCredentialOrigin identifies the source of a provider's credential.
type awsCredentialOrigin uint8

const (
	awsStoredAPIKey awsCredentialOrigin = iota
	awsAPIKeyVariable
	awsKeysInVariables
	awsKeysFromCLI
)

// selectAWSOrigin prefers a stored profile to the variables, which may belong to another account.
func selectAWSOrigin(record providerRecord) awsCredentialOrigin {
	switch {
	case record.hasKey():
		return awsStoredAPIKey
	case record.Profile != "":
	case getenv(bedrockKeyVariable) != "":
		return awsAPIKeyVariable
	case getenv(awsKeyVariables[0]) != "" && getenv(awsKeyVariables[1]) != "":
		return awsKeysInVariables
	}
	return awsKeysFromCLI
}

// A variableCredential is a credential source that reads environment variables. Their values are registered as
// secrets only on use, because a run without the provider passes them to the child process.
type variableCredential []string

func (names variableCredential) getCredential(context.Context, string) (string, error) {
	var values []string
	for _, name := range names {
		if name != awsKeyVariables[0] { // The key ID is not secret.
			addSecret(getenv(name))
		}
		if err := validateKey(getenv(name)); err != nil {
			return "", newCommandError(name+": "+err.Error(), "correct or unset "+name)
		}
		values = append(values, getenv(name))
	}
	return strings.Join(values, " "), nil
}

func (variableCredential) observeStatus(int, string, string) {}

func (b *bedrockBackend) listSigningVariables() []string {
	switch source := b.source.(type) {
	case variableCredential:
		source.getCredential(context.Background(), "") // This call registers the values for removeSecrets.
		return source
	case *tokenCache:
		return awsRoleVariables
	}
	return []string{bedrockKeyVariable}
}

func buildAWSCommand(profile string, args ...string) []string {
	if profile != "" {
		args = append(args, "--profile", profile)
	}
	return append([]string{"aws"}, args...)
}

// formatAWSSignInHint returns the commands that renew the credentials of profile, which may be "".
func formatAWSSignInHint(profile string) string {
	profile = cmp.Or(profile, getenv("AWS_PROFILE"))
	return "sign in with " + joinShellArguments(buildAWSCommand(profile, "sso", "login")...) +
		", or without SSO with " + joinShellArguments(buildAWSCommand(profile, "login")...) + " or aws configure"
}

func fetchAWSKeys(profile string) (accessToken, error) {
	requestedAt := readWallClock()
	output, err := awsCLI.run(buildAWSCommand(profile, "configure", "export-credentials", "--format", "process")...)
	switch {
	case errors.Is(err, errCLIMissing):
		return accessToken{}, newCommandError("no AWS credentials were found: "+err.Error(), awsInstallHint,
			"or set "+bedrockKeyVariable+", or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and omit --profile")
	case err != nil && containsAny(normalizeName(err.Error()), "invalid choice", "usage: aws"):
		return accessToken{}, newCommandError("the installed AWS CLI does not support export-credentials",
			awsInstallHint)
	case err != nil:
		return accessToken{}, newCommandError(err.Error(), formatAWSSignInHint(profile))
	}
	var keys awsKeys
	err = json.Unmarshal([]byte(output), &keys)
	addToken(keys.SecretAccessKey)
	addToken(keys.SessionToken)
	if err != nil || keys.AccessKeyID == "" || keys.SecretAccessKey == "" {
		return accessToken{}, newCommandError("aws configure export-credentials printed no valid keys", awsInstallHint)
	}
	return newAccessToken(keys.formatCredential(), requestedAt,
		cmp.Or(keys.Expiration, requestedAt.Add(undatedTokenLifetime)))
}
