// Prices updates the built-in pks table of prices and token limits, and reports the rates that differ between its two
// sources.
//
//	go run . PI_AI_DATA_DIRECTORY GENAI_PRICES_JSON TABLE_CSV
//
// update.sh downloads the sources and runs this program. pi-ai is the primary source. genai-prices is the cross-check,
// and supplies the rates missing from pi-ai. The row of a model that neither source lists is retained.
package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "prices:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 3 {
		return errors.New("expected the arguments PI_AI_DATA_DIRECTORY GENAI_PRICES_JSON TABLE_CSV")
	}
	referenceJSON, err := os.ReadFile(args[1])
	if err != nil {
		return err
	}
	previousTable, err := os.ReadFile(args[2])
	if err != nil {
		return err
	}
	table, err := updateTable(string(previousTable), os.DirFS(args[0]), referenceJSON, os.Stdout)
	if err != nil {
		return err
	}
	return os.WriteFile(args[2], []byte(table), 0o644)
}

// A vendor maps a provider's names in the two sources to the provider's table key prefixes, which follow LiteLLM's
// naming.
type vendor struct {
	catalogName, referenceName string
	keyPrefixes                []string
	// If hasMediaModels is set, the table includes the image and audio models, which only genai-prices lists.
	hasMediaModels bool
}

var vendors = []vendor{
	{catalogName: "amazon-bedrock", referenceName: "aws", keyPrefixes: []string{"bedrock/"}},
	{catalogName: "anthropic", referenceName: "anthropic", keyPrefixes: []string{""}},
	{catalogName: "azure", referenceName: "azure", keyPrefixes: []string{"azure/"}},
	{catalogName: "cerebras", referenceName: "cerebras", keyPrefixes: []string{"cerebras/"}},
	{catalogName: "deepseek", referenceName: "deepseek", keyPrefixes: []string{"deepseek/"}},
	{catalogName: "fireworks", referenceName: "fireworks", keyPrefixes: []string{"fireworks_ai/"}},
	{catalogName: "google", referenceName: "google", keyPrefixes: []string{"gemini/", ""}, hasMediaModels: true},
	{catalogName: "google-vertex", referenceName: "google", keyPrefixes: []string{"vertex_ai/"}},
	{catalogName: "groq", referenceName: "groq", keyPrefixes: []string{"groq/"}},
	{catalogName: "mistral", referenceName: "mistral", keyPrefixes: []string{"mistral/"}},
	{catalogName: "moonshotai", referenceName: "moonshotai", keyPrefixes: []string{"moonshot/"}},
	{catalogName: "nvidia", keyPrefixes: []string{"nvidia_nim/"}},
	{catalogName: "openai", referenceName: "openai", keyPrefixes: []string{""}, hasMediaModels: true},
	{catalogName: "openrouter", referenceName: "openrouter", keyPrefixes: []string{"openrouter/"}},
	{catalogName: "together", referenceName: "together", keyPrefixes: []string{"together_ai/"}},
	{catalogName: "xai", referenceName: "x-ai", keyPrefixes: []string{"xai/"}},
}

// updateTable returns previousTable updated from pi-ai's catalog and genai-prices' referenceJSON. It writes one line
// to report for each model whose rates differ between the two sources.
func updateTable(previousTable string, catalog fs.FS, referenceJSON []byte, report io.Writer) (string, error) {
	rows, err := parseTable(previousTable)
	if err != nil {
		return "", err
	}
	date, err := readCatalogDate(catalog)
	if err != nil {
		return "", err
	}
	references, err := parseReferences(referenceJSON, date)
	if err != nil {
		return "", fmt.Errorf("genai-prices: %w", err)
	}
	for _, v := range vendors {
		current, err := readCatalogRows(catalog, v.catalogName)
		if err != nil {
			return "", err
		}
		reference := references[v.referenceName]
		for _, id := range slices.Sorted(maps.Keys(current)) {
			if mismatches := listRateMismatches(current[id], reference[id]); len(mismatches) > 0 {
				fmt.Fprintf(report, "%s/%s: %s\n", v.catalogName, id, strings.Join(mismatches, "; "))
			}
			current[id] = reconcileRates(id, current[id], reference[id])
		}
		for id, row := range reference {
			if v.hasMediaModels && current[id] == nil && row[imageOutputColumn]+row[audioOutputColumn] > 0 {
				current[id] = row
			}
		}
		for id, row := range current {
			for _, prefix := range v.keyPrefixes {
				rows[prefix+id] = mergeRows(id, rows[prefix+id], row)
			}
		}
	}
	for key, row := range rows {
		applySurcharges(key, row)
	}
	return formatTable(rows, date)
}

// listRateMismatches describes each rate that both rows define with different values, in dollars per million tokens.
func listRateMismatches(row, reference priceRow) (mismatches []string) {
	for _, column := range slices.Sorted(maps.Keys(row)) {
		if reference[column] > 0 && !isSameRate(row[column], reference[column]) {
			mismatches = append(mismatches, fmt.Sprintf("%s is %.6g in pi-ai and %.6g in genai-prices",
				column, row[column]*1e6, reference[column]*1e6))
		}
	}
	return mismatches
}

// reconcileRates returns row with the additional rates of reference, if both have the same base rates. For a model in
// preferredReferenceIDs, reference replaces the rates.
func reconcileRates(id string, row, reference priceRow) priceRow {
	if reference != nil && slices.Contains(preferredReferenceIDs, id) {
		maps.Copy(row, reference)
	}
	if !row.hasSameBaseRates(reference) {
		return row
	}
	merged := maps.Clone(reference)
	maps.Copy(merged, row)
	return merged
}

// mergeRows returns current, extended with the values of previous that are absent from the sources and still valid.
func mergeRows(id string, previous, current priceRow) priceRow {
	merged := priceRow{}
	for column, value := range previous {
		isSurcharge := strings.HasSuffix(column, "_flex") || strings.HasSuffix(column, "_priority") ||
			column == fastColumn
		isIndependent := column == searchColumn || column == contextColumn || column == outputLimitColumn
		if isIndependent || current[inputColumn] == 0 || isSurcharge && current.hasSameBaseRates(previous) {
			merged[column] = value
		}
	}
	maps.Copy(merged, current)
	if inputLimit := findOpenAIInputLimit(id, current); inputLimit > 0 {
		merged[contextColumn] = inputLimit
	}
	return merged
}
