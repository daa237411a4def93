package main

import (
	"cmp"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// This file persists the choices that Crush writes to the settings file of a launch, such as the selected model and
// the MCP sign-ins. The files are in the store directory, which every sandbox hides. The next launch collects the
// changes, because a shim cannot run code after Crush exits.

const (
	crushChoicesFileName = "choices.json"
	crushLaunchDirPrefix = "launch-"

	// These files are in each launch directory, next to crushConfigName.
	crushBaselineFileName = "baseline.json" // The baseline is the settings file as of the last collection.
	crushRunFileName      = "run"           // This file contains the path of the launch's run directory.
)

// writeCrushSettings writes settings, with the saved choices applied, to a new directory and returns its path. It
// returns "" if the store directory is not writable.
func writeCrushSettings(settings json.RawMessage, runDir string) (launchDir string) {
	storeDir, err := findStoreDir()
	if err != nil {
		return ""
	}
	dir := filepath.Join(storeDir, "crush")
	lock, err := lockStorageFile(filepath.Join(dir, "lock"))
	if err != nil {
		return ""
	}
	defer lock.Close()
	choices, err := collectCrushChoices(dir)
	if err != nil {
		return ""
	}
	if launchDir, err = os.MkdirTemp(dir, crushLaunchDirPrefix); err != nil {
		return ""
	}
	settings = applyCrushChoices(settings, choices)
	for name, content := range map[string][]byte{
		crushConfigName: settings, crushBaselineFileName: settings, crushRunFileName: []byte(runDir),
	} {
		if os.WriteFile(filepath.Join(launchDir, name), content, 0o600) != nil {
			os.RemoveAll(launchDir)
			return ""
		}
	}
	return launchDir
}

// collectCrushChoices adds the changes of each launch in dir to the saved choices, and returns the result. It removes
// the launch directories whose run has ended.
func collectCrushChoices(dir string) (json.RawMessage, error) {
	choicesPath := filepath.Join(dir, crushChoicesFileName)
	choices, _ := os.ReadFile(choicesPath)
	for _, launchDir := range listCrushLaunchDirs(dir) {
		// The run is checked before the settings are read, so that the last write of a launch is never deleted.
		runDir, _ := os.ReadFile(filepath.Join(launchDir, crushRunFileName))
		hasEnded := !pathExists(string(runDir)) || isStaleRunDir(string(runDir))
		baselinePath := filepath.Join(launchDir, crushBaselineFileName)
		baseline, _ := os.ReadFile(baselinePath)
		settings, _ := os.ReadFile(filepath.Join(launchDir, crushConfigName))
		if json.Valid(baseline) && json.Valid(settings) && !isSameJSON(baseline, settings) {
			walkCrushChanges(nil, baseline, settings, func(path []string, value json.RawMessage) {
				choices = setJSONPath(choices, path, value)
			})
			if err := replaceFileAtomically(choicesPath, choices); err != nil {
				return nil, err
			}
			replaceCacheFile(baselinePath, settings)
		}
		if hasEnded {
			os.RemoveAll(launchDir)
		}
	}
	return choices, nil
}

// listCrushLaunchDirs returns the launch directories in dir, sorted by the modification time of their settings.
func listCrushLaunchDirs(dir string) []string {
	modificationTimes := map[string]int64{}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		launchDir := filepath.Join(dir, entry.Name())
		if info, err := os.Stat(filepath.Join(launchDir, crushConfigName)); err == nil {
			modificationTimes[launchDir] = info.ModTime().UnixNano()
		}
	}
	return slices.SortedFunc(maps.Keys(modificationTimes), func(a, b string) int {
		return cmp.Compare(modificationTimes[a], modificationTimes[b])
	})
}

// applyCrushChoices returns settings with choices applied. It omits a selected model that settings does not list.
func applyCrushChoices(settings, choices json.RawMessage) json.RawMessage {
	type listedModel struct{ ID string }
	var models []listedModel
	json.Unmarshal(settingsFile{content: string(settings)}.getRawValue("providers.pks.models"), &models)
	walkCrushChanges(nil, nil, choices, func(path []string, value json.RawMessage) {
		if path[0] == "models" {
			var selection struct{ Provider, Model string }
			json.Unmarshal(value, &selection)
			if selection.Provider != agentProviderName || !slices.Contains(models, listedModel{selection.Model}) {
				return
			}
			value = setJSONPath(value, []string{"max_tokens"}, nil) // Each run computes the output limit.
		}
		settings = setJSONPath(settings, path, value)
	})
	return settings
}

// walkCrushChanges calls visit for each setting under path that differs between before and after. The value of a
// deleted setting is nil. A model selection is a single setting, and the providers are omitted, because each launch
// defines them.
func walkCrushChanges(path []string, before, after json.RawMessage, visit func(path []string, value json.RawMessage)) {
	if isSameJSON(before, after) || slices.Equal(path, []string{"providers"}) {
		return
	}
	var beforeMembers, afterMembers map[string]json.RawMessage
	json.Unmarshal(before, &beforeMembers)
	json.Unmarshal(after, &afterMembers)
	if isModelSelection := len(path) == 2 && path[0] == "models"; isModelSelection || afterMembers == nil {
		if len(path) > 0 {
			visit(path, after)
		}
		return
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(beforeMembers)), maps.Keys(afterMembers))
	for _, name := range removeDuplicates(names) {
		walkCrushChanges(append(slices.Clip(path), name), beforeMembers[name], afterMembers[name], visit)
	}
}
