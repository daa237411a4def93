package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
)

// This file measures memory use during large transfers.

// measureLargeTransfers measures peak memory for each transfer size. It starts a new pks process for each size,
// because peak memory never decreases.
func (l *benchEnvironment) measureLargeTransfers() {
	fmt.Println("\nAn upload, a download and a WebSocket of each size: peak memory, MB")
	var peakMegabytes []float64
	for _, size := range []int64{100e6, 1000e6} {
		t := l.startPks(l.binary, nil)
		t.transferBytes(size)
		t.echoFrames(size)
		peakMegabytes = append(peakMegabytes, t.readPeakMegabytes())
		fmt.Printf("  %-24s %10.2f\n", fmt.Sprint(size/1e6, " MB"), t.readPeakMegabytes())
	}
	checkMaximum("1 GB / 100 MB", peakMegabytes[1]/peakMegabytes[0], 1.1)
}

// measureConcurrentBodies measures the resident memory that results from the memory limit for routed request bodies.
func (l *benchEnvironment) measureConcurrentBodies() {
	fmt.Println("\n32 routed bodies of 60 MB concurrently: peak memory, MB")
	t := l.startPks(l.binary, nil)
	t.measureRate(t.newChatRequest(t.chatPath, 60e6, chatResponse), 32)
	checkMaximum("pks", t.readPeakMegabytes(), 400)
}

func computeChecksum(r io.Reader) string {
	hash := crc32.NewIEEE()
	must(io.Copy(hash, r))
	return fmt.Sprint(hash.Sum32())
}

func (t *target) transferBytes(size int64) {
	c := t.connect()
	defer c.Close()
	io.WriteString(c, t.formatRequestHeader("POST", fmt.Sprint("/download?", size), size, ""))
	must(io.Copy(c, newRandomReader(size)))
	response, expectedChecksum := must(http.ReadResponse(c.reader, nil)), computeChecksum(newRandomReader(size))
	if response.Header.Get("X-Checksum") != expectedChecksum || computeChecksum(response.Body) != expectedChecksum {
		panic("checksum mismatch in the upload or download")
	}
}

func (t *target) echoFrames(size int64) {
	const frameSize = 1e6
	newFrameReader := func() io.Reader {
		var parts []io.Reader
		header := append(binary.BigEndian.AppendUint64([]byte{0x82, 0x80 | 127}, frameSize), 1, 2, 3, 4)
		payload := newRandomReader(size)
		for range size / frameSize {
			parts = append(parts, bytes.NewReader(header), io.LimitReader(payload, frameSize))
		}
		return io.MultiReader(parts...)
	}
	c := t.openSocket()
	defer c.Close()
	go io.Copy(c, newFrameReader())
	const headerSize = 14
	if computeChecksum(io.LimitReader(c.reader, size+size/frameSize*headerSize)) != computeChecksum(newFrameReader()) {
		panic("checksum mismatch in the echoed WebSocket frames")
	}
}
