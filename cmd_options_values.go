package main

import (
	"fmt"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
)

// This file parses option values, and builds the setters that store them.

func newFlagSetter(field *bool) setter { return newConstantSetter(field, true) }

func newConstantSetter[T any](field *T, constant T) setter {
	return func(string) error {
		*field = constant
		return nil
	}
}

// newValueSetter returns a setter that stores the parsed value in field. If the option is repeated, the last value is
// used.
func newValueSetter[T any](field *T, parse func(string) (T, error)) setter {
	return func(value string) (err error) {
		*field, err = parse(value)
		return err
	}
}

func newAppendSetter[T any](field *[]T, parse func(string) (T, error)) setter {
	return func(value string) error {
		item, err := parse(value)
		*field = append(*field, item)
		return err
	}
}

// newListSetter returns a setter that appends the items of a comma-separated list to field, without duplicates.
func newListSetter[T comparable](field *[]T, parse func(string) (T, error)) setter {
	return func(list string) error {
		for _, value := range splitList(list) {
			item, err := parse(value)
			if err != nil {
				return err
			}
			if !slices.Contains(*field, item) {
				*field = append(*field, item)
			}
		}
		return nil
	}
}

func (s *settings) setCostCap(value string) error {
	cost, err := parseCostCap(value)
	s.gateway.metering.maxSpend = newSpendLimit(s.gateway.metering.maxSpend.tokens, cost)
	return err
}

func (s *settings) setListenAddress(value string) (err error) {
	s.serve.listenHost, s.serve.listenPort, err = parseListenAddress(value)
	return err
}

// The following functions parse option values.

func parseString(value string) (string, error)    { return value, nil }
func parseLowerCase(value string) (string, error) { return normalizeName(value), nil }
func parsePreset(value string) (string, error) {
	return normalizeName(value), validatePresetName(value)
}
func parseList(value string) ([]string, error) { return splitList(value), nil }

// newValidatingParser returns a parser that validates a value with check and returns it unchanged.
func newValidatingParser(check func(string) error) func(string) (string, error) {
	return func(value string) (string, error) { return value, check(value) }
}

// newPairParser returns a parser for KEY=VALUE or VALUE. keyName and valueName are the placeholders in its error
// message.
func newPairParser(keyName, valueName string) func(string) (string, error) {
	return func(value string) (string, error) {
		if before, after, found := strings.Cut(value, "="); found && (before == "" || after == "") {
			return "", fmt.Errorf("expected %s=%s or %[2]s", keyName, valueName)
		}
		return value, nil
	}
}

func parsePort(value string) (int, error) {
	port, err := strconv.Atoi(value)
	if err != nil || port < 0 || port > 65535 {
		return 0, fmt.Errorf("%q is not a port from 0 to 65535", value)
	}
	return port, nil
}

func parseListenAddress(value string) (host string, port int, err error) {
	host, portText := loopbackHost, trimInput(value)
	if strings.Contains(portText, ":") {
		host, portText, _ = net.SplitHostPort(portText)
	}
	port, err = parsePort(portText)
	// An empty host is ambiguous: some programs treat it as loopback, and others as all interfaces.
	if host == "" || err != nil {
		return "", 0, fmt.Errorf("%q is not PORT or HOST:PORT, such as 4000, 0.0.0.0:4000 or [::1]:4000", value)
	}
	return host, port, nil
}

func parseRequestCap(value string) (int64, error) {
	count, err := strconv.ParseInt(value, 10, 64)
	if err != nil || count < 0 {
		return 0, fmt.Errorf("%q is not a non-negative integer", value)
	}
	return count, nil
}

func parseTokenCap(value string) (int64, error) {
	digits := normalizeName(value)
	if number, found := strings.CutSuffix(digits, "k"); found {
		digits = strings.TrimSpace(number) + "e3"
	} else if number, found := strings.CutSuffix(digits, "m"); found {
		digits = strings.TrimSpace(number) + "e6"
	}
	tokens, ok := parsePositiveNumber(digits)
	if !ok || tokens != math.Trunc(tokens) {
		return 0, fmt.Errorf("%q is not a positive integer token count, such as 20000, 500k or 2M", value)
	}
	return int64(min(tokens, 1e18)), nil
}

func parseCostCap(value string) (float64, error) {
	amount, ok := parsePositiveNumber(strings.TrimPrefix(normalizeName(value), "$"))
	if !ok {
		return 0, fmt.Errorf("%q is not a positive number of dollars, such as 5 or 0.50", value)
	}
	return amount, nil
}

func parseSeconds(value string) (time.Duration, error) {
	const maxSeconds = 1e6
	seconds, ok := parsePositiveNumber(strings.TrimSuffix(normalizeName(value), "s"))
	if !ok {
		return 0, fmt.Errorf("%q is not a positive number of seconds, such as 30", value)
	}
	return max(time.Duration(min(seconds, maxSeconds)*float64(time.Second)), 1), nil
}

// parseContextLength parses a token count in which k means 1,024, as is conventional for context lengths.
func parseContextLength(value string) (int64, error) {
	const minTokens, maxTokens = 256, 1 << 30
	digits, multiplier := normalizeName(value), 1.0
	if number, found := strings.CutSuffix(digits, "k"); found {
		digits, multiplier = number, 1<<10
	} else if number, found := strings.CutSuffix(digits, "m"); found {
		digits, multiplier = number, 1<<20
	}
	count, ok := parsePositiveNumber(strings.TrimSpace(digits))
	tokens := count * multiplier
	if !ok || tokens != math.Trunc(tokens) || tokens < minTokens || tokens > maxTokens {
		return 0, fmt.Errorf("%q is not a context length in tokens, such as 32768 or 128k", value)
	}
	return int64(tokens), nil
}

// parsePositiveNumber accepts only positive decimal numbers, whereas ParseFloat also accepts "inf" and hexadecimal.
func parsePositiveNumber(text string) (float64, bool) {
	number, err := strconv.ParseFloat(text, 64)
	return number, err == nil && number > 0 && !strings.ContainsAny(text, "inx")
}
