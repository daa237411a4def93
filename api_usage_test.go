package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// This file tests the extraction and estimation of token counts.

const twoIterations = `"iterations":[{"type":"compaction","input_tokens":150000,"cache_creation_input_tokens":1000,` +
	`"cache_creation":{"ephemeral_1h_input_tokens":600},"output_tokens":3000},` +
	`{"input_tokens":2000,"output_tokens":100}]`

var usageSamples = []struct{ name, response, expected string }{
	{
		name: "chat",
		response: `{"model":"m","choices":[{"message":{"content":"\"usage\":{\"prompt_tokens\":9}\\"}}],` +
			"\n\n" +
			`"usage" : {"prompt_tokens": 70, "prompt_tokens_details":{"input_tokens":99},"completion_tokens":31}}`,
		expected: "m 70/31",
	},
	{
		name: "chat stream",
		response: "data: {\"model\":\"a\\/b\",\"usage\":null}\n\n: a \"comment {\n\ndata: {\"c\":\"token\"}\n\n" +
			"data:{\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":6}}\n\ndata: [DONE]\n\n",
		expected: "a/b 5/6",
	},
	{
		name:     "Moonshot stream",
		response: "data: {\"choices\":[{\"delta\":{},\"usage\":{\"prompt_tokens\":1,\"completion_tokens\":2}}]}\n\n",
		expected: " 1/2",
	},
	{
		name:     "embeddings",
		response: `{"data":[{"embedding":[0.1,-2e5]}],"usage":{"prompt_tokens":8,"total_tokens":8}}`,
		expected: " 8/null",
	},
	{name: "embeddings with only a total", response: `{"data":[],"usage":{"total_tokens":8}}`, expected: " 8/null"},
	{
		name: "Responses stream",
		response: "event: response.completed\r\ndata: {\"response\":{\"model\":\"r\",\r\ndata: \"usage\":{" +
			"\"input_tokens\":11,\"output_tokens\":12}}}\r\n\r\n",
		expected: "r 11/12",
	},
	{
		name: "Anthropic with a tool call",
		response: `{"usage":{"input_tokens":3,"cache_read_input_tokens":50,"output_tokens":4},` +
			`"content":[{"input":{"usage":{"input_tokens":999}}}]}`,
		expected: " 53/4 cached=50",
	},
	{
		name: "Anthropic stream",
		response: "event: message_start\ndata: {\"message\":{\"model\":\"c\",\"usage\":{\"input_tokens\":25," +
			"\"output_tokens\":1}}}\n\nevent: message_delta\ndata: {\"usage\":{\"input_tokens\":null," +
			"\"output_tokens\":15}}\n\n",
		expected: "c 25/15",
	},
	{
		name: "Anthropic stream, truncated",
		response: "data: {\"message\":{\"usage\":{\"input_tokens\":25,\"output_tokens\":1}}}\n\n" +
			"data: {\"usage\":{\"output_tokens\":15",
		expected: " 25/null",
	},
	{
		name: "Gemini list",
		response: `[{"usageMetadata":{"promptTokenCount":2,"candidatesTokenCount":1},"modelVersion":"g"},` +
			`{"usageMetadata":{"promptTokenCount":2,"candidatesTokenCount":9}}]`,
		expected: "g 2/9",
	},
	{
		name: "chat with subcounts",
		response: `{"usage":{"prompt_tokens":70.0,"prompt_tokens_details":{"cached_tokens":60,` +
			`"cache_write_tokens":5},"completion_tokens":31,"completion_tokens_details":{` +
			`"reasoning_tokens":30},"total_tokens":101}}`,
		expected: " 70/31 cached=60 written=5 reasoning=30",
	},
	{
		name:     "thinking only in the total",
		response: `{"usage":{"prompt_tokens":20,"completion_tokens":4,"total_tokens":124}}`, expected: " 20/104",
	},
	{
		name: "DeepSeek",
		response: `{"usage":{"prompt_tokens":9,"completion_tokens":1,"prompt_cache_hit_tokens":8,` +
			`"prompt_cache_miss_tokens":1}}`,
		expected: " 9/1 cached=8",
	},
	{
		name: "a gateway with both names",
		response: `{"usage":{"prompt_tokens":100,"completion_tokens":2,"input_tokens":0,"output_tokens":0,` +
			`"cache_read_input_tokens":90}}`,
		expected: " 100/2 cached=90",
	},
	{
		name: "Groq stream",
		response: "data: {\"choices\":[],\"x_groq\":{\"usage\":{\"queue_time\":0.1,\"prompt_tokens\":3," +
			"\"completion_tokens\":4}}}\n\n",
		expected: " 3/4",
	},
	{
		name:     "OpenRouter",
		response: `{"usage":{"prompt_tokens":3,"completion_tokens":4,"cost":1.25e-5,"cost_details":{"cost":7}}}`,
		expected: " 3/4 $0.0000125",
	},
	{
		name: "Responses with subcounts",
		response: "data: {\"response\":{\"error\":null,\"usage\":{\"input_tokens\":11,\"input_tokens_details\":{" +
			"\"cached_tokens\":10},\"output_tokens\":12,\"output_tokens_details\":{" +
			"\"reasoning_tokens\":2}}}}\n\n",
		expected: " 11/12 cached=10 reasoning=2",
	},
	{
		name: "Anthropic with a cache",
		response: `{"usage":{"input_tokens":4,"cache_creation_input_tokens":2000,` +
			`"cache_read_input_tokens":18000,"cache_creation":{"ephemeral_1h_input_tokens":500},` +
			`"output_tokens":9,"iterations":[{"input_tokens":77}]}}`,
		expected: " 20004/9 cached=18000 written=2000 hour=500 iteration=77",
	},
	{
		name: "later counts replace earlier ones",
		response: "data: {\"message\":{\"usage\":{\"input_tokens\":900}}}\n\ndata: {\"usage\":{" +
			"\"input_tokens\":10,\"cache_read_input_tokens\":880,\"output_tokens\":5}}\n\n" +
			"data: {\"usage\":{\"input_tokens\":0}}\n\n",
		expected: " 890/5 cached=880",
	},
	{
		name: "Gemini thinking",
		response: `{"usageMetadata":{"promptTokenCount":50,"cachedContentTokenCount":40,` +
			`"toolUsePromptTokenCount":7,"candidatesTokenCount":10,"thoughtsTokenCount":900}}`,
		expected: " 57/910 cached=40 reasoning=900",
	},
	{
		name:     "Gemini blocked",
		response: `{"promptFeedback":{"blockReason":"SAFETY"},"usageMetadata":{"promptTokenCount":5}}`,
		expected: " 5/0",
	},
	{
		name: "Interactions stream",
		response: "data: {\"interaction\":{\"usage\":{\"total_input_tokens\":8,\"total_cached_tokens\":2," +
			"\"total_output_tokens\":3,\"total_thought_tokens\":20,\"total_tokens\":31}}}\n\n",
		expected: " 8/23 cached=2 reasoning=20",
	},
	{
		name:     "an error in a stream",
		response: strings.Repeat("data: {\"model\":\"m\"}\n\n", 9) + "data: {\"error\":{}}\n\ndata: [DONE]\n\n",
		expected: "m null/null failed",
	},
	{
		name:     "after a malformed event",
		response: "data: {\"a\":{\"open\n\ndata: {\"usage\":{\"prompt_tokens\":1}}\n\n", expected: " 1/null",
	},
	{
		name: "JSON after a BOM and spaces", response: "\ufeff \r\n" + `{"usage":{"completion_tokens":5000}}`,
		expected: " null/5000",
	},
	{
		name: "events after a BOM", response: "\ufeffdata: " + `{"usage":{"completion_tokens":5000}}`,
		expected: " null/5000",
	},
	{
		name: "JSON after a comment", response: ": wait\n\n{\r\n" + `"usage":{"completion_tokens":5000}}`,
		expected: " null/5000",
	},
	{
		name: "BYOK",
		response: `{"usage":{"cost_details":{"upstream_inference_cost":4.5},"prompt_tokens":3,"cost":0.25,` +
			`"is_byok":true}}`,
		expected: " 3/null $4.75",
	},
	{
		name: "not BYOK",
		response: `{"usage":{"prompt_tokens":3,"cost":4.5,"is_byok":false,"cost_details":{` +
			`"upstream_inference_cost":4.5}}}`,
		expected: " 3/null $4.5",
	},
	{
		name: "BYOK with only a fee",
		response: `{"usage":{"prompt_tokens":3,"cost":0,"is_byok":true,"cost_details":{` +
			`"upstream_inference_cost":null}}}`,
		expected: " 3/null",
	},
	{
		name: "xAI's ticks",
		response: `{"usage":{"input_tokens":3,"cost_in_usd_ticks":1500000000001,` +
			`"server_side_tool_usage_details":{"web_search_calls":2}}}`,
		expected: " 3/null searches=2 $150.0000000001",
	},
	{
		name: "Perplexity", response: `{"usage":{"prompt_tokens":3,"cost":{"request_cost":0.005,"total_cost":0.0051}}}`,
		expected: " 3/null $0.0051",
	},
	{
		name: "a compaction", response: `{"usage":{"input_tokens":2000,"output_tokens":100,` + twoIterations + `}}`,
		expected: " 153000/3100 written=1000 hour=600 iteration=151000",
	},
	{
		name: "iterations listed twice",
		response: formatSSEEvents(
			`{"message":{"usage":{"input_tokens":9,`+twoIterations+`}}}`,
			`{"usage":{`+twoIterations+`,"input_tokens":2000,"output_tokens":100}}`,
		),
		expected: " 153000/3100 written=1000 hour=600 iteration=151000",
	},
	{
		name: "cached tokens excluded from the input",
		response: `{"usage":{"prompt_tokens":12,"completion_tokens":5,"total_tokens":17,` +
			`"prompt_tokens_details":{"cached_tokens":150}}}`,
		expected: " 162/5 cached=150",
	},
	{
		name: "cached tokens included only in the total",
		response: `{"usage":{"prompt_tokens":12,"completion_tokens":5,"total_tokens":167,` +
			`"prompt_tokens_details":{"cached_tokens":150}}}`,
		expected: " 162/5 cached=150",
	},
	{
		name: "a cache write excluded from the input",
		response: `{"usage":{"prompt_tokens":12,"cache_creation_input_tokens":0,"prompt_tokens_details":{` +
			`"cache_write_tokens":150}}}`,
		expected: " 162/null written=150",
	},
	{
		name: "reasoning excluded from the output",
		response: `{"usage":{"input_tokens":9,"output_tokens":3,"total_tokens":12,"output_tokens_details":{` +
			`"reasoning_tokens":40}}}`,
		expected: " 9/43 reasoning=40",
	},
	{
		name: "reasoning included only in the total",
		response: `{"usage":{"prompt_tokens":9,"completion_tokens":3,"total_tokens":52,` +
			`"completion_tokens_details":{"reasoning_tokens":40}}}`,
		expected: " 9/43 reasoning=40",
	},
	{
		name: "subcounts equal to the totals",
		response: `{"usage":{"input_tokens":9,"input_tokens_details":{"cached_tokens":9},"output_tokens":3,` +
			`"output_tokens_details":{"reasoning_tokens":3}}}`,
		expected: " 9/3 cached=9 reasoning=3",
	},
	{
		name: "Claude in fast mode with searches",
		response: formatSSEEvents(
			`{"message":{"usage":{"input_tokens":9,"speed":"fast","service_tier":"standard"}}}`,
			`{"usage":{"output_tokens":1,"server_tool_use":{"web_search_requests":3}}}`,
		),
		expected: " 9/1 searches=3 fast",
	},
	{
		name: "flex", response: `{"service_tier":"flex","usage":{"prompt_tokens":1},"x":{"service_tier":"priority"}}`,
		expected: " 1/null flex",
	},
	{
		name: "priority downgraded to default",
		response: formatSSEEvents(
			`{"response":{"service_tier":"priority","max_output_tokens":5}}`,
			`{"response":{"service_tier":"default","usage":{"input_tokens":1}}}`,
		),
		expected: " 1/null",
	},
	{
		name: "searches as items",
		response: formatSSEEvents(
			`{"item":{"type":"web_search_call"}}`,
			`{"response":{"tools":[{"type":"web_search"}],"output":[{"type":"web_search_call",`+
				`"action":{"type":"search"}},{"action":{"type":"open_page"},"type":"web_search_call"},`+
				`{"type":"web_search_call"}],"usage":{"input_tokens":1}}}`,
		),
		expected: " 1/null searches=2",
	},
	{
		name: "Gemini's searches",
		response: strings.Repeat(
			formatSSEEvents(
				`{"candidates":[{"groundingMetadata":{"webSearchQueries":["a]","b"],"other":["c"]}}],`+
					`"usageMetadata":{"promptTokenCount":1,"serviceTier":"priority"}}`,
			),
			2,
		),
		expected: " 1/0 searches=2 priority",
	},
	{
		name:     "no counts",
		response: `{"usage":{"prompt_tokens":"7","completion_tokens":-1,"input_tokens":[3],"output_tokens":1e99}}`,
		expected: " null/null",
	},
}

