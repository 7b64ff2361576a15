"""NF4 and FP4 weights, in bitsandbytes' bytes. Its names hold dots, which a parameter's cannot."""

from typing import Any

import torch
from torch import Tensor

from narrowbit._nn.schemes import Scheme
from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.four_bit import FourBitStorage
from narrowbit.ops import FourBitTensor, quantize_4bit, table_4bit
from narrowbit.ops._arguments import ceil_div
from narrowbit.ops._four_bit import NESTED_BLOCK_SIZE, NESTED_CODES


class TableStorage(FourBitStorage):
    def __init__(self, scheme: Scheme, shape: tuple[int, int]) -> None:
        super().__init__(scheme, shape)
        assert scheme.packing is not None
        self._format = scheme.packing

    def constants(self, device: Any) -> dict[str, Tensor]:
        return {"weight_table": table_4bit(self._format, device)}

    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        size, nested = self.shape[0] * self.shape[1], self.scheme.nested
        blocks = ceil_div(size, self.scheme.group_size)
        codes = torch.zeros(ceil_div(size, 2), 1, dtype=torch.uint8, device=device)

        def nested_floats(count: int) -> Tensor | None:
            return codes.new_zeros(count, dtype=torch.float32) if nested else None

        return {
            "weight": codes,
            "weight_scale": codes.new_zeros(blocks, dtype=torch.uint8 if nested else torch.float32),
            "weight_nested_table": nested_floats(NESTED_CODES),
            "weight_nested_scale": nested_floats(ceil_div(blocks, NESTED_BLOCK_SIZE)),
            "weight_nested_offset": nested_floats(1),
            **self.constants(codes.device),
        }

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        packed = quantize_4bit(
            weight, self._format, block_size=self.scheme.group_size, nested=self.scheme.nested
        )
        offset = packed.nested_offset
        return {
            "weight": packed.codes,
            "weight_scale": packed.scales,
            "weight_nested_table": packed.nested_table,
            "weight_nested_scale": packed.nested_scales,
            "weight_nested_offset": None if offset is None else offset.reshape(1),
            **self.constants(weight.device),
        }

    def weight(self, tensors: Tensors) -> FourBitTensor:
        return FourBitTensor(
            self._format,
            self.shape,
            tensors["weight"],
            tensors["weight_scale"],
            self.scheme.group_size,
            nested_table=tensors["weight_nested_table"],
            nested_scales=tensors["weight_nested_scale"],
            nested_offset=tensors["weight_nested_offset"],
        )
