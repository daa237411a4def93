//go:build linux

package main

// This file contains the token tests, the soak test and the catalog benchmarks of the proxy.

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"
)

func TestTokenIsAcceptedAndRemovedInEveryLocation(t *testing.T) {
	const token = "the-token-of-this-run"
	for _, testCase := range []struct{ query, name, value string }{
		{"", "Authorization", "bearer " + token}, {"", "Api-Key", token}, {"", "X-Api-Key", " " + token},
		{"", "X-Goog-Api-Key", token},
		{"", "Ocp-Apim-Subscription-Key", token}, {"", subprotocolHeader, "realtime, openai-insecure-api-key." + token},
		{"&key=" + token, "X-Other", "retained"}, {"&api-key=" + token, "X-Other", "retained"},
	} {
		r := httptest.NewRequest("GET", "/path?a=%2f"+testCase.query, nil)
		r.Header.Set(testCase.name, testCase.value)
		assertEqual(t, fmt.Sprint(testCase), []bool{hasToken(r, token), hasToken(r, token[1:]+"x")},
			[]bool{true, false})
		removeCredentials(r.Header, token)
		assertEqual(t, "a header contains the token", strings.Contains(fmt.Sprint(r.Header), token), false)
		assertEqual(t, "query", removeTokenFromQuery(r.URL.RawQuery, token), "a=%2f")
	}
}

func getSoakRequestCount(defaultCount int) int {
	configuredCount, _ := strconv.Atoi(os.Getenv("PKS_SOAK_REQUESTS"))
	return cmp.Or(configuredCount, defaultCount)
}

// sendInParallel calls send for each index from firstIndex to lastIndex, using 16 goroutines.
func sendInParallel(t *testing.T, firstIndex, lastIndex int, send func(n int) error) {
	var startedCount atomic.Int64
	nextIndex := func() int { return firstIndex + int(startedCount.Add(1)) - 1 }
	var clients sync.WaitGroup
	for range 16 {
		clients.Go(func() {
			for n := nextIndex(); n <= lastIndex && !t.Failed(); n = nextIndex() {
				if err := send(n); err != nil {
					t.Errorf("request %d: %v", n, err)
				}
			}
		})
	}
	clients.Wait()
}

// This soak test runs the proxy in the test process, so that its goroutines can be counted.
func TestProxySoakLeaksNoResources(t *testing.T) {
	t.Setenv("PKS_HOME", t.TempDir())
	providerServer := httptest.NewUnstartedServer(http.HandlerFunc(serveWithInjectedFailure))
	providerServer.Config.ErrorLog = discardLogger
	providerServer.Start()
	defer providerServer.Close()

	p := newKindProvider(kindCompatible, providerRecord{Key: compatibleKey, BaseURL: providerServer.URL})
	m, err := openMeter(meterOptions{maxRequests: 1 << 40}, newCatalog(registry{p}), nil)
	requireNoError(t, err)
	g := newGateway(gatewayConfig{catalog: newCatalog(registry{p}), meter: m})
	server, err := listenLoopback(0, g.newHandler(""))
	requireNoError(t, err)
	go server.serve()
	defer m.close()
	defer stopListeners([]*listener{server})
	client := &testSession{T: t, url: server.url, token: g.token}
	// ledger.jsonl, ledger.lock and runs.jsonl are opened on first use.
	baselineGoroutines, baselineDescriptors := runtime.NumGoroutine(), countOpenDescriptors()+3

	sendInParallel(t, 1, getSoakRequestCount(3000), func(n int) error {
		if n%100 == 0 {
			return errors.Join(sendSoakRequest(client, uint64(n)), runSoakWebSocket(client, n/100))
		}
		return sendSoakRequest(client, uint64(n))
	})

	waitUntil(t, "goroutines and descriptors have returned to the baseline", func() bool {
		testClient.CloseIdleConnections()
		getUpstreamTransport().CloseIdleConnections()
		return server.activeRequests.Load() == 0 && runtime.NumGoroutine() <= baselineGoroutines &&
			countOpenDescriptors() <= baselineDescriptors
	})
	assertEqual(t, "reserved body bytes", g.router.bodyBudget.usedBytes, 0)
	assertEqual(t, "the reservation exempt from the budget", g.router.bodyBudget.exempt, nil)
}

func countOpenDescriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd")
	return len(entries)
}

// serveWithInjectedFailure echoes the request body, and injects the failure that the query parameter "failure"
// specifies.
func serveWithInjectedFailure(w http.ResponseWriter, r *http.Request) {
	failureMode := r.URL.Query().Get("failure")
	switch {
	case r.URL.Path == "/models":
		newModelListHandler("m")(w, r)
		return
	case r.URL.Path == "/realtime":
		newWebSocketHandler(func(peer *rawConnection) {
			limit, _ := strconv.Atoi(failureMode)
			io.CopyN(peer.Conn, peer.reader, int64(limit))
			peer.Conn.(*net.TCPConn).CloseWrite()
			io.Copy(io.Discard, peer.reader)
		})(w, r)
		return
	}
	body, err := io.ReadAll(r.Body)
	if err != nil || failureMode == "drop" {
		panic(http.ErrAbortHandler)
	}
	if r.URL.Query().Get("streamed") == "true" {
		w.Header().Set("Content-Type", "text/event-stream")
	} else {
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	}
	w.Write(body[:len(body)/2])
	w.(http.Flusher).Flush()
	switch failureMode {
	case "truncate":
		panic(http.ErrAbortHandler)
	case "stall":
		blockUntilDisconnect(w, r)
	default:
		w.Write(body[len(body)/2:])
	}
}

