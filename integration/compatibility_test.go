//go:build linux

package integration

// This file tests the public interface of the first release, c3be94a. The expected values are not derived from the
// current source, and must not be removed. To validate the tests, run them with PKS_TEST_BINARY set to a build of that
// release.

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestFirstReleaseCommandsAndOptionsAreSupported(t *testing.T) {
	s := newTestEnvironment(t)
	const launchOptions = "--provider= --echo --dry-run -q --quiet --keep-env= --log= --usage --max-requests= "
	const keyOptions = "--stdin --from-env --key-command= --base-url= -f --force"
	for command, options := range map[string]string{
		"exec": launchOptions + "--model= --with= -y --yes --manifest= --port=", "run": launchOptions + "--no-preset",
		"models":         "--json --provider= --role=",
		"providers init": "--only= " + keyOptions, "providers status": "--json", "providers remove": "",
		"providers import": "-f --force",
		"foundry init": "-t --tenant= --device-code --service-principal --subscription= --resource= --endpoint= -y " +
			"--yes -f --force",
		"foundry select": "--subscription= --resource= --enable= --default= --decision= --fetch-key -y --yes",
		"foundry status": "", "foundry token": "-s --scope=", "foundry models": "--json --role=",
		"google init": keyOptions, "moonshot init": keyOptions, "typesafe init": keyOptions, "completion": "",
		"version": "", "help": "",
	} {
		s.runSubtest(command, func(t *testing.T, s *testEnvironment) {
			help := s.runPks(append(strings.Fields(command), "--help")...).assertSuccess().stdout
			for option := range strings.FieldsSeq(options) {
				name, hasValue := strings.CutSuffix(option, "=")
				optionPattern := name + map[bool]string{true: ` \S`, false: `(,|  )`}[hasValue]
				if !regexp.MustCompile(`(?m)^ +(-\w, )?` + optionPattern).MatchString(help) {
					t.Errorf("pks %s no longer lists the option %s", command, option)
				}
			}
		})
	}
}

func TestFirstReleaseExitCodesAreUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeBoundTool(compatibleKind, gatewayVariables)
	s.writeScript("seven", "exit 7")
	s.writeScript("killed", "kill -TERM $$")
	for commandLine, exitCode := range map[string]int{
		"--version": 0, "providers status": 0, "providers remove gemini": 0, "foundry status": 0,
		"exec --echo tool -- x": 0,
		"models":                1, "models --provider nope": 1, "run -- true": 1, "exec tool": 1,
		"exec --echo ./seven": 1,
		"foundry token":       1, "run --echo --provider gemini true": 1,
		"model": 2, "exec": 2, "exec tool --log x": 2, "run --max-requests many true": 2, "providers remove nope": 2,
		"providers init --only nope":   2,
		"exec --echo --with nope tool": 2, "run --echo --keep-env OPENAI_API_KEY true": 2,
		"run --echo ./seven": 7, "run --echo no-such-program": 127, "run --echo ./killed": 143,
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			assertEqual(t, "exit code", s.runPks(strings.Fields(commandLine)...).exitCode, exitCode)
		})
	}
}

func TestFirstReleaseVariablesAndPlaceholdersAreUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	az, provider := s.signInToFoundry(), s.startCompatibleProvider("m", "other")
	s.startAnthropicProvider()
	s.startGeminiProvider()
	originPattern := regexp.MustCompile(`^http://127\.0\.0\.1:\d+`)
	run := s.launch("run", s.writeReporter("program"))
	for name, path := range map[string]string{
		"OPENAI_BASE_URL": "/pks/v1", "OPENAI_API_BASE": "/pks/v1", "ANTHROPIC_BASE_URL": "", "ANTHROPIC_API_BASE": "",
		"GOOGLE_GEMINI_BASE_URL": "", "GEMINI_API_BASE": "/v1beta", "AZURE_OPENAI_ENDPOINT": "", "AZURE_API_BASE": "",
	} {
		assertEqual(t, name, originPattern.ReplaceAllString(run.env[name], "PROXY"), "PROXY"+path)
	}
	for _, name := range []string{"ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_API_KEY"} {
		assertEqual(t, name, run.env[name], run.token)
	}

	for kind, values := range map[string]map[string]string{
		compatibleKind: {
			"{endpoint}": provider.URL + "/v1", "{endpoint:openai}": provider.URL + "/v1", "{apikey}": compatibleKey,
			"{model:fast}": "gpt-4o-mini", "{proxy:endpoint}": "PROXY",
		},
		"foundry": {
			"{endpoint}": az.URL, "{endpoint:openai}": az.URL + "/openai/v1", "{model:fast}": "notes",
			"{proxy:token}": "SECRET", "{imds:header}": "SECRET", "{imds:endpoint}": "PROXY/SECRET/",
		},
		"anthropic": {
			"{endpoint}": "", "{proxy:endpoint}": "", "{proxy:token}": "", "{gateway:endpoint}": "PROXY",
			"{gateway:token}": "SECRET", "{model:fast}": "claude-sonnet-4-6",
		},
	} {
		s.runSubtest(kind, func(t *testing.T, s *testEnvironment) {
			templates, placeholders := map[string]string{}, slices.Collect(maps.Keys(values))
			for i, placeholder := range placeholders {
				templates[fmt.Sprint("V", i)] = placeholder
			}
			env := s.runPks("exec", s.writeBoundTool(kind, templates, "fast")).parseChildReport().env
			for i, placeholder := range placeholders {
				actual, expected := env[fmt.Sprint("V", i)], values[placeholder]
				if actual != expected {
					actual = regexp.MustCompile(`\w{26,}`).
						ReplaceAllString(originPattern.ReplaceAllString(actual, "PROXY"), "SECRET")
				}
				assertEqual(t, placeholder, actual, expected)
			}
		})
	}
}

