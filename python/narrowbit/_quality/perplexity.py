"""Perplexity as llama.cpp reports it."""

import math

import torch
from torch import Tensor, nn

from narrowbit._calibration.running import evaluating
from narrowbit._quality.language.windows import (
    SHORTEST,
    WINDOW,
    cut_windows,
    scored_logits,
    scored_tokens,
)


def perplexity(
    model: nn.Module, token_ids: Tensor, *, window: int = WINDOW, bos_token_id: int | None = None
) -> float:
    """Scores the predictions made from the second half of each separate window of `token_ids`.

    Tokens after the last whole window are dropped. `bos_token_id` replaces each window's first
    token; give it for a model whose tokenizer adds one.
    """
    if window < SHORTEST:
        raise ValueError(f"perplexity: `window` is {window}, but needs to be at least {SHORTEST}")
    if token_ids.dim() != 1 or len(token_ids) < window:
        raise ValueError(
            f"perplexity: `token_ids` has shape {list(token_ids.shape)}, "
            f"but needs one dimension of at least {window} tokens"
        )
    windows = cut_windows(token_ids, window, bos_token_id)
    total = 0.0
    with evaluating(model):
        for ids in windows:
            logits = scored_logits(model, ids).float()
            targets = scored_tokens(ids).to(logits.device)
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
            total += losses.sum(dtype=torch.float64).item()
    return from_loss(total / scored_tokens(windows).numel())


def from_loss(mean: float) -> float:
    return math.inf if mean > 700 else math.exp(mean)
