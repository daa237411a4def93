package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file implements pks doctor, which runs the checks concurrently and prints their diagnostics. A check prints no
// output, and its only write is a rotated Entra refresh token, which would otherwise be lost.

// A diagnostic is the result of one check. Its JSON fields are a stable interface.
type diagnostic struct {
	Name    string      `json:"name"`
	Status  checkStatus `json:"status"`
	Message string      `json:"message"`
	Hint    string      `json:"hint"`
}

type checkStatus string

const (
	checkOK      checkStatus = "ok"
	checkWarning checkStatus = "warning"
	checkError   checkStatus = "error"
)

func newSuccessDiagnostic(message string) diagnostic {
	return diagnostic{Status: checkOK, Message: message}
}

func newWarningDiagnostic(message, hint string) diagnostic {
	return diagnostic{Status: checkWarning, Message: message, Hint: hint}
}

// newFailureDiagnostic returns a diagnostic with the message, details and hints of err.
func newFailureDiagnostic(status checkStatus, err error) diagnostic {
	messages := []string{err.Error()}
	if commandErr, isCommandError := errors.AsType[*commandError](err); isCommandError {
		messages = append(messages, commandErr.details...)
	}
	hint := strings.ReplaceAll(strings.Join(getErrorHints(err), "; "), ":; ", ": ") // A hint may end with a colon.
	return diagnostic{Status: status, Message: strings.Join(messages, "; "), Hint: hint}
}

// A check returns a diagnostic without a name. A check should return promptly after its context is done.
type check struct {
	name string
	run  func(context.Context) diagnostic
}

// The sum of the following durations is less than the 10-second maximum duration of pks doctor without --model.
const (
	checkTimeout     = 9 * time.Second
	checkGracePeriod = 500 * time.Millisecond
)

// A doctor contains the state that the checks share.
type doctor struct {
	options gatewayOptions
	catalog *catalog

	// resolveRun returns the providers and rules that pks run would use with options.
	resolveRun func() (*providerSet, error)
}

func runDoctorCommand(call *invocation) error {
	diagnostics := diagnoseSetup(call.gateway)
	var err error
	if call.json {
		err = printJSON(marshalRedacted(map[string][]diagnostic{"checks": diagnostics}))
	} else {
		err = printDiagnostics(diagnostics)
	}
	if err == nil && slices.ContainsFunc(diagnostics, func(d diagnostic) bool { return d.Status == checkError }) {
		return exitStatus{code: exitFailure}
	}
	return err
}

// parseSingleModel parses --model of pks doctor, which accepts neither a pattern nor a fallback.
func parseSingleModel(value string) ([]string, error) {
	if strings.ContainsAny(value, ",=") {
		return nil, fmt.Errorf("%q is not a single model, such as ollama/qwen3", value)
	}
	return []string{value}, nil
}

func printDiagnostics(diagnostics []diagnostic) error {
	var rows [][]string
	for _, d := range diagnostics {
		if d.Hint != "" {
			d.Message += "; hint: " + d.Hint
		}
		rows = append(rows, []string{string(d.Status), d.Name, d.Message})
	}
	// The table is not fitted to the terminal width, because a truncated hint could not be copied.
	return printLines(formatTable(rows, 0)...)
}

func diagnoseSetup(options gatewayOptions) []diagnostic {
	ctx, cancel := withTimeout(context.Background(), checkTimeout)
	defer cancel()
	providers, checks := loadCheckedProviders(ctx)
	defer func() {
		for _, p := range providers {
			p.close()
		}
	}()
	d := &doctor{options: options, catalog: newCatalog(providers)}
	d.resolveRun = sync.OnceValues(func() (*providerSet, error) {
		rules, err := options.parseRules()
		if err != nil {
			return nil, err
		}
		s := &providerSet{catalog: d.catalog}
		return s, s.applyOptions(options, rules, false)
	})
	for _, p := range providers {
		checkProvider := func(ctx context.Context) diagnostic { return d.checkProvider(ctx, p) }
		checks = append(checks, check{"provider:" + p.name, checkProvider})
	}
	checks = append(checks, check{"prices", d.checkPrices})
	// checkPrices reports an invalid budget. In a nested run without a credential, the parent enforces the budget.
	if b, _ := loadDefaultBudget(); b.isSet() && providers.findFirst(isRecordedInLedger) != nil {
		checks = append(checks, check{"budget", func(context.Context) diagnostic { return diagnoseBudget(b) }})
	}
	checks = append(checks, check{"sandbox", diagnoseSandbox})
	diagnostics := runChecks(ctx, append(checks, d.listAgentChecks()...))
	if options.modelRules != nil { // The request is sent last, so that the other checks do not affect its latency.
		ctx, cancel := withTimeout(context.Background(), modelCheckTimeout)
		defer cancel()
		diagnostics = append(diagnostics, runChecks(ctx, []check{{"model", d.checkModel}})...)
	}
	return diagnostics
}

