//go:build linux

package integration

// This file tests the --allow-host option.

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
)

const (
	proxyCredentials  = "worker:proxy-password-0123456789"
	curlStatusCommand = `curl -s -o /dev/null -w '%{http_code}/%{http_connect} ' `
)

var proxyBasicAuth = base64.StdEncoding.EncodeToString([]byte(proxyCredentials))

// newUserWithProxy creates a user with a project directory and a fake corporate proxy. The proxy echoes plain HTTP
// requests and connects each CONNECT tunnel to the address that startTarget returns.
func newUserWithProxy(t *testing.T, startTarget func(*testUser) net.Addr) (*testUser, *fakeServer) {
	u := newTestUser(t, os.Getuid())
	u.writeFile("project/README", "")
	var targetAddress net.Addr
	if startTarget != nil {
		targetAddress = startTarget(u)
	}
	corporateProxy := u.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Proxy-Authorization") != "Basic "+proxyBasicAuth:
			w.WriteHeader(http.StatusProxyAuthRequired)
		case r.Method == http.MethodConnect:
			client, _, _ := http.NewResponseController(w).Hijack()
			relayTunnel(client, targetAddress, "HTTP/1.1 200 OK\r\n\r\n")
		default:
			io.Copy(w, r.Body)
		}
	})
	delete(u.env, "HTTPS_PROXY")
	u.env["ALL_PROXY"] = "http://" + proxyCredentials + "@" + corporateProxy.Listener.Addr().String()
	return u, corporateProxy
}

func relayTunnel(client net.Conn, targetAddress net.Addr, successReply string) {
	defer client.Close()
	server, err := net.Dial("tcp", targetAddress.String())
	if err != nil {
		return
	}
	defer server.Close()
	io.WriteString(client, successReply)
	go func() {
		io.Copy(server, client)
		server.(*net.TCPConn).CloseWrite()
	}()
	io.Copy(client, server)
}

func (u *testUser) runScriptInProject(options, script string) commandResult {
	u.Helper()
	u.writeScript("project/job", script)
	return u.runShell("cd project && pks run " + options + " -- ./job")
}

// startTCPServer starts a TCP server that calls handle for each connection, and returns its address.
func startTCPServer(u *testUser, handle func(net.Conn)) net.Addr {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(u.T, err)
	u.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go handle(conn)
		}
	}()
	return listener.Addr()
}

// startTLSEchoServer starts an HTTPS echo server with a certificate for example.com and its subdomains.
func startTLSEchoServer(u *testUser) net.Addr {
	server := u.startTLSServer(u.newUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Write(body)
	})))
	u.env["CURL_CA_BUNDLE"] = u.env["SSL_CERT_FILE"]
	return server.Listener.Addr()
}

func TestOnlyAllowedHostsAndPortsAreReachable(t *testing.T) {
	u, corporateProxy := newUserWithProxy(t, startTLSEchoServer)
	result := u.runScriptInProject("-q --allow-host '*.example.com' --allow-host HTTP://Docs.invalid.:8080/page",
		curlStatusCommand+
			strings.Join(strings.Fields(`http://a.example.com https://a.example.com https://example.com
			https://a.example.com:8443 http://DOCS.invalid.:8080 http://docs.invalid`), " -o /dev/null ")+
			"; curl -s -H 'Host: other.invalid' http://b.example.com; ../ask >/dev/null").assertSuccess()
	assertEqual(t, "statuses", result.stdout, "200/000 200/200 000/403 000/403 200/000 403/000 ")
	var hosts []string
	for _, request := range corporateProxy.getRequests("") {
		hosts = append(hosts, request.Host)
	}
	assertEqual(t, "hosts forwarded to the corporate proxy", hosts,
		[]string{"a.example.com", "a.example.com:443", "docs.invalid:8080", "b.example.com"})
	assertContains(t, result.stderr, "--allow-host example.com)", "--allow-host a.example.com:8443)",
		"--allow-host docs.invalid)")
	assertEqual(t, "requests to the provider", len(u.upstream.getPostRequests()), 1)
}

func TestAllowedHostOnLoopbackIsDenied(t *testing.T) {
	u, _ := newUserWithProxy(t, nil)
	localServer := u.startFakeServer(okHandler)
	_, port, _ := net.SplitHostPort(localServer.Listener.Addr().String())
	for _, host := range []string{"localhost:" + port, "127.0.0.1:" + port} {
		curlCommand := curlStatusCommand + "--noproxy '' http://" + host
		result := u.runScriptInProject("--allow-host "+host, curlCommand+"; "+curlCommand+" --proxytunnel")
		assertEqual(t, host, result.stdout, "403/000 000/403 ")
		assertContains(t, result.stderr, "--allow-port "+port)
	}
	assertEqual(t, "requests", len(localServer.getRequests("")), 0)
}

func TestInvalidHostPatternIsUsageError(t *testing.T) {
	s := newTestEnvironment(t)
	result := s.runPks("run", "--echo", "--allow-host", "a.*.org", "--", "echo", "ran").assertFailure(2, "--allow-host")
	assertNotContains(t, result.stdout, "ran")
}

