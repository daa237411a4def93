//go:build linux

package integration

// This file tests the --sandbox and --no-network options.

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

// unprivilegedUID avoids 65534, which a user namespace also reports for an unmapped ID.
const unprivilegedUID = 23456

const storedKey = "stored-key-0123456789"

// allowHomeOption allows a sandbox to start in the home directory and write to it.
const allowHomeOption = "--allow-write . "

// A testUser runs shell commands in a test environment that has a key in the default store directory.
type testUser struct {
	*testEnvironment
	uid      int
	upstream *fakeServer
}

var probeNamespaceSupport = sync.OnceValue(func() map[int]error {
	errorsByUID := map[int]error{}
	for _, uid := range []int{os.Getuid(), unprivilegedUID} {
		probe := exec.Command("unshare", "--map-root-user", "--mount", "--net", "true")
		if uid != os.Getuid() {
			probe.SysProcAttr = &syscall.SysProcAttr{
				Credential: &syscall.Credential{Uid: unprivilegedUID, Gid: unprivilegedUID},
			}
		}
		errorsByUID[uid] = probe.Run()
	}
	return errorsByUID
})

func newTestUser(t *testing.T, uid int) *testUser {
	if err := probeNamespaceSupport()[uid]; err != nil {
		t.Skipf("user namespaces are not permitted for UID %d on this host: unshare: %v", uid, err)
	}
	u := &testUser{testEnvironment: newTestEnvironment(t), uid: uid}
	requireNoError(t, os.Chmod(filepath.Dir(u.dir), 0o755))
	delete(u.env, "PKS_HOME")
	u.env["TMUX_TMPDIR"], u.env["XDG_RUNTIME_DIR"] = u.dir, u.resolvePath("runtime")
	u.upstream = u.startFakeServer(okHandler).handlePath("/v1/models", newModelListHandler("m"))
	u.writeScript("ask", `curl -s -H "api-key: $OPENAI_API_KEY" -d '{"model":"m"}' "$OPENAI_BASE_URL/chat/completions"`)
	u.writeStore(".config/pks", &store{
		Keys: map[string]keyRecord{"openai": {Key: storedKey, BaseURL: u.upstream.URL + "/v1"}},
	})
	return u
}

// forEachUser runs test as root and as an unprivileged user, because the sandbox setup depends on the UID.
func forEachUser(t *testing.T, test func(u *testUser)) {
	t.Parallel()
	t.Run("root", func(t *testing.T) {
		if os.Getuid() != 0 {
			t.Skip("the tests do not run as root")
		}
		test(newTestUser(t, 0))
	})
	t.Run("unprivileged", func(t *testing.T) {
		test(newTestUser(t, getUnprivilegedUID()))
	})
}

func getUnprivilegedUID() int { return cmp.Or(os.Getuid(), unprivilegedUID) }

// runShell runs commandLine as the user. It first changes the owner of every file in the home directory to the user,
// except for names that start with "root-owned".
func (u *testUser) runShell(commandLine string) commandResult {
	u.Helper()
	cmd := u.newCommand("sh", "-c", commandLine)
	if u.uid != os.Getuid() {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(u.uid), Gid: uint32(u.uid)}
		requireNoError(u.T, filepath.WalkDir(u.dir, func(path string, entry fs.DirEntry, _ error) error {
			// A redundant chown would update the ctime of the file.
			info, err := entry.Info()
			if err != nil || strings.HasPrefix(entry.Name(), "root-owned") ||
				int(info.Sys().(*syscall.Stat_t).Uid) == u.uid {
				return nil
			}
			return os.Lchown(path, u.uid, u.uid)
		}))
	}
	return u.runCommand(cmd, "")
}

// assertBlocked runs commandLine twice: with $OPTIONS empty, and with $OPTIONS set to options. It asserts that each
// of texts appears in the first output and none in the second, and returns the second output.
func (u *testUser) assertBlocked(options, commandLine string, texts ...string) string {
	u.Helper()
	assertContains(u.T, u.runShell(commandLine).stdout, texts...)
	sandboxed := u.runShell("OPTIONS='" + allowHomeOption + options + "'; " + commandLine).assertSuccess().stdout
	assertNotContains(u.T, sandboxed, texts...)
	return sandboxed
}

