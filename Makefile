VERSION ?= $(or $(shell git describe --tags --always --dirty 2>/dev/null),devel)
PLATFORMS = linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64 windows-arm64
MAX_BINARY_BYTES = 14000000
STATICCHECK = honnef.co/go/tools/cmd/staticcheck@v0.8.2

# The binary contains no path, build ID or C library, so the build is reproducible.
BUILD = CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w -buildid= -X main.release=$(VERSION)'
SOURCES = pks-$(VERSION)-src

.PHONY: pks test lint bench prices dist dist-src

pks:
	$(BUILD) .

test:
	go test -race -count=1 ./...
	cd e2e && go test -race -count=1 ./...

lint:
	unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "run gofmt on: $$unformatted" >&2; exit 1; }
	tools=$$(mktemp -d) && trap 'rm -rf "$$tools"' EXIT && GOBIN=$$tools go install $(STATICCHECK) && \
	for module in . e2e; do for os in linux darwin windows; do \
		(cd $$module && GOOS=$$os go vet ./... && GOOS=$$os $$tools/staticcheck ./...) || exit 1; \
	done; done

bench:
	go mod download && cd e2e && go mod download
	cd e2e && BASELINE=$(abspath $(BASELINE)) unshare -rn sh -c 'ip link set lo up && go run ./bench $(ONLY)'

# This target updates provider_prices_builtin.csv and reports differences between its two sources. It requires npm.
prices:
	e2e/prices/update.sh

dist:
	mkdir -p dist
	rm -f dist/pks-*-amd64* dist/pks-*-arm64*
	for platform in $(PLATFORMS); do \
		export GOOS=$${platform%-*} GOARCH=$${platform#*-}; \
		binary=dist/pks-$(VERSION)-$$platform$$(go env GOEXE); \
		$(BUILD) -o $$binary . || exit 1; \
		test $$(wc -c < $$binary) -le $(MAX_BINARY_BYTES) || { echo "$$binary exceeds $(MAX_BINARY_BYTES) bytes" >&2; exit 1; }; \
	done
	cd dist && sha256sum pks-*-amd64* pks-*-arm64* > SHA256SUMS

# The archive is not a Git repository, so this target writes the version into its sources.
dist-src:
	rm -rf dist/$(SOURCES)
	mkdir -p dist/$(SOURCES)
	git ls-files -z | tar --null -T - -cf - | tar -xf - -C dist/$(SOURCES)
	cd dist/$(SOURCES) && go mod vendor && \
		sed -i 's|^var release = ""|var release = "$(VERSION)"|' base.go && \
		sed -i '1s|.*|VERSION ?= $(VERSION)|' Makefile
	tar -C dist --sort=name --mtime=@$$(git log -1 --format=%ct) --owner=0 --group=0 --numeric-owner --mode=go=rX,u+rw \
		-cf - $(SOURCES) | gzip -n > dist/$(SOURCES).tar.gz
	rm -rf dist/$(SOURCES)
