//go:build linux

package integration

// This file tests Ollama's native API and the automatic growth of the context length.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
)

// A fakeOllama simulates Ollama 0.24. Its only model, m:latest, counts one token for each byte of a message.
type fakeOllama struct {
	*fakeServer
	trainedContextLength, defaultContextLength, modelfileContextLength int

	// maxLoadableLength is the maximum context length that can be loaded, or 0 for no limit.
	maxLoadableLength     int
	capabilities, message string // capabilities and message contain JSON.
	remoteHost            string

	mu                  sync.Mutex
	loadedContextLength int
	loadHistory         []int
}

func (s *testEnvironment) startOllama(configure func(*fakeOllama), options ...string) *fakeOllama {
	o := &fakeOllama{
		trainedContextLength: 262144, defaultContextLength: 4096, capabilities: `["completion","tools"]`,
		message: `{"content":"Hi."}`,
	}
	if configure != nil {
		configure(o)
	}
	o.fakeServer = s.startFakeServer(http.NotFound).handlePath("/v1/models", newModelListHandler("m:latest", "other")).
		handlePath("/api/show", o.serveShow).
		handlePath("/api/ps", o.serveRunningModels).handlePath("/api/chat", o.serveChat).
		handlePath("/api/generate", o.serveChat).
		handlePath("/v1/chat/completions", newJSONHandler(200, chatResponseBody))
	s.runPks(append([]string{"providers", "add", "ollama", "--base-url", o.URL + "/v1"}, options...)...).assertSuccess()
	return o
}

func (o *fakeOllama) serveShow(w http.ResponseWriter, r *http.Request) {
	var request struct{ Model string }
	json.NewDecoder(r.Body).Decode(&request)
	if strings.TrimSuffix(request.Model, ":latest") != "m" {
		newJSONHandler(404, `{"error":"model not found"}`)(w, r)
		return
	}
	parameters := "stop   x"
	if o.modelfileContextLength > 0 {
		parameters += fmt.Sprint("\nnum_ctx      ", o.modelfileContextLength)
	}
	fmt.Fprintf(w, `{"parameters":%q,"remote_host":%q,"capabilities":%s,"model_info":{"llama.context_length":%d}}`,
		parameters, o.remoteHost, o.capabilities, o.trainedContextLength)
}

func (o *fakeOllama) serveRunningModels(w http.ResponseWriter, _ *http.Request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.loadedContextLength == 0 {
		io.WriteString(w, `{"models":[]}`)
		return
	}
	fmt.Fprintf(w, `{"models":[{"name":"m:latest","context_length":%d}]}`, o.loadedContextLength)
}

func (o *fakeOllama) serveChat(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Messages        []struct{ Content string }
		Stream          bool
		Truncate, Shift *bool
		Logprobs        bool
		Options         struct {
			ContextLength int `json:"num_ctx"`
		}
	}
	json.NewDecoder(r.Body).Decode(&request)
	o.mu.Lock()
	defer o.mu.Unlock()
	contextLength := min(cmp.Or(request.Options.ContextLength, o.modelfileContextLength, o.defaultContextLength),
		o.trainedContextLength)
	if o.maxLoadableLength > 0 && contextLength > o.maxLoadableLength {
		o.loadedContextLength = 0
		newJSONHandler(500, `{"error":"model requires more system memory (9 GiB) than is available (8 GiB)"}`)(w, r)
		return
	}
	if contextLength != o.loadedContextLength {
		o.loadedContextLength, o.loadHistory = contextLength, append(o.loadHistory, contextLength)
	}
	tokenCount := 0
	for _, message := range request.Messages {
		tokenCount += len(message.Content)
	}
	canTruncate := request.Truncate == nil || *request.Truncate || request.Shift == nil || *request.Shift
	if tokenCount > contextLength && !canTruncate {
		newJSONHandler(400, `{"error":"the input length exceeds the context length"}`)(w, r)
		return
	}
	tokenCount, doneReason := min(tokenCount, contextLength), "stop"
	if tokenCount+2 >= contextLength {
		doneReason = "length"
	}
	messageFields := `"message":` + o.message
	if request.Logprobs {
		messageFields += `,"logprobs":[{"token":"Hi.","logprob":-0.5}]`
	}
	if request.Stream {
		fmt.Fprintf(w, `{%s,"done":false}`+"\n", messageFields)
		messageFields = `"message":{"content":""}`
	}
	fmt.Fprintf(w, `{%s,"done":true,"done_reason":%q,"prompt_eval_count":%d,"eval_count":2}`+"\n", messageFields,
		doneReason, tokenCount)
}

