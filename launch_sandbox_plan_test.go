package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// This file tests the sandbox's mount plan.

// parseTestPaths converts space-separated paths. A trailing slash denotes a directory, and a trailing question mark
// denotes a missing path.
func parseTestPaths(paths string) (resolved []resolvedPath) {
	for path := range strings.FieldsSeq(paths) {
		kind := fileKindRegular
		if strings.HasSuffix(path, "/") {
			kind = fileKindDir
		} else if strings.HasSuffix(path, "?") {
			kind = fileKindMissing
		}
		resolved = append(resolved, resolvedPath{path: filepath.Clean(strings.TrimSuffix(path, "?")), kind: kind})
	}
	return resolved
}

func newDefaultSandboxInputs(t *testing.T) sandboxInputs {
	if filepath.Separator != '/' {
		t.Skip("the sandbox uses Unix paths")
	}
	return sandboxInputs{
		workingDir: "/h/p", homeDir: "/h",
		project:   parseTestPaths("/h/p/ /tmp/ /h/p/.git/"),
		private:   parseTestPaths("/h/.agent/ /h/.cache/"),
		shared:    parseTestPaths("/h/.agent/sessions/ /h/.agent/history?"),
		protected: parseTestPaths("/h/.bashrc /h/.profile? /h/p/.git/config /h/p/.git/commondir? /h/.agent/hooks/"),
		checked:   []string{"/h/p/.envrc", "/h/other/.envrc"},
		hidden:    parseTestPaths("/h/.config/pks/ /h/.config/pks/store.key /h/.aws? /h/.agent/login"),
		required:  parseTestPaths("/bin/pks /h/.cache/pks/"),
		redacted:  []pathSubstitute{{resolvedPath: parseTestPaths("/h/p/.env")[0]}},
	}
}

func TestSandboxPlanOmitsRedundantRules(t *testing.T) {
	plan, err := buildSandboxPlan(newDefaultSandboxInputs(t))
	requireNoError(t, err)
	assertEqual(t, "description", strings.ReplaceAll(strings.Join(plan.describe(), "\n"), "the sandbox ", ""),
		`writes /h/.agent/sessions
writes /h/p
writes /tmp
writes privately to /h/.agent
writes privately to /h/.cache
only reads /h/.cache/pks
only reads /h/p/.git/config
redacts keys in /h/p/.env
hides /h/.agent/login
hides /h/.config/pks
checks at exit /h/p/.envrc
checks at exit /h/p/.git/commondir`)
	assertEqual(t, "pinned paths", plan.PinnedPaths, []string{"/h/p/.git"})
}

func TestAllowWriteChangesSandboxPathAccess(t *testing.T) {
	for _, test := range []struct {
		allowed, path string
		expected      accessMode
	}{
		{allowed: "/", path: "/etc/x", expected: accessWritable},
		{allowed: "/", path: "/h/.bashrc", expected: accessReadOnly},
		{allowed: "/", path: "/h/.config/pks/x", expected: accessHidden},
		{allowed: "/", path: "/h/.agent/x", expected: accessPrivate},
		{allowed: "/h/p/.git/", path: "/h/p/.git/config", expected: accessReadOnly},
		{allowed: "/h/p/.git/config", path: "/h/p/.git/config", expected: accessWritable},
		{allowed: "/h/.cache/", path: "/h/.cache/x", expected: accessWritable},
		{allowed: "/h/.cache/", path: "/h/.cache/pks/x", expected: accessReadOnly},
		{allowed: "/h/.cache/big/", path: "/h/.cache/x", expected: accessPrivate},
		{allowed: "/h/.cache/big/", path: "/h/.cache/big/x", expected: accessWritable},
		{allowed: "/h/.agent/", path: "/h/.agent/login", expected: accessHidden},
	} {
		t.Run(test.allowed+" for "+test.path, func(t *testing.T) {
			inputs := newDefaultSandboxInputs(t)
			inputs.allowed = parseTestPaths(test.allowed)
			plan, err := buildSandboxPlan(inputs)
			requireNoError(t, err)
			assertEqual(t, "access", plan.findRule(test.path).Access, test.expected)
			assertEqual(t, "profile is checked", slices.Contains(plan.checkedPaths, "/h/.profile"), test.allowed == "/")
		})
	}
}

