package main

import (
	"context"
	"os"
	"slices"
	"strings"
)

// This file implements pks models and pks foundry models.

type modelsOptions struct {
	providerNames []string
	role          string
	query         modelQuery
}

func runModelsCommand(call *invocation) error { return showModels(call, call.models.providerNames) }

func runFoundryModelsCommand(call *invocation) error {
	return showModels(call, []string{kindFoundry.name})
}

// showModels prints the models of the providers in names, or of all providers if names is empty.
func showModels(call *invocation, names []string) error {
	providers, err := loadReachableProviders()
	if err == nil && len(names) > 0 {
		providers, err = providers.filterByNames(names, providers.resolveArgument)
	}
	if err != nil {
		return err
	}
	if len(providers) == 0 {
		return providers.newNoProvidersError()
	}

	c := newCatalog(providers)
	prices, err := loadPrices("")
	if err != nil {
		warnf("%s", formatErrorWithHints(err))
		prices = &priceList{}
	}
	c.setPrices(prices)
	stopProgress := showProgress(func() string { return "Listing " + strings.Join(c.listPendingProviders(), ", ") })
	merged, failures := c.mergeListings(context.Background())
	stopProgress()
	if merged == nil {
		return &commandError{
			exitCode: exitFailure, message: "catalog unavailable: no provider could be listed",
			details: failures, hints: []string{"pks doctor checks each provider"},
		}
	}
	models := merged.models
	if call.models.role != "" {
		models = slices.DeleteFunc(models, func(m model) bool {
			return !slices.Contains(m.PKS.Roles, call.models.role)
		})
	}

	query := call.models.query
	query.words = call.args
	models = query.search(models)

	if call.json {
		err = printJSON(encodeOpenAICatalog(models))
	} else {
		err = printModelTable(models, !query.isEmpty())
	}
	for _, failure := range failures {
		warnf("could not list %s", failure)
	}
	return err
}

// A modelColumn is one column of the model table.
type modelColumn struct {
	heading    string
	formatCell func(*model) string
}

var (
	identityColumns = []modelColumn{
		{"Model", formatRouteCell},
		{"Provider", func(m *model) string { return m.PKS.Provider }},
		{"Modality", func(m *model) string { return m.Architecture.Modality }},
	}
	stateColumns = []modelColumn{
		{"Status", func(m *model) string { return m.PKS.Status }},
		{"Enabled", formatEnabledCell},
		{"Roles", func(m *model) string { return strings.Join(m.PKS.Roles, ",") }},
	}
	searchColumns = []modelColumn{{contextLengthHeading, formatContextLengthCell}, {priceHeading, formatPriceCell}}
)

// printModelTable prints models. If isSearchResult is set, the table always includes the context length and price
// columns. Otherwise it includes them only if the terminal is wide enough.
func printModelTable(models []model, isSearchResult bool) error {
	width, isTerminal := getTerminalWidth(os.Stdout)
	fitsTerminal := func(columns []modelColumn) bool {
		isTooWide := func(line string) bool { return measureDisplayWidth(line) > width }
		return !slices.ContainsFunc(formatTable(buildModelRows(models, columns), 0), isTooWide)
	}
	columns := slices.Concat(identityColumns, stateColumns)
	switch {
	case isSearchResult:
		if isTerminal && !fitsTerminal(slices.Concat(columns, searchColumns)) {
			defaultEntry := &model{PKS: modelMetadata{Status: statusAvailable, Enabled: true}}
			columns = slices.Concat(identityColumns,
				slices.DeleteFunc(slices.Clone(stateColumns), func(c modelColumn) bool {
					return c.hasOnlyValue(models, c.formatCell(defaultEntry))
				}))
		}
		columns = append(columns, searchColumns...)
	case isTerminal:
		for _, column := range searchColumns {
			if extended := append(slices.Clip(columns), column); !column.hasOnlyValue(models, "") &&
				fitsTerminal(extended) {
				columns = extended
			}
		}
	}
	if len(models) == 0 {
		defer infof("no models were found")
	}
	return printTable(buildModelRows(models, columns))
}

func (c modelColumn) hasOnlyValue(models []model, value string) bool {
	return !slices.ContainsFunc(models, func(m model) bool { return c.formatCell(&m) != value })
}

func buildModelRows(models []model, columns []modelColumn) [][]string {
	cells := make([]string, 0, (len(models)+1)*len(columns))
	for _, column := range columns {
		cells = append(cells, column.heading)
	}
	for i := range models {
		for _, column := range columns {
			cells = append(cells, column.formatCell(&models[i]))
		}
	}
	return slices.Collect(slices.Chunk(cells, len(columns)))
}

func formatRouteCell(m *model) string {
	if m.PKS.Default {
		return m.PKS.Route + " ★"
	}
	return m.PKS.Route
}

func formatEnabledCell(m *model) string {
	if m.PKS.Enabled {
		return "yes"
	}
	return "no"
}
