package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// This file implements the mounts that the sandbox init creates from a plan. The mounts are locked: the command
// cannot unmount them or make them writable, even in a nested namespace.

// A mountTable contains the mounts of one sandbox.
type mountTable struct {
	rules        []pathRule
	sourceFDs    map[int]int // sourceFDs maps a rule index to the detached mount of a host path or overlay.
	fallbackDirs []string    // The kernel rejected the overlay mounts of these directories.
	hostRootFD   int         // hostRootFD is a detached copy of the host's mounts.

	scratchDir   string            // scratchDir is a tmpfs for substitutes, accessible only to the init.
	scratchCount int               // scratchCount is the number of entries in scratchDir.
	hiddenDirs   map[string]string // hiddenDirs maps each hidden directory to its substitute in scratchDir.
}

// scratchMountPoint can be any directory that no rule refers to.
const scratchMountPoint = "/sys"

func applyMounts(plan sandboxPlan) (*mountTable, error) {
	m := &mountTable{sourceFDs: map[int]int{}, hiddenDirs: map[string]string{}}
	rules := plan.Rules
	isRootWritable := len(rules) > 0 && rules[0].Path == "/" && rules[0].Access == accessWritable
	if isRootWritable {
		rules = rules[1:]
	}
	// Mount propagation is disabled, because later mounts on the host would be writable in the sandbox.
	err := mountFilesystem("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	if err == nil {
		err = m.openSources(rules)
	}
	if err == nil && !isRootWritable {
		readOnly := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
		err = os.NewSyscallError("mount_setattr", unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, readOnly))
	}
	if err == nil {
		err = mountFilesystem("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	}
	if err == nil {
		err = m.mountRules()
	}
	if err == nil {
		err = m.pinPaths(plan.PinnedPaths)
	}
	if err == nil && os.Geteuid() == 0 && !isRootWritable {
		// /proc/sys is mounted after pinPaths, so that the underlying tree retains a /proc without overmounts. An
		// agent's nested sandbox requires such a /proc to mount a new procfs.
		err = bindMount("/proc/sys", "/proc/sys", true)
	}
	if err == nil { // Restored mounts propagate to an agent's nested sandbox.
		err = mountFilesystem("", "/", "", unix.MS_REC|unix.MS_SHARED, "")
	}
	if errors.Is(err, unix.ENOSYS) {
		return nil, newSandboxSetupError(err, "the sandbox requires Linux 5.12 or later")
	}
	if err != nil {
		return nil, err
	}
	if err := unix.Chdir(plan.WorkingDir); err != nil {
		return nil, newSandboxSetupError(fmt.Errorf("cannot change directory to %s: %w", plan.WorkingDir, err),
			changeDirectoryHint)
	}
	return m, nil
}

// openSources adds rules to m. It clones their sources before the root becomes read-only or is overmounted.
func (m *mountTable) openSources(rules []pathRule) (err error) {
	// The kernel tests the file system for each overlay, so overlays are created concurrently.
	overlays := map[string]*task[int]{}
	for _, rule := range rules {
		if rule.Overlay.Upper != "" {
			overlays[rule.Path] = startTask(func() (int, error) { return createOverlay(rule.Path, rule.Overlay) })
		}
	}
	for _, rule := range rules {
		expandedRules := []pathRule{rule}
		if overlay := overlays[rule.Path]; overlay != nil {
			if treeFD, err := overlay.wait(context.Background()); err == nil {
				m.sourceFDs[len(m.rules)] = treeFD
			} else {
				m.fallbackDirs, expandedRules = append(m.fallbackDirs, rule.Path), buildFallbackRules(rule)
			}
		}
		for _, rule := range expandedRules {
			if rule.Source != "" && rule.Access != accessWritableCopy {
				if m.sourceFDs[len(m.rules)], err = cloneTree(rule.Source); err != nil {
					return err
				}
			}
			m.rules = append(m.rules, rule)
		}
	}
	m.hostRootFD, err = cloneTree("/")
	return err
}

func (m *mountTable) mountRules() error {
	if err := mountFilesystem("pks", scratchMountPoint, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return err
	}
	scratchFD, err := openWithoutLinks(scratchMountPoint)
	if err != nil {
		return err
	}
	m.scratchDir = getDescriptorPath(scratchFD)
	for i, rule := range m.rules {
		treeFD, hasSource := m.sourceFDs[i]
		isRequired := hasSource || rule.Access == accessGenerated
		if isRequired && rule.IsReplaced {
			m.createMountPoint(rule)
		}
		switch {
		case rule.IsMissing:
			continue
		case hasSource:
			err = attachTree(treeFD, rule.Path, rule.Access == accessReadOnly)
		default:
			err = m.mountSubstitute(rule)
		}
		// The path may have been removed since the plan was built, or an earlier sandbox may have replaced it
		// privately.
		isAbsent := errors.Is(err, unix.ENOENT) || rule.IsReplaced &&
			(errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EINVAL))
		if err != nil && (isRequired || !isAbsent) {
			return err
		}
	}
	return nil
}

