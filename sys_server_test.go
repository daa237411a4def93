//go:build linux

package main

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

// This file tests the limits for unauthenticated connections.

func TestUnauthenticatedConnectionsWithLargeHeadersAreLimited(t *testing.T) {
	t.Parallel()
	l := newAuthenticatingListener(t)
	l.limiter.largeSlots = make(chan struct{}, 1)
	go l.serve()
	largeRequest := "GET / HTTP/1.1\r\nHost: pks\r\nX-Long: " + strings.Repeat("x", largeHeaderThreshold)
	firstClient := dialRawConnection(t, l.url)
	secondClient := dialRawConnection(t, l.url)
	smallClient := dialRawConnection(t, l.url)
	io.WriteString(firstClient.Conn, largeRequest)
	waitUntil(t, "the first connection acquires the large slot", func() bool { return len(l.limiter.largeSlots) == 1 })
	io.WriteString(secondClient.Conn, largeRequest+"\r\n\r\n")
	response, _ := io.ReadAll(secondClient.reader)
	assertEqual(t, "response to the second connection", string(response), "")
	smallClient.writeRequestHeader("GET /")
	assertResponse(t, smallClient.readFullResponse(), 200)
	io.WriteString(firstClient.Conn, "\r\n\r\n")
	assertResponse(t, firstClient.readFullResponse(), 200)
	assertEqual(t, "large slots in use", len(l.limiter.largeSlots), 0)
}

func newAuthenticatingListener(t *testing.T) *listener {
	l, err := listenLoopback(0, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { markAuthenticated(r) }))
	requireNoError(t, err)
	t.Cleanup(func() { stopListeners([]*listener{l}) })
	return l
}

func TestConnectionBurstBeyondSlotLimitIsFullyServed(t *testing.T) {
	t.Parallel()
	l := newAuthenticatingListener(t)
	const slotCount = 1200
	l.limiter.slots = make(chan struct{}, slotCount)
	go l.serve()
	var clients []*rawConnection
	for range slotCount + 100 {
		clients = append(clients, dialRawConnection(t, l.url))
	}
	waitUntil(t, "all slots are in use", func() bool { return len(l.limiter.slots) == slotCount })
	for _, client := range clients {
		client.writeRequestHeader("GET /")
	}
	for _, client := range clients {
		assertResponse(t, client.readFullResponse(), 200)
	}
}
