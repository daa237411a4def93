//go:build linux

package integration

import (
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/url"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// This file tests pks secrets and the --secret option.

const (
	secretValue = "tracker-token/0123456789+abcdef"
	secretHost  = "api.example.com"
	secretURL   = "https://" + secretHost
	curlBearer  = `curl -sS -H "Authorization: Bearer $TRACKER_TOKEN" `
)

var sandboxModes = []string{"", "--sandbox", "--no-network"}

// newUserWithSecret creates a user with a secret named "tracker". The user's proxy connects every tunnel to the
// returned server, which has a certificate for example.com, its subdomains and 127.0.0.1.
func newUserWithSecret(t *testing.T, handler http.HandlerFunc) (u *testUser, server, corporateProxy *fakeServer) {
	u, corporateProxy = newUserWithProxy(t, func(u *testUser) net.Addr {
		server = u.startFakeServer(handler)
		server.Server = u.startTLSServer(u.newUnstartedServer(server))
		return server.Listener.Addr()
	})
	u.addSecret("tracker", "--env", "TRACKER_TOKEN", "--host", secretHost).assertSuccess()
	return u, server, corporateProxy
}

func (s *testEnvironment) addSecret(name string, options ...string) commandResult {
	s.Helper()
	return s.runPksWithInput(secretValue+"\r\n", slices.Concat([]string{"secrets", "add", name, "--stdin"}, options)...)
}

func (f *fakeServer) listHeaderValues(name string) (values []string) {
	for _, request := range f.getRequests("") {
		values = append(values, request.Header.Get(name))
	}
	return values
}

func encodeBasicHeader(credentials string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(credentials))
}

func TestSecretsAreAddedListedAndRemoved(t *testing.T) {
	s := newTestEnvironment(t)
	s.addSecret(" Tracker", "--env", "A_TOKEN", "--env", "B", "--host", "HTTPS://API.example.com:443/v1",
		"--host", "*.example.org:8443").assertSuccess()
	s.runPks("secrets", "add", "github", "--key-command", "echo "+secretValue).assertSuccess()
	s.env["NODE_AUTH_TOKEN"] = secretValue
	s.runPks("secrets", "add", "npm", "--from-env", "--host", "npm.example.com").assertSuccess()
	assertEqual(t, "npm", s.readStore().Secrets["npm"], secretRecord{
		Variables: []string{"NPM_TOKEN", "NODE_AUTH_TOKEN"}, Hosts: []string{"npm.example.com"}, Value: secretValue,
	})
	s.runPks("secrets", "remove", "NPM").assertSuccess()

	listing := s.runPks("secrets", "list", "--json").assertSuccess().stdout
	assertEqual(t, "listing", strings.Join(strings.Fields(listing), ""), `{"secrets":[`+
		`{"name":"github","source":"key-command","variables":["GH_TOKEN","GITHUB_TOKEN"],`+
		`"hosts":["github.com","api.github.com","uploads.github.com"]},`+
		`{"name":"tracker","source":"store","variables":["A_TOKEN","B"],`+
		`"hosts":["api.example.com","*.example.org:8443"]}]}`)
	table := s.runPks("secrets", "list").assertSuccess().stdout
	assertContains(t, table, "api.example.com, *.example.org:8443")
	assertNotContains(t, table+s.readFile(storeJSONPath), secretValue)
	s.runPks("run", "--secret", "npm", "true").assertFailure(exitFailure, "pks secrets add npm", "github, tracker")
	s.runPks("exec", "--secret", "npm", "true").assertFailure(exitFailure, `no secret named "npm"`)
}

