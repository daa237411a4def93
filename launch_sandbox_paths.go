package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// This file collects the inputs of the sandbox plan: the relevant paths on this machine, with their symbolic links
// resolved.

// A pathCollector collects sandboxInputs. Unless dryRun is set, it also creates the directories and file copies that
// the mounts require.
type pathCollector struct {
	sandboxInputs
	options sandboxOptions
	dryRun  bool

	projectRoot  string              // projectRoot is the root of the work tree, or else the working directory.
	storageDir   string              // storageDir contains persistent sandbox state.
	privateDirs  []privateDir        // privateDirs contains the details of sandboxInputs.private.
	gitDirs      []string            // gitDirs are the git directories that exist at launch time.
	gitSettings  map[string]string   // gitSettings contains the project's effective git configuration.
	hookDirs     []resolvedPath      // hookDirs are the values of core.hooksPath.
	projectFiles map[string][]string // projectFiles maps each entry of a protected project path to its files.
	variables    []variable          // variables are added to the command's environment.

	resolvedPaths map[string]resolvedPath // The key is the unresolved path.
	visited       map[string]bool         // visited records the paths that were already processed.
	err           error                   // err is the first error that occurred.
}

// newPathCollector returns a collector that has located the project.
func newPathCollector(options sandboxOptions, dryRun bool) (*pathCollector, error) {
	if !isSandboxSupported {
		return nil, errNoSandbox
	}
	s := newPathResolver()
	s.options, s.dryRun = options, dryRun
	var err error
	if s.workingDir, err = syscall.Getwd(); err != nil {
		return nil,
			newSandboxSetupError(fmt.Errorf("the current directory no longer exists: %w", err), changeDirectoryHint)
	}
	s.homeDir, s.allowed = s.resolvePath(expandHome("~")).path, s.resolvePaths(options.allowWrite...)
	s.projectRoot = s.findWorkTreeRoot(s.workingDir)
	// A dotfiles repository does not make the home directory a project.
	if s.projectRoot == "" || isSubpath(s.homeDir, s.projectRoot) {
		s.projectRoot = s.workingDir
	}
	s.storageDir = s.resolvePath(getSandboxStorageDir()).path
	return s, s.checkWorkingDir()
}

// newPathResolver returns a collector that only resolves absolute paths. It caches the results.
func newPathResolver() *pathCollector {
	return &pathCollector{
		resolvedPaths: map[string]resolvedPath{}, visited: map[string]bool{},
		gitSettings: map[string]string{}, projectFiles: map[string][]string{},
	}
}

// collectInputs fills s.sandboxInputs. command is the command to start, runDir is the run directory or "", and
// removedValues are the values of the removed credential variables.
func (s *pathCollector) collectInputs(command []string, runDir string, removedValues []string) error {
	scanner := newProjectScanner(s.projectRoot, getProjectStorageDir(s.storageDir, s.projectRoot))
	scan := startTask(func() ([]string, error) { return scanner.findEntries(!s.dryRun), nil })
	system := findSystemPaths(s.options.noNetwork)
	s.temporary = s.resolvePaths(os.Getenv("TMPDIR"))
	s.project = append(s.resolvePaths(s.projectRoot, "/tmp"), s.findGitDirs(s.projectRoot)...)
	// A nested pks process in the sandbox can use the storage directory, which appears empty.
	s.ephemeral = append(s.ephemeral, s.ensureDir(getSandboxStorageDir()))
	s.addSystemPaths(system)
	s.addCacheDirs()
	s.addAgentPaths(command)
	envFiles := s.addProjectPaths(scan)
	s.addCredentialPaths()
	s.addShellProfiles(removedValues)
	s.addEnvFiles(envFiles)
	s.addSecondMounts(system.mounts)
	executablePath, _ := os.Executable()
	s.required = append(s.resolvePaths(executablePath, runDir), s.ensureDir(getPksCacheDir()))
	if invokedPath, err := findExecutable(os.Args[0], os.Getenv("PATH"), false); err == nil {
		s.protectPaths(invokedPath)
	}
	return s.err
}

// listWritablePaths returns the paths under which the command's writes are visible outside the sandbox.
func (s *pathCollector) listWritablePaths() (paths writablePaths) {
	for _, p := range slices.Concat(s.project, s.allowed, s.shared, s.resolvePaths(os.Getenv("TMPDIR"))) {
		paths = append(paths, p.path)
	}
	return paths
}

func (s *pathCollector) recordError(err error, hints ...string) {
	if s.err == nil {
		s.err = newSandboxSetupError(err, hints...)
	}
}

// resolvePath resolves symbolic links in path as the kernel does, including dangling links.
func (s *pathCollector) resolvePath(path string) resolvedPath {
	if !filepath.IsAbs(path) {
		path = s.workingDir + "/" + path // filepath.Join would incorrectly simplify "link/.." to ".".
	}
	path = strings.TrimRight(path, "/")
	if path == "" {
		return resolvedPath{path: "/", kind: fileKindDir}
	}
	if p, isCached := s.resolvedPaths[path]; isCached {
		return p
	}
	parentPath, name := filepath.Split(path)
	dir := s.resolvePath(parentPath)
	p := resolvedPath{path: filepath.Join(dir.path, name), links: dir.links}
	s.resolvedPaths[path] = p // Caching p before the recursion terminates symbolic link cycles.
	if dir.kind == fileKindDir {
		p = s.inspectPath(p, dir.path)
		s.resolvedPaths[path] = p
	}
	return p
}

