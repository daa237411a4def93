//go:build unix

package e2e

// This file tests that each vendor SDK completes a tool loop on each provider API, both non-streaming and through its
// stream accumulator.

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"
	"google.golang.org/genai"
)

const (
	toolLoopPrompt     = "How cold is Bodø?"
	toolResult         = "minus-nine"
	errorTriggerPrompt = "Trigger an error."
)

var toolSchema = map[string]any{
	"type": "object", "properties": map[string]any{"town": map[string]any{"type": "string"}},
}

// A toolLoopProvider is a fake provider that supports only streaming. It first returns toolCallEvents, and returns
// textEvents when the request contains the tool result. That request must also contain reasoningState.
type toolLoopProvider struct {
	options                    []string
	reasoningState             string
	toolCallEvents, textEvents []string
}

var toolLoopProviders = map[string]toolLoopProvider{
	"chat": {
		options: []string{"--api", "chat"}, reasoningState: `"reasoning_content":"Ask the station."`,
		toolCallEvents: []string{
			`{"choices":[{"delta":{"reasoning_content":"Ask the station."}}]}`,
			`{"choices":[{"delta":{"content":"Looking."}}]}`,
			`{"choices":[{"delta":{"tool_calls":[{"index":0,"id":"w:0",` +
				`"function":{"name":"weather","arguments":"{\"town\":"}}]}}]}`,
			`{"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":"\"Bodø\"}"}}]},` +
				`"finish_reason":"tool_calls"}]}`,
		},
		textEvents: []string{
			`{"choices":[{"delta":{"content":"Very "}}]}`,
			`{"choices":[{"delta":{"content":"cold."},"finish_reason":"stop"}],` +
				`"usage":{"prompt_tokens":50,"completion_tokens":5}}`,
		},
	},
	"responses": {
		options: []string{"--api", "responses"}, reasoningState: `"encrypted_content":"c3RhdGU="`,
		toolCallEvents: []string{
			`{"type":"response.output_item.done","item":{"type":"reasoning","id":"rs_1",` +
				`"summary":[{"text":"Ask the station."}],"encrypted_content":"c3RhdGU="}}`,
			`{"type":"response.output_text.delta","delta":"Looking."}`,
			`{"type":"response.output_item.done","item":{"type":"function_call","call_id":"call_1","name":"weather",` +
				`"arguments":"{\"town\":\"Bodø\"}"}}`,
			`{"type":"response.completed","response":{"status":"completed"}}`,
		},
		textEvents: []string{
			`{"type":"response.output_text.delta","delta":"Very "}`,
			`{"type":"response.output_text.delta","delta":"cold."}`,
			`{"type":"response.completed",` +
				`"response":{"status":"completed","usage":{"input_tokens":50,"output_tokens":5}}}`,
		},
	},
	"messages": {
		options:        []string{"--kind", "anthropic", "--api", "messages"},
		reasoningState: `"thinking":"Ask the station.","signature":"c3RhdGU="`,
		toolCallEvents: []string{
			`{"type":"content_block_start","content_block":{"type":"thinking","thinking":"Ask the station."}}`,
			`{"type":"content_block_delta","delta":{"type":"signature_delta","signature":"c3RhdGU="}}`,
			`{"type":"content_block_start","content_block":{"type":"text","text":"Looking."}}`,
			`{"type":"content_block_start",` +
				`"content_block":{"type":"tool_use","id":"toolu_1","name":"weather","input":{}}}`,
			`{"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":"{\"town\":\"Bodø\"}"}}`,
			`{"type":"message_delta","delta":{"stop_reason":"tool_use"}}`,
		},
		textEvents: []string{
			`{"type":"content_block_start","content_block":{"type":"text","text":"Very "}}`,
			`{"type":"content_block_delta","delta":{"type":"text_delta","text":"cold."}}`,
			`{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":50,"output_tokens":5}}`,
		},
	},
	"gemini": {
		options: []string{"--kind", "gemini", "--api", "gemini"}, reasoningState: `"thoughtSignature":"c3RhdGU="`,
		toolCallEvents: []string{
			`{"candidates":[{"content":{"parts":[{"text":"Ask the station.","thought":true},{"text":"Looking."}]}}]}`,
			`{"candidates":[{"content":{"parts":[{"functionCall":{"name":"weather","args":{"town":"Bodø"}},` +
				`"thoughtSignature":"c3RhdGU="}]},"finishReason":"STOP"}]}`,
		},
		textEvents: []string{
			`{"candidates":[{"content":{"parts":[{"text":"Very "}]}}]}`,
			`{"candidates":[{"content":{"parts":[{"text":"cold."}]},"finishReason":"STOP"}],` +
				`"usageMetadata":{"promptTokenCount":50,"candidatesTokenCount":5}}`,
		},
	},
}

