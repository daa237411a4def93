//go:build linux

package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// This file tests --record and --replay.

// addCountingProvider registers corp, whose model m responds with "Response N." to its Nth chat request.
func (s *testEnvironment) addCountingProvider() *fakeServer {
	var requestCount atomic.Int64
	respond := func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `data: {"choices":[{"delta":{"content":"Response %d."},"finish_reason":"stop"}]}`+
			"\n\ndata: [DONE]\n\n", requestCount.Add(1))
	}
	return s.addFakeProvider("corp", []string{"m"}).handlePath("/v1/chat/completions", respond)
}

func formatStreamRequest(prompt string) string {
	return `{"model":"m","stream":true,"max_tokens":9,"messages":[{"role":"user","content":"` + prompt + `"}]}`
}

func (s *testEnvironment) listExchangeFiles() []string {
	paths, err := filepath.Glob(s.resolvePath("recording/*.json"))
	requireNoError(s.T, err)
	return paths
}

func TestReplayRepeatsARunWithoutAStore(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addCountingProvider()
	sendRequests := func(run *session) (bodies []string) {
		for _, path := range []string{chatRoute, chatRoute, messagesRoute, "/chat/completions"} {
			bodies = append(bodies, run.post(path, formatStreamRequest("Token "+run.token)).body)
		}
		return append(bodies, run.get("/pks/v1/models").body,
			strings.TrimPrefix(run.env["ANTHROPIC_BASE_URL"], run.url))
	}
	recording := s.launchGateway("--route", "--record", "recording")
	expected := sendRequests(recording)
	recording.stop().assertSuccess()
	for _, path := range s.listExchangeFiles() {
		text := readTextFile(t, path)
		assertNotContains(t, text, recording.token, "key-of-corp")
		requireNoError(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")), 0o644))
	}

	s.env["PKS_HOME"] = s.resolvePath("none")
	requestCount := len(corp.getRequests(""))
	replay := s.launchGateway("--replay", "recording")
	assertEqual(t, "responses", sendRequests(replay), expected)
	assertResponse(t, replay.post(chatRoute, formatStreamRequest("Token "+replay.token)), 200, "Response 2.")
	replay.stop().assertSuccess()
	assertEqual(t, "upstream requests", len(corp.getRequests("")), requestCount)
}

func TestRecordForwardsOnlyNewRequestsAndSavesNoError(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addCountingProvider().handlePath("/v1/embeddings", newJSONHandler(429, "{}")).
		handlePath("/v1/v2/embeddings", newJSONHandler(200, `{"error":{"message":"busy"}}`))
	for _, prompts := range [][]string{{"a"}, {"a", "b", "a"}} {
		run := s.launchGateway("--record", "recording")
		for _, prompt := range prompts {
			assertResponse(t, run.post(chatRoute, formatStreamRequest(prompt)), 200)
		}
		assertResponse(t, run.post("/pks/v1/embeddings", `{"model":"m"}`), 429)
		assertResponse(t, run.post("/v2/embeddings", `{"model":"m"}`), 200)
		assertContains(t, run.stop().assertSuccess().stderr, "not recorded", "POST /pks/v1/embeddings: HTTP 429",
			"/v2/embeddings: the response was truncated or contained an error")
	}
	assertEqual(t, "chat requests", len(corp.getRequests("/v1/chat/completions")), 3)
	assertEqual(t, "files", len(s.listExchangeFiles()), 3)
}

func TestUnrecordedRequestFailsTheRun(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	s.runPks("ask", "--record", "recording", "--model", "corp/m", "Hello").assertSuccess()
	s.runPks("ask", "--replay", "recording", "--model", "corp/other", "Hello").assertFailure(1, "--model[0] was")
	run := s.launchGateway("--replay", "recording", "--model", "corp/m")
	const body = `{"model":"","stream":true,"messages":[{"role":"user","content":"Goodbye"}]}`
	assertResponse(t, run.post(chatRoute, body), 400, `"not_recorded"`, "messages[0].content")
	handshake := run.sendRawRequest("GET /realtime", "Connection: Upgrade", "Upgrade: websocket")
	assertResponse(t, handshake.readFullResponse(), 400, "WebSocket")
	assertEqual(t, "mismatch report count",
		strings.Count(run.stop().assertFailure(1).stderr, `was "Hello", and is now "Goodbye"`), 1)
}

func TestInvalidRecordingIsReportedAndNeverOverwritten(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addCountingProvider()
	s.env["PKS_MODEL"] = "corp/m"
	s.runPks("ask", "--record", "recording", "Hello").assertSuccess()
	path := s.listExchangeFiles()[0]
	validText := readTextFile(t, path)
	for text, expected := range map[string]string{
		validText[:len(validText)/2]:                                    "is corrupt",
		strings.Replace(validText, "Response", "R\xe9ponse", 1):         "is corrupt",
		strings.Replace(validText, `"body"`, `"Body"`, 1):               "is corrupt",
		strings.Replace(validText, `"version": 1`, `"version": "1"`, 1): "line 2 has a value of the wrong type",
		"{\n<<<<<<< HEAD\n" + validText:                                 "merge conflict",
		strings.Replace(validText, `"version": 1`, `"version": 2`, 1):   "upgrade pks",
	} {
		requireNoError(t, os.WriteFile(path, []byte(text), 0o644))
		for _, option := range []string{"--record", "--replay"} {
			s.runPks("ask", option, "recording", "Hello").assertFailure(1, filepath.Base(path), expected)
		}
		assertEqual(t, "file", readTextFile(t, path), text)
	}
	assertEqual(t, "upstream requests", len(corp.getPostRequests()), 1)
	s.runPks("ask", "--replay", "absent", "Hello").assertFailure(1, "--record absent")
	s.runPks("ask", "--replay", "recording", "--record", "recording", "Hello").assertFailure(2, "together")
}

func TestParallelRunsRecordIntoOneDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addCountingProvider()
	s.runShell("for i in 1 2 3 4; do pks ask --record recording --model corp/m Hello & done; wait").assertSuccess()
	assertEqual(t, "files", len(s.listExchangeFiles()), len(corp.getPostRequests()))
	assertContains(t,
		s.runPks("ask", "--replay", "recording", "--model", "corp/m", "Hello").assertSuccess().stdout, "Response")
}

