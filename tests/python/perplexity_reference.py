"""Perplexity as llama.cpp reports it, of one model alone."""

import math

import torch
from torch import nn

from narrowbit._calibration.running import evaluating
from narrowbit._quality.language.windows import (
    WINDOW,
    cut_windows,
    scored_logits,
    scored_tokens,
)


def perplexity(model, token_ids, *, window=WINDOW, bos_token_id=None):
    """Scores the predictions made from the second half of each separate window of `token_ids`.

    Tokens after the last whole window are dropped. `bos_token_id` replaces each window's first
    token; give it for a model whose tokenizer adds one.
    """
    windows = cut_windows(token_ids, window, bos_token_id)
    total = 0.0
    with evaluating(model):
        for ids in windows:
            logits = scored_logits(model, ids).float()
            targets = scored_tokens(ids).to(logits.device)
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
            total += losses.sum(dtype=torch.float64).item()
    return math.exp(total / scored_tokens(windows).numel())
