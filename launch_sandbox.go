package main

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// This file manages the sandbox of a launch: removing credentials, starting processes and listeners inside it, and
// reporting the denied hosts and the quarantined files.

// A launchSandbox is the sandbox of one launch, and is also used for a tool's discovery. It is nil if sandboxing is
// disabled; the methods then behave as in an unsandboxed launch.
type launchSandbox struct {
	options          sandboxOptions
	sandbox          sandbox
	session          *sandboxSession      // session is nil while no process is running.
	internalHandlers map[int]http.Handler // The key is the port number.
	allowlist        *hostAllowlist

	removedValues []string // removedValues are the values of the removed variables that are long enough to be redacted.
	quarantined   []quarantinedChange
}

type sandboxOptions struct {
	enabled, noNetwork bool
	hide               []string
	allowWrite         []string
	allowRead          []string
	allowPorts         []int
	allowHosts         []string
	loginAgent         string // loginAgent is the agent that retains its login, or "" without --agent-login.
}

func newLaunchSandbox(options sandboxOptions) *launchSandbox {
	if !options.enabled {
		return nil
	}
	c := &launchSandbox{
		options: options, internalHandlers: map[int]http.Handler{},
		sandbox: sandbox{noNetwork: options.noNetwork, allowedPorts: options.allowPorts},
	}
	c.allowlist = newHostAllowlist(c, options)
	return c
}

// printPlan prints the sandbox plan for --dry-run.
func (c *launchSandbox) printPlan() {
	if c == nil {
		return
	}
	var session *sandboxSession
	s, err := newPathCollector(c.options, true)
	if err == nil {
		session, err = c.planSession(s, processSpec{})
	}
	if err != nil {
		warnf("%s", formatErrorWithHints(err))
		return
	}
	for _, line := range session.plan.describe() {
		infof("%s", line)
	}
	if session.warning != "" {
		warnf("%s", session.warning)
	}
}

// removeCredentials removes from env the credentials of other services, which removeSecrets does not remove.
func (c *launchSandbox) removeCredentials(env *environment, keepEnv []string) {
	if c == nil {
		return
	}
	c.allowlist.setVariables(env)
	if len(c.options.allowHosts) > 0 {
		setJVMProxy(env, env.added["HTTP_PROXY"].value)
	}
	for _, v := range env.inherited {
		if !isCredentialVariable(v.name) || isInKeepEnv(keepEnv, v.name) {
			continue
		}
		env.remove(v.name)
		if value := cleanValue(v.value); len(value) >= minSecretLength {
			c.removedValues = append(c.removedValues, value)
		}
	}
}

// setJVMProxy appends the properties of proxyURL to JAVA_TOOL_OPTIONS, because the JVM ignores the proxy variables.
func setJVMProxy(env *environment, proxyURL string) {
	const name = "JAVA_TOOL_OPTIONS"
	proxy, _ := url.Parse(proxyURL)
	// The properties of the user's proxy may contain its password.
	options := regexp.MustCompile(`(^|\s+)-D(https?\.proxy|socksProxy)\S*`).ReplaceAllString(os.Getenv(name), "")
	for _, scheme := range []string{"http", "https"} {
		options += fmt.Sprintf(" -D%s.proxyHost=%s -D%[1]s.proxyPort=%[3]s", scheme, proxy.Hostname(), proxy.Port())
	}
	// Maven 3.9 reads the proxy properties only if useSystemProperties is set.
	options += " -Dhttp.nonProxyHosts=localhost|127.*|[::1] -Daether.connector.http.useSystemProperties=true"
	env.set(name, strings.TrimSpace(options))
}

// reportRemovedVariables prints the names of the inherited variables that are not in env, the entries of the
// command's environment.
func reportRemovedVariables(env []string) {
	var names []string
	for _, v := range newEnvironment().inherited {
		isPassed := slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, v.name+"=") })
		if !isPassed && !isProxyVariable(v) && v.name != discoveryVariable {
			names = append(names, v.name)
		}
	}
	if names != nil {
		slices.Sort(names)
		infof("the sandbox removed these variables: %s (use --keep-env NAME to retain a variable)",
			strings.Join(names, ", "))
	}
}

// addInternalHandler serves handler on a loopback port that exists only in the network namespace of each process
// started later.
func (c *launchSandbox) addInternalHandler(port int, handler http.Handler) {
	c.internalHandlers[port] = handler
}

