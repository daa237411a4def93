//go:build linux

// A fake provider in this file serves a certificate with a negative serial number.
//go:debug x509negativeserial=1

package integration

// This file tests connections to providers: TLS, request retries and corporate proxies.

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"math/big"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// startCountingTLSProvider starts a TLS provider that counts completed handshakes and records requests.
func startCountingTLSProvider(
	s *testEnvironment, protocol string,
) (handshakeCount *atomic.Int64, upstream *fakeServer) {
	handshakeCount, upstream = new(atomic.Int64), &fakeServer{defaultHandler: okHandler}
	server := s.newUnstartedServer(upstream)
	server.TLS = &tls.Config{NextProtos: []string{protocol}, VerifyConnection: func(tls.ConnectionState) error {
		handshakeCount.Add(1)
		return nil
	}}
	upstream.Server = s.startTLSServer(server)
	s.setCompatibleProvider(server.URL)
	return handshakeCount, upstream
}

func TestPreconnectOpensConnectionWithoutRequest(t *testing.T) {
	t.Parallel()
	for protocol, version := range map[string]string{"h2": "HTTP/2.0", "http/1.1": "HTTP/1.1"} {
		t.Run(protocol, func(t *testing.T) {
			s := newTestEnvironment(t)
			handshakeCount, upstream := startCountingTLSProvider(s, protocol)
			s.runPks("exec", "--dry-run", s.writeBoundTool(compatibleKind, gatewayVariables)).assertSuccess()
			assertEqual(t, "handshakes of a dry run", handshakeCount.Load(), 0)

			run := s.launchProxiedTool(compatibleKind)
			waitUntil(t, "pks has connected", func() bool { return handshakeCount.Load() == 1 })
			time.Sleep(300 * time.Millisecond) // An unexpected request would arrive during this delay.
			// The server counts the handshake before pks has verified the certificate and pooled the connection.
			waitUntil(t, "pks is idle", func() bool { return isProcessIdle(run.cmd.Process.Pid) })
			assertEqual(t, "requests before the first client request", len(upstream.getRequests("")), 0)
			assertResponse(t, run.post("/first", "{}"), 200)
			assertEqual(t, "protocol", upstream.lastRequest().Proto, version)
			assertEqual(t, "handshakes", handshakeCount.Load(), 1)
		})
	}
}

func TestStalledPreconnectDoesNotBlockRun(t *testing.T) {
	s := newTestEnvironment(t)
	unresponsiveListener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer unresponsiveListener.Close()
	s.setCompatibleProvider("https://" + unresponsiveListener.Addr().String())
	run := s.launchProxiedTool(compatibleKind, "-q")
	conn, err := unresponsiveListener.Accept()
	requireNoError(t, err)
	defer conn.Close()
	assertEqual(t, "stderr", run.stop().assertSuccess().stderr, "")
}

func TestUntrustedCertificateIsRejected(t *testing.T) {
	s := newTestEnvironment(t)
	_, upstream := startCountingTLSProvider(s, "h2")
	delete(s.env, "SSL_CERT_FILE")
	assertResponse(t, s.launchProxiedTool(compatibleKind).get("/x"), 502, "certificate")
	assertEqual(t, "requests", len(upstream.getRequests("")), 0)
}

// An http2Peer is the server side of a connection that writes raw HTTP/2 frames (RFC 9113).
type http2Peer struct{ net.Conn }

const (
	h2Data, h2Headers, h2Reset, h2Settings, h2GoAway = 0, 1, 3, 4, 7
	h2EndStream, h2EndHeaders                        = 1, 4
	h2ProtocolError, h2RefusedStream                 = 1, 7
)

func (p http2Peer) writeFrame(frameType, flags byte, streamID uint32, payload ...byte) {
	header := append(binary.BigEndian.AppendUint32(nil, uint32(len(payload)))[1:], frameType, flags)
	p.Write(append(binary.BigEndian.AppendUint32(header, streamID), payload...))
}

func (p http2Peer) writeResponse(streamID uint32, body string) {
	const status200 = 0x88
	p.writeFrame(h2Headers, h2EndHeaders, streamID, status200)
	p.writeFrame(h2Data, h2EndStream, streamID, []byte(body)...)
}

// isGET reports whether block encodes a GET request. The header block must start with :authority, as a literal or an
// index, followed by :method (RFC 7541).
func isGET(block []byte) bool {
	const indexedFlag, methodGET = 0x80, 0x82
	if block[0]&indexedFlag == 0 {
		block = block[1+block[1]&^indexedFlag:]
	}
	return block[1] == methodGET
}

