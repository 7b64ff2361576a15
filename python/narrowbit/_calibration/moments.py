"""The second moments of the inputs of one block's layers."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from narrowbit._calibration.activations import layer_input, unpadded_rows


@dataclass
class Moments:
    products: Tensor  # fp32 [inputs, inputs]: the sum of each row's outer product with itself
    rows: int


def gather_moments(
    layers: dict[str, nn.Module], run: Callable[[list[Tensor]], None]
) -> dict[str, Moments]:
    """Of the layers that `run(masks)` reaches. It keeps the padding of each call in `masks`."""
    moments: dict[str, Moments] = {}
    masks: list[Tensor] = []
    last: list[Any] = [None, None]  # an input and its moments, as q, k and v share theirs

    def record(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        input = layer_input(args, kwargs)
        if input is not last[0]:
            rows = unpadded_rows(input, masks).float()
            last[:] = input, Moments(rows.T @ rows, len(rows))
        added = last[1]
        if name in moments:
            moments[name].products += added.products
            moments[name].rows += added.rows
        else:
            moments[name] = Moments(added.products.clone(), added.rows)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = functools.partial(record, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        run(masks)
    return moments
