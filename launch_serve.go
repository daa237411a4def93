package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// This file implements pks serve, which runs the gateway without a command, reloads the store when it changes, and
// can persist its token in a file.

const (
	storePollInterval = time.Second
	drainTimeout      = 10 * time.Second
	// Signals within signalDebounceInterval of the first are duplicates: timeout(1) signals both pks and its process
	// group.
	signalDebounceInterval = 250 * time.Millisecond
)

type serveOptions struct {
	gateway    gatewayOptions
	listenHost string // "" selects the loopback address.
	listenPort int
	tokenFile  string
}

// serveProviders implements pks serve. It serves requests until it receives a signal.
func serveProviders(options serveOptions) error {
	// A script's "pks serve &" inherits an ignored SIGINT. No child process must inherit that disposition, so pks
	// handles the signal.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT)
	watchSignals() // After this call, writing to a closed stderr does not terminate pks.
	isJournal := isJournal(os.Stdout)
	if isJournal && options.tokenFile == "" {
		return newCommandError("stdout is systemd's journal, which must not receive the token",
			"add --token-file FILE, and read the token from that file")
	}
	env := newEnvironment()
	providers, err := resolveProviders(options.gateway, false)
	if err != nil {
		return err
	}
	g, server, err := prepareServer(options, providers, env)
	if err != nil {
		return err
	}
	signals, _ := subscribeSignals()
	g.start()
	defer g.close()
	if providers.echo == nil && providers.replayedRun == nil {
		go watchStore(g, providers)
	}
	// Print in a goroutine, because stdout or stderr may be a pipe that is not being read.
	printErrors := make(chan error, 1)
	go func() {
		if err := printVariables(env, isJournal); err != nil {
			printErrors <- err
			return
		}
		infof("serving at %s until Ctrl+C; configure editors with OPENAI_BASE_URL and OPENAI_API_KEY", server.url)
	}()
	select {
	case err := <-printErrors:
		return newCommandError("cannot print the variables: "+unwrapCause(err).Error(), "pks serve > FILE")
	case <-signals:
		drainServer(server, signals)
		return g.recorder.checkFailures()
	}
}

// prepareServer binds the server's only listener, and adds the listener's URL and token variables to env.
func prepareServer(options serveOptions, providers *providerSet, env *environment) (*gateway, *listener, error) {
	socket, rootURL, err := bindServerSocket(cmp.Or(options.listenHost, loopbackHost), options.listenPort)
	if err != nil {
		return nil, nil, err
	}
	if options.gateway.token, err = loadToken(options.tokenFile); err != nil {
		return nil, nil, err
	}
	recordServeTokenFile(options.tokenFile)
	g, err := providers.buildGateway(options.gateway, servePolicy)
	if err != nil {
		return nil, nil, err
	}
	server := g.addSharedListener(socket, rootURL.String())
	if err := setSDKVariables(env, g, providers, nil); err != nil {
		return nil, nil, err
	}
	env.exemptFromProxy(rootURL.Hostname())
	return g, server, nil
}

// watchStore polls the store and updates the providers of g for subsequent requests. It runs until the process exits.
func watchStore(g *gateway, initialProviders *providerSet) {
	dir, err := findStoreDir()
	if err != nil {
		return
	}
	var lastInfo fs.FileInfo // nil forces a first reload, because the store may have changed since startup.
	hasWarned := false
	for range time.Tick(storePollInterval) {
		g.meter.reloadPrices()
		currentInfo, err := os.Stat(filepath.Join(dir, storeFileName))
		if err == nil && lastInfo != nil && isSameFileVersion(lastInfo, currentInfo) {
			continue
		}
		var localProviders registry
		if err == nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			localProviders, err = loadRegistry()
		}
		if err == nil {
			g.setCatalog(g.getCatalog().reloadProviders(initialProviders.selectProviders(localProviders)))
			lastInfo, hasWarned = currentInfo, false
		} else if !hasWarned {
			lastInfo, hasWarned = nil, true
			// Writing to stderr may block.
			go warnf("cannot reload the store, so the providers are unchanged: %s", formatErrorWithHints(err))
		}
	}
}

// printVariables prints env as NAME=value lines. It does not use printLines, which would redact the token.
func printVariables(env *environment, omitToken bool) error {
	var text strings.Builder
	for _, v := range env.listAddedVariables() {
		if v.isSecret && omitToken {
			continue
		}
		// Docker's env files do not support quoting, and NO_PROXY contains arbitrary user input.
		if strings.ContainsAny(v.value, " \t\r\n\"'`$&|;<>()\\~") {
			warnf("%s is omitted, because its value requires shell quoting; set the variable manually to %s", v.name,
				joinShellArguments(v.value))
			continue
		}
		text.WriteString(v.name + "=" + v.value + "\n")
	}
	_, err := os.Stdout.WriteString(text.String() + "\n")
	return err
}

