package main

import "slices"

// This file lists, redacts and removes the environment variables that contain credentials.

// listVariables returns every environment variable from which a child process could read a key or URL of this kind.
func (v *providerDefaults) listVariables() []string {
	return slices.Concat(v.listKeyVariables(), v.urlVariables, v.conflictingURLVariables, v.sdkURLVariables)
}

func (v *providerDefaults) listKeyVariables() []string {
	names := append([]string{v.keyVariable, v.bearerVariable}, v.sdkKeyVariables...)
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}

func (v *providerDefaults) listCredentialVariables() []string {
	return append(v.listKeyVariables(), v.otherSecretVariables...)
}

// listAllCredentialVariables returns the credential variables of all vendors except cloud providers. These variables
// are removed from the environment of a child process that uses the proxy.
func listAllCredentialVariables() (names []string) {
	for _, v := range vendors {
		if v.cloud == nil {
			names = append(names, v.listCredentialVariables()...)
		}
	}
	return removeDuplicates(names)
}

// findVariableProvider returns the provider whose credential the variable name contains, or "" if there is none.
func findVariableProvider(name string) string {
	name = normalizeVariableName(name)
	i := slices.IndexFunc(vendors, func(v *providerDefaults) bool { return v.keyVariable == name })
	if i < 0 {
		i = slices.IndexFunc(vendors, func(v *providerDefaults) bool {
			return slices.Contains(v.listCredentialVariables(), name)
		})
	}
	if i < 0 || name == "" {
		return ""
	}
	return vendors[i].name
}

// removeSecrets removes from env the credential variables and any other variable that contains a copy of a key.
func removeSecrets(env *environment) {
	env.remove(listAllCredentialVariables()...)
	for _, v := range env.inherited {
		// PKS_TOKEN is retained, so that a tool that calls pks still connects through the parent run.
		if normalizeVariableName(v.name) != "PKS_TOKEN" && isKnownSecret(cleanValue(v.value)) {
			env.remove(v.name)
		}
	}
}

// buildKeylessEnvironment returns the environment without vendor API keys, for a browser or az, which do not require
// them.
func buildKeylessEnvironment() []string {
	env := newEnvironment()
	removeSecrets(env)
	return env.formatEntries()
}

// registerExportedSecrets registers the values of the credential variables for redaction in all output.
func registerExportedSecrets() {
	for _, name := range listAllCredentialVariables() {
		addSecret(getenv(name))
	}
}
