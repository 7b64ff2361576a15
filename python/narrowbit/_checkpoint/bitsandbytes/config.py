"""Reads and writes the `quantization_config` block."""

import re
from typing import Any

from narrowbit._checkpoint.bitsandbytes.tensors import stored_coding
from narrowbit._checkpoint.coding import Reading
from narrowbit._checkpoint.description import Layout
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit.ops._arguments import dtype_name

METHOD = "bitsandbytes"


def read(block: dict[str, Any]) -> Reading:
    """The block says too little to go by: each layer's tensors tell whether and how it is coded."""
    if block.get("load_in_8bit"):
        raise CheckpointError("load_in_8bit is not supported; narrowbit reads load_in_4bit")
    if (is_4bit := block.get("load_in_4bit")) is not True:
        raise CheckpointError(f"load_in_4bit is {is_4bit!r}, but needs to be true")
    return Reading(stored_coding)


def write(layout: Layout) -> dict[str, Any]:
    scheme = next(iter(layout.quantized.values()))
    return {
        "quant_method": METHOD,
        "load_in_4bit": True,
        "load_in_8bit": False,
        "_load_in_4bit": True,
        "_load_in_8bit": False,
        "bnb_4bit_quant_type": scheme.packing,
        "bnb_4bit_use_double_quant": scheme.nested,
        "bnb_4bit_compute_dtype": dtype_name(layout.dtype),
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": _skipped(layout),
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
    }


def _skipped(layout: Layout) -> list[str]:
    """transformers skips each layer whose name starts or ends with an entry. vLLM needs names."""
    quantized = [name for layer in layout.quantized for name in layer.names]

    def entry(name: str) -> str:
        # As it is, `mlp.gate` would take in `mlp.gate_proj`.
        starts = re.compile(name).match
        is_ambiguous = any(starts(other) or other.endswith(name) for other in quantized)
        return f"{prefix}{re.escape(name)}$" if is_ambiguous else name

    prefix = rf"({re.escape(layout.optional_prefix)}\.)?" if layout.optional_prefix else ""
    floats = [*layout.float_layers, *layout.float_experts]
    entries = [entry(name) for layer in floats for name in layer.names]
    if prefix:  # whoever loads a bare base model below a task head needs that head float
        roots = sorted({re.escape(name.partition(".")[0]) for name in quantized})
        entries.append(rf"(?!{prefix}({'|'.join(roots)})(\.|$)).*")
    return entries
