package main

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
)

// This file implements a run's meter, which records the usage of every request and maintains the run's caps.

type meterOptions struct {
	logPath, pricesPath string
	printsUsage         bool
	skipsHistory        bool   // skipsHistory excludes the run from the ledger and the run records.
	maxRequests         int64  // A negative value means no cap.
	maxSpend            spend  // A zero field means no cap.
	budget              budget // budget defaults to PKS_BUDGET, and then to storedBudget.

	// The command sets these fields, which have no command line option.
	command               string // command is the name under which the run is recorded.
	storedBudget          string
	boundModels           []target // boundModels, if not nil, lists the only models that the run is expected to use.
	allowsExhaustedBudget bool     // If allowsExhaustedBudget is set, an exhausted budget is not an error.
	isReplay              bool     // If isReplay is set, no request is forwarded, so no budget or price applies.
}

// A meter maintains a run's request log, usage totals and caps. Every run has a meter.
type meter struct {
	meterOptions
	prices        meterPrices
	requestLog    *lineWriter // requestLog is nil without --log.
	ledgerFile    *ledgerFile // ledgerFile is nil if the run is not recorded.
	run           *runRecorder
	inFlightCount atomic.Int64 // inFlightCount counts the requests that are admitted and not yet settled.
	listings      listingPrefetcher
	caps          []*spendingCap // mu guards the ledger of each cap.

	lastInputCounts   boundedCache[modelKey, inputShares]
	tokenCalibrations boundedCache[modelKey, tokenCalibration]
	countedInputs     countedInputs

	mu             sync.Mutex
	forwardedCount int64
	truncatedCount int64             // truncatedCount counts the responses that reached a lowered output limit.
	waitQueue      []*reservation    // waitQueue is in arrival order.
	released       broadcast         // released is signaled when a reservation ends.
	totals         usageTotals       // totals contains the rows of --usage, including rejected and free requests.
	billedTotals   usageTotals       // billedTotals contains the rows of the run record.
	rejections     map[string]string // rejections maps each error code to its first message, for the exit report.
}

// openMeter returns the run's meter. Call it after resolving rules and before the launch. For a run that is only
// observed, it accesses no file.
func openMeter(options meterOptions, c *catalog, rules modelRules) (m *meter, err error) {
	m = &meter{meterOptions: options, totals: usageTotals{}, billedTotals: usageTotals{}}
	m.rejections = map[string]string{}
	if err := m.selectBudget(c.providers); err != nil {
		return nil, err
	}
	if err := m.loadPrices(c); err != nil {
		return nil, err
	}
	if m.maxSpend != (spend{}) {
		m.caps = append(m.caps, &spendingCap{limit: m.maxSpend, ledger: &memoryLedger{}})
	}
	if err := m.openLedger(c.providers); err != nil {
		return nil, err
	}
	m.run = newRunRecorder(m.ledgerFile, options.command)
	if err := m.checkModels(c, rules); err != nil {
		return nil, err
	}
	if options.logPath != "" {
		m.requestLog, err = openRequestLog(options.logPath)
	}
	return m, err
}

// isRecordedInLedger reports whether this pks has the credential for p, so that a nested run is recorded only once.
func isRecordedInLedger(p *provider) bool { return p.parent == nil && !p.isEcho }

// selectBudget sets m.budget to the budget that applies to the run.
func (m *meter) selectBudget(providers registry) (err error) {
	parent := providers.findParentRun()
	if m.budget != (budget{}) && parent.HasBudget && providers.findFirst(isRecordedInLedger) == nil {
		warnf("the parent pks meters this run's requests, so its budget applies and this --budget is ignored")
	}
	var source budgetSource
	if m.budget, source, err = m.budget.applyDefaults(m.storedBudget); m.isReplay {
		m.budget = budget{}
		return nil
	}
	switch {
	case err != nil || !m.budget.isSet():
		return err
	case m.skipsHistory:
		return newUsageError(fmt.Sprintf("--no-history cannot be used with the budget of %s (%s), "+
			"which counts the history", m.budget, source), "add --budget none to disable the budget for this run")
	case len(parent.Providers) == 0 || parent.HasBudget:
	case source == storedBudgetSource: // The parent was launched with --budget none, or before the budget was stored.
		m.budget = budget{}
	default:
		const messagePrefix = "this run uses the providers of a parent pks, which has no budget and cannot enforce "
		return newCommandError(messagePrefix+m.budget.String(), "set --budget or "+budgetVariable+" for the parent pks")
	}
	return nil
}

