//go:build linux

package integration

// This file tests command-line arguments, usage errors, help and shell completion.

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestArgumentsArePassedToToolUnchanged(t *testing.T) {
	s := newTestEnvironment(t)
	s.startCompatibleProvider()
	tool := s.writeBoundTool(compatibleKind, nil)
	child := s.runPks("exec", "-q", tool, "shoot", "--provider=OpenAI-Compatible", "-", "a b", "--", "--dry-run", "",
		"--", "-h").parseChildReport()
	assertEqual(t, "args", child.args, []string{"shoot", "-", "a b", "--dry-run", "", "--", "-h"})
}

func TestUsageErrorsSuggestCorrectionAndDoNotRunTool(t *testing.T) {
	s := newTestEnvironment(t)
	s.writeScript("tool", "touch ran")
	for commandLine, expected := range map[string]string{
		"exec ./tool a --verbose b --dry-run -- c": "hint: pks exec ./tool a --dry-run -- --verbose b c\n",
		"exec ./tool --model m": "hint: pks exec ./tool -- --model m\n" +
			"hint: pks exec --model m ./tool\n",
		"exec --dryrun ./tool":             "hint: pks exec --dry-run ./tool\n",
		"exec --echo=yes ./tool":           "hint: pks exec --echo ./tool\n",
		"exec -- ./tool -v":                "hint: pks exec ./tool -- -v\n",
		"exec --provider --dry-run ./tool": "--provider requires a value",
		"exec --port 70000 ./tool":         `"70000" is not a port`,
		"exec --model fast= ./tool":        "ROLE=ID",
		"exec":                             "EXECUTABLE",
		"run --max-requests=-1 ./tool":     "non-negative integer",
		"run --":                           "COMMAND",
		"model":                            "hint: pks models\n",
		"help exce":                        "hint: pks help exec\n",
		"run --max-requests -1 ./tool":     "non-negative integer",
		"status":                           "hint: pks providers status\n",
		"foundry selct":                    "hint: pks foundry select\n",
		"foundry":                          "foundry token",
		"version extra":                    "accepts no arguments",
		"completion tcsh":                  "bash|fish|zsh",
		"":                                 "pks help",
	} {
		s.runSubtest(commandLine, func(t *testing.T, s *testEnvironment) {
			s.runPks(strings.Fields(commandLine)...).assertFailure(exitUsage, "pks: ", expected)
		})
	}
	if _, err := os.Stat(s.resolvePath("ran")); err == nil {
		t.Error("the tool was started after a usage error")
	}
}

func TestPksWithoutArgumentsPrintsShortUsage(t *testing.T) {
	s := newTestEnvironment(t)
	result := s.runPks()
	result.assertFailure(exitUsage)
	assertEqual(t, "stdout", result.stdout, "")
	assertEqual(t, "stderr", result.stderr, `pks: a command is missing
  run            Launch any program with its SDK variables set to the pks proxy
  exec           Launch a companion tool with the providers that it requires
  ask            Send one prompt, and print the response
  models         List or search the models of every registered provider
  doctor         Check the store, the providers, the sandbox and the agents
  providers add  Register a provider

  Examples:
    pks ask --echo hello
    pks providers add openrouter
    pks run --model ollama/qwen3-coder -- claude
hint: pks help
`)
}

func TestHelpGroupsCommandsBySection(t *testing.T) {
	s := newTestEnvironment(t)
	assertContains(t, s.runPks("help").assertSuccess().stdout, "Commands:\n  run ", "Providers:\n  providers add ",
		"Azure:\n  foundry init ", "Other:\n  completion ")
}

func TestEveryCommandPrintsHelpToStdout(t *testing.T) {
	s := newTestEnvironment(t)
	overview := s.runPks("--help").assertSuccess().stdout
	for _, name := range []string{
		"run", "exec", "serve", "models", "doctor", "completion", "version", "help",
		"providers add", "providers select", "providers status", "providers remove", "providers init",
		"providers import",
		"google init", "moonshot init", "typesafe init", "entra app init", "entra app list", "entra app forget",
		"foundry init", "foundry select", "foundry status", "foundry token", "foundry models",
	} {
		s.runSubtest(name, func(t *testing.T, s *testEnvironment) {
			args := strings.Fields(name)
			help := s.runPks(append(args, "--no-such-option", "-h")...).assertSuccess()
			assertEqual(t, "stdout of pks help", s.runPks(append([]string{"help"}, args...)...).stdout, help.stdout)
			assertEqual(t, "stderr", help.stderr, "")
			assertContains(t, help.stdout, "Usage: pks "+name, "--help")
			summary := strings.TrimSuffix(strings.Split(help.stdout, "\n")[2], ".")
			isAlias := slices.Contains([]string{"providers init", "google init", "moonshot init", "typesafe init"},
				name)
			assertEqual(t, "whether the overview lists the command",
				strings.Contains(strings.Join(strings.Fields(overview), " "), name+" "+summary), !isAlias)
		})
	}
}

func TestHelpOptionAppliesAfterToolAndToCommandGroup(t *testing.T) {
	s := newTestEnvironment(t)
	assertContains(t, s.runPks("exec", "./tool", "arg", "--help").assertSuccess().stdout, "Usage: pks exec")
	assertContains(t, s.runPks("foundry", "--help").assertSuccess().stdout, "foundry select")
}

func TestVersionOptionMatchesVersionCommand(t *testing.T) {
	s := newTestEnvironment(t)
	assertEqual(t, "--version", s.runPks("--version").assertSuccess().stdout,
		s.runPks("version").assertSuccess().stdout)
}

