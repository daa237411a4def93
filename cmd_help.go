package main

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
)

// This file generates help text and shell completion scripts from the command and option tables.

// A section is the heading under which help lists a command or an option.
type section string

const (
	sectionCommands  section = "Commands"
	sectionProviders section = "Providers"
	sectionAzure     section = "Azure"
	sectionOther     section = "Other"

	sectionModels           section = "Providers and models"
	sectionSpending         section = "Spending"
	sectionSandbox          section = "Sandbox"
	sectionProviderSettings section = "Provider"
	sectionKey              section = "API key"
)

// formatHelpBlock returns an empty line, the heading title, and the indented lines.
func formatHelpBlock(title section, lines []string) []string {
	return append([]string{"", string(title) + ":"}, indentLines(lines)...)
}

// formatShortHelp returns the help that pks prints when it has no arguments.
func formatShortHelp() []string {
	return append(formatCommandList(func(c *command) bool { return c.isBasic }), formatBasicExamples()...)
}

func formatBasicExamples() []string {
	return formatHelpBlock("Examples", []string{
		"pks ask --echo hello",
		"pks providers add openrouter",
		"pks run --model ollama/qwen3-coder -- claude",
	})
}

func runHelpCommand(call *invocation) error {
	if len(call.args) == 0 {
		return printLines(formatHelpOverview()...)
	}
	if len(call.args) == 1 && normalizeName(call.args[0]) == agentsTopic {
		return printLines(formatAgentsHelp()...)
	}
	if c := findCommand(call.args); c != nil {
		return printLines(c.formatHelp()...)
	}
	if len(listSubcommands(call.args...)) == 0 {
		return newUnknownCommandError("pks help ", call.args)
	}
	group := strings.Join(call.args, " ")
	lines := append([]string{"Commands:"}, indentLines(formatCommandList(newGroupFilter(group)))...)
	return printLines(append(lines, "", "pks help "+group+" COMMAND shows a command's options.")...)
}

func formatHelpOverview() []string {
	lines := []string{"pks runs any tool on any AI model without exposing your API keys to it."}
	// A single table aligns all sections.
	commandLines := indentLines(formatCommandList(func(c *command) bool { return !c.isAlias }))
	var currentSection section
	for i, c := range slices.DeleteFunc(listCommands(), func(c *command) bool { return c.isAlias }) {
		if c.section != currentSection {
			currentSection = c.section
			lines = append(lines, formatHelpBlock(currentSection, nil)...)
		}
		lines = append(lines, commandLines[i])
	}
	lines = append(lines, formatBasicExamples()...)
	return append(lines, "", "pks help COMMAND shows a command's options, and pks help agents lists the coding agents.")
}

const agentsTopic = "agents"

func formatAgentsHelp() []string {
	var rows [][]string
	for _, p := range buildAllPresets() {
		rows = append(rows, []string{p.name, p.title, p.npmPackage, p.mechanism})
	}
	return slices.Concat(
		[]string{
			"pks run applies a preset to each of these coding agents, which routes its requests through pks.",
			"A shim on PATH also applies the preset when a script starts the agent. No agent file is modified.",
			"An agent that would bypass pks is not launched; --no-preset launches it without a preset.",
		},
		formatHelpBlock("Presets", formatTable(rows, 0)),
		formatHelpBlock("Examples", []string{
			"pks run --model ollama/qwen3-coder -- opencode",
			"pks run --max-cost 5 -- ./nightly.sh",
			"pks run --preset codex -- ./my-codex",
			"pks run --dry-run --model ollama/qwen3-coder -- pi",
		}))
}

func formatCommandList(isListed func(*command) bool) []string {
	var rows [][]string
	for _, c := range listCommands() {
		if isListed(c) {
			rows = append(rows, []string{c.name, c.summary})
		}
	}
	return formatTable(rows, 0)
}

// newGroupFilter returns a predicate that matches the commands in group, or all commands if group is "".
func newGroupFilter(group string) func(*command) bool {
	return func(c *command) bool { return group == "" || strings.HasPrefix(c.name, group+" ") }
}

func (c *command) formatUsage() string {
	options := ""
	if len(c.options()) > 1 { // Every command has --help.
		options = " [options]"
	}
	return strings.TrimSpace("pks " + c.name + options + " " + c.operands)
}

