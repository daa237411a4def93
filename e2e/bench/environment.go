package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// This file starts and stops the provider and the proxies.

const peerToken = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

// A benchEnvironment manages the provider and the proxies, each of which runs in a separate process.
type benchEnvironment struct {
	dir, binary, toolPath string
	baselineBinary        string // baselineBinary is the path of a pks binary to compare with, or "".
	providerAddress       string // providerAddress has the format host:port.
	processes             []*exec.Cmd

	pks, baseline, metered, budgeted, traced, minimalProxy, nginx, caddy *target
}

// A target is a proxy under test that forwards to the provider.
type target struct {
	name           string
	address, token string
	chatPath       string
	pid            int
}

// minimalToolScript is a minimal companion tool. With an argument, it prints the proxy address and token and then
// blocks, which keeps the proxy running.
const minimalToolScript = `#!/bin/sh
if [ -n "$PKS_DISCOVERY" ]; then
  echo '{"manifestVersion":"v1","capabilities":[{"id":"chat","required":true,"providers":[{"kind":"openai-compatible","env":{"URL":"{proxy:endpoint}","TOKEN":"{proxy:token}"}}]}]}'
elif [ $# -gt 0 ]; then
  echo "${URL#http://} $TOKEN"
  read -r _
fi
`

func newBenchEnvironment() *benchEnvironment {
	l := &benchEnvironment{dir: must(os.MkdirTemp("", "pks-bench"))}
	l.binary, l.toolPath = filepath.Join(l.dir, "pks"), l.writeFile("tool", minimalToolScript)
	buildCommand := exec.Command("go", "build", "-C", "..", "-trimpath", "-ldflags=-s -w", "-o", l.binary, ".")
	buildCommand.Env, buildCommand.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	panicOnError(buildCommand.Run())
	return l
}

func (l *benchEnvironment) startServers() {
	nginx, caddy := must(exec.LookPath("nginx")), must(exec.LookPath("caddy"))
	l.providerAddress = l.startAndReadLine(l.newCommand(must(os.Executable()), providerArgument))
	pricesPath := l.writeFile("prices.json", `{"bench":{"input_cost_per_token":1e-6,"output_cost_per_token":2e-6}}`)
	l.pks, l.metered = l.startPks(l.binary, nil), l.startPks(l.binary, nil, "--log", filepath.Join(l.dir, "log"),
		"--usage", "--prices", pricesPath, "--max-cost", "1000000")
	budgetEnv := []string{"PKS_HOME=" + filepath.Join(l.dir, "budgeted")}
	l.budgeted = l.startPks(l.binary, budgetEnv, "--prices", pricesPath, "--budget", "1000000/day")
	l.traced = l.startPks(l.binary, nil, "--trace", l.traceDirectory())
	if l.baselineBinary = os.Getenv("BASELINE"); l.baselineBinary != "" {
		l.baseline = l.startPks(l.baselineBinary, nil)
	}
	l.minimalProxy = &target{
		name: minimalProxyName, address: l.startAndReadLine(l.newCommand(must(os.Executable()), minimalProxyArgument)),
		token: peerToken, chatPath: "/v1/chat/completions",
	}
	l.nginx = l.startPeer(nginxConfig, nginx, "-p", l.dir, "-e", "stderr", "-c")
	l.caddy = l.startPeer(caddyConfig, caddy, "run", "--adapter", "caddyfile", "--config")
}

func (l *benchEnvironment) traceDirectory() string { return filepath.Join(l.dir, "trace") }

func (l *benchEnvironment) close() {
	for _, cmd := range l.processes {
		cmd.Process.Signal(os.Interrupt)
		cmd.Wait()
	}
	os.RemoveAll(l.dir)
}

func (l *benchEnvironment) writeFile(name, text string) string {
	path := filepath.Join(l.dir, name)
	panicOnError(os.WriteFile(path, []byte(text), 0o755))
	return path
}

