package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"unicode/utf8"
)

// This file stores the answers to the prompts of pks exec for reuse in later runs.

// An answersFile is the content of answers.json, documented in docs/reference.md. Increment answersVersion for any
// change that an older pks version would discard or parse incorrectly.
type answersFile struct {
	Version int                    `json:"version"`
	Tools   map[string]toolAnswers `json:"tools"` // The key is the result of buildToolKey.
}

const (
	answersVersion  = 1
	answersFileName = "answers.json"
)

// toolAnswers maps a normalized capability ID to its saved answer.
type toolAnswers map[string]savedAnswer

// A savedAnswer contains the answers for one capability. A field is empty if pks did not prompt for it or if an option
// set it.
type savedAnswer struct {
	Enabled  *bool  `json:"wanted,omitempty"`
	Provider string `json:"provider,omitempty"`
	// OptionIndex is a zero-based index into the options that match Provider.
	OptionIndex int `json:"offer,omitempty"`
	// Models is keyed by provider and then by role, because a model name is not valid for another provider selected
	// by an option.
	Models map[string]map[string]string `json:"models,omitempty"`
	// PinnedModels lists the models whose prefix selects another provider.
	PinnedModels []string `json:"pins,omitempty"`
}

func (a savedAnswer) isEnabled() bool { return a.Enabled != nil && *a.Enabled }

func (a *savedAnswer) setModel(provider, role, id string) {
	if a.Models == nil {
		a.Models = map[string]map[string]string{}
	}
	if a.Models[provider] == nil {
		a.Models[provider] = map[string]string{}
	}
	a.Models[provider][role] = id
}

// merge adds newAnswers to the entry for tool. It preserves the fields that are empty in newAnswers, because a
// concurrent run may have saved them.
func (f *answersFile) merge(tool string, newAnswers toolAnswers) {
	if f.Tools[tool] == nil {
		f.Tools[tool] = toolAnswers{}
	}
	for id, newAnswer := range newAnswers {
		a := f.Tools[tool][id]
		a.Enabled = cmp.Or(newAnswer.Enabled, a.Enabled)
		if newAnswer.Provider != "" {
			a.Provider, a.OptionIndex = newAnswer.Provider, newAnswer.OptionIndex
		}
		a.PinnedModels = removeDuplicates(append(a.PinnedModels, newAnswer.PinnedModels...))
		for provider, models := range newAnswer.Models {
			for role, model := range models {
				a.setModel(provider, role, model)
			}
		}
		if a.Enabled != nil || a.Provider != "" || a.Models != nil {
			f.Tools[tool][id] = a
		}
	}
}

// buildToolKey returns the absolute path of the tool. It does not resolve symbolic links, because an upgrade changes
// a link's target and several tools may share one target.
func buildToolKey(child childSpec) string {
	path := cmp.Or(child.path, child.command[0])
	if absolutePath, err := filepath.Abs(path); err == nil {
		path = absolutePath
	}
	if !utf8.ValidString(path) { // JSON encoding would replace the invalid bytes.
		return strconv.Quote(path)
	}
	return path
}

func formatForgetHint(executable string) string {
	return "pks exec --forget " + joinShellArguments(executable)
}

func loadAnswers(child childSpec) (toolAnswers, error) {
	file, err := readAnswersFile()
	if err != nil || len(file.Tools) == 0 {
		return nil, err
	}
	return file.Tools[buildToolKey(child)], nil
}

// saveAnswers stores answers for the tool. A write error is reported but does not fail the launch.
func saveAnswers(child childSpec, answers toolAnswers) {
	if err := updateAnswersFile(func(file *answersFile) { file.merge(buildToolKey(child), answers) }); err != nil {
		infof("the answers could not be saved, and apply to this run only: %v", err)
	}
}

func deleteAnswers(child childSpec) error {
	saved, err := loadAnswers(child)
	tool := buildToolKey(child)
	switch {
	case err != nil:
		return err
	case saved == nil:
		infof("no answers are saved for %s", tool)
		return nil
	case child.dryRun:
		infof("without --dry-run, this deletes the answers for %s", tool)
		return nil
	}
	if err := updateAnswersFile(func(file *answersFile) { delete(file.Tools, tool) }); err != nil {
		return err
	}
	infof("deleted the answers for %s", tool)
	return nil
}

// readAnswersFile reads answers.json. An unusable file is an error, because ignoring it could send a tool's requests
// to a different provider.
func readAnswersFile() (*answersFile, error) {
	file := &answersFile{Tools: map[string]toolAnswers{}}
	dir, err := findStoreDir()
	if err != nil {
		return file, nil
	}
	path := filepath.Join(dir, answersFileName)
	if _, err := os.Lstat(path); err != nil { // A service account often cannot access its home directory.
		return file, nil
	}
	data, err := readPrivateFile(path)
	if err != nil {
		return nil, newCommandError("cannot read the saved answers: "+err.Error(),
			"repair "+path+", or rename the file")
	}
	// Version is decoded even if a newer format changes the type of Tools.
	err = cmp.Or(checkUTF8("the file", data), json.Unmarshal(trimBOM(data), file))
	if file.Version > answersVersion {
		const format = "the saved answers in %s have format %d, which is newer than this pks supports (%d)"
		return nil, newCommandError(fmt.Sprintf(format, path, file.Version, answersVersion), "upgrade pks")
	}
	if err == nil && (file.Version < 1 || file.Tools == nil) {
		err = errors.New(`missing field "version" or "tools"`)
	}
	if err != nil {
		return nil, newCommandError(fmt.Sprintf("the saved answers in %s are invalid: %v", path, err),
			"correct the file, or rename it and answer each tool's prompts again")
	}
	return file, nil
}

// updateAnswersFile rereads the file, applies update and writes the result, while holding the store's lock.
func updateAnswersFile(update func(*answersFile)) error {
	dir, lock, err := lockStoreDir()
	if err != nil {
		return err
	}
	defer lock.Close()

	file, err := readAnswersFile()
	if err != nil {
		return err
	}
	update(file)
	file.Version = answersVersion
	data, err := json.MarshalIndent(file, "", "  ")
	if err == nil {
		err = replaceFileAtomically(filepath.Join(dir, answersFileName), append(data, '\n'))
	}
	if err != nil {
		return newStoreWriteError(dir, err)
	}
	return nil
}
