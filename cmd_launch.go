package main

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
)

// This file passes the parsed options of exec, run, ask and serve to the launch group.

// getGatewayOptions returns the gateway's options, together with the name of the command.
func (call *invocation) getGatewayOptions() gatewayOptions {
	options := call.gateway
	options.commandName = call.command.name
	return options
}

func runExecCommand(call *invocation) (err error) {
	options := call.exec
	options.gateway, options.nonInteractive = call.getGatewayOptions(), call.yes
	if options.child, err = readChildOptions(call); err != nil {
		return err
	}
	return execTool(options)
}

func runRunCommand(call *invocation) (err error) {
	if call.run.usesAgentLogin {
		for _, o := range bindCommandOptions(call.command, new(settings)) {
			requiresProxy := o.section == sectionModels || o.section == sectionSpending ||
				slices.Contains([]string{"--trace", "--record", "--replay"}, o.name)
			if requiresProxy && call.hasOption(o.name) {
				return newUnmeteredRunError(o.name)
			}
		}
	}
	options := call.run
	options.gateway = call.getGatewayOptions()
	if options.child, err = readChildOptions(call); err != nil {
		return err
	}
	return runProgram(options)
}

func runAskCommand(call *invocation) error {
	options := call.ask
	options.gateway, options.promptArgs = call.getGatewayOptions(), call.args
	return askModel(options)
}

func runServeCommand(call *invocation) error { return serveProviders(readServeOptions(call)) }

func readServeOptions(call *invocation) serveOptions {
	options := call.serve
	options.gateway = call.getGatewayOptions()
	return options
}

// readChildOptions returns the child options with the command, and resolves the dependencies between the sandbox
// options.
func readChildOptions(call *invocation) (childOptions, error) {
	child := call.child
	child.command = slices.Concat([]string{expandHome(call.args[0])}, call.args[1:])
	sandbox := &child.sandbox
	sandbox.noNetwork = sandbox.noNetwork || len(sandbox.allowHosts) > 0
	sandbox.enabled = sandbox.enabled || sandbox.noNetwork ||
		len(sandbox.hide)+len(sandbox.allowWrite)+len(sandbox.allowRead) > 0
	switch {
	case slices.Contains(sandbox.allowPorts, 0):
		return child, newUsageError("--allow-port requires a port from 1 to 65535", call.command.helpHint())
	// Without this check, the command would unexpectedly run without a sandbox.
	case len(sandbox.allowPorts) > 0 && !sandbox.enabled:
		return child, newUsageError("--allow-port requires --no-network",
			"add --no-network; without that option, every port is reachable")
	case len(sandbox.allowPorts) > 0 && !sandbox.noNetwork:
		warnf("--allow-port has no effect without --no-network: every port is reachable")
	}
	for i, path := range sandbox.hide {
		sandbox.hide[i] = cmp.Or(strings.TrimRight(path, "/"), "/")
		if _, err := os.Stat(sandbox.hide[i]); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			warnf("--hide %s: no such file or directory", joinShellArguments(path))
		}
	}
	var err error
	child.secrets, err = loadRunSecrets(child.secretNames)
	return child, err
}
