package main

import (
	"strings"
	"testing"
)

// This file tests the selection of providers and models for a manifest.

const twoCapabilityManifest = `{"manifestVersion":"v1","capabilities":[
	{"id":"chat","required":true,"providers":[
		{"kind":"gemini","models":[{"role":"main"}]},
		{"kind":"anthropic","models":[{"role":"main"},{"role":"Fast"}]},
		{"kind":"openai-compatible","models":[{"role":"main"}]}]},
	{"id":"voice","providers":[{"kind":"openai"}]}]}`

func newProviderWithDefault(k *providerKind, defaultModel string) *provider {
	p := newKindProvider(k, providerRecord{Key: "key-of-" + k.name})
	p.defaultModel = defaultModel
	return p
}

// fakePrompts confirms every prompt, selects the last provider, and appends "-selected" to each suggested model.
type fakePrompts struct{}

func (fakePrompts) confirmSavedAnswers([]string) (bool, error) { return true, nil }

func (fakePrompts) confirmOptionalCapability(capability, bool) (bool, error) { return true, nil }

func (fakePrompts) promptProvider(_ capability, candidates []binding, _ int) (int, error) {
	return len(candidates) - 1, nil
}

func (fakePrompts) promptModel(_ *provider, _ modelRole, suggestion string) (string, error) {
	return suggestion + "-selected", nil
}

func TestSelectorBindsProvidersAndModels(t *testing.T) {
	t.Setenv("PKS_HOME", t.TempDir())
	m, err := parseManifest([]byte(twoCapabilityManifest))
	requireNoError(t, err)
	bothProviders := registry{newProviderWithDefault(kindAnthropic, "a"), newProviderWithDefault(kindOpenAI, "o")}
	const skippedNote = "; voice: skipped, because it is optional (--with voice enables it)"

	for _, c := range []struct {
		name      string
		providers registry
		options   execOptions
		prompts   selectionPrompts

		expectedMessages     string // expectedMessages contains the informational messages or the error message.
		expectedBindingCount int
	}{
		{
			name: "first option with a registered provider", providers: bothProviders,
			expectedMessages: "chat: using anthropic, main=a, Fast=a" + skippedNote, expectedBindingCount: 1,
		},
		{
			name: "--with and --model", providers: bothProviders,
			options: execOptions{
				requiredCapabilities: []string{"VOICE"}, roleModels: []string{"any", "fast= quick"},
			},
			expectedMessages:     "chat: using anthropic, main=any, Fast=quick; voice: using openai",
			expectedBindingCount: 2,
		},
		{
			name: "openai serves openai-compatible", providers: bothProviders,
			options: execOptions{providers: []string{"openai-compatible"}},
			expectedMessages: "chat: using openai, main=o; " +
				"voice: skipped, because it does not support openai-compatible",
			expectedBindingCount: 1,
		},
		{
			name: "prompt answers", providers: bothProviders, prompts: fakePrompts{},
			expectedMessages: "chat: using openai, main=o-selected; voice: using openai", expectedBindingCount: 2,
		},
		{
			name: "unsupported provider", providers: bothProviders, options: execOptions{providers: []string{"openai"}},
			expectedMessages: `capability "chat" is required, and does not support openai`,
		},
		{
			name: "unknown role", providers: bothProviders, options: execOptions{roleModels: []string{"slow=x"}},
			expectedMessages: `--model: the manifest has no role "slow"`,
		},
		{
			name: "no registered provider", prompts: fakePrompts{},
			expectedMessages: "chat: no registered provider matches this capability, " +
				"which supports anthropic, gemini, openai-compatible",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			var messages []string
			s := providerSelector{
				providers: c.providers, prompts: c.prompts,
				printNote: func(line string) { messages = append(messages, line) }, printWarning: func(string) {},
			}
			bindings, err := s.selectBindings(m, c.options)
			if err != nil {
				messages = append(messages, err.Error())
			}
			assertEqual(t, "messages", strings.Join(messages, "; "), c.expectedMessages)
			assertEqual(t, "binding count", len(bindings), c.expectedBindingCount)
		})
	}
}

func TestSavedAnswersDistinguishDuplicateCapabilitiesAndOptions(t *testing.T) {
	m, err := parseManifest([]byte(`{"manifestVersion":"v1","capabilities":[
		{"id":"chat","required":true,"providers":[{"kind":"openai","env":{"A":"1"}},{"kind":"openai","env":{"A":"2"}}]},
		{"id":"chat","required":true,"providers":[{"kind":"anthropic","env":{"A":"3"}}]}]}`))
	requireNoError(t, err)
	bothProviders := registry{newProviderWithDefault(kindAnthropic, "a"), newProviderWithDefault(kindOpenAI, "o")}
	firstSelector := providerSelector{providers: bothProviders, prompts: fakePrompts{}, printNote: func(string) {}}
	promptedBindings, err := firstSelector.selectBindings(m, execOptions{})
	requireNoError(t, err)
	assertEqual(t, "answers", firstSelector.newAnswers, toolAnswers{
		"chat": {Provider: "openai", OptionIndex: 1}, "chat#2": {Provider: "anthropic"},
	})

	secondSelector := providerSelector{
		providers: bothProviders, savedAnswers: firstSelector.newAnswers, printNote: func(string) {},
	}
	restoredBindings, err := secondSelector.selectBindings(m, execOptions{})
	requireNoError(t, err)
	assertEqual(t, "bindings", restoredBindings, promptedBindings)
}
