package main

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// This file runs git to determine whether a file's content originates from the commits that existed before a sandboxed
// run.

// A gitRepository is a repository in which pks runs git commands that start no other program.
type gitRepository struct{ gitDir, workTreeRoot string }

const gitTimeout = time.Minute

var errGitNotFound = errors.New("git is not installed")

// runGit runs git with input on its stdin, and returns its stdout.
func (r gitRepository) runGit(input string, args ...string) (string, error) {
	gitPath, err := findHelper("git", "/usr/bin:/bin:"+os.Getenv("PATH"))
	if err != nil {
		return "", errGitNotFound
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return "", err
	}
	go func() {
		writer.WriteString(input)
		writer.Close()
	}()
	startWithInput := func(spec processSpec) (*process, error) {
		spec.stdio[0] = reader
		return startProcess(spec)
	}
	const maxOutputBytes = 1 << 30
	git, err := startCaptureWithStarter(startWithInput, processSpec{
		path: gitPath, dir: r.workTreeRoot, newProcessGroup: true,
		// The sandbox can write replacement references, grafts and the commit graph, which would alter the history.
		// Fetching a missing object could run a program.
		env: []string{"GIT_NO_REPLACE_OBJECTS=1", "GIT_GRAFT_FILE=" + os.DevNull + "/none", "GIT_ALLOW_PROTOCOL=none"},
		args: append([]string{
			"git", "--git-dir=" + r.gitDir, "--work-tree=.", "--literal-pathspecs", "-c", "core.fsmonitor=false",
			"-c", "core.commitGraph=false", "-c", "log.follow=false",
		}, args...),
	}, maxOutputBytes)
	reader.Close()
	if err != nil {
		return "", err
	}
	output, _, err := git.wait(gitTimeout, nil)
	return string(output), err
}

// readReferences returns, for each repository in gitDirs, text that contains the object IDs of the references, the
// stashes and the commits that HEAD has pointed to. It reads git's files directly, because starting git is slower.
func readReferences(gitDirs []string) map[string][]byte {
	references := map[string][]byte{}
	for _, dir := range gitDirs {
		if references[dir] != nil || !pathExists(dir+"/objects") {
			continue
		}
		text := []byte("\n")
		paths := joinPaths(dir, "HEAD ORIG_HEAD FETCH_HEAD packed-refs logs/HEAD logs/refs/stash")
		for _, worktreeDir := range listNestedGitDirs(dir) {
			paths = append(paths, worktreeDir+"/HEAD")
		}
		filepath.WalkDir(dir+"/refs", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				paths = append(paths, path)
			}
			return nil
		})
		for _, path := range paths {
			if isRegularFile(path) {
				content, _ := os.ReadFile(path)
				text = append(append(text, content...), '\n')
			}
		}
		if pathExists(dir + "/reftable") {
			output, _ := gitRepository{gitDir: dir, workTreeRoot: dir}.runGit("", "rev-list", "--no-walk",
				"--all", "--reflog")
			text = append(text, output...)
		}
		references[dir] = text
	}
	return references
}

// A workTreeHistory queries the commits that predate a run. Its methods accept a path relative to the root of the
// work tree.
type workTreeHistory struct {
	gitRepository
	tips     []string                 // tips are the IDs of the objects that were referenced before the run.
	versions map[string][]fileVersion // The key is a path.
}

// A fileVersion is a version of a file in a commit.
type fileVersion struct {
	blobID string // blobID is "" if the commit does not contain the file.
	isLink bool
}

func newWorkTreeHistory(repository gitRepository, references []byte) *workTreeHistory {
	h := &workTreeHistory{gitRepository: repository, versions: map[string][]fileVersion{}}
	for word := range strings.FieldsSeq(string(references)) {
		isHex := strings.Trim(word, "0123456789abcdef") == ""
		if isHex && (len(word) == 2*sha1.Size || len(word) == 2*sha256.Size) && strings.Trim(word, "0") != "" {
			h.tips = append(h.tips, word)
		}
	}
	if h.tips = slices.Compact(slices.Sorted(slices.Values(h.tips))); h.tips == nil {
		return nil // Without a revision, git log would read HEAD.
	}
	return h
}

