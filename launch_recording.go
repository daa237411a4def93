package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// This file saves the providers and rules of a run under --record, and restores them under --replay.

// A recordedRun contains the data that --replay uses instead of the store and the providers' model listings.
// recordedRunsDir contains one recordedRun for each value of selectionOptions.
type recordedRun struct {
	Version int              `json:"version"`
	Options selectionOptions `json:"options"`
	Run     runDescription   `json:"run"`
	// Targets maps each model name in the rules to PROVIDER/ID.
	Targets map[string]string `json:"targets,omitempty"`
	// Models contains each provider's listing, if it was available.
	Models map[string][]recordedModel `json:"models,omitempty"`
	// Answers contains the answers to the prompts of pks exec.
	Answers toolAnswers `json:"answers,omitempty"`
}

// A recordedModel is a catalog entry with the price and limits that the recorded run served.
type recordedModel struct {
	model
	IsTextOnly bool `json:"text_only,omitzero"`
}

// selectionOptions are the options that determine a run's providers and variables.
type selectionOptions struct {
	Command    string   `json:"command,omitempty"`
	Tool       string   `json:"tool,omitempty"`
	ModelRules []string `json:"model_rules,omitempty"`
	Providers  []string `json:"providers,omitempty"`
	RoutesSDKs bool     `json:"route,omitzero"`
	Echo       bool     `json:"echo,omitzero"`
}

func (run recordedRun) isValid() bool {
	return len(run.Run.Providers) > 0 &&
		!slices.ContainsFunc(run.Run.Providers, func(p providerDescription) bool { return findKind(p.Kind) == nil })
}

func newSelectionOptions(options gatewayOptions, rules modelRules) selectionOptions {
	selection := selectionOptions{
		Command: options.commandName, Tool: options.toolName, RoutesSDKs: options.routesSDKs, Echo: options.echo,
	}
	for _, rule := range rules {
		var names []string
		for _, c := range rule.candidates {
			names = append(names, normalizeName(c.name))
		}
		selection.ModelRules = append(selection.ModelRules,
			strings.TrimPrefix(rule.pattern+"="+strings.Join(names, ","), "="))
	}
	providerNames := options.providerNames
	if providerNames == nil && options.toolName == "" {
		providerNames = splitList(getenv(providerVariable))
	}
	for _, name := range providerNames {
		selection.Providers = append(selection.Providers, canonicalizeProviderName(name))
	}
	return selection
}

func (o selectionOptions) formatFileName() string {
	return recordedRunsDir + "/" + computeDigest(marshalJSON(o)) + ".json"
}

// computeSimilarity returns a score for the options that are equal in other and o. Each option has a greater weight
// than all subsequent options combined.
func (o selectionOptions) computeSimilarity(other selectionOptions) (score int) {
	for _, isEqual := range []bool{
		slices.Equal(o.ModelRules, other.ModelRules), o.Command == other.Command, o.Tool == other.Tool,
		slices.Equal(o.Providers, other.Providers), o.RoutesSDKs == other.RoutesSDKs,
	} {
		if score *= 2; isEqual {
			score++
		}
	}
	return score
}

// loadRecordedRun returns the run in directory that was recorded with selection, or else the most similar run. With a
// similar run, an unrecorded request fails with an error that describes the difference.
func loadRecordedRun(directory *recordingDirectory, selection selectionOptions) (*recordedRun, error) {
	if run, err := directory.readFile[recordedRun](selection.formatFileName()); err != fs.ErrNotExist {
		return &run, err
	}
	var bestMatch *recordedRun
	for _, name := range directory.listFiles(recordedRunsDir) {
		run, err := directory.readFile[recordedRun](name)
		if err != nil {
			return nil, err
		}
		if bestMatch == nil ||
			selection.computeSimilarity(run.Options) > selection.computeSimilarity(bestMatch.Options) {
			bestMatch = &run
		}
	}
	if bestMatch == nil {
		return nil, newCommandError(directory.path+" contains no recorded run",
			"record a run with --record "+joinShellArguments(directory.path))
	}
	return bestMatch, nil
}

// loadReplayedProviders returns the providers of the recorded run, with the rules of options bound to them.
func loadReplayedProviders(options gatewayOptions, rules modelRules) (*providerSet, error) {
	directory, err := openRecordingDirectory(options.replayDir, true)
	if err != nil {
		return nil, err
	}
	selection := newSelectionOptions(options, rules)
	run, err := loadRecordedRun(directory, selection)
	if err != nil {
		return nil, err
	}
	var providers registry
	for _, description := range run.Run.Providers {
		providers = append(providers, newReplayedProvider(description, run.Models[description.Name]))
	}
	s := &providerSet{
		catalog: newCatalog(providers), rules: rules, hasFixedProviders: run.Run.HasFixedProviders,
		replayedRun: run, recorder: newRecorder(directory, true, selection.ModelRules),
	}
	for _, rule := range rules {
		for _, c := range rule.candidates {
			name := cmp.Or(run.Targets[normalizeName(c.name)], c.name)
			c.target = s.catalog.lookupModel(context.Background(), name, nil).target
			c.provider = cmp.Or(c.provider, providers[0])
		}
	}
	rules.setContextLength(options.contextLength)
	return s, nil
}

// A replayedBackend lists the recorded models. Its other methods never send a request to the upstream service.
type replayedBackend struct {
	backend
	models []model
}

func (b replayedBackend) listModels(context.Context) ([]model, error) { return b.models, nil }