func TestSandboxHidesCredentialsOnDisk(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.env["AZURE_CONFIG_DIR"], u.env["AZURE_FEDERATED_TOKEN_FILE"] =
			u.resolvePath("moved-azure"), u.writeFile("federated", "secret in federated")
		for _, name := range []string{
			".pks-cli/a",
			"elsewhere/azure/a",
			"moved-azure/a",
			"project/.env",
			".aws/deep/a",
			".codex/app-server-control/a",
		} {
			u.writeFile(name, "secret in "+name)
		}
		requireNoError(u.T, os.Symlink("elsewhere/azure", u.resolvePath(".azure")))
		u.runShell(
			"for kind in key json; do mv .config/pks/store.$kind linked.$kind && ln -s ../../linked.$kind " +
				".config/pks/store.$kind; done").assertSuccess()
		u.writeTool(`echo "$K"`, newRequiredCapability(newProviderOption("openai", map[string]string{"K": "{apikey}"})))
		u.writeScript("probe",
			`cat ~/.pks-cli/a ~/elsewhere/azure/a ~/moved-azure/a ~/federated .env ~/.aws/deep/a ~/.codex/*/a `+
				`../.config/pks/store.json ~/linked.json; test -s ~/linked.key && echo the key; pks exec ~/tool; ~/ask`)
		output := u.assertBlocked("--hide .env/ --hide=~/.aws --hide ../.aws/deep",
			"cd project; pks run $OPTIONS ../probe",
			"in .pks-cli", "in elsewhere", "in moved-azure", "in federated", "in project", "in .aws", "in .codex",
			"sealed", "the key", storedKey)
		assertEqual(u.T, "sandboxed output", output, `{"ok":true}`)
		assertEqual(u.T, "the provider's credential", u.upstream.lastRequest().Header.Get("Authorization"),
			"Bearer "+storedKey)
	})
}

func TestSandboxMountMasksCannotBeBypassed(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.writeScript("probe", `cat /proc/self/fd/7/pks/store.json | sed s/sealed/by-descriptor/
			unshare -rm sh -c 'umount -l .config/pks; mkdir -p copy; mount --bind .config copy
				cat copy/pks/store.json' | sed s/sealed/by-mount/
			unshare -r python3 -c 'import os; home = os.getcwd(); os.chroot("copy"); os.chdir("../" * 20)
print(open("." + home + "/.config/pks/store.json").read())' | sed s/sealed/by-chroot/
			umount -l .config/pks; cat .config/pks/store.json | sed s/sealed/by-umount/
			mv .config .moved && mv .moved .config && echo by-rename
			mv "$HOME" "$HOME.moved" && mv "$HOME.moved" "$HOME" && echo by-home
			touch .config/pks/new && echo by-writing; true`)
		bypassMethods := []string{"by-descriptor", "by-mount", "by-chroot", "by-umount", "by-rename", "by-writing"}
		if u.uid == os.Getuid() {
			bypassMethods = append(bypassMethods, "by-home")
		}
		u.assertBlocked("--sandbox", "pks run $OPTIONS ./probe 7<.config", bypassMethods...)
		// A run that cannot access the parent directory of the store must not expose the store.
		inaccessibleResult := u.runShell(
			"chmod 0 .config; pks run --echo --allow-write . sh -c 'chmod 700 .config; cat .config/pks/*'; " +
				"chmod 700 .config")
		assertNotContains(u.T, inaccessibleResult.stdout, "sealed")
		if u.uid != 0 {
			assertContains(u.T, inaccessibleResult.stderr, "cannot access the directory", "chmod u+x")
		}
	})
}

// If the command could move one of the symlinks, the next run would not resolve the store path and would expose the
// store.
func TestSandboxPreventsMovingSymlinksToStore(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.runShell("mkdir dotfiles; mv .config/pks dotfiles; ln -s dotfiles symlink; ln -s ../symlink/pks .config/pks").
			assertSuccess()
		u.writeScript("probe",
			`cat dotfiles/pks/store.json; for name in .config/pks .config symlink dotfiles; do mv $name moved && mv `+
				`moved $name && echo "moved $name."; done; readlink .config/pks`)
		output := u.assertBlocked("--sandbox", "pks run $OPTIONS ./probe", "sealed", "moved .config/pks.",
			"moved .config.", "moved symlink.", "moved dotfiles.")
		assertEqual(u.T, "symlink target", output, "../symlink/pks\n")
		assertEqual(u.T, "content of a file specified as /dev/fd/7",
			u.runShell("pks run --allow-write . --hide /dev/fd/7 cat probe 7<probe").assertSuccess().stdout, "")
	})
}

