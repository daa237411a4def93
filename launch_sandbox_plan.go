package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// This file builds the sandbox plan, which has one rule for each path in sandboxInputs. It makes no system calls.

// sandboxInputs lists the paths that require a rule in the sandbox plan.
type sandboxInputs struct {
	workingDir, homeDir string

	allowed   []resolvedPath // allowed are the paths of --allow-write.
	readable  []resolvedPath // readable are the paths of --allow-read, and the credentials under them.
	project   []resolvedPath // project are the working directory or its work tree, its git directories, and /tmp.
	temporary []resolvedPath // temporary are $TMPDIR and the directories of file copies.
	shared    []resolvedPath // shared are the agents' transcripts, histories and memories.

	// protected lists automatically executed paths. Each is read-only or, if it is missing, checked at exit.
	protected []resolvedPath
	checked   []string       // checked lists automatically executed paths that git must be able to write.
	required  []resolvedPath // The pks binary and the run directory must be readable, even inside a cache directory.

	hidden, masked, private, staged, ephemeral       []resolvedPath
	redacted, userOwned, generated, copied, separate []pathSubstitute
}

// A resolvedPath is a path with its symbolic links resolved.
type resolvedPath struct {
	path  string // path contains no symbolic link.
	kind  fileKind
	links []string // links lists the symbolic links that were followed.
}

type fileKind int

const (
	fileKindMissing fileKind = iota
	fileKindRegular
	fileKindDir
	fileKindSpecial // The file is a socket, device or pipe.
)

// A pathSubstitute is a path whose content in the sandbox comes from another path (source) or from memory (content).
type pathSubstitute struct {
	resolvedPath
	source  string
	content []byte
}

// A mountRequest requests an access mode for a path. Several requests may refer to the same path.
type mountRequest struct {
	pathSubstitute
	access          accessMode
	isExplicit      bool // If set, an option requested the access.
	exposesHostPath bool // If set, the host path is visible even inside a replaced directory.
}

// A launchPlan is a sandboxPlan with the paths that pks checks when the run ends.
type launchPlan struct {
	sandboxPlan
	checkedPaths []string // checkedPaths are protected but writable. They are sorted.
}

// checkWorkingDir rejects a working directory that would make the entire home directory writable.
func (inputs sandboxInputs) checkWorkingDir() error {
	if !isSubpath(inputs.homeDir, inputs.workingDir) || isUnderAnyPath(inputs.allowed, inputs.workingDir) {
		return nil
	}
	return newSandboxSetupError(fmt.Errorf("the current directory, %s, contains your home directory",
		inputs.workingDir),
		"run pks from a project directory",
		"or make the directory writable: --allow-write "+joinShellArguments(inputs.workingDir))
}

func buildSandboxPlan(inputs sandboxInputs) (launchPlan, error) {
	plan := launchPlan{WorkingDir: inputs.workingDir}
	requests := inputs.buildMountRequests()
	for i, request := range requests {
		var err error
		if i == 0 || request.path != requests[i-1].path {
			err = plan.addRule(request)
		} else if request.isExplicit && request.access == accessWritable && requests[i-1].access != accessWritable {
			err = newAllowWriteError(request.path, "the sandbox "+string(requests[i-1].access)+" it",
				"remove the option from the command line")
		}
		if err != nil {
			return plan, err
		}
	}
	if rule := plan.findRule(inputs.workingDir); rule.Access == accessHidden {
		err := fmt.Errorf("the current directory is inside %s, which the sandbox hides", rule.Path)
		return plan, newSandboxSetupError(err, changeDirectoryHint)
	}
	for _, request := range requests {
		plan.pinAncestors(request)
	}
	for _, path := range inputs.checked {
		if plan.findRule(path).Access == accessWritable {
			plan.checkedPaths = append(plan.checkedPaths, path)
		}
	}
	plan.PinnedPaths = slices.Compact(slices.Sorted(slices.Values(plan.PinnedPaths)))
	plan.checkedPaths = slices.Compact(slices.Sorted(slices.Values(plan.checkedPaths)))
	return plan, nil
}

