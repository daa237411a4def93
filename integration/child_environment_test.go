//go:build linux

package integration

// This file tests that a child inherits no provider credentials and no variables that make an SDK bypass pks.

import (
	"slices"
	"strings"
	"testing"
)

func TestChildInheritsNoProviderCredentials(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	s.registerFakeProvider("mistral", nil)
	unregisteredVariables := []string{
		"GROQ_API_KEY", "LM_API_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "GOOGLE_GENERATIVE_AI_API_KEY",
	}
	removedVariables := slices.Concat(unregisteredVariables, []string{"MISTRAL_API_KEY", "A_COPY"})
	for _, name := range append(removedVariables, "STRIPE_API_KEY", "XAI_API_KEY") {
		s.env[name] = "the-secret-of-" + name
	}
	s.env["A_COPY"], s.env["CEREBRAS_API_KEY"] = s.env["GROQ_API_KEY"], ""
	program, tool := s.writeReporter("program"), s.writeBoundTool(compatibleKind, gatewayVariables)
	for _, args := range [][]string{
		{"run", program}, {"run", "--echo", program}, {"run", "--provider", compatibleKind, program}, {"exec", tool},
	} {
		s.runSubtest(strings.Join(args[:len(args)-1], " "), func(t *testing.T, s *testEnvironment) {
			run := s.runPks(slices.Insert(args, 1, "--keep-env", "XAI_API_KEY")...).assertSuccess()
			env := run.parseChildReport().env
			for _, name := range removedVariables {
				assertEqual(t, name, env[name], "")
			}
			assertEqual(t, "retained variables", env["STRIPE_API_KEY"]+env["XAI_API_KEY"],
				s.env["STRIPE_API_KEY"]+s.env["XAI_API_KEY"])
			lines := slices.DeleteFunc(strings.Split(run.stderr, "\n"), func(line string) bool {
				return !strings.Contains(line, "unregistered")
			})
			assertEqual(t, "stderr lines about unregistered providers", len(lines), 1)
			assertContains(t, strings.Join(lines, ""),
				append(unregisteredVariables, "pks providers add groq", "--keep-env")...)
			assertNotContains(t, run.stderr, "the-secret-of", "MISTRAL", "XAI", "CEREBRAS", "OPENAI_API_KEY", "warning")
		})
	}
	assertEqual(t, "stderr with -q", s.runPks("run", "-q", "true").assertSuccess().stderr, "")
	assertEqual(t, "notice count in a nested run",
		strings.Count(s.runPks("run", "--route", "pks", "run", "true").assertSuccess().stderr, "unregistered"), 1)

	printEnvTool := s.writeScript("print-env",
		`[ -z "$PKS_DISCOVERY" ] && exec env; env > discovery; echo '{"manifestVersion":"v1"}'`)
	execResult := s.runPks("exec", printEnvTool).assertSuccess()
	// This tool uses no proxy listener, so it inherits the key.
	assertContains(t, execResult.stdout, s.env["GROQ_API_KEY"])
	assertNotContains(t, execResult.stderr, "unregistered")
	assertNotContains(t, s.readFile("discovery"), removedVariables...)
}

func TestBypassVariablesAreRemovedWhenSDKVariablesAreSet(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	routedVariables := []string{
		"GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE", "ANTHROPIC_API_URL", "CLAUDE_CODE_USE_BEDROCK",
	}
	azureVariables := []string{"AZURE_RESOURCE_NAME", "ANTHROPIC_FOUNDRY_RESOURCE", "AZURE_OPENAI_BASE_PATH"}
	for _, name := range slices.Concat(routedVariables, azureVariables) {
		s.env[name] = "1"
	}
	s.env["OPENAI_API_TYPE"] = "azure"
	program := s.writeReporter("program")
	assertRemoved := func(removedVariables []string, args ...string) childReport {
		t.Helper()
		run := s.runPks(args...).assertSuccess(removedVariables...)
		assertNotContains(t, run.stderr, "warning")
		for _, name := range slices.Concat(routedVariables, azureVariables) {
			assertEqual(t, name+" is removed", run.parseChildReport().env[name] == "",
				slices.Contains(removedVariables, name))
		}
		return run.parseChildReport()
	}
	assertEqual(t, "OPENAI_API_TYPE", assertRemoved(nil, "run", program).env["OPENAI_API_TYPE"], "openai")
	assertEqual(t, "OPENAI_API_TYPE with --keep-env",
		assertRemoved(nil, "run", "--keep-env", "OPENAI_API_TYPE", program).env["OPENAI_API_TYPE"], "azure")
	assertRemoved(routedVariables, "run", "--route", program)
	assertRemoved(routedVariables[1:], "run", "--route", "--keep-env", routedVariables[0], program)
	assertRemoved(routedVariables[:2], "exec",
		s.writeBoundTool(compatibleKind, map[string]string{"GOOGLE_GEMINI_BASE_URL": "{gateway:endpoint}/pks/gemini"}))
	s.signInToFoundry()
	assertRemoved(azureVariables, "run", program)
}

func TestLoopbackIsExemptFromAllProxy(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	s.env["all_proxy"] = s.env["HTTPS_PROXY"]
	delete(s.env, "HTTPS_PROXY")
	run := s.runPks("run", s.writeReporter("program")).assertSuccess()
	assertEqual(t, "NO_PROXY, no_proxy and stderr",
		[]string{run.parseChildReport().env["NO_PROXY"], run.parseChildReport().env["no_proxy"], run.stderr},
		[]string{"127.0.0.1", "127.0.0.1", ""})
}

func TestNonUTF8VariablesAreRejectedOrInheritedUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider("m")
	s.env["OTHERS"] = "bl\xe5"
	assertEqual(t, "unrelated variable", s.runPks("run", "printenv", "OTHERS").stdout, "bl\xe5\n")
	for _, name := range []string{"PKS_PROVIDER", "PKS_MODEL"} {
		s.env[name] = "bl\xe5"
		s.runPks("run", "true").assertFailure(exitFailure, name+" is not UTF-8")
	}
}
