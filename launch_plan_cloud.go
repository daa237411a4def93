package main

import (
	"fmt"
	"strings"
)

// This file rejects a launch that would redirect an agent's requests from the cloud provider in its settings to
// another provider without the user's consent.

// A cloudSetting is a setting that can select a cloud provider.
type cloudSetting struct {
	keys         []string // keys are alternative keys, in order of precedence.
	variable     string   // variable is an environment variable that overrides keys; it may be "".
	selectsCloud func(value string) bool
}

// isCloudProviderName reports whether name, a provider name of an agent, refers to an enterprise cloud provider.
func isCloudProviderName(name string) bool {
	for keyword := range strings.FieldsSeq("bedrock sagemaker vertex azure foundry databricks snowflake") {
		if strings.Contains(normalizeName(name), keyword) {
			return true
		}
	}
	return false
}

// checkCloudSettings returns an error if the agent is configured for a cloud provider, unless --model or --provider
// selects the destination of its requests.
func (p *preset) checkCloudSettings(run runDescription, m agentModel, files []settingsFile) error {
	if run.HasFixedProviders || findMatchingRule(run.Rules, m.getRequestedName()) != nil {
		return nil
	}
	for _, cloud := range p.cloudSettings {
		setting := findSetting(files, cloud.keys)
		if value := getenv(cloud.variable); value != "" {
			setting = agentSetting{source: "the environment", key: cloud.variable, value: value}
		}
		if setting.value != "" && cloud.selectsCloud(setting.value) {
			return p.newCloudError(setting)
		}
	}
	setting := findSetting(files, p.modelSettings)
	if m.explicit != "" {
		setting = agentSetting{source: "the arguments", key: "the model", value: m.explicit}
	}
	provider, _, hasProvider := strings.Cut(setting.value, "/")
	if p.usesProviderPrefix && hasProvider && isCloudProviderName(provider) && !run.hasProvider(provider) {
		return p.newCloudError(setting)
	}
	return nil
}

func (p *preset) newCloudError(setting agentSetting) error {
	const format = "%s is %q in %s, but pks would send the prompts of %s to another provider"
	return newCommandError(fmt.Sprintf(format, setting.key, formatExcerpt(setting.value), setting.source, p.name),
		"pks run --model PROVIDER/MODEL -- "+p.name+" selects the model; pks models lists the available models",
		"pks run --provider NAME -- "+p.name+" selects the provider",
		"run "+p.name+" without pks to continue using that setting")
}
