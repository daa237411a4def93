package main

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"sync/atomic"
)

// This file implements the backend of Google's Vertex AI: its hosts, paths, errors and listing.

type vertexCloud struct{}

const globalLocation = "global"

// projectPattern matches a project ID or number. A legacy ID has a domain prefix, as in example.com:name.
var projectPattern = newLazyRegexp(`^[a-z0-9]+([.:-]+[a-z0-9]+)*$`)

func (vertexCloud) resolveLocation(record *providerRecord) error {
	record.Location = normalizeName(cmp.Or(record.Location, getenv("GOOGLE_CLOUD_LOCATION"),
		getenv("GOOGLE_CLOUD_REGION"), getenv("CLOUD_ML_REGION"), globalLocation))
	record.Project = cmp.Or(record.Project, getenv("GOOGLE_CLOUD_PROJECT"), getenv("ANTHROPIC_VERTEX_PROJECT_ID"))
	if record.Project == "" {
		credentials, err := readGoogleCredentials()
		if err != nil {
			return err
		}
		if record.Project = credentials.Project; record.Project == "" {
			gcloudProject, _ := gcloudCLI.run("gcloud", "config", "get", "project") // A failure is reported below.
			record.Project = cmp.Or(strings.TrimPrefix(gcloudProject, "(unset)"), credentials.QuotaProject)
		}
	}
	if record.Project = normalizeName(record.Project); record.Project == "" {
		return newCommandError("no Google Cloud project is configured",
			"set GOOGLE_CLOUD_PROJECT, or run pks providers add vertex --project PROJECT")
	}
	return nil
}

func (vertexCloud) buildDefaultURL(record providerRecord) (string, error) {
	err := cmp.Or(checkLocationSetting("--project", record.Project, "my-project-123", projectPattern()),
		checkLocationSetting("--location", record.Location, "us-east5", locationPattern()))
	if err != nil || record.BaseURL != "" {
		return record.BaseURL, err
	}
	host := record.Location + "-aiplatform.googleapis.com"
	switch record.Location {
	case globalLocation:
		host = "aiplatform.googleapis.com"
	case "us", "eu":
		host = "aiplatform." + record.Location + ".rep.googleapis.com"
	}
	return readURLVariable("https://"+host, "GOOGLE_VERTEX_BASE_URL")
}

// parseVertexModel splits id, which has the form NAME, PUBLISHER/NAME or publishers/PUBLISHER/models/NAME.
func parseVertexModel(id string) (publisher, name string) {
	id = strings.TrimPrefix(strings.TrimPrefix(id, "publishers/"), "models/")
	if publisher, name, hasPublisher := strings.Cut(id, "/"); hasPublisher {
		return publisher, strings.TrimPrefix(name, "models/")
	}
	if getBuiltInSpec(id, 0).hasTrait(supportsMessagesAPI) {
		return "anthropic", id
	}
	return "google", id
}

func (vertexCloud) selectAPI(t target) *api {
	switch publisher, name := parseVertexModel(normalizeName(t.id)); {
	case publisher == "anthropic":
		return apiMessages
	case publisher == "google" && strings.HasPrefix(name, "gemini"):
		return apiGemini
	}
	return apiChat
}

func (vertexCloud) diagnoseError(p *provider, status int, text string) (d cloudDiagnosis) {
	project := p.record.Project
	switch {
	case status == http.StatusUnauthorized:
		d = cloudDiagnosis{hint: googleSignInHint, isCredentialRejected: true}
	case status == http.StatusForbidden && containsAny(text, "has not been used", "is disabled"):
		d.hint = "enable the service with gcloud services enable aiplatform.googleapis.com --project " + project
	case status == http.StatusForbidden:
		d.hint = "the account requires roles/aiplatform.user in the project " + project
	case status == http.StatusNotFound:
		d.hint = "check the model ID, enable the model for " + project + " in Model Garden, and check that " +
			p.record.Location + " serves the model; --location selects another location"
	}
	return d
}

