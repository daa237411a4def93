//go:build linux

package integration

// This file implements fake providers that record the requests they receive.

import (
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A fakeServer is an HTTP server that records every request.
type fakeServer struct {
	*httptest.Server
	defaultHandler http.HandlerFunc

	mu       sync.Mutex
	routes   map[string]http.HandlerFunc
	requests []recordedRequest
}

type recordedRequest struct {
	*http.Request
	body string
}

func (s *testEnvironment) startFakeServer(defaultHandler http.HandlerFunc) *fakeServer {
	f := &fakeServer{defaultHandler: defaultHandler, routes: map[string]http.HandlerFunc{}}
	f.Server = s.startServer(f)
	return f
}

// startServer starts a server that does not record requests. Tests use it for handlers that must read the body as a
// stream.
func (s *testEnvironment) startServer(handler http.Handler) *httptest.Server {
	server := s.newUnstartedServer(handler)
	server.Start()
	return server
}

// startTLSServer starts server with TLS and HTTP/2. The certificate is valid for 127.0.0.1 and example.com, and pks
// trusts it through SSL_CERT_FILE.
func (s *testEnvironment) startTLSServer(server *httptest.Server) *httptest.Server {
	server.EnableHTTP2 = true
	if server.TLS == nil {
		server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	}
	server.StartTLS()
	s.env["SSL_CERT_DIR"] = s.resolvePath("no-certificates") // Parsing the system's certificates is slow.
	s.env["SSL_CERT_FILE"] = s.writeFile("trusted.pem",
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	return server
}

func (s *testEnvironment) newUnstartedServer(handler http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server
}

func (f *fakeServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	f.mu.Lock()
	f.requests = append(f.requests, recordedRequest{r.Clone(r.Context()), string(body)})
	handler, hasRoute := f.routes[r.URL.Path]
	f.mu.Unlock()
	if !hasRoute {
		handler = f.defaultHandler
	}
	handler(w, r)
}

func (f *fakeServer) handlePath(path string, handler http.HandlerFunc) *fakeServer {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.routes[path] = handler
	return f
}

// getRequests returns the recorded requests for path, or all requests if path is "".
func (f *fakeServer) getRequests(path string) []recordedRequest {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(f.requests), func(r recordedRequest) bool {
		return path != "" && r.URL.Path != path
	})
}

// lastRequest returns the most recent request, and panics if no request was recorded.
func (f *fakeServer) lastRequest() recordedRequest {
	requests := f.getRequests("")
	return requests[len(requests)-1]
}

func newJSONHandler(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, status, []byte(body)) }
}

var okHandler = newJSONHandler(http.StatusOK, `{"ok":true}`)

// blockUntilDisconnect sends no response and returns when the client disconnects.
func blockUntilDisconnect(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// abortConnection closes the connection without a response.
func abortConnection(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func newModelListHandler(modelIDs ...string) http.HandlerFunc {
	var entries []string
	for _, id := range modelIDs {
		entries = append(entries, fmt.Sprintf(`{"id":%s,"object":"model"}`, encodeJSON(id)))
	}
	return newJSONHandler(http.StatusOK, `{"object":"list","data":[`+strings.Join(entries, ",")+`]}`)
}

// These keys exceed the minimum length at which pks detects a copy of a key in another variable.
const (
	compatibleKey = "compatible-key-0123456789"
	anthropicKey  = "anthropic-key-0123456789"
	geminiKey     = "gemini-key-0123456789"
)

// setCompatibleProvider registers the server at url as openai-compatible, with the base path /v1.
func (s *testEnvironment) setCompatibleProvider(url string) {
	s.env["OPENAI_BASE_URL"], s.env["OPENAI_API_KEY"] = url+"/v1", compatibleKey
}

// startCompatibleProvider, startAnthropicProvider and startGeminiProvider each start a fakeServer and register it
// through environment variables.
func (s *testEnvironment) startCompatibleProvider(modelIDs ...string) *fakeServer {
	f := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler(modelIDs...))
	s.setCompatibleProvider(f.URL)
	return f
}

func (s *testEnvironment) startAnthropicProvider(modelIDs ...string) *fakeServer {
	f := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler(modelIDs...))
	s.env["ANTHROPIC_BASE_URL"], s.env["ANTHROPIC_API_KEY"] = f.URL, anthropicKey
	return f
}

func (s *testEnvironment) startGeminiProvider(modelIDs ...string) *fakeServer {
	var entries []string
	for _, id := range modelIDs {
		entries = append(entries,
			fmt.Sprintf(`{"name":%s,"supportedGenerationMethods":["generateContent"]}`, encodeJSON("models/"+id)))
	}
	f := s.startFakeServer(okHandler).
		handlePath("/v1beta/models", newJSONHandler(http.StatusOK, `{"models":[`+strings.Join(entries, ",")+`]}`))
	s.env["GOOGLE_GEMINI_BASE_URL"], s.env["GEMINI_API_KEY"] = f.URL, geminiKey
	return f
}

// addFakeProvider starts a fakeServer and writes it to the store as the provider name, with the key
// "key-of-NAME-0123456789".
func (s *testEnvironment) addFakeProvider(name string, modelIDs []string) *fakeServer {
	s.Helper()
	f := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler(modelIDs...))
	s.writeProviderRecord(name, keyRecord{Key: buildProviderKey(name), BaseURL: f.URL + "/v1"})
	return f
}

// registerFakeProvider is like addFakeProvider, but runs pks providers add with options.
func (s *testEnvironment) registerFakeProvider(name string, modelIDs []string, options ...string) *fakeServer {
	s.Helper()
	f := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler(modelIDs...))
	s.runPksWithInput(buildProviderKey(name),
		append([]string{"providers", "add", name, "--stdin", "--base-url", f.URL + "/v1"}, options...)...).
		assertSuccess()
	return f
}

func buildProviderKey(name string) string { return "key-of-" + name + "-0123456789" }

// getPostRequests returns the request URI and body of each recorded POST request.
func (f *fakeServer) getPostRequests() (summaries []string) {
	for _, request := range f.getRequests("") {
		if request.Method == http.MethodPost {
			summaries = append(summaries, request.RequestURI+" "+request.body)
		}
	}
	return summaries
}

func writeJSON(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	w.Write(body)
}