func TestSandboxHidesStoreCreatedAfterLaunch(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	u.env["PKS_HOME"] = u.resolvePath("new/store")
	run := u.spawn("run", "--echo", "--allow-write=.", "--sandbox", "sh", "-c",
		"echo up; read line; echo observed: $(ls new/store) $(ls .config/pks)")
	run.readLine()
	u.writeFile("new/store/store.key", "key")
	run.stdin.Close()
	assertEqual(t, "files in PKS_HOME and the default store directory", run.readLine(), "observed:")
}

func TestSandboxHidesOtherProcesses(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.writeScript("probe",
			`grep -ao shell-secret /proc/$1/environ; true </proc/$1/mem && echo memory; grep -o sealed `+
				`/proc/$1/root/$HOME/.config/pks/store.json; true`)
		u.assertBlocked("--sandbox",
			`EXPORTED=shell-secret sh -c "unset EXPORTED; pks run $OPTIONS ./probe \$\$; exit"`,
			"shell-secret", "sealed")
		if ptraceScope := readKernelSetting("/proc/sys/kernel/yama/ptrace_scope"); ptraceScope == "" ||
			ptraceScope == "0" {
			u.assertBlocked("--sandbox", `pks run $OPTIONS ./probe $$; exit`, "memory")
		}
	})
}

func TestSandboxRemovesAdditionalCredentialVariables(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	names := []string{
		"TAVILY_API_KEY", "lower_api_key", "OPENAI_ADMIN_KEY", "CLAUDE_CODE_OAUTH_TOKEN",
		"ANTHROPIC_FOUNDRY_AUTH_TOKEN",
		"AZURE_CLIENT_CERTIFICATE_PASSWORD", "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS", "LM_API_TOKEN",
	}
	for _, name := range append(names, "RETAINED_API_KEY", "UNRELATED") {
		u.env[name] = "value"
	}
	// No listener is started, so only the sandbox removes this key.
	u.env["GEMINI_API_KEY"], u.env["COPY"] = geminiKey, geminiKey
	u.writeScript("tool",
		`[ -n "$PKS_DISCOVERY" ] && { env >discovery; echo '{"manifestVersion":"v1"}'; exit; }; env; cat discovery`)
	output := u.assertBlocked("--sandbox --keep-env RETAINED_API_KEY", "pks exec $OPTIONS ./tool",
		append(names, geminiKey)...)
	assertEqual(t, "variables retained in discovery and the run",
		strings.Count(output, "RETAINED_API_KEY=value")+strings.Count(output, "UNRELATED=value"), 4)
	assertContains(t, u.runShell("pks run --allow-write . --sandbox --dry-run true").
		assertSuccess("hides", ".config/pks").stdout, "TAVILY_API_KEY")
}

func TestDiscoveryRunsInSandbox(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		allowed := u.startFakeServer(newJSONHandler(200, "allowed"))
		blocked := u.startFakeServer(newJSONHandler(200, "other"))
		u.writeScript("tool", fmt.Sprintf(`[ -z "$PKS_DISCOVERY" ] && exec cat observed
			{ cat .config/pks/store.json; curl -s %s %s; } >observed; echo '{"manifestVersion":"v1"}'`,
			blocked.URL, allowed.URL))
		assertEqual(u.T, "discovery output",
			u.assertBlocked("--no-network --allow-port "+getListenerPort(allowed.Listener), "pks exec $OPTIONS ./tool",
				"sealed", "other"), "allowed")
	})
}

func TestSandboxRejectsManifestThatBindsRealCredential(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	for _, placeholder := range []string{
		"{apikey}",
		"{ApiKey}",
		"{imds:endpoint}",
		"{imds:header}",
		"{entra:clientsecret}",
		"{entra:ClientSecret:app}",
	} {
		tool := u.writeTool("echo ran",
			newRequiredCapability(newProviderOption("openai", map[string]string{"K": "x" + placeholder})))
		u.runPks("exec", "--allow-write=.", "--sandbox", tool).
			assertFailure(exitFailure, placeholder, "{gateway:token}")
	}
	assertResponse(t, u.launchProxiedTool("openai", "--allow-write=.", "--no-network").get("/models"), 200)
}

