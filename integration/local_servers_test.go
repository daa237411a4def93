//go:build linux

package integration

// This file tests the prices of local model servers.

import "testing"

// The models are declared and the command sends no request, so pks contacts neither base URL.
func TestCostCapTreatsLocalServerAsFreeOnlyOnPrivateAddress(t *testing.T) {
	s := newTestEnvironment(t)
	s.runPks("providers", "add", "vllm", "--base-url", "http://paid.example/v1", "--models", "m").assertSuccess()
	s.runPks("run", "--max-cost", "1", "--model", "vllm/m", "true").assertFailure(1, "price", "vllm/m")
	s.runPks("providers", "add", "vllm", "--base-url", s.startCompatibleProvider("m").URL+"/v1", "--models", "m",
		"--force").assertSuccess()
	s.runPks("run", "--max-cost", "1", "--model", "vllm/m", "true").assertSuccess()
}