type vertexBackend struct {
	cloudBackend
	credentials atomic.Pointer[googleCredentials] // the file from which the latest token was requested
}

func (vertexCloud) newBackend(base cloudBackend) backend {
	b := &vertexBackend{cloudBackend: base}
	b.credentials.Store(&googleCredentials{})
	b.source = newUnscopedTokenCache(func() (accessToken, error) {
		credentials, err := readGoogleCredentials() // The file is reread, because a new sign-in replaces it.
		if err != nil {
			return accessToken{}, err
		}
		b.credentials.Store(&credentials)
		return credentials.fetchToken()
	})
	return b
}

func (*vertexBackend) listSigningVariables() []string { return []string{googleCredentialsVariable} }

const quotaProjectHeader = "X-Goog-User-Project"

func (b *vertexBackend) signFinalRequest(r *http.Request, _ [][]byte, _ string) {
	project := cmp.Or(getenv("GOOGLE_CLOUD_QUOTA_PROJECT"), b.credentials.Load().QuotaProject)
	if project != "" && r.Header.Get(quotaProjectHeader) == "" {
		r.Header.Set(quotaProjectHeader, project)
	}
}

func (b *vertexBackend) locateOperation(op operation, id string) upstreamLocation {
	publisher, name := parseVertexModel(id)
	// Google rejects an escaped @ before the model version.
	resource := strings.ReplaceAll(escapeUnreserved(name), "%40", "@")
	var path string
	switch {
	case op.api == apiGemini:
		path = "/publishers/google/models/" + resource + strings.TrimPrefix(op.buildPath(""), "/models/")
	case op.api != apiMessages:
		path, name = "/endpoints/openapi"+op.buildPath(name), publisher+"/"+name
	case op.countTokens:
		path = "/publishers/anthropic/models/count-tokens:rawPredict"
	case op.stream:
		path = "/publishers/anthropic/models/" + resource + ":streamRawPredict"
	default:
		path = "/publishers/anthropic/models/" + resource + ":rawPredict"
	}
	p := b.provider
	path = "/v1/projects/" + p.record.Project + "/locations/" + p.record.Location + path
	return upstreamLocation{baseURL: p.baseURL, path: path, model: name}
}

func (b *vertexBackend) listModels(ctx context.Context) ([]model, error) {
	return b.mergeListingSources(ctx, b.newListingSource("google"), b.newListingSource("anthropic"))
}

// newListingSource returns a source that lists the text models of publisher that can be invoked without a deployment.
func (b *vertexBackend) newListingSource(publisher string) listingSource {
	p := b.provider
	sign := func(r *http.Request, credential string) {
		b.signFinalRequest(r, nil, credential)
		// The path contains no project, so a request with user credentials requires a quota project header.
		if r.Header.Get(quotaProjectHeader) == "" && !b.credentials.Load().isServiceAccount() {
			r.Header.Set(quotaProjectHeader, p.record.Project)
		}
	}
	return func(ctx context.Context) (models []model, err error) {
		listURL := p.locatePath("/v1beta1/publishers/" + publisher + "/models").buildURL("pageSize=300")
		entries, err := fetchCloudList[struct{ Name, VersionID string }](ctx, &b.cloudBackend, listURL, sign)
		for _, entry := range entries {
			_, name := parseVertexModel(entry.Name)
			isText := guessModality(name) == textToText && !containsAny(name, "audio", "live")
			if !isText || p.kind.cloud.selectAPI(target{id: name}) == apiChat {
				continue
			}
			m := newModel(p, name, "", "text+image->text")
			if publisher == "anthropic" && entry.VersionID != "" && entry.VersionID != "default" {
				m.ID, m.PKS.Model.Version = name+"@"+entry.VersionID, entry.VersionID
			}
			models = append(models, m)
		}
		return models, err
	}
}
