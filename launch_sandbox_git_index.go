package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// This file lists tracked files. It parses git's default index format directly, because in a large repository git
// ls-files alone would exceed the sandbox's startup latency budget.

// listIndexEntries returns the tracked files at or under names, which are relative to the root of the work tree.
func (r gitRepository) listIndexEntries(names []string) ([]string, error) {
	if entries, isParsed := readIndexEntries(r.gitDir, names); isParsed {
		return entries, nil
	}
	output, err := r.runGit("", append([]string{"ls-files", "-z", "--"}, names...)...)
	return strings.FieldsFunc(output, func(r rune) bool { return r == 0 }), err
}

// readIndexEntries reads an index of version 2 or 3 with SHA-1 object IDs. For any other index, isParsed is false.
func readIndexEntries(gitDir string, names []string) (entries []string, isParsed bool) {
	const headerSize, flagsOffset, extendedFlag, nameLengthMask = 12, 60, 0x4000, 0xfff
	const minParsedEntries = 16 // Parsing this many entries verifies the object ID length.
	gitFiles, err := readDirUnsorted(gitDir)
	isSharedIndex := func(entry fs.DirEntry) bool { return strings.HasPrefix(entry.Name(), "sharedindex.") }
	// A split index stores more entries in the shared index.
	if err != nil || slices.ContainsFunc(gitFiles, isSharedIndex) {
		return nil, false
	}
	file, err := os.OpenFile(gitDir+"/index", os.O_RDONLY|openWithoutBlocking, 0)
	if err != nil {
		return nil, errors.Is(err, fs.ErrNotExist)
	}
	defer file.Close()
	reader := bufio.NewReaderSize(file, 64<<10)
	header, err := reader.Peek(headerSize)
	if err != nil || string(header[:7]) != "DIRC\x00\x00\x00" || header[7] != 2 && header[7] != 3 {
		return nil, false
	}
	entryCount := binary.BigEndian.Uint32(header[8:])
	reader.Discard(headerSize)
	// The entries are sorted, so each entry is compared only with the names whose range can contain it.
	type nameRange struct{ name, end string }
	var ranges []nameRange
	for _, name := range slices.Sorted(slices.Values(names)) {
		ranges = append(ranges, nameRange{name: name, end: name + "0"}) // "0" is the character after "/".
	}
	for i := range entryCount {
		entry, err := reader.Peek(flagsOffset + 2)
		if err != nil {
			return nil, false
		}
		flags, nameOffset := binary.BigEndian.Uint16(entry[flagsOffset:]), flagsOffset+2
		if flags&extendedFlag != 0 {
			nameOffset += 2
		}
		nameLength := int(flags & nameLengthMask)
		entry, err = reader.Peek((nameOffset + nameLength + 8) &^ 7) // An entry is padded with 1 to 8 NULs.
		if err != nil || nameLength == 0 || bytes.IndexByte(entry[nameOffset:], 0) != nameLength {
			return nil, false
		}
		path := entry[nameOffset : nameOffset+nameLength]
		for len(ranges) > 0 && string(path) >= ranges[0].end {
			ranges = ranges[1:]
		}
		if i >= minParsedEntries && len(ranges) == 0 {
			return entries, true
		}
		for j := 0; j < len(ranges) && ranges[j].name <= string(path); j++ {
			name := ranges[j].name
			if len(path) >= len(name) && string(path[:len(name)]) == name &&
				(len(path) == len(name) || path[len(name)] == '/') {
				entries = append(entries, string(path))
			}
		}
		reader.Discard(len(entry))
	}
	return entries, true
}
