package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file manages the on-disk state of one sandboxed process, from setup to cleanup after the process exits.

// A sandboxSession contains the plan, the layers and the project baseline of one sandboxed process.
type sandboxSession struct {
	plan      launchPlan
	variables []variable // variables are added to the process's environment.
	warning   string     // warning describes a limitation to report at launch time, or is "".

	slot    *layerSlot
	project *projectSession
	changes []quarantinedChange

	stopped chan struct{}
	monitor sync.WaitGroup
}

// planSession collects the plan's inputs with the collector s, and returns a session without layers or locks.
func (c *launchSandbox) planSession(s *pathCollector, spec processSpec) (*sandboxSession, error) {
	readStore() // Register the stored keys for redaction, even if this run uses no stored key.
	runDir := ""
	for _, entry := range spec.env {
		if value, found := strings.CutPrefix(entry, runDirVariable+"="); found {
			runDir = value
		}
	}
	if err := s.collectInputs(spec.args, runDir, c.removedValues); err != nil {
		return nil, err
	}
	plan, err := buildSandboxPlan(s.sandboxInputs)
	return &sandboxSession{plan: plan, variables: s.variables, warning: s.findSigningWarning(&plan)}, err
}

// openSession prepares the sandbox of the process in spec.
func (c *launchSandbox) openSession(spec processSpec) (*sandboxSession, error) {
	s, err := newPathCollector(c.options, false)
	if err != nil {
		return nil, err
	}
	wrapStorageError := func(err error) error {
		return newSandboxSetupError(fmt.Errorf("cannot use %s: %w", s.storageDir, unwrapCause(err)), storageHint)
	}
	project, changes, err := lockProject(getProjectStorageDir(s.storageDir, s.projectRoot))
	if err != nil {
		return nil, wrapStorageError(err)
	}
	defer project.unlock()
	session, err := c.planSession(s, spec)
	if err == nil {
		if err = recordWritablePaths(s.listWritablePaths(), s.homeDir); err != nil {
			err = wrapStorageError(err)
		} else if session.slot, err = acquireLayerSlot(s.storageDir, s.privateDirs, &session.plan); err != nil {
			err = wrapStorageError(err)
		} else if err = project.registerSandbox(s, &session.plan); err != nil {
			session.slot.release()
			err = wrapStorageError(err)
		}
	}
	if err != nil {
		project.sharedLockFile.Close()
		return nil, err
	}
	session.project, session.changes, session.stopped = project, changes, make(chan struct{})
	session.monitor.Go(session.monitorFiles)
	return session, nil
}

// monitorFiles handles the file changes that cannot be deferred until the run ends. It saves refreshed logins,
// because the previous login may no longer be valid. It also quarantines a commondir file, which makes git outside
// the sandbox read another configuration.
func (s *sandboxSession) monitorFiles() {
	commonDirFiles := slices.DeleteFunc(slices.Clone(s.plan.checkedPaths), func(path string) bool {
		return filepath.Base(path) != "commondir"
	})
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	for {
		select {
		case <-s.stopped:
			return
		case <-ticker.C:
		}
		s.slot.saveLogins(false)
		for _, path := range commonDirFiles {
			if pathExists(path) {
				s.changes = append(s.changes, quarantineFile(path, path, fileState{}))
			}
		}
	}
}

// close merges the layers and checks the project. It returns the quarantined changes and other warnings.
func (s *sandboxSession) close() (changes []quarantinedChange, warnings []string) {
	close(s.stopped)
	s.monitor.Wait()
	warnings = s.slot.saveLogins(true)
	var merge sync.WaitGroup
	merge.Go(s.slot.release)
	changes, err := s.project.unregisterSandbox()
	if err != nil {
		warnings = append(warnings,
			fmt.Sprintf("the protected files were not checked (%v); the next launch checks them", err))
	}
	merge.Wait()
	return append(s.changes, changes...), warnings
}
