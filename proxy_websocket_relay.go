package main

import (
	"crypto/rand"
	"encoding/binary"
	"io"
	"math/bits"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

// This file relays the frames of an open WebSocket in both directions, handles its shutdown, and pools the frame
// buffers.

// A webSocketRelay copies frames between a client and a provider.
type webSocketRelay struct {
	toProvider, toClient frameCopier
}

const (
	// lingerTimeout is the timeout for one peer to read its close frame after the other peer disconnects. Closing
	// immediately would reset a connection that is still sending, and discard the frame.
	lingerTimeout = 2 * time.Second
	// shutdownFlushTimeout is the timeout for delivering the client's last frames, and then the close frames, at
	// shutdown.
	shutdownFlushTimeout = 250 * time.Millisecond
	// During a graceful shutdown, a WebSocket stays open until it has been idle for drainIdleTimeout.
	drainIdleTimeout = 500 * time.Millisecond

	// The connection of an unreachable client is closed within clientIdleTimeout plus twice stallCheckInterval.
	clientIdleTimeout  = 20 * time.Second
	stallCheckInterval = 4 * time.Second
)

// run relays frames, and returns when both connections should be closed.
func (s *webSocketRelay) run(drainSignal, shutdownSignal <-chan struct{}) {
	events := make(chan copierEvent, 4)
	go s.toProvider.run(events)
	go s.toClient.run(events)
	stallTicker := time.NewTicker(stallCheckInterval)
	defer stallTicker.Stop()
	uploadMonitor, downloadMonitor := copierMonitor{copier: &s.toProvider}, copierMonitor{copier: &s.toClient}
	var closeTimeout, idleChecks <-chan time.Time
	var previousProgress int64
	beginShutdown := func() {
		s.sendGoingAway()
		drainSignal, shutdownSignal, idleChecks, closeTimeout = nil, nil, nil, time.After(shutdownFlushTimeout)
	}
	for closedCount := 0; closedCount < 2; {
		select {
		case event := <-events:
			switch {
			case event == eventCloseSent:
				closedCount++
			case event == eventFrameTruncated:
				return
			case closeTimeout == nil:
				closeTimeout = time.After(lingerTimeout)
			}
		case <-stallTicker.C:
			uploadMonitor.poll()
			downloadMonitor.poll()
			// While the provider is not reading, pks does not read from the client, so the client's EOF is queued
			// behind its unread data. Only a write can then detect the disconnect.
			if uploadMonitor.isWriting() && uploadMonitor.idlePollCount >= 2 && downloadMonitor.idlePollCount >= 1 &&
				!downloadMonitor.isWriting() {
				go s.toClient.probeClient()
			}
			if uploadMonitor.isWriting() && s.toClient.writeFailed.Load() {
				return
			}
		case <-drainSignal:
			drainSignal, idleChecks, previousProgress = nil, time.Tick(drainIdleTimeout), s.sumProgress()
		case <-idleChecks:
			if s.sumProgress() == previousProgress {
				beginShutdown()
			}
			previousProgress = s.sumProgress()
		case <-shutdownSignal:
			beginShutdown()
		case <-closeTimeout:
			return
		}
	}
}

func (s *webSocketRelay) sumProgress() int64 {
	return s.toProvider.progress.Load() + s.toClient.progress.Load()
}

// sendGoingAway sends close code 1001 to both peers once the client is idle.
func (s *webSocketRelay) sendGoingAway() {
	const pollInterval = 25 * time.Millisecond
	uploadMonitor := copierMonitor{copier: &s.toProvider}
	uploadMonitor.poll()
	for range shutdownFlushTimeout / pollInterval {
		time.Sleep(pollInterval)
		uploadMonitor.poll()
		if uploadMonitor.idlePollCount > 0 && !uploadMonitor.isWriting() {
			break
		}
	}
	// Both isStopping flags are set before sending, because one peer's reply could otherwise reach the other peer
	// instead of close code 1001.
	s.toProvider.isStopping.Store(true)
	s.toClient.isStopping.Store(true)
	go s.toProvider.sendCloseFrame(closeCodeGoingAway)
	go s.toClient.sendCloseFrame(closeCodeGoingAway)
}

// A copierMonitor detects from another goroutine whether a frameCopier is making progress.
type copierMonitor struct {
	copier        *frameCopier
	lastProgress  int64
	idlePollCount int // idlePollCount is the number of consecutive polls without progress.
}

func (m *copierMonitor) poll() {
	m.idlePollCount++
	if progress := m.copier.progress.Load(); progress != m.lastProgress {
		m.lastProgress, m.idlePollCount = progress, 0
	}
}

func (m *copierMonitor) isWriting() bool { return m.lastProgress%2 == 1 }

const (
	// A frame is forwarded only when it is complete, so that a close frame can follow if its sender disconnects.
	// Frames larger than maxBufferedFrameBytes are streamed.
	maxBufferedFrameBytes = 16 << 20

	finalFragmentBit       = 0x80
	maskBit                = 0x80
	opcodeClose            = 0x8
	opcodePong             = 0xa
	closeCodeGoingAway     = 1001
	closeCodeInternalError = 1011
)

type frameHeader struct {
	size          int   // size is the header length in bytes.
	payloadLength int64 // payloadLength is negative if the header is invalid.
	isClose       bool
}

// parseFrameHeader returns false if data does not yet contain the complete header (RFC 6455, 5.2).
func parseFrameHeader(data []byte) (header frameHeader, ok bool) {
	if len(data) < 2 {
		return header, false
	}
	header = frameHeader{size: 2, payloadLength: int64(data[1] &^ maskBit), isClose: data[0]&0x0f == opcodeClose}
	switch header.payloadLength {
	case 126:
		header.size += 2
	case 127:
		header.size += 8
	}
	if data[1]&maskBit != 0 {
		header.size += 4
	}
	if len(data) < header.size {
		return header, false
	}
	switch header.payloadLength {
	case 126:
		header.payloadLength = int64(binary.BigEndian.Uint16(data[2:]))
	case 127:
		header.payloadLength = int64(binary.BigEndian.Uint64(data[2:]))
	}
	return header, true
}

// buildCloseFrame returns a close frame with code. isMasked must be true for a frame to a server and false for a frame
// to a client.
func buildCloseFrame(code uint16, isMasked bool) []byte {
	if !isMasked {
		return binary.BigEndian.AppendUint16([]byte{finalFragmentBit | opcodeClose, 2}, code)
	}
	frame := []byte{finalFragmentBit | opcodeClose, maskBit | 2, 0, 0, 0, 0}
	rand.Read(frame[2:])
	return binary.BigEndian.AppendUint16(frame, code^binary.BigEndian.Uint16(frame[2:]))
}

type copierEvent int

const (
	eventCloseSent copierEvent = iota // A close frame was forwarded or generated.
	eventSourceDisconnected
	eventFrameTruncated // The source ended inside a streamed frame, so no close frame can follow.
)

// A frameCopier copies frames unchanged in one direction. It continues after a write error, because the copier for
// the opposite direction detects that disconnect.
type frameCopier struct {
	source      io.Reader
	destination io.Writer
	isMasked    bool

	baseBuffer           []byte // baseBuffer is the only buffer that is retained between frames.
	pending              []byte // pending contains unforwarded bytes, in baseBuffer or a pooled buffer.
	remainingStreamBytes int64  // remainingStreamBytes counts the unread bytes of a streamed frame.
	receivedClose        bool
	receivedInvalidFrame bool

	progress    atomic.Int64 // progress is even while reading and odd while writing.
	isStopping  atomic.Bool
	writeFailed atomic.Bool // A write to destination has failed.

	writeMu        sync.Mutex // writeMu guards destination and the fields below.
	isMidFrame     bool
	sentClose      bool // A close frame has been written.
	sentLocalClose bool // pks generated the close frame, so no frame may follow.
}

// baseBufferSize is odd, so that a read that fills the buffer rarely ends at a frame boundary. The partial frame then
// causes a switch to a larger buffer.
const baseBufferSize = 4<<10 + 3

func (p *frameCopier) run(events chan<- copierEvent) {
	p.baseBuffer = make([]byte, 0, baseBufferSize)
	p.pending = p.baseBuffer
	reportedClose := false
	for err := error(nil); err == nil && !p.receivedInvalidFrame; {
		var n int
		n, err = p.source.Read(p.pending[len(p.pending):cap(p.pending)])
		p.pending = p.pending[:len(p.pending)+n]
		p.progress.Add(1)
		p.forwardFrames()
		p.progress.Add(1)
		if p.receivedClose && !reportedClose {
			reportedClose = true
			events <- eventCloseSent
		}
	}
	p.switchBuffer(p.baseBuffer, nil)
	if p.remainingStreamBytes > 0 {
		events <- eventFrameTruncated
		return
	}
	if !reportedClose {
		p.progress.Add(1)
		p.sendCloseFrame(closeCodeInternalError)
		p.progress.Add(1)
		events <- eventCloseSent
	}
	events <- eventSourceDisconnected
}

// forwardFrames writes all complete frames in one call, and ensures buffer capacity for the remainder of the next
// frame.
func (p *frameCopier) forwardFrames() {
	readyBytes, requiredBytes := 0, 0
	for {
		streamedBytes := int(min(p.remainingStreamBytes, int64(len(p.pending)-readyBytes)))
		readyBytes, p.remainingStreamBytes = readyBytes+streamedBytes, p.remainingStreamBytes-int64(streamedBytes)
		header, ok := parseFrameHeader(p.pending[readyBytes:])
		p.receivedInvalidFrame = header.payloadLength < 0
		if !ok || p.receivedInvalidFrame {
			break
		}
		if header.payloadLength > maxBufferedFrameBytes {
			readyBytes, p.remainingStreamBytes = readyBytes+header.size, header.payloadLength
			continue
		}
		if size := header.size + int(header.payloadLength); readyBytes+size > len(p.pending) {
			requiredBytes = size
			break
		}
		readyBytes += header.size + int(header.payloadLength)
		p.receivedClose = p.receivedClose || header.isClose
	}
	if readyBytes > 0 {
		p.writeFrames(p.pending[:readyBytes])
	}

	// The buffer grows with the bytes received, not with the length that the header declares.
	remainder := p.pending[readyBytes:]
	switch size := computeFrameBufferSize(min(requiredBytes, 16*len(remainder))); {
	case len(remainder) == 0 && p.remainingStreamBytes == 0:
		p.switchBuffer(p.baseBuffer, nil)
	case len(remainder) == cap(p.pending), readyBytes > 0 && size != cap(p.pending):
		p.switchBuffer(frameBuffers.get(size), remainder)
	case readyBytes > 0:
		p.pending = append(p.pending[:0], remainder...)
	}
}

func (p *frameCopier) switchBuffer(buffer, remainder []byte) {
	oldBuffer := p.pending
	p.pending = append(buffer, remainder...)
	if cap(oldBuffer) != baseBufferSize {
		frameBuffers.put(oldBuffer)
	}
}

func (p *frameCopier) writeFrames(frames []byte) {
	if p.isStopping.Load() {
		p.sendCloseFrame(closeCodeGoingAway)
	}
	p.writeMu.Lock()
	defer p.writeMu.Unlock()
	if !p.sentLocalClose {
		p.writeBytes(frames)
		p.isMidFrame, p.sentClose = p.remainingStreamBytes > 0, p.receivedClose
	}
}

func (p *frameCopier) writeBytes(data []byte) {
	if _, err := p.destination.Write(data); err != nil {
		p.writeFailed.Store(true)
	}
}

// sendCloseFrame sends a close frame with code, unless p.sentClose or p.isMidFrame is set.
func (p *frameCopier) sendCloseFrame(code uint16) {
	p.writeMu.Lock()
	defer p.writeMu.Unlock()
	if p.isStopping.Load() {
		code = closeCodeGoingAway
	}
	if !p.sentClose && !p.isMidFrame {
		p.writeBytes(buildCloseFrame(code, p.isMasked))
		p.sentClose, p.sentLocalClose = true, true
	}
}

// probeClient sends an unsolicited pong frame, which the client ignores (RFC 6455, 5.5.3). If no frame can be sent,
// probeClient sets writeFailed.
func (p *frameCopier) probeClient() {
	if !p.writeMu.TryLock() { // A write in progress also detects a disconnect.
		return
	}
	defer p.writeMu.Unlock()
	if p.sentClose || p.isMidFrame {
		p.writeFailed.Store(true)
		return
	}
	p.writeBytes([]byte{finalFragmentBit | opcodePong, 0})
}

// A framePool provides buffers for partially received frames. It is not a sync.Pool, because an idle process runs no
// garbage collection and would retain the memory for minutes.
type framePool struct {
	mu               sync.Mutex
	freeBuffers      map[int][][]byte // The key is the buffer capacity.
	freeBytes        int
	isPurgeScheduled bool
}

var frameBuffers framePool

// computeFrameBufferSize rounds minSize up to a power of two plus maxHeaderSize, so that a buffer is reusable for
// many frame sizes.
func computeFrameBufferSize(minSize int) int {
	const minPayloadSize, maxHeaderSize = 64 << 10, 14
	return 1<<bits.Len(uint(max(minSize-maxHeaderSize, minPayloadSize)-1)) + maxHeaderSize
}

func (f *framePool) get(size int) []byte {
	f.mu.Lock()
	freeBuffers := f.freeBuffers[size]
	if len(freeBuffers) == 0 {
		f.mu.Unlock()
		return make([]byte, 0, size)
	}
	defer f.mu.Unlock()
	lastIndex := len(freeBuffers) - 1
	buffer := freeBuffers[lastIndex]
	freeBuffers[lastIndex], f.freeBuffers[size] = nil, freeBuffers[:lastIndex]
	f.freeBytes -= size
	return buffer
}

func (f *framePool) put(buffer []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.freeBuffers == nil {
		f.freeBuffers = map[int][][]byte{}
	}
	f.freeBuffers[cap(buffer)] = append(f.freeBuffers[cap(buffer)], buffer[:0])
	f.addFreeBytes(cap(buffer))
}

// recordHandshake accounts for the temporary allocations of one handshake, which would otherwise not be garbage
// collected while the connections are idle.
func (f *framePool) recordHandshake() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.addFreeBytes(100 << 10)
}

func (f *framePool) addFreeBytes(byteCount int) {
	const maxFreeBytes, purgeDelay = 3 << 20, time.Second
	f.freeBytes += byteCount
	if f.freeBytes > maxFreeBytes && !f.isPurgeScheduled {
		f.isPurgeScheduled = true
		time.AfterFunc(purgeDelay, f.purge)
	}
}

// purge discards the free buffers and returns their memory to the operating system.
func (f *framePool) purge() {
	f.mu.Lock()
	f.freeBuffers, f.freeBytes, f.isPurgeScheduled = nil, 0, false
	f.mu.Unlock()
	runtime.GC() // Each collection halves the goroutine stacks that grew during handshakes.
	debug.FreeOSMemory()
}
