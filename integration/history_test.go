//go:build linux

package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
)

// This file tests the metering of runs without a cap, pks runs, pks usage --by and pks budget.

type runRecord struct {
	ID, Directory, Project, Command, Status string
	Requests                                int
	Cost                                    float64
	ExitCode                                *int `json:"exit_code"`
	Failures                                []string
}

func (s *testEnvironment) listRuns() []runRecord {
	s.Helper()
	return decodeJSON[struct{ Data []runRecord }](s.T, s.runPks("runs", "--json").assertSuccess().stdout).Data
}

func (s *testEnvironment) summarizeRuns() (summaries []string) {
	s.Helper()
	for _, run := range s.listRuns() {
		summaries = append(summaries,
			fmt.Sprintf("%s %d %s %s", run.Command, run.Requests, run.Status, encodeJSON(run.ExitCode)))
	}
	return summaries
}

func TestRunsAreRecordedWithProjectAndStatus(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	s.writeFile("shop/.git/HEAD", "ref: refs/heads/main\n")
	s.writeFile("shop/api/main.go", "")
	s.runPks("run", "--", "true").assertSuccess()
	s.runShell("cd shop/api && pks run -- /bin/sh -c 'pks ask --model m private-prompt; exit 3'; test $? = 3").
		assertSuccess()
	project := s.listRuns()[0]
	assertEqual(t, "directories", []string{project.Directory, project.Project},
		[]string{s.resolvePath("shop/api"), s.resolvePath("shop")})
	s.runPks("ask", "--no-history", "--model", "m", "Hi").assertSuccess()

	server := s.launchGateway()
	assertResponse(t, server.post(chatRoute, buildChatBody(10)), 200)
	waitUntil(t, "the request is recorded", func() bool {
		return len(s.listRuns()) == 2 && s.listRuns()[0].Requests == 1
	})
	assertEqual(t, "status", s.listRuns()[0].Status, "running")
	server.sendSignal(syscall.SIGKILL)
	server.wait()

	corp.handlePath("/v1/chat/completions", newJSONHandler(400, `{"error":{"message":"invalid: private-prompt"}}`))
	s.runPks("ask", "--model", "m", "private-prompt").assertFailure(exitFailure)
	summaries := s.summarizeRuns()
	assertEqual(t, "runs", []string{summaries[0], summaries[2]}, []string{"ask 1 ended 1", "sh 1 ended 3"})
	assertContains(t, summaries[1], "1 killed null")
	assertContains(t, s.runPks("runs", "show", "Last").assertSuccess().stdout, "corp failed with HTTP 400", "exit 1")
	assertNotContains(t, s.readFile("store/runs.jsonl")+s.readFile("store/ledger.jsonl"), "private-prompt")
}

func TestVersion1RunRecordsAreReadable(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeFile("store/runs.jsonl", readTextFile(t, "testdata/runs-v1.jsonl"))
	s.writeFile("store/ledger.jsonl", readTextFile(t, "testdata/ledger-v1-runs.jsonl"))
	s.env["TZ"] = "UTC"
	assertEqual(t, "runs", s.summarizeRuns(), []string{"ask 1 killed null", "claude 2 ended 3"})
	assertContains(t, s.runPks("runs").stdout, "2027-01-05 22:00  3h30m0s", "$0.7500", "~$2.0000")
	assertEqual(t, "runs since 2027-01-06", s.runPks("runs", "--since", "2027-01-06", "--json").stdout,
		`{"data":[]}`+"\n")
	assertEqual(t, "JSON of one run", s.runPks("runs", "show", "K3X", "--json").assertSuccess().stdout,
		`{"id":"k3xq7m2a","started":"2027-01-05T22:00:00.000Z","directory":"/home/u/shop/api",`+
			`"project":"/home/u/shop",`+
			`"command":"claude","requests":2,"input_tokens":400,"output_tokens":30,"cost":0.75,`+
			`"ended":"2027-01-06T01:30:00.000Z","exit_code":3,"status":"ended","usage":[`+
			`{"provider":"corp","model":"big","requests":1,"input_tokens":300,"output_tokens":20,"cost":0.5},`+
			`{"provider":"corp","model":"small","requests":1,"input_tokens":100,"output_tokens":10,"cost":0.25}],`+
			`"failures":["corp failed with HTTP 429: slow down"],"denied_hosts":["example.org"],`+
			`"quarantined_files":["/home/u/shop/.envrc"]}`+"\n")
	s.runPks("runs", "show", "k3").assertFailure(exitFailure, "k3bb5d4e", "k3xq7m2a")
	s.runPks("runs", "show", "z").assertFailure(exitFailure, "no recorded run")

	for grouping, expected := range map[string]map[string]float64{
		"project": {"": 4, "/home/u/shop": 0.75, "/home/u/notes": 2},
		"run":     {"": 4, "k3xq7m2a": 0.75, "k3bb5d4e": 2},
		"day":     {"2027-01-05": 6.5, "2027-01-06": 0.25},
	} {
		output := s.runPks("usage", "--by", grouping, "--since", "2027-01-05", "--json").assertSuccess().stdout
		costs := map[string]float64{}
		for _, row := range decodeJSON[struct{ Data []map[string]json.RawMessage }](t, output).Data {
			costs[decodeJSON[string](t, string(row[grouping]))] = decodeJSON[float64](t, string(row["cost"]))
		}
		assertEqual(t, "costs by "+grouping, costs, expected)
		assertNotContains(t, output, `"provider"`, `"model"`)
	}
	s.runPks("usage", "--by", "user").assertFailure(exitUsage, "project")
}

