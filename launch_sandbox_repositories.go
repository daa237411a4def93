package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file removes the settings and hooks that can run a program from the git repositories that were created in a
// sandbox.

// inertGitKeys lists the configuration keys that cannot run a program, without their subsections. A key that ends in
// a dot matches its entire section.
var inertGitKeys = strings.Fields(`
	core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.symlinks
	core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath core.sparsecheckout core.longpaths
	core.sparsecheckoutcone core.sharedrepository core.compression core.abbrev core.whitespace core.untrackedcache
	core.commentchar core.trustctime core.preloadindex core.commitgraph core.multipackindex core.excludesfile
	extensions.objectformat extensions.refstorage extensions.worktreeconfig extensions.relativeworktrees
	extensions.partialclone remote.url remote.pushurl remote.fetch remote.push remote.mirror remote.tagopt remote.prune
	remote.prunetags remote.promisor remote.partialclonefilter remote.pushdefault remote.gh-resolved
	remote.skipdefaultupdate remote.followremotehead branch.remote branch.pushremote branch.merge branch.rebase
	branch.description branch.sort branch.autosetupmerge branch.autosetuprebase branch.vscode-merge-base
	submodule.url submodule.active submodule.branch submodule.ignore submodule.recurse user.name user.email
	user.signingkey user.useconfigonly author. committer. color. advice. column. index. pack. feature. status. log.date
	log.decorate push. fetch. pull.rebase pull.ff rebase. rerere. init.defaultbranch commit.gpgsign commit.verbose
	commit.cleanup tag.gpgsign tag.sort gpg.format merge.ff merge.conflictstyle merge.log diff.algorithm diff.renames
	diff.colormoved diff.context gc.auto gc.autodetach gc.pruneexpire gc.reflogexpire maintenance.auto apply. grep.
	i18n. checkout.defaultremote checkout.workers lfs.repositoryformatversion receive.denycurrentbranch
	receive.denynonfastforwards receive.denydeletes http.postbuffer`)

// isInertGitSetting reports whether setting cannot run a program.
func isInertGitSetting(setting gitSetting) bool {
	section, name, _ := strings.Cut(setting.key, ".")
	if strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" || strings.ContainsAny(name, " \t\r[]") {
		return false
	}
	// A URL of the form HELPER::ADDRESS runs the program git-remote-HELPER, and ext:: runs the address.
	if helper, _, hasHelper := strings.Cut(setting.value, "::"); hasHelper && !strings.ContainsAny(helper, "/[ ") {
		return false
	}
	isBuiltInMonitor := setting.key == "core.fsmonitor" && (setting.value == "true" || setting.value == "false")
	return isBuiltInMonitor || slices.Contains(inertGitKeys, setting.key) || slices.Contains(inertGitKeys, section+".")
}

// checkRepositories checks the git directories that are not in the baseline. entries is the result of the scan.
func (c *projectCheck) checkRepositories(entries []string) {
	for _, gitDir := range c.GitDirs {
		c.checkNestedGitDirs(gitDir)
	}
	for _, path := range entries {
		switch name := filepath.Base(path); {
		case name == ".git":
			c.checkDotGit(path)
		case name == "HEAD" && isGitDir(filepath.Dir(path)):
			c.checkGitDir(filepath.Dir(path))
		}
	}
	c.checkGitLinks(c.ProjectRoot)
}

// checkGitLinks checks the repositories that the index of workTreeRoot references, because git status recurses into
// them at any depth.
func (c *projectCheck) checkGitLinks(workTreeRoot string) {
	dirs := c.resolver.findGitDirs(workTreeRoot)
	if dirs == nil || !c.isChangedSinceStart(dirs[0].path+"/index") {
		return
	}
	output, _ := gitRepository{gitDir: dirs[0].path, workTreeRoot: workTreeRoot}.runGit("", "ls-files", "--stage", "-z")
	for line := range strings.SplitSeq(output, "\x00") {
		_, name, _ := strings.Cut(line, "\t")
		if !strings.HasPrefix(line, "160000 ") || !filepath.IsLocal(name) || name == "." {
			continue
		}
		if dotGit := filepath.Join(workTreeRoot, name, ".git"); findLinkedAncestor(dotGit) == "" {
			if !c.predatesRun(dotGit) {
				c.checkDotGit(dotGit)
			}
			c.checkGitLinks(filepath.Dir(dotGit))
		}
	}
}

// predatesRun reports whether the configuration and hooks in the git directory dotGit are older than the run.
func (c *projectCheck) predatesRun(dotGit string) bool {
	hooks, _ := os.ReadDir(dotGit + "/hooks")
	paths := joinPaths(dotGit, "config config.worktree commondir hooks")
	for _, hook := range hooks {
		paths = append(paths, filepath.Join(dotGit, "hooks", hook.Name()))
	}
	return readFileState(dotGit).Mode.IsDir() && !slices.ContainsFunc(paths, c.isChangedSinceStart)
}

