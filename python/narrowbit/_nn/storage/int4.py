"""Grouped int4 weights, in the tensors of compressed-tensors' pack-quantized format."""

from typing import Any

import torch
from torch import Tensor

from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.four_bit import FourBitStorage
from narrowbit.ops import FourBitTensor, quantize_4bit
from narrowbit.ops._arguments import ceil_div

_CODES_PER_WORD = 8
_WORD_OF_ZEROS = 0x88888888 - (1 << 32)  # each code is its value plus 8


class Int4Storage(FourBitStorage):
    codes = "weight_packed"
    scales_are_fp32 = False

    def constants(self, device: Any) -> dict[str, Tensor]:
        return {"weight_shape": torch.tensor(self.shape, device=device)}

    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        rows, columns = self.shape
        groups = columns // self.scheme.group_size

        def words(*shape: int) -> Tensor:
            return torch.full(shape, _WORD_OF_ZEROS, dtype=torch.int32, device=device)

        return {
            "weight_packed": words(rows, columns // _CODES_PER_WORD),
            "weight_scale": torch.ones(rows, groups, dtype=dtype, device=device),
            "weight_zero_point": (
                None if self.scheme.symmetric else words(ceil_div(rows, _CODES_PER_WORD), groups)
            ),
            "input_order": self._natural_order(device),
            **self.constants(device),
        }

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        if not self.scheme.symmetric:
            raise self._cannot_quantize()
        packed = quantize_4bit(weight, "int4", block_size=self.scheme.group_size, scale_dtype=dtype)
        return {
            "weight_packed": packed.codes,
            "weight_scale": packed.scales,
            "input_order": self._natural_order(weight.device),
            **self.constants(weight.device),
        }

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        weight = super().dequantize(tensors, dtype)
        return weight[:, tensors["input_order"].argsort()] if self.scheme.reordered else weight

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        # An input of another width is left for the operation to refuse.
        if self.scheme.reordered and input.shape[-1:] == self.shape[1:]:
            input = input.index_select(-1, tensors["input_order"])
        return super().linear(input, tensors)

    def weight(self, tensors: Tensors) -> FourBitTensor:
        return FourBitTensor(
            "int4",
            self.shape,
            tensors["weight_packed"],
            tensors["weight_scale"],
            self.scheme.group_size,
            tensors["weight_zero_point"],
        )

    def _natural_order(self, device: Any) -> Tensor | None:
        """Column i of the codes meets column `input_order[i]` of the input."""
        if not self.scheme.reordered:
            return None
        return torch.arange(self.shape[1], dtype=torch.int32, device=device)
