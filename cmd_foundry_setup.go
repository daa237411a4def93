package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file implements the selection of a Foundry subscription, resource and models for pks foundry init and pks
// foundry select.

// A foundrySetup updates foundrySelection from options, prompts or defaults. It does not write to the store.
type foundrySetup struct {
	call      *invocation
	prompter  *prompter // nil in non-interactive mode
	tokens    *tokenSource
	selection foundrySelection

	isNewResource   bool
	resourceListing *task[[]deployment] // deployments listed by the resource; nil until first use
	accessErr       error               // the access error for the resource or some of its services
}

func (f *foundrySetup) newResourceProvider() *provider {
	return newFoundryProvider(f.selection, f.tokens)
}

func (f *foundrySetup) hasResourceOptions() bool {
	return slices.ContainsFunc([]string{"--subscription", "--resource", "--endpoint"}, f.call.hasOption)
}

func (f *foundrySetup) hasModelOptions() bool {
	return slices.ContainsFunc([]string{"--enable", "--default", "--decision"}, f.call.hasOption)
}

// updateSelection implements pks foundry select. Each option changes one setting. Without options, it prompts
// for all settings.
func (f *foundrySetup) updateSelection() error {
	hasModelOptions := f.hasModelOptions()
	shouldPromptAll := !f.hasResourceOptions() && !hasModelOptions && !f.call.foundry.fetchKey
	if f.hasResourceOptions() || shouldPromptAll && f.prompter != nil && f.selection.SubscriptionID != "" {
		if err := f.chooseResource(); err != nil {
			return err
		}
	}
	if f.isNewResource {
		if err := f.checkAccess(); err != nil {
			return err
		}
	}
	if !shouldPromptAll && !f.isNewResource || hasModelOptions {
		f.prompter = nil
	}
	if shouldPromptAll || hasModelOptions || f.isNewResource {
		if err := f.chooseModels(); err != nil {
			return err
		}
	}
	if f.call.foundry.fetchKey {
		return f.fetchKey()
	}
	return nil
}

func (f *foundrySetup) chooseResource() error {
	if f.call.foundry.endpoint != "" {
		endpoint, err := parseResourceEndpoint(f.call.foundry.endpoint)
		f.setResource(foundrySelection{Endpoint: endpoint})
		return err
	}
	selectedSubscription, err := f.chooseSubscription()
	if err != nil {
		return err
	}
	stopProgress := showProgressLabel("Listing resources")
	accounts, err := fetchAzureAccounts(f.tokens, selectedSubscription.SubscriptionID)
	stopProgress()
	if err != nil {
		return f.wrapListError("resources", err)
	}
	requested := f.call.foundry.resource
	// In non-interactive mode, Foundry resources take precedence over older Azure OpenAI resources.
	if f.prompter == nil && requested == "" && slices.ContainsFunc(accounts, azureAccount.isFoundry) {
		accounts = slices.DeleteFunc(accounts, func(a azureAccount) bool { return !a.isFoundry() })
	}
	var items []menuItem
	for _, a := range accounts {
		items = append(items, menuItem{a.Name, a.Location})
	}
	matchesName := func(i int, name string) bool { return strings.EqualFold(accounts[i].Name, name) }
	i, err := f.selectItem("resource", items, requested, f.selection.ResourceName, matchesName)
	if err != nil {
		return err
	}
	endpoint := strings.TrimRight(accounts[i].selectEndpoint(f.tokens.cloud), "/")
	if err := validateAzureURL(endpoint); err != nil && endpoint != "" {
		return newCommandError(fmt.Sprintf("the endpoint of %s cannot be used: %v", accounts[i].Name, err),
			f.formatEndpointHint())
	}
	f.setResource(foundrySelection{
		SubscriptionID: selectedSubscription.SubscriptionID, SubscriptionName: selectedSubscription.DisplayName,
		ResourceID: accounts[i].ID, ResourceName: accounts[i].Name, Endpoint: endpoint,
	})
	return nil
}

