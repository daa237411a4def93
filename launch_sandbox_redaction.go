package main

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// This file finds the shell profiles, history files and .env files that contain keys, and replaces them with redacted
// copies in the sandbox.

// These constants list the startup scripts and history files of shells. All except systemProfiles are relative to the
// home directory; zsh's files may also be in $ZDOTDIR.
const (
	shellProfiles = ".profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .kshrc .cshrc .tcshrc " +
		".login .pam_environment .xprofile .envrc"
	zshProfiles    = ".zshenv .zprofile .zshrc .zlogin .zlogout"
	shellHistories = ".bash_history .sh_history .history .local/share/fish/fish_history"
	zshHistories   = ".zsh_history .zhistory .histfile"
	systemProfiles = "profile profile.d bash.bashrc bashrc zsh environment"
)

// addShellProfiles protects shell profiles, and redacts known keys and removedValues in profiles and histories.
func (s *pathCollector) addShellProfiles(removedValues []string) {
	zshDir, fishDir := getEnvPath("ZDOTDIR", "~"), filepath.Join(getUserConfigDir(), "fish")
	profiles := slices.Concat(joinPaths("~", shellProfiles+" "+zshProfiles), joinPaths(zshDir, zshProfiles),
		joinPaths(fishDir, "config.fish fish_variables"), []string{getenv("BASH_ENV")})
	for _, dir := range s.resolvePaths(filepath.Join(fishDir, "conf.d"), "~/.bashrc.d") {
		for _, entry := range listDirEntries(dir) {
			profiles = append(profiles, filepath.Join(dir.path, entry.Name()))
		}
	}
	s.protectPaths(slices.Concat(profiles, joinPaths("/etc", systemProfiles),
		joinPaths("~", ".bashrc.d .ssh/config .ssh/rc"),
		joinPaths(getUserConfigDir(), "fish autostart systemd/user environment.d direnv"))...)

	histories := slices.Concat(joinPaths("~", shellHistories), joinPaths(zshDir, zshHistories))
	for _, p := range s.resolvePaths(slices.Concat(profiles, histories, []string{getenv("HISTFILE")})...) {
		s.redactFile(p, removedValues)
	}
}

func isEnvFileName(name string) bool {
	return name == ".env" || name == ".envrc" || strings.HasPrefix(name, ".env.")
}

// addEnvFiles redacts known keys in projectFiles, and in the .env files of the home directory and the agents'
// directories.
func (s *pathCollector) addEnvFiles(projectFiles []string) {
	paths := projectFiles
	for _, entry := range listDirEntries(s.resolvePath(s.homeDir)) {
		if isEnvFileName(entry.Name()) {
			paths = append(paths, filepath.Join(s.homeDir, entry.Name()))
		}
	}
	for _, dir := range s.privateDirs {
		paths = append(paths, filepath.Join(dir.Path, ".env"))
	}
	for _, p := range s.resolvePaths(paths...) {
		s.redactFile(p, nil)
	}
}

// redactFile replaces p with a redacted copy if it contains a known key or one of otherValues.
func (s *pathCollector) redactFile(p resolvedPath, otherValues []string) {
	isNamedByAllowRead := slices.ContainsFunc(s.readable, func(r resolvedPath) bool { return r.path == p.path })
	if p.kind != fileKindRegular || isNamedByAllowRead || isUnderAnyPath(s.hidden, p.path) ||
		!s.isFirstVisit("redact\x00"+p.path) {
		return
	}
	original := readRegularFile(p)
	content, hasKey := redactKeys(original)
	for _, value := range otherValues {
		if bytes.Contains(content, []byte(value)) {
			content = bytes.ReplaceAll(content, []byte(value), []byte(redactionPlaceholder))
		}
	}
	switch {
	case bytes.Equal(content, original):
		return
	case hasKey && s.isTracked(p):
		s.recordError(fmt.Errorf("%s contains a key and git tracks it, so the key is in the repository", p.path),
			"remove the key from the file, and rotate the key at the provider if it was committed")
	case isSubpath(p.path, s.projectRoot) && s.isTracked(p):
		return // Git would commit the redacted copy.
	}
	s.redacted = append(s.redacted, pathSubstitute{resolvedPath: p, content: content})
}

// redactKeys redacts known keys in content. It processes only the lines that contain a key, because a history file
// may be large.
func redactKeys(content []byte) (redacted []byte, isChanged bool) {
	secrets.RLock()
	var presentKeys [][]byte
	for _, secret := range secrets.values {
		if key := []byte(secret.text); len(key) >= minSecretLength && bytes.Contains(content, key) {
			presentKeys = append(presentKeys, key)
		}
	}
	secrets.RUnlock()
	if presentKeys == nil {
		return content, false
	}
	redacted = make([]byte, 0, len(content))
	for line := range bytes.Lines(content) {
		if slices.ContainsFunc(presentKeys, func(key []byte) bool { return bytes.Contains(line, key) }) {
			line = []byte(redactSecrets(string(line)))
		}
		redacted = append(redacted, line...)
	}
	return redacted, !bytes.Equal(redacted, content)
}
