package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// This file manages the overlay layers of the private directories. Two mounts must not share an upper layer, so each
// running sandbox locks a slot with separate upper layers. When the sandbox exits, its upper layers are merged into
// the base layers, which all later sandboxes mount over the host's directories.

// A privateDir is a host directory whose writes are private to sandboxes. The lists contain relative paths.
type privateDir struct {
	Path        string
	IsCache     bool
	Shared      []string // Shared has the format of agentDir.shared.
	Credentials []string // The content of these files is never copied from the host to a layer.
	Logins      []string // The changes to these files are written to the host.

	CommandMarker, SessionDatabase string // See agentProfile and agentDir.
}

// A layerSlot contains the upper layers of one running sandbox. Its exported fields are stored in the slot, so that
// the next launch can merge the layers if pks was killed.
type layerSlot struct {
	StartTime time.Time
	Dirs      []privateDir

	storageDir, dir string
	lock            *os.File
}

const slotRecordName = "record"

// lockStorageFile creates the file at path and blocks until it acquires the file's lock. Closing the returned file
// releases the lock.
func lockStorageFile(path string) (*os.File, error) {
	file, err := openStorageFile(path)
	if err == nil {
		if err = lockFile(file); err != nil {
			file.Close()
		}
	}
	return file, err
}

func openStorageFile(path string) (*os.File, error) {
	os.MkdirAll(filepath.Dir(path), 0o700)
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
}

// writeRecord replaces the file at path with the encoding of value.
func writeRecord[T any](path string, value *T) error {
	var buffer bytes.Buffer
	return cmp.Or(writeSandboxMessage(&buffer, value), replaceCacheFile(path, buffer.Bytes()))
}

func readRecord[T any](path string, value *T) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return readSandboxMessage(jsontext.NewDecoder(bytes.NewBuffer(content)), value)
}

// acquireLayerSlot locks a free slot, and sets the layers of the private directories in plan.
func acquireLayerSlot(storageDir string, dirs []privateDir, plan *launchPlan) (*layerSlot, error) {
	storageLock, err := lockStorageFile(filepath.Join(storageDir, "lock"))
	if err != nil {
		return nil, err
	}
	defer storageLock.Close()
	var slot *layerSlot
	for i := 0; ; i++ {
		candidate := &layerSlot{storageDir: storageDir, dir: filepath.Join(storageDir, "slots", strconv.Itoa(i))}
		if slot != nil && !pathExists(candidate.dir) {
			break
		}
		if candidate.lock, err = openStorageFile(filepath.Join(candidate.dir, "lock")); err != nil {
			return nil, err
		}
		isFree := tryLockFile(candidate.lock)
		if isFree && readRecord(filepath.Join(candidate.dir, slotRecordName), candidate) == nil {
			candidate.mergeLayers()
		}
		if isFree && slot == nil {
			slot = candidate
		} else {
			candidate.lock.Close()
		}
	}
	slot.StartTime, slot.Dirs = time.Now(), nil
	for i, rule := range plan.Rules {
		if rule.Access == accessPrivate && err == nil {
			dir := dirs[slices.IndexFunc(dirs, func(dir privateDir) bool { return dir.Path == rule.Path })]
			slot.Dirs = append(slot.Dirs, dir)
			plan.Rules[i].Overlay, err = slot.prepareLayers(dir)
		}
	}
	if err = cmp.Or(err, writeRecord(filepath.Join(slot.dir, slotRecordName), slot)); err != nil {
		slot.lock.Close()
		return nil, err
	}
	return slot, nil
}

func (slot *layerSlot) getLayers(dir privateDir) overlayDirs {
	name := getStorageName(dir.Path)
	return overlayDirs{
		Upper: filepath.Join(slot.dir, name, "upper"), Work: filepath.Join(slot.dir, name, "work"),
		Base:     filepath.Join(slot.storageDir, "private", name),
		Fallback: filepath.Join(slot.storageDir, "separate", name),
	}
}

func (slot *layerSlot) prepareLayers(dir privateDir) (overlayDirs, error) {
	layers := slot.getLayers(dir)
	for _, path := range []string{layers.Upper, layers.Work, layers.Base} {
		if err := os.MkdirAll(path, 0o700); err != nil {
			return layers, err
		}
	}
	// The modification time of this file is the time of the last refresh.
	timestampPath, lastRefreshTime := layers.Base+".refreshed", time.Time{}
	if info, err := os.Stat(timestampPath); err == nil {
		lastRefreshTime = info.ModTime()
	} else {
		os.WriteFile(timestampPath, nil, 0o600)
	}
	refresher := slot.newRefresher(dir, layers.Base, lastRefreshTime)
	refresher.refreshDir(".")
	os.Chtimes(timestampPath, time.Time{}, slot.StartTime)
	for _, name := range dir.Logins { // A login that was created in another sandbox must not shadow the user's login.
		refresher.archiveEntry(name)
	}
	if !dir.IsCache {
		layers.ReadOnlyEntries, layers.WritableEntries = listSettingsEntries(dir.Path), dir.Logins
	}
	return layers, nil
}

