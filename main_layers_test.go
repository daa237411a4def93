package main

// This file tests the dependency rules between file groups.

import (
	"cmp"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// allowedDependencies maps each file group to the other groups on which it may depend.
var allowedDependencies = map[string]string{
	"base":     "",
	"sys":      "base",
	"api":      "base",
	"provider": "base sys api",
	"proxy":    "base sys api provider",
	"launch":   "base sys provider proxy",
	"cmd":      "base sys provider proxy launch",
}

// groupOverrides maps a file name prefix to its group, for files whose names do not start with the group name.
var groupOverrides = map[string]string{
	"main": "cmd", "models": "cmd", "exec": "launch", "manifest": "launch", "imds": "proxy", "catalog": "provider",
	"prompt": "sys",
}

func splitFileName(file string) []string { return strings.Split(strings.TrimSuffix(file, ".go"), "_") }

func getFileGroup(file string) string {
	prefix := splitFileName(file)[0]
	return cmp.Or(groupOverrides[prefix], prefix)
}

// getFileAPI returns the API that file implements, or "" if file is not specific to one API.
func getFileAPI(file string) string {
	parts := splitFileName(file)
	if parts[0] == "api" && len(parts) > 1 &&
		slices.Contains([]string{"chat", "responses", "messages", "gemini", "ollama", "converse"}, parts[1]) {
		return parts[1]
	}
	return ""
}

func isDependencyAllowed(sourceFile, targetFile string) bool {
	if apiName := getFileAPI(targetFile); apiName != "" {
		// Other files must use the API table in api.go.
		return getFileAPI(sourceFile) == apiName || sourceFile == "api.go"
	}
	return getFileGroup(targetFile) == getFileGroup(sourceFile) ||
		slices.Contains(strings.Fields(allowedDependencies[getFileGroup(sourceFile)]), getFileGroup(targetFile))
}

func TestFileGroupsUseOnlyAllowedDependencies(t *testing.T) {
	names, err := filepath.Glob("*.go")
	requireNoError(t, err)
	fileSet := token.NewFileSet()
	filesByOS, isOSSpecific := map[string][]*ast.File{}, map[string]bool{}
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		if _, isKnown := allowedDependencies[getFileGroup(name)]; !isKnown {
			t.Errorf("the prefix of %s matches no group in allowedDependencies", name)
		}
		file, err := parser.ParseFile(fileSet, name, nil, parser.SkipObjectResolution)
		requireNoError(t, err)
		for _, goos := range []string{"linux", "darwin", "windows"} {
			buildContext := build.Default
			buildContext.GOOS = goos
			if matches, _ := buildContext.MatchFile(".", name); matches {
				filesByOS[goos] = append(filesByOS[goos], file)
			} else {
				isOSSpecific[name] = true
			}
		}
	}

	violations := map[string]bool{}
	for _, files := range filesByOS {
		// Omitting the importer avoids type-checking the dependencies. The resulting errors concern only imported
		// packages, so they are ignored.
		info := &types.Info{Uses: map[*ast.Ident]types.Object{}}
		(&types.Config{Error: func(error) {}}).Check("pks", fileSet, files, info)
		if len(info.Uses) < 1000 {
			t.Fatalf("found %d identifier uses, expected at least 1000", len(info.Uses))
		}
		var osSpecificUses []token.Pos
		for name, object := range info.Uses {
			sourceFile, targetFile := fileSet.Position(name.Pos()).Filename, fileSet.Position(object.Pos()).Filename
			if isOSSpecific[targetFile] {
				osSpecificUses = append(osSpecificUses, name.Pos())
			}
			if targetFile != "" && !isDependencyAllowed(sourceFile, targetFile) {
				violations[sourceFile+" uses "+name.Name+" of "+targetFile] = true
			}
		}
		removePortableBodies(files, osSpecificUses)
	}
	for _, violation := range slices.Sorted(maps.Keys(violations)) {
		t.Error(violation)
	}
}

// removePortableBodies removes the body of each function in files that contains none of osSpecificUses. Such a body
// has the same dependencies on every OS, so a second type check of it is redundant.
func removePortableBodies(files []*ast.File, osSpecificUses []token.Pos) {
	slices.Sort(osSpecificUses)
	for _, file := range files {
		for _, declaration := range file.Decls {
			startIndex, _ := slices.BinarySearch(osSpecificUses, declaration.Pos())
			endIndex, _ := slices.BinarySearch(osSpecificUses, declaration.End())
			if function, isFunction := declaration.(*ast.FuncDecl); isFunction && startIndex == endIndex {
				function.Body = nil
			}
		}
	}
}
