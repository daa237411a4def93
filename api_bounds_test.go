package main

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

// This file tests the token bounds of a request, and how its output limit is read and lowered.

func TestBoundsCountTextFilesAndChoices(t *testing.T) {
	png := "iVBORw0KGg" + strings.Repeat("A", 90_000)
	pdf := base64.StdEncoding.EncodeToString([]byte("%PDF-1.4 /Type /Pages /Type /Page /Type/Page /Type /Page"))
	compressedPDF := base64.StdEncoding.EncodeToString([]byte("%PDF-1.7" + strings.Repeat("z", 45<<10)))
	for _, c := range []struct {
		name, body string
		expected   string // expected contains the text tokens, the file tokens and the choice count.
	}{
		{name: "choices", body: `{"max_tokens":9,"n":3,"x":"abc"}`, expected: "11 0 3"},
		{name: "candidates", body: `{"generationConfig":{"candidateCount":2,"maxOutputTokens":7}}`, expected: "21 0 2"},
		{name: "images", body: `{"a":"data:image/png;base64,` + png + `","data": "\/9j\/4A"}`, expected: "14 10000 1"},
		{name: "PDF", body: `{"data":"` + pdf + `"}`, expected: "4 15000 1"},
		{name: "compressed PDF", body: `{"data":"` + compressedPDF + `"}`, expected: "4 25000 1"},
		{name: "text", body: `{"data":"UklGR is how it starts","text":"data:text;base64,SGk="}`, expected: "22 0 1"},
		{name: "Ollama's images", body: `{"images":["` + png + `","/9j/"]}`, expected: "6 10000 1"},
		{name: "HTML", body: `{"a":"<img src=\"data:image/png;base64,` + png + `\">"}`, expected: "30018 0 1"},
		{name: "data URL as content", body: `{"content":"data:image/png;base64,` + png + `"}`, expected: "30016 0 1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			b := computeRequestBounds([]byte(c.body), limitField{})
			assertEqual(t, "bounds", fmt.Sprint(b.textTokens, b.fileTokens, b.choiceCount), c.expected)
		})
	}
}

func TestOutputLimitIsReadOnlyFromEndpointField(t *testing.T) {
	for _, c := range []struct {
		name, path, body string
		expected         int64
	}{
		{name: "duplicate key", path: "/chat/completions", body: `{"max_tokens":900,"max_tokens":1}`, expected: 1},
		{
			name: "larger alias", path: "/chat/completions", body: `{"max_completion_tokens":9e2,"max_tokens":1}`,
			expected: 900,
		},
		{name: "overflow", path: "/chat/completions", body: `{"max_tokens":1e999}`, expected: maxUsageCount},
		{
			name: "invalid values", path: "/chat/completions",
			body: `{"max_tokens":-1,"a":{"max_tokens":7},"max_completion_tokens":"7"}`, expected: 0,
		},
		{
			name: "other endpoints", path: "/chat/completions",
			body: `{"max_output_tokens":7,"options":{"num_predict":7}}`, expected: 0,
		},
		{name: "Responses", path: "/responses", body: `{"max_output_tokens":7}`, expected: 7},
		{name: "wrong field", path: "/responses", body: `{"max_tokens":7}`, expected: 0},
		{
			name: "Gemini", path: "/m:generateContent",
			body: `{"generation_config":{"maxOutputTokens":7},"max_tokens":9}`, expected: 7,
		},
		{name: "Ollama", path: "/api/chat", body: `{"options":{"num_predict":7}}`, expected: 7},
	} {
		t.Run(c.name, func(t *testing.T) {
			field := findEndpoint(c.path).getLimitField(modelSpec{})
			assertEqual(t, "result", field.readLimit([]byte(c.body)), c.expected)
		})
	}
}