// listSettingsEntries returns the entries of an agent's directory, except for databases, which must be writable.
func listSettingsEntries(dir string) (names []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if findDatabaseName(entry.Name()) == "" {
			names = append(names, entry.Name())
		}
	}
	return names
}

// release merges the upper layers and unlocks the slot. The sandbox's processes must have exited.
func (slot *layerSlot) release() {
	defer slot.lock.Close()
	if storageLock, err := lockStorageFile(filepath.Join(slot.storageDir, "lock")); err == nil {
		defer storageLock.Close()
		slot.mergeLayers()
	}
}

func (slot *layerSlot) mergeLayers() {
	slot.saveLogins(true)
	var cleanups sync.WaitGroup
	for _, dir := range slot.Dirs {
		layers := slot.getLayers(dir)
		cleanups.Go(func() { clearOverlayWorkDir(layers.Work) })
		if entries, err := os.ReadDir(layers.Upper); err == nil && len(entries) == 0 {
			continue
		}
		makeDirAccessible(layers.Upper)
		refresher := slot.newRefresher(dir, layers.Upper, slot.StartTime)
		for _, name := range dir.Logins {
			if root, err := os.OpenRoot(layers.Upper); err == nil {
				root.RemoveAll(name)
				root.Close()
			}
		}
		for _, pattern := range dir.Shared {
			refresher.exportMatches(".", strings.Split(strings.TrimSuffix(pattern, "/"), "/"))
		}
		refresher.refreshDir(".")
		mergeLayer(layers.Upper, layers.Base)
	}
	cleanups.Wait()
	os.Remove(filepath.Join(slot.dir, slotRecordName))
}

// clearOverlayWorkDir empties the work directory of a volatile mount, which the kernel otherwise rejects on reuse.
func clearOverlayWorkDir(dir string) {
	for _, path := range joinPaths(dir, "work work/incompat work/incompat/volatile") {
		os.Chmod(path, 0o700)
	}
	os.Remove(dir + "/work/incompat/volatile/dirty")
	for _, path := range joinPaths(dir, "work/incompat/volatile work/incompat work") {
		syscall.Rmdir(path) // Rmdir requires fewer system calls than removeTree.
	}
	if pathExists(dir + "/work") {
		removeTree(dir + "/work")
	}
}

// saveLogins writes each login that the agent has refreshed to the user's file. It returns a warning for each login
// that it did not write. Unless hasEnded is set, it skips a file that may be only partly written.
func (slot *layerSlot) saveLogins(hasEnded bool) (warnings []string) {
	for _, dir := range slot.Dirs {
		for _, name := range dir.Logins {
			content, info, err := readUntrustedFile(slot.getLayers(dir).Upper, name)
			if err != nil || len(content) == 0 || !hasEnded && !json.Valid(content) {
				continue
			}
			path := filepath.Join(dir.Path, name)
			hostContent, _ := os.ReadFile(path)
			hostInfo, err := os.Stat(path)
			switch {
			case bytes.Equal(content, hostContent), err == nil && hostInfo.ModTime().After(info.ModTime()):
				continue
			case addsLoginCommand(hostContent, content, dir.CommandMarker):
				err = fmt.Errorf("the new login specifies a command that the agent would execute on the host")
			default:
				if err = replaceFileAtomically(path, content); err == nil {
					os.Chtimes(path, time.Time{}, info.ModTime())
				}
			}
			if err != nil {
				warnings = append(warnings, fmt.Sprintf("the changed login was not saved to %s: %v", path, err))
			}
		}
	}
	return warnings
}

// addsLoginCommand reports whether the JSON object in changed has an entry that contains marker and is absent from
// original.
func addsLoginCommand(original, changed []byte, marker string) bool {
	if marker == "" {
		return false
	}
	var originalEntries, changedEntries map[string]any
	json.Unmarshal(original, &originalEntries)
	if json.Unmarshal(changed, &changedEntries) != nil {
		return true
	}
	for key, value := range changedEntries {
		// Encoding the decoded value normalizes its escapes.
		if text := marshalJSON(value); bytes.Contains(text, []byte(marker)) &&
			!bytes.Equal(text, marshalJSON(originalEntries[key])) {
			return true
		}
	}
	return false
}
