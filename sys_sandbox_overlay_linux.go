package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// This file creates the sandbox's copy-on-write mounts, and the fallback mounts that are used if overlayfs is
// unavailable.

// createOverlay returns a detached overlay mount whose lowest layer is hostDir.
func createOverlay(hostDir string, dirs overlayDirs) (treeFD int, err error) {
	context, err := unix.Fsopen("overlay", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	descriptors := []int{context}
	defer func() {
		for _, descriptor := range descriptors {
			unix.Close(descriptor)
		}
	}()
	// A descriptor's path requires no escaping, and is within the length limit of a mount option.
	openLayer := func(dir string) string {
		descriptor, openErr := openWithoutLinks(dir)
		descriptors, err = append(descriptors, descriptor), cmp.Or(err, openErr)
		return getDescriptorPath(descriptor)
	}
	lowerDirs := openLayer(hostDir)
	if dirs.Base != "" {
		lowerDirs = openLayer(dirs.Base) + ":" + lowerDirs
	}
	upperDir, workDir := openLayer(dirs.Upper), openLayer(dirs.Work)
	err = cmp.Or(err,
		unix.FsconfigSetString(context, "lowerdir", lowerDirs),
		unix.FsconfigSetString(context, "upperdir", upperDir),
		unix.FsconfigSetString(context, "workdir", workDir),
		unix.FsconfigSetFlag(context, "userxattr"),
		// Without this flag, unmounting would sync the entire file system of the upper layer.
		unix.FsconfigSetFlag(context, "volatile"))
	if err == nil {
		err = unix.FsconfigCreate(context)
	}
	if err != nil {
		return 0, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, 0)
}

func getDescriptorPath(descriptor int) string { return fmt.Sprint("/proc/self/fd/", descriptor) }

// buildFallbackRules returns the rules that replace the copy-on-write rule when the kernel rejects its overlay.
func buildFallbackRules(rule pathRule) []pathRule {
	dirs := rule.Overlay
	rule.Access, rule.Source = accessSeparate, dirs.Fallback
	if dirs.Fallback == "" || os.MkdirAll(dirs.Fallback, 0o700) != nil {
		rule.Access, rule.Source = accessReadOnly, rule.Path
		return []pathRule{rule}
	}
	rules := []pathRule{rule}
	for _, name := range slices.Concat(dirs.ReadOnlyEntries, dirs.WritableEntries) {
		path, access := filepath.Join(rule.Path, name), accessReadOnly
		if slices.Contains(dirs.WritableEntries, name) {
			access = accessWritable
		}
		if info, err := os.Lstat(path); err == nil {
			rules = append(rules,
				pathRule{Path: path, Access: access, IsDir: info.IsDir(), IsReplaced: true, Source: path})
		}
	}
	return rules
}
