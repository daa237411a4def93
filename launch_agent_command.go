package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// This file identifies the agent that a command line starts, and parses the agent's arguments.

// agentArgs contains the command line arguments of an agent, without the program name.
type agentArgs []string

// options yields each option name with its inline value or the next argument. For Codex's "-c KEY=VALUE", the name is
// KEY.
func (args agentArgs) options(yield func(name, value string) bool) {
	for i, arg := range args {
		if arg == "--" {
			return
		}
		isSetting := i > 0 && (args[i-1] == "-c" || args[i-1] == "--config")
		if !strings.HasPrefix(arg, "-") && !isSetting {
			continue
		}
		setting := strings.TrimPrefix(strings.TrimPrefix(strings.TrimPrefix(arg, "--config="), "-c"), "=")
		name, value, hasValue := strings.Cut(setting, "=")
		if !hasValue && i+1 < len(args) {
			value = args[i+1]
		}
		if name != "" && !yield(strings.TrimSpace(name), cleanValue(value)) {
			return
		}
	}
}

// lookupOption returns the value of the last option in args that matches one of names.
func (args agentArgs) lookupOption(names ...string) (lastValue string, found bool) {
	for name, value := range args.options {
		if slices.Contains(names, name) {
			lastValue, found = value, true
		}
	}
	return lastValue, found
}

// replaceOption returns a copy of args in which every option that matches one of names is set to value.
func (args agentArgs) replaceOption(value string, names ...string) agentArgs {
	args = slices.Clone(args)
	for i, arg := range args {
		name, _, hasValue := strings.Cut(arg, "=")
		switch {
		case arg == "--":
			return args
		case name == "" || !slices.Contains(names, name):
		case hasValue:
			args[i] = name + "=" + value
		case i+1 < len(args):
			args[i+1] = value
		}
	}
	return args
}

// findPreset returns the preset for command, or nil if command does not start an agent. name is the value of
// --preset, or "". argsStart is the index of the agent's first argument in command, or 0 if command passes no
// arguments to the agent.
func findPreset(command []string, name string) (found *preset, argsStart int) {
	if name != "" {
		return findPresetByName(name), findWrapperArgsStart(command)
	}
	name, argsStart = identifyProgram(command)
	return findPresetByName(name), argsStart
}

// versionManagers lists the programs that run other commands through a symbolic link named after the command.
const versionManagers = "mise volta-shim proto-shim"

// isAgent reports whether the executable at path is the agent rather than an unrelated program with the same name.
// For a script that contains no marker and does not delegate to the agent, it returns acceptAnyScript.
func (p *preset) isAgent(path string, acceptAnyScript bool) bool {
	if p.markers == nil {
		return true
	}
	containsMarker := func(text string) bool {
		text = strings.ReplaceAll(text, `\`, "/")
		return slices.ContainsFunc(p.markers, func(marker string) bool { return strings.Contains(text, marker) })
	}
	target, _ := filepath.EvalSymlinks(path)
	info, err := os.Stat(target)
	if err != nil || containsMarker(target) || info.Size() >= p.minBinaryBytes ||
		slices.Contains(strings.Fields(versionManagers), getProgramName(target)) {
		return true
	}
	script, err := readFileLimited(target, 64<<10)
	if err != nil || slices.Contains(script, 0) {
		return false
	}
	delegationPattern := regexp.MustCompile(`(?m)(\bexec\b.*[\s"'/]|^\s*\S+/)` + p.name + `["'\s]`)
	return acceptAnyScript || containsMarker(string(script)) || delegationPattern.Match(script)
}

// runnerOptionsWithValue lists the options of npx, bunx and pnpm whose value may be the next argument.
const runnerOptionsWithValue = `-p --package -w --workspace -C --dir --cwd --prefix -F --filter --allow-build
	--before --tag --include --omit --cpu --os --libc --registry --proxy --https-proxy --noproxy --cafile
	--cache --store-dir --userconfig --globalconfig --loglevel --reporter --node-options --shell --script-shell`

// launcherPrograms lists the programs that run a script or program given in their arguments.
const launcherPrograms = "sh bash dash zsh node bun python python3 env nice nohup time timeout"

func getProgramName(path string) string {
	name := strings.ToLower(filepath.Base(path))
	for _, extension := range []string{".exe", ".cmd", ".bat"} {
		name = strings.TrimSuffix(name, extension)
	}
	return name
}

// identifyProgram returns the name of the program that command runs, skipping a package runner such as npx, and the
// index of that program's first argument.
func identifyProgram(command []string) (name string, argsStart int) {
	name = getProgramName(command[0])
	subcommands := map[string]string{"npx": "", "bunx": "", "pnpx": "", "pnpm": "dlx", "yarn": "dlx", "bun": "x"}
	subcommand, isRunner := subcommands[name]
	for i := 1; isRunner && i < len(command); i++ {
		arg := command[i]
		// The -w option requires a value in npx but not in pnpm.
		hasValueArg := i+1 < len(command) && command[i+1] != subcommand && !strings.HasPrefix(command[i+1], "-")
		switch {
		case hasValueArg && slices.Contains(strings.Fields(runnerOptionsWithValue), arg):
			i++
		case arg == "-c" || arg == "--shell-mode" || strings.HasPrefix(arg, "--call"):
			isRunner = false // The next argument is a shell command line.
		case strings.HasPrefix(arg, "-"):
		case subcommand != "":
			isRunner, subcommand = arg == subcommand, ""
		default:
			if name, _, _ := strings.CutLast(arg, "@"); name != "" {
				arg = name
			}
			return strings.ToLower(arg), i + 1
		}
	}
	return name, 1
}

// findWrapperArgsStart returns the index of the first argument that a wrapper forwards to the agent; in "sh
// wrapper.sh", that is the index after the script. It returns 0 if there is no such index, as in "sh -c LINE".
func findWrapperArgsStart(command []string) int {
	name, argsStart := identifyProgram(command)
	if argsStart > 1 || !slices.Contains(strings.Fields(launcherPrograms), name) {
		return argsStart
	}
	for i := 1; i < len(command) && command[i] != "-c"; i++ {
		if _, err := findExecutable(command[i], os.Getenv("PATH"), false); err == nil || isRegularFile(command[i]) {
			if argsStart := findWrapperArgsStart(command[i:]); argsStart > 0 {
				return i + argsStart
			}
			break
		}
	}
	return 0
}

func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}