func (c *command) formatHelp() []string {
	lines := []string{"Usage: " + c.formatUsage(), "", c.summary + "."}
	if c.description != "" {
		lines = append(lines, strings.Split(c.description, "\n")...)
	}
	if len(c.examples) > 0 {
		lines = append(lines, formatHelpBlock("Examples", c.examples)...)
	}
	isMainOption := func(o *option) bool { return slices.Contains(c.mainOptions, o.name) }
	if len(c.mainOptions) > 0 {
		lines = append(lines, formatHelpBlock("Common options", c.options().filter(isMainOption).formatTable())...)
	}
	lines = append(lines, c.options().filter(func(o *option) bool { return !isMainOption(o) }).formatHelp()...)
	if strings.Contains(strings.Join(lines, " "), "KIND") {
		lines = append(lines, "", "Kinds: "+strings.Join(listKindNames(), ", "))
	}
	return lines
}

// formatHelp returns the help lines of the options. It groups a long list by section.
func (l optionList) formatHelp() (lines []string) {
	const maxUngroupedOptions = 9
	var sections []section
	for _, o := range l {
		if o.section != "" && !slices.Contains(sections, o.section) {
			sections = append(sections, o.section)
		}
	}
	if len(l) <= maxUngroupedOptions || len(sections) == 0 {
		return formatHelpBlock("Options", l.formatTable())
	}
	for _, title := range append(sections, "") {
		options := l.filter(func(o *option) bool { return o.section == title })
		lines = append(lines, formatHelpBlock(cmp.Or(title, "Other options"), options.formatTable())...)
	}
	return lines
}

func (l optionList) formatTable() []string {
	var rows [][]string
	for _, o := range l {
		names, help := "    "+o.name, o.help
		if o.short != "" {
			names = o.short + ", " + o.name
		}
		if o.repeatable && o.completer != completeList {
			help += "; repeatable"
		}
		rows = append(rows, []string{strings.TrimRight(names+" "+o.valueName, " "), help})
	}
	return formatTable(rows, 0)
}

func runVersionCommand(*invocation) error {
	return printLines("pks " + getVersion() + " " + runtime.GOOS + "/" + runtime.GOARCH)
}

// The completion scripts are generated from the command table. Each script removes the options and their values from
// the words before the cursor, and matches the remaining words against the completion rules.

func getCompletionGenerators() map[string]func() string {
	return map[string]func() string{
		"bash": generateBashCompletion, "zsh": generateZshCompletion, "fish": generateFishCompletion,
	}
}

func listShellNames() []string { return slices.Sorted(maps.Keys(getCompletionGenerators())) }

func runCompletionCommand(call *invocation) error {
	generateScript := getCompletionGenerators()[normalizeName(call.args[0])]
	if generateScript == nil {
		hint := "pks completion " + strings.Join(listShellNames(), "|")
		return newUsageError(fmt.Sprintf("unsupported shell %q", call.args[0]), hint)
	}
	_, err := os.Stdout.WriteString(generateScript())
	return err
}

// A completer identifies how a shell completes a value. The generated scripts compare against these strings.
type completer string

const (
	completeWord    completer = "choices"
	completeList    completer = "list"  // comma-separated words
	completePath    completer = "files" // a path, in which the scanner expands ~
	completeProgram completer = "programs"
)

// A completionRule lists the completions for one position on the command line.
type completionRule struct {
	pattern   string // the preceding words, each followed by a space; * matches any text
	options   optionList
	completer completer
	choices   []string
}

// buildCompletionRules returns all completion rules in matching order.
func buildCompletionRules() []completionRule {
	rules := buildGroupCompletionRules()
	for _, c := range listCommands() {
		prefix, options := c.name+" ", c.options()
		switch c.layout {
		case optionsAnywhere:
			if c.choices != nil {
				rules = append(rules, completionRule{prefix, options, completeWord, c.choices()})
			}
			rules = append(rules, completionRule{prefix + "*", options, completeWord, nil})
		case optionsAroundTool:
			trailingOptions := options.filter(func(o *option) bool { return o.allowedAfterTool })
			rules = append(rules,
				completionRule{prefix, options, completeProgram, nil},
				completionRule{prefix + "*-- *", nil, completePath, nil},
				completionRule{prefix + "*", trailingOptions, completePath, nil})
		case optionsFirst:
			rules = append(rules,
				completionRule{prefix, options, completeProgram, nil},
				completionRule{prefix + "-- ", nil, completeProgram, nil},
				completionRule{prefix + "*", nil, completePath, nil})
		}
	}
	return rules
}

