package main

import "bytes"

// This file implements stored responses for the Responses API. A response is stored as the comma-separated items of its
// entire conversation. Each output item is also stored separately, so that the item remains available after its
// conversation is evicted.

// storeResponseItems stores the output items of r in s. input contains the input items of the request.
func storeResponseItems(s *responseStore, input []byte, r *modelResponse) {
	conversation := [][]byte{input}
	for index := range int64(len(r.blocks)) {
		var item jsonWriter
		writeResponsesItem(&item, r, index, true)
		id := writeResponsesID(new(jsonWriter), r, index).bytes
		s.put(string(unquoteJSON(id)), item.bytes)
		conversation = append(conversation, item.bytes)
	}
	s.put(responsesIDPrefix+r.id, bytes.Join(conversation, []byte(",")))
}

func isItemReference(item jsonValue) bool {
	itemType := item.get("type")
	return itemType.equalsString("item_reference") ||
		!itemType.isSet() && !item.get("role").exists() && item.get("id").exists()
}

// expandResponsesReferences returns request with previous_response_id and item references replaced by the stored
// items. It preserves unresolved references, and returns nil if it resolves none.
func expandResponsesReferences(s *responseStore, request jsonValue) []byte {
	loadedBytes := 0
	loadItems := func(id jsonValue, isResponse bool) []byte {
		if !id.isSet() || loadedBytes > maxResponseStoreBytes ||
			bytes.HasPrefix(id.text(), []byte(responsesIDPrefix)) != isResponse {
			return nil
		}
		items := s.get(id.string())
		loadedBytes += len(items)
		return items
	}
	previousID, input := request.get("previous_response_id"), request.get("input")
	previousItems := loadItems(previousID, true)
	referencedItems := map[jsonValue][]byte{}
	for item := range input.elements() {
		if isItemReference(item) {
			referencedItems[item] = loadItems(item.get("id"), false)
		}
	}
	if loadedBytes == 0 {
		return nil
	}

	w := jsonWriter{make([]byte, 0, len(request.raw())+loadedBytes+64)}
	w.write("{")
	for member := range request.members() {
		if name := string(member.name()); name != "input" && (name != "previous_response_id" || previousItems == nil) {
			w.item("").text(member.rawKey()).write(":").raw(member.raw())
		}
	}
	w.key("input").write("[").raw(previousItems)
	for item := range input.elements() {
		if stored := referencedItems[item]; stored != nil {
			w.item("").raw(stored)
		} else {
			writeInputItem(w.item(""), item)
		}
	}
	return w.write("]}").bytes
}

// writeInputItem writes item, converting a string to a user message, because OpenAI accepts a string only as the
// entire input.
func writeInputItem(w *jsonWriter, item jsonValue) {
	if item.isString() {
		w.write(`{"role":"user","content":`).raw(item.raw()).write("}")
	} else {
		w.raw(item.raw())
	}
}

// copyResponsesInput returns the comma-separated input items of request, or nil if request sets store to false.
func copyResponsesInput(request jsonValue) []byte {
	if request.get("store").isFalse() {
		return nil
	}
	input := request.get("input")
	w := jsonWriter{make([]byte, 0, len(input.raw())+32)}
	w.write("[")
	for item := range input.elements() {
		writeInputItem(w.item(""), item)
	}
	return w.bytes[1:]
}

func rejectUnknownID(c *conversation, param string, id jsonValue) {
	c.reject(param,
		`references "`+formatExcerpt(id.string())+`", which is not stored: pks retains the last 64 MiB of responses `+
			`translated in this run, except those requested with "store":false. Send the full history instead`)
}
