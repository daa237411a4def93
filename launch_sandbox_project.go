package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file determines how each protected path of the project is protected. Git cannot replace a mount point, so a file
// that git tracks is writable, and is checked when the run ends. Every other existing file is read-only.

// maxSeparateMounts limits the mount count for a directory without tracked files. A directory that exceeds the limit
// has a single read-only mount.
const maxSeparateMounts = 32

// maxCheckedFileBytes limits the size of a file whose content is stored in a baseline. A larger file is read-only.
const maxCheckedFileBytes = 8 << 20

func getProjectStorageDir(storageDir, projectRoot string) string {
	return filepath.Join(storageDir, "projects", getStorageName(projectRoot))
}

// addProjectPaths protects the project's repositories and settings, and returns the paths of its .env files. scan
// yields the result of projectScanner.findEntries.
func (s *pathCollector) addProjectPaths(scan *task[[]string]) (envFiles []string) {
	protectedPaths := listProtectedProjectPaths()
	s.protectWorkTree(s.projectRoot)
	entries, _ := scan.wait(context.Background())
	for dir := s.workingDir; ; dir = filepath.Dir(dir) { // These directories may exceed the scan depth.
		for _, path := range protectedPaths {
			s.addCheckedPath(filepath.Join(dir, path))
		}
		for _, entry := range listDirEntries(s.resolvePath(dir)) {
			entries = append(entries, filepath.Join(dir, entry.Name()))
		}
		if dir == s.projectRoot {
			break
		}
	}
	for _, path := range entries {
		dir, name := filepath.Dir(path), filepath.Base(path)
		if isEnvFileName(name) {
			envFiles = append(envFiles, path)
		}
		switch {
		case name == ".git":
			s.protectWorkTree(dir)
		case name == "HEAD" && isGitDir(dir):
			s.protectGitDir(s.resolvePath(dir), "")
		}
		for _, protectedPath := range expandProtectedEntry(path, protectedPaths) {
			s.addCheckedPath(protectedPath)
		}
	}
	s.protectUntrackedFiles()
	s.addGitDefaults()
	return envFiles
}

// expandProtectedEntry returns the protected paths at or under the directory entry path. The settings that packages
// contain are exempt, because a package manager must be able to replace them.
func expandProtectedEntry(path string, protectedPaths []string) (paths []string) {
	if strings.Contains(path, "/node_modules/") {
		return nil
	}
	for _, protectedPath := range protectedPaths {
		if hasPathPrefix(protectedPath, filepath.Base(path)) {
			paths = append(paths, filepath.Join(filepath.Dir(path), protectedPath))
		}
	}
	return paths
}

// isAllowed reports whether --allow-write specifies path, or an ancestor of path within the protected path root.
func (s *pathCollector) isAllowed(path, root string) bool {
	return slices.ContainsFunc(s.allowed, func(p resolvedPath) bool {
		return isSubpath(path, p.path) && isSubpath(p.path, root)
	})
}

// addCheckedPath protects the project's file or directory at path, and the targets of the symbolic links in it.
func (s *pathCollector) addCheckedPath(path string) {
	root := s.resolvePath(path)
	isInAgentDir := isUnderAnyPath(s.private, root.path) && !isUnderAnyPath(s.private, s.projectRoot)
	if isInAgentDir || s.isAllowed(root.path, root.path) || !s.isFirstVisit("check\x00"+path) {
		return
	}
	s.checked = append(s.checked, path)
	if isSubpath(s.projectRoot, root.path) ||
		!isUnderAnyPath(slices.Concat(s.project, s.temporary, s.allowed), root.path) {
		return
	}
	s.checked = append(s.checked, root.path)
	walkProtectedPath(root.path, func(path string, info fs.FileInfo) bool {
		switch {
		case s.isAllowed(path, root.path):
			return false
		case info.Mode().Type() == fs.ModeSymlink:
			s.addCheckedPath(path)
		case info.Mode().IsRegular() && info.Size() <= maxCheckedFileBytes:
			entryName, _, _ := strings.Cut(strings.TrimPrefix(path[len(root.path):], "/"), "/")
			entry := filepath.Join(root.path, entryName)
			s.projectFiles[entry] = append(s.projectFiles[entry], path)
		case !info.IsDir() || isAtomicDir(path):
			s.protected = append(s.protected, s.resolvePath(path))
		}
		return true
	})
}

