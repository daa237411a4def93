package main

import (
	"net"
	"runtime"
	"strings"
	"sync"
	"time"
)

// This file defines the platform-independent sandbox types.

const isSandboxSupported = runtime.GOOS == "linux"

var errNoSandbox = newCommandError("the sandbox requires Linux, so the command was not started",
	"run pks in WSL 2 or a Linux virtual machine",
	"or run the command in a container that connects to pks serve: pks serve --help")

// A sandboxPlan specifies the access that a command and its descendants have to each path. A path without a rule is
// read-only. No path in the plan contains a symbolic link. The fields are exported for the sandbox init's encoding.
type sandboxPlan struct {
	WorkingDir  string
	Rules       []pathRule // A directory's rule precedes the rules for its contents.
	PinnedPaths []string   // PinnedPaths are the sorted directories and links that cannot be moved or removed.
}

// A pathRule applies to Path and to all its descendants that have no more specific rule.
type pathRule struct {
	Path       string
	Access     accessMode
	IsDir      bool
	IsMissing  bool   // If set, the rule applies when Path is created outside the sandbox.
	IsReplaced bool   // If set, Path is in a directory whose content differs from the host's.
	Source     string // Source is the host path that is mounted at Path, or the link target for accessWritableCopy.
	Content    []byte
	Overlay    overlayDirs // Overlay is set for accessPrivate and accessStaged.
}

// overlayDirs lists the directories of a copy-on-write mount. Its lowest layer is the host directory.
type overlayDirs struct {
	Upper, Work string
	Base        string // Base is the layer with the writes of earlier sandboxes, or "".

	// Fallback replaces the directory if the kernel rejects the overlay. If Fallback is "", the directory is
	// read-only.
	Fallback string
	// These entries of the host directory remain visible if the kernel rejects the overlay.
	ReadOnlyEntries, WritableEntries []string
}

// An accessMode is the access that a pathRule grants. Its value is the phrase that --dry-run prints.
type accessMode string

const (
	accessWritable      accessMode = "writes"
	accessReadOnly      accessMode = "only reads"
	accessHidden        accessMode = "hides"                    // The path is empty and read-only.
	accessMasked        accessMode = "masks"                    // An empty file replaces a socket or block device.
	accessRedacted      accessMode = "redacts keys in"          // The copy is read-only and omits the credentials.
	accessUserOwnedCopy accessMode = "has a user-owned copy of" // The copy is read-only and owned by the user.
	accessGenerated     accessMode = "generates"                // The file is read-only and exists only in the sandbox.
	accessWritableCopy  accessMode = "has a copy of"            // The copy is writable and persistent.
	accessPrivate       accessMode = "writes privately to"      // Writes are copy-on-write, and persist for sandboxes.
	accessStaged        accessMode = "stages writes to"         // Writes are copy-on-write, and are checked at exit.
	accessSeparate      accessMode = "has a separate"           // A persistent directory replaces the host's.
	accessEphemeral     accessMode = "has a temporary"          // The directory starts empty and is deleted at exit.
)

// systemPaths lists the OS paths that require a rule. The lists may contain "" and nonexistent paths.
type systemPaths struct {
	masked, hidden, ephemeral, userOwnedCopies []string
	mounts                                     []mountEntry
}

// A mountEntry is a line of mountinfo: the directory root of the file system on device is mounted at mountPoint.
type mountEntry struct{ device, root, mountPoint string }

// parseMountInfo parses the content of /proc/PID/mountinfo.
func parseMountInfo(text string) (mounts []mountEntry) {
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.Lines(text) {
		if fields := strings.Split(line, " "); len(fields) > 4 {
			mounts = append(mounts, mountEntry{fields[2], unescape(fields[3]), unescape(fields[4])})
		}
	}
	return mounts
}

// A sandbox starts commands, and relays their allowed ports.
type sandbox struct {
	noNetwork    bool
	allowedPorts []int // allowedPorts are the loopback ports that are relayed if noNetwork is set.

	fallbackDirs []string // The kernel rejected the overlay mounts of these directories in the last call of start.

	relayListeners []*net.TCPListener // relayListeners listen on allowedPorts in the sandbox's namespace.
	uploads        sync.WaitGroup     // uploads counts relayListeners and the connections that are open for sending.
}

// drainRelays waits until all data that the command sent to an allowed port has been forwarded.
func (s *sandbox) drainRelays() {
	for _, listener := range s.relayListeners {
		listener.SetDeadline(time.Now())
	}
	s.uploads.Wait()
}

const changeDirectoryHint = "run the command from another directory"

func newSandboxSetupError(err error, hints ...string) *commandError {
	message := "cannot set up the sandbox, so the command was not started: " + err.Error()
	return &commandError{exitCode: exitFailure, message: message, hints: hints}
}
