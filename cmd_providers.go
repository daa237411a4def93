package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file implements the pks providers commands that print and edit the store, except pks providers add.

// A providerStatus is one entry of pks providers status --json. Its JSON fields are a stable interface.
type providerStatus struct {
	Name            string   `json:"name"`
	Kind            string   `json:"kind"`
	Registered      bool     `json:"registered"`
	Source          string   `json:"source,omitempty"`   // store, key-command, sign-in or environment
	Variable        string   `json:"variable,omitempty"` // set if Source is "environment"
	IgnoredVariable string   `json:"ignored_variable,omitempty"`
	BaseURL         string   `json:"base_url,omitempty"`
	Headers         []string `json:"headers,omitempty"` // header names only
	DefaultModel    string   `json:"default_model,omitempty"`
	Error           string   `json:"error,omitempty"`
	Hint            string   `json:"hint,omitempty"`
}

func runProvidersStatusCommand(call *invocation) error {
	providers, err := loadRegistry()
	if err != nil {
		return err
	}
	if _, err := findStoreDir(); err != nil {
		warnf("%s", formatErrorWithHints(err))
	}
	for _, hint := range providers.listImportHints() {
		defer printStderr("hint: " + hint)
	}
	var document struct {
		Providers []providerStatus `json:"providers"`
	}
	for _, k := range kinds {
		status := providerStatus{Name: k.name, Kind: k.name, Hint: k.registrationHint}
		if p := providers.findByName(k.name); p != nil && p.kind != k {
			continue // The provider has a custom name, and is listed below.
		} else if p != nil {
			status = getProviderStatus(p)
		}
		document.Providers = append(document.Providers, status)
	}
	for _, p := range providers {
		if p.name != p.kind.name {
			document.Providers = append(document.Providers, getProviderStatus(p))
		}
	}
	if call.json {
		return printJSON(marshalRedacted(document))
	}

	rows := [][]string{{"Provider", "Kind", "Credential", "URL"}}
	var lines, unregisteredKinds, notes []string
	for _, status := range document.Providers {
		if !status.Registered {
			unregisteredKinds = append(unregisteredKinds, status.Name)
			continue
		}
		credential := cmp.Or(status.Variable, status.Source, "none")
		detail := cmp.Or(status.Error, status.BaseURL)
		if status.Headers != nil {
			detail += " (headers: " + strings.Join(status.Headers, ", ") + ")"
		}
		rows = append(rows, []string{status.Name, status.Kind, credential, detail})
		if status.IgnoredVariable != "" {
			notes = append(notes,
				fmt.Sprintf("%s is ignored, because %s is stored; pks providers remove %[2]s deletes the stored entry",
					status.IgnoredVariable, status.Name))
		}
	}
	if len(rows) > 1 {
		// The table is not fitted to the terminal width, because a truncated URL could not be copied.
		lines = formatTable(rows, 0)
	}
	if unregisteredKinds != nil {
		hint := "pks providers add NAME"
		if slices.Contains(unregisteredKinds, kindFoundry.name) {
			hint += ", or " + foundryHint
		}
		lines = append(lines, "Not registered: "+strings.Join(unregisteredKinds, ", ")+" ("+hint+")")
	}
	return printLines(append(lines, notes...)...)
}

func getProviderStatus(p *provider) providerStatus {
	status := providerStatus{
		Name: p.name, Kind: p.kind.name, Registered: true,
		Source: "store", Variable: p.sourceVariable, DefaultModel: p.defaultModel,
		Headers: slices.Sorted(maps.Keys(p.record.Headers)),
	}
	switch {
	case p.sourceVariable != "":
		status.Source = "environment"
	case p.keyCommand != nil:
		status.Source = "key-command"
	case p.kind.cloud != nil && !p.record.hasKey():
		status.Source = "cloud"
	case p.requiresSignIn():
		status.Source = "sign-in"
		if p.signInTokens() == nil {
			status.Error = formatErrorWithHints(errNotSignedIn)
		}
	}
	envCredential := p.kind.readEnvironment()
	if p.sourceVariable == "" && p.name == p.kind.name && envCredential.canRegister(p.kind) {
		status.IgnoredVariable = envCredential.keyVariable
	} else if getenv(p.keyVariable) != "" {
		status.IgnoredVariable = p.keyVariable
	}
	if p.err != nil {
		status.Error = p.err.Error()
	} else {
		// The query string is omitted, because some gateways accept an API key as a query parameter.
		status.BaseURL = p.baseURL.Scheme + "://" + p.baseURL.Host + p.baseURL.EscapedPath()
	}
	return status
}

