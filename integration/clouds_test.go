//go:build linux

package integration

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
)

// This file tests Bedrock and Vertex AI against fakes. The e2e module checks signatures, frames and token requests.

const (
	awsSecret, awsSessionToken = "aws-secret-0123456789", "aws-session-0123456789"

	novaPath         = "/model/amazon.nova-pro-v1:0/converse"
	novaRequest      = `{"model":"bedrock/amazon.nova-pro-v1:0","messages":[{"role":"user","content":"Hi"}]}`
	converseResponse = `{"output":{"message":{"content":[{"text":"From Nova"}]}},"stopReason":"end_turn",` +
		`"usage":{"inputTokens":1000,"outputTokens":100}}`
	claudeResponse  = `{"type":"message","content":[{"type":"text","text":"From Claude"}],"stop_reason":"end_turn"}`
	cloudChatPath   = "/pks/v1/chat/completions"
	cloudClaudePath = "/pks/anthropic/v1/messages"
	vertexBasePath  = "/v1/projects/lab/locations/global"
)

func newAWSErrorHandler(status int, name, message string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Amzn-Errortype", name+":http://internal.example/")
		writeJSON(w, status, encodeJSON(map[string]string{"Message": message}))
	}
}

// startBedrock starts a fake Bedrock server that denies model listing requests, and sets only AWS_ENDPOINT_URL and
// AWS_REGION.
func (s *testEnvironment) startBedrock() *fakeServer {
	server := s.startFakeServer(newAWSErrorHandler(403, "AccessDeniedException", "Not authorized"))
	s.env["AWS_ENDPOINT_URL"], s.env["AWS_REGION"] = server.URL, "eu-north-1"
	s.installCLI("aws", "exit 1") // A real CLI would query the metadata service.
	return server.handlePath(novaPath, newJSONHandler(200, converseResponse))
}

func (s *testEnvironment) setAWSKeys() {
	s.env["AWS_ACCESS_KEY_ID"], s.env["AWS_SECRET_ACCESS_KEY"] = "AKIDEXAMPLE", awsSecret
	s.env["AWS_SESSION_TOKEN"] = awsSessionToken
}

func (s *testEnvironment) installCLI(name, script string) {
	s.writeScript(name, script)
	s.env["PATH"] = s.dir + ":" + s.env["PATH"]
}

func (s *testEnvironment) launchBedrock(options ...string) (*fakeServer, *session) {
	server := s.startBedrock()
	s.setAWSKeys()
	return server, s.launchGateway(append(options, "--provider", "bedrock", "--route")...)
}

