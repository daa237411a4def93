package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/term"
)

// This file implements pks providers add and its init aliases, which read, verify and store a key.

// A registration is a provider that is being added to the store.
type registration struct {
	name   string
	kind   *providerKind
	vendor *providerDefaults // supplies the default URL, environment variables and key page
	record providerRecord    // the settings that the user specified

	signIn *foundryRecord // the stored Foundry sign-in, or nil
}

type addOptions struct {
	record                    providerRecord // all fields except the key
	kind                      *providerKind  // nil without --kind
	selectedKinds             []*providerKind
	fromStdin, fromEnv, noKey bool
}

func runProvidersAddCommand(call *invocation) error { return addProvider(call, call.args[0]) }

// addProvider registers the provider name. It validates the options before it prompts for a key.
func addProvider(call *invocation, name string) error {
	if k := findKind(canonicalizeProviderName(name)); k != nil && k.hasSignIn && cmp.Or(call.add.kind, k) == k {
		if err := checkKeyOptions(call, k); err != nil {
			return err
		}
		return runFoundryInitCommand(call)
	}
	call.add.record.registerSecrets()
	stored, err := readStore()
	if err != nil {
		return err
	}
	r, err := newRegistration(name, call.add, stored)
	if err != nil {
		return err
	}
	err = cmp.Or(call.checkMutuallyExclusive(keySourceOptions...),
		call.checkMutuallyExclusive("--no-key", "--key-header"),
		r.checkCloudOptions(call), r.checkAPIs(), r.checkHeaders(r.record), r.checkURL())
	if err != nil {
		return err
	}
	return r.register(call, stored)
}

// runProvidersInitCommand calls addProvider for each selected kind.
func runProvidersInitCommand(call *invocation) (err error) {
	selectedKinds := call.add.selectedKinds
	if len(selectedKinds) == 0 {
		selectedKinds, err = chooseKinds(call)
	}
	if err := cmp.Or(err, checkKeyOptions(call, selectedKinds...)); err != nil {
		return err
	}
	var result error
	for _, k := range selectedKinds {
		err := addProvider(call, k.name)
		if _, interrupted := errors.AsType[interruption](err); interrupted || err == errEndOfInput {
			return err
		}
		if err != nil { // A rejected key does not prevent the registration of the other providers.
			result = exitStatus{code: reportError(err)}
		}
	}
	return result
}

// chooseKinds prompts for the kinds to register. Without a terminal, it returns the kinds whose environment variables
// are set.
func chooseKinds(call *invocation) (selectedKinds []*providerKind, err error) {
	if prompter := call.openPrompter(); prompter != nil {
		var items []menuItem
		for _, k := range kinds {
			items = append(items, menuItem{k.name, k.title})
		}
		indexes, err := prompter.promptMultipleChoices("Providers to register:", items, "")
		for _, i := range indexes {
			selectedKinds = append(selectedKinds, kinds[i])
		}
		return selectedKinds, err
	}
	if !call.add.fromEnv {
		return nil, newUsageError("there is no terminal for the menu, so specify the providers with --only",
			"pks providers add NAME --stdin", formatKnownKinds())
	}
	for _, k := range kinds {
		if k.readEnvironment().canRegister(k) {
			selectedKinds = append(selectedKinds, k)
		}
	}
	if len(selectedKinds) == 0 {
		return nil, newCommandError("--from-env found no provider's environment variable", "pks providers status")
	}
	return selectedKinds, nil
}

var keySourceOptions = []string{"--stdin", "--from-env", "--key-command", "--no-key"}

const keySourcesHint = "provide the key with --stdin, --from-env or --key-command"

// providerOptions lists the options that configure a provider, other than keySourceOptions.
var providerOptions = []string{"--base-url", "--api", "--models", "--header", "--key-header"}

