//go:build linux

package integration

// This file tests pks ask, PKS_OPTIONS, failure reports and request traces.

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func newChatStreamHandler(finishReason string, texts ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for _, text := range texts {
			fmt.Fprintf(w, `data: {"choices":[{"delta":{"content":%s}}]}`+"\n\n", encodeJSON(text))
			w.(http.Flusher).Flush()
		}
		if finishReason != "" {
			io.WriteString(w,
				`data: {"choices":[{"delta":{},"finish_reason":"`+finishReason+`"}]}`+"\n\ndata: [DONE]\n\n")
		}
	}
}

// addAskProvider adds a provider that serves chat requests with handler, and sets PKS_MODEL so that pks ask uses it.
func (s *testEnvironment) addAskProvider(handler http.HandlerFunc) *fakeServer {
	s.env["PKS_MODEL"] = "corp/m"
	return s.addFakeProvider("corp", []string{"m"}).handlePath("/v1/chat/completions", handler)
}

func TestAskSendsArgumentsStdinAndFiles(t *testing.T) {
	s := newTestEnvironment(t)
	longText := strings.Repeat("æ", 40_000)
	corp := s.addAskProvider(newChatStreamHandler("stop", "<think>Hm.</think>", "A \x1b", longText))
	s.writeFile("notes.txt", "\ufeffNotes.")
	s.writeFile("a.pdf", "%PDF-1.4")
	actual := s.runPksWithInput("Piped.", "ask", "--system", "Be brief.", "Sum", "--file", "notes.txt", "--file=a.pdf",
		"--", "-it").assertSuccess()
	assertEqual(t, "stdout matches the response", actual.stdout == "A \x1b"+longText+"\n", true)
	assertEqual(t, "request", corp.lastRequest().body,
		`{"model":"m","stream":true,"messages":[{"role":"system","content":"Be brief."},`+
			`{"role":"user","content":[{"type":"text","text":"Sum -it\n\nPiped.\n\nnotes.txt:\nNotes."},`+
			`{"type":"text","text":"a.pdf:\n"},`+
			`{"type":"file","file":{"filename":"a.pdf","file_data":"data:application/pdf;base64,JVBERi0xLjQ="}}]}]}`)
	corp.handlePath("/v1/chat/completions", newChatStreamHandler("stop", "A \x1b[2J\r\n\tB"))
	s.startTerminal("pks ask Hi").expectOutput(`A \x1b[2J`, "\tB").wait().assertSuccess()
}

func TestAskExitsWithZeroOnlyForCompleteResponse(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addAskProvider(nil)
	for expected, handler := range map[string]http.HandlerFunc{
		"output limit":                 newChatStreamHandler("length", "Partial"),
		"refusal":                      newChatStreamHandler("content_filter", "Partial"),
		"ended before it was complete": newChatStreamHandler("", "Partial"),
		"contains no text":             newChatStreamHandler("stop", "<think>Hm.</think>"),
		"HTTP 400 from " + corp.URL:    newJSONHandler(400, `{"error":{"message":"No."}}`),
		"/chat/completions: Out of memory": newJSONHandler(200,
			formatChatEvent("Partial")+`data: {"error":{"message":"Out of memory"}}`+"\n\n"),
	} {
		s.runSubtest(strings.TrimSuffix(expected, corp.URL), func(t *testing.T, s *testEnvironment) {
			corp.handlePath("/v1/chat/completions", handler)
			actual := s.runPks("ask", "Hi")
			assertEqual(t, "exit code", actual.exitCode, exitFailure)
			assertContains(t, actual.stderr, expected)
		})
	}
	assertEqual(t, "requests", len(corp.getPostRequests()), 6)
}

