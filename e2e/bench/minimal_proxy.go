package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"runtime/debug"
	"sync"
)

// This file implements the bare ReverseProxy with which pks is compared.

const (
	minimalProxyArgument = "bare"
	minimalProxyName     = "bare ReverseProxy"
)

// runMinimalProxy serves a proxy that sets the upper performance bound for httputil.ReverseProxy. It uses the same
// tuning as pks, and only checks the token and replaces it with the provider key.
func runMinimalProxy() error {
	debug.SetGCPercent(400)
	providerHost := must(url.Parse(os.Getenv("OPENAI_BASE_URL"))).Host
	proxy := &httputil.ReverseProxy{
		Transport:  &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true, ReadBufferSize: len(buffer{})},
		BufferPool: &bufferPool{sync.Pool{New: func() any { return new(buffer) }}},
		Rewrite: func(r *httputil.ProxyRequest) {
			// An in-memory body is sent in the same packet as the header.
			body := make([]byte, r.In.ContentLength)
			io.ReadFull(r.In.Body, body)
			r.Out.Body, r.Out.URL.Scheme, r.Out.URL.Host = io.NopCloser(bytes.NewReader(body)), "http", providerHost
			r.Out.Header.Set("Authorization", "Bearer "+providerKey)
		},
	}
	listener := listenOnLoopback()
	fmt.Println(listener.Addr())
	return http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+peerToken {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		proxy.ServeHTTP(w, r)
	}))
}

type buffer [32 << 10]byte

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte  { return p.pool.Get().(*buffer)[:] }
func (p *bufferPool) Put(b []byte) { p.pool.Put((*buffer)(b)) }