// drainServer waits for in-flight responses until drainTimeout expires or a second signal arrives.
func drainServer(server *listener, signals <-chan syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	go func() {
		time.Sleep(signalDebounceInterval)
		for len(signals) > 0 {
			<-signals
		}
		runWithExitTimeout(func() {
			infof("waiting up to %.0f seconds for responses to finish; press Ctrl+C again to stop immediately",
				drainTimeout.Seconds())
		})
		<-signals
		cancel()
	}()
	server.drain(ctx)
}

func bindServerSocket(host string, port int) (socket net.Listener, rootURL *url.URL, err error) {
	// Unlike a run's listeners, this listener enables TCP keep-alive, because a remote client may become unreachable
	// without closing its connection.
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	network, address := "tcp", net.JoinHostPort(host, strconv.Itoa(port))
	if net.ParseIP(host).To4() != nil {
		network = "tcp4" // With "tcp", 0.0.0.0 would also accept IPv6 connections.
	}
	socket, err = config.Listen(context.Background(), network, address)
	if err != nil {
		if opErr, ok := errors.AsType[*net.OpError](err); ok {
			err = opErr.Err
		}
		return nil, nil, newCommandError(fmt.Sprintf("cannot listen on %s: %v", address, err),
			"stop the process that uses the port, or set --listen to a free port and a local address; "+
				"without --listen, pks selects a free port")
	}
	boundAddr := socket.Addr().(*net.TCPAddr)
	if !boundAddr.IP.IsLoopback() {
		warnf("%s is not a loopback address, and the traffic is plain HTTP: "+
			"the token and the prompts are sent over that network unencrypted", host)
	}
	if boundAddr.IP.IsUnspecified() {
		host = loopbackHost
		infof("the variables use %s; on another machine or in a container, replace it with this machine's address",
			host)
	}
	return socket, &url.URL{Scheme: "http", Host: net.JoinHostPort(host, strconv.Itoa(boundAddr.Port))}, nil
}

// These constants define the format of the token file of pks serve.

const (
	maxTokenFileBytes = 4 << 10
	// tokenCharacters lists the characters that require no quoting in a header, an env file or a shell.
	tokenCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.+/="
)

// loadToken returns the token in the file at path, creating the file if it does not exist. It returns "" if path is
// empty.
func loadToken(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	recreateHint := "remove the file, and pks serve creates it with a new token"
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return createTokenFile(path)
	}
	var text []byte
	if err == nil {
		defer file.Close()
		text, err = readAllLimited(file, maxTokenFileBytes)
	}
	if err != nil {
		message := fmt.Sprintf("cannot read the token file %s: %v", path, unwrapCause(err))
		return "", newCommandError(message, "set --token-file to a readable file, or to a new path")
	}
	if err := checkUTF8("the token file "+path, text); err != nil {
		return "", err
	}
	token := cleanValue(string(text))
	addSecret(token)
	switch {
	case token == "":
		return "", newCommandError("the token file "+path+" is empty", recreateHint)
	case len(token) < minUniqueSecretLength:
		message := fmt.Sprintf("the token in %s is too short: the minimum length is %d characters", path,
			minUniqueSecretLength)
		return "", newCommandError(message, recreateHint)
	case strings.Trim(token, tokenCharacters) != "":
		return "", newCommandError("the token file "+path+
			" must contain a single token of letters, digits and - _ . + / =", recreateHint)
	}
	// Windows does not have Unix permission bits.
	if info, err := file.Stat(); err == nil && info.Mode().Perm()&0o077 != 0 && runtime.GOOS != "windows" {
		return "", newCommandError("the token file "+path+" is accessible to other users",
			"chmod 600 "+joinShellArguments(path), "if another user may have read the token, "+recreateHint)
	}
	return token, nil
}

func createTokenFile(path string) (string, error) {
	token := newSecret()
	os.MkdirAll(filepath.Dir(path), 0o700)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		_, err = file.WriteString(token + "\n")
		err = errors.Join(err, file.Close())
		if err != nil {
			os.Remove(path)
		}
	}
	if err != nil {
		message := fmt.Sprintf("cannot create the token file %s: %v", path, unwrapCause(err))
		return "", newCommandError(message, "set --token-file to a path in a writable directory")
	}
	infof("created %s with a new token", path)
	return token, nil
}
