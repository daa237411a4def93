package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file lists the paths that each sandboxed agent shares with the host. Every other write to the agent's
// directories is private, so a file that a later release of the agent reads requires no entry here.

// An agentProfile describes the files and the login of one agent. Lists in a string are separated by spaces.
type agentProfile struct {
	name         string
	dirs         []agentDir
	stateFiles   []string // stateFiles are JSON files outside dirs. The sandbox uses a copy of each.
	daemonDirs   []string // daemonDirs contain the sockets of a daemon that would run commands on the host.
	projectPaths string   // projectPaths define settings, hooks or MCP servers in a project.

	loginVariables string // loginVariables contain the token of the agent's login.
	loginHosts     string // loginHosts are required to use and refresh the agent's login.
	// subscriptionMarker occurs in the login file if the login is a subscription, not an API key.
	subscriptionMarker string
	// commandMarker occurs in the login file once for each command that the agent would run to obtain a key.
	commandMarker string
}

// An agentDir is a directory of an agent. The other fields are lists of paths relative to path.
type agentDir struct {
	path        string
	shared      string // shared are transcripts, history and memories. A directory ends in a slash; * matches a name.
	logins      string // logins are hidden, unless --agent-login is set.
	credentials string // credentials are always hidden.
	stateLogins string // stateLogins are also state files, so the sandbox uses a copy without the login.
	separate    string // separate directories may contain keys or sockets, so the sandbox replaces them.
	// sessionDatabase contains permissions as well as sessions, so it is private. The host's version never replaces
	// the sandbox's version.
	sessionDatabase string
}

