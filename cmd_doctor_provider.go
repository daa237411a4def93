package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
)

// This file implements the check of one provider for pks doctor: its connection, its credential and its listing.

func (d *doctor) checkProvider(ctx context.Context, p *provider) diagnostic {
	if p.err != nil {
		return newFailureDiagnostic(checkError, p.err)
	}
	credentialTask := startTask(func() (bool, error) { return verifyProviderCredential(ctx, p) })
	models, listingErr := d.fetchModels(ctx, p)
	isVerified, credentialErr := credentialTask.wait(ctx)
	modelCheckHint := "pks doctor --model " + p.name + "/MODEL tests the provider with a request"
	switch {
	case ctx.Err() != nil && p.keyCommand != nil && !p.keyCommand.hasCachedKey():
		return newWarningDiagnostic("the key command "+context.Cause(ctx).Error(),
			"unlock the password manager, and run pks doctor again")
	case isCredentialDenial(credentialErr):
		return newFailureDiagnostic(checkError, credentialErr)
	case p.declaredModels != nil && isListingUnavailable(listingErr):
		return newWarningDiagnostic("the models are declared, and the provider is not verified: "+listingErr.Error(),
			cmp.Or(p.findMissingVersionHint(), modelCheckHint))
	case listingErr != nil:
		return newFailureDiagnostic(checkError, listingErr)
	case credentialErr != nil:
		return newWarningDiagnostic("the credential is not verified: "+credentialErr.Error(), modelCheckHint)
	}

	summary := p.baseURL.Host + " lists " + formatModelCount(len(models))
	if p.declaredModels != nil {
		models = p.listDeclaredModels()
		summary = p.baseURL.Host + " responds, with " + formatModelCount(len(models)) + " declared"
	}
	switch {
	case len(models) == 0 && p.findModelServer() != nil:
		return newWarningDiagnostic(summary, p.findModelServer().formatPullCommand("MODEL"))
	case len(models) == 0:
		return newWarningDiagnostic(summary, "load or deploy a model at the provider")
	case p.defaultModel != "" && newListing(models, "").findModelOrVariant(p.defaultModel) == nil:
		return newWarningDiagnostic(fmt.Sprintf("%s, but not the default model %q", summary, p.defaultModel),
			"pks providers select "+p.name+" --default MODEL")
	case p.parent != nil:
		return newSuccessDiagnostic("the parent pks at " + summary)
	case isVerified:
		return newSuccessDiagnostic(summary + ", and accepts the credential")
	case p.record.hasKey():
		return diagnostic{
			Status: checkOK, Message: summary + "; the key was not tested, because the listing is public",
			Hint: modelCheckHint,
		}
	}
	return newSuccessDiagnostic(summary)
}

// fetchModels returns the listing of p. It contacts the server even if p declares its models.
func (d *doctor) fetchModels(ctx context.Context, p *provider) ([]model, error) {
	if p.declaredModels != nil && p.parent == nil {
		return p.fetchServerListing(ctx, true)
	}
	result := d.catalog.findCache(p.name).getListing(ctx)
	if result.err != nil && result.err == ctx.Err() {
		return nil, p.addListingHints(fmt.Errorf("%s: %w", p.baseURL.Host, newTransportError(ctx, result.err)))
	}
	return result.models, result.err
}

// verifyProviderCredential reports whether the credential of p is verified, provided that the listing succeeds.
func verifyProviderCredential(ctx context.Context, p *provider) (isVerified bool, err error) {
	switch {
	case p.parent != nil:
		return false, nil
	case p.hasFoundrySelection():
		return true, checkResourceAccess(ctx, p)
	case p.findKeyCheckPath() != "":
		return p.verifyKey(ctx)
	case p.kind.isGeneric && !p.record.hasKey():
		return false, nil
	}
	return !p.isListingPublic(ctx), nil
}

// An accessError is the diagnosis of a Foundry resource's rejection of the sign-in.
type accessError struct{ error }

func (e accessError) Unwrap() error { return e.error }

// checkResourceAccess sends a request directly to the Foundry resource, because the listing may be fetched from ARM
// instead.
func checkResourceAccess(ctx context.Context, p *provider) error {
	if err := p.checkCredential(ctx); err != nil {
		return err
	}
	_, err := fetchAzureBaseModels(ctx, p)
	if response, isResponse := errors.AsType[*statusError](err); isResponse {
		setup := &foundrySetup{tokens: p.tokenSource, selection: p.foundry}
		if err := setup.diagnoseRejection(response); cmp.Or(err, setup.accessErr) != nil {
			return accessError{cmp.Or(err, setup.accessErr)}
		}
	}
	if hasErrorType[*transportError](err) {
		return accessError{p.addListingHints(err)}
	}
	return err
}

func isCredentialDenial(err error) bool { return isKeyRejection(err) || hasErrorType[accessError](err) }

// isListingUnavailable reports whether err is a response that a server can return for a valid key if the server has
// no listing endpoint, or if the key is not authorized to list models.
func isListingUnavailable(err error) bool {
	statuses := []int{
		http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound,
		http.StatusMethodNotAllowed, http.StatusNotImplemented,
	}
	response, isResponse := errors.AsType[*statusError](err)
	return isResponse && !response.isInvalidKey() && slices.Contains(statuses, response.status)
}

func formatModelCount(count int) string {
	if count == 1 {
		return "1 model"
	}
	return fmt.Sprint(count, " models")
}
