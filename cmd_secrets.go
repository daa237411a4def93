package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// This file implements pks secrets, which stores the tokens of services other than AI providers.

const sectionSecrets section = "Secrets"

// parseSecretVariable validates a value of --env. Its errors omit invalid text, which may contain the secret.
func parseSecretVariable(text string) (string, error) {
	name := cleanValue(text)
	switch {
	case !regexp.MustCompile(`^[A-Za-z_]\w*$`).MatchString(name):
		return "", errors.New("expected only the name of a variable, such as TRACKER_TOKEN")
	case isReservedVariable(name):
		return "", errors.New("pks reserves the variable " + name + "; choose another variable")
	}
	return name, nil
}

// normalizeSecretHost validates a value of --host, and returns the form in which it is stored.
func normalizeSecretHost(text string) (string, error) {
	host, err := parseSecretHost(text)
	return host.formatAuthority("https"), err
}

// parseSecretName returns the canonical form of text. The error omits text, which may be a secret.
func parseSecretName(text string) (string, error) {
	name := normalizeName(text)
	if !regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,62}$`).MatchString(name) {
		return "", newUsageError("a secret's name must start with a letter or digit, and contain at most 63 letters, "+
			"digits, hyphens, underscores and dots", formatSecretHint(""))
	}
	return name, nil
}

func runSecretsAddCommand(call *invocation) error {
	name, err := parseSecretName(call.args[0])
	if err := cmp.Or(err, call.checkMutuallyExclusive(keySourceOptions...)); err != nil {
		return err
	}
	if _, err := findStoreDir(); err != nil {
		return err
	}
	stored, err := readStore()
	if err != nil {
		return err
	}
	existing, isStored := stored.Secrets[name]
	record := mergeSecretSettings(call.secret, existing, secretServices[name])
	if len(record.Variables) == 0 || len(record.Hosts) == 0 {
		return newUsageError("a secret that is not built in requires --env and --host", formatSecretHint(""),
			"built-in secrets: "+strings.Join(listSecretServiceNames(), ", "))
	}
	if err := resolveSecretValue(call, &record, existing, isStored); err != nil {
		return err
	}
	if isStored && !call.force {
		return checkSecretUnchanged(name, record, existing)
	}
	source := newSecretSource(name, record)
	if _, err := source.getValue(context.Background()); err != nil {
		return err
	}
	isChanged := false
	err = updateStore(func(s *store) error {
		switch latest, isStoredNow := s.Secrets[name]; {
		case isStoredNow && !call.force:
			return cmp.Or(checkSecretUnchanged(name, record, latest), errUnchanged)
		case isStored && !reflect.DeepEqual(latest, existing):
			return newCommandError(name+" was changed or removed by another process, so nothing was stored",
				"pks secrets list")
		}
		s.putSecret(name, record)
		isChanged = true
		return nil
	})
	if err == nil && isChanged {
		infof("the secret %s is stored for %s; use it with pks run --secret %[1]s", name,
			strings.Join(record.Hosts, ", "))
	}
	return err
}

// mergeSecretSettings returns the specified variables and hosts, which default to the values in existing and then to
// the values in service. The variables of service are always included, because the service's tools read them.
func mergeSecretSettings(specified, existing secretRecord, service secretService) secretRecord {
	if specified.Variables == nil {
		specified.Variables = existing.Variables
	}
	for _, hosts := range [][]string{existing.Hosts, service.hosts} {
		if specified.Hosts == nil {
			specified.Hosts = hosts
		}
	}
	return secretRecord{
		Variables: removeDuplicates(slices.Concat(service.variables, specified.Variables)),
		Hosts:     removeDuplicates(specified.Hosts),
	}
}

// resolveSecretValue sets the value or the key command of record. A stored value is never retained for a new host.
func resolveSecretValue(call *invocation, record *secretRecord, existing secretRecord, isStored bool) (err error) {
	hasNewHost := !isSubset(record.Hosts, existing.Hosts)
	changesSettings := call.hasOption("--env") || call.hasOption("--host")
	switch {
	case call.add.record.Command != "":
		record.Command = call.add.record.Command
		return nil
	case call.add.fromEnv:
		record.Value, err = readSecretVariable(record.Variables)
	case call.add.fromStdin:
		record.Value, err = readSecret(call, "value", "Value (hidden)")
	case isStored && (!call.force || changesSettings && !hasNewHost):
		record.Value, record.Command = existing.Value, existing.Command
		return nil
	default:
		if isStored && hasNewHost {
			infof("the secret has a new host, so its value must be provided again")
		}
		if call.openPrompter() == nil {
			return newCommandError("there is no terminal to prompt for the value", keySourcesHint)
		}
		record.Value, err = readSecret(call, "value", "Value (hidden)")
	}
	switch {
	case err != nil:
		return err
	case record.Value == "":
		return newCommandError("no value was provided, so nothing was stored", keySourcesHint)
	case isSecretPlaceholder(record.Value):
		return newCommandError("the value is a placeholder that expires with the parent pks, so nothing was stored",
			"run this command outside the parent pks, or provide the real value with --stdin")
	}
	return nil
}

// readSecretVariable returns the value of the first of names that is set.
func readSecretVariable(names []string) (string, error) {
	name := findSetVariable(names)
	if name == "" {
		return "", newCommandError(names[0]+" is not set", "set the variable, or omit --from-env")
	}
	value := getenv(name)
	addSecret(value)
	if err := validateKey(value); err != nil {
		return "", newCommandError(fmt.Sprintf("%s: %v, so nothing was stored", name, err), "correct "+name)
	}
	return value, nil
}

// checkSecretUnchanged returns an error if record differs from existing, so that a rotation cannot fail silently.
func checkSecretUnchanged(name string, record, existing secretRecord) error {
	isSameSet := func(a, b []string) bool { return isSubset(a, b) && isSubset(b, a) }
	var setting string
	switch {
	case !isSameSet(record.Hosts, existing.Hosts):
		setting = "list of hosts"
	case !isSameSet(record.Variables, existing.Variables):
		setting = "list of variables"
	case record.Value != existing.Value || record.Command != existing.Command:
		setting = "value"
	default:
		infof("the secret %s is already stored, and was not changed; --force changes it", name)
		return nil
	}
	message := fmt.Sprintf("the secret %s is stored with a different %s, so nothing was changed", name, setting)
	return newCommandError(message, "add --force to replace the specified settings and retain the others")
}

// A secretStatus is one entry of pks secrets list --json. Its JSON fields are a stable interface.
type secretStatus struct {
	Name      string   `json:"name"`
	Source    string   `json:"source"` // store or key-command
	Variables []string `json:"variables"`
	Hosts     []string `json:"hosts"`
}

func runSecretsListCommand(call *invocation) error {
	stored, err := readStore()
	if err != nil {
		return err
	}
	statuses, rows := []secretStatus{}, [][]string{{"Secret", "Source", "Variables", "Hosts"}}
	for _, name := range stored.listSecretNames() {
		record, source := stored.Secrets[name], "store"
		if record.Command != "" {
			source = "key-command"
		}
		statuses = append(statuses, secretStatus{name, source, record.Variables, record.Hosts})
		rows = append(rows,
			[]string{name, source, strings.Join(record.Variables, ", "), strings.Join(record.Hosts, ", ")})
	}
	switch {
	case call.json:
		return printJSON(marshalRedacted(map[string][]secretStatus{"secrets": statuses}))
	case len(statuses) == 0:
		infof("no secret is stored (%s)", formatSecretHint("github"))
		return nil
	}
	return printLines(formatTable(rows, 0)...) // Truncation would hide a host that receives the value.
}

func runSecretsRemoveCommand(call *invocation) error {
	name := normalizeName(call.args[0])
	stored, err := readStore()
	if err != nil {
		return err
	}
	if _, isStored := stored.Secrets[name]; !isStored {
		infof("nothing is stored for %s; pks secrets list shows the stored secrets", formatExcerpt(name))
		return nil
	}
	err = updateStore(func(s *store) error {
		delete(s.Secrets, name)
		return nil
	})
	if err == nil {
		infof("the secret %s is removed from the store; its value remains valid until you revoke it", name)
	}
	return err
}

func listSecretNames() []string {
	stored, err := readStore()
	if err != nil {
		return nil
	}
	return stored.listSecretNames()
}
