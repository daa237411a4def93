package main

import (
	"fmt"
	"slices"
)

// This file applies the configuration_update items of the Responses API. Other APIs have one configuration per
// request, so the final configuration applies.

// A responsesConfiguration contains the state that is shared by the configuration_update items of one request.
type responsesConfiguration struct {
	removedTools []*toolSpec // A later update may restore removedTools by reference.
	entryCount   int
}

func (s *responsesConfiguration) applyUpdate(c *conversation, item jsonValue) {
	c.setEffort(item.get("reasoning").get("effort"))
	if format := item.get("text").get("format"); format.exists() {
		c.readOpenAIFormat(format)
	}
	update := item.get("tools")
	if update.exists() && !update.isObject() {
		c.reject("tools", "in a configuration_update must be an object with add, remove or replace")
	}
	if update.get("replace").exists() {
		s.removedTools, c.tools, c.hostedTools = append(s.removedTools, c.tools...), nil, nil
	}
	for reference := range update.get("remove").elements() {
		if s.reserveEntry(c) {
			c.tools, s.removedTools = moveReferencedTools(c.tools, s.removedTools, reference)
			isReferenced := func(hostedTool string) bool { return reference.get("type").equalsString(hostedTool) }
			c.hostedTools = slices.DeleteFunc(c.hostedTools, isReferenced)
		}
	}
	for entry := range update.get("replace").orElse(update.get("add")).elements() {
		if s.reserveEntry(c) {
			s.addTool(c, entry)
		}
	}
}

// reserveEntry limits the total entry count of all updates to maxTools, because each entry requires a linear search
// of the tools.
func (s *responsesConfiguration) reserveEntry(c *conversation) bool {
	if s.entryCount++; s.entryCount > maxTools || len(s.removedTools) > maxTools {
		c.reject("tools", fmt.Sprintf("in configuration_update items must have at most %d entries in total", maxTools))
	}
	return c.err == nil
}

// addTool applies entry, which defines a tool or references an earlier definition.
func (s *responsesConfiguration) addTool(c *conversation, entry jsonValue) {
	previousCount, reference := len(c.tools), entry.get("reference")
	switch toolType := reference.get("type").string(); toolType {
	case "":
		c.readOpenAITool(entry.get("definition"), "", nil)
	case "function", "custom", "namespace", searchToolName:
		s.removedTools, c.tools = moveReferencedTools(s.removedTools, c.tools, reference)
		if slices.ContainsFunc(c.tools, func(tool *toolSpec) bool { return tool.matchesReference(reference) }) {
			break
		}
		if toolType != searchToolName {
			name := formatExcerpt(reference.get("name").string())
			c.reject("tools", fmt.Sprintf("in a configuration_update refers to %q, which is not defined", name))
		}
		fallthrough
	default:
		c.addHostedTool(toolType)
	}
	// The latest definition of a name applies.
	latestTools := map[toolName]*toolSpec{}
	for _, tool := range c.tools[previousCount:] {
		latestTools[tool.toolName] = tool
	}
	c.tools = slices.DeleteFunc(c.tools, func(tool *toolSpec) bool {
		latest := latestTools[tool.toolName]
		return latest != nil && latest != tool
	})
}

// moveReferencedTools moves the tools that reference selects from source to the end of destination.
func moveReferencedTools(source, destination []*toolSpec, reference jsonValue) (remaining, extended []*toolSpec) {
	source = slices.DeleteFunc(source, func(tool *toolSpec) bool {
		isReferenced := tool.matchesReference(reference)
		if isReferenced {
			destination = append(destination, tool)
		}
		return isReferenced
	})
	return source, destination
}

func (tool *toolSpec) matchesReference(reference jsonValue) bool {
	switch name := reference.get("name").text().unescape(); string(reference.get("type").text()) {
	case "function", "custom":
		return tool.name == string(name) && tool.namespace == reference.get("namespace").string()
	case "namespace":
		return tool.namespace != "" && tool.namespace == string(name)
	case searchToolName:
		return tool.style == styleSearch
	}
	return false
}
