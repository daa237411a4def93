// Pks runs any tool on any AI model without exposing API keys to it.
//
// It launches the tool with the URL of a loopback proxy and a token that is valid for one run. The proxy replaces
// that token with the real credential. docs/code.md describes the file groups; "pks help" lists the commands.
package main

import (
	"errors"
	"os"
	"slices"
	"strings"
)

// This file contains the entry point and the command table.

func main() {
	runSandboxInit()
	if p := findPresetByName(getProgramName(os.Args[0])); p != nil {
		os.Exit(handleExitError(runShim(p, os.Args)))
	}
	os.Exit(runCommandLine(os.Args[1:]))
}

func runCommandLine(argv []string) int {
	protectProcessMemory()
	registerExportedSecrets()

	call, err := parseCommandLine(argv)
	if err == nil {
		console.quiet = call.quiet
		err = call.command.run(call)
	}
	if lines := handlerPanics.drainReport(); lines != nil {
		runWithExitTimeout(func() { printStderr(lines...) })
	}
	recordRunEnd(err)
	return handleExitError(err)
}

// handleExitError returns the exit code for err. It prints err, unless err is a child's exit status or an
// interruption.
func handleExitError(err error) int {
	if err == nil {
		return 0
	}
	if childStatus, ok := errors.AsType[exitStatus](err); ok {
		return childStatus.code
	}
	if interrupt, ok := errors.AsType[interruption](err); ok {
		return exitWithSignal(interrupt.signal)
	}
	return reportError(err)
}

// A command is one row of the command table, which drives parsing, help and completion. Options refer to it by name
// in option.commands.
type command struct {
	name             string // one word, or a group and a word
	operands         string // operand placeholders for help; empty if the command accepts none
	operandsOptional bool
	section          section
	isBasic          bool // listed when pks has no arguments
	isAlias          bool // omitted from the overview of pks help
	summary          string
	description      string
	examples         []string
	mainOptions      []string // options that help lists first
	layout           optionLayout
	choices          func() []string // completion candidates for an operand
	run              func(*invocation) error
}

// An optionLayout specifies where a command accepts options.
type optionLayout int

const (
	optionsAnywhere   optionLayout = iota
	optionsAroundTool              // exec: only options with allowedAfterTool may follow EXECUTABLE
	optionsFirst                   // run: the first operand ends the options
)

