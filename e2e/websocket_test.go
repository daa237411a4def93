//go:build unix

package e2e

// This file tests the WebSocket relay with an independent WebSocket implementation at both ends.

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/coder/websocket"
)

const noReadLimit = -1

// dialWebSocket connects like a browser, which passes the token as a subprotocol.
func (s *testEnvironment) dialWebSocket(
	env map[string]string, options websocket.DialOptions,
) (*websocket.Conn, *http.Response) {
	s.Helper()
	options.Subprotocols = []string{"realtime", "openai-insecure-api-key." + env["OPENAI_API_KEY"], "other"}
	conn, response, err := websocket.Dial(s.ctx, env["OPENAI_BASE_URL"]+"/realtime?model=m", &options)
	requireNoError(s.T, err)
	s.Cleanup(func() { conn.CloseNow() })
	conn.SetReadLimit(noReadLimit)
	return conn, response
}

// A socketPair contains both ends of one relayed WebSocket.
type socketPair struct {
	child, provider *websocket.Conn
	request         *http.Request  // request is the handshake request that the provider received.
	response        *http.Response // response is the handshake response that the child received.
	pingCount       *atomic.Int32  // pingCount is the number of pings that both ends received.
}

func (s *testEnvironment) connectSocketPair(compression websocket.CompressionMode) socketPair {
	s.Helper()
	accepted, pingCount := make(chan socketPair, 1), &atomic.Int32{}
	countPing := func(context.Context, []byte) (sendsPong bool) {
		pingCount.Add(1)
		return true
	}
	url := s.startServer(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/models" {
			w.Write([]byte(`{"data":[{"id":"m"}]}`))
			return
		}
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{
			Subprotocols: []string{"other"}, CompressionMode: compression, OnPingReceived: countPing,
		})
		if err != nil {
			s.Error(err)
			return
		}
		conn.SetReadLimit(noReadLimit)
		accepted <- socketPair{provider: conn, request: r, pingCount: pingCount}
	})
	s.setenv("OPENAI_BASE_URL="+url+"/v1", "OPENAI_API_KEY="+providerKey)
	child, response := s.dialWebSocket(s.launch(),
		websocket.DialOptions{CompressionMode: compression, OnPingReceived: countPing})
	pair := <-accepted
	s.Cleanup(func() { pair.provider.CloseNow() })
	pair.child, pair.response = child, response
	return pair
}

// runInBothDirections runs test once for each direction, each time on a new WebSocket.
func runInBothDirections(
	t *testing.T, compression websocket.CompressionMode, test func(
		s *testEnvironment, sender, receiver *websocket.Conn,
	),
) {
	t.Parallel()
	t.Run("from the child", func(t *testing.T) {
		s := newTestEnvironment(t)
		pair := s.connectSocketPair(compression)
		test(s, pair.child, pair.provider)
	})
	t.Run("from the provider", func(t *testing.T) {
		s := newTestEnvironment(t)
		pair := s.connectSocketPair(compression)
		test(s, pair.provider, pair.child)
	})
}

// runAsync runs call in a goroutine and returns a channel for its error. Tests use it for calls that block until the
// peer reads.
func runAsync(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}

func writeMessage(
	ctx context.Context, conn *websocket.Conn, messageType websocket.MessageType, fragments [][]byte,
) error {
	if len(fragments) == 1 {
		return conn.Write(ctx, messageType, fragments[0])
	}
	writer, err := conn.Writer(ctx, messageType)
	if err != nil {
		return err
	}
	for _, fragment := range fragments {
		if _, err := writer.Write(fragment); err != nil {
			return err
		}
	}
	return writer.Close()
}

func (s *testEnvironment) assertMessageDelivered(
	sender, receiver *websocket.Conn, messageType websocket.MessageType, fragments ...[]byte,
) {
	s.Helper()
	writeResult := runAsync(func() error { return writeMessage(s.ctx, sender, messageType, fragments) })
	actualType, actual, err := receiver.Read(s.ctx)
	requireNoError(s.T, errors.Join(err, <-writeResult))
	if expected := bytes.Join(fragments, nil); actualType != messageType || !bytes.Equal(actual, expected) {
		s.Errorf("received %v of %d bytes, %.40q; expected %v of %d bytes, %.40q", actualType, len(actual), actual,
			messageType, len(expected), expected)
	}
}

func (s *testEnvironment) assertAllMessageTypesDelivered(sender, receiver *websocket.Conn) {
	s.Helper()
	s.assertMessageDelivered(sender, receiver, websocket.MessageText, []byte("blåbær"))
	s.assertMessageDelivered(sender, receiver, websocket.MessageText, bytes.Repeat([]byte("again "), 5000))
	// The length encoding of the frame header changes at these payload sizes.
	for _, size := range []int{0, 125, 126, 1<<16 - 1, 1 << 16} {
		s.assertMessageDelivered(sender, receiver, websocket.MessageBinary, generateRandomBytes(size))
	}
	s.assertMessageDelivered(sender, receiver, websocket.MessageText, []byte("split inside \xc3"), []byte("\xa5"),
		[]byte(" rune"))
	s.assertMessageDelivered(sender, receiver, websocket.MessageBinary, generateRandomBytes(1),
		generateRandomBytes(100_000), generateRandomBytes(200))
}

