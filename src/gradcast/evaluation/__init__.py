"""Metrics, significance tests and the schema of `results.json`: pure functions of arrays and summaries."""
