package main

import (
	"os"
	"path/filepath"
	"testing"
)

// This file tests that a version 1 file of saved answers remains readable.

func TestVersion1AnswersFileLoadsWithoutDataLoss(t *testing.T) {
	fixture, err := os.ReadFile("testdata/answers/v1.json")
	requireNoError(t, err)
	t.Setenv("PKS_HOME", t.TempDir())
	path := filepath.Join(os.Getenv("PKS_HOME"), answersFileName)
	requireNoError(t, os.WriteFile(path, fixture, 0o600))

	file, err := readAnswersFile()
	requireNoError(t, err)
	enabled, disabled := true, false
	assertEqual(t, "answers", file.Tools, map[string]toolAnswers{"/opt/tools/notes": {
		"chat": {Provider: "openai", OptionIndex: 1, Models: map[string]map[string]string{
			"anthropic": {"fast": "small", "main": "large"}, "openai": {"main": "local/mine"},
		}, PinnedModels: []string{"local/mine"}},
		"chat#2": {Enabled: &enabled},
		"voice":  {Enabled: &disabled},
	}})

	requireNoError(t, updateAnswersFile(func(f *answersFile) {
		f.merge("/opt/tools/notes", toolAnswers{"chat": {}, "new": {}})
	}))
	rewritten, err := readAnswersFile()
	requireNoError(t, err)
	assertEqual(t, "file after merging empty answers", rewritten, file)
}