// setResource replaces f.selection with next. It retains the models and the key only if the resource is unchanged.
func (f *foundrySetup) setResource(next foundrySelection) {
	previous := f.selection
	hasBothIDs := previous.ResourceID != "" && next.ResourceID != ""
	f.isNewResource = previous.Endpoint != next.Endpoint ||
		hasBothIDs && !strings.EqualFold(previous.ResourceID, next.ResourceID)
	if !f.isNewResource {
		next.ResourceKey = previous.ResourceKey
		next.Enabled, next.Default, next.Decision = previous.Enabled, previous.Default, previous.Decision
	}
	f.selection = next
}

// formatSignInCommand returns a command line that signs in again, whether or not a sign-in is stored.
func (f *foundrySetup) formatSignInCommand() string {
	s := f.tokens.currentSignIn()
	return s.formatInitCommand(s.Tenant)
}

func (f *foundrySetup) formatEndpointHint() string {
	return "or specify the resource's URL: " + f.formatSignInCommand() + " --endpoint URL"
}

func (f *foundrySetup) wrapListError(itemType string, err error) error {
	if errors.Is(err, errSignInExpired) {
		return err
	}
	return newCommandError(fmt.Sprintf("cannot list the %s: %v", itemType, err),
		append(getErrorHints(err), f.formatEndpointHint())...)
}

// selectItem returns the index of the item that matches requested (the value of the option named itemType), or of the
// only item. If several items match, it prompts the user.
func (f *foundrySetup) selectItem(
	itemType string, items []menuItem, requested, current string, matchesName func(i int, name string) bool,
) (int, error) {
	var matches []int
	var labels []string
	defaultChoice := 0
	for i, item := range items {
		if requested == "" || matchesName(i, requested) {
			matches = append(matches, i)
		}
		if matchesName(i, current) {
			defaultChoice = i
		}
		labels = append(labels, formatLabel(item.name, item.detail))
	}
	message := fmt.Sprintf("several %ss are available:", itemType)
	switch {
	case len(items) == 0:
		return 0, newCommandError(fmt.Sprintf("no Foundry %s is accessible to this sign-in", itemType),
			"check the tenant (--tenant), and that the account has the Reader role", f.formatEndpointHint())
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) == 0:
		message = fmt.Sprintf("%s %q not found; available:", itemType, requested)
	case f.prompter != nil:
		return f.prompter.promptChoice("Which "+itemType+"?", items, defaultChoice)
	}
	return 0, &commandError{
		exitCode: exitFailure, message: message, details: labels,
		hints: []string{"select one of the listed values with --" + itemType},
	}
}

func (f *foundrySetup) fetchKey() (err error) {
	if f.selection.ResourceID == "" {
		return newCommandError("the key cannot be fetched for a resource that is identified only by its endpoint",
			"pks foundry select --resource NAME --fetch-key")
	}
	if err := f.tokens.ensureToken(f.tokens.cloud.armScope()); err != nil {
		return err
	}
	defer showProgressLabel("Fetching the resource key")()
	f.selection.ResourceKey, err = fetchResourceKey(f.tokens, f.selection.ResourceID)
	if err != nil {
		return newCommandError("cannot fetch the resource key, so nothing was changed: "+err.Error(),
			"--fetch-key requires a role that can list keys, and a resource with key authentication enabled")
	}
	return nil
}

// The following functions select the subscription, which determines the tenant. An ARM token is valid for one tenant,
// and a guest user's subscriptions are in other tenants.

