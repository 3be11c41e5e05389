"""Analyses in a backtest's report: feature drift, model staleness and gradient diagnostics."""