func TestSandboxPlanRejectsUnsafePaths(t *testing.T) {
	for _, test := range []struct{ workingDir, allowed, expected string }{
		{workingDir: "/h", expected: "contains your home directory"},
		{workingDir: "/", allowed: "/h/", expected: "contains your home directory"},
		{workingDir: "/h", allowed: "/h/", expected: "<nil>"},
		{workingDir: "/h/.config/pks/a", expected: "which the sandbox hides"},
		{workingDir: "/h/p", allowed: "/h/.config/pks/", expected: "hides it"},
		{workingDir: "/h/p", allowed: "/h/.config/pks/a/", expected: "hides /h/.config/pks"},
		{workingDir: "/h/p", allowed: "/h/p/.env", expected: "redacts keys in it"},
		{workingDir: "/h/p", allowed: "/h/new?", expected: "no such file"},
		{workingDir: "/h/p", allowed: "/h/p/.envrc? /h/p/.envrc?", expected: "<nil>"},
	} {
		t.Run(test.workingDir+" with "+test.allowed, func(t *testing.T) {
			inputs := newDefaultSandboxInputs(t)
			inputs.workingDir, inputs.allowed = test.workingDir, parseTestPaths(test.allowed)
			_, err := buildSandboxPlan(inputs)
			assertContains(t, fmt.Sprint(inputs.checkWorkingDir(), err), test.expected)
			assertEqual(t, "accepted", inputs.checkWorkingDir() == nil && err == nil, test.expected == "<nil>")
		})
	}
}

func TestSandboxPlanIgnoresSymlinksInWritableDirectories(t *testing.T) {
	inputs := newDefaultSandboxInputs(t)
	inputs.temporary = []resolvedPath{{path: "/h/a", kind: fileKindDir, links: []string{"/tmp/mine"}}}
	plan, err := buildSandboxPlan(inputs)
	requireNoError(t, err)
	assertEqual(t, "access", plan.findRule("/h/a").Access, accessReadOnly)
}

func TestFindMountAliases(t *testing.T) {
	newDefaultSandboxInputs(t)
	mounts := parseMountInfo(`1 0 8:1 / / rw
2 1 8:2 /@home /home rw
3 1 8:2 / /mnt/whole\040disk rw
4 1 8:2 /@home/u/.aws/sso /srv/sso rw
5 1 8:2 /@home/other /srv/other rw
`)
	assertEqual(t, "aliases", findMountAliases(mounts, "/home/u/.aws"), []mountAlias{
		{path: "/mnt/whole disk/@home/u/.aws", original: "/home/u/.aws"},
		{path: "/srv/sso", original: "/home/u/.aws/sso"},
	})
}

func TestMergeJSONChanges(t *testing.T) {
	for _, test := range []struct{ name, previous, current, private, expected string }{
		{name: "only private", previous: `{"a":1}`, current: `{"a": 1}`, private: `{}`, expected: `{}`},
		{name: "conflict", previous: `{"a":1}`, current: `{"a":2}`, private: `{"a":3}`, expected: `{"a":2}`},
		{name: "deleted outside", previous: `{"a":1}`, current: `{}`, private: `{"a":1,"b":1}`, expected: `{"b":1}`},
		{
			name: "nested", previous: `{"p":{"a":1}}`, current: `{"p":{"a":2}}`, private: `{"p":{"a":1,"b":[1]}}`,
			expected: `{"p":{"a":2,"b":[1]}}`,
		},
		{name: "invalid private file", previous: `{}`, current: `{"a":1}`, private: `{"b`, expected: `{"a":1}`},
		{name: "null", previous: `{}`, current: `{"a":1}`, private: `null`, expected: `{"a":1}`},
	} {
		t.Run(test.name, func(t *testing.T) {
			merged := mergeJSONChanges([]byte(test.previous), []byte(test.current), []byte(test.private))
			assertEqual(t, "merged", strings.Join(strings.Fields(string(merged)), ""), test.expected)
		})
	}
}
