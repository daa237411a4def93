package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// This file lists the credentials that a sandbox hides, and implements --allow-read.

// credentialVariableSuffixes lists the name suffixes of the environment variables that a sandbox removes.
var credentialVariableSuffixes = []string{
	"_API_KEY", "_TOKEN", "_SECRET", "_PASSWORD", "_SECRET_ACCESS_KEY", "AWS_BEARER_TOKEN_BEDROCK",
}

func isCredentialVariable(name string) bool {
	hasSuffix := func(suffix string) bool { return strings.HasSuffix(strings.ToUpper(name), suffix) }
	return name != "PKS_TOKEN" && slices.ContainsFunc(credentialVariableSuffixes, hasSuffix)
}

// listCredentialPaths returns the files and directories that contain only credentials. The list may contain "".
func listCredentialPaths() []string {
	configDir := getUserConfigDir()
	paths := slices.Concat(
		joinPaths("~", ".azure .aws .config/gcloud .netrc .git-credentials .pypirc .docker/config.json .kube/config "+
			".huggingface/token .cache/huggingface/token .m2/settings-security.xml .pks-token "+
			".ssh/id_rsa .ssh/id_ecdsa .ssh/id_ed25519"),
		joinPaths(configDir, "git/credentials pnpm/auth.ini"),
		joinPaths(getEnvPath("GH_CONFIG_DIR", configDir+"/gh"), "hosts.yml"),
		joinPaths(getEnvPath("DOCKER_CONFIG", "~/.docker"), "config.json"),
		joinPaths(getCargoHome(), "credentials credentials.toml"),
		joinPaths(getEnvPath("HF_HOME", getUserCacheDir()+"/huggingface"), "token stored_tokens"),
		filepath.SplitList(getenv("KUBECONFIG")), listServeTokenFiles())
	for _, variable := range []string{
		"AZURE_CONFIG_DIR", tokenFileVariable, "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG",
		"GOOGLE_APPLICATION_CREDENTIALS", "NETRC", "HF_TOKEN_PATH",
		"AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
	} {
		paths = append(paths, getenv(variable))
	}
	return paths
}

// A settingsRedaction removes the credentials from a file that also contains settings.
type settingsRedaction struct {
	path                 string
	pattern, replacement string
}

func listSettingsRedactions() []settingsRedaction {
	// A value that starts with $ refers to a variable, which --keep-env can retain.
	const npmPattern = `(?im)^[^=\n]*\b(_authToken|_auth|_password|key)[ \t]*=[ \t]*["']?[^$"'\s].*\n?`
	const mavenPattern = `(?is)(<(?:password|passphrase)>|<name>[\w-]*(?:token|authorization|key)</name>\s*<value>|` +
		`<[\w.-]*(?:password|passphrase|token|secret)>)\s*(?:<!\[CDATA\[.*?\]\]>|[^$<\s][^<]*)`
	return []settingsRedaction{
		{path: getUserNpmrc(), pattern: npmPattern},
		{path: "~/.npmrc", pattern: npmPattern},
		{path: getUserConfigDir() + "/pnpm/rc", pattern: npmPattern},
		{path: "~/.yarnrc.yml", pattern: `(?m)(npmAuth(?:Token|Ident):)[ \t]*["']?[^$"'\s].*`, replacement: `$1 ""`},
		{path: "~/.m2/settings.xml", pattern: mavenPattern, replacement: "${1}" + redactionPlaceholder},
		{
			path: getGradleHome() + "/gradle.properties", replacement: "${1}" + redactionPlaceholder,
			pattern: `(?im)^([ \t]*[^#=:\s]*(?:pass|pwd|token|secret|key|credential)[^=:\s]*[ \t]*[=: \t][ ` +
				`\t]*)(?:.*\\\r?\n)*.+`,
		},
	}
}

func (r settingsRedaction) apply(content []byte) []byte {
	content = regexp.MustCompile(r.pattern).ReplaceAll(content, []byte(r.replacement))
	return regexp.MustCompile(`(://)[^/@\s$]+:[^/@\s$]+@`).ReplaceAll(content, []byte("$1"))
}

