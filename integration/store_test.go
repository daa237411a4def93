//go:build linux

package integration

// This file tests the encrypted store: format versions, corruption, concurrent writers and interrupted writes.

import (
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func (s *testEnvironment) assertNoStore() {
	s.Helper()
	assertEqual(s.T, "store", s.readFile(storeJSONPath), "")
}

// readStoreFileModes returns the mode of each file in the store directory.
func (s *testEnvironment) readStoreFileModes() map[string]fs.FileMode {
	entries, err := os.ReadDir(s.env["PKS_HOME"])
	requireNoError(s.T, err)
	modes := map[string]fs.FileMode{}
	for _, entry := range entries {
		info, err := entry.Info()
		requireNoError(s.T, err)
		modes[entry.Name()] = info.Mode()
	}
	return modes
}

var expectedStoreFileModes = map[string]fs.FileMode{"store.json": 0o600, "store.key": 0o600, "store.lock": 0o600}

func TestKeyInBaseURLQueryIsRedacted(t *testing.T) {
	s := newTestEnvironment(t)
	const key = "query-key-0123456789"
	baseURL := s.startFakeServer(newJSONHandler(500, `{"error":{"message":"no route for ?code=`+key+`"}}`)).URL +
		"/v1?code=" + key
	assertNotContains(t,
		s.runPks("providers", "add", "corp", "--base-url", baseURL).assertSuccess("no route").stderr, key)
	assertNotContains(t, s.runPks("models").assertFailure(exitFailure, "no route").stderr, key)
	s.runPks("providers", "remove", "corp").assertSuccess()
	s.env["OPENAI_BASE_URL"] = baseURL
	assertNotContains(t, s.runPks("models").assertFailure(exitFailure, "no route").stderr, key)
}

func TestStoreIsPrivateAndEncrypted(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	delete(s.env, "PKS_HOME")
	s.runShell("umask 0; echo " + validKey + " | pks moonshot init --stdin --base-url " + vendor.URL).assertSuccess()
	s.env["PKS_HOME"] = s.resolvePath(".config/pks")
	assertEqual(t, "files", s.readStoreFileModes(), expectedStoreFileModes)
	dirInfo, err := os.Stat(s.env["PKS_HOME"])
	requireNoError(t, err)
	assertEqual(t, "directory mode", dirInfo.Mode().Perm(), 0o700)

	file := decodeJSON[storeFile](t, s.readFile(".config/pks/store.json"))
	assertEqual(t, "version", file.Version, storeVersion)
	assertNotContains(t, s.readFile(".config/pks/store.json")+string(file.Sealed), validKey, "moonshot")
}

// pks wrote this fixture, which represents existing user stores and must never be regenerated.
func TestStoreOfVersion1Opens(t *testing.T) {
	s := newTestEnvironment(t)
	requireNoError(t, os.CopyFS(s.resolvePath("store"), os.DirFS("testdata/store-v1")))
	assertEqual(t, "keys", s.readStore().Keys, map[string]keyRecord{
		"anthropic":         {Key: "dummy-anthropic-token", BaseURL: "https://gateway.example/anthropic", Bearer: true},
		"gemini":            {Key: "dummy-gemini-key"},
		"moonshot":          {Command: "echo dummy-moonshot-key"},
		"openai-compatible": {BaseURL: "https://models.example/v1"},
	})
	assertEqual(t, "Foundry", s.readStore().Foundry, &foundryRecord{
		signIn{
			ID: "4Z6BHKY2YDUNS74SFG3JDCFKUK", Method: "device-code", Authority: "http://127.0.0.1:34601/",
			ARM:    "http://127.0.0.1:36303",
			Tenant: entraTenant, ClientID: azureCLIClientID, RefreshToken: "refresh.PIJTNKD36P6RJ3JL3V37ATIWJB+/=",
			SignedInAt:  decodeJSON[time.Time](t, `"2026-12-25T20:35:12.421167023Z"`),
			RefreshedAt: decodeJSON[time.Time](t, `"2026-12-25T20:35:12.476075191Z"`),
		},
		foundryChoices{
			SubscriptionID: "sub-1", SubscriptionName: "Research", ResourceID: studioResourceID, ResourceName: "studio",
			Endpoint:    "https://studio.example",
			ResourceKey: foundryResourceKey, Enabled: []string{"notes", "judge"}, Default: "notes", Decision: "judge",
		},
	})
	assertEqual(t, "key",
		s.runPks("exec", s.writeBoundTool("gemini", map[string]string{"KEY": "{apikey}"})).
			parseChildReport().env["KEY"], "dummy-gemini-key")
	s.runPks("providers", "status").assertSuccess()
	s.runPks("providers", "add", "gemini").assertSuccess("was not changed")
	s.runPks("providers", "remove", "typesafe").assertSuccess("nothing is stored")
	assertEqual(t, "the file after reading", s.readFile(storeJSONPath), readTextFile(t, "testdata/store-v1/store.json"))

	expected := s.readStore()
	s.runPks("providers", "add", "corp", "--base-url", "https://corp.example", "--models", "big").assertSuccess()
	expected.Keys["corp"] = keyRecord{
		Kind: compatibleKind, Position: 1, BaseURL: "https://corp.example", Models: []string{"big"},
	}
	assertEqual(t, "the store after a write", s.readStore(), expected)
	assertEqual(t, "store version", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, storeVersion)
}

// A sign-in has either a refresh token or a client secret, so the client secret requires a second fixture.
func TestStoreOfVersion1WithServicePrincipalOpens(t *testing.T) {
	s := newTestEnvironment(t)
	requireNoError(t, os.CopyFS(s.resolvePath("store"), os.DirFS("testdata/store-v1-service-principal")))
	servicePrincipal := s.readStore().Foundry.SignIn
	assertEqual(t, "service principal",
		[]string{servicePrincipal.Method, servicePrincipal.ClientID, servicePrincipal.ClientSecret},
		[]string{"service-principal", entraAppID, entraAppSecret})
	assertContains(t, s.runPks("foundry", "status").assertSuccess().stdout, "service-principal")
}

// This fixture must never be regenerated. Its sign-in record contains the fields of every sign-in method.
func TestStoreOfVersion2Opens(t *testing.T) {
	s := newTestEnvironment(t)
	requireNoError(t, os.CopyFS(s.resolvePath("store"), os.DirFS("testdata/store-v2")))
	assertEqual(t, "version", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, 2)
	assertEqual(t, "store", s.readStore(), newVersion2Store())
	assertEqual(t, "order", s.readStore().listCustomProviderNames(), []string{"work", "corp", "openrouter"})
	assertContains(t, s.runPks("models", "--provider", "corp").assertSuccess().stdout, "small ★")
}

// This fixture represents existing user stores and must never be regenerated.
func TestStoreOfVersion3Opens(t *testing.T) {
	s := newTestEnvironment(t)
	requireNoError(t, os.CopyFS(s.resolvePath("store"), os.DirFS("testdata/store-v3")))
	assertEqual(t, "version", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, 3)
	expected := newVersion2Store()
	expected.Keys["east"] = keyRecord{
		Kind: "foundry", Position: 4, BaseURL: "https://east.example", Models: []string{"notes"},
	}
	expected.Keys["azure"] = keyRecord{
		Kind: "foundry", Position: 5, Key: "dummy-azure-key", BaseURL: "https://west.example", Models: []string{"chat"},
	}
	expected.Defaults["east"], expected.Defaults["azure"] = "notes", "chat"
	assertEqual(t, "store", s.readStore(), expected)
	assertContains(t, strings.Join(strings.Fields(s.runPks("providers", "status").assertSuccess().stdout), " "),
		"east foundry sign-in", "azure foundry store")
}

// This fixture represents existing user stores and must never be regenerated.
func TestStoreOfVersion4Opens(t *testing.T) {
	s := newTestEnvironment(t)
	requireNoError(t, os.CopyFS(s.resolvePath("store"), os.DirFS("testdata/store-v4")))
	assertEqual(t, "version", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, 4)
	expected := newVersion2Store()
	expected.Budget = "20/day"
	expected.Keys["bedrock"] = keyRecord{Region: "eu-west-1", Profile: "work", Models: []string{"notes"}}
	expected.Keys["vertex"] = keyRecord{Project: "dummy-project", Location: "us-east5", Models: []string{"chat"}}
	expected.Secrets = map[string]secretRecord{
		"tracker": {
			Variables: []string{"TRACKER_TOKEN"}, Hosts: []string{"api.tracker.example", "*.files.example:8443"},
			Value: "dummy-tracker-token",
		},
		"npm": {
			Variables: []string{"NPM_TOKEN", "NODE_AUTH_TOKEN"}, Hosts: []string{"registry.npmjs.org"},
			Command: "echo dummy-npm-token",
		},
	}
	assertEqual(t, "store", s.readStore(), expected)
	assertContains(t, s.runPks("secrets", "list").assertSuccess().stdout, "api.tracker.example, *.files.example:8443")

	s.runPks("secrets", "remove", "npm").assertSuccess()
	delete(expected.Secrets, "npm")
	assertEqual(t, "store after a write", s.readStore(), expected)
}

func TestStoreWritesFollowSymlinks(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"big"})
	s.runShell(
		"mkdir dotfiles && mv store/store.json store/store.key dotfiles && ln -s ../dotfiles/store.json " +
			"../dotfiles/store.key store").assertSuccess()
	s.registerFakeProvider("local", []string{"tiny"})
	s.runShell("test -L store/store.json && test -L store/store.key && PKS_HOME=dotfiles pks models | grep tiny").
		assertSuccess()

	addArgs := []string{"providers", "add", "third", "--base-url", "https://a.example", "--models", "m"}
	for _, name := range []string{"store.json", "store.key"} {
		s.runShell("mv dotfiles/" + name + " backup").assertSuccess()
		s.runPks("models").assertFailure(exitFailure, name+" is a link", "restore")
		s.runPks(addArgs...).assertFailure(exitFailure, name+" is a link")
		s.runShell("test -L store/" + name + " && ! test -e dotfiles/" + name + " && mv backup dotfiles/" + name).
			assertSuccess()
	}
	s.runShell("rm store/store.json dotfiles/store.key").assertSuccess()
	s.runPks(addArgs...).assertFailure(exitFailure, "store.key is a link")
	s.runShell("test -L store/store.key").assertSuccess()
}