func TestCurrentRunShowsAccumulatedCost(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("runs", "show", "current").assertFailure(exitFailure, "no current run")
	const showCommand = "pks runs show current --json"
	for name, commandLine := range map[string]string{
		"run":        "pks run -- sh -c 'pks ask --model m Hi >&2; " + showCommand + "'",
		"nested run": "pks run -- sh -c 'pks ask --model m Hi >&2; pks run -- " + showCommand + "'",
	} {
		current := decodeJSON[runRecord](t, s.runShell(commandLine).assertSuccess().stdout)
		recorded := s.listRuns()[0]
		recorded.Status, recorded.ExitCode, recorded.Failures = "running", nil, []string{}
		assertEqual(t, "the current record in a "+name, current, recorded)
	}
	tool := s.writeTool(showCommand, newRequiredCapability(
		newProviderOption("openai-compatible", map[string]string{"URL": "{gateway:endpoint}"})))
	assertContains(t, s.runPks("exec", "--yes", tool).assertSuccess().stdout, `"status":"running"`)
}

func TestObservedStreamIsUnchangedAndEstimated(t *testing.T) {
	s := newTestEnvironment(t)
	corp := s.addBillingProvider()
	corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, _ *http.Request) {
		io.WriteString(w, formatChatEvent("Twelve bytes")+"data: [DONE]\n\n")
	})
	run := s.launchGateway()
	const body = `{"stream":true, "messages":[], "model":"m"}`
	for _, path := range []string{chatRoute, "/chat/completions"} {
		assertResponse(t, run.post(path, body), 200)
		assertEqual(t, "upstream body", corp.lastRequest().body, body)
	}
	assertEqual(t, "stderr", run.stop().stderr, "")
	assertContains(t, s.runPks("usage", "--json").stdout,
		`"model":"m","requests":2,"input_tokens":22,"output_tokens":6,"cost":0.00082,"estimated":true`)
}

func TestStoredBudgetAppliesUnlessOverridden(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	runAsk := func(options ...string) commandResult {
		return s.runPks(append([]string{"ask", "--model", "m", "Hi"}, options...)...)
	}
	runAsk().assertSuccess() // This request costs $6.40.
	s.runPks("budget", "set", "5").assertFailure(exitUsage, "5/day")
	s.runPks("budget", "set", " $5 / Month").assertSuccess()
	assertContains(t, s.runPks("budget").assertSuccess().stdout, "$0.0000 remains of $5 a month")
	runAsk().assertFailure(exitFailure, "exhausted")
	runAsk("--no-history").assertFailure(exitUsage, "--budget none")
	runAsk("--no-history", "--budget", "none").assertSuccess()
	s.runShell("pks run --budget none --no-history -- pks ask --model m Hi").assertSuccess()

	s.env["PKS_BUDGET"] = "1000/month"
	assertContains(t, s.runPks("budget").stdout, "$1000 a month", "overrides")
	runAsk().assertSuccess("cost of this run: $6.40", "of $1000 a month")
	assertEqual(t, "stderr with -q", runAsk("-q").assertSuccess().stderr, "")
	runAsk("--budget", "1/month").assertFailure(exitFailure, "$1 a month")
	delete(s.env, "PKS_BUDGET")
	s.runPks("budget", "clear").assertSuccess()
	assertEqual(t, "stderr without a budget", runAsk().assertSuccess().stderr, "")
}

func TestBudgetNoneAppliesToNestedRuns(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.env["PKS_BUDGET"] = "1/month"
	s.runShell("pks run --budget none -- pks ask --model m Hi").assertSuccess()
	assertEqual(t, "output tokens", *s.getUsageRows()[0].Output, 64_000)
}

