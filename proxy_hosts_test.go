package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

// This file tests host patterns and the HTTP proxy of --allow-host.

func TestHostPatternsMatchOnlyAllowedDestinations(t *testing.T) {
	for _, c := range []struct{ pattern, allowed, denied string }{
		{
			pattern: "example.org", allowed: "example.org:80 EXAMPLE.org.:443",
			denied: "example.org:22 a.example.org:80 example.org.evil.test:80",
		},
		{pattern: " Example.ORG. ", allowed: "example.org:443", denied: "example.org:8443"},
		{
			pattern: "*.example.org", allowed: "a.example.org:80 a.b.example.org:443",
			denied: "example.org:80 badexample.org:80 a.example.org:22",
		},
		{pattern: "*.example.org:22", allowed: "a.example.org:22", denied: "a.example.org:443"},
		{
			pattern: "https://me:word@Example.org/simple/?a=b", allowed: "example.org:443 example.org:80",
			denied: "me:443",
		},
		{pattern: "http://example.org:8080/", allowed: "example.org:8080", denied: "example.org:80"},
		{pattern: "192.0.2.1", allowed: "192.0.2.1:80 [::ffff:192.0.2.1]:443", denied: "192.0.2.10:80"},
		{pattern: "2001:DB8::1", allowed: "[2001:db8:0::1]:443", denied: "[2001:db8::1]:1"},
		{pattern: "[2001:db8::1]:22", allowed: "[2001:db8::1]:22", denied: "[2001:db8::1]:443"},
	} {
		t.Run(c.pattern, func(t *testing.T) {
			pattern, err := parseHostPattern(c.pattern)
			requireNoError(t, err)
			for expected, destinations := range map[bool]string{true: c.allowed, false: c.denied} {
				for destination := range strings.FieldsSeq(destinations) {
					target, ok := parseHostPort(destination)
					assertEqual(t, destination+" is well formed", ok, true)
					assertEqual(t, c.pattern+" matches "+destination, pattern.matches(target), expected)
				}
			}
		})
	}
}

func TestInvalidHostPatternsAreRejected(t *testing.T) {
	invalidPatterns := `* *. . *example.org a.*.org *.*.org .example.org a..org a.org: a.org:0 a.org:65536
		a.org:ssh :80 https:// *.192.0.2.1 *.2.1 127.1 0x7f000001 192.0.2.0/24 a.org,b.org
		bücher.example [fe80::1%eth0] a\b.org`
	for _, text := range append(strings.Fields(invalidPatterns), "", "a.org b.org") {
		t.Run(text, func(t *testing.T) { assertEqual(t, "is rejected", checkHostPattern(text) != nil, true) })
	}
}

func TestDialCheckRejectsLocalAddresses(t *testing.T) {
	for expected, hosts := range map[bool]string{
		true: `127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 169.254.1.1 ::ffff:169.254.1.1 fe80::1 fe80::1%eth0
			0.0.0.0 :: ::%eth0 ::ffff:0.0.0.0`,
		false: "192.0.2.1 10.0.0.1 2001:db8::1 ::ffff:192.0.2.1",
	} {
		for host := range strings.FieldsSeq(hosts) {
			t.Run(host, func(t *testing.T) {
				err := checkDialedAddress("tcp", net.JoinHostPort(host, "80"), nil)
				assertEqual(t, "is rejected", errors.Is(err, errLocalAddress), expected)
			})
		}
	}
}

func TestDenialsAreBoundedAndIncludeTheOption(t *testing.T) {
	p := newHostProxy(nil)
	for _, target := range []hostPort{{"a.test", 80}, {"a.test", 443}, {"a.test", 22}, {"localhost", 3000}} {
		p.recordDenial(denial{target: target})
	}
	assertEqual(t, "denial lines", p.listDenials(), []string{
		"a.test (add --allow-host a.test)", "a.test:22 (add --allow-host a.test:22)",
		"localhost:3000 (add --allow-port 3000)",
	})
	for i := range 1000 {
		p.recordDenial(denial{target: hostPort{fmt.Sprint("host", i), 80}})
	}
	assertEqual(t, "recorded denial count", len(p.denials), maxDenials)
	assertContains(t, strings.Join(p.listDenials(), "\n"), "and more")
}

func TestHostProxyReportsNetworkHints(t *testing.T) {
	for _, c := range []struct {
		name, expectedHint string
		err                error
	}{
		{name: "unknown host", err: &net.DNSError{Err: "no such host"}, expectedHint: "check the host name"},
		{name: "timeout", err: timeoutError(connectionTimeout), expectedHint: "the VPN and the firewall"},
		{name: "proxy authentication", err: errProxyAuth, expectedHint: "USER:PASSWORD@HOST:PORT"},
	} {
		t.Run(c.name, func(t *testing.T) {
			response := httptest.NewRecorder()
			newHostProxy(nil).rejectRequest(response, hostPort{"a.test", 443}, c.err)
			assertEqual(t, "status", response.Code, http.StatusBadGateway)
			assertContains(t, response.Body.String(), "cannot reach a.test:443", c.expectedHint)
		})
	}
}

// The test servers listen on loopback, so the test disables the dialer's address check.
func TestHostProxyDialsDirectly(t *testing.T) {
	echoHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s %s", r.Host, r.RequestURI, body)
	})
	for _, c := range []struct {
		name        string
		startServer func(http.Handler) *httptest.Server
	}{
		{name: "HTTP", startServer: httptest.NewServer},
		{name: "HTTPS", startServer: httptest.NewTLSServer},
	} {
		t.Run(c.name, func(t *testing.T) {
			server := c.startServer(echoHandler)
			defer server.Close()
			serverURL := strings.Replace(server.URL, loopbackHost, "localhost", 1)
			p := newHostProxy([]string{serverURL})
			p.dialer.Control = nil
			proxy := httptest.NewServer(p)
			defer proxy.Close()
			transport := server.Client().Transport.(*http.Transport)
			transport.Proxy = func(*http.Request) (*url.URL, error) { return url.Parse(proxy.URL) }
			if server.TLS != nil {
				transport.TLSClientConfig.ServerName = "example.com"
			}
			response, err := server.Client().Post(serverURL+"/@a%2fb?x=1;y", "", strings.NewReader("sent"))
			requireNoError(t, err)
			body, _ := io.ReadAll(response.Body)
			assertEqual(t, "response body", string(body), response.Request.URL.Host+" /@a%2fb?x=1;y sent")
		})
	}
}
