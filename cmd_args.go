package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// This file implements the command-line parser and its suggestions for mistyped commands and options.

// An invocation is a parsed command line.
type invocation struct {
	settings
	command          *command
	specifiedOptions []string // long names of the options that were specified
	args             []string // operands, followed by the arguments after --
}

func (call *invocation) hasOption(option string) bool {
	return slices.Contains(call.specifiedOptions, option)
}

// checkMutuallyExclusive returns a usage error if more than one of options was specified.
func (call *invocation) checkMutuallyExclusive(options ...string) error {
	specified := slices.DeleteFunc(slices.Clone(options), func(option string) bool { return !call.hasOption(option) })
	if len(specified) > 1 {
		return newUsageError(specified[0]+" and "+specified[1]+" cannot be used together", call.command.helpHint())
	}
	return nil
}

// openPrompter returns a prompter, or nil if --yes was specified or no terminal is available.
func (call *invocation) openPrompter() *prompter { return openPrompter(call.yes) }

func parseCommandLine(argv []string) (*invocation, error) {
	if len(argv) == 0 {
		return nil, newMissingCommandError("", formatShortHelp())
	}
	switch {
	case argv[0] == "--version":
		argv = slices.Concat([]string{"version"}, argv[1:])
	case isHelp(argv[0]):
		argv = slices.Concat([]string{"help"}, argv[1:])
	}
	if c := findCommand(argv); c != nil {
		return scanArguments(c, argv[len(strings.Fields(c.name)):])
	}
	if group := findCommandGroup(argv); len(group) > 0 && slices.ContainsFunc(argv, isHelp) {
		return newHelpInvocation(strings.Join(group, " ")), nil
	}
	return nil, newUnknownCommandError("pks ", argv)
}

func isHelp(arg string) bool { return arg == "--help" || arg == "-h" }

// listSubcommands returns the words that can follow group, such as "entra app". For an empty group it returns the
// first words of all commands.
func listSubcommands(group ...string) (subcommands []string) {
	for _, c := range listCommands() {
		if words := strings.Fields(c.name); len(words) > len(group) && slices.Equal(words[:len(group)], group) {
			subcommands = append(subcommands, words[len(group)])
		}
	}
	return removeDuplicates(subcommands)
}

// findCommandGroup returns the longest prefix of argv that names a command group.
func findCommandGroup(argv []string) []string {
	length := 0
	for length < len(argv) && len(listSubcommands(argv[:length+1]...)) > 0 {
		length++
	}
	return argv[:length]
}

func newHelpInvocation(name string) *invocation {
	return &invocation{command: findCommand([]string{"help"}), args: strings.Fields(name)}
}

// A scanner parses a list of arguments into an invocation.
type scanner struct {
	*invocation
	options optionList // the command's options, bound to the invocation's settings
	argv    []string
	index   int
}

func scanArguments(c *command, args []string) (*invocation, error) {
	call := &invocation{settings: newDefaultSettings(), command: c}
	s := scanner{invocation: call, options: bindCommandOptions(c, &call.settings), argv: args}
	var firstErr error // Parsing continues after an error, because a later --help takes precedence.
	for ; s.index < len(args) && args[s.index] != "--"; s.index++ {
		if isOption(args[s.index]) {
			firstErr = cmp.Or(firstErr, s.parseOption())
		} else if c.layout == optionsFirst {
			break
		} else {
			s.args = append(s.args, args[s.index])
		}
	}
	if call.help {
		return newHelpInvocation(c.name), nil
	}
	if err := cmp.Or(firstErr, s.parseOperands()); err != nil {
		return nil, err
	}
	if err := s.parseEnvOptions(); err != nil {
		return nil, newUsageError(optionsVariable+": "+err.Error(), "correct or unset "+optionsVariable)
	}
	for _, options := range mutuallyExclusiveOptions {
		if err := call.checkMutuallyExclusive(options...); err != nil {
			return nil, err
		}
	}
	return call, nil
}

// optionsVariable is the environment variable that sets default options for the commands in envOptionCommands.
const optionsVariable = "PKS_OPTIONS"

var envOptionCommands = []string{"exec", "run", "serve", "ask"}

