//go:build linux

package integration

// This file tests pks serve.

import (
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// startServe starts pks serve and returns a session whose URL is the root of the listener.
func (s *testEnvironment) startServe(options ...string) *session {
	s.Helper()
	process := s.spawn(append([]string{"serve"}, options...)...)
	variables := map[string]string{}
	var names []string
	for line := process.readLine(); line != ""; line = process.readLine() {
		name, value, _ := strings.Cut(line, "=")
		variables[name], names = value, append(names, name)
	}
	assertEqual(s.T, "the order of the variables", names, slices.Sorted(maps.Keys(variables)))
	return &session{process, childReport{env: variables}, variables["PKS_URL"], variables["PKS_TOKEN"]}
}

func TestServePrintsRunVariablesForSingleListener(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m").handlePath("/v1/open", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", "*")
	})
	claude := s.startAnthropicProvider("claude")
	server := s.startServe("--usage", "--max-requests", "3")
	assertContains(t, server.url, "http://127.0.0.1:")
	run := s.runPks("run", "--route", s.writeReporter("program")).parseChildReport()
	assertEqual(t, "no_proxy", server.env["no_proxy"], "127.0.0.1")
	for name, value := range server.env {
		assertEqual(t, name, value, strings.NewReplacer(run.env["PKS_URL"], server.url, run.env["PKS_TOKEN"],
			server.token).Replace(run.env[name]))
	}
	assertEqual(t, "Anthropic's URL", server.env["ANTHROPIC_BASE_URL"], server.url+"/pks/anthropic")
	assertEqual(t, "Gemini's URL", server.env["GOOGLE_GEMINI_BASE_URL"], server.url+"/pks/gemini")

	assertResponse(t, server.post("/pks/v1/chat/completions", `{"model":"m"}`), 200)
	assertResponse(t, server.post("/pks/providers/anthropic/v1/messages", `{"model":"claude"}`), 200)
	assertEqual(t, "Anthropic's key", claude.lastRequest().Header.Get("X-Api-Key"), anthropicKey)
	corsResponse := server.get("/open")
	assertResponse(t, corsResponse, 200)
	assertEqual(t, "Access-Control-Allow-Origin of the response",
		corsResponse.header.Get("Access-Control-Allow-Origin"), "")
	assertResponse(t, server.post("/pks/v1/chat/completions", `{"model":"m"}`), 402)

	preflight := server.newRequest(http.MethodOptions, "/pks/v1/chat/completions", nil)
	preflight.Header = http.Header{"Origin": {"https://example.com"}, "Access-Control-Request-Method": {"POST"}}
	preflightResponse := sendRequest(t, preflight)
	assertResponse(t, preflightResponse, 401)
	assertEqual(t, "Access-Control-Allow-Origin of the preflight response",
		preflightResponse.header.Get("Access-Control-Allow-Origin"), "")

	server.sendSignal(syscall.SIGTERM)
	assertNotContains(t, server.wait().assertSuccess("claude").stderr, server.token, "plain HTTP")
	if s.startServe().token == server.token {
		t.Error("two pks serve processes generated the same token")
	}
}

func TestServeCompletesInFlightResponsesOnShutdown(t *testing.T) {
	t.Parallel()
	for name, sendsSecondSignal := range map[string]bool{"one signal": false, "a second signal": true} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			releaseResponse := make(chan struct{})
			s.startCompatibleProvider().handlePath("/v1/slow", func(w http.ResponseWriter, r *http.Request) {
				w.(http.Flusher).Flush()
				select {
				case <-releaseResponse:
					io.WriteString(w, "the end")
				case <-r.Context().Done():
				}
			})
			server := s.startServe()
			dialRawConnection(t, server.url) // An idle connection must not delay the shutdown.
			response, err := testTransport.RoundTrip(server.newRequest(http.MethodGet, "/slow", nil))
			requireNoError(t, err)
			defer response.Body.Close()

			server.sendSignal(syscall.SIGINT)
			waitUntil(t, "new connections are rejected", func() bool {
				client, err := net.Dial("tcp", strings.TrimPrefix(server.url, "http://"))
				return err != nil || client.Close() != nil
			})
			if sendsSecondSignal {
				waitUntil(t, "pks prints the hint for immediate shutdown", func() bool {
					return strings.Contains(server.stderr.String(), "Ctrl+C again")
				})
				server.sendSignal(syscall.SIGINT)
			} else {
				close(releaseResponse)
			}
			body, err := io.ReadAll(response.Body)
			assertEqual(t, "the response is complete", err == nil && string(body) == "the end", !sendsSecondSignal)
			server.wait().assertSuccess()
		})
	}
}

