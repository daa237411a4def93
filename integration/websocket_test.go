//go:build linux

package integration

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// This file tests the WebSocket relay.

// encodeFrame returns a WebSocket frame. If masked is true, the frame has an all-zero masking key, which does not
// change the payload bytes.
func encodeFrame(firstByte byte, payload string, masked bool) []byte {
	var frame []byte
	switch size := len(payload); {
	case size < 126:
		frame = []byte{firstByte, byte(size)}
	case size < 1<<16:
		frame = binary.BigEndian.AppendUint16([]byte{firstByte, 126}, uint16(size))
	default:
		frame = binary.BigEndian.AppendUint64([]byte{firstByte, 127}, uint64(size))
	}
	if masked {
		frame[1] |= 0x80
		frame = append(frame, 0, 0, 0, 0)
	}
	return append(frame, payload...)
}

var closeFrame1011 = encodeFrame(0x88, "\x03\xf3", false)

var upgradeHeaders = []string{
	"Connection: keep-alive, Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Version: 13",
	"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
}

// newWebSocketHandler returns a handler that accepts the upgrade, calls serve, and closes the connection when serve
// returns.
func newWebSocketHandler(serve func(peer *rawConnection)) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		io.WriteString(conn,
			"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
				"Sec-WebSocket-Extensions: x-any\r\n\r\n")
		serve(&rawConnection{Conn: conn, reader: buffered.Reader})
	}
}

func (s *session) openWebSocket(path string, headers ...string) *rawConnection {
	s.Helper()
	conn := s.sendRawRequest("GET "+path, append(headers, upgradeHeaders...)...)
	response := conn.readResponse()
	assertEqual(s.T, "handshake", response.Status+" "+response.Header.Get("Sec-WebSocket-Extensions"),
		"101 Switching Protocols x-any")
	return conn
}

func (c *rawConnection) assertFrame(expected []byte) {
	c.Helper()
	actual := make([]byte, len(expected))
	_, err := io.ReadFull(c.reader, actual)
	requireNoError(c.T, err)
	if !bytes.Equal(actual, expected) {
		c.Fatalf("received frame %.40x, expected %.40x", actual, expected)
	}
}

func (c *rawConnection) readRemaining() []byte {
	remaining, _ := io.ReadAll(c.reader)
	return remaining
}

func TestWebSocketFramesAreRelayedUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider().
		handlePath("/v1/realtime", newWebSocketHandler(func(peer *rawConnection) { io.Copy(peer.Conn, peer.reader) }))
	run := s.launchProxiedTool(compatibleKind)
	socket := run.openWebSocket("/realtime?model=m",
		"Sec-WebSocket-Protocol: realtime, openai-insecure-api-key."+run.token)
	for _, frame := range [][]byte{
		encodeFrame(0x41, "compressed fragment", true), encodeFrame(0x89, "ping", true), encodeFrame(0x80, "", true),
		encodeFrame(0x82, strings.Repeat("a", 300), true),
		encodeFrame(0x82, strings.Repeat("b", maxBufferedFrameBytes+1), true), encodeFrame(0x88, "\x0f\xa1done", true),
	} {
		go socket.Write(frame)
		socket.assertFrame(frame)
	}
	assertEqual(t, "bytes after the close frame", socket.readRemaining(), []byte{})
	assertEqual(t, "target", upstream.lastRequest().RequestURI, "/v1/realtime?model=m")
	assertEqual(t, "headers", upstream.lastRequest().Header, http.Header{
		"Authorization": {"Bearer " + compatibleKey}, "Connection": {"Upgrade"}, "Upgrade": {"websocket"},
		"Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"dGhlIHNhbXBsZSBub25jZQ=="},
		"Sec-Websocket-Protocol": {"realtime"},
	})
}

func TestRejectedHandshakeReturns502WithReason(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider().
		handlePath("/v1/refused", newJSONHandler(401, `{"error":{"message":"`+compatibleKey+` is wrong"}}`)).
		handlePath("/v1/custom-reason", func(w http.ResponseWriter, r *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			io.WriteString(conn,
				"HTTP/1.1 400 Unsupported audio\r\n\r\nencodings: "+r.Header.Get("Accept-Encoding")+".")
			conn.Close()
		})
	run := s.launchProxiedTool(compatibleKind)
	assertResponse(t, run.sendRawRequest("GET /refused", upgradeHeaders...).readFullResponse(), 502,
		"HTTP 401 Unauthorized: [hidden] is wrong")
	assertResponse(t, run.sendRawRequest("GET /custom-reason", append(upgradeHeaders, "Accept-Encoding: gzip")...).
		readFullResponse(), 502, "HTTP 400 Unsupported audio: encodings: .")
	assertResponse(t, run.sendRawRequest("GET /plain", upgradeHeaders...).readFullResponse(), 502, "HTTP 200")
}

