//go:build linux

package integration

// This file tests pks models and the parsing of each vendor's model listing.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

func parseCatalogNames(t *testing.T, document string) (names []string) {
	t.Helper()
	for _, m := range decodeJSON[struct{ Data []model }](t, document).Data {
		names = append(names, m.OwnedBy+"/"+m.ID)
	}
	return names
}

// A listingFixture is the content of a file in testdata/listings.
type listingFixture struct {
	Pages    map[string]json.RawMessage // Pages maps a request URI to its response body.
	Expected json.RawMessage            // Expected is the output of pks models --json.
}

func TestEachVendorListingIsReadCompletely(t *testing.T) {
	t.Parallel()
	type vendor struct{ keyVariable, urlVariable string }
	anthropic := vendor{"ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"}
	gemini := vendor{"GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"}
	typeSafe, openAI := vendor{"TYPESAFE_API_KEY", "TYPESAFE_BASE_URL"}, vendor{"OPENAI_API_KEY", "OPENAI_BASE_URL"}
	for name, v := range map[string]vendor{
		"anthropic": anthropic, "gemini": gemini, "typesafe": typeSafe, "openrouter": openAI, "llamacpp": openAI,
		"vllm-repeated-cursor": openAI, "ollama-no-models": openAI,
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			fixture := decodeJSON[listingFixture](t, readTextFile(t, "testdata/listings/"+name+".json"))
			upstream := s.startFakeServer(func(w http.ResponseWriter, r *http.Request) {
				writeJSON(w, 200, fixture.Pages[r.RequestURI])
			})
			s.env[v.keyVariable], s.env[v.urlVariable] = "some-key", upstream.URL
			var expected bytes.Buffer
			requireNoError(t, json.Compact(&expected, fixture.Expected))
			assertEqual(t, "document", s.runPks("models", "--json").assertSuccess().stdout, expected.String()+"\n")
			assertEqual(t, "page request count", len(upstream.getRequests("")), len(fixture.Pages))
			assertEqual(t, "has anthropic-version", upstream.lastRequest().Header.Get("anthropic-version") != "",
				v == anthropic)
		})
	}
}

func TestFailedListingDoesNotAffectOtherProviders(t *testing.T) {
	t.Parallel()
	var pageCount atomic.Int64
	for expected, listing := range map[string]http.HandlerFunc{
		"timed out after 10 seconds": blockUntilDisconnect,
		"is not JSON":                newJSONHandler(200, "<html>\x1b[2J"),
		"Unexpected endpoint":        newJSONHandler(200, `{"error":"Unexpected endpoint or method."}`),
		"HTTP 500 Internal Server Error: the key [hidden] broke": newJSONHandler(500,
			`[{"error":{"message":"the key `+anthropicKey+` broke"}}]`),
		"no list: bad key":      newJSONHandler(200, `{"error":{"message":"bad key"},"data":null}`),
		"no list: {}":           newJSONHandler(200, `{}`),
		"exceeds 50000 entries": newJSONHandler(200, `{"data":[`+strings.Repeat("0,", maxListingEntries)+`0]}`),
		"HTTP 302":              http.RedirectHandler("/elsewhere", http.StatusFound).ServeHTTP,
		"another origin":        newJSONHandler(200, `{"data":[],"links":{"next":"https://elsewhere.example/"}}`),
		"exceeds 32 MiB":        newJSONHandler(200, strings.Repeat(" ", maxPageBytes+1)),
		"exceeds 100 pages": func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, `{"data":[],"has_more":true,"last_id":"%d"}`, pageCount.Add(1))
		},
	} {
		t.Run(expected, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.startAnthropicProvider().handlePath("/v1/models", listing)
			s.startCompatibleProvider("local")
			listResult := s.runPks("models", "--json").assertSuccess("anthropic: ", expected)
			assertEqual(t, "models", parseCatalogNames(t, listResult.stdout), []string{"openai-compatible/local"})
			assertNotContains(t, listResult.stderr, "\x1b")
		})
	}
}

