"""Transitions as tables: CSV, Parquet, data frames and arrays."""
