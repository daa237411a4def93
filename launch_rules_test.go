package main

import "testing"

// This file tests that model rules and their descriptions match the same names.

func TestRulesAndTheirDescriptionsMatchTheSameNames(t *testing.T) {
	for _, c := range []struct {
		name                string
		values              []string
		modelName, expected string // expected is the primary model of the matching rule.
	}{
		{name: "pattern precedes the default", values: []string{"a", "*mini=b"}, modelName: "GPT-Mini", expected: "b"},
		{name: "first pattern applies", values: []string{"g*=a", "*i=b"}, modelName: "gemini", expected: "a"},
		{name: "default rule", values: []string{"a", "*mini=b"}, modelName: "gpt", expected: "a"},
		{name: "empty name matches only the default", values: []string{"*=b", "a"}, expected: "a"},
		{name: "no match", values: []string{"*mini=b"}, modelName: "gpt"},
	} {
		t.Run(c.name, func(t *testing.T) {
			rules, err := parseModelRules(c.values)
			requireNoError(t, err)
			providers := registry{newKindProvider(kindOpenAI, providerRecord{Key: "k"})}
			for _, rule := range rules {
				rule.candidates[0].target = target{provider: providers[0], id: rule.candidates[0].name}
			}
			config := gatewayConfig{rules: rules}
			run := decodeJSON[runDescription](t, string(marshalJSON(config.describeRun(providers))))

			var localModel, describedModel string
			if candidates := rules.findCandidates(c.modelName); candidates != nil {
				localModel = candidates[0].id
			}
			if rule := findMatchingRule(run.Rules, c.modelName); rule != nil {
				describedModel = rule.Model
			}
			assertEqual(t, "model of the rule", localModel, c.expected)
			assertEqual(t, "model of the description", describedModel, c.expected)
		})
	}
}