func TestAskRejectsMissingOrInvalidInput(t *testing.T) {
	s := newTestEnvironment(t)
	s.addAskProvider(nil)
	s.runPks("ask").assertFailure(exitUsage, "no prompt")
	s.runPksWithInput("a\x00b", "ask").assertFailure(exitFailure, "stdin is not UTF-8")
	s.runShell("head -c 67108865 /dev/zero | pks ask").assertFailure(exitFailure, "64 MiB")
	s.runPksWithInput("\xff\xfe\x60\x4f", "ask").assertFailure(exitFailure, "stdin is not UTF-8")
	s.runPks("ask", "--temperature", "NaN", "Hi").assertFailure(exitUsage, "--temperature", "from 0 to 2")
	s.runPks("ask", "--max-output-tokens", "0", "Hi").assertFailure(exitUsage, "--max-output-tokens")
}

func TestAskWithEchoRequiresNoModel(t *testing.T) {
	s := newTestEnvironment(t)
	s.addAskProvider(nil)
	delete(s.env, "PKS_MODEL")
	assertEqual(t, "stdout", s.runPks("ask", "--echo", "Hi").assertSuccess().stdout, "Hi\n")
}

// The Chat Completions API has a separate test.
func TestAskDetectsCompleteResponseInEachAPI(t *testing.T) {
	s := newTestEnvironment(t)
	const (
		responsesEvents = `{"type":"response.output_text.delta","delta":"Partial"} `
		messagesEvents  = `{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}} ` +
			`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Partial"}} `
		completedEvent = `{"type":"response.completed","response":{"status":"completed"}}`
	)
	buildStoppedStream := func(finishReason string) string {
		return messagesEvents + `{"type":"message_delta","delta":{"stop_reason":"` + finishReason +
			`"}} {"type":"message_stop"}`
	}
	for api, streams := range map[string][]string{ // Only the first stream of each API is complete.
		"responses": {
			responsesEvents + completedEvent, responsesEvents,
			`{"type":"response.refusal.delta","delta":"Partial"} ` + completedEvent,
			responsesEvents + `{"type":"response.incomplete","response":{"status":"incomplete"}}`,
		},
		"messages": {
			buildStoppedStream("end_turn"), messagesEvents, buildStoppedStream("refusal"),
			buildStoppedStream("max_tokens"),
		},
	} {
		var events atomic.Value
		corp := s.startFakeServer(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for event := range strings.FieldsSeq(events.Load().(string)) {
				io.WriteString(w, "data: "+event+"\n\n")
			}
		})
		events.Store("")
		s.runPks("providers", "add", api, "--no-key", "--models", api+"-1", "--api", api, "--base-url",
			corp.URL+"/v1").assertSuccess()
		for i, stream := range streams {
			s.runSubtest(fmt.Sprint(api, " stream ", i), func(t *testing.T, s *testEnvironment) {
				events.Store(stream)
				for _, command := range []string{
					"pks ask Hi --model " + api + "-1",
					"pks run --model " + api + "-1 -- pks ask Hi",
				} {
					actual := s.runShell(command)
					assertEqual(t, command+" after "+stream, fmt.Sprint(actual.stdout, actual.exitCode),
						fmt.Sprint("Partial\n", min(i, 1)))
				}
			})
		}
	}
}

func TestAskReportsFallbacksAndIncompleteResponse(t *testing.T) {
	s := newTestEnvironment(t)
	s.addAskProvider(newJSONHandler(503, `{"error":"No GPU"}`))
	fallbackProvider := s.addFakeProvider("secondary", []string{"b"}).
		handlePath("/v1/chat/completions", newChatStreamHandler("stop", "Yes."))
	s.runPks("ask", "--model", "m,b", "Hi").assertSuccess("No GPU")
	fallbackProvider.handlePath("/v1/chat/completions", newChatStreamHandler("", "Partial"))
	actual := s.runPks("ask", "--model", "m,b", "Hi")
	assertEqual(t, "exit code", actual.exitCode, exitFailure)
	assertContains(t, actual.stderr, "ended before it was complete", "No GPU")
}

