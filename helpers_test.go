package main

// This file contains the helpers that the in-process tests share. The black-box tests in integration/ have separate
// helpers.

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"reflect"
	"strings"
	"testing"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T any](t testing.TB, description string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s:\n  actual %#v\nexpected %#v", description, actual, expected)
	}
}

func decodeJSON[T any](t testing.TB, encoded string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(encoded), &value); err != nil {
		t.Fatalf("cannot decode JSON: %v; input: %.500q", err, encoded)
	}
	return value
}

func newJSONHandler(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, status, []byte(body)) }
}

// blockUntilDisconnect is a handler that sends no response and returns when the client disconnects.
func blockUntilDisconnect(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func assertContains(t testing.TB, actual string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(actual, substring) {
			t.Errorf("expected substring %q in:\n%.3000s", substring, actual)
		}
	}
}

func assertNotContains(t testing.TB, actual string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if strings.Contains(actual, substring) {
			t.Errorf("unexpected substring %q in:\n%.3000s", substring, actual)
		}
	}
}

const chatRoute = "/pks/v1/chat/completions"

// TestMain fails the package if a request handler panicked in any test.
func TestMain(m *testing.M) {
	exitCode := m.Run()
	if lines := handlerPanics.drainReport(); lines != nil {
		fmt.Println(strings.Join(lines, "\n"))
		exitCode = 1
	}
	os.Exit(exitCode)
}