func TestServePersistsTokenInFile(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("serve").assertFailure(exitFailure, "no provider is registered")
	firstServer := s.startServe("--echo", "--token-file=~/new/token")
	assertEqual(t, "token file content", s.readFile("new/token"), firstServer.token+"\n")
	assertEqual(t, "token file mode", s.runShell("stat -c %a new/token").stdout, "600\n")
	address := strings.TrimPrefix(firstServer.url, "http://")
	s.runPks("serve", "--echo", "--listen", address).
		assertFailure(exitFailure, "cannot listen on "+address, "in use", "a free port")
	assertEqual(t, "token after a restart", s.startServe("--echo", "--token-file", "new/token").token,
		firstServer.token)
}

func TestServeValidatesTokenFile(t *testing.T) {
	s := newTestEnvironment(t)
	const customToken = "my-custom-token-0123456789"
	for text, expectedError := range map[string]string{
		"":                               "is empty",
		" \r\n":                          "is empty",
		"short":                          "16 characters",
		customToken + "\n" + customToken: "a single token",
		customToken + "$(x)y":            "a single token",
	} {
		s.runSubtest(strconv.Quote(text), func(t *testing.T, s *testEnvironment) {
			requireNoError(t, os.WriteFile(s.resolvePath("token"), []byte(text), 0o600))
			assertNotContains(t, s.runPks("serve", "--echo", "--token-file", "token").
				assertFailure(exitFailure, expectedError, "remove the file").stderr, customToken)
			assertEqual(t, "token file content after the error", s.readFile("token"), text)
		})
	}
	requireNoError(t,
		os.WriteFile(s.resolvePath("token"), []byte(strings.Join(strings.Split(customToken, ""), "\x00")), 0o600))
	s.runPks("serve", "--echo", "--token-file", "token").assertFailure(exitFailure, "the token file token is not UTF-8")
	requireNoError(t, os.WriteFile(s.resolvePath("token"), []byte("\ufeff\""+customToken+"\" \r\n"), 0o600))
	customTokenServer := s.startServe("--echo", "--token-file", "token")
	assertEqual(t, "token from a file with a BOM, quotes and CRLF", customTokenServer.token, customToken)
	assertResponse(t, customTokenServer.get("/pks/v1/models"), 200, "echo")
	requireNoError(t, os.Chmod(s.resolvePath("token"), 0o640))
	s.runPks("serve", "--echo", "--token-file", "token").
		assertFailure(exitFailure, "accessible to other users", "chmod 600 token")
	s.runShell("touch touched; chmod 644 touched; pks serve --echo --token-file touched").
		assertFailure(exitFailure, "is empty")
	s.runPks("serve", "--echo", "--token-file", ".").assertFailure(exitFailure, "cannot read the token file")
}

func TestTildeIsNeverUsedAsLiteralDirectoryName(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript("program", "echo found")
	assertEqual(t, "stdout", s.runPks("run", "--echo", "~/program").stdout, "found\n")
	delete(s.env, "HOME")
	s.runPks("serve", "--echo", "--token-file=~/token").assertFailure(exitFailure, "$HOME is not defined")
	s.runShell("test -e ./~").assertFailure(1)
}

