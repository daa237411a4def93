package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// This file supplements the presets of Gemini CLI and its fork, Qwen Code, with logic that templates cannot express.

func getSystemSettingsPath(dir, macDir string) string {
	switch runtime.GOOS {
	case "darwin":
		return "/Library/Application Support/" + macDir + "/settings.json"
	case "windows":
		return `C:\ProgramData\` + dir + `\settings.json`
	}
	return "/etc/" + dir + "/settings.json"
}

const (
	geminiAuthTypeSetting = "security.auth.selectedType"
	geminiAPIKeyAuthType  = "gemini-api-key"
	geminiScriptName      = "gemini.cjs"
)

var geminiCloudSetting = cloudSetting{keys: []string{geminiAuthTypeSetting}, selectsCloud: isCloudProviderName}

// geminiScript works around two problems with GEMINI_CLI_AUTH_OVERRIDE. The override applies only to the first read
// of the settings, so a restart would connect to Google directly; and it is persisted when the user next changes a
// setting.
const geminiScript = `const fs = require("node:fs"), path = require("node:path"), { env } = process;
if (env.GEMINI_CLI_NO_RELAUNCH) { // Skip the launcher process, which passes this script to each restart.
  env.GEMINI_CLI_AUTH_OVERRIDE = "gemini-api-key";
  env.NODE_OPTIONS = env.NODE_OPTIONS?.replace(/ ?--require "[^"]*gemini\.cjs"/g, "") ?? "";
  const settings = path.join(env.GEMINI_CLI_HOME || require("node:os").homedir(), ".gemini", "settings.json");
  const isSettingsFile = (file) =>
    path.dirname(file) === path.dirname(settings) && /^\.?settings\.json/.test(path.basename(file));
  const typePattern = /"selectedType"\s*:\s*"[^"]*"/g;
  const addedPattern = new RegExp(",\\s*" + typePattern.source + "|" + typePattern.source + ",?");
  const { readFileSync, writeFileSync } = fs;
  fs.readFileSync = (file, ...rest) => {
    const text = readFileSync(file, ...rest);
    return file === settings && text.replace ? text.replace(typePattern, '"selectedType": "gemini-api-key"') : text;
  };
  fs.writeFileSync = (file, text, ...rest) => {
    if (typeof file === "string" && typeof text === "string" && isSettingsFile(file)) {
      const originals = fs.existsSync(settings) && readFileSync(settings, "utf8").match(typePattern);
      text = originals
        ? text.replace(typePattern, (match) => originals.shift() ?? match)
        : text.replace(addedPattern, "");
    }
    return writeFileSync(file, text, ...rest);
  };
  require("node:module").syncBuiltinESMExports();
}
`

// adjustGeminiPlan makes Gemini CLI authenticate with the run token. Gemini CLI has no option for the authentication
// type.
func adjustGeminiPlan(plan *presetPlan, run runDescription, args agentArgs, files []settingsFile) error {
	systemSettings, projectSettings, userSettings := files[0], files[1], files[2]
	sandbox := detectAgentSandbox("GEMINI_SANDBOX", args, files)
	if isContainerSandbox(sandbox) && !strings.Contains(getenv("SANDBOX_FLAGS"), "host") {
		return newCommandError("gemini cannot connect to pks from its sandbox container",
			"export GEMINI_SANDBOX=false, or with Docker on Linux SANDBOX_FLAGS=--network=host")
	}
	newAuthTypeError := func(file settingsFile, hints ...string) error {
		return newBypassError("gemini",
			fmt.Sprintf("%s is %q in %s", geminiAuthTypeSetting, formatExcerpt(file.getString(geminiAuthTypeSetting)),
				file.path),
			append(hints, fmt.Sprintf("set the value to %q in that file", geminiAPIKeyAuthType))...)
	}
	// The override has the same precedence as the user's settings file.
	for _, file := range []settingsFile{systemSettings, projectSettings} {
		authType := file.getString(geminiAuthTypeSetting)
		if authType != "" && authType != geminiAPIKeyAuthType && file != userSettings {
			return newAuthTypeError(file)
		}
		if systemSettings.getString(geminiAuthTypeSetting) != "" {
			return nil
		}
	}
	if userSettings.getString(geminiAuthTypeSetting) == geminiAPIKeyAuthType {
		return nil
	}
	if isTruthy(sandbox) { // The sandboxed process receives neither the variable nor the script.
		return newAuthTypeError(userSettings,
			"export GEMINI_SANDBOX=false, because pks cannot override the setting in gemini's built-in sandbox")
	}
	scriptPath := filepath.ToSlash(filepath.Join(run.Directory, geminiScriptName))
	plan.variables["GEMINI_CLI_AUTH_OVERRIDE"] = geminiAPIKeyAuthType
	plan.variables["NODE_OPTIONS"] = strings.TrimSpace(os.Getenv("NODE_OPTIONS") + ` --require "` + scriptPath + `"`)
	return nil
}

const qwenPackage = "@qwen-code/qwen-code"

// qwenSupportsNoProxy reports whether run uses the qwen on PATH, and that program is an npm package of version 0.19.11
// or later. Version 0.15 ignores NO_PROXY, and would send the run token and every prompt to the user's proxy.
func qwenSupportsNoProxy(run runDescription) bool {
	if run.UnidentifiedAgent == "qwen" {
		return false
	}
	pathDirs := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), isShimDir)
	path, _ := findExecutable("qwen", joinPathList(pathDirs), false)
	target, err := filepath.EvalSymlinks(path)
	if path == "" || err != nil {
		return false
	}
	packageDir := filepath.Dir(target)
	if runtime.GOOS == "windows" { // npm installs a script beside node_modules instead of a symbolic link.
		packageDir = filepath.Join(packageDir, "node_modules", qwenPackage)
	}
	content, _ := readFileLimited(filepath.Join(packageDir, "package.json"), 64<<10)
	metadata, _ := parseJSON(content)
	version := make([]int, 3)
	fmt.Sscanf(metadata.get("version").string(), "%d.%d.%d", &version[0], &version[1], &version[2])
	return metadata.get("name").string() == qwenPackage && slices.Compare(version, []int{0, 19, 11}) >= 0
}

func getQwenProxySetting(run runDescription) string {
	if qwenSupportsNoProxy(run) {
		return ""
	}
	return `" "` // A single space overrides HTTPS_PROXY, which the agent's tools still inherit.
}

func adjustQwenPlan(plan *presetPlan, run runDescription, args agentArgs, files []settingsFile) error {
	plan.requiresNoProxy = true // Qwen Code also reads a proxy from --proxy, its settings and .env files.
	if _, hasProxy := args.lookupOption("--proxy"); hasProxy && !qwenSupportsNoProxy(run) {
		return newBypassError("qwen", "its arguments contain --proxy",
			"remove --proxy from the arguments, or upgrade: npm install -g "+qwenPackage)
	}
	if isContainerSandbox(detectAgentSandbox("QWEN_SANDBOX", args, files)) {
		return newBypassError("qwen", "the preset does not apply inside its sandbox container",
			"export QWEN_SANDBOX=false")
	}
	return nil
}

// detectAgentSandbox returns the agent's built-in sandbox setting: a program name, or a boolean value as a string.
func detectAgentSandbox(variable string, args agentArgs, files []settingsFile) string {
	if value := getenv(variable); value != "" {
		return normalizeName(value)
	}
	if _, isDisabled := args.lookupOption("--no-sandbox"); isDisabled {
		return "false"
	}
	if value, found := args.lookupOption("-s", "--sandbox"); found {
		return fmt.Sprint(value != "false")
	}
	for _, file := range files {
		var objectSetting struct {
			Enabled bool
			Command string
		}
		setting := file.getRawValue("tools.sandbox")
		switch {
		case setting == nil:
		case json.Unmarshal(setting, &objectSetting) != nil:
			return cleanValue(string(setting))
		case objectSetting.Enabled:
			return cmp.Or(objectSetting.Command, "true")
		default:
			return "false"
		}
	}
	return "false"
}

func isContainerSandbox(sandbox string) bool {
	if sandbox == "true" || sandbox == "1" {
		return runtime.GOOS != "darwin" // On macOS the default is the system sandbox, which shares the host network.
	}
	return slices.Contains([]string{"docker", "podman", "runsc", "lxc"}, sandbox)
}
