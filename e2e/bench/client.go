package main

import (
	"bufio"
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"
)

// This file implements the HTTP client that generates the load.

type client struct {
	net.Conn
	reader *bufio.Reader
	body   bytes.Buffer
}

func (t *target) connect() *client {
	conn := must(net.Dial("tcp", t.address))
	conn.SetDeadline(time.Now().Add(5 * time.Minute))
	return &client{Conn: conn, reader: bufio.NewReaderSize(conn, 32<<10)}
}

func (t *target) formatRequestHeader(method, path string, contentLength int64, extraHeaders string) string {
	return fmt.Sprintf(
		"%s %s HTTP/1.1\r\nHost: %s\r\nAuthorization: Bearer %s\r\nContent-Type: application/json\r\n"+
			"Content-Length: %d\r\n%s\r\n",
		method, path, t.address, t.token, contentLength, extraHeaders)
}

// A requestSpec contains a serialized request and a function that validates its response.
type requestSpec struct {
	request         []byte
	isValidResponse func(header http.Header, body []byte) bool
}

// newChatRequest returns a chat request of about size bytes, with the model as the last field. For a routed path, the
// model name has a provider prefix, so that pks must also rewrite the body.
func (t *target) newChatRequest(path string, size int, expectedBody string) requestSpec {
	message := `{"role":"user","content":"` +
		strings.Repeat(`A line of a long conversation, which now and then has a \"quote\" in it.\n`, 13) + `"},`
	messages := `{"messages":[` + strings.Repeat(message, max(size/len(message), 1)) + `{}],"model":`
	upstreamBody, clientBody := messages+`"bench"}`, messages+`"bench"}`
	if strings.HasPrefix(path, "/pks/") {
		clientBody = messages + `"openai-compatible/bench"}`
	}
	checksum := fmt.Sprint(crc32.ChecksumIEEE([]byte(upstreamBody)))
	return requestSpec{t.formatPostRequest(path, clientBody), func(header http.Header, body []byte) bool {
		return header.Get("X-Checksum") == checksum && string(body) == expectedBody
	}}
}

func (t *target) formatPostRequest(path, body string) []byte {
	return []byte(t.formatRequestHeader("POST", path, int64(len(body)), "") + body)
}

func (t *target) newLatencyTrial(name string, spec requestSpec) trial {
	c := t.connect()
	return trial{name, func() float64 { return measureMilliseconds(func() { panicOnError(c.sendRequest(spec)) }) }}
}

func (c *client) sendRequest(spec requestSpec) error {
	if _, err := c.Write(spec.request); err != nil {
		return err
	}
	response, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return err
	}
	c.body.Reset()
	if _, err := io.Copy(&c.body, response.Body); err != nil {
		return err
	}
	if !spec.isValidResponse(response.Header, c.body.Bytes()) {
		return fmt.Errorf("unexpected response: %s: %.200s", response.Status, c.body.Bytes())
	}
	return nil
}

// measureRate returns the total number of requests per second that connectionCount connections complete.
func (t *target) measureRate(spec requestSpec, connectionCount int) float64 {
	// Many short rounds distribute system noise more evenly than a few long rounds.
	const duration = 200 * time.Millisecond
	var completedCount atomic.Int64
	results, startTime := make(chan error), time.Now()
	for range connectionCount {
		c := t.connect()
		go func() {
			defer c.Close()
			var err error
			for ; err == nil && time.Since(startTime) < duration; completedCount.Add(1) {
				err = c.sendRequest(spec)
			}
			results <- err
		}()
	}
	for range connectionCount {
		if err := <-results; err != nil {
			panic(t.name + ": " + err.Error())
		}
	}
	return float64(completedCount.Load()) / time.Since(startTime).Seconds()
}