func (s *testEnvironment) startVertex() *fakeServer {
	server := s.startFakeServer(okHandler)
	var tokenCount atomic.Int32
	server.handlePath("/token", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"access_token":"google-token-%d","expires_in":3600}`, tokenCount.Add(1))
	})
	s.env["GOOGLE_APPLICATION_CREDENTIALS"] = s.writeFile("adc.json", "\ufeff"+
		`{"type":"authorized_user","refresh_token":"google-refresh","token_uri":"`+server.URL+`/token"}`)
	s.env["GOOGLE_VERTEX_BASE_URL"], s.env["GOOGLE_CLOUD_PROJECT"] = server.URL, "lab"
	return server
}

func TestCloudConfigurationErrorsIncludeHints(t *testing.T) {
	for _, c := range []struct {
		name, command, aws, gcloud string
		exitCode                   int
		expected                   []string
	}{
		{name: "no region", command: "pks providers add bedrock", aws: "exit 1", exitCode: 1,
			expected: []string{"no AWS region", "--region"}},
		{name: "no project", command: "pks ask --model vertex/gemini Hi", gcloud: "echo '(unset)'", exitCode: 1,
			expected: []string{"no Google Cloud project", "--project"}},
		{name: "no aws", command: "AWS_REGION=us-east-1 pks ask --model bedrock/m Hi", exitCode: 1,
			expected: []string{"no AWS credentials", "install version 2"}},
		{name: "no gcloud", command: "GOOGLE_CLOUD_PROJECT=p pks ask --model vertex/m Hi", exitCode: 1,
			expected: []string{"no Google credentials", "install gcloud"}},
		{name: "AWS CLI version 1", command: "AWS_REGION=us-east-1 pks ask --model bedrock/m Hi", exitCode: 1,
			aws: "echo 'usage: aws [options]' >&2; exit 2", expected: []string{"install version 2"}},
		{name: "expired SSO", command: "AWS_REGION=us-east-1 AWS_PROFILE=work pks ask --model bedrock/m Hi",
			exitCode: 1,
			aws:      "echo Token has expired >&2; exit 255",
			expected: []string{"Token has expired", "aws sso login --profile work"}},
		{name: "expired gcloud", command: "GOOGLE_CLOUD_PROJECT=p pks ask --model vertex/m Hi", exitCode: 1,
			gcloud:   "echo ERROR: Reauthentication failed >&2; exit 1",
			expected: []string{"Reauthentication failed", "gcloud auth application-default login"}},
		{name: "invalid region", command: "pks providers add bedrock --region a.example/", exitCode: 2,
			expected: []string{"not a valid region"}},
		{name: "option of another kind", command: "pks providers add vertex --region us-east5", exitCode: 2,
			expected: []string{"--region applies only to the kind bedrock"}},
		{name: "key for Vertex AI", command: "pks providers add vertex --stdin", exitCode: 2,
			expected: []string{"--stdin does not apply"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newTestEnvironment(t)
			for name, script := range map[string]string{"aws": c.aws, "gcloud": c.gcloud} {
				if script != "" {
					s.writeScript(name, script)
				}
			}
			s.runShell("PATH="+filepath.Dir(getPksBinary())+":"+s.dir+"; "+c.command).
				assertFailure(c.exitCode, c.expected...)
			s.assertNoStore()
		})
	}
}

func TestBedrockIsRegisteredWithEnvironmentOrStoredKey(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startBedrock()
	s.env["AWS_BEARER_TOKEN_BEDROCK"] = "ABSK-variable-0123456789"
	s.runPks("models").assertFailure(1, "no provider is registered")
	addArgs := []string{"providers", "add", "bedrock"}
	assertContains(t, s.runPks(addArgs...).assertSuccess().stderr, "could not list its models, but was stored")
	assertEqual(t, "key", server.lastRequest().Header.Get("Authorization"), "Bearer ABSK-variable-0123456789")
	assertContains(t, s.runPks("providers", "status", "--json").stdout, `"source":"cloud"`)

	addArgs = append(addArgs, "--base-url", server.URL, "--force")
	s.runPksWithInput("ABSK-stored-0123456789\n", append(addArgs, "--stdin")...).assertSuccess()
	s.runPks("providers", "add", "bedrock", "--region", "us-west-2").assertFailure(1, "different region")
	s.runPks("providers", "add", "bedrock", "--region", " US-West-2", "--force").assertSuccess()
	assertEqual(t, "key", server.lastRequest().Header.Get("Authorization"), "Bearer ABSK-stored-0123456789")

	run := s.launchProxiedTool("bedrock")
	assertResponse(t, run.post(cloudChatPath, novaRequest), 200, "From Nova")

	server.handlePath("/inference-profiles", newAWSErrorHandler(403, "AccessDeniedException", "Invalid API Key format"))
	s.runPksWithInput("mistyped-key", append(addArgs, "--stdin")...).assertFailure(1, "rejected the key")
}

func TestBedrockListsOnDemandModelsAndInferenceProfiles(t *testing.T) {
	const arn = "arn:aws:bedrock:eu-north-1:1:application-inference-profile/abc"
	s := newTestEnvironment(t)
	server, run := s.launchBedrock()
	server.handlePath("/foundation-models", newJSONHandler(200, `{"modelSummaries":[`+
		`{"modelId":"direct","inferenceTypesSupported":["ON_DEMAND"]},`+
		`{"modelId":"provisioned","inferenceTypesSupported":["PROVISIONED"]}]}`))
	server.handlePath("/inference-profiles", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("type") != "APPLICATION" {
			server.defaultHandler(w, r)
			return
		}
		fmt.Fprintf(w, `{"inferenceProfileSummaries":[{"inferenceProfileArn":%q,"type":"APPLICATION",`+
			`"models":[{"modelArn":"arn:aws:bedrock:::foundation-model/anthropic.claude-sonnet-4-6"}]}]}`, arn)
	})
	server.handlePath("/model/"+arn+"/invoke", newJSONHandler(200, claudeResponse))
	listing := run.get("/pks/v1/models")
	assertResponse(t, listing, 200, `"direct"`, arn, `"price"`)
	assertNotContains(t, listing.body, "provisioned")
	assertResponse(t, run.post(cloudChatPath, `{"model":"`+arn+`","messages":[{"role":"user","content":"Hi"}]}`), 200)
	assertContains(t, server.lastRequest().RequestURI, "arn%3Aaws", "profile%2Fabc/invoke")
}

func TestCloudNameStoredAsCustomNameRetainsKind(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startFakeServer(newModelListHandler("gateway-model"))
	s.writeStore(storeDirectory,
		&store{Keys: map[string]keyRecord{"bedrock": {Kind: compatibleKind, BaseURL: server.URL}}})
	s.runPks("providers", "add", "bedrock", "--force", "--header", "X-Team: blue").assertSuccess()
	assertContains(t, s.runPks("models").assertSuccess().stdout, "gateway-model")
	status := s.runPks("providers", "status", "--json").stdout
	assertEqual(t, "entry count", strings.Count(status, `"name":"bedrock"`), 1)
}

func TestOnlySigningVariablesAreRemoved(t *testing.T) {
	s := newTestEnvironment(t)
	s.startBedrock()
	s.setAWSKeys()
	s.startVertex()
	s.startCompatibleProvider("m")
	s.env["COPY"] = awsSecret
	s.runPks("providers", "add", "bedrock").assertSuccess()
	for provider, expected := range map[string]string{
		"bedrock": "GOOGLE_APPLICATION_CREDENTIALS", "vertex": "AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN COPY",
		compatibleKind: "AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN COPY GOOGLE_APPLICATION_CREDENTIALS",
	} {
		env := s.launchGateway("--provider", provider).env
		names := strings.Fields("AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN COPY GOOGLE_APPLICATION_CREDENTIALS")
		names = slices.DeleteFunc(names, func(name string) bool { return env[name] == "" })
		assertEqual(t, "variables with "+provider, strings.Join(names, " "), expected)
	}
}

func TestDiscoveryReceivesNoSigningVariables(t *testing.T) {
	s := newTestEnvironment(t)
	s.startBedrock()
	s.setAWSKeys()
	s.runPks("providers", "add", "bedrock").assertSuccess()
	s.runPks("exec", s.writeScript("tool", `echo "[$AWS_SECRET_ACCESS_KEY]" > "$HOME/secret"`))
	assertEqual(t, "secret", s.readFile("secret"), "[]\n")
}

func TestRunTokenAuthorizesOnlyInferenceRequests(t *testing.T) {
	s := newTestEnvironment(t)
	bedrock, vertex := s.startBedrock(), s.startVertex()
	s.setAWSKeys()
	run := s.launchGateway("--provider", "bedrock,vertex", "--route")
	const geminiPath = "/pks/gemini/v1beta/models/vertex/gemini-x"
	for _, c := range []struct {
		path, body string
		status     int
	}{
		{path: "/model-customization-jobs", body: "{}", status: 404},
		{path: "/pks/v1/files", body: "{}", status: 404},
		{path: "/pks/providers/vertex" + vertexBasePath + "/customJobs", body: "{}", status: 404},
		{path: cloudChatPath, body: `{"model":"bedrock/..","messages":[{"role":"user","content":"Hi"}]}`, status: 400},
		{path: "/pks/v1/embeddings", body: `{"model":"bedrock/amazon.titan-embed-text-v2:0"}`, status: 400},
		{path: geminiPath + ":embedContent", body: "{}", status: 400},
		{path: geminiPath + ":generateContent", body: `{"tools":[{"retrieval":{"vertexAiSearch":{}}}]}`, status: 400},
		{path: geminiPath + ":generateContent", status: 400,
			body: `{"contents":[{"parts":[{"file_data":{"file_uri":"gs://bucket/a"}}]}]}`},
	} {
		t.Run(c.path, func(t *testing.T) { assertResponse(t, run.post(c.path, c.body), c.status) })
	}
	assertEqual(t, "requests to Bedrock", len(bedrock.getPostRequests()), 0)
	assertEqual(t, "requests to Vertex AI", len(vertex.getPostRequests()), len(vertex.getRequests("/token")))

	request := run.newRequest("POST", "/pks/providers/bedrock/v1/chat/completions?a=b", strings.NewReader(novaRequest))
	request.Header.Set("X-Amz-Target", "Other")
	assertResponse(t, sendRequest(t, request), 200, "From Nova")
	sentRequest := bedrock.lastRequest()
	assertEqual(t, "query and header", sentRequest.URL.RawQuery+sentRequest.Header.Get("X-Amz-Target"), "")
}

func TestNestedRunUsesCloudProviderAndTraceOmitsSecrets(t *testing.T) {
	s := newTestEnvironment(t)
	s.startBedrock().handlePath(novaPath+"-stream", newJSONHandler(200, converseResponse))
	s.setAWSKeys()
	const askCommand = "pks ask --model bedrock/amazon.nova-pro-v1:0 Hi"
	result := s.runShell("pks run --provider bedrock --trace trace -- " + askCommand +
		" && find trace -type f -exec cat {} +")
	assertContains(t, result.assertSuccess().stdout, "From Nova", "/converse")
	assertNotContains(t, result.stdout, awsSecret, awsSessionToken)
}

func TestBedrockErrorsAreTranslatedWithHints(t *testing.T) {
	s := newTestEnvironment(t)
	server, run := s.launchBedrock()
	for _, c := range []struct {
		name, message, expected string
		status                  int
	}{
		{name: "AccessDeniedException", message: "No access to the model", expected: "Bedrock console", status: 403},
		{name: "InvalidSignatureException", message: "Signature expired: " + awsSessionToken,
			expected: "clock", status: 403},
		{name: "ExpiredTokenException", message: "The token is expired", expected: "renew the AWS_*", status: 403},
		{name: "ValidationException", message: "Input is too long for requested model", expected: "prompt is too long",
			status: 400},
		{name: "ThrottlingException", message: "Too many tokens", expected: "rate_limit_error", status: 429},
	} {
		for model, method := range map[string]string{"claude": "invoke", "nova": "converse"} {
			t.Run(c.name+" "+model, func(t *testing.T) {
				server.handlePath("/model/"+model+"/"+method, newAWSErrorHandler(c.status, c.name, c.message))
				response := run.post(cloudClaudePath,
					`{"model":"bedrock/`+model+`","messages":[{"role":"user","content":"Hi"}]}`)
				assertResponse(t, response, c.status, `{"type":"error"`, c.expected)
				assertNotContains(t, response.body, awsSessionToken)
			})
		}
	}
}

func TestBedrockModelErrorFallsBack(t *testing.T) {
	s := newTestEnvironment(t)
	server, run := s.launchBedrock("--model", "bedrock/broken,bedrock/amazon.nova-pro-v1:0")
	server.handlePath("/model/broken/converse", newAWSErrorHandler(424, "ModelErrorException", "The model failed"))
	assertResponse(t, run.post(cloudChatPath, novaRequest), 200, "From Nova")
}

func TestCapLimitsConverseOutput(t *testing.T) {
	s := newTestEnvironment(t)
	server, run := s.launchBedrock("--max-tokens", "1100")
	assertResponse(t, run.post(cloudChatPath, novaRequest), 200, "From Nova")
	sentRequest := decodeJSON[struct{ InferenceConfig struct{ MaxTokens int } }](t, server.lastRequest().body)
	if limit := sentRequest.InferenceConfig.MaxTokens; limit == 0 || limit >= 1100 {
		t.Errorf("maxTokens is %d, expected 1 to 1099", limit)
	}
	assertResponse(t, run.post(cloudChatPath, novaRequest), 402)
}

func TestBedrockRenewsExpiredKeys(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startBedrock()
	s.setAWSKeys() // The profile takes precedence.
	s.installCLI("aws", `echo "$*" >> "$HOME/calls"; echo "{\"AccessKeyId\":\"KEY$(($(wc -l < "$HOME/calls")))\",`+
		`\"SecretAccessKey\":\"profile-secret\",\"Expiration\":\"2099-01-01T00:00:00+00:00\"}"`)
	s.runPks("providers", "add", "bedrock", "--profile", "work").assertSuccess()
	server.handlePath(novaPath, func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.Header.Get("Authorization"), "KEY3/") {
			writeJSON(w, 200, []byte(converseResponse))
		} else {
			newAWSErrorHandler(403, "ExpiredTokenException", "The token is expired")(w, r)
		}
	})
	run := s.launchGateway()
	for range 2 {
		assertResponse(t, run.post(cloudChatPath, novaRequest), 200, "From Nova")
	}
	assertEqual(t, "calls", s.readFile("calls"),
		strings.Repeat("configure export-credentials --format process --profile work\n", 3))
}