func TestModelsCommandAppliesFiltersAndReportsErrors(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("models", "--json").assertFailure(exitFailure, allProviderHints...)
	local := s.startCompatibleProvider("local")
	s.startGeminiProvider("flash")
	s.runPks("models", "--provider", "anthropic").assertFailure(exitFailure, anthropicHint)
	assertEqual(t, "--provider", parseCatalogNames(t,
		s.runPks("models", "--json", "--provider", "GOOGLE").assertSuccess().stdout), []string{"gemini/flash"})
	assertEqual(t, "requests to the other provider", len(local.getRequests("")), 0)
	assertEqual(t, "--role", s.runPks("models", "--json", "--role", "text").assertSuccess().stdout,
		`{"object":"list","data":[]}`+"\n")
	local.Close()
	s.runPks("models", "--provider", compatibleKind).
		assertFailure(exitFailure, "catalog unavailable", "connection refused")
}

func TestModelTableIsUnwrappedWhenPipedAndFitsTerminalWidth(t *testing.T) {
	s := newTestEnvironment(t)
	longName := "vendor/" + strings.Repeat("模型", 30) + "-end"
	s.startCompatibleProvider("通义", "bad\x1b[2J\u009b\u202e", longName)
	assertEqual(t, "table", strings.Fields(s.runPks("models").assertSuccess().stdout)[:12],
		strings.Fields("Model Provider Modality Status Enabled Roles 通义 openai-compatible text->text available yes "+
			`bad\x1b[2J\u009b\u202e`))
	assertContains(t, s.runPks("models").stdout, longName)
	assertNotContains(t, s.runPks("models", "--json").stdout, "\x1b", "\u009b", "\u202e")
	for _, columns := range []int{30, 60, 200} {
		s.runSubtest(fmt.Sprint(columns, " columns"), func(t *testing.T, s *testEnvironment) {
			output := s.startTerminal(fmt.Sprintf("stty cols %d; pks models", columns)).wait().assertSuccess().stderr
			assertEqual(t, "characters of the long name", strings.Count(output, "模"), 30)
			for line := range strings.FieldsFuncSeq(output, func(r rune) bool { return r == '\r' || r == '\n' }) {
				wideRuneCount := strings.Count(line, "模") + strings.Count(line, "型") + 2*strings.Count(line, "通义")
				if width := len([]rune(line)) + wideRuneCount; width > columns {
					t.Errorf("line width %d exceeds terminal width %d: %q", width, columns, line)
				}
			}
		})
	}
}

func TestSlowListingShowsProgress(t *testing.T) {
	s := newTestEnvironment(t)
	releaseListing := make(chan bool)
	s.startGeminiProvider("flash")
	s.startCompatibleProvider().handlePath("/v1/models", func(w http.ResponseWriter, r *http.Request) {
		<-releaseListing
		newModelListHandler("late")(w, r)
	})
	terminal := s.startTerminal("pks models").expectOutput("Listing openai-compatible (")
	close(releaseListing)
	terminal.expectOutput("\rModel", "flash", "late").wait().assertSuccess()
}

func TestProxyServesTheCatalogFromOneListing(t *testing.T) {
	s := newTestEnvironment(t)
	local := s.startCompatibleProvider("local")
	s.startGeminiProvider("flash")
	s.startAnthropicProvider()
	run := s.launchProxiedTool("gemini")
	catalogResponses := make([]httpResponse, 16)
	var waitGroup sync.WaitGroup
	for i := range catalogResponses {
		waitGroup.Go(func() { catalogResponses[i] = run.get("/pks/v1/models?x=1") })
	}
	waitGroup.Wait()
	assertEqual(t, "listings", len(local.getRequests("")), 1)
	commandOutput := s.runPks("models", "--json").assertSuccess().stdout
	assertEqual(t, "models", parseCatalogNames(t, commandOutput), []string{"gemini/flash", "openai-compatible/local"})
	for _, catalogResponse := range catalogResponses {
		assertEqual(t, "document", catalogResponse.body+"\n", commandOutput)
	}
	assertResponse(t, run.post("/pks/v1/models", ""), 405)
}

func TestDeprecatedClaudeModelHasDeprecatedStatus(t *testing.T) {
	s := newTestEnvironment(t)
	s.startAnthropicProvider().handlePath("/v1/models", newJSONHandler(200,
		`{"data":[{"id":"new","lifecycle":"active"},{"id":"old","lifecycle":"deprecated"},{"id":"plain"}]}`))
	var statuses []string
	for _, m := range decodeJSON[struct{ Data []model }](t, s.runPks("models", "--json").assertSuccess().stdout).Data {
		statuses = append(statuses, m.PKS.Status)
	}
	assertEqual(t, "statuses", statuses, []string{"available", "deprecated", "available"})
}
