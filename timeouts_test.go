//go:build linux

package main

// This file tests the proxy's connection timeouts with a fake clock.

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func newSingleProviderGateway(baseURL string) *gateway {
	p := newKindProvider(kindCompatible, providerRecord{Key: compatibleKey, BaseURL: baseURL, Models: []string{"m"}})
	return newGateway(gatewayConfig{catalog: newCatalog(registry{p})})
}

// assertBadGateway asserts that err is a 502 error whose message contains each of substrings.
func assertBadGateway(t *testing.T, err error, substrings ...string) {
	t.Helper()
	failure, isFailure := errors.AsType[*apiError](err)
	if !isFailure {
		t.Fatalf("error %v, expected an apiError", err)
	}
	assertEqual(t, "status", failure.status, http.StatusBadGateway)
	assertContains(t, failure.message, substrings...)
}

func TestUnresponsiveWebSocketHandshakeTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startInMemoryUpstream(t, blockUntilDisconnect)
		g := newSingleProviderGateway("http://provider.test")
		r, startTime := httptest.NewRequest(http.MethodGet, "/realtime", nil), time.Now()
		r.Header = buildHandshakeHeader(r.Header, g.token)
		_, err := g.newPipeline("").RoundTrip(r)
		assertBadGateway(t, err, "within 30s")
		assertEqual(t, "delay", time.Since(startTime), webSocketHandshakeTimeout)
	})
}

// postInProcess sends a chat request through the pipeline of g, and returns the response body.
func postInProcess(g *gateway) (string, error) {
	r := httptest.NewRequest(http.MethodPost, chatRoute, strings.NewReader(`{"model":"m"}`))
	response, err := g.newPipeline("").RoundTrip(r)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func TestDeadHTTP2ConnectionTimesOutWithoutRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var upstream *inMemoryUpstream
		upstream = startInMemoryUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			assertEqual(t, "protocol", r.Proto, "HTTP/2.0")
			if upstream.requestCount.Load() == 1 {
				blockUntilDisconnect(w, r)
				return
			}
			io.WriteString(w, "{}")
		})
		g, startTime := newSingleProviderGateway("https://provider.test"), time.Now()
		firstRequest := startTask(func() (string, error) { return postInProcess(g) })
		synctest.Wait()
		upstream.isLatestConnectionDead.Store(true)
		_, err := firstRequest.wait(t.Context())
		assertBadGateway(t, err)
		assertEqual(t, "delay", time.Since(startTime), connectionTimeout)
		assertEqual(t, "upstream requests", upstream.requestCount.Load(), 1)

		body, err := postInProcess(g)
		requireNoError(t, err)
		assertEqual(t, "response to the next request", body, "{}")
	})
}

func TestSlowResponseOnLiveHTTP2ConnectionDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startInMemoryUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(time.Hour)
			io.WriteString(w, "{}")
		})
		body, err := postInProcess(newSingleProviderGateway("https://provider.test"))
		requireNoError(t, err)
		assertEqual(t, "response", body, "{}")
	})
}

// The test calls the handler directly, because the fake clock does not advance while a server blocks on a real socket.
func TestOnlyUnauthenticatedConnectionTimesOut(t *testing.T) {
	for _, c := range []struct {
		name           string
		hasToken       bool
		expectedStatus int // If expectedStatus is 0, the client sends no complete request.
	}{
		{name: "no request"},
		{name: "request without the token", expectedStatus: http.StatusUnauthorized},
		{name: "request with the token", hasToken: true, expectedStatus: http.StatusOK},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newSingleProviderGateway("http://provider.test")
				server, err := listenLoopback(0, g.newHandler(""))
				requireNoError(t, err)
				defer server.Close()
				client, err := net.Dial("tcp", server.Addr().String())
				requireNoError(t, err)
				defer client.Close()
				conn, err := server.Accept()
				requireNoError(t, err)
				defer conn.Close()
				isOpen := func() bool { return conn.SetDeadline(time.Time{}) == nil }

				if c.expectedStatus != 0 {
					ctx := server.server.ConnContext(t.Context(), conn)
					r := httptest.NewRequestWithContext(ctx, http.MethodGet, "/pks/v1/models", nil)
					if c.hasToken {
						r.Header.Set("Api-Key", g.token)
					}
					recorder := httptest.NewRecorder()
					server.ServeHTTP(recorder, r)
					assertEqual(t, "status", recorder.Code, c.expectedStatus)
				}
				synctest.Sleep(authenticationTimeout - time.Millisecond)
				assertEqual(t, "open before the timeout", isOpen(), true)
				synctest.Sleep(time.Millisecond)
				assertEqual(t, "open after the timeout", isOpen(), c.hasToken)
				assertEqual(t, "slots in use", len(server.limiter.slots), 0)
			})
		})
	}
}

func TestRequestIsRoutedAfterEarlierListingTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startInMemoryUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.Host == "unresponsive.test":
				blockUntilDisconnect(w, r)
			case r.Method == http.MethodGet:
				newModelListHandler("m")(w, r)
			default:
				io.WriteString(w, "{}")
			}
		})
		var providers registry
		for _, name := range []string{"unresponsive", "healthy"} {
			record := providerRecord{Key: compatibleKey, BaseURL: "http://" + name + ".test"}
			providers = append(providers, newNamedProvider(name, kindCompatible, record))
		}
		startTime := time.Now()
		body, err := postInProcess(newGateway(gatewayConfig{catalog: newCatalog(providers)}))
		requireNoError(t, err)
		assertEqual(t, "response", body, "{}")
		assertEqual(t, "delay", time.Since(startTime), listingTimeout)
	})
}
