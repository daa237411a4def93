package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// This file implements the shared parts of the Bedrock and Vertex AI backends: configuration, errors, listing
// requests and credential renewal.

// A cloud implements the vendor-specific behavior of a provider kind whose credentials apply to an entire cloud
// account. pks therefore constructs each request, and does not forward the client's path, query or headers.
type cloud interface {
	// resolveLocation sets the missing location fields of record from the cloud provider's environment variables or
	// CLI.
	resolveLocation(record *providerRecord) error
	// buildDefaultURL validates the location in record, and returns the base URL that applies without --base-url.
	buildDefaultURL(record providerRecord) (string, error)
	selectAPI(t target) *api
	// diagnoseError classifies an error response of p. text is the error's name and message in lower case.
	diagnoseError(p *provider, status int, text string) cloudDiagnosis
	newBackend(base cloudBackend) backend
}

type cloudDiagnosis struct {
	hint                 string // the remedy for the error; may be ""
	isCredentialRejected bool   // a renewed credential may succeed
}

// A cloudBackend is embedded in the backend of each cloud provider.
type cloudBackend struct {
	signer
	provider *provider
}

func newCloudBackend(p *provider, s signer) backend {
	defaultURL, err := p.kind.cloud.buildDefaultURL(p.record)
	if p.err = err; err == nil {
		p.baseURL, p.err = p.kind.normalizeBaseURL(cmp.Or(p.record.BaseURL, defaultURL))
	}
	return p.kind.cloud.newBackend(cloudBackend{s, p})
}

// loadCloudProvider builds an unregistered provider of kind k from the cloud provider's environment variables and
// CLI.
func loadCloudProvider(k *providerKind) *provider {
	var record providerRecord
	err := k.cloud.resolveLocation(&record)
	p := newKindProvider(k, record)
	p.err = cmp.Or(err, p.err)
	return p
}

// checkCredential returns the error that prevents p from obtaining a credential, if any.
func (p *provider) checkCredential(ctx context.Context) error {
	if p.err != nil {
		return p.err
	}
	_, err := p.backend.getCredential(ctx, "")
	return err
}

// listSigningVariables returns the environment variables with which the cloud providers in r sign requests, and
// registers their secret values. Other runs pass these variables to the child process, because tools also use them
// for other cloud services.
func (r registry) listSigningVariables() (names []string) {
	for _, p := range r {
		if b, isCloud := p.backend.(interface{ listSigningVariables() []string }); isCloud {
			names = append(names, b.listSigningVariables()...)
		}
	}
	return names
}

// selectCloudAPIs returns the APIs of t, which must be a model of a cloud provider.
func selectCloudAPIs(t target) []*api {
	if t.provider.apis != nil {
		return t.provider.apis
	}
	return []*api{t.provider.kind.cloud.selectAPI(t)}
}

func (b *cloudBackend) supportedAPIs(id string, entry *model) []*api {
	return selectCloudAPIs(target{b.provider, id, entry})
}

func (*cloudBackend) requiresRequestBody(http.Header) bool { return true }

// prepareRequest replaces the client's headers and query, and sets the destination of r. It returns the operation.
func (b *cloudBackend) prepareRequest(r *upstreamRequest) (operation, error) {
	op := r.endpoint.op
	op.stream = r.isStreaming && !op.countTokens && !r.quirks.isUnsupported(converseToolStreaming)
	r.destination = b.provider.backend.locateOperation(op, r.target.id)
	r.betas = getHeaderList(r.header, betaHeader)
	r.header, r.query = http.Header{"Content-Type": {"application/json"}, "User-Agent": r.header["User-Agent"]}, ""
	if strings.Trim(r.target.id, ". ") == "" { // Such a model ID is not a valid path segment.
		return op, newBadRequestError(`the request specifies no valid "model"`)
	}
	return op, nil
}

// editRequestBody parses the body of r, calls edit, and replaces the body with the edited JSON.
func editRequestBody(r *upstreamRequest, edit func(e *bodyEditor, request jsonValue) error) error {
	source := trimBOM(slices.Concat(r.bodyParts...))
	request, err := parseJSON(source)
	if err != nil {
		return newBadRequestError("the request body " + err.Error())
	}
	var editor bodyEditor
	err = edit(&editor, request)
	r.bodyParts = [][]byte{editor.apply(source)}
	return err
}

// readError parses an error response, and discards credential if the response rejects it.
func (b *cloudBackend) readError(response *statusError, credential string) (*apiError, cloudDiagnosis) {
	e, p := parseErrorBody(response.body), b.provider
	document, _ := parseJSON(response.body)
	name, _, _ := strings.Cut(cmp.Or(response.header.Get("X-Amzn-Errortype"), document.get("__type").string()), ":")
	e.status, e.code = response.status, cmp.Or(formatExcerpt(name[strings.IndexByte(name, '#')+1:]), e.code)
	e.message = cmp.Or(e.message, "HTTP "+formatExcerpt(response.statusLine))
	diagnosis := p.kind.cloud.diagnoseError(p, e.status, e.formatLowercase())
	if diagnosis.isCredentialRejected {
		b.observeStatus(http.StatusUnauthorized, "", credential)
	}
	return e, diagnosis
}

func (b *cloudBackend) canRenewCredential() bool {
	_, isCached := b.source.(*tokenCache)
	return isCached || b.provider.keyCommand != nil
}

