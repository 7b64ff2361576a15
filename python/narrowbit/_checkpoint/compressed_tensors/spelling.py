"""How the format spells each part of a scheme. The reader and the writer share these tables."""

from typing import Any

import torch

METHOD = "compressed-tensors"

# Each holds one byte a weight, as [N, K].
PLAIN_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")
PACKED_FORMAT = "pack-quantized"

TYPES = {torch.int8: "int", torch.float8_e4m3fn: "float"}

WEIGHTS: dict[str, dict[str, Any]] = {
    "tensor": {"strategy": "tensor", "dynamic": False},
    "channel": {"strategy": "channel", "dynamic": False},
    "block": {"strategy": "block", "dynamic": False, "block_structure": [128, 128]},
}

ACTIVATIONS: dict[str, dict[str, Any]] = {
    "token": {"strategy": "token", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
    "group": {"strategy": "group", "dynamic": True, "group_size": 128},
}

# The format has no place for GPT-2's Conv1D: its own loader would skip those layers and take their
# codes for float weights. It rejects unknown keys among a group's `weights`, so this one turns
# that silent fault into an error. Version 1 stores such a weight as [N, K], like any other.
CONV1D_KEY = "conv1d_needs_narrowbit"
CONV1D_MARK = {"version": 1}