// startHTTP2Provider starts a provider that lists the model "m" and passes every other request to handler.
func startHTTP2Provider(s *testEnvironment, handler func(p http2Peer, streamID uint32, body string)) {
	server := s.newUnstartedServer(nil)
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){
		"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
			p, body := http2Peer{conn}, ""
			io.CopyN(io.Discard, conn, int64(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
			p.writeFrame(h2Settings, 0, 0)
			for header := make([]byte, 9); ; {
				if _, err := io.ReadFull(conn, header); err != nil {
					return
				}
				payload := make([]byte, binary.BigEndian.Uint32(header)>>8)
				io.ReadFull(conn, payload)
				frameType := header[3]
				isEndStream := header[4]&h2EndStream != 0
				streamID := binary.BigEndian.Uint32(header[5:])
				if frameType == h2Headers && isEndStream && isGET(payload) {
					p.writeResponse(streamID, `{"data":[{"id":"m"}]}`)
				} else if frameType == h2Headers && isEndStream {
					handler(p, streamID, "")
				}
				if frameType == h2Data {
					if body += string(payload); isEndStream {
						handler(p, streamID, body)
						body = ""
					}
				}
			}
		},
	}
	s.setCompatibleProvider(s.startTLSServer(server).URL)
}

func newResetHandler(errorCode byte) func(p http2Peer, streamID uint32) {
	return func(p http2Peer, streamID uint32) { p.writeFrame(h2Reset, 0, streamID, 0, 0, 0, errorCode) }
}

func TestRequestIsRetriedOnlyIfUnprocessed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		handleFirst  func(p http2Peer, streamID uint32)
		status       int
		requestCount int64
	}{
		"GOAWAY before the stream": {handleFirst: func(p http2Peer, streamID uint32) {
			p.writeFrame(h2GoAway, 0, 0, binary.BigEndian.AppendUint64(nil, uint64(max(streamID, 2)-2)<<32)...)
		}, status: 200, requestCount: 2},
		"refused stream": {handleFirst: newResetHandler(h2RefusedStream), status: 200, requestCount: 2},
		"GOAWAY after the stream": {handleFirst: func(p http2Peer, streamID uint32) {
			p.writeFrame(h2GoAway, 0, 0, binary.BigEndian.AppendUint64(nil, uint64(streamID)<<32)...)
			p.Close()
		}, status: 502, requestCount: 1},
		"protocol error": {handleFirst: newResetHandler(h2ProtocolError), status: 502, requestCount: 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			var requestCount atomic.Int64
			startHTTP2Provider(s, func(p http2Peer, streamID uint32, body string) {
				if requestCount.Add(1) == 1 {
					c.handleFirst(p, streamID)
				} else {
					p.writeResponse(streamID, fmt.Sprint(crc32.ChecksumIEEE([]byte(body))))
				}
			})
			run, streamedBody := s.launchProxiedTool(compatibleKind), strings.Repeat("0123456789", 1000)
			for _, request := range []struct{ path, body, upstreamBody string }{
				{path: chatRoute, body: `{"model":"M"}`, upstreamBody: `{"model":"m"}`},
				{path: "/custom", body: streamedBody, upstreamBody: streamedBody},
				{path: "/bodiless"},
			} {
				requestCount.Store(0)
				actual := run.post(request.path, request.body)
				assertResponse(t, actual, c.status)
				assertEqual(t, "upstream requests", requestCount.Load(), c.requestCount)
				if c.status != 200 {
					actual = run.post(request.path, request.body)
				}
				assertEqual(t, "checksum of the processed body", actual.body,
					fmt.Sprint(crc32.ChecksumIEEE([]byte(request.upstreamBody))))
			}
		})
	}
}

func TestMalformedResponseReturns502WithoutRetry(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m")
	run := s.launchProxiedTool(compatibleKind)
	for i, rawResponse := range []string{
		"REFUSED_STREAM graceful shutdown GOAWAY\r\n\r\n",
		"HTTP/1.1 200 OK\r\nhttp: server closed idle connection\x00\r\n\r\n",
		"HTTP/1.1 000 None\r\nContent-Length: 0\r\n\r\n", "HTTP/1.1 099 Low\r\nContent-Length: 0\r\n\r\n",
	} {
		upstream.handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			io.WriteString(conn, rawResponse)
		})
		assertResponse(t, run.postChat("m"), 502)
		assertEqual(t, "upstream requests", len(upstream.getPostRequests()), i+1)
	}
}

