"""int8 and fp8 weights, in the tensors of compressed-tensors' unpacked formats."""

from typing import Any

import torch
from torch import Tensor

from narrowbit import ops
from narrowbit._nn.storage.base import Storage, Tensors
from narrowbit.ops import linear
from narrowbit.ops._arguments import BLOCK_SIZE, ceil_div


class EightBitStorage(Storage):
    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        rows, columns = self.shape
        scale_shape = {
            "tensor": (1,),
            "channel": (rows, 1),
            "block": (ceil_div(rows, BLOCK_SIZE), ceil_div(columns, BLOCK_SIZE)),
        }[self.scheme.granularity]
        return {
            "weight": torch.zeros(self.shape, dtype=self.scheme.dtype, device=device),
            "weight_scale": torch.ones(scale_shape, dtype=torch.float32, device=device),
        }

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        assert self.scheme.granularity != "group"
        codes, scales = ops.quantize_weight(weight, self.scheme.dtype, self.scheme.granularity)
        return {"weight": codes, "weight_scale": scales}

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return ops.dequantize(tensors["weight"], tensors["weight_scale"], dtype)

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        return linear(
            input,
            tensors["weight"],
            tensors["weight_scale"],
            tensors["bias"],
            activations=self.scheme.activations,
            input_scale=tensors["input_scale"],
        )
