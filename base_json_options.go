package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
)

// This file defines the options that pks uses with encoding/json/v2.

// lenientJSON accepts duplicate names and invalid UTF-8, which encoding/json/v2 rejects by default. Names remain
// case-sensitive, so every struct field requires a tag.
var lenientJSON = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