func (f *foundrySetup) chooseSubscription() (subscription, error) {
	if err := f.tokens.ensureToken(f.tokens.cloud.armScope()); err != nil {
		return subscription{}, f.wrapListError("subscriptions", err)
	}
	requested := f.call.foundry.subscription
	if f.selection.SubscriptionID != "" && f.call.foundry.resource != "" && requested == "" {
		return subscription{SubscriptionID: f.selection.SubscriptionID, DisplayName: f.selection.SubscriptionName}, nil
	}
	stopProgress := showProgressLabel("Listing subscriptions")
	subscriptions, err := fetchSubscriptions(f.tokens)
	stopProgress()
	if err != nil {
		return subscription{}, f.wrapListError("subscriptions", err)
	}

	s, homeSubscriptionCount := f.tokens.currentSignIn(), len(subscriptions)
	canSearchTenants := s.isUserAccount() && !f.tokens.isStored
	canSwitchTenant := canSearchTenants && s.hasNoSpecificTenant()
	isRequested := func(sub subscription) bool { return requested == "" || sub.matchesName(requested) }
	// In non-interactive mode, other tenants are searched only if the home tenant has no match.
	if canSearchTenants && !slices.ContainsFunc(subscriptions, isRequested) || canSwitchTenant && f.prompter != nil {
		otherSubscriptions := f.listOtherTenantSubscriptions(subscriptions)
		if canSwitchTenant {
			subscriptions = append(subscriptions, otherSubscriptions...)
		} else if i := slices.IndexFunc(otherSubscriptions, isRequested); i >= 0 {
			name, ownerTenant := otherSubscriptions[i].DisplayName, otherSubscriptions[i].TenantID
			message := fmt.Sprintf("the subscription %s is in the tenant %s, not in %s", name, ownerTenant, s.Tenant)
			return subscription{}, newCommandError(message, s.formatInitCommand(ownerTenant))
		}
	}

	var items []menuItem
	for _, sub := range subscriptions {
		items = append(items, menuItem{sub.DisplayName, sub.SubscriptionID})
	}
	matchesName := func(i int, name string) bool { return subscriptions[i].matchesName(name) }
	i, err := f.selectItem("subscription", items, requested, f.selection.SubscriptionID, matchesName)
	if err != nil {
		return subscription{}, err
	}
	ownerTenant := subscriptions[i].TenantID
	if canSwitchTenant && validateTenant(ownerTenant) == nil && !strings.EqualFold(ownerTenant, s.DefaultTenant) {
		f.tokens.switchTenant(ownerTenant)
		// A subscription that is delegated to the home tenant is listed there, but the user may have no account in
		// ownerTenant.
		_, err := f.tokens.getToken(context.Background(), f.tokens.cloud.armScope())
		if err != nil && i < homeSubscriptionCount {
			f.tokens.switchTenant(s.Tenant)
		}
	}
	return subscriptions[i], nil
}

// listOtherTenantSubscriptions returns the subscriptions in the user's other tenants. It prints a warning for each
// tenant whose listing fails.
func (f *foundrySetup) listOtherTenantSubscriptions(
	homeSubscriptions []subscription,
) (otherSubscriptions []subscription) {
	defer showProgressLabel("Searching other tenants")()
	s := f.tokens.currentSignIn()
	defer f.tokens.switchTenant(s.Tenant)
	tenants, _ := fetchTenants(f.tokens) // If fetchTenants fails, no other tenant is searched.
	for _, t := range tenants {
		isInTenant := func(sub subscription) bool { return sub.TenantID == t.TenantID }
		if strings.EqualFold(t.TenantID, cmp.Or(s.Tenant, s.DefaultTenant)) ||
			slices.ContainsFunc(homeSubscriptions, isInTenant) {
			continue
		}
		f.tokens.switchTenant(t.TenantID)
		tenantSubscriptions, err := fetchSubscriptions(f.tokens)
		if err != nil {
			warnf("the tenant %s was skipped: %v (%s)",
				formatLabel(t.TenantID, t.DisplayName), err, s.formatInitCommand(t.TenantID))
		}
		if _, isOutage := errors.AsType[transientTokenError](err); isOutage {
			break
		}
		for _, sub := range tenantSubscriptions {
			hasSameID := func(existing subscription) bool { return existing.SubscriptionID == sub.SubscriptionID }
			if !slices.ContainsFunc(slices.Concat(homeSubscriptions, otherSubscriptions), hasSameID) {
				sub.TenantID = t.TenantID
				otherSubscriptions = append(otherSubscriptions, sub)
			}
		}
	}
	return otherSubscriptions
}