func (c *projectCheck) isChangedSinceStart(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && getChangeTime(info).After(c.StartTime)
}

// checkDotGit checks the git directory to which path, a file or directory named .git, resolves.
func (c *projectCheck) checkDotGit(path string) {
	state := readFileState(path)
	if !state.Exists || slices.Contains(c.GitDirs, path) || c.checkedGitDirs[path] {
		return
	}
	if state.Mode.IsDir() {
		c.checkGitDir(path)
		return
	}
	c.checkedGitDirs[path] = true
	target, isGitFile := strings.CutPrefix(string(state.Content), "gitdir: ")
	if !state.IsRead || !isGitFile || !c.checkReferencedGitDir(filepath.Dir(path), target) {
		c.quarantinePath(path, fileState{})
	}
}

// checkReferencedGitDir checks the git directory at target, which is referenced by a file in dir. It returns false if
// target is not a git directory or is outside the project, where pks must not modify files.
func (c *projectCheck) checkReferencedGitDir(dir, target string) bool {
	if target = strings.TrimRight(target, "\r\n"); !filepath.IsAbs(target) {
		target = dir + "/" + target
	}
	gitDir := newPathResolver().resolvePath(target).path
	if !isSubpath(gitDir, c.ProjectRoot) &&
		!slices.ContainsFunc(c.GitDirs, func(known string) bool { return isSubpath(gitDir, known) }) {
		return false
	}
	if !pathExists(gitDir + "/HEAD") {
		return false
	}
	c.checkGitDir(gitDir)
	return true
}

func (c *projectCheck) checkNestedGitDirs(gitDir string) {
	for _, dir := range listNestedGitDirs(gitDir) {
		if info, err := os.Lstat(dir); err == nil && info.IsDir() && findLinkedAncestor(dir) == "" {
			c.checkGitDir(dir)
		}
	}
}

func (c *projectCheck) checkGitDir(dir string) {
	if slices.Contains(c.GitDirs, dir) || c.checkedGitDirs[dir] || c.isUnwritable(dir) {
		return
	}
	c.checkedGitDirs[dir] = true
	makeDirAccessible(dir)
	if state := readFileState(dir + "/commondir"); state.Exists {
		if !state.IsRead || state.isLink() || !c.checkReferencedGitDir(dir, string(state.Content)) {
			c.quarantinePath(dir+"/commondir", fileState{})
		}
	}
	for _, path := range joinPaths(dir, "config config.worktree") {
		if !slices.Contains(c.Allowed, path) {
			c.checkGitConfig(path)
		}
	}
	for path, state := range c.readFiles([]string{dir + "/hooks"}) {
		if filepath.Ext(path) != ".sample" || state.Mode.Type() != 0 {
			c.quarantinePath(path, fileState{})
		}
	}
	c.checkNestedGitDirs(dir)
}

// checkGitConfig rewrites the configuration file at path with only the inert settings, if the file contains any other
// setting.
func (c *projectCheck) checkGitConfig(path string) {
	state := readFileState(path)
	if !state.Exists {
		return
	}
	if !state.IsRead || state.isLink() {
		c.quarantinePath(path, fileState{})
		return
	}
	settings := slices.Collect(parseGitConfig(state.Content))
	inertSettings := slices.DeleteFunc(slices.Clone(settings), func(setting gitSetting) bool {
		isInProject := setting.key == "core.worktree" &&
			isSubpath(newPathResolver().resolvePath(joinIfRelative(filepath.Dir(path), setting.value)).path,
				c.ProjectRoot)
		return !isInProject && !isInertGitSetting(setting)
	})
	if len(inertSettings) < len(settings) || !hasSimpleGitConfigSyntax(state.Content) {
		c.quarantinePath(path, fileState{Exists: true, Mode: 0o644, Content: formatGitConfig(inertSettings)})
	}
}

// hasSimpleGitConfigSyntax reports whether text uses only the syntax that git itself writes, which parseGitConfig and
// git parse identically.
func hasSimpleGitConfigSyntax(text []byte) bool {
	for line := range strings.Lines(string(text)) {
		line = strings.Trim(line, " \t\n")
		isHeader := strings.HasPrefix(line, "[") && strings.Index(line, "]") == len(line)-1
		isSimpleLine := line == "" || isHeader || isLetter(line[0]) || line[0] == '#' || line[0] == ';'
		if !isSimpleLine || strings.HasSuffix(line, `\`) || strings.ContainsAny(line, "\r\x00") {
			return false
		}
	}
	return true
}