// readLog returns the versions of the file name in the commits that revisions selects, newest first. revisions
// contains one revision per line.
func (h *workTreeHistory) readLog(name, revisions string, options ...string) (versions []fileVersion) {
	output, _ := h.runGit(revisions, slices.Concat([]string{
		"log", "--ignore-missing", "--default", "refs/none", "--stdin", "--full-history", "-m", "--root", "--raw", "-z",
		"--no-abbrev", "--no-renames", "--no-show-signature", "--no-color", "--topo-order", "--format=%P",
	}, options, []string{"--", name})...)
	fields, hasParent := strings.Split(output, "\x00"), false
	for i := 0; i < len(fields); i++ {
		change := strings.Fields(fields[i]) // A change has the form ":OLD_MODE MODE OLD_ID ID STATUS".
		if len(change) != 5 || !strings.HasPrefix(change[0], ":") {
			hasParent = len(change) > 0
			continue
		}
		if i++; i == len(fields) || fields[i] != name {
			continue
		}
		if change[4] != "D" {
			versions = append(versions, fileVersion{blobID: change[3], isLink: change[1] == "120000"})
		}
		if change[4] == "D" || change[4] == "A" && hasParent {
			versions = append(versions, fileVersion{})
		}
	}
	return versions
}

func (h *workTreeHistory) listVersions(name string) []fileVersion {
	if _, isCached := h.versions[name]; !isCached {
		h.versions[name] = h.readLog(name, strings.Join(h.tips, "\n")+"\n")
	}
	return h.versions[name]
}

// isCommitted reports whether the file name matches state in a commit that predates the run.
func (h *workTreeHistory) isCommitted(name string, state fileState) bool {
	for _, content := range [][]byte{state.Content, normalizeLineEndings(state.Content)} {
		blob := fmt.Appendf(nil, "blob %d\x00%s", len(content), content)
		for _, id := range []string{fmt.Sprintf("%x", sha1.Sum(blob)), fmt.Sprintf("%x", sha256.Sum256(blob))} {
			if state.IsRead && slices.Contains(h.listVersions(name), fileVersion{blobID: id, isLink: state.isLink()}) {
				return true
			}
		}
	}
	return false
}

// normalizeLineEndings reverses the conversion that core.autocrlf applies to a checked-out file.
func normalizeLineEndings(content []byte) []byte {
	return bytes.ReplaceAll(content, []byte("\r\n"), []byte("\n"))
}

// isDeletionCommitted reports whether name is absent from HEAD and from a commit that predates the run.
func (h *workTreeHistory) isDeletionCommitted(name string) bool {
	if output, err := h.runGit("", "ls-tree", "HEAD", "--", name); err != nil || output != "" {
		return false
	}
	versions := h.listVersions(name)
	if len(versions) == 0 {
		return false // The file was never committed, so git did not delete it.
	}
	head, _ := h.runGit("", "rev-parse", "HEAD")
	return slices.Contains(versions, fileVersion{}) || slices.Contains(h.tips, strings.TrimSpace(head))
}

// isStashedAddition reports whether the file name is absent from all commits that predate the run, and a stash
// contains a version that matches the parameter before.
func (h *workTreeHistory) isStashedAddition(name string, before fileState) bool {
	if !before.IsRead || len(h.listVersions(name)) > 0 {
		return false
	}
	stashIDs, _ := h.runGit("", "rev-list", "--walk-reflogs", "refs/stash", "--")
	stashed := h.readBlobs(h.readLog(name, stashIDs, "--no-walk"), maxMergedVersions)
	return slices.ContainsFunc(stashed, func(content []byte) bool {
		return bytes.Equal(normalizeLineEndings(content), normalizeLineEndings(before.Content))
	})
}

// readBlobs returns the distinct contents of the first maxCount regular files in versions.
func (h *workTreeHistory) readBlobs(versions []fileVersion, maxCount int) (contents [][]byte) {
	var ids []string
	for _, version := range versions {
		if version.blobID != "" && !version.isLink && len(ids) < maxCount && !slices.Contains(ids, version.blobID) {
			ids = append(ids, version.blobID)
		}
	}
	output, _ := h.runGit(strings.Join(ids, "\n")+"\n", "cat-file", "--batch=%(objectsize)")
	for output != "" {
		var header string
		header, output, _ = strings.Cut(output, "\n")
		if size, err := strconv.Atoi(header); err == nil && size < len(output) {
			contents, output = append(contents, []byte(output[:size])), output[size+1:]
		}
	}
	return contents
}
