package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// This file implements the steps of pks providers add that differ for a cloud provider, which has a location and does
// not require an API key.

// checkCloudOptions rejects the options that apply only to a provider kind other than r.kind.
func (r registration) checkCloudOptions(call *invocation) error {
	for _, k := range kinds {
		for _, option := range k.cloudOptions {
			if call.hasOption(option) && k != r.kind {
				return newUsageError(option+" applies only to the kind "+k.name,
					"pks providers add NAME --kind "+k.name)
			}
		}
	}
	for _, option := range append(slices.Clip(keySourceOptions), "--key-header") {
		if r.kind.cloud != nil && r.kind.keyVariable == "" && option != "--no-key" && call.hasOption(option) {
			return newUsageError(r.kind.title+" uses a sign-in instead of a key, so "+option+" does not apply",
				"omit "+option)
		}
	}
	return nil
}

func parseProfileName(text string) (string, error) {
	name := cleanValue(text)
	if name == "" || name[0] == '-' || strings.ContainsFunc(name, isControl) {
		return "", errors.New("expected the name of an AWS profile")
	}
	return name, nil
}

// mergeLocation sets the missing location fields of r from previous.
func (r *providerRecord) mergeLocation(previous providerRecord) {
	r.Region, r.Profile = cmp.Or(r.Region, previous.Region), cmp.Or(r.Profile, previous.Profile)
	r.Project, r.Location = cmp.Or(r.Project, previous.Project), cmp.Or(r.Location, previous.Location)
}

// resolveCloudSettings sets the missing location fields of r.record, so that later runs do not require the cloud
// provider's CLI to resolve them. With --from-env it also sets the key.
func (r *registration) resolveCloudSettings(call *invocation, existing *provider) error {
	if existing != nil && existing.kind == r.kind {
		r.record.mergeLocation(existing.record)
	}
	if call.add.fromEnv {
		credential := r.kind.readEnvironment()
		if r.record.Key = credential.Key; r.record.Key == "" {
			return newCommandError(r.kind.keyVariable+" is not set", "set the variable, or omit --from-env")
		}
		addSecret(r.record.Key)
		if err := credential.validate(r.kind); err != nil {
			return err
		}
	}
	if err := r.kind.cloud.resolveLocation(&r.record); err != nil {
		return err
	}
	_, err := r.kind.cloud.buildDefaultURL(r.record)
	return err
}

// classifyCloudListingError returns an error only if the cloud provider rejects the API key that would be stored. Any
// other credential can be renewed later, and may have permission to invoke models but not to list them.
func classifyCloudListingError(p *provider, err error) error {
	response, isResponse := errors.AsType[*statusError](err)
	if isResponse && p.record.hasKey() && response.status == http.StatusForbidden && response.bodyContains("api key") {
		return newCommandError(fmt.Sprintf("%s rejected the key, so nothing was stored: %v", p.baseURL.Host, response),
			"check the key and its region")
	}
	warnf("%s could not list its models, but was stored: %s", p.name, formatErrorWithHints(err))
	return nil
}
