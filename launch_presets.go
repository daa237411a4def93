package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// This file defines the fields of a preset and the table of coding agents.

// A preset describes how to detect and configure one agent.
type preset struct {
	agent
	title     string // title is the agent's product name.
	mechanism string // mechanism describes, for pks help, how the agent is configured to use pks.

	// These fields distinguish the agent from unrelated programs with the same name.
	markers []string // At least one marker occurs in the agent's path or launcher script.
	// minBinaryBytes is the minimum size of a standalone build, which bundles a JavaScript runtime.
	minBinaryBytes int64

	vendor        *providerKind      // The agent requests this vendor's models; if vendor is nil, pks selects a model.
	urlVariable   string             // The agent can use pks only if the run sets this variable.
	tokenVariable string             // The agent reads the run token from this variable.
	api           string             // api is the agent's name for the chat API, and the value of {api}.
	messagesAPI   *messagesAPIConfig // messagesAPI is nil if the agent supports only one API.

	// bypassVariables contains patterns for the SDK bypass variables that the agent reads if --keep-env retains them.
	bypassVariables  []string
	bypassOptions    []string // These options bypass pks. An entry without dashes is a subcommand or a -c setting.
	nonModelCommands []string // nonModelCommands send no model request, and are valid only as the first argument.

	// These fields list the sources of the agent's model name. The first source that specifies a model takes
	// precedence.
	modelOptions   []string
	providerOption string
	modelVariable  string   // pks also sets this variable to the upstream name of the model selected by --model.
	settingsFiles  []string // pks never writes these files. A file name may start with {profile}.
	profileOptions []string
	// settingsOption's value is JSON, or the path of a file that takes precedence over settingsFiles.
	settingsOption     string
	modelSettings      []string // modelSettings are keys in settingsFiles; a slash joins two keys.
	tiers              []tier   // The first tier is the default.
	builtInModel       string
	usesProviderPrefix bool     // If set, the agent names models PROVIDER/ID, with pks as the provider.
	modelSuffixes      []string // These suffixes may follow a model name but are not part of it.

	cloudSettings []cloudSetting

	// These fields configure the agent. Templates use the placeholders of buildTemplateValues; a template with a
	// missing value is omitted.
	removedVariables   []string
	variables          map[string]string
	defaultVariables   map[string]string // defaultVariables are set only if the user has not exported them.
	arguments          [][]string        // arguments are inserted before the user's arguments.
	files              map[string]string // files maps file names in the run directory to literal content.
	overlay            *settingsOverlay
	minContextLength   int64 // minContextLength is the minimum value of {compactionLimit}.
	defaultOutputLimit int64 // The agent uses this output limit unless pks sets one.

	// getProxySetting returns the JSON value of {proxy}, or "" to retain the user's proxy. It may be nil.
	getProxySetting func(runDescription) string

	// encodeModels returns the value of {models}. It is nil if the agent accepts no model list.
	encodeModels func([]modelDescription) []byte

	// adjustPlan applies the changes that templates cannot express.
	adjustPlan func(launchPlan *presetPlan, run runDescription, args agentArgs, files []settingsFile) error
}

// A tier is a model alias for /model and subagents. An environment variable maps the alias to a model.
type tier struct{ alias, variable, builtIn string }

// A messagesAPIConfig switches an agent from the chat API to Anthropic's Messages API. It is used for providers whose
// chat API is only a compatibility layer, without prompt caching or thinking signatures.
type messagesAPIConfig struct {
	api           string
	urlSuffix     string
	tokenVariable string // If tokenVariable is "", the preset's tokenVariable applies.
}

// A settingsOverlay is JSON that takes precedence over an agent's other settings. It is merged into the user's
// existing JSON from the same source.
type settingsOverlay struct {
	variable     string            // variable contains the JSON, or the path of file.
	file         string            // file is in the run directory and shared by the run; it may be "".
	replacedPath string            // replacedPath is the settings file that file replaces.
	settings     map[string]string // settings maps dotted keys to JSON templates.

	// If writePersistent is set, each launch has a separate file, and variable contains the file's directory. The
	// function writes the file to a directory in which the agent's changes persist, and returns the directory or "".
	writePersistent func(content json.RawMessage, runDir string) (dir string)
}

func (o *settingsOverlay) isPerLaunch() bool { return o.writePersistent != nil }

// agentProviderName is the provider name under which pks is registered in agents.
const agentProviderName = "pks"

// An agent identifies a coding agent. Its preset is built lazily, because most runs start no agent and its
// directories depend on environment variables.
type agent struct {
	name       string // name is the agent's command name.
	npmPackage string
	build      func() preset
}

var agents = []agent{
	{"claude", "@anthropic-ai/claude-code", newClaudePreset},
	{"codex", "@openai/codex", newCodexPreset},
	{"gemini", "@google/gemini-cli", newGeminiPreset},
	{"opencode", "opencode-ai", newOpencodePreset},
	{"pi", "@earendil-works/pi-coding-agent", newPiPreset},
	{"copilot", "@github/copilot", newCopilotPreset},
	{"qwen", qwenPackage, newQwenPreset},
	{"crush", "@charmland/crush", newCrushPreset},
	{"goose", "@aaif/goose", newGoosePreset},
}

func (a agent) buildPreset() *preset {
	p := a.build()
	p.agent = a
	return &p
}

func buildAllPresets() (presets []*preset) {
	for _, a := range agents {
		presets = append(presets, a.buildPreset())
	}
	return presets
}

func listPresetNames() (names []string) {
	for _, a := range agents {
		names = append(names, a.name)
	}
	return names
}

func validatePresetName(name string) error {
	if !slices.Contains(listPresetNames(), normalizeName(name)) {
		return fmt.Errorf("%q is not one of %s", name, strings.Join(listPresetNames(), ", "))
	}
	return nil
}

// findPresetByName returns the preset whose command or npm package is name, or nil if no preset matches.
func findPresetByName(name string) *preset {
	for _, a := range agents {
		if name == a.name || name == a.npmPackage {
			return a.buildPreset()
		}
	}
	return nil
}