// checkKeyOptions rejects options that conflict with each other or with selectedKinds.
func checkKeyOptions(call *invocation, selectedKinds ...*providerKind) error {
	if err := call.checkMutuallyExclusive(keySourceOptions...); err != nil {
		return err
	}
	hasSignIn := slices.ContainsFunc(selectedKinds, func(k *providerKind) bool { return k.hasSignIn })
	for _, option := range slices.Concat(keySourceOptions, providerOptions) {
		switch {
		case !call.hasOption(option):
		case hasSignIn:
			return newUsageError("Foundry uses a sign-in instead of a key, so "+option+" does not apply", foundryHint,
				"to register another resource, or a resource with a key: "+
					"pks providers add NAME --kind foundry --base-url ENDPOINT")
		case option != "--from-env" && len(selectedKinds) > 1:
			hint := "pks providers add " + selectedKinds[0].name + " " + option + " ..."
			return newUsageError(option+" applies to only one provider at a time", hint)
		}
	}
	return nil
}

// newRegistration resolves the provider name, kind and vendor from rawName, options and stored.
func newRegistration(rawName string, options addOptions, stored *store) (r registration, err error) {
	name := canonicalizeProviderName(rawName)
	namedKind, knownVendor, storedKind := findKind(name), findWellKnownVendor(name), findKind(stored.Keys[name].Kind)
	if storedKind != nil && cmp.Or(options.kind, storedKind) != namedKind {
		namedKind = nil // The custom provider was stored before a kind with the same name existed.
	}
	k := cmp.Or(options.kind, storedKind, cmp.Or(knownVendor, &kindCompatible.providerDefaults).defaultKind())
	r = registration{name: name, kind: k, vendor: &k.providerDefaults, record: options.record, signIn: stored.Foundry}
	if k.hasSignIn {
		r.vendor = vendorAzure
	}
	switch {
	case namedKind != nil && options.kind != nil && k != namedKind:
		err = newUsageError(fmt.Sprintf("the name %s is reserved for the kind %[1]s", name),
			"pks providers add NAME --kind "+k.name)
	case namedKind != nil:
		r.kind, r.vendor = namedKind, &namedKind.providerDefaults
	case knownVendor != nil && k != knownVendor.defaultKind() && k != storedKind && r.record.BaseURL == "":
		// The default URL of the kind would send this vendor's key to a different vendor.
		err = newUsageError(fmt.Sprintf("pks has no default URL of kind %s for %s, so it requires --base-url",
			k.name, name),
			"pks providers add "+name)
	case knownVendor != nil && knownVendor.matchesKind(k):
		r.vendor = knownVendor
	default:
		err = checkProviderName(strings.TrimSpace(rawName))
	}
	return r, err
}

// isGeneric reports whether the provider's name is openai-compatible.
func (r registration) isGeneric() bool { return r.kind.isGeneric && r.name == r.kind.name }

const maxProviderNameLength = 63

// checkProviderName validates name. The error omits an invalid name, which may be a key that was passed by mistake.
func checkProviderName(name string) error {
	const allowedCharacters = "abcdefghijklmnopqrstuvwxyz0123456789-"
	example := "pks providers add my-gateway --base-url URL"
	compactName := strings.NewReplacer(".", "", " ", "", "_", "").Replace(normalizeName(name))
	if findWellKnownVendor(compactName) != nil {
		example = formatRegistrationHint(compactName) // The name is a variant such as llama.cpp or LM Studio.
	}
	switch {
	case name == "" || name[0] == '-' || len(name) > maxProviderNameLength ||
		strings.Trim(name, allowedCharacters) != "":
		const format = "a provider name must contain at most %d lower-case letters, digits and hyphens, and must not " +
			"start with a hyphen"
		return newUsageError(fmt.Sprintf(format, maxProviderNameLength), example)
	case name == entraKind || name == "models": // These are a manifest kind and Gemini's model prefix.
		return newUsageError("the name "+name+" is reserved", example)
	}
	return nil
}

func (r registration) checkAPIs() error {
	supportedAPIs := r.kind.listAllowedAPINames()
	for _, name := range r.record.APIs {
		if !slices.Contains(supportedAPIs, name) {
			message := fmt.Sprintf("a provider of kind %s does not support %q", r.kind.name, formatExcerpt(name))
			hint := "supported APIs: " + cmp.Or(strings.Join(supportedAPIs, ", "), "none")
			return newUsageError("invalid value for --api: "+message, hint)
		}
	}
	return nil
}