func formatTestCounts(c tokenCounts) string {
	formatCount := func(count tokenCount) string {
		if !count.isKnown {
			return "null"
		}
		return fmt.Sprint(count.value)
	}
	text := formatCount(c.input) + "/" + formatCount(c.output)
	for i, subcount := range []tokenCount{c.cached, c.cacheWrite, c.hourCacheWrite, c.reasoning} {
		if subcount.isKnown {
			text += fmt.Sprintf(" %s=%d", []string{"cached", "written", "hour", "reasoning"}[i], subcount.value)
		}
	}
	if c.maxIterationInput > 0 {
		text += fmt.Sprint(" iteration=", c.maxIterationInput)
	}
	if c.searchCount > 0 {
		text += fmt.Sprint(" searches=", c.searchCount)
	}
	text += [...]string{
		flexTier: " flex", priorityTier: " priority", fastTier: " fast", ultrafastTier: " ultrafast",
		unknownTier: " unknown",
	}[c.serviceTier]
	if c.isEstimate {
		text += " estimated"
	}
	return text
}

func scanUsage(response []byte, chunkSize int) string {
	s := usageScanner{}
	for chunk := range slices.Chunk(response, chunkSize) {
		s.Write(chunk)
	}
	return s.buildReport().model + " " + formatTestReport(s.buildReport())
}

