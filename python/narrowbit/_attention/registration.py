"""Importing this makes `attn_implementation="narrowbit"` known to transformers."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import (
    create_position_bias_mask,
    sdpa_attention_forward,
)
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from narrowbit._attention.drop_in import try_attention
from narrowbit._attention.models import IMPLEMENTATION, why_unsupported

_PREFIX = f'attn_implementation="{IMPLEMENTATION}"'


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, channels], and returns the tokens before the heads."""
    for name, option in kwargs.items():
        if name in _NOT_APPLIED and option is not None and option is not False:
            raise ValueError(
                f"{_PREFIX}: {type(module).__name__} passes `{name}`, which would not be applied; "
                'use attn_implementation="eager"'
            )
    # A mask holds the diagonal and the window. Without one, a lone query is the newest token, and
    # more keys than queries are the unused part of a static cache: the diagonal is top-left.
    mask, causal, reach = attention_mask, False, key.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if is_causal and mask is None and query.shape[2] > 1:
        causal, reach = True, query.shape[2]
    if mask is None and sliding_window and reach > sliding_window:
        raise ValueError(f"{_PREFIX}: {type(module).__name__} has a sliding window, but no mask")
    if position_bias is not None:
        mask, causal = create_position_bias_mask(position_bias, mask, causal, query, key), False

    grouped = query.shape[1] > key.shape[1]
    out = try_attention(
        query, key, value, mask, dropout, causal, scaling, bool(grouped), mask_has_runs=True
    )
    if out is None:
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, causal)
    return out.transpose(1, 2).contiguous(), None


def make_mask(*arguments: Any, **options: Any) -> Tensor | None:
    """SDPA's: boolean, or None where the causal flag says as much."""
    if _loses_the_diagonal(options.get("config")):
        options["allow_is_causal_skip"] = False
    mask: Tensor | None = sdpa_mask(*arguments, **options)
    return mask


def _loses_the_diagonal(config: Any) -> bool:
    """Whether a model is causal only if it is given a mask.

    Gemma 4 drops leading queries before its layers that share keys, unless its attention is named
    "sdpa". In transformers 5.17, Doge and UMT5 never raise the causal flag.
    """
    shares_keys = bool(getattr(config, "num_kv_shared_layers", 0))
    return shares_keys or getattr(config, "model_type", None) in ("doge", "umt5")


# Models pass on every keyword that they were called with, so only those that change the result
# are refused: these, and any that a later transformers teaches its own SDPA function.
_NOT_APPLIED = frozenset(
    [
        *("softcap", "s_aux", "sinks", "head_mask", "output_attentions"),
        *("indices", "block_indices", "cu_seq_lens_q", "cu_seq_lens_k"),
        *inspect.signature(sdpa_attention_forward).parameters,
    ]
)
_stock_check = PreTrainedModel.get_correct_attn_implementation


@functools.wraps(_stock_check)
def _check(self: PreTrainedModel, *arguments: Any, **options: Any) -> str:
    """transformers lets any model take a registered name, and some would then ignore its masks."""
    chosen: str = _stock_check(self, *arguments, **options)
    if chosen == IMPLEMENTATION and (reason := why_unsupported(self)):
        raise ValueError(f"{_PREFIX}: {reason}")
    return chosen


PreTrainedModel.get_correct_attn_implementation = _check  # type: ignore[method-assign]
AttentionInterface.register(IMPLEMENTATION, attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