func (r registration) checkURL() error {
	if _, err := r.kind.normalizeBaseURL(r.record.BaseURL); err != nil && r.record.BaseURL != "" {
		return newUsageError("invalid value for --base-url: " + err.Error())
	}
	return nil
}

func (r registration) checkHeaders(record providerRecord) error {
	for _, name := range []string{"Authorization", cmp.Or(record.KeyHeader, r.kind.keyHeader)} {
		if record.Headers[name] != nil {
			return newUsageError("invalid value for --header: pks reserves the header "+name+" for the key",
				"provide the key at the prompt or with --stdin; --key-header sets its header name")
		}
	}
	return nil
}

// addHeader parses line as "Name: value". Errors omit the value, which is often a credential.
func (options *addOptions) addHeader(line string) error {
	name, value, _ := strings.Cut(line, ":")
	value = trimInput(value)
	name, err := parseHeaderName(strings.TrimSpace(name))
	switch {
	case strings.ContainsFunc(line, func(r rune) bool { return r != '\t' && isControl(r) }):
		return errors.New("the header contains a line break or another control character")
	case value == "":
		return errors.New("expected 'Name: value'")
	case err != nil:
		return err
	}
	if options.record.Headers == nil {
		options.record.Headers = http.Header{}
	}
	options.record.Headers.Add(name, value)
	return nil
}

func parseHeaderName(name string) (string, error) {
	const tokenCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789!#$%&'*+-.^_`|~"
	// The reserved headers are specific to one connection or one message body.
	reservedHeaders := []string{
		"Host", "Connection", "Keep-Alive", "Upgrade", "Te", "Trailer", "Transfer-Encoding", "Expect", "Content-Length",
		"Content-Type", "Content-Encoding", "Accept-Encoding", "Proxy-Connection", "Proxy-Authorization",
	}
	name = http.CanonicalHeaderKey(name)
	switch {
	case name == "" || strings.Trim(name, tokenCharacters) != "":
		return "", errors.New("a header name must be a single token, such as X-Team")
	case slices.Contains(reservedHeaders, name) || strings.HasPrefix(name, "Sec-Websocket-"):
		return "", errors.New("pks reserves the header " + name)
	}
	return name, nil
}

func (r registration) register(call *invocation, stored *store) error {
	if _, err := findStoreDir(); err != nil {
		return err
	}
	existing := findStoredProvider(stored, r.name)
	if err := r.resolveURL(call, existing); err != nil {
		return err
	}
	if existing != nil && !call.force {
		if call.add.fromStdin {
			if err := r.readKey(call, nil); err != nil {
				return err
			}
		}
		return r.checkUnchanged(call, existing)
	}
	if err := r.resolveKey(call, existing); err != nil {
		return err
	}
	record := r.mergeRecord(call, existing)
	if err := r.checkHeaders(record); err != nil {
		return err
	}
	models, err := r.verifyCredential(record)
	if err != nil {
		return err
	}
	isStored, newDefault := false, ""
	err = updateStore(func(s *store) error {
		latest := findStoredProvider(s, r.name)
		if latest != nil && !call.force {
			return cmp.Or(r.checkUnchanged(call, latest), errUnchanged)
		}
		if !reflect.DeepEqual(r.mergeRecord(call, latest), record) {
			return newCommandError(r.name+" was changed or removed by another process, so nothing was stored",
				"pks providers status")
		}
		s.putProvider(r.name, r.kind, record)
		if initialDefault := r.chooseInitialDefault(models); initialDefault != "" && latest == nil {
			s.Defaults[r.name], newDefault = initialDefault, initialDefault
		}
		isStored = true
		return nil
	})
	if err == nil && isStored {
		r.printSummary(newDefault)
	}
	return err
}

