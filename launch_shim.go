package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
)

// This file implements shims, which apply an agent's preset when a script starts the agent. A shim is the pks binary
// under the agent's name, in a private run directory that is first on PATH for the duration of the run.

// A shimConfig is the configuration that a run writes to its run directory for the shims.
type shimConfig struct {
	Run      runDescription    `json:"run"`
	Programs map[string]string `json:"programs"` // Programs maps the name of each shimmed agent to its path.
	// PresetName is the value of --preset. The program with that name is always treated as an agent.
	PresetName string `json:"preset,omitempty"`
}

const (
	runDirPrefix       = "pks-run-"
	shimDirName        = "bin"
	shimConfigFileName = "run.json"
	runLockFileName    = "lock" // pks locks this file before writing shimConfigFileName, and until it exits.
	// runDirVariable is set to the run directory in the child's environment, if that directory exists.
	runDirVariable = "PKS_RUN_FOLDER"
)

// findAgentsOnPath returns the path of each agent on PATH, by name. This lookup is the only preset overhead for a run
// without an agent.
func findAgentsOnPath(presetName string) map[string]string {
	programs := map[string]string{}
	for _, a := range agents {
		path, err := findExecutable(a.name, os.Getenv("PATH"), false)
		if err == nil && (a.name == presetName || a.buildPreset().isAgent(path, false)) {
			programs[a.name], _ = filepath.Abs(path)
		}
	}
	return programs
}

// install creates the run directory if the shims or the launched agent require it, and updates env. launchedPreset may
// be nil.
func (s *shimConfig) install(env *environment, launchedPreset *preset) (cleanup func(), err error) {
	files := map[string]string{}
	hasOverlay := launchedPreset != nil && launchedPreset.overlay != nil && launchedPreset.overlay.isPerLaunch()
	for _, a := range agents {
		if s.Programs[a.name] != "" || launchedPreset != nil && launchedPreset.name == a.name {
			maps.Copy(files, a.buildPreset().buildRunFiles(s.Run))
		}
	}
	cleanup = func() {}
	if len(files) == 0 && len(s.Programs) == 0 && !hasOverlay {
		return cleanup, nil
	}
	for _, parentDir := range listRunDirParents() {
		s.Run.Directory = filepath.Join(parentDir, runDirPrefix+"NUMBER")
		if !s.Run.IsDryRun {
			cleanup, err = s.writeRunDir(parentDir, files)
		}
		if err == nil {
			break
		}
	}
	if err != nil {
		return nil, newCommandError(fmt.Sprintf("cannot create a directory for the agents' presets in %s: %v",
			os.TempDir(), unwrapCause(err)),
			"set TMPDIR (on Windows, TMP) to a writable directory, or pass --no-preset")
	}
	env.set(runDirVariable, s.Run.Directory)
	if len(s.Programs) > 0 {
		env.set("PATH", filepath.Join(s.Run.Directory, shimDirName)+string(os.PathListSeparator)+os.Getenv("PATH"))
	}
	return cleanup, nil
}

// listRunDirParents returns the candidate parent directories of the run directory. No sandbox can write the first
// candidate. The temporary directory is the fallback inside a sandbox or without a home directory.
func listRunDirParents() (parents []string) {
	cacheDir := getPksCacheDir()
	if runtime.GOOS == "linux" && filepath.IsAbs(cacheDir) && !strings.HasPrefix(cacheDir, os.DevNull) {
		parents = append(parents, cacheDir)
	}
	tempDir, _ := filepath.Abs(os.TempDir())
	return append(parents, tempDir)
}

func (s *shimConfig) writeRunDir(parentDir string, files map[string]string) (cleanup func(), err error) {
	if strings.ContainsAny(parentDir, string(os.PathListSeparator)+`"`) {
		return nil, errors.New("the path contains a character that is invalid in PATH")
	}
	signals, _ := subscribeSignals() // runChild replaces this subscription.
	os.MkdirAll(parentDir, 0o700)
	s.Run.Directory, err = os.MkdirTemp(parentDir, runDirPrefix)
	if err != nil {
		return nil, err
	}
	lock, err := os.Create(filepath.Join(s.Run.Directory, runLockFileName))
	tryLockFile(lock) // If the file system does not support locks, later runs cannot acquire the lock either.
	var staleCleanup sync.WaitGroup
	staleCleanup.Go(func() { removeStaleRunDirs(parentDir) })
	cleanup = func() {
		staleCleanup.Wait()
		lock.Close()
		os.RemoveAll(s.Run.Directory)
	}
	files[shimConfigFileName] = string(marshalJSON(s))
	for name, content := range files {
		err = cmp.Or(err, os.WriteFile(filepath.Join(s.Run.Directory, name), []byte(content), 0o600))
	}
	if shimDir := filepath.Join(s.Run.Directory, shimDirName); len(s.Programs) > 0 {
		err = cmp.Or(err, os.Mkdir(shimDir, 0o700),
			installShimExecutables(shimDir, slices.Collect(maps.Keys(s.Programs))))
	}
	if err != nil {
		cleanup()
		return nil, err
	}
	go func() {
		received := <-signals
		cleanup()
		os.Exit(exitWithSignal(received))
	}()
	return cleanup, nil
}

