package main

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// This file implements the sandbox's network isolation: a private loopback interface and relays for the allowed
// ports.

// setUpLoopback enables the loopback interface in the sandbox init, and sends a listener for each of ports to
// parentSocket. A socket remains in the namespace where it was created, so pks can serve these listeners from outside.
func setUpLoopback(ports []int, parentSocket *os.File) error {
	controlSocket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	loopback, _ := unix.NewIfreq("lo")
	loopback.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(controlSocket, unix.SIOCSIFFLAGS, loopback); err != nil {
		return err
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	for _, port := range ports {
		// The wildcard address covers only 127.0.0.1 and ::1 in this namespace.
		listener, err := config.Listen(context.Background(), "tcp", ":"+strconv.Itoa(port))
		if err != nil {
			return err
		}
		rawConn, _ := listener.(*net.TCPListener).SyscallConn()
		rawConn.Control(func(descriptor uintptr) {
			err = unix.Sendmsg(int(parentSocket.Fd()), []byte(" "), unix.UnixRights(int(descriptor)), nil, 0)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// relayPort forwards each connection from listener to the same loopback port on the host. After the listener's
// deadline expires, relayPort accepts only the pending connections.
func (s *sandbox) relayPort(listener *net.TCPListener) {
	for isDraining := false; !isDraining || hasPendingConnection(listener); {
		client, err := listener.AcceptTCP()
		switch {
		case err == nil:
			s.uploads.Go(func() { relayToHostPort(client, listener.Addr().(*net.TCPAddr).Port) })
		case errors.Is(err, os.ErrDeadlineExceeded):
			isDraining = true
			listener.SetDeadline(time.Time{})
		default:
			time.Sleep(50 * time.Millisecond) // The process has reached its file descriptor limit.
		}
	}
}

func hasPendingConnection(listener *net.TCPListener) bool {
	readyCount := 0
	rawConn, _ := listener.SyscallConn()
	rawConn.Control(func(descriptor uintptr) {
		readyCount, _ = unix.Poll([]unix.PollFd{{Fd: int32(descriptor), Events: unix.POLLIN}}, 0)
	})
	return readyCount > 0
}

// relayToHostPort forwards client to port on the host, and returns when client has finished sending. Data from the
// server is still forwarded afterwards.
func relayToHostPort(client *net.TCPConn, port int) {
	server, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		server, err = net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv6loopback, Port: port})
	}
	if err != nil {
		client.SetLinger(0) // A TCP reset is the closest equivalent of a refused connection.
		client.Close()
		return
	}
	relayConnections(client, server)
}