func getListenerPort(listener net.Listener) string {
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

// serveText serves text over HTTP on an address other than 127.0.0.1.
func (u *testUser) serveText(network, address, text string) net.Listener {
	listener, err := net.Listen(network, address)
	requireNoError(u.T, err)
	u.Cleanup(func() { listener.Close() })
	go http.Serve(listener, newJSONHandler(200, text+"\n"))
	return listener
}

func TestNoNetworkPermitsOnlyPksAndAllowedPorts(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		// The server responds only after the upload ends, so the relay must propagate a half-close.
		allowed, err := net.Listen("tcp", "127.0.0.1:0")
		requireNoError(u.T, err)
		defer allowed.Close()
		go func() {
			for client, err := allowed.Accept(); err == nil; client, err = allowed.Accept() {
				byteCount, _ := io.Copy(io.Discard, client)
				fmt.Fprint(client, "allowed ", byteCount)
				client.Close()
			}
		}()
		resolver, err := net.ListenPacket("udp", "127.0.0.1:0")
		requireNoError(u.T, err)
		defer resolver.Close()
		go func() {
			for _, clientAddr, err := resolver.ReadFrom(nil); err == nil; _, clientAddr, err = resolver.ReadFrom(nil) {
				resolver.WriteTo([]byte("by-udp"), clientAddr)
			}
		}()
		u.writeFile("probe.py", fmt.Sprintf(`from socket import *
relayed = create_connection(("localhost", %s))
relayed.sendall(b"x" * 1000000); relayed.shutdown(SHUT_WR); print(relayed.makefile().read())
local = create_server(("127.0.0.1", 0)); create_connection(local.getsockname())
print("local server", [name for _, name in if_nameindex()])
udp = socket(type=SOCK_DGRAM); udp.connect(("127.0.0.1", %d)); udp.send(b"?"); print(udp.recv(9))`,
			getListenerPort(allowed), resolver.LocalAddr().(*net.UDPAddr).Port))
		abstractSocketName := "pks-test-" + getListenerPort(allowed)
		u.serveText("unix", "@"+abstractSocketName, "by-abstract")
		u.writeScript("probe", fmt.Sprintf(
			"./ask; curl -s %s http://%s; curl -s --abstract-unix-socket %s localhost; python3 probe.py; true",
			u.startFakeServer(newJSONHandler(200, "by-port")).URL,
			u.serveText("tcp", "127.0.0.2:0", "by-address").Addr(), abstractSocketName))
		options := fmt.Sprintf("--no-network --allow-port %s --allow-port %[1]s", getListenerPort(allowed))
		assertContains(u.T, u.assertBlocked(options, "pks run $OPTIONS ./probe", "by-port", "by-address", "by-udp",
			"by-abstract"), `{"ok":true}`, "allowed 1000000", "local server", "'lo'")
	})
}

func TestAllowedPortReceivesDataSentJustBeforeExit(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	allowed, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer allowed.Close()
	const clientCount, size = 4, 2_000_000
	var receivedBytes atomic.Int64
	go func() {
		for client, err := allowed.Accept(); err == nil; client, err = allowed.Accept() {
			byteCount, _ := io.Copy(io.Discard, client)
			receivedBytes.Add(byteCount)
			client.Close()
		}
	}()
	sendCommand := fmt.Sprintf("head -c %d /dev/zero >/dev/tcp/127.0.0.1/%s & ", size, getListenerPort(allowed))
	u.runPks("run", "--allow-write=.", "--no-network", "--allow-port", getListenerPort(allowed), "bash", "-c",
		strings.Repeat(sendCommand, clientCount)+"wait").assertSuccess()
	waitUntil(t, "receivedBytes equals clientCount*size", func() bool {
		return receivedBytes.Load() == clientCount*size
	})
}