// parseEnvOptions applies the options in PKS_OPTIONS. It runs after the command line is parsed, because command-line
// options take precedence.
func (s *scanner) parseEnvOptions() error {
	text := os.Getenv(optionsVariable)
	if text == "" || !slices.Contains(envOptionCommands, s.command.name) {
		return nil
	}
	os.Unsetenv(optionsVariable) // A nested pks process must not reapply the options.
	envArgs, err := splitShellWords(trimInput(text))
	if err != nil {
		return err
	}
	fromCommandLine := *s.invocation
	allowedOptions := buildOptionTable(new(settings)).filter(func(o *option) bool {
		return slices.ContainsFunc(o.commands, func(name string) bool {
			return slices.Contains(envOptionCommands, name)
		})
	})
	envScanner := scanner{invocation: s.invocation, options: s.options, argv: envArgs}
	for ; envScanner.index < len(envArgs); envScanner.index++ {
		startIndex := envScanner.index
		name, _, _ := strings.Cut(envArgs[startIndex], "=")
		o := allowedOptions.find(name)
		if o == nil {
			return fmt.Errorf("unknown option %q for exec, run, serve or ask", formatExcerpt(name))
		}
		value, err := envScanner.parseValue(o)
		if commandOption := s.options.find(name); err == nil && commandOption != nil &&
			!fromCommandLine.overridesEnvOption(commandOption, value) {
			s.child.envOptions = append(s.child.envOptions, envArgs[startIndex:envScanner.index+1]...)
			err = envScanner.setOption(commandOption, value)
		}
		if err != nil {
			return err
		}
	}
	if !fromCommandLine.hasOption("--context") && s.gateway.modelRules == nil && getenv(modelVariable) == "" {
		s.gateway.contextLength = 0 // --context from PKS_OPTIONS applies only to runs that specify a model.
	}
	return nil
}

// splitShellWords splits line into words, and handles quotes, backslashes and comments as a POSIX shell does. It
// performs no expansion.
func splitShellWords(line string) (words []string, err error) {
	var word []byte // nil between words
	var quote byte
	for i := 0; i < len(line); i++ {
		c := line[i]
		isEscape := c == '\\' && os.PathSeparator != '\\' && i+1 < len(line) && quote != '\''
		switch {
		case isEscape && line[i+1] == '\n':
			i++
		case isEscape && (quote == 0 || strings.IndexByte("\"\\$`", line[i+1]) >= 0):
			i++
			word = append(word, line[i])
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
			word = append(word, c)
		case c == '"' || c == '\'':
			quote, word = c, append([]byte{}, word...)
		case c == '#' && word == nil:
			comment, _, _ := strings.Cut(line[i:], "\n")
			i += len(comment)
		case strings.IndexByte(" \t\r\n", c) < 0:
			word = append(word, c)
		case word != nil:
			words, word = append(words, string(word)), nil
		}
	}
	if quote != 0 {
		return nil, fmt.Errorf("unterminated %c quote", quote)
	}
	if word != nil {
		words = append(words, string(word))
	}
	return words, nil
}

// overridesEnvOption reports whether the command line takes precedence over option o with value from PKS_OPTIONS.
func (call *invocation) overridesEnvOption(o *option, value string) bool {
	isDefaultRule := func(rule string) bool { return !strings.Contains(rule, "=") }
	switch o.name {
	case "--model", "--provider": // These options have a different meaning in pks exec.
		if call.command.name == "exec" || call.gateway.echo {
			return true
		}
		if o.name == "--model" {
			return isDefaultRule(value) && slices.ContainsFunc(call.gateway.modelRules, isDefaultRule)
		}
	}
	for _, options := range mutuallyExclusiveOptions {
		if slices.Contains(options, o.name) && slices.ContainsFunc(options, call.hasOption) {
			return true
		}
	}
	return call.hasOption(o.name) && !o.repeatable
}

func isOption(arg string) bool { return len(arg) > 1 && arg[0] == '-' }

func isNumber(arg string) bool {
	_, err := strconv.Atoi(arg)
	return err == nil
}

func (s *scanner) parseOption() error {
	name, _, _ := strings.Cut(s.argv[s.index], "=")
	o := s.options.find(name)
	if s.command.layout == optionsAroundTool && len(s.args) > 0 && (o == nil || !o.allowedAfterTool) {
		return s.newMisplacedOptionError(name, o)
	}
	if o == nil {
		return s.newUnknownOptionError(name)
	}
	value, err := s.parseValue(o)
	if err != nil {
		return err
	}
	return s.setOption(o, value)
}