func TestBedrockClaudeRequestOmitsRejectedFieldsAndBetas(t *testing.T) {
	s := newTestEnvironment(t)
	server, run := s.launchBedrock()
	server.handlePath("/model/claude/invoke", func(w http.ResponseWriter, r *http.Request) {
		switch body, _ := io.ReadAll(r.Body); {
		case bytes.Contains(body, []byte("new-beta")):
			newAWSErrorHandler(400, "ValidationException", "invalid beta flag")(w, r)
		case bytes.Contains(body, []byte("new_field")):
			newAWSErrorHandler(400, "ValidationException", "new_field: Extra inputs are not permitted")(w, r)
		default:
			writeJSON(w, 200, []byte(claudeResponse))
		}
	})
	const body = `{"model":"bedrock/claude", "stream":false, "new_field":1, "messages": [ "\u00e9" ]}`
	for range 2 {
		request := run.newRequest("POST", cloudClaudePath+"?beta=true", strings.NewReader(body))
		request.Header.Set("Anthropic-Beta", "new-beta, effort-2025-11-24")
		assertResponse(t, sendRequest(t, request), 200, claudeResponse)
	}
	assertEqual(t, "attempts", len(server.getRequests("/model/claude/invoke")), 4)
	assertEqual(t, "body", server.lastRequest().body,
		`{"messages": [ "\u00e9" ],"anthropic_version":"bedrock-2023-05-31","anthropic_beta":["effort-2025-11-24"]}`)

	const countRequest = `{"model":"bedrock/claude","messages":[{"role":"user","content":"Hi"}]}`
	assertResponse(t, run.post(cloudClaudePath+"/count_tokens", countRequest), 200, `{"input_tokens":4}`)
	server.handlePath("/model/claude/count-tokens", newJSONHandler(200, `{"inputTokens":77}`))
	assertResponse(t, run.post(cloudClaudePath+"/count_tokens", countRequest), 200, `{"input_tokens":77}`)
	countRequestBody := decodeJSON[struct {
		Input struct{ InvokeModel struct{ Body []byte } }
	}](t, server.lastRequest().body)
	assertContains(t, string(countRequestBody.Input.InvokeModel.Body), `"max_tokens":1`, "bedrock-2023-05-31")
	assertContains(t, run.stop().stderr, "rejected the request field new_field")
}