func (m *meter) openLedger(providers registry) error {
	isEcho := providers.findFirst(func(p *provider) bool { return p.isEcho }) != nil
	if m.skipsHistory && len(providers.findParentRun().Providers) > 0 {
		warnf("--no-history does not apply to requests that use the parent's providers; " +
			"pass --no-history to the parent pks")
	}
	if m.skipsHistory || m.isReplay || isEcho {
		return nil
	}
	if !m.budget.isSet() || providers.findFirst(isRecordedInLedger) == nil {
		m.ledgerFile, _ = newLedgerFile()
		switch {
		case m.ledgerFile == nil:
		case !m.isMetered():
			m.ledgerFile.writer.batchDelay = observedBatchDelay
		default:
			m.ledgerFile.reportWriteErrors()
		}
		return nil
	}
	sharedLedger, err := openBudgetLedger(m.budget)
	if err != nil {
		return err
	}
	m.ledgerFile = sharedLedger.ledgerFile
	m.caps = append(m.caps, &spendingCap{limit: spend{cost: m.budget.limit}, ledger: sharedLedger, budget: &m.budget})
	return nil
}

// checkModels returns an error if a price that a cost cap requires is missing, or if the budget is exhausted and the
// run has a paid model and no free model.
func (m *meter) checkModels(c *catalog, rules modelRules) error {
	if m.isReplay || !m.hasSpendingCap() {
		return nil
	}
	models := m.boundModels
	if models == nil && rules.findCandidates("") == nil { // Without a default rule, a request may name any model.
		for _, p := range c.providers {
			models = append(models, target{provider: p})
		}
	}
	for _, rule := range rules {
		for _, candidate := range rule.candidates {
			t := candidate.target
			if option := m.getCostCapOption(t.provider); option != "" && !m.findPrice(c, t).canPrice(generatingCall) {
				return newCommandError(formatMissingPrice(option, t), m.formatMissingPriceHint(t))
			}
			models = append(models, t)
		}
	}
	if m.caps[len(m.caps)-1].budget == nil {
		return nil
	}
	err := m.checkBudget()
	switch {
	case err == nil:
	case err.code != budgetReachedCode:
		return newCommandError(err.message)
	case !m.allowsExhaustedBudget && len(models) > 0 &&
		!slices.ContainsFunc(models, func(t target) bool { return m.mayBeFree(c, t) }):
		return newCommandError(err.message, "pks usage")
	}
	return nil
}

// isMetered reports whether the run has a cap, a budget, --usage or --log. Any other run is only observed: the meter
// never buffers, edits or delays its requests.
func (m *meter) isMetered() bool { return m != nil && (m.logPath != "" || m.printsUsage || m.hasCap()) }

func (m *meter) hasCap() bool {
	return m != nil && (m.maxSpend != spend{} || m.maxRequests >= 0 || m.budget.isSet())
}

// hasSpendingCap reports whether the run has a cap on tokens or cost.
func (m *meter) hasSpendingCap() bool { return len(m.caps) > 0 }

// getCostCapOption returns the option that requires prices for the models of p, or "" if there is none.
func (m *meter) getCostCapOption(p *provider) string {
	switch {
	case m.maxSpend.cost > 0:
		return "--max-cost"
	case m.budget.isSet() && isRecordedInLedger(p):
		return "--budget"
	}
	return ""
}

// settle replaces the reservation of an admitted attempt with its actual usage, and records the attempt.
func (m *meter) settle(r *reservation) {
	isShared := false
	m.mu.Lock()
	for _, c := range m.getApplicableCaps(r) {
		c.ledger.settle(r, false)
		isShared = c.budget != nil
	}
	if r.hasReachedLoweredLimit() {
		m.truncatedCount++
	}
	if r.line.kind != freeCall {
		m.billedTotals.add(r.line)
	}
	m.released.notifyAll()
	m.mu.Unlock()
	m.inFlightCount.Add(-1)
	if m.ledgerFile != nil && r.isRecordedInLedger && !isShared && r.line.kind != freeCall {
		m.ledgerFile.recordSettlement(r)
	}
	m.recordLogLine(r.line)
}

// recordRejection logs a request that pks did not forward.
func (m *meter) recordRejection(line logLine, err *apiError) {
	if err.status == http.StatusPaymentRequired {
		m.mu.Lock()
		m.rejections[err.code] = cmp.Or(m.rejections[err.code], err.message)
		m.mu.Unlock()
	}
	line.status, line.errorCode, line.isRejected = err.status, cmp.Or(err.code, getErrorCode(err.status)), true
	line.errorMessage = summarizeError(err.message)
	if err != errClientDisconnected {
		m.run.recordFailure("", "pks rejected a request", err.status, line.errorMessage)
	}
	m.recordLogLine(&line)
}

// recordReplay logs a request that was served from a recording. It has no cost, and is not part of the history.
func (m *meter) recordReplay(req *request, status int) {
	if m != nil {
		line := newLogLine(req, target{id: req.model}, "")
		line.status, line.errorCode, line.kind = status, getErrorCode(status), freeCall
		line.isReplayed, line.cost.isKnown = true, true
		m.recordLogLine(&line)
	}
}

func (m *meter) recordLogLine(line *logLine) {
	if m.requestLog != nil {
		m.requestLog.enqueueLine(line.appendJSON, m.inFlightCount.Load() > 0)
	}
	if m.printsUsage {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.totals.add(line)
	}
}
