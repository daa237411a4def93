package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

// This file implements the sending step of an attempt. The step reads only the part of the response that is
// required to classify it.

// An upstreamResponse is the outcome of sending an upstreamRequest.
type upstreamResponse struct {
	err         *apiError      // err is an error from pks, or a provider error in the client's API.
	response    *http.Response // response is nil if the provider did not respond. It may be set together with err.
	errorBody   []byte         // errorBody is the prefix of an error response.
	inBandError *apiError      // inBandError is an error embedded in an untranslated response.
	translator  *responseTranslator

	body          monitoredBody // body is the raw response body, which all other readers wrap.
	firstByteTime time.Time
	credential    string                  // credential is the credential that signed the request.
	cancel        context.CancelCauseFunc // cancel is nil unless the first-event timeout applies.
}

// A monitoredBody records when an upstream response body last returned data, and its first read error.
type monitoredBody struct {
	io.ReadCloser
	lastByteTime time.Time
	readErr      error
}

func (b *monitoredBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer)
	if n > 0 {
		b.lastByteTime = time.Now()
	}
	b.readErr = cmp.Or(b.readErr, err)
	return n, err
}

// statusCode returns the response status, or 200 if no request was sent because pks generates the response locally.
func (r *upstreamResponse) statusCode() int {
	switch {
	case r.err != nil:
		return r.err.status
	case r.response == nil:
		return http.StatusOK
	}
	return r.response.StatusCode
}

func (r *upstreamResponse) isSuccess() bool { return r.statusCode()/100 == 2 }

// summarize returns a summary of the response. r.response must not be nil.
func (r *upstreamResponse) summarize(outbound *upstreamRequest) responseSummary {
	summary := responseSummary{status: r.statusCode(), errorBody: r.errorBody, err: r.err}
	if r.err == nil && r.translator != nil && !outbound.translation.stream && r.translator.response.stop == stopLength {
		summary.reachedLengthLimit, summary.counts = true, r.translator.buildUsageReport().counts
	}
	return summary
}

// sendRequest signs a.outbound with credential and sends it.
func (d *dispatcher) sendRequest(ctx context.Context, a *attempt, credential string) *upstreamResponse {
	r := &upstreamResponse{credential: credential}
	provider := a.target.provider
	if a.canFallBack && a.req.isStreaming() { // The timeout excludes time spent waiting under a cap.
		ctx, r.cancel = context.WithCancelCause(ctx)
		firstEventTimer := time.AfterFunc(d.fallbackTimeout, func() { r.cancel(context.DeadlineExceeded) })
		defer func() {
			if !firstEventTimer.Stop() {
				const format = "%s: timeout: the response stream sent no event within %v"
				message := fmt.Sprintf(format, provider.name, d.fallbackTimeout)
				r.err = &apiError{status: http.StatusGatewayTimeout, code: "timeout", message: message}
			}
		}()
	}
	provider.backend.signRequest(a.outbound.header, a.outbound.destination.path, credential)

	var err error
	r.body.lastByteTime = time.Now()
	switch r.response, err = d.roundTrip(ctx, a, credential); {
	case err != nil && a.req.upload.readFailed.Load():
		r.err = newBodyReadError(err)
	case err != nil:
		r.err = newUnreachableError(ctx, provider, err)
	default:
		if a.outbound.converter != nil {
			applyConverter(a.outbound.converter, r.response)
		}
		r.firstByteTime = time.Now()
		r.body.ReadCloser, r.body.lastByteTime = r.response.Body, r.firstByteTime
		provider.backend.observeStatus(r.response.StatusCode, a.outbound.destination.path, credential)
		if a.req.isWebSocket {
			r.err = r.checkUpgrade(d.transport, a.outbound)
		} else {
			r.err = r.readResponsePrefix(ctx, a)
		}
	}
	return r
}

