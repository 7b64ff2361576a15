"""MXFP4 and NVFP4 weights, in Quark's tensors."""

from typing import Any

import torch
from torch import Tensor

from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.four_bit import FourBitStorage
from narrowbit.ops import FourBitTensor


class E2M1Storage(FourBitStorage):
    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        rows, columns = self.shape
        is_nvfp4 = self.scheme.packing == "nvfp4"
        codes = torch.zeros(rows, columns // 2, dtype=torch.uint8, device=device)
        scales = codes.new_zeros(rows, columns // self.scheme.group_size)
        return {
            "weight": codes,
            "weight_scale": scales.view(torch.float8_e4m3fn) if is_nvfp4 else scales,
            "weight_scale_2": codes.new_ones(1, dtype=torch.float32) if is_nvfp4 else None,
        }

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        raise self._cannot_quantize()

    def weight(self, tensors: Tensors) -> FourBitTensor:
        assert self.scheme.packing is not None
        return FourBitTensor(
            self.scheme.packing,
            self.shape,
            tensors["weight"],
            tensors["weight_scale"],
            self.scheme.group_size,
            global_scale=tensors["weight_scale_2"],
        )
