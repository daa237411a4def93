//go:build linux

package integration

// This file provides helpers that start pks in the background, send requests to its listeners, and control its
// terminal.

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A backgroundProcess is a pks process that runs concurrently with the test.
type backgroundProcess struct {
	*testing.T
	cmd    *exec.Cmd
	stdin  io.Closer
	stdout *bufio.Reader
	stderr *syncBuffer
	// exitsOnEOF is true if the child exits at the end of stdin. A normal exit uses less CPU time than SIGTERM, for
	// which pks reads the status of every process in /proc.
	exitsOnEOF bool
}

func (s *testEnvironment) spawn(args ...string) *backgroundProcess {
	s.Helper()
	process := &backgroundProcess{
		T: s.T, cmd: s.newCommand(cmp.Or(s.spawnBinary, getPksBinary()), args...), stderr: &syncBuffer{},
	}
	stdin, err := process.cmd.StdinPipe()
	requireNoError(s.T, err)
	stdout, err := process.cmd.StdoutPipe()
	requireNoError(s.T, err)
	process.stdin, process.stdout, process.cmd.Stderr = stdin, bufio.NewReader(stdout), process.stderr
	requireNoError(s.T, process.cmd.Start())
	s.Cleanup(func() {
		process.terminate()
		assertNoPanic(s.T, process.stderr.String())
	})
	return process
}

// terminate allows pks two seconds to exit and print its final report, and then kills its process group.
func (p *backgroundProcess) terminate() {
	killGroup := func() { syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL) }
	if p.cmd.ProcessState == nil {
		if p.exitsOnEOF {
			p.stdin.Close()
		} else {
			syscall.Kill(-p.cmd.Process.Pid, syscall.SIGTERM)
		}
		defer time.AfterFunc(2*time.Second, killGroup).Stop()
		p.cmd.Wait()
	}
	killGroup()
}

func (p *backgroundProcess) readLine() string {
	p.Helper()
	line, err := p.stdout.ReadString('\n')
	if err != nil {
		p.Fatalf("expected a line on stdout; stderr:\n%s", p.wait().stderr)
	}
	return strings.TrimSpace(line)
}

func (p *backgroundProcess) sendSignal(s syscall.Signal) {
	requireNoError(p.T, p.cmd.Process.Signal(s))
}

func (p *backgroundProcess) wait() commandResult {
	p.cmd.Wait()
	return commandResult{T: p.T, exitCode: getExitCode(p.cmd), stderr: p.stderr.String()}
}

// stop closes stdin, which terminates a child that runs reporterScript, and waits for pks to exit.
func (p *backgroundProcess) stop() commandResult {
	p.stdin.Close()
	return p.wait()
}

// A session is a running pks process with the environment, gateway URL and token that its child received.
type session struct {
	*backgroundProcess
	childReport
	url, token string
}

// launch starts pks with a child that runs reporterScript. The session's url and token are read from gatewayVariables
// or, if those variables are unset, from the OpenAI SDK variables.
func (s *testEnvironment) launch(args ...string) *session {
	s.Helper()
	process := s.spawn(args...)
	child := parseReport(s.T, process.readLine())
	process.exitsOnEOF = true
	return &session{
		process, child, cmp.Or(child.env["URL"], child.env["OPENAI_BASE_URL"]),
		cmp.Or(child.env["TOKEN"], child.env["OPENAI_API_KEY"]),
	}
}

// runSubtest runs test as a sequential subtest that sends its requests to the same pks process.
func (s *session) runSubtest(name string, test func(t *testing.T, s *session)) {
	s.Run(name, func(t *testing.T) {
		shared, process := *s, *s.backgroundProcess
		shared.backgroundProcess, process.T = &process, t
		test(t, &shared)
	})
}

// launchProxiedTool runs pks exec with a tool that is bound to kind through the proxy.
func (s *testEnvironment) launchProxiedTool(kind string, options ...string) *session {
	s.Helper()
	return s.launch(slices.Concat([]string{"exec"}, options, []string{s.writeBoundTool(kind, gatewayVariables)})...)
}

// launchGateway starts pks run and returns a session whose request paths are relative to the root of the listener.
func (s *testEnvironment) launchGateway(options ...string) *session {
	s.Helper()
	run := s.launch(slices.Concat([]string{"run"}, options, []string{"--", s.writeReporter("program")})...)
	run.url, run.token = run.env["PKS_URL"], run.env["PKS_TOKEN"]
	return run
}

// testTransport adds no Accept-Encoding header and does not follow redirects.
var testTransport = &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64}

type httpResponse struct {
	status int
	header http.Header
	body   string
}

// newRequest returns a request for path that is authorized with the run token.
func (s *session) newRequest(method, path string, body io.Reader) *http.Request {
	request, err := http.NewRequestWithContext(s.Context(), method, s.url+path, body)
	if err != nil {
		panic(err)
	}
	request.Header.Set("Authorization", "Bearer "+s.token)
	return request
}

func (s *session) get(path string) httpResponse {
	return sendRequest(s.T, s.newRequest(http.MethodGet, path, nil))
}

func (s *session) post(path, body string) httpResponse {
	return sendRequest(s.T, s.newRequest(http.MethodPost, path, strings.NewReader(body)))
}

