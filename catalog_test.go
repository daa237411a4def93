package main

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the model catalog and its listing caches.

func TestModalityIsGuessedFromNames(t *testing.T) {
	for name, expected := range map[string]string{
		"gpt-4o-Transcribe": "audio->text", "realtime-tts": "text->audio", "gpt-realtime": "audio+text->audio+text",
		"embed-v4": "text->embedding",
		"dall-e-3": "text+image->image", "veo-3": "text+image->video", "decision-1": "text->choice",
		"rerank": "text->score", "gpt-5": "text->text",
	} {
		t.Run(name, func(t *testing.T) {
			assertEqual(t, "modality", guessModality(name), expected)
		})
	}
}

func TestGeminiModalityIsInferredFromNameAndMethods(t *testing.T) {
	assertEqual(t, "a Gemini image model", inferGeminiModality("flash-image", []string{"generateContent"}),
		"text+image->image+text")
	assertEqual(t, "a Gemini speech model", inferGeminiModality("flash-tts", []string{"generateContent"}),
		"text->audio")
	assertEqual(t, "a Gemini embedding model", inferGeminiModality("e", []string{"embedText"}), "text->embedding")
}

func TestListingCacheRefreshesInBackground(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fetchCount atomic.Int64
		c := newCatalog(registry{{name: "slow"}})
		c.caches[0].fetchModels = func(*provider) ([]model, error) {
			n := fetchCount.Add(1)
			time.Sleep(time.Second)
			if n == 1 || n == 3 {
				return nil, errors.New("down")
			}
			return []model{{ID: fmt.Sprint("listing ", n)}}, nil
		}
		for i, step := range []struct {
			delay, expectedWait time.Duration
			expectedResult      string
			fetchCount          int64
		}{
			{delay: 0, expectedWait: time.Second, expectedResult: "slow: down", fetchCount: 1},
			{delay: 14 * time.Second, expectedWait: 0, expectedResult: "slow: down", fetchCount: 1},
			{delay: 2 * time.Second, expectedWait: 0, expectedResult: "slow: down", fetchCount: 2},
			{delay: 119 * time.Second, expectedWait: 0, expectedResult: "listing 2", fetchCount: 2},
			{delay: 3 * time.Second, expectedWait: 0, expectedResult: "listing 2", fetchCount: 3},
			{delay: 10 * time.Second, expectedWait: 0, expectedResult: "listing 2", fetchCount: 3},
			{delay: 10 * time.Second, expectedWait: 0, expectedResult: "listing 2", fetchCount: 4},
			{delay: 2 * time.Second, expectedWait: 0, expectedResult: "listing 4", fetchCount: 4},
		} {
			time.Sleep(step.delay)
			startTime := time.Now()
			listings, actual := c.collectListings(t.Context())
			for _, l := range listings {
				actual = append(actual, l.models[0].ID)
			}
			synctest.Wait()
			assertEqual(t, fmt.Sprint("step ", i), fmt.Sprint(actual, time.Since(startTime), fetchCount.Load()),
				fmt.Sprint([]string{step.expectedResult}, step.expectedWait, step.fetchCount))
		}
	})
}

func TestAddProviderSharesListingCaches(t *testing.T) {
	firstCatalog := newCatalog(append(make(registry, 0, 2), &provider{name: "a"}))
	secondCatalog := firstCatalog.addProvider(&provider{name: "b"})
	thirdCatalog := firstCatalog.addProvider(&provider{name: "c"})
	assertEqual(t, "listing cache is shared", secondCatalog.findCache("a") == firstCatalog.findCache("a"), true)
	assertEqual(t, "provider count of the original catalog", len(firstCatalog.providers), 1)
	assertEqual(t, "added providers", []string{secondCatalog.providers[1].name, thirdCatalog.providers[1].name},
		[]string{"b", "c"})
}

func TestListingOverridesBuiltInSpec(t *testing.T) {
	foundry := newFoundryProvider(foundrySelection{}, nil)
	deploymentTarget := target{foundry, "notes", &model{PKS: modelMetadata{Model: baseModel{Name: "claude-opus-4-1"}}}}
	assertEqual(t, "APIs", listAPINames(deploymentTarget.supportedAPIs()), []string{"messages"})
	assertEqual(t, "built-in output limit", buildModelSpec(deploymentTarget, quirks{}).outputLimit, 32_000)
	deploymentTarget.entry.PKS.Limit = tokenLimit{Context: 9, Output: 7}
	spec := buildModelSpec(deploymentTarget, quirks{maxOutputTokens: 5})
	assertEqual(t, "limits", []int64{spec.contextLimit, spec.outputLimit, spec.quirks.maxOutputTokens},
		[]int64{9, 7, 5})
}

func TestModelSpecIncludesServerTraits(t *testing.T) {
	mistral := target{provider: newNamedProvider("mistral", kindCompatible, providerRecord{}), id: "unheard-of"}
	assertEqual(t, "has shortCallIDs", buildModelSpec(mistral, quirks{}).hasTrait(shortCallIDs), true)
}

func TestServerTraitsAreDetectedFromHost(t *testing.T) {
	for baseURL, expected := range map[string]modelTrait{
		"https://OpenRouter.ai/api/v1": supportsCacheControl | convertsPDFs, "https://api.mistral.ai/v1": mistralTraits,
		"https://openrouter.a/v1": 0, "https://openrouter.ai.example/v1": 0,
	} {
		t.Run(baseURL, func(t *testing.T) {
			assertEqual(t, "traits", newKindProvider(kindCompatible, providerRecord{BaseURL: baseURL}).traits, expected)
		})
	}
}

