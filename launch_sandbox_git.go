package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file locates a work tree's git repository and the files in it that can make git run a program. It parses git's
// files directly, because starting git would dominate the launch time.

// findWorkTreeRoot returns the root of the work tree that contains dir, or "".
func (s *pathCollector) findWorkTreeRoot(dir string) string {
	for s.findGitDirs(dir) == nil {
		if dir == "/" {
			return ""
		}
		dir = filepath.Dir(dir)
	}
	return dir
}

// findGitDirs returns the git directory of a work tree and, for a linked work tree, the common git directory.
func (s *pathCollector) findGitDirs(workTreeRoot string) []resolvedPath {
	gitDir := s.resolvePath(filepath.Join(workTreeRoot, ".git"))
	if target, isGitFile := strings.CutPrefix(string(readRegularFile(gitDir)), "gitdir:"); isGitFile {
		gitDir = s.resolvePath(joinIfRelative(workTreeRoot, strings.TrimSpace(target)))
	}
	if s.resolvePath(gitDir.path+"/HEAD").kind == fileKindMissing {
		return nil
	}
	dirs := []resolvedPath{gitDir}
	if target := readRegularFile(s.resolvePath(gitDir.path + "/commondir")); target != nil {
		dirs = append(dirs, s.resolvePath(joinIfRelative(gitDir.path, strings.TrimSpace(string(target)))))
	}
	// These directories become writable, so they are accepted only if they have the layout of a git repository.
	commonDir := dirs[len(dirs)-1].path
	if s.resolvePath(commonDir+"/objects").kind != fileKindDir || s.resolvePath(commonDir+"/refs").kind != fileKindDir {
		return nil
	}
	return dirs
}

func joinIfRelative(dir, path string) string {
	if path = expandHome(path); filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}

func (s *pathCollector) isFirstVisit(path string) bool {
	defer func() { s.visited[path] = true }()
	return !s.visited[path]
}

// protectWorkTree protects the git configuration and hooks of workTreeRoot, if that directory is a work tree.
func (s *pathCollector) protectWorkTree(workTreeRoot string) {
	dotGit := s.resolvePath(filepath.Join(workTreeRoot, ".git"))
	if !s.isFirstVisit(workTreeRoot + "/.git/") {
		return
	}
	for _, file := range listUserGitConfigs() {
		s.protectGitConfig(file, workTreeRoot)
	}
	switch dotGit.kind {
	case fileKindMissing:
		return
	case fileKindDir:
		s.protectGitDir(dotGit, workTreeRoot)
	default:
		s.protected = append(s.protected, dotGit)
	}
	s.gitDirs = append(s.gitDirs, filepath.Join(workTreeRoot, ".git"))
	for _, dir := range s.findGitDirs(workTreeRoot) {
		s.protectGitDir(dir, workTreeRoot)
	}
	for setting := range parseGitConfig(readRegularFile(s.resolvePath(workTreeRoot + "/.gitmodules"))) {
		if setting.key == "submodule.path" && filepath.IsLocal(setting.value) {
			s.protectWorkTree(s.resolvePath(filepath.Join(workTreeRoot, setting.value)).path)
		}
	}
}

// isGitDir reports whether git would accept dir as a git directory, such as a bare repository.
func isGitDir(dir string) bool {
	return pathExists(dir+"/HEAD") &&
		(pathExists(dir+"/commondir") || pathExists(dir+"/objects") && pathExists(dir+"/refs"))
}

func pathExists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// protectGitDir protects the hooks and configuration in dir. workTreeRoot is the root of its work tree, or "" if
// unknown.
func (s *pathCollector) protectGitDir(dir resolvedPath, workTreeRoot string) {
	if !s.isFirstVisit(dir.path + "\x00" + workTreeRoot) {
		return
	}
	s.gitDirs = append(s.gitDirs, dir.path)
	for _, link := range dir.links {
		s.protected = append(s.protected, s.resolvePath(link+"/config"))
	}
	if s.resolvePath(dir.path+"/objects").kind == fileKindDir && isUnderAnyPath(s.project, dir.path) {
		s.ensureDir(dir.path + "/hooks") // A mount cannot protect a directory that does not exist.
	}
	s.protectPaths(joinPaths(dir.path, "hooks commondir")...)
	for _, file := range joinPaths(dir.path, "config config.worktree") {
		s.protectGitConfig(file, workTreeRoot)
	}
	for _, nestedDir := range listNestedGitDirs(dir.path) {
		s.protectGitDir(s.resolvePath(nestedDir), "")
	}
	// Protect the .git file of a linked work tree, which may be inside this work tree.
	if gitFilePath := strings.TrimSpace(string(readRegularFile(s.resolvePath(dir.path + "/gitdir")))); gitFilePath !=
		"" {
		if p := s.resolvePath(joinIfRelative(dir.path, gitFilePath)); p.kind == fileKindRegular {
			s.protected, s.gitDirs = append(s.protected, p), append(s.gitDirs, p.path)
		}
	}
}

