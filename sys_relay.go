package main

import (
	"errors"
	"io"
	"net"
	"syscall"
)

// This file relays data between two TCP connections.

// relayConnections copies data in both directions, and closes client and server when both directions have ended. It
// returns as soon as client has finished sending; data from server is still forwarded afterwards.
func relayConnections(client, server net.Conn) {
	uploadDone := make(chan struct{})
	go func() {
		copyAndCloseWrite(client, server)
		<-uploadDone
		client.Close()
		server.Close()
	}()
	copyAndCloseWrite(server, client)
	close(uploadDone)
}

// copyAndCloseWrite copies source to destination. It propagates EOF as a half-close and an error as a reset, so that
// a truncated stream is not mistaken for a complete one.
func copyAndCloseWrite(destination, source net.Conn) {
	_, err := io.Copy(destination, source)
	if halfCloser, ok := destination.(interface{ CloseWrite() error }); ok && err == nil {
		halfCloser.CloseWrite()
		return
	}
	if errors.Is(err, syscall.EPIPE) {
		return // Data that the destination sent before it stopped reading may still be in transit.
	}
	if socket, ok := destination.(interface{ SetLinger(int) error }); ok {
		socket.SetLinger(0)
	}
	destination.Close()
}
