package main

import (
	"cmp"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file modifies the layers of a private directory: it merges layers, removes the entries that the host has
// superseded, and exports shared files. The layers are written by a sandbox, so no function in this file follows a
// symbolic link in a layer.

// mergeLayer moves the entries of upperDir into baseDir, so that baseDir contains the merged content.
func mergeLayer(upperDir, baseDir string) {
	entries, _ := os.ReadDir(upperDir)
	for _, entry := range entries {
		// A concurrent sandbox's log would corrupt the database.
		if name := entry.Name(); findDatabaseName(name) == name {
			for _, suffix := range databaseSuffixes {
				os.Remove(filepath.Join(baseDir, name+suffix))
			}
		}
	}
	for _, entry := range entries {
		source, target := filepath.Join(upperDir, entry.Name()), filepath.Join(baseDir, entry.Name())
		targetInfo, targetErr := os.Lstat(target)
		if !entry.IsDir() {
			if targetErr == nil && targetInfo.IsDir() {
				removeTree(target)
			}
			os.Rename(source, target)
			continue
		}
		mode := makeDirAccessible(source)
		if targetErr == nil && targetInfo.IsDir() && !isOpaqueDir(source) {
			makeDirAccessible(target)
			mergeLayer(source, target)
			os.Remove(source)
		} else {
			if targetErr == nil { // The replaced entry hid the host's directory.
				setOpaqueDir(source, true)
				removeTree(target)
			}
			os.Rename(source, target)
		}
		if info, err := os.Lstat(target); err == nil && info.IsDir() && info.Mode() != mode {
			os.Chmod(target, mode)
		}
	}
}

// makeDirAccessible grants the owner full access to dir, and returns its previous mode.
func makeDirAccessible(dir string) fs.FileMode {
	info, err := os.Lstat(dir)
	if err != nil {
		return 0
	}
	if info.IsDir() && info.Mode()&0o700 != 0o700 {
		os.Chmod(dir, info.Mode()|0o700)
	}
	return info.Mode()
}

// removeTree is os.RemoveAll for a tree with read-only directories, such as Go's module cache.
func removeTree(path string) {
	filepath.WalkDir(path, func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() {
			makeDirAccessible(path)
		}
		return nil
	})
	os.RemoveAll(path)
}

// databaseSuffixes lists the name suffixes of the files of one SQLite database, which must all be read from the same
// layer.
var databaseSuffixes = []string{"-wal", "-shm", "-journal", ""}

// findDatabaseName returns the name of the SQLite database to which the file name belongs, or "".
func findDatabaseName(name string) string {
	for _, suffix := range databaseSuffixes {
		base, hasSuffix := strings.CutSuffix(name, suffix)
		if hasSuffix && slices.Contains([]string{".db", ".sqlite", ".sqlite3"}, filepath.Ext(base)) {
			return base
		}
	}
	return ""
}

// shadowDatabaseLogs creates the missing log files of database, which is in a layer, as empty files, so that SQLite
// does not apply the logs of the host's database to the layer's copy.
func shadowDatabaseLogs(database string) {
	for _, suffix := range databaseSuffixes {
		if !pathExists(database + suffix) {
			os.WriteFile(database+suffix, nil, 0o600)
		}
	}
}

// A layerRefresher reconciles one layer with the changes that were made to the host directory after the time in the
// since field. Its methods accept paths relative to both the layer and the host directory.
type layerRefresher struct {
	privateDir
	layerDir     string
	since        time.Time
	replacedDir  string // replacedDir stores the last private version of each file that the host has superseded.
	originalsDir string // originalsDir stores the host's version of each JSON state file as of its last merge.
}

func (slot *layerSlot) newRefresher(dir privateDir, layerDir string, since time.Time) layerRefresher {
	name := getStorageName(dir.Path)
	return layerRefresher{
		privateDir: dir, layerDir: layerDir, since: since,
		replacedDir:  filepath.Join(slot.storageDir, "replaced", name),
		originalsDir: filepath.Join(slot.storageDir, "originals", name),
	}
}

func (r layerRefresher) hasHostChanged(path string) bool {
	info, err := os.Lstat(filepath.Join(r.Path, path))
	return err == nil && getChangeTime(info).After(r.since)
}