func (l *benchEnvironment) newCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = []string{
		"HOME=" + l.dir, "OPENAI_BASE_URL=http://" + l.providerAddress + "/v1", "OPENAI_API_KEY=" + providerKey,
	}
	return cmd
}

// startAndReadLine starts cmd and returns the first line of its stdout. The stdin of cmd remains open.
func (l *benchEnvironment) startAndReadLine(cmd *exec.Cmd) string {
	must(cmd.StdinPipe())
	stdout := must(cmd.StdoutPipe())
	panicOnError(cmd.Start())
	l.processes = append(l.processes, cmd)
	return strings.TrimSpace(must(bufio.NewReader(stdout).ReadString('\n')))
}

func (l *benchEnvironment) startPks(binary string, env []string, options ...string) *target {
	cmd := l.newCommand(binary, append(append([]string{"exec"}, options...), l.toolPath, "wait")...)
	cmd.Env = append(cmd.Env, env...)
	address, token, _ := strings.Cut(l.startAndReadLine(cmd), " ")
	return &target{"pks", address, token, "/pks/v1/chat/completions", cmd.Process.Pid}
}

// startPeer starts a third-party proxy. It writes config to a file and passes the path as the last argument.
func (l *benchEnvironment) startPeer(config, program string, args ...string) *target {
	listener := listenOnLoopback()
	listener.Close()
	address := listener.Addr().String()
	config = strings.NewReplacer("LISTEN", address, "PORT", address[strings.IndexByte(address, ':')+1:], "PROVIDER",
		l.providerAddress, "TOKEN", peerToken, "KEY", providerKey).Replace(config)
	cmd := l.newCommand(program, append(args, l.writeFile(filepath.Base(program)+".conf", config))...)
	panicOnError(cmd.Start())
	l.processes = append(l.processes, cmd)
	for range 200 {
		if conn, err := net.Dial("tcp", address); err == nil {
			conn.Close()
			return &target{filepath.Base(program), address, peerToken, "/v1/chat/completions", cmd.Process.Pid}
		}
		time.Sleep(50 * time.Millisecond)
	}
	panic(program + " did not accept a connection within 10 seconds")
}

func listenOnLoopback() net.Listener { return must(net.Listen("tcp", "127.0.0.1:0")) }

// readPeakMegabytes returns the peak resident memory of the process.
func (t *target) readPeakMegabytes() float64 { return t.readStatusMegabytes("VmHWM:") }

func (t *target) readResidentMegabytes() float64 { return t.readStatusMegabytes("VmRSS:") }

func (t *target) readStatusMegabytes(field string) float64 {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", t.pid)))), field)
	return must(strconv.ParseFloat(strings.Fields(rest)[0], 64)) * 1024 / 1e6
}

// nginxConfig and caddyConfig both check a token, replace it with the provider key, enable keep-alive and disable
// buffering.
const nginxConfig = `daemon off;
user root; # This is the only user in the benchmark's user namespace.
worker_processes auto;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  keepalive_requests 100000000;
  upstream provider { server PROVIDER; keepalive 64; keepalive_requests 100000000; }
  server {
    listen LISTEN;
    client_max_body_size 0;
    location / {
      if ($http_authorization != "Bearer TOKEN") { return 401; }
      proxy_pass http://provider;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_set_header Authorization "Bearer KEY";
      proxy_buffering off;
      proxy_request_buffering off;
    }
  }
}
`

const caddyConfig = `{
  admin off
  auto_https off
  persist_config off
  servers {
    # Without this option, Caddy intermittently truncates a stream.
    enable_full_duplex
  }
}
http://LISTEN {
  bind 127.0.0.1
  @unauthenticated not header Authorization "Bearer TOKEN"
  respond @unauthenticated 401
  reverse_proxy PROVIDER {
    header_up Authorization "Bearer KEY"
    flush_interval -1
    transport http {
      compression off
      keepalive_idle_conns_per_host 64
    }
  }
}
`
