//go:build linux

package integration

// This file tests the shared, private and hidden paths in a sandbox's home directory, and runs that use no API key.

import (
	"os"
	"testing"
)

func TestSandboxIsolatesWritesToAgentDirectories(t *testing.T) {
	runScenarios(t, "mkdir -p ~/.claude/dir ~/.gemini ~/.cache/tool; echo host >~/.claude/dir/file", []sandboxScenario{
		{
			name: "new, changed and deleted files", setUpScript: "touch ~/.claude/deleted",
			sandboxScript:  "cd ~/.claude; echo new >new; echo changed >dir/file; rm deleted",
			verifyScript:   "ls ~/.claude; cat ~/.claude/dir/file; sandboxed 'cd ~/.claude; ls; cat new dir/file'",
			expectedOutput: "deleted\ndir\nhost\ndir\nnew\nnew\nchanged\n",
		},
		{
			name: "recreated directory", sandboxScript: "rm -r ~/.claude/dir",
			verifyScript:   "sandboxed 'mkdir ~/.claude/dir; touch ~/.claude/dir/new'; sandboxed 'ls ~/.claude/dir'",
			expectedOutput: "new\n",
		},
		{
			name: "shared paths that did not exist",
			sandboxScript: `cd; mkdir -p .claude/projects/a .gemini/tmp/a/chats .gemini/tmp/bin
				touch .claude/projects/a/session .claude/history.jsonl .gemini/tmp/a/chats/session .gemini/tmp/bin/rg`,
			verifyScript: "cd; find .claude .gemini -type f | LC_ALL=C sort",
			expectedOutput: ".claude/dir/file\n.claude/history.jsonl\n.claude/projects/a/session\n" +
				".gemini/tmp/a/chats/session\n",
		},
		{
			name: "host change", sandboxScript: "echo private >~/.claude/dir/file",
			verifyScript: `echo newer >~/.claude/dir/file; sandboxed 'cat ~/.claude/dir/file'
				cat ~/.local/state/pks/sandbox/replaced/*/dir/file`,
			expectedOutput: "newer\nprivate\n",
		},
		{
			name:                 "host change during the run",
			sandboxScript:        "echo private >~/.claude/dir/file; notify written; await changed",
			concurrentHostScript: "await written; echo newer >~/.claude/dir/file; notify changed",
			verifyScript:         "sandboxed 'cat ~/.claude/dir/file'", expectedOutput: "newer\n",
		},
		{
			name: "JSON state file", setUpScript: `echo '{"a":1,"b":1}' >~/.gemini/state.json`,
			sandboxScript: `echo '{"a":2,"b":1,"c":1}' >~/.gemini/state.json`,
			verifyScript:  `echo '{"a":1,"b":2}' >~/.gemini/state.json; sandboxed 'tr -d " \n" <~/.gemini/state.json'`,

			expectedOutput: `{"a":2,"b":2,"c":1}`,
		},
		{
			name: "session database", setUpScript: "mkdir -p ~/.local/share/opencode",
			sandboxScript: "echo private >~/.local/share/opencode/opencode.db",
			verifyScript: `echo host | tee ~/.local/share/opencode/opencode.db >~/.local/share/opencode/opencode.db-wal
				sandboxed 'cat ~/.local/share/opencode/*'`,
			expectedOutput: "private\n",
		},
		{
			name: "concurrent sandboxes",
			sandboxScript: "mkdir -p ~/.cache/tool/a/b; touch ~/.cache/tool/a/b/1; chmod -R a-w " +
				"~/.cache/tool/a; notify " +
				"written; await ended",
			concurrentHostScript: "await written; sandboxed 'mkdir -p ~/.cache/tool/a/b; touch ~/.cache/tool/a/b/2'; " +
				"notify ended",
			verifyScript: "ls ~/.cache/tool; sandboxed 'ls ~/.cache/tool/a/b'", expectedOutput: "1\n2\n",
		},
		{
			name: "symlink replaces a shared directory", sandboxScript: "ln -s ~/project ~/.claude/projects",
			verifyScript: "mkdir ~/.claude/projects; sandboxed 'touch ~/.claude/projects/a; ls'; ls " +
				"~/.claude/projects",
			expectedOutput: "a\n",
		},
		{
			name:          "settings linked to the project",
			setUpScript:   "touch settings; ln -s ~/project/settings ~/.claude/settings.json",
			sandboxScript: "test -w settings || echo read-only", expectedOutput: "read-only\n",
		},
	})
}

