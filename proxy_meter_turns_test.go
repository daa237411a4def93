package main

import (
	"strings"
	"testing"
)

// This file tests the detection of input that a provider has already counted.

func TestSplitInput(t *testing.T) {
	newTurn := func(model uint64, members string) *conversationTurn {
		body := []byte(`{"model":"m",` + members + `}`)
		return newConversationTurn(modelKey{"p", model}, body, computeRequestBounds(body, maxTokensField))
	}
	message := `{"content":"` + strings.Repeat("word ", 12_000) + `"}`
	image := `{"url":"data:image/png;base64,` + strings.Repeat("A", 90_000) + `"}`
	var inputs countedInputs
	first := newTurn(1, `"messages":[`+message+`]`)
	inputs.addTurn(first, 12_000)
	inputs.addStoredResponse(first, "resp_1", tokenCounts{input: tokenCount{700, true}, output: tokenCount{30, true}})
	for _, c := range []struct {
		name                           string
		turn                           *conversationTurn
		expectedCounted, expectedBound int64 // The actual bound may exceed expectedBound by 1,000 tokens.
	}{
		{name: "same body", turn: newTurn(1, `"messages":[`+message+`]`), expectedCounted: 12_000},
		{
			name: "repeated message", turn: newTurn(1, `"messages":[ `+message+` , `+message+` ]`),
			expectedCounted: 12_000, expectedBound: 20_000,
		},
		{
			name: "added image", turn: newTurn(1, `"messages":[`+message+`,`+image+`]`),
			expectedCounted: 12_000, expectedBound: maxTokensPerPage,
		},
		{
			name:            "added cache marker",
			turn:            newTurn(1, `"messages":[`+strings.TrimSuffix(message, "}")+`,"cache_control":{}}]`),
			expectedCounted: 12_000,
		},
		{name: "another model", turn: newTurn(2, `"messages":[`+message+`]`), expectedBound: 20_000},
		{
			name: "another text of the same size", turn: newTurn(1, `"messages":[`+strings.ToUpper(message)+`]`),
			expectedBound: 20_000,
		},
		{name: "stored response", turn: newTurn(2, `"previous_response_id":"resp_1"`), expectedCounted: 730},
		{name: "unknown stored response", turn: newTurn(1, `"previous_response_id":"resp_2"`)},
		{name: "null references", turn: newTurn(1, `"previous_response_id":null,"conversation":{},"thinking":null`)},
	} {
		t.Run(c.name, func(t *testing.T) {
			countedTokens, uncounted := inputs.splitInput(c.turn)
			assertEqual(t, "counted tokens", countedTokens, c.expectedCounted)
			bound := uncounted.textTokens + uncounted.fileTokens
			if bound < c.expectedBound || bound > c.expectedBound+1000 {
				t.Errorf("the bound of the uncounted input is %d, expected about %d", bound, c.expectedBound)
			}
		})
	}
}
