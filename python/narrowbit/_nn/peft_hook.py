"""Notices when PEFT wraps a quantized layer, without importing PEFT.

PEFT keeps no registry of layer types, and takes any `nn.Linear` for one with a float weight that
it may change in place. But each of its wrappers starts by adopting the layer as a submodule.
"""

import sys

from torch import nn

from narrowbit._nn.linear import QuantizedLinear


def on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if sys.modules.get("peft") is None or child is None:
        return
    if name == "base_layer" and isinstance(_innermost(child), QuantizedLinear):
        from narrowbit._nn.lora import take_over

        take_over(parent)
    is_trained_whole = name == "original_module" and type(parent).__module__.startswith("peft.")
    if is_trained_whole and any(isinstance(inner, QuantizedLinear) for inner in child.modules()):
        raise ValueError(
            f"modules_to_save names a {type(child).__name__} with quantized weights, which "
            "cannot be trained; name it in `skip` when you quantize"
        )


def _innermost(layer: nn.Module) -> nn.Module:
    """A second method wraps the first one's wrapper, and still reaches through to the weight."""
    inner = layer._modules.get("base_layer")
    return layer if inner is None else _innermost(inner)