func TestConverseRetriesWithoutStreamingIfToolStreamingIsUnsupported(t *testing.T) {
	s := newTestEnvironment(t)
	server, run := s.launchBedrock()
	server.handlePath(novaPath+"-stream",
		newAWSErrorHandler(400, "ValidationException", "This model doesn't support tool use in streaming mode."))
	body := `{"stream":true,"tools":[{"type":"function","function":{"name":"f"}}],` + novaRequest[1:]
	assertResponse(t, run.post(cloudChatPath, body), 200, "From Nova", "data: [DONE]")
}

func TestVertexRequestsUsePublisherPathsAndBodies(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startVertex()
	s.env["GOOGLE_CLOUD_QUOTA_PROJECT"] = "quota"
	run := s.launchGateway("--provider", "vertex")
	const geminiPath = "/pks/gemini/v1beta/models/vertex/gemini-x"
	for _, c := range []struct{ name, path, body, expectedPath, expectedBody string }{
		{
			name: "Gemini", path: geminiPath + ":streamGenerateContent?alt=sse&a=b",
			body:         `{"contents":[{"parts":[{"functionCall":{"id":"1","args":{"id":2,"url":"gs://a"}}}]}]}`,
			expectedPath: "/publishers/google/models/gemini-x:streamGenerateContent?alt=sse",
			expectedBody: `{"contents":[{"parts":[{"functionCall":{"args":{"id":2,"url":"gs://a"}}}],"role":"user"}]}`,
		},
		{
			name: "Gemini count", path: geminiPath + ":countTokens",
			body:         `{"generateContentRequest":{"model":"m","contents":[{"role":"user"}]}}`,
			expectedPath: "/publishers/google/models/gemini-x:countTokens",
			expectedBody: `{"contents":[{"role":"user"}]}`,
		},
		{
			name: "Claude", path: cloudClaudePath, body: `{"model":"vertex/claude-x@2025","stream":true}`,
			expectedPath: "/publishers/anthropic/models/claude-x@2025:streamRawPredict",
			expectedBody: `{"stream":true,"anthropic_version":"vertex-2023-10-16"}`,
		},
		{
			name: "Claude count", path: cloudClaudePath + "/count_tokens",
			body:         `{"model":"vertex/anthropic/claude-x"}`,
			expectedPath: "/publishers/anthropic/models/count-tokens:rawPredict",
			expectedBody: `{"model":"claude-x","anthropic_version":"vertex-2023-10-16"}`,
		},
		{
			name: "chat", path: cloudChatPath, body: `{"model":"vertex/meta/llama-maas"}`,
			expectedPath: "/endpoints/openapi/chat/completions", expectedBody: `{"model":"meta/llama-maas"}`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			assertResponse(t, run.post(c.path, c.body), 200)
			sentRequest := server.lastRequest()
			assertEqual(t, "path", sentRequest.RequestURI, vertexBasePath+c.expectedPath)
			assertEqual(t, "body", sentRequest.body, c.expectedBody)
			assertEqual(t, "quota project", sentRequest.Header.Get("X-Goog-User-Project"), "quota")
		})
	}
}