func (o *fakeOllama) assertLoadHistory(t *testing.T, expectedLengths ...int) {
	t.Helper()
	o.mu.Lock()
	defer o.mu.Unlock()
	assertEqual(t, "loaded context lengths", o.loadHistory, expectedLengths)
}

func (o *fakeOllama) lastChatBody() string {
	requests := o.getRequests("/api/chat")
	return requests[len(requests)-1].body
}

// buildPromptBody returns a request body with the specified token count. The body is valid in both the Chat
// Completions and Messages APIs.
func buildPromptBody(tokenCount int) string {
	return `{"model":"m","max_tokens":99,"messages":[{"role":"user","content":"` +
		strings.Repeat("x", tokenCount) + `"}]}`
}

func formatPromptTokens(tokenCount int) string { return fmt.Sprintf(`"prompt_tokens":%d,`, tokenCount) }

func TestOllamaReceivesUntruncatedPromptFromEveryAPI(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m", "--usage")
	text := strings.Repeat("x", 13000)
	geminiBody := `{"contents":[{"role":"user","parts":[{"text":"` + text + `"}]}]}`
	for mode, bodyPrefix := range map[string]string{
		"non-streaming": `{`,
		"streaming":     `{"stream":true,"stream_options":{"include_usage":true},`,
	} {
		for path, body := range map[string]string{
			chatRoute: buildPromptBody(13000), messagesRoute: buildPromptBody(13000),
			"/pks/v1/responses":                                         `{"model":"m","input":"` + text + `"}`,
			"/pks/providers/ollama/chat/completions":                    buildPromptBody(13000),
			"/pks/providers/ollama/messages":                            buildPromptBody(13000),
			"/pks/gemini/v1beta/models/m:generateContent":               geminiBody,
			"/pks/gemini/v1beta/models/m:streamGenerateContent?alt=sse": geminiBody,
		} {
			run.runSubtest(mode+path, func(t *testing.T, run *session) {
				assertResponse(t, run.post(path, bodyPrefix+body[1:]), 200, "Hi.", ":13000")
			})
		}
	}
	assertResponse(t, run.post(messagesRoute+"/count_tokens", buildPromptBody(4000)), 200, `"input_tokens":1004`)
	assertResponse(t, run.post("/pks/v1/api/chat", buildPromptBody(1)), 404)
	assertEqual(t, "requests to /api/show", len(o.getRequests("/api/show")), 1)
	assertEqual(t, "chat requests", len(o.getRequests("/v1/chat/completions")), 0)
	assertContains(t, run.stop().assertSuccess().stderr, "182")
}

func TestOllamaLimitsAreListedWithoutExtraLookupsPerRequest(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	initialCount := len(o.getRequests("/api/show"))
	run := s.launchGateway()
	assertResponse(t, run.post(chatRoute, buildPromptBody(10)), 200)
	assertEqual(t, "requests to /api/show", len(o.getRequests("/api/show"))-initialCount, 1)
	assertResponse(t, run.get("/pks/v1/models"), 200, `"limit":{"context":65536}`)
	assertContains(t, s.runPks("models", "--json").assertSuccess().stdout, "65536")
}