func TestServeOmitsVariablesWithShellMetacharacters(t *testing.T) {
	s := newTestEnvironment(t)
	s.env["NO_PROXY"] = "intranet;<local>"
	server := s.startServe("--echo")
	assertEqual(t, "NO_PROXY", server.env["NO_PROXY"]+server.env["no_proxy"], "")
	server.sendSignal(syscall.SIGTERM)
	server.wait().assertSuccess("NO_PROXY is omitted", "<local>,127.0.0.1")
}

func TestServeToleratesClosedStderrAndStopsWithBlockedStdout(t *testing.T) {
	s := newTestEnvironment(t)
	stderrReader, stderrWriter, err := os.Pipe()
	requireNoError(t, err)
	stderrReader.Close()
	defer stderrWriter.Close()
	stdoutReader, stdoutWriter, err := os.Pipe()
	requireNoError(t, err)
	defer stdoutReader.Close()
	defer stdoutWriter.Close()
	pipeSize, err := unix.FcntlInt(stdoutWriter.Fd(), unix.F_GETPIPE_SZ, 0)
	requireNoError(t, err)
	stdoutWriter.Write(make([]byte, pipeSize))
	portProbe, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	portProbe.Close()

	cmd := s.newCommand("sh", "-c", "exec pks serve --echo --listen "+getListenerPort(portProbe))
	cmd.Stdout, cmd.Stderr = stdoutWriter, stderrWriter
	requireNoError(t, cmd.Start())
	defer cmd.Process.Kill()
	waitUntil(t, "pks serve responds", func() bool {
		response, err := (&http.Client{Transport: testTransport}).Get("http://" + portProbe.Addr().String())
		return err == nil && response.Body.Close() == nil
	})
	cmd.Process.Signal(syscall.SIGTERM)
	requireNoError(t, cmd.Wait())
}

func TestServeWarnsOnNonLoopbackAddressAndIsScriptable(t *testing.T) {
	// The test uses a separate network namespace, so no other host can reach the listener.
	u := newTestUser(t, os.Getuid())
	u.writeScript("script", `ip link set lo up; mkfifo printed
		pks serve --echo --listen 0.0.0.0:4000 >printed &
		sed '/^$/q' printed >variables; set -a; . ./variables
		curl -s -H "api-key: $PKS_TOKEN" http://127.0.0.2:4000/pks/v1/models; echo "$PKS_URL"
		kill -INT $!; wait $!`)
	if u.runShell("command -v ip").exitCode != 0 {
		t.Skip("this test requires the ip command from iproute2")
	}
	assertContains(t, u.runShell("unshare -rn ./script").assertSuccess("warning: 0.0.0.0", "plain HTTP").stdout,
		`"id":"echo"`, "http://127.0.0.1:4000")
}

// waitForModel waits until the presence of name in the catalog matches isListed.
func (s *session) waitForModel(name string, isListed bool) {
	s.Helper()
	waitUntil(s.T, "the catalog is updated for "+name, func() bool {
		return (s.get("/pks/v1/models/"+name).status == 200) == isListed
	})
}

func TestServeReloadsChangedStore(t *testing.T) {
	s := newTestEnvironment(t)
	releaseResponse := make(chan struct{})
	s.registerFakeProvider("first", []string{"one"}).handlePath("/v1/slow",
		func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			<-releaseResponse
			io.WriteString(w, "the end")
		})
	unchangedProvider := s.registerFakeProvider("unchanged", []string{"same"})
	server := s.startServe()
	server.waitForModel("same", true)
	listingCount := len(unchangedProvider.getRequests("/v1/models"))
	inFlightResponse, err := testTransport.RoundTrip(server.newRequest(http.MethodGet,
		"/pks/providers/first/slow", nil))
	requireNoError(t, err)
	defer inFlightResponse.Body.Close()

	addedProvider := s.registerFakeProvider("later", []string{"two"})
	s.runPks("providers", "remove", "first").assertSuccess()
	server.waitForModel("one", false)
	assertResponse(t, server.postChat("two"), 200)
	close(releaseResponse)
	body, _ := io.ReadAll(inFlightResponse.Body)
	assertEqual(t, "in-flight response body", string(body), "the end")

	s.runPksWithInput("rotated-key-0123456789", "providers", "add", "later", "--force", "--stdin", "--base-url",
		addedProvider.URL+"/v1").assertSuccess()
	waitUntil(t, "the new key is used", func() bool {
		return server.postChat("two").status == 200 &&
			addedProvider.lastRequest().Header.Get("Authorization") == "Bearer rotated-key-0123456789"
	})
	assertEqual(t, "listings of the provider that did not change",
		len(unchangedProvider.getRequests("/v1/models")), listingCount)
}

