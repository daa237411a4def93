package main

import (
	"slices"
	"strings"
	"testing"
)

// This file tests the generated help text.

func TestHelpListsEachCommandOnceUnderItsSection(t *testing.T) {
	var headings, actual, expected []string
	for _, line := range formatHelpOverview() {
		if heading, isHeading := strings.CutSuffix(line, ":"); isHeading {
			headings = append(headings, heading)
		} else if c := findCommand(strings.Fields(line)); c != nil {
			actual = append(actual, headings[len(headings)-1]+": "+c.name)
		}
	}
	for _, c := range listCommands() {
		if !c.isAlias {
			expected = append(expected, string(c.section)+": "+c.name)
		}
	}
	assertEqual(t, "headings", headings, []string{"Commands", "Providers", "Secrets", "Azure", "Other", "Examples"})
	assertEqual(t, "commands", actual, expected)
}

func TestHelpListsEachOptionOnce(t *testing.T) {
	for _, c := range listCommands() {
		t.Run(c.name, func(t *testing.T) {
			for _, o := range c.options() {
				rows := slices.DeleteFunc(c.formatHelp(), func(line string) bool {
					return !strings.Contains(line, o.name+" ") || !strings.Contains(line, o.help)
				})
				assertEqual(t, "rows for "+o.name, len(rows), 1)
			}
		})
	}
}
