package main

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests invariants of translation with generated and fuzzed input, and benchmarks translation.

// generateRandomHistory returns turns in the Messages format. Every prefix of odd length is a conversation that ends
// with a user turn.
func generateRandomHistory(random *rand.Rand) (turns []string) {
	generateText := func() string {
		fragments := []string{"a", " b", `"`, `\`, "\t", "\x01", "æ", "🌨", "<", `\u0041`, "{"}
		content := "x"
		for range random.IntN(12) {
			content += fragments[random.IntN(len(fragments))]
		}
		return string(marshalJSON(content))
	}
	var results []string
	for step := range 1 + random.IntN(6) {
		if len(results) == 0 || random.IntN(3) == 0 {
			results = append(results, `{"type":"text","text":`+generateText()+`}`)
		}
		if random.IntN(4) == 0 {
			results = append(results,
				`{"type":"image","source":{"type":"base64","media_type":"image/gif","data":"R0lG"}}`)
		}
		turns, results = append(turns, `{"role":"user","content":[`+strings.Join(results, ",")+`]}`), nil
		blocks := []string{`{"type":"text","text":` + generateText() + `}`}
		for i := range random.IntN(4) {
			id := marshalJSON([]string{
				fmt.Sprint("f:", i), fmt.Sprint("id_", step, "_", i), strings.Repeat("long", 20+i),
			}[random.IntN(3)])
			blocks = append(blocks, fmt.Sprintf(`{"type":"tool_use","id":%s,"name":"f%d","input":{"z":%s,"a":%d}}`, id,
				random.IntN(2), generateText(), random.Uint64()))
			results = append(results,
				fmt.Sprintf(`{"type":"tool_result","tool_use_id":%s,"content":%s}`, id, generateText()))
		}
		random.Shuffle(len(results), func(i, j int) { results[i], results[j] = results[j], results[i] })
		turns = append(turns, `{"role":"assistant","content":[`+strings.Join(blocks, ",")+`]}`)
	}
	return turns[:len(turns)-1]
}

func buildHistoryRequest(turns []string) string {
	return `{"max_tokens":99,"system":"Be brief.","tools":[{"name":"f0",` +
		`"input_schema":{"type":"object","properties":{}}}],"messages":[` + strings.Join(turns, ",") + `]}`
}

func TestConversationIsPreservedAcrossAllAPIs(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			currentAPI, body := apiMessages, buildHistoryRequest(generateRandomHistory(random))
			expected := summarizeRequest(t, currentAPI, body)
			for _, i := range random.Perm(len(apis)) {
				body = string(mustTranslate(t, currentAPI, body, newTestUpstreamModel(apis[i], "")).body)
				currentAPI = apis[i]
				assertEqual(t, "summary in "+currentAPI.name, summarizeRequest(t, currentAPI, body), expected)
			}
		})
	}
}

func TestTranslatedPrefixIsStableAsHistoryGrows(t *testing.T) {
	for seed := range uint64(30) {
		turns := generateRandomHistory(rand.New(rand.NewPCG(seed, 2)))
		for _, upstream := range apis {
			t.Run(fmt.Sprint("seed ", seed, " to ", upstream.name), func(t *testing.T) {
				previousBody, target := "", newTestUpstreamModel(upstream, "")
				target.spec.traits |= servedByOpenAI
				for length := 1; length <= len(turns); length += 2 {
					body := string(mustTranslate(t, apiMessages, buildHistoryRequest(turns[:length]), target).body)
					bodyWithoutCacheControl := strings.ReplaceAll(body, `,"cache_control":{"type":"ephemeral"}`, "")
					if !strings.HasPrefix(bodyWithoutCacheControl, strings.TrimSuffix(previousBody, "]}")) ||
						strings.Count(body, "cache_control") > 4 {
						t.Fatalf("expected a stable prefix and at most 4 cache_control markers:\n%s\n%s",
							previousBody, body)
					}
					previousBody = bodyWithoutCacheControl
				}
			})
		}
	}
}

func TestTranslationMemoryIsAtMostThreeTimesBodySize(t *testing.T) {
	largeText := strings.Repeat(`line \"of\" text\n`, 1<<13)
	for name, content := range map[string]string{
		"text":      `{"type":"text","text":"` + largeText + `"}`,
		"tool call": `{"type":"tool_use","id":"a","name":"f","input":{"text":"` + largeText + `"}}`,
		"image": `{"type":"image","source":{"media_type":"image/png","data":"` +
			strings.Repeat("A", len(largeText)) + `"}}`,
	} {
		t.Run(name, func(t *testing.T) {
			forEachAPIPair(func(client, upstream *api) {
				history := buildHistoryRequest([]string{`{"role":"assistant","content":[` + content + `]}`})
				body := mustTranslate(t, apiMessages, history, newTestUpstreamModel(client, "")).body
				request := clientRequest{api: client, body: body}
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				translateRequest(request, newTestUpstreamModel(upstream, ""))
				runtime.ReadMemStats(&after)
				if allocated := int(after.TotalAlloc - before.TotalAlloc); allocated > 3*len(request.body) {
					t.Errorf("%s to %s: allocated %d bytes for a body of %d bytes", client.name, upstream.name,
						allocated, len(request.body))
				}
			})
		})
	}
}

func FuzzTranslateRequest(f *testing.F) {
	for i, client := range apis {
		f.Add(uint8(i), readAPIFixture(f, client, "request.json"))
		response, _ := translateTestResponse(newTestTranslation(f, client, apiGemini, false),
			strings.NewReader(readAPIFixture(f, apiGemini, "response.json")))
		f.Add(uint8(i), buildFollowUpRequest(f, client, response, getThinkingParameter(client)))
	}
	f.Add(uint8(0), buildMinimalRequest(apiChat,
		`"stop":"x","response_format":{"type":"json_schema","json_schema":{"schema":{"type":"object",`+
			`"properties":{"a":{"anyOf":[{"$ref":"#/$defs/b"}],"nullable":true,"enum":["1"],"minItems":"1"}},`+
			`"$defs":{"b":{}}}}}`))
	f.Fuzz(checkRequestTranslation)
}

func checkRequestTranslation(t *testing.T, selector uint8, body string) {
	client, source := apis[int(selector)%len(apis)], []byte(body)
	for _, upstream := range apis {
		target := newTestUpstreamModel(upstream, modelFamilies[int(selector)%len(modelFamilies)].name)
		request := clientRequest{api: client, countTokens: selector > 250, body: source}
		if testTranslation, apiErr := translateRequest(request, target); apiErr == nil {
			assertValidJSON(t, testTranslation.body)
		}
	}
	edited := newTestUpstreamModel(client, "").removeForeignState(source)
	if edited != nil && !json.Valid(bytes.TrimPrefix(edited, []byte(byteOrderMark))) {
		t.Fatalf("invalid JSON: %s", edited)
	}
	assertEqual(t, "client request body", string(source), body)
}

func FuzzTranslateResponse(f *testing.F) {
	for i, upstream := range apis {
		f.Add(uint8(i), readAPIFixture(f, upstream, "response.json"))
		f.Add(uint8(i+len(apis)), readAPIFixture(f, upstream, "stream.txt"))
	}
	f.Fuzz(checkResponseTranslation)
}

func checkResponseTranslation(t *testing.T, selector uint8, upstreamBody string) {
	upstream, stream := apis[selector%4], selector&4 != 0
	for _, client := range apis {
		var source io.Reader = strings.NewReader(upstreamBody)
		if selector&8 != 0 {
			source = iotest.HalfReader(source)
		}
		testTranslation := newTestTranslation(t, client, upstream, stream, getThinkingParameter(client),
			`"stop":"lo ","stop_sequences":["lo "]`)
		actual, _ := translateTestResponse(testTranslation, source)
		for line := range strings.Lines(actual) {
			data := strings.TrimSpace(strings.TrimPrefix(line, "data: "))
			if data != "" && data != "[DONE]" && !strings.HasPrefix(line, "event: ") {
				assertValidJSON(t, []byte(data))
			}
		}
		testTranslation.diagnoseError([]byte(upstreamBody))
		assertValidJSON(t, client.encodeError(testTranslation.translateError(400, []byte(upstreamBody))))
	}
}

// replaceRandomValue replaces one value in the JSON text source with an edge-case value or with another value from
// source.
func replaceRandomValue(random *rand.Rand, source string) string {
	v, err := parseJSON([]byte(source))
	if err != nil {
		return source
	}
	nodes := v.document.nodes[1:]
	replacedNode, sourceNode := nodes[random.IntN(len(nodes))], nodes[random.IntN(len(nodes))]
	values := []string{
		"null", "true", "-1e999", `""`, `" "`, `"\ud800"`, "[]", "{}", "[null]", "[[]]",
		source[sourceNode.start:sourceNode.end], source[sourceNode.start:sourceNode.end],
	}
	return source[:replacedNode.start] + values[random.IntN(len(values))] + source[replacedNode.end:]
}

// This test uses mutations that preserve JSON validity, because they cover more code than a short fuzzing run.
func TestUnexpectedValuesProduceValidJSONOrError(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for i, a := range apis {
		t.Run(a.name, func(t *testing.T) {
			request, completeResponse := readAPIFixture(t, a, "request.json"), readAPIFixture(t, a, "response.json")
			events := strings.Split(readAPIFixture(t, a, "stream.txt"), "\n\n")
			for range 50 {
				selector := uint8(i + 4*random.IntN(64))
				checkRequestTranslation(t, selector, replaceRandomValue(random, replaceRandomValue(random, request)))
				checkResponseTranslation(t, selector, replaceRandomValue(random, completeResponse))
				mutatedEvents, index := slices.Clone(events), random.IntN(len(events))
				_, data, _ := strings.Cut(events[random.IntN(len(events))], "data:")
				mutatedEvents[index] = "data: " + replaceRandomValue(random, data)
				checkResponseTranslation(t, selector, strings.Join(mutatedEvents, "\n\n"))
			}
		})
	}
}

func FuzzEnvelope(f *testing.F) {
	f.Add(
		`,"n","id",["thinking","","a","b",1],["call","","","s",0],["detail reasoning.text 0 f","i","t","s",9],` +
			`["phase","","","p",0],["encrypted_content","r","t","e",0]]`)
	f.Fuzz(func(t *testing.T, content string) {
		encodedEnvelope := envelopePrefix +
			base64.RawURLEncoding.EncodeToString([]byte(`["`+hashIssuer("up")+`"`+content))
		body := `{"contents":[{"role":"model","parts":[{"text":"a"},{"functionCall":{"id":"` + encodedEnvelope +
			`","name":"f"},"thoughtSignature":"` + encodedEnvelope + `"}]}]}`
		for _, upstream := range apis {
			mustTranslate(t, apiGemini, body, newTestUpstreamModel(upstream, "claude-opus-5-6"))
		}
		assertValidJSON(t, newTestUpstreamModel(apiGemini, "").removeForeignState([]byte(body)))
	})
}

func BenchmarkTranslateRequest(b *testing.B) {
	for _, size := range []struct{ turns, resultSize int }{
		{turns: 1, resultSize: 700},
		{turns: 100, resultSize: 4000},
		{turns: 1000, resultSize: 4000},
	} {
		turns := []string{`{"role":"user","content":"Tidy the project."}`}
		output := marshalJSON(strings.Repeat("\tif name == \"main\" { return fmt.Errorf(reason) }\n",
			size.resultSize/52))
		for i := range size.turns {
			turns = append(turns,
				fmt.Sprintf(
					`{"role":"assistant","content":[{"type":"text","text":"Next."},`+
						`{"type":"tool_use","id":"toolu_%020d","name":"f0","input":{"path":"a.go"}}]}`, i),
				fmt.Sprintf(
					`{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_%020d","content":%s}]}`, i,
					output))
		}
		for _, pair := range [][2]*api{
			{apiMessages, apiChat},
			{apiResponses, apiMessages},
			{apiGemini, apiResponses},
			{apiChat, apiGemini},
		} {
			body := mustTranslate(b, apiMessages, buildHistoryRequest(turns), newTestUpstreamModel(pair[0], "")).body
			request := clientRequest{api: pair[0], body: body}
			b.Run(fmt.Sprint(pair[0].name, " to ", pair[1].name, "/", size.turns, " turns"), func(b *testing.B) {
				b.SetBytes(int64(len(request.body)))
				for b.Loop() {
					translateRequest(request, newTestUpstreamModel(pair[1], ""))
				}
			})
		}
	}
}

// BenchmarkTranslateStreamOf500Events measures events that differ only in their text, and events that also contain
// OpenAI's padding, which never match a textEventTemplate.
func BenchmarkTranslateStreamOf500Events(b *testing.B) {
	const chunkPrefix = `{"id":"chatcmpl-0123456789","object":"chat.completion.chunk","created":1767225600,` +
		`"model":"plain","choices":[{"index":0,`
	for name, padding := range map[string]string{"unpadded": "", "padded": `,"obfuscation":"%[1]d"`} {
		var events []string
		for i := range 500 {
			events = append(events,
				fmt.Sprintf(chunkPrefix+`"delta":{"content":" word%d"},"finish_reason":null}]`+padding+"}", i))
		}
		upstreamBody := formatSSEEvents(append(events, chunkPrefix+`"delta":{},"finish_reason":"stop"}]}`, "[DONE]")...)
		for _, client := range apis[1:] {
			tools := map[*api]string{apiGemini: `"tools":[{"functionDeclarations":[{"name":"f"}]}]`}[client]
			// Declaring tools enables the detection of tool calls in text.
			testTranslation := newTestTranslation(b, client, apiChat, true, cmp.Or(tools, `"tools":[{"name":"f"}]`))
			b.Run(name+"/"+client.name, func(b *testing.B) {
				for b.Loop() {
					translator, _ := testTranslation.beginResponse(strings.NewReader(upstreamBody), "")
					io.Copy(io.Discard, translator)
				}
			})
		}
	}
}