func (r registration) printSummary(newDefault string) {
	infof("%s is stored; list its models with pks models --provider %[1]s", r.name)
	if newDefault != "" {
		infof("the default model is %s; change it with pks providers select %s --default MODEL", newDefault, r.name)
	}
	if name := r.kind.readEnvironment().urlVariable; r.isGeneric() && name != "" {
		infof("%s overrides the stored provider while the variable is set", name)
	}
}

// chooseInitialDefault returns the first deployment in models that can be the default model, or "". Deployment names
// are user-defined, so no built-in suggestion applies.
func (r registration) chooseInitialDefault(models []model) string {
	for _, m := range models {
		if r.kind.hasDeployments && m.canBeDefault() {
			return m.ID
		}
	}
	return ""
}

// resolveURL sets r.record.BaseURL, which remains empty if the stored URL or the vendor's default applies. With
// --from-env it also sets the key.
func (r *registration) resolveURL(call *invocation, existing *provider) (err error) {
	switch {
	case r.kind.cloud != nil:
		err = r.resolveCloudSettings(call, existing)
	case call.add.fromEnv:
		err = r.readEnvironment(r.getStoredURL(existing))
	case r.record.BaseURL != "" || r.getStoredURL(existing) != "":
	case call.add.noKey && r.vendor.requiresKey():
		err = newUsageError(r.vendor.title+" requires a key, so --no-key requires --base-url",
			"create a key at "+r.vendor.keyPageURL)
	case existing == nil && r.vendor.readHostURL() != "":
		r.record.BaseURL = r.vendor.readHostURL()
		if _, err = r.kind.normalizeBaseURL(r.record.BaseURL); err != nil {
			name := r.vendor.hostVariable
			err = newCommandError(fmt.Sprintf("%s: %v", name, err), "correct or unset "+name)
		}
	case r.vendor.baseURL == "":
		err = r.promptForURL(call.openPrompter())
	}
	if err == nil && r.record.BaseURL != "" {
		base, _ := r.kind.normalizeBaseURL(r.record.BaseURL)
		r.record.BaseURL = base.String()
	}
	return err
}

func (r *registration) resolveKey(call *invocation, existing *provider) error {
	if r.changesURL(existing) {
		if existing.record.hasKey() || existing.record.Headers != nil {
			infof("%s has a new URL, so its stored key and headers are discarded", r.name)
		}
		existing = nil
	}
	isSignInMissing := r.kind.hasSignIn && r.signIn == nil
	switch {
	case call.add.noKey && isSignInMissing:
		return errNotSignedIn
	case call.add.fromEnv || r.record.Command != "" || call.add.noKey, r.kind.cloud != nil && !call.add.fromStdin:
		return nil
	}
	return r.readKey(call, existing)
}

func (r *registration) promptForURL(prompter *prompter) error {
	if r.kind.hasSignIn {
		hint := "pks providers add " + r.name + " --kind foundry --base-url https://RESOURCE.services.ai.azure.com"
		return newUsageError("a Foundry resource requires its endpoint in --base-url", hint)
	}
	if r.name != r.kind.name {
		displayName := r.name
		if len(displayName) >= minUniqueSecretLength {
			displayName = "NAME" // The name may be a key that was passed by mistake.
		}
		hints := []string{
			"pks providers add " + displayName + " --base-url https://HOST/v1",
			"built-in providers: " + strings.Join(listBuiltInNames(), ", "),
		}
		if match, isSimilar := findClosestMatch(r.name, listBuiltInNames()); isSimilar {
			hints = []string{"pks providers add " + match, hints[0]}
		}
		return newUsageError("a provider that is not built in requires --base-url", hints...)
	}
	if prompter == nil {
		return newUsageError(r.name+" requires --base-url",
			"pks providers add "+r.name+" --base-url http://localhost:11434/v1")
	}
	return prompter.promptUntilValid("Base URL, such as http://localhost:11434/v1", "", func(answer string) error {
		r.record.BaseURL = answer
		return checkBaseURL(answer)
	})
}

