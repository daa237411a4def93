package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file selects a provider and models for each capability. It does not access files, the network or the terminal
// directly.

// A providerSelector selects the bindings for one manifest from the options, the saved answers, the prompts and the
// defaults.
type providerSelector struct {
	providers               registry
	envProviders            []string // envProviders lists the hosted providers that can be pinned without registration.
	apps                    entraApps
	savedAnswers            toolAnswers
	executable              string           // executable is the program name from the command line, for use in hints.
	prompts                 selectionPrompts // prompts is nil in non-interactive mode.
	listModels              func(*provider) *listing
	printNote, printWarning func(line string)

	defaultProvider string // defaultProvider is the value of --provider NAME.
	// providerByCapability contains the --provider CAPABILITY=NAME values, by normalized ID.
	providerByCapability map[string]string
	requiredCapabilities map[string]bool   // requiredCapabilities is the set of --with values, as normalized IDs.
	modelByRole          map[string]string // modelByRole contains the --model ROLE=ID values, by normalized role.
	defaultModel         string            // defaultModel is the value of --model ID.

	newAnswers        toolAnswers // newAnswers contains the answers from this run's prompts, excluding option values.
	hasPrompted       bool
	restoredProviders []string // restoredProviders lists the providers selected by saved answers.
}

// selectionPrompts prompts the user for the choices that the options do not specify.
type selectionPrompts interface {
	confirmSavedAnswers(lines []string) (bool, error)
	confirmOptionalCapability(c capability, suggestion bool) (bool, error)
	promptProvider(c capability, candidates []binding, defaultIndex int) (index int, err error)
	promptModel(p *provider, role modelRole, suggestion string) (id string, err error)
}

// A binding contains the provider and models selected for a capability.
type binding struct {
	capability string // capability is the capability's ID.
	option     providerOption
	name       string            // name is the provider name as accepted by --provider.
	kind       *providerKind     // kind is the kind that the provider serves; openai may serve openai-compatible.
	provider   *provider         // provider and kind are nil for an app registration.
	models     map[string]string // The key is the normalized role.
}

// getProviderName returns the provider's registered name, regardless of the kind that it serves.
func (b binding) getProviderName() string {
	if b.provider == nil {
		return b.name
	}
	return b.provider.name
}

// describe formats the provider and its models, omitting roles that have no model yet.
func (b binding) describe() string {
	parts := []string{b.getProviderName()}
	for _, role := range b.option.listRoles() {
		if id := b.models[normalizeName(role.Role)]; id != "" {
			parts = append(parts, role.Role+"="+id)
		}
	}
	return strings.Join(parts, ", ")
}

// A capabilityChoice contains the selection state of one capability until the capability is bound.
type capabilityChoice struct {
	capability
	answerKey        string // answerKey is the key in toolAnswers.
	isRequired       bool   // isRequired is set if the manifest or an option requires the capability.
	explicitProvider string // explicitProvider is the name from --provider.
	candidates       []binding

	savedAnswer, newAnswer savedAnswer
	restoredBinding        *binding // restoredBinding is nil if the saved answers and options select no provider.
	isSavedAnswerAccepted  bool     // If set, the saved answers are final rather than prompt defaults.
}

// selectBindings returns a binding for each enabled capability of m. It validates the options and the providers before
// the first prompt.
func (s *providerSelector) selectBindings(m *manifest, options execOptions) ([]binding, error) {
	if err := s.parseOptions(options, m); err != nil {
		return nil, err
	}
	choices := s.buildChoices(m)
	if err := s.checkProviders(m, choices); err != nil {
		return nil, err
	}
	if err := s.applySavedAnswers(choices); err != nil {
		return nil, err
	}
	var bindings []binding
	s.newAnswers = toolAnswers{}
	for _, c := range choices {
		b, err := s.bindCapability(c)
		if err != nil {
			return nil, err
		}
		if b != nil {
			bindings = append(bindings, *b)
		}
		s.newAnswers[c.answerKey] = c.newAnswer
	}
	return bindings, nil
}

// parseProviderArg splits a --provider value at the last "=", because a provider name cannot contain "=".
func parseProviderArg(value string) (capability, name string) {
	separatorIndex := strings.LastIndexByte(value, '=')
	return value[:max(separatorIndex, 0)], canonicalizeProviderName(value[separatorIndex+1:])
}

