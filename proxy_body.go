package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
)

// This file implements replayable request bodies and the budget that limits their memory.

const (
	maxRoutedBodyBytes = 64 << 20
	// A body of at most maxSmallBodyBytes requires no memory reservation, and is sent as a copy.
	maxSmallBodyBytes = 64 << 10

	maxPooledBodyBytes = 4 << 20
)

// These pools contain *[]byte. Reusing a buffer avoids the cache misses and page faults of newly allocated memory.
var smallBodyPool, largeBodyPool sync.Pool

// A bufferedBody is a request body that is read completely, because the model field may be last. It is retained
// unmodified across attempts. After it has been sent, it may be evicted for a waiting body unless a fallback
// requires it.
type bufferedBody struct {
	reservation memoryReservation
	isLarge     bool

	// mu guards the following fields, which the transport may read after the handler returns.
	mu                  sync.Mutex
	data                []byte
	pooledBuffer        *[]byte         // pooledBuffer is the backing array of data.
	outboundParts       [][]byte        // outboundParts is the body that the current attempt sends.
	reader              *bufferedReader // reader is the only reader that is still valid.
	isSent              bool            // Once isSent is true, call retain before using data.
	isNeededForFallback bool
	isReleased, isFreed bool
}

// canBufferBody reports whether bufferBody supports the request's Content-Encoding.
func (req *request) canBufferBody() bool {
	encoding := getContentEncoding(req.header)
	return encoding == "" || encoding == "gzip"
}

// bufferBody reads the entire upload into req.body, and decompresses it if it is gzip-encoded.
func (req *request) bufferBody(ctx context.Context, budget *bodyBudget) (err *apiError) {
	var upload io.Reader = req.upload
	length := req.contentLength
	if getContentEncoding(req.header) == "gzip" && length <= maxRoutedBodyBytes {
		decompressed, err := gzip.NewReader(http.MaxBytesReader(nil, req.upload, maxRoutedBodyBytes))
		if err != nil {
			return newBodyReadError(err)
		}
		upload, length = decompressed, -1
		delete(req.header, "Content-Encoding")
	}
	req.body, err = readBufferedBody(ctx, upload, length, budget)
	return err
}

// readBufferedBody reads upload into memory within budget. A negative length means that the length is unknown.
func readBufferedBody(
	ctx context.Context, upload io.Reader, length int64, budget *bodyBudget,
) (*bufferedBody, *apiError) {
	body := &bufferedBody{reservation: memoryReservation{budget: budget}}
	err := errBodyTooLarge
	if length < 0 {
		err = body.readUnknownLength(ctx, upload)
	} else if length <= maxRoutedBodyBytes {
		err = body.readKnownLength(ctx, upload, int(length))
	}
	if err == nil {
		return body, nil
	}
	body.Release()
	if err == errBodyTooLarge {
		return nil, &apiError{status: http.StatusRequestEntityTooLarge, code: "request_too_large", message: err.Error()}
	}
	return nil, newBodyReadError(err)
}

var errBodyTooLarge = errors.New(
	"the request body exceeds the 64 MiB limit for routed requests; provider-specific paths on this proxy " +
		"have no limit")

func (b *bufferedBody) readKnownLength(ctx context.Context, upload io.Reader, length int) error {
	if err := b.reserveMemory(ctx, length); err != nil {
		return err
	}
	b.data = b.allocateBuffer(length)
	_, err := io.ReadFull(upload, b.data)
	return err
}

// readUnknownLength reads upload in blocks, so that it reserves only slightly more memory than it has received.
func (b *bufferedBody) readUnknownLength(ctx context.Context, upload io.Reader) error {
	var blocks [][]byte
	length := 0
	for err := error(nil); err != io.EOF; {
		size := min(max(length/4, 4<<10), 1<<20)
		if err := b.reserveMemory(ctx, length+size); err != nil {
			return err
		}
		block := make([]byte, 0, size)
		for err == nil && len(block) < size {
			var n int
			n, err = upload.Read(block[len(block):size])
			block = block[:len(block)+n]
		}
		if err != nil && err != io.EOF {
			return err
		}
		blocks, length = append(blocks, block), length+len(block)
		if length > maxRoutedBodyBytes {
			return errBodyTooLarge
		}
	}
	b.data = b.allocateBuffer(length)[:0]
	for _, block := range blocks {
		b.data = append(b.data, block...)
	}
	return nil
}

func (b *bufferedBody) reserveMemory(ctx context.Context, size int) error {
	if size <= maxSmallBodyBytes {
		return nil
	}
	if !b.isLarge {
		b.isLarge, b.reservation.evict = true, b.evictIfSent
	}
	return b.reservation.grow(ctx, size)
}