func TestCopiedStorePermissionsAreRestricted(t *testing.T) {
	s := newTestEnvironment(t)
	s.registerFakeProvider("corp", []string{"big"})
	s.runShell("chmod 644 store/*; pks providers status").assertSuccess()
	assertEqual(t, "files", s.readStoreFileModes(), expectedStoreFileModes)
}

func TestTildeInStorePathExpandsToHomeDirectory(t *testing.T) {
	s := newTestEnvironment(t)
	const addArgs = " pks providers add corp --base-url https://a.example --models m"
	s.runShell("PKS_HOME='~/.pks'" + addArgs + " && test -s .pks/store.key").assertSuccess()
	s.runShell("PKS_HOME= XDG_CONFIG_HOME='~/config'" + addArgs + " && test -s config/pks/store.key").assertSuccess()
	s.runShell("unset HOME; PKS_HOME='~/.pks'"+addArgs).assertFailure(exitFailure, "cannot find the store")
	s.runShell("! test -e ./~").assertSuccess()
}

func newVersion2Store() *store {
	return &store{
		Keys: map[string]keyRecord{
			"gemini": {Key: "dummy-gemini-key"},
			"work": {
				Kind: "anthropic", Position: 1, Key: "dummy-anthropic-token",
				BaseURL: "https://gateway.example/anthropic", Bearer: true,
			},
			"corp": {
				Kind: "openai-compatible", Position: 2, Key: "dummy-corp-key", BaseURL: "https://corp.example/v1",
				KeyHeader: "X-Gate-Key",
				Headers:   http.Header{"X-Team": {"blue", "green"}}, APIs: []string{"responses", "chat"},
				Models: []string{"big", "small"},
			},
			"openrouter": {Kind: "openai-compatible", Position: 3, Command: "echo dummy-openrouter-key"},
		},
		Foundry: &foundryRecord{
			SignIn: signIn{
				ID: "dummy-id", Method: "workload-identity", Authority: "https://login.example/",
				Tenant: "dummy-tenant", ClientID: "dummy-client",
				DefaultTenant: "dummy-home-tenant", TokenFile: "/run/secrets/token",
				MetadataHost: "http://metadata.example",
			},
			Choices: foundryChoices{Endpoint: "https://studio.example", Default: "notes"},
		},
		Defaults: map[string]string{"corp": "small", "openai": "gpt-x"},
		EntraApps: map[string]entraApp{
			"mail": {Tenant: "dummy-tenant", ClientID: "dummy-mail-client", Secret: "dummy-mail-secret"},
		},
	}
}