func (s *providerSelector) parseOptions(options execOptions, m *manifest) error {
	s.requiredCapabilities = map[string]bool{}
	s.providerByCapability, s.modelByRole = map[string]string{}, map[string]string{}
	ids, roles := map[string]bool{}, map[string]bool{}
	for _, c := range m.Capabilities {
		ids[normalizeName(c.ID)] = true
		for _, o := range c.Providers {
			for _, model := range o.Models {
				roles[normalizeName(model.Role)] = true
			}
		}
	}
	newUnknownNameError := func(option, category, name string, validNames map[string]bool) error {
		nameList := cmp.Or(strings.Join(slices.Sorted(maps.Keys(validNames)), ", "), "none")
		return newUsageError(fmt.Sprintf("%s: the manifest has no %s %q", option, category, name),
			"valid values: "+formatExcerpt(nameList))
	}
	for _, id := range options.requiredCapabilities {
		if !ids[normalizeName(id)] {
			return newUnknownNameError("--with", "capability", id, ids)
		}
		s.requiredCapabilities[normalizeName(id)] = true
	}
	for _, providerArg := range options.providers {
		switch id, name := parseProviderArg(providerArg); {
		case id == "":
			s.defaultProvider = name
		case !ids[normalizeName(id)]:
			return newUnknownNameError("--provider", "capability", id, ids)
		default:
			s.providerByCapability[normalizeName(id)], s.requiredCapabilities[normalizeName(id)] = name, true
		}
	}
	for _, modelArg := range options.roleModels {
		role, id, hasRole := strings.Cut(modelArg, "=")
		switch {
		case !hasRole:
			s.defaultModel = modelArg
		case !roles[normalizeName(role)]:
			return newUnknownNameError("--model", "role", role, roles)
		default:
			s.modelByRole[normalizeName(role)] = strings.TrimSpace(id)
		}
	}
	return nil
}

func (s *providerSelector) buildChoices(m *manifest) (choices []*capabilityChoice) {
	idCounts := map[string]int{}
	for _, declared := range m.Capabilities {
		id := normalizeName(declared.ID)
		c := &capabilityChoice{capability: declared, answerKey: id}
		c.isRequired = declared.Required || s.requiredCapabilities[id]
		idCounts[id]++
		if idCounts[id] > 1 {
			c.answerKey = fmt.Sprint(id, "#", idCounts[id])
		}
		c.explicitProvider = cmp.Or(s.providerByCapability[id], s.defaultProvider)
		c.savedAnswer = s.savedAnswers[c.answerKey]
		c.candidates = s.findCandidates(declared, c.explicitProvider)
		choices = append(choices, c)
	}
	return choices
}

// findCandidates returns the bindings that could serve c, in manifest order and then in catalog order within each
// kind. providerName is a value of --provider, or "" for all providers.
func (s *providerSelector) findCandidates(c capability, providerName string) (candidates []binding) {
	for _, o := range c.Providers {
		acceptedKinds := o.listKinds()
		addCandidate := func(name string, k *providerKind, p *provider) {
			if providerName == "" || providerName == name {
				candidates = append(candidates, binding{capability: c.ID, option: o, name: name, kind: k, provider: p})
			}
		}
		if _, isStored := s.apps[normalizeEntraAlias(c.ID)]; isStored && o.isEntra() {
			addCandidate(entraKind, nil, nil)
		}
		for _, p := range s.providers {
			if slices.Contains(acceptedKinds, p.kind) {
				addCandidate(p.name, p.kind, p)
			}
		}
		// The kind "any" already matches this provider under its registered name, unless --provider specifies the
		// substitute name.
		acceptsSubstitute := findKind(o.Kind) == kindCompatible || o.isAny() && providerName != ""
		openAI := s.providers.findByKind(kindOpenAI)
		if acceptsSubstitute && openAI != nil && s.providers.findByName(kindCompatible.name) == nil {
			addCandidate(kindCompatible.name, kindCompatible, openAI)
		}
	}
	return candidates
}

