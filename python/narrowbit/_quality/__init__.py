"""Measures of how well a model still works."""

from narrowbit._quality.perplexity import perplexity

__all__ = ["perplexity"]
