package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file defines the secrets of services other than AI providers, and the defaults for well-known services.

// A secretRecord is a stored secret. It has either a Value or a Command.
type secretRecord struct {
	Variables []string `json:"variables"`
	Hosts     []string `json:"hosts"` // in the form HOST[:PORT], where the port defaults to 443
	Value     string   `json:"value,omitempty"`
	Command   string   `json:"key_command,omitempty"`
}

// A secretService contains the defaults of a secret with a well-known name.
type secretService struct {
	variables, hosts []string
	gitUsername      string // "" selects defaultGitUsername.
}

// defaultGitUsername is the username that GitHub requires for an app's token. Most servers accept any username with a
// token.
const defaultGitUsername = "x-access-token"

var secretServices = map[string]secretService{
	"github": {
		variables: []string{"GH_TOKEN", "GITHUB_TOKEN"},
		hosts:     []string{"github.com", "api.github.com", "uploads.github.com"},
	},
	"gitlab": {
		variables: []string{"GITLAB_TOKEN", "GITLAB_ACCESS_TOKEN"}, hosts: []string{"gitlab.com"},
		gitUsername: "oauth2",
	},
	"npm": {variables: []string{"NPM_TOKEN", "NODE_AUTH_TOKEN"}, hosts: []string{"registry.npmjs.org"}},
}

func listSecretServiceNames() []string { return slices.Sorted(maps.Keys(secretServices)) }

func (s *store) listSecretNames() []string { return slices.Sorted(maps.Keys(s.Secrets)) }

func (s *store) putSecret(name string, record secretRecord) {
	if s.Secrets == nil {
		s.Secrets = map[string]secretRecord{}
	}
	s.Secrets[name] = record
}

// formatSecretHint returns the command that stores the secret name.
func formatSecretHint(name string) string {
	if _, isWellKnown := secretServices[name]; isWellKnown {
		return "pks secrets add " + name
	}
	return "pks secrets add NAME --env VARIABLE --host HOST"
}

func newUnknownSecretError(name string, stored *store) error {
	hints := []string{formatSecretHint(name)}
	if len(stored.Secrets) > 0 {
		hints = append(hints, "stored secrets: "+strings.Join(stored.listSecretNames(), ", "))
	}
	return newCommandError(fmt.Sprintf("no secret named %q is stored", formatExcerpt(name)), hints...)
}

// A secretSource supplies the value of a secret, by the same mechanism as a provider's API key.
type secretSource struct {
	name, value string
	keyCommand  *keyCommand // nil unless a command supplies the value
}

func newSecretSource(name string, record secretRecord) secretSource {
	source := secretSource{name: name, value: record.Value}
	if record.Command != "" {
		source.keyCommand = &keyCommand{providerName: "the secret " + name, commandLine: record.Command}
	}
	return source
}

// getValue returns the value of the secret. It may run the key command.
func (s secretSource) getValue(ctx context.Context) (string, error) {
	if s.keyCommand == nil {
		return s.value, nil
	}
	value, err := s.keyCommand.getCredential(ctx, "")
	if _, isFailure := errors.AsType[*commandError](err); isFailure {
		return "", newCommandError(err.Error(),
			"run the key command in a shell to display its error, or replace the command: pks secrets add "+s.name+
				" --force --key-command COMMAND")
	}
	return value, err
}

// observeStatus causes the key command to run again if status indicates that the server rejected value.
func (s secretSource) observeStatus(status int, value string) {
	if s.keyCommand != nil {
		s.keyCommand.observeStatus(status, "", value)
	}
}

// close terminates a key command that is still running.
func (s secretSource) close() {
	if s.keyCommand != nil {
		s.keyCommand.terminate()
	}
}