func formatTestReport(report usageReport) string {
	text := formatTestCounts(report.counts)
	if report.cost.isKnown {
		text += " $" + report.cost.value.String()
	}
	if report.hasError {
		text += " failed"
	}
	return text
}

func TestUsageIsIndependentOfChunkBoundaries(t *testing.T) {
	for _, sample := range usageSamples {
		t.Run(sample.name, func(t *testing.T) {
			for chunkSize := 1; chunkSize <= len(sample.response); chunkSize++ {
				actual := scanUsage([]byte(sample.response), chunkSize)
				assertEqual(t, fmt.Sprint("usage in chunks of ", chunkSize), actual, sample.expected)
			}
		})
	}
}

func TestParserAndScannerReportSameUsage(t *testing.T) {
	comparedCount := 0
	for _, sample := range usageSamples {
		var accumulator usageAccumulator
		var scanner usageScanner
		for event := range strings.SplitSeq(strings.TrimPrefix(sample.response, "data: "), "\n\ndata: ") {
			if parsed, err := parseJSON([]byte(event)); err == nil && parsed.isObject() {
				accumulator.readResponse(parsed)
				scanner.Write([]byte(event))
				comparedCount++
			}
		}
		parsedReport := accumulator.completeReport(scanner.partialReport)
		assertEqual(t, sample.name, formatTestReport(parsedReport), formatTestReport(scanner.buildReport()))
	}
	assertEqual(t, "most samples were compared", comparedCount > len(usageSamples), true)
}

