package main

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file checks a project against its baseline after the last sandbox has exited. A change to a protected file is
// retained if git could have produced it from the commits that existed before the run. Any other change is
// quarantined.

// A projectCheck is the state of one check.
type projectCheck struct {
	*projectBaseline
	resolver       *pathCollector
	histories      map[string]*workTreeHistory // The key is the root of a work tree.
	checkedGitDirs map[string]bool
	roots          []string // roots are the protected paths, including those created during the run.
	changes        []quarantinedChange
}

// checkProject quarantines the changes since baseline that could run outside the sandbox, and returns them.
func checkProject(baseline *projectBaseline, storageDir string) []quarantinedChange {
	c := &projectCheck{
		projectBaseline: baseline, resolver: newPathResolver(),
		histories: map[string]*workTreeHistory{}, checkedGitDirs: map[string]bool{},
	}
	scanner := newProjectScanner(c.ProjectRoot, storageDir)
	scanner.restoresAccess = true
	entries := slices.DeleteFunc(scanner.findEntries(true), c.isUnwritable)
	roots, protectedPaths := slices.Clone(c.CheckedPaths), listProtectedProjectPaths()
	for _, entry := range entries {
		roots = append(roots, expandProtectedEntry(entry, protectedPaths)...)
		// A new work tree uses the project's core.hooksPath.
		if filepath.Base(entry) == ".git" && !slices.Contains(c.GitDirs, entry) && isRegularFile(entry) {
			for _, hookDir := range c.HookDirs {
				roots = append(roots, filepath.Join(filepath.Dir(entry), hookDir))
			}
		}
	}
	c.roots = removeDuplicates(roots)
	files := c.readFiles(c.roots)
	for path := range c.Files {
		if _, wasRead := files[path]; wasRead || slices.Contains(c.Allowed, path) {
			continue
		}
		if state := readFileState(path); !state.Exists || state.Mode.IsDir() || findLinkedAncestor(path) != "" {
			files[path] = fileState{}
		}
	}
	maps.DeleteFunc(files, func(path string, state fileState) bool { return state.isEquivalent(c.Files[path]) })
	// The repositories are checked first, because the remaining steps run git in them.
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if slices.ContainsFunc(c.GitDirs, func(gitDir string) bool { return isSubpath(path, gitDir) }) {
			c.quarantinePath(path, c.Files[path])
			delete(files, path)
		}
	}
	c.checkRepositories(entries)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		// If an ancestor of path was quarantined, path is missing or resolves through a restored link.
		wasMoved := !c.Files[path].Exists && (!pathExists(path) || findLinkedAncestor(path) != "")
		if !wasMoved && !c.isTrusted(path, files[path], c.Files[path]) {
			c.quarantinePath(path, c.Files[path])
		}
	}
	for _, dir := range c.Staged {
		c.checkStagedDir(dir.Path, dir.Upper)
	}
	return c.changes
}

// isUnwritable reports whether path is in a directory of the project that no sandbox could write.
func (c *projectCheck) isUnwritable(path string) bool {
	return slices.ContainsFunc(c.Unwritable, func(dir string) bool {
		return isSubpath(path, dir) && !isSubpath(c.ProjectRoot, dir)
	})
}

// isTrusted reports whether the file at path is allowed to change from the fileState before to the fileState after.
func (c *projectCheck) isTrusted(path string, after, before fileState) bool {
	if !after.Exists && c.isDirRemoved(path) {
		return true
	}
	history := c.findHistory(path)
	if history == nil {
		return false
	}
	name, _ := filepath.Rel(history.workTreeRoot, path)
	switch {
	case !after.Exists:
		return history.isDeletionCommitted(name) || history.isStashedAddition(name, before)
	case !after.IsRead:
		return false
	case after.isEquivalent(c.Files[filepath.Join(c.ProjectRoot, name)]) && !after.isLink():
		return true // Agents copy local settings to a new work tree.
	case !history.isCommitted(name, after):
		return !after.isLink() && history.isCleanMerge(name, after.Content, before)
	case after.isLink():
		return c.isLinkTargetCommitted(path, string(after.Content), history)
	}
	return true
}

