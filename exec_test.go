package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// This file tests manifest discovery and the redirection of pinned models.

func TestDiscoveryReturnsManifestOrFailureCause(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the tools are shell scripts")
	}
	t.Setenv("OPENAI_API_KEY", "sk-discovery-0123456789")
	discoverScript := func(t *testing.T, script string) (*manifest, error) {
		toolPath := filepath.Join(t.TempDir(), "tool")
		requireNoError(t, os.WriteFile(toolPath, []byte("#!/bin/sh\n"+script), 0o700))
		return discoverManifest(newChildSpec(childOptions{command: []string{toolPath, "argument"}}, true))
	}

	t.Run("valid manifest", func(t *testing.T) {
		m, err := discoverScript(t, `echo starting
			echo '{"manifestVersion":"v1","capabilities":[{"id":"'"$PKS_DISCOVERY,$#,$OPENAI_API_KEY"'"}]}'`)
		requireNoError(t, err)
		assertEqual(t, "PKS_DISCOVERY, argument count and OPENAI_API_KEY", m.Capabilities[0].ID, "1,0,")
	})
	for _, c := range []struct{ name, script, expectedError string }{
		{name: "nonzero exit code", script: "exit 3", expectedError: "the process exited with code 3"},
		{name: "no output", script: "true", expectedError: "the manifest is empty"},
		{name: "no JSON", script: "echo usage", expectedError: `no JSON object in "usage"`},
		{name: "unknown version", script: `echo '{"manifestVersion":"v2"}'`, expectedError: `manifestVersion is "v2"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := discoverScript(t, c.script)
			assertContains(t, fmt.Sprint(err), "discovery failed for ", c.expectedError)
		})
	}
}

func TestOnlyModelsPinnedToAnotherProviderAreRedirected(t *testing.T) {
	corpProvider := newNamedProvider("corp", kindCompatible,
		providerRecord{BaseURL: "http://corp.invalid", Models: []string{"vllm/listed"}})
	providers := &providerSet{catalog: newCatalog(registry{corpProvider, newProviderWithDefault(kindOpenAI, "")})}
	bindings := []binding{{provider: corpProvider, kind: corpProvider.kind, models: map[string]string{
		"a": "OpenAI/gpt", "b": "ollama/qwen", "c": "vllm/listed", "d": "corp/big", "e": "meta/llama", "f": "big",
	}}}
	pinnedModels, err := resolvePinnedModels(bindings, providers, false)
	requireNoError(t, err)
	assertEqual(t, "pinned", pinnedModels, []string{"OpenAI/gpt", "ollama/qwen"})
	assertEqual(t, "providers", len(providers.getProviders()), 3)
	assertEqual(t, "added provider", providers.getProviders()[2].name, "ollama")
}
