package main

import "cmp"

// This file tracks the parts of a response that have separate rates: iterations, which may run on another model, the
// hosted image generation tool, and image and audio tokens. It also computes the total cost of a response.

// A usagePart is the usage of one iteration, or of the image generation tool.
type usagePart struct {
	model   string // model is "" if the response omits the model name.
	byField countsByField
}

const (
	// maxIterationCount bounds the memory of a scanner. Additional iterations are merged into the last iteration.
	maxIterationCount = 256
	// defaultImageModel applies to an image_generation tool without a model field.
	defaultImageModel = "gpt-image-1"
)

func (p *usagePart) addTokens(key usageFieldKind, tokens int64) {
	p.byField[key] = tokenCount{min(p.byField[key].value+tokens, maxUsageCount), true}
}

func (p *usagePart) normalizeCounts() tokenCounts { return p.byField.normalizeCounts(&usageReport{}) }

// A modalityCount is an element of Gemini's token details. Its two members may appear in either order.
type modalityCount struct {
	field  usageFieldKind // field is imageField, audioField or otherField.
	tokens int64
}

func parseModality(text []byte) usageFieldKind {
	switch string(text) {
	case "IMAGE", "image":
		return imageField
	case "AUDIO", "audio":
		return audioField
	}
	return otherField
}

// recordModalityCount records the current element of Gemini's token details, once both of its members are known.
func (u *usageAccumulator) recordModalityCount(location usageLocation) {
	if u.modality.field != otherField && u.modality.tokens > 0 {
		u.byField[location.resolveField(u.modality.field)] = tokenCount{u.modality.tokens, true}
	}
}

// resolveField distinguishes input from output for image and audio tokens, which have the same key in both.
func (l usageLocation) resolveField(key usageFieldKind) usageFieldKind {
	switch {
	case l == inOutputDetails && key == imageField:
		return imageOutputField
	case l == inOutputDetails && key == audioField:
		return audioOutputField
	}
	return key
}

// sumIterations returns the total counts of iterations.
func sumIterations(iterations []usagePart) tokenCounts {
	var sum usagePart
	var maxInput int64
	for i := range iterations {
		maxInput = max(maxInput, iterations[i].normalizeCounts().input.value)
		for key, count := range iterations[i].byField {
			if count.isKnown {
				sum.addTokens(usageFieldKind(key), count.value)
			}
		}
	}
	totals := sum.normalizeCounts()
	totals.maxIterationInput = maxInput
	return totals
}

// listCounts returns pointers to all token counts of c.
func (c *tokenCounts) listCounts() [11]*tokenCount {
	return [...]*tokenCount{
		&c.input, &c.output, &c.cached, &c.cacheWrite, &c.hourCacheWrite, &c.twelveHourCacheWrite, &c.reasoning,
		&c.imageInput, &c.audioInput, &c.imageOutput, &c.audioOutput,
	}
}

// mergeIterationTotals merges totals, the sums over all iterations, into c. The top-level counts omit some
// iterations, such as compaction.
func (c *tokenCounts) mergeIterationTotals(totals tokenCounts) {
	totalCounts := totals.listCounts()
	for i, count := range c.listCounts() {
		*count = count.mergeMax(*totalCounts[i])
	}
	c.maxIterationInput = totals.maxIterationInput
}

func (c *tokenCounts) subtractTokens(part tokenCounts) {
	partCounts := part.listCounts()
	for i, count := range c.listCounts() {
		count.value = max(count.value-partCounts[i].value, 0)
	}
}

// A priceFinder returns the price of model at the request's provider, or nil if model has no price.
type priceFinder func(model string) price

// computeCost returns the cost of a response. counts are u.counts, with any estimates, and requestedPrice is the price
// of the requested model. If a rate is missing, isComplete is false and the cost uses the standard text rates of the
// requested model instead.
func (u usageReport) computeCost(counts tokenCounts, requestedPrice price, findPrice priceFinder) (
	cost dollars, isComplete bool,
) {
	isComplete = true
	addCost := func(model string, partCounts tokenCounts) {
		rates := requestedPrice
		if model != "" {
			if rates = findPrice(model); !rates.canPrice(generatingCall) {
				rates, isComplete = requestedPrice, false
			}
		}
		cost, isComplete = cost.add(rates.computeCost(partCounts)), isComplete && rates.hasRequiredRates(partCounts)
	}
	for i := range u.iterations {
		iterationCounts := u.iterations[i].normalizeCounts()
		iterationCounts.serviceTier, iterationCounts.isUSInference = counts.serviceTier, counts.isUSInference
		addCost(u.iterations[i].model, iterationCounts)
		counts.subtractTokens(iterationCounts)
	}
	addCost("", counts)
	if u.imageTool != nil {
		if toolCounts := u.imageTool.normalizeCounts(); toolCounts.output.value > 0 {
			toolCounts.imageOutput = toolCounts.output
			addCost(cmp.Or(u.imageTool.model, defaultImageModel), toolCounts)
		}
	}
	return cost, isComplete
}
