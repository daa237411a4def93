package main

import (
	"context"
	"errors"
	"io"
	"time"
)

// This file implements the probes of pks doctor: whether a model calls a tool, and whether a model has the price that a
// cost cap requires.

const probeToolName = "get_weather"

// probeRequest has no model name, so the default rule applies. Its output limit allows for reasoning tokens.
var probeRequest = askRequest{
	parts:           []promptPart{{content: []byte("Call the tool " + probeToolName + " for the city Paris.")}},
	maxOutputTokens: 2048,
	tools: `[{"type":"function","function":{"name":"` + probeToolName +
		`","description":"Returns the weather in a city.",` +
		`"parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}}}]`,
}

type probeResult struct {
	hasToolCall     bool
	firstTokenDelay time.Duration
}

// probeToolCall sends one small streamed request that should cause a tool call to the model of the default rule.
func (g *gateway) probeToolCall(ctx context.Context) (result probeResult, err error) {
	for request := probeRequest; ; {
		startTime := time.Now()
		err = g.sendChatRequest(ctx, request.encodeBody(), func(response io.Reader) error {
			return result.readResponse(response, startTime)
		})
		failure, isAPIError := errors.AsType[*apiError](err)
		if !isAPIError {
			return result, err
		}
		var isAdapted bool
		if request, isAdapted = request.adaptToRejection(failure); !isAdapted {
			return result, g.describeFailure(failure)
		}
	}
}

func (result *probeResult) readResponse(response io.Reader, startTime time.Time) error {
	r := newChatReader(response, true, func(_ *jsonWriter, r *modelResponse, event responseEvent) {
		if event.kind != eventBlockStart && event.kind != eventResponseEnd {
			return
		}
		if result.firstTokenDelay == 0 {
			result.firstTokenDelay = time.Since(startTime)
		}
		if _, block := r.lastBlock(); block != nil && block.kind == callBlock && block.tool.name == probeToolName {
			result.hasToolCall = true
		}
	})
	for r.readFirstBatch(); r.failure() == nil && !r.isDone; {
		r.readNextBatch()
	}
	if failure := r.failure(); failure != nil {
		return failure
	}
	return nil
}

// canPriceText reports whether a cost cap admits a text request for t.
func (l *priceList) canPriceText(t target) bool { return l.peekPrice(t).canPrice(generatingCall) }