func TestNestedRunWarnsOfOptionsThatItsParentOverrides(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runShell("pks run -- pks ask --no-history --model m Hi").assertSuccess("pass --no-history to the parent pks")
	s.runShell("pks run --budget 100/day -- pks ask --budget none --model m Hi").assertSuccess("its budget applies")
	assertEqual(t, "runs", s.summarizeRuns(), []string{"pks 1 ended 0", "pks 1 ended 0"})
}

func TestNestedRunPrintsBalanceOnlyIfItSpecifiesCap(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("budget", "set", "1000/month").assertSuccess()
	for options, expectedCount := range map[string]int{"": 1, "--max-cost 50": 2, "--max-requests 5": 2} {
		stderr := s.runShell("pks run -- pks ask --model m Hi " + options).assertSuccess().stderr
		assertEqual(t, "balance lines with "+options, strings.Count(stderr, "cost of this run"), expectedCount)
	}
}

func TestObservedFoundryRunIsPricedFromListing(t *testing.T) {
	s := newTestEnvironment(t)
	az := s.signInToFoundry()
	const path = "/deployments/notes/chat/completions"
	az.handlePath("/openai"+path, newJSONHandler(200, `{"usage":{"prompt_tokens":1,"completion_tokens":2}}`))
	s.writeFile("store/prices.json", `{"azure/gpt-5.2":{"input_cost_per_token":0.1,"output_cost_per_token":0.2}}`)
	recordRun := func() runRecord {
		run := s.launch("run", s.writeReporter("tool"))
		assertResponse(t, run.post(path, `{"messages":[]}`), 200)
		run.stop().assertSuccess()
		return s.listRuns()[0]
	}
	assertEqual(t, "cost", recordRun().Cost, 0.5)

	az.handlePath("/openai/deployments", blockUntilDisconnect)
	assertEqual(t, "requests without a listing", recordRun().Requests, 1)
	assertContains(t, s.runPks("runs", "show", "last", "--json").stdout, `"output_tokens":2,"cost":null`)
}

func TestExhaustedBudgetAllowsOnlyFreeModels(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("ask", "--model", "m", "Hi").assertSuccess()
	s.env["PKS_BUDGET"] = "1/month"
	s.runPks("run", "--", "true").assertFailure(exitFailure, "exhausted")
	s.registerFakeProvider("vllm", []string{"tiny"}).handlePath("/v1/chat/completions", newJSONHandler(200, "{}"))
	s.runPks("run", "--model", "corp/m", "--", "true").assertFailure(exitFailure, "exhausted")
	run := s.launchGateway("--route")
	assertResponse(t, run.post(chatRoute, `{"model":"vllm/tiny"}`), 200)
	for _, path := range []string{chatRoute, "/pks/v1/images/generations", "/pks/v1/audio/speech"} {
		assertResponse(t, run.post(path, `{"model":"corp/m"}`), 402, "budget_reached")
	}
}

func TestExecRejectsCapsForToolWithRealKey(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	tool := s.writeBoundTool("openai-compatible", map[string]string{"KEY": "{apikey}"})
	for _, option := range []string{"--max-cost", "--max-tokens", "--max-requests"} {
		s.runPks("exec", "--yes", option, "5", tool).assertFailure(exitFailure, option+" cannot be enforced")
	}
	s.runPks("exec", "--yes", "--budget", "5/day", tool).assertSuccess("cannot count or limit")
}

func TestReplayedResponseIsLoggedWithoutCostOrHistory(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	s.runPks("ask", "--record", "recording", "--model", "m", "Hi").assertSuccess()
	s.env["PKS_HOME"], s.env["PKS_BUDGET"] = s.resolvePath("empty"), "0.000001/day"
	s.runPks("ask", "--replay", "recording", "--log", "log", "--max-cost", "0.000001", "--model", "m", "Hi").
		assertSuccess()
	assertContains(t, s.readFile("log"), `"cost":0,`, `"replayed":true`)
	_, err := os.Stat(s.env["PKS_HOME"])
	assertEqual(t, "PKS_HOME does not exist", os.IsNotExist(err), true)
}

func TestSandboxShowsOnlyTheCurrentRun(t *testing.T) {
	s := newTestEnvironment(t)
	s.addBillingProvider()
	const script = "pks runs show current --json; pks usage; pks runs show last; pks runs"
	result := s.runShell("mkdir project && cd project && pks run --sandbox -- sh -c '" + script + "'")
	assertEqual(t, "errors", strings.Count(result.stderr, "not accessible in a sandbox"), 3)
	assertEqual(t, "runs", s.summarizeRuns(), []string{"sh 0 ended 1"})
	assertEqual(t, "id", decodeJSON[runRecord](t, result.stdout).ID, s.listRuns()[0].ID)
}
