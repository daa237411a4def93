package main

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"
)

// This file tests the parsing of thinking tags and tool calls in model text.

const repairTools = `"tools":[{"name":"read","input_schema":{"type":"object","$defs":{"list":{"type":"array"}},
	"properties":{"path":{"type":"string"},"line":{"type":"INTEGER"},"all":{"type":"boolean"},
	"tags":{"anyOf":[{"$ref":"#/$defs/list"},{"type":"null"}]},
	"options":{"type":"object"},"either":{"type":["array","string"]},"open":{"anyOf":[{"type":"array"},{}]}}}}]`

const (
	callAsJSON = `<tool_call>{"name":"read","arguments":{"path":"a"}}</tool_call>`
	callAsTags = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"
)

// buildChatDeltas returns one chat event per chunk. It escapes < in every second chunk, like Go's encoding/json.
func buildChatDeltas(chunks ...string) (events []string) {
	for i, chunk := range chunks {
		text := string(escapeText([]byte(chunk)))
		if i%2 == 1 {
			text = strings.ReplaceAll(text, "<", `\u003c`)
		}
		events = append(events, `{"choices":[{"delta":{"content":"`+text+`"}}]}`)
	}
	return events
}

// summarizeRepairedStream returns the thinking, text and calls that a client receives for a chat stream of events.
func summarizeRepairedStream(t testing.TB, request string, events ...string) string {
	t.Helper()
	upstreamBody := formatSSEEvents(append(events, `{"choices":[{"finish_reason":"stop"}]}`)...)
	translated := mustTranslate(t, apiMessages, request, newTestUpstreamModel(apiChat, ""))
	r, apiErr := translated.beginResponse(strings.NewReader(upstreamBody), "")
	if apiErr != nil {
		t.Fatal(apiErr.message)
	}
	assertValidJSON(t, r.unread)
	var texts [callBlock + 1]string
	for _, block := range r.response.blocks {
		texts[block.kind] += block.text.string() + block.tool.name + string(block.arguments)
	}
	return texts[thinkingBlock] + "|" + texts[textBlock] + "|" + texts[callBlock]
}

var repairRequest = buildMinimalRequest(apiMessages, repairTools, getThinkingParameter(apiMessages))

// repairCases lists model outputs and the expected results of summarizeRepairedStream.
var repairCases = []struct {
	name, text string
	expected   string // expected is empty if text must be unchanged.
}{
	{
		name:     "thinking before text",
		text:     " \n<think>\nSo <b>.</think>\n\n  Four <think>.",
		expected: "So <b>.|  Four <think>.|",
	},
	{name: "unclosed thinking", text: "<think>Never closed</thi", expected: "Never closed</thi||"},
	{name: "empty thinking", text: "<think>\n\n</think> æ", expected: "|æ|"},
	{name: "thinking before a call", text: "<think>Hm.</think>\n" + callAsJSON, expected: `Hm.||read{"path":"a"}`},
	{
		name:     "stray closing tag",
		text:     "A < b.\n" + callAsTags + "\n</tool_call>\n",
		expected: "|A < b.\n|" + `read{"path":"a"}`,
	},
	{
		name:     "both call formats",
		text:     "<tool_call>\n" + callAsTags + "\n</tool_call>\n" + callAsJSON,
		expected: `||read{"path":"a"}read{"path":"a"}`,
	},
	{
		name:     "call after a closed fence",
		text:     "- ```go\n  x\n  ```\nUse ``` or <tool_call>.\n```a``` " + callAsJSON,
		expected: "|- ```go\n  x\n  ```\nUse ``` or <tool_call>.\n```a``` |" + `read{"path":"a"}`,
	},
	{
		name:     "calls without arguments",
		text:     `<tool_call>{"name":"read"}</tool_call><function=read></function>`,
		expected: "||read{}read{}",
	},
	{
		name:     "stringified arguments",
		text:     `<tool_call>{"arguments":"{\"line\":\"7\",\"path\":\"}</tool_call>\"}","name":"read"}</tool_call>`,
		expected: `||read{"line":7,"path":"}</tool_call>"}`,
	},
	{
		name: "typed parameters",
		text: "<function=read><parameter=path>\n 12\n\n" +
			"</parameter><parameter=line>12345678901234567890</parameter><parameter=all>True</parameter>" +
			"<parameter=tags>[1, 2]</parameter><parameter=options>no</parameter>" +
			"<parameter=new>1</parameter></function>",
		expected: `||read{"path":" 12\n","line":12345678901234567890,"all":true,"tags":[1,2],"options":"no","new":"1"}`,
	},
	{name: "only whitespace", text: "  "},
	{name: "partial think tag", text: "<thin"},
	{name: "other tag", text: "<thinking>a</thinking>"},
	{name: "think tag after text", text: "So <think>a</think>"},
	{name: "backtick fence", text: "```\n" + callAsJSON},
	{name: "tilde fence", text: "~~~~ xml\n~~~\n```\n" + callAsTags},
	{name: "inline code", text: "`" + callAsJSON + "`"},
	{name: "text after a call", text: callAsJSON + " is the form."},
	{name: "unclosed second call", text: callAsJSON + "<tool_call>"},
	{name: "unknown tool", text: callAsTags + "<function=erase></function>"},
	{name: "unclosed call", text: strings.TrimSuffix(callAsJSON, callCloseTag)},
	{name: "unknown member", text: `<tool_call>{"name":"read","path":"a"}</tool_call>`},
	{name: "unclosed parameter", text: "<function=read><parameter=path>a<parameter=line>1</parameter></function>"},
}

