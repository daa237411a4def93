package main

import "math"

// This file corrects estimates of a request's input tokens with the counts that a model has reported.

// A tokenCalibration records the amount by which a model's reported input token counts have exceeded the estimates.
type tokenCalibration struct {
	textRatio      float64 // textRatio is the multiplier for text tokens; 0 is treated as 1.
	overheadTokens int64   // overheadTokens is the token count that the server adds to every request.
}

func (c tokenCalibration) estimateTokens(b requestBounds) int64 {
	return int64(math.Ceil(float64(b.textTokens)*max(c.textRatio, 1))) + b.fileTokens + c.overheadTokens
}

// calibrate returns a copy of c that is updated for reportedTokens. It limits textRatio to one token per byte, because
// a larger count is caused by input that is not in the request body.
func (c tokenCalibration) calibrate(b requestBounds, reportedTokens int64) tokenCalibration {
	const shortTextTokens, maxOverheadTokens = 256, 2048
	if b.textTokens < shortTextTokens {
		c.overheadTokens = max(c.overheadTokens, min(reportedTokens-b.textTokens-b.fileTokens, maxOverheadTokens))
	} else {
		c.textRatio = max(c.textRatio,
			min(float64(reportedTokens-b.fileTokens)/float64(b.textTokens), minBytesPerToken))
	}
	return c
}
