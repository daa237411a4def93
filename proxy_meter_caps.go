package main

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"
)

// This file enforces the caps of a run: it queues each request until its reservation is within the caps, and settles
// the reservation after the response.

// A spend is a token count and its cost, which are the quantities that a cap limits.
type spend struct {
	tokens int64
	cost   dollars
}

// newSpendLimit returns the limit for tokens and cost. It rounds a tiny positive cost up, because 0 would disable the
// cap.
func newSpendLimit(tokens int64, cost float64) spend {
	if cost > 0 {
		return spend{tokens, max(toDollars(cost), 1)}
	}
	return spend{tokens: tokens}
}

func (s spend) add(other spend) spend {
	return spend{s.tokens + other.tokens, s.cost.add(other.cost)}
}

func (s spend) subtract(other spend) spend {
	return spend{s.tokens - other.tokens, s.cost - other.cost}
}

// A spendingCap is an upper limit on the total of a ledger.
type spendingCap struct {
	limit  spend // A zero field of limit is unlimited.
	ledger ledger
	budget *budget // budget is nil for a per-run cap.
}

// A ledger tracks spent and reserved amounts: in memory for a run, and in a file for a budget.
type ledger interface {
	// getBalance returns the settled amount and the amount reserved for in-flight requests.
	getBalance() (spent, pending spend, err error)
	// reserve returns false and reserves nothing if r exceeds limit because of a concurrent run's reservation.
	reserve(r *reservation, limit spend) (isReserved bool, err error)
	// settle replaces the reservation with the usage in r.line, or removes it if isCancelled is true.
	settle(r *reservation, isCancelled bool)
}

type memoryLedger struct{ spent, pending spend }

func (l *memoryLedger) getBalance() (spent, pending spend, err error) { return l.spent, l.pending, nil }

func (l *memoryLedger) reserve(r *reservation, _ spend) (bool, error) {
	l.pending = l.pending.add(r.amount)
	return true, nil
}

func (l *memoryLedger) settle(r *reservation, isCancelled bool) {
	l.pending = l.pending.subtract(r.amount)
	if !isCancelled {
		l.spent = l.spent.add(r.line.spend())
	}
}

const (
	capWaitTimeout     = time.Minute
	ledgerPollInterval = 20 * time.Millisecond // The ledger is polled to detect settlements by other runs.
)

// admitRequest reserves the worst case of r, and may reduce r.outputTokens. If r exceeds the unreserved balance,
// admitRequest waits for in-flight requests to end.
func (m *meter) admitRequest(ctx context.Context, r *reservation) (hasWaited bool, err *apiError) {
	m.mu.Lock()
	defer m.mu.Unlock()
	mustWait, err := m.tryAdmitRequest(r)
	if !mustWait {
		return false, err
	}
	m.waitQueue = append(m.waitQueue, r)
	defer func() {
		m.waitQueue = slices.DeleteFunc(m.waitQueue, func(other *reservation) bool { return other == r })
		m.released.notifyAll()
	}()
	timeout := time.After(capWaitTimeout)
	for mustWait {
		if err := m.waitForRelease(ctx, timeout); err != nil {
			return true, err
		}
		mustWait, err = m.tryAdmitRequest(r)
	}
	return true, err
}

func (m *meter) waitForRelease(ctx context.Context, timeout <-chan time.Time) *apiError {
	released := m.released.subscribe()
	var poll <-chan time.Time
	if m.budget.isSet() {
		poll = time.After(ledgerPollInterval)
	}
	m.mu.Unlock()
	defer m.mu.Lock()
	select {
	case <-released:
	case <-poll:
	case <-ctx.Done():
		return errClientDisconnected
	case <-timeout:
		return &apiError{
			status: http.StatusTooManyRequests, code: "cap_reserved", header: http.Header{"Retry-After": {"5"}},
			message: "the remainder of the cap is reserved for in-flight requests; retry after they complete",
		}
	}
	return nil
}

// getApplicableCaps returns the caps that apply to r. A budget cap is always last.
func (m *meter) getApplicableCaps(r *reservation) []*spendingCap {
	switch lastIndex := len(m.caps) - 1; {
	case r.inputTokens == 0:
		return nil
	case !r.isRecordedInLedger && m.caps[lastIndex].budget != nil:
		return m.caps[:lastIndex]
	}
	return m.caps
}

