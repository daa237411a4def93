package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file provides general utilities: errors with hints, background tasks, a bounded cache, and the version string.

// A commandError is an error with an exit code and hints for resolving it.
type commandError struct {
	exitCode int
	message  string
	details  []string // details are the lines printed below the message.
	hints    []string
	cause    error // cause is nil unless the hints were added to another error.
}

const (
	exitFailure    = 1
	exitUsage      = 2
	exitNotStarted = 127
)

func (e *commandError) Error() string { return e.message }
func (e *commandError) Unwrap() error { return e.cause }

// addErrorHint wraps err with hint. A non-empty hint overrides the hints of err. Unlike newCommandError, addErrorHint
// retains err in the error chain.
func addErrorHint(err error, hint string) error {
	if hint == "" {
		return err
	}
	return &commandError{exitCode: exitFailure, message: err.Error(), hints: []string{hint}, cause: err}
}

func newCommandError(message string, hints ...string) error {
	return &commandError{exitCode: exitFailure, message: message, hints: hints}
}

func newUsageError(message string, hints ...string) error {
	return &commandError{exitCode: exitUsage, message: message, hints: hints}
}

func getErrorHints(err error) []string {
	if f, hasHints := errors.AsType[*commandError](err); hasHints {
		return slices.Clip(f.hints)
	}
	return nil
}

// formatErrorWithHints formats err and its hints as one line, for warnings and HTTP responses.
func formatErrorWithHints(err error) string {
	if hints := getErrorHints(err); len(hints) > 0 {
		return fmt.Sprintf("%v (%s)", err, strings.Join(hints, "; "))
	}
	return err.Error()
}

// unwrapCause removes the operation and the path or URL from err, for messages that already include them.
func unwrapCause(err error) error {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err
	}
	if wrapped, ok := errors.AsType[*fs.PathError](err); ok {
		return wrapped.Err
	}
	return err
}

// A task is a background computation whose result multiple callers can wait for. It runs to completion even if the
// contexts of all callers are cancelled.
type task[T any] struct {
	done  chan struct{}
	value T
	err   error
}

func startTask[T any](work func() (T, error)) *task[T] {
	t := &task[T]{done: make(chan struct{})}
	go func() {
		t.value, t.err = work()
		close(t.done)
	}()
	return t
}

func (t *task[T]) isDone() bool { return isClosed(t.done) }

func (t *task[T]) wait(ctx context.Context) (value T, err error) {
	if !t.isDone() {
		select {
		case <-t.done:
		case <-ctx.Done():
			return value, context.Cause(ctx)
		}
	}
	return t.value, t.err
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// A broadcast notifies all goroutines that wait for a state change. Unlike with sync.Cond, a wait can be cancelled. A
// broadcast is guarded by the mutex of the containing struct.
type broadcast struct{ channel chan struct{} }

// subscribe returns a channel that the next call to notifyAll closes.
func (b *broadcast) subscribe() <-chan struct{} {
	if b.channel == nil {
		b.channel = make(chan struct{})
	}
	return b.channel
}

func (b *broadcast) notifyAll() {
	if b.channel != nil {
		close(b.channel)
		b.channel = nil
	}
}

// readWallClock returns the current time without the monotonic reading, because the monotonic clock stops while the
// system is suspended.
func readWallClock() time.Time { return time.Now().Round(0) }

func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, timeoutError(timeout))
}

// A timeoutError is the cause of a context whose timeout has expired. It implements net.Error.
type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("timed out after %.0f seconds", time.Duration(e).Seconds())
}
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }

// cacheGenerationSize is the number of entries in each of a boundedCache's two maps. The limit bounds the memory
// usage of a long-running process.
const cacheGenerationSize = 10_000

// A boundedCache is a map that retains at least the cacheGenerationSize most recently used keys, and at most twice that
// number of keys.
type boundedCache[Key comparable, Value any] struct {
	mu                sync.Mutex
	current, previous map[Key]Value
}

func (c *boundedCache[Key, Value]) put(key Key, value Value) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.putLocked(key, value)
}

func (c *boundedCache[Key, Value]) putLocked(key Key, value Value) {
	if c.current == nil || len(c.current) == cacheGenerationSize {
		c.current, c.previous = map[Key]Value{}, c.current
	}
	c.current[key] = value
}

// get returns the value of key, or the zero value if key is not in the cache.
func (c *boundedCache[Key, Value]) get(key Key) Value {
	c.mu.Lock()
	defer c.mu.Unlock()
	value, found := c.current[key]
	if !found {
		value, found = c.previous[key]
		if found {
			c.putLocked(key, value)
		}
	}
	return value
}

// release is set by the Makefile: at link time for binaries, and in the source for the source archive.
var release = ""

func getVersion() string {
	if release != "" {
		return release
	}
	// Without the Makefile, go build records the tag or the commit, unless -buildvcs is off.
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
