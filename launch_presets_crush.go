package main

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
)

// This file defines the preset of Crush.

const (
	crushConfigName  = "crush.json"
	crushOutputLimit = 16_384
)

func newCrushPreset() preset {
	configPath := filepath.Join(getCrushConfigDir(), crushConfigName)
	dataPath := filepath.Join(getCrushDataDir(), crushConfigName)
	return preset{
		title: "Crush", mechanism: "a settings file",
		markers: []string{"@charmland/crush", "@charmland+crush"}, minBinaryBytes: 30 << 20,
		urlVariable: "OPENAI_BASE_URL", tokenVariable: "PKS_TOKEN",
		api: "openai-compat", messagesAPI: &messagesAPIConfig{api: "anthropic"},
		bypassOptions: []string{"--host", "-H"},
		nonModelCommands: []string{
			"completion", "dirs", "help", "login", "logs", "projects", "stats", "update-providers",
		},

		modelOptions: []string{"-m", "--model"}, usesProviderPrefix: true,
		modelSettings: []string{"models.large.provider/models.large.model"},
		settingsFiles: []string{dataPath, configPath},

		// In client/server mode, a server outside the run would send the requests.
		removedVariables: []string{"CRUSH_CLIENT_SERVER"},
		variables:        map[string]string{"CRUSH_DISABLE_DEFAULT_PROVIDERS": "1"},
		overlay: &settingsOverlay{
			variable: "CRUSH_GLOBAL_DATA", file: crushConfigName, replacedPath: dataPath,
			writePersistent: writeCrushSettings,
			settings: map[string]string{
				// These objects contain the user's credentials, which must not be copied.
				"providers": "{}", "mcp": "{}",

				"providers.pks": `{"type":"{api}","base_url":"{url}","api_key":"$PKS_TOKEN","models":{models}}`,

				"models.large":            `{"provider":"pks","model":{id:quoted}}`,
				"models.small":            `{"provider":"pks","model":{id:quoted}}`,
				"options.request_timeout": "{timeoutSeconds}",
			},
		},
		encodeModels:       encodeCrushModels,
		defaultOutputLimit: crushOutputLimit,
		adjustPlan:         adjustCrushPlan,
	}
}

// adjustCrushPlan disables the user's custom providers. It rejects a project configuration that selects a model,
// because the project configuration takes precedence over the overlay.
func adjustCrushPlan(plan *presetPlan, _ runDescription, args agentArgs, userFiles []settingsFile) error {
	projectFiles := readCrushProjectFiles(args)
	scriptPattern := regexp.MustCompile(`(?m)^\s*model\s+(large|small)\b`) // A crushrc file is a shell script.
	for _, file := range projectFiles {
		selectsModel := file.getRawValue("models.large") != nil || file.getRawValue("models.small") != nil
		if selectsModel || file.getRawValue("providers.pks") != nil || scriptPattern.MatchString(file.content) {
			return newBypassError("crush", file.path+" selects a model", "remove the model selection from that file")
		}
	}
	overlay := json.RawMessage(plan.overlayContent)
	for _, file := range slices.Concat(userFiles, projectFiles) {
		var providers map[string]json.RawMessage
		json.Unmarshal(file.getRawValue("providers"), &providers)
		delete(providers, agentProviderName)
		for name := range providers {
			overlay = setJSONPath(overlay, []string{"providers", name, "disable"}, json.RawMessage("true"))
		}
	}
	plan.overlayContent = string(overlay)
	return nil
}

// readCrushProjectFiles reads the configuration files in Crush's data directory for the project, and in each
// directory from its working directory up to the repository root.
func readCrushProjectFiles(args agentArgs) (files []settingsFile) {
	dir, _ := args.lookupOption("--cwd")
	if i := slices.Index(args, "-c"); i >= 0 && i+1 < len(args) { // lookupOption treats -c as Codex's option.
		dir = args[i+1]
	}
	dir, _ = filepath.Abs(dir)
	dataDir, _ := args.lookupOption("-D", "--data-dir")
	dataDir = cmp.Or(dataDir, filepath.Join(dir, ".crush"))
	files = append(files, readSettingsFile(filepath.Join(dataDir, crushConfigName)))
	for {
		for _, path := range joinPaths(dir, ".crushrc crushrc .crush.json crush.json") {
			files = append(files, readSettingsFile(path))
		}
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil || dir == filepath.Dir(dir) {
			return files
		}
		dir = filepath.Dir(dir)
	}
}

func getCrushConfigDir() string {
	return getEnvPath("CRUSH_GLOBAL_CONFIG", filepath.Join(getUserConfigDir(), "crush"))
}

func getCrushDataDir() string {
	dataHome := "~/.local/share"
	if runtime.GOOS == "windows" {
		dataHome = getenv("LOCALAPPDATA")
	}
	return getEnvPath("CRUSH_GLOBAL_DATA", filepath.Join(getEnvPath("XDG_DATA_HOME", dataHome), "crush"))
}
