package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"
)

// This file tests the JSON parser and the extraction of error messages.

func FuzzJSONDocument(f *testing.F) {
	for _, seed := range []string{
		`{"a": [1, -2.5e3, true, null, {}], "b\"": "\u00e6\ud83c\udf28\ud800\n\/"}`,
		`"a\u000a \t"`,
		`[1,]`,
		"\"\x01\"",
		`01`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		v, err := parseJSON(source)
		_, isSyntaxError := err.(jsonSyntaxError)
		if (err == nil || isSyntaxError) && (err == nil) != json.Valid(source) {
			t.Fatalf("%q: %v", source, err)
		}
		if err != nil || !utf8.Valid(source) {
			return
		}
		var compact bytes.Buffer
		json.Compact(&compact, source)
		assertEqual(t, "compact", string(v.compact()), compact.String())
		assertEqual(t, "quoted", decodeJSON[string](t, string(new(jsonWriter).writeQuoted(source).bytes)),
			string(source))
		if v.isString() {
			decoded := decodeJSON[string](t, string(source))
			assertEqual(t, "decoded string", v.string(), decoded)
			assertEqual(t, "blank", v.text().isBlank(), strings.TrimSpace(decoded) == "")
		}
	})
}

func TestJSONKeysAreUnescapedAndLastDuplicateApplies(t *testing.T) {
	for _, object := range []string{
		`{"maxTokens":1,"maxTokens":900}`,
		`{"maxTokens":1,"m\u0061xTokens":900}`,
		`{"m\u0061xTokens":900,"a\"":1}`,
	} {
		t.Run(object, func(t *testing.T) {
			v, err := parseJSON([]byte(object))
			requireNoError(t, err)
			assertEqual(t, "maxTokens", []int64{v.get("maxTokens").int(), v.getAnyCase("maxTokens").int()},
				[]int64{900, 900})
		})
	}
}

func TestErrorMessageIsExtractedFromVendorFormats(t *testing.T) {
	for _, body := range []string{
		`{"error":{"message":"No."}}`,
		` [{"error":{"message":"No."}}]`,
		`{"Message":"No."}`,
		`{"error":"Other","message":"No."}`,
		"\ufeff" + `{"error":"No."}`,
		"No.\n",
	} {
		t.Run(body, func(t *testing.T) {
			assertEqual(t, "message", extractErrorMessage([]byte(body)), "No.")
		})
	}
}