func TestClientCountsExcludeExtraIterations(t *testing.T) {
	var s usageScanner
	s.Write([]byte(`{"usage":{"input_tokens":2000,"output_tokens":100,` + twoIterations + `}}`))
	assertEqual(t, "client counts", formatTestCounts(s.accumulator.getClientCounts(s.buildReport())), "2000/100")
}

func TestUsageScannerDoesNotAllocate(t *testing.T) {
	s, chunk := usageScanner{}, []byte(`{"a":"`+strings.Repeat(`x\"`, 10_000)+`","b":[`)
	assertEqual(t, "allocations", testing.AllocsPerRun(10, func() { s.Write(chunk) }), 0)
}

func FuzzUsageScanner(f *testing.F) {
	for _, sample := range usageSamples {
		f.Add([]byte(sample.response), uint8(3))
	}
	f.Fuzz(func(t *testing.T, response []byte, chunkSize uint8) {
		assertEqual(t, "in chunks", scanUsage(response, int(chunkSize)+1), scanUsage(response, len(response)+1))
		// The top-level counts must be found regardless of the surrounding JSON.
		var compact bytes.Buffer
		if json.Compact(&compact, response) == nil {
			completeResponse := fmt.Sprintf(
				`{"x":{"y":%s},"usage":{"input_tokens":1,"z":%[1]s,"output_tokens":2},"model":"m"}`, &compact)
			assertEqual(t, "as JSON", scanUsage([]byte(completeResponse), int(chunkSize)+1), "m 1/2")
			event := []byte("data: " + completeResponse + "\n\n")
			assertEqual(t, "as an event", scanUsage(event, int(chunkSize)+1), "m 1/2")
		}
	})
}

