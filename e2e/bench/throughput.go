package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// This file measures untranslated requests and streams.

const meteredName, budgetedName, tracedName = "pks, metered and capped", "pks, under a budget", "pks, traced"

func (l *benchEnvironment) compareRates(
	title, unit, query, expectedBody string, connectionCount int,
) map[string]float64 {
	newRateTrial := func(name string, t *target) trial {
		if t == nil {
			return trial{}
		}
		spec := t.newChatRequest(t.chatPath+query, 1000, expectedBody)
		return trial{name, func() float64 { return t.measureRate(spec, connectionCount) }}
	}
	tracedTrial := newRateTrial(tracedName, l.traced)
	measure := tracedTrial.measure
	tracedTrial.measure = func() float64 {
		defer l.clearTraceDirectory()
		return measure()
	}
	rates := compareTrials(title, unit, defaultRoundCount, newRateTrial("pks", l.pks),
		newRateTrial(baselineName, l.baseline), newRateTrial(meteredName, l.metered),
		newRateTrial(budgetedName, l.budgeted), tracedTrial, newRateTrial(minimalProxyName, l.minimalProxy),
		newRateTrial("nginx", l.nginx), newRateTrial("Caddy", l.caddy))
	checkBaselineRatio(rates[baselineName] / rates["pks"])
	checkMinimum("metered / unmetered", rates[meteredName]/rates["pks"], 0.8)
	checkMinimum("with a budget / without", rates[budgetedName]/rates["pks"], 0.6)
	checkMinimum("traced / untraced", rates[tracedName]/rates["pks"], 0.5)
	return rates
}

// clearTraceDirectory deletes trace files until no more appear, so that pending writes do not slow the other trials.
func (l *benchEnvironment) clearTraceDirectory() {
	for range 100 {
		time.Sleep(30 * time.Millisecond)
		files := must(os.ReadDir(l.traceDirectory()))
		if len(files) == 0 {
			return
		}
		for _, file := range files {
			panicOnError(os.Remove(filepath.Join(l.traceDirectory(), file.Name())))
		}
	}
}

func (l *benchEnvironment) measureChat() {
	rates := l.compareRates("Routed chat, 1 KB, 32 connections", "requests per second", "", chatResponse, 32)
	checkMinimum("pks / Caddy", rates["pks"]/rates["Caddy"], 1.3)
	checkMinimum("pks / nginx", rates["pks"]/rates["nginx"], 0.6)
	fmt.Printf("  => %s / nginx: %.2f\n", minimalProxyName, rates[minimalProxyName]/rates["nginx"])
	checkMinimum("pks / "+minimalProxyName, rates["pks"]/rates[minimalProxyName], 0.85)
}

func (l *benchEnvironment) measureStreams() {
	rates := l.compareRates("8 streams of 500 events", "streams per second", "?stream",
		strings.Join(streamEvents, ""), 8)
	checkMinimum("pks / nginx", rates["pks"]/rates["nginx"], 0.9)
	for _, t := range []*target{l.pks, l.metered, l.nginx, l.caddy} {
		t.verifyLockstepStream()
	}
	fmt.Println("  => no proxy buffered an event")
}

// verifyLockstepStream makes the provider send each event only after the previous event has arrived. If the proxy
// buffers an event, the read fails at the connection deadline.
func (t *target) verifyLockstepStream() {
	streamClient, controlClient := t.connect(), t.connect()
	defer streamClient.Close()
	defer controlClient.Close()
	must(streamClient.Write(t.newChatRequest(t.chatPath+"?lockstep", 0, "").request))
	body := must(http.ReadResponse(streamClient.reader, nil)).Body
	for _, expected := range streamEvents {
		actual := make([]byte, len(expected))
		if must(io.ReadFull(body, actual)); string(actual) != expected {
			panic("unexpected event: " + string(actual))
		}
		panicOnError(controlClient.sendRequest(t.newChatRequest(t.chatPath+"?next", 0, "")))
	}
}

func (l *benchEnvironment) measureLargeBody() {
	newTrial := func(name string, t *target, path string) trial {
		if t == nil {
			return trial{}
		}
		return t.newLatencyTrial(name, t.newChatRequest(path, 1e6, chatResponse))
	}
	medians := compareTrials("A 1 MB body", "ms", 501,
		newTrial("routed", l.pks, l.pks.chatPath), newTrial(baselineName, l.baseline, l.pks.chatPath),
		newTrial("unrouted", l.pks, "/chat/completions"))
	checkBaselineRatio(medians["routed"] / medians[baselineName])
	checkMaximum("routed / unrouted", medians["routed"]/medians["unrouted"], 2)
}

func (l *benchEnvironment) reportPeakMemory() {
	fmt.Printf("\nPeak memory over all of the above, MB (Caddy: %.1f)\n", l.caddy.readPeakMegabytes())
	checkMaximum("pks", max(l.pks.readPeakMegabytes(), l.metered.readPeakMegabytes()), 40)
	if l.baseline != nil {
		checkBaselineRatio(l.pks.readPeakMegabytes() / l.baseline.readPeakMegabytes())
	}
}