func TestRecordingStoresVariablesPerCommand(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	s.addFakeProvider("other", []string{"n"})
	describeRuns := func(option string) (descriptions []string) {
		for _, provider := range []string{"", "other"} {
			s.env["PKS_PROVIDER"] = provider
			run := s.launchGateway(option, "recording")
			descriptions = append(descriptions, run.get("/pks/providers").body)
			run.stop().assertSuccess()
		}
		delete(s.env, "PKS_PROVIDER")
		return descriptions
	}
	s.runPks("providers", "select", "corp", "--default", "m").assertSuccess()
	expected := describeRuns("--record")
	s.runPks("ask", "--record", "recording", "Hello").assertSuccess() // --record implies --route.
	s.env["PKS_HOME"] = s.resolvePath("none")
	assertEqual(t, "runs", describeRuns("--replay"), expected)
}

func TestReplayServesTheRecordedCatalog(t *testing.T) {
	s := newTestEnvironment(t)
	var created atomic.Int64
	s.addCountingProvider().handlePath("/v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"data":[{"id":"m","created":%d,"pricing":{"prompt":"0.0000015","completion":"0.000006"}}]}`,
			created.Add(1))
	})
	recording := s.launchGateway("--record", "recording")
	expected := recording.get("/pks/v1/models").body
	assertContains(t, expected, `"input":1.5`)
	recording.stop().assertSuccess()
	description := s.runShell("cat recording/runs/*").stdout

	recording = s.launchGateway("--record", "recording")
	assertResponse(t, recording.post(chatRoute, formatStreamRequest("a")), 200)
	recording.stop().assertSuccess()
	assertEqual(t, "description", s.runShell("cat recording/runs/*").stdout, description)
	assertEqual(t, "catalog", s.launchGateway("--replay", "recording").get("/pks/v1/models").body, expected)
}

func TestReplayUsesTheRecordedAnswersOfATool(t *testing.T) {
	s := newTestEnvironment(t)
	s.setUpNotesTool()
	s.answerNotesPrompts("--record prompted")
	expected := s.runShell("pks exec --record saved ./tool").assertSuccess().stdout
	assertContains(t, expected, "transcriber", "tiny")
	s.env["PKS_HOME"] = s.resolvePath("none")
	for _, directory := range []string{"prompted", "saved"} {
		assertEqual(t, directory, s.runShell("pks exec --replay "+directory+" ./tool").assertSuccess().stdout, expected)
	}
}

func TestNestedRunCannotBypassAReplay(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	const command = " recording -- pks ask --model corp/m Hello"
	expected := s.runShell("pks run --record" + command).assertSuccess().stdout
	addedProvider := s.addFakeProvider("late", []string{"n"})
	assertEqual(t, "response", s.runShell("pks run --replay"+command).assertSuccess().stdout, expected)
	s.runShell("pks run --replay recording -- pks ask --model late/n Hello").assertFailure(1)
	assertEqual(t, "upstream requests", len(addedProvider.getPostRequests()), 0)
}

