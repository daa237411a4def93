package main

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"
)

// This file encrypts, locks, migrates and atomically replaces the store file.

const (
	storeVersion      = 4
	storeFileName     = "store.json"
	storeKeyFileName  = "store.key"
	storeLockFileName = "store.lock"
	storeKeyBytes     = 32
	storeLockTimeout  = 30 * time.Second
)

// A storeFile is the on-disk format of the store.
type storeFile struct {
	Version int    `json:"version"`
	Sealed  []byte `json:"sealed"` // nonce, then the encrypted store, then the tag
}

func findStoreDir() (string, error) {
	dir := getenv("PKS_HOME")
	var err error
	switch xdgConfigHome := getenv("XDG_CONFIG_HOME"); {
	case dir != "":
	case runtime.GOOS == "linux" && hasPathPrefix(xdgConfigHome, "~"):
		// os.UserConfigDir would reject this XDG_CONFIG_HOME value as a relative path.
		dir = filepath.Join(xdgConfigHome, "pks")
	default:
		dir, err = os.UserConfigDir()
		dir = filepath.Join(dir, "pks")
	}
	expandedDir := expandHome(dir)
	if expandedDir != dir {
		_, err = os.UserHomeDir()
	}
	if err != nil {
		return "", newCommandError("cannot find the store: "+err.Error(), "set PKS_HOME to the store directory")
	}
	return expandedDir, nil
}

// readStore returns the store, which is empty if it was never written. It acquires no lock, because writers replace
// the file atomically.
func readStore() (*store, error) {
	stored := &store{Keys: map[string]providerRecord{}, Defaults: map[string]string{}}
	dir, err := findStoreDir()
	if err != nil {
		return stored, nil
	}
	// An inaccessible directory is treated as empty, because a service account often cannot access its home directory.
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return stored, nil
	}
	path := filepath.Join(dir, storeFileName)
	data, err := readPrivateFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return stored, nil
	}
	if err != nil {
		return nil, newFileError("cannot read the store", err,
			"check the file's owner and permissions, or set PKS_HOME")
	}
	restrictPermissions(filepath.Join(dir, storeKeyFileName))
	restrictPermissions(filepath.Join(dir, storeLockFileName))
	if err := stored.decrypt(path, data); err != nil {
		return nil, err
	}
	stored.registerSecrets()
	return stored, nil
}

// readPrivateFile reads a file in the store directory. A dangling symbolic link returns an error other than
// fs.ErrNotExist.
func readPrivateFile(path string) ([]byte, error) {
	target, err := resolveSymlink(path)
	if err != nil {
		return nil, err
	}
	restrictPermissions(target)
	return readFileWithRetry(target)
}

// restrictPermissions sets mode 0600 on the file at path if other users can access it. It ignores
// errors, so that a read-only mount remains usable.
func restrictPermissions(path string) {
	info, err := os.Stat(path)
	if err == nil && runtime.GOOS != "windows" && info.Mode().IsRegular() && info.Mode().Perm()&0o077 != 0 {
		os.Chmod(path, 0o600)
	}
}

func (s *store) decrypt(path string, data []byte) error {
	newCorruptionError := func(reason string) error {
		return newCommandError(fmt.Sprintf("the store %s is corrupt: %s", path, reason),
			"restore the store and "+storeKeyFileName+
				" from a backup, or move both files to another directory and register the providers again")
	}
	// The version is decoded separately, because a newer format may change the type of the other field.
	var header struct {
		Version int `json:"version"`
	}
	if json.Unmarshal(data, &header) == nil && header.Version > storeVersion {
		const format = "the store %s has format %d, which is newer than this pks supports (%d)"
		return newCommandError(fmt.Sprintf(format, path, header.Version, storeVersion), "upgrade pks")
	}
	var file storeFile
	if json.Unmarshal(data, &file) != nil || file.Version < 1 {
		return newCorruptionError("the file is not a pks store")
	}
	keyPath, err := resolveSymlink(filepath.Join(filepath.Dir(path), storeKeyFileName))
	if err != nil {
		return newFileError("cannot open the store "+path, err, "")
	}
	aead, err := loadStoreCipher(keyPath)
	if err != nil {
		return newCorruptionError(err.Error())
	}
	plaintext, err := aead.Open(nil, nil, file.Sealed, nil)
	if err != nil || json.Unmarshal(plaintext, s) != nil {
		return newCorruptionError("cannot decrypt the file with " + keyPath)
	}
	s.migrate()
	return nil
}

