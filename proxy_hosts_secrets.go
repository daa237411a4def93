package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// This file implements the part of the HTTP proxy that terminates TLS for the hosts of secrets, and replaces their
// placeholders in request headers.

// A runSecret is a secret that --secret has selected.
type runSecret struct {
	secretSource
	variables   []string
	hosts       []hostPort
	placeholder string
}

// secretPlaceholderPrefix is the prefix of every placeholder, so that users and nested runs can identify
// placeholders.
const secretPlaceholderPrefix = "pks_placeholder_"

func isSecretPlaceholder(value string) bool { return strings.HasPrefix(value, secretPlaceholderPrefix) }

// A secretInjector serves the requests for the hosts of its secrets. A nil injector has no secrets.
type secretInjector struct {
	secrets      []*runSecret
	authority    *certificateAuthority
	getTransport func() *http.Transport

	mu          sync.Mutex
	lastFailure string // lastFailure describes the last request that could not be forwarded.
}

// newSecretInjector returns an injector that also trusts the CA certificates in trustedPaths.
func newSecretInjector(secrets []*runSecret, trustedPaths []string) (*secretInjector, error) {
	var hosts []hostPort
	for _, secret := range secrets {
		hosts = append(hosts, secret.hosts...)
	}
	authority, err := newCertificateAuthority(hosts)
	getTransport := sync.OnceValue(func() *http.Transport {
		transport := getUpstreamTransport().Clone()
		transport.TLSClientConfig.RootCAs = loadTrustedCertificates(trustedPaths...)
		return transport
	})
	return &secretInjector{secrets: secrets, authority: authority, getTransport: getTransport}, err
}

// findSecrets returns the secrets that may be sent to target.
func (s *secretInjector) findSecrets(target hostPort) (secrets []*runSecret) {
	if s == nil {
		return nil
	}
	for _, secret := range s.secrets {
		if matchesAnyPattern(secret.hosts, target) {
			secrets = append(secrets, secret)
		}
	}
	return secrets
}

// hasHost reports whether host, with any port, is among the hosts of a secret.
func (s *secretInjector) hasHost(host string) bool {
	return s != nil && slices.ContainsFunc(s.secrets, func(secret *runSecret) bool {
		return slices.ContainsFunc(secret.hosts, func(h hostPort) bool { return h.host == host })
	})
}

// terminateTLS accepts a CONNECT request for target, and serves the HTTPS requests in its tunnel in the background.
func (s *secretInjector) terminateTLS(w http.ResponseWriter, target hostPort) {
	client, earlyData, err := acceptTunnel(w)
	if err != nil {
		return
	}
	getCertificate := func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.authority.getCertificate(target) }
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.forwardRequest(w, r, target) })
	server := &http.Server{
		Handler: recordPanics(handler), TLSConfig: &tls.Config{GetCertificate: getCertificate},
		MaxHeaderBytes: maxHeaderBytes, DisableGeneralOptionsHandler: true, ErrorLog: discardLogger,
	}
	server.ServeTLS(&tunnelListener{tunnel: tunnelConn{client, io.MultiReader(earlyData, client)}}, "", "")
}

// A tunnelConn is a connection whose first bytes were already read into a buffer.
type tunnelConn struct {
	net.Conn
	reader io.Reader
}

func (c tunnelConn) Read(buffer []byte) (int, error) { return c.reader.Read(buffer) }

// A tunnelListener accepts a single connection. An http.Server serves that connection until it is closed, even after
// Serve returns.
type tunnelListener struct {
	tunnel     net.Conn
	isAccepted bool
}

func (l *tunnelListener) Accept() (net.Conn, error) {
	if l.isAccepted {
		return nil, net.ErrClosed
	}
	l.isAccepted = true
	return l.tunnel, nil
}

func (l *tunnelListener) Addr() net.Addr { return l.tunnel.LocalAddr() }
func (l *tunnelListener) Close() error   { return nil }

