package main

import (
	"fmt"
	"time"
)

// This file implements pks budget, which prints, stores and removes the budget that all runs share.

func runBudgetCommand(*invocation) error {
	if err := checkHistoryIsVisible(); err != nil {
		return err
	}
	stored, err := readStore()
	if err != nil {
		return err
	}
	b, source, err := budget{}.applyDefaults(stored.Budget)
	if err != nil {
		return err
	}
	var lines []string
	switch {
	case b.isSet():
		remainder, err := b.describeRemainder(time.Now())
		if err != nil {
			return err
		}
		lines = []string{fmt.Sprintf("The budget is %s, %s.", b, source), remainder}
	case source == "":
		lines = []string{"No budget is set. To store a budget: pks budget set 20/day"}
	default:
		lines = []string{budgetVariable + " disables the budget."}
	}
	if stored.Budget != "" && source != storedBudgetSource {
		lines = append(lines, budgetVariable+" overrides the stored budget of $"+stored.Budget+".")
	}
	return printLines(lines...)
}

func runBudgetSetCommand(call *invocation) error {
	b, err := parseBudget(call.args[0])
	if err != nil {
		return newUsageError(err.Error(), call.command.helpHint())
	}
	if !b.isSet() {
		return runBudgetClearCommand(call)
	}
	return storeBudget(fmt.Sprintf("%v/%s", b.limit, b.period),
		fmt.Sprintf("stored a budget of %s, which applies to subsequent runs", b))
}

func runBudgetClearCommand(*invocation) error { return storeBudget("", "the stored budget is cleared") }

func storeBudget(text, confirmation string) error {
	if err := checkHistoryIsVisible(); err != nil {
		return err
	}
	err := updateStore(func(stored *store) error {
		if stored.Budget == text {
			return errUnchanged
		}
		stored.Budget = text
		return nil
	})
	if err != nil {
		return err
	}
	infof("%s", confirmation)
	if getenv(budgetVariable) != "" {
		warnf("%s is set in the environment, and overrides the stored budget", budgetVariable)
	}
	return nil
}
