//go:build unix

package e2e

// This file tests that the OpenAI and Anthropic SDKs stream through pks without configuration.

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/openai/openai-go/v3"
)

const (
	providerKey = "real-key-0123456789"
	testModel   = "echo" // testModel is valid for both the fake providers and --echo.
	testPrompt  = "is anybody there"
	// The child roles print "|" after each stream chunk.
	streamedOutput = "hello |world|"
)

func streamFromOpenAI(ctx context.Context) error {
	client := openai.NewClient()
	stream := client.Chat.Completions.NewStreaming(ctx, openai.ChatCompletionNewParams{
		Model: testModel, Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(testPrompt)},
	})
	for stream.Next() {
		for _, choice := range stream.Current().Choices {
			printChunk(choice.Delta.Content)
		}
	}
	return stream.Err()
}

func streamFromAnthropic(ctx context.Context) error {
	client := anthropic.NewClient()
	stream := client.Messages.NewStreaming(ctx, anthropic.MessageNewParams{
		Model: testModel, MaxTokens: 16,
		Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(testPrompt))},
	})
	for stream.Next() {
		printChunk(stream.Current().Delta.Text)
	}
	return stream.Err()
}

func printChunk(text string) {
	if text != "" {
		fmt.Print(text, "|")
	}
}

var chatEvents = []string{
	`data: {"choices":[{"index":0,"delta":{"role":"assistant","content":"hello "}}]}`,
	`data: {"choices":[{"index":0,"delta":{"content":"world"},"finish_reason":"stop"}]}`,
	`data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":2}}`,
	`data: [DONE]`,
}

var messageEvents = []string{
	"event: message_start\n" +
		`data: {"type":"message_start",` +
		`"message":{"role":"assistant","content":[],"usage":{"input_tokens":7,"output_tokens":0}}}`,
	"event: content_block_start\n" +
		`data: {"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`,
	"event: content_block_delta\n" +
		`data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"hello "}}`,
	"event: content_block_delta\n" +
		`data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"world"}}`,
	"event: content_block_stop\n" + `data: {"type":"content_block_stop","index":0}`,
	"event: message_delta\n" +
		`data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":2}}`,
	"event: message_stop\n" + `data: {"type":"message_stop"}`,
}

// startProvider starts a fake provider that lists testModel for every GET request and streams streams[path] for every
// POST request. Each request must have credential in header, and no other credential header.
func (s *testEnvironment) startProvider(header, credential string, streams map[string][]string) string {
	return s.startServer(func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{"Authorization", "X-Api-Key", "Api-Key"} {
			assertEqual(s.T, name+" at "+r.URL.Path, r.Header.Get(name), map[string]string{header: credential}[name])
		}
		io.Copy(io.Discard, r.Body)
		if r.Method == http.MethodGet {
			fmt.Fprintf(w, `{"data":[{"id":%q,"model":"gpt-4o","status":"succeeded"}]}`, testModel)
			return
		}
		events, hasStream := streams[r.URL.Path]
		if !hasStream {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for _, event := range events {
			io.WriteString(w, event+"\n\n")
			w.(http.Flusher).Flush()
		}
	})
}

// assertStreamingCall runs the SDK child for role, and asserts its output and its single log line.
func (s *testEnvironment) assertStreamingCall(role, provider string) {
	s.Helper()
	type logLine struct {
		Provider, Model string
		Status          int
		Input           int `json:"input_tokens"`
		Output          int `json:"output_tokens"`
	}
	logPath := filepath.Join(s.TempDir(), "log")
	assertEqual(s.T, "stdout", s.runPks("run", "--provider", provider, "--log", logPath, s.prepareChild(role)),
		streamedOutput)
	text, err := os.ReadFile(logPath)
	requireNoError(s.T, err)
	var logEntry logLine
	requireNoError(s.T, json.Unmarshal(text, &logEntry))
	assertEqual(s.T, "log", logEntry, logLine{provider, testModel, http.StatusOK, 7, 2})
}

func TestOpenAISDKStreamsWithNoConfiguration(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider("Authorization", "Bearer "+providerKey,
		map[string][]string{"/v1/chat/completions": chatEvents})
	s.setenv("OPENAI_BASE_URL="+url+"/v1", "OPENAI_API_KEY="+providerKey)
	assertEqual(t, "stdout", s.runPks("run", s.prepareChild("openai")), streamedOutput)
	s.assertStreamingCall("openai", "openai-compatible")
}

func TestAnthropicSDKStreamsWithNoConfiguration(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider("X-Api-Key", providerKey, map[string][]string{"/v1/messages": messageEvents})
	s.setenv("ANTHROPIC_BASE_URL="+url, "ANTHROPIC_API_KEY="+providerKey)
	assertEqual(t, "stdout", s.runPks("run", s.prepareChild("anthropic")), streamedOutput)
	s.assertStreamingCall("anthropic", "anthropic")
}

func TestOpenAISDKAcceptsEchoResponse(t *testing.T) {
	s := newTestEnvironment(t)
	assertEqual(t, "stdout", s.runPks("run", "--echo", s.prepareChild("openai")), "is |anybody |there|")
}
