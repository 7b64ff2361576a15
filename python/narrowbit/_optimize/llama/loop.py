"""Greedy search and sampling, with the results of transformers' loop and none of its waits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowbit._optimize.llama.graph import CAPTURING


@dataclass
class Written:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None


def write(
    prompt: Tensor,
    logits: Tensor,
    step: Callable[[Tensor], Tensor],
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    *,
    run_ahead: bool,
) -> Written:
    """`logits` are the prompt's, and `step` gives those that follow a batch of tokens.

    With `run_ahead`, a step is queued before the host learns whether it is needed. It draws no
    random number and calls nothing of the user's, so a needless one leaves no trace.
    """
    keeps = config.return_dict_in_generate
    written = Written(
        prompt,
        () if keeps and config.output_scores else None,
        () if keeps and config.output_logits else None,
    )
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = config._pad_token_tensor.to(prompt.device) if pads else None
    finished = torch.zeros(len(prompt), dtype=torch.bool, device=prompt.device)
    max_length, mailbox = criteria.max_length, _Mailbox(prompt)
    while True:
        logits = logits.to(torch.float32)
        scores = processors(written.sequences, logits)
        if written.scores is not None:
            written.scores += (scores,)
        if written.logits is not None:
            written.logits += (logits,)
        tokens = _sample(scores) if config.do_sample else scores.argmax(-1)
        if padding is not None:
            tokens = torch.where(finished, padding, tokens)
        written.sequences = torch.cat([written.sequences, tokens[:, None]], -1)
        finished = finished | criteria(written.sequences, written.scores)

        mailbox.post(tokens, finished)
        may_go_on = max_length is None or written.sequences.shape[1] < max_length
        ahead = step(tokens) if run_ahead and may_go_on else None
        tokens_on_host, all_finished = mailbox.collect()
        if streamer is not None:
            streamer.put(tokens_on_host)
        if all_finished:
            return written
        logits = step(tokens) if ahead is None else ahead


def _sample(scores: Tensor) -> Tensor:
    with CAPTURING:
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)


class _Mailbox:
    """Brings a step's outcome to the host, without waiting for work that was queued after it."""

    def __init__(self, prompt: Tensor) -> None:
        pinned: dict[str, Any] = {"device": "cpu", "pin_memory": prompt.is_cuda}
        self._tokens = torch.empty(len(prompt), dtype=torch.int64, **pinned)
        self._finished = torch.empty(len(prompt), dtype=torch.bool, **pinned)
        self._arrival = torch.cuda.Event() if prompt.is_cuda else None

    def post(self, tokens: Tensor, finished: Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        self._finished.copy_(finished, non_blocking=True)
        if self._arrival is not None:
            self._arrival.record(torch.cuda.current_stream(tokens.device))

    def collect(self) -> tuple[Tensor, bool]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tokens.clone(), all(self._finished.tolist())