func TestServeToleratesUnreadableStore(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("first", []string{"one"})
	server := s.startServe("-q")
	originalStore := s.readFile("store/store.json")
	s.writeFile("store/store.json", "{")
	waitUntil(t, "pks prints a warning", func() bool { return strings.Contains(server.stderr.String(), "is corrupt") })
	time.Sleep(1200 * time.Millisecond) // pks polls the store again during this delay.
	assertResponse(t, server.postChat("one"), 200)
	s.writeFile("store/store.json", originalStore)
	s.registerFakeProvider("later", []string{"two"})
	server.waitForModel("two", true)
	assertEqual(t, "warnings", strings.Count(server.stderr.String(), "warning"), 1)
}

func TestServeAppliesOptionsAfterStoreReload(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("first", []string{"one"})
	s.registerFakeProvider("second", []string{"two"})
	s.env["GROQ_API_KEY"] = "groq-key-0123456789"
	server := s.startServe("--provider", "first,second,groq")
	restrictedEnv := s.newNestedEnvironment(server)
	nestedEnv := s.newNestedEnvironment(s.startServe())
	nestedServer := nestedEnv.startServe()

	s.registerFakeProvider("later", []string{"three"})
	s.runPks("providers", "remove", "first").assertSuccess()
	server.waitForModel("first/one", false)
	providers := server.get("/pks/providers").body
	assertContains(t, providers, `"second"`, `"groq"`)
	assertNotContains(t, providers, `"first"`, `"later"`)
	restrictedEnv.runPks("run", "--provider", "first", "true").assertFailure(exitFailure, "no provider")

	nestedEnv.registerFakeProvider("nested", []string{"custom"})
	nestedServer.waitForModel("custom", true)
	assertResponse(t, nestedServer.postChat("two"), 200)
}

func TestServePreservesFoundryURLAndTokenAfterReload(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	server := s.startServe()
	server.url, server.token = server.env["AZURE_OPENAI_ENDPOINT"], server.env["AZURE_OPENAI_API_KEY"]
	assertResponse(t, server.post(decisionPath, "{}"), 200)
	authorization := az.lastRequest().Header.Get("Authorization")

	s.runPks("foundry", "token").assertSuccess() // This command rotates the stored refresh token.
	grantCount := len(az.entra.getRequests(""))
	otherProvider := s.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler("m"))
	s.runPksWithInput(storedKey, "providers", "add", "openai", "--stdin", "--base-url",
		otherProvider.URL+"/v1").assertSuccess()
	waitUntil(t, "the openai provider is in the catalog", func() bool {
		return (&session{
			backgroundProcess: server.backgroundProcess, url: server.env["PKS_URL"], token: server.token,
		}).get("/pks/v1/models/openai/m").status == 200
	})
	assertResponse(t, server.post(decisionPath, "{}"), 200)
	assertEqual(t, "the token", az.lastRequest().Header.Get("Authorization"), authorization)
	assertEqual(t, "grants", len(az.entra.getRequests("")), grantCount)
	assertEqual(t, "requests to the other provider", otherProvider.getPostRequests(), nil)
}