// start starts a process that can connect to the ports of servers. If the network is disabled, it returns a listener
// inside the sandbox for each server, which the caller must serve. After the process has exited, the caller must call
// endProcess or finish.
func (c *launchSandbox) start(spec processSpec, servers []*listener) (*process, []*listener, error) {
	var interrupted []quarantinedChange
	if workingDir, err := syscall.Getwd(); err == nil && isSandboxSupported {
		interrupted = reviewChanges(checkInterruptedProjects(workingDir))
	}
	if c == nil {
		child, err := startProcess(spec)
		return child, nil, err
	}
	c.quarantined = append(c.quarantined, interrupted...)
	var err error
	if c.session, err = c.openSession(spec); err != nil {
		return nil, nil, err
	}
	isDiscovery := slices.Contains(spec.env, discoveryVariable+"=1")
	if !isDiscovery {
		reportRemovedVariables(spec.env)
		if c.session.warning != "" {
			warnf("%s", c.session.warning)
		}
	}
	for _, v := range c.session.variables {
		hasName := func(entry string) bool { return strings.HasPrefix(entry, v.name+"=") }
		if i := slices.IndexFunc(spec.env, hasName); i >= 0 && v.name == gitParametersVariable { // The value is a list.
			v.value = strings.TrimSpace(v.value + " " + strings.TrimPrefix(spec.env[i], v.name+"="))
		}
		spec.env = append(slices.DeleteFunc(spec.env, hasName), v.name+"="+v.value)
	}
	ports := slices.Collect(maps.Keys(c.internalHandlers))
	for _, server := range servers {
		ports = append(ports, server.port())
	}
	child, sockets, err := c.sandbox.start(spec, c.session.plan.sandboxPlan, ports)
	if err != nil {
		c.endProcess()
		return nil, nil, err
	}
	if dirs := c.sandbox.fallbackDirs; dirs != nil && !isDiscovery {
		infof("overlayfs is unavailable for %s, so caches are initially empty and existing settings are read-only "+
			"(set XDG_STATE_HOME to a directory on a local file system)", joinShellArguments(dirs...))
	}
	return child, c.serveSockets(sockets, servers), nil
}

// serveSockets serves the internal handlers on their sockets, and returns a listener for each of servers that has a
// socket.
func (c *launchSandbox) serveSockets(sockets map[int]net.Listener, servers []*listener) (listeners []*listener) {
	for _, server := range servers {
		if socket := sockets[server.port()]; socket != nil {
			listeners = append(listeners, newListener(socket, server.url, server.handler))
		}
	}
	for port, handler := range c.internalHandlers {
		if socket := sockets[port]; socket != nil {
			server := &http.Server{
				Handler: recordPanics(handler), MaxHeaderBytes: maxHeaderBytes, ErrorLog: discardLogger,
			}
			go server.Serve(socket)
		}
	}
	return listeners
}

// isSandboxFailure reports whether err, returned by start, is a sandbox setup failure, which includes hints, rather
// than a failure of the command.
func isSandboxFailure(err error) bool {
	_, isFailure := errors.AsType[*commandError](err)
	return isFailure
}

// endProcess saves the private writes of the process that has exited, and checks the protected files.
func (c *launchSandbox) endProcess() {
	if c == nil || c.session == nil {
		return
	}
	changes, warnings := c.session.close()
	c.session, c.quarantined = nil, append(c.quarantined, reviewChanges(changes)...)
	for _, warning := range warnings {
		runWithExitTimeout(func() { warnf("%s", warning) })
	}
}

// finish cleans up the sandbox after the child has exited.
func (c *launchSandbox) finish() {
	c.endProcess()
	if c != nil && c.sandbox.noNetwork {
		runWithExitTimeout(c.sandbox.drainRelays)
		c.allowlist.reportDenials()
	}
}

// listQuarantinedFiles returns the paths whose changes remain quarantined. The list is complete after finish returns.
func (c *launchSandbox) listQuarantinedFiles() (paths []string) {
	if c == nil {
		return nil
	}
	for _, change := range c.quarantined {
		paths = append(paths, change.path)
	}
	return paths
}

// listDeniedHosts returns the hosts that --allow-host has denied.
func (c *launchSandbox) listDeniedHosts() (hosts []string) {
	if c == nil || c.allowlist == nil {
		return nil
	}
	proxy := c.allowlist.proxy
	proxy.mu.Lock()
	defer proxy.mu.Unlock()
	for _, denied := range proxy.denials {
		hosts = append(hosts, denied.target.host)
	}
	return removeDuplicates(hosts)
}
