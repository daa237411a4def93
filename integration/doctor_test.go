//go:build linux

package integration

// This file tests pks doctor, and that the other commands report the same hints.

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
)

type doctorCheck struct{ Name, Status, Message, Hint string }

// runDoctor returns the checks of pks doctor by name, and verifies that the exit code matches their statuses.
func (s *testEnvironment) runDoctor(options ...string) map[string]doctorCheck {
	s.Helper()
	result := s.runPks(append([]string{"doctor", "--json"}, options...)...)
	checks, hasError := map[string]doctorCheck{}, false
	for _, c := range decodeJSON[struct{ Checks []doctorCheck }](s.T, result.stdout).Checks {
		checks[c.Name], hasError = c, hasError || c.Status == "error"
		if c.Status != "ok" && c.Hint == "" {
			s.Errorf("the check %+v has an empty hint", c)
		}
	}
	assertEqual(s.T, "whether the exit code is 1", result.exitCode == exitFailure, hasError)
	return checks
}

func (c doctorCheck) assertStatus(t *testing.T, status string, substrings ...string) {
	t.Helper()
	assertEqual(t, fmt.Sprintf("status of %+v", c), c.Status, status)
	assertContains(t, c.Message+"\n"+c.Hint, substrings...)
}

func newKeyedListingHandler(key string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+key {
			writeJSON(w, http.StatusUnauthorized, []byte(`{"error":{"message":"Incorrect API key"}}`))
			return
		}
		newModelListHandler("big")(w, r)
	}
}

func (s *testEnvironment) getClosedPortURL() string {
	server := s.startServer(http.NotFoundHandler())
	server.Close()
	return server.URL
}

func TestEveryCommandPrintsHintForConnectionFailure(t *testing.T) {
	// Requests for proxiedURL are sent to the loopback proxy that the test configures.
	const proxiedURL = "://provider.invalid/v1"
	startProxy := func(s *testEnvironment) string {
		return s.startFakeServer(newJSONHandler(http.StatusProxyAuthRequired, "")).URL
	}
	for _, c := range []struct {
		name         string
		setUp        func(s *testEnvironment) (baseURL string)
		expectedHint string
	}{
		{
			name: "stopped server", expectedHint: "start the server, or change its URL with export OPENAI_BASE_URL=URL",
			setUp: func(s *testEnvironment) string { return s.getClosedPortURL() + "/v1" },
		},
		{
			name: "missing version", expectedHint: "require /v1 at the end of the base URL: export OPENAI_BASE_URL=",
			setUp: func(s *testEnvironment) string { return s.startFakeServer(http.NotFound).URL },
		},
		{
			name: "rejected key", expectedHint: "set OPENAI_API_KEY to a valid key",
			setUp: func(s *testEnvironment) string {
				s.env["OPENAI_API_KEY"] = "revoked-key-0123456789"
				return s.startFakeServer(newKeyedListingHandler("valid-key")).URL + "/v1"
			},
		},
		{
			name: "proxy authentication for https", expectedHint: "set HTTPS_PROXY",
			setUp: func(s *testEnvironment) string {
				s.env["HTTPS_PROXY"] = startProxy(s)
				return "https" + proxiedURL
			},
		},
		{
			name: "proxy authentication for http", expectedHint: "HTTP_PROXY for an http URL",
			setUp: func(s *testEnvironment) string {
				s.env["HTTP_PROXY"] = startProxy(s)
				return "http" + proxiedURL
			},
		},
		{
			name: "proxy denies the host", expectedHint: "NO_PROXY",
			setUp: func(*testEnvironment) string { return "https" + proxiedURL },
		},
		{
			name: "stopped proxy", expectedHint: "correct or unset HTTPS_PROXY",
			setUp: func(s *testEnvironment) string {
				s.env["HTTPS_PROXY"] = s.getClosedPortURL()
				return "https" + proxiedURL
			},
		},
		{
			name: "unknown certificate", expectedHint: "set NODE_EXTRA_CA_CERTS",
			setUp: func(s *testEnvironment) string {
				server := s.startTLSServer(s.newUnstartedServer(newModelListHandler("big")))
				s.env["SSL_CERT_FILE"] = os.DevNull
				return server.URL + "/v1"
			},
		},
		{
			name: "https URL of an http server", expectedHint: "must start with http://",
			setUp: func(s *testEnvironment) string {
				return strings.Replace(s.startFakeServer(okHandler).URL, "http", "https", 1) + "/v1"
			},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			s.env["OPENAI_BASE_URL"] = c.setUp(s)
			s.runDoctor()["provider:openai-compatible"].assertStatus(t, "error", c.expectedHint)
			s.runPks("models").assertFailure(exitFailure, c.expectedHint, "pks doctor")
			result := s.runPks("run", "sh", "-c", `curl -sS --noproxy '*' -H "Authorization: Bearer $PKS_TOKEN" `+
				`--json '{"model":"openai-compatible/big"}' "$OPENAI_BASE_URL/chat/completions"; exit 1`)
			assertContains(t, result.stderr, c.expectedHint)
			if strings.Contains(result.stdout, "upstream_error") {
				assertContains(t, result.stdout, c.expectedHint)
			}
		})
	}
}

