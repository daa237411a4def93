package main

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// This file implements the backend of Amazon Bedrock: its hosts, requests, errors and listing.

type bedrockCloud struct{}

func (bedrockCloud) resolveLocation(record *providerRecord) (err error) {
	record.Region = cmp.Or(record.Region, getenv("AWS_REGION"), getenv("AWS_DEFAULT_REGION"))
	if record.Region == "" {
		record.Region, err = awsCLI.run(buildAWSCommand(record.Profile, "configure", "get", "region")...)
	}
	if record.Region = normalizeName(record.Region); record.Region != "" {
		return nil
	}
	message := "no AWS region is configured"
	if err != nil && !errors.As(err, new(exitStatus)) { // The CLI exits without a message if the setting is missing.
		message += ": " + err.Error()
	}
	return newCommandError(message, "set AWS_REGION, or run pks providers add bedrock --region REGION")
}

func (bedrockCloud) buildDefaultURL(record providerRecord) (string, error) {
	if err := checkLocationSetting("--region", record.Region, "us-east-1", locationPattern()); err != nil {
		return "", err
	}
	return buildBedrockURL(record, "bedrock-runtime", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
}

// buildBedrockURL returns the base URL of the host whose first label is service. The environment variable urlVariable
// overrides that URL.
func buildBedrockURL(record providerRecord, service, urlVariable string) (string, error) {
	domain := "amazonaws.com"
	if strings.HasPrefix(record.Region, "cn-") {
		domain = "amazonaws.com.cn"
	} else if strings.HasPrefix(record.Region, "eusc-") {
		domain = "amazonaws.eu"
	}
	if normalizeName(getenv("AWS_USE_FIPS_ENDPOINT")) == "true" {
		service += "-fips"
	}
	defaultURL := cmp.Or(record.BaseURL, "https://"+service+"."+record.Region+"."+domain)
	// A stored key is never sent to a URL from the environment.
	if record.BaseURL != "" || record.hasKey() ||
		normalizeName(getenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")) == "true" {
		return defaultURL, nil
	}
	return readURLVariable(defaultURL, urlVariable, "AWS_ENDPOINT_URL")
}

func (bedrockCloud) selectAPI(t target) *api {
	if getBuiltInSpec(t.baseModelName(), 0).hasTrait(supportsMessagesAPI) {
		return apiMessages
	}
	return apiConverse
}

func (bedrockCloud) diagnoseError(p *provider, status int, text string) (d cloudDiagnosis) {
	isDenied := status == http.StatusForbidden || status == http.StatusUnauthorized
	switch {
	case containsAny(text, "signature expired", "signature not yet current", "tooskewed", "requestexpired"):
		d.hint = "the system clock differs from AWS's clock by more than five minutes; synchronize the clock"
	case isDenied && containsAny(text, "expired", "unrecognizedclient", "invalidsignature", "security token",
		"api key", "signature we calculated"):
		d.isCredentialRejected = true
		d.hint = [...]string{
			awsStoredAPIKey:    "replace the API key: pks providers add " + p.name + " --force --stdin",
			awsAPIKeyVariable:  "set " + bedrockKeyVariable + " to a valid API key for " + p.record.Region,
			awsKeysInVariables: "renew the AWS_* key variables, or unset them and " + formatAWSSignInHint(""),
			awsKeysFromCLI:     formatAWSSignInHint(p.record.Profile),
		}[selectAWSOrigin(p.record)]
	case containsAny(text, "bedrock:list"):
		d.hint = "the credential may still invoke models by the name " + p.name +
			"/MODEL; declare the models with --models"
	case containsAny(text, "on-demand throughput"):
		d.hint = "use the ID of an inference profile; pks models --provider " + p.name + " lists them"
	case isDenied, status == http.StatusNotFound, containsAny(text, "model identifier is invalid"):
		d.hint = "check the model ID, enable the model for " + p.record.Region + " in the Bedrock console, " +
			"and allow bedrock:InvokeModel and bedrock:InvokeModelWithResponseStream in IAM"
	}
	return d
}

type bedrockBackend struct {
	cloudBackend
	usesSigV4 bool
}

func (bedrockCloud) newBackend(base cloudBackend) backend {
	b, record := &bedrockBackend{cloudBackend: base}, base.provider.record
	switch selectAWSOrigin(record) {
	case awsAPIKeyVariable:
		b.source = variableCredential{bedrockKeyVariable}
	case awsKeysInVariables:
		b.source, b.usesSigV4 = variableCredential(awsKeyVariables), true
	case awsKeysFromCLI:
		b.source = newUnscopedTokenCache(func() (accessToken, error) { return fetchAWSKeys(record.Profile) })
		b.usesSigV4 = true
	}
	return b
}

func (b *bedrockBackend) signRequest(header http.Header, path, credential string) {
	if b.usesSigV4 {
		credential = "" // signFinalRequest signs with the credential.
	}
	b.signer.signRequest(header, path, credential)
}

func (b *bedrockBackend) signFinalRequest(r *http.Request, bodyParts [][]byte, credential string) {
	if b.usesSigV4 {
		parseAWSCredential(credential).signRequest(r, bodyParts, "bedrock", b.provider.record.Region, time.Now())
	}
}

func (b *bedrockBackend) locateOperation(op operation, id string) upstreamLocation {
	method := "/invoke"
	switch {
	case op.api == apiConverse:
		method = op.buildPath(id)
	case op.countTokens:
		method = "/count-tokens"
	case op.stream:
		method = "/invoke-with-response-stream"
	}
	return upstreamLocation{baseURL: b.provider.baseURL, path: "/model/" + escapeUnreserved(id) + method, model: id}
}

func (b *bedrockBackend) adaptRequest(_ context.Context, r *upstreamRequest) error {
	op, err := b.prepareRequest(r)
	if err != nil || op.api != apiMessages {
		return err
	}
	if err := editClaudeRequest(r, "bedrock-2023-05-31", true, "model", "stream"); err != nil || !op.countTokens {
		return err
	}
	// The counted body must be a valid InvokeModel request, whose output limit exceeds its thinking budget.
	err = editRequestBody(r, func(e *bodyEditor, request jsonValue) error {
		if !request.get("max_tokens").exists() {
			budget := request.get("thinking").get("budget_tokens").int()
			e.addMember(request, `"max_tokens":`+strconv.FormatInt(budget+1, 10))
		}
		return nil
	})
	body := base64.StdEncoding.AppendEncode([]byte(`{"input":{"invokeModel":{"body":"`), r.bodyParts[0])
	r.bodyParts = [][]byte{append(body, `"}}}`...)}
	return err
}

func (b *bedrockBackend) adaptResponse(r *upstreamRequest, response *http.Response, credential string) {
	if requestID := response.Header.Get("X-Amzn-Requestid"); requestID != "" {
		response.Header.Set("Request-Id", requestID)
	}
	switch {
	case response.StatusCode != http.StatusOK:
		b.cloudBackend.adaptResponse(r, response, credential)
	case r.endpoint.op.countTokens:
		document, _ := parseJSON(readStatusError(response).body)
		if !document.get("inputTokens").isNumber() { // An unknown operation may have status 200.
			response.StatusCode = http.StatusNotImplemented
		}
		replaceResponseBody(response, apiMessages.encodeCount(document.get("inputTokens").int()))
	case strings.HasPrefix(normalizeName(response.Header.Get("Content-Type")), eventStreamMediaType):
		streamResponseBody(response, newEventStreamReader(response.Body))
		response.Header.Set("Content-Type", "text/event-stream")
	}
}

func fetchBedrockList[Entry any](ctx context.Context, b *bedrockBackend, path, query string) ([]Entry, error) {
	rawURL, err := buildBedrockURL(b.provider.record, "bedrock", "AWS_ENDPOINT_URL_BEDROCK")
	if err != nil {
		return nil, err
	}
	baseURL, _ := parseBaseURL(rawURL) // buildBedrockURL returns only validated URLs.
	listURL := upstreamLocation{baseURL: baseURL, path: path}.buildURL(query)
	return fetchCloudList[Entry](ctx, &b.cloudBackend, listURL, func(r *http.Request, credential string) {
		b.signFinalRequest(r, nil, credential)
	})
}

type foundationModel struct {
	ModelID, ModelName                                         string
	InputModalities, OutputModalities, InferenceTypesSupported []string
	ModelLifecycle                                             struct{ Status string }
}

// buildEntry returns the catalog entry for invoking f with the model ID id.
func (f foundationModel) buildEntry(p *provider, id, name string) model {
	modality := ""
	if len(f.InputModalities) > 0 && len(f.OutputModalities) > 0 {
		modality = normalizeName(strings.Join(f.InputModalities, "+") + "->" + strings.Join(f.OutputModalities, "+"))
	}
	m := newModel(p, id, name, modality)
	m.isTextOnly = modality != "" && !slices.Contains(f.InputModalities, "IMAGE")
	if status := normalizeName(f.ModelLifecycle.Status); status != "" && status != "active" {
		m.PKS.Status = status
	}
	return m
}

func (b *bedrockBackend) listModels(ctx context.Context) ([]model, error) {
	// Both entry types require the foundation models, because an inference profile has no metadata.
	var fetchOnce sync.Once
	var foundationModels []foundationModel
	var foundationErr error
	getFoundationModels := func(ctx context.Context) []foundationModel {
		fetchOnce.Do(func() {
			foundationModels, foundationErr = fetchBedrockList[foundationModel](ctx, b, "/foundation-models", "")
		})
		return foundationModels
	}
	newProfileSource := func(profileType string) listingSource {
		return func(ctx context.Context) (models []model, err error) {
			query := "maxResults=1000&type=" + profileType
			profiles, err := fetchBedrockList[inferenceProfile](ctx, b, "/inference-profiles", query)
			for _, profile := range profiles {
				models = append(models, profile.buildEntry(b.provider, getFoundationModels(ctx)))
			}
			return models, err
		}
	}
	listOnDemandModels := func(ctx context.Context) (models []model, err error) {
		for _, f := range getFoundationModels(ctx) {
			if slices.Contains(f.InferenceTypesSupported, "ON_DEMAND") {
				models = append(models, f.buildEntry(b.provider, f.ModelID, f.ModelName))
			}
		}
		return models, foundationErr
	}
	return b.mergeListingSources(ctx,
		newProfileSource("SYSTEM_DEFINED"), newProfileSource("APPLICATION"), listOnDemandModels)
}

type inferenceProfile struct {
	InferenceProfileID, InferenceProfileARN, InferenceProfileName, Description, Type string
	Models                                                                           []struct{ ModelARN string }
}

func (profile inferenceProfile) buildEntry(p *provider, foundationModels []foundationModel) model {
	var base foundationModel
	if len(profile.Models) > 0 {
		_, base.ModelID, _ = strings.Cut(profile.Models[0].ModelARN, "foundation-model/")
	}
	i := slices.IndexFunc(foundationModels, func(f foundationModel) bool { return f.ModelID == base.ModelID })
	if i >= 0 {
		base = foundationModels[i]
	}
	m := base.buildEntry(p, profile.InferenceProfileID, profile.InferenceProfileName)
	m.Description = profile.Description
	if profile.Type == "APPLICATION" { // The profile is invoked by its ARN, which omits the model name.
		m.ID, m.PKS.Model.Name = profile.InferenceProfileARN, base.ModelID
	}
	return m
}
