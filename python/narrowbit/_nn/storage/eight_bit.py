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
            "group": (rows, columns // (self.scheme.group_size or 1)),
        }[self.scheme.granularity]
        zero_points = torch.zeros(scale_shape, dtype=torch.int8, device=device)
        return {
            "weight": torch.zeros(self.shape, dtype=self.scheme.dtype, device=device),
            "weight_scale": torch.ones(scale_shape, dtype=torch.float32, device=device),
            "weight_zero_point": None if self.scheme.symmetric else zero_points,
        }

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        if not self.scheme.symmetric:
            raise self._cannot_quantize()
        if self.scheme.granularity == "group":
            groups = weight.reshape(-1, self.scheme.group_size)
            codes, scales = ops.quantize_weight(groups, self.scheme.dtype)
            codes, scales = codes.view(self.shape), scales.view(self.shape[0], -1)
        else:
            codes, scales = ops.quantize_weight(weight, self.scheme.dtype, self.scheme.granularity)
        return {"weight": codes, "weight_scale": scales, **self.derived(codes)}

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if self.scheme.granularity == "group":
            codes, scales = codes.reshape(-1, self.scheme.group_size), scales.reshape(-1, 1)
        zero_points = tensors.get("weight_zero_point")
        if zero_points is not None:
            zero_points = zero_points.int().reshape(scales.shape)
        return ops.dequantize(codes, scales, dtype, zero_points=zero_points).view(self.shape)

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        return linear(
            input,
            tensors["weight"],
            tensors["weight_scale"],
            tensors["bias"],
            activations=self.scheme.activations,  # type: ignore[arg-type]  # never "tensor" here
            input_scale=tensors["input_scale"],
        )

    def kernel(self, input: Tensor, tensors: Tensors) -> str:
        return ops.linear_kernel(
            input,
            tensors["weight"],
            tensors["weight_scale"],
            tensors["bias"],
            activations=self.scheme.activations,  # type: ignore[arg-type]
            input_scale=tensors["input_scale"],
        )
