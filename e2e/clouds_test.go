//go:build unix

package e2e

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/auth/credentials"
	"github.com/aws/aws-sdk-go-v2/aws"
	signer "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/smithy-go/eventstream"
)

// This file compares the signatures, frames and token requests of pks with those of the official AWS and Google
// implementations.

const converseResponse = `{"output":{"message":{"content":[{"text":"Signed"}]}},"stopReason":"end_turn"}`

// startBedrock starts a fake Bedrock server that requires the signature that the AWS SDK computes with keys. The
// server returns two empty listing pages, and passes inference requests to handler.
func (s *testEnvironment) startBedrock(keys aws.Credentials, handler http.HandlerFunc) {
	s.setenv("AWS_ENDPOINT_URL=" + s.startServer(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		signed, _ := http.NewRequest(r.Method, "http://"+r.Host+r.RequestURI, nil)
		if contentType := r.Header.Get("Content-Type"); contentType != "" {
			signed.Header.Set("Content-Type", contentType)
		}
		signingTime, _ := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
		bodyHash := fmt.Sprintf("%x", sha256.Sum256(body))
		signer.NewSigner().SignHTTP(r.Context(), keys, signed, bodyHash, "bedrock", "eu-north-1", signingTime)
		switch actual, expected := r.Header.Get("Authorization"), signed.Header.Get("Authorization"); {
		case actual != expected:
			s.Errorf("%s:\n  actual %s\nexpected %s", r.RequestURI, actual, expected)
		case r.Method == http.MethodPost:
			r.Body = io.NopCloser(bytes.NewReader(body))
			handler(w, r)
		case r.URL.Query().Has("nextToken"):
			io.WriteString(w, `{"modelSummaries":[]}`)
		default:
			io.WriteString(w, `{"modelSummaries":[],"nextToken":"a b+/=é~*"}`)
		}
	}))
}

func (s *testEnvironment) launchBedrock(keys aws.Credentials, handler http.HandlerFunc) map[string]string {
	s.startBedrock(keys, handler)
	s.setenv("AWS_REGION=eu-north-1", "AWS_ACCESS_KEY_ID="+keys.AccessKeyID,
		"AWS_SECRET_ACCESS_KEY="+keys.SecretAccessKey, "AWS_SESSION_TOKEN="+keys.SessionToken)
	return s.launch("--provider", "bedrock")
}

func writeConverseResponse(w http.ResponseWriter, _ *http.Request) {
	io.WriteString(w, converseResponse)
}

// postMessages sends a Messages API request to the proxy that the child environment env specifies, and returns the
// response body.
func postMessages(t *testing.T, env map[string]string, model string, isStreaming bool) string {
	body, _ := json.Marshal(map[string]any{
		"model": model, "stream": isStreaming, "messages": []any{map[string]string{"role": "user", "content": model}},
	})
	request, err := http.NewRequest(http.MethodPost, env["ANTHROPIC_BASE_URL"]+"/v1/messages", bytes.NewReader(body))
	requireNoError(t, err)
	request.Header.Set("X-Api-Key", env["ANTHROPIC_API_KEY"])
	response, err := http.DefaultClient.Do(request)
	requireNoError(t, err)
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	requireNoError(t, err)
	return string(body)
}

func requireSubstring(t *testing.T, actual, substring string) {
	t.Helper()
	if !strings.Contains(actual, substring) {
		t.Fatalf("expected %q in %s", substring, actual)
	}
}

