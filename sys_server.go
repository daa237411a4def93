package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// This file implements the HTTP listeners and the resource limits for their clients.

const (
	loopbackHost = "127.0.0.1"

	maxHeaderBytes = 32 << 10

	// shutdownTimeout is the maximum time that pks waits at exit for final log lines and close frames.
	shutdownTimeout = time.Second
)

// discardLogger prevents net/http from writing log messages into the child's terminal output.
var discardLogger = log.New(io.Discard, "", 0)

// A listener is an HTTP server whose lifetime is one run.
type listener struct {
	net.Listener
	url     string
	handler http.Handler
	server  *http.Server

	draining        chan struct{} // draining is closed when the listener stops accepting requests.
	ctx             context.Context
	cancel          context.CancelFunc
	activeRequests  atomic.Int64 // activeRequests counts the running handlers.
	activeResponses atomic.Int64 // activeResponses counts the connections with a partially sent response.
	limiter         connectionLimiter
}

// listenLoopback binds port on the loopback address; port 0 selects a free port. Connections wait in the accept queue
// until serve is called.
func listenLoopback(port int, handler http.Handler) (*listener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	address := net.JoinHostPort(loopbackHost, strconv.Itoa(port))
	socket, err := config.Listen(context.Background(), "tcp4", address)
	if err != nil && port != 0 {
		return nil, newCommandError(fmt.Sprintf("cannot use port %d: %v", port, err),
			"choose another --port, or omit the option")
	}
	if err != nil {
		return nil, err
	}
	return newListener(socket, "http://"+socket.Addr().String(), handler), nil
}

// newListener returns a listener for socket, which must be a bound TCP socket.
func newListener(socket net.Listener, url string, handler http.Handler) *listener {
	l := &listener{
		Listener: socket, url: url, handler: handler, limiter: newConnectionLimiter(), draining: make(chan struct{}),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	// The server has no read or write timeout, because a response or an audio upload may take hours.
	l.server = &http.Server{
		Handler:     l,
		BaseContext: func(net.Listener) context.Context { return l.ctx },
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connectionKey{}, c)
		},
		ConnState:                    l.countResponses,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     discardLogger,
	}
	return l
}

func (l *listener) serve() { l.server.Serve(l) }

func (l *listener) port() int { return l.Addr().(*net.TCPAddr).Port }

func (l *listener) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	l.activeRequests.Add(1)
	defer l.activeRequests.Add(-1)
	recordPanics(l.handler).ServeHTTP(w, r)
}