// removeStaleRunDirs removes the run directories in parentDir that killed pks processes did not remove.
func removeStaleRunDirs(parentDir string) {
	entries, _ := os.ReadDir(parentDir)
	for _, entry := range entries {
		dir := filepath.Join(parentDir, entry.Name())
		if entry.IsDir() && strings.HasPrefix(entry.Name(), runDirPrefix) && isStaleRunDir(dir) {
			os.RemoveAll(dir)
		}
	}
}

func isStaleRunDir(runDir string) bool {
	path := filepath.Join(runDir, runLockFileName)
	if !isRegularFile(filepath.Join(runDir, shimConfigFileName)) || !isRegularFile(path) {
		return false
	}
	lock, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer lock.Close()
	return tryLockFile(lock)
}

func isShimDir(dir string) bool {
	return filepath.Base(dir) == shimDirName && strings.HasPrefix(filepath.Base(filepath.Dir(dir)), runDirPrefix)
}

func joinPathList(dirs []string) string { return strings.Join(dirs, string(os.PathListSeparator)) }

func readShimConfig(runDir string) (s shimConfig, err error) {
	text, err := os.ReadFile(filepath.Join(runDir, shimConfigFileName))
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	return s, err
}

// removeParentShims removes a parent run's shims and preset from child. It returns the parent's runDescription, or
// nil if the description is unavailable.
func removeParentShims(child *childSpec) *runDescription {
	dir, pathDirs := os.Getenv(runDirVariable), filepath.SplitList(os.Getenv("PATH"))
	hasShims := slices.ContainsFunc(pathDirs, isShimDir)
	if dir == "" && !hasShims && os.Getenv(presetVariable) == "" {
		return nil
	}
	child.command, _ = undoPreset(child.command)
	os.Unsetenv(runDirVariable)
	if hasShims {
		os.Setenv("PATH", joinPathList(slices.DeleteFunc(pathDirs, isShimDir)))
		if isShimDir(filepath.Dir(child.command[0])) {
			child.command[0] = getProgramName(child.command[0])
		}
		child.path, child.lookupErr = findExecutable(child.command[0], os.Getenv("PATH"), false)
	}
	child.env.inherited = newEnvironment().inherited
	parentConfig, err := readShimConfig(dir)
	if err != nil || parentConfig.Run.URLs["PKS_URL"] != getenv("PKS_URL") {
		return nil
	}
	return &parentConfig.Run
}

// runShim applies the preset and replaces this process with the agent. It returns only on error or, on Windows, with
// the agent's exit status.
func runShim(p *preset, argv []string) error {
	shimPath := argv[0]
	if executablePath, _ := os.Executable(); isShimDir(filepath.Dir(executablePath)) {
		shimPath = executablePath
	}
	pathDirs := filepath.SplitList(os.Getenv("PATH"))
	shimIndex := slices.IndexFunc(pathDirs, isShimDir)
	dir, _ := filepath.Abs(filepath.Dir(shimPath))
	if !isShimDir(dir) && shimIndex >= 0 {
		dir = pathDirs[shimIndex]
	}
	s, err := readShimConfig(filepath.Dir(dir))
	if err != nil || !isShimDir(dir) {
		return newCommandError("this "+p.name+" is a pks shim whose run has ended", "pks run -- "+p.name)
	}
	args, previousPreset := undoPreset(argv[1:])
	// Skip the PATH entries before the shim directory, because they have already been searched.
	program := s.findAgent(p.name, slices.DeleteFunc(pathDirs[shimIndex+1:], isShimDir), previousPreset)
	env := newEnvironment()
	// If PKS_URL differs, a nested run with --no-preset has inherited these shims on PATH.
	isCurrentRun := cmp.Or(getenv("PKS_URL"), s.Run.URLs["PKS_URL"]) == s.Run.URLs["PKS_URL"]
	plan := presetPlan{userArgs: args}
	if isCurrentRun && (program == s.Programs[p.name] || p.name == s.PresetName || p.isAgent(program, false)) {
		if plan, err = s.prepareLaunch(p, env, args); err != nil {
			return err
		}
	}
	plan.record(env, program)
	err = execProcess(processSpec{
		path: program, args: slices.Concat([]string{p.name}, plan.args, plan.userArgs), env: env.formatEntries(),
		stdio: [3]*os.File{os.Stdin, os.Stdout, os.Stderr},
	})
	if _, isExitStatus := errors.AsType[exitStatus](err); isExitStatus {
		return err
	}
	return newStartError(program, err, notFoundHint)
}

