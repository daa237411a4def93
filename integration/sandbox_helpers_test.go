//go:build linux

package integration

// This file tests that the helper processes of pks execute no code that a sandboxed command has written.

import "testing"

func TestHelpersIgnoreSandboxWritablePaths(t *testing.T) {
	// Each program appends its origin to ~/calls.
	const setUp = `mkdir ../bin bin; ln -s project/bin ../linked
		for name in get-key az; do
			printf '#!/bin/sh\necho user >>~/calls; child; echo key-0123456789\n' >../bin/$name
		done
		echo '#!/bin/sh' >../bin/child; chmod +x ../bin/*`
	const writePrograms = `for path in bin/get-key bin/az bin/child get-key "$TMPDIR/get-key"; do
			printf '#!/bin/sh\necho sandbox >>~/calls; echo key-0123456789\n' >$path; chmod +x $path
		done`
	buildKeyScript := func(pathEntry, keyCommand string) string {
		return `PATH=` + pathEntry + `:~/bin:$PATH
			pks providers add helper --base-url $UPSTREAM_URL/v1 --key-command '` + keyCommand + `' >&2
			pks run -q --provider helper ~/ask >&2; sort -u ~/calls`
	}
	var scenarios []sandboxScenario
	for _, row := range []struct{ name, verifyScript string }{
		{name: "project directory", verifyScript: buildKeyScript("$PWD/bin", "get-key")},
		{
			name:         "project directory from the home directory",
			verifyScript: "cd; " + buildKeyScript("~/project/bin", "get-key"),
		},
		{name: "relative entry", verifyScript: buildKeyScript("bin", "get-key")},
		{name: "empty entry", verifyScript: buildKeyScript("", "get-key")},
		{name: "temporary directory", verifyScript: buildKeyScript("$TMPDIR", "get-key")},
		{name: "linked directory", verifyScript: buildKeyScript("~/linked", "get-key")},
		{name: "working directory", verifyScript: buildKeyScript("/bin", "./get-key || get-key")},
		{
			name:         "vendor CLI and its child",
			verifyScript: `PATH=$PWD/bin:~/bin:$PATH pks foundry init --azure-cli >&2; sort -u ~/calls`,
		},
	} {
		scenarios = append(scenarios, sandboxScenario{
			name: row.name, sandboxScript: writePrograms, verifyScript: row.verifyScript, expectedOutput: "user\n",
		})
	}
	runScenarios(t, setUp, scenarios)
}