// buildGroupCompletionRules returns the completion rules for the subcommands of group and of its nested groups.
func buildGroupCompletionRules(group ...string) []completionRule {
	words := listSubcommands(group...)
	if len(words) == 0 {
		return nil
	}
	pattern := strings.TrimLeft(strings.Join(group, " ")+" ", " ")
	commonOptions := buildOptionTable(new(settings)).filter(func(o *option) bool { return o.commands == nil })
	topics := words
	if len(group) == 0 {
		topics = append(slices.Clip(words), agentsTopic)
	}
	rules := []completionRule{
		{pattern, commonOptions, completeWord, words}, {"help " + pattern, nil, completeWord, topics},
	}
	for _, word := range words {
		rules = append(rules, buildGroupCompletionRules(slices.Concat(group, []string{word})...)...)
	}
	return rules
}

// listValueOptions returns the options that accept a value, with list options first. The bash and zsh scripts match
// an option by name only, and list completion also applies to a single value.
func listValueOptions() optionList {
	options := buildOptionTable(new(settings))
	listOptions := options.filter(func(o *option) bool { return o.completer == completeList })
	return append(listOptions,
		options.filter(func(o *option) bool { return o.valueName != "" && o.completer != completeList })...)
}

func (o *option) getValueCompleter() (completer, []string) {
	switch {
	case o.completer == completePath:
		return completePath, nil
	case o.choices == nil:
		return completeWord, nil
	}
	return cmp.Or(o.completer, completeWord), o.choices()
}

// joinOptionNames returns the long and short names of options, separated by spaces.
func joinOptionNames(options ...*option) string {
	var names []string
	for _, o := range options {
		names = append(names, strings.TrimSpace(o.name+" "+o.short))
	}
	return strings.Join(names, " ")
}

// generateBourneLookup returns the definition of _pks_lookup for bash and zsh. Its arguments are the words after
// "pks", up to the word at the cursor. It sets $completer and $choices, and sets $prefix to the leading part of that
// word that completion must preserve, such as "--only=openai,".
func generateBourneLookup() string {
	var positionCases, valueCases strings.Builder
	for _, p := range buildCompletionRules() {
		pattern := strings.ReplaceAll("'"+p.pattern+"'", "*", "'*'")
		fmt.Fprintf(&positionCases, "    %s) names='%s' completer=%s choices='%s' ;;\n",
			pattern, joinOptionNames(p.options...), p.completer, strings.Join(p.choices, " "))
	}
	for _, o := range listValueOptions() {
		completer, choices := o.getValueCompleter()
		fmt.Fprintf(&valueCases, "    %s) completer=%s choices='%s' ;;\n",
			strings.ReplaceAll(joinOptionNames(o), " ", "|"), completer, strings.Join(choices, " "))
	}
	return `_pks_value() {
  case $1 in
` + valueCases.String() + `    *) return 1 ;;
  esac
}
_pks_lookup() {
  local position= pending= names=
  while (( $# > 1 )); do
    if [[ $1 == -?* && $1 != -- ]]; then _pks_value "$1" && pending=$1 || pending=
    elif [[ -n $pending && $1 != -- ]]; then pending=
    else position+="$1 " pending=
    fi
    shift
  done
  case $position in
` + positionCases.String() + `    *) completer=choices choices= ;;
  esac
  if [[ $1 == -*=* ]]; then pending=${1%%=*} prefix=${1%%=*}=; fi
  if [[ -n $pending && " $names " == *" $pending "* ]]; then _pks_value "$pending"
  elif [[ -n $names && $1 == -* || $completer == choices && -z $choices ]]; then completer=choices choices=$names prefix=
  fi
  if [[ $completer == list && $1 == *,* ]]; then prefix=${1%,*},; fi
}
`
}

