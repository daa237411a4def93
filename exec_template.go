package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
)

// This file resolves the placeholders in a manifest and starts the listeners that they refer to.

// A templateRenderer sets a manifest's variables, and starts the listeners that their placeholders refer to.
type templateRenderer struct {
	child            childSpec
	apps             entraApps
	identityPort     int
	exposedProviders registry // exposedProviders contains the providers whose real keys the tool receives.
	exposesRealKey   bool     // exposesRealKey is set if at least one exposed key is not empty.
}

// setVariables sets the variables of bindings; a later capability overrides an earlier capability. It iterates in
// reverse, so that no listener or key command is started for an overridden value.
func (r *templateRenderer) setVariables(bindings []binding) error {
	for _, b := range slices.Backward(bindings) {
		for _, name := range slices.Sorted(maps.Keys(b.option.Env)) {
			if r.child.env.isSet(name) || normalizeVariableName(name) == discoveryVariable {
				continue
			}
			if err := r.setVariable(name, b); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *templateRenderer) setVariable(name string, b binding) (err error) {
	v := variable{name: name}
	v.value, err = expandPlaceholders(b.option.Env[name], func(placeholder string) (string, error) {
		normalized := normalizeName(placeholder)
		if r.child.sandbox != nil && isRealCredential(normalized) {
			const errorFormat = "%s: {%s} exposes a real credential to the tool, which the sandbox does not allow"
			return "", newCommandError(fmt.Sprintf(errorFormat, name, placeholder),
				"change the manifest to bind {gateway:endpoint} and {gateway:token}, or run without the sandbox")
		}
		value, isSecret, err := r.resolvePlaceholder(normalized, b)
		if reason, isEmpty := errors.AsType[emptyPlaceholderError](err); isEmpty {
			warnf("%s: the unknown placeholder {%s} expands to an empty string%s", name, placeholder, reason)
			return "", nil
		}
		v.isSecret = v.isSecret || isSecret
		return value, err
	})
	r.child.env.setVariable(v)
	return err
}

// expandPlaceholders replaces each {placeholder} in template with the result of resolve. Substituted text is not
// scanned again.
func expandPlaceholders(template string, resolve func(placeholder string) (string, error)) (string, error) {
	var expanded strings.Builder
	for {
		text, rest, found := strings.Cut(template, "{")
		expanded.WriteString(text)
		if !found {
			return expanded.String(), nil
		}
		endIndex := strings.IndexFunc(rest, isPlaceholderTerminator)
		if endIndex <= 0 || rest[endIndex] != '}' {
			expanded.WriteByte('{')
			template = rest
			continue
		}
		value, err := resolve(rest[:endIndex])
		if err != nil {
			return "", err
		}
		expanded.WriteString(value)
		template = rest[endIndex+1:]
	}
}

func isPlaceholderTerminator(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != ':' && r != '_' && r != '-'
}

// An emptyPlaceholderError reports a placeholder without a value. The error message, if any, is appended to the
// warning about the empty placeholder.
type emptyPlaceholderError string

func (reason emptyPlaceholderError) Error() string { return string(reason) }

func isRealCredential(placeholder string) bool {
	if field, _, isEntra := cutEntraPlaceholder(placeholder); isEntra {
		return isEntraSecret(field)
	}
	return slices.Contains([]string{"apikey", "imds:endpoint", "imds:header"}, placeholder)
}

func (r *templateRenderer) resolvePlaceholder(placeholder string, b binding) (value string, isSecret bool, err error) {
	g := r.child.gateway
	switch placeholder {
	case "apikey":
		value, err = r.exposeAPIKey(b.provider)
		return value, true, err
	case "provider:name":
		if b.provider != nil {
			value = b.provider.name
		}
		return value, false, nil
	case "endpoint", "endpoint:openai":
		return b.getUpstreamURL(placeholder == "endpoint:openai")
	case "proxy:endpoint", "gateway:endpoint", "proxy:token", "gateway:token":
		isToken := strings.HasSuffix(placeholder, ":token")
		if b.provider == nil || strings.HasPrefix(placeholder, "proxy:") && !b.kind.supportsProxyPlaceholders {
			return "", isToken, nil
		}
		value, err = g.bindEndpoint(b.provider)
		if isToken {
			value = g.token
		}
		return value, isToken, err
	case "imds:endpoint":
		err = r.openIdentityEndpoint()
		return g.identity.url, false, err
	case "imds:header":
		err = r.openIdentityEndpoint()
		return g.identity.headerSecret, true, err
	}
	if field, alias, isEntra := cutEntraPlaceholder(placeholder); isEntra {
		value, err = r.apps.getField(cmp.Or(alias, b.capability), field)
		return value, isEntraSecret(field), err
	}
	role, isModel := strings.CutPrefix(placeholder, "model:")
	if id, isDeclared := b.models[role]; isModel && isDeclared {
		return id, false, nil
	}
	return "", false, emptyPlaceholderError("")
}

// getUpstreamURL returns the provider's real base URL. The URL is secret if it has a query string, because some
// gateways accept an API key as a query parameter.
func (b binding) getUpstreamURL(forOpenAI bool) (upstreamURL string, isSecret bool, err error) {
	p, path := b.provider, ""
	switch {
	case p == nil, b.kind.cloud != nil, forOpenAI && b.kind.noOpenAIBase,
		!forOpenAI && !b.kind.supportsEndpointPlaceholder:
		return "", false, nil
	case forOpenAI:
		path = p.kind.openAIPath
	}
	if p, err = p.resolveDirectProvider(); err != nil {
		return "", false, err
	}
	return p.locatePath(path).buildURL("").String(), p.baseURL.RawQuery != "", nil
}

// exposeAPIKey returns the real key of p for the child. For a stored key, it removes the inherited variables of that
// kind, so that the key is not sent to an inherited URL.
func (r *templateRenderer) exposeAPIKey(p *provider) (key string, err error) {
	if p == nil {
		return "", nil
	}
	if p, err = p.resolveDirectProvider(); err != nil {
		return "", err
	}
	if p.keyCommand != nil && r.child.dryRun {
		key = "(from the key command)"
	} else if key, err = p.getAPIKey(context.Background()); err != nil {
		return "", err
	}
	if key != "" && p.sourceVariable == "" {
		r.child.env.remove(p.kind.listVariables()...)
	}
	switch {
	case slices.Contains(r.exposedProviders, p):
	case key != "":
		infof("the tool receives the real key of %s, because its manifest binds {apikey}", p.name)
	case p.hasFoundrySelection():
		infof("{apikey} is empty for Foundry until you run pks foundry select --fetch-key")
	case p.requiresSignIn():
		infof("{apikey} is empty for %s, which has no key; pks providers add %[1]s --force --stdin stores a key",
			p.name)
	}
	r.exposedProviders = append(r.exposedProviders, p)
	r.exposesRealKey = r.exposesRealKey || key != "" && !p.isEcho
	return key, nil
}

func (r *templateRenderer) openIdentityEndpoint() error {
	r.child.env.remove(listIdentityBypassVariables()...)
	return r.child.gateway.bindIdentityEndpoint(r.identityPort)
}

// entraApps maps aliases to the stored app registrations that {entra:FIELD:ALIAS} reads.
type entraApps map[string]entraApp

// readEntraApps returns the stored app registrations if m uses any. It returns nil if echo is set, because --echo
// disables all stored credentials.
func readEntraApps(m *manifest, echo bool) (entraApps, error) {
	if echo || !m.usesEntra() {
		return nil, nil
	}
	stored, err := readStore()
	if err != nil {
		return nil, err
	}
	return stored.EntraApps, nil
}

func cutEntraPlaceholder(placeholder string) (field, alias string, isEntra bool) {
	rest, isEntra := strings.CutPrefix(placeholder, entraKind+":")
	field, alias, _ = strings.Cut(rest, ":")
	return field, alias, isEntra
}

func isEntraSecret(field string) bool { return field == "clientsecret" || field == "secret" }

func (apps entraApps) getField(alias, field string) (string, error) {
	alias = normalizeEntraAlias(alias)
	app, isStored := apps[alias]
	switch {
	case !isStored:
		return "", emptyPlaceholderError(" (" + formatEntraAppHint(alias) + ")")
	case field == "tenantid" || field == "tenant":
		return app.Tenant, nil
	case field == "clientid" || field == "appid":
		return app.ClientID, nil
	case isEntraSecret(field):
		return app.Secret, nil
	}
	return "", emptyPlaceholderError(" (the fields are tenantid, clientid and clientsecret)")
}