// translateAndScanUsage returns the usage that the translator and the usageScanner each read from upstreamBody.
func translateAndScanUsage(t *testing.T, upstream *api, upstreamBody string) (translated, scanned usageReport) {
	r, err := newTestTranslation(t, apiGemini, upstream, true).beginResponse(strings.NewReader(upstreamBody), "")
	if err == nil {
		io.Copy(io.Discard, r)
	}
	var s usageScanner
	s.Write([]byte(upstreamBody))
	return r.buildUsageReport(), s.buildReport()
}

// FuzzTranslatorAndScannerCountsMatch builds usage objects from the fuzz input, and inserts them at each API's usage
// location.
func FuzzTranslatorAndScannerCountsMatch(f *testing.F) {
	keys := strings.Fields(`prompt_tokens input_tokens cache_read_input_tokens cache_creation_input_tokens
		promptTokenCount toolUsePromptTokenCount completion_tokens output_tokens candidatesTokenCount thoughtsTokenCount
		total_tokens cached_tokens cache_write_tokens ephemeral_1h_input_tokens reasoning_tokens cost other is_byok
		upstream_inference_cost cost_in_usd_ticks total_cost web_search_requests speed service_tier iterations`)
	values := []string{"0", "1", "70", "5000", "2.5e1", "-1", "1e99", "null", `"7"`, "true", `"fast"`, `"flex"`, "[]"}
	wrappers := []string{"%s", "%s", `"prompt_tokens_details":{%s}`, `"cache_creation":{%s}`, `"other":{%s}`,
		`"cost":{%s}`, `"iterations":[{"input_tokens":3,%s},{"cache_creation":{%[1]s}}]`}
	const chatEnd, geminiText = `"finish_reason":"stop"`, `"candidates":[{"content":{"parts":[{"text":"a"}]}`
	templatesByAPI := map[*api][]string{
		apiChat: {`{"choices":[{"message":{"content":"a"},` + chatEnd + `}],"usage":LAST}`,
			formatSSEEvents(`{"choices":[{"delta":{"content":"a"},"usage":FIRST}]}`,
				`{"choices":[{`+chatEnd+`}],"x_groq":{"usage":LAST}}`, "[DONE]")},
		apiMessages: {formatSSEEvents(`{"type":"message_start","message":{"usage":FIRST}}`,
			`{"type":"content_block_start","content_block":{"type":"text","text":"a"}}`,
			`{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":LAST}`)},
		apiResponses: {formatSSEEvents(`{"type":"response.failed","response":{"error":{"message":"m"},"usage":LAST}}`)},
		apiGemini: {`[{` + geminiText + `}],"usageMetadata":FIRST},{` +
			geminiText + `,"finishReason":"STOP"}],"usageMetadata":LAST}]`},
	}
	random := rand.NewChaCha8([32]byte{})
	for length := range 60 {
		seed := make([]byte, length)
		random.Read(seed)
		f.Add(seed[:length/2], seed[length/2:])
	}
	f.Fuzz(func(t *testing.T, firstSeed, lastSeed []byte) {
		buildUsageObject := func(selectors []byte) string {
			usage := `{"other_tokens":1`
			for ; len(selectors) >= 3; selectors = selectors[3:] {
				member := fmt.Sprintf("%q:%s", keys[int(selectors[0])%len(keys)], values[int(selectors[1])%len(values)])
				usage += "," + fmt.Sprintf(wrappers[int(selectors[2])%len(wrappers)], member)
			}
			return usage + "}"
		}
		replacer := strings.NewReplacer("FIRST", buildUsageObject(firstSeed), "LAST", buildUsageObject(lastSeed))
		for upstream, responses := range templatesByAPI {
			for _, response := range responses {
				translated, scanned := translateAndScanUsage(t, upstream, replacer.Replace(response))
				assertEqual(t, replacer.Replace(response), formatTestReport(translated), formatTestReport(scanned))
			}
		}
	})
}