func runProvidersSelectCommand(call *invocation) error {
	if call.defaultModel == "" {
		hint := "pks providers select " + joinShellArguments(call.args[0]) + " --default MODEL"
		return newUsageError("pks providers select requires --default", hint)
	}
	providers, err := loadRegistry()
	if err != nil {
		return err
	}
	p, err := providers.resolveArgument(call.args[0])
	if err != nil {
		return err
	}
	if p.hasFoundrySelection() {
		return runFoundrySelectCommand(call)
	}
	model := ""
	if normalizeName(call.defaultModel) != noModel {
		model = resolveDefaultModel(p, call.defaultModel)
	}
	err = updateStore(func(s *store) error {
		if s.buildRegistry().findByName(p.name) == nil {
			return newCommandError(p.name+" was removed by another process, so nothing was changed",
				"pks providers status")
		}
		s.Defaults[p.name] = model
		if model == "" {
			delete(s.Defaults, p.name)
		}
		return nil
	})
	if err == nil {
		infof("the default model of %s is %s", p.name, cmp.Or(model, noModel))
	}
	return err
}

// resolveDefaultModel returns the provider's ID for the model name. It accepts an unlisted name with a warning,
// because listings can be incomplete.
func resolveDefaultModel(p *provider, name string) string {
	c, ctx := newCatalog(registry{p}), context.Background()
	stopProgress := showProgressLabel("Listing " + p.name)
	match := c.lookupModel(ctx, name, nil)
	stopProgress()
	merged, failures := c.mergeListings(ctx)
	switch {
	case match.entry != nil:
	case merged == nil:
		warnf("the model %q was not validated, because pks could not list %s", match.id, failures[0])
	case len(merged.models) == 0:
		warnf("%s does not list the model %q, and its model list is empty", p.name, match.id)
	default:
		similarNames := strings.Join(merged.findSimilarRoutes(match.id), ", ")
		warnf("%s does not list the model %q; similar names: %s", p.name, match.id, similarNames)
	}
	return match.id
}

func runProvidersRemoveCommand(call *invocation) error {
	name := canonicalizeProviderName(call.args[0])
	if _, err := findStoreDir(); err != nil {
		return err
	}
	stored, err := readStore()
	if err != nil {
		return err
	}
	// The first removal modifies only the in-memory copy, so that no store is created if there is nothing to remove.
	switch {
	case stored.removeProvider(name):
		err = updateStore(func(s *store) error {
			s.removeProvider(name)
			return nil
		})
		if err != nil {
			return err
		}
		infof("%s is removed from the store", name)
	case formatRegistrationHint(name) == "":
		return stored.buildRegistry().newUnknownProviderError(name, exitUsage)
	default:
		infof("nothing is stored for %s", name)
	}
	remaining := stored.buildRegistry()
	for _, p := range remaining {
		if name == p.kind.name && p.requiresSignIn() {
			warnf("%s has no key, and authenticated with the removed sign-in (%s, or pks providers remove %[1]s)",
				p.name, foundryHint)
		}
	}
	if p := remaining.findByName(name); p != nil {
		variable := p.sourceVariable
		if p.kind.isGeneric {
			variable = findSetVariable(p.kind.urlVariables) // The key variable alone does not register this kind.
		}
		infof("%s is still registered by %s", name, variable)
	}
	return nil
}

func runImportCommand(call *invocation) error {
	legacySecrets, err := readLegacySecrets()
	if err != nil {
		return newCommandError("cannot import from pks-cli: "+err.Error(), "pks providers add NAME")
	}
	var imported, skipped []string
	err = updateStore(func(s *store) error {
		for _, item := range selectLegacyItems(slices.Collect(maps.Keys(legacySecrets))) {
			secret := legacySecrets[item.entryName]
			delete(legacySecrets, item.entryName)
			if item.isStored(s) && !call.force {
				skipped = append(skipped, item.name)
				continue
			}
			err := secret.err
			if err == nil {
				err = item.importValue(s, secret.value)
			}
			if err != nil {
				warnf("%s is not imported: %v (%s)", item.name, err, item.hint)
			} else {
				imported = append(imported, item.name)
			}
		}
		if len(imported) == 0 {
			return errUnchanged
		}
		return nil
	})
	if err != nil {
		return err
	}
	if len(legacySecrets) > 0 {
		infof("skipped unsupported entries: %s", strings.Join(slices.Sorted(maps.Keys(legacySecrets)), ", "))
	}
	if len(skipped) > 0 {
		infof("already stored and unchanged (--force replaces them): %s", strings.Join(skipped, ", "))
	}
	infof("imported: %s", cmp.Or(strings.Join(imported, ", "), "nothing"))
	return nil
}