func TestTokenCapCountsOllamaImagesAsImages(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(func(o *fakeOllama) { o.capabilities = `["completion","vision"]` })
	image := `{"type":"image_url","image_url":"data:image/png;base64,iVBORw0KGg` + strings.Repeat("A", 100_001) + `"}`
	body := `{"messages":[{"role":"user","content":[` + image + "," + image + `]}]}`
	assertResponse(t, s.launchGateway("--model", "ollama/m", "--max-tokens", "12000").post(chatRoute, body), 200)
	assertContains(t, o.lastChatBody()[100_000:101_000], `A=","iVBOR`)
}

func TestOllamaContextLengthIncreasesOnceForConcurrentRequests(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m")
	var waitGroup sync.WaitGroup
	for range 8 {
		waitGroup.Go(func() {
			assertResponse(t, run.post(chatRoute, strings.Replace(buildPromptBody(5000), "99", "8000", 1)), 200,
				formatPromptTokens(5000))
		})
	}
	waitGroup.Wait()
	o.assertLoadHistory(t, 4096, 16384)
}

func TestOllamaContextLengthIncreasesAndIsRetained(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.post(chatRoute, buildPromptBody(10)), 200)
	assertNotContains(t, o.lastChatBody(), "num_ctx")
	// The first prompt has more tokens per byte than pks estimates.
	for _, tokenCount := range []int{9000, 10, 40000, 10} {
		assertResponse(t, run.post(chatRoute, buildPromptBody(tokenCount)), 200, formatPromptTokens(tokenCount))
	}
	o.assertLoadHistory(t, 4096, 8192, 16384, 65536)
	assertResponse(t, run.post(messagesRoute, buildPromptBody(70000)), 400, "prompt is too long", "65536", "--context")
	assertResponse(t, run.post(chatRoute, buildPromptBody(70000)), 400, "context_length_exceeded")
	run.stop().assertSuccess()

	// The model is already loaded, so the second run does not reload it.
	assertResponse(t, s.launchGateway("--model", "ollama/m").post(chatRoute, buildPromptBody(40000)), 200,
		formatPromptTokens(40000))
	o.assertLoadHistory(t, 4096, 8192, 16384, 65536)
}

func TestOllamaContextLengthIncludesOutputTokens(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.post(chatRoute, buildPromptBody(4095)), 200, `"finish_reason":"stop"`)
	assertResponse(t, run.post(chatRoute, strings.Replace(buildPromptBody(4095), "99", `32000,"stream":true`, 1)), 200)
	o.assertLoadHistory(t, 4096, 8192, 16384)
}

func TestOllamaContextLengthIsBounded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		configure                       func(*fakeOllama)
		contextOption                   string
		expectedLoads                   []int
		listedLength, maxAcceptedTokens int
	}{
		"trained context length": {
			configure: func(o *fakeOllama) { o.trainedContextLength = 10000 }, expectedLoads: []int{4096, 8192, 10000},
			listedLength: 10000, maxAcceptedTokens: 10000,
		},
		"server default": {
			configure: func(o *fakeOllama) { o.defaultContextLength = 100000 }, expectedLoads: []int{100000},
			listedLength: 65536, maxAcceptedTokens: 100000,
		},
		"already loaded": {
			configure:     func(o *fakeOllama) { o.defaultContextLength, o.loadedContextLength = 100000, 100000 },
			expectedLoads: nil, listedLength: 100000, maxAcceptedTokens: 100000,
		},
		"loaded by another client": {
			configure:     func(o *fakeOllama) { o.defaultContextLength, o.loadedContextLength = 100000, 2048 },
			expectedLoads: []int{100000}, listedLength: 65536, maxAcceptedTokens: 100000,
		},
		"Modelfile num_ctx": {
			configure: func(o *fakeOllama) { o.modelfileContextLength = 90000 }, expectedLoads: []int{90000},
			listedLength: 90000, maxAcceptedTokens: 90000,
		},
		"--context above the default": {
			configure: nil, contextOption: "100000", expectedLoads: []int{4096, 65536, 100000}, listedLength: 100000,
			maxAcceptedTokens: 100000,
		},
		"--context below the default": {
			configure: nil, contextOption: "12000", expectedLoads: []int{4096, 8192, 12000}, listedLength: 12000,
			maxAcceptedTokens: 12000,
		},
		"--context above the trained length": {
			configure: func(o *fakeOllama) { o.trainedContextLength = 10000 }, contextOption: "100000",
			expectedLoads: []int{4096, 8192, 10000}, listedLength: 10000, maxAcceptedTokens: 10000,
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			o, options := s.startOllama(c.configure), []string{"--model", "ollama/m"}
			if c.contextOption != "" {
				options = append(options, "--context", c.contextOption)
			}
			run := s.launchGateway(options...)
			assertResponse(t, run.get("/pks/v1/models/m"), 200, fmt.Sprintf(`"limit":{"context":%d}`, c.listedLength))
			assertResponse(t, run.post(chatRoute, buildPromptBody(10)), 200)
			assertResponse(t, run.post(chatRoute, buildPromptBody(c.maxAcceptedTokens-10)), 200,
				formatPromptTokens(c.maxAcceptedTokens-10))
			assertResponse(t, run.post(chatRoute, buildPromptBody(c.maxAcceptedTokens+1)), 400,
				"context_length_exceeded")
			o.assertLoadHistory(t, c.expectedLoads...)
		})
	}
}

