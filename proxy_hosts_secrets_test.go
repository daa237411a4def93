package main

import (
	"crypto/x509"
	"encoding/pem"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests the certificates and the redaction of --secret.

func TestCertificateAuthorityIsConstrainedToItsHosts(t *testing.T) {
	for _, c := range []struct{ pattern, permitted, excluded string }{
		{pattern: "api.example.org", permitted: "api.example.org", excluded: "example.org other.test 192.0.2.1 ::1"},
		{pattern: "*.example.org", permitted: "a.example.org a.b.example.org", excluded: "badexample.org"},
		{pattern: "192.0.2.1:8443", permitted: "192.0.2.1", excluded: "192.0.2.2 ::1 example.org"},
		{pattern: "[2001:db8::1]", permitted: "2001:db8::1", excluded: "2001:db8::2 192.0.2.1"},
	} {
		t.Run(c.pattern, func(t *testing.T) {
			pattern, err := parseSecretHost(c.pattern)
			requireNoError(t, err)
			authority, err := newCertificateAuthority([]hostPort{pattern})
			requireNoError(t, err)
			roots := x509.NewCertPool()
			roots.AddCert(authority.certificate)
			for expected, hosts := range map[bool]string{true: c.permitted, false: c.excluded} {
				for host := range strings.FieldsSeq(hosts) {
					issued, err := authority.getCertificate(hostPort{host: host})
					requireNoError(t, err)
					certificate, err := x509.ParseCertificate(issued.Certificate[0])
					requireNoError(t, err)
					_, err = certificate.Verify(x509.VerifyOptions{DNSName: host, Roots: roots})
					assertEqual(t, host+" is valid", err == nil, expected)
				}
			}
		})
	}
}

func TestErrorBodyIsRedactedAcrossReads(t *testing.T) {
	value := newSecret()
	padding := strings.Repeat("x", 5000)
	for _, c := range []struct {
		name, encoding, expected string
		body                     io.Reader
	}{
		{
			name: "one byte per read", body: iotest.OneByteReader(strings.NewReader(padding + value + padding + value)),
			expected: padding + "[hidden]" + padding + "[hidden]",
		},
		{name: "truncated", body: io.MultiReader(strings.NewReader(value[:60]), iotest.ErrReader(io.ErrUnexpectedEOF))},
		{
			name: "unknown encoding", encoding: "br", body: strings.NewReader(value),
			expected: "pks: the response body was dropped, because it cannot be decoded for redaction\n",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			response := &http.Response{
				StatusCode: http.StatusBadRequest, ContentLength: -1, Body: io.NopCloser(c.body),
				Header: http.Header{"Content-Encoding": {c.encoding}}, Request: &http.Request{},
			}
			new(secretExchange).redactResponse(response)
			body, _ := io.ReadAll(response.Body)
			assertEqual(t, "body", string(body), c.expected)
		})
	}
}

func TestCertificateBundleOmitsKeysAndDuplicates(t *testing.T) {
	userCertificate := string(encodeCertificate([]byte("user")))
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("key")}))
	path := filepath.Join(t.TempDir(), "ca.pem")
	requireNoError(t, os.WriteFile(path, []byte(byteOrderMark+userCertificate+key), 0o600))
	bundle := buildCertificateBundle([]byte("run"), []string{path, path, path + ".missing"})
	assertEqual(t, "user certificates", strings.Count(bundle, userCertificate), 1)
	assertEqual(t, "run certificates", strings.Count(bundle, string(encodeCertificate([]byte("run")))), 1)
	assertEqual(t, "has a key", strings.Contains(bundle, "PRIVATE KEY"), false)
}
