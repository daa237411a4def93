//go:build linux

package integration

// This file tests how pks ask selects a model and an API, reads its input, and applies --schema and its parameters.

import (
	"net/http"
	"strings"
	"testing"
)

func TestAskValidatesResponseAgainstSchema(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addAskProvider(newChatStreamHandler("stop", "```json\n", `{"rows":[1,2]}`, "\n```"))
	s.writeFile("schema", `{"type":"object","properties":{"rows":{"items":{"type":"integer"}}}}`)
	assertEqual(t, "stdout", s.runPks("ask", "--schema", "schema", "Hi").assertSuccess().stdout, `{"rows":[1,2]}`+"\n")
	corp.handlePath("/v1/chat/completions", newChatStreamHandler("stop", `{"rows":[1,"2"]}`))
	actual := s.runPks("ask", "--schema", "schema", "Hi").assertFailure(exitFailure, "--schema", "rows[1]")
	assertEqual(t, "stdout after a violation", actual.stdout, "")
}

func TestAskReplacesRejectedParameters(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addAskProvider(nil)
	corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		switch body := corp.lastRequest().body; {
		case strings.Contains(body, `"max_tokens"`):
			newJSONHandler(400, `{"error":{"message":"Use 'max_completion_tokens' instead."}}`)(w, r)
		case strings.Contains(body, `"response_format"`):
			newJSONHandler(422, `{"error":{"message":"Extra inputs are not permitted"}}`)(w, r)
		default:
			newChatStreamHandler("stop", "[]")(w, r)
		}
	})
	s.writeFile("schema", `{"type":"array"}`)
	actual := s.runPks("ask", "--schema", "schema", "--system", "Be brief.", "--max-output-tokens", "2k",
		"--temperature", "0", "Hi").assertSuccess()
	assertEqual(t, "output", actual.stdout+actual.stderr, "[]\n")
	assertContains(t, corp.lastRequest().body,
		"Be brief.", `{\"type\":\"array\"}`, `"temperature":0,"max_completion_tokens":2000`)

	corp.handlePath("/v1/chat/completions", newJSONHandler(400, `{"error":{"message":"Invalid schema."}}`))
	s.runPks("ask", "--schema", "schema", "Hi").assertFailure(exitFailure, "Invalid schema.")
	assertEqual(t, "request count", len(corp.getPostRequests()), 3+2)
}

func TestAskUsesFirstAPIOfProvider(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.registerFakeProvider("corp", []string{"m"}, "--api", "messages,chat").
		handlePath("/v1/messages", newJSONHandler(200,
			`{"content":[{"type":"text","text":"Yes."}],"stop_reason":"end_turn"}`))
	actual := s.runPks("ask", "--model", "m", "--max-output-tokens", "50", "--temperature", ".5", "Hi")
	assertEqual(t, "stdout", actual.assertSuccess().stdout, "Yes.\n")
	assertContains(t, corp.lastRequest().body, `"max_tokens":50`, `"temperature":0.5`)
}

func TestAskSelectsOnlyTextModel(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"text-embedding-3", "m"}).
		handlePath("/v1/chat/completions", newChatStreamHandler("stop", "Yes."))
	s.runPks("ask", "Hi").assertSuccess()
	assertContains(t, corp.lastRequest().body, `"model":"m"`)
	s.addFakeProvider("other", []string{"n"})
	s.runPks("ask", "Hi").assertFailure(exitUsage, "--model")
}

func TestAskLabelsFilesAndReplacesInvalidUTF8(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("old/a.txt", "caf\xe9")
	s.writeFile("a.txt", "")
	actual := s.runPks("ask", "--echo", "--file", "./a.txt", "--file", "old/a.txt", "\xff").assertSuccess()
	assertEqual(t, "prompt", actual.stdout, "\ufffd\n\n./a.txt:\n\n\nold/a.txt:\ncaf\ufffd\n")
	assertContains(t, actual.stderr, "the prompt contains invalid UTF-8", "old/a.txt contains invalid UTF-8")
}

func TestAskReportsIdleStdinAndContinuesReading(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("stderr", "")
	actual := s.runShell("{ until grep -q 'waiting for input on stdin' stderr; do sleep 0.1; done; echo Late; } | " +
		"pks ask --echo 2>stderr")
	assertEqual(t, "stdout", actual.assertSuccess().stdout, "Late\n")
}

func TestGitignoreIsCreatedOnlyInNewTraceDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("existing/main.go", "")
	s.runPks("ask", "--echo", "--trace", "existing", "Hi").assertSuccess()
	assertEqual(t, ".gitignore count", len(mustGlob(t, s.resolvePath("existing/.gitignore"))), 0)
	s.runPks("ask", "--echo", "--trace", "new/traces", "Hi").assertSuccess()
	assertEqual(t, ".gitignore", s.readFile("new/traces/.gitignore"), "*\n")
}
