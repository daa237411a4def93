package main

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// This file determines whether a file's content is a clean three-way merge of versions from before a sandboxed run.

const (
	maxMergedVersions = 40  // maxMergedVersions limits the number of recent versions compared per file.
	maxMergeAttempts  = 200 // maxMergeAttempts limits the git merge-file invocations per file.
)

// A mergeSearch contains the trusted versions of one file.
type mergeSearch struct {
	repository   gitRepository
	trusted      []countedText
	attemptCount int
}

// A countedText is file content with the occurrence count of each line.
type countedText struct {
	content    []byte
	lineCounts map[string]int
}

func countLines(content []byte) countedText {
	text := countedText{content: normalizeLineEndings(content), lineCounts: map[string]int{}}
	for line := range strings.Lines(string(text.content)) {
		text.lineCounts[line]++
	}
	return text
}

// isCleanMerge reports whether content is a clean merge of the versions of the file name that predate the run,
// including the uncommitted state in the parameter before. The commits created during the run supply the intermediate
// results of a rebase or of several merges.
func (h *workTreeHistory) isCleanMerge(name string, content []byte, before fileState) bool {
	search := mergeSearch{repository: h.gitRepository}
	for _, version := range h.readBlobs(h.listVersions(name), maxMergedVersions) {
		search.trusted = append(search.trusted, countLines(version))
	}
	if before.IsRead && !before.isLink() {
		search.trusted = append(search.trusted, countLines(before.Content))
	}
	if len(search.trusted) < 3 {
		return false
	}
	if search.addIfMerged(content) {
		return true
	}
	newVersions := h.readLog(name, "^"+strings.Join(h.tips, "\n^")+"\n", "--all", "--reflog")
	slices.Reverse(newVersions)
	for _, version := range h.readBlobs(newVersions, maxMergedVersions) {
		search.addIfMerged(version)
	}
	return search.addIfMerged(content)
}

// addIfMerged adds content to the trusted versions if it is a clean merge of three trusted versions, and reports
// whether content is trusted.
func (s *mergeSearch) addIfMerged(content []byte) bool {
	result := countLines(content)
	if slices.ContainsFunc(s.trusted, func(text countedText) bool {
		return bytes.Equal(text.content, result.content)
	}) {
		return true
	}
	for i, ours := range s.trusted {
		for j, theirs := range s.trusted[:i] {
			for k, base := range s.trusted {
				if k != i && k != j && isPlausibleMerge(base, ours, theirs, result) &&
					s.isMergeResult(result.content, ours.content, base.content, theirs.content) {
					s.trusted = append(s.trusted, result)
					return true
				}
			}
		}
	}
	return false
}

// isPlausibleMerge checks an inexpensive necessary condition for result to be a merge: the count of each line changes
// by the sum of the changes in ours and theirs, minus any change that is common to both.
func isPlausibleMerge(base, ours, theirs, result countedText) bool {
	for _, text := range []countedText{result, ours, theirs, base} {
		for line := range text.lineCounts {
			baseCount := base.lineCounts[line]
			ourChange, theirChange := ours.lineCounts[line]-baseCount, theirs.lineCounts[line]-baseCount
			bounds := []int{ourChange + theirChange}
			if ourChange*theirChange > 0 {
				bounds = append(bounds, ourChange, theirChange)
			}
			if change := result.lineCounts[line] - baseCount; change < slices.Min(bounds) ||
				change > slices.Max(bounds) {
				return false
			}
		}
	}
	return true
}

// isMergeResult reports whether git merges versions, in the order of git merge-file, to expected without a conflict.
func (s *mergeSearch) isMergeResult(expected []byte, versions ...[]byte) bool {
	if s.attemptCount++; s.attemptCount > maxMergeAttempts {
		return false
	}
	dir, err := os.MkdirTemp(getSandboxStorageDir(), "merge") // A sandbox in another project can write /tmp.
	if err != nil {
		return false
	}
	defer os.RemoveAll(dir)
	args := []string{"merge-file", "--stdout"}
	for i, name := range []string{"ours", "base", "theirs"} {
		path, _ := filepath.Abs(filepath.Join(dir, name))
		os.WriteFile(path, versions[i], 0o600)
		args = append(args, path)
	}
	output, err := s.repository.runGit("", args...)
	return err == nil && output == string(expected)
}
