package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"os"
	"strings"
)

// This file maps network errors to the hints that every command and the proxy report for them.

const (
	proxyAuthHint = "set HTTPS_PROXY, or HTTP_PROXY for an http URL, to http://USER:PASSWORD@HOST:PORT, " +
		"with special characters percent-encoded"
	startServerHint = "start the server"
)

// findNetworkHint returns the hint for err, or "" if err has no hint. mayBeWrongURL reports whether an incorrect
// request URL can also cause err.
func findNetworkHint(err error) (hint string, mayBeWrongURL bool) {
	operationErr, isOperationErr := errors.AsType[*net.OpError](err)
	certificateErr, isInvalidCertificate := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	// net/http does not export the errors of its SOCKS client.
	case errors.Is(err, errProxyAuth), isOperationErr && strings.HasPrefix(operationErr.Op, "socks") &&
		strings.Contains(operationErr.Error(), "authentication"):
		return proxyAuthHint, false
	case hasErrorType[proxyStatusError](err):
		return "allow the host in the proxy that HTTPS_PROXY specifies, or add the host to NO_PROXY", false
	case hasErrorType[x509.HostnameError](err):
		return "use a host name that the certificate lists", true
	case isInvalidCertificate && certificateErr.Reason == x509.Expired:
		return "check the system clock, or renew the server's certificate", false
	case hasErrorType[*tls.CertificateVerificationError](err):
		return formatCertificateHint(), false
	case isOperationErr && operationErr.Op == "proxyconnect":
		return "the proxy is unreachable; correct or unset HTTPS_PROXY, HTTP_PROXY and ALL_PROXY", false
	case hasErrorType[tls.RecordHeaderError](err), errors.Is(err, http.ErrSchemeMismatch):
		return "the server does not use TLS, so its URL must start with http://", true
	case hasErrorType[*net.DNSError](err):
		return "check the host name and the network, and set HTTPS_PROXY if the network requires a proxy", true
	case isTimeout(err):
		return "check the server, the VPN and the firewall, and set HTTPS_PROXY if the network requires a proxy", false
	case isOperationErr && operationErr.Op == "dial":
		return startServerHint, true
	}
	return "", false
}

func hasErrorType[E error](err error) bool {
	_, hasType := errors.AsType[E](err)
	return hasType
}

func isTimeout(err error) bool {
	netErr, isNetErr := errors.AsType[net.Error](err)
	return isNetErr && netErr.Timeout()
}

func formatCertificateHint() string {
	const variable = "NODE_EXTRA_CA_CERTS"
	if path := getenv(variable); path != "" {
		if _, err := os.Stat(expandHome(path)); err != nil {
			return "correct " + variable + ", whose file cannot be read: " + unwrapCause(err).Error()
		}
	}
	return "set " + variable + " to a PEM file with the CA certificate of the server or of your company"
}