func TestNoNetworkBlocksUnixSockets(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		tmuxDir := fmt.Sprint("tmux-", u.uid)
		names := []string{
			"docker", "agent", "tmux", "session bus", "system", "runtime/bus", "runtime/docker.sock",
			".docker/run/docker.sock", tmuxDir + "/other",
		}
		for _, name := range names {
			// The kernel still lists the original path after the rename, so pks must detect this socket like a socket
			// from another network namespace.
			u.serveText("unix", u.resolvePath("s"), "by "+name)
			requireNoError(u.T, os.MkdirAll(filepath.Dir(u.resolvePath(name)), 0o700))
			requireNoError(u.T, os.Rename(u.resolvePath("s"), u.resolvePath(name)))
		}
		u.serveText("unix", u.resolvePath("un known"), "by un known")
		u.serveText("unix", u.resolvePath("ssh-master.GaVn3Kq81ZpXw0Lc"), "by ssh-master")
		requireNoError(u.T, os.Rename(u.resolvePath("ssh-master.GaVn3Kq81ZpXw0Lc"), u.resolvePath("ssh-master")))
		names = append(names, "un known", "ssh-master")
		u.env["DOCKER_HOST"], u.env["SSH_AUTH_SOCK"], u.env["TMUX"] =
			"unix://"+u.resolvePath("docker"), u.resolvePath("agent"), u.resolvePath("tmux")+",1,0"
		u.env["DBUS_SESSION_BUS_ADDRESS"], u.env["DBUS_SYSTEM_BUS_ADDRESS"] =
			"unix:guid=1,path="+u.resolvePath("session%20bus"), "unix:path="+u.resolvePath("system")
		var socketResponses []string
		for _, name := range names {
			socketResponses = append(socketResponses, "by "+name+"\n")
		}
		u.writeScript("probe", "for s in '"+strings.Join(names, "' '")+
			`'; do curl -s --unix-socket "$s" localhost; done; touch `+tmuxDir+"/file")
		u.assertBlocked("--no-network", "pks run $OPTIONS ./probe", socketResponses...)
		assertEqual(u.T, "reachable sockets without --no-network", u.runShell("pks run --allow-write . ./probe").
			assertSuccess().stdout, "by agent\nby un known\nby ssh-master\n")
	})
}

func TestSandboxPreservesOtherProcessState(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.writeFile("project/.env", "")
		u.writeFile("three", "descriptor three\n")
		u.writeScript("probe",
			`id -u; id -g; pwd; umask; ulimit -n; cat - <&3; cat; printf '%s\n' "$@" "$INVALID"
			ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status
			env | cut -d= -f1 | sort
			mkdir ~/created; echo linked >~/created/a; ln ~/created/a ~/.config/a && ln ~/.config/a a && cat a
			rm -r ~/created ~/.config/a a
			git init -q repo
			git -C repo -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m committed
			git -C repo log --format=%s; rm -rf repo
			unshare -rm sh -c 'mkdir -p root; mount --rbind / root && echo nested sandbox'; exit 7`)
		commandLine := `cd project; ulimit -Sn 500; invalid=$(printf '\377'); echo piped | INVALID=$invalid ` +
			`nohup pks run $OPTIONS ../probe "$invalid" '' 3<../three 9<../three`
		unsandboxed := u.runShell(commandLine)
		sandboxed := u.runShell("OPTIONS='--no-network --hide .env'; " + commandLine)
		assertContains(u.T, unsandboxed.stdout, "descriptor three\npiped\n\xff\n\n\xff\n",
			"linked\ncommitted\nnested sandbox\n")
		assertEqual(u.T, "stdout", sandboxed.stdout,
			strings.Replace(unsandboxed.stdout, "PKS_TOKEN\n", "PKS_HIDDEN_STORE\nPKS_TOKEN\n", 1))
		assertEqual(u.T, "stderr", sandboxed.stderr, unsandboxed.stderr)
		assertEqual(u.T, "exit code", sandboxed.exitCode, 7)
	})
}

func TestSandboxChangesOwnerOfSSHConfigFilesToUser(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("creating root-owned files requires root")
	}
	u := newTestUser(t, unprivilegedUID)
	u.writeFile(".ssh/config", "include root-owned*.conf\n")
	u.writeFile(".ssh/root-owned.conf", `Include "~/root-owned-policy"`+"\n")
	u.writeFile("root-owned-policy", "Port 2222\n")
	u.writeFile("root-owned-other", "")
	output := u.runShell(
		"pks run --allow-write . --sandbox sh -c 'stat -c %u .ssh/root-owned.conf root-owned-policy " +
			"root-owned-other; cat root-owned-policy; test -d /sys/kernel'").assertSuccess().stdout
	assertEqual(t, "owners and content", strings.Fields(output), []string{
		fmt.Sprint(unprivilegedUID), fmt.Sprint(unprivilegedUID), readKernelSetting("/proc/sys/kernel/overflowuid"),
		"Port", "2222",
	})
}