// buildMountRequests returns the requests sorted by path, and by descending priority for each path.
func (inputs sandboxInputs) buildMountRequests() (requests []mountRequest) {
	addRequests := func(prototype mountRequest, paths []resolvedPath) {
		appliesIfMissing := prototype.isExplicit ||
			slices.Contains([]accessMode{accessReadOnly, accessHidden, accessMasked}, prototype.access)
		for _, p := range paths {
			if prototype.resolvedPath = p; p.kind != fileKindMissing || appliesIfMissing {
				requests = append(requests, prototype)
			}
		}
	}
	addSubstitutes := func(access accessMode, substitutes []pathSubstitute) {
		for _, s := range substitutes {
			addRequests(mountRequest{pathSubstitute: s, access: access}, []resolvedPath{s.resolvedPath})
		}
	}
	// An earlier sandboxed run may have created a symbolic link in the project to gain write access to its target.
	removeUntrusted := func(paths []resolvedPath) []resolvedPath {
		return slices.DeleteFunc(slices.Clone(paths), func(p resolvedPath) bool {
			return slices.ContainsFunc(p.links, func(link string) bool { return isUnderAnyPath(inputs.project, link) })
		})
	}
	addRequests(mountRequest{access: accessHidden}, inputs.hidden)
	addRequests(mountRequest{access: accessMasked}, inputs.masked)
	addSubstitutes(accessRedacted, inputs.redacted)
	addRequests(mountRequest{access: accessWritable, isExplicit: true, exposesHostPath: true}, inputs.allowed)
	addRequests(mountRequest{access: accessReadOnly, isExplicit: true, exposesHostPath: true}, inputs.readable)
	addSubstitutes(accessUserOwnedCopy, inputs.userOwned)
	addSubstitutes(accessGenerated, inputs.generated)
	addSubstitutes(accessWritableCopy, inputs.copied)
	addRequests(mountRequest{access: accessReadOnly, exposesHostPath: true}, inputs.required)
	addRequests(mountRequest{access: accessStaged}, inputs.staged)
	addRequests(mountRequest{access: accessReadOnly}, inputs.protected)
	addRequests(mountRequest{access: accessWritable, exposesHostPath: true},
		slices.Concat(inputs.project, removeUntrusted(inputs.temporary), inputs.shared))
	addRequests(mountRequest{access: accessPrivate}, inputs.private)
	addSubstitutes(accessSeparate, inputs.separate)
	addRequests(mountRequest{access: accessEphemeral}, inputs.ephemeral)
	slices.SortStableFunc(requests, func(a, b mountRequest) int { return strings.Compare(a.path, b.path) })
	return requests
}

// addRule adds a rule for request, unless the rule of an ancestor directory already determines its access.
func (plan *launchPlan) addRule(request mountRequest) error {
	parent := plan.findRule(request.path)
	isAllowWrite, isMissing := request.isExplicit && request.access == accessWritable, request.kind == fileKindMissing
	isInOverlay := parent.Access == accessPrivate || parent.Access == accessStaged
	isInEmptyDir := parent.Access == accessSeparate || parent.Access == accessEphemeral
	rule := pathRule{
		Path: request.path, Access: request.access, IsDir: request.kind == fileKindDir, IsMissing: isMissing,
		IsReplaced: isInOverlay || isInEmptyDir || parent.Access == accessHidden,
		Source:     request.source, Content: request.content,
	}
	switch {
	case isAllowWrite && parent.Access == accessHidden:
		return newAllowWriteError(request.path, "the sandbox hides "+parent.Path,
			"remove the option from the command line")
	case isAllowWrite && isMissing && parent.Access != accessWritable:
		return newAllowWriteError(request.path, "no such file or directory",
			"create the path first, or specify its parent directory")
	case parent.Access == accessHidden && !request.isExplicit:
	case isInEmptyDir && !request.exposesHostPath && request.access != accessGenerated:
	case isInOverlay && !request.exposesHostPath && request.access == accessReadOnly:
	case request.access == parent.Access && (request.access == accessWritable || request.access == accessReadOnly):
	case request.access == accessStaged && parent.Access != accessWritable:
	case isMissing && request.access == accessReadOnly:
		if parent.Access == accessWritable {
			plan.checkedPaths = append(plan.checkedPaths, request.path)
		}
	default:
		if request.access == accessWritable || rule.IsReplaced && request.exposesHostPath {
			rule.Source = request.path
		}
		plan.Rules = append(plan.Rules, rule)
	}
	return nil
}

