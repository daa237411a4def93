package windows

// This file tests concurrent store access and key commands on Windows.

import (
	"os"
	"syscall"
	"testing"
	"time"
)

func (s *testEnvironment) startInit(kind, url string) *pksProcess {
	args := []string{"providers", "init", "--only", kind, "--base-url", url, "--stdin"}
	return s.newPksProcess(args...).setStdin(providerKey + "\r\n").start()
}

func TestStoreSavesAndRemovesKey(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider()
	s.startInit("moonshot", url).assertExit(0, "moonshot is stored")
	s.assertNotContains(s.readFile(s.resolvePath(`AppData\pks\store.json`)), providerKey)
	s.assertContains(s.startPks("providers", "status").assertExit(0), url)
	s.assertContains(s.startPks("models").assertExit(0), "from-the-provider")

	s.startPks("providers", "remove", "moonshot").assertExit(0)
	s.assertNotContains(s.startPks("providers", "status").assertExit(0), url)
	s.startPks("models").assertExit(1, "pks moonshot init")
}

func TestConcurrentWritersPreserveAllKeys(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider()
	kinds := []string{"anthropic", "openai", "gemini", "moonshot", "typesafe", "openai-compatible"}
	var runs []*pksProcess
	for _, kind := range kinds {
		runs = append(runs, s.startInit(kind, url), s.startPks("providers", "status"))
	}
	for _, r := range runs {
		r.assertExit(0)
	}
	for _, kind := range kinds {
		s.startInit(kind, url).assertExit(0, kind+" is already stored")
	}
}

func TestStoreWriterWaitsForReader(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider()
	s.startInit("moonshot", url).assertExit(0)
	reader, err := os.Open(s.resolvePath(`AppData\pks\store.json`))
	s.requireNoError(err)
	defer reader.Close()
	writer := s.startInit("openai", url)
	s.waitUntil("the new store is written", func() bool {
		info, err := os.Stat(s.resolvePath(`AppData\pks\store.json.new`))
		return err == nil && info.Size() > 0
	})
	reader.Close()
	writer.assertExit(0, "openai is stored")
}

func TestStoreReaderWaitsForRename(t *testing.T) {
	s := newTestEnvironment(t)
	url := s.startProvider()
	s.startInit("moonshot", url).assertExit(0)
	// During a rename, the file remains open with this access mode until shortly after the new name is visible.
	const deleteAccess, shareAll = 0x10000,
		syscall.FILE_SHARE_READ | syscall.FILE_SHARE_WRITE | syscall.FILE_SHARE_DELETE
	path, err := syscall.UTF16PtrFromString(s.resolvePath(`AppData\pks\store.json`))
	s.requireNoError(err)
	renameHandle, err := syscall.CreateFile(path, deleteAccess, shareAll, nil, syscall.OPEN_EXISTING, 0, 0)
	s.requireNoError(err)
	reader := s.startPks("providers", "status")
	time.Sleep(500 * time.Millisecond)
	syscall.CloseHandle(renameHandle)
	s.assertContains(reader.assertExit(0), url)
}

func TestKeyCommandRunsInCmd(t *testing.T) {
	s := newTestEnvironment(t)
	keyScript := s.writeScript(`my vault\read key.cmd`, "@type %1")
	s.writeFile("the key.txt", providerKey+"\r\na note\r\n")
	s.startPks("providers", "init", "--only", "openai-compatible", "--base-url", s.startProvider(), "--key-command",
		`"`+keyScript+`" "the key.txt"`).assertExit(0, "is stored")
	s.setenv(stepsVariable + "=chat:TOOL_TOKEN")
	s.assertContains(s.startPks("exec", testBinaryPath).assertExit(0), "from-the-provider")

	s.startPks("moonshot", "init", "--base-url", s.startProvider(), "--key-command", "exit 4").
		assertExit(1, "key command", "code 4")
}
