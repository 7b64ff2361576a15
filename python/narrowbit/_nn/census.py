"""Whether, and how, a model is quantized."""

from collections.abc import Iterable

from torch import nn

from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.schemes import Scheme


def layer_schemes(models: Iterable[nn.Module]) -> list[str | None]:
    modules = (module for model in models for module in model.modules())
    layers = (own for own in modules if isinstance(own, QuantizedLinear | QuantizedExperts))
    return [*map(scheme_name, layers)]


def quantized_count(models: Iterable[nn.Module]) -> int:
    return len(layer_schemes(models))


def scheme_name(module: nn.Module) -> str | None:
    """That of its first quantized layer."""
    schemes = (getattr(inner, "scheme", None) for inner in module.modules())
    return next((scheme.name for scheme in schemes if isinstance(scheme, Scheme)), None)
