//go:build linux

package integration

// This file tests the search options of pks models, and the search at the model prompt of pks exec.

import (
	"net/http"
	"strings"
	"testing"
)

const searchListing = `{"data":[
	{"id":"lab/unknown","name":"Mystery Coder"},
	{"id":"lab/coder-large","context_length":400000,"supported_parameters":["tools"],
		"pricing":{"prompt":"0.00001","completion":"0.00002"}},
	{"id":"lab/Coder-Flash","context_length":200000,"supported_parameters":["tools"],
		"pricing":{"prompt":"0.000002","completion":"0.00002"}},
	{"id":"lab/free","context_length":32000,"supported_parameters":[],"pricing":{"prompt":"0","completion":"0"}},
	{"id":"lab/caller","context_length":199999,"capabilities":{"function_calling":true}}]}`

func (s *testEnvironment) startSearchProvider() {
	s.startCompatibleProvider().handlePath("/v1/models", newJSONHandler(http.StatusOK, searchListing))
}

func TestModelsFiltersAndSortsEntries(t *testing.T) {
	s := newTestEnvironment(t)
	s.startSearchProvider()
	for _, c := range []struct{ arguments, expectedNames string }{
		{arguments: "CODER", expectedNames: "unknown coder-large Coder-Flash"},
		{arguments: "flash coder", expectedNames: "Coder-Flash"},
		{arguments: "mystery lab/", expectedNames: "unknown"},
		{arguments: "--tools", expectedNames: "coder-large Coder-Flash caller"},
		{arguments: "--min-context 200K", expectedNames: "coder-large Coder-Flash"},
		{arguments: "--sort Price", expectedNames: "free Coder-Flash coder-large unknown caller"},
		{arguments: "--sort context", expectedNames: "coder-large Coder-Flash caller free unknown"},
		{arguments: "absent", expectedNames: ""},
	} {
		s.runSubtest(c.arguments, func(t *testing.T, s *testEnvironment) {
			table := s.runPks(strings.Fields("models " + c.arguments)...).assertSuccess().stdout
			lines := strings.Split(strings.TrimSpace(table), "\n")
			assertContains(t, lines[0], "Roles", "Context", "$/M in, out")
			var names []string
			for _, line := range lines[1:] {
				names = append(names, strings.TrimPrefix(strings.Fields(line)[0], "lab/"))
			}
			assertEqual(t, "models", strings.Join(names, " "), c.expectedNames)
		})
	}
	assertNotContains(t, s.runPks("models").assertSuccess().stdout, "Context")
	assertContains(t, s.runPks("models", "absent", "--json").assertSuccess().stdout, `"data":[]`)
	s.runPks("models", "--sort", "name").assertFailure(exitUsage, "context or price")
	s.runPks("models", "--min-context", "large").assertFailure(exitUsage, "token count")
}

func TestCatalogOmitsUnknownToolSupport(t *testing.T) {
	s := newTestEnvironment(t)
	s.startSearchProvider()
	s.startAnthropicProvider("claude-sonnet-4-6")
	getEntry := func(word string) string { return s.runPks("models", word, "--json").assertSuccess().stdout }
	assertContains(t, getEntry("flash"), `"tools":true`)
	assertContains(t, getEntry("sonnet"), `"tools":true`)
	assertContains(t, getEntry("free"), `"tools":false`)
	assertNotContains(t, getEntry("unknown"), `"tools"`)
}

func TestSearchResultOnNarrowTerminalShowsContextAndPrice(t *testing.T) {
	s := newTestEnvironment(t)
	s.startSearchProvider()
	s.startTerminal("stty cols 80; pks models flash").
		expectOutput("lab/Coder-Flash", "200k", "2, 20").wait().assertSuccess()
}

func TestModelPromptSearchesListing(t *testing.T) {
	s := newTestEnvironment(t)
	s.startSearchProvider()
	s.writeTool(`echo "received $MODEL."`,
		newRequiredCapability(newProviderOption("any", map[string]string{"MODEL": "{model:main}"}, "main")))
	result := s.startTerminal("pks exec ./tool").expectOutput("?WORD", "main [").sendKeys("?FLASH\n").
		expectOutput("lab/Coder-Flash", "200k", "2, 20", "main [").sendKeys("? absent\n").
		expectOutput("no model matches", "main [").sendKeys("lab/free\n").
		expectOutput("received lab/free.").wait().assertSuccess()
	assertNotContains(t, result.stdout+result.stderr, "coder-large")
}