func TestInvalidSecretsAreRejected(t *testing.T) {
	s := newTestEnvironment(t)
	for _, c := range []struct {
		name, arguments, input, expectedError string
		exitCode                              int
	}{
		{name: "any host", arguments: "npm --host *", exitCode: exitUsage, expectedError: "top-level domain"},
		{name: "top-level domain", arguments: "npm --host *.COM.", exitCode: exitUsage, expectedError: "top-level"},
		{name: "country suffix", arguments: "npm --host *.co.uk", exitCode: exitUsage, expectedError: "top-level"},
		{name: "plain HTTP", arguments: "npm --host http://a.example", exitCode: exitUsage, expectedError: "HTTPS"},
		{name: "run token", arguments: "npm --env PKS_TOKEN", exitCode: exitUsage, expectedError: "pks reserves"},
		{name: "proxy", arguments: "npm --env https_proxy", exitCode: exitUsage, expectedError: "pks reserves"},
		{name: "SDK key", arguments: "npm --env OPENAI_API_KEY", exitCode: exitUsage, expectedError: "pks reserves"},
		{
			name: "assignment", arguments: "npm --env A=" + secretValue, exitCode: exitUsage,
			expectedError: "only the name",
		},
		{name: "no host", arguments: "tracker --env A", exitCode: exitUsage, expectedError: "--host"},
		{name: "value as name", arguments: secretValue, exitCode: exitUsage, expectedError: "name must"},
		{name: "empty value", arguments: "npm", exitCode: exitFailure, expectedError: "no value"},
		{name: "control character", arguments: "npm", input: "a\x1bb", exitCode: exitFailure, expectedError: "control"},
		{
			name: "placeholder", arguments: "npm", input: "pks_placeholder_A", exitCode: exitFailure,
			expectedError: "parent",
		},
	} {
		s.runSubtest(c.name, func(t *testing.T, s *testEnvironment) {
			result := s.runPksWithInput(c.input, strings.Fields("secrets add --stdin "+c.arguments)...)
			assertNotContains(t, result.assertFailure(c.exitCode, c.expectedError).stderr, secretValue)
			assertEqual(t, "store", s.readFile(storeJSONPath), "")
		})
	}
	s.runPks("secrets", "add", "npm", "--key-command", "false").
		assertFailure(exitFailure, "pks secrets add npm --force")
}

func TestStoredSecretChangesOnlyWithForce(t *testing.T) {
	s := newTestEnvironment(t)
	s.addSecret("tracker", "--env", "A", "--host", "a.example", "--host", "b.example").assertSuccess()
	s.addSecret("tracker").assertSuccess()
	s.runPksWithInput("rotated", "secrets", "add", "tracker", "--stdin").assertFailure(exitFailure, "value", "--force")
	s.runPks("secrets", "add", "tracker", "--env", "B").assertFailure(exitFailure, "variables", "--force")
	s.runPks("secrets", "add", "tracker", "--force", "--host", "c.example").assertFailure(exitFailure, "new host")
	s.runPks("secrets", "add", "tracker", "--force", "--env", "B", "--host", "a.example").assertSuccess()
	expected := secretRecord{Variables: []string{"B"}, Hosts: []string{"a.example"}, Value: secretValue}
	assertEqual(t, "record after new settings", s.readStore().Secrets["tracker"], expected)
	s.runPksWithInput("rotated", "secrets", "add", "tracker", "--stdin", "--force").assertSuccess()
	expected.Value = "rotated"
	assertEqual(t, "record after a rotation", s.readStore().Secrets["tracker"], expected)
}

func TestSecretIsSentToItsHostAndNotExposedToCommand(t *testing.T) {
	for _, mode := range sandboxModes {
		t.Run("mode "+mode, func(t *testing.T) {
			u, server, _ := newUserWithSecret(t, okHandler)
			u.env["TRACKER_TOKEN"], u.env["REMOTE"] = secretValue, "https://me:"+secretValue+"@"+secretHost
			u.env["NO_PROXY"] = "corp.invalid"
			result := u.runScriptInProject("--secret tracker --log ../log --trace ../trace "+mode,
				curlBearer+secretURL+` && curl -sS --http1.1 -u "me:$TRACKER_TOKEN" `+secretURL+
					` && ../ask && env && cat "${SSL_CERT_FILE%/*}"/*`).assertSuccess()
			assertEqual(t, "Authorization", server.listHeaderValues("Authorization"),
				[]string{"Bearer " + secretValue, encodeBasicHeader("me:" + secretValue)})
			assertEqual(t, "requests to the provider", len(u.upstream.getPostRequests()), 1)
			assertContains(t, result.stdout, "TRACKER_TOKEN=pks_placeholder_", u.readFile("trusted.pem"))
			assertNotContains(t, result.stdout+result.stderr, secretValue, "PRIVATE KEY", "proxy-password")
			u.runShell("! grep -rF " + secretValue + " . && ! ls .cache/pks/pks-run-*").assertSuccess()
		})
	}
}

