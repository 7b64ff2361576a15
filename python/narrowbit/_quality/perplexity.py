"""Perplexity as llama.cpp reports it."""

import inspect
import math

import torch
from torch import Tensor, nn

from narrowbit._calibration.inputs import input_device
from narrowbit._calibration.running import evaluating


def perplexity(
    model: nn.Module, token_ids: Tensor, *, window: int = 512, bos_token_id: int | None = None
) -> float:
    """Scores the predictions made from the second half of each separate window of `token_ids`.

    Tokens after the last whole window are dropped. `bos_token_id` replaces each window's first
    token; give it for a model whose tokenizer adds one.
    """
    if window < 3:
        raise ValueError(f"perplexity: `window` is {window}, but needs to be at least 3")
    if token_ids.dim() != 1 or len(token_ids) < window:
        raise ValueError(
            f"perplexity: `token_ids` has shape {list(token_ids.shape)}, "
            f"but needs one dimension of at least {window} tokens"
        )
    windows = token_ids.unfold(0, window, window).to(input_device(model), copy=True)
    if bos_token_id is not None:
        windows[:, 0] = bos_token_id
    kept = window - window // 2
    trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": kept} if trims_logits else {}
    total = 0.0
    with evaluating(model):
        for ids in windows:
            logits = model(ids[None], use_cache=False, **options).logits[0, -kept:-1].float()
            targets = ids[1 - kept :].to(logits.device)
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
            total += losses.sum(dtype=torch.float64).item()
    mean = total / (len(windows) * (kept - 1))
    return math.inf if mean > 700 else math.exp(mean)