// An overlay cannot be the upper layer of another overlay, so this test forces the sandbox to use its fallback.
func TestSandboxWorksWithoutOverlays(t *testing.T) {
	u := newProjectUser(t)
	u.writeFile(".claude/settings.json", "host\n")
	u.writeFile(".claude/.credentials.json", "login\n")
	u.env["SCRIPT"] = "cd ~/.claude; cat settings.json .credentials.json new; echo x >settings.json; echo new >new"
	result := u.runShell(`mkdir lower upper work state; export XDG_STATE_HOME=~/state; unshare -rm sh -c '
		mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr overlay state || exit 77
		cd project; pks run --sandbox sh -c "$SCRIPT"; pks run --sandbox sh -c "$SCRIPT"; cat ~/.claude/*'`)
	if result.exitCode == 77 {
		t.Skip("overlayfs is unavailable")
	}
	assertEqual(t, "stdout", result.assertSuccess("overlayfs is unavailable").stdout, "host\nhost\nnew\nhost\n")
}

func TestSandboxHidesOtherServicesCredentials(t *testing.T) {
	const createCredentials = `cd; mkdir -p .ssh .config/gh .docker .kube .cargo .cache/huggingface .aws .m2 .gradle
		for path in .netrc .git-credentials .pypirc .config/gh/hosts.yml .docker/config.json .kube/config .aws/config \
			.aws/credentials .cargo/credentials.toml .cache/huggingface/token .ssh/id_a .ssh/id_a.pub .ssh/known_hosts
		do echo dummy >$path; done; echo 'PRIVATE KEY dummy' >.ssh/deploy
		printf 'fund=false\n//a/:_authToken=dummy\n//b/:_authToken=${B}\n' >.npmrc
		echo '<id>a</id><password>dummy</password>' >.m2/settings.xml
		printf 'a=1\nrepoPassword = dummy\n' >.gradle/gradle.properties; cd project`
	const listVisible = "cd; grep -rl dummy . 2>/dev/null | LC_ALL=C sort"
	runScenarios(t, createCredentials, []sandboxScenario{
		{name: "default", sandboxScript: listVisible, expectedOutput: "./.ssh/id_a.pub\n./.ssh/known_hosts\n"},
		{
			name: "settings remain", sandboxScript: "cd; cat .npmrc .m2/settings.xml .gradle/gradle.properties",
			expectedOutput: "fund=false\n//b/:_authToken=${B}\n<id>a</id><password>[hidden]</password>\na=1\n" +
				"repoPassword = [hidden]\n",
		},
		{
			name: "allow-read", options: "--allow-read ~/.npmrc --allow-read ~/.aws/config --allow-read ~/.cargo",
			sandboxScript:  "test -w ~/.cargo/credentials.toml && exit 1; " + listVisible,
			expectedOutput: "./.aws/config\n./.cargo/credentials.toml\n./.npmrc\n./.ssh/id_a.pub\n./.ssh/known_hosts\n",
		},
		{
			name: "allow-read of the store", options: "--allow-read ~/.config", sandboxScript: "ls ~/.config/pks",
			verifyScript:   "pks run --allow-read ~/.config/pks true 2>&1 | grep -c 'always hidden'",
			expectedOutput: "1\n",
		},
		{
			name:        "replaced or created on the host",
			setUpScript: "rm ~/.pypirc",
			sandboxScript: "notify started; await replaced; retry '! grep -q dummy ~/.netrc ~/.pypirc'; ls " +
				"~/.pypirc | wc -l",
			concurrentHostScript: "await started; echo dummy | tee ~/new ~/.pypirc; mv ~/new ~/.netrc; notify replaced",

			expectedOutput: "1\n",
		},
		{
			name: "token file of serve",
			setUpScript: `pks serve --echo --token-file ~/token >~/tmp/serve 2>&1 & retry 'grep -q PKS_URL ~/tmp/serve'
				kill $!; wait`,
			sandboxScript: "wc -c <~/token", expectedOutput: "0\n",
		},
		{
			name: "second mount",
			verifyScript: `mkdir ~/tmp/second; unshare -rm sh -c 'mount --bind ~ ~/tmp/second
				pks run -q --sandbox cat ~/tmp/second/.netrc ~/tmp/second/.aws/config ~/tmp/second/.ssh/known_hosts'`,
			expectedOutput: "dummy\n",
		},
		{
			name: "value that is not a known key", setUpScript: "echo DB_PASSWORD=postgres >.env.example; git add -A",
			verifyScript: "DB_PASSWORD=postgres pks run --sandbox sh -c 'echo $DB_PASSWORD; cat .env.example' 2>&1",
			expectedOutput: "pks: the sandbox removed these variables: DB_PASSWORD " +
				"(use --keep-env NAME to retain a variable)\n\n" +
				"DB_PASSWORD=postgres\n",
		},
	})
}

