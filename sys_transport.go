// Corporate certificate authorities issue certificates with negative serial numbers, which other clients accept.
// On macOS and Windows, SSL_CERT_FILE and SSL_CERT_DIR must extend the system's trust store instead of replacing it.
//
//go:debug x509negativeserial=1
//go:debug x509sslcertoverrideplatform=0
package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// This file implements the shared pool of upstream connections and the rules for retrying a request.

// connectionTimeout is the maximum time to detect a dead connection. Within this timeout, an idle connection is
// closed, and an active connection fails its pings, keep-alive probes or retransmissions.
const connectionTimeout = 25 * time.Second

// http2StreamBufferSize is the number of bytes that an HTTP/2 response may buffer while its reader is blocked. The
// buffer size also limits the bytes per round trip.
const http2StreamBufferSize = 1700 << 10

// getUpstreamTransport returns the shared transport for forwarded requests and for requests that pks originates.
var getUpstreamTransport = sync.OnceValue(func() *http.Transport {
	applyAllProxyVariable()
	return newUpstreamTransport()
})

func newUpstreamTransport() *http.Transport {
	return &http.Transport{
		Proxy:                  selectAttemptProxy,
		DialContext:            dialUpstream,
		OnProxyConnectResponse: checkConnectResponse,
		ForceAttemptHTTP2:      true,
		HTTP2: &http.HTTP2Config{
			SendPingTimeout: connectionTimeout * 3 / 5, PingTimeout: connectionTimeout * 2 / 5,
			MaxReceiveBufferPerStream: http2StreamBufferSize,
		},
		TLSClientConfig: &tls.Config{
			Renegotiation: tls.RenegotiateFreelyAsClient, RootCAs: loadTrustedCertificates(),
		},
		IdleConnTimeout:       connectionTimeout,
		MaxIdleConnsPerHost:   64,
		TLSHandshakeTimeout:   10 * time.Second,
		ExpectContinueTimeout: time.Second,
		DisableCompression:    true,
		// With this size, one read receives all pending events, and one write forwards them.
		ReadBufferSize: copyBufferSize,
	}
}

// A lazyTransport calls getUpstreamTransport on each request, so that the transport is created on first use.
type lazyTransport struct{}

func (lazyTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return getUpstreamTransport().RoundTrip(r)
}

// applyAllProxyVariable uses ALL_PROXY as the default for HTTPS_PROXY and HTTP_PROXY, as curl and Python do. net/http
// reads these variables once, so they are set only during that read.
func applyAllProxyVariable() {
	proxyURL := getenv(findSetVariable([]string{"ALL_PROXY", "all_proxy"}))
	if proxyURL == "" {
		return
	}
	for _, name := range []string{"HTTPS_PROXY", "HTTP_PROXY"} {
		if findSetVariable([]string{name, strings.ToLower(name)}) == "" {
			os.Setenv(name, proxyURL)
			defer os.Unsetenv(name)
		}
	}
	http.ProxyFromEnvironment(&http.Request{URL: &url.URL{}})
}

// loadTrustedCertificates returns the system roots plus extraPaths and the CA bundles that the child would trust. It
// returns nil, which selects the system roots, if there is no bundle.
func loadTrustedCertificates(extraPaths ...string) (pool *x509.CertPool) {
	for _, path := range removeDuplicates(append(listCertificateFiles(runtime.GOOS), extraPaths...)) {
		certificates, err := os.ReadFile(path)
		if err != nil {
			continue
		}
		if pool == nil {
			systemPool, _ := x509.SystemCertPool()
			pool = cmp.Or(systemPool, x509.NewCertPool())
		}
		pool.AppendCertsFromPEM(certificates)
	}
	return pool
}

