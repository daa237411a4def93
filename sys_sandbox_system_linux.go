package main

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// This file finds the Linux system paths that require sandbox rules: sockets, block devices and ssh configuration
// files.

// wslSocketDir contains the sockets through which WSL starts Windows programs.
const wslSocketDir = "/run/WSL"

func findSystemPaths(noNetwork bool) systemPaths {
	paths := systemPaths{
		masked: append(listCommandSockets(), listWritableDisks()...),
		hidden: []string{wslSocketDir, "/mnt/wslg/distro"}, // WSLg mounts the root file system there..
		mounts: parseMountInfo(readTrimmedFile("/proc/self/mountinfo")),
	}
	for _, path := range listBoundSockets() {
		if noNetwork || isCommandSocket(path) {
			paths.masked = append(paths.masked, path)
		}
	}
	if noNetwork { // A network namespace isolates only abstract Unix sockets.
		paths.masked = append(paths.masked, os.Getenv("SSH_AUTH_SOCK"),
			"/run/systemd/resolve/io.systemd.Resolve", "/run/nscd/socket", "/run/avahi-daemon/socket")
	}
	// Ephemeral directories let the command start tmux and use shared memory.
	tmuxDir := filepath.Join(cmp.Or(os.Getenv("TMUX_TMPDIR"), "/tmp"), fmt.Sprint("tmux-", os.Getuid()))
	paths.ephemeral = []string{tmuxDir, "/dev/shm"}
	if os.Geteuid() != 0 {
		paths.userOwnedCopies = listRootOwnedSSHConfigs()
	}
	return paths
}

// listBoundSockets returns the paths of the Unix sockets that are bound in the network namespace of pks.
func listBoundSockets() (paths []string) {
	for line := range strings.Lines(readTrimmedFile("/proc/self/net/unix")) {
		_, path, isBound := strings.Cut(strings.TrimSuffix(line, "\n"), " /")
		// The userdb sockets are required to resolve the names of accounts that systemd manages.
		if isBound && !strings.HasPrefix(path, "run/systemd/userdb/") {
			paths = append(paths, "/"+path)
			// ssh binds a control socket with a random suffix, and then renames it.
			if suffix := filepath.Ext(path); len(suffix) == len(".0123456789abcdef") {
				paths = append(paths, "/"+strings.TrimSuffix(path, suffix))
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// isCommandSocket reports whether socket belongs to a service that can run commands, based on its file and directory
// names.
func isCommandSocket(socket string) bool {
	dirName, name := filepath.Base(filepath.Dir(socket)), filepath.Base(socket)
	if dirName == "systemd" {
		return strings.HasPrefix(name, "io.systemd.")
	}
	prefixes := strings.Fields("docker podman containerd buildkit crio lxd incus libvirt tmux screen dbus")
	return slices.ContainsFunc(prefixes, func(prefix string) bool {
		return strings.HasPrefix(name, prefix) || dirName == prefix
	})
}

// listCommandSockets returns the socket paths that the Docker, Podman, tmux, systemd and D-Bus clients use.
func listCommandSockets() []string {
	tmuxSocket, _, _ := strings.Cut(os.Getenv("TMUX"), ",")
	paths := []string{
		tmuxSocket, os.Getenv("WSL_INTEROP"), "/run/docker.sock", "/var/run/docker.sock", "/run/podman/podman.sock",
		"/run/containerd/containerd.sock", "/run/dbus/system_bus_socket", "/run/systemd/private",
	}
	runtimeDir := cmp.Or(os.Getenv("XDG_RUNTIME_DIR"), fmt.Sprint("/run/user/", os.Getuid()))
	for _, name := range []string{"docker.sock", "podman/podman.sock", "bus", "systemd/private"} {
		paths = append(paths, filepath.Join(runtimeDir, name))
	}
	for _, name := range []string{"run", "desktop"} {
		paths = append(paths, expandHome("~/.docker/"+name+"/docker.sock"))
	}
	for _, name := range []string{"DOCKER_HOST", "CONTAINER_HOST"} {
		paths = append(paths, strings.TrimPrefix(os.Getenv(name), "unix://"))
	}
	busAddresses := os.Getenv("DBUS_SESSION_BUS_ADDRESS") + ";" + os.Getenv("DBUS_SYSTEM_BUS_ADDRESS")
	for field := range strings.FieldsFuncSeq(busAddresses, func(r rune) bool { return r == ';' || r == ',' }) {
		if escaped, isPath := strings.CutPrefix(strings.TrimPrefix(field, "unix:"), "path="); isPath {
			path, _ := url.PathUnescape(escaped)
			paths = append(paths, path)
		}
	}
	return paths
}

// listWritableDisks returns the block devices that the user can write, as root or a member of the disk group. A
// read-only mount does not prevent writes to a device.
func listWritableDisks() (paths []string) {
	entries, _ := os.ReadDir("/dev")
	for _, entry := range entries {
		if path := "/dev/" + entry.Name(); entry.Type() == fs.ModeDevice && unix.Access(path, unix.W_OK) == nil {
			paths = append(paths, path)
		}
	}
	return paths
}

const systemSSHConfig = "/etc/ssh/ssh_config"

// listRootOwnedSSHConfigs returns the root-owned configuration files that ssh would read. Omitting a file is
// harmless, because ssh reports the file name.
func listRootOwnedSSHConfigs() (rootOwned []string) {
	visited := map[string]bool{}
	var visitPattern func(pattern, baseDir string)
	visitPattern = func(pattern, baseDir string) {
		pattern = expandHome(pattern)
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(baseDir, pattern)
		}
		files, _ := filepath.Glob(pattern)
		for _, file := range files {
			var stat unix.Stat_t
			if visited[file] || unix.Stat(file, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
				continue
			}
			visited[file] = true
			if stat.Uid == 0 && file != systemSSHConfig { // ssh does not check the owner of systemSSHConfig.
				rootOwned = append(rootOwned, file)
			}
			for line := range strings.Lines(readTrimmedFile(file)) {
				if fields := strings.Fields(line); len(fields) > 1 && strings.EqualFold(fields[0], "Include") {
					for _, included := range fields[1:] {
						visitPattern(strings.Trim(included, `"`), baseDir)
					}
				}
			}
		}
	}
	visitPattern(systemSSHConfig, filepath.Dir(systemSSHConfig))
	visitPattern("config", expandHome("~/.ssh"))
	return rootOwned
}