// isAtomicDir reports whether the directory at path is protected and quarantined as a single unit, because it is large,
// or because its files are executed regardless of their names.
func isAtomicDir(path string) bool {
	return slices.Contains([]string{"node_modules", ".bashrc.d", ".git"}, filepath.Base(path))
}

// walkProtectedPath calls visit for root and each file and directory under it, and descends where visit returns true.
// It omits quarantined files, and the directory in which an agent creates work trees.
func walkProtectedPath(root string, visit func(path string, info fs.FileInfo) bool) {
	var walk func(path string)
	walk = func(path string) {
		info, err := os.Lstat(path)
		if err != nil || info.IsDir() && path == root+"/worktrees" || isQuarantined(path, info) ||
			!visit(path, info) || !info.IsDir() || isAtomicDir(path) {
			return
		}
		entries, _ := os.ReadDir(path)
		for _, entry := range entries {
			walk(filepath.Join(path, entry.Name()))
		}
	}
	walk(root)
}

// protectUntrackedFiles makes the untracked protected files read-only, and stages the writes to tracked hook
// directories.
func (s *pathCollector) protectUntrackedFiles() {
	var candidates []string
	for entry := range s.projectFiles {
		candidates = append(candidates, entry)
	}
	for _, dir := range s.hookDirs {
		if isSubpath(dir.path, s.projectRoot) {
			candidates = append(candidates, dir.path)
		}
	}
	tracked := s.listTrackedFiles(candidates)
	hasTrackedFile := func(path string) bool {
		return slices.ContainsFunc(tracked, func(file string) bool { return isSubpath(file, path) })
	}
	for entry, files := range s.projectFiles {
		if len(files) > maxSeparateMounts && !hasTrackedFile(entry) {
			files = []string{entry}
		}
		for _, file := range files {
			if _, isTracked := slices.BinarySearch(tracked, file); !isTracked {
				s.protected = append(s.protected, s.resolvePath(file))
			}
		}
	}
	for _, dir := range s.hookDirs {
		// Git may create a missing directory when it switches branches.
		isMissing := dir.kind == fileKindMissing && isSubpath(dir.path, s.projectRoot) &&
			pathExists(filepath.Dir(dir.path))
		if isMissing || dir.kind == fileKindDir && hasTrackedFile(dir.path) && dir.path != s.projectRoot {
			s.staged = append(s.staged, s.ensureDir(dir.path))
		}
		s.protectPaths(append(dir.links, dir.path)...)
	}
}

// listTrackedFiles returns the sorted paths of the files that git tracks at or under paths.
func (s *pathCollector) listTrackedFiles(paths []string) (tracked []string) {
	namesByWorkTree := map[string][]string{}
	for _, path := range paths {
		if root := s.findWorkTreeRoot(filepath.Dir(path)); root != "" && s.err == nil {
			name, _ := filepath.Rel(root, path)
			namesByWorkTree[root] = append(namesByWorkTree[root], name)
		}
	}
	for root, names := range namesByWorkTree {
		entries, err := gitRepository{gitDir: s.findGitDirs(root)[0].path, workTreeRoot: root}.listIndexEntries(names)
		if err != nil && err != errGitNotFound {
			s.recordError(fmt.Errorf("cannot determine whether git tracks %s: %w", filepath.Join(root, names[0]), err),
				"git -C "+joinShellArguments(root)+" status prints the cause")
		}
		for _, name := range entries {
			tracked = append(tracked, filepath.Join(root, name))
		}
	}
	slices.Sort(tracked)
	return tracked
}

// isTracked reports whether git tracks p, or any file in p if it is a directory.
func (s *pathCollector) isTracked(p resolvedPath) bool {
	return p.kind != fileKindMissing && len(s.listTrackedFiles([]string{p.path})) > 0
}