func newAllowWriteError(path, reason, hint string) error {
	return newSandboxSetupError(fmt.Errorf("--allow-write %s: %s", joinShellArguments(path), reason), hint)
}

// pinAncestors prevents the command from moving or removing the writable directories and symbolic links through which
// the requested path resolves.
func (plan *launchPlan) pinAncestors(request mountRequest) {
	startPaths := request.links
	switch {
	case request.access == accessMasked: // Moving a masked socket grants the command no access.
		return
	case request.kind == fileKindDir && request.access == accessWritable:
		startPaths = append(slices.Clip(startPaths), request.path)
	case request.kind != fileKindMissing:
		startPaths = append(slices.Clip(startPaths), filepath.Dir(request.path))
	}
	for _, path := range startPaths {
		for ; path != "/" && !isSubpath(path, "/proc"); path = filepath.Dir(path) {
			if rule := plan.findRule(path); rule.Access == accessWritable && rule.Path != path {
				plan.PinnedPaths = append(plan.PinnedPaths, path)
			}
		}
	}
}

// findRule returns the rule that determines the access to path at launch time.
func (plan *launchPlan) findRule(path string) pathRule {
	for i := len(plan.Rules) - 1; i >= 0; i-- {
		if rule := &plan.Rules[i]; !rule.IsMissing && isSubpath(path, rule.Path) {
			return *rule
		}
	}
	return pathRule{Path: "/", Access: accessReadOnly}
}

// describe returns one line for each path in the plan, grouped by access mode.
func (plan *launchPlan) describe() (lines []string) {
	for _, access := range []accessMode{
		accessWritable, accessPrivate, accessWritableCopy, accessSeparate, accessEphemeral, accessStaged,
		accessReadOnly,
		accessGenerated, accessUserOwnedCopy, accessRedacted, accessHidden, accessMasked,
	} {
		for _, rule := range plan.Rules {
			if rule.Access == access && !rule.IsMissing {
				lines = append(lines, fmt.Sprintf("the sandbox %s %s", access, joinShellArguments(rule.Path)))
			}
		}
	}
	for _, path := range plan.checkedPaths {
		lines = append(lines, "the sandbox checks at exit "+joinShellArguments(path))
	}
	return lines
}

// A mountAlias is an alternative path to the file at original.
type mountAlias struct{ path, original string }

// findMountAliases returns the other paths at which mounts expose path or a part of it.
func findMountAliases(mounts []mountEntry, path string) (aliases []mountAlias) {
	var parentMount mountEntry
	for _, mount := range mounts {
		if len(mount.mountPoint) >= len(parentMount.mountPoint) && isSubpath(path, mount.mountPoint) {
			parentMount = mount
		}
	}
	pathOnDevice := filepath.Join(parentMount.root, path[len(parentMount.mountPoint):])
	for _, mount := range mounts {
		switch {
		case mount.device != parentMount.device || mount == parentMount:
		case isSubpath(pathOnDevice, mount.root):
			aliases = append(aliases, mountAlias{filepath.Join(mount.mountPoint, pathOnDevice[len(mount.root):]), path})
		case isSubpath(mount.root, pathOnDevice):
			aliases = append(aliases, mountAlias{mount.mountPoint, filepath.Join(path, mount.root[len(pathOnDevice):])})
		}
	}
	return slices.DeleteFunc(aliases, func(alias mountAlias) bool { return isSubpath(alias.path, path) })
}

func isSubpath(path, dir string) bool { return hasPathPrefix(path, strings.TrimSuffix(dir, "/")) }

func isUnderAnyPath(dirs []resolvedPath, path string) bool {
	return slices.ContainsFunc(dirs, func(dir resolvedPath) bool { return isSubpath(path, dir.path) })
}