// listNestedGitDirs returns the git directories of the linked work trees and the submodules of gitDir.
func listNestedGitDirs(gitDir string) (dirs []string) {
	// The search is recursive, because a submodule name may contain slashes.
	for parents := joinPaths(gitDir, "worktrees modules"); len(parents) > 0; parents = parents[1:] {
		entries, _ := os.ReadDir(parents[0])
		for _, entry := range entries {
			switch dir := filepath.Join(parents[0], entry.Name()); {
			case pathExists(dir + "/HEAD"), isRegularFile(dir + "/config"):
				dirs = append(dirs, dir)
			case entry.IsDir():
				parents = append(parents, dir)
			}
		}
	}
	return dirs
}

// protectGitConfig protects file and the paths that file references. It follows every include directive, including
// conditional directives.
func (s *pathCollector) protectGitConfig(file, workTreeRoot string) {
	p := s.resolvePath(file)
	if !s.isFirstVisit(p.path + "\x00" + workTreeRoot) {
		return
	}
	s.protected = append(s.protected, p)
	for setting := range parseGitConfig(readRegularFile(p)) {
		key, value := setting.key, setting.value
		if workTreeRoot == s.projectRoot {
			s.gitSettings[key] = value
		}
		switch {
		case value == "":
		case key == "include.path", key == "includeif.path":
			s.protectGitConfig(joinIfRelative(filepath.Dir(file), value), workTreeRoot)
		case key == "core.worktree" && workTreeRoot == "":
			s.protectWorkTree(s.resolvePath(joinIfRelative(filepath.Dir(file), value)).path)
		case workTreeRoot == "":
		case key == "core.hookspath":
			// Husky's hooks in the directory "_" run the scripts in the parent directory.
			hooksDir := strings.TrimSuffix(filepath.Clean(joinIfRelative(workTreeRoot, value)), "/_")
			s.hookDirs = append(s.hookDirs, s.resolvePath(hooksDir))
		case key == "core.fsmonitor" && strings.Contains(value, "/"):
			s.protectPaths(joinIfRelative(workTreeRoot, value))
		}
	}
}

// addGitDefaults configures git to work without storing an upstream branch in repositories whose configuration is
// read-only.
func (s *pathCollector) addGitDefaults() {
	defaultsFile, conditionsFile := s.storageDir+"/git-defaults", s.storageDir+"/git-config"
	defaults, conditions := "[branch]\nautoSetupMerge = false\n", ""
	if slices.Contains([]string{"", "simple"}, s.gitSettings["push.default"]) {
		defaults += "[push]\ndefault = current\n"
	}
	escapePattern := strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, "\n", "?").Replace
	for _, dir := range s.gitDirs {
		if s.resolvePath(dir+"/config").kind != fileKindRegular || s.isAllowed(dir+"/config", dir+"/config") {
			continue
		}
		for _, pattern := range []string{escapePattern(dir), escapePattern(dir) + "/worktrees/"} {
			conditions += "[includeIf " + quoteGitValue("gitdir:"+pattern) + "]\npath = " +
				quoteGitValue(defaultsFile) + "\n"
		}
	}
	if conditions == "" {
		return
	}
	for path, content := range map[string]string{defaultsFile: defaults, conditionsFile: conditions} {
		file := resolvedPath{path: path, kind: fileKindRegular}
		s.generated = append(s.generated, pathSubstitute{resolvedPath: file, content: []byte(content)})
	}
	parameter := "'include.path=" + strings.ReplaceAll(conditionsFile, "'", `'\''`) + "'"
	s.variables = append(s.variables, variable{name: gitParametersVariable, value: parameter})
}