// readKey sets r.record.Key, possibly to "". existing is the stored provider if an empty key retains its key, and
// otherwise nil.
func (r *registration) readKey(call *invocation, existing *provider) (err error) {
	const noKeyMessage = "no key was provided, so nothing was stored"
	prompter, fromStdin := call.openPrompter(), call.add.fromStdin
	hasKey := existing != nil && existing.record.hasKey()
	isSignInMissing := r.kind.hasSignIn && r.signIn == nil
	// Empty stdin usually results from an unset variable. Only openai-compatible treats it as "no key".
	isKeyRequired := (r.vendor.requiresKey() || r.record.KeyHeader != "" || isSignInMissing) && !hasKey ||
		fromStdin && (hasKey || !r.isGeneric())
	// If no other setting changes, the user intends to replace the key.
	isKeyRotation := hasKey && !slices.ContainsFunc(providerOptions, call.hasOption) && call.add.kind == nil
	prompt := "Key (hidden)"
	switch {
	case isKeyRequired && prompter == nil && !fromStdin && isSignInMissing:
		return newCommandError("there is no Foundry sign-in, and no terminal to prompt for a key", foundryHint,
			"or "+keySourcesHint)
	case (isKeyRequired || isKeyRotation) && prompter == nil && !fromStdin:
		return newCommandError("there is no terminal to prompt for the key", keySourcesHint)
	case !isKeyRequired && !fromStdin && (prompter == nil || !hasKey && (r.vendor.isLocal || r.kind.hasSignIn)):
		return nil
	case !isKeyRequired && hasKey:
		prompt = "New key (hidden; Enter retains the stored key)"
	case !isKeyRequired:
		prompt = "Key (hidden; Enter for none)"
	case r.vendor.keyPageURL != "":
		prompt = "Key from " + r.vendor.keyPageURL + " (hidden)"
	}
	r.record.Key, err = readSecret(call, "key", prompt)
	switch {
	case err != nil || !isKeyRequired || r.record.Key != "":
		return err
	case isSignInMissing:
		return newCommandError(noKeyMessage, "provide the resource key, or sign in: "+foundryHint)
	case r.vendor.requiresKey():
		return newCommandError(noKeyMessage, r.vendor.appendKeyPage("provide the key"))
	}
	return newCommandError(noKeyMessage, "provide the key, or use --no-key if the provider does not require a key")
}

// readSecret reads a secret from stdin with --stdin, and otherwise from a hidden prompt. The secret may be empty.
func readSecret(call *invocation, secretName, prompt string) (secret string, err error) {
	prompter := call.openPrompter()
	switch {
	case call.add.fromStdin && (prompter == nil || !term.IsTerminal(int(os.Stdin.Fd()))):
		var input []byte
		if input, err = readAllLimited(os.Stdin, maxKeyBytes); err != nil {
			return "", newCommandError(fmt.Sprintf("cannot read a %s from stdin: %v", secretName, err),
				"write only the "+secretName+" to stdin")
		}
		secret = string(input)
	case prompter == nil:
		return "", newCommandError("there is no terminal to prompt for the "+secretName,
			"provide the "+secretName+" with --stdin")
	default:
		if secret, err = prompter.promptSecret(prompt); err != nil {
			return "", err
		}
	}
	if err := checkUTF8("the "+secretName, []byte(secret)); err != nil {
		return "", newCommandError("nothing was stored: " + err.Error())
	}
	secret = cleanValue(secret)
	addSecret(secret)
	if err := validateKey(secret); err != nil {
		return "",
			newCommandError(err.Error()+", so nothing was stored", "provide only the "+secretName+", on one line")
	}
	return secret, nil
}

