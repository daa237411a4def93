package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// This file runs the cloud providers' command-line tools: az, aws and gcloud.

func startVendorCLI(args, env []string) (capturedProcess, error) {
	const maxOutputBytes = 1 << 20
	path, err := findHelper(args[0], os.Getenv("PATH"))
	if err != nil {
		return capturedProcess{}, err
	}
	// The CLI must not run in the current directory, from which Python would import a project's modules.
	dir := cmp.Or(os.Getenv("SYSTEMROOT"), "/")
	return startCapture(processSpec{path: path, args: args, env: env, dir: dir}, maxOutputBytes)
}

// extractCLIError returns the error message in stderr, without the warnings that a CLI and Python print before it.
func extractCLIError(stderr string) string {
	return formatExcerpt(stderr[max(strings.Index(stderr, "ERROR: "), 0):])
}

const (
	cloudCLITimeout = time.Minute
	// undatedTokenLifetime is the assumed lifetime of a credential whose expiry a CLI does not print.
	undatedTokenLifetime = maxTokenCacheAge + tokenExpiryMargin
)

var errCLIMissing = errors.New("cannot be run")

// A cloudCLI is a program that prints a cloud provider's settings and credentials.
type cloudCLI struct {
	secretVariables []string // secretVariables are passed to the CLI even if they are registered as secrets.
	pathVariables   []string // pathVariables are made absolute, because the CLI runs in another directory.
}

// run executes the command args and returns its stdout. The error contains the CLI's error message, but never stdout.
func (cli cloudCLI) run(args ...string) (string, error) {
	env := newEnvironment()
	removeSecrets(env)
	for _, name := range cli.secretVariables {
		if value := getenv(name); value != "" {
			env.set(name, value)
		}
	}
	for _, name := range cli.pathVariables {
		if path, err := filepath.Abs(expandHome(getenv(name))); err == nil && getenv(name) != "" {
			env.set(name, path)
		}
	}
	command, err := startVendorCLI(args, env.formatEntries())
	if err != nil {
		return "", fmt.Errorf("%s %w: %v", args[0], errCLIMissing, err)
	}
	stdout, stderr, err := command.wait(cloudCLITimeout, nil)
	if message := extractCLIError(string(stderr)); err != nil && message != "" {
		err = errors.New(message)
	}
	if err != nil {
		return "", fmt.Errorf("%s failed: %w", joinShellArguments(args...), err)
	}
	return trimInput(string(stdout)), nil
}
