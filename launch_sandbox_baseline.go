package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file records the state of a project's protected files when a sandbox starts. Concurrent sandboxes in one
// project share the baseline of the first sandbox, and the last sandbox to exit compares the project with that
// baseline.

// A projectBaseline is stored until the check is complete, so that the next launch can run the check if pks was
// killed.
type projectBaseline struct {
	ProjectRoot  string
	StartTime    time.Time
	CheckedPaths []string             // CheckedPaths are protected, but a sandbox can write them.
	Files        map[string]fileState // Files contains the files that existed under CheckedPaths.
	// Unwritable paths were read-only in every sandbox, so only the user changed them.
	Unwritable []string
	Allowed    []string          // Allowed contains the paths passed to --allow-write.
	GitDirs    []string          // GitDirs are the existing, and thus protected, git directories and .git files.
	References map[string][]byte // References maps a git directory to text that contains its commit IDs.
	HookDirs   []string          // HookDirs are the hook directories in the project, relative to its root.
	Staged     []stagedDir
}

// A stagedDir is a directory of hooks whose changes are in the layer Upper until they are checked.
type stagedDir struct{ Path, Upper string }

// A fileState describes a file. The zero value is a missing file.
type fileState struct {
	Exists  bool
	Mode    fs.FileMode // Mode contains only the file type and permission bits.
	Content []byte      // Content is the target of a symbolic link. It is empty if the file has no readable content.
	IsRead  bool        // IsRead is false for a directory, a special file, and a file above maxCheckedFileBytes.
}

func readFileState(path string) fileState {
	info, err := os.Lstat(path)
	if err != nil {
		return fileState{}
	}
	state := fileState{Exists: true, Mode: info.Mode() & (fs.ModeType | fs.ModePerm)}
	if info.Mode().Type() == fs.ModeSymlink {
		target, err := os.Readlink(path)
		state.Content, state.IsRead = []byte(target), err == nil
	} else if info.Mode().IsRegular() && info.Size() <= maxCheckedFileBytes {
		state.Content, _, err = readUntrustedFile(filepath.Dir(path), filepath.Base(path))
		state.IsRead = err == nil
	}
	return state
}

func (f fileState) isLink() bool { return f.Mode.Type() == fs.ModeSymlink }

// isEquivalent reports whether f and other would have the same effect.
func (f fileState) isEquivalent(other fileState) bool {
	const significantBits = fs.ModeType | 0o100
	return f.Exists == other.Exists && f.IsRead == other.IsRead &&
		f.Mode&significantBits == other.Mode&significantBits &&
		string(f.Content) == string(other.Content)
}

// readFiles returns the state of the files under roots that a sandbox could write.
func (b *projectBaseline) readFiles(roots []string) map[string]fileState {
	files, linkedAncestors := map[string]fileState{}, map[string]string{}
	for _, root := range roots {
		link, isKnown := linkedAncestors[filepath.Dir(root)]
		if !isKnown {
			link = findLinkedAncestor(root)
			linkedAncestors[filepath.Dir(root)] = link
		}
		if link != "" { // The link is not followed, because its target may be any file of the user.
			files[link] = readFileState(link)
			continue
		}
		if _, err := os.Lstat(root); errors.Is(err, fs.ErrPermission) {
			makeAncestorsAccessible(root)
		}
		walkProtectedPath(root, func(path string, info fs.FileInfo) bool {
			if slices.Contains(b.Unwritable, path) || slices.Contains(b.Allowed, path) {
				return false
			}
			if info.IsDir() && !isAtomicDir(path) {
				makeDirAccessible(path) // The command may have used chmod to hide a file.
			} else {
				files[path] = readFileState(path)
			}
			return true
		})
	}
	return files
}

// makeAncestorsAccessible grants the user access to the ancestors of path that the user owns but cannot search.
func makeAncestorsAccessible(path string) {
	if dir := filepath.Dir(path); dir != path {
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrPermission) {
			makeAncestorsAccessible(dir)
			makeDirAccessible(dir)
		}
	}
}

// A projectSession contains the locks with which one sandbox shares the baseline of its project.
type projectSession struct {
	storageDir     string   // storageDir is specific to the project.
	mutex          *os.File // mutex is locked while a sandbox is added to or removed from the baseline.
	sharedLockFile *os.File // Each running sandbox has a shared lock on this file.
}

func (p *projectSession) getBaselinePath() string { return filepath.Join(p.storageDir, "baseline") }

// lockProject blocks other sandboxes from updating the baseline until unlock is called. If no sandbox is running in the
// project and a baseline is stored, it checks the project and returns the quarantined changes.
func lockProject(storageDir string) (p *projectSession, changes []quarantinedChange, err error) {
	p = &projectSession{storageDir: storageDir}
	if p.mutex, err = lockStorageFile(filepath.Join(storageDir, "lock")); err != nil {
		return nil, nil, err
	}
	if p.sharedLockFile, err = openStorageFile(filepath.Join(storageDir, "running")); err != nil {
		p.mutex.Close()
		return nil, nil, err
	}
	var baseline projectBaseline
	if tryLockFile(p.sharedLockFile) && readRecord(p.getBaselinePath(), &baseline) == nil {
		changes = checkProject(&baseline, storageDir)
		os.Remove(p.getBaselinePath())
		removeTree(filepath.Join(storageDir, "staged"))
	}
	return p, changes, nil
}

