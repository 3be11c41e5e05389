"""Readers that convert each input format to Polars tables. Register a new file format in `dispatch`."""