func TestProviderDisconnectMidFrameClosesClientConnection(t *testing.T) {
	s := newTestEnvironment(t)
	s.spawnBinary = getUninstrumentedBinary()
	upstream := s.startCompatibleProvider()
	run := s.launchProxiedTool(compatibleKind)
	completeFrame := encodeFrame(0x01, "first fragment", false)
	for _, size := range []int{1, 200, maxBufferedFrameBytes, maxBufferedFrameBytes + 1} {
		run.runSubtest(fmt.Sprint(size, " bytes"), func(t *testing.T, run *session) {
			truncatedFrame := encodeFrame(0x80, strings.Repeat("x", size), false)
			truncatedFrame = truncatedFrame[:len(truncatedFrame)-1]
			upstream.handlePath("/v1/realtime", newWebSocketHandler(func(peer *rawConnection) {
				peer.Write(append(completeFrame, truncatedFrame...))
			}))
			socket := run.openWebSocket("/realtime")
			socket.assertFrame(completeFrame)
			if size > maxBufferedFrameBytes {
				socket.assertFrame(truncatedFrame)
			} else {
				socket.assertFrame(closeFrame1011)
				socket.Write(encodeFrame(0x88, "", true))
			}
			assertEqual(t, "remaining bytes", socket.readRemaining(), []byte{})
		})
	}
}

func TestClientDisconnectSendsMasked1011ToProvider(t *testing.T) {
	s := newTestEnvironment(t)
	received := make(chan []byte)
	s.startCompatibleProvider().
		handlePath("/v1/realtime", newWebSocketHandler(func(peer *rawConnection) { received <- peer.readRemaining() }))
	run := s.launchProxiedTool(compatibleKind, "--log", "log")
	lastFrame := encodeFrame(0x81, "final message", true)
	socket := run.openWebSocket("/realtime")
	socket.Write(append(lastFrame, encodeFrame(0x81, "truncated", true)[:7]...))
	socket.Close()
	run.stop().assertSuccess()

	closeFrame, found := bytes.CutPrefix(<-received, lastFrame)
	if !found || !isMaskedClose(closeFrame, 1011) {
		t.Errorf("expected a masked 1011 close frame after the last complete frame (found: %v), received %x",
			found, closeFrame)
	}
	assertContains(t, s.readFile("log"), `"path":"/realtime","status":101`)
}

func newRedirectHandler(status int, location string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", location)
		w.WriteHeader(status)
	}
}

var echoWebSocketHandler = newWebSocketHandler(func(peer *rawConnection) { io.Copy(peer.Conn, peer.reader) })

func (c *rawConnection) assertEcho(payload string) {
	c.Helper()
	frame := encodeFrame(0x82, payload, true)
	go c.Write(frame)
	c.assertFrame(frame)
}

func TestHandshakeFollowsThreeRedirectsAndCountsAsOneRequest(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider()
	upstream.handlePath("/v1/four", newRedirectHandler(301, "three")).handlePath("/v1/three",
		newRedirectHandler(302, "/two")).handlePath("/two", newRedirectHandler(307, upstream.URL+"/one")).
		handlePath("/one", newRedirectHandler(308, strings.Replace(upstream.URL, "http", "ws", 1)+"/socket?b=%2f&a=1")).
		handlePath("/socket", echoWebSocketHandler)
	run := s.launchProxiedTool(compatibleKind, "--max-requests", "2")
	run.openWebSocket("/three?dropped=1").assertEcho("hello")
	assertEqual(t, "target", upstream.lastRequest().RequestURI, "/socket?b=%2f&a=1")
	assertEqual(t, "headers", upstream.lastRequest().Header, upstream.getRequests("/v1/three")[0].Header)
	assertResponse(t, run.sendRawRequest("GET /four", upgradeHeaders...).readFullResponse(), 502,
		upstream.Listener.Addr().String(), "exceeds 3 redirects")
	assertEqual(t, "handshake count", len(upstream.getRequests("/socket")), 1)
	assertResponse(t, run.sendRawRequest("GET /three", upgradeHeaders...).readFullResponse(), 402)
}

func TestCrossOriginRedirectReturns502WithOrigin(t *testing.T) {
	s := newTestEnvironment(t)
	upstream, otherOrigin := s.startCompatibleProvider(), s.startFakeServer(echoWebSocketHandler)
	run := s.launchProxiedTool(compatibleKind)
	for _, origin := range []string{otherOrigin.URL, strings.Replace(upstream.URL, "http", "wss", 1)} {
		upstream.handlePath("/v1/realtime", newRedirectHandler(302, origin+"/x?secret=1"))
		actual := run.sendRawRequest("GET /realtime", upgradeHeaders...).readFullResponse()
		assertResponse(t, actual, 502, origin, "must not receive")
		assertNotContains(t, actual.body, "secret")
	}
	assertEqual(t, "requests to the other origin", len(otherOrigin.getRequests("")), 0)
}

