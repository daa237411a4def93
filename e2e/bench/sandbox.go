package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// This file compares the duration of a launch, npm ci and go build inside and outside the sandbox.

// sandboxSetUpScript creates a repository of 50,000 files, a cache of 100,000 files, an npm project whose 100
// packages are in the npm cache, and a Go program.
const sandboxSetUpScript = `set -e
create_files() { # DIRECTORY DIRECTORY_COUNT FILE_COUNT
  for i in $(seq $2); do d=$1/$((i / 250))/$((i / 25))/$i; mkdir -p $d; (cd $d; touch $(seq $3)); done
}
create_files repository 2500 20; create_files .cache/tool 250 400
mkdir repository/.claude npm go-program; echo {} >repository/.claude/settings.json
(cd repository; git init -q; git add -A)
for i in $(seq 100); do
  mkdir -p package; echo "{\"name\":\"p$i\",\"version\":\"1.0.0\"}" >package/package.json
  for j in $(seq 30); do echo "// $i $j" >package/$j.js; done
  tar czf npm/p$i.tgz package
done
(cd npm; echo {} >package.json; npm install --silent --offline ./*.tgz)
cd go-program; go mod init program 2>/dev/null
echo 'package main; import "fmt"; func main() { fmt.Println(version) }' >main.go
`

func (l *benchEnvironment) measureSandbox() {
	home := must(os.MkdirTemp("/var/tmp", "pks-bench")) // The sandbox treats /tmp differently from a home directory.
	defer os.RemoveAll(home)
	runScript := func(directory, script string, launcher ...string) (wallMillis, cpuMillis float64) {
		argv := append(launcher, "sh", "-c", script)
		cmd := exec.Command(argv[0], argv[1:]...)
		cmd.Dir, cmd.Stderr = filepath.Join(home, directory), os.Stderr
		cmd.Env = []string{"HOME=" + home, "PATH=" + os.Getenv("PATH"), "npm_config_update_notifier=false"}
		wallMillis = measureMilliseconds(func() { panicOnError(cmd.Run()) })
		return wallMillis, (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds() * 1000
	}
	runScript(".", sandboxSetUpScript)
	for _, workload := range []struct {
		name, directory, script string
		roundCount              int
	}{
		{name: "Launch in a large repository", directory: "repository", script: ":", roundCount: 51},
		{name: "npm ci", directory: "npm", script: "npm ci --silent --offline", roundCount: 7},
		{
			name: "go build", directory: "go-program", roundCount: 7,
			script: `echo "package main; const version = $(date +%s%N)" >version.go; go build`,
		},
	} {
		cpuSamples := map[string][]float64{}
		newTrial := func(name string, options ...string) trial {
			launcher := slices.Concat([]string{l.binary, "run", "--quiet", "--echo"}, options)
			return trial{name, func() float64 {
				wallMillis, cpuMillis := runScript(workload.directory, workload.script, launcher...)
				cpuSamples[name] = append(cpuSamples[name], cpuMillis)
				return wallMillis
			}}
		}
		medians := compareTrials(workload.name, "ms", workload.roundCount,
			newTrial("outside"), newTrial("inside", "--sandbox"))
		getMedianCPU := func(name string) float64 {
			return slices.Sorted(slices.Values(cpuSamples[name][1:]))[workload.roundCount/2]
		}
		fmt.Printf("  CPU time: %.1f outside, %.1f inside\n", getMedianCPU("outside"), getMedianCPU("inside"))
		if workload.script == ":" {
			checkMaximum("sandbox overhead", medians["inside"]-medians["outside"], 25)
		} else {
			checkMaximum("inside / outside", medians["inside"]/medians["outside"], 1.1)
		}
	}
}
