package main

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"
)

// This file measures requests to a TLS provider with simulated latency.

const roundTripTime = 50 * time.Millisecond

// A remoteProvider serves HTTP/2 over TLS with a simulated latency of roundTripTime.
type remoteProvider struct {
	*httptest.Server
	baseURL string
	env     []string // env contains the variables that configure pks to use this provider.
}

const downloadSize = 200e6

func (l *benchEnvironment) startRemoteProvider() remoteProvider {
	provider := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/v1/models":
			io.WriteString(w, `{"data":[{"id":"bench"}]}`)
		case "/v1/download":
			io.Copy(w, newRandomReader(downloadSize))
		default:
			io.WriteString(w, chatResponse)
		}
	}))
	provider.EnableHTTP2 = true
	provider.StartTLS()
	delayListener := listenOnLoopback()
	go relayWithDelay(delayListener, provider.Listener.Addr().String())
	baseURL := "https://" + delayListener.Addr().String() + "/v1"
	return remoteProvider{provider, baseURL, l.buildTLSProviderEnv(provider, baseURL)}
}

// buildTLSProviderEnv returns the environment variables that make pks use baseURL and trust the certificate of
// provider.
func (l *benchEnvironment) buildTLSProviderEnv(provider *httptest.Server, baseURL string) []string {
	certificatePath := l.writeFile("trusted.pem",
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: provider.Certificate().Raw})))
	return []string{"OPENAI_BASE_URL=" + baseURL, "SSL_CERT_FILE=" + certificatePath}
}

// measureDownload measures the throughput and the memory use that result from the HTTP/2 flow control window.
func (l *benchEnvironment) measureDownload() {
	provider := l.startRemoteProvider()
	defer provider.CloseClientConnections()
	startDownload := func(t *target) (*client, io.Reader) {
		c := t.connect()
		io.WriteString(c, t.formatRequestHeader("GET", "/download", 0, ""))
		return c, must(http.ReadResponse(c.reader, nil)).Body
	}
	newTrial := func(name, binary string, measure func(*target) float64) trial {
		if binary == "" {
			return trial{}
		}
		return trial{name, func() float64 { return measure(l.startPks(binary, provider.env)) }}
	}
	expectedChecksum := computeChecksum(newRandomReader(downloadSize))
	measureSpeed := func(t *target) float64 {
		c, body := startDownload(t)
		defer c.Close()
		return downloadSize / 1e3 / measureMilliseconds(func() {
			if computeChecksum(body) != expectedChecksum {
				panic("checksum mismatch in the download")
			}
		})
	}
	measureReaderMemory := func(t *target) float64 {
		const readerCount = 40
		var peakMegabytes [2]float64
		for i := range peakMegabytes {
			for range readerCount {
				c, _ := startDownload(t)
				defer c.Close()
			}
			time.Sleep(3 * time.Second)
			peakMegabytes[i] = t.readPeakMegabytes()
		}
		return (peakMegabytes[1] - peakMegabytes[0]) / readerCount
	}
	compareTrials("An HTTP/2 download with a 50 ms round trip", "MB per second", 3,
		newTrial("pks", l.binary, measureSpeed), newTrial(baselineName, l.baselineBinary, measureSpeed))
	checkMaximum("pks",
		compareTrials("Memory per additional stalled download", "MB", 1, newTrial("pks", l.binary, measureReaderMemory),
			newTrial(baselineName, l.baselineBinary, measureReaderMemory))["pks"], 2)
}

func (l *benchEnvironment) measureFirstRequest() {
	provider := l.startRemoteProvider()
	defer provider.CloseClientConnections()
	measurePost := func(url, token string) float64 {
		transport := provider.Client().Transport.(*http.Transport).Clone()
		defer transport.CloseIdleConnections()
		request := must(http.NewRequest("POST", url, strings.NewReader(`{"model":"bench"}`)))
		request.Header.Set("Authorization", "Bearer "+token)
		return measureMilliseconds(func() {
			if body := must(io.ReadAll(must(transport.RoundTrip(request)).Body)); string(body) != chatResponse {
				panic("unexpected response: " + string(body))
			}
		})
	}
	newTrial := func(name, binary, path string) trial {
		if binary == "" {
			return trial{}
		}
		return trial{name, func() float64 {
			startupDelay := time.After(300 * time.Millisecond)
			pks := l.startPks(binary, provider.env)
			<-startupDelay
			return measurePost("http://"+pks.address+path, pks.token)
		}}
	}
	medians := compareTrials("First request to a TLS provider with a 50 ms round trip", "ms", 15,
		trial{"direct", func() float64 { return measurePost(provider.baseURL+"/chat/completions", providerKey) }},
		newTrial("pks", l.binary, "/chat/completions"), newTrial("pks, routed", l.binary, l.pks.chatPath),
		newTrial(baselineName, l.baselineBinary, l.pks.chatPath))
	checkBaselineRatio(medians["pks, routed"] / medians[baselineName])
	checkMaximum("pks / direct", medians["pks"]/medians["direct"], 0.5)
	fmt.Printf("  => routed, which first lists the models / direct: %.2f\n", medians["pks, routed"]/medians["direct"])
}

func relayWithDelay(listener net.Listener, address string) {
	for {
		clientConn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer clientConn.Close()
			time.Sleep(roundTripTime) // The delay simulates the TCP handshake, which has no latency on loopback.
			if serverConn, err := net.Dial("tcp", address); err == nil {
				go copyWithDelay(serverConn, clientConn)
				copyWithDelay(clientConn, serverConn)
			}
		}()
	}
}

func copyWithDelay(destination, source net.Conn) {
	defer destination.Close()
	type packet struct {
		data         []byte
		deliveryTime time.Time
	}
	inFlight := make(chan packet, 4096)
	go func() {
		defer close(inFlight)
		for {
			data := make([]byte, 32<<10)
			n, err := source.Read(data)
			if inFlight <- (packet{data[:n], time.Now().Add(roundTripTime / 2)}); err != nil {
				return
			}
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.deliveryTime))
		destination.Write(p.data)
	}
}
