package main

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file configures TLS clients, git and npm for the secrets of a run.

var (
	certificateVariables = []string{
		"SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO",
	}
	// optionalCertificateVariables take precedence over certificateVariables in their tools, so pks overrides each of
	// these variables that is set.
	optionalCertificateVariables = []string{
		"PIP_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", npmCAVariable,
	}
)

const (
	// GIT_CONFIG_COUNT would make git fail under agents that remove the variables with KEY in their names.
	gitParametersVariable = "GIT_CONFIG_PARAMETERS"
	npmConfigVariable     = "npm_config_globalconfig"
	npmCAVariable         = "npm_config_cafile"
	npmProxyVariable      = "npm_config_https_proxy"
)

// clientSettings contains the user's settings for TLS clients, git and npm that a run must preserve or override.
type clientSettings struct {
	trustedPaths    []string // trustedPaths are the CA files that the clients trust outside the run.
	bundleVariables []string // bundleVariables must be set to the path of the run's CA bundle.
	npmGlobalConfig string   // npmGlobalConfig is the path of npm's global configuration, or "".
	hasNpmProxy     bool
}

// readClientSettings returns the user's client settings. It ignores project settings, because a sandboxed command
// could add a CA to them.
func readClientSettings() clientSettings {
	c := clientSettings{bundleVariables: slices.Clone(certificateVariables)}
	for _, name := range slices.Concat(certificateVariables, optionalCertificateVariables) {
		if path := getenv(name); path != "" {
			c.bundleVariables, c.trustedPaths =
				append(c.bundleVariables, name), append(c.trustedPaths, expandHome(path))
		}
	}
	for _, file := range listUserGitConfigs() {
		content, _ := os.ReadFile(file)
		for setting := range parseGitConfig(content) {
			if setting.key == "http.sslcainfo" { // GIT_SSL_CAINFO overrides this setting.
				c.trustedPaths = append(c.trustedPaths, expandHome(setting.value))
			}
		}
	}
	resolver := newPathResolver()
	getNpmSetting := func(name string) string {
		variable := "npm_config_" + name
		return expandHome(cmp.Or(getenv(variable), getenv(strings.ToUpper(variable)),
			resolver.readSetting(getUserNpmrc(), name), resolver.readSetting(c.npmGlobalConfig, name)))
	}
	c.npmGlobalConfig = getNpmSetting("globalconfig")
	if prefix := cmp.Or(getNpmSetting("prefix"), findNodePrefix()); prefix != "" && c.npmGlobalConfig == "" {
		c.npmGlobalConfig = filepath.Join(prefix, "etc", "npmrc")
	}
	if path := getNpmSetting("cafile"); path != "" { // With this setting, npm ignores NODE_EXTRA_CA_CERTS.
		c.bundleVariables, c.trustedPaths = append(c.bundleVariables, npmCAVariable), append(c.trustedPaths, path)
	}
	c.hasNpmProxy = cmp.Or(getNpmSetting("https-proxy"), getNpmSetting("proxy")) != ""
	c.trustedPaths = removeDuplicates(c.trustedPaths)
	return c
}

// listUserGitConfigs returns the paths of git's system and global configuration files.
func listUserGitConfigs() []string {
	return []string{
		getEnvPath("GIT_CONFIG_SYSTEM", "/etc/gitconfig"), filepath.Join(getUserConfigDir(), "git/config"),
		getEnvPath("GIT_CONFIG_GLOBAL", "~/.gitconfig"),
	}
}

// findNodePrefix returns the directory in which Node.js is installed, or "".
func findNodePrefix() string {
	path, err := findExecutable("node", os.Getenv("PATH"), false)
	if err != nil {
		return ""
	}
	path, _ = filepath.EvalSymlinks(path)
	return filepath.Dir(filepath.Dir(path))
}

