package main

import (
	"crypto/sha256"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// This file records which provider created each stored response, because only that provider stores the response.

type responseOwners struct {
	providerNames boundedCache[[sha256.Size]byte, string] // The key is a digest, because some gateways use long ids.
}

// findOwner returns the provider that created the response whose id is in path, or nil if this run did not create the
// response.
func (o *responseOwners) findOwner(c *catalog, path string) *provider {
	pathSuffix, isResponse := strings.CutPrefix(path, "/responses/")
	if !isResponse {
		return nil
	}
	escapedID, _, _ := strings.Cut(pathSuffix, "/")
	id, _ := url.PathUnescape(escapedID)
	owner := c.providers.findByName(o.providerNames.get(sha256.Sum256([]byte(id))))
	if owner != nil && owner.parent != nil { // Only the parent pks records the provider that its rules selected.
		return owner.parent.router
	}
	return owner
}

// maxResponsePrefixBytes is the maximum number of bytes of a response that are searched for its id.
const maxResponsePrefixBytes = 256 << 10

// A responseIDRecorder is a reader that records the id of a response before the client receives it.
type responseIDRecorder struct {
	source       io.Reader
	header       http.Header
	owners       *responseOwners
	providerName string // providerName is "" after the search has ended.
	prefix       []byte
}

func (r *responseIDRecorder) Read(buffer []byte) (int, error) {
	n, err := r.source.Read(buffer)
	if r.providerName == "" {
		return n, err
	}
	r.prefix = append(r.prefix, buffer[:n]...)
	id, isConclusive := parseResponseID(decompressPrefix(r.prefix, r.header))
	if id != "" {
		r.owners.providerNames.put(sha256.Sum256([]byte(id)), r.providerName)
	}
	if isConclusive || len(r.prefix) > maxResponsePrefixBytes {
		r.providerName, r.prefix = "", nil
	}
	return n, err
}
