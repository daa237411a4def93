package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/term"
)

// This file implements terminal input and output: prompts, messages, progress indicators and tables.

// A prompter reads from the controlling terminal, so that it does not consume the child's stdin.
type prompter struct {
	terminal *os.File
	reader   *bufio.Reader
}

// openPrompter returns a prompter, or nil if nonInteractive is set or pks is not in the foreground of a terminal.
func openPrompter(nonInteractive bool) *prompter {
	if nonInteractive || !term.IsTerminal(int(os.Stderr.Fd())) || !isForeground() {
		return nil
	}
	terminal, err := os.OpenFile(terminalPath, os.O_RDWR, 0)
	if err != nil {
		return nil
	}
	return &prompter{terminal, bufio.NewReader(terminal)}
}

var errEndOfInput = newCommandError("unexpected end of input at a prompt",
	"answer the prompt, or pass the answer as an option")

// promptUntilValid repeats question until validate accepts the answer. An empty answer selects defaultAnswer.
func (p *prompter) promptUntilValid(question, defaultAnswer string, validate func(answer string) error) error {
	if defaultAnswer != "" {
		question += " [" + defaultAnswer + "]"
	}
	for {
		os.Stderr.WriteString(sanitizeText(question) + ": ")
		line, err := p.reader.ReadString('\n')
		if err != nil {
			printStderr("")
			return errEndOfInput
		}
		answer := strings.TrimSpace(line)
		if answer == "" {
			answer = defaultAnswer
		}
		err = checkUTF8("the answer", []byte(answer))
		if err == nil {
			err = validate(answer)
		}
		if err == nil {
			return nil
		}
		printStderr("  " + err.Error())
	}
}

func (p *prompter) promptText(question, defaultAnswer string) (text string, err error) {
	err = p.promptUntilValid(question, defaultAnswer, func(answer string) error {
		text = answer
		return nil
	})
	return text, err
}

func (p *prompter) promptYesNo(question string, defaultYes bool) (confirmed bool, err error) {
	choices := " [y/N]"
	if defaultYes {
		choices = " [Y/n]"
	}
	err = p.promptUntilValid(question+choices, "", func(answer string) error {
		answer = strings.ToLower(answer)
		confirmed = answer == "y" || answer == "yes" || answer == "" && defaultYes
		if !confirmed && answer != "" && answer != "n" && answer != "no" {
			return fmt.Errorf("%q is not y or n", answer)
		}
		return nil
	})
	return confirmed, err
}

// A menuItem is a menu entry, which the user selects by number or name.
type menuItem struct{ name, detail string }

func showMenu(title string, items []menuItem) {
	rows := make([][]string, len(items))
	for i, item := range items {
		rows[i] = []string{fmt.Sprintf("  %*d) %s", len(strconv.Itoa(len(items))), i+1, item.name), item.detail}
	}
	printStderr(append([]string{title}, formatTable(rows, 0)...)...)
}

func parseMenuChoice(items []menuItem, answer string) (int, error) {
	if number, err := strconv.Atoi(answer); err == nil && number >= 1 && number <= len(items) {
		return number - 1, nil
	}
	if i := slices.IndexFunc(items, func(item menuItem) bool { return strings.EqualFold(item.name, answer) }); i >= 0 {
		return i, nil
	}
	return 0, fmt.Errorf("enter a number from 1 to %d", len(items))
}

func (p *prompter) promptChoice(title string, items []menuItem, defaultIndex int) (index int, err error) {
	showMenu(title, items)
	err = p.promptUntilValid("Choice", strconv.Itoa(defaultIndex+1), func(answer string) (err error) {
		index, err = parseMenuChoice(items, answer)
		return err
	})
	return index, err
}

// promptMultipleChoices returns the indexes of the selected items in menu order. At least one item must be selected.
func (p *prompter) promptMultipleChoices(
	title string, items []menuItem, defaultAnswer string,
) (indexes []int, err error) {
	showMenu(title, items)
	err = p.promptUntilValid("Choices (such as 1,2 or all)", defaultAnswer, func(answer string) error {
		indexes = nil
		if strings.EqualFold(answer, "all") {
			for i := range items {
				indexes = append(indexes, i)
			}
			return nil
		}
		words := strings.Fields(strings.ReplaceAll(answer, ",", " "))
		if len(words) == 0 {
			words = []string{answer}
		}
		for _, word := range words {
			index, err := parseMenuChoice(items, word)
			if err != nil {
				return err
			}
			indexes = append(indexes, index)
		}
		return nil
	})
	slices.Sort(indexes)
	return slices.Compact(indexes), err
}

