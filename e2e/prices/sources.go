package main

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"
)

// This file converts pi-ai's catalog and genai-prices' table to rows that are keyed by lower-case model ID.

func readJSONFile[T any](directory fs.FS, name string) (value T, err error) {
	data, err := fs.ReadFile(directory, name)
	if err == nil {
		err = json.Unmarshal(data, &value)
	}
	if err != nil {
		err = fmt.Errorf("pi-ai's %s: %w", name, err)
	}
	return value, err
}

func readCatalogDate(catalog fs.FS) (time.Time, error) {
	manifest, err := readJSONFile[struct{ GeneratedAt time.Time }](catalog, ".manifest.json")
	return manifest.GeneratedAt, err
}

type catalogModel struct {
	ID, Type                 string
	ContextWindow, MaxTokens float64
	Cost                     catalogCost
}

// A catalogCost contains rates in dollars per million tokens.
type catalogCost struct {
	Input, Output, CacheRead, CacheWrite float64
	InputTokensAbove                     int
	Tiers                                []catalogCost
}

// readCatalogRows returns the chat models of the provider name. pi-ai documents that all of these models support tool
// calls.
func readCatalogRows(catalog fs.FS, name string) (map[string]priceRow, error) {
	modelsByAPI, err := readJSONFile[map[string]map[string]catalogModel](catalog, name+".json")
	if err != nil {
		return nil, err
	}
	rows := map[string]priceRow{}
	for _, models := range modelsByAPI {
		for _, m := range models {
			if m.Type == "chat" && !strings.ContainsAny(m.ID, ",\r\n") {
				rows[strings.ToLower(m.ID)] = m.buildRow()
			}
		}
	}
	if len(rows) == 0 {
		return nil, fmt.Errorf("pi-ai's %s.json contains no chat model", name)
	}
	return rows, nil
}

func (m catalogModel) buildRow() priceRow {
	row := priceRow{contextColumn: m.ContextWindow, toolsColumn: 1}
	if m.MaxTokens < m.ContextWindow { // Otherwise the model has no separate output limit.
		row[outputLimitColumn] = m.MaxTokens
	}
	if m.Cost.Input <= 0 {
		return row
	}
	for _, cost := range append(m.Cost.Tiers, m.Cost) {
		row.setRate(inputColumn, cost.InputTokensAbove, cost.Input)
		row.setRate(outputColumn, cost.InputTokensAbove, cost.Output)
		row.setRate(cacheReadColumn, cost.InputTokensAbove, cost.CacheRead)
		row.setRate(cacheWriteColumn, cost.InputTokensAbove, cost.CacheWrite)
	}
	return row
}

// referenceColumns maps genai-prices' rate names to columns.
var referenceColumns = map[string]string{
	"input_mtok": inputColumn, "output_mtok": outputColumn, "cache_read_mtok": cacheReadColumn,
	"cache_write_mtok": cacheWriteColumn, "output_image_mtok": imageOutputColumn,
	"output_audio_mtok": audioOutputColumn, "input_image_mtok": "input_cost_per_image_token",
	"input_audio_mtok": "input_cost_per_audio_token",
}

// A referenceMatch is a condition on model IDs. Only exact IDs are used, because a prefix also matches newer models
// with different prices.
type referenceMatch struct {
	Equals string
	Or     []referenceMatch
}

func (m referenceMatch) listIDs() (ids []string) {
	if m.Equals != "" {
		ids = append(ids, m.Equals)
	}
	for _, alternative := range m.Or {
		ids = append(ids, alternative.listIDs()...)
	}
	return ids
}

// A referenceRate is a number, or an object with a base rate and tiers.
type referenceRate struct {
	Base  float64
	Tiers []struct {
		Start int
		Price float64
	}
}

func (r *referenceRate) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		return json.Unmarshal(data, &r.Base)
	}
	type fields referenceRate
	return json.Unmarshal(data, (*fields)(r))
}

type referenceVariant struct {
	Constraint struct {
		StartDate string `json:"start_date"`
	}
	Prices map[string]referenceRate
}

// parseReferences returns genai-prices' rows by provider, at the prices that apply at the end of the month of date.
func parseReferences(data []byte, date time.Time) (map[string]map[string]priceRow, error) {
	var providers []struct {
		ID     string
		Models []struct {
			ID     string
			Match  referenceMatch
			Prices json.RawMessage
		}
	}
	if err := json.Unmarshal(data, &providers); err != nil {
		return nil, err
	}
	nextMonth := date.AddDate(0, 1, 1-date.Day()).Format(time.DateOnly)
	references := map[string]map[string]priceRow{}
	for _, p := range providers {
		references[p.ID] = map[string]priceRow{}
		for _, m := range p.Models {
			variantsJSON := m.Prices
			if !strings.HasPrefix(string(m.Prices), "[") {
				variantsJSON = fmt.Appendf(nil, `[{"prices":%s}]`, m.Prices)
			}
			var variants []referenceVariant
			if err := json.Unmarshal(variantsJSON, &variants); err != nil {
				return nil, fmt.Errorf("%s/%s: %w", p.ID, m.ID, err)
			}
			// The last variant takes precedence. If prices depend on the time of day, the last variant is the peak
			// price.
			variants = slices.DeleteFunc(variants, func(v referenceVariant) bool {
				return v.Constraint.StartDate > nextMonth
			})
			for _, id := range append(m.Match.listIDs(), m.ID) {
				if len(variants) > 0 {
					references[p.ID][strings.ToLower(id)] = variants[len(variants)-1].buildRow(id)
				}
			}
		}
	}
	return references, nil
}

func (v referenceVariant) buildRow(id string) priceRow {
	row := priceRow{}
	for name, column := range referenceColumns {
		row.setRate(column, 0, v.Prices[name].Base)
		for _, tier := range v.Prices[name].Tiers {
			row.setRate(column, tier.Start, tier.Price)
		}
	}
	if perThousand := v.Prices["web_searches_kcount"].Base; perThousand > 0 {
		row[searchColumn] = perThousand / 1000
	}
	if strings.HasPrefix(id, "gpt-image-") && row[imageOutputColumn] == 0 { // The model outputs only image tokens.
		row[imageOutputColumn] = row[outputColumn]
	}
	return row
}