func (s *providerSelector) checkProviders(m *manifest, choices []*capabilityChoice) error {
	for _, c := range choices {
		switch {
		case s.prompts == nil && c.isSavedProviderMissing() && (c.isRequired || c.savedAnswer.isEnabled()):
			return s.newMissingProviderError(c, c.savedAnswer.Provider, "--provider "+joinShellArguments(c.ID+"=NAME"))
		case len(c.candidates) > 0 || !c.isRequired:
		case c.explicitProvider != "" && !(c.explicitProvider == entraKind && c.supportsEntra()):
			message := fmt.Sprintf("capability %q is required, and does not support %s", c.ID,
				s.formatProviderName(c.explicitProvider))
			return newUnsupportedProviderError(message, c.capability)
		default:
			return s.newNoMatchError(c.capability)
		}
	}
	supportsDefaultProvider := func(c capability) bool { return len(s.findCandidates(c, s.defaultProvider)) > 0 }
	if s.defaultProvider == "" || slices.ContainsFunc(m.Capabilities, supportsDefaultProvider) {
		return nil
	}
	if i := slices.IndexFunc(m.Capabilities, capability.supportsEntra); i >= 0 && s.defaultProvider == entraKind {
		return s.newNoMatchError(m.Capabilities[i])
	}
	return newUnsupportedProviderError("no capability of this tool supports "+s.formatProviderName(s.defaultProvider),
		m.Capabilities...)
}

// formatProviderName returns name, followed by its kind if that differs, because manifests refer to providers by
// kind.
func (s *providerSelector) formatProviderName(name string) string {
	if p := s.providers.findByName(name); p != nil && p.name != p.kind.name {
		return formatLabel(p.name, "kind "+p.kind.name)
	}
	return name
}

func newUnsupportedProviderError(message string, capabilities ...capability) error {
	hints := []string{"supported kinds: " + formatSupportedKinds(capabilities...)}
	return newCommandError(message, append(hints, buildUnknownKindHints(capabilities...)...)...)
}

func buildUnknownKindHints(capabilities ...capability) []string {
	var unknownKinds []string
	for _, c := range capabilities {
		for _, o := range c.Providers {
			if len(o.listKinds()) == 0 && !o.isEntra() {
				unknownKinds = append(unknownKinds, fmt.Sprintf("%q", o.Kind))
			}
		}
	}
	if unknownKinds == nil {
		return nil
	}
	kindList := formatExcerpt(strings.Join(removeDuplicates(unknownKinds), " or "))
	return []string{"unknown provider kind " + kindList + "; " + formatManifestKinds()}
}

func formatManifestKinds() string { return formatKnownKinds() + ", " + anyKind }

func formatSupportedKinds(capabilities ...capability) string {
	names := map[string]bool{}
	for _, c := range capabilities {
		for _, o := range c.Providers {
			names[normalizeName(o.Kind)] = true
		}
	}
	return cmp.Or(formatExcerpt(strings.Join(slices.Sorted(maps.Keys(names)), ", ")), "nothing")
}

func (s *providerSelector) newNoMatchError(c capability) error {
	var supportedKinds []*providerKind
	for _, o := range c.Providers {
		supportedKinds = append(supportedKinds, o.listKinds()...)
	}
	hints := removeDuplicates(s.providers.listRegistrationHints(supportedKinds...))
	if slices.ContainsFunc(c.Providers, providerOption.isAny) {
		hints = slices.Insert(hints, 0, "pks providers add NAME, such as ollama or openrouter")
	}
	if c.supportsEntra() {
		hints = append(hints, formatEntraAppHint(cmp.Or(normalizeEntraAlias(c.ID), "ALIAS")))
	} else if len(c.Providers) == 0 {
		hints = []string{formatManifestKinds()}
	}
	hints = append(hints, buildUnknownKindHints(c)...)
	if len(s.providers) > 0 && s.providers[0].isEcho {
		hints = append(hints,
			"remove --echo, which disables all registered providers and provides only "+kindCompatible.name)
	}
	message := c.ID + ": no registered provider matches this capability, which supports " + formatSupportedKinds(c)
	return newNotRegisteredError(message, hints)
}

// findSavedIndex returns the index of the saved provider in c.candidates, or -1.
func (c *capabilityChoice) findSavedIndex() (index int) {
	index = -1
	for i, matchCount := 0, 0; i < len(c.candidates) && matchCount <= c.savedAnswer.OptionIndex; i++ {
		if c.candidates[i].getProviderName() == c.savedAnswer.Provider {
			index, matchCount = i, matchCount+1
		}
	}
	return index
}

func (c *capabilityChoice) isSavedProviderMissing() bool {
	return c.explicitProvider == "" && c.savedAnswer.Provider != "" && c.findSavedIndex() < 0
}

