"""What the 4-bit storages share: their tensors make up one `FourBitTensor`."""

from abc import abstractmethod

import torch
from torch import Tensor

from narrowbit._nn.storage.base import Storage, Tensors
from narrowbit.ops import FourBitTensor, dequantize_4bit, linear_4bit, linear_4bit_kernel


class FourBitStorage(Storage):
    @abstractmethod
    def weight(self, tensors: Tensors) -> FourBitTensor: ...

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return dequantize_4bit(self.weight(tensors), dtype)

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        return linear_4bit(input, self.weight(tensors), tensors["bias"])

    def kernel(self, input: Tensor, tensors: Tensors) -> str:
        return linear_4bit_kernel(input, self.weight(tensors))