func TestRefreshTokenRotationMigratesEntireStore(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	s.storeProviderKey("moonshot", s.startKeyAuthVendor().URL, validKey).assertSuccess()
	// Format version 1 encodes this content identically. The test cannot use the fixture, because its Entra server no
	// longer exists to rotate the token.
	s.writeFile(storeJSONPath, strings.Replace(s.readFile(storeJSONPath), `"version": 4`, `"version": 1`, 1))
	assertEqual(t, "version before", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, 1)
	originalStore := s.readStore()
	s.runPks("foundry", "token").assertSuccess()
	updatedStore := s.readStore()
	assertEqual(t, "version after", decodeJSON[storeFile](t, s.readFile(storeJSONPath)).Version, storeVersion)
	assertNotContains(t, updatedStore.Foundry.SignIn.RefreshToken, originalStore.Foundry.SignIn.RefreshToken)
	updatedStore.Foundry.SignIn.RefreshToken = originalStore.Foundry.SignIn.RefreshToken
	updatedStore.Foundry.SignIn.RefreshedAt = originalStore.Foundry.SignIn.RefreshedAt
	assertEqual(t, "all other fields", updatedStore, originalStore)
}

func TestCorruptOrNewerStoreIsReportedAndNotModified(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ corruptCommand, expected string }{
		"empty":       {corruptCommand: ": > store.json", expected: "corrupt"},
		"truncated":   {corruptCommand: "truncate -s 40 store.json", expected: "corrupt"},
		"modified":    {corruptCommand: `sed -i 's/"sealed": "/&AAAA/' store.json`, expected: "corrupt"},
		"no version":  {corruptCommand: "echo {} > store.json", expected: "corrupt"},
		"missing key": {corruptCommand: "rm store.key", expected: "store.key"},
		"short key":   {corruptCommand: "truncate -s 16 store.key", expected: "store.key"},
		"wrong key":   {corruptCommand: "head -c 32 /dev/zero > store.key", expected: "store.key"},
		"newer":       {corruptCommand: `echo '{"version":5,"sealed":{}}' > store.json`, expected: "upgrade pks"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			vendor := s.startKeyAuthVendor()
			s.startFakeAzure()
			s.writeLegacyStore(map[string]string{"google:api_key": validKey})
			s.storeProviderKey("moonshot", vendor.URL, validKey).assertSuccess()
			s.runShell("cd store && " + c.corruptCommand).assertSuccess()
			originalStore := s.readFile(storeJSONPath) + s.readFile(storeKeyPath)
			s.storeProviderKey("gemini", vendor.URL, validKey).
				assertFailure(exitFailure, s.resolvePath(storeJSONPath), c.expected)
			for _, line := range []string{
				"providers status",
				"providers remove moonshot",
				"providers import",
				"foundry init -f",
				"run true",
			} {
				s.runPks(strings.Fields(line)...).assertFailure(exitFailure, s.resolvePath(storeJSONPath), c.expected)
			}
			assertEqual(t, "files", s.readFile(storeJSONPath)+s.readFile(storeKeyPath), originalStore)
		})
	}
}

