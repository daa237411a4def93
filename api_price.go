package main

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"
)

// This file defines dollar amounts and model rates, and computes the cost of token counts.

// A price is the list of a model's rates. A nil price means that the rates are unknown.
type price []rate

type rate struct {
	category       rateCategory
	serviceTier    serviceTier
	inputThreshold int64   // The rate applies to the entire request if its input exceeds this token count.
	perToken       float64 // perToken is in dollars per token, except for searchRate and the factors.
}

// A rateCategory is the token type to which a rate applies.
type rateCategory uint8

const (
	inputRate rateCategory = iota
	cacheReadRate
	cacheWriteRate
	hourCacheWriteRate
	twelveHourCacheWriteRate
	imageInputRate
	audioInputRate
	outputRate
	reasoningRate
	imageOutputRate
	audioOutputRate
	searchRate // searchRate is charged per web search.
	rateFactor // rateFactor multiplies all token rates of a service tier.
	usFactor   // usFactor multiplies all token rates if inference is restricted to the US.
)

// A serviceTier is the processing tier in which a request was served.
type serviceTier uint8

const (
	standardTier serviceTier = iota
	flexTier
	priorityTier
	fastTier // fastTier is Anthropic's fast mode. OpenAI's "fast" is an alias of priorityTier.
	ultrafastTier
	unknownTier // unknownTier represents any other tier name, and has no price.
)

// serviceTierSuffixes contains the suffix of each tier's keys in a price file.
var serviceTierSuffixes = [...]string{flexTier: "_flex", priorityTier: "_priority", ultrafastTier: "_ultrafast"}

func newZeroPrice() price { return price{{category: inputRate}, {category: outputRate}} }

func (p price) isFree() bool {
	return p != nil && !slices.ContainsFunc(p, func(r rate) bool { return r.perToken > 0 })
}

func (p price) hasRate(category rateCategory) bool { return p.getStandardRate(category, 0, -1) >= 0 }

func (p price) hasTier(tier serviceTier) bool {
	return slices.ContainsFunc(p, func(r rate) bool { return r.serviceTier == tier })
}

// hasRequiredRates reports whether p has a rate for each tier and output type in c that may cost several times the
// standard text rate. Other tiers fall back to the standard rates: Anthropic, for example, reports a priority tier that
// has no separate price.
func (p price) hasRequiredRates(c tokenCounts) bool {
	requiresTier := c.serviceTier == ultrafastTier || c.serviceTier == unknownTier
	return p.isFree() || (!requiresTier || p.hasTier(c.serviceTier)) &&
		(c.imageOutput.value == 0 || p.hasRate(imageOutputRate)) &&
		(c.audioOutput.value == 0 || p.hasRate(audioOutputRate))
}

// findFirstThreshold returns the lowest input token count above which a rate increases, or 0 if there is none.
func (p price) findFirstThreshold() (tokens int64) {
	for _, r := range p {
		isIncrease := r.serviceTier == standardTier && r.perToken > p.getStandardRate(r.category, r.inputThreshold, 0)
		if isIncrease && r.inputThreshold > 0 && (tokens == 0 || r.inputThreshold < tokens) {
			tokens = r.inputThreshold
		}
	}
	return tokens
}

func (p price) getRegionFactor(isUSInference bool) float64 {
	if isUSInference {
		return p.getStandardRate(usFactor, 0, 1)
	}
	return 1
}

// getStandardRate returns the standard-tier rate of category for the highest threshold that inputTokens exceeds, or
// fallback if there is no such rate.
func (p price) getStandardRate(category rateCategory, inputTokens int64, fallback float64) float64 {
	if r, found := p.findRate(category, standardTier, inputTokens); found {
		return r.perToken
	}
	return fallback
}

func (p price) findRate(category rateCategory, s serviceTier, inputTokens int64) (bestMatch rate, found bool) {
	for _, r := range p {
		if r.category == category && r.serviceTier == s && r.inputThreshold >= bestMatch.inputThreshold &&
			(r.inputThreshold == 0 || inputTokens > r.inputThreshold) {
			bestMatch, found = r, true
		}
	}
	return bestMatch, found
}

// canPrice reports whether p has the rates that a request of the specified kind requires. An embedding model requires
// no output rate.
func (p price) canPrice(kind callKind) bool {
	return p.hasRate(inputRate) && (kind != generatingCall || p.hasRate(outputRate))
}

// tokenRates contains rates in dollars per token, indexed by rateCategory.
type tokenRates [searchRate]float64

