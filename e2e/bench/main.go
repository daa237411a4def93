// Bench compares pks with nginx, Caddy and CLIProxyAPI on loopback, and prints each measurement with its target.
//
//	make bench [ONLY="chat streams body translation launch ledger first download bulk crowd sockets sandbox"]
//	           [BASELINE=/path/to/an/older/pks]
//
// It requires Linux, with nginx, caddy and cli-proxy-api on PATH. Because cli-proxy-api connects to external hosts,
// the Makefile runs the benchmark in a separate network namespace. Every response is validated, and an invalid
// response aborts the benchmark.
package main

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"
)

const defaultRoundCount = 75

func main() {
	if serve := map[string]func() error{
		providerArgument: runProvider, minimalProxyArgument: runMinimalProxy,
	}[strings.Join(os.Args[1:], " ")]; serve != nil {
		panic(serve())
	}
	environment := newBenchEnvironment()
	defer environment.close()
	if !slices.Equal(os.Args[1:], []string{"sandbox"}) { // The sandbox benchmark does not require a server.
		environment.startServers()
	}
	fmt.Printf("%d cores, %s, %s\n", runtime.NumCPU(), readCPUModel(), runtime.Version())
	for _, benchmark := range []struct {
		name string
		run  func()
	}{
		{"chat", environment.measureChat}, {"streams", environment.measureStreams},
		{"body", environment.measureLargeBody}, {"", environment.reportPeakMemory},
		{"translation", environment.measureTranslation},
		{"launch", environment.measureLaunch}, {"ledger", environment.measureLedger},
		{"first", environment.measureFirstRequest}, {"download", environment.measureDownload},
		{"bulk", environment.measureLargeTransfers}, {"crowd", environment.measureConcurrentBodies},
		{"sockets", environment.measureWebSockets}, {"sandbox", environment.measureSandbox},
	} {
		if len(os.Args) == 1 || slices.Contains(os.Args[1:], benchmark.name) {
			benchmark.run()
		}
	}
}

// panicOnError panics instead of exiting, so that the deferred cleanup stops the servers.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	panicOnError(err)
	return value
}

func readCPUModel() string {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/cpuinfo"))), "model name\t: ")
	model, _, _ := strings.Cut(rest, "\n")
	return model
}

// A trial is one candidate in a comparison. It is skipped if measure is nil.
type trial struct {
	name    string
	measure func() float64
}

// compareTrials interleaves trials, so that system noise affects them equally, and returns their medians by name. The
// first round is a warm-up and is not recorded.
func compareTrials(title, unit string, roundCount int, trials ...trial) map[string]float64 {
	trials = slices.DeleteFunc(trials, func(t trial) bool { return t.measure == nil })
	samples := map[string][]float64{}
	for round := range roundCount + 1 {
		for i := range trials {
			t := trials[(i+round)%len(trials)]
			if value := t.measure(); round > 0 {
				samples[t.name] = append(samples[t.name], value)
			}
		}
	}
	fmt.Printf("\n%s, %s: median of %d (quartiles)\n", title, unit, roundCount)
	medians := map[string]float64{}
	for _, t := range trials {
		sorted := slices.Sorted(slices.Values(samples[t.name]))
		medians[t.name] = sorted[roundCount/2]
		fmt.Printf("  %-24s %10.2f  (%.2f to %.2f)\n", t.name, sorted[roundCount/2], sorted[roundCount/4],
			sorted[roundCount*3/4])
	}
	return medians
}

func checkMinimum(name string, value, target float64) {
	printTargetResult(name, value, "at least", target, value >= target)
}
func checkMaximum(name string, value, target float64) {
	printTargetResult(name, value, "at most", target, value <= target)
}

const baselineName = "baseline"

// checkBaselineRatio checks ratio, the cost of pks divided by the cost of the baseline. Without a baseline, ratio is
// zero or not finite, and nothing is printed.
func checkBaselineRatio(ratio float64) {
	if ratio > 0 && !math.IsInf(ratio, 0) {
		checkMaximum("cost relative to the baseline", ratio, 1.05)
	}
}

func printTargetResult(name string, value float64, relation string, target float64, isMet bool) {
	outcome := "met"
	if !isMet {
		outcome = "MISSED"
	}
	fmt.Printf("  => %s: %.2f; target %s %g: %s\n", name, value, relation, target, outcome)
}

func measureMilliseconds(operation func()) float64 {
	startTime := time.Now()
	operation()
	return time.Since(startTime).Seconds() * 1000
}