func TestProxyPasswordIsNotExposedToCommand(t *testing.T) {
	u, corporateProxy := newUserWithProxy(t, nil)
	corporateProxy.handlePath("/broken", func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "failed: "+r.Header.Get("Proxy-Authorization"), http.StatusServiceUnavailable)
	})
	u.env["npm_config_https_proxy"], u.env["JAVA_OPTS"] = u.env["ALL_PROXY"], "-Dpassword=proxy-password-0123456789"
	u.env["NO_PROXY"], u.env["npm_config_noproxy"], u.env["TRUST_PROXY"] = "corp.invalid", "corp.invalid", "1"
	result := u.runScriptInProject("--allow-host a.invalid",
		"env; curl -si http://a.invalid/broken; curl -si -X TRACE http://a.invalid").assertSuccess()
	assertContains(t, result.stdout, "failed: [hidden]", "405 Method", "NODE_USE_ENV_PROXY=1", "TRUST_PROXY=1",
		"no_proxy=localhost,127.0.0.1,::1\n")
	assertNotContains(t, result.stdout+result.stderr, "proxy-password", proxyBasicAuth, "corp.invalid")

	u.env["ALL_PROXY"] = corporateProxy.URL
	result = u.runScriptInProject("--allow-host a.invalid", "curl -si http://a.invalid").assertSuccess()
	assertContains(t, result.stdout, "502", "proxy authentication failed")
}

func TestDiscoveryCanReachAllowedHosts(t *testing.T) {
	u, corporateProxy := newUserWithProxy(t, nil)
	corporateProxy.handlePath("/manifest",
		newJSONHandler(http.StatusOK, string(encodeJSON(manifest{ManifestVersion: "v1",
			Capabilities: []capability{
				newRequiredCapability(newProviderOption("openai-compatible",
					map[string]string{"URL": "{proxy:endpoint}"})),
			}}))))
	u.writeScript("project/tool", `env | grep -q proxy-password && exit 9
		[ -z "$PKS_DISCOVERY" ] || exec curl -s http://a.invalid/manifest
		curl -s -d reached http://a.invalid`)
	assertContains(t,
		u.runShell("cd project && pks exec --allow-host a.invalid ./tool").assertSuccess().stdout, "reached")
	u.runShell("cd project && pks exec --allow-host b.invalid ./tool").assertFailure(1, "--allow-host a.invalid")
}

func TestHostProxyForwardsLargeBodies(t *testing.T) {
	u, _ := newUserWithProxy(t, startTLSEchoServer)
	largeBody := strings.Repeat("0123456789abcde\n", 1<<20)
	u.writeFile("project/large", largeBody)
	result := u.runScriptInProject("--allow-host example.com",
		"for scheme in http https; do curl -s --data-binary @large $scheme://example.com | sha256sum; done")
	assertEqual(t, "checksums", result.stdout,
		strings.Repeat(fmt.Sprintf("%x  -\n", sha256.Sum256([]byte(largeBody))), 2))
}

func TestHalfClosedTunnelContinuesRelaying(t *testing.T) {
	u, _ := newUserWithProxy(t, func(u *testUser) net.Addr {
		return startTCPServer(u, func(conn net.Conn) {
			defer conn.Close()
			io.WriteString(conn, "hello, ")
			received, _ := io.ReadAll(conn)
			fmt.Fprintf(conn, "received %s", received)
		})
	})
	result := u.runScriptInProject("--allow-host a.invalid:22", `python3 -c 'import os, socket
s = socket.create_connection(("127.0.0.1", os.environ["https_proxy"].split(":")[2]))
s.sendall(b"CONNECT a.invalid:22 HTTP/1.1\r\n\r\nall of it")
s.shutdown(socket.SHUT_WR)
print(s.makefile().read())'`).assertSuccess()
	assertContains(t, result.stdout, "200 OK\n\nhello, received all of it")
}

func TestTunnelsUseSOCKSAndTLSProxies(t *testing.T) {
	var targetAddress net.Addr
	u, corporateProxy := newUserWithProxy(t, func(u *testUser) net.Addr {
		targetAddress = startTLSEchoServer(u)
		return targetAddress
	})
	socksProxyAddress := startTCPServer(u, func(conn net.Conn) {
		for _, step := range [][2]string{
			{"\x05\x02\x00\x02", "\x05\x02"},
			{"\x01\x06worker\x19proxy-password-0123456789", "\x01\x00"},
			{"\x05\x01\x00\x03\x0bexample.com\x01\xbb", ""},
		} {
			received := make([]byte, len(step[0]))
			io.ReadFull(conn, received)
			assertEqual(t, "SOCKS message", string(received), step[0])
			io.WriteString(conn, step[1])
		}
		relayTunnel(conn, targetAddress, "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00")
	})
	tlsProxyAddress := u.startTLSServer(u.newUnstartedServer(corporateProxy)).Listener.Addr()
	for scheme, proxy := range map[string]net.Addr{"socks5h": socksProxyAddress, "https": tlsProxyAddress} {
		u.env["ALL_PROXY"] = fmt.Sprintf("%s://%s@%s", scheme, proxyCredentials, proxy)
		result := u.runScriptInProject("--allow-host example.com",
			"curl -s -d reached https://example.com").assertSuccess()
		assertContains(t, result.stdout, "reached")
	}
}
