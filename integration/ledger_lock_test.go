//go:build linux

package integration

import (
	"fmt"
	"io"
	"net/http"
	"syscall"
	"testing"
	"time"
)

// This file tests the locks that identify the pending reservations of runs that share a budget.

func TestReservationOfSuspendedRunRemainsPending(t *testing.T) {
	for _, c := range []struct {
		name           string
		arguments      []string // arguments contains the options of the suspended run.
		finalSignal    syscall.Signal
		isLimitReduced bool // If isLimitReduced is set, the reservation counts as spent for the second request.
	}{
		{name: "resumed", arguments: []string{"--budget", "0.15/month"}, finalSignal: syscall.SIGCONT},
		{name: "resumed without a budget", arguments: []string{"--max-cost", "1"}, finalSignal: syscall.SIGCONT},
		{
			name: "killed", arguments: []string{"--budget", "0.15/month"}, finalSignal: syscall.SIGKILL,
			isLimitReduced: true,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			corp := s.addFakeProvider("corp", []string{"m"})
			s.writeFile("store/prices.json", meteredPrices)
			suspended := make(chan struct{})
			corp.handlePath("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
				select {
				case <-suspended:
				case <-r.Context().Done():
				}
				io.WriteString(w, `{"usage":{"prompt_tokens":1,"completion_tokens":1}}`)
			})
			body := buildChatBody(1000)
			first, second := s.launchGateway(c.arguments...), s.launchGateway("--budget", "0.15/month")
			defer first.cmd.Process.Kill()
			connection := first.sendRawRequest("POST "+chatRoute, fmt.Sprint("Content-Length: ", len(body)))
			io.WriteString(connection.Conn, body)
			waitUntil(t, "the first request is reserved and forwarded", func() bool {
				return len(corp.getPostRequests()) == 1 && len(s.getUsageRows()) == 1
			})
			first.sendSignal(syscall.SIGSTOP)
			time.AfterFunc(300*time.Millisecond, func() {
				first.sendSignal(c.finalSignal)
				close(suspended)
			})

			assertResponse(t, second.post(chatRoute, body), 200)
			assertEqual(t, "the output limit is reduced", corp.lastRequest().body != body, c.isLimitReduced)
			ledgerFiles := s.runShell("cd store; echo ledger*").assertSuccess().stdout
			assertEqual(t, "ledger files", ledgerFiles, "ledger.jsonl ledger.lock\n")
		})
	}
}
