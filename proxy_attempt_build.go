package main

import (
	"bytes"
	"context"
	"maps"
	"net/http"
)

// This file implements the first step of an attempt: building the upstream request, translated or passed through.

// buildUpstreamRequest returns the unsigned upstream request for an attempt with spec.
func (d *dispatcher) buildUpstreamRequest(
	ctx context.Context, req *request, p plan, spec attemptSpec,
) (outbound *upstreamRequest, err *apiError) {
	outbound = &upstreamRequest{
		target: spec.target, endpoint: p.endpoint, adjustments: spec.adjustments, isStreaming: req.isStreaming(),
	}
	if spec.api == req.op.api {
		d.buildPassthroughRequest(outbound, req, p, spec)
	} else if err := d.buildTranslatedRequest(outbound, req, spec); err != nil {
		return nil, err
	}
	if adapter, isAdapter := spec.target.provider.backend.(requestAdapter); isAdapter {
		ctx, cancel := d.withFallbackTimeout(ctx, req, spec)
		defer cancel()
		err := adapter.adaptRequest(ctx, outbound)
		if rejection, isRejection := err.(*apiError); isRejection {
			return nil, rejection
		} else if err != nil {
			return nil, newUnreachableError(ctx, spec.target.provider, err)
		}
	}
	return outbound, nil
}

// buildPassthroughRequest changes only the URL and the model of a request in an API that the provider supports.
func (d *dispatcher) buildPassthroughRequest(outbound *upstreamRequest, req *request, p plan, spec attemptSpec) {
	outbound.destination, outbound.query, outbound.header = p.destination, req.query, req.header
	outbound.destination.model = spec.target.id
	outbound.routedOpenAIPath, outbound.usesDatedAPIVersion = p.routedOpenAIPath, p.usesDatedAPIVersion
	if spec.isRetry || len(p.candidates) > 1 { // Signing mutates the header, which the transport may still be reading.
		outbound.header = maps.Clone(req.header)
	}
	historyAPI := p.historyAPI
	if provider := spec.target.provider; spec.api != nil {
		outbound.destination = provider.backend.locateOperation(req.op, spec.target.id)
		if provider.parent == nil {
			historyAPI = spec.api
		}
	}
	restrictAcceptEncoding(outbound.header)
	if req.body == nil {
		return
	}
	outbound.bodyParts = d.buildPassthroughBody(req, spec, outbound, historyAPI)
	if d.meter.isMetered() && p.endpoint.isChat() && !spec.quirks.isUnsupported(usageParameter) {
		addUsageOption(outbound, req.fields)
	}
}

// buildPassthroughBody sets the model of outbound, and repairs unsupported schemas. If historyAPI is not nil, it also
// removes from the conversation history the state that pks embedded in earlier responses.
func (d *dispatcher) buildPassthroughBody(
	req *request, spec attemptSpec, outbound *upstreamRequest, historyAPI *api,
) [][]byte {
	data, fields, modelName := req.body.data, req.fields, outbound.destination.model
	if historyAPI != nil && (containsEnvelope(data) || spec.quirks.hasRejectedState()) {
		data = d.storedResponses.expandReferences(historyAPI, data)
		if cleaned := spec.buildUpstreamModel(historyAPI).removeForeignState(data); cleaned != nil {
			data = cleaned
		}
		fields, _ = inspectRequest(data)
	}
	if spec.target.provider.restrictsSchemas(outbound.endpoint) || spec.quirks.schemaDialect != nil {
		if repaired := spec.buildServerSpec().repairSchemas(data, fields); repaired != nil {
			data = repaired
			fields, _ = inspectRequest(data)
		}
	}
	modelSpan := fields.modelSpan
	switch {
	case modelName == "" || modelName == req.model || modelSpan.end == 0 && spec.api == apiGemini:
		return [][]byte{data}
	case req.isMultipart:
		return [][]byte{data[:modelSpan.start], []byte(modelName), data[modelSpan.end:]}
	case spec.api == apiGemini:
		modelName = "models/" + modelName
	case modelSpan.end == 0: // A rule matched a body without a model. An appended key overrides any duplicate.
		end, separator := bytes.LastIndexByte(data, '}'), ","
		if bytes.HasSuffix(bytes.TrimSpace(data[:end]), []byte("{")) {
			separator = ""
		}
		return [][]byte{data[:end], appendJSONString([]byte(separator+`"model":`), modelName), data[end:]}
	}
	return [][]byte{data[:modelSpan.start], appendJSONString(nil, modelName), data[modelSpan.end:]}
}

// usageParameter is the parameter that the meter adds to a streaming chat request.
const usageParameter = "stream_options"

func addUsageOption(outbound *upstreamRequest, fields requestFields) {
	partsWithUsage := enableStreamUsage(outbound.bodyParts, fields)
	if partsWithUsage == nil {
		return
	}
	outbound.bodyParts, outbound.addedUsageOption = partsWithUsage, true
	if outbound.header["Accept-Encoding"] != nil { // The usage chunk can be removed only from an uncompressed stream.
		outbound.header.Set("Accept-Encoding", "identity")
	}
}

func (d *dispatcher) buildTranslatedRequest(outbound *upstreamRequest, req *request, spec attemptSpec) *apiError {
	original := clientRequest{operation: req.op, body: req.body.data, model: req.model, store: &d.storedResponses}
	original.usesSSE = req.op.stream && req.getQueryParameter("alt") == "sse"
	t, err := translateRequest(original, spec.buildUpstreamModel(spec.api))
	if err != nil {
		return err
	}
	d.warnings.addOmittedTools(t.omittedTools)
	outbound.translation, outbound.bodyParts, t.body = t, [][]byte{t.body}, nil
	// The client's other headers and its query are specific to the client's API, so they are not forwarded.
	outbound.header = http.Header{"Content-Type": {"application/json"}, "User-Agent": req.header["User-Agent"]}
	outbound.query = t.prepareRequest(outbound.header)
	outbound.endpoint = findOperationEndpoint(t.upstreamOperation())
	outbound.destination = spec.target.provider.backend.locateOperation(t.upstreamOperation(), spec.target.id)
	return nil
}

// buildServerSpec returns the server's traits and the model's quirks, without a search of the model tables.
func (spec attemptSpec) buildServerSpec() modelSpec {
	return modelSpec{traits: spec.target.provider.getServerTraits(), quirks: spec.quirks}
}

func (spec attemptSpec) buildUpstreamModel(upstreamAPI *api) upstreamModel {
	t := spec.target
	model := upstreamModel{api: upstreamAPI, issuer: t.provider.name, model: t.id}
	if spec.usesNativeAPI { // The server's metadata overrides the traits that are derived from the model name.
		model.spec = spec.nativeSpec
		model.spec.quirks = spec.quirks
	} else {
		model.spec = buildModelSpec(t, spec.quirks)
	}
	return model
}
