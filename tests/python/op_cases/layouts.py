"""An operand's values in other memory."""

import torch

from guarded_memory import Guarded, bits, extent
from op_cases.case import Freedom

_ALIGNMENT = 16  # bytes
FAR = 2**31  # elements


def stored_part(tensor):
    """`tensor` without the repeats along its broadcast dimensions."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.numel():
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def overwrite(target, source):
    bits(stored_part(target)).copy_(bits(stored_part(source)))


def _strides(shape, order, gaps, unit=1):
    """Each axis of `order`, innermost first, steps over those before it and over its gap."""
    strides, covered = [0] * len(shape), 1
    for axis in order:
        stride = covered + gaps()
        strides[axis] = 1 if axis == order[0] and unit > 1 else -(-stride // unit) * unit
        covered = strides[axis] * max(shape[axis], 1)
    return strides


def _aligned_rows(values, order, gaps):
    return _strides(values.shape, order, gaps, _ALIGNMENT // values.itemsize)


class Scattered:
    """An operand among guard bytes, in a random layout within its freedom.

    Without `is_wild` rows stay whole and aligned, as the fastest kernels need of every operand.
    """

    def __init__(self, operand, chance, is_wild):
        self.operand, values = operand, stored_part(operand.values)
        last, *outer = [*reversed(range(values.dim()))] or [None]
        if chance.random() < 0.4:
            chance.shuffle(outer)
        must_align = operand.freedom == Freedom.ROWS and values.is_cuda
        is_wild = is_wild and not must_align
        shift = chance.choice((0, 1, 2, 3, 4, 8) if is_wild else (0, _ALIGNMENT // values.itemsize))
        if operand.freedom == Freedom.DENSE or last is None or chance.random() < 0.3:
            strides = torch.empty(values.shape, device="meta").stride()
        elif not is_wild:
            strides = _aligned_rows(values, [last, *outer], lambda: chance.choice((0, 0, 16, 40)))
        else:
            has_whole_rows = operand.freedom == Freedom.ROWS or chance.random() < 0.5
            outer.insert(0 if has_whole_rows else chance.randint(0, len(outer)), last)
            gaps = iter(
                [0 if has_whole_rows else chance.randrange(2), *chance.choices(range(4), k=8)]
            )
            strides = _strides(values.shape, outer, lambda: next(gaps))
        self._guarded = Guarded(values, strides, shift)
        overwrite(self._guarded.tensor, values)
        self.tensor = self._guarded.tensor.expand(operand.values.shape)

    def faults(self):
        if not self._guarded.is_intact():
            yield "bytes beside it were written"
        if not (self.operand.is_output or bits(self.tensor).equal(bits(self.operand.values))):
            yield "it was changed"


def far_layouts(operand):
    """For each dimension that may have it, the values with its last index past 2^31 elements.

    The memory between them is never touched, so a CPU needs few pages.
    """
    values = stored_part(operand.values)
    free = {Freedom.ANY: values.dim(), Freedom.ROWS: values.dim() - 1, Freedom.DENSE: 0}
    # With 8-byte elements the span would be 16 GiB.
    for axis in range(free[operand.freedom] if values.itemsize <= 4 else 0):
        if values.shape[axis] < 2:
            continue
        others = [other for other in reversed(range(values.dim())) if other != axis]
        strides = _aligned_rows(values, others, lambda: 0)
        strides[axis] = -(-FAR // ((values.shape[axis] - 1) * _ALIGNMENT)) * _ALIGNMENT
        # One size for every span lets PyTorch's GPU allocator reuse the block.
        size = max(
            extent(values.shape, strides), (4 * FAR + 2**24) // values.itemsize * values.is_cuda
        )
        far = values.new_empty(size).as_strided(values.shape, strides)
        overwrite(far, values)
        yield far.expand(operand.values.shape)
        del far