func TestVertexRenewsRejectedTokenOnce(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startVertex()
	const path = vertexBasePath + "/publishers/anthropic/models/claude:rawPredict"
	server.handlePath(path, newJSONHandler(401, `[{"error":{"code":401,"message":"Invalid token"}}]`))
	run := s.launchGateway("--provider", "vertex")
	const body = `{"model":"vertex/claude","messages":[]}`
	assertResponse(t, run.post(cloudClaudePath, body), 401, "authentication_error", "application-default login")
	requests := server.getRequests(path)
	assertEqual(t, "attempts", len(requests), 2)
	assertEqual(t, "token", requests[1].Header.Get("Authorization"), "Bearer google-token-2")

	server.handlePath(path, newJSONHandler(404, `{"error":{"code":404,"message":"Publisher Model was not found"}}`))
	assertResponse(t, run.post(cloudClaudePath, body), 404, "not_found_error", "Model Garden")
}

func TestVertexTokenErrorsIncludeHints(t *testing.T) {
	for description, hint := range map[string]string{
		"Token has been expired or revoked.":         "gcloud auth application-default login",
		"Invalid JWT: Check your iat and exp values": "synchronize the clock",
	} {
		t.Run(hint, func(t *testing.T) {
			s := newTestEnvironment(t)
			body := `{"error":"invalid_grant","error_description":"` + description + `"}`
			s.startVertex().handlePath("/token", newJSONHandler(400, body))
			s.runPks("ask", "--model", "vertex/gemini-x", "Hi").assertFailure(1, description, hint)
		})
	}
}

