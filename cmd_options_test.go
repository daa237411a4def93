package main

import (
	"strings"
	"testing"
)

// This file tests the option table and the value parsers.

func TestEveryOptionBelongsToCommandsThatExist(t *testing.T) {
	for _, o := range buildOptionTable(new(settings)) {
		t.Run(o.name, func(t *testing.T) {
			for _, name := range o.commands {
				if c := findCommand(strings.Fields(name)); c == nil || c.name != name {
					t.Errorf("option %s refers to unknown command %q", o.name, name)
				}
			}
			assertEqual(t, "completes paths", o.completer == completePath,
				o.valueName == "FILE" || o.valueName == "PATH" || o.valueName == "DIR")
		})
	}
}

func TestNoCommandHasDuplicateOptions(t *testing.T) {
	for _, c := range listCommands() {
		t.Run(c.name, func(t *testing.T) {
			options := c.options()
			for _, o := range options {
				if options.find(o.name) != o {
					t.Errorf("pks %s has the duplicate option %s", c.name, o.name)
				}
			}
		})
	}
}

func TestOptionsSetTheirFields(t *testing.T) {
	t.Setenv("HOME", "/home/u")
	call, err := parseCommandLine(strings.Fields("run --provider a --provider b,c --model x --model y*=z " +
		"--max-tokens 2k --max-cost 5 --log=~/log --hide=~/.ssh/ --no-network --allow-port 80 --preset Codex tool -v"))
	requireNoError(t, err)
	assertEqual(t, "gateway", call.gateway, gatewayOptions{
		providerNames: []string{"b", "c"}, modelRules: []string{"x", "y*=z"},
		metering: meterOptions{logPath: "/home/u/log", maxRequests: -1, maxSpend: newSpendLimit(2000, 5)},
	})
	assertEqual(t, "preset", call.run.preset, "codex")
	child, err := readChildOptions(call)
	requireNoError(t, err)
	assertEqual(t, "child", child, childOptions{
		command: []string{"tool", "-v"},
		sandbox: sandboxOptions{enabled: true, noNetwork: true, hide: []string{"/home/u/.ssh"}, allowPorts: []int{80}},
	})
}

func TestTokenCapAcceptsCommonNumberFormats(t *testing.T) {
	for value, expected := range map[string]int64{
		"20000": 20_000, "500k": 500_000, " 2M ": 2_000_000, "1.1K": 1100, "4.1 m": 4_100_000,
		"": 0, "0": 0, "-5": 0, "1.5": 0, "k": 0, "inf": 0, "NaN": 0, "0x1p4": 0, "1,000": 0, "2G": 0,
	} {
		t.Run(value, func(t *testing.T) {
			actual, err := parseTokenCap(value)
			if actual != expected || (err != nil) != (expected == 0) {
				t.Errorf("parseTokenCap returned %d and error %v, expected %d", actual, err, expected)
			}
		})
	}
}

func TestCostCapAcceptsCommonNumberFormats(t *testing.T) {
	for value, expected := range map[string]float64{
		"5":     5,
		"$0.50": 0.5,
		" .05":  0.05,
		"0":     0,
		"-1":    0,
		"five":  0,
		"Inf":   0,
		"0,50":  0,
	} {
		t.Run(value, func(t *testing.T) {
			actual, err := parseCostCap(value)
			if actual != expected || (err != nil) != (expected == 0) {
				t.Errorf("parseCostCap returned %v and error %v, expected %v", actual, err, expected)
			}
		})
	}
}

func TestListenAddressMustBePortOrHostAndPort(t *testing.T) {
	type address struct {
		host string
		port int
	}
	for value, expected := range map[string]address{
		"4000":        {host: loopbackHost, port: 4000},
		" 0 ":         {host: loopbackHost, port: 0},
		"[::1]:80":    {host: "::1", port: 80},
		"localhost:1": {host: "localhost", port: 1},
	} {
		t.Run(value, func(t *testing.T) {
			host, port, err := parseListenAddress(value)
			requireNoError(t, err)
			assertEqual(t, "address", address{host, port}, expected)
		})
	}
}

func TestInvalidListenAddressIsRejected(t *testing.T) {
	for _, value := range []string{
		":4000",
		"localhost",
		"localhost:",
		"::1:80",
		"http://localhost:4000",
		"http://localhost",
		"65536",
		"-1",
	} {
		t.Run(value, func(t *testing.T) {
			if _, _, err := parseListenAddress(value); err == nil {
				t.Errorf("parseListenAddress(%q) succeeded, expected an error", value)
			}
		})
	}
}