func TestSecretIsNotInjectedIntoOtherHostsURLsOrBodies(t *testing.T) {
	u, server, corporateProxy := newUserWithSecret(t, okHandler)
	server.handlePath("/moved", http.RedirectHandler("https://other.example.com/target", http.StatusFound).ServeHTTP)
	u.addSecret("other", "--env", "OTHER_TOKEN", "--host", "second.example.com").assertSuccess()
	var script []string
	for _, arguments := range []string{
		"https://other.example.com", "https://second.example.com", secretURL + ":8443", "http://" + secretHost,
		"-H 'Host: other.example.com' " + secretURL, "-H 'Host: " + secretHost + ":8443' " + secretURL,
		"-X TRACE " + secretURL,
	} {
		script = append(script, curlBearer+`-o /dev/null -w '%{http_code} ' `+arguments)
	}
	script = append(script, curlStatusCommand+secretURL+"/moved",
		curlStatusCommand+`-d "$TRACKER_TOKEN" -e "https://a/$TRACKER_TOKEN" "`+
			secretURL+`/$TRACKER_TOKEN?q=$TRACKER_TOKEN"`)
	result := u.runScriptInProject("--secret tracker --secret other", strings.Join(script, "\n")).assertSuccess()
	assertEqual(t, "statuses", result.stdout, "200 200 200 200 421 421 405 302/200 200/200 ")
	assertEqual(t, "requests", len(server.getRequests("")), 5)
	for _, request := range append(server.getRequests(""), corporateProxy.getRequests("")...) {
		assertNotContains(t, fmt.Sprint(request.URL, request.Header, request.body), "tracker-token")
	}
}

func TestEchoedSecretIsRedacted(t *testing.T) {
	u, _, _ := newUserWithSecret(t, func(w http.ResponseWriter, r *http.Request) {
		authorization := r.Header.Get("Authorization")
		w.Header().Set("Link", "early "+authorization)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Link", "final "+url.QueryEscape(authorization))
		w.Header().Set("Content-Encoding", "gzip")
		w.Header().Set("Trailer", "Result")
		w.WriteHeader(http.StatusUnauthorized)
		body := gzip.NewWriter(w)
		fmt.Fprint(body, strings.Repeat(" ", 2<<20), "body ", strings.ReplaceAll(authorization, "/", `\/`))
		body.Close()
		w.Header().Set("Result", "trailer "+authorization)
	})
	const options = "--http1.1 --compressed -D - " + secretURL + " | tr -s ' '\n"
	result := u.runScriptInProject("--secret tracker", curlBearer+options+`curl -sS -u "me:$TRACKER_TOKEN" `+options)
	for _, scheme := range []string{"Bearer", "Basic"} {
		assertContains(t, result.stdout, "early "+scheme+" [hidden]", "final "+scheme+"+[hidden]",
			"body "+scheme+" [hidden]", "trailer "+scheme+" [hidden]")
	}
}

func TestServerWithInvalidCertificateReceivesNoRequest(t *testing.T) {
	u, server, _ := newUserWithSecret(t, okHandler)
	u.addSecret("tracker", "--force", "--host", secretHost, "--host", "wrong.invalid").assertSuccess()
	result := u.runScriptInProject("--secret tracker", curlBearer+"https://wrong.invalid")
	assertContains(t, result.stdout, "not wrong.invalid")
	delete(u.env, "SSL_CERT_FILE")
	result = u.runScriptInProject("--secret tracker", curlBearer+"-f "+secretURL)
	assertContains(t, result.stderr, "502", "cannot forward a request to "+secretHost, "unknown authority")
	assertEqual(t, "requests", len(server.getRequests("")), 0)
}