// listCommands returns the command table in help order. A variable would cause an initialization cycle, because the
// help command reads the table.
func listCommands() []*command {
	const keyPromptHelp = "Prompts for the key without echo, verifies it, and stores it encrypted.\n"
	newAddAlias := func(group, vendor string, k *providerKind) *command {
		name := group + " init"
		return &command{
			name: name, section: sectionProviders, isAlias: true,
			run:         func(call *invocation) error { return addProvider(call, k.name) },
			summary:     "Store a " + vendor + " key (alias of providers add " + k.name + ")",
			description: keyPromptHelp + "Keys are issued at " + k.keyPageURL,
			examples:    []string{"pks " + name, "pks " + name + " --key-command 'op read op://dev/" + group + "/key'"},
		}
	}
	return []*command{
		{
			name: "run", section: sectionCommands, isBasic: true, run: runRunCommand,
			operands: "[--] COMMAND [ARGS...]", layout: optionsFirst,
			summary: "Launch any program with its SDK variables set to the pks proxy",
			description: "The program receives a per-run token instead of your keys. For coding agents, see pks " +
				"help agents.",
			examples: []string{
				"pks run -- python summarise.py",
				"pks run --model ollama/qwen3-coder -- claude",
				"pks run --sandbox --max-cost 5 --usage -- codex",
			},
			mainOptions: []string{"--model", "--max-cost", "--usage", "--sandbox", "--trace"},
		},
		{
			name: "exec", section: sectionCommands, isBasic: true, run: runExecCommand,
			operands: "EXECUTABLE [ARGS...] [-- TOOL-ARGS...]", layout: optionsAroundTool,
			summary: "Launch a companion tool with the providers that it requires",
			description: "Reads the tool's manifest, selects a provider and models, and launches the tool.\n" +
				"After EXECUTABLE pks accepts only --provider, --port and --dry-run;\n" +
				"specify the tool's options after --.",
			examples: []string{
				"pks exec --echo ./notes", "pks exec --model fast=gpt-4o-mini ./notes today -- --verbose",
			},
		},
		{
			name: "ask", section: sectionCommands, isBasic: true, run: runAskCommand,
			operands: "[WORD...]", operandsOptional: true,
			summary: "Send one prompt, and print the response",
			description: "The prompt is the arguments, followed by stdin unless stdin is a terminal.\n" +
				"Exit code 0 means that the response is complete.",
			examples: []string{
				"pks ask --echo hello",
				"git diff | pks ask --model ollama/qwen3-coder Write a commit message",
				"pks ask --file invoice.pdf --schema total.json Find the total",
			},
		},
		{
			name: "usage", section: sectionCommands, run: runUsageCommand,
			summary: "Show the usage and cost of past runs",
			examples: []string{
				"pks usage", "pks usage --by project --since yesterday", "pks usage --since today --json",
			},
		},
		{
			name: "runs", section: sectionCommands, run: runRunsCommand,
			summary:  "List recent runs with their directories and costs",
			examples: []string{"pks runs", "pks runs --since yesterday --json"},
		},
		{
			name: "runs show", section: sectionCommands, run: runRunsShowCommand,
			operands: "ID|last|current", choices: func() []string { return []string{"last", "current"} },
			summary:     "Show one run's usage, failures and sandbox events",
			description: "ID may be a unique prefix. Inside a run, current shows that run's accumulated cost.",
			examples:    []string{"pks runs show last", "pks runs show current --json"},
		},
		{
			name: "budget", section: sectionCommands, run: runBudgetCommand,
			summary: "Show the budget and the remaining amount",
		},
		{
			name: "budget set", section: sectionCommands, run: runBudgetSetCommand, operands: "DOLLARS/PERIOD",
			summary:     "Store a budget that all runs share",
			description: "PERIOD is day, week or month. --budget and PKS_BUDGET override the stored budget.",
			examples:    []string{"pks budget set 20/day"},
		},
		{
			name: "budget clear", section: sectionCommands, run: runBudgetClearCommand,
			summary: "Remove the stored budget",
		},
		{
			name: "serve", section: sectionCommands, run: runServeCommand,
			summary: "Run a persistent proxy for editors, containers and remote hosts",
			description: "Starts the proxy without a command, prints the variables of pks run as NAME=value lines,\n" +
				"and serves until Ctrl+C.",
			examples: []string{
				"pks serve --listen 4000 --token-file ~/.pks-token",
				"pks serve --model ollama/qwen3-coder > pks.env",
			},
		},
		{
			name: "models", section: sectionCommands, isBasic: true, run: runModelsCommand,
			operands: "[WORD...]", operandsOptional: true,
			summary:     "List or search the models of every registered provider",
			description: "A model matches if its route or name contains each WORD (case-insensitive).",
			examples: []string{
				"pks models",
				"pks models coder --tools --min-context 200k --sort price",
				"pks models --provider gemini --json",
			},
		},
		{
			name: "doctor", section: sectionCommands, isBasic: true, run: runDoctorCommand,
			summary: "Check the store, the providers, the sandbox and the agents",
			description: "Does not modify settings. Sends a model request only with --model.\n" +
				"Exit code 1 means that a check failed.",
			examples: []string{"pks doctor", "pks doctor --model ollama/qwen3-coder"},
		},

		{
			name: "providers add", section: sectionProviders, isBasic: true, run: runProvidersAddCommand,
			operands: "NAME", choices: listBuiltInNames,
			summary: "Register a provider",
			description: keyPromptHelp + "NAME is a kind, a custom name with --base-url, or one of:\n" +
				strings.Replace(strings.Join(listWellKnownNames(), ", "), " ollama", "\nollama", 1) + ".",
			examples: []string{
				"pks providers add ollama",
				"pks providers add openrouter",
				"pks providers add work --kind anthropic",
				"pks providers add corp --base-url https://ai.corp.example/v1 --header 'X-Team: blue'",
			},
		},
		{
			name: "providers select", section: sectionProviders, run: runProvidersSelectCommand,
			operands: "NAME", choices: listProviderNames,
			summary: "Choose a provider's default model",
			description: "pks models marks the default with a star, and pks exec suggests it.\n" +
				"--default none clears it.",
			examples: []string{"pks providers select ollama --default qwen3-coder"},
		},
		{
			name: "providers status", section: sectionProviders, run: runProvidersStatusCommand,
			summary: "Show each provider and its credential source",
		},
		{
			name: "providers remove", section: sectionProviders, run: runProvidersRemoveCommand,
			operands: "NAME", choices: listProviderNames,
			summary: "Remove a stored provider",
		},
		{
			name: "providers init", section: sectionProviders, isAlias: true, run: runProvidersInitCommand,
			summary:     "Register several provider kinds",
			description: "Runs pks providers add for each selected kind.",
			examples:    []string{"pks providers init", "pks providers init --only anthropic,openai --from-env"},
		},
		{
			name: "providers import", section: sectionProviders, run: runImportCommand,
			summary: "Import credentials from pks-cli",
		},
		newAddAlias("google", "Gemini", kindGemini),
		newAddAlias("moonshot", "Moonshot", kindMoonshot),
		newAddAlias("typesafe", "TypeSafe", kindTypeSafe),

		{
			name: "secrets add", section: sectionSecrets, run: runSecretsAddCommand,
			operands: "NAME", choices: listSecretServiceNames,
			summary: "Store another service's token, for --secret",
			description: "Prompts for the value without echo, and stores it encrypted. NAME is a custom name with\n" +
				"--env and --host, or one of: " + strings.Join(listSecretServiceNames(), ", ") + ".",
			examples: []string{
				"pks secrets add github --key-command 'gh auth token'",
				"pks secrets add tracker --env TRACKER_TOKEN --host api.tracker.example",
			},
		},
		{
			name: "secrets list", section: sectionSecrets, run: runSecretsListCommand,
			summary: "List the secrets, without their values",
		},
		{
			name: "secrets remove", section: sectionSecrets, run: runSecretsRemoveCommand,
			operands: "NAME", choices: listSecretNames,
			summary: "Remove a stored secret",
		},

		{
			name: "foundry init", section: sectionAzure, run: runFoundryInitCommand,
			summary: "Sign in to Azure AI Foundry",
			description: "Signs in (by default in the browser), then prompts for a resource and models.\n" +
				"A service principal requires AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET;\n" +
				"a workload identity requires the first two variables and AZURE_FEDERATED_TOKEN_FILE.",
			examples: []string{
				"pks foundry init",
				"pks foundry init --azure-cli",
				"pks foundry init --device-code --resource my-ai --yes",
			},
		},
		{
			name: "foundry select", section: sectionAzure, run: runFoundrySelectCommand,
			summary:     "Change the Foundry resource and models",
			description: "Changes only the specified settings. Without options, prompts for all settings.",
			examples:    []string{"pks foundry select --enable chat,judge --default chat --decision judge"},
		},
		{
			name: "foundry status", section: sectionAzure, run: runFoundryStatusCommand,
			summary: "Show the Foundry sign-in, without network access",
		},
		{
			name: "foundry token", section: sectionAzure, run: runFoundryTokenCommand,
			summary: "Print an Entra access token",
		},
		{
			name: "foundry models", section: sectionAzure, run: runFoundryModelsCommand,
			operands: "[WORD...]", operandsOptional: true,
			summary: "List the Foundry deployments",
		},
		{
			name: "entra app init", section: sectionAzure, run: runEntraInitCommand,
			summary: "Store an Entra app registration, for {entra:*}",
			description: "Prompts for the client secret without echo, and stores it encrypted.\n" +
				"The registration must exist already; pks does not call Entra.",
			examples: []string{formatEntraAppHint("mail")},
		},
		{
			name: "entra app list", section: sectionAzure, run: runEntraListCommand,
			summary: "List the stored app registrations",
		},
		{
			name: "entra app forget", section: sectionAzure, run: runEntraForgetCommand,
			operands: "[ALIAS]", operandsOptional: true, choices: listEntraAliases,
			summary:     "Remove a stored app registration",
			description: "The registration and its secret remain valid in Entra.",
			examples:    []string{"pks entra app forget mail"},
		},

		{
			name: "completion", section: sectionOther, run: runCompletionCommand,
			operands: "bash|zsh|fish", choices: listShellNames,
			summary: "Print a shell's completion script",
			examples: []string{
				`eval "$(pks completion bash)"`,
				"source <(pks completion zsh)",
				"pks completion fish | source",
			},
		},
		{name: "version", section: sectionOther, run: runVersionCommand, summary: "Print the version"},
		{
			name: "help", section: sectionOther, run: runHelpCommand,
			operands: "[COMMAND]", operandsOptional: true,
			choices: func() []string { return append(listSubcommands(), agentsTopic) },
			summary: "Show a command's help",
		},
	}
}

// findCommand returns the command that argv starts with, or nil. It searches backwards, because a command such as
// "runs show" follows the command that is its prefix.
func findCommand(argv []string) *command {
	for _, c := range slices.Backward(listCommands()) {
		if words := strings.Fields(c.name); len(argv) >= len(words) && slices.Equal(argv[:len(words)], words) {
			return c
		}
	}
	return nil
}

// options returns the options of c for help and completion. Their setters write to discarded settings.
func (c *command) options() optionList { return bindCommandOptions(c, new(settings)) }

func (c *command) helpHint() string { return "pks help " + c.name }