func TestDoctorPassesAfterHintIsFollowed(t *testing.T) {
	s := newTestEnvironment(t)
	routes := http.NewServeMux()
	routes.Handle("/v1/models", newKeyedListingHandler("valid-key"))
	server := s.startTLSServer(s.newUnstartedServer(routes))
	s.env["SSL_CERT_FILE"] = os.DevNull
	s.runPks("providers", "add", "corp", "--base-url", server.URL, "--no-key").assertSuccess("NODE_EXTRA_CA_CERTS")

	s.env["NODE_EXTRA_CA_CERTS"] = s.resolvePath("company.pem")
	s.runDoctor()["provider:corp"].assertStatus(t, "error", "NODE_EXTRA_CA_CERTS, whose file cannot be read")
	s.writeFile("company.pem",
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))

	_, command, _ := strings.Cut(s.runDoctor()["provider:corp"].Hint, ": ")
	s.runShell("echo valid-key | " + command + " --stdin").assertSuccess()
	s.runDoctor()["provider:corp"].assertStatus(t, "ok", "lists 1 model, and accepts the credential")
}

func TestDoctorPrintsOneLinePerCheckAndWritesNothing(t *testing.T) {
	s := newTestEnvironment(t)
	s.runDoctor()["providers"].assertStatus(t, "error", "pks providers add")
	if _, err := os.Stat(s.resolvePath("store")); err == nil {
		t.Error("pks doctor created the store directory")
	}
	corp := s.addFakeProvider("corp", []string{"big"})
	s.runPks("providers", "add", "ollama", "--base-url", s.getClosedPortURL()+"/v1", "--models", "tiny").assertSuccess()
	s.env["PKS_BUDGET"] = "5/day"
	const listFiles = "find . -type f -exec cksum {} + | sort"
	filesBefore := s.runShell(listFiles).stdout
	checks := s.runDoctor()
	checks["store"].assertStatus(t, "ok")
	checks["provider:corp"].assertStatus(t, "ok", "the key was not tested")
	checks["provider:ollama"].assertStatus(t, "error", "connection refused", "ollama serve")
	checks["prices"].assertStatus(t, "warning", "corp/big", "prices.json")
	output := s.runPks("doctor").stdout
	assertEqual(t, "line count", strings.Count(output, "\n"), len(checks))
	assertNotContains(t, output, "key-of-corp")
	assertEqual(t, "files", s.runShell(listFiles).stdout, filesBefore)
	assertEqual(t, "POST request count", len(corp.getPostRequests()), 0)

	s.writeFile("store/prices.json", `{"corp/big":{"input_cost_per_token":1e-6,"output_cost_per_token":1e-6}}`)
	s.runDoctor()["prices"].assertStatus(t, "ok", "$5")
	s.writeFile("store/prices.json", "{")
	s.runDoctor()["prices"].assertStatus(t, "error", "prices.json")
}

func TestDoctorWarnsOfExhaustedBudget(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("ask", "--model", "m", "Hi").assertSuccess() // The request costs $6.40.
	assertEqual(t, "check without a budget", s.runDoctor()["budget"], doctorCheck{})
	s.runPks("budget", "set", "10/month").assertSuccess()
	s.runDoctor()["budget"].assertStatus(t, "ok", "$3.59", "remains of $10 a month")
	s.env["PKS_BUDGET"] = "5/month"
	s.runDoctor()["budget"].assertStatus(t, "warning", "$5 a month is exhausted", "pks usage")
	s.writeFile("store/ledger.jsonl", `{"version":99}`)
	s.runDoctor()["budget"].assertStatus(t, "error", "ledger.jsonl")
}

func TestDoctorReportsReadOnlyLedgerUnderBudget(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.env["PKS_BUDGET"] = "5/month"
	s.runDoctor()["budget"].assertStatus(t, "ok")
	requireNoError(t, os.WriteFile(s.resolvePath("store/ledger.jsonl"), nil, 0o400))
	// In a new user namespace, file permissions also apply to root.
	assertContains(t, s.runShell("unshare -U pks doctor").stdout, "a budget requires the ledger", "permission denied")
}