// A turnResult contains the values that an SDK parsed from one response.
type turnResult struct {
	text, toolCall            string
	inputTokens, outputTokens int64
}

// A toolLoopClient starts a conversation. Each call of runTurn sends one request, and appends the response and the
// tool result to the history.
type toolLoopClient func(ctx context.Context, env map[string]string, modelName, prompt string) (runTurn func(
	stream bool,
) (turnResult, error))

var toolLoopClients = map[string]toolLoopClient{
	"chat": startChatLoop, "responses": startResponsesLoop, "messages": startMessagesLoop, "gemini": startGeminiLoop,
}

func TestVendorSDKsCompleteToolLoopOnEveryOtherAPI(t *testing.T) {
	s := newTestEnvironment(t)
	for name, p := range toolLoopProviders {
		serverURL := s.startServer(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			events := p.toolCallEvents
			switch requestText := string(body); {
			case r.Method == http.MethodGet:
				fmt.Fprint(w,
					`{"data":[{"id":"m"}],`+
						`"models":[{"name":"models/m","supportedGenerationMethods":["generateContent"]}]}`)
				return
			case strings.Contains(requestText, errorTriggerPrompt):
				events = []string{p.textEvents[0], `{"type":"error","error":{"message":"Out of memory."}}`}
			case strings.Contains(requestText, toolResult):
				// A Chat Completions client resends the reasoning state only to Gemini, which requires that state.
				events = p.textEvents
				if !strings.Contains(requestText, p.reasoningState) &&
					(name == "gemini" || !strings.Contains(requestText, "by chat")) {
					t.Errorf("the request to %s omits the reasoning state: %s", name, body)
				}
			}
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprint(w, "data: ", strings.Join(events, "\n\ndata: "), "\n\n")
		})
		addCommand, stderr := s.newCommand(
			append([]string{"providers", "add", "on-" + name, "--base-url", serverURL, "--stdin"}, p.options...)...)
		addCommand.Stdin = strings.NewReader(providerKey)
		if err := addCommand.Run(); err != nil {
			t.Fatalf("%v: %s", err, stderr)
		}
	}
	env := s.launch("--route")
	for clientName, client := range toolLoopClients {
		for name := range toolLoopProviders {
			if name == clientName {
				continue
			}
			t.Run(clientName+" on "+name, func(t *testing.T) {
				modelName := "on-" + name + "/m"
				for _, stream := range []bool{false, true} {
					runTurn := client(s.ctx, env, modelName, toolLoopPrompt+" Asked by "+clientName)
					firstTurn, err := runTurn(stream)
					requireNoError(t, err)
					assertEqual(t, "first turn", []string{firstTurn.text, firstTurn.toolCall},
						[]string{"Looking.", `weather{"town":"Bodø"}`})
					lastTurn, err := runTurn(stream)
					requireNoError(t, err)
					assertEqual(t, "last turn", lastTurn,
						turnResult{text: "Very cold.", inputTokens: 50, outputTokens: 5})
				}
				_, err := client(s.ctx, env, modelName, errorTriggerPrompt)(true)
				if !strings.Contains(fmt.Sprint(err), "Out of memory.") {
					t.Errorf("expected the upstream error for a failed stream, actual error: %v", err)
				}
			})
		}
	}
}