func TestSecretProxyRequiresRunToken(t *testing.T) {
	u, server, _ := newUserWithSecret(t, okHandler)
	result := u.runScriptInProject("--secret tracker", `for user in "" pks:wrong@ "any:$PKS_TOKEN@"; do `+
		curlStatusCommand+`-x "http://$user${HTTPS_PROXY##*@}" `+secretURL+"; done")
	assertEqual(t, "statuses", result.stdout, "000/407 000/407 200/200 ")
	assertEqual(t, "requests", len(server.getRequests("")), 1)
}

func TestSecretDoesNotExtendAllowlist(t *testing.T) {
	u, _, _ := newUserWithSecret(t, okHandler)
	script := "for host in api docs other; do " + curlStatusCommand + "https://$host.example.com; done"
	assertEqual(t, "--no-network", u.runScriptInProject("--secret tracker --no-network", script).stdout,
		"200/200 000/403 000/403 ")
	result := u.runScriptInProject("--secret tracker --allow-host docs.example.com", script)
	assertEqual(t, "--allow-host", result.stdout, "200/200 200/200 000/403 ")
	assertContains(t, result.stderr, "--allow-host other.example.com")
}

func TestSecretHostOnLoopbackCoexistsWithGateway(t *testing.T) {
	for _, mode := range sandboxModes {
		t.Run("mode "+mode, func(t *testing.T) {
			u, server, _ := newUserWithSecret(t, okHandler)
			u.addSecret("tracker", "--force", "--host", server.URL).assertSuccess()
			u.runScriptInProject("--secret tracker "+mode, curlBearer+server.URL+" && ../ask").assertSuccess()
			assertEqual(t, "Authorization", server.listHeaderValues("Authorization"), []string{"Bearer " + secretValue})
			assertEqual(t, "requests to the provider", len(u.upstream.getPostRequests()), 1)
		})
	}
}

func TestSecretKeyCommandRunsOnFirstUseAndAfterRejection(t *testing.T) {
	u, server, _ := newUserWithSecret(t, newJSONHandler(http.StatusUnauthorized, "{}"))
	u.runPks("secrets", "add", "tracker", "--force", "--key-command",
		`echo >> "$HOME/runs"; echo "short-$(wc -l < "$HOME/runs")"`).assertSuccess()
	u.runScriptInProject("--secret tracker", "true").assertSuccess()
	server.handlePath("/echo", func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, r.Header.Get("Authorization"), http.StatusForbidden)
	})
	result := u.runScriptInProject("--secret tracker", curlBearer+secretURL+"/echo "+secretURL+" "+secretURL)
	assertEqual(t, "Authorization", server.listHeaderValues("Authorization"),
		[]string{"Bearer short-2", "Bearer short-2", "Bearer short-3"})
	assertEqual(t, "output", result.stdout, "Bearer [hidden]\n{}{}")
}

func TestSecretWorksInNestedRunsAndTools(t *testing.T) {
	u, server, _ := newUserWithSecret(t, okHandler)
	u.writeScript("project/inner", curlBearer+secretURL+" && ../ask")
	for _, mode := range sandboxModes {
		u.runScriptInProject("--secret tracker "+mode, "pks run ./inner && pks run --secret tracker ./inner").
			assertSuccess()
	}
	assertEqual(t, "requests to the provider", len(u.upstream.getPostRequests()), 6)
	u.runPks("exec", "--secret", "tracker", u.writeTool(curlBearer+secretURL)).assertSuccess()
	u.runPks("providers", "remove", "openai").assertSuccess()
	u.runScriptInProject("--secret tracker", curlBearer+secretURL).assertSuccess()
	assertEqual(t, "Authorization", server.listHeaderValues("Authorization"),
		slices.Repeat([]string{"Bearer " + secretValue}, 8))
}

