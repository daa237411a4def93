package main

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
)

// This file lists the caches and toolchain directories that a sandbox can read, and write privately.

// A toolCache is a directory that a tool must be able to write.
type toolCache struct {
	path    string
	program string // A missing directory is created if this program is on PATH, or always if program is "".
}

func (s *pathCollector) listToolCaches() []toolCache {
	goEnvFile := getEnvPath("GOENV", filepath.Join(getUserConfigDir(), "go/env"))
	getGoSetting := func(name string) string { return getEnvPath(name, s.readSetting(goEnvFile, name)) }
	goPath, _, _ := strings.Cut(cmp.Or(getGoSetting("GOPATH"), "~/go"), ":")
	return []toolCache{
		// These directories are the default cache locations of pip, uv, Poetry, Yarn 1, Playwright and Go's builds.
		{path: "~/.cache"}, {path: getUserCacheDir()},
		{path: "~/.npm"},
		{path: cmp.Or(getenv("npm_config_cache"), getenv("NPM_CONFIG_CACHE"), s.readSetting(getUserNpmrc(), "cache"))},
		{path: getPnpmHome(), program: "pnpm"},
		{path: s.findPnpmStore(), program: "pnpm"},
		{path: filepath.Join(getUserStateDir(), "pnpm"), program: "pnpm"},
		{path: "~/.yarn", program: "yarn"},
		{path: filepath.Join(getenv("XDG_DATA_HOME"), "yarn"), program: "yarn"},
		{path: getenv("YARN_CACHE_FOLDER")}, {path: getenv("YARN_GLOBAL_FOLDER")},
		{
			path:    getEnvPath("BUN_INSTALL_CACHE_DIR", getEnvPath("BUN_INSTALL", "~/.bun")+"/install/cache"),
			program: "bun",
		},
		{path: getenv("PIP_CACHE_DIR")}, {path: getenv("POETRY_CACHE_DIR")}, {path: getenv("UV_CACHE_DIR")},
		{path: filepath.Join(getUserDataDir(), "uv"), program: "uv"},
		{path: filepath.Join(goPath, "pkg"), program: "go"},
		{path: getGoSetting("GOMODCACHE")}, {path: getGoSetting("GOCACHE")},
		{path: getCargoHome(), program: "cargo"},
		{path: "~/.m2", program: "java"}, // A project's wrapper script requires only a JVM.
		{path: getGradleHome(), program: "java"},
	}
}

func getCargoHome() string  { return getEnvPath("CARGO_HOME", "~/.cargo") }
func getGradleHome() string { return getEnvPath("GRADLE_USER_HOME", "~/.gradle") }
func getPnpmHome() string   { return getEnvPath("PNPM_HOME", filepath.Join(getUserDataDir(), "pnpm")) }

func getUserNpmrc() string {
	return getEnvPath("npm_config_userconfig", getEnvPath("NPM_CONFIG_USERCONFIG", "~/.npmrc"))
}

func (s *pathCollector) findPnpmStore() string {
	configDir := filepath.Join(getUserConfigDir(), "pnpm")
	return expandHome(cmp.Or(getenv("pnpm_config_store_dir"), getenv("npm_config_store_dir"),
		s.readSetting(configDir+"/config.yaml", "storeDir"), s.readSetting(configDir+"/rc", "store-dir"),
		s.readSetting(getUserNpmrc(), "store-dir"), filepath.Join(getPnpmHome(), "store")))
}

// readSetting returns the value of the line "name=value" or "name: value" in file, or "".
func (s *pathCollector) readSetting(file, name string) string {
	for line := range strings.Lines(string(readRegularFile(s.resolvePath(file)))) {
		if i := strings.IndexAny(line, "=:"); i >= 0 && trimInput(line[:i]) == name {
			return cleanValue(line[i+1:])
		}
	}
	return ""
}

func (s *pathCollector) addCacheDirs() {
	for _, cache := range s.listToolCaches() {
		path := expandHome(cache.path)
		if !filepath.IsAbs(path) { // The setting is unset or "off".
			continue
		}
		dir := s.resolvePath(path)
		if isUnderAnyPath(s.private, dir.path) || isSubpath(s.homeDir, dir.path) ||
			dir.kind == fileKindMissing && cache.program != "" && !isOnPath(cache.program) {
			continue
		}
		s.addPrivateDir(s.ensureDir(path), privateDir{IsCache: true})
	}
	// pnpm would choose a store in the project, because it cannot create hard links across mounts.
	if store := s.findPnpmStore(); isUnderAnyPath(s.private, s.resolvePath(store).path) {
		s.variables = append(s.variables, variable{name: "pnpm_config_store_dir", value: store})
		// Before version 11, pnpm reads only this variable. npm warns about the variable, so it is not set for other
		// projects.
		isOldPnpm := func(line string) bool {
			return strings.Contains(line, "storeDir") &&
				(strings.Contains(line, "/v3") || strings.Contains(line, "/v10"))
		}
		modulesFile := readRegularFile(s.resolvePath(s.projectRoot + "/node_modules/.modules.yaml"))
		if slices.ContainsFunc(strings.Split(string(modulesFile), "\n"), isOldPnpm) {
			s.variables = append(s.variables, variable{name: "npm_config_store_dir", value: store})
		}
	}
}

// addPrivateDir makes writes to dir private to sandboxes. details supplies the fields other than Path.
func (s *pathCollector) addPrivateDir(dir resolvedPath, details privateDir) {
	if dir.kind == fileKindDir {
		details.Path = dir.path
		s.private, s.privateDirs = append(s.private, dir), append(s.privateDirs, details)
	}
}
