package main

import "testing"

// This file tests the detection of Ollama and its thinking levels.

func TestOllamaHostIsParsedInEveryForm(t *testing.T) {
	for value, expected := range map[string]string{
		" ":                       "",
		"gpu":                     "http://gpu:11434/v1",
		":8000":                   "http://127.0.0.1:8000/v1",
		` "0.0.0.0" `:             "http://127.0.0.1:11434/v1",
		"[::]:1":                  "http://[::1]:1/v1",
		"fd00::1":                 "http://[fd00::1]:11434/v1",
		"gpu:99999":               "http://gpu:11434/v1",
		"http://gpu":              "http://gpu/v1",
		"https://[::1]/":          "https://[::1]/v1",
		"https://gpu:8443/ollama": "https://gpu:8443/ollama/v1",
		"gpu:1/v1/":               "http://gpu:1/v1",
		"ollama.com":              "https://ollama.com/v1",
	} {
		t.Run(value, func(t *testing.T) { assertEqual(t, "base URL", parseOllamaHost(value), expected) })
	}
}

func TestOllamaIsIdentifiedByPortUnlessAPIsAreDeclared(t *testing.T) {
	record := providerRecord{BaseURL: "http://gpu:11434/v1"}
	assertEqual(t, "is Ollama", newNamedProvider("gpu", kindCompatible, record).ollamaBackend() != nil, true)
	record.APIs = []string{"chat"}
	assertEqual(t, "is Ollama with --api",
		newNamedProvider("gpu", kindCompatible, record).ollamaBackend() != nil, false)
}

func TestOllamaHostNeverReceivesStoredKey(t *testing.T) {
	t.Setenv("OLLAMA_HOST", "gpu")
	assertEqual(t, "host", newNamedProvider("ollama", kindCompatible, providerRecord{}).baseURL.Host, "gpu:11434")
	withKey := newNamedProvider("ollama", kindCompatible, providerRecord{Key: "key"})
	assertEqual(t, "host with a key", withKey.baseURL.Host, "localhost:11434")
}

func TestOllamaThinkingUsesListedLevels(t *testing.T) {
	for _, test := range []struct{ values, requested, expected string }{
		{values: `["max","low","high"]`, requested: "medium", expected: `"high"`},
		{values: `["max","low","high"]`, requested: "max", expected: `"max"`},
		{values: `["max","low","high"]`, requested: "none", expected: `"low"`},
		{values: `[false,"high"]`, requested: "minimal", expected: `"high"`},
		{values: `[false,"high"]`, requested: "none", expected: `false`},
		{values: `[false,true]`, requested: "low", expected: `true`},
		{values: `null`, requested: "xhigh", expected: `"high"`},
	} {
		t.Run(test.values+test.requested, func(t *testing.T) {
			response := `{"model_info":{"a.context_length":9},"thinking":{"values":` + test.values + `}}`
			m := parseOllamaModel([]byte(response), "m")
			target := upstreamModel{api: apiOllama, spec: modelSpec{traits: m.traits, efforts: m.efforts}}
			body := buildMinimalRequest(apiResponses, `"reasoning":{"effort":"`+test.requested+`"}`)
			assertContains(t, string(mustTranslate(t, apiResponses, body, target).body), `"think":`+test.expected)
		})
	}
}
