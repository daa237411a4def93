package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file implements the pks entra app commands.

type entraOptions struct {
	aliases []string // every --alias value, so that pks entra app forget can reject duplicates
	app     entraApp // all fields except the secret
}

func parseEntraAlias(value string) (string, error) {
	alias := normalizeEntraAlias(value)
	if alias == "" {
		return "", errors.New("the alias must contain a letter or a digit")
	}
	return alias, nil
}

// parseEntraID validates a tenant or client ID. The error omits value, which may be a secret that was passed by
// mistake.
func parseEntraID(value string) (string, error) {
	id := cleanValue(value)
	if id == "" || strings.ContainsFunc(id, func(r rune) bool { return r == ' ' || isControl(r) }) {
		return "", errors.New("the ID must not be empty or contain spaces; copy it from the Azure portal")
	}
	return id, nil
}

func runEntraInitCommand(call *invocation) error {
	for _, option := range []string{"--alias", "--tenant", "--client-id"} {
		if !call.hasOption(option) {
			return newUsageError("entra app init requires "+option, formatEntraAppHint("ALIAS"))
		}
	}
	alias, app := call.entra.aliases[len(call.entra.aliases)-1], call.entra.app
	checkUnchanged := func(existing entraApp) error {
		app.Secret = cmp.Or(app.Secret, existing.Secret)
		if app != existing {
			const format = "the app registration %s is stored with a different tenant, client id or secret, so " +
				"nothing was changed"
			return newCommandError(fmt.Sprintf(format, alias), "add --force to replace the registration")
		}
		infof("the app registration %s is already stored, and was not changed; --force replaces it", alias)
		return nil
	}
	stored, err := readStore()
	if err != nil {
		return err
	}
	if existing, isStored := stored.EntraApps[alias]; isStored && !call.force && !call.add.fromStdin {
		return checkUnchanged(existing)
	}
	app.Secret, err = readSecret(call, "client secret", "Client secret (hidden)")
	if err != nil {
		return err
	}
	if app.Secret == "" {
		return newCommandError("no client secret was provided, so nothing was stored",
			"create a client secret under Certificates & secrets in the Azure portal")
	}
	isUnchanged := false
	err = updateStore(func(s *store) error {
		existing, isStored := s.EntraApps[alias]
		isUnchanged = isStored && !call.force
		if isUnchanged {
			return cmp.Or(checkUnchanged(existing), errUnchanged)
		}
		s.putEntraApp(alias, app)
		return nil
	})
	if err == nil && !isUnchanged {
		infof("the app registration %s is stored", alias)
	}
	return err
}

// An entraAppStatus is one entry of pks entra app list --json. Its JSON fields are a stable interface.
type entraAppStatus struct {
	Alias    string `json:"alias"`
	Tenant   string `json:"tenant"`
	ClientID string `json:"client_id"`
}

func runEntraListCommand(call *invocation) error {
	stored, err := readStore()
	if err != nil {
		return err
	}
	apps, rows := []entraAppStatus{}, [][]string{{"Alias", "Tenant", "Client id"}}
	for _, alias := range slices.Sorted(maps.Keys(stored.EntraApps)) {
		app := stored.EntraApps[alias]
		apps = append(apps, entraAppStatus{alias, app.Tenant, app.ClientID})
		rows = append(rows, []string{alias, app.Tenant, app.ClientID})
	}
	if call.json {
		return printJSON(marshalRedacted(map[string][]entraAppStatus{"apps": apps}))
	}
	if len(apps) == 0 {
		infof("no app registration is stored (%s)", formatEntraAppHint("ALIAS"))
		return nil
	}
	// The table is not fitted to the terminal width, because a truncated ID could not be copied.
	return printLines(formatTable(rows, 0)...)
}

func runEntraForgetCommand(call *invocation) error {
	names := slices.Concat(call.args, call.entra.aliases)
	if len(names) != 1 {
		return newUsageError("entra app forget requires exactly one ALIAS", "pks entra app list")
	}
	alias := normalizeEntraAlias(names[0])
	stored, err := readStore()
	if err != nil {
		return err
	}
	if _, isStored := stored.EntraApps[alias]; !isStored {
		infof("nothing is stored for %s; pks entra app list shows the stored aliases",
			cmp.Or(alias, formatExcerpt(names[0])))
		return nil
	}
	err = updateStore(func(s *store) error {
		delete(s.EntraApps, alias)
		return nil
	})
	if err == nil {
		infof("%s is removed from the store; its secret remains valid in Entra", alias)
	}
	return err
}

func listEntraAliases() []string {
	stored, err := readStore()
	if err != nil {
		return nil
	}
	return slices.Sorted(maps.Keys(stored.EntraApps))
}
