"""Separate windows of a text, of which the second halves are scored, as llama.cpp does."""

import inspect

from torch import Tensor, nn

from narrowbit._calibration.inputs import input_device

WINDOW = 512
SHORTEST = 3  # the first that has a prediction to score


def cut_windows(token_ids: Tensor, window: int, bos_token_id: int | None) -> Tensor:
    """[windows, window], without the remainder. BOS replaces each window's first token."""
    windows = token_ids.unfold(0, window, window).clone()
    if bos_token_id is not None:
        windows[:, 0] = bos_token_id
    return windows


def scored_tokens(windows: Tensor) -> Tensor:
    """The tokens that are predicted from the second half of each window."""
    return windows[..., windows.shape[-1] // 2 + 1 :]


def scored_logits(model: nn.Module, window: Tensor) -> Tensor:
    """The [tokens, vocabulary] predictions of one window's `scored_tokens`."""
    kept = len(scored_tokens(window)) + 1
    trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": kept} if trims_logits else {}
    ids = window[None].to(input_device(model))
    logits: Tensor = model(ids, use_cache=False, return_dict=True, **options).logits
    return logits[0, -kept:-1]
