package main

import "testing"

// This file tests the translation of fields that are specific to the Messages API.

func TestNewerMessagesFieldsAreTranslated(t *testing.T) {
	const body = `{"thinking":{"type":"between_tools"},"messages":[{"role":"user","content":"Hi"},
		{"role":"system","content":"Expired.","clear_at":"next_user_message"},
		{"role":"system","content":"Permanent.","clear_at":"never"},
		{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f","input":{}}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"No.","status":"failed"}]},
		{"role":"system","content":[{"type":"text","text":"Current."}],"clear_at":"next_user_message"}]}`
	translated := string(mustTranslate(t, apiMessages, body, newTestUpstreamModel(apiChat, "gpt-5.5")).body)
	assertContains(t, translated, `"reasoning_effort":"none"`, "Permanent.", "Current.", `"Error: No."`)
	assertNotContains(t, translated, "Expired.")
}