func TestTranslatorReportsOnlyProviderCounts(t *testing.T) {
	for _, upstream := range apis {
		for _, fixture := range []string{"response.json", "stream.txt"} {
			translated, scanned := translateAndScanUsage(t, upstream, readAPIFixture(t, upstream, fixture))
			assertEqual(t, upstream.name+" "+fixture, formatTestReport(translated), formatTestReport(scanned))
			assertEqual(t, upstream.name+" "+fixture, formatCountValues(translated.counts), "{100 60 0 30 10}")
		}
	}
	const toolCall = `{"function":{"name":"f","arguments":"twelve bytes"}}`
	for _, c := range []struct{ name, upstreamBody string }{
		{name: "complete response", upstreamBody: `{"choices":[{"message":{"content":"twelve bytes"}}]}`},
		{name: "truncated response", upstreamBody: `{"choices":[{"message":{"content":"twelve bytes`},
		{
			name:         "truncated call",
			upstreamBody: formatSSEEvents(`{"choices":[{"delta":{"tool_calls":[` + toolCall + `]}}]}`),
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			report, _ := translateAndScanUsage(t, apiChat, c.upstreamBody)
			assertEqual(t, "reported counts", formatTestCounts(report.counts), "null/null")
			estimate := report.estimateMissingCounts(generatingCall, 99, true)
			assertEqual(t, "estimated counts", formatTestCounts(estimate), "99/3 estimated")
		})
	}
}

func TestStreamIsFinishedOnlyAfterTerminalEvent(t *testing.T) {
	text := formatSSEEvents(`{"choices":[{"delta":{"content":"a"}}]}`)
	for upstreamBody, expected := range map[string]bool{
		text: false, text + formatSSEEvents(`{"error":"No."}`): false, text + formatSSEEvents("[DONE]"): true,
	} {
		report, _ := translateAndScanUsage(t, apiChat, upstreamBody)
		assertEqual(t, upstreamBody, report.isFinished, expected)
	}
}