// isDirRemoved reports whether the directory that the protected file at path configured no longer exists.
func (c *projectCheck) isDirRemoved(path string) bool {
	for _, protectedPath := range listProtectedProjectPaths() {
		if dir, _, found := strings.CutLast(path+"/", "/"+protectedPath+"/"); found && !pathExists(dir) {
			return true
		}
	}
	return false
}

// isLinkTargetCommitted reports whether the content of target, to which the committed symbolic link at the path link
// resolves, cannot have been written by the sandbox.
func (c *projectCheck) isLinkTargetCommitted(link, target string, history *workTreeHistory) bool {
	p := newPathResolver().resolvePath(joinIfRelative(filepath.Dir(link), target))
	if !isSubpath(p.path, history.workTreeRoot) {
		return !isSubpath(p.path, c.ProjectRoot) && !isSubpath(p.path, "/tmp") &&
			!slices.ContainsFunc(p.links, func(link string) bool { return isSubpath(link, c.ProjectRoot) })
	}
	for path, state := range c.readFiles([]string{p.path}) {
		name, _ := filepath.Rel(history.workTreeRoot, path)
		if state.isLink() || !state.isEquivalent(c.Files[path]) && !history.isCommitted(name, state) {
			return false
		}
	}
	return true
}

// findHistory returns the history of the work tree that contains path, or nil. A repository that was created during the
// run has no commits that predate the run, so the project's repository is used instead.
func (c *projectCheck) findHistory(path string) *workTreeHistory {
	root := c.resolver.findWorkTreeRoot(filepath.Dir(path))
	if history, isCached := c.histories[root]; isCached || root == "" {
		return history
	}
	c.histories[root] = nil
	for _, candidate := range []string{root, c.ProjectRoot} {
		if dirs := c.resolver.findGitDirs(candidate); dirs != nil && c.References[dirs[len(dirs)-1].path] != nil {
			repository := gitRepository{gitDir: dirs[0].path, workTreeRoot: root}
			c.histories[root] = newWorkTreeHistory(repository, c.References[dirs[len(dirs)-1].path])
			break
		}
	}
	return c.histories[root]
}

// checkStagedDir applies the trusted changes in the overlay layer upperDir to hostDir, and quarantines the other
// changes.
func (c *projectCheck) checkStagedDir(hostDir, upperDir string) {
	makeDirAccessible(upperDir)
	entries, _ := os.ReadDir(upperDir)
	for _, entry := range entries {
		path, stagedPath := filepath.Join(hostDir, entry.Name()), filepath.Join(upperDir, entry.Name())
		before, after := readFileState(path), readFileState(stagedPath)
		if info, err := entry.Info(); err == nil && isWhiteout(info) {
			filepath.WalkDir(path, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && !entry.IsDir() && c.isTrusted(path, fileState{}, fileState{}) &&
					c.isStateCommitted(path) {
					os.Remove(path)
				}
				return nil
			})
			continue
		}
		switch {
		case entry.IsDir() && (!before.Exists || before.Mode.IsDir()):
			c.checkStagedDir(path, stagedPath)
		case !after.IsRead:
			c.changes = append(c.changes, saveStagedFile(path, stagedPath, before))
		case after.isEquivalent(before):
		case c.isTrusted(path, after, before) && writeFileState(path, after) == nil:
		default:
			c.changes = append(c.changes, saveRejectedContent(path, before, after))
		}
	}
}

// isStateCommitted reports whether the current content of path can be recovered from a commit.
func (c *projectCheck) isStateCommitted(path string) bool {
	history := c.findHistory(path)
	if history == nil {
		return false
	}
	name, _ := filepath.Rel(history.workTreeRoot, path)
	return history.isCommitted(name, readFileState(path))
}

// quarantinePath saves the file at path under another name, and replaces the file with restored.
func (c *projectCheck) quarantinePath(path string, restored fileState) {
	root := path
	for dir := path; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if slices.Contains(c.roots, dir) && !isSubpath(c.ProjectRoot, dir) {
			root = dir
		}
	}
	change := quarantineFile(path, root, restored)
	// If a file or link replaced a directory, the deletion of the directory's files is part of that change.
	for i, parent := range c.changes {
		if change.err == nil && !change.rejected.Exists && parent.rejected.Exists && isSubpath(path, parent.path) {
			c.changes[i].restored = readFileState(parent.path)
			return
		}
	}
	c.changes = append(c.changes, change)
}
