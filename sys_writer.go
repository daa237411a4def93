package main

import (
	"sync"
	"time"
)

// This file implements the background writer, which performs file I/O outside the request path.

// A backgroundWriter buffers output for any number of destinations and writes it from one goroutine at a time, so
// that a slow disk or a blocked pipe never blocks the caller.
type backgroundWriter struct {
	maxBacklogBytes int

	mu           sync.Mutex
	dirtyQueues  []*writeQueue
	backlogBytes int           // backlogBytes includes the data of a write in progress.
	drained      chan struct{} // drained is nil unless a drain is scheduled or running.
	timer        *time.Timer   // timer starts the scheduled drain, and is nil if the drain started immediately.
}

// A writeQueue is the buffered output for one destination.
type writeQueue struct {
	write   func(data []byte) // write may block indefinitely, and must not retain data.
	pending *[]byte           // pending is nil unless the queue is in dirtyQueues.
}

const maxPooledWriteBufferBytes = 1 << 20

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// enqueue calls appendData, with w.mu locked, to add output to queue. Unless a drain is already scheduled, it
// schedules one after batchDelay. If the backlog is full, it returns false without calling appendData.
func (w *backgroundWriter) enqueue(queue *writeQueue, batchDelay time.Duration, appendData func([]byte) []byte) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.backlogBytes >= w.maxBacklogBytes {
		return false
	}
	if queue.pending == nil {
		queue.pending, w.dirtyQueues = writeBuffers.Get().(*[]byte), append(w.dirtyQueues, queue)
	}
	previousLength := len(*queue.pending)
	*queue.pending = appendData(*queue.pending)
	w.backlogBytes += len(*queue.pending) - previousLength
	if w.drained == nil {
		w.drained, w.timer = make(chan struct{}), nil
		if batchDelay > 0 {
			w.timer = time.AfterFunc(batchDelay, w.drain)
		} else {
			go w.drain()
		}
	}
	return true
}

func (w *backgroundWriter) drain() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.dirtyQueues) > 0 {
		queue, buffer := w.dirtyQueues[0], w.dirtyQueues[0].pending
		w.dirtyQueues, queue.pending = w.dirtyQueues[1:], nil
		w.mu.Unlock()
		queue.write(*buffer)
		w.mu.Lock()
		w.backlogBytes -= len(*buffer)
		if *buffer = (*buffer)[:0]; cap(*buffer) <= maxPooledWriteBufferBytes {
			writeBuffers.Put(buffer)
		}
	}
	close(w.drained)
	w.drained = nil
}

// flush starts a scheduled drain immediately and waits until the backlog is empty. It may block indefinitely.
func (w *backgroundWriter) flush() {
	w.mu.Lock()
	drained := w.drained
	if drained != nil && w.timer != nil && w.timer.Stop() {
		go w.drain()
	}
	w.mu.Unlock()
	if drained != nil {
		<-drained
	}
}
