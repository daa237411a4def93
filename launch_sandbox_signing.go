package main

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file detects a git configuration whose commit signatures the sandbox would prevent.

// findSigningWarning returns a warning with a workaround if commit signing is enabled and would fail under plan.
// Otherwise it returns "".
func (s *pathCollector) findSigningWarning(plan *launchPlan) string {
	if !slices.Contains([]string{"true", "yes", "on", "1"}, normalizeName(s.gitSettings["commit.gpgsign"])) {
		return ""
	}
	const prefix = "commit.gpgsign is enabled, but "
	const unsignedHint = "commit with --no-gpg-sign and sign on the host (git commit --amend -S)"
	isReachable := func(socket string) bool {
		p := s.resolvePath(socket)
		return p.kind == fileKindSpecial && plan.findRule(p.path).Access != accessMasked
	}
	if normalizeName(s.gitSettings["gpg.format"]) != "ssh" {
		switch {
		case s.options.noNetwork:
			return prefix + "--no-network blocks gpg-agent; " + unsignedHint
		case slices.ContainsFunc(listGPGAgentSockets(), isReachable):
			return ""
		}
		return prefix + "gpg-agent cannot start in the sandbox; run gpgconf --launch all first, or " + unsignedHint
	}
	signingKey := strings.TrimPrefix(s.gitSettings["user.signingkey"], "key::")
	keyFile := s.resolvePath(expandHome(strings.TrimSuffix(signingKey, ".pub")))
	if keyFile.kind == fileKindRegular && plan.findRule(keyFile.path).Access != accessHidden {
		return ""
	}
	publicKey := signingKey
	if content := readRegularFile(s.resolvePath(keyFile.path + ".pub")); content != nil {
		publicKey = string(content)
	}
	if socket := os.Getenv("SSH_AUTH_SOCK"); isReachable(socket) && hasAgentKey(socket, publicKey) {
		return ""
	}
	workaround := unsignedHint
	if keyFile.kind == fileKindRegular {
		workaround = "add --allow-read " + joinShellArguments(keyFile.path)
	}
	if s.options.noNetwork {
		return prefix + "the sandbox hides the ssh key and --no-network blocks ssh-agent; " + workaround
	}
	return prefix + "the sandbox hides the ssh key; load it with ssh-add, or " + workaround
}

func listGPGAgentSockets() []string {
	sockets := []string{filepath.Join(getEnvPath("GNUPGHOME", "~/.gnupg"), "S.gpg-agent")}
	pattern := fmt.Sprintf("/run/user/%d/gnupg/S.gpg-agent", os.Getuid())
	if getenv("GNUPGHOME") != "" {
		pattern = fmt.Sprintf("/run/user/%d/gnupg/d.*/S.gpg-agent", os.Getuid())
	}
	matches, _ := filepath.Glob(pattern)
	return append(sockets, matches...)
}

// hasAgentKey reports whether the ssh-agent at socket lists publicKey, which has the format of a .pub file. If
// publicKey is "", git runs a command to obtain the key, so any reachable ssh-agent is accepted.
func hasAgentKey(socket, publicKey string) bool {
	const timeout, requestIdentities, maxResponseBytes = 200 * time.Millisecond, 11, 1 << 20
	conn, err := net.DialTimeout("unix", socket, timeout)
	if err != nil {
		return false
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(timeout))
	conn.Write([]byte{0, 0, 0, 1, requestIdentities})
	var length uint32
	binary.Read(conn, binary.BigEndian, &length)
	identities, _ := io.ReadAll(io.LimitReader(conn, int64(min(length, maxResponseBytes))))
	fields := strings.Fields(publicKey)
	if len(fields) < 2 {
		return publicKey == ""
	}
	blob, err := base64.StdEncoding.DecodeString(fields[1])
	return err == nil && bytes.Contains(identities, blob)
}
