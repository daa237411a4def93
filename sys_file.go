package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
)

// This file replaces files atomically, so that a reader observes either the complete old or the complete new content.

// replaceFileAtomically writes data to path, or to its target if path is a symbolic link, and syncs it to disk. The
// caller must hold a lock, because the temporary file has a fixed name so that at most one such file remains after
// processes are killed.
func replaceFileAtomically(path string, data []byte) error {
	path, err := resolveSymlink(path)
	if err != nil {
		return err
	}
	tempPath := path + ".new"
	os.Remove(tempPath)
	return writeAndRename(tempPath, path, data, true)
}

// replaceCacheFile writes data that can be regenerated to path, without locking or syncing. A symbolic link at path
// is replaced instead of followed, so the function is safe in a directory that is writable by a sandboxed command.
func replaceCacheFile(path string, data []byte) error {
	return writeAndRename(path+"."+rand.Text(), path, data, false)
}

// writeAndRename creates tempPath with mode 0600, writes data and renames the file to path. It removes the file if a
// step fails.
func writeAndRename(tempPath, path string, data []byte, isDurable bool) error {
	file, err := os.OpenFile(tempPath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	rename := os.Rename
	if isDurable {
		err, rename = cmp.Or(err, file.Sync()), renameDurably
	}
	if err = cmp.Or(err, file.Close()); err == nil {
		err = rename(tempPath, path)
	}
	if err != nil {
		os.Remove(tempPath)
	}
	return err
}

// resolveSymlink returns the target of a symbolic link, such as a link that a dotfile manager created. It returns any
// other path unchanged.
func resolveSymlink(path string) (string, error) {
	linkTarget, err := os.Readlink(path)
	if err != nil {
		return path, nil
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", newCommandError(fmt.Sprintf("%s is a link to %s: %v", path, linkTarget, unwrapCause(err)),
			"restore the link target, or remove the link")
	}
	return target, nil
}

// isSameFile reports whether path still refers to file.
func isSameFile(file *os.File, path string) bool {
	fileInfo, _ := file.Stat()
	pathInfo, _ := os.Stat(path)
	return os.SameFile(fileInfo, pathInfo)
}
