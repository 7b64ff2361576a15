"""The quantized layer, and the description of how it stores and multiplies."""

from torch.nn.modules.module import register_module_module_registration_hook

from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.peft_hook import on_submodule
from narrowbit._nn.schemes import SCHEMES, Scheme, get_scheme

__all__ = ["SCHEMES", "QuantizedLinear", "Scheme", "get_scheme"]

register_module_module_registration_hook(on_submodule)
