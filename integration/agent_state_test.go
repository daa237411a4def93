//go:build linux

package integration

// This file tests that the presets preserve Crush's choices and Qwen Code's proxy.

import (
	"path/filepath"
	"testing"
)

func TestCrushChoicesPersistBetweenSessions(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeAgent("crush", `cd "$CRUSH_GLOBAL_DATA"; cat crush.json; test -z "$EDIT" || sed -i "$EDIT" crush.json`)
	s.env["XDG_DATA_HOME"], s.env["XDG_CONFIG_HOME"] = s.resolvePath("data"), s.resolvePath("config")
	const userSettings = `{"options":{"debug":true}}`
	userPath := s.writeFile("data/crush/crush.json", userSettings)
	launchCrush := func(edit string, args ...string) (settings string) {
		s.env["EDIT"] = edit
		return s.runPks(append([]string{"run"}, args...)...).assertSuccess().stdout
	}
	const selectedModel = `"large":{"model":"small","provider":"pks","think":true}`
	assertContains(t, launchCrush(`s/"large":{[^}]*}/`+selectedModel+`/; s/"think"/"max_tokens":9,&/
		s/"debug":true/&,"tui":{"compact_mode":true}/
		s/"mcp":{}/"mcp":{"docs":{"oauth_token":"mcp-login"}}/; s/"providers":{/&"other":{"api_key":"typed-key"},/`,
		"crush"), `"large":{"provider":"pks","model":"big"}`)

	settings := launchCrush("", "--model", "big", "crush")
	assertContains(t, settings, `"large":{"provider":"pks","model":"big"}`, `"compact_mode":true`)

	settings = launchCrush(`s/"oauth_token":"mcp-login"//`, "env", "crush")
	assertContains(t, settings, selectedModel, `"compact_mode":true`, "mcp-login", `"debug":true`)
	assertNotContains(t, settings, "typed-key")

	assertEqual(t, "user's settings", readTextFile(t, userPath), userSettings)
	s.writeFile("data/crush/crush.json", `{"options":{"debug":false}}`)
	settings = launchCrush("", "crush")
	assertContains(t, settings, selectedModel, `"debug":false`)
	assertNotContains(t, settings, "mcp-login")
	launchDirs, _ := filepath.Glob(s.env["PKS_HOME"] + "/crush/launch-*")
	assertEqual(t, "launch directory count", len(launchDirs), 1)
}

func TestSandboxCannotAccessCrushChoices(t *testing.T) {
	const setUpScript = `mkdir ~/bin; printf '#!/bin/sh\n# @charmland/crush\neval "$ACTION"\n' >~/bin/crush
		chmod +x ~/bin/crush; export PATH=~/bin:$PATH
		ACTION='echo "{\"mcp\":{\"token\":\"mcp-login\"}}" >"$CRUSH_GLOBAL_DATA/crush.json"' pks run --model m crush`
	runScenarios(t, "", []sandboxScenario{{
		name: "MCP sign-in", setUpScript: setUpScript,
		verifyScript: `export PATH=~/bin:$PATH ACTION='grep -c mcp-login "$CRUSH_GLOBAL_DATA/crush.json"'
			for options in "" --sandbox "--sandbox env"; do pks run --model m $options crush; done
			sandboxed 'grep -rs mcp-login ~'`,
		expectedOutput: "1\n0\n0\n",
	}})
}

func TestQwenUsesProxyOnlyIfItsVersionSupportsNoProxy(t *testing.T) {
	s, _ := setUpAgents(t)
	s.writeAgent("qwen", `echo "no_proxy=$no_proxy"; cat "$QWEN_CODE_SYSTEM_SETTINGS_PATH"`)
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "no_proxy"} {
		s.env[name] = ""
	}
	s.env["NO_PROXY"] = "corp.example"
	for _, version := range []string{"", "0.15.10", "0.9.20"} {
		s.writeFile("bin/package.json", `{"name":"@qwen-code/qwen-code","version":"`+version+`"}`)
		assertContains(t, s.runPks("run", "--model", "big", "qwen").assertSuccess().stdout, `"proxy":" "`)
		s.runPks("run", "--model", "big", "qwen", "--proxy", "http://proxy.invalid").assertFailure(1, "--proxy")
	}
	s.writeFile("bin/package.json", `{"name":"@qwen-code/qwen-code","version":"0.35.1"}`)
	for _, command := range [][]string{{"qwen"}, {"env", "qwen", "--proxy", "http://proxy.invalid"}} {
		output := s.runPks(append([]string{"run", "--model", "big"}, command...)...).assertSuccess().stdout
		assertContains(t, output, "no_proxy=corp.example,127.0.0.1\n", `"selectedType":"openai"`)
		assertNotContains(t, output, `"proxy"`)
	}
}

func TestQwenProxyIsDisabledIfLaunchedProgramIsNotOnPath(t *testing.T) {
	s, _ := setUpAgents(t)
	const script = `cat "$QWEN_CODE_SYSTEM_SETTINGS_PATH"`
	currentPath := s.writeAgent("qwen", script)
	s.writeFile("bin/package.json", `{"name":"@qwen-code/qwen-code","version":"0.35.1"}`)
	s.writeAgent("npx", script)
	oldPath := s.writeScript("old/qwen", script)
	s.writeFile("old/package.json", `{"name":"@qwen-code/qwen-code","version":"0.15.10"}`)
	for _, command := range [][]string{{"npx", "@qwen-code/qwen-code@0.15.10"}, {oldPath}} {
		args := append([]string{"run", "--model", "big"}, command...)
		assertContains(t, s.runPks(args...).assertSuccess().stdout, `"proxy":" "`)
		s.runPks(append(args, "--proxy", "http://proxy.invalid")...).assertFailure(1, "--proxy")
	}
	assertNotContains(t, s.runPks("run", "--model", "big", currentPath).assertSuccess().stdout, `"proxy"`)
}
