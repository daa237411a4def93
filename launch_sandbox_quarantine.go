package main

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// This file quarantines a changed file without losing its content, and lets the user review and accept the change.

const quarantineSuffix = ".from-sandbox"

// A quarantinedChange is a change to a protected file that pks has reverted.
type quarantinedChange struct {
	path               string
	quarantinePath     string // quarantinePath contains the new content. It is "" for a deletion.
	restored, rejected fileState
	err                error // If err is set, the change was not reverted.
}

// isQuarantined reports whether the file at path is the output of an earlier quarantine.
func isQuarantined(path string, info fs.FileInfo) bool {
	_, number, hasSuffix := strings.CutLast(path, quarantineSuffix)
	return hasSuffix && strings.Trim(number, ".0123456789") == "" && info.Mode().IsRegular()
}

// findQuarantinePath returns an unused name for the rejected content of path.
func findQuarantinePath(path string) string {
	quarantinePath := path + quarantineSuffix
	for n := 2; pathExists(quarantinePath); n++ {
		quarantinePath = fmt.Sprint(path, quarantineSuffix, ".", n)
	}
	return quarantinePath
}

// quarantineFile renames the file at path if it exists, and replaces it with restored. root is the outermost
// protected path that contains path. A directory is moved out of root, because an agent loads a directory, such as a
// skill, under any name.
func quarantineFile(path, root string, restored fileState) quarantinedChange {
	makeAncestorsAccessible(path)
	makeDirAccessible(filepath.Dir(path))
	change := quarantinedChange{path: path, restored: restored, rejected: readFileState(path)}
	switch {
	case findLinkedAncestor(path) != "":
		change.err = fmt.Errorf("%s is a symbolic link", findLinkedAncestor(path))
	case change.rejected.isLink():
		change = saveRejectedContent(path, restored, change.rejected)
		change.err = cmp.Or(change.err, os.Remove(path))
	case change.rejected.Mode.IsDir():
		// Moving a directory requires write access to that directory and to its new parent.
		makeDirAccessible(path)
		makeDirAccessible(filepath.Dir(root))
		change.quarantinePath = findQuarantinePath(root)
		change.err = os.Rename(path, change.quarantinePath)
	case change.rejected.Exists:
		change.quarantinePath = findQuarantinePath(path)
		change.err = os.Rename(path, change.quarantinePath)
	}
	if change.err == nil && restored.Exists {
		change.err = writeFileState(path, restored)
	}
	return change
}

// saveRejectedContent writes the fileState rejected to a file in the directory of path. A symbolic link is saved as a
// regular file that contains the link target, because agents load a linked directory under any name.
func saveRejectedContent(path string, restored, rejected fileState) quarantinedChange {
	change := quarantinedChange{
		path: path, quarantinePath: findQuarantinePath(path), restored: restored, rejected: rejected,
	}
	quarantinedState := fileState{Mode: rejected.Mode.Perm(), Content: rejected.Content}
	if rejected.isLink() {
		quarantinedState.Mode = 0o600
	}
	change.err = writeFileState(change.quarantinePath, quarantinedState)
	return change
}

// saveStagedFile is the variant of saveRejectedContent for a file whose content is not in its fileState, such as a
// large file or a directory. It moves the file from stagedPath, or copies the file if stagedPath is on another file
// system.
func saveStagedFile(path, stagedPath string, restored fileState) quarantinedChange {
	change := quarantinedChange{
		path: path, quarantinePath: findQuarantinePath(path), restored: restored, rejected: readFileState(stagedPath),
	}
	os.MkdirAll(filepath.Dir(path), 0o777)
	if change.err = os.Rename(stagedPath, change.quarantinePath); change.err == nil {
		return change
	}
	if change.rejected.Mode.IsDir() {
		change.err = os.CopyFS(change.quarantinePath, os.DirFS(stagedPath))
	} else if change.rejected.Mode.IsRegular() {
		os.Chmod(stagedPath, 0o600)
		content, err := os.ReadFile(stagedPath)
		copiedState := fileState{Mode: change.rejected.Mode, Content: content}
		change.err = cmp.Or(err, writeFileState(change.quarantinePath, copiedState))
	}
	return change
}

// writeFileState replaces the file at path with a regular file or a symbolic link.
func writeFileState(path string, state fileState) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	if state.isLink() {
		os.Remove(path)
		return os.Symlink(string(state.Content), path)
	}
	return cmp.Or(replaceCacheFile(path, state.Content), os.Chmod(path, state.Mode.Perm()))
}