func TestAskWritesCompleteTrace(t *testing.T) {
	s := newTestEnvironment(t)
	s.addAskProvider(newChatStreamHandler("stop", "Yes."))
	s.runPks("ask", "--trace", "trace", "Marker").assertSuccess()
	assertContains(t, s.readTraces()[0], "client request", "Marker", "upstream request", "Marker",
		"upstream response", "Yes.",
		"client response", "Yes.")
	assertNotContains(t, s.readTraces()[0], "ended early")
}

func TestAskRetriesTwice(t *testing.T) {
	s := newTestEnvironment(t)
	var remainingFailures atomic.Int64
	corp := s.addAskProvider(func(w http.ResponseWriter, r *http.Request) {
		if remainingFailures.Add(-1) < 0 {
			newChatStreamHandler("stop", "Yes.\n")(w, r)
			return
		}
		w.Header().Set("Retry-After", "0")
		newJSONHandler(429, `{"error":"Slow down"}`)(w, r)
	})
	remainingFailures.Store(2)
	assertEqual(t, "stdout", s.runPks("ask", "Hi").assertSuccess().stdout, "Yes.\n")
	remainingFailures.Store(3)
	s.runPks("ask", "Hi").assertFailure(exitFailure, "HTTP 429", "Slow down")
	assertEqual(t, "requests", len(corp.getPostRequests()), 6)
}

func TestAskWithASchemaPrintsOnlyJSON(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addAskProvider(newChatStreamHandler("stop", ` {"a":`, "1}\n"))
	s.writeFile("schema", "\ufeff{\"type\":\"object\"}\r\n")
	assertEqual(t, "stdout", s.runPks("ask", "--schema", "schema", "Hi").assertSuccess().stdout, `{"a":1}`+"\n")
	assertContains(t, corp.lastRequest().body, `"json_schema":{"name":"answer","schema":{"type":"object"}}`)
	corp.handlePath("/v1/chat/completions", newChatStreamHandler("stop", `Sure: {"a":1}`))
	s.runPks("ask", "--schema", "schema", "Hi").assertFailure(exitFailure, "not valid JSON")
	s.writeFile("schema", "type: object")
	s.runPks("ask", "--schema", "schema", "Hi").assertFailure(exitFailure, "cannot use the schema")
}

func TestAskExitsWithoutErrorMessageOnClosedPipeOrSIGINT(t *testing.T) {
	s := newTestEnvironment(t)
	s.addAskProvider(func(w http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			newChatStreamHandler("", "More.\n")(w, r)
			time.Sleep(time.Millisecond)
		}
	})
	actual := s.runShell("pks ask Hi | head -n 1").assertSuccess()
	assertEqual(t, "output", actual.stdout+actual.stderr, "More.\n")

	askProcess := s.spawn("ask", "--file", s.writeFile("prompt", "Hi"))
	askProcess.stdin.Close()
	askProcess.readLine()
	askProcess.sendSignal(syscall.SIGINT)
	actual = askProcess.wait()
	assertEqual(t, "exit code and stderr", fmt.Sprint(actual.exitCode, actual.stderr), fmt.Sprint(-int(syscall.SIGINT)))
}

func TestFailedCommandPrintsLastErrorOfEachProvider(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"m"}).
		handlePath("/v1/chat/completions", newJSONHandler(503, `{"error":{"message":"No GPU for `+corpKey+`"}}`))
	s.addFakeProvider("secondary", []string{"b"})
	buildCurlCommand := func(model string) string {
		return `curl -so /dev/null -H "api-key: $PKS_TOKEN" -d '{"model":"` + model +
			`"}' "$OPENAI_BASE_URL/chat/completions"; `
	}
	expected := "corp: HTTP 503 from " + corp.URL + "/v1/chat/completions: No GPU for [hidden]\n"
	failure := s.runPks("run", "--", "sh", "-c", buildCurlCommand("unlisted")+buildCurlCommand("m")+"exit 3").
		assertFailure(3, "--trace", `404: model "unlisted"`)
	assertEqual(t, "stderr ends with the last error", strings.HasSuffix(failure.stderr, expected), true)
	s.runPks("run", "--model", "m,b", "--", "sh", "-c", buildCurlCommand("m")).assertSuccess(expected)
	s.runPks("run", "--", "sh", "-c", buildCurlCommand("m")+
		`trap "exit 0" INT; kill -INT $PPID; while :; do sleep 0.01; done`).assertSuccess(expected)
	assertEqual(t, "stderr after a success",
		s.runPks("run", "--", "sh", "-c", buildCurlCommand("m")).assertSuccess().stderr, "")
}