func (p *projectSession) unlock() { p.mutex.Close() }

// checkProjectIfIdle performs the check of lockProject for a caller that starts no sandbox.
func checkProjectIfIdle(storageDir string) ([]quarantinedChange, error) {
	p, changes, err := lockProject(storageDir)
	if err == nil {
		p.sharedLockFile.Close()
		p.unlock()
	}
	return changes, err
}

// registerSandbox adds the paths of plan to the baseline, and sets the layers of its staged directories.
func (p *projectSession) registerSandbox(s *pathCollector, plan *launchPlan) error {
	var unwritable []string
	for _, rule := range plan.Rules {
		if rule.Access != accessWritable && !rule.IsMissing {
			unwritable = append(unwritable, rule.Path)
		}
	}
	b := &projectBaseline{}
	newPaths := plan.checkedPaths
	if readRecord(p.getBaselinePath(), b) != nil {
		b = &projectBaseline{
			ProjectRoot: s.projectRoot, StartTime: time.Now(), Unwritable: unwritable,
			GitDirs: removeDuplicates(s.gitDirs), References: readReferences(s.gitDirs),
		}
		for _, dir := range s.hookDirs {
			if name, isInProject := strings.CutPrefix(dir.path, s.projectRoot+"/"); isInProject {
				b.HookDirs = append(b.HookDirs, name)
			}
		}
	} else {
		newPaths = b.mergeSandbox(newPaths, unwritable)
	}
	for _, allowed := range s.allowed {
		b.Allowed = append(b.Allowed, allowed.path)
	}
	files := b.readFiles(newPaths)
	maps.Copy(files, b.Files)
	b.Files, b.CheckedPaths = files, append(b.CheckedPaths, newPaths...)
	var err error
	for i, rule := range plan.Rules {
		if rule.Access == accessStaged {
			dir := filepath.Join(p.storageDir, "staged", rand.Text())
			layers := overlayDirs{Upper: dir + "/upper", Work: dir + "/work"}
			err = cmp.Or(err, os.MkdirAll(layers.Upper, 0o700), os.MkdirAll(layers.Work, 0o700))
			plan.Rules[i].Overlay, b.Staged = layers, append(b.Staged, stagedDir{Path: rule.Path, Upper: layers.Upper})
		}
	}
	return cmp.Or(err, lockFileShared(p.sharedLockFile), writeRecord(p.getBaselinePath(), b))
}

// mergeSandbox updates b.Unwritable for a new sandbox, and returns the paths whose state must be recorded now. Those
// are the paths that the running sandboxes could not write, or did not protect.
func (b *projectBaseline) mergeSandbox(checkedPaths, unwritable []string) (newPaths []string) {
	scanner, protectedPaths := newProjectScanner(b.ProjectRoot, ""), listProtectedProjectPaths()
	isUnder := func(roots []string, path string) bool {
		return slices.ContainsFunc(roots, func(root string) bool { return isSubpath(path, root) })
	}
	for _, path := range checkedPaths {
		isScanned := slices.ContainsFunc(protectedPaths, func(protectedPath string) bool {
			dir, hasSuffix := strings.CutSuffix(path, "/"+protectedPath)
			return hasSuffix && scanner.isInRange(dir)
		})
		// A running sandbox may have created the path. The check detects the path by its name, or in its repository.
		if !isScanned && !isUnder(b.CheckedPaths, path) && !strings.Contains(path, "/.git/") {
			newPaths = append(newPaths, path)
		}
	}
	var remainingUnwritable []string
	for _, path := range b.Unwritable {
		if slices.Contains(unwritable, path) || !isUnder(checkedPaths, path) {
			remainingUnwritable = append(remainingUnwritable, path)
		} else {
			newPaths = append(newPaths, path)
		}
	}
	b.Unwritable = remainingUnwritable
	return newPaths
}

// unregisterSandbox removes this sandbox from the project's baseline. If no other sandbox is running in the project, it
// checks the project.
func (p *projectSession) unregisterSandbox() ([]quarantinedChange, error) {
	p.sharedLockFile.Close()
	return checkProjectIfIdle(p.storageDir)
}

// checkInterruptedProjects checks the projects that contain dir and in which pks was killed during a sandboxed run.
func checkInterruptedProjects(dir string) (changes []quarantinedChange) {
	for ; filepath.IsAbs(dir); dir = filepath.Dir(dir) {
		session := projectSession{storageDir: getProjectStorageDir(getSandboxStorageDir(), dir)}
		if pathExists(session.getBaselinePath()) {
			projectChanges, _ := checkProjectIfIdle(session.storageDir)
			changes = append(changes, projectChanges...)
		}
		if dir == filepath.Dir(dir) {
			break
		}
	}
	return changes
}