// readEnvironment reads the key and the base URL from environment variables. It returns an error if the key would be
// sent to a different base URL.
func (r *registration) readEnvironment(storedURL string) error {
	v, envCredential := r.vendor, r.vendor.readEnvironment()
	if err := envCredential.validate(r.kind); err != nil {
		return err
	}
	urlVariable := cmp.Or(envCredential.urlVariable, findSetVariable(v.conflictingURLVariables))
	baseURL := cmp.Or(r.record.BaseURL, envCredential.BaseURL, storedURL)
	switch {
	case envCredential.parentVariable != "":
		return newCommandError(envCredential.parentVariable+
			" points to the parent pks and expires when it exits, so nothing was stored",
			"run this command outside the parent pks, or provide the real key with --stdin")
	case v.keyVariable == "":
		return newUsageError(v.title+" has no key variable", "omit --from-env")
	case v.baseURL == "" && baseURL == "":
		return newCommandError(v.urlVariables[0]+" is not set", "set the variable, or add --base-url")
	case envCredential.Key == "" && envCredential.urlVariable == "" && !r.isGeneric(), envCredential.Key == "" &&
		(v.baseURL != "" || r.kind.hasSignIn):
		return newCommandError(v.keyVariable+" is not set", "set the variable, or omit --from-env")
	case urlVariable != "" && !r.kind.isSameBaseURL(getenv(urlVariable), baseURL):
		keyVariable := cmp.Or(envCredential.keyVariable, v.keyVariable)
		return newCommandError(fmt.Sprintf("the key in %s belongs to the URL in %s, and is not sent to any other URL",
			keyVariable, urlVariable),
			"unset "+urlVariable+", or store the key with that URL")
	}
	r.record.Key, r.record.Bearer, r.record.BaseURL = envCredential.Key, envCredential.Bearer, baseURL
	return nil
}

// verifyCredential lists the provider's models with record. It returns an error only if the credential is known to be
// invalid.
func (r registration) verifyCredential(record providerRecord) (models []model, err error) {
	p := newNamedProvider(r.name, r.kind, record)
	registry{p}.shareSignIn(r.signIn)
	if p.err != nil {
		return nil, newCommandError(fmt.Sprintf("the stored URL of %s cannot be used: %v", r.name, p.err),
			"specify a valid URL with --base-url")
	}
	if _, err := p.getAPIKey(context.Background()); err != nil {
		return nil, err
	}
	stopProgress := showProgressLabel("Checking " + p.baseURL.Host)
	keyCheck := startTask(func() (bool, error) { return p.verifyKey(context.Background()) })
	models, err = listProviderModels(p)
	_, keyErr := keyCheck.wait(context.Background())
	stopProgress()
	switch {
	case isKeyRejection(keyErr):
		return nil, r.classifyListingError(p, keyErr)
	case err != nil:
		return nil, r.classifyListingError(p, err)
	case keyErr != nil:
		warnf("the key of %s could not be verified, but was stored: %v", r.name, keyErr)
	}
	return models, nil
}

// classifyListingError returns an error if err indicates that the credential is invalid. Otherwise it prints a
// warning and returns nil.
func (r registration) classifyListingError(p *provider, err error) error {
	const warningFormat = "%s could not list its models, but was stored: %v (%s)"
	response, isResponse := errors.AsType[*statusError](err)
	switch {
	case p.kind.cloud != nil:
		return classifyCloudListingError(p, err)
	case !isResponse || response.status < http.StatusBadRequest || response.status > http.StatusMethodNotAllowed:
		warnf("%s could not be verified, but was stored: %s", r.name, formatErrorWithHints(err))
	case p.tokenSource != nil && response.bodyContains("does not match resource"):
		return newCommandError(fmt.Sprintf("%s belongs to a different tenant than the sign-in, so nothing was stored",
			p.baseURL.Host),
			"provide the resource key with --stdin, --from-env or --key-command")
	case p.tokenSource != nil && response.isInvalidKey(): // A role assignment takes minutes to propagate.
		warnf(warningFormat, r.name, response, "the sign-in has no data-plane role on the resource; "+roleHint)
	case response.isInvalidKey() && !p.record.hasKey():
		return newCommandError(fmt.Sprintf("%s requires a key, so nothing was stored: %v", p.baseURL.Host, response),
			keySourcesHint)
	case response.isInvalidKey():
		return newCommandError(fmt.Sprintf("%s rejected the key, so nothing was stored: %v", p.baseURL.Host, response),
			r.vendor.appendKeyPage("check the key and the URL"))
	default:
		warnf(warningFormat, r.name, response,
			cmp.Or(p.findStatusHint(response), "declare the models with pks providers add --models"))
	}
	return nil
}
