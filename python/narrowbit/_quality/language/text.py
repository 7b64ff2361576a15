"""The windows that the gate scores: cut from a text, or sampled from the reference."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._calibration import Progress, sampling
from narrowbit._calibration.text import encode, first_tokens, special_tokens
from narrowbit._quality.language.windows import cut_windows
from narrowbit._text_file import read_verbatim

SEED = sampling.SEED + 1
# Batches must not repeat those of a nearby seed. PyTorch reads only a seed's low 32 bits.
_SEED_STEP = 1_000_003
_STRING = "a string"
_PROBE = "The 2 Quick  brown foxes,\n\tnaïve 日本語 12345!"


def named_text(text: str | os.PathLike[str]) -> tuple[str, str]:
    """A name for reports, and the text. A string that names no file is the text itself."""
    if isinstance(text, str) and not os.path.isfile(os.path.expanduser(text)):
        return _STRING, text
    return os.fspath(text), read_verbatim(text)


def text_to_windows(tokenizer: Any, name: str, text: str, count: int, window: int) -> Tensor:
    """The text's first `count` windows, or as many as it fills."""
    start = special_tokens(tokenizer)[0]
    ids = (start + first_tokens(tokenizer, text, count * window))[: count * window]
    if len(ids) < window:
        name = f"the string {text[:40]!r}, which names no file," if name == _STRING else name
        raise ValueError(
            f"too little text: {name} has {len(ids)} tokens, but one window takes {window}"
        )
    return cut_windows(torch.tensor(ids, device="cpu"), window, _bos(tokenizer))


def sampled_windows(
    model: nn.Module, tokenizer: Any, count: int, window: int, seed: int, progress: Progress
) -> Tensor:
    batches = torch.empty((count, window), dtype=torch.int64, device="cpu").split(sampling.WINDOWS)
    for index, batch in enumerate(batches):

        def advance(_: str, done: int, total: int, index: int = index) -> None:
            progress("Sampling text to score", index * total + done, len(batches) * total)

        batch[:] = sampling.sample_text(
            model,
            advance,
            seed + index * _SEED_STEP,
            windows=len(batch),
            length=window,
            first_token=_bos(tokenizer),
        )
    return torch.cat(batches)


def tokenizer_difference(first: Any, second: Any, text: str) -> str | None:
    """How two tokenizers disagree, in their vocabularies or on the start of `text`."""
    ours, theirs = first.get_vocab(), second.get_vocab()
    if len(ours) != len(theirs):
        return f"one has {len(ours)} tokens and the other {len(theirs)}"
    if ours != theirs:
        token = min((token for token in ours if theirs.get(token) != ours[token]), key=ours.get)
        return f"{token!r} is token {ours[token]} in only one of them"
    if special_tokens(first) != special_tokens(second):
        return "they put different special tokens around a text"
    sample = _PROBE + text[:10_000]
    if encode(first, sample) != encode(second, sample):
        return "they split the same text differently"
    return None


def _bos(tokenizer: Any) -> int | None:
    return None if tokenizer is None else next(iter(special_tokens(tokenizer)[0]), None)