// sendRequest sends request, and is safe to call from any goroutine. On a transport error it fails the test and
// returns status 0.
func sendRequest(t *testing.T, request *http.Request) httpResponse {
	t.Helper()
	response, err := testTransport.RoundTrip(request)
	if err != nil {
		t.Errorf("%s %s: %v", request.Method, request.URL.Path, err)
		return httpResponse{}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Errorf("%s %s: reading the response body: %v", request.Method, request.URL.Path, err)
	}
	return httpResponse{response.StatusCode, response.Header, string(body)}
}

// assertResponse asserts that actual has the given status and that its body contains each of substrings.
func assertResponse(t *testing.T, actual httpResponse, status int, substrings ...string) {
	t.Helper()
	if actual.status != status {
		t.Fatalf("status %d, expected %d; body: %.500s", actual.status, status, actual.body)
	}
	assertContains(t, actual.body, substrings...)
}

// A rawConnection is a TCP connection to which a test writes HTTP requests directly.
type rawConnection struct {
	*testing.T
	net.Conn
	reader *bufio.Reader
}

func dialRawConnection(t *testing.T, url string) *rawConnection {
	t.Helper()
	host, _, _ := strings.Cut(strings.TrimPrefix(url, "http://"), "/")
	conn, err := net.Dial("tcp", host)
	requireNoError(t, err)
	conn.SetDeadline(time.Now().Add(testTimeout))
	t.Cleanup(func() { conn.Close() })
	return &rawConnection{t, conn, bufio.NewReader(conn)}
}

// sendRawRequest opens a connection and writes requestLine, headers and an Authorization header with the run token.
func (s *session) sendRawRequest(requestLine string, headers ...string) *rawConnection {
	conn := dialRawConnection(s.T, s.url)
	conn.writeRequestHeader(requestLine, append(headers, "Authorization: Bearer "+s.token)...)
	return conn
}

func (c *rawConnection) writeRequestHeader(requestLine string, headers ...string) {
	io.WriteString(c.Conn,
		strings.Join(slices.Concat([]string{requestLine + " HTTP/1.1", "Host: pks"}, headers), "\r\n")+"\r\n\r\n")
}

func (c *rawConnection) readResponse() *http.Response {
	c.Helper()
	response, err := http.ReadResponse(c.reader, nil)
	requireNoError(c.T, err)
	return response
}

func (c *rawConnection) readFullResponse() httpResponse {
	c.Helper()
	response := c.readResponse()
	body, err := io.ReadAll(response.Body)
	requireNoError(c.T, err)
	return httpResponse{response.StatusCode, response.Header, string(body)}
}

// A pseudoTerminal is the master side of a pty and the command that is attached to it.
type pseudoTerminal struct {
	*testing.T
	cmd          *exec.Cmd
	master       *os.File
	output       syncBuffer
	readOffset   int
	outputClosed chan struct{}
}

// startTerminal runs commandLine in a shell on a new 80-column pty. If commandLine starts with "exec", its command
// becomes the session leader.
func (s *testEnvironment) startTerminal(commandLine string) *pseudoTerminal {
	s.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	requireNoError(s.T, err)
	requireNoError(s.T, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	requireNoError(s.T, unix.IoctlSetWinsize(int(master.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 80}))
	ptyNumber, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	requireNoError(s.T, err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", ptyNumber), os.O_RDWR|unix.O_NOCTTY, 0)
	requireNoError(s.T, err)
	defer slave.Close()

	terminal := &pseudoTerminal{
		T: s.T, cmd: s.newCommand("sh", "-c", commandLine), master: master, outputClosed: make(chan struct{}),
	}
	terminal.cmd.Stdin, terminal.cmd.Stdout, terminal.cmd.Stderr, terminal.cmd.SysProcAttr.Setctty =
		slave, slave, slave, true
	requireNoError(s.T, terminal.cmd.Start())
	go func() {
		io.Copy(&terminal.output, master)
		close(terminal.outputClosed)
	}()
	s.Cleanup(func() {
		syscall.Kill(-terminal.cmd.Process.Pid, syscall.SIGKILL)
		terminal.cmd.Wait()
		master.Close()
		assertNoPanic(s.T, terminal.output.String())
	})
	return terminal
}

// expectOutput waits for each of substrings in order, starting after the previous match.
func (pt *pseudoTerminal) expectOutput(substrings ...string) *pseudoTerminal {
	pt.Helper()
	deadline := time.Now().Add(testTimeout)
	for _, text := range substrings {
		for !strings.Contains(pt.output.String()[pt.readOffset:], text) {
			select {
			case <-pt.outputClosed:
				deadline = time.Time{}
			case <-time.After(5 * time.Millisecond):
			}
			if time.Now().After(deadline) && !strings.Contains(pt.output.String()[pt.readOffset:], text) {
				pt.Fatalf("expected %q in the terminal output:\n%s", text, pt.output.String())
			}
		}
		pt.readOffset += strings.Index(pt.output.String()[pt.readOffset:], text) + len(text)
	}
	return pt
}

func (pt *pseudoTerminal) sendKeys(keys string) *pseudoTerminal {
	pt.Helper()
	_, err := pt.master.WriteString(keys)
	requireNoError(pt.T, err)
	return pt
}

// wait waits for the command to exit and returns its exit code, with all terminal output as stderr.
func (pt *pseudoTerminal) wait() commandResult {
	pt.cmd.Wait()
	select {
	case <-pt.outputClosed:
	case <-time.After(time.Second): // A surviving descendant process still has the terminal open.
	}
	return commandResult{
		T: pt.T, exitCode: getExitCode(pt.cmd), stderr: strings.ReplaceAll(pt.output.String(), "\r\n", "\n"),
	}
}