func TestOutputLimitAndThinkingBudgetAreLowered(t *testing.T) {
	for _, c := range []struct {
		name, path     string
		limit          int64
		body, expected string
	}{
		{
			name: "missing", path: "/chat/completions", limit: 50, body: `{ "model":"m" }`,
			expected: `{ "model":"m" ,"max_tokens":50}`,
		},
		{
			name: "null", path: "/chat/completions", limit: 50, body: `{"max_tokens":null}`,
			expected: `{"max_tokens":50}`,
		},
		{
			name: "negative", path: "/chat/completions", limit: 50, body: `{"max_tokens":-1}`,
			expected: `{"max_tokens":50}`,
		},
		{
			name: "alias", path: "/chat/completions", limit: 50, body: `{"max_tokens":9,"max_completion_tokens":99}`,
			expected: `{"max_tokens":9,"max_completion_tokens":50}`,
		},
		{
			name: "small budgets", path: "/chat/completions", limit: 50,
			body:     `{"thinking":{"budget_tokens":99},"reasoning":{"max_tokens":99},"max_tokens":99}`,
			expected: `{"max_tokens":50}`,
		},
		{
			name: "wrong field", path: "/responses", limit: 50, body: `{"max_tokens":9}`,
			expected: `{"max_tokens":9,"max_output_tokens":50}`,
		},
		{name: "empty body", path: "/responses", limit: 50, body: `{}`, expected: `{"max_output_tokens":50}`},
		{
			name: "budget is halved", path: "/v1/messages", limit: 3000,
			body:     `{"max_tokens":9000,"thinking":{"budget_tokens":8000}}`,
			expected: `{"max_tokens":3000,"thinking":{"budget_tokens":1500}}`,
		},
		{
			name: "budget fits", path: "/v1/messages", limit: 3000,
			body:     `{"max_tokens":9000,"thinking":{"budget_tokens":2000}}`,
			expected: `{"max_tokens":3000,"thinking":{"budget_tokens":2000}}`,
		},
		{
			name: "budget is removed", path: "/v1/messages", limit: 900,
			body: `{"max_tokens":9000,"thinking":{"budget_tokens":2000},"z":1}`, expected: `{"max_tokens":900,"z":1}`,
		},
		{
			name: "Gemini", path: "/m:generateContent", limit: 50, body: `{"contents":[]}`,
			expected: `{"contents":[],"generationConfig":{"maxOutputTokens":50}}`,
		},
		{
			name: "Gemini budget", path: "/m:streamGenerateContent", limit: 2000,
			body:     `{"generation_config":{"thinking_config":{"thinking_budget":8000}}}`,
			expected: `{"generation_config":{"thinking_config":{"thinking_budget":1000},"maxOutputTokens":2000}}`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			field := findEndpoint(c.path).getLimitField(modelSpec{})
			assertEqual(t, "result", string(applyOutputLimit([]byte(c.body), field, c.limit)), c.expected)
		})
	}
	field := findEndpoint("/chat/completions").getLimitField(modelSpec{traits: servedByOpenAI})
	assertEqual(t, "OpenAI limit field", field.name, "max_completion_tokens")
}

func TestAttachmentIsRecognizedByItsDeclaredMediaType(t *testing.T) {
	encoded := strings.Repeat("AAAA", 250_000)
	for _, c := range []struct {
		name, body         string
		expectedFileTokens int64
	}{
		{name: "data URL", body: `{"url":"data:image/HEIC;base64,BASE64"}`, expectedFileTokens: 5000},
		{name: "type before data", body: `{"media_type":"image/avif","data":"BASE64"}`, expectedFileTokens: 5000},
		{
			name: "type after data", body: `{"inlineData":{"data":"BASE64", "mimeType":"image/heif"}}`,
			expectedFileTokens: 5000,
		},
		{name: "audio", body: `{"mime_type":"audio/ogg","data":"BASE64"}`, expectedFileTokens: 750_000 / 32},
		{
			name: "audio format", body: `{"input_audio":{"data":"BASE64","format":"mp3"}}`,
			expectedFileTokens: 750_000 / 32,
		},
		{name: "text file", body: `{"mime_type":"text/plain","data":"BASE64"}`},
		{name: "type of another object", body: `[{"media_type":"image/png"},{"data":"BASE64"}]`},
		{name: "data URL in a prompt", body: `{"text":"data:image/heic;base64,BASE64"}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			bounds := computeRequestBounds([]byte(strings.Replace(c.body, "BASE64", encoded, 1)), limitField{})
			assertEqual(t, "file tokens", bounds.fileTokens, c.expectedFileTokens)
			assertEqual(t, "counted as text", bounds.textTokens > 100, c.expectedFileTokens == 0)
		})
	}
}
