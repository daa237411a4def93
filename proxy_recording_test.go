package main

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io"
	"strings"
	"testing"
)

// This file tests the identity of recorded requests, and which responses are saved.

func encodeTestIdentity(contentType, body string) []byte {
	identity := newRequestIdentity("POST", chatRoute, nil, contentType, []byte(body))
	return identity.encode()
}

func TestRequestIdentityComparesBodiesByValue(t *testing.T) {
	formatForm := func(boundary string, fields ...string) string {
		form := ""
		for _, field := range fields {
			name, value, _ := strings.Cut(field, "=")
			form += "--" + boundary + "\r\nContent-Disposition: form-data; name=" + name + "\r\n\r\n" + value + "\r\n"
		}
		return form + "--" + boundary + "--\r\n"
	}
	const formType = "multipart/form-data; boundary="
	for _, c := range []struct {
		name, first, second   string
		firstType, secondType string
		isEqual               bool
	}{
		{
			name: "order and white space", first: `{"a":1,"b":{"c":2,"d":3}}`, second: ` {"b": {"d":3, "c":2}, "a":1}`,
			isEqual: true,
		},
		{name: "escapes and numbers", first: `{"a":"é","b":1.0}`, second: `{"a":"\u00e9","b":1}`, isEqual: true},
		{name: "volatile fields", first: `{"a":1,"user":"x","metadata":{}}`, second: `{"a":1}`, isEqual: true},
		{name: "nested field with a volatile name", first: `{"a":{"user":1}}`, second: `{"a":{"user":2}}`},
		{name: "billing labels", first: `{"labels":{"run":"1"}}`, second: `{"labels":{"run":"2"}}`, isEqual: true},
		{name: "labels of a classifier", first: `{"labels":["spam"]}`, second: `{"labels":["urgent"]}`},
		{
			name: "ids of input items", isEqual: true,
			first:  `{"input":[{"id":"a","role":"user"},{"output":"x","id":"b"}]}`,
			second: `{"input":[{"id":"c","role":"user"},{"output":"x","id":"d"}]}`,
		},
		{name: "references to stored items", first: `{"input":[{"id":"a"}]}`, second: `{"input":[{"id":"b"}]}`},
		{name: "array order", first: `{"a":[1,2]}`, second: `{"a":[2,1]}`},
		{name: "large seeds", first: `{"seed":9007199254740993}`, second: `{"seed":9007199254740992}`},
		{name: "binary bodies", first: "\xff\x01", second: "\xff\x02"},
		{
			name: "boundary and field order", isEqual: true, firstType: formType + "x", secondType: formType + "y",
			first: formatForm("x", "a=1", "b=\xff"), second: formatForm("y", "b=\xff", "a=1"),
		},
		{
			name: "form value", firstType: formType + "x", secondType: formType + "x",
			first: formatForm("x", "a=\xff"), second: formatForm("x", "a=\xfe"),
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			first, second := encodeTestIdentity(c.firstType, c.first), encodeTestIdentity(c.secondType, c.second)
			assertEqual(t, string(first)+" equals "+string(second), bytes.Equal(first, second), c.isEqual)
		})
	}
}

// The digests of existing recordings were computed from the output of jsontext.
func FuzzCanonicalWriterAgreesWithJSONText(f *testing.F) {
	for _, seed := range []string{
		` { "b" : [1.50, -0, 1e400, 9007199254740993, null, [], {}], "a b":true, "a":false, "":"\\u\n\""} `,
		`{"b":{"d":1,"c":2},"b":{"c":1},"a":null}`, `{"\u0062":1,"a":{"😀":1,"\uffff":2,"` + "\uffff\xff" + `":3}}`,
		`["\/","\u00e9\u001F\ud800","<é\b` + "\u2028\x7f" + `","` + "\xff" + `"]`, "[\"\x01\"]", `["\x"]`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		value, err := parseJSON(source)
		if err != nil {
			t.Skip("the input is not JSON")
		}
		var w canonicalWriter
		w.writeValue(value)
		expected := jsontext.Value(bytes.Clone(value.raw()))
		err = expected.Canonicalize(jsontext.CanonicalizeRawInts(false), lenientJSON)
		assertEqual(t, "is valid", w.err == nil, err == nil)
		if err == nil {
			assertEqual(t, "canonical form", string(w.output), string(expected))
		}
	})
}

func TestIdentityEncodingMatchesJSONMarshal(t *testing.T) {
	for _, body := range []string{
		"", "text", "{}", `{"user":"x"}`, `{"b":[1.50,1e400,-0],"a":{},"a":null}`,
		`{"\u0061":"<\u003c\/\u2028\u001F\ud800\n` + "\xff\u2028" + `"}`,
	} {
		identity := newRequestIdentity("POST", chatRoute, []string{"m"}, "", []byte(body))
		expected, err := json.Marshal(identity, lenientJSON)
		requireNoError(t, err)
		assertEqual(t, "identity of "+body, string(identity.encode()), string(expected))
	}
}

func TestAppendDeltasSelectsStringsByKey(t *testing.T) {
	const event = `data: {"id":"x","delta":{"content":"a\"text\":","partial_json": "b\\","text":null},"text":"truncated`
	assertEqual(t, "deltas", string(appendDeltas(nil, []byte(event))), `a\"text\":b\\`)
}

