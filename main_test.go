package main

// This file tests the import list of pks, and that the manual is consistent with the command table.

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestOnlyAllowedPackagesAreImported(t *testing.T) {
	for goos, systemPackage := range map[string]string{"linux": "unix", "darwin": "unix", "windows": "windows"} {
		t.Run(goos, func(t *testing.T) {
			listCommand := exec.Command("go", "list", "-deps", "-f",
				`{{if or (not .Standard) (eq .ImportPath "flag")}}{{.ImportPath}}{{end}}`, ".")
			listCommand.Env = append(os.Environ(), "GOOS="+goos, "CGO_ENABLED=0")
			output, err := listCommand.Output()
			requireNoError(t, err)
			assertEqual(t, "packages", slices.Sorted(strings.FieldsSeq(string(output))),
				[]string{"golang.org/x/net/websocket", "golang.org/x/sys/" + systemPackage, "golang.org/x/term", "pks"})
		})
	}
}

func readPage(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	requireNoError(t, err)
	return string(text)
}

func extractCodeBlocks(page, language string) (blocks []string) {
	for _, block := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, block[1])
	}
	return blocks
}

func readManualPages(t *testing.T) map[string]string {
	paths, err := filepath.Glob("docs/*.md")
	requireNoError(t, err)
	pages := map[string]string{}
	for _, path := range append(paths, "README.md") {
		pages[path] = readPage(t, path)
	}
	return pages
}

// Most of the command lines require an account or an agent, so the test only parses them.
func TestEveryCommandLineInTheManualAndTheHelpIsValid(t *testing.T) {
	texts := readManualPages(t)
	for _, c := range listCommands() {
		texts["the help of "+c.name] = "```sh\n" + strings.Join(c.examples, "\n") + "\n```"
	}
	blockCommandPattern := regexp.MustCompile(`(?m)(?:^|[ (/])pks ([a-z][^#|>)&\n]*)`)
	inlineCommandPattern := regexp.MustCompile("`pks ([a-z]+ [^`]*--[^`]*)`")
	argumentPattern := regexp.MustCompile(`'[^']*'|"[^"]*"|[^\s'"]+`)
	placeholderPattern := regexp.MustCompile(`\[|\.\.\.|--[a-z-]+$`)
	lineCount := 0
	for name, text := range texts {
		matches := inlineCommandPattern.FindAllStringSubmatch(text, -1)
		matches = slices.DeleteFunc(matches, func(match []string) bool {
			return placeholderPattern.MatchString(match[1])
		})
		for _, block := range extractCodeBlocks(strings.ReplaceAll(text, "\\\n", " "), "(?:sh|yaml)") {
			commands := regexp.MustCompile(`(?m)(^| )# .*`).ReplaceAllString(block, "")
			matches = append(matches, blockCommandPattern.FindAllStringSubmatch(commands, -1)...)
		}
		for _, match := range matches {
			argv := argumentPattern.FindAllString(match[1], -1)
			for i := range argv {
				argv[i] = strings.Trim(argv[i], `'"`)
			}
			if _, err := parseCommandLine(argv); err != nil {
				t.Errorf("%s: pks %s: %v", name, match[1], err)
			}
			lineCount++
		}
	}
	if lineCount < 60 {
		t.Errorf("found %d command lines, expected at least 60", lineCount)
	}
}

var markdownLinkPattern = regexp.MustCompile(`\]\(([^)#]*)#?([^)]*)\)`)

// resolveLinkPath returns the path of the target of link, which occurs in the page sourcePath.
func resolveLinkPath(sourcePath string, link []string) string {
	if link[1] == "" {
		return sourcePath
	}
	return filepath.Join(filepath.Dir(sourcePath), link[1])
}

func TestManualHasNoBrokenLinks(t *testing.T) {
	pages := readManualPages(t)
	headingPattern, nonAnchorPattern := regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	for path, text := range pages {
		t.Run(path, func(t *testing.T) {
			for _, link := range markdownLinkPattern.FindAllStringSubmatch(text, -1) {
				target, exists := pages[resolveLinkPath(path, link)]
				anchors := []string{""}
				for _, title := range headingPattern.FindAllStringSubmatch(target, -1) {
					anchor := nonAnchorPattern.ReplaceAllString(strings.ToLower(title[1]), "")
					anchors = append(anchors, strings.ReplaceAll(anchor, " ", "-"))
				}
				_, err := os.Stat(resolveLinkPath(path, link))
				if !exists && err != nil || !slices.Contains(anchors, link[2]) {
					t.Errorf("the link %s is broken", link[0])
				}
			}
			if path != "README.md" {
				assertContains(t, pages["README.md"], "("+path+")")
			}
		})
	}
}

func TestCodeGuideReferencesOnlyExistingFiles(t *testing.T) {
	page := readPage(t, "docs/code.md")
	for _, file := range regexp.MustCompile("`(\\w+\\.go)`").FindAllStringSubmatch(page, -1) {
		_, err := os.Stat(file[1])
		requireNoError(t, err)
	}
}

func TestReferenceListsEveryCredentialVariable(t *testing.T) {
	assertContains(t, readPage(t, "docs/reference.md"), listAllCredentialVariables()...)
}

func TestManualDocumentsEveryCommandAndOption(t *testing.T) {
	manual := strings.Join(slices.Collect(maps.Values(readManualPages(t))), "\n")
	for _, c := range listCommands() {
		t.Run(c.name, func(t *testing.T) {
			names := []string{"pks " + c.name}
			for _, o := range c.options() {
				if o.name != "--help" {
					names = append(names, o.name)
				}
			}
			for _, name := range names {
				if !regexp.MustCompile(name + `[^a-z-]`).MatchString(manual) {
					t.Errorf("the manual does not document %s for pks %s", name, c.name)
				}
			}
		})
	}
}