func TestReplayRepeatsTheErrorsOfUnservedRoutes(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	for _, option := range []string{"--record", "--replay"} {
		run := s.launchGateway(option, "recording")
		assertResponse(t, sendRequest(t, run.newRequest("HEAD", "/pks/anthropic/api/hello", nil)), 404)
		assertResponse(t, run.post("/pks/anthropic/api/event_logging/batch", "{}"), 404)
		handshake := run.sendRawRequest("GET /pks/v1/responses", "Connection: Upgrade", "Upgrade: websocket")
		assertResponse(t, handshake.readFullResponse(), 426)
		assertNotContains(t, run.stop().assertSuccess().stderr, "not recorded")
	}
}

func TestGeminiUploadIsRecorded(t *testing.T) {
	s := newTestEnvironment(t)
	gemini := s.startGeminiProvider("g")
	gemini.handlePath("/upload/v1beta/files", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("upload_id") {
			fmt.Fprint(w, `{"file":{"name":"files/a"}}`)
			return
		}
		w.Header().Set("X-Goog-Upload-URL", gemini.URL+"/upload/v1beta/files?upload_id=1")
	})
	for _, option := range []string{"--record", "--replay"} {
		run := s.launchGateway("--route", option, "recording")
		uploadURL := run.post("/pks/gemini/upload/v1beta/files", "{}").header.Get("X-Goog-Upload-URL")
		assertEqual(t, "upload URL", uploadURL, run.url+"/pks/gemini/upload/v1beta/files?upload_id=1")
		assertResponse(t, run.post(strings.TrimPrefix(uploadURL, run.url), "\xff"), 200, "files/a")
		run.stop().assertSuccess()
	}
	assertEqual(t, "upstream requests", len(gemini.getPostRequests()), 2)
}

func TestEchoedCredentialIsNeverSaved(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addCountingProvider()
	s.env["PKS_MODEL"] = "corp/m"
	respondWith := func(deltas ...string) {
		corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
			for _, delta := range deltas {
				fmt.Fprintf(w, `data: {"choices":[{"delta":{"content":%q}}]}`+"\n\n", delta)
			}
			fmt.Fprint(w, `data: {"choices":[{"delta":{},"finish_reason":"stop"}]}`+"\n\ndata: [DONE]\n\n")
		})
	}
	respondWith("It is key", "-of-corp-", "0123456789.")
	s.runShell("pks ask --record recording Hello >/dev/null").assertFailure(1, "contains a credential")
	assertEqual(t, "files", len(s.listExchangeFiles()), 0)
	respondWith("It is key-of-corp-0123456789.")
	s.runPks("ask", "--record", "recording", "Hello").assertSuccess()
	assertContains(t, readTextFile(t, s.listExchangeFiles()[0]), "It is [hidden].")
}

func TestUnsupportedResponseEncodingIsNotSaved(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider().handlePath("/v1/files", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Encoding", "br")
		fmt.Fprint(w, "\x0b\x80")
	})
	run := s.launchGateway("--record", "recording")
	assertResponse(t, run.get("/files"), 200)
	run.stop().assertFailure(1, `Content-Encoding "br"`)
}

func TestRecordCompletesRecordingOfKilledRun(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	killedRun := s.launchGateway("--record", "recording")
	assertResponse(t, killedRun.post(chatRoute, formatStreamRequest("a")), 200)
	killedRun.sendSignal(syscall.SIGKILL)
	killedRun.stop()
	s.runShell("touch -d '1 hour ago' recording/runs/.pks-abandoned.tmp && pks run --record recording true").
		assertSuccess()
	assertEqual(t, "temporary files", s.runShell("find recording -name '*.tmp'").stdout, "")
	replay := s.launchGateway("--replay", "recording")
	assertResponse(t, replay.post(chatRoute, formatStreamRequest("a")), 200, "Response 1.")
	assertResponse(t, replay.get("/pks/v1/models"), 200, `"m"`)
}

func TestRecordOptionOverridesReplayFromTheEnvironment(t *testing.T) {
	s := newTestEnvironment(t)
	s.addCountingProvider()
	s.env["PKS_OPTIONS"], s.env["PKS_MODEL"] = "--replay recording", "corp/m"
	s.runPks("ask", "--record", "recording", "Hello").assertSuccess()
	assertContains(t, s.runPks("ask", "Hello").assertSuccess().stdout, "Response 1.")
}

// The fixture is never regenerated, because every later release must replay it.
func TestRecordingOfVersion1Replays(t *testing.T) {
	s := newTestEnvironment(t)
	fixture, err := filepath.Abs("testdata/recording-v1")
	requireNoError(t, err)
	tool := s.launchProxiedTool(compatibleKind, "--replay", fixture)
	assertResponse(t, tool.get("/pks/v1/models"), 200, `"echo"`)
	const body = `{"messages":[{"content":"Hello there","role":"user"}],"model":"echo","user":"someone"}`
	assertResponse(t, tool.post(chatRoute, body), 200, `"content":"Hello there"`)
	tool.stop().assertSuccess()
}
