package main

// This file tests the configuration of outgoing connections.

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestCertificateVariablesExtendTheTrustStoreWhereGoIgnoresThem(t *testing.T) {
	directory := t.TempDir()
	certificatePath := filepath.Join(directory, "corp.pem")
	requireNoError(t, os.WriteFile(certificatePath, nil, 0o600))
	t.Setenv("SSL_CERT_DIR", directory)
	t.Setenv("SSL_CERT_FILE", "ssl.pem")
	t.Setenv("NODE_EXTRA_CA_CERTS", "node.pem")
	t.Setenv("REQUESTS_CA_BUNDLE", "")
	t.Setenv("CURL_CA_BUNDLE", "")
	assertEqual(t, "linux", listCertificateFiles("linux"), []string{"node.pem"})
	for _, goos := range []string{"darwin", "windows"} {
		assertEqual(t, goos, listCertificateFiles(goos), []string{certificatePath, "node.pem", "ssl.pem"})
	}
}

// An inMemoryUpstream is a server that receives every upstream request of the process, regardless of the request's
// host.
type inMemoryUpstream struct {
	requestCount atomic.Int64
	// If isLatestConnectionDead is set, the most recently dialed connection discards what pks writes.
	isLatestConnectionDead *atomic.Bool
}

// A faultyConn discards all writes, without an error, while isDead is set.
type faultyConn struct {
	net.Conn
	isDead *atomic.Bool
}

func (c faultyConn) Write(data []byte) (int, error) {
	if c.isDead.Load() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

// startInMemoryUpstream replaces the shared transport until the test ends, so the test must not be parallel. It uses
// no socket, so that the clock of a synctest bubble advances while a request is in progress. HTTPS uses HTTP/2.
func startInMemoryUpstream(t *testing.T, handler http.HandlerFunc) *inMemoryUpstream {
	upstream := &inMemoryUpstream{}
	server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body) // The server detects a client disconnect only after the body is read.
		upstream.requestCount.Add(1)
		handler(w, r)
	}))
	server.EnableHTTP2 = true
	serverTransport := server.Client().Transport.(*http.Transport)

	transport := newUpstreamTransport()
	transport.Proxy, transport.TLSClientConfig = nil, serverTransport.TLSClientConfig
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if !strings.HasSuffix(address, ":443") {
			return serverTransport.DialContext(ctx, network, address)
		}
		conn, err := serverTransport.DialTLSContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		upstream.isLatestConnectionDead = new(atomic.Bool)
		return faultyConn{conn.(*tls.Conn).NetConn(), upstream.isLatestConnectionDead}, nil
	}
	getOriginalTransport := getUpstreamTransport
	getUpstreamTransport = func() *http.Transport { return transport }
	t.Cleanup(func() {
		server.CloseClientConnections()
		synctest.Wait()
		getUpstreamTransport = getOriginalTransport
	})
	return upstream
}
