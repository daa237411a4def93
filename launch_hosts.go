package main

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// This file connects a command to the HTTP proxy of --allow-host and --secret: the proxy's listener, the proxy
// environment variables, and the report of denied hosts.

// A hostAllowlist contains the HTTP proxy of a run. It is nil if the run has no HTTP proxy.
type hostAllowlist struct {
	proxy *hostProxy
	url   string
	// proxyCredentials are the user's proxy credentials, in every encoding that a variable may contain.
	proxyCredentials []string
}

// hostProxyPort is below the ephemeral port range and is not commonly used by development servers.
const hostProxyPort = 31280

const nodeProxyVariable = "NODE_USE_ENV_PROXY"

func newHostAllowlist(sandbox *launchSandbox, options sandboxOptions) *hostAllowlist {
	if len(options.allowHosts) == 0 {
		return nil
	}
	h := addSandboxProxy(sandbox, options)
	for _, pattern := range h.proxy.allowlist {
		if isLoopback(pattern.host) { // Loopback requests bypass the proxy, so no denial would be reported.
			warnf("--allow-host does not apply to %s; use --allow-port N to allow a loopback port", pattern.host)
		}
	}
	return h
}

// addSandboxProxy returns a proxy that listens only in the network namespace of sandbox.
func addSandboxProxy(sandbox *launchSandbox, options sandboxOptions) *hostAllowlist {
	port := hostProxyPort
	for slices.Contains(options.allowPorts, port) {
		port++
	}
	proxy := newHostProxy(options.allowHosts)
	sandbox.addInternalHandler(port, proxy)
	return wrapHostProxy(proxy, fmt.Sprintf("http://%s:%d", loopbackHost, port))
}

// ensureHostProxy returns the run's HTTP proxy, and creates the proxy unless it already exists for --allow-host.
func ensureHostProxy(sandbox *launchSandbox, g *gateway) (*hostAllowlist, error) {
	if sandbox != nil && sandbox.options.noNetwork {
		if sandbox.allowlist == nil {
			sandbox.allowlist = addSandboxProxy(sandbox, sandbox.options)
		}
		return sandbox.allowlist, nil
	}
	proxy := newHostProxy(nil)
	proxy.allowsAllHosts, proxy.token = true, g.token
	server, err := listenLoopback(0, proxy)
	if err != nil {
		return nil, err
	}
	g.listeners = append(g.listeners, server)
	return wrapHostProxy(proxy, fmt.Sprintf("http://pks:%s@%s", g.token, server.Addr())), nil
}

func wrapHostProxy(proxy *hostProxy, proxyURL string) *hostAllowlist {
	h := &hostAllowlist{proxy: proxy, url: proxyURL}
	for _, v := range newEnvironment().inherited {
		if isProxyVariable(v) {
			h.recordProxyCredentials(cleanValue(v.value))
		}
	}
	return h
}

// isProxyVariable reports whether v configures a proxy. It matches tool-specific variables such as npm_config_proxy,
// but not boolean flags such as TRUST_PROXY=1.
func isProxyVariable(v variable) bool {
	name := strings.ToUpper(v.name)
	isNoProxy := strings.HasSuffix(name, "NO_PROXY") || strings.HasSuffix(name, "_NOPROXY")
	return isNoProxy || strings.HasSuffix(name, "_PROXY") && strings.ContainsAny(v.value, ":.")
}

// recordProxyCredentials records the credentials in proxyURL and registers them as secrets, so that they are also
// redacted from the shell profile that exports them.
func (h *hostAllowlist) recordProxyCredentials(proxyURL string) {
	if _, rest, hasScheme := strings.Cut(proxyURL, "://"); hasScheme {
		proxyURL = rest
	}
	if !strings.Contains(proxyURL, "@") {
		return
	}
	encodings := []string{proxyURL}
	if proxy, err := url.Parse("//" + proxyURL); err == nil && proxy.User != nil {
		password, _ := proxy.User.Password()
		basicCredentials := encodeBasicCredentials(proxy.User)
		encodings = append(encodings, password, basicCredentials, "Basic "+basicCredentials)
	}
	for _, encoded := range encodings {
		addPossibleSecret(encoded)
		if len(encoded) >= minSecretLength {
			h.proxyCredentials = append(h.proxyCredentials, encoded)
		}
	}
}

// setVariables replaces the user's proxy variables in env with the run's proxy, because the command must not connect to
// the user's proxy or read its URL.
func (h *hostAllowlist) setVariables(env *environment) {
	if h == nil {
		return
	}
	for _, v := range env.inherited {
		valueContains := func(credential string) bool { return strings.Contains(v.value, credential) }
		// The password of a parent run's proxy is that run's PKS_TOKEN, which a nested pks process requires.
		if isProxyVariable(v) || v.name != "PKS_TOKEN" && slices.ContainsFunc(h.proxyCredentials, valueContains) {
			env.remove(v.name)
		}
	}
	exemptHosts := slices.DeleteFunc([]string{"localhost", loopbackHost, "::1"}, h.proxy.injector.hasHost)
	values := map[string]string{"HTTP_PROXY": h.url, "HTTPS_PROXY": h.url, "NO_PROXY": strings.Join(exemptHosts, ",")}
	if !h.proxy.allowsAllHosts { // Otherwise protocols other than HTTP can connect directly.
		values["ALL_PROXY"] = h.url
	}
	for name, value := range values {
		env.set(name, value)
		env.set(strings.ToLower(name), value)
	}
	env.set(nodeProxyVariable, "1")
}

// reportDenials prints the denied hosts. It is called after the command exits or discovery fails.
func (h *hostAllowlist) reportDenials() {
	if h == nil {
		return
	}
	if lines := h.proxy.listDenials(); len(lines) > 0 {
		runWithExitTimeout(func() {
			printStderr(append([]string{"pks: the sandbox denied these hosts:"}, indentLines(lines)...)...)
		})
	}
}
