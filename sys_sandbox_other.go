//go:build !linux

package main

import (
	"io/fs"
	"net"
	"os"
	"time"
)

// This file implements stubs that return errNoSandbox on systems other than Linux.

func (s *sandbox) start(processSpec, sandboxPlan, []int) (*process, map[int]net.Listener, error) {
	return nil, nil, errNoSandbox
}

func findSystemPaths(bool) systemPaths { return systemPaths{} }

func checkSandbox() error { return errNoSandbox }

func runSandboxInit() {}

const openWithoutBlocking = 0

func getChangeTime(info fs.FileInfo) time.Time  { return info.ModTime() }
func statDirectory(int, string) (int64, bool)   { return 0, false }
func openSubdirectory(int, string) (int, error) { return 0, errNoSandbox }
func closeDescriptor(int)                       {}
func lockFileShared(*os.File) error             { return errNoSandbox }
func isWhiteout(fs.FileInfo) bool               { return false }
func isOpaqueDir(string) bool                   { return false }
func setOpaqueDir(string, bool)                 {}