func TestOllamaOutOfMemoryErrorIsReported(t *testing.T) {
	s := newTestEnvironment(t)
	s.startOllama(func(o *fakeOllama) { o.maxLoadableLength = 8192 })
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.post(messagesRoute, buildPromptBody(40000)), 500, "requires more system memory")
	assertResponse(t, run.post(chatRoute, buildPromptBody(10)), 200)
	assertContains(t, run.stop().assertSuccess().stderr, "16384", "more system memory", "--context")
}

func TestOllamaCloudRequestOmitsContextLength(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(func(o *fakeOllama) { o.remoteHost, o.defaultContextLength = "https://cloud.example", 262144 })
	run := s.launchGateway("--model", "ollama/m")
	assertResponse(t, run.post(chatRoute, buildPromptBody(100000)), 200, formatPromptTokens(100000))
	assertNotContains(t, o.lastChatBody(), "num_ctx")
	assertEqual(t, "model load requests", len(o.getRequests("/api/generate")), 0)
	assertResponse(t, run.get("/pks/v1/models/m"), 200, `"context":262144`)
}

func TestChatIsForwardedUnchangedWhenOllamaAPIDoesNotApply(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	otherModelBody := strings.Replace(chatRequestBody, `"m"`, `"other"`, 1)
	run := s.launchGateway()
	for _, path := range []string{chatRoute, "/pks/providers/ollama/chat/completions"} {
		run.runSubtest(path[1:], func(t *testing.T, run *session) {
			assertResponse(t, run.post(path, otherModelBody), 200, chatResponseBody)
			assertEqual(t, "body", o.lastRequest().body, otherModelBody)
		})
	}
	s.runPks("providers", "add", "ollama", "--force", "--base-url", o.URL+"/v1", "--api", "ollama").
		assertFailure(2, "chat")
	s.runPks("providers", "add", "ollama", "--force", "--base-url", o.URL+"/v1", "--api", "chat").assertSuccess()
	s.setCompatibleProvider(o.URL)
	for _, model := range []string{"ollama/m", "openai-compatible/m"} {
		s.runSubtest(model, func(t *testing.T, s *testEnvironment) {
			assertResponse(t, s.launchGateway("--model", model).post(chatRoute, chatRequestBody), 200, chatResponseBody)
		})
	}
	assertEqual(t, "requests in Ollama's API", len(o.getRequests("/api/chat")), 0)
}

func TestNestedRunDelegatesOllamaToParent(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	parentRun := s.launchGateway()
	s.env["PKS_URL"], s.env["PKS_TOKEN"] = parentRun.url, parentRun.token
	nestedRun := s.launchGateway("--model", "ollama/m")
	for _, path := range []string{chatRoute, "/pks/providers/ollama/chat/completions"} {
		assertResponse(t, nestedRun.post(path, buildPromptBody(9000)), 200, formatPromptTokens(9000))
	}
	assertResponse(t, nestedRun.get("/pks/v1/models/m"), 200, `"context":65536`)
	assertEqual(t, "probe requests", len(o.getRequests("/api/generate")), 1)
}

