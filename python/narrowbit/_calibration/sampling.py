"""Lets a language model write its own calibration text."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._calibration.inputs import input_device
from narrowbit._calibration.recipe import Progress
from narrowbit._calibration.text import context_length

# A decoding step reads every weight whatever the batch size, so short windows are the cheap ones.
WINDOWS = 32
WINDOW_TOKENS = 128
SEED = 0
# The name varies with the architecture and the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class NonFiniteLogitsError(ValueError):
    pass


def sample_text(
    model: nn.Module,
    progress: Progress,
    seed: int = SEED,
    *,
    windows: int = WINDOWS,
    length: int = WINDOW_TOKENS,
    first_token: int | None = None,
) -> Tensor:
    """Token ids [windows, tokens] on the CPU, drawn as one batch at temperature 1."""
    config = _language_config(model)
    generator = torch.Generator().manual_seed(seed)
    length = context_length(model, length)
    ids = torch.zeros((windows, length), dtype=torch.int64, device="cpu")
    ids[:, 0] = _first_tokens(config, windows, generator) if first_token is None else first_token
    accepted = inspect.signature(model.forward).parameters
    cache_name = next((key for key in _CACHE_NAMES if key in accepted), "")
    device = input_device(model)
    cached: dict[str, Any] = {}
    for position in range(1, length):
        unseen = ids[:, position - 1 if cached else 0 : position].to(device)
        output = model(input_ids=unseen, use_cache=True, return_dict=True, **cached)
        if (cache := output.get(cache_name)) is not None:
            cached = {cache_name: cache}
        ids[:, position] = _draw(output["logits"][:, -1], generator)
        progress("Sampling text", position, length - 1)
    return ids


def _language_config(model: Any) -> Any:
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ValueError(
            f'quantize: `calibration` is "self", which needs a causal language model, but `model` '
            f"is a {type(model).__name__}; pass an iterable of sample inputs"
        )
    return model.config.get_text_config()


def _first_tokens(config: Any, windows: int, generator: torch.Generator) -> Tensor:
    """A sequence's first token draws extreme activations, and in use it may or may not be BOS."""
    tokens = torch.randint(config.vocab_size, (windows,), generator=generator, device="cpu")
    bos = getattr(config, "bos_token_id", None)
    if isinstance(bos, int) and 0 <= bos < config.vocab_size:
        tokens[::2] = bos
    return tokens


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Inverts the distribution function: torch.multinomial would draw a number for every logit."""
    cumulative = logits.float().softmax(-1).cpu().cumsum(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise NonFiniteLogitsError(
            'quantize: `calibration` is "self", which needs finite logits, but the float model '
            "gave inf or NaN"
        )
    points = torch.rand(totals.shape, generator=generator, device="cpu") * totals
    return torch.searchsorted(cumulative, points.float())[:, 0]