func TestSecretsWithSameVariableConflict(t *testing.T) {
	s := newTestEnvironment(t)
	s.addSecret("github").assertSuccess()
	s.addSecret("work", "--env", "GH_TOKEN", "--host", secretHost).assertSuccess()
	s.runPks("run", "--echo", "--secret", "github", "--secret", "work", "true").assertFailure(exitFailure, "GH_TOKEN")
	s.runPks("run", "--echo", "--secret", "work", "--secret", "Work", "true").assertSuccess()
}

func TestGitPushesWithSecret(t *testing.T) {
	gitPath, err := exec.LookPath("git")
	requireNoError(t, err)
	for _, mode := range sandboxModes {
		t.Run("mode "+mode, func(t *testing.T) {
			repositories := t.TempDir()
			backend := &cgi.Handler{
				Path: gitPath, Args: []string{"http-backend"},
				Env: []string{"GIT_PROJECT_ROOT=" + repositories, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me"},
			}
			u, _, _ := newUserWithSecret(t, func(w http.ResponseWriter, r *http.Request) {
				if _, password, _ := r.BasicAuth(); password != secretValue {
					w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				backend.ServeHTTP(w, r)
			})
			u.addSecret("tracker", "--force", "--host", "*.example.com").assertSuccess()
			// Only the git configuration specifies the server's CA certificate.
			u.writeFile(".gitconfig", "[user]\nname = me\nemail = me@example.com\n[credential]\nhelper = store\n"+
				"[http]\nproxy = "+u.env["ALL_PROXY"]+"\nsslCAInfo = ~/trusted.pem\n")
			delete(u.env, "SSL_CERT_FILE")
			u.runShell("git init -q --bare " + repositories + "/app.git && cd project && git init -q -b fix && " +
				"git remote add origin " + secretURL + "/app.git && git commit -q --allow-empty -m Fix").assertSuccess()
			result := u.runScriptInProject("--secret tracker "+mode, `git push -q origin fix && git fetch -q &&
				git clone -q --bare `+secretURL+`/app.git "$(mktemp -d -p .)" && echo finished`).assertSuccess()
			assertEqual(t, "output", result.stdout, "finished\n")
			assertContains(t, u.runShell("git -C "+repositories+"/app.git log fix").assertSuccess().stdout, "Fix")
			assertEqual(t, "stored credentials", u.readFile(".git-credentials"), "")
		})
	}
}

func TestNpmAuthenticatesWithSecret(t *testing.T) {
	if _, err := exec.LookPath("npm"); err != nil {
		t.Skip("npm is not installed")
	}
	u, server, _ := newUserWithSecret(t, newJSONHandler(http.StatusOK, `{"username":"me"}`))
	u.env["NPM_CONFIG_GLOBALCONFIG"] = u.writeFile("global.npmrc", "registry="+secretURL+"\nupdate-notifier=false")
	u.writeFile(".npmrc", "fetch-retries=0\ncafile="+u.env["SSL_CERT_FILE"]+"\nhttps-proxy="+u.env["ALL_PROXY"]+"\n")
	delete(u.env, "SSL_CERT_FILE")
	result := u.runScriptInProject("--secret tracker --no-network", "npm whoami").assertSuccess()
	assertEqual(t, "user", result.stdout, "me\n")
	assertEqual(t, "Authorization", server.listHeaderValues("Authorization"), []string{"Bearer " + secretValue})
}

func TestSecretHostStreamsResponses(t *testing.T) {
	u, _, _ := newUserWithSecret(t, func(w http.ResponseWriter, r *http.Request) {
		io.WriteString(w, "first event\n")
		http.NewResponseController(w).Flush()
		blockUntilDisconnect(w, r)
	})
	process := u.spawn("run", "--secret", "tracker", "--", "curl", "-sN", secretURL)
	assertEqual(t, "line", strings.TrimSpace(process.readLine()), "first event")
}