func sendSoakRequest(client *testSession, seed uint64) error {
	random := rand.New(rand.NewPCG(seed, 0))
	failureMode := []string{
		"truncate", "drop", "stall", "cancel", "unauthenticated", "", "", "", "", "", "", "",
	}[random.IntN(12)]
	size := []int{1, 10, 100, 100, 100, 1000, 1000, 20_000}[random.IntN(8)]
	expected := `{"pad":"` + strings.Repeat(fmt.Sprint(seed, " "), size) + `","model":"m"}`
	path, body := "/plain", expected
	if random.IntN(2) == 0 {
		path, body = chatRoute, strings.Replace(expected, `"m"}`, `"openai-compatible/M"}`, 1)
	}
	var upload io.Reader = strings.NewReader(body)
	if failureMode == "cancel" {
		upload = io.MultiReader(io.LimitReader(upload, int64(len(body)/2)), iotest.ErrReader(errors.New("cancelled")))
	} else if random.IntN(4) == 0 {
		upload = io.MultiReader(upload)
	}
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	defer cancel()
	request := client.newRequest("POST",
		fmt.Sprintf("%s?failure=%s&streamed=%v", path, failureMode, random.IntN(2) == 0),
		upload).WithContext(ctx)
	if failureMode == "unauthenticated" {
		request.Header.Del("Authorization")
	}

	response, err := testClient.RoundTrip(request)
	if err != nil {
		if failureMode == "cancel" {
			return nil
		}
		return fmt.Errorf("failure mode %q: %w", failureMode, err)
	}
	defer response.Body.Close()
	if status := map[string]int{"drop": 502, "unauthenticated": 401}[failureMode]; status != 0 &&
		response.StatusCode == status {
		return nil
	}
	var responseBody io.Reader = response.Body
	if failureMode == "stall" {
		responseBody = io.LimitReader(responseBody, int64(len(expected)/2))
	}
	if failureMode != "" {
		expected = expected[:len(expected)/2]
	}
	if actual, err := io.ReadAll(responseBody); response.StatusCode != 200 || string(actual) != expected ||
		(err != nil) != (failureMode == "truncate") {
		return fmt.Errorf("failure mode %q: status %d, %d of %d bytes, error %v: %.200s", failureMode,
			response.StatusCode, len(actual), len(expected), err, actual)
	}
	return nil
}

// runSoakWebSocket opens a WebSocket and terminates it according to n%3: with a close frame, a provider disconnect in
// mid-frame, or a client disconnect in mid-frame.
func runSoakWebSocket(client *testSession, n int) error {
	firstFrame := buildFrame(0x82, strings.Repeat(fmt.Sprint(n), 20_000), true)
	secondFrame := buildFrame(0x81, "second", true)
	closingFrame := buildFrame(0x88, "", true)
	sent := bytes.Join([][]byte{firstFrame, secondFrame, closingFrame}, nil)
	expected, providerByteLimit := sent, len(sent)
	switch n % 3 {
	case 1:
		expected, providerByteLimit, sent =
			slices.Concat(firstFrame, closeFrame1011), len(firstFrame)+3, slices.Concat(firstFrame, secondFrame)
	case 2:
		expected, sent = firstFrame, sent[:len(firstFrame)+3]
	}
	conn, err := net.Dial("tcp", strings.TrimPrefix(client.url, "http://"))
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(testTimeout))
	rawConn := &rawConnection{Conn: conn, reader: bufio.NewReader(conn)}
	rawConn.writeRequestHeader(fmt.Sprint("GET /realtime?failure=", providerByteLimit),
		append([]string{"Api-Key: " + client.token}, upgradeHeaders...)...)
	if _, err := http.ReadResponse(rawConn.reader, nil); err != nil {
		return err
	}
	conn.Write(sent)
	actual := make([]byte, len(expected))
	if _, err := io.ReadFull(rawConn.reader, actual); err != nil || !bytes.Equal(actual, expected) {
		return fmt.Errorf("WebSocket %d received unexpected frames; error %v", n, err)
	}
	return nil
}

// newGatewayWithModels returns a gateway with one provider that declares size models.
func newGatewayWithModels(size int) *gateway {
	var ids []string
	for i := range size {
		ids = append(ids, fmt.Sprintf("vendor/model-%04d", i))
	}
	return newGateway(gatewayConfig{
		catalog: newCatalog(registry{newKindProvider(kindOpenAI, providerRecord{Models: ids})}),
	})
}

func runForCatalogSizes(b *testing.B, benchmark func(b *testing.B, g *gateway, size int)) {
	for _, size := range []int{5, 5000} {
		b.Run(fmt.Sprint(size, " models"), func(b *testing.B) {
			b.ReportAllocs()
			benchmark(b, newGatewayWithModels(size), size)
		})
	}
}

func BenchmarkResolveName(b *testing.B) {
	runForCatalogSizes(b, func(b *testing.B, g *gateway, size int) {
		req := &request{
			catalog: g.getCatalog(), defaultProvider: g.getProviders()[0], api: apiChat,
			model: fmt.Sprintf("Vendor/Model-%04d", size-1),
		}
		for b.Loop() {
			if _, err := g.router.resolveModel(b.Context(), req); err != nil {
				b.Fatal(err)
			}
		}
	})
}

func BenchmarkServeCachedCatalog(b *testing.B) {
	runForCatalogSizes(b, func(b *testing.B, g *gateway, _ int) {
		req := &request{method: http.MethodGet, catalog: g.getCatalog(), api: apiChat}
		for b.Loop() {
			if _, err := g.router.planCatalogResponse(b.Context(), req); err != nil {
				b.Fatal(err)
			}
		}
	})
}