func TestChatFieldsAreTranslatedOrIgnoredForOllama(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(func(o *fakeOllama) {
		o.capabilities, o.message = `["completion","vision","thinking"]`, `{"thinking":"Hm.","content":"Hi."}`
	})
	run := s.launchGateway("--model", "ollama/m")
	const body = `"n":3,"user":"u","functions":[{}],"modalities":["audio"],"top_k":"x","tool_choice":{"type":"odd"},
		"tools":[{"type":"web_search"},{"type":"function","function":{"name":"f"}}],
		"stop":["a",5],"seed":7,"max_tokens":9,
		"temperature":2.5,"top_p":0.5,"presence_penalty":0,"frequency_penalty":1,"logprobs":true,"top_logprobs":2,
		"reasoning":{"effort":"high"},
		"response_format":{"type":"json_schema","json_schema":{"schema":{"type":"string"}}},
		"messages":[{"role":"System","content":"S"},{"role":"user","content":[{"type":"text","text":"U"},
		{"type":"image_url","image_url":"data:;base64,AAAA"},{"type":"input_audio","input_audio":{"data":"BBBB"}}]},
		{"role":"assistant","reasoning":"R","tool_calls":[{"id":"c","function":{"name":"f","arguments":"{\"a\":1}"}}]},
		{"role":"tool","content":"T"},{"role":"control","content":"C"}]}`
	for mode, bodyPrefix := range map[string]string{"non-streaming": `{`, "streaming": `{"stream":true,`} {
		run.runSubtest(mode, func(t *testing.T, run *session) {
			assertResponse(t, run.post(chatRoute, bodyPrefix+body), 200, `"reasoning":"Hm."`,
				`"logprobs":{"content":[{"token":"Hi.","logprob":-0.5}]}`)
			assertContains(t, o.lastChatBody(), `"tools":[{"type":"function","function":{"name":"f",`,
				`"logprobs":true,"top_logprobs":2,"think":"high"`,
				`[{"role":"system","content":"S\n\nCall tools`,
				`\n\n{\"type\":\"string\"}"},{"role":"user","content":"U","images":["AAAA","BBBB"]},`+
					`{"role":"assistant","content":"","thinking":"R",`+
					`"tool_calls":[{"id":"c","function":{"name":"f","arguments":{"a":1}}}]},`+
					`{"role":"tool","tool_call_id":"c","tool_name":"f","content":"T"},`+
					`{"role":"control","content":"C"}]`,
				`"num_predict":9,"temperature":2.5,"top_p":0.5,"seed":7,"presence_penalty":0,"frequency_penalty":1,`+
					`"stop":["a"]`)
		})
	}
	const imageURLBody = `{"messages":[{"role":"user",` +
		`"content":[{"type":"image_url","image_url":"https://images.example/a.png"}]}]}`
	assertResponse(t, run.post(chatRoute, imageURLBody), 400, "image_url")
}

