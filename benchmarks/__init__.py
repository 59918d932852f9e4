"""Ratios measured side by side in one run. docs/benchmarks.md has the method and the current figures."""