func newReplayedProvider(description providerDescription, recordedModels []recordedModel) *provider {
	var models []model
	for _, m := range recordedModels {
		if perMillion := m.PKS.Price; perMillion != (displayPrice{}) {
			m.price = listedPrice{
				Prompt: []byte(perMillion.Input + "e-6"), Completion: []byte(perMillion.Output + "e-6"),
			}.toPrice()
		}
		m.isTextOnly = m.IsTextOnly
		models = append(models, m.model)
	}
	// A parent run's provider is also constructed from only a description.
	var run parentRun
	run.Providers = []providerDescription{description}
	run.initRouter(&url.URL{Scheme: "http", Host: "replay.invalid"}, "")
	p := run.newProvider(description, findKind(description.Kind), nil)
	p.parent, p.backend = nil, replayedBackend{p.backend, models}
	return p
}

// startRecording returns the recorder for --record, and saves the description of the run of config.
func startRecording(options gatewayOptions, config gatewayConfig) (*recorder, error) {
	directory, err := openRecordingDirectory(options.recordDir, false)
	if err != nil {
		return nil, err
	}
	selection := newSelectionOptions(options, config.rules)
	name := selection.formatFileName()
	previous, err := directory.readFile[recordedRun](name)
	isNew := err == fs.ErrNotExist
	if err != nil && !isNew {
		return nil, err
	}
	rec, run := newRecorder(directory, false, selection.ModelRules), describeRecordedRun(selection, config)
	run.Answers = options.toolAnswers
	maps.Copy(run.Models, previous.Models)
	saveRun := func() error {
		err := directory.writeFile(run, func(temporaryName string) error {
			return directory.root.Rename(temporaryName, name)
		})
		if err != nil {
			message := fmt.Sprintf("cannot write to %s: %v", directory.path, unwrapCause(err))
			return newCommandError(message, "set --record to a writable directory")
		}
		return nil
	}
	// An existing run description is updated only together with a response, so that a run with no new response produces
	// no diff. The description of a killed run has no model listings, so the next run adds them.
	rec.onClose = func() {
		if previous.Models == nil || rec.savedCount.Load() > 0 {
			run.addListings(config.catalog)
			if err := saveRun(); err != nil {
				rec.recordFailure("", err.Error())
			}
		}
	}
	if isNew { // Save now, so that the responses of a killed run can also be replayed.
		return rec, saveRun()
	}
	return rec, nil
}

func describeRecordedRun(selection selectionOptions, config gatewayConfig) recordedRun {
	run := recordedRun{
		Version: recordingVersion, Options: selection, Targets: map[string]string{},
		Models: map[string][]recordedModel{},
		Run:    runDescription{IsRoutingEnabled: config.sdksUseRouters, HasFixedProviders: config.hasFixedProviders},
	}
	for _, p := range config.catalog.providers {
		run.Run.Providers = append(run.Run.Providers, p.buildDescription())
	}
	for _, rule := range config.rules {
		for _, c := range rule.candidates {
			run.Targets[normalizeName(c.name)] = c.target.String()
		}
	}
	return run
}

// addListings saves each model listing that is available without a password prompt or a long delay.
func (run *recordedRun) addListings(c *catalog) {
	const maxWait = 3 * time.Second
	ctx, cancel := withTimeout(context.Background(), maxWait)
	defer cancel()
	caches := slices.DeleteFunc(slices.Clone(c.caches), func(cache *listingCache) bool {
		return cache.provider.keyCommand != nil && !cache.provider.keyCommand.hasCachedKey()
	})
	for _, cache := range caches {
		cache.refreshIfDue()
	}
	for _, cache := range caches {
		if listed := cache.getListing(ctx); listed.err == nil {
			p := cache.provider
			createdByID := map[string]int64{}
			for _, previous := range run.Models[p.name] {
				createdByID[previous.ID] = previous.Created
			}
			var entries, redacted []recordedModel
			for _, m := range p.addModelDetails(listed.models...) {
				entry := c.buildDisplayEntry(target{p, m.ID, &m}, nil)
				entry.PKS.Route = "" // Route depends on the other providers' listings.
				// llama.cpp reports the current time, which would change the file with every recording.
				entry.Created = cmp.Or(createdByID[m.ID], m.Created)
				entries = append(entries, recordedModel{entry, m.isTextOnly})
			}
			json.Unmarshal(marshalRedacted(entries), &redacted)
			run.Models[p.name] = redacted
		}
	}
}

// formatToolName identifies the tool of pks exec in a recording, regardless of its directory and operating system.
func formatToolName(executable string) string {
	return strings.TrimSuffix(filepath.Base(executable), ".exe")
}

// getAnswers returns the recorded answers of the tool, which replace its saved answers.
func (run *recordedRun) getAnswers(toolName string) toolAnswers {
	if run.Options.Tool != toolName {
		return nil
	}
	return run.Answers
}

// mergeAnswers returns the answers that selected the bindings: the saved answers, updated by this run's prompts.
func (s *providerSelector) mergeAnswers() toolAnswers {
	file := answersFile{Tools: map[string]toolAnswers{}}
	file.merge("", s.savedAnswers)
	file.merge("", s.newAnswers)
	return file.Tools[""]
}

// checkRecordable rejects --record and --replay for a tool that calls a provider directly.
func checkRecordable(bindings []binding, options gatewayOptions) error {
	for _, b := range bindings {
		if options.recordDir+options.replayDir != "" && b.provider != nil && b.bypassesProxy() {
			return newCommandError("the tool calls "+b.provider.name+
				" directly, so its requests cannot be recorded or replayed",
				"change the tool's manifest to use {gateway:endpoint} and {gateway:token}")
		}
	}
	return nil
}