// findAgent returns the path of the agent in pathDirs. It skips a wrapper that has re-executed the shim in this
// process, to avoid an infinite loop.
func (s shimConfig) findAgent(name string, pathDirs []string, previousPreset appliedPreset) string {
	var candidates []string
	for _, dir := range pathDirs {
		if program, err := findExecutable(name, dir, false); err == nil {
			candidates = append(candidates, program)
			if previousPreset.PID != os.Getpid() {
				break
			}
		}
	}
	candidates = removeDuplicates(candidates)
	if i := slices.Index(candidates, previousPreset.Program); i >= 0 && i+1 < len(candidates) {
		return candidates[i+1]
	}
	return cmp.Or(append(candidates, s.Programs[name])...)
}

// prepareLaunch builds the agent's launch plan and applies it to env.
func (s shimConfig) prepareLaunch(p *preset, env *environment, args agentArgs) (presetPlan, error) {
	run, token := s.Run, getenv("PKS_TOKEN")
	addSecret(token)
	if token == "" && !p.isNonModelCommand(args) {
		return presetPlan{}, newBypassError(p.name, "PKS_TOKEN was removed from its environment",
			"pass PKS_TOKEN to the agent from the calling process")
	}
	if p.requiresModelList(run, args) {
		run.Models = run.filterTextModels(fetchRunModels(run.URLs["PKS_URL"], token), loadStoredPrices())
	}
	plan, err := p.buildPlan(run, args)
	if err == nil {
		err = plan.writeOverlay(run.Directory, false) // In a sandbox, the store directory is not writable.
	}
	if err != nil {
		return plan, err
	}
	p = p.selectAPI(run)
	if baseURL := run.URLs[p.urlVariable]; baseURL != "" { // The calling script may have changed these variables.
		env.set(p.urlVariable, baseURL)
		env.exemptFromProxy(loopbackHost)
		removeBypassVariables(env, run.KeepEnv)
	}
	plan.apply(env, token)
	return plan, nil
}

// fetchRunModels returns the model catalog of the run at baseURL, or nil if the request fails.
func fetchRunModels(baseURL, token string) []model {
	rootURL, err := parseBaseURL(baseURL)
	if err != nil {
		return nil
	}
	ctx, cancel := withTimeout(context.Background(), 2*listingTimeout)
	defer cancel()
	header := http.Header{"Authorization": {"Bearer " + token}}
	body, _ := fetchURL(ctx, http.MethodGet, rootURL.JoinPath(gatewayAPIPrefix, "models"), header, "")
	var listing struct{ Data []model }
	json.Unmarshal(body, &listing)
	return listing.Data
}

// An appliedPreset records the last preset applied to an agent. The record is passed in PKS_PRESET, so that the
// preset is not applied twice to an agent behind a wrapper, and is not treated as user configuration for another
// agent.
type appliedPreset struct {
	Args      []string                   `json:"args,omitempty"`
	Variables map[string]appliedVariable `json:"variables,omitempty"`
	Program   string                     `json:"program,omitempty"` // Program is the executable that the shim started.
	PID       int                        `json:"process,omitempty"`
}

type appliedVariable struct {
	PreviousValue string `json:"before,omitempty"`
	Checksum      uint32 `json:"checksum"` // Checksum is the CRC-32 of the value that the preset set.
}

const presetVariable = "PKS_PRESET"

// record stores the plan in env as an appliedPreset. program is the executable that will replace this process, or "".
func (plan presetPlan) record(env *environment, program string) {
	applied := appliedPreset{Args: plan.args, Variables: map[string]appliedVariable{}, Program: program}
	if program != "" {
		applied.PID = os.Getpid()
	}
	for name, value := range plan.variables {
		applied.Variables[name] = appliedVariable{os.Getenv(name), crc32.ChecksumIEEE([]byte(value))}
	}
	env.set(presetVariable, string(marshalJSON(applied)))
}

// undoPreset removes the last applied preset from pks's environment and from args.
func undoPreset(args []string) (remainingArgs []string, previousPreset appliedPreset) {
	json.Unmarshal([]byte(os.Getenv(presetVariable)), &previousPreset)
	os.Unsetenv(presetVariable)
	for name, v := range previousPreset.Variables {
		switch {
		// The value has changed since the preset set it.
		case crc32.ChecksumIEEE([]byte(os.Getenv(name))) != v.Checksum:
		case v.PreviousValue == "":
			os.Unsetenv(name)
		default:
			os.Setenv(name, v.PreviousValue)
		}
	}
	for i := 0; i+len(previousPreset.Args) <= len(args); i++ {
		if slices.Equal(args[i:i+len(previousPreset.Args)], previousPreset.Args) {
			return slices.Concat(args[:i], args[i+len(previousPreset.Args):]), previousPreset
		}
	}
	return args, previousPreset
}
