package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// This file maintains the sandbox's copies of JSON state files, and merges the host's changes into the copies key by
// key.

const emptyJSONObject = "{}\n"

// signedOutState is the content of each state file of agentDir.stateLogins without its login.
var signedOutState = map[string]string{
	"auth.json": emptyJSONObject, "crush.json": emptyJSONObject,
	// Copilot CLI would add this field with a rename, which fails on a mount point, and then exit.
	"config.json": `{"firstLaunchAt": "2000-01-01T00:00:00.000Z"}`,
}

// removeAPIKeyField removes the API key that Claude Code stores in its state file.
func removeAPIKeyField(content []byte) []byte {
	const field = `"primaryApiKey"`
	if !bytes.Contains(content, []byte(field)) {
		return content
	}
	return regexp.MustCompile(field+`\s*:\s*"[^"]*"`).ReplaceAll(content, []byte(field+`: ""`))
}

// getStorageName returns a file name that is unique to path.
func getStorageName(path string) string {
	hash := sha256.Sum256([]byte(path))
	return fmt.Sprintf("%x-%.64s", hash[:8], strings.TrimLeft(filepath.Base(path), "./"))
}

// ensureFile creates the file at path with content if it is missing.
func (s *pathCollector) ensureFile(path, content string) {
	p := s.resolvePath(path)
	if p.kind == fileKindMissing && (s.dryRun || os.WriteFile(p.path, []byte(content), 0o600) == nil) {
		p.kind = fileKindRegular
		s.resolvedPaths[path] = p
	}
}

// addFileCopy provides the sandbox with a persistent copy of the file at path. Unless retainsLogin is set, the copy
// is created from the result of removeLogin.
func (s *pathCollector) addFileCopy(path string, retainsLogin bool, removeLogin func([]byte) []byte) {
	original := s.resolvePath(path)
	if original.kind != fileKindRegular {
		s.protectPaths(path)
		return
	}
	content, _ := redactKeys(readRegularFile(original))
	name := getStorageName(original.path)
	if contentWithoutLogin := removeLogin(content); !retainsLogin {
		content = contentWithoutLogin
	} else if !bytes.Equal(contentWithoutLogin, content) {
		name += ".login" // Other sandboxes must not read this copy.
	}
	dir := s.ensureDir(filepath.Join(s.storageDir, "copies", name))
	source := filepath.Join(dir.path, filepath.Base(path))
	if !s.dryRun {
		if err := updateStateFile(source, filepath.Join(s.storageDir, "originals", name), content); err != nil {
			s.recordError(fmt.Errorf("copying %s: %w", path, err), storageHint)
		}
	}
	s.copied = append(s.copied, pathSubstitute{resolvedPath: original, source: source})
	s.temporary = append(s.temporary, dir)
}

const storageHint = "set XDG_STATE_HOME to a writable directory"

// updateStateFile merges the original file's changes into the file at privatePath. current is the original file's
// content, and previousPath stores its content as of the previous update.
func updateStateFile(privatePath, previousPath string, current []byte) error {
	private, _, readErr := readUntrustedFile(filepath.Dir(privatePath), filepath.Base(privatePath))
	previous, previousErr := os.ReadFile(previousPath)
	if readErr == nil && previousErr == nil && bytes.Equal(previous, current) {
		return nil
	}
	os.MkdirAll(filepath.Dir(previousPath), 0o700)
	return cmp.Or(replaceCacheFile(privatePath, mergeJSONChanges(previous, current, private)),
		replaceCacheFile(previousPath, current))
}

// readUntrustedFile reads the regular file name in dir, which a sandbox can write. It does not follow a symbolic link
// out of dir, and does not block on a named pipe.
func readUntrustedFile(dir, name string) (content []byte, info os.FileInfo, err error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, nil, err
	}
	defer root.Close()
	file, err := root.OpenFile(name, os.O_RDONLY|openWithoutBlocking, 0)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	const maxBytes = 256 << 20
	if info, err = file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxBytes {
		return nil, nil, fmt.Errorf("%s is not a regular file of at most %s", name, formatByteSize(maxBytes))
	}
	content = make([]byte, info.Size())
	_, err = io.ReadFull(file, content)
	return content, info, err
}

// mergeJSONChanges applies to private the changes from previous to current, recursively for objects. A nil argument
// or result is a missing value. If both sides changed a value, current takes precedence.
func mergeJSONChanges(previous, current, private []byte) []byte {
	switch {
	case private != nil && isSameJSON(previous, current):
		return private
	case isSameJSON(previous, private):
		return current
	}
	var previousObject, currentObject, privateObject map[string]json.RawMessage
	json.Unmarshal(previous, &previousObject)
	if json.Unmarshal(current, &currentObject) != nil || json.Unmarshal(private, &privateObject) != nil ||
		currentObject == nil || privateObject == nil {
		return current
	}
	merged := maps.Clone(privateObject)
	for _, object := range []map[string]json.RawMessage{previousObject, currentObject} {
		for key := range object {
			if isSameJSON(previousObject[key], currentObject[key]) {
				continue
			}
			if merged[key] = mergeJSONChanges(previousObject[key], currentObject[key],
				privateObject[key]); merged[key] == nil {
				delete(merged, key)
			}
		}
	}
	text, _ := json.MarshalIndent(merged, "", "  ")
	return text
}

// isSameJSON reports whether a and b are equal apart from insignificant white space.
func isSameJSON(a, b []byte) bool {
	var compactA, compactB bytes.Buffer
	return bytes.Equal(a, b) || json.Compact(&compactA, a) == nil && json.Compact(&compactB, b) == nil &&
		bytes.Equal(compactA.Bytes(), compactB.Bytes())
}
