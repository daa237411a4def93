package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
)

// This file tests the memory budget and the replay buffer of request bodies.

func TestBodyOverMemoryBudgetBlocksBeforeReading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var budget bodyBudget
		firstReservation, secondReservation := &memoryReservation{budget: &budget}, &memoryReservation{budget: &budget}
		requireNoError(t, firstReservation.grow(t.Context(), bodyBudgetBytes-8*maxSmallBodyBytes))
		requireNoError(t, secondReservation.grow(t.Context(), maxRoutedBodyBytes))

		// The reservation for a body of unknown length is approximately its actual size.
		mediumBody, err := readBufferedBody(t.Context(),
			strings.NewReader(strings.Repeat(" ", 2*maxSmallBodyBytes)), -1, &budget)
		assertEqual(t, "length and error of a medium body", fmt.Sprint(len(mediumBody.data), err),
			fmt.Sprint(2*maxSmallBodyBytes, nil))
		assertEqual(t, "the reservation is less than 4/3 of the body size",
			mediumBody.reservation.size < 2*maxSmallBodyBytes*4/3, true)
		mediumBody.Release()

		largeUpload := strings.NewReader(strings.Repeat(" ", 9*maxSmallBodyBytes))
		go func() {
			body, _ := readBufferedBody(context.Background(), largeUpload, largeUpload.Size(), &budget)
			body.Release()
		}()
		synctest.Wait()
		assertEqual(t, "bytes unread while the budget is exhausted", largeUpload.Len(), 9*maxSmallBodyBytes)
		secondReservation.release()
		synctest.Wait()
		firstReservation.release()
		assertEqual(t, "bytes unread or reserved after release", largeUpload.Len()+budget.usedBytes, 0)
	})
}

func TestReplayBufferReturnsEntireUploadWithinLimit(t *testing.T) {
	for size, canReplay := range map[int]bool{10: true, maxReplayBytes: true, maxReplayBytes + 1: false} {
		upload := bytes.Repeat([]byte("abcdefg"), size/7+2)[:size+5]
		buffer := newReplayBuffer(bytes.NewReader(upload), -1, "https")
		firstReader := buffer.Open()
		io.CopyN(io.Discard, firstReader, int64(size))
		secondReader := buffer.Open()
		assertEqual(t, fmt.Sprint("replay is possible after byte ", size), secondReader != nil, canReplay)
		if secondReader == nil {
			continue
		}
		_, err := firstReader.Read(make([]byte, 1))
		assertEqual(t, "error of the superseded reader", err, errBodyClosed)
		buffer.Release() // A response may begin before the second reader has consumed the buffer.
		replayed, err := io.ReadAll(secondReader)
		requireNoError(t, err)
		assertEqual(t, "the replay is complete and the buffer is freed",
			bytes.Equal(replayed, upload) && buffer.buffered == nil, true)
	}
}

func TestReplayIncludesBytesReadBySupersededReader(t *testing.T) {
	source := &upload{body: strings.NewReader("start and rest")}
	buffer := newReplayBuffer(source, -1, "https")
	firstReader := buffer.Open()
	io.CopyN(io.Discard, firstReader, 6)
	var secondReader io.Reader
	source.onRead = func([]byte) { // This callback runs while firstReader is blocked reading from the client.
		source.onRead, secondReader = nil, buffer.Open()
		io.CopyN(io.Discard, secondReader, 6)
		buffer.Release()
	}
	firstReader.Read(make([]byte, 4))
	remainder, err := io.ReadAll(secondReader)
	requireNoError(t, err)
	assertEqual(t, "remaining bytes", string(remainder), "and rest")
}