func TestLogRecordsURLAndErrorAndReopensAfterRotation(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addFakeProvider("corp", []string{"m"}).
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("X-Request-Id", "req-1")
			newJSONHandler(400, `{"error":{"message":"`+strings.Repeat("é", 400)+`"}}`)(w, r)
		})
	run := s.launchGateway("--log", "log")
	requireNoError(t, os.Rename(s.resolvePath("log"), s.resolvePath("old")))
	run.post(chatRoute+"?secret=1", `{"model":"m"}`)
	run.stop()
	assertContains(t, s.readFile("log"), `"upstream_url":"`+corp.URL+`/v1/chat/completions","first_byte_ms":`,
		`"request_id":"req-1","error":"bad_request","message":"`+strings.Repeat("é", 300)+`","idle_ms":`)
}

func (s *testEnvironment) readTraces() (texts []string) {
	paths, _ := filepath.Glob(s.resolvePath("trace/[^.]*"))
	for _, path := range paths {
		info, err := os.Stat(path)
		requireNoError(s.T, err)
		assertEqual(s.T, "mode", info.Mode().Perm(), 0o600)
		texts = append(texts, readTextFile(s.T, path))
	}
	return texts
}

func TestTraceRecordsEachAttemptAndRedactsSecrets(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"a"}, "--header", "X-Team: qz", "--header", "X-Pass: stored-pass").
		handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			newJSONHandler(503, compressGzip(`{"error":"Compressed `+corpKey+` stored-pass"}`))(w, r)
		})
	fallbackProvider := s.startFakeServer(func(w http.ResponseWriter, _ *http.Request) {
		for _, chunk := range []string{
			`data: {"choices":[{"delta":{"content":"Split ` + corpKey[:9],
			corpKey[9:] + `"}}]}` + "\n\ndata: " + corpKey[:18],
		} {
			io.WriteString(w, chunk)
			w.(http.Flusher).Flush()
			time.Sleep(10 * time.Millisecond)
		}
		panic(http.ErrAbortHandler)
	})
	s.runPks("providers", "add", "secondary", "--no-key", "--models", "b", "--base-url",
		fallbackProvider.URL+"/v1?key=in-the-query&bare-in-the-query").assertSuccess()
	run := s.launchGateway("--model", "a,b", "--trace", "trace")
	run.post("/pks/anthropic/v1/messages?key="+run.token,
		`{"stream":true,"messages":[{"role":"user","content":"Marker `+run.token+`"}]}`)
	run.stop()

	traces := s.readTraces()
	assertEqual(t, "files", len(traces), 2)
	assertContains(t, traces[0], "client request\nPOST /pks/anthropic/v1/messages?key=[hidden]", "Marker [hidden]",
		"upstream request\nPOST http://", "X-Team: [hidden]", "Marker [hidden]", "upstream response\n503",
		"Compressed [hidden] [hidden]")
	assertContains(t, traces[1], "client request", "?key=[hidden]&[hidden]", "upstream response\n200", "Split [hidden]",
		"client response\n200 OK")
	assertContains(t, traces[1], "[ended early: unexpected EOF]", "event: error")
	assertNotContains(t, traces[0]+traces[1], corpKey[:18], run.token, "qz", "stored-pass", "in-the-query")
}

func TestTraceDoesNotFollowSymlinkOutOfItsDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"m"})
	run := s.launchGateway("--trace", "trace")
	requireNoError(t, os.Rename(s.resolvePath("trace"), s.resolvePath("moved")))
	requireNoError(t, os.Symlink(filepath.Dir(s.writeFile("private/file", "")), s.resolvePath("trace")))
	assertResponse(t, run.postChat("m"), 200)
	run.stop()
	assertEqual(t, "files in the symlink target", len(mustGlob(t, s.resolvePath("private/*"))), 1)
	assertEqual(t, "files in the trace directory", len(mustGlob(t, s.resolvePath("moved/[^.]*"))), 1)
}

