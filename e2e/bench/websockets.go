package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"time"
)

// This file measures the WebSocket relay.

// measureWebSockets measures the memory use of idle WebSockets and the throughput of an active WebSocket.
func (l *benchEnvironment) measureWebSockets() {
	// The provider uses TLS, like a real provider, because the TLS buffers add to the memory use.
	provider := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		panicOnError(err)
		defer conn.Close()
		io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		io.Copy(conn, buffered.Reader)
	}))
	defer provider.Close()
	env := l.buildTLSProviderEnv(provider, provider.URL+"/v1")

	fmt.Println("\n500 idle WebSockets to a TLS provider, after one frame in each direction: resident memory, MB")
	for _, size := range []int{100, 100e3, 1e6} {
		checkMaximum(fmt.Sprint("frames of ", size, " bytes"),
			l.startPks(l.binary, env).measureIdleSockets(500, buildFrames(size, 1)), 50)
	}

	for _, size := range []int{100, 8e3, 1e6, 10e6} {
		frames := buildFrames(size, 40e6/size)
		newTrial := func(name string, t *target) trial {
			if t == nil {
				return trial{}
			}
			return trial{name, func() float64 {
				c := t.openSocket()
				defer c.Close()
				return measureMilliseconds(func() { c.verifyEcho(frames) })
			}}
		}
		title := fmt.Sprint("40 MB in each direction through a WebSocket, in frames of ", size, " bytes")
		medians := compareTrials(title, "ms", 15, newTrial("pks", l.pks), newTrial(baselineName, l.baseline))
		checkBaselineRatio(medians["pks"] / medians[baselineName])
	}
}

func (t *target) measureIdleSockets(count int, frame []byte) (megabytes float64) {
	for range count {
		c := t.openSocket()
		defer c.Close()
		c.verifyEcho(frame)
	}
	time.Sleep(3 * time.Second)
	return t.readResidentMegabytes()
}

func buildFrames(size, count int) []byte {
	header := append(binary.BigEndian.AppendUint64([]byte{0x82, 0x80 | 127}, uint64(size)), 1, 2, 3, 4)
	return bytes.Repeat(append(header, must(io.ReadAll(newRandomReader(int64(size))))...), count)
}

func (t *target) openSocket() *client {
	c := t.connect()
	io.WriteString(c, t.formatRequestHeader("GET", "/realtime", 0, "Connection: Upgrade\r\nUpgrade: websocket\r\n"))
	if response := must(http.ReadResponse(c.reader, nil)); response.StatusCode != http.StatusSwitchingProtocols {
		panic("the WebSocket handshake failed with status " + response.Status)
	}
	return c
}

func (c *client) verifyEcho(frames []byte) {
	go c.Write(frames)
	for chunk, remaining := make([]byte, 256<<10), frames; len(remaining) > 0; {
		n := must(c.reader.Read(chunk[:min(len(chunk), len(remaining))]))
		if !bytes.Equal(chunk[:n], remaining[:n]) {
			panic("the echoed WebSocket frames differ from the sent frames")
		}
		remaining = remaining[n:]
	}
}
