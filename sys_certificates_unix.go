//go:build unix

package main

import "os"

// This file reads the system's CA certificates on Linux and macOS.

// readSystemCertificates returns the system's root certificates, which crypto/x509 cannot export, as PEM text.
func readSystemCertificates() []byte {
	for _, path := range []string{
		"/etc/ssl/certs/ca-certificates.crt",                // Debian, Ubuntu, Arch
		"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora, RHEL
		"/etc/pki/tls/certs/ca-bundle.crt",                  // Amazon Linux
		"/etc/ssl/ca-bundle.pem",                            // openSUSE
		"/etc/ssl/cert.pem",                                 // Alpine, macOS
	} {
		if content, err := os.ReadFile(path); err == nil {
			return content
		}
	}
	return nil
}