func generateBashCompletion() string {
	return generateBourneLookup() + `_pks() {
  local completer= choices= prefix= line=${COMP_LINE:0:COMP_POINT} words=('') fragment IFS=$' \t\n'
  # Bash also splits at = and :, so this loop rejoins adjacent fragments.
  for fragment in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ $line == [[:space:]]* ]]; then words+=(''); line=${line#"${line%%[![:space:]]*}"}; fi
    words[${#words[@]}-1]+=${line:0:${#fragment}}
    line=${line:${#fragment}}
  done
  _pks_lookup "${words[@]:1}"
  local word=${words[${#words[@]}-1]}
  COMPREPLY=() # With an empty COMPREPLY, bash completes files. Bash 3 has no compopt to disable that.
  case $completer in
    files) ;;
    programs) [[ $2 == */* ]] || { IFS=$'\n'; COMPREPLY=($(compgen -c -- "$2")); } ;;
    *) compopt +o default 2>/dev/null
       # A completion replaces $2, which may start before the end of $prefix.
       COMPREPLY=($(compgen -P "${prefix:${#word}-${#2}}" -W "$choices" -- "${word#"$prefix"}")) ;;
  esac
}
complete -o default -F _pks pks
`
}

func generateZshCompletion() string {
	return "#compdef pks\n" + generateBourneLookup() + `_pks() {
  local completer= choices= prefix=
  _pks_lookup "${(@)words[2,CURRENT-1]}" "$PREFIX"
  compset -p ${#prefix}
  case $completer in
    files) _files ;;
    programs) _command_names -e || _files ;;
    *) compadd -- ${=choices} ;;
  esac
}
if [[ ${funcstack[1]} == _pks ]]; then
  _pks "$@" # This file was found on $fpath.
else
  (( ${+functions[compdef]} )) || { autoload -Uz compinit && compinit }
  compdef _pks pks
fi
`
}

func generateFishCompletion() string {
	var positionCases, rules strings.Builder
	for ruleIndex, p := range buildCompletionRules() {
		fmt.Fprintf(&positionCases, "    case '%s'; test $argv[1] = %d\n", p.pattern, ruleIndex)
		rule := fmt.Sprintf("complete -c pks -n '__pks_matches_rule %d'", ruleIndex)
		if p.completer != completeWord {
			fmt.Fprintln(&rules, rule, formatFishArguments(p.completer, nil))
		}
		for _, choice := range p.choices {
			summary := ""
			if c := findCommand(strings.Fields(p.pattern + choice)); c != nil && c.name == p.pattern+choice {
				summary = c.summary
			}
			fmt.Fprintln(&rules, rule, "-a", choice, "-d", quoteFishString(summary))
		}
		for _, o := range p.options {
			fmt.Fprintf(&rules, "%s -l %s -d %s", rule, o.name[2:], quoteFishString(o.help))
			if o.short != "" {
				rules.WriteString(" -s " + o.short[1:])
			}
			if o.valueName != "" {
				rules.WriteString(" -r " + formatFishArguments(o.getValueCompleter()))
			}
			rules.WriteString("\n")
		}
	}
	return `function __pks_matches_rule
  set -l position ''
  set -l pending
  for word in (commandline -opc)[2..-1]
    if test "$word" != --; and string match -qr -- '^-.' $word
      set pending $word
    else
      if test "$word" = --; or not contains -- "$pending" ` + joinOptionNames(listValueOptions()...) + `
        set position "$position$word "
      end
      set pending
    end
  end
  switch $position
` + positionCases.String() + `    case '*'; false
  end
end
function __pks_print_list_prefix
  commandline -ct | string replace -ra '^-[^=]*=|[^,]*$' ''
end
complete -c pks -f
` + rules.String()
}

func formatFishArguments(c completer, choices []string) string {
	switch c {
	case completePath:
		return "-F"
	case completeProgram:
		return "-a '(__fish_complete_command)'"
	case completeList:
		return "-f -a '(__pks_print_list_prefix){" + strings.Join(choices, ",") + "}'"
	}
	return "-f -a '" + strings.Join(choices, " ") + "'"
}

func quoteFishString(text string) string {
	return "'" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(text) + "'"
}
