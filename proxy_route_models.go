package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
)

// This file resolves a model name to a provider, using the rules of --model, the parent's rules or the catalog.

// findRuleCandidates returns nil unless a --model rule of this run or of its parent matches the request.
func (rt *router) findRuleCandidates(req *request) []*candidate {
	if candidates := rt.rules.findCandidates(req.model); candidates != nil {
		return candidates
	}
	parent := req.catalog.providers.findParentRun()
	if !matchesParentRule(parent, req.model) {
		return nil
	}
	if pinned, _ := req.catalog.parsePinnedName(req.model); pinned != nil && pinned.provider.parent == nil {
		return nil
	}
	return []*candidate{{provider: parent.router, id: req.model}}
}

// isPinnedToOtherProvider reports whether req.model is a role's model that is pinned to a provider other than
// req.defaultProvider, and req.defaultProvider does not list that full name.
func (rt *router) isPinnedToOtherProvider(ctx context.Context, req *request) bool {
	name := strings.TrimSpace(req.model)
	pinned, _ := req.catalog.parsePinnedName(name)
	if indexFold(rt.pinnedModels, name) < 0 || pinned == nil || pinned.provider == req.defaultProvider {
		return false
	}
	return req.catalog.findCache(req.defaultProvider.name).getListing(ctx).findModelOrVariant(name) == nil
}

// resolveModel finds the provider that serves req.model.
func (rt *router) resolveModel(ctx context.Context, req *request) (target, *apiError) {
	if strings.TrimSpace(req.model) == "" {
		const hint = `set "model" to a string of at most 4 KiB, from GET ` + gatewayAPIPrefix + "/models"
		return target{}, newModelNotFoundError("the request specifies no model: " + hint)
	}
	c := req.catalog
	t, err := rt.selectTarget(ctx, c, req.model, c.lookupModel(ctx, req.model, req.api))
	// A companion tool may use the provider kind that it requested as the model prefix, regardless of which provider
	// the user selected.
	if kind := req.defaultProvider.kind.name; err != nil && !rt.allowUnlisted &&
		parseProviderPrefix(req.model) == kind && c.providers.findByName(kind) == nil {
		_, id, _ := strings.Cut(req.model, "/")
		pinned := req.defaultProvider.name + "/" + id
		t, err = rt.selectTarget(ctx, c, pinned, c.lookupModel(ctx, pinned, req.api))
	}
	if err == nil && t.provider.kind.noOpenAIBase {
		err = newModelNotFoundError(formatChatUnsupported(t))
	}
	return t, err
}

func formatChatUnsupported(t target) string {
	return fmt.Sprintf("model %q at %s does not support chat; use /v1/systemone", formatExcerpt(t.id), t.provider.name)
}

// resolveModelPreferringDefault selects req.defaultProvider for the model names that it lists and for names that no
// provider lists, such as voice names.
func (rt *router) resolveModelPreferringDefault(ctx context.Context, req *request) (target, *apiError) {
	c, requestedModel, defaultProvider := req.catalog, req.model, req.defaultProvider
	if strings.TrimSpace(requestedModel) == "" {
		return target{provider: defaultProvider}, nil
	}
	if pinned, _ := c.parsePinnedName(requestedModel); pinned == nil {
		if entry := c.findCache(defaultProvider.name).getListing(ctx).findModel(requestedModel); entry != nil {
			return target{defaultProvider, requestedModel, entry}, nil
		}
	}
	lookupResult := c.lookupModel(ctx, requestedModel, nil)
	t, err := rt.selectTarget(ctx, c, requestedModel, lookupResult)
	if err == nil || lookupResult.isPinned || rt.allowUnlisted && lookupResult.hasOtherFailedProvider(defaultProvider) {
		return t, err
	}
	return target{provider: defaultProvider, id: requestedModel}, nil
}

// selectTarget selects the target for requestedModel. It returns an error instead of selecting a provider that the
// user may not have intended.
func (rt *router) selectTarget(
	ctx context.Context, c *catalog, requestedModel string, lookupResult lookupResult,
) (target, *apiError) {
	// A cloud provider's model listing requires a separate permission, and omits some available models.
	acceptsPinned := lookupResult.isPinned && (rt.allowUnlisted || lookupResult.provider.kind.cloud != nil)
	if lookupResult.entry != nil || acceptsPinned && lookupResult.id != "" {
		return lookupResult.target, nil
	}
	compatible := c.providers.findByName(kindCompatible.name)
	switch {
	case !rt.allowUnlisted || lookupResult.isPinned:
	case len(c.providers) == 1 && len(lookupResult.failures) == 1:
		return target{provider: c.providers[0], id: requestedModel}, nil
	case compatible != nil && !lookupResult.hasOtherFailedProvider(compatible):
		return target{provider: compatible, id: requestedModel}, nil
	case len(lookupResult.failures) > 0 && (compatible != nil || c.waitForAnyListing(ctx)):
		return target{}, newUnknownOwnerError(lookupResult)
	}
	if len(lookupResult.failures) > 0 && !c.waitForAnyListing(ctx) {
		_, failures := c.collectListings(ctx)
		return target{}, newCatalogUnavailableError(failures)
	}
	return target{}, newUnlistedModelError(lookupResult)
}

func newUnlistedModelError(lookupResult lookupResult) *apiError {
	message := fmt.Sprintf("model %q is not in the pks catalog (see pks models)", formatExcerpt(lookupResult.id))
	prefix := parseProviderPrefix(lookupResult.id)
	if lookupResult.isPinned {
		message = fmt.Sprintf("model %q is not listed by %s (see pks models --provider %[2]s)",
			formatExcerpt(lookupResult.id), lookupResult.provider.name)
	} else if hint := formatRegistrationHint(prefix); hint != "" {
		message += fmt.Sprintf("; provider %s is not registered for this run (%s)", prefix, hint)
	}
	if len(lookupResult.failures) > 0 {
		message += "; could not be listed: " + strings.Join(lookupResult.failures, "; ")
	}
	return newModelNotFoundError(message)
}

func newUnknownOwnerError(lookupResult lookupResult) *apiError {
	return &apiError{status: http.StatusServiceUnavailable, code: "catalog_unavailable", message: fmt.Sprintf(
		"cannot determine the provider of model %q, so the request was not sent; pin the model to its provider, as "+
			"in %s/%s; could not be listed: %s",
		formatExcerpt(lookupResult.id), lookupResult.failedProviders[len(lookupResult.failedProviders)-1].name,
		formatExcerpt(lookupResult.id), strings.Join(lookupResult.failures, "; "))}
}