func TestListingProvidesContextLengthAndImageSupport(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"data":[
			{"id":"slot","meta":{"n_ctx":8192,"n_ctx_train":262144}}, {"id":"older","meta":{"n_ctx_train":4096}},
			{"id":"plain","architecture":{"modality":"text->text"}},
			{"id":"sees","architecture":{"modality":"text+image->text"}},
			{"id":"mistral","capabilities":{"vision":false}}, {"id":"moonshot","supports_image_in":false},
			{"id":"other","capabilities":["completion"]}]}`)
	}))
	defer server.Close()
	p := newKindProvider(kindCompatible, providerRecord{BaseURL: server.URL})
	models, err := listProviderModels(p)
	requireNoError(t, err)
	var actual []string
	for _, m := range models {
		spec := buildModelSpec(target{p, m.ID, &m}, quirks{})
		actual = append(actual, fmt.Sprint(m.ID, " ", spec.contextLimit, spec.hasTrait(textOnly)))
	}
	assertEqual(t, "specs", actual, []string{
		"slot 8192 false", "older 4096 false", "plain 0 true", "sees 0 false", "mistral 0 true", "moonshot 0 true",
		"other 0 false",
	})
}

func TestRoutedDocumentUsesRouteForShadowedID(t *testing.T) {
	c := newCatalog(registry{
		newNamedProvider("a", kindOpenAI, providerRecord{Models: []string{"m", "b/x"}}),
		newNamedProvider("b", kindOpenAI, providerRecord{Models: []string{"m", "n", "b/auto"}}),
	})
	merged, _ := c.mergeListings(t.Context())
	var actual []string
	for _, m := range decodeJSON[struct{ Data []model }](t, string(merged.encodeRoutedDocument(apiChat))).Data {
		actual = append(actual, m.ID)
		assertEqual(t, m.ID+" resolves to provider", c.lookupModel(t.Context(), m.ID, nil).provider.name, m.OwnedBy)
	}
	assertEqual(t, "ids", actual, []string{"m", "a/b/x", "b/m", "n", "b/auto"})
}

func TestReloadProvidersRetainsUnchangedProviders(t *testing.T) {
	stored := &store{
		Keys: map[string]providerRecord{},
		Foundry: &foundryRecord{
			signIn{ID: "first", RefreshToken: "old"}, foundrySelection{Endpoint: "https://a.example"},
		},
	}
	stored.putProvider("same", kindOpenAI, providerRecord{Command: "true", Headers: http.Header{"X-Team": {"blue"}}})
	stored.putProvider("rotated", kindOpenAI, providerRecord{Key: "old"})
	firstCatalog := newCatalog(stored.buildRegistry())
	stored.Foundry.SignIn.RefreshToken = "new"
	assertEqual(t, "catalog is unchanged after a new refresh token",
		firstCatalog.reloadProviders(stored.buildRegistry()) == firstCatalog, true)

	stored.putProvider("rotated", kindOpenAI, providerRecord{Key: "new"})
	stored.putProvider("east", kindFoundry, providerRecord{BaseURL: "https://b.example"})
	secondCatalog := firstCatalog.reloadProviders(stored.buildRegistry())
	for name, expected := range map[string]bool{"foundry": true, "same": true, "rotated": false, "east": false} {
		assertEqual(t, name+" retains its listing cache",
			secondCatalog.findCache(name) == firstCatalog.findCache(name), expected)
	}
	tokens := firstCatalog.providers.findByName("foundry").signInTokens()
	assertEqual(t, "token cache is shared", secondCatalog.providers.findByName("east").signInTokens() == tokens, true)

	stored.Foundry.SignIn.ID = "second"
	stored.removeProvider("same")
	thirdCatalog := secondCatalog.reloadProviders(stored.buildRegistry())
	assertEqual(t, "token cache is reused after the sign-in is replaced",
		thirdCatalog.providers.findByName("east").signInTokens() == tokens, false)
	assertEqual(t, "listing cache of the removed provider", thirdCatalog.findCache("same"), nil)
}

func TestListingFailsForInvalidProviderURL(t *testing.T) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			credential := environmentCredential{BaseURL: "localhost:11434", urlVariable: "ITS_URL"}
			_, failures := newCatalog(registry{credential.newProvider(k.name, k)}).collectListings(t.Context())
			assertContains(t, fmt.Sprint(failures), "correct or unset ITS_URL")
		})
	}
}

func TestSearchSortsStablyInPlace(t *testing.T) {
	var models []model
	for i := range 100 {
		limit := tokenLimit{Context: int64(i * 7 % 11)}
		models = append(models, model{Created: int64(i), PKS: modelMetadata{Limit: limit}})
	}
	expected := slices.DeleteFunc(slices.Clone(models), func(m model) bool { return m.PKS.Limit.Context < 2 })
	slices.SortStableFunc(expected, func(a, b model) int { return int(b.PKS.Limit.Context - a.PKS.Limit.Context) })
	assertEqual(t, "results", modelQuery{minContextLength: 2, sortOrder: "context"}.search(models), expected)
}
