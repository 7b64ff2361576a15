"""axolotl's dequantizer of bitsandbytes weights. docs/migrating.md lists the differences."""

from typing import Any

from torch import Tensor

from narrowbit.compat import _packed
from narrowbit.compat._quant_state import QuantState

__all__ = ["dequantize"]


def dequantize(W: Tensor, quant_state: Any = None, out: Tensor | None = None) -> Tensor:  # noqa: N803
    """Returns the floats on the device of `W`, transposed if `W` is [1, n]; `W` without a state.

    The state may be on any device, and in bitsandbytes' old list form. A given `out` has the
    state's shape and dtype, and the result is `out` or its transposed view.
    """
    if quant_state is None:
        return W
    if isinstance(quant_state, list | tuple):
        quant_state = _from_list(quant_state)
    return _packed.dequantize("dequantize", "W", W, quant_state, out)


def _from_list(items: Any) -> QuantState:
    try:
        absmax, shape, dtype, blocksize, nesting, *rest = items
        offset, state2 = (None, None) if nesting is None else nesting
        if isinstance(state2, list | tuple):
            absmax2, code2, blocksize2, *_ = state2
            state2 = QuantState(absmax2, code=code2, blocksize=blocksize2)
    except (TypeError, ValueError):
        raise ValueError(
            "dequantize: `quant_state` is a list, but needs the form [absmax, shape, dtype, "
            "blocksize, [offset, [absmax2, code2, blocksize2, ...]] or None, ...]"
        ) from None
    # The sixth item is the type where bitsandbytes wrote the list, and a placeholder elsewhere.
    is_fp4 = bool(rest) and isinstance(rest[0], str) and rest[0] == "fp4"
    quant_type = "fp4" if is_fp4 else "nf4"
    return QuantState(absmax, shape, None, blocksize, quant_type, dtype, offset, state2)
