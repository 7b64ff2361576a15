"""Fused blocks for diffusers' transformers."""

from torch import nn

from narrowbit._optimize.report import Report


def optimize(model: nn.Module) -> Report:
    return Report()
