"""A decoder layer as four products, with one fused operation before each."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from narrowbit import ops
from narrowbit._optimize.block import FusedBlock
from narrowbit._optimize.llama.architectures import ACTIVATIONS, check_layer, head_norms
from narrowbit._optimize.llama.cache import LayerCache, unused_slot
from narrowbit._optimize.llama.probe import verify_decoding
from narrowbit._optimize.projection import Projection
from narrowbit._optimize.verification import STREAM_SCALE, Probes, verify

_PROBE_TOKENS = 8


class Residual(NamedTuple):
    """Hidden states as a sum, which the next norm makes on its way."""

    stream: Tensor
    branch: Tensor | None = None

    def total(self) -> Tensor:
        return self.stream if self.branch is None else self.stream + self.branch


class Position(NamedTuple):
    """Where a decoding step is. All of it is on the device."""

    cos: Tensor
    sin: Tensor
    start: Tensor  # the new token's index in the cache
    length: Tensor  # one more
    mask: Tensor | None  # [batch, capacity], false at padding


def normalize(norm: Any, hidden: Residual, quantize: torch.dtype | None) -> tuple[Tensor, Any]:
    return ops.normalize(
        hidden.stream,
        "rms",
        norm.variance_epsilon,
        weight=norm._parameters["weight"],
        branch=hidden.branch,
        quantize=quantize,
    )


def _added(stream: Tensor, projection: Projection, tokens: Any) -> Residual:
    """A prompt's product of codes makes the sum as it ends, which saves a write and a read."""
    if stream.dim() == 3 and projection.quantize is not None:
        return Residual(projection.added_to(stream, tokens))
    return Residual(stream, projection(tokens, stream.dtype)[0])


