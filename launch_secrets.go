package main

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
)

// This file implements --secret: it loads the secrets, adds them to the run's HTTP proxy, and passes their
// placeholders to the command.

// parentSecretsVariable describes the run's secrets to a nested pks, as records whose values are the placeholders.
const parentSecretsVariable = "PKS_SECRETS"

// loadRunSecrets returns the named secrets, each with a new placeholder. It runs no key command.
func loadRunSecrets(names []string) (secrets []*runSecret, err error) {
	if len(names) == 0 {
		return nil, nil
	}
	stored, err := readStore()
	if err != nil {
		return nil, err
	}
	var parentRecords map[string]secretRecord // A sandbox hides the store from a nested run.
	json.Unmarshal([]byte(os.Getenv(parentSecretsVariable)), &parentRecords)
	for _, name := range names {
		record, isFound := stored.Secrets[name]
		if !isFound {
			record, isFound = parentRecords[name]
		}
		if !isFound {
			return nil, newUnknownSecretError(name, stored)
		}
		secret := &runSecret{
			secretSource: newSecretSource(name, record), variables: record.Variables,
			placeholder: secretPlaceholderPrefix + rand.Text(),
		}
		for _, host := range record.Hosts {
			pattern, err := parseSecretHost(host)
			if err != nil {
				return nil, newCommandError(fmt.Sprintf("the secret %s has an invalid host: %v", name, err),
					"pks secrets add "+name+" --force --host HOST")
			}
			secret.hosts = append(secret.hosts, pattern)
		}
		for _, value := range secret.listKnownValues() {
			addSecret(value)
		}
		secrets = append(secrets, secret)
	}
	return secrets, nil
}

// listKnownValues returns the stored value and the credentials that the placeholder replaces in the environment.
func (s *runSecret) listKnownValues() []string {
	values := []string{s.value}
	for _, name := range s.variables {
		values = append(values, getenv(name))
	}
	return slices.DeleteFunc(values, func(value string) bool {
		return len(value) < minSecretLength || isSecretPlaceholder(value)
	})
}

// installSecrets adds the secrets of spec to the run's HTTP proxy, and sets the command's variables. The caller must
// call cleanup after the command has exited.
func installSecrets(spec childSpec) (cleanup func(), err error) {
	if len(spec.secrets) == 0 {
		return func() {}, nil
	}
	if err := setPlaceholders(spec.env, spec.secrets); err != nil {
		return nil, err
	}
	clients := readClientSettings()
	injector, err := newSecretInjector(spec.secrets, clients.trustedPaths)
	if err != nil {
		return nil, err
	}
	h, err := ensureHostProxy(spec.sandbox, spec.gateway)
	if err != nil {
		return nil, err
	}
	h.proxy.injector = injector
	if injector.hasHost(loopbackHost) { // NO_PROXY cannot exempt the run's listeners in this case.
		for _, server := range spec.gateway.listeners {
			h.proxy.runTargets = append(h.proxy.runTargets, hostPort{loopbackHost, uint16(server.port())})
		}
	}
	h.setVariables(spec.env)
	removeFiles, err := clients.configure(spec.env, injector, h.url, spec.dryRun)
	if err != nil {
		return nil, err
	}
	return func() {
		removeFiles()
		if failure := injector.close(); failure != "" { // Most clients print only the status code.
			runWithExitTimeout(func() { warnf("%s", failure) })
		}
	}, nil
}

// setPlaceholders sets the variables of secrets, and removes the inherited variables that contain their values.
func setPlaceholders(env *environment, secrets []*runSecret) error {
	records := map[string]secretRecord{}
	for _, secret := range secrets {
		for _, name := range secret.variables {
			if env.isSet(name) {
				const format = "the secret %s requires the variable %s, " +
					"which another secret, a preset or a manifest sets"
				return newCommandError(fmt.Sprintf(format, secret.name, name),
					"remove one of the conflicting options, or store the secret with a different --env")
			}
			env.setVariable(variable{name, secret.placeholder, true})
		}
		values := secret.listKnownValues()
		for _, v := range env.inherited {
			if slices.ContainsFunc(values, func(value string) bool { return isCopyOfValue(v.value, value) }) {
				env.remove(v.name)
			}
		}
		record := secretRecord{Variables: secret.variables, Value: secret.placeholder}
		for _, host := range secret.hosts {
			record.Hosts = append(record.Hosts, host.String())
		}
		records[secret.name] = record
	}
	env.setVariable(variable{parentSecretsVariable, string(marshalJSON(records)), true})
	return nil
}

// isCopyOfValue reports whether text equals value, or contains value and value is too long to match by coincidence.
func isCopyOfValue(text, value string) bool {
	return cleanValue(text) == value || len(value) >= minUniqueSecretLength && strings.Contains(text, value)
}

// isReservedVariable reports whether pks sets the variable name in some runs, so that no secret can use it.
func isReservedVariable(name string) bool {
	reserved := slices.Concat(certificateVariables, optionalCertificateVariables, []string{
		"PATH", "OPENAI_API_TYPE", "JAVA_TOOL_OPTIONS", nodeProxyVariable, gitParametersVariable, npmConfigVariable,
		"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", npmProxyVariable,
	})
	for _, sdk := range listSDKs() {
		reserved = slices.Concat(reserved, sdk.listURLVariables(), sdk.keyVariables)
	}
	return strings.HasPrefix(strings.ToUpper(name), "PKS_") || indexFold(reserved, name) >= 0
}