// migrate upgrades values from format 1; later formats only add fields. It does not check the version, because some
// releases copied format 1 values into format 2 unchanged.
func (s *store) migrate() {
	// Format 1 stores the public ARM URL for every cloud.
	if s.Foundry != nil && s.Foundry.SignIn.ARM == publicCloud.defaultARMURL {
		s.Foundry.SignIn.ARM = ""
	}
}

func loadStoreCipher(path string) (cipher.AEAD, error) {
	key, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if len(key) != storeKeyBytes {
		return nil, fmt.Errorf("%s is not a key of %d bytes", path, storeKeyBytes)
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// errUnchanged, when returned by the update callback, makes updateStore succeed without writing.
var errUnchanged = errors.New("the store is unchanged")

// updateStore applies update to the current store and writes the result while holding the exclusive lock.
func updateStore(update func(*store) error) error {
	dir, lock, err := lockStoreDir()
	if err != nil {
		return err
	}
	defer lock.Close()

	stored, err := readStore()
	if err != nil {
		return err
	}
	if err := update(stored); err != nil {
		if err == errUnchanged {
			return nil
		}
		return err
	}
	if err := stored.write(dir); err != nil {
		return newStoreWriteError(dir, err)
	}
	return nil
}

func lockStoreDir() (dir string, lock *os.File, err error) {
	if dir, err = findStoreDir(); err != nil {
		return "", nil, err
	}
	if lock, err = lockStore(dir); err != nil {
		return "", nil, newStoreWriteError(dir, err)
	}
	return dir, lock, nil
}

func newStoreWriteError(dir string, err error) error {
	return newFileError("cannot write the store in "+dir, err,
		"check the directory's permissions and free space, or set PKS_HOME")
}

// newFileError prefixes err with message. It adds hint only if err has no hints.
func newFileError(message string, err error, hint string) error {
	hints := getErrorHints(err)
	if len(hints) == 0 {
		hints = []string{hint}
	}
	return newCommandError(message+": "+err.Error(), hints...)
}

// lockStore acquires the exclusive store lock, which is released when the returned file is closed or the process
// exits.
func lockStore(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	// An existing empty directory is also restricted to mode 0700. A non-empty directory retains its mode.
	if entries, err := os.ReadDir(dir); err == nil && len(entries) == 0 {
		os.Chmod(dir, 0o700)
	}
	lock, err := os.OpenFile(filepath.Join(dir, storeLockFileName), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	lockTask := startTask(func() (*os.File, error) { return lock, lockFile(lock) })
	select {
	case <-lockTask.done:
		if lockTask.err != nil {
			lock.Close()
			return nil, lockTask.err
		}
		return lock, nil
	case <-time.After(storeLockTimeout):
		go func() {
			<-lockTask.done
			lock.Close()
		}()
		return nil, fmt.Errorf("timed out waiting for another pks process to release %s after %v",
			storeLockFileName, storeLockTimeout)
	}
}

func (s *store) write(dir string) error {
	keyPath := filepath.Join(dir, storeKeyFileName)
	if _, err := os.Stat(keyPath); errors.Is(err, fs.ErrNotExist) {
		key := make([]byte, storeKeyBytes)
		rand.Read(key)
		if err := replaceFileAtomically(keyPath, key); err != nil {
			return err
		}
	}
	aead, err := loadStoreCipher(keyPath)
	if err != nil {
		return err
	}
	plaintext, err := json.Marshal(s)
	if err != nil {
		return err
	}
	data, err := json.MarshalIndent(storeFile{storeVersion, aead.Seal(nil, nil, plaintext, nil)}, "", "  ")
	if err != nil {
		return err
	}
	return replaceFileAtomically(filepath.Join(dir, storeFileName), append(data, '\n'))
}
