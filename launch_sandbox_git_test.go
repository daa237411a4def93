package main

import (
	"encoding/binary"
	"os"
	"slices"
	"testing"
)

// This file tests the parsers for git's configuration and index.

func TestParseGitConfigHandlesQuotesCommentsAndSubsections(t *testing.T) {
	const configText = "\ufeff[Core]\r\n\tHooksPath = \"my #hooks\" ; why\r\n" + `[includeIf "gitdir:~/[a]/"] path = a\
b
[submodule "x.y"]
	path = back\\slash # comment
	# ignored = 1
	active
[include]path=last`
	expected := []gitSetting{
		{key: "core.hookspath", value: "my #hooks"},
		{key: "includeif.path", subsection: "gitdir:~/[a]/", value: "ab"},
		{key: "submodule.path", subsection: "x.y", value: `back\slash`},
		{key: "submodule.active", subsection: "x.y", value: "true"},
		{key: "include.path", value: "last"},
	}
	assertEqual(t, "parsed", slices.Collect(parseGitConfig([]byte(configText))), expected)
	assertEqual(t, "formatted and parsed", slices.Collect(parseGitConfig(formatGitConfig(expected))), expected)
}

func TestReadIndexEntriesMatchesFilesAndDirectories(t *testing.T) {
	paths := []string{"a-b", "a.b/c", "a.c", "a/b", "a/c/d", "a0", "ab", "b/a", "c"}
	index := binary.BigEndian.AppendUint32([]byte("DIRC\x00\x00\x00\x02"), uint32(len(paths)))
	for _, path := range paths {
		entry := append(binary.BigEndian.AppendUint16(make([]byte, 60), uint16(len(path))), path...)
		index = slices.Concat(index, entry, make([]byte, 8-len(entry)%8))
	}
	gitDir := t.TempDir()
	requireNoError(t, os.WriteFile(gitDir+"/index", index, 0o600))
	entries, isParsed := readIndexEntries(gitDir, []string{"c", "a.b", "absent", "a"})
	assertEqual(t, "isParsed", isParsed, true)
	assertEqual(t, "entries", entries, []string{"a.b/c", "a/b", "a/c/d", "c"})
}

func TestIsInertGitSetting(t *testing.T) {
	for _, test := range []struct {
		key, value string
		expected   bool
	}{
		{key: "remote.url", value: "git@example.org:a/b", expected: true},
		{key: "remote.url", value: "ssh://[::1]/a", expected: true},
		{key: "remote.url", value: "ext::sh -c a"},
		{key: "remote.uploadpack", value: "a"},
		{key: "submodule.update", value: "!a"},
		{key: "core.fsmonitor", value: "false", expected: true},
		{key: "core.fsmonitor", value: "./a"},
		{key: "color.ui", value: "auto", expected: true},
		{key: "include.path", value: "a"},
		{key: "unknown.key", value: "a"},
	} {
		t.Run(test.key+"="+test.value, func(t *testing.T) {
			assertEqual(t, "inert", isInertGitSetting(gitSetting{key: test.key, value: test.value}), test.expected)
		})
	}
}
