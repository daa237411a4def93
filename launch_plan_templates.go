package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// This file renders a preset's templates into variables, arguments and files.

// agentTimeoutSeconds replaces the agents' response timeouts. A local model may send no byte for many minutes while it
// processes a long prompt, and a retry would restart that work.
const agentTimeoutSeconds = 3600

// buildTemplateValues returns the value of each template placeholder. An unknown value is "".
func (p *preset) buildTemplateValues(run runDescription, m agentModel) map[string]string {
	formatLimit := func(n int64) string {
		if n <= 0 || m.Limit == (tokenLimit{}) {
			return ""
		}
		return strconv.FormatInt(n, 10)
	}
	name := m.name
	if p.usesProviderPrefix {
		name = agentProviderName + "/" + name
	}
	limit := p.computeAdvertisedLimit(run, m.Limit)
	values := map[string]string{
		"url": run.URLs[p.urlVariable], "api": p.api, "runDirectory": run.Directory + string(filepath.Separator),
		"name": name, "name:quoted": string(marshalJSON(name)), "name:unlessExplicit": "", "model:quoted": "",
		"context": formatLimit(limit.Context), "compactionLimit": "", "output": formatLimit(limit.Output),
		"input":          formatLimit(limit.Context - cmp.Or(limit.Output, p.defaultOutputLimit)),
		"timeoutSeconds": strconv.Itoa(agentTimeoutSeconds), "timeoutMillis": strconv.Itoa(agentTimeoutSeconds * 1000),
	}
	if p.messagesAPI != nil && p.api == p.messagesAPI.api {
		values["url"] += p.messagesAPI.urlSuffix
	}
	if m.explicit == "" {
		values["name:unlessExplicit"] = name
	}
	if m.upstreamName != "" {
		values["model:quoted"] = string(marshalJSON(m.upstreamName)) // A JSON string is also a valid TOML string.
	}
	if limit.Context > 0 {
		values["compactionLimit"] = formatLimit(max(limit.Context, p.minContextLength))
	}
	if p.getProxySetting != nil {
		values["proxy"] = p.getProxySetting(run)
	}
	if p.encodeModels != nil {
		values["models"] = string(p.encodeModels(p.listModels(run, m)))
		values["id:quoted"] = string(marshalJSON(m.name))
	}
	return values
}

// computeAdvertisedLimit returns the token limits to pass to the agent. A limit of 0 selects the agent's default.
func (p *preset) computeAdvertisedLimit(run runDescription, limit tokenLimit) tokenLimit {
	// Under a spending cap, a request is admitted only if the cost of its maximum output is within the cap, so never
	// raise the output limit.
	if run.HasCap && limit.Output >= p.defaultOutputLimit {
		limit.Output = 0
	}
	// Each request reserves its full output limit, so that limit must not exceed half of the context length.
	if limit.Context > 0 && cmp.Or(limit.Output, p.defaultOutputLimit) > limit.Context/2 {
		limit.Output = min(limit.Context/4, p.defaultOutputLimit)
	}
	return limit
}

// renderTemplate substitutes values into template, and returns "" if a required value is empty. Placeholders that are
// not in values are not modified, because the agent expands them.
func renderTemplate(template string, values map[string]string) string {
	text, _ := expandPlaceholders(template, func(placeholder string) (string, error) {
		value, isKnown := values[placeholder]
		switch {
		case !isKnown:
			return "{" + placeholder + "}", nil
		case value == "":
			return "", emptyPlaceholderError("")
		}
		return value, nil
	})
	return text
}

func (p *preset) applyTemplates(plan *presetPlan, run runDescription, values map[string]string) {
	plan.tokenVariable, plan.removedVariables = p.tokenVariable, p.removedVariables
	for name, template := range p.variables {
		if value := renderTemplate(template, values); value != "" {
			plan.variables[name] = value
		}
	}
	for name, template := range p.defaultVariables {
		plan.setDefault(name, renderTemplate(template, values))
	}
	for _, templates := range p.arguments {
		var renderedArgs []string
		for _, template := range templates {
			renderedArgs = append(renderedArgs, renderTemplate(template, values))
		}
		if !slices.Contains(renderedArgs, "") {
			plan.args = append(plan.args, renderedArgs...)
		}
	}
	switch o := p.overlay; {
	case o == nil:
	case o.isPerLaunch():
		plan.overlay, plan.overlayContent = o, o.merge(readSettingsFile(o.replacedPath).content, values)
		plan.variables[o.variable] = filepath.Join(run.Directory, overlayDirPrefix+"NUMBER")
	case o.file != "":
		plan.variables[o.variable] = filepath.Join(run.Directory, o.file)
	default:
		plan.variables[o.variable] = o.merge(normalizeJSONC(getenv(o.variable)), values)
	}
}

// buildRunFiles returns the preset's files for the run directory. They depend only on run, because a shim may be
// unable to write files.
func (p *preset) buildRunFiles(run runDescription) map[string]string {
	files := map[string]string{}
	maps.Copy(files, p.files)
	if o := p.overlay; o != nil && o.file != "" && !o.isPerLaunch() {
		values := p.selectAPI(run).buildTemplateValues(run, agentModel{}.applyRules(run))
		files[o.file] = o.merge(readSettingsFile(o.replacedPath).content, values)
	}
	return files
}

const overlayDirPrefix = "pks-settings-"

// writeOverlay writes the settings file of this launch, if plan has an overlay. A sandbox cannot access the persistent
// location, so the fallback is a new directory in runDir. A shim in a sandbox cannot write runDir either, so the last
// fallback is the temporary directory.
func (plan presetPlan) writeOverlay(runDir string, isSandboxed bool) error {
	if plan.overlay == nil {
		return nil
	}
	if !isSandboxed {
		if dir := plan.overlay.writePersistent([]byte(plan.overlayContent), runDir); dir != "" {
			plan.variables[plan.overlay.variable] = dir
			return nil
		}
	}
	dir, err := os.MkdirTemp(runDir, overlayDirPrefix)
	if err != nil {
		dir, err = os.MkdirTemp("", overlayDirPrefix)
	}
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, plan.overlay.file), []byte(plan.overlayContent), 0o600)
	}
	if err != nil {
		return newCommandError(fmt.Sprintf("cannot write the preset's %s: %v", plan.overlay.file, err))
	}
	plan.variables[plan.overlay.variable] = dir
	return nil
}

func (o *settingsOverlay) merge(baseJSON string, values map[string]string) string {
	document := json.RawMessage(baseJSON)
	for _, key := range slices.Sorted(maps.Keys(o.settings)) { // An object is replaced before its members are set.
		if value := renderTemplate(o.settings[key], values); value != "" {
			document = setJSONPath(document, strings.Split(key, "."), json.RawMessage(value))
		}
	}
	return string(document)
}

// setJSONPath returns document with value at path. A nil value deletes the member.
func setJSONPath(document json.RawMessage, path []string, value json.RawMessage) json.RawMessage {
	if len(path) == 0 {
		return value
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(document, &members) != nil || members == nil {
		members = map[string]json.RawMessage{}
	}
	if members[path[0]] = setJSONPath(members[path[0]], path[1:], value); members[path[0]] == nil {
		delete(members, path[0])
	}
	return marshalJSON(members)
}