func (b *bufferedBody) allocateBuffer(length int) []byte {
	if pooled, ok := b.selectPool().Get().(*[]byte); ok && cap(*pooled) >= length {
		b.pooledBuffer = pooled
	} else {
		b.pooledBuffer = new(make([]byte, length))
	}
	return (*b.pooledBuffer)[:length]
}

func (b *bufferedBody) selectPool() *sync.Pool {
	if b.isLarge {
		return &largeBodyPool
	}
	return &smallBodyPool
}

// retain protects the body from eviction for another attempt. It returns false if the body was freed or never
// buffered.
func (b *bufferedBody) retain() bool {
	if b == nil {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isSent, b.reader = false, nil
	return !b.isFreed
}

// setOutboundParts sets the content that Open returns, and returns its length. The parts may be slices of b.data.
func (b *bufferedBody) setOutboundParts(parts [][]byte, isNeededForFallback bool) (length int64) {
	for _, part := range parts {
		length += int64(len(part))
	}
	if !b.isLarge {
		parts = append(parts[:0], bytes.Join(parts, nil))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.outboundParts, b.isNeededForFallback = parts, isNeededForFallback
	return length
}

func (b *bufferedBody) Open() io.ReadCloser {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.isFreed:
		return nil
	case !b.isLarge: // net/http recognizes this reader type, and sends the body in one packet with the header.
		return io.NopCloser(bytes.NewReader(b.outboundParts[0]))
	}
	b.isSent, b.reader = false, &bufferedReader{body: b}
	return b.reader
}

// Release frees the body. If a reader is still sending it, the body is freed when that reader is closed.
func (b *bufferedBody) Release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isReleased = true
	if b.isSent || b.reader == nil {
		b.free()
	}
}

// A bufferedReader has no direct reference to the body's bytes, because the transport retains the reader until the
// response ends.
type bufferedReader struct {
	body              *bufferedBody
	partIndex, offset int
	reachedEOF        bool
}

func (r *bufferedReader) Read(buffer []byte) (int, error) {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.reachedEOF {
		return 0, io.EOF
	}
	if b.isFreed || b.reader != r {
		return 0, errBodyClosed
	}
	n := copy(buffer, b.outboundParts[r.partIndex][r.offset:])
	r.offset += n
	for !r.reachedEOF && r.offset == len(b.outboundParts[r.partIndex]) {
		r.partIndex, r.offset = r.partIndex+1, 0
		r.reachedEOF = r.partIndex == len(b.outboundParts)
	}
	b.isSent = r.reachedEOF
	if b.isSent && !b.isNeededForFallback {
		b.reservation.markEvictable()
	}
	return n, nil
}

func (r *bufferedReader) Close() error {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reader == r {
		b.reader = nil
		if b.isReleased {
			b.free()
		}
	}
	return nil
}

// evictIfSent frees a body that has been sent, without waiting for its response, which may take minutes.
func (b *bufferedBody) evictIfSent() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isSent && !b.isNeededForFallback {
		b.free()
	}
}

func (b *bufferedBody) free() {
	if b.isFreed {
		return
	}
	if b.pooledBuffer != nil && cap(*b.pooledBuffer) <= maxPooledBodyBytes {
		b.selectPool().Put(b.pooledBuffer)
	}
	b.data, b.pooledBuffer, b.outboundParts, b.isFreed = nil, nil, nil, true
	if b.isLarge {
		b.reservation.release()
	}
}

const bodyBudgetBytes = 64 << 20

// A bodyBudget limits the memory of all large buffered bodies; a body is not read until its memory is
// reserved. The bodies share bodyBudgetBytes, and one body at a time is exempt from that limit. Without the exemption,
// bodies with partial reservations could deadlock.
type bodyBudget struct {
	mu        sync.Mutex
	usedBytes int
	exempt    *memoryReservation
	evictable []*memoryReservation // evictable lists the reservations of sent bodies, oldest first.
	changed   broadcast            // changed is signaled when memory may be available.
}

type memoryReservation struct {
	budget *bodyBudget
	size   int    // size is the number of bytes counted in budget.usedBytes.
	evict  func() // evict frees the body and releases this reservation.
}

