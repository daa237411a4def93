package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// This file loads the prices of a run and looks up the price of a model.

// meterPrices contains the run's price files, which pks serve replaces when they change.
type meterPrices struct {
	loadInitial func() *priceList
	current     atomic.Pointer[priceCache] // current is nil until the first lookup.
	fileInfos   [2]fs.FileInfo             // fileInfos are the file versions that reloadPrices last read.
	hasPolled   bool
}

// A priceCache contains the results of lookups in list.
type priceCache struct {
	list     *priceList
	byTarget boundedCache[target, *price] // A nil value caches the absence of a price.
}

func (p *meterPrices) getCache() *priceCache {
	if p.current.Load() == nil {
		p.current.CompareAndSwap(nil, &priceCache{list: p.loadInitial()})
	}
	return p.current.Load()
}

func (p *meterPrices) getList() *priceList { return p.getCache().list }

// loadPrices shares one price list between m and c. An observed run reads the price file lazily, on the first price
// lookup.
func (m *meter) loadPrices(c *catalog) error {
	m.prices.loadInitial, c.getPrices = c.getPrices, m.prices.getList
	if m.pricesPath == "" && (!m.isMetered() || m.isReplay) {
		return nil
	}
	list, err := loadPrices(m.pricesPath)
	showsCost := m.logPath != "" || m.printsUsage || m.pricesPath != "" || m.maxSpend.cost > 0 || m.budget.isSet()
	if err != nil && !showsCost {
		warnf("the ledger records this run's costs without the custom prices: %v", err)
		list, err = &priceList{}, nil
	}
	m.prices.current.Store(&priceCache{list: list})
	return err
}

// reloadPrices reads the price files again if either file has changed. It must not be called concurrently.
func (m *meter) reloadPrices() {
	p := &m.prices
	directory, _ := findStoreDir()
	isFirstPoll := !p.hasPolled // A file may have changed since the launch.
	hasChanged := isFirstPoll
	for i, path := range []string{m.pricesPath, filepath.Join(directory, pricesFileName)} {
		info, _ := os.Stat(path)
		if info != nil && !info.Mode().IsRegular() { // A pipe can be read only once.
			return
		}
		hasChanged = hasChanged || !isSameFileVersion(p.fileInfos[i], info)
		p.fileInfos[i] = info
	}
	if p.hasPolled = true; !hasChanged {
		return
	}
	list, err := loadPrices(m.pricesPath)
	if err != nil {
		go warnf("cannot reload the price files: %s", formatErrorWithHints(err)) // Writing to stderr may block.
		return
	}
	list.usedBuiltIn.Store(p.getList().usedBuiltIn.Load())
	p.current.Store(&priceCache{list: list})
}

// isSameFileVersion reports whether a and b describe the same unmodified file, or are both nil.
func isSameFileVersion(a, b fs.FileInfo) bool {
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.ModTime().Equal(b.ModTime()) && a.Size() == b.Size()
}

// findPrice returns the price of t without waiting for a model listing.
func (m *meter) findPrice(c *catalog, t target) price {
	if t.entry == nil {
		t.entry = c.findCache(t.provider.name).findCachedModel(t.id)
	}
	cache := m.prices.getCache()
	if cached := cache.byTarget.get(t); cached != nil {
		return *cached
	}
	rates := cache.list.findPrice(t.provider, t.id, t.entry)
	// On a model server, the price depends on model details that are fetched later.
	if len(t.id) <= maxModelNameLength && t.provider.findModelServer() == nil {
		cache.byTarget.put(t, &rates)
	}
	return rates
}

// mayBeFree reports whether t is exempt from the budget or has a zero price. If t.id is "", it reports whether any
// model of t.provider is known to meet that condition.
func (m *meter) mayBeFree(c *catalog, t target) bool {
	p := t.provider
	if !isRecordedInLedger(p) || m.findPrice(c, t).isFree() {
		return true
	}
	if t.id != "" {
		return false
	}
	ids := slices.Clone(p.declaredModels)
	for _, file := range m.prices.getList().files {
		for key, rates := range file {
			// A key without a provider prefix may be the name of a model at any provider.
			if id := strings.TrimPrefix(key, p.name+"/"); rates.isFree() && (id != key || !strings.Contains(id, "/")) {
				ids = append(ids, id)
			}
		}
	}
	return slices.ContainsFunc(ids, func(id string) bool {
		return m.findPrice(c, target{provider: p, id: id}).isFree()
	})
}

// requiresListing reports whether a request must wait for the provider's listing, either to map a deployment to its
// model or because a cost cap requires the provider's price.
func (m *meter) requiresListing(t target) bool {
	return t.entry == nil && m.isMetered() && (t.provider.kind.hasDeployments || m.getCostCapOption(t.provider) != "")
}

func formatMissingPrice(option string, t target) string {
	return fmt.Sprintf("%s requires a price for %q at %s, but none is defined", option, formatExcerpt(t.id),
		t.provider.name)
}

func (m *meter) formatMissingPriceHint(t target) string {
	return m.prices.getList().formatMissingPriceHint(t.provider, t.id)
}

// A listingPrefetcher fetches the listings that map deployments to models in the background, so that an observed
// request is priced by its base model without being delayed.
type listingPrefetcher struct {
	mu      sync.Mutex
	tasks   map[*provider]*task[*listing]
	waiters sync.WaitGroup
	cancel  context.CancelFunc // cancel is nil until the first task starts.
	ctx     context.Context
	closing chan struct{}
}

// listingDelay prevents a listing from competing with the run's first request for a credential and a connection.
const listingDelay = time.Second

// prefetch returns the task that fetches the listing for t, or nil if the price of t does not depend on it.
func (l *listingPrefetcher) prefetchListing(c *catalog, t target) *task[*listing] {
	if t.entry != nil || !t.provider.kind.hasDeployments {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tasks == nil {
		l.tasks = map[*provider]*task[*listing]{}
		l.ctx, l.cancel = context.WithCancel(context.Background())
		l.closing = make(chan struct{})
	}
	if l.tasks[t.provider] == nil {
		cache := c.findCache(t.provider.name)
		l.tasks[t.provider] = startTask(func() (*listing, error) {
			select {
			case <-time.After(listingDelay):
			case <-l.closing:
			}
			return cache.getListing(l.ctx), nil
		})
	}
	return l.tasks[t.provider]
}

// scheduleSettlement calls settle in the background once pending has ended.
func (l *listingPrefetcher) scheduleSettlement(pending *task[*listing], settle func(usageReport), usage usageReport) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiters.Go(func() {
		pending.wait(l.ctx)
		settle(usage)
	})
}

// close waits for the callbacks registered with scheduleSettlement. After exitTimeout, the callbacks run without their
// listings.
func (l *listingPrefetcher) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cancel != nil && !isClosed(l.closing) {
		close(l.closing)
		defer time.AfterFunc(exitTimeout, l.cancel).Stop()
		l.waiters.Wait()
	}
}
