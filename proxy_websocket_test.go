package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
)

// This file tests the redirects of WebSocket handshakes.

func TestClosingResponseClosesRedirectedWebSocket(t *testing.T) {
	p := startCompatibleProvider(t, "speech", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/socket" {
			http.Redirect(w, r, "/socket", http.StatusFound)
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		io.Copy(io.Discard, conn)
	})
	g := newGateway(gatewayConfig{catalog: newCatalog(registry{p})})
	r := httptest.NewRequest("GET", "/realtime", nil)
	r.Header = buildHandshakeHeader(r.Header, g.token)
	response, err := g.newPipeline("").RoundTrip(r)
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	if _, err := response.Body.(io.Writer).Write([]byte{0}); err == nil {
		t.Error("the connection to the provider is still open")
	}
}

func TestSpeechHostMustMatchResourceCloud(t *testing.T) {
	const publicEndpoint, governmentEndpoint, chinaEndpoint = "https://a.services.ai.azure.com",
		"https://a.cognitiveservices.azure.us", "https://a.openai.azure.cn"
	for rawURL, endpoint := range map[string]string{
		"https://westus.stt.speech.microsoft.com":            publicEndpoint,
		"https://WestUS.TTS.speech.microsoft.com:443":        publicEndpoint,
		"https://transcribe.westus.cts.speech.microsoft.com": publicEndpoint,
		"https://usgovvirginia.s2s.speech.azure.us":          governmentEndpoint,
		"https://chinaeast2.voice.speech.azure.cn":           chinaEndpoint,

		"http://westus.stt.speech.microsoft.com":            "",
		"https://westus.stt.speech.azure.com":               "",
		"https://westus.stt.speech.microsoft.com.example":   "",
		"https://westus.stt.speech.microsoft.com@a.example": "",
		"https://westus.stt.myspeech.microsoft.com":         "",
		"https://[::1%25.stt.speech.microsoft.com]":         "",
		"https://b.services.ai.azure.com":                   "",
	} {
		redirectURL, err := url.Parse(rawURL)
		requireNoError(t, err)
		for _, resourceEndpoint := range []string{publicEndpoint, governmentEndpoint, chinaEndpoint} {
			assertEqual(t, rawURL+" from "+resourceEndpoint,
				isProviderSpeechHost(newFoundryProvider(foundrySelection{Endpoint: resourceEndpoint}, nil),
					redirectURL), resourceEndpoint == endpoint)
		}
		assertEqual(t, rawURL+" from another kind",
			isProviderSpeechHost(newKindProvider(kindCompatible, providerRecord{BaseURL: publicEndpoint}), redirectURL),
			false)
	}
}

func startCompatibleProvider(t *testing.T, name string, handler http.HandlerFunc) *provider {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	p := newKindProvider(kindCompatible, providerRecord{BaseURL: server.URL, Models: []string{"m"}})
	p.name = name
	return p
}