func (s *pathCollector) inspectPath(p resolvedPath, dir string) resolvedPath {
	info, err := os.Lstat(p.path)
	switch {
	case errors.Is(err, fs.ErrPermission):
		// Chmod succeeds only for the owner. In that case the command could also change the mode and access paths that
		// the plan does not cover.
		if dirInfo, err := os.Stat(dir); err == nil && os.Chmod(dir, dirInfo.Mode()) == nil {
			s.recordError(fmt.Errorf("cannot access the directory %s", dir), "chmod u+x "+joinShellArguments(dir))
		}
	case err != nil:
	case info.Mode().Type() == fs.ModeSymlink:
		target, _ := os.Readlink(p.path)
		if !filepath.IsAbs(target) {
			target = dir + "/" + target
		}
		resolvedTarget := s.resolvePath(target)
		if resolvedTarget.path == p.path {
			s.recordError(fmt.Errorf("the symbolic link %s points to itself", p.path),
				"correct or remove the symbolic link")
		}
		resolvedTarget.links = slices.Concat(p.links, []string{p.path}, resolvedTarget.links)
		return resolvedTarget
	case info.IsDir():
		p.kind = fileKindDir
	case info.Mode().IsRegular():
		p.kind = fileKindRegular
	default:
		p.kind = fileKindSpecial
	}
	return p
}

// resolvePaths resolves each of paths, skipping empty strings.
func (s *pathCollector) resolvePaths(paths ...string) (resolved []resolvedPath) {
	for _, path := range paths {
		if path != "" {
			resolved = append(resolved, s.resolvePath(expandHome(path)))
		}
	}
	return resolved
}

// ensureDir creates the directory at path if it is missing. If creation fails, the result has kind fileKindMissing.
func (s *pathCollector) ensureDir(path string) resolvedPath {
	p := s.resolvePath(path)
	switch {
	case p.kind != fileKindMissing:
	case s.dryRun:
		p.kind = fileKindDir
		s.resolvedPaths[path] = p
	case os.MkdirAll(p.path, 0o700) == nil:
		clear(s.resolvedPaths)
		p = s.resolvePath(path)
	}
	return p
}

// protectPaths makes paths read-only. For a directory, it also protects the targets of the symbolic links in it, such
// as a hook stored with a project's scripts.
func (s *pathCollector) protectPaths(paths ...string) {
	for _, p := range s.resolvePaths(paths...) {
		s.protected = append(s.protected, p)
		for _, entry := range listDirEntries(p) {
			if entry.Type() == fs.ModeSymlink {
				s.protected = append(s.protected, s.resolvePath(filepath.Join(p.path, entry.Name())))
			}
		}
	}
}

func listDirEntries(p resolvedPath) (entries []fs.DirEntry) {
	if p.kind == fileKindDir {
		entries, _ = os.ReadDir(p.path)
	}
	return entries
}

// readRegularFile returns the content of p only if it is a regular file, because reading a pipe would block the
// launch.
func readRegularFile(p resolvedPath) (content []byte) {
	if p.kind == fileKindRegular {
		content, _ = os.ReadFile(p.path)
	}
	return content
}

func (s *pathCollector) addSystemPaths(system systemPaths) {
	s.masked = slices.DeleteFunc(s.resolvePaths(system.masked...), func(p resolvedPath) bool {
		return p.kind != fileKindSpecial && p.kind != fileKindMissing
	})
	s.hidden = append(s.hidden, s.resolvePaths(system.hidden...)...)
	for _, dir := range system.ephemeral {
		// A program outside the sandbox may create dir during the run.
		s.ephemeral = append(s.ephemeral, s.ensureDir(dir))
	}
	for _, p := range s.resolvePaths(system.userOwnedCopies...) {
		if content := readRegularFile(p); content != nil {
			s.userOwned = append(s.userOwned, pathSubstitute{resolvedPath: p, content: content})
		}
	}
}

// addSecondMounts hides credentials at the other mounts that expose them, such as a bind mount of the home directory.
func (s *pathCollector) addSecondMounts(mounts []mountEntry) {
	inaccessiblePaths := slices.Concat(s.hidden, s.masked, s.resolvePaths(s.storageDir))
	for _, substitute := range slices.Concat(s.redacted, s.copied, s.separate) {
		inaccessiblePaths = append(inaccessiblePaths, substitute.resolvedPath)
	}
	for _, p := range inaccessiblePaths {
		for _, alias := range findMountAliases(mounts, p.path) {
			// Another mount may shadow the alias, and an inaccessible mount requires no rule.
			aliasInfo, err := os.Lstat(alias.path)
			originalInfo, _ := os.Lstat(alias.original)
			if err == nil && os.SameFile(aliasInfo, originalInfo) {
				s.hidden = append(s.hidden, s.resolvePath(alias.path))
			}
		}
	}
}

// getPksCacheDir returns the directory that contains the run directories.
func getPksCacheDir() string { return filepath.Join(getUserCacheDir(), "pks") }

func getUserConfigDir() string { return getEnvPath("XDG_CONFIG_HOME", "~/.config") }
func getUserCacheDir() string  { return getEnvPath("XDG_CACHE_HOME", "~/.cache") }
func getUserDataDir() string   { return getEnvPath("XDG_DATA_HOME", "~/.local/share") }

func isOnPath(name string) bool {
	_, err := findExecutable(name, os.Getenv("PATH"), false)
	return err == nil
}
