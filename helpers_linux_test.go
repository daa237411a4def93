package main

// This file contains the clients and servers for tests that open listeners, which run only on Linux.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

// testTimeout is the timeout of every blocking operation. It expires only in a failing test.
const testTimeout = 90 * time.Second

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}

func newModelListHandler(ids ...string) http.HandlerFunc {
	var entries []string
	for _, id := range ids {
		entries = append(entries, fmt.Sprintf(`{"id":%s,"object":"model"}`, mustMarshalJSON(id)))
	}
	return newJSONHandler(http.StatusOK, `{"object":"list","data":[`+strings.Join(entries, ",")+`]}`)
}

const compatibleKey = "compatible-key-0123456789"

// A testSession contains the URL and the run token with which a client connects to a pks listener.
type testSession struct {
	*testing.T
	url, token string
}

// testClient adds no Accept-Encoding header to a request and does not follow redirects.
var testClient = &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64}

type testResponse struct {
	status int
	header http.Header
	body   string
}

// newRequest returns a request that is authorized with the run token.
func (s *testSession) newRequest(method, path string, body io.Reader) *http.Request {
	request, err := http.NewRequestWithContext(s.Context(), method, s.url+path, body)
	if err != nil {
		panic(err)
	}
	request.Header.Set("Authorization", "Bearer "+s.token)
	return request
}

// assertResponse asserts that actual has the given status and that its body contains all substrings.
func assertResponse(t *testing.T, actual testResponse, status int, substrings ...string) {
	t.Helper()
	if actual.status != status {
		t.Fatalf("status %d, expected %d; body: %.500s", actual.status, status, actual.body)
	}
	assertContains(t, actual.body, substrings...)
}

func mustMarshalJSON[T any](value T) []byte {
	encoded, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return encoded
}

// A rawConnection is a TCP connection on which a test writes raw HTTP requests.
type rawConnection struct {
	*testing.T
	net.Conn
	reader *bufio.Reader
}

func dialRawConnection(t *testing.T, url string) *rawConnection {
	t.Helper()
	host, _, _ := strings.Cut(strings.TrimPrefix(url, "http://"), "/")
	conn, err := net.Dial("tcp", host)
	requireNoError(t, err)
	conn.SetDeadline(time.Now().Add(testTimeout))
	t.Cleanup(func() { conn.Close() })
	return &rawConnection{t, conn, bufio.NewReader(conn)}
}

func (c *rawConnection) writeRequestHeader(requestLine string, headers ...string) {
	io.WriteString(c.Conn,
		strings.Join(slices.Concat([]string{requestLine + " HTTP/1.1", "Host: pks"}, headers), "\r\n")+"\r\n\r\n")
}

func (c *rawConnection) readResponse() *http.Response {
	c.Helper()
	response, err := http.ReadResponse(c.reader, nil)
	requireNoError(c.T, err)
	return response
}

func (c *rawConnection) readFullResponse() testResponse {
	c.Helper()
	response := c.readResponse()
	body, err := io.ReadAll(response.Body)
	requireNoError(c.T, err)
	return testResponse{response.StatusCode, response.Header, string(body)}
}

var upgradeHeaders = []string{
	"Connection: keep-alive, Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Version: 13",
	"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
}

// newWebSocketHandler returns a handler that accepts a WebSocket upgrade, calls serve, and then closes the
// connection.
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
