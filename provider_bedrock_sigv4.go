package main

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"
)

// This file implements AWS Signature Version 4.

const sigV4Algorithm = "AWS4-HMAC-SHA256"

// signRequest adds to r the signature for service in region at signingTime. bodyParts is the complete body.
func (k awsKeys) signRequest(r *http.Request, bodyParts [][]byte, service, region string, signingTime time.Time) {
	timestamp := signingTime.UTC().Format("20060102T150405Z")
	r.Header.Set("X-Amz-Date", timestamp)
	if k.SessionToken != "" {
		r.Header.Set("X-Amz-Security-Token", k.SessionToken)
	}
	bodyHash := sha256.New()
	for _, part := range bodyParts {
		bodyHash.Write(part)
	}
	headers, headerNames := buildCanonicalHeaders(r)
	requestHash := sha256.Sum256([]byte(strings.Join([]string{
		r.Method, buildCanonicalPath(r.URL), buildCanonicalQuery(r.URL), headers, headerNames,
		hex.EncodeToString(bodyHash.Sum(nil)),
	}, "\n")))

	scopeParts := []string{timestamp[:len("YYYYMMDD")], region, service, "aws4_request"}
	scope := strings.Join(scopeParts, "/")
	stringToSign := fmt.Sprintf("%s\n%s\n%s\n%x", sigV4Algorithm, timestamp, scope, requestHash)
	// The first four HMAC steps derive the signing key, and the last step computes the signature.
	digest := []byte("AWS4" + k.SecretAccessKey)
	for _, text := range append(scopeParts, stringToSign) {
		mac := hmac.New(sha256.New, digest)
		mac.Write([]byte(text))
		digest = mac.Sum(nil)
	}
	r.Header.Set("Authorization", fmt.Sprintf("%s Credential=%s/%s, SignedHeaders=%s, Signature=%x",
		sigV4Algorithm, k.AccessKeyID, scope, headerNames, digest))
}

// escapeUnreserved percent-encodes every byte of text except letters, digits and -_.~.
func escapeUnreserved(text string) string {
	return strings.ReplaceAll(url.QueryEscape(text), "+", "%20")
}

// buildCanonicalPath encodes the already escaped path a second time.
func buildCanonicalPath(requestURL *url.URL) string {
	return strings.ReplaceAll(escapeUnreserved(path.Clean("/"+requestURL.EscapedPath())), "%2F", "/")
}

func buildCanonicalQuery(requestURL *url.URL) string {
	query := requestURL.Query()
	for _, values := range query {
		slices.Sort(values)
	}
	return strings.ReplaceAll(query.Encode(), "+", "%20")
}

// buildCanonicalHeaders includes only the headers that an HTTP proxy does not modify.
func buildCanonicalHeaders(r *http.Request) (headers, names string) {
	valuesByName := map[string]string{"host": r.URL.Host}
	for name, values := range r.Header {
		if name = strings.ToLower(name); name == "content-type" || strings.HasPrefix(name, "x-amz-") {
			valuesByName[name] = strings.Join(strings.Fields(strings.Join(values, ",")), " ")
		}
	}
	sortedNames := slices.Sorted(maps.Keys(valuesByName))
	for _, name := range sortedNames {
		headers += name + ":" + valuesByName[name] + "\n"
	}
	return headers, strings.Join(sortedNames, ";")
}