// startProxiedTLSServer starts a TLS server whose certificate is valid for dnsNames, and returns an HTTPS_PROXY server
// that tunnels every connection to the TLS server.
func (s *testEnvironment) startProxiedTLSServer(handler http.Handler, dnsNames ...string) *fakeServer {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	requireNoError(s.T, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), DNSNames: dnsNames}
	certificate, err := x509.CreateCertificate(nil, template, template, publicKey, privateKey)
	requireNoError(s.T, err)
	server := s.newUnstartedServer(handler)
	server.TLS = &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: privateKey}},
	}
	s.startTLSServer(server)
	tunnelProxy := s.startFakeServer(newTunnelHandler(server.Listener.Addr()))
	s.env["HTTPS_PROXY"] = tunnelProxy.URL
	return tunnelProxy
}

func TestFoundryRedirectIsFollowedOnlyToSpeechHostsInSameCloud(t *testing.T) {
	s := newTestEnvironment(t)
	const host, path = "westus.stt.speech.microsoft.com", "/stt/speech/universal/v2"
	az, regionalServer := s.signInToFoundry(), &fakeServer{defaultHandler: echoWebSocketHandler}
	tunnelProxy := s.startProxiedTLSServer(regionalServer, host)
	run := s.launchProxiedTool("foundry")
	az.handlePath(path, newRedirectHandler(301, "wss://"+host+path+"?Ocp-Apim-Custom-Domain-Name=studio"))
	run.openWebSocket(path).assertEcho("audio")
	assertEqual(t, "target", regionalServer.lastRequest().Host+regionalServer.lastRequest().RequestURI,
		host+path+"?Ocp-Apim-Custom-Domain-Name=studio")
	assertEqual(t, "the token's audience", az.getAudience(regionalServer.lastRequest().Request),
		"https://cognitiveservices.azure.com")

	for _, origin := range []string{
		"ws://" + host,
		"wss://usgovvirginia.stt.speech.azure.us",
		"wss://" + host + ".example",
	} {
		az.handlePath(path, newRedirectHandler(301, origin+path))
		assertResponse(t, run.sendRawRequest("GET "+path, upgradeHeaders...).readFullResponse(), 502, origin,
			"must not receive")
	}
	assertEqual(t, "tunnels", len(tunnelProxy.getRequests("")), 1)
}

func TestIdleWebSocketsReleaseMemory(t *testing.T) {
	s := newTestEnvironment(t)
	s.spawnBinary = getUninstrumentedBinary() // The race detector never releases its shadow memory.
	s.startCompatibleProvider().handlePath("/v1/realtime", echoWebSocketHandler)
	run := s.launchProxiedTool(compatibleKind)
	readRSSMegabytes := func() int {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", run.cmd.Process.Pid))
		requireNoError(t, err)
		_, remaining, _ := strings.Cut(string(status), "RssAnon:")
		kilobytes, err := strconv.Atoi(strings.Fields(remaining)[0])
		requireNoError(t, err)
		return kilobytes >> 10
	}
	initialMegabytes := readRSSMegabytes()
	for range 10 {
		run.openWebSocket("/realtime").assertEcho(strings.Repeat("x", 8<<20))
	}
	waitUntil(t, "resident memory decreases", func() bool { return readRSSMegabytes() < initialMegabytes+8 })
}

// assertGoingAwayOnStop stops pks while one idle WebSocket is open, and asserts that both peers receive close code
// 1001.
func assertGoingAwayOnStop(t *testing.T, start func(*testEnvironment) *session, stop func(*session) commandResult) {
	s := newTestEnvironment(t)
	received := make(chan []byte, 1)
	s.startCompatibleProvider().
		handlePath("/v1/realtime", newWebSocketHandler(func(peer *rawConnection) { received <- peer.readRemaining() }))
	run := start(s)
	socket, lastFrame := run.openWebSocket("/realtime"), encodeFrame(0x81, "final message", true)
	socket.Write(lastFrame)
	startTime := time.Now()
	stop(run).assertSuccess()
	assertEqual(t, "pks waited for the socket", time.Since(startTime) > 5*time.Second, false)
	assertEqual(t, "frame received by the client", socket.readRemaining(), encodeFrame(0x88, "\x03\xe9", false))
	closeFrame, found := bytes.CutPrefix(<-received, lastFrame)
	if !found || !isMaskedClose(closeFrame, 1001) {
		t.Errorf("expected a masked 1001 close frame after the last frame (found: %v), received %x", found, closeFrame)
	}
}

func isMaskedClose(frame []byte, code uint16) bool {
	return len(frame) == 8 && frame[0] == 0x88 && frame[1] == 0x82 &&
		binary.BigEndian.Uint16(frame[2:])^binary.BigEndian.Uint16(frame[6:]) == code
}

func TestRunExitClosesBothPeersWith1001(t *testing.T) {
	assertGoingAwayOnStop(t, func(s *testEnvironment) *session {
		return s.launchProxiedTool(compatibleKind)
	}, (*session).stop)
}

func TestServeClosesAnIdleSocketWith1001AndDoesNotWait(t *testing.T) {
	assertGoingAwayOnStop(t, func(s *testEnvironment) *session { return s.startServe() },
		func(server *session) commandResult {
			server.sendSignal(syscall.SIGTERM)
			return server.wait()
		})
}
