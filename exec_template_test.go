package main

import (
	"fmt"
	"regexp"
	"testing"
)

// This file tests the expansion of a manifest's placeholders.

func TestPlaceholdersResolveToBindingValues(t *testing.T) {
	p := newProviderWithDefault(kindOpenAI, "")
	g := newGateway(gatewayConfig{catalog: newCatalog(registry{p})})
	defer func() { stopListeners(g.listeners) }()
	// Each template sets the same variable in a separate capability, so the last template takes precedence.
	renderVariable := func(childSandbox *launchSandbox, templates ...string) (variable, error) {
		renderer := templateRenderer{
			child: childSpec{env: newEnvironment(), gateway: g, sandbox: childSandbox},
			apps:  entraApps{"chat": {Tenant: "t", ClientID: "c", Secret: "s"}},
		}
		var bindings []binding
		for _, template := range templates {
			bindings = append(bindings, binding{
				capability: "chat", option: providerOption{Env: map[string]string{"V": template}},
				kind: p.kind, provider: p, models: map[string]string{"main": "{apikey}"},
			})
		}
		err := renderer.setVariables(bindings)
		return renderer.child.env.added["V"], err
	}

	for _, c := range []struct {
		template, expected string
		isSecret           bool
	}{
		{template: "{Provider:Name} {model:MAIN} {a b}", expected: "openai {apikey} {a b}"},
		{template: "{endpoint}", expected: "https://api.openai.com/v1"},
		{template: "Bearer {apikey}", expected: "Bearer key-of-openai", isSecret: true},
		{template: "{proxy:endpoint}{model:other}"},
		{template: "{entra:tenant}/{entra:clientid}", expected: "t/c"},
		{template: "{entra:secret:chat}", expected: "s", isSecret: true},
	} {
		t.Run(c.template, func(t *testing.T) {
			actual, err := renderVariable(nil, "{gateway:endpoint}", c.template)
			requireNoError(t, err)
			assertEqual(t, "variable", actual, variable{name: "V", value: c.expected, isSecret: c.isSecret})
			assertEqual(t, "listeners for the overridden value", len(g.listeners), 0)
		})
	}

	t.Run("sandbox allows the gateway", func(t *testing.T) {
		actual, err := renderVariable(&launchSandbox{}, "{gateway:endpoint} {gateway:token}")
		requireNoError(t, err)
		expected := variable{name: "V", value: g.listeners[0].url + " " + g.token, isSecret: true}
		assertEqual(t, "variable", actual, expected)
	})
	for _, template := range []string{"{apikey}", "{imds:header}", "{entra:clientsecret}"} {
		t.Run("sandbox rejects "+template, func(t *testing.T) {
			_, err := renderVariable(&launchSandbox{}, template)
			assertContains(t, fmt.Sprint(err), template+" exposes a real credential to the tool")
		})
	}
}

func FuzzExpandPlaceholders(f *testing.F) {
	for _, seed := range []string{"", "{a}{b:c_-9}", "{{a}}", `{"a":{}}`, "{a b} {a", "{æ}\xff{\xff}"} {
		f.Add(seed)
	}
	placeholderPattern := regexp.MustCompile(`\{[\pL\p{Nd}:_-]+\}`)
	f.Fuzz(func(t *testing.T, template string) {
		// The replacement is itself a placeholder, so the result would differ if it were scanned again.
		resolve := func(name string) (string, error) { return "{" + name + "}{x}", nil }
		actual, err := expandPlaceholders(template, resolve)
		requireNoError(t, err)
		assertEqual(t, "expansion", actual, placeholderPattern.ReplaceAllString(template, "${0}{x}"))
	})
}