func listAgentProfiles() []agentProfile {
	dataDir, stateDir := getUserDataDir(), getUserStateDir()
	piDir, piPrefix := getPiDir(), ""
	if piDir == expandHome("~/.pi/agent") { // Extensions also write to the parent directory.
		piDir, piPrefix = filepath.Dir(piDir), "agent/"
	}
	return []agentProfile{
		{
			name: "claude",
			dirs: []agentDir{
				{
					path: getClaudeDir(), shared: "projects/ agent-memory/ history.jsonl", logins: ".credentials.json",
					separate: "shell-snapshots session-env backups daemon",
				},
				{path: stateDir + "/claude"},
			},
			stateFiles:   []string{filepath.Join(getEnvPath("CLAUDE_CONFIG_DIR", "~"), ".claude.json")},
			daemonDirs:   []string{fmt.Sprint("/tmp/cc-daemon-", os.Getuid())},
			projectPaths: ".claude .mcp.json", loginVariables: "CLAUDE_CODE_OAUTH_TOKEN",
			subscriptionMarker: "claudeAiOauth",
			loginHosts:         "api.anthropic.com console.anthropic.com claude.ai claude.com *.claude.com",
		},
		{
			name: "codex",
			dirs: []agentDir{{
				path:   getCodexDir(),
				shared: "sessions/ archived_sessions/ memories/ history.jsonl session_index.jsonl",
				logins: "auth.json", credentials: ".credentials.json", separate: "shell_snapshots app-server-control",
			}},
			daemonDirs:   []string{fmt.Sprint("/tmp/codex-daemon-", os.Getuid())},
			projectPaths: ".codex", loginVariables: "CODEX_ACCESS_TOKEN", subscriptionMarker: `_token"`,
			loginHosts: "chatgpt.com *.chatgpt.com auth.openai.com api.openai.com",
		},
		{
			name: "gemini",
			dirs: []agentDir{{
				path:        getGeminiDir(), // tmp/bin contains programs.
				shared:      "tmp/*/chats/ tmp/*/memory/ tmp/*/logs.json tmp/*/shell_history tmp/*/.project_root",
				logins:      "oauth_creds.json google_accounts.json gemini-credentials.json",
				credentials: "mcp-oauth-tokens.json",
			}},
			projectPaths: ".gemini", loginVariables: "GOOGLE_CLOUD_ACCESS_TOKEN", subscriptionMarker: `_token"`,
			loginHosts: "cloudcode-pa.googleapis.com oauth2.googleapis.com www.googleapis.com accounts.google.com",
		},
		{
			name: "opencode",
			dirs: []agentDir{
				{
					path: dataDir + "/opencode", logins: "auth.json", credentials: "mcp-auth.json",
					sessionDatabase: "opencode.db",
				},
				{path: getOpencodeStateDir(), shared: "prompt-history.jsonl"},
				{path: getOpencodeConfigDir()},
			},
			projectPaths: ".opencode opencode.json opencode.jsonc", subscriptionMarker: `"oauth"`,
			commandMarker: "wellknown",
			loginHosts:    "opencode.ai *.opencode.ai models.dev " + multiVendorLoginHosts,
		},
		{
			name: "pi",
			dirs: []agentDir{{
				path: piDir, shared: piPrefix + "sessions/", credentials: piPrefix + "mcp-auth.json",
				logins: piPrefix + "auth.json", stateLogins: piPrefix + "auth.json",
			}},
			projectPaths: ".pi", subscriptionMarker: `"oauth"`, commandMarker: `"!`,
			loginVariables: "ANTHROPIC_OAUTH_TOKEN", loginHosts: multiVendorLoginHosts,
		},
		{
			name: "copilot",
			dirs: []agentDir{{
				path: getCopilotDir(), shared: "session-state/ command-history-state.json",
				credentials: "providers.json mcp-oauth-config", stateLogins: "config.json",
			}},
			projectPaths:   ".github/hooks .github/copilot .github/extensions .github/mcp.json .mcp.json",
			loginVariables: "COPILOT_GITHUB_TOKEN GH_TOKEN GITHUB_TOKEN", subscriptionMarker: `"login"`,
			loginHosts: copilotLoginHosts,
		},
		{
			name: "qwen",
			dirs: []agentDir{{
				path: getQwenDir(), shared: "projects/ memories/ tmp/*/logs.json tmp/*/shell_history",
				logins: "oauth_creds.json subscription_credentials.json", credentials: "mcp-oauth-tokens.json",
			}},
			projectPaths: ".qwen", subscriptionMarker: "token", loginHosts: "*.qwen.ai *.dashscope.aliyuncs.com",
		},
		{
			name: "crush",
			dirs: []agentDir{
				{path: getCrushDataDir(), stateLogins: "crush.json"}, {path: getCrushConfigDir()},
			},

			projectPaths: "crush.json .crush.json crushrc .crushrc .crush/crush.json .crush/plugins",
			loginHosts:   "*.charm.land *.charm.sh " + copilotLoginHosts, subscriptionMarker: "refresh_token",
		},
		{
			name: "goose",
			dirs: []agentDir{
				{path: getGooseDir("data", "XDG_DATA_HOME", "~/.local/share"), shared: "sessions/"},
				{path: getGooseDir("state", "XDG_STATE_HOME", "~/.local/state"), shared: "history.txt"},
				{
					path: getGooseConfigDir(), shared: "memory/",
					logins: "secrets.yaml chatgpt_codex/tokens.json githubcopilot/info.json gemini_oauth/tokens.json",
				},
			},
			projectPaths: ".goose .agents", loginHosts: multiVendorLoginHosts,
		},
		{
			name: "aider", dirs: []agentDir{{path: expandHome("~/.aider"), credentials: "oauth-keys.env"}},
			projectPaths: ".aider.conf.yml",
		},
	}
}

const (
	copilotLoginHosts     = "github.com api.github.com *.githubcopilot.com"
	multiVendorLoginHosts = "api.anthropic.com platform.claude.com chatgpt.com auth.openai.com " + copilotLoginHosts
)

// findAgentProfile returns the profile of the agent name, or an empty profile.
func findAgentProfile(name string) agentProfile {
	for _, profile := range listAgentProfiles() {
		if profile.name == name {
			return profile
		}
	}
	return agentProfile{}
}

// listProtectedProjectPaths returns the relative paths of the project files that direnv or an agent
// executes automatically.
func listProtectedProjectPaths() []string {
	paths := []string{".envrc"}
	for _, profile := range listAgentProfiles() {
		paths = append(paths, strings.Fields(profile.projectPaths)...)
	}
	return removeDuplicates(paths)
}

