package main

import (
	"container/list"
	"sync"
)

// This file caches translated responses for clients that reference them by ID instead of resending them.

// A responseStore is an in-memory LRU cache of JSON values, keyed by ID. The zero value is an empty store, and a nil
// store is always empty.
type responseStore struct {
	mu         sync.Mutex
	byID       map[string]*list.Element
	lruList    list.List // lruList contains storedEntry values, most recently used first.
	totalBytes int
}

const maxResponseStoreBytes = 64 << 20

type storedEntry struct {
	id   string
	json []byte // json is immutable.
}

func (e storedEntry) size() int {
	const overheadBytes = 160
	return len(e.id) + cap(e.json) + overheadBytes
}

// put stores json under id, which must not be in the store already.
func (s *responseStore) put(id string, json []byte) {
	entry := storedEntry{id, json}
	if entry.size() > maxResponseStoreBytes {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID = map[string]*list.Element{}
	}
	s.byID[id] = s.lruList.PushFront(entry)
	s.totalBytes += entry.size()
	for s.totalBytes > maxResponseStoreBytes {
		oldest := s.lruList.Remove(s.lruList.Back()).(storedEntry)
		delete(s.byID, oldest.id)
		s.totalBytes -= oldest.size()
	}
}

// get returns the JSON that is stored under id, or nil if id is unknown.
func (s *responseStore) get(id string) []byte {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	element := s.byID[id]
	if element == nil {
		return nil
	}
	s.lruList.MoveToFront(element)
	return element.Value.(storedEntry).json
}

// expandReferences inlines the stored items that body references, for a request that is relayed without translation.
// It returns body unchanged if body references no stored item.
func (s *responseStore) expandReferences(client *api, body []byte) []byte {
	if client.client.expandReferences == nil || !containsEnvelope(body) {
		return body
	}
	request, _ := parseJSON(trimBOM(body))
	if expanded := client.client.expandReferences(s, request); expanded != nil {
		return expanded
	}
	return body
}