func TestSandboxIsolatesProcesses(t *testing.T) {
	runScenarios(t, "", []sandboxScenario{
		{
			name:          "background process",
			sandboxScript: "setsid flock lock sh -c 'touch locked; sleep 300' & retry 'test -e locked'",
			verifyScript:  "flock -n lock echo ended", expectedOutput: "ended\n",
		},
		{
			name:         "signal to the process group",
			verifyScript: "sandboxed 'kill -KILL 0; exit 137' 2>/dev/null; echo $?", expectedOutput: "137\n",
		},
		{
			name:           "vsock",
			sandboxScript:  "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)' 2>&1 | grep -o 'not permitted'",
			expectedOutput: "not permitted\n",
		},
		{
			name: "JVM options",
			verifyScript: `JAVA_TOOL_OPTIONS='-Xmx1g -Dhttp.proxyPassword=a' pks run -q --allow-host a.invalid ` +
				`printenv JAVA_TOOL_OPTIONS | cut -d' ' -f1,2`,

			expectedOutput: "-Xmx1g -Dhttp.proxyHost=127.0.0.1\n",
		},
	})
}

func TestSandboxExposesOnlySelectedAgentLogin(t *testing.T) {
	const createLogins = `mkdir -p ~/.claude ~/.codex ~/.pi/agent ~/bin
		echo '"claudeAiOauth"' >~/.claude/.credentials.json
		echo codex >~/.codex/auth.json; echo {} >~/.pi/agent/auth.json
		for name in claude pi; do printf '#!/bin/sh\neval "$1"\n' >~/bin/$name; chmod +x ~/bin/$name; done`
	runScenarios(t, createLogins, []sandboxScenario{
		{
			name: "only the selected login is visible",
			verifyScript: `CLAUDE_CODE_OAUTH_TOKEN=token GH_TOKEN=other pks run --agent-login --sandbox ~/bin/claude \
				'cat ~/.claude/.cred* ~/.codex/auth.json; echo $CLAUDE_CODE_OAUTH_TOKEN $GH_TOKEN $OPENAI_BASE_URL'`,
			expectedOutput: "\"claudeAiOauth\"\ntoken\n",
		},
		{
			name: "refresh",
			verifyScript: `pks run --agent-login --sandbox ~/bin/claude 'cd ~/.claude; echo {} >new
				mv new .credentials.json'
				cat ~/.claude/.credentials.json; rm ~/.claude/.credentials.json
				sandboxed 'ls -A ~/.claude | grep cred'`,
			expectedOutput: "{}\n",
		},
		{
			name: "login that would run a command",
			verifyScript: `echo '{"a":{"key":"\u0021a"}}' >new
				pks run --agent-login --sandbox ~/bin/pi 'cp new ~/.pi/agent/auth.json' 2>&1 | grep -c 'not saved'
				cat ~/.pi/agent/auth.json`,
			expectedOutput: "1\n{}\n",
		},
		{
			name:           "vendor's hosts",
			verifyScript:   "pks run --agent-login --no-network ~/bin/claude 'echo $HTTPS_PROXY'",
			expectedOutput: "http://127.0.0.1:31280\n",
		},
	})
}

func TestAgentLoginIsSuggestedAndValidated(t *testing.T) {
	s := newTestEnvironment(t)
	agent := s.writeScript("claude", "echo ran")
	s.writeFile(".claude/.credentials.json", `{"claudeAiOauth": {}}`)
	s.runSubtest("agent without a provider", func(t *testing.T, s *testEnvironment) {
		assertNotContains(t,
			s.runPks("run", "--sandbox", agent).assertFailure(exitFailure, "--agent-login").stderr, "--echo")
	})
	for _, option := range []string{"--model=m", "--provider=openai", "--max-cost=1", "--budget=1/day", "--log=log"} {
		s.runSubtest("agent login with "+option, func(t *testing.T, s *testEnvironment) {
			s.runPks("run", "--agent-login", option, agent).assertFailure(exitUsage, "cannot meter")
		})
	}
	s.runSubtest("agent login of another program", func(t *testing.T, s *testEnvironment) {
		s.runPks("run", "--agent-login", "true").assertFailure(exitUsage, "--preset")
	})
	s.runSubtest("agent login ignores defaults", func(t *testing.T, s *testEnvironment) {
		s.runShell("PKS_MODEL=m PKS_BUDGET=invalid pks run --agent-login ./claude").
			assertSuccess("ignores PKS_MODEL, PKS_BUDGET")
	})
	s.runSubtest("unused subscription", func(t *testing.T, s *testEnvironment) {
		s.runShell("ANTHROPIC_API_KEY=key pks run ./claude").
			assertSuccess("billed to the provider's API key", "--agent-login")
	})
}

func TestSandboxRequiresNoProvider(t *testing.T) {
	u := newTestUser(t, os.Getuid()).setUpProject()
	u.env["PKS_HOME"] = u.resolvePath("empty")
	assertEqual(t, "stdout", u.runInSandbox("", "echo url=$PKS_URL; ! touch ~/a").assertSuccess().stdout, "url=\n")
}
