"""Whether, and how, a model is quantized."""

from collections.abc import Iterable

from torch import nn

from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.schemes import Scheme


def quantized_count(models: Iterable[nn.Module]) -> int:
    modules = (module for model in models for module in model.modules())
    return sum(isinstance(module, QuantizedLinear | QuantizedExperts) for module in modules)


def scheme_name(module: nn.Module) -> str | None:
    """That of its first quantized layer."""
    schemes = (getattr(inner, "scheme", None) for inner in module.modules())
    return next((scheme.name for scheme in schemes if isinstance(scheme, Scheme)), None)
