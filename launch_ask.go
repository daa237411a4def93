package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
)

// This file implements pks ask, which sends one prompt and prints the response on stdout.

type askOptions struct {
	gateway            gatewayOptions
	promptArgs, files  []string
	system, schemaFile string
	maxOutputTokens    int64
	temperature        json.Number
}

func askModel(options askOptions) (err error) {
	request, err := readAskRequest(options)
	if err != nil {
		return err
	}
	providers, err := resolveProviders(options.gateway, false)
	if err != nil {
		return err
	}
	if request.model, err = providers.selectAskModel(); err != nil {
		return err
	}
	g, err := providers.buildGateway(options.gateway, askPolicy)
	if err != nil {
		return err
	}
	signals, _ := subscribeSignals()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	g.start()
	defer func() {
		g.close()
		err = cmp.Or(err, g.recorder.checkFailures())
		if _, isReported := errors.AsType[*commandError](err); !isReported {
			g.printFailures(g.failures.isLikelyQuitReason(ctx.Err() != nil))
		}
	}()

	out := &askOutputWriter{request: request}
	_, out.isTerminal = getTerminalWidth(os.Stdout)
	requestTask := startTask(func() (struct{}, error) {
		return struct{}{}, out.finish(g.sendPrompt(ctx, request, out.writeChunk))
	})
	select {
	case <-requestTask.done:
		return requestTask.err
	case received := <-signals:
		cancel()
		runWithExitTimeout(func() { <-requestTask.done }) // Wait so that the meter records the cancelled request.
		return interruption{received}
	}
}

func (s *providerSet) selectAskModel() (string, error) {
	firstProvider := s.getProviders()[0]
	switch ruleCandidates := s.rules.findCandidates(""); {
	case ruleCandidates != nil:
		return "", nil // Only the default rule matches an empty name; a pattern could match the model's id.
	case s.echo != nil:
		return echoModel, nil
	case firstProvider.defaultModel != "":
		return firstProvider.name + "/" + firstProvider.defaultModel, nil
	case matchesParentRule(s.getProviders().findParentRun(), "default"):
		return "default", nil
	}
	if name := s.findOnlyTextModel(); name != "" {
		return name, nil
	}
	return "", newUsageError("no model specified, and "+firstProvider.name+" has no default",
		"add --model MODEL; pks models lists the available models",
		"pks providers select "+firstProvider.name+" --default MODEL")
}

// findOnlyTextModel returns the name of the only text model of all providers. It returns "" if the text model count is
// not 1, or if a listing fails.
func (s *providerSet) findOnlyTextModel() string {
	defer showProgressLabel("Listing models")()
	merged, failures := s.catalog.mergeListings(context.Background())
	if merged == nil || len(failures) > 0 {
		return ""
	}
	var names []string
	for _, m := range merged.models {
		if isEnabledTextModel(m) {
			names = append(names, m.PKS.Provider+"/"+m.ID)
		}
	}
	if len(names) != 1 {
		return ""
	}
	return names[0]
}

func parseTemperature(value string) (json.Number, error) {
	const maxTemperature = 2
	temperature, err := strconv.ParseFloat(trimInput(value), 64)
	if isInRange := temperature >= 0 && temperature <= maxTemperature; err != nil || !isInRange {
		return "", fmt.Errorf("%q is not a number from 0 to %d", value, maxTemperature)
	}
	return json.Number(strconv.FormatFloat(temperature, 'f', -1, 64)), nil
}
