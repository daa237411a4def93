package main

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the relay of WebSocket frames.

// buildFrame encodes a WebSocket frame. It uses an all-zero masking key, so that masking does not change the payload.
func buildFrame(firstByte byte, payload string, isMasked bool) []byte {
	var frame []byte
	switch size := len(payload); {
	case size < 126:
		frame = []byte{firstByte, byte(size)}
	case size < 1<<16:
		frame = binary.BigEndian.AppendUint16([]byte{firstByte, 126}, uint16(size))
	default:
		frame = binary.BigEndian.AppendUint64([]byte{firstByte, 127}, uint64(size))
	}
	if isMasked {
		frame[1] |= 0x80
		frame = append(frame, 0, 0, 0, 0)
	}
	return append(frame, payload...)
}

var closeFrame1011 = buildFrame(0x88, "\x03\xf3", false)

// A chunkedReader returns at most chunkSize bytes per Read.
type chunkedReader struct {
	io.Reader
	chunkSize int
}

func (d chunkedReader) Read(buffer []byte) (int, error) {
	return d.Reader.Read(buffer[:min(d.chunkSize, len(buffer))])
}

// computeExpectedRelayOutput is a reference implementation of the output of a frameCopier whose source disconnects
// after input.
func computeExpectedRelayOutput(input []byte) []byte {
	completeLength, hasCloseFrame := 0, false
	for remainder := input; len(remainder) >= 2; remainder = input[completeLength:] {
		lengthBytes := map[byte]int{126: 2, 127: 8}[remainder[1]&127]
		headerSize := 2 + lengthBytes + 4*int(remainder[1]>>7)
		if len(remainder) < headerSize {
			break
		}
		size := uint64(remainder[1] & 127)
		if lengthBytes > 0 {
			size = binary.BigEndian.Uint64(append(make([]byte, 8-lengthBytes), remainder[2:2+lengthBytes]...))
		}
		if size > maxBufferedFrameBytes && size < 1<<63 {
			return input
		}
		if size > uint64(len(remainder)-headerSize) {
			break
		}
		completeLength, hasCloseFrame = completeLength+headerSize+int(size), hasCloseFrame || remainder[0]&15 == 8
	}
	if hasCloseFrame {
		return input[:completeLength]
	}
	return append(input[:completeLength:completeLength], closeFrame1011...)
}

func FuzzFrameCopier(f *testing.F) {
	largeFrame := buildFrame(0x82, string(make([]byte, 200_000)), true)
	f.Add(append(buildFrame(0x01, "a", true), buildFrame(0x88, "", false)...), uint16(0))
	f.Add(bytes.Join([][]byte{largeFrame, buildFrame(0x89, "", false), largeFrame, largeFrame[:70_000]}, nil),
		uint16(4000))
	f.Add([]byte{0x82, 127, 0x80, 0, 0, 0, 0, 0, 0, 0, 1}, uint16(2))
	f.Add([]byte{0x82, 127, 0x7f, 255, 255, 255, 255, 255, 255, 255, 1}, uint16(2))
	f.Fuzz(func(t *testing.T, input []byte, chunkSize uint16) {
		var output bytes.Buffer
		(&frameCopier{source: chunkedReader{bytes.NewReader(input), int(chunkSize) + 1}, destination: &output}).run(
			make(chan copierEvent, 2))
		if expected := computeExpectedRelayOutput(input); !bytes.Equal(output.Bytes(), expected) {
			t.Errorf("the output is %.100x (%d bytes), expected %.100x (%d bytes)", output.Bytes(), output.Len(),
				expected, len(expected))
		}
	})
}

// startRelay must be called in a synctest bubble. net.Pipe is unbuffered, so a peer that does not read blocks a
// frameCopier immediately.
func startRelay(
	t *testing.T, drainSignal, shutdownSignal <-chan struct{},
) (client, provider net.Conn, isReleased func() bool) {
	client, clientSide := net.Pipe()
	provider, providerSide := net.Pipe()
	var released atomic.Bool
	go func() {
		s := webSocketRelay{
			toProvider: frameCopier{source: clientSide, destination: providerSide, isMasked: true},
			toClient:   frameCopier{source: providerSide, destination: clientSide},
		}
		s.run(drainSignal, shutdownSignal)
		clientSide.Close()
		providerSide.Close()
		released.Store(true)
	}()
	t.Cleanup(func() {
		client.Close()
		provider.Close()
	})
	return client, provider, released.Load
}

func TestWebSocketIsReleasedAfterClientDisconnects(t *testing.T) {
	for name, sentBytes := range map[string][]byte{
		"no data":         nil,
		"a frame":         buildFrame(0x81, "unread", true),
		"a partial frame": {0x81},
	} {
		for _, lifetime := range []time.Duration{0, 5 * time.Second, time.Hour} {
			synctest.Test(t, func(t *testing.T) {
				client, _, isReleased := startRelay(t, nil, nil) // The test never reads the provider's connection.
				go io.Copy(io.Discard, client)
				client.Write(sentBytes)
				time.Sleep(lifetime)
				assertEqual(t, "released with a connected client that sent "+name, isReleased(), false)
				client.Close()
				time.Sleep(30 * time.Second)
				assertEqual(t, "released after "+name, isReleased(), true)
			})
		}
	}
}

func TestIdleWebSocketStaysOpenWithoutProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, provider, _ := startRelay(t, nil, nil)
		frame := buildFrame(0x81, "an hour later", false)
		time.AfterFunc(time.Hour, func() { provider.Write(frame) })
		actual := make([]byte, len(frame))
		io.ReadFull(client, actual)
		assertEqual(t, "the first bytes", actual, frame)
	})
}

func TestGracefulShutdownWaitsForActiveWebSocket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		drainSignal := make(chan struct{})
		close(drainSignal)
		client, provider, _ := startRelay(t, drainSignal, nil)
		frame, startTime := buildFrame(0x82, "audio", false), time.Now()
		go func() {
			for range 30 {
				time.Sleep(100 * time.Millisecond)
				provider.Write(frame)
			}
		}()
		actual, _ := io.ReadAll(client)
		assertEqual(t, "frames", actual, append(bytes.Repeat(frame, 30), buildFrame(0x88, "\x03\xe9", false)...))
		assertEqual(t, "closed soon after the last frame", time.Since(startTime) < 4500*time.Millisecond, true)
	})
}

func TestFrameCopierReleasesLargeFrameBuffer(t *testing.T) {
	largeFrame := buildFrame(0x82, string(make([]byte, 200_000)), false)
	for trailingBytes, expectedCapacity := range map[string]int{"": baseBufferSize, "\x82": computeFrameBufferSize(0)} {
		p := &frameCopier{
			destination: io.Discard, baseBuffer: make([]byte, 0, baseBufferSize),
			pending: append(bytes.Clone(largeFrame), trailingBytes...),
		}
		p.forwardFrames()
		assertEqual(t, "retained buffer capacity", cap(p.pending), expectedCapacity)
	}
}