func TestDoctorReportsBudgetOfParent(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	nested := s.newNestedEnvironment(s.launchGateway("--budget", "5/day"))
	nested.runDoctor()["prices"].assertStatus(t, "ok", "the parent pks has a budget")
}

func TestDoctorChecksEnvironmentProvidersIfStoreIsCorrupt(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"big"})
	s.startAnthropicProvider("claude")
	s.runShell("echo corrupt > store/store.json").assertSuccess()
	checks := s.runDoctor()
	checks["store"].assertStatus(t, "error", "is corrupt", "backup")
	checks["provider:anthropic"].assertStatus(t, "ok")
}

func TestDoctorReportsExpiredSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	assertContains(t, s.runDoctor()["provider:foundry"].Message, " lists ")
	az.entra.expireSignIns()
	s.runDoctor()["provider:foundry"].assertStatus(t, "error", "pks foundry init")
}

func TestOpenRouterKeyIsVerifiedAtKeyPath(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startFakeServer(newModelListHandler("lab/big")).
		handlePath("/v1/key", newKeyedListingHandler("valid-key"))
	args := []string{"providers", "add", "openrouter", "--stdin", "--base-url", server.URL + "/v1"}
	s.runPksWithInput("wrong-key", args...).assertFailure(exitFailure, "rejected the key, so nothing was stored")
	s.runPksWithInput("valid-key", args...).assertSuccess()
	s.runDoctor()["provider:openrouter"].assertStatus(t, "ok", "accepts the credential")
	server.handlePath("/v1/key", newKeyedListingHandler("rotated-key"))
	s.runDoctor()["provider:openrouter"].assertStatus(t, "error", "pks providers add openrouter --force --stdin")
	server.handlePath("/v1/key", http.NotFound)
	s.runDoctor()["provider:openrouter"].assertStatus(t, "warning", "not verified")
}

func TestDoctorWarnsWithoutUserNamespaces(t *testing.T) {
	s := newTestEnvironment(t)
	if exec.Command("unshare", "--map-root-user", "true").Run() != nil {
		t.Skip("user namespaces are unavailable")
	}
	s.startAnthropicProvider("claude")
	s.runDoctor()["sandbox"].assertStatus(t, "ok")
	// The limit applies only inside the new namespace.
	output := s.runShell("unshare --map-root-user sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; pks doctor'").
		assertSuccess().stdout
	assertContains(t, strings.Join(strings.Fields(output), " "), "warning sandbox cannot set up the sandbox: ",
		"user.max_user_namespaces")
}

func TestDoctorChecksAgentsOnPath(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript("bin/claude", "touch started")
	s.env["PATH"] = s.resolvePath("bin") + ":" + s.env["PATH"]
	s.startCompatibleProvider("big")
	s.runDoctor()["agent:claude"].assertStatus(t, "warning", "pks run --model MODEL -- claude")
	s.startAnthropicProvider("claude-sonnet-4-6")
	s.runDoctor()["agent:claude"].assertStatus(t, "ok", s.resolvePath("bin/claude"))
	if _, err := os.Stat(s.resolvePath("started")); err == nil {
		t.Error("pks doctor started the agent")
	}
}

func TestDoctorSendsOneToolRequestToModel(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startCompatibleProvider().
		handlePath("/v1/models", newJSONHandler(http.StatusOK, `{"data":[{"id":"big","context_length":64000}]}`))
	setDelta := func(delta string) {
		server.handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":%s,\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n", delta)
		})
	}
	setDelta(
		`{"tool_calls":[{"index":0,"id":"1","function":{"name":"get_weather","arguments":"{\"city\":\"Paris\"}"}}]}`)
	s.runDoctor("--model", "big")["model"].assertStatus(t, "ok", "64000 tokens", "first token")
	assertEqual(t, "POST request count", len(server.getPostRequests()), 1)
	assertContains(t, server.getPostRequests()[0], `"stream":true`, `"model":"big"`)

	setDelta(`{"content":"It is sunny."}`)
	s.runDoctor("--model", "big")["model"].assertStatus(t, "warning", "pks models --tools")
	server.handlePath("/v1/chat/completions",
		newJSONHandler(http.StatusForbidden, `{"error":{"message":"Not for you"}}`))
	s.runDoctor("--model", "big")["model"].assertStatus(t, "error", "Not for you")
	s.runDoctor("--model", "bigg")["model"].assertStatus(t, "error", "similar names: big")
	s.runPks("doctor", "--model", "big,small").assertFailure(exitUsage, "not a single model")
}