func TestTagsAreRepairedAtAnyChunkBoundary(t *testing.T) {
	for _, test := range repairCases {
		t.Run(test.name, func(t *testing.T) {
			expected := cmp.Or(test.expected, "|"+test.text+"|")
			characters := strings.Split(test.text, "")
			actual := summarizeRepairedStream(t, repairRequest, buildChatDeltas(characters...)...)
			assertEqual(t, "one character per chunk", actual, expected)

			random := rand.New(rand.NewPCG(1, 3))
			for firstSplit := range characters {
				secondSplit := firstSplit + random.IntN(len(characters)-firstSplit+1)
				events := buildChatDeltas(
					strings.Join(characters[:firstSplit], ""),
					strings.Join(characters[firstSplit:secondSplit], ""),
					strings.Join(characters[secondSplit:], ""),
				)
				actual := summarizeRepairedStream(t, repairRequest, events...)
				assertEqual(t, fmt.Sprint("split at ", firstSplit, secondSplit), actual, expected)
			}
		})
	}
}

func TestTextWithoutTagsIsForwardedImmediately(t *testing.T) {
	fragments := []string{"a", " ", "\n", "```", "~~~", "< b", "<div>", "<tool>", "</think>", `\`, `"`, "🌨", "{"}
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 4))
		r := newTestTranslation(t, apiMessages, apiChat, false, repairTools).newTranslator(nil)
		for sentText, chunk := "", "So"; len(sentText) < 200; chunk = fragments[random.IntN(len(fragments))] {
			sentText += chunk
			r.addText(escapeText([]byte(chunk)))
			assertEqual(t, "forwarded text", r.response.blocks[0].text.string(), sentText)
		}
	}
}