// promptSecret reads a line without echo. It restores the terminal state, even after Ctrl+C.
func (p *prompter) promptSecret(question string) (string, error) {
	signals, unsubscribe := subscribeSignals()
	defer unsubscribe()
	// Raw mode is enabled before the prompt is printed, so that a key that is pasted immediately is not echoed.
	previousState, err := term.MakeRaw(int(p.terminal.Fd()))
	if err != nil {
		return "", err
	}
	os.Stderr.WriteString(sanitizeText(question) + ": ")
	readTask := startTask(p.readRawLine)
	var line string
	select {
	case <-readTask.done:
		line, err = readTask.value, readTask.err
	case receivedSignal := <-signals:
		err = interruption{receivedSignal}
	}
	term.Restore(int(p.terminal.Fd()), previousState)
	printStderr("")
	return line, err
}

func (p *prompter) readRawLine() (string, error) {
	const ctrlC, ctrlD, ctrlU, del = 3, 4, 21, 127
	var line []byte
	for {
		key, err := p.reader.ReadByte()
		switch {
		case err != nil || key == ctrlD:
			return "", errEndOfInput
		case key == ctrlC:
			return "", interruption{syscall.SIGINT}
		case key == '\r' || key == '\n':
			p.reader.Discard(p.reader.Buffered()) // The next prompt must not read the LF of a pasted CRLF.
			return string(line), nil
		case key == '\b' || key == del:
			_, size := utf8.DecodeLastRune(line)
			line = line[:len(line)-size]
		case key == ctrlU:
			line = nil
		default:
			line = append(line, key)
		}
	}
}

// stdout is reserved for the child and for command results; all other output is written to stderr. Every line is
// sanitized by these functions, so callers do not track untrusted text.

// console serializes writes to stderr, and tracks the progress line, which must be erased before a message is
// printed.
var console struct {
	sync.Mutex
	quiet         bool
	progressWidth int
}

// printStderr writes lines to stderr, even with --quiet.
func printStderr(lines ...string) {
	console.Lock()
	defer console.Unlock()
	eraseProgress()
	os.Stderr.WriteString(sanitizeLines(lines))
}

func infof(format string, args ...any) {
	if !console.quiet {
		printStderr("pks: " + fmt.Sprintf(format, args...))
	}
}

func warnf(format string, args ...any) {
	printStderr("pks: warning: " + fmt.Sprintf(format, args...))
}

func printLines(lines ...string) error {
	_, err := os.Stdout.WriteString(sanitizeLines(lines))
	return err
}

func printJSON(document []byte) error {
	_, err := os.Stdout.Write(append(document, '\n'))
	return err
}

func sanitizeLines(lines []string) string {
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(sanitizeText(line))
		text.WriteByte('\n')
	}
	return text.String()
}

// reportError prints err with its details and hints, and returns its exit code.
func reportError(err error) int {
	commandErr, ok := errors.AsType[*commandError](err)
	if !ok {
		commandErr = &commandError{exitCode: exitFailure}
	}
	lines := []string{"pks: " + err.Error()}
	for _, detail := range commandErr.details {
		lines = append(lines, strings.TrimRight("  "+detail, " "))
	}
	for _, hint := range commandErr.hints {
		lines = append(lines, "hint: "+hint)
	}
	printStderr(lines...)
	return commandErr.exitCode
}

