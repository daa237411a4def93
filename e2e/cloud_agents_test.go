//go:build linux

package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/smithy-go/eventstream"
)

// This file runs real agents through a tool loop against a fake of each cloud provider, with a cap and in the
// sandbox.

// A scriptedModel calls a tool until a request contains the tool's output, and then responds with finalText.
type scriptedModel struct{ toolName, arguments string }

const toolCommand, toolOutput, finalText = "expr 1234500 + 67", "1234567", "The loop is complete."

func writeEventFrame(w io.Writer, name, payload string) {
	var headers eventstream.Headers
	headers.Set(":message-type", eventstream.StringValue("event"))
	headers.Set(":event-type", eventstream.StringValue(name))
	eventstream.NewEncoder().Encode(w, eventstream.Message{Headers: headers, Payload: []byte(payload)})
}

func (m scriptedModel) listMessagesEvents(isFinal bool) []string {
	block, delta, reason := `{"type":"text","text":""}`, `{"type":"text_delta","text":"`+finalText+`"}`, "end_turn"
	if !isFinal {
		block, reason = `{"type":"tool_use","id":"toolu_1","name":"`+m.toolName+`","input":{}}`, "tool_use"
		delta = `{"type":"input_json_delta","partial_json":` + strconv.Quote(m.arguments) + `}`
	}
	return []string{
		`{"type":"message_start","message":{"id":"msg_` + reason + `","type":"message","role":"assistant",` +
			`"model":"m","content":[],"usage":{"input_tokens":100,"output_tokens":1}}}`,
		`{"type":"content_block_start","index":0,"content_block":` + block + `}`,
		`{"type":"content_block_delta","index":0,"delta":` + delta + `}`, `{"type":"content_block_stop","index":0}`,
		`{"type":"message_delta","delta":{"stop_reason":"` + reason + `"},"usage":{"output_tokens":10}}`,
		`{"type":"message_stop"}`,
	}
}

func (m scriptedModel) writeConverseStream(w io.Writer, isFinal bool) {
	if isFinal {
		writeEventFrame(w, "contentBlockDelta", `{"delta":{"text":"`+finalText+`"}}`)
	} else {
		writeEventFrame(w, "contentBlockStart", `{"start":{"toolUse":{"toolUseId":"1","name":"`+m.toolName+`"}}}`)
		writeEventFrame(w, "contentBlockDelta", `{"delta":{"toolUse":{"input":`+strconv.Quote(m.arguments)+`}}}`)
	}
	writeEventFrame(w, "messageStop", `{"stopReason":"end_turn"}`)
	writeEventFrame(w, "metadata", `{"usage":{"inputTokens":100,"outputTokens":10}}`)
}

func (m scriptedModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	content, _ := io.ReadAll(r.Body)
	body := string(content)
	isFinal := strings.Contains(body, toolOutput)
	w.Header().Set("Content-Type", "text/event-stream")
	if strings.HasPrefix(r.URL.Path, "/model/") {
		w.Header().Set("Content-Type", "application/vnd.amazon.eventstream")
	}
	switch method := r.URL.Path[strings.LastIndexAny(r.URL.Path, "/:")+1:]; {
	case method == "token":
		io.WriteString(w, `{"access_token":"google-token"}`)
	case method == "invoke-with-response-stream" && strings.Contains(body, `"prompt-caching-scope-`):
		http.Error(w, `{"message":"invalid beta flag"}`, http.StatusBadRequest)
	case strings.Contains(body, `"context_management":`):
		http.Error(w, `{"message":"context_management: Extra inputs are not permitted"}`, http.StatusBadRequest)
	case method == "converse-stream":
		m.writeConverseStream(w, isFinal)
	case method == "invoke-with-response-stream":
		for _, event := range m.listMessagesEvents(isFinal) {
			writeEventFrame(w, "chunk", `{"bytes":"`+base64.StdEncoding.EncodeToString([]byte(event))+`"}`)
		}
	case method == "streamRawPredict":
		for _, event := range m.listMessagesEvents(isFinal) {
			fmt.Fprintf(w, "event: %s\ndata: %s\n\n", strings.Split(event, `"`)[3], event)
		}
	case method == "streamGenerateContent":
		part := `{"functionCall":{"name":"` + m.toolName + `","args":` + m.arguments + `}}`
		if isFinal {
			part = `{"text":"` + finalText + `"}`
		}
		fmt.Fprintf(w, `data: {"candidates":[{"content":{"parts":[%s]},"finishReason":"STOP"}],`+
			`"usageMetadata":{"promptTokenCount":100,"candidatesTokenCount":10}}`+"\n\n", part)
	default:
		http.Error(w, `{"message":"Denied"}`, http.StatusForbidden)
	}
}

func TestAgentsCompleteToolLoopOnEachCloud(t *testing.T) {
	for _, agent := range []struct {
		command []string
		model   scriptedModel
	}{
		{
			command: []string{"claude", "--allowedTools=Bash", "-p", "Add."},
			model:   scriptedModel{toolName: "Bash", arguments: `{"command":"` + toolCommand + `"}`},
		},
		{
			command: []string{"codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Add."},
			model:   scriptedModel{toolName: "exec_command", arguments: `{"cmd":"` + toolCommand + `"}`},
		},
	} {
		for _, model := range []string{
			"bedrock/us.anthropic.claude-sonnet-4-6", "bedrock/us.amazon.nova-pro-v1:0", "vertex/claude-sonnet-4-6",
			"vertex/gemini-2.5-pro",
		} {
			t.Run(agent.command[0]+" "+model, func(t *testing.T) {
				if _, err := exec.LookPath(agent.command[0]); err != nil {
					t.Skip(err)
				}
				s := newTestEnvironment(t)
				s.startBedrock(aws.Credentials{AccessKeyID: "AKID", SecretAccessKey: "aws-secret"},
					agent.model.ServeHTTP)
				vertexURL, credentialsPath := s.startServer(agent.model.ServeHTTP), filepath.Join(s.dir, "adc.json")
				credentials := `{"type":"authorized_user","token_uri":"` + vertexURL + `/token"}`
				requireNoError(t, os.WriteFile(credentialsPath, []byte(credentials), 0o600))
				s.setenv("PATH="+os.Getenv("PATH"), "AWS_REGION=eu-north-1", "AWS_ACCESS_KEY_ID=AKID",
					"AWS_SECRET_ACCESS_KEY=aws-secret", "GOOGLE_CLOUD_PROJECT=lab", "GOOGLE_VERTEX_BASE_URL="+vertexURL,
					"GOOGLE_APPLICATION_CREDENTIALS="+credentialsPath)
				options := []string{"run", "--no-network", "--max-cost", "5", "--model", model, "--"}
				cmd, stderr := s.newCommand(append(options, agent.command...)...)
				cmd.Dir = t.TempDir()
				if stdout, err := cmd.Output(); err != nil || !strings.Contains(string(stdout), finalText) {
					t.Fatalf("error %v, stdout %q, stderr:\n%s", err, stdout, stderr)
				}
			})
		}
	}
}
