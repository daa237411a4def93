// Package e2e tests pks against third-party libraries and programs. It is a separate module, so that those libraries do
// not become dependencies of pks.
package e2e