// configure writes the CA bundle and npm's configuration to a run directory, and sets the variables in env.
func (c clientSettings) configure(
	env *environment, injector *secretInjector, proxyURL string, dryRun bool,
) (cleanup func(), err error) {
	const bundleFileName, npmFileName = "certificates.pem", "npmrc"
	dir, cleanup, err := createSecretsDir(map[string]string{
		bundleFileName: buildCertificateBundle(injector.authority.certificate.Raw, c.trustedPaths),
		npmFileName:    c.buildNpmConfig(injector.secrets),
	}, dryRun)
	if err != nil {
		return nil, err
	}
	for _, name := range c.bundleVariables {
		env.set(name, filepath.Join(dir, bundleFileName))
	}
	env.remove(strings.ToUpper(npmConfigVariable), strings.ToUpper(npmCAVariable))
	env.set(npmConfigVariable, filepath.Join(dir, npmFileName))
	if c.hasNpmProxy {
		env.set(npmProxyVariable, proxyURL)
	}
	parameters := buildGitParameters(injector.secrets, proxyURL)
	if inherited := os.Getenv(gitParametersVariable); inherited != "" && !env.isRemoved(gitParametersVariable) {
		parameters = inherited + " " + parameters
	}
	env.setVariable(variable{gitParametersVariable, parameters, true})
	return cleanup, nil
}

func createSecretsDir(files map[string]string, dryRun bool) (dir string, cleanup func(), err error) {
	for _, parentDir := range listRunDirParents() {
		if dryRun {
			return filepath.Join(parentDir, runDirPrefix+"NUMBER"), func() {}, nil
		}
		var config shimConfig
		if cleanup, err = config.writeRunDir(parentDir, files); err == nil {
			return config.Run.Directory, cleanup, nil
		}
	}
	return "", nil, newCommandError(
		fmt.Sprintf("cannot create a directory for the CA bundle in %s: %v", os.TempDir(), unwrapCause(err)),
		"set TMPDIR (on Windows, TMP) to a writable directory")
}

// buildGitParameters returns the settings that make git send the placeholders through the proxy. An empty helper
// disables the user's credential helpers for a URL, which would otherwise store the run's credentials.
func buildGitParameters(secrets []*runSecret, proxyURL string) string {
	var parameters []string
	addSetting := func(section, url, name, value string) {
		parameters = append(parameters, fmt.Sprintf("'%s.%s.%s=%s'", section, url, name, value))
	}
	proxy, _ := url.Parse(proxyURL)
	addSetting("credential", "http://"+proxy.Host, "helper", "")
	for _, secret := range slices.Backward(secrets) { // The last setting takes precedence.
		username := cmp.Or(secretServices[secret.name].gitUsername, defaultGitUsername)
		for _, url := range listGitURLs(secret.hosts) {
			addSetting("http", url, "proxy", proxyURL)
			addSetting("credential", url, "username", username)
			addSetting("credential", url, "helper", "")
			addSetting("credential", url, "helper", "!f() { echo password="+secret.placeholder+"; }; f")
		}
	}
	return strings.Join(parameters, " ")
}

// listGitURLs returns git's URL patterns for hosts. In these patterns, a wildcard matches only one DNS label.
func listGitURLs(hosts []hostPort) (urls []string) {
	const maxWildcardLabels = 4
	for _, h := range hosts {
		urls = append(urls, "https://"+h.formatAuthority("https"))
		for extraLabels := 1; extraLabels < maxWildcardLabels && h.isWildcard(); extraLabels++ {
			urls = append(urls, "https://"+strings.Repeat("*.", extraLabels)+h.formatAuthority("https"))
		}
	}
	return urls
}

// buildNpmConfig returns npm's global configuration with the placeholders appended. A variable cannot replace this
// file, because some shells discard a variable whose name contains a URL.
func (c clientSettings) buildNpmConfig(secrets []*runSecret) string {
	content, _ := os.ReadFile(c.npmGlobalConfig)
	config := string(content) + "\n"
	for _, secret := range slices.Backward(secrets) {
		for _, h := range secret.hosts {
			if !h.isWildcard() {
				config += "//" + h.formatAuthority("https") + "/:_authToken=" + secret.placeholder + "\n"
			}
		}
	}
	return config
}