// newMissingProviderError reports that the saved provider name is unavailable. option is the command line option that
// would replace the saved answer.
func (s *providerSelector) newMissingProviderError(c *capabilityChoice, name, option string) error {
	reason := "is no longer supported by the tool"
	hints := []string{
		"to select a provider again, run the command in a terminal, or add " + option,
		"to delete the saved answers: " + formatForgetHint(s.executable),
	}
	switch {
	case name == entraKind && c.supportsEntra():
		reason, hints = "is no longer stored", append(hints, formatEntraAppHint(normalizeEntraAlias(c.ID)))
	case name != entraKind && s.providers.findByName(name) == nil:
		hint := cmp.Or(formatRegistrationHint(name), "pks providers add "+joinShellArguments(name)+" --base-url URL")
		reason, hints = "is no longer registered", append(hints, "to register the provider again: "+hint)
	}
	return newCommandError(fmt.Sprintf("%s: the saved provider %s %s", c.ID, formatExcerpt(name), reason), hints...)
}

// applySavedAnswers accepts the saved answers of choices, unless the user declines them.
func (s *providerSelector) applySavedAnswers(choices []*capabilityChoice) error {
	var lines []string
	var answered []*capabilityChoice
	for _, c := range choices {
		if summary := s.restoreChoice(c); summary != "" {
			lines, answered = append(lines, c.ID+": "+summary), append(answered, c)
		}
	}
	if len(answered) == 0 {
		return nil
	}
	if s.prompts == nil {
		s.printNote("using the saved answers (" + formatForgetHint(s.executable) + " deletes them)")
	} else if accepted, err := s.prompts.confirmSavedAnswers(lines); !accepted || err != nil {
		return err
	}
	for _, c := range answered {
		c.isSavedAnswerAccepted = true
	}
	return nil
}

// restoreChoice applies the saved answers to c and returns a summary. It returns "" if the options override all saved
// answers.
func (s *providerSelector) restoreChoice(c *capabilityChoice) (summary string) {
	usesSavedAnswer := !c.isRequired
	isProviderUndecided := c.explicitProvider == "" && c.savedAnswer.Provider == "" &&
		(s.prompts != nil || len(c.candidates) == 0)
	switch {
	case c.explicitProvider != "" && len(c.candidates) == 0, !c.isRequired && c.savedAnswer.Enabled == nil:
		return ""
	case !c.isRequired && !c.savedAnswer.isEnabled():
		return "skipped"
	case c.isSavedProviderMissing():
		return c.savedAnswer.Provider + " is unavailable, so pks prompts for a provider"
	case isProviderUndecided && usesSavedAnswer:
		return "enabled"
	case isProviderUndecided:
		return ""
	}
	b := c.candidates[max(c.findSavedIndex(), 0)]
	b.models = map[string]string{}
	for _, role := range b.option.listRoles() {
		name := normalizeName(role.Role)
		explicitModel, savedModel := s.getExplicitModel(role), c.savedAnswer.Models[b.getProviderName()][name]
		b.models[name] = cmp.Or(explicitModel, savedModel)
		usesSavedAnswer = usesSavedAnswer || explicitModel == "" && savedModel != ""
	}
	if !usesSavedAnswer && (c.explicitProvider != "" || c.savedAnswer.Provider == "") {
		return ""
	}
	c.restoredBinding = &b
	return b.describe()
}

// bindCapability returns the binding for c, or nil if c is optional and skipped.
func (s *providerSelector) bindCapability(c *capabilityChoice) (*binding, error) {
	if c.explicitProvider != "" && len(c.candidates) == 0 {
		s.printNote(c.ID + ": skipped, because it does not support " + c.explicitProvider)
		return nil, nil
	}
	if isEnabled, err := s.shouldEnable(c); !isEnabled || err != nil {
		return nil, err
	}
	if len(c.candidates) == 0 {
		s.printNote(formatErrorWithHints(s.newNoMatchError(c.capability)) + "; continuing without this capability")
		return nil, nil
	}
	b, err := s.chooseProvider(c)
	if err != nil {
		return nil, err
	}
	if b.provider != nil && b.provider.err != nil {
		return nil, b.provider.err
	}
	if b.provider != nil && c.isRestored() && c.savedAnswer.Provider == b.provider.name {
		s.restoredProviders = append(s.restoredProviders, b.provider.name)
	}
	b.models = map[string]string{}
	for _, role := range b.option.listRoles() {
		if b.models[normalizeName(role.Role)], err = s.chooseModel(c, b, role); err != nil {
			return nil, err
		}
	}
	isAlreadyShown := s.prompts != nil && c.isRestored() && c.restoredBinding.describe() == b.describe()
	if !isAlreadyShown {
		s.printNote(c.ID + ": using " + b.describe())
	}
	if len(b.option.Env) == 0 {
		s.printWarning(fmt.Sprintf(`%s: the manifest sets no variable for %s; define variables in its "env" field`,
			c.ID, b.name))
	}
	return &b, nil
}

