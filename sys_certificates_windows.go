package main

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

// This file reads the system's CA certificates on Windows.

// readSystemCertificates returns the system's root certificates, which crypto/x509 cannot export, as PEM text.
func readSystemCertificates() (certificates []byte) {
	rootStore, err := windows.CertOpenSystemStore(0, windows.StringToUTF16Ptr("ROOT"))
	if err != nil {
		return nil
	}
	defer windows.CertCloseStore(rootStore, 0)
	var entry *windows.CertContext
	for {
		if entry, err = windows.CertEnumCertificatesInStore(rootStore, entry); err != nil {
			return certificates
		}
		certificates = append(certificates, encodeCertificate(unsafe.Slice(entry.EncodedCert, entry.Length))...)
	}
}
