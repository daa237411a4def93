package main

import (
	"testing"
	"testing/synctest"
)

// This file tests the admission of requests under caps.

func TestDecideAdmission(t *testing.T) {
	// The input costs $0.08, and 1,000 output tokens cost $0.02.
	agentTurn := demand{
		inputTokens: 20_000, outputTokens: 64_000, minOutputTokens: 1, choiceCount: 1, inputRate: 4e-6,
		outputRate: 2e-5,
	}
	newBalance := func(limit, spent, pending float64) capBalance {
		return capBalance{spend{cost: toDollars(limit)}, spend{cost: toDollars(spent)}, spend{cost: toDollars(pending)}}
	}
	send := func(outputTokens int64) admissionDecision { return admissionDecision{outputTokens: outputTokens} }
	queue, makeFree := admissionDecision{action: queueRequest}, func(d *demand) { d.inputRate, d.outputRate = 0, 0 }
	for _, c := range []struct {
		name             string
		edit             func(*demand)
		balances         []capBalance
		hasEarlierWaiter bool
		expected         admissionDecision
	}{
		{name: "no cap", hasEarlierWaiter: true, expected: send(64_000)},
		{name: "small part of the remainder", balances: []capBalance{newBalance(50, 0, 0)}, expected: send(64_000)},
		{name: "a fifth of the remainder", balances: []capBalance{newBalance(5, 0, 0)}, expected: send(46_000)},
		{name: "lower bound", balances: []capBalance{newBalance(5, 2, 2)}, expected: send(16_000)},
		{
			name: "lower bound with thinking", edit: func(d *demand) { d.thinkingTokens = 20_000 },
			balances: []capBalance{newBalance(5, 2, 2)}, expected: send(36_000),
		},
		{
			name: "limit below the lower bound", edit: func(d *demand) { d.outputTokens = 500 },
			balances: []capBalance{newBalance(0.1, 0, 0)}, expected: send(500),
		},
		{
			name: "limit that cannot be edited", edit: func(d *demand) { d.minOutputTokens = d.outputTokens },
			balances: []capBalance{newBalance(2, 0, 0)}, expected: send(64_000),
		},
		{
			name: "several choices", edit: func(d *demand) { d.choiceCount = 2 },
			balances: []capBalance{newBalance(5, 0, 0)}, expected: send(23_000),
		},
		{name: "reserved remainder", balances: []capBalance{newBalance(5, 2, 2.7)}, expected: queue},
		{name: "nearly exhausted cap", balances: []capBalance{newBalance(5, 4.9, 0)}, expected: send(1000)},
		{name: "earlier waiter", balances: []capBalance{newBalance(50, 0, 0)}, hasEarlierWaiter: true, expected: queue},
		{
			name: "free model", edit: makeFree, balances: []capBalance{newBalance(5, 6, 1)}, hasEarlierWaiter: true,
			expected: send(64_000),
		},
		{
			name: "free model under a token cap", edit: makeFree,
			balances: []capBalance{{limit: spend{tokens: 25_000}}}, expected: send(5000),
		},
		{
			name: "input exceeds the second cap", balances: []capBalance{newBalance(5, 0, 5), newBalance(1, 0.95, 0)},
			hasEarlierWaiter: true, expected: admissionDecision{action: rejectRequest, capIndex: 1},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := agentTurn
			if c.edit != nil {
				c.edit(&d)
			}
			assertEqual(t, "decision", decideAdmission(d, c.balances, c.hasEarlierWaiter), c.expected)
		})
	}
}

func TestSmallRequestIsNotAdmittedBeforeWaitingRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newCappedMeter(t, meterOptions{maxSpend: spend{tokens: 100}})
		first, admittedInputs := newTestReservation(10, 50), make(chan int64, 2)
		m.admitRequest(t.Context(), first)
		for _, r := range []*reservation{newTestReservation(20, 40), newTestReservation(1, 1)} {
			go func() {
				m.admitRequest(t.Context(), r)
				admittedInputs <- r.inputTokens
			}()
			synctest.Wait()
		}
		assertEqual(t, "requests admitted concurrently with the first", len(admittedInputs), 0)
		m.settleWithTokens(first, 10)
		synctest.Wait()
		assertEqual(t, "requests admitted after the first", len(admittedInputs), 2)
	})
}