// requiresRemoval reports whether the restored file must be removed before the rejected file can replace it. mv and ln
// would write into a directory or a link to a directory, and a directory cannot be renamed over another file type.
func (c quarantinedChange) requiresRemoval() bool {
	return c.restored.Mode.IsDir() || c.restored.isLink() || c.restored.Exists && c.rejected.Mode.IsDir()
}

// accept reverses the quarantine, which reapplies the change.
func (c quarantinedChange) accept() error {
	if !c.rejected.Exists {
		return os.Remove(c.path)
	}
	if c.requiresRemoval() {
		if err := os.RemoveAll(c.path); err != nil {
			return err
		}
	}
	if c.rejected.isLink() {
		return cmp.Or(writeFileState(c.path, c.rejected), os.Remove(c.quarantinePath))
	}
	return os.Rename(c.quarantinePath, c.path)
}

// describe returns a warning with the shell command that is equivalent to accept.
func (c quarantinedChange) describe() string {
	path, quarantinePath := joinShellArguments(c.path), joinShellArguments(c.quarantinePath)
	switch {
	case c.err != nil:
		return fmt.Sprintf("%s was modified in the sandbox, and could not be quarantined (%v): "+
			"review the file before it is executed", path, unwrapCause(c.err))
	case !c.rejected.Exists:
		return fmt.Sprintf("%s was deleted in the sandbox, so it was restored; to accept the change: rm %[1]s",
			path)
	}
	command := "mv " + quarantinePath + " " + path
	if c.rejected.isLink() {
		command = "ln -sfn -- " + joinShellArguments(string(c.rejected.Content), c.path) + " && rm " + quarantinePath
	}
	if c.restored.Mode.IsDir() {
		command = "rm -r " + path + " && " + command
	} else if c.requiresRemoval() {
		command = "rm " + path + " && " + command
	}
	return fmt.Sprintf("%s was modified in the sandbox and is executable on the host, so the change is quarantined; "+
		"to accept it: %s", path, command)
}

// formatDifference returns the lines that the change removes and adds, with their common prefix and suffix omitted.
func (c quarantinedChange) formatDifference() (lines []string) {
	splitLines := func(state fileState) []string {
		switch {
		case state.isLink():
			return []string{"(a symbolic link to " + string(state.Content) + ")"}
		case state.Exists && !state.IsRead && state.Content == nil:
			return []string{"(a directory, or a file that cannot be displayed)"}
		case len(state.Content) == 0:
			return nil
		}
		return strings.Split(strings.TrimSuffix(string(state.Content), "\n"), "\n")
	}
	removed, added := splitLines(c.restored), splitLines(c.rejected)
	for len(removed) > 0 && len(added) > 0 && removed[0] == added[0] {
		removed, added = removed[1:], added[1:]
	}
	for len(removed) > 0 && len(added) > 0 && removed[len(removed)-1] == added[len(added)-1] {
		removed, added = removed[:len(removed)-1], added[:len(added)-1]
	}
	for _, line := range removed {
		lines = append(lines, "- "+line)
	}
	for _, line := range added {
		lines = append(lines, "+ "+line)
	}
	return lines
}

// reviewChanges prompts on a terminal whether to accept each of changes. It prints a warning for each unaccepted
// change, and returns those changes. The changes are quarantined before the prompt, so that killing pks at the prompt
// is safe.
func reviewChanges(changes []quarantinedChange) (rejected []quarantinedChange) {
	if len(changes) == 0 {
		return nil
	}
	prompt := openPrompter(false)
	for _, change := range changes {
		isAccepted := false
		if prompt != nil && change.err == nil {
			printStderr(slices.Concat([]string{
				"pks: " + change.path + " was modified in the sandbox, and is executable on the host:",
			},
				indentLines(change.formatDifference()))...)
			var isAnswered bool
			if isAccepted, isAnswered = confirmChange(prompt); !isAnswered {
				prompt = nil
			}
		}
		if !isAccepted || change.accept() != nil {
			rejected = append(rejected, change)
		}
	}
	runWithExitTimeout(func() {
		for _, change := range rejected {
			warnf("%s", change.describe())
		}
	})
	return rejected
}

// confirmChange prompts whether to accept a change. isAnswered is false after a termination signal or EOF.
func confirmChange(prompt *prompter) (isAccepted, isAnswered bool) {
	signals := make(chan syscall.Signal, 1)
	watchSignals()
	defer signalSubscriber.Store(signalSubscriber.Swap(&signals))
	answer := startTask(func() (bool, error) { return prompt.promptYesNo("Accept this change?", false) })
	select {
	case <-answer.done:
		return answer.value, answer.err == nil
	case <-signals:
		prompt.terminal.Close()
		printStderr("")
		return false, false
	}
}
