package main

import (
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata"
)

// This file tests budget values, periods and concurrent reservations.

func TestParseBudgetAcceptsFormatVariantsAndRejectsInvalidValues(t *testing.T) {
	for _, c := range []struct{ text, expected string }{ // expected is "" for an invalid value.
		{text: "5/day", expected: "$5 a day"},
		{text: " $ 5.50 / Week ", expected: "$5.5 a week"},
		{text: "20/MONTH", expected: "$20 a month"},
		{text: "5"}, {text: "0/day"}, {text: "-1/day"}, {text: "5/year"}, {text: "inf/day"}, {text: "nan/day"},
		{text: "0x10/day"}, {text: "/day"}, {text: "5,50/day"},
	} {
		t.Run(c.text, func(t *testing.T) {
			actual := ""
			if b, err := parseBudget(c.text); err == nil {
				actual = b.String()
			}
			assertEqual(t, "budget", actual, c.expected)
		})
	}
}

func TestPeriodsFollowTheLocalCalendar(t *testing.T) {
	for _, c := range []struct{ zone, now, period, start, end string }{
		{
			zone: "Europe/Copenhagen", now: "2026-03-29T23:59:59+02:00", period: "day",
			start: "2026-03-29T00:00:00+01:00", end: "2026-03-30T00:00:00+02:00",
		},
		{
			zone: "Europe/Copenhagen", now: "2026-10-25T23:30:00+01:00", period: "week",
			start: "2026-10-19T00:00:00+02:00", end: "2026-10-26T00:00:00+01:00",
		},
		{
			zone: "Europe/Copenhagen", now: "2026-10-26T00:00:00+01:00", period: "week",
			start: "2026-10-26T00:00:00+01:00", end: "2026-11-02T00:00:00+01:00",
		},
		{
			zone: "Asia/Kathmandu", now: "2026-12-31T23:59:59+05:45", period: "month",
			start: "2026-12-01T00:00:00+05:45", end: "2027-01-01T00:00:00+05:45",
		},
		{
			zone: "America/Santiago", now: "2026-09-05T23:30:00-04:00", period: "day",
			start: "2026-09-05T00:00:00-04:00", end: "2026-09-06T01:00:00-03:00",
		},
		{
			zone: "America/Santiago", now: "2026-09-06T12:00:00-03:00", period: "day",
			start: "2026-09-06T01:00:00-03:00", end: "2026-09-07T00:00:00-03:00",
		},
	} {
		t.Run(c.zone+" "+c.now, func(t *testing.T) {
			zone, err := time.LoadLocation(c.zone)
			requireNoError(t, err)
			now, _ := time.Parse(time.RFC3339, c.now)
			p := budget{period: c.period}.getPeriod(now.In(zone))
			assertEqual(t, "start", p.start.Format(time.RFC3339), c.start)
			assertEqual(t, "end", p.end.Format(time.RFC3339), c.end)
		})
	}
}

func TestDailyBudgetResetsAtMidnight(t *testing.T) {
	midnight := budget{period: "day"}.getPeriod(time.Now()).start
	beforeMidnight := midnight.Add(-time.Millisecond)
	l := createTestLedger(t, formatLedgerLine(beforeMidnight, `"cost":1`)+formatLedgerLine(midnight, `"cost":2`)+
		formatLedgerLine(beforeMidnight, `"id":"dead1","cost":4,"reserved":true`)+
		formatLedgerLine(beforeMidnight, `"cost":8`))
	assertEqual(t, "today", formatBalance(t, l), "2 spent, 0 pending")
	requireNoError(t, l.readNewEntries(beforeMidnight, nil))
	assertEqual(t, "yesterday", l.sums.sumSpentAndReserved().String(), "13")
}

func TestClockSkewDoesNotBlockBudgetOrLoseEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		now := time.Now()
		nextYear := now.AddDate(1, 0, 0)
		l := createTestLedger(t, formatLedgerLine(now, `"cost":1`)+formatLedgerLine(nextYear, `"cost":100`)+
			formatLedgerLine(now.Add(time.Hour), `"id":"dead1","cost":2,"reserved":true`))
		assertEqual(t, "balance with future timestamps", formatBalance(t, l), "3 spent, 0 pending")

		time.Sleep(time.Until(nextYear))
		assertEqual(t, "in the next period", formatBalance(t, l), "100 spent, 0 pending")
		for _, l := range []*budgetLedger{l, openTestLedger(t)} {
			requireNoError(t, l.readNewEntries(now, nil))
			assertEqual(t, "total after the clock is corrected", l.sums.sumSpentAndReserved().String(), "3")
		}
	})
}

func TestReservationIsCancelledIfAnotherRunReservedFirst(t *testing.T) {
	firstLedger := createTestLedger(t, "")
	secondLedger := openTestLedger(t)
	for i, l := range []*budgetLedger{firstLedger, secondLedger} {
		r := newTestReservation(600, 0)
		r.amount, r.line.startTime = r.computeWorstCase(0), time.Now()
		isReserved, err := l.reserve(r, spend{cost: oneDollar})
		requireNoError(t, err)
		assertEqual(t, "the reservation succeeds", isReserved, i == 0)
	}
	assertEqual(t, "balance", formatBalance(t, firstLedger), "0 spent, 0.6 pending")
}
