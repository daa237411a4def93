package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// This file implements the HTTP proxy of --allow-host and --secret, which restricts the hosts that a sandboxed command
// can connect to, and records denials.

// A hostProxy enforces the allowlist, and passes the requests for a secret's hosts to its injector.
type hostProxy struct {
	allowlist      []hostPort
	allowsAllHosts bool
	runTargets     []hostPort      // runTargets are the run's listeners, which are allowed despite local addresses.
	token          string          // token is "" inside the sandbox's network namespace, which is private to the run.
	injector       *secretInjector // injector is nil without --secret.

	dialer          net.Dialer // dialer rejects local addresses, so it is not used for the user's proxy.
	directTransport func() *http.Transport

	mu             sync.Mutex
	denials        []denial
	hasMoreDenials bool // hasMoreDenials is true if there were more than maxDenials.
}

// A denial is the reason for a 403 response.
type denial struct {
	target  hostPort
	isLocal bool // isLocal is true if the host is on the allowlist, but resolves to a local address.
}

const maxDenials = 20

var errLocalAddress = errors.New("the host resolves to a loopback or link-local address")

// newHostProxy returns a proxy that allows patterns, which must have passed checkHostPattern.
func newHostProxy(patterns []string) *hostProxy {
	p := &hostProxy{}
	for _, text := range patterns {
		pattern, _ := parseHostPattern(text)
		p.allowlist = append(p.allowlist, pattern)
	}
	p.dialer = net.Dialer{Timeout: connectionTimeout, Control: checkDialedAddress}
	p.directTransport = sync.OnceValue(func() *http.Transport {
		return &http.Transport{
			DialContext: p.dialer.DialContext, DisableCompression: true,
			IdleConnTimeout: connectionTimeout, MaxIdleConnsPerHost: 16,
			// Some clients send an absolute https URL instead of CONNECT.
			TLSClientConfig: &tls.Config{RootCAs: loadTrustedCertificates()}, TLSHandshakeTimeout: connectionTimeout,
		}
	})
	return p
}

// isLocalAddress reports whether address may belong to the local host or to a cloud metadata service.
func isLocalAddress(address netip.Addr) bool {
	address = address.Unmap().WithZone("")
	return address.IsLoopback() || address.IsLinkLocalUnicast() || address.IsUnspecified()
}

// checkDialedAddress checks address after DNS resolution, so that a name cannot be rebound between the check and the
// dial.
func checkDialedAddress(_, address string, _ syscall.RawConn) error {
	dialed, err := netip.ParseAddrPort(address)
	if err == nil && isLocalAddress(dialed.Addr()) {
		return errLocalAddress
	}
	return err
}

func (p *hostProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	isTunnel := r.Method == http.MethodConnect
	target, ok := parseHostPort(r.URL.Host)
	schemePort := schemePorts[r.URL.Scheme]
	target.port = cmp.Or(target.port, schemePort)
	hasSecret := (isTunnel || r.URL.Scheme == "https") && p.injector.findSecrets(target) != nil
	switch {
	case !p.authenticateRequest(r):
		closeAfterResponse(w)
		w.Header().Set("Proxy-Authenticate", `Basic realm="pks"`)
		http.Error(w, "pks: missing or invalid run token; use the URL in HTTPS_PROXY, including the password",
			http.StatusProxyAuthRequired)
	case !ok || target.port == 0 || !isTunnel && schemePort == 0:
		http.Error(w, "pks: this HTTP proxy accepts only CONNECT HOST:PORT and absolute http URLs",
			http.StatusBadRequest)
	case hasSecret && isTunnel:
		p.injector.terminateTLS(w, target)
	case hasSecret:
		p.injector.forwardRequest(w, r, target)
	case !p.isUnrestricted(target) && !matchesAnyPattern(p.allowlist, target):
		p.rejectRequest(w, target, denial{target: target})
	case !p.isUnrestricted(target) && isLocalAddress(target.parseIP()):
		p.rejectRequest(w, target, errLocalAddress)
	case r.Method == http.MethodTrace: // The response would echo the password of the user's proxy.
		http.Error(w, "pks: TRACE is not forwarded", http.StatusMethodNotAllowed)
	case isTunnel:
		p.serveTunnel(w, r, target)
	default:
		p.forwardRequest(w, r, target)
	}
}

// authenticateRequest reports whether the proxy password of r is p.token, or no token is required.
func (p *hostProxy) authenticateRequest(r *http.Request) bool {
	if p.token == "" {
		return true
	}
	credentials, _ := decodeBasicCredentials(r.Header.Get("Proxy-Authorization"))
	if _, password, _ := strings.Cut(credentials, ":"); !isSameSecret(password, p.token) {
		return false
	}
	markAuthenticated(r)
	return true
}

// isUnrestricted reports whether target is exempt from the allowlist and from the check for local addresses.
func (p *hostProxy) isUnrestricted(target hostPort) bool {
	return p.allowsAllHosts || slices.Contains(p.runTargets, target)
}

// newReverseProxy returns a proxy that sends requests to target. It sets the Host header to target, regardless of the
// client-supplied value.
func newReverseProxy(scheme string, target hostPort, transport http.RoundTripper) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL.Scheme, request.Out.URL.Host = scheme, target.String()
			request.Out.URL.RawQuery, request.Out.Host = request.In.URL.RawQuery, target.formatAuthority(scheme)
		},
		Transport: transport, FlushInterval: headerFlushDelay, BufferPool: &copyBuffers, ErrorLog: discardLogger,
	}
}