func TestVertexUsesGcloudForFederation(t *testing.T) {
	s := newTestEnvironment(t)
	server := s.startVertex()
	s.writeFile("adc.json", `{"type":"external_account"}`)
	delete(s.env, "GOOGLE_CLOUD_PROJECT")
	s.installCLI("gcloud", `case "$*" in "config get project") echo from-gcloud;;
		"auth application-default print-access-token") printf 'gcloud-token\r\n';; esac`)
	server.handlePath("/v1beta1/publishers/google/models", newJSONHandler(200, `{"publisherModels":[`+
		`{"name":"publishers/google/models/gemini-2.5-pro"},{"name":"publishers/google/models/gemini-embedding-001"},`+
		`{"name":"publishers/google/models/bert"}]}`))
	server.handlePath("/v1beta1/publishers/anthropic/models", newJSONHandler(200,
		`{"publisherModels":[{"name":"publishers/anthropic/models/claude-haiku-4-5","versionId":"20251001"}]}`))
	s.runPks("providers", "add", "vertex").assertSuccess()
	listing := s.runPks("models", "--json").assertSuccess().stdout
	assertContains(t, listing, "gemini-2.5-pro", "claude-haiku-4-5@20251001")
	assertNotContains(t, listing, "embedding", "bert")
	assertEqual(t, "priced models", strings.Count(listing, `"price"`), 2)
	header := server.lastRequest().Header
	assertEqual(t, "headers", header.Get("Authorization")+" "+header.Get("X-Goog-User-Project"),
		"Bearer gcloud-token from-gcloud")
}
