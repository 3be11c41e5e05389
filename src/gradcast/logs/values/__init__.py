"""Converts feature values to their canonical form, so that a value has one meaning in every format and dtype."""

from gradcast.logs.values.canonical import canonicalize_table

__all__ = ["canonicalize_table"]
