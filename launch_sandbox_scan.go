package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// This file finds the repositories, protected files and .env files in the directories of a project. Reading every
// directory would dominate the launch time, so the result is cached, and only changed directories are reread.

// maxScanDepth is the depth of the deepest directory that is scanned. The project's root has depth 0.
const maxScanDepth = 4

// A scannedDir is the cached result for one directory.
type scannedDir struct {
	path       string // path is relative to the project's root.
	changeTime int64  // changeTime is 0 if the directory must be read again.
	names      string // names are the matching entry names, separated by slashes.
}

// A projectScanner scans the project at root.
type projectScanner struct {
	root, cachePath string
	names           []string // names are the entry names to match, in addition to .env files.
	// If restoresAccess is set, a changed directory that the owner cannot read is made readable.
	restoresAccess bool
}

func newProjectScanner(root, storageDir string) projectScanner {
	names := []string{"HEAD", ".git"}
	for _, path := range listProtectedProjectPaths() {
		name, _, _ := strings.Cut(path, "/")
		names = append(names, name)
	}
	return projectScanner{root: root, cachePath: storageDir + "/directories", names: removeDuplicates(names)}
}

// findEntries returns the paths of the matching entries. It updates the cache if savesCache is set.
func (s projectScanner) findEntries(savesCache bool) (paths []string) {
	root, err := os.Open(s.root)
	if errors.Is(err, fs.ErrPermission) && s.restoresAccess {
		makeDirAccessible(s.root)
		root, err = os.Open(s.root)
	}
	if err != nil {
		return nil
	}
	defer root.Close()
	dirs, rootFD := s.loadCache(), int(root.Fd())
	isChanged := make([]bool, len(dirs))
	var workers sync.WaitGroup
	chunkSize := max(256, len(dirs)/runtime.GOMAXPROCS(0)+1)
	for start := 0; start < len(dirs); start += chunkSize {
		end := min(start+chunkSize, len(dirs))
		workers.Go(func() { s.markChangedDirs(rootFD, dirs[start:end], isChanged[start:end]) })
	}
	workers.Wait()
	if slices.Contains(isChanged, true) {
		if dirs = s.rescan(rootFD, dirs, isChanged); savesCache {
			s.saveCache(dirs)
		}
	}
	for _, dir := range dirs {
		if dir.names == "" {
			continue
		}
		for name := range strings.SplitSeq(dir.names, "/") {
			paths = append(paths, filepath.Join(s.root, dir.path, name))
		}
	}
	return paths
}

// markChangedDirs sets isChanged for each of dirs. It opens the parent of a long sequence of sibling directories, so
// that the kernel does not resolve the full path of each sibling directory.
func (s projectScanner) markChangedDirs(rootFD int, dirs []scannedDir, isChanged []bool) {
	const minSiblingCount = 12
	for start, end := 0, 0; start < len(dirs); start = end {
		parentPath, _ := filepath.Split(dirs[start].path)
		for end = start + 1; end < len(dirs); end++ {
			if nextParentPath, _ := filepath.Split(dirs[end].path); nextParentPath != parentPath {
				break
			}
		}
		parentFD, prefixLength := rootFD, 0
		if end-start >= minSiblingCount {
			if descriptor, err := openSubdirectory(rootFD, parentPath); err == nil {
				parentFD, prefixLength = descriptor, len(parentPath)
			}
		}
		for i := start; i < end; i++ {
			changeTime, isDir := statDirectory(parentFD, dirs[i].path[prefixLength:])
			isChanged[i] = !isDir || changeTime != dirs[i].changeTime
		}
		if parentFD != rootFD {
			closeDescriptor(parentFD)
		}
	}
}

// rescan reads the changed directories and their new subdirectories, and omits those that no longer exist.
func (s projectScanner) rescan(rootFD int, cached []scannedDir, isChanged []bool) (dirs []scannedDir) {
	isCached := make(map[string]bool, len(cached))
	for _, dir := range cached {
		isCached[dir.path] = true
	}
	var readDir func(relativePath string)
	readDir = func(relativePath string) {
		path := filepath.Join(s.root, relativePath)
		changeTime, isDir := statDirectory(rootFD, relativePath)
		if !isDir {
			return
		}
		entries, err := readDirUnsorted(path)
		if errors.Is(err, fs.ErrPermission) && s.restoresAccess {
			makeDirAccessible(path)
			entries, _ = readDirUnsorted(path)
		}
		// A second change within the file system's timestamp resolution would not alter changeTime.
		if time.Since(time.Unix(0, changeTime)) < 100*time.Millisecond {
			changeTime = 0
		}
		var names, subdirs []string
		for _, entry := range entries {
			name := entry.Name()
			if isEnvFileName(name) || slices.Contains(s.names, name) {
				names = append(names, name)
			}
			if entry.IsDir() && name != ".git" && s.isInRange(filepath.Join(path, name)) {
				subdirs = append(subdirs, filepath.Join(relativePath, name))
			}
		}
		dirs = append(dirs, scannedDir{path: relativePath, changeTime: changeTime, names: strings.Join(names, "/")})
		for _, subdir := range subdirs {
			if !isCached[subdir] {
				readDir(subdir)
			}
		}
	}
	for i, dir := range cached {
		if !isChanged[i] {
			dirs = append(dirs, dir)
		} else if findLinkedAncestor(filepath.Join(s.root, dir.path)) == "" {
			readDir(dir.path)
		}
	}
	return dirs
}

// isInRange reports whether the scan covers dir.
func (s projectScanner) isInRange(dir string) bool {
	return isSubpath(dir, s.root) && !slices.Contains([]string{"/proc", "/sys", "/dev"}, dir) &&
		strings.Count(dir[len(strings.TrimSuffix(s.root, "/")):], "/") <= maxScanDepth
}

func readDirUnsorted(path string) ([]fs.DirEntry, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.ReadDir(-1)
}

// loadCache returns the cached directories, or only the root directory. The cache file contains NUL-separated fields:
// the names to match, followed by three fields for each directory. A change to the names invalidates the cache.
func (s projectScanner) loadCache() []scannedDir {
	content, _ := os.ReadFile(s.cachePath)
	names, records, _ := strings.Cut(string(content), "\x00")
	fieldCount := strings.Count(records, "\x00") + 1
	if names != strings.Join(s.names, "/") || fieldCount%3 != 0 {
		return []scannedDir{{path: "."}}
	}
	readField := func() (field string) {
		field, records, _ = strings.Cut(records, "\x00")
		return field
	}
	dirs := make([]scannedDir, fieldCount/3)
	for i := range dirs {
		dirs[i].path = readField()
		dirs[i].changeTime, _ = strconv.ParseInt(readField(), 10, 64)
		dirs[i].names = readField()
	}
	return dirs
}

func (s projectScanner) saveCache(dirs []scannedDir) {
	fields := []string{strings.Join(s.names, "/")}
	for _, dir := range dirs {
		fields = append(fields, dir.path, strconv.FormatInt(dir.changeTime, 10), dir.names)
	}
	replaceCacheFile(s.cachePath, []byte(strings.Join(fields, "\x00")))
}