func (c *capabilityChoice) isRestored() bool {
	return c.isSavedAnswerAccepted && c.restoredBinding != nil
}

func (s *providerSelector) shouldEnable(c *capabilityChoice) (bool, error) {
	switch {
	case c.isRequired, c.isSavedAnswerAccepted && c.savedAnswer.isEnabled():
		return true, nil
	case s.prompts == nil:
		s.printNote(c.ID + ": skipped, because it is optional (--with " + joinShellArguments(c.ID) + " enables it)")
		return false, nil
	case c.isSavedAnswerAccepted:
		return false, nil
	}
	isEnabled, err := s.prompts.confirmOptionalCapability(c.capability, c.savedAnswer.isEnabled())
	c.newAnswer.Enabled, s.hasPrompted = &isEnabled, true
	return isEnabled, err
}

func (s *providerSelector) chooseProvider(c *capabilityChoice) (b binding, err error) {
	index := max(c.findSavedIndex(), 0)
	if c.explicitProvider != "" || c.isRestored() || s.prompts == nil {
		return c.candidates[index], nil
	}
	// If the saved provider is missing, prompt even when there is only one candidate.
	if len(c.candidates) > 1 || c.isSavedProviderMissing() {
		s.hasPrompted = true
		if index, err = s.prompts.promptProvider(c.capability, c.candidates, index); err != nil {
			return b, err
		}
	}
	b = c.candidates[index]
	c.newAnswer.Provider = b.getProviderName()
	for _, candidate := range c.candidates[:index] {
		if candidate.getProviderName() == b.getProviderName() {
			c.newAnswer.OptionIndex++
		}
	}
	return b, nil
}

func (s *providerSelector) getExplicitModel(role modelRole) string {
	return cmp.Or(s.modelByRole[normalizeName(role.Role)], s.defaultModel)
}

func (s *providerSelector) chooseModel(c *capabilityChoice, b binding, role modelRole) (id string, err error) {
	p, name := b.provider, normalizeName(role.Role)
	if explicitModel := s.getExplicitModel(role); explicitModel != "" {
		return explicitModel, nil
	}
	id = c.savedAnswer.Models[b.getProviderName()][name]
	// If the pinned provider is missing, requests for this model would be routed to the capability's provider.
	if slices.Contains(c.savedAnswer.PinnedModels, id) && !s.canBePinned(parseProviderPrefix(id)) {
		missingErr := s.newMissingProviderError(c, parseProviderPrefix(id),
			"--model "+joinShellArguments(role.Role+"=ID"))
		if s.prompts == nil {
			return "", missingErr
		}
		s.printWarning(missingErr.Error())
		id = ""
	}
	if id != "" && c.isRestored() {
		return id, nil
	}
	if id == "" {
		id = s.suggestModel(b, role)
	}
	if s.prompts != nil {
		if id, err = s.prompts.promptModel(p, role, id); err != nil {
			return "", err
		}
		s.hasPrompted = true
		c.newAnswer.setModel(b.getProviderName(), name, id)
		prefix := parseProviderPrefix(id)
		if p != nil && prefix != p.name && s.canBePinned(prefix) && s.listModels(p).findModelOrVariant(id) == nil {
			c.newAnswer.PinnedModels = append(c.newAnswer.PinnedModels, id)
		}
	}
	if id != "" {
		return id, nil
	}
	hints := []string{"add --model " + joinShellArguments(role.Role+"=ID") + " before EXECUTABLE"}
	if p != nil {
		hints = append(hints, "pks models --provider "+p.name)
	}
	if p != nil && role.isTextRole() {
		hints = append(hints, "pks providers select "+p.name+" --default ID")
	}
	const errorFormat = "%s: no model is selected for role %q, and %s has no default model for that role"
	return "", newCommandError(fmt.Sprintf(errorFormat, b.capability, role.Role, b.name), hints...)
}

func (s *providerSelector) canBePinned(name string) bool {
	return s.providers.findByName(name) != nil || slices.Contains(s.envProviders, name)
}
