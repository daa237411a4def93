package main

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

// This file tests the round trip of reasoning state through a client.

func TestReasoningStateIsSentOnlyToItsIssuer(t *testing.T) {
	expectedByUpstream := map[*api][]string{
		apiChat: {`"reasoning_content":"Two stations. STATE"`, `"tool_call_id":"weather:1"`},
		apiMessages: {
			`[{"type":"thinking","thinking":"Two stations. STATE","signature":"BLOB+/=="},{"type":"text"`,
			`"tool_use_id":"toolu_01b`,
		},
		apiGemini: {
			`9007199254740993}},"thoughtSignature":"BLOB+/=="},{"functionCall":{"name":"weather","args":{}}}`,
		},
		apiResponses: {
			`{"type":"reasoning","id":"rs_1","summary":[{"type":"summary_text","text":"Two stations. STATE"}],` +
				`"encrypted_content":"BLOB+/=="},{"type":"message"`, `"phase":"commentary"`, `"call_id":"call_b"`,
		},
	}
	forEachAPIPair(func(client, upstream *api) {
		for name, config := range map[string]string{
			"default":  `"unknown":1`,
			"thinking": getThinkingParameter(client),
		} {
			t.Run(client.name+" on "+upstream.name+"/"+name, func(t *testing.T) {
				upstreamBody := strings.NewReader(readAPIFixture(t, upstream, "stream.txt"))
				response, _ := translateTestResponse(newTestTranslation(t, client, upstream, false, config),
					upstreamBody)
				nextRequest := buildFollowUpRequest(t, client, response, config)
				target := newTestUpstreamModel(upstream, "")
				target.spec = getBuiltInSpec("claude-sonnet-4-6", 0)

				t.Run("same issuer", func(t *testing.T) {
					body := string(mustTranslate(t, client, nextRequest, target).body)
					if client == apiChat && upstream != apiGemini {
						assertNotContains(t, body, "BLOB")
					} else {
						assertContains(t, body, expectedByUpstream[upstream]...)
					}
					assertNotContains(t, body, envelopePrefix)
				})
				t.Run("another model", func(t *testing.T) {
					body := mustTranslate(t, client, nextRequest, newTestUpstreamModel(upstream, "other")).body
					assertNotContains(t, string(body), "weather:")
				})
				t.Run("another issuer", func(t *testing.T) {
					otherTarget := target
					otherTarget.issuer = "another"
					body := mustTranslate(t, client, nextRequest, otherTarget).body
					assertNotContains(t, string(body), "BLOB", "STATE", "weather:", envelopePrefix)
				})
				t.Run("untranslated", func(t *testing.T) {
					body, otherTarget := nextRequest, upstreamModel{api: client, issuer: "another"}
					if edited := otherTarget.removeForeignState([]byte(body)); edited != nil {
						assertValidJSON(t, edited)
						body = string(edited)
						assertEqual(t, "summary", summarizeRequest(t, client, body),
							summarizeRequest(t, client, nextRequest))
					}
					assertNotContains(t, body, "BLOB", envelopePrefix)
				})
			})
		}
	})
}

func TestGeminiChatReceivesPlaceholderForOtherIssuerSignature(t *testing.T) {
	response, _ := translateTestResponse(newTestTranslation(t, apiChat, apiGemini, false),
		strings.NewReader(readAPIFixture(t, apiGemini, "response.json")))
	target := upstreamModel{api: apiChat, issuer: "another", spec: getBuiltInSpec("gemini-3-pro", 0)}
	edited := target.removeForeignState([]byte(buildFollowUpRequest(t, apiChat, response)))
	assertValidJSON(t, edited)
	assertContains(t, string(edited), `"thought_signature":"`+signaturePlaceholder)
	assertNotContains(t, string(edited), "BLOB", envelopePrefix)
}

