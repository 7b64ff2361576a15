"""From the scores of single tokens to what a report shows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from narrowbit._quality.intervals import mean_interval
from narrowbit._quality.language.scoring import Scores
from narrowbit._quality.results import Metric, Passage

PASSAGES = 5
_PASSAGE_TOKENS = 16
_CONTEXT_TOKENS = 48


@np.errstate(invalid="ignore")  # NaN is reported as a fault
def metrics(
    scores: Scores, max_kl: float | None, max_ppl_ratio: float | None
) -> tuple[Metric, ...]:
    """Windows are of one length, so the mean of their means weighs every token the same."""
    kl, differences = scores.kl, scores.candidate_loss - scores.reference_loss
    return (
        Metric("kl_mean", "KL, mean (nats)", *_mean(kl), limit=max_kl),
        Metric("kl_p99", "KL, 99th percentile", float(np.quantile(kl, 0.99))),
        Metric("kl_max", "KL, maximum", float(kl.max())),
        Metric("perplexity_ratio", "Perplexity ratio", *_exp(differences), limit=max_ppl_ratio),
        Metric("reference_perplexity", "Perplexity, reference", *_exp(scores.reference_loss)),
        Metric("candidate_perplexity", "Perplexity, candidate", *_exp(scores.candidate_loss)),
        Metric("top1_agreement", "Top-1 agreement", *_mean(scores.agrees)),
    )


def _mean(values: NDArray[Any]) -> tuple[float, tuple[float, float] | None]:
    return float(values.mean()), mean_interval(values.mean(axis=1))


def _exp(losses: NDArray[np.float64]) -> tuple[float, tuple[float, float] | None]:
    mean, interval = _mean(losses)
    return perplexity_of(mean), interval and (
        perplexity_of(interval[0]),
        perplexity_of(interval[1]),
    )


def faults(scores: Scores) -> tuple[str, ...]:
    losses = {"reference": scores.reference_loss, "candidate": scores.candidate_loss}
    return tuple(
        f"the {role} gave NaN or infinite logits for {count} of {loss.size} tokens"
        for role, loss in losses.items()
        if (count := np.isnan(loss).sum())
    )


def worst_passages(kl: NDArray[np.float64], windows: Tensor, tokenizer: Any) -> tuple[Passage, ...]:
    """The stretches with the most KL, each from another window."""
    length = min(_PASSAGE_TOKENS, kl.shape[1])
    stretches = np.lib.stride_tricks.sliding_window_view(kl, length, axis=1)
    sums = np.nan_to_num(stretches.sum(axis=2), copy=False, nan=np.inf)
    worst = sums.max(axis=1)
    passages = []
    for index in np.argsort(-worst, kind="stable")[: min(PASSAGES, (worst > 0).sum())]:
        place = sums[index].argmax()
        start = windows.shape[1] - kl.shape[1] + place
        ids = windows[index, max(start - _CONTEXT_TOKENS, 0) : start + length].tolist()
        context, *tokens = _pieces(tokenizer, ids, length)
        passages.append(Passage(context, tuple(tokens), tuple(stretches[index, place].tolist())))
    return tuple(passages)


def _pieces(tokenizer: Any, ids: list[int], count: int) -> list[str]:
    """The text before the last `count` tokens, and then what each of those adds to it.

    Decoded alone, a token would lose its leading space or be half a character.
    """
    pieces, shown = [], 0
    for end in range(len(ids) - count, len(ids) + 1):
        if tokenizer is None:
            text = "".join(f"<{token}>" for token in ids[:end])
        else:
            text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")
        pieces.append(text[shown:])
        shown = max(shown, len(text))
    return pieces


def perplexity_of(mean_loss: float) -> float:
    return math.inf if mean_loss > 700 else math.exp(mean_loss)
