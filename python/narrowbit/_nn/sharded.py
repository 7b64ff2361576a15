"""One process's share of a quantized layer.

A share is always a run of output rows, even where a float layer would be split along its inputs.
Cutting a row would cut its groups, and give each half of a token a scale of its own. Whole rows
keep every scheme's arithmetic as it is in one process.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from narrowbit._nn.collectives import GatherFeatures, SumGradients
from narrowbit._nn.linear import QuantizedLinear

# So many rows fill whole blocks of every kind, whatever their length.
_ALIGNED_ROWS = 1 << 20


class ShardedLinear(QuantizedLinear):
    """`out_features` counts the rows that this process holds.

    Where its share starts inside a block, it holds and computes that block's earlier rows too.
    """

    def __init__(
        self,
        whole: QuantizedLinear,
        tensors: Mapping[str, Tensor],
        *,
        device: torch.device,
        group: Any,
        gathers_input: bool,
        gathers_output: bool,
    ) -> None:
        """Copies its share of `tensors`, the state of `whole`, which may itself be empty."""
        share = whole.out_features // group.size()
        start = share * group.rank()
        per_row = _lengths_per_row(whole)
        spare = start % math.lcm(*(length.denominator for length in per_row.values()))
        has_bias = whole.bias is not None
        super().__init__(
            whole.in_features, spare + share, has_bias, scheme=whole.scheme, device="meta"
        )
        self._group, self._spare = group, spare
        self._gathers_input, self._gathers_output = gathers_input, gathers_output
        own = {**tensors, **self._storage.constants("cpu")}
        for name, empty in self.state_dict().items():
            first = int(per_row.get(name, 0) * (start - spare))
            own[name] = own[name][first : first + len(empty)].to(device, copy=True)
        self.load_state_dict(own, assign=True)

    def forward(self, input: Tensor) -> Tensor:
        if self._gathers_input:
            input = GatherFeatures.apply(input, self._group)
        if input.requires_grad:
            input = SumGradients.apply(input, self._group)
        output = super().forward(input)
        if self._spare:
            output = output[..., self._spare :].contiguous()
        return GatherFeatures.apply(output, self._group) if self._gathers_output else output

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, share {self._group.rank() + 1} of {self._group.size()}"


def _lengths_per_row(layer: QuantizedLinear) -> dict[str, Fraction]:
    """What each output row adds to the first dimension of each of the layer's tensors."""
    short, long = (
        QuantizedLinear(layer.in_features, rows, scheme=layer.scheme, device="meta").state_dict()
        for rows in (_ALIGNED_ROWS, 2 * _ALIGNED_ROWS)
    )
    return {name: Fraction(len(long[name]) - len(short[name]), _ALIGNED_ROWS) for name in long}
