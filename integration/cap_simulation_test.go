//go:build linux

package integration

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"
)

// This file simulates agents with prompt caches, cancellations and subagents against a provider that computes the
// billed cost independently of pks.

const (
	simulatedInputRate, simulatedCachedRate, simulatedOutputRate = 4e-6, 4e-7, 2e-5

	simulatedPrices = `{"m":{"input_cost_per_token":4e-6,"cache_read_input_token_cost":4e-7,` +
		`"output_cost_per_token":2e-5}}`
)

// A simulatedTurn is a chat request. outputTokens and willBeCancelled control the response of the fake provider.
type simulatedTurn struct {
	maxTokens       int64
	messages        []string // messages contains the text of each user message, which requires no JSON escapes.
	outputTokens    int64
	willBeCancelled bool
}

// The turns are encoded and decoded with string functions, because encoding/json would take ten seconds under the race
// detector.
const (
	turnPrefixFormat = `{"model":"m","stream":true,"max_tokens":%d,"messages":[`
	turnSuffixFormat = `],"output_tokens":%d,"cancelled":%t}`
	messagePrefix    = `{"content":"`
	messageSuffix    = `","role":"user"}`
)

func encodeTurn(turn simulatedTurn) string {
	return fmt.Sprintf(turnPrefixFormat, turn.maxTokens) +
		messagePrefix + strings.Join(turn.messages, messageSuffix+","+messagePrefix) + messageSuffix +
		fmt.Sprintf(turnSuffixFormat, turn.outputTokens, turn.willBeCancelled)
}

// decodeTurn decodes a body that encodeTurn has returned and that pks may have modified outside the messages.
func decodeTurn(t *testing.T, body string) simulatedTurn {
	prefix, rest, _ := strings.Cut(body, messagePrefix)
	messages, suffix, _ := strings.CutLast(rest, messageSuffix)
	fields := decodeJSON[struct {
		MaxTokens    int64 `json:"max_tokens"`
		OutputTokens int64 `json:"output_tokens"`
		Cancelled    bool
	}](t, prefix+suffix)
	return simulatedTurn{
		maxTokens: fields.MaxTokens, messages: strings.Split(messages, messageSuffix+","+messagePrefix),
		outputTokens: fields.OutputTokens, willBeCancelled: fields.Cancelled,
	}
}

// A cachingProvider bills previously received messages at the cache rate.
type cachingProvider struct {
	t                        *testing.T
	mu                       sync.Mutex
	cachedMessages           map[string]bool
	totalCost, completedCost float64
}

func (p *cachingProvider) serveTurn(w http.ResponseWriter, r *http.Request) {
	var body strings.Builder
	io.Copy(&body, r.Body)
	turn := decodeTurn(p.t, body.String())
	var inputTokens, cachedTokens int64
	outputTokens := min(turn.outputTokens, turn.maxTokens)
	p.mu.Lock()
	for _, message := range turn.messages {
		tokens := int64(len(message) / 4)
		inputTokens += tokens
		if p.cachedMessages[message] {
			cachedTokens += tokens
		}
		p.cachedMessages[message] = true
	}
	cost := float64(inputTokens-cachedTokens)*simulatedInputRate + float64(cachedTokens)*simulatedCachedRate +
		float64(outputTokens)*simulatedOutputRate
	p.totalCost += cost
	if !turn.willBeCancelled {
		p.completedCost += cost
	}
	p.mu.Unlock()

	w.Header().Set("Content-Type", "text/event-stream")
	// The stream contains only half of the output tokens.
	io.WriteString(w, formatChatEvent(strings.Repeat("text", int(outputTokens/2))))
	w.(http.Flusher).Flush()
	if turn.willBeCancelled {
		blockUntilDisconnect(w, r)
		return
	}
	fmt.Fprintf(w, `data: {"choices":[{"finish_reason":"stop"}],"usage":{"prompt_tokens":%d,"completion_tokens":%d,`+
		`"prompt_tokens_details":{"cached_tokens":%d}}}`+"\n\ndata: [DONE]\n\n", inputTokens,
		outputTokens, cachedTokens)
}

// simulateAgent sends up to turnCount turns of one conversation, and reports whether a cap rejected a turn.
func simulateAgent(
	run *session, random *rand.Rand, contextTokens, turnCount int, startsSubagents bool,
) (isCapped bool) {
	turn := simulatedTurn{maxTokens: 64_000}
	for index := range turnCount {
		tokens := 200 + random.IntN(1500)
		if index == 0 {
			tokens = contextTokens
		}
		content := strings.Repeat(fmt.Sprintf("%015x ", random.Uint64()>>4), tokens/4)
		turn.messages = append(turn.messages, content)
		turn.outputTokens, turn.willBeCancelled = 100+random.Int64N(2000), index > 1 && random.IntN(4) == 0
		response, err := http.DefaultClient.Do(run.newRequest(http.MethodPost, chatRoute,
			strings.NewReader(encodeTurn(turn))))
		if err != nil {
			run.Error(err)
			return true
		}
		if turn.willBeCancelled {
			bufio.NewReader(response.Body).ReadString('\n')
		} else {
			io.Copy(io.Discard, response.Body)
		}
		response.Body.Close()
		if response.StatusCode != http.StatusOK {
			assertEqual(run.T, "status of a rejected turn", response.StatusCode, http.StatusPaymentRequired)
			return true
		}
		if startsSubagents && random.IntN(10) == 0 {
			var subagents sync.WaitGroup
			for range 6 {
				subagentRandom := rand.New(rand.NewPCG(random.Uint64(), 0))
				subagents.Go(func() { simulateAgent(run, subagentRandom, 8000, 3, false) })
			}
			subagents.Wait()
		}
	}
	return false
}

func TestSimulatedAgentsDoNotExceedCapAndAreRecordedAccurately(t *testing.T) {
	t.Parallel()
	const limit = 4.0
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := newTestEnvironment(t)
			provider := &cachingProvider{t: t, cachedMessages: map[string]bool{}}
			s.addFakeProvider("corp", []string{"m"}).handlePath("/v1/chat/completions", provider.serveTurn)
			s.writeFile("store/prices.json", simulatedPrices)
			run := s.launchGateway([][]string{{"--max-cost", "4"}, {"--budget", "4/month"}}[seed%2]...)
			assertEqual(t, "the cap was reached",
				simulateAgent(run, rand.New(rand.NewPCG(seed, 0)), 40_000, 200, true), true)
			run.stop()
			provider.mu.Lock()
			defer provider.mu.Unlock()
			recordedCost := *s.getUsageRows()[0].Cost
			t.Logf("billed $%.2f, of which $%.2f completed; recorded $%.2f", provider.totalCost,
				provider.completedCost, recordedCost)
			if provider.completedCost > limit || provider.totalCost < limit*0.75 {
				t.Errorf("expected totalCost of at least 75%% of $%v, and completedCost of at most that limit", limit)
			}
			if math.Abs(recordedCost/provider.totalCost-1) > 0.25 {
				t.Error("expected recordedCost within 25% of totalCost")
			}
		})
	}
}
