package main

import (
	"bufio"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file measures launch times.

// newCommandTrial returns a trial that measures the run time of argv. The trial is skipped if argv[0] is "".
func (l *benchEnvironment) newCommandTrial(name, envEntry string, argv ...string) trial {
	if argv[0] == "" {
		return trial{}
	}
	return trial{name, func() float64 {
		devNull := must(os.OpenFile(os.DevNull, os.O_RDWR, 0))
		defer devNull.Close()
		cmd := l.newCommand(argv[0], argv[1:]...)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = append(cmd.Env, envEntry), devNull, devNull, devNull
		cmd.Dir = l.createProjectDirectory()
		return measureMilliseconds(func() { panicOnError(cmd.Run()) })
	}}
}

// createProjectDirectory creates the working directory for commands, because the sandbox does not start in the home
// directory.
func (l *benchEnvironment) createProjectDirectory() string {
	directory := filepath.Join(l.dir, "project")
	panicOnError(os.MkdirAll(directory, 0o700))
	return directory
}

func (l *benchEnvironment) measureLaunch() {
	newTrial := func(name, discovery string, argv ...string) trial {
		return l.newCommandTrial(name, "PKS_DISCOVERY="+discovery, argv...)
	}
	medians := compareTrials("Launch", "ms", 501,
		newTrial("pks exec", "", l.binary, "exec", l.toolPath), newTrial("pks version", "", l.binary, "version"),
		newTrial("the tool's discovery", "1", l.toolPath), newTrial("the tool's run", "", l.toolPath),
		newTrial(baselineName, "", l.baselineBinary, "exec", l.toolPath),
		newTrial("pks ask --echo", "", l.binary, "ask", "--echo", "hello"))
	checkMaximum("pks ask --echo", medians["pks ask --echo"], 15)
	checkBaselineRatio(medians["pks exec"] / medians[baselineName])
	checkMaximum("pks exec / the other three",
		medians["pks exec"]/(medians["pks version"]+medians["the tool's discovery"]+medians["the tool's run"]), 1.3)

	newRunTrial := func(options ...string) trial {
		return newTrial(strings.Join(append([]string{"pks run"}, options...), " "), "",
			slices.Concat([]string{l.binary, "run"}, options, []string{l.toolPath})...)
	}
	medians = compareTrials("Launch in the sandbox", "ms", 201, newRunTrial(), newRunTrial("--sandbox"),
		newRunTrial("--no-network"))
	for _, name := range []string{"pks run --sandbox", "pks run --no-network"} {
		checkMaximum(name+" overhead", medians[name]-medians["pks run"], 25)
	}
}

// measureLedger measures pks run --budget and pks usage with a ledger that contains many requests from the current
// day.
func (l *benchEnvironment) measureLedger() {
	for _, requestCount := range []int{100_000, 1_000_000} {
		directory := filepath.Join(l.dir, fmt.Sprint("ledger", requestCount))
		panicOnError(os.Mkdir(directory, 0o700))
		file := must(os.Create(filepath.Join(directory, "ledger.jsonl")))
		writer := bufio.NewWriter(file)
		writer.WriteString(`{"version":1}` + "\n")
		linePrefix := `{"time":"` + time.Now().UTC().Format("2006-01-02T15:04:05.000Z") +
			`","id":"AAAAAAAA%d","provider":"bench","model":"model-%d",`
		for i := range requestCount {
			fmt.Fprintf(writer, linePrefix+
				`"input_tokens":400,"output_tokens":8000,"cost":0.0808,"estimated":true,"reserved":true}`+"\n", i, i%7)
			fmt.Fprintf(writer, linePrefix+`"input_tokens":300,"output_tokens":20,"cost":0.0008}`+"\n", i, i%7)
		}
		panicOnError(cmp.Or(writer.Flush(), file.Close()))

		homeEntry := "PKS_HOME=" + directory
		budgetTrial := l.newCommandTrial("pks run --budget", homeEntry, l.binary, "run", "--budget",
			"1000000/month", l.toolPath)
		firstLaunchMillis := budgetTrial.measure()
		medians := compareTrials(fmt.Sprintf("After %d requests", requestCount), "ms", 7,
			l.newCommandTrial("pks run", homeEntry, l.binary, "run", l.toolPath), budgetTrial,
			l.newCommandTrial("pks usage", homeEntry, l.binary, "usage"))
		checkMaximum("budget overhead", medians[budgetTrial.name]-medians["pks run"], 20)
		fmt.Printf("  => first launch without ledger.cache: %.0f\n", firstLaunchMillis)
		panicOnError(os.RemoveAll(directory))
	}
}