func newOpenAIClient(env map[string]string) openai.Client {
	return openai.NewClient(option.WithBaseURL(env["OPENAI_BASE_URL"]), option.WithAPIKey(env["OPENAI_API_KEY"]))
}

func startChatLoop(
	ctx context.Context, env map[string]string, modelName, prompt string,
) func(bool) (turnResult, error) {
	client := newOpenAIClient(env)
	request := openai.ChatCompletionNewParams{
		Model: modelName, ReasoningEffort: "low",
		Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(prompt)},
		Tools: []openai.ChatCompletionToolUnionParam{
			openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: "weather", Parameters: toolSchema}),
		},
		StreamOptions: openai.ChatCompletionStreamOptionsParam{IncludeUsage: openai.Bool(true)},
	}
	return func(stream bool) (turn turnResult, err error) {
		var response *openai.ChatCompletion
		if stream {
			var accumulator openai.ChatCompletionAccumulator
			events := client.Chat.Completions.NewStreaming(ctx, request)
			for events.Next() {
				if !accumulator.AddChunk(events.Current()) {
					return turn, fmt.Errorf("the accumulator rejected the chunk %s", events.Current().RawJSON())
				}
			}
			response, err = &accumulator.ChatCompletion, events.Err()
		} else {
			response, err = client.Chat.Completions.New(ctx, request)
		}
		if err != nil {
			return turn, err
		}
		message := response.Choices[0].Message
		turn = turnResult{
			text: message.Content, inputTokens: response.Usage.PromptTokens,
			outputTokens: response.Usage.CompletionTokens,
		}
		request.Messages = append(request.Messages, message.ToParam())
		for _, call := range message.ToolCalls {
			turn.toolCall += call.Function.Name + call.Function.Arguments
			request.Messages = append(request.Messages, openai.ToolMessage(toolResult, call.ID))
		}
		return turn, nil
	}
}

func startResponsesLoop(
	ctx context.Context, env map[string]string, modelName, prompt string,
) func(bool) (turnResult, error) {
	client := newOpenAIClient(env)
	request := responses.ResponseNewParams{
		Model: modelName, Reasoning: openai.ReasoningParam{Summary: "auto"},
		Tools: []responses.ToolUnionParam{responses.ToolParamOfFunction("weather", toolSchema, false)},
	}
	history := &request.Input.OfInputItemList
	*history = append(*history, responses.ResponseInputItemParamOfMessage(prompt, "user"))
	accumulateStream := func() (*responses.Response, error) {
		var accumulator responses.ResponseAccumulator
		events := client.Responses.NewStreaming(ctx, request)
		for events.Next() {
			var event responses.ResponsesServerEventUnion
			if err := json.Unmarshal([]byte(events.Current().RawJSON()), &event); err != nil {
				return nil, err
			}
			if err := accumulator.AddEvent(event); err != nil {
				return nil, err
			}
		}
		if err := events.Err(); err != nil {
			return nil, err
		}
		return accumulator.ReconstructedResponse()
	}
	return func(stream bool) (turn turnResult, err error) {
		var response *responses.Response
		if stream {
			response, err = accumulateStream()
		} else {
			response, err = client.Responses.New(ctx, request)
		}
		if err != nil {
			return turn, err
		}
		if response.Status != "completed" {
			return turn, fmt.Errorf("%s: %s", response.Status, response.Error.Message)
		}
		turn = turnResult{
			text: response.OutputText(), inputTokens: response.Usage.InputTokens,
			outputTokens: response.Usage.OutputTokens,
		}
		for _, item := range response.Output {
			switch item := item.AsAny().(type) {
			case responses.ResponseReasoningItem:
				*history = append(*history, responses.ResponseInputItemUnionParam{OfReasoning: new(item.ToParam())})
			case responses.ResponseOutputMessage:
				*history = append(*history, responses.ResponseInputItemUnionParam{OfOutputMessage: new(item.ToParam())})
			case responses.ResponseFunctionToolCall:
				turn.toolCall += item.Name + item.Arguments
				output := responses.ResponseInputItemParamOfFunctionCallOutput(toolResult)
				output.OfFunctionCallOutput.CallID = openai.String(item.CallID)
				*history = append(*history,
					responses.ResponseInputItemUnionParam{OfFunctionCall: new(item.ToParam())}, output)
			}
		}
		return turn, nil
	}
}

