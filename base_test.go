package main

import "testing"

// This file tests the bounded cache.

func TestBoundedCacheEvictsOnlyUnusedKeys(t *testing.T) {
	var cache boundedCache[int, int]
	for key := range 5 * cacheGenerationSize {
		cache.put(key, key+1)
		if cache.get(0) != 1 || len(cache.current)+len(cache.previous) > 2*cacheGenerationSize {
			t.Fatalf(
				"after %d keys, the cache has %d entries and key 0 has value %d; expected a bounded size and value 1",
				key, len(cache.current)+len(cache.previous), cache.get(0))
		}
	}
	assertEqual(t, "evicted and recent values", []int{cache.get(1), cache.get(4*cacheGenerationSize + 9)},
		[]int{0, 4*cacheGenerationSize + 10})
}