// runChecks runs checks concurrently, and returns their diagnostics in the same order. It abandons a check that is
// still running checkGracePeriod after the deadline of ctx.
func runChecks(ctx context.Context, checks []check) (diagnostics []diagnostic) {
	var tasks []*task[diagnostic]
	for _, c := range checks {
		tasks = append(tasks, startTask(func() (diagnostic, error) { return c.run(ctx), nil }))
	}
	defer showProgress(func() string {
		var pendingNames []string
		for i, t := range tasks {
			if !t.isDone() {
				pendingNames = append(pendingNames, checks[i].name)
			}
		}
		return "Checking " + strings.Join(pendingNames, ", ")
	})()
	deadline, _ := ctx.Deadline()
	waitCtx, cancel := context.WithDeadline(context.Background(), deadline.Add(checkGracePeriod))
	defer cancel()
	for i, t := range tasks {
		result, err := t.wait(waitCtx)
		if err != nil {
			result = newWarningDiagnostic("the check timed out", "fix the other failures, and run pks doctor again")
		}
		result.Name = checks[i].name
		diagnostics = append(diagnostics, result)
	}
	return diagnostics
}

// loadCheckedProviders returns the providers that a run would load, and checks that report the result of loading
// them. If the store cannot be read, it returns the providers from the environment.
func loadCheckedProviders(ctx context.Context) (providers registry, checks []check) {
	addResult := func(name string, result diagnostic) {
		checks = append(checks, check{name, func(context.Context) diagnostic { return result }})
	}
	stored, storeErr := readStore()
	addResult("store", diagnoseStore(storeErr))
	providers = cmp.Or(stored, &store{}).buildRegistry()

	stopProgress := showProgressLabel("Checking the parent pks")
	parent, err := startTask(func() (*parentRun, error) { return discoverParentRun(), nil }).wait(ctx)
	stopProgress()
	if err != nil {
		err = newCommandError("the pks at PKS_URL does not respond: "+err.Error(), bypassParentHint)
	} else if err = parent.err; err == nil {
		providers = parent.mergeProviders(providers)
	}
	switch {
	case err != nil:
		addResult("parent", newFailureDiagnostic(checkError, err))
	case len(providers) == 0 && storeErr == nil:
		addResult("providers", newFailureDiagnostic(checkError, providers.newFirstRunError()))
	}
	return providers, checks
}

// diagnoseStore describes the store. readErr is the error of readStore.
func diagnoseStore(readErr error) diagnostic {
	if readErr != nil {
		return newFailureDiagnostic(checkError, readErr)
	}
	directory, err := findStoreDir()
	if err != nil {
		return newFailureDiagnostic(checkWarning, err)
	}
	path := filepath.Join(directory, storeFileName)
	switch _, err := os.Stat(path); {
	case errors.Is(err, os.ErrNotExist):
		return newSuccessDiagnostic("nothing is stored in " + directory)
	case err != nil:
		return newWarningDiagnostic(fmt.Sprintf("cannot access %s: %v", path, unwrapCause(err)),
			"set PKS_HOME to a directory that you can read and write")
	}
	return newSuccessDiagnostic(path + " is valid")
}

func diagnoseSandbox(context.Context) diagnostic {
	err := checkSandbox()
	if err == nil {
		return newSuccessDiagnostic("--sandbox is available")
	}
	result := newFailureDiagnostic(checkWarning, err)
	result.Message = strings.Replace(result.Message, ", so the command was not started", "", 1)
	return result
}