// addAgentPaths adds the paths of every agent, because any command may start any agent. It creates files only for
// the agents that are on PATH or in command.
func (s *pathCollector) addAgentPaths(command []string) {
	for _, profile := range listAgentProfiles() {
		isInCommand := slices.ContainsFunc(command, func(arg string) bool {
			return filepath.Base(arg) == profile.name || slices.ContainsFunc(agents, func(a agent) bool {
				return a.name == profile.name && a.npmPackage != "" && strings.HasPrefix(arg, a.npmPackage)
			})
		})
		mayStart := isInCommand || isOnPath(profile.name)
		for _, dir := range profile.dirs {
			s.addAgentDir(profile, dir, mayStart)
		}
		for _, path := range profile.stateFiles {
			if mayStart && !isUnderAnyPath(s.private, s.resolvePath(path).path) {
				s.ensureFile(path, emptyJSONObject)
			}
			s.addFileCopy(path, profile.name == s.options.loginAgent, removeAPIKeyField)
		}
		for _, dir := range profile.daemonDirs {
			s.ephemeral = append(s.ephemeral, s.ensureDir(dir))
		}
	}
}

func (s *pathCollector) addAgentDir(profile agentProfile, dir agentDir, mayStart bool) {
	if mayStart {
		s.ensureDir(dir.path)
	}
	root, usesLogin := s.resolvePath(dir.path), profile.name == s.options.loginAgent
	details := privateDir{
		Shared: strings.Fields(dir.shared), CommandMarker: profile.commandMarker, SessionDatabase: dir.sessionDatabase,
		Credentials: strings.Fields(dir.logins + " " + dir.credentials + " " + dir.stateLogins),
	}
	s.addCredentials(joinPaths(dir.path, dir.credentials)...)
	if usesLogin {
		details.Logins = strings.Fields(dir.logins)
	}
	for _, name := range removeDuplicates(strings.Fields(dir.logins + " " + dir.stateLogins)) {
		switch path := filepath.Join(dir.path, name); {
		case slices.Contains(details.Logins, name):
		case slices.Contains(strings.Fields(dir.stateLogins), name) && (usesLogin || pathExists(path)):
			if s.exposeIfAllowed(s.resolvePath(path)) {
				continue
			}
			s.addFileCopy(path, usesLogin, func([]byte) []byte { return []byte(signedOutState[filepath.Base(name)]) })
		default:
			s.addCredentials(path)
		}
	}
	if root.kind != fileKindDir {
		s.protectPaths(dir.path)
		return
	}
	s.addPrivateDir(root, details)
	for _, name := range details.Shared {
		path := filepath.Join(root.path, name)
		switch {
		case strings.Contains(name, "*"):
			continue // These paths, and those that do not exist yet, are exported when the run ends.
		case mayStart && strings.HasSuffix(name, "/"):
			s.ensureDir(path)
		case !strings.HasSuffix(name, "/") && filepath.Ext(name) == ".json":
			continue // The agent replaces this file by renaming, which fails on a mount point.
		}
		s.shared = append(s.shared, s.resolvePath(path))
	}
	for _, p := range s.resolvePaths(joinPaths(root.path, dir.separate)...) {
		if p.kind == fileKindDir {
			source := s.ensureDir(filepath.Join(s.storageDir, "separate", getStorageName(p.path)))
			s.separate = append(s.separate, pathSubstitute{resolvedPath: p, source: source.path})
		}
	}
	s.protectLinkTargets(root, 2)
}

// protectLinkTargets protects the targets of the symbolic links in dir, to the given depth, because a dotfiles
// repository that contains them may be the project.
func (s *pathCollector) protectLinkTargets(dir resolvedPath, depth int) {
	for _, entry := range listDirEntries(dir) {
		path := filepath.Join(dir.path, entry.Name())
		switch {
		case slices.ContainsFunc(s.shared, func(p resolvedPath) bool {
			return p.path == path || slices.Contains(p.links, path)
		}):
		case entry.Type() == fs.ModeSymlink:
			if target := s.resolvePath(path); !isSubpath(s.projectRoot, target.path) {
				s.protectPaths(path)
			}
		case entry.IsDir() && depth > 1 && slices.Contains(linkedAgentDirs, entry.Name()):
			s.protectLinkTargets(s.resolvePath(path), depth-1)
		}
	}
}

// linkedAgentDirs lists the subdirectories of an agent's directory whose entries users commonly link to a repository.
var linkedAgentDirs = strings.Fields("agent agents commands extensions hooks plugin plugins prompts rules skills")
