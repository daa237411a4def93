package main

import (
	"bytes"
	"math"
	"time"
)

// This file estimates the token counts of a request that was cancelled, timed out or was interrupted.

const (
	// hiddenTokensPerSecond is the generation rate that is assumed while no text arrives, since reasoning is often
	// hidden.
	hiddenTokensPerSecond = 100
	maxTimeWithoutText    = 300 * time.Second
	// minTextPause is the shortest interval between two text events that counts as time without text.
	minTextPause = time.Second
)

// inputShares contains the fractions of a response's input that were read from and written to the prompt cache.
type inputShares struct{ cached, cacheWrite, hourCacheWrite float64 }

func newInputShares(counts tokenCounts) inputShares {
	computeShare := func(part tokenCount) float64 { return min(float64(part.value)/float64(counts.input.value), 1) }
	return inputShares{
		computeShare(counts.cached), computeShare(counts.cacheWrite), computeShare(counts.hourCacheWrite),
	}
}

// An interruptedRequest contains the estimation inputs for a request whose response is incomplete.
type interruptedRequest struct {
	kind            callKind
	usage           usageReport
	inputTokens     int64       // inputTokens is estimated from the request body.
	lastShares      inputShares // lastShares are from the model's last response.
	timeWithoutText time.Duration
	maxOutputTokens int64
}

// estimateInterruptedCounts returns the provider's token counts, with estimates for the counts that were not reported
// before the interruption.
func estimateInterruptedCounts(r interruptedRequest) tokenCounts {
	counts := r.usage.counts
	if counts.input.value == 0 { // Some providers report 0 tokens in the first event.
		applyShare := func(share float64) tokenCount {
			return tokenCount{int64(math.Round(share * float64(r.inputTokens))), share > 0}
		}
		counts.input, counts.isEstimate = tokenCount{r.inputTokens, true}, true
		counts.cached, counts.cacheWrite = applyShare(r.lastShares.cached), applyShare(r.lastShares.cacheWrite)
		counts.hourCacheWrite = applyShare(r.lastShares.hourCacheWrite)
	}
	if r.kind == generatingCall && (counts.output.value == 0 || r.usage.hasUncountedText) {
		seconds := int64(min(r.timeWithoutText, maxTimeWithoutText).Round(time.Second) / time.Second)
		outputTokens := min(convertBytesToTokens(r.usage.textBytes)+seconds*hiddenTokensPerSecond, r.maxOutputTokens)
		counts.output, counts.isEstimate = counts.output.mergeMax(tokenCount{outputTokens, true}), true
	}
	return counts
}

// A textClock measures the time during which a response delivers no text.
type textClock struct {
	lastTextTime time.Time // lastTextTime is the request's send time until text arrives.
	textBytes    int
	pauseTotal   time.Duration
}

// recordProgress records that the response contains textBytes of text at now.
func (c *textClock) recordProgress(textBytes int, now time.Time) {
	if textBytes <= c.textBytes {
		return
	}
	if pause := now.Sub(c.lastTextTime); pause >= minTextPause || c.textBytes == 0 {
		c.pauseTotal += pause
	}
	c.lastTextTime, c.textBytes = now, textBytes
}

func (c *textClock) measureTimeWithoutText(now time.Time) time.Duration {
	return c.pauseTotal + now.Sub(c.lastTextTime)
}

// searchOutputLimit returns the largest value of field in chunk, any part of a JSON request body, or 0. It does not
// parse chunk, so the result is suitable only for an estimate.
func searchOutputLimit(chunk []byte, field limitField) (limit int64) {
	if field.name == "" {
		return 0
	}
	// The substring "x_" of max_tokens occurs less often than the name's prefix, so searching for it is faster.
	const markerStart, markerEnd = 2, 4
	marker := []byte(field.name[markerStart:markerEnd])
	for offset := 0; ; offset += len(marker) {
		index := bytes.Index(chunk[offset:], marker)
		if index < 0 {
			return limit
		}
		offset += index
		keyStart := offset - markerStart - 1
		if peekByte(chunk, keyStart) != '"' {
			continue
		}
		key, valueStart := scanKey(chunk, keyStart)
		valueEnd := valueStart
		for isDigit(peekByte(chunk, valueEnd)) {
			valueEnd++
		}
		if valueEnd == valueStart {
			continue
		}
		if name := string(chunk[key.start+1 : key.end-1]); name == field.name || name == field.alias {
			limit = max(limit, parseClampedCount(maxUsageCount, chunk[valueStart:valueEnd]))
		}
	}
}