func startMessagesLoop(
	ctx context.Context, env map[string]string, modelName, prompt string,
) func(bool) (turnResult, error) {
	client := anthropic.NewClient(anthropicoption.WithBaseURL(env["ANTHROPIC_BASE_URL"]),
		anthropicoption.WithAPIKey(env["OPENAI_API_KEY"]))
	request := anthropic.MessageNewParams{
		Model: anthropic.Model(modelName), MaxTokens: 4000, Thinking: anthropic.ThinkingConfigParamOfEnabled(2000),
		Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(prompt))},
		Tools: []anthropic.ToolUnionParam{
			anthropic.ToolUnionParamOfTool(anthropic.ToolInputSchemaParam{Properties: toolSchema["properties"]},
				"weather"),
		},
	}
	return func(stream bool) (turn turnResult, err error) {
		response := new(anthropic.Message)
		if stream {
			events := client.Messages.NewStreaming(ctx, request)
			for events.Next() {
				if err := response.Accumulate(events.Current()); err != nil {
					return turn, err
				}
			}
			err = events.Err()
		} else {
			response, err = client.Messages.New(ctx, request)
		}
		if err != nil {
			return turn, err
		}
		turn = turnResult{inputTokens: response.Usage.InputTokens, outputTokens: response.Usage.OutputTokens}
		request.Messages = append(request.Messages, response.ToParam())
		for _, block := range response.Content {
			if turn.text += block.Text; block.Type == "tool_use" {
				turn.toolCall += block.Name + string(block.Input)
				request.Messages = append(request.Messages,
					anthropic.NewUserMessage(anthropic.NewToolResultBlock(block.ID, toolResult, false)))
			}
		}
		return turn, nil
	}
}

// startGeminiLoop uses the chat type of the SDK, which maintains the history.
func startGeminiLoop(
	ctx context.Context, env map[string]string, modelName, prompt string,
) func(bool) (turnResult, error) {
	var chat *genai.Chat
	client, setUpErr := genai.NewClient(ctx, &genai.ClientConfig{
		Backend: genai.BackendGeminiAPI, APIKey: env["OPENAI_API_KEY"],
		HTTPOptions: genai.HTTPOptions{BaseURL: env["GOOGLE_GEMINI_BASE_URL"]},
	})
	if setUpErr == nil {
		chat, setUpErr = client.Chats.Create(ctx, modelName, &genai.GenerateContentConfig{
			ThinkingConfig: &genai.ThinkingConfig{IncludeThoughts: true},
			Tools: []*genai.Tool{
				{
					FunctionDeclarations: []*genai.FunctionDeclaration{
						{Name: "weather", ParametersJsonSchema: toolSchema},
					},
				},
			},
		}, nil)
	}
	nextPart := genai.NewPartFromText(prompt)
	return func(stream bool) (turn turnResult, err error) {
		if setUpErr != nil {
			return turn, setUpErr
		}
		chunks := func(yield func(*genai.GenerateContentResponse, error) bool) { yield(chat.Send(ctx, nextPart)) }
		if stream {
			chunks = chat.SendStream(ctx, nextPart)
		}
		for chunk, err := range chunks {
			if err != nil {
				return turn, err
			}
			if usage := chunk.UsageMetadata; usage != nil {
				turn.inputTokens, turn.outputTokens = int64(usage.PromptTokenCount), int64(usage.CandidatesTokenCount)
			}
			for _, part := range chunk.Candidates[0].Content.Parts {
				if call := part.FunctionCall; call != nil {
					arguments, _ := json.Marshal(call.Args)
					turn.toolCall += call.Name + string(arguments)
					nextPart = genai.NewPartFromFunctionResponse(call.Name, map[string]any{"output": toolResult})
				} else if !part.Thought {
					turn.text += part.Text
				}
			}
		}
		return turn, nil
	}
}