func TestOnlyFirstMissesAreComparedWithRecordings(t *testing.T) {
	directory, err := openRecordingDirectory(t.TempDir(), false)
	requireNoError(t, err)
	defer directory.root.Close()
	requireNoError(t, directory.addExchange("digest",
		recordedExchange{recordingVersion, requestIdentity{Method: "GET"}, newRecordedResponse(200, nil, nil, "")}))
	rec := newRecorder(directory, true, nil)
	for i := range maxComparedMisses + 1 {
		message := rec.explainMiss(&requestIdentity{Method: "POST"})
		assertContains(t, message, "is not recorded", "--record")
		assertEqual(t, "has a comparison", strings.Contains(message, "digest-1.json"), i < maxComparedMisses)
	}
}

func TestRequestDifferenceReportsTheFirstField(t *testing.T) {
	for _, c := range []struct{ name, recorded, actual, expected string }{
		{
			name: "changed", recorded: `{"m":[{"c":"a"}],"z":1}`, actual: `{"m":[{"c":"b"}],"z":2}`,
			expected: `m[0].c was "a", and is now "b"`,
		},
		{name: "added", recorded: `{"m":[]}`, actual: `{"m":[1]}`, expected: "m[0] was absent, and is now 1"},
		{name: "removed", recorded: `{"a":1,"b":2}`, actual: `{"a":1}`, expected: "b was 2, and is now absent"},
	} {
		t.Run(c.name, func(t *testing.T) {
			recorded, _ := parseJSON(encodeTestIdentity("", c.recorded))
			actual, _ := parseJSON(encodeTestIdentity("", c.actual))
			assertEqual(t, "difference", compareIdentities(recorded, actual).String(), c.expected)
		})
	}
}

func TestOnlyCompleteResponsesAreSaved(t *testing.T) {
	const text, finish = `{"choices":[{"delta":{"content":"a"}}]}`, `{"choices":[{"delta":{},"finish_reason":"stop"}]}`
	for _, c := range []struct {
		name, body string
		readErr    error
		expected   bool
	}{
		{name: "JSON", body: chatSuccessBody, readErr: io.EOF, expected: true},
		{name: "truncated JSON", body: chatSuccessBody[:30], readErr: io.EOF},
		{name: "error under status 200", body: `{"error":{"message":"busy"}}`, readErr: io.EOF},
		{name: "stream", body: formatSSEEvents(text, finish), readErr: io.EOF, expected: true},
		{name: "disconnect after the final event", body: formatSSEEvents(text, finish, "[DONE]"), expected: true},
		{name: "disconnect before the final event", body: formatSSEEvents(text, finish)},
		{
			name: "disconnect after Gemini's final event", expected: true,
			body: formatSSEEvents(`{"candidates":[{"finishReason":"STOP"}]}`),
		},
		{name: "disconnect within the final event", body: "\ndata: " + `{"type":"response.completed","resp`},
		{name: "stream without a finish reason", body: formatSSEEvents(text), readErr: io.EOF},
		{
			name: "error in a stream", body: formatSSEEvents(text, `{"error":{"message":"x"}}`, "[DONE]"),
			readErr: io.EOF,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertEqual(t, "isCompleteResponse", isCompleteResponse([]byte(c.body), c.readErr, true), c.expected)
		})
	}
}

func TestIssuedKeysAreRedacted(t *testing.T) {
	const body = `{"value":"ek_0123456789abcdef01","name":"auth_tokens/0123456789abcdef01","text":"ek_short"}`
	assertEqual(t, "body", newRecordedResponse(200, nil, []byte(body), "").Body,
		[]string{`{"value":"ek_[hidden]","name":"auth_tokens/[hidden]","text":"ek_short"}`})
}

func TestRequestWithInvalidUTF8CanBeReadBack(t *testing.T) {
	directory, err := openRecordingDirectory(t.TempDir(), false)
	requireNoError(t, err)
	defer directory.root.Close()
	identity := newRequestIdentity("POST", "/\xff", nil, "", []byte(`{"a":"\ud800`+"\xff"+`"}`))
	requireNoError(t, directory.addExchange("digest",
		recordedExchange{recordingVersion, identity, newRecordedResponse(200, nil, nil, "")}))
	_, err = directory.readFile[recordedExchange]("digest-1.json")
	requireNoError(t, err)
}

func FuzzRecordedResponsePreservesBytes(f *testing.F) {
	for _, seed := range []string{"", "\n\na\r\n\r\nb", "\xff\x00", chatSuccessSSE} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if _, isRedacted := redactCredentials(string(body)); isRedacted || issuedKeyPattern().Match(body) {
			t.Skip("the body contains a credential")
		}
		directory, err := openRecordingDirectory(t.TempDir(), false)
		requireNoError(t, err)
		defer directory.root.Close()
		response := newRecordedResponse(200, nil, body, "http://proxy")
		requireNoError(t, directory.addExchange("digest",
			recordedExchange{recordingVersion, requestIdentity{Method: "GET"}, response}))
		exchange, err := directory.readFile[recordedExchange]("digest-1.json")
		requireNoError(t, err)
		actual, _ := io.ReadAll(exchange.Response.buildResponse("").Body)
		assertEqual(t, "body", string(actual), string(body))
	})
}
