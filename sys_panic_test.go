package main

// This file tests the record of panics in HTTP handlers.

import (
	"net/http"
	"strings"
	"testing"
)

func TestHandlerPanicIsReportedUnlessItAbortsAResponse(t *testing.T) {
	server, err := listenLoopback(0, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/abort" {
			panic(http.ErrAbortHandler)
		}
		panic("index out of range")
	}))
	requireNoError(t, err)
	go server.serve()
	defer stopListeners([]*listener{server})
	for _, path := range []string{"/abort", "/bug", "/bug"} {
		if _, err := http.Get(server.url + path); err == nil {
			t.Errorf("GET %s succeeded, expected an aborted response", path)
		}
	}
	assertContains(t, strings.Join(handlerPanics.drainReport(), "\n"),
		"request handler panic (2 in total)", "index out of range", "sys_panic_test.go")
}
