"""Measurements behind docs/performance.md. See `make bench`."""
