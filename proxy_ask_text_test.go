package main

import (
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests the extraction of response text for pks ask.

func TestReadTextEmitsOnlyTextBlocks(t *testing.T) {
	buildStream := func(chunks ...string) string {
		return formatSSEEvents(append(buildChatDeltas(chunks...), "[DONE]")...)
	}
	for _, test := range []struct {
		name, prompt, response, expected string
		isFailure                        bool
	}{
		{name: "escaped text", response: buildStream("a\n", `"🌨"`), expected: "a\n\"🌨\""},
		{name: "think tag", response: buildStream("<think>a</th", "ink>b"), expected: "b"},
		{
			name: "think tag in the prompt", prompt: "<think>?",
			response: buildStream("<think>a</think>"),
			expected: "<think>a</think>",
		},
		{name: "non-streaming response", response: `{"choices":[{"message":{"content":"a"}}]}`, expected: "a"},
		{
			name: "interrupted stream", isFailure: true,
			response: formatSSEEvents(buildChatDeltas("<thi")...),
			expected: "<thi",
		},
		{
			name: "failed non-streaming response", isFailure: true,
			response: `{"choices":[{"message":{"content":"a"},"finish_reason":"error"}]}`,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			prompt := askRequest{parts: []promptPart{{content: []byte(test.prompt)}}}
			var actual strings.Builder
			_, err := prompt.readText(iotest.OneByteReader(strings.NewReader(test.response)), func(text []byte) error {
				actual.Write(text)
				return nil
			})
			assertEqual(t, "text", actual.String(), test.expected)
			assertEqual(t, "is a failure", err != nil, test.isFailure)
		})
	}
}