// adaptResponse rewrites an error response in the format of the request's API, with a hint.
func (b *cloudBackend) adaptResponse(r *upstreamRequest, response *http.Response, credential string) {
	if response.StatusCode < http.StatusBadRequest {
		return
	}
	e, diagnosis := b.readError(readStatusError(response), credential)
	r.isCredentialRejected = diagnosis.isCredentialRejected
	if diagnosis.hint != "" {
		e.message += " (" + diagnosis.hint + ")"
	}
	if delay := e.header.Get("Retry-After"); delay != "" {
		response.Header.Set("Retry-After", delay)
	}
	isUncountable := e.status == http.StatusBadRequest || e.status == http.StatusForbidden
	if r.endpoint.op.countTokens && isUncountable && !r.isCredentialRejected {
		// Token counting requires a separate permission, and only some models support it. HTTP 501 triggers a local
		// estimate.
		response.StatusCode = http.StatusNotImplemented
	}
	errorAPI := apiChat // The response translator parses errors in the chat format.
	if r.translation == nil {
		errorAPI = r.endpoint.op.api
		e = errorAPI.normalizeOverflowError(e)
	}
	replaceResponseBody(response, errorAPI.encodeError(e))
}

func replaceResponseBody(response *http.Response, body []byte) {
	response.Body.Close()
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	response.Header.Del("Content-Encoding")
	response.Header.Set("Content-Type", "application/json")
	response.Header.Set("Content-Length", strconv.Itoa(len(body)))
}

func (b *cloudBackend) suggestRetry(r *upstreamRequest, response responseSummary) retrySuggestion {
	suggestion := retrySuggestion{adjustments: r.adjustments}
	switch {
	case r.isCredentialRejected:
		suggestion.shouldRetry = b.canRenewCredential() && !r.hasRenewedCredential
		suggestion.adjustments.hasRenewedCredential = true
	case isValidationStatus(response.status) && r.translation == nil && r.endpoint.op.api == apiMessages:
		return suggestClaudeRetry(r, parseErrorBody(response.errorBody).message)
	}
	return suggestion
}

// A listingSource fetches a subset of a cloud provider's model listing.
type listingSource func(context.Context) ([]model, error)

// mergeListingSources fetches sources concurrently. Each source requires a separate permission, so a denied source is
// skipped if another source returns models.
func (b *cloudBackend) mergeListingSources(ctx context.Context, sources ...listingSource) (models []model, err error) {
	if b.provider.declaredModels != nil {
		return b.provider.listDeclaredModels(), nil
	}
	if err := b.provider.checkCredential(ctx); err != nil { // A CLI has a separate timeout.
		return nil, err
	}
	ctx, cancel := withTimeout(ctx, listingTimeout)
	defer cancel()
	var tasks []*task[[]model]
	for _, source := range sources {
		tasks = append(tasks, startTask(func() ([]model, error) { return source(ctx) }))
	}
	var permissionErr error
	for _, t := range tasks {
		<-t.done
		models = append(models, t.value...)
		if response, ok := errors.AsType[*statusError](t.err); ok && response.status == http.StatusForbidden {
			permissionErr = cmp.Or(permissionErr, t.err)
		} else if t.err != nil {
			return nil, t.err
		}
	}
	if len(models) == 0 {
		return nil, permissionErr
	}
	return models, nil
}

// fetchCloudList returns the entries of all pages at listURL. sign adds a credential to the request for each page.
func fetchCloudList[Entry any](
	ctx context.Context, b *cloudBackend, listURL *url.URL, sign func(r *http.Request, credential string),
) ([]Entry, error) {
	fetchPage := func(ctx context.Context, method string, pageURL *url.URL, _ http.Header, _ string) ([]byte, error) {
		for isRetry := false; ; isRetry = true {
			credential, err := b.getCredential(ctx, "")
			if err != nil {
				return nil, err
			}
			request := &http.Request{Method: method, URL: pageURL, Header: http.Header{}}
			b.provider.backend.signRequest(request.Header, "", credential)
			sign(request, credential)
			page, err := fetchURL(ctx, method, pageURL, request.Header, "")
			response, isResponse := errors.AsType[*statusError](err)
			if !isResponse {
				return page, err
			}
			_, d := b.readError(response, credential)
			if isRetry || !d.isCredentialRejected || !b.canRenewCredential() {
				return nil, addErrorHint(err, d.hint)
			}
		}
	}
	return fetchEntries[Entry](ctx, fetchPage, listURL, nil, "")
}

// locationPattern matches a region or location, which becomes a label of a host name.
var locationPattern = newLazyRegexp(`^[a-z0-9]+(-[a-z0-9]+)*$`)

// checkLocationSetting returns an error unless value, the setting of option, matches pattern.
func checkLocationSetting(option, value, example string, pattern *regexp.Regexp) error {
	if len(value) > 100 || !pattern.MatchString(value) {
		message := fmt.Sprintf("%q is not a valid %s", formatExcerpt(value), strings.TrimPrefix(option, "--"))
		return newUsageError(message, "set "+option+" or its environment variable to a value such as "+example)
	}
	return nil
}

// readURLVariable returns the URL in the first environment variable in names that is set, or defaultURL.
func readURLVariable(defaultURL string, names ...string) (string, error) {
	name := findSetVariable(names)
	if name == "" {
		return defaultURL, nil
	}
	if err := checkBaseURL(getenv(name)); err != nil {
		return "", newCommandError(name+": "+err.Error(), "correct or unset "+name)
	}
	return getenv(name), nil
}