// assertJSONFields asserts that document has each dotted path in valuePrefixes, with a value that starts with the given
// prefix. If a path contains an array, the first element is checked.
func assertJSONFields(t *testing.T, document string, valuePrefixes map[string]string) {
	t.Helper()
	for path, valuePrefix := range valuePrefixes {
		value := json.RawMessage(document)
		for name := range strings.SplitSeq(path, ".") {
			if strings.HasPrefix(string(value), "[") {
				value = decodeJSON[[]json.RawMessage](t, string(value))[0]
			}
			value = decodeJSON[map[string]json.RawMessage](t, string(value))[name]
		}
		if len(value) == 0 || !strings.HasPrefix(string(value), valuePrefix) {
			t.Errorf("%s is %q, expected %s in %s", path, value, valuePrefix, document)
		}
	}
}

func TestFirstReleaseRoutesAndJSONFieldsAreUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	provider := s.startCompatibleProvider("m")
	provider.defaultHandler = newJSONHandler(200, `{"usage":{"prompt_tokens":3,"completion_tokens":2}}`)
	variables := maps.Clone(gatewayVariables)
	maps.Copy(variables, identityVariables)
	run := s.launch("exec", "--log", "log", "--max-requests", "5", s.writeBoundTool(compatibleKind, variables))
	for path, upstreamPath := range map[string]string{
		"/pks/v1/chat/completions": "/v1/chat/completions", "/pks/v1/responses": "/v1/responses",
		"/pks/v1/embeddings": "/v1/embeddings",
		"/pks/v1/files":      "/v1/files", "/custom?a=1": "/v1/custom?a=1",
	} {
		run.runSubtest(path[1:], func(t *testing.T, run *session) {
			assertResponse(t, run.post(path, `{"model":"m"}`), 200)
			assertEqual(t, path, provider.lastRequest().RequestURI+provider.lastRequest().body,
				upstreamPath+`{"model":"m"}`)
		})
	}
	unauthenticatedRequest := run.newRequest("GET", "/x", nil)
	unauthenticatedRequest.Header = http.Header{}
	for statusAndCode, response := range map[string]httpResponse{
		"402 run_limit_reached": run.postChat("m"), "404 model_not_found": run.postChat("none"),
		"405 method_not_allowed": run.get(chatRoute),
		"401 invalid_api_key":    sendRequest(t, unauthenticatedRequest),
	} {
		t.Run(statusAndCode, func(t *testing.T) {
			assertEqual(t, "status", fmt.Sprint(response.status), statusAndCode[:3])
			assertJSONFields(t, response.body, map[string]string{
				"error.message": `"`, "error.type": `"`, "error.param": "", "error.code": `"` + statusAndCode[4:],
			})
		})
	}

	for _, catalog := range []string{
		run.get("/pks/v1/models").body,
		s.runPks("models", "--json").assertSuccess().stdout,
	} {
		assertJSONFields(t, catalog, map[string]string{
			"object": `"list"`, "data.id": `"`, "data.object": `"model"`, "data.owned_by": `"foundry"`,
			"data.name":                  `"`,
			"data.architecture.modality": `"text->`, "data.architecture.input_modalities": "[",
			"data.architecture.output_modalities": "[",
			"data.pks.provider":                   `"foundry"`, "data.pks.enabled": "true", "data.pks.default": "",
			"data.pks.roles":  "[",
			"data.pks.status": `"`, "data.pks.model.name": `"`,
		})
	}
	assertJSONFields(t, run.requestIdentityToken("").body,
		map[string]string{"access_token": `"`, "expires_on": `"`, "resource": `"https://`, "token_type": `"Bearer"`})
	run.stop().assertSuccess()
	firstLine, _, _ := strings.Cut(s.readFile("log"), "\n")
	assertJSONFields(t, firstLine, map[string]string{
		"time": `"20`, "provider": `"openai-compatible"`, "method": `"POST"`, "path": `"/`, "status": "200", "ms": "",
		"model": `"m"`, "input_tokens": "3", "output_tokens": "2",
	})

	statuses := decodeJSON[struct{ Providers []json.RawMessage }](t,
		s.runPks("providers", "status", "--json").assertSuccess().stdout).Providers
	assertJSONFields(t, string(statuses[0]),
		map[string]string{"kind": `"foundry"`, "registered": "true", "source": `"sign-in"`, "base_url": `"http`})
	assertJSONFields(t, string(statuses[1]),
		map[string]string{"kind": `"anthropic"`, "registered": "false", "hint": `"pks providers init`})
	assertJSONFields(t, string(statuses[6]),
		map[string]string{"kind": `"openai-compatible"`, "source": `"environment"`, "variable": `"OPENAI_API_KEY"`})
}
