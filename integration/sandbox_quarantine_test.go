//go:build linux

package integration

// This file tests the quarantine of a protected path that changes its file type or has a background writer.

import (
	"os"
	"regexp"
	"testing"
)

func TestAcceptingQuarantinedChangeReproducesSandboxState(t *testing.T) {
	t.Parallel()
	const setUpScript = `cd project; mkdir -p .claude/skills hooks/dir shared; ln -s shared .codex
		for path in .envrc .claude/settings.json .claude/skills/README hooks/file hooks/dir/a shared/a; do
			echo old >$path
		done
		git add -A; git commit -qm base; git config core.hooksPath hooks`
	const listFiles = `find . -name .git -prune -o -printf '%p %y %l\n' -type f -exec cat {} +| LC_ALL=C sort`
	commandPattern := regexp.MustCompile(`to accept (?:it|the change): (.*)`)
	for name, script := range map[string]string{
		"file to directory":        "rm .envrc; mkdir .envrc; echo new >.envrc/a",
		"nested file to directory": "cd .claude/skills; rm README; mkdir README; echo new >README/a; cd ../..",
		"directory to file":        "rm -r .claude; echo new >.claude",
		"nested directory to file": "rm -r .claude/skills; echo new >.claude/skills",
		"directory to link":        "rm -r .claude; ln -s shared .claude",
		"link to file":             "rm .codex; echo new >.codex",
		"link to directory":        "rm .codex; mkdir .codex; echo new >.codex/a",
		"hook file to directory":   "rm hooks/file; mkdir hooks/file; echo new >hooks/file/a",
		"hook directory to file":   "rm -r hooks/dir; echo new >hooks/dir",
	} {
		t.Run(name+" by command", func(t *testing.T) {
			u := newTestUser(t, getUnprivilegedUID()).setUpProject()
			u.env["SCRIPT"] = "set -e; " + script + "; " + listFiles
			u.runShell(setUpScript).assertSuccess()
			run := u.runShell(`cd project; pks run -q --sandbox sh -c "$SCRIPT"`).assertSuccess()
			assertNotContains(t, run.stderr, "could not be quarantined")
			commands := commandPattern.FindAllStringSubmatch(run.stderr, -1)
			assertEqual(t, "command count; stderr: "+run.stderr, len(commands), 1)
			assertEqual(t, "modified tracked files",
				u.runShell("cd project; git status --porcelain -uno").assertSuccess().stdout, "")
			for _, command := range commands {
				u.runShell(command[1]).assertSuccess()
			}
			assertEqual(t, "files", u.runShell("cd project; "+listFiles).stdout, run.stdout)
		})
		t.Run(name+" at the prompt", func(t *testing.T) {
			u := newTestUser(t, os.Getuid()).setUpProject()
			u.env["SCRIPT"] = "set -e; " + script + "; " + listFiles + " >../files"
			u.runShell(setUpScript).assertSuccess()
			u.startTerminal(`cd project; exec pks run -q --sandbox --allow-write .. sh -c "$SCRIPT"`).
				expectOutput("Accept this change?").sendKeys("y\n").wait()
			assertEqual(t, "files", u.runShell("cd project; "+listFiles).stdout, u.runShell("cat files").stdout)
		})
	}
}

func TestQuarantinedDirectoryIsMovedOutOfAgentSettings(t *testing.T) {
	const setUpScript = "mkdir -p .claude/skills; echo old >.claude/skills/README; git add -A; git commit -qm base"
	var scenarios []sandboxScenario
	for _, name := range []string{"README", "node_modules", "node_modules.from-sandbox"} {
		scenarios = append(scenarios, sandboxScenario{
			name:          name,
			sandboxScript: "cd .claude/skills; rm -f " + name + "; mkdir " + name + "; echo new >" + name + "/SKILL.md",
			verifyScript:  "find .claude -name SKILL.md; grep -rh new .claude*", expectedOutput: "new\n",
			expectedWarnings: []string{"skills/" + name},
		})
	}
	runScenarios(t, setUpScript, scenarios)
}

func TestDirectoryIsQuarantinedIfParentOfProtectedPathIsReadOnly(t *testing.T) {
	u := newTestUser(t, getUnprivilegedUID()).setUpProject()
	u.env["SCRIPT"] = `mkdir -p sub/.claude/skills/node_modules
		echo new >sub/.claude/skills/node_modules/SKILL.md; chmod 555 sub`
	run := u.runShell(`cd project; pks run -q --sandbox sh -c "$SCRIPT"; chmod 755 sub; find sub -name SKILL.md`)
	assertNotContains(t, run.assertSuccess().stderr, "could not be quarantined")
	assertEqual(t, "skill files", run.stdout, "sub/.claude.from-sandbox/SKILL.md\n")
}

func TestProjectIsCheckedAfterBackgroundProcessesExit(t *testing.T) {
	runScenarios(t, "", []sandboxScenario{{
		name:          "background writer",
		sandboxScript: "(while :; do echo x >.envrc; notify written; done) >/dev/null 2>&1 & await written",
		verifyScript:  "ls .envrc*", expectedOutput: ".envrc.from-sandbox\n", expectedWarnings: []string{".envrc"},
	}})
}