func TestOllamaToolLoopResendsThinking(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(func(o *fakeOllama) {
		o.capabilities = `["completion","tools","thinking"]`
		o.message = `{"thinking":"Hm.","content":"",` +
			`"tool_calls":[{"id":"call_1","function":{"name":"f","arguments":{"b":1,"a":2}}}]}`
	})
	run := s.launchGateway("--model", "ollama/m")
	const bodyPrefix = `{"max_tokens":99,"tools":[{"name":"f",
		"input_schema":{"type":"object","properties":{"b":true}}}],
		"tool_choice":{"type":"any"},"messages":[{"role":"user","content":"Go"}`
	firstResponse := run.post(messagesRoute, bodyPrefix+"]}")
	assertResponse(t, firstResponse, 200, `"input":{"b":1,"a":2}`, `"stop_reason":"tool_use"`)
	assertContains(t, o.lastChatBody(), `"properties":{"b":{}}`, "You must answer by calling")
	content := decodeJSON[struct{ Content json.RawMessage }](t, firstResponse.body).Content
	blocks := decodeJSON[[]struct{ ID string }](t, string(content))
	run.post(messagesRoute,
		fmt.Sprintf(`%s,{"role":"assistant","content":%s},{"role":"user","content":[{"type":"tool_result",
		"tool_use_id":%q,"content":[{"type":"image",
		"source":{"type":"base64","media_type":"image/png","data":"AAAA"}}]}]}]}`,
			bodyPrefix, content, blocks[len(blocks)-1].ID))
	assertContains(t, o.lastChatBody(), `"thinking":"Hm.","tool_calls":[{"id":"call_1"`,
		`"tool_name":"f","content":"[An image was here.`)
}

func TestOllamaResponsesAreRepairedAndErrorsPropagated(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(func(o *fakeOllama) {
		o.message = `{"content":"<think>Hm.</think><tool_call>{\"name\":\"f\",\"arguments\":{}}</tool_call>"}`
	})
	run := s.launchGateway("--model", "ollama/m")
	const body = `{"stream":true,"reasoning_effort":"low","tools":[{"function":{"name":"f"}}],` +
		`"messages":[{"role":"user","content":"Go"}]}`
	assertResponse(t, run.post(chatRoute, body), 200, `"reasoning":"Hm."`, `"finish_reason":"tool_calls"`)
	assertNotContains(t, o.lastChatBody(), `"think"`)
	for name, lastLine := range map[string]string{"truncated stream": "", "error event": `{"error":"it broke"}`} {
		run.runSubtest(name, func(t *testing.T, run *session) {
			o.handlePath("/api/chat", newJSONHandler(200, `{"message":{"content":"Hi"},"done":false}`+"\n"+lastLine))
			failedResponse := run.post(chatRoute, body)
			assertResponse(t, failedResponse, 200, `"error"`)
			assertNotContains(t, failedResponse.body, "[DONE]")
		})
	}
}

func TestTokenCapLowersOllamaOutputLimit(t *testing.T) {
	s := newTestEnvironment(t)
	o := s.startOllama(nil)
	run := s.launchGateway("--model", "ollama/m", "--max-tokens", "3000")
	for name, limit := range map[string]string{"no limit": "", "limit above the cap": `"max_tokens":50000,`} {
		run.runSubtest(name, func(t *testing.T, run *session) {
			assertResponse(t, run.post(chatRoute, "{"+limit+chatRequestBody[1:]), 200)
			sentLimit := decodeJSON[struct{ Options map[string]int }](t, o.lastChatBody()).Options["num_predict"]
			assertEqual(t, "the limit is within the cap", sentLimit > 2000 && sentLimit < 3000, true)
		})
	}
}

func TestResponsesRefusalIsTranslatedToRefusalStopReason(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"r"}, "--api", "responses").handlePath("/v1/responses", newJSONHandler(200,
		`{"object":"response","status":"completed",`+
			`"output":[{"type":"message","content":[{"type":"refusal","refusal":"No."}]}]}`))
	assertResponse(t, s.launchGateway("--model", "corp/r").post(messagesRoute, messagesRequestBody), 200, "No.",
		`"stop_reason":"refusal"`)
}

func TestChatRefusalIsTranslatedToRefusalStopReason(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m").handlePath("/v1/chat/completions",
		newJSONHandler(200, `{"choices":[{"message":{"refusal":"No."},"finish_reason":"stop"}]}`))
	assertResponse(t, s.launchGateway("--route").post(messagesRoute, messagesRequestBody), 200, "No.",
		`"stop_reason":"refusal"`)
}

func TestMissingOllamaModelPrintsPullHint(t *testing.T) {
	s := newTestEnvironment(t)
	s.startOllama(nil)
	s.runPks("run", "--model", "ollama/absent", "true").assertSuccess("ollama pull absent")
}
