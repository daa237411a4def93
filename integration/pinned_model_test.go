//go:build linux

package integration

// This file tests audio, embedding and realtime requests for a role whose model is pinned to another provider.

import (
	"strings"
	"testing"
)

func TestAudioRequestIsRoutedToPinnedModelProvider(t *testing.T) {
	s := newTestEnvironment(t)
	corp, local := s.addFakeProvider("corp", []string{"big"}), s.addFakeProvider("local", []string{"tiny"})
	run := s.launch("exec", "--provider", "corp", "--model", "local/tiny",
		s.writeBoundTool(compatibleKind, gatewayVariables, "stt"))
	buildForm := func(field, value string) string {
		return "--b\r\nContent-Disposition: form-data; name=\"" + field + "\"\r\n\r\n" + value + "\r\n--b--\r\n"
	}
	postForm := func(path, body string) httpResponse {
		request := run.newRequest("POST", path, strings.NewReader(body))
		request.Header.Set("Content-Type", "multipart/form-data; boundary=b")
		return sendRequest(t, request)
	}
	const versionedPath = "/openai/deployments/local%2Ftiny/audio/transcriptions?api-version=2024-10-21"
	assertResponse(t, postForm("/audio/transcriptions", buildForm("model", "local/tiny")), 200)
	assertResponse(t, postForm(versionedPath, buildForm("model", "local/tiny")), 200)
	assertResponse(t, postForm(versionedPath, buildForm("file", "RIFF")), 400, "pinned")
	assertResponse(t, postForm("/audio/transcriptions", buildForm("model", "whisper")), 200)
	assertResponse(t, run.post("/embeddings", `{"model":"local/tiny"}`), 200)
	pinnedRequest := "/v1/audio/transcriptions " + buildForm("model", "tiny")
	assertEqual(t, "local", local.getPostRequests(),
		[]string{pinnedRequest, pinnedRequest, `/v1/embeddings {"model":"tiny"}`})
	assertEqual(t, "corp", corp.getPostRequests(),
		[]string{"/v1/audio/transcriptions " + buildForm("model", "whisper")})

	run.sendRawRequest("GET /realtime?model=local/tiny", "Connection: Upgrade", "Upgrade: websocket",
		"Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==").readFullResponse()
	assertEqual(t, "handshake URI", local.lastRequest().RequestURI, "/v1/realtime?model=tiny")
}