func TestEnvelopeIsDecodedAfterJSONEscaping(t *testing.T) {
	escaper := strings.NewReplacer("+", `\u002B`, "/", `\/`, "=", `\u003d`)
	for _, client := range []*api{apiResponses, apiGemini} {
		t.Run(client.name, func(t *testing.T) {
			response, _ := translateTestResponse(newTestTranslation(t, client, apiMessages, false),
				strings.NewReader(
					`{"content":[{"type":"thinking","thinking":"???>>>","signature":"BLOB"},`+
						`{"type":"tool_use","id":"a","name":"f"}]}`))
			nextRequest := buildFollowUpRequest(t, client, response)
			assertEqual(t, "request contains escapable characters", escaper.Replace(nextRequest) != nextRequest, true)
			target := newTestUpstreamModel(apiMessages, "claude-opus-5-6")
			body := mustTranslate(t, client, escaper.Replace(nextRequest), target).body
			assertContains(t, string(body), "BLOB")
		})
	}
}

func TestEnvelopeWithTrailingBackslashIsAccepted(t *testing.T) {
	mustTranslate(t, apiChat, `{"messages":[{"role":"assistant","tool_calls":[{"id":"`+envelopePrefix+
		`\\","function":{"name":"f"}}]}]}`, newTestUpstreamModel(apiGemini, ""))
}

func TestThinkingBlockOrderIsPreserved(t *testing.T) {
	const content = `[{"type":"redacted_thinking","data":"1"},{"type":"thinking","thinking":"","signature":"2"},` +
		`{"type":"text","text":"a"},{"type":"thinking","thinking":"b","signature":"3"},` +
		`{"type":"tool_use","id":"toolu_aaaaaaaaaaaaaaaaaaaa","name":"f","input":{}},{"type":"thinking",` +
		`"thinking":"c","signature":"4"},{"type":"tool_use","id":"toolu_bbbbbbbbbbbbbbbbbbbb","name":"f","input":{}}]`
	for _, client := range []*api{apiResponses, apiGemini} {
		for name, config := range map[string]string{
			"default":  `"unknown":1`,
			"thinking": getThinkingParameter(client),
		} {
			t.Run(client.name+"/"+name, func(t *testing.T) {
				response, _ := translateTestResponse(newTestTranslation(t, client, apiMessages, false, config),
					strings.NewReader(`{"content":`+content+`}`))
				target := newTestUpstreamModel(apiMessages, "claude-opus-5-6")
				body := mustTranslate(t, client, buildFollowUpRequest(t, client, response, config), target).body
				assertContains(t, string(body), content)
			})
		}
	}
}

func TestChatReasoningFieldsRoundTrip(t *testing.T) {
	upstreamBody := formatSSEEvents(
		`{"choices":[{"delta":{"reasoning":"a",`+
			`"reasoning_details":[{"type":"reasoning.text","text":"a","format":"f","index":0}]}}]}`,
		`{"choices":[{"delta":{"reasoning":"b","reasoning_details":[{"type":"reasoning.text","text":"b",`+
			`"signature":"S","format":"f","index":0},{"type":"reasoning.encrypted","id":"i","data":"D","index":1}]}}]}`,
		`{"choices":[{"delta":{"tool_calls":[{"id":"x","function":{"name":"f"},`+
			`"extra_content":{"google":{"thought_signature":"G"}}}]}}]}`, "[DONE]")
	response, _ := translateTestResponse(newTestTranslation(t, apiGemini, apiChat, false),
		strings.NewReader(upstreamBody))
	nextRequest := buildFollowUpRequest(t, apiGemini, response)
	target := newTestUpstreamModel(apiChat, "")
	body := mustTranslate(t, apiGemini, nextRequest, target).body
	assertContains(t, string(body), `"reasoning":"ab"`, `"extra_content":{"google":{"thought_signature":"G"}}`,
		`[{"type":"reasoning.text","index":0,"format":"f","text":"ab","signature":"S"},`+
			`{"type":"reasoning.encrypted","index":1,"id":"i","data":"D"}]`)
	assertContains(t, string(newTestUpstreamModel(apiGemini, "").removeForeignState([]byte(nextRequest))),
		`"thoughtSignature":"G"`)
}

