//go:build linux

package integration

// This file tests that a nested run never bypasses its parent, and that pks reports when the parent overrides the
// nested run's options.

import (
	"strings"
	"testing"
)

func TestNestedOptionOverriddenByParentModelIsRejected(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"big", "small"})
	s.addFakeProvider("local", []string{"tiny"})
	s.writeBoundTool(compatibleKind, gatewayVariables)
	for commandLine, expectedError := range map[string]string{
		"--model corp/big pks run --model corp/small":                      "",
		"--model corp/big pks run --provider corp":                         "",
		"--model corp/big pks run --model local/tiny":                      "--model local/tiny conflicts with the run",
		"--model corp/big pks run --dry-run --model LOCAL/tiny":            "conflicts with the run",
		"--model corp/big pks run --model gpt*=local/tiny":                 "conflicts with the run",
		"--model corp/big pks run --model corp/big,local/tiny":             "--model local/tiny conflicts with the run",
		"--model corp/big pks run --provider local":                        "--provider local conflicts with the run",
		"--model corp/big pks run --provider local,corp":                   "conflicts with the run",
		"--model corp/big pks run --provider local --model tiny":           "conflicts with the run",
		"--model corp/big pks serve --provider local #":                    "conflicts with the run",
		"--model corp/big pks exec --provider local ./tool":                "conflicts with the run",
		"--model corp/big pks exec --provider corp ./tool":                 "",
		"--model corp/big env PKS_MODEL=local/tiny pks run":                "conflicts with the run",
		"--model corp/big env PKS_PROVIDER=local pks run":                  "conflicts with the run",
		"--model corp/big pks run --model ollama/qwen":                     "does not allow additional providers",
		"--model corp/big pks run --provider ollama":                       "does not allow additional providers",
		"--model corp/big pks run pks run --model local/tiny":              "conflicts with the run",
		"--usage pks run --model corp/big pks run --provider local":        "conflicts with the run",
		"--model local/tiny,corp/big pks run --model local/tiny":           "to local, corp",
		"--model local/tiny,corp/big pks run --model local/tiny,corp/big":  "",
		"--model corp/big,local/tiny pks run --model local/tiny,corp/big":  "conflicts with the run",
		"--model gpt*=corp/big pks run --model local/tiny":                 "",
		"--model gpt*=corp/big pks run --provider local --model tiny":      "",
		"--model gpt*=corp/big pks run --provider local":                   "conflicts with the run",
		"--model *tiny=corp/big pks run --model local/tiny":                "conflicts with the run",
		"--model local/*=local/tiny --model big pks run --model local/any": "",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			run := s.runShell("set -f; pks run " + commandLine + " true")
			if expectedError == "" {
				run.assertSuccess()
			} else {
				run.assertFailure(exitFailure, expectedError, "unset PKS_URL")
			}
		})
	}
	s.runShell("pks run --model corp/big pks run --model tiny true").assertSuccess("warning", "tiny to corp")
}

func TestProjectVariablesApplyAtEveryNestingLevel(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"big"})
	s.addFakeProvider("local", []string{"tiny"})
	s.env["PKS_PROVIDER"], s.env["PKS_MODEL"] = "corp,local", "corp/big,local/tiny"
	for _, commandLine := range []string{"run pks run pks run true", "run --model local/tiny pks run true"} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, "stderr", s.runPks(strings.Fields(commandLine)...).assertSuccess().stderr, "")
		})
	}
}

func TestUnreachableParentFailsCommandsThatDependOnIt(t *testing.T) {
	s := newTestEnvironment(t)
	upstream := s.startCompatibleProvider("m")
	invalidParent := s.startFakeServer(okHandler)
	s.env["PKS_URL"], s.env["PKS_TOKEN"] = invalidParent.URL, "token-0123456789abcdef"
	s.runPks("models").assertFailure(exitFailure, "not from a pks server", "unset PKS_URL")
	invalidParent.Close()
	s.writeBoundTool(compatibleKind, gatewayVariables)
	for _, commandLine := range []string{"models", "serve", "run echo launched", "run --dry-run true", "exec ./tool"} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, "stdout", s.runPks(strings.Fields(commandLine)...).
				assertFailure(exitFailure, "refused", "unset PKS_URL").stdout, "")
		})
	}
	assertEqual(t, "listings", len(upstream.getRequests("/v1/models")), 0)

	directTool := s.writeBoundTool(compatibleKind, map[string]string{"KEY": "{apikey}", "URL": "{endpoint}"})
	env := s.runPks("exec", directTool).assertSuccess().parseChildReport().env
	assertEqual(t, "key and URL of the direct binding", []string{env["KEY"], env["URL"]},
		[]string{compatibleKey, upstream.URL + "/v1"})
	s.runPks("providers", "status").assertSuccess()
}

func TestNestedRunReportsModelOverrideWithinSameProvider(t *testing.T) {
	s := newTestEnvironment(t)
	s.addFakeProvider("corp", []string{"big", "small"})
	s.runShell("pks run --model corp/big pks run --model corp/small true").assertSuccess("corp/small to corp/big")
	assertEqual(t, "stderr",
		s.runShell("pks run --model corp/big pks run --model corp/BIG true").assertSuccess().stderr, "")
}
