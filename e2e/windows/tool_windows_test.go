package windows

// This file implements the companion tool mode of the test binary. Environment variables control this mode, because
// discovery passes no arguments.

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"time"
)

// Each of these variables contains a space-separated list of steps for executeStep.
const stepsVariable, discoveryStepsVariable = "TOOL_STEPS", "TOOL_DISCOVERY_STEPS"

const toolManifest = `{"manifestVersion": "v1", "capabilities": [{"id": "chat", "required": true, "providers": [{
	"kind": "openai-compatible", "models": [{"role": "fast"}],
	"env": {"TOOL_URL": "{proxy:endpoint}", "TOOL_TOKEN": "{proxy:token}", "TOOL_MODEL": "{model:fast}"}}]}]}`

var interrupts = make(chan os.Signal, 8)

func runTool() {
	steps := os.Getenv(stepsVariable)
	if os.Getenv("PKS_DISCOVERY") == "1" {
		steps = os.Getenv(discoveryStepsVariable)
	}
	for step := range strings.FieldsSeq(steps) {
		operation, operand, _ := strings.Cut(step, ":")
		executeStep(operation, operand)
	}
}

func executeStep(operation, operand string) {
	switch operation {
	case "manifest":
		fmt.Print(strings.ReplaceAll(toolManifest, "\n", "\r\n"))
	case "arguments": // The output format matches arguments.c.
		for _, arg := range os.Args[1:] {
			fmt.Print(arg, "\x00")
		}
	case "report":
		fmt.Println(strings.Join(os.Environ(), "\n"))
	case "print-error":
		fmt.Fprint(os.Stderr, operand, "\r\n")
	case "copy-input":
		io.Copy(os.Stdout, os.Stdin)
	case "chat":
		sendChatRequest(operand)
	case "write-pid":
		panicOnError(os.WriteFile(operand+".pid", []byte(strconv.Itoa(os.Getpid())), 0o644))
	case "spawn":
		spawnProcess("trap write-pid:grandchild sleep", nil)
	case "spawn-on-stdout":
		spawnProcess("write-pid:grandchild sleep", os.Stdout)
	case "spawn-orphan":
		panicOnError(spawnProcess("spawn", nil).Wait())
	case "trap":
		signal.Notify(interrupts, os.Interrupt)
	case "await-interrupt":
		<-interrupts
	case "sleep":
		time.Sleep(3 * testTimeout)
	case "exit":
		exitCode, err := strconv.Atoi(operand)
		panicOnError(err)
		os.Exit(exitCode)
	default:
		panic("unknown step: " + operation)
	}
}

func spawnProcess(steps string, stdout io.Writer) *exec.Cmd {
	cmd := exec.Command(testBinaryPath)
	cmd.Env, cmd.Stdout = append(os.Environ(), "PKS_DISCOVERY=", stepsVariable+"="+steps), stdout
	panicOnError(cmd.Start())
	return cmd
}

// sendChatRequest sends a chat request with the token in the environment variable tokenVariable, and prints the
// response.
func sendChatRequest(tokenVariable string) {
	body := fmt.Sprintf(`{"model": %q, "messages": [{"role": "user", "content": "good morning"}]}`,
		os.Getenv("TOOL_MODEL"))
	request, err := http.NewRequest(http.MethodPost, os.Getenv("TOOL_URL")+"/chat/completions", strings.NewReader(body))
	panicOnError(err)
	request.Header.Set("Authorization", "Bearer "+os.Getenv(tokenVariable))
	response, err := http.DefaultClient.Do(request)
	panicOnError(err)
	defer response.Body.Close()
	fmt.Println(response.Status)
	io.Copy(os.Stdout, response.Body)
}
