package main

import (
	"context"
	"fmt"
	"net/http"
	"slices"
)

// This file verifies the credential of a provider, for pks providers add and pks doctor.

// findKeyCheckPath returns the path at which a vendor with a public listing verifies a key, or "" if p has none. It
// recognizes the vendor by the provider's name or by its host.
func (p *provider) findKeyCheckPath() string {
	origin := "https://" + normalizeName(p.baseURL.Hostname())
	index := slices.IndexFunc(wellKnownVendors, func(v *providerDefaults) bool {
		return v.keyCheckPath != "" && (v == p.getVendor() || hasPathPrefix(v.baseURL, origin))
	})
	if index < 0 || !p.kind.hasVersionInBaseURL() || !p.record.hasKey() {
		return ""
	}
	return wellKnownVendors[index].keyCheckPath
}

// verifyKey sends the key to the vendor's key check path. isVerified is false if the request fails or p has no such
// path.
func (p *provider) verifyKey(ctx context.Context) (isVerified bool, err error) {
	path := p.findKeyCheckPath()
	if path == "" {
		return false, nil
	}
	credential, err := p.backend.getCredential(ctx, path)
	if err != nil {
		return false, err
	}
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	header, location := http.Header{}, p.locatePath(path)
	p.backend.signRequest(header, path, credential)
	if _, err := fetchURL(ctx, http.MethodGet, location.buildURL(""), header, ""); err != nil {
		return false, p.addListingHints(fmt.Errorf("%s: %w", location.formatURL(), err))
	}
	return true, nil
}

// fetchServerListing requests the listing from the server even if p declares its models. If includesKey is false, the
// request contains no key.
func (p *provider) fetchServerListing(ctx context.Context, includesKey bool) (models []model, err error) {
	record := p.record
	record.Models, record.Key, record.Command = nil, "", ""
	if includesKey {
		if record.Key, err = p.getAPIKey(ctx); err != nil { // The key command of p is not run again.
			return nil, err
		}
	}
	clone := newNamedProvider(p.name, p.kind, record)
	if p.signInID != "" {
		clone.setTokenSource(p.tokenSource)
	}
	models, err = clone.backend.listModels(ctx)
	return models, p.addListingHints(err)
}

// isListingPublic reports whether the server returns its listing without the key of p, so that the listing does not
// verify the key. The listings of all kinds other than openai-compatible require a credential.
func (p *provider) isListingPublic(ctx context.Context) bool {
	if !p.kind.isGeneric {
		return false
	}
	_, err := p.fetchServerListing(ctx, false)
	return !hasErrorType[*statusError](err)
}
