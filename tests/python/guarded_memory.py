"""Tensors in the midst of bytes that spoil a stray read, and show a stray write."""

import torch
from torch.overrides import TorchFunctionMode

_MARGIN = 256  # bytes
_GUARD = 0xFF  # NaN as a float or an fp8 code, and -1 as an integer
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.itemsize])


def extent(shape, strides):
    """Elements from the first to just past the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Guarded:
    """A `tensor` of guard bytes, `shift` elements past an aligned address."""

    def __init__(self, like, strides, shift=0):
        margin = _MARGIN // like.itemsize
        size = (2 * margin + shift + extent(like.shape, strides)) * like.itemsize
        self._memory = torch.full((size,), _GUARD, dtype=torch.uint8, device=like.device)
        self._place = like.shape, strides, margin + shift
        self.tensor = self._memory.view(like.dtype).as_strided(*self._place)

    def is_intact(self):
        """Whether the margins and every gap between the elements are untouched."""
        memory = self._memory.view(_INTEGERS[self.tensor.itemsize]).clone()
        memory.as_strided(*self._place).fill_(-1)
        return bool((memory == -1).all())


def among_nans(tensor, shift=0):
    """A contiguous copy that spoils a read beyond either end."""
    return Guarded(tensor, tensor.contiguous().stride(), shift).tensor.copy_(tensor)


class GuardedAllocations(TorchFunctionMode):
    """Fills each new empty tensor with NaN, and checks at the end that none was overrun."""

    _EMPTY = (torch.empty, torch.empty_like, torch.Tensor.new_empty, torch.Tensor.new_empty_strided)

    def __init__(self, shift=0, expects_any=True):
        super().__init__()
        self._shift, self._expects_any, self._seen = shift, expects_any, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in self._EMPTY and function != torch.Tensor.new_zeros:
            return result
        guarded = Guarded(result, result.stride(), self._shift)
        self._seen.append(guarded)
        if function not in self._EMPTY:
            bits(guarded.tensor).zero_()
        return guarded.tensor

    def __exit__(self, error_type, *details):
        super().__exit__(error_type, *details)
        if error_type is None:
            assert self._seen or not self._expects_any, "no allocation was seen"
            assert all(map(Guarded.is_intact, self._seen)), "bytes beside an output were written"