// showProgress displays label and the elapsed time on the terminal until stop is called. It displays nothing if stop
// is called before the first tick.
func showProgress(label func() string) (stop func()) {
	columns, isTerminal := getTerminalWidth(os.Stderr)
	if !isTerminal || console.quiet {
		return func() {}
	}
	done := make(chan struct{})
	var renderer sync.WaitGroup
	renderer.Go(func() {
		startTime, ticks := time.Now(), time.Tick(400*time.Millisecond)
		for {
			select {
			case <-done:
				drawProgress("")
				return
			case <-ticks:
				line := fmt.Sprintf("%s (%.0fs)", label(), time.Since(startTime).Seconds())
				drawProgress(truncateText(sanitizeText(line), columns-1))
			}
		}
	})
	return func() {
		close(done)
		renderer.Wait()
	}
}

func showProgressLabel(label string) (stop func()) {
	return showProgress(func() string { return label })
}

func drawProgress(line string) {
	console.Lock()
	defer console.Unlock()
	eraseProgress()
	os.Stderr.WriteString(line)
	console.progressWidth = measureDisplayWidth(line)
}

// eraseProgress overwrites the progress line with spaces, which also works on terminals without escape sequences.
func eraseProgress() {
	if console.progressWidth > 0 {
		os.Stderr.WriteString("\r" + strings.Repeat(" ", console.progressWidth) + "\r")
		console.progressWidth = 0
	}
}

func getTerminalWidth(file *os.File) (columns int, isTerminal bool) {
	columns, _, err := term.GetSize(int(file.Fd()))
	if columns <= 0 {
		columns = 80 // A pseudo-terminal may have no size.
	}
	return columns, err == nil
}

// maxAlignedCellWidth limits the padding, so that one very wide cell does not widen every row.
const maxAlignedCellWidth = 100

// formatTable aligns rows, of which the first is the header. If maxWidth is positive, no line exceeds maxWidth: the
// first column wraps, because it contains names that users copy, and the other columns are truncated.
func formatTable(rows [][]string, maxWidth int) []string {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i := range row {
			row[i] = sanitizeText(row[i])
			if cell := measureDisplayWidth(row[i]); maxWidth > 0 || cell <= maxAlignedCellWidth {
				widths[i] = max(widths[i], cell)
			}
		}
	}
	gap := 2
	if maxWidth > 0 && computeTableWidth(widths, gap) > maxWidth {
		gap = 1
		shrinkColumns(widths, rows[0], maxWidth-gap*(len(widths)-1))
	}

	lines := make([]string, 0, len(rows))
	var line []byte
	for _, row := range rows {
		rest := ""
		line = line[:0]
		for i, cell := range row {
			if maxWidth > 0 && i == 0 {
				cell, rest = splitAtWidth(cell, widths[0])
			}
			if maxWidth > 0 {
				cell = truncateText(cell, widths[i])
			}
			line = append(line, cell...)
			for range max(widths[i]-measureDisplayWidth(cell), 0) + gap {
				line = append(line, ' ')
			}
		}
		lines = append(lines, string(bytes.TrimRight(line, " ")))
		for rest != "" {
			var part string
			part, rest = splitAtWidth(rest, max(widths[0]-2, 2))
			lines = append(lines, "  "+part)
		}
	}
	return lines
}

func computeTableWidth(widths []int, gap int) int {
	total := gap * (len(widths) - 1)
	for _, width := range widths {
		total += width
	}
	return total
}

// shrinkColumns reduces widths to fit availableWidth, starting with the widest column. The first column may remain
// three times as wide as the others, and headings are truncated last.
func shrinkColumns(widths []int, headings []string, availableWidth int) {
	for i := range widths {
		widths[i] = min(widths[i], max(availableWidth, 2))
	}
	weights := make([]int, len(widths))
	for computeTableWidth(widths, 0) > availableWidth {
		for i, width := range widths {
			weights[i] = width
			if i > 0 {
				weights[i] *= 3
			}
			if width > len(headings[i]) {
				weights[i] += 4 * max(availableWidth, 1)
			}
		}
		widestIndex := slices.Index(weights, slices.Max(weights))
		if widths[widestIndex] <= 2 {
			return
		}
		widths[widestIndex]--
	}
}

// printTable prints rows, fitted to the terminal width. If stdout is not a terminal, no cell is truncated.
func printTable(rows [][]string) error {
	columns, isTerminal := getTerminalWidth(os.Stdout)
	if !isTerminal {
		columns = 0
	}
	return printLines(formatTable(rows, columns)...)
}
