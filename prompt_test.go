package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// This file tests table formatting.

func TestOversizedCellIsNotTruncatedAndDoesNotPadOtherRows(t *testing.T) {
	oversizedCell := strings.Repeat("x", 100_000)
	for column := range 2 {
		t.Run(fmt.Sprint("column ", column), func(t *testing.T) {
			rows := [][]string{{"Model", "Kind", "On"}, {"a", "b", "c"}, {"a", "b", "c"}}
			rows[1][column] = oversizedCell
			lines := formatTable(rows, 0)
			assertEqual(t, "oversized row", strings.Fields(lines[1]), rows[1])
			assertEqual(t, "other rows", slices.Delete(lines, 1, 2), []string{"Model  Kind  On", "a      b     c"})
		})
	}
}
