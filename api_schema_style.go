package main

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"
)

// This file defines the subset of JSON Schema that each server supports.

// A schemaStyle describes a provider's restrictions on JSON Schema. Every style also accepts Google's OpenAPI dialect
// as input.
type schemaStyle struct {
	isClosed           bool // Additional properties are forbidden, and bounds move to the description.
	noRefSiblings      bool // $schema and the siblings of $ref are omitted.
	omitsTypeWithAnyOf bool
	subset             *schemaSubset // subset is nil if the server accepts every keyword.
	schemaCount        int           // maxInlinedBytesPerRequest is divided by schemaCount.
}

// A schemaSubset lists the JSON Schema features that a server supports. Any other constraint is moved to the
// description.
type schemaSubset struct {
	// keywords lists the keywords that the server passes to the model, or is nil for all keywords. If keywords is
	// set, $ref and allOf are inlined, const becomes enum, and oneOf becomes anyOf.
	keywords         []string
	noBooleanSchemas bool
	compilesGrammar  bool // Types must be standard, references resolvable, and counts and bounds small.
	supportsPattern  func(pattern string) bool
	markers          []string // If markers is set, the JSON of each unsupported schema contains a marker.
}

var (
	ollamaToolSubset = &schemaSubset{
		keywords:         []string{"type", "description", "enum", "items", "properties", "required", "anyOf"},
		noBooleanSchemas: true,
	}
	grammarSubset = &schemaSubset{noBooleanSchemas: true, compilesGrammar: true, supportsPattern: isGrammarPattern}
	openAISubset  = &schemaSubset{supportsPattern: isPythonPattern, markers: []string{`\\p`, `\\P`, `\\u{`, `(?<`}}
)

// A schemaDialect contains the subsets that one server supports in tools and in response formats.
type schemaDialect struct {
	server       modelTrait
	tool, format *schemaSubset
	errorPhrases []string // errorPhrases occur in the server's schema errors, and identify an unlisted server.
}

// schemaDialects is searched in order.
var schemaDialects = []*schemaDialect{
	{server: servedByOllama, tool: ollamaToolSubset, format: grammarSubset},
	{
		server: servedByLlamaCpp, tool: grammarSubset, format: grammarSubset,
		errorPhrases: []string{"json schema conversion failed", "failed to parse grammar", "parser generation failed"},
	},
	{server: servedByOpenAI, tool: openAISubset, format: openAISubset, errorPhrases: []string{"is not a 'regex'"}},
}

var unrestrictedDialect = &schemaDialect{}

// findSchemaDialect returns the dialect of the model's server.
func (s modelSpec) findSchemaDialect() *schemaDialect {
	if s.quirks.schemaDialect != nil {
		return s.quirks.schemaDialect
	}
	for _, dialect := range schemaDialects {
		// Azure serves Claude in the Messages API, without OpenAI's validation.
		if s.hasTrait(dialect.server) && (dialect.server != servedByOpenAI || !s.hasTrait(supportsMessagesAPI)) {
			return dialect
		}
	}
	return unrestrictedDialect
}

// inferSchemaDialect returns q with the dialect of the server that rejected a schema with e.
func (q quirks) inferSchemaDialect(e *apiError) (inferred quirks, isNew bool) {
	for _, dialect := range schemaDialects {
		if q.schemaDialect == nil && containsAny(e.formatLowercase(), dialect.errorPhrases...) {
			q.schemaDialect = dialect
			return q, true
		}
	}
	return q, false
}

func (t *translation) getToolSchemaStyle() schemaStyle {
	return schemaStyle{
		omitsTypeWithAnyOf: t.target.spec.hasTrait(noTypeWithAnyOf), schemaCount: len(t.tools),
		subset: t.target.spec.findSchemaDialect().tool,
	}
}

func (t *translation) getFormatSchemaStyle() schemaStyle {
	style := t.getToolSchemaStyle()
	style.subset = t.target.spec.findSchemaDialect().format
	return style
}

