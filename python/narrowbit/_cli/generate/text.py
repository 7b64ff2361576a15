"""The work of `narrowbit generate` on a language model."""

import resource
import sys
import time
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, TextStreamer

from narrowbit._calibration.text import context_length
from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._cli.generate.prompt import check_prompt
from narrowbit._cli.terminal import note
from narrowbit._device import choose_device
from narrowbit._quality.optimizing import optimize_by_default
from narrowbit._sizes import format_bytes

# Below this, logits over the temperature can overflow, and sampling is greedy anyway.
_LOWEST_TEMPERATURE = 1e-4
# What a generation config may decide. Its penalties and search methods would not be greedy.
_TEXT_SETTINGS = ("stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
_SAMPLING_SETTINGS = ("top_k", "top_p")


class _TimedStreamer(TextStreamer):
    """Prints the new text as it comes, and notes when each token did."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.start = time.perf_counter()
        self.arrivals: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)


def write(
    model_name: str,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    chat: bool,
    optimize: bool,
    device_name: str | None,
) -> None:
    device = choose_device(device_name)
    source = Source(model_name)
    read_json_object(source.config_file())  # before the tokenizer trips over it
    with models.quiet_transformers():
        tokenizer = models.load_tokenizer(source)
        if tokenizer is None:
            raise ValueError(f"{model_name} has no tokenizer; save one into the model's folder")
        ids = _encode(tokenizer, prompt, chat)
        model = models.load_model(source, device)
        if not models.writes_text(model):
            raise ValueError(f"{model_name} is a {type(model).__name__}, which cannot write text")
        limit = min(max_new_tokens, _room_after(model, ids))
        if optimize:
            optimize_by_default(model)
        model.generation_config = _plain_decoding(model.generation_config, temperature)
        inputs = torch.tensor([ids], device=device)
        if seed is not None:
            torch.manual_seed(seed)
        streamer = _TimedStreamer(tokenizer)
        with torch.inference_mode():
            model.generate(  # type: ignore[operator]
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=limit,
                streamer=streamer,
                tokenizer=tokenizer,  # for stop strings
            )
    if len(streamer.arrivals) == limit < max_new_tokens:
        note("Stopped at the end of the model's context.")
    note(f"{_speed(streamer)}; {_memory(model, device)}")


def _plain_decoding(own: GenerationConfig, temperature: float) -> GenerationConfig:
    names = [*_TEXT_SETTINGS, *(name for name in vars(own) if name.endswith("_token_id"))]
    settings: dict[str, Any] = {"do_sample": temperature >= _LOWEST_TEMPERATURE}
    if settings["do_sample"]:
        names += _SAMPLING_SETTINGS
        settings["temperature"] = temperature
    return GenerationConfig(**settings, **{name: getattr(own, name) for name in names})


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    check_prompt(prompt)
    templated = chat and bool(tokenizer.chat_template)
    if templated:
        messages = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed ({error}); try --no-chat") from error
    ids: list[int] = tokenizer(prompt, add_special_tokens=not templated)["input_ids"]
    if not ids:
        raise ValueError("PROMPT has no tokens")
    return ids


def _room_after(model: PreTrainedModel, ids: list[int]) -> int:
    """How many new tokens the model's context has room for."""
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if vocabulary is not None and max(ids) >= vocabulary:
        raise ValueError(
            f"the tokenizer gives token {max(ids)}, but the model has only {vocabulary}; "
            "they do not belong together"
        )
    context = context_length(model, sys.maxsize)
    # A separate decoder starts from one token, however long the prompt.
    room = context - (1 if model.config.is_encoder_decoder else len(ids))
    if len(ids) > context or room < 1:
        raise ValueError(
            f"PROMPT has {len(ids)} tokens, but the model's context holds {context}, "
            "the new tokens included"
        )
    return room


def _speed(streamer: _TimedStreamer) -> str:
    first, last, count = streamer.arrivals[0], streamer.arrivals[-1], len(streamer.arrivals)
    wait = first - streamer.start
    # The first token pays for the whole prompt, so the rate is that of the others.
    rate = (count - 1) / (last - first) if last > first else 1 / wait
    return f"{count} token{'s' * (count != 1)}, {rate:.1f} tokens/s, the first after {wait:.2f} s"


def _memory(model: PreTrainedModel, device: torch.device) -> str:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    weights = format_bytes(model.get_memory_footprint())
    return f"weights {weights}, peak memory {format_bytes(peak)} on {device}"
