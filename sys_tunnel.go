package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// This file opens TCP tunnels through the user's proxy, for which net/http has no exported API.

// findUserProxy returns the proxy URL for scheme and address, or nil if the transport would connect directly.
func findUserProxy(scheme, address string) (*url.URL, error) {
	return getUpstreamTransport().Proxy(&http.Request{URL: &url.URL{Scheme: scheme, Host: address}})
}

// encodeBasicCredentials returns the value that follows "Basic" in the Proxy-Authorization header.
func encodeBasicCredentials(user *url.Userinfo) string {
	password, _ := user.Password()
	return base64.StdEncoding.EncodeToString([]byte(user.Username() + ":" + password))
}

// dialViaProxy connects to host and port through proxy. The proxy resolves host.
func dialViaProxy(ctx context.Context, proxy *url.URL, host string, port uint16) (net.Conn, error) {
	defaultPort := map[string]string{"http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}[proxy.Scheme]
	if defaultPort == "" {
		return nil, fmt.Errorf("the proxy's URL scheme is %q; expected http, https or socks5", proxy.Scheme)
	}
	conn, err := dialUpstream(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), defaultPort)))
	if err != nil {
		return nil, fmt.Errorf("cannot connect to your proxy: %w", err)
	}
	conn.SetDeadline(time.Now().Add(2 * connectionTimeout))
	handshake := sendConnectRequest
	switch proxy.Scheme {
	case "https":
		conn = tls.Client(conn,
			&tls.Config{ServerName: proxy.Hostname(), RootCAs: getUpstreamTransport().TLSClientConfig.RootCAs})
	case "socks5", "socks5h":
		handshake = performSOCKSHandshake
	}
	if err := handshake(conn, proxy.User, host, port); err != nil {
		conn.Close()
		return nil, err
	}
	conn.SetDeadline(time.Time{})
	return conn, nil
}

// A proxyStatusError is the HTTP status with which the user's proxy rejected a request.
type proxyStatusError int

const errProxyAuth = proxyStatusError(http.StatusProxyAuthRequired)

func newProxyStatusError(status int) error { return proxyStatusError(status) }

func (status proxyStatusError) Error() string {
	if status == errProxyAuth {
		return "proxy authentication failed"
	}
	return fmt.Sprintf("your proxy returned HTTP %d %s", int(status), http.StatusText(int(status)))
}

// checkConnectResponse returns a proxyStatusError if the proxy rejected a CONNECT request of the shared transport.
func checkConnectResponse(_ context.Context, _ *url.URL, _ *http.Request, response *http.Response) error {
	if response.StatusCode != http.StatusOK {
		return newProxyStatusError(response.StatusCode)
	}
	return nil
}

func sendConnectRequest(conn net.Conn, user *url.Userinfo, host string, port uint16) error {
	address := net.JoinHostPort(host, strconv.Itoa(int(port)))
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: address}, Header: http.Header{}}
	if user != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+encodeBasicCredentials(user))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(oneByteReader{io.LimitReader(conn, maxHeaderBytes)}), request)
	if err == nil && response.StatusCode/100 != 2 {
		return newProxyStatusError(response.StatusCode)
	}
	return err
}

// A oneByteReader prevents a bufio.Reader from reading past the response header, into data that the target server
// sends first.
type oneByteReader struct{ io.Reader }

func (b oneByteReader) Read(buffer []byte) (int, error) {
	return b.Reader.Read(buffer[:min(len(buffer), 1)])
}

// performSOCKSHandshake implements RFC 1928, with the password authentication of RFC 1929.
func performSOCKSHandshake(conn net.Conn, user *url.Userinfo, host string, port uint16) error {
	const version, methodNoAuth, methodPassword, authVersion, commandConnect, ipv4, domainName, ipv6 = 5, 0,
		2, 1, 1, 1, 3, 4
	appendLengthPrefixed := func(buffer []byte, text string) []byte {
		return append(append(buffer, byte(len(text))), text...)
	}
	sendMessage := func(message []byte, replyLength int) ([]byte, error) {
		reply := make([]byte, replyLength)
		conn.Write(message) // A write error also makes the read fail.
		_, err := io.ReadFull(conn, reply)
		return reply, err
	}
	reply, err := sendMessage([]byte{version, 2, methodNoAuth, methodPassword}, 2)
	if err == nil && reply[1] == methodPassword {
		password, _ := user.Password()
		reply, err = sendMessage(appendLengthPrefixed(appendLengthPrefixed([]byte{authVersion}, user.Username()),
			password), 2)
	}
	if err != nil || reply[1] != 0 {
		return cmp.Or[error](err, errProxyAuth)
	}
	request := appendLengthPrefixed([]byte{version, commandConnect, 0, domainName}, host)
	reply, err = sendMessage(binary.BigEndian.AppendUint16(request, port), 5)
	if err != nil || reply[1] != 0 {
		return cmp.Or(err, fmt.Errorf("your proxy returned SOCKS error %d", reply[1]))
	}
	// The reply ends with an address and a port. reply[4] is the first byte of the address.
	remainingBytes := map[byte]int64{
		ipv4: net.IPv4len - 1, ipv6: net.IPv6len - 1, domainName: int64(reply[4]),
	}[reply[3]]
	_, err = io.CopyN(io.Discard, conn, remainingBytes+2)
	return err
}