class FusedLayer(FusedBlock):
    """Is run by the `StackForward` of its model, which keeps the residual sum open."""

    def __init__(self, layer: Any) -> None:
        check_layer(layer)
        attention, mlp = layer.self_attn, layer.mlp
        self._attention = attention
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = head_norms(attention)
        self._activation: Any = ACTIVATIONS[type(mlp.act_fn).__name__]
        self._rotates = getattr(attention, "use_rope", True)
        self._modeling = sys.modules[type(attention).__module__]
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = Projection(attention.o_proj)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj)

        weight = layer.input_layernorm.weight
        self.dtype, self.device = weight.dtype, weight.device
        self.width = self._qkv.in_features
        self.head_size: int = attention.head_dim
        self.key_heads = self._qkv.sizes[1] // self.head_size
        # transformers renamed the argument, and gave the cache the call's keywords.
        is_renamed = "cache" in inspect.signature(type(attention).forward).parameters
        self.cache_keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """A layer is called by itself for the sake of hooks or gradients, so as it always was."""
        return NotImplemented

    def attention_function(self) -> Any:
        name = self._attention.config._attn_implementation
        return ALL_ATTENTION_FUNCTIONS.get_interface(name, self._modeling.eager_attention_forward)

    @property
    def index(self) -> int:
        """Its place in a cache."""
        return int(self._attention.layer_idx)

    @property
    def window(self) -> int | None:
        """Mistral has one for the whole model, and Llama none."""
        attention = self._attention
        owner = attention.config if type(attention).__name__ == "MistralAttention" else attention
        return getattr(owner, "sliding_window", None)

    def __call__(
        self,
        hidden: Residual,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        store: Any = None,
        kept_tokens: int = 0,
        **options: Any,
    ) -> Residual:
        """Takes the original's keywords. A `store` for keys and values replaces the cache.

        With `kept_tokens`, the result has only that many of the last tokens.
        """
        attention = self._attention
        cache = options.pop(self.cache_keyword, None)
        stream, (query, key, value) = self._project(hidden)
        cache = cache if store is None else store
        key, value = self._rotate_and_store(query, key, value, position_embeddings, cache, options)
        if (window := self.window) is not None:
            options["sliding_window"] = window
        options |= {"dropout": 0.0, "scaling": attention.scaling}
        attended = self.attention_function()(
            attention, query, key, value, attention_mask, **options
        )[0]
        attended = attended.reshape(*stream.shape[:-1], -1)
        if kept_tokens:
            stream, attended = stream[:, -kept_tokens:], attended[:, -kept_tokens:]
        return self._feed_forward(_added(stream, self._out, self._out.prepared(attended)))

    def decode(
        self, hidden: Residual, cache: LayerCache, at: Position, window: int | None
    ) -> Residual:
        """One token of each sequence."""
        stream, (query, key, value) = self._project(hidden)
        out = query, cache.keys, cache.values
        self._rotate(
            query, key, value, at.cos, at.sin, out=out, start=at.start, cache_scales=cache.scales
        )
        attended = ops.decode_attention(
            query.squeeze(2),
            cache.keys,
            cache.values,
            at.length,
            scale=self._attention.scaling,
            mask=at.mask,
            window=window,
            cache_scales=cache.scales,
            quantize=self._out.quantize,
        )
        return self._feed_forward(_added(stream, self._out, attended))

    def _project(self, hidden: Residual) -> tuple[Tensor, list[Tensor]]:
        """From [batch, tokens, n], or [batch, n] for one token, to [batch, heads, tokens, size]."""
        stream, tokens = normalize(self._norms[0], hidden, self._qkv.quantize)
        parts = self._qkv(tokens, self.dtype)
        if stream.dim() == 2:
            return stream, [part.view(part.shape[0], -1, 1, self.head_size) for part in parts]
        return stream, [part.unflatten(2, (-1, self.head_size)).transpose(1, 2) for part in parts]

    def _rotate_and_store(
        self, query: Tensor, key: Tensor, value: Tensor, angles: Any, cache: Any, options: Any
    ) -> tuple[Tensor, Tensor]:
        """Rotates `query` in place, and returns all the keys and values that it may attend to."""
        if (slot := unused_slot(cache, self.index)) is not None:
            slot.lazy_initialization(key, value)
            slot.keys, slot.values = key.new_empty(key.shape), value.new_empty(value.shape)
            self._rotate(query, key, value, *angles, out=(query, slot.keys, slot.values))
            return slot.keys, slot.values
        if self._rotates or self._head_norms:
            self._rotate(query, key, None, *angles, out=(query, key, None))
        if cache is not None:
            extras = {"kwargs": options} if self.cache_keyword == "cache" else {}
            key, value = cache.update(key, value, self.index, **extras)
        return key, value

    def _rotate(
        self, query: Tensor, key: Tensor, value: Any, cos: Any, sin: Any, **destination: Any
    ) -> None:
        if not self._rotates:
            cos = sin = None
        if norms := self._head_norms:
            destination["norms"] = norms[0].weight, norms[1].weight
            destination["eps"] = norms[0].variance_epsilon
        ops.rotate_heads(query, key, value, cos, sin, pairing="halves", **destination)

    def _feed_forward(self, hidden: Residual) -> Residual:
        stream, tokens = normalize(self._norms[1], hidden, self._gate_up.quantize)
        tokens = self._gate_up.gated(tokens, self.dtype, self._activation, self._down.quantize)
        return _added(stream, self._down, tokens)

    def verify(self, layer: Any) -> float:
        def original(hidden: Tensor, cos: Tensor, sin: Tensor) -> Any:
            return type(layer).forward(layer, hidden, position_embeddings=(cos, sin))

        def fused(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return self(Residual(hidden), position_embeddings=(cos, sin)).total()

        def decode(hidden: Tensor, cache: LayerCache, window: int, *at: Tensor) -> Tensor:
            return self.decode(Residual(hidden), cache, Position(*at), window).total()

        probes = Probes(self.device, self.dtype)
        hidden = probes.normal(1, _PROBE_TOKENS, self.width, scale=STREAM_SCALE)
        angles = probes.normal(1, _PROBE_TOKENS, self.head_size // 2).repeat(1, 1, 2)
        return max(
            verify(original, fused, hidden, angles.cos(), angles.sin()),
            verify_decoding(layer, self, decode),
        )
