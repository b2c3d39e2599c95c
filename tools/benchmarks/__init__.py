"""The suites behind `tools/benchmark`."""