func mustGlob(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	requireNoError(t, err)
	return paths
}

func TestTraceTruncatesLargeBodyAndDoesNotBlockRequests(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"m"})
	run := s.launchGateway("--trace", "trace")
	assertResponse(t, run.post("/files", strings.Repeat("word ", 4<<20)), 200)
	waitUntil(t, "the trace is written", func() bool {
		return strings.Contains(strings.Join(s.readTraces(), ""), "client response")
	})
	trace := s.readTraces()[0]
	assertEqual(t, "truncation markers and size check",
		fmt.Sprint(strings.Count(trace, "[truncated: a trace records at most 16 MiB"), len(trace) < 33<<20), "2 true")
	requireNoError(t, os.RemoveAll(s.resolvePath("trace")))
	assertResponse(t, run.postChat("m"), 200)
	run.stop().assertSuccess("the trace in trace is incomplete")
}

func TestCommandLineOverridesPksOptionsVariable(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"a", "b", "c"})
	s.env["PKS_OPTIONS"] = "--model 'x *=a' --model=\"b\" # the team's\r\n" +
		"--max-requests 1 --listen 4000 --keep-env ONE\\\n -q"
	dryRun := s.runPks("run", "--dry-run", "--model", "y*=c", "--model", "c", "--max-requests", "2", "--",
		"true").assertSuccess()
	assertContains(t, dryRun.stdout,
		"model: y* -> c\nmodel: x * -> a\nmodel: * -> c\nfrom PKS_OPTIONS: --model 'x *=a' --keep-env ONE -q\n")

	run := s.launchProxiedTool(compatibleKind, "--provider", "corp")
	assertEqual(t, "PKS_OPTIONS of the child", run.env["PKS_OPTIONS"], "")
	assertEqual(t, "statuses", []int{run.postChat("a").status, run.postChat("a").status}, []int{200, 402})
	s.runPks("models").assertSuccess()
	for _, invalidOptions := range []string{
		"--sandbx",
		"--json",
		"word",
		"--max-cost",
		"--max-cost many",
		"--log 'open",
	} {
		s.runSubtest(invalidOptions, func(t *testing.T, s *testEnvironment) {
			s.env["PKS_OPTIONS"] = invalidOptions
			s.runPks("run", "--", "true").assertFailure(exitUsage, "PKS_OPTIONS")
		})
	}
}

func TestServeOmitsTokenFromJournalAndReportsFailures(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"m"}).
		handlePath("/v1/chat/completions", newJSONHandler(503, `{"error":"No GPU"}`))
	const journalSetup = `exec > journal; export JOURNAL_STREAM=$(stat -c %d:%i journal); `
	s.runShell(journalSetup+"pks serve").assertFailure(exitFailure, "--token-file")
	actual := s.runShell(journalSetup + `pks serve --token-file token &
		until grep -q PKS_URL journal; do sleep 0.01; done; . ./journal
		for i in 1 2 3; do
			curl -so /dev/null -H "api-key: $(cat token)" -d '{"model":"m"}' "$OPENAI_BASE_URL/chat/completions"
		done; kill $!; wait`).assertSuccess("No GPU")
	assertNotContains(t, s.readFile("journal"), strings.TrimSpace(s.readFile("token")))
	assertEqual(t, "repeated failures are suppressed", strings.Count(actual.stderr, "No GPU") < 3, true)
}

func TestAskReportsReachedCapOnce(t *testing.T) {
	failure := newTestEnvironment(t).runPks("ask", "--echo", "--max-requests", "0", "Hi").assertFailure(exitFailure)
	assertEqual(t, "limit message count", strings.Count(failure.stderr, "has reached its limit"), 1)
}
