package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// This file implements the HTTP client for the requests that pks originates: listings, Entra and ARM.

const (
	maxPageBytes      = 32 << 20
	maxErrorBodyBytes = 64 << 10
)

// A statusError is an HTTP response whose status is not 2xx.
type statusError struct {
	status     int
	statusLine string // statusLine includes the server's reason phrase.
	header     http.Header
	body       []byte
}

func readStatusError(response *http.Response) *statusError {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBodyBytes))
	return &statusError{response.StatusCode, response.Status, response.Header, body}
}

func (e *statusError) Error() string {
	status := "HTTP " + formatExcerpt(e.statusLine)
	if message := extractErrorMessage(e.body); message != "" {
		return status + ": " + message
	}
	return status
}

func (e *statusError) bodyContains(lowerCaseText string) bool {
	return strings.Contains(strings.ToLower(string(e.body)), lowerCaseText)
}

// A transportError is the error of a request whose response is missing or incomplete.
type transportError struct {
	error
	timedOut bool
}

func (e *transportError) Unwrap() error { return e.error }

func newTransportError(ctx context.Context, err error) error {
	cause := cmp.Or(context.Cause(ctx), err)
	failure := &commandError{exitCode: exitFailure, message: formatExcerpt(cause.Error()), cause: cause}
	if hint, _ := findNetworkHint(cause); hint != "" {
		failure.hints = []string{hint}
	}
	return &transportError{failure, ctx.Err() != nil || isTimeout(err)}
}

// A fetcher sends one request, and returns the body of a 2xx response.
type fetcher func(
	ctx context.Context, method string, requestURL *url.URL, header http.Header, body string,
) ([]byte, error)

func fetchURL(
	ctx context.Context, method string, requestURL *url.URL, header http.Header, body string,
) ([]byte, error) {
	return fetchWithTransport(ctx, getUpstreamTransport(), method, requestURL, header, body)
}

// fetchWithTransport calls transport directly, so that redirects are not followed. A redirect could send the API key
// to another host.
func fetchWithTransport(
	ctx context.Context, transport http.RoundTripper,
	method string, requestURL *url.URL, header http.Header, body string,
) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, requestURL.String(), strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Accept": {"application/json"}, "User-Agent": {"pks/" + getVersion()}}
	maps.Copy(request.Header, header)
	if body != "" { // net/http resends a GET on a closed connection, but not a POST.
		transport = retryTransport{transport, stringBody(body)}
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, newTransportError(ctx, err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return nil, readStatusError(response)
	}
	page, err := readAllLimited(response.Body, maxPageBytes)
	if err != nil && (ctx.Err() != nil || errors.Is(err, io.ErrUnexpectedEOF)) {
		err = newTransportError(ctx, err)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the response body: %w", err)
	}
	return page, nil
}

// Listings are paginated, and each service uses different fields for the entries and the cursor.

const (
	maxPages   = 100
	maxEntries = 50_000
)

// A listPage is one page of a listing, with the entry and cursor fields of all providers.
type listPage struct {
	Data, Models, Value, Error json.RawMessage

	PublisherModels, ModelSummaries, InferenceProfileSummaries json.RawMessage

	HasMore       bool   `json:"has_more"`
	LastID        string `json:"last_id"`
	NextPageToken string
	NextToken     string
	NextLink      string
	Links         struct{ Next string }
}

// fetchEntries returns the entries of all pages, starting at firstURL. If a page has last_id, the query parameter
// cursorParameter requests the next page.
func fetchEntries[Entry any](
	ctx context.Context, fetch fetcher, firstURL *url.URL, header http.Header, cursorParameter string,
) (allEntries []Entry, err error) {
	wrapError := func(err error) error {
		return fmt.Errorf("%s://%s%s: %w", firstURL.Scheme, firstURL.Host, firstURL.Path, err)
	}
	visited := map[string]bool{}
	for requestURL := firstURL; !visited[requestURL.String()]; {
		if len(visited) == maxPages {
			return nil, wrapError(fmt.Errorf("the listing exceeds %d pages", maxPages))
		}
		visited[requestURL.String()] = true
		body, err := fetch(ctx, http.MethodGet, requestURL, header, "")
		if err != nil {
			return nil, wrapError(err)
		}
		page, err := readListPage(body, requestURL, &allEntries)
		if err != nil {
			return nil, wrapError(err)
		}
		nextURL := page.getNextURL(requestURL, cursorParameter)
		if nextURL == "" {
			break
		}
		if requestURL, err = requestURL.Parse(nextURL); err != nil ||
			formatOrigin(requestURL) != formatOrigin(firstURL) {
			return nil,
				wrapError(errors.New("the next page URL has another origin, which must not receive the credential"))
		}
	}
	return allEntries, nil
}