func TestPossiblyIntentionalTagsArePreserved(t *testing.T) {
	const thinkElement = "<think>a</think>"
	buildRequest := func(content string) string {
		return `{` + repairTools + `,"messages":[{"role":"user","content":"` + content + `"}]}`
	}
	const nativeThinking = `{"choices":[{"delta":{"reasoning":"b"}}]}`
	const nativeCall = `{"choices":[{"delta":{"tool_calls":[{"function":{"name":"read"}}]}}]}`
	const otherToolForced = `"tools":[{"name":"read"},{"name":"f"}],"tool_choice":{"type":"tool","name":"f"}`
	thinkEvents, callEvents := buildChatDeltas(thinkElement), buildChatDeltas(callAsJSON)
	const thinkAsText, callAsText = "|" + thinkElement + "|", "|" + callAsJSON + "|"
	for _, test := range []struct {
		name, request string
		events        []string
		expected      string
	}{
		{
			name:     "think tag in the prompt",
			request:  buildRequest(`\u003cthink>?`),
			events:   thinkEvents,
			expected: thinkAsText,
		},
		{
			name:     "call tag in the prompt",
			request:  buildRequest("<tool_call>?"),
			events:   callEvents,
			expected: callAsText,
		},
		{
			name:     "function tag in the prompt",
			request:  buildRequest("<function=f>?"),
			events:   callEvents,
			expected: callAsText,
		},
		{name: "no tools", request: buildMinimalRequest(apiMessages), events: callEvents, expected: callAsText},
		{
			name:     "tools disabled",
			request:  buildMinimalRequest(apiMessages, repairTools, `"tool_choice":{"type":"none"}`),
			events:   callEvents,
			expected: callAsText,
		},
		{
			name:     "other tool forced",
			request:  buildMinimalRequest(apiMessages, otherToolForced),
			events:   callEvents,
			expected: callAsText,
		},
		{
			name:     "native thinking",
			request:  repairRequest,
			events:   []string{nativeThinking, thinkEvents[0]},
			expected: "b" + thinkAsText,
		},
		{
			name:     "native tool call",
			request:  repairRequest,
			events:   []string{callEvents[0], nativeCall},
			expected: callAsText + "read{}",
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			assertEqual(t, "summary", summarizeRepairedStream(t, test.request, test.events...), test.expected)
		})
	}
}

func TestRepairBufferIsBounded(t *testing.T) {
	for _, prefix := range []string{"", "<function=read><parameter=path>", `<tool_call>{"a":"`} {
		t.Run("prefix="+prefix, func(t *testing.T) {
			r := newTestTranslation(t, apiMessages, apiChat, false, repairTools).newTranslator(nil)
			r.addText(escapeText([]byte(prefix)))
			for range maxBufferedTextBytes/8 + 1 {
				r.addText(jsonText("        "))
			}
			assertEqual(t, "forwarded bytes", len(r.response.blocks[0].text.unescape()),
				len(prefix)+maxBufferedTextBytes+8)
		})
	}
}

func TestBufferedTextIsFlushedBeforeError(t *testing.T) {
	actual, _ := translateTestResponse(newTestTranslation(t, apiMessages, apiChat, true),
		strings.NewReader(formatSSEEvents(buildChatDeltas("<thi")...)))
	assertContains(t, actual, `"text":"<thi"`, "event: error")
}

func TestOnlyArgumentsThatCannotBeStringsAreDecoded(t *testing.T) {
	const unchangedMembers = `"path":"[1]", "line":"7","either":"[1]","open":"[1]","new":"[1]"`
	for _, test := range []struct {
		name, arguments, expected string
	}{
		{
			name:      "matching types",
			arguments: `{"tags":" [1, \"a\"]",` + unchangedMembers + `,"options":"{}"}`,
			expected:  `{"tags":[1,"a"],` + unchangedMembers + `,"options":{}}`,
		},
		{
			name:      "wrong type and invalid JSON",
			arguments: `{"tags":"{}","options":"{a"}`,
			expected:  `{"tags":"{}","options":"{a"}`,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			call := `{"choices":[{"delta":{"tool_calls":[{"function":{"name":"read","arguments":` +
				string(marshalJSON(test.arguments)) + `}}]}}]}`
			assertEqual(t, "summary", summarizeRepairedStream(t, repairRequest, call), "||read"+test.expected)
		})
	}
}

func FuzzCallsInText(f *testing.F) {
	for _, test := range repairCases {
		f.Add(test.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if !utf8.ValidString(text) {
			return
		}
		singleChunkResult := summarizeRepairedStream(t, repairRequest, buildChatDeltas(text)...)
		events := buildChatDeltas(strings.Split(text, "")...)
		assertEqual(t, "one character per chunk", summarizeRepairedStream(t, repairRequest, events...),
			singleChunkResult)
		if !strings.Contains(text, thinkOpenTag) && strings.HasSuffix(singleChunkResult, "|") {
			assertEqual(t, "with no calls", singleChunkResult, "|"+text+"|")
		}
	})
}
