"""Turns what the caller gave as `calibration` into calls of the model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from narrowbit._calibration.text import text_windows

# Each probe is held to the end, and costs a few more runs of the model.
_MAX_PROBES = 8


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module, *, needs_output: bool = True) -> Any:
        accepted = inspect.signature(model.forward).parameters
        savings: dict[str, Any] = {"use_cache": False}
        if not needs_output and "labels" not in self.kwargs:
            savings["logits_to_keep"] = 1
        unfilled = list(accepted)[len(self.args) :]
        savings = {name: value for name, value in savings.items() if name in unfilled}
        # Copies, as a model may write to its inputs and the first batch is run several times.
        device = input_device(model)
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.to(device, copy=True), (self.args, self.kwargs)
        )
        return model(*args, **{**savings, **kwargs})

    def form(self) -> tuple[object, ...]:
        """What, besides the values in its tensors, may send a call down another branch."""
        leaves, structure = tree_flatten((self.args, self.kwargs))
        return structure, *(
            leaf if isinstance(leaf, bool | int | str) else getattr(leaf, "ndim", type(leaf))
            for leaf in leaves
        )

    def token_masks(self, model: nn.Module) -> list[Tensor]:
        """A bool [batch, tokens] for each length of sequence, false where there is padding."""
        names = inspect.signature(model.forward).parameters
        named = {**dict(zip(names, self.args, strict=False)), **self.kwargs}
        masks: dict[torch.Size, Tensor] = {}
        for prefix in ("", "decoder_", "encoder_"):
            mask = named.get(f"{prefix}attention_mask")
            if mask is None and isinstance(ids := named.get(f"{prefix}input_ids"), Tensor):
                mask = torch.ones_like(ids)
            # A negative entry marks an additive mask, in which 0 means the opposite.
            if isinstance(mask, Tensor) and mask.dim() == 2 and not (mask < 0).any():
                # Sequences of equal shape cannot be told apart at a layer, so either one counts.
                masks[mask.shape] = masks.get(mask.shape, False) | (mask.cpu() != 0)
        return [mask for mask in masks.values() if not mask.all()]


def keeping_probes(batches: Iterable[Batch], probes: list[Batch]) -> Iterator[Batch]:
    """Passes `batches` on, and adds the first of each form to `probes`."""
    for batch in batches:
        if len(probes) < _MAX_PROBES and all(batch.form() != probe.form() for probe in probes):
            probes.append(batch)
        yield batch


def input_device(model: nn.Module) -> torch.device:
    return next(tensor.device for tensor in model.parameters() if not tensor.is_meta)


def as_batches(calibration: object, model: nn.Module, tokenizer: Any) -> Iterator[Batch]:
    """Reads `calibration` once, and lazily."""
    if isinstance(calibration, str):
        raise ValueError(
            f"quantize: `calibration` is {calibration[:40]!r}, but the only string it takes is "
            '"self"; pass a file as a Path, and a text as a list of token id tensors'
        )
    if isinstance(calibration, Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"quantize: `calibration` is a {type(calibration).__name__}, but needs to be an "
            "iterable of inputs; put a single input in a list"
        )
    for index, item in enumerate(calibration):
        if isinstance(item, str) and tokenizer is not None:
            yield from (Batch((ids,), {}) for ids in text_windows(tokenizer, item, model=model))
        elif isinstance(item, Tensor):
            yield Batch((item,), {})
        elif isinstance(item, tuple | list):
            yield Batch(tuple(item), {})
        elif isinstance(item, Mapping):
            yield Batch((), dict(item))
        else:
            raise TypeError(
                f"quantize: `calibration` item {index} is a {type(item).__name__}, but needs to be "
                "a tensor, a tuple of arguments or a dict such as a tokenizer returns"
            )
