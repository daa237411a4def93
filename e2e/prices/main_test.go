package main

// This file tests the update of the price table from in-memory sources.

import (
	"maps"
	"strings"
	"testing"
	"testing/fstest"
)

const (
	previousTable = `# A comment, with a comma
model,max_input_tokens,input_cost_per_token,output_cost_per_token,input_cost_per_token_priority
retired,900,1e-06,2e-06
xai/repriced,900,1e-06,2e-06,3e-06
xai/unchanged,900,1e-06,2e-06,3e-06
`
	referenceJSON = `[{"id": "x-ai", "models": [
	  {"id": "repriced", "prices": {"input_mtok": 1, "output_mtok": 8, "input_audio_mtok": 9}},
	  {"id": "alias", "match": {"or": [{"equals": "unchanged"}]}, "prices": [
	    {"prices": {"input_mtok": {"base": 1, "tiers": [{"start": 199999, "price": 5}]}, "output_mtok": 2}},
	    {"constraint": {"start_date": "2031-07-01"}, "prices": {"input_mtok": 7}}]}]},
	  {"id": "openai", "models": [{"id": "gpt-image-9", "prices": {"input_mtok": 5, "output_mtok": 40}}]}]`
)

func newTestCatalog() fstest.MapFS {
	modelsByVendor := map[string]string{
		"xai": `"a": {"type": "chat", "id": "Repriced", "contextWindow": 500, "maxTokens": 500,
		    "cost": {"input": 4, "output": 8}},
		  "b": {"type": "chat", "id": "unchanged", "contextWindow": 500, "maxTokens": 50,
		    "cost": {"input": 1, "output": 2}},
		  "c": {"type": "image", "id": "image", "cost": {"input": 1}}`,
		"anthropic": `"a": {"type": "chat", "id": "claude-haiku-9", "contextWindow": 500, "maxTokens": 50,
		  "cost": {"input": 1, "output": 5, "cacheWrite": 1.25}}`,
		"openai": `"a": {"type": "chat", "id": "gpt-5.4", "contextWindow": 272000, "maxTokens": 128000,
		  "cost": {"input": 1, "tiers": [{"inputTokensAbove": 272000, "input": 2}]}}`,
	}
	catalog := fstest.MapFS{".manifest.json": {Data: []byte(`{"generatedAt": "2031-05-09T00:00:00Z"}`)}}
	for _, v := range vendors {
		models, found := modelsByVendor[v.catalogName]
		if !found {
			models = `"a": {"type": "chat", "id": "router", "contextWindow": 7, "maxTokens": 7, "cost": {"input": -1}}`
		}
		catalog[v.catalogName+".json"] = &fstest.MapFile{Data: []byte(`{"api": {` + models + `}}`)}
	}
	return catalog
}

func TestTableMergesItsSources(t *testing.T) {
	var report strings.Builder
	table, err := updateTable(previousTable, newTestCatalog(), []byte(referenceJSON), &report)
	if err != nil || !strings.Contains(table, "\n# May 2031\nmodel,") {
		t.Fatalf("error %v, table:\n%s", err, table)
	}
	const expectedReport = "xai/repriced: input_cost_per_token is 4 in pi-ai and 1 in genai-prices\n"
	if report.String() != expectedReport {
		t.Errorf("the report is %q, expected %q", report.String(), expectedReport)
	}
	rows, _ := parseTable(table)
	for _, c := range []struct {
		name, key string
		expected  priceRow
	}{
		{name: "unlisted model is retained", key: "retired", expected: priceRow{
			contextColumn: 900, inputColumn: 1e-6, outputColumn: 2e-6,
		}},
		{name: "new price discards stale rates", key: "xai/repriced", expected: priceRow{
			contextColumn: 500, toolsColumn: 1, inputColumn: 4e-6, outputColumn: 8e-6,
		}},
		{name: "unchanged price merges the rates", key: "xai/unchanged", expected: priceRow{
			contextColumn: 500, outputLimitColumn: 50, toolsColumn: 1, inputColumn: 1e-6, outputColumn: 2e-6,
			inputColumn + "_priority": 3e-6, inputColumn + "_above_200k_tokens": 5e-6,
		}},
		{name: "surcharges", key: "claude-haiku-9", expected: priceRow{
			contextColumn: 500, outputLimitColumn: 50, toolsColumn: 1, inputColumn: 1e-6, outputColumn: 5e-6,
			cacheWriteColumn: 1.25e-6, hourCacheWriteColumn: 2e-6, searchColumn: 0.01,
			"provider_specific_entry.us": 1.1,
		}},
		{name: "threshold is not the limit", key: "gpt-5.4", expected: priceRow{
			contextColumn: 922_000, outputLimitColumn: 128_000, toolsColumn: 1, inputColumn: 1e-6,
			inputColumn + "_above_272k_tokens": 2e-6,
		}},
		{name: "image model", key: "gpt-image-9", expected: priceRow{
			inputColumn: 5e-6, outputColumn: 4e-5, imageOutputColumn: 4e-5,
		}},
		{name: "unknown price", key: "bedrock/router", expected: priceRow{contextColumn: 7, toolsColumn: 1}},
		{name: "not a chat model", key: "xai/image"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if !maps.Equal(rows[c.key], c.expected) {
				t.Errorf("row %s is %v, expected %v", c.key, rows[c.key], c.expected)
			}
		})
	}
	if repeated, _ := updateTable(table, newTestCatalog(), []byte(referenceJSON), &report); repeated != table {
		t.Errorf("a second update changed the table to:\n%s", repeated)
	}
}

func TestCatalogWithoutChatModelsIsAnError(t *testing.T) {
	catalog := newTestCatalog()
	catalog["groq.json"].Data = []byte(`{}`)
	_, err := updateTable(previousTable, catalog, []byte(referenceJSON), new(strings.Builder))
	if err == nil || !strings.Contains(err.Error(), "groq.json contains no chat model") {
		t.Errorf("the error is %v, expected an error that contains groq.json", err)
	}
}
