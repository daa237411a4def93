package main

import (
	"encoding/pem"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file builds bundles of CA certificates for child processes.

// buildCertificateBundle returns PEM text that contains certificate, the system's root certificates, and the
// certificates in paths and in SSL_CERT_DIR. It omits duplicates, and other PEM blocks such as private keys.
func buildCertificateBundle(certificate []byte, paths []string) string {
	const blockStart, certificateEnd = "-----BEGIN ", "CERTIFICATE-----"
	sources := [][]byte{encodeCertificate(certificate), readSystemCertificates()}
	for _, path := range slices.Concat(paths, listCertificateDirFiles()) {
		content, _ := os.ReadFile(path)
		sources = append(sources, content)
	}
	var parts []string
	isIncluded := map[string]bool{}
	for _, source := range sources {
		// The PEM blocks are copied as text, because encoding/pem would add milliseconds of startup latency.
		for _, text := range strings.Split(string(source), blockStart)[1:] {
			end := strings.LastIndex(text, certificateEnd)
			if end < 0 {
				continue
			}
			if block := text[:end+len(certificateEnd)]; strings.Contains(block, "-----END ") && !isIncluded[block] {
				parts, isIncluded[block] = append(parts, blockStart, block, "\n"), true
			}
		}
	}
	return strings.Join(parts, "")
}

func encodeCertificate(certificate []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
}

// listCertificateDirFiles returns the files in the directories of SSL_CERT_DIR.
func listCertificateDirFiles() (paths []string) {
	for _, directory := range filepath.SplitList(getenv("SSL_CERT_DIR")) {
		entries, _ := os.ReadDir(expandHome(directory))
		for _, entry := range entries {
			paths = append(paths, filepath.Join(expandHome(directory), entry.Name()))
		}
	}
	return paths
}