// printSummary prints outcome and the stored selection, followed by a warning if f.accessErr is set.
func (f *foundrySetup) printSummary(outcome string) {
	infof("%s %s", outcome, f.selection.formatSummary())
	if f.accessErr != nil {
		warnf("%s", formatErrorWithHints(f.accessErr))
	}
}

// The following functions select the enabled deployments and assign their roles.

// listDeployments queries ARM first, because only its listing is guaranteed to be complete. It falls back to the
// resource's listing.
func (f *foundrySetup) listDeployments() (deployments []deployment, err error) {
	defer showProgressLabel("Listing deployments")()
	if f.selection.ResourceID != "" {
		deployments, err = fetchARMDeployments(context.Background(), f.tokens, f.selection.ResourceID)
		if err == nil {
			return deployments, nil
		}
	}
	deployments, resourceErr := f.listResourceDeployments()
	if resourceErr != nil {
		return nil, cmp.Or(err, resourceErr)
	}
	return deployments, nil
}

func (f *foundrySetup) listResourceDeployments() ([]deployment, error) {
	if f.resourceListing == nil {
		f.resourceListing = startTask(func() ([]deployment, error) {
			ctx, cancel := withTimeout(context.Background(), listingTimeout)
			defer cancel()
			return fetchResourceDeployments(ctx, f.newResourceProvider())
		})
	}
	return f.resourceListing.wait(context.Background())
}

func (f *foundrySetup) chooseModels() error {
	deployments, listErr := f.listDeployments()
	if errors.Is(listErr, errSignInExpired) {
		return listErr
	}
	if listErr != nil && f.accessErr == nil {
		warnf("the deployments cannot be listed, so model names are not validated: %v", listErr)
	} else if listErr == nil && len(deployments) == 0 {
		infof("this resource has no deployments; Speech does not require a deployment")
	}
	if f.isNewResource {
		f.selection.Enabled = listDeploymentNames(deployments)
	}
	if len(deployments) > 0 {
		deployments = f.addCapabilities(deployments)
	}
	if f.prompter != nil && len(deployments) > 0 {
		return f.promptForModels(deployments)
	}
	return f.applyModelOptions(deployments, listErr == nil)
}

func (f *foundrySetup) addCapabilities(deployments []deployment) []deployment {
	defer showProgressLabel("Listing models")()
	ctx, cancel := withTimeout(context.Background(), listingTimeout)
	defer cancel()
	// If fetchAzureBaseModels fails, capabilities are derived from ARM and the model names.
	availableModels, _ := fetchAzureBaseModels(ctx, f.newResourceProvider())
	return mergeCapabilities(deployments, availableModels)
}

func listDeploymentNames(deployments []deployment) (names []string) {
	for _, d := range deployments {
		names = append(names, d.name)
	}
	return names
}

// A deploymentList resolves user-supplied names to deployment names, case-insensitively.
type deploymentList struct {
	names    []string
	isListed bool // false if listing failed, in which case any name is accepted
}

func (l deploymentList) resolveName(name string) (string, error) {
	if i := indexFold(l.names, name); i >= 0 {
		return l.names[i], nil
	}
	if l.isListed {
		return "", newCommandError(fmt.Sprintf("this resource has no deployment %q", name),
			"available deployments: "+cmp.Or(strings.Join(l.names, ", "), "none"))
	}
	return name, nil
}

