"""What vLLM and plain transformers cannot load, though the format allows it."""

from collections.abc import Iterator

import torch

from narrowbit._checkpoint.compressed_tensors import is_packed
from narrowbit._checkpoint.description import Layout
from narrowbit.ops._arguments import BLOCK_SIZE

# vLLM runs each of these sets as one layer.
_FUSED_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def warnings(layout: Layout, method: str) -> Iterator[str]:
    if needed := _vllm_obstacle(layout):
        yield f"vLLM will refuse this checkpoint: it needs {needed}"
    if not _transformers_reads_experts(layout, method):
        yield (
            "transformers alone misreads this checkpoint's experts, and may fill them at random; "
            "load it with narrowbit.load, or after narrowbit.register()"
        )


def _transformers_reads_experts(layout: Layout, method: str) -> bool:
    """It decodes experts to floats, and expects all of them in FP8 per channel, or packed alike.

    It raises for int8, fp8-block and nf4, and decodes several packed schemes as the first. Float
    experts beside integer layers are filled at random by 5.17, and raise in 5.27.
    """
    schemes = {own for layer, own in layout.quantized.items() if ".experts." in layer.names[0]}
    if method != "compressed-tensors":
        return not schemes
    if not schemes and not layout.float_experts:
        return True
    kinds = {(own.dtype, own.granularity) for own in schemes or layout.quantized.values()}
    are_packed_alike = len(schemes) == 1 and all(map(is_packed, schemes))
    return (are_packed_alike and not layout.float_experts) or kinds == {
        (torch.float8_e4m3fn, "channel")
    }


def _vllm_obstacle(layout: Layout) -> str | None:
    """What vLLM lacks to fuse the first set of projections that it cannot."""
    schemes = dict.fromkeys(layout.float_layers) | layout.quantized
    first: dict[str, object] = {}
    for layer, scheme in schemes.items():
        parent, _, name = layer.names[0].rpartition(".")
        for parts in (parts for parts in _FUSED_PROJECTIONS if name in parts):
            fused = f"{parent} ({', '.join(parts)})"
            if first.setdefault(fused, scheme) != scheme:
                return f"one scheme within {fused}"
            if scheme and scheme.granularity == "block" and layer.shape[0] % BLOCK_SIZE:
                return f"whole blocks of {BLOCK_SIZE} outputs in each part of {fused}"
    return None
