package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
)

// This file prevents pks's helper programs, such as key commands and az, from loading code that a sandbox has
// written. Helper programs run outside the sandbox, including in later launches, so the paths that were writable in a
// sandbox are persisted.

// writablePaths lists paths that are or were writable in a sandbox. The paths contain no symbolic links.
type writablePaths []string

// currentWritablePaths contains the writable paths of this launch's sandbox.
var currentWritablePaths atomic.Pointer[writablePaths]

// searchPathVariables contain lists of directories from which a helper loads code.
var searchPathVariables = []string{"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB"}

func getUserStateDir() string { return expandHome(cmp.Or(getenv("XDG_STATE_HOME"), "~/.local/state")) }

// getSandboxStorageDir returns the directory for sandbox data that persists between runs. The directory is outside
// the cache directory, because one layer of an overlay cannot be inside another.
func getSandboxStorageDir() string { return filepath.Join(getUserStateDir(), "pks", "sandbox") }

// getWritableRecordPath returns the file that lists the stored writablePaths, each followed by NUL.
func getWritableRecordPath() string { return filepath.Join(getSandboxStorageDir(), "writable") }

func loadWritablePaths() writablePaths {
	content, _ := os.ReadFile(getWritableRecordPath())
	paths := strings.FieldsFunc(string(content), func(r rune) bool { return r == 0 })
	if current := currentWritablePaths.Load(); current != nil {
		paths = append(paths, *current...)
	}
	return paths
}

// recordWritablePaths persists paths, and must be called before a sandbox can write to them. A path that contains
// homeDir applies only to this launch, because persisting it would disable every program that the user has installed.
func recordWritablePaths(paths writablePaths, homeDir string) error {
	known, newEntries := loadWritablePaths(), ""
	currentWritablePaths.Store(&paths)
	for _, path := range paths {
		if !known.containsPath(path) && !(writablePaths{path}).containsPath(homeDir) {
			newEntries += path + "\x00"
		}
	}
	if newEntries == "" {
		return nil
	}
	file, err := os.OpenFile(getWritableRecordPath(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(newEntries)
	return cmp.Or(err, file.Close())
}

func (w writablePaths) containsPath(path string) bool {
	return slices.ContainsFunc(w, func(dir string) bool {
		return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
	})
}

// affectsPath reports whether the resolution of path, including its symbolic links, passes through one of w.
func (w writablePaths) affectsPath(path string) bool {
	if len(w) == 0 {
		return false
	}
	if !filepath.IsAbs(path) {
		workingDir, _ := os.Getwd()
		path = workingDir + "/" + path
	}
	const maxLinkCount = 40
	resolved, linkCount := "/", 0
	for path != "" {
		var name string
		name, path, _ = strings.Cut(path, "/")
		next := filepath.Join(resolved, name)
		target, err := os.Readlink(next)
		switch {
		case w.containsPath(next) || linkCount > maxLinkCount:
			return true
		case err != nil:
			resolved = next
		case filepath.IsAbs(target):
			resolved = "/"
			fallthrough
		default:
			path, linkCount = target+"/"+path, linkCount+1
		}
	}
	return false
}

// filterSearchPath removes the directories that w affects from searchPath, which has the format of PATH.
func (w writablePaths) filterSearchPath(searchPath string) string {
	dirs := filepath.SplitList(searchPath)
	safeDirs := slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return w.affectsPath(expandHome(dir)) })
	if len(safeDirs) == len(dirs) {
		return searchPath
	}
	return cmp.Or(strings.Join(safeDirs, ":"), os.DevNull) // An empty value would select the working directory.
}

// findHelper is the equivalent of findExecutable for a helper program of pks. It returns an absolute path.
func findHelper(name, searchPath string) (string, error) {
	writable := loadWritablePaths()
	path, err := findExecutable(name, writable.filterSearchPath(searchPath), false)
	if err != nil {
		if path, _ = findExecutable(name, searchPath, false); path == "" {
			return "", err
		}
	}
	if writable.affectsPath(path) {
		return "", fmt.Errorf("%s is writable from a sandbox, so pks does not execute it", path)
	}
	return filepath.Abs(path)
}

// isolateHelper returns spec with a working directory and search paths that no sandbox can write.
func isolateHelper(spec processSpec) processSpec {
	writable := loadWritablePaths()
	if writable.affectsPath(spec.dir) {
		spec.dir = "/"
	}
	spec.env = slices.Clone(spec.env)
	for i, entry := range spec.env {
		if name, value, _ := strings.Cut(entry, "="); slices.Contains(searchPathVariables, name) {
			spec.env[i] = name + "=" + writable.filterSearchPath(value)
		}
	}
	return spec
}
