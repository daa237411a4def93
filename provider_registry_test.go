package main

import (
	"strings"
	"testing"
)

// This file tests the registration of providers from environment variables.

func TestCleanValueTrimsWhitespaceAndOnePairOfQuotes(t *testing.T) {
	for input, expected := range map[string]string{
		"\ufeff'k'\r\n": "k", "\" \u200bk\u2060\"": "k", "\u00a0“k”": "k", `""k""`: `"k"`, `"k'`: `"k'`,
		`"`: `"`, `''`: "",
	} {
		assertEqual(t, input, cleanValue(input), expected)
	}
}

func TestEnvironmentVariablesRegisterProviders(t *testing.T) {
	const parentVariables = "PKS_URL=http://127.0.0.1:1 PKS_TOKEN=token "
	for variables, expected := range map[string]string{
		"ANTHROPIC_API_KEY=own ANTHROPIC_AUTH_TOKEN=gate":                                      "anthropic own",
		"ANTHROPIC_API_KEY=own ANTHROPIC_AUTH_TOKEN=gate ANTHROPIC_BASE_URL=https://a.example": "anthropic gate",
		`OPENAI_API_KEY="key" OPENAI_BASE_URL=""`:                                              "openai key",
		"GROQ_API_KEY=key": "",

		parentVariables + "OPENAI_API_KEY=token":                                                                   "",
		parentVariables + "OPENAI_API_KEY=key OPENAI_BASE_URL=http://127.0.0.1:1/pks/v1":                           "",
		parentVariables + "ANTHROPIC_API_KEY=own ANTHROPIC_AUTH_TOKEN=token ANTHROPIC_BASE_URL=http://127.0.0.1:2": "",
		parentVariables +
			"OPENAI_API_KEY=key OPENAI_BASE_URL=http://127.0.0.1:11": "openai-compatible key",
	} {
		t.Run(variables, func(t *testing.T) {
			for _, k := range kinds {
				for _, name := range append(k.listVariables(), "PKS_URL", "PKS_TOKEN") {
					t.Setenv(name, "")
				}
			}
			for entry := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			var actual []string
			for _, p := range (&store{}).buildRegistry() {
				actual = append(actual, p.name, string(p.key.(staticKey)))
			}
			assertEqual(t, "providers", strings.Join(actual, " "), expected)
		})
	}
}

func TestHostedWellKnownProviderRequiresKey(t *testing.T) {
	t.Setenv("CEREBRAS_API_KEY", "")
	assertEqual(t, "without a key", loadWellKnownProvider("cerebras"), nil)
	t.Setenv("CEREBRAS_API_KEY", "key")
	assertEqual(t, "key", loadWellKnownProvider("Cerebras").key, credentialSource(staticKey("key")))
	localProvider := loadWellKnownProvider("ollama")
	assertEqual(t, "ollama base URL", localProvider.baseURL.String(), "http://localhost:11434/v1")
	assertEqual(t, "ollama isFree", localProvider.isFree, true)
}