// listCertificateFiles returns the PEM files that environment variables specify and that crypto/x509 does not load on
// goos.
func listCertificateFiles(goos string) (paths []string) {
	variables := []string{"NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}
	if goos == "darwin" || goos == "windows" {
		variables = append(variables, "SSL_CERT_FILE")
		paths = listCertificateDirFiles()
	}
	for _, name := range variables {
		if path := getenv(name); path != "" {
			paths = append(paths, expandHome(path))
		}
	}
	return paths
}

// dialHookKey is the context key of a func() that dialUpstream calls before it connects.
type dialHookKey struct{}

func dialUpstream(ctx context.Context, network, address string) (net.Conn, error) {
	if dialHook, ok := ctx.Value(dialHookKey{}).(func()); ok {
		dialHook()
	}
	dialer := net.Dialer{
		Timeout: connectionTimeout,
		KeepAliveConfig: net.KeepAliveConfig{
			Enable: true, Idle: connectionTimeout * 2 / 5, Interval: connectionTimeout / 5, Count: 3,
		},
		Control: func(_, address string, socket syscall.RawConn) error {
			// A loopback connection cannot fail undetected, and a busy local server may block an upload for minutes.
			if host, _, _ := net.SplitHostPort(address); isLoopback(host) {
				return nil
			}
			return socket.Control(func(socket uintptr) { setRetransmissionTimeout(socket, connectionTimeout) })
		},
	}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return &pooledConn{TCPConn: conn.(*net.TCPConn), closed: make(chan struct{})}, nil
}

// preconnectHost adds an established TLS connection for base to the pool. The transport dials only for a request, but
// completes the dial if the request is cancelled, so preconnectHost cancels its request when the dial starts. The
// request target is invalid, so that net/http does not send it on an existing connection.
func preconnectHost(base *url.URL) {
	ctx, cancel := context.WithCancel(context.Background())
	roundTripDone := make(chan struct{})
	defer close(roundTripDone)
	defer cancel()
	ctx = context.WithValue(ctx, dialHookKey{}, func() {
		cancel()
		<-roundTripDone
	})
	invalidRequest := &http.Request{
		URL: &url.URL{Scheme: base.Scheme, Host: base.Host, Opaque: "\x00"}, Header: http.Header{},
	}
	if response, err := getUpstreamTransport().RoundTrip(invalidRequest.WithContext(ctx)); err == nil {
		response.Body.Close()
	}
}

// A request must never be processed twice, so pks controls retries instead of net/http.

// requestSentKey is the context key of an *atomic.Bool that is set after the request headers are written.
type requestSentKey struct{}

// A replayableBody is a request body that can be read again from the start.
type replayableBody interface {
	// Open returns a new reader, or nil if the body can no longer be replayed.
	Open() io.ReadCloser
	// Release indicates that Open will not be called again.
	Release()
}

// A stringBody is a replayableBody that is entirely in memory.
type stringBody string

func (b stringBody) Open() io.ReadCloser { return io.NopCloser(strings.NewReader(string(b))) }
func (stringBody) Release()              {}

// A retryTransport retries a request if the provider rejected it without processing it. It never sets GetBody,
// because net/http would then also retry requests that may have been processed.
type retryTransport struct {
	transport http.RoundTripper
	body      replayableBody // body is nil if the request has no replayable body.
}

func (s retryTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	const maxRetries, baseDelay = 5, 50 * time.Millisecond
	if s.body != nil {
		r.Body = s.body.Open()
	}
	for retryCount := 0; ; retryCount++ {
		response, err := s.sendOnce(r)
		if err == nil || retryCount == maxRetries || !wasNeverProcessed(err) || r.Body != nil && s.body == nil {
			return response, err
		}
		time.Sleep(time.Duration(retryCount*retryCount) * baseDelay)
		r = r.WithContext(r.Context())
		if s.body != nil {
			r.Body = s.body.Open()
			if r.Body == nil {
				return nil, err
			}
		}
	}
}

// sendOnce sends r once. It disables the automatic retry that net/http applies to a request without a body.
func (s retryTransport) sendOnce(r *http.Request) (*http.Response, error) {
	if r.Body == nil {
		r = disableAutomaticRetry(r)
	}
	response, err := roundTripWithCloseCheck(s.transport, r)
	if err != nil {
		return nil, err
	}
	// net/http accepts any number as a status, but its server would write an invalid one as 200, or panic.
	if status := response.StatusCode; status != http.StatusSwitchingProtocols && (status < 200 || status > 999) {
		response.Body.Close()
		return nil, fmt.Errorf("upstream response has invalid HTTP status %03d", status)
	}
	return response, nil
}

func disableAutomaticRetry(original *http.Request) *http.Request {
	var sent atomic.Bool
	isHTTP2 := false
	trace := &httptrace.ClientTrace{
		WroteHeaderField: func(name string, _ []string) { isHTTP2 = isHTTP2 || name == ":method" },
		WroteHeaders:     func() { sent.Store(!isHTTP2) }, // HTTP/2 resends only a request that was not processed.
	}
	ctx := httptrace.WithClientTrace(original.Context(), trace)
	return original.WithContext(context.WithValue(ctx, requestSentKey{}, &sent))
}

// selectAttemptProxy returns the proxy for r, or an error if r was already sent. It is the only hook that can prevent
// the transport from retrying on another connection.
func selectAttemptProxy(r *http.Request) (*url.URL, error) {
	if sent, ok := r.Context().Value(requestSentKey{}).(*atomic.Bool); ok && sent.Load() {
		return nil, errors.New("the connection closed before a response was received")
	}
	return http.ProxyFromEnvironment(r)
}

// wasNeverProcessed reports whether err proves that the server did not process the request. net/http does not export
// these errors. Each message is matched from its start, because other errors can quote text from the provider.
func wasNeverProcessed(err error) bool {
	if reason, isHTTP2 := strings.CutPrefix(err.Error(), "http2: Transport: cannot retry err ["); isHTTP2 {
		return strings.Contains(reason, "graceful shutdown GOAWAY") || strings.Contains(reason, "REFUSED_STREAM")
	}
	return err.Error() == "http: server closed idle connection" ||
		err.Error() == "net/http: cannot rewind body after connection loss"
}

// Some servers, including llama.cpp, advertise keep-alive but close the connection immediately after a streamed
// response. A request that is written to such a connection fails, and cannot be retried safely. Until a host has kept
// a connection alive after a stream, a request therefore waits for serverCloseDelay before reusing a connection, and
// uses another connection if the server closes the first.

// serverCloseDelay is the maximum expected time between the end of a stream and the server closing the connection.
const serverCloseDelay = 100 * time.Millisecond

// closePenaltyConnectionCount is the number of additional connections that a host must keep alive once it has closed
// a connection after a stream, so that one close after serverCloseDelay does not disable waitForServerClose.
const closePenaltyConnectionCount = 8

// streamingHosts maps each host that has streamed over HTTP/1 to an *atomic.Int32, which is positive
// once the host is known to keep its connections open after a stream.
var streamingHosts sync.Map

type pooledConn struct {
	*net.TCPConn
	isTracked   atomic.Bool // isTracked is true if hasStreamed is valid.
	hasStreamed atomic.Bool // hasStreamed is true if the last response was a stream.
	closed      chan struct{}
	closeOnce   sync.Once
}

func (c *pooledConn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return c.TCPConn.Close()
}

func roundTripWithCloseCheck(transport http.RoundTripper, r *http.Request) (*http.Response, error) {
	entry, hasStreamed := streamingHosts.Load(r.URL.Host)
	keepAliveScore, _ := entry.(*atomic.Int32)
	var usedConn atomic.Pointer[pooledConn]
	if hasStreamed && keepAliveScore.Load() <= 0 {
		trace := &httptrace.ClientTrace{GotConn: func(connInfo httptrace.GotConnInfo) {
			usedConn.Store(waitForServerClose(connInfo, keepAliveScore))
		}}
		r = r.WithContext(httptrace.WithClientTrace(r.Context(), trace))
	}
	response, err := transport.RoundTrip(r)
	if err != nil {
		if hasStreamed && r.Context().Err() == nil { // The host may have closed the connection after serverCloseDelay.
			keepAliveScore.Store(min(keepAliveScore.Load(), 0))
		}
		return nil, err
	}
	isStream := response.ProtoMajor == 1 && response.ContentLength < 0
	if conn := usedConn.Load(); conn != nil {
		conn.hasStreamed.Store(isStream)
		conn.isTracked.Store(true)
	}
	if isStream && !hasStreamed {
		streamingHosts.LoadOrStore(r.URL.Host, new(atomic.Int32))
	}
	return response, nil
}

// waitForServerClose waits up to serverCloseDelay for the server to close a reused connection. It runs before the
// request is written, so net/http treats a connection that closes during the wait as unused.
func waitForServerClose(connInfo httptrace.GotConnInfo, keepAliveScore *atomic.Int32) *pooledConn {
	socket := connInfo.Conn
	for tlsConn, isTLS := socket.(*tls.Conn); isTLS; tlsConn, isTLS = socket.(*tls.Conn) {
		socket = tlsConn.NetConn()
	}
	conn, _ := socket.(*pooledConn)
	if conn == nil || !connInfo.Reused || conn.isTracked.Load() && !conn.hasStreamed.Load() {
		return conn
	}
	select {
	case <-conn.closed:
		keepAliveScore.Store(-closePenaltyConnectionCount)
	case <-time.After(serverCloseDelay - connInfo.IdleTime):
		if conn.hasStreamed.Load() {
			keepAliveScore.Add(1)
		}
	}
	return conn
}
