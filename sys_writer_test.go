package main

import (
	"testing"
	"time"
)

// This file tests the backlog limit and the batching of the background writer.

func appendTestText(text string) func([]byte) []byte {
	return func(buffer []byte) []byte { return append(buffer, text...) }
}

func TestBackgroundWriterBatchesEachQueueInOrder(t *testing.T) {
	var writes []string
	recordWrite := func(data []byte) { writes = append(writes, string(data)) }
	w := backgroundWriter{maxBacklogBytes: 100}
	first, second := writeQueue{write: recordWrite}, writeQueue{write: recordWrite}
	w.enqueue(&first, time.Hour, appendTestText("a"))
	w.enqueue(&second, time.Hour, appendTestText("b"))
	w.enqueue(&first, time.Hour, appendTestText("c"))
	w.flush()
	assertEqual(t, "writes", writes, []string{"ac", "b"})
}

func TestBackgroundWriterRejectsOutputWhileBacklogIsFull(t *testing.T) {
	var output []byte
	unblock := make(chan struct{})
	queue := writeQueue{write: func(data []byte) {
		<-unblock
		output = append(output, data...)
	}}
	w := backgroundWriter{maxBacklogBytes: 4}
	assertEqual(t, "queued with an empty backlog", w.enqueue(&queue, 0, appendTestText("1234")), true)
	assertEqual(t, "queued with a full backlog", w.enqueue(&queue, 0, appendTestText("x")), false)
	close(unblock)
	w.flush()
	assertEqual(t, "queued after the drain", w.enqueue(&queue, 0, appendTestText("5")), true)
	w.flush()
	assertEqual(t, "output", string(output), "12345")
}
