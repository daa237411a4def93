package main

import (
	"fmt"
	"net/http"
	"runtime/debug"
	"strings"
	"sync"
)

// This file records panics in HTTP handlers. net/http would recover them silently, because its log is discarded.

// handlerPanics records the panics of every listener in this process.
var handlerPanics panicLog

type panicLog struct {
	mu         sync.Mutex
	count      int
	firstPanic string // firstPanic contains the value and the stack trace of the first panic.
}

// recordPanics returns a handler that adds the panics of next to handlerPanics, and still aborts the response.
func recordPanics(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			value := recover()
			if value == nil {
				return
			}
			if value != http.ErrAbortHandler {
				handlerPanics.add(fmt.Sprintf("%v\n%s", value, debug.Stack()))
			}
			panic(http.ErrAbortHandler)
		}()
		next.ServeHTTP(w, r)
	}
}

func (l *panicLog) add(description string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.count++; l.count == 1 {
		l.firstPanic = description
	}
}

// drainReport returns the lines that describe the recorded panics, or nil if there are none, and clears the log.
func (l *panicLog) drainReport() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.count == 0 {
		return nil
	}
	heading := fmt.Sprintf("pks: internal error: request handler panic (%d in total); please report this bug:", l.count)
	l.count = 0
	return append([]string{heading}, indentLines(strings.Split(strings.TrimSpace(l.firstPanic), "\n"))...)
}
