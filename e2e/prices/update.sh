#!/bin/sh
# This script regenerates provider_prices_builtin.csv from the latest releases of its two sources.
# It requires npm and node.
set -eu
cd "$(dirname "$0")"
sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT

for package in @earendil-works/pi-ai @pydantic/genai-prices; do
	archive=$(npm pack --silent --pack-destination "$sources" "$package")
	mkdir "$sources/${package#*/}"
	tar -xzf "$sources/$archive" -C "$sources/${package#*/}" --strip-components 1
done
# genai-prices embeds its table in JavaScript. Without updatePrices, waitForUpdate returns that table offline.
node -e 'require(process.argv[1]).waitForUpdate().then(providers => console.log(JSON.stringify(providers)))' \
	"$sources/genai-prices" > "$sources/reference.json"
go run . "$sources/pi-ai/dist/providers/data" "$sources/reference.json" ../../provider_prices_builtin.csv
