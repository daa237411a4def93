package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// This file edits a Messages request for Claude on a cloud provider, and detects the betas and fields that the
// provider rejects.

// rejectedFieldPrefix marks an unsupported parameter that is the dotted path of a field, with * for an array index.
const rejectedFieldPrefix = "field:"

// editClaudeRequest removes from the body of r the members in removedNames and all previously rejected fields and
// betas, and adds version. If hasBetasInBody is false, the betas are sent in betaHeader.
func editClaudeRequest(r *upstreamRequest, version string, hasBetasInBody bool, removedNames ...string) error {
	const versionName, betasName = "anthropic_version", "anthropic_beta"
	return editRequestBody(r, func(e *bodyEditor, request jsonValue) error {
		for beta := range request.get(betasName).elements() {
			r.betas = append(r.betas, beta.string())
		}
		r.betas = slices.DeleteFunc(removeDuplicates(r.betas), r.quirks.isUnsupported)
		paths := [][]string{{versionName}, {betasName}}
		for _, name := range removedNames {
			paths = append(paths, []string{name})
		}
		for _, parameter := range r.quirks.unsupportedParameters {
			if path, isField := strings.CutPrefix(parameter, rejectedFieldPrefix); isField {
				paths = append(paths, strings.Split(path, "."))
			}
		}
		if !removeFields(e, request, paths) {
			return newBadRequestError(`the request body has no "messages" field`)
		}
		members := new(jsonWriter).write(`"` + versionName + `":`).string(version)
		if !hasBetasInBody {
			setHeaderList(r.header, betaHeader, r.betas)
		} else if len(r.betas) > 0 {
			members.key(betasName).writeStrings(r.betas)
		}
		e.addMember(request, string(members.bytes))
		return nil
	})
}

// removeFields removes the members of v at paths, and reports whether v retains a child. A validation error's path
// also names the variant of each union, as in tools.*.custom.strict.
func removeFields(e *bodyEditor, v jsonValue, paths [][]string) (hasChild bool) {
	variant := cmp.Or(v.get("type").string(), "custom")
	e.removeChildren(v, func(child jsonValue) bool {
		name := "*"
		if v.isObject() {
			name = string(child.name())
		}
		var childPaths [][]string
		for _, path := range paths {
			if len(path) > 1 && path[0] == variant {
				path = path[1:]
			}
			if path[0] == name && len(path) == 1 {
				return true
			} else if path[0] == name {
				childPaths = append(childPaths, path[1:])
			}
		}
		if childPaths != nil {
			removeFields(e, child, childPaths)
		}
		hasChild = true
		return false
	})
	return hasChild
}

var (
	extraFieldPattern = newLazyRegexp(`([\w.]+): Extra inputs are not permitted|#([\w/]*): extraneous key \[(\w+)\]`)
	indexPattern      = newLazyRegexp(`\.\d+\b`)
)

// suggestClaudeRetry suggests a retry of r without the betas or fields that the validation error message rejects.
func suggestClaudeRetry(r *upstreamRequest, message string) retrySuggestion {
	const maxUnsupportedParameters = 64
	suggestion := retrySuggestion{adjustments: r.adjustments}
	var rejectedParameters []string
	for _, match := range extraFieldPattern().FindAllStringSubmatch(message, -1) {
		path := cmp.Or(match[1], strings.TrimPrefix(strings.ReplaceAll(match[2]+"/"+match[3], "/", "."), "."))
		if path = indexPattern().ReplaceAllString(path, ".*"); !strings.HasSuffix(path, "*") {
			rejectedParameters = append(rejectedParameters, rejectedFieldPrefix+path)
			suggestion.warning = fmt.Sprintf("%s rejected the request field %s, so pks removed it",
				formatExcerpt(r.target.String()), formatExcerpt(path))
		}
	}
	if strings.Contains(normalizeName(message), "beta") {
		words := strings.FieldsFunc(message, func(c rune) bool { return strings.ContainsRune(" ,.:;`'\"[]()", c) })
		for _, beta := range r.betas {
			if slices.Contains(words, beta) {
				rejectedParameters = append(rejectedParameters, beta)
			}
		}
	}
	if rejectedParameters == nil && strings.Contains(normalizeName(message), "invalid beta flag") {
		rejectedParameters = suggestion.adjustments.guessRejectedBetas(r.betas)
	}
	q := &suggestion.adjustments.quirks
	for _, parameter := range rejectedParameters {
		if !q.isUnsupported(parameter) {
			*q = q.addUnsupported(parameter)
			suggestion.shouldRetry = len(r.quirks.unsupportedParameters) < maxUnsupportedParameters
		}
	}
	return suggestion
}

// commonCloudBetas are the name prefixes of the betas that Bedrock accepts for at least some models.
var commonCloudBetas = []string{
	"claude-code-", "computer-use-", "context-1m-", "context-management-", "effort-", "fine-grained-tool-streaming-",
	"interleaved-thinking-", "output-128k-", "token-efficient-tools-", "tool-examples-", "tool-search-tool-",
}

// guessRejectedBetas returns the betas to omit after an error that does not identify the invalid beta. To retain as
// many as possible, it first omits the uncommon betas, then each remaining beta in turn, and finally all betas.
func (a *adjustments) guessRejectedBetas(sentBetas []string) []string {
	const maxSuspectedBetas = 8
	if len(a.suspectedBetas) > 0 {
		restoredBeta := a.suspectedBetas[0]
		if a.suspectedBetas = a.suspectedBetas[1:]; len(a.suspectedBetas) == 0 {
			return sentBetas
		}
		a.quirks.unsupportedParameters = slices.DeleteFunc(slices.Clone(a.quirks.unsupportedParameters),
			func(parameter string) bool { return parameter == restoredBeta })
		return a.suspectedBetas[:1]
	}
	uncommonBetas := slices.DeleteFunc(slices.Clone(sentBetas), func(beta string) bool {
		isPrefix := func(prefix string) bool { return strings.HasPrefix(beta, prefix) }
		return slices.ContainsFunc(commonCloudBetas, isPrefix)
	})
	switch {
	case len(uncommonBetas) > 0 && len(uncommonBetas) < len(sentBetas):
		return uncommonBetas
	case len(sentBetas) < 2 || len(sentBetas) > maxSuspectedBetas:
		return sentBetas
	}
	a.suspectedBetas = sentBetas
	return sentBetas[:1]
}
