"""Describes a checkpoint and finds what is wrong with it, without loading it."""

from narrowbit._checkpoint.inspection.examine import Findings, examine
from narrowbit._checkpoint.inspection.layers import TOKEN_COUNTS, LayerFacts

__all__ = ["TOKEN_COUNTS", "Findings", "LayerFacts", "examine"]