func TestFullDiskDoesNotModifyStore(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	vendor, originalStore := s.startKeyAuthVendor(), s.readFile(storeJSONPath)
	// The file size limit of one block causes a partial write of the store.
	const fileSizeLimit = "ulimit -f 1; "
	s.runShell(fileSizeLimit+"echo "+validKey+" | pks moonshot init --stdin --base-url "+vendor.URL).
		assertFailure(exitFailure, "cannot write the store", "free space")
	assertContains(t,
		s.runShell(fileSizeLimit+"pks foundry token").assertSuccess("warning", "not saved").stdout, "access.")
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
	assertEqual(t, "files", s.readStoreFileModes(), expectedStoreFileModes)
}

// runPksUnprivileged runs pks as an unprivileged owner of the test directory, so that file permissions apply even if
// the tests run as root.
func (s *testEnvironment) runPksUnprivileged(args ...string) commandResult {
	s.Helper()
	cmd := s.newCommand(getPksBinary(), args...)
	if os.Getuid() == 0 {
		const nobodyUID = 65534
		requireNoError(s.T, os.Chmod(filepath.Dir(s.dir), 0o755))
		s.runShell(fmt.Sprint("chown -R ", nobodyUID, " .")).assertSuccess()
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobodyUID, Gid: nobodyUID}
	}
	return s.runCommand(cmd, "")
}

