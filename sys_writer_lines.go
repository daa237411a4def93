package main

import (
	"bytes"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// This file appends lines to a file that concurrent runs may share, for the request log and the ledger.

const (
	// lineBatchBytes is the largest write that is atomic on a pipe.
	lineBatchBytes      = 4096
	lineBatchDelay      = 5 * time.Millisecond
	maxLineBacklogBytes = 4 << 20
)

// A lineWriter appends lines in the background. Each write contains only complete lines, so that the lines of runs
// that share the file never interleave.
type lineWriter struct {
	// The following fields require no lock, because only one writeLines call runs at a time.
	path    string
	open    func() (*os.File, error) // open is nil if file is the stdout or stderr of pks.
	file    *os.File                 // file is nil until the first write, or until a FIFO has a reader.
	onError func(error)              // onError may be nil.

	batchDelay     time.Duration
	background     backgroundWriter
	queue          writeQueue
	unwrittenCount atomic.Int64 // unwrittenCount counts the lines that are dropped, failed or queued.
}

func newLineWriter(path string) *lineWriter {
	l := &lineWriter{path: path, background: backgroundWriter{maxBacklogBytes: maxLineBacklogBytes}}
	l.queue.write, l.batchDelay = l.writeLines, lineBatchDelay
	return l
}

// enqueueLine starts writing the line immediately. If shouldBatch is true, it waits l.batchDelay so that later
// lines can share the write.
func (l *lineWriter) enqueueLine(appendLine func([]byte) []byte, shouldBatch bool) {
	var batchDelay time.Duration
	if shouldBatch {
		batchDelay = l.batchDelay
	}
	l.unwrittenCount.Add(1)
	l.background.enqueue(&l.queue, batchDelay, appendLine)
}

func (l *lineWriter) writeLines(lines []byte) {
	if l.open != nil && l.file != nil && !isSameFile(l.file, l.path) { // The file was moved, for example by logrotate.
		l.file.Close()
		l.file = nil
	}
	for len(lines) > 0 {
		size := bytes.LastIndexByte(lines[:min(len(lines), lineBatchBytes)], '\n') + 1
		if size == 0 {
			size = bytes.IndexByte(lines, '\n') + 1
		}
		written := l.writeBatch(lines[:size])
		l.unwrittenCount.Add(-int64(bytes.Count(lines[:written], []byte("\n"))))
		lines = lines[size:]
	}
}

// writeBatch returns the number of bytes written. It may block indefinitely.
func (l *lineWriter) writeBatch(batch []byte) (written int) {
	var err error
	if l.file == nil {
		l.file, err = l.open()
	}
	for n := 0; err == nil && written < len(batch); written += n {
		// A child process such as Node may set the shared stderr to non-blocking mode.
		n, err = l.file.Write(batch[written:])
		if errors.Is(err, syscall.EAGAIN) {
			time.Sleep(lineBatchDelay)
			err = nil
		}
	}
	if err != nil && l.onError != nil {
		l.onError(err)
	}
	return written
}

// close flushes the backlog and returns the number of lines that were never written.
func (l *lineWriter) close() int {
	runWithExitTimeout(l.background.flush)
	return int(l.unwrittenCount.Load())
}