// mountSubstitute applies a rule that requires no host path other than rule.Path.
func (m *mountTable) mountSubstitute(rule pathRule) error {
	m.scratchCount++
	source := filepath.Join(m.scratchDir, strconv.Itoa(m.scratchCount))
	var err error
	switch {
	case rule.Access == accessReadOnly:
		source = rule.Path
	case rule.Access == accessWritableCopy:
		// Agents save files by renaming, which fails on a mount point, but they resolve symbolic links first.
		err = os.Symlink(rule.Source, source)
	case rule.IsDir:
		err = os.Mkdir(source, 0o700)
		if rule.Access == accessHidden {
			m.hiddenDirs[rule.Path] = source
		}
	default:
		err = os.WriteFile(source, rule.Content, 0o600)
	}
	return cmp.Or(err, bindMount(source, rule.Path, rule.Access != accessEphemeral))
}

// createMountPoint creates the path of rule in a directory that is specific to the sandbox. It replaces a link or a
// file that an earlier sandbox created at that path. It ignores errors, because the subsequent mount reports them.
func (m *mountTable) createMountPoint(rule pathRule) {
	dir, relativePath := "/", rule.Path[1:]
	for hiddenDir, substitute := range m.hiddenDirs {
		if rest, isInHiddenDir := strings.CutPrefix(rule.Path, hiddenDir+"/"); isInHiddenDir {
			dir, relativePath = substitute, rest
		}
	}
	names := strings.Split(relativePath, "/")
	for i, name := range names {
		path, isDir := filepath.Join(dir, name), rule.IsDir || i < len(names)-1
		if info, err := os.Lstat(path); err != nil || info.IsDir() != isDir {
			os.Remove(path)
			if isDir {
				os.Mkdir(path, 0o700)
			} else {
				unix.Mknod(path, unix.S_IFREG|0o600, 0)
			}
		}
		dir = path
	}
}

// pinPaths prevents the command from renaming or replacing paths, which are the directories and links through which a
// rule's path resolves. Linux rejects renaming a path that is a mount point anywhere in the namespace. Visible mounts
// would make renames and hard links across them fail, so pinPaths mounts a copy of the entire tree over the root, and
// creates its mounts in the underlying tree.
func (m *mountTable) pinPaths(paths []string) error {
	if err := mountFilesystem("/", "/", "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	for _, path := range slices.Backward(paths) {
		info, err := os.Lstat(path)
		if err == nil {
			err = m.mountSubstitute(pathRule{Path: path, Access: accessMasked, IsDir: info.IsDir()})
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	if err := unix.Chroot("/.."); err != nil { // Unlike "/", "/.." resolves to the copy.
		return os.NewSyscallError("chroot", err)
	}
	return os.NewSyscallError("umount", unix.Unmount(scratchMountPoint, unix.MNT_DETACH))
}

// restoreDetachedMounts reapplies a rule when its path is replaced or created outside the sandbox, because the kernel
// detaches the mounts on a file that is unlinked. The function never returns.
func (m *mountTable) restoreDetachedMounts() {
	const pollIntervalMillis = 250
	// Polling mountinfo detects a detached mount immediately. The poll timeout covers paths that did not exist.
	mountInfo, _ := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	for {
		unix.Poll([]unix.PollFd{{Fd: int32(mountInfo), Events: unix.POLLPRI}}, pollIntervalMillis)
		for i, rule := range m.rules {
			var stat unix.Statx_t
			if _, hasSource := m.sourceFDs[i]; hasSource ||
				unix.Statx(unix.AT_FDCWD, rule.Path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE, &stat) != nil ||
				stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
				continue
			}
			rule.IsDir = stat.Mode&unix.S_IFMT == unix.S_IFDIR
			if unix.Statx(m.hostRootFD, rule.Path[1:], unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE, &stat) != nil {
				continue // The path is private to the sandbox.
			}
			if target, err := openWithoutLinks(rule.Path); err == nil {
				unix.Close(target)
				m.mountSubstitute(rule) // After a failure, the next iteration retries.
			}
		}
	}
}

func wrapMountError(path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: "mounting", Path: path, Err: err}
}

func mountFilesystem(source, target, fsType string, flags uintptr, options string) error {
	return wrapMountError(target, unix.Mount(source, target, fsType, flags, options))
}

// openWithoutLinks returns a descriptor for path itself. It fails if an ancestor is a symbolic link, which a sandbox
// may have created after the plan was built.
func openWithoutLinks(path string) (descriptor int, err error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	return unix.Openat2(unix.AT_FDCWD, path, &how)
}

// cloneTree returns a detached copy of the mount tree at path. It does not follow a final symbolic link.
func cloneTree(path string) (treeFD int, err error) {
	const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_RECURSIVE | unix.AT_SYMLINK_NOFOLLOW
	treeFD, err = unix.OpenTree(unix.AT_FDCWD, path, flags)
	return treeFD, wrapMountError(path, err)
}

func attachTree(treeFD int, target string, isReadOnly bool) error {
	defer unix.Close(treeFD)
	if isReadOnly {
		readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
		if err := unix.MountSetattr(treeFD, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &readOnly); err != nil {
			return wrapMountError(target, err)
		}
	}
	targetFD, err := openWithoutLinks(target)
	if err != nil {
		return wrapMountError(target, err)
	}
	defer unix.Close(targetFD)
	const flags = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	return wrapMountError(target, unix.MoveMount(treeFD, "", targetFD, "", flags))
}

func bindMount(source, target string, isReadOnly bool) error {
	treeFD, err := cloneTree(source)
	if err != nil {
		return err
	}
	return attachTree(treeFD, target, isReadOnly)
}
