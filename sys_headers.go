package main

import (
	"cmp"
	"errors"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"
)

// This file parses HTTP headers and base URLs.

func isWebSocket(r *http.Request) bool {
	return r.Method == http.MethodGet && strings.EqualFold(r.Header.Get("Upgrade"), "websocket")
}

// mayBeJSON reports whether the Content-Type allows a JSON body. It is permissive, because curl -d sends JSON with a
// form content type.
func mayBeJSON(header http.Header) bool {
	mainType, subtype, _ := strings.Cut(normalizeName(header.Get("Content-Type")), "/")
	return mainType == "" || mainType == "text" || mainType == "application" && subtype != "octet-stream"
}

// getContentEncoding returns the normalized Content-Encoding, or "" for an uncompressed body.
func getContentEncoding(header http.Header) string {
	switch encoding := normalizeName(strings.Join(header["Content-Encoding"], ",")); encoding {
	case "identity":
		return ""
	case "x-gzip":
		return "gzip"
	default:
		return encoding
	}
}

// restrictAcceptEncoding limits Accept-Encoding to the encodings that pks can decompress.
func restrictAcceptEncoding(header http.Header) {
	accepted := header["Accept-Encoding"]
	if accepted == nil || len(accepted) == 1 && (accepted[0] == "gzip" || accepted[0] == "identity") {
		return
	}
	weights := map[string]float64{}
	for _, item := range splitList(strings.Join(accepted, ",")) {
		name, parameter, _ := strings.Cut(normalizeName(item), ";")
		weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
		if err != nil {
			weight = 1
		}
		weights[strings.TrimSpace(name)] = weight
	}
	weight, isListed := weights["gzip"]
	if weight > 0 || !isListed && weights["*"] > 0 {
		header.Set("Accept-Encoding", "gzip")
	} else {
		header.Set("Accept-Encoding", "identity")
	}
}

// parseRetryAfterHeader returns the retry delay that header specifies, capped at maxDelay. The millisecond headers of
// OpenAI and Azure take precedence over Retry-After, which is a number of seconds or a date.
func parseRetryAfterHeader(header http.Header, maxDelay time.Duration) (delay time.Duration, isPresent bool) {
	for _, name := range []string{"Retry-After-Ms", "X-Ms-Retry-After-Ms"} {
		if milliseconds, err := strconv.ParseFloat(header.Get(name), 64); err == nil && milliseconds >= 0 {
			return time.Duration(min(milliseconds*float64(time.Millisecond), float64(maxDelay))), true
		}
	}
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds >= 0 {
		return time.Duration(min(seconds, maxDelay.Seconds()) * float64(time.Second)), true
	}
	if date, err := http.ParseTime(text); err == nil {
		return min(max(time.Until(date), 0), maxDelay), true
	}
	return 0, false
}

// parseBaseURL parses and normalizes text. Errors omit the URL, which may contain a password.
func parseBaseURL(text string) (*url.URL, error) {
	base, err := url.Parse(cleanValue(text))
	if err != nil || base.Scheme != "http" && base.Scheme != "https" || base.Hostname() == "" {
		return nil, errors.New("expected a URL that starts with http:// or https://")
	}
	if base.User != nil {
		return nil, errors.New("a URL must not contain a user name or password")
	}
	if _, err := strconv.ParseUint(cmp.Or(base.Port(), "0"), 10, 16); err != nil {
		return nil, errors.New("the URL's port is greater than 65535")
	}
	base.Path, base.RawPath = strings.TrimRight(base.Path, "/"), strings.TrimRight(base.RawPath, "/")
	base.Fragment, base.RawFragment, base.ForceQuery = "", "", false
	return base, nil
}

func checkBaseURL(text string) error {
	_, err := parseBaseURL(text)
	return err
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}