// completionCases pairs terminal input that contains Tab characters with the arguments that pks should receive.
var completionCases = []struct{ input, expected string }{
	{input: "vers\t", expected: "version"},
	{input: "found\tsel\t", expected: "foundry|select"},
	{input: "providers st\t--j\t", expected: "providers|status|--json"},
	{input: "help prov\trem\t", expected: "help|providers|remove"},
	{input: "completion z\t", expected: "completion|zsh"},
	{input: "providers remove moo\t", expected: "providers|remove|moonshot"},
	{input: "providers remove gemini moo\t", expected: "providers|remove|gemini|moo"},
	{input: "version diar\t", expected: "version|diar"},

	{input: "models --prov\tgem\t--ro\tdec\t", expected: "models|--provider|gemini|--role|decision"},
	{input: "models --provider=gem\t", expected: "models|--provider=gemini"},
	{input: "models --provider=gemini --j\t", expected: "models|--provider=gemini|--json"},
	{input: "run --provider gemini,openr\t", expected: "run|--provider|gemini,openrouter"},
	{input: "run --hide diar\t", expected: "run|--hide|diary one.txt"},
	{input: "providers add oll\t--api chat,mes\t", expected: "providers|add|ollama|--api|chat,messages"},
	{input: "providers sel\tcor\t", expected: "providers|select|corp"},
	{input: "ent\tap\tfor\t", expected: "entra|app|forget"},
	{input: "models --dry\t", expected: "models|--dry"},
	{input: "providers init --only gemini,moo\t", expected: "providers|init|--only|gemini,moonshot"},
	{input: "providers init --only=gemini,moo\t", expected: "providers|init|--only=gemini,moonshot"},
	{
		input:    "providers init --base-url http://localhost:1/v1 --std\t",
		expected: "providers|init|--base-url|http://localhost:1/v1|--stdin",
	},
	{input: "foundry init -t diar\t", expected: "foundry|init|-t|diar"},

	{input: "exec --manifest diar\t", expected: "exec|--manifest|diary one.txt"},
	{input: "exec --log=diar\t", expected: "exec|--log=diary one.txt"},
	{input: "exec --model fast=a:b --ec\t", expected: "exec|--model|fast=a:b|--echo"},
	{input: "exec -y --with chat zz-on-p\t", expected: "exec|-y|--with|chat|zz-on-path"},
	{input: "exec ./zz-n\tdiar\t", expected: "exec|./zz-near|diary one.txt"},
	{input: "exec ./bi\tzz\t", expected: "exec|./bin/zz-on-path"},
	{input: "exec tool --dry\t--provider anth\t", expected: "exec|tool|--dry-run|--provider|anthropic"},
	{input: "exec tool --ec\t", expected: "exec|tool|--ec"},
	{input: "exec tool -- --dry\t", expected: "exec|tool|--|--dry"},
	{input: "exec tool -- diar\t", expected: "exec|tool|--|diary one.txt"},
	{input: "run --no-p\t-- zz-on-p\tdiar\t", expected: "run|--no-preset|--|zz-on-path|diary one.txt"},
	{input: "run tool --dry\t", expected: "run|tool|--dry"},
	{input: "run tool --provider diar\t", expected: "run|tool|--provider|diary one.txt"},
}

func TestTabCompletionWorksInEachShell(t *testing.T) {
	t.Parallel()
	// After the completion script is loaded, a shell function replaces pks and prints its arguments.
	const printArgsFunction = `pks() { local IFS='|'; echo "received <$*>"; }`
	for _, shell := range []struct{ name, command, setupScript string }{
		{name: "bash", command: "bash --norc", setupScript: `eval "$(pks completion bash)"; ` + printArgsFunction},
		{name: "zsh", command: "zsh -f", setupScript: "source <(pks completion zsh); " + printArgsFunction},
		{
			name: "zsh from fpath", command: "zsh -f",
			setupScript: "pks completion zsh >_pks; fpath+=$PWD; autoload compinit; compinit -u; " + printArgsFunction,
		},
		{
			name: "fish", command: "fish --no-config -C 'function fish_prompt; echo $PS1; end'",
			setupScript: `pks completion fish | source; ` +
				`function pks; echo "received <"(string join -- '|' $argv)">"; end`,
		},
	} {
		t.Run(shell.name, func(t *testing.T) {
			if _, err := exec.LookPath(strings.Fields(shell.command)[0]); err != nil && os.Getenv("CI") == "true" {
				t.Fatal(err)
			} else if err != nil {
				t.Skip(err)
			}
			s := newTestEnvironment(t)
			s.writeFile("diary one.txt", "")
			s.addProvider("corp", "--base-url", "https://corp.example", "--models", "big").assertSuccess()
			s.writeScript("zz-near", "")
			s.writeScript("bin/zz-on-path", "")
			s.env["PATH"] += ":" + s.resolvePath("bin")
			// Input sent before the prompt appears would be processed by the terminal's line discipline instead of
			// the shell.
			s.env["PS1"] = "ready: "
			terminal := s.startTerminal("exec "+shell.command).expectOutput("ready: ").
				sendKeys(shell.setupScript+"; pks loaded\r").expectOutput("received <loaded>", "ready: ")
			for _, c := range completionCases {
				startOffset := terminal.readOffset
				terminal.sendKeys("pks "+c.input+"\r").expectOutput("received <", ">", "ready: ")
				output := terminal.output.String()[startOffset:]
				if !strings.Contains(output, "received <"+c.expected+">") {
					t.Errorf("input %q: expected completion %s, actual output:\n%q", c.input, c.expected,
						output[strings.Index(output, "received <"):])
				}
			}
		})
	}
}

func TestCompletionErrorListsSupportedShells(t *testing.T) {
	newTestEnvironment(t).runPks("completion", "csh").
		assertFailure(exitUsage, `unsupported shell "csh"`, "bash|fish|zsh")
}
