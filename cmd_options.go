package main

import (
	"slices"
	"time"
)

// This file defines the option table. Each option is declared once, with the commands that accept it and the field that
// it sets.

// An option is one row of the option table, which drives parsing, help and completion.
type option struct {
	name, short      string
	valueName        string   // placeholder for the value in help; empty for a flag
	commands         []string // the commands that accept the option; nil for all
	help             string
	section          section
	completer        completer       // completePath, completeList, or empty for a single word
	choices          func() []string // completion candidates for the value or a list item
	repeatable       bool
	allowedAfterTool bool // whether pks exec also accepts the option after EXECUTABLE
	set              setter
}

// A setter parses value and stores it in a settings field. The caller adds the option name to any error that is not a
// *commandError.
type setter func(value string) error

// settings contains the option values of one command line.
type settings struct {
	help, quiet, yes, force, json bool

	gateway gatewayOptions
	child   childOptions
	exec    execOptions // gateway and child are copied into exec, run and serve after parsing
	run     runOptions
	serve   serveOptions
	ask     askOptions

	models  modelsOptions
	add     addOptions
	entra   entraOptions
	secret  secretRecord // only the variables and hosts
	foundry foundryOptions

	defaultModel string
	since        time.Time
	grouping     usageGrouping
}

// mutuallyExclusiveOptions lists the groups of which a command line may contain only one option.
var mutuallyExclusiveOptions = [][]string{{"--preset", "--no-preset"}, {"--record", "--replay"}, {"--echo", "--replay"}}

func newDefaultSettings() settings {
	return settings{gateway: gatewayOptions{metering: meterOptions{maxRequests: -1}}}
}

