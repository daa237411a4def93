package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file implements the runs that use no API key: a sandbox without a provider, and an agent that uses its stored
// login.

// A noProviderError indicates that a run has no provider because no provider is registered.
type noProviderError struct{ error }

func (e noProviderError) Unwrap() error { return e.error }

// findLaunchedAgent returns the preset and the arguments of the agent that options launch, or nil.
func findLaunchedAgent(options runOptions) (*preset, agentArgs) {
	command := options.child.command
	p, argsStart := findPreset(command, options.preset)
	if p != nil && options.preset == "" && argsStart == 1 {
		if path, _ := findExecutable(command[0], os.Getenv("PATH"), false); !p.isAgent(path, true) {
			return nil, nil
		}
	}
	return p, command[argsStart:]
}

// handleProviderError handles err, the failure to resolve the providers of pks run. If err is a noProviderError, it
// runs a sandboxed command without a provider.
func handleProviderError(options runOptions, err error) error {
	if _, hasNoProvider := errors.AsType[noProviderError](err); !hasNoProvider {
		return err
	}
	if p, _ := findLaunchedAgent(options); p != nil {
		hints := slices.DeleteFunc(getErrorHints(err), func(hint string) bool {
			return strings.Contains(hint, "--echo")
		})
		return newCommandError(err.Error(),
			append(hints, "with a subscription, pks run --agent-login -- "+p.name+" uses the agent's stored login")...)
	}
	if !options.child.sandbox.enabled && options.child.secrets == nil {
		return err
	}
	infof("no provider is registered, so the command runs without a proxy")
	return runWithoutProvider(options, newChildSpec(options.child, false))
}

// runWithoutProvider runs child with no proxy and no SDK variables. A sandbox is not required.
func runWithoutProvider(options runOptions, child childSpec) (err error) {
	loadRegistry() // Register the stored keys, so that their copies are removed.
	child.sandbox = newLaunchSandbox(options.child.sandbox)
	options.gateway.skipsRecording = !child.willStart()
	options.gateway.metering.budget = disabledBudget // No request passes through pks.
	providers := &providerSet{catalog: newCatalog(nil)}
	if child.gateway, err = providers.buildGateway(options.gateway, runPolicy); err != nil {
		return err
	}
	removeSecrets(child.env)
	return runChild(child)
}

// runWithAgentLogin implements --agent-login.
func runWithAgentLogin(options runOptions) error {
	p, _ := findPreset(options.child.command, options.preset)
	if p == nil {
		return newUsageError("--agent-login requires a coding agent, but "+joinShellArguments(options.child.command[0])+
			" is not one of "+strings.Join(listPresetNames(), ", "), "for a wrapper script, add --preset NAME")
	}
	warnIgnoredDefaults()
	profile, sandbox := findAgentProfile(p.name), &options.child.sandbox
	sandbox.loginAgent = p.name
	if sandbox.noNetwork {
		sandbox.allowHosts = slices.Concat(sandbox.allowHosts, strings.Fields(profile.loginHosts))
	}
	child := newChildSpec(options.child, false)
	child.keepEnv = slices.Concat(child.keepEnv, strings.Fields(profile.loginVariables))
	removeParentShims(&child)
	if getenv("PKS_URL") != "" { // The agent must not send its login to the proxy of a parent run.
		for _, sdk := range listSDKs() {
			child.env.remove(sdk.listURLVariables()...)
		}
	}
	return runWithoutProvider(options, child)
}

// warnIgnoredDefaults prints a warning that lists the settings that would apply to a proxied run.
func warnIgnoredDefaults() {
	ignored := slices.DeleteFunc([]string{modelVariable, providerVariable, budgetVariable},
		func(name string) bool { return getenv(name) == "" })
	if store, err := readStore(); err == nil && store.Budget != "" {
		ignored = append(ignored, "the stored budget")
	}
	if len(ignored) > 0 {
		warnf("--agent-login ignores %s, because the agent's requests do not pass through pks",
			strings.Join(ignored, ", "))
	}
}

// newUnmeteredRunError returns the error for combining --agent-login with option, which requires a proxy.
func newUnmeteredRunError(option string) error {
	return newUsageError(
		fmt.Sprintf("%s cannot be used with --agent-login: the agent's requests do not pass through pks, "+
			"so pks cannot meter the run", option), "remove one of the two options")
}

// reportUnusedSubscription prints a message if options launch an agent that is signed in to a subscription.
func reportUnusedSubscription(options runOptions) {
	p, args := findLaunchedAgent(options)
	usesProvider := !options.gateway.echo && options.gateway.replayDir == ""
	if p != nil && usesProvider && !p.isNonModelCommand(args) && findAgentProfile(p.name).hasSubscription() {
		infof("this run is billed to the provider's API key; --agent-login uses the subscription of %s instead", p.name)
	}
}

func (profile agentProfile) hasSubscription() bool {
	for name := range strings.FieldsSeq(profile.loginVariables) {
		if strings.Contains(name, "OAUTH") && getenv(name) != "" {
			return true
		}
	}
	for _, dir := range profile.dirs {
		for name := range strings.FieldsSeq(dir.logins + " " + dir.stateLogins) {
			path := filepath.Join(dir.path, name)
			if profile.subscriptionMarker == "" || !isRegularFile(path) {
				continue
			}
			if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(profile.subscriptionMarker)) {
				return true
			}
		}
	}
	return false
}
