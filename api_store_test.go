package main

import (
	"fmt"
	"strings"
	"testing"
)

// This file tests the response store and the expansion of references to stored responses.

func TestResponseStoreEvictsLeastRecentlyUsedEntry(t *testing.T) {
	var s responseStore
	fullSizeValue := make([]byte, maxResponseStoreBytes)
	thirdSizeValue := fullSizeValue[: maxResponseStoreBytes/3 : maxResponseStoreBytes/3]
	s.put("a", thirdSizeValue)
	s.put("b", thirdSizeValue)
	s.get("a")
	s.put("c", thirdSizeValue)
	s.put("d", fullSizeValue)
	assertEqual(t, "retained entries",
		[]bool{s.get("a") != nil, s.get("b") != nil, s.get("c") != nil, s.get("d") != nil},
		[]bool{true, false, true, false})
}

// sendResponsesRequest translates body for a chat provider that responds with responseText. It returns a summary of the
// upstream request or of the error, and the translated response.
func sendResponsesRequest(t *testing.T, s *responseStore, body, responseText string) (string, jsonValue) {
	t.Helper()
	request := clientRequest{api: apiResponses, body: []byte(body), store: s}
	translated, apiErr := translateRequest(request, newTestUpstreamModel(apiChat, ""))
	if apiErr != nil {
		return formatTestError(apiErr), jsonValue{}
	}
	upstreamBody := `{"choices":[{"message":{"content":"` + responseText + `"}}]}`
	actual, _ := translateTestResponse(translated, strings.NewReader(upstreamBody))
	response, _ := parseJSON([]byte(actual))
	return summarizeRequest(t, apiChat, string(translated.body)), response
}

func buildChainedRequest(previousResponse jsonValue, input string) string {
	return fmt.Sprintf(`{"previous_response_id":%s,"input":%s}`, previousResponse.get("id").raw(), input)
}

func TestUnstoredResponseCannotBeReferenced(t *testing.T) {
	var s responseStore
	_, response := sendResponsesRequest(t, &s, `{"input":"0","store":false}`, "Z")
	assertEqual(t, "size with store=false", s.totalBytes, 0)
	summary, _ := sendResponsesRequest(t, &s, buildChainedRequest(response, `"1"`), "")
	assertContains(t, summary, "400 previous_response_id")
}

func TestStoredResponseReferencesAreExpanded(t *testing.T) {
	var s responseStore
	_, firstResponse := sendResponsesRequest(t, &s, `{"instructions":"Once.","input":"1"}`, "A")
	secondRequest := buildChainedRequest(firstResponse, `[{"role":"user","content":"2"}]`)
	_, secondResponse := sendResponsesRequest(t, &s, secondRequest, "B")

	t.Run("chained responses", func(t *testing.T) {
		summary, _ := sendResponsesRequest(t, &s, buildChainedRequest(secondResponse, `"3"`), "C")
		assertContains(t, summary, "user: 1\nassistant: A\nuser: 2\nassistant: B\nuser: 3")
		assertNotContains(t, summary, "Once.")
	})
	t.Run("item reference", func(t *testing.T) {
		itemID := secondResponse.get("output").firstChild().get("id").raw()
		body := fmt.Sprintf(`{"input":["4",{"type":"item_reference","id":%s},"5"]}`, itemID)
		summary, _ := sendResponsesRequest(t, &s, body, "D")
		assertContains(t, summary, "user: 4\nassistant: B\nuser: 5")
	})
	t.Run("unknown item", func(t *testing.T) {
		summary, _ := sendResponsesRequest(t, &s, `{"input":[{"type":"item_reference","id":"msg_1"}]}`, "")
		assertContains(t, summary, "400 item_reference")
	})
	t.Run("provider of the same API", func(t *testing.T) {
		relayed := string(s.expandReferences(apiResponses, []byte(buildChainedRequest(firstResponse, `"2"`))))
		assertContains(t, summarizeRequest(t, apiResponses, relayed), "user: 1\nassistant: A\nuser: 2")
	})
}