// buildOptionTable binds every option to its field in s. Help lists options and sections in this order.
func buildOptionTable(s *settings) optionList {
	var (
		exec, run, serve  = []string{"exec"}, []string{"run"}, []string{"serve"}
		execAndRun        = slices.Concat(exec, run)
		ask               = []string{"ask"}
		runAndServe       = slices.Concat(run, serve)
		modelRuleCommands = slices.Concat(run, serve, ask)
		gatewayCommands   = slices.Concat(exec, modelRuleCommands)
		modelListings     = []string{"models", "foundry models"}
		add               = []string{"providers add"}
		addAndAliases     = []string{"providers add", "providers init", "google init", "moonshot init", "typesafe init"}
		entraInit         = []string{"entra app init"}
		secretsAdd        = []string{"secrets add"}
		foundryInit       = []string{"foundry init"}
		foundrySelect     = []string{"foundry select"}
		initAndSelect     = slices.Concat(foundryInit, foundrySelect)
	)
	meter, sandbox, record := &s.gateway.metering, &s.child.sandbox, &s.add.record
	return optionList{
		// These options configure the gateway of exec, run and serve.
		{name: "--provider", valueName: "[ID=]NAME", commands: exec, section: sectionModels, choices: listProviderNames,
			allowedAfterTool: true, repeatable: true,
			help: "Provider for one capability, or for all", set: newAppendSetter(&s.exec.providers,
				newPairParser("CAPABILITY", "NAME"))},
		{
			name: "--provider", valueName: "NAME,...", commands: modelRuleCommands, section: sectionModels,
			completer: completeList, choices: listProviderNames,
			help: "Use only these providers", set: newValueSetter(&s.gateway.providerNames, parseList),
		},
		{name: "--model", valueName: "[ROLE=]ID", commands: exec, section: sectionModels, repeatable: true,
			help: "Model for one role, or for all", set: newAppendSetter(&s.exec.roleModels,
				newPairParser("ROLE", "ID"))},
		{
			name: "--model", valueName: "[PATTERN=]MODEL,...", commands: modelRuleCommands, section: sectionModels,
			completer: completeList, repeatable: true,
			help: "Model and fallbacks for all requests, or those matching PATTERN",
			set:  newAppendSetter(&s.gateway.modelRules, parseString),
		},
		{name: "--model", valueName: "MODEL", commands: []string{"doctor"},
			help: "Also send this model one small request that should cause a tool call",
			set:  newValueSetter(&s.gateway.modelRules, parseSingleModel)},
		{name: "--with", valueName: "ID", commands: exec, section: sectionModels, repeatable: true,
			help: "Enable an optional capability", set: newAppendSetter(&s.exec.requiredCapabilities, parseString)},
		{name: "--route", commands: runAndServe, section: sectionModels,
			help: "Route Anthropic and Gemini clients by model name too", set: newFlagSetter(&s.gateway.routesSDKs)},
		{name: "--fallback-after", valueName: "SECONDS", commands: modelRuleCommands, section: sectionModels,
			help: "Fall back when a stream is idle for SECONDS (default: 120)", set: newValueSetter(
				&s.gateway.fallbackAfter, parseSeconds)},
		{name: "--context", valueName: "TOKENS", commands: modelRuleCommands, section: sectionModels,
			help: "Context length of --model, such as 32768 or 128k", set: newValueSetter(&s.gateway.contextLength,
				parseContextLength)},
		{name: "--echo", commands: gatewayCommands, section: sectionModels,
			help: "Replace all providers with the built-in echo provider", set: newFlagSetter(&s.gateway.echo)},

		{name: "--log", valueName: "FILE", commands: gatewayCommands, section: sectionSpending, completer: completePath,
			help: "Append a JSON line per request to FILE", set: newValueSetter(&meter.logPath, parseString)},
		{name: "--usage", commands: gatewayCommands, section: sectionSpending,
			help: "Print requests, tokens and cost at exit", set: newFlagSetter(&meter.printsUsage)},
		{
			name: "--prices", valueName: "FILE", commands: gatewayCommands, section: sectionSpending,
			completer: completePath,
			help:      "Read prices from FILE, in LiteLLM's format",
			set:       newValueSetter(&meter.pricesPath, parseString),
		},
		{name: "--max-requests", valueName: "N", commands: gatewayCommands, section: sectionSpending,
			help: "Reject requests after the first N", set: newValueSetter(&meter.maxRequests, parseRequestCap)},
		{name: "--max-tokens", valueName: "N", commands: gatewayCommands, section: sectionSpending,
			help: "Limit this run to N tokens, such as 500k or 2M", set: newValueSetter(&meter.maxSpend.tokens,
				parseTokenCap)},
		{name: "--max-cost", valueName: "DOLLARS", commands: gatewayCommands, section: sectionSpending,
			help: "Limit the cost of this run to DOLLARS", set: s.setCostCap},
		{name: "--budget", valueName: "DOLLARS/day", commands: gatewayCommands, section: sectionSpending,
			help: "Cost limit shared by all runs, per day, week or month; or none", set: newValueSetter(&meter.budget,
				parseBudget)},
		{name: "--no-history", commands: gatewayCommands, section: sectionSpending,
			help: "Exclude this run from pks runs and pks usage", set: newFlagSetter(&meter.skipsHistory)},

		{name: "--sandbox", commands: execAndRun, section: sectionSandbox,
			help: "Hide your keys, and restrict writes to the project directory", set: newFlagSetter(&sandbox.enabled)},
		{
			name: "--hide", valueName: "PATH", commands: execAndRun, section: sectionSandbox, completer: completePath,
			repeatable: true,
			help:       "Also hide this file or directory; implies --sandbox",
			set:        newAppendSetter(&sandbox.hide, parseString),
		},
		{
			name: "--allow-write", valueName: "PATH", commands: execAndRun, section: sectionSandbox,
			completer: completePath, repeatable: true,
			help: "Also allow writes to PATH; implies --sandbox",
			set:  newAppendSetter(&sandbox.allowWrite, parseString),
		},
		{
			name: "--allow-read", valueName: "PATH", commands: execAndRun, section: sectionSandbox,
			completer:  completePath,
			repeatable: true, help: "Allow reads of this hidden credential; implies --sandbox",
			set: newAppendSetter(&sandbox.allowRead, parseString),
		},
		{
			name: "--allow-host", valueName: "HOST[:PORT]", commands: execAndRun, section: sectionSandbox,
			repeatable: true,
			help:       "Allow only these hosts, such as '*.example.org'; implies --no-network",
			set:        newAppendSetter(&sandbox.allowHosts, newValidatingParser(checkHostPattern)),
		},
		{name: "--no-network", commands: execAndRun, section: sectionSandbox,
			help: "Block network access except to pks; implies --sandbox", set: newFlagSetter(&sandbox.noNetwork)},
		{name: "--allow-port", valueName: "N", commands: execAndRun, section: sectionSandbox, repeatable: true,
			help: "With --no-network, relay this loopback port", set: newAppendSetter(&sandbox.allowPorts, parsePort)},
		{
			name: "--secret", valueName: "NAME", commands: execAndRun, section: sectionSandbox,
			choices: listSecretNames, repeatable: true,
			help: "Authorize requests with a stored secret, without exposing it",
			set:  newListSetter(&s.child.secretNames, parseLowerCase),
		},

		// These options configure providers, app registrations and secrets.
		{
			name: "--only", valueName: "KIND,...", commands: []string{"providers init"}, completer: completeList,
			choices: listKindNames, repeatable: true,
			help: "Kinds to register (default: a menu)", set: newListSetter(&s.add.selectedKinds, parseKindArgument),
		},
		{name: "--kind", valueName: "KIND", commands: add, section: sectionProviderSettings, choices: listKindNames,
			help: "Provider kind, for listing and authentication (default: openai-compatible)", set: newValueSetter(
				&s.add.kind, parseKindArgument)},
		{name: "--base-url", valueName: "URL", commands: addAndAliases, section: sectionProviderSettings,
			help: "Base URL for requests (default: the vendor's)", set: newValueSetter(&record.BaseURL,
				newValidatingParser(checkBaseURL))},
		{
			name: "--api", valueName: "API,...", commands: add, section: sectionProviderSettings,
			completer: completeList, choices: listAllAPINames, repeatable: true,
			help: "Supported APIs: chat, responses, messages, gemini", set: newListSetter(&record.APIs, parseLowerCase),
		},
		{
			name: "--models", valueName: "ID,...", commands: add, section: sectionProviderSettings,
			completer: completeList, repeatable: true,
			help: "Static model list, used instead of fetching one", set: newListSetter(&record.Models, parseString),
		},
		{name: "--region", valueName: "REGION", commands: add, section: sectionProviderSettings,
			help: "Bedrock's region (default: the AWS CLI's)", set: newValueSetter(&record.Region, parseString)},
		{name: "--profile", valueName: "PROFILE", commands: add, section: sectionProviderSettings,
			help: "AWS profile for signing Bedrock requests", set: newValueSetter(&record.Profile, parseProfileName)},
		{name: "--project", valueName: "PROJECT", commands: add, section: sectionProviderSettings,
			help: "Vertex AI's project (default: gcloud's)", set: newValueSetter(&record.Project, parseString)},
		{name: "--location", valueName: "LOCATION", commands: add, section: sectionProviderSettings,
			help: "Vertex AI's location (default: global)", set: newValueSetter(&record.Location, parseString)},
		{
			name: "--header", valueName: "'Name: value'", commands: add, section: sectionProviderSettings,
			repeatable: true,
			help:       "Add this header to every request", set: s.add.addHeader,
		},

		{name: "--alias", valueName: "ALIAS", commands: []string{"entra app init", "entra app forget"},
			help: "Local name: the id of the capability that uses the app",
			set:  newAppendSetter(&s.entra.aliases, parseEntraAlias)},
		{name: "--tenant", valueName: "TENANT", commands: entraInit,
			help: "Directory (tenant) id", set: newValueSetter(&s.entra.app.Tenant, parseEntraID)},
		{name: "--client-id", valueName: "ID", commands: entraInit,
			help: "Application (client) id", set: newValueSetter(&s.entra.app.ClientID, parseEntraID)},

		{name: "--env", valueName: "VARIABLE", commands: secretsAdd, repeatable: true,
			help: "Variable that contains the placeholder in a run", set: newAppendSetter(&s.secret.Variables,
				parseSecretVariable)},
		{name: "--host", valueName: "HOST[:PORT]", commands: secretsAdd, repeatable: true,
			help: "Host that receives the value (default port: 443)", set: newAppendSetter(&s.secret.Hosts,
				normalizeSecretHost)},
		{name: "--from-env", commands: secretsAdd,
			help: "Read the key from the secret's variable", set: newFlagSetter(&s.add.fromEnv)},

		{name: "--stdin", commands: slices.Concat(addAndAliases, entraInit, secretsAdd), section: sectionKey,
			help: "Read the key from stdin", set: newFlagSetter(&s.add.fromStdin)},
		{name: "--from-env", commands: addAndAliases, section: sectionKey,
			help: "Read the key and its URL from the environment", set: newFlagSetter(&s.add.fromEnv)},
		{
			name: "--key-command", valueName: "COMMAND", commands: slices.Concat(addAndAliases, secretsAdd),
			section: sectionKey,
			help:    "Store a shell command that prints the key", set: newValueSetter(&record.Command, parseString),
		},
		{name: "--no-key", commands: add, section: sectionKey,
			help: "Register the provider without a key", set: newFlagSetter(&s.add.noKey)},
		{name: "--key-header", valueName: "NAME", commands: add, section: sectionKey,
			help: "Send the key in this header, without a Bearer prefix", set: newValueSetter(&record.KeyHeader,
				parseHeaderName)},

		// These options configure Foundry.
		{name: "--tenant", short: "-t", valueName: "TENANT", commands: foundryInit,
			help: "Tenant id or domain (default: your home tenant)", set: newValueSetter(&s.foundry.tenant,
				newValidatingParser(validateTenant))},
		{name: "--device-code", commands: foundryInit,
			help: "Sign in with the device code flow", set: newConstantSetter(&s.foundry.method, methodDeviceCode)},
		{name: "--service-principal", commands: foundryInit,
			help: "Sign in as the app in the AZURE_* variables", set: newConstantSetter(&s.foundry.method,
				methodServicePrincipal)},
		{name: "--azure-cli", commands: foundryInit,
			help: "Use the Azure CLI's sign-in (az login)", set: newConstantSetter(&s.foundry.method, methodAzureCLI)},
		{name: "--managed-identity", commands: foundryInit,
			help: "Use the identity of this VM, App Service or container app",
			set:  newConstantSetter(&s.foundry.method, methodManagedIdentity)},
		{name: "--client-id", valueName: "ID", commands: foundryInit,
			help: "The client id of a user-assigned managed identity", set: newValueSetter(&s.foundry.identityID,
				parseString)},
		{name: "--workload-identity", commands: foundryInit,
			help: "Use the identity of this Kubernetes pod", set: newConstantSetter(&s.foundry.method,
				methodWorkloadIdentity)},
		{name: "--subscription", valueName: "NAME", commands: initAndSelect,
			help: "Subscription, by name or id", set: newValueSetter(&s.foundry.subscription, parseString)},
		{name: "--resource", valueName: "NAME", commands: initAndSelect,
			help: "Foundry resource", set: newValueSetter(&s.foundry.resource, parseString)},
		{name: "--endpoint", valueName: "URL", commands: foundryInit,
			help: "Resource URL, for an account that cannot list resources",
			set:  newValueSetter(&s.foundry.endpoint, newValidatingParser(validateAzureURL))},
		{name: "--enable", valueName: "A,B", commands: foundrySelect, repeatable: true,
			help: "Deployments to enable", set: newListSetter(&s.foundry.enabledModels, parseString)},
		{name: "--default", valueName: "MODEL", commands: []string{"foundry select", "providers select"},
			help: "The default model (role text)", set: newValueSetter(&s.defaultModel, parseString)},
		{name: "--decision", valueName: "MODEL", commands: foundrySelect,
			help: "The decision model (role decision), or none", set: newValueSetter(&s.foundry.decisionModel,
				parseString)},
		{name: "--fetch-key", commands: foundrySelect,
			help: "Store the resource key, for {apikey}", set: newFlagSetter(&s.foundry.fetchKey)},
		{name: "--scope", short: "-s", valueName: "SCOPE", commands: []string{"foundry token"},
			help: "Scope or resource (default: Cognitive Services)", set: newValueSetter(&s.foundry.scope,
				parseString)},

		// These options apply to the listing commands.
		{
			name: "--json", commands: []string{
				"models", "doctor", "foundry models", "providers status", "entra app list", "secrets list", "usage",
				"runs", "runs show",
			},
			help: "Print JSON", set: newFlagSetter(&s.json),
		},
		{
			name: "--provider", valueName: "NAME,...", commands: []string{"models"}, completer: completeList,
			choices: listProviderNames,
			help:    "Use only these providers", set: newValueSetter(&s.models.providerNames, parseList),
		},
		{name: "--role", valueName: "ROLE", commands: modelListings, choices: listRoleNames,
			help: "List only models with this role: text or decision",
			set:  newValueSetter(&s.models.role, parseLowerCase)},
		{name: "--tools", commands: modelListings,
			help: "List only models that are known to support tool calls",
			set:  newFlagSetter(&s.models.query.requiresTools)},
		{name: "--min-context", valueName: "TOKENS", commands: modelListings,
			help: "List only models with at least this context window, such as 200k",
			set:  newValueSetter(&s.models.query.minContextLength, parseTokenCap)},
		{name: "--sort", valueName: "price|context", commands: modelListings, choices: listSortOrders,
			help: "Sort by ascending input price or descending context window",
			set:  newValueSetter(&s.models.query.sortOrder, parseSortOrder)},

		{name: "--since", valueName: "WHEN", commands: []string{"usage", "runs"}, choices: listSinceKeywords,
			help: "today, yesterday, week, month or a date such as 2026-12-01", set: newValueSetter(&s.since,
				parseSince)},
		{name: "--by", valueName: "GROUP", commands: []string{"usage"}, choices: listGroupingNames,
			help: "Group the rows by model (the default), project, run or day", set: newValueSetter(&s.grouping,
				parseGrouping)},

		// These options have no help section.
		{name: "--system", valueName: "TEXT", commands: ask,
			help: "System prompt", set: newValueSetter(&s.ask.system, parseString)},
		{name: "--file", valueName: "PATH", commands: ask, completer: completePath, repeatable: true,
			help: "Attach text, an image or a PDF", set: newAppendSetter(&s.ask.files, parseString)},
		{name: "--schema", valueName: "FILE", commands: ask, completer: completePath,
			help: "Request JSON that matches this schema", set: newValueSetter(&s.ask.schemaFile, parseString)},
		{name: "--record", valueName: "DIR", commands: gatewayCommands, completer: completePath,
			help: "Serve requests from DIR, and save new responses there", set: newValueSetter(&s.gateway.recordDir,
				parseString)},
		{name: "--replay", valueName: "DIR", commands: gatewayCommands, completer: completePath,
			help: "Serve requests only from DIR, without a key or network", set: newValueSetter(&s.gateway.replayDir,
				parseString)},
		{name: "--max-output-tokens", valueName: "N", commands: ask,
			help: "Limit the response to N tokens", set: newValueSetter(&s.ask.maxOutputTokens, parseTokenCap)},
		{name: "--temperature", valueName: "NUMBER", commands: ask,
			help: "Sampling temperature, from 0 to 2", set: newValueSetter(&s.ask.temperature, parseTemperature)},
		{name: "--trace", valueName: "DIR", commands: gatewayCommands, completer: completePath,
			help: "Write each request and response to a file in DIR", set: newValueSetter(&s.gateway.traceDir,
				parseString)},
		{name: "--listen", valueName: "[HOST:]PORT", commands: serve,
			help: "Listen address (default: a free port on " + loopbackHost + ")", set: s.setListenAddress},
		{name: "--token-file", valueName: "FILE", commands: serve, completer: completePath,
			help: "Store the token in FILE, which is created if missing", set: newValueSetter(&s.serve.tokenFile,
				parseString)},
		{name: "--dry-run", commands: execAndRun, allowedAfterTool: true,
			help: "Print the command and its environment without launching it", set: newFlagSetter(&s.child.dryRun)},
		{name: "--quiet", short: "-q", commands: gatewayCommands,
			help: "Print only warnings and errors", set: newFlagSetter(&s.quiet)},
		{name: "--keep-env", valueName: "NAME", commands: execAndRun, repeatable: true,
			help: "Pass this secret variable to the child process",
			set:  newAppendSetter(&s.child.keepEnv, newValidatingParser(checkVariableName))},
		{name: "--preset", valueName: "NAME", commands: run, choices: listPresetNames,
			help: "Apply this agent's preset to a wrapper script", set: newValueSetter(&s.run.preset, parsePreset)},
		{name: "--agent-login", commands: run,
			help: "Use the agent's existing login, such as a subscription", set: newFlagSetter(&s.run.usesAgentLogin)},
		{name: "--no-preset", commands: run,
			help: "Disable coding agent presets", set: newFlagSetter(&s.run.noPreset)},
		{name: "--yes", short: "-y", commands: slices.Concat(exec, initAndSelect),
			help: "Never prompt", set: newFlagSetter(&s.yes)},
		{name: "--manifest", valueName: "FILE", commands: exec, completer: completePath,
			help: "Read the manifest from FILE, not from the tool", set: newValueSetter(&s.exec.manifestFile,
				parseString)},
		{name: "--forget", commands: exec,
			help: "Delete the tool's saved answers without launching it", set: newFlagSetter(&s.exec.deleteAnswers)},
		{name: "--port", valueName: "N", commands: exec, allowedAfterTool: true,
			help: "Port of the identity endpoint (default: a free port)", set: newValueSetter(&s.exec.identityPort,
				parsePort)},
		{
			name: "--force", short: "-f",
			commands: slices.Concat(addAndAliases, entraInit, secretsAdd, foundryInit, []string{"providers import"}),
			help:     "Overwrite stored settings", set: newFlagSetter(&s.force),
		},
		{name: "--help", short: "-h", allowedAfterTool: true,
			help: "Show this help", set: newFlagSetter(&s.help)},
	}
}

type optionList []*option

// bindCommandOptions returns the options that c accepts, bound to the fields of s.
func bindCommandOptions(c *command, s *settings) optionList {
	return buildOptionTable(s).filter(func(o *option) bool {
		return o.commands == nil || slices.Contains(o.commands, c.name)
	})
}

func (l optionList) filter(predicate func(*option) bool) optionList {
	return slices.DeleteFunc(slices.Clone(l), func(o *option) bool { return !predicate(o) })
}

// find returns the option with the long or short name, or nil.
func (l optionList) find(name string) *option {
	for _, o := range l {
		if name == o.name || name == o.short {
			return o
		}
	}
	return nil
}

// acceptsKey reports whether the command reads a key. Messages never quote the arguments of such a command, because
// one of them may be a key.
func (l optionList) acceptsKey() bool { return l.find("--stdin") != nil }
