package main

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"strings"
	"time"
)

// This file implements the pks foundry commands, except pks foundry init.

type foundryOptions struct {
	method, tenant, identityID       string // sign-in options
	subscription, resource, endpoint string
	enabledModels                    []string
	decisionModel                    string
	fetchKey                         bool
	scope                            string
}

func (c foundrySelection) formatSummary() string {
	summary := c.Endpoint
	if c.ResourceName != "" {
		summary = c.ResourceName + " (" + c.Endpoint + ")"
	}
	if c.Default != "" {
		summary += ", default model " + c.Default
	}
	return summary
}

func loadFoundryRecord() (*foundryRecord, error) {
	stored, err := readStore()
	if err != nil {
		return nil, err
	}
	if stored.Foundry == nil {
		return nil, newNotRegisteredError(errNotSignedIn.Error(), []string{foundryHint})
	}
	return stored.Foundry, nil
}

func runFoundrySelectCommand(call *invocation) error {
	record, err := loadFoundryRecord()
	if err != nil {
		return err
	}
	tokens := newTokenSource(record.SignIn, true)
	setup := &foundrySetup{call: call, prompter: call.openPrompter(), tokens: tokens, selection: record.Selection}
	if err := setup.updateSelection(); err != nil {
		return err
	}
	err = updateStore(func(latest *store) error {
		if latest.Foundry == nil || latest.Foundry.SignIn.ID != record.SignIn.ID {
			return newCommandError("the sign-in was replaced or removed by another process, so nothing was changed",
				"pks foundry status")
		}
		latest.Foundry.Selection = setup.selection
		return nil
	})
	if err == nil {
		setup.printSummary("using")
	}
	return err
}

func runFoundryStatusCommand(*invocation) error {
	stored, err := readStore()
	if err != nil {
		return err
	}
	if stored.Foundry == nil {
		defer printStderr("hint: " + foundryHint)
		return printLines("Not signed in to Foundry.")
	}
	s, c := stored.Foundry.SignIn, stored.Foundry.Selection
	formatTime := func(t time.Time) string {
		if t.IsZero() {
			return ""
		}
		return t.Local().Format(time.RFC3339)
	}
	resourceKey := ""
	if c.ResourceKey != "" {
		resourceKey = "stored"
	}
	rows := [][]string{
		{"Sign-in", s.Method},
		{"Cloud", s.resolveCloud().name},
		{"Tenant", cmp.Or(s.Tenant, s.DefaultTenant)},
		{"Client id", s.ClientID},
		{"Signed in", formatTime(s.SignedInAt)},
		{"Refreshed", formatTime(s.RefreshedAt)},
		{"Subscription", formatLabel(c.SubscriptionID, c.SubscriptionName)},
		{"Resource", c.ResourceName},
		{"Endpoint", c.Endpoint},
		{"Enabled", cmp.Or(strings.Join(c.Enabled, ", "), "all")},
		{"Default model", c.Default},
		{"Decision model", c.Decision},
		{"Resource key", resourceKey},
	}
	for _, row := range rows {
		row[1] = cmp.Or(row[1], "-")
	}
	return printLines(formatTable(rows, 0)...)
}

func runFoundryTokenCommand(call *invocation) error {
	record, err := loadFoundryRecord()
	if err != nil {
		return err
	}
	tokens := newTokenSource(record.SignIn, true)
	scope := cmp.Or(call.foundry.scope, tokens.cloud.modelScope())
	// Entra does not accept a resource URL as a scope, so the URL is converted to its default scope.
	if scopeURL, err := url.Parse(scope); err == nil && scopeURL.Host != "" && strings.Trim(scopeURL.Path, "/") == "" {
		scope = buildDefaultScope(scope)
	}
	stopProgress := showProgressLabel("Acquiring a token")
	token, err := tokens.getToken(context.Background(), scope)
	stopProgress()
	if err != nil {
		return err
	}
	// The token bypasses printLines, which would redact it. No other command prints a credential as its result.
	_, err = os.Stdout.WriteString(token.value + "\n")
	return err
}
