package main

import (
	"fmt"
	"strings"
)

// This file applies prices to a metered call, including those of other models that the call uses.

// findPartPrice returns the price of a model that is specified in the request or its response.
func (c *meteredCall) findPartPrice(model string) price {
	// A response may report the base model of a deployment, or the dated version of an alias.
	if name := c.target.baseModelName(); model == name || strings.HasPrefix(model, name+"-20") {
		return c.price
	}
	return c.meter.findPrice(c.req.catalog, target{provider: c.target.provider, id: model})
}

// checkSurcharges returns an error if a cost cap applies and c.bounds has a feature whose cost cannot be reserved.
func (c *meteredCall) checkSurcharges() *apiError {
	t, requested, prices := c.target, c.bounds.surcharges, c.meter.prices.getList()
	option := c.meter.getCostCapOption(t.provider)
	switch {
	case option == "" || c.price.isFree():
		return nil
	case requested.imageTool: // No output limit bounds the image tool's cost.
		return c.meter.newUnmeterableError("the image_generation tool")
	case requested.advisorModel != "" && !c.findPartPrice(requested.advisorModel).canPrice(generatingCall):
		t.id = requested.advisorModel
		return newCapError("price_unknown",
			formatMissingPrice(option, t)+"; "+prices.formatMissingPriceHint(t.provider, t.id))
	}
	feature, priceKeys := c.price.findUnpricedFeature(requested)
	if feature == "" {
		return nil
	}
	hint := "remove that feature from the request"
	if priceKeys != "" {
		hint += fmt.Sprintf(", or add the model's prices, with %s, to %s", priceKeys, prices.path)
	}
	return newCapError("price_unknown", fmt.Sprintf("%s requires a price for %s of %q at %s, but none is defined; %s",
		option, feature, formatExcerpt(t.id), t.provider.name, hint))
}

// findMaxRates returns the highest rates of the call, in dollars per token. If the request specifies an advisor model,
// the rates include one advisor iteration of the same size as the request.
func (c *meteredCall) findMaxRates(inputTokens int64) (maxInputRate, maxOutputRate float64) {
	requested := c.bounds.surcharges
	maxInputRate, maxOutputRate = c.price.findMaxRates(inputTokens, requested)
	if requested.advisorModel == "" {
		return maxInputRate, maxOutputRate
	}
	advisorInputRate, advisorOutputRate := c.findPartPrice(requested.advisorModel).findMaxRates(inputTokens, requested)
	return maxInputRate + advisorInputRate, maxOutputRate + advisorOutputRate
}

// computeCost returns the cost of a response. If a rate is missing, the cost is unknown, except that a cap counts
// the response at the standard rates.
func (c *meteredCall) computeCost(usage usageReport, counts tokenCounts) optionalDollars {
	if counts.searchCount > 1 && buildModelSpec(c.target, quirks{}).hasTrait(billsOneSearch) {
		counts.searchCount = 1
	}
	if cost, isComplete := usage.computeCost(counts, c.price, c.findPartPrice); isComplete || c.hasReservation() {
		return optionalDollars{cost, true}
	}
	return optionalDollars{}
}
