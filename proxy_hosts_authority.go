package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"strings"
	"time"
)

// This file implements the certificate authority of a run. Its private keys exist only in memory.

// A certificateAuthority issues the certificates with which the proxy terminates TLS for the hosts of secrets.
type certificateAuthority struct {
	key          *ecdsa.PrivateKey
	certificate  *x509.Certificate
	certificates boundedCache[string, *tls.Certificate] // certificates is keyed by host.
}

// newCertificateAuthority returns an authority whose name constraints permit only hosts.
func newCertificateAuthority(hosts []hostPort) (*certificateAuthority, error) {
	// The name is unique, because the CA bundle of a nested run contains several authorities.
	template := newCertificateTemplate(pkix.Name{CommonName: "pks run " + rand.Text()})
	template.IsCA, template.MaxPathLenZero, template.KeyUsage = true, true, x509.KeyUsageCertSign
	template.PermittedDNSDomainsCritical = true
	for _, h := range hosts {
		if address := h.parseIP(); address.IsValid() {
			template.PermittedIPRanges = append(template.PermittedIPRanges,
				&net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(address.BitLen(), address.BitLen())})
		} else {
			template.PermittedDNSDomains = append(template.PermittedDNSDomains, strings.TrimPrefix(h.host, "*."))
		}
	}
	// X.509 permits all DNS names or all IP addresses if that type of name has no constraint.
	if template.PermittedDNSDomains == nil {
		template.PermittedDNSDomains = []string{"pks.invalid"}
	}
	if template.PermittedIPRanges == nil {
		for _, length := range []int{net.IPv4len, net.IPv6len} {
			template.ExcludedIPRanges = append(template.ExcludedIPRanges,
				&net.IPNet{IP: make(net.IP, length), Mask: make(net.IPMask, length)})
		}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(encoded)
	return &certificateAuthority{key: key, certificate: certificate}, err
}

func newCertificateTemplate(subject pkix.Name) *x509.Certificate {
	const clockSkew, lifetime = 24 * time.Hour, 365 * 24 * time.Hour
	return &x509.Certificate{
		Subject: subject, NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(lifetime),
		BasicConstraintsValid: true, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
}

// getCertificate returns a server certificate for the host of target, and issues it on first use.
func (a *certificateAuthority) getCertificate(target hostPort) (*tls.Certificate, error) {
	if certificate := a.certificates.get(target.host); certificate != nil {
		return certificate, nil
	}
	template := newCertificateTemplate(pkix.Name{Organization: []string{"pks"}})
	template.KeyUsage = x509.KeyUsageDigitalSignature
	if address := target.parseIP(); address.IsValid() {
		template.IPAddresses = []net.IP{address.AsSlice()}
	} else {
		template.DNSNames = []string{target.host}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	certificate := &tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: key}
	a.certificates.put(target.host, certificate)
	return certificate, nil
}