func (m *meter) tryAdmitRequest(r *reservation) (mustWait bool, err *apiError) {
	if err := m.checkRequestCount(r); err != nil {
		return false, err
	}
	caps, balances := m.getApplicableCaps(r), make([]capBalance, 0, 2)
	for _, c := range caps {
		spent, pending, err := c.ledger.getBalance()
		if err != nil {
			return false, wrapLedgerError(err)
		}
		if c.budget != nil && r.isPaid() && c.budget.isExhausted(spent.cost) {
			return false, c.newLimitError(spent, spend{})
		}
		balances = append(balances, capBalance{c.limit, spent, pending})
	}
	decision := decideAdmission(r.demand, balances, len(m.waitQueue) > 0 && m.waitQueue[0] != r)
	switch index := decision.capIndex; decision.action {
	case rejectRequest:
		return false, caps[index].newLimitError(balances[index].spent, r.computeWorstCase(r.minOutputTokens))
	case queueRequest:
		return true, nil
	}

	r.amount, r.line.startTime = r.computeWorstCase(decision.outputTokens), time.Now()
	for i, c := range caps {
		isReserved, err := c.ledger.reserve(r, c.limit)
		if !isReserved {
			for _, reservedCap := range caps[:i] {
				reservedCap.ledger.settle(r, true)
			}
			return err == nil, wrapLedgerError(err)
		}
	}
	if m.ledgerFile != nil && !m.budget.isSet() && r.isRecordedInLedger && r.amount.cost > 0 {
		m.ledgerFile.recordReservation(r)
	}
	if !r.isRetry {
		m.forwardedCount++
	}
	m.inFlightCount.Add(1)
	r.isLowered, r.outputTokens = decision.outputTokens < r.outputTokens, decision.outputTokens
	return false, nil
}

// wrapLedgerError converts err to a cannot_be_metered error. It returns nil if err is nil.
func wrapLedgerError(err error) *apiError {
	if err == nil {
		return nil
	}
	return newCapError("cannot_be_metered", formatErrorWithHints(err))
}

// checkCaps returns an error if the run has already reached a cap that applies to kind. It reserves nothing.
func (m *meter) checkCaps(r *reservation, kind callKind) *apiError {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.caps {
		runLedger, isRunLedger := c.ledger.(*memoryLedger)
		if isRunLedger && kind.usesTokens() && c.isReached(runLedger.spent) {
			return c.newLimitError(runLedger.spent, spend{})
		}
	}
	return m.checkRequestCount(r)
}

// checkBudget returns an error if the budget is exhausted. The check applies to paid requests that have no
// reservation.
func (m *meter) checkBudget() *apiError {
	m.mu.Lock()
	defer m.mu.Unlock()
	budgetCap := m.caps[len(m.caps)-1]
	spent, _, err := budgetCap.ledger.getBalance()
	if err == nil && m.budget.isExhausted(spent.cost) {
		return budgetCap.newLimitError(spent, spend{})
	}
	return wrapLedgerError(err)
}

const runLimitReachedCode, budgetReachedCode = "run_limit_reached", "budget_reached"

func (m *meter) checkRequestCount(r *reservation) *apiError {
	if m.maxRequests < 0 || m.forwardedCount < m.maxRequests || r.isRetry {
		return nil
	}
	limit := fmt.Sprintf("%d requests", m.maxRequests)
	if m.maxRequests == 1 {
		limit = "1 request"
	}
	return newRunLimitError(limit, "--max-requests")
}

func newRunLimitError(limit, option string) *apiError {
	return newCapError(runLimitReachedCode,
		"this run has reached its limit of "+limit+"; launch pks again with a higher "+option)
}

func (c *spendingCap) isReached(s spend) bool {
	return c.limit.cost > 0 && s.cost >= c.limit.cost || c.limit.tokens > 0 && s.tokens >= c.limit.tokens
}

// newLimitError returns the error for a request whose required amount exceeds the remainder of the cap.
func (c *spendingCap) newLimitError(spent, required spend) *apiError {
	detail := "having spent " + spent.cost.formatRounded()
	if required.cost > 0 && spent.cost < c.limit.cost {
		detail += ", and the next request may cost " + required.cost.formatRounded()
	}
	switch {
	case c.budget != nil:
		resetTime := c.budget.getPeriod(time.Now()).end
		return newCapError(budgetReachedCode, fmt.Sprintf("the budget of %s is exhausted, %s; it resets on %s",
			c.budget, detail, resetTime.Format("Monday 2 January at 15:04")))
	case c.limit.cost > 0 && spent.cost+required.cost >= c.limit.cost:
		return newRunLimitError(fmt.Sprintf("$%v, %s", c.limit.cost, detail), "--max-cost")
	}
	detail = fmt.Sprint("having used ", spent.tokens)
	if spent.tokens < c.limit.tokens {
		detail += fmt.Sprint(", and the next request may use ", required.tokens)
	}
	return newRunLimitError(fmt.Sprintf("%d tokens, %s", c.limit.tokens, detail), "--max-tokens")
}

// newCapError returns an error with status 402, because SDKs do not retry that status.
func newCapError(code, message string) *apiError {
	return &apiError{status: http.StatusPaymentRequired, code: code, message: message}
}

func (m *meter) newUnmeterableError(description string) *apiError {
	option := "a budget"
	if m.maxSpend.cost > 0 {
		option = "--max-cost"
	} else if m.maxSpend.tokens > 0 {
		option = "--max-tokens"
	}
	return newCapError("cannot_be_metered",
		fmt.Sprintf("pks cannot meter %s, so it is not allowed with %s; use --max-requests instead",
			description, option))
}