// readListPage parses body and appends its entries to allEntries.
func readListPage[Entry any](body []byte, requestURL *url.URL, allEntries *[]Entry) (page listPage, err error) {
	if err := decodeLeniently(body, &page); err != nil {
		return page, err
	}
	list, isList := page.findEntries(bytes.TrimSpace(body), requestURL)
	if !isList {
		return page, fmt.Errorf("the response contains no list: %s", extractErrorMessage(body))
	}
	// Entries are decoded one at a time, because a page of tiny entries could otherwise allocate gigabytes.
	decoder := json.NewDecoder(bytes.NewReader(list))
	for decoder.Token(); decoder.More(); {
		if len(*allEntries) == maxEntries {
			return page, fmt.Errorf("the listing exceeds %d entries", maxEntries)
		}
		var entry Entry
		decoder.Decode(&entry) // The page is valid JSON; a field with an unexpected type is skipped.
		*allEntries = append(*allEntries, entry)
	}
	return page, nil
}

func (p listPage) getNextURL(requestURL *url.URL, cursorParameter string) string {
	if p.HasMore && p.LastID != "" {
		return buildCursorURL(requestURL, cursorParameter, p.LastID)
	}
	return cmp.Or(p.NextLink, p.Links.Next, buildCursorURL(requestURL, "pageToken", p.NextPageToken),
		buildCursorURL(requestURL, "nextToken", p.NextToken))
}

func (p listPage) findEntries(body []byte, requestURL *url.URL) (list []byte, isList bool) {
	// llama.cpp sends both data and models; some servers send a top-level array.
	for _, candidate := range [][]byte{
		p.Data, p.Models, p.Value, p.PublisherModels, p.ModelSummaries, p.InferenceProfileSummaries, body,
	} {
		if bytes.HasPrefix(candidate, []byte("[")) {
			return candidate, true
		}
	}
	// For an empty list, Ollama sends null, and Google (pageSize) and AWS (maxResults) omit the field.
	query := requestURL.Query()
	mayOmitList := (query.Has("pageSize") || query.Has("maxResults")) && bytes.HasPrefix(body, []byte("{"))
	isEmpty := string(p.Data) == "null" || mayOmitList || p.NextLink != ""
	return nil, isEmpty && (p.Error == nil || string(p.Error) == "null")
}

// formatOrigin returns the origin of requestURL with an explicit port, because ARM's links include ":443".
func formatOrigin(requestURL *url.URL) string {
	defaultPorts := map[string]string{"http": "80", "https": "443"}
	port := cmp.Or(requestURL.Port(), defaultPorts[requestURL.Scheme])
	return requestURL.Scheme + "://" + strings.ToLower(requestURL.Hostname()) + ":" + port
}

// buildCursorURL returns pageURL with the query parameter set to cursor, or "" if cursor is empty.
func buildCursorURL(pageURL *url.URL, parameter, cursor string) string {
	if cursor == "" {
		return ""
	}
	nextURL, query := pageURL.Clone(), pageURL.Query()
	query.Set(parameter, cursor)
	nextURL.RawQuery = query.Encode()
	return nextURL.String()
}

// getRetryDelay returns the retry delay that the response specifies, or 0.
func (e *statusError) getRetryDelay() time.Duration {
	delay, _ := parseRetryAfterHeader(e.header, math.MaxUint32*time.Second)
	return delay
}

// fetchWithRetries follows the retry policy of the Azure SDKs. It returns immediately if the retry delay would exceed
// the deadline of ctx.
func fetchWithRetries(
	ctx context.Context, method string, requestURL *url.URL, header http.Header, body string,
) ([]byte, error) {
	const attemptTimeout = 30 * time.Second
	for attemptCount := 1; ; attemptCount++ {
		attemptCtx, cancel := withTimeout(ctx, attemptTimeout)
		page, err := fetchURL(attemptCtx, method, requestURL, header, body)
		cancel()
		delay, shouldRetry := computeRetryDelay(err, attemptCount)
		if deadline, hasDeadline := ctx.Deadline(); !shouldRetry || hasDeadline && delay > time.Until(deadline) {
			return page, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func computeRetryDelay(err error, attemptCount int) (delay time.Duration, shouldRetry bool) {
	const maxRetries, initialDelay, maxDelay = 3, 800 * time.Millisecond, time.Minute
	if response, isResponse := errors.AsType[*statusError](err); isResponse {
		delay, shouldRetry =
			response.getRetryDelay(), slices.Contains([]int{408, 429, 500, 502, 503, 504}, response.status)
	} else if transportErr, isTransportErr := errors.AsType[*transportError](err); isTransportErr {
		shouldRetry = !transportErr.timedOut
	}
	if delay == 0 {
		delay = initialDelay * (1<<attemptCount - 1)
		delay = delay*4/5 + rand.N(delay/2)
	}
	return delay, shouldRetry && attemptCount <= maxRetries && delay <= maxDelay
}