func (s *schemaSubset) inlinesRefs() bool { return s != nil && s.keywords != nil }

// schemaAnnotations are the keywords that may be omitted from the model's input.
var schemaAnnotations = []string{"$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "title"}

// isUnsupported reports whether the server would reject or ignore v, the value of keyword in schema.
func (c *schemaConverter) isUnsupported(schema jsonValue, keyword string, v jsonValue) bool {
	const maxRepetitions, maxBound = 2000, 1 << 53
	subset := c.style.subset
	if slices.Contains(subset.keywords, keyword) {
		return (keyword == "required" || keyword == "enum") && !v.isArray()
	}
	if subset.keywords != nil {
		return !slices.Contains(schemaAnnotations, keyword) && (keyword != "additionalProperties" || v.isSet())
	}
	switch keyword {
	case "pattern":
		return !subset.supportsPattern(v.string())
	case "patternProperties":
		return v.findMember(func(key []byte) bool { return !subset.supportsPattern(string(key)) }).exists()
	case "minLength", "maxLength", "minItems", "maxItems":
		count, _ := strconv.ParseFloat(string(bytes.Trim(v.raw(), `"`)), 64)
		return subset.compilesGrammar && count >= maxRepetitions
	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
		return subset.compilesGrammar && math.Abs(v.float()) > maxBound
	case "$ref":
		return subset.compilesGrammar && !(bytes.HasPrefix(v.text(), []byte("#/")) && c.resolveRef(schema).isObject())
	case "type":
		for name := range v.elements() {
			if subset.compilesGrammar && typesByName[strings.ToLower(name.string())] == 0 {
				return true
			}
		}
	}
	return false
}

// isPythonPattern returns false if pattern has ECMAScript syntax that OpenAI's validator rejects: a Unicode property,
// a code point in braces or a named group.
func isPythonPattern(pattern string) bool {
	for i := 0; i+2 < len(pattern); i++ {
		switch rest := pattern[i:]; {
		case rest[0] == '\\':
			if rest[1] == 'p' || rest[1] == 'P' || rest[1:3] == "u{" {
				return false
			}
			i++
		case strings.HasPrefix(rest, "(?<") && !strings.HasPrefix(rest, "(?<=") && !strings.HasPrefix(rest, "(?<!"):
			return false
		}
	}
	return true
}

// isGrammarPattern reports whether llama.cpp converts pattern to a valid grammar. The pattern must be anchored only
// at its ends, and must have no class escape such as \d, no lookaround and no large repetition.
func isGrammarPattern(pattern string) bool {
	const maxRepetitionProduct = 2000
	if len(pattern) < 2 || pattern[0] != '^' || pattern[len(pattern)-1] != '$' {
		return false
	}
	isInClass, repetitionProduct, groupDepth := false, 1, 0
	for rest := pattern[1 : len(pattern)-1]; rest != ""; rest = rest[1:] {
		switch c := rest[0]; {
		case c == '\\':
			escapable := `\[]tnr^$.()|{}*+?`
			if isInClass {
				escapable = `\[]tnr`
			}
			if rest = rest[1:]; rest == "" || strings.IndexByte(escapable, rest[0]) < 0 {
				return false
			}
		case isInClass || c == '[':
			isInClass = c != ']'
		case c == '^', c == '$', c == ']', c == '}', strings.HasPrefix(rest, "(?") && !strings.HasPrefix(rest, "(?:"):
			return false
		case c == '(':
			groupDepth++
		case c == ')':
			groupDepth--
		case c == '{':
			counts, _, isClosed := strings.Cut(rest[1:], "}")
			largestCount := strings.TrimSuffix(counts, ",")
			count, err := strconv.ParseUint(largestCount[strings.IndexByte(largestCount, ',')+1:], 10, 16)
			repetitionProduct *= max(int(count), 1)
			if !isClosed || err != nil || repetitionProduct >= maxRepetitionProduct {
				return false
			}
			rest = rest[len(counts)+1:]
		}
	}
	return !isInClass && groupDepth == 0
}