// roundTrip sends a.outbound with a body that can be resent if the provider does not process the request.
func (d *dispatcher) roundTrip(ctx context.Context, a *attempt, credential string) (*http.Response, error) {
	req, outbound := a.req, a.outbound
	targetURL := outbound.destination.buildURL(outbound.query)
	targetURL.ForceQuery = req.hasEmptyQuery && outbound.translation == nil
	httpRequest := (&http.Request{Method: req.method, URL: targetURL, Header: outbound.header}).WithContext(ctx)
	adapter, isAdapter := a.target.provider.backend.(wireAdapter)
	if isAdapter {
		adapter.signFinalRequest(httpRequest, outbound.bodyParts, credential)
	}
	transport := retryTransport{transport: d.transport}
	switch {
	case req.body != nil:
		httpRequest.ContentLength, transport.body =
			req.body.setOutboundParts(outbound.bodyParts, a.canFallBack), req.body
		delete(outbound.header, "Expect")
	case req.contentLength == 0 || req.isWebSocket:
	default:
		httpRequest.ContentLength = req.contentLength
		transport.body = newReplayBuffer(req.upload, req.contentLength, targetURL.Scheme)
		defer transport.body.Release()
	}
	response, err := a.call.roundTrip(transport, httpRequest)
	if isAdapter && err == nil {
		adapter.adaptResponse(outbound, response, credential)
	}
	return response, err
}

// readResponsePrefix reads the part of an HTTP response on which a retry or a fallback depends.
func (r *upstreamResponse) readResponsePrefix(ctx context.Context, a *attempt) *apiError {
	if r.response.StatusCode == http.StatusSwitchingProtocols {
		err := errors.New("unexpected HTTP 101 response to a request without an Upgrade header")
		return newUnreachableError(ctx, a.target.provider, err)
	}
	r.response.Body = &r.body
	if !r.isSuccess() {
		redactHeader(r.response.Header)
	}
	if a.outbound.translation != nil {
		return r.beginTranslation(ctx, a.outbound)
	}
	a.call.trackUsage(r.response)
	if !r.isSuccess() {
		r.errorBody = redactErrorBody(r.response)
	} else if a.canFallBack {
		return r.waitForFirstEvent(ctx, a.outbound)
	}
	return nil
}

// waitForFirstEvent buffers the response for as long as a fallback is still possible: a stream until its first event,
// regardless of Content-Type, and any other response until EOF or maxPeekBytes.
func (r *upstreamResponse) waitForFirstEvent(ctx context.Context, outbound *upstreamRequest) *apiError {
	const maxPeekBytes = 1 << 20
	header, parsedLength := r.response.Header, 0
	prefix, err := peekBody(r.response, func(prefix []byte) bool {
		// A long prefix is parsed only after it grows by 25%, which keeps the total parsing time linear.
		if len(prefix) > 4<<10 && len(prefix) < parsedLength*5/4 && !outbound.isStreaming {
			return false
		}
		parsedLength = len(prefix)
		_, isConclusive := detectInitialError(decompressPrefix(prefix, header), false)
		return isConclusive || len(prefix) >= maxPeekBytes
	})
	if err != nil {
		return newUnreachableError(ctx, outbound.target.provider, err)
	}
	r.inBandError, _ = detectInitialError(decompressPrefix(prefix, header), true)
	return nil
}

func (r *upstreamResponse) beginTranslation(ctx context.Context, outbound *upstreamRequest) *apiError {
	// A request without Accept-Encoding allows any encoding.
	body, decodeErr := newDecodingReader(r.response.Header, r.response.Body)
	if decodeErr != nil {
		return newUnreachableError(ctx, outbound.target.provider, decodeErr)
	}
	if status := r.response.StatusCode; status/100 != 2 {
		r.errorBody, _ = io.ReadAll(io.LimitReader(body, maxErrorBodyBytes))
		if status < http.StatusBadRequest {
			const hint = ", and pks does not follow redirects; check the provider's base URL"
			return newBadGatewayError(outbound.target.provider,
				"upstream returned HTTP "+formatExcerpt(r.response.Status)+hint)
		}
		r.translator = outbound.translation.synthesizeEmptyResponse(status, r.errorBody)
		if r.translator == nil {
			return outbound.translation.translateError(status, r.errorBody)
		}
		r.response.StatusCode, r.errorBody = http.StatusOK, nil
		return nil
	}
	translator, err := outbound.translation.beginResponse(body, r.response.Header.Get("Content-Type"))
	r.translator = translator
	if err != nil && context.Cause(ctx) == context.Canceled {
		return errClientDisconnected
	}
	return err
}
