package main

import (
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// This file implements the Linux file operations for sandbox storage, including the markers of overlayfs.

// openWithoutBlocking is the flag that prevents os.OpenFile from waiting for the writer of a named pipe.
const openWithoutBlocking = unix.O_NONBLOCK

// getChangeTime returns the time of the last change to a file's content or metadata. Unlike the modification time,
// the change time cannot be set by a program.
func getChangeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}

// statDirectory returns the change time in nanoseconds of the directory name, which is relative to the descriptor
// parentFD. It is faster than os.Lstat.
func statDirectory(parentFD int, name string) (changeTime int64, isDir bool) {
	var stat unix.Stat_t
	err := unix.Fstatat(parentFD, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return stat.Ctim.Nano(), err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR
}

// openSubdirectory returns a descriptor for statDirectory.
func openSubdirectory(parentFD int, name string) (int, error) {
	return unix.Openat(parentFD, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
}

func closeDescriptor(descriptor int) { unix.Close(descriptor) }

func lockFileShared(file *os.File) error { return unix.Flock(int(file.Fd()), unix.LOCK_SH) }

// isWhiteout reports whether a file in an overlay layer marks a deletion.
func isWhiteout(info fs.FileInfo) bool {
	return info.Mode()&fs.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0
}

const opaqueAttribute = "user.overlay.opaque"

// isOpaqueDir reports whether dir, in an overlay layer, hides the directory of the same name in the lower layers.
func isOpaqueDir(dir string) bool {
	var value [1]byte
	_, err := unix.Lgetxattr(dir, opaqueAttribute, value[:])
	return err == nil && value[0] == 'y'
}

func setOpaqueDir(dir string, isOpaque bool) {
	if isOpaque {
		unix.Lsetxattr(dir, opaqueAttribute, []byte("y"), 0)
	} else {
		unix.Lremovexattr(dir, opaqueAttribute)
	}
}