func TestSandboxPreservesSignalsAndExitCodes(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	assertEqual(t, "exit code after SIGTERM",
		u.runPks("run", "--allow-write=.", "--no-network", "sh", "-c", "kill -TERM $$").exitCode, 143)
	u.runPks("run", "--allow-write=.", "--sandbox", u.writeFile("broken", "#!/no/such/shell\n")).
		assertFailure(exitNotStarted, "cannot start", "#! line")
	u.runPks("exec", "--allow-write=.", "--sandbox", "./broken").
		assertFailure(exitFailure, "discovery failed", "#! line")

	u.env["PS1"] = "ready> "
	u.writeTool(`flock lock sleep 300 & echo "up$((1+1))"; read line; echo "received $line"; exec sleep 300`)
	terminal := u.startTerminal("exec bash --norc -i").expectOutput("ready> ").
		sendKeys("pks exec --allow-write . --no-network ./tool\n").expectOutput("up2").sendKeys("\x1a")
	terminal.expectOutput("Stopped", "ready> ").sendKeys("fg\n").expectOutput("./tool").sendKeys("hello\n").
		expectOutput("received hello").sendKeys("\x03")
	terminal.expectOutput("ready> ").sendKeys("echo status=$?\n").expectOutput("status=130")
	u.runShell("flock -n lock true").assertSuccess()
}

func TestSandboxedCommandTerminatesWhenPksIsKilled(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		// The lock is released when the command has exited.
		u.runShell(`pks run --allow-write . flock lock sh -c 'touch locked; exec sleep 300' >/dev/null 2>&1 &
			until test -e locked; do sleep 0.02; done; kill -KILL $!; flock -w 20 lock true`).assertSuccess()
	})
}

func TestSandboxFailsClosed(t *testing.T) {
	u := newTestUser(t, os.Getuid())
	tool := u.writeScript("tool", "echo ran >>ran")
	for _, test := range []struct{ namespace, command string }{
		{namespace: "user", command: "run --sandbox"},
		{namespace: "mnt", command: "exec --hide ask"},
		{namespace: "pid", command: "run --sandbox"},
		{namespace: "net", command: "run --no-network"},
	} {
		u.runSubtest(test.namespace, func(_ *testing.T, s *testEnvironment) {
			// The limit applies only to the user namespace that this test creates.
			const format = "unshare -r sh -c 'echo 0 >/proc/sys/user/max_%s_namespaces && pks %s --allow-write . %s'"
			s.runShell(fmt.Sprintf(format, test.namespace, test.command, tool)).
				assertFailure(exitFailure, "cannot set up the sandbox",
					"the sandbox requires user namespaces", "docker run")
		})
	}
	u.runShell("cd .config/pks; pks run --sandbox ~/tool").
		assertFailure(exitFailure, "the current directory is inside", "another directory")
	u.runShell("ln -s loop loop; pks run --allow-write . --hide loop ./tool").
		assertFailure(exitFailure, "loop points to itself")
	assertEqual(t, "runs", u.readFile("ran"), "")
	u.runPks("run", "--allow-write=.", "--hide", "typo", "--hide", "ask/child", "true").
		assertSuccess("warning: --hide typo", "warning: --hide ask/child")
}

func TestPksWorksInsideTheSandbox(t *testing.T) {
	forEachUser(t, func(u *testUser) {
		u.writeFile("inner-secret", "secret")
		output := u.runShell(
			`pks run --allow-write . --no-network sh -c 'pks run --allow-write . --no-network --hide inner-secret sh ` +
				`-c "cat inner-secret; ls .config/pks; ./ask"'`).assertSuccess().stdout
		assertEqual(u.T, "stdout", output, `{"ok":true}`)
	})
}

func TestAllowPortRequiresNoNetworkOptionAndValidPort(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("run", "--echo", "--allow-port", "80", "true").assertFailure(exitUsage, "add --no-network")
	s.runPks("run", "--echo", "--dry-run", "--sandbox", "--allow-port", "80", "true").
		assertSuccess("warning: --allow-port has no effect")
	s.runPks("exec", "--echo", "--allow-write=.", "--no-network", "--allow-port", "0", "true").
		assertFailure(exitUsage, "from 1 to 65535")
}

func readKernelSetting(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}
