"""Towers that are torch modules: DCNv2 and user-defined ones."""