func TestMissingCountsAreEstimated(t *testing.T) {
	const geminiChunk = `{"candidates":[{"content":{"parts":[{"text":"twelve bytes"}]}%s}],` +
		`"usageMetadata":{"promptTokenCount":7,"candidatesTokenCount":2}}`
	for _, c := range []struct {
		name, response string
		kind           callKind
		wasInterrupted bool
		expected       string
	}{
		{
			name:     "no counts",
			response: `{"id":"not text","choices":[{"message":{"role":"assistant","content":"twelve bytes"}}]}`,
			kind:     generatingCall, expected: "99/3 estimated",
		},
		{name: "embeddings", response: `{"data":[]}`, kind: inputOnlyCall, expected: "99/null estimated"},
		{
			name: "embeddings with a count", response: `{"usage":{"prompt_tokens":8}}`, kind: inputOnlyCall,
			expected: "8/null",
		},
		{
			name: "Anthropic, interrupted",
			response: "data: {\"message\":{\"usage\":{\"input_tokens\":25,\"output_tokens\":1}}}\n\n" +
				"data: {\"delta\":{\"text\":\"twelve bytes\"}}\n\n",
			kind: generatingCall, wasInterrupted: true, expected: "25/3 estimated",
		},
		{
			name: "non-streaming, interrupted", response: `{"choices":[{"message":{"content":"twelve bytes`,
			kind: generatingCall, wasInterrupted: true, expected: "99/3 estimated",
		},
		{
			name:     "zero counts, interrupted",
			response: "data: {\"usage\":{\"prompt_tokens\":0,\"completion_tokens\":0}}\n\n", kind: generatingCall,
			wasInterrupted: true, expected: "99/0 estimated",
		},
		{
			name: "Gemini, interrupted", response: fmt.Sprintf(geminiChunk, ""), kind: generatingCall,
			wasInterrupted: true, expected: "7/3 estimated",
		},
		{
			name:     "Gemini, disconnect after the last event",
			response: fmt.Sprintf(geminiChunk, `,"finishReason":"STOP"`), kind: generatingCall, wasInterrupted: true,
			expected: "7/2",
		},
		{
			name: "chat, disconnect after the last event",
			response: "data: {\"choices\":[{\"delta\":{\"content\":\"twelve bytes\"}}]}\n\ndata: {\"usage\":{" +
				"\"prompt_tokens\":5,\"completion_tokens\":1}}\n\n",
			kind: generatingCall, wasInterrupted: true, expected: "5/1",
		},
		{
			name:     "Responses repeats its text",
			response: "data: {\"delta\":\"twelve bytes\"}\n\ndata: {\"text\":\"twelve bytes\"}\n\n",
			kind:     generatingCall, wasInterrupted: true, expected: "99/3 estimated",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			var s usageScanner
			s.Write([]byte(c.response))
			counts := s.buildReport().estimateMissingCounts(c.kind, 99, c.wasInterrupted)
			assertEqual(t, "counts", formatTestCounts(counts), c.expected)
		})
	}
}

func formatChatEvent(text string) string {
	return `data: {"id":"chatcmpl-0123456789","object":"chat.completion.chunk","created":1700000000,"model":"m",` +
		`"choices":[{"index":0,"delta":{"content":"` + text + `"},"finish_reason":null}]}` + "\n\n"
}

func TestSampledEstimateApproximatesStreamTextLength(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	stream, textBytes := formatChatEvent(""), 0
	for range 2000 {
		length := 1 + random.IntN(8)
		stream, textBytes = stream+formatChatEvent(strings.Repeat("x", length)), textBytes+length
	}
	for _, chunkSize := range []int{7, 500, 32 << 10} {
		s := usageScanner{isModelKnown: true}
		for chunk := range slices.Chunk([]byte(stream), chunkSize) {
			s.Write(chunk)
		}
		if s.partialReport.textBytes < textBytes*3/4 || s.partialReport.textBytes > textBytes*5/4 {
			t.Errorf("chunk size %d: %d bytes of text were estimated as %d",
				chunkSize, textBytes, s.partialReport.textBytes)
		}
	}
}

func BenchmarkScanStreamUsage(b *testing.B) {
	event := []byte(formatChatEvent("word "))
	for name, chunks := range map[string][][]byte{
		"event by event": slices.Repeat([][]byte{event}, 500),
		"in bulk":        slices.Repeat([][]byte{bytes.Repeat(event, 100)}, 5),
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(500 * int64(len(event)))
			for b.Loop() {
				s := usageScanner{isModelKnown: true}
				for _, chunk := range chunks {
					s.Write(chunk)
					s.buildReport()
				}
			}
		})
	}
}

func BenchmarkScanNonStreamingUsage(b *testing.B) {
	item := `{"type":"message","id":"msg_1","content":[{"type":"output_text","text":"Some words.","annotations":[]}]},`
	response := []byte(`{"model":"m","output":[` + strings.Repeat(item, 5) + `{}],"usage":{"input_tokens":11,` +
		`"input_tokens_details":{"cached_tokens":10},"output_tokens":12,"total_tokens":23}}`)
	for b.Loop() {
		s := usageScanner{isModelKnown: true}
		s.Write(response)
		s.buildReport()
	}
}