func TestSignatureEqualsThatOfAWSSDK(t *testing.T) {
	for name, sessionToken := range map[string]string{"permanent keys": "", "session": "IQoJb3+/session=="} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			keys := aws.Credentials{AccessKeyID: "AKID", SecretAccessKey: "se/cr+et", SessionToken: sessionToken}
			env := s.launchBedrock(keys, writeConverseResponse)
			models := []string{"us.amazon.nova-pro-v1:0", "arn:aws:bedrock:eu-north-1:1:inference-profile/a.b:0"}
			random, alphabet := mathrand.New(mathrand.NewPCG(1, 2)), []rune("aZ0:/.-_~ %+*@?#&=é")
			for range 200 {
				id := make([]rune, random.IntN(20))
				for i := range id {
					id[i] = alphabet[random.IntN(len(alphabet))]
				}
				models = append(models, "m"+string(id))
			}
			for _, model := range models {
				requireSubstring(t, postMessages(t, env, "bedrock/"+model, false), "Signed")
			}
		})
	}
}

func TestFramesOfAWSEncoderAreDecoded(t *testing.T) {
	s := newTestEnvironment(t)
	longText := strings.Repeat("é", 100_000)
	env := s.launchBedrock(aws.Credentials{AccessKeyID: "AKID", SecretAccessKey: "secret"},
		func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/vnd.amazon.eventstream")
			writeFrame := func(messageType, name, payload string) {
				var headers eventstream.Headers
				for i, value := range []eventstream.Value{
					eventstream.BoolValue(true), eventstream.BoolValue(false), eventstream.Int8Value(1),
					eventstream.Int16Value(2), eventstream.Int32Value(3), eventstream.Int64Value(4),
					eventstream.BytesValue{5}, eventstream.TimestampValue(time.Now()), eventstream.UUIDValue{6},
				} {
					headers.Set(fmt.Sprint("header", i), value)
				}
				headers.Set(":message-type", eventstream.StringValue(messageType))
				headers.Set(":"+messageType+"-type", eventstream.StringValue(name))
				eventstream.NewEncoder().Encode(w, eventstream.Message{Headers: headers, Payload: []byte(payload)})
			}
			switch strings.Split(r.URL.Path, "/")[2] {
			case "claude":
				writeFrame("event", "chunk",
					`{"bytes":"`+base64.StdEncoding.EncodeToString([]byte(`{"type":"ping"}`))+`"}`)
				writeFrame("exception", "throttlingException", `{"message":"Too many tokens"}`)
			case "nova":
				writeFrame("event", "contentBlockDelta", `{"delta":{"text":"`+longText+`"}}`)
				writeFrame("event", "messageStop", `{"stopReason":"end_turn"}`)
			}
		})
	events := postMessages(t, env, "bedrock/nova", true)
	requireSubstring(t, events, longText)
	requireSubstring(t, events, "event: message_stop")
	requireSubstring(t, postMessages(t, env, "bedrock/claude", true), "event: ping\ndata: {\"type\":\"ping\"}\n\n"+
		"event: error\ndata: "+`{"type":"error","error":{"type":"rate_limit_error","message":"Too many tokens"`)
}

func TestAWSCLIResolvesProfile(t *testing.T) {
	if version, _ := exec.Command("aws", "--version").Output(); !bytes.HasPrefix(version, []byte("aws-cli/2")) {
		t.Skip("version 2 of the AWS CLI is not in PATH")
	}
	s := newTestEnvironment(t)
	keys := aws.Credentials{
		AccessKeyID: "AKIDPROFILE", SecretAccessKey: "profile-secret", SessionToken: "profile-token",
	}
	s.startBedrock(keys, writeConverseResponse)
	const config = "[profile work]\nregion = eu-north-1\naws_access_key_id = AKIDPROFILE\n" +
		"aws_secret_access_key = profile-secret\naws_session_token = profile-token\n" +
		"[profile sso]\nregion = eu-north-1\nsso_start_url = https://sso.example\nsso_region = eu-north-1\n" +
		"sso_account_id = 1\nsso_role_name = r\n"
	requireNoError(t, os.WriteFile(filepath.Join(s.dir, "config"), []byte(config), 0o600))
	s.setenv("PATH="+os.Getenv("PATH"), "AWS_CONFIG_FILE=config", "AWS_EC2_METADATA_DISABLED=true")
	s.runPks("providers", "add", "work", "--kind", "bedrock", "--profile", "work")
	assertEqual(t, "response", s.runPks("ask", "--model", "work/nova", "Hi"), "Signed\n")

	s.setenv("AWS_PROFILE=sso")
	cmd, stderr := s.newCommand("ask", "--provider", "bedrock", "--model", "bedrock/nova", "Hi")
	cmd.Run()
	requireSubstring(t, stderr.String(), "aws sso login --profile sso")
}

