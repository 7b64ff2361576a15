"""The quantized layer, and the description of how it stores and multiplies."""

from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.schemes import SCHEMES, Scheme, get_scheme

__all__ = ["SCHEMES", "QuantizedLinear", "Scheme", "get_scheme"]
