package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// This file parses and matches the host patterns of --allow-host and of secrets.

// A hostPort is a destination that a command requests, or a pattern that matches destinations.
type hostPort struct {
	host string // host is lower case, without a trailing dot or brackets; in a pattern it may start with "*.".
	port uint16 // In a pattern, 0 matches 80 and 443.
}

var schemePorts = map[string]uint16{"http": 80, "https": 443}

var errAnyHost = errors.New("* is not supported; to allow every host, use --sandbox without --allow-host")

func checkHostPattern(text string) error {
	_, err := parseHostPattern(text)
	return err
}

// parseHostPattern parses a value of --allow-host. For a URL it uses only the host and port. Its errors never include
// a password or path.
func parseHostPattern(text string) (hostPort, error) {
	authority := normalizeName(cleanValue(text))
	if _, afterScheme, isURL := strings.Cut(authority, "://"); isURL {
		authority = afterScheme
	} else if _, err := netip.ParsePrefix(authority); err == nil {
		return hostPort{}, errors.New("CIDR ranges are not supported; repeat the option for each address")
	}
	if end := strings.IndexAny(authority, "/?#"); end >= 0 {
		authority = authority[:end]
	}
	authority = authority[strings.LastIndex(authority, "@")+1:]
	baseDomain, isWildcard := strings.CutPrefix(authority, "*.")
	pattern, ok := parseHostPort(baseDomain)
	switch {
	case authority == "*":
		return hostPort{}, errAnyHost
	case strings.ContainsAny(authority, ", "):
		return hostPort{}, errors.New("expected one host; repeat the option for each host")
	case strings.ContainsFunc(authority, func(r rune) bool { return r > '~' }):
		return hostPort{}, errors.New("specify an internationalized domain name in Punycode (xn-- form)")
	case !ok || isWildcard && pattern.parseIP().IsValid():
		return hostPort{}, errors.New("the value must be HOST or HOST:PORT, " +
			"such as example.org, '*.example.org' or example.org:8443")
	case isWildcard:
		pattern.host = "*." + pattern.host
	}
	return pattern, nil
}

// parseHostPort canonicalizes authority, so that the host that is checked is the host that is dialed or forwarded.
func parseHostPort(authority string) (target hostPort, ok bool) {
	host, port, err := net.SplitHostPort(authority)
	if err != nil {
		host = authority
		if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
			host = host[1 : len(host)-1]
		}
	} else {
		portNumber, err := strconv.ParseUint(port, 10, 16)
		if err != nil || portNumber == 0 {
			return target, false
		}
		target.port = uint16(portNumber)
	}
	if address, err := netip.ParseAddr(host); err == nil {
		target.host = address.Unmap().String()
		return target, address.Zone() == ""
	}
	target.host = strings.ToLower(strings.TrimSuffix(host, "."))
	return target, isHostName(target.host)
}

func isHostName(name string) bool {
	const maxLength, validCharacters = 253, "abcdefghijklmnopqrstuvwxyz0123456789-_"
	labels := strings.Split(name, ".")
	isInvalidLabel := func(label string) bool { return label == "" || strings.Trim(label, validCharacters) != "" }
	// Some resolvers interpret a name that ends in a number, such as 127.1, as an IP address.
	return len(name) <= maxLength && !slices.ContainsFunc(labels, isInvalidLabel) && !isDigit(labels[len(labels)-1][0])
}

// parseIP returns an invalid netip.Addr if h.host is a host name.
func (h hostPort) parseIP() netip.Addr {
	address, _ := netip.ParseAddr(h.host)
	return address
}

func (h hostPort) hasDefaultHTTPPort() bool { return h.port == 80 || h.port == 443 }

func (h hostPort) String() string { return net.JoinHostPort(h.host, strconv.Itoa(int(h.port))) }

func (h hostPort) matches(target hostPort) bool {
	suffix, isWildcard := strings.CutPrefix(h.host, "*")
	isHost := target.host == h.host || isWildcard && strings.HasSuffix(target.host, suffix)
	return isHost && (target.port == h.port || h.port == 0 && target.hasDefaultHTTPPort())
}

func matchesAnyPattern(patterns []hostPort, target hostPort) bool {
	return slices.ContainsFunc(patterns, func(pattern hostPort) bool { return pattern.matches(target) })
}

// formatAuthority returns h as it appears in a URL, where the default port of scheme is omitted.
func (h hostPort) formatAuthority(scheme string) string {
	return strings.TrimSuffix(h.String(), fmt.Sprint(":", schemePorts[scheme]))
}

// parseSecretHost parses text as HOST[:PORT]. The port defaults to 443.
func parseSecretHost(text string) (hostPort, error) {
	text = normalizeName(cleanValue(text))
	if scheme, _, isURL := strings.Cut(text, "://"); isURL && scheme != "https" {
		return hostPort{}, errors.New("a secret is sent only over HTTPS; specify HOST or HOST:PORT")
	}
	pattern, err := parseHostPattern(text)
	baseDomain, isWildcard := strings.CutPrefix(pattern.host, "*.")
	if errors.Is(err, errAnyHost) || isWildcard && isTopLevelDomain(baseDomain) {
		return hostPort{}, errors.New("a wildcard for a top-level domain would send the secret to untrusted hosts; " +
			"specify a host, or a wildcard such as '*.example.org'")
	}
	pattern.port = cmp.Or(pattern.port, schemePorts["https"])
	return pattern, err
}

// isTopLevelDomain reports whether domain is a top-level domain, or a common second-level domain of a country code,
// such as co.uk.
func isTopLevelDomain(domain string) bool {
	label, parent, hasParent := strings.Cut(domain, ".")
	return !hasParent || len(parent) == 2 && slices.Contains(strings.Fields("ac co com edu gov ne net or org"), label)
}

func (h hostPort) isWildcard() bool { return strings.HasPrefix(h.host, "*.") }
