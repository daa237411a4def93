package main

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

// This file tests the conversion of event-stream frames. The e2e module tests the conversion against AWS's encoder.

func appendChecksum(data []byte) []byte {
	return binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
}

func encodePrelude(length, headerLength int) []byte {
	return appendChecksum(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(length)),
		uint32(headerLength)))
}

func encodeRawFrame(headers, payload string) string {
	return string(appendChecksum(append(encodePrelude(16+len(headers)+len(payload), len(headers)), headers+payload...)))
}

func encodeFrameHeader(name, value string) string {
	return string([]byte{byte(len(name))}) + name + string([]byte{7, 0, byte(len(value))}) + value
}

func encodeEventFrame(name, payload string) string {
	return encodeRawFrame(encodeFrameHeader(":event-type", name)+encodeFrameHeader(":content-type", "application/json")+
		encodeFrameHeader(":message-type", "event"), payload)
}

func encodeChunkFrame(event string) string {
	return encodeEventFrame("chunk", `{"bytes":"`+base64.StdEncoding.EncodeToString([]byte(event))+`","p":"abc"}`)
}

var messageStopFrame = encodeEventFrame("messageStop", `{"stopReason":"end_turn"}`)

func convertFrames(t *testing.T, source io.Reader) string {
	events, err := io.ReadAll(newEventStreamReader(source))
	requireNoError(t, err)
	return string(events)
}

func TestEventStreamIsConvertedToServerSentEvents(t *testing.T) {
	frames := encodeEventFrame("future", "{ }") + encodeEventFrame("binary", "\x00") +
		encodeChunkFrame("{\"type\":\n\"ping\"}") + messageStopFrame
	const expected = "data: {\"type\":\"future\" }\n\nevent: ping\ndata: {\"type\": \"ping\"}\n\n" +
		"data: {\"type\":\"messageStop\",\"stopReason\":\"end_turn\"}\n\n"
	assertEqual(t, "one read", convertFrames(t, strings.NewReader(frames)), expected)
	assertEqual(t, "one byte per read", convertFrames(t, iotest.OneByteReader(strings.NewReader(frames))), expected)
}

func TestEventStreamEndsWithError(t *testing.T) {
	exceptionHeaders := encodeFrameHeader(":message-type", "exception") +
		encodeFrameHeader(":exception-type", "throttlingException")
	errorHeaders := encodeFrameHeader(":message-type", "error") + encodeFrameHeader(":error-code", "Internal") +
		encodeFrameHeader(":error-message", "No capacity")
	for _, c := range []struct {
		name, frames, message string
		status                int
	}{
		{name: "exception", frames: encodeRawFrame(exceptionHeaders, `{"message":"Wait"}`),
			message: "Wait", status: 429},
		{name: "error", frames: encodeRawFrame(errorHeaders, ""), message: "No capacity", status: 502},
		{name: "empty stream", message: "ended before", status: 502},
		{name: "truncated frame", frames: messageStopFrame[:30], message: "ended before", status: 502},
		{name: "oversized frame", frames: string(encodePrelude(1<<31, 0)), message: "limit of 16 MiB", status: 502},
		{name: "oversized headers", frames: string(encodePrelude(20, 5)), message: "shorter than", status: 502},
		{name: "unknown header type", frames: encodeRawFrame("\x01a\x0a", ""), message: "invalid header", status: 502},
		{name: "invalid chunk", frames: encodeEventFrame("chunk", `{"bytes":"!"}`),
			message: "no Messages", status: 502},
	} {
		t.Run(c.name, func(t *testing.T) {
			failure, _ := detectInitialError([]byte(convertFrames(t, strings.NewReader(c.frames))), true)
			assertContains(t, formatTestError(failure), c.message)
			assertEqual(t, "status", failure.status, c.status)
		})
	}
}

func TestEventStreamDetectsEveryFlippedBit(t *testing.T) {
	for bit := range len(messageStopFrame) * 8 {
		corruptedFrame := []byte(messageStopFrame)
		corruptedFrame[bit/8] ^= 1 << (bit % 8)
		events := convertFrames(t, bytes.NewReader(corruptedFrame))
		assertContains(t, events, "event: error", "checksum")
		assertNotContains(t, events, "end_turn")
	}
}

// FuzzEventStream checks that any stream ends with a stop event or an error. It also wraps the input in a frame with
// valid checksums, because random bytes would fail checksum verification.
func FuzzEventStream(f *testing.F) {
	f.Add(messageStopFrame, "{}")
	f.Add(encodeFrameHeader(":message-type", "event")+encodeFrameHeader(":event-type", "chunk"), `{"bytes":"e30="}`)
	f.Add("\x01a\x00\x01b\x04abcd\x01c\x06\x00\x01x", "")
	f.Fuzz(func(t *testing.T, headers, payload string) {
		for _, frames := range []string{headers + payload, encodeRawFrame(headers, payload)} {
			events := convertFrames(t, strings.NewReader(frames))
			if !containsAny(events, "event: error\n", "event: message_stop\n", `{"type":"messageStop"`) ||
				!strings.HasSuffix(events, "\n\n") {
				t.Fatalf("the stream has no final event: %q", events)
			}
			newTestTranslation(t, apiChat, apiConverse, true).beginResponse(strings.NewReader(events), "")
		}
	})
}
