package main

// This file implements the fake provider. The provider and the clients use raw TCP connections to minimize their CPU
// use, because they share cores with the proxy.

import (
	"bufio"
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
)

const (
	providerArgument = "provider"
	providerKey      = "the-real-key-of-the-provider"
	eventsPerStream  = 500
	usageJSON        = `"usage":{"prompt_tokens":250,"completion_tokens":500}`
)

var chatResponse = `{"id":"chatcmpl-1","object":"chat.completion","model":"bench",` +
	`"choices":[{"index":0,"message":{"role":"assistant","content":"` +
	strings.Repeat("word ", 160) + `"},"finish_reason":"stop"}],` + usageJSON + `}`

var streamEvents = func() (events []string) {
	for i := range eventsPerStream - 3 {
		events = append(events,
			fmt.Sprintf(
				`data: {"id":"chatcmpl-1","object":"chat.completion.chunk","model":"bench",`+
					`"choices":[{"index":0,"delta":{"content":" word%d"}}],"usage":null}`+"\n\n", i))
	}
	return append(events, `data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}`+"\n\n",
		`data: {"choices":[],`+usageJSON+"}\n\n", "data: [DONE]\n\n")
}()

var streamChunks = func() (chunks [][]byte) {
	for _, event := range streamEvents {
		chunks = append(chunks, fmt.Appendf(nil, "%x\r\n%s\r\n", len(event), event))
	}
	return chunks
}()

// nextEvent synchronizes a lockstep stream. Each request with the query "next" releases one event.
var nextEvent = make(chan struct{}, 1)

func runProvider() error {
	listener := listenOnLoopback()
	fmt.Println(listener.Addr())
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go serveConnection(conn)
	}
}

func serveConnection(conn net.Conn) {
	defer conn.Close()
	reader, buffer := bufio.NewReader(conn), make([]byte, 64<<10)
	for {
		request, err := http.ReadRequest(reader)
		if err != nil || request.Header.Get("Authorization") != "Bearer "+providerKey {
			return
		}
		hash, mode := crc32.NewIEEE(), request.URL.RawQuery
		n, _ := io.ReadFull(request.Body, buffer)
		if bytes.Contains(buffer[:n], []byte(`"stream":true`)) {
			mode = "stream"
		}
		hash.Write(buffer[:n])
		io.CopyBuffer(hash, request.Body, buffer)
		responseHeader := "HTTP/1.1 200 OK\r\nX-Checksum: " + strconv.Itoa(int(hash.Sum32())) + "\r\n"
		writeResponse := func(body string) {
			io.WriteString(conn, responseHeader+"Content-Type: application/json\r\nContent-Length: "+
				strconv.Itoa(len(body))+"\r\n\r\n"+body)
		}
		switch {
		case request.URL.Path == "/v1/models":
			writeResponse(`{"data":[{"id":"bench"}]}`)
		case request.URL.Path == "/v1/realtime":
			io.WriteString(conn,
				"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
			io.Copy(conn, reader)
			return
		case request.URL.Path == "/v1/download":
			size, _ := strconv.ParseInt(mode, 10, 64)
			fmt.Fprintf(conn, "%sContent-Length: %d\r\n\r\n", responseHeader, size)
			io.Copy(conn, newRandomReader(size))
		case mode == "next":
			nextEvent <- struct{}{}
			writeResponse("")
		case mode == "stream" || mode == "lockstep":
			io.WriteString(conn, responseHeader+"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
			for _, chunk := range streamChunks {
				if conn.Write(chunk); mode == "lockstep" {
					<-nextEvent
				}
			}
			io.WriteString(conn, "0\r\n\r\n")
		default:
			writeResponse(chatResponse)
		}
	}
}

// newRandomReader returns a reader of size deterministic pseudorandom bytes.
func newRandomReader(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }
