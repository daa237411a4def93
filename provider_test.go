package main

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// This file tests the URLs and headers that providers build. The tests send no requests.

func TestLocalServerIsFreeOnlyAtPrivateAddress(t *testing.T) {
	listedModel := &model{price: price{{category: inputRate, perToken: 2}}}
	for expectedRate, hosts := range map[float64]string{
		0: "localhost LOCALHOST. 127.0.0.2 [::1] 10.1.2.3 172.16.0.1 192.168.1.9 [fd00::1] gpu Mac.Local. " +
			"host.docker.internal",
		2: "paid.example 203.0.113.7 172.32.0.1 [2001:db8::1] [::ffff:203.0.113.7] 3405803783 0xcb007107 " +
			"localhost.example 10.0.0.1.example a.local.example notlocal.example",
	} {
		for host := range strings.FieldsSeq(hosts) {
			for _, name := range []string{"ollama", "lmstudio", "llamacpp", "vllm"} {
				t.Run(name+" at "+host, func(t *testing.T) {
					p := newNamedProvider(name, kindCompatible, providerRecord{BaseURL: "http://" + host + ":8000/v1"})
					requireNoError(t, p.err)
					nestedProvider := newTestParentRun().newProvider(p.buildDescription(), p.kind, nil)
					for _, p := range []*provider{p, nestedProvider} {
						modelPrice := new(priceList).findPrice(p, "m", listedModel)
						assertEqual(t, "input rate", modelPrice.getStandardRate(inputRate, 0, -1), expectedRate)
					}
				})
			}
		}
	}
}

func TestGenericServerOnLoopbackIsNotFree(t *testing.T) {
	assertEqual(t, "isFree", newKindProvider(kindCompatible, providerRecord{BaseURL: "http://localhost"}).isFree, false)
}

func newTestParentRun() *parentRun {
	run := &parentRun{Providers: []providerDescription{{Name: "first"}}}
	run.initRouter(&url.URL{Scheme: "http", Host: "parent"}, "token")
	return run
}

func TestBackendsBuildURLAndAuthHeader(t *testing.T) {
	newProvider := func(k *providerKind) *provider {
		return newKindProvider(k, providerRecord{Key: "k", BaseURL: "https://a.example"})
	}
	parent := newTestParentRun()
	nestedProvider := parent.newProvider(providerDescription{Name: "work"}, kindAnthropic, nil)
	for _, c := range []struct {
		provider     *provider
		api          *api
		id, expected string
	}{
		{
			provider: newProvider(kindOpenAI), api: apiResponses, id: "m",
			expected: "https://a.example/responses m Authorization",
		},
		{
			provider: newProvider(kindAnthropic), api: apiMessages, id: "m",
			expected: "https://a.example/v1/messages m X-Api-Key",
		},
		{
			provider: newProvider(kindAnthropic), api: apiChat, id: "m",
			expected: "https://a.example/v1/chat/completions m Authorization",
		},
		{
			provider: newProvider(kindGemini), api: apiGemini, id: "m",
			expected: "https://a.example/v1beta/models/m:generateContent m X-Goog-Api-Key",
		},
		{
			provider: newProvider(kindGemini), api: apiChat, id: "m",
			expected: "https://a.example/v1beta/openai/chat/completions m Authorization",
		},
		{
			provider: newProvider(kindFoundry), api: apiChat, id: "m",
			expected: "https://a.example/openai/v1/chat/completions m Api-Key",
		},
		{
			provider: newProvider(kindFoundry), api: apiMessages, id: "m",
			expected: "https://a.example/anthropic/v1/messages m Authorization",
		},
		{
			provider: nestedProvider, api: apiResponses, id: "m",
			expected: "http://parent/pks/v1/responses work/m Authorization",
		},
		{
			provider: nestedProvider, api: apiGemini, id: "m",
			expected: "http://parent/pks/gemini/v1beta/models/work/m:generateContent work/m Authorization",
		},
		{
			provider: nestedProvider, api: apiMessages,
			expected: "http://parent/pks/providers/work/v1/messages  Authorization",
		},
		{
			provider: parent.router, api: apiMessages, id: "m",
			expected: "http://parent/pks/anthropic/v1/messages m Authorization",
		},
	} {
		t.Run(c.provider.name+" in "+c.api.name, func(t *testing.T) {
			l, header := c.provider.backend.locateOperation(operation{api: c.api}, c.id), http.Header{}
			c.provider.backend.signRequest(header, l.path, "k")
			actual := append([]string{l.buildURL("").String(), l.model}, slices.Collect(maps.Keys(header))...)
			assertEqual(t, "URL, model and header", strings.Join(actual, " "), c.expected)
		})
	}
}

func TestFixMessagesPathInsertsMissingVersion(t *testing.T) {
	for k, paths := range map[*providerKind]map[string]string{
		kindAnthropic: {"/messages/count_tokens": "/v1/messages/count_tokens", "/v1/messages": "", "/messagesx": ""},
		kindFoundry: {
			"/anthropic/messages": "/anthropic/v1/messages", "/anthropic/v1/messages": "", "/messages": "",
		},
		kindCompatible: {"/messages": ""},
	} {
		for path, expectedPath := range paths {
			t.Run(k.name+path, func(t *testing.T) {
				assertEqual(t, "path", (&provider{kind: k}).fixMessagesPath(path), cmp.Or(expectedPath, path))
			})
		}
	}
}