func serveReverseProxy(proxy *httputil.ReverseProxy, w http.ResponseWriter, r *http.Request) {
	w.Header()["Content-Type"] = nil // A nil value disables content sniffing in net/http.
	http.NewResponseController(w).EnableFullDuplex()
	proxy.ServeHTTP(w, r)
}

func (p *hostProxy) forwardRequest(w http.ResponseWriter, r *http.Request, target hostPort) {
	proxy := newReverseProxy(r.URL.Scheme, target, getUpstreamTransport())
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, err error) { p.rejectRequest(w, target, err) }
	proxyURL, err := findUserProxy(r.URL.Scheme, target.String())
	if err != nil {
		p.rejectRequest(w, target, err)
		return
	}
	if proxyURL != nil {
		proxy.ModifyResponse = func(response *http.Response) error { return redactProxyError(response, proxyURL) }
	} else if !p.isUnrestricted(target) {
		proxy.Transport = p.directTransport()
	}
	serveReverseProxy(proxy, w, r)
}

// redactProxyError removes the proxy password from response, because a proxy's error page may quote the request.
func redactProxyError(response *http.Response, proxyURL *url.URL) error {
	if response.StatusCode == http.StatusProxyAuthRequired {
		return newProxyStatusError(response.StatusCode)
	}
	if proxyURL.User == nil || response.StatusCode < 400 {
		return nil
	}
	const maxPageBytes = 1 << 20
	page, err := readAllLimited(response.Body, maxPageBytes)
	response.Body.Close()
	text, isChanged := redactCredentials(string(page))
	if isChanged {
		response.Header.Del("Content-Length")
	}
	response.Body = io.NopCloser(strings.NewReader(text))
	return err
}

func (p *hostProxy) serveTunnel(w http.ResponseWriter, r *http.Request, target hostPort) {
	// net/http cancels the context of a half-closed client as if it had disconnected.
	server, err := p.dialTarget(context.WithoutCancel(r.Context()), target)
	if err != nil {
		p.rejectRequest(w, target, err)
		return
	}
	client, earlyData, err := acceptTunnel(w)
	if err != nil {
		server.Close()
		return
	}
	io.Copy(server, earlyData)
	relayConnections(client, server)
}

// acceptTunnel confirms a CONNECT request. earlyData contains the bytes after the request that were already read.
func acceptTunnel(w http.ResponseWriter) (client net.Conn, earlyData io.Reader, err error) {
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, nil, err
	}
	io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
	return client, io.LimitReader(buffered, int64(buffered.Reader.Buffered())), nil
}

func (p *hostProxy) dialTarget(ctx context.Context, target hostPort) (net.Conn, error) {
	proxyURL, err := findUserProxy("https", target.String())
	switch {
	case err != nil:
		return nil, err
	case proxyURL != nil:
		return dialViaProxy(ctx, proxyURL, target.host, target.port)
	case p.isUnrestricted(target):
		return dialUpstream(ctx, "tcp", target.String())
	}
	return p.dialer.DialContext(ctx, "tcp", target.String())
}

// rejectRequest records a denial and responds with 403. If err is not a denial, it responds with 502.
func (p *hostProxy) rejectRequest(w http.ResponseWriter, target hostPort, err error) {
	closeAfterResponse(w)
	if errors.Is(err, errLocalAddress) {
		err = denial{target: target, isLocal: true}
	}
	denied, isDenial := errors.AsType[denial](err)
	if !isDenial {
		http.Error(w, fmt.Sprintf("pks: cannot reach %s: %s", target, formatNetworkError(err.Error(), err)),
			http.StatusBadGateway)
		return
	}
	p.recordDenial(denied)
	http.Error(w, "pks: the sandbox denies "+denied.Error(), http.StatusForbidden)
}

// formatNetworkError returns an excerpt of message, which describes err, and the hints for err.
func formatNetworkError(message string, err error) string {
	hint, _ := findNetworkHint(err)
	return formatErrorWithHints(addErrorHint(newCommandError(formatExcerpt(message), getErrorHints(err)...), hint))
}

// Error returns the denied destination and the option that allows it.
func (d denial) Error() string {
	destination := d.target.String()
	switch {
	case isLoopback(d.target.host):
		return fmt.Sprintf("%s (add --allow-port %d)", destination, d.target.port)
	case d.isLocal || isLocalAddress(d.target.parseIP()):
		return fmt.Sprintf("%s: %v", destination, errLocalAddress)
	case d.target.hasDefaultHTTPPort():
		destination = d.target.host
	}
	return fmt.Sprintf("%s (add --allow-host %s)", destination, joinShellArguments(destination))
}

func (p *hostProxy) recordDenial(denied denial) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case slices.Contains(p.denials, denied):
	case len(p.denials) < maxDenials:
		p.denials = append(p.denials, denied)
	default:
		p.hasMoreDenials = true
	}
}

// listDenials returns one line for each denied destination, in order of first request.
func (p *hostProxy) listDenials() (lines []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, denied := range p.denials {
		lines = append(lines, denied.Error())
	}
	if p.hasMoreDenials {
		lines = append(lines, "and more")
	}
	return removeDuplicates(lines)
}