// forwardRequest sends r to target over HTTPS, with the values of the secrets of target.
func (s *secretInjector) forwardRequest(w http.ResponseWriter, r *http.Request, target hostPort) {
	requested, ok := parseHostPort(r.Host)
	requested.port = cmp.Or(requested.port, target.port)
	switch {
	case !ok || requested != target: // A shared reverse proxy would route the secret to the host in r.Host.
		closeAfterResponse(w)
		http.Error(w, "pks: the Host header must match the CONNECT target, "+target.String(),
			http.StatusMisdirectedRequest)
		return
	case r.Method == http.MethodTrace || r.Method == http.MethodConnect: // A TRACE response would echo the secret.
		closeAfterResponse(w)
		http.Error(w, "pks: "+r.Method+" is not forwarded", http.StatusMethodNotAllowed)
		return
	}
	exchange := &secretExchange{
		transport: s.getTransport(), secrets: s.findSecrets(target), values: map[*runSecret]string{},
	}
	proxy := newReverseProxy("https", target, exchange)
	proxy.ErrorHandler = func(w http.ResponseWriter, r *http.Request, err error) {
		failure := fmt.Sprintf("cannot forward a request to %s: %s", target,
			formatNetworkError(exchange.redactText(err.Error()), err))
		if r.Context().Err() == nil {
			s.mu.Lock()
			s.lastFailure = failure
			s.mu.Unlock()
		}
		closeAfterResponse(w)
		http.Error(w, "pks: "+failure, http.StatusBadGateway)
	}
	serveReverseProxy(proxy, redactingWriter{w, exchange}, r)
	exchange.redactHeader(w.Header()) // The header now contains the trailers.
}

// close terminates the key commands, and returns the description of the last failure, or "".
func (s *secretInjector) close() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, secret := range s.secrets {
		secret.close()
	}
	return s.lastFailure
}

// A secretExchange is the RoundTripper of one request. It injects secret values into the request, and redacts them in
// the response.
type secretExchange struct {
	transport        http.RoundTripper
	secrets          []*runSecret
	values           map[*runSecret]string // values contains the secret values injected into the request.
	basicCredentials []string              // basicCredentials lists the request's Base64 strings with a secret.
}

func (e *secretExchange) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	for name, values := range r.Header {
		if name == "Referer" { // Referer contains a URL, which servers log.
			continue
		}
		for i, value := range values {
			var err error
			if values[i], err = e.injectValues(r.Context(), value); err != nil {
				return nil, err
			}
		}
	}
	restrictAcceptEncoding(r.Header)
	response, err := e.transport.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	for secret, value := range e.values {
		secret.observeStatus(response.StatusCode, value)
	}
	e.redactResponse(response)
	return response, nil
}

// injectValues replaces the placeholders in headerValue, or in the Basic credentials that it encodes.
func (e *secretExchange) injectValues(ctx context.Context, headerValue string) (string, error) {
	text, isBasic := decodeBasicCredentials(headerValue)
	if !isBasic {
		text = headerValue
	}
	original := text
	for _, secret := range e.secrets {
		if strings.Contains(text, secret.placeholder) {
			value, err := secret.getValue(ctx)
			if err != nil {
				return "", err
			}
			text, e.values[secret] = strings.ReplaceAll(text, secret.placeholder, value), value
		}
	}
	switch {
	case text == original:
		return headerValue, nil
	case !isBasic:
		return text, nil
	}
	encoded := base64.StdEncoding.EncodeToString([]byte(text))
	e.basicCredentials = append(e.basicCredentials, strings.TrimRight(encoded, "="))
	return "Basic " + encoded, nil
}

// decodeBasicCredentials returns the USER:PASSWORD in headerValue, if it uses the Basic scheme.
func decodeBasicCredentials(headerValue string) (credentials string, isBasic bool) {
	scheme, encoded, _ := strings.Cut(headerValue, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return "", false
	}
	decoded, err := base64.RawStdEncoding.DecodeString(strings.Trim(encoded, " ="))
	return string(decoded), err == nil
}