func TestTextSignatureIsRestoredOnTextPart(t *testing.T) {
	upstreamBody := `{"candidates":[{"content":{"parts":[{"text":"a","thoughtSignature":"T"},` +
		`{"functionCall":{"id":"issued","name":"f"}}]}}]}`
	response, _ := translateTestResponse(newTestTranslation(t, apiMessages, apiGemini, false),
		strings.NewReader(upstreamBody))
	target := newTestUpstreamModel(apiGemini, "")
	body := mustTranslate(t, apiMessages, buildFollowUpRequest(t, apiMessages, response), target).body
	assertContains(t, string(body),
		`{"text":"a","thoughtSignature":"T"},{"functionCall":{"id":"issued"`, `{"functionResponse":{"id":"issued"`)
}

func TestCallIDsAreUnique(t *testing.T) {
	const id = "call_0123456789abcdefghij"
	upstreamBody := `{"choices":[{"message":{"tool_calls":[{"id":"` + id +
		`","function":{"name":"f"}},{"id":"Bash:0","function":{"name":"f"}},{"function":{"name":"f"}}]}}]}`
	isValidByID, request := map[string]bool{}, buildMinimalRequest(apiMessages)
	for range 2 {
		response, _ := translateTestResponse(mustTranslate(t, apiMessages, request, newTestUpstreamModel(apiChat, "")),
			strings.NewReader(upstreamBody))
		for _, block := range decodeJSON[struct{ Content []struct{ ID string } }](t, response).Content {
			isValidByID[block.ID] = isSafeIdentifier(block.ID)
		}
		request = buildFollowUpRequest(t, apiMessages, response)
	}
	assertEqual(t, "unique ID count", len(isValidByID), 6)
	assertContains(t, fmt.Sprint(isValidByID), id)
	assertNotContains(t, fmt.Sprint(isValidByID), "false")
}

func TestRemovingStatePreservesRestOfUntranslatedBody(t *testing.T) {
	encodedEnvelope := string(envelope{
		issuer: hashIssuer("up"), states: []reasoningState{{kind: stateKindCallSignature, blob: jsonText("G")}},
	}.encode(base64.StdEncoding))
	for _, c := range []struct {
		name           string
		client         *api
		body, expected string
	}{
		{
			name: "native signature", client: apiMessages,
			body: `{"messages":[{"content":"about ENVELOPE"},` +
				`{"content":[{"type":"thinking","signature":"native"}]}]}`,
			expected: "",
		},
		{
			name: "thinking blocks", client: apiMessages,
			body: "\ufeff" +
				`{ "messages":[{"content":[ {"type":"thinking","signature":"ENVELOPE"} , 1.0,` +
				`{"type":"redacted_thinking","data":"ENVELOPE"} ]},` +
				`{"content":[{"type":"thinking","signature":"ENVELOPE"}]}]}`,
			expected: `{ "messages":[{"content":[ 1.0 ]}]}`,
		},
		{
			name: "tool call ID", client: apiMessages,
			body:     `{"messages":[{"role":"assistant","content":[{"type":"text","text":"\n"},{"id":"ENVELOPE"}]}]}`,
			expected: `{"messages":[{"role":"assistant","content":[{"id":"HASH"}]}]}`,
		},
		{
			name: "reasoning item", client: apiResponses,
			body: `{"input":[{"type":"reasoning","encrypted_content":"ENVELOPE"},` +
				`{"id":"msg_ENVELOPE", "type":"message"}]}`, expected: `{"input":[{"type":"message"}]}`,
		},
		{
			name: "corrupt envelope", client: apiGemini,
			body:     `{"contents":[{"parts":[{"thought_signature":"` + envelopePrefix + `corrupt"}]}]}`,
			expected: `{"contents":[{"parts":[{"thought_signature":"` + signaturePlaceholder + `"}]}]}`,
		},
		{
			name: "chat tool call", client: apiChat,
			body: `{"messages":[{"tool_calls":[{"id":"ENVELOPE"}]},{"tool_call_id":"ENVELOPE"}]}`,
			expected: `{"messages":[{"tool_calls":[{"id":"HASH",` +
				`"extra_content":{"google":{"thought_signature":"G"}}}]},{"tool_call_id":"HASH"}]}`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			actual := newTestUpstreamModel(c.client, "").
				removeForeignState([]byte(strings.ReplaceAll(c.body, "ENVELOPE", encodedEnvelope)))
			assertEqual(t, "body", string(actual), strings.ReplaceAll(c.expected, "HASH", hashCallID(encodedEnvelope)))
		})
	}
}