// Accept blocks while maxUnauthenticated connections are unauthenticated. New connections then wait in the kernel's
// accept queue.
func (l *listener) Accept() (net.Conn, error) {
	select {
	case l.limiter.slots <- struct{}{}:
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
	socket, err := l.Listener.Accept()
	if err != nil {
		<-l.limiter.slots
		return nil, err
	}
	startGCTuning()
	c := newConnection(socket, l.limiter)
	c.listenerDraining, c.listenerDone = l.draining, l.ctx.Done()
	return c, nil
}

func (l *listener) countResponses(socket net.Conn, state http.ConnState) {
	c, isActive := socket.(*connection), state == http.StateActive
	if isActive && !c.isActive {
		l.activeResponses.Add(1)
	} else if !isActive && c.isActive {
		l.activeResponses.Add(-1)
	}
	c.isActive = isActive
}

// drain stops accepting requests, and waits until the active requests finish or ctx is done.
func (l *listener) drain(ctx context.Context) {
	l.Close()
	close(l.draining)
	l.server.SetKeepAlivesEnabled(false)
	for l.activeRequests.Load()+l.activeResponses.Load() > 0 && ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
}

// stopListeners cancels the active requests, and waits up to shutdownTimeout for their handlers.
func stopListeners(listeners []*listener) {
	deadline := time.Now().Add(shutdownTimeout)
	for _, l := range listeners {
		l.Close()
		l.cancel()
	}
	for _, l := range listeners {
		for l.activeRequests.Load() > 0 && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
	}
}

// A connection is unauthenticated until the client sends the token. The following constants limit the resources of
// unauthenticated connections. Older connections are never evicted, because a client may open thousands of
// connections before writing to any of them.
const (
	authenticationTimeout   = 10 * time.Second
	maxUnauthenticated      = 8192 // Further connections wait in the accept queue.
	maxLargeUnauthenticated = 1024 // This limit counts connections that sent more than largeHeaderThreshold bytes.
	largeHeaderThreshold    = 4 << 10
)

// A connectionLimiter has one slot for each unauthenticated connection. A connection that sends more than
// largeHeaderThreshold bytes also requires a slot in largeSlots.
type connectionLimiter struct {
	slots, largeSlots chan struct{}
}

func newConnectionLimiter() connectionLimiter {
	return connectionLimiter{make(chan struct{}, maxUnauthenticated), make(chan struct{}, maxLargeUnauthenticated)}
}

// A connection is a client connection that a listener accepted.
type connection struct {
	*net.TCPConn     // The concrete type is embedded because net/http checks for CloseWrite.
	listenerDraining <-chan struct{}
	listenerDone     <-chan struct{}
	isActive         bool // isActive is true while the connection is counted in listener.activeResponses.

	isUnauthenticated atomic.Bool
	limiter           connectionLimiter
	mu                sync.Mutex // mu guards the following fields.
	authTimer         *time.Timer
	bytesRead         int // bytesRead is updated only while the connection is unauthenticated.
	isLarge           bool
}

type connectionKey struct{}

// getConnection returns the connection of r, or nil if r was not received by a listener.
func getConnection(r *http.Request) *connection {
	c, _ := r.Context().Value(connectionKey{}).(*connection)
	return c
}

// markAuthenticated records that the connection of r has sent a valid secret.
func markAuthenticated(r *http.Request) { getConnection(r).releaseSlots() }

// newConnection wraps socket, and takes ownership of one slot that the caller acquired from limiter.
func newConnection(socket net.Conn, limiter connectionLimiter) *connection {
	c := &connection{TCPConn: socket.(*net.TCPConn), limiter: limiter}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isUnauthenticated.Store(true)
	c.authTimer = time.AfterFunc(authenticationTimeout, func() {
		if c.releaseSlots() {
			c.Close()
		}
	})
	return c
}

func (c *connection) Read(buffer []byte) (int, error) {
	n, err := c.TCPConn.Read(buffer)
	if c.isUnauthenticated.Load() && !c.accountBytesRead(n) {
		c.Close()
		return 0, errors.New("too many unauthenticated connections")
	}
	return n, err
}

func (c *connection) Close() error {
	c.releaseSlots()
	return c.TCPConn.Close()
}

func (c *connection) accountBytesRead(byteCount int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bytesRead += byteCount
	if c.bytesRead <= largeHeaderThreshold || c.isLarge || !c.isUnauthenticated.Load() {
		return true
	}
	select {
	case c.limiter.largeSlots <- struct{}{}:
		c.isLarge = true
	default:
	}
	return c.isLarge
}

// releaseSlots releases the limiter slots of c, and reports whether c was unauthenticated before the call.
func (c *connection) releaseSlots() bool {
	if !c.isUnauthenticated.Swap(false) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.authTimer.Stop()
	<-c.limiter.slots
	if c.isLarge {
		<-c.limiter.largeSlots
	}
	return true
}

// uploadIdleTimeout is the maximum idle time for the upload of a rejected request.
const uploadIdleTimeout = 500 * time.Millisecond

func writeJSON(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	w.Write(body)
}

// closeAfterResponse closes the connection after the response, so that the server does not wait for the body of a
// rejected request.
func closeAfterResponse(w http.ResponseWriter) {
	w.Header().Set("Connection", "close")
	http.NewResponseController(w).SetReadDeadline(time.Now().Add(uploadIdleTimeout))
}

const copyBufferSize = 32 << 10

var copyBuffers bufferPool

type bufferPool struct{ pool sync.Pool }

func (b *bufferPool) Get() []byte {
	if buffer, ok := b.pool.Get().(*[copyBufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, copyBufferSize)
}

func (b *bufferPool) Put(buffer []byte) { b.pool.Put((*[copyBufferSize]byte)(buffer)) }

// heapGrowthTarget is the number of bytes by which the heap may grow between garbage collections. Go's default
// target, twice the live heap, collects too often for a proxy's small heap, and too rarely while large bodies are
// buffered.
const heapGrowthTarget = 10 << 20

// startGCTuning is first called when a connection is accepted, so that it adds no startup latency.
var startGCTuning = sync.OnceFunc(adjustGCPercent)

func adjustGCPercent() {
	liveHeap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(liveHeap)
	// Go's minimum heap target is 4 MiB times the percentage, so the divisor is at least 4 MiB.
	percent := 100 * heapGrowthTarget / max(liveHeap[0].Value.Uint64(), 4<<20)
	debug.SetGCPercent(max(int(percent), 25))
	// The cleanup of an unreferenced object runs after the next garbage collection.
	runtime.AddCleanup(new([64]byte), func(struct{}) { adjustGCPercent() }, struct{}{})
}