func generateRandomBytes(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

func (s *testEnvironment) assertClosed(conn *websocket.Conn, expected websocket.CloseError) {
	s.Helper()
	_, _, err := conn.Read(s.ctx)
	if actual, _ := errors.AsType[websocket.CloseError](err); actual != expected {
		s.Errorf("close error %v, expected %v", err, expected)
	}
}

func TestRelayAuthorizesHandshakeAndPreservesOtherHeaders(t *testing.T) {
	pair := newTestEnvironment(t).connectSocketPair(websocket.CompressionContextTakeover)
	assertEqual(t, "request URI", pair.request.RequestURI, "/v1/realtime?model=m")
	assertEqual(t, "credential", pair.request.Header.Values("Authorization"), []string{"Bearer " + providerKey})
	requestedProtocols := strings.Join(pair.request.Header.Values("Sec-WebSocket-Protocol"), ",")
	assertEqual(t, "requested subprotocols", strings.ReplaceAll(requestedProtocols, " ", ""), "realtime,other")
	assertEqual(t, "negotiated subprotocol", pair.child.Subprotocol(), "other")
	assertEqual(t, "extensions", pair.response.Header.Get("Sec-WebSocket-Extensions"), "permessage-deflate")
}

func TestRelayForwardsMessages(t *testing.T) {
	runInBothDirections(t, websocket.CompressionDisabled, (*testEnvironment).assertAllMessageTypesDelivered)
}

func TestRelayForwardsCompressedMessages(t *testing.T) {
	runInBothDirections(t, websocket.CompressionContextTakeover, (*testEnvironment).assertAllMessageTypesDelivered)
}

func TestRelayForwardsFramesAtAndAboveBufferLimit(t *testing.T) {
	const maxBufferedFrameBytes = 16 << 20
	runInBothDirections(t, websocket.CompressionDisabled, func(s *testEnvironment, sender, receiver *websocket.Conn) {
		for _, size := range []int{maxBufferedFrameBytes, maxBufferedFrameBytes + 1, 1} {
			s.assertMessageDelivered(sender, receiver, websocket.MessageBinary, generateRandomBytes(size))
		}
	})
}

func TestRelayForwardsPingAndPong(t *testing.T) {
	s := newTestEnvironment(t)
	pair := s.connectSocketPair(websocket.CompressionDisabled)
	pair.child.CloseRead(s.ctx)
	pair.provider.CloseRead(s.ctx)
	requireNoError(t, pair.child.Ping(s.ctx))
	requireNoError(t, pair.provider.Ping(s.ctx))
	assertEqual(t, "received ping count", pair.pingCount.Load(), 2)
}

func TestRelayForwardsCloseCodeAndReason(t *testing.T) {
	runInBothDirections(t, websocket.CompressionDisabled, func(s *testEnvironment, sender, receiver *websocket.Conn) {
		expected := websocket.CloseError{Code: 4321, Reason: "that is all"}
		closeResult := runAsync(func() error { return sender.Close(expected.Code, expected.Reason) })
		s.assertClosed(receiver, expected)
		requireNoError(s.T, <-closeResult)
	})
}

func TestRelayClosesWith1011WhenPeerDisconnects(t *testing.T) {
	runInBothDirections(t, websocket.CompressionDisabled, func(s *testEnvironment, sender, receiver *websocket.Conn) {
		s.assertMessageDelivered(sender, receiver, websocket.MessageText, []byte("final message"))
		requireNoError(s.T, sender.CloseNow())
		s.assertClosed(receiver, websocket.CloseError{Code: websocket.StatusInternalError})
	})
}

func TestRelayClosesWith1011WhenPeerDisconnectsMidFrame(t *testing.T) {
	runInBothDirections(t, websocket.CompressionDisabled, func(s *testEnvironment, sender, receiver *websocket.Conn) {
		// The library buffers writes, so it sends only part of a fragment that is larger than its buffer.
		writer, err := sender.Writer(s.ctx, websocket.MessageBinary)
		requireNoError(s.T, err)
		_, err = writer.Write(generateRandomBytes(5000))
		requireNoError(s.T, errors.Join(err, sender.CloseNow()))
		s.assertClosed(receiver, websocket.CloseError{Code: websocket.StatusInternalError})
	})
}

func TestEchoReturnsWebSocketMessages(t *testing.T) {
	s := newTestEnvironment(t)
	conn, _ := s.dialWebSocket(s.launch("--echo"),
		websocket.DialOptions{CompressionMode: websocket.CompressionContextTakeover})
	assertEqual(t, "subprotocol", conn.Subprotocol(), "realtime")
	s.assertAllMessageTypesDelivered(conn, conn)
	pingResult := runAsync(func() error {
		return errors.Join(conn.Ping(s.ctx), conn.Write(s.ctx, websocket.MessageText, []byte("after the pong")))
	})
	_, message, err := conn.Read(s.ctx)
	requireNoError(t, errors.Join(err, <-pingResult))
	assertEqual(t, "message", string(message), "after the pong")
}

func TestEchoRespondsToCloseFrame(t *testing.T) {
	s := newTestEnvironment(t)
	conn, _ := s.dialWebSocket(s.launch("--echo"), websocket.DialOptions{})
	requireNoError(t, conn.Close(websocket.StatusNormalClosure, ""))
}
