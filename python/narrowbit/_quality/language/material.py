"""What a language gate scores. It is chosen and checked before any weight is read."""

import os
import sys
from typing import Any

from torch import Tensor

from narrowbit._calibration import Progress, sampling
from narrowbit._calibration.text import context_length
from narrowbit._quality.language import scoring
from narrowbit._quality.language import text as texts
from narrowbit._quality.language.contenders import Contender
from narrowbit._quality.language.windows import WINDOW
from narrowbit._quality.results import Setting

MAX_TOKENS = 8192
_TELLING_CHARACTERS = 1000


class Material:
    def __init__(
        self,
        contenders: list[Contender],
        *,
        text: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        max_tokens: int = MAX_TOKENS,
        window: int | None = None,
        seeds: list[int] | None = None,
    ) -> None:
        self._seed = _checked_seed(seeds, text)
        name, self.text = "sampled from the reference", ""
        if text is not None:
            name, self.text = texts.named_text(text)
        self.tokenizer = _common_tokenizer(tokenizer, contenders, self.text)
        if text is not None and self.tokenizer is None:
            raise ValueError(f"{contenders[0].name} has no tokenizer, which scoring a text needs")
        self.window = _checked_window(window, max_tokens, contenders)
        vocabulary, self._count = _common_vocabulary(contenders), max_tokens // self.window
        self.settings: dict[str, Setting] = {"text": name}
        self._windows: Tensor | None = None
        if text is None:
            self.settings["seeds"] = [self._seed]
        else:
            shape = self._count, self.window
            self._windows = texts.text_to_windows(self.tokenizer, name, self.text, *shape)
            _check_tokens(self._windows, vocabulary)

    def check_unscored(self, name: str, text: str) -> None:
        ours, scored = ("".join(one.split()) for one in (text, self.text))
        starts_in_other = (
            ours[:_TELLING_CHARACTERS] in scored or scored[:_TELLING_CHARACTERS] in ours
        )
        if ours and scored and starts_in_other:
            raise ValueError(
                f"{name} shares its text with the one to score, which would flatter the result; "
                "cut it in two, or leave one of them out"
            )

    def windows(self, reference: Any, progress: Progress) -> Tensor:
        """Without a text, the first call has the reference write one."""
        if self._windows is None:
            shape = self._count, self.window
            self._windows = _sample(reference, self.tokenizer, *shape, self._seed, progress)
        return self._windows


def _checked_seed(seeds: list[int] | None, text: object) -> int:
    if seeds is None:
        return texts.SEED
    if text is not None:
        raise ValueError("a seed has no use with a given text, as nothing is sampled")
    if len(seeds) > 1:
        raise ValueError("the language gate takes one seed; for a larger sample, score more tokens")
    if seeds[0] % 2**32 == sampling.SEED:
        raise ValueError(f"seed {seeds[0]} is calibration's, which would flatter the candidate")
    return seeds[0]


def _common_tokenizer(given: Any, contenders: list[Contender], text: str) -> Any:
    """A checkpoint without a tokenizer is taken to share the other's."""
    own = [one.tokenizer for one in contenders if one.tokenizer is not None]
    if len(own) == 2 and (difference := texts.tokenizer_difference(own[0], own[1], text)):
        names = " and ".join(one.name for one in contenders)
        raise ValueError(f"{names} have different tokenizers: {difference}")
    return next(iter(own), None) if given is None else given


def _checked_window(window: int | None, max_tokens: int, models: list[Contender]) -> int:
    context = min(context_length(model, sys.maxsize) for model in models)
    window = window or min(WINDOW, context)
    if window > context:
        raise ValueError(f"the window is {window} tokens, but a model's context holds {context}")
    if max_tokens < window:
        raise ValueError(
            f"too little text: {max_tokens} tokens are allowed, but one window takes {window}; "
            "allow more, or choose a shorter window"
        )
    return window


def _common_vocabulary(models: list[Contender]) -> int:
    sizes = [model.vocabulary for model in models]
    if sizes[0] != sizes[-1]:
        raise ValueError(
            f"the models have different tokenizers or vocabularies: the reference predicts "
            f"{sizes[0]} tokens and the candidate {sizes[-1]}"
        )
    return sizes[0]


def _check_tokens(windows: Tensor, vocabulary: int) -> None:
    if (largest := int(windows.max())) >= vocabulary:
        raise ValueError(
            f"the tokenizer gives token {largest}, but the models have only {vocabulary}; "
            "they do not belong together"
        )


def _sample(
    model: Any, tokenizer: Any, count: int, window: int, seed: int, progress: Progress
) -> Tensor:
    try:
        with scoring.running(model):
            return texts.sampled_windows(model, tokenizer, count, window, seed, progress)
    except sampling.NonFiniteLogitsError:
        raise ValueError("the reference gives NaN or infinite logits, so writes no text") from None
