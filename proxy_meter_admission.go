package main

import "sort"

// This file decides whether a request is sent, queued or rejected under caps, and with which output limit.

// A demand contains the maximum token counts and the rates of a request. inputTokens is 0 if the request's usage cannot
// be counted.
type demand struct {
	inputTokens, outputTokens int64 // outputTokens is per choice.
	choiceCount               int64
	inputRate, outputRate     float64 // The rates are in dollars per token.
	minOutputTokens           int64   // minOutputTokens is the lower bound to which outputTokens can be reduced.
	thinkingTokens            int64   // thinkingTokens is the thinking budget, which outputTokens includes.
}

// A reservation is the amount that one attempt has reserved against the caps.
type reservation struct {
	demand
	line               *logLine // line is updated during the attempt.
	isRetry            bool     // If isRetry is set, the request already counts toward --max-requests.
	isRecordedInLedger bool     // Budgets apply only if isRecordedInLedger is true.
	isLowered          bool     // isLowered is true if the meter has reduced outputTokens.

	id     string // id identifies the reservation in the ledger file.
	amount spend
}

// hasReachedLoweredLimit allows a margin of 2%, because some providers stop a few tokens before the limit.
func (r *reservation) hasReachedLoweredLimit() bool {
	return r.isLowered && r.line.errorCode == "" && r.line.counts.output.value*100 >= r.outputTokens*98
}

func (d demand) isPaid() bool { return d.inputRate+d.outputRate > 0 }

func (d demand) computeWorstCase(outputTokens int64) spend {
	outputTokens *= d.choiceCount
	cost := float64(d.inputTokens)*d.inputRate + float64(outputTokens)*d.outputRate
	return spend{d.inputTokens + outputTokens, toDollars(cost)}
}

// findMaxOutputTokens returns the largest output token count, up to d.outputTokens, whose worst case is within
// available for each nonzero field of limit. It returns -1 if the input alone exceeds available.
func (d demand) findMaxOutputTokens(limit, available spend) int64 {
	exceeds := func(outputTokens int) bool {
		worstCase := d.computeWorstCase(int64(outputTokens))
		return limit.tokens > 0 && worstCase.tokens > available.tokens ||
			limit.cost > 0 && worstCase.cost > max(available.cost, 0)
	}
	if !exceeds(int(d.outputTokens)) {
		return d.outputTokens
	}
	return int64(sort.Search(int(d.outputTokens), exceeds)) - 1
}

// A capBalance is the state of one cap.
type capBalance struct{ limit, spent, pending spend }

type admissionAction uint8

const (
	sendRequest admissionAction = iota
	queueRequest
	rejectRequest
)

type admissionDecision struct {
	action       admissionAction
	outputTokens int64 // outputTokens is the output limit if action is sendRequest.
	capIndex     int   // capIndex identifies the exceeded cap if action is rejectRequest.
}

const (
	// A request reserves at most 1/capShareDivisor of the unreserved balance, so that concurrent requests can be
	// admitted.
	capShareDivisor = 5
	// minSharedOutputTokens is the minimum output limit, excluding thinking tokens, that capShareDivisor can impose.
	minSharedOutputTokens = 16_000
)

// decideAdmission returns the admission decision for d. hasEarlierWaiter is true if another request is at the head of
// the queue.
func decideAdmission(d demand, balances []capBalance, hasEarlierWaiter bool) admissionDecision {
	requiredTokens := min(max(minSharedOutputTokens+d.thinkingTokens, d.minOutputTokens), d.outputTokens)
	availableTokens, shareTokens, usesCap := d.outputTokens, d.outputTokens, false
	for i, b := range balances {
		remaining := b.limit.subtract(b.spent)
		requiredTokens = min(requiredTokens, d.findMaxOutputTokens(b.limit, remaining))
		if requiredTokens < d.minOutputTokens {
			return admissionDecision{action: rejectRequest, capIndex: i}
		}
		unreserved := remaining.subtract(b.pending)
		share := spend{unreserved.tokens / capShareDivisor, unreserved.cost / capShareDivisor}
		availableTokens = min(availableTokens, d.findMaxOutputTokens(b.limit, unreserved))
		shareTokens = min(shareTokens, d.findMaxOutputTokens(b.limit, share))
		usesCap = usesCap || b.limit.tokens > 0 || d.isPaid()
	}
	if availableTokens < requiredTokens || usesCap && hasEarlierWaiter {
		return admissionDecision{action: queueRequest}
	}
	return admissionDecision{action: sendRequest, outputTokens: max(shareTokens, requiredTokens)}
}