func TestReadOnlyHomeFailsOnlyStoreWrites(t *testing.T) {
	s := newTestEnvironment(t)
	t.Cleanup(func() { s.runShell("chmod -R u+w .") })
	s.startCompatibleProvider()
	tool := s.writeBoundTool(compatibleKind, gatewayVariables)
	s.runShell("chmod a-w .").assertSuccess()
	assertContains(t, s.runPksUnprivileged("exec", tool).parseChildReport().env["URL"], "127.0.0.1")
	s.runPksUnprivileged("providers", "init", "--only", compatibleKind, "--from-env").
		assertFailure(exitFailure, "cannot write the store", "PKS_HOME")

	s.runShell("chmod u+w .").assertSuccess()
	s.signInToFoundry()
	originalStore := s.readFile(storeJSONPath)
	s.runShell("chmod -R a-w .").assertSuccess()
	assertContains(t, s.runPksUnprivileged("foundry", "token").assertSuccess("warning", "not saved").stdout, "access.")
	s.runPksUnprivileged("providers", "remove", "foundry").assertFailure(exitFailure, "cannot write the store")
	assertEqual(t, "store", s.readFile(storeJSONPath), originalStore)
}

func TestConcurrentWritesPreserveKeysAndSignIn(t *testing.T) {
	s := newTestEnvironment(t)
	az, vendor := s.signInToFoundry(), s.startKeyAuthVendor()
	choices := s.readStore().Foundry.Choices

	// The lock blocks every writer until all 32 have read the store, so the test detects a write of stale data.
	lockFile, err := os.Open(s.resolvePath("store/store.lock"))
	requireNoError(t, err)
	defer lockFile.Close()
	requireNoError(t, unix.Flock(int(lockFile.Fd()), unix.LOCK_EX))
	initialRefreshCount := len(az.entra.getSecrets("refresh"))
	var waitGroup sync.WaitGroup
	for i := range 32 {
		waitGroup.Go(func() {
			var result commandResult
			if i < len(apiKeyKinds) {
				result = s.storeProviderKey(apiKeyKinds[i], vendor.URL, validKey)
			} else {
				result = s.runPks("foundry", "token")
			}
			assertEqual(t, "exit code", result.exitCode, 0)
			assertNotContains(t, result.stderr, "warning")
		})
	}
	waitUntil(t, "all processes are waiting to write", func() bool {
		return len(vendor.getRequests(""))+len(az.entra.getSecrets("refresh"))-initialRefreshCount == 32
	})
	requireNoError(t, unix.Flock(int(lockFile.Fd()), unix.LOCK_UN))
	waitGroup.Wait()

	updatedStore := s.readStore()
	for _, kind := range apiKeyKinds {
		assertEqual(t, kind, updatedStore.Keys[kind], keyRecord{Key: validKey, BaseURL: vendor.URL})
	}
	assertEqual(t, "choices", updatedStore.Foundry.Choices, choices)
	assertContains(t, strings.Join(az.entra.getSecrets("refresh")[initialRefreshCount:], " "),
		updatedStore.Foundry.SignIn.RefreshToken)
	s.runPks("foundry", "token").assertSuccess()
}