// summarizeTokenRequest returns the fields of form, with each JWT replaced by its header and claims. It verifies the
// JWT signature, and replaces the timestamp claims with the token lifetime.
func summarizeTokenRequest(t *testing.T, form url.Values, key *rsa.PublicKey) map[string]any {
	summary := map[string]any{}
	for name, values := range form {
		summary[name] = values
	}
	if parts := strings.Split(form.Get("assertion"), "."); len(parts) == 3 {
		delete(summary, "assertion")
		for _, part := range parts[:2] {
			decoded, _ := base64.RawURLEncoding.DecodeString(part)
			requireNoError(t, json.Unmarshal(decoded, &summary))
		}
		summary["exp"], summary["iat"] = summary["exp"].(float64)-summary["iat"].(float64), nil
		signature, _ := base64.RawURLEncoding.DecodeString(parts[2])
		digest := sha256.Sum256([]byte(parts[0] + "." + parts[1]))
		requireNoError(t, rsa.VerifyPKCS1v15(key, crypto.SHA256, digest[:], signature))
	}
	return summary
}

func TestTokenRequestEqualsThatOfGoogleLibrary(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	requireNoError(t, err)
	pkcs8, err := x509.MarshalPKCS8PrivateKey(key)
	requireNoError(t, err)
	newServiceAccount := func(blockType string, der []byte) map[string]string {
		return map[string]string{
			"type": "service_account", "client_email": "pks@lab.example", "private_key_id": "key-id",
			"private_key": string(pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der})),
		}
	}
	for name, file := range map[string]map[string]string{
		"user":   {"type": "authorized_user", "client_id": "id", "client_secret": "a+b", "refresh_token": "1//refresh"},
		"PKCS 8": newServiceAccount("PRIVATE KEY", pkcs8),
		"PKCS 1": newServiceAccount("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(key)),
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestEnvironment(t)
			forms := make(chan url.Values, 10)
			serverURL := s.startServer(func(w http.ResponseWriter, r *http.Request) {
				if r.ParseForm(); r.URL.Path == "/token" {
					forms <- r.PostForm
				}
				w.Header().Set("Content-Type", "application/json")
				io.WriteString(w, `{"access_token":"token","expires_in":3600}`)
			})
			file["token_uri"] = serverURL + "/token"
			content, _ := json.Marshal(file)
			path := filepath.Join(s.dir, "adc.json")
			requireNoError(t, os.WriteFile(path, content, 0o600))
			s.setenv("GOOGLE_APPLICATION_CREDENTIALS=" + path)
			s.runPks("providers", "add", "vertex", "--project", "lab", "--base-url", serverURL)
			assertEqual(t, "token requests", len(forms), 1)

			// The library ignores token_uri in a user credentials file, so the client redirects the token request to
			// the fake server.
			client := &http.Client{Transport: fixedURLTransport(file["token_uri"])}
			library, err := credentials.NewCredentialsFromJSON(credentials.CredType(file["type"]), content,
				&credentials.DetectOptions{
					Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"}, Client: client,
				})
			requireNoError(t, err)
			_, err = library.Token(s.ctx)
			requireNoError(t, err)
			assertEqual(t, "token request", summarizeTokenRequest(t, <-forms, &key.PublicKey),
				summarizeTokenRequest(t, <-forms, &key.PublicKey))
		})
	}
}

// A fixedURLTransport sends every request to one URL.
type fixedURLTransport string

func (target fixedURLTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.URL, _ = url.Parse(string(target))
	return http.DefaultTransport.RoundTrip(r)
}
