"""The cosines and sines of the tokens to come, from the model's own rotary embedding."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

_AHEAD = 64  # tokens


def follows_length(rotary: nn.Module) -> bool:
    """Whether the frequencies depend on the largest position, which the host then waits for."""
    kind = str(getattr(rotary, "rope_type", "dynamic"))
    return "dynamic" in kind or kind == "longrope"


def rotations(rotary: nn.Module, like: Tensor, last_positions: Tensor) -> Iterator[Tensor]:
    """[2, batch, 1, head size] for each token after `last_positions`, which are [batch, 1]."""
    count = 1 if follows_length(rotary) else _AHEAD
    positions = last_positions + torch.arange(1, count + 1, device=last_positions.device)
    while True:
        yield from torch.stack(rotary(like, positions)).split(1, dim=2)
        positions = positions + count