func (f *foundrySetup) applyModelOptions(deployments []deployment, isListed bool) error {
	// An empty default model is a valid setting, so options for other settings must not change it.
	requiresDefault := f.isNewResource || f.selection.Default != "" || !f.hasModelOptions()
	list := deploymentList{listDeploymentNames(deployments), isListed}
	if f.call.hasOption("--enable") {
		f.selection.Enabled = nil
	}
	for _, name := range f.call.foundry.enabledModels {
		name, err := list.resolveName(name)
		if err != nil {
			return err
		}
		f.selection.Enabled = removeDuplicates(append(f.selection.Enabled, name))
	}
	err := cmp.Or(
		f.assignRole(&f.selection.Default, "--default", f.call.defaultModel, list),
		f.assignRole(&f.selection.Decision, "--decision", f.call.foundry.decisionModel, list))
	if requiresDefault && f.call.defaultModel == "" {
		f.selection.Default = f.suggestDefaultModel(deployments)
	}
	return err
}

// assignRole sets *role to the requested deployment and enables it. If requested is "", the current deployment is
// retained if it is still enabled.
func (f *foundrySetup) assignRole(role *string, option, requested string, list deploymentList) (err error) {
	if requested == "" && f.selection.isEnabled(*role) {
		return nil
	}
	if requested == "" || normalizeName(requested) == noModel && indexFold(list.names, requested) < 0 {
		*role = ""
		return nil
	}
	*role, err = list.resolveName(requested)
	switch {
	case err != nil || f.selection.isEnabled(*role):
		return err
	case f.call.hasOption("--enable"):
		return newCommandError(fmt.Sprintf("%s %s is not an enabled deployment", option, *role),
			"add the deployment to --enable")
	}
	f.selection.Enabled = append(f.selection.Enabled, *role)
	return nil
}

// noModel is the option value that clears a role.
const noModel = "none"

// suggestDefaultModel returns the current default model if it is enabled, and otherwise the first enabled deployment
// that can serve chat requests.
func (f *foundrySetup) suggestDefaultModel(deployments []deployment) string {
	if f.selection.Default != "" && f.selection.isEnabled(f.selection.Default) {
		return f.selection.Default
	}
	for _, d := range deployments {
		if f.selection.isEnabled(d.name) && d.canBeDefault() {
			return d.name
		}
	}
	return ""
}

func (f *foundrySetup) promptForModels(deployments []deployment) (err error) {
	var items, enabled []menuItem
	var enabledNumbers []string
	for i, d := range deployments {
		items = append(items, menuItem{d.name, d.baseModel.Name + ", " + d.inferModality()})
		if f.selection.isEnabled(d.name) {
			enabledNumbers = append(enabledNumbers, fmt.Sprint(i+1))
		}
	}
	defaultAnswer := strings.Join(enabledNumbers, ",")
	if len(enabledNumbers) == len(items) || len(enabledNumbers) == 0 {
		defaultAnswer = "all"
	}
	indexes := []int{0}
	if len(items) > 1 {
		if indexes, err = f.prompter.promptMultipleChoices("Deployments to enable:", items, defaultAnswer); err != nil {
			return err
		}
	}
	f.selection.Enabled = nil
	for _, i := range indexes {
		f.selection.Enabled = append(f.selection.Enabled, items[i].name)
		enabled = append(enabled, items[i])
	}

	promptForRole := func(title, defaultChoice string) (string, error) {
		index := indexFold(f.selection.Enabled, defaultChoice)
		if index < 0 {
			index = len(enabled)
		}
		index, err := f.prompter.promptChoice(title, append(enabled, menuItem{name: noModel}), index)
		if err != nil || index == len(enabled) {
			return "", err
		}
		return enabled[index].name, nil
	}
	if f.selection.Default, err = promptForRole("Default model:", f.suggestDefaultModel(deployments)); err != nil {
		return err
	}
	f.selection.Decision, err = promptForRole("Decision model:", f.selection.Decision)
	return err
}