func TestConcurrentFirstWritesShareOneEncryptionKey(t *testing.T) {
	s := newTestEnvironment(t)
	vendor := s.startKeyAuthVendor()
	var waitGroup sync.WaitGroup
	for _, kind := range apiKeyKinds {
		waitGroup.Go(func() { assertEqual(t, kind, s.storeProviderKey(kind, vendor.URL, validKey).exitCode, 0) })
	}
	waitGroup.Wait()
	assertEqual(t, "keys", len(s.readStore().Keys), len(apiKeyKinds))
}

// A write completes faster than the test can send a signal, so inotify sends the signal to pks directly. The signal
// stops or kills pks at a random step: when pks creates, writes or renames the file.
func TestStoreWriteIsAtomicWhenProcessIsKilled(t *testing.T) {
	s := newTestEnvironment(t)
	s.signInToFoundry()
	vendor := s.startFakeServer(newModelListHandler())
	s.storeProviderKey("moonshot", vendor.URL, "first").assertSuccess()
	random := rand.New(rand.NewPCG(1, 2))
	events := []uint32{unix.IN_CREATE, unix.IN_MODIFY, unix.IN_MOVED_TO}

	oldStoreCount, newStoreCount := 0, 0
	for iteration := 0; oldStoreCount+newStoreCount < 200; iteration++ {
		expected, key := s.readStore(), fmt.Sprint("key-", iteration)
		var delay time.Duration
		event := events[random.IntN(len(events))]
		if event != unix.IN_MOVED_TO && random.IntN(2) == 0 {
			delay = time.Duration(random.Int64N(int64(200 * time.Microsecond)))
		}
		s.killDuringStoreWrite(vendor.URL, key, event, delay)

		actual := s.readStore()
		if actual.Keys["moonshot"].Key != key {
			oldStoreCount++
		} else if expected.Keys["moonshot"] = (keyRecord{Key: key, BaseURL: vendor.URL}); delay == 0 {
			// A delayed SIGKILL may arrive after the write has completed, so it is excluded from newStoreCount.
			newStoreCount++
		}
		if assertEqual(t, "store", actual, expected); t.Failed() {
			t.Fatalf("store mismatch in iteration %d, killed %v after inotify event %#x", iteration, delay, event)
		}
	}
	if oldStoreCount == 0 || newStoreCount == 0 {
		t.Errorf("oldStoreCount is %d and newStoreCount is %d, expected both above 0", oldStoreCount, newStoreCount)
	}
	s.runPks("foundry", "token").assertSuccess()
	assertEqual(t, "files", s.readStoreFileModes(), expectedStoreFileModes)
}

// killDuringStoreWrite starts pks to store key, and kills the process when delay has elapsed after the inotify event in
// the store directory.
func (s *testEnvironment) killDuringStoreWrite(url, key string, event uint32, delay time.Duration) {
	s.Helper()
	writer := s.spawn("moonshot", "init", "--force", "--stdin", "--base-url", url)
	pid, signal := writer.cmd.Process.Pid, syscall.SIGKILL
	if delay > 0 {
		signal = syscall.SIGSTOP
	}
	inotifyFD, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	requireNoError(s.T, err)
	defer unix.Close(inotifyFD)
	// F_SETOWN must follow F_SETFL, because setting O_ASYNC makes the caller the owner.
	for _, setting := range [][2]int{{unix.F_SETFL, unix.O_ASYNC}, {unix.F_SETOWN, pid}, {unix.F_SETSIG, int(signal)}} {
		_, err = unix.FcntlInt(uintptr(inotifyFD), setting[0], setting[1])
		requireNoError(s.T, err)
	}
	_, err = unix.InotifyAddWatch(inotifyFD, s.resolvePath("store"), event|unix.IN_ONESHOT)
	requireNoError(s.T, err)

	io.WriteString(writer.stdin.(io.Writer), key)
	writer.stdin.Close()
	if delay == 0 {
		writer.wait().assertFailure(-int(syscall.SIGKILL))
		return
	}
	requireNoError(s.T, unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil))
	writer.sendSignal(syscall.SIGCONT)
	// This loop busy-waits because the resolution of time.Sleep is too low.
	for resumeTime := time.Now(); time.Since(resumeTime) < delay; {
	}
	writer.cmd.Process.Kill()
	if exitResult := writer.wait(); exitResult.exitCode != 0 {
		exitResult.assertFailure(-int(syscall.SIGKILL))
	}
}