func (s *memoryReservation) grow(ctx context.Context, size int) error {
	for {
		evictable, changed := s.tryGrow(size)
		switch {
		case evictable != nil:
			evictable.evict()
		case changed == nil:
			return nil
		default:
			select {
			case <-changed:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// tryGrow returns two nils if the reservation grew to size. Otherwise it returns either a reservation to evict or a
// channel to wait on.
func (s *memoryReservation) tryGrow(size int) (evictable *memoryReservation, changed <-chan struct{}) {
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.exempt == s:
	case b.usedBytes-s.size+size <= bodyBudgetBytes:
		b.usedBytes, s.size = b.usedBytes-s.size+size, size
	case b.exempt == nil:
		b.exempt, b.usedBytes, s.size = s, b.usedBytes-s.size, 0
		b.changed.notifyAll()
	case len(b.evictable) > 0:
		evictable = b.evictable[0]
		b.evictable = slices.Delete(b.evictable, 0, 1)
	default:
		changed = b.changed.subscribe()
	}
	return evictable, changed
}

// markEvictable allows waiting bodies to evict this reservation.
func (s *memoryReservation) markEvictable() {
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.Contains(b.evictable, s) {
		b.evictable = append(b.evictable, s)
	}
	b.changed.notifyAll()
}

func (s *memoryReservation) release() {
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.exempt == s {
		b.exempt = nil
	}
	b.evictable = slices.DeleteFunc(b.evictable, func(other *memoryReservation) bool { return other == s })
	b.usedBytes, s.size = b.usedBytes-s.size, 0
	b.changed.notifyAll()
}

// An upload is the client's request body. Close only detaches it from the transport, which may still be reading after
// the response ends.
type upload struct {
	body                           io.Reader
	onRead                         func([]byte)
	reachedEOF, readFailed, closed atomic.Bool
}

var errBodyClosed = errors.New("the request ended before its body was sent")

func (u *upload) Read(buffer []byte) (int, error) {
	if u.closed.Load() {
		return 0, errBodyClosed
	}
	n, err := u.body.Read(buffer)
	if u.onRead != nil {
		u.onRead(buffer[:n])
	}
	if err == io.EOF {
		u.reachedEOF.Store(true)
	} else if err != nil {
		u.readFailed.Store(true)
	}
	return n, err
}

func (u *upload) Close() error {
	u.closed.Store(true)
	return nil
}

// These constants limit the bytes of an unbuffered upload that are retained in case the request must be resent.
const (
	// maxReplayBytes applies to HTTP/2, where a server can reject a stream after receiving all of it.
	maxReplayBytes = 4 << 20
	// maxReplayedPrefix exceeds the bytes that net/http reads before its first write to a closed connection fails.
	maxReplayedPrefix = 40 << 10
)

func newReplayBuffer(upload io.Reader, length int64, scheme string) *replayBuffer {
	if scheme == "https" && length <= maxReplayBytes {
		return &replayBuffer{source: upload, limit: maxReplayBytes}
	}
	return &replayBuffer{source: upload, limit: maxReplayedPrefix}
}

// A replayBuffer allows an upload to be reread from the start, without delaying the first read.
type replayBuffer struct {
	source   io.Reader
	limit    int        // limit is the maximum number of bytes to retain.
	sourceMu sync.Mutex // sourceMu is locked while reading source; a superseded reader may hold the lock.

	mu           sync.Mutex
	buffered     []byte // buffered contains all bytes read, or only the most recent bytes once isDisabled is set.
	bytesRead    int
	isDisabled   bool
	activeReader *replayReader
}

func (p *replayBuffer) Open() io.ReadCloser {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isDisabled {
		return nil
	}
	p.activeReader = &replayReader{replayBuffer: p}
	return p.activeReader
}

// Release stops buffering, and frees the buffer if activeReader has consumed all of it.
func (p *replayBuffer) Release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isDisabled = true
	if p.activeReader.offset == p.bytesRead {
		p.buffered = nil
	}
}

type replayReader struct {
	*replayBuffer
	offset int
}

func (r *replayReader) Read(buffer []byte) (int, error) {
	if n, err := r.readBuffered(buffer); n > 0 || err != nil {
		return n, err
	}
	r.sourceMu.Lock()
	defer r.sourceMu.Unlock()
	if n, err := r.readBuffered(buffer); n > 0 || err != nil {
		return n, err
	}
	n, err := r.source.Read(buffer)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.offset, r.bytesRead = r.offset+n, r.bytesRead+n
	if r.activeReader != r || !r.isDisabled && r.bytesRead <= r.limit {
		r.buffered = append(r.buffered, buffer[:n]...)
	} else {
		r.buffered, r.isDisabled = nil, true
	}
	return n, err
}

func (r *replayReader) readBuffered(buffer []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.activeReader != r {
		return 0, errBodyClosed
	}
	if r.offset == r.bytesRead {
		return 0, nil
	}
	n := copy(buffer, r.buffered[len(r.buffered)-(r.bytesRead-r.offset):])
	r.offset += n
	return n, nil
}

func (*replayReader) Close() error { return nil }