// fallbackCategories maps each category to the category whose rate applies if the price does not define one.
var fallbackCategories = [searchRate]rateCategory{
	cacheReadRate: inputRate, cacheWriteRate: inputRate, hourCacheWriteRate: cacheWriteRate,
	twelveHourCacheWriteRate: hourCacheWriteRate, imageInputRate: inputRate, audioInputRate: inputRate,
	outputRate: outputRate, reasoningRate: outputRate, imageOutputRate: outputRate, audioOutputRate: outputRate,
}

func (p price) computeStandardRates(inputTokens int64) (rates tokenRates) {
	for category := range searchRate {
		rates[category] = p.getStandardRate(category, inputTokens, rates[fallbackCategories[category]])
	}
	rates[hourCacheWriteRate] = max(rates[hourCacheWriteRate], rates[cacheWriteRate])
	return rates
}

// computeRates returns the rates of service tier s for a request with inputTokens. It scales the standard rates,
// because a price entry rarely defines a tier's rate for every category and threshold.
func (p price) computeRates(inputTokens int64, s serviceTier) tokenRates {
	rates := p.computeStandardRates(inputTokens)
	if s == standardTier {
		return rates
	}
	factor := 1.0
	if r, found := p.findRate(rateFactor, s, inputTokens); found {
		factor = r.perToken
	}
	factors := tokenRates{inputRate: factor, outputRate: factor}
	for category := range searchRate {
		factors[category] = factors[fallbackCategories[category]]
		tierRate, found := p.findRate(category, s, inputTokens)
		if found {
			if standardRate := p.computeStandardRates(tierRate.inputThreshold + 1)[category]; standardRate > 0 {
				factors[category] = tierRate.perToken / standardRate
			} else {
				rates[category], factors[category] = tierRate.perToken, 1
			}
		}
		rates[category] *= factors[category]
	}
	return rates
}

func (p price) computeCost(c tokenCounts) dollars {
	remainingInput, remainingOutput := c.input.value, c.output.value
	rates := p.computeRates(cmp.Or(c.maxIterationInput, remainingInput), c.serviceTier)
	var tokenCost float64
	chargeTokens := func(remaining *int64, tokens int64, category rateCategory) {
		tokens = min(tokens, *remaining)
		*remaining -= tokens
		tokenCost += float64(tokens) * rates[category]
	}
	chargeTokens(&remainingInput, c.cached.value, cacheReadRate)
	remainingWrites := min(c.cacheWrite.value, remainingInput)
	remainingInput -= remainingWrites
	chargeTokens(&remainingWrites, c.twelveHourCacheWrite.value, twelveHourCacheWriteRate)
	chargeTokens(&remainingWrites, c.hourCacheWrite.value, hourCacheWriteRate)
	chargeTokens(&remainingWrites, remainingWrites, cacheWriteRate)
	chargeTokens(&remainingInput, c.audioInput.value, audioInputRate)
	chargeTokens(&remainingInput, c.imageInput.value, imageInputRate)
	chargeTokens(&remainingInput, remainingInput, inputRate)
	chargeTokens(&remainingOutput, c.imageOutput.value, imageOutputRate)
	chargeTokens(&remainingOutput, c.audioOutput.value, audioOutputRate)
	chargeTokens(&remainingOutput, c.reasoning.value, reasoningRate)
	chargeTokens(&remainingOutput, remainingOutput, outputRate)
	searchCost := float64(c.searchCount) * p.getStandardRate(searchRate, 0, 0)
	return toDollars(tokenCost*p.getRegionFactor(c.isUSInference) + searchCost)
}

// A dollars value is an amount in units of 10⁻¹² US dollars, so that sums are exact.
type dollars int64

const (
	oneDollar  dollars = 1e12
	maxDollars         = 4e6 * oneDollar // Sums saturate at this value to prevent overflow.
)

type optionalDollars struct {
	value   dollars
	isKnown bool
}

func toDollars(amount float64) dollars {
	return dollars(math.Round(min(amount*float64(oneDollar), float64(maxDollars))))
}

func (d dollars) add(other dollars) dollars { return min(d+other, maxDollars) }

// String formats the exact amount as a JSON number.
func (d dollars) String() string {
	fraction := strconv.FormatInt(int64(oneDollar+d%oneDollar), 10)[1:]
	return strings.TrimSuffix(strconv.FormatInt(int64(d/oneDollar), 10)+"."+strings.TrimRight(fraction, "0"), ".")
}