func TestCertificateWithANegativeSerialNumberIsAccepted(t *testing.T) {
	s := newTestEnvironment(t)
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	requireNoError(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(0x7eadbeef), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{{127, 0, 0, 1}},
	}
	positiveSerialCert, err := x509.CreateCertificate(nil, template, template, publicKey, privateKey)
	requireNoError(t, err)
	// Go does not issue certificates with negative serial numbers, so the test patches the bytes. The signature of a
	// directly trusted certificate is not verified.
	negativeSerialCert := bytes.Replace(positiveSerialCert, []byte{0x7e, 0xad, 0xbe, 0xef},
		[]byte{0xfe, 0xad, 0xbe, 0xef}, 1)
	server := s.newUnstartedServer(okHandler)
	server.TLS = &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{negativeSerialCert}, PrivateKey: privateKey}},
	}
	s.setCompatibleProvider(s.startTLSServer(server).URL)
	assertEqual(t, "sign", server.Certificate().SerialNumber.Sign(), -1)
	assertResponse(t, s.launchProxiedTool(compatibleKind).get("/x"), 200)
}

func TestRetryCountIsLimited(t *testing.T) {
	s := newTestEnvironment(t)
	var requestCount atomic.Int64
	startHTTP2Provider(s, func(p http2Peer, streamID uint32, _ string) {
		requestCount.Add(1)
		p.writeFrame(h2Reset, 0, streamID, 0, 0, 0, h2RefusedStream)
	})
	assertResponse(t, s.launchProxiedTool(compatibleKind).postChat("m"), 502, "REFUSED_STREAM")
	assertEqual(t, "upstream requests", requestCount.Load(), 1+maxResendCount)
}

// By default, net/http would retry both the GET request and the request with an Idempotency-Key header.
func TestRequestOnDroppedConnectionIsNotRetried(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m").handlePath("/v1/chat/completions", abortConnection)
	run := s.launchProxiedTool(compatibleKind)
	idempotentRequest := run.newRequest("POST", chatRoute, strings.NewReader(`{"model":"m"}`))
	idempotentRequest.Header.Set("Idempotency-Key", "1")
	for i, request := range []*http.Request{
		run.newRequest("POST", chatRoute, strings.NewReader(`{"model":"m"}`)),
		idempotentRequest,
		run.newRequest("GET", "/chat/completions", nil),
	} {
		assertResponse(t, run.get("/keep-alive"), 200)
		assertResponse(t, sendRequest(t, request), 502)
		assertEqual(t, "upstream requests", len(upstream.getRequests("/v1/chat/completions")), i+1)
	}
}

func TestCorporateProxyTunnelsHTTPAndWebSockets(t *testing.T) {
	s := newTestEnvironment(t)
	routes := map[string]http.HandlerFunc{"/v1/realtime": echoWebSocketHandler}
	upstream := &fakeServer{defaultHandler: okHandler, routes: routes}
	server := s.startTLSServer(s.newUnstartedServer(upstream))
	corporateProxy := s.startFakeServer(newTunnelHandler(server.Listener.Addr()))
	s.setCompatibleProvider("https://provider.example.com")
	s.env["HTTPS_PROXY"] = strings.Replace(corporateProxy.URL, "//", "//user:password@", 1)

	run := s.launchProxiedTool(compatibleKind)
	assertResponse(t, run.post("/x", "{}"), 200)
	assertEqual(t, "protocol", upstream.lastRequest().Proto, "HTTP/2.0")
	socket := run.openWebSocket("/realtime")
	socket.Write(encodeFrame(0x81, "through", true))
	socket.assertFrame(encodeFrame(0x81, "through", true))
	for _, tunnel := range corporateProxy.getRequests("") {
		assertEqual(t, "tunnel", tunnel.Method+" "+tunnel.Host, "CONNECT provider.example.com:443")
		assertEqual(t, "credentials sent to the proxy",
			tunnel.Header.Get("Proxy-Authorization")+tunnel.Header.Get("Authorization"), "Basic dXNlcjpwYXNzd29yZA==")
	}
}

// newTunnelHandler returns an HTTP proxy handler that tunnels every CONNECT request to server.
func newTunnelHandler(server net.Addr) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		serverConn, _ := net.Dial("tcp", server.String())
		clientConn, _, _ := http.NewResponseController(w).Hijack()
		defer serverConn.Close()
		defer clientConn.Close()
		io.WriteString(clientConn, "HTTP/1.1 200 OK\r\n\r\n")
		go io.Copy(clientConn, serverConn)
		io.Copy(serverConn, clientConn)
	}
}
