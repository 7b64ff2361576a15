"""Measures of how well a model still works."""
