package main

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"strings"
	"time"
)

// This file binds, starts and stops the listeners of one run.

// A gateway manages the listeners of one run. It binds ports on demand, and serves them between start and close.
type gateway struct {
	gatewayConfig
	router     router
	dispatcher dispatcher
	failures   failureLog

	listeners []*listener
	endpoints map[string]string // endpoints maps provider names to proxy URLs.
	sharedURL string            // sharedURL is set if one listener serves every provider.
	identity  identityEndpoint
}

func newGateway(config gatewayConfig) *gateway {
	g := &gateway{gatewayConfig: config, listeners: config.servers, endpoints: map[string]string{}}
	if g.token == "" {
		g.token = newSecret()
	}
	g.failures.printsImmediately = config.printsFailuresImmediately
	g.router.gatewayConfig = &g.gatewayConfig
	g.dispatcher = dispatcher{
		transport: lazyTransport{}, meter: g.meter, fallbackTimeout: cmp.Or(g.fallbackTimeout, 2*time.Minute),
		responseOwners: &g.router.responseOwners, findProxyURL: g.findProxyURL, failures: &g.failures,
	}
	if config.transport != nil {
		g.dispatcher.transport = config.transport
	}
	if g.tracer != nil {
		g.dispatcher.transport = tracedTransport{g.dispatcher.transport}
	}
	g.setCatalog(config.catalog)
	g.gatewayConfig.catalog = nil
	return g
}

// newPipeline returns the RoundTripper for the proxy of the named provider; "" selects the run's root provider.
func (g *gateway) newPipeline(providerName string) http.RoundTripper {
	p := &pipeline{router: &g.router, dispatcher: &g.dispatcher, providerName: providerName}
	if g.recorder != nil {
		return recordingTransport{g.recorder, p}
	}
	return p
}

// setCatalog replaces the catalog and its providers for subsequent requests.
func (g *gateway) setCatalog(c *catalog) {
	for _, rule := range g.rules {
		for _, model := range rule.candidates {
			if model.provider != nil {
				model.applyContextLength(c.providers.findByName(model.provider.name))
			}
		}
	}
	g.router.currentCatalog.Store(c)
}

func (g *gateway) getCatalog() *catalog   { return g.router.currentCatalog.Load() }
func (g *gateway) getProviders() registry { return g.getCatalog().providers }
func (g *gateway) hasProxies() bool       { return len(g.endpoints) > 0 }

func (g *gateway) newHandler(providerName string) http.Handler {
	handler := &proxy{transport: g.newPipeline(providerName), token: g.token, stripCORS: g.stripCORS}
	if g.tracer != nil {
		return g.tracer.wrapHandler(handler, g.token)
	}
	return handler
}

// findProxyURL returns the proxy URL that the client of req uses for the base URL of p, or "" if p has no proxy.
func (g *gateway) findProxyURL(req *request, p *provider) string {
	switch {
	case p == req.defaultProvider && !strings.HasPrefix(req.path, providersPath):
		return "http://" + req.host
	case g.servesSDKRoutes:
		return "http://" + req.host + providersPath + "/" + p.name
	}
	return g.endpoints[p.name]
}

// bindEndpoint returns the URL of the proxy for p, and binds its port on first use.
func (g *gateway) bindEndpoint(p *provider) (string, error) {
	switch {
	case p.err != nil:
		return "", p.err
	case g.endpoints[p.name] != "":
	case g.sharedURL != "":
		g.endpoints[p.name] = g.sharedURL + providersPath + "/" + p.name
	default:
		server, err := listenLoopback(0, g.newHandler(p.name))
		if err != nil {
			return "", err
		}
		g.endpoints[p.name] = server.url
		g.listeners = append(g.listeners, server)
	}
	return g.endpoints[p.name], nil
}

// addSharedListener registers socket as the single listener for all providers.
func (g *gateway) addSharedListener(socket net.Listener, url string) *listener {
	server := newListener(socket, url, g.newHandler(""))
	g.sharedURL, g.endpoints[g.getProviders().findRootProvider().name] = url, url
	g.listeners = append(g.listeners, server)
	return server
}

// bindIdentityEndpoint binds the identity endpoint to port. It is idempotent.
func (g *gateway) bindIdentityEndpoint(port int) error {
	if g.identity.url != "" {
		return nil
	}
	var tokens *tokenSource
	for _, p := range g.getProviders() {
		if directProvider, _ := p.resolveDirectProvider(); directProvider != nil && tokens == nil {
			tokens = directProvider.signInTokens()
		}
	}
	server, err := g.identity.bind(port, tokens)
	if err == nil {
		g.listeners = append(g.listeners, server)
	}
	return err
}

// start serves the listeners without blocking. It opens upstream connections and fetches the first Entra token in the
// background.
func (g *gateway) start() {
	for _, server := range g.listeners {
		go server.serve()
	}
	var signedInProvider *provider
	for _, p := range g.getProviders() {
		isBound := g.endpoints[p.name] != ""
		if isBound && p.baseURL.Scheme == "https" {
			go preconnectHost(p.baseURL)
		}
		if signedInProvider == nil && p.signInTokens() != nil && (isBound || g.identity.url != "") {
			signedInProvider = p
		}
	}
	if signedInProvider != nil {
		go func() {
			if _, err := signedInProvider.backend.getCredential(context.Background(), ""); err != nil {
				warnf("%s", formatErrorWithHints(err))
			}
		}()
	}
}

// close cancels in-flight requests and prints the run's summary.
func (g *gateway) close() {
	for _, p := range g.getProviders() {
		p.close()
	}
	stopListeners(g.listeners)
	g.recorder.close()
	g.tracer.close()
	g.meter.close()
	for _, warning := range g.dispatcher.warnings.listWarnings() {
		runWithExitTimeout(func() { warnf("%s", warning) })
	}
}

// printFailures prints the last failure of each provider if hasFailed is true or any request fell back. Call it after
// close.
func (g *gateway) printFailures(hasFailed bool) {
	lines := g.failures.listFailures()
	if lines == nil || !hasFailed && g.dispatcher.warnings.fallbackCount.Load() == 0 {
		return
	}
	heading := "pks: the last failure of each provider (--trace DIR records every request):"
	if g.tracer != nil {
		heading = "pks: the last failure of each provider (" + g.tracer.directory +
			" contains a trace of every request):"
	}
	runWithExitTimeout(func() { printStderr(append([]string{heading}, indentLines(lines)...)...) })
}
