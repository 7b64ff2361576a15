"""Records the range of each layer's input, and a sample of its rows of bounded size."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._calibration.inputs import Batch
from narrowbit._calibration.recipe import Progress

SAMPLE_ROWS = 256


class Activations:
    """One layer's input: the largest magnitude in each column, and rows drawn uniformly."""

    def __init__(self, first_rows: Tensor) -> None:
        self.amax = first_rows.new_zeros(first_rows.shape[1], dtype=torch.float32)
        # On the CPU, so that calibration takes no device memory to speak of.
        self.rows = first_rows.new_empty((0, first_rows.shape[1]), device="cpu")
        self._lots = torch.empty(0, device="cpu")
        self._generator = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        ops.column_amax(rows, self.amax)
        # Each row draws a lot, and those with the highest lots so far are the sample.
        held = len(self._lots)
        lots = torch.cat(
            [self._lots, torch.rand(len(rows), generator=self._generator, device="cpu")]
        )
        winners = lots.topk(min(SAMPLE_ROWS, len(lots))).indices.sort().values
        old, new = winners[winners < held], winners[winners >= held] - held
        self.rows = torch.cat([self.rows[old], rows[new.to(rows.device)].cpu()])
        self._lots = lots[winners]


def record_activations(
    model: nn.Module,
    layers: dict[str, nn.Module],
    batches: Iterable[Batch],
    total: int,
    progress: Progress,
) -> tuple[dict[str, Activations], int]:
    """Returns the record of each layer that was reached, and the number of batches."""
    records: dict[str, Activations] = {}
    masks: list[Tensor] = []

    def record(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rows = unpadded_rows(layer_input(args, kwargs), masks)
        if len(rows):
            if name not in records:
                records[name] = Activations(rows)
            records[name].add(rows)

    count = 0
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = functools.partial(record, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for count, batch in enumerate(batches, 1):
            masks[:] = batch.token_masks(model)
            try:
                batch.run(model, needs_output=False)
            except Exception as error:
                error.add_note(f"quantize: the float model failed on calibration input {count - 1}")
                raise
            progress("Calibrating", count, total)
    for name, activations in records.items():
        if not activations.amax.isfinite().all():
            raise ValueError(
                f"quantize: `calibration` gives `{name}` an input with inf or NaN, "
                "but needs to give finite values"
            )
    return records, count


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The only argument of a linear layer, however it was passed."""
    input: Tensor = args[0] if args else next(iter(kwargs.values()))
    return input


def unpadded_rows(input: Tensor, masks: list[Tensor]) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    for mask in masks:
        if input.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.flatten().to(rows.device)]
    return rows
