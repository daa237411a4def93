package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"time"
)

// This file implements the WebSocket handshake. It signs the upstream handshake and follows its redirects before
// responding to the client.

const (
	webSocketHandshakeTimeout = 30 * time.Second
	maxHandshakeRedirects     = 3
)

// relayWebSocket completes the upstream handshake first, so that a rejection can still be returned as an HTTP
// response.
func (p *proxy) relayWebSocket(w *clientWriter, r *http.Request) error {
	r.Header = buildHandshakeHeader(r.Header, p.token)
	response, err := p.transport.RoundTrip(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols { // pks serves the route locally.
		maps.Copy(w.Header(), response.Header)
		w.WriteHeader(response.StatusCode)
		io.Copy(w, response.Body)
		return nil
	}
	providerConn := response.Body.(io.ReadWriter)

	client, buffered, hijackErr := http.NewResponseController(w).Hijack()
	if hijackErr != nil {
		return &pipelineError{errClientDisconnected, apiChat}
	}
	defer client.Close()
	connection := getConnection(r)
	enableTCPKeepAlive(connection.TCPConn)
	w.upload.reachedEOF.Store(true)
	buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	response.Header.Write(buffered)
	buffered.WriteString("\r\n")
	buffered.Flush() // If the client has disconnected, the relay sends a close frame to the provider.
	frameBuffers.recordHandshake()

	// The client is read through buffered, which may already contain frames.
	s := webSocketRelay{
		toProvider: frameCopier{source: buffered, destination: providerConn, isMasked: true},
		toClient:   frameCopier{source: providerConn, destination: client},
	}
	s.run(connection.listenerDraining, connection.listenerDone)
	return nil
}

func buildHandshakeHeader(clientHeader http.Header, token string) http.Header {
	header := clientHeader.Clone()
	// Accept-Encoding is removed because pks quotes the body of a rejection, which must not be compressed.
	excludedHeaders := []string{"Accept-Encoding", "Keep-Alive", "Proxy-Connection", "Proxy-Authorization"}
	for _, name := range append(splitList(header.Get("Connection")), excludedHeaders...) {
		header.Del(name)
	}
	header.Set("Connection", "Upgrade")
	header.Set("Upgrade", "websocket")
	if header["User-Agent"] == nil {
		header.Set("User-Agent", "") // An empty value suppresses the default User-Agent of net/http.
	}
	removeCredentials(header, token)
	return header
}

// checkUpgrade validates the provider's handshake response. Redirects belong to the same attempt, so they count as
// one request.
func (r *upstreamResponse) checkUpgrade(transport http.RoundTripper, outbound *upstreamRequest) *apiError {
	for redirectCount := 0; isRedirect(r.response); redirectCount++ {
		if err := r.followRedirect(transport, outbound, redirectCount); err != nil {
			return err
		}
	}
	response := r.response
	if _, isUpgraded := response.Body.(io.Writer); isUpgraded && response.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	// The status code is sufficient to report the error, so a stalled body must not delay the report.
	defer time.AfterFunc(lingerTimeout, func() { response.Body.Close() }).Stop()
	return newBadGatewayError(outbound.target.provider,
		"the WebSocket handshake was rejected: "+readStatusError(response).Error())
}

func isRedirect(response *http.Response) bool {
	switch response.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther,
		http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		return response.Header.Get("Location") != ""
	}
	return false
}

// followRedirect resends the signed handshake to the redirect URL. Its errors include only the host, because the
// query may contain a secret.
func (r *upstreamResponse) followRedirect(
	transport http.RoundTripper, outbound *upstreamRequest, redirectCount int,
) *apiError {
	p, previousRequest := outbound.target.provider, r.response.Request
	redirectURL, err := r.response.Location()
	if err != nil {
		return newBadGatewayError(p, "the WebSocket was redirected to an invalid URL")
	}
	messagePrefix := "the WebSocket was redirected to " + formatExcerpt(redirectURL.Scheme+"://"+redirectURL.Host)
	redirectURL.Scheme = cmp.Or(map[string]string{"ws": "http", "wss": "https"}[redirectURL.Scheme], redirectURL.Scheme)
	switch {
	case formatOrigin(redirectURL) != formatOrigin(p.baseURL) && !isProviderSpeechHost(p, redirectURL):
		return newBadGatewayError(p,
			messagePrefix+", which must not receive this provider's credential; check the base URL")
	case redirectCount == maxHandshakeRedirects:
		return newBadGatewayError(p,
			fmt.Sprintf("%s, which exceeds %d redirects; check the base URL", messagePrefix, redirectCount))
	}
	r.response.Body.Close()

	redirectRequest := (&http.Request{
		Method: previousRequest.Method, URL: redirectURL, Header: previousRequest.Header,
	}).WithContext(previousRequest.Context())
	response, err := retryTransport{transport: transport}.RoundTrip(redirectRequest)
	switch {
	case err != nil && context.Cause(previousRequest.Context()) == context.Canceled:
		return errClientDisconnected
	case err != nil:
		return newBadGatewayError(p, messagePrefix+", which failed: "+formatExcerpt(unwrapCause(err).Error()))
	}
	r.response, r.body.ReadCloser = response, response.Body
	p.backend.observeStatus(response.StatusCode, outbound.destination.path, r.credential)
	return nil
}

// enableTCPKeepAlive makes the kernel detect a remote client that becomes unreachable without closing the connection.
func enableTCPKeepAlive(client *net.TCPConn) {
	if client.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() {
		return
	}
	client.SetKeepAliveConfig(net.KeepAliveConfig{
		Enable: true, Idle: clientIdleTimeout / 2, Interval: clientIdleTimeout / 4, Count: 2,
	})
	if rawConn, err := client.SyscallConn(); err == nil {
		rawConn.Control(func(socket uintptr) { setRetransmissionTimeout(socket, clientIdleTimeout) })
	}
}