func (s *scanner) parseValue(o *option) (string, error) {
	name, value, hasInlineValue := strings.Cut(s.argv[s.index], "=")
	if o.valueName == "" && hasInlineValue {
		return "", newUsageError(name+" does not accept a value", s.formatCorrection(name))
	}
	if o.valueName != "" {
		if !hasInlineValue && s.index+1 < len(s.argv) && (!isOption(s.argv[s.index+1]) || isNumber(s.argv[s.index+1])) {
			s.index++
			value = s.argv[s.index]
		}
		value = strings.TrimSpace(value)
		if value == "" || o.completer == completeList && len(splitList(value)) == 0 {
			return "", newUsageError(fmt.Sprintf("%s requires a value, as in %s %s", name, o.name, o.valueName),
				s.command.helpHint())
		}
	}
	return value, nil
}

func (s *scanner) setOption(o *option, value string) error {
	if o.completer == completePath {
		value = expandHome(value) // A file name need not be valid UTF-8.
	} else if err := checkUTF8("the value of "+o.name, []byte(value)); err != nil {
		return newUsageError(err.Error(), s.command.helpHint())
	}
	s.specifiedOptions = append(s.specifiedOptions, o.name)
	err := o.set(value)
	if _, isFailure := errors.AsType[*commandError](err); err == nil || isFailure {
		return err
	}
	return newUsageError(fmt.Sprintf("invalid value for %s: %v", o.name, err), s.command.helpHint())
}

// parseOperands appends the arguments after the options to s.args, and validates the operand count.
func (s *scanner) parseOperands() error {
	c, rest := s.command, s.argv[s.index:]
	if len(rest) > 0 && rest[0] == "--" {
		rest = rest[1:]
	}
	if c.layout == optionsAroundTool && len(s.args) == 0 && len(rest) > 0 {
		correctedCommand := s.formatCommandLine(s.argv[:s.index], rest[:1], prependSeparator(rest[1:]))
		return newUsageError("EXECUTABLE must precede --", correctedCommand)
	}
	s.args = append(s.args, rest...)
	switch {
	case s.options.acceptsKey() && len(s.args) > len(strings.Fields(c.operands)):
		return newUsageError(
			"too many arguments; a key is not accepted as an argument, because arguments are visible to other users",
			strings.TrimSpace("pks "+c.name+" "+c.operands), c.helpHint())
	case c.operands == "" && len(s.args) > 0:
		message := fmt.Sprintf("pks %s accepts no arguments, but received %q", c.name, s.args[0])
		return newUsageError(message, c.helpHint())
	case c.operands == "" || c.operandsOptional:
		return nil
	case len(s.args) == 0 || s.args[0] == "":
		return newUsageError("an argument is missing: "+c.formatUsage(), c.helpHint())
	case c.layout == optionsAnywhere && len(s.args) > 1:
		return newUsageError("too many arguments: "+c.formatUsage(), c.helpHint())
	}
	return nil
}

// The following functions build usage errors whose hints suggest a corrected command line.

func newMissingCommandError(group string, details []string) error {
	return &commandError{
		exitCode: exitUsage, message: "a command is missing", details: details, hints: []string{formatGroupHint(group)},
	}
}

func formatGroupHint(group string) string { return strings.TrimSpace("pks help " + group) }

// newUnknownCommandError returns a usage error that suggests the most similar command. The suggested command line
// starts with prefix.
func newUnknownCommandError(prefix string, argv []string) error {
	groupLength := len(findCommandGroup(argv))
	group := strings.Join(argv[:groupLength], " ")
	help := formatGroupHint(group)
	if groupLength == len(argv) {
		return newMissingCommandError(group, formatCommandList(newGroupFilter(group)))
	}
	if isOption(argv[groupLength]) {
		name, _, _ := strings.Cut(argv[groupLength], "=")
		return newUsageError(fmt.Sprintf("a command must precede the option %s", name), help)
	}
	message := fmt.Sprintf("unknown command %q", strings.Join(argv[:groupLength+1], " "))
	name, rest := findNearestCommand(argv)
	c := findCommand(name)
	provider := canonicalizeProviderName(argv[0])
	switch {
	case c == nil && groupLength == 0 && formatRegistrationHint(provider) != "":
		return newUsageError(message, "pks providers add "+provider)
	case groupLength == 0 && slices.Contains(listPresetNames(), argv[0]):
		return newUsageError(message+"; use pks run to launch an agent", "pks help run")
	case len(name) == groupLength && groupLength > 0:
		return &commandError{
			exitCode: exitUsage, message: message, details: formatCommandList(newGroupFilter(group)),
			hints: []string{help},
		}
	case len(name) == 0:
		return newUsageError(message, help)
	case c == nil:
		rest = nil
	case c.layout != optionsAnywhere:
		// The hint omits the arguments: if the suggestion is incorrect, a pasted hint would execute the next
		// argument.
		return newUsageError(message+"; the most similar command is pks "+c.name, c.helpHint())
	case c.options().acceptsKey():
		rest = slices.DeleteFunc(slices.Clone(rest), func(word string) bool {
			return formatRegistrationHint(word) == ""
		})
	}
	return newUsageError(message, prefix+joinShellArguments(slices.Concat(name, rest)...))
}