// refreshDir removes the entries that have changed on the host from the layer's directory dir. In a cache, recursion
// stops at the second level, because a cache is large and its entries are immutable.
func (r layerRefresher) refreshDir(dir string) {
	entries, _ := os.ReadDir(filepath.Join(r.layerDir, dir))
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if r.IsCache && dir != "." && entry.IsDir() {
			continue
		}
		layerPath, hostPath := filepath.Join(r.layerDir, path), filepath.Join(r.Path, path)
		hostInfo, err := os.Lstat(hostPath)
		switch database := findDatabaseName(entry.Name()); {
		case database != "" && database == r.SessionDatabase:
			if entry.Name() == database && entry.Type().IsRegular() {
				shadowDatabaseLogs(layerPath)
			}
		case database != "":
			database = filepath.Join(dir, database)
			if r.hasHostChanged(database) || r.hasHostChanged(database+"-wal") {
				r.archiveEntry(path)
			}
		case err != nil:
		case hostInfo.IsDir() && entry.IsDir():
			if isOpaqueDir(layerPath) && r.hasHostDirChanged(path) {
				setOpaqueDir(layerPath, false)
			}
			r.refreshDir(path)
		case hostInfo.IsDir():
			if r.hasHostDirChanged(path) {
				r.archiveEntry(path)
			}
		case r.isStateFile(path) && entry.Type().IsRegular() && isRegularFile(hostPath):
			content, _ := os.ReadFile(hostPath)
			previousPath := filepath.Join(r.originalsDir, path)
			if r.hasHostChanged(path) {
				updateStateFile(layerPath, previousPath, content)
			} else if previous, _ := os.ReadFile(previousPath); string(previous) != string(content) {
				os.MkdirAll(filepath.Dir(previousPath), 0o700)
				replaceCacheFile(previousPath, content)
			}
		case getChangeTime(hostInfo).After(r.since):
			r.archiveEntry(path)
		}
	}
}

// hasHostDirChanged reports whether the host's directory dir or one of its entries has changed.
func (r layerRefresher) hasHostDirChanged(dir string) bool {
	entries, _ := os.ReadDir(filepath.Join(r.Path, dir))
	return r.hasHostChanged(dir) || slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		return r.hasHostChanged(filepath.Join(dir, entry.Name()))
	})
}

// isStateFile reports whether path is merged key by key. A JSON file in a deeper directory belongs to a package.
func (r layerRefresher) isStateFile(path string) bool {
	return !r.IsCache && filepath.Ext(path) == ".json" && strings.Count(path, "/") <= 1 &&
		!slices.Contains(r.Credentials, path)
}

// archiveEntry moves path from the layer to r.replacedDir.
func (r layerRefresher) archiveEntry(path string) {
	source, target := filepath.Join(r.layerDir, path), filepath.Join(r.replacedDir, path)
	info, err := os.Lstat(source)
	if err != nil || findLinkedAncestor(source) != "" {
		return
	}
	if isWhiteout(info) {
		os.Remove(source)
		return
	}
	// An earlier call may have moved a file or a link to the location of a parent directory.
	for parent := filepath.Dir(target); parent != r.replacedDir; parent = filepath.Dir(parent) {
		if info, err := os.Lstat(parent); err == nil && !info.IsDir() && findLinkedAncestor(parent) == "" {
			os.Remove(parent)
		}
	}
	os.MkdirAll(filepath.Dir(target), 0o700)
	removeTree(target)
	makeDirAccessible(source)
	os.Rename(source, target)
}

// findLinkedAncestor returns the outermost ancestor of path that is a symbolic link, or "".
func findLinkedAncestor(path string) (link string) {
	for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if info, err := os.Lstat(dir); err == nil && info.Mode().Type() == fs.ModeSymlink {
			link = dir
		}
	}
	return link
}

// exportMatches moves to the host the regular files under dir that match pattern, a list of path components. An empty
// pattern matches everything.
func (r layerRefresher) exportMatches(dir string, pattern []string) {
	entries, _ := os.ReadDir(filepath.Join(r.layerDir, dir))
	for _, entry := range entries {
		if len(pattern) > 0 && pattern[0] != "*" && pattern[0] != entry.Name() {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if entry.IsDir() {
			r.exportMatches(path, pattern[min(1, len(pattern)):])
			if len(pattern) <= 1 {
				os.Remove(filepath.Join(r.layerDir, path))
			}
		} else if len(pattern) <= 1 && entry.Type().IsRegular() {
			r.exportFile(path)
		}
	}
}

// exportFile moves path to the host. If the host's file has also changed, refreshDir resolves the conflict.
func (r layerRefresher) exportFile(path string) {
	layerPath, hostPath := filepath.Join(r.layerDir, path), filepath.Join(r.Path, path)
	if r.hasHostChanged(path) || findLinkedAncestor(hostPath) != "" {
		return
	}
	file, err := os.Open(layerPath)
	if err != nil {
		return
	}
	defer file.Close()
	content, err := io.ReadAll(file)
	if cmp.Or(err, os.MkdirAll(filepath.Dir(hostPath), 0o700)) == nil && replaceCacheFile(hostPath, content) == nil {
		os.Remove(layerPath)
	}
}
