package main

import "strings"

// This file implements the terminal prompts of pks exec.

// terminalPrompts implements selectionPrompts. It is the only part of provider selection that uses the terminal.
type terminalPrompts struct {
	terminal         *prompter
	catalog          *catalog
	listModels       func(*provider) *listing
	hasShownListHint bool
}

func (t *terminalPrompts) confirmSavedAnswers(lines []string) (bool, error) {
	printStderr(append([]string{"Saved answers:"}, indentLines(lines)...)...)
	return t.terminal.promptYesNo("Use these?", true)
}

func (t *terminalPrompts) confirmOptionalCapability(c capability, suggestion bool) (bool, error) {
	return t.terminal.promptYesNo("Use the optional capability "+formatLabel(c.ID, c.Description)+"?", suggestion)
}

func (t *terminalPrompts) promptProvider(c capability, candidates []binding, defaultIndex int) (int, error) {
	var items []menuItem
	for _, candidate := range candidates {
		items = append(items, menuItem{candidate.name, formatExcerpt(candidate.option.Description)})
	}
	return t.terminal.promptChoice("Provider for "+formatLabel(c.ID, c.Description)+":", items, defaultIndex)
}

func (t *terminalPrompts) promptModel(p *provider, role modelRole, suggestion string) (string, error) {
	if role.Hint != "" {
		printStderr("Hint: " + formatExcerpt(role.Hint))
	}
	promptText := "Model for " + formatLabel(role.Role, role.Description)
	if p != nil && !t.hasShownListHint {
		t.hasShownListHint = true
		printStderr("Type ? for a list of the provider's models, or ?WORD to search them.")
	}
	for {
		id, err := t.terminal.promptText(promptText, suggestion)
		searchText, isSearch := strings.CutPrefix(id, "?")
		if !isSearch || p == nil || err != nil {
			return id, err
		}
		t.printModels(p, modelQuery{words: strings.Fields(searchText)})
	}
}

// printModels prints the models of p that match query. A listing error does not fail the launch, because the user may
// already know the model ID.
func (t *terminalPrompts) printModels(p *provider, query modelQuery) {
	switch modelListing := t.listModels(p); {
	case modelListing.err == errDryRun:
		printStderr("  " + errDryRun.Error() + "; pks models --provider " + p.name + " lists them")
	case modelListing.err != nil:
		warnf("could not list %s: %s", p.name, formatErrorWithHints(modelListing.err))
	case len(modelListing.models) == 0:
		printStderr("  " + p.name + " lists no model")
	default:
		printMatches(query.search(t.catalog.buildDisplayEntries(modelListing, nil)))
	}
}

func printMatches(models []model) {
	if len(models) == 0 {
		printStderr("  no model matches; type ? to list all models")
		return
	}
	rows := [][]string{{"  Model", "Modality", contextLengthHeading, priceHeading}}
	for _, m := range models {
		rows = append(rows,
			[]string{"  " + m.ID, m.Architecture.Modality, formatContextLengthCell(&m), formatPriceCell(&m)})
	}
	printStderr(formatTable(rows, 0)...)
}