func (s *pathCollector) addCredentialPaths() {
	storePaths := s.resolveStorePaths()
	explicitPaths := s.resolvePaths(s.options.hide...)
	for i, p := range s.resolvePaths(s.options.allowRead...) {
		var err error
		switch {
		case isUnderAnyPath(storePaths, p.path), isSubpath(p.path, s.storageDir):
			err = errors.New("the pks store is always hidden in the sandbox")
		case isUnderAnyPath(explicitPaths, p.path):
			err = errors.New("the path is also specified by --hide")
		case p.kind == fileKindMissing:
			err = errors.New("no such file or directory")
		case p.kind == fileKindRegular && isEnvFileName(filepath.Base(p.path)):
			s.readable = append(s.readable, p)
		}
		if err != nil {
			s.recordError(fmt.Errorf("--allow-read %s: %w", joinShellArguments(s.options.allowRead[i]), err),
				"remove the option from the command line")
		}
	}
	s.addCredentials(append(listCredentialPaths(), listSSHKeys(s.resolvePath(expandHome("~/.ssh")).path)...)...)
	for _, redaction := range listSettingsRedactions() {
		p := s.resolvePath(expandHome(redaction.path))
		if p.kind != fileKindRegular || s.exposeIfAllowed(p) {
			continue
		}
		if content := readRegularFile(p); !bytes.Equal(redaction.apply(content), content) {
			s.redacted = append(s.redacted, pathSubstitute{resolvedPath: p, content: redaction.apply(content)})
		}
	}
	inProject := slices.DeleteFunc(slices.Concat(s.hidden, storePaths), func(p resolvedPath) bool {
		return p.kind != fileKindRegular || !isSubpath(p.path, s.projectRoot)
	})
	s.hidden = slices.Concat(s.hidden, storePaths, explicitPaths)
	for _, p := range slices.Concat(explicitPaths, inProject) {
		if s.isTracked(p) {
			s.recordError(fmt.Errorf("cannot hide %s: git tracks it and would expose it or commit an empty file",
				p.path),
				"remove it from the repository (git rm --cached, and .gitignore), or do not hide it; --allow-read "+
					"makes a credential file readable")
		}
	}
}

func (s *pathCollector) resolveStorePaths() []resolvedPath {
	legacyDir, _ := findLegacyDir()
	paths := s.resolvePaths(legacyDir, filepath.Join(getUserConfigDir(), "pks"))
	if storeDir, err := findStoreDir(); err == nil {
		// Create the store directory now, so that it is hidden even if it is first written during the run. Either
		// file may be a symbolic link to another location.
		paths = append(paths, s.ensureDir(storeDir))
		paths = append(paths, s.resolvePaths(joinPaths(storeDir, storeKeyFileName+" "+storeFileName)...)...)
	}
	return paths
}

// addCredentials hides paths, except for those that --allow-read exposes.
func (s *pathCollector) addCredentials(paths ...string) {
	for _, p := range s.resolvePaths(paths...) {
		if p.kind != fileKindSpecial && !s.exposeIfAllowed(p) { // A variable may be set to /dev/null.
			s.hidden = append(s.hidden, p)
		}
	}
}

// exposeIfAllowed exposes read-only the parts of the credential p that --allow-read specifies, and reports whether all
// of p is exposed.
func (s *pathCollector) exposeIfAllowed(p resolvedPath) bool {
	for _, allowed := range s.resolvePaths(s.options.allowRead...) {
		if isSubpath(p.path, allowed.path) && p.kind != fileKindMissing {
			s.readable = append(s.readable, p)
			return true
		}
		if isSubpath(allowed.path, p.path) {
			s.readable = append(s.readable, allowed)
		}
	}
	return false
}

// listSSHKeys returns the private keys in dir and its subdirectories.
func listSSHKeys(dir string) (keys []string) {
	filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		name := filepath.Base(path)
		if name == "config" || strings.HasPrefix(name, "known_hosts") || filepath.Ext(name) == ".pub" ||
			!isRegularFile(path) {
			return nil
		}
		content, _ := readFileLimited(path, 1<<20)
		if strings.HasPrefix(name, "id_") || bytes.Contains(content, []byte("PRIVATE KEY")) ||
			bytes.HasPrefix(content, []byte("PuTTY-User-Key-File")) {
			keys = append(keys, path)
		}
		return nil
	})
	return keys
}

func getServeTokenLinksDir() string { return filepath.Join(getSandboxStorageDir(), "token-files") }

// recordServeTokenFile makes later sandboxes hide path, the token file of pks serve. It ignores errors, because a
// sandbox cannot start without the storage directory either.
func recordServeTokenFile(path string) {
	if path == "" || !isSandboxSupported {
		return
	}
	if path, err := filepath.Abs(path); err == nil {
		os.MkdirAll(getServeTokenLinksDir(), 0o700)
		os.Symlink(path, filepath.Join(getServeTokenLinksDir(), getStorageName(path)))
	}
}

func listServeTokenFiles() (paths []string) {
	entries, _ := os.ReadDir(getServeTokenLinksDir())
	for _, entry := range entries {
		path, _ := os.Readlink(filepath.Join(getServeTokenLinksDir(), entry.Name()))
		paths = append(paths, path)
	}
	return paths
}
