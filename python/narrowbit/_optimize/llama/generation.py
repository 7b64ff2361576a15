"""Importing this puts the fast loop behind `generate`, for the models that were optimized.

transformers still reads the options, and builds the logits processors and the stopping criteria.
It looks its loop up on the model's class, so that is where this has to stand.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PrefixConstrainedLogitsProcessor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowbit._attention.models import IMPLEMENTATION
from narrowbit._optimize.llama.architectures import is_known
from narrowbit._optimize.llama.decoder import Decoder
from narrowbit._optimize.llama.layer import FusedLayer
from narrowbit._optimize.llama.loop import write
from narrowbit._optimize.llama.stack import stack_forward
from narrowbit._optimize.matching import (
    MismatchError,
    has_hooks,
    has_own_forward,
    is_plain_call,
    require,
)

_log = logging.getLogger("narrowbit")
_CACHE_NAMES = ("cache", "past_key_values")  # since transformers renamed it, and before
_INPUTS = {*_CACHE_NAMES, "attention_mask", "position_ids", "logits_to_keep", "use_cache"}
_LACKED_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "cache_implementation",
    "is_assistant",
)
_BYPASSED_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
)
_ATTENTIONS = ("eager", "sdpa", "flex_attention", IMPLEMENTATION)
_stock_sample = GenerationMixin._sample


@functools.wraps(_stock_sample)
def _sample(self: Any, input_ids: Any, *arguments: Any, **options: Any) -> Any:
    if (stack := stack_forward(self._modules.get("model"))) is not None:
        try:
            require(not arguments, "its loop was called directly")
            layers = stack.layers()
            _check_model(self, layers, input_ids)
            _check_call(input_ids, len(layers), **options)
        except MismatchError as why:
            # Only there does more than speed differ from what was asked for.
            level = logging.INFO if stack.cache_dtype is None else logging.WARNING
            _log.log(level, "generate uses transformers' loop and cache, as %s", why)
        else:
            return _generate(self, layers, input_ids, **options)
    return _stock_sample(self, input_ids, *arguments, **options)


def _check_model(model: Any, layers: list[Any], prompt: Tensor) -> None:
    require(is_known(model, "ForCausalLM"), f"the model is a {type(model).__name__}")
    require(is_plain_call(), "it runs under autocast, tracing or global hooks")
    is_hooked = has_hooks(model) or has_own_forward(model) or has_hooks(model.model)
    require(not is_hooked, "the model has a hook or its own forward")
    for name in _BYPASSED_METHODS:
        is_stock = getattr(getattr(model, name), "__func__", None) is getattr(type(model), name)
        require(is_stock, f"the model has its own `{name}`")
    require(getattr(model.config, "is_causal", True), "its attention is not causal")
    is_fused = layers and all(isinstance(layer, FusedLayer) for layer in layers)
    require(is_fused, "not every layer is fused")
    require({layer.device for layer in layers} == {prompt.device}, "it uses several devices")
    dtypes = {layer.dtype for layer in layers}
    dtypes |= {weight.dtype for weight in model.model.embed_tokens.parameters()}
    require(len(dtypes) == 1, "its layers differ in dtype")
    is_in_order = [layer.index for layer in layers] == list(range(model.config.num_hidden_layers))
    require(is_in_order, "its layers were reordered, repeated or dropped")
    # Decoding has its own attention, which can stand in only for the ordinary one.
    name = model.config._attn_implementation or "eager"
    is_ordinary = name in _ATTENTIONS or name.startswith("flash_attention_")
    is_ordinary = is_ordinary and all(_is_stock(layer.attention_function()) for layer in layers)
    require(is_ordinary, f"its attention function, {name!r}, is not a known one")


def _check_call(
    prompt: Tensor,
    depth: int,
    /,
    *,
    generation_config: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    tokenizer: Any = None,
    **inputs: Any,
) -> None:
    require(not synced_gpus, "it was given `synced_gpus`")
    for name in _LACKED_SETTINGS:
        require(not getattr(generation_config, name, None), f"it was given `{name}`")
    for name, value in inputs.items():
        require(value is None or value is False or name in _INPUTS, f"it was given `{name}`")
    cache: Any = inputs.get(_cache_name(inputs))
    is_own = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    require(is_own and inputs.get("use_cache"), "it was given a cache, or told to use none")
    require(len(cache.layers) == depth, "its configuration lists other layers than it has")
    require(prompt.numel(), "the prompt is empty")
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    shapes = prompt.shape, (1, prompt.shape[1])
    fits = positions is not None and positions.shape in shapes and positions.device == prompt.device
    fits = fits and (mask is None or (mask.shape, mask.device) == (prompt.shape, prompt.device))
    require(fits, "the mask or the positions differ from the prompt in shape or device")


def _is_stock(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("transformers.", "narrowbit."))


def _cache_name(inputs: dict[str, Any]) -> str:
    return next((name for name in _CACHE_NAMES if inputs.get(name) is not None), "")


def _generate(model: Any, layers: list[FusedLayer], prompt: Tensor, **options: Any) -> Any:
    config, streamer = options["generation_config"], options.get("streamer")
    processors, criteria = options["logits_processor"], options["stopping_criteria"]
    cache_name = _cache_name(options)
    cache, mask = options[cache_name], options.get("attention_mask")
    calls_user = any(map(_is_users, (streamer, *processors, *criteria)))
    with Decoder(model, layers, watches=calls_user) as decoder:
        logits = decoder.prefill(
            prompt,
            torch.ones_like(prompt) if mask is None else mask,
            options["position_ids"],
            cache,
            criteria.max_length,
        )
        written = write(
            prompt,
            logits,
            decoder.next_logits,
            processors,
            criteria,
            config,
            streamer,
            run_ahead=decoder.can_run_ahead,
        )
        if config.return_dict_in_generate:
            decoder.export(cache, written.sequences.shape[1] - 1)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return written.sequences
    return GenerateDecoderOnlyOutput(**vars(written), **{cache_name: cache})


def _is_users(callback: object) -> bool:
    """Whether it may run code that changes the model."""
    is_stock = callback is None or _is_stock(type(callback))
    return not is_stock or isinstance(callback, PrefixConstrainedLogitsProcessor)


GenerationMixin._sample = _sample  # type: ignore[method-assign]
