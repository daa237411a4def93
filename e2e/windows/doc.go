// Package windows tests the Windows build of pks. Run the tests with "go test" on Windows, or with the under-wine
// script on Linux.
package windows
