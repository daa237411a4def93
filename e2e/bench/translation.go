package main

import (
	"bytes"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"time"
)

// This file measures translated requests and streams.

const peerName = "CLIProxyAPI"

const cliProxyConfig = `host: 127.0.0.1
port: PORT
auth-dir: ~/.cli-proxy-api
api-keys: [TOKEN]
commercial-mode: true # This disables request logging for speed.
remote-management: {disable-control-panel: true}
openai-compatibility:
  - name: bench
    base-url: http://PROVIDER/v1
    api-key-entries: [{api-key: KEY}]
    models: [{name: bench, alias: bench}]
`

// measureTranslation measures a Messages API client against a Chat Completions provider.
func (l *benchEnvironment) measureTranslation() {
	pks := l.startPks(l.binary, nil)
	peer := l.startPeer(cliProxyConfig, must(exec.LookPath("cli-proxy-api")), "-local-model", "-config")
	time.Sleep(time.Second) // CLIProxyAPI accepts connections before it has loaded its models.
	var baseline *target
	if l.baselineBinary != "" {
		baseline = l.startPks(l.baselineBinary, nil)
	}
	paths := map[*target]string{
		pks: "/pks/anthropic/v1/messages", baseline: "/pks/anthropic/v1/messages", peer: "/v1/messages",
	}
	newRequest := func(t *target, body string, expectedCounts map[string]int) requestSpec {
		return requestSpec{t.formatPostRequest(paths[t], body), func(_ http.Header, responseBody []byte) bool {
			for substring, count := range expectedCounts {
				if bytes.Count(responseBody, []byte(substring)) != count {
					return false
				}
			}
			return true
		}}
	}
	measureRateRatio := func(title, unit, body string, expectedCounts map[string]int, connectionCount int) float64 {
		newRateTrial := func(name string, t *target) trial {
			if t == nil {
				return trial{}
			}
			return trial{
				name, func() float64 { return t.measureRate(newRequest(t, body, expectedCounts), connectionCount) },
			}
		}
		medians := compareTrials(title, unit, defaultRoundCount, newRateTrial("pks", pks),
			newRateTrial(baselineName, baseline), newRateTrial(peerName, peer))
		checkBaselineRatio(medians[baselineName] / medians["pks"])
		return medians["pks"] / medians[peerName]
	}
	nonStreamingCounts := map[string]int{strings.Repeat("word ", 160): 1, `"end_turn"`: 1}
	streamingCounts := map[string]int{" word": eventsPerStream - 3, "event: message_stop": 1}

	checkMinimum("pks / "+peerName, measureRateRatio("Translated, 1 KB, 32 connections", "requests per second",
		buildConversation(false, 0), nonStreamingCounts, 32), 2.2)
	checkMinimum("pks / "+peerName, measureRateRatio("Translated, 8 streams of 500 events", "streams per second",
		buildConversation(true, 0), streamingCounts, 8), 5)
	largeBody := buildConversation(false, 100)
	medians := compareTrials(fmt.Sprintf("Translated, one turn of %d KB with 100 tool results", len(largeBody)/1000),
		"ms", 101,
		pks.newLatencyTrial("pks", newRequest(pks, largeBody, nonStreamingCounts)),
		peer.newLatencyTrial(peerName, newRequest(peer, largeBody, nonStreamingCounts)))
	checkMinimum(peerName+" / pks", medians[peerName]/medians["pks"], 20)
	fmt.Printf("\nPeak memory while translating, MB (%s: %.1f)\n", peerName, peer.readPeakMegabytes())
	checkMaximum("pks", pks.readPeakMegabytes(), 40)

	medians = compareTrials("Translated, a longer history", "ms", 101,
		pks.newLatencyTrial("100 turns", newRequest(pks, largeBody, nonStreamingCounts)),
		pks.newLatencyTrial("1,000 turns", newRequest(pks, buildConversation(false, 1000), nonStreamingCounts)))
	fmt.Printf("  => 1,000 / 100: %.1f\n", medians["1,000 turns"]/medians["100 turns"])
}

// buildConversation returns a request body of about 1 KB, plus 4 KB for each of toolCallCount tool calls with its
// result.
func buildConversation(stream bool, toolCallCount int) string {
	const line = `A line of a long conversation, which now and then has a \"quote\" in it.\n`
	var body strings.Builder
	fmt.Fprintf(&body, `{"model":"bench","max_tokens":1000,"stream":%v,"system":"Be brief.",`+
		`"tools":[{"name":"read","description":"Reads a file.",`+
		`"input_schema":{"type":"object","properties":{"path":{"type":"string"}}}}],`+
		`"messages":[{"role":"user","content":"%s"}`, stream, strings.Repeat(line, 10))
	for i := range toolCallCount {
		fmt.Fprintf(&body,
			`,{"role":"assistant",`+
				`"content":[{"type":"tool_use","id":"call_%d","name":"read","input":{"path":"file-%[1]d"}}]}`+
				`,{"role":"user","content":[{"type":"tool_result","tool_use_id":"call_%[1]d","content":"%s"}]}`, i,
			strings.Repeat(line, 52))
	}
	return body.String() + "]}"
}
