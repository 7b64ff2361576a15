"""8-bit weights in groups that no kernel takes: small, or with zero points."""

import logging

import torch
from torch import Tensor

from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.eight_bit import EightBitStorage

_KERNEL = "dequantize, then PyTorch's matmul"
_log = logging.getLogger("narrowbit")


class DecodingStorage(EightBitStorage):
    """A float weight exists for the length of each call."""

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        if not torch.compiler.is_compiling():
            shapes = list(input.shape), list(self.shape)
            _log.debug("linear %s x %s: %s", *shapes, _KERNEL)
        weight, bias = self.dequantize(tensors, input.dtype), tensors["bias"]
        bias = None if bias is None else bias.to(input.dtype)
        return torch.nn.functional.linear(input, weight, bias).to(input.dtype)  # despite autocast

    def kernel(self, input: Tensor, tensors: Tensors) -> str:
        return _KERNEL
