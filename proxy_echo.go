package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/websocket"
)

// This file implements the built-in provider of --echo.

const echoModel = "echo"

// An echoServer is the provider for --echo. It is a real HTTP server with a separate key, so that requests follow the
// same code path as for any other provider.
type echoServer struct{ key string }

func startEchoProvider() (*provider, *listener, error) {
	key := newSecret()
	server, err := listenLoopback(0, echoServer{key})
	if err != nil {
		return nil, nil, err
	}
	p := newKindProvider(kindCompatible, providerRecord{Key: key, BaseURL: server.url + "/v1"})
	// The model is declared, because --model is resolved before the server starts.
	p.isEcho, p.apis, p.declaredModels = true, chatOnlyAPIs, []string{echoModel}
	return p, server, nil
}

func (e echoServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !hasToken(r, e.key) {
		closeAfterResponse(w)
		const message = "missing or invalid API key for the echo provider; use {apikey}"
		writeError(w, apiChat, &apiError{status: http.StatusUnauthorized, code: "invalid_api_key", message: message})
		return
	}
	markAuthenticated(r)
	switch r.Method + " " + strings.TrimPrefix(r.URL.Path, "/v1") {
	case "GET /models":
		writeJSON(w, http.StatusOK,
			[]byte(`{"object":"list","data":[{"id":"`+echoModel+`","object":"model","owned_by":"pks"}]}`))
	case "POST /chat/completions":
		serveEchoChat(w, r)
	case "GET /realtime":
		websocket.Server{Handshake: selectFirstSubprotocol, Handler: echoMessages}.ServeHTTP(w, r)
	default:
		writeError(w, apiChat, newUnknownURLError(
			"the echo provider serves only GET /models, POST /chat/completions and a WebSocket at /realtime"))
	}
}

type chatRequest struct {
	Stream  bool
	Options struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
	Messages []struct {
		Role    string
		Content json.RawMessage // Content is a string or an array of content parts.
	}
}

// extractText returns the last user message and the total word count of all messages.
func (c chatRequest) extractText() (lastUserText string, wordCount int) {
	for _, message := range c.Messages {
		var text string
		var parts []struct{ Text string }
		if json.Unmarshal(message.Content, &text) != nil {
			json.Unmarshal(message.Content, &parts)
		}
		var joined strings.Builder
		joined.WriteString(text)
		wordCount += countWords(text)
		for _, part := range parts {
			joined.WriteString(part.Text)
			wordCount += countWords(part.Text)
		}
		if message.Role == "user" {
			lastUserText = joined.String()
		}
	}
	return lastUserText, wordCount
}

func countWords(text string) (count int) {
	for range strings.FieldsSeq(text) {
		count++
	}
	return count
}

func serveEchoChat(w http.ResponseWriter, r *http.Request) {
	var request chatRequest
	body, err := readAllLimited(r.Body, maxRoutedBodyBytes)
	if err == nil {
		err = json.Unmarshal(body, &request)
	}
	if err != nil {
		writeError(w, apiChat, newBadRequestError("the echo provider cannot parse this chat request: "+err.Error()))
		return
	}
	text, inputTokens := request.extractText()
	outputTokens := countWords(text)
	usage := fmt.Sprintf(`,"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}`, inputTokens,
		outputTokens, inputTokens+outputTokens)
	formatResponse := func(object, choices, usage string) []byte {
		return fmt.Appendf(nil, `{"id":"chatcmpl-echo","object":%q,"created":%d,"model":%q,"choices":[%s]%s}`,
			object, time.Now().Unix(), echoModel, choices, usage)
	}
	if !request.Stream {
		choice := fmt.Sprintf(`{"index":0,"message":{"role":"assistant","content":%s},"finish_reason":"stop"}`,
			marshalJSON(text))
		writeJSON(w, http.StatusOK, formatResponse("chat.completion", choice, usage))
		return
	}

	w.Header().Set("Content-Type", "text/event-stream")
	sendChunk := func(choices, usage string) {
		fmt.Fprintf(w, "data: %s\n\n", formatResponse("chat.completion.chunk", choices, usage))
		w.(http.Flusher).Flush()
	}
	sendDelta := func(delta, finishReason string) {
		sendChunk(`{"index":0,"delta":{`+delta+`},"finish_reason":`+finishReason+`}`, "")
	}
	sendDelta(`"role":"assistant","content":""`, "null")
	for word := range strings.SplitAfterSeq(text, " ") {
		if r.Context().Err() != nil {
			return
		}
		sendDelta(`"content":`+string(marshalJSON(word)), "null")
	}
	sendDelta("", `"stop"`)
	if request.Options.IncludeUsage {
		sendChunk("", usage)
	}
	io.WriteString(w, "data: [DONE]\n\n")
}

func selectFirstSubprotocol(config *websocket.Config, _ *http.Request) error {
	config.Protocol = config.Protocol[:min(len(config.Protocol), 1)]
	return nil
}

// echoMessages reads frames directly, because the websocket package's Receive treats each fragment as a message.
func echoMessages(conn *websocket.Conn) {
	defer conn.Close() // Close sends the reply to the client's close frame.
	var message []byte
	for {
		frame, err := conn.NewFrameReader()
		if err != nil {
			return
		}
		var firstByte [1]byte
		frame.HeaderReader().Read(firstByte[:])
		if frame, err = conn.HandleFrame(frame); err != nil {
			return
		}
		if frame == nil { // HandleFrame consumed a ping or pong.
			continue
		}
		fragment, err := readAllLimited(frame, maxRoutedBodyBytes-len(message))
		if err != nil {
			return
		}
		message = append(message, fragment...)
		if firstByte[0]&finalFragmentBit != 0 {
			conn.PayloadType = frame.PayloadType()
			conn.Write(message)
			message = message[:0]
		}
	}
}
