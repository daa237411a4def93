package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io"
	"strconv"
)

// This file encodes the sandbox's stored records and the messages of its init process as JSON. A path, an argument or
// a variable may contain invalid UTF-8, which JSON cannot represent, so each string is encoded as a Go string literal.

// writeSandboxMessage writes value to w, followed by a newline.
func writeSandboxMessage[T any](w io.Writer, value T) error {
	quoteString := json.MarshalToFunc(func(encoder *jsontext.Encoder, text string) error {
		return encoder.WriteToken(jsontext.String(strconv.Quote(text)))
	})
	encoded, err := json.Marshal(value, json.WithMarshalers(quoteString), json.OmitZeroStructFields(true))
	if err == nil {
		_, err = w.Write(append(encoded, '\n'))
	}
	return err
}

// readSandboxMessage decodes the next value that writeSandboxMessage wrote.
func readSandboxMessage[T any](decoder *jsontext.Decoder, value *T) error {
	unquoteString := json.UnmarshalFromFunc(func(decoder *jsontext.Decoder, text *string) error {
		token, err := decoder.ReadToken()
		if err == nil {
			*text, err = strconv.Unquote(token.String())
		}
		return err
	})
	return json.UnmarshalDecode(decoder, value, json.WithUnmarshalers(unquoteString))
}