// findNearestCommand corrects typos in the leading words of argv. It returns the corrected words and the remaining
// arguments.
func findNearestCommand(argv []string) (name, rest []string) {
	for _, c := range listCommands() {
		// An exact subcommand match takes precedence over typo correction: "pks status" suggests "pks providers
		// status".
		if words := strings.Fields(c.name); len(words) == 2 && words[1] == argv[0] {
			return words, argv[1:]
		}
	}
	for _, word := range argv {
		match, isSimilar := findClosestMatch(word, listSubcommands(name...))
		if !isSimilar {
			break
		}
		name = append(name, match)
	}
	return name, argv[len(name):]
}

func (s *scanner) newUnknownOptionError(name string) error {
	var names []string
	for _, o := range s.options {
		names = append(names, o.name)
	}
	hint := s.command.helpHint()
	if match, isSimilar := findClosestMatch(name, names); isSimilar {
		hint = s.formatCorrection(match + strings.TrimPrefix(s.argv[s.index], name))
	}
	return newUsageError(fmt.Sprintf("unknown option %s for pks %s", name, s.command.name), hint)
}

// newMisplacedOptionError returns the usage error for an option after EXECUTABLE. Its first hint passes the option to
// the tool. If pksOption is not nil, a second hint passes the option to pks.
func (s *scanner) newMisplacedOptionError(name string, pksOption *option) error {
	endIndex := len(s.argv)
	if i := slices.Index(s.argv[s.index:], "--"); i >= 0 {
		endIndex = s.index + i
	}
	var pksArgs, toolArgs []string
	for i := s.index; i < endIndex; {
		o, nextIndex := s.peekOption(i, endIndex)
		if o != nil && o.allowedAfterTool {
			pksArgs = append(pksArgs, s.argv[i:nextIndex]...)
		} else {
			toolArgs = append(toolArgs, s.argv[i:nextIndex]...)
		}
		i = nextIndex
	}
	toolArgs = append(toolArgs, s.argv[min(endIndex+1, len(s.argv)):]...)
	toolHint := s.formatCommandLine(s.argv[:s.index], pksArgs, prependSeparator(toolArgs))
	if pksOption == nil {
		return newUsageError("unknown option "+name+" for pks exec; specify the tool's options after --", toolHint)
	}
	_, nextIndex := s.peekOption(s.index, endIndex)
	pksHint := s.formatCommandLine(s.argv[s.index:nextIndex], s.argv[:s.index], s.argv[nextIndex:])
	message := name + " must follow -- to apply to the tool, or precede EXECUTABLE to apply to pks"
	return newUsageError(message, toolHint, pksHint)
}

// peekOption returns the option at index i, or nil, and the index of the argument after the option and its value.
func (s *scanner) peekOption(i, endIndex int) (*option, int) {
	name, _, hasInlineValue := strings.Cut(s.argv[i], "=")
	if !isOption(name) {
		return nil, i + 1
	}
	o := s.options.find(name)
	if o != nil && o.valueName != "" && !hasInlineValue && i+1 < endIndex {
		return o, i + 2
	}
	return o, i + 1
}

func prependSeparator(args []string) []string {
	if len(args) == 0 {
		return nil
	}
	return slices.Concat([]string{"--"}, args)
}

// formatCorrection returns the command line with the current argument replaced by arg.
func (s *scanner) formatCorrection(arg string) string {
	if s.options.acceptsKey() {
		name, _, _ := strings.Cut(arg, "=")
		return s.formatCommandLine([]string{name}) + " ..."
	}
	return s.formatCommandLine(s.argv[:s.index], []string{arg}, s.argv[s.index+1:])
}

func (s *scanner) formatCommandLine(parts ...[]string) string {
	return "pks " + s.command.name + " " + joinShellArguments(slices.Concat(parts...)...)
}
